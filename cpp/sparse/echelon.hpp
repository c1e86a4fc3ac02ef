// Triangles that the structure of a sparse matrix holds, which bound its rank from below.
#pragma once
#include <cmath>

#include "../common/matrix.hpp"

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

// For each column, takes the best of the rows that end in it, or with `from_start` of those that begin there. The
// other rows may be repeats or sums of these. The output is as that of `peel`.
inline Index staircase(const Csr& a, double least, bool from_start, int* rows, int* columns) {
    std::vector<std::pair<double, int>> best(a.cols);
    for (int i = 0; i < a.rows; ++i) {
        Index lead = -1;
        double size = 0;
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
            if (a.value[e] != 0) size += std::abs(a.value[e]), lead = from_start && lead >= 0 ? lead : e;
        if (lead < 0 || !(std::abs(a.value[lead]) > least * size)) continue;
        const double merit = a.value[lead] * a.value[lead] / size;
        if (merit > best[a.column[lead]].first) best[a.column[lead]] = {merit, i};
    }
    Index count = 0;
    for (Index k = 0; k < a.cols; ++k)
        if (const Index j = from_start ? k : a.cols - 1 - k; best[j].first > 0)
            rows[count] = best[j].second, columns[count++] = int(j);
    return count;
}

// Such a triangle T. Vectors are indexed by column.
struct Echelon {
    const Csr& a;
    const int *rows, *columns;
    Index count;

    // Sets x on T so that its rows of a x are z, or zero if that is null.
    void complete(const double* z, double* x) const {
        for (Index k = count - 1; k >= 0; --k) {
            double rest = z ? z[k] : 0, pivot = 0;
            for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e)
                if (a.column[e] == columns[k])
                    pivot = a.value[e];
                else
                    rest -= a.value[e] * x[a.column[e]];
            x[columns[k]] = rest / pivot;
        }
    }

    // x <- (T'T)^-1 x, which is zero off T.
    void solve_normal(double* x) const {
        std::vector<double> z(count);
        for (Index k = 0; k < count; ++k) {
            for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e)
                if (a.column[e] == columns[k]) z[k] = x[columns[k]] / a.value[e];
            for (Index e = a.start[rows[k]]; e < a.start[rows[k] + 1]; ++e) x[a.column[e]] -= a.value[e] * z[k];
        }
        std::fill_n(x, a.cols, 0.0);
        complete(z.data(), x);
    }
};

}  // namespace pilr
