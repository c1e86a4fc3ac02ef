#include "tree.hpp"

#include <deque>

namespace pilr {

Tree::Tree(const std::vector<Csr>& blocks, const int* places, int axes, Team& team) {
    fronts = dissect(blocks, places, axes, order, team);
    const int size = int(order.size()), count = int(fronts.size());
    position.resize(size), front_at.resize(size);
    for (int p = 0; p < size; ++p) position[order[p]] = p;
    for (int f = 0; f < count; ++f) {
        std::fill_n(front_at.begin() + fronts[f].first, fronts[f].own, f);
        for (int child : fronts[f].child)
            if (child >= 0) fronts[child].parent = f;
    }
    for (std::deque<int> pending{count - 1}; !pending.empty(); pending.pop_front()) {
        const int f = pending.front();
        const Front& front = fronts[f];
        const bool large = front.first - fronts[front.begin].first > std::max(size / 64, 500);
        (large ? trunk : subtrees).push_back(f);
        if (large) pending.insert(pending.end(), front.child, front.child + 2);
    }
    // Each thread's share of the columns is taken in order, so that few results wait for their parents. The shares take
    // turns, so that the large fronts at their tops come at the same time.
    const int share = size / team.threads() + 1;
    std::sort(subtrees.begin(), subtrees.end(), [&](int f, int g) {
        return std::pair(fronts[f].first % share, f) < std::pair(fronts[g].first % share, g);
    });

    // A row belongs to the front of its earliest column. Until the borders are known, `place` holds
    // positions.
    patterns.resize(blocks.size());
    std::vector<std::vector<int>> owner(blocks.size());
    for (std::size_t b = 0; b < blocks.size(); ++b) {
        const Csr& a = blocks[b];
        patterns[b].start.assign(a.start, a.start + a.rows + 1);
        patterns[b].place.resize(a.start[a.rows]);
        owner[b].resize(a.rows);
        constexpr Index chunk = 1 << 15;
        team.run((a.rows + chunk - 1) / chunk, [&](Index task, int) {
            for (Index i = task * chunk; i < std::min(a.rows, (task + 1) * chunk); ++i) {
                int earliest = size - 1;
                for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
                    earliest = std::min(earliest, patterns[b].place[e] = position[a.column[e]]);
                owner[b][i] = front_at[earliest];
            }
        });
        for (Index i = 0; i < a.rows; ++i) fronts[owner[b][i]].row_end += a.start[i + 1] > a.start[i];
    }
    Index total = 0;
    for (Front& front : fronts) front.row_begin = total, total += std::exchange(front.row_end, total);
    rows.resize(total);
    for (int b = 0; b < int(blocks.size()); ++b)
        for (int i = 0; i < blocks[b].rows; ++i)
            if (blocks[b].start[i + 1] > blocks[b].start[i]) rows[fronts[owner[b][i]].row_end++] = {b, i};

    std::vector<std::vector<int>> slots(team.threads()), lists(team.threads());
    upward(team, [&](int f, int worker) {
        Front& front = fronts[f];
        std::vector<int>&slot = slots[worker], &border = lists[worker];
        slot.resize(size), border.clear();
        auto each_entry = [&](auto act) {
            for (Index r = front.row_begin; r < front.row_end; ++r) {
                Pattern& pattern = patterns[rows[r].block];
                for (Index e = pattern.start[rows[r].index]; e < pattern.start[rows[r].index + 1]; ++e)
                    act(pattern.place[e]);
            }
            for (int child : front.child)
                if (child >= 0)
                    for (int& p : fronts[child].into) act(p);
        };
        for (int child : front.child)
            if (child >= 0) fronts[child].into = fronts[child].border;
        for (int k = 0; k < front.own; ++k) slot[front.first + k] = -1;
        each_entry([&](int p) {
            if (slot[p] >= 0) slot[p] = -1, border.push_back(p);
        });
        std::sort(border.begin(), border.end());
        front.border = border;
        for (int k = 0; k < front.size(); ++k) slot[k < front.own ? front.first + k : border[k - front.own]] = k;
        each_entry([&](int& p) { p = slot[p]; });
    });
    for (const Front& front : fronts) {
        const double n = front.size(), rest = double(front.border.size());
        entries += n * front.own, flops += (n * n * n - rest * rest * rest) / 3;
    }
}

}  // namespace pilr
