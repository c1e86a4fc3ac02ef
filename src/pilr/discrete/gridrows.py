"""Where the rows of an equation or a condition sit on a grid, and their stencils."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pilr._kernels import windows
from pilr._kernels.windows import Rule
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.bases.grid import lattice_of, stencils
from pilr.bases.points import Points
from pilr.discrete.placement import array_on_grid
from pilr.discrete.rows import SparseRows
from pilr.discrete.rules import Rules
from pilr.equation import syntax
from pilr.equation.form import Form
from pilr.equation.lowering import flux_points
from pilr.equation.scope import Atom, Site


def _outer(atom: Atom, axis: int) -> int:
    """The order of the flux difference that the atom stands in, along an axis."""
    return sum(order for k, order, _ in atom.site if k == axis)


def _table(positions: Sequence[Array]) -> Array:
    table = np.empty((*np.broadcast_shapes(*(x.shape for x in positions)), len(positions)))
    for k, x in enumerate(positions):
        table[..., k] = x
    return table.reshape(-1, len(positions))


def spanned_axes(form: Form) -> set[tuple[int, ...]]:
    """For each jet, the axes along which its stencil extends."""
    return {tuple(k for k, order in enumerate(jet.orders) if order + _outer(jet, k)) for jet in form.jets}


class GridRows:
    """A box of rows, or on a masked grid a list of them. Positions are fractional indices.

    `fixed` pins axes to coordinates, and `on` is a boolean array that picks nodes.
    """

    def __init__(
        self,
        grid: Grid,
        form: Form,
        fields: tuple[str, ...],
        fixed: Mapping[str, float],
        rules: Rules,
        on: Array | None = None,
    ) -> None:
        self.grid = grid
        self.form = form
        self.fields = fields
        self.fixed = fixed
        self.rules = rules
        self.basis: Basis = grid
        self.axes = list(grid.axis.values())
        self.highest = [max(jet.orders[k] + _outer(jet, k) for jet in form.jets) for k in range(len(self.axes))]
        self.pinned = [name in fixed or on is not None for name in grid.axes]
        lines = [self._line(k, name) for k, name in enumerate(grid.axes)]
        self.positions = list(np.ix_(*lines))
        self.shape = tuple(len(line) for line in lines)
        self.is_box = grid.mask is None and on is None
        self._fluxes: dict[tuple[int, int], tuple[Array, Array]] = {}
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

    def _keep_rows_that_fit(self, on: Array | None) -> None:
        table = _table(self.positions)
        if on is not None:
            table = table[on[tuple((np.rint(table).astype(int) % self.grid.shape).T)]]
        spans = {tuple((jet.orders[k], _outer(jet, k)) for k in range(len(self.axes))) for jet in self.form.jets}
        for span in spans:
            rules = [self._rule(k, inner + outer, 0) for k, (inner, outer) in enumerate(span)]
            lowest = [self._lowest(k, rule) for k, rule in enumerate(rules)]
            status = stencils(self.grid.lattice, lowest, table)[2]
            table = table[status <= (windows.SHIFTED if any(self.pinned) else windows.CENTRED)]
        if not len(table):
            raise ValueError(f"{syntax.quoted(self.form.text)} fits at no kept node; widen the mask or add steps")
        self.positions = list(np.ascontiguousarray(table.T))
        self.shape = (len(table),)

    def _lowest(self, k: int, rule: Rule) -> Rule:
        """The rule at the lowest accuracy, whose stencil decides where a row can sit."""
        is_equation = not self.pinned[k] and self.rules.rows_ignore_accuracy
        lean = self.axes[k].lean(self.highest[k]) if is_equation else rule.lean
        return rule._replace(width=rule.least, lean=lean, symmetric=False)

    def _rule(self, k: int, order: int, outer: int) -> Rule:
        axis = self.axes[k]
        if self.pinned[k]:
            return axis.point_rule(order)
        # Differencing a flux amplifies the change of stencil near an edge, so the flux needs spare accuracy.
        smooth = axis.accuracy == 2 or (axis.periodic and axis.spacing and self.is_box)
        return axis.row_rule(order, self.highest[k], outer % 2 == 1, 0 if smooth else outer + outer % 2)

    def _rules(self, atom: Atom) -> list[Rule]:
        return [self._rule(k, order, _outer(atom, k)) for k, order in enumerate(atom.orders)]

    def _flux(self, k: int, order: int) -> tuple[Array, Array]:
        """The positions and weights, shape (rows..., points), that difference a flux along axis k."""
        if (k, order) not in self._fluxes:
            axis = self.axes[k]
            half = order % 2 / 2
            along, lattice = (0, lattice_of([axis])) if self.is_box else (k, self.grid.lattice)
            places = self.positions[k].reshape(-1, 1) if self.is_box else _table(self.positions)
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
            nearest = np.where(np.arange(places.shape[1]) == along, places, np.floor(places))
            columns, weights, _ = stencils(lattice, rules, nearest)
            columns = np.where(weights == 0, columns[:, :1], columns)
            at = np.unravel_index(columns, tuple(lattice.shape))[along] + half
            final = (*self.positions[k].shape, -1)
            self._fluxes[k, order] = at.reshape(final), weights.reshape(final)
        return self._fluxes[k, order]

    def _among_middles(self, k: int, nodes: Array) -> Array:
        """The fractional index of each node among the midpoints of a non-uniform axis."""
        steps = np.diff(self.axes[k].ends)
        before = steps[nodes.astype(int) - 1]
        after = steps[nodes.astype(int)]
        return nodes - after / (before + after)

    def _positions(self, site: Site) -> list[Array]:
        positions = list(self.positions)
        for k, order, point in site:
            positions[k] = self._flux(k, order)[0][..., point]
        return positions

    def points(self, atom: Atom) -> Points:
        return {name: axis.coordinate(x) for (name, axis), x in zip(self.grid.axis.items(), self._positions(atom.site))}

    def flux_weight(self, atom: Atom) -> Array:
        ((k, order, point),) = atom.site
        return self._flux(k, order)[1][..., point]

    def read_array(self, atom: Atom, values: Array) -> Array:
        values = array_on_grid(atom.name, values, self.grid, self.fixed)
        rules = self._rules(atom)
        positions = self._positions(atom.site)
        if not self.is_box:
            columns, weights, _ = stencils(self.grid.lattice, rules, _table(positions))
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

    def representatives(self, k: int) -> Array:
        """Along axis k, the first row of each run with one pattern."""
        axis = self.axes[k]
        rows = self.shape[k]
        extent = max(
            self._rule(k, jet.orders[k], _outer(jet, k)).width
            + flux_points(_outer(jet, k), axis.accuracy) * bool(_outer(jet, k))
            for jet in self.form.jets
        )
        # The rows that an end can touch: half a centred stencil, but all of one that leans.
        edge = max(extent // 2 + 1, (extent - 1) * axis.is_stepped) if self.highest[k] else 0
        if not axis.spacing or rows <= 2 * edge + 1:
            return np.arange(rows)
        return np.array([*range(edge + 1), *range(rows - edge, rows)])

    def rows(self) -> SparseRows:
        chosen: Sequence[Any] = [slice(None)] * len(self.axes)
        compression = None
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
            positions = self._positions(jet.site)
            if self.is_box:
                positions = [x.take(c, k) for k, (x, c) in enumerate(zip(positions, chosen))]
            columns, weights, status = stencils(self.grid.lattice, self._rules(jet), _table(positions))
            if status.max() == windows.IMPOSSIBLE:
                raise ValueError(
                    f"the grid is too thin for {syntax.quoted(self.form.text)}; add steps or lower the accuracy"
                )
            tables.append((columns + self.fields.index(jet.name) * self.grid.size, weights))
        return SparseRows(self.shape, len(self.fields) * self.grid.size, tables, compression)
