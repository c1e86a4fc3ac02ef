"""Ridge regression in a whitened basis B, with M^-1 = BB'. One SVD of AB serves every xi."""

import functools
import math
from abc import abstractmethod

import numpy as np

from pilr._threads import blas_threads
from pilr._types import EPS, Array, Matrix
from pilr.linalg.matrices import apply, row_norms, svd
from pilr.linalg.route import Answer, Curve, Doubtful, Factor, Prior, Score

#: A singular value this far below the largest has about six digits left.
FAINT = 1e-10


class Subspace(Prior):
    name: str
    design: Matrix
    #: log det M, for L = I.
    logdet = 0.0
    #: Whether B may shrink a direction so much that the SVD loses it, though the data see it well.
    is_graded: bool

    @abstractmethod
    def whiten(self, rows: Matrix) -> Array:
        """rows @ B."""

    @abstractmethod
    def expand(self, z: Array) -> Array:
        """B times each vector."""

    @functools.cached_property
    def spectrum(self) -> tuple[Array, Array, Array]:
        with blas_threads(self.design.shape[0] * self.freedom > 300_000):
            left, values, right = svd(self.whiten(self.design))
        kept = values > 4 * EPS * math.sqrt(max(len(left), self.freedom)) * values.max(initial=0)
        return left[:, kept], values[kept], right[kept]

    def curve(self, misfit: Array) -> Curve:
        left, values, _ = self.spectrum
        along = misfit @ left
        beside, squares = float(np.sum((misfit - left @ along) ** 2)), values**2

        def score(xi: float) -> Score:
            return Score(beside + float(along**2 @ (xi / (squares + xi))), float(np.log1p(squares / xi).sum()))

        return Curve(score, float(squares.max(initial=0)))


class Ridge(Factor):
    """Hands over where xi is too small to hide what the SVD has lost."""

    def __init__(self, prior: Subspace, xi: float) -> None:
        self.prior, self.xi, self.name, self.design = prior, xi, prior.name, prior.design

    def _vouch(self, answer: Answer, misfit: Array | None = None) -> Answer:
        """A fit needs six digits, but faint directions harm only the part of the data along them. Others need three."""
        left, values, _ = self.prior.spectrum
        largest = values.max(initial=0)
        if self.prior.is_graded and self.xi < (FAINT * largest) ** 2:
            clear, lost = left[:, values > FAINT * largest], EPS / max(math.sqrt(self.xi) / largest, EPS)
            if misfit is None:
                matters = lost > 1e-3
            else:
                matters = any(lost * row_norms(misfit - misfit @ clear @ clear.T) > 1e-6 * row_norms(misfit))
            if matters and clear.shape[1] < min(len(left), self.prior.freedom):
                raise Doubtful(answer)
        return answer

    def solve(self, y: Array, b: Array | None) -> Array:
        left, values, right = self.prior.spectrum
        mean = None if b is None else self.prior.mean(b)
        misfit = y if mean is None else y - apply(self.design, mean)
        w = self.prior.expand((misfit @ left * (values / (values**2 + self.xi))) @ right)
        return self._vouch(w if mean is None else w + mean, misfit)

    def variances(self, rows: Matrix) -> Array:
        _, values, right = self.prior.spectrum
        out, step = np.empty(rows.shape[0]), max(2**21 // max(self.prior.freedom, 1), 1)
        for a in range(0, len(out), step):
            whitened = self.prior.whiten(rows[a : a + step])
            along = whitened @ right.T
            out[a : a + step] = along**2 @ (1 / (values**2 + self.xi))
            if len(values) < self.prior.freedom:  # directions that no observation sees
                unseen = row_norms(whitened - along @ right)
                if self.xi > 0:
                    out[a : a + step] += unseen**2 / self.xi
                else:
                    out[a : a + step][unseen > 1e-8 * row_norms(whitened)] = np.inf
        return self._vouch(out)

    def logdet(self) -> float:
        values = np.pad(self.prior.spectrum[1], (0, self.prior.freedom - len(self.prior.spectrum[1])))
        with np.errstate(divide="ignore"):
            return self._vouch(float(np.log(values**2 + self.xi).sum()) + self.prior.logdet)

    def trace(self) -> float:
        squares = self.prior.spectrum[1] ** 2
        return self._vouch(float(np.sum(squares / (squares + self.xi))))
