"""Sets of points, held as one array for each axis, and tables of local functions at them."""

import functools
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pilr import _checks, _native, _tables
from pilr._types import Array, Matrix
from pilr.equation import dates
from pilr.linalg.matrices import assembled

Points: TypeAlias = Mapping[str, Array]
Orders: TypeAlias = Mapping[str, int]


class Local(NamedTuple):
    """A sparse table with the same number of slots in each row. Unused slots hold the value 0."""

    columns: Array
    values: Array
    size: int

    def csr(self) -> Matrix:
        return assembled(*_native.compress(self.columns, self.values, self.size), self.size)


def as_matrix(table: Array | Local, factors: Array | None = None) -> Matrix:
    """The table, dense or CSR, with each row times its factor."""
    if isinstance(table, Local):
        return (table if factors is None else table._replace(values=table.values * factors[:, None])).csr()
    return table if factors is None else table * factors[:, None]


def as_dense(table: Array | Local) -> Array:
    return table.csr().toarray() if isinstance(table, Local) else table


def count_of(points: Points) -> int:
    return len(next(iter(points.values()))) if points else 1


def tensor(sets: Iterable[Points]) -> dict[str, Array]:
    """Every combination of one point from each set; the last set varies fastest."""
    result: dict[str, Array] = {}
    for points in sets:
        before = count_of(result)
        here = count_of(points)
        _checks.require_memory(8.0 * before * here * (len(result) + 2), "A tensor grid of points", "use fewer")
        result = {axis: np.repeat(x, here) for axis, x in result.items()}
        result |= {axis: np.tile(x, before) for axis, x in points.items()}
    return result


@functools.cache
def _legendre(size: int) -> tuple[Array, Array]:
    return np.polynomial.legendre.leggauss(size)


def gauss(breaks: Array, size: int) -> tuple[Array, Array]:
    """Nodes and weights, at least `size` between each pair of breaks."""
    panels = -(-size // 64)  # longer rules lose digits
    ends = np.interp(np.arange((len(breaks) - 1) * panels + 1) / panels, np.arange(len(breaks)), breaks)
    x, weights = _legendre(min(size, 64))
    half = np.diff(ends)[:, None] / 2
    return (ends[:-1, None] + half * (x + 1)).ravel(), (half * weights).ravel()


def chebyshev_points(bounds: tuple[float, float], size: int) -> Array:
    low, high = bounds
    return low + (high - low) * np.sin(np.pi * (np.arange(size) + 0.5) / (2 * size)) ** 2


def _in_order(X: Any, axes: tuple[str, ...], name: str, origins: Mapping[str, datetime | None]) -> Any:
    """X, whose columns are the axes in order, with its dates as seconds. A wrong shape is left to the caller."""
    if len(axes) == 1 and _tables.in_utc(X) is not None:  # an array would drop its time zone
        return dates.coordinates(X, name, axes[0], origins.get(axes[0]))
    try:
        array = np.asanyarray(X)
    except ValueError:
        return X
    array = array[:, None] if array.ndim == 1 else array
    if array.dtype.kind not in "MOUT" or array.ndim != 2:
        return X
    if array.shape[1] != len(axes):
        return np.zeros(np.shape(X))
    return np.column_stack(
        [dates.coordinates(x, f"{name}[:, {k}]", axes[k], origins.get(axes[k])) for k, x in enumerate(array.T)]
    )


def read_points(
    X: Any, axes: tuple[str, ...], name: str = "X", origins: Mapping[str, datetime | None] | None = None
) -> dict[str, Array]:
    """The columns of X by axis. A table is matched by name. Dates count from their axis's origin."""
    origins = origins or {}
    order = f"({', '.join(axes)})"
    if (table := _tables.table_of(X)) is not None:
        if missing := [axis for axis in axes if axis not in table.names]:
            raise ValueError(
                f"{name} has no column {missing[0]!r}, only {', '.join(map(repr, table.names))}; name its columns "
                f"after the axes {order}, or pass an array in that order"
            )
        columns = [
            dates.coordinates(table.column(axis, name), f"{name}[{axis!r}]", axis, origins.get(axis)) for axis in axes
        ]
        if any(column.ndim > 1 for column in columns) or len({column.size for column in columns} - {1}) > 1:
            raise ValueError(f"the columns of {name} have the shapes {[c.shape for c in columns]}; make them equal")
        return dict(zip(axes, np.broadcast_arrays(*map(np.atleast_1d, columns))))
    array = _checks.real_array(_in_order(X, axes, name, origins), name)
    if array.ndim == 1 and len(axes) == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] != len(axes):
        raise ValueError(
            f"{name} has shape {array.shape}; give it one row for each point and one column for each of the "
            f"axes {order}, so the shape (n, {len(axes)})"
        )
    return {axis: array[:, k] for k, axis in enumerate(axes)}
