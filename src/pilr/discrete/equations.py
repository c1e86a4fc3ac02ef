"""The terms of equations and conditions: where their rows sit, and against which trials."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.bases.points import tensor
from pilr.discrete.gridrows import GridRows, spanned_axes
from pilr.discrete.placement import Scattered
from pilr.discrete.rules import Rules
from pilr.discrete.terms import FormTerm, form_of
from pilr.equation import Condition, syntax
from pilr.equation.form import Form
from pilr.equation.scope import Scope
from pilr.errors import AccuracyWarning
from pilr.trials import Collocation, Weak

#: A weak form's rule is exact if doubling its points changes the integrals by the first share, which is rounding.
#: Convergence is spectral, so after a change of the second share the doubled rule is. Past the third, the user is told.
EXACT = 2e-14
NEARLY_EXACT = 1e-11
INEXACT = 1e-9
#: Doubling stops after this many times, or once the tables, of up to ROW_ENTRIES in a row, pass 400 MB.
DOUBLINGS = 6
ROW_ENTRIES = 200
TABLE_ENTRIES = 5e7
#: The random field that tests the rule lies in this range, where roots, logarithms and quotients are finite.
PROBE_RANGE = (0.5, 1.5)
#: A condition may lie outside the domain by this share of its length, which a typed or computed end may be off by.
OUTSIDE = 1e-9


def _default_points(form: Form, basis: Basis, fixed: Mapping[str, float]) -> Any:
    orders = basis.orders({axis: max(jet.orders[k] for jet in form.jets) for k, axis in enumerate(basis.axes)})
    free = basis.default_points(orders, fixed, form.varies)
    return tensor([free, {axis: np.array([x]) for axis, x in fixed.items()}])


def _weak_term(form: Form, basis: Basis, trials: Weak, scope: Scope, params: Mapping[str, Any]) -> FormTerm:
    """Doubles the points along each axis until the integrals of a random field stop changing."""
    trials.check(basis)
    w = np.random.default_rng(0).uniform(*PROBE_RANGE, len(scope.fields) * basis.size)
    w /= 1 if form.is_linear or basis.is_local else math.sqrt(basis.size)

    def attempt(refinements: Mapping[str, int]) -> tuple[FormTerm, Array, float]:
        quadrature = trials.quadrature(basis, refinements)
        term = FormTerm(form, Scattered(basis, quadrature.points, form.jets, scope.fields), params, quadrature)
        values = np.nan_to_num(term.rows.evaluate(form.value, term.bound, w)[0], posinf=0, neginf=0)
        return term, quadrature.integrate(values), quadrature.integrate(np.abs(values), absolute=True).max()

    refinements = dict.fromkeys(basis.axes, 0)
    term, integrals, size = attempt(refinements)
    for axis in basis.axes:
        while True:
            finer = attempt(refinements | {axis: refinements[axis] + 1})
            change = np.abs(finer[1] - integrals).max()
            if change <= EXACT * size:
                break
            refinements[axis] += 1
            term, integrals, size = finer
            if change <= NEARLY_EXACT * size:
                break
            if refinements[axis] >= DOUBLINGS or term.placement.shape[0] * min(basis.size, ROW_ENTRIES) > TABLE_ENTRIES:
                if change > INEXACT * size:
                    report.warn(
                        f"the weak form of {syntax.quoted(form.text)} is integrated along {axis} only to "
                        f"{change / size:.0e}; is the integrand smooth? Put its jumps at the trial functions' breaks",
                        AccuracyWarning,
                        stacklevel=5,
                    )
                break
    return term


def equation_term(
    text: str, scope: Scope, params: Mapping[str, Any], basis: Basis, trials: Collocation | Weak | None, rules: Rules
) -> FormTerm:
    """The rows of one equation."""
    if trials is None and isinstance(basis, Grid):
        form = form_of(text, scope, params, tuple(0 if a.is_stepped else a.accuracy for a in basis.axis.values()))
        return FormTerm(form, GridRows(basis, form, scope.fields, {}, rules), params)
    form = form_of(text, scope, params)
    if isinstance(trials, Weak):
        return _weak_term(form, basis, trials, scope, params)
    points = _default_points(form, basis, {}) if trials is None else basis.read(trials.points, "points")
    return FormTerm(form, Scattered(basis, points, form.jets, scope.fields), params)


def condition_term(
    condition: Condition,
    scope: Scope,
    params: Mapping[str, Any],
    basis: Basis,
    equations: Sequence[FormTerm],
    rules: Rules,
) -> FormTerm:
    """The rows of one condition. The boundary is where the stencils of the `equations` lack a neighbour."""
    fixed = {}
    for axis, x in condition.where.items():
        if axis not in basis.domain:
            raise ValueError(
                f"{condition!r} names the axis {axis!r}, which the basis lacks; its axes are {', '.join(basis.axes)}"
            )
        low, high = basis.domain[axis]
        if not (basis.wraps(axis) or low - OUTSIDE * (high - low) <= x <= high + OUTSIDE * (high - low)):
            raise ValueError(f"{condition!r} lies outside {axis} in [{low:g}, {high:g}]; move it or widen the domain")
        fixed[axis] = x if basis.wraps(axis) else min(max(x, low), high)
    form = form_of(condition.text, scope, params)
    if isinstance(basis, Grid):
        if isinstance(on := condition.on, str):
            spanned = [axes for term in equations for axes in spanned_axes(term.form)]
            on = basis.boundary(spanned if rules.boundary_follows_equation else [range(len(basis.axes))])
        elif on is not None:
            on = basis.selection(on, "on")
        return FormTerm(form, GridRows(basis, form, scope.fields, fixed, rules, on), params)
    if condition.on is not None:
        raise ValueError(f"{condition!r} uses `on`, which needs a Grid; give a coordinate, as in x=0")
    return FormTerm(form, Scattered(basis, _default_points(form, basis, fixed), form.jets, scope.fields), params)
