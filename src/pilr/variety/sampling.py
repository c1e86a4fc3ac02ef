"""Random points of a variety, and the random smooth fields from which they start."""

import math

import joblib
import numpy as np
import scipy.sparse as sp

from pilr._types import TINY, Array
from pilr.bases import Grid
from pilr.discrete.system import System, smoothness_root
from pilr.linalg.matrices import row_norms, times
from pilr.linalg.penalty import Penalty
from pilr.linalg.solver import Solver
from pilr.variety.free_values import FreeValues, free_values
from pilr.variety.projection import project, restore

#: The sizes of the waves of 0, 1 and 2 periods along each axis of a grid, which any grid resolves.
WAVES = (1, 1, 0.4)
#: On other bases the draw's values count this much beside its curvature, or its linear part would drown the rest.
VALUE_SHARE = 0.05
#: The sizes and levels of the starts, in turn. Smaller fields are closer to linear, and positive ones suit roots and
#: logarithms.
STARTS = ((1, 0), (0.2, 1), (0.2, 0), (0.02, 0.1), (0.01, 0), (2, 10), (1e-4, 0))


def smooth_fields(system: System, count: int, rng: np.random.Generator) -> Array:
    """Random smooth functions, each field with a root mean square of 1."""
    basis = system.basis
    if isinstance(basis, Grid):  # no solve is needed where coefficients are values
        fields = np.zeros((count * system.fields, basis.size))
        for field in [*fields, *fields]:
            waves = []
            for name, x in basis.mesh().items():
                angle = 2 * math.pi * (x - basis.domain[name][0]) / np.ptp(basis.domain[name])
                waves.append(
                    sum(size * np.cos(k * angle + rng.uniform(0, 2 * math.pi)) for k, size in enumerate(WAVES))
                )
            field += basis.flatten(math.prod(waves))
        return (fields * (math.sqrt(basis.size) / row_norms(fields))[:, None]).reshape(count, -1)
    plain = Penalty(sp.csr_array((0, basis.size)) if basis.is_local else np.empty((0, basis.size)))
    plain.root = smoothness_root(basis, 2)
    plain.floor = TINY
    noise = rng.standard_normal((count * system.fields, plain.root.shape[0]))
    values = basis.mean_square_root(None, 0)
    noise[:, : values.shape[0]] *= VALUE_SHARE
    fields = Solver(None, plain).prior(0.0).inverse(times(noise, plain.root))
    return (fields / np.linalg.norm(values @ fields.T, axis=0)[:, None]).reshape(count, -1)


def _point_near(system: System, field: Array, free: FreeValues | None) -> Array:
    """By stepping from the field's free values if that serves, and otherwise by Newton's method on all the rows."""
    constant = system.basis.constant()
    level = np.zeros(system.width) if constant is None else np.tile(constant, system.fields)
    starts = np.array(STARTS) @ np.array([field, level])
    if free is not None and (w := free.point(starts)) is not None:
        return w
    for start in starts:
        if (w := restore(system, start)) is not None:
            return w
    raise ValueError(
        "found no point on the variety from random starts; it may be empty or far from fields of size 1. "
        "Use fewer trials, or give dimension(at=...) a solution"
    )


def sample(system: System, count: int, rng: np.random.Generator, n_jobs: int | None) -> Array:
    if system.is_linear:
        return project(system, rng.standard_normal((count, system.width)))[0]
    free = free_values(system)
    tasks = [joblib.delayed(_point_near)(system, field, free) for field in smooth_fields(system, count, rng)]
    return np.array(joblib.Parallel(n_jobs)(tasks))
