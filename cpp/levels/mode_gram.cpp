// The covariance of observations under the precision R^H R, without solving for each of them.
//
// Going backwards, the values at a few consecutive positions are a Markov chain. They are held as C z, with z white
// and C triangular. A step changes z by rotations alone, so its covariance with the observations already passed keeps
// its accuracy over any number of steps.
#include "../common/blas.hpp"
#include "pack.hpp"

namespace pilr {
namespace {

// Observations meet those of their own block directly, and all earlier ones in one matrix product.
constexpr Index block = 16;

struct Observed {
    const Complex* h;
    const Index* first;
    Index n, span;
};

using Square = Pack[widest_band + 1][widest_band + 1];

PILR_INLINE void set_identity(Square& t, int size) {
    for (int a = 0; a < size; ++a)
        for (int b = 0; b < size; ++b) t[a][b] = {Pack::Real{} + double(a == b), Pack::Real{}};
}

// v <- v t, for each of `count` rows that lie `stride` apart.
PILR_INLINE void advance(const Square& t, int size, Pack* v, Index count, Index stride) {
    for (Index i = 0; i < count; ++i, v += stride) {
        Pack moved[widest_band];
        for (int b = 0; b < size; ++b) {
            Pack sum = v[0] * t[0][b];
            for (int a = 1; a < size; ++a) sum = sum + v[a] * t[a][b];
            moved[b] = sum;
        }
        for (int b = 0; b < size; ++b) v[b] = moved[b];
    }
}

// Takes in one more row of R. The rows of t are combinations of the old z, and become the same of the new.
PILR_INLINE void step(const Pack* row, int width, int size, Square& c, Square& t) {
    Pack top[widest_band];
    for (int b = 0; b < size; ++b) {
        Pack sum{};
        for (int k = 0; k <= b && k + 1 < width; ++k) sum = sum - row[k + 1] * c[k][b];
        top[b] = row[0].re * sum;
    }
    for (int b = size; b > 0; --b) {
        for (int a = std::min(b, size - 1); a > 0; --a) c[a][b] = c[a - 1][b - 1];
        c[0][b] = top[b - 1];
        for (int a = 0; a < size; ++a) t[a][b] = t[a][b - 1];
    }
    c[0][0] = {row[0].re, Pack::Real{}};
    for (int a = 0; a < size; ++a) t[a][0] = Pack{};
    for (int b = size - 1; b >= 0; --b) {
        const Rotation rotate(c[b][b].re, c[b][size]);
        c[b][b].re = rotate.length;
        for (int a = 0; a < b; ++a) rotate(c[a][b], c[a][size]);
        for (int a = 0; a < size; ++a) rotate(t[a][b], t[a][size]);
    }
}

// Adds one group to the lower triangle of `out`. Row i of `passed` is what observation i has in common with z.
PILR_INLINE void add_with(int size, Bands bands, Index group, Observed rows, Pack* passed, double* out) {
    const int depth = 2 * lanes * size;
    Square c, recent, since_block;
    Pack against_earlier[block * widest_band];
    set_identity(c, size), set_identity(recent, size);
    for (int a = 0; a < size; ++a) c[a][a].re *= 1e-120;  // past the end the values vanish
    Index position = bands.positions;
    for (Index begin = 0; begin < rows.n; begin += block) {
        const Index end = std::min(begin + block, rows.n);
        set_identity(since_block, size);
        for (Index j = begin; j < end; ++j) {
            if (position > rows.first[j]) {
                while (position > rows.first[j])
                    step(bands.of(group) + --position * bands.width, int(bands.width), size, c, recent);
                advance(recent, size, passed + begin * size, j - begin, size);
                advance(recent, size, since_block[0], size, widest_band + 1);
                set_identity(recent, size);
            }
            Pack* own = passed + j * size;
            for (int b = 0; b < size; ++b) own[b] = Pack{};
            for (int a = 0; a < rows.span; ++a) {
                const Pack weight = load(rows.h, j * rows.span + a, bands.modes, group);
                for (int b = a; b < size; ++b) own[b] = own[b] + weight * c[a][b];
            }
            for (Index i = begin; i <= j; ++i)
                out[j * rows.n + i] += dot((const double*)own, (const double*)(passed + i * size), depth);
            for (int a = 0; a < size; ++a) {
                Pack sum{};
                for (int b = 0; b < size; ++b) sum = sum + own[b] * conj(since_block[a][b]);
                against_earlier[(j - begin) * size + a] = sum;
            }
        }
        if (begin)
            blas::call(blas::dgemm, 'T', 'N', begin, end - begin, depth, 1.0, passed, depth, &against_earlier[0], depth,
                       1.0, out + begin * rows.n, rows.n);
        advance(since_block, size, passed, begin, size);
    }
}

PILR_INLINE void add_group(int size, Bands bands, Index group, Observed rows, Pack* passed, double* out) {
    size == 2 ? add_with(2, bands, group, rows, passed, out) : add_with(size, bands, group, rows, passed, out);
}

}  // namespace

void gram_of_modes(Bands bands, const Complex* h, const Index* first, Index n, Index span, double* out, Team& team) {
    const int size = int(std::max(span, bands.width - 1));
    const Index parts = parts_for(bands, size * (8 * size * bands.positions + n * n / 4), 4);
    std::vector<std::vector<double>> sums(parts);
    std::vector<std::vector<Pack>> passed(parts);
    in_parts(bands, parts, team, [&](Index part, Index group) {
        sums[part].resize(n * n), passed[part].resize(n * size);
        PILR_WIDEST(add_group(size, bands, group, {h, first, n, span}, passed[part].data(), sums[part].data()));
    });
    for (Index j = 0; j < n; ++j)
        for (Index i = 0; i <= j; ++i) {
            double sum = 0;
            for (const auto& part : sums) sum += part[j * n + i];
            out[j * n + i] = out[i * n + j] = sum;
        }
}

}  // namespace pilr
