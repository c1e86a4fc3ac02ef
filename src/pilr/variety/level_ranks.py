"""The rank of a stepped Jacobian, from the blocks of its levels alone.

With its rows sorted by their last level the Jacobian is block triangular, so its rank is at least that of the diagonal
blocks. It is at most the rank of the rows that lie within a block, plus the number of the others. Where the two agree
the rank is known, and nothing has been factored across levels.
"""

import dataclasses
import math

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.discrete.system import System
from pilr.linalg.matrices import csr
from pilr.linalg.ranks.decision import Rank, Rule
from pilr.linalg.ranks.sparse import BLOCK_TOLERANCE, sparse_rank

#: Initial conditions overlap the equations, so the first levels may have to be one block. No stencil joins more.
MOST_JOINED = 8


def _levels(system: System, time: int) -> Array:
    grid = system.basis
    assert isinstance(grid, Grid)
    return np.tile(grid.index_along(time), system.fields)


def rank_by_levels(system: System, time: int, J: Matrix, rng: np.random.Generator) -> Rank | None:
    """That of a balanced sparse J, with the columns of any unknowns last; None if the blocks leave a doubt."""
    # The column of an unknown comes before every level, so it is in no block.
    level = np.append(_levels(system, time), np.full(J.shape[1] - system.width, -1))
    lengths = np.diff(J.indptr)
    if not lengths.all():
        return None
    of_entry = level[J.indices]
    last = np.maximum.reduceat(of_entry, J.indptr[:-1])
    first = np.minimum.reduceat(of_entry, J.indptr[:-1])
    widths = np.bincount(level[: system.width])
    is_crowded = np.bincount(last[first < last], minlength=len(widths)) > widths
    head = np.flatnonzero(is_crowded).max(initial=0)
    if head >= MOST_JOINED:
        return None
    lowest = np.where(last <= head, 0, last)
    blocks = sp.csr_array((J.data * (of_entry >= np.repeat(lowest, lengths)), J.indices, J.indptr), J.shape, copy=True)
    blocks.eliminate_zeros()
    blocks = csr(blocks[:, : system.width])
    least = sparse_rank(blocks, Rule(BLOCK_TOLERANCE), rng)
    if least.ambiguous:
        return None
    if least.value == J.shape[0]:
        return Rank(least.value, False, math.inf, 0.0, "echelon")
    is_within = first >= lowest  # as the rows of two walls are, which repeat each other at a corner
    within = sparse_rank(csr(blocks[is_within]), Rule(BLOCK_TOLERANCE), rng)
    if within.ambiguous or least.value != within.value + np.count_nonzero(~is_within):
        return None
    return dataclasses.replace(least, gap=min(least.gap, within.gap))
