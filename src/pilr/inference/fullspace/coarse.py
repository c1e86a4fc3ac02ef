"""The same fit on a coarser grid, where the search from a smooth curve costs little."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Axis, Grid
from pilr.bases.points import Local, Points, as_matrix
from pilr.discrete.grid.regridding import on_grid
from pilr.discrete.system import System
from pilr.discrete.terms.quantities import FieldRows
from pilr.forward.grids import coarse_mask, sampled, thinned
from pilr.inference.data.measurements import Measurement
from pilr.inference.objective import Estimate, Objective
from pilr.linalg.matrices import csr

#: An axis keeps at least this many steps, which carry about two waves.
LEAST_STEPS = 8
#: It is worth making if it has under this share of the nodes.
WORTHWHILE = 0.6


def _thinned(axis: Axis, factor: float) -> Axis:
    return thinned(axis, max(math.ceil(axis.steps / factor), LEAST_STEPS))


class Coarsening:
    """A `coarse` grid with steps `factor` times longer. Time follows the least of the other axes, which keeps a scheme
    stable. Outside a mask, a coarse field has its nearest value."""

    def __init__(self, grid: Grid, time: int | None, factor: float) -> None:
        self.grid = grid
        axes = {name: _thinned(axis, factor) for name, axis in grid.axis.items()}
        if time is not None and len(axes) > 1:
            name = grid.axes[time]
            least = min(axis.steps / axes[other].steps for other, axis in grid.axis.items() if other != name)
            axes[name] = _thinned(grid.axis[name], least)
        self.whole = self.coarse = Grid(interpolation="cubic", mask=None, **axes)
        self.nearest = np.arange(self.whole.size)
        if (mask := coarse_mask(grid, axes)) is not None:
            from scipy.ndimage import distance_transform_edt  # slow to import

            self.coarse = Grid(interpolation="cubic", mask=mask, **axes)
            nodes = distance_transform_edt(~mask, return_distances=False, return_indices=True)
            self.nearest = (np.cumsum(mask) - 1)[np.ravel_multi_index(nodes, mask.shape)].ravel()

    def table(self, points: Points) -> Matrix:
        """From a coarse field to its values at the points."""
        table = self.whole.table(points, {})
        return as_matrix(Local(self.nearest[table.columns], table.values, self.coarse.size))

    def lifted(self, w: Array) -> Array:
        """A coarse field at the nodes of the grid."""
        values = w[self.nearest]
        for name, axis in self.grid.axis.items():
            line = Grid(interpolation="cubic", mask=None, **{name: self.whole.axis[name]})
            values = (as_matrix(line.table({name: axis.nodes}, {})) @ values.reshape(line.size, -1)).T
        return self.grid.flatten(values.reshape(self.grid.shape))

    def rows(self, rows: Matrix) -> Matrix:
        """Rows that read a field on the grid, as rows that read a coarse one."""
        grid = self.grid
        if not (rows := csr(rows)).nnz:
            return sp.csr_array((rows.shape[0], self.coarse.size))
        used, columns = np.unique(rows.indices, return_inverse=True)
        index = np.unravel_index(used if grid.mask is None else np.flatnonzero(grid.mask)[used], grid.shape)
        table = self.table({name: axis.nodes[at] for (name, axis), at in zip(grid.axis.items(), index)})
        return csr(sp.csr_array((rows.data, columns, rows.indptr), shape=(rows.shape[0], len(used))) @ table)

    def measurement(self, measurement: Measurement, system: System) -> Measurement:
        if measurement.quantity is not None:
            return measurement.on(system)
        term = measurement.term
        assert isinstance(term, FieldRows)
        moved = measurement._replace(term=FieldRows(self.rows(term.matrix), term.field, term.fields))
        if measurement.witness is None:
            return moved
        points, sample = measurement.witness
        sample = sample._replace(term=FieldRows(self.table(points), term.field, term.fields))
        return moved._replace(witness=(points, sample))

    def system(self, system: System) -> System:
        return on_grid(system, self.coarse, lambda _, values: sampled(values, self.grid, self.coarse.axis))


class CoarseProblem(NamedTuple):
    """An `objective` on a coarse grid, which stands for the stated one. Its xi has the same meaning."""

    objective: Objective
    coarsening: Coarsening

    def lifted(self, estimate: Estimate) -> Estimate:
        """Interpolated to the stated grid."""
        fields = estimate.w.reshape(self.objective.system.fields, -1)
        return estimate._replace(w=np.concatenate([self.coarsening.lifted(w) for w in fields]))

    @property
    def words(self) -> str:
        return f"on a grid of {' x '.join(map(str, self.coarsening.coarse.shape))} nodes"


def coarse_problem(stated: Objective, factor: float) -> CoarseProblem | None:
    """With steps about this many times longer. None if that gains little, or if the problem is tied to its own grid, as
    by a condition on listed nodes."""
    system = stated.system
    grid = system.basis
    is_read = all(isinstance(m.term, FieldRows) or m.quantity for m in stated.measurements)
    if factor <= 1 or not (isinstance(grid, Grid) and system.is_on_nodes and is_read):
        return None
    try:
        coarsening = Coarsening(grid, system.layout.time, factor)
        if coarsening.coarse.size > WORTHWHILE * grid.size:
            return None
        restated = coarsening.system(system)
        measurements = [coarsening.measurement(measurement, restated) for measurement in stated.measurements]
    except ValueError:
        return None
    units = stated.units.regridded(grid.size, coarsening.coarse.size)
    return CoarseProblem(Objective(restated, measurements, units, stated.family), coarsening)
