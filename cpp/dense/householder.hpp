// Householder QR of matrices that fit in cache, where LAPACK's overheads outweigh its arithmetic.
#pragma once
#include <vector>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"

namespace pilr {

// Eight reflections in compact WY form, after eight row exchanges.
struct Panel {
    int first, length;
    int exchange[8];
    double* numbers;  // T (8 x 8), then V (length x 8)
};

// Makes `a` upper trapezoidal. Rows are sorted by their first non-zero, and stair[j] of them start at or
// before column j. A row much smaller than those below it is never the pivot (Powell and Reid 1969), so
// rows of very different weights each keep their own accuracy. Q is recorded in `record`,
// with its numbers in `arena`.
void triangularize(Dense& a, const int* stair, Arena& arena, std::vector<Panel>& record, Team& team);

// Writes the R of a's QR factorisation to the row-major r, which has min(rows, columns) rows.
void triangle_of(View a, double* r, Team& team);

// x <- Q'x
void reflect(const std::vector<Panel>& panels, double* x);

// QR with column pivoting, until no column has more than `floor` left; returns the number of steps.
// Column j of the result is column order[j] of the input, and left[j] is the square of what it has left.
int pivoted_qr(Dense& a, double floor, std::vector<int>& order, std::vector<double>& left);

}  // namespace pilr
