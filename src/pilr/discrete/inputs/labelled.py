"""What a DataArray of xarray means on a basis. Its dimensions are matched to the axes by name."""

from typing import Any

import numpy as np

from pilr import _checks, _tables
from pilr._types import Array
from pilr.bases import Axis, Basis, Grid
from pilr.discrete.grid.layout import AT_END
from pilr.discrete.inputs.expansion import Expansion
from pilr.equation import Equation, PerRun, dates
from pilr.equation.series import Series


def coordinates_of(array: Any, dimension: str, basis: Basis, what: str) -> Any:
    """Its index along an axis; or if it has none, the grid's nodes."""
    if dimension in array.indexes:
        return array.indexes[dimension]
    if isinstance(basis, Grid) and array.sizes[dimension] == (axis := basis.axis[str(_tables.name_of(dimension))]).size:
        return axis.nodes
    raise ValueError(
        f"{what} has no coordinates along {dimension}; give it some, as with assign_coords({dimension}=...)"
    )


def ends_a_step_short(knots: Array, low: float, high: float) -> bool:
    """Whether they go round a ring but for its last step, as the ring's own nodes do."""
    rounding = AT_END * (high - low)
    return bool(abs(knots[0] - low) <= rounding < high - knots[-1] <= np.diff(knots).max(initial=0) + rounding)


def _is_at_nodes(knots: Array, axis: Axis) -> bool:
    return len(knots) == axis.size and np.abs(knots - axis.nodes).max() <= AT_END * (axis.stop - axis.start)


def on_basis(name: str, array: Any, basis: Basis) -> Array | Series | Expansion:
    """An array if it lies at a grid's nodes, or names no axis. Otherwise it is interpolated linearly."""
    what, names = f"the DataArray {name!r}", {dim: _tables.name_of(dim) or "" for dim in array.dims}
    values = _checks.real_array(array.to_numpy(), name, allow_nan=True)
    if not basis.domain.keys() & names.values():
        return values
    knots = {}
    for k, (dim, axis) in enumerate(names.items()):
        _checks.choice(axis, f"a dimension of {what}", basis.axes)
        index = coordinates_of(array, dim, basis, what)
        x = dates.coordinates(index, f"the {axis} of {what}", axis, basis.origin_of(axis))
        knots[axis], values = np.sort(x), values.take(x.argsort(), k)
    if len(knots) == 1:
        return Series(axis, knots[axis], values)
    order = [axis for axis in basis.axes if axis in knots]
    values = values.transpose([list(knots).index(axis) for axis in order])
    if isinstance(basis, Grid) and all(_is_at_nodes(x, basis.axis[axis]) for axis, x in knots.items()):
        return values.reshape([len(knots.get(axis, [0])) for axis in basis.axes])
    if gaps := np.count_nonzero(np.isnan(values)):
        raise ValueError(f"{what} has {gaps} NaN, so it cannot be interpolated; fill them, as with interpolate_na")
    axes = {}
    for axis in order:
        x, (low, high) = knots[axis], basis.domain[axis]
        if len(x) < 2 or not np.diff(x).all():
            raise ValueError(
                f"{what} needs two or more values of {axis}, all different; use squeeze or drop_duplicates"
            )
        is_ring = basis.wraps(axis) and ends_a_step_short(x, low, high)
        axes[axis] = Axis.from_nodes(np.append(x, high) if is_ring else x, is_ring)
    return Expansion(Grid(interpolation="linear", mask=None, **axes), values.ravel())


def with_arrays_placed(equation: Equation, basis: Basis) -> Equation:
    """With no DataArray left among its parameters."""

    def placed(name: str, value: Any) -> Any:
        if isinstance(value, PerRun) and value.is_known and any(map(_tables.is_labelled, value.values.values())):
            return PerRun({label: placed(name, one) for label, one in value.values.items()})
        return on_basis(name, value, basis) if _tables.is_labelled(value) else value

    changes = {name: own for name, value in equation.params.items() if (own := placed(name, value)) is not value}
    return equation.with_params(**changes) if changes else equation
