"""Says in which field, and where, a forward problem leaves values free."""

from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import as_matrix
from pilr.discrete.forward import Forward
from pilr.forward.free_values import derivative_name

#: A field takes part in a free change from this share of the largest on; and it is level to within that share.
INVOLVED = 1e-6
#: A message lists up to so many places.
LISTED = 6


def refuse(count: int, places: list[str], cause: str = "") -> NoReturn:
    where = ": " * bool(places) + "; ".join(places[:LISTED]) + "; and more" * (len(places) > LISTED)
    raise ValueError(
        f"the problem leaves {count} degree{'s' * (count != 1)} of freedom{cause}{where}. Add a Condition for each "
        "initial value and boundary that is missing, or fit the rest to data with PILR"
    )


def _places(forward: Forward, nodes: Array) -> Iterator[str]:
    """The faces of the grid on which these nodes lie, and then the box around any others."""
    grid, rest = forward.grid, nodes.copy()
    space = [(k, name, axis) for k, (name, axis) in enumerate(grid.axis.items()) if k != forward.time]
    for k, name, axis in (one for one in space if not one[2].periodic):
        for end in (0, -1):
            face = np.moveaxis(nodes, k, 0)[end]
            if face[tuple(slice(1, -1) if size > 2 else slice(None) for size in face.shape)].any():
                np.moveaxis(rest, k, 0)[end] = False
                yield f"{name} = {axis.ends[end]:g}"
    if rest.any():
        spans = ((name, axis.ends[rest.nonzero()[k]]) for k, name, axis in space)
        yield " and ".join(
            f"{a} = {x[0]:g}" if not np.ptp(x) else f"{x.min():g} <= {a} <= {x.max():g}" for a, x in spans
        )


def without_rows(forward: Forward) -> list[str]:
    """The initial values and the boundaries for which no row stands."""
    system, found = forward.system, list[str]()
    if not (isinstance(system.basis, Grid) and system.is_on_nodes and system.equations == system.fields):
        return found
    for field in forward.fields:
        for order in range(forward.orders[field]):
            if forward.time is not None and (field, order) not in forward.given:
                name = derivative_name(field, system.basis.axes[forward.time], order)
                found.append(f"{name!r} at {forward.where(0)}")
        if places := list(_places(forward, forward.open_nodes(field) & ~forward.closed_nodes(field))):
            found.append(f"{field!r} at {', '.join(places)}")
    return found


def changed_by(forward: Forward, change: Array) -> list[str]:
    """For a change of w that no row feels: each field that it shifts, or else the place at which it is largest."""
    basis, found = forward.basis, []
    points = dict(zip(basis.axes, basis.nodes.T)) if isinstance(basis, Grid) else basis.quadrature()[0]
    values = change.reshape(len(forward.fields), -1)
    values = values if isinstance(basis, Grid) else (as_matrix(basis.table(points, {})) @ values.T).T
    for field, own in zip(forward.fields, values):
        if (size := np.abs(own).max()) > INVOLVED * np.abs(values).max():
            place = ", ".join(f"{axis} = {x[np.abs(own - np.median(own)).argmax()]:.3g}" for axis, x in points.items())
            found.append(
                f"the level of {field!r}" if np.ptp(own) < INVOLVED * size else f"{field!r}, most near {place}"
            )
    return found
