"""Step functions of the coordinates, as their means over a grid's cells.

If g is linear on a cell, the mean of sign(g) there is the sum of g at the cell's ends over the sum of |g| there. That
is an ordinary expression, so an unknown inside the step has a slope. The same quotient over the corners serves a step
that depends on several axes.
"""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import sympy

from pilr.equation.functions import Abs, Expr, Sign

if TYPE_CHECKING:
    from pilr.equation.lowering import Lowering

#: Keeps 0 / 0 at zero. Its square, which derivatives take, does not underflow.
FLOOR = sympy.Float(1e-150)


def _steps(lowering: "Lowering", expr: Expr) -> list[Expr]:
    """Those that depend on the coordinates and not on the fields, in a fixed order."""
    found = (step for step in expr.atoms(Sign) if not lowering.symbols_in(step, "field"))
    return sorted((step for step in found if lowering.symbols_in(step, "axis")), key=sympy.default_sort_key)


def _at(lowering: "Lowering", g: Expr, sides: Iterable[tuple[Expr, int]]) -> Expr:
    return g.xreplace({s: lowering.symbol(lowering.atoms[s]._replace(side=side)) for s, side in sides})


def _mean_sign(lowering: "Lowering", g: Expr) -> Expr:
    """Over the axes that are not yet at an edge."""
    free = [s for s in lowering.symbols_in(g, "axis") if not lowering.atoms[s].side]
    corners = [_at(lowering, g, zip(free, sides)) for sides in itertools.product((-1, 1), repeat=len(free))]
    return sympy.Add(*corners) / (sympy.Add(*map(Abs, corners)) + FLOOR)


def averaged(lowering: "Lowering", expr: Expr) -> Expr:
    """The expression with the mean of each step."""
    return expr.xreplace({step: _mean_sign(lowering, step.args[0]) for step in _steps(lowering, expr)})


def in_series(lowering: "Lowering", conductivity: Expr, axis: str) -> Expr:
    """The harmonic mean along the axis, over a cell whose two parts lie on the two sides of a step."""
    left = {}
    right = {}
    shares = []
    changes = []
    for step in _steps(lowering, conductivity):
        along = [s for s in lowering.symbols_in(step, "axis") if lowering.atoms[s].name == axis]
        if along:
            low, high = (_at(lowering, step.args[0], [(s, side) for s in along]) for side in (-1, 1))
            left[step] = _mean_sign(lowering, low)
            right[step] = _mean_sign(lowering, high)
            changes.append((left[step] - right[step]) ** 2)
            shares.append(changes[-1] * Abs(low) / (Abs(low) + Abs(high) + FLOOR))
    if not left:
        return conductivity
    rest, stepped = conductivity.as_independent(*left, as_Add=False)
    share = sympy.Add(*shares) / (sympy.Add(*changes) + FLOOR)  # of the cell, before the step that crosses it
    before = stepped.xreplace(left)
    after = stepped.xreplace(right)
    return rest * before * Abs(after) / (share * Abs(after) + (1 - share) * Abs(before) + FLOOR)
