"""One run on one grid: its readings and their slopes, as functions of its x (see `problem`)."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import _native
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.bases.points import Points
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.system import System
from pilr.discrete.terms import Term
from pilr.discrete.terms.observed import term_of
from pilr.forward.functions import FunctionSpace, FunctionValue
from pilr.forward.joined import in_windows
from pilr.forward.model import ForwardModel, SteppedModel, forward_model
from pilr.forward.modes import Modes, Synthesis
from pilr.forward.stepping import Solution
from pilr.forward.windows import Windowed, Windows
from pilr.inference.data.measurements import Measurement
from pilr.linalg.matrices import csr, power_of_two, reciprocal, row_norms

#: A sweep holds no more than this many entries in its columns (128 MB), or else that many columns.
ENTRIES = 2**24
LEAST_COLUMNS = 32
#: An adjoint costs as much as this many tangents.
ADJOINT_COST = 1.3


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


class Sampler:
    """The readings of one run on one grid, as a function of its x. The `spaces` are those of the unknown functions."""

    def __init__(self, run: Run, model: ForwardModel, spaces: Sequence[FunctionSpace]) -> None:
        self.model = run.modelled_by(model)
        self.spaces = spaces
        self.run = run
        self.unknowns = model.system.unknowns
        self._synthesis: tuple[Sequence[Modes], Synthesis] | None = None

    @cached_property
    def units(self) -> Array:
        return units_of(self.unknowns)

    def term_for(self, measurements: Sequence[Measurement]) -> Term:
        """That which reads all of these, which are of one column."""
        system, first = self.model.system, measurements[0]
        if system is self.run.system and len(measurements) == 1:
            return first.term
        places = [one.witness[0] for one in measurements if one.witness]
        points: Points = {axis: np.concatenate([own[axis] for own in places]) for axis in places[0]}
        points = points if system is self.run.system else model_of(self.run.system).grid.read_at(points)
        return term_of(system, first.quantity or system.names[first.field or 0], points)

    @cached_property
    def terms(self) -> list[Term]:
        return [self.term_for([one]) for one in self.run.measurements if one.witness and len(one.values)]

    @cached_property
    def is_linear(self) -> bool:
        return all(term.is_linear and not term.has_unknowns for term in self.terms)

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
        self._adjoint: tuple[Array, float, list[Array]] | None = None

    def _moves(self, modes: Sequence[Modes], columns: Array) -> tuple[Array, Array]:
        """Those of the system's theta and of the sides."""
        sampler = self.sampler
        by_number, by_z = columns[: len(sampler.units)], columns[len(sampler.units) :]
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
        sampler, adjoint = self.sampler, self._adjoint
        if adjoint is None or adjoint[1] != tolerance or not np.array_equal(adjoint[0], cotangents):
            adjoint = (cotangents, tolerance, sampler.model.adjoint(self.solution, self.reader, cotangents, tolerance))
            self._adjoint = adjoint if cotangents.shape[1] < _native.LEAST_PANEL else None
        by_theta, sides = adjoint[2]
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
    """One run's solution on one grid."""

    def __init__(self, sampler: Sampler, solution: Solution, values: Sequence[FunctionValue]) -> None:
        self.sampler = sampler
        self.solution = solution
        self.values = values

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "slopes"}

    @cached_property
    def slopes(self) -> Slopes:
        """Those of the readings."""
        return Slopes(self.sampler, self.solution, self.values, *self.sampler.slopes(self.solution))

    def jacobian(self, modes: Sequence[Modes], tolerance: float) -> Array:
        shape = (
            sum(term.size for term in self.sampler.terms),
            len(self.sampler.units) + sum(len(one.entries) for one in modes),
        )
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
