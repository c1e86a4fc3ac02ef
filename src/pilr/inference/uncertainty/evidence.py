"""The marginal likelihood of a fit, by Laplace's approximation at its tuned prior and noise.

A value that has no prior takes a normal one around its estimate, with the information of one reading (Kass and
Wasserman, 1995). So it costs log(1 + n) in deviance, whatever its units.
"""

import math

import numpy as np

from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.uncertainty.laplace import Laplace

#: A prior with this many times the readings' precision holds a value.
HOLDING = 1e30
#: A step that would gain under this much deviance is not taken.
AT_MODE = 1e-3


def deviance_of(joint: Laplace) -> float:
    """Minus twice its logarithm, for a fit in the free values. The Jacobian is taken on the stated grid."""
    search, prior, problem = joint.search(), joint.prior, joint.problem
    search.coarse = search.trial.grid
    stated = joint.stated
    search.parameters = search.parameters._replace(centre=stated.centre, precision=stated.precision)
    grams = search.grams().combined(problem.variances)
    is_lost = search.degeneracy(grams).is_held
    if not problem.runs[0].is_apart:  # the estimate lies a step from the mode, towards that of the weaker prior
        search.descend(grams, search.hessian(is_lost | problem.runs[0].is_relaxed), 1, AT_MODE)
    theta, z = search.trial[:2]
    is_flat = stated.precision == 0
    precision = np.where(prior.is_flat, HOLDING * (1 + grams.diagonal()[:, problem.slots.shape[1] :]), prior.precision)
    hessian = grams.hessian(problem.slots, precision, stated.precision, is_flat)
    logdet = hessian.logdet - np.sum(prior.shares * np.log(precision)) - np.log(stated.precision[~is_flat]).sum()
    if isinstance(search, IterativeSearch):
        logdet += search.logdet_beyond(hessian)
    by_run = np.array([run.n for run in problem.runs], float)
    by_unknown = problem.gathered(np.repeat(by_run, problem.slots.shape[1]))
    spent = [
        len(run.windows.joints) * len(run.windows.entries) if run.windows and run.is_apart else 0
        for run in problem.runs
    ]
    logdet += np.log1p(by_unknown[is_flat & ~is_lost]).sum() + np.log1p(by_run) @ (
        prior.is_flat.sum() + np.array(spent)
    )
    priors = np.sum(prior.shares * prior.precision * z**2) + stated.precision @ (theta - stated.centre) ** 2
    predicted = search.trial.predicted
    readings = (
        one.deviance(predicted[first : first + len(one.values)], math.sqrt(variance) / scale)
        for run, cuts in zip(problem.runs, problem.cuts)
        for one, first, variance, scale in zip(run.measurements, cuts, problem.variances, problem.scales)
        if len(one.values)
    )
    return float(sum(readings) + priors + logdet)
