"""The table of row patterns from which cpp/stencil/stencil.cpp makes the residuals and CSR Jacobians of local bases.

Rows form `lines` of equal length, and each line is cut into the same segments. All rows of a segment,
in all lines of one class, have the same pattern: the same weights at the same offsets from the row's
anchor, which is its line's anchor plus its place in the line. A uniform grid has a handful of patterns
whatever its size; scattered rows are one line in which each row is a segment.
"""

from typing import NamedTuple

from pilr._types import Array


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
