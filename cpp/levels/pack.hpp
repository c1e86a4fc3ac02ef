// Complex arithmetic on a group of modes. std::complex's own product checks for infinities, through a library call.
#pragma once
#include <cmath>

#include "modes.hpp"

namespace pilr {

PILR_INLINE Pack operator+(const Pack& a, const Pack& b) { return {a.re + b.re, a.im + b.im}; }
PILR_INLINE Pack operator-(const Pack& a, const Pack& b) { return {a.re - b.re, a.im - b.im}; }
PILR_INLINE Pack operator*(const Pack::Real& a, const Pack& b) { return {a * b.re, a * b.im}; }
PILR_INLINE Pack operator*(const Pack& a, const Pack& b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
PILR_INLINE Pack conj(const Pack& a) { return {a.re, -a.im}; }

// One group of a row of an array [row][mode]. Lanes past the last mode read as `padding`.
PILR_INLINE Pack load(const Complex* x, Index row, Index modes, Index group, double padding = 0) {
    const Complex* at = x + row * modes + group * lanes;
    const Index count = modes - group * lanes;
    if (count >= lanes)
        return {Pack::Real{at[0].real(), at[1].real(), at[2].real(), at[3].real()},
                Pack::Real{at[0].imag(), at[1].imag(), at[2].imag(), at[3].imag()}};
    Pack pack{Pack::Real{} + padding, Pack::Real{}};
    for (Index k = 0; k < count; ++k) pack.re[k] = at[k].real(), pack.im[k] = at[k].imag();
    return pack;
}

PILR_INLINE void store(const Pack& pack, Complex* x, Index row, Index modes, Index group) {
    for (Index k = 0; k < lanes && group * lanes + k < modes; ++k)
        x[row * modes + group * lanes + k] = {pack.re[k], pack.im[k]};
}

// The rotation that takes a positive pivot and x to (length, 0).
struct Rotation {
    Pack::Real length, c;
    Pack s;

    PILR_INLINE Rotation(const Pack::Real& pivot, const Pack& x) {
        const Pack::Real square = pivot * pivot + x.re * x.re + x.im * x.im;
        length = Pack::Real{std::sqrt(square[0]), std::sqrt(square[1]), std::sqrt(square[2]), std::sqrt(square[3])};
        const Pack::Real inverse = 1 / length;
        c = pivot * inverse, s = inverse * x;
    }

    PILR_INLINE void operator()(Pack& a, Pack& b) const {
        const Pack turned = c * a + conj(s) * b;
        b = c * b - s * a, a = turned;
    }
};

// Calls task(part, group) on every group. The parts depend on the work alone, so sums do not depend on the threads.
template <class Task>
void in_parts(Bands bands, Index parts, Team& team, Task task) {
    team.run(parts, [&](Index part, int) {
        for (Index g = bands.groups() * part / parts; g < bands.groups() * (part + 1) / parts; ++g, team.poll())
            task(part, g);
    });
}

// Into how many parts to split the groups, if each takes about this many products of packs.
inline Index parts_for(Bands bands, Index work, Index most) {
    return std::clamp<Index>(bands.groups() * work / 100000, 1, std::min(bands.groups(), most));
}

}  // namespace pilr
