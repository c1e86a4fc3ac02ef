"""When "auto" gives up an exact equation: its defect is then one more free function, with a prior of its own."""

import contextlib
import copy
import math

from pilr._types import Array
from pilr.discrete.accuracy import term_changes
from pilr.forward.stepping import Singular
from pilr.inference.evidence import noise_variances
from pilr.inference.fit import Fit, finished
from pilr.inference.ladder import Ladder
from pilr.inference.mode import Mode, converge
from pilr.inference.optimise import Chaotic, Search
from pilr.inference.starts import FIRST_MODES, Starter
from pilr.inference.uncertainty.posterior import Posterior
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
#: It ends at a step of this square, in standard errors, and with up to that many modes.
TOLERANCE = 1.0
MOST_MODES = 600


def is_suspect(fit: Posterior) -> bool:
    """Whether the residuals of an exact fit call for the search."""
    objective = fit.objective
    if not objective.system.size or math.sqrt(fit.misfit) < ROUNDING * objective.size:
        return False
    return any(one.size > CORRELATION and one.score > STANDARD_ERRORS for one in fit.correlations)


def may_serve(exact: Fit) -> bool:
    """A calibration of an ODE stays least squares, and an unknown function would trade with a defect."""
    search, model = exact.search, exact.exact.grid.model
    unknowns = model.system.unknowns
    is_plain = not (unknowns.functions or search.is_iterative or search.problem.runs[0].windows)
    return is_plain and model.time is not None and not (len(model.grid.axes) == 1 and unknowns.size)


def _begun(exact: Fit, starter: Starter) -> tuple[Search, Ladder] | None:
    """At the exact fit, on the coarsest grid that carries its modes."""
    before, problem = exact.search, copy.copy(exact.search.problem)
    problem.runs = [run._replace(is_relaxed=True) for run in problem.runs]
    ladder, solution = starter.ladder.for_runs(problem.runs), exact.exact.states[0].solution
    model = ladder.stated.samplers[0].model
    terms = model.system.at(solution.theta).terms[: model.system.equations]
    sizes = [row_norms(term_changes(term, solution.w)[1:]).max() / math.sqrt(term.size) or 1.0 for term in terms]
    grid, prior = ladder.at_rung(starter.ladder.rung(before.coarse)), before.prior.with_defects(model, sizes)
    count, grids = FIRST_MODES[min(len(model.grid.axes), len(FIRST_MODES)) - 1], [model.grid, grid.grid]
    prior = prior.with_modes(
        {k: prior.spectra[k].next_modes(count, grids) for k in range(len(before.prior.spectra), len(prior.spectra))}
    )
    trial = problem.solved(grid, prior.modes, *before.trial.widened(prior.size)[:2])
    return trial and (Search(problem, before.parameters, prior, trial, before.tick), ladder)


def _variances(search: Search, mode: Mode) -> Array:
    """Those that the residuals show, whether or not the noise is known."""
    problem = search.problem
    return noise_variances(
        problem.misfits(problem.residuals(search.trial)), problem.counts, mode.evidence.freedoms, problem.variances
    )


def relaxed(exact: Fit, starter: Starter, turns: int) -> Fit | None:
    """The fit with defects, if it does clearly better than the `exact` one."""
    problem = exact.search.problem
    before = _variances(exact.search, exact.mode)
    rules = starter.rules._replace(most_modes=exact.search.prior.size + MOST_MODES)

    def drop(search: Search, mode: Mode) -> float:
        return math.sqrt((_variances(search, mode) / before)[problem.counts > 0].min())

    with contextlib.suppress(Chaotic, Singular):
        if begun := _begun(exact, starter):
            search, ladder = begun
            mode = converge(search, rules, *FIRST_LIMITS)
            fit = finished(search, rules, ladder, (turns, TOLERANCE)) if drop(search, mode) < PROMISING_DROP else None
            if fit and drop(fit.search, fit.mode) < NOISE_DROP and fit.mode.deviance < exact.mode.deviance - GAIN:
                return fit
    return None
