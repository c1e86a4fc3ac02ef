"""A steady problem, solved by Newton's method on one sparse factor, which also gives the tangent and the adjoint.

Runs that differ only in their sources have the same matrix. They share its factor, and the adjoints of their readings.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr._types import TINY, Array, Matrix
from pilr.bases import Grid
from pilr.bases.base import stack
from pilr.bases.points import Local, as_matrix
from pilr.discrete.boundaries.initial import columns_of
from pilr.discrete.forward import Forward
from pilr.discrete.rows import SparseRows
from pilr.discrete.structure import leading_fields
from pilr.discrete.system import System
from pilr.forward.free_values import FreeValues
from pilr.forward.gauges import Gauge, Levelling, Reader
from pilr.forward.stepping import ROUNDING, Singular, Solution
from pilr.linalg.contract import Unsuitable
from pilr.linalg.factors.lu import LU
from pilr.linalg.factors.separable import Separable
from pilr.linalg.matrices import csr
from pilr.linalg.newton import Step, damped_newton

#: Newton's method takes up to so many steps. The last is under the first share of the fields, so that its factor
#: serves the adjoint. What it leaves is under the tolerance, or is rounding if under the second.
STEPS = 50
LAST_STEP = 1e-4
STAGNANT = 1e-8


def _are_equal(a: Matrix, b: Matrix) -> bool:
    return a is b or all(np.array_equal(getattr(a, name), getattr(b, name)) for name in ("data", "indices", "indptr"))


class Factor:
    """Of the matrix with these `values`. It keeps its latest adjoints."""

    def __init__(self, values: Array, lu: LU) -> None:
        self.values = values
        self.lu = lu
        self._latest: tuple[Matrix, Array, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes its own."""
        return type(None), ()

    def adjoints(self, rows: Matrix, cotangents: Array) -> Array:
        latest = self._latest
        if latest is None or not (np.array_equal(latest[1], cotangents) and _are_equal(latest[0], rows)):
            latest = self._latest = (rows, cotangents, self.lu.solve(rows.T @ cotangents, transposed=True))
        return latest[2]


class Factoriser:
    """For the runs on one grid. They have one pattern, which is analysed once."""

    def __init__(self) -> None:
        self.latest: Factor | None = None

    def __call__(self, values: Array, first: Callable[[], LU]) -> Factor:
        latest = self.latest
        if latest is None or not np.array_equal(latest.values, values):
            lu = latest.lu.with_values(values) if latest else first()
            latest = self.latest = Factor(values, lu)
        return latest


class Correction(Step[Array]):
    """The Newton `step` from w. The merit is the length of the next one under the same Jacobian, which no scaling of
    the rows changes (Deuflhard, 2004). Each field counts by what it reaches, by its own `sizes`, or by the `faintest`
    share of the largest."""

    demand = 0.25  # a step that overshoots more may leave the basin

    def __init__(self, step: Callable[[Array], Array], w: Array, sizes: Array, faintest: float = 0.0) -> None:
        self.step, self.start = step, w
        self.direction = self.left = step(w)
        sizes = np.maximum(sizes, np.abs(w + self.direction).reshape(len(sizes), -1).max(axis=1))
        self.weights = np.repeat(1 / np.maximum(sizes, max(faintest * sizes.max(), TINY)), len(w) // len(sizes))
        self.merit = self.predicted_reduction = float(np.linalg.norm(self.weights * self.direction))
        self.share = float(np.abs(self.weights * self.direction).max())

    def trial(self, length: float) -> tuple[Array, float]:
        self.left = self.step(w := self.start + length * self.direction)
        return w, 0.0 if self.share <= STAGNANT else float(np.linalg.norm(self.weights * self.left))


class _ToTolerance(Correction):
    """The last one is under the `longest` share, and leaves the `tolerance`."""

    factor: Factor
    tolerance: float
    longest: float

    def is_last(self, length: float) -> bool:
        is_met = np.abs(self.weights * self.left).max() <= max(self.tolerance, STAGNANT)
        return bool(length == 1 and self.share <= self.longest and is_met)


class Steady:
    """The rows of a forward problem, and linear `tables` whose right sides are given. The `gauges` take their means
    from further sides. Raises ValueError unless that is square."""

    def __init__(self, forward: Forward, tables: Sequence[tuple[Local, Array]], gauges: Sequence[Gauge]) -> None:
        self.forward = forward
        self.levelling = Levelling(forward, gauges)
        rows, pins = forward.system, {one.pin for one in gauges}
        self.rows = rows.with_terms([term for k, term in enumerate(rows.terms) if k not in pins]) if gauges else rows
        self.reading = stack([sp.csr_array((0, rows.width)), *(table.csr() for table, _ in tables)])
        if self.rows.size + self.reading.shape[0] != rows.width:
            raise ValueError("its conditions do not fix one solution for each choice of the open boundaries")
        fields = [*leading_fields(forward.forms, forward.fields).values(), *forward.held, *forward.outflows]
        homes = [
            columns_of(forward, field, np.broadcast_arrays(*term.placement.nearest_nodes(forward.grid.shape))).ravel()  # type: ignore[attr-defined]
            for k, (term, field) in enumerate(zip(rows.terms, fields))
            if k not in pins
        ]
        every = np.concatenate([*homes, *(home for _, home in tables)])
        self._homes = every if len(every) == rows.width and every.min() >= 0 else None
        self.factoriser = Factoriser()

    def separable(self) -> Separable:
        """The factor of linear rows by transforms. Raises Unsuitable unless they have one."""
        grid = self.forward.grid
        if self._homes is None or self.rows.size != math.prod(grid.shape) or self.rows.width != self.rows.size:
            raise Unsuitable("it is not one field on a box")
        return Separable(self.rows.jacobian(None), grid.shape, self._homes)

    def factor(self, rows: System, w: Array) -> Factor:
        """That of its rows at some theta. Raises Unsuitable or ValueError if the matrix is singular or not finite."""

        def first() -> LU:
            firsts, nodes = np.cumsum([0, *(term.size for term in rows.terms)]), rows.basis.size
            gauges = [
                (range(*firsts[one.equation :][:2]), range(k := rows.names.index(one.field) * nodes, k + nodes))
                for one in self.levelling.gauges
                if one.is_singular
            ]
            units = np.repeat(self.forward.units, nodes) if rows.layout.saddle else None
            return LU(stack([rows.jacobian(w), self.reading]), rows.places(), self._homes, units, gauges)

        parts = [term.rows.entries(term.factors(w))[2] for term in rows.terms]  # type: ignore[attr-defined]
        values = np.concatenate([*parts, self.reading.data])
        values[~np.isfinite(values)] = 0
        return self.factoriser(values, first)


class SteadyModel(Steady):
    """It has the methods of a stepped model, and one level. It shares its factors with a model that is `like` it."""

    time = None
    levels = 1
    is_direct = True

    def __init__(self, system: System, like: "SteadyModel | None" = None) -> None:
        if not (isinstance(system.basis, Grid) and system.is_on_nodes and system.equations == system.fields):
            raise ValueError("it does not have a grid's own rows, and an equation for each field")
        self.system = system
        self.grid = system.basis
        self.free = FreeValues(Forward(system, None, leaves_open=True))
        super().__init__(self.free.forward, self.free.tables, self.free.gauges)
        self.column_size = system.width + system.unknowns.size
        is_alike = like and all(
            isinstance(a.rows, SparseRows)
            and isinstance(b.rows, SparseRows)
            and all(map(np.array_equal, a.rows.stencil, b.rows.stencil))
            for a, b in zip(self.rows.terms, like.rows.terms)
        )
        if like and is_alike and len(like.rows.terms) == len(self.rows.terms):
            self.factoriser = like.factoriser
        self._latest: tuple[Solution, Matrix] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SteadyModel, (self.system,)

    def guess(self, means: Array, other: Any = None, like: Solution | None = None) -> Array:
        """Constants; or for a nonlinear problem, a solution of the `other` model."""
        if like and not self.system.is_linear:
            with contextlib.suppress(ValueError):  # the masks differ
                table = as_matrix(other.grid.table(dict(zip(self.grid.axes, self.grid.nodes.T)), {}))
                return (table @ like.w.reshape(len(means), -1).T).T.ravel()
        return np.repeat(means, self.grid.size)

    def solve(
        self,
        theta: Array,
        sides: Array,
        guess: Array,
        sizes: Array,
        tolerance: float = ROUNDING,
        levels: int = 0,
        near: Solution | None = None,
    ) -> Solution:
        """From a solution `near` it, or else from the guess. It has no levels if that fails."""
        rows, (sides, means) = self.rows.at(theta), self.levelling.split(sides)
        latest: list[_ToTolerance] = []

        def residual(w: Array) -> Array:
            return np.concatenate([rows.residual(w), self.reading @ w - sides])

        def propose(w: Array) -> _ToTolerance | None:
            try:
                factor = latest[0].factor if latest and rows.is_linear else self.factor(rows, w)
            except (Unsuitable, ValueError):
                return None
            latest[:] = [step := _ToTolerance(lambda w: -factor.lu.solve(residual(w)), w, sizes)]
            step.factor, step.tolerance, step.longest = factor, tolerance, math.inf if rows.is_linear else LAST_STEP
            return step if math.isfinite(step.merit) else None

        w, outcome = damped_newton(propose, near.w if near else guess, STEPS)
        if not outcome.converged:
            return Solution(w, theta, sizes, 0)
        return Solution(
            self.levelling.levelled(w + latest[0].left, means), theta, sizes, 1, linearised=latest[0].factor
        )

    def reader(self, rows: Matrix) -> Reader:
        return self.levelling.reading(csr(rows))

    def last_levels(self, rows: Matrix) -> Array:
        return np.zeros(rows.shape[0], int)

    def sources(self, changes: list[Array]) -> Array:
        """As sides, columns of changes to the rows of each equation."""
        rows = -np.vstack(changes)
        return np.pad(rows, ((0, self.system.width + self.levelling.sides - len(rows)), (0, 0)))

    def _linearised(self, at: Solution) -> tuple[Factor, Matrix]:
        """With the slopes of the rows in theta."""
        latest = self._latest
        if latest is None or latest[0].w is not at.w:
            rows = self.rows.at(at.theta)
            slopes = rows.joined([term.sparse_sensitivity(rows.unknowns, at.w) for term in rows.terms])
            slopes.data[~np.isfinite(slopes.data)] = 0
            try:
                latest = self._latest = (at._replace(linearised=at.linearised or self.factor(rows, at.w)), slopes)
            except (Unsuitable, ValueError):
                raise Singular("the linearised equation is singular") from None
        return latest[0].linearised, latest[1]

    def tangent(self, at: Solution, reader: Reader, by_theta: Array, by_side: Array, tolerance: float) -> Array:
        """How the rows change, for each column of changes to theta and to the last sides."""
        (factor, slopes), (by_side, by_mean) = self._linearised(at), self.levelling.split(by_side)
        sides = np.zeros((self.system.width, by_side.shape[1]))
        sides[: slopes.shape[0]] = -(slopes @ by_theta)
        sides[len(sides) - len(by_side) :] += by_side
        return self.levelling.tangent(reader, reader.rows @ (factor.lu.solve(sides) if sides.size else sides), by_mean)

    def adjoint(self, at: Solution, reader: Reader, cotangents: Array, tolerance: float) -> list[Array]:
        """The transpose of `tangent`."""
        (factor, slopes), (cotangents, by_mean) = self._linearised(at), self.levelling.adjoint(reader, cotangents)
        by_row, by_side = np.split(factor.adjoints(reader.rows, cotangents), [slopes.shape[0]])
        return [-(slopes.T @ by_row), np.vstack([by_side, by_mean])]
