"""The user's X, y and sample_weight, checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.bases.points import Points, count_of, labels_of
from pilr.discrete.observed import Quantity
from pilr.inference.measurements import Column, Readings
from pilr.inference.noise import ADAPTIVE
from pilr.variety import Variety


def read_targets(y: Any, fields: tuple[str, ...], n: int, kind: str = "field") -> list[Array]:
    """One vector for each of these names, with NaN where it was not observed."""
    if y is None:
        raise ValueError("PILR requires y to be passed, but the target y is None")
    labels = list(y) if isinstance(y, Mapping) else list(getattr(y, "columns", ()))
    found = labels_of(y)
    if getattr(y, "name", None) in fields and not labels:
        found = {y.name: y.name}
        y = {y.name: y}
    if found and (isinstance(y, Mapping) or len(fields) > 1 or len(labels) > 1):
        if (stray := [name for name in found if name not in fields]) and not set(fields) <= set(found):
            raise ValueError(
                f"y has the column {stray[0]!r}, which is no {kind}; name its columns after {', '.join(fields)}"
            )
        columns = [
            _checks.real_array(y[found[f]], f"y[{f!r}]", allow_nan=True) if f in found else np.full(n, np.nan)
            for f in fields
        ]
    else:
        array = _checks.real_array(y, "y", allow_nan=True)
        if array.shape[1:] != (len(fields),) and not (array.ndim == len(fields) == 1):
            raise ValueError(
                f"y has shape {array.shape}; give it one column for each {kind} ({', '.join(fields)}), "
                "with NaN where one was not observed"
            )
        columns = [array] if array.ndim == 1 else list(array.T)
    if wrong := [column.shape for column in columns if column.shape != (n,)]:
        raise ValueError(f"X has {n} rows and y has the shape {wrong[0]}; give one value for each row")
    return columns


def read_weights(sample_weight: Any, n: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = _checks.real_array(sample_weight, "sample_weight")
    if weights.shape not in ((), (n,)) or weights.min(initial=0) < 0:
        raise ValueError(
            f"sample_weight must be {n} numbers, none negative, got shape {weights.shape}, least "
            f"{weights.min(initial=0):g}"
        )
    return np.broadcast_to(weights, n)


def read_points(variety: Variety, X: Any, quantities: Sequence[Quantity]) -> Points:
    """A coordinate that some integral spans may be NaN. One that all of them span may be anything, or missing."""
    basis = variety.basis
    spans = [getattr(quantity, "spanned", ()) for quantity in quantities]
    ignored = [axis for axis in basis.axes if all(axis in span for span in spans)]
    optional = [axis for axis in basis.axes if any(axis in span for span in spans)]
    if not optional:
        return basis.read(X)
    if labels := labels_of(X):
        table = {name: X[label] for name, label in labels.items()}
    else:
        array = np.asarray(X)
        needed = [axis for axis in basis.axes if axis not in ignored]
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or array.shape[1] not in (len(needed), len(basis.axes)):
            return basis.read(X)
        table = dict(zip(basis.axes if array.shape[1] == len(basis.axes) else needed, array.T))
    count = max((np.size(x) for x in table.values()), default=1)
    table |= {axis: np.full(count, basis.domain[axis][0]) for axis in ignored}
    gaps = {axis: np.isnan(x) for axis in optional if (x := np.asarray(table.get(axis))).dtype.kind == "f"}
    points = basis.read(table | {axis: np.where(gap, basis.domain[axis][0], table[axis]) for axis, gap in gaps.items()})
    return points | {axis: np.where(gap, np.nan, points[axis]) for axis, gap in gaps.items()}


def points_for(variety: Variety, points: Points, quantity: Quantity, is_read: Any = True) -> Points:
    """Those of `read_points`, with every coordinate that the quantity needs where it `is_read`."""
    spanned = getattr(quantity, "spanned", ())
    for axis, x in points.items():
        if axis not in spanned and (lost := np.flatnonzero(np.isnan(x) & is_read)).size:
            raise ValueError(f"row {lost[0]} of X has no {axis}, which {quantity!r} needs; give it one")
    return {axis: np.nan_to_num(x, nan=variety.basis.domain[axis][0]) for axis, x in points.items()}


def read(variety: Variety, X: Any, y: Any, sample_weight: Any, columns: Sequence[Column] = ()) -> Readings:
    """By default the columns of y are the fields."""
    columns = columns or [Column(field, field, "gaussian") for field in variety.fields]
    points = read_points(variety, X, [column.quantity for column in columns])
    n = count_of(points)
    names = tuple(column.name for column in columns)
    targets = read_targets(y, names, n, "field" if names == variety.fields else "observed quantity")
    weights = read_weights(sample_weight, n)
    filled = points
    for column, values in zip(columns, targets):
        if any(hasattr(other.quantity, "spanned") for other in columns):
            filled = points_for(variety, points, column.quantity, ~np.isnan(values))
        if column.noise in ADAPTIVE:
            is_refused, remedy = ADAPTIVE[column.noise].refused(values)
            if (rows := np.flatnonzero(is_refused & (True if weights is None else weights > 0))).size:
                raise ValueError(
                    f"{column.name!r} is {values[rows[0]]:g} in row {rows[0]} of y ({rows.size} such rows), "
                    f"and {remedy}"
                )
    return Readings(filled, targets, weights)
