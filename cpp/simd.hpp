// Vector loops, compiled for several instruction sets and chosen when the module loads.
#pragma once
#include <cstdint>
#include <cstdlib>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
#define PILR_CLONES __attribute__((target_clones("avx512f", "fma", "default")))
#define PILR_HAS_AVX512 __builtin_cpu_supports("avx512f")
#else
#define PILR_CLONES
#define PILR_HAS_AVX512 false
#endif
#define PILR_INLINE inline __attribute__((always_inline))

namespace pilr {

using Index = std::int64_t;

template <int Width>
struct Lanes {
    typedef double Vector __attribute__((vector_size(8 * Width), aligned(8), may_alias));
};

// Sixteen partial sums let the compiler vectorise without being allowed to reorder.
PILR_INLINE double dot(const double* a, const double* b, Index n) {
    double total = 0;
    Index i = 0;
    if (n >= 16) {
        double part[16] = {};
        for (; i + 16 <= n; i += 16)
            for (int k = 0; k < 16; ++k) part[k] += a[i + k] * b[i + k];
        for (int k = 0; k < 4; ++k) total += (part[k] + part[k + 8]) + (part[k + 4] + part[k + 12]);
    }
    for (; i < n; ++i) total += a[i] * b[i];
    return total;
}

PILR_INLINE void axpy(double factor, const double* __restrict x, double* __restrict y, Index n) {
    for (Index i = 0; i < n; ++i) y[i] += factor * x[i];
}

}  // namespace pilr
