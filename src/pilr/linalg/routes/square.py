"""The route for as many exact constraints as coefficients: one sparse LU factor, on a tree of fronts."""

import math

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._threads import blas_threads, get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Prior, Unsuitable, remembered
from pilr.linalg.factors.basis import BasisPrior, BasisRoute
from pilr.linalg.factors.triangle import tree_seconds
from pilr.linalg.matching import matched_rows
from pilr.linalg.matrices import csr, native, reciprocal, row_norms, scaled
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need

#: The diagonal is sought among the entries of at least these sizes in unit rows, in turn. The first admits the centre
#: of a Laplacian in up to four axes, and none of its neighbours.
STRONG = (0.5, 0.1, 1e-3, 0.0)
#: Rows may be dependent if a random side of size 1 has a solution of this norm. The QR then decides.
SINGULAR = 1e11
#: A solution stands once it misses unit rows by this share of its size, which is rounding, within so many solves.
ROUNDING = 1e-14
SOLVES = 4
#: Bytes for each entry of the factors, and their arithmetic beside a Cholesky factor of the normal equations.
BYTES = 10
ARITHMETIC = 0.5


def _strong_diagonal(A: Matrix) -> Array:
    """The order of the rows that puts large entries on the diagonal."""
    sizes = np.abs(A.data)
    for least in STRONG:
        strong = sp.csr_array((sizes * (sizes > least), A.indices.copy(), A.indptr.copy()), shape=A.shape)
        strong.eliminate_zeros()
        if (order := matched_rows(strong)) is not None:
            return order
    raise Unsuitable("the rows are dependent")


class _LU:
    """Pivots stay within their fronts, so every solution is checked against the rows."""

    def __init__(self, penalty: Penalty) -> None:
        D = csr(penalty.constraints)
        rows = reciprocal(row_norms(D))
        self.order = _strong_diagonal(scaled(D, rows))
        self.rows = rows[self.order]
        self.matrix = csr(scaled(D, rows)[self.order])

        def admit(entries: float) -> None:
            _checks.require_memory(BYTES * entries, "The sparse factor", "use a coarser grid")

        with blas_threads(False):
            self.factor = _native.FrontalLU(native(self.matrix), penalty.places(), admit, get_threads())
        probe = np.random.default_rng(0).standard_normal(penalty.size)
        if self.factor.singular or not np.linalg.norm(self._refined(probe)) < SINGULAR:
            raise Unsuitable("the rows may be dependent")

    @np.errstate(all="ignore")
    def _refined(self, b: Array) -> Array:
        x = np.zeros(len(b))
        residual = b.copy()
        for _ in range(SOLVES):
            self.factor.solve(residual, get_threads())
            x += residual
            residual = b - self.matrix @ x
            if np.abs(residual).max() <= ROUNDING * np.abs(x).max() < math.inf:
                return x
        raise Unsuitable("elimination without exchanges between fronts is unstable here")

    def solve(self, b: Array) -> Array:
        return self._refined(self.rows * b[self.order])


class _Determined(BasisPrior):
    """The constraints leave one point."""

    dimension = 0
    is_graded = False

    def __init__(self, design: Matrix, lu: _LU) -> None:
        self.design = design
        self.lu = lu

    def whiten(self, rows: Matrix) -> Array:
        return np.empty((rows.shape[0], 0))

    def expand(self, z: Array) -> Array:
        return np.zeros((len(z), self.design.shape[1]))

    def inverse(self, vectors: Array) -> Array:
        return np.zeros(vectors.shape)

    def mean(self, b: Array) -> Array:
        return np.array([self.lu.solve(side) for side in b]).reshape(b.shape)


class FrontalLU(BasisRoute):
    """A forward problem, or a fit that has only its unknowns left."""

    name = "frontal-lu"
    family = "frontal"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return "the problem is dense"
        if need.ratio < math.inf or not need.has_prior:
            return "nu is finite"
        if problem.penalty.count != problem.size:
            return "the constraints are not as many as the coefficients"
        return tree_seconds(problem, ARITHMETIC)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        penalty = problem.penalty
        return _Determined(problem.design, remembered(problem.shared, self.name, lambda: _LU(penalty)))
