"""Solving level by level with sparse factors, where `forward.stepping` does not serve: an ODE, a multiplier, or rows
that repeat. It also tells where rows leave values open."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.discrete.forward import Forward
from pilr.discrete.terms import FormTerm
from pilr.forward.stability import instability
from pilr.linalg.matrices import row_norms
from pilr.variety import steps
from pilr.variety.stepper import Swept
from pilr.variety.steps import Singular, Solve

#: Repeated rows may disagree by this share of the values, which is half the digits.
CONSISTENT = 1e-8
#: From this stage on, all stages hold the same kinds of rows. Earlier ones hold initial values, and one of them that
#: leaves values open is joined to the next.
REGULAR_STAGE = 3


class Undetermined(ValueError):
    """Some values of a level are free."""

    def __init__(self, where: str, remedy: str = "add a Condition on each boundary, or make the axis periodic") -> None:
        super().__init__(f"the rows do not determine every value at {where}; {remedy}")


class BlownUp(ValueError):
    def __init__(self, where: str) -> None:
        super().__init__(f"the solution blows up, or Newton's method fails, at {where}; take more steps")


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

    def _terms(self, values: Array) -> Iterator[FormTerm]:
        self.w[self.columns] = values
        return (term.take(np.arange(span.start, span.stop)) for term, span in self.spans)

    def _stacked(self, parts: list[Matrix]) -> Matrix:
        parts += [self.march.given_rows[self.given]] if self.given.start < self.given.stop else []
        return parts[0] if len(parts) == 1 else sp.vstack(parts, format="csr")

    def rows(self, values: Array) -> Matrix:
        """The Jacobian in all of w."""
        return self._stacked([term.jacobian(self.w) for term in self._terms(values)])

    def jacobian(self, values: Array) -> Matrix:
        return _restricted(self.rows(values), self.columns)

    def inertia(self, values: Array) -> Matrix:
        parts = []
        for term in self._terms(values):
            is_kept = self.march.forward.inertial_jets(term.form)
            parts.append(term.rows.assemble([slope * kept for slope, kept in zip(term.factors(self.w), is_kept)]))
        return _restricted(self._stacked(parts), self.columns)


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
        self.is_linear = system.is_linear
        self.w = w
        #: The warning that the scheme is unstable, and the first place at which a step left its branch.
        self.instability: str | None = None
        self.jump: str | None = None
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
        if self.is_linear or before is None:
            found = steps.newton(stage, start, solve, keeps_branch=False)
        else:
            found, has_jumped = steps.continued(stage, start, solve)
            self.jump = self.jump or (self.forward.where(end) if has_jumped else None)
        if found is None:
            if steps.is_nearly_singular(stage.jacobian(start)):
                raise Singular
            raise BlownUp(self.forward.where(end))
        values = self.w[stage.columns] = found[0]
        if stage.shape[0] > stage.shape[1]:
            misses = np.abs(stage.residual(values) / row_norms(stage.rows(values)))
            if misses.max() > CONSISTENT * np.abs(values).max():
                raise ValueError(
                    f"the conditions contradict the initial values, or each other, at {self.forward.where(end)}"
                )
        return found

    def _require_regular_steps(self) -> None:
        """Joined stages cost far more than one. They are in vain if every later step leaves values open too, as it
        does those of a pressure."""
        k = int(self.ends.searchsorted(self.settled)) + 1
        if k + 1 < len(self.ends):
            stage = _Stage(self, self.cuts[k].tolist(), self.cuts[k + 1].tolist())
            with contextlib.suppress(Singular):
                if not steps.is_nearly_singular(stage.jacobian(self.w[stage.columns])):
                    return
            remedy = f"check that conditions fix the level of {self.forward.multipliers[0]!r}, or eliminate that field"
            raise Undetermined(self.forward.where(int(self.ends[k])), remedy)

    def run(self, is_strict: bool, rest: Callable[[], Swept | None]) -> Array:
        """w. If `is_strict`, a level that is singular but for rounding is undetermined too.

        Once the first levels have been examined here, all come from `rest`, if that gets to the end.
        """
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
            except Singular:
                if end >= min(self.settled, self.ends[-1]):
                    raise Undetermined(self.forward.where(end)) from None
                continue
            if is_strict and not is_regular and steps.is_nearly_singular(stage.jacobian(values)):
                raise Undetermined(self.forward.where(end))
            is_alike = before is not None and len(before.columns) == len(values)
            if is_alike and not is_checked and k >= min(REGULAR_STAGE, len(self.ends) - 1):
                self._check_stability(stage, end, values, solve)
                is_checked = True
                if (swept := rest()) is not None and swept.levels > self.ends[-1]:
                    self.jump = None if swept.jump < 0 else self.forward.where(swept.jump)
                    return swept.w
            before = stage
            low = self.cuts[k + 1].tolist()
        return self.w
