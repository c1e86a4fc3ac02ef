"""The rows that hold a stepped problem's initial values."""

from collections.abc import Sequence

import numpy as np

from pilr._types import Array, Matrix
from pilr.bases.grid import stencils
from pilr.bases.points import Local
from pilr.discrete.forward import Forward


def initial_table(forward: Forward, field: str, order: int, nodes: Array) -> Local:
    """Reads a derivative in time of a field at the start, at these nodes."""
    grid = forward.grid
    least = 1 if (field, order) in forward.given else 2  # a value that is given twice takes its condition's stencil
    axes = enumerate(grid.axis.values())
    rules = [axis.point_rule(order * (k == forward.time), max(axis.accuracy, least)) for k, axis in axes]
    columns, weights, _ = stencils(grid.lattice, rules, np.argwhere(nodes).astype(float))
    return Local(columns + forward.fields.index(field) * grid.size, weights, forward.system.width)


def columns_of(forward: Forward, field: str, indices: Sequence[Array]) -> Array:
    """The places in w of a field's values at these nodes. A node outside the mask has a negative one."""
    grid = forward.grid
    nodes = np.ravel_multi_index(indices, grid.shape)
    nodes = nodes if grid.mask is None else grid.lattice.numbering[nodes]
    return np.where(nodes < 0, -1, forward.fields.index(field) * grid.size + nodes)


def initial_nodes(forward: Forward, field: str, order: int) -> Array:
    """Those that are stepped, and that no condition holds."""
    return forward.stepped_nodes() & ~forward.held_nodes(field, order)


def initial_rows(forward: Forward, field: str, order: int) -> tuple[Matrix, Array]:
    """The table at those nodes, and the nodes."""
    nodes = initial_nodes(forward, field, order)
    return initial_table(forward, field, order, nodes).csr(), nodes
