"""The routes for global bases: Cholesky where it is verified, a basis in which D is diagonal, and one large front."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import blas, lapack

from pilr import _checks
from pilr._threads import blas_threads
from pilr._types import EPS, TINY, Array, Matrix
from pilr.linalg.contract import Factor, Prior, Unsuitable, remembered
from pilr.linalg.decompositions import svd, triangle
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.factors.frontal import LeastNormFactor, QRFactor
from pilr.linalg.factors.refinement import refine
from pilr.linalg.factors.triangle import Fronts
from pilr.linalg.limits import LEAST_ROUNDINGS, PRECISE, REFINABLE, SECONDS_PER_FLOP
from pilr.linalg.matrices import dense, reciprocal, rooted, row_norms, scaled
from pilr.linalg.penalty import Penalty, equilibration
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need, Route, Task

#: Up to this many coefficients the SVD is as quick as a Cholesky factor with its refinement.
SMALL = 48
#: The SVD of an m x n matrix, m <= n, takes as long as this many times m^2 n flops of a matrix product.
SVD_FLOPS = 30
#: Under L, scaled columns may differ by this factor, which is half the digits. They are scaled again only once they
#: pass it by the margin, since that takes another SVD.
COLUMN_SPREAD = 1e8
MARGIN = 100
#: LAPACK's block size for the QR of a triangle on a rectangle.
PANEL = 32
#: Flops in one BLAS call, so that Ctrl-C is heard within a second, and the fewest rows that still run at full rate.
UNINTERRUPTED = 2e10
LEAST_ROWS = 256
#: Solves get threads past this many right-hand sides or coefficients. Below, NumPy's idle threads spin against SciPy's.
THREADED_SIDES = 16
THREADED_SIZE = 4000

_SPARSE = "the problem is sparse"


class _Diagonalized:
    """diag(rows) D diag(columns) = U diag(values) V', with `basis` = diag(columns) V. Rounding is set to zero."""

    def __init__(self, penalty: Penalty, exact: bool, limits: Array | None = None) -> None:
        D = dense(penalty.constraints)
        magnitude = penalty.magnitude()
        _checks.require_memory(
            8.0 * penalty.size * (6 * penalty.size + 3 * len(D)), "The dense route", "use a Grid or a BSpline"
        )
        if magnitude is None:
            magnitude = D
            self.rows = reciprocal(row_norms(D)) if exact else np.ones(len(D))
            columns = np.ones(penalty.size)
        else:
            self.rows, columns = equilibration(magnitude, rows=exact)
        columns = self.columns = columns if limits is None else np.minimum(columns, limits)
        left, values, right = svd(scaled(D, self.rows, columns), full=len(D) < penalty.size)
        largest = max(values.max(initial=0), row_norms(scaled(magnitude, self.rows, columns).T).max())
        rank = np.count_nonzero(values > max(*D.shape, LEAST_ROUNDINGS) * EPS * largest)
        self.left = left[:, :rank]
        self.values = values[:rank]
        self.basis = columns[:, None] * right.T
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
    parts = remembered(penalty.shared, ("dense", exact), lambda: _Diagonalized(penalty, exact))
    sizes = np.ones(penalty.size) if penalty.root is None else row_norms(dense(penalty.root).T)
    limits = COLUMN_SPREAD * np.min(parts.columns * sizes) / sizes
    return parts if (parts.columns <= MARGIN * limits).all() else _Diagonalized(penalty, exact, limits)


class DensePrior(BasisPrior):
    def __init__(self, design: Matrix, penalty: Penalty, ratio: float) -> None:
        self.design = design
        self.ratio = ratio
        size = penalty.size
        L = penalty.root
        exact = ratio == math.inf
        self.parts = None
        self.is_graded = L is not None or 0 < ratio < math.inf
        if ratio == 0 or penalty.constraints.shape[0] == 0:
            self.dimension = size
            self.basis = None
            self.triangle = None if L is None else triangle(dense(L))
            return
        parts = self.parts = diagonalized(penalty, exact)
        rank = len(parts.values)
        self.basis = parts.basis[:, rank:] if exact else parts.basis
        self.dimension = self.basis.shape[1]
        self.rooted = self.basis if L is None else L @ self.basis
        self.root = L
        if exact:
            self.triangle = triangle(self.rooted)
        else:  # each heavy row is the pivot of its own column, so no weight can swamp the rows of L
            heavy = np.diag(np.pad(math.sqrt(ratio) * parts.values, (0, size - rank)))
            self.triangle, self.reflectors, self.blocks, _ = lapack.dtpqrt(0, min(size, PANEL), heavy, self.rooted)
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
            return np.zeros((len(b), self.dimension))
        along = parts.side(b)
        rank = len(parts.values)
        if self.ratio < math.inf:
            top = np.pad(math.sqrt(self.ratio) * along.T, ((0, self.dimension - rank), (0, 0)))
            bottom = np.zeros((len(self.rooted), len(b)))
            return self.expand(lapack.dtpmqrt(0, self.reflectors, self.blocks, top, bottom, trans="T")[0].T)
        w = (along / parts.values) @ parts.basis[:, :rank].T
        for _ in range(2):
            w -= self.expand(self._solve(rooted(self.root, w) @ self.rooted, True))
        return w


class _CholeskyFactor(Factor):
    def __init__(self, design: Matrix, penalty: Penalty, xi: float, nu: float) -> None:
        self.design = design
        self.penalty = penalty
        self.xi = xi
        self.nu = nu
        size = penalty.size
        _checks.require_memory(8.0 * size * size, "The dense route", "use a Grid or a BSpline")
        H = np.zeros((size, size), order="F")
        for rows, weight in ((design, 1.0), (penalty.constraints if nu else None, nu), (penalty.root, xi)):
            if rows is not None and sp.issparse(rows):
                H += weight * (rows.T @ rows).toarray()
            elif isinstance(rows, np.ndarray) and rows.size:
                step = max(int(UNINTERRUPTED / size**2), LEAST_ROWS)
                for a in range(0, len(rows), step):
                    H = blas.dsyrk(weight, rows[a : a + step].T, 1.0, H, lower=True, overwrite_c=True)
        if penalty.root is None:
            H[np.diag_indices(size)] += xi
        trace = float(np.trace(H))
        self.lower, failed = lapack.dpotrf(H, lower=True, clean=False, overwrite_a=True)
        self.condition = trace / (xi * penalty.floor)
        if not failed and self.condition > PRECISE:
            self.condition = 1 / max(lapack.dpocon(self.lower, trace, uplo="L")[0], TINY)
        self._require(0 if failed else REFINABLE)

    def _require(self, limit: float) -> None:
        if self.condition > limit:
            raise Unsuitable("the normal equations are too ill-conditioned")

    def solve(self, y: Array, b: Array | None) -> Array:
        inverse = functools.partial(lapack.dpotrs, self.lower, lower=True)
        with blas_threads(len(y) > THREADED_SIDES or self.penalty.size > THREADED_SIZE):
            return refine(lambda g: inverse(g.T)[0].T, self.design, self.penalty, self.xi, self.nu, y, b)

    def _halved(self, rows: Matrix, transposed: bool = False) -> Array:
        """Each row, solved with the factor."""
        self._require(PRECISE)
        with blas_threads(True):
            return scipy.linalg.solve_triangular(self.lower, dense(rows).T, int(transposed), True, check_finite=False).T

    def variances(self, rows: Matrix) -> Array:
        return row_norms(self._halved(rows)) ** 2

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        return self._halved(rows) @ self._halved(others).T

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        return self._halved(np.random.default_rng(seed).standard_normal((count, self.penalty.size)), transposed=True)

    def logdet(self) -> float:
        self._require(PRECISE)
        return 2 * float(np.log(self.lower.diagonal()).sum())


class _OneFront(Factor):
    """Rounding in an exact constraint would count as more constraints, so this takes those that the SVD of D keeps."""

    def __init__(self, design: Matrix, given: Penalty, xi: float, nu: float) -> None:
        self.design = design
        self.parts = diagonalized(given, True) if nu == math.inf else None
        penalty = Penalty(self.parts.constraints()) if self.parts else given
        penalty.root = given.root
        fronts = Fronts(design, penalty, stretch=False)
        self.factor = QRFactor(fronts, xi, nu) if xi else LeastNormFactor(fronts, nu)

    def solve(self, y: Array, b: Array | None) -> Array:
        return self.factor.solve(y, self.parts.side(b) if self.parts and b is not None else b)

    def variances(self, rows: Matrix) -> Array:
        return self.factor.variances(rows)

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        return self.factor.covariance(rows, others)

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        return self.factor.draws(count, seed)

    def logdet(self) -> float:
        return self.factor.logdet()


def _flops(problem: LeastSquares, nu: float) -> tuple[float, float]:
    """Those of forming and factoring H, and those of the SVDs of D and of the design."""
    n = problem.rows
    d = problem.size
    K = problem.penalty.constraints.shape[0] if nu else 0
    return d**2 * (n + K + d / 3), SVD_FLOPS * d * (n * min(n, d) + (max(K, d) * d if K else 0))


class DenseCholesky(Route):
    """The normal equations, with an estimate of their condition number, and refinement."""

    name = "dense-cholesky"
    family = "dense"
    form = "triangle"
    tasks = frozenset({Task.FIT, Task.SPREAD})

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if not problem.is_dense:
            return _SPARSE
        if need.xi == 0 or need.nu == math.inf:
            return "nu is infinite" if need.xi else "xi is 0"
        if problem.size <= SMALL:
            return "on so few coefficients the SVD is as quick"
        return SECONDS_PER_FLOP * _flops(problem, need.nu)[0]

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return _CholeskyFactor(problem.design, problem.penalty, need.xi, need.nu)


class DenseSVD(BasisRoute):
    """One SVD of D for all candidates, and one of the design for each nu / xi."""

    name = "dense-svd"
    family = "dense"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if not problem.is_dense:
            return _SPARSE
        if not need.has_prior:
            return "xi is 0 and nu is finite"
        return SECONDS_PER_FLOP * _flops(problem, need.nu)[1] / problem.uses

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return DensePrior(problem.design, problem.penalty, ratio)


class DenseQR(Route):
    """The frontal QR on one front, for weights that no SVD can tell apart. It may need the SVD of D first."""

    name = "dense-qr"
    family = "dense"
    form = "triangle"
    tasks = frozenset({Task.FIT, Task.SPREAD})

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if not problem.is_dense:
            return _SPARSE
        cholesky, svds = _flops(problem, need.nu)
        return SECONDS_PER_FLOP * (2 * cholesky + svds)

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return _OneFront(problem.design, problem.penalty, need.xi, need.nu)
