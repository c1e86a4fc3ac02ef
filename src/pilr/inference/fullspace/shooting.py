"""Least squares over stepped trajectories, from one start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pilr import _native, report
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.quantities import PointValues
from pilr.discrete.system import System
from pilr.inference.data.measurements import Measurement
from pilr.inference.objective import Estimate, Objective
from pilr.linalg.decompositions import DEPENDENT, span, svd
from pilr.linalg.matrices import csr, native, reciprocal, row_norms
from pilr.linalg.newton import Outcome, Status, Step, damped_newton
from pilr.variety.trajectories import Trajectories

#: A parameter moves by factors while it is over this share of its start, and can pass through zero below that.
LINEAR_SHARE = 0.1
#: It stays within this many factors of e of that size, so that none overflows.
FARTHEST = 60.0
#: Residuals or slopes this many times the data's size count as a blow-up. Their squares still fit in a double.
BLOWN_UP = 1e60
#: Residuals under this share of the data's size are rounding.
ROUNDING = 1e-11
#: A search that can go no further has still converged if a step would gain under this share of one reading's variance.
SETTLED = 0.01
#: Steps are first one factor of e long. That radius doubles if a step keeps the first share of its promise, and halves
#: if it keeps under the second. A step's length is found to within the third.
GOOD = 0.7
POOR = 0.25
RADIUS_SHARE = 0.1
#: A search has reached a known optimum once its step leads to within this share of its own length of it.
AIMED = 0.1
#: A growing horizon first holds this share of the readings, and this many for each parameter; then it doubles. Where
#: the trajectory blows up it ends at that share of the way there.
FIRST_HORIZON = 1 / 16
READINGS_EACH = 2
SHORT_OF_BLOW_UP = 0.8
HORIZONS = 14
#: A first horizon that cannot be fitted may hold several cycles already, and is cut by this factor.
SHORTENED = 4
#: Each horizon takes a few steps, to a loose tolerance. A move by a factor of e costs as much as missing one reading by
#: this share of the data's size, which holds what the early readings do not determine.
HORIZON_STEPS = 8
HORIZON_TOLERANCE = 0.03
HELD = 0.1
#: An equation is chaotic if a horizon's trajectory stays about as large as the data, but misses this share of their
#: variance though a change by a factor of e would move it by that many times their size.
MISSED = 0.25
SENSITIVE = 1e3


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


def _on_grid(measurement: Measurement, system: System) -> Measurement:
    """The same readings, or a sample of them, on another basis."""
    if measurement.field is None:
        return measurement.on(system)
    grid, fields = system.basis, system.fields
    points, sample = measurement.witness or ({axis: np.empty(0) for axis in grid.axes}, measurement)
    moved = sample._replace(term=PointValues(grid, points, measurement.field, fields))
    return moved._replace(witness=(points, moved))


class _TrustStep(Step[Optimum]):
    """A Levenberg-Marquardt step within a radius. A shorter one is damped more, and so turns downhill."""

    demand = 1e-3

    def __init__(self, descent: "_Descent", start: Optimum) -> None:
        shooting = descent.shooting
        self.descent = descent
        self.start = start
        slopes = shooting.slopes(start)
        residuals = descent.residuals(start)
        slopes = np.vstack([slopes, descent.hold * np.eye(len(start.x))]) if descent.hold else slopes
        gradient = residuals @ slopes
        low, high = shooting.bounds == start.x
        left, self.values, self.right = svd(slopes * ~((low & (gradient > 0)) | (high & (gradient < 0))))
        self.reach = residuals @ left
        self.merit = float(residuals @ residuals)
        self.variance = max(self.merit, ROUNDING**2) / len(residuals)
        #: What a step of about one factor of e could gain. A flat direction adds nothing to it.
        self.prospect = float(self.reach**2 @ (self.values**2 / (self.values**2 + self.variance)))
        self.is_done = self.prospect <= descent.tol * self.merit or self.merit <= ROUNDING**2
        self.tries *= not self.is_done
        move, self.promise = self._within(descent.radius)
        self.length = float(np.linalg.norm(move))
        for known in descent.known if self.length < descent.radius / 2 else ():
            miss = np.linalg.norm(slopes @ (start.x + move - known.x))
            if self.merit > known.misfit and miss < AIMED * np.linalg.norm(slopes @ move):
                self.start = known
                self.is_done = True
                self.tries = 0

    def _within(self, radius: float) -> tuple[Array, float]:
        """The best move of at most this length, and its promise. Newton's method finds the damping (Hebden 1973)."""
        pull = self.values * self.reach
        squares = self.values**2
        damping = SETTLED * self.variance
        while (length := np.linalg.norm(move := pull / (squares + damping))) > (1 + RADIUS_SHARE) * radius:
            damping += (length / radius - 1) / np.sum((move / length) ** 2 / (squares + damping))
        return -move @ self.right, float(move @ (2 * pull - squares * move))

    def trial(self, length: float) -> tuple[Optimum, float]:
        descent = self.descent
        move, promise = self._within(length * self.length)
        place = descent.shooting.at(np.clip(self.start.x + move, *descent.shooting.bounds), descent.levels)
        merit = math.inf if place is None else float(np.sum(descent.residuals(place) ** 2))
        kept = (self.merit - merit) / (promise or math.inf)
        taken = length * self.length
        descent.radius = max(2 * taken, descent.radius * (length == 1)) if kept > GOOD else taken / (1 + (kept < POOR))
        report.current().steps += length == 1
        return place or self.start, merit

    def is_last(self, length: float) -> bool:
        return self.is_done or (not length and self.prospect <= SETTLED * self.variance)


@dataclass
class _Descent:
    """One search over some `levels`. The weight `hold` ties it to its `origin`. It ends at a `known` optimum."""

    shooting: "Shooting"
    origin: Array
    tol: float
    levels: int | None
    hold: float
    known: Sequence[Optimum]
    radius: float = 1.0

    def residuals(self, place: Optimum) -> Array:
        return np.append(place.residuals, self.hold * (place.x - self.origin)) if self.hold else place.residuals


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
            measurements = [_on_grid(one, system) for one in measurements]
        units = stated.units._replace(offset=None, field_scales=None)
        self.objective = Objective(system, measurements, units)
        self.guess = guess
        self.count = self.stepper.count
        self.unknowns = system.unknowns.size
        self.projected = len(trajectories.free) * (system.is_linear and self.objective.has_linear_data)
        self.moving = self.count - self.projected
        self.scales = LINEAR_SHARE * sizes[: self.moving]
        self.limits = np.pad(system.unknowns.bounds, ((0, 0), (0, self.moving - self.unknowns)), constant_values=np.inf)
        self.limits[0, self.unknowns :] *= -1
        self.bounds = np.arcsinh(self.limits / self.scales)
        #: The values that were stepped so far.
        self.work = 0
        #: Whether a growing horizon was lost to chaos, so that no initial value could carry a fit further.
        self.is_chaotic = False
        with np.errstate(all="ignore"):
            design = csr(self.objective.data_rows(Estimate.of(guess, system)).design)
        #: For each row of the data, the number of levels that it needs.
        self.needs = np.ones(design.shape[0], int)
        rows = np.repeat(np.arange(len(self.needs)), np.diff(design.indptr))
        np.maximum.at(self.needs, rows, self.stepper.level[design.indices] + 1)
        self.first_horizon = max(math.ceil(FIRST_HORIZON * len(self.needs)), READINGS_EACH * self.count)
        self.hold = HELD / math.sqrt(len(self.needs))
        self._latest: tuple[Objective, int | None, Optimum] | None = None

    def coordinates(self, parameters: Array) -> Array:
        return np.clip(np.arcsinh(parameters[: self.moving] / self.scales), *self.bounds)

    def estimate(self, w: Array, parameters: Array) -> Estimate:
        """On the twin's grid."""
        return Estimate(w, parameters[: self.unknowns], np.empty((0, self.unknowns)))

    def _parameters(self, x: Array) -> Array:
        return np.append(np.clip(self.scales * np.sinh(x), *self.limits), np.zeros(self.projected))

    def _stepped(self, parameters: Array, tangents: int, levels: int) -> tuple[Array, Array, Array] | None:
        """w, and the residuals within these levels with their derivatives in the last few parameters."""
        w, slopes, reached, _ = self.stepper.run(parameters, self.guess, tangents, levels)
        self.work += len(w) * reached // self.stepper.levels
        if reached < levels:
            return None
        design, y, sensitivity = self.objective.data_rows(self.estimate(w, parameters))
        kept = self.needs <= levels
        residuals = (design @ w - y)[kept] / self.objective.size
        jacobian = _native.product(native(csr(design)), slopes)
        if sensitivity is not None and tangents == self.count:
            jacobian[:, : self.unknowns] += sensitivity.T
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
        if not self.projected:
            return own
        followed = span(place.jacobian[:, self.moving :])
        return own - followed @ (followed.T @ own)

    def descend(
        self,
        x: Array,
        steps: int,
        tol: float,
        levels: int | None = None,
        hold: float = 0.0,
        known: Sequence[Optimum] = (),
    ) -> Optimum | None:
        """The optimum that is downhill from x; None if the trajectory blows up there. See `_Descent`."""
        latest = self._latest
        is_known = latest is not None and latest[:2] == (self.objective, levels) and latest[2].x is x
        if (start := latest[2] if latest and is_known else self.at(x, levels)) is None:
            return None
        descent = _Descent(self, x, tol, levels, hold, known)
        with np.errstate(all="ignore"):
            found, outcome = damped_newton(lambda place: _TrustStep(descent, place), start, steps)
            if outcome.status is Status.OUT_OF_STEPS and _TrustStep(descent, found).is_last(0):
                outcome = outcome._replace(status=Status.CONVERGED)
        self._latest = (self.objective, levels, found)
        return found._replace(outcome=outcome)

    def grown(self, x: Array, steps: int) -> Array:
        """x after fitting ever more of the readings, earliest first. An oscillation then never slips by a cycle."""
        needs = np.sort(self.needs)
        count = self.first_horizon
        is_shortened = False
        for _ in range(HORIZONS):
            if count >= len(needs) and self.stepper.run(self._parameters(x), self.guess, 0).levels >= needs[-1]:
                break
            levels = int(needs[min(count, len(needs)) - 1])
            found = self.descend(x, min(steps, HORIZON_STEPS), HORIZON_TOLERANCE, levels, self.hold)
            if found is not None:
                share = found.misfit * len(needs) / len(found.residuals)
                self.is_chaotic = bool(MISSED < share < 1 / MISSED and np.linalg.norm(self.slopes(found)) > SENSITIVE)
                if self.is_chaotic:
                    break
                if (
                    share > MISSED
                    and not is_shortened
                    and count == self.first_horizon >= SHORTENED * READINGS_EACH * self.count
                ):
                    count //= SHORTENED
                    is_shortened = True
                    continue
                x = found.x
                count *= 2
                continue
            reached = self.stepper.run(self._parameters(x), self.guess, 0, levels).levels
            if not (count := min(int(SHORT_OF_BLOW_UP * np.searchsorted(needs, reached)), count - 1)):
                break
        return x
