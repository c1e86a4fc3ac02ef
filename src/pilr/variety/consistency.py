"""Rows that nothing meets exactly: a fault of the problem, or only the error of its scheme.

Fluxes that balance a source do so on a grid only to the grid's order. The least-squares solution then moves the source
by that much, which is harmless. A better scheme tells the two cases apart, since a true mismatch stays under it.
"""

import functools
import math
import operator

import numpy as np

from pilr import report
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.base import factors_of
from pilr.discrete.equations import Discretiser
from pilr.discrete.grid.accuracy import at_accuracy, finer, on_basis
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.system import System
from pilr.errors import InconsistentError
from pilr.linalg.matrices import reciprocal, row_norms
from pilr.linalg.penalty import equilibration
from pilr.linalg.solver import Solver, require_consistent

#: A mismatch is the scheme's own if a better scheme leaves under this share of it. A second-order one leaves a quarter.
LEFT = 0.5
#: Past this mismatch a basis is too small to trust, even if a finer one does better.
COARSE = 0.02


def _balance(system: System, w: Array, residual: Array) -> Array:
    """The combination of the rows that no w can change. It is the least-squares residual, weighted twice."""
    if system.basis.is_local:
        return residual * reciprocal(row_norms(system.matrix(w))) ** 2
    return residual * equilibration(system.magnitude(w))[0] ** 2


def _least_squares(system: System, w: Array) -> tuple[Array, bool]:
    """The least-squares solution of the rows as linearised at w, and whether it meets them."""
    penalty = SystemPenalty(system, 0, w)
    b = (penalty.constraints @ w - system.residual(w))[None]
    mean = Solver(None, penalty).prior(math.inf).mean(b - penalty.constraints @ w) + w
    try:
        require_consistent(penalty.constraints, mean, b, penalty.magnitude())
    except InconsistentError:
        return mean[0], False
    return mean[0], True


def _vanishes_on_a_grid(system: System, grid: Grid, w: Array) -> bool:
    """Stencils of a higher order show the error of each row at w, and what remains without it.

    A mismatch makes w rough under wide stencils, which would pass for their error. So it is judged at the second order.
    No stencil shows the error in the shapes of a mask's cells, so there it is judged with conditions read at the nodes.
    """
    if is_masked := grid.mask is not None:
        rules = system.layout.rules._replace(fluxes_balance=False)
        system = Discretiser(system.statement, rules).system().at(system.theta)
    better = at_accuracy(system, lambda accuracy: min(accuracy, 2) + 2)
    if is_masked or any(axis.accuracy > 2 for axis in grid.axis.values()):
        system = at_accuracy(system, lambda accuracy: min(accuracy, 2))
        w, is_met = _least_squares(system, w)
        if is_met:
            return True
    residual = system.residual(w)
    balance = _balance(system, w, residual)
    remaining = better.residual(w)
    return bool(abs(balance @ remaining) < LEFT * (np.abs(balance) @ np.abs(remaining - residual)))


def _mismatch(system: System, w: Array) -> float:
    """By what share the terms of the right-hand side fail to cancel."""
    b = -system.residual(np.zeros(system.width))
    balance = _balance(system, w, system.residual(w))
    return float(abs(balance @ b) / (np.abs(balance) @ np.abs(b)))


def _vanishes_on_a_finer_basis(system: System, w: Array) -> bool:
    basis = functools.reduce(operator.mul, (finer(factor, 2) for factor in factors_of(system.basis)))
    if not system.is_linear or basis.size == system.basis.size or (mismatch := _mismatch(system, w)) > COARSE:
        return False
    better = on_basis(system, basis)
    w, is_met = _least_squares(better, np.zeros(better.width))
    return is_met or _mismatch(better, w) < LEFT * mismatch


def is_scheme_error(system: System, w: Array) -> bool:
    """Whether the rows that the least-squares solution w misses conflict only by the error of their scheme."""
    if system.kept is not None or system.statement.trials is not None:
        return False
    try:
        if isinstance(grid := system.basis, Grid):
            is_small = _vanishes_on_a_grid(system, grid, w)
        else:
            is_small = _vanishes_on_a_finer_basis(system, w)
    except ValueError:  # the grid is too small for a better scheme
        return False
    if is_small:
        report.note(
            "the source is compatible with the rest only up to the error of the scheme, so it was "
            "projected onto the sources that have a solution"
        )
    return is_small


def require_solvable(system: System, D: Matrix, w: Array, b: Array, magnitude: Matrix | None) -> None:
    """Raises unless the least-squares solution w of Dw = b meets the rows, or misses them by the scheme's error."""
    try:
        require_consistent(D, w[None], b[None], magnitude)
    except InconsistentError:
        if not is_scheme_error(system, w):
            raise
