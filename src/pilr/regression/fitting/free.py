"""The estimator's fits in the free values: which fits those are, their validation and their checks."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr._threads import blas_work
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.inputs.fixed_values import fixed_values
from pilr.equation import Matern
from pilr.errors import AccuracyWarning
from pilr.forward.model import is_classical, is_steady
from pilr.forward.steppable import stable_axis
from pilr.inference.data.measurements import Readings
from pilr.inference.data.units import Units
from pilr.inference.diagnostics import checks, diagnosis
from pilr.inference.fit import Fit
from pilr.inference.problem.sampler import model_of
from pilr.inference.starts.starter import Precedent
from pilr.inference.uncertainty import response
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.laplace import Laplace
from pilr.linalg.newton import Outcome
from pilr.regression.fitting.prepared import Declined, Prepared
from pilr.regression.fitting.request import Fitted, Request
from pilr.regression.fitting.runs import check_runs
from pilr.regression.fitting.validation import AROUND, Split, fold_errors, held_out_error, results_of
from pilr.regression.results import Result, SeveralRuns
from pilr.variety import Variety

#: The name of this way in a report.
ROUTE = "forward"
#: In the full space, a step costs a solve for each coefficient of a function, and its tuning their cube.
MOST_COEFFICIENTS = 5000
#: Windows stay apart because of the grid if its error within them is over this share of the noise.
GRID_SHARE = 0.02
#: A fit warns of a function that the data barely determine on this share of its domain.
MOSTLY = 0.5


def variety_of(request: Request) -> Variety:
    """Its own, if that has a forward model and no option asks for the norm; or else it raises Declined.

    Central differences of an odd order in time have modes of their own, and give
    way to the midpoint rule; an ODE keeps those of a higher accuracy, since it costs little under the norm."""
    if request.norm_option:
        raise Declined(f"{request.norm_option} was given")
    stated, system, grid = request.variety, request.variety.system, request.variety.basis
    is_ode = len(grid.axes) == 1 and not system.unknowns.functions
    try:
        if is_ode and is_steady(system):
            raise ValueError("it is no initial value problem")
        model_of(system)
        return stated
    except ValueError as error:
        reason = str(error)
    if isinstance(grid, Grid) and (time := system.axis_of_levels) is not None and system.kept is None:
        name, axis = list(grid.axis.items())[time]
        if axis.scheme == "central" and not (is_ode and axis.accuracy > 2):
            with contextlib.suppress(ValueError):
                steppable = stated._on(grid.with_axis(name, clock := stable_axis(system, time, axis)))
                if clock is not axis and not (is_ode and is_steady(steppable.system)):
                    model_of(steppable.system)
                    report.note(
                        f"central differences cannot be stepped along {name}, so the fit and variety_ have "
                        f"scheme={clock.scheme!r} and accuracy={clock.accuracy} there"
                    )
                    return steppable
    raise Declined(reason)


def _fold_errors(
    request: Request, data: Readings, like: Precedent, factors: Sequence[float], units: Units, split: Split, part: slice
) -> list[float]:
    prepared, test = Prepared(request, data.take(split[0]), None, lambda: None), data.take(split[1])
    return [held_out_error(prepared(like, 1 / factor)[0].first, test, units) for factor in factors[part]]


@report.stage("validation")
def _validated(
    request: Request, data: Readings, splits: Sequence[Split], tick: Callable[[], object]
) -> tuple[Result, Fit, dict[str, Array]]:
    """Among multiples of the tuned prior's variance."""
    prepared = Prepared(request, data, None, tick)
    tuned, fit = prepared()
    like, posterior = Precedent.of(fit.search), tuned.first.posterior
    factors = AROUND if like.prior.size else [1.0]
    of_fold = functools.partial(_fold_errors, request, data, like, factors, posterior.error_units)
    errors = fold_errors(of_fold, len(factors), splits, request.n_jobs, tick)
    listed = [(tuned.first.xi * factor, math.inf, posterior.order) for factor in factors]
    prepared = prepared if request.refit else Prepared(request, data.take(splits[0][0]), None, tick)
    return *prepared(like, 1 / factors[int(errors.argmin())], request.candidates.nu is None), results_of(listed, errors)


def fitted(request: Request, data: Readings, runs: Any, splits: Sequence[Split], tick: Callable[[], object]) -> Fitted:
    """Raises Declined if the fit is one for the full space."""
    request, scores = request._replace(variety=variety_of(request)), None
    if splits:
        result, fit, scores = _validated(request, data, splits, tick)
    else:
        result, fit = Prepared(request, data, runs, tick)(may_relax=request.candidates.nu is None and runs is None)
    return Fitted(result, "reduced", ROUTE, fit.outcome, scores, functools.partial(_check, result, fit.outcome))


def hand_over(request: Request, reason: str) -> None:
    """To the full space, unless the request holds what only a fit in the free values takes."""
    system = request.variety.system
    if system.is_on_nodes and not request.norm_option:
        report.current().passed_over[ROUTE] = reason
    if request.prior is not None:
        raise ValueError(f"prior is for a self-tuned fit in the free values, and here {reason}; leave it out")
    for name, spec in system.unknowns.functions.items():
        if what := "a condition" * (name in fixed_values(system)) or "a prior" * (spec.prior != Matern()):
            raise ValueError(f"{name!r} has {what}, which is for a self-tuned fit on a grid, and here {reason}")
        if spec.basis.size > MOST_COEFFICIENTS:
            raise ValueError(
                f"{name!r} has {spec.basis.size} coefficients. Only a self-tuned fit on a grid takes over "
                f"{MOST_COEFFICIENTS}, and here {reason}"
            )


def _at_the_brink(joint: Laplace) -> list[str]:
    """The unknowns that ended on a bound which the user did not give."""
    unknowns = joint.problem.runs[0].system.unknowns.numbers
    is_held = ((joint.gaussian.theta == 0) & (joint.parameters.bounds == 0).any(axis=0))[joint.problem.slots].any(
        axis=0
    )
    return [name for name, is_hit in zip(unknowns.specs, is_held & unknowns.bounds.all(axis=0)) if is_hit]


def _tell_of_windows(fit: Fit, count: int) -> None:
    if not fit.search.problem.runs[0].is_apart:
        report.note(f"small changes grow, so it was fitted in {count} windows, which were then joined")
        return
    cause = "the data contradict the equation, or are too sparse to follow it"
    if response.grid_error(fit) > GRID_SHARE:
        cause = "the grid is too coarse for these data"
    report.warn(
        f"{cause}: small changes grow, and no one solution follows the readings to the end. So the fit is made of "
        f"{count} windows, and jumps between them; its error bars leave out that error. "
        + ("Refine the grid, or raise its accuracy" if "grid" in cause else "Check the equation, or add readings"),
        AccuracyWarning,
    )


def _check(result: Result, outcome: Outcome) -> None:
    """Gives the warnings and the notes, and then lets go of the search."""
    posterior = result.first.posterior
    assert isinstance(posterior, FreePosterior) and posterior.joint.fit is not None
    joint, fit = posterior.joint, posterior.joint.fit
    coarse = " x ".join(map(str, fit.search.coarse.grid.shape))
    kept = f"it kept {joint.prior.size} modes, and" if joint.prior.size else "no values are free; it"
    if not is_classical(fit.exact.grid.model):
        report.note(f"{kept} took the Jacobian on {coarse} nodes")
    for function, modes in zip(fit.exact.grid.model.free.functions, joint.prior.modes):
        if function.is_gauge and not len(modes.entries):
            report.note(f"no condition or reading sets {function.name}, so it is held at 0")
    try:
        with blas_work(False), np.errstate(all="ignore"):
            if fit.mode.is_cut and not joint.problem.runs[0].is_relaxed:
                report.warn(
                    f"the data resolve more than the {joint.prior.size} modes that a fit can "
                    "keep, so its error bars are too narrow. solver='frontal' keeps them all, if it has the room",
                    AccuracyWarning,
                )
            imbalances = (one.sampler.model.levelling.imbalances(*one.solution[1::-1]) for one in fit.exact.states)
            for _, message in max(imbalances):
                report.warn(message, AccuracyWarning)
            for name in _at_the_brink(joint):
                report.warn(
                    f"{name!r} ran to 0, past which the equation is ill-posed, so its standard error may be far too "
                    "small. Use interval(), or drop its term",
                    AccuracyWarning,
                )
            for name, share in joint.unresolved().items():
                if share > MOSTLY:
                    report.warn(
                        f"the data barely determine {name!r}: on {share:.0%} of its domain it rests on its prior. Read "
                        "its band, and add readings or experiments that depend on it",
                        AccuracyWarning,
                    )
            if windows := joint.problem.runs[0].windows:
                _tell_of_windows(fit, len(windows.joints) + 1)
            if joint.problem.runs[0].is_apart:
                checks.check_unknowns(posterior, checks.Doubts())
            elif isinstance(result, SeveralRuns):
                check_runs(result, outcome.converged)
            else:
                checks.check_scheme(posterior)
                checks.check_unknowns(posterior, checks.Doubts(*fit.doubts))
                if joint.problem.runs[0].is_relaxed:
                    diagnosis.report_relaxation(posterior)
                elif outcome.converged:
                    diagnosis.check_error_bars(posterior)
    finally:
        joint.fit = None
