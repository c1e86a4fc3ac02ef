// The ordering and front tree of a stack of sparse matrices, shared by the rank and by every factorisation.
#pragma once
#include <atomic>

#include "../common/matrix.hpp"
#include "../common/parallel.hpp"

namespace pilr {

constexpr int max_axes = 4;

// A front eliminates the positions first..first + own, and passes what is left of its rows to its parent.
struct Front {
    struct Row {
        int block;
        int index;
    };
    int first = 0, own = 0;
    int begin = 0;  // its subtree is the fronts from `begin` to itself
    int parent = -1, child[2] = {-1, -1};
    std::vector<int> border;  // the later positions that its rows touch, ascending
    std::vector<int> into;    // where each of those lies among the parent's own and border positions
    Index row_begin = 0, row_end = 0;

    int size() const { return own + int(border.size()); }
};

// Nested dissection. `places` has `axes` integer coordinates for each column; without any, they are made
// from the graph. Returns the fronts, children first, and fills `order` with the column at each position.
std::vector<Front> dissect(const std::vector<Csr>& blocks, const int* places, int axes, std::vector<int>& order,
                           Team& team);

struct Tree {
    // One block of rows, with each entry's place in the front that takes its row.
    struct Pattern {
        std::vector<Index> start;
        std::vector<int> place;
    };
    std::vector<int> order, position, front_at;
    std::vector<Front> fronts;
    std::vector<Front::Row> rows;  // grouped by front
    std::vector<Pattern> patterns;
    std::vector<int> subtrees, trunk;  // roots of the parallel tasks, and the fronts above them, top first
    double entries = 0, flops = 0;     // of the Cholesky factor

    Tree(const std::vector<Csr>& blocks, const int* places, int axes, Team& team);

    // Whether a pass over the factor takes long enough to pay for starting a thread.
    bool is_large() const { return entries > 1e6; }

    // Calls visit(front, worker) on every front, children first.
    template <class Visit>
    void upward(Team& team, Visit visit) const {
        std::vector<std::atomic<int>> arrived(fronts.size());
        team.run(subtrees.size(), [&](Index task, int worker) {
            int f = subtrees[task];
            for (int g = fronts[f].begin; g <= f; ++g, team.poll()) visit(g, worker);
            for (; (f = fronts[f].parent) >= 0 && ++arrived[f] == 2; team.poll()) visit(f, worker);
        });
    }

    // The same, parents first.
    template <class Visit>
    void downward(Team& team, Visit visit) const {
        std::vector<std::atomic<bool>> is_done(fronts.size());
        const Index above = Index(trunk.size());
        team.run(above + Index(subtrees.size()), [&](Index task, int worker) {
            const int top = task < above ? trunk[task] : subtrees[task - above];
            // The parent's task came earlier, so some thread has it.
            for (; fronts[top].parent >= 0 && !is_done[fronts[top].parent]; team.poll()) std::this_thread::yield();
            for (int f = top; f >= (task < above ? top : fronts[top].begin); --f) visit(f, worker);
            is_done[top] = true;
        });
    }
};

}  // namespace pilr
