"""Finding the basin of a nonlinear fit without an initial field: start from the data, and tighten the equation."""

import math

import numpy as np

from pilr._types import Array
from pilr.linalg.solver import Solver
from pilr.regression.linear import Choice
from pilr.regression.newton import GaussNewton, Point
from pilr.regression.observations import Frame
from pilr.regression.scaling import block_weights
from pilr.variety.penalty import Linearized
from pilr.variety.system import System

#: The weight of the equation's relative misfit beside the data's, at each stage.
STAGES = (1e-2, 1.0, 1e2, 1e4)
#: What xi is multiplied by from stage to stage. The equation takes over the smoothing, and sharp features can form.
RELEASE = 0.1


def smooth_start(system: System, frame: Frame, route: str) -> tuple[Array, float]:
    """An order-2 smooth fit with about half as many degrees of freedom as observations, and its xi.

    Marginal likelihood is no guide here: it would take a sparsely sampled oscillation for noise.
    """
    solver = Solver(frame.design, Linearized(system.select(np.arange(0)), 2), route)
    curve = solver.curve(0.0, frame.y, None)
    wanted = min(frame.observations.n, frame.design.shape[0], system.width) / 2

    def excess(log: float) -> float:  # the slope of the log-determinant in log xi is the hat matrix's trace
        return curve.score(math.exp(log - 0.5)).log_ratio - curve.score(math.exp(log + 0.5)).log_ratio - wanted

    high = math.log(curve.top or 1.0)
    above = excess(high)
    for _ in range(8):
        if (below := excess(high - 4)) > 0:
            fewer, more = max(above + wanted, 1e-9), below + wanted
            high -= 4 * float(np.clip(math.log(fewer / wanted) / math.log(fewer / more), 0, 1))
            break
        if below - above < 0.02 * wanted < above + wanted - 0.1 * wanted:  # repeated points cannot give so many
            break
        high, above = high - 4, below
    xi = math.exp(high)
    return frame.to_w(solver.factor(xi, 0.0).solve(frame.y[None], None)[0]), xi


def approach(method: GaussNewton, frame: Frame, nu: float) -> Point:
    """A point near the fit at this nu."""
    system = method.system
    w, xi = smooth_start(system, frame, method.route)
    with np.errstate(all="ignore"):
        for share in (1, 0.7, 0.4, 0.1, 0):  # a smooth fit may stray where a root or a logarithm is undefined
            trial = frame.to_w(share * frame.to_v(w))
            if np.isfinite(system.residual(trial)).all() and all(
                np.isfinite(f).all() for b in system.blocks for f in b.factors(trial)
            ):
                break
        else:
            raise ValueError(
                "the equation is not finite at a smooth fit of the data; check the domain of its roots, logarithms "
                "and quotients, and the starts of its unknowns"
            )
    point = Point(trial, system.unknowns.start, np.empty((0, system.unknowns.size)))
    weights, unit = block_weights(system, frame, point.w)
    for k, stage in enumerate(STAGES):
        if stage * unit >= nu / 10:
            break
        choice = Choice(xi * RELEASE**k, stage * unit, 2, weights)
        point, _ = method.minimize(frame, choice, point, 8, 2e-2)
    return point
