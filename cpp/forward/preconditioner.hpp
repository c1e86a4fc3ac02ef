// An approximate inverse of a stage's own entries. A narrow band is factored exactly. A wider stage takes the cheapest
// kind that converges, and keeps it from level to level until it has cost more iterations than a new one would.
#pragma once
#include <optional>

#include "../lu.hpp"
#include "circulant.hpp"

namespace pilr::forward {

class Preconditioner {
public:
    explicit Preconditioner(const Plan& plan) : plan_(plan) {}

    bool fits(const Layout& layout) const { return layout_ == &layout; }
    // Whether it should be made again before this stage is solved.
    bool is_due(const Layout& layout) const {
        return !fits(layout) || excess_ >= costs[kind_] + plan_.has_laws * cost_of_laws;
    }
    bool is_band() const { return kind_ == band; }
    bool is_fresh(const Jacobian& jacobian) const { return layout_ && version_ == jacobian.version; }

    // Each is false if no kind that is left can be made.
    bool refresh(const Jacobian& jacobian);
    bool strengthen(const Jacobian& jacobian);

    // Tells it how many iterations so many solves of a stage took. A matrix that stays, and is slow to solve, is then
    // factored if that takes little room.
    void count(const Jacobian& jacobian, int iterations, int solves);

    // x = M^-1 r takes rows to columns, and its transpose takes columns to rows. `room` grows as needed.
    template <bool transposed, class T>
    PILR_INLINE void apply(const T* r, T* x, std::vector<T>& room, Parts& parts) const {
        const Layout& layout = *layout_;
        const int n = layout.size;
        const bool is_circulant = kind_ == circulant;
        const int* place_of_row = is_circulant ? column_of_row_.data() : layout.slot_of_row.data();
        auto place_of_column = [&](int j) { return is_circulant ? j : layout.slot_of_column[j]; };
        room.resize(kind_ == multigrid ? cycles_.room() : n);
        T* y = is_circulant && !transposed ? x : room.data();
        if (is_circulant && transposed)
            std::copy_n(r, n, y);
        else
            parts.run(n, n,
                      [&, to = transposed ? layout.slot_of_column.data() : place_of_row](Index a, Index b, Index)
                          __attribute__((always_inline)) {
                              for (Index i = a; i < b; ++i) y[to[i]] = r[i];
                          });
        for (const Gauge& gauge : layout.gauges) {
            const T total = transposed ? sum(r + gauge.first, gauge.count) : T{};
            for (int j = gauge.first; j < gauge.first + gauge.count && transposed; ++j)
                y[place_of_column(j)] -= 1.0 / gauge.count * total;
            if (transposed) continue;
            y[place_of_row[gauge.row]] = T{};
            if (is_circulant) y[gauge.first] -= sum(y + gauge.first, gauge.count);  // the row that the others imply
        }
        if (is_circulant)
            circulant_->solve((double*)y, width<T>, transposed, parts);
        else if (kind_ == band)
            band_.solve_each<transposed>(y);
        else if (Team alone; kind_ == frontal)
            lu_->solve((double*)y, width<T>, transposed, alone);
        else
            cycles_.precondition<transposed>(y);
        const int* from = transposed ? place_of_row : layout.slot_of_column.data();
        for (int i = 0; i < n && y != x; ++i) x[i] = y[from[i]];
        for (const Gauge& gauge : layout.gauges) {
            if constexpr (transposed) {
                for (int j = gauge.first; j < gauge.first + gauge.count && is_circulant; ++j)
                    x[layout.row_at[layout.slot_of_column[j]]] -= y[gauge.first];
                x[gauge.row] = sum(r + gauge.first, gauge.count);
            } else {
                const T shift = r[gauge.row] - 1.0 / gauge.count * sum(x + gauge.first, gauge.count);
                for (int j = gauge.first; j < gauge.first + gauge.count; ++j) x[j] += shift;
            }
        }
    }

private:
    // In the order in which they are tried, each with its cost in iterations.
    enum Kind { circulant, incomplete, multigrid, frontal, band, none };
    static constexpr int costs[] = {4, 20, 30, 30, 2, 0};
    static constexpr int cost_of_laws = 20;  // whose slopes are found by differences

    template <class T>
    static PILR_INLINE T sum(const T* x, int n) {
        T total{};
        for (int i = 0; i < n; ++i) total += x[i];
        return total;
    }

    bool make(const Jacobian& jacobian);
    bool factor_band(const Jacobian& jacobian);
    bool prepare_cycles(const Jacobian& jacobian);
    bool factor_fronts(const Jacobian& jacobian, double most);

    const Plan& plan_;
    const Layout* layout_ = nullptr;
    Index version_ = 0;
    int kind_ = none, least_ = 0, excess_ = 0;
    int slow_stages_ = 0;  // of the present matrix
    std::optional<Circulant> circulant_;
    std::vector<int> column_of_row_;
    Multigrid cycles_;
    Band band_;
    Rows pattern_;  // of the matrix that the factor is of
    std::unique_ptr<FrontalLU> lu_;
};

}  // namespace pilr::forward
