"""When "auto" gives up an exact equation: its defect is then one more free function, with a prior of its own."""

import contextlib
import copy
import math

import numpy as np

from pilr._types import TINY, Array
from pilr.discrete.grid.accuracy import term_changes
from pilr.forward.model import ForwardModel
from pilr.forward.stepping import Singular
from pilr.inference.evidence import Evidence, noise_variances
from pilr.inference.fit import Fit, finished
from pilr.inference.hierarchy import GridHierarchy
from pilr.inference.objective import Estimate, Objective
from pilr.inference.optimise.mode import Mode, converge
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.prior import Prior
from pilr.inference.problem.sampler import units_of
from pilr.inference.residuals import correlations
from pilr.inference.starts.horizons import fit_horizon
from pilr.inference.starts.starter import FIRST_MODES, STARTS, Starter
from pilr.linalg.matrices import row_norms

#: It is considered if neighbouring residuals correlate by this much, and by this many standard errors.
CORRELATION = 0.2
STANDARD_ERRORS = 1.5
#: Residuals under this share of the data's size are rounding, and contradict nothing.
ROUNDING = 1e-8
#: It is kept only if the estimated noise falls to this share, and twice the log-likelihood gains this much. Likelihood
#: alone would drop a true equation that the data do not test.
NOISE_DROP = 0.8
GAIN = 6.0
#: The search goes on if the noise falls to this share within those limits.
PROMISING_DROP = 0.9
FIRST_LIMITS = (4, 4.0)
#: It ends within these limits, and with up to that many modes.
LIMITS = (12, 4.0)
MOST_MODES = 500
#: A defect has vanished if the logarithm of its variance is lower by this much.
VANISHED = 60.0


def is_suspect(objective: Objective, estimate: Estimate) -> bool:
    """Whether the residuals of an exact fit call for the search."""
    if not objective.system.size or math.sqrt(objective.errors(estimate).sum()) < ROUNDING * objective.size:
        return False
    return any(one.size > CORRELATION and one.score > STANDARD_ERRORS for one in correlations(objective, estimate))


def may_serve(model: ForwardModel) -> bool:
    """A calibration of an ODE stays least squares, and an unknown function would trade with a defect."""
    unknowns = model.system.unknowns
    return model.time is not None and not unknowns.functions and not (len(model.grid.axes) == 1 and unknowns.size)


def _begun(exact: Fit, starter: Starter) -> tuple[Search, GridHierarchy] | None:
    """From the given starts and a few modes, since the exact fit has bent its own to make up for the equation. A defect
    can make up for an unknown in turn, so those are held loosely there."""
    before, problem = exact.search, copy.copy(exact.search.problem)
    problem.runs = [run._replace(is_relaxed=True) for run in problem.runs]
    hierarchy, solution = starter.hierarchy.for_runs(problem.runs), exact.exact.states[0].solution
    model = hierarchy.stated.samplers[0].model
    count, own = FIRST_MODES[min(len(model.grid.axes), len(FIRST_MODES)) - 1], len(before.prior.spectra)
    for grid in hierarchy:
        prior = starter.first_prior(problem, grid, 1)
        theta, z = starter.point(STARTS[0], prior)
        terms = model.system.at(units_of(model.system.unknowns) * theta).terms[: model.system.equations]
        sizes = [row_norms(term_changes(term, solution.w)[1:]).max() / math.sqrt(term.size) or 1.0 for term in terms]
        prior = prior.with_defects(model, sizes)
        prior = prior.with_modes(
            {k: one.next_modes(count, [model.grid, grid.grid]) for k, one in enumerate(prior.spectra) if k >= own}
        )
        if trial := problem.solved(grid, prior.modes, theta, np.pad(z, ((0, 0), (0, prior.size - z.shape[1])))):
            search = Search(problem, before.parameters, prior, trial, before.tick)
            if not before.parameters.is_straight:
                search.parameters = fit_horizon(search, before.parameters).held_near(theta)
            search.problem.variances = np.where(starter.rules.is_known, starter.rules.least, search.problem.variances)
            return search, hierarchy
    return None


def _variances(search: Search, mode: Mode) -> Array:
    """Those that the residuals show, whether or not the noise is known."""
    problem = search.problem
    squares = problem.misfits(problem.residuals(search.trial))
    return noise_variances(squares, problem.counts, mode.evidence.freedoms, problem.variances)


def _without_defects(evidence: Evidence, own: int) -> Array:
    """The variances that the linear fit leaves with its `own` first spectra alone."""
    spectra = evidence.prior.spectra
    hyper = [one.hyper - VANISHED * (k >= own) * (np.arange(len(one.hyper)) == 0) for k, one in enumerate(spectra)]
    other = Evidence(
        evidence.at, evidence.unknowns, evidence.prior.with_hyper(np.concatenate(hyper)), evidence.variances
    )
    other.resolve()
    return noise_variances(other.squares, other.at.counts, other.freedoms, other.variances)


def relaxed(exact: Fit, starter: Starter) -> Fit | None:
    """The fit with defects, if it does clearly better than the `exact` one, and not merely by having more modes."""
    problem, before = exact.search.problem, _variances(exact.search, exact.mode)
    rules = starter.rules._replace(most_modes=MOST_MODES)

    def drop(search: Search, mode: Mode) -> float:
        least = np.minimum(before, _without_defects(mode.evidence, len(exact.search.prior.spectra)))
        return math.sqrt((_variances(search, mode) / least)[problem.counts > 0].min())

    with contextlib.suppress(Chaotic, Singular):
        if (begun := _begun(exact, starter)) is None:
            return None
        search, hierarchy = begun
        mode = converge(search, rules, *FIRST_LIMITS)
        fit = finished(search, rules, hierarchy, LIMITS) if mode.is_cut or drop(search, mode) < PROMISING_DROP else None
        if fit and drop(fit.search, fit.mode) < NOISE_DROP and fit.mode.deviance < exact.mode.deviance - GAIN:
            return fit
    return None


def tightened(loose: Fit, starter: Starter) -> Search | None:
    """An exact search from the unknowns and the free values of a fit with defects."""
    search, problem = loose.search, copy.copy(loose.search.problem)
    spectra = [one for one in search.prior.spectra if not one.is_defect]
    is_kept = np.isin(np.arange(search.prior.size), np.concatenate([[], *(one.modes.entries for one in spectra)]))
    problem.runs, prior = starter.problem.runs, Prior(search.prior.keeping(is_kept).spectra[: len(spectra)])
    grid = next(one for one in starter.hierarchy if one.model is search.coarse.model)
    grid.offsets = 0.0
    if (trial := problem.solved(grid, prior.modes, search.trial.theta, search.trial.z[:, is_kept])) is None:
        return None
    problem.variances = np.where(
        starter.rules.is_known,
        problem.variances,
        problem.misfits(problem.residuals(trial)).clip(TINY) / problem.counts.clip(1),
    )
    return Search(problem, starter.parameters._replace(scale=search.parameters.scale), prior, trial, search.tick)
