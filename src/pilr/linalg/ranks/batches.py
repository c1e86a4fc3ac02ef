"""`rank` and `null_space`: reading the input, and sending it to the dense or the sparse engine."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks, report
from pilr._threads import blas_threads, blas_work, get_threads, in_chunks
from pilr._types import EPS, Array, Matrix, Seed
from pilr.errors import AmbiguousRankWarning
from pilr.linalg.limits import LARGE_SQUARE
from pilr.linalg.matrices import checked, dense
from pilr.linalg.penalty import Penalty
from pilr.linalg.ranks.decision import Rank, Rule, default_rule
from pilr.linalg.ranks.dense import THREADED_SVD, by_svd, dense_null_space, dense_ranks
from pilr.linalg.ranks.sparse import sparse_null_space, sparse_rank

#: Gives grid coordinates for the columns of sparse matrices, if they have any.
Places = Callable[[], Array | None]
METHODS = ("auto", "randomized", "svd")
#: Bytes of a batch that are held at once, beyond one matrix for each thread.
_HELD = 2**26
#: Up to this many rows or columns, the SVD is the quickest way to the rank of a dense matrix, and to the null space of
#: a sparse one.
TINY_DENSE = 8
SMALL_SPARSE = 200
#: A vector of the null space may leave this many times the tolerance, for the rounding of its projection.
RESIDUAL_SLACK = 10


def _read(A: Any, tol: float | None) -> tuple[Matrix, Rule]:
    dtype = getattr(A, "dtype", None)
    eps = max(float(np.finfo(dtype).eps), EPS) if isinstance(dtype, np.dtype) and dtype.kind == "f" else EPS
    # The kernel's own pass finds NaN in an array that needs no conversion.
    if not (type(A) is np.ndarray and A.dtype == np.float64 and A.ndim == 2):
        A = checked(A, "A")
    if not sp.issparse(A) and not (A.flags.forc and A.flags.aligned):
        A = A.copy()
    return A, default_rule(A.shape, eps) if tol is None else Rule(_checks.number(tol, "tol", least=0))


def _groups(items: Iterable[tuple[Matrix, Rule]]) -> Iterator[list[tuple[Matrix, Rule]]]:
    group = []
    held = 0
    threads = get_threads()
    for item in items:
        group.append(item)
        held += 8 * item[0].size
        if held > _HELD and len(group) % threads == 0:
            yield group
            group = []
            held = 0
    yield group


def _ranks_of_group(group: list[tuple[Matrix, Rule]], method: str, seed: int, places: Places) -> list[Rank]:
    found: dict[int, Rank] = {}
    if method != "auto":
        group = [(dense(A), rule) for A, rule in group]
    sparse = [k for k, (A, _) in enumerate(group) if sp.issparse(A)]
    least = {"auto": TINY_DENSE, "randomized": 0, "svd": np.inf}[method]
    if quick := [k for k, (A, _) in enumerate(group) if not sp.issparse(A) and min(A.shape) > least]:
        found |= zip(quick, dense_ranks([group[k][0] for k in quick], [group[k][1] for k in quick], seed))

    def work(a: int, b: int) -> None:
        for k in sparse[a:b]:
            found[k] = sparse_rank(*group[k], np.random.default_rng(seed), places())

    if sparse:
        with blas_threads(False):  # the sparse QR has threads of its own
            in_chunks(work, len(sparse), 1)
    return [found[k] if k in found else by_svd(*group[k]) for k in range(len(group))]


def ranks_of(
    items: Iterable[tuple[Matrix, Rule]], method: str, random_state: Seed, places: Places = lambda: None
) -> list[Rank]:
    """The ranks of checked matrices, which are taken from `items` a few at a time."""
    seed = int(_checks.generator(random_state).integers(2**63))
    return [result for group in _groups(items) for result in _ranks_of_group(group, method, seed, places)]


def _is_batch(A: Any) -> bool:
    if isinstance(A, list | tuple):
        return len(A) > 0 and (sp.issparse(A[0]) or np.ndim(A[0]) == 2)
    return isinstance(A, Iterator) or (not sp.issparse(A) and np.ndim(A) == 3)


def rank(A: Any, tol: float | None = None, method: str = "auto", random_state: Seed = 0) -> Rank:
    """The numerical rank of a matrix, or of each in a batch.

    Parameters
    ----------
    A : array (m, n), sparse matrix, array (N, m, n), or a list or an iterator of matrices
        An iterator is read a few matrices at a time.
    tol : float, optional
        Singular values above it count. By default max(max(m, n) * eps64 * sigma_1, eps * |A|_F), where eps
        belongs to A's type.
    method : "auto", "randomized" or "svd"
        The last two treat a sparse matrix as dense. Whatever is asked, a matrix that the estimates cannot
        decide goes on to the SVD (a sparse one, if it is small enough), and `Rank.method` says so.

    Returns
    -------
    Rank
        `value`, and whether it is `ambiguous`. For a batch each attribute is an array.

    Examples
    --------
    >>> found = rank([[1, 2], [2, 4], [3, 6]])
    >>> found.value, found.ambiguous
    (1, False)
    """
    _checks.choice(method, "method", METHODS)
    if not _is_batch(A):
        return ranks_of([_read(A, tol)], method, random_state)[0]
    results = ranks_of((_read(item, tol) for item in A), method, random_state)
    columns = zip(dataclasses.fields(Rank), (int, bool, float, float, str))
    return Rank(*(np.array([getattr(result, field.name) for result in results], kind) for field, kind in columns))


def warn_if_ambiguous(result: Rank, what: str, remedy: str) -> None:
    if result.ambiguous:
        report.warn(
            f"{what} is ambiguous: the singular values have a gap of {result.gap:.3g} at the tolerance "
            f"{result.tolerance:.3g}; {remedy}",
            AmbiguousRankWarning,
        )


def null_space(A: Any, tol: float | None = None) -> Array:
    """An orthonormal basis of the kernel of A, shape (n, n - rank). Warns if the rank is ambiguous."""
    A, rule = _read(A, tol)
    basis = None
    if sp.issparse(A) and min(A.shape) > SMALL_SPARSE:
        with blas_threads(False):
            result = sparse_rank(A, rule, np.random.default_rng(0))
        if result.method != "svd":
            nullity = A.shape[1] - result.value
            with blas_work(A.shape[1] * nullity**2 > LARGE_SQUARE**3):
                basis = sparse_null_space(Penalty(A), nullity)
            # The projection keeps to the exact kernel, which a large tolerance widens.
            if basis.size and np.linalg.norm(A @ basis, axis=0).max() > RESIDUAL_SLACK * result.tolerance:
                basis = None
    if basis is None:
        with blas_work(math.prod(A.shape) > THREADED_SVD):
            basis, result = dense_null_space(dense(A), rule, 0)
    warn_if_ambiguous(result, "the rank of A", "pass a tol that suits the accuracy of its entries")
    return basis
