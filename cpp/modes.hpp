// The Fourier modes of M = I + D'D, when D has constant coefficients: one banded matrix each, along the
// levels.
#pragma once
#include <complex>

#include "matrix.hpp"
#include "parallel.hpp"

namespace pilr {

using Complex = std::complex<double>;

// The triangular factors: r[mode][level][k] couples a level to the k-th after it. Diagonals are held
// inverted.
struct Bands {
    Complex* r;
    Index modes, levels, width;
};

// Rows that repeat: symbol[mode][0..width) applies to the levels from l on, for start <= l < start + count.
struct Repeated {
    const Complex* symbol;
    Index start, count;
    const Complex* side;  // [mode][count], or null
};

// Factors by Givens rotations. If `mean` is given, [mode][level] of it minimises |w|^2 + |Dw - side|^2.
void factor_modes(Bands bands, const std::vector<Repeated>& rows, Complex* mean, Team& team);

// x[level][mode] <- M^-1 x
void solve_modes(Bands bands, Complex* x, Team& team);

// out[i][j] = sum over modes of Re(h_i M^-1 h_j^H). Row i has the weights h[mode][i][0..span) on the levels
// from level[i] on, where the levels descend, and span is 2 or 4 and at least width - 1.
void gram_of_modes(Bands bands, const Complex* h, const Index* level, Index n, Index span, double* out, Team& team);

}  // namespace pilr
