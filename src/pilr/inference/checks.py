"""What a fit checks about itself: its constraints, its scheme, and whether the data determine its unknowns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.corners import AGREE
from pilr.discrete.pitfalls import high_index, strays
from pilr.errors import AccuracyWarning, InconsistentError
from pilr.inference.posterior import Posterior
from pilr.inference.fullspace.tuning import SPARE_DIGITS, highest_order
from pilr.linalg.matrices import dense, row_norms
from pilr.linalg.route import Route
from pilr.variety.consistency import is_scheme_error, require_solvable
from pilr.variety.ringing import ringing

#: Past this ratio between the columns of L, an exact fit in a global basis may have under three digits left.
STEEPEST = 1e21
#: A converged nonlinear fit meets consistent constraints to within this share of their terms.
MET = 1e-7
#: A fit that is no larger than this share of the data is zero but for rounding.
VANISHED = 1e-9
#: An unknown has run off if it is this many times its start, and its standard error is that many times its value.
RUN_OFF = 30
UNBOUNDED = 3


class Doubts(NamedTuple):
    """What the search for an optimum has left open."""

    rivals: Sequence[Array] = ()  # other values of the unknowns that fit as well
    unexplained: float = 0.0  # the share of the data's variance, if it is large and the starts ended far apart


def _check_steepness(posterior: Posterior) -> None:
    system = posterior.objective.system
    if (order := posterior.hyper.order) and not system.basis.is_local:
        sizes = row_norms(dense(system.smoothness_root(order)).T)
        if sizes.max() > STEEPEST * sizes.min():
            report.warn(
                f"smoothness={order} weighs the functions of this basis {sizes.max() / sizes.min():.0e} apart, so "
                "rounding in the equation may spoil the fit. Lower the smoothness, or give a finite nu",
                AccuracyWarning,
            )


def _require_met(posterior: Posterior, route: Route | None) -> None:
    system = posterior.objective.system
    w, theta, _ = posterior.estimate
    if not posterior.objective.is_linear:
        system = system.at(theta)
        violation = system.violation(w, system.matrix(w) if system.basis.is_local else None)
        if violation > MET and (violation := system.violation(w)) > MET and not is_scheme_error(system, w):
            raise InconsistentError(
                f"the fit misses the constraints by {violation:.1e} of their size, and no step helps. "
                "Use fewer trials or conditions, a larger basis, or a finite nu"
            )
    elif posterior.problem.b is not None and not (route and route.meets_rows) and (b := system.rhs()) is not None:
        magnitude = None if system.basis.is_local else system.magnitude(None)
        require_solvable(system, system.matrix(None), w, b, magnitude)


def _check_freedom(posterior: Posterior) -> None:
    objective = posterior.objective
    if (
        objective.is_linear
        and np.abs(posterior.estimate.w).max() <= VANISHED * objective.size
        and posterior.problem.data.y.any()
        and posterior.problem.solver(posterior.hyper.order).prior(math.inf).freedom() == 0
    ):
        report.warn(
            "the variety has dimension 0, so the exact fit is zero whatever the data. Enlarge the basis, "
            "use fewer trials, or give a finite nu",
            AccuracyWarning,
        )


def check_constraints(posterior: Posterior, route: Route | None, is_demanded: bool) -> None:
    """Reports an exact constraint that the norm cannot bear, that nothing meets, or that leaves nothing to fit.

    One that nothing meets is an error if the user demanded it, and a warning if "auto" chose it.
    """
    _check_steepness(posterior)
    try:
        _require_met(posterior, route)
    except InconsistentError as error:
        if is_demanded:
            raise
        report.warn(f"{error}. They are met in the least-squares sense", AccuracyWarning)
    _check_freedom(posterior)


def check_order(posterior: Posterior, route: Route | None) -> None:
    """Reports an order of smoothness whose differences this grid cannot keep."""
    order = posterior.hyper.order
    sound = highest_order(posterior.objective.system.basis, SPARE_DIGITS)
    if posterior.hyper.xi and order > sound and not (route and route.keeps_differences):
        report.warn(
            f"on so fine a grid, smoothness={order} leaves the fit under six digits. Give smoothness={sound}, or a "
            "coarser grid",
            AccuracyWarning,
        )


def check_scheme(posterior: Posterior) -> None:
    """Reports what the discretisation decided, and where it misleads."""
    w, theta, _ = posterior.estimate
    system = posterior.objective.system.at(theta)
    for message in strays(system, w):
        report.warn(message, AccuracyWarning)
    if system.clash > AGREE:
        report.note("conditions clash where they meet; a boundary holds the corner, or else the first one listed")
    if posterior.hyper.nu == math.inf:
        for message in filter(None, [high_index(system, system.layout.time), *ringing(system, w, is_forward=False)]):
            report.warn(message, AccuracyWarning)


def _undetermined(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:-1])) + " and " * (len(names) > 1) + repr(names[-1])
    if len(names) == 1:
        return f"the data do not determine {listed}; fix its value, or observe where it matters"
    return (
        f"the data do not determine {listed}, but only a combination of them; fix one, or write that combination as "
        "one unknown"
    )


def check_unknowns(posterior: Posterior, doubts: Doubts) -> None:
    """Reports the unknowns that the data do not determine or bound, and other values that fit as well."""
    specs = posterior.objective.system.unknowns
    if not specs.size:
        return
    theta = posterior.estimate.theta
    widths = row_norms(posterior.theta_root)
    names = np.repeat(list(specs.slices), [part.stop - part.start for part in specs.slices.values()])
    groups = dict.fromkeys(tuple(dict.fromkeys(names[group].tolist())) for group in posterior.undetermined)
    messages = [_undetermined(group) for group in groups]
    is_far = (np.abs(theta) > RUN_OFF * np.abs(specs.start)) & (specs.start != 0) & specs.is_number
    for j in np.flatnonzero(is_far & np.isfinite(widths) & (widths > UNBOUNDED * np.abs(theta))):
        messages.append(
            f"the data set no limit on {str(names[j])!r}, which ran from {specs.start[j]:.3g} to {theta[j]:.3g}; "
            "give it bounds, or drop its term"
        )
    for rival in [] if groups else doubts.rivals[:1]:
        values = ", ".join(f"{name} = {value:.4g}" for name, value in zip(names, rival))
        messages.append(
            f"a second optimum fits the data equally well: {values}. The error bars hold for the first alone; choose "
            "between them with bounds"
        )
    if doubts.unexplained:
        messages.append(
            f"the starts led to different optima, and the best leaves {doubts.unexplained:.0%} of the data's variance, "
            "so a better one may exist. Start the unknowns nearer, or check the equation"
        )
    for message in messages:
        report.warn(message, AccuracyWarning)
    for name in dict.fromkeys(names[specs.is_at_bound(theta) & specs.is_number].tolist()):
        report.note(f"{name!r} is at its bound, which its standard error ignores")
