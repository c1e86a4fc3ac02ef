// The tapes of _kernels/tape.py.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "../common/simd.hpp"

namespace pilr {

// Registers hold the inputs, then the constants, then one result for each operation.
struct Tape {
    static constexpr Index codes = 23;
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

}  // namespace pilr
