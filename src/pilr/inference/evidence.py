"""Tuning the prior and the noise, by Fisher scoring of the marginal likelihood of a linearised fit."""

import math
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.inference.hessian import Hessian
from pilr.inference.objective import FIRST_NOISE, OWN_FREEDOM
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
    """At some z. For each run and each column of y: J'J and J'r in the run's x. For each column: r'r and its count."""

    z: Array
    grams: Array
    gradients: Array
    squares: Array
    counts: Array


class Unknowns(NamedTuple):
    """What the Hessian must know of theta: each run's `slots`, the precision and the gradient of all but the readings,
    and which are held."""

    slots: Array
    precision: Array
    gradient: Array
    is_held: Array


def combined(by_column: Array, variances: Array) -> Array:
    """Each run's sum over the columns of y, weighted by their noise."""
    runs, columns, *shape = by_column.shape
    return (1 / variances @ by_column.reshape(runs, columns, math.prod(shape))).reshape(runs, *shape)


class Evidence:
    """The linear fit under this prior and noise. Its `deviance` is minus twice the log evidence, up to a constant."""

    def __init__(
        self, at: Linearisation, unknowns: Unknowns, prior: Prior, variances: Array, grams: Array | None = None
    ) -> None:
        self.at = at
        self.unknowns = unknowns
        self.prior = prior
        self.variances = variances
        self.grams = combined(at.grams, variances) if grams is None else grams
        slots, precision = unknowns.slots, prior.precision
        self.hessian = Hessian(self.grams, slots, precision, unknowns.precision, unknowns.is_held)
        by_theta, by_z = np.split(combined(at.gradients, variances), [slots.shape[1]], axis=1)
        by_theta = unknowns.gradient + np.bincount(slots.ravel(), by_theta.ravel(), len(unknowns.gradient))
        theta_step, z_step = self.hessian.step(by_theta, by_z + precision * at.z)
        self.z = at.z + z_step
        steps = np.hstack([theta_step[slots], z_step])
        changes = ((at.grams @ steps[:, None, :, None])[..., 0] + 2 * at.gradients) * steps[:, None]
        self.squares = np.maximum(at.squares + changes.sum(axis=(0, 2)), TRUSTED * at.squares)
        fit = at.counts @ np.log(variances) + self.squares @ (1 / variances) + np.sum(precision * self.z**2)
        fit += theta_step @ (2 * unknowns.gradient + unknowns.precision * theta_step)
        self.deviance = float(fit + self.hessian.logdet - len(at.z) * np.log(precision).sum())

    def resolve(self) -> None:
        """Sets each mode's `resolution` and each column's `freedoms`, summed over the runs; and the `gradient` and the
        expected `information` of the deviance in the hyperparameters."""
        p, prior = self.unknowns.slots.shape[1], self.prior
        root, slopes = np.sqrt(prior.precision), prior.slopes
        self.resolution, self.freedoms = np.zeros(prior.size), np.zeros(len(self.variances))
        self.information = np.zeros((len(prior.hyper),) * 2)
        for k, grams in enumerate(self.at.grams):
            covariance = self.hessian.covariance(k)
            self.freedoms += grams.reshape(len(grams), -1) @ covariance.ravel() / self.variances
            resolution = covariance[p:, p:] * -root
            resolution *= root[:, None]
            resolution.flat[:: prior.size + 1] += 1
            self.resolution += resolution.diagonal()
            self.information += slopes.T @ np.square(resolution, out=resolution) @ slopes
        self.freedoms = self.freedoms.clip(0, self.at.counts)
        self.gradient = slopes.T @ (self.resolution - prior.precision * np.sum(self.z**2, axis=0))


def noise_variances(squares: Array, counts: Array, freedoms: Array) -> Array:
    """A column with few degrees of freedom left borrows the rest from the others. Where no column has a whole
    one, the noise is partly a guess."""
    left = counts - freedoms
    lends = left >= min(OWN_FREEDOM, left.max())
    pooled = (squares[lends].sum() + max(1 - left[lends].sum(), 0) * FIRST_NOISE**2) / max(left[lends].sum(), 1)
    borrowed = np.maximum(OWN_FREEDOM - left, 0)
    return np.maximum((squares + borrowed * pooled) / (left + borrowed), LEAST_NOISE**2)


def tuned(first: Evidence, is_known: Array, steps: int, keeps_prior: bool) -> tuple[Evidence, float]:
    """The likeliest prior and noise, resolved, and their deviance with the hyperprior's. Some noise may be known."""
    centre, precision = first.prior.hyperprior()

    def score(one: Evidence) -> float:
        return one.deviance + (one.prior.hyper - centre) @ precision @ (one.prior.hyper - centre)

    best = first
    best.resolve()
    for _ in range(steps):
        hyper = best.prior.hyper
        gradient = best.gradient + 2 * precision @ (hyper - centre)
        step = -np.linalg.solve(best.information + 2 * precision, gradient) * (not keeps_prior)
        variances = np.where(is_known, best.variances, noise_variances(best.squares, best.at.counts, best.freedoms))
        changes = np.abs(np.log(variances / best.variances))
        if (
            (best.at.counts - best.freedoms) @ changes**2 - gradient @ step
        ) / 2 < GAIN and changes.max() < SAME_VARIANCE:
            break
        step /= max(1, np.abs(step).max(initial=0) / LONGEST)
        grams = combined(best.at.grams, variances)
        for share in SHARES:
            trial = Evidence(best.at, best.unknowns, best.prior.with_hyper(hyper + share * step), variances, grams)
            if score(trial) <= score(best):
                break
        gain, best = score(best) - score(trial), trial
        best.resolve()
        if gain < GAIN:
            break
    best.information += 2 * precision
    return best, score(best)
