"""A system, linearised and weighted, as the plain description that `linalg` solves with."""

import functools
import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.grid import difference
from pilr.linalg.matrices import csr, scaled
from pilr.linalg.penalty import Penalty, Recurrence, Template, level_and_place
from pilr.variety.block import Block
from pilr.variety.gridrows import GridRows
from pilr.variety.system import System


def _templates(block: Block, shape: tuple[int, ...], axis: int, factors: Array) -> list[tuple[Template, slice]]:
    """The block's rows as templates, each with its range of the block's lines along the axis."""
    assert isinstance(block.placement, GridRows)
    box = block.placement.shape
    chosen, _ = block.placement.classes(axis)
    lines = [chosen if k == axis else np.arange(size) for k, size in enumerate(box)]
    rows = np.moveaxis(np.ravel_multi_index(np.ix_(*lines), box), axis, 0).reshape(len(chosen), -1)
    matrix, height = block.take(rows.ravel()).jacobian(None), rows.shape[1]
    level, place = level_and_place(matrix.indices.astype(np.int64), shape, axis + 1)
    values = matrix.data * factors[matrix.indices // math.prod(shape[1:])]
    found: list[tuple[Template, slice]] = []
    for k, (line, stop) in enumerate(zip(chosen.tolist(), [*chosen[1:].tolist(), box[axis]])):
        starts = matrix.indptr[k * height : (k + 1) * height + 1]
        part = slice(starts[0], starts[-1])
        start = int(level[part].min())
        entries = (
            np.repeat(np.arange(height), starts[1:] - starts[:-1]),
            level[part] - start,
            place[part],
            values[part],
        )
        if (
            found
            and (last := found[-1][0]).start + last.repeats == start
            and all(a.tobytes() == b.tobytes() for a, b in zip(entries, last[:4]))
        ):
            found[-1] = last._replace(repeats=last.repeats + stop - line), slice(found[-1][1].start, stop)
        else:
            size = (height, int(entries[1].max()) + 1, math.prod(shape) // shape[axis + 1])
            found.append((Template(*entries, size, start, stop - line), slice(line, stop)))
    return found


def _root_templates(grid: Grid, fields: int, axis: int, order: int) -> list[Template]:
    levels, axes = grid.shape[axis], list(grid.axis.values())
    width = fields * grid.size // levels
    every = np.arange(width)
    identity = Template(every, 0 * every, every, np.ones(width), (width, 1, width), 0, levels)
    if not order:
        return [identity]
    templates = [identity._replace(value=identity.value / math.sqrt(grid.size))]
    for k, along in enumerate(axes):
        line = difference(along, order, 1 if k == axis else None)
        if k == axis:
            span = line.nnz
            repeats = levels - span + 1
            rows = sp.kron(line[:, :span], sp.eye_array(width), format="coo")
        else:
            others = [fields, *(1 if j == axis else size for j, size in enumerate(grid.shape))]
            before, after = sp.eye_array(math.prod(others[: k + 1])), sp.eye_array(math.prod(others[k + 2 :]))
            span, repeats, rows = 1, levels, sp.kron(sp.kron(before, line, format="coo"), after, format="coo")
        values = rows.data / math.sqrt(rows.shape[0] * repeats / fields)
        level, place = np.divmod(rows.col, width)
        templates.append(Template(rows.row, level, place, values, (rows.shape[0], span, width), 0, repeats))
    return templates


class Linearized(Penalty):
    """D = sqrt(T) diag(weights) J(w) diag(scales), with one weight for each block and one scale for each field."""

    def __init__(
        self,
        system: System,
        order: int = 0,
        w: Array | None = None,
        weights: Array | None = None,
        scales: Array | None = None,
    ) -> None:
        self.system, self.order, self.w, self.weights, self.scales = system, order, w, weights, scales
        self.size = system.width
        self.is_sparse = system.basis.is_local
        if system.is_linear and weights is None and scales is None:
            self.shared = system.shared
        self.is_reused = not system.is_linear or system.unknowns.size > 0
        self.may_be_circulant = not any(block.form.varies for block in system.blocks)

    def _weighted(self, matrix: Matrix, absolute: bool = False) -> Matrix:
        system = self.system
        if self.weights is not None or self.scales is not None:
            rows = None if self.weights is None else system.per_row(self.weights)
            matrix = scaled(matrix, rows, None if self.scales is None else np.repeat(self.scales, system.basis.size))
        root = system.weight_root
        return matrix if root is None else (abs(root) if absolute else root) @ matrix

    def side(self, values: Array) -> Array:
        """Residuals, or columns of them, weighted like the rows of D."""
        if self.weights is not None:
            values = (values.T * self.system.per_row(self.weights)).T
        return values if self.system.weight_root is None else self.system.weight_root @ values

    def with_order(self, order: int) -> "Linearized":
        """The same constraints, and the work done on them, under another norm."""
        if order == self.order:
            return self
        other = Linearized(self.system, order, self.w, self.weights, self.scales)
        other.shared = self.shared
        return other

    @functools.cached_property
    def constraints(self) -> Matrix:
        if "constraints" not in self.shared:
            matrix = self._weighted(self.system.matrix(self.w))
            self.shared["constraints"] = csr(matrix) if self.is_sparse else matrix
        return self.shared["constraints"]

    @functools.cached_property
    def root(self) -> Matrix | None:
        return self.system.smoothness_root(self.order)

    @property
    def floor(self) -> float:  # type: ignore[override]
        return self.system.root_floor(self.order)

    @property
    def ordering(self) -> dict[str, Any]:
        return self.system.ordering if self.is_reused else {}

    def places(self) -> Array | None:
        return self.system.places()

    def magnitude(self) -> Array | None:
        return None if self.is_sparse else self._weighted(self.system.magnitude(self.w), absolute=True)

    @functools.cached_property
    def recurrence(self) -> Recurrence | None:
        system, grid = self.system, self.system.basis
        if not (isinstance(grid, Grid) and system.is_linear and system.kept is None):
            return None
        open_axes = [k for k, axis in enumerate(grid.axis.values()) if not axis.periodic]
        axis = grid.stepped if grid.stepped is not None else min(open_axes, default=None)
        if axis is None or not grid.axis[grid.axes[axis]].spacing:
            return None
        for block in system.blocks:
            if not (isinstance(block.placement, GridRows) and block.placement.is_box):
                return None
            if block.form.varies and any(np.ndim(x) and np.diff(x, axis=axis).any() for x in block.factors(None)):
                return None
        shape = (system.fields, *grid.shape)
        scales = np.ones(system.fields) if self.scales is None else self.scales
        weights = np.ones(len(system.blocks)) if self.weights is None else self.weights
        if "templates" not in self.shared:
            self.shared["templates"] = [
                _templates(b, shape, axis, weight * scales) for b, weight in zip(system.blocks, weights)
            ]
        found = self.shared["templates"]

        def split(b: Array) -> list[Array]:
            parts = np.split(b, np.cumsum([block.size for block in system.blocks])[:-1])
            boxes = (np.moveaxis(part.reshape(block.rows.shape), axis, 0) for part, block in zip(parts, system.blocks))
            return [box[lines].reshape(t.repeats, -1) for box, pairs in zip(boxes, found) for t, lines in pairs]

        root = functools.partial(_root_templates, grid, system.fields, axis, self.order)
        return Recurrence(shape, axis + 1, [t for pairs in found for t, _ in pairs], root, split)
