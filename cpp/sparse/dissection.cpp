// Nested dissection by coordinates: a cut's separator is the columns beyond it with a neighbour before it.
#include <climits>
#include <cmath>
#include <numeric>

#include "tree.hpp"

namespace pilr {
namespace {

constexpr int leaf_size = 32;

struct Node {
    int column;
    int at[max_axes], lowest[max_axes];  // its coordinates, and the least among its neighbours'
};

// Distances from four far-apart columns serve as coordinates. Each connected part gets its own range.
std::vector<int> graph_places(const std::vector<Csr>& blocks, const std::vector<Index>& degree,
                              const std::vector<char>& hub) {
    const int size = int(hub.size());
    std::vector<Index> start(size + 2);
    std::partial_sum(degree.begin(), degree.end(), start.begin() + 2);
    std::vector<int> rows_of(start.back());
    std::vector<std::pair<const int*, const int*>> rows;
    for (const Csr& a : blocks)
        for (Index i = 0; i < a.rows; ++i) {
            for (Index e = a.start[i]; e < a.start[i + 1]; ++e) rows_of[start[a.column[e] + 1]++] = int(rows.size());
            rows.emplace_back(a.column + a.start[i], a.column + a.start[i + 1]);
        }
    std::vector<int> places(Index(size) * max_axes), seen(size), row_seen(rows.size()), nearest(size), queue;
    int offset = 0;
    for (int seed = 0; seed < size; ++seed) {
        if (seen[seed] || hub[seed]) continue;
        int source = seed, reach = 0;
        for (int pass = 1; pass <= max_axes + 1; ++pass) {  // the first pass only finds a remote column
            auto at = [&](int j) -> int& { return places[Index(j) * max_axes + std::max(pass - 2, 0)]; };
            queue.assign(1, source);
            seen[source] = pass, at(source) = offset;
            for (std::size_t head = 0; head < queue.size(); ++head) {
                const int j = queue[head];
                nearest[j] = pass <= 2 ? at(j) : std::min(nearest[j], at(j));
                if (nearest[j] >= nearest[source] || head == 0) source = j;
                for (Index e = start[j]; e < start[j + 1]; ++e) {
                    if (std::exchange(row_seen[rows_of[e]], pass) == pass) continue;
                    for (auto [k, end] = rows[rows_of[e]]; k < end; ++k)
                        if (!hub[*k] && std::exchange(seen[*k], pass) != pass) at(*k) = at(j) + 1, queue.push_back(*k);
                }
            }
            reach = std::max(reach, at(queue.back()));
        }
        offset = reach + 1;
    }
    return places;
}

struct Dissector {
    Node* nodes;
    int axes, favoured, width[max_axes];  // ties go to the first few axes, whose later cuts are the cheaper

    // Splits nodes[begin, end) into left, right and separator; returns where the last two start.
    std::pair<int, int> split(int begin, int end) const {
        int low[max_axes], high[max_axes], cut[max_axes], before[max_axes] = {}, within[max_axes] = {};
        std::fill_n(low, max_axes, INT_MAX), std::fill_n(high, max_axes, 0);
        for (int i = begin; i < end; ++i)
            for (int k = 0; k < max_axes; ++k)
                low[k] = std::min(low[k], nodes[i].at[k]), high[k] = std::max(high[k], nodes[i].at[k]);
        for (int k = 0; k < max_axes; ++k) cut[k] = low[k] + std::max((high[k] - low[k] + 1 - width[k]) / 2, 1);
        for (int i = begin; i < end; ++i)
            for (int k = 0; k < max_axes; ++k)
                before[k] += nodes[i].at[k] < cut[k], within[k] += nodes[i].lowest[k] < cut[k];
        int best = -1;
        double cheapest = HUGE_VAL;
        for (int k = 0; k < axes; ++k) {
            const double left = before[k], right = end - begin - within[k], separator = within[k] - before[k];
            const double cost = (separator + 0.5) / (left * right) * (k < favoured ? 0.95 : 1);
            if (left > 0 && right > 0 && separator < 2 * (left + right) && cost < cheapest) best = k, cheapest = cost;
        }
        if (best < 0) return {begin, begin};
        Node* rest = std::partition(nodes + begin, nodes + end, [&](const Node& n) { return n.at[best] < cut[best]; });
        Node* last = std::partition(rest, nodes + end, [&](const Node& n) { return n.lowest[best] >= cut[best]; });
        return {int(rest - nodes), int(last - nodes)};
    }

    void build(int begin, int end, std::vector<Front>& fronts, Team* team) const {
        Front front;
        front.begin = int(fronts.size());
        const auto [right, separator] = end - begin > leaf_size ? split(begin, end) : std::pair(begin, begin);
        if (separator > begin) {
            const int ends[3] = {begin, right, separator};
            std::vector<Front> second;
            auto half = [&](Index k, int) { build(ends[k], ends[k + 1], k && team ? second : fronts, nullptr); };
            if (team) team->run(2, half);
            for (int k = 0; k < 2; ++k) {
                const int shift = int(fronts.size());
                if (!team) half(k, 0);
                for (std::size_t f = 0; k && f < second.size(); ++f) {
                    fronts.push_back(second[f]);
                    fronts.back().begin += shift;
                    for (int& child : fronts.back().child) child += child < 0 ? 0 : shift;
                }
                front.child[k] = int(fronts.size()) - 1;
            }
        }
        front.first = separator, front.own = end - separator;
        // In their own order a front's columns give its rows a staircase.
        std::sort(nodes + separator, nodes + end, [](const Node& a, const Node& b) { return a.column < b.column; });
        fronts.push_back(front);
    }
};

}  // namespace

std::vector<Front> dissect(const std::vector<Csr>& blocks, const int* places, int axes, std::vector<int>& order,
                           Team& team) {
    const int size = int(blocks[0].cols);
    // A column that meets most others would defeat every cut, so it waits for the root.
    std::vector<char> hub(size);
    std::vector<int> made;
    if (!axes) {
        std::vector<Index> degree(size);
        for (const Csr& a : blocks)
            for (Index e = 0; e < a.start[a.rows]; ++e) ++degree[a.column[e]];
        const double mean = std::accumulate(degree.begin(), degree.end(), 0.0) / size;
        for (int j = 0; j < size; ++j) hub[j] = degree[j] > 10 * (std::sqrt(size) + mean);
        made = graph_places(blocks, degree, hub);
        places = made.data(), axes = max_axes;
    }
    const int given = axes;
    if (axes == 2) axes = 4;  // a stencil is a cross, which a diagonal cut parts with fewer columns for its length
    int height = 0;
    for (int j = 0; j < size && axes > given; ++j) height = std::max(height, places[2 * Index(j) + 1]);
    std::vector<Node> nodes(size);
    for (int j = 0; j < size; ++j) {
        nodes[j].column = j;
        int* at = nodes[j].at;
        std::copy_n(places + Index(j) * given, given, at + axes - given);
        if (axes > given) at[0] = at[2] + at[3], at[1] = at[2] + height - at[3];
        std::copy_n(at, max_axes, nodes[j].lowest);
    }
    for (const Csr& a : blocks)
        for (Index i = 0; i < a.rows; ++i) {
            if (a.start[i + 1] - a.start[i] < 2) continue;
            int lowest[max_axes] = {INT_MAX, INT_MAX, INT_MAX, INT_MAX};
            for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
                if (!hub[a.column[e]])
                    for (int k = 0; k < max_axes; ++k) lowest[k] = std::min(lowest[k], nodes[a.column[e]].at[k]);
            for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
                for (int k = 0; k < max_axes; ++k)
                    nodes[a.column[e]].lowest[k] = std::min(nodes[a.column[e]].lowest[k], lowest[k]);
        }
    Dissector dissector{nodes.data(), axes, axes - given, {}};
    for (int k = 0; k < axes; ++k) {
        int sample[31];
        for (int i = 0; i < 31; ++i) {
            const Node& node = nodes[(i * Index(2654435761)) % size];
            sample[i] = node.at[k] - node.lowest[k];
        }
        std::nth_element(sample, sample + 15, sample + 31);
        dissector.width[k] = sample[15];
    }
    const int ordinary =
        int(std::partition(nodes.begin(), nodes.end(), [&](const Node& n) { return !hub[n.column]; }) - nodes.begin());
    std::vector<Front> fronts;
    dissector.build(0, ordinary, fronts, size > 4000 ? &team : nullptr);
    fronts.back().own += size - ordinary;
    order.resize(size);
    for (int j = 0; j < size; ++j) order[j] = nodes[j].column;
    return fronts;
}

}  // namespace pilr
