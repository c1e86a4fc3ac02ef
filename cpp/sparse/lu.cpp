#include "lu.hpp"

#include <cmath>

#include "../common/blas.hpp"

namespace pilr {
namespace {

// Up to this many pivots, LAPACK's calls cost more than its blocking saves.
constexpr int few_pivots = 24;

// The panel of m x n, by columns, with pivots from its first n rows.
PILR_INLINE bool factor_panel(double* a, Index m, int n, int* exchanged) {
    for (int k = 0; k < n; ++k) {
        double* column = a + k * m;
        for (int j = 0; j < k; ++j) axpy(-column[j], a + j * m + j + 1, column + j + 1, m - j - 1);
        int best = k;
        for (int i = k + 1; i < n; ++i) best = std::abs(column[i]) > std::abs(column[best]) ? i : best;
        if (!(std::abs(column[best]) > 0)) return false;
        if ((exchanged[k] = best) != k)
            for (int j = 0; j < n; ++j) std::swap(a[j * m + k], a[j * m + best]);
        const double inverse = 1 / column[k];
        for (Index i = k + 1; i < m; ++i) column[i] *= inverse;
    }
    return true;
}

bool factor_left(double* a, Index m, int n, int* exchanged) {
    if (n <= few_pivots) return PILR_WIDEST(factor_panel(a, m, n, exchanged));
    int info = 0;
    blas::call(blas::dgetrf, n, n, a, m, exchanged, &info);
    if (info) return false;
    for (int k = 0; k < n; ++k) --exchanged[k];
    if (m > n) blas::call(blas::dtrsm, 'R', 'U', 'N', 'N', m - n, n, 1.0, a, m, a + n, m);
    return true;
}

// This many columns fit in registers.
constexpr Index panel = 16;

// y = scale * (y - the sum of a[j * stride] * x[j]), for rows of a panel.
PILR_INLINE void eliminate(double* y, const double* a, Index stride, const double* x, Index n, double scale = 1) {
    using V = Lanes<4>::Vector;
    V sums[panel / 4];
    for (int k = 0; k < panel / 4; ++k) sums[k] = ((const V*)y)[k];
    for (Index j = 0; j < n; ++j, x += panel)
        for (int k = 0; k < panel / 4; ++k) sums[k] -= a[j * stride] * ((const V*)x)[k];
    for (int k = 0; k < panel / 4; ++k) ((V*)y)[k] = scale * sums[k];
}

// A front's factors, and `count` values for each of its positions. One column or a panel is quicker without BLAS.
struct Substitution {
    const double *left, *right;
    Index size, own, count;
    double* x;

    // With L on the way up, or with U' for the transpose.
    PILR_INLINE void up(bool transposed) const {
        const Index border = size - own;
        if (count == panel) {
            for (Index i = 0; i < size; ++i)
                if (!transposed)
                    eliminate(x + i * panel, left + i, size, x, std::min(i, own));
                else if (i < own)
                    eliminate(x + i * panel, left + i * size, 1, x, i, 1 / left[i * size + i]);
                else
                    eliminate(x + i * panel, right + (i - own) * own, 1, x, own);
        } else if (count > 1 && own) {
            blas::call(blas::dtrsm, 'R', transposed ? 'U' : 'L', transposed ? 'N' : 'T', transposed ? 'N' : 'U', count,
                       own, 1.0, left, size, x, count);
            if (border)
                blas::call(blas::dgemm, 'N', transposed ? 'N' : 'T', count, border, own, -1.0, x, count,
                           transposed ? right : left + own, transposed ? own : size, 1.0, x + own * count, count);
        } else if (transposed) {
            for (Index j = 0; j < own; ++j) x[j] = (x[j] - dot(left + j * size, x, j)) / left[j * size + j];
            for (Index j = 0; j < border && own; ++j) x[own + j] -= dot(right + j * own, x, own);
        } else {
            for (Index j = 0; j < own; ++j) axpy(-x[j], left + j * size + j + 1, x + j + 1, size - j - 1);
        }
    }

    // With U on the way down, or with L'.
    PILR_INLINE void down(bool transposed) const {
        const Index border = size - own;
        if (count == panel) {
            for (Index i = own - 1; i >= 0; --i) {
                double* y = x + i * panel;
                if (transposed) {
                    eliminate(y, left + i * size + i + 1, 1, y + panel, size - i - 1);
                    continue;
                }
                eliminate(y, right + i, own, x + own * panel, border);
                eliminate(y, left + (i + 1) * size + i, size, y + panel, own - i - 1, 1 / left[i * size + i]);
            }
        } else if (count > 1 && own) {
            if (border)
                blas::call(blas::dgemm, 'N', transposed ? 'N' : 'T', count, own, border, -1.0, x + own * count, count,
                           transposed ? left + own : right, transposed ? size : own, 1.0, x, count);
            blas::call(blas::dtrsm, 'R', transposed ? 'L' : 'U', transposed ? 'N' : 'T', transposed ? 'U' : 'N', count,
                       own, 1.0, left, size, x, count);
        } else if (transposed) {
            for (Index j = own - 1; j >= 0; --j) x[j] -= dot(left + j * size + j + 1, x + j + 1, size - j - 1);
        } else {
            for (Index j = 0; j < border && own; ++j) axpy(-x[own + j], right + j * own, x, own);
            for (Index j = own - 1; j >= 0; --j) axpy(-(x[j] /= left[j * size + j]), left + j * size, x, j);
        }
    }

    void exchange(int i, int j) const {
        if (i != j) std::swap_ranges(x + i * count, x + (i + 1) * count, x + j * count);
    }
};

// The three parts of a front: its own columns, the rest of its own rows, and what it leaves to its parent.
struct Parts {
    double *left, *right, *rest;
    Index own, size;

    double& at(int i, int j) const {
        if (j < own) return left[j * size + i];
        return i < own ? right[(j - own) * own + i] : rest[(j - own) * (size - own) + i - own];
    }
};

// `into` ascends, so each column of the child falls first in the parent's own rows and then in the rest.
PILR_INLINE void extend_add(const double* child, const std::vector<int>& into, const Parts& parent) {
    const Index n = Index(into.size()), cut = std::lower_bound(into.begin(), into.end(), parent.own) - into.begin();
    for (Index j = 0; j < n; ++j, child += n) {
        if (cut) {
            double* top = &parent.at(0, into[j]);
            for (Index i = 0; i < cut; ++i) top[into[i]] += child[i];
        }
        if (cut < n) {
            double* bottom = &parent.at(int(parent.own), into[j]);
            for (Index i = cut; i < n; ++i) bottom[into[i] - parent.own] += child[i];
        }
    }
}

}  // namespace

// Each entry is a row of the tree's pattern, which joins its row's unknown to its column's.
std::shared_ptr<Tree> FrontalLU::tree_of(const Csr& a, const int* places, int axes, Team& team) {
    const Index entries = a.start[a.rows];
    std::vector<Index> start(entries + 1);
    std::vector<int> ends(2 * entries);
    for (Index e = 0; e <= entries; ++e) start[e] = 2 * e;
    for (Index i = 0; i < a.rows; ++i)
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) ends[2 * e] = int(i), ends[2 * e + 1] = a.column[e];
    const std::vector<Csr> pattern{{entries, a.cols, start.data(), ends.data(), nullptr}};
    return std::make_shared<Tree>(pattern, places, axes, team);
}

FrontalLU::FrontalLU(std::shared_ptr<const Tree> shared, const double* values, Team& team)
    : tree(std::move(shared)), pieces_(tree->fronts.size()), arenas_(team.threads()) {
    std::vector<Buffer> rests(pieces_.size());
    std::vector<Spares> spare(team.threads());
    std::atomic<bool> failed{false};
    const std::vector<int>& place = tree->patterns[0].place;
    tree->upward(team, [&](int f, int worker) {
        if (failed) return;
        const Front& front = tree->fronts[f];
        const Index size = front.size(), own = front.own, border = size - own;
        Piece& piece = pieces_[f];
        piece.left = arenas_[worker].take(own * (size + border));
        piece.right = piece.left + own * size;
        rests[f] = spare[worker].take(std::max<Index>(border * border, 8));
        const Parts parts{piece.left, piece.right, rests[f].data(), own, size};
        std::fill_n(parts.left, own * (size + border), 0.0);
        std::fill_n(parts.rest, border * border, 0.0);
        for (Index r = front.row_begin; r < front.row_end; ++r) {
            const Index e = tree->rows[r].index;
            parts.at(place[2 * e], place[2 * e + 1]) += values[e];
        }
        for (int child : front.child) {
            if (child < 0) continue;
            PILR_WIDEST(extend_add(rests[child].data(), tree->fronts[child].into, parts));
            spare[worker].give(std::move(rests[child]));
        }
        piece.exchanged.resize(own);
        if (!own) return;
        if (!factor_left(parts.left, size, front.own, piece.exchanged.data())) failed = true;
        if (failed || !border) return;
        for (Index k = 0; k < own; ++k)
            for (Index j = 0; j < border && piece.exchanged[k] != k; ++j)
                std::swap(parts.right[j * own + k], parts.right[j * own + piece.exchanged[k]]);
        blas::call(blas::dtrsm, 'L', 'L', 'N', 'U', own, border, 1.0, parts.left, size, parts.right, own);
        blas::call(blas::dgemm, 'N', 'N', border, border, own, -1.0, parts.left + own, size, parts.right, own, 1.0,
                   parts.rest, border);
    });
    singular = failed;
}

void FrontalLU::solve(double* x, Index count, bool transposed, Team& all) const {
    Team alone, &team = tree->entries * count > 1e6 ? all : alone;
    std::vector<std::vector<double>> work(pieces_.size());
    auto gathered = [&](int f, std::vector<double>& v) {
        const Front& front = tree->fronts[f];
        v.resize(front.size() * count);
        for (int i = 0; i < front.own; ++i) std::copy_n(x + tree->order[front.first + i] * count, count, &v[i * count]);
        return Substitution{pieces_[f].left, pieces_[f].right, front.size(), front.own, count, v.data()};
    };
    auto scatter = [&](const Front& front, const double* v) {
        for (int i = 0; i < front.own; ++i) std::copy_n(v + i * count, count, x + tree->order[front.first + i] * count);
    };
    tree->upward(team, [&](int f, int) {
        const Front& front = tree->fronts[f];
        const Substitution here = gathered(f, work[f]);
        for (int child : front.child) {
            if (child < 0) continue;
            const Front& below = tree->fronts[child];
            const double* passed = work[child].data() + below.own * count;
            for (const int place : below.into)
                for (Index c = 0; c < count; ++c) here.x[place * count + c] += *passed++;
            std::vector<double>().swap(work[child]);
        }
        for (int i = 0; i < front.own && !transposed; ++i) here.exchange(i, pieces_[f].exchanged[i]);
        PILR_WIDEST(here.up(transposed));
        scatter(front, here.x);
    });
    work.assign(team.threads(), {});
    tree->downward(team, [&](int f, int worker) {
        const Front& front = tree->fronts[f];
        const Substitution here = gathered(f, work[worker]);
        double* next = here.x + front.own * count;
        for (const int position : front.border)
            for (Index c = 0; c < count; ++c) *next++ = x[tree->order[position] * count + c];
        PILR_WIDEST(here.down(transposed));
        for (int i = front.own - 1; i >= 0 && transposed; --i) here.exchange(i, pieces_[f].exchanged[i]);
        scatter(front, here.x);
    });
}

}  // namespace pilr
