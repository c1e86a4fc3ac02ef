"""Noise that is not Gaussian, and priors on unknowns, follow the fit by turns until it stands still."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr.inference.data.noise import Adaptive
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Objective

#: The turns end once one moves the fit by under this share of a standard error. There are at most that many.
STILL = 0.03
TURNS = 60
#: And once the weight of the priors changes by under this share.
SAME_WEIGHT = 0.01
#: Measurements are weighted anew if their noises disagree by this share.
SAME_NOISE = 0.02
#: Noise under this share of the data's size is rounding.
LEAST_NOISE = 1e-9


class Turn(NamedTuple):
    objective: Objective
    number: int


def takes_turns(objective: Objective) -> bool:
    return objective.has_priors or any(isinstance(one.noise, Adaptive) for one in objective.measurements)


def row_noise(objective: Objective, variance: float) -> float:
    """The root of a row's variance, but no less than rounding."""
    return float(np.fmax(math.sqrt(variance), LEAST_NOISE * objective.size / math.sqrt(objective.n)))


def _following(posterior: FullPosterior) -> Objective:
    objective = posterior.objective
    w, theta, _ = posterior.estimate
    measurements = []
    for one, freedom in zip(objective.measurements, posterior.freedoms):
        if isinstance(one.noise, Adaptive):
            predicted = one.term.at(objective.system.unknowns, theta).value(w)
            one = one.with_noise(one.noise.following(predicted, one.values, freedom))
        measurements.append(one)
    objective = objective.changed(measurements=measurements)
    units = objective.trusting(objective.noise(posterior.estimate, posterior.freedoms), SAME_NOISE) or objective.units
    return objective.changed(
        units=units._replace(row_noise=row_noise(objective, posterior.variance) * objective.has_priors)
    )


def stands_still(posterior: FullPosterior, refit: Callable[[Turn], FullPosterior | None]) -> bool:
    """Takes the turns, and tells whether they ended. `refit` gives None if it does not converge."""
    for number in range(TURNS):
        objective = _following(posterior)
        before = objective.residuals(posterior.estimate)
        if (found := refit(Turn(objective, number))) is None:
            return False
        posterior = found
        noise = row_noise(posterior.objective, posterior.variance)
        is_weighed = not objective.has_priors or math.isclose(objective.units.row_noise, noise, rel_tol=SAME_WEIGHT)
        if number and is_weighed and np.linalg.norm(objective.residuals(posterior.estimate) - before) <= STILL * noise:
            report.note(f"the weights followed the fit for {number + 1} turns")
            return True
    return False
