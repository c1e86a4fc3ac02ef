// A block preconditioner for a stage with a multiplier: one multigrid cycle for the velocities, and for the Schur
// complement the sum of two inverses, that where inertia rules and that where viscosity does (Cahouet and Chabard,
// 1988). Both are read off the matrix.
#pragma once
#include <functional>

#include "../sparse/multigrid.hpp"
#include "panel.hpp"

namespace pilr::forward {

class Schur {
public:
    // The values of one field at one node stand together in `a`, one for each of so many `levels`, and each has its
    // field. `coarser` gives the interpolations for so many values at each node. False if a pivot vanishes.
    bool prepare(const Rows& a, const std::vector<int>& field, int multiplier, int levels,
                 const std::function<std::vector<Csr>(int values)>& coarser);

    // The scratch space that `precondition` needs, with its input.
    Index scratch() const { return 2 * size() + 2 * cycle_scratch(); }

    // In place, for the first values of x, with `lanes` columns side by side.
    void precondition(double* x, int lanes, bool transposed) const;

private:
    template <class T>
    void precondition(T* x, bool transposed) const;
    Index size() const { return own_[0].size() + own_[1].size(); }
    Index cycle_scratch() const { return std::max(cycles_[0].scratch(), cycles_[1].scratch()); }

    std::vector<int> own_[2];  // the places of the velocities, with any other fields, and of the multiplier
    Multigrid cycles_[2];
    Rows gradient_, divergence_;
    int levels_ = 1;
    std::vector<double> viscous_;  // a block for each node
};

}  // namespace pilr::forward
