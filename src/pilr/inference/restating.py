"""A finished fit stated again, on another grid or with other parameters, and solved from a start nearby."""

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Points, as_matrix
from pilr.discrete.system import System
from pilr.discrete.terms.quantities import FieldRows
from pilr.inference.data.measurements import Measurement
from pilr.inference.objective import Objective
from pilr.linalg.matrices import csr


def _interpolated_places(grid: Grid, measurement: Measurement) -> Points:
    """Interpolation reproduces the coordinates themselves, once those of a ring are unwrapped."""
    assert isinstance(measurement.term, FieldRows)
    rows = csr(measurement.term.matrix)
    row = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr))
    points = {}
    for (name, axis), nodes in zip(grid.axis.items(), grid.nodes.T):
        heaviest = nodes[np.ravel(rows.argmax(axis=1))]
        offsets: Array = nodes[rows.indices] - heaviest[row]
        if axis.periodic:
            length = axis.stop - axis.start
            offsets = (offsets + length / 2) % length - length / 2
        x = heaviest + np.bincount(row, rows.data * offsets, len(heaviest))
        points[name] = x if axis.periodic else np.clip(x, axis.start, axis.stop)
    return points


def places_on(grid: Grid, measurement: Measurement) -> Points:
    """Those of all the readings. A saved or a long measurement of a field keeps only its rows, which tell them."""
    if measurement.witness and len(measurement.witness[1].values) >= len(measurement.values):
        return measurement.witness[0]
    return _interpolated_places(grid, measurement)


def witnessed(objective: Objective) -> Objective:
    """With the places of the readings restored, where they were not saved and a grid tells them."""
    if not isinstance(grid := objective.system.basis, Grid):
        return objective
    return objective.changed(
        measurements=[
            one._replace(witness=(places_on(grid, one), one)) if one.summary.n and not one.witness else one
            for one in objective.measurements
        ]
    )


def moved(measurement: Measurement, before: System, after: System) -> Measurement:
    """The same readings, predicted by another system. If its basis is another, both are grids."""
    if measurement.quantity is not None:
        return measurement.on(after)
    if after.basis is before.basis:
        return measurement
    assert isinstance(before.basis, Grid)
    field = measurement.field or 0
    if not measurement.summary.n:
        return measurement._replace(term=FieldRows(csr(np.empty((0, after.basis.size))), field, after.fields))
    points = places_on(before.basis, measurement)
    if measurement.witness and points is measurement.witness[0]:  # its own rows may have been merged
        measurement = measurement._replace(values=measurement.witness[1].values, noise=measurement.witness[1].noise)
    term = FieldRows(as_matrix(after.basis.table(points, {})), field, after.fields)
    other = measurement._replace(term=term, witness=None)
    return other._replace(witness=(points, other))


def restated(objective: Objective, system: System, measurements: list[Measurement] | None = None) -> Objective:
    """The objective under another system, with the same weights. Its measurements may be replaced too."""
    before = objective.system
    units = objective.units
    if system.basis is not before.basis:
        units = units.regridded(before.basis.size, system.basis.size)
    readings = [moved(one, before, system) for one in measurements or objective.measurements]
    return Objective(system, readings, units, objective.family).changed(modes=objective.modes, ridge=objective.ridge)
