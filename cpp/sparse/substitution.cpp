// Solves with a frontal factor, for dense and for sparse right-hand sides.
#include <cmath>
#include <map>
#include <numeric>

#include "../common/blas.hpp"
#include "frontal.hpp"

namespace pilr {
namespace {

using V = Lanes<4>::Vector;

// Rows go four at a time: their small triangle, and then one pass over all the later columns.
PILR_INLINE void forward_rows(const double* r, int pivots, Index size, double* x) {
    int i = 0;
    for (; i + 4 <= pivots; i += 4) {
        const double *a = r + i * size, *b = a + size, *c = b + size, *d = c + size;
        const V inverse = 1 / V{a[i], b[i + 1], c[i + 2], d[i + 3]};
        const double p = x[i] * inverse[0], q = (x[i + 1] - p * a[i + 1]) * inverse[1];
        const double s = (x[i + 2] - p * a[i + 2] - q * b[i + 2]) * inverse[2];
        const double t = (x[i + 3] - p * a[i + 3] - q * b[i + 3] - s * c[i + 3]) * inverse[3];
        *(V*)(x + i) = V{p, q, s, t};
        Index j = i + 4;
        for (; j + 4 <= size; j += 4)
            *(V*)(x + j) -= p * *(V*)(a + j) + q * *(V*)(b + j) + s * *(V*)(c + j) + t * *(V*)(d + j);
        for (int k = 0; k < 3 && j < size; ++k, ++j) x[j] -= p * a[j] + q * b[j] + s * c[j] + t * d[j];
    }
    for (; i < pivots; ++i) axpy(-(x[i] /= r[i * size + i]), r + i * size + i + 1, x + i + 1, size - i - 1);
}

PILR_INLINE void backward_rows(const double* r, int pivots, Index size, double* x) {
    int i = pivots - 1;
    for (; i % 4 != 3 && i >= 0; --i)
        x[i] = (x[i] - dot(r + i * size + i + 1, x + i + 1, size - i - 1)) / r[i * size + i];
    for (i -= 3; i >= 0; i -= 4) {
        const double *a = r + i * size, *b = a + size, *c = b + size, *d = c + size;
        const V inverse = 1 / V{a[i], b[i + 1], c[i + 2], d[i + 3]};
        V rest = *(V*)(x + i), sums[4] = {};
        Index j = size;
        for (int k = 0; k < 3 && j % 4; ++k) --j, rest -= V{a[j], b[j], c[j], d[j]} * x[j];
        for (j -= 4; j > i; j -= 4)  // the latest values come last
            for (int k = 0; k < 4; ++k) sums[k] += *(V*)(a + k * size + j) * *(V*)(x + j);
        auto left = [&](int k) { return rest[k] - ((sums[k][0] + sums[k][2]) + (sums[k][1] + sums[k][3])); };
        const double t = left(3) * inverse[3], s = (left(2) - t * c[i + 3]) * inverse[2];
        const double q = (left(1) - t * b[i + 3] - s * b[i + 2]) * inverse[1];
        *(V*)(x + i) = V{(left(0) - t * a[i + 3] - s * a[i + 2] - q * a[i + 1]) * inverse[0], q, s, t};
    }
}

}  // namespace

void Frontal::forward(double* x, Index count, Team& all) const {
    Team alone, &team = tree->is_large() || count > 2 ? all : alone;
    std::vector<std::vector<double>> work(pieces_.size());
    tree->upward(team, [&](int f, int) {
        const Front& front = tree->fronts[f];
        const Piece& piece = pieces_[f];
        const Index size = Index(piece.columns.size());
        work[f].resize(size * count);
        for (Index k = 0; k < count; ++k) {
            double *v = work[f].data() + k * size, *global = x + k * Index(tree->order.size());
            for (int i = 0; i < piece.passed; ++i) v[i] = global[piece.columns[i]];
            for (int c = 0; c < 2 && front.child[c] >= 0; ++c) {
                const Piece& child = pieces_[front.child[c]];
                const double* passed = work[front.child[c]].data() + k * Index(child.columns.size()) + child.passed;
                for (std::size_t j = 0; j < child.into.size(); ++j) v[child.into[j]] += passed[j];
            }
            for (int i = 0, j = piece.passed; i < piece.delayed; ++i, ++j)
                axpy(-v[j] - global[piece.columns[j]], piece.w + Index(i) * piece.merged,
                     v + piece.passed - piece.merged, piece.merged);
            PILR_WIDEST(forward_rows(piece.r, piece.pivots, size, v));
            for (int i = 0; i < piece.passed; ++i) global[piece.columns[i]] = i < piece.pivots ? v[i] : 0.0;
        }
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c) std::vector<double>().swap(work[front.child[c]]);
    });
}

void Frontal::backward(double* x, Index count, Team& all) const {
    Team alone, &team = tree->is_large() || count > 2 ? all : alone;
    std::vector<std::vector<double>> work(team.threads());
    tree->downward(team, [&](int f, int worker) {
        const Piece& piece = pieces_[f];
        std::vector<double>& v = work[worker];
        v.resize(piece.columns.size());
        for (Index k = 0; k < count; ++k) {
            double* global = x + k * Index(tree->order.size());
            for (std::size_t j = 0; j < v.size(); ++j) v[j] = global[piece.columns[j]];
            PILR_WIDEST(backward_rows(piece.r, piece.pivots, Index(v.size()), v.data()));
            for (int i = 0; i < piece.pivots; ++i) global[piece.columns[i]] = v[i];
            for (int i = 0; i < piece.delayed; ++i)
                global[piece.columns[piece.passed + i]] -=
                    dot(piece.w + Index(i) * piece.merged, v.data() + piece.passed - piece.merged, piece.merged);
        }
    });
}

// A sparse right-hand side touches only the fronts between its entries and the root. For each such front this
// calls use(ids, z, pivots), where z (pivots x ids) is that front's part of Z for the rows chosen[ids].
template <class Use>
void Frontal::sweep(const Csr& rows, const int* chosen, int count, Team& team, Use use) const {
    struct Entry {
        int id, slot;
        double value;
    };
    std::map<int, std::vector<Entry>> pending;
    for (int id = 0; id < count; ++id)
        for (Index e = rows.start[chosen[id]]; e < rows.start[chosen[id] + 1]; ++e) {
            const int p = tree->position[rows.column[e]], f = tree->front_at[p], own = p - tree->fronts[f].first;
            pending[f].push_back({id, pieces_[f].slot.empty() ? own : pieces_[f].slot[own], rows.value[e]});
        }
    struct Solved {
        int front;
        std::vector<int> ids;
        std::vector<double> z;
    };
    std::vector<Solved> stack;
    std::vector<int> place(count);
    for (; !pending.empty(); pending.erase(pending.begin()), team.poll()) {
        const auto& [f, entries] = *pending.begin();
        const Piece& piece = pieces_[f];
        Solved here{f, {}, {}};
        std::size_t children = stack.size();
        while (children && tree->fronts[stack[children - 1].front].parent == f) --children;
        for (const Entry& entry : entries) here.ids.push_back(entry.id);
        for (std::size_t c = children; c < stack.size(); ++c)
            here.ids.insert(here.ids.end(), stack[c].ids.begin(), stack[c].ids.end());
        std::sort(here.ids.begin(), here.ids.end());
        here.ids.erase(std::unique(here.ids.begin(), here.ids.end()), here.ids.end());
        const Index width = Index(here.ids.size()), size = Index(piece.columns.size());
        for (int k = 0; k < width; ++k) place[here.ids[k]] = k;
        here.z.resize(size * width);
        double* z = here.z.data();
        for (const Entry& entry : entries) z[entry.slot * width + place[entry.id]] += entry.value;
        for (; stack.size() > children; stack.pop_back()) {
            const Piece& child = pieces_[stack.back().front];
            const double* passed = stack.back().z.data() + child.passed * stack.back().ids.size();
            for (int row : child.into)
                for (int id : stack.back().ids) z[row * width + place[id]] += *passed++;
        }
        if (piece.merged)
            blas::call(blas::dgemm, 'N', 'T', width, piece.merged, piece.delayed, -1.0, z + piece.passed * width, width,
                       piece.w, piece.merged, 1.0, z + (piece.passed - piece.merged) * width, width);
        if (piece.pivots) {
            blas::call(blas::dtrsm, 'R', 'L', 'T', 'N', width, piece.pivots, 1.0, piece.r, size, z, width);
            blas::call(blas::dgemm, 'N', 'T', width, size - piece.pivots, piece.pivots, -1.0, z, width,
                       piece.r + piece.pivots, size, 1.0, z + piece.pivots * width, width);
            use(here.ids, z, piece.pivots);
        }
        if (tree->fronts[f].parent >= 0) pending[tree->fronts[f].parent];
        stack.push_back(std::move(here));
    }
}

void Frontal::variances(const Csr& rows, double* out, Team& team) const {
    std::vector<int> sorted(rows.rows), key(rows.rows);
    std::iota(sorted.begin(), sorted.end(), 0);
    for (Index i = 0; i < rows.rows; ++i)
        key[i] = rows.start[i] < rows.start[i + 1] ? tree->position[rows.column[rows.start[i]]] : 0;
    std::stable_sort(sorted.begin(), sorted.end(), [&](int a, int b) { return key[a] < key[b]; });
    std::fill_n(out, rows.rows, 0.0);
    constexpr Index chunk = 256;  // neighbours share most of their way to the root
    team.run((rows.rows + chunk - 1) / chunk, [&](Index task, int) {
        const int* chosen = sorted.data() + task * chunk;
        sweep(rows, chosen, int(std::min(chunk, rows.rows - task * chunk)), team,
              [&](const std::vector<int>& ids, const double* z, int pivots) {
                  for (int i = 0; i < pivots; ++i)
                      for (int id : ids) out[chosen[id]] += *z * *z, ++z;
              });
    });
}

void Frontal::gram(const Csr& rows, double* out, Team& team) const {
    FlushSubnormals flush;
    const Index n = rows.rows;
    std::vector<int> all(n);
    std::iota(all.begin(), all.end(), 0);
    std::fill_n(out, n * n, 0.0);
    Buffer part(n * n);
    sweep(rows, all.data(), int(n), team, [&](const std::vector<int>& ids, const double* z, int pivots) {
        const Index width = Index(ids.size());
        blas::call(blas::dsyrk, 'U', 'N', width, pivots, 1.0, z, width, 0.0, part.data(), width);
        for (Index i = 0; i < width; ++i)
            for (Index j = 0; j <= i; ++j) out[ids[i] * n + ids[j]] += part.data()[i * width + j];
    });
    for (Index i = 0; i < n; ++i)
        for (Index j = 0; j < i; ++j) out[j * n + i] = out[i * n + j];
}

double Frontal::logdet() const {
    long double total = 0;
    for (const Piece& piece : pieces_)
        for (int i = 0; i < piece.pivots; ++i) total += 2 * std::log(std::abs(piece.r[i * (piece.columns.size() + 1)]));
    return double(total);
}

Index Frontal::rank() const {
    return std::accumulate(pieces_.begin(), pieces_.end(), Index(0),
                           [](Index n, const Piece& p) { return n + p.constraints; });
}

double Frontal::dropped() const {
    return std::sqrt(
        std::accumulate(pieces_.begin(), pieces_.end(), 0.0, [](double s, const Piece& p) { return s + p.dropped; }));
}

}  // namespace pilr
