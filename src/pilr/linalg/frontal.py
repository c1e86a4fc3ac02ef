"""The frontal route, for any sparse problem: Cholesky where the conditioning allows, else two-stage QR."""

import functools
import math

import numpy as np
import scipy.linalg

from pilr import _checks, _native
from pilr._threads import blas_threads, get_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.dense import REFINABLE, refine
from pilr.linalg.dual import DualPrior
from pilr.linalg.matrices import (
    apply,
    csr,
    identity,
    native,
    reciprocal,
    row_norms,
    scaled,
    smallest_singular_value,
    smoothed,
    times,
)
from pilr.linalg.penalty import Penalty
from pilr.linalg.route import Curve, Doubtful, Factor, Score, Unsuitable

#: Past this many observations, scores come from factorisations rather than from an n x n matrix.
DUAL_LIMIT = 3000
#: Variances and determinants cannot be refined, so they take Cholesky only up to this condition number.
PRECISE = 1e10
_SMALLER = "use a coarser grid or a lower smoothness"
_FLUSH, _DEPENDENT = 2e-15, 1e-12


def solve_normal(factor: _native.Frontal, x: Array) -> None:
    """x <- (R'R)^-1 x."""
    factor.forward(x, get_threads())
    factor.backward(x, get_threads())


def _sides(y: Array, b: Array | None) -> list[Array | None]:
    return [np.ascontiguousarray(y), None, None if b is None else np.ascontiguousarray(b)]


class Fronts:
    """The tree of the rows A, L and D, which serves every (xi, nu)."""

    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        self.penalty, self.size = penalty, penalty.size
        self.design, self.constraints = csr(design), csr(penalty.constraints)
        self.root = identity(self.size) if penalty.root is None else csr(penalty.root)
        blocks = [native(A) for A in (self.design, self.root, self.constraints)]
        self.bounds = [_native.norm_bound(block) for block in blocks]
        pattern, kept = [array for block in blocks for array in block[:2]], penalty.ordering.get("tree")
        if kept is None or not all(map(np.array_equal, kept[0], pattern)):
            kept = penalty.ordering["tree"] = pattern, _native.Tree(blocks, penalty.places(), get_threads())
        self.tree: _native.Tree = kept[1]

    def cholesky(self, data: float, xi: float, nu: float, limit: float) -> tuple[_native.Frontal | None, float]:
        """The Cholesky factor and its condition number, if that is within the limit."""
        largest, floor = data * self.bounds[0] + xi * self.bounds[1] + nu * self.bounds[2], xi * self.penalty.floor
        # Under a smoothness norm the weakest directions are smooth, so scattered data may well hold them.
        hope = floor + data * (self.penalty.root is not None) * float(np.sum(self.design.data**2)) / self.size
        if not largest <= limit * hope:
            return None, math.inf
        _checks.require_memory(10 * self.tree.entries, "The sparse factor", _SMALLER)
        weighted = zip((self.design, self.root, self.constraints), (data, xi, nu))
        factor = self.tree.cholesky([(A.data, math.sqrt(weight), False) for A, weight in weighted], get_threads())
        if not factor.singular and largest > limit * floor:
            solve = functools.partial(solve_normal, factor)
            floor = max(floor, smallest_singular_value(solve, self.size, np.random.default_rng(0), 2) ** 2 / 3)
        return (None, math.inf) if factor.singular or largest > limit * floor else (factor, largest / floor)

    @functools.cached_property
    def unit_rows(self) -> tuple[Array, Array, float]:
        """Factors that normalise the rows of D, its values after that, and the size at which a row is dependent."""
        factors = reciprocal(row_norms(self.constraints))
        independent = _native.peel(native(self.constraints), 1e-10)[0] == len(factors)
        return factors, scaled(self.constraints, factors).data, _FLUSH if independent else _DEPENDENT


class Triangle:
    """R with R'R = data A'A + xi L'L + nu D'D. Infinite nu is a weight that no other row can feel.

    A large QR drops its Q after the first solve, unless more solves are expected; a second one factors again.
    """

    def __init__(self, fronts: Fronts, data: float, xi: float, nu: float, limit: float) -> None:
        self.fronts, self.weights = fronts, (data, xi, nu)
        with blas_threads(False):
            self._factor, self.condition = fronts.cholesky(data, xi, nu, limit) if nu < math.inf else (None, math.inf)
        self.is_cholesky = self._factor is not None
        self.heavy = 1e35 * math.sqrt(data * fronts.bounds[0] + xi * fronts.bounds[1]) if nu == math.inf else 0.0

    def _qr(self, sides: tuple[list[Array | None], Array]) -> _native.Frontal:
        (data, xi, nu), fronts, tree = self.weights, self.fronts, self.fronts.tree
        keep = self._factor is not None or tree.entries < 2e6 or (data > 0 and fronts.penalty.is_reused)
        _checks.require_memory(tree.entries * (60 if keep else 15), "The sparse factor", _SMALLER)
        numbers = [(fronts.design.data, math.sqrt(data), False), (fronts.root.data, math.sqrt(xi), False)]
        if nu == math.inf:
            numbers.append((fronts.unit_rows[1], 1.0, True))
            pivoting = (self.heavy, fronts.unit_rows[2], _FLUSH)
        else:
            size = math.sqrt(fronts.bounds[2]) or 1.0
            numbers.append((fronts.constraints.data, float(nu > 0) / size, True))
            pivoting = (math.sqrt(nu) * size or 1.0, _FLUSH, _FLUSH)
        with blas_threads(False):
            factor = tree.qr(numbers, pivoting, None if keep else sides, get_threads())
        if factor.singular:
            raise Unsuitable
        self._factor = factor
        return factor

    @property
    def factor(self) -> _native.Frontal:
        return self._factor or self._qr(([None] * 3, np.empty((0, self.fronts.size))))

    @property
    def freedom(self) -> int:
        return self.fronts.size - (self.factor.rank if self.heavy else 0)

    def inverse(self, vectors: Array) -> Array:
        x = np.array(vectors, order="C")
        solve_normal(self.factor, x)
        return x

    def solve(self, y: Array, b: Array | None, rough: bool = False) -> Array:
        data, xi, nu = self.weights
        if self.is_cholesky and (rough or self.condition <= 1e6):  # a first solve errs by eps times the condition
            gradient = data * times(y, self.fronts.design)
            return self.inverse(gradient if b is None else gradient + nu * times(b, self.fronts.constraints))
        if self.is_cholesky:
            design = self.fronts.design if data else self.fronts.design[:0]
            return refine(self.inverse, design, self.fronts.penalty, xi, nu, y[:, : design.shape[0]], b)
        x = np.zeros((len(y), self.fronts.size))
        sides = _sides(y, b * self.fronts.unit_rows[0] if self.heavy and b is not None else b), x
        factor = self._factor if self._factor and self._factor.has_q else self._qr(sides)
        if factor.has_q:
            factor.project(sides, get_threads())
        factor.backward(x, get_threads())
        return x

    def variances(self, rows: Matrix) -> Array:
        with blas_threads(False):
            return self.factor.variances(native(csr(rows)), get_threads())

    @property
    def logdet(self) -> float:
        """Without the weight that stands for infinity."""
        return self.factor.logdet - (2 * self.factor.rank * math.log(self.heavy) if self.heavy else 0)


class FrontalPrior(DualPrior):
    def __init__(self, fronts: Fronts, ratio: float) -> None:
        self.fronts, self.design, self.ratio = fronts, fronts.design, ratio
        self.triangle = Triangle(fronts, 0.0, 1.0, ratio, 1e6)

    @property
    def freedom(self) -> int:  # type: ignore[override]
        return self.triangle.freedom

    def mean(self, b: Array) -> Array:
        return self.triangle.solve(np.zeros((len(b), self.fronts.design.shape[0])), b)

    def inverse(self, vectors: Array) -> Array:
        return self.triangle.inverse(vectors)

    def kernel_matrix(self) -> Array:
        design = self.fronts.design
        _checks.require_memory(24.0 * design.shape[0] ** 2, "The kernel matrix of the observations", "give xi > 0")
        with blas_threads(design.shape[0] > 500):
            return self.triangle.factor.gram(native(design), get_threads())

    def _primal_score(self, misfit: Array, xi: float) -> Score:
        fronts = self.fronts
        triangle = Triangle(fronts, 1.0, xi, self.ratio * xi, PRECISE)
        (w,) = triangle.solve(misfit[None], None)
        energy = np.sum((misfit - fronts.design @ w) ** 2) + xi * np.sum((fronts.root @ w) ** 2)
        if self.ratio < math.inf:
            energy += self.ratio * xi * np.sum((fronts.constraints @ w) ** 2)
        return Score(float(energy), triangle.logdet - self.triangle.logdet - self.freedom * math.log(xi))

    def curve(self, misfit: Array) -> Curve:
        design, n = self.fronts.design, len(misfit)
        # Some twenty scores are wanted, each a factorisation of one matrix or the other.
        is_dual = n <= DUAL_LIMIT and n**3 < 200 * self.fronts.tree.flops + 3e7

        def score(xi: float) -> Score:
            try:
                if is_dual:
                    return self.gram.score(misfit, xi)
            except Unsuitable:
                pass
            return self._primal_score(misfit, xi)

        return Curve(
            score, self.gram.trace if is_dual else n * float(self.triangle.variances(design[:: n // 64 + 1]).mean())
        )


class FrontalFactor(Factor):
    name = "frontal"

    def __init__(self, fronts: Fronts, xi: float, nu: float, limit: float) -> None:
        self.fronts, self.design, self.xi, self.nu = fronts, fronts.design, xi, nu
        self.triangle = Triangle(fronts, 1.0, xi, nu, limit)

    def _may_feel(self, rounding: float) -> bool:
        """Whether a change in A'A of this relative size could outweigh xi."""
        return not self.triangle.is_cholesky and self.xi * self.fronts.penalty.floor < rounding * self.fronts.bounds[0]

    def solve(self, y: Array, b: Array | None) -> Array:
        w = self.triangle.solve(y, b)
        if self._may_feel(1e3 * EPS):  # rounding in A lets directions that the data cannot see take up the misfit
            shaken = self.design.copy()
            shaken.data *= EPS * np.random.default_rng(0).uniform(-1, 1, shaken.nnz)
            if (row_norms(self.triangle.inverse(times(y - apply(self.design, w), shaken))) > 1e-3 * row_norms(w)).any():
                raise Doubtful(w)
        return w

    def shift(self, b: Array) -> Array:
        if not self.triangle.is_cholesky:
            return super().shift(b)
        return self.triangle.solve(np.zeros((len(b), self.design.shape[0])), b, rough=True)

    def _precise(self) -> Triangle:
        if self.triangle.is_cholesky and self.triangle.condition > PRECISE:
            raise Unsuitable
        return self.triangle

    def variances(self, rows: Matrix) -> Array:
        values = self._precise().variances(rows)
        if self._may_feel(1e3 * EPS**2):  # so does rounding in the rows
            probe = np.random.default_rng(0).uniform(-1, 1, (1, self.fronts.size))
            if EPS**2 * self.fronts.bounds[0] * np.abs(self.triangle.inverse(probe)).max() > 1e-3:
                raise Doubtful(values)
        return values

    def logdet(self) -> float:
        if self.nu < math.inf:
            return self._precise().logdet
        return self.triangle.logdet - Triangle(self.fronts, 0.0, 1.0, math.inf, 0).logdet


class Unpenalised(FrontalFactor):
    """xi = 0. A vanishing xi stands in for it, and a second way takes over where the data leave w undetermined."""

    def __init__(self, fronts: Fronts, nu: float) -> None:
        scale = (fronts.bounds[0] or 1.0) / fronts.bounds[1]
        super().__init__(fronts, 1e-30 * scale, nu, 0)
        probe = np.random.default_rng(0).standard_normal((1, fronts.size))
        response = apply(fronts.root, self.triangle.inverse(smoothed(fronts.root, probe)))
        self.undetermined = bool(row_norms(response)[0] * self.xi > 1e-7 * math.sqrt(fronts.bounds[1]))
        if self.undetermined and nu == math.inf:
            self.prior = FrontalPrior(self._plain, math.inf)
            self.pseudo_inverse = scipy.linalg.pinvh(self.prior.gram.matrix, rtol=1e-13)

    @functools.cached_property
    def _plain(self) -> Fronts:
        """With L = I. What the data determine does not depend on L, and a steep L would hide part of it."""
        fronts = self.fronts
        return fronts if fronts.penalty.root is None else Fronts(fronts.design, fronts.penalty.without_norm())

    @functools.cached_property
    def _firm(self) -> Triangle:
        """At an xi that stands clear of the rounding in a row."""
        return Triangle(self._plain, 1.0, 1e-24 * (self.fronts.bounds[0] or 1.0), self.nu, 0)

    @functools.cached_property
    def _stacked(self) -> _native.Frontal:
        """All the rows become constraints, met in the least-squares sense."""
        fronts = self.fronts
        if self.nu < math.inf:
            size = math.sqrt(fronts.bounds[0] + self.nu * fronts.bounds[2]) or 1.0
            constraints = (fronts.constraints.data, math.sqrt(self.nu) / size, True)
        else:
            size, constraints = math.sqrt(fronts.bounds[0]) or 1.0, (fronts.unit_rows[1], 1.0, True)
        numbers = [(fronts.design.data, 1 / size, True), (fronts.root.data, 1.0, False), constraints]
        return fronts.tree.qr(numbers, (1e32 * math.sqrt(fronts.bounds[1]), _DEPENDENT, _FLUSH), None, get_threads())

    def solve(self, y: Array, b: Array | None) -> Array:
        if not self.undetermined:
            return self.triangle.solve(y, b)
        w = np.zeros((len(y), self.fronts.size))
        if self.nu == math.inf:
            w = w if b is None else self.prior.mean(b)
            for _ in range(3):
                w += self.prior.inverse(times((y - apply(self.design, w)) @ self.pseudo_inverse, self.design))
            if self._plain is self.fronts:
                return w
            y, b = apply(self.design, w), apply(self.fronts.constraints, w) * self.fronts.unit_rows[0]
            w = np.zeros_like(w)
        self._stacked.project((_sides(y, b), w), get_threads())
        self._stacked.backward(w, get_threads())
        return w

    def variances(self, rows: Matrix) -> Array:
        if not self.undetermined:
            return self.triangle.variances(rows)
        values = self._firm.variances(rows)
        return np.where(values * self._firm.weights[1] > 1e-10 * row_norms(csr(rows)) ** 2, np.inf, values)

    def logdet(self) -> float:
        return -math.inf if self.undetermined else super().logdet()


def frontal_cholesky(fronts: Fronts, xi: float, nu: float) -> Factor:
    factor = FrontalFactor(fronts, xi, nu, REFINABLE)
    if not factor.triangle.is_cholesky:
        raise Unsuitable
    return factor


def frontal_qr(fronts: Fronts, xi: float, nu: float) -> Factor:
    return Unpenalised(fronts, nu) if xi == 0 else FrontalFactor(fronts, xi, nu, 0)
