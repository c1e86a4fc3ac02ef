// Blocked QR with pivots chosen on a sketch that is updated as the factorisation goes: HQRRP (Martinsson et
// al. 2017), with BQRRP's choice of pivots by LU (Melnichenko et al. 2025). The sketch needs only the new rows of R, so
// the next pivots are chosen while the rows below those are still being updated.
#include <cmath>
#include <numeric>

#include "../common/blas.hpp"
#include "../common/crew.hpp"
#include "householder.hpp"
#include "rank.hpp"

namespace pilr {
namespace {

PILR_INLINE void swap_columns(double* __restrict x, double* __restrict y, Index n) {
    for (Index i = 0; i < n; ++i) std::swap(x[i], y[i]);
}

class SketchedQR {
public:
    SketchedQR(double* a, Index m, Index n, std::vector<int>& order, Crew& crew)
        : a(a), m(m), n(n), order(order), crew(crew) {}

    // The sketch is held transposed: row j of `y` stands for column j of the matrix.
    void sketch(Random& random) {
        std::uint64_t bits = 0;
        for (Index i = 0; i < m * height; ++i) {  // uniform numbers of sixteen bits
            bits = i % 4 ? bits >> 16 : random();
            lu.data()[i] = (std::int16_t(bits) + 0.5) * 0x1p-15;
        }
        by_slabs(0, [&](Index first, Index count) {
            blas::call(blas::dgemm, 'T', 'N', count, height, m, 1.0, a + first * m, m, lu.data(), m, 0.0,
                       y.data() + first, n);
        });
    }

    // Returns the number of rows of R, which end with the block in which a pivot falls to the floor.
    Index factor(double floor, Team& team) {
        choose(0);
        for (Index j = 0;; j += block, team.poll()) {
            const Index width = width_at(j);
            const bool goes_on = factor_panel(j, floor) && j + width < std::min(m, n);
            by_slabs(j + width, [&](Index first, Index count) { finish_rows(j, first, count, goes_on); });
            auto update = [&](Index first, Index count) {
                blas::call(blas::dgemm, 'N', 'N', m - j - width, count, width, -1.0, v.data() + width, m,
                           w.data() + first * block, block, 1.0, a + first * m + j + width, m);
            };
            by_slabs(j + width, update, [&] { goes_on ? choose(j + width) : void(); });
            if (!goes_on) return j + width;
        }
    }

private:
    Index width_at(Index j) const { return std::min({block, m - j, n - j}); }

    // Calls work(first, count) on the columns from `start` on, and beside that, `other`.
    template <class Work, class Other = void (*)()>
    void by_slabs(Index start, Work work, Other other = [] {}) {
        const Index slab = std::clamp<Index>((n - start) / 48 * 8 + 8, 32, 1024);
        crew.run(1 + (n - start + slab - 1) / slab, [&](Index k, int) {
            const Index first = start + (k - 1) * slab;
            k ? work(first, std::min(slab, n - first)) : other();
        });
    }

    // Lists the exchanges that bring the next pivots to the columns from j on, and makes them in the sketch.
    void choose(Index j) {
        const Index width = width_at(j);
        exchanges.clear();
        auto exchange = [&](Index left, Index right) {
            if (left == right) return;
            exchanges.emplace_back(left, right);
            std::swap(order[left], order[right]);
            for (Index k = 0; k < height; ++k) std::swap(y.data()[k * n + left], y.data()[k * n + right]);
        };
        int info = 0;
        for (Index k = 0; k < width; ++k) std::copy_n(y.data() + k * n + j, n - j, lu.data() + k * n);
        blas::call(blas::dgetrf, n - j, width, lu.data(), n, pivots.data(), &info);
        for (Index k = 0; k < width; ++k) exchange(j + k, j + pivots[k] - 1);
        // LU finds independent columns; pivoted QR among them puts the largest first.
        chosen.zero(int(height), int(width));
        for (Index k = 0; k < height; ++k) std::copy_n(y.data() + k * n + j, width, chosen[k]);
        pivoted_qr(chosen, 0.0, ranking, norms);
        for (int k = 0; k < width; ++k) {
            int from = ranking[k];
            while (from < k) from = ranking[from];
            exchange(j + k, j + from);
        }
    }

    // Leaves the reflections as I - V T V'. Returns whether every pivot is above the floor.
    bool factor_panel(Index j, double floor) {
        const Index rows = std::max<Index>(m / 16 * 8 + 8, 256);
        crew.run((m + rows - 1) / rows, [&](Index k, int) {
            double* top = a + k * rows;
            for (const auto& pair : exchanges)
                PILR_WIDEST(swap_columns(top + pair.first * m, top + pair.second * m, std::min(rows, m - k * rows)));
        });
        const Index width = width_at(j);
        double* corner = a + j * m + j;
        int info = 0;
        blas::call(blas::dgeqrt, m - j, width, width, corner, m, t.data(), block, w.data(), &info);
        for (Index k = 0; k < width; ++k) {
            double* column = std::fill_n(v.data() + k * m, k, 0.0);
            std::copy_n(corner + k * m + k, m - j - k, column);
            *column = 1;
        }
        for (Index k = 0; k < width; ++k)
            if (!(std::abs(corner[k * m + k]) > floor)) return false;
        blas::call(blas::dtrsm, 'L', 'U', 'T', 'N', width, height, 1.0, corner, m, y.data() + j, n);
        return true;
    }

    // For some columns: W = T'V'A, the block's rows of R, and the sketch of what is left below those.
    void finish_rows(Index j, Index first, Index count, bool with_sketch) {
        const Index width = width_at(j);
        double *top = a + first * m + j, *own = w.data() + first * block;
        blas::call(blas::dgemm, 'T', 'N', width, count, m - j, 1.0, v.data(), m, top, m, 0.0, own, block);
        blas::call(blas::dtrmm, 'L', 'U', 'T', 'N', width, count, 1.0, t.data(), block, own, block);
        blas::call(blas::dgemm, 'N', 'N', width, count, width, -1.0, v.data(), m, own, block, 1.0, top, m);
        if (with_sketch)
            blas::call(blas::dgemm, 'T', 'N', count, height, width, -1.0, top, m, y.data() + j, n, 1.0,
                       y.data() + first, n);
    }

    double* const a;
    const Index m, n, block = std::min(m, n) > 1500 ? 128 : 48, height = block + 8;
    std::vector<int>& order;
    Crew& crew;
    const Buffer y{n * height}, lu{std::max(m, n) * height}, t{block * block}, v{m * block};
    const Buffer w{std::max(n, block) * block};
    Dense chosen;
    std::vector<int> pivots = std::vector<int>(block), ranking;
    std::vector<double> norms;
    std::vector<std::pair<Index, Index>> exchanges;
};

}  // namespace

Index sketch_pivoted_qr(double* a, Index m, Index n, double floor, std::vector<int>& order, Random& random,
                        Team& team) {
    order.resize(n);
    std::iota(order.begin(), order.end(), 0);
    Index rows = 0;
    Crew::gather(team, n / 128, [&](Crew& crew) {
        SketchedQR qr(a, m, n, order, crew);
        qr.sketch(random);
        rows = qr.factor(floor, team);
    });
    return rows;
}

}  // namespace pilr
