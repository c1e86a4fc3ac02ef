"""A PDE's levels, solved one after another by the kernels of cpp/forward, with the tangent and the adjoint."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.base import stack
from pilr.bases.points import Local
from pilr.discrete.equations import Discretiser
from pilr.discrete.forward import Forward
from pilr.discrete.grid.levels import rank_at
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.grid.saddle import Constraining
from pilr.discrete.grid.slots import coarsenings
from pilr.discrete.structure import multipliers, paired_fields
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.forward.gauges import Gauge, Levelling, Reader
from pilr.forward.terms import Inputs, Numbering, form_term, linear_term
from pilr.linalg.matrices import csr, native

#: A level with more nodes than this gets coarser ones for multigrid. A band can serve a smaller one.
MULTIGRID_NODES = 500
#: The tolerance of a stage that is solved to rounding.
ROUNDING = 1e-15
SINGULAR_LEVEL = "a level of the linearised equation is singular, or too hard to solve"


class Singular(ValueError):
    """A level of the linearised equation has no solution that the iterations reach."""


class Spans(NamedTuple):
    """A sweep through some `spans` of levels alone, in their order. Before each and after the last, it calls
    restart(the spans so far, history), which may change those columns in place."""

    spans: Sequence[tuple[int, int]]
    restart: Callable[[int, Array], None]


class Solution(NamedTuple):
    """Of its first `levels`; w is zero at the others. `sizes` are those of the fields, which errors are measured by.
    `jump` is the first level that left the branch of the roots before it, or -1. A steady one has one level, and
    comes `linearised`."""

    w: Array
    theta: Array
    sizes: Array
    levels: int
    jump: int = -1
    linearised: Any = None


def _padded(columns: Array, count: int) -> Array:
    if columns.shape[1] == count:
        return np.ascontiguousarray(columns, float)
    padded = np.zeros((len(columns), count))
    padded[:, : columns.shape[1]] = columns
    return padded


def require_stepped(system: System, time: int | None) -> int:
    """That axis, if the kernels can step along it."""
    grid = system.basis
    if not isinstance(grid, Grid) or time is None or system.equations != system.fields:
        raise ValueError("it is no stepped PDE on a grid")
    if multipliers([term.form for term in system.terms[: system.equations]], system.names, time):
        raise ValueError("a field is the multiplier of a constraint")
    return time


def _saddle(forward: Forward, numbering: Numbering) -> tuple[int, list[int], float]:
    """As in cpp/forward/plan.hpp."""
    if (saddle := forward.stated.layout.saddle) is None:
        return -1, [-1] * len(forward.fields), 1.0
    axes = {one.velocity: numbering.axes.index(one.axis) - 1 for one in saddle.momenta}
    multiplier = forward.fields.index(saddle.multiplier)
    return multiplier, [axes.get(field, -1) for field in forward.fields], forward.units[multiplier]


def _floating(
    forward: Forward, gauges: Sequence[Gauge], terms: Sequence[FormTerm], tables: int
) -> Iterator[tuple[int, list[int], bool]]:
    """As in cpp/forward/plan.hpp, where so many tables follow the terms."""
    for one in gauges:
        field, is_multiplier = forward.fields.index(one.field), bool(terms[one.equation].form.saddle)
        if one.is_singular:
            yield (
                field,
                [k for k, term in enumerate(terms) if term.form.saddle] if is_multiplier else [one.equation],
                False,
            )
        elif is_multiplier:
            yield field, list(range(len(terms), len(terms) + tables)), True


def _projecting(forward: Forward, terms: dict[int, tuple[FormTerm, Any]]) -> Matrix:
    """Exchanges the rows that extrapolate a multiplier for those of its constraint, with the unknowns at their starts.
    Returns C, such that w - C @ w meets the former."""
    assert forward.extrapolation is not None
    (extrapolation, field), stated = terms[forward.extrapolation], forward.stated
    equation = stated.statement.equation.with_params(**stated.unknowns.values(stated.unknowns.start))
    constraining = Constraining(Discretiser(stated.statement._replace(equation=equation), stated.layout.rules))
    terms[forward.extrapolation] = constraining.in_place_of(extrapolation), field
    rows = csr(extrapolation.jacobian(None))
    homes = np.minimum.reduceat(rows.indices, rows.indptr[:-1]), np.arange(rows.shape[0])
    return csr(sp.csr_array((1 / rows[homes[::-1]], homes), rows.shape[::-1]) @ rows)


class Stepping:
    """The rows of a forward problem, and linear `tables` whose right `sides` are given. Each table comes with the value
    of w that each of its rows sets. The `gauges` take their means at each level from further sides.

    If it `projects`, the constraint of a multiplier holds at the first level too. The tables then let the multiplier's
    place there hold the potential that this takes out of the initial velocities, and it is extrapolated afterwards.

    It raises ValueError unless these rows fix each level from those before it.
    """

    def __init__(
        self,
        forward: Forward,
        tables: Sequence[tuple[Local, Array]],
        gauges: Sequence[Gauge] = (),
        projects: bool = False,
    ) -> None:
        system = self.system = forward.stated
        time = self.time = require_stepped(system, forward.time)
        grid = self.grid = forward.grid
        self.levels = grid.shape[time]
        self.levelling = Levelling(forward, gauges)
        self._tables = tables
        self.sides = sum(len(home) for _, home in tables) + self.levelling.sides
        numbering = self.numbering = Numbering(grid, time)
        paired = paired_fields(forward.forms, system.names, time)
        fields = [*map(paired.get, range(system.equations)), *forward.held, *forward.outflows]
        terms = dict(enumerate(zip(forward.system.terms, fields, strict=True)))
        for gauge in (one for one in gauges if one.pin is not None):
            del terms[gauge.pin]  # type: ignore[arg-type]
        self._completion = _projecting(forward, terms) if projects else None
        self._inputs = Inputs(system.unknowns)
        stated = [
            form_term(term, system.names.index(field), forward, numbering, self._inputs)
            for term, field in terms.values()
        ]
        self._orders = [order for _, order in stated]
        self._has_laws = any(term.law for term, _ in stated)
        space = [grid.axis[grid.axes[k]] for k in numbering.axes[1:]]
        is_torus = grid.mask is None and bool(space) and all(axis.periodic and axis.spacing for axis in space)
        rank = rank_at(grid, time, np.ix_(*map(np.arange, grid.shape)))
        is_wide = grid.size > MULTIGRID_NODES * self.levels
        self._plan = _native.Plan(
            (*(term for term, _ in stated), *(linear_term(*table, numbering) for table in tables if len(table[1]))),
            system.fields,
            numbering.first_node.tolist(),
            np.ravel(rank) if grid.mask is None else numbering.to_kernels(grid.flatten(rank)),
            [axis.size for axis in space] * is_torus,
            lambda: [native(P) for P in coarsenings(grid, time, 1)] if is_wide else [],
            list(_floating(forward, gauges, [term for term, _ in terms.values()], len(tables))),
            _saddle(forward, numbering),
            any(
                any(highest_orders(term.form)) and not forward.orders[str(field)]
                for term, field in zip(forward.equations, fields)
            ),
            self._inputs.size,
            system.is_linear,
        )
        if not self._plan.steps:
            raise ValueError("its rows do not fix each level from those before it")

    @property
    def tables(self) -> Matrix:
        return stack([sp.csr_array((0, self.system.width)), *(table.csr() for table, _ in self._tables)])

    @property
    def _threads(self) -> int:
        """A user's function is called on the user's thread."""
        return 1 if self._has_laws else get_threads()

    def solve(
        self,
        theta: Array,
        sides: Array,
        guess: Array,
        sizes: Array,
        tolerance: float = ROUNDING,
        levels: int = 0,
        near: Solution | None = None,
        may_jump: bool = False,
    ) -> Solution:
        """As far as it gets, which is at least so many `levels`, or all of them, unless it blows up. The first level is
        sought from a `guess` of its values. The `tolerance` is for each level, as a share of the fields' `sizes`, or of
        their own if those are larger. A solution `near` the wanted one saves iterations."""
        _checks.require_memory(8.0 * self.system.width, "The solution", "use a coarser grid")
        w = np.zeros(self.system.width)
        levels = levels or self.levels
        like = self.numbering.to_kernels(near.w) if near and near.levels >= levels else None
        inputs, (sides, means) = self._inputs.of(theta), self.levelling.split(sides)
        found = self._plan.solve(inputs, sizes, tolerance, (0, levels), sides, guess, like, may_jump, w, self._threads)
        return Solution(self._finished(w, means, True), theta, sizes, *found)

    def solve_runs(
        self,
        thetas: Array,
        sides: Array,
        guess: Array,
        sizes: Array,
        tolerance: float,
        levels: int,
        near: Sequence[Solution],
    ) -> list[Solution] | None:
        """The same for an ODE, with a row of theta and of the sides for each run. None if one blows up."""
        _checks.require_memory(3 * 8.0 * self.system.width * len(thetas), "The solutions", "use a coarser grid")
        w, levels = np.zeros((len(thetas), self.system.width)), levels or self.levels
        like = np.array([one.w for one in near]) if near and near[0].levels >= levels else None
        if not self._plan.solve_runs(thetas, sizes, tolerance, levels, sides, guess, like, w, self._threads):
            return None
        return [Solution(own, theta, sizes, levels) for own, theta in zip(w, thetas)]

    def readers(self, rows: Matrix, cuts: Array) -> list[_native.SortedRows]:
        """For the runs of an ODE, whose rows lie between these cuts."""
        starts, columns, values, width = native(rows)
        entries = zip(pairwise(cuts.tolist()), map(slice, starts[cuts], starts[cuts[1:]]))
        return [
            self._plan.sorted((starts[a : b + 1] - own.start, columns[own], values[own], width))
            for (a, b), own in entries
        ]

    def tangent_of_runs(
        self,
        at: Sequence[Solution],
        readers: Sequence[_native.SortedRows],
        by_theta: Array,
        by_side: Array,
        tolerance: float,
    ) -> Array:
        """How the rows of each run change in turn, for columns of changes that are the same in all."""
        width, (thetas, w) = self._padded_width(by_theta.shape[1]), (np.array([one[k] for one in at]) for k in (1, 0))
        columns = _padded(by_theta, width), _padded(by_side, width), np.zeros((sum(one.rows for one in readers), width))
        if width and not self._plan.tangent_of_runs(
            readers, thetas, at[0].sizes, tolerance, at[0].levels, w, *columns, self._threads
        ):
            raise Singular(SINGULAR_LEVEL)
        return columns[2][:, : by_theta.shape[1]]

    def _finished(self, w: Array, means: Array, is_centred: bool) -> Array:
        w = self.numbering.from_kernels(w)
        if self._completion is not None:
            w -= self._completion @ w
        return self.levelling.levelled(w, means, is_centred=is_centred)

    def resolved(self, at: Solution, sides: Array, spans: Sequence[tuple[int, int]], tolerance: float) -> Solution:
        """With each of these ascending spans of levels solved from the values that `at` has before it. It has no
        levels if one blows up."""
        w, (sides, means) = self.numbering.to_kernels(at.w).copy(), self.levelling.split(sides)
        first = w.reshape(self.system.fields, -1)[:, : self.numbering.first_node[1]].flatten()
        inputs = self._inputs.of(at.theta)
        for span in spans[::-1]:
            if (
                self._plan.solve(inputs, at.sizes, tolerance, span, sides, first, None, False, w, self._threads)[0]
                < span[1]
            ):
                return at._replace(w=at.w.copy(), levels=0)
        return Solution(self._finished(w, means, False), at.theta, at.sizes, spans[-1][1])

    def step(self, at: Solution, level: int, tolerance: float) -> _native.Step:
        """That to a level, linearised. It acts on the `history`."""
        return self._plan.step(self._inputs.of(at.theta), at.sizes, tolerance, level, self.numbering.to_kernels(at.w))

    def history(self, level: int) -> Array:
        """The columns of w that a step to this level may read. One that would lie before the start is the first."""
        last = self.numbering.first_node[level]
        nodes = np.arange(last - self._plan.depth, last).clip(0)
        nodes = nodes if self.numbering.places is None else self.numbering.places.argsort()[nodes]
        return (nodes + self.grid.size * np.arange(self.system.fields)[:, None]).ravel()

    def _completed(self, rows: Matrix) -> Matrix:
        return csr(rows if self._completion is None else rows - rows @ self._completion)

    def reader(self, rows: Matrix) -> Reader:
        """Sparse rows on w, as the sweeps take them."""
        rows, feels = self.levelling.reading(rows)
        starts, columns, values, width = native(self._completed(rows))
        columns = self.numbering.of_columns(columns).astype(np.int32, copy=False)
        return Reader(self._plan.sorted((starts, columns, values, width)), feels)

    def last_levels(self, rows: Matrix) -> Array:
        """That which each of these sparse rows reads."""
        rows = self._completed(rows)
        nodes = np.append(self.numbering.of_columns(rows.indices) % self.grid.size, 0)
        last = np.where(np.diff(rows.indptr), np.maximum.reduceat(nodes, rows.indptr[:-1]), 0)
        return self.numbering.first_node.searchsorted(last, "right") - 1

    def sources(self, changes: list[Array]) -> Array:
        """As sides, columns of changes to the rows of its first terms."""
        rows = [-change if order is None else -change[order] for change, order in zip(changes, self._orders)]
        return np.pad(np.vstack(rows), ((0, self._plan.sides + self.levelling.sides - sum(map(len, rows))), (0, 0)))

    def _padded_width(self, count: int) -> int:
        """The columns that a sweep of so many takes."""
        is_alone = count < (_native.LEAST_PANEL if len(self.grid.axes) > 1 else 2)
        return count if is_alone else -(-count // _native.PANEL) * _native.PANEL

    def _in_panels(
        self, sweep: Any, at: Solution, tolerance: float, parts: Spans | None, *columns: Array
    ) -> list[Array]:
        width = self._padded_width(count := max(one.shape[1] for one in columns))
        _checks.require_memory(8.0 * width * sum(map(len, columns)), "The Jacobian", "use fewer readings")
        padded = [_padded(one, width) for one in columns]
        history = np.zeros((self.system.fields * self._plan.depth * bool(parts), width))
        w, inputs, threads = self.numbering.to_kernels(at.w), self._inputs.of(at.theta), self._threads
        spans, restart = parts or ([(0, at.levels)], lambda *_: None)
        for done, span in enumerate(spans):
            restart(done, history[:, :count])
            if count and not sweep(inputs, at.sizes, tolerance, span, w, *padded, history, threads):
                raise Singular(SINGULAR_LEVEL)
        restart(len(spans), history[:, :count])
        return [one[:, :count] for one in padded]

    def tangent(
        self,
        at: Solution,
        reader: Reader,
        by_theta: Array,
        by_side: Array,
        tolerance: float,
        parts: Spans | None = None,
    ) -> Array:
        """How the rows change, for each column of changes to theta and to the sides."""
        by_side, by_mean = self.levelling.split(by_side)
        columns = self._inputs.of(by_theta), by_side, np.empty((reader.rows.rows, 0))
        changes = self._in_panels(reader.rows.tangent, at, tolerance, parts, *columns)[2]
        return self.levelling.tangent(reader, changes, by_mean)

    def tangent_squares(self, at: Solution, reader: Reader, by_theta: Array, by_side: Array, tolerance: float) -> Array:
        """The sums of squares along the rows of `tangent`, which is never held. The rows must feel no gauge."""
        width = self._padded_width(by_theta.shape[1])
        squares = np.zeros((width // _native.PANEL or width, reader.rows.rows))

        def sweep(*arguments: Any) -> bool:
            return reader.rows.tangent_squares(*arguments[:-2], squares, *arguments[-2:])

        self._in_panels(sweep, at, tolerance, None, self._inputs.of(by_theta), self.levelling.split(by_side)[0])
        return squares.sum(axis=0)

    def adjoint(
        self, at: Solution, reader: Reader, cotangents: Array, tolerance: float, parts: Spans | None = None
    ) -> list[Array]:
        """The transpose of `tangent`: the slopes of cotangents.T @ rows @ w in theta, and in the sides."""
        cotangents, by_mean = self.levelling.adjoint(reader, cotangents)
        outputs = np.empty((self._inputs.size, 0)), np.empty((self.sides - len(by_mean), 0))
        by_input, by_side, _ = self._in_panels(reader.rows.adjoint, at, tolerance, parts, *outputs, cotangents)
        return [self._inputs.transposed(by_input), np.vstack([by_side, by_mean]) if len(by_mean) else by_side]

    @property
    def depth(self) -> int:
        """The nodes of each field in a history."""
        return self._plan.depth

    @property
    def column_size(self) -> int:
        """The entries that a sweep holds for each of its columns, beside the readings."""
        return self._inputs.size + self.sides + self.system.fields * self._plan.depth
