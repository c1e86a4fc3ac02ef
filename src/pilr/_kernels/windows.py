"""Finite-difference and interpolation weights at any position on a grid.

A stencil is a box of nodes grown outwards from the position. Where an edge or the mask blocks one
side it grows on the other, which gives centred, one-sided and masked stencils by one rule.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pilr._kernels.jit import kernel
from pilr._types import Array

#: What `tabulate` reports for a row: the lowest-accuracy stencil fits centred, fits shifted, or cannot fit.
CENTRED, SHIFTED, IMPOSSIBLE = 0, 1, 2


class Rule(NamedTuple):
    """How to choose the nodes along one axis."""

    order: int  # of the derivative
    least: int  # nodes in the lowest-accuracy stencil
    width: int  # nodes wanted
    lean: float = 0.0  # the stencil's centre, less the position
    symmetric: bool = False  # one node fewer will do if they lie symmetrically
    average: bool = False  # take binomial weights rather than interpolate


class Lattice(NamedTuple):
    """The nodes of a grid."""

    shape: Array
    periodic: Array
    spacing: Array  # 0 on a non-uniform axis
    nodes: Array  # (axes, most): coordinates on non-uniform axes; a periodic one repeats its first node
    numbering: Array  # each node's coefficient, or -1 where masked; empty without a mask


@kernel
def fornberg(offsets: Array, size: int, order: int, weights: Array) -> None:
    """weights[:size, q] differentiates q times at 0 from values at `offsets` (Fornberg 1988)."""
    for i in range(size):
        for q in range(order + 1):
            weights[i, q] = 0.0
    weights[0, 0] = 1.0
    previous = 1.0
    for i in range(1, size):
        product = 1.0
        for j in range(i):
            product *= offsets[i] - offsets[j]
        for q in range(order, -1, -1):
            lower = q * weights[i - 1, q - 1] if q else 0.0
            weights[i, q] = previous * (lower - offsets[i - 1] * weights[i - 1, q]) / product
        for j in range(i):
            for q in range(order, -1, -1):
                lower = q * weights[j, q - 1] if q else 0.0
                weights[j, q] = (offsets[i] * weights[j, q] - lower) / (offsets[i] - offsets[j])
        previous = product


@kernel
def _coefficient(lattice: Lattice, low: Array, size: Array, k: Any) -> int:
    """The coefficient of the k-th node of a box, in C order."""
    flat, stride = 0, 1
    for axis in range(len(low) - 1, -1, -1):
        flat += (low[axis] + k % size[axis]) % lattice.shape[axis] * stride
        k //= size[axis]
        stride *= lattice.shape[axis]
    return lattice.numbering[flat] if lattice.numbering.size else flat


@kernel
def _face_is_kept(lattice: Lattice, low: Array, size: Array, axis: int, node: int) -> bool:
    if not (lattice.periodic[axis] or 0 <= node < lattice.shape[axis]):
        return False
    kept = True
    if lattice.numbering.size:
        saved_low, saved_size = low[axis], size[axis]
        low[axis], size[axis] = node, 1
        total = 1
        for other in range(len(low)):
            total *= size[other]
        for k in range(total):
            kept = kept and _coefficient(lattice, low, size, k) >= 0
        low[axis], size[axis] = saved_low, saved_size
    return kept


@kernel
def _seed(lattice: Lattice, position: Array, low: Array, size: Array) -> bool:
    """Shrink the box to the nearest kept corner of the cell that holds `position`."""
    best, nearest = -1, math.inf
    for attempt in range(2 ** len(low) + 1):
        corner = attempt if attempt < 2 ** len(low) else max(best, 0)
        distance = 0.0
        for axis in range(len(low)):
            node = math.ceil(position[axis]) if corner >> axis & 1 else math.floor(position[axis])
            if not lattice.periodic[axis]:
                node = min(max(node, 0), lattice.shape[axis] - 1)
            low[axis], size[axis] = node, 1
            distance += abs(node - position[axis])
        if distance < nearest and (lattice.numbering.size == 0 or _coefficient(lattice, low, size, np.int64(0)) >= 0):
            best, nearest = corner, distance
            if distance == 0:
                break
    return best >= 0


@kernel
def _grow(lattice: Lattice, rules: Array, position: Array, low: Array, size: Array) -> int:
    status = CENTRED
    for goal in range(1, 3):  # every axis reaches its least width before any takes more
        growing = True
        while growing:
            growing = False
            for axis in range(len(low)):
                on_node = position[axis] == low[axis] and size[axis] == 1
                if size[axis] >= rules[axis, goal] or (on_node and rules[axis, 0] + rules[axis, 5] == 0):
                    continue
                excess = 2 * low[axis] + size[axis] - 1 - 2 * (position[axis] + rules[axis, 3])
                even = lattice.spacing[axis] > 0 or size[axis] == 2
                if rules[axis, 4] and even and excess == 0 and size[axis] == rules[axis, 2] - 1:
                    continue
                for attempt in range(2):
                    left = (excess > 0) != (attempt == 1)
                    node = low[axis] - 1 if left else low[axis] + size[axis]
                    if _face_is_kept(lattice, low, size, axis, node):
                        low[axis] = min(low[axis], node)
                        size[axis] += 1
                        growing = True
                        break
                    if goal == 1:
                        status = SHIFTED
    for axis in range(len(low)):
        if size[axis] <= rules[axis, 0]:
            status = IMPOSSIBLE
    return status


@kernel
def _coordinate(lattice: Lattice, axis: int, position: float) -> float:
    """The coordinate at a fractional index of a non-uniform axis, continued beyond its ends."""
    nodes, n = lattice.nodes[axis], lattice.shape[axis]
    turns = math.floor(position / n) if lattice.periodic[axis] else 0
    position -= turns * n
    cell = min(max(math.floor(position), 0), n - 1 if lattice.periodic[axis] else max(n - 2, 0))
    inside = nodes[cell] + (position - cell) * (nodes[cell + 1] - nodes[cell])
    return inside + turns * (nodes[n] - nodes[0]) if turns else inside


@kernel
def tabulate(lattice: Lattice, rules: Array, positions: Array, columns: Array, values: Array, status: Array) -> None:
    """Fill a row of `columns` and `values` (zero on entry) for each row of fractional indices."""
    axes, widest = positions.shape[1], 1
    for axis in range(axes):
        widest = max(widest, int(rules[axis, 2]))
    low, size = np.empty(axes, np.int64), np.empty(axes, np.int64)
    offsets, work, line = np.empty(widest), np.empty((widest, widest)), np.empty((axes, widest))
    for row in range(len(positions)):
        position = positions[row]
        status[row] = IMPOSSIBLE
        if _seed(lattice, position, low, size):
            status[row] = _grow(lattice, rules, position, low, size)
        if status[row] == IMPOSSIBLE:
            continue
        total = 1
        for axis in range(axes):
            order, n, step = int(rules[axis, 0]), size[axis], lattice.spacing[axis]
            total *= n
            for k in range(n):
                offsets[k] = low[axis] + k - position[axis]
            if step == 0:  # work in units of the stencil's span, so that no product overflows
                here = _coordinate(lattice, axis, position[axis])
                for k in range(n):
                    offsets[k] = _coordinate(lattice, axis, float(low[axis] + k)) - here
                step = offsets[n - 1] - offsets[0] if n > 1 else 1.0
                for k in range(n):
                    offsets[k] /= step
            fornberg(offsets, n, order, work)
            largest, binomial = 0.0, 0.5 ** (n - 1.0)
            for k in range(n):
                largest = max(largest, abs(work[k, order]))
            for k in range(n):
                weight = work[k, order] if abs(work[k, order]) > 4e-16 * largest else 0.0
                line[axis, k] = binomial if rules[axis, 5] else weight / step ** float(order)
                binomial *= (n - 1 - k) / (k + 1)
        for k in range(total):
            value, rest = 1.0, k
            for axis in range(axes - 1, -1, -1):
                value *= line[axis, rest % size[axis]]
                rest //= size[axis]
            columns[row, k], values[row, k] = _coefficient(lattice, low, size, k), value
