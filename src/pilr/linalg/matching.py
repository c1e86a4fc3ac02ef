"""A row of its own for each column of a sparse matrix, among the rows that hold it."""

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix


def matched_rows(A: Matrix) -> Array | None:
    """The row of each column; None if the stored entries of the CSR matrix allow none, which makes it singular.

    This is a largest flow, by Dinic's method. SciPy's own matching takes exponential time on some patterns.
    """
    rows, columns = A.shape
    counts = np.diff(A.indptr)
    row = np.repeat(np.arange(rows), counts)
    found = np.full(columns, -1)
    found[A.indices] = row
    if rows < columns or found.min(initial=0) < 0:
        return None
    if A.nnz:  # most often the largest entry of each row will do
        sizes = np.abs(A.data)
        largest = np.flatnonzero(
            sizes == np.maximum.reduceat(sizes, A.indptr[:-1][counts > 0]).repeat(counts[counts > 0])
        )
        found[A.indices[largest]] = row[largest]
    if np.bincount(found).max(initial=0) <= 1:
        return found
    from scipy.sparse.csgraph import maximum_flow

    source, sink = rows + columns, rows + columns + 1
    tails = np.concatenate([row, rows + np.arange(columns), np.full(rows, source)])
    heads = np.concatenate([rows + A.indices.astype(np.int64), np.full(columns, sink), np.arange(rows)])
    edges = (tails.astype(np.int32), heads.astype(np.int32))
    result = maximum_flow(sp.csr_array((np.ones(len(tails), np.int32), edges), (sink + 1, sink + 1)), source, sink)
    if result.flow_value < columns:
        return None
    flow = sp.coo_array(result.flow)
    is_used = (flow.data > 0) & (flow.row < rows)
    found[flow.col[is_used] - rows] = flow.row[is_used]
    return found
