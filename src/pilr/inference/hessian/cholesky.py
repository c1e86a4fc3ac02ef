"""Cholesky factors of a stack of matrices, and of the arrow matrix in the unknowns of many runs."""

import copy
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from pilr._types import TINY, Array, Matrix

#: This share of the diagonal covers the rounding of a Gram matrix. If it does not, it grows by that factor.
JITTER = 1e-14
MORE_JITTER = 100


def diagonals(matrices: Array) -> Array:
    """Those of a stack, as a view that can be written."""
    return np.einsum("...ii->...i", matrices)


def transposed(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2)


def _each(matrices: Array) -> Array:
    """A view of those in a stack, as LAPACK takes them; none if they are empty."""
    shape = (math.prod(matrices.shape[:-2]) if matrices.size else 0, *matrices.shape[-2:])
    return transposed(matrices.reshape(shape))


class Cholesky:
    """Of a positive definite matrix plus a `diagonal`, or of a stack of them, scaled so that its own diagonal is 1."""

    def __init__(self, matrices: Array, diagonal: Array | float = 0.0) -> None:
        if not np.isfinite(total := diagonals(matrices) + diagonal).all():
            raise np.linalg.LinAlgError("the Hessian overflows")
        self.scale = np.maximum(total, TINY)[..., None] ** -0.5
        jitter = JITTER
        while jitter <= 1:
            self._upper = np.multiply(matrices, self.scale, order="C")
            self._upper *= transposed(self.scale)
            diagonals(self._upper)[:] = 1 + jitter
            if not any(lapack.dpotrf(one, True, True, True)[1] for one in _each(self._upper)):
                return
            jitter *= MORE_JITTER
        raise np.linalg.LinAlgError("the Hessian is not positive definite")

    def __getitem__(self, k: int) -> "Cholesky":
        other = copy.copy(self)
        other.scale, other._upper = self.scale[k], self._upper[k]
        return other

    @property
    def logdet(self) -> float:
        """Their sum."""
        return 2 * float(np.log(diagonals(self._upper) / self.scale[..., 0]).sum())

    def solve(self, b: Array) -> Array:
        """For a vector or for columns beside each matrix."""
        x = np.multiply(
            transposed(self.scale), transposed(b) if b.ndim == self.scale.ndim else b[..., None, :], order="C"
        )
        for lower, side in zip(_each(self._upper), _each(x)):
            lapack.dpotrs(lower, side, True, True)
        x *= transposed(self.scale)
        return transposed(x) if b.ndim == self.scale.ndim else x[..., 0, :]

    def root(self) -> Array:
        """C with C C' the inverse."""
        root = self._upper.copy()
        for one in _each(root):
            lapack.dtrtri(one, True, False, True)
        root *= self.scale
        return root

    def inverse(self) -> Array:
        half = self._upper.copy()
        for one in _each(half):
            lapack.dpotri(one, True, True)
        half *= self.scale
        half *= transposed(self.scale)
        whole = transposed(half) + half
        diagonals(whole)[:] = diagonals(half)
        return whole

    def spread(self, draws: Array) -> Array:
        """root() @ draws, for a vector beside each matrix."""
        x = draws[..., None, :].astype(float)
        for lower, side in zip(_each(self._upper), _each(x)):
            side[:] = lapack.dtrtrs(lower, side, True, 1)[0]
        return self.scale[..., 0] * x[..., 0, :]


class Arrow(NamedTuple):
    """A symmetric matrix in theta: a `diagonal`, plus each run's block at its `slots`, plus a `dense` part if any."""

    blocks: Array
    slots: Array
    diagonal: Array
    dense: Array | None = None

    @property
    def is_own(self) -> Array:
        """For each place in a block, whether nothing but that block couples its unknown to others."""
        if len(self.slots) == 1 or self.dense is not None:
            return np.zeros(self.slots.shape[1], bool)
        return (np.bincount(self.slots.ravel())[self.slots] == 1).all(axis=0)

    def parts(self) -> tuple[Array, Array, Array, Array]:
        """The entries of theta that are shared, and each run's own. Then each block's rows for its own: in the columns
        of its own, and in the others."""
        is_own = self.is_own
        is_shared = np.ones(len(self.diagonal), bool)
        is_shared[own := self.slots[:, is_own]] = False
        rows = self.blocks[:, is_own]
        return np.flatnonzero(is_shared), own, rows[..., is_own], rows[..., ~is_own]

    def eliminated(self, shared: Array, updates: Array | float) -> Array:
        """In the shared entries, without the diagonal, and with an update to each block."""
        is_shared = ~self.is_own
        places, size = shared.searchsorted(self.slots[:, is_shared]), len(shared)
        blocks = self.blocks[:, is_shared][..., is_shared] + updates
        matrix = np.bincount((size * places[..., None] + places[:, None]).ravel(), blocks.ravel(), size * size)
        return matrix.reshape(size, size) + (0.0 if self.dense is None else self.dense)

    def __matmul__(self, x: Array) -> Array:
        by_run = np.bincount(self.slots.ravel(), (self.blocks @ x[self.slots, None]).ravel(), len(x))
        return by_run + self.diagonal * x + (0 if self.dense is None else self.dense @ x)

    def scaled(self, factors: Array) -> "Arrow":
        """On both sides."""
        own = factors[self.slots, None]
        dense = None if self.dense is None else self.dense * factors * factors[:, None]
        return Arrow(self.blocks * own * transposed(own), self.slots, self.diagonal * factors**2, dense)

    def toarray(self) -> Array:
        size = len(self.diagonal)
        whole = self._replace(dense=np.diag(self.diagonal) + (0 if self.dense is None else self.dense))
        return whole.eliminated(np.arange(size), 0.0)


class ArrowCholesky:
    """Of the rows and columns that are not held. Each run's own are eliminated first, so its cost is linear in the
    number of runs."""

    def __init__(self, arrow: Arrow, is_held: Array) -> None:
        self.is_free = ~is_held
        arrow = arrow.scaled(1.0 * self.is_free) if is_held.any() else arrow
        self.shared, self.own, inner, cross = arrow.parts()
        self.places = self.shared.searchsorted(arrow.slots[:, ~arrow.is_own])
        self.slots, diagonal = arrow.slots, arrow.diagonal + is_held
        self.inner = Cholesky(inner, diagonal[self.own])
        #: How each run's own entries follow the shared ones at its places.
        self.follows = -self.inner.solve(cross)
        self.outer = Cholesky(arrow.eliminated(self.shared, transposed(cross) @ self.follows), diagonal[self.shared])

    @property
    def logdet(self) -> float:
        return self.inner.logdet + self.outer.logdet

    def solve(self, b: Array) -> Array:
        """It is 0 where held."""
        x = b * self.is_free
        if not self.own.size:
            return self.outer.solve(x)
        left = np.bincount(self.places.ravel(), (x[self.own][:, None] @ self.follows).ravel(), len(self.shared))
        x[self.shared] = shared = self.outer.solve(x[self.shared] + left)
        x[self.own] = self.inner.solve(x[self.own]) + (self.follows @ shared[self.places, None])[..., 0]
        return x

    def rows(self) -> Array:
        """Those of a root of the inverse: in the columns of the shared entries, and then in those of the row's run."""
        outer, size = self.outer.root(), len(self.shared)
        rows = np.zeros((len(self.is_free), size + self.own.shape[1]))
        rows[self.shared, :size] = outer
        rows[self.own] = np.concatenate([self.follows @ outer[self.places], self.inner.root()], axis=2)
        return rows * self.is_free[:, None]

    def root(self) -> Matrix:
        """All of that root, in which each run has columns of its own."""
        rows, size = self.rows(), len(self.is_free)
        columns = np.zeros(rows.shape, int)
        columns[:, : len(self.shared)] = self.shared
        columns[self.own, len(self.shared) :] = self.own[:, None]
        root = sp.csr_array((rows.ravel(), columns.ravel(), rows.shape[1] * np.arange(size + 1)), (size, size))
        root.sum_duplicates()
        return root
