"""Constraints that are the same at each level along one axis of a grid."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._types import Array, Matrix

NOT_A_RECURRENCE = "the equation is not linear with the same rows at each level of an even grid"


class Template(NamedTuple):
    """Rows that repeat. For each l in range(start, start + repeats), entry e lies in level l + level[e]."""

    row: Array
    level: Array
    place: Array  # within the level
    value: Array
    shape: tuple[int, int, int]  # rows, levels spanned, values in a level
    start: int
    repeats: int

    def dense(self) -> Array:
        block = np.zeros(self.shape)
        block[self.row, self.level, self.place] = self.value
        return block


class Recurrence(NamedTuple):
    """A penalty that does not change along one axis of `shape` = (fields, *grid). A level is a slice across it."""

    shape: tuple[int, ...]
    axis: int
    constraints: list[Template]
    root: Callable[[], list[Template]]
    split: Callable[[Array], list[Array]]  # b as one array (repeats, rows) for each template of the constraints

    @property
    def levels(self) -> int:
        return self.shape[self.axis]

    @property
    def level_shape(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]

    @property
    def depth(self) -> int:
        """How many levels before its last a constraint reaches, or 1."""
        return max(max(t.shape[1] for t in self.constraints) - 1, 1)

    @property
    def state(self) -> int:
        """The number of values in that many levels."""
        return self.depth * math.prod(self.level_shape)

    def by_level(self, w: Array) -> Array:
        return np.moveaxis(w.reshape(self.shape), self.axis, 0).reshape(self.levels, -1)

    def flat(self, levels: Array) -> Array:
        return np.moveaxis(levels.reshape(self.levels, *self.level_shape), 0, self.axis).ravel()


def level_and_place(columns: Array, shape: tuple[int, ...], axis: int) -> tuple[Array, Array]:
    """The level of each coefficient, and its index within that level."""
    inner = math.prod(shape[axis + 1 :])
    outer, place = np.divmod(columns, inner)
    before, level = np.divmod(outer, shape[axis])
    return level, before * inner + place


def first_levels(rows: Matrix, recurrence: Recurrence) -> tuple[Array, Template]:
    """The first level that each row touches, and the rows as they stand on the levels from there on."""
    level, place = level_and_place(rows.indices, recurrence.shape, recurrence.axis)
    row = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    first = np.full(rows.shape[0], recurrence.levels - 1)
    np.minimum.at(first, row, level)
    level = level - first[row]
    shape = (rows.shape[0], int(level.max(initial=0)) + 1, math.prod(recurrence.level_shape))
    return first, Template(row, level, place, rows.data, shape, 0, 1)
