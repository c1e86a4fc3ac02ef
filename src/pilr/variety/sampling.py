"""Points on a variety: the nearest one, and random ones."""

import math

import joblib
import numpy as np
import scipy.sparse as sp

from pilr._types import Array
from pilr.bases import Grid
from pilr.linalg.matrices import reciprocal, row_norms, times
from pilr.linalg.penalty import Penalty
from pilr.linalg.route import Prior
from pilr.linalg.solver import Solver, require_consistent
from pilr.variety.penalty import Linearized
from pilr.variety.system import System, smoothness_root

#: A point counts as on the variety when no residual exceeds this share of its row's terms.
ON_VARIETY = 1e-8


def _tangent(system: System, w: Array | None) -> tuple[Linearized, Prior]:
    penalty = Linearized(system, 0, w)
    return penalty, Solver(None, penalty).prior(math.inf)


def restore(system: System, w: Array) -> Array | None:
    """A point of a nonlinear variety near w, by damped Newton steps of least norm; None if they fail."""
    for _ in range(40):
        residual = system.residual(w)
        if not (np.isfinite(residual).all() and all(np.isfinite(f).all() for b in system.blocks for f in b.factors(w))):
            return None
        penalty, prior = _tangent(system, w)
        (step,) = prior.mean(-penalty.side(residual)[None])
        if np.abs(step).max() <= 1e-13 * np.abs(w).max():
            break
        rows = reciprocal(row_norms(penalty.constraints))
        size = np.linalg.norm(rows * penalty.side(residual))
        for length in 0.5 ** np.arange(12):
            with np.errstate(all="ignore"):
                if np.linalg.norm(rows * penalty.side(system.residual(w + length * step))) < (1 - length / 4) * size:
                    w = w + length * step
                    break
        else:
            break
    return w if system.violation(w) <= ON_VARIETY else None


def _project_linear(system: System, points: Array) -> Array:
    penalty, prior = _tangent(system, None)
    points = prior.inverse(points)
    if (b := system.rhs()) is not None:
        b = penalty.side(b)[None]
        mean = prior.mean(b)
        require_consistent(penalty.constraints, mean, b, penalty.magnitude())
        points += mean
    return points


def _nearest(system: System, target: Array) -> tuple[Array, bool]:
    """Slides along the variety while that brings it closer. Also says whether it came to rest."""
    w = restore(system, target)
    if w is None:
        raise ValueError("Newton's method found no point of the variety near w; start nearer to a solution")
    length = 1.0
    for _ in range(200):
        (step,), distance = _tangent(system, w)[1].inverse((target - w)[None]), np.linalg.norm(target - w)
        if np.linalg.norm(step) <= max(1e-7 * distance, 1e-13 * np.linalg.norm(w)):
            return w, True
        while (trial := restore(system, w + length * step)) is None or np.linalg.norm(target - trial) >= distance:
            if (length := length / 2) < 1e-3:
                return w, bool(np.linalg.norm(step) <= 1e-5 * distance)
        w, length = trial, min(1.5 * length, 1.0)
    return w, False


def project(system: System, points: Array) -> tuple[Array, bool]:
    if system.is_linear:
        return _project_linear(system, points), True
    found = [_nearest(system, w) for w in points]
    return np.array([w for w, _ in found]), all(settled for _, settled in found)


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
                    sum(size * np.cos(k * angle + rng.uniform(0, 2 * math.pi)) for k, size in enumerate((1, 1, 0.4)))
                )
            field += basis.flatten(math.prod(waves))
        return (fields * (math.sqrt(basis.size) / row_norms(fields))[:, None]).reshape(count, -1)
    plain = Penalty(sp.csr_array((0, basis.size)) if basis.is_local else np.empty((0, basis.size)))
    plain.root, plain.floor = smoothness_root(basis, 2), 1e-300
    noise = rng.standard_normal((count * system.fields, plain.root.shape[0]))
    values = basis.mean_square_root(None, 0)
    noise[:, : values.shape[0]] *= 0.05  # or the constant and linear parts would drown the rest
    fields = Solver(None, plain).prior(0.0).inverse(times(noise, plain.root))
    return (fields / np.linalg.norm(values @ fields.T, axis=0)[:, None]).reshape(count, -1)


def _point_near(system: System, field: Array) -> Array:
    constant = system.basis.constant()
    level = np.zeros(system.width) if constant is None else np.tile(constant, system.fields)
    # Smaller fields are closer to linear, and positive ones suit roots and logarithms.
    for size, shift in ((1, 0), (0.2, 1), (0.2, 0), (0.02, 0.1), (0.01, 0), (2, 10), (1e-4, 0)):
        if (w := restore(system, size * field + shift * level)) is not None:
            return w
    raise ValueError(
        "found no point on the variety from random starts; it may be empty or far from fields of size 1. "
        "Use fewer trials, or give dimension(at=...) a solution"
    )


def sample(system: System, count: int, rng: np.random.Generator, n_jobs: int | None) -> Array:
    if system.is_linear:
        return _project_linear(system, rng.standard_normal((count, system.width)))
    tasks = [joblib.delayed(_point_near)(system, field) for field in smooth_fields(system, count, rng)]
    return np.array(joblib.Parallel(n_jobs)(tasks))
