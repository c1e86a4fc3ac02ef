// Vector loops, compiled for several instruction sets and chosen as they run.
#pragma once
#include <cstdint>
#include <cstdlib>

#define PILR_INLINE inline __attribute__((always_inline))
// A call of a PILR_INLINE function, compiled for each instruction set and run with the widest that the processor has.
#define PILR_WIDEST(...) widest([&]() __attribute__((always_inline)) { return __VA_ARGS__; })

namespace pilr {

using Index = std::int64_t;

#if defined(__x86_64__) && !defined(PILR_ONE_TARGET)
inline bool has_avx512() { return __builtin_cpu_supports("avx512f"); }

template <class Work>
__attribute__((target("avx512f,fma"))) auto with_avx512(const Work& work) {
    return work();
}

template <class Work>
__attribute__((target("fma"))) auto with_fma(const Work& work) {
    return work();
}

template <class Work>
__attribute__((noinline)) auto with_baseline(const Work& work) {
    return work();
}

template <class Work>
PILR_INLINE auto widest(const Work& work) {
    return has_avx512() ? with_avx512(work) : __builtin_cpu_supports("fma") ? with_fma(work) : with_baseline(work);
}
#else  // the compiler's own target, as in builds under sanitizers
#ifdef __AVX512F__
constexpr bool has_avx512() { return true; }
#else
constexpr bool has_avx512() { return false; }
#endif

template <class Work>
auto widest(const Work& work) {
    return work();
}
#endif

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
