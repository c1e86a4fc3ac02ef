"""The Gauss-Newton Hessian in theta and z. Each run's own z is eliminated, and then the z that the runs share. That
leaves a small matrix in theta.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pilr._cached import cached_property
from pilr._threads import in_chunks
from pilr._types import TINY, Array

#: This share of the diagonal covers the rounding of a Gram matrix. If it does not, it grows by that factor.
JITTER = 1e-14
MORE_JITTER = 100
#: A Gram matrix is summed from parts of this many products, but from no more than that many.
GRAIN = 2**23
MOST_PARTS = 4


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
    def of(cls, jacobians: Iterable[Sequence[Array]], is_common: Array) -> "Gram":
        """From the rows of each run for each column."""
        own, common = np.flatnonzero(~is_common), np.flatnonzero(is_common)
        local, cross, rows = [], [], []
        for run in jacobians:
            p = run[0].shape[1] - len(is_common)
            mine = [J if not len(common) else J[:, np.append(np.arange(p), p + own)] for J in run]
            rows.append([J if len(common) == J.shape[1] else J[:, p + common] for J in run])
            local.append(list(map(gram, mine)))
            cross.append([a.T @ b for a, b in zip(mine, rows[-1])])
        shared = np.array([gram(np.vstack(column)) for column in zip(*rows)])
        return cls(np.swapaxes(local, 0, 1), np.swapaxes(cross, 0, 1), shared, own, common)

    def combined(self, variances: Array) -> "Gram":
        """The sum over the columns, weighted by their noise."""
        blocks = (one[0] / variances[0] if len(one) == 1 else np.tensordot(1 / variances, one, 1) for one in self[:3])
        return Gram(*blocks, self.own, self.common)  # type: ignore[call-arg]

    @property
    def unknowns(self) -> int:
        return self.local.shape[-1] - len(self.own)

    def split(self, x: Array) -> tuple[Array, Array]:
        """The local rows and the common ones."""
        p = self.unknowns
        return np.concatenate([x[:p], x[p + self.own]]), x[p + self.common]

    def diagonal(self) -> Array:
        """For each run, in the order of x. Each has an equal part of the common entries."""
        p, local = self.unknowns, self.local.diagonal(axis1=-2, axis2=-1)
        found = np.empty((*local.shape[:-1], local.shape[-1] + len(self.common)))
        found[..., :p], found[..., p + self.own] = local[..., :p], local[..., p:]
        found[..., p + self.common] = self.shared.diagonal(axis1=-2, axis2=-1)[..., None, :] / local.shape[-2]
        return found

    def squares(self, x: Array) -> Array:
        """|J x|^2 for each column, with a row of x for each run."""
        local, common = self.split(x.T)
        products = (self.local @ local.T[..., None])[..., 0] + 2 * self.cross @ common[:, 0]
        return np.sum(products * local.T, axis=(1, 2)) + self.shared @ common[:, 0] @ common[:, 0]

    def hessian(self, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> "Hessian":
        return Hessian(self, slots, precision, theta_precision, is_held)

    def add(self, k: int, left: Array, right: Array) -> None:
        """Adds left @ right.T to the matrix of run k."""
        (a, b), (c, d) = self.split(left), self.split(right)
        self.local[k] += a @ c.T
        self.cross[k] += a @ d.T
        self.shared[:] += b @ d.T


class Cholesky:
    """Of a positive definite matrix plus a `diagonal`, scaled so that its own is 1."""

    def __init__(self, matrix: Array, diagonal: Array | float = 0.0) -> None:
        if not np.isfinite(total := matrix.diagonal() + diagonal).all():
            raise np.linalg.LinAlgError("the Hessian overflows")
        self.scale = np.maximum(total, TINY) ** -0.5
        jitter, info = JITTER, 1
        while info and len(matrix):
            if jitter > 1:
                raise np.linalg.LinAlgError("the Hessian is not positive definite")
            scaled = matrix * self.scale
            scaled *= self.scale[:, None]
            np.fill_diagonal(scaled, 1 + jitter)
            self.lower, info = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True)
            jitter *= MORE_JITTER

    @property
    def logdet(self) -> float:
        return 2 * float(np.log(self.lower.diagonal() / self.scale).sum()) if len(self.scale) else 0.0

    def solve(self, b: Array) -> Array:
        if not b.size:
            return b
        scale = self.scale if b.ndim == 1 else self.scale[:, None]
        return scale * lapack.dpotrs(self.lower, scale * b, lower=True)[0]

    def root(self) -> Array:
        """C with C C' the inverse."""
        return lapack.dtrtri(self.lower, lower=True)[0].T * self.scale[:, None] if len(self.scale) else np.empty((0, 0))

    def spread(self, draws: Array) -> Array:
        """root() @ draws, for a vector."""
        return self.scale * lapack.dtrtrs(self.lower, draws, lower=True, trans=1)[0] if len(draws) else draws

    def inverse(self) -> Array:
        if not len(self.scale):
            return np.empty((0, 0))
        half = lapack.dpotri(self.lower, lower=True)[0]
        half *= self.scale
        half *= self.scale[:, None]
        whole = half.T + half
        np.fill_diagonal(whole, half.diagonal())
        return whole


class Hessian:
    """From the Gram matrix, and the precisions of z and of theta. Some unknowns may be held. Each run may have its own
    row of the first."""

    def __init__(self, grams: Gram, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> None:
        p = slots.shape[1]
        self.grams = grams
        self.slots = slots
        self.is_held = is_held
        self.own, self.common = grams.own, grams.common
        precision = np.broadcast_to(precision, (len(slots), precision.shape[-1]))
        self.factors = [Cholesky(local[p:, p:], own) for local, own in zip(grams.local, precision[:, grams.own])]
        #: How each run's own z follows its unknowns, and then the common z.
        self.couplings = [
            -factor.solve(np.hstack([local[p:, :p], cross[p:]]))
            for factor, local, cross in zip(self.factors, grams.local, grams.cross)
        ]
        self.schur, mixed = np.diag(theta_precision), np.zeros((len(theta_precision), len(grams.common)))
        shared = grams.shared
        for local, cross, own, coupling in zip(grams.local, grams.cross, slots, self.couplings):
            raised = JITTER * np.diag(local.diagonal()[:p])
            self.schur[np.ix_(own, own)] += local[:p, :p] + raised + local[:p, p:] @ coupling[:, :p]
            mixed[own] += cross[:p] + local[:p, p:] @ coupling[:, p:]
            shared = shared + cross[p:].T @ coupling[:, p:] if cross[p:].size else shared
        self.common_factor = Cholesky(shared, precision[0, grams.common])
        #: How the common z follows all of theta.
        self.drift = -self.common_factor.solve(mixed.T)
        if mixed.size:
            self.schur += mixed @ self.drift

    def _factor(self, is_held: Array) -> Cholesky:
        return Cholesky(self.schur[np.ix_(~is_held, ~is_held)])

    @cached_property
    def theta_factor(self) -> Cholesky:
        return self._factor(self.is_held)

    @property
    def logdet(self) -> float:
        return sum(factor.logdet for factor in [self.theta_factor, self.common_factor, *self.factors])

    @cached_property
    def theta_root(self) -> Array:
        """A root of theta's covariance."""
        root = np.zeros((len(self.is_held), np.count_nonzero(~self.is_held)))
        root[~self.is_held] = self.theta_factor.root()
        return root

    def _eliminated(self, by_z: Array) -> tuple[Array, Array]:
        """What the gradients in each run's z leave in its unknowns, and in the common z."""
        left = np.array([coupling.T @ gradient for coupling, gradient in zip(self.couplings, by_z[:, self.own])])
        p = self.slots.shape[1]
        return left[:, :p], np.sum(left[:, p:] + by_z[:, self.common], axis=0)

    def reduced(self, by_theta: Array, by_z: Array) -> Array:
        """The gradient in theta, once z has taken its step."""
        by_slots, by_common = self._eliminated(by_z)
        return by_theta + by_common @ self.drift + np.bincount(self.slots.ravel(), by_slots.ravel(), len(by_theta))

    def theta_step(self, by_theta: Array, by_z: Array, room: Array | None = None) -> Array:
        """The Newton step from these gradients. Unknowns that would leave their `room` stop at its ends."""
        side = -self.reduced(by_theta, by_z)
        step, is_held, factor = np.zeros(len(side)), self.is_held, self.theta_factor
        while True:
            step[~is_held] = factor.solve((side - self.schur[:, is_held] @ step[is_held])[~is_held])
            if room is None or not (is_out := (inside := step.clip(*room)) != step).any() or np.isnan(step).any():
                return step
            first = np.flatnonzero(is_out)[np.argmin(inside[is_out] / step[is_out])]
            step[first], is_held = inside[first], is_held | (np.arange(len(step)) == first)
            factor = self._factor(is_held)

    def moves(self, k: int, theta: Array, common: Array | float = 0.0, own: Array | float = 0.0) -> Array:
        """Those of run k's x, if theta moves so, and each part of z follows and then moves so much further."""
        p, common = self.slots.shape[1], self.drift @ theta + common
        x = np.empty((p + len(self.own) + len(self.common), *theta.shape[1:]))
        x[:p], x[p + self.common] = theta[self.slots[k]], common
        x[p + self.own] = self.couplings[k] @ np.concatenate([x[:p], common]) + own
        return x

    def z_step(self, by_z: Array, theta_step: Array) -> Array:
        """That of z, beside a given one of theta. Each may have columns."""
        common, p = -self.common_factor.solve(self._eliminated(by_z)[1]), self.slots.shape[1]
        runs = enumerate(zip(self.factors, by_z[:, self.own]))
        return np.array([self.moves(k, theta_step, common, -factor.solve(own))[p:] for k, (factor, own) in runs])

    def step(self, by_theta: Array, by_z: Array, room: Array | None = None) -> tuple[Array, Array]:
        theta_step = self.theta_step(by_theta, by_z, room)
        return theta_step, self.z_step(by_z, theta_step)

    def directions(self, k: int) -> Array:
        """Columns: how run k's x moves with each of its unknowns."""
        return self.moves(k, 1.0 * (np.arange(len(self.is_held))[:, None] == self.slots[k]))

    def covariances(self) -> tuple[Array, Iterable[tuple[Array, Array]]]:
        """In the blocks of a Gram: the shared one, and the local and the cross one of each run."""
        by_theta, shared = self.drift @ self.theta_root, self.common_factor.inverse()

        def of_run(k: int) -> tuple[Array, Array]:
            p, root = self.slots.shape[1], self.theta_root[self.slots[k]]
            follows, root = self.couplings[k][:, p:], np.vstack([root, self.couplings[k] @ np.vstack([root, by_theta])])
            local, cross = root @ root.T, root @ by_theta.T
            local[p:, p:] += self.factors[k].inverse()
            if follows.size:
                cross[p:] += (through := follows @ shared)
                local[p:, p:] += through @ follows.T
            return local, cross

        return shared + by_theta @ by_theta.T if by_theta.size else shared, map(of_run, range(len(self.slots)))
