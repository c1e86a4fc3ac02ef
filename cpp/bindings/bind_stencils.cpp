// The bindings of stencils: their weights, their table, and the rows that it gives.
#include "../stencil/stencil.hpp"
#include "../stencil/windows.hpp"
#include "bindings.hpp"

namespace pilr {
namespace {

Lattice lattice_of(const py::tuple& t) {
    const auto shape = span_of<Index>(t, 0), numbering = span_of<Index>(t, 4);
    const auto spacing = span_of<double>(t, 2), nodes = span_of<double>(t, 3);
    const int axes = int(shape.size);
    require(axes >= 1 && axes <= most_axes, "a grid has one to four axes");
    Index size = 1;
    for (int k = 0; k < axes; size *= shape[k++])
        require(shape[k] > 0 && (spacing[k] != 0 || nodes.size / axes > shape[k] - !span_of<bool>(t, 1)[k]),
                "an axis lacks nodes");
    return {axes,
            shape.data,
            span_of<bool>(t, 1).part(0, axes),
            spacing.data,
            nodes.data,
            nodes.size / axes,
            numbering.size ? numbering.part(0, size) : nullptr};
}

// `admit` is told the bytes of the table, and may refuse by raising.
py::tuple stencils(const py::tuple& grid, const std::vector<std::tuple<int, int, int, double, bool, bool>>& listed,
                   const Array<double>& positions, const py::function& admit, int threads) {
    const Lattice lattice = lattice_of(grid);
    require(positions.ndim() == 2 && positions.shape(1) == lattice.axes && Index(listed.size()) == lattice.axes,
            "one position and one rule for each axis");
    const double* at = positions.data();
    require(std::all_of(at, at + positions.size(), [](double x) { return std::abs(x) < 1e15; }), "bad position");
    std::vector<Rule> rules;
    for (const auto& [order, least, width, lean, symmetric, average] : listed) {
        require(order >= 0 && width > 0 && std::max(least, width) < 1000, "bad rule");
        rules.push_back({order, least, std::max(least, width), lean, symmetric, average});
    }
    const Index count = positions.shape(0), width = stencil_width(lattice, rules.data(), at, count);
    ask(admit, 16.0 * double(count) * double(width));
    Array<Index> columns({count, width});
    Array<double> values({count, width});
    Array<signed char> status(count);
    const auto out = std::tuple(columns.mutable_data(), values.mutable_data(), (Status*)status.mutable_data());
    released(threads, [&](Team& team) {
        tabulate(lattice, rules.data(), at, count, width, std::get<0>(out), std::get<1>(out), std::get<2>(out), team);
    });
    return py::make_tuple(columns, values, status);
}

// The term and entry arrays of a Stencil, from one padded row for each pattern.
py::tuple merge(const Array<Index>& offsets, const Array<double>& weights, const Array<Index>& jets) {
    require(offsets.ndim() == 2 && weights.size() == offsets.size() && jets.size() == offsets.shape(1), "wrong shapes");
    const Index patterns = offsets.shape(0), width = offsets.shape(1);
    const Index total = weights.size() - std::count(weights.data(), weights.data() + weights.size(), 0.0);
    Array<Index> term_start(patterns + 1), entry_start(patterns + 1), term_offset(total), entry_offset(total);
    Array<int> term_jet(total), term_entry(total);
    Array<double> term_weight(total);
    Index *starts = term_start.mutable_data(), *entry_starts = entry_start.mutable_data();
    Index *offset = term_offset.mutable_data(), *distinct = entry_offset.mutable_data();
    int *jet = term_jet.mutable_data(), *entry = term_entry.mutable_data();
    double* weight = term_weight.mutable_data();
    Index terms = 0, entries = 0;
    for (Index p = 0; p < patterns; ++p) {
        starts[p] = terms, entry_starts[p] = entries;
        for (Index k = 0; k < width; ++k) {
            const Index own = offsets.data()[p * width + k];
            if (weights.data()[p * width + k] == 0) continue;
            Index at = terms++;
            for (; at > starts[p] && offset[at - 1] > own; --at)
                jet[at] = jet[at - 1], offset[at] = offset[at - 1], weight[at] = weight[at - 1];
            jet[at] = int(jets.data()[k]), offset[at] = own, weight[at] = weights.data()[p * width + k];
        }
        for (Index t = starts[p]; t < terms; ++t) {
            if (t == starts[p] || offset[t] != offset[t - 1]) distinct[entries++] = offset[t];
            entry[t] = int(entries - 1 - entry_starts[p]);
        }
    }
    starts[patterns] = terms, entry_starts[patterns] = entries;
    std::fill(distinct + entries, distinct + total, 0);
    return py::make_tuple(term_start, term_jet, term_offset, term_weight, term_entry, entry_start, entry_offset);
}

Array<double> evaluated(const py::tuple& table, const py::handle& recorded, const py::tuple& given, Index jets,
                        const Array<double>& w, Index first, Index rows, int threads) {
    const Stencil stencil = stencil_of(table);
    const Packed known = packed_of(given);
    const Tape tape = tape_of(recorded, jets + known.layout.size);
    require(jets > 0 && first >= 0 && rows >= 0 && (!rows || stencil.length() > 0), "bad rows");
    Array<double> out({Index(tape.outputs.size()), rows});
    double* values = out.mutable_data();
    const Span<double> state{w.data(), w.size()};
    if (rows)
        released(threads, [&](Team& team) { evaluate(stencil, tape, known, jets, state, first, rows, values, team); });
    return out;
}

template <class Integer>
py::tuple assembled_with(const Stencil& stencil, const Packed& factors, Index rows, Index entries, int threads) {
    Array<Integer> starts(rows + 1), columns(entries);
    Array<double> values(entries);
    Integer *start = starts.mutable_data(), *column = columns.mutable_data();
    double* value = values.mutable_data();
    released(threads, [&](Team& team) { assemble(stencil, factors, rows, start, column, value, team); });
    return py::make_tuple(starts, columns, values);
}

py::tuple assembled(const py::tuple& table, const py::tuple& given, Index rows, Index width, const py::function& admit,
                    int threads) {
    const Stencil stencil = stencil_of(table);
    require(rows == 0 || (rows > 0 && stencil.length() > 0), "bad rows");
    const Index entries = entries_before(stencil, rows);
    ask(admit, 12.0 * double(entries) + 4.0 * double(rows));
    return std::max(entries, width) <= INT_MAX
               ? assembled_with<int>(stencil, packed_of(given), rows, entries, threads)
               : assembled_with<Index>(stencil, packed_of(given), rows, entries, threads);
}

// The CSR arrays of a table with the same number of slots in each row. Zeros are dropped, and equal columns summed.
template <class Integer>
py::tuple compressed_with(const Array<Index>& slots, const Array<double>& weights, Index most) {
    const Index rows = slots.shape(0), width = slots.shape(1);
    Array<Integer> starts(rows + 1), columns(most);
    Array<double> values(most);
    Integer *start = starts.mutable_data(), *column = columns.mutable_data();
    double* value = values.mutable_data();
    const Index* slot = slots.data();
    const double* weight = weights.data();
    Index end = start[0] = 0;
    for (Index i = 0; i < rows; start[++i] = Integer(end))
        for (Index k = i * width; k < (i + 1) * width; ++k) {
            if (weight[k] == 0) continue;
            Index at = end;
            while (at > start[i] && column[at - 1] > slot[k]) --at;
            if (at > start[i] && column[at - 1] == slot[k]) {
                value[at - 1] += weight[k];
                continue;
            }
            for (Index e = end++; e > at; --e) column[e] = column[e - 1], value[e] = value[e - 1];
            column[at] = Integer(slot[k]), value[at] = weight[k];
        }
    if (end < most) columns.resize({end}), values.resize({end});
    return py::make_tuple(starts, columns, values);
}

py::tuple compressed(const Array<Index>& slots, const Array<double>& weights, Index width) {
    require(slots.ndim() == 2 && weights.size() == slots.size(), "a table has a column for each of its values");
    Index most = 0;
    for (Index k = 0; k < slots.size(); ++k) {
        if (weights.data()[k] == 0) continue;
        require(slots.data()[k] >= 0 && slots.data()[k] < width, "a table has a column beyond its basis");
        ++most;
    }
    return std::max(most, width) <= INT_MAX ? compressed_with<int>(slots, weights, most)
                                            : compressed_with<Index>(slots, weights, most);
}

}  // namespace

void bind_stencils(py::module_& m) {
    m.def("difference_weights", [](const Array<double>& offsets, int order) {
        require(offsets.size() > 0 && offsets.size() < 1000 && order >= 0 && order < 1000, "bad stencil");
        Array<double> weights({Index(offsets.size()), Index(order + 1)});
        fornberg(offsets.data(), int(offsets.size()), order, weights.mutable_data());
        return weights;
    });
    m.def("stencils", stencils);
    m.def("compress", compressed);
    m.def("merge", merge);
    m.def("evaluate", evaluated);
    m.def("assemble", assembled);
}

}  // namespace pilr
