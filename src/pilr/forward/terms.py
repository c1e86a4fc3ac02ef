"""Terms as cpp/forward/plan.hpp reads them: with time as the first axis, and each line within one level."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._kernels.stencil import Packed, Stencil
from pilr._kernels.tape import Tape, broadcast
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.base import stack
from pilr.bases.points import Local
from pilr.discrete.forward import Forward
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.inputs.laws import Spanned, with_laws
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.rows import SparseRows
from pilr.discrete.terms import FormTerm
from pilr.linalg.matrices import identity, widened

_NO_OPERATIONS = np.empty((0, 3), np.int64)


class Input(NamedTuple):
    """As in cpp/forward/plan.hpp."""

    known: int
    first: int
    of_line: Array = np.empty(0, np.int64)
    step: int = 0


class Inputs:
    """What the kernels read in place of theta: the numbers, the coefficients of laws, and the values of the other
    functions wherever a row needs them. That is linear in theta."""

    def __init__(self, unknowns: Unknowns) -> None:
        self.unknowns = unknowns
        self._blocks: list[Matrix] = []
        self._firsts = {name: k for k, name in enumerate(unknowns.numbers.specs)}
        self.size = len(self._firsts)

    def _add(self, table: Matrix, first: int) -> int:
        self._blocks.append(widened(table, first, self.unknowns.size))
        self.size += table.shape[0]
        return self.size - table.shape[0]

    def entries(self, name: str) -> range:
        """Those of a number or of a law."""
        part = self.unknowns.slices[name]
        if name not in self._firsts:
            self._firsts[name] = self._add(sp.eye_array(part.stop - part.start), part.start)
        return range(self._firsts[name], self._firsts[name] + part.stop - part.start)

    def values(self, name: str, table: Matrix) -> int:
        """The first of those that a table gives of a function."""
        return self._add(table, self.unknowns.slices[name].start)

    @cached_property
    def _matrix(self) -> Matrix:
        return stack([identity(self.unknowns.size)[self.unknowns.is_number], *self._blocks])

    def of(self, theta: Array) -> Array:
        return self._matrix @ theta if self.unknowns.functions else theta

    def transposed(self, slopes: Array) -> Array:
        return self._matrix.T @ slopes if self.unknowns.functions else slopes


class Term(NamedTuple):
    stencil: Stencil
    known: Packed
    jets: int
    value: Tape
    partials: Tape
    sensitivities: Tape
    unknown: list[Input]
    home: Array  # for each line, the value that its first row should set
    varies: bool
    is_inertial: list[bool]
    law: Callable[[int, Array, Array], Array] | None = None  # runs a tape, by its number, at the Inputs on some rows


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


def _with_laws(term: FormTerm, fitted: Mapping[str, range], number: int, theta: Array, inputs: Array) -> Array:
    """The sensitivities to the `fitted` laws come last, with one for each of their coefficients."""
    form = term.form
    tape, atoms = (form.value, form.partials, form.sensitivities)[number], form.jets + form.known
    laws = dict(term.laws)
    for name, entries in fitted.items():
        laws[name] = cast(Spanned, laws[name]).with_coefficients(theta[entries.start : entries.stop])
    outputs = np.empty((len(tape.outputs), inputs.shape[1]))
    for k, values in enumerate(broadcast(tape, with_laws(tape, atoms, list(inputs), laws))):
        outputs[k] = values
    if tape is not form.sensitivities or not fitted:
        return outputs
    by_law = {name: np.zeros((len(entries), inputs.shape[1])) for name, entries in fitted.items()}
    state, unknown = dict(zip(atoms, inputs)), [form.known[j] for j in form.unknown]
    for atom, slope in zip(unknown, outputs):
        if atom.name in fitted:
            by_law[atom.name] += (
                cast(Spanned, laws[atom.name]).design(atom, [state[a] for a in atom.arguments]).T * slope
            )
    return np.vstack([outputs[[atom.name not in fitted for atom in unknown]], *by_law.values()])


def form_term(
    term: FormTerm, field: int, forward: Forward, numbering: Numbering, inputs: Inputs
) -> tuple[Term, Array | None]:
    """For rows that set this field; and the row of the term that each of its rows is, or None if they are in order."""
    rows, placement, form = term.rows, term.placement, term.form
    assert isinstance(rows, SparseRows) and isinstance(placement, GridRows)
    axes, shape = numbering.axes, rows.shape
    nodes = [np.floor(x + 0.5).astype(np.int64) for x in placement.positions]
    names = {j: form.known[j].name for j in form.unknown}
    functions = [j for j, name in names.items() if name in inputs.unknowns.functions and name not in term.laws]
    if functions:  # the kernels replace one number
        term = term.with_known([np.float64(0) if j in functions else x for j, x in enumerate(term.known)])
    is_listed = not placement.is_box or len(axes) == 1
    order = None
    if is_listed:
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

    def read(j: int) -> Input:
        if j not in functions:
            return Input(j, inputs.entries(names[j]).start)
        table, index = term.table(inputs.unknowns, j)
        if is_listed:
            return Input(j, inputs.values(names[j], table), np.broadcast_to(index, shape)[order])
        index = index.transpose(axes)
        firsts = np.arange(0, index.size, index.shape[-1]).reshape(index.shape[:-1])
        of_line = np.broadcast_to(firsts, rows.shape[:-1]).flatten()
        return Input(j, inputs.values(names[j], table[index.ravel()]), of_line, int(index.shape[-1] > 1))

    fitted = {name: inputs.entries(name) for name in names.values() if name in term.laws}
    unknown = [read(j) for j, name in names.items() if name not in fitted]
    unknown += [Input(-1, k) for entries in fitted.values() for k in entries]
    home = numbering.of_columns(home + field * numbering.grid.size)
    tapes = form.value, form.partials, form.sensitivities
    law = functools.partial(_with_laws, term, fitted) if term.laws else None
    weights = (
        x
        for atom, x in zip(form.known, term.known)
        if atom.kind == "weight" and any(k == axes[0] for k, *_ in atom.site)
    )
    is_uneven = any(np.ptp(x) for x in weights)  # steps of other lengths weigh a difference between levels otherwise
    varies = form.varies or is_uneven or not form.is_linear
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
        [],
        numbering.of_columns(home),
        False,
        [True],
    )
