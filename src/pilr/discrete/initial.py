"""The rows that hold a stepped problem's initial values."""

import numpy as np

from pilr._types import Array, Matrix
from pilr.bases.grid import stencils
from pilr.bases.points import Local
from pilr.discrete.forward import Forward


def initial_rows(forward: Forward, field: str, order: int) -> tuple[Matrix, Array]:
    """Linear rows for a derivative in time of a field at the start, and their nodes: those that no condition holds."""
    grid = forward.grid
    nodes = forward.stepped_nodes() & ~forward.held_nodes(field, order)
    least = 1 if (field, order) in forward.given else 2  # a value that is given twice takes its condition's stencil
    axes = enumerate(grid.axis.values())
    rules = [axis.point_rule(order * (k == forward.time), max(axis.accuracy, least)) for k, axis in axes]
    columns, weights, _ = stencils(grid.lattice, rules, np.argwhere(nodes).astype(float))
    return Local(columns + forward.fields.index(field) * grid.size, weights, forward.system.width).csr(), nodes
