"""The smoothest defects of a stepped system's rows, which are what a finite nu lets the data see."""

import math

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.grid.modes import independent, level_modes, most_waves, polynomials
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.system import System
from pilr.linalg.penalty import ModelError

#: A defect is integrated on its way into the field, so it needs only this share of the waves that the field has.
SHARE = 0.5


def model_error_count(system: System, count: int) -> int:
    """About how many go with so many modes of a level: in each equation, half a ball of waves."""
    axes = len(system.basis.axes) - 1
    radius = SHARE * (count / (2, math.pi, 4 * math.pi / 3)[axes - 1]) ** (1 / axes)
    ball = math.pi ** ((axes + 1) / 2) / math.gamma((axes + 3) / 2) * radius ** (axes + 1)
    return round(system.equations * math.pi * ball / 2)


def model_error(system: System, without: Array, count: int) -> ModelError | None:
    """For each term, polynomials in time and the modes of a level. Rows at one level only take all the modes."""
    grid = system.basis
    time = system.layout.time
    assert isinstance(grid, Grid) and time is not None
    modes, waves = level_modes(grid, time, count)
    top = most_waves(waves, count, len(grid.axes) - 1)
    others = [k for k in range(len(grid.axes)) if k != time]
    is_used = np.ones(system.size, bool)
    is_used[without] = False
    of_row = np.full((system.size, 3), -1, np.int32)
    tables: list[tuple[Array, Array]] = []
    roughness = []
    for term, end in zip(system.terms, np.cumsum([term.size for term in system.terms])):
        rows = term.placement
        assert isinstance(rows, GridRows)
        if not (own := np.flatnonzero(is_used[end - term.size : end])).size:
            continue
        at = [np.broadcast_to(x, rows.shape).ravel()[own] for x in rows.positions]
        nodes = [np.floor(at[k] + 0.5).astype(int) for k in others]
        levels, level = np.unique(at[time], return_inverse=True)
        places, place = np.unique(
            np.ravel_multi_index(nodes, [grid.shape[k] for k in others], "wrap"), return_inverse=True
        )
        if len(levels) * len(places) != len(own):
            return None
        most = top * (SHARE if len(levels) > 1 else 1)
        shapes = modes[places][:, waves <= most]
        kept = independent(shapes)
        clock = polynomials(grid.axis[grid.axes[time]].coordinate(levels), int(np.pi * most) + 1)
        of_row[end - term.size + own] = np.column_stack([np.full(len(own), len(tables)), level, place])
        tables.append((clock.T.copy(), np.linalg.qr(shapes[:, kept])[0]))
        roughness.append(np.hypot.outer(np.arange(len(clock)) / np.pi, waves[kept]).ravel() / most)
    every = np.concatenate(roughness)
    return ModelError(tables, of_row, every.argsort(kind="stable")[: np.count_nonzero(every <= 1)])
