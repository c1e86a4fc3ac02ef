"""Conditions on faces that meet. Near the corner both hold the same values, so one has rows to spare.

Initial values give way to a boundary. Between boundaries the lower derivative wins, then a velocity
across its face, and then the one listed first.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr._types import Array
from pilr.bases import Basis, BSpline, Chebyshev, Grid
from pilr.bases.base import factors_of
from pilr.discrete.grid.layout import Layout, end_of
from pilr.discrete.grid.rows import GridRows, highest_orders
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.placement import ROW, Scattered
from pilr.discrete.terms import FormTerm
from pilr.equation import Condition
from pilr.equation.form import Form
from pilr.linalg.matrices import reciprocal, row_norms, scaled

#: Spare rows agree with the rest if they miss by under this share of the values. It is well under what fits allow.
AGREE = 1e-10
#: A ridge on the Gram matrix of unit rows, which lets them be dependent, and the solves that undo its bias.
RIDGE = 1e-13
SOLVES = 3
#: Unknowns are also tried this far from their starts, at which the conditions may agree by chance.
SHIFT = 0.137


def set_by(form: Form) -> list[str]:
    """The fields that a condition may set, from the most differentiated on."""
    return [jet.name for jet in sorted(form.jets, key=lambda jet: -sum(jet.total_orders))]


def candidates(term: FormTerm) -> list[str]:
    """The same for a term, which on a wall sets the field of its equation."""
    field = term.placement.field if isinstance(term.placement, GridRows) else None
    return set_by(term.form) if field is None else [field]


def held_fields(fields: Sequence[list[str]], conditions: Sequence[Condition]) -> list[str]:
    """The field that each condition sets: the first of its `fields` that no earlier condition sets at that place."""
    taken: dict[Hashable, list[str]] = defaultdict(list)
    held = []
    for names, condition in zip(fields, conditions):
        here = taken[
            tuple(condition.where.items()), condition.on if isinstance(condition.on, str) else id(condition.on)
        ]
        held.append(next((name for name in names if name not in here), names[0]))
        here.append(held[-1])
    return held


def face_of(basis: Basis, condition: Condition) -> tuple[int, int] | None:
    """The axis and the end of a condition that holds on a face."""
    if len(condition.where) != 1:
        return None
    ((axis, x),) = condition.where.items()
    end = end_of(basis, axis, x) if axis in basis.domain else None
    return None if end is None else (basis.axes.index(axis), end)


def _depth(term: FormTerm, k: int, end: int) -> Array | None:
    """For each row, the nodes or points between it and that end of axis k; None unless there is one for each value."""
    placement = term.placement
    basis = placement.basis
    if isinstance(placement, GridRows):
        return np.abs(placement.positions[k] - end * placement.axes[k].steps)
    axis = basis.axes[k]
    if not any(isinstance(factor, Chebyshev | BSpline) and factor.axis == axis for factor in factors_of(basis)):
        return None
    return np.unique(placement.points(ROW)[axis] * (-1 if end else 1), return_inverse=True)[1]


def _shared_nodes(grid: Grid, time: int, initial: GridRows, boundary: GridRows) -> Array:
    """Which rows of an initial condition sit where another condition has rows."""
    marks = np.zeros([1 if k == time else size for k, size in enumerate(grid.shape)], bool)
    marks[boundary.nearest_nodes(marks.shape)] = True
    return marks[initial.nearest_nodes(marks.shape)]


def overlaps(terms: Sequence[FormTerm], conditions: Sequence[Condition], layout: Layout) -> dict[int, Array]:
    """For each condition that has rows to spare, by index, which those are."""
    if len(terms) < 2:
        return {}
    basis = terms[0].placement.basis
    time = layout.time
    faces = [face_of(basis, condition) for condition in conditions]
    held = held_fields(list(map(candidates, terms)), conditions)
    orders = [highest_orders(term.form) for term in terms]
    in_time = [0 if time is None else order[time] for order in orders]
    groups: dict[tuple[tuple[int, int], str], list[int]] = defaultdict(list)
    for j, face in enumerate(faces):
        if face is not None and (conditions[j].on is None or face[0] == time):
            groups[face, held[j]].append(j)

    momenta = layout.saddle.momenta if layout.saddle else ()
    sliding = {(other.axis, one.velocity) for one in momenta for other in momenta if other is not one}

    def rank(face: tuple[int, int], members: list[int]) -> tuple[int, ...]:
        return min((face[0] == time, in_time[j], orders[j][face[0]], (face[0], held[j]) in sliding, j) for j in members)

    spare: dict[int, Array] = {}

    def mark(j: int, rows: Array) -> None:
        if rows.any():
            spare[j] = np.broadcast_to(rows, terms[j].placement.shape) | spare.get(j, False)

    for (face, field), losers in groups.items():
        for j in losers:
            # A condition with a time derivative needs the lower initial values at its own nodes.
            winners = [
                i for i in range(len(terms)) if held[i] == field and (face[0] != time or in_time[i] <= in_time[j])
            ]
            for (other, _), members in groups.items():
                count = len(set(members) & set(winners))
                is_beaten = count and other[0] != face[0] and rank(other, members) < rank(face, losers)
                if is_beaten and (depth := _depth(terms[j], *other)) is not None:
                    mark(j, depth < count)
            for i in winners:
                rows = terms[j].placement
                others = terms[i].placement
                if face[0] == time and conditions[i].on is not None and basis.axes[time] not in conditions[i].where:
                    assert isinstance(basis, Grid) and isinstance(rows, GridRows) and isinstance(others, GridRows)
                    mark(j, _shared_nodes(basis, time, rows, others))
    return {j: rows for j, rows in spare.items() if not rows.all()}


def _disagreement(terms: Sequence[FormTerm], spare: Array, width: int) -> float:
    with np.errstate(all="ignore"):
        b = -np.concatenate([term.value(np.zeros(width)) for term in terms])
    if not b.any() or not np.isfinite(b).all():
        return math.nan if b.any() else 0.0
    A = sp.vstack([sp.csr_array(term.jacobian(None)) for term in terms], format="csr")
    A = sp.csr_array((A.data, np.unique(A.indices, return_inverse=True)[1], A.indptr))
    factors = reciprocal(row_norms(A))
    A = scaled(A, factors)
    b *= factors
    kept = A[~spare]
    gram = scipy.sparse.linalg.splu(sp.csc_array(kept @ kept.T + RIDGE * sp.eye_array(kept.shape[0])))
    w = np.zeros(A.shape[1])
    for _ in range(SOLVES):
        w += kept.T @ gram.solve(b[~spare] - kept @ w)
    return float(np.abs((A @ w - b)[spare]).max() / max(np.abs(b).max(), np.abs(w).max()))


def clash(terms: Sequence[FormTerm], spare: Mapping[int, Array], params: Mapping[str, Any], width: int) -> float:
    """The share of the values by which the spare rows contradict the rest. It is NaN if they may, as nonlinear ones."""
    if not spare or not all(term.is_linear for term in terms):
        return math.nan if spare else 0.0
    is_spare = np.concatenate([spare[j].ravel() if j in spare else np.zeros(t.size, bool) for j, t in enumerate(terms)])
    share = _disagreement(terms, is_spare, width)
    if not share <= AGREE or not any(term.has_unknowns for term in terms):
        return share
    unknowns = Unknowns(params)
    theta = unknowns.start + SHIFT * np.cos(np.arange(unknowns.size)) * np.where(unknowns.start, unknowns.start, 1)
    return _disagreement([term.at(unknowns, theta) for term in terms], is_spare, width)


def trimmed(terms: Sequence[FormTerm], spare: Mapping[int, Array], params: Mapping[str, Any]) -> list[FormTerm]:
    """The terms without their spare rows."""
    result = list(terms)
    for j, rows in spare.items():
        placement = terms[j].placement
        assert isinstance(placement, GridRows | Scattered)
        result[j] = FormTerm(terms[j].form, placement.without(rows), params)
    return result
