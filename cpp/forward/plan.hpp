// A square system of rows on a grid, cut into stages: a level, or a few first levels, whose rows determine its values
// from earlier ones. Time is the grid's first axis, so w holds each field level by level.
//
// A stage numbers its own values field by field. It reads earlier ones from a history, which holds the last `depth`
// nodes of each field. Stages of the same shape share one Layout, so the plan does not grow with the levels.
#pragma once
#include <functional>
#include <memory>
#include <vector>

#include "../sparse/multigrid.hpp"
#include "../sparse/tree.hpp"
#include "../stencil/stencil.hpp"

namespace pilr::forward {

// What a term's tapes give: its rows, their slopes in the jets, and those in its unknowns.
enum Output { value, partials, sensitivities };

// Where a term reads theta. At place i of line l that is entry first + of_line[l] + i * step, or with no lines `first`.
struct Input {
    Index known;  // the known value that it is; or -1 for a coefficient of a law
    Index first;
    Span<Index> of_line;
    Index step;
};

// The rows of an equation or a condition. Each line lies within one level, and lines ascend in time.
struct Term {
    Stencil stencil;
    Packed known;
    Index jets;
    Tape tapes[3];                  // by Output
    std::vector<Input> unknown;     // one for each sensitivity
    Span<Index> home;               // for each line, the value of w that its first row should set
    bool varies;                    // whether its slopes depend on the place or on the state
    std::vector<bool> is_inertial;  // for each jet, whether it is left as a step shrinks to nothing
    // If set, it runs in place of the tapes, which cannot hold a user's function of the state. It is given theta and
    // each input at some rows, and writes each output at those.
    std::function<void(Output, Span<double> theta, const double* inputs, Index rows, double* out)> law;

    Index first_row = 0;  // among those of all the terms
    Index lines() const { return stencil.line_anchor.size; }
    Index outputs(Output output) const { return output == value ? 1 : output == partials ? jets : unknown.size(); }
};

// A field that is found only up to a constant at each level, and the terms whose rows then have one to spare. If it
// `leaks`, they are instead the terms that feel its level slightly, and so can do without it.
struct Floating {
    Index field;
    std::vector<int> terms;
    bool leaks;
};

// A multiplier, or -1. For each field, the index of the space axis whose derivative of it the constraint holds, or -1.
// A pressure of the `ratio` drives a velocity of 1 across a cell.
struct Saddle {
    Index multiplier;
    std::vector<int> axes;
    double ratio;

    explicit operator bool() const { return multiplier >= 0; }
};

struct Geometry {
    Index fields;
    std::vector<Index> first_node;  // of each level, and then the number of nodes
    Span<Index> rank;               // an order in which neighbours are near, for one level or for all the nodes
    std::vector<int> torus;         // the shape of a level, if all its axes are even rings
    // Gives the interpolations to a level from coarser ones, in the order of the ranks. Few problems need them.
    std::function<const std::vector<Csr>&()> coarser;
    std::vector<Floating> gauges;
    Saddle saddle;
    bool is_elliptic;  // whether some field follows at once from the others, all over the level

    Index nodes() const { return first_node.back(); }
    Index levels() const { return Index(first_node.size()) - 1; }
    Index level_of(Index node) const {
        return std::upper_bound(first_node.begin(), first_node.end(), node) - first_node.begin() - 1;
    }
};

// Rows that follow each other with one pattern. Entry e of row i is values[at + e * count + i], in the column
// columns[entries + e] + i. Those in the stage's `own` values come first.
struct Run {
    int term, line, segment;  // the line counts from the stage's first
    int row, count;
    int entries, own, width;
    Index at;
};

// These values keep the mean zero, and those rows are met up to a source. That is uniform, or if it `leaks`, what the
// level would add.
struct Gauge {
    int first, count;
    bool leaks;
    std::vector<int> rows;
};

struct Layout {
    int nodes, size;
    std::vector<int> first_row;  // of each term, and then the size
    std::vector<Run> runs;
    std::vector<int> columns, places;  // the second is the place of each of a pattern's entries in its run
    Index entries = 0, own_entries = 0;
    std::vector<Gauge> gauges;

    // A slot is a place in the order of ranks. The row at each slot sets the column there.
    std::vector<int> row_at, column_at, slot_of_row, slot_of_column;
    int below = 0, above = 0;  // the band of the own entries, in that order

    mutable std::shared_ptr<const Tree> tree;  // of those entries, once a factor has needed it; use it atomically
};

struct Stage {
    Index first_level, levels, first_node;
    std::vector<Index> first_line;  // of each term
    std::shared_ptr<const Layout> layout;
    bool has_same_weights;  // as the stage before it
};

// A sparse matrix on w, with its entries sorted by stage.
struct Readings {
    struct Entry {
        int row, column;  // among the stage's own
        double weight;
    };
    Index rows;
    std::vector<Index> start;
    std::vector<Entry> entries;
};

class Plan {
public:
    // Throws std::invalid_argument if the input is malformed. If the rows do not step, there are no stages.
    Plan(std::vector<Term> terms, Geometry geometry, Index unknowns, bool is_linear);

    Readings sorted(const Csr& rows) const;

    std::vector<Term> terms;
    Geometry geometry;
    Index unknowns;
    bool is_linear, has_poles = false, has_laws = false;
    std::vector<Stage> stages;
    Index depth = 0;
    Index sides = 0;  // one for each row of each term

private:
    struct Value {
        Index field, node;
    };
    // Calls use(field, node) for each entry of the first row of a segment.
    template <class Use>
    void each_entry(const Term& term, Index line, Index segment, Use use) const;
    Value value_of(Index column) const;

    std::vector<Index> last_levels(const Term& term);
    bool cut(const std::vector<std::vector<Index>>& last);
    bool repeats(Stage& stage, const Stage& before, const std::vector<Index>& end) const;
    std::shared_ptr<const Layout> laid_out(const Stage& stage, const std::vector<Index>& end) const;
    bool match(Layout& layout, const Stage& stage) const;
};

}  // namespace pilr::forward
