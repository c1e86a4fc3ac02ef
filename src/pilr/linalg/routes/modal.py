"""The routes for constant coefficients on periodic axes. An FFT splits M into one banded matrix for each mode.

An exact constraint leaves a few solutions in each mode, which are a basis. Other fits are solved in the n observations.
"""

import functools
import math

import numpy as np

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._threads import blas_threads, get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Prior, Unsuitable, remembered
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.factors.kernel import KernelPrior, KernelRoute, kernel_obstacle
from pilr.linalg.limits import KERNEL_PAYS, LEAST_PIVOT
from pilr.linalg.matrices import csr
from pilr.linalg.problem import LeastSquares
from pilr.linalg.recurrence import NOT_A_RECURRENCE, Recurrence
from pilr.linalg.route import Need
from pilr.linalg.routes.fourier import NOT_CIRCULANT, WIDEST, Transform

#: The lightest exact constraint weighs this many times L. It is far past the digits, and its square cannot overflow.
HEAVY = 1e25
#: Two solves that round differently may differ by this share, beyond what differences along the levels cost any route.
DRIFT = 1e-9
#: A phase that is no power of two, so that it changes every rounding.
TURN = 0.6 + 0.8j
#: The ends of a mode must show each of its solutions by this share of the clearest, which leaves nine digits.
LEAST_SHOWN = 1e-7
#: A smoothness norm makes the frontal route this much dearer, so the kernel matrix pays up to a larger n.
SMOOTH_PAYS = 10 * KERNEL_PAYS
#: Seconds for the set-up and for each value of w: of the banded factors, and of the basis of an exact constraint.
SETUP_SECONDS = 5e-4
NODE_SECONDS = 3e-8
BASIS_SETUP_SECONDS = 2.5e-3
BASIS_NODE_SECONDS = 2.1e-7
#: Seconds for each entry of the kernel matrix and each mode.
KERNEL_SECONDS = 1e-11

_SMALLER = "use a coarser grid"


class Modes:
    """The transforms of L, D and the observations, which serve every (xi, nu)."""

    def __init__(self, design: Matrix, recurrence: Recurrence) -> None:
        self.design = csr(design)
        self.transform = Transform(recurrence)
        self.constraints = [(self.transform.symbols(t), t) for t in recurrence.constraints]
        if any(len(symbols) > 1 for symbols, _ in self.constraints):
            raise Unsuitable("an equation has several rows at each node")
        # Rows of L within a level touch one field each, so they add up to a diagonal.
        root = [(self.transform.symbols(t), t) for t in recurrence.root()]
        self.diagonal = np.sqrt(sum((np.abs(symbols) ** 2).sum(axis=0) for symbols, t in root if t.shape[1] == 1))
        self.root = [(symbol, t) for symbols, t in root if t.shape[1] > 1 for symbol in symbols]
        self.width = self.transform.fields * max(t.shape[1] for _, t in [*self.constraints, *root])

    @cached_property
    def observed(self) -> tuple[Array, Array, Array]:
        """Each observation's place when they go from the last level to the first, and `Transform.rows` so sorted."""
        n = self.design.shape[0]
        _checks.require_memory(6 * 8.0 * n * (n + self.width * self.transform.nodes), "The reduced route", _SMALLER)
        first, weights = self.transform.rows(self.design)
        order = np.argsort(-first, kind="stable")
        return np.argsort(order), first[order], weights[order]


class ModalPrior(KernelPrior):
    def __init__(self, modes: Modes, ratio: float) -> None:
        self.modes = modes
        self.design = modes.design
        self.transform = modes.transform
        self.weight = math.sqrt(ratio)
        self.dimension = modes.design.shape[1]
        if ratio == math.inf:  # a huge weight will do if no two rows of a mode can cancel
            symbols, template = modes.constraints[0]
            sizes = np.abs(symbols[0]).max(axis=0)
            if len(modes.constraints) > 1 or self.transform.fields > 1 or sizes.min() <= LEAST_PIVOT * sizes.max():
                raise Unsuitable("the constraints of a mode may be dependent")
            light = max([modes.diagonal.max(), *(np.abs(symbol).max() for symbol, _ in modes.root)])
            self.weight = HEAVY * light / sizes.min()
            self.dimension -= template.repeats * self.transform.nodes
        self.bands, _ = self._factor(None)
        if self.transform.fields * self.transform.recurrence.depth > 1:
            self._check_rounding()

    def freedom(self) -> int:
        return self.dimension

    def _check_rounding(self) -> None:
        """Where a mode has both a growing and a decaying solution, substitution amplifies rounding as far as the
        weight lets it. Two solves that round differently show how far that is."""
        modes = self.modes
        transform = self.transform
        probe = np.cos(np.arange(transform.positions) ** 2.0)[:, None]
        first, second = (self.solved(np.tile(probe * turn, len(transform.weights))) for turn in (1 + 0j, TURN))
        second -= TURN * first
        # Differences along the levels cost any route this much.
        inherent = transform.positions**2 + sum(np.abs(symbol).max() for symbol, _ in modes.root) / modes.diagonal[0]
        errors, sizes = (
            np.einsum("pk,pk->k", *[x.view(float)] * 2).reshape(-1, 2).sum(axis=1) for x in (second, first)
        )
        if not (errors <= (DRIFT + EPS * inherent) ** 2 * sizes).all():
            raise Unsuitable("some modes both grow and decay, which amplifies rounding")

    def _factor(self, b: Array | None) -> tuple[Array, Array]:
        modes = self.modes
        transform = self.transform
        count = len(transform.weights)
        _checks.require_memory(2 * 8.0 * count * transform.positions * (modes.width + 4), "The reduced route", _SMALLER)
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
        rank, first, weights = self.modes.observed
        with blas_threads(False):
            return _native.gram_of_modes(self.bands, weights, first, get_threads())[rank].take(rank, axis=1)


class ModalSubspace(BasisPrior):
    """An exact constraint. M^-1 has a small rank in each mode, and its columns at the two ends span its range."""

    def __init__(self, modes: Modes) -> None:
        self.prior = ModalPrior(modes, math.inf)
        self.design = modes.design
        self.transform = modes.transform
        self.dimension = self.prior.dimension
        levels = self.transform.positions
        rank = self.dimension // self.transform.nodes
        self.is_graded = bool(modes.root)
        if not 0 < rank < modes.constraints[0][1].shape[1] or 2 * rank > levels:
            raise Unsuitable("the ends do not fix the solutions of each mode")
        ends = np.r_[:rank, levels - rank : levels]
        _checks.require_memory(4 * 8.0 * rank * self.design.shape[1], "The reduced route", _SMALLER)
        columns = np.zeros((len(ends), levels, len(self.transform.weights)), complex)
        for end, column in zip(ends, columns):
            column[end] = 1
            self.prior.solved(column)
        values, vectors = np.linalg.eigh(columns[:, ends].T)
        values = values[:, -rank:]
        vectors = vectors[:, :, -rank:]
        if not (values[:, 0] > LEAST_SHOWN * values[:, -1]).all():
            raise Unsuitable("some solutions barely show at the ends")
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
        found = [self.transform.restore(np.einsum("lmk,mk->lm", self.basis, one)) for one in amounts]
        return found[0][None] if len(z) == 1 else np.array(found)

    def inverse(self, vectors: Array) -> Array:
        return self.prior.inverse(vectors)

    def mean(self, b: Array) -> Array:
        return self.prior.mean(b)


def _modes(problem: LeastSquares) -> Modes:
    recurrence = problem.penalty.recurrence
    assert recurrence is not None
    return remembered(problem.shared, "modes", lambda: Modes(problem.design, recurrence))


def _obstacle(problem: LeastSquares) -> str | None:
    if problem.is_dense:
        return "the problem is dense"
    if not problem.penalty.may_be_circulant:
        return NOT_CIRCULANT
    if (recurrence := problem.penalty.recurrence) is None:
        return NOT_A_RECURRENCE
    return f"a measurement spans {problem.span} levels" if problem.span * recurrence.shape[0] > WIDEST else None


def _basis_seconds(problem: LeastSquares) -> float:
    return BASIS_SETUP_SECONDS + BASIS_NODE_SECONDS * problem.size


class ModalBasis(BasisRoute):
    name = "modal-basis"
    family = "reduced"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if not problem.is_dense and (need.ratio < math.inf or not need.has_prior):
            return "nu is finite"
        return _obstacle(problem) or _basis_seconds(problem)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return ModalSubspace(_modes(problem))


class ModalKernel(KernelRoute):
    name = "modal-kernel"
    family = "reduced"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        pays = SMOOTH_PAYS if problem.penalty.is_smoothed else KERNEL_PAYS
        if reason := _obstacle(problem) or kernel_obstacle(problem, need, pays):
            return reason
        assert problem.penalty.recurrence is not None
        kernel = KERNEL_SECONDS * problem.rows**2 * problem.penalty.recurrence.state
        # Under an exact constraint, error bars will need a basis as well.
        return SETUP_SECONDS + NODE_SECONDS * problem.size + kernel + _basis_seconds(problem) * (need.ratio == math.inf)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return ModalPrior(_modes(problem), ratio)
