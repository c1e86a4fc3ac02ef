#include "modes.hpp"

#include <cmath>

namespace pilr {
namespace {

constexpr int widest = 8;

// std::complex's own product checks for infinities, through a library call.
PILR_INLINE Complex times(Complex a, Complex b) {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
}

// One level of x <- R^-1 x, and below of x <- R^-H x.
PILR_INLINE void back_substitute(const Complex* r, Index levels, Index width, Complex* x, Index step, Index l) {
    Complex sum = x[l * step];
    for (Index k = 1; k < std::min(width, levels - l); ++k) sum -= times(r[l * width + k], x[(l + k) * step]);
    x[l * step] = sum * r[l * width].real();
}

PILR_INLINE void forward_substitute(const Complex* r, Index width, Complex* x, Index step, Index l) {
    Complex sum = x[l * step];
    for (Index k = 1; k < std::min(width, l + 1); ++k)
        sum -= times(std::conj(r[(l - k) * width + k]), x[(l - k) * step]);
    x[l * step] = sum * r[l * width].real();
}

// Splits the modes into groups whose number depends on the work alone, so that sums do not depend on the
// threads.
template <class Task>
void in_groups(Index modes, Index groups, Team& team, Task task) {
    team.run(groups, [&](Index g, int) { task(g, modes * g / groups, modes * (g + 1) / groups); });
}

Index groups_for(Bands bands, Index work) {
    return std::clamp<Index>(bands.modes * work / 60000, 1, std::min<Index>(bands.modes, 8));
}

// The state is the values at `span` consecutive levels. Going backwards it is a Markov chain, so its
// covariance with the rows already passed moves by a small transition matrix, which is applied only where a
// row lies.
template <int S>
PILR_INLINE void add_mode_with(const Complex* r, Bands bands, const Complex* h, const Index* level, Index n,
                               double* __restrict re, double* __restrict im, double* __restrict out) {
    Complex covariance[S][S] = {}, transition[S][S] = {};
    Index j = 0;
    for (Index l = bands.levels - 1; j < n; --l) {
        const double inverse = r[l * bands.width].real();
        Complex cross[S] = {}, moved[S] = {};
        double variance = inverse * inverse;
        for (int k = 0; k < S && k + 1 < bands.width; ++k)
            for (int b = 0; b < S; ++b) {
                const Complex gain = -inverse * r[l * bands.width + k + 1];
                cross[b] += times(gain, covariance[k][b]), moved[b] += times(gain, transition[k][b]);
            }
        for (int k = 0; k < S && k + 1 < bands.width; ++k)
            variance -= inverse * times(cross[k], std::conj(r[l * bands.width + k + 1])).real();
        for (int a = S - 1; a > 0; --a)
            for (int b = S - 1; b >= 0; --b) {
                covariance[a][b] = b ? covariance[a - 1][b - 1] : std::conj(cross[a - 1]);
                transition[a][b] = transition[a - 1][b];
            }
        for (int b = 0; b < S; ++b) covariance[0][b] = b ? cross[b - 1] : variance, transition[0][b] = moved[b];
        if (level[j] != l) continue;
#pragma GCC ivdep
        for (Index i = 0; i < j; ++i) {
            Complex next[S] = {};
            for (int a = 0; a < S; ++a)
                for (int b = 0; b < S; ++b) next[a] += times(transition[a][b], {re[b * n + i], im[b * n + i]});
            for (int a = 0; a < S; ++a) re[a * n + i] = next[a].real(), im[a * n + i] = next[a].imag();
        }
        for (int a = 0; a < S; ++a)
            for (int b = 0; b < S; ++b) transition[a][b] = a == b;
        for (; j < n && level[j] == l; ++j)
            for (int a = 0; a < S; ++a) {
                Complex own = 0;
                for (int b = 0; b < S; ++b) own += times(covariance[a][b], std::conj(h[j * S + b]));
                re[a * n + j] = own.real(), im[a * n + j] = own.imag();
                const double x = h[j * S + a].real(), y = h[j * S + a].imag();
                for (Index i = 0; i <= j; ++i) out[j * n + i] += x * re[a * n + i] - y * im[a * n + i];
            }
    }
}

PILR_CLONES void add_mode(const Complex* r, Bands bands, const Complex* h, const Index* level, Index n, Index span,
                          double* work, double* out) {
    span == 2 ? add_mode_with<2>(r, bands, h, level, n, work, work + 2 * n, out)
              : add_mode_with<4>(r, bands, h, level, n, work, work + 4 * n, out);
}

}  // namespace

void factor_modes(Bands bands, const std::vector<Repeated>& rows, Complex* mean, Team& team) {
    const Index levels = bands.levels, width = bands.width;
    in_groups(bands.modes, groups_for(bands, levels), team, [&](Index, Index first, Index last) {
        for (Index l = first * levels; l < last * levels; ++l)
            for (Index k = 0; k < width; ++k) bands.r[l * width + k] = k == 0;
        if (mean) std::fill(mean + first * levels, mean + last * levels, 0.0);
        // Each rotation waits for the one before, so the modes advance side by side.
        for (Index l = 0; l < levels; ++l)
            for (Index mode = first; mode < last; ++mode) {
                for (const Repeated& row : rows) {
                    if (l < row.start || l >= row.start + row.count) continue;
                    Complex x[widest], side = row.side ? row.side[mode * row.count + l - row.start] : 0.0;
                    std::copy_n(row.symbol + mode * width, width, x);
                    for (Index k = 0; k < std::min(width, levels - l); ++k) {
                        Complex* r = bands.r + (mode * levels + l + k) * width;
                        const double length =
                            std::sqrt(r[0].real() * r[0].real() + times(x[k], std::conj(x[k])).real());
                        const double inverse = 1 / length, c = r[0].real() * inverse;
                        const Complex s = x[k] * inverse;
                        auto rotate = [&](Complex& a, Complex& b) {
                            b = c * b - times(s, std::exchange(a, c * a + times(std::conj(s), b)));
                        };
                        r[0] = length;
                        for (Index j = 1; k + j < width; ++j) rotate(r[j], x[k + j]);
                        if (mean) rotate(mean[mode * levels + l + k], side);
                    }
                }
                Complex& diagonal = bands.r[(mode * levels + l) * width];
                diagonal = 1 / diagonal.real();
            }
        for (Index mode = first; mean && mode < last; ++mode)
            for (Index l = levels - 1; l >= 0; --l)
                back_substitute(bands.r + mode * levels * width, levels, width, mean + mode * levels, 1, l);
    });
}

void solve_modes(Bands bands, Complex* x, Team& team) {
    const Index levels = bands.levels, width = bands.width;
    in_groups(bands.modes, groups_for(bands, levels / 4), team, [&](Index, Index first, Index last) {
        for (Index l = 0; l < levels; ++l)
            for (Index mode = first; mode < last; ++mode)
                forward_substitute(bands.r + mode * levels * width, width, x + mode, bands.modes, l);
        for (Index l = levels - 1; l >= 0; --l)
            for (Index mode = first; mode < last; ++mode)
                back_substitute(bands.r + mode * levels * width, levels, width, x + mode, bands.modes, l);
    });
}

void gram_of_modes(Bands bands, const Complex* h, const Index* level, Index n, Index span, double* out, Team& team) {
    std::vector<std::vector<double>> parts(std::min<Index>(groups_for(bands, bands.levels + n * n / 40), 4));
    in_groups(bands.modes, Index(parts.size()), team, [&](Index g, Index first, Index last) {
        parts[g].resize(n * n);
        std::vector<double> work(2 * span * n);
        for (Index mode = first; mode < last; ++mode, team.poll())
            add_mode(bands.r + mode * bands.levels * bands.width, bands, h + mode * n * span, level, n, span,
                     work.data(), parts[g].data());
    });
    for (Index j = 0; j < n; ++j)
        for (Index i = 0; i <= j; ++i) {
            double sum = 0;
            for (const auto& part : parts) sum += part[j * n + i];
            out[j * n + i] = out[i * n + j] = sum;
        }
}

}  // namespace pilr
