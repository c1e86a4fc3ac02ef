"""Rows that step: each level of w follows from those before it and from a few free values."""

import copy
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Unsuitable, remembered
from pilr.linalg.decompositions import svd
from pilr.linalg.matrices import apply, csr, native, reciprocal, row_norms, scaled, times
from pilr.linalg.penalty import ModelError, Penalty

#: Conditions and one-sided stencils may tie up to this many first levels together.
HEAD_LEVELS = 4
#: The factors of the levels may take this share of the free memory, which is only looked up if they might have more
#: than that many entries.
MEMORY_SHARE = 0.4
FEW_ENTRIES = 1e7
#: The spare rows are examined through these numbers of random mixtures in turn, until they restrict fewer values.
MIXTURES = (4, 16)
#: A unit mixture restricts the free values if it feels them by more than the first. Under the second it is rounding.
FELT = 1e-7
UNFELT = 1e-9
#: A restriction lies among some starts if the cosine between them is this close to 1.
INSIDE = 1e-8


class Plan(NamedTuple):
    """What depends on the pattern alone. The `spare` rows set no value, so a sweep does not see to them."""

    levels: _native.Levels
    free: Array
    spare: Array
    coarser: list[Any]
    modes: dict[int, Array]


def _plan(penalty: Penalty, D: Matrix) -> Plan:
    level, *labels = penalty.levels()
    levels = _native.Levels(native(D), level, *labels)
    if len(levels.spare) and (rows := D[levels.spare]).nnz:
        last = np.maximum.reduceat(level[rows.indices], np.unique(rows.indptr)[:-1])
        if penalty.axes == 1 and last.max() > HEAD_LEVELS:
            raise Unsuitable("a condition at a later level makes it a boundary value problem")
        counts = np.bincount(last, minlength=penalty.level_count)
        if (crowded := np.flatnonzero(counts[: HEAD_LEVELS + 1] > counts[len(counts) // 2])).any():
            levels = _native.Levels(native(D), np.maximum(level - crowded[-1], 0), *labels)
    return Plan(levels, levels.free, levels.spare, [native(P) for P in penalty.coarsenings()], {})


class Steps:
    """D with its levels factored. A start is a row of values for the `free` columns, where the column of a gauge stands
    for its mean. It leads to a solution of Dw = 0 if it is orthogonal to the rows of `restricted`."""

    def __init__(self, penalty: Penalty) -> None:
        D = self.constraints = csr(penalty.constraints)
        self.plan = remembered(penalty.ordering, ("levels", *D.shape), lambda: _plan(penalty, D))
        self.free = self.plan.free
        is_small = 3 * penalty.size**2 / penalty.level_count <= FEW_ENTRIES
        most = HEAD_LEVELS * FEW_ENTRIES if is_small else MEMORY_SHARE * _checks.free_memory() / 8
        self.factors = self.plan.levels.factor(native(D), self.plan.coarser, most, get_threads())
        if not self.factors.is_factored:
            raise Unsuitable("a level is singular, or too wide for a band and too hard for multigrid")
        self.width = len(self.free)
        self.restricted = np.empty((0, self.width))
        if len(self.plan.spare):
            self._restrict(D[self.plan.spare])

    def with_model_error(self, model_error: ModelError) -> "Steps":
        """With starts that end in the amplitudes of these sides, and that nothing restricts."""
        other = copy.copy(self)
        tables = _native.ModelError(model_error.tables, model_error.of_row)
        other.factors = self.factors.with_model_error(tables)
        other.width += tables.size
        other.restricted = np.empty((0, other.width))
        return other

    @property
    def has_model_error(self) -> bool:
        return self.width > len(self.free)

    def _restrict(self, rows: Matrix) -> None:
        count = rows.shape[0]
        factors = reciprocal(row_norms(rows))
        self.spare_rows = scaled(rows, factors)
        for size in MIXTURES:
            mixing = np.eye(count) if count <= size else np.random.default_rng(0).standard_normal((size, count))
            felt = self.adjoint(times(mixing, self.spare_rows))
            if not np.isfinite(felt).all():
                raise Unsuitable("solutions grow too much along the levels")
            left, values, right = svd(felt)
            rank = np.count_nonzero(values > FELT)
            if is_whole := rank < size or count <= size:
                break
        if not is_whole or np.count_nonzero(values > UNFELT) > rank:
            raise Unsuitable("the rows do not fix each level from those before it")
        self.restricted = right[:rank]
        self._sides = factors
        self._remedy = (mixing.T @ left[:, :rank] / values[:rank]) @ self.restricted

    @cached_property
    def rough_side(self) -> Array:
        """One with no pattern, and of the rows' own sizes."""
        sizes = row_norms(self.constraints)
        return sizes * (np.random.default_rng(0).random(len(sizes)) - 0.5)

    def allowed(self, starts: Array) -> Array:
        """Orthonormal rows, of which the first few span the first of these orthonormal starts as far as they are
        allowed. A restriction that lies among the starts takes the place of one."""
        _, cosines, mixtures = svd(self.restricted @ starts.T)
        if count := np.count_nonzero(cosines > 1 - INSIDE):
            starts = np.delete(starts, scipy.linalg.qr(mixtures[:count], mode="r", pivoting=True)[1][:count], axis=0)
        stacked = np.vstack([self.restricted, starts])[: len(self.free)]
        return np.ascontiguousarray(scipy.linalg.qr(stacked.T, mode="economic")[0].T[len(self.restricted) :])

    def tangent(self, starts: Array, sides: Array | None = None, share: float = 1.0) -> Array:
        """The w from each start, with Dw = sides but for the spare rows. Wide levels get this share of the digits."""
        return self.factors.sweep(starts, sides, share, get_threads())

    def adjoint(self, cotangents: Array, share: float = 1.0) -> Array:
        """The transpose of `tangent`."""
        return self.factors.adjoint(cotangents, share, get_threads())

    def streamed(self, starts: Array, rows: Matrix, root: Matrix | None = None) -> tuple[Array, Array]:
        """For the matrix N with a column swept from each start, rows @ N and the Gram matrix of root @ N."""
        return self.factors.stream(starts, native(csr(rows)), None if root is None else native(root), get_threads())

    def particular(self, sides: Array, share: float = 1.0) -> tuple[Array, Array]:
        """For each side, the least start that meets the spare rows too, and its w."""
        starts = np.zeros((len(sides), self.width))
        w = self.tangent(starts, sides, share)
        if len(self.restricted):
            starts = (sides[:, self.plan.spare] * self._sides - apply(self.spare_rows, w)) @ self._remedy
            w = self.tangent(starts, sides, share)
        if not np.isfinite(w).all():
            raise Unsuitable("solutions grow too much along the levels")
        return starts, w
