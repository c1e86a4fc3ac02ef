import csv
import os

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse as sp
from reference import hard_matrix, heat_matrix, kahan, with_spectrum

import pilr
from pilr import _native
from pilr.linalg import null_space, rank

MATRICES = int(os.environ.get("PILR_RANK_MATRICES", 200))


def svd_rank(A):
    values = scipy.linalg.svdvals(A.astype(float))
    tol = max(max(A.shape) * np.finfo(float).eps * values[0], np.finfo(A.dtype).eps * scipy.linalg.norm(values))
    count = int((values > tol).sum())
    clear = not ((values > tol / 30) & (values < 30 * tol)).any()
    return count, clear


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_agrees_with_the_svd_or_says_that_it_is_unsure(form):
    methods = []
    for seed in range(MATRICES):
        A = hard_matrix(seed)
        expected, clear = svd_rank(A)
        found = rank(form(A), random_state=seed)
        assert found.value == expected or found.ambiguous, seed
        assert not (clear and found.ambiguous), seed
        methods.append(found.method)
    assert methods.count("svd") < 0.6 * MATRICES


def test_published_ranks(data):
    with open(data / "matrices" / "ranks.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 9
    for row in rows:
        A = scipy.io.mmread(data / "matrices" / row["file"], spmatrix=False)
        for found in (rank(A), rank(A.toarray())):
            assert found.ambiguous == (row["file"] in ("lns_131.mtx", "mcca.mtx")), row
            assert found.ambiguous or found.value == int(row["published_rank"]), row


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_matrices_whose_diagonal_misleads(form):
    assert rank(form(kahan(120, 1.2))).value == 119
    assert rank(form(np.eye(60) - 2 * np.eye(60, k=1))).value == 59


@pytest.mark.parametrize("shape", [(3000, 101), (101, 3000), (700, 650), (2500, 600), (1, 5), (257, 21)])
@pytest.mark.parametrize("order", "CF")
def test_randomized_qr_decides_clear_cases_itself(shape, order, threads):
    for expected in {min(shape), max(min(shape) - 3, 1), min(*shape, 48)}:
        A = with_spectrum(np.random.default_rng(1), *shape, np.logspace(0, -4, expected)).copy(order)
        found = rank(A, method="randomized")
        assert (found.value, found.ambiguous, found.method) == (expected, False, "randomized")
        assert found.tolerance == pytest.approx(max(shape) * np.finfo(float).eps, rel=0.3)


def test_the_seed_alone_decides_the_answer():
    cases = [
        with_spectrum(np.random.default_rng(0), 20000, 90, np.ones(80)),
        sp.vstack([heat_matrix(900, 20, 1, 0.5)] * 2),
    ]
    results = []
    for count in (1, 2):
        pilr.set_threads(count)
        results.append([rank(A, random_state=3) for A in cases])
    pilr.set_threads(None)
    assert results[0] == results[1]


def test_sparse_structures_without_an_echelon_form():
    heat = heat_matrix(2000, 20)
    ring = sp.csr_array(np.roll(np.eye(70), 1, 0) + np.roll(np.eye(70), -1, 0) - 2 * np.eye(70))
    arrow = sp.hstack([heat[:, 20:], np.ones((40000, 1)), 2 * np.ones((40000, 1))])
    cases = [
        (sp.vstack([heat, heat[::7]], format="csr")[:, np.random.default_rng(0).permutation(40020)], 40000),
        (heat_matrix(400, 30, 1, 0.5), 12000),
        (sp.kronsum(ring, ring), 4899),
    ]
    for A, expected in [*cases, (sp.vstack([arrow, arrow.tocsr()[:5]]), 40000)]:
        found = rank(A)
        assert (found.value, found.ambiguous, found.method) == (expected, False, "sparse-qr")
    assert rank(heat).method == "echelon"


def test_batches(threads):
    rng = np.random.default_rng(0)
    stack = np.array([rng.standard_normal((30, k)) @ rng.standard_normal((k, 31)) for k in range(31)])
    for batch in (stack, list(stack), iter(stack), [sp.csr_array(A) if k % 2 else A for k, A in enumerate(stack)]):
        assert rank(batch).value.tolist() == list(range(31))
    assert rank(np.empty((0, 3, 3))).value.shape == (0,)


def test_empty_zero_and_given_tolerance():
    for A in (np.empty((0, 4)), np.zeros((40, 30)), sp.csr_array((5, 0)), sp.csr_array((5, 7))):
        assert (rank(A).value, rank(A).ambiguous) == (0, False)
        assert null_space(A).shape == (A.shape[1],) * 2
    A = with_spectrum(np.random.default_rng(0), 500, 40, np.repeat([1, 1e-3, 1e-9], [10, 10, 20]))
    assert [int(rank(A, tol=tol)) for tol in (10, 0.1, 1e-6, 0)] == [0, 10, 20, 40]


@pytest.mark.parametrize("shape", [(3, 3), (50, 50), (2000, 20), (500, 500)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_is_never_a_rank(shape, bad):
    A = np.ones(shape)
    A[-1, 1] = bad
    for form in (A, sp.csr_array(A), [np.eye(9), A]):
        with pytest.raises(ValueError, match="NaN or infinite"):
            rank(form)


@pytest.mark.parametrize("shape", [(5, 9), (60, 90), (900, 70), (420, 500)])
def test_null_space(shape):
    A = with_spectrum(np.random.default_rng(0), *shape, np.logspace(0, -3, min(shape) - 2))
    N = null_space(A)
    assert np.allclose(N.T @ N, np.eye(shape[1] - min(shape) + 2), atol=1e-13)
    assert np.abs(A @ N).max() < 1e-14


def test_sparse_null_space_and_its_warning():
    D = heat_matrix(300, 12, 1, 0.5)
    N = null_space(sp.vstack([D, D[::3]]))
    assert np.allclose(N.T @ N, np.eye(12), atol=1e-13) and np.abs(D @ N).max() < 1e-12
    with pytest.warns(pilr.AmbiguousRankWarning):
        null_space(scipy.linalg.hilbert(40))


@pytest.mark.parametrize(
    ("part", "index", "value"), [("indices", 1, 7), ("indices", 0, -1), ("indptr", 1, 9), ("indptr", 0, 1)]
)
def test_malformed_csr_reaches_no_kernel(part, index, value):
    A = sp.eye_array(3, format="csr")
    getattr(A, part)[index] = value
    with pytest.raises(ValueError, match="malformed"):
        rank(A)
    with pytest.raises(ValueError, match="malformed"):
        _native.peel((A.indptr.astype(np.int64), A.indices, A.data, 3), 0.0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_reversed", [False, True])
def test_rows_that_a_triangle_implies_need_no_qr_and_others_are_not_lost(seed, is_reversed):
    rng = np.random.default_rng(seed)
    D = heat_matrix(40, 6).toarray()
    mixtures = sp.random_array((60, len(D)), density=2 / len(D), random_state=rng).toarray()
    A = np.vstack([D, D[::5], -3.7 * D[::9], mixtures @ D])[rng.permutation(len(D) + 48 + 27 + 60)]
    A = A[:, ::-1] if is_reversed else A
    found = rank(sp.csr_array(A))
    assert (found.value, found.ambiguous, found.method) == (len(D), False, "echelon")
    row = A[np.flatnonzero(A.any(axis=1))[0]]
    for size in (1.0, 1e-7):
        spoilt = np.vstack([A, row * (1 + size * rng.random(len(row)))])
        assert rank(sp.csr_array(spoilt)).value == np.linalg.matrix_rank(spoilt) == len(D) + 1
