"""What a route gives, for the problem of minimising |Aw - y|^2 + xi |Lw|^2 + nu |Dw - b|^2.

Write H for the Hessian A'A + xi M, where M = L'L + (nu / xi) D'D is the precision of the prior. If nu is
infinite, both are taken on the kernel of D. Vectors are the rows of an array, and b may be None for zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pilr._types import Array, Matrix

Answer = TypeVar("Answer")


class Unsuitable(Exception):
    """A route cannot answer accurately, for this reason. With a `form`, neither can any other route of that form."""

    def __init__(self, reason: str, form: str | None = None) -> None:
        super().__init__(reason, form)
        self.reason = reason
        self.form = form


class Doubtful(Unsuitable):
    """An answer that rounding may have spoilt. It stands, with a warning, if no later route does better."""

    def __init__(self, answer: Any, form: str | None = None) -> None:
        super().__init__("xi is lost in rounding where the data leave the fit undetermined", form)
        self.answer = answer


def remembered(store: dict[Any, Any], key: Hashable, make: Callable[[], Answer]) -> Answer:
    """The result of `make`, which is called once. If it refuses, so does every later call."""
    if key not in store:
        try:
            store[key] = make()
        except Unsuitable as refusal:
            store[key] = Unsuitable(refusal.reason, refusal.form)  # a traceback would keep large arrays alive
    if isinstance(found := store[key], Unsuitable):
        raise Unsuitable(found.reason, found.form)
    return found


class Score(NamedTuple):
    """With n observations, -2 log p(y) = n log(energy) + log_ratio, up to a constant."""

    energy: float  # the least objective, less the least without data; it estimates the noise variance
    log_ratio: float  # log det H - log det(xi M)


class Resolution(NamedTuple):
    misses_nothing: bool = True  # the residuals show no mode that was left out
    is_settled: bool = True  # more modes would change neither the fit nor its errors


class Curve(ABC):
    """The likelihood of one vector of data as a function of xi, at one ratio nu / xi."""

    @abstractmethod
    def score(self, xi: float) -> Score:
        """The score at this xi."""

    @abstractmethod
    def top(self) -> float:
        """About the largest eigenvalue of A M^-1 A': at a larger xi the data are ignored."""


class Prior(ABC):
    """M at one ratio nu / xi, factored."""

    @abstractmethod
    def freedom(self) -> int:
        """The dimension of the space in which w moves."""

    @abstractmethod
    def mean(self, b: Array) -> Array:
        """The w that minimises the penalty, for each row of b."""

    @abstractmethod
    def inverse(self, vectors: Array) -> Array:
        """M^-1 times each vector."""


class Factor(ABC):
    """H at one (xi, nu), factored."""

    design: Matrix

    @abstractmethod
    def solve(self, y: Array, b: Array | None) -> Array:
        """The minimiser for each row of y and b."""

    def variances(self, rows: Matrix) -> Array:
        """The diagonal of rows H^-1 rows'."""
        raise Unsuitable("it gives no variances")

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        """rows H^-1 others'. It holds for the rows whose variances are finite."""
        raise Unsuitable("it gives no covariances")

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        """So many vectors from the normal distribution with that covariance."""
        raise Unsuitable("it gives no draws")

    def logdet(self) -> float:
        """log det H, for L = I."""
        raise Unsuitable("it gives no determinant")

    def shift(self, b: Array, slack: float = 0.0) -> Array:
        """How the minimiser moves with b, to a few digits. It may miss the least objective by the `slack`."""
        return self.solve(np.zeros((len(b), self.design.shape[0])), b)

    def resolution(self, w: Array, residuals: Array) -> Resolution:
        """Whether the modes that the route keeps are enough for this fit."""
        return Resolution()

    def trace(self) -> float:
        """The trace of the hat matrix A H^-1 A'."""
        try:
            return float(self.variances(self.design).sum())
        except Doubtful as doubt:
            raise Doubtful(float(doubt.answer.sum()), doubt.form) from None
