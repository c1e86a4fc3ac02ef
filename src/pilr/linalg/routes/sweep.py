"""The route for an exact constraint that steps, whatever its coefficients do in time.

The variety is spanned by the sweeps of its free values, or if the penalty allows, of their smoothest few modes. That
basis N is never held: one pass over the levels gives AN and the Gram matrix of LN, and the rest is dense.
"""

import math

import numpy as np
import scipy.linalg

from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Factor, Prior, Resolution, Unsuitable, remembered
from pilr.linalg.factors.basis import BasisPrior, BasisRoute, Ridge
from pilr.linalg.levels import HEAD_LEVELS, Steps
from pilr.linalg.limits import DRIFT, GROWTH, PROJECTIONS, ROUGH_DRIFT, SECONDS_PER_FLOP
from pilr.linalg.matrices import apply, csr, identity, rooted, row_norms, times, triangle
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need

#: The basis may have this many columns.
MOST_COLUMNS = 2500
#: A level is nearly singular if a rough side of the rows' own size has a solution this large.
SINGULAR = 1e11
#: Seconds for the set-up, for each value of w, and for each entry of the basis.
SETUP_SECONDS = 2e-3
NODE_SECONDS = 3e-7
ENTRY_SECONDS = 5e-9
#: The Gram matrix squares the condition number of LN, so the pass is repeated with whitened starts until that is under
#: the first of these, or under the second if the basis is cut anyway. Each pass gains six digits (Fukaya et al. 2020).
CONDITION = (1e3, 1e5)
PASSES = 4
SHIFT = 100 * EPS
#: The projections for the mean end once no more than this share of its norm lies in the kernel. With a cut basis they
#: end with one that leaves more than that share of it.
ORTHOGONAL = 1e-9
LEFT = 1e-3
#: A correction, or a test of significance, solves wide levels to this share of the digits.
FEW_DIGITS = 1 / 3
#: So many means are remembered, since a step asks for the same ones several times.
KEPT_MEANS = 6
#: The modes are enough if the last share of them adds under so many degrees of freedom, and moves the fitted values by
#: under so many variances of one reading. Those beyond add less still.
TAIL = 0.25
TAIL_FREEDOM = 0.1
TAIL_SHIFT = 0.3
#: And no mode beyond may correlate with the residuals by this many standard errors, which are estimated from that many
#: random changes of their signs.
SIGNIFICANT = 6
SIGN_CHANGES = 15
#: The modes that are examined so have about this many entries, but are at least twice those that are kept.
EXAMINED = 4e6


def _starts(steps: Steps, penalty: Penalty) -> Array:
    """Orthonormal rows, the smoothest first."""
    if penalty.modes is None:
        if len(steps.free) > MOST_COLUMNS:
            raise Unsuitable(f"{len(steps.free)} free values are too many")
        every = np.eye(len(steps.free))
        return scipy.linalg.null_space(steps.restricted).T.copy() if len(steps.restricted) else every
    count = penalty.modes
    modes = remembered(steps.plan.modes, count, lambda: penalty.free_modes(steps.free, count))
    if len(modes) > MOST_COLUMNS:
        raise Unsuitable(f"{len(modes)} modes are too many")
    return steps.allowed(modes) if len(steps.restricted) else modes


class SweptPrior(BasisPrior):
    """B = N W, for the sweeps N of the `starts` and an upper triangle W. B is the sweep of the `whitened` starts."""

    piece = 2**24  # each piece takes a whole pass

    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        self.design = design
        self.penalty = penalty
        self.root = penalty.root
        self.is_graded = self.root is not None
        steps = self.steps = remembered(penalty.shared, "steps", lambda: Steps(penalty))
        self.starts = self.whitened = _starts(steps, penalty)
        self.dimension = len(self.starts)
        self.is_cut = self.dimension + len(steps.restricted) < len(steps.free)
        self.whitening = np.eye(self.dimension)
        self.seen = self._whiten_starts() if self.dimension else np.empty((design.shape[0], 0))
        self._probe()
        self._means: list[tuple[Array, Array]] = []

    def _whiten_starts(self) -> Array:
        """Gives AB."""
        root = identity(self.penalty.size) if self.root is None else csr(self.root)
        for _ in range(PASSES):
            seen, gram = self.steps.streamed(self.whitened, self.design, root)
            sizes = np.sqrt(gram.diagonal())
            if not np.isfinite(gram).all():
                raise Unsuitable("solutions grow too much along the levels")
            gram = gram / sizes / sizes[:, None]
            least, most = scipy.linalg.eigvalsh(gram)[[0, -1]]
            is_rough = least * CONDITION[self.is_cut] ** 2 < most
            R, failed = scipy.linalg.lapack.dpotrf(gram + is_rough * SHIFT * len(gram) * np.eye(len(gram)))
            if failed:
                break
            step = scipy.linalg.lapack.dtrtri(R)[0] / sizes[:, None]
            self.whitening = self.whitening @ step
            self.whitened = step.T @ self.whitened
            if not is_rough:
                return seen @ step
        raise Unsuitable("rounding drifts over the levels")

    def _probe(self) -> None:
        """A solution is swept at two scales, which round differently, beside a rough start and a rough side."""
        steps = self.steps
        mixture = np.cos(np.arange(self.dimension) ** 2) @ self.whitened
        starts = np.array([mixture, 3 * mixture, np.cos(np.arange(len(mixture)) ** 2.0), 0 * mixture])
        sides = np.zeros((len(starts), self.penalty.count))
        sides[-1] = steps.rough_side
        w = steps.swept(starts, sides)
        size, _, growth, response = np.abs(w).max(axis=1)
        if not response < SINGULAR:
            raise Unsuitable("a level is nearly singular")
        if not growth <= GROWTH * self.penalty.level_count:
            raise Unsuitable("solutions grow too much along the levels")
        drift = w[1] / 3 - w[0]
        missed = np.abs(steps.spare_rows @ w[0]).max() if len(steps.plan.spare) else 0.0
        in_norm = np.linalg.norm(rooted(self.root, drift[None]))
        if not (max(np.abs(drift).max(), missed) <= DRIFT * size and in_norm <= ROUGH_DRIFT):
            raise Unsuitable("rounding drifts over the levels")

    def resolution(self, xi: float, w: Array, residuals: Array) -> Resolution:
        if not self.is_cut:
            return Resolution()
        return Resolution(self._misses_nothing(residuals), self._is_settled(xi, w, residuals))

    def _is_settled(self, xi: float, w: Array, residuals: Array) -> bool:
        first = int((1 - TAIL) * self.dimension)
        R = triangle(np.vstack([self.seen, math.sqrt(xi) * np.eye(self.dimension)]))
        # The change of the fit if the last modes were left out, and the others made up for them.
        amplitudes = self.starts[first:] @ self.steps.plan.levels.start_of(w)
        tail = scipy.linalg.solve_triangular(self.whitening[first:, first:], amplitudes)
        change = scipy.linalg.solve_triangular(R, np.pad(R[first:, first:] @ tail, (first, 0)))
        freedom = np.sum(1 - xi / R.diagonal()[first:] ** 2)
        return bool(freedom <= TAIL_FREEDOM and np.sum((self.seen @ change) ** 2) <= TAIL_SHIFT * np.mean(residuals**2))

    def _misses_nothing(self, residuals: Array) -> bool:
        steps = self.steps
        assert self.penalty.modes is not None
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (1 + SIGN_CHANGES, len(residuals)))
        signs[0] = 1
        halves = np.split(signs * residuals, 2)  # each row becomes as large as w
        pulls = np.vstack([steps.swept_back(times(half, self.design), FEW_DIGITS) for half in halves])
        for known in (steps.restricted, self.starts):
            pulls -= pulls @ known.T @ known
        count = max(2 * self.penalty.modes, int(EXAMINED / len(steps.free) * self.penalty.modes / self.dimension))
        modes = remembered(steps.plan.modes, -count, lambda: self.penalty.free_modes(steps.free, count, False))
        beyond = modes @ pulls.T
        spread = row_norms(beyond[:, 1:]) / math.sqrt(SIGN_CHANGES)
        return bool((np.abs(beyond[:, 0]) <= SIGNIFICANT * spread + ORTHOGONAL * spread.max()).all())

    def whiten(self, rows: Matrix) -> Array:
        if rows is self.design:
            return self.seen
        return self.steps.streamed(self.whitened, rows)[0] if self.dimension else np.empty((rows.shape[0], 0))

    def expand(self, z: Array) -> Array:
        return self.steps.swept(z @ self.whitened)

    def inverse(self, vectors: Array) -> Array:
        return self.expand(self.steps.swept_back(vectors) @ self.whitened.T)

    def _projected(self, b: Array) -> Array:
        starts, w = self.steps.particular(b)
        for _ in range(bool(self.dimension) * (1 if self.root is None else PROJECTIONS)):
            rough = rooted(self.root, w)
            z = self.steps.swept_back(rough if self.root is None else times(rough, self.root)) @ self.whitened.T
            removed, whole = row_norms(z), row_norms(rough)
            if (removed <= ORTHOGONAL * whole).all():
                break
            starts = starts - z @ self.whitened
            w = self.steps.swept(starts, b)
            if self.is_cut and (removed**2 <= (1 - LEFT**2) * whole**2).all():
                break
        return w

    def mean(self, b: Array) -> Array:
        known = self._means
        found = [next((w for side, w in known if side[-1] == row[-1] and (side == row).all()), None) for row in b]
        if new := [k for k, w in enumerate(found) if w is None]:
            pairs = list(zip(sides := b[new], self._projected(sides)))
            self._means = (known + pairs)[-KEPT_MEANS:]
            for k, (_, w) in zip(new, pairs):
                found[k] = w
        return np.array(found).reshape(len(b), self.penalty.size)


class SweptRidge(Ridge):
    prior: SweptPrior

    def shift(self, b: Array, slack: float = 0.0) -> Array:
        """The prior's mean takes several exact sweeps, so it is only sought where the norm would notice its lack."""
        prior = self.prior
        starts, w = prior.steps.particular(b, FEW_DIGITS)
        seen = apply(self.design, w)
        if (self.xi * row_norms(rooted(prior.root, w)) ** 2 > row_norms(seen) ** 2 + slack).any():
            return super().shift(b)
        return prior.steps.swept(starts - self.coordinates(seen) @ prior.whitened, b, FEW_DIGITS)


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
        if penalty.level_count <= HEAD_LEVELS or not penalty.count:
            return "the rows do not step along an axis of a grid"
        if (free := penalty.kept_freedom) > MOST_COLUMNS:
            return f"{free} free values are too many"
        flops = 2.0 * free**2 * (2 if penalty.is_smoothed else 1)
        return SETUP_SECONDS + problem.size * (NODE_SECONDS + ENTRY_SECONDS * free + SECONDS_PER_FLOP * flops)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return SweptPrior(problem.design, problem.penalty)

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return SweptRidge(self.kept_prior(problem, need.ratio), need.xi)
