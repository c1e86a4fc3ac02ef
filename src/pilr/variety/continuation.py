"""A solution carried on past the end of its stepped axis, and how that depends on the solution and on the unknowns."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr import _checks, report
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Axis, Basis, Grid
from pilr.bases.points import as_matrix
from pilr.discrete.boundaries.initial import initial_rows
from pilr.discrete.equations import Discretiser
from pilr.discrete.forward import Forward
from pilr.discrete.grid.accuracy import more_accurate
from pilr.discrete.grid.regridding import axis_like, statement_on
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.pitfalls import strays
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning
from pilr.forward.steppable import initial_keys, stable_axis
from pilr.forward.stepping import Solution, Stepping
from pilr.linalg.levels import Steps
from pilr.linalg.matrices import csr, identity
from pilr.variety import simulation

#: An ODE that has no steps of its own takes this many over the length of its domain, which gives about six digits.
#: A far horizon gets no more than that many in all, unless that leaves under the third over such a length.
FINE_STEPS = 20_000
MOST_STEPS = 200_000
COARSE_STEPS = 1000
#: A PDE whose scheme cannot be stepped takes one of second order, with steps this many times shorter.
SHORTER = 4
#: There are at least so many steps, which the stencils need.
LEAST_STEPS = 6
#: A horizon within this share of a step from a node is that node.
AT_NODE = 1e-6
#: Bytes that a value of the run takes, with the stepper's plan.
VALUE_BYTES = 160
#: Sweeps back hold about this many values at a time (32 MB).
SWEPT_VALUES = 2**22
#: The tolerance of a level in a sweep for error bars.
TOLERANCE = 1e-8


def stepped_axis(system: System) -> int:
    """The axis along which a solution can be continued."""
    basis = system.basis
    time = 0 if len(basis.axes) == 1 else system.layout.time
    if len(basis.axes) > 1 and not isinstance(basis, Grid):
        raise ValueError(f"a forecast of a PDE needs a Grid, and the basis is {basis!r}; fit on a Grid")
    if time is None:
        raise ValueError(f"no axis of {basis!r} is stepped; give one the scheme 'forward', 'backward' or 'midpoint'")
    if basis.wraps(basis.axes[time]):
        raise ValueError(f"the axis {basis.axes[time]} is periodic, so nothing lies beyond its end; use predict")
    if system.equations != system.fields or not initial_keys(system):
        raise ValueError(
            f"a forecast needs one equation for each field, with a derivative in {basis.axes[time]}, and "
            f"{system.statement.equation!r} is not like that"
        )
    return time


def _clock(system: System, time: int, horizon: float) -> Axis:
    """From the end to the horizon. A derivative that is part of the state is read off the last levels, so it overlaps
    those."""
    basis = system.basis
    name = basis.axes[time]
    low, end = basis.domain[name]
    own = basis.axis[name] if isinstance(basis, Grid) else None
    stable = None if own is None else stable_axis(system, time, own)
    if own is None or stable is None or (stable is not own and len(basis.axes) == 1):
        fine = COARSE_STEPS if any(term.laws for term in system.terms) else FINE_STEPS  # laws are stepped in Python
        step = min(max((end - low) / fine, (horizon - end) / MOST_STEPS), (end - low) / COARSE_STEPS)
        step = step if own is None else min(step, own.ends[-1] - own.ends[-2])
        scheme, accuracy = "midpoint", 2
    else:
        step = (own.ends[-1] - own.ends[-2]) / (1 if stable is own else SHORTER)
        scheme, accuracy = stable.scheme, stable.accuracy
    reach = max(horizon - end, step)
    steps = max(math.ceil(reach / step - AT_NODE), 1)
    steps *= math.ceil(LEAST_STEPS / steps)
    order = max(order for _, order in initial_keys(system))
    overlap = order and order + 1
    per_level = system.fields * (basis.size // own.size if own else 1)
    _checks.require_memory(VALUE_BYTES * float(steps) * per_level, f"A run of {steps:.3g} steps", "ask for less")
    ends = np.linspace(end - overlap * reach / steps, end + reach, steps + overlap + 1)
    return axis_like((own or Axis(low, end, 1)).with_scheme(scheme, accuracy), ends)


class Continuation:
    """The solution `w` of the `stated` system at theta, stepped on to the horizon on a `grid` of its own.

    `names` are parameters that will be needed there, beside those of the rows.
    """

    def __init__(self, stated: System, w: Array, theta: Array, horizon: float, names: Collection[str] = ()) -> None:
        self.stated = stated
        self.theta = theta
        self.time = stepped_axis(stated)
        self.name = stated.basis.axes[self.time]
        self.end = stated.basis.domain[self.name][1]
        self.grid = self.grid_along(_clock(stated, self.time, horizon))
        # An ODE's state is all that it needs. A PDE keeps the conditions that hold at all times.
        lasting = [k for k, condition in enumerate(stated.statement.conditions) if self.name not in condition.where]
        self.statement = statement_on(stated, self.grid, self._steady, lasting * (len(self.grid.axes) > 1), names)
        equation = self.statement.equation.with_params(**stated.unknowns.values(theta))
        fitted = Discretiser(self.statement._replace(equation=equation), stated.layout.rules).system()
        self.w = self._stepped(Forward(fitted, self.time), w)

    def _steady(self, name: str, values: Array) -> Array:
        first = values.take([0], self.time)
        if not np.array_equal(values, np.broadcast_to(first, values.shape), equal_nan=True):
            raise ValueError(
                f"the array {name!r} changes along {self.name}, and is not known there; give a callable of the "
                "coordinates instead"
            )
        return first

    def grid_along(self, clock: Axis) -> Grid:
        """The stated grid with another stepped axis."""
        basis = self.stated.basis
        if not isinstance(basis, Grid):
            return Grid(interpolation="cubic", mask=None, **{self.name: clock})
        axes = basis.axis | {self.name: clock}
        mask = None if basis.mask is None else self._steady("mask", basis.mask)
        mask = None if mask is None else np.broadcast_to(mask, [axis.size for axis in axes.values()])
        return Grid(interpolation=basis.interpolation, mask=mask, **axes)

    def past(self, grid: Grid, chosen: Array) -> Matrix:
        """From the stated coefficients to the values at the chosen nodes of a grid, with zero at the others."""
        basis: Basis = self.stated.basis
        if isinstance(basis, Grid):
            basis = Grid(interpolation="cubic", mask=basis.mask, **basis.axis)
        points = {axis: grid.flatten(x)[chosen] for axis, x in grid.mesh().items()}
        points[self.name] = np.clip(points[self.name], *basis.domain[self.name])
        rows = np.flatnonzero(chosen)
        placed = sp.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), shape=(grid.size, len(rows)))
        return csr(self.stated.for_each_field(csr(placed @ csr(as_matrix(basis.table(points, {}))))))

    @cached_property
    def _overlap(self) -> Matrix:
        clock = self.grid.axis[self.name]
        return self.past(self.grid, self.grid.flatten(self.grid.mesh()[self.name]) < self.end + clock.spacing / 2)

    def _stepped(self, forward: Forward, w: Array) -> Array:
        known = self._overlap @ w
        fields = self.grid.unflatten(known.reshape(self.stated.fields, -1)).take([0], self.time + 1)
        initial = self._initial = {(field, 0): (field, level) for field, level in zip(forward.fields, fields)}
        for field, order in initial_keys(self.stated):
            if order:
                rows, nodes = initial_rows(forward, field, order)
                level = np.zeros(nodes.shape)
                level[nodes] = rows @ known
                initial[field, order] = (field, level)
        simulation.require_low_index(forward)
        if forward.system.is_linear:
            simulation.require_outflow(forward, known)
        with np.errstate(all="ignore"):
            found = simulation.march(forward, initial, is_strict=False, levels_all=True)
        if not np.isfinite(found).all():
            raise ValueError("the solution overflows")
        for message in strays(forward.stated, found):
            report.warn(message, AccuracyWarning)
        return found

    @cached_property
    def _open_system(self) -> System:
        """With its unknowns, and without the rows that close a forward problem."""
        return Discretiser(self.statement, self.stated.layout.rules).system()

    @cached_property
    def _forward(self) -> Forward:
        return Forward(self._open_system, self.time)

    @cached_property
    def _linearised(self) -> "_Levels | _Sweeps":
        if stepping := simulation.stepping_from(self._forward, self._initial):
            return _Sweeps(stepping, Solution(self.w, self.theta, self._forward.sizes(self.w), stepping.levels))
        return _Levels(self._forward.system.at(self.theta), self.w)

    def scheme_error(self) -> Array | None:
        """How w would change under stencils of the next order, from the same start; None if they do not fit."""
        if (finer := more_accurate(self._open_system, self.grid.axes)) is None:
            return None
        try:
            finer = Forward(finer, self.time).system.at(self.theta)
        except ValueError:
            return None
        if finer.size != (system := self._forward.system.at(self.theta)).size:
            return None
        with np.errstate(all="ignore"):
            defect = np.nan_to_num(finer.residual(self.w) - system.residual(self.w), posinf=0, neginf=0)
        return self._linearised.response(defect)

    def adjoint(self, rows: Matrix) -> tuple[Matrix, Array]:
        """To first order, rows @ (this w) as rows on the stated coefficients and slopes in theta."""
        by_start, by_theta = self._linearised.slopes(rows)
        return csr(by_start @ self._overlap), by_theta


class _Levels:
    """The linearisation of rows that the forward model cannot step."""

    def __init__(self, system: System, w: Array) -> None:
        self.steps = Steps(SystemPenalty(system, 0, w))
        self.tangents = np.empty((0, len(w)))
        if system.unknowns.size:
            self.tangents = self.steps.particular(np.ascontiguousarray(-system.sensitivity(w).T))[1]

    def response(self, defect: Array) -> Array:
        """The change of w that makes up for this one of the rows."""
        return self.steps.particular(-defect[None])[1][0]

    def slopes(self, rows: Matrix) -> tuple[Matrix, Array]:
        """Those of rows @ w in the values that it starts from, as rows on w, and in theta."""
        steps, batch = self.steps, SWEPT_VALUES // rows.shape[1] + 1
        if steps.width < rows.shape[0]:
            felt = steps.streamed(np.eye(steps.width), rows)[0]
        else:
            felt = np.vstack([steps.adjoint(rows[a : a + batch].toarray()) for a in range(0, rows.shape[0], batch)])
        return csr(felt) @ identity(rows.shape[1])[steps.free], rows @ self.tangents.T


class _Sweeps(NamedTuple):
    """The same, by the forward model's tangent and adjoint."""

    stepping: Stepping
    at: Solution

    def response(self, defect: Array) -> Array:
        stepping, terms = self.stepping, self.stepping.levelling.forward.system.terms
        pins = {one.pin for one in stepping.levelling.gauges}
        parts = np.split(defect[:, None], np.cumsum([term.size for term in terms[:-1]]))
        sides = stepping.sources([part for k, part in enumerate(parts) if k not in pins])
        reader = stepping.reader(identity(len(self.at.w)))
        return stepping.tangent(self.at, reader, np.zeros((len(self.at.theta), 1)), sides, TOLERANCE)[:, 0]

    def slopes(self, rows: Matrix) -> tuple[Matrix, Array]:
        stepping, starts = self.stepping, self.stepping.tables
        reader, count = stepping.reader(rows), starts.shape[0] + len(self.at.theta)
        if count < rows.shape[0]:
            by_theta, by_side = np.split(np.eye(len(self.at.theta) + stepping.sides, count), [len(self.at.theta)])
            by_theta, by_side = np.split(
                stepping.tangent(self.at, reader, by_theta, by_side, TOLERANCE).T, [len(by_theta)]
            )
        else:
            by_theta, by_side = stepping.adjoint(self.at, reader, np.eye(rows.shape[0]), TOLERANCE)
        return csr(by_side[: starts.shape[0]].T) @ starts, by_theta.T
