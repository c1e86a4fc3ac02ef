"""Fits solved in the n observations, for a prior whose M^-1 is cheap."""

import functools
from abc import abstractmethod

import numpy as np
from scipy.linalg import blas, lapack

from pilr._threads import blas_threads
from pilr._types import Array, Matrix
from pilr.linalg.matrices import apply, row_norms, times
from pilr.linalg.route import Curve, Factor, Prior, Score, Unsuitable


class Gram:
    """K = A M^-1 A', which is n x n."""

    def __init__(self, matrix: Array) -> None:
        self.matrix, self.trace = matrix, float(np.trace(matrix))

    def cholesky(self, xi: float) -> Array:
        """The factor of K + xi I, unless xi is lost in K's rounding."""
        if not xi >= 1e-14 * self.trace:
            raise Unsuitable
        shifted = self.matrix.copy()
        shifted.flat[:: len(shifted) + 1] += xi
        with blas_threads(len(shifted) > 500):
            factor, failed = lapack.dpotrf(shifted.T, lower=True, clean=False, overwrite_a=True)
        if failed:
            raise Unsuitable
        return factor

    def score(self, misfit: Array, xi: float) -> Score:
        factor = self.cholesky(xi)
        whitened = blas.dtrsv(factor, misfit, lower=True)
        return Score(xi * float(whitened @ whitened), float(np.log(factor.diagonal() ** 2 / xi).sum()))


class DualPrior(Prior):
    design: Matrix

    @abstractmethod
    def kernel_matrix(self) -> Array:
        """K. Raises Unsuitable if there are too many observations for it to pay."""

    @functools.cached_property
    def gram(self) -> Gram:
        return Gram(self.kernel_matrix())

    def curve(self, misfit: Array) -> Curve:
        return Curve(functools.partial(self.gram.score, misfit), self.gram.trace)


class DualFactor(Factor):
    """Variances would be differences of far larger numbers, so they are left to the next route."""

    name = "reduced"

    def __init__(self, prior: DualPrior, xi: float) -> None:
        self.prior, self.xi, self.design = prior, xi, prior.design
        self.lower = prior.gram.cholesky(xi)

    def solve(self, y: Array, b: Array | None) -> Array:
        """Rounding in M^-1 falls on the directions of large prior variance, where the data correct it."""
        w = None if b is None else self.prior.mean(b)
        left = y if w is None else y - apply(self.design, w)
        size, dual = np.maximum(row_norms(left), 1e-300), np.zeros_like(y)
        for _ in range(8):
            step = lapack.dpotrs(self.lower, left.T, lower=True)[0].T
            change = self.prior.inverse(times(step, self.design))
            w = change if w is None else w + change
            dual += step
            left = y - apply(self.design, w) - self.xi * dual
            if np.max(row_norms(left) / size) <= 1e-11:
                return w
        raise Unsuitable

    def variances(self, rows: Matrix) -> Array:
        raise Unsuitable

    def logdet(self) -> float:
        raise Unsuitable

    def trace(self) -> float:
        if self.xi < 1e-12 * self.prior.gram.trace:
            raise Unsuitable
        inverse = np.tril(lapack.dtrtri(self.lower, lower=True)[0])
        return len(inverse) - self.xi * float(np.sum(inverse**2))
