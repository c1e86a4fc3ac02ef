"""The same fit on a finer grid, which shows how much of each unknown is the scheme's error."""

import math
from collections.abc import Sequence

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import as_matrix
from pilr.discrete.system import System
from pilr.equation import Unknown, UnknownField
from pilr.forward.grids import halved
from pilr.inference.fullspace.fitting import Fitter, Settings
from pilr.inference.fullspace.joint import Pooled
from pilr.inference.fullspace.leaning import restored
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.restating import restated
from pilr.inference.uncertainty.posterior import has_converged
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Outcome, Status

Start = tuple[Objective, Estimate, Hyperparameters]


def _shift(spec: Unknown | UnknownField, move: Array, root: Array) -> float:
    """Of a function, where it is largest."""
    if np.isinf(root).any():
        return 0.0
    table = np.ones((1, 1))
    if isinstance(spec, UnknownField):
        table = as_matrix(spec.basis.table(spec.basis.quadrature()[0], {}))
    moves, widths = table @ move, row_norms(table @ root)
    with np.errstate(divide="ignore"):
        shifts = np.divide(moves, widths, out=np.zeros(len(moves)), where=moves != 0)
    return float(shifts[np.abs(shifts).argmax()])


def _likeliest(posterior: FullPosterior) -> Start:
    """A weakened prior would not hold the values that a finer grid frees, so grids are compared under the likeliest."""
    return posterior.objective, posterior.estimate, restored(posterior.hyper)


def _refined(start: Start, made: dict[int, System]) -> Start:
    """The same on the finer grid. `made` keeps the finer systems, which runs may share."""
    objective, estimate, hyper = start
    system = objective.system
    grid = system.basis
    if not (isinstance(grid, Grid) and system.is_on_nodes):
        raise ValueError(
            f"check_grid needs a Grid with all its default rows, and the basis is {grid!r}; fit again with a larger "
            "basis or more trials, and compare params_"
        )
    finer = made[id(system)] = made.get(id(system)) or halved(system, grid.axes)
    assert isinstance(finer.basis, Grid)
    smooth = Grid(interpolation="cubic", mask=grid.mask, **grid.axis)
    table = as_matrix(smooth.table(dict(zip(grid.axes, finer.basis.nodes.T)), {}))
    estimate = estimate._replace(w=finer.for_each_field(table) @ estimate.w)
    hyper = hyper._replace(nu=hyper.nu * system.size / finer.size)  # nu weighs a sum over the rows
    return restated(objective, finer), estimate, hyper


def _shifts(posterior: FullPosterior, move: Array | None) -> dict[str, float]:
    unknowns = posterior.objective.system.unknowns
    if move is None:
        return dict.fromkeys(unknowns.specs, math.nan)
    return {
        name: _shift(unknowns.specs[name], move[part], posterior.theta_root[part])
        for name, part in unknowns.slices.items()
    }


def _fitted(objective: Objective, start: Estimate, hyper: Hyperparameters) -> Array | None:
    """theta, if the fit converges."""
    fitter = Fitter(objective, Settings(), True, lambda: None)
    fit = fitter.followed(fitter.given(hyper, start=start))
    return fit.posterior.estimate.theta if has_converged(fit.outcome) else None


def grid_shifts(posterior: FullPosterior) -> dict[str, float]:
    """For each unknown, its value on the finer grid less that on its own, in standard errors."""
    refined = _refined(start := _likeliest(posterior), {})
    if not len(posterior.estimate.theta):
        return {}
    before = _fitted(*start) if posterior.hyper.is_weakened else posterior.estimate.theta
    after = None if before is None else _fitted(*refined)
    return _shifts(posterior, None if after is None else after - before)


def _jointly_fitted(pooled: Pooled, starts: Sequence[Start]) -> Array | None:
    """Each run's theta, if the fit converges."""
    joint = pooled.joint()
    start = pooled.place([one[:2] for one in starts])
    members = [one.changed(hyper=hyper) for one, (*_, hyper) in zip(start.members, starts)]
    place = joint.at(start._replace(members=members), start.theta)
    place, outcome = joint.solved(place) if place else (start, Outcome(Status.NOT_FINITE, 0))
    is_sound = has_converged(outcome) and all(has_converged(one.outcome) for one in place.members)
    return np.array([one.estimate.theta for one in place.members]) if is_sound else None


def joint_grid_shifts(pooled: Pooled) -> list[dict[str, float]]:
    """The same for each of several runs, at the weights that they have."""
    posteriors = pooled.posteriors
    made: dict[int, System] = {}
    starts = [_likeliest(one) for one in posteriors]
    refined = [_refined(start, made) for start in starts]
    thetas = np.array([one.estimate.theta for one in posteriors])
    if not pooled.specs.size or np.isnan(posteriors[0].variance):
        return [_shifts(one, 0 * theta) for one, theta in zip(posteriors, thetas)]
    before = _jointly_fitted(pooled, starts) if posteriors[0].hyper.is_weakened else thetas
    after = None if before is None else _jointly_fitted(pooled, refined)
    moves = [None] * len(posteriors) if after is None else after - before
    return [_shifts(one, move) for one, move in zip(posteriors, moves)]
