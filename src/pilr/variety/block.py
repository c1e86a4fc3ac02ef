"""The rows of one equation or condition: p(w) = W F(B_0 w, B_1 w, ...)."""

import copy
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pilr._kernels.tape import broadcast
from pilr._types import Array, Matrix
from pilr.bases import Basis, Grid
from pilr.bases.points import tensor
from pilr.equation import Condition, syntax
from pilr.equation.form import Form, compile_form
from pilr.equation.scope import Scope
from pilr.errors import AccuracyWarning
from pilr.trials import Collocation, Quadrature, Weak
from pilr.variety.gridrows import GridRows, spanned_axes
from pilr.variety.known import known_value
from pilr.variety.placement import Placement, Scattered
from pilr.variety.rows import DenseRows, Rows, SparseRows


class Block:
    """A form at its rows. `quadrature` is W for weak trials; otherwise W is the identity."""

    def __init__(
        self, form: Form, placement: Placement, params: Mapping[str, Any], quadrature: Quadrature | None = None
    ) -> None:
        self.form, self.placement, self.quadrature = form, placement, quadrature
        self.known = [known_value(atom, placement, params) for atom in form.known]
        sizes = placement.shape if quadrature is None else [factor.shape[0] for factor in quadrature.factors]
        self.size = math.prod(sizes)

    @functools.cached_property
    def rows(self) -> Rows:
        return self.placement.rows()

    @functools.cached_property
    def bound(self) -> Any:
        return self.rows.bind(self.known)

    def with_known(self, known: list[Any]) -> "Block":
        """The same rows with other values of the known atoms."""
        block = copy.copy(self)
        block.rows, block.known = self.rows, known
        block.__dict__.pop("bound", None)
        return block

    def take(self, chosen: Array) -> "Block":
        """Some of a grid's own rows, in the given order."""
        assert isinstance(self.rows, SparseRows)
        shape, at = self.rows.shape, np.unravel_index(chosen, self.rows.shape)
        block = self.with_known([x if np.ndim(x) == 0 else np.broadcast_to(x, shape)[at] for x in self.known])
        block.rows, block.size = self.rows.take(chosen), len(chosen)
        return block

    def weigh(self, values: Matrix) -> Matrix:
        """W @ values."""
        return values if self.quadrature is None else self.quadrature.integrate(values)

    def at_zero(self, tape: Any) -> list[Any]:
        """A tape's outputs where the fields vanish, each only as large as what it varies with."""
        values = broadcast(tape, [np.float64(0)] * len(self.form.jets) + self.known)
        if not all(np.isfinite(value).all() for value in values):
            raise ValueError(
                f"a coefficient of {syntax.quoted(self.form.text)} is not finite at some row; keep its singular "
                "points out of the domain, or multiply the equation through"
            )
        return values

    def factors(self, w: Array | None) -> Any:
        """dF/d(jet) at the rows. A linear form needs no w."""
        if self.form.is_linear or w is None:
            return self.at_zero(self.form.partials)
        return self.rows.evaluate(self.form.partials, self.bound, w).reshape(-1, *self.rows.shape)

    def residual(self, w: Array) -> Array:
        return self.weigh(self.rows.evaluate(self.form.value, self.bound, w)[0])

    def jacobian(self, w: Array | None) -> Matrix:
        return self.weigh(self.rows.assemble(self.factors(w)))

    def rhs(self) -> Array:
        (constant,) = self.at_zero(self.form.value)
        if not np.any(constant):
            return np.zeros(self.size)
        return self.weigh(np.broadcast_to(-constant, self.rows.shape).flatten())

    def magnitude(self, w: Array | None) -> Matrix:
        """The size of each entry of the Jacobian before its terms cancel."""
        factors = list(self.factors(w))
        alone = ([factor * (j == k) for j, factor in enumerate(factors)] for k in range(len(factors)))
        total = functools.reduce(lambda a, b: a + b, (abs(self.rows.assemble(f)) for f in alone))
        if isinstance(self.rows, DenseRows):  # at its own zeros a function is rounding, of the size that it has nearby
            unbalanced = [factor * math.cos(k) for k, factor in enumerate(factors)]
            np.maximum(total, np.abs(self.rows.nudged().assemble(unbalanced)), out=total)
        return total if self.quadrature is None else self.quadrature.integrate(total, absolute=True)


def _form(text: str, scope: Scope, params: Mapping[str, Any], flux: tuple[int, ...] | None = None) -> Form:
    form = compile_form(text, scope, params, flux)
    if not form.jets:
        raise ValueError(
            f"{syntax.quoted(text)} does not depend on {' or '.join(scope.fields)}; check its terms and parameters"
        )
    return form


def _default_points(form: Form, basis: Basis, fixed: Mapping[str, float]) -> Any:
    orders = basis.orders({axis: max(jet.orders[k] for jet in form.jets) for k, axis in enumerate(basis.axes)})
    free = basis.default_points(orders, fixed, form.varies)
    return tensor([free, {axis: np.array([x]) for axis, x in fixed.items()}])


def _weak_block(form: Form, basis: Basis, trials: Weak, scope: Scope, params: Mapping[str, Any]) -> Block:
    """Doubles the points along each axis until the integrals of a random field stop changing."""
    trials.check(basis)
    w = np.random.default_rng(0).uniform(0.5, 1.5, len(scope.fields) * basis.size)
    w /= 1 if form.is_linear or basis.is_local else math.sqrt(basis.size)

    def attempt(refinements: Mapping[str, int]) -> tuple[Block, Array, float]:
        quadrature = trials.quadrature(basis, refinements)
        block = Block(form, Scattered(basis, quadrature.points, form.jets, scope.fields), params, quadrature)
        values = np.nan_to_num(block.rows.evaluate(form.value, block.bound, w)[0], posinf=0, neginf=0)
        return block, quadrature.integrate(values), quadrature.integrate(np.abs(values), absolute=True).max()

    refinements = dict.fromkeys(basis.axes, 0)
    block, integrals, size = attempt(refinements)
    for axis in basis.axes:
        while True:
            finer = attempt(refinements | {axis: refinements[axis] + 1})
            change = np.abs(finer[1] - integrals).max()
            if change <= 2e-14 * size:
                break
            refinements[axis] += 1
            block, integrals, size = finer
            if change <= 1e-11 * size:  # convergence is spectral, so the finer rule is at rounding level
                break
            if refinements[axis] >= 6 or block.placement.shape[0] * min(basis.size, 200) > 5e7:
                if change > 1e-9 * size:
                    warnings.warn(
                        f"the weak form of {syntax.quoted(form.text)} is integrated along {axis} only to "
                        f"{change / size:.0e}; is the integrand smooth? Put its jumps at the trial functions' breaks",
                        AccuracyWarning,
                        stacklevel=5,
                    )
                break
    return block


def equation_block(
    text: str, scope: Scope, params: Mapping[str, Any], basis: Basis, trials: Collocation | Weak | None
) -> Block:
    """The rows of one equation."""
    if trials is None and isinstance(basis, Grid):
        form = _form(text, scope, params, tuple(0 if a.is_stepped else a.accuracy for a in basis.axis.values()))
        return Block(form, GridRows(basis, form, scope.fields, {}), params)
    form = _form(text, scope, params)
    if isinstance(trials, Weak):
        return _weak_block(form, basis, trials, scope, params)
    points = _default_points(form, basis, {}) if trials is None else basis.read(trials.points, "points")
    return Block(form, Scattered(basis, points, form.jets, scope.fields), params)


def condition_block(
    condition: Condition, scope: Scope, params: Mapping[str, Any], basis: Basis, equations: Sequence[Block]
) -> Block:
    """The rows of one condition. The boundary is where the stencils of the `equations` lack a neighbour."""
    fixed = {}
    for axis, x in condition.where.items():
        if axis not in basis.domain:
            raise ValueError(
                f"{condition!r} names the axis {axis!r}, which the basis lacks; its axes are {', '.join(basis.axes)}"
            )
        low, high = basis.domain[axis]
        if not (basis.wraps(axis) or low - 1e-9 * (high - low) <= x <= high + 1e-9 * (high - low)):
            raise ValueError(f"{condition!r} lies outside {axis} in [{low:g}, {high:g}]; move it or widen the domain")
        fixed[axis] = x if basis.wraps(axis) else min(max(x, low), high)
    form = _form(condition.text, scope, params)
    if isinstance(basis, Grid):
        if isinstance(on := condition.on, str):
            on = basis.boundary([axes for block in equations for axes in spanned_axes(block.form)])
        elif on is not None:
            on = basis.selection(on, "on")
        return Block(form, GridRows(basis, form, scope.fields, fixed, on), params)
    if condition.on is not None:
        raise ValueError(f"{condition!r} uses `on`, which needs a Grid; give a coordinate, as in x=0")
    return Block(form, Scattered(basis, _default_points(form, basis, fixed), form.jets, scope.fields), params)
