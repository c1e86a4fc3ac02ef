// A tape, prepared for many rows. A strip of eight vectors goes through all its operations at once, and each result
// stays in the processor's registers for the next one. It is stored only if a later one needs it.
#pragma once
#include "../common/matrix.hpp"
#include "tape.hpp"

namespace pilr {

class Program {
public:
    static constexpr Index strip = 64, block = 8 * strip;

    // An input that `varies` has a block of values. Any other has one, which must be `set` before `prepare`.
    Program(const Tape& tape, const std::vector<char>& varies) : tape_(tape) {
        const Index inputs = Index(varies.size()), first = inputs + Index(tape.constants.size());
        const Index count = first + Index(tape.operations.size());
        memory_.reserve(count * strip + inputs * (block - strip));
        double* next = memory_.data();
        for (Index k = 0; k < count; ++k) {
            const bool is_long = k < inputs && varies[k];
            registers_.push_back({next, is_long ? ~Index(0) : 0});
            next =
                std::fill_n(next, is_long ? block : strip, k >= inputs && k < first ? tape.constants[k - inputs] : 1);
        }
        is_fixed_.assign(count, true);
        for (Index k = 0; k < inputs; ++k) is_fixed_[k] = !varies[k];
    }

    double* input(Index k) const { return registers_[k].values; }
    void set(Index k, double value) { std::fill_n(input(k), strip, value); }

    // Carries out the operations on fixed values, and lists the others.
    void prepare() {
        std::vector<Index> step_of(registers_.size(), -1);
        auto keep = [&](Index k) {
            if (step_of[k] >= 0) steps_[step_of[k]].out = input(k);
        };
        Index latest = -1, k = Index(registers_.size() - tape_.operations.size()) - 1;
        for (auto [code, a, b] : tape_.operations) {
            if ((is_fixed_[++k] = is_fixed_[a] && is_fixed_[b])) {
                set(k, operate(code, *input(a), *input(b)));
                continue;
            }
            const bool reversed = code < 4 && b == latest && a != latest;
            if (reversed) std::swap(a, b);
            if (a != latest) keep(a);
            if (code < 5) keep(b);
            step_of[k] = Index(steps_.size());
            steps_.push_back({int(code), reversed, a == latest, registers_[a], registers_[b], nullptr});
            latest = k;
        }
        ends_at_output_ = tape_.outputs.size() == 1 && tape_.outputs[0] == latest;
        for (Index output : tape_.outputs)
            if (!ends_at_output_) keep(output);
    }

    // Writes output k for the first `rows` of the block to out + k * stride. Meanwhile as many values are fetched
    // from the address `ahead`, since the memory would be idle. A strip has N vectors of W values.
    template <int W, int N = 8>
    PILR_INLINE void run(Index rows, double* out, Index stride, std::uintptr_t ahead) const {
        using V = typename Lanes<W>::Vector;
        alignas(64) double values[N * W];
        for (Index first = 0; first < rows; first += N * W) {
            V x[N] = {};
            for (int i = 0; i < N * W / 8; ++i) __builtin_prefetch((const void*)(ahead + 8 * (first + 8 * i)), 0, 3);
            for (const Step& step : steps_) {
                const V *a = (const V*)step.a.at(first), *b = (const V*)step.b.at(first);
#define PILR_EACH(statement) _Pragma("GCC unroll 8") for (int i = 0; i < N; ++i) statement
                if (!step.follows) PILR_EACH(x[i] = a[i]);
                if (step.code == 2) {
                    PILR_EACH(x[i] *= b[i]);
                } else if (step.code == 0) {
                    PILR_EACH(x[i] += b[i]);
                } else if (step.code == 1 && step.reversed) {
                    PILR_EACH(x[i] = b[i] - x[i]);
                } else if (step.code == 1) {
                    PILR_EACH(x[i] -= b[i]);
                } else if (step.code == 3 && step.reversed) {
                    PILR_EACH(x[i] = b[i] / x[i]);
                } else if (step.code == 3) {
                    PILR_EACH(x[i] /= b[i]);
                } else {
                    PILR_EACH(((V*)values)[i] = x[i]);
                    each(step.code, values, (const double*)b, std::min<Index>(N * W, rows - first));
                    PILR_EACH(x[i] = ((V*)values)[i]);
                }
                if (step.out) PILR_EACH(((V*)step.out)[i] = x[i]);
            }
            for (std::size_t k = 0; k < tape_.outputs.size(); ++k) {
                const double* from = registers_[tape_.outputs[k]].at(first);
                double* to = out + Index(k) * stride + first;
                if (!ends_at_output_) PILR_EACH(x[i] = ((const V*)from)[i]);
                if (rows - first >= N * W) {
                    PILR_EACH(((V*)to)[i] = x[i]);
                } else {
                    PILR_EACH(((V*)values)[i] = x[i]);
                    std::copy_n(values, rows - first, to);
                }
            }
#undef PILR_EACH
        }
    }

private:
    struct Register {
        double* values;
        Index mask;  // of the row, which only a long register heeds
        PILR_INLINE const double* at(Index row) const { return values + (row & mask); }
    };
    struct Step {
        int code;
        bool reversed, follows;  // whether the operands have changed places, and whether `a` is the last result
        Register a, b;
        double* out;
    };

    static double operate(Index code, double x, double y) {
        return code == 0 ? x + y : code == 1 ? x - y : code == 2 ? x * y : code == 3 ? x / y : elementary(code, x, y);
    }

    static PILR_INLINE void each(int code, double* __restrict x, const double* y, Index n) {
        if (code == 5)
            for (Index i = 0; i < n; ++i) x[i] = std::sqrt(x[i]);
        else if (code == 6)
            for (Index i = 0; i < n; ++i) x[i] = std::abs(x[i]);
        else
            for (Index i = 0; i < n; ++i) x[i] = elementary(code, x[i], y[i]);
    }

    const Tape& tape_;
    Buffer memory_;
    std::vector<Register> registers_;
    std::vector<char> is_fixed_;
    std::vector<Step> steps_;
    bool ends_at_output_ = false;
};

}  // namespace pilr
