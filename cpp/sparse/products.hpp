// Sparse products for which SciPy would first build a transpose, at more than their cost on small problems.
#pragma once
#include <cmath>

#include "../common/matrix.hpp"

namespace pilr {

// out = A'x
inline void times(const double* x, const Csr& a, double* out) {
    std::fill_n(out, a.cols, 0.0);
    for (Index i = 0; i < a.rows; ++i)
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) out[a.column[e]] += a.value[e] * x[i];
}

// out = |A| |x|
inline void magnitudes(const Csr& a, const double* x, double* out) {
    for (Index i = 0; i < a.rows; ++i) {
        double sum = 0;
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) sum += std::abs(a.value[e] * x[a.column[e]]);
        out[i] = sum;
    }
}

// An upper bound on |A|^2, by Gershgorin's theorem on A'A.
inline double norm_bound(const Csr& a) {
    std::vector<double> sums(a.cols);
    for (Index i = 0; i < a.rows; ++i) {
        double size = 0;
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) size += std::abs(a.value[e]);
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) sums[a.column[e]] += std::abs(a.value[e]) * size;
    }
    return *std::max_element(sums.begin(), sums.end());
}

}  // namespace pilr
