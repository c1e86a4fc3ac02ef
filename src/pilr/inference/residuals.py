"""Whether the residuals of near neighbours correlate, as they do where a fit misses a shape in its data."""

from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases import Basis
from pilr.bases.points import Points
from pilr.inference.data.measurements import WITNESSES
from pilr.inference.objective import Estimate, Objective

#: Each reading is compared with its nearest two, if there are enough for a standard error to mean anything.
NEIGHBOURS = 2
LEAST_READINGS = 8
#: Places are rounded to these digits, so that the units of an axis cannot break a tie between neighbours.
PLACE_DIGITS = 12


class Correlation(NamedTuple):
    size: float
    score: float  # in standard errors


def _neighbours(places: Array) -> Array:
    """Pairs of rows, each once."""
    if places.shape[1] == 1:
        order = np.argsort(places[:, 0], kind="stable")
        return np.array([order[:-1], order[1:]])
    from scipy.spatial import KDTree  # slow to import

    count = len(places)
    near = KDTree(places).query(places.round(PLACE_DIGITS), NEIGHBOURS + 1)[1]
    own = np.arange(count)[:, None]
    return np.array(np.divmod(np.unique((np.minimum(own, near) * count + np.maximum(own, near))[near != own]), count))


def correlation(basis: Basis, points: Points, residuals: Array) -> Correlation | None:
    """None if the residuals vanish."""
    residuals = residuals / (np.abs(residuals).max() or 1)
    places = np.column_stack([(points[axis] - low) / (high - low) for axis, (low, high) in basis.domain.items()])
    products = residuals[_neighbours(places)].prod(axis=0)
    if spread := float(np.linalg.norm(products)):
        return Correlation(float(products.mean() / np.mean(residuals**2)), float(products.sum()) / spread)
    return None


def correlations(objective: Objective, estimate: Estimate) -> list[Correlation]:
    """One for each measurement that has enough readings."""
    system = objective.system
    found = []
    for points, witness in filter(None, (measurement.witness for measurement in objective.measurements)):
        if len(witness.values) < LEAST_READINGS:
            continue
        some = slice(None, None, -(-len(witness.values) // WITNESSES))
        residuals = witness.residuals(system.unknowns, estimate.w, estimate.theta)[some]
        found.append(correlation(system.basis, {axis: x[some] for axis, x in points.items()}, residuals))
    return list(filter(None, found))


def highest_score(objective: Objective, estimate: Estimate) -> float:
    return max((one.score for one in correlations(objective, estimate)), default=0.0)
