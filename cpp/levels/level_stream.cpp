// Many sweeps at once. Each thread advances panels of columns through a block of levels. The rows of L that end in the
// block are then applied, a chunk at a time, and their products summed while they are in cache.
#include <numeric>

#include "../common/crew.hpp"
#include "level_factors.hpp"

namespace pilr {
namespace {

constexpr int panel_width = 16;
// A block has about this many entries, so that it fits in a core's cache.
constexpr Index block_entries = 1 << 17;
// The rows of L are sorted into blocks in tasks of this many.
constexpr Index task_rows = 1 << 15;
constexpr int chunk_rows = 128;
// The Gram matrix is summed in up to this many parts, whatever the threads, and those have up to that many entries.
constexpr Index most_parts = 16;
constexpr Index part_entries = 1 << 20;

// One row of a panel, in registers of this width.
template <int Width>
struct Panel {
    static constexpr int parts = panel_width / Width;
    typename Lanes<Width>::Vector part[parts];

    PILR_INLINE Panel& operator+=(const Panel& other) {
        for (int k = 0; k < parts; ++k) part[k] += other.part[k];
        return *this;
    }
    PILR_INLINE Panel& operator-=(const Panel& other) {
        for (int k = 0; k < parts; ++k) part[k] -= other.part[k];
        return *this;
    }
    PILR_INLINE friend Panel operator-(Panel a, const Panel& b) { return a -= b; }
    PILR_INLINE friend Panel operator*(double factor, Panel a) {
        for (int k = 0; k < parts; ++k) a.part[k] *= factor;
        return a;
    }
};

// Items in the order of their buckets.
template <class Item>
struct Buckets {
    std::vector<Index> start;
    std::vector<Item> items;

    Buckets() = default;

    // `each` calls its argument with every bucket and item.
    template <class Each>
    Buckets(Index count, Each each) : start(count + 2) {
        each([&](Index bucket, const Item&) { ++start[bucket + 2]; });
        std::partial_sum(start.begin(), start.end(), start.begin());
        items.resize(start.back());
        each([&](Index bucket, const Item& item) { items[start[bucket + 1]++] = item; });
    }
};

struct Entry {
    int row, slot;
    double value;
};

}  // namespace

class Stream {
public:
    Stream(const LevelFactors& factors, const double* starts, Index count, const Csr& a, const Csr* l, Team& team)
        : factors_(factors), plan_(*factors.levels), starts_(starts), count_(count), l_(l), team_(team) {
        panels_ = (count + panel_width - 1) / panel_width, width_ = panels_ * panel_width;
        std::vector<int> block_of(plan_.columns);
        for (Index level = 0; level < plan_.count(); ++level) {
            if (!level || (plan_.first[level] - plan_.first[blocks_.back()]) * width_ >= block_entries)
                blocks_.push_back(level);
            std::fill(block_of.begin() + plan_.first[level], block_of.begin() + plan_.first[level + 1],
                      int(blocks_.size()) - 1);
        }
        const Index blocks = Index(blocks_.size());
        blocks_.push_back(plan_.count());
        entries_ = Buckets<Entry>(blocks, [&](auto take) {
            for (int i = 0; i < a.rows; ++i)
                for (Index e = a.start[i]; e < a.start[i + 1]; ++e)
                    take(block_of[plan_.slot[a.column[e]]], Entry{i, plan_.slot[a.column[e]], a.value[e]});
        });
        Index reach = l ? std::max(factors.reach_, sort_rows(block_of)) : factors.reach_;
        for (Index b = 0; b < blocks; ++b) reach = std::max(reach, slot_at(b + 1) - slot_at(b));
        mask_ = ring_size(reach) - 1;
        stride_ = (mask_ + 1 + 5) * panel_width;  // the spare rows keep the panels out of each other's cache sets
        scratch_ = std::max(factors.scratch_ * panel_width, chunk_rows * width_);
        parts_ = std::clamp<Index>(part_entries / (width_ * width_), 2, most_parts);
        rings_.reserve(panels_ * stride_), work_.reserve(std::min<Index>(team.threads(), panels_ + parts_) * scratch_);
        seen_.assign(a.rows * width_, 0.0), grams_.assign(l ? parts_ * width_ * width_ : 0, 0.0);
        seen_rows_ = a.rows;
    }

    void run(double* seen, double* gram) {
        const Index blocks = Index(blocks_.size()) - 1;
        Crew::gather(team_, std::max(panels_, l_ ? parts_ : 0), [&](Crew& crew) {
            for (Index b = 0; b < blocks; ++b) {
                const Index rows = l_ ? rows_.start[b + 1] - rows_.start[b] : 0;
                const Index parts = std::min(parts_, (rows + chunk_rows - 1) / chunk_rows);
                crew.run(panels_, [&](Index panel, int worker) { PILR_WIDEST(advance_panel(b, panel, worker)); });
                crew.run(parts, [&](Index part, int worker) { PILR_WIDEST(sum_part(b, part, parts, worker)); });
                team_.poll();
            }
        });
        for (Index i = 0; i < seen_rows_; ++i)
            for (Index c = 0; c < count_; ++c)
                seen[i * count_ + c] = seen_[(c / panel_width * seen_rows_ + i) * panel_width + c % panel_width];
        for (Index i = 0; l_ && i < count_; ++i)
            for (Index j = 0; j <= i; ++j) {
                double sum = 0;
                for (Index part = 0; part < parts_; ++part) sum += grams_[(part * width_ + i) * width_ + j];
                gram[i * count_ + j] = gram[j * count_ + i] = sum;
            }
    }

private:
    Index slot_at(Index block) const { return plan_.first[blocks_[block]]; }

    // Gives the most slots from the first entry of a row to the end of its block.
    Index sort_rows(const std::vector<int>& block_of) {
        const Index tasks = (l_->rows + task_rows - 1) / task_rows;
        std::vector<int> block_of_row(l_->rows);
        std::vector<Index> reaches(tasks + 1);
        team_.run(tasks, [&](Index task, int) {
            Index reach = 0;
            for (Index i = task * task_rows; i < std::min(l_->rows, (task + 1) * task_rows); ++i) {
                int low = int(plan_.columns), high = 0;
                for (Index e = l_->start[i]; e < l_->start[i + 1]; ++e)
                    low = std::min(low, plan_.slot[l_->column[e]]), high = std::max(high, plan_.slot[l_->column[e]]);
                block_of_row[i] = block_of[high];
                reach = std::max(reach, slot_at(block_of[high] + 1) - low);
            }
            reaches[task] = reach;
        });
        rows_ = Buckets<int>(Index(blocks_.size()) - 1, [&](auto take) {
            for (int i = 0; i < l_->rows; ++i) take(block_of_row[i], i);
        });
        return *std::max_element(reaches.begin(), reaches.end());
    }

    template <class T>
    PILR_INLINE void advance(Index block, Index panel, T* work) {
        T* x = reinterpret_cast<T*>(rings_.data() + panel * stride_);
        const double* starts = starts_ + panel * panel_width * factors_.width();
        const int count = int(std::min<Index>(panel_width, count_ - panel * panel_width));
        for (Index l = blocks_[block]; l < blocks_[block + 1]; ++l) {
            std::fill_n(work, plan_.first[l + 1] - plan_.first[l], T{});
            factors_.advance(l, starts, count, x, mask_, work, 1);
        }
        T* seen = reinterpret_cast<T*>(seen_.data()) + panel * seen_rows_;
        for (Index e = entries_.start[block]; e < entries_.start[block + 1]; ++e) {
            const Entry& entry = entries_.items[e];
            seen[entry.row] += entry.value * x[entry.slot & mask_];
        }
    }

    // Adds the products of `Tile` columns of one panel with all of another, which takes that many rows in registers.
    template <int Tile, class T>
    PILR_INLINE void add_tile(const double* left, const T* right, int rows, double* gram) const {
        T sums[Tile] = {};
        for (int r = 0; r < rows; ++r, left += panel_width)
#pragma GCC unroll 8
            for (int k = 0; k < Tile; ++k) sums[k] += left[k] * right[r];
#pragma GCC unroll 8
        for (int k = 0; k < Tile; ++k) *reinterpret_cast<T*>(gram + k * width_) += sums[k];
    }

    template <int Tile, class T>
    PILR_INLINE void sum(Index block, Index part, Index parts, T* chunk) {
        const Index first = rows_.start[block], total = rows_.start[block + 1] - first;
        const Index end = first + total * (part + 1) / parts;
        double* gram = &grams_[part * width_ * width_];
        std::vector<Entry> entries;
        for (Index begin = first + total * part / parts; begin < end; begin += chunk_rows) {
            const int rows = int(std::min<Index>(chunk_rows, end - begin));
            int start[chunk_rows + 1] = {};
            const int* chosen = &rows_.items[begin];
            for (int r = 0; r < rows; ++r)
                start[r + 1] = start[r] + int(l_->start[chosen[r] + 1] - l_->start[chosen[r]]);
            if (int(entries.size()) < start[rows]) entries.resize(start[rows]);
            for (int r = 0; r < rows; ++r)
                for (Index k = start[r], e = l_->start[chosen[r]]; k < start[r + 1]; ++k, ++e)
                    entries[k].slot = int(plan_.slot[l_->column[e]] & mask_), entries[k].value = l_->value[e];
            for (Index panel = 0; panel < panels_; ++panel) {
                const T* x = reinterpret_cast<const T*>(rings_.data() + panel * stride_);
                for (int r = 0; r < rows; ++r) {
                    T row{};
                    for (int e = start[r]; e < start[r + 1]; ++e) row += entries[e].value * x[entries[e].slot];
                    chunk[panel * chunk_rows + r] = row;
                }
            }
            for (Index i = 0; i < count_; i += Tile) {
                const double* left = reinterpret_cast<const double*>(chunk + i / panel_width * chunk_rows);
                for (Index j = 0; j <= i; j += panel_width)
                    add_tile<Tile>(left + i % panel_width, chunk + j / panel_width * chunk_rows, rows,
                                   gram + i * width_ + j);
            }
            team_.poll();
        }
    }

    PILR_INLINE void advance_panel(Index block, Index panel, int worker) {
        double* work = work_.data() + worker * scratch_;
        has_avx512() ? advance(block, panel, reinterpret_cast<Panel<8>*>(work))
                     : advance(block, panel, reinterpret_cast<Panel<4>*>(work));
    }

    PILR_INLINE void sum_part(Index block, Index part, Index parts, int worker) {
        double* work = work_.data() + worker * scratch_;
        has_avx512() ? sum<8>(block, part, parts, reinterpret_cast<Panel<8>*>(work))
                     : sum<2>(block, part, parts, reinterpret_cast<Panel<4>*>(work));
    }

    const LevelFactors& factors_;
    const Levels& plan_;
    const double* starts_;
    Index count_;
    const Csr* l_;
    Team& team_;
    Index panels_, width_, parts_, mask_, stride_, scratch_, seen_rows_;
    std::vector<Index> blocks_;  // the first level of each
    Buckets<Entry> entries_;     // of A, by block
    Buckets<int> rows_;          // of L, by the block in which they end
    Buffer rings_, work_;        // for each panel, and for each worker
    std::vector<double> seen_, grams_;
};

void LevelFactors::stream(const double* starts, Index count, const Csr& a, const Csr* l, double* seen, double* gram,
                          Team& team) const {
    Stream(*this, starts, count, a, l, team).run(seen, gram);
}

}  // namespace pilr
