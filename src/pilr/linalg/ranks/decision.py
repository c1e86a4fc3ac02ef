"""What a rank is, and when it counts as certain."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from pilr._types import EPS, Array

#: The least ratio of the singular values on the two sides of the cut.
CLEAR_GAP = 100.0
#: A few steps of inverse iteration may overstate sigma_r by this factor.
ESTIMATE_SLACK = 10.0


@dataclass(frozen=True)
class Rank:
    """The number of singular values above `tolerance`. For a batch each attribute is an array.

    `gap` is sigma_r / sigma_(r+1), estimated unless `method` is "svd", and infinite at rank 0 or full rank.
    `ambiguous` says that the gap is under 100, or that the two could not be placed on their sides of the tolerance.
    """

    value: Any
    ambiguous: Any
    gap: Any
    tolerance: Any
    method: Any

    def __int__(self) -> int:
        return int(self.value)

    __index__ = __int__


class Rule(NamedTuple):
    """The tolerance is the largest of `absolute`, `spectral` * sigma_1 and `frobenius` * |A|_F."""

    absolute: float
    spectral: float = 0.0
    frobenius: float = 0.0

    def __call__(self, largest: float, norm: float) -> float:
        return float(max(self.absolute, self.spectral * largest, self.frobenius * norm))

    def scaled(self, factor: float) -> "Rule":
        return self._replace(absolute=self.absolute * factor)


def default_rule(shape: tuple[int, ...], eps: float = EPS) -> Rule:
    return Rule(0.0, max(shape) * EPS, eps)


def from_estimates(
    value: int,
    last: float,
    following: float,
    tolerance: float,
    method: str,
    slack: tuple[float, float] = (ESTIMATE_SLACK, 1),
) -> Rank:
    """The verdict when sigma_r >= last / slack[0] and sigma_(r+1) <= following * slack[1]."""
    gap = float(last / following) if following > 0 and value else math.inf
    # A sketch distorts singular values, so its gap needs room to spare.
    clear = gap >= CLEAR_GAP * slack[0] and last / slack[0] > tolerance >= following * slack[1]
    return Rank(int(value), not clear, gap, float(tolerance), method)


def from_spectrum(values: Array, rule: Rule) -> Rank:
    """The verdict from all the singular values, in descending order."""
    largest = float(values[0]) if len(values) else 0.0
    tolerance = rule(largest, float(scipy.linalg.norm(values)))
    value = int(np.count_nonzero(values > tolerance))
    last = float(values[value - 1]) if value else math.inf
    following = float(values[value]) if value < len(values) else 0.0
    gap = last / following if following else math.inf
    # Computed singular values carry an error near eps * sigma_1.
    blurred = last < tolerance + EPS * largest or following > max(tolerance - EPS * largest, tolerance / 2)
    return Rank(value, gap < CLEAR_GAP or blurred, gap, tolerance, "svd")
