// A square system of rows on a grid, solved level by level, with the derivatives of the solution in its parameters.
#pragma once
#include <vector>

#include "parallel.hpp"
#include "tape.hpp"

namespace pilr {

// The rows of one equation or condition. The stencil and the known values are laid out as in _kernels/stencil.py.
struct Term {
    std::vector<Index> line_anchor, line_class, segment_start, term_start, term_jet, term_offset;
    std::vector<double> term_weight, known;
    std::vector<std::array<Index, 3>> layout;
    Tape gradient;                              // the value, then its slope in each jet
    Tape sensitivities;                         // its slope in each of the `unknown`
    std::vector<std::array<Index, 2>> unknown;  // which known value, and which parameter it is
    std::vector<bool> is_inertial;              // for each jet, whether it is left as a step shrinks to nothing

    Index jets() const { return Index(is_inertial.size()); }
};

// What the stepper is told about a value of the solution.
struct Column {
    Index level, field;
    Index rank;     // orders the values of a level so that its matrix is banded
    Index earlier;  // the same node at the level before, or -1
};

struct Request {
    const double* parameters;
    Index first_tangent;  // derivatives are taken in this parameter and in those after it
    Index levels;         // how many are wanted
    bool may_jump;        // whether a step may leave its branch where that ends
    double* w;            // holds a guess for the values that have no earlier one
    double* tangents;     // (values, derivatives), row-major
};

struct Reached {
    Index levels = 0;
    Index jump = -1;  // the first level that left its branch
};

// Rows and columns are sorted by their last level, and cut into the smallest square stages.
class Stepper {
public:
    struct Row {
        Index pattern, anchor, line, place;
        int term, slot;  // the slot is its place in the matrix of its stage
    };
    struct Stage {
        Index first;  // among the sorted columns, and among the sorted rows
        Index levels;
        int size, below, above;
    };

    // Throws std::invalid_argument if the input is malformed. If the stages are not square, there are none.
    Stepper(std::vector<Term> terms, std::vector<Column> columns, Index parameters, bool is_linear);

    Reached run(const Request& request, Team& team) const;

    std::vector<Term> terms;
    std::vector<Column> columns;
    Index parameters, fields = 0;
    bool is_linear;
    std::vector<Row> rows;
    std::vector<Index> order, position;  // the sorted columns, and the place of each among them
    std::vector<Stage> stages;
    double band_entries = 0;  // of the largest stage

    // Calls use(jet, column, weight) for each weight of the row's stencils.
    template <class Use>
    PILR_INLINE void each_weight(const Row& row, Use use) const {
        const Term& term = terms[row.term];
        for (Index t = term.term_start[row.pattern]; t < term.term_start[row.pattern + 1]; ++t)
            use(term.term_jet[t], row.anchor + term.term_offset[t], term.term_weight[t]);
    }

private:
    void list_rows(int term);
    void cut();
    void band(Stage& stage);
};

}  // namespace pilr
