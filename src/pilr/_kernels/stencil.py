"""Residuals and CSR Jacobians of local bases, from a table of row patterns.

Rows form `lines` of equal length, and each line is cut into the same segments. All rows of a segment,
in all lines of one class, have the same pattern: the same weights at the same offsets from the row's
anchor, which is its line's anchor plus its place in the line. A uniform grid has a handful of patterns
whatever its size; scattered rows are one line in which each row is a segment.
"""

from typing import NamedTuple

import numpy as np

from pilr._kernels.jit import kernel
from pilr._kernels.tape import Tape, run
from pilr._types import Array

#: Rows that pass through a tape together; their registers stay in the first two cache levels.
BLOCK = 512


class Stencil(NamedTuple):
    """A term is one weight of one derivative; an entry is a column, which several terms may share."""

    line_anchor: Array
    line_class: Array
    segment_start: Array  # ends with the length of a line
    term_start: Array  # by pattern: line class * segments + segment
    term_jet: Array
    term_offset: Array
    term_weight: Array
    term_entry: Array  # place in the row
    entry_start: Array  # by pattern
    entry_offset: Array  # ascending within a pattern


class Packed(NamedTuple):
    """Quantity k at place i of line l is data[layout[k, 0] + l * layout[k, 1] + i * layout[k, 2]]."""

    data: Array
    layout: Array


@kernel
def merge(offsets: Array, weights: Array, jets: Array) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """The term and entry arrays of a Stencil, from one padded row for each pattern."""
    patterns, width = offsets.shape
    total = 0
    for p in range(patterns):
        for k in range(width):
            total += weights[p, k] != 0
    term_start, entry_start = np.empty(patterns + 1, np.int64), np.empty(patterns + 1, np.int64)
    jet, entry = np.empty(total, np.int32), np.empty(total, np.int32)
    offset, weight, entry_offset = np.empty(total, np.int64), np.empty(total), np.empty(total, np.int64)
    terms = entries = 0
    for p in range(patterns):
        term_start[p], entry_start[p] = terms, entries
        for k in range(width):
            if weights[p, k] != 0:
                at = terms
                while at > term_start[p] and offset[at - 1] > offsets[p, k]:
                    jet[at], offset[at], weight[at] = jet[at - 1], offset[at - 1], weight[at - 1]
                    at -= 1
                jet[at], offset[at], weight[at] = jets[k], offsets[p, k], weights[p, k]
                terms += 1
        for t in range(term_start[p], terms):
            if t == term_start[p] or offset[t] != offset[t - 1]:
                entry_offset[entries] = offset[t]
                entries += 1
            entry[t] = entries - 1 - entry_start[p]
    term_start[patterns], entry_start[patterns] = terms, entries
    return term_start, jet, offset, weight, entry, entry_start, entry_offset


@kernel
def _segment_of(segment_start: Array, place: int) -> int:
    low, high = 0, len(segment_start) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if segment_start[middle] <= place:
            low = middle
        else:
            high = middle
    return low


@kernel
def evaluate(
    stencil: Stencil, tape: Tape, known: Packed, jets: int, w: Array, start: int, stop: int, out: Array, at: int
) -> None:
    """Write the tape's outputs for rows start..stop to out[:, at:]. Its inputs are the jets, then `known`."""
    cuts, layout, data = stencil.segment_start, known.layout, known.data
    term_start, term_jet = stencil.term_start, stencil.term_jet
    term_offset, term_weight = stencil.term_offset, stencil.term_weight
    segments, length, inputs = len(cuts) - 1, cuts[-1], jets + len(layout)
    block = min(BLOCK, stop - start)
    registers = np.empty((inputs + len(tape.constants) + len(tape.operations), block))
    for k in range(jets, inputs + len(tape.constants)):
        constant = data[layout[k - jets, 0]] if k < inputs else tape.constants[k - inputs]
        for i in range(block):
            registers[k, i] = constant
    line, place = start // length, start % length
    segment = _segment_of(cuts, place)
    for first in range(start, stop, BLOCK):
        size, filled = min(BLOCK, stop - first), 0
        for k in range(jets):
            for i in range(size):
                registers[k, i] = 0.0
        while filled < size:
            # Unsigned indices spare Numba its test for negative ones, which would stop vectorisation.
            n, into = np.uint64(min(cuts[segment + 1] - place, size - filled)), np.uint64(filled)
            pattern, anchor = stencil.line_class[line] * segments + segment, stencil.line_anchor[line] + place
            for t in range(term_start[pattern], term_start[pattern + 1]):
                jet, source, weight = np.uint64(term_jet[t]), np.uint64(anchor + term_offset[t]), term_weight[t]
                for j in range(n):
                    registers[jet, into + j] += weight * w[source + j]
            for k in range(len(layout)):
                if layout[k, 1] or layout[k, 2]:
                    source = np.uint64(layout[k, 0] + line * layout[k, 1] + place * layout[k, 2])
                    for j in range(n):
                        registers[jets + k, into + j] = data[source + j * np.uint64(layout[k, 2])]
            filled += int(n)
            place += int(n)
            if place == length:
                line, place, segment = line + 1, 0, 0
            elif place == cuts[segment + 1]:
                segment += 1
        run(tape.operations, registers, size)
        for k in range(len(tape.outputs)):
            source, into = np.uint64(tape.outputs[k]), np.uint64(at + first - start)
            for j in range(np.uint64(size)):
                out[k, into + j] = registers[source, j]


@kernel
def entries_before(stencil: Stencil, row: int) -> int:
    """The number of stored entries in the rows before `row`."""
    cuts, entry_start = stencil.segment_start, stencil.entry_start
    segments, length = len(cuts) - 1, cuts[-1]
    total, known_class, known = 0, -1, 0
    for line in range((row + length - 1) // length):
        stop = min(length, row - line * length)
        if stencil.line_class[line] != known_class or stop < length:
            known_class, known = stencil.line_class[line], 0
            for segment in range(segments):
                pattern = known_class * segments + segment
                rows = min(cuts[segment + 1], stop) - min(cuts[segment], stop)
                known += rows * (entry_start[pattern + 1] - entry_start[pattern])
        total += known
    return total


@kernel
def assemble(
    stencil: Stencil, factors: Packed, start: int, stop: int, at: int, ends: Array, indices: Array, data: Array
) -> None:
    """Write rows start..stop of sum_a diag(factors[a]) B_a from entry `at` on; ends[k] closes row start + k."""
    cuts, layout, values = stencil.segment_start, factors.layout, factors.data
    term_start, term_jet, term_entry = stencil.term_start, stencil.term_jet, stencil.term_entry
    term_weight, entry_start, entry_offset = stencil.term_weight, stencil.entry_start, stencil.entry_offset
    segments, length = len(cuts) - 1, cuts[-1]
    lines_alike = True
    for k in range(len(layout)):
        lines_alike = lines_alike and layout[k, 1] == 0
    model, model_at, model_size = -1, 0, 0  # a whole line already written, which later ones may copy
    for line in range(start // length, (stop + length - 1) // length):
        row = line * length - start
        first, last = max(-row, 0), min(stop - line * length, length)
        whole = lines_alike and last - first == length
        if whole and model >= 0 and stencil.line_class[line] == stencil.line_class[model]:
            shift = stencil.line_anchor[line] - stencil.line_anchor[model]
            into, source = np.uint64(at), np.uint64(model_at)
            for j in range(np.uint64(model_size)):
                data[into + j] = data[source + j]
            for j in range(np.uint64(model_size)):
                indices[into + j] = indices[source + j] + shift
            into, source = np.uint64(row), np.uint64(model * length - start)
            for j in range(np.uint64(length)):
                ends[into + j] = ends[source + j] + (at - model_at)
            at += model_size
            continue
        line_at, segment = at, _segment_of(cuts, first)
        while first < last:
            pattern, n = stencil.line_class[line] * segments + segment, min(cuts[segment + 1], last) - first
            width, anchor = entry_start[pattern + 1] - entry_start[pattern], stencil.line_anchor[line] + first
            n = min(n, BLOCK)
            for i in range(n):
                for e in range(width):
                    into = np.uint64(at + i * width + e)
                    indices[into], data[into] = anchor + i + entry_offset[entry_start[pattern] + e], 0.0
                ends[row + first + i] = at + (i + 1) * width
            for t in range(term_start[pattern], term_start[pattern + 1]):
                jet, weight = term_jet[t], term_weight[t]
                origin = layout[jet, 0] + line * layout[jet, 1] + first * layout[jet, 2]
                stride, target = layout[jet, 2], at + term_entry[t]
                for i in range(n):
                    data[np.uint64(target + i * width)] += weight * values[np.uint64(origin + i * stride)]
            at += n * width
            first += n
            segment += first == cuts[segment + 1]
        if whole:
            model, model_at, model_size = line, line_at, at - line_at
