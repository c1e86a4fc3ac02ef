"""Rows that repeat a reading exactly, as after a bad merge. Left in, they would show a fit that there is no noise.

Replicates at one place may agree by chance, once they are rounded. So rows are copies only if far more of them agree
than their digits and their scatter explain.
"""

from collections.abc import Sequence

import numpy as np
import scipy.special

from pilr import report
from pilr._types import Array
from pilr.errors import AccuracyWarning
from pilr.inference.data.measurements import Column, Readings

#: Where no replicates differ, the noise is taken to be this share of the readings' spread at least. That of one reading
#: may be as little as that share of its value, as under lognormal noise.
LEAST_NOISE = 0.01
RELATIVE_NOISE = 0.05
#: Rows are copies if chance explains under this share of those that agree, and gives as many with that probability.
EXPLAINED = 0.25
CHANCE = 1e-3
#: A value that was read elsewhere too is a level of the instrument, unless this many rows agree and none differs.
MANY = 10
#: Digits are counted up to this many, in up to that many readings. Single precision changes a value by the share.
DIGITS = 6
EXAMINED = 1000
SINGLE = 1.2e-7


def _resolution(values: Array) -> Array:
    """The unit of each reading's last digit, whether they were rounded to decimal places or to significant digits."""
    sizes = np.abs(values)
    leading = 10 ** np.floor(np.log10(np.where(sizes > 0, sizes, sizes.max())))
    some = slice(None, None, len(values) // EXAMINED + 1)
    found = SINGLE * sizes
    for unit in (leading, np.full(len(values), leading.max())):
        steps = sizes[some] / unit[some] * 10.0 ** np.arange(DIGITS)[:, None]
        if (is_whole := (np.abs(steps - np.rint(steps)) <= SINGLE * steps).all(axis=1)).any():
            found = np.maximum(found, unit / 10.0 ** is_whole.argmax())
    return found


def _copies(places: Array, values: Array) -> tuple[Array, Array]:
    """The rows that are copies, and the row before each that it repeats. `places` has a row for each coordinate."""
    order = np.lexsort([values, *places])
    values = values[order]
    is_repeat = (places[:, order[1:]] == places[:, order[:-1]]).all(axis=0)
    gaps = np.diff(values)[is_repeat]
    later = np.flatnonzero(is_repeat) + 1
    is_tie = gaps == 0
    is_first = np.append(True, ~is_repeat | (np.diff(values) != 0))
    levels, counts = np.unique(values[is_first], return_counts=True)
    unit = _resolution(values)[later]
    scatter = LEAST_NOISE * np.abs(values - values.mean()).mean()
    if not is_tie.all():
        unit, scatter = np.maximum(unit, np.diff(levels).min()), np.median(gaps[~is_tie])
    noise = np.minimum(scatter, RELATIVE_NOISE * np.abs(values[later]))
    chances = np.divide(unit, noise, out=np.ones(len(later)), where=unit < noise)
    if not (is_tie.all() and len(later) >= MANY):
        chances[counts[levels.searchsorted(values[later])] > 1] = 1
    is_telling = chances < 1
    ties, expected = np.count_nonzero(is_tie & is_telling), chances[is_telling].sum()
    if not ties or expected > EXPLAINED * ties or scipy.special.gammainc(ties, expected) > CHANCE:
        return order[:0], order[:0]
    chosen = later[is_tie & (is_telling | is_tie.all())]
    return order[chosen], order[chosen - 1]


def _may_repeat(places: Array, values: Array) -> bool:
    """A quick screen: equal rows have equal mixtures. Whole numbers are counts, which agree by their nature."""
    mixed = np.sort(sum((np.cos(k) * x for k, x in enumerate(places, 1)), values))
    return bool((mixed[1:] == mixed[:-1]).any() and (values != np.rint(values)).any())


def without_copies(data: Readings, columns: Sequence[Column], run: Array | None) -> Readings:
    """With NaN in place of each copy, and a warning that names them. `run` numbers the run of each row."""
    kept = list(data.columns)
    for k, column in enumerate(columns):
        rows = np.flatnonzero(data.is_read(k))
        coordinates = [x for axis, x in data.points.items() if axis not in getattr(column.quantity, "spanned", ())]
        places = np.array([x[rows] for x in [*coordinates, *([] if run is None else [run])]] or [0 * rows], float)
        if column.noise == "poisson" or not _may_repeat(places, kept[k][rows]):
            continue
        copies, originals = _copies(places, kept[k][rows])
        if len(copies):
            kept[k] = kept[k].copy()
            kept[k][rows[copies]] = np.nan
            report.warn(
                f"{len(copies)} of {len(rows)} readings of {column.name!r} are exact copies of others at the same "
                f"place (first: row {rows[copies.min()]} repeats row {rows[originals[copies.argmin()]]}), and were "
                "merged with them. Drop the duplicates, or use sample_weight to make a reading count more",
                AccuracyWarning,
            )
    return data._replace(columns=kept)
