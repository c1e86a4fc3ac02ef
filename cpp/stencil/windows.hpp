// Finite-difference and interpolation weights at any position on a grid.
//
// A stencil is a box of nodes grown outwards from the position. Where an edge or the mask blocks one side it grows on
// the other, which gives centred, one-sided and masked stencils by one rule. _kernels/windows.py describes the input.
#pragma once
#include <vector>

#include "../common/parallel.hpp"

namespace pilr {

constexpr int most_axes = 4;

enum Status : signed char { centred, shifted, impossible };

struct Rule {
    int order, least, width;
    double lean;
    bool symmetric, average;
};

struct Lattice {
    int axes;
    const Index* shape;
    const bool* periodic;
    const double* spacing;
    const double* nodes;  // a row of `most` for each axis
    Index most;
    const Index* numbering;  // null without a mask
};

// weights[i * (order + 1) + q] differentiates q times at 0 from the values at `offsets` (Fornberg 1988).
void fornberg(const double* offsets, int size, int order, double* weights);

// The most nodes that a stencil at one of these fractional indices can have.
Index stencil_width(const Lattice& lattice, const Rule* rules, const double* positions, Index count);

// Fills a row of `width` columns and values, padded with zeros, for each position.
void tabulate(const Lattice& lattice, const Rule* rules, const double* positions, Index count, Index width,
              Index* columns, double* values, Status* status, Team& team);

}  // namespace pilr
