"""The estimator's fits under the smoothness norm, their starts and their checks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import as_dense
from pilr.forward.model import is_steady
from pilr.forward.steppable import steppable
from pilr.inference import defects
from pilr.inference.choice import leaves_structure
from pilr.inference.data.measurements import Readings, measurements_of
from pilr.inference.data.units import units_of
from pilr.inference.diagnostics import checks, diagnosis
from pilr.inference.fullspace import constraints
from pilr.inference.fullspace.fitting import Fit, Fitter, Settings
from pilr.inference.fullspace.gauss_newton import Estimates
from pilr.inference.fullspace.memory import require_grid_memory
from pilr.inference.fullspace.radius import within_radius
from pilr.inference.fullspace.resolution import too_few_functions
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.selection import tuned_fit
from pilr.inference.fullspace.starter import Starter, Trajectory
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.regression.fitting import warm
from pilr.regression.fitting.prepared import Declined, Prepared
from pilr.regression.fitting.request import Fitted, Request
from pilr.regression.fitting.runs import Labelled, check_runs
from pilr.regression.fitting.validation import AROUND, Split, fold_errors, results_of
from pilr.regression.labels import shared_entries
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.variety import Variety

#: A trajectory has found the basin if its residuals are white, or leave under this share of the readings' size.
CLOSE = 0.22


def _trajectory(request: Request, data: Readings, runs: Any, tick: Callable[[], object]) -> Trajectory | None:
    """The fit in the free values of the nearest problem that can be stepped, if there is one."""
    stated, system = request.variety, request.variety.system
    with report.recording() as account:
        try:
            near = steppable(system)
            statement = near.statement._replace(equation=stated.equation)
            variety = stated if near is system else Variety._under(statement, system.layout.rules, None)
            fit = Prepared(Request(variety, request.columns, request.candidates, Settings()), data, runs, tick).fit()
        except (ValueError, Declined):
            fit = None
    report.current().starts += [f"a stepped solution from {line}" for line in account.starts]
    if fit is None:
        return None
    solutions, grid = np.array([state.solution.w for state in fit.exact.states]), fit.exact.grid.grid
    if not isinstance(stated.basis, Grid):
        solutions = solutions.reshape(-1, grid.size) @ np.linalg.pinv(as_dense(stated.basis.table(grid.mesh(), {}))).T
    estimates = [
        Estimate.of(w, system)._replace(theta=state.solution.theta)
        for w, state in zip(solutions.reshape(-1, system.width), fit.exact.states)
    ]
    is_near = math.sqrt(fit.search.problem.variances.max()) < CLOSE or not leaves_structure(fit)
    return Trajectory(estimates, fit.outcome.converged and is_near, checks.Doubts(*fit.doubts))


def _fitter(
    request: Request,
    data: Readings,
    labelled: Labelled,
    uses: float,
    tick: Callable[[], object],
    given: Estimates | None,
) -> Fitter:
    """`uses` is how many candidates there will be."""
    system, candidates, settings = request.variety.system, request.candidates, request.settings
    is_natural, keeps_nu = candidates.xi is None, not candidates.is_exact
    family = "auto" if settings.solver == "adam" else settings.solver
    with report.stage("reading"):
        if labelled.labels is None:
            measurements = measurements_of(system, request.columns, data)
            runs = Runs.single(
                Objective(system, measurements, units_of(system, measurements, is_natural, keeps_nu), family, uses)
            )
        else:
            systems, is_shared = [one.system for one in labelled.varieties], shared_entries(request.variety)
            runs = Runs.of(system, systems, is_shared, request.columns, data, labelled.run, is_natural, keeps_nu)
            runs = runs.changed(family=family)
    search = functools.partial(_trajectory, request, data, labelled.given, tick) if request.may_step else lambda: None
    return Fitter(Starter(runs, is_natural, search, tick, given), settings)


class _Folds(NamedTuple):
    """Fits of some rows of one run, at the `listed` hyperparameters."""

    request: Request
    data: Readings
    listed: Sequence[Hyperparameters]
    has_prior: bool  # whether those are near the tuned ones, and the fit is not classical

    def fitter(self, rows: Any) -> Fitter:
        data = self.data.take(rows)
        return _fitter(
            self.request, data, Labelled.of(self.request.variety, data, None), len(self.listed), lambda: None, None
        )

    def held_out(self, rows: Any, fitter: Fitter) -> Objective:
        system, units = self.request.variety.system, fitter.runs.first.units._replace(offset=None)
        return Objective(system, measurements_of(system, self.request.columns, self.data.take(rows)), units)

    def fit(self, fitter: Fitter, hyper: Hyperparameters, held_out: Objective | None) -> Fit:
        if self.has_prior and self.request.variety.system.unknowns.size:
            return fitter.debiased(fitter.reweighted(fitter.mode([hyper], fitter.runs, fitter.starter.start(hyper.nu))))
        return fitter.reweighted(fitter.given([hyper], held_out=held_out.measurements if held_out else None))

    def errors(self, split: Split, part: slice) -> list[float]:
        test = self.held_out(split[1], fitter := self.fitter(split[0]))
        fits = (self.fit(fitter, hyper, test) for hyper in self.listed[part])
        estimates = (within_radius(fitter, fit).posterior.estimate for fit in fits)
        return [test.misfit(test.units.to_v(w), theta) - test.prior_misfit(theta) for w, theta, _ in estimates]


@report.stage("validation")
def _validated(
    request: Request, fitter: Fitter, data: Readings, splits: Sequence[Split]
) -> tuple[Fit, dict[str, Array]]:
    """The fit at the best candidate, and the `cv_results_`."""
    candidates, tuned = request.candidates, None
    listed = candidates.product()
    if candidates.xi is None or candidates.nu is None:
        tuned = tuned_fit(fitter, candidates)
        likeliest = tuned.posterior.hyper._replace(error_xi=0.0)
        xi = candidates.xi or [likeliest.xi * factor for factor in ([1] if tuned.is_classical else AROUND)]
        around = Candidates(
            xi, candidates.nu or [likeliest.nu], candidates.orders if candidates.xi else [likeliest.order]
        )
        listed = [likeliest._replace(xi=one.xi, nu=one.nu, order=one.order) for one in around.product()]
    folds, held_out = _Folds(request, data, listed, tuned is not None and not tuned.is_classical), None
    errors = fold_errors(folds.errors, len(listed), splits, request.n_jobs, fitter.tick)
    scores = results_of([hyper[:3] for hyper in listed], errors)
    if tuned and tuned.is_classical and request.refit:
        return tuned, scores
    if not request.refit:
        held_out = folds.held_out(splits[0][1], fitter := folds.fitter(splits[0][0]))
    fit = folds.fit(fitter, listed[int(errors.argmin())], held_out)
    return fit._replace(is_classical=tuned.is_classical, is_relaxed=tuned.is_relaxed) if tuned else fit, scores


def _result(request: Request, labelled: Labelled, fit: Fit, xis: Sequence[float]) -> Result:
    runs = [
        OneRun(variety, request.columns, posterior, xi * (not fit.is_classical))
        for variety, posterior, xi in zip(labelled.varieties, fit.posteriors, xis)
    ]
    if labelled.labels is None:
        return runs[0]
    noise = fit.runs.noise(fit.posteriors) * [one.noise.unit for one in cast(Objective, fit.runs.whole).measurements]
    return SeveralRuns(request.variety, dict(zip(labelled.labels, runs)), noise, sum(one.freedom for one in runs))


def _check(result: Result, fit: Fit, is_tuned: bool) -> None:
    constraints.check_order(fit.posterior, fit.itinerary and fit.itinerary.route)
    if isinstance(result, SeveralRuns):
        check_runs(result, is_tuned and fit.converged, too_few_functions)
        return
    checks.check_scheme(fit.posterior)
    checks.check_unknowns(fit.posterior, fit.doubts)
    if fit.is_relaxed:
        diagnosis.report_relaxation(fit.posterior)
    elif is_tuned and fit.converged:
        diagnosis.check_error_bars(fit.posterior, too_few_functions)


def _finished(
    request: Request, labelled: Labelled, fitter: Fitter, free: Fit, scores: dict[str, Array] | None
) -> Fitted:
    """The `free` fit is that without a radius."""
    fit, (xi, nu, _) = within_radius(fitter, free), request.candidates
    if labelled.labels is None and fit.posterior.hyper.nu == math.inf and fit.converged:
        with report.stage("checks"):
            constraints.check_constraints(fit.posterior, fit.itinerary and fit.itinerary.route, nu is not None)
    result = _result(request, labelled, fit._replace(is_classical=free.is_classical), [one.xi for one in free.hypers])
    check = functools.partial(
        _check, result, fit._replace(is_relaxed=free.is_relaxed), fit is free and None in (xi, nu)
    )
    return Fitted(result, fit.family, fit.itinerary or "adam", fit.outcome, scores, check)


def fitted(request: Request, data: Readings, runs: Any, splits: Sequence[Split], tick: Callable[[], object]) -> Fitted:
    """Several runs keep an "auto" nu infinite."""
    candidates, settings = request.candidates, request.settings
    if settings.solver != "adam":
        require_grid_memory(request.variety.system, candidates)
    if runs is not None and (settings.radius is not None or settings.solver == "adam"):
        raise ValueError("runs take no radius or solver='adam'; leave those at their defaults")
    labelled = Labelled.of(request.variety, data, runs)
    given = warm.estimates(request.last, request.variety.system, labelled.labels or [None])
    uses = 1 if candidates.is_fixed else math.inf  # likelihoods need every decomposition, which the fit reuses
    fitter = _fitter(request, data, labelled, uses, tick, given)
    if splits:
        return _finished(request, labelled, fitter, *_validated(request, fitter, data, splits))
    candidates = candidates if runs is None else candidates._replace(nu=candidates.nu or [math.inf])
    return _finished(request, labelled, fitter, tuned_fit(fitter, candidates), None)


def relaxed(request: Request, exact: Fitted, data: Readings, tick: Callable[[], object]) -> Fitted | None:
    """The fit of a steady problem at a finite nu, if "auto" finds that `exact` fit in the free values contradicted."""
    system, posterior = request.variety.system, exact.result.first.posterior
    is_in_norm = is_steady(exact.result.variety.system) and request.prior is None and not system.unknowns.functions
    if request.candidates.nu is not None or not is_in_norm or isinstance(exact.result, SeveralRuns):
        return None
    if not defects.is_suspect(posterior.objective, posterior.estimate):
        return None
    try:
        require_grid_memory(system, request.candidates)
        labelled = Labelled.of(request.variety, data, None)
        fitter = _fitter(request, data, labelled, math.inf, tick, [posterior.estimate])
        fit = tuned_fit(fitter, request.candidates)
    except MemoryError as error:
        report.note(f"a finite nu was not tried: {error}")
        return None
    return _finished(request, labelled, fitter, fit, exact.scores) if fit.is_relaxed else None
