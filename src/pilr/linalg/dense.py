"""The dense route: Cholesky where it is verified, else a basis in which D is diagonal."""

import functools
import math
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import blas, lapack

from pilr import _checks
from pilr._threads import blas_threads, in_chunks
from pilr._types import EPS, Array, Matrix
from pilr.linalg.matrices import apply, dense, reciprocal, rooted, row_norms, scaled, smoothed, svd, times, triangle
from pilr.linalg.penalty import Penalty, equilibration
from pilr.linalg.route import Factor, Unsuitable
from pilr.linalg.subspace import Subspace

#: Cholesky is used up to this condition number, where each refinement still gains three digits.
REFINABLE = 1e13


def compress_rows(piece: Callable[[int, int], Array], rows: int, columns: int) -> Array:
    """The R of a matrix that is never held whole: piece(a, b) gives its rows a..b."""
    step = max(2**18 // columns, 5 * columns)
    # The parts depend on the shape alone, so the result does not depend on the threads.
    parts = min(-(-rows // step), 16) if columns <= 500 else 1
    totals = [np.empty((0, columns))] * parts

    def work(first: int, last: int) -> None:
        threads = 1 if parts > 1 else None
        for k in range(first, last):
            start, stop = rows * k // parts, rows * (k + 1) // parts
            for a in range(start, stop, step):
                R = triangle(piece(a, min(a + step, stop)), threads)
                totals[k] = R if a == start else triangle(np.vstack([totals[k], R]), threads)

    in_chunks(work, parts, 1)
    return totals[0] if parts == 1 else triangle(np.vstack(totals))


class _Diagonalized:
    """diag(rows) D diag(columns) = U diag(values) V', with `basis` = diag(columns) V. Rounding is set to zero."""

    def __init__(self, penalty: Penalty, exact: bool, limits: Array | None = None) -> None:
        D, magnitude = dense(penalty.constraints), penalty.magnitude()
        _checks.require_memory(
            8.0 * penalty.size * (6 * penalty.size + 3 * len(D)), "The dense route", "use a Grid or a BSpline"
        )
        if magnitude is None:
            magnitude = D
            self.rows, columns = reciprocal(row_norms(D)) if exact else np.ones(len(D)), np.ones(penalty.size)
        else:
            self.rows, columns = equilibration(magnitude, rows=exact)
        columns = self.columns = columns if limits is None else np.minimum(columns, limits)
        left, values, right = svd(scaled(D, self.rows, columns), full=len(D) < penalty.size)
        largest = max(values.max(initial=0), row_norms(scaled(magnitude, self.rows, columns).T).max())
        rank = np.count_nonzero(values > max(*D.shape, 16) * EPS * largest)
        self.left, self.values, self.basis = left[:, :rank], values[:rank], columns[:, None] * right.T
        self.log_volume = 2 * float(np.log(columns).sum())

    def constraints(self) -> Array:
        """Independent rows that stand for D."""
        return (self.basis[:, : len(self.values)] * self.values).T / self.columns**2

    def side(self, b: Array) -> Array:
        """What stands for b beside them."""
        return (b * self.rows) @ self.left


def diagonalized(penalty: Penalty, exact: bool) -> _Diagonalized:
    """The decomposition that every L shares, unless its columns are so unequal under this L that V, which mixes them,
    would drown the small ones."""
    if ("dense", exact) not in penalty.shared:
        penalty.shared["dense", exact] = _Diagonalized(penalty, exact)
    parts = penalty.shared["dense", exact]
    sizes = np.ones(penalty.size) if penalty.root is None else row_norms(dense(penalty.root).T)
    limits = 1e8 * np.min(parts.columns * sizes) / sizes
    return parts if (parts.columns <= 100 * limits).all() else _Diagonalized(penalty, exact, limits)


class DensePrior(Subspace):
    name = "dense"

    def __init__(self, design: Matrix, penalty: Penalty, ratio: float) -> None:
        self.design, self.ratio, size, L = design, ratio, penalty.size, penalty.root
        exact, self.parts = ratio == math.inf, None
        self.is_graded = L is not None or 0 < ratio < math.inf
        if ratio == 0 or penalty.constraints.shape[0] == 0:
            self.freedom, self.basis = size, None
            self.triangle = None if L is None else triangle(dense(L))
            return
        parts = self.parts = diagonalized(penalty, exact)
        rank = len(parts.values)
        self.basis = parts.basis[:, rank:] if exact else parts.basis
        self.freedom = self.basis.shape[1]
        self.rooted = self.basis if L is None else L @ self.basis
        self.root = L
        if exact:
            self.triangle = triangle(self.rooted)
        else:  # each heavy row is the pivot of its own column, so no weight can swamp the rows of L
            heavy = np.diag(np.pad(math.sqrt(ratio) * parts.values, (0, size - rank)))
            self.triangle, self.reflectors, self.blocks, _ = lapack.dtpqrt(0, min(size, 32), heavy, self.rooted)
            self.logdet = 2 * float(np.log(np.abs(self.triangle.diagonal())).sum()) - parts.log_volume

    def _solve(self, vectors: Array, transposed: bool) -> Array:
        if self.triangle is None or not vectors.size:
            return vectors
        return scipy.linalg.solve_triangular(self.triangle, vectors.T, trans=int(transposed), check_finite=False).T

    def whiten(self, rows: Matrix) -> Array:
        return self._solve(dense(rows) if self.basis is None else rows @ self.basis, True)

    def expand(self, z: Array) -> Array:
        return self._solve(z, False) if self.basis is None else self._solve(z, False) @ self.basis.T

    def inverse(self, vectors: Array) -> Array:
        return self.expand(self.whiten(vectors))

    def mean(self, b: Array) -> Array:
        if (parts := self.parts) is None:
            return np.zeros((len(b), self.freedom))
        along, rank = parts.side(b), len(parts.values)
        if self.ratio < math.inf:
            top = np.pad(math.sqrt(self.ratio) * along.T, ((0, self.freedom - rank), (0, 0)))
            bottom = np.zeros((len(self.rooted), len(b)))
            return self.expand(lapack.dtpmqrt(0, self.reflectors, self.blocks, top, bottom, trans="T")[0].T)
        w = (along / parts.values) @ parts.basis[:, :rank].T
        for _ in range(2):
            w -= self.expand(self._solve(rooted(self.root, w) @ self.rooted, True))
        return w


def refine(
    inverse: Callable[[Array], Array], design: Matrix, penalty: Penalty, xi: float, nu: float, y: Array, b: Array | None
) -> Array:
    """Solves with an approximate H^-1, correcting by the residuals of the rows until they stop mattering."""
    D, L = penalty.constraints if nu else None, penalty.root
    gradient = times(y, design) if b is None or D is None else times(y, design) + nu * times(b, D)
    w, previous = inverse(gradient), 1.0
    for _ in range(8):
        gradient = times(y - apply(design, w), design) - xi * smoothed(L, w)
        if D is not None:
            gradient -= nu * times(apply(D, w) if b is None else apply(D, w) - b, D)
        step = inverse(gradient)
        w += step
        change = float(np.max(row_norms(step) / np.maximum(row_norms(w), 1e-300), initial=0))
        if change * min(change / previous, 1) <= 1e-12 or previous / 2 < change < 1e-10:
            return w
        previous = change
    raise Unsuitable


class DenseCholesky(Factor):
    name = "dense"

    def __init__(self, design: Matrix, penalty: Penalty, xi: float, nu: float) -> None:
        self.design, self.penalty, self.xi, self.nu = design, penalty, xi, nu
        size = penalty.size
        _checks.require_memory(8.0 * size * size, "The dense route", "use a Grid or a BSpline")
        H = np.zeros((size, size), order="F")
        for rows, weight in ((design, 1.0), (penalty.constraints if nu else None, nu), (penalty.root, xi)):
            if rows is not None and sp.issparse(rows):
                H += weight * (rows.T @ rows).toarray()
            elif isinstance(rows, np.ndarray) and rows.size:
                step = max(int(2e10 / size**2), 256)  # pieces between which Ctrl-C is heard
                for a in range(0, len(rows), step):
                    H = blas.dsyrk(weight, rows[a : a + step].T, 1.0, H, lower=True, overwrite_c=True)
        if penalty.root is None:
            H[np.diag_indices(size)] += xi
        trace = float(np.trace(H))
        self.lower, failed = lapack.dpotrf(H, lower=True, clean=False, overwrite_a=True)
        self.condition = trace / (xi * penalty.floor)
        if not failed and self.condition > 1e10:
            self.condition = 1 / max(lapack.dpocon(self.lower, trace, uplo="L")[0], 1e-300)
        if failed or self.condition > REFINABLE:
            raise Unsuitable

    def solve(self, y: Array, b: Array | None) -> Array:
        inverse = functools.partial(lapack.dpotrs, self.lower, lower=True)
        with blas_threads(
            len(y) > 16 or self.penalty.size > 4000
        ):  # or NumPy's idle threads would spin against SciPy's
            return refine(lambda g: inverse(g.T)[0].T, self.design, self.penalty, self.xi, self.nu, y, b)

    def variances(self, rows: Matrix) -> Array:
        if self.condition > 1e10:
            raise Unsuitable
        with blas_threads(True):
            return (
                row_norms(scipy.linalg.solve_triangular(self.lower, dense(rows).T, lower=True, check_finite=False).T)
                ** 2
            )

    def logdet(self) -> float:
        if self.condition > 1e10:
            raise Unsuitable
        return 2 * float(np.log(self.lower.diagonal()).sum())
