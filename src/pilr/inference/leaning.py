"""Whether the unknowns lean on the smoothness prior.

Where the equation sharpens the field, the prior is far from true, and Laplace's approximation may miss the unknowns by
several standard errors. One step from there under a much weaker prior removes most of that bias. Further steps keep the
gain only where the data hold the field without the prior.
"""

import math
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.errors import AccuracyWarning
from pilr.inference import unknowns
from pilr.inference.objective import Hyperparameters
from pilr.inference.posterior import Posterior
from pilr.linalg.matrices import row_norms

#: The weaker prior has this share of the tuned xi.
WEAKER = 0.01
#: An unknown leans if the step moves it by this many times what chance would. That bar is kept within those numbers of
#: standard errors: a smaller move matters little, and a larger one says that the prior decides.
BEYOND_CHANCE = 2.5
SHIFTS = (1.5, 2.5)
#: A fit under the weaker prior is tried if that widens no error by this factor. It must end within so many standard
#: errors of the step.
WIDER = 1.2
CONFIRMED = 1.0
#: A fit that is right to this share of the data's size, or an unknown to this share of its value, needs no better.
PRECISE = 1e-5


class Leaning(NamedTuple):
    """The unknowns after the step under the weaker prior, and their errors. That at `worst` has moved the most."""

    fit: Posterior
    hyper: Hyperparameters
    theta: Array
    errors: Array
    worst: int

    @property
    def is_worth_a_fit(self) -> bool:
        is_judged = np.isfinite(self.errors)
        return bool((self.errors <= WIDER * row_norms(self.fit.theta_root))[is_judged].all())

    def is_confirmed_by(self, weaker: Posterior) -> bool:
        return bool((np.abs(weaker.estimate.theta - self.theta) <= CONFIRMED * self.errors).all())

    def warn(self) -> None:
        j = self.worst
        name = next(name for name, part in self.fit.objective.system.unknowns.slices.items() if part.start == j)
        report.warn(
            f"{name!r} leans on the smoothness prior, which its error bar leaves out: under a weaker prior it is about "
            f"{self.theta[j]:.4g} +- {self.errors[j]:.2g}. Add readings, or give the initial values as a Condition",
            AccuracyWarning,
        )


def leaning(fit: Posterior) -> Leaning | None:
    """Hausman's test: under a true prior, the variance of a move is what the weaker prior adds to the unknown's."""
    objective = fit.objective
    is_judged = fit.hyper.is_marginal and objective.system.unknowns.is_number.any()
    if not (is_judged and math.sqrt(fit.misfit) > PRECISE * objective.size):
        return None
    errors = row_norms(fit.theta_root)
    hyper = fit.hyper._replace(xi=WEAKER * fit.hyper.xi, is_marginal=False)
    v, factor, _ = fit.problem.solve(hyper)
    theta, widths = unknowns.prospect(fit.problem, factor, hyper, fit.anchor, v)
    moves = np.abs(theta - fit.estimate.theta)
    with np.errstate(all="ignore"):  # an unknown that is not determined never counts
        wider = widths * np.sqrt(fit.variance)
        chance = np.sqrt(np.maximum((wider / errors) ** 2 - 1, 0))
        shifts = moves / errors
        leans = (shifts > np.clip(BEYOND_CHANCE * chance, *SHIFTS)) & (moves > PRECISE * np.abs(theta))
    return Leaning(fit, hyper, theta, wider, int(np.where(leans, shifts, 0).argmax())) if leans.any() else None
