"""Unknown parameters by variable projection.

For given theta the fit is linear in the right-hand sides y - E theta and b - G theta, so one solve for each unknown
reduces a Gauss-Newton step to a small least-squares problem in theta alone.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from pilr._types import TINY, Array
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.equation import UnknownField
from pilr.inference.fullspace.scalar_search import minimize
from pilr.inference.objective import Estimate, Hyperparameters, Linearization
from pilr.linalg.contract import Factor
from pilr.linalg.decompositions import DEPENDENT, span, svd, triangle
from pilr.linalg.matrices import apply, dense, is_extreme, power_of_two, rooted, row_norms

#: If doubling an unknown moves the rows by under this share of their terms, that is rounding, and it has no effect.
NO_EFFECT = 1e-13
#: Free values absorb an unknown if the data see under this share of what it does to the fields, and of their own size.
ABSORBED = 1e-9
#: Exact constraints bind an unknown if no v absorbs this share of its effect. They then weigh this many times the rest,
#: which meets them to ten digits.
BOUND = 1e-6
BINDING = 1e5
#: With unit columns, a step ignores directions under this singular value. Within bounds they are damped by the second.
FLAT_STEP = 1e-9
DAMPING = 1e-8
#: Moving an Unknown by this many times its size costs a step as much as one reading's variance (Levenberg-Marquardt).
REACH = 3
#: An unknown is undetermined if it has more than this share in a direction along which the columns are dependent.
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


def _sensitivities(problem: Linearization, w: Array, extra: tuple[Array, Array | None] | None) -> tuple[Array, Array]:
    """Of the constraints and of the data, with a row for each unknown and then the extra ones."""
    rows = len(problem.data.y)
    start = np.abs(problem.system.unknowns.start)
    G = np.ascontiguousarray(problem.penalty.side(problem.system.sensitivity(w)).T)
    if len(G):
        G[(start > 0) & (row_norms(G) * start < NO_EFFECT * problem.size_of_terms(w))] = 0
    E = np.zeros((len(G), rows)) if problem.data.sensitivity is None else problem.data.sensitivity
    if extra is None:
        return G, E
    more = np.zeros((len(extra[0]), rows)) if extra[1] is None else extra[1]
    return np.vstack([G, problem.penalty.side(extra[0].T).T]), np.vstack([E, more])


def reduce(
    problem: Linearization,
    factor: Factor,
    hyper: Hyperparameters,
    w: Array,
    v: Array,
    with_data: bool = True,
    extra: tuple[Array, Array | None] | None = None,
) -> Reduced:
    """The small problem around the solution v of `problem`. `extra` has the sensitivities of more unknowns, in the
    constraints and perhaps in the data."""
    design, y, _ = problem.data
    G, E = _sensitivities(problem, w, extra)
    sizes = np.hypot(row_norms(G), row_norms(E))
    units = np.append(np.where(is_extreme(sizes), power_of_two(sizes), 1), 1)[:, None]  # the solves form squares
    G, E = (G / units[:-1], E / units[:-1]) if (units != 1).any() else (G, E)
    sides = np.vstack([-G, np.zeros(G.shape[1]) if problem.b is None else problem.b])
    prior = problem.solver(hyper.order).prior(hyper.ratio)
    directions = factor.solve(-E, sides[:-1]) if with_data else prior.mean(sides[:-1])
    vectors = np.vstack([directions, v])
    misfit = apply(design, vectors)
    misfit[:-1] += E
    count = len(problem.system.theta)
    effects = row_norms(misfit[:count]) / ABSORBED
    reach = np.maximum(np.abs(problem.system.theta), np.abs(problem.system.unknowns.start)) * units[:count, 0]
    is_absorbed = (effects * math.sqrt(len(v)) < row_norms(directions[:count])) & (
        effects * reach < problem.objective.size
    )
    misfit[:count][is_absorbed] = 0
    misfit *= with_data
    misfit[-1] -= y
    violation = apply(problem.penalty.constraints, vectors) - sides
    left = violation
    if hyper.is_centred and with_data:
        means = prior.mean(sides)
        vectors, left = vectors - means, violation - (apply(problem.penalty.constraints, means) - sides)
    parts = [triangle(misfit.T)]
    if hyper.xi:
        parts.append(math.sqrt(hyper.xi) * triangle(rooted(problem.system.smoothness_root(hyper.order), vectors).T))
    shares = (row_norms(violation[:-1]) / np.maximum(row_norms(G), TINY))[: problem.system.unknowns.size]
    for j in np.flatnonzero(shares > BOUND):  # the data may move v far more than the constraints do
        rounding = NO_EFFECT * problem.size_of_terms(problem.objective.units.stretch(directions[j]))
        shares[j] *= G[j].any() and np.linalg.norm(violation[j]) > rounding
    if hyper.nu < math.inf:
        parts.append(math.sqrt(hyper.nu) * triangle(left.T))
    elif shares.max(initial=0) > BOUND:
        bound = int(shares.argmax())
        size = float(np.linalg.norm(np.vstack(parts)[:, bound]) / np.linalg.norm(violation[bound])) or 1.0
        parts.insert(0, BINDING * size * triangle(violation.T))
    R = triangle(np.vstack(parts))
    R = np.pad(R, ((0, len(sides) - len(R)), (0, 0)))
    if (units != 1).any():
        directions, R, G = directions * units[:-1], R * units.T, G * units[:-1]
    return Reduced(directions, R, G)


def _normalized(R: Array) -> tuple[Array, Array]:
    sizes = row_norms(R.T)
    sizes[sizes == 0] = 1
    return R / sizes, sizes


def solution(A: Array, b: Array) -> Array:
    """The x of least |Ax - b|, which leaves undetermined directions alone."""
    matrix, sizes = _normalized(A)
    return np.linalg.lstsq(matrix, b, rcond=DEPENDENT)[0] / sizes


def _bounded_step(R: Array, theta: Array, bounds: Array) -> Array:
    """The delta of least |R @ (delta, 1)| within the bounds."""
    matrix, sizes = _normalized(R[:, :-1])
    size = np.linalg.norm(R[:, -1]) or 1.0
    low, high = (bounds - theta) * sizes / size
    is_held = low == high
    matrix = matrix * ~is_held
    low, high = np.where(is_held, [[-math.inf], [math.inf]], (low, high))
    move = np.linalg.lstsq(matrix, -R[:, -1] / size, rcond=FLAT_STEP)[0]
    if not ((low <= move) & (move <= high)).all():
        damped = np.vstack([matrix, DAMPING * np.eye(len(theta))])
        move = scipy.optimize.lsq_linear(damped, np.pad(-R[:, -1] / size, (0, len(theta))), (low, high), "bvls").x
    return np.clip(theta + move * size / sizes, *bounds) - theta


def _shifted(R: Array, move: Array) -> Array:
    return np.column_stack([R[:, :-1], R @ np.append(move, 1)])


def _diagonal_rows(values: Array) -> Array:
    return np.pad(np.diag(values), ((0, 0), (0, 1)))[values > 0]


class Joint(NamedTuple):
    """The small problems of all the runs, whose unknowns are at the `thetas`, and the `common` rows that count once.
    Each run's own unknowns are eliminated, so the cost is linear in the number of runs."""

    triangles: Sequence[Array]
    common: Array
    specs: Sequence[Unknowns]
    thetas: Array
    is_shared: Array

    def shared(self, follows: Array | None = None) -> Array:
        """The rows in the shared unknowns. Each run's own follow those: all of them, or the ones in its row."""
        blocks = [self.common]
        for R, is_own in zip(self.triangles, [~self.is_shared] * len(self.thetas) if follows is None else follows):
            own = span(R[:, :-1][:, is_own]) if is_own.any() else R[:, :0]
            rest = R - own @ (own.T @ R)
            is_left = np.abs(rest).sum(axis=0) > DEPENDENT * np.abs(R).sum(axis=0)  # or its own absorb it
            blocks.append(rest * np.append(self.is_shared & is_left[:-1], 1))
        return np.vstack(blocks) if len(self.thetas) == 1 else triangle(np.vstack(blocks))

    def best_moves(self, n: int, reach: float = REACH) -> Array:
        """For each run, within the bounds, and damped where n readings barely determine an unknown. One of a run's own
        that meets its bound no longer follows the shared ones."""
        specs, is_shared = self.specs[0], self.is_shared
        noise = math.hypot(*(R[-1, -1] for R in self.triangles)) / math.sqrt(n)
        sizes = np.maximum(np.abs(self.thetas), np.abs(specs.start)) * specs.is_number
        damping = noise / reach / np.where(sizes, sizes, np.inf)
        triangles = [np.vstack([R, _diagonal_rows(own * ~is_shared)]) for R, own in zip(self.triangles, damping)]
        damped = self._replace(common=np.vstack([self.common, _diagonal_rows(damping[0] * is_shared)]))
        moves, follows = np.zeros(self.thetas.shape), np.tile(~is_shared, (len(triangles), 1))
        while True:
            stopped = [_shifted(R, move) for R, move in zip(triangles, moves * ~(follows | is_shared))]
            rows = damped._replace(triangles=stopped).shared(follows)
            moves[:] = _bounded_step(rows, self.thetas[0], np.where(is_shared, specs.bounds, self.thetas[0]))
            if is_shared.all():
                return moves
            for R, own, theta, move in zip(triangles, self.specs, self.thetas, moves):
                move += _bounded_step(_shifted(R, move), theta, np.where(is_shared, theta, own.bounds))
            is_stopped = follows & [own.is_at_bound(at) for own, at in zip(self.specs, self.thetas + moves)]
            if not is_stopped.any():
                return moves
            follows &= ~is_stopped

    def roots(self) -> Iterator[tuple[Array, Array, Array]]:
        """For each run: C with C C' the covariance of its theta at unit variance, which unknowns it leaves
        undetermined, and along which directions. The first columns of C, as many as there are unknowns, are the same
        random numbers in every run."""
        size, whole = len(self.is_shared), self.shared()
        shared, lost = covariance_root(whole)
        shared = np.pad(shared, ((0, 0), (0, size - shared.shape[1])))
        for R in self.triangles:
            own, missing = covariance_root(R * np.append(~self.is_shared, 1))
            common = shared - own @ (R[:, :-1] @ own).T @ R[:, :-1] @ shared
            if lost.diagonal()[self.is_shared].any():  # its own may follow those
                missing = covariance_root(np.vstack([whole, R]))[1]
            is_lost = np.where(self.is_shared, lost.diagonal(), missing.diagonal())
            null = null_directions(np.vstack([whole, R])) if is_lost.any() else shared[:, :0]
            yield np.hstack([common, own]), is_lost, null


def with_penalty(R: Array, at: Estimate) -> Array:
    """With the rows of the UnknownFields' roughness."""
    return np.vstack([np.column_stack([at.theta_penalty, at.theta_penalty @ at.theta]), R])


def covariance_root(R: Array) -> tuple[Array, Array]:
    """C with C C' the inverse of the Hessian in theta where it has one; and which pairs of unknowns share a direction
    outside that, each such unknown being paired with itself too."""
    matrix, sizes = _normalized(R[:, :-1])
    _, values, right = svd(matrix, full=True)
    rank = np.count_nonzero(values > DEPENDENT)
    is_lost = np.linalg.norm(right[rank:], axis=0) > INVOLVED
    is_paired = (np.abs(right[rank:].T @ right[rank:]) > INVOLVED**2) & np.outer(is_lost, is_lost)
    return right[:rank].T / values[:rank] / sizes[:, None], is_paired


def null_directions(R: Array) -> Array:
    """Columns that span the directions which `covariance_root` leaves out."""
    matrix, sizes = _normalized(R[:, :-1])
    _, values, right = svd(matrix, full=True)
    null = right[np.count_nonzero(values > DEPENDENT) :]
    return (null * (np.linalg.norm(null, axis=0) > INVOLVED) / sizes).T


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
