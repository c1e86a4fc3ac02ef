"""A field that is the multiplier of a constraint on a divergence, as a pressure is: finding it, and placing the rows.

The words are those of a flow, but only the pattern of derivatives counts.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete import probes
from pilr.discrete.boundaries import corners
from pilr.discrete.boundaries.closing import Terms, grid_rows
from pilr.discrete.grid.constraint_rows import ConstraintRows
from pilr.discrete.grid.rows import GridRows, edge_of, highest_orders
from pilr.discrete.terms.term import FormTerm, form_of
from pilr.equation import Condition
from pilr.equation.differencing import Differencing, Momentum, Saddle
from pilr.equation.form import Form

if TYPE_CHECKING:
    from pilr.discrete.equations import Discretiser


def _resists(form: Form, field: str, axes: Sequence[int], time: int | None) -> bool:
    """Whether a row has a diagonal in its field beside transport, and is of the first order in time at most."""
    orders = [jet.orders for jet in form.jets if jet.name == field]
    is_carried = any(sum(order) == 1 and order.index(1) in axes for order in orders)
    has_diagonal = any(
        max(order) == sum(order) == 2 or (sum(order) == 1 and order.index(1) not in axes) for order in orders
    )
    return (has_diagonal or (bool(orders) and not is_carried)) and (time is None or highest_orders(form)[time] < 2)


def saddle_of(forms: Sequence[Form], fields: Sequence[str], grid: Grid, time: int | None) -> Saddle | None:
    """The constraint has one first derivative along each of two or more axes, each of another field. The multiplier has
    no derivative but a gradient, whose parts stand in those fields' equations."""
    axes = list(grid.axis.values())
    for constraint, multiplier in itertools.product(forms if len(forms) == len(fields) else (), fields):
        slopes = [jet for jet in constraint.jets if any(jet.orders)]
        velocities = {jet.orders.index(1): jet.name for jet in slopes if sum(jet.orders) == 1}
        gradient = [(jet, form) for form in forms for jet in form.jets if jet.name == multiplier and any(jet.orders)]
        driven = {jet.orders.index(1): form for jet, form in gradient if sum(jet.orders) == 1}
        counts = {len(slopes), len(gradient), len(set(velocities.values())), len({one.text for one in driven.values()})}
        if counts != {len(velocities)} or len(velocities) < 2 or driven.keys() != velocities.keys() or time in driven:
            continue
        is_plain = multiplier not in velocities.values() and all(axes[k].scheme != "midpoint" for k in driven)
        if is_plain and all(_resists(form, velocities[k], list(driven), time) for k, form in driven.items()):
            momenta = (
                Momentum(k, velocities[k], form.text, max(highest_orders(form)) > 1, not axes[k].spacing)
                for k, form in sorted(driven.items(), key=lambda item: item[0])
            )
            return Saddle(constraint.text, multiplier, tuple(momenta), grid.mask is not None)
    return None


def is_pin(term: FormTerm, field: str, time: int | None) -> bool:
    """Whether a condition gives a field's value at one place, and at all times."""
    rows = grid_rows(term)
    is_value = (
        term.is_linear
        and not term.has_unknowns
        and [jet[1:3] for jet in term.form.jets] == [(field, (0,) * len(rows.axes))]
    )
    places = [x for k, x in enumerate(rows.positions) if k != time]
    return is_value and not any(map(np.ptp, places)) and term.size == (1 if time is None else rows.grid.shape[time])


class Constraining:
    """Takes the terms of a statement on a grid's own rows, and leaves a row for each value at each node.

    Arrays of nodes have the grid's shape, but for a length of 1 along time.
    """

    def __init__(self, discretiser: "Discretiser") -> None:
        assert isinstance(discretiser.basis, Grid) and discretiser.layout.saddle is not None
        self.discretiser = discretiser
        self.grid = grid = discretiser.basis
        self.saddle = discretiser.layout.saddle
        self.time = discretiser.layout.time
        self.shape = tuple(1 if k == self.time else size for k, size in enumerate(grid.shape))

    def constraint(self) -> FormTerm:
        """At every node."""
        discretiser, saddle, grid = self.discretiser, self.saddle, self.grid
        has_cells = discretiser.rules.jumps_are_averaged
        differencing = Differencing(has_cells=has_cells, saddle=saddle)
        form = form_of(saddle.constraint, discretiser.scope, discretiser.params, differencing)
        plain = map(discretiser.form_at_points, [saddle.constraint, *(one.text for one in saddle.momenta)])
        singular = sorted({end for one in plain for end in probes.singular_ends(one, grid, discretiser.params)})
        value = discretiser.form_at_points(saddle.multiplier)
        rows = GridRows(grid, value, discretiser.scope.fields, discretiser.layout, {}, None, None, singular, has_cells)
        rows.highest, rows.upwind = highest_orders(form), {}
        is_high = any(axis.accuracy > 2 for axis in rows.axes)
        layered = {part.axis for part in form.conductivities if is_high and discretiser.is_layered(*part)}
        for k in saddle.axes:
            rows.axes[k] = rows.axes[k].with_scheme("central", 2 if k in layered else rows.axes[k].accuracy)
        return FormTerm(form, ConstraintRows(rows, form), discretiser.params)

    def _nodes(self, term: FormTerm) -> Array:
        nodes = np.zeros(self.shape, bool)
        nodes[grid_rows(term).nearest_nodes(self.shape)] = True
        return nodes

    def _without(self, term: FormTerm, nodes: Array, also: Array | bool = False) -> FormTerm:
        rows = grid_rows(term)
        dropped = nodes[rows.nearest_nodes(self.shape)] | also
        if not dropped.any():
            return term
        return FormTerm(term.form, rows.without(np.broadcast_to(dropped, rows.shape)), self.discretiser.params)

    def _on(self, text: str, nodes: Array, **where: float) -> Condition:
        return Condition(text, np.broadcast_to(nodes, self.grid.shape), **where)

    def _beside_faces(
        self, terms: list[FormTerm], conditions: list[Condition], fields: list[str]
    ) -> Iterator[FormTerm]:
        """A velocity's condition `on` some nodes gives way to one on a face of the grid, unless that slides along its
        face into a wall."""
        axes = {one.velocity: one.axis for one in self.saddle.momenta}
        kept = np.ones(self.shape, bool) if self.grid.mask is None else self.grid.mask[tuple(map(slice, self.shape))]
        dropped = [np.zeros(self.shape, bool) for _ in terms]
        for (i, listed), (j, other) in itertools.permutations(enumerate(conditions), 2):
            face = corners.face_of(self.grid, other) if other.on is None else None
            if face and face[0] != self.time and not listed.where and fields[i] == fields[j] and fields[i] in axes:
                shared, k = self._nodes(terms[i]) & self._nodes(terms[j]), axes[fields[i]]
                is_blocked = (edge_of(self.grid, kept, k, 0) | edge_of(self.grid, kept, k, 1)) & (k != face[0])
                dropped[i] |= shared & ~is_blocked
                dropped[j] |= shared & is_blocked
        for term, nodes in zip(terms, dropped):
            yield term if (nodes >= self._nodes(term)).all() else self._without(term, nodes)

    def terms(self, plain: Terms) -> Terms:
        """Where a condition on the boundary holds the multiplier, the constraint gives way. If a velocity lacks a row
        there, it takes its own equation if that is of the first order, and else the constraint."""
        saddle, grid, discretiser = self.saddle, self.grid, self.discretiser
        equations, terms, conditions = plain.equations.copy(), plain.of_conditions, plain.conditions.copy()
        clock = None if self.time is None else grid.axes[self.time]
        held = {field: np.zeros(self.shape, bool) for field in discretiser.scope.fields}
        fields = corners.held_fields(list(map(corners.candidates, terms)), conditions)
        terms = list(self._beside_faces(terms, conditions, fields))
        own = [term for term in terms if any(jet.name == saddle.multiplier for jet in term.form.jets)]
        for term, condition, field in zip(terms, conditions, fields):
            if clock not in condition.where and not (own == [term] and is_pin(term, field, self.time)):
                held[field] |= self._nodes(term)
        first = tuple(map(slice, self.shape))
        edge, sides = (grid.boundary(mixed, saddle.axes)[first] for mixed in ([saddle.axes], []))
        is_given = held[saddle.multiplier] & edge
        texts = [term.form.text for term in equations]
        lacking = {}
        for momentum in saddle.momenta:
            k, field = texts.index(momentum.text), momentum.velocity
            equations[k] = self._without(equations[k], held[field] & edge & ~sides)
            nodes = is_given & ~held[field] & ~self._nodes(equations[k])
            if momentum.is_viscous:
                lacking[field] = nodes
            elif nodes.any():
                conditions.append(self._on(momentum.text, nodes))
                terms.append(discretiser.condition_term(conditions[-1], equations))
                grid_rows(terms[-1]).field = field
        constraint = equations[k := texts.index(saddle.constraint)]
        for field, nodes in lacking.items():
            if (nodes := nodes & (sum(lacking.values()) == 1)).any():
                conditions.append(self._on(saddle.constraint, nodes))
                terms.append(self._without(constraint, ~nodes))
                grid_rows(terms[-1]).field = field
        is_stepped = self._is_stepped(equations)
        equations[k] = self._without(
            constraint, is_given, is_stepped and grid_rows(constraint).positions[self.time or 0] == 0
        )
        is_started = any(clock in c.where and field == saddle.multiplier for c, field in zip(conditions, fields))
        if is_stepped and not is_started:
            text, where = f"diff({saddle.multiplier}, {clock}, 2) = 0", {str(clock): grid.domain[str(clock)][0]}
            conditions.append(self._on(text, ~is_given, **where) if is_given.any() else Condition(text, **where))
            terms.append(self._extrapolation(conditions[-1]))
        return Terms(equations, terms, conditions)

    def _extrapolation(self, condition: Condition) -> FormTerm:
        """From the next two levels."""
        discretiser, grid = self.discretiser, self.grid
        assert self.time is not None
        form, on = discretiser.form_at_points(condition.text), discretiser.nodes_on(grid, condition.on, ())
        schemes = {self.time: grid.axis[grid.axes[self.time]].with_scheme("forward", 1)}
        rows = GridRows(grid, form, discretiser.scope.fields, discretiser.layout, condition.where, on, schemes)
        return FormTerm(form, rows, discretiser.params)

    def in_place_of(self, extrapolation: FormTerm) -> FormTerm:
        """The constraint at the same nodes of the first level."""
        constraint = self.constraint()
        assert self.time is not None
        return self._without(constraint, ~self._nodes(extrapolation), grid_rows(constraint).positions[self.time] > 0)

    def _is_stepped(self, equations: Sequence[FormTerm]) -> bool:
        """Then the first level has given velocities, and no step sets its multiplier."""
        if self.time is None or not self.grid.axis[self.grid.axes[self.time]].is_stepped:
            return False
        texts = [one.text for one in self.saddle.momenta]
        return any(highest_orders(term.form)[self.time] for term in equations if term.form.text in texts)
