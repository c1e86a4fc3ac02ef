"""Noise models whose squared residuals add up to the deviance itself.

A fit's working weights match the likelihood only near the fit. A profile goes further, and so uses these.
"""

from abc import abstractmethod

import numpy as np
import scipy.special

from pilr._types import Array, Matrix
from pilr.inference.data.measurements import Measurement
from pilr.inference.data.noise import Lognormal, Noise, Poisson
from pilr.linalg.matrices import scaled

#: Within this share of its count, a mean's deviance would cancel, and Pearson's residual is as good.
NEAR_COUNT = 1e-5


class Deviance(Noise):
    """Under a floor, where the likelihood would soon be undefined, a residual goes on along its tangent."""

    is_linear = False

    def __init__(self, factors: Array, values: Array) -> None:
        self.factors = factors
        self.values = values

    @abstractmethod
    def _tangent(self, predicted: Array) -> tuple[Array, Array, Array]:
        """The predictions raised to their floor, and the residuals and their slopes there."""

    def residuals(self, predicted: Array, values: Array) -> Array:
        mean, residuals, slopes = self._tangent(predicted)
        return self.factors * (residuals + slopes * (predicted - mean))

    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        return scaled(slopes, self.factors * self._tangent(predicted)[2])


class Logarithms(Deviance):
    def _tangent(self, predicted: Array) -> tuple[Array, Array, Array]:
        mean = Lognormal.floored(predicted, self.values)
        return mean, np.log(mean / self.values), 1 / mean


class Counts(Deviance):
    def _tangent(self, predicted: Array) -> tuple[Array, Array, Array]:
        mean = Poisson.floored(predicted, self.values)
        excess = mean - self.values
        is_near = np.abs(excess) <= NEAR_COUNT * mean
        root = np.sqrt(2 * np.abs(scipy.special.kl_div(self.values, mean)))
        slopes = np.where(is_near, mean**-0.5, np.abs(excess) / mean / np.where(is_near, 1, root))
        return mean, np.where(is_near, excess * slopes, np.sign(excess) * root), slopes


def with_deviance(measurement: Measurement) -> Measurement:
    """On the scale of its working residuals. Robust and correlated noise keep their weights."""
    noise = measurement.noise
    if not isinstance(noise, Lognormal | Poisson):
        return measurement
    kind = Logarithms if isinstance(noise, Lognormal) else Counts
    return measurement.with_noise(kind(noise.given / noise.unit, measurement.values))
