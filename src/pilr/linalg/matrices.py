"""The gate through which users' matrices pass, and small operations on dense and sparse ones alike."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._types import TINY, Array, Matrix

#: The kernels index rows and columns with 32-bit integers.
INDEX_LIMIT = 2**31
#: Sizes within this factor of 1 can be multiplied several times over, and those within that one squared.
ORDINARY = 1e30
SQUARABLE = 1e145
#: An axis within this factor of length 1 keeps an eighth derivative, and the square of that, finite.
ORDINARY_LENGTH = 1e15


def checked(A: Any, name: str) -> Matrix:
    """A finite float64 array with two dimensions, or a canonical CSR array. The input is left as it is."""
    if sp.issparse(A):
        try:
            A = A.copy()
            if hasattr(A, "check_format"):
                A.check_format(full_check=True)
                if (np.diff(A.indptr) < 0).any():  # which SciPy lets pass when there are no entries
                    raise ValueError("indptr must not decrease")
            elif A.format == "coo":
                A = sp.coo_array((A.data, A.coords), shape=A.shape)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is a malformed sparse matrix ({error}); build it again") from None
        if A.ndim == 2:
            A = sp.csr_array(A)
            A = sp.csr_array((_checks.real_array(A.data, f"{name}.data"), A.indices, A.indptr), shape=A.shape)
            A.sum_duplicates()
    else:
        A = _checks.real_array(A, name)
    if A.ndim != 2:
        raise ValueError(f"{name} has shape {A.shape}; it must be a matrix, with two dimensions")
    return A


def native(A: Matrix) -> tuple[Array, Array, Array, int]:
    """A canonical CSR matrix as the kernels take it."""
    if max(A.shape) >= INDEX_LIMIT:
        raise ValueError(f"a sparse matrix of shape {A.shape} is past the limit of 2^31 rows or columns")
    return A.indptr.astype(np.int64, copy=False), A.indices.astype(np.int32, copy=False), A.data, A.shape[1]


def dense(A: Matrix) -> Array:
    if not sp.issparse(A):
        return A
    _checks.require_memory(8.0 * A.shape[0] * A.shape[1], f"A dense matrix of shape {A.shape}", "keep it sparse")
    return A.toarray()


def csr(A: Matrix) -> Matrix:
    A = A if isinstance(A, sp.csr_array) else sp.csr_array(A)
    A.sum_duplicates()
    return A


def assembled(starts: Array, columns: Array, values: Array, width: int) -> Matrix:
    """The CSR matrix of arrays that a kernel made, in which the columns of each row ascend."""
    matrix = sp.csr_array((values, columns, starts), shape=(len(starts) - 1, width))
    matrix.has_canonical_format = True
    return matrix


def widened(A: Matrix, first: int, width: int) -> Matrix:
    """As the columns from the `first` on, in a CSR matrix of this width."""
    A = sp.csr_array(A)
    return A if A.shape[1] == width else sp.csr_array((A.data, A.indices + first, A.indptr), (A.shape[0], width))


def block_diagonal(blocks: Sequence[Matrix]) -> Matrix:
    if len(blocks) == 1:
        return blocks[0]
    return sp.block_diag(blocks, format="csr") if sp.issparse(blocks[0]) else scipy.linalg.block_diag(*blocks)


def identity(size: int) -> Matrix:
    steps = np.arange(size + 1, dtype=np.int32)
    return sp.csr_array((np.ones(size), steps[:-1], steps), shape=(size, size))


def _with_data(A: Matrix, data: Array) -> Matrix:
    """A CSR matrix with other values. A copy spares the constructor's checks, which outweigh a small product."""
    other = copy.copy(A)
    other.data = data
    return other


def is_extreme(sizes: Any, limit: float = ORDINARY) -> Any:
    """Whether these are finite, other than 0, and so far from 1 that a few products could overflow."""
    return ((limit < sizes) & (sizes < math.inf)) | ((sizes > 0) & (sizes < 1 / limit))


def power_of_two(sizes: Any) -> Any:
    """The one just below each size, by which a division is exact."""
    return np.ldexp(0.5, np.frexp(sizes)[1])


def _sums_of_squares(A: Matrix) -> Array:
    if not sp.issparse(A):
        return np.einsum("ij,ij->i", A, A)
    with np.errstate(over="ignore"):
        return _with_data(A, A.data**2) @ np.ones(A.shape[1])


def row_norms(A: Matrix) -> Array:
    """Right even where the squares would overflow or vanish."""
    norms = np.sqrt(_sums_of_squares(A))
    if A.size and not (norms.min() > 1 / SQUARABLE and norms.max() < SQUARABLE):
        doubtful = np.flatnonzero((norms <= 1 / SQUARABLE) | (norms >= SQUARABLE))
        rows = csr(A)[doubtful] if sp.issparse(A) else A[doubtful]
        largest = abs(rows).max(axis=1).toarray().ravel() if sp.issparse(A) else np.abs(rows).max(axis=1)
        units = power_of_two(np.where(is_extreme(largest), np.maximum(largest, TINY), 1))
        norms[doubtful] = units * np.sqrt(_sums_of_squares(scaled(rows, 1 / units)))
    return norms


def norm(x: Array) -> float:
    """That of all the entries, which BLAS sums without overflow."""
    return float(scipy.linalg.blas.dnrm2(np.ravel(x))) if np.size(x) else 0.0


def scaled(A: Matrix, rows: Array | None = None, columns: Array | None = None) -> Matrix:
    """diag(rows) A diag(columns), with the same pattern if A is CSR."""
    if not sp.issparse(A):
        A = A if rows is None else A * rows[:, None]
        return A if columns is None else A * columns
    data = A.data if rows is None else A.data * np.repeat(rows, np.diff(A.indptr))
    return _with_data(A, data if columns is None else data * columns[A.indices])


def multiplied(A: Matrix, factor: float) -> Matrix:
    """factor * A, with the same pattern if A is CSR."""
    return _with_data(A, factor * A.data) if isinstance(A, sp.csr_array) else factor * A


def reciprocal(sizes: Array) -> Array:
    """1 / sizes, where a zero counts as the smallest of the others."""
    least = sizes.min(where=sizes > 0, initial=np.inf)
    return 1 / np.maximum(sizes, least if least < np.inf else 1.0)


def times(vectors: Array, A: Matrix) -> Array:
    """vectors @ A, as contiguous rows."""
    return _native.times(vectors, native(csr(A))) if sp.issparse(A) else vectors @ A


def times_triangle(A: Array, R: Array) -> Array:
    """A @ R for an upper triangle, in half the arithmetic. The result is laid out as A is."""
    if not A.size:
        return A
    if A.flags.c_contiguous:
        return scipy.linalg.blas.dtrmm(1.0, R, A.T, trans_a=1).T
    return scipy.linalg.blas.dtrmm(1.0, R, A, side=1)


def apply(A: Matrix, vectors: Array) -> Array:
    """A times each of the rows of `vectors`."""
    if not sp.issparse(A):
        return vectors @ A.T
    return (A @ vectors[0])[None] if len(vectors) == 1 else np.ascontiguousarray((A @ vectors.T).T)


def magnitudes(A: Matrix, x: Array) -> Array:
    """|A| |x|."""
    return _native.magnitudes(native(csr(A)), x) if sp.issparse(A) else np.abs(A) @ np.abs(x)


def rooted(L: Matrix | None, vectors: Array) -> Array:
    """L times each vector, where None is the identity."""
    return vectors if L is None else apply(L, vectors)


def smoothed(L: Matrix | None, vectors: Array) -> Array:
    """L'L times each vector."""
    return vectors if L is None else times(apply(L, vectors), L)


def roughness(L: Matrix | None, v: Array) -> float:
    """|Lv|^2."""
    return float(row_norms(rooted(L, v[None]))[0] ** 2)
