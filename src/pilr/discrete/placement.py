"""Where the rows of an equation sit, for scattered points; `gridrows` does the same on a grid."""

import copy
from collections.abc import Mapping, Sequence
from typing import Protocol

from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.bases.points import Local, Points, as_matrix, count_of
from pilr.discrete.rows import DenseRows, Rows, SparseRows
from pilr.equation.scope import Atom

#: An atom that is read at the rows themselves.
ROW = Atom("axis", "", ())


class Placement(Protocol):
    """Arrays returned here broadcast to `shape`."""

    basis: Basis
    shape: tuple[int, ...]
    #: Whether a derivative that a parameter's basis lacks is an error. Otherwise it is zero, as between the jumps.
    sees_jumps: bool
    #: Whether a piecewise-constant basis is averaged over each `cell`.
    averages_steps: bool

    def rows(self) -> Rows:
        """The operators of the jets."""

    def points(self, atom: Atom) -> Points:
        """The coordinates at which the atom is read."""

    def cell(self, atom: Atom, k: int) -> tuple[Array, Array] | None:
        """The coordinates along axis k over which a jump in the atom is averaged; None if it is read at a point."""

    def read_array(self, atom: Atom, values: Array) -> Array:
        """A parameter that is given at the grid's nodes, where the atom is read."""

    def flux_weight(self, atom: Atom) -> Array:
        """The weight of one point in the difference of a flux."""


def orders_of(atom: Atom, basis: Basis) -> dict[str, int]:
    return {axis: order for axis, order in zip(basis.axes, atom.orders) if order}


def array_on_grid(name: str, values: Array, basis: Basis, fixed: Mapping[str, float]) -> Array:
    """An array parameter with one dimension for each axis, each of length 1 or the grid's."""
    if not isinstance(basis, Grid):
        raise ValueError(f"the parameter {name!r} is an array, which needs a Grid; give a callable of the coordinates")
    face = tuple(size for axis, size in zip(basis.axes, basis.shape) if axis not in fixed)
    if values.shape == face:
        values = values.reshape([1 if axis in fixed else size for axis, size in zip(basis.axes, basis.shape)])
    if values.ndim != len(basis.shape) or any(n not in (1, size) for n, size in zip(values.shape, basis.shape)):
        raise ValueError(
            f"the parameter {name!r} has shape {values.shape}; give it the grid's shape {basis.shape}"
            f"{f' or the face, {face}' if fixed else ''}, with length 1 along any axis on which it is constant"
        )
    return values


class Scattered:
    """Rows at arbitrary points."""

    sees_jumps = True
    averages_steps = False

    def __init__(self, basis: Basis, points: Points, jets: Sequence[Atom], fields: tuple[str, ...]) -> None:
        self.basis = basis
        self._points = {axis: points[axis] for axis in basis.axes}
        self._fields = len(fields)
        self._jets = [(fields.index(jet.name), basis.orders(orders_of(jet, basis))) for jet in jets]
        self.shape: tuple[int, ...] = (count_of(points),)

    def rows(self) -> Rows:
        if not self.basis.is_local:
            return DenseRows(self.basis, self._points, self._jets, self._fields)
        tables = []
        for field, orders in self._jets:
            table = self.basis.table(self._points, orders)
            assert isinstance(table, Local)
            tables.append((table.columns + field * table.size, table.values))
        return SparseRows(self.shape, self._fields * self.basis.size, tables)

    def points(self, atom: Atom) -> Points:
        return self._points

    def cell(self, atom: Atom, k: int) -> None:
        return None

    def without(self, dropped: Array) -> "Scattered":
        """The other rows."""
        other = copy.copy(self)
        other._points = {axis: x[~dropped] for axis, x in self._points.items()}
        other.shape = (count_of(other._points),)
        return other

    def read_array(self, atom: Atom, values: Array) -> Array:
        grid = self.basis
        values = array_on_grid(atom.name, values, grid, {})
        assert isinstance(grid, Grid)
        return as_matrix(grid.table(self._points, orders_of(atom, grid))) @ grid.flatten(values)

    def flux_weight(self, atom: Atom) -> Array:
        raise AssertionError("fluxes are differenced only on a grid's own rows")
