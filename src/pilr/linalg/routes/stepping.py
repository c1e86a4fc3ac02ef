"""The route for an exact constraint that steps: w is determined by its first levels.

The state is a level and its forward differences, and one matrix T moves it a level on. Every sum over the levels takes
about log2(levels) products with the powers T, T^2, T^4, ..., so the basis N of the variety is never held. On
consecutive levels in place of differences, those products would cancel, and lose levels^3 in an equation of order 2.
"""

import itertools
import math

import numpy as np
import scipy.linalg

from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Prior, Unsuitable, remembered
from pilr.linalg.decompositions import svd, triangle
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.limits import DRIFT, GROWTH, LEAST_ROUNDINGS, PROJECTIONS, ROUGH_DRIFT
from pilr.linalg.matrices import csr, reciprocal, row_norms, smoothed
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.recurrence import NOT_A_RECURRENCE, Recurrence, Template, first_levels
from pilr.linalg.route import Need

#: The powers of T are dense: past this state they outgrow memory, and past this many times the levels their products
#: cost more than a sparse factor.
LARGEST_STATE = 2500
STATE_PER_LEVEL = 30
#: Seconds for the set-up, for each value of w, and for the products, by the cube of the state. A search solves many
#: times, and then each value costs by the state, which matters where a few modes would do.
SETUP_SECONDS = 5e-4
NODE_SECONDS = 1e-8
CUBE_SECONDS = 2e-9
#: A row takes one product for each level that it spans. The widest stencil spans fewer than this.
LONGEST_ROW = 48
#: A power is worth forming for this many rows for each value of the state, and that many more for Python's overhead.
ROWS_PER_POWER = 3
LEAST_GROUP = 100
#: Entries of a power below this are dropped, since their products would be slow subnormal numbers.
NEGLIGIBLE = 1e-100
#: Up to this norm, which bounds its condition number, a Gram matrix keeps eleven digits in its Cholesky factor.
MILD_GRAM = 1e5
#: The least reciprocal condition number of a step, which leaves nine digits.
LEAST_RCOND = 1e-7

_UNEVEN = "the rows do not fix each level from those before it"


def _on_differences(block: Array) -> Array:
    """Rows on consecutive levels, shape (rows, span, width), as rows on the first level's differences 0, 1, ..."""
    block = block.copy()
    for first in range(block.shape[1] - 1):
        for level in reversed(range(first, block.shape[1] - 1)):
            block[:, level] += block[:, level + 1]
    return block


class _Stepper:
    """What depends on the constraints alone."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence
        self.levels = recurrence.levels
        self.width = math.prod(recurrence.level_shape)
        self.depth = recurrence.depth
        self.state = recurrence.state
        self._sort_rows()
        self.powers = [self.change + np.eye(self.state)]
        while 2 ** len(self.powers) < self.levels:
            power = self.powers[-1] @ self.powers[-1]
            sizes = np.abs(power)
            # A recurrence on several levels grows like a power of their number even when it is stable.
            if not sizes.max() <= GROWTH * self.levels ** (self.depth - 1):
                raise Unsuitable("solutions grow too much along the levels")
            power[sizes < NEGLIGIBLE] = 0
            self.powers.append(power)

    def check_drift(self, state: Array, root: Array) -> None:
        """The highest power must move this state as the lower ones do in turn. `root` is that of `root_on_starts`."""
        size = np.abs(state[: self.width]).max()
        moved = self.powers[0] @ state
        for power in self.powers[:-1]:
            moved = power @ moved
            size = max(size, np.abs(moved[: self.width]).max())
        drift = self.powers[-1] @ state - moved
        in_value = (self.powers[-1] @ drift)[: self.width]
        in_norm = root @ (drift @ self.starts)
        if not (np.abs(in_value).max() <= DRIFT * size and np.linalg.norm(in_norm) <= ROUGH_DRIFT):
            raise Unsuitable("rounding drifts over the levels")

    def orthonormal(self, norm: list[Template]) -> Array:
        """The first states of a basis of the variety that is orthonormal under L'L."""
        if not self.starts.size:
            return self.starts
        root = self.root_on_starts(norm)
        first = scipy.linalg.blas.dtrsm(1.0, root, self.starts, side=1)
        if self.depth > 1:
            self.check_drift(first @ np.cos(np.arange(first.shape[1]) ** 2), root)
        return first

    def root_on_starts(self, root: list[Template]) -> Array:
        """R with R'R = (LN)'(LN)."""
        if len(root) == 1 and self.depth == 1:  # L = I, so the Gram matrix is no smaller than I
            gram = self.starts.T @ self._gram_of_states() @ self.starts
            if np.abs(gram).sum(axis=1).max() < MILD_GRAM:
                return np.linalg.cholesky(gram).T
        ordered = sorted(root, key=lambda t: (t.start, t.repeats))
        sums = [
            self._root_of_sum(np.vstack([self.on_state(t.dense()) for t in group]), *span)
            for span, group in itertools.groupby(ordered, lambda t: (t.start, t.repeats))
        ]
        return triangle(np.vstack(sums) @ self.starts)

    def _gram_of_states(self) -> Array:
        """The sum over the levels of (T^l)'(T^l)."""
        run = np.eye(self.state)
        total = None
        for bit in range(self.levels.bit_length()):
            power = self.powers[min(bit, len(self.powers) - 1)]
            if self.levels >> bit & 1:
                total = run if total is None else run + power.T @ total @ power
            if self.levels >> bit > 1:
                run = run + power.T @ run @ power
        assert total is not None
        return total

    def _sort_rows(self) -> None:
        """Rows that end within the first state restrict it; all later levels must have the same square set."""
        depth = self.depth
        width = self.width
        later = []
        initial = []
        self.first_step: list[int] = []  # for each template, the repeat whose rows first reach past the first state
        for template in self.recurrence.constraints:
            block = template.dense()
            span = template.shape[1]
            start = template.start
            repeats = template.repeats
            early = min(max(depth - span + 1 - start, 0), repeats)
            self.first_step.append(early)
            for level in range(start, start + early):
                initial.append(np.pad(block, ((0, 0), (level, depth - span - level), (0, 0))))
            if early < repeats:
                if repeats - early != self.levels - depth:
                    raise Unsuitable(_UNEVEN)
                rows = np.zeros((len(block), depth + 1, width))
                rows[:, depth + 1 - span :] = block
                later.append(rows)
        if sum(map(len, later)) != width:
            raise Unsuitable(_UNEVEN)
        step = _on_differences(np.vstack(later)).reshape(width, -1)
        self.step_factors = reciprocal(row_norms(step[:, -width:]))
        step *= self.step_factors[:, None]
        *self.lu, failed = scipy.linalg.lapack.dgetrf(step[:, -width:])
        if failed or scipy.linalg.lapack.dgecon(self.lu[0], 1.0)[0] < LEAST_RCOND:
            raise Unsuitable("a step is nearly singular")
        self.change = np.eye(self.state, k=width)  # T - I
        self.change[-width:] = -scipy.linalg.lapack.dgetrs(*self.lu, step[:, :-width])[0]
        self.starts = np.eye(self.state)
        self.start_inverse = None
        if initial:
            on_start = _on_differences(np.vstack(initial)).reshape(-1, self.state)
            factors = reciprocal(row_norms(on_start))
            left, values, right = svd(on_start * factors[:, None], full=True)
            rank = np.count_nonzero(values > LEAST_ROUNDINGS * self.state * EPS * values[0])
            self.starts = right[rank:].T
            self.start_inverse = (right[:rank].T / values[:rank]) @ left[:, :rank].T * factors

    def on_state(self, block: Array) -> Array:
        """Rows on consecutive levels, shape (rows, span, width), as rows on the state at the first of them."""
        block = _on_differences(block)
        extra = max(block.shape[1] - self.depth, 0)
        rows = np.zeros((len(block), self.state))
        rows.reshape(len(block), self.depth, self.width)[:, : block.shape[1] - extra] = block[:, extra:]
        for level in reversed(range(extra)):
            rows = rows @ self.change
            rows[:, : self.width] += block[:, level]
        return rows

    def _root_of_sum(self, rows: Array, start: int, repeats: int) -> Array:
        """R with R'R = the sum over the repeats of (rows T^l)'(rows T^l)."""
        total = rows[:0]
        for bit in range(repeats.bit_length()):
            power = self.powers[min(bit, len(self.powers) - 1)]  # the clamp is reached only with nothing to move
            if repeats >> bit & 1:
                total = triangle(np.vstack([rows, total @ power]))
            if repeats >> bit > 1:
                rows = triangle(np.vstack([rows, rows @ power]))
        return self.advance(total, np.full(len(total), start))

    def advance(self, rows: Array, levels: Array) -> Array:
        """Rows on the state at these levels, as rows on the first state. Each digit of a level takes one product, and
        many rows make it worth forming the powers for a larger radix."""
        bits = int(levels.max(initial=0)).bit_length()
        most = max((len(rows) // (ROWS_PER_POWER * self.state + LEAST_GROUP)).bit_length() - 1, 1)
        width = -(-bits // -(-bits // most)) if bits else 1
        if width == 1:
            for moved, power in zip((levels >> np.arange(bits)[:, None] & 1).astype(bool), self.powers):
                rows[moved] = rows.compress(moved, axis=0) @ power
            return rows
        for shift in range(0, bits, width):
            digits = (levels >> shift & (1 << width) - 1).astype(np.min_scalar_type(2**width))
            power = np.eye(self.state)
            for group in np.split(digits.argsort(kind="stable"), np.bincount(digits).cumsum()[:-1])[1:]:
                power = power @ self.powers[shift]
                power[np.abs(power) < NEGLIGIBLE] = 0
                rows[group] = rows[group] @ power
        return rows

    def march(self, first: Array) -> Array:
        states = np.empty((self.levels, self.state))
        states[0] = first
        for bit, power in enumerate(self.powers):
            later = states[2**bit : 2 ** (bit + 1)]
            np.matmul(states[: len(later)], power.T, out=later)
        return self.recurrence.flat(states[:, : self.width])

    def adjoint(self, w: Array) -> Array:
        """The transpose of `march`."""
        states = np.pad(self.recurrence.by_level(w), ((0, 0), (0, self.state - self.width)))
        for power in self.powers:
            moved = states[1::2] @ power
            states = states[::2].copy()
            states[: len(moved)] += moved
        return states[0]

    def _scan(self, states: Array, bit: int = 0) -> None:
        """Turns forcing terms into states, s_l = T s_(l-1) + f_l, by pairing neighbours."""
        if len(states) > 1:
            states[1::2] += states[:-1:2] @ self.powers[bit].T
            self._scan(states[1::2], bit + 1)
            states[2::2] += states[1:-1:2] @ self.powers[bit].T

    def particular(self, b: Array) -> Array:
        """Some w with Dw = b."""
        pairs = list(zip(self.recurrence.split(b), self.first_step))
        states = np.zeros((self.levels, self.state))
        if self.start_inverse is not None:
            states[0] = self.start_inverse @ np.concatenate([side[:early].ravel() for side, early in pairs])
        forcing = np.hstack([side[early:] for side, early in pairs if early < len(side)]) * self.step_factors
        states[1 : len(forcing) + 1, -self.width :] = scipy.linalg.lapack.dgetrs(*self.lu, forcing.T)[0].T
        self._scan(states)
        return self.recurrence.flat(states[:, : self.width])


class SteppedPrior(BasisPrior):
    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        recurrence = penalty.recurrence
        assert recurrence is not None
        self.design = design
        self.penalty = penalty
        self.stepper = remembered(penalty.shared, "stepper", lambda: _Stepper(recurrence))
        self.dimension = self.stepper.starts.shape[1]
        self.is_graded = penalty.is_smoothed
        self.first = remembered(penalty.shared, recurrence.root, lambda: self.stepper.orthonormal(recurrence.root()))

    def whiten(self, rows: Matrix) -> Array:
        stepper = self.stepper
        first, template = first_levels(csr(rows), stepper.recurrence)
        if template.shape[1] > LONGEST_ROW:
            raise Unsuitable(f"a row spans {template.shape[1]} levels")
        return stepper.advance(stepper.on_state(template.dense()), first) @ self.first

    def expand(self, z: Array) -> Array:
        marched = [self.stepper.march(self.first @ vector) for vector in z]
        return marched[0][None] if len(z) == 1 else np.array(marched)

    def inverse(self, vectors: Array) -> Array:
        return self.expand(np.array([self.stepper.adjoint(vector) for vector in vectors]) @ self.first)

    def mean(self, b: Array) -> Array:
        w = np.array([self.stepper.particular(side) for side in b])
        L = self.penalty.root
        for _ in range(1 if L is None else PROJECTIONS):
            w -= self.inverse(smoothed(L, w))
        return w


class Stepping(BasisRoute):
    name = "stepping"
    keeps_differences = True
    family = "reduced"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return "the problem is dense"
        if need.ratio < math.inf or not need.has_prior:
            return "nu is finite"
        if (recurrence := problem.penalty.recurrence) is None:
            return NOT_A_RECURRENCE
        levels = recurrence.levels
        if recurrence.state > min(LARGEST_STATE, STATE_PER_LEVEL * levels) or levels <= 2 * recurrence.depth:
            return f"a state of {recurrence.state} values over {levels} levels does not pay"
        if problem.span > LONGEST_ROW:
            return f"a measurement spans {problem.span} levels"
        each = NODE_SECONDS * (recurrence.state if problem.penalty.is_reused and problem.penalty.modes else 1)
        return SETUP_SECONDS + each * problem.size + CUBE_SECONDS * recurrence.state**3

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return SteppedPrior(problem.design, problem.penalty)
