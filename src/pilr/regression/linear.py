"""One linear problem: a linear equation, or a nonlinear one at a point."""

import functools
import math
from typing import NamedTuple

import numpy as np

from pilr._types import Array, Matrix
from pilr.linalg.route import Factor
from pilr.linalg.solver import Solver
from pilr.regression.observations import Frame
from pilr.variety.penalty import Linearized
from pilr.variety.system import System


class Choice(NamedTuple):
    """The hyperparameters of one fit."""

    xi: float
    nu: float
    order: int
    weights: Array | None = None  # of the blocks of rows

    @property
    def ratio(self) -> float:
        return self.nu / self.xi if self.xi else math.inf


class Linear:
    """Minimise |Av - y|^2 + xi |Lv|^2 + nu |Dv - b|^2 in a frame, with D and b from the system at w."""

    def __init__(
        self, frame: Frame, system: System, route: str, w: Array | None = None, weights: Array | None = None
    ) -> None:
        self.frame, self.system, self.route, self.w = frame, system, route, None if system.is_linear else w
        self.penalty = Linearized(system, 0, self.w, weights, frame.scales)
        self._solver: Solver | None = None

    def weighted(self, weights: Array | None) -> "Linear":
        return self if weights is self.penalty.weights else Linear(self.frame, self.system, self.route, self.w, weights)

    @functools.cached_property
    def b(self) -> Array | None:
        system, offset = self.system, self.frame.offset
        if self.w is not None:
            return self.penalty.constraints @ self.frame.to_v(self.w) - self.penalty.side(system.residual(self.w))
        b = system.rhs() if offset is None else -system.residual(offset)
        if offset is not None and system.rhs() is None and system.basis.is_local:
            # Where constants solve the equation only rounding is left, and a source would be work for nothing.
            shaken = system.residual(offset * np.random.default_rng(0).random(len(offset)))
            b = None if np.all(np.abs(b) <= 1e-14 * np.abs(shaken).mean()) else b  # type: ignore[arg-type]
        return None if b is None else self.penalty.side(b)

    @functools.cached_property
    def _terms(self) -> Matrix:
        return abs(self.penalty.constraints)

    def size_of_terms(self, w: Array) -> float:
        """The norm that the weighted residual would have at w if none of its terms cancelled."""
        return float(np.linalg.norm(self._terms @ self.frame.shrink(np.abs(w))))

    def solver(self, order: int) -> Solver:
        if self._solver is None or self.penalty.order != order:
            self.penalty = self.penalty.with_order(order)
            self._solver = Solver(self.frame.design, self.penalty, self.route)
        return self._solver

    def solve(self, choice: Choice) -> tuple[Array, Factor]:
        """v, and the factor that gave it."""
        factor = self.solver(choice.order).factor(choice.xi, choice.nu)
        return factor.solve(self.frame.y[None], None if self.b is None else self.b[None])[0], factor
