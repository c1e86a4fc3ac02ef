// The kernel matrix of cyclic reduction, from the steps that linalg/routes/cyclic.py makes.
#pragma once
#include <algorithm>

#include "../common/blas.hpp"
#include "../common/parallel.hpp"

namespace pilr {

// Given their two neighbours x, the `count` nodes first, first + stride, ... have the mean -gain x and the covariance
// root root'. Both matrices are row-major.
struct Elimination {
    Index first, stride, count, later, earlier;
    const double *root, *gain;

    bool holds(Index node) const {
        return node >= first && (node - first) % stride == 0 && (node - first) / stride < count;
    }
};

// Each of the n observations is a row on one link: `size` values at each of its two `nodes`. The link grows as nodes
// are eliminated, and the observations that share such a node gain its part of their covariance. They come sorted along
// the levels, so those are neighbours. `rows` and `nodes` are overwritten.
inline void cyclic_gram(const std::vector<Elimination>& steps, Index size, Index n, double* rows, Index* nodes,
                        double* out, Team& team) {
    FlushSubnormals flush;
    std::fill_n(out, n * n, 0.0);
    std::vector<double> own(n * size), moved(2 * n * size), whitened(n * size);
    std::vector<std::pair<Index, Index>> hits;  // an observation, and its node
    for (const Elimination& step : steps) {
        hits.clear();
        for (Index i = 0; i < n; ++i) {
            const Index end = step.holds(nodes[2 * i]) ? 2 * i : 2 * i + 1;
            if (!step.holds(nodes[end])) continue;
            std::copy_n(rows + end * size, size, own.data() + hits.size() * size);
            std::fill_n(rows + end * size, size, 0.0);
            hits.emplace_back(i, nodes[end]);
        }
        const Index count = Index(hits.size());
        if (!count) continue;
        blas::call(blas::dgemm, 'N', 'N', 2 * size, count, size, 1.0, step.gain, 2 * size, own.data(), size, 0.0,
                   moved.data(), 2 * size);
        blas::call(blas::dgemm, 'N', 'N', size, count, size, 1.0, step.root, size, own.data(), size, 0.0,
                   whitened.data(), size);
        for (Index k = 0; k < count; ++k) {
            const auto [i, node] = hits[k];
            axpy(-1.0, moved.data() + 2 * k * size, rows + 2 * i * size, 2 * size);
            nodes[2 * i] = node + step.later, nodes[2 * i + 1] = node + step.earlier;
        }
        for (Index a = 0, b = 1; a < count; a = b++) {
            while (b < count && hits[b] == std::pair(hits[a].first + b - a, hits[a].second)) ++b;
            blas::call(blas::dsyrk, 'U', 'T', b - a, size, 1.0, whitened.data() + a * size, size, 1.0,
                       out + hits[a].first * (n + 1), n);
        }
        team.poll();
    }
    for (Index i = 0; i < n; ++i)
        for (Index j = 0; j < i; ++j) out[j * n + i] = out[i * n + j];
}

}  // namespace pilr
