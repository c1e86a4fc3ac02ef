"""Whether a self-tuned fit's error bars can be trusted: its residuals are noise, and its grid is fine enough.

Both checks ask how the fit would move if the equation were a little different, which takes one solve with its factor.
A linear fit is often faster than that solve, so it is screened first.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np
import scipy.special

from pilr import report
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.accuracy import more_accurate, rough_error
from pilr.discrete.observed import term_of
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning
from pilr.inference.fullspace import unknowns
from pilr.inference.outliers import outliers
from pilr.inference.posterior import Posterior
from pilr.inference.shapes import misshapen
from pilr.linalg.decompositions import span
from pilr.linalg.matrices import row_norms

#: How often each of the two tests on the residuals may fire on a true equation with independent noise.
FALSE_ALARMS = 0.003
#: The test on the equation's terms is made once neighbours correlate by this many standard errors, if it leaves that
#: many degrees of freedom. In a linear fit it would cost more than all the rest, so it needs more, and a small basis.
SUGGESTIVE = 1.0
LEAST_FREEDOM = 4
SUGGESTIVE_IF_LINEAR = 1.5
SMALL_BASIS = 20_000
#: The grid is too coarse if its error moves an unknown by this many standard errors, or the fitted values by that many.
UNKNOWN_SHIFT = 1.0
VALUE_SHIFT = 2.0
#: A fit that is right to this share of the data's size, or of an unknown's value, needs no error bars.
PRECISE = 1e-5


def _term_changes(system: System, w: Array) -> Array:
    """Rows: how the residual changes with a constant source in each equation, and with a factor on each derivative."""
    changes = []
    for k, term in enumerate(system.terms[: system.equations]):
        factors = list(term.factors(w))
        groups = defaultdict(list)
        for j, jet in enumerate(term.form.jets):
            groups[jet.name, jet.total_orders].append(j)
        parts = [term.rows.assemble([f * (j in kept) for j, f in enumerate(factors)]) @ w for kept in groups.values()]
        for part in [np.ones(len(parts[0])), *parts]:
            rows = [term.weigh(part) if i == k else np.zeros(other.size) for i, other in enumerate(system.terms)]
            changes.append(system.joined(rows))
    return np.array(changes)


def _response(posterior: Posterior, G: Array, E: Array | None = None) -> tuple[unknowns.Reduced, Array]:
    """The small problem with more unknowns, whose rows of sensitivities these are; and it with the unknowns' prior."""
    hyper = posterior.hyper._replace(is_marginal=posterior.hyper.xi > 0 and E is None)
    w, theta, penalty = posterior.anchor
    reduced = unknowns.reduce(posterior.problem, posterior.factor, hyper, w, posterior.v, extra=(G, E))
    prior = np.column_stack([penalty, np.zeros((len(penalty), len(G))), penalty @ theta])
    return reduced, np.vstack([prior, reduced.R])


def _chance_of_terms(posterior: Posterior) -> float:
    """The p-value of an F test: would other factors on the equation's terms fit much better?"""
    count = len(posterior.anchor.theta)
    _, R = _response(posterior, _term_changes(posterior.problem.system, posterior.anchor.w))
    fewer = span(R[:, :count])
    more = span(R[:, :-1])
    before, after = (float(np.sum((R[:, -1] - Q @ (R[:, -1] @ Q)) ** 2)) for Q in (fewer, more))
    added = more.shape[1] - fewer.shape[1]
    left = posterior.objective.n - posterior.freedoms.sum() - added
    if added < 1 or left < LEAST_FREEDOM or not before > after > 0:
        return 1.0
    return float(scipy.special.fdtrc(added, left, (before - after) / added / (after / left)))


def _contradiction(posterior: Posterior) -> str | None:
    found = posterior.correlations
    worst = max(found, key=lambda one: one.score, default=None)
    bar = SUGGESTIVE
    if posterior.objective.is_linear:
        bar = SUGGESTIVE_IF_LINEAR if posterior.objective.system.width <= SMALL_BASIS else math.inf
    if worst is None:
        return None
    if len(found) * scipy.special.ndtr(-worst.score) < FALSE_ALARMS:
        evidence = f"neighbouring residuals correlate by {worst.size:.2f}"
    elif (
        worst.score > bar
        and posterior.problem.system.size
        and posterior.hyper.nu
        and not posterior.objective.has_priors  # another factor would only get around them
        and _chance_of_terms(posterior) < FALSE_ALARMS
    ):
        evidence = "other factors on its terms would fit much better"
    else:
        return None
    starts = ", the starts of its unknowns" * bool(len(posterior.estimate.theta))
    return (
        f"the data contradict the equation, or their noise is correlated: {evidence}, so the error bars are too "
        f"narrow. Check the equation{starts} and its conditions, or give a "
        + ("finite nu" if posterior.hyper.nu == math.inf else "lower nu")
        + ". If the error of a sensor drifts, give noise='ar1'" * evidence.startswith("neighbouring")
    )


def _reading_errors(posterior: Posterior, finer: System) -> Array:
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


def scheme_shifts(posterior: Posterior, axes: Collection[str]) -> dict[str, float]:
    """How far a scheme of higher order along these axes would move the unknowns and the fit, in standard errors."""
    w, theta, _ = posterior.estimate
    system = posterior.objective.system
    if (finer := more_accurate(system, axes)) is None:
        return {}
    with np.errstate(all="ignore"):
        defect = np.nan_to_num(finer.at(theta).residual(w) - system.at(theta).residual(w), posinf=0, neginf=0)
    errors = _reading_errors(posterior, finer)
    reduced, R = _response(posterior, defect[None], errors[None])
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


def _is_clearly_fine(posterior: Posterior) -> bool:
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


def largest_shift(shifts: dict[str, float]) -> str | None:
    """What moves most, if anything moves too far."""
    large = [name for name, shift in shifts.items() if shift > (VALUE_SHIFT if name == "the fit" else UNKNOWN_SHIFT)]
    return max(large, key=shifts.__getitem__, default=None)


def _coarseness(posterior: Posterior) -> str | None:
    system = posterior.objective.system
    if not system.is_on_nodes or _is_clearly_fine(posterior):
        return None
    axes = system.basis.axes
    shifts = scheme_shifts(posterior, axes)
    if (name := largest_shift(shifts)) is None:
        return None
    axis = axes[0] if len(axes) == 1 else max(axes, key=lambda axis: scheme_shifts(posterior, [axis]).get(name, 0))
    return (
        f"the grid is too coarse for these data: the scheme's own error moves {name} by about {shifts[name]:.1f} "
        f"standard errors, which the error bars leave out. Refine it along {axis}, or raise that axis's accuracy"
    )


def _first_flaw(posterior: Posterior, of_basis: Callable[[Posterior], str | None]) -> str | None:
    """A coarse grid or basis, and then a gross reading, mark the residuals too, so they are named first."""
    wild = outliers(posterior)
    if message := _coarseness(posterior) or of_basis(posterior):
        return message + wild.remark
    if wild.is_gross:
        return wild.message
    if message := _contradiction(posterior):
        return message + wild.remark
    return misshapen(posterior) or wild.message


def check_error_bars(posterior: Posterior, of_basis: Callable[[Posterior], str | None]) -> None:
    """`of_basis` checks a smooth one."""
    objective = posterior.objective
    message = None
    if objective.system.unknowns.size and objective.n - posterior.freedoms.sum() < 0.5:
        message = (
            f"the fit passes through all {objective.n} readings, so they do not show their noise, and the error bars "
            "mean little. Add readings, or fix some unknowns or initial values"
        )
    elif math.sqrt(posterior.misfit) > PRECISE * objective.size:
        message = _first_flaw(posterior, of_basis)
    if message:
        report.warn(message, AccuracyWarning)


def report_relaxation(posterior: Posterior) -> None:
    report.warn(
        f"the data contradict the equation, so nu was relaxed to {posterior.hyper.nu:.3g} and the fit no longer solves "
        "it. Check the equation, its conditions and its grid; give nu=np.inf to hold it, or a number to accept this",
        AccuracyWarning,
    )
