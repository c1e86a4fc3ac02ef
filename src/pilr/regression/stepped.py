"""The estimator's fits in the free values: which fits those are, their validation and their checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pilr import report
from pilr._threads import blas_work
from pilr._types import Array
from pilr.equation import Matern
from pilr.errors import AccuracyWarning
from pilr.forward.stepping import Singular
from pilr.inference.data.measurements import Column, Readings, measurements_of
from pilr.inference.diagnostics import checks, diagnosis
from pilr.inference.fit import LIMITS, Fit
from pilr.inference.fullspace import fitting
from pilr.inference.fullspace.relaxation import is_suspect
from pilr.inference.fullspace.room import require_room
from pilr.inference.fullspace.selection import relaxed_fit
from pilr.inference.optimise import Chaotic
from pilr.inference.pooled import Pooled
from pilr.inference.problem import model_of
from pilr.inference.starts import Starter
from pilr.inference.uncertainty.laplace import FreePosterior, Laplace, gaussian_of
from pilr.linalg.newton import Outcome
from pilr.regression.labels import shared_entries
from pilr.regression.options import candidates_of, settings_of
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.regression.runs import check_runs, labelled, varieties_of
from pilr.regression.validation import AROUND, Split, held_out_error, results_of, validated_runs
from pilr.variety import Variety

if TYPE_CHECKING:
    from pilr.regression.estimator import PILR

#: The name of this way in a report.
ROUTE = "forward"


class Declined(Exception):
    """The fit is left to the full space, for this reason."""


def _require_prior(prior: Any) -> None:
    priors = prior.values() if isinstance(prior, Mapping) else [] if prior is None else [prior]
    if not all(isinstance(one, Matern) for one in priors):
        raise ValueError(f"prior must be a Matern, or a dict of them by field, got {prior!r}")


def _require_kind(model: "PILR") -> None:
    request = candidates_of(model)
    if request.xi is not None or not isinstance(model.smoothness, str) or not request.is_exact:
        raise Declined("xi, smoothness or a finite nu was given")
    if model.radius is not None or model.solver not in ("auto", "reduced"):
        raise Declined("a radius or a solver was given")
    try:
        functions = model_of(model.variety.system).free.functions
    except ValueError as error:
        raise Declined(str(error)) from None
    if all(one.is_gauge for one in functions):
        raise Declined("its conditions leave no values free")


def result_of(
    stated: Variety,
    columns: Sequence[Column],
    joint: Laplace,
    labels: Sequence[Any] | None,
    varieties: Sequence[Variety],
    solutions: Sequence[Array],
) -> Result:
    """Each run has a variety and a solution. A plain fit has no labels."""
    fits = [OneRun(own, columns, FreePosterior(joint, k, w)) for k, (own, w) in enumerate(zip(varieties, solutions))]
    if labels is None:
        return fits[0]
    noise = np.nanmax([np.where(one.counts, one.noise, 0) for one in fits], axis=0) + 0 * joint.noise
    return SeveralRuns(stated, dict(zip(labels, fits)), noise, float(joint.gaussian.freedoms.sum()))


class _Fitter:
    """Fits of one estimator to some of its readings."""

    def __init__(self, model: "PILR", columns: Sequence[Column], tick: Callable[[], object]) -> None:
        self.model = model
        self.columns = columns
        self.tick = tick
        self.settings = settings_of(model, candidates_of(model))

    def __call__(self, data: Readings, runs: Any, like: Fit | None = None, factor: float = 1.0) -> tuple[Result, Fit]:
        """It may take the prior of a fit that it is `like`, with the variance times a factor."""
        variety = self.model.variety
        labels, run = ([None], np.zeros(len(data.columns[0]), int)) if runs is None else labelled(data, runs)
        varieties = [variety] if runs is None else varieties_of(variety, labels, run)
        with report.stage("reading"):
            pooled = Pooled([one.system for one in varieties], self.columns, data, run, shared_entries(variety))
            starter = Starter(pooled, variety.system.unknowns, self.model.prior, self.tick)
        tol = self.settings.tol
        limits = (self.settings.max_iter or LIMITS[0], LIMITS[1] if tol is None else tol * starter.problem.n)
        try:
            with report.stage("solving"), blas_work(False), np.errstate(all="ignore"):
                fit = starter.best(limits) if like is None else starter.like(like, factor, limits)
        except Chaotic:
            raise Declined("small changes of its initial values grow too much") from None
        except Singular as error:
            raise Declined(str(error)) from None
        if fit is None:
            raise Declined("it blows up from every start")
        search = fit.search
        joint = Laplace(search.problem, search.parameters, search.prior, gaussian_of(fit, starter.ladder), fit)
        solutions = [state.solution.w for state in fit.exact.states]
        return result_of(variety, self.columns, joint, None if runs is None else labels, varieties, solutions), fit

    @report.stage("validation")
    def validated(self, data: Readings, splits: Sequence[Split]) -> tuple[Result, Fit, dict[str, Array]]:
        """Among multiples of the tuned prior's variance."""
        tuned, like = self(data, None)
        units = tuned.first.posterior.error_units
        errors = [
            [
                held_out_error(self(data.take(train), None, like, 1 / factor)[0].first, data.take(test), units)
                for train, test in splits
            ]
            for factor in AROUND
        ]
        mean = np.nan_to_num(errors, nan=np.inf).mean(axis=1)
        listed = [(tuned.first.xi * factor, math.inf, tuned.first.posterior.order) for factor in AROUND]
        chosen = data if self.model.refit else data.take(splits[0][0])
        return *self(chosen, None, like, 1 / AROUND[int(mean.argmin())]), results_of(listed, mean)


def _fitted(
    model: "PILR",
    columns: Sequence[Column],
    data: Readings,
    runs: Any,
    splits: Sequence[Split],
    tick: Callable[[], object],
) -> tuple[Result, Outcome, dict[str, Array] | None]:
    fitter, scores = _Fitter(model, columns, tick), None
    if splits and runs is None:
        result, fit, scores = fitter.validated(data, splits)
        return result, fit.outcome, scores
    if splits:
        _, scores = validated_runs(
            lambda data, runs, _: fitter(data, runs)[0], data, runs, candidates_of(model), splits
        )  # type: ignore[arg-type, return-value]
        data, runs = (data, runs) if model.refit else (data.take(splits[0][0]), runs[splits[0][0]])
    result, fit = fitter(data, runs)
    return result, fit.outcome, scores


def fitted(
    model: "PILR",
    columns: Sequence[Column],
    data: Readings,
    runs: Any,
    splits: Sequence[Split],
    tick: Callable[[], object],
) -> tuple[Result, Outcome, dict[str, Array] | None] | None:
    """With the `cv_results_`, if any. None if the fit is one for the full space, and then it takes no prior."""
    _require_prior(model.prior)
    try:
        _require_kind(model)
        return _fitted(model, columns, data, runs, splits, tick)
    except Declined as reason:
        if model.prior is not None:
            raise ValueError(
                f"prior is for a self-tuned fit of a stepped PDE in its free values, and here {reason}; leave it out"
            ) from None
        if (
            len(model.variety.basis.axes) > 1
            and model.variety.system.axis_of_levels is not None
            and candidates_of(model).xi is None
        ):
            report.current().passed_over[ROUTE] = str(reason)
        return None


def relaxed(model: "PILR", exact: Result, data: Readings, tick: Callable[[], object]) -> fitting.Fit | None:
    """The fit at a finite nu, if "auto" finds the equation contradicted. That is sought in the full space."""
    request, posterior = candidates_of(model), exact.first.posterior
    if request.nu is not None or model.prior is not None or isinstance(exact, SeveralRuns) or not is_suspect(posterior):
        return None
    system, settings = model.variety.system, settings_of(model, request)
    try:
        require_room(system, request)
        fitter = fitting.Fitter.of(system, measurements_of(system, exact.columns, data), settings, True, math.inf, tick)
        return relaxed_fit(fitter, request, posterior.estimate)
    except MemoryError as error:
        report.note(f"a finite nu was not tried: {error}")
        return None


def check(result: Result, outcome: Outcome) -> None:
    """Gives the warnings and the notes, and then lets go of the search."""
    posterior = result.first.posterior
    assert isinstance(posterior, FreePosterior) and posterior.joint.fit is not None
    joint, fit = posterior.joint, posterior.joint.fit
    coarse = " x ".join(map(str, fit.search.coarse.grid.shape))
    report.note(f"it kept {joint.prior.size} modes of the free values, and took their Jacobian on {coarse} nodes")
    try:
        with blas_work(False), np.errstate(all="ignore"):
            if fit.mode.is_cut:
                report.warn(
                    f"the data resolve more than the {joint.prior.size} modes of the free values that a fit can keep, so "
                    "its error bars are too narrow. solver='frontal' keeps them all, if it has the room",
                    AccuracyWarning,
                )
            if isinstance(result, SeveralRuns):
                check_runs(result, outcome.converged)
            else:
                checks.check_scheme(posterior)
                checks.check_unknowns(posterior, checks.Doubts())
                if outcome.converged:
                    diagnosis.check_error_bars(posterior, lambda _: None)
    finally:
        joint.fit = None
