"""The forward model of a chaotic equation, in windows of time.

No initial values can be given precisely enough to reach the last level. So the amplitudes of some leading modes are
released, and each window starts from a state of its own. The tangents of the released modes are made orthonormal at
each joint, by QR, and any other tangent has its part in them taken out there (the stabilised march of Conte, 1966).
What is left to say is how much of that basis each window holds.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.forward.gauges import Reader
from pilr.forward.grids import interpolated
from pilr.forward.model import ForwardModel, SteppedModel
from pilr.forward.modes import Modes, Synthesis
from pilr.forward.stepping import Singular, Solution, Spans
from pilr.linalg.matrices import identity

#: The tolerance of a level in the tangents that a solution takes.
CLOSING = 1e-6


class Pins(NamedTuple):
    """Values of some `fields` at some `places`, which are a row of coordinates each."""

    places: Array
    fields: Array


class Windows(NamedTuple):
    """They mean the same on every grid. Each but the last ends at a time of the `joints`, and the solution lies near
    `w` on that `grid`. The released `entries` of z, among these `modes`, stand for the sides offsets + scales * z.

    If the windows are joined, those sides are the values at the `pins`. Otherwise each window `follows` the unknowns
    and those sides by a matrix of its own.
    """

    joints: Array
    grid: Grid
    w: Array
    modes: Sequence[Modes]
    entries: Array
    offsets: Array
    scales: Array
    pins: Pins | None = None
    follows: Array | None = None


class March:
    """The windows from these `sides`, linearised `at` a solution that has their first states at the joints.
    Their largest `gap` is a share of the
    fields' sizes. The rest is made when it is needed: the basis at each joint, and the factor that joins them."""

    def __init__(self, at: Solution, sides: Array, gap: float = 0.0) -> None:
        self.at = at
        self.sides = sides
        self.gap = gap
        self.bases: list[Array] | None = None
        self.lu: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return March, (self.at, self.sides, self.gap)


def lead_of(model: ForwardModel) -> int:
    """The first level that may be a joint."""
    assert isinstance(model, SteppedModel)
    return 2 * int(model.numbering.first_node.searchsorted(model.depth))


def state_units(model: SteppedModel, sizes: Array) -> Array:
    """A column of factors, after which a history of the fields' sizes has the norm 1."""
    return np.repeat(1 / sizes, model.depth)[:, None] / np.sqrt(len(sizes) * model.depth)


class Windowed(SteppedModel):
    """A `plain` model whose solution may jump at the joints. It has a further side for each released mode."""

    def __init__(self, plain: SteppedModel, windows: Windows) -> None:
        self.__dict__.update(plain.__dict__)
        self.plain, self.windows, self.count = plain, windows, len(windows.entries)
        self.pinned = windows.entries, windows.offsets, windows.scales
        clock = self.grid.axis[self.grid.axes[self.time]]
        self.joints = (np.rint(clock.position(windows.joints)).astype(int) + 1).clip(lead_of(plain), self.levels - 1)
        self.spans = list(pairwise([0, *self.joints.tolist(), self.levels]))
        self._histories = np.array([plain.history(level) for level in self.joints], int)
        synthesis = Synthesis(plain, windows.modes)
        self.released = synthesis.changes(1.0 * (np.arange(synthesis.size)[:, None] == windows.entries))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plain, self.windows)

    @cached_property
    def whole(self) -> Reader:
        return self.reader(identity(self.system.width))

    @cached_property
    def _first_values(self) -> tuple[Matrix, Array]:
        """What reads the free values off w, and what takes those to the amplitudes of the released modes."""
        tables = self.tables
        return tables, np.linalg.pinv(self.released[: tables.shape[0]])

    def orthogonalised(self, march: March, reader: Reader) -> tuple[Array, Array]:
        """Sets its bases. Gives the triangle that takes each to the next, and how the reader's rows follow the bases of
        their own windows."""
        units, bases, triangles = state_units(self, march.at.sizes), list[Array](), []

        def restart(done: int, history: Array) -> None:
            if 0 < done < len(self.spans):
                if not np.isfinite(history).all():
                    raise Singular("the tangents of a window overflow")
                Q, R = scipy.linalg.qr(units * history, mode="economic", check_finite=False)
                signs = np.copysign(1, R.diagonal())  # so that near solutions have near bases
                bases.append(Q * signs)
                triangles.append(R * signs[:, None])
                history[:] = bases[-1] / units

        still = np.zeros((len(march.at.theta), self.count))
        read = self.plain.tangent(march.at, reader, still, self.released, CLOSING, Spans(self.spans, restart))
        march.bases = bases
        return np.reshape(triangles, (-1, self.count, self.count)), read

    def march_of(self, at: Solution) -> March:
        march = at.linearised or March(at, np.empty(0))
        if march.bases is None:
            self.orthogonalised(march, self.reader(identity(self.system.width)[:0]))
        return march

    def held_tangent(
        self,
        march: March,
        reader: Reader,
        moves: tuple[Array, Array],
        held: Array,
        tolerance: float,
        gaps: Array | None = None,
    ) -> tuple[Array, Array, list[Array]]:
        """The changes of the rows, if theta and the plain sides make these `moves` and each window has `held` so much
        of its basis; how much of that arrived at each joint; and the first column of the history that left it. The
        `gaps` are added there."""
        bases = march.bases
        assert bases is not None
        units, arrived, starts = state_units(self, march.at.sizes), np.empty(held[1:].shape), []

        def restart(done: int, history: Array) -> None:
            if 0 < done < len(self.spans):
                history += 0 if gaps is None else gaps[done - 1, :, None]
                arrived[done - 1] = bases[done - 1].T @ (units * history)
                history += bases[done - 1] @ (held[done] - arrived[done - 1]) / units
                starts.append(history[:, :1].copy())

        sides = moves[1].copy()
        sides[len(sides) - len(self.released) :] += self.released @ held[0]
        changes = self.plain.tangent(march.at, reader, moves[0], sides, tolerance, Spans(self.spans, restart))
        return changes, arrived, starts

    def moved(self, at: Solution, moves: tuple[Array, Array], held: Array) -> Array:
        """The w to shoot from, after one such column."""
        changes, _, starts = self.held_tangent(march := self.march_of(at), self.whole, moves, held, CLOSING)
        changes[self._histories] = starts
        return march.at.w + changes[:, 0]

    def _held(self, by_theta: Array, by_side: Array) -> tuple[tuple[Array, Array], Array]:
        by_side, own = np.split(by_side, [-self.count])
        return (by_theta, by_side), self.windows.follows @ np.vstack([by_theta, own])

    def predicted(self, near: Solution, by_theta: Array, by_side: Array) -> Array:
        """The w to shoot from, after one column of changes."""
        return self.moved(near, *self._held(by_theta, by_side))

    def held_adjoint(
        self, march: March, reader: Reader, cotangents: Array, tolerance: float, arrived: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """The transpose of that: the slopes in theta, in the sides and in what is held."""
        bases = march.bases
        assert bases is not None
        units, held = state_units(self, march.at.sizes), np.empty((len(self.spans), self.count, cotangents.shape[1]))

        def restart(done: int, history: Array) -> None:
            if 0 < (k := len(self.spans) - done) < len(self.spans):
                held[k] = bases[k - 1].T @ (history / units)
                history += units * (bases[k - 1] @ ((0 if arrived is None else arrived[k - 1]) - held[k]))

        spans = Spans(self.spans[::-1], restart)
        by_theta, by_side = self.plain.adjoint(march.at, reader, cotangents, tolerance, spans)
        held[0] = self.released.T @ by_side
        return by_theta, by_side, held

    def tangent(  # type: ignore[override]
        self, at: Solution, reader: Reader, by_theta: Array, by_side: Array, tolerance: float
    ) -> Array:
        return self.held_tangent(self.march_of(at), reader, *self._held(by_theta, by_side), tolerance)[0]

    def adjoint(  # type: ignore[override]
        self, at: Solution, reader: Reader, cotangents: Array, tolerance: float
    ) -> list[Array]:
        assert self.windows.follows is not None
        by_theta, by_side, held = self.held_adjoint(self.march_of(at), reader, cotangents, tolerance)
        more, own = np.split(np.tensordot(self.windows.follows, held, ((0, 1), (0, 1))), [len(by_theta)])
        return [by_theta + more, np.vstack([by_side, own])]

    def sources(self, changes: list[Array]) -> Array:
        return np.pad(self.plain.sources(changes), ((0, self.count), (0, 0)))

    def origin(self, at: Solution) -> Array:
        """The w to shoot from, to find it again."""
        return at.linearised.at.w

    def guess(self, means: Array, other: Any = None, like: Solution | None = None) -> Array:
        """A whole solution: that of the `other` model, or else that of the windows."""
        grid, w = (other.grid, other.origin(like)) if like and isinstance(other, Windowed) else self.windows[1:3]
        return interpolated(w, grid, self.grid)

    def shot(self, near: Solution, sides: Array, tolerance: float) -> tuple[Solution, Array]:
        """Each window from the state that `near` has at its joint; and the gaps from those to what arrives there."""
        own, (tables, amplitudes) = sides[: -self.count], self._first_values
        own = own + self.released @ (amplitudes @ (tables @ near.w - own[: tables.shape[0]]))
        at = self.plain.resolved(near, own, self.spans, tolerance)
        is_own = np.diff(self.joints, prepend=0) > 0  # a coarse grid may have two joints at one level
        gaps = (at.w[self._histories] - near.w[self._histories]) * is_own[:, None]
        starts = at._replace(w=at.w.copy())
        starts.w[self._histories] = near.w[self._histories]
        gap = np.linalg.norm(gaps * state_units(self, near.sizes).T, axis=1).max()
        return at._replace(linearised=March(starts, sides, float(gap))), gaps

    def _from(self, near: Solution, sides: Array, tolerance: float) -> Solution:
        return self.shot(near, sides, tolerance)[0]

    def solve(  # type: ignore[override]
        self,
        theta: Array,
        sides: Array,
        guess: Array,
        sizes: Array,
        tolerance: float,
        levels: int = 0,
        near: Solution | None = None,
    ) -> Solution:
        """From the tangent at a solution `near` it, or else from the guess. If it fails, it has no levels."""
        try:
            if near is not None:
                moves = (theta - near.theta)[:, None], (sides - near.linearised.sides)[:, None]
                guess = self.predicted(near, *moves)
            return self._from(Solution(guess, theta, sizes, self.levels), sides, tolerance)
        except Singular:
            return Solution(guess, theta, sizes, 0)
