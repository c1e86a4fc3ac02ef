"""Sparse LU factors of square matrices that have one pattern, on one tree of fronts."""

import copy
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._threads import blas_threads, get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Unsuitable
from pilr.linalg.matching import matched_rows
from pilr.linalg.matrices import native, reciprocal, row_norms, scaled

#: The diagonal is sought among the entries of at least these sizes in unit rows, in turn. The first admits the centre
#: of a Laplacian in up to four axes, and none of its neighbours.
STRONG = (0.5, 0.1, 1e-3, 0.0)
#: Rows may be dependent if a random side of size 1 has a solution of this norm.
SINGULAR = 1e11
#: A solution stands once it misses unit rows by this share of its size, which is rounding, within so many solves.
ROUNDING = 1e-14
SOLVES = 4
#: Bytes for each entry of the factors.
BYTES = 10
#: The level of a gauge is tied by this share of a diagonal entry, spread over its rows.
TIED = 1e-7


def _strong_diagonal(A: Matrix, homes: Array | None) -> Array:
    """The order of the rows that puts large entries on the diagonal, or their `homes` if those are a matching."""
    if homes is not None and (np.bincount(homes) == 1).all() and A[np.arange(len(homes)), homes].all():
        return homes.argsort()
    sizes = np.abs(A.data)
    for least in STRONG:
        strong = sp.csr_array((sizes * (sizes > least), A.indices.copy(), A.indptr.copy()), shape=A.shape)
        strong.eliminate_zeros()
        if (order := matched_rows(strong)) is not None:
            return order
    raise Unsuitable("the rows are dependent")


class LU:
    """Of a CSR matrix whose columns have these `places` on a grid. Raises Unsuitable if it may be singular.

    Pivots stay within their fronts, so a solution has to be checked against the rows. Each row may name the column
    that is its home, and the columns have about these `units`. Each of the `gauges` is some rows, and columns whose
    common level nothing feels. A solution then has the mean zero in those, and meets those rows up to a uniform source,
    to about seven digits.
    """

    def __init__(
        self,
        A: Matrix,
        places: Array | None,
        homes: Array | None = None,
        units: Array | None = None,
        gauges: Sequence[tuple[range, range]] = (),
    ) -> None:
        self._units = units
        self.order = _strong_diagonal(scaled(sized := scaled(A, None, units), reciprocal(row_norms(sized))), homes)
        numbered = sp.csr_array((np.arange(A.nnz, dtype=float), A.indices, A.indptr), A.shape)[self.order]
        self._entries, self._matrix = numbered.data.astype(np.int64), numbered
        self._gauges = [self._gauge(*one) for one in gauges]
        with blas_threads(False):
            self._tree = _native.SquareTree(native(numbered), places, get_threads())
        _checks.require_memory(BYTES * self._tree.entries, "The sparse factor", "use a coarser grid")
        self.entries = self._tree.entries
        self._factorise(A.data)
        self.require_regular()

    def require_regular(self) -> None:
        """Raises Unsuitable if it may be singular. The first factor of a pattern is tested so, and no later one."""
        probe = np.random.default_rng(0).standard_normal(len(self.order))
        if not np.linalg.norm(self._levelled(self._refined(probe))) < SINGULAR:
            raise Unsuitable("the rows may be dependent")

    def _gauge(self, rows: range, columns: range) -> tuple[Array, Array, slice]:
        """Its rows in the factor's order, the entry of each that is tied, and its columns."""
        indices, row = self._matrix.indices, np.arange(len(self.order)).repeat(np.diff(self._matrix.indptr))
        is_own = (self.order >= rows.start) & (self.order < rows.stop)
        entries = np.flatnonzero(is_own[row] & (indices >= columns.start) & (indices < columns.stop))
        entries = entries[np.argsort(indices[entries] != row[entries], kind="stable")]
        own, first = np.unique(row[entries], return_index=True)
        return own, entries[first], slice(columns.start, columns.stop)

    def _factorise(self, values: Array) -> None:
        self._matrix = copy.copy(self._matrix)
        data = self._matrix.data = values[self._entries]
        for rows, tied, _ in self._gauges:
            data[tied] += TIED * data[tied].mean() / len(rows)
        self._matrix = scaled(self._matrix, None, self._units)
        self._scales = reciprocal(row_norms(self._matrix))
        self._matrix = scaled(self._matrix, self._scales)
        with blas_threads(False):
            self._factor = self._tree.factor(self._matrix.data, get_threads())
        if self._factor.singular:
            raise Unsuitable("the rows may be dependent")

    def with_values(self, values: Array) -> "LU":
        """That of another matrix with the same pattern."""
        other = copy.copy(self)
        other._factorise(values)
        return other

    def _levelled(self, x: Array) -> Array:
        for _, _, columns in self._gauges:
            x[columns] -= x[columns].mean(axis=0)
        return x

    def _balanced(self, b: Array) -> Array:
        """For rows in its own order."""
        for rows, _, _ in self._gauges:
            b[rows] -= b[rows].mean(axis=0)
        return b

    def _in_units(self, x: Array) -> Array:
        return x if self._units is None else (self._units * x.T).T

    @np.errstate(all="ignore")
    def _refined(self, b: Array) -> Array:
        x = np.zeros(len(b))
        residual = b.copy()
        for _ in range(SOLVES):
            self._factor.solve(residual, False, get_threads())
            x += residual
            residual = b - self._matrix @ x
            if np.abs(residual).max() <= ROUNDING * np.abs(x).max() < np.inf:
                return x
        raise Unsuitable("elimination without exchanges between fronts is unstable here")

    def refined(self, b: Array) -> Array:
        """The solution, checked to rounding."""
        return self._in_units(self._levelled(self._refined(self._scales * self._balanced(b[self.order]))))

    def solve(self, b: Array, transposed: bool = False) -> Array:
        """For a vector or for columns, unchecked."""
        scales = self._scales if b.ndim == 1 else self._scales[:, None]
        if transposed:
            x = self._levelled(np.array(self._in_units(b), float, order="C"))
        else:
            x = np.ascontiguousarray(scales * self._balanced(b[self.order]))
        with blas_threads(False):
            self._factor.solve(x, transposed, get_threads())
        if not transposed:
            return self._in_units(self._levelled(x))
        x[self.order] = self._balanced(scales * x)
        return x
