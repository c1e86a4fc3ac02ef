// Anderson's acceleration (1965) of an iteration x += f(x) on the values of a stage. Each column has its own.
#pragma once
#include <vector>

#include "panel.hpp"
#include "parts.hpp"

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

// For a double or a Panel.
template <class T>
class Anderson {
public:
    // An iteration that contracts faster than this gains less than the acceleration costs.
    static constexpr double slow = 0.1;
    static constexpr int memory = 8;

    void restart() { steps_ = 0; }
    bool has_begun() const { return steps_ > 0; }
    void step(T* x, const T* f, const Metric& metric, Parts& parts);

    // The first are the last f and x + f. The others are their differences, mixed so that those of f are orthogonal.
    struct History {
        std::vector<T> changes[memory + 1], images[memory + 1];
        int kept;  // the latest difference
    };
    // For each difference of f: a number for the latest one, and one for f.
    struct Pairs {
        T latest[memory + 1]{}, f[memory + 1]{};
    };

private:
    History vectors_;
    T inverses_[memory + 1];  // of the squares of the differences
    int steps_ = 0;
};

}  // namespace pilr::forward
