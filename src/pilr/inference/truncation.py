"""How many smooth modes of the first levels a fit should try."""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Linearizer, Objective
from pilr.inference.tuning import Candidates, Tuner
from pilr.linalg.contract import Resolution

#: Past this many entries in a basis of all the solutions, it takes seconds to factor. Fewer modes are then kept if
#: twice as many move the fitted values by under this share of their standard errors, in the root mean square; or else
#: if they are likelier by that much in twice the log-likelihood.
LARGE_BASIS = 2e7
SAME_FIT = 0.1
LIKELIER = 6.0


class Verdict(enum.StrEnum):
    """Why some number of modes will do."""

    SETTLED = "are enough for these data"
    SAME = "give the same fit as twice as many"
    LIKELIER = "are likelier than more"


class Rung(NamedTuple):
    """An objective with some number of modes, and its weights if they are known."""

    objective: Objective
    hyper: Hyperparameters | None = None
    verdict: Verdict = Verdict.SETTLED

    def stands(self, resolution: Resolution) -> bool:
        return resolution.misses_nothing and (resolution.is_settled or self.verdict is not Verdict.SETTLED)

    @property
    def sentence(self) -> str:
        return f"the smoothest {self.objective.modes} modes of each free level {self.verdict}"


class _Trial(NamedTuple):
    """The linear fit of a rung. The `spread` is the sum of the variances of its fitted values."""

    rung: Rung
    deviance: float
    residuals: Array
    spread: float
    resolution: Resolution


def _tried(problem: Linearization, candidates: Candidates, tick: Callable[[], object]) -> _Trial:
    deviance, _, hyper = Tuner(problem, tick).tune(candidates)
    v, factor, _ = problem.solve(hyper)
    residuals = problem.data.y - problem.data.design @ v
    spread = factor.trace() * float(np.mean(residuals**2))
    return _Trial(Rung(problem.objective, hyper), deviance, residuals, spread, factor.resolution(v, residuals))


def promising(
    objective: Objective,
    counts: Sequence[int],
    candidates: Candidates,
    start: Estimate | None,
    tick: Callable[[], object],
    linearize: Linearizer,
) -> Iterator[Rung]:
    """The counts that are worth a whole fit. In a nonlinear one, the linearisation at its `start` is the guide."""
    system = objective.system
    is_large = system.width * (system.width - system.size) > LARGE_BASIS
    before: _Trial | None = None
    for modes in counts:
        cut = objective.changed(modes=modes)
        if not linearize(cut, start).solver(min(candidates.orders)).may_cut():
            yield Rung(cut)
            continue
        trial = _tried(linearize(cut, start), candidates, tick)
        if before and np.sum((trial.residuals - before.residuals) ** 2) <= SAME_FIT**2 * trial.spread:
            yield before.rung._replace(verdict=Verdict.SAME)
        elif before and before.deviance + LIKELIER < trial.deviance and not all(trial.resolution):
            yield before.rung._replace(verdict=Verdict.LIKELIER)
        if all(trial.resolution):
            yield trial.rung
        if is_large and trial.rung.hyper:
            candidates = candidates._replace(orders=[trial.rung.hyper.order])
            before = trial if trial.resolution.misses_nothing else None
