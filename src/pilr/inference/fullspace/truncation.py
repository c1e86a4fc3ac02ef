"""How many smooth modes of the free values a fit should try."""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.errors import AccuracyWarning
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.tuning import Scored
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Linearizer, Objective
from pilr.linalg.contract import Resolution

#: Past this many entries in a basis of all the solutions, a fit with it takes seconds. Fewer modes are then kept if
#: twice as many move the fitted values by under this share of their standard errors, in the root mean square.
SLOW_BASIS = 4e6
SAME_FIT = 0.1
#: Past this many the problem is large, and each truncation is tuned from the one before.
LARGE_BASIS = 2e7
#: What later doublings would move is extrapolated. Each moves no less than this share of the last, in squares.
FASTEST_FALL = 1 / 8
#: Under a finite nu a problem is large past this many values.
LARGE_RELAXED = 20_000
#: Past these many values, with one space axis or more, a sparse factor takes minutes and gigabytes. The last modes that
#: can be swept then stand.
MOST_FACTORED = (100_000, 20_000)
#: Whether a route heeds the modes does not depend on the order, so it is asked at this one.
ANY_ORDER = 2


class Verdict(enum.StrEnum):
    """Why some number of modes will do."""

    SETTLED = "are enough for these data"
    SAME = "give the same fit as twice as many"
    NEAR = "give nearly the fit of all"
    MOST = "are the most that can be swept"


class Truncation(NamedTuple):
    """An objective with some number of modes, and its weights if they are known."""

    objective: Objective
    hyper: Hyperparameters | None = None
    verdict: Verdict = Verdict.SETTLED

    def of(self, runs: Runs, k: int) -> Runs:
        """All the runs with as many modes, if this is that of run k."""
        others = runs.changed(modes=self.objective.modes).objectives
        return runs._replace(objectives=[*others[:k], self.objective, *others[k + 1 :]])

    def suffices(self, resolution: Resolution) -> bool:
        is_enough = resolution.is_settled or self.verdict is not Verdict.SETTLED
        return self.verdict is Verdict.MOST or (resolution.misses_nothing and is_enough)

    def report(self) -> None:
        sentence = f"the smoothest {self.objective.modes} modes of each free level {self.verdict}"
        report.note(sentence)
        if self.verdict is Verdict.MOST:
            report.warn(
                f"{sentence}, and more would change the fit, so its error bars are too narrow. solver='frontal' keeps "
                "them all, if it has the room",
                AccuracyWarning,
            )


class _Trial(NamedTuple):
    """The linear fit of a truncation. The `spread` is the sum of the variances of its fitted values."""

    truncation: Truncation
    residuals: Array
    spread: float
    resolution: Resolution


def _tried(problem: Linearization, hyper: Hyperparameters) -> _Trial:
    problem = problem.weighted(hyper.term_weights)
    v, factor, _ = problem.solve(hyper)
    residuals = problem.data.y - problem.data.design @ v
    spread = factor.trace() * float(np.mean(residuals**2))
    return _Trial(Truncation(problem.objective, hyper), residuals, spread, factor.resolution(v, residuals))


def _verdict(before: _Trial | None, trial: _Trial, axes: int) -> Truncation | None:
    """Whether a trial, or the one with half its modes, will do for a problem with so many space axes."""
    if before is None or trial.truncation.hyper is None:
        return None
    moved = np.sum((trial.residuals - before.residuals) ** 2) / SAME_FIT**2
    if before.resolution.misses_nothing and moved <= trial.spread:
        return before.truncation._replace(verdict=Verdict.SAME)
    if all(trial.resolution):
        return None
    # The prior's variance beyond the modes falls by this share at each doubling.
    fall = max(2 ** (1 - 2 * trial.truncation.hyper.order / axes), FASTEST_FALL)
    is_near = trial.resolution.misses_nothing and moved * fall <= trial.spread * (1 - fall)
    return trial.truncation._replace(verdict=Verdict.NEAR) if is_near else None


class Truncations(NamedTuple):
    """The `counts` of modes for an objective. In a nonlinear one, the linearisation at its `start` is the guide."""

    objective: Objective
    counts: Sequence[int]
    start: Estimate | None
    linearize: Linearizer
    is_exact: bool

    def problem(self, cut: Objective) -> Linearization | None:
        """None if its route would not heed the modes."""
        problem = self.linearize(cut, self.start)
        return problem if problem.solver(ANY_ORDER).may_cut(math.inf if self.is_exact else 1.0) else None

    def promising(self, tune: Callable[[Linearization, Hyperparameters | None], Scored | None]) -> Iterator[Truncation]:
        """The truncations that are worth a whole fit. `tune` chooses the weights, or gives up. A large problem tells it
        those of the truncation before."""
        system = self.objective.system
        entries = system.width * (system.width - system.size)
        is_large = entries > LARGE_BASIS if self.is_exact else system.width > LARGE_RELAXED
        is_slow = is_large or (self.is_exact and entries > SLOW_BASIS)
        before: _Trial | None = None
        for modes in self.counts:
            if (problem := self.problem(cut := self.objective.changed(modes=modes))) is None:
                if (is_large and before) or (not self.is_exact and modes > self.counts[0]):
                    break
                yield Truncation(cut)
                continue
            if (scored := tune(problem, before.truncation.hyper if is_large and before else None)) is None:
                return
            trial = _tried(problem, scored.hyper)
            del problem  # it is large
            if truncation := _verdict(before, trial, len(system.basis.axes) - 1):
                yield truncation
            if all(trial.resolution):
                yield trial.truncation
            before = trial if is_slow else None
        is_vast = is_large and system.width > MOST_FACTORED[len(system.basis.axes) > 2]
        if before and is_vast and not (self.is_exact and self.problem(self.objective.changed(modes=None))):
            yield before.truncation._replace(verdict=Verdict.MOST)
