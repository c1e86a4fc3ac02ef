"""Whether the ends that have no condition need none, which is so where the solution only leaves the domain.

With its coefficients frozen, a system has solutions exp(s t + x / reach). For a large s, each one that decays into the
domain needs a condition (Hersh, 1963). In simple transport, `reach` is how far the flow goes in the time 1 / s.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.frozen import Frozen
from pilr.discrete.system import System

#: An inflow matters if it crosses this share of a cell during the run. In a steady problem, a flow along the boundary
#: has a normal part under that share of the largest.
CROSSED = 0.1
TANGENT = 1e-3
#: The levels that are examined, at most, and the time derivatives that are counted.
LEVELS = 33
TIME_ORDERS = 3


class Opening(NamedTuple):
    """The two `edges` of one axis. `block` pairs the equations of at most the first order across them with their
    fields, and `closed` has the nodes at which each of those stands in for a condition."""

    system: System
    time: int | None
    axis: int
    block: Mapping[int, str]
    closed: Mapping[int, Array]
    edges: tuple[Array, Array]

    def _points(self, nodes: Array) -> tuple[dict[str, Array], Array]:
        """The nodes at some of the levels, and the flat index of each among `nodes`."""
        grid = self.system.basis
        assert isinstance(grid, Grid)
        index = list(np.nonzero(nodes))
        flat = np.flatnonzero(nodes)
        if self.time is not None:
            levels = np.unique(np.linspace(0, grid.shape[self.time] - 1, LEVELS).astype(int))
            index = [np.tile(x, len(levels)) for x in index]
            index[self.time] = np.repeat(levels, len(flat))
            flat = np.tile(flat, len(levels))
        return {name: axis.ends[x] for (name, axis), x in zip(grid.axis.items(), index)}, flat

    def _matrix(self, frozen: list[Frozen], orders: Mapping[int, int]) -> Array:
        """Shape (points, equations, fields)."""
        return np.stack([np.stack([one.slope(field, orders) for field in self.block.values()], 1) for one in frozen], 1)

    def _entering(self, frozen: list[Frozen], inward: int) -> Array:
        """At each point, how many waves enter."""
        grid = self.system.basis
        assert isinstance(grid, Grid) and self.time is not None
        clock, axis = (grid.axis[grid.axes[k]] for k in (self.time, self.axis))
        rate = clock.steps / (clock.stop - clock.start)
        local = sum(rate**order * self._matrix(frozen, {self.time: order}) for order in range(TIME_ORDERS))
        reach = np.linalg.eigvals(np.linalg.pinv(local, rcond=0) @ self._matrix(frozen, {self.axis: 1})).real
        return (inward * reach * clock.steps > CROSSED * np.diff(axis.ends).min()).sum(axis=1)

    def inflow(self, w: Array) -> str | None:
        """The end that lacks a condition, in words; None if neither does."""
        closures = sum(nodes.astype(int) for nodes in self.closed.values())
        name = self.system.basis.axes[self.axis]
        speeds = []
        for end, edge in enumerate(self.edges):
            if not (nodes := edge & (closures > 0)).any():
                continue
            points, flat = self._points(nodes)
            frozen = [Frozen(self.system, index, points, w) for index in self.block]
            inward = -1 if end else 1
            if self.time is None:
                speeds.append(inward * self._matrix(frozen, {self.axis: 1}))
            elif (lacking := self._entering(frozen, inward) > len(self.closed) - np.ravel(closures)[flat]).any():
                return ", ".join(f"{axis} = {x[lacking.argmax()]:g}" for axis, x in points.items())
        return None if not speeds or self._is_set(np.concatenate(speeds)) else f"either end of {name}"

    def _is_set(self, speeds: Array) -> bool:
        """A steady problem may be set from either side, but each derivative across it needs one condition."""
        largest = np.abs(speeds).max()
        derivatives = np.count_nonzero(np.abs(speeds).max(axis=(0, 1)))
        if len(self.block) == 1:
            return bool(min(speeds.max(), -speeds.min()) <= TANGENT * largest)
        conditions = sum(np.count_nonzero(edge & ~nodes) for nodes in self.closed.values() for edge in self.edges)
        return bool(conditions >= derivatives * min(np.count_nonzero(edge) for edge in self.edges))
