"""Solving stage by stage with sparse factors, where the rows do not fix one level at a time as `forward.stepping`
needs: beside a multiplier, under stencils that reach ahead in time, or where rows repeat. It also tells where rows
leave values open."""

import contextlib
import math
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr._types import TINY, Array, Matrix
from pilr.discrete.forward import Forward
from pilr.forward.stability import instability
from pilr.linalg.matching import matched_rows
from pilr.linalg.matrices import reciprocal, row_norms, scaled

Solve = Callable[[Array], Array]

#: Newton steps at one stage. They end at a change of ROUNDING times the values, or when changes below STAGNANT stop
#: halving, which is the rounding of an ill-conditioned stage.
NEWTON_STEPS = 100
ROUNDING = 4e-15
STAGNANT = 1e-9
#: A Jacobian is reused while each change is under this share of the last, or under NEGLIGIBLE times the values.
CONTRACTION = 0.1
NEGLIGIBLE = 1e-13
#: A field counts as at least this share of the largest, since one that starts from zero has no size of its own.
FAINTEST = 1e-9
#: Rows are singular but for rounding if a random side of their size has a solution of this norm.
SINGULAR = 1e12
#: Repeated rows may disagree by this share of the values, which is half the digits.
CONSISTENT = 1e-8
#: From this stage on, all stages hold the same kinds of rows. Earlier ones hold initial values, and one of them that
#: leaves values open is joined to the next.
REGULAR_STAGE = 3


class _Singular(Exception):
    """The rows do not determine the values."""


class Undetermined(ValueError):
    """Some values of a level are free."""

    def __init__(self, where: str, remedy: str = "add a Condition on each boundary, or make the axis periodic") -> None:
        super().__init__(f"the rows do not determine every value at {where}; {remedy}")


class BlownUp(ValueError):
    def __init__(self, where: str) -> None:
        super().__init__(f"the solution blows up, or Newton's method fails, at {where}; take more steps")


class Contradicted(ValueError):
    def __init__(self, where: str) -> None:
        super().__init__(f"the conditions contradict the initial values, or each other, at {where}")


def _solver(J: Matrix) -> Solve:
    """Least squares with J, whose rows may repeat."""
    J.eliminate_zeros()
    if not np.isfinite(J.data).all():
        return lambda r: np.full(J.shape[1], np.nan)
    if matched_rows(J) is None:  # on such a pattern SuperLU calls BLAS with sizes below zero
        raise _Singular
    J = scaled(J, rows := reciprocal(row_norms(J)))
    try:
        lu = scipy.sparse.linalg.splu(sp.csc_array(J if J.shape[0] == J.shape[1] else J.T @ J))
    except RuntimeError:
        raise _Singular from None
    return lambda r: lu.solve(rows * r if J.shape[0] == J.shape[1] else J.T @ (rows * r))


def _is_nearly_singular(J: Matrix) -> bool:
    probe = row_norms(J) * np.random.default_rng(0).standard_normal(J.shape[0])
    return bool(np.linalg.norm(_solver(J)(probe)) > SINGULAR)


def _restricted(J: Matrix, columns: Array) -> Matrix:
    """J[:, columns], at a cost that does not grow with the grid."""
    order = np.argsort(columns)
    at = np.minimum(np.searchsorted(columns, J.indices, sorter=order), len(columns) - 1)
    values = np.where(columns[order[at]] == J.indices, J.data, 0)
    return sp.csr_array((values, order[at], J.indptr.copy()), shape=(J.shape[0], len(columns)))


class _Stage:
    """The rows and columns between two cuts. Its values are ordered by field."""

    def __init__(self, march: "March", low: list[int], high: list[int]) -> None:
        self.march = march
        self.w = march.w
        self.first = low[0]
        self.columns = np.sort(march.columns[low[0] : high[0]], kind="stable")
        self.fields = self.columns.searchsorted(march.firsts[march.firsts <= self.columns[-1]])
        self.spans = [(term, range(a, b)) for term, a, b in zip(march.terms, low[1:], high[1:]) if a < b]
        self.given = slice(low[-1], high[-1])
        self.shape = (sum(high[1:]) - sum(low[1:]), len(self.columns))

    def residual(self, values: Array) -> Array:
        march = self.march
        self.w[self.columns] = values
        parts = [term.rows.evaluate(term.form.value, term.bound, self.w, span)[0] for term, span in self.spans]
        if self.given.start < self.given.stop:
            parts.append((march.given_rows @ self.w - march.given_values)[self.given])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def rows(self, values: Array) -> Matrix:
        """The Jacobian in all of w."""
        self.w[self.columns] = values
        parts = [term.take(np.arange(span.start, span.stop)).jacobian(self.w) for term, span in self.spans]
        parts += [self.march.given_rows[self.given]] if self.given.start < self.given.stop else []
        return parts[0] if len(parts) == 1 else sp.vstack(parts, format="csr")

    def jacobian(self, values: Array) -> Matrix:
        return _restricted(self.rows(values), self.columns)

    def _change(self, values: Array, step: Array) -> float:
        """The largest of a step, as a share of its field's size."""
        sizes = np.maximum.reduceat(np.maximum(np.abs(values), np.abs(values - step)), self.fields)
        steps = np.maximum.reduceat(np.abs(step), self.fields)
        return float(np.max(steps / np.maximum(sizes, max(FAINTEST * sizes.max(), TINY))))

    def root(self, values: Array, solve: Solve | None) -> tuple[Array, Solve] | None:
        """By Newton's method, with its last factor; None if none is reached. An earlier factor is used while it
        serves."""
        before, previous = values, math.inf
        is_own = is_exact = False  # whether the factor is this stage's, and whether it was made for the last change
        for _ in range(NEWTON_STEPS):
            residual = self.residual(values)
            step = np.full(len(values), np.nan) if solve is None else solve(residual)
            change = self._change(values, step)
            is_slow, is_rounding = not change <= previous / 2, np.abs(step).max() < STAGNANT * np.abs(values).max()
            if solve and is_slow and (change <= NEGLIGIBLE or (is_own and is_rounding)):
                return values, solve
            if solve and (change < CONTRACTION * previous or change <= NEGLIGIBLE):
                is_exact = False
            elif is_exact and not np.isfinite(residual).all():  # it left the domain of a root or a logarithm
                values = (before + values) / 2
                continue
            else:
                values = before if is_slow and not is_exact else values
                solve = _solver(self.jacobian(values))
                if not math.isfinite(change := self._change(values, step := solve(self.residual(values)))):
                    return None
                is_own = is_exact = True
            before, values, previous = values, values - step, change
            if change <= ROUNDING:
                return values, solve
        return None


class March:
    """Rows and columns are sorted by their last level, and cut into stages with enough rows for their columns.

    The linear `given_rows` hold initial values. `w` begins as a guess, of which only the first stage is read.
    """

    def __init__(self, forward: Forward, given_rows: Matrix, given_values: Array, w: Array) -> None:
        assert forward.time is not None
        system = forward.system
        grid = self.grid = forward.grid
        self.axis = forward.time
        self.forward = forward
        self.w = w
        #: The warning that the scheme is unstable.
        self.instability: str | None = None
        levels = grid.shape[self.axis]
        clock = grid.axis[grid.axes[self.axis]]
        #: The last level that the rows of the start can reach.
        self.settled = REGULAR_STAGE + clock.accuracy
        self.level = forward.levels()
        self.columns = np.argsort(self.level, kind="stable")
        self.firsts = np.arange(0, system.width, grid.size)  # the first column of each field
        self.terms = []
        counts = [np.bincount(self.level, minlength=levels)]
        for term in [*system.terms, None]:
            pattern = given_rows if term is None else term.rows.assemble([1.0] * len(term.form.jets))
            last = (
                np.maximum.reduceat(self.level[pattern.indices], pattern.indptr[:-1]) if pattern.nnz else self.level[:0]
            )
            order = np.argsort(last, kind="stable")
            counts.append(np.bincount(last, minlength=levels))
            if term is None:
                self.given_rows = given_rows[order]
                self.given_values = given_values[order]
            else:
                self.terms.append(term if (np.diff(last) >= 0).all() else term.take(order))
        totals = np.cumsum(counts, axis=1)
        spare = totals[1:].sum(axis=0) - totals[0]
        # Repeated rows leave a surplus, which is not carried from one stage to the next.
        self.ends = np.flatnonzero(spare >= np.maximum.accumulate(np.maximum(spare, 0)))
        if not self.ends.size or self.ends[-1] != levels - 1:
            raise Undetermined(self.forward.where(self.ends[-1] + 1 if self.ends.size else 0))
        self.cuts = np.pad(totals[:, self.ends], ((0, 0), (1, 0))).T

    def _check_stability(self, stage: _Stage, end: int, values: Array, solve: Solve) -> None:
        J = stage.rows(values)
        width = len(values)
        if 0 < (size := (end - int(self.level[J.indices].min())) * width) <= stage.first:
            earlier = _restricted(J, columns := self.columns[stage.first - size : stage.first])
            self.instability = instability(
                self.forward, lambda x: np.concatenate([x[width:], -solve(earlier @ x)]), columns, len(self.ends) - 1
            )

    def _guess(self, stage: _Stage, before: _Stage | None) -> Array:
        """Each field's latest values."""
        if before is None:
            return self.w[stage.columns]
        if len(before.columns) == len(stage.columns):
            return self.w[before.columns]
        guess = self.w[stage.columns]
        for field in np.unique(before.columns // self.grid.size):
            known = before.columns[before.columns // self.grid.size == field]
            latest = self.w[known[self.level[known] == self.level[known].max()]]
            is_own = stage.columns // self.grid.size == field
            is_outer = self.axis == 0 or is_own.sum() % len(latest)
            guess[is_own] = np.resize(latest, is_own.sum()) if is_outer else latest.mean()
        return guess

    def _solved(self, stage: _Stage, end: int, before: _Stage | None, solve: Solve | None) -> tuple[Array, Solve]:
        start = self._guess(stage, before)
        found = stage.root(start, solve)
        if found is None:
            if _is_nearly_singular(stage.jacobian(start)):
                raise _Singular
            raise BlownUp(self.forward.where(end))
        values = self.w[stage.columns] = found[0]
        if stage.shape[0] > stage.shape[1]:
            misses = np.abs(stage.residual(values) / row_norms(stage.rows(values)))
            if misses.max() > CONSISTENT * np.abs(values).max():
                raise Contradicted(self.forward.where(end))
        return found

    def _require_regular_steps(self) -> None:
        """Joined stages cost far more than one. They are in vain if every later step leaves values open too, as it
        does those of a pressure."""
        k = int(self.ends.searchsorted(self.settled)) + 1
        if k + 1 < len(self.ends):
            stage = _Stage(self, self.cuts[k].tolist(), self.cuts[k + 1].tolist())
            with contextlib.suppress(_Singular):
                if not _is_nearly_singular(stage.jacobian(self.w[stage.columns])):
                    return
            remedy = f"check that conditions fix the level of {self.forward.multipliers[0]!r}, or eliminate that field"
            raise Undetermined(self.forward.where(int(self.ends[k])), remedy)

    def run(self, is_strict: bool) -> Array:
        """w. If `is_strict`, a level that is singular but for rounding is undetermined too."""
        solve = None
        before = None
        is_checked = False
        low = self.cuts[0].tolist()
        if self.forward.multipliers and len(self.grid.axes) > 1:
            self._require_regular_steps()
        for k, end in enumerate(map(int, self.ends)):
            stage = _Stage(self, low, self.cuts[k + 1].tolist())
            is_regular = k > REGULAR_STAGE and before is not None and before.shape == stage.shape
            try:
                values, solve = self._solved(stage, end, before, solve if is_regular else None)
            except _Singular:
                if end >= min(self.settled, self.ends[-1]):
                    raise Undetermined(self.forward.where(end)) from None
                continue
            if is_strict and not is_regular and _is_nearly_singular(stage.jacobian(values)):
                raise Undetermined(self.forward.where(end))
            is_alike = before is not None and len(before.columns) == len(values)
            if is_alike and not is_checked and k >= min(REGULAR_STAGE, len(self.ends) - 1):
                self._check_stability(stage, end, values, solve)
                is_checked = True
            before = stage
            low = self.cuts[k + 1].tolist()
        return self.w
