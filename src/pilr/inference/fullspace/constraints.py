"""What a fit in the full space checks about its constraints and its norm."""

import math

import numpy as np

from pilr import report
from pilr.errors import AccuracyWarning, InconsistentError
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import SPARE_DIGITS, highest_order
from pilr.linalg.matrices import dense, row_norms
from pilr.linalg.route import Route
from pilr.variety.consistency import is_scheme_error, require_solvable

#: Past this ratio between the columns of L, an exact fit in a global basis may have under three digits left.
STEEPEST = 1e21
#: A converged nonlinear fit meets consistent constraints to within this share of their terms.
MET = 1e-7
#: A fit that is no larger than this share of the data is zero but for rounding.
VANISHED = 1e-9


def _check_steepness(posterior: FullPosterior) -> None:
    system = posterior.objective.system
    if (order := posterior.hyper.order) and not system.basis.is_local:
        sizes = row_norms(dense(system.smoothness_root(order)).T)
        if sizes.max() > STEEPEST * sizes.min():
            report.warn(
                f"smoothness={order} weighs the functions of this basis {sizes.max() / sizes.min():.0e} apart, so "
                "rounding in the equation may spoil the fit. Lower the smoothness, or give a finite nu",
                AccuracyWarning,
            )


def _require_met(posterior: FullPosterior, route: Route | None) -> None:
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


def _check_freedom(posterior: FullPosterior) -> None:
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


def check_constraints(posterior: FullPosterior, route: Route | None, is_demanded: bool) -> None:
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


def check_order(posterior: FullPosterior, route: Route | None) -> None:
    """Reports an order of smoothness whose differences this grid cannot keep."""
    order = posterior.hyper.order
    sound = highest_order(posterior.objective.system.basis, SPARE_DIGITS)
    if posterior.hyper.xi and order > sound and not (route and route.keeps_differences):
        report.warn(
            f"on so fine a grid, smoothness={order} leaves the fit under six digits. Give smoothness={sound}, or a "
            "coarser grid",
            AccuracyWarning,
        )
