"""The errors of unknowns whose likelihood is far from quadratic.

Modes that the readings barely resolve follow their noise. If those turn quickly with an unknown, as the short waves of
a dispersive equation do, its likelihood has many narrow peaks, and the Hessian sees only one. The intrinsic curvature
(Bates and Watts 1980) shows that risk for one coarse solution, and the profile then shows the width of all the peaks.
"""

import contextlib
import math

import numpy as np

from pilr import report
from pilr._types import Array, Matrix
from pilr.forward.model import is_classical
from pilr.forward.stepping import Singular
from pilr.inference.fit import Fit
from pilr.inference.hessian.schur import Hessian
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.uncertainty.response import refitted
from pilr.linalg.matrices import csr, norm

#: The profile is taken at multiples of this many standard errors, at up to so many on each side, until it is that high.
STRIDE = 4.0
STRIDES = 4
HIGH = 25.0
#: It is taken if one stride bends the readings by this share of its length, in a way that no other move makes up for.
BENT = 0.4
#: The limits of each of its fits.
LIMITS = (3, 0.3)
#: A value that fits as well as the estimate is made to lie within this many standard errors.
WITHIN = 2.0
#: An error is left as it is unless it would grow by this factor.
NOTABLE = 1.4


def _bend(search: Search, hessian: Hessian, by_theta: Array, by_z: Array) -> float:
    """The part of a move's effect that is neither linear nor within reach of the fit, in units of the noise."""
    problem, (at, J) = search.problem, search.differentiated()
    if (there := search.solved(at.grid, at.theta + by_theta, at.z + by_z, near=at)) is None:
        return 0.0
    rest = there.predicted - at.predicted - at.grid.times(J, problem.x_of(by_theta, by_z))
    cotangents = problem.cotangents(search.trial, rest[:, None], problem.variances)[:, 0]
    square, gradient = rest @ cotangents, problem.gradients(at.grid.transposed(J, cotangents))
    return math.sqrt(max(square + np.append(*gradient) @ np.append(*hessian.step(*gradient)), 0))


def _held(start: Search, slot: int, by_theta: Array, by_z: Array) -> Search | None:
    """The fit after this move, on the coarse grid, with one unknown held there."""
    search, theta = start.copy(), start.trial.theta + by_theta
    if (theta != theta.clip(*start.parameters.bounds))[slot]:
        return None
    if (trial := search.solved(start.coarse, theta.clip(*start.parameters.bounds), start.trial.z + by_z)) is None:
        return None
    search.trial = trial
    search.parameters = start.parameters.holding(slot, theta[slot])
    with contextlib.suppress(Chaotic, Singular, np.linalg.LinAlgError), report.recording():
        refitted(search, LIMITS)
        search.parameters = start.parameters
        return search
    return None


def _factor(search: Search, slot: int, by_theta: Array, by_z: Array) -> float:
    """How many times wider a parabola must be to lie under the profile. The move is one stride."""
    factor = 1.0
    if (centre := _held(search, slot, 0 * by_theta, 0 * by_z)) is None:
        return factor
    for side in -1, 1:
        last: Search | None = centre
        for count in range(1, STRIDES + 1):
            if (last := last and _held(last, slot, side * by_theta, side * by_z)) is None:
                break
            rise = last.merit(last.trial) - centre.merit(centre.trial)
            factor = max(factor, count * STRIDE / math.sqrt(max(rise, WITHIN**2)))
            if rise > HIGH:
                break
    return factor


def theta_root(fit: Fit) -> Matrix:
    """A root of the unknowns' covariance: the Hessian's, stretched along each shared unknown whose profile is wider."""
    search = fit.search
    run, slots = search.problem.runs[0], search.problem.slots
    is_special = search.is_iterative or run.windows or run.is_relaxed or run.system.unknowns.functions
    is_plain = search.parameters.is_straight or is_classical(fit.exact.grid.model)
    if is_special or is_plain or not (slots.size and fit.outcome.converged):
        return fit.weak.theta_factor.root()
    root = fit.weak.theta_root
    reach, hessian = search.parameters.reach(search.trial.theta), search.hessian(fit.tuned.is_held)
    for name, slot in zip(run.system.unknowns.numbers.specs, slots[0]):
        is_shared = (slots == slot).any(axis=1).all()
        if not (is_shared and 0 < STRIDE * (error := norm(fit.weak.theta_root[slot])) < reach[slot]):
            continue
        by_theta = STRIDE * fit.weak.theta_root @ fit.weak.theta_root[slot] / error
        by_z = hessian.z_step(0 * search.trial.z, by_theta)
        if _bend(search, hessian, by_theta, by_z) < BENT * STRIDE:
            continue
        if (factor := _factor(search, slot, by_theta, by_z)) > NOTABLE and factor * error > (now := norm(root[slot])):
            root = root + (factor * error / now - 1) * np.outer(root @ root[slot], root[slot]) / now**2
            report.note(
                f"the likelihood of {name!r} is far from quadratic, so its error was widened {factor:.1f} times"
            )
    return csr(root)
