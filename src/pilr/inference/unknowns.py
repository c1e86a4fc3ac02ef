"""Unknown parameters by variable projection.

For given theta the fit is linear in the right-hand sides y - E theta and b - G theta, so one solve for each unknown
reduces a Gauss-Newton step to a small least-squares problem in theta alone.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.optimize

from pilr._types import TINY, Array
from pilr.discrete.unknowns import Unknowns
from pilr.equation import UnknownField
from pilr.inference.objective import Hyperparameters, Linearization
from pilr.inference.scans import minimize
from pilr.linalg.contract import Factor
from pilr.linalg.matrices import apply, dense, rooted, row_norms, svd, triangle

#: If doubling an unknown moves the rows by under this share of their terms, that is rounding, and it has no effect.
NO_EFFECT = 1e-13
#: Exact constraints bind an unknown if no v absorbs this share of its effect. They then weigh this many times the rest,
#: which meets them to ten digits.
BOUND = 1e-6
BINDING = 1e5
#: With unit columns, a step ignores directions under this singular value. Within bounds they are damped by the second.
FLAT_STEP = 1e-9
DAMPING = 1e-8
#: A direction under this singular value is undetermined, and so is an unknown with more than that share in one.
FLAT = 1e-7
INVOLVED = 1e-3
#: The orders of smoothness that are tried for an UnknownField. Its basis is small, so a higher one would gain nothing.
FIELD_ORDERS = (2, 3)
#: Directions of its norm under this share of the largest are the free levels.
FREE_LEVEL = 1e-10
#: A ridge of this share of each column keeps the determinant finite where the data leave a level undetermined.
LEVEL_RIDGE = 1e-12


class Reduced(NamedTuple):
    """Moving theta by delta moves v by delta @ directions, and leaves the objective |R @ (delta, 1)|^2."""

    directions: Array
    R: Array
    G: Array


def reduce(
    problem: Linearization, factor: Factor, hyper: Hyperparameters, w: Array, v: Array, with_data: bool = True
) -> Reduced:
    """The small problem around the solution v of `problem`."""
    design, y, E = problem.data
    penalty = problem.penalty
    G = np.ascontiguousarray(penalty.side(problem.system.sensitivity(w)).T)
    E = np.zeros((len(G), len(y))) if E is None else E
    start = np.abs(problem.system.unknowns.start)
    G[(start > 0) & (row_norms(G) * start < NO_EFFECT * problem.size_of_terms(w))] = 0
    directions = factor.solve(-E, -G) if with_data else problem.solver(hyper.order).prior(hyper.ratio).mean(-G)
    vectors = np.vstack([directions, v])
    misfit = apply(design, vectors)
    misfit[:-1] += E
    misfit *= with_data
    misfit[-1] -= y
    violation = apply(penalty.constraints, vectors)
    violation[:-1] += G
    violation[-1] -= 0 if problem.b is None else problem.b
    smoothness = rooted(problem.system.smoothness_root(hyper.order), vectors)
    parts = [triangle(misfit.T), math.sqrt(hyper.xi) * triangle(smoothness.T)]
    if hyper.nu < math.inf:
        parts.append(math.sqrt(hyper.nu) * triangle(violation.T))
    elif (shares := row_norms(violation[:-1]) / np.maximum(row_norms(G), TINY)).max() > BOUND:
        bound = int(shares.argmax())
        size = float(np.linalg.norm(np.vstack(parts)[:, bound]) / np.linalg.norm(violation[bound])) or 1.0
        parts.insert(0, BINDING * size * triangle(violation.T))
    return Reduced(directions, triangle(np.vstack(parts)), G)


def _normalized(R: Array) -> tuple[Array, Array]:
    sizes = row_norms(R.T)
    sizes[sizes == 0] = 1
    return R / sizes, sizes


def best_move(R: Array, prior: Array, theta: Array, bounds: Array) -> Array:
    """The delta that minimises |R @ (delta, 1)|^2 + |prior @ (theta + delta)|^2 within the bounds."""
    matrix, sizes = _normalized(np.vstack([prior, R[:, :-1]]))
    target = -np.concatenate([prior @ theta, R[:, -1]])
    size = np.linalg.norm(target) or 1.0
    low, high = (bounds - theta) * sizes / size
    move = np.linalg.lstsq(matrix, target / size, rcond=FLAT_STEP)[0]
    if not ((low <= move) & (move <= high)).all():
        damped = np.vstack([matrix, DAMPING * np.eye(len(theta))])
        move = scipy.optimize.lsq_linear(damped, np.pad(target / size, (0, len(theta))), (low, high), "bvls").x
    return np.clip(theta + move * size / sizes, *bounds) - theta


def covariance_root(R: Array, prior: Array) -> tuple[Array, Array]:
    """C with C C' the inverse of the Hessian in theta where it has one, and which unknowns lie outside that."""
    matrix, sizes = _normalized(np.vstack([prior, R[:, :-1]]))
    _, values, right = svd(matrix, full=True)
    rank = np.count_nonzero(values > FLAT)
    return right[:rank].T / values[:rank] / sizes[:, None], np.linalg.norm(right[rank:], axis=0) > INVOLVED


def field_prior(unknowns: Unknowns, R: Array, theta: Array, n: int) -> Array:
    """Rows that penalise the roughness of each UnknownField, weighted by marginal likelihood. Levels stay free."""
    chosen: dict[str, Array] = {}
    fields = {name: spec.basis for name, spec in unknowns.specs.items() if isinstance(spec, UnknownField)}
    at_zero = np.column_stack([R[:, :-1], R[:, -1] - R[:, :-1] @ theta])
    floor = LEVEL_RIDGE * np.diag(row_norms(at_zero.T))
    for name in list(fields) * min(len(fields), 2):  # with several fields, each is tuned again beside the others
        basis = fields[name]
        part = unknowns.slices[name]
        found = []
        for order in FIELD_ORDERS:
            rough = triangle(np.vstack([dense(basis.mean_square_root(a, q)) for a in basis.axes for q in (1, order)]))
            _, values, right = svd(rough)
            values = values[values > FREE_LEVEL * values[0]]
            rows = np.zeros((len(values), unknowns.size + 1))
            rows[:, part] = values[:, None] * right[: len(values)]
            rest = [at_zero, floor, *(block for other, block in chosen.items() if other != name)]
            if not len(values):
                break

            def deviance(xi: float, rows: Array = rows, rest: list[Array] = rest, values: Array = values) -> float:
                logs = 2 * np.log(np.abs(triangle(np.vstack([math.sqrt(xi) * rows, *rest])).diagonal()) + TINY)
                return float(n * logs[-1] + logs[:-1].sum() - np.log(xi * values**2).sum())

            top = float(np.sum(R[:, part] ** 2) / values[-1] ** 2) or 1.0
            xi = minimize(deviance, top, top, math.inf)
            found.append((deviance(xi), math.sqrt(xi) * rows))
        if found:
            chosen[name] = min(found, key=lambda pair: pair[0])[1]
    return np.vstack([np.empty((0, unknowns.size + 1)), *chosen.values()])[:, :-1]
