#include "levels.hpp"

#include <numeric>
#include <stdexcept>

namespace pilr {

Levels::Levels(const Csr& d, const Labels& labels)
    : rows(d.rows), columns(d.cols), column(d.cols), slot(d.cols), row(d.cols, -1) {
    const auto [least, most] = std::minmax_element(labels.level, labels.level + columns);
    if (*least < 0 || *most >= columns) throw std::invalid_argument("a level is out of range");
    first.assign(*most + 2, 0);
    for (Index j = 0; j < columns; ++j) ++first[labels.level[j] + 1];
    std::partial_sum(first.begin(), first.end(), first.begin());
    std::vector<Index> next(first);
    for (Index j = 0; j < columns; ++j) column[next[labels.level[j]]++] = int(j);
    for (Index l = 0; l < count(); ++l)
        std::stable_sort(column.begin() + first[l], column.begin() + first[l + 1],
                         [&](int a, int b) { return labels.rank[a] < labels.rank[b]; });
    for (Index k = 0; k < columns; ++k) slot[column[k]] = int(k);
    match(d, labels);
    find_free(labels.gauge);
}

// A row sets a column of the last level that it reaches. Where its home is taken, the shortest chain of rows moves
// aside (an augmenting path).
void Levels::match(const Csr& d, const Labels& labels) {
    std::vector<int> lowest(rows, int(columns)), own(rows, -1);
    std::vector<Index> homeless;
    for (Index i = 0; i < rows; ++i) {
        Index last = -1;
        for (Index e = d.start[i]; e < d.start[i + 1]; ++e) last = std::max(last, labels.level[d.column[e]]);
        if (last >= 0) lowest[i] = int(first[last]);
        for (Index e = d.start[i]; e < d.start[i + 1]; ++e) {
            const int at = slot[d.column[e]];
            if (at >= lowest[i] && row[at] < 0 && labels.rank[d.column[e]] == labels.home[i])
                own[i] = std::max(own[i], at);
        }
        if (own[i] >= 0)
            row[own[i]] = int(i);
        else
            (labels.home[i] < 0 ? spare : homeless).push_back(i);
    }
    std::vector<int> reached_by(columns, -1), queue;  // slots that a search reached in vain stay marked
    for (const Index start : homeless) {
        int found = -1;
        auto visit = [&](int i) {
            for (Index e = d.start[i]; e < d.start[i + 1]; ++e)
                if (const int at = slot[d.column[e]]; at >= lowest[i] && reached_by[at] < 0) {
                    reached_by[at] = i, queue.push_back(at);
                    if (row[at] < 0) found = std::max(found, at);
                }
        };
        queue.clear();
        visit(int(start));
        for (std::size_t k = 0; k < queue.size() && found < 0; ++k) visit(row[queue[k]]);
        if (found < 0) {
            spare.push_back(start);
            continue;
        }
        while (found >= 0) std::swap(found, own[row[found] = reached_by[found]]);
        for (const int at : queue) reached_by[at] = -1;
    }
}

void Levels::find_free(const Index* gauge) {
    for (const int j : column) gauge_.push_back(std::uint8_t(gauge[j]));
    std::vector<std::uint8_t> held;
    for (Index l = 0; l < count(); ++l) {
        held.assign(1, 0);
        auto is_new = [&](Index k) {
            if (std::find(held.begin(), held.end(), gauge_[k]) != held.end()) return false;
            return held.push_back(gauge_[k]), true;
        };
        for (Index k = first[l]; k < first[l + 1]; ++k)
            if (row[k] < 0) is_new(k);
        for (Index k = first[l]; k < first[l + 1]; ++k) {
            const bool floats = is_new(k);
            if (floats) spare.push_back(row[k]);
            if (floats || row[k] < 0) free.push_back(int(k));
        }
    }
}

void Levels::start_of(const double* w, double* start) const {
    for (const int k : free) {
        const Index l = std::upper_bound(first.begin(), first.end(), k) - first.begin() - 1;
        double sum = 0;
        const int members = row[k] < 0 ? 0 : for_gauge(l, k, [&](Index member) { sum += w[column[member]]; });
        *start++ = members ? sum / members : w[column[k]];
    }
}

}  // namespace pilr
