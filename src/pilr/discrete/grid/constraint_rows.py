"""The rows of a constraint beside its multiplier: the balance of each node's cell, under `equation.stabilisation`."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from pilr._kernels.windows import Rule
from pilr._types import Array
from pilr.bases.grid import stencils
from pilr.discrete.grid.rows import GridRows, table_of
from pilr.equation.differencing import FACES, OWN, STEP, WHOLE
from pilr.equation.form import Form
from pilr.equation.scope import Atom, Site

#: Above the second order the stabilisation is this much weaker, so that its error stays under the stencils' own.
#: That is not so at a corner, whose multiplier nothing else holds.
HIGH_ORDER = 0.125
#: On the boundary the gradient is of the first order, which gives the row there a diagonal. Where that would cost
#: accuracy, as without viscosity or above the second order, only this share of it is.
SHORT = 1 / 64

Table = tuple[Array, Array]


def _joined(tables: Sequence[Table], factors: Sequence[Array]) -> Table:
    return np.hstack([columns for columns, _ in tables]), np.hstack(
        [w * f[:, None] for (_, w), f in zip(tables, factors)]
    )


class ConstraintRows(GridRows):
    """At the places of `rows`, which are nodes. A cell is made of the corners of the boxes that meet at its node,
    so the rows add up to the flux through the boundary. On a face of the whole grid a row is read half a step inside,
    which keeps it of the second order."""

    def __init__(self, rows: GridRows, form: Form) -> None:
        self.__dict__.update(rows.__dict__, form=form, _fluxes={})
        assert form.saddle is not None
        self.saddle = form.saddle

    def _is_kept(self, nodes: Sequence[Array]) -> Array:
        grid, is_kept = self.grid, np.ones((), bool)
        for k in (k for k in self.saddle.axes if not self.axes[k].periodic):
            is_kept = is_kept & (nodes[k] >= 0) & (nodes[k] < grid.shape[k])
        index = tuple(x.astype(int) % size for x, size in zip(nodes, grid.shape))
        return is_kept if grid.mask is None else is_kept & grid.mask[index]

    def _beside(self, nodes: Sequence[Array], k: int, side: int) -> list[Array]:
        """The neighbours, or the nodes themselves where they have none."""
        moved = [x + side * (j == k) for j, x in enumerate(nodes)]
        if self.grid.mask is None:
            moved[k] = moved[k] % self.axes[k].size if self.axes[k].periodic else moved[k].clip(0, self.axes[k].steps)
        else:
            moved[k] = np.where(self._is_kept(moved), moved[k] % self.axes[k].size, nodes[k])
        return moved

    def _step(self, nodes: Sequence[Array], k: int, side: int) -> Array:
        axis = self.axes[k]
        index = nodes[k].astype(int) - (side < 0)
        return np.asarray(axis.spacing or np.diff(axis.ends).take(index, mode="wrap" if axis.periodic else "clip"))

    def _cells(self, nodes: Sequence[Array]) -> tuple[Array, dict[tuple[int, int], Array]]:
        """The volume of each cell, and the area of its face on each side of each axis."""
        axes, volume = self.saddle.axes, np.zeros(())
        areas = dict.fromkeys(itertools.product(axes, (-1, 1)), volume)
        for sides in itertools.product((-1, 1), repeat=len(axes)):
            corners = (dict(zip(axes, corner)) for corner in itertools.product(*((0, side) for side in sides)))
            is_whole = functools.reduce(
                np.logical_and, (self._is_kept([x + by.get(k, 0) for k, x in enumerate(nodes)]) for by in corners)
            )
            halves = {(k, side): self._step(nodes, k, side) / 2 for k, side in zip(axes, sides)}
            part = functools.reduce(np.multiply, halves.values(), is_whole)
            volume = volume + part
            areas |= {face: areas[face] + part / half for face, half in halves.items()}
        return volume, areas

    def _outflows(self, nodes: Sequence[Array], k: int) -> list[Array]:
        """The weights of the fluxes through the two faces. A spike of a mask has no cell, and only follows its base."""
        volume, areas = self._cells(nodes)
        spikes = (self._has(nodes, k, side) / self._step(nodes, k, side) for side in (-1, 1))
        return [
            side * np.where(volume > 0, areas[k, side] / (volume + (volume == 0)), spike)
            for side, spike in zip((-1, 1), spikes)
        ]

    def _centres(self, nodes: Sequence[Array]) -> list[Array]:
        return [
            x.clip(0.5, axis.steps - 0.5)
            if self.grid.mask is None and k in self.saddle.axes and not axis.periodic
            else x
            for k, (x, axis) in enumerate(zip(nodes, self.axes))
        ]

    def _has(self, nodes: Sequence[Array], k: int, side: int) -> Array:
        return self._beside(nodes, k, side)[k] != nodes[k]

    def _face(self, nodes: Sequence[Array], k: int, point: int) -> list[Array]:
        """One of the four faces. Where there is none it is a nearer one, whose weight is then zero."""
        side = 1 if point >= FACES[2] else -1
        near = nodes if point in FACES[1:3] else self._beside(nodes, k, side)
        half = side * self._has(near, k, side) - side * (~self._has(near, k, side) & self._has(near, k, -side))
        return [(x + half / 2) % self.axes[k].size if j == k else x for j, x in enumerate(near)]

    def _at(self, nodes: Sequence[Array], site: Site) -> list[Array]:
        return self._face(nodes, site[0][0], site[0][2]) if site else self._centres(nodes)

    def _positions(self, site: Site) -> list[Array]:
        return self._at(self.positions, site)

    def _face_weights(self, nodes: Sequence[Array], k: int) -> list[Array]:
        """Those of the four faces' fluxes in the stabilisation. A node's flux is interpolated between its faces."""
        is_weak = (sum(x != centre for x, centre in zip(nodes, self._centres(nodes))) < 2) & self._is_high_order(k)
        before, after = (x * np.where(is_weak, HIGH_ORDER, 1) for x in self._outflows(nodes, k))
        beyond = np.where(self.saddle.momenta[self.saddle.axes.index(k)].is_viscous & ~is_weak, 0, 1 - SHORT)
        weights = [0 * before, -before, -after, 0 * after]
        for offset, share in zip((-1, 0, 1), (before / 2, (before + after) / 2, after / 2)):
            at = self._beside(nodes, k, offset)
            (left, right), steps = ([read(at, k, side) for side in (-1, 1)] for read in (self._has, self._step))
            lean = np.where(left & right, steps[0] / (steps[0] + steps[1]), right)
            weights[offset + 1] = weights[offset + 1] + share * (1 - lean)
            weights[offset + 2] = weights[offset + 2] + share * lean
            for side, has, lacks in ((1, right, ~left), (-1, left, ~right)):  # extrapolated to the boundary
                if offset != side:
                    near, inner = offset + 1 + (side > 0), self._beside(at, k, side)
                    reach = 1 / (1 + self._step(inner, k, side) / self._step(at, k, side))
                    bend = share * beyond * reach * (has & lacks & self._has(inner, k, side))
                    weights[near], weights[near + side] = weights[near] + bend, weights[near + side] - bend
        return weights

    def flux_weight(self, atom: Atom) -> Array:
        (k, _, point), *site = atom.site
        if point == OWN:
            return 1.0 * (self._cells(self.positions)[0] > 0)
        if point != STEP:
            return self._face_weights(self.positions, k)[FACES.index(point)]
        if site:
            return 1 / self._step(self._positions(tuple(site)), k, 1)
        return 2 / (
            self._step(self.positions, k, -1) + self._step(self.positions, k, 1 if k in self.saddle.axes else -1)
        )

    def _rule(self, k: int, order: int, outer: int) -> Rule:
        return self.axes[k].point_rule(order, self.axes[k].accuracy if self._is_high_order(k) else 2)._replace(lean=0)

    def _is_high_order(self, k: int) -> bool:
        return self.axes[k].accuracy > 2 and self.grid.mask is None

    def _read(self, at: Sequence[Array], rules: Sequence[Rule]) -> Table:
        """Where a mask is too thin for a derivative, that is zero."""
        columns, weights, _ = stencils(self.grid.lattice, rules, table_of(at))
        return columns, np.nan_to_num(weights)

    def _values(self, at: Sequence[Array]) -> Table:
        return self._read(at, [self._rule(k, 0, 0) for k in range(len(at))])

    def _across(self, nodes: Sequence[Array], k: int, point: int) -> Table:
        """The derivative across one of the faces, or the weighted sum of all four."""
        if point == WHOLE:
            return _joined([self._across(nodes, k, face) for face in FACES], self._face_weights(nodes, k))
        rules = [Rule(1, 2, 2) if j == k else Rule(0, 1, 1) for j in range(len(nodes))]
        return self._read(self._face(nodes, k, point), rules)

    def _table(self, jet: Atom, chosen: Sequence[Array] | None) -> Table:
        nodes = list(table_of(self._chosen(self.positions, chosen)).T)
        if jet.name == self.saddle.multiplier and jet.site and any(jet.orders):
            return self._across(nodes, jet.site[0][0], jet.site[0][2])
        at = self._at(nodes, jet.site)
        if jet.site or not any(jet.orders) or self._is_high_order(k := jet.orders.index(1)):
            return self._read(at, self._rules(jet))
        before, after = self._outflows(nodes, k)
        lines = ([*at[:k], self._beside(nodes, k, side)[k], *at[k + 1 :]] for side in (-1, 0, 1))
        return _joined(list(map(self._values, lines)), [before / 2, -(before + after) / 2, after / 2])

    def _edge(self, k: int) -> int:
        return (self.axes[k].accuracy // 2 + 2) * (k in self.saddle.axes)
