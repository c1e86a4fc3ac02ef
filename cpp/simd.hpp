// Vector loops, compiled for several instruction sets and chosen when the module loads.
#pragma once
#include <cstdint>
#include <cstdlib>

#if defined(PILR_NO_CLONES) && defined(__AVX512F__)  // one instruction set, for builds under sanitizers
#define PILR_CLONES
#define PILR_HAS_AVX512 true
#elif !defined(PILR_NO_CLONES) && defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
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
    using V = Lanes<4>::Vector;
    V part[4] = {};
    Index i = 0;
    for (; i + 16 <= n; i += 16)
        for (int k = 0; k < 4; ++k) part[k] += *(const V*)(a + i + 4 * k) * *(const V*)(b + i + 4 * k);
    for (; i + 4 <= n; i += 4) part[0] += *(const V*)(a + i) * *(const V*)(b + i);
    const V sum = (part[0] + part[1]) + (part[2] + part[3]);
    double total = (sum[0] + sum[2]) + (sum[1] + sum[3]);
    for (; i < n; ++i) total += a[i] * b[i];
    return total;
}

PILR_INLINE void axpy(double factor, const double* __restrict x, double* __restrict y, Index n) {
    for (Index i = 0; i < n; ++i) y[i] += factor * x[i];
}

}  // namespace pilr
