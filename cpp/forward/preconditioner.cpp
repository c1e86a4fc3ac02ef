#include "preconditioner.hpp"

#include <list>

namespace pilr::forward {
namespace {

// A band is narrow up to this many diagonals for each entry of a row.
constexpr int narrow = 6;
// A factor of a wide stage has up to this many entries (400 MB).
constexpr double most_entries = 5e7;
// A factor takes the place of so many iterations, if it has no more than that many times the matrix's entries.
constexpr int slow = 4;
constexpr double most_fill = 20;
// An elliptic level of up to so many nodes is factored. An incomplete factor would hide its smooth errors.
constexpr int few_nodes = 1000;
// The level of a gauge is tied by about this share of the stiffness of its longest wave. Less would leave more
// rounding.
constexpr double tied = 1e-3;
// A row does not feel that level if its entries cancel to this share.
constexpr double cancelled = 1e-9;

bool is_narrow(const Layout& layout) {
    return Index(layout.below + layout.above) * layout.size <= narrow * layout.own_entries;
}

// P with each entry times the identity of this size.
struct Blocked {
    std::vector<Index> start{0};
    std::vector<int> column;
    std::vector<double> value;

    Csr of(const Csr& p, int block) {
        for (Index i = 0; i < p.rows * block; ++i, start.push_back(Index(column.size())))
            for (Index e = p.start[i / block]; e < p.start[i / block + 1]; ++e)
                column.push_back(p.column[e] * block + int(i % block)), value.push_back(p.value[e]);
        return {p.rows * block, p.cols * block, start.data(), column.data(), value.data()};
    }
};

// The interpolations for a matrix of this size, whose arrays the `blocked` keep. There are none if it does not fit.
std::vector<Csr> interpolations(const Geometry& geometry, int size, std::list<Blocked>& blocked) {
    const std::vector<Csr>& coarser = geometry.coarser();
    std::vector<Csr> found;
    for (std::size_t k = 0; k < coarser.size() && size % coarser[0].rows == 0; ++k)
        found.push_back(blocked.emplace_back().of(coarser[k], int(size / coarser[0].rows)));
    return found;
}

int levels_of(const Jacobian& jacobian) {
    return jacobian.layout->nodes % jacobian.stage->levels ? 1 : int(jacobian.stage->levels);
}

// A shift of the diagonal makes a gauge's rows regular. The level that it then gives stands for a uniform source.
template <class Diagonal>
void tie_gauges(const Layout& layout, Diagonal diagonal) {
    const double length = double(layout.size) / std::max({layout.below, layout.above, 1});
    for (const Gauge& gauge : layout.gauges) {
        if (gauge.leaks) continue;
        double total = 0;
        for (const int i : gauge.rows) total += diagonal(layout.slot_of_row[i]);
        for (const int i : gauge.rows)
            diagonal(layout.slot_of_row[i]) += tied * total / gauge.count / (length * length);
    }
}

double& diagonal_of(Rows& a, int i) {
    return a.value[std::find(&a.column[a.start[i]], a.column.data() + a.start[i + 1], i) - a.column.data()];
}

// The own entries, by slots. Where a stage has several levels, those of each node are strongly coupled. So an entry
// for one of them brings zeros for the others, which an incomplete factor can fill. A `whole` factor has
// the pattern of the layout instead.
Rows rows_of(const Jacobian& jacobian, bool is_whole = false) {
    const Layout& layout = *jacobian.layout;
    const int levels = is_whole ? 1 : levels_of(jacobian);
    std::vector<const Run*> run_of;
    for (const Run& run : layout.runs) run_of.insert(run_of.end(), run.count, &run);
    Rows a;
    std::vector<std::pair<int, double>> entries;
    for (int slot = 0; slot < layout.size; ++slot, a.end_row()) {
        const Run& run = *run_of[layout.row_at[slot]];
        const int i = layout.row_at[slot] - run.row;
        entries.clear();
        for (int e = 0; e < run.own; ++e) {
            const int at = layout.slot_of_column[layout.columns[run.entries + e] + i];
            const double value = jacobian.values[run.at + Index(e) * run.count + i];
            for (int other = at - at % levels; other < at - at % levels + levels && (value || at == slot || is_whole);
                 ++other)
                entries.emplace_back(other, other == at ? value : 0);
        }
        std::sort(entries.begin(), entries.end());
        for (std::size_t e = 0; e < entries.size(); ++e)
            if (e && entries[e].first == entries[e - 1].first)
                a.value.back() += entries[e].second;
            else
                a.add(entries[e].first, entries[e].second);
    }
    tie_gauges(layout, [&](int slot) -> double& { return diagonal_of(a, slot); });
    return a;
}

}  // namespace

bool Preconditioner::refresh(const Jacobian& jacobian) {
    if (is_fresh(jacobian)) return excess_ = 0, true;
    const Layout& layout = *jacobian.layout;
    if (layout_ != &layout) {
        // A wide stage goes on with the kind that the one before it needed.
        const bool goes_on = layout_ && !is_narrow(*layout_) && layout_->size == layout.size;
        kind_ = is_narrow(layout) ? band : goes_on ? kind_ : circulant;
    }
    return make(jacobian);
}

bool Preconditioner::strengthen(const Jacobian& jacobian) {
    if (!is_fresh(jacobian)) return refresh(jacobian);
    ++kind_;
    return make(jacobian);
}

void Preconditioner::count(const Jacobian& jacobian, int iterations, int solves) {
    const bool is_slow = kind_ > circulant && kind_ < frontal && iterations >= slow * solves;
    if (plan_.is_linear && is_slow && is_fresh(jacobian) && ++slow_stages_ == 2 &&
        factor_fronts(jacobian, std::min(most_entries, most_fill * layout_->own_entries)))
        kind_ = frontal;
    least_ = std::min(least_, iterations);
    excess_ += iterations - least_;
}

void Preconditioner::find_sources(const Jacobian& jacobian) {
    sources_.clear();
    for (const Gauge& gauge : layout_->gauges) {
        std::vector<double> sums(layout_->size, !gauge.leaks), sizes(layout_->size);
        if (gauge.leaks)
            jacobian.each_own([&](int i, int j, double value) {
                if (j >= gauge.first && j < gauge.first + gauge.count) sums[i] += value, sizes[i] += std::abs(value);
            });
        auto& source = sources_.emplace_back();
        double norm = 0;
        for (const int i : gauge.rows)
            if (std::abs(sums[i]) > cancelled * sizes[i])
                source.emplace_back(i, sums[i]), norm = std::hypot(norm, sums[i]);
        for (auto& entry : source) entry.second /= norm;
    }
}

bool Preconditioner::make(const Jacobian& jacobian) {
    const Layout& layout = *(layout_ = jacobian.layout);
    const Geometry& geometry = plan_.geometry;
    version_ = jacobian.version, least_ = std::numeric_limits<int>::max(), excess_ = slow_stages_ = 0;
    find_sources(jacobian);
    const bool is_small = layout.nodes <= few_nodes * jacobian.stage->levels;
    for (; kind_ < none; ++kind_) {
        if (kind_ == circulant && !geometry.torus.empty()) {
            if (!circulant_) circulant_.emplace(geometry.torus, geometry.saddle.axes);
            column_of_row_.resize(layout.size);
            for (int i = 0; i < layout.size; ++i) column_of_row_[i] = layout.column_at[layout.slot_of_row[i]];
            if (circulant_->factor(jacobian)) return true;
        }
        if (geometry.is_elliptic && (kind_ == incomplete || (kind_ < frontal && is_small))) continue;
        if ((kind_ == incomplete || kind_ == multigrid) && !geometry.saddle && prepare_cycles(jacobian)) return true;
        if (kind_ == schur && geometry.saddle && prepare_blocks(jacobian)) return true;
        if (kind_ == frontal && factor_fronts(jacobian, most_entries)) return true;
        const double entries = double(layout.size) * (2 * layout.below + layout.above + 1);
        if (kind_ == band && (is_narrow(layout) || entries <= most_entries) && PILR_WIDEST(factor_band(jacobian)))
            return true;
    }
    layout_ = nullptr;
    return false;
}

PILR_INLINE bool Preconditioner::factor_band(const Jacobian& jacobian) {
    const Layout& layout = *layout_;
    const int *row = layout.slot_of_row.data(), *column = layout.slot_of_column.data();
    band_.zero(layout.size, layout.below, layout.above);
    jacobian.each_own([&](int i, int j, double value) { band_.row(row[i])[column[j]] = value; });
    tie_gauges(layout, [&](int slot) -> double& { return band_.row(slot)[slot]; });
    return band_.factor();
}

bool Preconditioner::prepare_cycles(const Jacobian& jacobian) {
    std::list<Blocked> blocked;
    const auto coarser =
        kind_ == multigrid ? interpolations(plan_.geometry, layout_->size, blocked) : std::vector<Csr>();
    return (kind_ != multigrid || !coarser.empty()) && cycles_.prepare(rows_of(jacobian), coarser);
}

bool Preconditioner::prepare_blocks(const Jacobian& jacobian) {
    std::list<Blocked> blocked;
    std::vector<int> fields;
    for (const int column : layout_->column_at) fields.push_back(column / layout_->nodes);
    return schur_.prepare(rows_of(jacobian), fields, int(plan_.geometry.saddle.multiplier), levels_of(jacobian),
                          [&](int size) { return interpolations(plan_.geometry, size, blocked); });
}

bool Preconditioner::factor_fronts(const Jacobian& jacobian, double most) {
    std::shared_ptr<const Tree> tree = std::atomic_load(&layout_->tree);
    lu_.reset();
    if (tree && 2 * tree->entries > most) return false;
    Rows a = rows_of(jacobian, true);
    Team alone;
    if (const std::vector<Index> start(a.start.begin(), a.start.end()); !tree) {
        tree = FrontalLU::tree_of({a.size(), a.size(), start.data(), a.column.data(), nullptr}, nullptr, 0, alone);
        std::atomic_store(&layout_->tree, tree);
    }
    if (2 * tree->entries > most) return false;
    const Saddle& saddle = plan_.geometry.saddle;
    auto unit = [&](int slot) {
        return layout_->column_at[slot] / layout_->nodes == saddle.multiplier ? saddle.ratio : 1;
    };
    scales_.resize(a.size());
    for (int i = 0; i < a.size(); ++i) {  // pivots are chosen among rows of like size
        double size = std::numeric_limits<double>::min();
        for (int e = a.start[i]; e < a.start[i + 1]; ++e)
            size = std::max(size, std::abs(a.value[e]) * unit(a.column[e]));
        for (int e = a.start[i]; e < a.start[i + 1]; ++e) a.value[e] /= size;
        scales_[i] = 1 / size;
    }
    lu_ = std::make_unique<FrontalLU>(tree, a.value.data(), alone);
    return !lu_->singular;
}

}  // namespace pilr::forward
