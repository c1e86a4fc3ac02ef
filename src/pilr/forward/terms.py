"""Terms as cpp/forward/plan.hpp reads them: with time as the first axis, and each line within one level."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._kernels.stencil import Packed, Stencil
from pilr._kernels.tape import Tape, broadcast
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Local
from pilr.discrete.forward import Forward
from pilr.discrete.gridrows import GridRows
from pilr.discrete.laws import with_laws
from pilr.discrete.rows import SparseRows
from pilr.discrete.terms import FormTerm

_NO_OPERATIONS = np.empty((0, 3), np.int64)


class Term(NamedTuple):
    stencil: Stencil
    known: Packed
    jets: int
    value: Tape
    partials: Tape
    sensitivities: Tape
    unknown: Array  # pairs: a known value, and the unknown that it is
    home: Array  # for each line, the value that its first row should set
    varies: bool
    is_inertial: list[bool]
    law: Callable[[int, Array], Array] | None = None  # runs a tape, by its number, on rows of inputs


class Numbering:
    """The values of w in the kernels' order: each field level by level."""

    def __init__(self, grid: Grid, time: int) -> None:
        self.grid = grid
        self.time = time
        self.axes = [time, *(k for k in range(len(grid.axes)) if k != time)]
        levels = grid.shape[time]
        counts = np.full(levels, grid.size // levels) if grid.mask is None else grid.mask.sum(tuple(self.axes[1:]))
        self.first_node = np.append(0, np.cumsum(counts))
        #: The place of each of the grid's nodes; None if it is its own.
        self.places = None if time == 0 else grid.index_along(time).argsort(kind="stable").argsort()

    def of_columns(self, columns: Array) -> Array:
        if self.places is None:
            return columns
        field, node = np.divmod(columns, self.grid.size)
        return field * self.grid.size + self.places[node]

    def stated_nodes(self, indices: list[Array]) -> Array:
        """The grid's own numbers of the nodes at these indices; 0 for one outside its mask."""
        nodes = np.ravel_multi_index(indices, self.grid.shape, "wrap")
        return nodes if self.grid.mask is None else self.grid.lattice.numbering[nodes].clip(0)

    def to_kernels(self, w: Array) -> Array:
        return w if self.places is None else w.reshape(-1, self.grid.size)[:, self.places.argsort()].ravel()

    def from_kernels(self, w: Array) -> Array:
        return w if self.places is None else w.reshape(-1, self.grid.size)[:, self.places].ravel()


def _spans(starts: Array, chosen: Array) -> tuple[Array, Array, Array]:
    """The indices in the chosen spans, one span after another; the span of each; and where each span starts."""
    counts = np.diff(starts)[chosen]
    firsts = np.append(0, np.cumsum(counts))
    owner = np.repeat(np.arange(len(chosen)), counts)
    return np.arange(firsts[-1]) + (starts[chosen] - firsts[:-1])[owner], owner, firsts


def _renumbered(lines: Stencil, anchors: Array, numbering: Numbering) -> Stencil:
    """The patterns of lines of one row each, as offsets from these new anchors."""
    terms, of_term, term_start = _spans(lines.term_start, lines.line_class)
    entries, of_entry, entry_start = _spans(lines.entry_start, lines.line_class)
    return lines._replace(
        line_anchor=anchors,
        line_class=np.arange(len(anchors)),
        term_start=term_start,
        term_jet=lines.term_jet[terms],
        term_offset=numbering.of_columns(lines.line_anchor[of_term] + lines.term_offset[terms]) - anchors[of_term],
        term_weight=lines.term_weight[terms],
        term_entry=lines.term_entry[terms],
        entry_start=entry_start,
        entry_offset=numbering.of_columns(lines.line_anchor[of_entry] + lines.entry_offset[entries])
        - anchors[of_entry],
    )


def _listed(rows: SparseRows, numbering: Numbering) -> tuple[Stencil, Array]:
    """Each row as a line, in the order of their last levels; and that order."""
    stencil = _renumbered(rows.take(np.arange(rows.size)).stencil, np.zeros(rows.size, np.int64), numbering)
    last = np.maximum.reduceat(stencil.entry_offset % numbering.grid.size, stencil.entry_start[:-1])
    order = numbering.first_node.searchsorted(last, "right").argsort(kind="stable")
    return stencil._replace(line_class=order), order


def _transposed(rows: SparseRows, placement: GridRows, numbering: Numbering) -> SparseRows:
    """A box of rows, with its axes in the kernels' order."""
    axes = numbering.axes
    chosen = [placement.representatives(k) for k in axes]
    every = [np.arange(rows.shape[k]) for k in axes[:-1]]
    shape = [numbering.grid.shape[k] for k in axes]
    samples = np.ravel_multi_index([np.ix_(*chosen)[axes.index(k)] for k in range(len(axes))], rows.shape).ravel()
    classes = [own.searchsorted(line, "right") - 1 for own, line in zip(chosen, every)]
    other = copy.copy(rows)
    other.shape = tuple(rows.shape[k] for k in axes)
    other.length = other.shape[-1]
    patterns = _renumbered(rows.take(samples).stencil, np.ravel_multi_index(np.ix_(*chosen), shape).ravel(), numbering)
    other.stencil = patterns._replace(
        line_anchor=np.ravel_multi_index(np.ix_(*every, np.zeros(1, int)), shape).ravel(),
        line_class=np.ravel_multi_index(np.ix_(*classes), [len(own) for own in chosen[:-1]]).ravel(),
        segment_start=np.append(chosen[-1], other.length),
    )
    return other


def _with_laws(term: FormTerm, number: int, inputs: Array) -> Array:
    form = term.form
    tape = (form.value, form.partials, form.sensitivities)[number]
    outputs = np.empty((len(tape.outputs), inputs.shape[1]))
    for k, values in enumerate(broadcast(tape, with_laws(tape, form.jets + form.known, list(inputs), term.laws))):
        outputs[k] = values
    return outputs


def form_term(term: FormTerm, field: int, forward: Forward, numbering: Numbering) -> tuple[Term, Array | None]:
    """For rows that set this field; and the row of the term that each of its rows is, or None if they are in order."""
    rows, placement, form = term.rows, term.placement, term.form
    assert isinstance(rows, SparseRows) and isinstance(placement, GridRows)
    axes = numbering.axes
    nodes = [np.floor(x + 0.5).astype(np.int64) for x in placement.positions]
    order = None
    if not placement.is_box:
        stencil, order = _listed(rows, numbering)
        listed = term.take(order)
        known = listed.rows.bind(listed.known)
        home = numbering.stated_nodes([x[order] for x in nodes])
    else:
        nodes[axes[0]], nodes[axes[-1]] = 0 * nodes[axes[0]], nodes[axes[-1]].take([0], axes[-1])
        home = numbering.stated_nodes(nodes).transpose(axes).ravel()
        stencil, known = rows.stencil, rows.bind(term.known) if term.laws else term.bound
        if numbering.places is not None:
            order = np.arange(rows.size).reshape(rows.shape).transpose(axes).ravel()
            rows = _transposed(rows, placement, numbering)
            stencil = rows.stencil
            known = rows.bind([x if np.size(x) == 1 else np.transpose(x, axes) for x in term.known])
    slices = forward.system.unknowns.slices
    unknown = np.array([(j, slices[form.known[j].name].start) for j in form.unknown], np.int64).reshape(-1, 2)
    home = numbering.of_columns(home + field * numbering.grid.size)
    tapes = form.value, form.partials, form.sensitivities
    law = functools.partial(_with_laws, term) if term.laws else None
    varies = form.varies or not form.is_linear
    return Term(stencil, known, len(form.jets), *tapes, unknown, home, varies, forward.inertial_jets(form), law), order


def linear_term(table: Local, home: Array, numbering: Numbering) -> Term:
    """For the rows of a table, which must ascend in time. Each sets the value of w that is its `home`."""
    rows = SparseRows((len(home),), table.size, [(table.columns, table.values)])
    value, slope, none = (Tape(_NO_OPERATIONS, np.ones(1), np.array(outputs, np.int64)) for outputs in ([0], [1], []))
    stencil = _renumbered(rows.take(np.arange(rows.size)).stencil, np.zeros(rows.size, np.int64), numbering)
    return Term(
        stencil,
        rows.bind([]),
        1,
        value,
        slope,
        none,
        np.empty((0, 2), np.int64),
        numbering.of_columns(home),
        False,
        [True],
    )
