"""d_V: the number of coordinates, less the rank of the Jacobian."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks, report
from pilr._types import EPS, Array, Matrix, Seed
from pilr.discrete.grid.levels import recurrence_of
from pilr.discrete.inputs.fixed_values import fixed_values
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning, AmbiguousRankWarning
from pilr.linalg.limits import LEAST_ROUNDINGS
from pilr.linalg.matrices import csr, reciprocal, row_norms, scaled
from pilr.linalg.penalty import equilibration
from pilr.linalg.ranks.batches import ranks_of, warn_if_ambiguous
from pilr.linalg.ranks.decision import Rank, Rule, default_rule
from pilr.linalg.ranks.dense import dense_null_space
from pilr.linalg.ranks.sparse import echelon, has_independent_rows, sparse_null_space
from pilr.variety import projection, sampling
from pilr.variety.level_ranks import rank_by_levels

#: Random points at which a nonlinear variety is examined. Almost every one is regular, so a few are enough.
SAMPLES = 5
#: A user's point may be off the variety by this share of its terms, as one in single precision is.
NEARLY_ON = 1e-6
#: The neighbour of a point lies this share of its size away, which is far enough to lift a singularity.
NEIGHBOUR = 0.03
#: Past this many rows, finding the recurrence is quicker than assembling every row.
MANY_ROWS = 20_000
#: The column of an unknown is scaled up by no more than the reciprocal of this, so that rounding stays rounding.
FAINTEST_UNKNOWN = 1e-4


@dataclass(frozen=True)
class Dimension:
    """The dimension of a variety.

    `gap`, `tolerance` and `ambiguous` are as in `linalg.Rank`, for the Jacobian with its rows and columns scaled by
    the sizes of their terms. `method` is "echelon" for a proof from structure. `per_sample` has the nullity at each
    point that was examined, whether or not it was allowed to decide.
    """

    value: int
    ambiguous: bool
    gap: float
    tolerance: float
    method: str
    per_sample: tuple[int, ...]

    def __int__(self) -> int:
        return self.value

    __index__ = __int__


def balanced(system: System, J: Matrix, w: Array | None, tol: float | None) -> tuple[Matrix, Rule, Array]:
    """J scaled so that rounding has the same size everywhere, its tolerance, and the factors of its columns."""
    if sp.issparse(J):
        terms = system.magnitude(w) if any(term.quadrature for term in system.terms) else J
        rows = reciprocal(row_norms(terms))
        columns = np.ones(system.width)
        if system.fields > 1:  # fields may be in any units
            sizes = row_norms(csr(scaled(terms, rows).T)).reshape(system.fields, -1).max(axis=1)
            columns = np.repeat(reciprocal(sizes), system.basis.size)
            rows = reciprocal(row_norms(scaled(terms, None, columns)))
        rule = default_rule(J.shape)
    else:
        terms = system.magnitude(w)
        rows, columns = equilibration(terms)
        share = max(*J.shape, LEAST_ROUNDINGS) * EPS
        rule = Rule(share * float(row_norms(scaled(terms, rows, columns).T).max()), share)
    J = scaled(J, rows, columns)
    if w is not None and system.unknowns.size:
        G = system.sensitivity(w) * rows[:, None]
        for name, fixed in fixed_values(system).items():
            touched = system.unknowns.slices[name].start + fixed.touched
            G[:, touched] = (G[:, touched] - G[:, touched] @ fixed.rows.T @ fixed.rows) * (fixed.left > 0)
        # A column may be rounding alone, so it is measured against what a like change of w does.
        G *= np.where(system.unknowns.start == 0, 1, np.abs(system.unknowns.start)) / (np.abs(w / columns).max() or 1)
        G /= np.maximum(row_norms(G.T), FAINTEST_UNKNOWN)
        J = sp.hstack([J, sp.csr_array(G)], format="csr") if sp.issparse(J) else np.hstack([J, G])
    return J, rule if tol is None else Rule(tol), columns


def _finite_jacobian(system: System, w: Array | None) -> Matrix:
    J = system.jacobian(w)
    if not (system.is_linear or np.isfinite(J.data if sp.issparse(J) else J).all()):
        raise ValueError("the Jacobian is not finite at a given point; give points where the equation is smooth")
    return J


def _ranks(system: System, points: list[Array | None], tol: float | None, rng: np.random.Generator) -> list[Rank]:
    proof = Rank(system.size, False, math.inf, 0.0, "echelon")
    settled = list[Rank | None]()
    time = system.axis_of_levels if tol is None else None

    def by_levels() -> bool:
        return bool((recurrence := recurrence_of(system)) and has_independent_rows(recurrence))

    is_large = system.size > MANY_ROWS
    if tol is None and is_large and by_levels():
        return [proof] * len(points)

    def unproved() -> Iterator[tuple[Matrix, Rule]]:
        for w in points:
            J = _finite_jacobian(system, w)
            is_proved = (
                tol is None and sp.issparse(J) and (echelon(csr(J)) is not None or (not is_large and by_levels()))
            )
            if not system.size or is_proved:
                settled.append(proof)
                continue
            J, rule, _ = balanced(system, csr(J) if sp.issparse(J) else J, w, tol)
            settled.append(None if time is None or w is None else rank_by_levels(system, time, J, rng))
            if settled[-1] is None:
                yield J, rule

    places = (lambda: None) if system.unknowns.size else system.places
    computed = iter(ranks_of(unproved(), "auto", rng, places))
    return [next(computed) if found is None else found for found in settled]


def kernel_basis(system: System, w: Array | None) -> Array:
    """An orthonormal basis of the kernel of the Jacobian with respect to w."""
    system = system.without_unknowns()
    if system.basis.is_local:
        (result,) = _ranks(system, [w], None, np.random.default_rng(0))
        basis = sparse_null_space(SystemPenalty(system, 0, w), system.width - result.value)
    else:
        matrix, rule, columns = balanced(system, _finite_jacobian(system, w), w, None)
        basis, result = dense_null_space(np.ascontiguousarray(matrix), rule, 0)
        basis = scipy.linalg.qr(columns[:, None] * basis, mode="economic")[0] if basis.size else basis
    warn_if_ambiguous(result, "the null space", "the basis or the rows may be nearly redundant; try fewer")
    return basis


def _on_variety(system: System, points: Array) -> list[bool]:
    errors = np.array([system.violation(w) for w in points])
    off = np.flatnonzero(~(errors <= NEARLY_ON))
    if off.size:
        message = (
            f"{off.size} of {len(points)} points of `at` are off the variety (first: row {off[0]}, with a residual of "
            f"{errors[off[0]]:.1e} of its terms)"
        )
        if off.size == len(points):
            raise ValueError(f"{message}; pass variety.project(at), or leave `at` out")
        report.warn(f"{message}; they are ignored", AccuracyWarning)
    return [k not in off for k in range(len(points))]


def dimension(system: System, at: Array | None, tol: float | None, random_state: Seed, n_jobs: int | None) -> Dimension:
    rng = _checks.generator(0 if random_state is None else random_state)
    coordinates = system.width + system.unknowns.size - sum(len(one.rows) for one in fixed_values(system).values())
    if system.is_linear and not system.unknowns.size:
        ranks = deciding = _ranks(system, [None], tol, rng)
        if ranks[0].value < system.size and system.rhs() is not None:
            projection.project(system, np.zeros((1, system.width)))  # raises if the variety is empty
    else:
        points = sampling.sample(system, SAMPLES, rng, n_jobs) if at is None else at
        valid = [True] * SAMPLES if at is None else _on_variety(system, at)
        ranks = _ranks(system, list(points), tol, rng)
        deciding = [result for result, on in zip(ranks, valid) if on]
        if at is not None and max(result.value for result in deciding) < system.size:
            # The rank rises next to a singular point, so a neighbour is examined too.
            w = points[valid.index(True)]
            near = w + NEIGHBOUR * (np.abs(w).max() or 1) * sampling.smooth_fields(system, 1, rng)[0]
            moved = (
                projection.project(system, near[None])[0][0] if system.is_linear else projection.restore(system, near)
            )
            deciding += [] if moved is None else _ranks(system, [moved], tol, rng)
    best = max(deciding, key=lambda result: (result.value, result.gap))
    nullities = tuple(coordinates - result.value for result in ranks)
    if any(result.value < best.value for result in deciding):
        report.warn(
            f"the samples give the nullities {nullities}; "
            f"those above {coordinates - best.value} are taken for singular "
            "points, and do not decide the dimension",
            AmbiguousRankWarning,
        )
    warn_if_ambiguous(
        best,
        f"the dimension {coordinates - best.value}",
        "the basis may be nearly redundant, or only just hold a solution. Try fewer or more functions, or pass tol",
    )
    return Dimension(coordinates - best.value, best.ambiguous, best.gap, best.tolerance, best.method, nullities)
