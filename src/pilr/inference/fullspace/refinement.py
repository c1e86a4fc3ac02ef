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
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.starter import Starter
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.restating import restated
from pilr.inference.uncertainty.posterior import has_converged
from pilr.linalg.matrices import row_norms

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


def _shifts(posterior: FullPosterior, move: Array) -> dict[str, float]:
    unknowns = posterior.objective.system.unknowns
    if np.isnan(move).any():
        return dict.fromkeys(unknowns.specs, math.nan)
    return {
        name: _shift(unknowns.specs[name], move[part], posterior.theta_root[part])
        for name, part in unknowns.slices.items()
    }


def _thetas(runs: Runs, starts: Sequence[Start]) -> Array | None:
    """Those of each run, at the weights that it has, if the fit converges."""
    objectives, estimates, hypers = zip(*starts)
    fitter = Fitter(Starter(runs._replace(objectives=objectives, whole=None), True), Settings())
    if hypers[0].error_xi or hypers[0].is_centred:
        tuned = [one._replace(is_centred=False, error_xi=0.0) for one in hypers]
        fit = fitter.debiased(fitter.mode(tuned, fitter.runs, estimates))
    else:
        fit = fitter.given(hypers, start=estimates)
    return np.array([one.theta for one in fit.estimates]) if has_converged(fit.outcome) else None


def grid_shifts(runs: Runs, posteriors: Sequence[FullPosterior]) -> list[dict[str, float]]:
    """For each run and unknown, its value on the finer grid less that on its own, in standard errors."""
    made: dict[int, System] = {}
    starts = [(one.objective, one.estimate, one.hyper) for one in posteriors]
    refined = [_refined(start, made) for start in starts]
    before = after = np.array([one.estimate.theta for one in posteriors])
    if before.size and not np.isnan(posteriors[0].variance):  # a fit that was stored may be another estimator's
        own = _thetas(runs, starts) if posteriors[0].hyper.xi else before
        finer = None if own is None else _thetas(runs, refined)
        after = np.nan * before if finer is None else before + finer - own
    return list(map(_shifts, posteriors, after - before))
