#include "householder.hpp"

#include <cmath>
#include <numeric>

namespace pilr {
namespace {

constexpr double lane_numbers[8] = {0, 1, 2, 3, 4, 5, 6, 7};

// The reflection I - tau v v' that takes (alpha, x) to (beta, 0), with v = (1, scale x) and sigma = |x|^2.
struct Reflection {
    double beta, tau = 0, scale = 0;
    PILR_INLINE Reflection(double alpha, double sigma) : beta(alpha) {
        if (sigma == 0) return;
        beta = -std::copysign(std::sqrt(alpha * alpha + sigma), alpha);
        tau = (beta - alpha) / beta, scale = 1 / (alpha - beta);
    }
};

// sums = sum over the rows below c of p[i][c] * p[i]: the column's norm, and its products with the others. Each row
// first passes through `prepare`.
template <int W, class Prepare>
PILR_INLINE void products_below(double* p, int length, int c, double* sums, Prepare prepare) {
    using V = typename Lanes<W>::Vector;
    constexpr int rows = W / 2;  // at a time, so that no sum waits for the one before
    V part[rows][8 / W] = {};
    int i = c + 1;
    for (; i + rows <= length; i += rows) {
        for (int n = 0; n < rows; ++n) prepare(p + 8 * (i + n));
        for (int n = 0; n < rows; ++n)
            for (int k = 0; k < 8 / W; ++k) part[n][k] += p[8 * (i + n) + c] * *(V*)(p + 8 * (i + n) + W * k);
    }
    for (; i < length; ++i) {
        prepare(p + 8 * i);
        for (int k = 0; k < 8 / W; ++k) part[0][k] += p[8 * i + c] * *(V*)(p + 8 * i + W * k);
    }
    for (int k = 0; k < 8 / W; ++k) {
        for (int n = 1; n < rows; ++n) part[0][k] += part[n][k];
        *(V*)(sums + W * k) = part[0][k];
    }
}

template <int W>
PILR_INLINE void factor_panel(Dense& a, Panel& panel) {
    using V = typename Lanes<W>::Vector;
    const int first = panel.first, length = panel.length, steps = std::min(8, length);
    double *t = panel.numbers, *p = t + 64;
    std::fill_n(t, 64, 0.0);
    for (int i = 0; i < length; ++i)
        for (int k = 0; k < 8; k += W) {
            V* source = (V*)(a[first + i] + first + k);
            *(V*)(p + 8 * i + k) = *source, *source = V{};
        }
    for (int c = 0; c < 8; ++c) panel.exchange[c] = c;
    double sums[8];
    auto as_it_is = [](double*) {};
    products_below<W>(p, length, 0, sums, as_it_is);
    for (int c = 0; c < steps; ++c) {
        double* top = p + 8 * c;
        if (sums[c] > std::max(256, 4 * length) * top[c] * top[c]) {
            int best = c;
            double largest = std::abs(top[c]);
            // Any row of the typical size will do.
            for (int i = c + 1; i < length && largest * largest * length < sums[c]; ++i)
                if (std::abs(p[8 * i + c]) > largest) best = i, largest = std::abs(p[8 * i + c]);
            if (best != c) {
                std::swap_ranges(top, top + 8, p + 8 * best);
                panel.exchange[c] = best;
                products_below<W>(p, length, c, sums, as_it_is);
            }
        }
        const Reflection h(top[c], sums[c]);
        V keep[8 / W], change[8 / W];
        for (int k = 0; k < 8 / W; ++k) {
            const V lane = *(const V*)(lane_numbers + W * k), zero = {};
            const V sum = *(V*)(sums + W * k) = h.tau * (*(V*)(top + W * k) + h.scale * *(V*)(sums + W * k));
            *(V*)(top + W * k) -= lane > c ? sum : zero;
            change[k] = lane > c ? h.scale * sum : lane == c ? zero - h.scale : zero;
            keep[k] = lane == c ? zero : zero + 1;
        }
        for (int k = 0; k < c; ++k)  // t holds T transposed
            for (int i = 0; i < 8; i += W) *(V*)(t + 8 * c + i) -= *(V*)(t + 8 * k + i) * sums[k];
        t[9 * c] = h.tau, top[c] = h.beta;
        auto reflect_row = [&](double* row) __attribute__((always_inline)) {
            const double x = row[c];
            for (int k = 0; k < 8 / W; ++k) *(V*)(row + W * k) = *(V*)(row + W * k) * keep[k] - x * change[k];
        };
        if (c == 7) {
            for (int i = 8; i < length; ++i) reflect_row(p + 8 * i);
        } else if (c + 1 < length) {
            reflect_row(top + 8);
            products_below<W>(p, length, c + 1, sums, reflect_row);
        }
    }
    for (int i = 0; i < steps; ++i)
        for (int k = i; k < 8; ++k) a[first + i][first + k] = p[8 * i + k], p[8 * i + k] = k == i;
}

// strip <- (I - V T' V') strip, for a strip of U vectors whose eight rows of V' strip stay in registers.
template <int W, int U>
PILR_INLINE void update_strip(const Panel& panel, double* strip, Index stride) {
    using V = typename Lanes<W>::Vector;
    const double *t = panel.numbers, *v = t + 64;
    const int length = panel.length;
    for (int c = 0; c < 8; ++c)
        for (int u = 0; u < U && panel.exchange[c] != c; ++u) {
            V *a = (V*)(strip + c * stride + W * u), *b = (V*)(strip + panel.exchange[c] * stride + W * u), x = *a;
            *a = *b, *b = x;
        }
    V w[8][U] = {};
    for (int i = 0; i < length; ++i) {
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k)
            for (int u = 0; u < U; ++u) w[k][u] += v[8 * i + k] * *(V*)(strip + i * stride + W * u);
    }
#pragma GCC unroll 8
    for (int k = 7; k >= 0; --k)
        for (int u = 0; u < U; ++u) {
            w[k][u] *= t[9 * k];
#pragma GCC unroll 8
            for (int j = 0; j < k; ++j) w[k][u] += t[8 * k + j] * w[j][u];
        }
    for (int i = 0; i < length; ++i) {
        V x[U];
        for (int u = 0; u < U; ++u) x[u] = *(V*)(strip + i * stride + W * u);
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k)
            for (int u = 0; u < U; ++u) x[u] -= v[8 * i + k] * w[k][u];
        for (int u = 0; u < U; ++u) *(V*)(strip + i * stride + W * u) = x[u];
    }
}

// Several panels on one strip. A tall strip is copied out first: walking down a wide matrix misses the cache.
template <int W, int U>
PILR_INLINE void update_by_all(Dense& a, const Panel* panels, int count, int column, double* packed) {
    using V = typename Lanes<W>::Vector;
    const int first = panels[0].first, rows = panels[count - 1].first + panels[count - 1].length - first;
    const bool pack = count > 2 && rows > 48;
    double* strip = a[first] + column;
    for (int i = 0; pack && i < rows; ++i) {
        for (int u = 0; u < U; ++u) *(V*)(packed + (i * U + u) * W) = *(V*)(strip + i * a.stride + W * u);
        for (int u = 0; u < U; ++u) __builtin_prefetch(strip + i * a.stride + W * (U + u), 0, 2);
    }
    const Index stride = pack ? W * U : a.stride;
    for (int k = 0; k < count; ++k)
        update_strip<W, U>(panels[k], (pack ? packed : strip) + (panels[k].first - first) * stride, stride);
    for (int i = 0; pack && i < rows; ++i)
        for (int u = 0; u < U; ++u) *(V*)(strip + i * a.stride + W * u) = *(V*)(packed + (i * U + u) * W);
}

template <int W, int U>
PILR_INLINE void update_with(Dense& a, const Panel* panels, int count, int j, int end, double* packed) {
    for (; j + W * (U - 1) < end; j += W * U) update_by_all<W, U>(a, panels, count, j, packed);
    for (; j < end; j += W) update_by_all<W, 1>(a, panels, count, j, packed);
}

// Applies the panels to the columns begin..end.
PILR_INLINE void update(Dense& a, const Panel* panels, int count, int begin, int end, double* packed) {
    has_avx512() ? update_with<8, 3>(a, panels, count, begin, end, packed)
                 : update_with<4, 1>(a, panels, count, begin, end, packed);
}

PILR_INLINE void factor(Dense& a, Panel& panel) {
    has_avx512() ? factor_panel<8>(a, panel) : factor_panel<4>(a, panel);
}

// One reflection on a strip of the rows from `top` on, and the squared norms of the columns below `top`.
template <int W, int U>
PILR_INLINE void reflect_strip(const double* v, double tau, int length, double* top, Index stride, double* left) {
    using V = typename Lanes<W>::Vector;
    V w[U] = {}, norms[U] = {};
    for (int i = 0; i < length; ++i)
        for (int u = 0; u < U; ++u) w[u] += v[i] * *(V*)(top + i * stride + W * u);
    for (int u = 0; u < U; ++u) w[u] *= tau, *(V*)(top + W * u) -= w[u];
    for (int i = 1; i < length; ++i) {
        const double factor = v[i];
        for (int u = 0; u < U; ++u) {
            const V x = *(V*)(top + i * stride + W * u) - factor * w[u];
            *(V*)(top + i * stride + W * u) = x, norms[u] += x * x;
        }
    }
    for (int u = 0; u < U; ++u) *(V*)(left + W * u) = norms[u];
}

template <int W>
PILR_INLINE int pivot_with(Dense& a, double floor, int* order, double* left, double* v) {
    for (int i = 0; i < a.rows; ++i)
        for (int j = 0; j < a.cols; ++j) left[j] += a[i][j] * a[i][j];
    int k = 0;
    for (; k < std::min(a.rows, a.cols); ++k) {
        const int best = std::max_element(left + k, left + a.cols) - left, length = a.rows - k;
        if (!(left[best] > floor * floor)) break;
        std::swap(order[k], order[best]);
        for (int i = 0; i < k; ++i) std::swap(a[i][k], a[i][best]);
        for (int i = k; i < a.rows; ++i) v[i - k] = a[i][best], a[i][best] = a[i][k], a[i][k] = 0;
        const Reflection h(v[0], dot(v + 1, v + 1, length - 1));
        for (int i = 1; i < length; ++i) v[i] *= h.scale;
        v[0] = 1;
        int j = k / W * W;
        for (; j + 3 * W < a.cols; j += 4 * W) reflect_strip<W, 4>(v, h.tau, length, a[k] + j, a.stride, left + j);
        for (; j + W < a.cols; j += 2 * W) reflect_strip<W, 2>(v, h.tau, length, a[k] + j, a.stride, left + j);
        if (j < a.cols) reflect_strip<W, 1>(v, h.tau, length, a[k] + j, a.stride, left + j);
        a[k][k] = h.beta;
    }
    return k;
}

PILR_INLINE int pivot(Dense& a, double floor, int* order, double* left, double* v) {
    return has_avx512() ? pivot_with<8>(a, floor, order, left, v) : pivot_with<4>(a, floor, order, left, v);
}

}  // namespace

void triangularize(Dense& a, const int* stair, Arena& arena, std::vector<Panel>& record, Team& team) {
    constexpr int group = 6;  // panels that meet the rest of the matrix together
    const Buffer strip(24 * Index(a.rows));
    double* packed = strip.data();
    for (int start = 0; start < std::min(a.rows, a.cols); start += 8 * group) {
        const int end = std::min(start + 8 * group, a.cols);
        Panel panels[group];
        int count = 0;
        for (int first = start; first < end; first += 8) {
            const int length = stair[std::min(first + 8, a.cols) - 1] - first;
            if (length < 2) continue;
            double* numbers = arena.take(64 + 8 * Index(length));
            panels[count] = {first, length, {}, numbers};
            PILR_WIDEST(factor(a, panels[count]));
            PILR_WIDEST(update(a, panels + count++, 1, first + 8, end, packed));
        }
        const Index height = count ? panels[count - 1].first + panels[count - 1].length - start : 0;
        const int threads = int(std::min<Index>(team.share(), height * (a.cols - end) / 40000));
        if (threads > 1) {
            constexpr int width = 48;
            const Buffer strips(threads * 24 * height);
            Team(threads).run((a.cols - end + width - 1) / width, [&](Index k, int worker) {
                const int from = end + int(k) * width;
                PILR_WIDEST(update(a, panels, count, from, std::min(from + width, a.cols),
                                   strips.data() + worker * 24 * height));
            });
        } else if (count) {
            PILR_WIDEST(update(a, panels, count, end, a.cols, packed));
        }
        record.insert(record.end(), panels, panels + count);
        if (a.rows > 500) team.poll();
    }
}

static PILR_INLINE void reflect_by(const std::vector<Panel>& panels, double* vector) {
    for (const Panel& panel : panels) {
        const double *t = panel.numbers, *v = t + 64;
        double *x = vector + panel.first, w[8] = {}, z[8];
        for (int c = 0; c < std::min(8, panel.length); ++c) std::swap(x[c], x[panel.exchange[c]]);
        for (int i = 0; i < panel.length; ++i) axpy(x[i], v + 8 * i, w, 8);
        for (int k = 0; k < 8; ++k) z[k] = dot(t + 8 * k, w, 8);
        for (int i = 0; i < panel.length; ++i) x[i] -= dot(v + 8 * i, z, 8);
    }
}

void reflect(const std::vector<Panel>& panels, double* x) { PILR_WIDEST(reflect_by(panels, x)); }

int pivoted_qr(Dense& a, double floor, std::vector<int>& order, std::vector<double>& left) {
    order.resize(a.cols);
    std::iota(order.begin(), order.end(), 0);
    left.assign(a.stride + a.rows, 0.0);
    return PILR_WIDEST(pivot(a, floor, order.data(), left.data(), left.data() + a.stride));
}

}  // namespace pilr
