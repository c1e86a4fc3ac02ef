"""`simulate`: solving the rows of a grid level by level, from initial values."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr import _checks, report
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.grid import stencils
from pilr.bases.points import Local
from pilr.bases.sampling import call
from pilr.discrete.gridrows import GridRows
from pilr.discrete.system import System
from pilr.errors import StabilityWarning
from pilr.linalg.matrices import reciprocal, row_norms, scaled

#: Newton steps at one level. They end at a change of ROUNDING times the values, or when changes below STAGNANT stop
#: halving, which is the rounding of an ill-conditioned level.
NEWTON_STEPS = 60
ROUNDING = 4e-15
STAGNANT = 1e-9
#: A Jacobian is reused while each change is under this share of the last, or under NEGLIGIBLE times the values.
CONTRACTION = 0.1
NEGLIGIBLE = 1e-13
#: Repeated rows may disagree by this share of the values, which is half the digits.
CONSISTENT = 1e-8
#: From this stage on, all stages hold the same kinds of rows. Earlier ones hold initial values.
REGULAR_STAGE = 3
#: A scheme is unstable if it amplifies an oscillating error this much over the run.
UNSTABLE = 10
#: Growth factors are found densely up to this state. Past it ARPACK finds them to this tolerance, in so many restarts,
#: which hides any under VISIBLE.
DENSE_STATE = 150
ARPACK_TOLERANCE = 1e-3
ARPACK_RESTARTS = 20
VISIBLE = 1.01
#: A growth factor with a real part above this is the equation's own. It is 1 but for rounding.
OWN_GROWTH = 1 + 1e-12

_UNDETERMINED = (
    "the rows do not determine every value at {where}; add a Condition on each boundary, or make the axis periodic"
)


def _face_values(value: Any, grid: Grid, axis: int, what: str) -> Array:
    shape = tuple(1 if k == axis else size for k, size in enumerate(grid.shape))
    face = grid.shape[:axis] + grid.shape[axis + 1 :]
    if callable(value):
        mesh = grid.mesh()
        mesh[grid.axes[axis]] = mesh[grid.axes[axis]].take([0], axis)
        return np.broadcast_to(call(value, mesh, what), shape)
    values = _checks.real_array(value, what, allow_nan=grid.mask is not None)
    if values.size != 1 and values.shape not in (face, shape):
        raise ValueError(f"{what} has shape {values.shape}; give a number, a callable, or one level, shape {face}")
    return np.broadcast_to(values.reshape(shape if values.size > 1 else ()), shape)


def _initial_rows(system: System, fields: tuple[str, ...], axis: int, initial: Any) -> tuple[Matrix, Array]:
    """Linear rows that hold the initial values, at the nodes where an equation sits; conditions rule the others."""
    grid = system.basis
    assert isinstance(grid, Grid)
    name = grid.axes[axis]
    axes = list(grid.axis.values())
    orders = dict.fromkeys(fields, 0)
    inside = np.zeros([1 if k == axis else size for k, size in enumerate(grid.shape)], bool)
    for term in system.terms[: system.equations]:
        assert isinstance(term.placement, GridRows)
        inside[tuple(0 if k == axis else x.astype(int) for k, x in enumerate(term.placement.positions))] = True
        for jet in term.form.jets:
            orders[jet.name] = max(orders[jet.name], jet.orders[axis])
    if grid.mask is not None:
        inside &= grid.mask.take([0], axis)
    if not isinstance(initial, Mapping):
        if len(fields) > 1:
            raise ValueError(f"a system needs a dict of initial values, with the keys {', '.join(fields)}")
        initial = {fields[0]: initial}
    allowed = [field + ("_" + name * q) * bool(q) for field in fields for q in range(orders[field])]
    for key in initial:
        _checks.choice(key, "a key of `initial`", allowed)
    stated = [jet for b in system.terms if name in getattr(b.placement, "fixed", ()) for jet in b.form.jets]
    stated_keys = {jet.name + ("_" + name * jet.orders[axis]) * bool(jet.orders[axis]) for jet in stated}
    if missing := [key for key in allowed if key not in initial and key not in stated_keys]:
        raise ValueError(
            f"the initial value of {missing[0]!r} is missing; pass a dict with the keys {', '.join(allowed)}"
        )
    rows = [sp.csr_array((0, system.width))]
    values = [np.empty(0)]
    for key, value in initial.items():
        field = key if key in fields else key.rpartition("_")[0]
        order = allowed.index(key) - allowed.index(field)
        rules = [a.point_rule(order * (k == axis), max(a.accuracy, 2)) for k, a in enumerate(axes)]
        columns, weights, _ = stencils(grid.lattice, rules, np.argwhere(inside).astype(float))
        rows.append(Local(columns + fields.index(field) * grid.size, weights, system.width).csr())
        values.append(
            _checks.real_array(_face_values(value, grid, axis, f"initial[{key!r}]")[inside], f"initial[{key!r}]")
        )
    return sp.vstack(rows, format="csr"), np.concatenate(values)


def _solver(J: Matrix) -> Callable[[Array], Array] | None:
    """Least squares with J, whose rows may repeat (at corners, say); None if it is singular."""
    J.eliminate_zeros()
    if J.shape[0] == J.shape[1] == J.nnz and len(np.unique(J.indices)) == J.nnz and np.diff(J.indptr).min() == 1:
        order = np.argsort(J.indices)
        inverse = 1 / J.data[order]
        return lambda r: r[order] * inverse
    rows = reciprocal(row_norms(J))
    J = scaled(J, rows)
    try:
        lu = scipy.sparse.linalg.splu(sp.csc_array(J if J.shape[0] == J.shape[1] else J.T @ J))
    except RuntimeError:
        return None
    return lambda r: lu.solve(rows * r if J.shape[0] == J.shape[1] else J.T @ (rows * r))


class _March:
    """Rows and columns are sorted by their last level, and cut into stages with enough rows for their columns."""

    def __init__(self, system: System, axis: int, start_rows: Matrix, start_values: Array) -> None:
        grid = system.basis
        assert isinstance(grid, Grid)
        self.system = system
        self.grid = grid
        self.axis = axis
        levels = grid.shape[axis]
        self.level = np.tile(grid.flatten(np.ix_(*map(np.arange, grid.shape))[axis]), system.fields)
        self.columns = np.argsort(self.level, kind="stable")
        self.terms = []
        counts = [np.bincount(self.level, minlength=levels)]
        for term in [*system.terms, None]:
            pattern = start_rows if term is None else term.rows.assemble([1.0] * len(term.form.jets))
            last = (
                np.maximum.reduceat(self.level[pattern.indices], pattern.indptr[:-1]) if pattern.nnz else self.level[:0]
            )
            order = np.argsort(last, kind="stable")
            counts.append(np.bincount(last, minlength=levels))
            if term is None:
                self.start_rows = start_rows[order]
                self.start_values = start_values[order]
            else:
                self.terms.append(term if (np.diff(last) >= 0).all() else term.take(order))
        totals = np.cumsum(counts, axis=1)
        spare = totals[1:].sum(axis=0) - totals[0]
        # Repeated rows leave a surplus, which is not carried from one stage to the next.
        self.ends = np.flatnonzero(spare >= np.maximum.accumulate(np.maximum(spare, 0)))
        if not self.ends.size or self.ends[-1] != levels - 1:
            raise ValueError(_UNDETERMINED.format(where=self.where(self.ends[-1] + 1 if self.ends.size else 0)))
        self.cuts = np.pad(totals[:, self.ends], ((0, 0), (1, 0))).T.tolist()
        self.w = np.zeros(system.width)

    def where(self, level: int) -> str:
        name = self.grid.axes[self.axis]
        return f"{name} = {self.grid.axis[name].ends[level]:g}"

    def residual(self, stage: int) -> Array:
        low = self.cuts[stage]
        high = self.cuts[stage + 1]
        parts = [
            term.rows.evaluate(term.form.value, term.bound, self.w, range(a, b))[0]
            for term, a, b in zip(self.terms, low[1:], high[1:])
        ]
        if low[-1] < high[-1]:
            parts.append((self.start_rows @ self.w - self.start_values)[low[-1] : high[-1]])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def jacobian(self, stage: int) -> Matrix:
        low = self.cuts[stage]
        high = self.cuts[stage + 1]
        parts = [
            term.take(np.arange(a, b)).jacobian(self.w) for term, a, b in zip(self.terms, low[1:], high[1:]) if a < b
        ]
        return sp.vstack([*parts, self.start_rows[low[-1] : high[-1]]], format="csr")

    def _restricted(self, J: Matrix, columns: Array) -> Matrix:
        """J[:, columns], at a cost that does not grow with the grid."""
        order = np.argsort(columns)
        at = np.minimum(np.searchsorted(columns, J.indices, sorter=order), len(columns) - 1)
        values = np.where(columns[order[at]] == J.indices, J.data, 0)
        return sp.csr_array((values, order[at], J.indptr.copy()), shape=(J.shape[0], len(columns)))

    def check_stability(self, stage: int, solve: Callable[[Array], Array]) -> None:
        """Growth that oscillates is the scheme's own: an equation's growth is resolved by many steps."""
        J = self.jacobian(stage)
        first, last = (self.cuts[k][0] for k in (stage, stage + 1))
        width = last - first
        size = (int(self.ends[stage]) - int(self.level[J.indices].min())) * width
        if not 0 < size <= first:
            return
        earlier = self._restricted(J, self.columns[first - size : first])
        step = scipy.sparse.linalg.LinearOperator(
            (size, size), lambda x: np.concatenate([x.ravel()[width:], -solve(earlier @ x.ravel())]), dtype=float
        )
        try:
            if size <= DENSE_STATE:
                growth = np.linalg.eigvals(step @ np.eye(size))
            else:
                start = np.cos(np.arange(size) ** 2.0)
                growth = scipy.sparse.linalg.eigs(
                    step, 2, v0=start, tol=ARPACK_TOLERANCE, maxiter=ARPACK_RESTARTS, return_eigenvectors=False
                )
                growth = np.where(np.abs(growth) > VISIBLE, growth, 0)
        except (scipy.sparse.linalg.ArpackError, np.linalg.LinAlgError):
            return
        worst = np.abs(growth[growth.real <= OWN_GROWTH]).max(initial=0)
        if worst > 1 and math.log(worst) * len(self.ends) > math.log(UNSTABLE):
            report.warn(
                f"the scheme is unstable: it multiplies some errors by {worst:.4g} at each of "
                f"{len(self.ends) - 1} steps; "
                f"take more steps along {self.grid.axes[self.axis]}, or use scheme='backward' or 'midpoint'",
                StabilityWarning,
                stacklevel=5,
            )

    def run(self) -> Array:
        w = self.w
        solve = None
        shape = (0, 0)
        before = self.columns[:0]
        for stage, end in enumerate(self.ends.tolist()):
            columns = self.columns[self.cuts[stage][0] : self.cuts[stage + 1][0]]
            if len(before) == len(columns):
                w[columns] = w[before]
            elif stage == 0:
                w[columns] = 1.0  # where roots, logarithms and quotients are finite
            else:
                w[columns] = np.resize(w[self.columns[: self.cuts[stage][0]][-self.cuts[1][0] :]], len(columns))
            previous = math.inf
            fresh = 0
            for _ in range(NEWTON_STEPS):
                residual = self.residual(stage)
                if solve is None or shape != (len(residual), len(columns)):
                    solve = _solver(self._restricted(self.jacobian(stage), columns))
                    shape = (len(residual), len(columns))
                    fresh = fresh + 1
                    if solve is None:
                        raise ValueError(_UNDETERMINED.format(where=self.where(end)))
                step = solve(residual)
                change = float(np.abs(step).max())
                if (
                    fresh == 0
                    and not change < CONTRACTION * previous
                    and not change <= NEGLIGIBLE * np.abs(w[columns]).max()
                ):
                    solve = None  # the Jacobian of an earlier stage no longer serves
                    previous = math.inf
                    continue
                w[columns] = values = w[columns] - step
                size = float(np.abs(values).max())
                if not change > ROUNDING * size or previous / 2 < change < STAGNANT * size:
                    break
                solve = solve if change < CONTRACTION * previous else None
                previous = change
            else:
                size = math.nan
            if not math.isfinite(size):
                raise ValueError(
                    f"the solution blows up, or Newton's method fails, at {self.where(end)}; take more steps"
                )
            if (
                shape[0] > shape[1]
                and np.abs(self.residual(stage) / row_norms(self.jacobian(stage))).max() > CONSISTENT * size
            ):
                raise ValueError(f"the conditions contradict the initial values, or each other, at {self.where(end)}")
            if (
                stage == min(REGULAR_STAGE, len(self.ends) - 1) > 0
                and solve is not None
                and len(before) == len(columns)
            ):
                self.check_stability(stage, solve)
            before = columns
            solve = solve if stage >= REGULAR_STAGE else None
        return w


def simulate(system: System, fields: tuple[str, ...], initial: Any) -> Array:
    grid = system.basis
    if (
        not isinstance(grid, Grid)
        or not all(isinstance(term.placement, GridRows) for term in system.terms)
        or system.kept is not None
    ):
        raise ValueError("simulate needs a Grid with all its default rows; for other varieties use sample or project")
    axis = grid.stepped
    if axis is None:
        open_axes = [k for k, a in enumerate(grid.axis.values()) if not a.periodic]
        if len(open_axes) != 1:
            raise ValueError(f"no axis of {grid!r} is stepped; give one the scheme 'forward', 'backward' or 'midpoint'")
        axis = open_axes[0]
    with np.errstate(all="ignore"):
        return _March(system, axis, *_initial_rows(system, fields, axis, initial)).run()
