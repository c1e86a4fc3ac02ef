// An approximate inverse of a stage's own entries. A narrow band is factored exactly. A wider stage takes the cheapest
// kind that converges, and keeps it from level to level until it has cost more iterations than a new one would.
#pragma once
#include <optional>

#include "../sparse/lu.hpp"
#include "circulant.hpp"
#include "schur.hpp"

namespace pilr::forward {

// Takes out the mean of each gauge's values.
template <class T>
PILR_INLINE void remove_levels(const Layout& layout, T* x) {
    for (const Gauge& gauge : layout.gauges) {
        T total{};
        for (int j = gauge.first; j < gauge.first + gauge.count; ++j) total += x[j];
        for (int j = gauge.first; j < gauge.first + gauge.count; ++j) x[j] -= 1.0 / gauge.count * total;
    }
}

class Preconditioner {
public:
    explicit Preconditioner(const Plan& plan) : plan_(plan) {}

    bool fits(const Layout& layout) const { return layout_ == &layout; }
    // Whether it should be made again before this stage is solved.
    bool is_due(const Layout& layout) const {
        return !fits(layout) || excess_ >= costs[kind_] + plan_.has_laws * cost_of_laws;
    }
    // Whether it is the inverse itself, while it is fresh.
    bool is_exact() const { return kind_ == band && layout_ && layout_->gauges.empty(); }
    bool is_sparse_factor() const { return kind_ == frontal; }
    bool is_costly() const { return kind_ == frontal || kind_ == schur; }
    bool is_fresh(const Jacobian& jacobian) const { return layout_ && version_ == jacobian.version; }

    // Each is false if no kind that is left can be made.
    bool refresh(const Jacobian& jacobian);
    bool strengthen(const Jacobian& jacobian);

    // Tells it how many iterations so many solves of a stage took. A matrix that stays, and is slow to solve, is then
    // factored if that takes little room.
    void count(const Jacobian& jacobian, int iterations, int solves);

    // x = M^-1 r takes rows to columns, and its transpose takes columns to rows. `scratch` grows as needed. Neither
    // heeds the level of a gauge, or the source in its rows.
    template <bool transposed, class T>
    PILR_INLINE void apply(const T* r, T* x, std::vector<T>& scratch, Parts& parts) const {
        const Layout& layout = *layout_;
        const int n = layout.size;
        const bool is_circulant = kind_ == circulant;
        const int* place_of_row = is_circulant ? column_of_row_.data() : layout.slot_of_row.data();
        scratch.resize(kind_ == multigrid ? cycles_.scratch() : kind_ == schur ? schur_.scratch() : n);
        T* y = is_circulant && !transposed ? x : scratch.data();
        if (transposed && !layout.gauges.empty()) std::copy_n(r, n, x), remove_levels(layout, x), r = x;
        if (is_circulant && transposed)
            std::copy_n(r, n, y);
        else
            parts.run(n, n,
                      [&, to = transposed ? layout.slot_of_column.data() : place_of_row](Index a, Index b, Index)
                          __attribute__((always_inline)) {
                              for (Index i = a; i < b; ++i) y[to[i]] = r[i];
                          });
        if (!transposed) remove_sources(y, place_of_row);
        if (is_circulant) {
            circulant_->solve((double*)y, width<T>, transposed, parts);
        } else if (kind_ == band) {
            band_.solve_each<transposed>(y);
        } else if (Team alone; kind_ == frontal) {
            for (int i = 0; i < n && !transposed; ++i) y[i] = scales_[i] * y[i];
            lu_->solve((double*)y, width<T>, transposed, alone);
            for (int i = 0; i < n && transposed; ++i) y[i] = scales_[i] * y[i];
        } else if (kind_ == schur) {
            schur_.precondition((double*)y, width<T>, transposed);
        } else {
            cycles_.precondition<transposed>(y);
        }
        if (transposed) remove_sources(y, place_of_row);
        const int* from = transposed ? place_of_row : layout.slot_of_column.data();
        for (int i = 0; i < n && y != x; ++i) x[i] = y[from[i]];
        if (!transposed) remove_levels(layout, x);
    }

    // Row i is at its place in y, or without `places` at i.
    template <class T>
    PILR_INLINE void remove_sources(T* y, const int* places = nullptr) const {
        for (const auto& source : sources_) {
            T total{};
            for (const auto& [i, weight] : source) total += weight * y[places ? places[i] : i];
            for (const auto& [i, weight] : source) {
                const T part = weight * total;
                T& rest = y[places ? places[i] : i];
                rest -= part;
                for (int c = 0; c < width<T> && !places; ++c)  // the rounding of a pure source is such a source again
                    ((double*)&rest)[c] *=
                        std::abs(((double*)&rest)[c]) > rounding * std::abs(((const double*)&part)[c]);
            }
        }
    }

private:
    // In the order in which they are tried, each with its cost in iterations.
    enum Kind { circulant, incomplete, multigrid, schur, frontal, band, none };
    static constexpr int costs[] = {4, 20, 30, 20, 30, 2, 0};
    static constexpr double rounding = 1e-13;
    static constexpr int cost_of_laws = 20;  // whose slopes are found by differences

    void find_sources(const Jacobian& jacobian);
    bool make(const Jacobian& jacobian);
    bool factor_band(const Jacobian& jacobian);
    bool prepare_cycles(const Jacobian& jacobian);
    bool prepare_blocks(const Jacobian& jacobian);
    bool factor_fronts(const Jacobian& jacobian, double most);

    const Plan& plan_;
    const Layout* layout_ = nullptr;
    Index version_ = 0;
    int kind_ = none, least_ = 0, excess_ = 0;
    int slow_stages_ = 0;  // of the present matrix
    std::optional<Circulant> circulant_;
    std::vector<int> column_of_row_;
    std::vector<std::vector<std::pair<int, double>>> sources_;  // for each gauge, a unit vector by its rows
    Multigrid cycles_;
    Schur schur_;
    Band band_;
    std::vector<double> scales_;  // of its rows
    std::unique_ptr<FrontalLU> lu_;
};

}  // namespace pilr::forward
