"""A self-tuned fit on a grid, in its unknown numbers theta and the amplitudes z of its free values and functions.

1. The prior on z is fixed: it depends neither on the solution nor on theta.
2. That prior and the noise are tuned by the evidence of the linearisation.
3. The joint mode of theta and z is found, on coarse grids as far as those serve.
4. Smoothing that is best for a function biases the parameters beside it (Rice 1986). So theta takes one Newton step
   under a weaker prior, which also gives its errors. Then z follows it under the tuned prior. Beside a defect,
   which can make up for theta, that step would be too long to be linear, and is left out.
"""

import copy
import math
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.forward.model import is_classical
from pilr.inference.chaos.joining import last_step
from pilr.inference.evidence import Evidence, noise_variances
from pilr.inference.hessian.cholesky import transposed
from pilr.inference.hessian.inequalities import within_bounds
from pilr.inference.hessian.schur import Gram, Hessian
from pilr.inference.hierarchy import GridHierarchy, serving
from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.optimise.mode import Mode, Rules, converge, missed_modes
from pilr.inference.optimise.search import GRADIENT, Search
from pilr.inference.problem.runs import SOLVED, Discretisation, Trial
from pilr.inference.problem.sampler import settled
from pilr.linalg.matrices import reciprocal
from pilr.linalg.newton import Outcome, Status

#: The defaults of a search: its iterations, and the square of its last step in standard errors, which step 4 then
#: takes. A grid that has not been verified gets the second pair.
LIMITS = (100, 0.04)
ROUGH_LIMITS = (15, 1.0)
#: Those of an ODE, whose steps cost little.
CLASSICAL_LIMITS = (100, 1e-4)
#: The coarse grids are corrected up to this many times, until that moves no unknown by this many standard errors, and
#: the fitted values by no more in the root mean square.
ROUNDS = 30
AGREED = 0.04
#: A first correction of this many times the noise, which it has then inflated, is made before they are verified.
GROSS = 0.5
#: On the way to an unknown function, a search between two corrections has these limits. A coarse grid serves while
#: its corrections shrink by that factor, in squares; and that many times more makes them small beside the noise.
CONTINUATION_LIMITS = (6, 1.0)
SHRINKING = 4.0
#: They are verified again once the noise has changed by this factor.
SAME_NOISE = 1.5
#: The errors of the unknowns are corrected up to so many times, until they change by under this share.
CORRECTIONS = 4
SAME_ERROR = 0.03
#: The tolerance of a level in those products; and the share under which their directions count as dependent.
PRODUCT = 1e-5
DEPENDENT = 1e-10
#: Step 4 has gone astray, and is left out, if it raises the merit by this share.
ASTRAY = 1.0
#: Modes that were left out are sought on the stated grid if it has up to this many values.
CHEAP = 300_000


class Fit(NamedTuple):
    """`exact` is the answer, on the stated grid. The `search` stays at the `mode`. `tuned` and `weak` are the Hessians
    under the two priors."""

    search: Search
    mode: Mode
    tuned: Hessian
    weak: Hessian
    exact: Trial
    outcome: Outcome
    doubts: tuple[list[Array], float] = ([], 0.0)  # as diagnostics.checks.Doubts


def _hessians(search: Search, mode: Mode, grams: Gram) -> tuple[Hessian, Hessian]:
    """Under the tuned prior and the weak one."""
    slots, precision, is_held = search.problem.slots, search.parameters.precision, mode.evidence.unknowns.is_held
    tuned = grams.hessian(slots, search.prior.precision, precision, is_held) if slots.size else mode.evidence.hessian
    return tuned, grams.hessian(slots, search.prior.weakened.precision, precision, is_held) if slots.size else tuned


def _by_readings(search: Search, changes: Array, tolerance: float = GRADIENT) -> Array:
    """What columns of changes to the predictions add to half the gradient of the misfit, in each run's x."""
    return search.adjoint(search.problem.cotangents(search.trial, changes, search.problem.variances), tolerance)


def _correct(search: Search, mode: Mode, weak: Hessian, grams: Gram, updates: list[tuple[Array, Array]]) -> None:
    """Makes the Gram matrices exact on the trial's grid along the directions of the unknowns (a block BFGS update).
    The `updates` so far are products of two factors."""
    directions = weak.directions()
    exact = _by_readings(search, search.trial.tangent(search.prior.modes, directions, PRODUCT), PRODUCT)
    rough = mode.evidence.at.product(directions, mode.evidence.variances)
    rough += sum(left @ (transposed(right) @ directions) for left, right in updates)
    for sign, products in ((-1, rough), (1, exact)):
        units = reciprocal(np.sqrt(np.abs(np.sum(directions * products, axis=1, keepdims=True))))
        inner = transposed(directions * units) @ (products := products * units)
        inverse = np.linalg.pinv((inner + transposed(inner)) / 2, DEPENDENT, hermitian=True)
        updates.append((sign * products @ inverse, products))
        grams.add(*updates[-1])


def hessians(search: Search, mode: Mode) -> tuple[Hessian, Hessian]:
    """Those at the mode, with the errors that the unknowns have on the trial's grid."""
    if isinstance(search, IterativeSearch):
        return search.hessians(mode.evidence.unknowns.is_held)
    tuned, weak = _hessians(search, mode, mode.evidence.grams)
    if (search.is_at_jacobians and search.coarse.is_direct) or weak.is_held.all():
        return tuned, weak
    grams, updates = copy.deepcopy(mode.evidence.grams), list[tuple[Array, Array]]()
    for _ in range(CORRECTIONS):
        before = weak.theta_errors
        _correct(search, mode, weak, grams, updates)
        tuned, weak = _hessians(search, mode, grams)
        if np.allclose(weak.theta_errors, before, SAME_ERROR, 0):
            break
    return tuned, weak


def debiased(search: Search, tuned: Hessian, weak: Hessian) -> tuple[Array, Array]:
    """theta and z after step 4. An unknown that is on a bound stays there."""
    trial, parameters = search.trial, search.parameters
    step_bounds = np.where((parameters.bounds == trial.theta).any(axis=0), 0, parameters.bounds - trial.theta)
    gradients, bounded = search.gradients(search.prior.weakened.precision), search.bounded
    step = weak.theta_step(*gradients, step_bounds)
    if bounded and len(step):
        step = within_bounds(weak, bounded, *weak.step(*gradients), step_bounds)[0]
    step /= max(np.abs(step / parameters.reach(trial.theta)).max(initial=0), 1)
    z_step = tuned.z_step(search.gradients(search.prior.precision)[1] * (not search.is_iterative), step)
    z_step = within_bounds(tuned, bounded, step, z_step, None)[1] if bounded else z_step
    return (trial.theta + step).clip(*parameters.bounds), trial.z + z_step


def response(search: Search, tuned: Hessian, weak: Hessian, changes: Array) -> tuple[Array, float]:
    """If the predictions changed so, how far the fit would move, to first order: each unknown in standard
    errors, and all of it in the norm of the Hessian."""
    gradients = search.problem.gradients(_by_readings(search, changes[:, None])[..., 0])
    square = min(-np.append(*gradients) @ np.append(*tuned.step(*gradients)), size_of(search, changes) ** 2)
    return weak.theta_step(*gradients) * reciprocal(weak.theta_errors), math.sqrt(max(square, 0))


def offset(search: Search, own: Trial, exact: Trial) -> Array:
    """Makes the grid of its `own` trial give the readings of the `exact` one at that point. Returns the changes."""
    changes = exact.predicted - own.predicted
    own.grid.offsets = own.grid.offsets + changes
    return changes


def _move_up(search: Search, hierarchy: GridHierarchy, coarse: Discretisation, fine: Discretisation) -> bool:
    """To these grids, or the next that can be solved. False if none can."""
    while fine is not search.trial.grid:
        if not hierarchy.is_below(fine, coarse) and (trial := search.solved(fine, search.trial.theta, search.trial.z)):
            search.trial = trial
        elif fine is hierarchy.stated:
            return False
        else:
            fine = hierarchy.above(fine)
    search.coarse = coarse
    return True


def _carrying(search: Search, hierarchy: GridHierarchy, grid: Discretisation) -> bool:
    """Moves the Jacobian to this grid, or the next that carries the modes."""
    while grid is not hierarchy.stated and not search.prior.is_carried_by(grid.grid):
        grid = hierarchy.above(grid)
    return _move_up(search, hierarchy, grid, grid if hierarchy.is_below(search.trial.grid, grid) else search.trial.grid)


def size_of(search: Search, changes: Array) -> float:
    """The norm of changes to the readings, in units of their noise."""
    return float(np.linalg.norm(search.problem.whitened(search.trial, changes[:, None])))


def _agrees(search: Search, fit: Fit, changes: Array) -> bool:
    """Whether a correction of the coarse readings by these changes leaves the fit where it is."""
    if size_of(search, changes) < AGREED:
        return True
    shifts, moved = response(search, fit.tuned, fit.weak, changes)
    return max(np.abs(shifts).max(initial=0), moved / math.sqrt(max(fit.mode.evidence.freedoms.sum(), 1))) < AGREED


def _continuation(search: Search, rules: Rules, hierarchy: GridHierarchy) -> None:
    """An unknown function would take up the error of a coarse grid. So the readings are trusted no
    further than that grid agrees with the stated one. It gives way to the next once its corrections stop shrinking."""
    problem, before, is_cut = search.problem, math.inf, False
    while (own := search.trial).grid is not hierarchy.stated and (exact := search.solved(hierarchy.stated, *own[:2])):
        changes = offset(search, own, exact)
        errors = problem.squares(problem.weighted(own, changes[:, None])[:, 0])
        errors /= np.maximum(problem.counts, 1)
        if before < math.inf and not is_cut and (errors < problem.variances / SHRINKING**2).all():
            return
        if is_cut or errors.max() > before / SHRINKING:
            finer, before, is_cut = hierarchy.above(own.grid), math.inf, False
            if not _move_up(search, hierarchy, finer, finer):
                return
            continue
        before = max(errors.max(), problem.variances.max())
        mode = converge(search, rules._replace(least=np.maximum(errors, rules.least)), *CONTINUATION_LIMITS)
        is_cut = mode.is_cut and mode.outcome.steps < CONTINUATION_LIMITS[0] and search.prior.size < rules.most_modes


def _rounds(search: Search, rules: Rules, hierarchy: GridHierarchy, limits: tuple[int, float]) -> Fit | None:
    problem, stated = search.problem, hierarchy.stated
    is_relaxed = problem.runs[0].is_relaxed
    verified = None  # the modes and the noise for which the grids were
    fit = None
    for done in range(ROUNDS):
        is_rough = verified is None and search.trial.grid is not stated
        mode = converge(search, rules, *((min(ROUGH_LIMITS[0], limits[0]), ROUGH_LIMITS[1]) if is_rough else limits))
        if mode.is_cut and search.coarse is not stated and search.prior.size < rules.most_modes and not is_rough:
            if not _carrying(search, hierarchy, hierarchy.above(search.coarse)):
                return fit
            continue
        tuned, weak = _hessians(search, mode, mode.evidence.grams) if is_rough else hessians(search, mode)
        near = fit and fit.exact
        point = search.trial[:2] if is_rough or is_relaxed else debiased(search, tuned, weak)
        error = 0 if problem.runs[0].windows else SOLVED  # their last solution costs no more so
        exact = search.solved(stated, *point, error, near)
        if exact is None or (
            not is_rough and search.merit(exact) > (1 + ASTRAY) * search.merit(search.trial) + problem.n**0.5
        ):
            exact = search.solved(stated, *search.trial[:2], error, near)
        if exact is None:
            finer = search.trial.grid is not stated and hierarchy.above(search.trial.grid)
            if not (finer and _move_up(search, hierarchy, search.coarse, finer)):
                return fit
            continue
        fit = Fit(search, mode, tuned, weak, exact, mode.outcome)
        if not (is_rough or mode.outcome.converged):
            return fit
        if is_rough and not done and size_of(search, offset(search, search.trial, exact)) > GROSS * problem.n**0.5:
            continue
        before, own = (search.coarse, search.trial.grid), None
        is_verified = (
            verified
            and verified[0] == search.prior.size
            and max(problem.noise / verified[1], verified[1] / problem.noise) < SAME_NOISE
        )
        if is_relaxed:  # its defects would take up what the coarse slopes miss
            verified = search.prior.size, problem.noise
        elif not (is_verified or search.coarse is stated):
            coarse, own = serving(search, tuned, weak, exact, hierarchy)
            verified = search.prior.size, problem.noise
            if not _move_up(search, hierarchy, coarse, own.grid):
                return fit
        is_same = before == (search.coarse, search.trial.grid) and not is_rough
        if search.trial.grid is not stated:
            own = own if own and own.grid is search.trial.grid else search.solved(search.trial.grid, *exact[:2])
            changes = offset(search, own, exact) if own else None
            is_same = is_same and (changes is None or _agrees(search, fit, changes))
        if not is_same:
            continue
        examined = exact if stated.model.system.width <= CHEAP and search.trial.grid is not stated else search.trial
        may_grow = rules.is_tuned and search.prior.size < rules.most_modes and not is_relaxed
        if not (missed := may_grow and missed_modes(search, mode, examined)):
            return fit
        search.prior = search.prior.reaching(missed, rules.most_modes)
        search.trial = search.trial.widened(search.prior.size)
        if not _carrying(search, hierarchy, search.coarse):
            return fit
    return fit and fit._replace(outcome=Outcome(Status.OUT_OF_STEPS, ROUNDS))


def _counted(fit: Fit, rules: Rules) -> Fit:
    """With the degrees of freedom and the noise of least squares, which the tuning only approaches."""
    search, before = fit.search, fit.mode.evidence
    problem, unknowns = search.problem, before.unknowns._replace(precision=search.parameters.precision)
    (evidence := Evidence(before.at, unknowns, before.prior, before.variances, before.grams)).resolve()
    evidence.information = before.information
    squares = problem.misfits(problem.residuals(fit.exact))
    variances = noise_variances(squares, problem.counts, evidence.freedoms, problem.variances)
    problem.variances = np.where(rules.is_known, problem.variances, variances)
    return fit._replace(mode=fit.mode._replace(evidence=evidence))


def finished(search: Search, rules: Rules, hierarchy: GridHierarchy, limits: tuple[int, float] = LIMITS) -> Fit | None:
    """Steps 2 to 4 from a start. None if the stated grid cannot be solved from where the coarse ones lead."""
    if search.problem.runs[0].is_apart:  # its windows have been fitted, and only need their errors
        rules, limits = rules._replace(is_tuned=False, follow=None), (1, math.inf)
    elif search.problem.runs[0].windows:  # its merit is too rough to judge a smaller step
        limits = (limits[0], max(limits[1], last_step(search.problem)))
    if search.prior.sharers.any() and rules.is_tuned and not search.parameters.is_straight:
        _continuation(search, rules, hierarchy)
    if (fit := _rounds(search, rules, hierarchy, limits)) is None:
        return None
    if search.parameters.is_straight and fit.outcome.converged:  # its corrections all belong to one Newton step
        fit = fit._replace(outcome=fit.outcome._replace(steps=1))
    if rules.is_tuned and fit.outcome.converged and is_classical(hierarchy.stated.model):
        fit = _counted(fit, rules)
    rounded = fit.exact.widened(search.prior.size)
    is_rounded = search.problem.runs[0].windows or (
        hierarchy.stated.is_direct and hierarchy.stated.model.system.is_linear
    )
    exact = rounded if is_rounded else search.solved(hierarchy.stated, *rounded[:2], 0, rounded) or rounded
    if search.problem.runs[0].windows:
        search.problem.runs = list(map(settled, search.problem.runs, exact.states))
    return fit._replace(exact=exact)
