"""The reduced route for constant coefficients on periodic axes. An FFT splits M into one banded matrix for each mode.

An exact constraint leaves a few solutions in each mode, which are a basis. Other fits are solved in the n observations.
"""

import functools
import math

import numpy as np

from pilr import _checks, _native
from pilr._threads import blas_threads, get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.dual import DualPrior
from pilr.linalg.fourier import Transform
from pilr.linalg.matrices import csr
from pilr.linalg.penalty import Penalty
from pilr.linalg.route import Unsuitable
from pilr.linalg.subspace import Subspace

_SMALLER = "use a coarser grid"


class Modes:
    """The transforms of L, D and the observations, which serve every (xi, nu)."""

    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        if not penalty.may_be_circulant or (recurrence := penalty.recurrence) is None:
            raise Unsuitable
        self.design, self.transform = csr(design), Transform(recurrence)
        self.constraints = [(self.transform.symbols(t), t) for t in recurrence.constraints]
        if any(len(symbols) > 1 for symbols, _ in self.constraints):
            raise Unsuitable
        # Rows of L within a level touch one field each, so they add up to a diagonal.
        root = [(self.transform.symbols(t), t) for t in recurrence.root()]
        self.diagonal = np.sqrt(sum((np.abs(symbols) ** 2).sum(axis=0) for symbols, t in root if t.shape[1] == 1))
        self.root = [(symbol, t) for symbols, t in root if t.shape[1] > 1 for symbol in symbols]
        self.width = self.transform.fields * max(t.shape[1] for _, t in [*self.constraints, *root])
        # A smoothness norm makes the frontal route dearer, so the dual form pays up to a larger n.
        self.has_few_rows = 0 < design.shape[0] ** 2 <= (500 if self.root else 50) * penalty.size

    @functools.cached_property
    def observed(self) -> tuple[Array, Array, Array]:
        """Each observation's place when they go from the last level to the first, and `Transform.rows` so sorted."""
        n = self.design.shape[0]
        _checks.require_memory(48.0 * n * (n + self.width * self.transform.nodes), "The reduced route", _SMALLER)
        first, weights = self.transform.rows(self.design)
        order = np.argsort(-first, kind="stable")
        return np.argsort(order), first[order], weights[order]


class ModalPrior(DualPrior):
    def __init__(self, modes: Modes, ratio: float) -> None:
        self.modes, self.design, self.transform = modes, modes.design, modes.transform
        self.weight, self.freedom = math.sqrt(ratio), modes.design.shape[1]
        if ratio == math.inf:  # a huge weight will do if no two rows of a mode can cancel
            symbols, template = modes.constraints[0]
            sizes = np.abs(symbols[0]).max(axis=0)
            if len(modes.constraints) > 1 or self.transform.fields > 1 or sizes.min() <= 1e-10 * sizes.max():
                raise Unsuitable
            light = max([modes.diagonal.max(), *(np.abs(symbol).max() for symbol, _ in modes.root)])
            self.weight = 1e25 * light / sizes.min()
            self.freedom -= template.repeats * self.transform.nodes
        self.bands, _ = self._factor(None)
        if self.transform.fields * self.transform.recurrence.depth > 1:
            self._check_rounding()

    def _check_rounding(self) -> None:
        """Where a mode has both a growing and a decaying solution, substitution amplifies rounding as far as the
        weight lets it. Two solves that round differently show how far that is."""
        modes, transform = self.modes, self.transform
        probe = np.cos(np.arange(transform.positions) ** 2.0)[:, None]
        first, second = (self.solved(np.tile(probe * turn, len(transform.weights))) for turn in (1 + 0j, 0.6 + 0.8j))
        second -= (0.6 + 0.8j) * first
        # Differences along the levels cost any route this much.
        inherent = transform.positions**2 + sum(np.abs(symbol).max() for symbol, _ in modes.root) / modes.diagonal[0]
        errors, sizes = (
            np.einsum("pk,pk->k", *[x.view(float)] * 2).reshape(-1, 2).sum(axis=1) for x in (second, first)
        )
        if not (errors <= (1e-9 + EPS * inherent) ** 2 * sizes).all():
            raise Unsuitable

    def _factor(self, b: Array | None) -> tuple[Array, Array]:
        modes, transform = self.modes, self.transform
        count = len(transform.weights)
        _checks.require_memory(16.0 * count * transform.positions * (modes.width + 4), "The reduced route", _SMALLER)
        rows: list[tuple[Array, int, int, Array | None]] = [
            (symbol, t.start, t.repeats, None) for symbol, t in modes.root
        ]
        sides = [None] * len(modes.constraints) if b is None else transform.recurrence.split(self.weight * b)
        for (symbols, t), side in zip(modes.constraints, sides):
            rows.append((self.weight * symbols[0], t.start, t.repeats, None if side is None else transform(side)))
        bands = np.empty((-(-count // _native.lanes), transform.positions, modes.width, 2 * _native.lanes))
        return bands, _native.factor_modes(bands, modes.diagonal, rows, b is not None, get_threads())

    def mean(self, b: Array) -> Array:
        return np.array([self.transform.restore(self._factor(side)[1]) for side in b])

    def inverse(self, vectors: Array) -> Array:
        found = [self.transform.restore(self.solved(self.transform.modes_of(vector))) for vector in vectors]
        return found[0][None] if len(found) == 1 else np.array(found)

    def solved(self, x: Array) -> Array:
        """M^-1 times an array of modes, in place."""
        _native.solve_modes(self.bands, x, get_threads())
        return x

    def kernel_matrix(self) -> Array:
        if not self.modes.has_few_rows:
            raise Unsuitable
        rank, first, weights = self.modes.observed
        with blas_threads(False):
            return _native.gram_of_modes(self.bands, weights, first, get_threads())[rank].take(rank, axis=1)


class ModalSubspace(Subspace):
    """An exact constraint. M^-1 has a small rank in each mode, and its columns at the two ends span its range."""

    name = "reduced"

    def __init__(self, modes: Modes) -> None:
        self.prior, self.design, self.transform = ModalPrior(modes, math.inf), modes.design, modes.transform
        self.freedom, levels = self.prior.freedom, self.transform.positions
        rank, self.is_graded = self.freedom // self.transform.nodes, bool(modes.root)
        if not 0 < rank < modes.constraints[0][1].shape[1] or 2 * rank > levels:
            raise Unsuitable
        ends = np.r_[:rank, levels - rank : levels]
        _checks.require_memory(32.0 * rank * self.design.shape[1], "The reduced route", _SMALLER)
        columns = np.zeros((len(ends), levels, len(self.transform.weights)), complex)
        for end, column in zip(ends, columns):
            column[end] = 1
            self.prior.solved(column)
        values, vectors = np.linalg.eigh(columns[:, ends].T)
        values, vectors = values[:, -rank:], vectors[:, :, -rank:]
        if not (values[:, 0] > 1e-7 * values[:, -1]).all():
            raise Unsuitable
        #: (levels, modes, rank). Its real and imaginary parts are the columns of B, a few of them redundant.
        self.basis = np.ascontiguousarray((columns.T @ (vectors / np.sqrt(values[:, None]))).swapaxes(0, 1))

    def whiten(self, rows: Matrix) -> Array:
        first, weights = self.transform.rows(csr(rows))
        last = len(self.basis) - 1
        parts = (weights[:, k, :, None] * self.basis[np.minimum(first + k, last)] for k in range(weights.shape[1]))
        return functools.reduce(np.add, parts).conj().reshape(len(first), -1).view(float)

    def expand(self, z: Array) -> Array:
        amounts = np.ascontiguousarray(z).view(complex).reshape(len(z), *self.basis.shape[1:])
        amounts = amounts / self.transform.weights[:, None]
        return np.array([self.transform.restore(np.einsum("lmk,mk->lm", self.basis, one)) for one in amounts])

    def inverse(self, vectors: Array) -> Array:
        return self.prior.inverse(vectors)

    def mean(self, b: Array) -> Array:
        return self.prior.mean(b)
