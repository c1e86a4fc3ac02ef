"""Noise models. Each turns the predictions of a measurement into rows whose squares the fit sums."""

from abc import ABC, abstractmethod

from pilr._types import Array, Matrix
from pilr.linalg.matrices import scaled


class Noise(ABC):
    #: Whether the residuals are affine in the predictions, so that a linear term needs no iteration.
    is_linear: bool

    @abstractmethod
    def residuals(self, predicted: Array, values: Array) -> Array:
        """One weighted residual for each reading."""

    @abstractmethod
    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        """The derivative of the residuals, from that of the predictions."""


class Gaussian(Noise):
    """Independent errors. `factors` are the reciprocals of their standard deviations, up to one scale; None is 1."""

    is_linear = True

    def __init__(self, factors: Array | None) -> None:
        self.factors = factors

    def residuals(self, predicted: Array, values: Array) -> Array:
        return predicted - values if self.factors is None else self.factors * (predicted - values)

    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        return slopes if self.factors is None else scaled(slopes, self.factors)
