"""The finite-difference basis: one coefficient for each node."""

import functools
import math
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._kernels import windows
from pilr._kernels.windows import Lattice, Rule
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.bases.axis import Axis
from pilr.bases.base import Basis, axis_name
from pilr.bases.points import Local, Orders, Points, tensor
from pilr.bases.sampling import call

INTERPOLATIONS = {"auto": None, "constant": 1, "linear": 2, "cubic": 4}


def lattice_of(axes: Sequence[Axis], mask: Array | None = None) -> Lattice:
    nodes = np.zeros((len(axes), max((axis.size + 1 for axis in axes if not axis.spacing), default=1)))
    for k, axis in enumerate(axes):
        if not axis.spacing:
            nodes[k, : axis.steps + 1] = axis.ends
    return Lattice(
        np.array([axis.size for axis in axes], np.int64),
        np.array([axis.periodic for axis in axes]),
        np.array([axis.spacing for axis in axes]),
        nodes,
        np.empty(0, np.int64) if mask is None else np.where(mask.ravel(), np.cumsum(mask) - 1, -1),
    )


def stencils(lattice: Lattice, rules: Sequence[Rule], positions: Array) -> tuple[Array, Array, Array]:
    """Columns, weights and status (see `windows`) at fractional indices of shape (n, axes)."""
    admit = functools.partial(_checks.require_memory, what="A table of stencils", remedy="lower the accuracy")
    return _native.stencils(lattice, rules, positions, admit, get_threads())


def difference(axis: Axis, order: int) -> Array:
    """The weights of L^order times the shortest difference of that order, on an even axis."""
    order = min(order, axis.size - 1)
    return np.array([(-1) ** (order - k) * math.comb(order, k) for k in range(order + 1)]) * float(axis.steps) ** order


class Grid(Basis):
    """Values at the nodes of a tensor grid, in C order. Derivatives are finite differences.

    Parameters
    ----------
    **axes : Axis
        One to four axes, in the order of the columns of X.
    interpolation : str
        How a point between nodes is read: "constant" (the paper's cells), "linear", "cubic", or "auto"
        (to each axis's accuracy).
    mask : boolean array or callable of the coordinates, optional
        The nodes to keep.
    """

    is_local = True

    def __init__(self, *, interpolation: str = "auto", mask: Any = None, **axes: Axis) -> None:
        for name, value in (("interpolation", interpolation), ("mask", mask)):
            if isinstance(value, Axis):
                axis_name(name)
        if not 1 <= len(axes) <= 4:
            raise ValueError(f"a Grid has 1 to 4 axes, as in Grid(x=Axis(0, 1, steps=10)), got {len(axes)}")
        for name, axis in axes.items():
            if not isinstance(axis, Axis):
                raise ValueError(
                    f"the axis {name} is {axis!r}; give Axis(start, stop, steps) or Axis.from_nodes(nodes)"
                )
        self.axis = {axis_name(name): axis for name, axis in axes.items()}
        self.interpolation = _checks.choice(interpolation, "interpolation", INTERPOLATIONS)
        self.domain = {name: (axis.start, axis.stop) for name, axis in self.axis.items()}
        self.shape = tuple(axis.size for axis in self.axis.values())
        self.size = math.prod(self.shape)
        _checks.require_memory(8.0 * self.size, f"One field on a grid of shape {self.shape}", "use fewer steps")
        self.mask = None if mask is None else self.selection(mask, "mask")
        if self.mask is not None:
            self.size = int(self.mask.sum())

    def with_axis(self, name: str, axis: Axis) -> "Grid":
        """With another in the place of this one. Under a mask it must have as many nodes."""
        return Grid(interpolation=self.interpolation, mask=self.mask, **self.axis | {name: axis})

    def mesh(self) -> dict[str, Array]:
        """The nodes along each axis, shaped to broadcast against each other."""
        return dict(zip(self.axes, np.ix_(*(axis.nodes for axis in self.axis.values()))))

    def selection(self, chosen: Any, what: str) -> Array:
        """A boolean array of the grid's shape, from such an array or from a callable."""
        values = (
            np.broadcast_to(call(chosen, self.mesh(), what), self.shape) if callable(chosen) else np.asarray(chosen)
        )
        if values.shape != self.shape or not np.isin(values, (0, 1)).all():
            raise ValueError(
                f"{what} must be boolean with the grid's shape {self.shape}, got {values.dtype} {values.shape}"
            )
        if not values.any():
            raise ValueError(f"{what} is False at every node; it must be True at the nodes to use")
        return np.array(values, dtype=bool, order="C")

    def boundary(self, mixed: Collection[Sequence[int]] = (), also: Collection[int] = ()) -> Array:
        """Kept nodes that lack a neighbour along an axis that is not stepped, or is listed in `also`. Within each
        group of axes in `mixed`, diagonal neighbours count too."""
        axes = list(self.axis.values())
        kept = np.ones(self.shape, bool) if self.mask is None else self.mask
        edge = np.zeros(self.shape, bool)
        for group in {*map(tuple, mixed), *((k,) for k in range(len(axes)))}:
            inner = kept
            for k in (k for k in group if k in also or not axes[k].is_stepped):
                inner = inner & np.roll(inner, 1, k) & np.roll(inner, -1, k)
                if not axes[k].periodic:
                    np.moveaxis(inner, k, 0)[[0, -1]] = False
            edge |= kept & ~inner
        return edge

    @property
    def nodes(self) -> Array:
        """The coordinates of the kept nodes, shape (d, axes)."""
        return np.column_stack([self.flatten(x) for x in self.mesh().values()])

    @cached_property
    def lattice(self) -> Lattice:
        return lattice_of(list(self.axis.values()), self.mask)

    @property
    def stepped(self) -> int | None:
        """The index of the axis that is stepped along; the first, if several have such a scheme."""
        return next((k for k, a in enumerate(self.axis.values()) if a.is_stepped and not a.periodic), None)

    def index_along(self, k: int) -> Array:
        """That of each kept node along axis k."""
        return self.flatten(np.ix_(*map(np.arange, self.shape))[k])

    def keeps(self, points: Points) -> Array:
        """Whether the mask keeps the node nearest to each point."""
        assert self.mask is not None
        return self.mask[tuple(np.rint(a.position(points[name])).astype(int) % a.size for name, a in self.axis.items())]

    def flatten(self, values: Any) -> Array:
        """Values that broadcast to the grid's shape, at the kept nodes."""
        full = np.broadcast_to(values, self.shape)
        return full.ravel() if self.mask is None else full[self.mask]

    def unflatten(self, w: Array) -> Array:
        """Coefficients, shape (..., d), in the grid's shape, with NaN at masked nodes."""
        if self.mask is None:
            return w.reshape(*w.shape[:-1], *self.shape)
        full = np.full((*w.shape[:-1], *self.shape), np.nan)
        full[..., self.mask] = w
        return full

    def read_at(self, points: Points) -> Points:
        """Where these points are read: in the paper's cells, that is at the node which begins each."""
        if self.interpolation != "constant":
            return points
        cells = {name: np.floor(self.axis[name].position(x)).astype(int) for name, x in points.items()}
        return {name: self.axis[name].ends[np.minimum(cell, self.axis[name].steps)] for name, cell in cells.items()}

    def table(self, points: Points, orders: Orders) -> Local:
        positions = np.column_stack([axis.position(points[name]) for name, axis in self.axis.items()])
        if self.interpolation == "constant":
            positions = np.minimum(np.floor(positions), [axis.steps for axis in self.axis.values()])
        rules = [
            axis.point_rule(orders.get(name, 0), None if orders.get(name) else INTERPOLATIONS[self.interpolation])
            for name, axis in self.axis.items()
        ]
        columns, values, status = stencils(self.lattice, rules, positions)
        if (lost := np.flatnonzero(status == windows.IMPOSSIBLE)).size:
            where = ", ".join(f"{name} = {points[name][lost[0]]:g}" for name in self.axes)
            raise ValueError(
                f"{lost.size} of {len(status)} points lie outside the mask, or where it is too thin for the "
                f"derivative (first: row {lost[0]}, {where}); drop them or widen the mask"
            )
        return Local(columns, values, self.size)

    def breaks(self, axis: str) -> Array:
        """Stencils change at the nodes, and halfway between them."""
        ends = self.axis[axis].ends
        return np.interp(np.arange(2 * len(ends) - 1) / 2, np.arange(len(ends)), ends)

    def resolution(self, axis: str) -> int:
        return max(self.axis[axis].accuracy, INTERPOLATIONS[self.interpolation] or 2)

    def highest_order(self, axis: str) -> float:
        return math.inf if self.axis[axis].periodic else self.axis[axis].steps

    def wraps(self, axis: str) -> bool:
        return self.axis[axis].periodic

    def origin_of(self, axis: str) -> datetime | None:
        return self.axis[axis].origin

    def overhang(self, axis: str) -> float:
        along = self.axis[axis]
        return along.spacing or float(np.diff(along.ends)[-1]) if self.interpolation == "constant" else 0.0

    def check_combinable(self) -> None:
        if self.mask is not None or any(axis.is_stepped for axis in self.axis.values()):
            raise ValueError(
                f"{self!r} is masked or stepped, so it cannot join another basis; put every axis in the Grid"
            )

    def default_points(self, orders: Orders, fixed: Collection[str], tight: bool) -> Points:
        spans = {n: a.rows(0, (orders.get(n, 0) + 1) // 2) for n, a in self.axis.items() if n not in fixed}
        return tensor({n: self.axis[n].nodes[int(first) :][:rows]} for n, (first, rows) in spans.items())

    def mean_square_root(self, axis: str | None, order: int) -> Matrix:
        if axis is None:
            return sp.eye_array(self.size, format="csr") / math.sqrt(self.size)
        return self.differences(axis, order).csr()

    def differences(self, axis: str, order: int) -> Local:
        """The rows of `mean_square_root` along an axis: the shortest difference, wherever it fits."""
        k = self.axes.index(axis)
        order = min(order, self.shape[k] - 1)
        along = self.axis[axis].normalized()  # or a power of its step might overflow
        rule = Rule(order, order + 1, order + 1)
        line = np.arange(along.size - order * (not along.periodic)) + order / 2
        if self.mask is None:  # every line along the axis has the same rows
            steps, weights, _ = stencils(lattice_of([along]), [rule], line[:, None])
            inner = math.prod(self.shape[k + 1 :])
            origins = np.arange(0, self.size, inner * along.size)[:, None] + np.arange(inner)
            columns = origins[:, None, :, None] + inner * steps[:, None, :]
            values = np.broadcast_to(weights[:, None, :], columns.shape)
        else:
            positions = [line if j == k else np.arange(float(size)) for j, size in enumerate(self.shape)]
            rules = [rule if j == k else Rule(0, 1, 1) for j in range(len(self.shape))]
            lattice = lattice_of([one.normalized() for one in self.axis.values()], self.mask)
            places = np.stack(np.meshgrid(*positions, indexing="ij"), axis=-1).reshape(-1, len(positions))
            columns, values, status = stencils(lattice, rules, places)
            columns = columns[status == windows.CENTRED]
            values = values[status == windows.CENTRED]
        columns = columns.reshape(-1, columns.shape[-1])
        scale = (along.stop - along.start) ** order / math.sqrt(max(len(columns), 1))
        return Local(columns, (scale * values).reshape(columns.shape), self.size)

    def __repr__(self) -> str:
        axes = ", ".join(f"{name}={axis!r}" for name, axis in self.axis.items())
        return f"Grid({axes}{'' if self.mask is None else ', masked'})"
