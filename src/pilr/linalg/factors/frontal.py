"""Priors and factors on a sparse triangle, with the checks that say how far each can be trusted."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._threads import blas_threads, get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Doubtful, Factor, Unsuitable
from pilr.linalg.factors.kernel import KernelPrior
from pilr.linalg.factors.triangle import DEPENDENT, FLUSH, QR, Cholesky, Fronts, Triangle
from pilr.linalg.limits import LARGE_SQUARE, PRECISE, REFINABLE
from pilr.linalg.matrices import apply, csr, row_norms, smoothed, times

#: A result that rounding in the rows could move by more than this share is in doubt.
DOUBT = 1e-3
#: What stands in for xi = 0, beside the data's weight: about eps^2, the least that a QR can feel.
VANISHING_XI = 1e-30
#: The data leave w undetermined if that xi governs more than this share of a random vector.
UNDETERMINED = 1e-7
#: An xi that stands clear of the rounding in a row. If it sets more than UNSEEN of a variance, that is infinite.
FIRM_XI = 1e-24
UNSEEN = 1e-10
#: Eigenvalues of the kernel matrix below this share are rounding. Solves through it take two corrections.
KERNEL_RANK = 1e-13
KERNEL_SOLVES = 3
#: Rows that must be met before the norm is lowered weigh this many times the norm, which is two sets of digits.
FIRST = 1e32


class FrontalPrior(KernelPrior):
    def __init__(self, design: Matrix, triangle: Triangle) -> None:
        self.design = design
        self.triangle = triangle

    def freedom(self) -> int:
        return self.triangle.freedom

    def mean(self, b: Array) -> Array:
        return self.triangle.solve(np.zeros((len(b), self.triangle.fronts.design.shape[0])), b)

    def inverse(self, vectors: Array) -> Array:
        return self.triangle.inverse(vectors)

    def kernel_matrix(self) -> Array:
        n = self.design.shape[0]
        _checks.require_memory(3 * 8.0 * n**2, "The kernel matrix of the observations", "give xi > 0")
        with blas_threads(n > LARGE_SQUARE):
            return self.triangle.factor.gram(self.triangle.fronts.native(self.design), get_threads())


class CholeskyFactor(Factor):
    def __init__(self, fronts: Fronts, xi: float, nu: float) -> None:
        self.design = fronts.design
        self.triangle = Cholesky(fronts, xi, nu, REFINABLE)

    def solve(self, y: Array, b: Array | None) -> Array:
        return self.triangle.solve(y, b)

    def shift(self, b: Array, slack: float = 0.0) -> Array:
        return self.triangle.rough_solve(np.zeros((len(b), self.design.shape[0])), b)

    def _precise(self) -> Triangle:
        if self.triangle.condition > PRECISE:
            raise Unsuitable(f"the condition number of the normal equations is over {PRECISE:.0e}")
        return self.triangle

    def variances(self, rows: Matrix) -> Array:
        return self._precise().variances(rows)

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        return self._precise().covariance(rows, others)

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        return self._precise().draws(count, seed)

    def logdet(self) -> float:
        return self._precise().logdet


class QRFactor(Factor):
    def __init__(self, fronts: Fronts, xi: float, nu: float) -> None:
        self.fronts = fronts
        self.design = fronts.design
        self.xi = xi
        self.nu = nu
        self.triangle = QR(fronts, xi, nu)

    def _may_feel(self, rounding: float) -> bool:
        """Whether a change in A'A of this relative size could count beside xi."""
        return DOUBT * self.xi * self.fronts.penalty.floor < rounding * self.fronts.data_bound

    def solve(self, y: Array, b: Array | None) -> Array:
        w = self.triangle.solve(y, b)
        if self._may_feel(EPS):  # rounding in A lets directions that the data cannot see take up the misfit
            shaken = self.design.copy()
            shaken.data *= EPS * np.random.default_rng(0).uniform(-1, 1, shaken.nnz)
            moved = self.triangle.inverse(times(y - apply(self.design, w), shaken))
            if (row_norms(moved) > DOUBT * row_norms(w)).any():
                raise Doubtful(w)
        return w

    def variances(self, rows: Matrix) -> Array:
        values = self.triangle.variances(rows)
        if self._may_feel(EPS**2):  # so does rounding in the rows
            probe = np.random.default_rng(0).uniform(-1, 1, (1, self.fronts.size))
            if EPS**2 * self.fronts.data_bound * np.abs(self.triangle.inverse(probe)).max() > DOUBT:
                raise Doubtful(values)
        return values

    @property
    def _firm(self) -> Triangle:
        """That which gives the errors."""
        return self.triangle

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        return self._firm.covariance(rows, others)

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        return self._firm.draws(count, seed)

    def logdet(self) -> float:
        if self.nu < math.inf:
            return self.triangle.logdet
        return self.triangle.logdet - QR(self.fronts, 1.0, math.inf, with_data=False).logdet


class LeastNormFactor(QRFactor):
    """xi = 0. A vanishing xi stands in for it where the data determine w. Elsewhere the norm breaks the tie."""

    def __init__(self, fronts: Fronts, nu: float) -> None:
        super().__init__(fronts, VANISHING_XI * (fronts.data_bound or 1.0) / fronts.root_bound, nu)
        probe = np.random.default_rng(0).standard_normal((1, fronts.size))
        response = apply(fronts.root, self.triangle.inverse(smoothed(fronts.root, probe)))
        self.undetermined = bool(row_norms(response)[0] * self.xi > UNDETERMINED * math.sqrt(fronts.root_bound))
        # What the data determine does not depend on L, and a steep L would hide part of it. So L = I finds that.
        is_steep = self.undetermined and fronts.penalty.root is not None
        self.plain = Fronts(self.design, fronts.penalty.without_norm(), bool(fronts.stretched)) if is_steep else fronts
        if self.undetermined and nu == math.inf:
            self.prior = FrontalPrior(self.design, QR(self.plain, 1.0, math.inf, with_data=False))
            self.pseudo_inverse = scipy.linalg.pinvh(self.prior.gram.matrix, rtol=KERNEL_RANK)

    @cached_property
    def _firm(self) -> Triangle:
        return (
            QR(self.plain, FIRM_XI * (self.fronts.data_bound or 1.0), self.nu) if self.undetermined else self.triangle
        )

    @cached_property
    def _stacked(self) -> _native.Frontal:
        """All the rows become constraints, met in the least-squares sense."""
        fronts = self.fronts
        if self.nu < math.inf:
            size = math.sqrt(fronts.data_rows_bound + self.nu * fronts.constraint_bound) or 1.0
            constraints = (fronts.constraints.data, math.sqrt(self.nu) / size, True)
        else:
            size = math.sqrt(fronts.data_rows_bound) or 1.0
            constraints = (fronts.unit_rows[1], 1.0, True)
        numbers = [(fronts.data_rows.data, 1 / size, True), (fronts.root.data, 1.0, False), constraints]
        return fronts.tree.qr(numbers, (FIRST * math.sqrt(fronts.root_bound), DEPENDENT, FLUSH), None, get_threads())

    def solve(self, y: Array, b: Array | None) -> Array:
        if not self.undetermined:
            return self.triangle.solve(y, b)
        if self.nu == math.inf:
            w = np.zeros((len(y), self.fronts.size)) if b is None else self.prior.mean(b)
            for _ in range(KERNEL_SOLVES):
                w += self.prior.inverse(times((y - apply(self.design, w)) @ self.pseudo_inverse, self.design))
            if self.plain is self.fronts:
                return w
            y = apply(self.design, w)
            b = apply(self.fronts.constraints, w) * self.fronts.unit_rows[0]
        sides = self.fronts.sides(y, b)
        self._stacked.project(sides, get_threads())
        self._stacked.backward(sides[1], get_threads())
        return self.fronts.without_links(sides[1])

    def variances(self, rows: Matrix) -> Array:
        if not self.undetermined:
            return self.triangle.variances(rows)
        values = self._firm.variances(rows)
        return np.where(values * self._firm.xi > UNSEEN * row_norms(csr(rows)) ** 2, np.inf, values)

    def logdet(self) -> float:
        return -math.inf if self.undetermined else super().logdet()
