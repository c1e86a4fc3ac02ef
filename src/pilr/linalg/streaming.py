"""The triangle of a tall matrix that is never held whole."""

from collections.abc import Callable

import numpy as np

from pilr._threads import in_chunks
from pilr._types import Array
from pilr.linalg.decompositions import triangle
from pilr.linalg.limits import LARGE_SQUARE

#: A piece has this many entries (2 MB, which stays in cache), but enough rows that merging triangles costs little.
PIECE = 2**18
ROWS_PER_COLUMN = 5
#: The rows are cut into up to this many parts, whatever the threads, so that the result does not depend on those.
PARTS = 16


def compress_rows(piece: Callable[[int, int], Array], rows: int, columns: int) -> Array:
    """The R of the matrix whose rows a..b are piece(a, b)."""
    step = max(PIECE // columns, ROWS_PER_COLUMN * columns)
    parts = min(-(-rows // step), PARTS) if columns <= LARGE_SQUARE else 1
    totals = [np.empty((0, columns))] * parts

    def work(first: int, last: int) -> None:
        threads = 1 if parts > 1 else None
        for k in range(first, last):
            start = rows * k // parts
            stop = rows * (k + 1) // parts
            for a in range(start, stop, step):
                R = triangle(piece(a, min(a + step, stop)), threads)
                totals[k] = R if a == start else triangle(np.vstack([totals[k], R]), threads)

    in_chunks(work, parts, 1)
    return totals[0] if parts == 1 else triangle(np.vstack(totals))
