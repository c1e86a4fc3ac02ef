"""Many readings of one cell as no more rows than it has nodes, with the same sum of squares at every w."""

import itertools

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases.points import Local
from pilr.linalg.matrices import norm

#: It pays from this many readings on, if they are that many times as many as the rows that are left.
LEAST_READINGS = 10_000
FEWER = 2
#: A direction that has under this share of a cell's largest weight, in squares, is rounding.
ROUNDING = 1e-14
#: Keys are sorted, and not counted, if they go up to this many times their number.
SPARSE = 4
#: A cell is known by a sum of its nodes, with random factors up to this.
HASHED = 2**31


def numbered(keys: Array) -> Array:
    """From 0 on, in their order."""
    if keys.max(initial=0) > SPARSE * len(keys):
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def by_cells(table: Local, y: Array, factors: Array) -> tuple[Matrix, Array] | None:
    """Rows and values that stand for those of a table, times the factors; None if that does not pay. The last row is
    zero, and keeps what no w can fit."""
    count, width = table.columns.shape
    if count < LEAST_READINGS:
        return None
    if FEWER * width * np.count_nonzero(np.bincount(table.columns[:, 0])) > count:
        return None
    cell = numbered(
        table.columns @ np.random.default_rng(0).integers(1, HASHED, width) if width > 1 else table.columns[:, 0]
    )
    columns = np.empty((cells := cell.max() + 1, width), table.columns.dtype)
    columns[cell] = table.columns
    if FEWER * width * cells > count or (width > 1 and (columns[cell] != table.columns).any()):
        return None
    unit = factors.max()
    rows, values, grams = table.values.T * (factors / unit), y * (factors / unit), np.empty((cells, width, width))
    for i, j in itertools.combinations_with_replacement(range(width), 2):
        grams[:, i, j] = grams[:, j, i] = np.bincount(cell, rows[i] * rows[j], cells)
    squares, vectors = np.linalg.eigh(grams) if width > 1 else (grams[:, 0], np.ones_like(grams))
    is_kept = squares > ROUNDING * squares[:, -1:]
    roots, sums = (
        np.sqrt(np.where(is_kept, squares, np.inf)),
        np.transpose([np.bincount(cell, row * values, cells) for row in rows]),
    )
    along = np.einsum("cij,ci->cj", vectors, sums) / roots
    best = np.einsum("cij,cj->ci", vectors, along / roots)
    rest = norm(values - np.einsum("in,ni->n", rows, best[cell]))
    entries = np.vstack([vectors.swapaxes(1, 2)[is_kept] * roots[is_kept, None], np.zeros(width)])
    indices = np.vstack([columns.repeat(is_kept.sum(axis=1), axis=0), columns[-1]])
    matrix = sp.csr_array(
        (unit * entries.ravel(), indices.ravel(), width * np.arange(len(entries) + 1)), (len(entries), table.size)
    )
    matrix.sum_duplicates()
    return matrix, unit * np.append(along[is_kept], rest)
