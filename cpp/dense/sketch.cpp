// A sparse sign sketch that streams in either memory order: each block of rows is added twice, with random
// signs and a random cyclic shift.
#include <cmath>
#include <numeric>

#include "rank.hpp"

namespace pilr {
namespace {

struct Plan {
    View a;
    Index height;
    std::vector<double> sign;  // two lists of a.rows
    std::vector<Index> shift;  // two for each block
};

// Adds blocks [first, last) of columns [left, right) to `out`, which is in the same memory order as the
// matrix.
PILR_INLINE double add_blocks(const Plan& plan, Index first, Index last, Index left, Index right, const Dense& out) {
    const View& a = plan.a;
    const Index s = plan.height, width = right - left;
    double squares = 0;
    if (a.row_major()) {
        for (Index block = first; block < last; ++block)
            for (Index i = block * s, k = 0; k < s && i < a.rows; ++i, ++k) {
                const double* row = a.data + i * a.row_step + left;
                for (Index j = 0; j < width && i + 4 < a.rows; j += 8) __builtin_prefetch(row + 4 * a.row_step + j);
                for (int copy = 0; copy < 2; ++copy) {
                    const Index to = k + plan.shift[2 * block + copy];
                    axpy(plan.sign[copy * a.rows + i], row, out[to < s ? to : to - s] + left, width);
                }
                squares += dot(row, row, width);
            }
        return squares;
    }
    for (Index j = left; j < right; ++j)
        for (Index block = first; block < last; ++block) {
            const Index size = std::min(s, a.rows - block * s);
            const double* __restrict x = a.data + j * a.col_step + block * s;
            for (int copy = 0; copy < 2; ++copy) {
                const double* __restrict sign = plan.sign.data() + copy * a.rows + block * s;
                double* __restrict y = out[j];
                const Index shift = plan.shift[2 * block + copy], wrap = std::min(size, s - shift);
                for (Index k = 0; k < wrap; ++k) y[k + shift] += sign[k] * x[k];
                for (Index k = wrap; k < size; ++k) y[k + shift - s] += sign[k] * x[k];
            }
            squares += dot(x, x, size);
        }
    return squares;
}

}  // namespace

double sketch(View a, Dense& out, Random& random, Team& team, double& stretch) {
    const Index s = out.rows, blocks = (a.rows + s - 1) / s;
    Plan plan{a, s, std::vector<double>(2 * a.rows), {}};
    std::uint64_t bits = 0;
    for (Index i = 0; i < 2 * a.rows; ++i) {
        bits = i % 64 ? bits >> 1 : random();
        plan.sign[i] = (double(bits & 1) - 0.5) * std::sqrt(2.0);
    }
    for (Index block = 0; block < blocks; ++block) {
        plan.shift.push_back(Index(random() % s));
        plan.shift.push_back((plan.shift.back() + 1 + Index(random() % (s - 1))) % s);
    }
    stretch = std::sqrt(2.0 * blocks);

    // The split depends on the shape alone, so the sums do not depend on the number of threads.
    const bool by_rows = a.row_major() && a.cols <= 256;
    const Index parts = by_rows ? std::clamp<Index>(a.rows * a.cols >> 19, 1, 4) : 1;
    const Index width = by_rows ? a.cols : a.row_major() ? 104 : 16, strips = (a.cols + width - 1) / width;
    std::vector<Dense> sums(parts);
    for (Dense& sum : sums) a.row_major() ? sum.zero(int(s), int(a.cols)) : sum.zero(int(a.cols), int(s));
    std::vector<double> squares(parts * strips);
    team.run(parts * strips, [&](Index task, int) {
        const Index part = task / strips, left = task % strips * width;
        squares[task] = PILR_WIDEST(add_blocks(plan, blocks * part / parts, blocks * (part + 1) / parts, left,
                                               std::min(left + width, a.cols), sums[part]));
    });
    if (a.row_major()) {
        out = std::move(sums[0]);
        for (Index part = 1; part < parts; ++part) axpy(1.0, sums[part][0], out[0], s * out.stride);
    } else {
        out.zero(int(s), int(a.cols));
        for (Index i = 0; i < s; ++i)
            for (Index j = 0; j < a.cols; ++j) out[i][j] = sums[0][j][i];
    }
    return std::accumulate(squares.begin(), squares.end(), 0.0);
}

}  // namespace pilr
