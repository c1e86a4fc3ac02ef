"""What a fit in the free values is about: runs, each with a forward model and its readings. A plain fit is one run.

The unknowns theta are those of all the runs, and z has a row of amplitudes for each. A run's own part of both is its x.
Here theta holds the numbers alone. The amplitudes of unknown functions are in z, and are the same in every row.
Each unknown is measured in a unit near its start, so that no square overflows.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._threads import in_chunks
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.discrete.observed import term_of
from pilr.discrete.system import System
from pilr.discrete.terms import Term
from pilr.discrete.unknowns import Unknowns
from pilr.forward.functions import FunctionSpace, FunctionValue, spaces_of
from pilr.forward.joined import in_windows
from pilr.forward.model import ForwardModel, SteppedModel, forward_model
from pilr.forward.modes import Modes, Synthesis
from pilr.forward.stepping import Solution
from pilr.forward.windows import Windowed, Windows
from pilr.inference.data.measurements import Measurement
from pilr.inference.data.units import Units
from pilr.linalg.matrices import csr, power_of_two, reciprocal, row_norms

#: The error of a solution within a search. No level has a rougher tolerance than that.
SOLVED = 0.01
ROUGHEST = 1e-6
#: The tolerance of a level of the answer, and the least of any.
FINEST = 1e-14
#: Runs go on threads from this many values in a solution, or in all the columns of a sweep.
THREAD_VALUES = 50_000
#: A sweep holds no more than this many entries in its columns (128 MB), or else that many columns.
ENTRIES = 2**24
LEAST_COLUMNS = 32
#: An adjoint costs as much as this many tangents.
ADJOINT_COST = 1.3

T = TypeVar("T")


def model_of(system: System, like: ForwardModel | None = None) -> ForwardModel:
    """Fits of one variety share it."""
    if "forward model" not in system.shared or system.shared["forward model"].system is not system:
        system.shared["forward model"] = forward_model(system, like)
    return system.shared["forward model"]


def units_of(unknowns: Unknowns) -> Array:
    start = unknowns.numbers.start
    return power_of_two(np.abs(start) + (start == 0))


class Run(NamedTuple):
    system: System
    measurements: Sequence[Measurement]
    slots: Array  # where its unknowns are in theta
    windows: Windows | None = None  # if it is chaotic
    is_relaxed: bool = False  # whether its equations have defects

    def modelled_by(self, model: ForwardModel) -> ForwardModel:
        """That model of its system, on any grid, with its defects or in its windows."""
        if self.is_relaxed and isinstance(model, SteppedModel) and not model.is_relaxed:
            return model.relaxed
        return in_windows(model, self.windows)

    @property
    def n(self) -> int:
        """The number of its readings."""
        return sum(one.summary.n for one in self.measurements)

    @property
    def is_apart(self) -> bool:
        """Whether it is in windows that could not be joined."""
        return self.windows is not None and self.windows.pins is None

    @property
    def parts(self) -> list[slice]:
        """The rows of each measurement."""
        ends = list(itertools.accumulate((len(one.values) for one in self.measurements), initial=0))
        return list(map(slice, ends, ends[1:]))


class Sampler:
    """The readings of one run on one grid, as a function of its x. The `spaces` are those of the unknown functions."""

    def __init__(self, run: Run, model: ForwardModel, spaces: Sequence[FunctionSpace]) -> None:
        self.model = run.modelled_by(model)
        self.spaces = spaces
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_fixed_reader", "_affine")} | {
            "_synthesis": None
        }

    def functions(self, modes: Sequence[Modes]) -> Iterator[tuple[Modes, slice]]:
        """The modes of each unknown function, and its part of the system's theta."""
        parts = [self.unknowns.slices[name] for name in self.unknowns.functions]
        return zip(modes[len(modes) - len(parts) :], parts)

    def values(self, modes: Sequence[Modes], z: Array) -> list[FunctionValue]:
        return [space.at(one, z[one.entries]) for space, (one, _) in zip(self.spaces, self.functions(modes))]

    def whole_theta(self, numbers: Array, values: Sequence[FunctionValue]) -> Array:
        """That of the system."""
        theta = np.empty(self.unknowns.size)
        theta[self.unknowns.is_number] = self.units * numbers
        theta[~self.unknowns.is_number] = np.concatenate([[], *(one.coefficients for one in values)])
        return theta

    def synthesis(self, modes: Sequence[Modes]) -> Synthesis:
        if self._synthesis is None or any(a is not b for a, b in zip(modes, self._synthesis[0])):
            self._synthesis = (modes, Synthesis(self.model, modes))
        return self._synthesis[1]

    def _rows(self, terms: Sequence[Term], w: Array | None) -> Matrix:
        return stack([csr(term.jacobian(w)) for term in terms])

    def _terms_at(self, theta: Array) -> list[Term]:
        return [term.at(self.unknowns, theta) for term in self.terms]

    @cached_property
    def _fixed_reader(self) -> Any:
        return self.model.reader(self._rows(self._terms_at(self.unknowns.start), None))

    def _pattern(self) -> Matrix:
        w = None if self.is_linear else np.random.default_rng(0).uniform(1, 2, self.model.system.width)
        return self._rows(self._terms_at(self.unknowns.start), w)

    @cached_property
    def last_levels(self) -> Array:
        """That of each reading."""
        return self.model.last_levels(self._pattern())

    @cached_property
    def middle_levels(self) -> Array:
        """The mean of those that each reads."""
        weights, model = abs(self._pattern()), self.model
        levels = np.tile(model.grid.index_along(model.time or 0), model.system.fields)
        return np.rint(weights @ levels * reciprocal(weights.sum(axis=1)))

    def predicted(self, at: Solution) -> Array:
        return np.concatenate([term.at(self.unknowns, at.theta).value(at.w) for term in self.terms])

    @cached_property
    def _affine(self) -> tuple[Matrix, Array]:
        terms = self._terms_at(self.unknowns.start)
        return self._rows(terms, None), np.concatenate(
            [term.value(np.zeros(self.model.system.width)) for term in terms]
        )

    def predicted_at(self, at: Solution, rows: Array) -> Array:
        """Those readings alone."""
        return self._affine[0][rows] @ at.w + self._affine[1][rows] if self.is_linear else self.predicted(at)[rows]

    def slopes(self, at: Solution) -> tuple[Any, Matrix | None]:
        """Those of the readings in w, as the model reads them, and in the system's theta if that enters them."""
        if self.is_linear:
            return self._fixed_reader, None
        rows = self._rows(terms := self._terms_at(at.theta), at.w)
        direct: Matrix
        if self.unknowns.functions:
            direct = stack([term.sparse_sensitivity(self.unknowns, at.w) for term in terms])
        else:
            direct = np.vstack([term.sensitivity(self.unknowns, at.w) for term in terms])
        for entries in (rows.data, direct.data if self.unknowns.functions else direct):
            entries[~np.isfinite(entries)] = 0
        return self.model.reader(rows), direct


class Slopes:
    """Those in x of some quantities, at one run's solution and `values` of the unknown functions. The quantities have
    the slopes of a `reader` in w, and `direct` ones in the system's theta."""

    def __init__(
        self, sampler: Sampler, solution: Solution, values: Sequence[FunctionValue], reader: Any, direct: Matrix | None
    ) -> None:
        self.sampler = sampler
        self.solution = solution
        self.values = values
        self.reader = reader
        self.direct = direct
        self._pulled: tuple[Array, float, list[Array]] | None = None

    def _moves(self, modes: Sequence[Modes], columns: Array) -> tuple[Array, Array]:
        """Those of the system's theta and of the sides."""
        sampler = self.sampler
        by_number, by_z = np.split(columns, [len(sampler.units)])
        by_theta = np.empty((sampler.unknowns.size, columns.shape[1]))
        by_theta[sampler.unknowns.is_number] = sampler.units[:, None] * by_number
        for value, (one, part) in zip(self.values, sampler.functions(modes)):
            by_theta[part] = value.changes(one, by_z[one.entries])
        return by_theta, sampler.synthesis(modes).changes(by_z)

    def tangent(self, modes: Sequence[Modes], columns: Array, tolerance: float) -> Array:
        by_theta, sides = self._moves(modes, columns)
        changes = self.sampler.model.tangent(self.solution, self.reader, by_theta, sides, tolerance)
        return changes if self.direct is None else changes + self.direct @ by_theta

    def adjoint(self, modes: Sequence[Modes], cotangents: Array, tolerance: float) -> Array:
        """The last sweep of a few columns is kept, since it serves any modes."""
        sampler, pulled = self.sampler, self._pulled
        if pulled is None or pulled[1] != tolerance or not np.array_equal(pulled[0], cotangents):
            pulled = (cotangents, tolerance, sampler.model.adjoint(self.solution, self.reader, cotangents, tolerance))
            self._pulled = pulled if cotangents.shape[1] < _native.LEAST_PANEL else None
        by_theta, sides = pulled[2]
        by_theta = by_theta if self.direct is None else by_theta + self.direct.T @ cotangents
        by_z = sampler.synthesis(modes).transposed(sides)
        for value, (one, part) in zip(self.values, sampler.functions(modes)):
            by_z[one.entries] = value.transposed(one, by_theta[part])
        return np.vstack([sampler.units[:, None] * by_theta[sampler.unknowns.is_number], by_z])

    def blocks(
        self, modes: Sequence[Modes], count: int, columns: Array | None, tolerance: float
    ) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """The Jacobian of so many quantities, or its product with these columns, as blocks and their places. It is
        taken by rows or by columns, whichever are cheaper."""
        size = len(self.sampler.units) + sum(len(one.entries) for one in modes)
        width = size if columns is None else columns.shape[1]
        is_by_rows = ADJOINT_COST * count < width
        batch = max(ENTRIES // (self.sampler.model.column_size + count) // LEAST_COLUMNS, 1) * LEAST_COLUMNS
        for first in range(0, count if is_by_rows else width, batch):
            some = slice(first, min(first + batch, count if is_by_rows else width))
            if is_by_rows:
                rows = self.adjoint(modes, np.eye(count, some.stop - first, -first), tolerance).T
                yield (some, slice(None)), rows if columns is None else rows @ columns
            else:
                own = np.eye(size, some.stop - first, -first) if columns is None else columns[:, some]
                yield (slice(None), some), self.tangent(modes, own, tolerance)

    def norms(self, modes: Sequence[Modes], count: int, columns: Array, tolerance: float) -> Array:
        """Those of the rows of that product, whose squares must be in range. A plain sweep need not hold it."""
        model, found = self.sampler.model, np.zeros(count)
        is_plain = type(model) is SteppedModel and self.direct is None and self.reader.feels is None
        if not (is_plain and isinstance(model, SteppedModel)) or ADJOINT_COST * count < columns.shape[1]:
            for (some, _), block in self.blocks(modes, count, columns, tolerance):
                found[some] = np.hypot(found[some], row_norms(block))
            return found
        batch = max(ENTRIES // (model.column_size + count // _native.PANEL) // LEAST_COLUMNS, 1) * LEAST_COLUMNS
        for first in range(0, columns.shape[1], batch):
            moves = self._moves(modes, columns[:, first : first + batch])
            found += model.tangent_squares(self.solution, self.reader, *moves, tolerance)
        return np.sqrt(found)


class State:
    """One run's solution on one grid. Only the readings that are `seen` count."""

    def __init__(
        self, sampler: Sampler, solution: Solution, values: Sequence[FunctionValue], seen: Array | None
    ) -> None:
        self.sampler = sampler
        self.solution = solution
        self.values = values
        self.seen = seen
        self.predicted = sampler.predicted(solution)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "slopes"}

    @cached_property
    def slopes(self) -> Slopes:
        """Those of the readings."""
        return Slopes(self.sampler, self.solution, self.values, *self.sampler.slopes(self.solution))

    def jacobian(self, modes: Sequence[Modes], tolerance: float) -> Array:
        shape = len(self.predicted), len(self.sampler.units) + sum(len(one.entries) for one in modes)
        _checks.require_memory(8.0 * math.prod(shape), "The Jacobian", "use fewer readings")
        J = np.empty(shape)
        for place, block in self.slopes.blocks(modes, shape[0], None, tolerance):
            if block.shape == shape:
                return block
            J[place] = block
        return J


def settled(run: Run, state: State) -> Run:
    """With its windows, if it has any, at this solution."""
    if run.windows is None or not isinstance(model := state.sampler.model, Windowed):
        return run
    return run._replace(windows=run.windows._replace(grid=model.grid, w=model.origin(state.solution)))


class Discretisation:
    """All the runs on one grid. The `offsets` are added to their readings, to make those of another grid."""

    def __init__(self, runs: Sequence[Run], restated: Callable[[System], System] | None = None) -> None:
        models: dict[int, ForwardModel] = {}
        for key, one in {id(run.system): run.system for run in runs}.items():
            like = next(iter(models.values()), None)
            models[key] = forward_model(restated(one), like) if restated else model_of(one, like)
        self.model = models[id(runs[0].system)]
        self.grid = self.model.grid
        spaces = [
            space if space.basis is spec.basis else FunctionSpace(spec.basis, None)
            for space, spec in zip(spaces_of(runs[0].system), self.model.system.unknowns.functions.values())
        ]
        self.samplers = [Sampler(run, models[id(run.system)], spaces) for run in runs]
        self.is_direct = self.model.is_direct
        self.offsets: Sequence[Array | float] = [0.0] * len(runs)
        names = [[one.name for one in model.free.functions] for model in [*models.values(), model_of(runs[0].system)]]
        if any(own != names[-1] for own in names):
            raise ValueError("it leaves other values free")

    def for_runs(self, runs: Sequence[Run]) -> "Discretisation":
        """The same models, with other readings."""
        other = copy.copy(self)
        other.samplers = [Sampler(run, one.model, one.spaces) for run, one in zip(runs, self.samplers)]
        other.offsets = [0.0] * len(runs)
        return other

    def each_run(self, work: Callable[[int], T], columns: int = 1) -> list[T]:
        """What it gives for the number of each run, which sweeps so many columns. The first run of a steady problem
        goes ahead, since the others may share its factor. A user's function is called on the user's thread."""
        terms = [*self.model.system.terms, *self.samplers[0].terms]
        if self.model.system.width * columns < THREAD_VALUES or any(getattr(term, "laws", None) for term in terms):
            return list(map(work, range(len(self.samplers))))
        found = {k: work(k) for k in range(self.model.time is None)}
        ahead = len(found)

        def some(first: int, last: int) -> None:
            with np.errstate(all="ignore"):
                found.update({k: work(k) for k in range(ahead + first, ahead + last)})

        in_chunks(some, len(self.samplers) - ahead, 1)
        return [found[k] for k in range(len(found))]


class Trial(NamedTuple):
    """A point, solved on a grid up to the `horizon`, which is a number of levels or 0 for all."""

    theta: Array
    z: Array
    grid: Discretisation
    states: list[State]
    horizon: int

    @property
    def predicted(self) -> list[Array]:
        return list(map(self.predicted_in, range(len(self.states))))

    def predicted_in(self, k: int) -> Array:
        return self.states[k].predicted + self.grid.offsets[k]

    def widened(self, size: int) -> "Trial":
        """With more modes, at zero."""
        return self._replace(z=np.pad(self.z, ((0, 0), (0, size - self.z.shape[1]))))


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
        values = grid.samplers[0].values(modes, z[0])
        if not all(np.isfinite(one.coefficients).all() for one in values):
            return None

        def state(k: int) -> State | None:
            sampler, other = grid.samplers[k], near and near.states[k]
            model, like = sampler.model, other.solution if other and other.sampler.model is sampler.model else None
            guess = model.guess(self.means, *((other.sampler.model, other.solution) if other and not like else ()))
            whole, sides = sampler.whole_theta(theta[self.slots[k]], values), sampler.synthesis(modes).sides(z[k])
            solution = model.solve(whole, sides, guess, self.sizes, tolerance, horizon, like)
            if solution.levels < (horizon or model.levels):
                return None
            found = State(sampler, solution, values, sampler.last_levels < horizon if horizon else None)
            if found.seen is not None:
                found.predicted[~found.seen] = 0
            return found if np.isfinite(found.predicted).all() else None

        states = list(filter(None, grid.each_run(state)))
        return Trial(theta, z, grid, states, horizon) if len(states) == len(z) else None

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
        predicted, seen = trial.predicted_in(k), trial.states[k].seen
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
        predicted, seen = trial.predicted_in(k), trial.states[k].seen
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

    def misfits(self, residuals: Sequence[Array]) -> Array:
        """That, with the squares within bins."""
        return self.squares(residuals) + self._rests
