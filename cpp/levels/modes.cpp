// Factors and solves, mode by mode.
#include "pack.hpp"

namespace pilr {
namespace {

// out <- R^-1 x, for one group. x is overwritten.
PILR_INLINE void back_substitute(Bands bands, Index group, Pack* x, Complex* out) {
    for (Index p = bands.positions - 1; p >= 0; --p) {
        const Pack* row = bands.of(group) + p * bands.width;
        Pack sum = x[p];
        for (Index k = std::min(bands.width, bands.positions - p) - 1; k > 0; --k) sum = sum - row[k] * x[p + k];
        store(x[p] = row[0].re * sum, out, p, bands.modes, group);
    }
}

PILR_INLINE void solve_group(Bands bands, Index group, Pack* work, Complex* x) {
    for (Index p = 0; p < bands.positions; ++p) {
        const Pack* row = bands.of(group) + p * bands.width;
        __builtin_prefetch(x + std::min(p + 16, bands.positions - 1) * bands.modes + group * lanes);
        Pack sum = load(x, p, bands.modes, group);
        for (Index k = std::min(bands.width - 1, p); k > 0; --k)
            sum = sum - conj(row[k - k * bands.width]) * work[p - k];
        work[p] = row[0].re * sum;
    }
    back_substitute(bands, group, work, x);
}

PILR_INLINE void factor_group(Bands bands, Index group, const Complex* diagonal, Index fields,
                              const std::vector<Repeated>& rows, Pack* sides, Complex* mean) {
    const Index width = bands.width, positions = bands.positions;
    Pack* r = bands.of(group);
    std::vector<Pack> symbols;
    for (const Repeated& row : rows)
        for (Index k = 0; k < width; ++k)
            symbols.push_back(k < row.span ? load(row.symbol, k, bands.modes, group) : Pack{});
    for (Index p = 0; p < positions; ++p)
        for (Index k = 0; k < width; ++k)
            r[p * width + k] = k            ? Pack{}
                               : p < fields ? load(diagonal, p, bands.modes, group, 1)
                                            : r[(p - fields) * width];
    if (mean) std::fill_n(sides, positions, Pack{});
    for (Index level = 0, p = 0; p < positions; ++level, p += fields) {
        for (std::size_t i = 0; i < rows.size(); ++i) {
            const Repeated& row = rows[i];
            if (level < row.start || level >= row.start + row.count) continue;
            Pack x[widest_band], side = row.side ? load(row.side, level - row.start, bands.modes, group) : Pack{};
            for (Index k = 0; k < width; ++k) x[k] = symbols[i * width + k];
            for (Index k = 0; k < std::min(width, positions - p); ++k) {
                Pack* pivot_row = r + (p + k) * width;
                const Rotation rotate(pivot_row[0].re, x[k]);
                pivot_row[0].re = rotate.length;
                for (Index j = 1; k + j < width; ++j) rotate(pivot_row[j], x[k + j]);
                if (mean) rotate(sides[p + k], side);
            }
        }
        for (Index k = p; k < p + fields; ++k) r[k * width].re = 1 / r[k * width].re;
    }
    if (mean) back_substitute(bands, group, sides, mean);
}

}  // namespace

void factor_modes(Bands bands, const Complex* diagonal, Index fields, const std::vector<Repeated>& rows, Complex* mean,
                  Team& team) {
    std::vector<std::vector<Pack>> sides(parts_for(bands, 10 * bands.positions * bands.width, 16));
    in_parts(bands, Index(sides.size()), team, [&](Index part, Index group) {
        sides[part].resize(mean ? bands.positions : 0);
        PILR_WIDEST(factor_group(bands, group, diagonal, fields, rows, sides[part].data(), mean));
    });
}

void solve_modes(Bands bands, Complex* x, Team& team) {
    std::vector<Buffer> work(parts_for(bands, 2 * bands.positions * bands.width, std::min(team.threads(), 16)));
    in_parts(bands, Index(work.size()), team, [&](Index part, Index group) {
        work[part].reserve(2 * lanes * bands.positions);
        PILR_WIDEST(solve_group(bands, group, reinterpret_cast<Pack*>(work[part].data()), x));
    });
}

}  // namespace pilr
