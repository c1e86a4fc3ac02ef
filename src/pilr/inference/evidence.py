"""Tuning the prior and the noise, by Fisher scoring of the marginal likelihood of a linearised fit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.inference.hessian.cholesky import diagonals
from pilr.inference.hessian.diagonal import DiagonalGram
from pilr.inference.hessian.schur import Gram
from pilr.inference.objective import FIRST_NOISE, NONE_LEFT, OWN_FREEDOM
from pilr.inference.prior import Prior

#: Scoring ends at a gain of this much in twice the log evidence.
GAIN = 0.05
#: The variances of the noise must then stand to this share.
SAME_VARIANCE = 0.005
#: A step changes no hyperparameter by more than this, and is then cut to these shares until it gains.
LONGEST = 2.0
SHARES = (1.0, 0.4, 0.1, 0.0)
#: Noise is at least this share of the readings' size, below which a Gram matrix has no digits left for the prior.
LEAST_NOISE = 1e-7
#: A linearisation is trusted to lower a variance to this share.
TRUSTED = 1e-4


class Linearisation(NamedTuple):
    """At some z. For each column of y: J'J, J'r in each run's x, r'r and its count. `product` takes columns for each
    run and the noise's variances to those columns times the run's own J'J."""

    z: Array
    grams: Gram
    gradients: Array
    squares: Array
    counts: Array
    product: Callable[[Array, Array], Array]


class Unknowns(NamedTuple):
    """What the Hessian must know of theta: each run's `slots`, the precision and the gradient of all but the readings,
    which are held, and the `step_bounds` that their bounds leave."""

    slots: Array
    precision: Array
    gradient: Array
    is_held: Array
    step_bounds: Array


def combined(by_column: Array, variances: Array) -> Array:
    """Each run's sum over the columns of y, weighted by their noise."""
    runs, columns, *shape = by_column.shape
    return (1 / variances @ by_column.reshape(runs, columns, math.prod(shape))).reshape(runs, *shape)


class Evidence:
    """The linear fit under this prior and noise. Its `deviance` is minus twice the log evidence, up to a constant."""

    resolution: Array
    freedoms: Array
    information: Array

    def __init__(
        self, at: Linearisation, unknowns: Unknowns, prior: Prior, variances: Array, grams: Gram | None = None
    ) -> None:
        self.at = at
        self.unknowns = unknowns
        self.prior = prior
        self.variances = variances
        self.grams = at.grams.combined(variances) if grams is None else grams
        slots, precision = unknowns.slots, prior.precision
        self.hessian = self.grams.hessian(slots, precision, unknowns.precision, unknowns.is_held)
        by_x = combined(at.gradients, variances)
        by_theta, by_z = by_x[:, : slots.shape[1]], by_x[:, slots.shape[1] :]
        by_theta = unknowns.gradient + np.bincount(slots.ravel(), by_theta.ravel(), len(unknowns.gradient))
        by_z = by_z + prior.shares * precision * at.z
        theta_step, z_step = self.hessian.step(by_theta, by_z, unknowns.step_bounds)
        #: Its step, with the square of that in standard errors.
        self.theta_step, self.z = theta_step, at.z + z_step
        self.gain = -float(by_theta @ theta_step + np.vdot(by_z, z_step))
        steps = np.hstack([theta_step[slots], z_step])
        changes = at.grams.squares(steps) + 2 * np.sum(at.gradients * steps[:, None], axis=(0, 2))
        self.squares = np.maximum(at.squares + changes, TRUSTED * at.squares)
        fit = (
            at.counts @ np.log(variances)
            + self.squares @ (1 / variances)
            + np.sum(prior.shares * precision * self.z**2)
        )
        fit += theta_step @ (2 * unknowns.gradient + unknowns.precision * theta_step)
        self.deviance = float(fit + self.hessian.logdet - len(at.z) * prior.shares @ np.log(precision))

    def resolve(self) -> None:
        """Sets each mode's `resolution` and each column's `freedoms`, summed over the runs; and the `gradient` and the
        expected `information` of the deviance in the hyperparameters."""
        prior, grams = self.prior, self.at.grams
        if isinstance(grams, DiagonalGram):
            by_column = grams.entries / self.variances[:, None, None]
            shares = by_column / (by_column.sum(axis=0) + prior.precision)
            self.resolution, self.freedoms = shares.sum(axis=(0, 1)), shares.sum(axis=(1, 2))
            self.information = prior.slopes.T * np.sum(shares.sum(axis=0) ** 2, axis=0) @ prior.slopes
        else:
            self._resolve_densely()
        self.freedoms = self.freedoms.clip(0, self.at.counts)
        self.gradient = prior.slopes.T @ (self.resolution - prior.shares * prior.precision * np.sum(self.z**2, axis=0))

    def _resolve_densely(self) -> None:
        prior, grams = self.prior, self.at.grams
        own, common = grams.own, grams.common
        self.resolution, self.freedoms = np.zeros(prior.size), np.zeros(len(self.variances))
        self.information = np.zeros((len(prior.hyper),) * 2)

        def add(gram: Array, covariance: Array, rows: Array, columns: Array) -> None:
            """One block of the symmetric whole, for each run. Its first rows and columns may be the unknowns'."""
            count = 1 if rows is columns else 2
            self.freedoms += count * (gram.reshape(len(gram), -1) @ covariance.ravel()) / self.variances
            block = covariance[:, covariance.shape[1] - len(rows) :, covariance.shape[2] - len(columns) :]
            squares = np.einsum("kij,kij->ij", block, block)
            left, right = (prior.slopes[index] * prior.precision[index, None] for index in (rows, columns))
            if rows is columns:
                resolved = 1 - diagonals(block) * prior.precision[rows]
                self.resolution[rows] += resolved.sum(axis=0)
                np.fill_diagonal(squares, np.sum((resolved / prior.precision[rows]) ** 2, axis=0))
            information = left.T @ (squares @ right)
            self.information += count * (information + information.T) / 2

        local, cross, shared = self.hessian.covariances()
        add(grams.local, local, own, own)
        if shared.size:
            add(grams.cross, cross, own, common)
            add(grams.shared, shared[None], common, common)


def noise_variances(squares: Array, counts: Array, freedoms: Array, present: Array) -> Array:
    """A column with few degrees of freedom left borrows the rest from the others. The `present` variances leave those
    `freedoms`. Where they leave no whole one, they rise until they do, or until they are a mere guess."""
    left = counts - freedoms
    lends = left >= min(OWN_FREEDOM, left.max())
    total = max(left[lends].sum(), NONE_LEFT)
    pooled = max(
        squares[lends].sum() / max(total, 1), min(present[lends].min() / total, FIRST_NOISE**2) * (total < OWN_FREEDOM)
    )
    borrowed = np.maximum(OWN_FREEDOM - left, 0)
    return np.maximum((squares + borrowed * pooled) / (left + borrowed), LEAST_NOISE**2)


def tuned(
    first: Evidence, is_known: Array, least: Array, steps: int, keeps_prior: bool, radius: float
) -> tuple[Evidence, float]:
    """The likeliest prior and noise, resolved, and their deviance with the hyperprior's. The variance of the noise
    is at `least` so large, and is that where it is known. The linear fit is to move the unknown functions by no more
    than the `radius`, past which it would take its own error for roughness."""
    centre, precision = first.prior.hyperprior

    def score(one: Evidence) -> float:
        return one.deviance + (one.prior.hyper - centre) @ precision @ (one.prior.hyper - centre)

    def length(one: Evidence) -> float:
        return float(np.linalg.norm((one.z - one.at.z)[0, one.grams.common]))

    best, radius = first, max(radius, length(first))
    best.resolve()
    for _ in range(steps):
        hyper = best.prior.hyper
        gradient = best.gradient + 2 * precision @ (hyper - centre)
        step = -np.linalg.solve(best.information + 2 * precision, gradient) * (not keeps_prior)
        variances = np.maximum(
            ~is_known * noise_variances(best.squares, best.at.counts, best.freedoms, best.variances), least
        )
        changes = np.abs(np.log(variances / best.variances))
        if (
            (best.at.counts - best.freedoms) @ changes**2 - gradient @ step
        ) / 2 < GAIN and changes.max() < SAME_VARIANCE:
            break
        step /= max(1, np.abs(step).max(initial=0) / LONGEST)
        grams = best.at.grams.combined(variances)
        for share in SHARES:
            trial = Evidence(best.at, best.unknowns, best.prior.with_hyper(hyper + share * step), variances, grams)
            if score(trial) <= score(best) and length(trial) <= radius:
                break
        gain, best = score(best) - score(trial), trial
        best.resolve()
        if gain < GAIN or (share < 1 and length(best) > radius / 2):
            break
    best.information += 2 * precision
    return best, score(best)
