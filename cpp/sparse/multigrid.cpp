#include "multigrid.hpp"

#include <cmath>

namespace pilr {
namespace {

// What the cycles leave of an error. It is this small because a smoothness norm takes high differences of solutions.
constexpr double tolerance = 1e-12;
// From this cycle on, the error must fall at a rate that reaches the tolerance in time.
constexpr int first_judged = 3;
// With no coarser grid to take the smooth errors, this share of the dropped fill goes to the diagonal (Axelsson and
// Lindskog, 1986).
constexpr double returned_fill = 0.4;

// The interpolation, without the values that a row of their own gives: those need no correction.
Rows interpolation(const Rows& a, const Csr& p) {
    auto is_given = [&](int i) { return a.start[i + 1] - a.start[i] == 1; };
    std::vector<bool> is_dropped(p.cols);
    for (int i = 0; i < a.size(); ++i)
        if (is_given(i) && p.start[i + 1] - p.start[i] == 1) is_dropped[p.column[p.start[i]]] = true;
    Rows kept;
    for (int i = 0; i < a.size(); kept.end_row(), ++i)
        for (Index e = p.start[i]; e < p.start[i + 1] && !is_given(i); ++e)
            if (!is_dropped[p.column[e]]) kept.add(p.column[e], p.value[e]);
    return kept;
}

// P'AP, with the identity for the values that P leaves out.
Rows galerkin(const Rows& a, const Rows& p, int size) {
    Accumulator row(size);
    Rows ap, coarse;
    std::vector<int> start(size + 2), fine(p.column.size());
    std::vector<double> weight(fine.size());
    for (const int j : p.column) ++start[j + 2];
    for (int j = 0; j < size; ++j) start[j + 2] += start[j + 1];
    for (int i = 0; i < a.size(); row.move_into(ap), ++i) {
        for (int e = a.start[i]; e < a.start[i + 1]; ++e) row.add_row(a.value[e], p, a.column[e]);
        for (int e = p.start[i]; e < p.start[i + 1]; ++e) {
            const int at = start[p.column[e] + 1]++;
            fine[at] = i, weight[at] = p.value[e];
        }
    }
    for (int j = 0; j < size; row.sort(), row.move_into(coarse), ++j) {
        row.add(j, start[j] == start[j + 1]);
        for (int e = start[j]; e < start[j + 1]; ++e) row.add_row(weight[e], ap, fine[e]);
    }
    return coarse;
}

}  // namespace

std::pair<int, int> Rows::widths() const {
    int below = 0, above = 0;
    for (int i = 0; i < size(); ++i)
        below = std::max(below, i - column[start[i]]), above = std::max(above, column[start[i + 1] - 1] - i);
    return {below, above};
}

PILR_INLINE static bool factored(Band& band) { return band.factor(); }

bool Rows::factor_into(Band& band) const {
    const auto [below, above] = widths();
    band.zero(size(), below, above);
    for (int i = 0; i < size(); ++i)
        for (int e = start[i]; e < start[i + 1]; ++e) band.row(i)[column[e]] = value[e];
    return PILR_WIDEST(factored(band));
}

bool Multigrid::factor_incompletely(Grid& grid, double returned) {
    const Rows& a = grid.a;
    std::vector<double>& lu = grid.lu = a.value;
    std::vector<int> entry(a.size(), -1);  // of each column, in the latest row that has it
    grid.diagonal.resize(a.size());
    for (int i = 0; i < a.size(); ++i) {
        int e = a.start[i];
        for (int g = e; g < a.start[i + 1]; ++g) entry[a.column[g]] = g;
        double dropped = 0;
        for (int k; (k = a.column[e]) < i; ++e) {
            const double share = lu[e] *= lu[grid.diagonal[k]];
            for (int g = grid.diagonal[k] + 1; g < a.start[k + 1]; ++g)
                if (const int at = entry[a.column[g]]; at >= a.start[i])
                    lu[at] -= share * lu[g];
                else
                    dropped += share * lu[g];
        }
        grid.diagonal[i] = e;
        if (!std::isfinite(lu[e] = 1 / (lu[e] - returned * dropped))) return false;
    }
    return true;
}

bool Multigrid::prepare(const Rows& a, const std::vector<Csr>& coarser) {
    grids_.assign(1, Grid{a, {}, {}, {}});
    offset_ = {0, a.size()};
    coarsest_ = Band();
    for (const Csr& p : coarser) {
        Grid& grid = grids_.back();
        if (p.rows != grid.a.size()) return false;
        grid.p = interpolation(grid.a, p);
        Rows coarse = galerkin(grid.a, grid.p, int(p.cols));
        offset_.push_back(offset_.back() + p.cols);
        if (&p != &coarser.back())
            grids_.push_back({std::move(coarse), {}, {}, {}});
        else if (!coarse.factor_into(coarsest_))
            return false;
    }
    for (Grid& grid : grids_)
        if (!factor_incompletely(grid, coarser.empty() ? returned_fill : 0)) return false;
    return true;
}

// The cycles run on Ax = 0, from an x with both smooth and rough parts.
bool Multigrid::count_cycles(int most) {
    std::vector<double> work(scratch());
    double* x = &work[offset_.back()];
    for (Index i = 0; i < offset_[1]; ++i) x[i] = double(std::uint32_t(i * i * 2654435761u) >> 8) / (1 << 24);
    double before = 1;
    for (cycles_ = 1; cycles_ <= most; ++cycles_) {
        cycle<false>(work.data());
        const double error = std::sqrt(dot(x, x, offset_[1]) / offset_[1]);
        if (error <= tolerance) return true;
        if (cycles_ >= first_judged && !(error * std::pow(error / before, most - cycles_) <= tolerance)) break;
        before = error;
    }
    return false;
}

double Multigrid::entries() const {
    double total = 0;
    for (const Grid& grid : grids_) total += 2.5 * grid.a.value.size() + 1.5 * grid.p.value.size();
    return total;
}

}  // namespace pilr
