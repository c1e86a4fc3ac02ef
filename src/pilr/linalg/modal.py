"""The reduced route for constant coefficients on periodic axes, with L = I.

An FFT across each level splits M into one banded matrix for each mode. The fit is solved in the n observations.
"""

import functools
import math

import numpy as np
import scipy.fft
from scipy.linalg import lapack

from pilr import _checks, _native
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.linalg.matrices import apply, csr, row_norms, times
from pilr.linalg.penalty import Penalty, Recurrence, Template, first_levels
from pilr.linalg.route import Curve, Factor, Gram, Prior, Unsuitable

_SPAN = 4


def _is_circulant(template: Template, shape: tuple[int, ...]) -> bool:
    """Whether each row is the first, moved round the periodic axes by its own index."""
    rows, _, width = template.shape
    if rows != width or (np.bincount(template.row, minlength=rows) != len(template.row) // rows).any():
        return False
    moved = np.subtract(np.unravel_index(template.place, shape), np.unravel_index(template.row, shape))
    offsets = (template.level * width + np.ravel_multi_index(tuple(moved), shape, mode="wrap")).reshape(rows, -1)
    order = np.argsort(offsets, axis=1)
    return all(
        (x == x[0]).all()
        for x in (np.take_along_axis(x.reshape(rows, -1), order, 1) for x in (offsets, template.value))
    )


class Modes:
    """The transforms of the constraints and of the observations, which serve every (xi, nu)."""

    def __init__(self, design: Matrix, penalty: Penalty) -> None:
        n = design.shape[0]
        if not (penalty.may_be_circulant and 0 < n * n <= 50 * penalty.size):
            raise Unsuitable
        if penalty.root is not None or penalty.recurrence is None:
            raise Unsuitable
        recurrence: Recurrence = penalty.recurrence
        self.recurrence, self.design, self.shape = recurrence, csr(design), recurrence.level_shape[1:]
        self.width = max(t.shape[1] for t in recurrence.constraints)
        if recurrence.shape[0] > 1 or not self.shape or self.width > _SPAN + 1:
            raise Unsuitable
        if not all(_is_circulant(t, self.shape) for t in recurrence.constraints):
            raise Unsuitable
        _checks.require_memory(
            8.0 * penalty.size * (self.width + 3) + 48 * n * n, "The reduced route", "use a coarser grid"
        )
        self.symbols = []
        for template in recurrence.constraints:
            first_row, own = np.zeros((self.width, template.shape[2])), template.row == 0
            first_row[template.level[own], template.place[own]] = template.value[own]
            self.symbols.append(np.ascontiguousarray(self.transform(first_row).conj().T) * math.sqrt(template.shape[2]))

        first, observed = first_levels(self.design, recurrence)
        span = max(observed.shape[1], self.width - 1)
        if span > _SPAN:
            raise Unsuitable
        self.order = np.argsort(-first, kind="stable")
        self.rank, self.first = np.argsort(self.order), first[self.order]
        rows = np.zeros((n, 2 if span <= 2 else _SPAN, math.prod(self.shape)))
        rows[self.rank[observed.row], observed.level, observed.place] = observed.value
        # A real transform keeps one of each conjugate pair, which must count twice.
        kept = np.arange(self.shape[-1] // 2 + 1)
        twice = np.broadcast_to((kept > 0) & (2 * kept < self.shape[-1]), (*self.shape[:-1], len(kept))).ravel()
        self.weights = np.ascontiguousarray(np.moveaxis(self.transform(rows).conj() * np.sqrt(1 + twice), -1, 0))

    def transform(self, levels: Array) -> Array:
        """The unitary FFT of the last dimension, which is one level."""
        axes, workers = range(-len(self.shape), 0), get_threads() if levels.size > 10**5 else 1
        cube = levels.reshape(*levels.shape[:-1], *self.shape)
        return scipy.fft.rfftn(cube, axes=axes, norm="ortho", workers=workers).reshape(*levels.shape[:-1], -1)

    def restore(self, modes: Array) -> Array:
        """w from an array (levels, modes)."""
        axes, workers = range(-len(self.shape), 0), get_threads() if modes.size > 10**5 else 1
        cube = modes.reshape(len(modes), *self.shape[:-1], -1)
        return self.recurrence.flat(scipy.fft.irfftn(cube, self.shape, axes, "ortho", True, workers))


class ModalPrior(Prior):
    def __init__(self, modes: Modes, ratio: float) -> None:
        self.modes, self.weight, self.freedom = modes, math.sqrt(ratio), modes.design.shape[1]
        if ratio == math.inf:  # a huge weight will do if no two rows of a mode can cancel
            sizes = np.abs(modes.symbols[0]).max(axis=1)
            if len(modes.symbols) > 1 or sizes.min() < 1e-8 * sizes.max():
                raise Unsuitable
            self.weight = 1e30 / sizes.max()
            self.freedom -= modes.recurrence.constraints[0].repeats * math.prod(modes.shape)
        self.bands, _ = self._factor(None)

    def _factor(self, b: Array | None) -> tuple[Array, Array]:
        modes, recurrence = self.modes, self.modes.recurrence
        sides = (
            [None] * len(modes.symbols)
            if b is None
            else [self.weight * modes.transform(s).T for s in recurrence.split(b)]
        )
        rows = [
            (self.weight * symbol, t.start, t.repeats, side)
            for symbol, t, side in zip(modes.symbols, recurrence.constraints, sides)
        ]
        bands = np.empty((len(modes.weights), recurrence.levels, modes.width), complex)
        return bands, _native.factor_modes(bands, rows, b is not None, get_threads())

    def mean(self, b: Array) -> Array:
        return np.array([self.modes.restore(self._factor(side)[1].T) for side in b])

    def inverse(self, vectors: Array) -> Array:
        out = np.empty_like(vectors)
        for k, vector in enumerate(vectors):
            x = np.ascontiguousarray(self.modes.transform(self.modes.recurrence.by_level(vector)))
            _native.solve_modes(self.bands, x, get_threads())
            out[k] = self.modes.restore(x)
        return out

    @functools.cached_property
    def gram(self) -> Gram:
        """For the observations in the order of their levels."""
        modes = self.modes
        gram = Gram(_native.gram_of_modes(self.bands, modes.weights, modes.first, get_threads()))
        if modes.width > 2:  # the covariance of a state of several levels can lose digits, so it is checked
            probe = np.cos(np.arange(len(modes.first)))
            direct = apply(modes.design, self.inverse(times(probe[None, modes.rank], modes.design)))[0, modes.order]
            if not np.abs(direct - gram.matrix @ probe).max() <= 1e-12 * gram.trace:
                raise Unsuitable
        return gram

    def curve(self, misfit: Array) -> Curve:
        return self.gram.curve(misfit[self.modes.order])


class ModalFactor(Factor):
    name = "reduced"

    def __init__(self, prior: ModalPrior, xi: float) -> None:
        self.prior, self.xi, self.design = prior, xi, prior.modes.design
        self.lower = prior.gram.cholesky(xi, 1e-8)

    def solve(self, y: Array, b: Array | None) -> Array:
        modes = self.prior.modes
        w = np.zeros((len(y), self.design.shape[1])) if b is None else self.prior.mean(b)
        left = y if b is None else y - apply(self.design, w)
        size, dual = np.maximum(row_norms(left), 1e-300), np.zeros_like(y)
        for _ in range(4):
            step = lapack.dpotrs(self.lower, left[:, modes.order].T, lower=True)[0].T[:, modes.rank]
            w += self.prior.inverse(times(step, self.design))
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
        inverse = np.tril(lapack.dtrtri(self.lower, lower=True)[0])
        return len(inverse) - self.xi * float(np.sum(inverse**2))
