"""The routes for any sparse problem: nested dissection, and then Cholesky or QR on the tree of fronts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from pilr._types import Array
from pilr.linalg.contract import Curve, Factor, Prior, Score, Unsuitable, remembered
from pilr.linalg.factors.frontal import CholeskyFactor, FrontalPrior, LeastNormFactor, QRFactor
from pilr.linalg.factors.kernel import KernelCurve, KernelRoute
from pilr.linalg.factors.triangle import QR, Cholesky, Fronts, Triangle, tree_seconds
from pilr.linalg.limits import BENIGN, PRECISE
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need, Route, Task, priors

#: The QR does about this many times the arithmetic of Cholesky.
QR_OVER_CHOLESKY = 10
#: Past this many observations their kernel matrix is too large to keep.
KERNEL_ROWS = 3000
#: Its Cholesky factor is the cheaper score while n^3 is under this many times the flops of the sparse one, which run
#: far slower, plus the flops that fit into that factor's fixed costs.
DENSE_SPEEDUP = 200
FIXED_FLOPS = 3e7
#: The prior variances of this many observations tell the size of the kernel matrix.
SAMPLED_ROWS = 64

_DENSE = "the problem is dense"


def _fronts(problem: LeastSquares) -> Fronts:
    return remembered(problem.shared, "fronts", lambda: Fronts(problem.design, problem.penalty))


def _prior(problem: LeastSquares, ratio: float) -> FrontalPrior:
    """Scores may take one factorisation for the prior and the other with the data."""
    return priors((FrontalCholesky(), FrontalQR()), problem, ratio).ask(Task.PRIOR, lambda prior: prior)[0]


class _FactoredCurve(Curve):
    """Each score is a factorisation, which `triangle` makes from (xi, nu)."""

    def __init__(
        self, problem: LeastSquares, ratio: float, misfit: Array, triangle: Callable[[float, float], Triangle]
    ) -> None:
        self.fronts = _fronts(problem)
        self.prior = _prior(problem, ratio).triangle
        self.ratio = ratio
        self.misfit = misfit
        self.triangle = triangle

    def score(self, xi: float) -> Score:
        fronts = self.fronts
        triangle = self.triangle(xi, self.ratio * xi)
        (w,) = triangle.solve(self.misfit[None], None)
        energy = np.sum((self.misfit - fronts.design @ w) ** 2) + xi * np.sum((fronts.root @ w) ** 2)
        if self.ratio < math.inf:
            energy += self.ratio * xi * np.sum((fronts.constraints @ w) ** 2)
        return Score(float(energy), triangle.logdet - self.prior.logdet - self.prior.freedom * math.log(xi))

    def top(self) -> float:
        n = len(self.misfit)
        return n * float(self.prior.variances(self.fronts.design[:: n // SAMPLED_ROWS + 1]).mean())


class FrontalKernel(Route):
    """One sparse factor of the prior, and then a dense n x n Cholesky for each score."""

    name = "frontal-kernel"
    family = "frontal"
    form = KernelRoute.form
    tasks = frozenset({Task.SCORES})

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return _DENSE
        if problem.rows > KERNEL_ROWS:
            return f"a kernel matrix of {problem.rows} observations does not pay"
        # This is for all the scores, and ties with one score of the next route that suits.
        return tree_seconds(problem, QR_OVER_CHOLESKY if need.ratio == math.inf else 1)

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        if problem.rows**3 >= DENSE_SPEEDUP * _fronts(problem).for_prior.tree.flops + FIXED_FLOPS:
            raise Unsuitable("the sparse factor is cheaper than that of the kernel matrix")
        return KernelCurve(_prior(problem, ratio).gram, misfit)


class FrontalCholesky(Route):
    """The normal equations, where they are proved or measured to be well enough conditioned."""

    name = "frontal-cholesky"
    family = "frontal"
    form = "triangle"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return _DENSE
        if need.xi == 0:
            return "xi is 0"
        return "nu is infinite" if need.nu == math.inf else tree_seconds(problem, 1)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return FrontalPrior(_fronts(problem).design, Cholesky(_fronts(problem), 1.0, ratio, BENIGN, with_data=False))

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        return _FactoredCurve(problem, ratio, misfit, functools.partial(Cholesky, _fronts(problem), limit=PRECISE))

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return CholeskyFactor(_fronts(problem), need.xi, need.nu)


class FrontalQR(Route):
    """Each front resolves its constraints first, with column pivoting, so any nu is safe."""

    name = "frontal-qr"
    family = "frontal"
    form = "triangle"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return _DENSE
        return "xi is 0" if need.xi == 0 else tree_seconds(problem, QR_OVER_CHOLESKY)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        return FrontalPrior(_fronts(problem).design, QR(_fronts(problem), 1.0, ratio, with_data=False))

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        return _FactoredCurve(problem, ratio, misfit, functools.partial(QR, _fronts(problem)))

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return QRFactor(_fronts(problem), need.xi, need.nu)


class FrontalLeastNorm(Route):
    """The QR at xi = 0, which may take up to three factorisations."""

    name = "frontal-least-norm"
    family = "frontal"
    form = "triangle"
    tasks = frozenset({Task.FIT, Task.SPREAD})

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return _DENSE
        return "xi is not 0" if need.xi else tree_seconds(problem, 3 * QR_OVER_CHOLESKY)

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return LeastNormFactor(_fronts(problem), need.nu)
