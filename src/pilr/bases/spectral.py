"""Bases of smooth functions that span the whole interval."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.bases.base import OneAxis
from pilr.bases.points import Orders, Points, chebyshev_points

#: The cosines and the sines of the angles by which derivatives of each order turn a wave.
QUARTER_TURNS = np.array([[1, 0, -1, 0], [0, 1, 0, -1]])


class Fourier(OneAxis):
    """1, cos, sin, cos, sin, ... of 2 pi j x / period for j = 1..modes; the period defaults to b - a."""

    def __init__(
        self, axis: str, bounds: tuple[float, float], modes: int, period: float | None = None, constant: bool = True
    ) -> None:
        self.modes = _checks.count(modes, "modes", least=0 if constant else 1)
        super().__init__(axis, bounds, 2 * self.modes + bool(constant))
        self.period = self.length if period is None else _checks.number(period, "period", least=1e-300)

    def along(self, x: Array, order: int) -> Array:
        return self._derivatives(x, np.array([order]))[0]

    def tables(self, points: Points, orders: Sequence[Orders]) -> Array:
        if type(self).along is not Fourier.along:  # a subclass with other functions
            return super().tables(points, orders)
        return self._derivatives(points[self.axis], np.array([one.get(self.axis, 0) for one in orders]))

    def _derivatives(self, x: Array, orders: Array) -> Array:
        from pilr._kernels import tables  # Numba is slow to import

        base = 2 * math.pi / self.period
        factors = (base * np.arange(1, self.modes + 1)) ** orders[:, None]
        on_cos, on_sin = QUARTER_TURNS[:, orders % 4, None]
        out = np.empty((len(orders), len(x), self.size))
        if self.size > 2 * self.modes:
            out[:, :, 0] = orders[:, None] == 0
        tables.fourier(base * x, on_cos * factors, on_sin * factors, out)
        return out

    def on_unit_interval(self) -> "Fourier":
        start = self.bounds[0] / self.length
        return Fourier(self.axis, (start, start + 1), self.modes, self.period / self.length, self.size % 2 == 1)

    def resolution(self, axis: str) -> int:
        return math.ceil(4 * self.modes * self.length / self.period) + 16

    def collocation(self, order: int, tight: bool) -> Array:
        if not math.isclose(self.period, self.length):
            return chebyshev_points(self.bounds, max(self.resolution(self.axis), 2 * self.size))
        size = (2 * self.modes + 1) * (1 if tight else 2)
        return self.bounds[0] + self.length * (np.arange(size) + 0.5) / size


class Exponential(OneAxis):
    """exp(-rate * x), for each of `rates`."""

    def __init__(self, axis: str, bounds: tuple[float, float], rates: Any) -> None:
        self.rates = np.atleast_1d(_checks.real_array(rates, "rates")).copy()
        if self.rates.ndim != 1 or not self.rates.size:
            raise ValueError(f"rates must be a list of numbers, got shape {self.rates.shape}")
        super().__init__(axis, bounds, self.rates.size)
        if (largest := np.max(-np.outer(self.rates, self.bounds))) > 300:
            raise ValueError(f"exp({largest:g}) overflows when squared; shift {axis} to start at 0")

    def along(self, x: Array, order: int) -> Array:
        return np.ascontiguousarray((np.exp(np.outer(-self.rates, x)) * (-self.rates[:, None]) ** order).T)

    def on_unit_interval(self) -> "Exponential":
        start = self.bounds[0] / self.length
        return Exponential(self.axis, (start, start + 1), self.rates * self.length)

    def resolution(self, axis: str) -> int:
        return 2 * self.size + 8 + math.ceil(4 * math.sqrt(np.abs(self.rates).max() * self.length))


class Chebyshev(OneAxis):
    """The Chebyshev polynomials T_0 .. T_{size-1}, mapped to the interval."""

    def __init__(self, axis: str, bounds: tuple[float, float], size: int) -> None:
        super().__init__(axis, bounds, _checks.count(size, "size"))

    def along(self, x: Array, order: int) -> Array:
        from pilr._kernels import tables

        out = np.empty((len(x), self.size))
        tables.chebyshev(2 * (x - self.bounds[0]) / self.length - 1, order, (2 / self.length) ** order, out)
        return out

    def on_unit_interval(self) -> "Chebyshev":
        return Chebyshev(self.axis, (0, 1), self.size)

    def resolution(self, axis: str) -> int:
        return self.size + 1 if self.size < 64 else 2 * self.size  # longer rules are split into panels

    def collocation(self, order: int, tight: bool) -> Array:
        return chebyshev_points(self.bounds, max(self.size - order, 1))

    def constant(self) -> Array:
        return np.eye(1, self.size)[0]
