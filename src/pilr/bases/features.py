"""Bases of several axes that are not tensor products."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pilr import _checks
from pilr._kernels import tape
from pilr._types import Array, Seed
from pilr.bases.base import Basis, axis_name
from pilr.bases.points import Orders, Points, count_of
from pilr.equation.form import compile_functions


class _Scattered(Basis):
    def __init__(self, domain: Mapping[str, tuple[float, float]], size: int) -> None:
        if not isinstance(domain, Mapping) or not domain:
            raise ValueError(f"the domain must be a dict such as {{'t': (0, 1), 'x': (-1, 1)}}, got {domain!r}")
        self.domain = {axis_name(a): _checks.interval(b, f"the interval of {a}") for a, b in domain.items()}
        self.size = size

    def default_points(self, orders: Orders, fixed: Collection[str], tight: bool) -> Points:
        free = [axis for axis in self.axes if axis not in fixed]
        if len(free) <= 2:
            return super().default_points(orders, fixed, tight)
        from scipy.stats import qmc  # slow to import, and rarely needed

        unit = qmc.Halton(len(free), scramble=False).random(4 * self.size + 64)
        return {axis: np.interp(unit[:, k], (0, 1), self.domain[axis]) for k, axis in enumerate(free)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.domain}, {self.size} functions)"


class RandomFeatures(_Scattered):
    """The hidden layer of an extreme learning machine: tanh(a . (z - c)), with z the point mapped to [-1, 1]^m.

    The slopes `a` are normal with standard deviation `scale`, and the centres `c` are uniform in the domain.
    """

    def __init__(
        self, domain: Mapping[str, tuple[float, float]], size: int, random_state: Seed = None, scale: float = 2.0
    ) -> None:
        super().__init__(domain, _checks.count(size, "size"))
        rng = _checks.generator(random_state)
        low, high = np.array(list(self.domain.values())).T[:, :, None]
        self.slopes = rng.normal(0, _checks.number(scale, "scale", 0), (len(low), self.size)) * 2 / (high - low)
        self.centres = rng.uniform(low, high, self.slopes.shape)

    def table(self, points: Points, orders: Orders) -> Array:
        inner = np.zeros((count_of(points), self.size))
        factor = np.ones(self.size)
        derivative = np.polynomial.Polynomial([0, 1])
        for axis, slopes, centres in zip(self.axes, self.slopes, self.centres):
            inner += slopes * (points[axis][:, None] - centres)
            for _ in range(orders.get(axis, 0)):  # each derivative of tanh is a polynomial in tanh
                factor = factor * slopes
                derivative = derivative.deriv() * np.polynomial.Polynomial([1, 0, -1])
        return factor * np.polynomial.polynomial.polyval(np.tanh(inner), derivative.coef)


class Functions(_Scattered):
    """Any functions of the axes, as text: `Functions({"t": (0, 1)}, ["1", "cos(t)"])`."""

    def __init__(self, domain: Mapping[str, tuple[float, float]], functions: Sequence[str]) -> None:
        self.functions = (functions,) if isinstance(functions, str) else tuple(functions)
        if not self.functions or not all(isinstance(text, str) and "=" not in text for text in self.functions):
            raise ValueError(f"functions must be a list of expressions such as ['1', 'cos(x)'], got {functions!r}")
        super().__init__(domain, len(self.functions))
        compile_functions(self.functions, self.axes, (0,) * len(self.axes))

    def resolution(self, axis: str) -> int:
        return 24 + math.ceil(4 * self.size ** (1 / max(len(self.domain) - 1, 1)))

    def table(self, points: Points, orders: Orders) -> Array:
        program = compile_functions(self.functions, self.axes, tuple(orders.get(axis, 0) for axis in self.axes))
        out = np.empty((count_of(points), self.size))
        for k, column in enumerate(tape.broadcast(program, [points[axis] for axis in self.axes])):
            out[:, k] = column
        if not np.isfinite(out).all():
            row, k = np.argwhere(~np.isfinite(out))[0]
            where = ", ".join(f"{axis} = {points[axis][row]:g}" for axis in self.axes)
            raise ValueError(f"{self.functions[k]!r} or its derivative is not finite at {where}; narrow the domain")
        return out
