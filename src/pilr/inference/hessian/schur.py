"""The Gauss-Newton Hessian in theta and z. Each run's own z is eliminated, and then the z that the runs share. That
leaves an arrow matrix in theta. Arrays have an axis for the runs, and x has a row of unknowns and z for each.
"""

from typing import NamedTuple

import numpy as np

from pilr._cached import cached_property
from pilr._threads import in_chunks
from pilr._types import Array
from pilr.inference.hessian.cholesky import JITTER, Arrow, ArrowCholesky, Cholesky, diagonals, transposed
from pilr.linalg.matrices import row_norms

#: A Gram matrix is summed from parts of this many products, but from no more than that many.
GRAIN = 2**23
MOST_PARTS = 4
#: An active set may cycle, so after this many rounds it only grows.
RELEASES = 10


def gram(J: Array) -> Array:
    """J'J, on threads. The parts depend on the size alone."""
    if (count := min(J.size * J.shape[1] // GRAIN, MOST_PARTS)) < 2:
        return J.T @ J
    parts = np.array_split(J, count)
    found = np.empty((count, J.shape[1], J.shape[1]))

    def multiply(first: int, last: int) -> None:
        for part, product in zip(parts[first:last], found[first:last]):
            np.matmul(part.T, part, out=product)

    in_chunks(multiply, count, 1)
    return found.sum(axis=0)


class Gram(NamedTuple):
    """J'J of all the runs. A run's `local` entries of x are its unknowns and the `own` entries of z. The block of the
    `common` entries is summed over the runs. A first axis, if there is one, is for the columns of y."""

    local: Array  # (runs, local, local)
    cross: Array  # (runs, local, common)
    shared: Array  # (common, common)
    own: Array
    common: Array

    @classmethod
    def of(cls, J: Array, cuts: Array, is_common: Array) -> "Gram":
        """Each run has a row of `cuts`, between which are the rows of J for each column of y."""
        own, common, p = np.flatnonzero(~is_common), np.flatnonzero(is_common), J.shape[1] - len(is_common)
        mine = J[:, np.append(np.arange(p), p + own)] if len(common) else J
        theirs = J if len(common) == J.shape[1] else J[:, p + common]
        spans = [list(map(slice, *ends)) for ends in zip(cuts.T.tolist(), cuts.T[1:].tolist())]
        local = np.array([[gram(mine[rows]) for rows in column] for column in spans])
        if not len(common):
            return cls(local, local[..., :0], np.empty((len(spans), 0, 0)), own, common)
        cross = np.array([[mine[rows].T @ theirs[rows] for rows in column] for column in spans])
        by_column = [theirs] if len(spans) == 1 else (np.vstack([theirs[rows] for rows in column]) for column in spans)
        return cls(local, cross, np.array(list(map(gram, by_column))), own, common)

    def combined(self, variances: Array) -> "Gram":
        """The sum over the columns, weighted by their noise."""
        blocks = ((1 / variances @ one.reshape(len(one), one[0].size)).reshape(one.shape[1:]) for one in self[:3])
        return Gram(*blocks, self.own, self.common)  # type: ignore[call-arg]

    @property
    def unknowns(self) -> int:
        return self.local.shape[-1] - len(self.own)

    def split(self, x: Array) -> tuple[Array, Array]:
        """The local entries of each run, and the common ones."""
        p = self.unknowns
        return np.concatenate([x[:, :p], x[:, p + self.own]], axis=1), x[:, p + self.common]

    def diagonal(self) -> Array:
        """For each run, in the order of x. Each has an equal part of the common entries."""
        p, local = self.unknowns, diagonals(self.local)
        found = np.empty((*local.shape[:-1], local.shape[-1] + len(self.common)))
        found[..., :p], found[..., p + self.own] = local[..., :p], local[..., p:]
        found[..., p + self.common] = diagonals(self.shared)[..., None, :] / local.shape[-2]
        return found

    def squares(self, x: Array) -> Array:
        """|J x|^2 for each column."""
        local, (common, *_) = self.split(x)
        products = (self.local @ local[..., None])[..., 0] + 2 * self.cross @ common
        return np.sum(products * local, axis=(1, 2)) + self.shared @ common @ common

    def hessian(self, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> "Hessian":
        return Hessian(self, slots, precision, theta_precision, is_held)

    def add(self, left: Array, right: Array) -> None:
        """Adds left @ right.T to the matrix of each run."""
        (a, b), (c, d) = self.split(left), self.split(right)
        self.local[:] += a @ transposed(c)
        self.cross[:] += a @ transposed(d)
        self.shared[:] += np.tensordot(b, d, ((0, 2), (0, 2)))


class Hessian:
    """From the Gram matrix, and the precisions of z and of theta. Some unknowns may be held. Each run may have its own
    row of the first."""

    def __init__(self, grams: Gram, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> None:
        self.grams, self.slots, self.is_held = grams, slots, is_held
        (local, cross, shared, self.own, self.common), p = grams, slots.shape[1]
        self.factors = Cholesky(local[:, p:, p:], precision[..., self.own])
        #: How each run's own z follows its unknowns, and then the common z.
        self.couplings = -self.factors.solve(np.concatenate([local[:, p:, :p], cross[:, p:]], axis=2))
        through = local[:, :p, p:] @ self.couplings
        blocks = local[:, :p, :p] * (1 + JITTER * np.eye(p)) + through[..., :p]
        mixed = np.zeros((len(theta_precision), len(self.common)))
        if shared.size:
            np.add.at(mixed, slots, cross[:, :p] + through[..., p:])
            shared = shared + np.tensordot(cross[:, p:], self.couplings[..., p:], ((0, 1), (0, 1)))
        self.common_factor = Cholesky(shared, np.atleast_2d(precision)[0, self.common])
        #: How the common z follows all of theta.
        self.drift = -self.common_factor.solve(mixed.T)
        self.schur = Arrow(blocks, slots, theta_precision, mixed @ self.drift if mixed.size else None)

    @cached_property
    def theta_factor(self) -> ArrowCholesky:
        return ArrowCholesky(self.schur, self.is_held)

    @property
    def logdet(self) -> float:
        return self.theta_factor.logdet + self.common_factor.logdet + self.factors.logdet

    @cached_property
    def theta_root(self) -> Array:
        """A dense root of theta's covariance."""
        return self.theta_factor.root().toarray()

    @cached_property
    def theta_errors(self) -> Array:
        return row_norms(self.theta_factor.rows())

    def _eliminated(self, by_z: Array) -> tuple[Array, Array]:
        """What the gradients in each run's z leave in its unknowns, and in the common z. They may have columns."""
        left, p = np.einsum("koj,ko...->kj...", self.couplings, by_z[:, self.own]), self.slots.shape[1]
        return left[:, :p], np.sum(left[:, p:] + by_z[:, self.common], axis=0)

    def reduced(self, by_theta: Array, by_z: Array) -> Array:
        """The gradient in theta, once z has taken its step."""
        by_slots, by_common = self._eliminated(by_z)
        return by_theta + by_common @ self.drift + np.bincount(self.slots.ravel(), by_slots.ravel(), len(by_theta))

    def theta_step(self, by_theta: Array, by_z: Array, step_bounds: Array | None = None) -> Array:
        """The Newton step from these gradients, with the unknowns kept in their `step_bounds` by an active set. Those
        that would leave it stop at its ends, and are let go again if they pull inwards."""
        side, is_stopped = -self.reduced(by_theta, by_z), np.zeros(len(by_theta), bool)
        step = self.theta_factor.solve(side)
        is_let_go, rounds = is_stopped, 0
        while (
            step_bounds is not None
            and ((is_out := np.abs((inside := step.clip(*step_bounds)) - step) > 0) | is_let_go).any()
        ):
            is_stopped = (is_stopped | is_out) & ~is_let_go
            step = inside * is_stopped
            step += ArrowCholesky(self.schur, self.is_held | is_stopped).solve(side - self.schur @ step)
            is_inwards = np.where(side > self.schur @ step, step < step_bounds[1], step > step_bounds[0])
            is_let_go = is_stopped & is_inwards & ((rounds := rounds + 1) < RELEASES)
        return step

    def _moves(self, unknowns: Array, common: Array, own: Array | float) -> Array:
        """Columns of moves of each run's x, from those of its unknowns and of the common z."""
        p = self.slots.shape[1]
        x = np.empty((len(unknowns), p + len(self.own) + len(self.common), unknowns.shape[2]))
        x[:, :p], x[:, p + self.common] = unknowns, common
        x[:, p + self.own] = self.couplings[..., :p] @ unknowns + self.couplings[..., p:] @ common + own
        return x

    def moves(self, theta: Array, common: Array | float = 0.0, own: Array | float = 0.0) -> Array:
        """The same if theta makes these columns of moves, and each part of z follows and then moves so much further."""
        return self._moves(theta[self.slots], self.drift @ theta + common, own)

    def z_step(self, by_z: Array, theta_step: Array) -> Array:
        """That of z, beside a given one of theta. Each may have columns."""
        if theta_step.ndim == 1:
            return self.z_step(by_z[..., None], theta_step[:, None])[..., 0]
        common = -self.common_factor.solve(self._eliminated(by_z)[1]) if len(self.common) else 0.0
        return self.moves(theta_step, common, -self.factors.solve(by_z[:, self.own]))[:, self.slots.shape[1] :]

    def step(self, by_theta: Array, by_z: Array, step_bounds: Array | None = None) -> tuple[Array, Array]:
        theta_step = self.theta_step(by_theta, by_z, step_bounds)
        return theta_step, self.z_step(by_z, theta_step)

    def directions(self) -> Array:
        """Columns: how each run's x moves with each of its unknowns that is not held."""
        is_free = ~self.is_held[self.slots][:, None]
        return self._moves(
            np.eye(self.slots.shape[1]) * is_free, self.drift[:, self.slots].swapaxes(0, 1) * is_free, 0.0
        )

    def covariances(self) -> tuple[Array, Array, Array]:
        """In the local, cross and shared blocks of a Gram."""
        rows, p, shared = self.theta_factor.rows(), self.slots.shape[1], self.common_factor.inverse()
        by_theta, follows = self.drift @ rows, self.couplings[..., p:]
        roots = np.concatenate(
            [rows[self.slots], self.couplings[..., :p] @ rows[self.slots] + follows @ by_theta], axis=1
        )
        local, cross = roots @ transposed(roots), roots @ by_theta.T
        local[:, p:, p:] += self.factors.inverse()
        if follows.size:
            cross[:, p:] += (through := follows @ shared)
            local[:, p:, p:] += through @ transposed(follows)
        return local, cross, shared + by_theta @ by_theta.T if by_theta.size else shared
