#include "windows.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace pilr {
namespace {

// The stencil of one position at a time.
class Window {
public:
    Window(const Lattice& lattice, const Rule* rules) : grid(lattice), rules(rules) {
        for (int axis = 0; axis < grid.axes; ++axis) widest = std::max(widest, rules[axis].width);
        offsets.resize(widest), work.resize(widest * widest), lines.resize(grid.axes * widest);
    }

    Status place(const double* at) {
        position = at;
        return seed() ? grow() : impossible;
    }

    Index nodes() const { return std::accumulate(size, size + grid.axes, Index(1), std::multiplies<>()); }

    // Writes the nodes of the box in C order, and returns their number.
    Index write(Index* columns, double* values) {
        Index total = 1;
        columns[0] = 0, values[0] = 1;
        for (int axis = 0; axis < grid.axes; ++axis) {
            const double* line = weights(axis);
            const int n = size[axis];
            for (Index i = total - 1; i >= 0; --i)
                for (int k = n - 1; k >= 0; --k) {
                    columns[i * n + k] = columns[i] * grid.shape[axis] + wrapped(axis, low[axis] + k);
                    values[i * n + k] = values[i] * line[k];
                }
            total *= n;
        }
        for (Index i = 0; i < total && grid.numbering; ++i) columns[i] = grid.numbering[columns[i]];
        return total;
    }

private:
    Index wrapped(int axis, Index node) const {
        const Index n = grid.shape[axis];
        return node >= 0 && node < n ? node : (node % n + n) % n;
    }

    // Whether the mask keeps the whole box, from this axis on.
    bool is_kept(int axis = 0, Index flat = 0) const {
        if (!grid.numbering) return true;
        if (axis >= std::min(grid.axes, most_axes)) return grid.numbering[flat] >= 0;
        for (int k = 0; k < size[axis]; ++k)
            if (!is_kept(axis + 1, flat * grid.shape[axis] + wrapped(axis, low[axis] + k))) return false;
        return true;
    }

    bool face_is_kept(int axis, Index node) {
        if (!grid.periodic[axis] && (node < 0 || node >= grid.shape[axis])) return false;
        const Index saved_low = std::exchange(low[axis], node);
        const int saved_size = std::exchange(size[axis], 1);
        const bool kept = is_kept();
        low[axis] = saved_low, size[axis] = saved_size;
        return kept;
    }

    // Makes the box one corner of the position's cell, and returns its distance.
    double go_to(int corner) {
        double distance = 0;
        for (int axis = 0; axis < grid.axes; ++axis) {
            const Index node = Index(corner >> axis & 1 ? std::ceil(position[axis]) : std::floor(position[axis]));
            low[axis] = grid.periodic[axis] ? node : std::clamp<Index>(node, 0, grid.shape[axis] - 1);
            size[axis] = 1;
            distance += std::abs(double(low[axis]) - position[axis]);
        }
        return distance;
    }

    bool seed() {
        int best = -1;
        double nearest = HUGE_VAL;
        for (int corner = 0; corner < 1 << grid.axes && nearest > 0; ++corner)
            if (const double distance = go_to(corner); distance < nearest && is_kept())
                best = corner, nearest = distance;
        if (best >= 0) go_to(best);
        return best >= 0;
    }

    Status grow() {
        Status status = centred;
        for (const bool is_least : {true, false})  // every axis reaches its least width before any takes more
            for (bool growing = true; std::exchange(growing, false);)
                for (int axis = 0; axis < grid.axes; ++axis) {
                    const Rule& rule = rules[axis];
                    const bool on_node = position[axis] == double(low[axis]) && size[axis] == 1;
                    if (size[axis] >= (is_least ? rule.least : rule.width) || (on_node && !rule.order && !rule.average))
                        continue;
                    const double excess = double(2 * low[axis] + size[axis] - 1) - 2 * (position[axis] + rule.lean);
                    const bool even = grid.spacing[axis] > 0 || size[axis] == 2;
                    if (rule.symmetric && even && excess == 0 && size[axis] == rule.width - 1) continue;
                    for (const bool left : {excess > 0, !(excess > 0)}) {
                        if (face_is_kept(axis, left ? low[axis] - 1 : low[axis] + size[axis])) {
                            low[axis] -= left, ++size[axis], growing = true;
                            break;
                        }
                        if (is_least) status = shifted;
                    }
                }
        for (int axis = 0; axis < grid.axes; ++axis)
            if (size[axis] <= rules[axis].order) return impossible;
        return status;
    }

    // The coordinate at a fractional index of a non-uniform axis, continued beyond its ends.
    double coordinate(int axis, double index) const {
        const double* nodes = grid.nodes + axis * grid.most;
        const Index n = grid.shape[axis];
        const double turns = grid.periodic[axis] ? std::floor(index / double(n)) : 0;
        index -= turns * double(n);
        const Index cell =
            std::clamp<Index>(Index(std::floor(index)), 0, grid.periodic[axis] ? n - 1 : std::max<Index>(n - 2, 0));
        const double inside = nodes[cell] + (index - double(cell)) * (nodes[cell + 1] - nodes[cell]);
        return turns != 0 ? inside + turns * (nodes[n] - nodes[0]) : inside;
    }

    const double* weights(int axis) {
        const int order = rules[axis].order, n = size[axis];
        double *line = lines.data() + axis * widest, step = grid.spacing[axis];
        if (rules[axis].average) {
            line[0] = std::ldexp(1.0, 1 - n);
            for (int k = 1; k < n; ++k) line[k] = line[k - 1] * (n - k) / k;
            return line;
        }
        for (int k = 0; k < n; ++k) offsets[k] = double(low[axis] + k) - position[axis];
        if (step == 0) {  // work in units of the stencil's span, so that no product overflows
            const double here = coordinate(axis, position[axis]);
            for (int k = 0; k < n; ++k) offsets[k] = coordinate(axis, double(low[axis] + k)) - here;
            step = n > 1 ? offsets[n - 1] - offsets[0] : 1.0;
            for (int k = 0; k < n; ++k) offsets[k] /= step;
        }
        fornberg(offsets.data(), n, order, work.data());
        double largest = 0;
        for (int k = 0; k < n; ++k) largest = std::max(largest, std::abs(line[k] = work[k * (order + 1) + order]));
        const double unit = order ? std::pow(step, order) : 1;
        for (int k = 0; k < n; ++k) line[k] = std::abs(line[k]) > 4e-16 * largest ? line[k] / unit : 0;
        return line;
    }

    const Lattice& grid;
    const Rule* rules;
    const double* position = nullptr;
    Index low[most_axes] = {};
    int size[most_axes] = {}, widest = 1;
    std::vector<double> offsets, work, lines;
};

}  // namespace

void fornberg(const double* offsets, int size, int order, double* weights) {
    auto at = [&](int i, int q) -> double& { return weights[i * (order + 1) + q]; };
    std::fill_n(weights, size * (order + 1), 0.0);
    at(0, 0) = 1;
    double previous = 1;
    for (int i = 1; i < size; ++i) {
        double product = 1;
        for (int j = 0; j < i; ++j) product *= offsets[i] - offsets[j];
        for (int q = order; q >= 0; --q)
            at(i, q) = previous * ((q ? q * at(i - 1, q - 1) : 0) - offsets[i - 1] * at(i - 1, q)) / product;
        for (int j = 0; j < i; ++j)
            for (int q = order; q >= 0; --q)
                at(j, q) = (offsets[i] * at(j, q) - (q ? q * at(j, q - 1) : 0)) / (offsets[i] - offsets[j]);
        previous = product;
    }
}

Index stencil_width(const Lattice& lattice, const Rule* rules, const double* positions, Index count) {
    Index width = 1;
    for (int axis = 0; axis < lattice.axes; ++axis) {
        bool on_nodes = !rules[axis].order && !rules[axis].average;
        for (Index i = 0; i < count && on_nodes; ++i)
            on_nodes = positions[i * lattice.axes + axis] == std::floor(positions[i * lattice.axes + axis]);
        width *= on_nodes ? 1 : rules[axis].width;
    }
    return width;
}

void tabulate(const Lattice& lattice, const Rule* rules, const double* positions, Index count, Index width,
              Index* columns, double* values, Status* status, Team& team) {
    constexpr Index chunk = 4000;
    team.run((count + chunk - 1) / chunk, [&](Index task, int) {
        Window window(lattice, rules);
        for (Index i = task * chunk; i < std::min(count, (task + 1) * chunk); ++i) {
            status[i] = window.place(positions + i * lattice.axes);
            if (window.nodes() > width) status[i] = impossible;  // it sits on a node outside the grid
            const Index used = status[i] == impossible ? 0 : window.write(columns + i * width, values + i * width);
            std::fill(columns + i * width + used, columns + (i + 1) * width, 0);
            std::fill(values + i * width + used, values + (i + 1) * width, 0.0);
        }
    });
}

}  // namespace pilr
