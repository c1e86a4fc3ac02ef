// Linear solves with the own entries of a stage, for columns of type T.
#pragma once
#include "anderson.hpp"
#include "preconditioner.hpp"

namespace pilr::forward {

// What the solves of some columns hand on from stage to stage.
template <class T>
struct Progress {
    T peak{};         // the largest square of each column so far
    double rate = 1;  // by which an iteration last shrank the error
};

// The iterations of one solve, judged by the size of their corrections.
class Iterations {
public:
    explicit Iterations(double& rate) : rate_(rate) {}

    int count() const { return count_; }
    bool is_slow() const { return rate_ > Anderson<double>::slow; }

    // Whether what is left after a correction of this relative size is under the tolerance, or is rounding.
    bool have_converged(double change, double tolerance) {
        if (count_++)
            rate_ = std::min(change / last_, 1.0);
        else
            first_ = change;
        last_ = change;
        const double rate = count_ > 1 ? rate_ : std::max(2 * rate_, fastest);
        return change * rate <= tolerance || (count_ > 1 && change < rounding && rate_ > slowest);
    }

    bool have_failed() const {
        return !std::isfinite(last_) || count_ > most ||
               (count_ > patience && last_ > first_ * std::pow(slowest, count_));
    }

private:
    // A rate that is only remembered counts as no less than the first. Past the second, on average, a solve has failed.
    static constexpr double fastest = 0.02, slowest = 0.7;
    static constexpr double rounding = 1e-12;
    static constexpr int patience = 6, most = 60;

    double &rate_, first_ = 0, last_ = 0;
    int count_ = 0;
};

template <class T>
class StageSolver {
public:
    StageSolver(const Jacobian& jacobian, Preconditioner& preconditioner, Parts& parts)
        : jacobian_(jacobian), preconditioner_(preconditioner), parts_(parts) {}

    // Ax = b from the guess in x, or the same with the transpose and no guess. The metric is that of the values, or
    // then of their cotangents. Returns the iterations, or -1 if no preconditioner serves.
    template <bool transposed>
    PILR_INLINE int solve(const T* b, T* x, const Metric& metric, double tolerance, Progress<T>& progress) {
        for (;;) {
            if (preconditioner_.is_band() && preconditioner_.is_fresh(jacobian_)) {
                preconditioner_.apply<transposed>(b, x, room_, parts_);
                return 1;
            }
            if (const int iterations = iterate<transposed>(b, x, metric, tolerance, progress)) return iterations;
            if (!preconditioner_.strengthen(jacobian_)) return -1;
            std::fill_n(x, metric.size(), T{});
            progress.rate = 1;
        }
    }

private:
    // A column that has faded to this share of its peak, in squares, needs no more digits than it had there.
    static constexpr double faded = 1e-4;

    // The transpose iterates on y = M'x, so that its corrections are cotangents of the values too. Zero if it fails.
    template <bool transposed>
    PILR_INLINE int iterate(const T* b, T* x, const Metric& metric, double tolerance, Progress<T>& progress) {
        const Index n = metric.size();
        residual_.resize(n), other_.resize(n);
        T *r = residual_.data(), *y = transposed ? other_.data() : x, *f = transposed ? r : other_.data();
        if (transposed) std::copy_n(b, n, y);
        Iterations iterations(progress.rate);
        anderson_.restart();
        for (T size = metric(y, y), scale{};;) {
            if (transposed) preconditioner_.apply<true>(y, x, room_, parts_);
            std::copy_n(b, n, r);
            jacobian_.subtract_product<transposed, true>(x, r);
            if (!transposed) preconditioner_.apply<false>(r, f, room_, parts_);
            const T change = metric(f, f);
            if (!iterations.count()) {
                size = larger(size, change);
                progress.peak = larger(progress.peak, size);
                scale = reciprocal(larger(size, faded * progress.peak));
            }
            const bool is_last = iterations.have_converged(std::sqrt(largest(change * scale)), tolerance);
            if (!is_last && iterations.have_failed()) return 0;
            if (anderson_.has_begun() || (!is_last && iterations.is_slow()))
                anderson_.step(y, f, metric, parts_);
            else
                for (Index i = 0; i < n; ++i) y[i] += f[i];
            if (!is_last) continue;
            if (transposed) preconditioner_.apply<true>(y, x, room_, parts_);
            return iterations.count();
        }
    }

    const Jacobian& jacobian_;
    Preconditioner& preconditioner_;
    Parts& parts_;
    Anderson<T> anderson_;
    std::vector<T> residual_, other_, room_;
};

}  // namespace pilr::forward
