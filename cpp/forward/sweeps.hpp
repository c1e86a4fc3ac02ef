// The three sweeps over a Plan: the solution of rows(w, theta) = sides, its tangent and its adjoint.
#pragma once
#include "panel.hpp"
#include "plan.hpp"

namespace pilr::forward {

// What every sweep is told.
struct Request {
    const double* theta;
    const double* sizes;  // of each field, beside which errors are measured; in `solve` they may be zero
    double tolerance;     // for one stage
    Index first, levels;  // the stages that begin from the one level on, and before the other, are wanted
    Index sides;          // how many of the last sides are given; the others are zero
};

// The levels that were found, which are fewer where the solution blows up; and the first that left its branch, or -1.
struct Reached {
    Index levels = 0, jump = -1;
};

struct Start {
    const double* guess;  // of each field's first level
    const double* near;   // null, or a solution of a like problem; then only the difference is extrapolated
    bool may_jump;        // whether to go on where the branch of the roots ends
};

// It goes on from the values that w has before the first stage. One at which it stops is left with the values of the
// level before.
Reached solve(const Plan& plan, const Request& request, const double* sides, Start start, double* w, Team& team);

// Row-major matrices with as many columns each: one row for each unknown, given side, reading and value of the history.
struct Columns {
    Index count;
    double *theta, *sides, *readings, *history;
    // If so, a tangent gives only each reading's sum of squares over each panel, with a row for each panel.
    bool are_squared = false;
};

// From this many on, columns go in panels, and their number must be a multiple of a panel's.
inline constexpr Index least_panel = 5;

// At the solution w, the tangent adds to the readings, and the adjoint adds to theta and sets the sides. Each carries
// the history through its stages, if there is one, and is false if a stage is singular.
bool tangent(const Plan& plan, const Request& request, const double* w, const Readings& readings, Columns columns,
             Team& team);
bool adjoint(const Plan& plan, const Request& request, const double* w, const Readings& readings, Columns columns,
             Team& team);

// The stage that holds a level, linearised at w.
class Step {
public:
    virtual ~Step() = default;
    static std::unique_ptr<Step> at(const Plan& plan, const Request& request, const double* w, Index level);

    // Moves a change of the history on by this stage. False if that is singular.
    virtual bool advance(double* history) = 0;
    // The norm of the change that a rough side makes, if each of its entries has the size of its row; or infinity.
    virtual double sensitivity() = 0;
};

// The number of stages that begin before this level.
inline Index stages_before(const Plan& plan, Index level) {
    return std::partition_point(plan.stages.begin(), plan.stages.end(),
                                [&](const Stage& s) { return s.first_level < level; }) -
           plan.stages.begin();
}

// Calls use(row, side) for the rows of a stage that have one of the last `given` sides.
template <class Use>
PILR_INLINE void each_side(const Plan& plan, const Stage& stage, Index given, Use use) {
    const Layout& layout = *stage.layout;
    const Index first = plan.sides - given;
    for (std::size_t k = 0; k < plan.terms.size(); ++k) {
        const Term& term = plan.terms[k];
        const Index shift = term.first_row + stage.first_line[k] * term.stencil.length() - layout.first_row[k] - first;
        for (Index row = std::max<Index>(layout.first_row[k], -shift); row < layout.first_row[k + 1]; ++row)
            use(row, row + shift);
    }
}

}  // namespace pilr::forward
