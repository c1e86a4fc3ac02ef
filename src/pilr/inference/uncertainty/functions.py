"""The posterior of an unknown function, which is held in its modes however many coefficients it has."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.forward.functions import FunctionValue
from pilr.inference.problem.sampler import ADJOINT_COST, ENTRIES
from pilr.inference.spectrum import Spectrum
from pilr.inference.uncertainty.posterior import Band
from pilr.linalg.matrices import dense, row_norms, scaled

#: So many of the modes that were left out join the bands one by one. The rest add their variance at every place.
FURTHER = 256
#: A function is undetermined if it moves by this share of its size along a direction that nothing determines.
MOVED = 1e-3
#: The data barely determine it where they leave this share of its prior's variance, unless its standard deviation is
#: under that share of its size.
BARELY = 1 / 3
NEGLIGIBLE = 0.05


class FunctionPosterior:
    """Around its `value`, the amplitudes of its spectrum have this `root` of a covariance, and follow the directions
    that nothing determines by the `null` columns. Its hyperparameters have the `hyper_root`."""

    def __init__(
        self, spectrum: Spectrum, value: FunctionValue, root: Array, hyper_root: Array, null: Array, grid: Grid
    ) -> None:
        self.spectrum = spectrum
        self.value = value
        self.space = value.space
        self.is_undetermined = bool(np.abs(null).max(initial=0) > MOVED)
        further = spectrum.next_modes(FURTHER, [grid])
        self.modes = spectrum.modes._replace(indices=np.vstack([spectrum.modes.indices, further]))
        self.root = root
        listed = spectrum.mean_variances(self.modes.indices, hyper_root)
        self._further = np.sqrt(listed[len(root) :])
        box = spectrum.box(grid).reshape(-1, len(spectrum.axes))
        self._rest = max(spectrum.mean_variances(box[1:], hyper_root).sum() - listed[1:].sum(), 0)
        self._prior = float(spectrum.variances(box[1:], spectrum.hyper).sum())
        #: The latent change of each coefficient, under a change of size 1 that the conditions allow.
        self._unit = self.modes.size * self.space.constant
        if fixed := self.space.fixed:
            self._unit[fixed.touched] *= np.sqrt(fixed.left)

    def _latent_roots(self) -> Iterator[Array]:
        """Some columns at a time."""
        root = scipy.linalg.block_diag(self.root, np.diag(self._further))
        batch = max(ENTRIES // self.space.basis.size, 1)
        for first in range(0, root.shape[1], batch):
            yield self.value.latent_changes(self.modes, root[:, first : first + batch])

    def _latent_std(self, rows: Matrix) -> Array:
        """That of rows @ latent, by rows or by columns."""
        count, kept = rows.shape[0], len(self.root)
        squares = self._rest * (rows @ self._unit) ** 2
        if ADJOINT_COST * count < len(self.modes.indices) and count * rows.shape[1] <= ENTRIES:
            slopes = self.value.latent_transposed(self.modes, dense(rows).T).T
            return np.sqrt(
                squares + row_norms(slopes[:, :kept] @ self.root) ** 2 + slopes[:, kept:] ** 2 @ self._further**2
            )
        for root in self._latent_roots():
            batch = max(ENTRIES // root.shape[1], 1)
            for first in range(0, count, batch):
                squares[first : first + batch] += row_norms(rows[first : first + batch] @ root) ** 2
        return np.sqrt(squares)

    def std(self, design: Matrix) -> Array:
        """That of design @ coefficients."""
        if self.is_undetermined:
            return np.full(design.shape[0], np.inf)
        return self._latent_std(scaled(design, None, self.value.slopes))

    def shift(self, change: Array) -> float:
        """The largest that this change of its coefficients makes, in standard errors and with its sign."""
        sample = self.space.sample
        errors = self.std(sample)
        shifts = sample @ change / np.where(errors > NEGLIGIBLE**2 * errors.max(), errors, np.inf)
        return float(shifts[np.abs(shifts).argmax()])

    def is_unresolved(self) -> Array:
        """Whether the data barely determine it, at each point of its space's sample."""
        sample = self.space.sample
        std, unit = self._latent_std(sample), np.abs(sample @ self._unit)
        return (std > max(math.sqrt(BARELY * self._prior), NEGLIGIBLE) * unit) & (unit > 0)

    def roots(self) -> tuple[Array, Array, Array]:
        """Of the coefficients' covariance: the columns of `root`, those that are this function's alone, and the
        deviation that each coefficient has besides."""
        shape = self.space.basis.size, self.root.shape[1] + len(self._further)
        _checks.require_memory(2 * 8.0 * math.prod(shape), f"The errors of {self.spectrum.name!r}", "call params_std_")
        whole = self.value.slopes[:, None] * np.hstack(list(self._latent_roots()))
        shared, own = np.hsplit(whole, [self.root.shape[1]])
        return shared, own, math.sqrt(self._rest) * self.value.slopes * self._unit

    @property
    def band(self) -> Band:
        return _ModalBand(self)


class _ModalBand(Band):
    """It forms its coefficients only if they are read."""

    def __init__(self, posterior: FunctionPosterior) -> None:
        self.basis = posterior.space.basis
        self._posterior = posterior

    @cached_property
    def coefficients(self) -> Array:  # type: ignore[override]
        root = np.column_stack(self._posterior.roots())
        return root + np.inf if self._posterior.is_undetermined else root

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        design, shape = self.design(*args, **kwargs)
        return self._posterior.std(design).reshape(shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Band(self.basis, self.coefficients).__reduce__()
