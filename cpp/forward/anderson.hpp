// Anderson's acceleration (1965) of an iteration x += f(x) on the values of a stage. Each column has its own.
#pragma once
#include <vector>

#include "panel.hpp"

namespace pilr::forward {

// Inner products of a stage's values, in which each field is multiplied by its scale, so that no square overflows.
struct Metric {
    Index nodes = 0;
    std::vector<double> scales;

    Index size() const { return nodes * Index(scales.size()); }

    template <class T>
    PILR_INLINE T operator()(const T* a, const T* b) const {
        T sum{};
        for (std::size_t f = 0; f < scales.size(); ++f) sum += inner(scales[f], a + f * nodes, b + f * nodes, nodes);
        return sum;
    }
};

template <class T>
class Anderson {
public:
    // An iteration that contracts faster than this gains less than the acceleration costs.
    static constexpr double slow = 0.1;

    void restart() { steps_ = 0; }
    bool has_begun() const { return steps_ > 0; }

    PILR_INLINE void step(T* x, const T* f, const Metric& metric) {
        const Index n = metric.size();
        const int kept = steps_++ ? (steps_ - 2) % memory + 1 : 0;
        for (int k = 0; k <= kept; ++k) changes_[k].resize(n), images_[k].resize(n);
        T *last_change = changes_[0].data(), *last_image = images_[0].data();
        T *change = changes_[kept].data(), *image = images_[kept].data();
        for (Index i = 0; i < n; ++i) {
            const T next = x[i] + f[i];
            change[i] = f[i] - last_change[i], image[i] = next - last_image[i];
            last_change[i] = f[i], last_image[i] = next, x[i] = next;
        }
        const T floor = kept ? dependent * (metric(change, change) + metric(f, f)) : T{};
        for (int k = 1; k < kept; ++k) {
            const T share = inverses_[k] * metric(changes_[k].data(), change);
            subtract(share, changes_[k].data(), change, n), subtract(share, images_[k].data(), image, n);
        }
        if (kept) inverses_[kept] = reciprocal(metric(change, change) + floor);
        for (int k = 1; k <= kept; ++k) subtract(inverses_[k] * metric(changes_[k].data(), f), images_[k].data(), x, n);
    }

private:
    static constexpr int memory = 8;
    // A difference counts for little once no more than this share of its square is new.
    static constexpr double dependent = 1e-6;

    static PILR_INLINE void subtract(const T& share, const T* __restrict x, T* __restrict y, Index n) {
        for (Index i = 0; i < n; ++i) y[i] -= share * x[i];
    }

    // The first are the last f and x + f. The others are their differences, mixed so that those of f are orthogonal.
    std::vector<T> changes_[memory + 1], images_[memory + 1];
    T inverses_[memory + 1];
    int steps_ = 0;
};

}  // namespace pilr::forward
