"""The root of one implicit step, on the branch that continues the previous level.

A stiff step has several roots. That which belongs to the solution is joined to the previous level by the roots of ever
shorter steps, and along that path the Jacobian never turns a correction around. So a new Jacobian is accepted only if
it agrees in direction with the one before it. Rate laws have poles just below zero, which a step may leap unseen, so a
value that changes sign is checked at zero too. If either test fails, the step is lengthened gradually from nothing.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr._types import TINY, Array, Matrix
from pilr.linalg.matching import matched_rows
from pilr.linalg.matrices import reciprocal, row_norms, scaled

Solve = Callable[[Array], Array]

#: Newton steps at one level. They end at a change of ROUNDING times the values, or when changes below STAGNANT stop
#: halving, which is the rounding of an ill-conditioned level.
NEWTON_STEPS = 100
ROUNDING = 4e-15
STAGNANT = 1e-9
#: A Jacobian is reused while each change is under this share of the last, or under NEGLIGIBLE times the values.
CONTRACTION = 0.1
NEGLIGIBLE = 1e-13
#: A change under this share of its field reaches no other branch, though at a kink it may fail to contract.
HARMLESS = 1e-3
#: A field counts as at least this share of the largest, since one that starts from zero has no size of its own.
FAINTEST = 1e-9
#: On the way to the whole step, the stride grows and shrinks by this factor. Under the shortest, as a share of the way
#: so far, the branch has ended. The roots on the way need only this share of accuracy.
STRIDE = 4
SHORTEST = 1e-6
STRIDES = 200
ROUGH = 1e-4
#: A step that has passed the ends of this many branches is blowing up.
JUMPS = 12
#: Rows are singular but for rounding if a random side of their size has a solution of this norm.
SINGULAR = 1e12


class Singular(Exception):
    """The rows do not determine the values."""


class Stage(Protocol):
    """The rows of a step, as functions of its own values."""

    #: The place at which each field's values begin.
    fields: Array

    def residual(self, values: Array) -> Array:
        """The rows."""

    def jacobian(self, values: Array) -> Matrix:
        """Their derivative."""

    def inertia(self, values: Array) -> Matrix:
        """What is left of that as the step shrinks: in a row with time derivatives, only the highest."""


def solver(J: Matrix) -> Solve:
    """Least squares with J, whose rows may repeat."""
    J.eliminate_zeros()
    if J.shape[0] == J.shape[1] == J.nnz and len(np.unique(J.indices)) == J.nnz and np.diff(J.indptr).min() == 1:
        order = np.argsort(J.indices)
        inverse = 1 / J.data[order]
        return lambda r: r[order] * inverse
    if not np.isfinite(J.data).all():
        return lambda r: np.full(J.shape[1], np.nan)
    if matched_rows(J) is None:  # on such a pattern SuperLU calls BLAS with sizes below zero
        raise Singular
    rows = reciprocal(row_norms(J))
    J = scaled(J, rows)
    try:
        lu = scipy.sparse.linalg.splu(sp.csc_array(J if J.shape[0] == J.shape[1] else J.T @ J))
    except RuntimeError:
        raise Singular from None
    return lambda r: lu.solve(rows * r if J.shape[0] == J.shape[1] else J.T @ (rows * r))


def is_nearly_singular(J: Matrix) -> bool:
    probe = row_norms(J) * np.random.default_rng(0).standard_normal(J.shape[0])
    return bool(np.linalg.norm(solver(J)(probe)) > SINGULAR)


def _weights(stage: Stage, values: Array, step: Array) -> Array:
    """For each value, the reciprocal of its field's size."""
    sizes = np.maximum(np.abs(values), np.abs(values - step))
    if len(stage.fields) == 1:
        return 1 / np.maximum(sizes.max(), TINY)
    sizes = np.maximum.reduceat(sizes, stage.fields)
    weights = 1 / np.maximum(sizes, max(FAINTEST * sizes.max(), TINY))
    return weights if len(weights) == len(values) else np.repeat(weights, np.diff(stage.fields, append=len(values)))


def _has_leapt(stage: Stage, start: Array, root: Array, solve: Solve, tolerance: float) -> bool:
    """Whether the values that changed sign fail to head for the root when they are put at zero."""
    if not (has_crossed := start * root < 0).any():
        return False
    between = np.where(has_crossed, 0, root)
    weights = _weights(stage, start, start - root)
    miss = np.abs(weights * (between - solve(stage.residual(between)) - root)).max()
    return not miss <= np.abs(weights * (between - root)).max() / 2 + max(STAGNANT, tolerance)


def _on_branch(stage: Stage, start: Array, solve: Solve, tolerance: float = ROUNDING) -> tuple[Array, Solve] | None:
    """`newton` from a point of the branch and its factor; None if it may have left it."""
    try:
        found = newton(stage, start, solve, True, tolerance)
    except Singular:
        return None
    return None if found is None or _has_leapt(stage, start, *found, tolerance) else found


def newton(
    stage: Stage, values: Array, solve: Solve | None, keeps_branch: bool, tolerance: float = ROUNDING
) -> tuple[Array, Solve] | None:
    """A root and its factor; None if none is reached. `solve` is an earlier factor, which is used while it serves.

    With `keeps_branch` that factor must be on the branch, and the search gives up where it might leave it.
    """
    before = values
    previous = math.inf  # the last change
    is_exact = False  # whether that was made with the Jacobian at its own start
    is_own = False  # whether the factor was made for this stage
    for _ in range(NEWTON_STEPS):
        residual = stage.residual(values)
        step = np.full(len(values), np.nan) if solve is None else solve(residual)
        weights = _weights(stage, values, step)
        change = float(np.abs(weights * step).max())
        is_slow = not change <= previous / 2
        if is_slow and (change <= NEGLIGIBLE or (is_own and np.abs(step).max() < STAGNANT * np.abs(values).max())):
            assert solve is not None
            return values, solve
        if not (change < CONTRACTION * previous or change <= NEGLIGIBLE):
            if is_slow and is_exact and keeps_branch and not previous <= HARMLESS:
                return None
            if is_exact and not np.isfinite(residual).all():  # it left the domain of a root or a logarithm
                values = (before + values) / 2
                continue
            if is_slow and not is_exact and solve is not None:
                values = before
                step = solve(residual := stage.residual(values))
            proposed = step
            solve = solver(stage.jacobian(values))
            step = solve(residual)
            weights = _weights(stage, values, step)
            change = float(np.abs(weights * step).max())
            is_turned = keeps_branch and change > STAGNANT and not (weights * step) @ (weights * proposed) > 0
            if is_turned or not math.isfinite(change):
                return None
            is_own = is_exact = True
        else:
            is_exact = False
        before = values
        values = values - step
        previous = change
        if change <= tolerance:
            assert solve is not None
            return values, solve
    return None


class _Shortened:
    """A share of a step. Rows without a time derivative go the same share of their way."""

    def __init__(self, stage: Stage, start: Array, inertia: Matrix, share: float) -> None:
        self.stage = stage
        self.fields = stage.fields
        self.start = start
        self.held = (1 - share) * inertia
        self.share = share

    def residual(self, values: Array) -> Array:
        return self.share * self.stage.residual(values) + self.held @ (values - self.start)

    def jacobian(self, values: Array) -> Matrix:
        return self.share * self.stage.jacobian(values) + self.held

    def inertia(self, values: Array) -> Matrix:
        return self.held


def _lengthened(stage: Stage, start: Array) -> tuple[Array, Solve | None]:
    """The root of the whole step and its factor; or with None, the last root before the branch ends."""
    inertia = stage.inertia(start)
    solve = solver(inertia.copy())
    values = start
    share = 0.0
    stride = 1.0
    for _ in range(STRIDES):
        is_whole = share + stride >= 1
        part = stage if is_whole else _Shortened(stage, start, inertia, share + stride)
        found = _on_branch(part, values, solve, ROUNDING if is_whole else ROUGH)
        if found is None:
            stride = min(stride, 1 - share) / STRIDE
            if stride < SHORTEST * max(share, SHORTEST):
                break
        elif is_whole:
            return found
        else:
            values, solve = found
            share += stride
            stride *= 2
    return values, None


def continued(stage: Stage, start: Array, solve: Solve | None) -> tuple[tuple[Array, Solve] | None, bool]:
    """As `newton`, from the previous level and its factor; and whether the root lies off the branch.

    Where a branch ends, a new one is followed from there, as the solution itself would run on to a stable root.
    """
    if solve is not None and (found := _on_branch(stage, start, solve)):
        return found, False
    for jumps in range(JUMPS):
        try:
            start, solve = _lengthened(stage, start)
        except Singular:  # a multiplier has no limit as the step shrinks
            return newton(stage, start, None, False), jumps > 0
        if solve is not None:
            return (start, solve), jumps > 0
    return None, True
