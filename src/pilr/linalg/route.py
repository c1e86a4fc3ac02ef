"""The interface of the routes that minimise |Aw - y|^2 + xi |Lw|^2 + nu |Dw - b|^2.

Write H for the Hessian A'A + xi M, where M = L'L + (nu / xi) D'D is the precision of the prior. If nu is
infinite, both are taken on the kernel of D. Vectors are the rows of an array, and b may be None for zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pilr._types import Array, Matrix

Answer = TypeVar("Answer")


class Unsuitable(ValueError):
    """This route cannot solve the problem accurately, so the next should be tried. The user sees the last one."""

    def __str__(self) -> str:
        return "the system is singular to working precision; check its scaling, or raise xi"


class Doubtful(Unsuitable):
    """An answer that rounding may have spoilt. It stands, with a warning, if no later route does better."""

    def __init__(self, answer: Any) -> None:
        self.answer = answer


class Score(NamedTuple):
    """With n observations, -2 log p(y) = n log(energy) + log_ratio, up to a constant."""

    energy: float  # the least objective, less the least without data; it estimates the noise variance
    log_ratio: float  # log det H - log det(xi M)


class Curve(NamedTuple):
    """The score as a function of xi, at one ratio nu / xi."""

    score: Callable[[float], Score]
    top: float  # about the largest eigenvalue of A M^-1 A': at a larger xi the data are ignored


class Factor(ABC):
    """H at one (xi, nu)."""

    name: str
    design: Matrix

    @abstractmethod
    def solve(self, y: Array, b: Array | None) -> Array:
        """The minimiser for each row of y and b."""

    @abstractmethod
    def variances(self, rows: Matrix) -> Array:
        """The diagonal of rows H^-1 rows'."""

    @abstractmethod
    def logdet(self) -> float:
        """log det H, for L = I."""

    def shift(self, b: Array) -> Array:
        """How the minimiser moves with b, to a few digits."""
        return self.solve(np.zeros((len(b), self.design.shape[0])), b)

    def trace(self) -> float:
        """The trace of the hat matrix A H^-1 A'."""
        try:
            return float(self.variances(self.design).sum())
        except Doubtful as doubt:
            raise Doubtful(float(doubt.answer.sum())) from None


class Prior(ABC):
    """M at one ratio nu / xi, with the design."""

    #: The dimension of the space in which w moves.
    freedom: int

    @abstractmethod
    def mean(self, b: Array) -> Array:
        """The w that minimises the penalty."""

    @abstractmethod
    def inverse(self, vectors: Array) -> Array:
        """M^-1 times each vector."""

    @abstractmethod
    def curve(self, misfit: Array) -> Curve:
        """The scores for the data, less the design times the mean. A score may raise Unsuitable."""
