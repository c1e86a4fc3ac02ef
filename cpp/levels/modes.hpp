// The Fourier modes of M = L'L + D'D, when both have constant coefficients: one banded matrix each. Its rows and
// columns are positions, which run over the fields within a level and then over the levels.
#pragma once
#include <complex>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"

namespace pilr {

using Complex = std::complex<double>;

// Each step along a band waits for the one before, so this many modes advance side by side.
constexpr int lanes = 4;
constexpr int widest_band = 16;

// One complex number for each mode of a group.
struct Pack {
    using Real = Lanes<lanes>::Vector;
    Real re, im;
};

// The triangular factors: r[group][position][k] couples a position to the k-th after it. Diagonals are held inverted.
struct Bands {
    Pack* r;
    Index modes, positions, width;

    Index groups() const { return (modes + lanes - 1) / lanes; }
    Pack* of(Index group) const { return r + group * positions * width; }
};

// Rows that repeat: symbol[0..span)[mode] applies from the first position of each level in start..start + count.
struct Repeated {
    const Complex* symbol;
    Index span, start, count;
    const Complex* side;  // [count][mode], or null
};

// Factors the rows, stacked on the positive diagonal[field][mode], by Givens rotations. If `mean` is given,
// [position][mode] of it solves that least-squares problem.
void factor_modes(Bands bands, const Complex* diagonal, Index fields, const std::vector<Repeated>& rows, Complex* mean,
                  Team& team);

// x[position][mode] <- M^-1 x
void solve_modes(Bands bands, Complex* x, Team& team);

// out[i][j] = sum over modes of Re(h_i M^-1 h_j^H). Row i has the weights h[i][0..span)[mode] on the positions from
// first[i] on, which descend.
void gram_of_modes(Bands bands, const Complex* h, const Index* first, Index n, Index span, double* out, Team& team);

}  // namespace pilr
