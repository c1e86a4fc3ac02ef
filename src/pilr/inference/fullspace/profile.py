"""The profile likelihood of a fit in the full space, under the prior that gives its errors."""

import math
from collections.abc import Sequence

import numpy as np

from pilr.inference.data.deviances import with_deviance
from pilr.inference.fullspace.fitting import STEPS, lowered, weakened
from pilr.inference.fullspace.gauss_newton import Estimates, GaussNewton
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.runs import Runs
from pilr.inference.objective import Hyperparameters, Objective
from pilr.inference.restating import restated
from pilr.inference.uncertainty.profile import DEBIASED, Profile

#: Each fit on a profile ends at a gain of this share of one reading's variance.
GAIN = 1e-4


def _hyper(posterior: FullPosterior) -> Hyperparameters:
    """The errors of a centred norm are those of the data alone, as are those of a weak one."""
    hyper = posterior.hyper
    return weakened(lowered(hyper, posterior.objective, posterior.estimate)) if hyper.is_centred else hyper.for_errors


class FullProfile(Profile):
    """Of an unknown that all the runs share, or that is the `owner`'s own. Its state is the estimate of each run."""

    def __init__(self, runs: Runs, posteriors: Sequence[FullPosterior], name: str, owner: int) -> None:
        super().__init__(posteriors[owner], name, [one.estimate for one in posteriors])
        objectives = [restated(one, one.system, list(map(with_deviance, one.measurements))) for one in runs.objectives]
        self.runs = runs._replace(objectives=objectives)
        self.hypers = list(map(_hyper, posteriors))
        self.variance = posteriors[0].variance / runs.gains[0] ** 2
        self.is_held = np.zeros((len(posteriors), len(runs.is_shared)), bool)
        self.is_held[slice(None) if runs.is_shared[self.index] else owner, self.index] = True
        self.better = DEBIASED if self.hypers[0].xi < posteriors[0].hyper.xi else self.better

    def _best(self, value: float, start: Estimates) -> tuple[float, Estimates] | None:
        runs = self.runs.holding(self.is_held, np.array(value))
        search = GaussNewton(runs, self.hypers, GAIN / runs.n)
        search.tunes_fields = False  # their smoothness stays as it was tuned
        moved = [at._replace(theta=np.where(is_held, value, at.theta)) for at, is_held in zip(start, self.is_held)]
        estimates, outcome = search.minimize(moved, STEPS)
        if not outcome.converged:
            return None
        values = runs.gains**-2 @ list(map(Objective.value, runs.objectives, self.hypers, estimates))
        return float(values + math.fsum(runs.common_rows(estimates[0])[:, -1] ** 2)) / self.variance, estimates
