// BLAS and LAPACK, through pointers that the module takes from SciPy. All matrices are column-major.
#pragma once
#include <array>
#include <tuple>
#include <type_traits>

#include "simd.hpp"

namespace pilr::blas {

enum Routine { dgemm, dgemv, dsyrk, dtrsm, dtrsv, dtrmv, dpotrf, dgetrf, dgeqrt, dgemqrt, routines };
inline constexpr std::array<const char*, routines> names = {"dgemm", "dgemv",  "dsyrk",  "dtrsm",  "dtrsv",
                                                            "dtrmv", "dpotrf", "dgetrf", "dgeqrt", "dgemqrt"};
inline std::array<void*, routines> table;

// Fortran takes every argument by address; integers here are 32 bits wide.
template <class T>
using Stored = std::conditional_t<std::is_same_v<T, Index>, int, T>;

template <class T>
void* address(T& value) {
    if constexpr (std::is_pointer_v<T>)
        return const_cast<void*>(static_cast<const void*>(value));
    else
        return &value;
}

template <class... Args>
void call(Routine routine, Args... args) {
    std::tuple<Stored<Args>...> stored{static_cast<Stored<Args>>(args)...};
    auto function = reinterpret_cast<void (*)(std::conditional_t<true, void*, Args>...)>(table[routine]);
    std::apply([&](auto&... each) { function(address(each)...); }, stored);
}

}  // namespace pilr::blas
