"""What a sweep must know of a grid's rows and values, beside their matrix."""

import functools
import math

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Axis, Grid
from pilr.discrete.boundaries.corners import overlaps
from pilr.discrete.grid.levels import rank_at, ranks
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.structure import gauge_fields, paired_fields
from pilr.discrete.system import System
from pilr.linalg.matrices import csr, reciprocal, scaled
from pilr.linalg.penalty import Labels

#: Levels are coarsened until they have no more nodes than this, which a band solves at little cost.
COARSEST = 40
#: Or until the next would keep more than this share of them.
FEWER = 0.7
#: An axis is not halved if it has under this many nodes.
LEAST_NODES = 5


def labels(system: System, time: int) -> Labels:
    """A row's home is its nearest node, in the field that it sets. Conditions that give way at corners have none."""
    grid = system.basis
    assert isinstance(grid, Grid)
    names = system.names
    forms = [term.form for term in system.terms]
    paired = paired_fields(forms[: system.equations], names, time)
    homes = []
    for k, term in enumerate(system.terms):
        rows = term.placement
        assert isinstance(rows, GridRows)
        field = paired.get(k) or rows.field or paired_fields([term.form], names, time)[0]
        nodes = [np.floor(x + 0.5).astype(np.int64) % size for x, size in zip(rows.positions, grid.shape)]
        homes.append(np.broadcast_to(rank_at(grid, time, nodes) * len(names) + names.index(field), rows.shape).ravel())
    if not system.has_trimmed_corners:
        for k, spare in overlaps(system.terms[system.equations :], system.conditions, system.layout).items():
            homes[system.equations + k] = np.where(spare.ravel(), -1, homes[system.equations + k])
    level = grid.index_along(time)
    floating = gauge_fields(forms, names, time)
    gauge = np.repeat([(k + 1) * (name in floating) for k, name in enumerate(names)], grid.size)
    return Labels(np.tile(level, len(names)), ranks(grid, time, len(names)), gauge, np.concatenate(homes))


def _halving(x: Array, axis: Axis) -> tuple[Matrix, Array]:
    """Linear interpolation from every other one of these nodes, and which those are. The nodes that a condition at an
    end can read are all kept, so that it stays the same on the coarse grid."""
    nodes = np.arange(len(x))
    is_kept = (nodes % 2 == 0) | (len(x) < LEAST_NODES)
    if not axis.periodic:
        is_kept |= np.minimum(nodes, nodes[::-1]) <= axis.accuracy
    kept = nodes[is_kept]
    ends = np.append(x[kept], axis.stop if axis.periodic else np.inf)
    before = np.cumsum(is_kept) - 1
    share = (x - ends[before]) / np.diff(ends)[before]
    columns = np.append(before, (before + 1) % len(kept))
    return sp.coo_array((np.append(1 - share, share), (np.tile(nodes, 2), columns))), kept


def coarsenings(grid: Grid, time: int, fields: int) -> list[Matrix]:
    """Interpolations to a level from ever coarser ones, each with its values in the order of their ranks."""
    axes = [axis for k, axis in enumerate(grid.axis.values()) if k != time]
    if len(axes) < 2:
        return []
    rank = np.broadcast_to(rank_at(grid, time, np.ix_(*map(np.arange, grid.shape))), grid.shape).take(0, time)
    is_kept = np.ones(rank.shape, bool) if grid.mask is None else grid.mask.take(0, time)

    def ordered() -> Array:
        return np.flatnonzero(is_kept)[rank[is_kept].argsort()]

    found = []
    lines = [axis.nodes for axis in axes]
    while math.prod(rank.shape) > COARSEST:
        parts, kept = zip(*map(_halving, lines, axes))
        lines = [x[nodes] for x, nodes in zip(lines, kept)]
        fine = ordered()
        rank, is_kept = rank[np.ix_(*kept)], is_kept[np.ix_(*kept)]
        if not 0 < is_kept.sum() < FEWER * len(fine):
            break
        P = csr(functools.reduce(sp.kron, parts))[fine][:, ordered()]
        P.eliminate_zeros()
        found.append(csr(sp.kron(scaled(csr(P), reciprocal(P.sum(axis=1))), sp.eye_array(fields), format="csr")))
    return found
