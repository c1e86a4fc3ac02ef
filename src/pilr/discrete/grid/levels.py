"""A linear system on a grid as a recurrence: the same rows at each level along one axis."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.grid import difference
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.rows import SparseRows
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.linalg.recurrence import Recurrence, Template, level_and_place

#: The edges of the widest stencil explain no more patterns than this along an axis.
MOST_PATTERNS = 64


def rank_at(grid: Grid, time: int, indices: Sequence[Array]) -> Array:
    """An order of the nodes of a level in which neighbours are near: long axes outermost, and rings folded in two."""
    axes = list(grid.axis.values())
    rank = np.zeros((), np.int64)
    for k in sorted(set(range(len(axes))) - {time}, key=lambda k: -axes[k].size):
        index = indices[k]
        size = axes[k].size
        rank = rank * size + (np.minimum(2 * index, 2 * (size - index) - 1) if axes[k].periodic else index)
    return rank


def ranks(grid: Grid, time: int, fields: int) -> Array:
    """That order for each value of w, with the fields innermost."""
    rank = rank_at(grid, time, np.ix_(*map(np.arange, grid.shape)))
    return (grid.flatten(rank) * fields + np.arange(fields)[:, None]).ravel()


def _lines(rows: GridRows, axis: int) -> tuple[Array, Array, int] | None:
    """Lines are the rows at one position along the axis. Gives the lines at which the pattern may change, their
    rows, and the number of lines; None unless all have as many rows."""
    if rows.is_box:
        chosen = rows.representatives(axis)
        index = np.ix_(*(chosen if k == axis else np.arange(size) for k, size in enumerate(rows.shape)))
        return (
            chosen,
            np.moveaxis(np.ravel_multi_index(index, rows.shape), axis, 0).reshape(len(chosen), -1),
            rows.shape[axis],
        )
    counts = np.unique(rows.positions[axis], return_counts=True)[1]
    if np.ptp(counts):
        return None
    return np.arange(len(counts)), np.argsort(rows.positions[axis], kind="stable").reshape(len(counts), -1), len(counts)


def _templates(term: FormTerm, shape: tuple[int, ...], axis: int) -> list[Template] | None:
    """The term's lines in order, with equal neighbours joined; None if they change along the axis."""
    placement = term.placement
    if not isinstance(placement, GridRows) or (lines := _lines(placement, axis)) is None:
        return None
    varying = term.factors(None) if term.form.varies and placement.is_box else []
    if any(np.ndim(x) and np.diff(x, axis=axis).any() for x in varying):
        return None
    chosen, rows, count = lines
    taken = term.take(rows.ravel())
    height = rows.shape[1]
    assert isinstance(taken.rows, SparseRows)
    starts, columns, values = taken.rows.entries(taken.factors(None))
    level, place = level_and_place(columns, shape, axis + 1)
    row = np.repeat(np.arange(rows.size) % height, starts[1:] - starts[:-1])
    cuts = starts[::height].tolist()
    found = list[Template]()
    for line, stop, part in zip(chosen.tolist(), [*chosen[1:].tolist(), count], map(slice, cuts, cuts[1:])):
        start = int(level[part].min())
        entries = row[part], level[part] - start, place[part], values[part]
        if (
            found
            and (last := found[-1]).start + last.repeats == start
            and all(a.tobytes() == b.tobytes() for a, b in zip(entries, last[:4]))
        ):
            found[-1] = last._replace(repeats=last.repeats + stop - line)
        elif len(found) > MOST_PATTERNS:
            return None
        else:
            size = (height, int(entries[1].max()) + 1, math.prod(shape) // shape[axis + 1])
            found.append(Template(*entries, size, start, stop - line))
    return found


def _root_templates(grid: Grid, fields: int, axis: int, order: int) -> list[Template]:
    """The rows of `System.smoothness_root`."""
    name = grid.axes[axis]
    levels = grid.shape[axis]
    nodes = grid.size // levels
    every = np.arange(fields * nodes)
    identity = Template(every, 0 * every, every, np.ones(len(every)), (len(every), 1, len(every)), 0, levels)
    if not order:
        return [identity]
    templates = [identity._replace(value=identity.value / math.sqrt(grid.size))]
    weights = difference(grid.axis[name], order)
    span = len(weights)
    repeats = levels - len(weights) + 1
    row, level = np.divmod(np.arange(span * len(every)), span)
    values = weights[level] / math.sqrt(nodes * repeats)
    templates.append(Template(row, level, row, values, (len(every), span, len(every)), 0, repeats))
    if others := {other: along for other, along in grid.axis.items() if other != name}:
        face = Grid(interpolation="auto", mask=None if grid.mask is None else grid.mask[0], **others)
        for other in others:
            table = face.differences(other, order)
            row, slot = np.nonzero(table.values)
            count = len(table.values)
            field = np.arange(fields)[:, None]
            place = (table.columns[row, slot] + nodes * field).ravel()
            values = np.tile(table.values[row, slot], fields)
            shape = (fields * count, 1, len(every))
            templates.append(
                Template((row + count * field).ravel(), 0 * place, place, values / math.sqrt(levels), shape, 0, levels)
            )
    return templates


def _layout(system: System) -> tuple[tuple[int, ...], int, list[list[Template]]] | None:
    """The shape of w, the grid's axis of levels, and the templates of each term."""
    grid = system.basis
    if not (isinstance(grid, Grid) and system.is_linear and system.kept is None):
        return None
    open_axes = [k for k, axis in enumerate(grid.axis.values()) if not axis.periodic]
    axis = min(open_axes, default=None) if system.layout.time is None else system.layout.time
    if axis is None or not grid.axis[grid.axes[axis]].spacing:
        return None
    shape = (system.fields, *grid.shape)
    if grid.mask is not None:
        if axis or (grid.mask != grid.mask[0]).any():
            return None
        shape = (system.fields, grid.shape[0], grid.size // grid.shape[0])
    found = []
    for term in system.terms:
        if (templates := _templates(term, shape, axis)) is None:
            return None
        found.append(templates)
    return shape, axis, found


def recurrence_of(
    system: System, order: int = 0, weights: Array | None = None, scales: Array | None = None
) -> Recurrence | None:
    """The system as a recurrence, if it is one, with a weight for each term and a scale for each field."""
    if "layout" not in system.shared:
        system.shared["layout"] = _layout(system)
    if (layout := system.shared["layout"]) is None:
        return None
    shape, axis, found = layout
    grid = system.basis
    terms = system.terms
    assert isinstance(grid, Grid)

    def weighted(t: Template, term: int) -> Template:
        values = t.value if weights is None else t.value * weights[term]
        return t._replace(value=values if scales is None else values * scales[t.place // (t.shape[2] // len(scales))])

    def split(b: Array) -> list[Array]:
        sides = []
        for part, term, templates in zip(np.split(b, np.cumsum([term.size for term in terms])), terms, found):
            rows = term.placement
            assert isinstance(rows, GridRows)
            if rows.is_box:
                part = np.moveaxis(part.reshape(rows.shape), axis, 0)
            else:
                part = part[np.argsort(rows.positions[axis], kind="stable")]
            sides += np.split(
                part.reshape(-1, templates[0].shape[0]), np.cumsum([t.repeats for t in templates[:-1]], dtype=int)
            )
        return sides

    constraints = [weighted(t, k) for k, templates in enumerate(found) for t in templates]
    return Recurrence(
        shape, axis + 1, constraints, functools.partial(_root_templates, grid, system.fields, axis, order), split
    )
