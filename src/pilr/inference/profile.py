"""The profile likelihood of one unknown: the best fit with that unknown held, and the interval that it gives."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from pilr import _checks, report
from pilr._types import TINY
from pilr.discrete.equations import Discretiser
from pilr.equation import Unknown
from pilr.errors import AccuracyWarning
from pilr.inference.deviances import with_deviance
from pilr.inference.fitting import MARGINAL_GAIN, STEPS
from pilr.inference.gauss_newton import GaussNewton
from pilr.inference.objective import NONE_LEFT, Estimate, Objective
from pilr.inference.posterior import Posterior
from pilr.inference.restating import restated
from pilr.linalg.contract import Unsuitable
from pilr.linalg.matrices import row_norms

#: Each fit on a profile ends at a gain of this share of one reading's variance.
GAIN = 1e-4
#: An end is found to this share of its quantile, or of its distance from the estimate, in at most so many fits.
CLOSE = 2e-3
FITS = 40
#: The search gives up after this many fits that do not converge.
FAILURES = 10
#: A trial goes at most this many times further than the last, so that its start is near.
GROWTH = 4
#: The interval is open if the profile is still low at this many times the first trial's distance and the value's size.
FAR = 1e4
#: An interpolated trial keeps this share of the bracket from either end, so the bracket shrinks.
MARGIN = 0.02
#: A fit that is better by this much in deviance shows that the model's own was not the optimum.
BETTER = 0.5
#: A misfit under this share of the square of the data is rounding, which hides the profile. It is a parabola there.
ROUNDING = 1e-20
#: Warnings name the line that called `interval`, which is this many frames up.
CALLER = 4


class Held(NamedTuple):
    """The best fit with the unknown at one value. The estimate has the other unknowns."""

    value: float
    deviance: float  # over that at the model's own value
    estimate: Estimate

    @property
    def root(self) -> float:
        return math.sqrt(max(self.deviance, 0))


def residual_freedom(posterior: Posterior) -> float:
    return max(posterior.objective.n - float(posterior.freedoms.sum()), 0.0)


def quantile(posterior: Posterior, level: float) -> float:
    """The half-width of an interval in standard errors, by Student's t. Infinite if the noise is not known."""
    if not 0 < (level := _checks.number(level, "level")) < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, got {level:g}")
    left = residual_freedom(posterior)
    return float(scipy.special.stdtrit(left, (1 + level) / 2)) if left > NONE_LEFT else math.inf


class Profile:
    """The noise, xi and nu stay as they were fitted. The likelihood is the marginal one if the fit's was."""

    def __init__(self, posterior: Posterior, name: str) -> None:
        self.posterior = posterior
        self.name = name
        self.unknowns = posterior.objective.system.unknowns
        numbers = [name for name, spec in self.unknowns.specs.items() if isinstance(spec, Unknown)]
        if not numbers or (isinstance(name, str) and name in self.unknowns.specs and name not in numbers):
            raise ValueError(f"interval takes the name of an Unknown, which {name!r} is not; see params_std_")
        _checks.choice(name, "the unknown", numbers)
        self.index = self.unknowns.slices[name].start
        self.measurements = [with_deviance(one) for one in posterior.objective.measurements]
        w, theta, penalty = posterior.estimate
        others = Estimate(w, np.delete(theta, self.index), np.delete(penalty, self.index, axis=1))
        self.centre = Held(float(theta[self.index]), 0.0, others)
        self._least: float | None = None

    def _objective(self, value: float) -> Objective:
        system = self.posterior.objective.system
        # A term whose factor is exactly zero would be dropped, and the rows with it.
        equation = system.statement.equation.with_params(**{self.name: value or math.sqrt(TINY)})
        held = Discretiser(system.statement._replace(equation=equation), system.layout.rules)
        other = held.system(system.has_trimmed_corners)
        other = other if system.kept is None else other.select(system.kept)
        return restated(self.posterior.objective, other, self.measurements)

    def _cost(self, objective: Objective, estimate: Estimate, value: float) -> float:
        """In the units of the objective, with the prior of the unknown that is held."""
        hyper = self.posterior.hyper
        offset = (value - self.unknowns.start[self.index]) * self.unknowns.precisions[self.index]
        cost = (objective.units.row_noise * offset) ** 2 + np.sum((estimate.theta_penalty @ estimate.theta) ** 2)
        if hyper.is_marginal:
            problem = objective.linearize(estimate, hyper.term_weights)
            score = problem.solver(hyper.order).curve(hyper.ratio, problem.data.y, problem.b).score(hyper.xi)
            return float(cost + score.energy + self.posterior.variance * score.log_ratio)
        return float(cost + objective.value(hyper, estimate))

    def _best(self, value: float, start: Estimate) -> tuple[float, Estimate] | None:
        hyper = self.posterior.hyper
        objective = self._objective(value)
        if objective.is_linear:
            v = objective.linearize(None, hyper.term_weights).solve(hyper)[0]
            estimate = start._replace(w=objective.units.to_w(v))
        else:
            gain = MARGINAL_GAIN if hyper.is_marginal else GAIN
            search = GaussNewton(objective, hyper, gain / objective.n, lambda: None)
            search.has_fields = False  # their smoothness stays as it was tuned
            estimate, outcome = search.minimize(start, STEPS)
            if not outcome.converged:
                return None
        cost = self._cost(objective, estimate, value)
        return (cost, estimate) if math.isfinite(cost) else None

    def at(self, value: float, near: Held) -> Held | None:
        """The fit from a point `near` on the profile; None if it does not converge."""
        try:
            with np.errstate(all="ignore"):
                if self._least is None and (own := self._best(self.centre.value, self.centre.estimate)):
                    self._least = own[0]
                found = None if self._least is None else self._best(value, near.estimate)
        except (ValueError, Unsuitable):  # the equation is singular or overflows at this value
            return None
        if found is None or self._least is None:
            return None
        return Held(value, (found[0] - self._least) / self.posterior.variance, found[1])

    def _end(self, side: int, height: float, step: float) -> float:
        """Where the root of the deviance reaches this height, by secants. NaN if that cannot be found."""
        centre = inner = self.centre
        bound = float(self.unknowns.bounds[int(side > 0), self.index])
        room = abs(bound - centre.value)
        far = FAR * max(step, abs(centre.value))
        outer = None
        failures = 0
        distance = step
        for _ in range(FITS):
            reached = abs(inner.value - centre.value)
            if reached >= (1 - CLOSE) * room or (reached > far and outer is None):
                return bound
            distance = min(distance, room)
            found = self.at(bound if distance == room else centre.value + side * distance, inner)
            if found is None:
                if (failures := failures + 1) == FAILURES:
                    break
                distance = (reached + distance) / 2
                continue
            if found.deviance < -BETTER <= inner.deviance:
                message = f"the fit is better at {self.name} = {found.value:.4g}, so it was no optimum; start it there"
                report.warn(message, AccuracyWarning, stacklevel=CALLER)
            if abs(found.root - height) <= CLOSE * height:
                return centre.value + side * min(distance * height / found.root, room)
            last = inner
            inner, outer = (found, outer) if found.root < height else (inner, found)
            a, b = (last, inner) if outer is None else (inner, outer)
            low, high = (abs(point.value - centre.value) for point in (a, b))
            share = (height - a.root) / (b.root - a.root) if b.root > a.root else math.inf
            if outer is None:
                distance = min(low + share * (high - low), GROWTH * high)
            elif high - low <= CLOSE * high:
                return centre.value + side * (low + share * (high - low))
            else:
                distance = low + min(max(share, MARGIN), 1 - MARGIN) * (high - low)
        report.warn(
            f"the fits with {self.name!r} held did not converge {'above' if side > 0 else 'below'} {inner.value:.4g}, "
            "which is still within the interval, so that end is NaN; give the unknowns bounds",
            AccuracyWarning,
            stacklevel=CALLER,
        )
        return math.nan

    def interval(self, level: float) -> tuple[float, float]:
        """An end that the data do not set is the bound, which may be infinite."""
        posterior = self.posterior
        height = quantile(posterior, level)
        low, high = map(float, self.unknowns.bounds[:, self.index])
        if height == math.inf:
            return low, high
        value = self.centre.value
        step = height * float(row_norms(posterior.theta_root)[self.index])
        if posterior.misfit <= ROUNDING * posterior.objective.size**2 and math.isfinite(step):
            return max(value - step, low), min(value + step, high)
        size = max(abs(value), abs(self.unknowns.start[self.index])) or 1.0
        step = min(step, size / 2)
        return self._end(-1, height, step), self._end(1, height, step)
