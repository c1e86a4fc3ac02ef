"""Quantities and their points, as users give them, and the term that predicts one: a field, an expression, or an
integral of one."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _tables
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.bases.points import Points, as_matrix, count_of, gauss, tensor
from pilr.discrete.system import System
from pilr.discrete.terms.quantities import FieldRows, expression_term
from pilr.discrete.terms.term import Term
from pilr.equation import Integral, syntax
from pilr.equation.scope import scope_of

Quantity: TypeAlias = str | Integral

#: A window may begin before the domain by this share of its own length, which is rounding.
OVERHANG = 1e-9
#: Bytes that a point of an integral takes, in its tables and its Jacobian.
POINT_BYTES = 200


def field_of(system: System, quantity: Quantity) -> int | None:
    """The field that the quantity is, if it is just that."""
    name = syntax.canonical(quantity.strip()) if isinstance(quantity, str) else None
    return system.names.index(name) if name in system.names else None


def _whole(basis: Basis, axis: str) -> tuple[Array, Array]:
    """A rule for the whole axis. That of a grid integrates the interpolant of the values at its nodes."""
    x, weights = gauss(basis.breaks(axis), basis.resolution(axis))
    if not isinstance(basis, Grid):
        return x, weights
    line = Grid(interpolation="cubic" if basis.mask is None else "linear", mask=None, **{axis: basis.axis[axis]})
    return basis.axis[axis].nodes, weights @ as_matrix(line.table({axis: x}, {}))


def _windows(basis: Basis, axis: str, ends: Array, window: float) -> tuple[Array, Array, Array]:
    """For each point of the rules: its reading, its coordinate and its weight. Panels end where the basis breaks."""
    low, high = basis.domain[axis]
    breaks = basis.axis[axis].ends if isinstance(basis, Grid) else basis.breaks(axis)
    if basis.wraps(axis) and window <= high - low:
        ends = low + (ends - low) % (high - low)
        breaks = np.append(breaks[:-1] - (high - low), breaks)
    if (early := np.flatnonzero(ends - window < breaks[0] - OVERHANG * window)).size:
        raise ValueError(
            f"a window of {window:g} that ends at {axis} = {ends[early[0]]:g} begins before the domain does, at "
            f"{low:g}; start the axis earlier, or drop such readings ({early.size} in all)"
        )
    begins = np.maximum(ends - window, breaks[0])
    first = np.searchsorted(breaks, begins, "right") - 1
    counts = np.maximum(np.searchsorted(breaks, ends) - first, 1)
    x, weights = gauss(np.array([0.0, 1.0]), basis.resolution(axis))
    _checks.require_memory(POINT_BYTES * float(counts.sum()) * len(x), "The integrals", "use a coarser grid")
    reading = np.repeat(np.arange(len(ends)), counts)
    panel = np.arange(len(reading)) - (counts.cumsum() - counts - first)[reading]
    left = np.maximum(breaks[panel], begins[reading])[:, None]
    width = np.minimum(breaks[panel + 1], ends[reading])[:, None] - left
    return reading.repeat(len(x)), (left + width * x).ravel(), (width * weights).ravel()


def _rule(basis: Basis, integral: Integral, points: Points) -> tuple[Points, sp.csr_array]:
    """Points, and the matrix that sums the values there."""
    for axis in integral.over:
        _checks.choice(axis, f"the axis of {integral!r}", basis.axes)
    count = count_of(points)
    reading, weights, at = np.arange(count), np.ones(count), dict(points)
    if integral.window is not None:
        reading, x, weights = _windows(basis, integral.over[0], points[integral.over[0]], integral.window)
        at = {axis: x if axis == integral.over[0] else values[reading] for axis, values in points.items()}
    for axis in integral.spanned:
        x, own = _whole(basis, axis)
        _checks.require_memory(POINT_BYTES * float(len(reading)) * len(x), "The integrals", "use a coarser grid")
        at = tensor([{name: values for name, values in at.items() if name != axis} | {"": reading}, {axis: x}])
        reading, weights = at.pop(""), np.outer(weights, own).ravel()
    if isinstance(basis, Grid) and basis.mask is not None:
        inside = basis.keeps(at)
        reading, weights, at = reading[inside], weights[inside], {axis: x[inside] for axis, x in at.items()}
    return at, sp.csr_array((weights, (reading, np.arange(len(reading)))), shape=(count, len(reading)))


def term_of(system: System, quantity: Quantity, points: Points) -> Term:
    """With the unknowns at their starts."""
    basis = system.basis
    if (field := field_of(system, quantity)) is not None:
        return FieldRows(as_matrix(basis.table(points, {})), field, system.fields)
    equation = system.statement.equation
    scope = scope_of(equation, basis.axes)
    if isinstance(quantity, str):
        return expression_term(quantity, scope, equation.params, basis, points)
    return expression_term(quantity.text, scope, equation.params, basis, *_rule(basis, quantity, points))


def quantity_of(value: Any, what: str) -> Quantity:
    if isinstance(value, str):
        syntax.parse(value)
    elif not isinstance(value, Integral):
        raise ValueError(f"{what} must be an expression such as '-k*u_x', or an Integral, got {value!r}")
    return value


def quantities_of(system: System, observe: Any) -> dict[str, Quantity]:
    """Without `observe` they are the fields. A lone quantity, or a list of them, is named by its text."""
    observe = system.names if observe is None else [observe] if isinstance(observe, str | Integral) else observe
    if isinstance(observe, list | tuple):
        observe = {str(getattr(one, "text", one)): one for one in observe}
    if not isinstance(observe, Mapping) or not observe or not all(isinstance(name, str) for name in observe):
        raise ValueError(f"observe must be a dict of named quantities, such as {{'flux': '-k*u_x'}}, got {observe!r}")
    return {name: quantity_of(quantity, f"observe[{name!r}]") for name, quantity in observe.items()}


def read_points(basis: Basis, X: Any, quantities: Sequence[Quantity]) -> Points:
    """A coordinate that some integral spans may be NaN. One that all of them span may be anything, or missing."""
    spans = [getattr(quantity, "spanned", ()) for quantity in quantities]
    ignored = [axis for axis in basis.axes if all(axis in span for span in spans)]
    optional = [axis for axis in basis.axes if any(axis in span for span in spans)]
    if not optional:
        return basis.read(X)
    if (named := _tables.table_of(X)) is not None:
        table = {name: named.column(name, "X") if name in basis.axes else 0 for name in named.names}
    elif _tables.in_utc(X) is not None:
        table = dict.fromkeys([axis for axis in basis.axes if axis not in ignored][:1], X)
    else:
        array = np.asarray(X)
        needed = [axis for axis in basis.axes if axis not in ignored]
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or array.shape[1] not in (len(needed), len(basis.axes)):
            return basis.read(X)
        table = dict(zip(basis.axes if array.shape[1] == len(basis.axes) else needed, array.T))
    count = max(map(np.size, table.values() if named is None else named.columns), default=1)
    table |= {axis: np.full(count, basis.domain[axis][0]) for axis in ignored}
    gaps = {axis: np.isnan(x) for axis in optional if (x := np.asarray(table.get(axis))).dtype.kind == "f"}
    points = basis.read(table | {axis: np.where(gap, basis.domain[axis][0], table[axis]) for axis, gap in gaps.items()})
    return points | {axis: np.where(gap, np.nan, points[axis]) for axis, gap in gaps.items()}


def points_for(basis: Basis, points: Points, quantity: Quantity, is_read: Any = True) -> Points:
    """Those of `read_points`, with every coordinate that the quantity needs where it `is_read`."""
    spanned = getattr(quantity, "spanned", ())
    for axis, x in points.items():
        if axis not in spanned and (lost := np.flatnonzero(np.isnan(x) & is_read)).size:
            raise ValueError(f"row {lost[0]} of X has no {axis}, which {quantity!r} needs; give it one")
    return {axis: np.nan_to_num(x, nan=basis.domain[axis][0]) for axis, x in points.items()}
