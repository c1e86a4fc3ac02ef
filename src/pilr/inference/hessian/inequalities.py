"""Steps that keep unknown functions within their bounds, which are linear inequalities in the amplitudes.

The Newton step gets the correction of least length, in the Hessian's norm, that meets them. That is least-distance
programming (Lawson and Hanson, 1974), on the inequalities that have been violated so far.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from pilr._types import Array
from pilr.forward.functions import FunctionValue
from pilr.forward.modes import Modes
from pilr.inference.hessian.schur import Hessian
from pilr.linalg.matrices import dense, reciprocal, row_norms

#: A bound may be passed by this share of the function's size. Its coefficients are then cut to it.
SLACK = 1e-7
#: So many violated inequalities of each function join at a time, in up to that many rounds.
ADDED = 128
ROUNDS = 30
#: The active-set method takes up to this many steps for each inequality.
PIVOTS = 30


class Bounded(NamedTuple):
    modes: Modes
    value: FunctionValue

    def violated(self, step: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Some rows G in its own amplitudes and sides h, such that G @ step >= h is wanted and fails."""
        rows, (low, high, _) = self.value.space.bounded, self.modes.link
        now = rows @ self.value.latent
        change = rows @ self.value.latent_changes(self.modes, step[self.modes.entries, None])[:, 0]
        rooms = np.maximum(now - low, 0), np.maximum(high - now, 0)
        excess = np.maximum(-change - rooms[0], change - rooms[1])
        chosen = np.flatnonzero(excess > SLACK * self.modes.size)
        if len(chosen) > ADDED:  # the worst would all be neighbours
            chosen = np.append(excess.argmax(), rng.choice(chosen, ADDED, replace=False))
        if not len(chosen):
            return np.empty((0, len(self.modes.entries))), np.empty(0)
        is_low = change[chosen] < 0
        slopes = self.value.latent_transposed(self.modes, dense(rows[chosen]).T).T
        return np.where(is_low, 1, -1)[:, None] * slopes, -np.where(is_low, rooms[0][chosen], rooms[1][chosen])


def _least_distance(G: Array, h: Array) -> tuple[Array, Array]:
    """The shortest y with G y >= h, and which of those are active."""
    units = reciprocal(row_norms(G))
    length = max((h * units).max(), 1)
    matrix = np.vstack([G.T, h / length]) * units
    target = np.eye(1, len(matrix), len(matrix) - 1)[0]
    weights = scipy.optimize.nnls(matrix, target, maxiter=PIVOTS * len(h))[0]
    residual = matrix @ weights - target
    return -length * residual[:-1] / residual[-1], weights > 0


def within_bounds(
    hessian: Hessian, functions: Sequence[Bounded], theta: Array, z: Array, step_bounds: Array | None
) -> tuple[Array, Array]:
    """The steps of theta and z, from those that heed no bounds. Theta stays in its `step_bounds`; without one it is
    held."""
    rng, p = np.random.default_rng(0), hessian.slots.shape[1]
    by_theta = hessian.theta_root[:, : None if step_bounds is not None else 0]
    count, root = by_theta.shape[1], None
    G, h = np.empty((0, count + len(hessian.common))), np.empty(0)
    if step_bounds is not None:
        is_finite = np.isfinite(step_bounds) & by_theta.any(axis=1)
        G = np.pad(np.array([by_theta, -by_theta])[is_finite], ((0, 0), (0, len(hessian.common))))
        h = np.array([step_bounds[0] - theta, theta - step_bounds[1]])[is_finite]
    fixed, moved = len(h), (theta, z)
    for done in range(ROUNDS):
        found = [one.violated(moved[1][0], rng) for one in functions]
        if not any(len(sides) for _, sides in found) and (done or not (h > 0).any()):
            break
        root = np.hstack([hessian.drift @ by_theta, hessian.common_factor.root()]) if root is None else root
        for one, (rows, sides) in zip(functions, found):
            G = np.vstack([G, rows @ root[hessian.common.searchsorted(one.modes.entries)]])
            h = np.append(h, sides - rows @ z[0, one.modes.entries])
        y, is_kept = _least_distance(G, h)
        is_kept[:fixed] = True
        G, h, change = G[is_kept], h[is_kept], by_theta @ y[:count]
        common = root[:, count:] @ y[count:]
        moved = theta + change, z + hessian.moves(change[:, None], common[:, None])[:, p:, 0]
    return moved
