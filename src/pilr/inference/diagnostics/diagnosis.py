"""Whether a self-tuned fit's error bars can be trusted: its residuals are noise, and its grid is fine enough.

Both checks ask how the fit would move if the equation were a little different. That may cost as much as the fit, so
it is screened first.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import scipy.special

from pilr import report
from pilr.errors import AccuracyWarning
from pilr.inference.diagnostics.outliers import outliers
from pilr.inference.diagnostics.shapes import misshapen
from pilr.inference.uncertainty.posterior import PRECISE, UNKNOWN_SHIFT, VALUE_SHIFT, Posterior

#: How often each of the two tests on the residuals may fire on a true equation with independent noise.
FALSE_ALARMS = 0.003
#: The test on the equation's terms is made once neighbours correlate by this many standard errors. In a linear
#: fit it would cost more than all the rest, so it needs more, and a small basis.
SUGGESTIVE = 1.0
SUGGESTIVE_IF_LINEAR = 1.5
SMALL_BASIS = 20_000
#: Residuals may pass a stated noise by this factor.
UNDERSTATED = 1.1

P = TypeVar("P", bound=Posterior)


def _contradiction(posterior: Posterior) -> str | None:
    found = posterior.correlations
    worst = max(found, key=lambda one: one.score, default=None)
    bar = SUGGESTIVE
    if posterior.objective.is_linear:
        bar = SUGGESTIVE_IF_LINEAR if posterior.objective.system.width <= SMALL_BASIS else math.inf
    if worst is None:
        return None
    if len(found) * scipy.special.ndtr(-worst.score) < FALSE_ALARMS:
        evidence = f"neighbouring residuals correlate by {worst.size:.2f}"
    elif (
        worst.score > bar
        and posterior.objective.system.size
        and posterior.nu
        and not posterior.objective.has_priors  # another factor would only get around them
        and posterior.chance_of_terms() < FALSE_ALARMS
    ):
        evidence = "other factors on its terms would fit much better"
    else:
        return None
    starts = ", the starts of its unknowns" * bool(len(posterior.estimate.theta))
    remedy = "a finite nu" if posterior.nu == math.inf else "a lower nu"
    if posterior.objective.system.unknowns.functions:
        remedy = "its unknown functions larger bases or wider bounds"
    return (
        f"the data contradict the equation, or their noise is correlated: {evidence}, so the error bars are too "
        f"narrow. Check the equation{starts} and its conditions, or give {remedy}"
        + ". If the error of a sensor drifts, give noise='ar1'"
        * evidence.startswith("neighbouring")
    )


def _understated(posterior: Posterior) -> str | None:
    """A chi-square test of the noise that was stated."""
    objective = posterior.objective
    errors = objective.errors(posterior.estimate) if objective.known.any() else np.empty(0)
    for k, (error, known) in enumerate(zip(errors, objective.known)):
        if known and (left := objective.measurements[k].summary.n - posterior.freedoms[k]) >= 1:
            ratio = math.sqrt(error / left) / known
            if ratio > UNDERSTATED and scipy.special.chdtrc(left, left * ratio**2) < FALSE_ALARMS:
                return (
                    f"the residuals{f' of column {k} of y' * (len(errors) > 1)} are {ratio:.2g} times as large as the "
                    "noise that was stated, so the error bars are too narrow. Check that noise and the equation, or "
                    "give noise='gaussian' to have it estimated"
                )
    return None


def largest_shift(shifts: dict[str, float]) -> str | None:
    """What moves most, if anything moves too far. An unknown is named before the fit."""
    large = [name for name, shift in shifts.items() if shift > (VALUE_SHIFT if name == "the fit" else UNKNOWN_SHIFT)]
    return max(large, key=lambda name: (name != "the fit", shifts[name]), default=None)


def _coarseness(posterior: Posterior) -> str | None:
    system = posterior.objective.system
    if not system.is_on_nodes or posterior.is_clearly_fine():
        return None
    axes = system.basis.axes
    shifts = posterior.scheme_shifts(axes)
    if (name := largest_shift(shifts)) is None:
        return None
    axis = axes[0] if len(axes) == 1 else max(axes, key=lambda axis: posterior.scheme_shifts([axis]).get(name, 0))
    return (
        f"the grid is too coarse for these data: the scheme's own error moves {name} by about {shifts[name]:.1f} "
        f"standard errors, which the error bars leave out. Refine it along {axis}, or raise that axis's accuracy"
    )


def _first_flaw(posterior: P, of_basis: Callable[[P], str | None]) -> str | None:
    """A coarse grid or basis, and then a gross reading, mark the residuals too, so they are named first."""
    wild = outliers(posterior)
    if message := _coarseness(posterior) or of_basis(posterior):
        return message + wild.remark
    if wild.is_gross:
        return wild.message
    if message := _contradiction(posterior):
        return message + wild.remark
    return _understated(posterior) or misshapen(posterior) or wild.message


def check_error_bars(posterior: P, of_basis: Callable[[P], str | None] = lambda _: None) -> None:
    """`of_basis` checks a smooth one."""
    objective = posterior.objective
    message = None
    if objective.system.unknowns.size and objective.n - posterior.freedoms.sum() < 0.5 and not objective.is_known:
        message = (
            f"the fit passes through all {objective.n} readings, so they do not show their noise, and the error bars "
            "mean little. Add readings, or fix some unknowns or initial values"
        )
    elif math.sqrt(posterior.misfit) > PRECISE * objective.size:
        message = _first_flaw(posterior, of_basis)
    if message:
        report.warn(message, AccuracyWarning)


def report_relaxation(posterior: Posterior) -> None:
    report.warn(
        f"the data contradict the equation, so nu was relaxed to {posterior.nu:.3g} and the fit no longer solves "
        "it. Check the equation, its conditions and its grid; give nu=np.inf to hold it, or a number to accept this",
        AccuracyWarning,
    )
