"""Stand-ins for the Gram matrix and the Hessian where there are too many modes to form them: their diagonals in z."""

from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.inference.hessian.cholesky import Arrow, Cholesky, transposed
from pilr.inference.hessian.schur import Hessian

_NONE = np.empty(0, int)


class Diagonal(NamedTuple):
    """A matrix for each run, with the methods of a Cholesky."""

    entries: Array

    @property
    def logdet(self) -> float:
        return float(np.log(self.entries).sum())

    def solve(self, b: Array) -> Array:
        return b / (self.entries if b.ndim == self.entries.ndim else self.entries[..., None])


class DiagonalGram(NamedTuple):
    """As a Gram with no common entries. Each run's z `follows` its unknowns, and `local` is J'J along those moves."""

    local: Array  # (runs, unknowns, unknowns)
    entries: Array  # (runs, modes)
    follows: Array  # (runs, modes, unknowns), and never by column
    common: Array = _NONE

    def combined(self, variances: Array) -> "DiagonalGram":
        return DiagonalGram(
            np.tensordot(1 / variances, self.local, 1), np.tensordot(1 / variances, self.entries, 1), self.follows
        )

    def diagonal(self) -> Array:
        return np.concatenate([self.local.diagonal(axis1=-2, axis2=-1), self.entries], axis=-1)

    def squares(self, x: Array) -> Array:
        by_theta, by_z = np.split(x, [self.local.shape[-1]], axis=1)
        by_z = by_z - np.einsum("kmp,kp->km", self.follows, by_theta)
        return np.einsum("ckpq,kp,kq->c", self.local, by_theta, by_theta) + np.sum(self.entries * by_z**2, axis=(1, 2))

    def hessian(self, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> "DiagonalHessian":
        return DiagonalHessian(self, slots, precision, theta_precision, is_held)


class DiagonalHessian(Hessian):
    def __init__(
        self, grams: DiagonalGram, slots: Array, precision: Array, theta_precision: Array, is_held: Array
    ) -> None:
        self.grams, self.slots, self.is_held = grams, slots, is_held  # type: ignore[assignment]
        self.precision, self.theta_precision = np.broadcast_to(precision, grams.entries.shape), theta_precision
        self.own, self.common = np.arange(grams.entries.shape[1]), _NONE
        self.factors = Diagonal(grams.entries + self.precision)  # type: ignore[assignment]
        self.couplings = grams.follows
        self.common_factor, self.drift = Cholesky(np.empty((0, 0))), np.empty((0, len(is_held)))
        blocks = grams.local + transposed(grams.follows * self.precision[..., None]) @ grams.follows
        self.schur = Arrow(blocks, slots, theta_precision)
