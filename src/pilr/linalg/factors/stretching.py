"""Long rows, such as integrals, cut into short ones so that they do not fill a sparse factor.

A row a = a_1 + ... + a_m with the reading y becomes the m rows

    sqrt(m) a_j w + gamma (s_j - s_(j-1)) = y / sqrt(m),        s_0 = s_m = 0,

whose least sum of squares over the new unknowns s is exactly (a w - y)^2. So the fit, its variances and, but for a
constant, its determinant are unchanged. This is matrix stretching (Grcar 1990; Adlers and Björck 2000).
"""

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.linalg.matrices import csr, row_norms
from pilr.linalg.penalty import Penalty

#: A piece has this many entries along a line. On more axes it is a cell of two nodes a side, since a larger one would
#: thicken every separator that it straddles.
PIECE = 8


def _cells(places: Array | None, size: int) -> Array:
    """For each column, the number of its piece's cell. Cells are in Morton order, so that most links are short."""
    if places is None or places.shape[1] == 1:
        return (np.arange(size) if places is None else places[:, 0]) // PIECE
    cells = np.zeros(size, np.int64)
    for bit in reversed(range(1, int(places.max()).bit_length())):
        for along in places.T:
            if along.max() >> bit:
                cells = 2 * cells + (along >> bit & 1)
    return cells


def long_rows(design: Matrix, penalty: Penalty) -> Array:
    """The rows to stretch. There are none if so many overlap that their links would outweigh the fill they avoid."""
    lengths = np.diff(design.indptr)
    chosen = np.flatnonzero(lengths > penalty.point_size)
    if not chosen.size:
        return chosen
    entries = float(lengths[chosen].sum())
    touched = len(np.unique(design[chosen].indices))
    fill = min(np.sum(lengths[chosen] ** 2.0), touched**2) / 2
    return chosen if entries * (entries / touched) < fill else chosen[:0]


class Stretched:
    """`rows` stands for a CSR design. Its columns are w and then the links s, and `places` are their coordinates."""

    def __init__(self, design: Matrix, chosen: Array, places: Array | None) -> None:
        count, size = design.shape
        long = sp.coo_array(design[chosen])
        cell = _cells(places, size)[long.col]
        order = np.lexsort((cell, long.row))
        row, cell, column, value = (array[order] for array in (long.row, cell, long.col, long.data))
        opens = np.append(True, (np.diff(row) != 0) | (np.diff(cell) != 0))
        piece = np.cumsum(opens) - 1
        owner = row[opens]
        pieces = np.bincount(owner)
        # With this gamma the links are about as large as w, so they barely change the condition number.
        gamma = pieces * row_norms(design[chosen]) / 3
        gamma[gamma == 0] = 1
        linked = np.flatnonzero(owner[1:] == owner[:-1])  # the pieces that have a next one
        links = size + np.arange(len(linked))
        values = np.concatenate([np.sqrt(pieces[row]) * value, gamma[owner[linked]], -gamma[owner[linked]]])
        at = (np.concatenate([piece, linked, linked + 1]), np.concatenate([column, links, links]))
        short = np.setdiff1d(np.arange(count), chosen)
        kept = design[short]
        kept.resize(len(short), size + len(links))
        self.rows = csr(sp.vstack([kept, sp.csr_array((values, at), shape=(len(owner), kept.shape[1]))], "csr"))
        self.places = None if places is None else np.vstack([places, places[column[opens][linked]]])
        #: What the links add to log det H.
        self.logdet = float(np.sum(2 * (pieces - 1) * np.log(gamma) + np.log(pieces)))
        self._source = np.concatenate([short, chosen[owner]])
        self._share = np.concatenate([np.ones(len(short)), pieces[owner] ** -0.5])

    def sides(self, y: Array) -> Array:
        """The right-hand sides of `rows`, for each vector of readings."""
        return y[:, self._source] * self._share
