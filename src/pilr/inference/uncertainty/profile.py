"""The profile likelihood of one unknown: the best fit with that unknown held, and the interval that it gives."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pilr import _checks, report
from pilr.equation import Unknown
from pilr.errors import AccuracyWarning
from pilr.inference.data.deviances import with_deviance
from pilr.inference.objective import NONE_LEFT
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.posterior import Posterior
from pilr.inference.uncertainty.response import refitted
from pilr.linalg.contract import Unsuitable
from pilr.linalg.matrices import row_norms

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
#: A debiased estimate is one step towards its prior's optimum, so a fit may be better by this much in deviance.
DEBIASED = 4.0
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


class Profile(ABC):
    """The noise and the prior stay as they were fitted. The first fit starts from the `state`."""

    #: A fit that is better by this much in deviance shows that the model's own was not the optimum.
    better = 0.5

    def __init__(self, posterior: Posterior, name: str, state: Any = None) -> None:
        self.posterior = posterior
        self.name = name
        self.unknowns = posterior.objective.system.unknowns
        numbers = [name for name, spec in self.unknowns.specs.items() if isinstance(spec, Unknown)]
        if not numbers or (isinstance(name, str) and name in self.unknowns.specs and name not in numbers):
            raise ValueError(f"interval takes the name of an Unknown, which {name!r} is not; see params_std_")
        _checks.choice(name, "the unknown", numbers)
        self.index = self.unknowns.slices[name].start
        self.centre = Held(float(posterior.estimate.theta[self.index]), 0.0, state)
        self._least: float | None = None

    @property
    def std(self) -> float:
        return float(row_norms(self.posterior.theta_root)[self.index])

    @abstractmethod
    def _best(self, value: float, start: Any) -> tuple[float, Any] | None:
        """The cost with the unknown held at this value, and the state that gives it."""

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
            if found.deviance < -self.better <= inner.deviance:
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


class FreeProfile(Profile):
    """Of a fit in the free values, under the weak prior. Its state is a Search."""

    better = DEBIASED

    def __init__(self, posterior: FreePosterior, name: str) -> None:
        super().__init__(posterior, name, search := posterior.joint.search(prior=posterior.joint.prior.weakened))
        runs, search.parameters = search.problem.runs, search.parameters._replace(is_straight=False)
        search.problem.runs = [run._replace(measurements=list(map(with_deviance, run.measurements))) for run in runs]
        number = posterior.spanned.searchsorted(self.index)
        self.slot, self.unit = posterior.slots[number], posterior.units[number]

    def _best(self, value: float, start: Search) -> tuple[float, Search] | None:
        search, value = start.copy(), value / self.unit
        theta, z = start.trial[:2]
        search.parameters = start.parameters.holding(self.slot, value)
        moved = np.where(np.arange(len(theta)) == self.slot, value, theta)
        if (trial := search.solved(start.trial.grid, moved, z)) is None:
            return None
        search.trial = trial
        try:
            return (search.merit(search.trial), search) if refitted(search).outcome.converged else None
        except Chaotic:
            return None
