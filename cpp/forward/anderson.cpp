// A step takes two passes: one for all the inner products, and one for all the sums.
#include "anderson.hpp"

namespace pilr::forward {
namespace {

// A difference counts for little once no more than this share of its square is new.
constexpr double dependent = 1e-6;
// A pass goes through the vectors in strips of this many doubles, which stay in the cache.
constexpr Index strip = 512;

// Takes the new differences, and adds their inner products. The first pair is the square of f.
template <class T>
PILR_INLINE void measure(typename Anderson<T>::History& v, T* x, const T* f, double scale, Index first, Index last,
                         typename Anderson<T>::Pairs& sums) {
    T *last_change = v.changes[0].data(), *last_image = v.images[0].data();
    T *change = v.changes[v.kept].data(), *image = v.images[v.kept].data();
    for (Index a = first, n; a < last; a += n) {
        n = std::min(strip / width<T>, last - a);
        for (Index i = a; i < a + n && v.kept; ++i) change[i] = f[i] - last_change[i];
        for (Index i = a; i < a + n; ++i) x[i] += f[i];
        for (Index i = a; i < a + n && v.kept; ++i) image[i] = x[i] - last_image[i];
        std::copy_n(f + a, n, last_change + a), std::copy_n(x + a, n, last_image + a);
        for (int k = 0; k <= v.kept && v.kept; ++k) {
            sums.f[k] += inner(scale, &v.changes[k][a], f + a, n);
            if (k) sums.latest[k] += inner(scale, &v.changes[k][a], change + a, n);
        }
    }
}

template <class T>
PILR_INLINE void subtract(const T share, const T* __restrict x, T* __restrict y, Index n) {
    for (Index i = 0; i < n; ++i) y[i] -= share * x[i];
}

// Takes these shares of the differences from the latest one, and then from x.
template <class T>
PILR_INLINE void combine(typename Anderson<T>::History& v, T* x, const typename Anderson<T>::Pairs& shares, Index first,
                         Index last) {
    for (Index a = first, n; a < last; a += n) {
        n = std::min(strip / width<T>, last - a);
        for (int k = 1; k <= v.kept; ++k) {
            if (k < v.kept) {
                subtract(shares.latest[k], &v.changes[k][a], &v.changes[v.kept][a], n);
                subtract(shares.latest[k], &v.images[k][a], &v.images[v.kept][a], n);
            }
            subtract(shares.f[k], &v.images[k][a], x + a, n);
        }
    }
}

}  // namespace

template <class T>
void Anderson<T>::step(T* x, const T* f, const Metric& metric, Parts& parts) {
    const Index n = metric.size(), nodes = metric.nodes;
    const int kept = vectors_.kept = steps_++ ? (steps_ - 2) % memory + 1 : 0;
    for (int k = 0; k <= kept; ++k) vectors_.changes[k].resize(n), vectors_.images[k].resize(n);
    std::vector<Pairs> sums(Parts::count(n));
    parts.run(nodes, n, [&](Index a, Index b, Index part) {
        Pairs own;
        for (Index at = 0; at < n; at += nodes)
            PILR_WIDEST(measure(vectors_, x, f, metric.scales[at / nodes], at + a, at + b, own));
        sums[part] = own;
    });
    if (!kept) return;
    Pairs total, shares;
    for (const Pairs& own : sums)
        for (int k = 0; k <= kept; ++k) total.latest[k] += own.latest[k], total.f[k] += own.f[k];
    T square = total.latest[kept];
    for (int k = 1; k < kept; ++k) {
        shares.latest[k] = inverses_[k] * total.latest[k], shares.f[k] = inverses_[k] * total.f[k];
        square -= shares.latest[k] * total.latest[k], total.f[kept] -= shares.latest[k] * total.f[k];
    }
    inverses_[kept] = reciprocal(larger(square, T{}) + dependent * (total.latest[kept] + total.f[0]));
    shares.f[kept] = inverses_[kept] * total.f[kept];
    parts.run(nodes, n, [&](Index a, Index b, Index) {
        for (Index at = 0; at < n; at += nodes) PILR_WIDEST(combine(vectors_, x, shares, at + a, at + b));
    });
}

template class Anderson<double>;
template class Anderson<Panel>;

}  // namespace pilr::forward
