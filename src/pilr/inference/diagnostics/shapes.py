"""Whether residuals have the shape of Gaussian noise: no wild ones, and no growth with the level."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pilr._types import Array
from pilr.inference.data.noise import Correlated, Gaussian, Noise
from pilr.inference.diagnostics.outliers import PER_MEDIAN, WILD, advice
from pilr.inference.uncertainty.posterior import Posterior

#: The tests need this many degrees of freedom in a measurement.
LEAST_FREEDOM = 30
#: A residual is compared with the median of all, or of those within this many places by level if that is larger.
NEARBY = 7
#: The noise grows with the level if the ranks of the two correlate by this many standard errors, and its size in the
#: upper third of the levels is that many times its size in the lower.
GROWS = 4
WIDER = 3


def _flaw(posterior: Posterior, column: int, predicted: Array, values: Array, noise: Noise) -> str | None:
    residuals = noise.residuals(predicted, values)
    order = predicted.argsort()
    sizes = np.abs(residuals - np.median(residuals))[order]
    nearby = np.median(sliding_window_view(np.pad(sizes, NEARBY, "reflect"), 2 * NEARBY + 1), axis=1)
    if (is_wild := sizes > WILD * PER_MEDIAN * np.maximum(nearby, np.median(sizes))).any():
        return advice(posterior, column, order[is_wild][np.argsort(-sizes[is_wild])].tolist(), len(values))
    low, _, high = map(np.median, np.array_split(sizes, 3))
    score = np.corrcoef(np.arange(len(sizes)), sizes.argsort().argsort())[0, 1] * math.sqrt(len(sizes))
    if isinstance(noise, Gaussian) and values.min() >= 0 and high > WIDER * low and score > GROWS:
        option = "'poisson' for counts, or 'lognormal'" if (values == np.rint(values)).all() else "'lognormal'"
        glitches = "; or noise='robust' if wild readings have dragged the fit"
        return f"the residuals grow with the fitted value, so the error bars mislead. Give noise={option}{glitches}"
    return None


def misshapen(posterior: Posterior) -> str | None:
    """A warning for the first measurement with such a flaw."""
    objective = posterior.objective
    w, theta, _ = posterior.estimate
    for k, measurement in enumerate(objective.measurements):
        one = measurement.witness and measurement.witness[1]
        if one and len(one.values) > LEAST_FREEDOM and isinstance(one.noise, Gaussian | Correlated):
            predicted = one.term.at(objective.system.unknowns, theta).value(w)
            flaw = _flaw(posterior, k, predicted, one.values, one.noise)
            if flaw and objective.n - posterior.freedoms.sum() >= LEAST_FREEDOM:
                return flaw
    return None
