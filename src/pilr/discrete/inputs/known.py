"""The values of a form's known atoms at its rows: coordinates, parameters and flux weights."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pilr import _checks
from pilr._native import difference_weights
from pilr._types import Array, Matrix
from pilr.bases import Basis, Grid
from pilr.bases.base import OneAxis, Product, factors_of
from pilr.bases.points import Local, Orders, Points, as_matrix
from pilr.bases.sampling import axes_taken, call
from pilr.discrete.inputs import jumps
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.inputs.logged import Logged
from pilr.discrete.placement import Placement, orders_of
from pilr.equation import Unknown, UnknownField
from pilr.equation.scope import Atom

#: A callable is differenced on this many points, at this share of the domain for each order of the derivative. The
#: eighth-order error is then below the rounding, which is about 1e-13.
POINTS = 9
STEP = 1e-3


class _CellMeans(Basis):
    """The indicators of equal cells, each as its mean from `low` to `high` around every point."""

    is_local = True

    def __init__(self, steps: OneAxis, low: Array, high: Array) -> None:
        self.domain, self.size = steps.domain, steps.size
        self._ends = [((x - steps.bounds[0]) / steps.length * steps.size).clip(0, steps.size) for x in (low, high)]

    def table(self, points: Points, orders: Orders) -> Local:
        low, high = (x[:, None] for x in self._ends)
        cells = np.minimum(low, self.size - 1).astype(np.int64) + np.arange(math.ceil((high - low).max()) + 1)
        overlaps = (np.minimum(high, cells + 1) - np.maximum(low, cells)).clip(0)
        overlaps[:, 0] += ~overlaps.any(axis=1)
        return Local(np.minimum(cells, self.size - 1), overlaps / overlaps.sum(axis=1, keepdims=True), self.size)


def _distinct(columns: Sequence[Array]) -> tuple[Array, Array]:
    """The first of each distinct point among those with these coordinates, and which of them each is."""
    keys = np.zeros(len(columns[0]), np.int64)
    for x in columns:
        values, index = np.unique(x, return_inverse=True)
        _, first, keys = np.unique(keys * len(values) + index, return_index=True, return_inverse=True)
    return first, keys


def table_at(basis: Basis, placement: Placement, atom: Atom) -> tuple[Matrix, Array]:
    """The table of another basis, over some of the axes, where the atom is read; and the row of it for each of the
    placement's, in a shape that broadcasts to those."""
    points = placement.points(atom)
    orders = orders_of(atom, placement.basis)
    for axis in basis.axes:
        _checks.choice(axis, f"an axis of {atom.name}'s basis", points)
    columns = np.broadcast_arrays(*(points[axis] for axis in basis.axes))
    shape = columns[0].shape
    is_repeated = len(shape) == 1 and len(columns) < len(points)
    chosen, index = _distinct(columns) if is_repeated else (slice(None), np.arange(math.prod(shape)).reshape(shape))
    places = np.column_stack([x.ravel()[chosen] for x in columns])
    inside = basis.read(places, f"the places where {atom.name} is needed")
    own = {axis: order for axis, order in orders.items() if axis in basis.domain}
    own = basis.orders({axis: q for axis, q in own.items() if placement.sees_jumps or q <= basis.highest_order(axis)})

    def averaged(part: Basis) -> Basis:
        if not (isinstance(part, OneAxis) and placement.averages_steps) or part.highest_order(part.axis):
            return part
        cell = placement.cell(atom, placement.basis.axes.index(part.axis))
        return _CellMeans(part, *(np.broadcast_to(x, shape).ravel()[chosen] for x in cell)) if cell else part

    table = functools.reduce(Product, map(averaged, factors_of(basis))).table(inside, own)
    return as_matrix(table) * float(own == orders), index


def _derivative(function: Callable[..., Any], points: Points, orders: Orders, basis: Basis, what: str) -> Array:
    """A derivative of a callable, by eighth-order differences that stay within the domain."""
    choices = []
    for axis, order in orders.items():
        low, high = basis.domain[axis]
        size = POINTS + 2 * (order // 2)
        x = points[axis]
        step = (high - low) * STEP * order
        nodes = np.arange(float(size))
        weights = np.array([difference_weights(nodes - centre, order)[:, order] for centre in nodes]) / step**order
        below = np.clip(size // 2, size - 1 - np.floor((high - x) / step), np.floor((x - low) / step))
        below = np.clip(below, 0, size - 1).astype(int)
        choices.append([(axis, x + (k - below) * step, weights[below, k]) for k in range(size)])
    total = np.zeros(())
    centre_value = call(function, points, what)
    for picked in itertools.product(*choices):
        moved = {**points, **{axis: x for axis, x, _ in picked}}
        total = total + math.prod(w for _, _, w in picked) * (call(function, moved, what) - centre_value)
    return total


def _sampler(function: Callable[..., Any], points: Points, axis: str, cell: tuple[Array, Array]) -> jumps.Sampler:
    """The function across the cell around each of the points."""
    low, high, *columns = (x.ravel() for x in np.broadcast_arrays(*cell, *points.values()))

    def sample(cells: Array, share: Array) -> Array:
        moved = {name: x[cells] for name, x in zip(points, columns)}
        moved[axis] = low[cells] + share * (high[cells] - low[cells])
        try:
            return np.broadcast_to(call(function, moved, axis, finite=False), share.shape)
        except ValueError:  # it serves only the points that it was given
            return np.full(share.shape, np.nan)

    return sample


def _with_jumps_averaged(function: Callable[..., Any], atom: Atom, placement: Placement, what: str) -> Array:
    """A callable at the rows. In a cell where it jumps it is the mean, which along a flux is the harmonic one."""
    points = placement.points(atom)
    values = call(function, points, what)
    taken = list(itertools.chain(*axes_taken(function, tuple(points), what)))
    in_series = {k for k, _, _ in atom.site} if atom.power else set()
    for k, axis in sorted(enumerate(points), key=lambda item: item[0] in in_series):
        if axis not in taken or not values.ndim or (cell := placement.cell(atom, k)) is None:
            continue
        found = jumps.find(_sampler(function, {name: points[name] for name in taken}, axis, cell), values.size)
        if len(found.cell):
            power = -atom.power if k in in_series and not (found.values[found.cell] < 0).any() else 1.0
            with np.errstate(all="ignore"):  # a layer that does not conduct makes the mean 0
                cells, means = found.means(power)
            values = values.copy()
            values.flat[cells] = np.where(np.isfinite(means), means, values.flat[cells])
    return values


def _logged(log: Logged, atom: Atom, placement: Placement) -> Array:
    """Its mean over each step or cell, which along a flux is the harmonic one. A level reads it at its own time, and so
    does a node if the log has nothing between the nodes."""
    grid = placement.basis
    x = placement.points(atom)[log.axis]
    k = grid.axes.index(log.axis)
    if not isinstance(grid, Grid) or (cell := placement.cell(atom, k)) is None:
        return log(x)
    axis = grid.axis[log.axis]
    is_step = axis.is_stepped and not atom.outer(k)
    knots = log.knots[(axis.start < log.knots) & (log.knots < axis.stop)]
    if not is_step and ((axis.is_stepped and not atom.power) or not (axis.position(knots) % 1).any()):
        return log(x)
    return log.mean(*cell, -atom.power if atom.power and atom.outer(k) and log.values.min() > 0 else 1.0)


def known_value(atom: Atom, placement: Placement, params: Mapping[str, Any]) -> Any:
    """The atom at the rows. An unknown takes its start, and a law has no value until there is a state."""
    if atom.kind == "law":
        return np.float64(np.nan)
    if atom.kind == "weight":
        return placement.flux_weight(atom)
    if atom.kind == "axis":
        return placement.points(atom)[atom.name]
    value = params[atom.name]
    what = f"the parameter {atom.name!r}"
    if isinstance(value, Unknown | UnknownField):
        return np.float64(0 if any(atom.orders) else value.start)
    if isinstance(value, float):
        return np.float64(value)
    if isinstance(value, Expansion):
        table, index = table_at(value.basis, placement, atom)
        return (table @ value.coefficients)[index]
    if isinstance(value, Logged) and orders_of(atom, placement.basis) == {value.axis: 1}:
        return value.slope(placement.points(atom)[value.axis])
    if not callable(value):
        return _checks.real_array(placement.read_array(atom, value), atom.name)
    if isinstance(value, Logged) and value.is_averaged and not any(atom.orders):
        return _logged(value, atom, placement)
    if any(atom.orders):
        return _derivative(value, placement.points(atom), orders_of(atom, placement.basis), placement.basis, what)
    return _with_jumps_averaged(value, atom, placement, what)
