#include "levels.hpp"

#include <array>
#include <numeric>
#include <stdexcept>

namespace pilr {
namespace {

// A thread sweeps up to this many columns at a time, so that two levels of them stay in its cache. A narrow basis is
// cut finer, to give a second thread its share.
constexpr Index part_width = 64;
// Ctrl-C is looked for once in so many levels.
constexpr Index levels_between_polls = 64;

PILR_CLONES bool factored(Band& band) { return band.factor(); }

}  // namespace

Levels::Levels(const Csr& d, const Index* level, const Index* rank)
    : rows(d.rows), columns(d.cols), row_level(d.rows), column_(d.cols), position_(d.cols) {
    const auto [least, most] = std::minmax_element(level, level + columns);
    if (*least < 0 || *most >= columns) throw std::invalid_argument("a level is out of range");
    const Index levels = *most + 1;
    first_.assign(levels + 1, 0);
    std::vector<Index> spare(levels);
    for (Index j = 0; j < columns; ++j) ++first_[level[j] + 1], --spare[level[j]];
    for (Index i = 0; i < rows; ++i) {
        for (Index e = d.start[i]; e < d.start[i + 1]; ++e) row_level[i] = std::max(row_level[i], level[d.column[e]]);
        ++spare[row_level[i]];
    }
    for (head = levels; head > 1 && !spare[head - 1];) --head;
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    std::vector<Index> next(first_);
    for (Index j = 0; j < columns; ++j) column_[next[level[j]]++] = int(j);
    for (Index l = head; l < levels; ++l)
        std::sort(column_.begin() + first_[l], column_.begin() + first_[l + 1],
                  [&](int a, int b) { return std::pair(rank[a], a) < std::pair(rank[b], b); });
    for (Index k = 0; k < columns; ++k) position_[column_[k]] = int(k);
}

bool Levels::factor(const Csr& d, double most, Team& team) {
    const Index levels = Index(first_.size()) - 1;
    is_factored_ = false;
    row_.assign(columns, 0), start_.assign(columns + 1, 0), band_of_.assign(levels, 0);
    earlier_.clear(), weight_.clear(), bands_.clear();
    earlier_.reserve(d.start[rows]), weight_.reserve(d.start[rows]);
    std::vector<Index> next(first_);
    for (Index i = 0; i < rows; ++i)
        if (row_level[i] >= head) row_[next[row_level[i]]++] = int(i);
    std::vector<std::array<int, 4>> spans;
    Band matrix, previous;
    double entries = 0;
    for (Index l = head; l < levels; ++l) {
        if (l % levels_between_polls == 0) team.poll();
        const int first = int(first_[l]), size = int(first_[l + 1]) - first;
        spans.clear();
        for (int k = 0; k < size; ++k) {
            const int i = row_[first + k];
            int low = size - 1, high = 0;
            for (Index e = d.start[i]; e < d.start[i + 1]; ++e)
                if (const int at = position_[d.column[e]] - first; at >= 0) {
                    if (at >= size) throw std::invalid_argument("the matrix has changed");
                    low = std::min(low, at), high = std::max(high, at);
                }
            spans.push_back({low + (high - low) / 2, high, low, i});
        }
        std::sort(spans.begin(), spans.end());
        int below = 0, above = 0;
        for (int k = 0; k < size; ++k)
            below = std::max(below, k - spans[k][2]), above = std::max(above, spans[k][1] - k);
        const double needed = double(size) * (2.0 * below + above + 1);
        if (!size || entries + needed > most) return false;
        matrix.zero(size, below, above);
        for (int k = 0; k < size; ++k) {
            const int i = row_[first + k] = spans[k][3];
            for (Index e = d.start[i]; e < d.start[i + 1]; ++e)
                if (const int at = position_[d.column[e]] - first; at >= 0)
                    matrix.row(k)[at] += d.value[e];
                else if (d.value[e])
                    earlier_.push_back(d.column[e]), weight_.push_back(d.value[e]);
            start_[first + k + 1] = Index(earlier_.size());
        }
        if (bands_.empty() || !(matrix == previous)) {
            previous = matrix;
            bands_.push_back(matrix), entries += needed;
            if (!factored(bands_.back())) return false;
        }
        band_of_[l] = int(bands_.size()) - 1;
    }
    return is_factored_ = true;
}

PILR_CLONES void Levels::sweep_part(double* x, const double* sides, Index count, Index first, Index width) const {
    std::vector<double> work;
    for (Index l = head; l + 1 < Index(first_.size()); ++l) {
        const Index begin = first_[l], size = first_[l + 1] - begin;
        work.assign(size * width, 0.0);
        for (Index k = 0; k < size; ++k) {
            double* row = &work[k * width];
            if (sides) std::copy_n(sides + row_[begin + k] * count + first, width, row);
            for (Index e = start_[begin + k]; e < start_[begin + k + 1]; ++e)
                axpy(-weight_[e], x + earlier_[e] * count + first, row, width);
        }
        bands_[band_of_[l]].solve(work.data(), width);
        for (Index k = 0; k < size; ++k) std::copy_n(&work[k * width], width, x + column_[begin + k] * count + first);
    }
}

void Levels::sweep(double* x, const double* sides, Index count, Team& team) const {
    const Index width = count > 2 * part_width ? part_width : part_width / 4 * (1 + (count > part_width / 2));
    team.run((count + width - 1) / width, [&](Index part, int) {
        sweep_part(x, sides, count, part * width, std::min(width, count - part * width));
    });
}

PILR_CLONES void Levels::sweep_back(double* x, Index count) const {
    FlushSubnormals flush;
    std::vector<double> work;
    for (Index l = Index(first_.size()) - 2; l >= head; --l) {
        const Index begin = first_[l], size = first_[l + 1] - begin;
        work.resize(size * count);
        for (Index k = 0; k < size; ++k) std::copy_n(x + column_[begin + k] * count, count, &work[k * count]);
        bands_[band_of_[l]].solve_transposed(work.data(), count);
        for (Index k = 0; k < size; ++k)
            for (Index e = start_[begin + k]; e < start_[begin + k + 1]; ++e)
                axpy(-weight_[e], &work[k * count], x + earlier_[e] * count, count);
    }
}

PILR_CLONES void product(const Csr& a, const double* x, Index count, double* out) {
    for (Index i = 0; i < a.rows; ++i, out += count) {
        std::fill_n(out, count, 0.0);
        for (Index e = a.start[i]; e < a.start[i + 1]; ++e) axpy(a.value[e], x + a.column[e] * count, out, count);
    }
}

}  // namespace pilr
