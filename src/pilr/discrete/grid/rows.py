"""Where the rows of an equation or a condition sit on a grid, and their stencils."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pilr._kernels import windows
from pilr._kernels.windows import Rule
from pilr._types import Array
from pilr.bases import Axis, Basis, Grid
from pilr.bases.grid import lattice_of, stencils
from pilr.bases.points import Points
from pilr.discrete.grid.layout import AT_END, Layout
from pilr.discrete.inputs import jumps
from pilr.discrete.placement import array_on_grid
from pilr.discrete.rows import SparseRows
from pilr.equation import syntax
from pilr.equation.differencing import flux_points
from pilr.equation.form import Form
from pilr.equation.scope import Atom, Site

#: The schemes in time whose rows do not sit at the end of their step.
LATE = ("forward", "midpoint")
#: With this share of a multiplier's second difference in time, its zigzag falls threefold in each step.
DAMPED = 1 / 8


def table_of(positions: Sequence[Array]) -> Array:
    """Positions that broadcast against each other, in the shape (points, axes)."""
    table = np.empty((*np.broadcast_shapes(*(x.shape for x in positions)), len(positions)))
    for k, x in enumerate(positions):
        table[..., k] = x
    return table.reshape(-1, len(positions))


def edge_of(grid: Grid, kept: Array, k: int, end: int) -> Array:
    """The kept nodes that lack their neighbour towards this end of axis k."""
    has_neighbour = np.roll(kept, -1 if end else 1, k)
    if not grid.wraps(grid.axes[k]):
        np.moveaxis(has_neighbour, k, 0)[-end] = False
    return kept & ~has_neighbour


def spanned_axes(form: Form) -> set[tuple[int, ...]]:
    """For each jet, the axes along which its stencil extends."""
    return {tuple(k for k, order in enumerate(jet.total_orders) if order) for jet in form.jets}


def highest_orders(form: Form) -> list[int]:
    """The form's highest derivative along each axis."""
    return [max(jet.order(k) for jet in form.jets) for k in range(len(form.jets[0].orders))]


class GridRows:
    """A box of rows, or on a masked grid a list of them. Positions are fractional indices.

    `fixed` pins axes to coordinates, and `on` is a boolean array that picks nodes. `schemes` replaces some of the
    grid's axes, by index. At its `singular` ends, coefficients are read half a step inside.
    """

    #: The field that the rows set, if their form does not tell.
    field: str | None = None
    sees_jumps = True
    averages_steps = False
    #: The field that is read at the end of a step, and the axis of those steps.
    implicit: tuple[str, int] | None = None

    def __init__(
        self,
        grid: Grid,
        form: Form,
        fields: tuple[str, ...],
        layout: Layout,
        fixed: Mapping[str, float],
        on: Array | None = None,
        schemes: Mapping[int, Axis] | None = None,
        singular: Sequence[tuple[str, int]] = (),
        has_cells: bool = False,
    ) -> None:
        self.grid = grid
        self.form = form
        self.fields = fields
        self.fixed = fixed
        self.rules = layout.rules
        self.averages_steps = layout.rules.steps_are_averaged
        self.singular = singular
        self.has_cells = has_cells
        self.basis: Basis = grid
        self.highest = highest_orders(form)
        self.axes = [(schemes or {}).get(k, axis) for k, axis in enumerate(grid.axis.values())]
        is_dynamic = layout.rules.conditions_are_stepped and layout.time is not None and self.highest[layout.time] > 0
        self.pinned = [
            name in fixed or (on is not None and not (is_dynamic and k == layout.time))
            for k, name in enumerate(grid.axes)
        ]
        #: The axes by which first derivatives are differenced upwind.
        self.upwind = {k: grid.axis[grid.axes[k]] for k in layout.upwind if not self.pinned[k]}
        for k in self.upwind:
            if self.highest[k] > 1:
                self.axes[k] = self.axes[k].with_scheme("central", self.axes[k].accuracy)
        if layout.saddle and layout.time is not None and self.highest[layout.time] and not self.pinned[layout.time]:
            self.implicit = layout.saddle.multiplier, layout.time
        lines = [self._line(k, name) for k, name in enumerate(grid.axes)]
        self.positions = list(np.ix_(*lines))
        self.shape = tuple(len(line) for line in lines)
        self.is_box = grid.mask is None and on is None
        self._fluxes: dict[tuple[int, int, bool], tuple[Array, Array]] = {}
        if not self.is_box:
            self._keep_rows_that_fit(on)

    def _line(self, k: int, name: str) -> Array:
        axis = self.axes[k]
        order = self.highest[k]
        if name in self.fixed:
            line = axis.position(np.array([self.fixed[name]]))
        else:
            first, rows = (0.0, axis.size) if self.pinned[k] else axis.rows(order, (order + 1) // 2)
            line = first + np.arange(max(rows, 0))
        needed = order + axis.accuracy - (not axis.is_stepped and order % 2 == 0) if order else 1
        if axis.scheme == "midpoint" and order:
            needed = order + axis.accuracy - 1
        if not len(line) or (not axis.periodic and axis.size < needed):
            raise ValueError(
                f"{syntax.quoted(self.form.text)} needs {max(needed, order + 1)} nodes along {name} at accuracy "
                f"{axis.accuracy}, and there are {axis.size}; add steps"
            )
        return line

    def nearest_nodes(self, shape: Sequence[int]) -> tuple[Array, ...]:
        """The index of each row's node in an array of this shape, which has length 1 where it does not vary."""
        return tuple(np.rint(x).astype(int) % size for x, size in zip(self.positions, shape))

    def _keep_rows_that_fit(self, on: Array | None) -> None:
        if on is None:
            table = table_of(self.positions)
        else:
            for k, index in enumerate(self.nearest_nodes(on.shape)):
                on = on.take(index.ravel(), k)
            chosen = np.unravel_index(np.flatnonzero(on), on.shape)
            table = np.column_stack([x.ravel()[k] for x, k in zip(self.positions, chosen)])
        spans = {tuple((jet.orders[k], jet.outer(k)) for k in range(len(self.axes))) for jet in self.form.jets}
        for span in spans:
            rules = [self._rule(k, inner + outer, 0) for k, (inner, outer) in enumerate(span)]
            lowest = [self._lowest(k, rule) for k, rule in enumerate(rules)]
            status = stencils(self.grid.lattice, lowest, table)[2]
            table = table[status <= (windows.SHIFTED if any(self.pinned) else windows.CENTRED)]
        if not len(table):
            raise ValueError(f"{syntax.quoted(self.form.text)} fits at no kept node; widen the mask or add steps")
        self.positions = list(np.ascontiguousarray(table.T))
        self.shape = (len(table),)

    def without(self, dropped: Array) -> "GridRows":
        """The other rows. A box stays one if it loses only whole lines at its ends."""
        other = copy.copy(self)
        other._fluxes = {}
        axes = range(dropped.ndim)
        lines = [np.flatnonzero(~dropped.all(axis=tuple(j for j in axes if j != k))) for k in axes]
        other.is_box = self.is_box and not dropped[tuple(slice(line[0], line[-1] + 1) for line in lines)].any()
        if other.is_box:
            other.positions = list(np.ix_(*(x.ravel()[line] for x, line in zip(self.positions, lines))))
        else:
            other.positions = [np.broadcast_to(x, self.shape)[~dropped] for x in self.positions]
        other.shape = np.broadcast_shapes(*(x.shape for x in other.positions))
        return other

    def _lowest(self, k: int, rule: Rule) -> Rule:
        """The rule at the lowest accuracy, whose stencil decides where a row can sit."""
        is_equation = not self.pinned[k] and self.rules.rows_ignore_accuracy
        lean = self.axes[k].lean(self.highest[k]) if is_equation else rule.lean
        return rule._replace(width=rule.least, lean=lean, symmetric=False)

    def _has_levels(self, k: int) -> bool:
        return self.axes[k].is_stepped and k not in self.upwind

    def _rule(self, k: int, order: int, outer: int) -> Rule:
        axis = self.axes[k]
        if self.pinned[k]:
            return axis.point_rule(order)
        if outer and self._has_levels(k):
            return Rule(0, 1, 1)
        if k in self.upwind and order == 1 and not outer:
            return self.upwind[k].row_rule(1, 1)
        # Differencing a flux amplifies the change of stencil near an edge, so the flux needs spare accuracy.
        smooth = axis.accuracy == 2 or (axis.periodic and axis.spacing and self.is_box)
        return axis.row_rule(order, self.highest[k], outer % 2 == 1, 0 if smooth else outer + outer % 2)

    def _rules(self, atom: Atom) -> list[Rule]:
        return [self._rule(k, order, atom.outer(k)) for k, order in enumerate(atom.orders)]

    def _flux(self, k: int, order: int, is_upwind: bool) -> tuple[Array, Array]:
        """The positions and weights, shape (rows..., points), that difference a flux along axis k."""
        if (k, order, is_upwind) not in self._fluxes:
            axis = self.axes[k]
            half = 0 if is_upwind or self._has_levels(k) else order % 2 / 2
            along, lattice = (0, lattice_of([axis])) if self.is_box else (k, self.grid.lattice)
            places = self.positions[k].reshape(-1, 1) if self.is_box else table_of(self.positions)
            kept = self.grid.mask
            if half:  # the flux lives halfway between nodes, which is a lattice of its own
                shape = lattice.shape.copy()
                nodes = lattice.nodes.copy()
                shape[along] = axis.steps
                if not axis.spacing:
                    middles = (axis.ends[1:] + axis.ends[:-1]) / 2
                    nodes[along, : axis.steps + 1] = [*middles, middles[0] + axis.stop - axis.start]
                lattice = lattice._replace(shape=shape, nodes=nodes)
                places = places.copy()
                if kept is not None:
                    kept = (kept & np.roll(kept, -1, k)).take(np.arange(axis.steps), k)
                places[:, along] -= half
                if not axis.spacing and axis.accuracy > 2:
                    places[:, along] = self._among_middles(k, places[:, along] + half)
            if kept is not None:
                lattice = lattice._replace(numbering=np.where(kept.ravel(), np.arange(kept.size), -1))
            rules = [Rule(0, 1, 1)] * places.shape[1]
            rules[along] = Rule(order, order + 1, flux_points(order, axis.accuracy), symmetric=axis.accuracy > 2)
            if is_upwind:
                rules[along] = self.upwind[k].row_rule(1, 1)
            elif self._has_levels(k):
                rules[along] = axis.row_rule(order, self.highest[k])
            nearest = np.where(np.arange(places.shape[1]) == along, places, np.floor(places))
            columns, weights, _ = stencils(lattice, rules, nearest)
            columns = np.where(weights == 0, columns[:, :1], columns)
            at = np.unravel_index(columns, tuple(lattice.shape))[along] + half
            final = (*self.positions[k].shape, -1)
            self._fluxes[k, order, is_upwind] = at.reshape(final), weights.reshape(final)
        return self._fluxes[k, order, is_upwind]

    def _among_middles(self, k: int, nodes: Array) -> Array:
        """The fractional index of each node among the midpoints of a non-uniform axis."""
        steps = np.diff(self.axes[k].ends)
        before = steps[nodes.astype(int) - 1]
        after = steps[nodes.astype(int)]
        return nodes - after / (before + after)

    def _positions(self, site: Site) -> list[Array]:
        positions = list(self.positions)
        for k, order, point in site:
            positions[k] = self._flux(k, order, point < 0)[0][..., point]
        return positions

    def cell(self, atom: Atom, k: int) -> tuple[Array, Array] | None:
        """The coordinates between which the atom's row, or its flux, stands for axis k; None if it is a point."""
        axis = self.axes[k]
        if not self.has_cells or self.pinned[k] or not self.highest[k]:
            return None
        centre = self._positions(atom.site)[k]
        if (sites := [point for along, _, point in atom.site if along == k]) and sites[0] < 0:
            return None
        if sites and self._has_levels(k) and not axis.periodic:
            return self._around_levels(k, centre)
        if not sites and (axis.scheme == "midpoint" or axis.accuracy == 1):
            centre = centre + axis.lean(self.highest[k])
        centre = centre % axis.size if axis.periodic else centre
        low, high = (np.interp(centre + side, np.arange(axis.steps + 1), axis.ends) for side in (-0.5, 0.5))
        return low, high

    def _around_levels(self, k: int, levels: Array) -> tuple[Array, Array]:
        """A jump's mean over these is shared between two steps, by its time. The first and the last level are read
        just before their time, so every jump from the start on, and before the end, is delivered whole."""
        axis = self.axes[k]
        ends = axis.ends - AT_END * (axis.stop - axis.start)
        edges = np.concatenate([ends[[0, 0]], (axis.ends[1:-2] + axis.ends[2:-1]) / 2, ends[[-1, -1]]])
        index = levels.astype(int)
        return (ends[index],) * 2 if axis.steps == 1 else (edges[index], edges[index + 1])

    def points(self, atom: Atom) -> Points:
        positions = dict(zip(self.grid.axes, self._positions(atom.site)))
        for name, end in self.singular:
            at = end * self.grid.axis[name].steps
            positions[name] = np.where(positions[name] == at, abs(at - 0.5), positions[name])
        points = {name: axis.coordinate(positions[name]) for name, axis in self.grid.axis.items()}
        if atom.side and (cell := self.cell(atom, self.grid.axes.index(atom.name))):
            points[atom.name] = cell[atom.side > 0]
        return points

    def flux_weight(self, atom: Atom) -> Array:
        ((k, order, point),) = atom.site
        return self._flux(k, order, point < 0)[1][..., point]

    def _face_of(self, atom: Atom) -> Mapping[str, float]:
        """The coordinates that an array of the atom's values may leave out."""
        return self.fixed

    def read_array(self, atom: Atom, values: Array) -> Array:
        values = array_on_grid(atom.name, values, self.grid, self._face_of(atom))
        if atom.power and any(jumps.is_layered(values, k) for k, _, _ in atom.site):
            return self._interpolated(atom, values**-atom.power) ** (-1 / atom.power)
        return self._interpolated(atom, values)

    def _interpolated(self, atom: Atom, values: Array) -> Array:
        rules = self._rules(atom)
        positions = self._positions(atom.site)
        if not self.is_box:
            columns, weights, _ = stencils(self.grid.lattice, rules, table_of(positions))
            return (self.grid.flatten(values)[columns] * weights).sum(axis=1, where=weights != 0)
        for k, (axis, rule, x) in enumerate(zip(self.axes, rules, positions)):
            if values.shape[k] == 1:
                values = values * (rule.order == 0)
                continue
            columns, weights, _ = stencils(lattice_of([axis]), [rule], x.reshape(-1, 1))
            columns = np.where(weights == 0, columns[:, :1], columns)
            values = functools.reduce(
                np.add, (values.take(c, k) * w.reshape(x.shape) for c, w in zip(columns.T, weights.T))
            )
        return values

    def _edge(self, k: int) -> int:
        """The rows that an end can touch: half a centred stencil, but all of one that leans."""
        axis = self.axes[k]
        extent = max(
            self._rule(k, jet.orders[k], jet.outer(k)).width
            + flux_points(jet.outer(k), axis.accuracy) * bool(jet.outer(k))
            for jet in self.form.jets
        )
        return max(extent // 2 + 1, (extent - 1) * (axis.is_stepped or k in self.upwind)) if self.highest[k] else 0

    def representatives(self, k: int) -> Array:
        """Along axis k, the first row of each run with one pattern."""
        rows, edge = self.shape[k], self._edge(k)
        if not self.axes[k].spacing or rows <= 2 * edge + 1:
            return np.arange(rows)
        return np.array([*range(edge + 1), *range(rows - edge, rows)])

    @staticmethod
    def _chosen(positions: Sequence[Array], chosen: Sequence[Array] | None) -> list[Array]:
        return [x if chosen is None else x.take(chosen[k], k) for k, x in enumerate(positions)]

    def _implicit_levels(self, k: int, at: Array) -> list[tuple[Array, Array]]:
        """The levels at which rows read a multiplier, with their weights. The plain midpoint rule would leave it an
        undamped zigzag, so a share of its second difference joins it. No row reads the first level: that is in line
        with the next two."""
        axis = self.axes[k]
        if axis.scheme != "midpoint":
            return [(at + (axis.scheme == "forward"), np.ones(len(at)))]
        steps, level = np.diff(axis.ends), np.floor(at).astype(int)
        growth = steps[level] / steps[level - 1]
        bend = DAMPED * growth / (1 + growth) * (level > 1)
        lead = np.where(level, 0, steps[0] / steps[min(1, len(steps) - 1)] / 2)
        return [
            (level + 1, np.where(level, 1 / 2 + bend, 1 + lead)),
            (np.where(level, level, min(2, axis.steps)), np.where(level, 1 / 2 - bend * (1 + growth), -lead)),
            (np.maximum(level - 1, 1), bend * growth),
        ]

    def _table(self, jet: Atom, chosen: Sequence[Array] | None) -> tuple[Array, Array]:
        """The nodes and weights of a jet, at every row or at the `chosen` ones along each axis."""
        at, rules = table_of(self._chosen(self._positions(jet.site), chosen)), self._rules(jet)
        parts = [(at, np.ones(1))]
        if self.implicit and jet.name == self.implicit[0] and self.axes[k := self.implicit[1]].scheme in LATE:
            rules[k], is_time = Rule(0, 1, 1), np.arange(at.shape[1]) == k
            parts = [(np.where(is_time, level[:, None], at), w) for level, w in self._implicit_levels(k, at[:, k])]
        columns, weights, status = zip(*(stencils(self.grid.lattice, rules, places) for places, _ in parts))
        if np.max(status) == windows.IMPOSSIBLE and self.field is None:  # a spike on a mask has no gradient across it
            raise ValueError(
                f"the grid is too thin for {syntax.quoted(self.form.text)}; add steps or lower the accuracy"
            )
        if len(parts) == 1:
            return columns[0], weights[0]
        return np.hstack(columns), np.hstack([w * factor[:, None] for w, (_, factor) in zip(weights, parts)])

    def rows(self) -> SparseRows:
        chosen = compression = None
        if self.is_box:
            chosen = [self.representatives(k) for k in range(len(self.axes))]
            strides = [math.prod(self.grid.shape[k + 1 :]) for k in range(len(self.axes))]
            anchors = functools.reduce(np.add.outer, [c * s for c, s in zip(chosen, strides)]).ravel()
            line_anchor = line_class = np.zeros(1, np.int64)
            for k in range(len(self.axes) - 1):
                every = np.arange(self.shape[k])
                line_anchor = np.add.outer(line_anchor, every * strides[k]).ravel()
                line_class = np.add.outer(
                    line_class * len(chosen[k]), chosen[k].searchsorted(every, "right") - 1
                ).ravel()
            compression = (anchors, line_anchor, line_class, np.append(chosen[-1], self.shape[-1]))
        tables = []
        for jet in self.form.jets:
            columns, weights = self._table(jet, chosen)
            tables.append((columns + self.fields.index(jet.name) * self.grid.size, weights))
        return SparseRows(self.shape, len(self.fields) * self.grid.size, tables, compression)
