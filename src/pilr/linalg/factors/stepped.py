"""A prior on the sweeps of some starts.

Their basis N is never held: one pass over the levels gives AN and the Gram matrix of LN, and the rest is dense.
"""

import math

import numpy as np
import scipy.linalg

from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Resolution, Unsuitable, remembered
from pilr.linalg.decompositions import triangle
from pilr.linalg.factors.basis import BasisPrior, Ridge
from pilr.linalg.levels import Steps
from pilr.linalg.limits import DRIFT, GROWTH, PROJECTIONS, ROUGH_DRIFT
from pilr.linalg.matrices import apply, csr, identity, rooted, row_norms, times, times_triangle
from pilr.linalg.penalty import Penalty

#: A level is nearly singular if a rough side of the rows' own size has a solution this large.
SINGULAR = 1e11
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
#: And no mode beyond may correlate with the residuals by this many standard errors. Those are estimated from random
#: changes of their signs, in batches: two, and more while some mode is suspect, since few changes give false alarms.
SIGNIFICANT = 6
BATCH = 8
BATCHES = 5
#: The modes that are examined so have about this many entries, but are at least twice those that are kept.
EXAMINED = 4e6


class SteppedPrior(BasisPrior):
    """B = N W, for the sweeps N of the `starts` and an upper triangle W. B is the sweep of the `whitened` starts."""

    piece = 2**24  # each piece takes a whole pass

    def __init__(self, design: Matrix, penalty: Penalty, steps: Steps, starts: Array) -> None:
        self.design = design
        self.penalty = penalty
        self.root = penalty.root
        self.is_graded = self.root is not None
        self.steps = steps
        self.starts = self.whitened = starts
        self.dimension = len(starts)
        self.is_cut = steps.has_model_error or self.dimension + len(steps.restricted) < len(steps.free)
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
            self.whitening = times_triangle(self.whitening, step)
            self.whitened = times_triangle(self.whitened.T, step).T
            if not is_rough:
                return times_triangle(seen, step)
        raise Unsuitable("rounding drifts over the levels")

    def _probe(self) -> None:
        """A solution is swept at two scales, which round differently, beside a rough start and a rough side."""
        steps = self.steps
        mixture = np.cos(np.arange(self.dimension) ** 2) @ self.whitened
        rough = np.cos(np.arange(len(mixture)) ** 2.0) * (np.arange(len(mixture)) < len(steps.free))
        starts = np.array([mixture, 3 * mixture, rough, 0 * mixture])
        sides = np.zeros((len(starts), self.penalty.count))
        sides[-1] = steps.rough_side
        w = steps.tangent(starts, sides)
        size, _, growth, response = np.abs(w).max(axis=1)
        if not response < SINGULAR:
            raise Unsuitable("a level is nearly singular")
        if not growth <= GROWTH * self.penalty.level_count:
            raise Unsuitable("solutions grow too much along the levels")
        drift = w[1] / 3 - w[0]
        missed = np.abs(steps.spare_rows @ w[0]).max() if len(steps.plan.spare) and not steps.has_model_error else 0.0
        in_norm = np.linalg.norm(rooted(self.root, drift[None]))
        if not (max(np.abs(drift).max(), missed) <= DRIFT * size and in_norm <= ROUGH_DRIFT):
            raise Unsuitable("rounding drifts over the levels")

    def resolution(self, xi: float, w: Array, residuals: Array) -> Resolution:
        if not self.is_cut:
            return Resolution()
        return Resolution(self._misses_nothing(residuals), self._is_settled(xi, w, residuals))

    def _tail(self, first: int, xi: float, w: Array, residuals: Array) -> Array:
        """The coordinates of the fit from the `first` on."""
        amplitudes = self.starts[first:] @ self.steps.plan.levels.start_of(w)
        return scipy.linalg.solve_triangular(self.whitening[first:, first:], amplitudes)

    def _is_settled(self, xi: float, w: Array, residuals: Array) -> bool:
        first = int((1 - TAIL) * self.dimension)
        R = triangle(np.vstack([self.seen, math.sqrt(xi) * np.eye(self.dimension)]))
        # The change of the fit if the last modes were left out, and the others made up for them.
        tail = self._tail(first, xi, w, residuals)
        change = scipy.linalg.solve_triangular(R, np.pad(R[first:, first:] @ tail, (first, 0)))
        freedom = np.sum(1 - xi / R.diagonal()[first:] ** 2)
        return bool(freedom <= TAIL_FREEDOM and np.sum((self.seen @ change) ** 2) <= TAIL_SHIFT * np.mean(residuals**2))

    def _misses_nothing(self, residuals: Array) -> bool:
        steps = self.steps
        assert self.penalty.modes is not None
        if not len(steps.free):
            return True
        count = self.penalty.modes
        count = max(2 * count, int(EXAMINED / len(steps.free) * count / self.penalty.kept_freedom))
        modes = remembered(steps.plan.modes, -count, lambda: self.penalty.free_modes(steps.free, count, False))

        def beyond(signs: Array) -> Array:
            cotangents = steps.adjoint(times(signs * residuals, self.design), FEW_DIGITS)
            for known in (steps.restricted, self.starts):
                cotangents -= cotangents @ known.T @ known
            return cotangents[:, : len(steps.free)] @ modes.T

        signs = np.random.default_rng(0).choice([-1.0, 1.0], (BATCHES * BATCH, len(residuals)))
        signs[0] = 1
        found = []
        for batch in np.split(signs, BATCHES):
            found += list(beyond(batch))
            spread = np.sqrt(np.mean(np.square(found[1:]), axis=0))
            if len(found) > BATCH and (np.abs(found[0]) <= SIGNIFICANT * spread + ORTHOGONAL * spread.max()).all():
                return True
        return False

    def whiten(self, rows: Matrix) -> Array:
        if rows is self.design:
            return self.seen
        return self.steps.streamed(self.whitened, rows)[0] if self.dimension else np.empty((rows.shape[0], 0))

    def expand(self, z: Array) -> Array:
        return self.steps.tangent(z @ self.whitened)

    def inverse(self, vectors: Array) -> Array:
        return self.expand(self.steps.adjoint(vectors) @ self.whitened.T)

    def _gradient(self, starts: Array, w: Array, b: Array) -> tuple[Array, Array]:
        """The part of the penalty's residual that lies in the basis, in coordinates; and the norm of all of it."""
        rough = rooted(self.root, w)
        cotangents = rough if self.root is None else times(rough, self.root)
        return self.steps.adjoint(cotangents) @ self.whitened.T, row_norms(rough)

    def _projected(self, b: Array) -> Array:
        starts, w = self.steps.particular(b)
        for _ in range(bool(self.dimension) * (1 if self.root is None else PROJECTIONS)):
            z, whole = self._gradient(starts, w, b)
            removed = row_norms(z)
            if (removed <= ORTHOGONAL * whole).all():
                break
            starts = starts - z @ self.whitened
            w = self.steps.tangent(starts, b)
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


class RelaxedPrior(SteppedPrior):
    """The same under a finite nu, from a prior whose starts include a model error. The `ratio` nu / xi weighs
    those, and the spare rows. `spare` is those rows times the other prior's basis."""

    def __init__(self, plain: SteppedPrior, spare: Array, ratio: float) -> None:
        self.__dict__.update({name: value for name, value in vars(plain).items() if name != "spectrum"}, _means=[])
        self.ratio = ratio
        defects = np.vstack([plain.whitened[:, len(plain.steps.free) :].T, spare])
        R = triangle(np.vstack([math.sqrt(ratio) * defects[defects.any(axis=1)], np.eye(self.dimension)]))
        step = scipy.linalg.lapack.dtrtri(R)[0]
        self.whitened = times_triangle(plain.whitened.T, step).T
        self.seen = times_triangle(plain.seen, step)

    def _tail(self, first: int, xi: float, w: Array, residuals: Array) -> Array:
        return residuals @ self.seen[:, first:] / xi

    def _gradient(self, starts: Array, w: Array, b: Array) -> tuple[Array, Array]:
        steps = self.steps
        rough = rooted(self.root, w)
        rows = steps.constraints[steps.plan.spare]
        missed = apply(rows, w) - b[:, steps.plan.spare]
        model_error = starts[:, len(steps.free) :]
        cotangents = steps.adjoint(times(rough, self.root) + self.ratio * times(missed, rows))
        cotangents[:, len(steps.free) :] += self.ratio * model_error
        defects = row_norms(missed) ** 2 + row_norms(model_error) ** 2
        return cotangents @ self.whitened.T, np.sqrt(row_norms(rough) ** 2 + self.ratio * defects)


class SteppedRidge(Ridge):
    prior: SteppedPrior

    def shift(self, b: Array, slack: float = 0.0) -> Array:
        """The prior's mean takes several exact sweeps, so it is only sought where the norm would notice its lack. With
        all the modes, a correction without it may be far larger than it need be."""
        prior = self.prior
        if not prior.is_cut:
            return super().shift(b)
        starts, w = prior.steps.particular(b, FEW_DIGITS)
        seen = apply(self.design, w)
        if (self.xi * row_norms(rooted(prior.root, w)) ** 2 > row_norms(seen) ** 2 + slack).any():
            return super().shift(b)
        return prior.steps.tangent(starts - self.coordinates(seen) @ prior.whitened, b, FEW_DIGITS)
