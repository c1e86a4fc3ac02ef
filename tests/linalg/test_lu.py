"""The sparse LU that steady problems share."""

import numpy as np
import pytest
import scipy.sparse as sp

from pilr.linalg.contract import Unsuitable
from pilr.linalg.factors.lu import LU


def shuffled(rng, n=23):
    """A drifting Laplacian, with its rows out of order and of very different sizes."""
    line = sp.diags_array([-1.3, 2, -0.7], offsets=[-1, 0, 1], shape=(n, n))
    A = sp.diags_array(10 ** rng.uniform(-6, 6, n * n)) @ sp.kronsum(line, line)
    return sp.csr_array(A)[rng.permutation(n * n)]


@pytest.mark.parametrize("columns", [(), (1,), (5,), (70,)])
def test_columns_and_transposes_match_dense_solves(columns, threads):
    A = shuffled(rng := np.random.default_rng(0))
    lu, x = LU(A, None), rng.normal(size=(A.shape[0], *columns))
    other = A.copy()
    other.data *= rng.uniform(0.99, 1.01, A.nnz)
    for factor, matrix in ((lu.with_values(other.data), other), (lu, A)):
        units = 1 / abs(matrix).sum(axis=1).reshape(-1, *[1] * len(columns))
        assert factor.solve(matrix @ x) == pytest.approx(x, abs=1e-9)
        assert factor.solve(matrix.T @ (units * x), transposed=True) / units == pytest.approx(x, abs=1e-9)


def test_dependent_rows_are_refused():
    A = shuffled(np.random.default_rng(0)).tolil()
    A[3] = 2 * A[4]
    with pytest.raises(Unsuitable, match="dependent"):
        LU(sp.csr_array(A), None)


def test_a_later_factor_can_be_tested_for_dependent_rows():
    ring = sp.csr_array(2 * np.eye(40) - np.roll(np.eye(40), 1, 0) - np.roll(np.eye(40), -1, 0))
    lu = LU(ring + sp.eye_array(40, format="csr"), None)
    lu.with_values((ring + 1e-6 * sp.eye_array(40)).data).require_regular()
    with pytest.raises(Unsuitable, match="dependent"):
        lu.with_values((ring + 1e-14 * sp.eye_array(40)).data).require_regular()
