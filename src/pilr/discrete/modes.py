"""The functions on one level of a grid, from the smoothest to the roughest."""

import functools

import numpy as np

from pilr._types import Array
from pilr.bases import Axis, Grid
from pilr.discrete.system import System

#: The first try takes this many modes for each free level, with one space axis or more. It is twelve or five waves.
FIRST_MODES = (25, 81)
#: Past this share of the free values, all of them cost little more.
WORTH_CUTTING = 0.8


@functools.lru_cache(maxsize=8)
def _polynomials(size: int, count: int) -> Array:
    """Orthonormal on equal steps, by the Lanczos process. Each is orthogonalised twice against all before it."""
    x = np.linspace(-1, 1, size)
    rows = np.full((count, size), size**-0.5)
    for degree in range(1, count):
        row = x * rows[degree - 1]
        for _ in range(2):
            row -= rows[:degree] @ row @ rows[:degree]
        rows[degree] = row / np.linalg.norm(row)
    return rows.T


def _along(axis: Axis, count: int | None) -> tuple[Array, Array]:
    """Orthonormal columns, and about how many waves each has: waves on a ring, and otherwise polynomials."""
    index = np.arange(axis.size)[:count]
    if not axis.periodic:
        return _polynomials(axis.size, len(index)), index / np.pi
    waves = (index + 1) // 2
    angles = 2 * np.pi / axis.size * np.outer(np.arange(axis.size), waves)
    table = np.where((index % 2 == 1) | (index == 0), np.cos(angles), np.sin(angles))
    return table / np.linalg.norm(table, axis=0), waves


def level_modes(grid: Grid, time: int, count: int | None = None) -> tuple[Array, Array]:
    """The first few modes at a level's nodes in C order, as orthonormal columns, and the number of waves in each."""
    tables, waves = zip(*(_along(axis, count) for k, axis in enumerate(grid.axis.values()) if k != time))
    squares = functools.reduce(np.add.outer, (np.square(along, dtype=float) for along in waves))
    order = np.argsort(squares, axis=None, kind="stable")[:count]
    modes = np.ones((1, len(order)))
    for table, chosen in zip(tables, np.unravel_index(order, squares.shape)):
        modes = (modes[:, None] * table[:, chosen]).reshape(-1, len(order))
    return modes, np.sqrt(squares.ravel()[order])


def mode_counts(system: System) -> list[int]:
    """The numbers of modes that are worth trying in turn, in place of all the free values of a stepped PDE."""
    grid = system.basis
    time = system.layout.time
    if not (isinstance(grid, Grid) and system.is_on_nodes) or grid.mask is not None or time is None:
        return []
    free = system.width - system.size
    level = grid.size // grid.shape[time]
    first = FIRST_MODES[len(grid.axes) > 2] * max(round(free / level), 1)
    return [first << k for k in range(max(free, 0).bit_length()) if first << k <= WORTH_CUTTING * free]
