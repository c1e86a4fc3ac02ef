#include "schur.hpp"

#include <cmath>
#include <numeric>

namespace pilr::forward {
namespace {

// Inertia counts as at least this share of the diagonal. Under the second, the velocities need coarser grids.
constexpr double least_inertia = 1e-3, stiff = 0.25;
// Where viscosity rules, the Schur complement is about its stabilisation's diagonal, plus this many times what the
// diagonal of the momentum rows gives.
constexpr double beyond_diagonal = 3;

// Gauss-Jordan, for a row-major matrix.
void invert(double* a, int n) {
    for (int p = 0; p < n; ++p) {
        const double pivot = 1 / std::exchange(a[p * n + p], 1);
        for (int j = 0; j < n; ++j) a[p * n + j] *= pivot;
        for (int i = 0; i < n; ++i)
            if (const double factor = i == p ? 0 : std::exchange(a[i * n + p], 0))
                for (int j = 0; j < n; ++j) a[i * n + j] -= factor * a[p * n + j];
    }
}

template <class T>
PILR_INLINE void cycle(const Multigrid& cycles, T* x, bool transposed) {
    transposed ? cycles.precondition<true>(x) : cycles.precondition<false>(x);
}

template <class T>
PILR_INLINE void subtract(const Rows& a, const T* x, T* y, bool transposed) {
    transposed ? a.add_product<true, -1>(x, y) : a.add_product<false, -1>(x, y);
}

}  // namespace

template <class T>
void Schur::precondition(T* x, bool transposed) const {
    const Index n = own_[0].size(), m = own_[1].size();
    T *u = x + size(), *viscous = u + n, *p = viscous + m, *other = p + cycle_scratch();
    for (Index i = 0; i < n; ++i) other[i] = x[own_[0][i]];
    for (Index i = 0; i < m; ++i) p[i] = x[own_[1][i]];
    PILR_WIDEST(cycle(cycles_[0], other, transposed));
    PILR_WIDEST(subtract(transposed ? gradient_ : divergence_, other, p, transposed));
    std::copy_n(other, n, u);
    std::fill_n(viscous, m, T{});
    for (Index i = 0; i < m; ++i)
        for (Index l = 0, j = i - i % levels_; l < levels_; ++l, ++j)
            viscous[transposed ? j : i] += viscous_[i * levels_ + l] * p[transposed ? i : j];
    PILR_WIDEST(cycle(cycles_[1], p, transposed));
    for (Index i = 0; i < m; ++i) x[own_[1][i]] = p[i] = p[i] + viscous[i];
    std::fill_n(other, n, T{});
    PILR_WIDEST(subtract(transposed ? divergence_ : gradient_, p, other, transposed));
    PILR_WIDEST(cycle(cycles_[0], other, transposed));
    for (Index i = 0; i < n; ++i) x[own_[0][i]] = u[i] + other[i];
}

void Schur::precondition(double* x, int lanes, bool transposed) const {
    lanes == 1 ? precondition(x, transposed) : precondition((Panel*)x, transposed);
}

bool Schur::prepare(const Rows& a, const std::vector<int>& field, int multiplier, int levels,
                    const std::function<std::vector<Csr>(int)>& coarser) {
    std::vector<int> place(a.size());
    for (auto& own : own_) own.clear();
    for (int i = 0; i < a.size(); ++i) {
        std::vector<int>& own = own_[field[i] == multiplier];
        place[i] = int(own.size()), own.push_back(i);
    }
    const int n = int(own_[0].size()), m = int(own_[1].size());
    Rows momentum, stabilisation;
    Rows* blocks[2][2] = {{&momentum, &gradient_}, {&divergence_, &stabilisation}};
    gradient_.clear(), divergence_.clear();
    // For each level: the sum of a row's entries in its own field, and that at its own node.
    std::vector<double> inertia(Index(n) * levels), whole(Index(n) * levels);
    for (int i = 0; i < a.size(); ++i) {
        const bool is_constraint = field[i] == multiplier;
        for (int e = a.start[i]; e < a.start[i + 1]; ++e) {
            const int j = a.column[e];
            blocks[is_constraint][field[j] == multiplier]->add(place[j], a.value[e]);
            if (is_constraint || field[j] != field[i]) continue;
            inertia[Index(place[i]) * levels + j % levels] += a.value[e];
            whole[Index(place[i]) * levels + j % levels] += a.value[e] * (j / levels == i / levels);
        }
        for (Rows* block : blocks[is_constraint]) block->end_row();
    }
    std::vector<double> share(n);  // that of inertia in the diagonal
    for (int i = 0; i < n; ++i) {
        double *own = &inertia[Index(i) * levels], *all = &whole[Index(i) * levels], sums[2] = {};
        for (int l = 0; l < levels; ++l) sums[0] += std::abs(own[l]), sums[1] += std::abs(all[l]);
        share[i] = std::clamp(sums[0] / sums[1], least_inertia, 1.0);
        if (share[i] == least_inertia)
            std::transform(all, all + levels, own, [](double x) { return least_inertia * x; });
    }
    for (int i = 0; i < n; i += levels)
        invert(&inertia[Index(i) * levels], levels), invert(&whole[Index(i) * levels], levels);

    Rows complement;
    Accumulator row(m);
    std::vector<double> least(m, 1);
    levels_ = levels, viscous_.assign(Index(m) * levels, 0);
    for (int i = 0; i < m; row.sort(), row.move_into(complement), ++i) {
        auto add_at_node = [&](double weight, const Rows& rows, int j) {
            for (int e = rows.start[j]; e < rows.start[j + 1]; ++e)
                if (rows.column[e] / levels == i / levels)
                    viscous_[Index(i) * levels + rows.column[e] % levels] += weight * rows.value[e];
        };
        for (int e = divergence_.start[i]; e < divergence_.start[i + 1]; ++e) {
            const int j = divergence_.column[e];
            if (!divergence_.value[e]) continue;
            if (gradient_.start[j] < gradient_.start[j + 1]) least[i] = std::min(least[i], share[j]);
            for (int l = 0, first = j - j % levels; l < levels; ++l) {
                row.add_row(-divergence_.value[e] * inertia[Index(j) * levels + l], gradient_, first + l);
                add_at_node(-beyond_diagonal * divergence_.value[e] * whole[Index(j) * levels + l], gradient_,
                            first + l);
            }
        }
        row.add_row(1 / least[i], stabilisation, i), add_at_node(1, stabilisation, i);
    }
    for (int i = 0; i < m; i += levels) {
        double* block = &viscous_[Index(i) * levels];
        invert(block, levels);
        for (int e = 0; e < levels * levels; ++e) block[e] *= 1 - least[i + e % levels];
    }
    const bool is_stiff = std::count_if(share.begin(), share.end(), [](double x) { return x < stiff; }) > n / 10;
    return cycles_[0].prepare(momentum, is_stiff ? coarser(n) : std::vector<Csr>()) &&
           cycles_[1].prepare(complement, coarser(m));
}

}  // namespace pilr::forward
