"""A square system on a box whose operator is a sum of one for each axis, solved by fast diagonalisation (Lynch, Rice
and Thomas, 1964): a transform along every axis but one leaves a tridiagonal system for each mode."""

import functools
import math

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse as sp

from pilr import _native
from pilr._threads import blas_threads, get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Unsuitable
from pilr.linalg.factors.lu import ROUNDING, SINGULAR, SOLVES
from pilr.linalg.limits import WORTH_A_THREAD

#: Entries are equal if they differ by no more than this share of their row. Refinement removes the difference.
EQUAL = 1e-11
#: Eigenvectors cost more than a sparse factor once their matrix has this many entries for each node of the box.
MOST_ENTRIES = 2

_NOT_SEPARABLE = "the operator is not a sum of one for each axis"


def _outer(operation: np.ufunc, vectors: list[Array]) -> Array:
    return functools.reduce(operation.outer, vectors)


def _is_tridiagonal(A: Matrix) -> bool:
    return A.shape[0] > 2 and np.abs(np.subtract(*A.nonzero())).max() == 1


class _Sines:
    """The modes of a symmetric tridiagonal matrix with constant diagonals."""

    def __init__(self, A: Matrix) -> None:
        angles = np.pi * np.arange(1, A.shape[0] + 1) / (A.shape[0] + 1)
        self.values = (A[0, 0] + 2 * A[0, 1]) - 4 * A[0, 1] * np.sin(angles / 2) ** 2

    @staticmethod
    def suits(A: Matrix) -> bool:
        if not _is_tridiagonal(A):
            return False
        return np.ptp(A.diagonal()) + np.ptp(np.r_[A.diagonal(1), A.diagonal(-1)]) <= EQUAL * abs(A[0, 1])

    def __call__(self, x: Array, axis: int, is_inverse: bool) -> Array:
        workers = get_threads() if x.size > WORTH_A_THREAD else 1
        return scipy.fft.dst(x, 1, axis=axis, norm="ortho", overwrite_x=True, workers=workers)


class _Eigenvectors:
    """The modes of any matrix. Where scaling makes it symmetric, as between walls or on uneven steps, they are real."""

    def __init__(self, matrix: Matrix) -> None:
        A = matrix.toarray()
        scales = np.cumprod(np.r_[1, np.sqrt(A.diagonal(1) / A.diagonal(-1))])
        S = scales[:, None] * A / scales
        if np.ptp(np.log(scales)) < -math.log(EQUAL) / 2 and np.abs(S - S.T).max() <= EQUAL * np.abs(S).max():
            self.values, Q = scipy.linalg.eigh(S, driver="evd")
            self.matrices = (Q.T * scales, Q / scales[:, None])
        else:
            self.values, V = np.linalg.eig(A)
            self.matrices = (np.linalg.inv(V), V)

    def __call__(self, x: Array, axis: int, is_inverse: bool) -> Array:
        return np.moveaxis(np.tensordot(x, self.matrices[is_inverse], (axis, 1)), -1, axis)


class Separable:
    """Of a CSR matrix whose columns are the nodes of a grid, and whose rows have those `homes`. Rows with one entry may
    fix whole faces, and any row may be scaled. Raises Unsuitable unless the rest is separable and regular."""

    @np.errstate(all="ignore")
    def __init__(self, A: Matrix, shape: tuple[int, ...], homes: Array) -> None:
        self.matrix = A
        self.shape = shape
        rows = np.full(math.prod(shape), -1)
        rows[homes] = np.arange(len(homes))
        is_fixed = np.diff(A.indptr) == 1
        self.fixed = np.flatnonzero(is_fixed)
        self.columns, self.pivots = A.indices[A.indptr[self.fixed]], A.data[A.indptr[self.fixed]]
        is_free = ~is_fixed[rows].reshape(shape)
        if rows.min() < 0 or not is_free.any() or (self.columns != homes[self.fixed]).any() or not self.pivots.all():
            raise Unsuitable(_NOT_SEPARABLE)
        spans = (is_free.any(axis=tuple(np.delete(range(len(shape)), k))).nonzero()[0] for k in range(len(shape)))
        self.box = tuple(slice(span[0], span[-1] + 1) for span in spans)
        self.rows = rows.reshape(shape)[self.box].copy()
        if not is_free[self.box].all() or not np.isfinite(A.data).all():
            raise Unsuitable(_NOT_SEPARABLE)
        operators = [self._operator(k) for k in range(len(shape))]
        #: The norms of the rows, and the factor by which each row of A is that of the sum.
        self.norms = _outer(np.add, [np.asarray(abs(one).sum(axis=1)) for one in operators])
        self.scales = self._scales(operators)
        try:
            with blas_threads(self.rows.size > WORTH_A_THREAD):
                self._factorise(operators)
        except np.linalg.LinAlgError:
            raise Unsuitable("an axis has no basis of eigenvectors") from None

    def _operator(self, k: int) -> Matrix:
        """Along axis k through the centre, with its rows scaled to have the centre's entries across that line."""
        centre = [size // 2 for size in self.rows.shape]
        entries = self.matrix[self.rows[*centre[:k], :, *centre[k + 1 :]]].tocoo()
        at = np.subtract(np.unravel_index(entries.col, self.shape), [[span.start] for span in self.box])
        is_across = np.delete(centre != at.T, k, axis=1).any(axis=1)
        size = self.rows.shape[k]
        across = np.bincount(entries.row, np.abs(entries.data) * is_across, size)
        is_kept = ~is_across & (at[k] >= 0) & (at[k] < size)
        values = entries.data * (across[centre[k]] / across)[entries.row]
        A = sp.csr_array((values[is_kept], (entries.row[is_kept], at[k][is_kept])), (size, size))
        if not np.isfinite(A.data).all():
            raise Unsuitable(_NOT_SEPARABLE)
        shared = A[centre[k], centre[k]] * (1 - 1 / len(self.shape))  # each line holds the centre's whole diagonal
        return sp.csr_array(A - shared * sp.identity(size, format="csr"))

    def _scales(self, operators: list[Matrix]) -> Array:
        """From a checkerboard, which no stencil cancels. A random product then tests them, and the operators."""

        def images(vectors: list[Array]) -> tuple[Array, Array]:
            x = np.zeros(self.shape)
            x[self.box] = _outer(np.multiply, vectors)
            ratios = _outer(np.add, [one @ vector / vector for one, vector in zip(operators, vectors)])
            return (self.matrix @ x.ravel())[self.rows] / x[self.box], ratios

        scales = np.divide(*images([np.resize([1.0, -1.0], size) for size in self.rows.shape]))
        rng = np.random.default_rng(0)
        found, expected = images([1 + rng.random((size,)) for size in self.rows.shape])
        if not (np.isfinite(scales) & (np.abs(found / scales - expected) <= EQUAL * self.norms)).all():
            raise Unsuitable(_NOT_SEPARABLE)
        return scales

    def _factorise(self, operators: list[Matrix]) -> None:
        has_sines = [_Sines.suits(one) for one in operators]
        banded = [k for k, one in enumerate(operators) if _is_tridiagonal(one)]
        #: The axis that is not transformed: that whose transform would cost the most.
        self.kept = max(banded, key=lambda k: (not has_sines[k], operators[k].shape[0]), default=None)
        others = [k for k in range(len(operators)) if k != self.kept]
        if any(not has_sines[k] and operators[k].shape[0] ** 2 > MOST_ENTRIES * self.rows.size for k in others):
            raise Unsuitable("an axis is too long for its eigenvectors")
        self.transforms = {k: (_Sines if has_sines[k] else _Eigenvectors)(operators[k]) for k in others}
        self.values = _outer(np.add, [one.values for one in self.transforms.values()])
        self.diagonals = [] if self.kept is None else [operators[self.kept].diagonal(k) for k in (-1, 0, 1)]
        probe = np.random.default_rng(0).random(self.rows.shape) - 0.5
        if not np.linalg.norm(self._in_modes(probe)) * self.norms.max() < SINGULAR:
            raise Unsuitable("the rows may be dependent")

    def _in_modes(self, x: Array) -> Array:
        if self.kept is None:
            return x / self.values
        lines = np.ascontiguousarray(np.moveaxis(x, self.kept, 0), np.result_type(x, self.values))
        below, diagonal, above = self.diagonals
        _native.solve_tridiagonals(below, diagonal, above, self.values.astype(lines.dtype), lines)
        return np.moveaxis(lines, 0, self.kept)

    def solve(self, b: Array) -> Array:
        """Unchecked."""
        w = np.zeros(len(b))
        w[self.columns] = b[self.fixed] / self.pivots
        x = (b - self.matrix @ w if b[self.fixed].any() else b)[self.rows] / self.scales
        with blas_threads(x.size > WORTH_A_THREAD):
            for k, transform in self.transforms.items():
                x = transform(x, k, False)
            x = self._in_modes(x)
            for k, transform in self.transforms.items():
                x = transform(x, k, True)
        w.reshape(self.shape)[self.box] = x.real
        return w

    @np.errstate(all="ignore")
    def refined(self, b: Array) -> Array:
        """The solution, checked to rounding."""
        w, residual = np.zeros(len(b)), b
        for _ in range(SOLVES):
            w += self.solve(residual)
            residual = b - self.matrix @ w
            if np.abs(residual[self.rows] / (self.scales * self.norms)).max() <= ROUNDING * np.abs(w).max() < np.inf:
                return w
        raise Unsuitable("the eigenvectors of an axis are nearly dependent")
