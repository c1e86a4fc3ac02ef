"""The user's X, y and sample_weight, checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pilr import _checks, _tables, report
from pilr._types import Array
from pilr.bases import Basis
from pilr.bases.points import Points, count_of
from pilr.discrete.terms.observed import points_for, read_points
from pilr.equation import dates
from pilr.inference.data.measurements import Column, Readings
from pilr.inference.data.noise import ADAPTIVE
from pilr.variety import Variety


def _by_name(table: _tables.Table, names: Sequence[str], axes: Sequence[str], kind: str) -> list[Array | None]:
    """A column that was not asked for may be a misspelt one that was. In a table that holds X too, others are usual."""
    wanted = [_tables.name_of(name) or "" for name in names]
    missing = [name for name in wanted if name not in table.names]
    others = [name for name in table.names if name not in [*wanted, *axes]]
    if missing and len(missing) < len(wanted) and set(axes) & set(table.names):
        report.note(f"y has no column {', '.join(map(repr, missing))}, so nothing is taken to be read of that")
        others = [name for name in others if _checks.closest(name, missing)]
    if missing == wanted or (missing and others):
        raise ValueError(
            f"y has the column {(others or table.names)[0]!r}, which is no {kind}; name its columns after "
            f"{', '.join(names)}"
        )
    return [
        None if name in missing else _checks.real_array(table.column(name, "y"), f"y[{name!r}]", allow_nan=True)
        for name in wanted
    ]


def read_targets(y: Any, names: Sequence[str], axes: Sequence[str], kind: str) -> list[Array]:
    """One vector for each of these names, with NaN where it was not observed."""
    if y is None:
        raise ValueError("PILR requires y to be passed, but the target y is None")
    table = _tables.table_of(y)
    if table is None and (name := _tables.series_name(y)) in map(_tables.name_of, names):
        table = _tables.Table([name], [y])
    if table is not None and len(table.columns) == len(names) == 1 and not isinstance(y, dict):
        y, table = table.columns[0], None
    if table is not None:
        found = _by_name(table, names, axes, kind)
        shape = next(column.shape for column in found if column is not None)
        return [np.full(shape, np.nan) if column is None else column for column in found]
    array = _checks.real_array(y, "y", allow_nan=True)
    if array.shape[1:] != (len(names),) and not (array.ndim == len(names) == 1):
        raise ValueError(
            f"y has shape {array.shape}; give it one column for each {kind} ({', '.join(names)}), "
            "with NaN where one was not observed"
        )
    return [array] if array.ndim == 1 else list(array.T)


def read_weights(sample_weight: Any, is_read: Array) -> Array | None:
    """That of a row with no reading is 0, whatever was given."""
    if sample_weight is None:
        return None
    weights = _checks.real_array(sample_weight, "sample_weight", allow_nan=True)
    if weights.shape == is_read.shape:
        weights = np.where(is_read, weights, 0)
    if weights.shape not in ((), is_read.shape) or _checks.real_array(weights, "sample_weight").min(initial=0) < 0:
        raise ValueError(
            f"sample_weight must be {len(is_read)} numbers, none negative, got shape {weights.shape}, least "
            f"{weights.min(initial=0):g}"
        )
    return np.broadcast_to(weights, is_read.shape)


def stand_ins(is_read: Array) -> Array:
    """For each row, itself if it has a reading; or else one near it that has."""
    return np.maximum.accumulate(np.where(is_read, np.arange(len(is_read)), is_read.argmax()))


def _check_order(y: Any, points: Points, is_read: Array, basis: Basis) -> None:
    """The rows of y go with those of X in order. An index that has X's coordinates in another order denies that."""
    index = getattr(y, "index", None)
    axis = _tables.name_of(getattr(index, "name", None))
    if axis is None or axis not in points:
        return
    try:
        own = dates.coordinates(index, "the index of y", axis, basis.origin_of(axis))[is_read]
    except ValueError:  # it is in other units
        return
    x = points[axis][is_read]
    if not np.array_equal(own, x) and np.array_equal(np.sort(own), np.sort(x)):
        raise ValueError(
            f"the index of y has the {axis} of X in another order (first: row {np.flatnonzero(is_read)[own != x][0]}); "
            "sort both alike, or take X from that index"
        )


def read(variety: Variety, X: Any, y: Any, sample_weight: Any, columns: Sequence[Column] = ()) -> Readings:
    """By default the columns of y are the fields. A row with no reading takes another's point, whatever X holds."""
    columns = columns or [Column(field, field, "gaussian") for field in variety.fields]
    names = tuple(column.name for column in columns)
    targets = read_targets(y, names, variety.basis.axes, "field" if names == variety.fields else "observed quantity")
    if len({column.shape for column in targets}) > 1 or targets[0].ndim != 1:
        raise ValueError(f"the columns of y have the shapes {[c.shape for c in targets]}; give one value for each row")
    is_read: Array = np.logical_or.reduce([~np.isnan(column) for column in targets])
    weights = read_weights(sample_weight, is_read)
    is_read &= weights is None or weights > 0
    if is_read.any() and not is_read.all():
        X = _tables.taken(X, stand_ins(is_read))
    points = read_points(variety.basis, X, [column.quantity for column in columns])
    if (n := count_of(points)) != len(is_read):
        raise ValueError(f"X has {n} rows and y has the shape {is_read.shape}; give one value for each row")
    _check_order(y, points, is_read, variety.basis)
    filled = points
    for column, values in zip(columns, targets):
        if any(hasattr(other.quantity, "spanned") for other in columns):
            filled = points_for(variety.basis, points, column.quantity, is_read & ~np.isnan(values))
        if column.noise in ADAPTIVE:
            is_refused, remedy = ADAPTIVE[column.noise].refused(values)
            if (rows := np.flatnonzero(is_refused & (True if weights is None else weights > 0))).size:
                raise ValueError(
                    f"{column.name!r} is {values[rows[0]]:g} in row {rows[0]} of y ({rows.size} such rows), "
                    f"and {remedy}"
                )
    return Readings(filled, targets, weights)
