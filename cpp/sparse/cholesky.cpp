// Multifrontal Cholesky, assembled from the rows: the normal matrix is never formed as a whole.
#include <cmath>

#include "../common/blas.hpp"
#include "frontal.hpp"

namespace pilr {
namespace {

// Rows first..first + N of a strip of U vectors lose their products with rows 0..count of r.
template <int W, int N, int U>
PILR_INLINE void subtract_products(const Dense& r, int count, int first, int column) {
    using V = typename Lanes<W>::Vector;
    V x[N][U];
    for (int n = 0; n < N; ++n)
        for (int u = 0; u < U; ++u) x[n][u] = *(V*)(r[first + n] + column + W * u);
    for (int i = 0; i < count; ++i)
#pragma GCC unroll 8
        for (int n = 0; n < N; ++n)
            for (int u = 0; u < U; ++u) x[n][u] -= r[i][first + n] * *(V*)(r[i] + column + W * u);
    for (int n = 0; n < N; ++n)
        for (int u = 0; u < U; ++u) *(V*)(r[first + n] + column + W * u) = x[n][u];
}

// Four rows at a time. The matrix has spare rows, so that the last four need no special case.
template <int W, int U>
PILR_INLINE bool factor_with(const Dense& a, int pivots) {
    using V = typename Lanes<W>::Vector;
    for (int first = 0; first < a.cols; first += 4) {
        const int done = std::min(first, pivots), start = first / W * W;
        int j = start;
        for (; j + W * (U - 1) < a.cols; j += W * U) subtract_products<W, 4, U>(a, done, first, j);
        for (; j + W < a.cols; j += 2 * W) subtract_products<W, 4, 2>(a, done, first, j);
        if (j < a.cols) subtract_products<W, 4, 1>(a, done, first, j);
        for (int k = first; k < std::min(first + 4, pivots); ++k) {
            if (!(a[k][k] > 0)) return false;
            const double scale = 1 / std::sqrt(a[k][k]);
            std::fill(a[k] + start, a[k] + k, 0.0);
            for (j = start; j < a.cols; j += W) *(V*)(a[k] + j) *= scale;
            for (int i = k + 1; i < first + 4; ++i) {
                const double factor = a[k][i];
                for (j = start; j < a.cols; j += W) *(V*)(a[i] + j) -= factor * *(V*)(a[k] + j);
            }
        }
    }
    return true;
}

PILR_INLINE bool factor_small(const Dense& a, int pivots) {
    return has_avx512() ? factor_with<8, 4>(a, pivots) : factor_with<4, 3>(a, pivots);
}

// Eliminates `pivots` columns of a symmetric matrix held in its upper triangle.
bool factor_front(const Dense& a, int pivots) {
    if (Index(pivots) * a.cols <= 40000) return PILR_WIDEST(factor_small(a, pivots));
    int info = 0;
    const int rest = a.cols - pivots;
    blas::call(blas::dpotrf, 'L', pivots, a[0], a.stride, &info);
    if (info || !rest) return !info;
    blas::call(blas::dtrsm, 'R', 'L', 'T', 'N', rest, pivots, 1.0, a[0], a.stride, a[0] + pivots, a.stride);
    blas::call(blas::dsyrk, 'L', 'N', rest, pivots, -1.0, a[0] + pivots, a.stride, 1.0, a[pivots] + pivots, a.stride);
    return true;
}

// The child's Schur complement is its last rows and columns. They land in the parent as a few unbroken runs.
PILR_INLINE void extend_add(const Dense& child, const std::vector<int>& into, int* run_end, Dense& parent) {
    const int size = int(into.size()), skip = child.cols - size;
    for (int j = size - 1; j >= 0; --j)
        run_end[j] = j + 1 < size && into[j + 1] == into[j] + 1 ? run_end[j + 1] : j + 1;
    for (int i = 0; i < size; ++i)
        for (int j = i; j < size; j = run_end[j])
            axpy(1.0, child[skip + i] + skip + j, parent[into[i]] + into[j], run_end[j] - j);
}

}  // namespace

Frontal::Frontal(std::shared_ptr<const Tree> shared, const std::vector<Block>& blocks, Team& team)
    : tree(std::move(shared)), pieces_(tree->fronts.size()), arenas_(team.threads()) {
    std::vector<Dense> matrices(pieces_.size());
    std::vector<Spares> spare(team.threads());
    std::atomic<bool> failed{false};
    tree->upward(team, [&](int f, int worker) {
        if (failed) return;
        const Front& front = tree->fronts[f];
        const int size = front.size();
        Dense& a = matrices[f];
        a.buffer = spare[worker].take(Index(size + 3) * (size + 16));
        a.shape(size + 3, size);
        for (int i = 0; i < size + 3; ++i) std::fill(a[i] + std::min<Index>(i / 8 * 8, a.stride), a[i] + a.stride, 0.0);
        for (Index r = front.row_begin; r < front.row_end; ++r) {
            const auto [b, row] = tree->rows[r];
            const Tree::Pattern& pattern = tree->patterns[b];
            const double *value = blocks[b].value, weight = blocks[b].weight * blocks[b].weight;
            for (Index e = pattern.start[row], end = pattern.start[row + 1]; e < end && weight > 0; ++e)
                for (Index g = e; g < end; ++g) {
                    const int i = pattern.place[e], j = pattern.place[g];
                    a[std::min(i, j)][std::max(i, j)] += weight * value[e] * value[g];
                }
        }
        Piece& piece = pieces_[f];
        piece.columns.resize(size);
        for (int child : front.child) {
            if (child < 0) continue;
            pieces_[child].into = tree->fronts[child].into;
            PILR_WIDEST(extend_add(matrices[child], pieces_[child].into, piece.columns.data(), a));
            spare[worker].give(std::move(matrices[child].buffer));
        }
        if (!factor_front(a, front.own)) failed = true;
        piece.pivots = piece.passed = front.own;
        for (int k = 0; k < size; ++k)
            piece.columns[k] = tree->order[k < front.own ? front.first + k : front.border[k - front.own]];
        piece.r = arenas_[worker].take(Index(front.own) * size);
        for (int k = 0; k < front.own; ++k) std::copy(a[k] + k, a[k] + size, piece.r + Index(k) * size + k);
    });
    singular = failed;
    if (singular) pieces_.assign(pieces_.size(), Piece());
}

}  // namespace pilr
