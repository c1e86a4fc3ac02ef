"""Ridge regression in a whitened basis B, with M^-1 = BB'. One SVD of AB serves every xi."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._threads import blas_threads, in_chunks
from pilr._types import EPS, Array, Matrix
from pilr.linalg.contract import Answer, Curve, Doubtful, Factor, Prior, Resolution, Score
from pilr.linalg.decompositions import Spectrum
from pilr.linalg.limits import LARGE_SQUARE
from pilr.linalg.matrices import apply, csr, row_norms
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need, Route

#: A singular value this far below the largest has about six digits left.
FAINT = 1e-10
#: The error that faint directions may cause: a fit needs six digits, and a variance or a determinant three.
FIT_ERROR = 1e-6
SPREAD_ERROR = 1e-3
#: A row with no more than this share outside what the data see, which is half the digits, lies inside it.
UNSEEN = 1e-8
#: Variances are summed over the columns of a root, once the rows are this share of the coefficients, and not few.
MANY_ROWS = 0.2
FEW_ROWS = 10_000
#: Threads take those columns in so many parts.
PARTS = 4


class BasisPrior(Prior):
    """A prior with a whitened basis of `dimension` vectors."""

    design: Matrix
    dimension: int
    #: log det M, for L = I.
    logdet = 0.0
    #: Whether B may shrink a direction so much that the SVD loses it, though the data see it well.
    is_graded: bool
    #: Entries of rows @ B that are held at once (16 MB).
    piece = 2**21

    @abstractmethod
    def whiten(self, rows: Matrix) -> Array:
        """rows @ B."""

    @abstractmethod
    def expand(self, z: Array) -> Array:
        """B times each vector."""

    def resolution(self, xi: float, w: Array, residuals: Array) -> Resolution:
        """As for a Factor."""
        return Resolution()

    def freedom(self) -> int:
        return self.dimension

    @cached_property
    def spectrum(self) -> Spectrum:
        """That of AB."""
        with blas_threads(min(self.design.shape[0], self.dimension) > LARGE_SQUARE):
            return Spectrum(self.whiten(self.design))


class BasisRoute(Route):
    """A route whose `prior` is a BasisPrior. That gives it all the rest."""

    form = "basis"

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        return RidgeCurve(self.kept_prior(problem, ratio), misfit)

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return Ridge(self.kept_prior(problem, need.ratio), need.xi)


class RidgeCurve(Curve):
    def __init__(self, prior: BasisPrior, misfit: Array) -> None:
        along, beside = prior.spectrum.split(misfit)
        self.squares = prior.spectrum.values**2
        self.along = along**2
        self.beside = float(beside)

    def score(self, xi: float) -> Score:
        energy = self.beside + float(self.along @ (xi / (self.squares + xi)))
        return Score(energy, float(np.log1p(self.squares / xi).sum()))

    def top(self) -> float:
        return float(self.squares.max(initial=0))


class Ridge(Factor):
    """Hands over where xi is too small to hide what the SVD has lost."""

    def __init__(self, prior: BasisPrior, xi: float) -> None:
        self.prior = prior
        self.xi = xi
        self.design = prior.design

    def _vouch(self, answer: Answer, misfit: Array | None = None) -> Answer:
        """Faint directions harm a fit only by the part of the data along them."""
        spectrum = self.prior.spectrum
        largest = spectrum.values.max(initial=0)
        if self.prior.is_graded and self.xi < (FAINT * largest) ** 2:
            clear = np.count_nonzero(spectrum.values > FAINT * largest)
            lost = EPS / max(math.sqrt(self.xi) / largest, EPS)
            if misfit is None:
                matters = lost > SPREAD_ERROR
            else:
                along, beside = spectrum.split(misfit)
                faint = np.sqrt(row_norms(along[:, clear:]) ** 2 + beside)
                matters = any(lost * faint > FIT_ERROR * row_norms(misfit))
            if matters and clear < min(self.design.shape[0], self.prior.dimension):
                raise Doubtful(answer, BasisRoute.form)
        return answer

    def coordinates(self, misfit: Array) -> Array:
        """The z that explains each row."""
        spectrum = self.prior.spectrum
        return (spectrum.along(misfit) * (spectrum.values / (spectrum.values**2 + self.xi))) @ spectrum.right

    def solve(self, y: Array, b: Array | None) -> Array:
        mean = None if b is None else self.prior.mean(b)
        misfit = y if mean is None else y - apply(self.design, mean)
        w = self.prior.expand(self.coordinates(misfit))
        return self._vouch(w if mean is None else w + mean, misfit)

    def variances(self, rows: Matrix) -> Array:
        values, right = self.prior.spectrum.values, self.prior.spectrum.right
        if self.xi > 0 and sp.issparse(rows) and rows.shape[0] > max(MANY_ROWS * rows.shape[1], FEW_ROWS):
            return self._vouch(self._variances_by_columns(rows))
        out = np.empty(rows.shape[0])
        step = max(self.prior.piece // max(self.prior.dimension, 1), 1)
        for a in range(0, len(out), step):
            whitened = self.prior.whiten(rows[a : a + step] if step < len(out) else rows)
            along = whitened @ right.T
            out[a : a + step] = along**2 @ (1 / (values**2 + self.xi))
            if len(values) < self.prior.dimension:  # directions that no observation sees
                unseen = row_norms(whitened - along @ right)
                if self.xi > 0:
                    out[a : a + step] += unseen**2 / self.xi
                else:
                    out[a : a + step][unseen > UNSEEN * row_norms(whitened)] = np.inf
        return self._vouch(out)

    def _rooted(self, z: Array) -> Array:
        """Each row times the symmetric root of H^-1, in the basis."""
        values, right = self.prior.spectrum.values, self.prior.spectrum.right
        along = z @ right.T
        seen = along / np.sqrt(values**2 + self.xi) @ right
        has_unseen = self.xi > 0 and len(values) < self.prior.dimension
        return seen + (z - along @ right) / math.sqrt(self.xi) if has_unseen else seen

    def _variances_by_columns(self, rows: Matrix) -> Array:
        """Rows that each read one coefficient, as at nodes, are applied once, to the sums."""
        root, step = self._rooted(np.eye(self.prior.spectrum.right.shape[1])), self.prior.piece // rows.shape[1] + 1
        is_selection = np.diff(csr(rows).indptr).max() <= 1
        parts, sums = np.array_split(root, PARTS), np.zeros((PARTS, rows.shape[is_selection.item()]))

        def add(first: int, last: int) -> None:
            for part, out in zip(parts[first:last], sums[first:last]):
                for a in range(0, len(part), step):
                    for column in self.prior.expand(part[a : a + step]):
                        values = column if is_selection else rows @ column
                        out += np.square(values, out=values)

        in_chunks(add, PARTS, 1)
        return rows.power(2) @ sums.sum(axis=0) if is_selection else sums.sum(axis=0)

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        right, step = self._rooted(self.prior.whiten(others)), max(self.prior.piece // max(self.prior.dimension, 1), 1)
        pieces = (self._rooted(self.prior.whiten(rows[a : a + step])) for a in range(0, rows.shape[0], step))
        return self._vouch(right @ right.T if rows is others else np.vstack([left @ right.T for left in pieces]))

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        normals = np.random.default_rng(seed).standard_normal((count, self.prior.spectrum.right.shape[1]))
        return self._vouch(self.prior.expand(self._rooted(normals)))

    def resolution(self, w: Array, residuals: Array) -> Resolution:
        return self.prior.resolution(self.xi, w, residuals)

    def logdet(self) -> float:
        values = self.prior.spectrum.values
        values = np.pad(values, (0, self.prior.dimension - len(values)))
        with np.errstate(divide="ignore"):
            return self._vouch(float(np.log(values**2 + self.xi).sum()) + self.prior.logdet)

    def trace(self) -> float:
        squares = self.prior.spectrum.values**2
        return self._vouch(float(np.sum(squares / (squares + self.xi))))
