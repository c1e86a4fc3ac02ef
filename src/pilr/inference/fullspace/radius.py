"""A fit whose coefficients are kept within a radius."""

import math

import numpy as np
import scipy.optimize

from pilr import report
from pilr.errors import InconsistentError
from pilr.inference.fullspace.fitting import Fit, Fitter
from pilr.inference.fullspace.posterior import FullPosterior

#: The logarithm of a radius's ridge is bracketed by these scans upwards and downwards, which span all that rounding
#: can tell apart, and is then found to this tolerance.
RIDGES_UP = range(0, 61, 10)
RIDGE_STRIDE = 8
LEAST_RIDGE = -80
RIDGE_TOLERANCE = 1e-11


def within_radius(fitter: Fitter, fit: Fit) -> Fit:
    """The fit with |w| <= radius, which is that of an added ridge term whose weight is found by bisection."""
    radius = fitter.settings.radius
    objective = fit.posterior.objective
    hyper = fit.posterior.hyper
    estimate = fit.posterior.estimate
    if radius is None or np.linalg.norm(estimate.w) <= radius:
        return fit
    report.note(f"the fit was shrunk from the norm {np.linalg.norm(estimate.w):.3g} to the radius")
    unit = float(np.sum(objective.data_rows(estimate).y ** 2)) / radius**2 + hyper.xi or 1.0

    def shrunk(log: float) -> Fit:
        ridge = unit * math.exp(log)
        if hyper.order == 0 and objective.units.offset is None and objective.units.field_scales is None:
            return fitter.given([hyper._replace(xi=hyper.xi + ridge)], fit.runs, [estimate])
        found = fitter.given([hyper], fit.runs.changed(ridge=ridge), [estimate])
        return found._replace(runs=fit.runs, posteriors=[FullPosterior(objective, hyper, found.posterior.estimate)])

    def excess(log: float) -> float:
        return float(np.linalg.norm(shrunk(log).posterior.estimate.w)) / radius - 1

    high = next((log for log in RIDGES_UP if excess(log) <= 0), None)
    if high is None:
        raise InconsistentError(
            f"no solution of the equation has |w| <= radius = {radius:g}; raise the radius, or give a finite nu"
        )
    low = next((log for log in range(high - RIDGE_STRIDE, LEAST_RIDGE - 1, -RIDGE_STRIDE) if excess(log) > 0), None)
    return shrunk(LEAST_RIDGE if low is None else scipy.optimize.brentq(excess, low, high, xtol=RIDGE_TOLERANCE))
