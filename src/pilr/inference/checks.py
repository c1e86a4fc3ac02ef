"""What a fit checks about itself: its residuals, its constraints, and whether the data determine its unknowns."""

import math

import numpy as np

from pilr import report
from pilr.discrete.corners import AGREE
from pilr.discrete.pitfalls import high_index
from pilr.errors import AccuracyWarning, InconsistentError
from pilr.inference.measurements import WITNESSES
from pilr.inference.objective import Estimate, Objective
from pilr.inference.posterior import Posterior
from pilr.linalg.matrices import dense, row_norms
from pilr.variety.consistency import is_scheme_error, require_solvable
from pilr.variety.ringing import ringing

#: Residuals have structure if those of near neighbours correlate by this much, and by this many standard errors.
CORRELATION = 0.2
STANDARD_ERRORS = 1.5
#: Each reading is compared with its nearest two, if there are enough for a standard error to mean anything.
NEIGHBOURS = 2
LEAST_READINGS = 8
#: Places are rounded to these digits, so that the units of an axis cannot break a tie between neighbours.
PLACE_DIGITS = 12
#: Past this ratio between the columns of L, an exact fit in a global basis may have under three digits left.
STEEPEST = 1e21
#: A converged nonlinear fit meets consistent constraints to within this share of their terms.
MET = 1e-7
#: A fit that is no larger than this share of the data is zero but for rounding.
VANISHED = 1e-9
#: Warnings name the line that called `fit`, which is this many frames up.
CALLER = 4


def has_structure(objective: Objective, estimate: Estimate) -> bool:
    """Whether the residuals of near neighbours correlate, in some measurement."""
    from scipy.spatial import KDTree  # slow to import

    system = objective.system
    for points, witness in filter(None, (measurement.witness for measurement in objective.measurements)):
        if len(witness.values) < LEAST_READINGS:
            continue
        some = slice(None, None, -(-len(witness.values) // WITNESSES))
        residuals = witness.residuals(system.unknowns, estimate.w, estimate.theta)[some]
        residuals /= np.abs(residuals).max() or 1
        domain = system.basis.domain
        places = np.column_stack([(points[axis][some] - low) / (high - low) for axis, (low, high) in domain.items()])
        near = KDTree(places).query(places.round(PLACE_DIGITS), NEIGHBOURS + 1)[1]
        pairs = np.column_stack([np.repeat(np.arange(len(near)), NEIGHBOURS + 1), near.ravel()])
        pairs = np.unique(np.sort(pairs), axis=0)
        products = residuals[pairs[pairs[:, 0] != pairs[:, 1]]].prod(axis=1)
        is_large = products.mean() > CORRELATION * np.mean(residuals**2)
        if is_large and products.sum() > STANDARD_ERRORS * np.linalg.norm(products):
            return True
    return False


def _check_steepness(posterior: Posterior) -> None:
    system = posterior.objective.system
    if (order := posterior.hyper.order) and not system.basis.is_local:
        sizes = row_norms(dense(system.smoothness_root(order)).T)
        if sizes.max() > STEEPEST * sizes.min():
            report.warn(
                f"smoothness={order} weighs the functions of this basis {sizes.max() / sizes.min():.0e} apart, so "
                "rounding in the equation may spoil the fit. Lower the smoothness, or give a finite nu",
                AccuracyWarning,
                stacklevel=CALLER,
            )


def _require_met(posterior: Posterior, family: str) -> None:
    """The reduced routes take only constraints that can be met, and never assemble them."""
    system = posterior.objective.system
    w, theta, _ = posterior.estimate
    if not posterior.objective.is_linear:
        if (violation := system.at(theta).violation(w)) > MET and not is_scheme_error(system.at(theta), w):
            raise InconsistentError(
                f"the fit misses the constraints by {violation:.1e} of their size, and no step helps. "
                "Use fewer trials or conditions, a larger basis, or a finite nu"
            )
    elif posterior.problem.b is not None and family != "reduced" and (b := system.rhs()) is not None:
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
            stacklevel=CALLER,
        )


def check_constraints(posterior: Posterior, family: str, is_demanded: bool) -> None:
    """Reports an exact constraint that the norm cannot bear, that nothing meets, or that leaves nothing to fit.

    One that nothing meets is an error if the user demanded it, and a warning if "auto" chose it.
    """
    _check_steepness(posterior)
    try:
        _require_met(posterior, family)
    except InconsistentError as error:
        if is_demanded:
            raise
        report.warn(f"{error}. They are met in the least-squares sense", AccuracyWarning, stacklevel=CALLER - 1)
    _check_freedom(posterior)


def check_scheme(posterior: Posterior) -> None:
    """Reports what the discretisation decided, and where it misleads."""
    w, theta, _ = posterior.estimate
    system = posterior.objective.system.at(theta)
    if system.clash > AGREE:
        report.note("conditions clash where they meet; a boundary holds the corner, or else the first one listed")
    if posterior.hyper.nu == math.inf:
        for message in filter(None, [high_index(system, system.layout.time), *ringing(system, w, is_forward=False)]):
            report.warn(message, AccuracyWarning, stacklevel=CALLER - 1)


def check_unknowns(posterior: Posterior) -> None:
    """Reports the unknowns that the data do not determine."""
    widths = row_norms(posterior.theta_root)
    slices = posterior.objective.system.unknowns.slices
    if lost := [name for name, part in slices.items() if np.isinf(widths[part]).any()]:
        message = f"the data do not determine {', '.join(map(repr, lost))}; fix a value, or observe where it matters"
        report.warn(message, AccuracyWarning, stacklevel=CALLER - 1)
