"""The term of an equation in weak form, with a quadrature that is exact to rounding if the integrand is smooth."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Basis
from pilr.discrete.placement import Scattered
from pilr.discrete.terms.term import FormTerm
from pilr.equation import syntax
from pilr.equation.form import Form
from pilr.equation.scope import Scope
from pilr.errors import AccuracyWarning
from pilr.trials import Weak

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


def weak_term(form: Form, basis: Basis, trials: Weak, scope: Scope, params: Mapping[str, Any]) -> FormTerm:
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
                    )
                break
    return term
