"""How a fit would move if its equation or its readings were a little different. Each takes one more solve."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.grid.accuracy import more_accurate, rough_error, term_changes
from pilr.discrete.system import System
from pilr.discrete.terms.observed import term_of
from pilr.inference.fullspace import unknowns
from pilr.inference.objective import Hyperparameters
from pilr.inference.uncertainty.posterior import PRECISE, VALUE_SHIFT, chance_of_gain
from pilr.linalg.decompositions import span
from pilr.linalg.matrices import apply, dense, row_norms

if TYPE_CHECKING:
    from pilr.inference.fullspace.posterior import FullPosterior


def _term_changes(system: System, w: Array) -> Array:
    return np.array(
        [
            system.joined([change if other is term else np.zeros(other.size) for other in system.terms])
            for term in system.terms[: system.equations]
            for change in term_changes(term, w)
        ]
    )


def _response(
    posterior: "FullPosterior", hyper: Hyperparameters, G: Array, E: Array | None = None
) -> tuple[unknowns.Reduced, Array]:
    """The small problem with more unknowns, whose rows of sensitivities these are; and it with the unknowns' prior."""
    w, theta, penalty = posterior.anchor
    v, factor = posterior.solution_under(hyper)
    reduced = unknowns.reduce(posterior.problem, factor, hyper, w, v, extra=(G, E))
    prior = np.column_stack([penalty, np.zeros((len(penalty), len(G))), penalty @ theta])
    return reduced, np.vstack([prior, reduced.R])


def chance_of_terms(posterior: "FullPosterior") -> float:
    """Under the prior of the unknowns' errors. That may leave less than the noise, which the fit's misfit shows."""
    count, hyper = len(posterior.anchor.theta), posterior.hyper.for_errors._replace(is_centred=posterior.hyper.xi > 0)
    _, R = _response(posterior, hyper, _term_changes(posterior.problem.system, posterior.anchor.w))
    fewer = span(R[:, :count])
    more = span(R[:, :-1])
    before, after = (float(np.sum((R[:, -1] - Q @ (R[:, -1] @ Q)) ** 2)) for Q in (fewer, more))
    added, lacking = more.shape[1] - fewer.shape[1], max(posterior.misfit - before, 0) * bool(posterior.hyper.error_xi)
    return chance_of_gain(
        before + lacking, after + lacking, added, posterior.objective.n - posterior.freedoms.sum() - added
    )


def _reading_errors(posterior: "FullPosterior", finer: System) -> Array:
    """How the rows of the data change if the fields are read as in this system."""
    objective = posterior.objective
    w, theta, _ = posterior.estimate
    errors = np.zeros(len(posterior.problem.data.y))
    first = 0
    for k, one in enumerate(objective.measurements):
        if one.witness and len(one.witness[1].values) == len(one.values) and (one.field is not None or one.quantity):
            quantity = one.quantity or finer.names[one.field or 0]
            predicted = term_of(finer, quantity, one.witness[0]).at(finer.unknowns, theta).value(w)
            before = one.residuals(objective.system.unknowns, w, theta)
            change = one.noise.residuals(predicted, one.values) - before
            errors[first : first + len(change)] = objective.units.weight(k) * change
        first += len(one.values)
    return errors


def scheme_shifts(posterior: "FullPosterior", axes: Collection[str]) -> dict[str, float]:
    """How far a scheme of higher order along these axes would move the unknowns and the fit, in standard errors."""
    w, theta, _ = posterior.estimate
    system = posterior.objective.system
    if (finer := more_accurate(system, axes)) is None:
        return {}
    with np.errstate(all="ignore"):
        defect = np.nan_to_num(finer.at(theta).residual(w) - system.at(theta).residual(w), posinf=0, neginf=0)
    errors = _reading_errors(posterior, finer)
    reduced, R = _response(posterior, posterior.hyper._replace(is_centred=False), defect[None], errors[None])
    move = unknowns.solution(R[:, : len(theta)], -R[:, len(theta)])
    design, _, sensitivity = posterior.problem.data
    change = design @ (np.append(move, 1) @ reduced.directions) + errors
    change += 0 if sensitivity is None else move @ sensitivity
    shifts = {"the fit": float(np.linalg.norm(change)) / math.sqrt(posterior.misfit / posterior.objective.n)}
    if shifts["the fit"] > VALUE_SHIFT:  # the degrees of freedom are costly, and can only lower it
        shifts["the fit"] /= math.sqrt(max(posterior.freedoms.sum(), 1))
    widths = row_norms(posterior.theta_root)
    for name, part in system.unknowns.slices.items():
        if system.unknowns.is_number[part.start] and abs(move[part.start]) > PRECISE * abs(theta[part.start]):
            shifts[repr(name)] = abs(move[part.start]) / widths[part.start]
    return shifts


def is_clearly_fine(posterior: "FullPosterior") -> bool:
    objective = posterior.objective
    grid = objective.system.basis
    assert isinstance(grid, Grid)
    if (
        not objective.is_linear
        or grid.mask is not None
        or any(one.field is None or one.noise.name != "gaussian" for one in objective.measurements)
    ):
        return False
    errors = rough_error(objective.system, posterior.estimate.w)
    weighted = (
        errors[m.field] * objective.units.weight(k) for k, m in enumerate(objective.measurements) if m.summary.n
    )
    share = max(weighted) / math.sqrt(posterior.misfit / objective.n) / VALUE_SHIFT
    if share < 1:
        return True
    is_cheap = posterior.problem.solver(posterior.hyper.order).has_cheap_scores(posterior.hyper.ratio)
    return bool(is_cheap and share**2 < posterior.freedoms.sum())


def hat_rows(posterior: "FullPosterior", rows: Array) -> Array:
    design, y, sensitivity = posterior.problem.data
    units = np.zeros((len(rows), len(y)))
    units[np.arange(len(rows)), rows] = 1
    hat = apply(design, posterior.factor.solve(units, None))
    if len(posterior.estimate.theta):
        slopes = dense(design @ posterior.reduced.directions.T) + (0 if sensitivity is None else sensitivity.T)
        slopes = slopes @ posterior.unit_root
        hat += slopes[rows] @ slopes.T
    return hat
