// Solves with the matrix of one wide level, by a fixed number of cycles. A cycle is an incomplete LU step on the grid
// and on each coarser one, if those are needed (Wesseling's sawtooth cycle, 1982). The count is fixed so that a solve
// is a linear map with an exact transpose.
#pragma once
#include <algorithm>
#include <vector>

#include "../common/band.hpp"
#include "../common/matrix.hpp"

namespace pilr {

// A small sparse matrix.
struct Rows {
    std::vector<int> start{0}, column;
    std::vector<double> value;

    int size() const { return int(start.size()) - 1; }
    void add(int j, double x) { column.push_back(j), value.push_back(x); }
    void end_row() { start.push_back(int(column.size())); }
    void clear() { start.assign(1, 0), column.clear(), value.clear(); }
    bool operator==(const Rows& other) const {
        return value == other.value && column == other.column && start == other.start;
    }

    // How far the entries lie below and above the diagonal.
    std::pair<int, int> widths() const;
    bool factor_into(Band& band) const;

    // y += sign * Ax, or the same with the transpose.
    template <bool transposed, int sign, class T>
    PILR_INLINE void add_product(const T* x, T* y) const {
        for (int i = 0; i < size(); ++i) {
            T here = transposed ? x[i] : y[i];
            for (int e = start[i]; e < start[i + 1]; ++e)
                if constexpr (transposed)
                    y[column[e]] += sign * value[e] * here;
                else
                    here += sign * value[e] * x[column[e]];
            if constexpr (!transposed) y[i] = here;
        }
    }
};

// A row of sums over many columns, which lists those that it has touched.
class Accumulator {
public:
    explicit Accumulator(int size) : sum_(size), is_touched_(size) {}

    void add_row(double weight, const Rows& a, int i) {
        for (int e = a.start[i]; e < a.start[i + 1]; ++e) add(a.column[e], weight * a.value[e]);
    }
    void add(int j, double x) {
        if (!is_touched_[j]) is_touched_[j] = true, touched_.push_back(j);
        sum_[j] += x;
    }
    void sort() { std::sort(touched_.begin(), touched_.end()); }
    void move_into(Rows& out) {
        for (const int j : touched_) out.add(j, sum_[j]), sum_[j] = 0, is_touched_[j] = false;
        out.end_row(), touched_.clear();
    }

private:
    std::vector<double> sum_;
    std::vector<char> is_touched_;
    std::vector<int> touched_;
};

class Multigrid {
public:
    // Each row of `a` has ascending columns and its diagonal. `coarser` interpolates from each grid to the one before,
    // and may be empty. False if a pivot vanishes.
    bool prepare(const Rows& a, const std::vector<Csr>& coarser);

    // The same, and false unless the cycles reach the tolerance within the `most`.
    bool factor(const Rows& a, const std::vector<Csr>& coarser, int most) {
        return prepare(a, coarser) && count_cycles(most);
    }

    double entries() const;

    // The scratch space that `solve` needs.
    Index scratch() const { return 3 * offset_.back(); }

    // In place, for the first values of x. A `share` of the cycles gives that share of the digits.
    template <bool transposed, class T>
    PILR_INLINE void solve(T* x, double share) const {
        const Index n = offset_[1];
        T* solution = x + offset_.back();
        std::fill_n(solution, n, T{});
        for (int k = 0; k < cycles_ * share; ++k) cycle<transposed>(x);
        std::copy_n(solution, n, x);
    }

    // One cycle, in place.
    template <bool transposed, class T>
    PILR_INLINE void precondition(T* x) const {
        if (!coarsest_.size()) return grids_[0].substitute<transposed>(x);
        T* solution = x + offset_.back();
        std::fill_n(solution, offset_[1], T{});
        cycle<transposed>(x);
        std::copy_n(solution, offset_[1], x);
    }

private:
    struct Grid {
        Rows a, p;  // p interpolates from the next grid
        std::vector<int> diagonal;
        std::vector<double> lu;  // on the pattern of a, with the reciprocals of the pivots

        // x = (LU)^-1 x, or the same with the transpose.
        template <bool transposed, class T>
        PILR_INLINE void substitute(T* x) const {
            const int *start = a.start.data(), *column = a.column.data(), *middle = diagonal.data();
            const double* factor = lu.data();
            for (int i = 0; i < a.size(); ++i) {
                T here = transposed ? factor[middle[i]] * x[i] : x[i];
                if constexpr (transposed)
                    for (int e = middle[i] + 1; e < start[i + 1]; ++e) x[column[e]] -= factor[e] * here;
                else
                    for (int e = start[i]; e < middle[i]; ++e) here -= factor[e] * x[column[e]];
                x[i] = here;
            }
            for (int i = a.size() - 1; i >= 0; --i) {
                T here = x[i];
                if constexpr (transposed) {
                    for (int e = middle[i] - 1; e >= start[i]; --e) x[column[e]] -= factor[e] * here;
                } else {
                    for (int e = start[i + 1] - 1; e > middle[i]; --e) here -= factor[e] * x[column[e]];
                    x[i] = factor[middle[i]] * here;
                }
            }
        }

        // x += (LU)^-1 (f - Ax), with r as room.
        template <class T>
        PILR_INLINE void smooth(const T* f, T* x, T* r) const {
            const int *start = a.start.data(), *column = a.column.data(), *middle = diagonal.data();
            const double *value = a.value.data(), *factor = lu.data();
            for (int i = 0; i < a.size(); ++i) {
                T sum = f[i], lower{};
                for (int e = middle[i]; e < start[i + 1]; ++e) sum -= value[e] * x[column[e]];
                for (int e = start[i]; e < middle[i]; ++e)
                    sum -= value[e] * x[column[e]], lower += factor[e] * r[column[e]];
                r[i] = sum - lower;
            }
            for (int i = a.size() - 1; i >= 0; --i) {
                T sum = r[i];
                for (int e = start[i + 1] - 1; e > middle[i]; --e) sum -= factor[e] * r[column[e]];
                x[i] += r[i] = factor[middle[i]] * sum;
            }
        }

        template <class T>
        PILR_INLINE void smooth_transposed(const T* f, T* x, T* r) const {
            std::copy_n(f, a.size(), r);
            a.add_product<true, -1>(x, r);
            substitute<true>(r);
            for (int i = 0; i < a.size(); ++i) x[i] += r[i];
        }
    };

    // `work` has the sides of all the grids, then their solutions, and then room for their residuals. The transpose
    // smooths on the way down, and the other on the way up.
    template <bool transposed, class T>
    PILR_INLINE void cycle(T* work) const {
        T *f = work, *x = f + offset_.back(), *r = x + offset_.back();
        const Index* at = offset_.data();
        const int count = int(grids_.size());
        std::fill(f + at[1], x, T{}), std::fill(x + at[1], r, T{});
        for (int g = 0; g < count; ++g) {
            const Grid& grid = grids_[g];
            if constexpr (transposed) grid.smooth_transposed(f + at[g], x + at[g], r);
            if (!coarsest_.size()) break;
            std::copy(f + at[g], f + at[g + 1], r);
            if (transposed || !g) grid.a.add_product<transposed, -1>(x + at[g], r);
            grid.p.add_product<true, 1>(r, f + at[g + 1]);
        }
        std::copy_n(f + at[count], coarsest_.size(), x + at[count]);
        coarsest_.solve_each<transposed>(x + at[count]);
        for (int g = count - 1; g >= 0; --g) {
            grids_[g].p.add_product<false, 1>(x + at[g + 1], x + at[g]);
            if constexpr (!transposed) grids_[g].smooth(f + at[g], x + at[g], r);
        }
    }

    static bool factor_incompletely(Grid& grid, double returned);
    bool count_cycles(int most);

    std::vector<Grid> grids_;
    std::vector<Index> offset_;  // of each grid among the values of all
    Band coarsest_;              // empty if there is only the one grid
    int cycles_ = 0;
};

}  // namespace pilr
