"""The functions on one level of a grid, and on the values that an equation leaves free, from the smoothest on."""

import functools
from collections.abc import Iterator

import numpy as np
import scipy.linalg

from pilr._types import Array
from pilr.bases import Axis, Grid
from pilr.discrete.system import System
from pilr.linalg.levels import HEAD_LEVELS

#: The first try takes this many modes for each free level, with one space axis or more. It is twelve or five waves.
FIRST_MODES = (25, 81)
#: Past this share of the free values, all of them cost little more.
WORTH_CUTTING = 0.8
#: Under a finite nu, the sources of any later try would be too many.
RELAXED_TRIES = 4
#: The free values that lie along the boundary count as up to this many more free levels.
BOUNDARY_LEVELS = 3
#: A mode is left out of some nodes if under this share of it is new there.
NEW = 1e-6


def polynomials(x: Array, count: int) -> Array:
    """Orthonormal rows at these points, by the Lanczos process. Each is orthogonalised twice against all before it."""
    x = 2 * (x - x.min()) / (np.ptp(x) or 1.0) - 1
    rows = np.full((min(count, len(x)), len(x)), len(x) ** -0.5)
    for degree in range(1, len(rows)):
        row = x * rows[degree - 1]
        for _ in range(2):
            row -= rows[:degree] @ row @ rows[:degree]
        rows[degree] = row / np.linalg.norm(row)
    return rows


def _waves(axis: Axis) -> Array:
    index = np.arange(axis.size)
    return (index + 1) // 2 if axis.periodic else index / np.pi


def _along(axis: Axis, count: int) -> Array:
    """Unit columns: waves on a ring, and otherwise polynomials."""
    if not axis.periodic:
        return polynomials(axis.nodes, count).T
    index = np.arange(count)
    angles = 2 * np.pi * np.outer((axis.nodes - axis.start) / (axis.stop - axis.start), _waves(axis)[:count])
    table = np.where((index % 2 == 1) | (index == 0), np.cos(angles), np.sin(angles))
    return table / np.linalg.norm(table, axis=0)


def level_modes(grid: Grid, time: int, count: int | None = None) -> tuple[Array, Array]:
    """The first few modes at a level's nodes in C order, as unit columns, and about how many waves each has. They are
    orthogonal unless a ring has uneven steps."""
    axes = [axis for k, axis in enumerate(grid.axis.values()) if k != time]
    squares = functools.reduce(np.add.outer, (np.square(_waves(axis), dtype=float) for axis in axes))
    order = np.argsort(squares, axis=None, kind="stable")[:count]
    modes = np.ones((1, len(order)))
    for axis, chosen in zip(axes, np.unravel_index(order, squares.shape)):
        modes = (modes[:, None] * _along(axis, chosen.max() + 1)[:, chosen]).reshape(-1, len(order))
    return modes, np.sqrt(squares.ravel()[order])


def most_waves(waves: Array, count: int, axes: int) -> float:
    """Those of the last of `count` modes, if a level had as many."""
    return float(waves[-1] * (count / len(waves)) ** (1 / axes))


def independent(columns: Array) -> list[int]:
    """Those that add something to the ones before them."""
    basis = np.empty((min(columns.shape), len(columns)))
    kept: list[int] = []
    for k, column in enumerate(columns.T):
        rest = column
        for _ in range(2):
            rest = rest - basis[: len(kept)] @ rest @ basis[: len(kept)]
        if len(kept) < len(basis) and (size := np.linalg.norm(rest)) > NEW * np.linalg.norm(column):
            basis[len(kept)] = rest / size
            kept.append(k)
    return kept


class _Family:
    """The modes of one field's free values, which are at these levels and places. Each is a shape in space times a
    polynomial in time. A first level that is mostly free takes all the shapes. The later values, as on an open
    boundary, take the products that have no more waves than those."""

    def __init__(self, grid: Grid, time: int, count: int, is_sifted: bool) -> None:
        self.shapes, self.waves = level_modes(grid, time, count)
        self.top = most_waves(self.waves, count, len(grid.axes) - 1)
        self.clock = grid.axis[grid.axes[time]].nodes
        self.nodes = grid.size / len(self.clock)
        self.is_sifted = is_sifted

    def _shapes_on(self, place: Array, is_sifted: bool) -> list[int]:
        distinct = np.unique(place)
        if is_sifted and len(distinct) < len(self.shapes):
            return independent(self.shapes[distinct])
        return list(range(len(self.waves)))

    def modes(self, level: Array, place: Array) -> Iterator[tuple[Array, Array]]:
        """Blocks of columns, with the waves of each."""
        t = self.clock[level]
        faces = np.flatnonzero(np.bincount(level)[:HEAD_LEVELS] > self.nodes / 2)

        def zero_before(first: int) -> Array:
            return np.prod((t - self.clock[:first, None]) / (np.ptp(t) or 1.0), axis=0)

        for face in faces.tolist():
            kept = self._shapes_on(place[level == face], self.is_sifted)
            yield zero_before(face)[:, None] * self.shapes[:, kept][place], self.waves[kept]
        depth = faces.max(initial=-1) + 1
        if (is_later := level >= depth).any():
            levels, which = np.unique(np.where(is_later, level, level.max()), return_inverse=True)
            kept = self._shapes_on(place[is_later], True)
            shapes = self.shapes[:, kept][place]
            for degree, values in enumerate(polynomials(self.clock[levels], int(np.pi * self.top) + 1), depth):
                waves = np.hypot(self.waves[kept], degree / np.pi)
                amplitude = zero_before(depth) * values[which]
                yield amplitude[:, None] * shapes[:, waves <= self.top], waves[waves <= self.top]


def free_modes(grid: Grid, time: int, columns: Array, count: int, is_basis: bool = True) -> Array:
    """Smooth functions on these columns of w, as rows, the smoothest first, with `count` of them for a whole level.

    With `is_basis` they are orthonormal.
    """
    field, node = np.divmod(columns, grid.size)
    index = np.unravel_index(node if grid.mask is None else np.flatnonzero(grid.mask)[node], grid.shape)
    others = [k for k in range(len(index)) if k != time]
    place = np.ravel_multi_index([index[k] for k in others], [grid.shape[k] for k in others])
    family = _Family(grid, time, count, is_basis)
    rows = [np.empty((0, len(columns)))]
    waves = [np.empty(0)]
    for own in (field == one for one in np.unique(field)):
        for block, theirs in family.modes(index[time][own], place[own]):
            rows.append(np.zeros((len(theirs), len(columns))))
            rows[-1][:, own] = block.T
            waves.append(theirs)
    modes = np.vstack(rows)[np.argsort(np.concatenate(waves), kind="stable")]
    return np.ascontiguousarray(scipy.linalg.qr(modes.T, mode="economic")[0].T) if is_basis and modes.size else modes


def free_levels(system: System) -> float:
    """About how many levels' worth of modes the free values of a stepped PDE take."""
    grid = system.basis
    assert isinstance(grid, Grid)
    levels = (system.width - system.size) * grid.shape[system.layout.time or 0] / grid.size
    return min(max(levels, 1), system.fields + BOUNDARY_LEVELS)


def mode_counts(system: System, is_relaxed: bool = False) -> list[int]:
    """The numbers of modes for each free level that are worth trying in turn, in place of all the free values. Under a
    finite nu every value is free."""
    grid = system.basis
    if not (isinstance(grid, Grid) and system.is_on_nodes) or system.layout.time is None or len(grid.axes) == 1:
        return []
    first = FIRST_MODES[len(grid.axes) > 2]
    if is_relaxed:
        return [first << k for k in range(RELAXED_TRIES)]
    most = int(WORTH_CUTTING * max(system.width - system.size, 0) / free_levels(system))
    return [first << k for k in range(most.bit_length()) if first << k <= most]
