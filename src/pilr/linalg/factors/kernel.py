"""Fits solved in the n observations, through the kernel matrix K = A M^-1 A', for a prior whose M^-1 is cheap."""

from abc import abstractmethod

import numpy as np
from scipy.linalg import blas, lapack

from pilr._cached import cached_property
from pilr._threads import blas_threads
from pilr._types import TINY, Array, Matrix
from pilr.linalg.contract import Curve, Factor, Prior, Score, Unsuitable
from pilr.linalg.limits import KERNEL_PAYS, LARGE_SQUARE
from pilr.linalg.matrices import apply, row_norms, times
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need, Route, Task

#: The least xi, as a share of K's trace, that stands clear of K's rounding; and the least that leaves the trace of the
#: hat matrix, which is a difference, four digits.
LEAST_XI = 1e-14
LEAST_XI_FOR_TRACE = 1e-12
#: A solve is corrected until it leaves this share of the data. Each correction gains two digits at least.
SETTLED = 1e-11
CORRECTIONS = 8

_LOST = "xi is lost in the rounding of the kernel matrix"


class Gram:
    """K, which is n x n."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix
        self.trace = float(np.trace(matrix))

    def cholesky(self, xi: float) -> Array:
        """The factor of K + xi I."""
        if not xi >= LEAST_XI * self.trace:
            raise Unsuitable(_LOST, KernelRoute.form)
        shifted = self.matrix.copy()
        shifted.flat[:: len(shifted) + 1] += xi
        with blas_threads(len(shifted) > LARGE_SQUARE):
            factor, failed = lapack.dpotrf(shifted.T, lower=True, clean=False, overwrite_a=True)
        if failed:
            raise Unsuitable("rounding makes its kernel matrix indefinite")
        return factor


class KernelPrior(Prior):
    """A prior that can form K."""

    design: Matrix

    @abstractmethod
    def kernel_matrix(self) -> Array:
        """K."""

    @cached_property
    def gram(self) -> Gram:
        return Gram(self.kernel_matrix())


class KernelRoute(Route):
    """A route whose `prior` is a KernelPrior. Variances would be differences of far larger numbers, so it has none."""

    form = "kernel"
    tasks = frozenset({Task.PRIOR, Task.SCORES, Task.FIT})

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        return KernelCurve(self.kept_prior(problem, ratio).gram, misfit)

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return KernelFactor(self.kept_prior(problem, need.ratio), need.xi)


def kernel_obstacle(problem: LeastSquares, need: Need, pays: float = KERNEL_PAYS) -> str | None:
    """Why K cannot serve this need, if it cannot."""
    if need.xi == 0:
        return "xi is 0"
    if need.task is not Task.PRIOR and not 0 < problem.rows**2 <= pays * problem.size:
        return f"a kernel matrix of {problem.rows} observations does not pay"
    return None


class KernelCurve(Curve):
    def __init__(self, gram: Gram, misfit: Array) -> None:
        self.gram = gram
        self.misfit = misfit

    def score(self, xi: float) -> Score:
        factor = self.gram.cholesky(xi)
        whitened = blas.dtrsv(factor, self.misfit, lower=True)
        return Score(xi * float(whitened @ whitened), float(np.log(factor.diagonal() ** 2 / xi).sum()))

    def top(self) -> float:
        return self.gram.trace


class KernelFactor(Factor):
    def __init__(self, prior: KernelPrior, xi: float) -> None:
        self.prior = prior
        self.xi = xi
        self.design = prior.design
        self.lower = prior.gram.cholesky(xi)

    def solve(self, y: Array, b: Array | None) -> Array:
        """Rounding in M^-1 falls on the directions of large prior variance, where the data correct it."""
        w = None if b is None else self.prior.mean(b)
        left = y if w is None else y - apply(self.design, w)
        size = np.maximum(row_norms(left), TINY)
        dual = np.zeros_like(y)
        for _ in range(CORRECTIONS):
            step = lapack.dpotrs(self.lower, left.T, lower=True)[0].T
            change = self.prior.inverse(times(step, self.design))
            w = change if w is None else w + change
            dual += step
            left = y - apply(self.design, w) - self.xi * dual
            if np.max(row_norms(left) / size) <= SETTLED:
                return w
        raise Unsuitable("corrections through the kernel matrix do not settle", KernelRoute.form)

    def trace(self) -> float:
        if self.xi < LEAST_XI_FOR_TRACE * self.prior.gram.trace:
            raise Unsuitable(_LOST, KernelRoute.form)
        inverse = np.tril(lapack.dtrtri(self.lower, lower=True)[0])
        return len(inverse) - self.xi * float(np.sum(inverse**2))
