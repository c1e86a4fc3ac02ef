// How many of a front's constraint pivots can be taken without amplifying rounding.
//
// Eliminating a column writes it in terms of later ones. Over a subtree these maps compose, and the digits that a
// fit loses are those of the size of the composite. Random rows go through the same eliminations and measure it.
#pragma once
#include <array>
#include <vector>

#include "../common/matrix.hpp"

namespace pilr {

using Probes = std::array<double, 4>;  // one column of the random rows

// The probes of the column at this position of the ordering, before any elimination.
Probes fresh_probes(int position);

// `r` is upper trapezoidal, with `alive` columns that may be pivots and then `border` that may not. `nodes` counts the
// columns of the subtree. Returns the number of pivots, and eliminates them from `probes`.
int accept_pivots(const Dense& r, int alive, int border, double tolerance, int nodes, std::vector<Probes>& probes,
                  std::vector<Probes>& work);

}  // namespace pilr
