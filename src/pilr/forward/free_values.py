"""What an equation leaves free: its initial values, the values on its open boundaries, and the levels of a gauge.

Each is a function of some of the coordinates, and so means the same on every grid. Linear rows read the free values
off w, and with those the system is square.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases.grid import stencils
from pilr.bases.points import Local
from pilr.discrete.boundaries.initial import columns_of, initial_table
from pilr.discrete.forward import Forward
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.structure import paired_fields
from pilr.forward.gauges import Gauge, floating, with_spare_pins

#: A projection has this many times the mobility of a step, so that its stabilisation leaves little divergence.
PROJECTION = 32.0
#: An open boundary lets out this share of the flow that the multiplier would drive across the whole domain.
LEAK = 2e-3


class FreeFunction(NamedTuple):
    """A derivative of a field, as a function of some axes. Its samples, times their weights, add to some sides.

    If it is an `increment`, a side is the function's change over the step that ends at the sample. If it is a
    `number`, it is the constant alone. The samples lie at the nodes, unless it has its own `coordinates`.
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
    is_number: bool = False
    coordinates: tuple[Array, ...] = ()
    equation: int | None = None  # whose defect it is


class Block(NamedTuple):
    """The `sides` that are one kind of value of a field, at these `nodes` of an array of this `shape`."""

    name: str
    field: int
    sides: slice
    shape: tuple[int, ...]
    nodes: tuple[Array, ...]
    is_initial: bool = False
    is_level: bool = False  # whether they are values of the field itself
    is_mean: bool = False


class Balance(NamedTuple):
    """On a ring, the equation of a gauge can be met only if its sources have the mean zero: weights @ sides + constant
    must vanish. The sides that are `shifted` all move to see to that, and their weights add up to 1."""

    weights: Array
    constant: float
    shifted: Array


def derivative_name(field: str, axis: str, order: int) -> str:
    return field + f"_{axis * order}" * bool(order)


class FreeValues:
    """The `functions` give `count` sides: one for each row of the `tables`, and then one for each level of each
    gauge without a pin. Those of an open boundary go `by_increments` from level to level, or else are its values."""

    def __init__(self, forward: Forward, by_increments: bool = True) -> None:
        self.by_increments = by_increments
        self.blocks: list[Block] = []
        self.forward = forward
        self.grid = forward.grid
        self.time = forward.time
        self.space = tuple(k for k in range(len(self.grid.axes)) if k != self.time)
        self.functions: list[FreeFunction] = []
        #: Each with the value of w that each of its rows sets.
        self.tables: list[tuple[Local, Array]] = []
        self.count = 0
        self._floating = floating(forward)
        #: Whether the initial velocities are projected onto their constraint.
        self.projects = False
        if self.time is None:
            self._add_steady()
        else:
            self._add_stepped(self.time)
        gauges = with_spare_pins(forward.system, self._floating, self.count)
        self.gauges = [one for one in gauges if one.is_singular or one.is_auxiliary]
        for field in (one.field for one in self.gauges if one.pin is None):
            axes, levels = (
                ((), np.arange(1)) if self.time is None else ((self.time,), np.arange(self.grid.shape[self.time]))
            )
            shape = tuple(size if k == self.time else 1 for k, size in enumerate(self.grid.shape))
            name, nodes = f"the mean of {field}", np.unravel_index(levels, shape)
            self._add(
                name, field, {}, axes, self._sides(name, field, shape, nodes, is_mean=True), (levels,), is_gauge=True
            )
        self.balances = [balance for one in self.gauges if (balance := self._balance(one))]

    def with_defects(self, orders: Sequence[Array | None], rows: int) -> "FreeValues":
        """With a function of every axis as a source in each equation that is stepped. Its sides follow those of so many
        `rows`, which are those of each term in one of these `orders`."""
        forward, other, first = self.forward, copy.copy(self), 0
        other.count += rows
        other.functions = [one._replace(sides=one.sides + rows) for one in self.functions]
        other.balances = [
            Balance(np.pad(weights, (rows, 0)), constant, shifted + rows)
            for weights, constant, shifted in self.balances
        ]
        paired, axes = paired_fields(forward.forms, forward.fields, self.time), tuple(range(len(self.grid.axes)))
        for k, (term, order) in enumerate(zip(forward.equations, orders)):
            sides = np.arange(first, first := first + term.size)
            if not forward.orders[field := paired[k]]:
                continue
            assert isinstance(term.placement, GridRows)
            coordinates, indices = [], []
            for axis, x in zip(self.grid.axis.values(), term.placement.positions):
                places, index = np.unique(x, return_inverse=True)
                coordinates.append(np.interp(places, np.arange(axis.steps + 1), axis.ends))
                index = np.broadcast_to(index.reshape(np.shape(x)), term.rows.shape).ravel()
                indices.append(index if order is None else index[order])
            own = FreeFunction(
                f"the defect of {field}", forward.fields.index(field), (0,) * len(axes), axes, sides, tuple(indices)
            )
            other.functions.append(own._replace(coordinates=tuple(coordinates), equation=k))
        return other

    def _add_stepped(self, time: int) -> None:
        forward = self.forward
        self.projects = forward.extrapolation is not None and not any(
            (field, 0) in forward.given for field in self._velocities
        )
        for field in forward.fields:
            is_open = forward.open_nodes(field)
            for order in range(forward.orders[field]):
                nodes = forward.kept_nodes() & ~forward.held_nodes(field, order) & ~(is_open & bool(order))
                if (field, order) not in forward.given and nodes.any():
                    self._add_initial(field, time, order, nodes, is_open)
            if is_open.any():
                self._add_boundary(field, is_open)

    def _add_steady(self) -> None:
        forward, system = self.forward, self.forward.system
        for field in forward.fields if system.size < system.width else ():
            if (is_open := forward.open_nodes(field)).any():
                self._add_boundary(field, is_open)

    @property
    def _velocities(self) -> dict[str, int]:
        """Each with its axis."""
        saddle = self.forward.stated.layout.saddle
        return {one.velocity: one.axis for one in saddle.momenta} if saddle else {}

    def _opened(self, field: str) -> None:
        self._floating = [one._replace(is_singular=one.is_singular and one.field != field) for one in self._floating]

    def _with_multiplier(self, table: Local, field: str, indices: list[Array], is_open: Array) -> Local:
        """Rows that give a velocity at these nodes, with two terms in the multiplier. Inside the first level its
        gradient projects them. On an open boundary its level adds the uniform outflow that balances the fluxes."""
        forward, grid, saddle = self.forward, self.grid, self.forward.stated.layout.saddle
        if saddle is None or (k := self._velocities.get(field)) is None:
            return table
        columns, values = [table.columns], [table.values]
        is_first = self.projects and not is_open.all()
        mobility = forward.mobility * (PROJECTION if is_first else 1)
        if is_first:
            rules = [axis.point_rule(j == k, 2)._replace(lean=0) for j, axis in enumerate(grid.axis.values())]
            nodes, weights, _ = stencils(grid.lattice, rules, np.transpose(indices).astype(float))
            columns.append(nodes + forward.fields.index(saddle.multiplier) * grid.size)
            values.append(mobility * np.nan_to_num(weights) * ~is_open[:, None])
        at = tuple(x * (j != self.time) for j, x in enumerate(indices))
        outward = is_open * (1.0 * forward.edge(k, 1)[at] - forward.edge(k, 0)[at])
        if outward.any() and any(one.field == saddle.multiplier for one in self._floating):
            self._opened(saddle.multiplier)
            columns.append(self._columns(saddle.multiplier, indices)[:, None])
            values.append(-LEAK * mobility / forward.cell / grid.shape[k] * outward[:, None])
        return Local(np.hstack(columns), np.hstack(values), table.size)

    def _sides(self, name: str, field: str, shape: tuple[int, ...], nodes: Sequence[Array], **kind: bool) -> Array:
        """Those of a new block."""
        sides = slice(self.count, self.count + len(nodes[0]))
        self.blocks.append(Block(name, self.forward.fields.index(field), sides, shape, tuple(nodes), **kind))
        self.count = sides.stop
        return np.arange(sides.start, sides.stop)

    def _add(
        self,
        name: str,
        field: str,
        orders: dict[int, int],
        axes: tuple[int, ...],
        sides: Array,
        indices: tuple[Array, ...],
        **options: Any,
    ) -> None:
        every = tuple(orders.get(k, 0) for k in range(len(self.grid.axes)))
        if not axes:
            axes, indices, options["is_number"] = (0,), (0 * sides,), True
        self.functions.append(
            FreeFunction(name, self.forward.fields.index(field), every, axes, sides, indices, **options)
        )

    def _columns(self, field: str, indices: list[Array]) -> Array:
        if (columns := columns_of(self.forward, field, indices)).min() < 0:
            raise ValueError("an open boundary moves")
        return columns

    def _add_initial(self, field: str, time: int, order: int, nodes: Array, is_open: Array) -> None:
        indices = list(np.nonzero(nodes))
        table = self._with_multiplier(initial_table(self.forward, field, order, nodes), field, indices, is_open[nodes])
        self.tables.append((table, self._columns(field, indices)))
        name = derivative_name(field, self.grid.axes[time], order)
        along = tuple(indices[k] for k in self.space)
        sides = self._sides(name, field, nodes.shape, indices, is_initial=True, is_level=not order)
        self._add(name, field, {time: order}, self.space, sides, along)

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

    def _add_boundary(self, field: str, is_open: Array) -> None:
        """A field that is stepped goes on from its initial values. Each further layer of nodes adds a derivative."""
        grid, time = self.grid, self.time
        is_stepped = self.forward.orders[field] > 0
        indices = list(np.nonzero(is_open))
        if time is not None:
            given = sum((field, order) in self.forward.given for order in range(1, self.forward.orders[field]))
            levels = np.arange(is_stepped + given, grid.shape[time])
            indices = [np.tile(index, len(levels)) for index in indices]
            indices[time] = np.repeat(levels, is_open.sum())
        home = self._columns(field, indices)
        before = self._columns(field, [x - (k == time and is_stepped) for k, x in enumerate(indices)])
        values = np.tile([1.0, -1.0 * (is_stepped and self.by_increments)], (len(home), 1))
        table = Local(np.column_stack([home, before]), values, self.forward.system.width)
        self.tables.append((self._with_multiplier(table, field, indices, np.ones(len(home), bool)), home))
        self._opened(field)
        sides = self._sides(f"{field} on the boundary", field, grid.shape, indices, is_level=not is_stepped)
        faces = list(self._layers(field, is_open))
        shares = sum((depth[indices[k]] >= 0 for k, _, depth in faces), np.zeros(len(home)))

        def add(name: str, orders: dict[int, int], chosen: Array, weights: Array | float) -> None:
            axes = tuple(k for k in (time, *self.space) if k is not None and k not in orders)
            along = tuple(indices[k][chosen] for k in axes)
            self._add(name, field, orders, axes, sides[chosen], along, weights=weights, is_increment=is_stepped)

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

    def _balance(self, gauge: Gauge) -> Balance | None:
        forward = self.forward
        term = forward.equations[gauge.equation]
        if self.time is None or not gauge.is_singular or term.form.saddle:
            return None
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
