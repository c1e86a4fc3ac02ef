// The tapes of _kernels/tape.py.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "simd.hpp"

namespace pilr {

// Registers hold the inputs, then the constants, then one result for each operation.
struct Tape {
    std::vector<std::array<Index, 3>> operations;  // a code and two source registers
    std::vector<double> constants;
    std::vector<Index> outputs;
};

inline double elementary(Index code, double x, double y) {
    // clang-format off
    switch (code) {
        case 4: return std::pow(x, y);
        case 5: return std::sqrt(x);
        case 6: return std::abs(x);
        case 7: return x > 0 ? 1 : x < 0 ? -1 : x;
        case 8: return std::exp(x);
        case 9: return std::log(x);
        case 10: return std::sin(x);
        case 11: return std::cos(x);
        case 12: return std::tan(x);
        case 13: return std::asin(x);
        case 14: return std::acos(x);
        case 15: return std::atan(x);
        case 16: return std::sinh(x);
        case 17: return std::cosh(x);
        case 18: return std::tanh(x);
        case 19: return std::asinh(x);
        case 20: return std::acosh(x);
        case 21: return std::atanh(x);
        default: return std::erf(x);
    }
    // clang-format on
}

// The interpreter for a few rows at a time.
class Machine {
public:
    static constexpr int block = 16, codes = 23;

    Machine(const Tape& tape, Index inputs)
        : tape_(tape),
          first_(inputs + Index(tape.constants.size())),
          registers_((first_ + tape.operations.size()) * block) {
        for (Index k = inputs; k < first_; ++k) fill(k, tape.constants[k - inputs]);
    }

    double* operator[](Index k) { return registers_.data() + k * block; }
    const double* output(Index k) { return (*this)[tape_.outputs[k]]; }
    void fill(Index k, double value) { std::fill_n((*this)[k], block, value); }

    PILR_INLINE void run(int rows) {
        double* out = (*this)[first_];
        for (const auto& [code, left, right] : tape_.operations) {
            const double *a = (*this)[left], *b = (*this)[right];
            if (code == 2) {
                for (int i = 0; i < rows; ++i) out[i] = a[i] * b[i];
            } else if (code == 0) {
                for (int i = 0; i < rows; ++i) out[i] = a[i] + b[i];
            } else if (code == 1) {
                for (int i = 0; i < rows; ++i) out[i] = a[i] - b[i];
            } else if (code == 3) {
                for (int i = 0; i < rows; ++i) out[i] = a[i] / b[i];
            } else {
                for (int i = 0; i < rows; ++i) out[i] = elementary(code, a[i], b[i]);
            }
            out += block;
        }
    }

private:
    const Tape& tape_;
    Index first_;
    std::vector<double> registers_;
};

}  // namespace pilr
