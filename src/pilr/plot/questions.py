"""Pictures of what is asked after a fit: its residuals, and its unknowns."""

import math
from typing import Any

import numpy as np
import scipy.special

from pilr import _checks
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.inference.data.measurements import places_of
from pilr.inference.uncertainty.profile import quantile
from pilr.plot import canvas
from pilr.plot.fitted import CURVE, IMAGE, MARK, MARKED
from pilr.regression import PILR
from pilr.regression.labels import labels_by_row, read_labels
from pilr.regression.reading import read
from pilr.regression.results import SeveralRuns, freedom_left

#: The autocorrelation is shown up to this lag.
LAGS = 20
#: A profile has this many fits to each side, and reaches that many times as far as the standard error suggests.
FITS = 8
REACH = 1.5
LEVEL = 0.95
#: The place of a colour bar, as shares of its panel, whose height it then keeps.
COLOUR_BAR = (1.04, 0, 0.05, 1)


def _sequence(places: Array, run: Array) -> tuple[Array, Array]:
    """An order of the readings, by sensor and then by time; and the sensor of each. If no sensor has several readings,
    each run counts as one."""
    sensor = np.unique(np.column_stack([run, places[:, 1:]]), axis=0, return_inverse=True)[1].ravel()
    sensor = sensor if 2 * sensor.max() < len(sensor) else run
    order = np.lexsort([places[:, 0], sensor])
    return order, sensor[order]


def residuals(model: PILR, X: Any, y: Any, column: str | None = None, runs: Any = None, axes: Any = None) -> Array:
    """Three panels for one column of y: its residuals against time and against the fitted value, and their
    autocorrelation. Under lognormal or Poisson noise they are on the scale where that is even."""
    names = [one.name for one in model._fitted.columns]
    k = names.index(_checks.choice(column or names[0], "column", names))
    readings = read(model.variety, X, y, None, model._fitted.columns)
    labels = None if runs is None else labels_by_row(runs, len(readings.columns[k]))[readings.is_read(k)]
    points, (values,), _ = readings.of_column(k)
    if not len(values):
        raise ValueError(f"{names[k]!r} has no readings in y; name another column")
    fitted = model.predict(points, quantity=names[k], runs=labels)
    with np.errstate(all="ignore"):
        errors, title = {
            "lognormal": (np.log(values / fitted), "log(reading / fit)"),
            "poisson": ((values - fitted) / np.sqrt(fitted), "(reading - fit) / √fit"),
        }.get(model._fitted.columns[k].noise, (values - fitted, "reading - fit"))
    system = model.variety.system
    time = system.basis.axes[system.layout.time or 0]
    axes = canvas.panels(axes, 3)
    for ax, x in zip(axes, (canvas.shown(system.basis, time, points[time]), fitted)):
        ax.plot(x, errors, **canvas.marks(len(errors)))
        ax.axhline(0, zorder=2)
        ax.set(xlabel=f"fitted {names[k]}", ylabel=title)
    canvas.label(axes[0], system.basis, time)
    run = np.zeros(len(values), int) if labels is None else read_labels(labels, len(values))[1]
    order, sensor = _sequence(places_of(system, points), run)
    errors = np.nan_to_num(errors[order], posinf=0, neginf=0)
    lags = np.arange(1, min(LAGS, max(np.bincount(sensor).max() // 2, 1)) + 1)
    sums = [np.sum(errors[lag:] * errors[:-lag], where=sensor[lag:] == sensor[:-lag]) for lag in lags]
    half = canvas.BAND / math.sqrt(len(errors))
    axes[2].axhspan(-half, half, color="gray", alpha=1 / 4, linewidth=0)
    axes[2].bar(lags, np.divide(sums, errors @ errors or 1.0), 0.5)
    axes[2].xaxis.get_major_locator().set_params(integer=True)
    axes[2].set(xlabel="lag, in readings", ylabel="autocorrelation")
    return axes


def profile(model: PILR, name: str, level: float = LEVEL, ax: Any = None) -> Any:
    """The profile likelihood of an Unknown, beside the parabola of its standard error. A line cuts its interval."""
    fits = model._fitted.profile(name)
    height = quantile(freedom_left(model._fitted), level)
    value, std = fits.centre.value, fits.std
    reach = REACH * height * std if math.isfinite(height * std) else abs(value) or 1.0
    held = [fits.centre]
    for end in np.clip([value - reach, value + reach], *fits.unknowns.bounds[:, fits.index]):
        near = fits.centre
        for x in np.linspace(value, end, FITS + 1)[1:] if end != value else ():
            if (found := fits.at(float(x), near)) is None:
                break
            held.append(near := found)
    x, deviance = np.array(sorted((one.value, one.deviance) for one in held)).T
    ax = canvas.one_axes(ax)
    ax.plot(x, deviance, ".-", label="profile")
    fine = np.linspace(x[0], x[-1], CURVE)
    ax.plot(fine, ((fine - value) / std) ** 2, ":", label="standard error")
    ax.axhline(
        height**2 if math.isfinite(height) else scipy.special.ndtri((1 + level) / 2) ** 2,
        color="gray",
        linestyle="--",
        label=f"{level:.0%}",
    )
    ax.set(xlabel=name, ylabel="deviance")
    ax.legend()
    return ax


def _sensors(model: PILR, axes: tuple[str, ...]) -> Array:
    """The distinct places of the readings along these axes, or an even sample of them."""
    result = model._fitted
    runs = result.runs.values() if isinstance(result, SeveralRuns) else [result]
    read = [one.witness[0] for run in runs for one in run.posterior.objective.measurements if one.witness]
    places = [np.column_stack([at[axis] for axis in axes]) for at in read if set(axes) <= set(at)]
    distinct = np.unique(np.vstack([np.empty((0, len(axes))), *places]), axis=0)
    return np.random.default_rng(0).permutation(distinct)[:MARKED]


def _map(model: PILR, name: str, basis: Basis, ax: Any) -> Any:
    lines = {axis: canvas.line(basis, axis, IMAGE) for axis in basis.axes}
    mesh = dict(zip(lines, np.meshgrid(*lines.values())))
    inside, stated = np.ones((IMAGE, IMAGE), bool), model.variety.basis
    for grid in (basis, stated):
        if isinstance(grid, Grid) and grid.mask is not None and set(basis.axes) <= set(grid.axes):
            inside &= grid.keeps({axis: np.full(inside.shape, low) for axis, (low, _) in grid.domain.items()} | mesh)
    panels = [ax, canvas.beside(ax)] if ax is not None and not np.ndim(ax) else canvas.panels(ax, 2)
    sensors = _sensors(model, basis.axes)
    style = {"s": MARK * min(canvas.FEW / 4 / max(len(sensors), 1), 1) ** 0.5, "c": "white", "edgecolors": "black"}
    shown = (model.params_[name], name, None), (model.params_std_[name], f"standard error of {name}", "magma")
    for panel, (function, title, colours) in zip(panels, shown):
        values = np.full(inside.shape, np.nan)
        values[inside] = function(**{axis: x[inside] for axis, x in mesh.items()})
        where = (canvas.shown(stated, axis, x) if axis in stated.domain else x for axis, x in lines.items())
        image = panel.pcolormesh(*where, values, cmap=colours, shading="nearest", rasterized=True)
        panel.figure.colorbar(image, cax=panel.inset_axes(COLOUR_BAR))
        panel.set(title=title)
        for axis, side in zip(lines, "xy"):
            canvas.label(panel, stated if axis in stated.domain else basis, axis, side)
        canvas.keep_aspect(panel, stated, lines, model.variety.system.layout.time)
    if len(sensors):
        places = (canvas.shown(stated, axis, x) for axis, x in zip(lines, sensors.T))
        panels[1].scatter(*places, linewidths=0.5, label="sensors", clip_on=False, **style)
    return panels[0]


def unknown(model: PILR, name: str, ax: Any = None) -> Any:
    """A fitted UnknownField. Along one axis or field it has its 95% band. Over two it is a map, and beside that is its
    standard error with the sensors; then `ax` may be a pair. Returns the axes of the function itself."""
    functions = model._fitted.specs.functions
    if not functions:
        raise ValueError("this model has no UnknownField; for an Unknown, see plot.profile")
    basis = functions[_checks.choice(name, "the unknown function", functions)].basis
    if len(basis.axes) > 2:
        raise ValueError(f"{name!r} has {len(basis.axes)} axes, and a picture two; call params_[{name!r}] on a slice")
    if len(basis.axes) == 2:
        return _map(model, name, basis, ax)
    (axis,), ax = basis.axes, canvas.one_axes(ax)
    x = canvas.line(basis, axis, CURVE)
    canvas.band(ax, canvas.shown(basis, axis, x), model.params_[name](x), model.params_std_[name](x), name)
    ax.set(ylabel=name)
    canvas.label(ax, basis, axis)
    return ax
