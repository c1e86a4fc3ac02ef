// Multifrontal QR in two stages, which stays accurate however heavily the constraints are weighted.
//
// A front first factors its constraint rows alone, with column pivoting. Pivots that would amplify rounding are
// delayed to the parent. The accepted rows then take their weight and join the other rows. Constraints that are left
// over stay apart, where rounding at their own scale cannot swamp the lighter rows, and where dependent ones are seen
// to vanish. They delay no more columns than they have rows: a change of variables merges the others into those.
#include <climits>
#include <cmath>
#include <numeric>

#include "../common/blas.hpp"
#include "projection.hpp"

namespace pilr {
namespace {

// A column is merged into the delayed ones only with weights up to this.
constexpr double largest_weight = 4;

// Rows first..last of r hold a triangle T, and S in their last `count` columns. Sets w to T^-1 S.
PILR_INLINE void solve_triangle(const Dense& r, int first, int last, int count, Dense& w) {
    w.shape(last - first, count);
    for (int i = last - 1; i >= first; --i) {
        double* row = w[i - first];
        std::copy_n(r[i] + r.cols - count, count, row);
        for (int k = i + 1; k < last; ++k) axpy(-r[i][k], w[k - first], row, count);
        for (int j = 0; j < count; ++j) row[j] /= r[i][i];
    }
}

// A row on its way into a front: value[k] * weight belongs in column map[index[k]], or map[k] without
// `index`.
struct Incoming {
    const double* value;
    const int *index, *map;
    int count;
    double weight;
    int unordered;  // from this entry on, the first non-zero one has the earliest column

    int column(int k) const { return map[index ? index[k] : k]; }
};

}  // namespace

struct Eliminator {
    Frontal& factor;
    Pivoting pivoting;
    std::vector<Remainder>& remainders;
    Arena& arena;
    Team& team;
    Arena passing;  // for reflections that are not kept
    Dense trial, heavy, light, weights;
    std::vector<Incoming> rows;
    std::vector<int> columns, own_map, child_map[2], order, slot, lead, stair;
    std::vector<double> left;
    std::vector<Probes> probes, work;

    Eliminator(Frontal& factor, Pivoting pivoting, std::vector<Remainder>& remainders, Arena& arena, Team& team)
        : factor(factor), pivoting(pivoting), remainders(remainders), arena(arena), team(team) {}

    // Lists the rows of one kind: the front's own, then each child's.
    void collect(const Front& front, bool is_heavy) {
        const Tree& tree = *factor.tree;
        for (Index r = front.row_begin; r < front.row_end; ++r) {
            const auto [b, row] = tree.rows[r];
            const Block& block = factor.blocks_[b];
            const Index start = tree.patterns[b].start[row];
            if (block.heavy == is_heavy && block.weight > 0)
                rows.push_back({block.value + start, tree.patterns[b].place.data() + start, own_map.data(),
                                int(tree.patterns[b].start[row + 1] - start), block.weight, INT_MAX});
        }
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c) {
            const Frontal::Piece& piece = factor.pieces_[front.child[c]];
            const Remainder& rest = remainders[front.child[c]];
            const int width = int(child_map[c].size()),
                      count = is_heavy ? int(piece.heavy_left.size()) : piece.light_left;
            const auto& into = tree.fronts[front.child[c]].into;
            const int unordered = width - int(into.end() - std::lower_bound(into.begin(), into.end(), front.own));
            for (int i = 0, skip; i < count; ++i) {
                const double* row = (is_heavy ? rest.heavy : rest.light).data() + Index(i) * width;
                for (skip = is_heavy ? 0 : i; skip < width && row[skip] == 0;) ++skip;
                rows.push_back({row + skip, nullptr, child_map[c].data() + skip, width - skip, 1.0, unordered - skip});
            }
        }
    }

    // Column order[j] becomes column j.
    void reorder() {
        slot.resize(order.size()), lead = columns;
        for (std::size_t j = 0; j < order.size(); ++j) slot[order[j]] = int(j), columns[j] = lead[order[j]];
        for (auto* map : {&own_map, child_map, child_map + 1})
            for (int& j : *map) j = slot[j];
    }

    int first_column(const Incoming& row) const {
        int first = int(columns.size());
        for (int k = 0; k < row.count; ++k) {
            if (row.value[k] == 0) continue;
            first = std::min(first, row.column(k));
            if (k >= row.unordered) break;
        }
        return first;
    }

    // Lays the listed rows out as a staircase, in the variables of `change` if it is given, and factors them.
    void stage(Dense& a, int least_rows, Frontal::Stage& record, const Frontal::Piece* change = nullptr) {
        const int size = int(columns.size()), count = int(rows.size()), merged = change ? change->merged : 0;
        const int first_merged = merged ? change->passed - merged : 0,
                  end = merged ? change->passed + change->delayed : 0;
        lead.resize(count), stair.assign(size + 2, 0);
        for (int i = 0; i < count; ++i) {
            lead[i] = first_column(rows[i]);
            if (lead[i] < end) lead[i] = std::min(lead[i], first_merged);
            ++stair[lead[i] + 1];
        }
        std::partial_sum(stair.begin(), stair.end(), stair.begin());
        a.zero(std::max(count, least_rows), size);
        record.source.assign(a.rows, -1);
        for (int i = 0; i < count; ++i) {
            record.source[stair[lead[i]]] = i;
            double* out = a[stair[lead[i]]++];
            const Incoming row = rows[i];
            for (int k = 0; k < row.count; ++k) out[row.column(k)] = row.weight * row.value[k];
        }
        if (merged)
            blas::call(blas::dgemm, 'N', 'N', merged, stair[first_merged], change->delayed, -1.0, change->w, merged,
                       a[0] + change->passed, a.stride, 1.0, a[0] + first_merged, a.stride);
        triangularize(a, stair.data(), factor.has_q ? arena : passing, record.panels, team);
    }

    // Orders the candidates as pivoted QR would, with the empty ones last of all. Returns how many are not
    // empty.
    int choose_pivots(int candidates) {
        lead.clear();
        for (std::size_t i = 0; i < rows.size(); ++i)
            if (first_column(rows[i]) < candidates) lead.push_back(int(i));
        trial.zero(int(lead.size()), candidates);
        for (int i = 0; i < trial.rows; ++i) {
            const Incoming& row = rows[lead[i]];
            for (int k = 0; k < std::min(row.count, row.unordered); ++k)
                if (row.column(k) < candidates) trial[i][row.column(k)] = row.weight * row.value[k];
        }
        const int alive = pivoted_qr(trial, pivoting.flush, order, left);
        order.resize(columns.size());
        std::iota(order.begin() + candidates, order.end(), candidates);
        std::rotate(order.begin() + alive, order.begin() + candidates, order.end());
        reorder();
        return alive;
    }

    // Starts with the columns: own, delayed by each child, border. Returns how many may be eliminated here.
    int gather_columns(const Front& front) {
        const Tree& tree = *factor.tree;
        columns.assign(tree.order.begin() + front.first, tree.order.begin() + front.first + front.own);
        child_map[0].clear(), child_map[1].clear();
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c) {
            const Frontal::Piece& piece = factor.pieces_[front.child[c]];
            for (std::size_t j = piece.passed; j < piece.columns.size() - tree.fronts[front.child[c]].border.size();
                 ++j)
                child_map[c].push_back(int(columns.size())), columns.push_back(piece.columns[j]);
        }
        const int candidates = int(columns.size());
        for (int p : front.border) columns.push_back(tree.order[p]);
        own_map.resize(front.size());
        for (int k = 0; k < front.size(); ++k) own_map[k] = k < front.own ? k : k - front.own + candidates;
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c)
            for (int k : tree.fronts[front.child[c]].into) child_map[c].push_back(own_map[k]);
        return candidates;
    }

    int acceptable(const Front& front, int alive, int border) {
        probes.assign(columns.size(), Probes{});
        for (int k = 0; k < front.own; ++k) probes[own_map[k]] = fresh_probes(front.first + k);
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c)
            for (std::size_t j = 0; j < child_map[c].size(); ++j)
                axpy(1.0, remainders[front.child[c]].probes[j].data(), probes[child_map[c][j]].data(), 4);
        const int nodes = front.first + front.own - factor.tree->fronts[front.begin].first;
        return accept_pivots(heavy, alive, border, pivoting.tolerance, nodes, probes, work);
    }

    // Among the columns order[piece.passed..candidates], merges those that had no pivot into those that had one.
    void merge_columns(int candidates, int alive, Frontal::Piece& piece) {
        const int first = piece.constraints, spare = candidates - alive, offset = heavy.cols - spare;
        const auto begin = order.begin() + piece.passed, end = order.begin() + candidates;
        if (std::count_if(begin, end, [&](int j) { return j >= alive; }) < 8) return;
        PILR_WIDEST(solve_triangle(heavy, first, alive, spare, weights));
        const auto stop = std::stable_partition(begin, end, [&](int j) {
            for (int i = 0; j >= alive && i < weights.rows; ++i)
                if (!(std::abs(weights[i][j - offset]) <= largest_weight)) return false;
            return j >= alive;
        });
        const int merged = int(stop - begin), delayed = int(end - stop);
        piece.passed += merged;
        if (pivoting.heavy_weight == 0 || !merged || !delayed) return;
        piece.merged = merged, piece.delayed = delayed, piece.w = arena.take(Index(merged) * delayed);
        for (int i = 0; i < delayed; ++i)
            for (int j = 0; j < merged; ++j)
                piece.w[Index(i) * merged + j] = stop[i] < alive ? weights[stop[i] - first][begin[j] - offset] : 0.0;
    }

    // Factors the constraints, and orders the columns as accepted, free of constraints, merged, delayed, border.
    void resolve_constraints(const Front& front, int candidates, Frontal::Piece& piece, Remainder& rest) {
        const int size = int(columns.size()), border = size - candidates;
        rows.clear(), collect(front, true);
        const int alive = choose_pivots(candidates);
        stage(heavy, 0, piece.heavy);
        const int accepted = piece.constraints = acceptable(front, alive, border);
        const int filled = std::min(heavy.rows, size);
        left.assign(size, 0.0);
        for (int i = accepted; i < filled; ++i) {
            const double square = dot(heavy[i] + i, heavy[i] + i, size - i);
            if (square <= pivoting.tolerance * pivoting.tolerance || front.parent < 0) {
                piece.dropped += square;
                continue;
            }
            piece.heavy_left.push_back(i);
            const double* row = heavy[i];
            for (int j = i; j < alive; ++j) left[j] += row[j] * row[j];
            for (int j = std::max(i, alive + border); j < size; ++j)
                (i < alive ? left[j] : piece.dropped) += row[j] * row[j];
            if (i >= alive) std::fill(heavy[i] + alive + border, heavy[i] + size, 0.0);
        }
        order.resize(size);
        std::iota(order.begin(), order.end(), 0);
        std::rotate(order.begin() + alive, order.begin() + alive + border, order.end());
        auto is_free = [&](int j) { return left[j] <= pivoting.flush * pivoting.flush; };
        piece.passed =
            int(std::stable_partition(order.begin() + accepted, order.begin() + candidates, is_free) - order.begin());
        for (int j = accepted; j < piece.passed; ++j) piece.dropped += left[order[j]];
        merge_columns(candidates, alive, piece);
        rest.probes.resize(size - piece.passed);
        for (int j = piece.passed; j < size; ++j) rest.probes[j - piece.passed] = probes[order[j]];
        rest.heavy.resize(piece.heavy_left.size() * (size - piece.passed));
        double* out = rest.heavy.data();
        for (int i : piece.heavy_left) {
            for (int j = piece.passed; j < candidates; ++j) *out++ = heavy[i][order[j]];
            out = std::copy_n(heavy[i] + alive, border, out);
        }
        reorder();
    }

    void operator()(int f) {
        const Front& front = factor.tree->fronts[f];
        Frontal::Piece& piece = factor.pieces_[f];
        const int candidates = gather_columns(front), size = int(columns.size());
        resolve_constraints(front, candidates, piece, remainders[f]);
        piece.pivots = pivoting.heavy_weight > 0 ? piece.passed : piece.constraints;
        piece.r = arena.take(Index(piece.pivots) * size);
        if (pivoting.heavy_weight > 0) {
            rows.clear();
            for (int i = 0; i < piece.constraints; ++i)
                rows.push_back({heavy[i] + i, nullptr, slot.data() + i, size - i, pivoting.heavy_weight, 0});
            collect(front, false);
            stage(light, piece.pivots, piece.light, &piece);
            for (int i = 0; i < piece.pivots; ++i) std::copy_n(light[i], size, piece.r + Index(i) * size);
            piece.light_left = std::min(light.rows, size) - piece.pivots;
            remainders[f].light.reserve(Index(piece.light_left) * (size - piece.passed));
            for (int i = piece.pivots; i < piece.pivots + piece.light_left; ++i)
                remainders[f].light.insert(remainders[f].light.end(), light[i] + piece.passed, light[i] + size);
        } else {
            for (int i = 0; i < piece.pivots; ++i)
                for (int j = 0; j < size; ++j) piece.r[Index(i) * size + j] = heavy[i][order[j]];
        }
        piece.columns = columns;
        piece.slot.assign(own_map.begin(), own_map.begin() + front.own);
        for (int c = 0; c < 2 && front.child[c] >= 0; ++c)
            factor.pieces_[front.child[c]].into = child_map[c], remainders[front.child[c]] = {};
    }
};

Frontal::Frontal(std::shared_ptr<const Tree> shared, const std::vector<Block>& blocks, Pivoting pivoting,
                 const Sides* once, Team& team)
    : has_q(pivoting.heavy_weight > 0 && !once),
      tree(std::move(shared)),
      pieces_(tree->fronts.size()),
      arenas_(team.threads()),
      blocks_(blocks),
      heavy_weight_(pivoting.heavy_weight) {
    std::vector<Remainder> remainders(pieces_.size());
    std::vector<Eliminator> workers;
    for (Arena& arena : arenas_) workers.emplace_back(*this, pivoting, remainders, arena, team);
    const Sides none{{}, nullptr, 0};
    Projector projector{*this, once && heavy_weight_ > 0 ? *once : none};
    tree->upward(team, [&](int f, int worker) {
        workers[worker](f);
        projector(f);
        if (!has_q) pieces_[f].heavy = pieces_[f].light = {}, workers[worker].passing.reset();
    });
    for (const Piece& piece : pieces_)
        for (int i = 0; i < piece.pivots; ++i) singular |= !std::isnormal(piece.r[i * (piece.columns.size() + 1)]);
}

void Frontal::project(const Sides& sides, Team& team) const {
    Projector projector{*this, sides};
    tree->upward(team, [&](int f, int) { projector(f); });
}

}  // namespace pilr
