"""The term that keeps a checkerboard out of a multiplier that shares its nodes with the fields it constrains.

The constraint is a balance of each node's cell. The flux through a face is the mean of the two nodes' velocities, with
what the multiplier drives at those nodes exchanged for what it drives across the face (Rhie and Chow, 1983). That adds
a fourth difference of the multiplier. Its factor is read off the momentum equation, so it has no parameter and no unit.
"""

from typing import TYPE_CHECKING

import sympy

from pilr.equation import syntax
from pilr.equation.differencing import FACES, OWN, STEP, WHOLE, Momentum, Saddle
from pilr.equation.functions import Expr
from pilr.equation.scope import Atom

if TYPE_CHECKING:
    from pilr.equation.lowering import Lowering


class _Driven:
    """The `flux` that the multiplier's `gradient` drives through a momentum row, at the shortest wave of its velocity
    and without transport. A row that `is_algebraic` gives its whole velocity so, as Darcy's law does."""

    def __init__(self, lowering: "Lowering", saddle: Saddle, momentum: Momentum) -> None:
        registered = dict(lowering.differentiated)
        row = lowering.lower(syntax.parse(momentum.text, lowering.scope.names), lowering.along(0, 0))
        lowering.differentiated = registered  # the factors that are taken here hold no derivative of a jump
        jets = {s: lowering.atoms[s] for s in lowering.symbols_in(row, "field")}
        velocities = [s for s, jet in jets.items() if jet.name in saddle.velocities]
        self.diagonal = sympy.S.Zero
        for s, jet in ((s, jet) for s, jet in jets.items() if jet.name == momentum.velocity):
            order, factor = sum(jet.orders), lowering.slope(row, s)
            if not order:
                self.diagonal += factor.as_independent(*velocities, as_Add=True)[0]
            elif order == max(jet.orders) <= 2 and (order == 2 or jet.orders.index(1) not in saddle.axes):
                step = lowering.weight((jet.orders.index(order), 0, STEP))
                self.diagonal += factor * step**order * (2, -4)[order - 1]
        self.gradient = lowering.symbol(Atom("field", saddle.multiplier, lowering.along(momentum.axis, 1)))
        factor = lowering.slope(row, self.gradient)
        mobility = factor / self.diagonal
        self.varies = bool(lowering.symbols_in(mobility, "field", "axis", "varying")) or momentum.is_uneven
        self.flux = lowering.conducted(mobility * self.gradient, momentum.axis)
        self.is_algebraic = len(velocities) == 1 and lowering.slope(row, velocities[0]) == self.diagonal
        self.is_algebraic &= not factor.has(self.gradient)
        if self.is_algebraic and self.varies:
            force = sympy.factor_terms(row.xreplace({velocities[0]: 0, self.gradient: 0})) / factor
            self.flux = self.flux.xreplace({self.gradient: self.gradient + force})


def _constraint(lowering: "Lowering", constraint: Expr, saddle: Saddle) -> Expr:
    total = constraint * lowering.weight((0, 0, OWN)) if saddle.is_masked else constraint
    for momentum in saddle.momenta:
        k, driven = momentum.axis, _Driven(lowering, saddle, momentum)
        added = lowering.moved(driven.flux, (k, 0, WHOLE))
        if driven.varies:
            step, added = lowering.weight((k, 0, STEP)), sympy.S.Zero
            for face in ((k, 0, point) for point in FACES):
                flux = lowering.moved(driven.flux, face).xreplace({step: lowering.weight((k, 0, STEP), face)})
                added += lowering.weight(face) * flux
        slope = lowering.symbol(Atom("field", momentum.velocity, lowering.along(k, 1)))
        total += lowering.slope(constraint, slope) * added
    return total


def stabilised(lowering: "Lowering", expr: Expr, saddle: Saddle) -> Expr:
    """One of the saddle's equations. A velocity that is algebraic is the mean of the fluxes through its cell's faces,
    which holds where a coefficient jumps."""
    if lowering.text == saddle.constraint:
        return _constraint(lowering, expr, saddle)
    momentum = next(one for one in saddle.momenta if one.text == lowering.text)
    k, driven = momentum.axis, _Driven(lowering, saddle, momentum)
    if not (driven.is_algebraic and driven.varies and lowering.differencing.flux[k] == 2):
        return expr
    velocity = lowering.symbol(Atom("field", momentum.velocity, lowering.along(0, 0)))
    return driven.diagonal * (velocity + sum(lowering.moved(driven.flux, (k, 1, side)) for side in (0, 1)) / 2)
