"""Many readings of one cell as one reading, at their centroid and with their whole weight.

A pilot fit takes out the curvature across each bin: its reading is the pilot's value at the centroid, plus the mean of
its residuals. The squares of those about that mean are kept, and tell the noise.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Points
from pilr.inference.data.cells import numbered
from pilr.inference.data.measurements import Column, Readings, Summary

#: Cells are split until there are this many. Readings are binned if they are that many times as many as their bins, and
#: more than that.
LEAST_BINS = 8000
FEWER = 3
LEAST_READINGS = 20_000


class _Column(NamedTuple):
    """The `rows` at which it was read, with their weights and the bin of each; and each bin's run and weight."""

    rows: Array
    weights: Array
    bins: Array
    runs: Array
    totals: Array

    def mean(self, values: Array) -> Array:
        return np.bincount(self.bins, self.weights * values) / self.totals


class Binned(NamedTuple):
    """The `readings` of the bins, and the number of each one's `run`. For each run and column, they stand for so many
    readings, and leave out residuals whose norms are the `rests`, under weights that add up to 1. The `summaries`
    are those of each column's own readings."""

    readings: Readings
    run: Array
    counts: Array | None = None
    rests: Array | None = None
    summaries: Sequence[Summary] = ()


class Bins:
    def __init__(self, grid: Grid, data: Readings, run: Array) -> None:
        self.data, self.run = data, run
        split = math.ceil((LEAST_BINS / (run.max() + 1) / math.prod(grid.shape)) ** (1 / len(grid.axes)))
        positions = {name: axis.position(data.points[name]) for name, axis in grid.axis.items()}
        keys = run.astype(np.int64)
        for name, axis in grid.axis.items():
            positions[name] = positions[name] % axis.size if axis.periodic else positions[name]
            keys = keys * (split * axis.steps + 1) + (split * positions[name]).astype(np.int64)
        self.columns, self.centroids = list[_Column](), list[Points]()
        for rows in map(np.flatnonzero, map(data.is_read, range(len(data.columns)))):
            weights = np.ones(len(rows)) if data.weights is None else data.weights[rows]
            bins = numbered(keys[rows])
            runs = np.zeros(bins.max(initial=-1) + 1, int)
            runs[bins] = run[rows]
            self.columns.append(own := _Column(rows, weights, bins, runs, np.bincount(bins, weights)))
            self.centroids.append(
                {
                    name: np.interp(own.mean(positions[name][rows]), np.arange(axis.steps + 1), axis.ends)
                    for name, axis in grid.axis.items()
                }
            )

    @classmethod
    def of(cls, grid: Grid, columns: Sequence[Column], data: Readings, run: Array) -> "Bins | None":
        """None unless they pay. Only Gaussian noise can be averaged."""
        if len(run) < LEAST_READINGS or any(column.noise != "gaussian" for column in columns):
            return None
        bins = cls(grid, data, run)
        return bins if sum(len(one.rows) - FEWER * len(one.runs) for one in bins.columns) > 0 else None

    def _binned(self, values: Sequence[Array]) -> Binned:
        """Each column has rows of its own."""
        points = {name: np.concatenate([own[name] for own in self.centroids]) for name in self.data.points}
        owner = np.repeat(np.arange(len(values)), list(map(len, values)))
        columns = [np.where(owner == c, np.concatenate(values), np.nan) for c in range(len(values))]
        weights, runs = (np.concatenate(part) for part in zip(*((one.totals, one.runs) for one in self.columns)))
        return Binned(Readings(points, columns, weights), runs)

    def means(self) -> Binned:
        """For the pilot."""
        return self._binned([one.mean(y[one.rows]) for one, y in zip(self.columns, self.data.columns)])

    def corrected(self, pilot: Callable[[int, Points, Array], Array]) -> Binned:
        """pilot(column, points, the run of each) predicts."""
        values, counts, rests, runs = [], [], [], self.run.max() + 1
        total = sum(one.totals.sum() for one in self.columns)
        for c, (one, centroids) in enumerate(zip(self.columns, self.centroids)):
            own = self.run[one.rows]
            residuals = self.data.columns[c][one.rows] - pilot(
                c, {name: x[one.rows] for name, x in self.data.points.items()}, own
            )
            means = one.mean(residuals)
            values.append(pilot(c, centroids, one.runs) + means)
            counts.append(np.bincount(own, minlength=runs))
            unit = np.abs(residuals).max(initial=0) or 1.0
            squares = np.bincount(own, one.weights / total * ((residuals - means[one.bins]) / unit) ** 2, runs)
            rests.append(unit * np.sqrt(squares))
        summaries = [Summary.of(self.data.of_column(c), total) for c in range(len(values))]
        return Binned(*self._binned(values)[:2], np.transpose(counts), np.transpose(rests), summaries)
