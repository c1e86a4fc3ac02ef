"""Noise models. Each turns the predictions of a measurement into rows whose squares the fit sums.

Those that are not Gaussian are fitted by reweighting: they stand in as Gaussian noise with working weights and values,
which follow the fit until it stands still (iteratively reweighted least squares). So every route serves them.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.optimize
import scipy.sparse as sp
import scipy.special

from pilr._types import Array, Matrix
from pilr.linalg.matrices import csr, scaled

#: A working mean is at least this share of its reading under lognormal noise, and at least that many counts.
LEAST_SHARE = 0.01
LEAST_COUNT = 1e-3
#: Before any fit, the variance of a count is taken as itself plus this share of their mean, or plus 1.
FIRST_SHARE = 0.1
#: Student's t has so many degrees of freedom. It bears one wild reading in five, and loses a tenth on Gaussian noise.
DEGREES = 4
#: Its scale takes this many steps of expectation and maximisation, from the median residual.
SCALE_STEPS = 30
#: The working residuals are stretched by no more than this, under which reweighting still converges.
MOST_STRETCH = 1.5
#: Before any fit, a reading is compared with the median of this many of the nearest, itself included.
NEAREST = 7
#: Residuals under this share of the readings' spread are rounding.
ROUNDING = 1e-10
#: Correlation starts at this value between typical neighbours: a fit that took the noise for white would follow it.
FIRST_CORRELATION = 0.7
#: Its time is sought from this share of the typical spacing, where it is white, up to the span of the readings.
SHORTEST = 0.1


class Noise(ABC):
    #: Whether the residuals are affine in the predictions, so that a linear term needs no iteration.
    is_linear: bool
    #: Its name as the user gives it.
    name = "gaussian"
    #: The noise that is reported, as a multiple of that of a reading with the average working weight.
    unit = 1.0
    #: The standard deviation of a reading is that noise, times its mean to this power.
    power = 0.0

    @abstractmethod
    def residuals(self, predicted: Array, values: Array) -> Array:
        """One weighted residual for each reading."""

    @abstractmethod
    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        """The derivative of the residuals, from that of the predictions."""

    def transposed(self, cotangents: Array, predicted: Array) -> Array:
        """The transpose of `rows`, which is itself where each residual has only its own reading."""
        return self.rows(cotangents, predicted)

    def times(self, gain: float) -> Self:
        """With its factors times the gain."""
        other = copy.copy(self)
        vars(other).update({name: gain * vars(self)[name] for name in ("given", "factors") if name in vars(self)})
        return other

    def joined(self, parts: Sequence[Self]) -> Self:
        """That of the readings of all these, one after another. It is the first of them."""
        other = copy.copy(self)
        for name in vars(self).keys() & {"given", "factors", "working", "values"} if len(parts) > 1 else ():
            setattr(other, name, np.concatenate([getattr(one, name) for one in parts]))
        return other

    def part(self, rows: Array, gain: float) -> "Noise":
        """For these ascending rows, which hold whole sensors, with its factors times the gain."""
        raise NotImplementedError


class Gaussian(Noise):
    """Independent errors. `factors` are the reciprocals of their standard deviations, up to one scale; None is 1."""

    is_linear = True

    def __init__(self, factors: Array | None) -> None:
        self.factors = factors

    def residuals(self, predicted: Array, values: Array) -> Array:
        return predicted - values if self.factors is None else self.factors * (predicted - values)

    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        return slopes if self.factors is None else scaled(slopes, self.factors)

    def part(self, rows: Array, gain: float) -> "Gaussian":
        return self if self.factors is None else Gaussian(gain * self.factors[rows])


class Adaptive(Noise):
    """`given` are the factors that the user's weights make. The working ones have the same sum of squares.

    `places` has a row of coordinates for each reading, each from 0 to 1, with time first.
    """

    is_linear = True
    #: What it is to be saved by.
    STATE: tuple[str, ...] = ("factors", "working", "unit")

    def __init__(self, given: Array, values: Array, places: Array) -> None:
        self.given = given
        self.factors = given
        self.working = values

    def _weigh(self, precisions: Array, working: Array) -> None:
        mean = float(np.average(precisions, weights=self.given**2))
        self.factors = self.given * np.sqrt(precisions / mean)
        self.working = working
        self.unit = math.sqrt(mean)

    def residuals(self, predicted: Array, values: Array) -> Array:
        return self.rows((predicted - self.working)[:, None], predicted)[:, 0]

    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        return scaled(slopes, self.factors)

    def following(self, predicted: Array, values: Array, freedom: float) -> "Adaptive":
        """The stand-in at a fit that spent this many degrees of freedom on the readings."""
        other = copy.copy(self)
        other._follow(predicted, values, freedom)
        return other

    def part(self, rows: Array, gain: float) -> "Adaptive":
        other = copy.copy(self)
        other.given, other.factors, other.working = (
            gain * self.given[rows],
            gain * self.factors[rows],
            self.working[rows],
        )
        return other

    @abstractmethod
    def _follow(self, predicted: Array, values: Array, freedom: float) -> None:
        """The same, in place."""

    @abstractmethod
    def deviance(self, predicted: Array, values: Array, variance: float) -> float:
        """Minus twice the log-likelihood of the values themselves, where a working residual has this variance."""

    @classmethod
    def refused(cls, values: Array) -> tuple[Any, str]:
        """Which readings cannot have this noise, and what to do about them."""
        return False, ""


class Lognormal(Adaptive):
    """The logarithms have Gaussian errors, and the fit is their median."""

    name = "lognormal"
    power = 1.0

    def __init__(self, given: Array, values: Array, places: Array) -> None:
        super().__init__(given, values, places)
        self._follow(values, values, 0)

    @staticmethod
    def floored(mean: Array, values: Array) -> Array:
        return np.maximum(mean, LEAST_SHARE * values)

    def _follow(self, predicted: Array, values: Array, freedom: float) -> None:
        mean = self.floored(predicted, values)
        least = mean.min()
        self._weigh((least / mean) ** 2, mean * (1 + np.log(values / mean)))
        self.unit /= least

    def deviance(self, predicted: Array, values: Array, variance: float) -> float:
        stds = math.sqrt(variance) * self.unit / self.given
        scores = np.log(values / self.floored(predicted, values)) / stds
        return float(np.sum(scores**2 + math.log(2 * math.pi) + 2 * np.log(stds * values)))

    @classmethod
    def refused(cls, values: Array) -> tuple[Any, str]:
        return values <= 0, "lognormal noise needs readings above 0; use NaN for those under the detection limit"


class Poisson(Adaptive):
    """The variance is proportional to the mean. The factor is estimated, and is 1 for plain counts."""

    name = "poisson"
    power = 0.5

    def __init__(self, given: Array, values: Array, places: Array) -> None:
        super().__init__(given, values, places)
        self._weigh(1 / (values + max(FIRST_SHARE * values.mean(), 1)), values)

    @staticmethod
    def floored(mean: Array, values: Array) -> Array:
        return np.maximum(mean, np.maximum(LEAST_SHARE * values, LEAST_COUNT))

    def _follow(self, predicted: Array, values: Array, freedom: float) -> None:
        self._weigh(1 / self.floored(np.abs(predicted), values), values)

    def deviance(self, predicted: Array, values: Array, variance: float) -> float:
        """That of the double Poisson distribution (Efron, 1986), which is Poisson's where the factor is 1."""
        factors = variance * (self.unit / self.given) ** 2
        saturated = scipy.special.xlogy(values, values) - values - scipy.special.gammaln(values + 1)
        divergence = scipy.special.kl_div(values, self.floored(predicted, values))
        return float(np.sum(np.log(factors) + 2 * divergence / factors - 2 * saturated))

    @classmethod
    def refused(cls, values: Array) -> tuple[Any, str]:
        return values < 0, "a count cannot be negative; use NaN where nothing was counted"


class Robust(Adaptive):
    """Student's t. The working residuals are stretched so that the errors are those of Huber's sandwich."""

    name = "robust"

    def __init__(self, given: Array, values: Array, places: Array) -> None:
        from scipy.spatial import KDTree  # slow to import

        super().__init__(given, values, places)
        near = KDTree(places).query(places, [*range(1, min(NEAREST, len(values)) + 1)])[1]
        medians = np.median(values[near], axis=1)
        inner_ranges = np.diff(np.sort(values[near]))[:, 1:-1].sum(axis=1)
        scale = float(np.median(inner_ranges)) or np.ptp(medians)
        squares = ((values - medians) / (scale or np.ptp(values) or 1.0)) ** 2
        self._weigh(1 / (DEGREES + squares), values)
        self.unit = 1.0

    def _follow(self, predicted: Array, values: Array, freedom: float) -> None:
        residuals = (values - predicted) * self.given / math.sqrt(np.mean(self.given**2))
        least = ROUNDING * (np.ptp(predicted) or np.abs(values).max() or 1.0)
        squares = (residuals / max(np.median(np.abs(residuals)), least)) ** 2
        left = max(len(values) - freedom, 1) / len(values)
        for _ in range(SCALE_STEPS * bool(np.median(np.abs(residuals)) > least)):
            squares /= np.mean((DEGREES + 1) * squares / (DEGREES + squares)) / left
        weights = 1 / (DEGREES + squares)
        slope = np.mean(weights**2 * (DEGREES - squares))
        spread = np.mean(weights * squares)
        stretch = math.sqrt(np.mean(weights**2 * squares) * weights.mean() / spread) / slope if spread else 1.0
        stretch = min(max(stretch, 1.0), MOST_STRETCH)
        self._weigh(weights, predicted + stretch * (values - predicted))
        self.unit = 1.0

    def deviance(self, predicted: Array, values: Array, variance: float) -> float:
        """At the likeliest scale."""
        residuals = (values - predicted) * self.given
        scale = max(float(np.median(np.abs(residuals))), ROUNDING * math.sqrt(variance))
        for _ in range(SCALE_STEPS):
            squares = (residuals / scale) ** 2
            scale *= math.sqrt(np.mean((DEGREES + 1) * squares / (DEGREES + squares))) or 1.0
        constant = math.log(DEGREES) + 2 * scipy.special.betaln(1 / 2, DEGREES / 2)
        return float(np.sum((DEGREES + 1) * np.log1p(squares / DEGREES) + constant + 2 * np.log(scale / self.given)))


class Correlated(Adaptive):
    """The errors of each sensor correlate by exp(-lag / time). A sensor is a place, or a repeat at that place."""

    name = "ar1"
    STATE = ("time",)

    def __init__(self, given: Array, values: Array, places: Array) -> None:
        super().__init__(given, values, places)
        _, place, counts = np.unique(places, axis=0, return_inverse=True, return_counts=True)
        repeat = np.empty(len(values))
        repeat[np.argsort(place.ravel(), kind="stable")] = np.arange(len(values)) - (counts.cumsum() - counts).repeat(
            counts
        )
        sensors = np.column_stack([places[:, 1:], repeat])
        order = np.lexsort([places[:, 0], *sensors.T])
        is_linked = (sensors[order[1:]] == sensors[order[:-1]]).all(axis=1)
        if not is_linked.any():
            raise ValueError(
                "noise='ar1' links the readings of a sensor through time, and no two readings share their place; "
                "round the coordinates of each sensor to the same values, or use noise='gaussian'"
            )
        self.later, self.earlier = order[1:][is_linked], order[:-1][is_linked]
        self.lags = places[self.later, 0] - places[self.earlier, 0]
        self.link = np.full(len(values), -1)  # by which each reading follows an earlier one
        self.link[self.later] = np.arange(len(self.later))
        self.span = float(np.ptp(places[:, 0]))
        self.time = -float(np.median(self.lags)) / math.log(FIRST_CORRELATION)

    def part(self, rows: Array, gain: float) -> "Adaptive":
        other = super().part(rows, gain)
        assert isinstance(other, Correlated)
        links = self.link[rows][self.link[rows] >= 0]
        other.later, other.earlier = np.searchsorted(rows, [self.later[links], self.earlier[links]])
        other.lags = self.lags[links]
        return other

    def joined(self, parts: Sequence[Self]) -> Self:
        other, firsts = super().joined(parts), np.cumsum([0, *(len(one.given) for one in parts)])
        other.later, other.earlier = np.hstack(
            [first + np.array([one.later, one.earlier]) for first, one in zip(firsts, parts)]
        )
        other.lags = np.concatenate([one.lags for one in parts])
        return other

    def _whitening(self, time: float) -> Matrix:
        count = len(self.given)
        own = np.ones(count)
        own[self.later] = (-np.expm1(-2 * self.lags / time)) ** -0.5
        links = sp.csr_array((np.exp(-self.lags / time), (self.later, self.earlier)), shape=(count, count))
        return scaled(csr(sp.eye_array(count, format="csr") - links), own, self.given)

    def rows(self, slopes: Matrix, predicted: Array) -> Matrix:
        rows = self._whitening(self.time) @ slopes
        return csr(rows) if sp.issparse(rows) else rows

    def transposed(self, cotangents: Array, predicted: Array) -> Array:
        return self._whitening(self.time).T @ cotangents

    def deviance(self, predicted: Array, values: Array, variance: float) -> float:
        whitening = self._whitening(self.time) / math.sqrt(variance)
        scores = whitening @ (values - predicted)
        return float(np.sum(scores**2 + math.log(2 * math.pi) - 2 * np.log(whitening.diagonal())))

    def _follow(self, predicted: Array, values: Array, freedom: float) -> None:
        """By restricted likelihood, where what was fitted is taken to be smooth."""
        errors = self.given * (values - predicted)
        errors /= np.abs(errors).max() or 1.0
        unlinked = float(np.sum(np.delete(errors, self.later) ** 2)) + ROUNDING
        count = len(values)

        def deviance(log: float) -> float:
            lags = self.lags / math.exp(log)
            left = -np.expm1(-2 * lags)
            squares = unlinked + np.sum((errors[self.later] - np.exp(-lags) * errors[self.earlier]) ** 2 / left)
            seen = count - len(lags) + np.tanh(lags / 2).sum()
            return max(count - freedom, 1) * math.log(squares) + np.log(left).sum() + freedom * math.log(seen)

        bounds = (math.log(SHORTEST * np.median(self.lags)), math.log(self.span))
        self.time = math.exp(scipy.optimize.minimize_scalar(deviance, bounds=bounds, method="bounded").x)


#: By name. "gaussian" is the default, and needs no reweighting.
ADAPTIVE: dict[str, type[Adaptive]] = {kind.name: kind for kind in (Lognormal, Poisson, Robust, Correlated)}
