"""The profile likelihood of one unknown: the best fit with that unknown held, and the interval that it gives."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pilr import _checks, report
from pilr._types import TINY
from pilr.discrete.equations import Discretiser
from pilr.equation import Unknown
from pilr.errors import AccuracyWarning
from pilr.inference.deviances import with_deviance
from pilr.inference.fullspace.fitting import MARGINAL_GAIN, STEPS
from pilr.inference.fullspace.gauss_newton import GaussNewton
from pilr.inference.fullspace.joint import Place, Pooled
from pilr.inference.objective import NONE_LEFT, Estimate, Hyperparameters, Objective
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


class Held(NamedTuple):
    """The best fit with the unknown at one value. Fits nearby start from its `state`."""

    value: float
    deviance: float  # over that at the model's own value
    state: Any

    @property
    def root(self) -> float:
        return math.sqrt(max(self.deviance, 0))


def quantile(left: float, level: float) -> float:
    """The half-width of an interval in standard errors, by Student's t. Infinite if no freedom is `left`."""
    if not 0 < (level := _checks.number(level, "level")) < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, got {level:g}")
    return float(scipy.special.stdtrit(left, (1 + level) / 2)) if left > NONE_LEFT else math.inf


def _cost(objective: Objective, hyper: Hyperparameters, estimate: Estimate, variance: float) -> float:
    """Twice the negative log-likelihood, up to a constant."""
    if not hyper.is_marginal:
        return objective.value(hyper, estimate) / variance
    problem = objective.linearize(estimate, hyper.term_weights)
    score = problem.solver(hyper.order).curve(hyper.ratio, problem.data.y, problem.b).score(hyper.xi)
    return float(score.energy / variance + score.log_ratio)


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

    @property
    def std(self) -> float:
        return float(row_norms(self.posterior.theta_root)[self.index])

    def _objective(self, value: float) -> Objective:
        system = self.posterior.objective.system
        # A term whose factor is exactly zero would be dropped, and the rows with it.
        equation = system.statement.equation.with_params(**{self.name: value or math.sqrt(TINY)})
        held = Discretiser(system.statement._replace(equation=equation), system.layout.rules)
        other = held.system(system.has_trimmed_corners)
        other = other if system.kept is None else other.select(system.kept)
        return restated(self.posterior.objective, other, self.measurements)

    def _best(self, value: float, start: Any) -> tuple[float, Any] | None:
        """The cost with the unknown held at this value, and the state that gives it."""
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
        variance = self.posterior.variance
        offset = (value - self.unknowns.start[self.index]) * self.unknowns.precisions[self.index]
        priors = (objective.units.row_noise * offset) ** 2 + np.sum((estimate.theta_penalty @ estimate.theta) ** 2)
        return _cost(objective, hyper, estimate, variance) + float(priors) / variance, estimate

    def at(self, value: float, near: Held) -> Held | None:
        """The fit from a point `near` on the profile; None if it does not converge."""
        try:
            with np.errstate(all="ignore"):
                if self._least is None and (own := self._best(self.centre.value, self.centre.state)):
                    self._least = own[0]
                    self.centre = self.centre._replace(state=own[1])
                near = self.centre if near.value == self.centre.value else near
                found = None if self._least is None else self._best(value, near.state)
        except (ValueError, Unsuitable):  # the equation is singular or overflows at this value
            return None
        if found is None or self._least is None or not math.isfinite(found[0]):
            return None
        return Held(value, found[0] - self._least, found[1])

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
                report.warn(message, AccuracyWarning)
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
        )
        return math.nan

    def interval(self, height: float) -> tuple[float, float]:
        """For this quantile. An end that the data do not set is the bound, which may be infinite."""
        posterior = self.posterior
        low, high = map(float, self.unknowns.bounds[:, self.index])
        if height == math.inf:
            return low, high
        value = self.centre.value
        step = height * self.std
        if posterior.misfit <= ROUNDING * posterior.objective.size**2 and math.isfinite(step):
            return max(value - step, low), min(value + step, high)
        size = max(abs(value), abs(self.unknowns.start[self.index])) or 1.0
        step = min(step, size / 2)
        return self._end(-1, height, step), self._end(1, height, step)


def _with_deviances(objective: Objective) -> Objective:
    return restated(objective, objective.system, [*map(with_deviance, objective.measurements)])


class JointProfile(Profile):
    """Of an unknown that all the runs share, or that is the `owner`'s own. Its state is a Place."""

    def __init__(self, pooled: Pooled, name: str, owner: int) -> None:
        super().__init__(pooled.posteriors[owner], name)
        self.pooled = pooled
        self.owner = owner
        starts = [(_with_deviances(one.objective), one.estimate) for one in pooled.posteriors]
        self.centre = self.centre._replace(state=pooled.place(starts))

    def _best(self, value: float, start: Place) -> tuple[float, Place] | None:
        joint = self.pooled.joint()
        is_held = np.arange(joint.specs.size) == self.index
        theta = np.where(is_held, value, start.theta)
        members = list(start.members)
        if joint.is_shared[self.index]:
            joint.specs = joint.specs.holding(is_held, value)
        else:
            objective = members[self.owner].objective
            held = objective.changed(system=objective.system.holding(is_held, value))
            members[self.owner] = members[self.owner].changed(objective=held)
        if (place := joint.at(start._replace(members=members), theta)) is None:
            return None
        place, outcome = joint.solved(place, retunes=self._least is None)
        if not all(one.converged for one in [outcome, *(member.outcome for member in place.members)]):
            return None
        priors = np.sum(joint.priors(place.theta)[:, -1] ** 2) + np.sum((place.penalty @ place.theta) ** 2)
        runs = zip(place.members, self.pooled.posteriors)
        cost = sum(_cost(one.objective, one.hyper, one.estimate, fitted.variance) for one, fitted in runs)
        return cost + float(priors) / joint.row_noise**2, place
