"""The route for rows that step, whatever their coefficients do in time.

An exact constraint leaves the sweeps of its free values, or if the penalty allows, of their smoothest few modes. Under
a finite nu the rows have a defect too, which is taken from its smoothest modes.
"""

import math

import numpy as np
import scipy.linalg

from pilr._types import Array
from pilr.linalg.contract import Factor, Prior, Unsuitable, remembered
from pilr.linalg.factors.basis import BasisRoute
from pilr.linalg.factors.stepped import RelaxedPrior, SteppedPrior, SteppedRidge
from pilr.linalg.levels import HEAD_LEVELS, Steps
from pilr.linalg.limits import SECONDS_PER_FLOP
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Need

#: The basis may have this many columns.
MOST_COLUMNS = 2500
#: Seconds for the set-up, for each value of w, and for each entry of the basis.
SETUP_SECONDS = 2e-3
NODE_SECONDS = 3e-7
ENTRY_SECONDS = 5e-9
#: Under a finite nu, a grid with no more values than this is left to a sparse factor, which is exact and as quick.
SMALL = 4000


def _few(count: int) -> None:
    if count > MOST_COLUMNS:
        raise Unsuitable(f"a basis of {count} columns would be too large")


def _free_modes(steps: Steps, penalty: Penalty, count: int) -> Array:
    modes = remembered(steps.plan.modes, count, lambda: penalty.free_modes(steps.free, count))
    _few(len(modes))
    return modes


def _exact(problem: LeastSquares, steps: Steps) -> SteppedPrior:
    penalty = problem.penalty
    if penalty.modes is None:
        _few(len(steps.free))
        starts = (
            scipy.linalg.null_space(steps.restricted).T.copy() if len(steps.restricted) else np.eye(len(steps.free))
        )
    else:
        starts = _free_modes(steps, penalty, penalty.modes)
        starts = steps.allowed(starts) if len(steps.restricted) else starts
    return SteppedPrior(problem.design, penalty, steps, starts)


def _with_model_error(problem: LeastSquares, steps: Steps) -> tuple[SteppedPrior, Array]:
    """The prior of the norm alone, and its spare rows. Both kinds of mode are spread evenly from smooth to rough."""
    penalty = problem.penalty
    assert penalty.modes is not None
    if (model_error := penalty.model_error(steps.plan.spare)) is None:
        raise Unsuitable("the rows move from level to level")
    steps = steps.with_model_error(model_error)
    modes = _free_modes(steps, penalty, penalty.modes)
    _few(len(modes) + len(model_error.kept))
    amplitudes = np.zeros((len(model_error.kept), steps.width - len(steps.free)))
    amplitudes[np.arange(len(amplitudes)), model_error.kept] = 1
    places = np.concatenate([np.arange(len(part)) / max(len(part), 1) for part in (modes, amplitudes)])
    starts = scipy.linalg.block_diag(modes, amplitudes)[places.argsort(kind="stable")]
    prior = SteppedPrior(problem.design, penalty, steps, starts)
    spare = steps.constraints[steps.plan.spare]
    return prior, prior.whiten(spare) if spare.shape[0] else np.empty((0, len(starts)))


class Sweep(BasisRoute):
    name = "sweep"
    family = "reduced"
    meets_rows = False
    may_cut = True

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        penalty = problem.penalty
        if problem.is_dense:
            return "the problem is dense"
        is_relaxed = need.ratio < math.inf
        if not need.has_prior or (is_relaxed and not (penalty.modes and problem.size > SMALL)):
            return "nu is finite"
        if penalty.level_count <= HEAD_LEVELS or not penalty.count:
            return "the rows do not step along an axis of a grid"
        if (free := penalty.kept_freedom + (penalty.model_error_size if is_relaxed else 0)) > MOST_COLUMNS:
            return f"{free} free values are too many"
        if is_relaxed:  # one pass serves every ratio, where each would take a sparse factor
            return SETUP_SECONDS + problem.size * NODE_SECONDS
        flops = 2.0 * free**2 * (2 if penalty.is_smoothed else 1)
        return SETUP_SECONDS + problem.size * (NODE_SECONDS + ENTRY_SECONDS * free + SECONDS_PER_FLOP * flops)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        penalty = problem.penalty
        steps = remembered(penalty.shared, "steps", lambda: Steps(penalty))
        if ratio == math.inf:
            return _exact(problem, steps)
        return RelaxedPrior(
            *remembered(problem.shared, "model error", lambda: _with_model_error(problem, steps)), ratio
        )

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        return SteppedRidge(self.kept_prior(problem, need.ratio), need.xi)
