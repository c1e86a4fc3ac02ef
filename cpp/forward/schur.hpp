// A block preconditioner for a stage with a multiplier: one multigrid cycle for the velocities, and for the Schur
// complement the sum of two inverses, that where inertia rules and that where viscosity does (Cahouet and Chabard,
// 1988). Both are read off the matrix.
#pragma once
#include <functional>

#include "../multigrid.hpp"
#include "panel.hpp"

namespace pilr::forward {

class Schur {
public:
    // The values of one field at one node stand together in `a`, one for each of so many `levels`, and each has its
    // field. `coarser` gives the interpolations for so many values at each node. False if a pivot vanishes.
    bool prepare(const Rows& a, const std::vector<int>& field, int multiplier, int levels,
                 const std::function<std::vector<Csr>(int values)>& coarser);

    // The room that `precondition` needs, with its input.
    Index room() const { return size() + 2 * Index(own_[0].size()) + own_[1].size() + 2 * cycle_room(); }

    // In place, for the first values of x.
    template <bool transposed, class T>
    PILR_INLINE void precondition(T* x) const {
        const Index n = own_[0].size(), m = own_[1].size();
        T *u = x + size(), *p = u + n + m, *other = p + cycle_room(), *viscous = u + n;
        for (Index i = 0; i < n; ++i) other[i] = x[own_[0][i]];
        for (Index i = 0; i < m; ++i) p[i] = x[own_[1][i]];
        cycles_[0].precondition<transposed>(other);
        (transposed ? gradient_ : divergence_).template add_product<transposed, -1>(other, p);
        std::copy_n(other, n, u);
        for (Index i = 0; i < m; ++i) viscous[i] = viscous_[i] * p[i];
        cycles_[1].precondition<transposed>(p);
        for (Index i = 0; i < m; ++i) x[own_[1][i]] = p[i] = p[i] + viscous[i];
        std::fill_n(other, n, T{});
        (transposed ? divergence_ : gradient_).template add_product<transposed, -1>(p, other);
        cycles_[0].precondition<transposed>(other);
        for (Index i = 0; i < n; ++i) x[own_[0][i]] = u[i] + other[i];
    }

private:
    Index size() const { return own_[0].size() + own_[1].size(); }
    Index cycle_room() const { return std::max(cycles_[0].room(), cycles_[1].room()); }

    std::vector<int> own_[2];  // the places of the velocities, with any other fields, and of the multiplier
    Multigrid cycles_[2];
    Rows gradient_, divergence_;
    std::vector<double> viscous_;
};

}  // namespace pilr::forward
