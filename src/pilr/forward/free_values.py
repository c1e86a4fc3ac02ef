"""What a stepped PDE leaves free: its initial values, the histories of its open boundaries, and the means of a gauge.

Each is a function of some of the coordinates, and so means the same on every grid. Linear rows read the free values
off w, and with those the system is square.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases.points import Local
from pilr.discrete.forward import Forward
from pilr.discrete.gridrows import GridRows
from pilr.discrete.initial import columns_of, initial_table
from pilr.discrete.structure import gauge_fields, paired_fields


class FreeFunction(NamedTuple):
    """A derivative of a field, as a function of some axes. Its samples, times their weights, add to some sides.

    If it is an `increment`, a side is the function's change over the step that ends at the sample.
    """

    name: str
    field: int
    orders: tuple[int, ...]
    axes: tuple[int, ...]
    sides: Array
    indices: tuple[Array, ...]  # of each sample, along each of its axes
    weights: Array | float = 1.0
    is_increment: bool = False
    is_gauge: bool = False


class Balance(NamedTuple):
    """On a ring, the equation of a gauge can be met only if its sources have the mean zero: weights @ sides + constant
    must vanish. The sides that are `shifted` all move to see to that, and their weights add up to 1."""

    weights: Array
    constant: float
    shifted: Array


def derivative_name(field: str, axis: str, order: int) -> str:
    return field + f"_{axis * order}" * bool(order)


class FreeValues:
    """The `functions` give `count` sides: one for each row of the `tables`, and then one for each gauge and level."""

    def __init__(self, forward: Forward) -> None:
        assert forward.time is not None
        self.forward = forward
        self.grid = forward.grid
        self.time = forward.time
        self.space = tuple(k for k in range(len(self.grid.axes)) if k != self.time)
        self.functions: list[FreeFunction] = []
        #: Each with the value of w that each of its rows sets.
        self.tables: list[tuple[Local, Array]] = []
        self.count = 0
        for field in forward.fields:
            is_open = forward.open_nodes(field)
            for order in range(forward.orders[field]):
                nodes = forward.kept_nodes() & ~forward.held_nodes(field, order) & ~(is_open & bool(order))
                if (field, order) not in forward.given and nodes.any():
                    self._add_initial(field, order, nodes)
            if is_open.any():
                self._add_history(field, is_open)
        self.gauges = gauge_fields([term.form for term in forward.system.terms], forward.fields, self.time)
        for field in self.gauges:
            levels = np.arange(self.grid.shape[self.time])
            self._add(
                f"the mean of {field}", field, {}, (self.time,), self._sides(len(levels)), (levels,), is_gauge=True
            )
        self.balances = [balance for field in self.gauges if (balance := self._balance(field))]

    def _sides(self, count: int) -> Array:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _add(self, name: str, field: str, orders: dict[int, int], *rest: object, **options: object) -> None:
        every = tuple(orders.get(k, 0) for k in range(len(self.grid.axes)))
        self.functions.append(FreeFunction(name, self.forward.fields.index(field), every, *rest, **options))  # type: ignore[arg-type]

    def _columns(self, field: str, indices: list[Array]) -> Array:
        if (columns := columns_of(self.forward, field, indices)).min() < 0:
            raise ValueError("an open boundary moves")
        return columns

    def _add_initial(self, field: str, order: int, nodes: Array) -> None:
        indices = list(np.nonzero(nodes))
        self.tables.append((initial_table(self.forward, field, order, nodes), self._columns(field, indices)))
        name = derivative_name(field, self.grid.axes[self.time], order)
        along = tuple(indices[k] for k in self.space)
        self._add(name, field, {self.time: order}, self.space, self._sides(len(along[0])), along)

    def _layers(self, field: str, is_open: Array) -> Iterator[tuple[int, int, Array]]:
        """For each face of the box that has open nodes: its axis, its end, and the depth of each node along that axis,
        which is -1 past those that lack a row."""
        paired = paired_fields(self.forward.forms, self.forward.fields, self.time)
        rows = self.forward.equations[next(k for k, own in paired.items() if own == field)].placement
        assert isinstance(rows, GridRows)
        for k in self.space if self.grid.mask is None else ():
            index = np.arange(self.grid.shape[k])
            reached = np.floor(rows.positions[k] + 0.5)
            for end, is_outside in enumerate([index < reached.min(), index > reached.max()]):
                if is_open.compress(is_outside, k).any():
                    yield k, end, np.where(is_outside, index[::-1] if end else index, -1)

    def _add_history(self, field: str, is_open: Array) -> None:
        """A field that is stepped goes on from its initial values. Each further layer of nodes adds a derivative."""
        grid, time = self.grid, self.time
        is_stepped = self.forward.orders[field] > 0
        first = is_stepped + sum((field, order) in self.forward.given for order in range(1, self.forward.orders[field]))
        levels = np.arange(first, grid.shape[time])
        indices = [np.tile(index, len(levels)) for index in np.nonzero(is_open)]
        indices[time] = np.repeat(levels, is_open.sum())
        home = self._columns(field, indices)
        before = self._columns(field, [x - (k == time and is_stepped) for k, x in enumerate(indices)])
        values = np.tile([1.0, -1.0 * is_stepped], (len(home), 1))
        self.tables.append((Local(np.column_stack([home, before]), values, self.forward.system.width), home))
        sides = self._sides(len(home))
        faces = list(self._layers(field, is_open))
        shares = sum((depth[indices[k]] >= 0 for k, _, depth in faces), np.zeros(len(home)))

        def add(name: str, orders: dict[int, int], chosen: Array, weights: Array | float) -> None:
            axes = tuple(k for k in (time, *self.space) if k not in orders)
            along = tuple(indices[k][chosen] for k in axes)
            self._add(name, field, orders, axes, sides[chosen], along, weights, is_stepped)

        for k, end, depth in faces:
            name, axis = grid.axes[k], grid.axis[grid.axes[k]]
            for layer in range(depth.max() + 1):
                if is_open.compress(depth == layer, k).any():
                    chosen = depth[indices[k]] >= layer
                    distance = axis.nodes[indices[k][chosen]] - axis.ends[-end]
                    place = f"{derivative_name(field, name, layer)} at the {('start', 'stop')[end]} of {name}"
                    add(place, {k: layer}, chosen, distance**layer / shares[chosen])
        if not shares.all():
            add(f"{field} on the boundary", {}, shares == 0, 1.0)

    def _balance(self, gauge: str) -> Balance | None:
        forward = self.forward
        paired = paired_fields(forward.forms, forward.fields, self.time)
        term = forward.equations[next(k for k, own in paired.items() if own == gauge)]
        initial = {one.name: one.sides for one in self.functions if one.axes == self.space}
        sources = {
            jet.name: float(np.mean(slope))
            for jet, slope in zip(term.form.jets, term.factors(None))
            if not any(jet.total_orders) and np.any(slope)
        }
        is_even = self.grid.mask is None and all(self.grid.wraps(self.grid.axes[k]) for k in self.space)
        if not (is_even and term.is_linear and not term.form.varies):
            raise ValueError("a gauge needs a ring, and an equation with constant coefficients")
        if not sources.keys() & initial.keys():
            return None
        if sources.keys() - initial.keys():
            raise ValueError("a gauge has both free and given sources")
        shifted, unit = next(iter(sources.items()))
        weights = np.zeros(self.count)
        for name, slope in sources.items():
            weights[initial[name]] = slope / unit / len(initial[name])
        constant = np.asarray(term.at_zero(term.form.value)[0])
        constant = constant.take(0, self.time) if constant.ndim else constant
        return Balance(weights, float(constant.mean()) / unit, initial[shifted])
