"""The term that keeps a checkerboard out of a multiplier that shares its nodes with the fields it constrains.

The constraint is a balance of each node's cell. The flux through a face is the mean of the two nodes' velocities, with
their wide differences of the multiplier exchanged for the short one across the face (Rhie and Chow, 1983). That adds a
fourth difference of the multiplier, whose factor is read off the momentum equation, so it has no parameter and no unit.
"""

from typing import TYPE_CHECKING

import sympy

from pilr.equation import syntax
from pilr.equation.differencing import AFTER, BEFORE, FACES, NODES, OWN, STEP, WHOLE, Momentum, Saddle
from pilr.equation.functions import Expr
from pilr.equation.scope import Atom

if TYPE_CHECKING:
    from pilr.equation.lowering import Lowering


def _resistance(lowering: "Lowering", saddle: Saddle, momentum: Momentum) -> Expr:
    """What a momentum row makes of the shortest wave of its velocity, without transport, over the factor of the gradient."""
    registered = dict(lowering.differentiated)
    row = lowering.lower(syntax.parse(momentum.text, lowering.scope.names), lowering.along(0, 0))
    lowering.differentiated = registered  # the factors that are taken here hold no derivative of a jump
    jets = {s: lowering.atoms[s] for s in lowering.symbols_in(row, "field")}
    velocities = [s for s, jet in jets.items() if jet.name in saddle.velocities]
    diagonal = sympy.S.Zero
    for s, jet in ((s, jet) for s, jet in jets.items() if jet.name == momentum.velocity):
        order, factor = sum(jet.orders), lowering.slope(row, s)
        if not order:
            diagonal += factor.as_independent(*velocities, as_Add=True)[0]
        elif order == max(jet.orders) <= 2 and (order == 2 or jet.orders.index(1) not in saddle.axes):
            diagonal += factor * lowering.weight((jet.orders.index(order), 0, STEP)) ** order * (2, -4)[order - 1]
    gradient = lowering.symbol(Atom("field", saddle.multiplier, lowering.along(momentum.axis, 1)))
    return diagonal / lowering.slope(row, gradient)


def stabilised(lowering: "Lowering", constraint: Expr, saddle: Saddle) -> Expr:
    total = constraint * lowering.weight((0, 0, OWN)) if saddle.is_masked else constraint
    for momentum in saddle.momenta:
        k, resistance = momentum.axis, _resistance(lowering, saddle, momentum)
        gradient, step = Atom("field", saddle.multiplier, lowering.along(k, 1)), lowering.weight((k, 0, STEP))
        at = {
            point: lowering.moved(resistance, (k, 0, point)).xreplace(
                {step: lowering.weight((k, 0, STEP), (k, 0, point))} if momentum.is_uneven else {}
            )
            for point in NODES
        }
        at |= {face: (at[node] + at[NODES[1]]) / 2 for face, node in zip(FACES, (BEFORE, AFTER))}
        parts = {WHOLE: resistance} if at[BEFORE] == resistance else at
        factor = lowering.slope(constraint, lowering.symbol(gradient._replace(name=momentum.velocity)))
        total += factor * sum(lowering.symbol(gradient._replace(site=((k, 0, n),))) / one for n, one in parts.items())
    return total
