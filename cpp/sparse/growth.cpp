#include "growth.hpp"

#include <cmath>

namespace pilr {
namespace {

using V = Lanes<4>::Vector;

// Takes z times the row from the columns first..last, and returns about the largest square that they then hold.
PILR_INLINE double eliminate(const V z, const double* row, int first, int last, V* x) {
    V most[2] = {};
    for (int j = first; j < last; j += 2)
        for (int u = 0; u < 2 && j + u < last; ++u) {
            x[j + u] -= z * row[j + u];
            const V square = x[j + u] * x[j + u];
            most[u] = square > most[u] ? square : most[u];
        }
    const V both = most[0] > most[1] ? most[0] : most[1];
    return (both[0] + both[1] + both[2] + both[3]) / 4;
}

PILR_INLINE int accept(const Dense& r, int alive, int border, double tolerance, int nodes, V* probes, V* work) {
    const int end = alive + border;
    // Averaging over the subtree alone gives a square of `nodes`. The tight limit is kept if it delays few columns. The
    // loose one lets the polynomial growth of a wave equation pass, where delays would pile up into one dense front.
    const double before = r.rows ? eliminate(V{}, r[0], 0, end, work) : 0;
    const double tight = std::max(4.0 * nodes, 1.5 * before), loose = std::max(2 * std::pow(nodes, 1.5), 2.5 * before);
    int usable = 0, within_tight = 0, within_loose = 0;
    for (; usable < alive && std::abs(r[usable][usable]) > tolerance; ++usable) {
        const double square = eliminate(work[usable] /= r[usable][usable], r[usable], usable + 1, end, work);
        if (square <= tight) within_tight = usable + 1;
        if (square <= loose) within_loose = usable + 1;
    }
    if (!border) return usable;
    // A delay helps only the rows that reach the border. More small pivots than that are small singular values of the
    // whole matrix, as from conditions beside 1 / h^2, and would pile up all the way to the root.
    const int accepted =
        std::max(3 * (usable - within_tight) <= border ? within_tight : within_loose, usable - 2 * border - 16);
    for (int k = 0; k < accepted; ++k) eliminate(work[k], r[k], k + 1, r.cols, probes);
    return accepted;
}

}  // namespace

Probes fresh_probes(int position) {
    std::uint64_t bits = std::uint64_t(position + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9;
    Probes probes;
    for (double& x : probes) x = std::int16_t(bits >> 48) * (std::sqrt(3.0) / 32768), bits <<= 12;
    return probes;
}

int accept_pivots(const Dense& r, int alive, int border, double tolerance, int nodes, std::vector<Probes>& probes,
                  std::vector<Probes>& work) {
    work = probes;
    return PILR_WIDEST(accept(r, alive, border, tolerance, nodes, (V*)probes.data(), (V*)work.data()));
}

}  // namespace pilr
