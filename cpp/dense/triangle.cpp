// The R of a dense matrix, from blocks of rows that stay in cache.
#include <cmath>

#include "householder.hpp"

namespace pilr {
namespace {

// Powers of two that bring each column near size 1, so that no square overflows or vanishes.
PILR_INLINE void column_scales(View a, double* __restrict scales) {
    std::fill_n(scales, a.cols, 0.0);
    for (Index i = 0; i < a.rows && a.row_major(); ++i)
        for (Index j = 0; j < a.cols; ++j) scales[j] += std::abs(a.data[i * a.row_step + j]);
    for (Index j = 0; j < a.cols && !a.row_major(); ++j)
        for (Index i = 0; i < a.rows; ++i) scales[j] += std::abs(a.data[j * a.col_step + i]);
    for (Index j = 0; j < a.cols; ++j)
        scales[j] = std::isnormal(scales[j]) ? std::ldexp(1.0, -std::ilogb(scales[j])) : 1;
}

PILR_INLINE void copy_row(View a, Index i, const double* __restrict scales, double* __restrict out) {
    const double* row = a.data + i * a.row_step;
    if (a.row_major())
        for (Index j = 0; j < a.cols; ++j) out[j] = row[j] * scales[j];
    else
        for (Index j = 0; j < a.cols; ++j) out[j] = row[j * a.col_step] * scales[j];
}

}  // namespace

void triangle_of(View a, double* r, Team& team) {
    const int cols = int(a.cols), block = int(std::min<Index>(a.rows, std::max(384, 2 * cols)));
    std::vector<double> scales(cols);
    PILR_WIDEST(column_scales(a, scales.data()));
    Dense work;
    Arena arena;
    std::vector<Panel> panels;
    std::vector<int> stair(cols);
    int held = 0;  // rows of r
    for (Index first = 0; first < a.rows; first += block, team.poll()) {
        const int count = int(std::min<Index>(block, a.rows - first));
        work.shape(count + held, cols);
        for (int i = 0; i < work.rows; ++i) {
            if (i < count) PILR_WIDEST(copy_row(a, first + i, scales.data(), work[i]));
            if (i >= count) std::copy_n(r + Index(i - count) * cols, cols, work[i]);
            std::fill(work[i] + cols, work[i] + work.stride, 0.0);
        }
        for (int j = 0; j < cols; ++j) stair[j] = count + std::min(j + 1, held);
        triangularize(work, stair.data(), arena, panels, team);
        held = std::min(work.rows, cols);
        for (int i = 0; i < held; ++i) std::copy_n(work[i], cols, r + Index(i) * cols);
        arena.reset(), panels.clear();
    }
    for (Index i = 0; i < held; ++i)
        for (Index j = 0; j < cols; ++j) r[i * cols + j] /= scales[j];
}

}  // namespace pilr
