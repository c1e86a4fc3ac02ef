"""How a fit in the free values would move if its grid, its equation or its readings were a little different."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.grid.accuracy import term_changes
from pilr.discrete.system import System
from pilr.forward.grids import doubled, halved
from pilr.forward.model import is_classical
from pilr.forward.steady import Factor
from pilr.inference.fit import Fit, debiased, hessians, response, size_of
from pilr.inference.hessian.cholesky import Cholesky
from pilr.inference.optimise.mode import Mode, Rules, converge
from pilr.inference.optimise.search import GRADIENT, Chaotic, Search
from pilr.inference.problem.runs import Discretisation
from pilr.inference.uncertainty.posterior import PRECISE, UNKNOWN_SHIFT, VALUE_SHIFT, chance_of_gain
from pilr.linalg.matrices import reciprocal, row_norms

#: A fit at a given prior takes up to so many iterations, until the square of its step is this small in standard errors.
#: One for a warning gets the second pair.
LIMITS = (30, 1e-4)
ROUGH_LIMITS = (3, 0.01)
#: Up to this many values, a finer grid costs no more than stating a coarser one.
SMALL = 2000
#: Another term is new to the fit if over this share of its effect is, in squares.
NEW = 1e-6
#: A steady problem is not solved again on a finer grid if its own factor has more entries than this.
LARGE_FACTOR = 2e6


def refitted(search: Search, limits: tuple[int, float] = LIMITS) -> Mode:
    """The mode under the search's prior and noise, on the grid of its trial."""
    variances = search.problem.variances
    return converge(search, Rules(False, variances > 0, variances, search.trial.grid.grid), *limits)


def resumed(search: Search, limits: tuple[int, float] = LIMITS) -> Fit:
    """The whole fit from there."""
    mode = refitted(search, limits)
    tuned, weak = hessians(search, mode)
    exact = search.solved(search.trial.grid, *debiased(search, tuned, weak)) or search.trial
    return Fit(search, mode, tuned, weak, exact, mode.outcome)


def _shifts(fit: Fit, restated: Callable[[System], System], is_final: bool) -> tuple[Array, float] | None:
    """Those of each unknown and of the fitted values on another grid, in standard errors. None if it has no solution.

    They are of first order, which holds if the Jacobian barely depends on the grid, as a coarser one has then shown.
    Otherwise one that `is_final` and calls for a warning is found by a fit there.
    """
    search = fit.search
    with contextlib.suppress(ValueError, MemoryError, Chaotic):
        if other := search.solved(Discretisation(search.problem.runs, restated), *fit.exact[:2]):
            changes = other.predicted - fit.exact.predicted
            shifts, moved = response(search, fit.tuned, fit.weak, changes)
            errors = fit.weak.theta_errors
            if is_classical(other.grid.model) or search.problem.runs[0].windows:  # x is no part of what it fits
                moved = math.sqrt(max(size_of(search, changes) ** 2 - moved**2, 0))
            if is_final and search.coarse is fit.exact.grid and (np.abs(shifts) > UNKNOWN_SHIFT).any():
                (there := search.copy()).trial = other
                with report.recording():  # its steps are not the fit's
                    shifts = (resumed(there, ROUGH_LIMITS).exact.theta - fit.exact.theta) * reciprocal(errors)
            is_felt = np.abs(shifts) * errors > PRECISE * np.abs(fit.exact.theta)
            return shifts * is_felt, moved / math.sqrt(max(fit.mode.evidence.freedoms.sum(), 1))
    return None


def _gain(fit: Fit) -> float:
    """Steps twice as long move a fit at least this many times as far as steps half as long do."""
    return 2 ** min(2, *(axis.accuracy for axis in fit.exact.grid.grid.axis.values()))


def halving(fit: Fit, axes: Collection[str]) -> tuple[Array, float] | None:
    """The shifts under steps half as long along these axes. Where that would take a very large factor, they are
    extrapolated from steps twice as long. With one axis, whose order is known, they are extrapolated to no steps."""
    if isinstance(factor := fit.exact.states[0].solution.linearised, Factor) and factor.lu.entries > LARGE_FACTOR:
        shifts, gain = _shifts(fit, functools.partial(doubled, along=axes), False), _gain(fit)
        return shifts and (-shifts[0] / gain, shifts[1] / gain)
    grid = fit.exact.grid.grid
    shifts = _shifts(
        fit,
        functools.partial(halved, along=axes),
        len(axes) == len(grid.axes) and not (fit.search.problem.runs[0].windows or fit.search.is_iterative),
    )
    whole = 1 / (1 - 0.5 ** grid.axis[grid.axes[0]].accuracy) if len(grid.axes) == 1 else 1
    return shifts and (whole * shifts[0], whole * shifts[1])


def is_clearly_fine(fit: Fit) -> bool:
    """By the shifts under steps twice as long."""
    shifts = fit.exact.grid.model.system.width > SMALL and _shifts(fit, doubled, False)
    gain = _gain(fit)
    return bool(
        shifts
        and np.abs(shifts[0]).max(initial=0) < gain * UNKNOWN_SHIFT * 3 / 4
        and shifts[1] < gain * VALUE_SHIFT * 3 / 4
    )


def grid_error(fit: Fit) -> float:
    """How far steps half as long move the predictions, at the median and in units of their noise."""
    search, problem = fit.search, fit.search.problem
    finer = Discretisation(problem.runs, functools.partial(halved, along=fit.exact.grid.grid.axes))
    if (other := search.solved(finer, *fit.exact[:2], near=fit.exact)) is None:
        return math.inf
    return float(np.median(np.abs(problem.whitened(other, (other.predicted - fit.exact.predicted)[:, None]))))


def hat_root(fit: Fit, k: int) -> Array:
    """K with K K' the hat matrix of run k."""
    search, hessian = fit.search, fit.mode.evidence.hessian
    J = search.problem.whitened(search.trial, search.differentiated().matrix)[search.trial.grid.rows[k]]
    p, theta, common = hessian.slots.shape[1], hessian.theta_factor.rows(), hessian.common_factor.root()
    moves = hessian.moves(theta)[k], hessian.moves(np.zeros((len(theta), len(common))), common)[k]
    by_own = (J[:, p + hessian.own] if len(common) else J[:, p:]) @ hessian.factors[k].root()
    return np.hstack([J @ np.hstack(moves), by_own])


def chance_of_terms(fit: Fit, k: int) -> float:
    """For run k, with a constant source in each equation and a factor on each derivative."""
    search, problem = fit.search, fit.search.problem
    at = search.differentiated()
    is_here = not search.parameters.is_straight  # or the Jacobian is still that of the start
    state = (at.trial if is_here else search.solved(at.trial.grid, *search.trial[:2]) or search.trial).states[k]
    model, solution = state.sampler.model, state.solution
    system = model.system.at(solution.theta)
    blocks = [term_changes(term, solution.w).T for term in system.terms[: system.equations]]
    ends = np.cumsum([block.shape[1] for block in blocks])
    sides = model.sources(
        [np.pad(block, ((0, 0), (end - block.shape[1], ends[-1] - end))) for block, end in zip(blocks, ends)]
    )
    changes = model.tangent(solution, state.slopes.reader, np.zeros((len(solution.theta), ends[-1])), sides, GRADIENT)
    rows, every = search.trial.grid.rows[k], np.zeros((len(problem.column), ends[-1]))
    every[rows] = changes
    added, J = problem.whitened(search.trial, every)[rows], problem.whitened(search.trial, at.matrix)[rows]
    added *= reciprocal(row_norms(added.T))
    r = (problem.residuals(search.trial) / np.sqrt(problem.variances)[problem.column])[rows]
    precision = np.append(fit.mode.evidence.unknowns.precision[problem.slots[k]], search.prior.precision)
    absorbed = Cholesky(J.T @ J, precision).solve(J.T @ added)
    values, vectors = np.linalg.eigh(added.T @ (added - J @ absorbed))
    is_new = values > max(NEW, (3 * search.tolerance) ** 2 * (not at.trial.grid.is_direct))
    # At the mode, the residuals and the prior balance along every move of x.
    priors = precision * np.append(np.zeros(p := problem.slots.shape[1]), search.trial.z[k])
    scores = ((added - J @ absorbed).T @ r - absorbed.T @ priors) @ vectors[:, is_new]
    # These are as many squares as there are readings. A prior that was stated too wide makes them smaller.
    before = max(float(r @ r + search.prior.precision @ search.trial.z[k] ** 2), len(r) - p)
    left = len(r) - p - len(search.prior.spectra) - is_new.sum()
    return chance_of_gain(before, before - float(scores**2 @ (1 / values[is_new])), int(is_new.sum()), left)
