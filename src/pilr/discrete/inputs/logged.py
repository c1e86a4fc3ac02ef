"""What a Series means on a basis: a logged input that is interpolated along an axis, or an array."""

import inspect
from datetime import datetime
from typing import Any

import numpy as np

from pilr import _checks, _tables
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.discrete.grid.layout import AT_END
from pilr.discrete.inputs.labelled import ends_a_step_short, on_basis
from pilr.discrete.rules import TODAY, Rules
from pilr.equation.dates import Dates, shown
from pilr.equation.series import Series, series_of

#: A point this share of a step from a knot is on it, which allows for rounding in a log of millions of rows.
AT_KNOT = 1e-6


class Logged:
    """The broken line through `values` at the increasing coordinates `knots`, as a callable of one axis."""

    is_averaged = False

    def __init__(self, axis: str, knots: Array, values: Array, is_averaged: bool) -> None:
        self.is_averaged = is_averaged
        self.axis = axis
        self.knots = knots
        self.values = values

    @property
    def __signature__(self) -> inspect.Signature:
        """Callables are given the axes that their arguments are named after."""
        return inspect.Signature([inspect.Parameter(self.axis, inspect.Parameter.POSITIONAL_ONLY)])

    def __call__(self, x: Array, /) -> Array:
        return np.interp(x, self.knots, self.values)

    def mean(self, low: Array, high: Array, power: float = 1.0) -> Array:
        """The root of the mean of this power, from each `low` to its `high`."""
        values = self.values**power
        integrals = np.append(0, np.cumsum(np.diff(self.knots) * (values[1:] + values[:-1]) / 2))
        first, last = (np.clip(np.searchsorted(self.knots, x), 1, len(values) - 1) for x in (low, high))
        at_low, at_high = (np.interp(x, self.knots, values) for x in (low, high))
        head = (self.knots[first] - low) * (at_low + values[first]) / 2
        tail = (high - self.knots[last - 1]) * (values[last - 1] + at_high) / 2
        whole = (head + (integrals[last - 1] - integrals[first]) + tail) / (high - low)
        return np.where(first == last, (at_low + at_high) / 2, whole) ** (1 / power)

    def slope(self, x: Array) -> Array:
        """The derivative. At a knot, but for rounding, it is the mean of the two sides."""
        slopes = np.diff(self.values) / np.diff(self.knots)
        position = np.interp(x, self.knots, np.arange(len(self.knots)))
        before, after = (np.clip(position + side, 0, len(slopes) - 1).astype(int) for side in (-AT_KNOT, AT_KNOT))
        return (slopes[before] + slopes[after]) / 2

    def __repr__(self) -> str:
        return f"Series({len(self.values)} values along {self.axis})"


def _needed(basis: Basis, axis: str) -> tuple[float, float]:
    """The axis, less what rounding may take from each end of an index."""
    low, high = basis.domain[axis]
    return low + AT_END * (high - low), high - AT_END * (high - low)


def _covers(knots: Array, basis: Basis, axis: str) -> bool:
    low, high = _needed(basis, axis)
    return bool(len(knots) and knots.min() <= low and high <= knots.max())


def require_cover(name: str, knots: Array, basis: Basis, axis: str) -> None:
    """Raise unless the increasing knots span the axis."""
    if _covers(knots, basis, axis):
        return
    origin = basis.origin_of(axis)
    if not len(knots):
        found = "is empty"
    elif knots[0] > _needed(basis, axis)[0]:
        found = f"starts at {axis} = {shown(knots[0], origin)}"
    else:
        found = f"ends at {axis} = {shown(knots[-1], origin)}"
    low, high = (shown(x, origin) for x in basis.domain[axis])
    raise ValueError(
        f"the Series {name!r} {found}, so it does not cover {axis} in [{low}, {high}]; extend it, shorten the "
        f"axis, or pass {name}.to_numpy() for one value at each node"
    )


def _require_increasing(name: str, knots: Array, axis: str, origin: datetime | None) -> None:
    steps = np.diff(knots)
    if (rows := np.flatnonzero(steps < 0) + 1).size:
        raise ValueError(
            f"the Series {name!r} is not sorted: row {rows[0]} has {axis} = {shown(knots[rows[0]], origin)}, after "
            f"{shown(knots[rows[0] - 1], origin)}; pass {name}.sort_index()"
        )
    if (rows := np.flatnonzero(steps == 0) + 1).size:
        raise ValueError(
            f"the Series {name!r} has duplicates in its index ({rows.size}; first: row {rows[0]} repeats {axis} = "
            f"{shown(knots[rows[0]], origin)}); keep one value for each, as with {name}.groupby(level=0).mean()"
        )


def _unbroken(name: str, knots: Array, values: Array, basis: Basis, axis: str) -> slice:
    """The longest stretch without NaN around the axis. What lies beyond the axis serves a longer one."""
    low, high = _needed(basis, axis)
    first, last = np.searchsorted(knots, low, "right") - 1, np.searchsorted(knots, high)
    gaps = np.flatnonzero(np.isnan(values))
    if (rows := gaps[(first <= gaps) & (gaps <= last)]).size:
        raise ValueError(
            f"the Series {name!r} has gaps of NaN in {rows.size} rows (first: row {rows[0]}, {axis} = "
            f"{shown(knots[rows[0]], basis.origin_of(axis))}); fill them, or bridge them with {name}.dropna()"
        )
    return slice(gaps[gaps < first].max(initial=-1) + 1, gaps[gaps > last].min(initial=len(values)))


def _as_array(name: str, series: Series, basis: Basis, is_used: bool) -> Array:
    """One that fits no axis was most likely meant to be interpolated."""
    if is_used and not (isinstance(basis, Grid) and len(series) in (1, *basis.shape)):
        raise ValueError(
            f"the parameter {name!r} is a Series whose index is named {series.along!r}, so it is an array, which needs "
            f"a Grid with the shape ({len(series)},). To interpolate it, name its index after one of the axes "
            f"({', '.join(basis.axes)}), as with {name}.rename_axis({basis.axes[0]!r})"
        )
    return series.values


def _is_masked(knots: Array, values: Array, basis: Basis, axis: str) -> bool:
    """Whether these are values at the nodes with NaN, which an array may hold where a mask hides it."""
    if not isinstance(basis, Grid) or basis.mask is None or not np.isnan(values).any():
        return False
    return np.array_equal(basis.axis[axis].position(knots), np.arange(basis.axis[axis].size))


def _was_an_array(name: str, series: Series, basis: Basis, axis: str) -> bool:
    """Without the rule `series_keep_their_index`."""
    if not isinstance(basis, Grid) or len(series) != basis.axis[axis].size:
        return False
    origin = basis.origin_of(axis)
    if origin is None and not isinstance(series.index, np.ndarray):
        return True
    return not _covers(series.coordinates(name, axis, origin), basis, axis)


def as_values(value: Any, name: str, basis: Basis) -> Any:
    """Initial values as they were given; but a Series or a DataArray follows its index, as a parameter does."""
    if _tables.is_labelled(value):
        placed = on_basis(name, value, basis)
        return on_axes(name, placed, basis, True, TODAY) if isinstance(placed, Series) else placed
    if not hasattr(type(value), "rename_axis"):
        return value
    series = series_of(value, _checks.real_array(value, name, allow_nan=True), name)
    return value if series is None or series.along not in basis.domain else on_axes(name, series, basis, True, TODAY)


def on_axes(name: str, series: Series, basis: Basis, is_used: bool, rules: Rules) -> Logged | Array:
    """The Series interpolated along the axis that its index stands for; or an array, if it stands for none."""
    axis = series.along
    if axis is None or axis not in basis.domain:
        is_timed = series.is_timed or isinstance(series.index, Dates)
        if is_timed and is_used and rules.series_keep_their_index:
            likely = max(basis.axes, key=lambda axis: basis.origin_of(axis) is not None)
            raise ValueError(
                f"the index of the Series {name!r} holds dates or durations, and is named {axis!r}, which is none of "
                f"the axes ({', '.join(basis.axes)}); name it after its axis, as with {name}.rename_axis({likely!r})"
            )
        return _as_array(name, series, basis, is_used)
    if not rules.series_keep_their_index and _was_an_array(name, series, basis, axis):
        return series.values
    origin = basis.origin_of(axis)
    knots, values = series.coordinates(name, axis, origin), series.values
    if _is_masked(knots, values, basis, axis):
        return values
    _require_increasing(name, knots, axis, origin)
    low, high = basis.domain[axis]
    if basis.wraps(axis) and len(knots) and ends_a_step_short(knots, low, high):
        knots, values = np.append(knots, knots[0] + high - low), np.append(values, values[0])
    require_cover(name, knots, basis, axis)
    kept = _unbroken(name, knots, values, basis, axis)
    return Logged(axis, knots[kept], values[kept], rules.logs_are_averaged)
