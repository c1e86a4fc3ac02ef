"""The cells around a grid's nodes: their widths, their faces, and their walls."""

from collections.abc import Collection, Mapping

import numpy as np

from pilr._types import Array
from pilr.bases import Grid

#: The areas of two faces differ if they do by more than this share, which is rounding.
SAME_AREA = 1e-9


def shifted(values: Array, grid: Grid, k: int, by: int) -> Array:
    """At each node, the value of the one this many further along axis k; zero past an end."""
    moved = np.roll(values, -by, k)
    if by and not grid.wraps(grid.axes[k]):
        np.moveaxis(moved, k, 0)[slice(-by, None) if by > 0 else slice(-by)] = 0
    return moved


class Cells:
    """A cell reaches halfway to each neighbour, so on a box its volume is the weight of the trapezoidal rule. A face is
    as large as the larger of the two cells that it parts.

    `reach` has the axes that have faces. Along one of reach 2, as for an equation of the fourth order, the two cells at
    an end are one, which the outer node stands for. Arrays have the grid's shape, with length 1 along the `uniform`
    axes, on which the mask does not depend.
    """

    def __init__(self, grid: Grid, reach: Mapping[int, int], uniform: Collection[int]) -> None:
        self.grid = grid
        self.reach = reach
        self.shape = tuple(1 if k in uniform else size for k, size in enumerate(grid.shape))
        self.kept = np.ones(self.shape, bool) if grid.mask is None else grid.mask[tuple(map(slice, self.shape))]
        self.axes = list(grid.axis.values())
        widths = {k: self._width(k) for k in reach}
        volume = self.volume = np.prod(list(widths.values()), axis=0)
        #: Along each axis, the factors on the fluxes through the two faces and through the wall, in a divergence.
        self.weights = {k: self._areas(k, volume / width) / volume for k, width in widths.items()}
        #: The nodes that stand for a cell.
        self.is_cell = self.kept.copy()
        for k in (k for k, nodes in reach.items() if nodes > 1):
            np.moveaxis(self.is_cell, k, 0)[[1, -2]] = False

    def _steps(self, k: int) -> tuple[Array, Array]:
        """Before each node and after it, around the ring if there is none."""
        axis = self.axes[k]
        steps = np.full(axis.steps, axis.spacing) if axis.spacing else np.diff(axis.ends)
        shape = [-1 if j == k else 1 for j in range(len(self.shape))]
        return np.resize(np.roll(steps, 1), axis.size).reshape(shape), np.resize(steps, axis.size).reshape(shape)

    def _width(self, k: int) -> Array:
        before, after = self._steps(k)
        width = (before * shifted(self.kept, self.grid, k, -1) + after * shifted(self.kept, self.grid, k, 1)) / 2
        if self.reach[k] > 1:
            along = np.moveaxis(width, k, 0)
            along[[0, -1]] += along[[1, -2]]
        return np.where(width > 0, width, np.minimum(before, after) / 2)

    def _areas(self, k: int, own: Array) -> Array:
        """With the sign of the outward direction. The wall closes the cell, so that a uniform flux has no source."""
        low, high = (
            by * np.maximum(own, shifted(own, self.grid, k, by)) * shifted(self.kept, self.grid, k, by)
            for by in (-1, 1)
        )
        return np.array([low, high, np.where(np.abs(low + high) > SAME_AREA * own, -low - high, 0)])

    def side(self, k: int) -> Array:
        """1 where a cell has a wall towards the stop of axis k, -1 where towards its start, and otherwise 0."""
        return np.sign(self.weights[k][2]) * self.is_cell

    def centres(self, k: int, nodes: Array) -> Array:
        """The positions at which a linear interpolation weighs the nodes of each cell by their volumes."""
        if self.reach.get(k, 1) == 1:
            return nodes.astype(float)
        steps = np.diff(self.axes[k].ends)
        first, last = ((outer + inner) / (2 * outer + inner) for outer, inner in (steps[:2], steps[:-3:-1]))
        return np.select([nodes == 0, nodes == len(steps)], [first, len(steps) - last], nodes)
