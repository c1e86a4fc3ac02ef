"""What the marginal likelihood adds to a step in the unknowns.

The step's own model measures the norm from the prior's mean, and holds the prior's shape fixed. That shape changes with
the unknowns too, and with it both log-determinants. Their slope, which is differenced here, tilts the model.
"""

import math

import numpy as np

from pilr._types import Array
from pilr.inference.fullspace.unknowns import Reduced
from pilr.inference.objective import Estimate, Hyperparameters, Linearization
from pilr.linalg.contract import Score
from pilr.linalg.matrices import row_norms

#: An unknown is differenced over this share of its standard error, and at most that share of its value.
STEP = 0.1
LONGEST_STEP = 0.01
#: The slope is taken once the unknowns are within this many standard errors of the model's optimum. It is taken again,
#: up to so many times in all, when one has since moved by this share of its value and by half a standard error.
NEAR = 10
TILTS = 8
MOVED = 0.02


def _score(problem: Linearization, hyper: Hyperparameters) -> Score:
    return problem.solver(hyper.order).curve(hyper.ratio, problem.data.y, problem.b).score(hyper.xi)


class Tilt:
    """The `slope` in theta that is to be added to the objective. The coefficients of an UnknownField have none."""

    def __init__(self, size: int) -> None:
        self.slope = np.zeros(size)
        self.places: list[Array] = []
        self._last: tuple[Array, Array] | None = None

    def tempered(self, theta: Array, move: Array, R: Array) -> Array:
        """The move, shortened by the curvature that the last one showed beyond the model's (a secant rule)."""
        last, self._last = self._last, (theta, move)
        if last is None or not (taken := R[:, :-1] @ (theta - last[0])).any():
            return move
        return move / max(taken @ R[:, :-1] @ (last[1] - move) / (taken @ taken), 1)

    def update(self, problem: Linearization, hyper: Hyperparameters, at: Estimate, reduced: Reduced) -> None:
        objective = problem.objective
        specs = objective.system.unknowns
        R = reduced.R
        left = float(R[-1, -1] ** 2 + np.sum((at.theta_penalty @ at.theta) ** 2))
        noise = math.sqrt(left / objective.n)
        effects = row_norms(R[:, :-1].T)
        if reduced.is_bound or len(self.places) == TILTS or not noise:
            return
        if self.places:
            moves = np.abs(at.theta - self.places[-1])
            if not (specs.is_number & (moves > MOVED * np.abs(at.theta)) & (moves * effects > noise / 2)).any():
                return
        elif not len(at.theta_penalty) and np.linalg.norm(R[:-1, -1]) > NEAR * noise:
            return
        self.places.append(at.theta)
        here = None
        for j in np.flatnonzero(specs.is_number & (effects > 0)):
            here = here or _score(problem, hyper)
            step = min(STEP * noise / effects[j], LONGEST_STEP * abs(at.theta[j]) or math.inf)
            step *= 1 if specs.bounds[1, j] - at.theta[j] >= at.theta[j] - specs.bounds[0, j] else -1
            w = at.w + step * objective.units.stretch(reduced.directions[j])
            moved = at._replace(w=w, theta=at.theta + step * (np.arange(specs.size) == j))
            there = _score(objective.linearize(moved, hyper.term_weights), hyper)
            modelled = step * R[:, j] @ (step * R[:, j] + 2 * R[:, -1])
            change = there.energy - here.energy - modelled + noise**2 * (there.log_ratio - here.log_ratio)
            self.slope[j] = change / step if math.isfinite(change) else 0.0
