"""Least squares over stepped trajectories, from one start."""

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize

from pilr import report
from pilr._types import EPS, Array
from pilr.bases import Grid
from pilr.discrete.quantities import PointValues
from pilr.inference.measurements import Measurement
from pilr.inference.objective import Estimate, Objective
from pilr.inference.units import Units
from pilr.linalg.matrices import DEPENDENT, csr, reciprocal, row_norms, span, svd
from pilr.linalg.newton import Outcome, Status
from pilr.variety.trajectories import Trajectories

#: A parameter moves by factors while it is over this share of its start, and can pass through zero below that.
LINEAR_SHARE = 0.1
#: It stays within this many factors of e of that size, so that none overflows.
FARTHEST = 60.0
#: Residuals or slopes this many times the data's size count as a blow-up. Their squares still fit in a double.
BLOWN_UP = 1e60
#: Residuals under this share of the data's size are rounding.
ROUNDING = 1e-11
#: A search has converged if a step of about one factor of e would gain under this share of one reading's variance.
SETTLED = 0.01
#: A parameter this near its bound, in factors of e, is held by it.
AT_BOUND = 1e-6
#: A growing horizon first holds this share of the readings, and this many for each parameter; then it doubles. Where
#: the trajectory blows up it ends at that share of the way there.
FIRST_HORIZON = 1 / 16
READINGS_EACH = 2
SHORT_OF_BLOW_UP = 0.8
HORIZONS = 10
#: Each horizon takes a few steps, to a loose tolerance. A move by a factor of e costs as much as missing one reading by
#: this share of the data's size, which holds what the early readings do not determine.
HORIZON_STEPS = 8
HORIZON_TOLERANCE = 0.03
HELD = 0.1


class Optimum(NamedTuple):
    """Where a search ended. Residuals are in units of the data's size, and the Jacobian is in the coordinates x."""

    x: Array
    parameters: Array
    w: Array
    residuals: Array
    jacobian: Array  # in all the parameters
    outcome: Outcome

    @property
    def misfit(self) -> float:
        """The share of the data's variance that is not explained."""
        return max(float(self.residuals @ self.residuals), ROUNDING**2)


def _on_grid(measurement: Measurement, grid: Grid, fields: int) -> Measurement:
    """The same readings, or a sample of them, of a field on another basis."""
    assert measurement.field is not None
    points, sample = measurement.witness or ({axis: np.empty(0) for axis in grid.axes}, measurement)
    moved = sample._replace(term=PointValues(grid, points, measurement.field, fields))
    return moved._replace(witness=(points, moved))


class Shooting:
    """The parameters are the unknowns and then the free initial values; `sizes` are their typical magnitudes.

    Searches move in x = asinh(parameter / scale). If the free values enter linearly they are solved for at each x, and
    are no part of it (variable projection).
    """

    def __init__(self, trajectories: Trajectories, stated: Objective, guess: Array, sizes: Array) -> None:
        system = trajectories.system
        self.stepper = trajectories.stepper
        measurements = stated.measurements
        if not isinstance(stated.system.basis, Grid):
            measurements = [_on_grid(one, trajectories.grid, system.fields) for one in measurements]
        units = Units(reading_scales=stated.units.reading_scales, trust=stated.units.trust)
        self.objective = Objective(system, measurements, units)
        self.guess = guess
        self.count = system.unknowns.size
        self.projected = len(trajectories.free) * (system.is_linear and self.objective.has_linear_data)
        self.moving = self.count - self.projected
        self.scales = LINEAR_SHARE * sizes[: self.moving]
        self.limits = system.unknowns.bounds[:, : self.moving]
        self.bounds = np.arcsinh(self.limits / self.scales)
        #: The values that were stepped so far.
        self.work = 0
        with np.errstate(all="ignore"):
            design = csr(self.objective.data_rows(Estimate.of(guess, system)).design)
        #: For each row of the data, the number of levels that it needs.
        self.needs = np.ones(design.shape[0], int)
        rows = np.repeat(np.arange(len(self.needs)), np.diff(design.indptr))
        np.maximum.at(self.needs, rows, self.stepper.level[design.indices] + 1)

    def coordinates(self, parameters: Array) -> Array:
        return np.clip(np.arcsinh(parameters[: self.moving] / self.scales), *self.bounds)

    def _parameters(self, x: Array) -> Array:
        return np.append(np.clip(self.scales * np.sinh(x), *self.limits), np.zeros(self.projected))

    def _stepped(self, parameters: Array, tangents: int, levels: int) -> tuple[Array, Array, Array] | None:
        """w, and the residuals within these levels with their derivatives in the last few parameters."""
        w, slopes, reached = self.stepper.run(parameters, self.guess, tangents, levels)
        self.work += len(w) * reached // self.stepper.levels
        if reached < levels:
            return None
        design, y, sensitivity = self.objective.data_rows(Estimate(w, parameters, np.empty(0)))
        kept = self.needs <= levels
        residuals = (design @ w - y)[kept] / self.objective.size
        jacobian = design @ slopes + (0 if sensitivity is None else sensitivity[self.count - tangents :].T)
        return w, residuals, jacobian[kept] / self.objective.size

    @np.errstate(all="ignore")
    def at(self, x: Array, levels: int | None = None) -> Optimum | None:
        """The trajectory of x; None if it blows up."""
        levels = levels or self.stepper.levels
        if np.abs(x).max(initial=0) > FARTHEST:
            return None
        parameters = self._parameters(x)
        if self.projected:
            found = self._stepped(parameters, self.projected, levels)
            if found is None or not all(np.isfinite(row_norms(part)).all() for part in (found[1][None], found[2].T)):
                return None
            factors = reciprocal(row_norms(found[2].T))
            parameters[self.moving :] = -factors * np.linalg.lstsq(found[2] * factors, found[1], rcond=DEPENDENT)[0]
        if (found := self._stepped(parameters, self.count, levels)) is None:
            return None
        w, residuals, jacobian = found
        jacobian[:, : self.moving] *= self.scales * np.cosh(x)
        if not (np.abs(residuals).sum() + np.abs(jacobian[:, : self.moving]).sum() < BLOWN_UP):
            return None
        return Optimum(x, parameters, w, residuals, jacobian, Outcome(Status.STALLED, 0))

    def slopes(self, place: Optimum) -> Array:
        """The derivative of the residuals in x, with the projected values following (Kaufman's approximation)."""
        own = place.jacobian[:, : self.moving]
        followed = span(place.jacobian[:, self.moving :])
        return own - followed @ (followed.T @ own)

    def _is_settled(self, place: Optimum) -> bool:
        slopes = self.slopes(place)
        gradient = place.residuals @ slopes
        low, high = np.abs(self.bounds - place.x) < AT_BOUND
        slopes = slopes[:, ~((low & (gradient > 0)) | (high & (gradient < 0)))]
        if not slopes.size or place.misfit <= ROUNDING**2:
            return True
        left, values, _ = svd(slopes)
        variance = place.misfit / len(place.residuals)
        promise = (place.residuals @ left) ** 2 @ (values**2 / (values**2 + variance))
        return bool(promise <= SETTLED * variance)

    def descend(self, x: Array, steps: int, tol: float, levels: int | None = None, hold: float = 0.0) -> Optimum | None:
        """A trust-region search from x, to which it is tied with the weight `hold`. None if it blows up there."""
        best = latest = self.at(x, levels)
        if best is None or not self.moving:
            return best and best._replace(outcome=Outcome(Status.CONVERGED, 0))
        size = len(best.residuals) + len(x)

        def residuals(move: Array) -> Array:
            nonlocal latest
            if latest is None or not np.array_equal(latest.x, x + move):
                latest = self.at(x + move, levels)
            return np.full(size, math.inf) if latest is None else np.append(latest.residuals, hold * move)

        def jacobian(move: Array) -> Array:  # it is asked for at each place that is accepted
            nonlocal best
            assert latest is not None
            best = latest
            return np.vstack([self.slopes(best), hold * np.eye(len(x))])

        # SciPy moves a start off its bounds, and then takes that small move as the first radius.
        margin = np.minimum(AT_BOUND, np.ptp(self.bounds, axis=0) / 4)
        x = np.clip(x, self.bounds[0] + margin, self.bounds[1] - margin)
        if not np.isfinite(residuals(np.zeros(len(x)))).all():
            return None
        with np.errstate(all="ignore"):
            found = scipy.optimize.least_squares(
                residuals,
                0 * x,
                jacobian,
                self.bounds - x,
                ftol=tol,
                xtol=ROUNDING,
                gtol=EPS,
                max_nfev=steps + 1,
            )
        report.current().steps += found.nfev - 1
        status = Status.CONVERGED if self._is_settled(best) else Status.STALLED if found.status else Status.OUT_OF_STEPS
        return best._replace(outcome=Outcome(status, found.nfev - 1))

    def grown(self, x: Array, steps: int) -> Array:
        """x after fitting ever more of the readings, earliest first. An oscillation then never slips by a cycle."""
        needs = np.sort(self.needs)
        count = max(math.ceil(FIRST_HORIZON * len(needs)), READINGS_EACH * self.count)
        hold = HELD / math.sqrt(len(needs))
        for _ in range(HORIZONS):
            if count >= len(needs) and self.at(x) is not None:
                break
            levels = int(needs[min(count, len(needs)) - 1])
            found = self.descend(x, min(steps, HORIZON_STEPS), HORIZON_TOLERANCE, levels, hold)
            if found is not None:
                x = found.x
                count *= 2
                continue
            reached = self.stepper.run(self._parameters(x), self.guess, 0, levels).levels
            if not (count := min(int(SHORT_OF_BLOW_UP * np.searchsorted(needs, reached)), count - 1)):
                break
        return x
