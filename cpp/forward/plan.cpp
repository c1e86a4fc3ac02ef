#include "plan.hpp"

#include <climits>
#include <numeric>

#include "../levels/levels.hpp"

namespace pilr::forward {
namespace {

// Conditions and one-sided stencils may tie up to this many levels into one stage.
constexpr Index most_levels = 10;

void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

// The arrays of a pattern are read without checks from here on.
void check(const Term& term, Index unknowns) {
    const Stencil& s = term.stencil;
    require(term.jets > 0 && term.tapes[value].outputs.size() == 1 &&
                Index(term.tapes[partials].outputs.size()) == term.jets &&
                (term.law || term.tapes[sensitivities].outputs.size() == term.unknown.size()) &&
                Index(term.is_inertial.size()) == term.jets,
            "a tape has the wrong number of outputs");
    require(s.line_class.size == term.lines() && term.home.size == term.lines() && s.segments() > 0 &&
                s.entry_start.size == s.term_start.size,
            "malformed stencil");
    for (Index k = 0; k < s.segments(); ++k) require(s.segment_start[k] < s.segment_start[k + 1], "bad segments");
    for (const auto& [known, first, of_line, step] : term.unknown) {
        require(first >= 0 && first < unknowns && (step == 0 || step == 1) &&
                    (!of_line.size || of_line.size == term.lines()) && known < term.known.layout.size &&
                    (known < 0 || !(term.known.layout[known][1] || term.known.layout[known][2])),
                "no such unknown");
        for (Index line = 0; line < of_line.size; ++line)
            require(of_line[line] >= 0 && of_line[line] < unknowns - first - (s.length() - 1) * step,
                    "no such unknown");
    }
    for (Index line = 0; line < term.lines(); ++line)
        s.term_start.part(s.line_class[line] * s.segments(), s.segments() + 1);
    for (Index p = 0; p + 1 < s.term_start.size; ++p) {
        const Index first = s.term_start[p], count = s.term_start[p + 1] - first;
        const Index width = s.entry_start[p + 1] - s.entry_start[p];
        s.entry_offset.part(s.entry_start[p], width), s.term_weight.part(first, count),
            s.term_offset.part(first, count);
        for (Index t = first; t < first + count; ++t)
            require(s.term_jet[t] >= 0 && s.term_jet[t] < term.jets && s.term_entry[t] >= 0 && s.term_entry[t] < width,
                    "malformed stencil");
    }
}

bool is_polynomial(const Term& term) {
    constexpr Index divide = 3;  // the codes under it add and multiply
    const Tape& tape = term.tapes[value];
    std::vector<bool> varies(term.jets + term.known.layout.size + tape.constants.size());
    std::fill_n(varies.begin(), term.jets, true);
    for (const auto& [code, a, b] : tape.operations) {
        if (code >= divide && (varies[b] || (code > divide && varies[a]))) return false;
        varies.push_back(varies[a] || varies[b]);
    }
    return !term.law;
}

// The part of an array that belongs to a pattern.
template <class T>
Span<T> of_pattern(const Span<T>& values, const Span<Index>& start, Index pattern) {
    return {values.data + start.data[pattern], start.data[pattern + 1] - start.data[pattern]};
}

template <class T>
bool are_equal(const Span<T>& values, const Span<Index>& start, Index a, Index b, T shift = 0) {
    const Span<T> first = of_pattern(values, start, a), second = of_pattern(values, start, b);
    return std::equal(first.data, first.data + first.size, second.data, second.data + second.size,
                      [=](T x, T y) { return x == y + shift; });
}

}  // namespace

Plan::Plan(std::vector<Term> given_terms, Geometry given_geometry, Index unknowns, bool is_linear)
    : terms(std::move(given_terms)), geometry(std::move(given_geometry)), unknowns(unknowns), is_linear(is_linear) {
    const auto& first = geometry.first_node;
    require(geometry.fields > 0 && first.size() > 1 && !first[0] && geometry.rank.size > 0 &&
                std::adjacent_find(first.begin(), first.end(), std::greater_equal<>()) == first.end(),
            "every level must have nodes");
    require(geometry.nodes() < INT_MAX / geometry.fields, "there must be under 2^31 values");
    for (const Floating& gauge : geometry.gauges)
        require(gauge.field >= 0 && gauge.field < geometry.fields, "no such field");
    require(geometry.saddle.multiplier < geometry.fields && Index(geometry.saddle.axes.size()) == geometry.fields,
            "no such multiplier");
    Index ring_nodes = 1;
    for (const int size : geometry.torus) require(size > 0 && (ring_nodes *= size) < INT_MAX, "bad shape");
    for (Index l = 0; l < geometry.levels(); ++l) {
        require(geometry.torus.empty() || first[l + 1] - first[l] == ring_nodes, "a level has another shape");
        depth = std::max(depth, first[l + 1] - first[l]);
    }
    std::vector<std::vector<Index>> last;
    for (Term& term : terms) {
        check(term, unknowns);
        has_laws = has_laws || term.law;
        has_poles = has_poles || !is_polynomial(term);
        last.push_back(last_levels(term));
        term.first_row = sides;
        sides += term.lines() * term.stencil.length();
    }
    const bool is_square = sides == geometry.fields * geometry.nodes();
    if (!(is_square && cut(last))) stages.clear();
}

Plan::Value Plan::value_of(Index column) const {
    require(column >= 0 && column < geometry.fields * geometry.nodes(), "a stencil reaches outside the grid");
    Value value{0, column};
    while (value.node >= geometry.nodes()) ++value.field, value.node -= geometry.nodes();
    return value;
}

template <class Use>
void Plan::each_entry(const Term& term, Index line, Index segment, Use use) const {
    const Stencil& s = term.stencil;
    const Index anchor = s.line_anchor.data[line] + s.segment_start.data[segment];
    const Span<Index> offsets =
        of_pattern(s.entry_offset, s.entry_start, s.line_class.data[line] * s.segments() + segment);
    for (Index e = 0; e < offsets.size; ++e) {
        const auto [field, node] = value_of(anchor + offsets.data[e]);
        use(field, node);
    }
}

// That of each line. It also finds how far back the rows read.
std::vector<Index> Plan::last_levels(const Term& term) {
    std::vector<Index> last(term.lines());
    for (Index line = 0; line < term.lines(); ++line) {
        Index lowest = geometry.nodes() - 1, highest = 0;
        each_entry(term, line, 0,
                   [&](Index, Index node) { lowest = std::min(lowest, node), highest = std::max(highest, node); });
        last[line] = geometry.level_of(highest);
        depth = std::max(depth, geometry.first_node[last[line]] - geometry.first_node[geometry.level_of(lowest)]);
    }
    return last;
}

bool Plan::cut(const std::vector<std::vector<Index>>& last) {
    std::vector<Index> begin(terms.size()), end(terms.size());
    Index spare = 0, first_level = 0;
    for (Index level = 0; level < geometry.levels(); ++level) {
        for (std::size_t k = 0; k < terms.size(); ++k)
            for (; end[k] < terms[k].lines() && last[k][end[k]] == level; ++end[k]) spare += terms[k].stencil.length();
        spare -= geometry.fields * (geometry.first_node[level + 1] - geometry.first_node[level]);
        if (spare > 0 || level - first_level >= most_levels) return false;
        if (spare) continue;
        Stage stage{first_level, level + 1 - first_level, geometry.first_node[first_level], begin, nullptr, false};
        const bool is_repeat = !stages.empty() && repeats(stage, stages.back(), end);
        if (!(stage.layout = is_repeat ? stages.back().layout : laid_out(stage, end))) return false;
        stages.push_back(std::move(stage));
        begin = end, first_level = level + 1;
    }
    return !spare;
}

// Whether the rows are those of the stage before, moved on in time.
bool Plan::repeats(Stage& stage, const Stage& before, const std::vector<Index>& end) const {
    const Index shift = before.layout->nodes;
    if (stage.levels != before.levels ||
        geometry.first_node[stage.first_level + stage.levels] != stage.first_node + shift)
        return false;
    bool has_same_weights = true;
    for (std::size_t k = 0; k < terms.size(); ++k) {
        const Stencil& s = terms[k].stencil;
        const Index lines = end[k] - stage.first_line[k];
        if (lines != stage.first_line[k] - before.first_line[k]) return false;
        for (Index line = stage.first_line[k]; line < end[k]; ++line) {
            const Index lag = shift - (s.line_anchor.data[line] - s.line_anchor.data[line - lines]);
            Index a = s.line_class.data[line] * s.segments(), b = s.line_class.data[line - lines] * s.segments();
            for (Index left = a == b && !lag ? 0 : s.segments(); left--; ++a, ++b) {
                if (!are_equal(s.entry_offset, s.entry_start, a, b, lag)) return false;
                has_same_weights = has_same_weights && are_equal(s.term_weight, s.term_start, a, b) &&
                                   are_equal(s.term_jet, s.term_start, a, b) &&
                                   are_equal(s.term_entry, s.term_start, a, b);
            }
        }
    }
    stage.has_same_weights = has_same_weights;
    return true;
}

std::shared_ptr<const Layout> Plan::laid_out(const Stage& stage, const std::vector<Index>& end) const {
    auto layout = std::make_shared<Layout>();
    const Index nodes = geometry.first_node[stage.first_level + stage.levels] - stage.first_node;
    layout->nodes = int(nodes), layout->size = int(nodes * geometry.fields);
    int row = 0;
    for (int k = 0; k < int(terms.size()); ++k) {
        const Stencil& s = terms[k].stencil;
        layout->first_row.push_back(row);
        for (Index line = stage.first_line[k]; line < end[k]; ++line)
            for (int segment = 0; segment < s.segments(); ++segment) {
                const int count = int(s.segment_start[segment + 1] - s.segment_start[segment]);
                Run run{k,
                        int(line - stage.first_line[k]),
                        segment,
                        row,
                        count,
                        int(layout->columns.size()),
                        0,
                        0,
                        layout->entries};
                each_entry(terms[k], line, segment,
                           [&](Index, Index node) { run.own += node >= stage.first_node, ++run.width; });
                layout->columns.resize(run.entries + run.width);
                int next[] = {run.own, 0};
                each_entry(terms[k], line, segment, [&](Index field, Index node) {
                    const Index at = node - stage.first_node;
                    require(at >= -depth && at + count <= (at < 0 ? 0 : nodes), "a line leaves its level");
                    layout->places.push_back(next[at >= 0]++);
                    layout->columns[run.entries + layout->places.back()] =
                        int(at + (at < 0 ? (field + 1) * depth : field * nodes));
                });
                layout->runs.push_back(run);
                row += count, layout->entries += Index(count) * run.width,
                    layout->own_entries += Index(count) * run.own;
            }
    }
    layout->first_row.push_back(row);
    if (!match(*layout, stage)) return nullptr;
    for (const auto& [field, own, leaks] : geometry.gauges)
        for (Index l = 0; l < stage.levels; ++l) {
            const Index* node = &geometry.first_node[stage.first_level + l];
            Gauge gauge{int(field * nodes + node[0] - stage.first_node), int(node[1] - node[0]), leaks, {}};
            for (int j = leaks ? 0 : gauge.first; j < (leaks ? layout->size : gauge.first + gauge.count); ++j) {
                const int i = layout->row_at[layout->slot_of_column[j]];
                const auto& firsts = layout->first_row;
                const auto term = std::upper_bound(firsts.begin(), firsts.end(), i) - firsts.begin() - 1;
                if (std::count(own.begin(), own.end(), term)) gauge.rows.push_back(i);
            }
            layout->gauges.push_back(std::move(gauge));
        }
    return layout;
}

// Gives each row a slot. False if the rows cannot set all the values.
bool Plan::match(Layout& layout, const Stage& stage) const {
    auto rank_of = [&](Value value) {
        return geometry.rank[value.node % geometry.rank.size] * geometry.fields + value.field;
    };
    std::vector<Index> start{0}, home, rank, zeros(layout.size);
    std::vector<int> columns;
    for (Index field = 0; field < geometry.fields; ++field)
        for (Index node = 0; node < layout.nodes; ++node) rank.push_back(rank_of({field, stage.first_node + node}));
    for (const Run& run : layout.runs) {
        const Term& term = terms[run.term];
        const Index first = term.home[stage.first_line[run.term] + run.line] + term.stencil.segment_start[run.segment];
        for (int i = 0; i < run.count; ++i) {
            for (int e = 0; e < run.own; ++e) columns.push_back(layout.columns[run.entries + e] + i);
            start.push_back(Index(columns.size()));
            home.push_back(rank_of(value_of(first + i)));
        }
    }
    const Levels matched({layout.size, layout.size, start.data(), columns.data(), nullptr},
                         {zeros.data(), rank.data(), zeros.data(), home.data()});
    if (!matched.free.empty()) return false;
    layout.row_at = matched.row, layout.column_at = matched.column, layout.slot_of_column = matched.slot;
    layout.slot_of_row.resize(layout.size);
    for (int slot = 0; slot < layout.size; ++slot) {
        const int row = layout.row_at[slot];
        layout.slot_of_row[row] = slot;
        for (Index e = start[row]; e < start[row + 1]; ++e) {
            layout.below = std::max(layout.below, slot - matched.slot[columns[e]]);
            layout.above = std::max(layout.above, matched.slot[columns[e]] - slot);
        }
    }
    return true;
}

Readings Plan::sorted(const Csr& rows) const {
    require(rows.cols == geometry.fields * geometry.nodes() && !stages.empty(), "the rows do not read this grid");
    const Index count = rows.start[rows.rows];
    Readings readings{rows.rows, std::vector<Index>(stages.size() + 2), std::vector<Readings::Entry>(count)};
    std::vector<int> stage_of(count);
    auto stage = stages.begin();
    for (Index e = 0; e < count; ++e) {
        const Index node = value_of(rows.column[e]).node;
        if (node < stage->first_node || node >= stage->first_node + stage->layout->nodes)
            stage = std::partition_point(stages.begin(), stages.end(),
                                         [&](const Stage& s) { return s.first_node <= node; }) -
                    1;
        ++readings.start[(stage_of[e] = int(stage - stages.begin())) + 2];
    }
    std::partial_sum(readings.start.begin(), readings.start.end(), readings.start.begin());
    for (Index i = 0; i < rows.rows; ++i)
        for (Index e = rows.start[i]; e < rows.start[i + 1]; ++e) {
            const Stage& own = stages[stage_of[e]];
            const auto [field, node] = value_of(rows.column[e]);
            readings.entries[readings.start[stage_of[e] + 1]++] = {
                int(i), int(field * own.layout->nodes + node - own.first_node), rows.value[e]};
        }
    return readings;
}

}  // namespace pilr::forward
