"""The route for an exact constraint that steps, whatever its coefficients do in time.

One banded factor for each level carries a basis of the first levels through all the others. The variety is then the
span of d_V columns, and the rest is dense. If the penalty allows, only the smoothest few of those are carried.
"""

import math
from typing import Any

import numpy as np
import scipy.linalg

from pilr import _checks, _native
from pilr._threads import get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Prior, Resolution, Unsuitable, remembered
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.limits import DRIFT, GROWTH, LEAST_ROUNDINGS, PROJECTIONS, ROUGH_DRIFT, SECONDS_PER_FLOP
from pilr.linalg.matrices import csr, dense, native, reciprocal, rooted, row_norms, scaled, svd, times, triangle
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need
from pilr.linalg.streaming import compress_rows

#: The free values must lie in this many first levels, which hold at most that many values.
HEAD_LEVELS = 4
LARGEST_HEAD = 2500
#: The basis, and the factors of the levels, may each have this many entries (400 MB).
MOST_ENTRIES = 5e7
#: A level is nearly singular if a rough side of the rows' own size has a solution this large.
SINGULAR = 1e11
#: Seconds for the set-up, for each value of w, and for each entry of the basis.
SETUP_SECONDS = 2e-3
NODE_SECONDS = 3e-7
ENTRY_SECONDS = 1e-8
#: The projections for the mean end once no more than this share of its norm lies in the kernel.
ORTHOGONAL = 1e-9
#: Smooth modes can meet this many rows at the head for each level, as walls in one space axis have. More need them all.
FEW_ROWS = 8
#: The modes are enough if the last share of them adds under so many degrees of freedom, and moves the fitted values by
#: under so many variances of one reading. Those beyond add less still.
TAIL = 0.25
TAIL_FREEDOM = 0.1
TAIL_SHIFT = 0.3
#: And no mode beyond may correlate with the residuals by this many standard errors, which are estimated from that many
#: random changes of their signs.
SIGNIFICANT = 6
SIGN_CHANGES = 15


class _Sweep:
    """What depends on the constraints alone. The columns of `basis` span their kernel."""

    def __init__(self, penalty: Penalty) -> None:
        D = csr(penalty.constraints)
        level, rank = penalty.levels()
        self.size = penalty.size
        self.whitenings: dict[int, Any] = {}
        self.levels = _native.Levels(native(D), level, rank)
        self.head = np.flatnonzero(level < self.levels.head)
        if self.levels.head > HEAD_LEVELS or len(self.head) > LARGEST_HEAD:
            raise Unsuitable("the rows do not fix each level from those before it")
        if not self.levels.factor(native(D), MOST_ENTRIES):
            raise Unsuitable("a level is singular, or too wide for a banded factor")
        self.level = level[self.head]
        self.rank = rank[self.head]
        self.rows = np.flatnonzero(self.levels.row_level < self.levels.head)
        self.fixed = np.empty((len(self.head), 0))  # orthonormal columns, which span the head's rows
        self.inverse = self.fixed
        if len(self.rows):
            rows = dense(D[self.rows][:, self.head])
            factors = reciprocal(row_norms(rows))
            left, values, right = svd(scaled(rows, factors))
            count = np.count_nonzero(values > LEAST_ROUNDINGS * len(self.head) * EPS * values[0])
            self.fixed = right[:count].T
            self.inverse = (self.fixed / values[:count]) @ left[:, :count].T * factors
        free = len(self.head) - self.fixed.shape[1]
        self.is_cut = (penalty.modes or free) < free and len(self.rows) <= FEW_ROWS * self.levels.head
        if (penalty.modes if penalty.modes and self.is_cut else free) * self.size > MOST_ENTRIES:
            raise Unsuitable(f"a basis of {free} solutions would be too large")
        self.starts = self.smoothest(penalty, penalty.modes) if self.is_cut else self._all_starts()
        _checks.require_memory(8.0 * self.size * self.starts.shape[1], "The basis of solutions", "use a coarser grid")
        probe = row_norms(D) * np.cos(np.arange(D.shape[0]) ** 2.0)
        if not np.abs(self.swept(np.zeros((len(self.head), 1)), probe)).max() < SINGULAR:
            raise Unsuitable("a level is nearly singular")
        self.basis = self.swept(self.starts)
        if not max(self.basis.max(initial=0), -self.basis.min(initial=0)) <= GROWTH * penalty.level_count:
            raise Unsuitable("solutions grow too much along the levels")

    def _all_starts(self) -> Array:
        """A start is carried through the head's later levels, so that each of those adds only a difference."""
        carried = ((self.rank[:, None] == self.rank) & (self.level[:, None] >= self.level)).astype(float)
        if not len(self.rows):
            return carried
        return carried @ scipy.linalg.qr(carried.T @ self.fixed)[0][:, self.fixed.shape[1] :]

    def smoothest(self, penalty: Penalty, count: int | None) -> Array:
        """Orthonormal starts, of which the first few span the smoothest that meet the head's rows."""
        depth = self.levels.head
        modes = penalty.level_modes(count and -(-count // depth))[self.rank]
        starts = (modes[:, :, None] * (self.level[:, None, None] >= np.arange(depth))).reshape(len(modes), -1)
        if depth == 1 and not len(self.rows):
            return starts[:, :count]
        Q = scipy.linalg.qr(np.hstack([self.fixed, starts[:, :count]]), mode="economic")[0]
        return Q[:, self.fixed.shape[1] :]

    def swept(self, starts: Array, sides: Array | None = None) -> Array:
        """Columns w with these values at the head, and Dw = sides in the later rows."""
        w = np.empty((self.size, starts.shape[1]))
        w[self.head] = starts
        self.levels.sweep(w, sides, get_threads())
        return w

    def particular(self, b: Array) -> Array:
        """Some w with Dw = b, for each row of b."""
        sides = np.ascontiguousarray(b.T)
        w = self.swept(self.inverse @ sides[self.rows], sides)
        if not np.isfinite(w).all():
            raise Unsuitable("solutions grow too much along the levels")
        return np.ascontiguousarray(w.T)


class SweptPrior(BasisPrior):
    """B = N R^-1, for the sweep's basis N and the triangle R of LN."""

    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        self.design = design
        self.penalty = penalty
        self.root = penalty.root
        modes, kept = penalty.shared.get("sweeps", (None, {}))  # a basis is large, so only the latest stays
        kept = kept if modes == penalty.modes else {}
        penalty.shared["sweeps"] = (penalty.modes, kept)
        self.sweep = remembered(kept, "sweep", lambda: _Sweep(penalty))
        self.basis = self.sweep.basis
        self.dimension = self.basis.shape[1]
        self.is_graded = self.root is not None
        # The root is kept beside what was made from it, so that no other takes its identity.
        self.whitening = remembered(self.sweep.whitenings, id(self.root), lambda: (self._whitening(), self.root))[0]

    def _whitening(self) -> Array:
        if not self.dimension:
            return np.empty((0, 0))
        R = compress_rows(self._rooted, (self.basis if self.root is None else self.root).shape[0], self.dimension)
        whitening, failed = scipy.linalg.lapack.dtrtri(R)
        if failed or self._drifts(whitening @ np.cos(np.arange(self.dimension) ** 2)):
            raise Unsuitable("rounding drifts over the levels")
        return whitening

    def _rooted(self, a: int, b: int) -> Array:
        return self.basis[a:b] if self.root is None else _native.product(native(self.root[a:b]), self.basis)

    def _drifts(self, mixture: Array) -> bool:
        w = self.sweep.swept((self.sweep.starts @ mixture)[:, None])[:, 0]
        drift = self.basis @ mixture - w
        in_norm = np.linalg.norm(rooted(self.root, drift[None]))
        return not (np.abs(drift).max() <= DRIFT * np.abs(w).max() and in_norm <= ROUGH_DRIFT)

    def resolution(self, xi: float, w: Array, residuals: Array) -> Resolution:
        if not self.sweep.is_cut:
            return Resolution()
        return Resolution(self._misses_nothing(residuals), self._is_settled(xi, w, residuals))

    def _is_settled(self, xi: float, w: Array, residuals: Array) -> bool:
        sweep = self.sweep
        first = int((1 - TAIL) * self.dimension)
        seen = self.whiten(self.design)
        R = triangle(np.vstack([seen, math.sqrt(xi) * np.eye(self.dimension)]))
        # The change of the fit if the last modes were left out, and the others made up for them.
        tail = scipy.linalg.solve_triangular(self.whitening[first:, first:], w[sweep.head] @ sweep.starts[:, first:])
        change = scipy.linalg.solve_triangular(R, np.pad(R[first:, first:] @ tail, (first, 0)))
        freedom = np.sum(1 - xi / R.diagonal()[first:] ** 2)
        return bool(freedom <= TAIL_FREEDOM and np.sum((seen @ change) ** 2) <= TAIL_SHIFT * np.mean(residuals**2))

    def _misses_nothing(self, residuals: Array) -> bool:
        sweep = self.sweep
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(residuals), 1 + SIGN_CHANGES))
        signs[:, 0] = 1
        pulls = np.ascontiguousarray(self.design.T @ (residuals[:, None] * signs))
        sweep.levels.sweep_back(pulls)
        beyond = sweep.smoothest(self.penalty, None)[:, self.dimension :].T @ pulls[sweep.head]
        return bool((np.abs(beyond[:, 0]) <= SIGNIFICANT * row_norms(beyond[:, 1:]) / math.sqrt(SIGN_CHANGES)).all())

    def whiten(self, rows: Matrix) -> Array:
        return _native.product(native(csr(rows)), self.basis) @ self.whitening

    def expand(self, z: Array) -> Array:
        return z @ self.whitening.T @ self.basis.T

    def inverse(self, vectors: Array) -> Array:
        return self.expand(vectors @ self.basis @ self.whitening)

    def mean(self, b: Array) -> Array:
        w = self.sweep.particular(b)
        for _ in range(bool(self.dimension) * (1 if self.root is None else PROJECTIONS)):
            rough = rooted(self.root, w)
            z = (rough if self.root is None else times(rough, self.root)) @ self.basis @ self.whitening
            if (row_norms(z) <= ORTHOGONAL * row_norms(rough)).all():
                break
            w -= self.expand(z)
        return w


class Sweep(BasisRoute):
    name = "sweep"
    family = "reduced"
    meets_rows = False
    may_cut = True

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        penalty = problem.penalty
        if problem.is_dense:
            return "the problem is dense"
        if need.ratio < math.inf or not need.has_prior:
            return "nu is finite"
        if penalty.level_count <= HEAD_LEVELS:
            return "the rows do not step along an axis of a grid"
        free = max(problem.size - penalty.count, 0)
        if free > min(LARGEST_HEAD, HEAD_LEVELS * problem.size / penalty.level_count):
            return f"{free} free values are more than the first levels hold, or too many"
        free = min(free, penalty.modes or free)
        if free * problem.size > MOST_ENTRIES:
            return f"a basis of {free} solutions would be too large"
        flops = 2.0 * free**2 * (3 if penalty.is_smoothed else 1)
        return SETUP_SECONDS + problem.size * (NODE_SECONDS + ENTRY_SECONDS * free + SECONDS_PER_FLOP * flops)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return SweptPrior(problem.design, problem.penalty)
