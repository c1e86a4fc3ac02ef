"""Piecewise bases on equal cells."""

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array, Matrix
from pilr.bases.base import OneAxis
from pilr.bases.points import Local


class BSpline(OneAxis):
    """`size` B-splines on equally spaced knots, clamped at both ends."""

    is_local = True

    def __init__(self, axis: str, bounds: tuple[float, float], size: int, degree: int = 3) -> None:
        self.degree = _checks.count(degree, "degree", least=0)
        super().__init__(axis, bounds, _checks.count(size, "size", least=self.degree + 1))
        self.knots = np.pad(self.breaks(axis), self.degree, mode="edge")

    def breaks(self, axis: str) -> Array:
        return np.linspace(*self.bounds, self.size - self.degree + 1)

    def along(self, x: Array, order: int) -> Local:
        cells = self.size - self.degree
        # The nudge keeps a point that is meant to lie on a knot in the cell to its right.
        cell = np.clip(np.floor((x - self.bounds[0]) / self.length * cells + 1e-9).astype(np.int64), 0, cells - 1)
        values = np.ones((len(x), 1))
        for degree in range(1, self.degree + 1):  # de Boor's recurrence; the last steps differentiate
            first = cell[:, None] + np.arange(self.degree - degree + 1, self.degree + 1)
            low = self.knots[first]
            high = self.knots[first + degree]
            share = values / (high - low)
            rise, fall = (degree, -degree) if degree > self.degree - order else (x[:, None] - low, high - x[:, None])
            values = np.zeros((len(x), degree + 1))
            values[:, 1:] = rise * share
            values[:, :-1] += fall * share
        return Local(cell[:, None] + np.arange(self.degree + 1), values, self.size)

    def on_unit_interval(self) -> "BSpline":
        return BSpline(self.axis, (0, 1), self.size, self.degree)

    def resolution(self, axis: str) -> int:
        return self.degree + 1

    def highest_order(self, axis: str) -> float:
        return self.degree

    def collocation(self, order: int, tight: bool) -> Array:
        """The Greville points of the space in which the highest derivative lies."""
        degree = self.degree - order
        if degree == 0:
            return (self.breaks(self.axis)[1:] + self.breaks(self.axis)[:-1]) / 2
        knots = self.knots[order + 1 : len(self.knots) - order - 1]
        return np.clip(np.convolve(knots, np.full(degree, 1 / degree), "valid"), *self.bounds)

    def mean_square_root(self, axis: str | None, order: int) -> Matrix:
        if axis is None or self.degree > 0:
            return super().mean_square_root(axis, order)
        root = sp.eye_array(self.size, format="csr")  # steps have no derivative, so difference their heights
        for _ in range(min(order, self.size - 1)):
            root = (root[1:] - root[:-1]) * self.size
        return root / np.sqrt(root.shape[0])


class Indicator(BSpline):
    """The indicator functions of `size` equal cells, each closed on the left."""

    def __init__(self, axis: str, bounds: tuple[float, float], size: int) -> None:
        super().__init__(axis, bounds, size, degree=0)
