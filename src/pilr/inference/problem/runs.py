"""What a fit in the free values is about: runs, each with a forward model and its readings. A plain fit is one run.

The unknowns theta are those of all the runs, and z has a row of amplitudes for each. A run's own part of both is its x.
Here theta holds the numbers alone. The amplitudes of unknown functions are in z, and are the same in every row.
The readings of all the runs are one vector: run by run, and within a run column by column. Each row of a Jacobian holds
the slopes in the x of its own run. Each unknown is measured in a unit near its start, so that no square overflows.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import joblib
import numpy as np

from pilr import _checks
from pilr._cached import cached_property
from pilr._threads import blas_work, in_chunks
from pilr._types import Array
from pilr.discrete.system import System
from pilr.forward.functions import FunctionSpace, spaces_of
from pilr.forward.model import ForwardModel, forward_model
from pilr.forward.modes import Modes
from pilr.forward.stepping import Solution
from pilr.inference.data.noise import Noise
from pilr.inference.data.units import Units
from pilr.inference.problem.batch import Batch
from pilr.inference.problem.sampler import Run, Sampler, State, model_of

#: The error of a solution within a search. No level has a rougher tolerance than that.
SOLVED = 0.01
ROUGHEST = 1e-6
#: The tolerance of a level of the answer, and the least of any.
FINEST = 1e-14
#: Runs go on threads from this many values in a solution, or in all the columns of a sweep.
THREAD_VALUES = 50_000

T = TypeVar("T")


def cuts_of(runs: Sequence[Run]) -> Array:
    """A row for each run, between whose entries are the readings of each column."""
    counts = np.array([[len(one.values) for one in run.measurements] for run in runs])
    ends = counts.cumsum().reshape(counts.shape)
    return np.column_stack([ends[:, 0] - counts[:, 0], ends])


def _in_worker(states: Sequence[State], modes: Sequence[Modes], tolerance: float) -> list[Array]:
    with blas_work(False), np.errstate(all="ignore"):
        return [state.jacobian(modes, tolerance) for state in states]


class Discretisation:
    """All the runs on one grid. The `offsets` are added to their readings, to make those of another grid."""

    def __init__(self, runs: Sequence[Run], restated: Callable[[System], System] | None = None) -> None:
        models: dict[int, ForwardModel] = {}
        for key, one in {id(run.system): run.system for run in runs}.items():
            like = next(iter(models.values()), None)
            models[key] = forward_model(restated(one), like) if restated else model_of(one, like)
        self.model = models[id(runs[0].system)]
        self.grid = self.model.grid
        self.is_direct = self.model.is_direct
        names = [[one.name for one in model.free.functions] for model in [*models.values(), model_of(runs[0].system)]]
        if any(own != names[-1] for own in names):
            raise ValueError("it leaves other values free")
        spaces = [
            space if space.basis is spec.basis else FunctionSpace(spec.basis, None)
            for space, spec in zip(spaces_of(runs[0].system), self.model.system.unknowns.functions.values())
        ]
        self._read(runs, [Sampler(run, models[id(run.system)], spaces) for run in runs])

    def _read(self, runs: Sequence[Run], samplers: list[Sampler]) -> None:
        """Raises ValueError if the grid cannot give these readings."""
        self.samplers, cuts = samplers, cuts_of(runs)
        self.offsets: Array | float = 0.0
        #: The readings of each run.
        self.rows = list(map(slice, cuts[:, 0].tolist(), cuts[:, -1].tolist()))
        by_model: dict[int, list[int]] = {}
        for k, sampler in enumerate(samplers):
            by_model.setdefault(id(sampler.model), []).append(k)
        examined = np.diff(cuts).argmax(axis=0)  # a run with each column
        is_batched = all(Batch.serves(samplers[k]) for k in examined)
        self.batches = [Batch(samplers[own[0]], runs, np.array(own), cuts) for own in by_model.values() if is_batched]
        self.has_laws = any(
            getattr(term, "laws", None)
            for one in samplers[: 1 if is_batched else None]
            for term in [*one.model.system.terms, *one.terms]
        )
        self.__dict__.pop("last_levels", None)

    def for_runs(self, runs: Sequence[Run]) -> "Discretisation":
        """The same models, with other readings."""
        other = copy.copy(self)
        other._read(runs, [Sampler(run, one.model, one.spaces) for run, one in zip(runs, self.samplers)])
        return other

    def each_run(self, work: Callable[[int], T], columns: int = 1) -> list[T]:
        """What it gives for the number of each run, which sweeps so many columns. The first run of a steady problem
        goes ahead, since the others may share its factor. A user's function is called on the user's thread."""
        if self.model.system.width * columns < THREAD_VALUES or self.has_laws:
            return list(map(work, range(len(self.samplers))))
        found = {k: work(k) for k in range(self.model.time is None)}
        ahead = len(found)

        def some(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                found.update({k: work(k) for k in range(ahead + first, ahead + last)})

        in_chunks(some, len(self.samplers) - ahead, 1)
        return [found[k] for k in range(len(found))]

    @cached_property
    def last_levels(self) -> Array:
        """That of each reading."""
        if not self.batches:
            return np.concatenate([sampler.last_levels for sampler in self.samplers])
        levels = np.empty(self.rows[-1].stop, int)
        for batch in self.batches:
            batch.last_levels(levels)
        return levels

    def solved(
        self,
        modes: Sequence[Modes],
        theta: Array,
        z: Array,
        means: Array,
        sizes: Array,
        tolerance: float,
        horizon: int,
        near: Sequence[State],
    ) -> list[State] | None:
        """From a row of theta and of z for each run. None if one blows up."""
        values = self.samplers[0].values(modes, z[0])
        if not all(np.isfinite(one.coefficients).all() for one in values):
            return None
        is_alike = bool(near) and near[0].sampler.model is self.samplers[0].model

        def solution(k: int) -> Solution | None:
            sampler, model = self.samplers[k], self.samplers[k].model
            guess = model.guess(means, *((near[k].sampler.model, near[k].solution) if near and not is_alike else ()))
            whole, sides = sampler.whole_theta(theta[k], values), sampler.synthesis(modes).sides(z[k])
            found = model.solve(whole, sides, guess, sizes, tolerance, horizon, near[k].solution if is_alike else None)
            return found if found.levels >= (horizon or model.levels) else None

        solutions = {} if self.batches else dict(enumerate(self.each_run(solution)))
        for batch in self.batches:
            own = batch.numbers
            like = [near[k].solution for k in own.tolist() if is_alike]
            solutions.update(
                zip(own.tolist(), batch.solved(modes, theta[own], z[own], means, sizes, tolerance, horizon, like) or ())
            )
        states = [State(one, found, values) for k, one in enumerate(self.samplers) if (found := solutions.get(k))]
        return states if len(states) == len(self.samplers) else None

    def predicted(self, states: Sequence[State]) -> Array:
        """Without the offsets."""
        if not self.batches:
            return np.concatenate(self.each_run(lambda k: self.samplers[k].predicted(states[k].solution)))
        found = np.empty(self.rows[-1].stop)
        for batch in self.batches:
            batch.predicted([states[k].solution for k in batch.numbers.tolist()], found)
        return found

    def jacobian(
        self, states: Sequence[State], modes: Sequence[Modes], tolerance: float, n_jobs: int | None = 1
    ) -> Array:
        """On our threads, unless joblib has workers for runs that are worth them."""
        shape = self.rows[-1].stop, len(self.samplers[0].units) + sum(len(one.entries) for one in modes)
        _checks.require_memory(8.0 * math.prod(shape), "The Jacobian", "use fewer readings")
        if self.batches:
            J = np.empty(shape)
            for batch in self.batches:
                batch.jacobian([states[k].solution for k in batch.numbers.tolist()], modes, tolerance, J)
            return J
        if len(states) == 1:
            return states[0].jacobian(modes, tolerance)
        if (workers := min(joblib.effective_n_jobs(n_jobs), len(states))) == 1:
            return np.vstack(self.each_run(lambda k: states[k].jacobian(modes, tolerance), shape[1]))
        parts = (states[len(states) * k // workers : len(states) * (k + 1) // workers] for k in range(workers))
        found = joblib.Parallel(n_jobs)(joblib.delayed(_in_worker)(part, modes, tolerance) for part in parts)
        return np.vstack([J for part in found for J in part])

    def times(self, J: Array, x: Array) -> Array:
        """A Jacobian times each run's x, which may have columns."""
        return np.concatenate([J[rows] @ own for rows, own in zip(self.rows, x)])

    def transposed(self, J: Array, cotangents: Array) -> Array:
        """The transpose of that."""
        return np.array([J[rows].T @ cotangents[rows] for rows in self.rows])


class Trial(NamedTuple):
    """A point, solved on a grid up to the `horizon`, which is a number of levels or 0 for all. It has its `own`
    readings there, of which only those within the horizon count."""

    theta: Array
    z: Array
    grid: Discretisation
    states: list[State]
    horizon: int
    own: Array

    @classmethod
    def of(cls, theta: Array, z: Array, grid: Discretisation, states: list[State], horizon: int = 0) -> "Trial":
        own = grid.predicted(states)
        return cls(theta, z, grid, states, horizon, np.where(grid.last_levels < horizon, own, 0) if horizon else own)

    @property
    def predicted(self) -> Array:
        return self.own + self.grid.offsets

    @property
    def seen(self) -> Array | bool:
        return self.grid.last_levels < self.horizon if self.horizon else True

    def widened(self, size: int) -> "Trial":
        """With more modes, at zero."""
        return self._replace(z=np.pad(self.z, ((0, 0), (0, size - self.z.shape[1]))))

    def tangent(self, modes: Sequence[Modes], columns: Array, tolerance: float) -> Array:
        """The changes of the readings, for columns of moves of each run's x."""
        grid, states = self.grid, self.states
        if grid.batches:
            return grid.times(grid.jacobian(states, modes, tolerance), columns)
        return np.vstack(
            grid.each_run(lambda k: states[k].slopes.tangent(modes, columns[k], tolerance), columns.shape[2])
        )

    def adjoint(self, modes: Sequence[Modes], cotangents: Array, tolerance: float) -> Array:
        """The transpose of that."""
        grid, states = self.grid, self.states
        if grid.batches:
            return grid.transposed(grid.jacobian(states, modes, tolerance), cotangents)
        return np.array(
            grid.each_run(
                lambda k: states[k].slopes.adjoint(modes, cotangents[grid.rows[k]], tolerance), cotangents.shape[1]
            )
        )


class _Column(NamedTuple):
    """Its readings in all the runs, with their noise in the problem's units."""

    rows: Array | slice
    values: Array
    noise: Noise


class Problem:
    """The fields have about these `means` and `sizes`. Residuals are measured beside the size of their column's
    readings, by the `scales`, and the noise of each column has one of the `variances` in that unit."""

    #: joblib's workers for the Jacobians of the runs.
    n_jobs: int | None = 1

    def __init__(self, runs: Sequence[Run], means: Array, sizes: Array, scales: Array, variances: Array) -> None:
        self.runs = list(runs)
        self.means = means
        self.sizes = sizes
        self.scales = scales
        self.variances = variances
        self.slots = np.array([run.slots for run in runs], int).reshape(len(runs), -1)
        self.unknowns = int(self.slots.max(initial=-1)) + 1
        self.counts = np.sum([[one.summary.n for one in run.measurements] for run in runs], axis=0)
        self._rests = np.sum((scales * [[one.rest for one in run.measurements] for run in runs]) ** 2, axis=0)
        self.n = int(self.counts.sum())
        self.cuts = cuts_of(runs)
        #: That of each reading.
        self.column = np.tile(np.arange(len(scales)), len(runs)).repeat(np.diff(self.cuts).ravel())
        self._joined: tuple[object, list[_Column]] = None, []

    @property
    def noise(self) -> float:
        """That of the most precise column, as a share of its size."""
        return math.sqrt(self.variances[self.counts > 0].min())

    @property
    def reading_noise(self) -> Array:
        """For each column, that of a residual times the root of their number, since the factors of the rows are those
        of a weighted mean. So it can be compared between fits of other readings."""
        return np.sqrt(self.variances * self.n) / self.scales

    @property
    def units(self) -> Units:
        """Those in which a run's residuals have the variance 1."""
        return Units(reading_scales=np.sqrt(self.variances) / self.scales)

    def gathered(self, by_run: Array) -> Array:
        """The sums over the runs of a value for each of their unknowns."""
        return np.bincount(self.slots.ravel(), by_run.ravel(), self.unknowns).astype(float)

    def gradients(self, by_x: Array) -> tuple[Array, Array]:
        """In theta and in z, from those in each run's x."""
        return self.gathered(by_x[:, : self.slots.shape[1]]), by_x[:, self.slots.shape[1] :]

    def x_of(self, theta: Array, z: Array) -> Array:
        return np.hstack([theta[self.slots], z])

    def solved(
        self,
        grid: Discretisation,
        modes: Sequence[Modes],
        theta: Array,
        z: Array,
        horizon: int = 0,
        error: float = SOLVED,
        near: Trial | None = None,
    ) -> Trial | None:
        """None if it blows up. Its errors add up to so many standard errors at most. A trial `near` it saves work."""
        digits = np.min(self.sizes / (self.sizes + np.abs(self.means)))
        tolerance = max(min(error * self.noise / math.sqrt(self.n) / grid.model.levels, ROUGHEST) * digits, FINEST)
        states = grid.solved(
            modes, theta[self.slots], z, self.means, self.sizes, tolerance, horizon, near.states if near else ()
        )
        trial = states and Trial.of(theta, z, grid, states, horizon)
        return trial if trial and np.isfinite(trial.own).all() else None

    @property
    def _columns(self) -> list[_Column]:
        """Those that any run has read."""
        if self._joined[0] is not self.runs:
            columns = []
            for c in np.flatnonzero(self.counts).tolist():
                parts = [one for run in self.runs if len((one := run.measurements[c]).values)]
                rows = np.flatnonzero(self.column == c)
                span = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
                noise = parts[0].noise.joined([one.noise for one in parts]).times(self.scales[c])
                columns.append(_Column(span, np.concatenate([one.values for one in parts]), noise))
            self._joined = self.runs, columns
        return self._joined[1]

    def _by_column(self, trial: Trial, given: Array, work: Callable[[_Column, Array, Array], Array]) -> Array:
        """work(column, its part of what is given, its predictions), put together."""
        predicted, columns = trial.predicted, self._columns
        if len(columns) == 1:
            return work(columns[0], given, predicted)
        found = np.empty(given.shape)
        for one in columns:
            found[one.rows] = work(one, given[one.rows], predicted[one.rows])
        return found

    def residuals(self, trial: Trial) -> Array:
        """Weighted but for the variances."""
        return self._by_column(trial, trial.own, lambda one, _, at: one.noise.residuals(at, one.values)) * trial.seen

    def weighted(self, trial: Trial, changes: Array) -> Array:
        """Columns of changes to the readings, as changes to the residuals."""
        found = self._by_column(trial, changes, lambda one, part, at: one.noise.rows(part, at))
        if trial.horizon:
            found[~trial.seen] = 0
        return found

    def whitened(self, trial: Trial, changes: Array) -> Array:
        """The same, in units of their noise."""
        return self.weighted(trial, changes) / np.sqrt(self.variances)[self.column, None]

    def unweighted(self, trial: Trial, cotangents: Array) -> Array:
        """The transpose of `weighted`."""
        cotangents = cotangents * np.reshape(trial.seen, (-1, 1))
        return self._by_column(trial, cotangents, lambda one, part, at: one.noise.transposed(part, at))

    def cotangents(self, trial: Trial, changes: Array, variances: Array) -> Array:
        """Those that give J' W J from columns of changes to the readings, for noise of these variances."""
        return self.unweighted(trial, self.weighted(trial, changes) / variances[self.column, None])

    def by_column(self, residuals: Array) -> Array:
        """In a column for each column of y that any run has read."""
        return residuals[:, None] * (self.column[:, None] == np.flatnonzero(self.counts))

    def squares(self, residuals: Array) -> Array:
        """Their sum for each column."""
        return np.bincount(self.column, residuals**2, len(self.counts))

    def misfits(self, residuals: Array) -> Array:
        """That, with the squares within bins."""
        return self.squares(residuals) + self._rests
