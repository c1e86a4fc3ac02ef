"""Axes to draw on, and where along them to draw."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.discrete.grid.layout import TIME_NAMES

#: A row of panels has at most so many, each this many inches wide and high.
COLUMNS = 4
PANEL = (3.4, 2.7)
#: A 95% band is this many standard deviations to each side.
BAND = 1.96
#: From this many readings on, their marks shrink and fade.
FEW = 150
#: An axis is drawn logarithmically if it spans this factor, and that spaces its nodes more evenly.
WIDE = 30
#: Two lengths keep their aspect unless one axis is this many times the other. Axes of those names are no lengths.
SLENDER = 12
ANGLES = ("theta", "phi", "θ", "φ", "angle")


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError("pilr.plot needs matplotlib; install pilr[plot]") from None
    return pyplot


def one_axes(ax: Any) -> Any:
    return _pyplot().subplots(layout="constrained")[1] if ax is None else ax


def panels(axes: Any, count: int) -> Array:
    """So many axes in a flat array: the given ones, or those of a new figure."""
    if axes is None:
        columns = math.ceil(count / (rows := math.ceil(count / COLUMNS)))
        figure = _pyplot().figure(figsize=(PANEL[0] * max(columns, 1 + 0.5), PANEL[1] * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, k + 1) for k in range(count)]
    if len(axes := np.ravel(axes)) < count:
        raise ValueError(f"this picture has {count} panels, and {len(axes)} axes were given")
    return axes[:count]


def line(basis: Basis, axis: str, count: int) -> Array:
    """Coordinates along an axis, which are as uneven as its nodes."""
    ends = basis.axis[axis].ends if isinstance(basis, Grid) else np.array(basis.domain[axis])
    return np.interp(np.linspace(0, len(ends) - 1, count), np.arange(len(ends)), ends)


def scale(basis: Basis, axis: str) -> str:
    if not isinstance(basis, Grid) or not 0 < WIDE * (ends := basis.axis[axis].ends)[0] < ends[-1]:
        return "linear"
    even, logarithmic = (np.ptp(np.log(np.diff(x))) for x in (ends, np.log(ends)))
    return "log" if logarithmic < even else "linear"


def shown(basis: Basis, axis: str, x: Array) -> Array:
    """Coordinates as matplotlib is to get them. Dates are on the clock of the axis's start."""
    if (origin := basis.origin_of(axis)) is None:
        return x
    return np.datetime64(origin.replace(tzinfo=None), "us") + (10**6 * x).astype("timedelta64[us]")


def label(ax: Any, basis: Basis, axis: str, side: str = "x") -> None:
    ax.set(**{f"{side}label": axis})
    if basis.origin_of(axis) is not None:
        from matplotlib.dates import ConciseDateFormatter

        ruler = getattr(ax, f"{side}axis")
        ruler.set_major_formatter(ConciseDateFormatter(ruler.get_major_locator()))
    elif scale(basis, axis) == "log":
        ax.set(**{f"{side}scale": "log"})


def keep_aspect(ax: Any, basis: Basis, axes: Collection[str], time: int | None) -> None:
    """If both are axes of the problem's basis, and lengths."""
    others = [*ANGLES, *TIME_NAMES, *([] if time is None else [basis.axes[time]])]
    if all(axis in basis.domain and axis.lower() not in others and scale(basis, axis) == "linear" for axis in axes):
        spans = [np.ptp(basis.domain[axis]) for axis in axes]
        if max(spans) <= SLENDER * min(spans) and not any(map(basis.origin_of, axes)):
            ax.set_aspect("equal")


def beside(ax: Any) -> Any:
    """New axes, which take the right half of the room of these."""
    if (place := ax.get_subplotspec()) is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position([left, bottom, width / 2, height])
        return ax.figure.add_axes([left + width / 2, bottom, width / 2, height])
    halves = place.subgridspec(1, 2)
    ax.set_subplotspec(halves[0])
    return ax.figure.add_subplot(halves[1])


def marks(count: int) -> dict[str, Any]:
    """The style of so many readings, which lie beneath the fit."""
    share = min(FEW / max(count, 1), 1) ** 0.5
    size, alpha = max(5 * share, 1 + 0.5), max(share, 1 / 4)
    return {
        "marker": ".",
        "linestyle": "",
        "color": str((1 - share) / 2),
        "markersize": size,
        "alpha": alpha,
        "zorder": 1,
    }


def band(ax: Any, x: Array, mean: Array, std: Array, label: str) -> None:
    (curve,) = ax.plot(x, mean, label=label, zorder=3)
    half = BAND * np.where(np.isfinite(std), std, np.nan)
    ax.fill_between(x, mean - half, mean + half, color=curve.get_color(), alpha=1 / 4, linewidth=0, zorder=2)
