"""The rows that hold a stepped problem's initial values."""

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


def initial_rows(forward: Forward, field: str, order: int) -> tuple[Matrix, Array]:
    """Those rows at the nodes that are stepped and that no condition holds, and these nodes."""
    nodes = forward.stepped_nodes() & ~forward.held_nodes(field, order)
    return initial_table(forward, field, order, nodes).csr(), nodes
