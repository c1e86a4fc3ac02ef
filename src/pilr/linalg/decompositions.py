"""Decompositions of one matrix: its triangle, its singular values, its span and its root."""

import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._threads import get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.limits import WORTH_A_THREAD
from pilr.linalg.matrices import dense, reciprocal, row_norms

#: Inverse iteration takes up to this many steps, and stops once an estimate is over this share of the one before.
ITERATIONS = 10
SETTLED = 0.7
#: A Gram matrix may be asymmetric or indefinite by this share, as one from quadrature is. Eigenvalues below the second
#: share are its rounding, and count as zero.
SLOPPY = 1e-10
ROUNDING = 1e-15
#: Unit columns are dependent along a direction under this singular value, which is about half the digits.
DEPENDENT = 1e-7
#: A matrix is tall from this ratio of its sides on. Its QR takes blocks of that many columns.
TALL = 3
REFLECTORS = 32


def triangle(A: Array, threads: int | None = None) -> Array:
    """The R of A's QR factorisation."""
    if not A.size:
        return A[:0]
    return _native.triangle(
        A if A.flags.forc else A.copy(), threads or (get_threads() if A.size > WORTH_A_THREAD else 1)
    )


def svd(A: Array, full: bool = False) -> tuple[Array, Array, Array]:
    if not A.size:
        return np.eye(len(A), len(A) * full), np.empty(0), np.eye(A.shape[1] * full, A.shape[1])
    try:
        return scipy.linalg.svd(A, full_matrices=full, check_finite=False)
    except np.linalg.LinAlgError:  # divide and conquer now and then fails to converge
        return scipy.linalg.svd(A, full_matrices=full, lapack_driver="gesvd")


class Spectrum:
    """An SVD, without the values that are rounding.

    A tall matrix keeps the reflections of its QR. Forming the left vectors from them would cost twice the QR itself.
    """

    def __init__(self, A: Array) -> None:
        self._reflections = None
        square = A
        if len(A) >= TALL * A.shape[1] and A.shape[1] >= REFLECTORS:
            self._reflections = scipy.linalg.lapack.dgeqrt(REFLECTORS, A)[:2]
            square = np.triu(self._reflections[0][: A.shape[1]])
        left, values, right = svd(square)
        kept = np.count_nonzero(values > 4 * EPS * math.sqrt(max(A.shape)) * values.max(initial=0))
        self._left, self.values, self.right = left[:, :kept], values[:kept], right[:kept]

    def _rotated(self, vectors: Array) -> Array:
        if self._reflections is None or not vectors.size:
            return vectors
        columns = np.atleast_2d(vectors).T
        return scipy.linalg.lapack.dgemqrt(*self._reflections, columns, trans="T")[0].T.reshape(vectors.shape)

    def along(self, vectors: Array) -> Array:
        """The coordinates of each vector in the left vectors."""
        return self._rotated(vectors)[..., : len(self._left)] @ self._left

    def split(self, vectors: Array) -> tuple[Array, Array]:
        """Those coordinates, and the squared norm of the rest."""
        head, tail = np.split(self._rotated(vectors), [len(self._left)], axis=-1)
        along = head @ self._left
        return along, np.sum((head - along @ self._left.T) ** 2, axis=-1) + np.sum(tail**2, axis=-1)


def span(A: Array) -> Array:
    """An orthonormal basis of the columns, whatever their sizes."""
    left, values, _ = svd(A * reciprocal(row_norms(A.T)))
    return left[:, values > DEPENDENT]


def smallest_singular_value(
    solve: Callable[[Array], None], size: int, rng: np.random.Generator, least: int = 3
) -> float:
    """sigma_min of a triangle, by inverse iteration. `solve` applies (R'R)^-1 in place."""
    x = rng.random((1, size)) - 0.5
    value = math.inf
    for step in range(ITERATIONS):
        solve(x)
        growth = float(np.abs(x).max())
        if not 0 < growth < math.inf:
            return 0.0
        growth *= math.sqrt(np.einsum("ij,ij", x / growth, x / growth))
        x /= growth
        previous = value
        value = growth**-0.5
        if step + 1 >= least and value > SETTLED * previous:
            break
    return value


def root_of(T: Matrix, name: str = "T") -> Matrix:
    """R with R'R = T, for a symmetric positive semidefinite T. It is banded if T is sparse, banded and definite."""
    if abs(T - T.T).max() > SLOPPY * abs(T).max():
        raise ValueError(f"{name} is not symmetric; pass ({name} + {name}.T) / 2")
    size = T.shape[0]
    if sp.issparse(T):
        upper = sp.triu(T, format="coo")
        width = int(np.max(upper.col - upper.row, initial=0))
        if width == 0 and upper.data.min(initial=0) >= 0:
            return sp.diags_array(np.sqrt(T.diagonal()), format="csr")
        _checks.require_memory(4 * 8.0 * size * width, f"The band of {name}", "order its rows to narrow it")
        band = np.zeros((width + 1, size))
        band[width + upper.row - upper.col, upper.col] = upper.data
        band, failed = scipy.linalg.lapack.dpbtrf(band)
        if not failed:
            return sp.dia_array((band[::-1], np.arange(width + 1)), shape=T.shape).tocsr()
    values, vectors = scipy.linalg.eigh(dense(T))
    if values[0] < -SLOPPY * values[-1]:
        raise ValueError(f"{name} has the eigenvalue {values[0]:.3g}; it must be positive semidefinite")
    return np.sqrt(np.where(values > ROUNDING * values[-1], values, 0))[:, None] * vectors.T
