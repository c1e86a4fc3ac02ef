"""The rank of dense matrices: randomized QR where its estimates settle the matter, and the SVD where they do not."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from pilr import _checks, _native
from pilr._threads import blas_threads, blas_work, get_threads
from pilr._types import TINY, Array
from pilr.linalg.decompositions import svd, triangle
from pilr.linalg.ranks.decision import Rank, Rule, from_estimates, from_spectrum

#: BLAS gains by threads on the SVD of this many entries.
THREADED_SVD = 200_000
#: From this ratio of its sides on, a matrix is sketched, and so never copied.
TALL = 3
#: Between this norm and its reciprocal, the squares of a matrix's entries and of their rounding are normal numbers.
LARGEST_NORM = 1e90
#: A matrix whose largest entry is within this factor of 1 gains nothing by scaling.
NEAR_ONE = 1e3
#: Up to this many rows or columns, the SVD finds a null space sooner than the QR does.
SMALL = 32


def by_svd(A: Array, rule: Rule) -> Rank:
    with blas_work(A.size > THREADED_SVD):
        return from_spectrum(scipy.linalg.svdvals(_checks.real_array(A, "A"), check_finite=False), rule)


def _estimates(matrices: Sequence[Array], rules: Sequence[Rule], seed: int, kernel: bool) -> tuple[Array, Array]:
    shape = max((A.shape for A in matrices), key=math.prod)
    if max(shape) < TALL * min(shape):
        _checks.require_memory((8.0 + 1) * math.prod(shape), f"The rank of a matrix of shape {shape}", "pass it sparse")
    with blas_threads(False):
        return _native.estimate_ranks(matrices, rules, seed, kernel, get_threads())


def _verdict(estimate: Array) -> Rank | None:
    """None if the matrix is zero, not finite, or scaled too far from 1 for its squares."""
    value, tolerance, norm, last, following, last_slack, next_slack = estimate.tolist()
    if not (1 / LARGEST_NORM < norm < LARGEST_NORM and last + following + tolerance > 0):
        return None
    return from_estimates(value, last, following, tolerance, "randomized", (last_slack, next_slack))


def dense_ranks(matrices: Sequence[Array], rules: Sequence[Rule], seed: int) -> list[Rank]:
    """The ranks of contiguous, non-empty float64 matrices."""
    ranks = []
    for A, rule, estimate in zip(matrices, rules, _estimates(matrices, rules, seed, False)[0]):
        result = _verdict(estimate)
        if (
            result is None
            and (size := float(np.abs(_checks.real_array(A, "A")).max())) > TINY
            and not 1 / NEAR_ONE < size < NEAR_ONE
        ):
            (result,) = dense_ranks([A / size], [rule.scaled(1 / size)], seed)
            result = dataclasses.replace(result, tolerance=result.tolerance * size)
        elif result is None or result.ambiguous:
            result = by_svd(A, rule)
        ranks.append(result)
    return ranks


def dense_null_space(A: Array, rule: Rule, seed: int) -> tuple[Array, Rank]:
    if min(A.shape) > SMALL:
        estimates, kernel = _estimates([A], [rule], seed, True)
        result = _verdict(estimates[0])
        if result is not None and not result.ambiguous:
            vectors = kernel.reshape(-1, A.shape[1]).T
            return (scipy.linalg.qr(vectors, mode="economic")[0] if vectors.size else vectors), result
    A = _checks.real_array(A, "A")
    _, values, right = svd(triangle(A) if A.shape[0] > A.shape[1] else A, full=True)
    result = from_spectrum(values, rule)
    return right[result.value :].T, result
