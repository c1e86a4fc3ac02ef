"""An equation's coefficients, frozen at points of a solution."""

from collections.abc import Mapping

import numpy as np

from pilr._types import Array
from pilr.bases.points import Points
from pilr.discrete.placement import Scattered
from pilr.discrete.system import System
from pilr.discrete.terms.term import FormTerm, form_of
from pilr.equation.scope import scope_of


class _BetweenJumps(Scattered):
    sees_jumps = False


class Frozen:
    """The slopes of one equation in the derivatives of its fields, with fluxes opened by the chain rule."""

    def __init__(self, system: System, index: int, points: Points, w: Array) -> None:
        equation = system.statement.equation
        scope = scope_of(equation, system.basis.axes)
        form = form_of(equation.texts[index], scope, equation.params)
        term = FormTerm(form, _BetweenJumps(system.basis, points, form.jets, scope.fields), equation.params)
        self._axes = range(len(scope.axes))
        self._shape = term.placement.shape
        term = term.at(system.unknowns, system.theta)
        slopes = term.rows.evaluate(form.partials, term.bound, w)
        self._slopes = {(jet.name, jet.orders): np.nan_to_num(slope) for jet, slope in zip(form.jets, slopes)}

    def slope(self, field: str, orders: Mapping[int, int]) -> Array:
        """At each point, the factor of the field's derivative of these orders, by the index of the axis."""
        return self._slopes.get((field, tuple(orders.get(k, 0) for k in self._axes)), np.zeros(self._shape))
