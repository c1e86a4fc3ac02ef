"""The same fit on a finer grid, which shows how much of each unknown is the scheme's error."""

import math
from collections.abc import Sequence

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import as_matrix
from pilr.discrete.gridrows import highest_orders
from pilr.discrete.regridding import axis_like, on_grid
from pilr.discrete.system import System
from pilr.equation import Unknown, UnknownField
from pilr.errors import AccuracyWarning
from pilr.inference.fullspace.fitting import Fitter, Settings
from pilr.inference.fullspace.joint import Pooled
from pilr.inference.fullspace.leaning import restored
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.posterior import Posterior
from pilr.inference.restating import restated
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Outcome, Status

Start = tuple[Objective, Estimate, Hyperparameters]


def _factors(system: System, grid: Grid) -> list[int]:
    """Every step is halved. An explicit step in time shrinks as much more as keeps it stable."""
    factors = [2] * len(grid.axes)
    time = system.layout.time
    if time is not None and grid.axis[grid.axes[time]].scheme in ("forward", "central"):
        orders = np.max([highest_orders(term.form) for term in system.terms[: system.equations]], axis=0)
        factors[time] = 2 ** max(math.ceil(orders.max() / max(orders[time], 1)), 1)
    return factors


def _finer(system: System, grid: Grid) -> System:
    positions = [np.arange(a.steps * f + 1) / f for a, f in zip(grid.axis.values(), _factors(system, grid))]

    def carried(name: str, values: Array) -> Array:
        """Numbers are interpolated. A new node is chosen if those on both sides are."""
        for k, (axis, at) in enumerate(zip(grid.axis.values(), positions)):
            if values.shape[k] > 1:
                at = at[: len(at) - axis.periodic]
                below, above = (values.take(end(at).astype(int) % axis.size, k) for end in (np.floor, np.ceil))
                share = np.expand_dims(at % 1, tuple(j for j in range(values.ndim) if j != k))
                values = below & above if values.dtype == bool else below + share * (above - below)
        return values

    axes = {
        name: axis_like(axis, np.interp(at, np.arange(axis.steps + 1), axis.ends))
        for (name, axis), at in zip(grid.axis.items(), positions)
    }
    mask = None if grid.mask is None else carried("mask", grid.mask)
    return on_grid(system, Grid(interpolation=grid.interpolation, mask=mask, **axes), carried)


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


def _likeliest(posterior: Posterior) -> Start:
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
    finer = made[id(system)] = made.get(id(system)) or _finer(system, grid)
    assert isinstance(finer.basis, Grid)
    smooth = Grid(interpolation="cubic", mask=grid.mask, **grid.axis)
    table = as_matrix(smooth.table(dict(zip(grid.axes, finer.basis.nodes.T)), {}))
    estimate = estimate._replace(w=finer.for_each_field(table) @ estimate.w)
    hyper = hyper._replace(nu=hyper.nu * system.size / finer.size)  # nu weighs a sum over the rows
    return restated(objective, finer), estimate, hyper


def _shifts(posterior: Posterior, move: Array | None) -> dict[str, float]:
    unknowns = posterior.objective.system.unknowns
    if move is None:
        return dict.fromkeys(unknowns.specs, math.nan)
    return {
        name: _shift(unknowns.specs[name], move[part], posterior.theta_root[part])
        for name, part in unknowns.slices.items()
    }


def _has_converged(outcome: Outcome | None) -> bool:
    if outcome is None or outcome.converged:
        return True
    message = f"a fit of check_grid {outcome.sentence}, so the shifts are NaN; fit on the finer grid yourself"
    report.warn(message, AccuracyWarning)
    return False


def _fitted(objective: Objective, start: Estimate, hyper: Hyperparameters) -> Array | None:
    """theta, if the fit converges."""
    fitter = Fitter(objective, Settings(), True, lambda: None)
    fit = fitter.followed(fitter.given(hyper, start=start))
    return fit.posterior.estimate.theta if _has_converged(fit.outcome) else None


def grid_shifts(posterior: Posterior) -> dict[str, float]:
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
    is_sound = _has_converged(outcome) and all(_has_converged(one.outcome) for one in place.members)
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
