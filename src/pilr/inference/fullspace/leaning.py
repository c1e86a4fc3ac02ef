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
from pilr.discrete.unknowns import Unknowns
from pilr.errors import AccuracyWarning
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Hyperparameters, Objective
from pilr.inference.uncertainty.posterior import PRECISE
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


def weakened(hyper: Hyperparameters) -> Hyperparameters:
    return hyper._replace(xi=WEAKER * hyper.xi, is_marginal=False, is_weakened=True)


def restored(hyper: Hyperparameters) -> Hyperparameters:
    """Those that were weakened to these, if any were."""
    return hyper._replace(xi=hyper.xi / WEAKER, is_marginal=True, is_weakened=False) if hyper.is_weakened else hyper


def may_lean(objective: Objective, hyper: Hyperparameters, misfit: float) -> bool:
    is_judged = hyper.is_marginal and hyper.nu == math.inf and objective.system.unknowns.is_number.any()
    return bool(is_judged and math.sqrt(misfit) > PRECISE * objective.size)


class Leaning(NamedTuple):
    """The unknowns after the step under the weaker prior, and their errors. That at `worst` has moved the most."""

    theta: Array
    errors: Array
    worst: int
    is_worth_a_fit: bool

    def is_confirmed_by(self, theta: Array) -> bool:
        return bool((np.abs(theta - self.theta) <= CONFIRMED * self.errors).all())

    def warn(self, specs: Unknowns, whose: str = "") -> None:
        j = self.worst
        name = next(name for name, part in specs.slices.items() if part.start == j)
        report.warn(
            f"{name!r}{whose} leans on the smoothness prior, which its error bar leaves out: under a weaker prior it "
            f"is about {self.theta[j]:.4g} +- {self.errors[j]:.2g}. Add readings, or give the initial values as a "
            "Condition",
            AccuracyWarning,
        )


def note_weakened(tuned: Hyperparameters) -> None:
    report.note(f"the unknowns leaned on the likeliest prior, at xi = {tuned.xi:.3g}, so it was weakened")


def compared(theta: Array, errors: Array, stepped: Array, wider: Array) -> Leaning | None:
    """Hausman's test: under a true prior, the variance of a move is what the weaker prior adds to the unknown's.

    `stepped` and `wider` are theta and its errors under the weaker prior. An infinite one of those never counts.
    """
    moves = np.abs(stepped - theta)
    with np.errstate(all="ignore"):
        chance = np.sqrt(np.maximum((wider / errors) ** 2 - 1, 0))
        shifts = moves / errors
        leans = (shifts > np.clip(BEYOND_CHANCE * chance, *SHIFTS)) & (moves > PRECISE * np.abs(stepped))
    is_narrow = bool((wider <= WIDER * errors)[np.isfinite(wider)].all())
    return Leaning(stepped, wider, int(np.where(leans, shifts, 0).argmax()), is_narrow) if leans.any() else None


def leaning(fit: FullPosterior) -> Leaning | None:
    if not may_lean(fit.objective, fit.hyper, fit.misfit):
        return None
    errors = row_norms(fit.theta_root)
    hyper = weakened(fit.hyper)
    v, factor, _ = fit.problem.solve(hyper)
    theta, widths = unknowns.prospect(fit.problem, factor, hyper, fit.anchor, v)
    with np.errstate(invalid="ignore"):
        return compared(fit.estimate.theta, errors, theta, widths * np.sqrt(fit.variance))
