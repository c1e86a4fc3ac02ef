"""The same fit on a coarser grid, where its early stages cost little."""

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Axis, Grid
from pilr.bases.points import as_matrix
from pilr.discrete.accuracy import on_basis
from pilr.discrete.quantities import FieldRows
from pilr.inference.measurements import Measurement
from pilr.inference.objective import Estimate, Objective
from pilr.linalg.matrices import csr

#: An axis keeps at least this many steps, which carry about three waves.
LEAST_STEPS = 12
#: A twin is worth making if it has under this share of the nodes.
WORTHWHILE = 0.6


def _thinned(axis: Axis, factor: float) -> Axis:
    steps = min(axis.steps, max(math.ceil(axis.steps / factor), LEAST_STEPS))
    ends = np.interp(np.linspace(0, axis.steps, steps + 1), np.arange(axis.steps + 1), axis.ends)
    return Axis.from_nodes(ends, axis.periodic, axis.scheme, axis.accuracy)


def coarser(grid: Grid, time: int | None, factor: float) -> Grid:
    """With steps this many times longer. Time follows the least of the other axes, which keeps a scheme stable."""
    axes = {name: _thinned(axis, factor) for name, axis in grid.axis.items()}
    if time is not None and len(axes) > 1:
        name = grid.axes[time]
        least = min(axis.steps / axes[other].steps for other, axis in grid.axis.items() if other != name)
        axes[name] = _thinned(grid.axis[name], least)
    return Grid(interpolation="cubic", mask=None, **axes)


def _rows_on(coarse: Grid, grid: Grid, rows: Matrix) -> Matrix:
    """Rows that read a field at the grid's nodes, as rows that read its interpolant."""
    rows = csr(rows)
    used, columns = np.unique(rows.indices, return_inverse=True)
    index = np.unravel_index(used, grid.shape)
    table = coarse.table({name: axis.nodes[at] for (name, axis), at in zip(grid.axis.items(), index)}, {})
    return csr(sp.csr_array((rows.data, columns, rows.indptr), shape=(rows.shape[0], len(used))) @ as_matrix(table))


def _measured_on(coarse: Grid, grid: Grid, measurement: Measurement) -> Measurement:
    term = measurement.term
    assert isinstance(term, FieldRows)
    rows = _rows_on(coarse, grid, term.matrix) if term.size else sp.csr_array((0, coarse.size))
    moved = measurement._replace(term=FieldRows(rows, term.field, term.fields))
    if measurement.witness is None:
        return moved
    points, sample = measurement.witness
    table = as_matrix(coarse.table(points, {}))
    return moved._replace(witness=(points, sample._replace(term=FieldRows(table, term.field, term.fields))))


class Twin(NamedTuple):
    """An `objective` on a coarse grid, which stands for the `stated` one. Its xi has the same meaning."""

    objective: Objective
    stated: Objective

    def lifted(self, estimate: Estimate) -> Estimate:
        """Interpolated to the stated grid."""
        coarse, grid = self.objective.system.basis, self.stated.system.basis
        assert isinstance(coarse, Grid) and isinstance(grid, Grid)

        def along(values: Array, name: str) -> Array:
            line = Grid(interpolation="cubic", mask=None, **{name: coarse.axis[name]})
            table = as_matrix(line.table({name: grid.axis[name].nodes}, {}))
            return (table @ values.reshape(table.shape[1], -1)).T

        fields = estimate.w.reshape(self.stated.system.fields, -1)
        return estimate._replace(w=np.concatenate([functools.reduce(along, grid.axes, w).ravel() for w in fields]))

    @property
    def words(self) -> str:
        grid = self.objective.system.basis
        assert isinstance(grid, Grid)
        return f"on a grid of {' x '.join(map(str, grid.shape))} nodes"


def twin_of(stated: Objective, factor: float) -> Twin | None:
    """With steps about this many times longer. None if that gains little, or if the problem is tied to its own grid, as
    by a mask or by a parameter that is an array."""
    system = stated.system
    grid = system.basis
    if factor <= 1 or not (isinstance(grid, Grid) and system.is_on_nodes) or grid.mask is not None:
        return None
    coarse = coarser(grid, system.layout.time, factor)
    if coarse.size > WORTHWHILE * grid.size or not all(isinstance(m.term, FieldRows) for m in stated.measurements):
        return None
    try:
        restated = on_basis(system, coarse)
    except ValueError:
        return None
    units = stated.units
    if units.offset is not None:
        units = units._replace(offset=np.repeat(units.offset[:: grid.size], coarse.size))
    measurements = [_measured_on(coarse, grid, measurement) for measurement in stated.measurements]
    return Twin(Objective(restated, measurements, units, stated.family), stated)
