"""The same fit on a finer grid, which shows how much of each unknown is the scheme's error."""

import math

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
from pilr.inference.fitting import Fitter, Settings
from pilr.inference.posterior import Posterior
from pilr.inference.restating import restated
from pilr.linalg.matrices import row_norms

#: Warnings name the line that called `check_grid`, which is this many frames up.
CALLER = 3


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


def grid_shifts(posterior: Posterior) -> dict[str, float]:
    """For each unknown, its value on the finer grid less the fitted one, in standard errors."""
    system = posterior.objective.system
    grid = system.basis
    if not (isinstance(grid, Grid) and system.is_on_nodes):
        raise ValueError(
            f"check_grid needs a Grid with all its default rows, and the basis is {grid!r}; fit again with a larger "
            "basis or more trials, and compare params_"
        )
    if not system.unknowns.size:
        return {}
    finer = _finer(system, grid)
    assert isinstance(finer.basis, Grid)
    smooth = Grid(interpolation="cubic", mask=grid.mask, **grid.axis)
    table = as_matrix(smooth.table(dict(zip(grid.axes, finer.basis.nodes.T)), {}))
    start = posterior.estimate._replace(w=finer.for_each_field(table) @ posterior.estimate.w)
    hyper = posterior.hyper._replace(nu=posterior.hyper.nu * system.size / finer.size)  # nu weighs a sum over the rows
    fitter = Fitter(restated(posterior.objective, finer), Settings(), True, lambda: None)
    fit = fitter.followed(fitter.given(hyper, start=start))
    if fit.outcome is not None and not fit.converged:
        message = f"the fit on the finer grid {fit.outcome.sentence}, so the shifts are NaN; fit on that grid yourself"
        report.warn(message, AccuracyWarning, stacklevel=CALLER)
        return dict.fromkeys(system.unknowns.specs, math.nan)
    move = fit.posterior.estimate.theta - posterior.estimate.theta
    return {
        name: _shift(system.unknowns.specs[name], move[part], posterior.theta_root[part])
        for name, part in system.unknowns.slices.items()
    }
