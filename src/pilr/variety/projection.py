"""The nearest point of a variety."""

import math

import numpy as np

from pilr._types import Array
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.system import System
from pilr.linalg.contract import Prior
from pilr.linalg.matrices import reciprocal, row_norms
from pilr.linalg.newton import Outcome, Status, Step, damped_newton
from pilr.linalg.solver import Solver
from pilr.variety.consistency import require_solvable

#: A point counts as on the variety when no residual exceeds this share of its row's terms, which is half the digits.
ON_VARIETY = 1e-8
#: A step of this share of w is rounding.
NEGLIGIBLE = 1e-13
#: Newton's method reaches the variety in a few steps or not at all. Sliding along it converges only linearly.
RESTORING_STEPS = 40
SLIDING_STEPS = 200
#: A slide of this share of the distance changes its square by rounding, so the search is at rest. If no slide helps,
#: the second share still counts as that.
AT_REST = 1e-7
NEARLY_AT_REST = 1e-5
#: Both kinds of step must keep a quarter of their predicted reduction. One that overshoots more would only zigzag.
DEMAND = 0.25


def _tangent(system: System, w: Array | None) -> tuple[SystemPenalty, Prior]:
    penalty = SystemPenalty(system, 0, w)
    return penalty, Solver(None, penalty).prior(math.inf)


class _Restoring(Step[Array]):
    """The shortest step that meets the linearised rows. The merit is the norm of the residual, with unit rows."""

    demand = DEMAND

    def __init__(self, system: System, w: Array) -> None:
        self.system = system
        self.start = w
        self.penalty, prior = _tangent(system, w)
        self.rows = reciprocal(row_norms(self.penalty.constraints))
        residual = self.penalty.side(system.residual(w))
        (self.direction,) = prior.mean(-residual[None])
        self.merit = self.predicted_reduction = float(np.linalg.norm(self.rows * residual))
        if np.abs(self.direction).max() <= NEGLIGIBLE * np.abs(w).max():
            self.tries = 0

    def trial(self, length: float) -> tuple[Array, float]:
        w = self.start + length * self.direction
        return w, float(np.linalg.norm(self.rows * self.penalty.side(self.system.residual(w))))

    def is_last(self, length: float) -> bool:
        return not self.tries


def _restored(system: System, w: Array) -> tuple[Array | None, Outcome]:
    w, outcome = damped_newton(lambda w: _Restoring(system, w) if system.is_finite(w) else None, w, RESTORING_STEPS)
    is_on = outcome.status is not Status.NOT_FINITE and system.violation(w) <= ON_VARIETY
    return (w if is_on else None), outcome


def restore(system: System, w: Array) -> Array | None:
    """A point of a nonlinear variety near w, by Newton steps of least norm; None if they fail."""
    return _restored(system, w)[0]


class _Sliding(Step[Array]):
    """Along the tangent space towards a target, and back to the variety. The merit is the squared distance."""

    demand = DEMAND

    def __init__(self, system: System, target: Array, w: Array) -> None:
        self.system = system
        self.target = target
        self.start = w
        (self.direction,) = _tangent(system, w)[1].inverse((target - w)[None])
        self.merit = float(np.sum((target - w) ** 2))
        self.predicted_reduction = float(np.sum(self.direction**2))
        if self.predicted_reduction <= max(AT_REST**2 * self.merit, NEGLIGIBLE**2 * np.sum(w**2)):
            self.tries = 0

    def trial(self, length: float) -> tuple[Array, float]:
        w = restore(self.system, self.start + length * self.direction)
        return (self.start, math.inf) if w is None else (w, float(np.sum((self.target - w) ** 2)))

    def is_last(self, length: float) -> bool:
        return not self.tries or (not length and self.predicted_reduction <= NEARLY_AT_REST**2 * self.merit)


def _nearest(system: System, target: Array) -> tuple[Array, Outcome]:
    w, outcome = _restored(system, target)
    if w is None:
        cause = "" if outcome.converged else f" (it {outcome.sentence})"
        raise ValueError(f"Newton's method found no point of the variety near w{cause}; start nearer to a solution")
    return damped_newton(lambda w: _Sliding(system, target, w), w, SLIDING_STEPS)


def project(system: System, points: Array) -> tuple[Array, Outcome | None]:
    """The nearest point to each, and the outcome of the first search that did not converge, if there is one."""
    if not system.is_linear:
        found = [_nearest(system, w) for w in points]
        return np.array([w for w, _ in found]), next((end for _, end in found if not end.converged), None)
    penalty, prior = _tangent(system, None)
    points = prior.inverse(points)
    if (b := system.rhs()) is not None:
        b = penalty.side(b)
        (mean,) = prior.mean(b[None])
        require_solvable(system, penalty.constraints, mean, b, penalty.magnitude())
        points += mean
    return points, None
