// The plan of a Stepper: its input is checked, and its rows are cut into banded stages.
#include "stepper.hpp"

#include <climits>
#include <numeric>
#include <stdexcept>
#include <tuple>

namespace pilr {
namespace {

void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

bool within(Index k, std::size_t size) { return k >= 0 && std::size_t(k) < size; }

void check(const Tape& tape, std::size_t inputs, std::size_t outputs) {
    std::size_t registers = inputs + tape.constants.size();
    for (const auto& [code, a, b] : tape.operations) {
        require(within(code, Machine::codes) && within(a, registers) && within(b, registers), "malformed tape");
        ++registers;
    }
    require(tape.outputs.size() == outputs, "a tape has the wrong number of outputs");
    for (Index k : tape.outputs) require(within(k, registers), "malformed tape");
}

void check(const Term& term, Index parameters) {
    const std::size_t inputs = term.jets() + term.layout.size(), weights = term.term_weight.size();
    check(term.gradient, inputs, 1 + term.jets());
    check(term.sensitivities, inputs, term.unknown.size());
    for (const auto& [known, parameter] : term.unknown)
        require(within(known, term.layout.size()) && within(parameter, parameters), "no such parameter");
    for (const auto* cuts : {&term.segment_start, &term.term_start})
        require(!cuts->empty() && cuts->front() == 0 && std::is_sorted(cuts->begin(), cuts->end()), "bad cuts");
    const std::size_t used = term.term_start.back();
    require(used <= weights && used <= term.term_jet.size() && used <= term.term_offset.size() &&
                term.line_anchor.size() == term.line_class.size(),
            "malformed stencil");
    for (std::size_t t = 0; t < used; ++t) require(within(term.term_jet[t], term.jets()), "no such jet");
    const Index lines = Index(term.line_anchor.size()), length = term.segment_start.back();
    for (const auto& [at, by_line, by_place] : term.layout)
        require(
            within(at, term.known.size()) && by_line >= 0 && by_place >= 0 &&
                (!lines || !length || within(at + (lines - 1) * by_line + (length - 1) * by_place, term.known.size())),
            "a known value lies outside its array");
}

}  // namespace

Stepper::Stepper(std::vector<Term> given_terms, std::vector<Column> given_columns, Index parameters, bool is_linear)
    : terms(std::move(given_terms)), columns(std::move(given_columns)), parameters(parameters), is_linear(is_linear) {
    require(!columns.empty() && columns.size() < INT_MAX && parameters >= 0, "there must be 1 to 2^31 columns");
    for (const Column& column : columns) {
        require(within(column.level, columns.size()) && within(column.field, columns.size()) &&
                    within(column.earlier + 1, columns.size() + 1),
                "malformed columns");
        fields = std::max(fields, column.field + 1);
    }
    rows.reserve(columns.size());
    for (int k = 0; k < int(terms.size()); ++k) check(terms[k], parameters), list_rows(k);
    if (rows.size() == columns.size()) cut();
}

void Stepper::list_rows(int k) {
    const Term& term = terms[k];
    const Index segments = Index(term.segment_start.size()) - 1;
    for (Index line = 0; line < Index(term.line_anchor.size()); ++line)
        for (Index segment = 0; segment < segments; ++segment) {
            const Index pattern = term.line_class[line] * segments + segment;
            require(within(pattern, term.term_start.size() - 1), "no such pattern");
            for (Index place = term.segment_start[segment]; place < term.segment_start[segment + 1]; ++place) {
                Row row{pattern, term.line_anchor[line] + place, line, place, k, 0};
                each_weight(row, [&](Index, Index column, double) {
                    require(within(column, columns.size()), "a stencil reaches outside the grid");
                    row.slot = std::max(row.slot, int(columns[column].level));  // until the stages are cut
                });
                rows.push_back(row);
            }
        }
}

void Stepper::cut() {
    Index levels = 0;
    for (const Column& column : columns) levels = std::max(levels, column.level + 1);
    std::vector<Index> spare(levels), width(levels), stage_of(levels);
    for (const Row& row : rows) ++spare[row.slot];
    for (const Column& column : columns) --spare[column.level], ++width[column.level];
    Index balance = 0, first = 0, size = 0;
    for (Index level = 0; level < levels; ++level) {
        balance += spare[level], size += width[level];
        if (balance > 0) return stages.clear();
        stage_of[level] = Index(stages.size());
        if (balance || !size) continue;
        stages.push_back({first, level + 1, int(size), 0, 0});
        first += size, size = 0;
    }

    std::vector<Index> filled(stages.size());
    std::vector<Row> sorted(rows.size());
    for (const Row& row : rows) sorted[stages[stage_of[row.slot]].first + filled[stage_of[row.slot]]++] = row;
    rows = std::move(sorted);
    order.resize(columns.size()), position.resize(columns.size());
    for (Index j = Index(columns.size()); j--;)
        order[stages[stage_of[columns[j].level]].first + --filled[stage_of[columns[j].level]]] = j;
    for (Stage& stage : stages) band(stage);
}

// Orders the columns of a stage by rank, and gives each row the slot nearest the middle of its columns.
void Stepper::band(Stage& stage) {
    auto key = [&](Index j) { return std::tuple(columns[j].rank, columns[j].level, j); };
    Index* own = order.data() + stage.first;
    std::sort(own, own + stage.size, [&](Index a, Index b) { return key(a) < key(b); });
    for (int k = 0; k < stage.size; ++k) position[own[k]] = stage.first + k;

    thread_local std::vector<std::array<int, 4>> spans;
    spans.clear();
    for (int k = 0; k < stage.size; ++k) {
        int low = stage.size - 1, high = 0;
        each_weight(rows[stage.first + k], [&](Index, Index column, double) {
            if (const Index at = position[column] - stage.first; at >= 0)
                low = std::min(low, int(at)), high = std::max(high, int(at));
        });
        spans.push_back({low + (high - low) / 2, high, low, k});
    }
    std::sort(spans.begin(), spans.end());
    for (int slot = 0; slot < stage.size; ++slot) {
        const auto [middle, high, low, k] = spans[slot];
        rows[stage.first + k].slot = slot;
        stage.below = std::max(stage.below, slot - low), stage.above = std::max(stage.above, high - slot);
    }
    const double reach = double(stage.below) + stage.above + 1;
    band_entries = std::max(band_entries, stage.size * (reach + stage.below));
}

}  // namespace pilr
