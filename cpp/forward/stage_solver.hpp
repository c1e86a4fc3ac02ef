// Linear solves with the own entries of a stage, for columns of type T.
#pragma once
#include "anderson.hpp"
#include "preconditioner.hpp"

namespace pilr::forward {

// The factor by which an iteration last shrank the error. It lets a solve end at its first correction, but only for a
// few stages in a row, and not once the step has changed: a stale preconditioner may make corrections far too small.
struct Rate {
    static constexpr int trusted = 3;

    void enter(const Stage& stage) { uses = stage.has_same_weights ? uses : trusted; }

    double value = 1;
    int uses = 0;
    double fresh = 0;  // that of the first, plain iteration, when the preconditioner was new
};

// What the solves of some columns hand on from stage to stage.
template <class T>
struct Progress {
    T peak{};  // the largest square of each column so far
    Rate rate;
};

// The iterations of one solve, judged by the size of their corrections.
class Iterations {
public:
    explicit Iterations(Rate& rate) : rate_(rate) {}

    int count() const { return count_; }
    bool is_slow() const { return rate_.value > Anderson<double>::slow; }

    // Whether what is left after a correction of this relative size is under the tolerance, or is rounding.
    bool have_converged(double change, double tolerance) {
        if (count_++)
            rate_.value = change / last_, rate_.uses = 0;
        else
            first_ = change;
        last_ = change;
        if (count_ == 1 && rate_.uses++ >= Rate::trusted) return change == 0;
        if (count_ == 1) return change * std::clamp(2 * rate_.value, fastest, 2.0) <= tolerance;
        return rate_.value > slowest ? change <= std::max(fastest * tolerance, rounding)
                                     : change * rate_.value <= tolerance;
    }

    // Whether the rows have moved far from the preconditioner. Acceleration would hide that, and spoil the estimate.
    bool are_stale(bool is_fresh) {
        if (count_ == 2 && is_fresh) rate_.fresh = rate_.value;
        return count_ == 2 && last_ > rounding && rate_.value > rate_.fresh + drift;
    }

    bool have_failed() const {
        return !std::isfinite(last_) || count_ > most ||
               (count_ > patience && last_ > first_ * std::pow(slowest, count_));
    }

private:
    // A rate that is only remembered counts as no less than the first. Past the second, on average, a solve has failed.
    static constexpr double fastest = 0.02, slowest = 0.7;
    static constexpr double rounding = 1e-12, drift = 0.3;
    static constexpr int patience = 6, most = 60;

    Rate& rate_;
    double first_ = 0, last_ = 0;
    int count_ = 0;
};

template <class T>
class StageSolver {
public:
    StageSolver(const Jacobian& jacobian, Preconditioner& preconditioner, Parts& parts)
        : jacobian_(jacobian), preconditioner_(preconditioner), parts_(parts) {}

    // Ax = b from the guess in x, or the same with the transpose and no guess. The metric is that of the values, or
    // then of their cotangents. Returns the iterations, or -1 if no preconditioner serves. It takes out of b what
    // a gauge leaves unmet, whose rounding would hide the rest.
    template <bool transposed>
    PILR_INLINE int solve(T* b, T* x, const Metric& metric, double tolerance, Progress<T>& progress) {
        progress.rate.enter(*jacobian_.stage);
        transposed ? remove_levels(*jacobian_.layout, b) : preconditioner_.remove_sources(b);
        for (;;) {
            const bool is_fresh = preconditioner_.is_fresh(jacobian_);
            if (is_fresh && (preconditioner_.is_exact() || (proven_ == jacobian_.version && error_ < tolerance))) {
                preconditioner_.apply<transposed>(b, x, scratch_, parts_);
                return 1;
            }
            const int iterations = iterate<transposed>(b, x, metric, tolerance, progress);
            if (iterations == 2 && is_fresh && preconditioner_.is_sparse_factor())
                proven_ = jacobian_.version, error_ = margin * progress.rate.value;
            if (iterations) return iterations;
            if (!preconditioner_.strengthen(jacobian_)) return -1;
            std::fill_n(x, metric.size(), T{});
            progress.rate = {};
        }
    }

private:
    // A column that has faded to this share of its peak, in squares, needs no more digits than it had there.
    static constexpr double faded = 1e-4;
    // From this iteration on, the size of a solution is measured again.
    static constexpr int settled = 3;
    // A factor that has left an error in some columns leaves no more than this many times as much in others.
    static constexpr double margin = 100;

    // The transpose iterates on y = M'x, so that its corrections are cotangents of the values too. Zero if it fails.
    template <bool transposed>
    PILR_INLINE int iterate(const T* b, T* x, const Metric& metric, double tolerance, Progress<T>& progress) {
        const Index n = metric.size();
        residual_.resize(n), other_.resize(n);
        T *r = residual_.data(), *y = transposed ? other_.data() : x, *f = transposed ? r : other_.data();
        if (transposed) std::copy_n(b, n, y);
        Iterations iterations(progress.rate);
        anderson_.restart();
        const T before = progress.peak;
        for (T size = metric(y, y), scale{};;) {
            if (transposed) preconditioner_.apply<true>(y, x, scratch_, parts_);
            std::copy_n(b, n, r);
            jacobian_.subtract_product<transposed, true>(x, r);
            if (transposed) remove_levels(*jacobian_.layout, r);
            if (!transposed) preconditioner_.apply<false>(r, f, scratch_, parts_);
            const T change = metric(f, f);
            if (!iterations.count()) {
                size = larger(size, change);
                progress.peak = larger(progress.peak, size);
                scale = reciprocal(larger(size, faded * progress.peak));
            }
            if (iterations.count() >= settled) {  // a poor preconditioner may have made the first step far too long
                size = metric(y, y);
                progress.peak = larger(before, size);
                scale = larger(scale, reciprocal(larger(size, faded * progress.peak)));
            }
            const bool is_last = iterations.have_converged(std::sqrt(largest(change * scale)), tolerance);
            if (!is_last && (iterations.are_stale(preconditioner_.is_fresh(jacobian_)) || iterations.have_failed()))
                return 0;
            if (anderson_.has_begun() || (!is_last && iterations.is_slow()))
                anderson_.step(y, f, metric, parts_);
            else
                for (Index i = 0; i < n; ++i) y[i] += f[i];
            if (!is_last) continue;
            if (transposed) preconditioner_.apply<true>(y, x, scratch_, parts_);
            return iterations.count();
        }
    }

    const Jacobian& jacobian_;
    Preconditioner& preconditioner_;
    Parts& parts_;
    Anderson<T> anderson_;
    Index proven_ = -1;  // the version of the Jacobian whose factor leaves this share of error
    double error_ = 0;
    std::vector<T> residual_, other_, scratch_;
};

}  // namespace pilr::forward
