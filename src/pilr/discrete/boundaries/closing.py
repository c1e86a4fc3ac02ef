"""A grid's terms, with each condition on a flux replaced by the balances of the cells that it closes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy.optimize

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete import probes
from pilr.discrete.boundaries import corners
from pilr.discrete.boundaries.balances import CellRows, WallRows
from pilr.discrete.boundaries.cells import Cells
from pilr.discrete.boundaries.walls import Flux, Group, Stated, Walls, leading
from pilr.discrete.grid.rows import GridRows, highest_orders
from pilr.discrete.structure import paired_fields, time_orders
from pilr.discrete.terms.term import FormTerm, form_of
from pilr.equation import Condition
from pilr.equation.balance import NotClosed
from pilr.equation.form import Form

if TYPE_CHECKING:
    from pilr.discrete.equations import Discretiser


class Terms(NamedTuple):
    """Those of the equations and of the conditions. A condition may have several, each `on` its own nodes."""

    equations: list[FormTerm]
    of_conditions: list[FormTerm]
    conditions: list[Condition]


class _Closed(NamedTuple):
    term: FormTerm
    group: Group


def grid_rows(term: FormTerm) -> GridRows:
    assert isinstance(term.placement, GridRows)
    return term.placement


def _is_in_flux_form(term: FormTerm, cells: Cells) -> bool:
    """Whether its plain differences are those of the fluxes already, as on even axes at the lowest accuracy."""
    rows = grid_rows(term)
    axes = [rows.upwind.get(k, rows.axes[k]) for k in cells.reach]
    return (
        rows.grid.mask is None
        and all(axis.spacing and axis.accuracy <= 2 - axis.is_stepped for axis in axes)
        and all(len(jet.site) < 2 and all(order < 3 for _, order, _ in jet.site) for jet in term.form.jets)
    )


class Closing:
    """Takes the plain terms of a statement on a grid's own rows."""

    def __init__(self, discretiser: "Discretiser", grid: Grid, plain: Terms) -> None:
        self.discretiser = discretiser
        self.grid = grid
        self.plain = plain
        layout = discretiser.layout
        self.time = layout.time
        axes = list(grid.axis.values())
        #: The axes that have levels in place of cells.
        self.uniform = [k for k, a in enumerate(axes) if k == self.time or (a.is_stepped and k not in layout.upwind)]
        self.space = [k for k in range(len(axes)) if k not in self.uniform]
        self.shape = tuple(1 if k in self.uniform else size for k, size in enumerate(grid.shape))
        self.rings = [k for k in self.space if axes[k].periodic and not axes[k].spacing]

    def _at_every_level(self, nodes: Array) -> Array | None:
        """Boolean values at the nodes of one level, if all levels have the same."""
        first = nodes[tuple(map(slice, self.shape))]
        return first if (nodes == first).all() else None

    def _stated(self) -> Iterator[Stated]:
        grid = self.grid
        for number, condition in enumerate(self.plain.conditions):
            on = self.discretiser.nodes_on(grid, condition.on, self.plain.equations)
            nodes = np.ones(self.shape, bool) if on is None else self._at_every_level(on)
            if nodes is None or any(grid.axes[k] in condition.where for k in self.uniform):
                continue
            for name, x in condition.where.items():
                axis = grid.axis[name]
                is_there = np.arange(axis.size) == axis.position(np.array(x)) % axis.size
                nodes = nodes & is_there.reshape([-1 if other == name else 1 for other in grid.axes])
            yield Stated(number, condition, self.discretiser.form_at_points(condition.text), nodes)

    def _fluxes(self, forms: Sequence[Form]) -> dict[int, Flux]:
        """By equation, for those that diffuse."""
        fields = self.discretiser.scope.fields
        paired = paired_fields(forms, fields, self.time)
        in_time = time_orders(forms, fields, self.time)
        advanced = {field for field, order in zip(fields, in_time.max(axis=0)) if order > 0}
        spread = [set().union(*(leading(form, k) for k in self.space)) for form in forms]
        scores = [[(f in own) * (len(forms) + (paired.get(e) == f)) for f in fields] for e, own in enumerate(spread)]
        orders = [jet.orders for form in forms for jet in form.jets]
        has_total = any(sum(order) == 1 or any(order[k] for k in self.uniform) for order in orders)
        saddle, found = self.discretiser.layout.saddle, {}
        for e, j in zip(*scipy.optimize.linear_sum_assignment(scores, maximize=True)):
            if scores[e][j] and not (saddle and fields[j] in saddle.velocities):
                sets = paired.get(e, fields[j])
                sets = sets if {sets, fields[j]} & advanced else fields[j]
                is_wave = in_time[e].max() > 1 or (sets != fields[j] and {sets, fields[j]} <= advanced)
                others = [jet.name for jet in forms[e].jets if jet.name != fields[j]]
                is_definition = len(others) == 1 and not in_time[e].max() and others[0] in set().union(*spread)
                is_definition &= self.discretiser.rules.clamped_walls_balance and not any(
                    any(jet.orders) for jet in forms[e].jets if jet.name in others
                )
                found[int(e)] = Flux(forms[e], fields[j], sets, is_wave, has_total, *others[:is_definition])
        return found

    def _mixes(self, form: Form, order: int) -> bool:
        """Whether a derivative between levels is also one of this order in space."""
        return any(
            jet.orders[k] and sum(jet.orders) - jet.orders[k] >= order for jet in form.jets for k in self.uniform
        )

    def _rings(self, form: Form) -> dict[int, int]:
        """The uneven rings of an equation of evolution. Plain differences would not add up to zero around them."""
        orders = highest_orders(form)
        is_evolution = self.time is not None and orders[self.time] and not self._mixes(form, 1)
        return {k: 1 for k in self.rings if orders[k] and is_evolution and self.grid.mask is None}

    def _reach(self, flux: Flux, stated: Sequence[Stated]) -> dict[int, int]:
        """The axes across which a condition may give the flux, each with half the equation's order."""
        grid = self.grid
        orders = highest_orders(flux.form)
        if self._mixes(flux.form, 2):  # the flux holds a rate of the gradient, which no condition on that gives
            return {}
        is_parabolic = self.time is not None and orders[self.time] == 1 and not flux.is_wave
        like = self.discretiser.like if isinstance(self.discretiser.like, Grid) else grid
        is_high_order = any(like.axis[grid.axes[k]].accuracy > 2 for k in self.space)
        if is_high_order and flux.is_wave:
            return {}  # such balances are not symmetric, so with nothing to damp them some waves would grow
        if is_high_order and grid.mask is not None and not flux.has_total:
            return {}

        def is_walled(k: int) -> bool:
            is_suited = orders[k] == 2 or (orders[k] == 4 and is_parabolic and grid.shape[k] > 2 * orders[k])
            return is_suited and any(
                one.orders(k).get(flux.gradient) == orders[k] - 1
                and (corners.face_of(grid, one.condition) or (k,))[0] == k
                for one in stated
            )

        reach = {k: orders[k] // 2 for k in self.space if is_walled(k)}
        if grid.mask is None or not reach:
            return reach
        every = {k: 1 for k in self.space if orders[k]}
        return every if all(orders[k] == 2 for k in every) and self._at_every_level(grid.mask) is not None else {}

    def _face(self, k: int, end: int) -> Array:
        nodes = np.zeros(self.shape, bool)
        np.moveaxis(nodes, k, 0)[-end] = True
        return nodes

    def _groups(self, walls: Walls, rows: GridRows) -> Iterator[tuple[Group, probes.Pole | None]]:
        """A pole is closed only where a total is at stake: if the other end is closed too, and the equation is written
        with the flux that vanishes there."""
        cells = walls.cells
        is_free = cells.is_cell.copy()
        index = rows.nearest_nodes(self.shape)
        is_free[index] = False
        for k in (k for k in self.space if k not in cells.reach and rows.is_box):
            is_free &= np.isin(np.indices(self.shape, sparse=True)[k], index[k])
        form = walls.flux.form
        found = probes.poles(form, self.grid, self.discretiser.params, self.time) if form.varies else ()
        poles = {(p.axis, p.end): p for p in found if p.field == walls.flux.gradient and cells.reach.get(p.axis) == 1}
        for k, end in {(self.grid.axes.index(axis), end) for axis, end in rows.singular} | set(poles):
            is_flux = all(jet.outer(k) for jet in rows.form.jets if jet.orders[k])
            if not ((k, end) in poles and is_flux and walls.own[k][self._face(k, 1 - end)].any()):
                is_free &= ~self._face(k, end)
        for face, pole in poles.items():
            yield from ((group, pole) for group in walls.groups(is_free & self._face(*face)))
            is_free &= ~self._face(*face)
        yield from ((group, None) for group in walls.groups(is_free))

    def _wall_term(self, rows: GridRows, walls: Walls, group: Group, pole: probes.Pole | None) -> FormTerm:
        discretiser = self.discretiser
        text = rows.form.text
        lines = {k: np.unique(rows.positions[k]) for k in self.uniform}
        differencing = discretiser.differencing(text, rows.axes)
        if pole is not None and pole.is_steady and self.time is not None:  # the cell has no volume
            differencing = differencing._replace(steady=self.time)
            lines[self.time] = np.arange(float(self.grid.shape[self.time]))
            rows = copy.copy(rows)
            rows.highest = [order * (k != self.time) for k, order in enumerate(rows.highest)]
        differencing = differencing._replace(volumes=tuple(walls.cells.reach), walls=group.walls)
        form = form_of(text, discretiser.scope, discretiser.params, differencing)
        faces: Mapping[int, Any] = {k: self.plain.conditions[number].where for k, number in group.given.items()}
        placement = WallRows(rows, form, walls.cells, group.nodes, group.sets, lines, faces, pole)
        return FormTerm(form, placement, discretiser.params)

    def _balanced(self, term: FormTerm, cells: Cells) -> FormTerm:
        if _is_in_flux_form(term, cells):
            return term
        discretiser = self.discretiser
        rows = grid_rows(term)
        differencing = discretiser.differencing(term.form.text, rows.axes)._replace(volumes=tuple(cells.reach))
        form = form_of(term.form.text, discretiser.scope, discretiser.params, differencing)
        return FormTerm(form, CellRows(rows, form, cells), discretiser.params)

    def _equation(self, term: FormTerm, walls: Walls) -> tuple[FormTerm, list[_Closed]]:
        """The cells of a mask, and merged ones, balance only at the second order."""
        cells = walls.cells
        is_lowered = (self.grid.mask is not None or max(cells.reach.values()) > 1) and any(
            grid_rows(term).axes[k].accuracy > 2 for k in cells.reach
        )
        lowered = self.discretiser.grid_term(term.form.text, self.grid, cells.reach) if is_lowered else term
        closed = []
        for group, pole in self._groups(walls, grid_rows(lowered)):
            try:
                closed.append(_Closed(self._wall_term(grid_rows(lowered), walls, group, pole), group))
            except NotClosed:
                continue
        if not closed or (is_lowered and self.discretiser.like is not None):
            return term, closed
        return self._balanced(lowered, cells), closed

    def _conditions(self, closed: Sequence[_Closed]) -> Iterator[tuple[FormTerm, Condition]]:
        """A condition that closes some cells keeps its own rows elsewhere, but for corners that others hold."""
        plain = self.plain
        spare = corners.overlaps(plain.of_conditions, plain.conditions, self.discretiser.layout)
        for number, (term, condition) in enumerate(zip(plain.of_conditions, plain.conditions)):
            own = [one for one in closed if number in one.group.replaced]
            if not own:
                yield term, condition
                continue
            for wall, group in (one for one in own if one.group.replaced[0] == number):
                yield wall, Condition(condition.text, np.broadcast_to(group.nodes, self.grid.shape))
            rows = grid_rows(term)
            cells = own[0].term.placement
            assert isinstance(cells, WallRows)
            left = cells.cells.is_cell & ~np.any([one.group.nodes for one in own], axis=0)
            for other in self._stated() if own[0].group.sets not in corners.set_by(term.form) else ():
                left &= ~other.nodes | (corners.set_by(other.form)[0] != own[0].group.sets)
            is_dropped = np.broadcast_to(~left[rows.nearest_nodes(self.shape)], rows.shape) | spare.get(number, False)
            if not is_dropped.all():
                rest = FormTerm(term.form, rows.without(is_dropped), self.discretiser.params)
                yield rest, Condition(condition.text, np.broadcast_to(left, self.grid.shape))

    def terms(self) -> Terms:
        plain = self.plain
        has_gradient = any(any(highest_orders(term.form)[k] for k in self.space) for term in plain.of_conditions)
        if not (has_gradient or self.rings):
            return plain
        forms = [self.discretiser.form_at_points(term.form.text) for term in plain.equations]
        fluxes = self._fluxes(forms) if has_gradient else {}
        stated = list(self._stated()) if fluxes else []
        equations = list(plain.equations)
        closed: list[_Closed] = []
        for e, (term, form) in enumerate(zip(plain.equations, forms)):
            rings = {} if self.discretiser.layout.saddle else self._rings(form)
            found: list[_Closed] = []
            if reach := e in fluxes and self._reach(fluxes[e], stated):
                cells = Cells(self.grid, dict(sorted((reach | rings).items())), self.uniform)
                walls = Walls(fluxes[e], list(fluxes.values()), stated, cells, self.discretiser.params)
                equations[e], found = self._equation(term, walls)
            if rings and not found:
                equations[e] = self._balanced(term, Cells(self.grid, rings, self.uniform))
            closed += found
        if not closed:
            return plain._replace(equations=equations)
        terms, conditions = zip(*self._conditions(closed))
        return Terms(equations, list(terms), list(conditions))
