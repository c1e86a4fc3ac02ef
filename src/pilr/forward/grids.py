"""The same problem on coarser and on finer grids."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from pilr._types import Array
from pilr.bases import Axis, Basis, Grid
from pilr.bases.points import as_matrix
from pilr.discrete.grid.regridding import axis_like, on_grid
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.inputs.fixed_values import fixed_values
from pilr.discrete.system import System
from pilr.equation import UnknownField

#: The coarsest grid has this many steps along each axis, if it has one to four axes.
FIRST_STEPS = (512, 64, 16, 8)
#: Levels with a multiplier cost several times more, so they also get a grid with this share of those steps.
SADDLE_SHARE = 3 / 4
#: A coarse grid is worth making if it has under this share of the nodes.
WORTHWHILE = 1 / 3
#: The midpoint rule does not damp what decays within a step. So a long first step is halved up to this many times.
HALVINGS = 3


def thinned(axis: Axis, steps: int) -> Axis:
    """With no more than so many steps."""
    if steps >= axis.steps:
        return axis
    return axis_like(axis, np.interp(np.linspace(0, axis.steps, steps + 1), np.arange(axis.steps + 1), axis.ends))


def sampled(values: Array, grid: Grid, axes: Mapping[str, Axis]) -> Array:
    """An array that broadcasts to the grid, at the nodes nearest to those of these axes."""
    for k, (name, axis) in enumerate(grid.axis.items()):
        if values.shape[k] > 1:
            values = values.take(np.rint(axis.position(axes[name].nodes)).astype(int) % axis.size, k)
    return values


def interpolated(w: Array, grid: Grid, other: Grid) -> Array:
    """Fields on one grid, at the nodes of another."""
    if other.shape == grid.shape and all(
        np.array_equal(a.ends, b.ends) for a, b in zip(grid.axis.values(), other.axis.values())
    ):
        return w
    fields = w.reshape(-1, grid.size).T
    if grid.mask is not None:
        return (as_matrix(grid.table(dict(zip(other.axes, other.nodes.T)), {})) @ fields).T.ravel()
    for name, axis in grid.axis.items():
        line = Grid(interpolation="cubic", mask=None, **{name: axis})
        fields = (as_matrix(line.table({name: other.axis[name].nodes}, {})) @ fields.reshape(axis.size, -1)).T
    return fields.ravel()


def coarse_mask(grid: Grid, axes: Mapping[str, Axis]) -> Array | None:
    """The edge is made of kept nodes, so the mask grows by half a coarse step to leave it in its place."""
    if grid.mask is None:
        return None
    from scipy.ndimage import maximum_filter  # slow to import

    widths = [1 + 2 * round((axis.steps / axes[name].steps - 1) / 2) for name, axis in grid.axis.items()]
    return sampled(maximum_filter(grid.mask, np.maximum(widths, 1)), grid, axes)


def _grid_of(system: System) -> Grid:
    assert isinstance(system.basis, Grid)
    return system.basis


def _like(grid: Grid, mask: Array | None, axes: Mapping[str, Axis]) -> Grid:
    """Cells belong to the stated grid alone; see `Grid.read_at`."""
    return Grid(interpolation="auto" if grid.interpolation == "constant" else grid.interpolation, mask=mask, **axes)


def _coarse_basis(basis: Basis, axes: Mapping[str, Axis]) -> Grid | None:
    """An unknown function on a grid needs no more nodes than the rows have."""
    if not isinstance(basis, Grid) or basis.interpolation == "constant":
        return None
    own = {name: thinned(axis, axes.get(name, axis).steps) for name, axis in basis.axis.items()}
    return _like(basis, None, own)


def coarsened(system: System, axes: Mapping[str, Axis]) -> System:
    """Raises ValueError if the problem does not fit on these axes."""
    grid = _grid_of(system)
    fixed = fixed_values(system)
    functions = {
        name: UnknownField(basis, spec.start, spec.bounds)
        for name, spec in system.unknowns.functions.items()
        if name not in fixed and (basis := _coarse_basis(spec.basis, axes))
    }
    coarse = _like(grid, coarse_mask(grid, axes), axes)
    return on_grid(system, coarse, lambda _, values: sampled(values, grid, axes), functions)


def _orders(system: System) -> Array:
    return np.max([highest_orders(term.form) for term in system.terms[: system.equations]], axis=0)


def _clock(system: System, time: int, axes: Mapping[str, Axis], steps: int) -> Axis:
    """An explicit scheme would not bear the longer steps, unless it is for waves and keeps its Courant number."""
    grid, orders = _grid_of(system), _orders(system)
    axis, order = grid.axis[grid.axes[time]], orders[time]
    shares = [axes[name].steps / one.steps for k, (name, one) in enumerate(grid.axis.items()) if k != time]
    if axis.scheme in ("forward", "central") and order == orders.max() == 2 and shares:
        return thinned(axis, math.ceil(max(shares) * axis.steps))
    if (clock := thinned(axis, steps)) is axis or axis.scheme == "backward":
        return clock
    halvings = min(int(math.log2(axis.steps / steps)) - 1, HALVINGS) if order == 1 else 0
    first = clock.start + (clock.ends[1] - clock.start) / 2.0 ** np.arange(halvings, 0, -1)
    return axis_like(clock.with_scheme("midpoint"), np.insert(clock.ends, 1, first))


def coarse_axes(system: System) -> Iterator[dict[str, Axis]]:
    """Those of ever finer grids, up to the stated one. Each stands for the differential equation as well as it can."""
    grid, time = _grid_of(system), system.layout.time
    factors = (1,) if len(grid.axes) < 3 else (1, 3 / 2)  # with more axes, a doubling costs much
    first = FIRST_STEPS[len(grid.axes) - 1]
    counts = (int(first * factor) << k for k in itertools.count() for factor in factors)
    for steps in itertools.chain([int(SADDLE_SHARE * first)] * bool(system.layout.saddle), counts):
        axes = {name: thinned(axis, steps) for name, axis in grid.axis.items()}
        if time is not None:
            axes[grid.axes[time]] = _clock(system, time, axes, steps)
        if math.prod(axis.size for axis in axes.values()) > WORTHWHILE * math.prod(grid.shape):
            return
        yield {
            name: axis.with_scheme("central", 4)
            if axis is not grid.axis[name] and axis.periodic and not axis.is_stepped and axis.accuracy < 4
            else axis
            for name, axis in axes.items()
        }


def doubled(system: System, along: Collection[str] | None = None) -> System:
    """With every step twice as long, or those along some axes, under the same schemes."""
    axes = _grid_of(system).axis
    return coarsened(system, axes | {name: thinned(axes[name], -(-axes[name].steps // 2)) for name in along or axes})


def _factors(system: System, along: Collection[str]) -> list[int]:
    """An explicit step in time shrinks as much more as keeps it stable."""
    grid = _grid_of(system)
    factors = [1 + (name in along) for name in grid.axes]
    time = system.layout.time
    if time is not None and grid.axis[grid.axes[time]].scheme in ("forward", "central"):
        orders = _orders(system)
        highest = max(order for order, name in zip(orders, grid.axes) if name in along)
        factors[time] = 2 ** max(math.ceil(highest / max(orders[time], 1)), 1)
    return factors


def halved(system: System, along: Collection[str]) -> System:
    """With every step along these axes half as long."""
    grid = _grid_of(system)
    positions = [np.arange(a.steps * f + 1) / f for a, f in zip(grid.axis.values(), _factors(system, along))]

    def carried(name: str, values: Array) -> Array:
        """Numbers are interpolated. A new node is chosen if those on both sides are."""
        for k, (axis, at) in enumerate(zip(grid.axis.values(), positions)):
            if values.shape[k] > 1:
                at = at[: len(at) - axis.periodic]
                below, above = (values.take(end(at).astype(int) % axis.size, k) for end in (np.floor, np.ceil))
                share = np.expand_dims(at % 1, tuple(j for j in range(values.ndim) if j != k))
                values = below & above if values.dtype == bool else below + share * (above - below)
        return values

    axes = {
        name: axis_like(axis, np.interp(at, np.arange(axis.steps + 1), axis.ends))
        for (name, axis), at in zip(grid.axis.items(), positions)
    }
    mask = None if grid.mask is None else carried("mask", grid.mask)
    return on_grid(system, _like(grid, mask, axes), carried)
