"""The Gauss-Newton Hessian in theta and z. Eliminating each run's z leaves a small matrix in theta."""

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
    count = int(np.clip(J.size * J.shape[1] // GRAIN, 1, MOST_PARTS))
    parts = np.array_split(J, count)
    found = np.empty((count, J.shape[1], J.shape[1]))

    def multiply(first: int, last: int) -> None:
        for part, product in zip(parts[first:last], found[first:last]):
            np.matmul(part.T, part, out=product)

    in_chunks(multiply, count, 1)
    return found.sum(axis=0)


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

    def inverse(self) -> Array:
        if not len(self.scale):
            return np.empty((0, 0))
        half = lapack.dpotri(self.lower, lower=True)[0]
        whole = half + half.T
        np.fill_diagonal(whole, half.diagonal())
        whole *= self.scale
        whole *= self.scale[:, None]
        return whole


class Hessian:
    """From each run's Gram matrix in its own x, and the precisions of z and of theta. Some unknowns may be held."""

    def __init__(self, grams: Array, slots: Array, precision: Array, theta_precision: Array, is_held: Array) -> None:
        p = slots.shape[1]
        self.slots = slots
        self.is_held = is_held
        self.factors = [Cholesky(gram[p:, p:], precision) for gram in grams]
        #: How each run's z follows its unknowns.
        self.couplings = [-factor.solve(gram[p:, :p]) for factor, gram in zip(self.factors, grams)]
        self.schur = np.diag(theta_precision)
        for gram, own, coupling in zip(grams, slots, self.couplings):
            raised = JITTER * np.diag(gram.diagonal()[:p])
            self.schur[np.ix_(own, own)] += gram[:p, :p] + raised + gram[:p, p:] @ coupling

    def _factor(self, is_held: Array) -> Cholesky:
        return Cholesky(self.schur[np.ix_(~is_held, ~is_held)])

    @cached_property
    def theta_factor(self) -> Cholesky:
        return self._factor(self.is_held)

    @property
    def logdet(self) -> float:
        return self.theta_factor.logdet + sum(factor.logdet for factor in self.factors)

    @cached_property
    def theta_root(self) -> Array:
        """A root of theta's covariance."""
        root = np.zeros((len(self.is_held), np.count_nonzero(~self.is_held)))
        root[~self.is_held] = self.theta_factor.root()
        return root

    def theta_step(self, by_theta: Array, by_z: Array, room: Array | None = None) -> Array:
        """The Newton step from these gradients. Unknowns that would leave their `room` stop at its ends."""
        side = -by_theta
        for own, coupling, gradient in zip(self.slots, self.couplings, by_z):
            side[own] -= gradient @ coupling
        step, is_held, factor = np.zeros(len(side)), self.is_held, self.theta_factor
        while True:
            step[~is_held] = factor.solve((side - self.schur[:, is_held] @ step[is_held])[~is_held])
            if room is None or not (is_out := (inside := step.clip(*room)) != step).any() or np.isnan(step).any():
                return step
            first = np.flatnonzero(is_out)[np.argmin(inside[is_out] / step[is_out])]
            step[first], is_held = inside[first], is_held | (np.arange(len(step)) == first)
            factor = self._factor(is_held)

    def z_step(self, by_z: Array, theta_step: Array) -> Array:
        """That of z, beside a given one of theta."""
        runs = zip(self.slots, self.factors, self.couplings, by_z)
        return np.array(
            [coupling @ theta_step[own] - factor.solve(gradient) for own, factor, coupling, gradient in runs]
        )

    def step(self, by_theta: Array, by_z: Array, room: Array | None = None) -> tuple[Array, Array]:
        theta_step = self.theta_step(by_theta, by_z, room)
        return theta_step, self.z_step(by_z, theta_step)

    def directions(self, k: int) -> Array:
        """Columns: how run k's x moves with each of its unknowns."""
        return np.vstack([np.eye(self.slots.shape[1]), self.couplings[k]])

    def covariance(self, k: int) -> Array:
        """That of run k's x."""
        p = self.slots.shape[1]
        shared = self.directions(k) @ self.theta_root[self.slots[k]]
        covariance = shared @ shared.T
        covariance[p:, p:] += self.factors[k].inverse()
        return covariance
