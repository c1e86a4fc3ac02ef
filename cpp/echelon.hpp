// A proof of full row rank from structure alone.
#pragma once
#include <cmath>

#include "matrix.hpp"

namespace pilr {

// Removes, while it can, a row that alone holds some column, with an entry there above `least` times its
// largest. Writes the rows and those columns in the order of removal, which makes them triangular, and
// returns the count.
inline Index peel(const Csr& a, double least, int* rows, int* columns) {
    struct Holders {
        int count, rows;  // the exclusive or of their indices, which names the last one
    };
    std::vector<Holders> holders(a.cols);
    for (int i = 0; i < a.rows; ++i)
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
            if (a.value[e] != 0) ++holders[a.column[e]].count, holders[a.column[e]].rows ^= i;
    std::vector<int> queue;
    queue.reserve(a.cols);
    for (int j = int(a.cols) - 1; j >= 0; --j)
        if (holders[j].count == 1) queue.push_back(j);
    Index peeled = 0;
    for (std::size_t head = 0; head < queue.size(); ++head) {
        const int j = queue[head], i = holders[j].rows;
        if (holders[j].count != 1) continue;
        double pivot = 0, largest = 0;
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) {
            largest = std::max(largest, std::abs(a.value[e]));
            if (a.column[e] == j) pivot = std::abs(a.value[e]);
        }
        if (!(pivot > least * largest)) continue;
        rows[peeled] = i, columns[peeled++] = j;
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) {
            if (a.value[e] == 0) continue;
            Holders& column = holders[a.column[e]];
            column.rows ^= i;
            if (--column.count == 1) queue.push_back(a.column[e]);
        }
    }
    return peeled;
}

// x <- (T'T)^-1 x for that triangle T, when every row was removed. x is indexed by column, and zero off T.
inline void solve_peeled(const Csr& a, const int* rows, const int* columns, double* x) {
    std::vector<double> z(a.rows), pivot(a.rows);
    for (Index k = 0; k < a.rows; ++k) {
        for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e)
            if (a.column[e] == columns[k]) pivot[k] = a.value[e];
        z[k] = x[columns[k]] / pivot[k];
        for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e) x[a.column[e]] -= a.value[e] * z[k];
    }
    std::fill_n(x, a.cols, 0.0);
    for (Index k = a.rows - 1; k >= 0; --k) {
        for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e) z[k] -= a.value[e] * x[a.column[e]];
        x[columns[k]] = z[k] / pivot[k];
    }
}

}  // namespace pilr
