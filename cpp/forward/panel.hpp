// Sixteen columns that go through a sweep together. What is written for a Panel serves one double too.
#pragma once
#include <algorithm>
#include <limits>

#include "../common/simd.hpp"

namespace pilr::forward {

template <int Parts>
struct alignas(32) Vectors {
    Lanes<4>::Vector part[Parts];

#define PILR_EACH _Pragma("GCC unroll 4") for (int k = 0; k < Parts; ++k)
    PILR_INLINE Vectors() : part{} {}
    PILR_INLINE Vectors(const Vectors& a) { PILR_EACH part[k] = a.part[k]; }
    PILR_INLINE Vectors& operator=(const Vectors& a) {
        PILR_EACH part[k] = a.part[k];
        return *this;
    }
    PILR_INLINE void operator+=(const Vectors& a) { PILR_EACH part[k] += a.part[k]; }
    PILR_INLINE void operator-=(const Vectors& a) { PILR_EACH part[k] -= a.part[k]; }
    friend PILR_INLINE Vectors operator+(const Vectors& a, const Vectors& b) {
        Vectors c;
        PILR_EACH c.part[k] = a.part[k] + b.part[k];
        return c;
    }
    friend PILR_INLINE Vectors operator-(const Vectors& a, const Vectors& b) {
        Vectors c;
        PILR_EACH c.part[k] = a.part[k] - b.part[k];
        return c;
    }
    friend PILR_INLINE Vectors operator*(const Vectors& a, const Vectors& b) {
        Vectors c;
        PILR_EACH c.part[k] = a.part[k] * b.part[k];
        return c;
    }
    friend PILR_INLINE Vectors operator*(double a, const Vectors& b) {
        Vectors c;
        PILR_EACH c.part[k] = a * b.part[k];
        return c;
    }

    // From and to doubles at any address.
    static PILR_INLINE Vectors load(const double* from) {
        Vectors c;
        PILR_EACH c.part[k] = ((const Lanes<4>::Vector*)from)[k];
        return c;
    }
    PILR_INLINE void store(double* to) const { PILR_EACH((Lanes<4>::Vector*)to)[k] = part[k]; }
#undef PILR_EACH
};

using Panel = Vectors<4>;

template <class T>
inline constexpr int width = sizeof(T) / sizeof(double);

template <class T>
PILR_INLINE T load(const double* from) {
    if constexpr (width<T> == 1)
        return *from;
    else
        return T::load(from);
}

PILR_INLINE void store(double x, double* to) { *to = x; }
PILR_INLINE void store(const Panel& x, double* to) { x.store(to); }

// 1 / x in each column, or zero where that would overflow.
template <class T>
PILR_INLINE T reciprocal(const T& x) {
    double values[width<T>];
    store(x, values);
    for (double& value : values) value = value > std::numeric_limits<double>::min() ? 1 / value : 0;
    return load<T>(values);
}

template <class T>
PILR_INLINE T larger(const T& a, const T& b) {
    double first[width<T>], second[width<T>];
    store(a, first), store(b, second);
    for (int k = 0; k < width<T>; ++k) first[k] = std::max(first[k], second[k]);
    return load<T>(first);
}

// Over the columns, none of which is negative. NaN if any is.
template <class T>
PILR_INLINE double largest(const T& x) {
    double values[width<T>], most = 0;
    store(x, values);
    for (const double value : values) most = value > most || value != value ? value : most;
    return most;
}

// The sum over the columns.
template <class T>
PILR_INLINE double total(const T& x) {
    if constexpr (width<T> == 1) {
        return x;
    } else {
        const Lanes<4>::Vector four = (x.part[0] + x.part[1]) + (x.part[2] + x.part[3]);
        return (four[0] + four[2]) + (four[1] + four[3]);
    }
}

// The sum of (scale a[i]) (scale b[i]), in each column.
template <class T>
PILR_INLINE T inner(double scale, const T* a, const T* b, Index n) {
    T sum{};
    Index i = 0;
    if constexpr (width<T> == 1) {
        Panel parts;
        for (; i + width<Panel> <= n; i += width<Panel>)
            parts += (scale * Panel::load(a + i)) * (scale * Panel::load(b + i));
        sum = total(parts);
    }
    for (; i < n; ++i) sum += (scale * a[i]) * (scale * b[i]);
    return sum;
}

}  // namespace pilr::forward
