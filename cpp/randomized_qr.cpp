// Blocked QR with pivots chosen on a sketch that is updated as the factorisation goes: HQRRP (Martinsson et
// al. 2017), with BQRRP's choice of pivots by LU (Melnichenko et al. 2025).
#include <cmath>
#include <numeric>

#include "blas.hpp"
#include "householder.hpp"
#include "rank.hpp"

namespace pilr {

Index sketch_pivoted_qr(double* a, Index m, Index n, double floor, std::vector<int>& order, Random& random,
                        Team& team) {
    const Index block = std::min(m, n) > 1500 ? 128 : 48, height = block + 8;
    order.resize(n);
    std::iota(order.begin(), order.end(), 0);
    // The sketch is held transposed: row j of `y` stands for column j of the matrix.
    Buffer y(n * height), lu(std::max(m, n) * height), t(block * block), work(std::max(n, block) * block);
    for (Index i = 0; i < m * height; ++i) lu.data()[i] = double(std::int64_t(random())) * 0x1p-63;
    blas::call(blas::dgemm, 'T', 'N', n, height, m, 1.0, a, m, lu.data(), m, 0.0, y.data(), n);
    auto exchange = [&](Index i, Index j) {
        if (i == j) return;
        std::swap_ranges(a + i * m, a + (i + 1) * m, a + j * m);
        std::swap(order[i], order[j]);
        for (Index k = 0; k < height; ++k) std::swap(y.data()[k * n + i], y.data()[k * n + j]);
    };
    Dense chosen;
    std::vector<int> pivots(block), ranking;
    std::vector<double> left;
    int info = 0;
    for (Index j = 0; j < std::min(m, n); j += block, team.poll()) {
        const Index width = std::min({block, m - j, n - j}), rest = n - j - width;
        for (Index k = 0; k < width; ++k) std::copy_n(y.data() + k * n + j, n - j, lu.data() + k * n);
        blas::call(blas::dgetrf, n - j, width, lu.data(), n, pivots.data(), &info);
        for (Index k = 0; k < width; ++k) exchange(j + k, j + pivots[k] - 1);
        // LU finds independent columns; pivoted QR among them puts the largest first.
        chosen.zero(int(height), int(width));
        for (Index k = 0; k < height; ++k) std::copy_n(y.data() + k * n + j, width, chosen[k]);
        pivoted_qr(chosen, 0.0, ranking, left);
        for (int k = 0; k < width; ++k) {
            int from = ranking[k];
            while (from < k) from = ranking[from];
            exchange(j + k, j + from);
        }
        double* corner = a + j * m + j;
        blas::call(blas::dgeqrt, m - j, width, width, corner, m, t.data(), block, work.data(), &info);
        if (!rest) return n;
        blas::call(blas::dgemqrt, 'L', 'T', m - j, rest, width, width, corner, m, t.data(), block, corner + width * m,
                   m, work.data(), &info);
        for (Index k = 0; k < width; ++k)
            if (!(std::abs(corner[k * m + k]) > floor)) return j + width;
        blas::call(blas::dtrsm, 'L', 'U', 'T', 'N', width, height, 1.0, corner, m, y.data() + j, n);
        blas::call(blas::dgemm, 'T', 'N', rest, height, width, -1.0, corner + width * m, m, y.data() + j, n, 1.0,
                   y.data() + j + width, n);
    }
    return std::min(m, n);
}

}  // namespace pilr
