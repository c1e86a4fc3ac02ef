"""The rank of a sparse matrix: from echelon structure where there is one, else by QR on the front tree."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks, _native
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.linalg.decompositions import smallest_singular_value
from pilr.linalg.factors.triangle import solve_normal
from pilr.linalg.limits import LEAST_PIVOT
from pilr.linalg.matrices import csr, native, norm, reciprocal
from pilr.linalg.penalty import Penalty
from pilr.linalg.ranks.decision import ESTIMATE_SLACK, Rank, Rule, from_estimates
from pilr.linalg.ranks.dense import by_svd
from pilr.linalg.recurrence import Recurrence
from pilr.linalg.solver import Solver

#: A doubtful rank is settled by the dense SVD up to this many multiplications (some seconds).
SVD_BUDGET = 3e10
#: It also takes no more than this many entries (800 MB).
SVD_ENTRIES = 1e8
#: A level's block of unit rows has full rank if its singular values are above this, which is far over their rounding.
BLOCK_TOLERANCE = 1e-11
#: The power method takes up to this many steps, and stops once one gains less than this factor.
POWER_STEPS = 12
POWER_GAIN = 1.04
#: The QR drops what is below this however large the matrix, since rounding leaves that much of a dependent row.
ROUNDING = 1e-14
#: So many random null vectors are tried on the rows outside a triangle. Their mean understates a norm by more than that
#: factor once in a million.
PROBES = 7
PROBE_SLACK = 12


def echelon(A: Matrix) -> Array | None:
    """The rows and columns of a triangle that proves full row rank, if A has one."""
    pivots = _native.peel(native(A), LEAST_PIVOT)
    return pivots if pivots.shape[1] == A.shape[0] else None


def _by_triangle(A: Matrix, pivots: Array, tolerance: float, rng: np.random.Generator) -> Rank | None:
    """The rank of a triangle within A, unless the other rows may add to it.

    Its null vectors with independent normal values off the triangle are N z, where N stretches every vector. So the
    mean square of A N z bounds the square of the next singular value.
    """
    arrays = native(A)
    count = pivots.shape[1]
    squares = 0.0
    for _ in range(PROBES * (count < min(A.shape))):
        x = rng.standard_normal(A.shape[1])
        _native.complete_null_vector(arrays, pivots, x)
        if not (left := norm(A @ x)) <= tolerance:
            return None
        squares += left**2 / PROBES
    last = smallest_singular_value(lambda x: _native.solve_echelon(arrays, pivots, x), A.shape[1], rng)
    found = from_estimates(count, last, math.sqrt(squares), tolerance, "echelon", (ESTIMATE_SLACK, PROBE_SLACK))
    return None if found.ambiguous or not count else found


def _triangles(A: Matrix) -> Iterator[Array]:
    if (pivots := echelon(A)) is not None:
        yield pivots
        return
    for from_start in (False, True):
        yield _native.staircase(native(A), LEAST_PIVOT, from_start)


def _leading_blocks(recurrence: Recurrence) -> Matrix:
    """The diagonal blocks of D when its rows are sorted by their last level, each distinct one once, with the rows
    scaled to norm 1 beforehand. The first few levels, where initial conditions overlap the equations, are one block."""
    templates = recurrence.constraints
    width = math.prod(recurrence.level_shape)
    ends = [range(t.start + t.shape[1] - 1, t.start + t.shape[1] - 1 + t.repeats) for t in templates]
    head = max((end.start for t, end in zip(templates, ends) if t.start == 0 and t.repeats == 1), default=-1)
    later = {max(level, head + 1) for end in ends for level in (end.start, end.stop)}
    parts = []
    rows = 0
    for slot, level in enumerate([*range(head + 1), *sorted(later)]):
        for t in (t for t, end in zip(templates, ends) if level in end):
            back = t.shape[1] - 1 - t.level
            kept = (back == 0) | (level <= head)
            values = t.value / (np.abs(t.value).max(initial=0) or 1)
            values *= reciprocal(np.sqrt(np.bincount(t.row, values**2)))[t.row]
            parts.append((values[kept], rows + t.row[kept], ((slot - back) * width + t.place)[kept]))
            rows += t.shape[0]
    value, row, column = map(np.concatenate, zip(*parts))
    return sp.csr_array(
        (value, column, row.searchsorted(np.arange(rows + 1))), shape=(rows, (head + 1 + len(later)) * width)
    )


def has_independent_rows(recurrence: Recurrence) -> bool:
    """A proof from a few levels: a block triangular matrix has full row rank if its diagonal blocks have."""
    blocks = _leading_blocks(recurrence)
    if np.count_nonzero(np.abs(blocks.data) > LEAST_PIVOT) == blocks.nnz and echelon(blocks) is not None:
        return True
    if blocks.shape[0] > blocks.shape[1] or not blocks.nnz:
        return False
    found = _by_qr(blocks, BLOCK_TOLERANCE, None, np.random.default_rng(0))
    return found.value == blocks.shape[0] and not found.ambiguous


def _largest(A: Matrix) -> float:
    """A lower bound on sigma_1, usually within a few percent."""
    x = np.random.default_rng(0).random(A.shape[1]) - 0.5
    value = 0.0
    for _ in range(POWER_STEPS):
        y = A @ x
        x = A.T @ (y / (math.sqrt(np.einsum("i,i", y, y)) or 1.0))
        previous = value
        value = math.sqrt(np.einsum("i,i", x, x))
        if value <= POWER_GAIN * previous:
            break
    return value


def _by_qr(A: Matrix, tolerance: float, places: Array | None, rng: np.random.Generator) -> Rank:
    threads = get_threads()
    tree = _native.Tree([native(A)], places, threads)
    _checks.require_memory(2 * 8.0 * tree.entries, "The sparse QR of this matrix", "reorder or drop its dense rows")
    # Up to one row and one column are dropped for each that there is, and together they must stay below the cut.
    least = max(tolerance / math.sqrt(max(A.shape)), min(tolerance / 4, ROUNDING))
    factor = tree.qr([(A.data, 1.0, True)], (0.0, least, least / 8), None, threads)
    last = (
        smallest_singular_value(functools.partial(solve_normal, factor), A.shape[1], rng) if factor.rank else math.inf
    )
    following = factor.dropped if factor.rank < min(A.shape) else 0.0
    return from_estimates(factor.rank, last, following, tolerance, "sparse-qr")


def sparse_rank(A: Matrix, rule: Rule, rng: np.random.Generator, places: Array | None = None) -> Rank:
    """The numerical rank of a canonical CSR matrix. `places` are grid coordinates of its columns."""
    size = float(np.abs(A.data).max(initial=0))
    if size == 0:
        return Rank(0, False, math.inf, rule.absolute, "echelon")
    unit = A / size
    unit_rule = rule.scaled(1 / size)
    tolerance = unit_rule(_largest(unit), math.sqrt(np.einsum("i,i", unit.data, unit.data)))
    found = (_by_triangle(unit, pivots, tolerance, rng) for pivots in _triangles(unit))
    result = next((one for one in found if one is not None), None) or _by_qr(unit, tolerance, places, rng)
    if result.ambiguous:
        if max(A.shape) * min(A.shape) ** 2 <= SVD_BUDGET and math.prod(A.shape) <= SVD_ENTRIES:
            return by_svd(A.toarray(), rule)
        # A triangle may be ill-conditioned where the matrix is not; the transpose offers another.
        second = _by_qr(csr(unit.T), tolerance, None, rng)
        result = result if second.ambiguous else second
    return dataclasses.replace(result, tolerance=result.tolerance * size)


def sparse_null_space(penalty: Penalty, nullity: int) -> Array:
    """An orthonormal basis of the kernel of the constraints, from projections of random vectors."""
    _checks.require_memory(
        5 * 8.0 * penalty.size * nullity, f"A null space of dimension {nullity}", "use a coarser grid"
    )
    if nullity == 0:
        return np.empty((penalty.size, 0))
    prior = Solver(None, penalty).prior(math.inf)
    vectors = np.random.default_rng(0).standard_normal((nullity, penalty.size))
    for _ in range(2):  # the first basis carries the conditioning of a random matrix; the second does not
        vectors = scipy.linalg.qr(prior.inverse(np.ascontiguousarray(vectors)).T, mode="economic")[0].T
    return vectors.T
