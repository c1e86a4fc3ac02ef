"""What a fit in the free values is about: runs, each with a forward model and its readings. A plain fit is one run.

The unknowns theta are those of all the runs, and z has a row of amplitudes for each. A run's own part of both is its x.
Each unknown is measured in a unit near its start, so that no square overflows.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr import _native
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.discrete.observed import term_of
from pilr.discrete.system import System
from pilr.discrete.unknowns import Unknowns
from pilr.forward.model import ForwardModel
from pilr.forward.modes import Modes, Synthesis
from pilr.forward.stepping import Solution
from pilr.inference.data.measurements import Measurement
from pilr.inference.data.units import Units
from pilr.linalg.matrices import power_of_two

#: The error of a solution within a search. No level has a rougher tolerance than that.
SOLVED = 0.01
ROUGHEST = 1e-6
#: The tolerance of a level of the answer, and the least of any.
FINEST = 1e-14


def model_of(system: System) -> ForwardModel:
    """Fits of one variety share it."""
    if "forward model" not in system.shared or system.shared["forward model"].system is not system:
        system.shared["forward model"] = ForwardModel(system)
    return system.shared["forward model"]


def units_of(unknowns: Unknowns) -> Array:
    return power_of_two(np.abs(unknowns.start) + (unknowns.start == 0))


class Run(NamedTuple):
    system: System
    measurements: Sequence[Measurement]
    slots: Array  # where its unknowns are in theta

    @property
    def parts(self) -> list[slice]:
        """The rows of each measurement."""
        ends = np.cumsum([0, *(len(one.values) for one in self.measurements)]).tolist()
        return list(map(slice, ends, ends[1:]))


class Sampler:
    """The readings of one run on one grid, as a function of its x."""

    def __init__(self, run: Run, model: ForwardModel) -> None:
        self.model = model
        system, stated = model.system, model_of(run.system).grid
        self.unknowns = system.unknowns
        self.units = units_of(system.unknowns)
        self.terms = [
            one.term
            if system is run.system
            else term_of(system, one.quantity or system.names[one.field or 0], stated.read_at(one.witness[0]))
            for one in run.measurements
            if one.witness and len(one.values)
        ]
        self.is_linear = all(term.is_linear and not term.has_unknowns for term in self.terms)
        self._synthesis: tuple[Sequence[Modes], Synthesis] | None = None

    def synthesis(self, modes: Sequence[Modes]) -> Synthesis:
        if self._synthesis is None or any(a is not b for a, b in zip(modes, self._synthesis[0])):
            self._synthesis = (modes, Synthesis(self.model, modes))
        return self._synthesis[1]

    def _rows(self, theta: Array, w: Array | None) -> Matrix:
        return stack([sp.csr_array(term.at(self.unknowns, theta).jacobian(w)) for term in self.terms])

    @cached_property
    def _fixed_reader(self) -> _native.SortedRows:
        return self.model.reader(self._rows(self.unknowns.start, None))

    @cached_property
    def last_levels(self) -> Array:
        """That of each reading."""
        w = None if self.is_linear else np.random.default_rng(0).uniform(1, 2, self.model.system.width)
        return self.model.last_levels(self._rows(self.unknowns.start, w))

    def predicted(self, at: Solution) -> Array:
        return np.concatenate([term.at(self.unknowns, at.theta).value(at.w) for term in self.terms])

    def slopes(self, at: Solution) -> tuple[_native.SortedRows, Array | None]:
        """Those of the readings in w, and in theta if that enters them."""
        if self.is_linear:
            return self._fixed_reader, None
        rows = self._rows(at.theta, at.w)
        rows.data[~np.isfinite(rows.data)] = 0
        direct = [term.at(self.unknowns, at.theta).sensitivity(self.unknowns, at.w) for term in self.terms]
        return self.model.reader(rows), np.nan_to_num(np.vstack(direct), posinf=0, neginf=0)


class State:
    """One run's solution on one grid, with the slopes of its readings in x. Only the readings that are `seen` count."""

    def __init__(self, sampler: Sampler, solution: Solution, seen: Array | None) -> None:
        self.sampler = sampler
        self.solution = solution
        self.seen = seen
        self.predicted = sampler.predicted(solution)
        self._pulled: tuple[Array, float, list[Array]] | None = None

    @cached_property
    def slopes(self) -> tuple[_native.SortedRows, Array | None]:
        return self.sampler.slopes(self.solution)

    def tangent(self, modes: Sequence[Modes], columns: Array, tolerance: float) -> Array:
        reader, direct = self.slopes
        by_theta, by_z = np.split(columns, [len(self.solution.theta)])
        by_theta, sides = self.sampler.units[:, None] * by_theta, self.sampler.synthesis(modes).changes(by_z)
        changes = self.sampler.model.tangent(self.solution, reader, by_theta, sides, tolerance)
        return changes if direct is None else changes + direct @ by_theta

    def adjoint(self, modes: Sequence[Modes], cotangents: Array, tolerance: float) -> Array:
        """The last sweep is kept, since it serves any modes."""
        reader, direct = self.slopes
        if self._pulled is None or self._pulled[1] != tolerance or not np.array_equal(self._pulled[0], cotangents):
            swept = self.sampler.model.adjoint(self.solution, reader, cotangents, tolerance)
            self._pulled = (cotangents, tolerance, swept)
        by_theta, sides = self._pulled[2]
        by_theta = by_theta if direct is None else by_theta + direct.T @ cotangents
        return np.vstack([self.sampler.units[:, None] * by_theta, self.sampler.synthesis(modes).transposed(sides)])


class Discretisation:
    """All the runs on one grid. The `offsets` are added to their readings, to make those of another grid."""

    def __init__(self, runs: Sequence[Run], restated: Callable[[System], System] | None = None) -> None:
        systems = {id(run.system): run.system for run in runs}
        models = {key: ForwardModel(restated(one)) if restated else model_of(one) for key, one in systems.items()}
        self.samplers = [Sampler(run, models[id(run.system)]) for run in runs]
        self.model = self.samplers[0].model
        self.grid = self.model.grid
        #: Whether its levels are solved by a factor, so that a linear sweep ends at rounding whatever the tolerance.
        self.is_direct = len(self.grid.axes) == 2
        self.offsets: Sequence[Array | float] = [0.0] * len(runs)
        names = [[one.name for one in model.free.functions] for model in [*models.values(), model_of(runs[0].system)]]
        if any(own != names[-1] for own in names):
            raise ValueError("it leaves other values free")

    def for_runs(self, runs: Sequence[Run]) -> "Discretisation":
        """The same models, with other readings."""
        other = copy.copy(self)
        other.samplers = [Sampler(run, sampler.model) for run, sampler in zip(runs, self.samplers)]
        other.offsets = [0.0] * len(runs)
        return other


class Trial(NamedTuple):
    """A point, solved on a grid up to the `horizon`, which is a number of levels or 0 for all."""

    theta: Array
    z: Array
    grid: Discretisation
    states: list[State]
    horizon: int

    @property
    def predicted(self) -> list[Array]:
        return [state.predicted + offset for state, offset in zip(self.states, self.grid.offsets)]

    def widened(self, size: int) -> "Trial":
        """With more modes, at zero."""
        return self._replace(z=np.pad(self.z, ((0, 0), (0, size - self.z.shape[1]))))


class Problem:
    """The fields have about these `means` and `sizes`. Residuals are measured beside the size of their column's
    readings, by the `scales`, and the noise of each column has one of the `variances` in that unit."""

    def __init__(self, runs: Sequence[Run], means: Array, sizes: Array, scales: Array, variances: Array) -> None:
        self.runs = list(runs)
        self.means = means
        self.sizes = sizes
        self.scales = scales
        self.variances = variances
        self.slots = np.array([run.slots for run in runs], int).reshape(len(runs), -1)
        self.unknowns = int(self.slots.max(initial=-1)) + 1
        self.counts = np.sum([[len(one.values) for one in run.measurements] for run in runs], axis=0)
        self.n = int(self.counts.sum())

    @property
    def noise(self) -> float:
        """That of the most precise column, as a share of its size."""
        return math.sqrt(self.variances[self.counts > 0].min())

    @property
    def units(self) -> Units:
        """Those in which a run's residuals have the variance 1."""
        return Units(reading_scales=np.sqrt(self.variances) / self.scales)

    def gathered(self, by_run: Array) -> Array:
        """The sums over the runs of a value for each of their unknowns."""
        return np.bincount(self.slots.ravel(), by_run.ravel(), self.unknowns).astype(float)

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
        tolerance = min(error * self.noise / math.sqrt(self.n) / grid.model.levels, ROUGHEST) * digits
        tolerance = max(tolerance, FINEST)
        states = []
        for k, (sampler, slots, own) in enumerate(zip(grid.samplers, self.slots, z)):
            like = near.states[k].solution if near and near.grid is grid else None
            sides = sampler.synthesis(modes).sides(own)
            guess = np.repeat(self.means, sampler.model.numbering.first_node[1])
            solution = sampler.model.solve(
                sampler.units * theta[slots], sides, guess, self.sizes, tolerance, horizon, like
            )
            if solution.levels < (horizon or sampler.model.levels):
                return None
            states.append(State(sampler, solution, sampler.last_levels < horizon if horizon else None))
            if states[-1].seen is not None:
                states[-1].predicted[~states[-1].seen] = 0
            if not np.isfinite(states[-1].predicted).all():
                return None
        return Trial(theta, z, grid, states, horizon)

    def _measurements(self, k: int) -> Iterator[tuple[Measurement, slice, float]]:
        run = self.runs[k]
        return (one for one in zip(run.measurements, run.parts, self.scales) if len(one[0].values))

    def residuals(self, trial: Trial) -> list[Array]:
        """For each run, weighted but for the variances."""
        found = []
        for k, (state, predicted) in enumerate(zip(trial.states, trial.predicted)):
            parts = [
                scale * one.noise.residuals(predicted[rows], one.values) for one, rows, scale in self._measurements(k)
            ]
            found.append(np.concatenate(parts) * (1 if state.seen is None else state.seen))
        return found

    def weighted(self, trial: Trial, k: int, changes: Array) -> Array:
        """Columns of changes to the readings of run k, as changes to its residuals."""
        predicted, seen = trial.predicted[k], trial.states[k].seen
        parts = [
            one.noise.times(scale).rows(changes[rows], predicted[rows]) for one, rows, scale in self._measurements(k)
        ]
        found = parts[0] if len(parts) == 1 else np.vstack(parts)
        if seen is not None:
            found[~seen] = 0
        return found

    def whitened(self, trial: Trial, k: int, changes: Array) -> Array:
        """The same, in units of their noise."""
        return self.weighted(trial, k, changes) / np.sqrt(self.by_row(k, self.variances))[:, None]

    def unweighted(self, trial: Trial, k: int, cotangents: Array) -> Array:
        """The transpose of `weighted`."""
        predicted, seen = trial.predicted[k], trial.states[k].seen
        cotangents = cotangents * (self.by_row(k, self.scales) * (1 if seen is None else seen))[:, None]
        return np.vstack(
            [one.noise.transposed(cotangents[rows], predicted[rows]) for one, rows, _ in self._measurements(k)]
        )

    def by_row(self, k: int, by_column: Array) -> Array:
        return np.repeat(by_column, [len(one.values) for one in self.runs[k].measurements])

    def by_column(self, k: int, residuals: Array) -> Array:
        """Those of run k, in a column for each column of y that any run has read."""
        return residuals[:, None] * (
            self.by_row(k, np.arange(len(self.counts)))[:, None] == np.flatnonzero(self.counts)
        )

    def squares(self, residuals: Sequence[Array]) -> Array:
        """Their sum for each column."""
        return np.sum([[r[rows] @ r[rows] for rows in run.parts] for run, r in zip(self.runs, residuals)], axis=0)
