"""What a fit minimises, and its linearisation, which is the least-squares problem that the routes solve."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Basis, Grid
from pilr.bases.base import stack
from pilr.bases.points import as_matrix
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.system import System
from pilr.inference.data.measurements import LEAST_READINGS, Measurement
from pilr.inference.data.units import Units
from pilr.linalg.matrices import csr, magnitudes, multiplied, norm, roughness, scaled
from pilr.linalg.route import Itinerary
from pilr.linalg.solver import RoutedFactor, Solver

#: Constants solve the equation if they leave no more than this share of what a rough field of their size leaves.
ROUNDING = 1e-14
#: A measurement with fewer degrees of freedom than this borrows the rest of them from the others' noise.
OWN_FREEDOM = 4
#: Its field may be nearly constant, so its size counts as at least this share of the one that balances its equation.
LEAST_SIZE = 0.1
#: With fewer degrees of freedom left than this, the fit passes through the data.
NONE_LEFT = 1e-3
#: For weighting, noise is taken as no less than this share of the data's size.
LEAST_NOISE = 1e-6
#: Before any fit, it is taken as this share.
FIRST_NOISE = 0.1
#: The digits of a double, which the differences of a smoothness norm use up. The margin admits order 4 on 10^4 steps.
DIGITS = 16.2
#: Least squares averages those errors, so a fit keeps six digits while the differences use up no more than these.
SPARE_DIGITS = 13.3


def highest_order(basis: Basis, digits: float = DIGITS) -> int:
    """A difference of order s over N steps carries N^s rounding errors, which may use up so many digits."""
    axes = basis.axis.values() if isinstance(basis, Grid) else ()
    finest = max(((a.stop - a.start) / (a.spacing or np.diff(a.ends).min()) for a in axes), default=2)
    return max(int(digits / math.log10(max(finest, 2))), 2)


class Hyperparameters(NamedTuple):
    xi: float
    nu: float
    order: int  # of the smoothness norm
    term_weights: Array | None = None  # one for each equation and condition
    is_centred: bool = False  # whether the norm is measured from the prior's mean, which moves with the unknowns
    error_xi: float = 0.0  # if the unknowns and their errors are those of a weaker prior

    @property
    def for_errors(self) -> "Hyperparameters":
        return self._replace(xi=self.error_xi, error_xi=0.0) if self.error_xi else self

    @property
    def ratio(self) -> float:
        return self.nu / self.xi if self.xi else math.inf


class Estimate(NamedTuple):
    """Values for all that is fitted."""

    w: Array
    theta: Array
    theta_penalty: Array  # rows P, which add |P theta|^2 to the objective

    @classmethod
    def of(cls, w: Array, system: System) -> "Estimate":
        """w, with the unknowns at their starts."""
        return cls(w, system.unknowns.start, np.empty((0, system.unknowns.size)))


class DataRows(NamedTuple):
    """To first order, the residuals of the data are design @ v + delta @ sensitivity - y, if theta moves by delta."""

    design: Matrix
    y: Array
    sensitivity: Array | None = None  # None is zero


class Objective:
    """|r(w, theta)|^2 + xi |Lv|^2 + nu |p(w, theta)|^2, for the measurements' residuals r in these units.

    `family` and `uses` go to the solver. `ridge` adds that many times |w|^2. A route may keep the first levels to so
    many smooth `modes`.
    """

    def __init__(
        self, system: System, measurements: Sequence[Measurement], units: Units, family: str = "auto", uses: float = 1
    ) -> None:
        self.system = system
        self.measurements = measurements
        self.units = units
        self.family = family
        self.ridge = 0.0
        self.modes: int | None = None
        #: The number of readings.
        self.n = sum(measurement.summary.n for measurement in measurements)
        self.has_linear_data = all(measurement.is_linear for measurement in measurements) and not self.has_priors
        self.is_linear = self.has_linear_data and system.is_linear and not system.unknowns.size
        self.uses = uses if self.is_linear else 1  # nothing outlives a linearisation

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_fixed_rows"}

    def changed(self, **changes: Any) -> "Objective":
        """The same, but for other `measurements` of the same kinds, `units`, `modes`, `ridge` or bounds."""
        other = copy.copy(self)
        other.__dict__.update(changes)
        return other

    @property
    def has_priors(self) -> bool:
        return bool(self.system.unknowns.size and self.system.unknowns.precisions.any())

    @property
    def prior_noise(self) -> float:
        """That of a row, against which the priors are weighed. Until it is known, it is guessed."""
        return self.units.row_noise or FIRST_NOISE * self.size / math.sqrt(self.n)

    def _priors(self) -> Array:
        """Rows P, which add |P (theta - start)|^2."""
        precisions = self.system.unknowns.precisions
        return self.prior_noise * np.diag(precisions)[precisions > 0]

    def prior_misfit(self, theta: Array) -> float:
        return float(np.sum((self._priors() @ (theta - self.system.unknowns.start)) ** 2)) if self.has_priors else 0.0

    def residuals(self, estimate: Estimate) -> Array:
        """Those of the readings, weighted."""
        parts = (m.residuals(self.system.unknowns, estimate.w, estimate.theta) for m in self.measurements)
        return np.concatenate([self.units.weight(k) * part for k, part in enumerate(parts)])

    @property
    def _leading(self) -> int:
        """The first measurement that has enough readings to show its size, or else the one with most."""
        counts = [min(measurement.summary.n, LEAST_READINGS) for measurement in self.measurements]
        return counts.index(max(counts))

    def by_measurement(self, values: Array) -> Array:
        """The sums of one value for each row of the data."""
        ends = np.cumsum([len(measurement.values) for measurement in self.measurements])
        return np.array([part.sum() for part in np.split(values, ends)[:-1]])

    @property
    def size(self) -> float:
        """The typical variation of a weighted reading."""
        first = self._leading
        return self.measurements[first].summary.size / self.units.reading_scale(first)

    def errors(self, estimate: Estimate) -> Array:
        """Each measurement's part of the mean squared error, weighted."""
        parts = (m.residuals(self.system.unknowns, estimate.w, estimate.theta) for m in self.measurements)
        return np.array(
            [
                np.sum((weight * np.append(part, m.rest)) ** 2)
                for weight, part, m in zip(self.weights, parts, self.measurements)
            ]
        )

    @property
    def weights(self) -> Array:
        return np.array([self.units.weight(k) for k in range(len(self.measurements))])

    def _size_of(self, k: int, w: Array) -> float:
        """How much the quantity of a measurement varies. A few readings do not tell, but the fitted field does."""
        measurement = self.measurements[k]
        if measurement.summary.n >= LEAST_READINGS or measurement.field is None:
            return measurement.summary.size
        basis = self.system.basis
        values = w.reshape(self.system.fields, -1)[measurement.field]
        values = values if basis.is_local else as_matrix(basis.table(basis.quadrature()[0], {})) @ values
        balanced = self.size * self.units.reading_scale(k)
        return max(
            norm(values - values.mean()) / math.sqrt(len(values)), measurement.summary.spread, LEAST_SIZE * balanced
        )

    @property
    def known(self) -> Array:
        """For each measurement, the standard deviation of a weighted residual if its noise is known, and else 0."""
        return self.weights * [one.known * (one.summary.n > 0) for one in self.measurements]

    @property
    def is_known(self) -> bool:
        """Whether all the noise is."""
        return all(one.known for one in self.measurements if one.summary.n)

    def variance(self, errors: Array, freedoms: Array) -> float:
        """That of a weighted residual, from each measurement's errors and its part of the hat matrix's trace. One whose
        noise is known counts with that."""
        left = np.array([one.summary.n for one in self.measurements]) - freedoms
        if not self.known.any():
            return float(errors.sum() / left.sum()) if left.sum() > NONE_LEFT else math.nan
        left = left.clip(0) + NONE_LEFT * (self.known > 0)
        return float(np.where(self.known, left * self.known**2, errors).sum() / left.sum())

    def noise(self, errors: Array, freedoms: Array, w: Array) -> Array:
        """From the same: for each measurement, the standard deviation of a reading of average weight; NaN if it has
        none."""
        stated = [one.known * math.sqrt(one.summary.n / (one.summary.share or 1)) for one in self.measurements]
        return np.where(self.known, stated, self._estimated_noise(errors, freedoms, w))

    def _estimated_noise(self, errors: Array, freedoms: Array, w: Array) -> Array:
        counts, shares = np.array([(m.summary.n, m.summary.share) for m in self.measurements]).T
        left = np.maximum(counts - freedoms, NONE_LEFT)
        with np.errstate(all="ignore"):
            squares = errors / shares * counts
        if not (borrows := (left < OWN_FREEDOM) & (counts > 0)).any():
            return np.sqrt(squares / left) / self.weights
        lends = left >= OWN_FREEDOM if left.max() >= OWN_FREEDOM else borrows
        sizes = self.weights * [self._size_of(k, w) for k in range(len(counts))]
        relative = np.sum((squares / sizes / sizes)[lends]) / left[lends].sum()
        borrowed = np.maximum(OWN_FREEDOM - left, 0)
        return np.sqrt((squares + borrowed * relative * sizes * sizes) / (left + borrowed)) / self.weights

    def trusting(self, noise: Array, tolerance: float) -> Units | None:
        """Units that weigh each measurement by this noise; None if the present ones do, to within the share."""
        units = self.units
        if units.reading_scales is None:
            return None
        noise = np.maximum(noise / units.reading_scales, LEAST_NOISE * self.size)
        seen = np.isfinite(noise)
        weighted = noise if units.trust is None else noise * units.trust
        if seen.sum() < 2 or np.ptp(np.log(weighted[seen])) < tolerance:
            return None
        return units._replace(trust=np.where(seen, noise[self._leading] / noise, 1.0))

    def misfit(self, v: Array, theta: Array) -> float:
        """|r|^2, with the ridge and the priors."""
        if self.has_linear_data:
            return float(np.sum((self._fixed_rows.design @ v - self._fixed_rows.y) ** 2))
        w = self.units.to_w(v)
        errors = self.errors(Estimate(w, theta, np.empty(0)))
        return float(errors.sum() + (self.ridge and self.ridge * (w @ w))) + self.prior_misfit(theta)

    def roughness(self, v: Array, order: int) -> float:
        """|Lv|^2."""
        return roughness(self.system.smoothness_root(order), v)

    def value(self, hyper: Hyperparameters, estimate: Estimate) -> float:
        """The whole objective. An exact constraint is taken to be met."""
        v = self.units.to_v(estimate.w)
        value = self.misfit(v, estimate.theta) + (hyper.xi and hyper.xi * self.roughness(v, hyper.order))
        if hyper.nu < math.inf:
            problem = self.linearize(estimate, hyper.term_weights)
            value += hyper.nu * np.sum(problem.penalty.side(problem.system.residual(estimate.w)) ** 2)
        return float(value)

    def _rows_at(self, w: Array, theta: Array) -> DataRows:
        """With the residuals at w, negated, in place of y."""
        unknowns = self.system.unknowns
        scales = self.units.per_coefficient(self.system.width)
        has_unknowns = self.has_priors or any(measurement.term.has_unknowns for measurement in self.measurements)
        designs = []
        sides = []
        slopes = []
        for k, measurement in enumerate(self.measurements):
            term = measurement.term.at(unknowns, theta)
            predicted = term.value(w)
            weight = self.units.weight(k)
            design = measurement.noise.rows(term.jacobian(w), predicted)
            designs.append(design if weight == 1 else multiplied(design, weight))
            sides.append(-weight * measurement.noise.residuals(predicted, measurement.values))
            if has_unknowns:
                slopes.append(weight * measurement.noise.rows(term.sensitivity(unknowns, w), predicted))
        if self.has_priors:
            slopes.append(P := self._priors())
            sides.append(P @ (unknowns.start - theta))
            designs.append((sp.csr_array if sp.issparse(designs[0]) else np.zeros)((len(P), len(w))))
        if self.ridge:
            designs.append(sp.eye_array(len(w), format="csr") * math.sqrt(self.ridge))
            sides.append(-math.sqrt(self.ridge) * w)
            slopes.append(np.zeros((len(w), unknowns.size)))
        design = stack(designs)
        design = design if scales is None else scaled(csr(design) if sp.issparse(design) else design, None, scales)
        return DataRows(design, np.concatenate(sides), np.vstack(slopes).T.copy() if has_unknowns else None)

    @cached_property
    def _fixed_rows(self) -> DataRows:
        origin = np.zeros(self.system.width) if self.units.offset is None else self.units.offset
        return self._rows_at(origin, self.system.unknowns.start)

    def data_rows(self, estimate: Estimate | None) -> DataRows:
        """The measurements, linearised at the estimate. Linear ones need none."""
        if self.has_linear_data:
            return self._fixed_rows
        assert estimate is not None
        rows = self._rows_at(estimate.w, estimate.theta)
        return rows._replace(y=rows.y + rows.design @ self.units.to_v(estimate.w))

    def linearize(self, estimate: Estimate | None = None, term_weights: Array | None = None) -> "Linearization":
        """The least-squares problem at the estimate. A linear objective needs none."""
        system = self.system if estimate is None else self.system.at(estimate.theta)
        w = None if estimate is None or system.is_linear else estimate.w
        return Linearization(self, system, w, self.data_rows(estimate), term_weights)


class Linearization:
    """Minimise |Av - y|^2 + xi |Lv|^2 + nu |Dv - b|^2, with A and y from `data`, and D and b from the system at w."""

    def __init__(
        self, objective: Objective, system: System, w: Array | None, data: DataRows, term_weights: Array | None
    ) -> None:
        self.objective = objective
        self.system = system
        self.w = w
        self.data = data
        self.term_weights = term_weights
        units = objective.units
        self.penalty = SystemPenalty(system, 0, w, units.on_terms(term_weights), units.field_scales, objective.modes)
        self._solvers: dict[int, Solver] = {}
        self._weighted: Linearization | None = None
        #: An order whose solver is worth its room.
        self.favourite: int | None = None

    def weighted(self, term_weights: Array | None) -> "Linearization":
        """The same, with other weights on the equations and conditions."""
        if term_weights is self.term_weights:
            return self
        if self._weighted is None or self._weighted.term_weights is not term_weights:
            self._weighted = Linearization(self.objective, self.system, self.w, self.data, term_weights)
        return self._weighted

    @cached_property
    def b(self) -> Array | None:
        """None for zero."""
        system = self.system
        units = self.objective.units
        if self.w is not None:
            return self.penalty.constraints @ units.to_v(self.w) - self.penalty.side(system.residual(self.w))
        if units.offset is None:
            return None if (b := system.rhs()) is None else self.penalty.side(b)
        b = -system.residual(units.offset)
        if system.rhs() is None and system.basis.is_local:  # a source that is only rounding would be work for nothing
            shaken = system.residual(units.offset * np.random.default_rng(0).random(system.width))
            if np.all(np.abs(b) <= ROUNDING * np.abs(shaken).mean()):
                return None
        return self.penalty.side(b)

    def size_of_terms(self, w: Array) -> float:
        """The norm that the weighted residual would have at w if none of its terms cancelled."""
        return float(np.linalg.norm(magnitudes(self.penalty.constraints, self.objective.units.shrink(w))))

    def solver(self, order: int) -> Solver:
        """For this order of smoothness. Solvers hold large factors, so only the latest and the `favourite` are kept."""
        if (solver := self._solvers.get(order)) is None:
            penalty = self.penalty.with_order(order)
            solver = Solver(self.data.design, penalty, self.objective.family, self.objective.uses)
            self._solvers = {k: one for k, one in self._solvers.items() if k == self.favourite} | {order: solver}
        return solver

    def factor(self, hyper: Hyperparameters) -> RoutedFactor:
        return self.solver(hyper.order).factor(hyper.xi, hyper.nu)

    def solve(self, hyper: Hyperparameters) -> tuple[Array, RoutedFactor, Itinerary]:
        """v, the factor that gave it, and its route."""
        factor = self.factor(hyper)
        (v,), itinerary = factor.traced_solve(self.data.y[None], None if self.b is None else self.b[None])
        return v, factor, itinerary


class Linearizer:
    """Keeps the latest linearisation, with its factors, since one stage of a fit often begins where another ended."""

    def __init__(self) -> None:
        self._latest: tuple[Linearization, Estimate | None] | None = None

    def __call__(self, objective: Objective, estimate: Estimate | None) -> Linearization:
        estimate = None if objective.is_linear else estimate
        shared = None
        if self._latest and all(a is b for a, b in zip((self._latest[1] or ())[:2], estimate or ())):
            if self._latest[0].objective is objective:
                return self._latest[0]
            if self._latest[0].objective.units is objective.units:
                shared = self._latest[0].penalty.shared
        self._latest = None  # it is large
        problem = objective.linearize(estimate)
        problem.penalty.shared = problem.penalty.shared if shared is None else shared
        self._latest = (problem, estimate)
        return problem
