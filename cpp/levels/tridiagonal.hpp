// One tridiagonal matrix under many shifts, as fast diagonalisation leaves them.
#pragma once
#include <vector>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"

namespace pilr {

// Overwrites column k of the row-major x with the solution for the diagonal plus shifts[k]. The columns advance
// together, which vectorises, so no row is exchanged: the caller must check the residual.
template <class T>
void solve_shifted(const double* below, const double* diagonal, const double* above, Index rows, const T* shifts,
                   Index columns, T* x) {
    constexpr Index panel = 64;
    const FlushSubnormals flush;
    std::vector<T> inverses(rows * std::min(panel, columns));  // of the pivots
    for (Index first = 0; first < columns; first += panel) {
        const Index width = std::min(panel, columns - first);
        T *line = x + first, *inverse = inverses.data();
        for (Index k = 0; k < width; ++k) inverse[k] = 1.0 / (diagonal[0] + shifts[first + k]), line[k] *= inverse[k];
        for (Index i = 1; i < rows; ++i) {
            const double left = below[i - 1], own = diagonal[i], product = left * above[i - 1];
            line += columns, inverse += width;
            for (Index k = 0; k < width; ++k) {
                inverse[k] = 1.0 / (own + shifts[first + k] - product * inverse[k - width]);
                line[k] = (line[k] - left * line[k - columns]) * inverse[k];
            }
        }
        for (Index i = rows - 2; i >= 0; --i) {
            const double right = above[i];
            line -= columns, inverse -= width;
            for (Index k = 0; k < width; ++k) line[k] -= right * inverse[k] * line[k + columns];
        }
    }
}

}  // namespace pilr
