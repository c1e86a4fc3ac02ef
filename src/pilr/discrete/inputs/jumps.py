"""Finding where a function jumps, and its mean over a cell that holds a jump."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._types import Array

#: The values in some cells, by index, each at a fraction of its width.
Sampler = Callable[[Array, Array], Array]

#: A jump this near a cell's edge, as a share of its width, lies on that edge but for rounding.
MARGIN = 1e-9
#: Each cell is cut into up to this many parts, within this many in all, so that a narrow pulse or layer is seen.
PARTS = 32
ALL_PARTS = 2**13
#: A change below this share of the values is rounding.
NEGLIGIBLE = 1e-9
#: Parts are tested at this share of their width, where no jump is likely to sit. A jump then misses the chord by that
#: share of its height at least, so a part that misses by less than OFF_CHORD is smooth.
GOLDEN = 0.382
OFF_CHORD = 0.25
#: A change is a jump if this share of it is left after so many halvings, which reach the rounding of a coordinate.
PERSISTS = 0.25
HALVINGS = 36
#: An array is layered if its second differences reach this share of its first. A wave of 12 nodes or more does not.
ROUGH = 0.5


class Jumps(NamedTuple):
    """A function's `values` in each cell, at the ends of its equal parts, and the jumps within those."""

    values: Array
    cell: Array
    part: Array
    share: Array  # of the part, before the jump

    def means(self, power: float) -> tuple[Array, Array]:
        """The cells that hold a jump, and for each the root of the mean of this power of the function."""
        cells, index = np.unique(self.cell, return_inverse=True)
        values = self.values[cells] ** power
        share = np.full((len(cells), values.shape[1] - 1), 0.5)
        share[index, self.part] = self.share
        return cells, np.mean(share * values[:, :-1] + (1 - share) * values[:, 1:], axis=1) ** (1 / power)


@np.errstate(all="ignore")
def find(sample: Sampler, cells: int, parts: int | None = None) -> Jumps:
    """Bisects each part of each cell in which the function is far from straight. NaN is no jump."""
    parts = parts or int(np.clip(ALL_PARTS // cells, 1, PARTS))
    edges = np.linspace(MARGIN, 1 - MARGIN, parts + 1)
    width = edges[1] - edges[0]

    def table(fractions: Array) -> Array:
        return sample(np.repeat(np.arange(cells), len(fractions)), np.tile(fractions, cells)).reshape(cells, -1)

    values = table(edges)
    rise = np.diff(values)
    off_chord = np.abs(table(edges[:-1] + GOLDEN * width) - values[:, :-1] - GOLDEN * rise)
    size = np.abs(values[:, :-1]) + np.abs(values[:, 1:])
    cell, part = np.nonzero((off_chord > OFF_CHORD * np.abs(rise)) & (np.abs(rise) > NEGLIGIBLE * size))
    share = np.zeros(len(cell))
    low = values[cell, part]
    high = values[cell, part + 1]
    for halving in range(1, HALVINGS + 1):
        if not len(cell):
            break
        middle = sample(cell, edges[part] + (share + 0.5**halving) * width)
        is_later = np.abs(high - middle) > np.abs(middle - low)
        share += is_later * 0.5**halving
        low = np.where(is_later, middle, low)
        high = np.where(is_later, high, middle)
        # At a pole the change grows without bound, which is no jump either.
        change = np.abs((high - low) / rise[cell, part])
        stays = (change > PERSISTS) & (change < 1 / PERSISTS)
        cell, part, share, low, high = (array[stays] for array in (cell, part, share, low, high))
    return Jumps(values, cell, part, share)


def is_layered(values: Array, axis: int) -> bool:
    """Whether an array of node values is positive, and rough along the axis. NaN stands for masked nodes."""
    if values.shape[axis] < 3 or (values <= 0).any():
        return False
    first, second = (np.nan_to_num(np.abs(np.diff(values, order, axis))).max() for order in (1, 2))
    return bool(second > ROUGH * first > 0)
