import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp

from pilr.linalg.matching import matched_rows


@pytest.mark.parametrize("seed", range(60))
def test_it_agrees_with_a_dense_assignment(seed):
    rng = np.random.default_rng(seed)
    columns = rng.integers(1, 12)
    A = rng.normal(size=(columns + rng.integers(3), columns))
    A *= rng.random(A.shape) < rng.uniform(0.1, 0.7)
    most = (A != 0)[scipy.optimize.linear_sum_assignment(A != 0, maximize=True)].sum()
    found = matched_rows(sp.csr_array(A))
    assert (found is not None) == (most == columns)
    assert found is None or (len(set(found)) == columns and A[found, np.arange(columns)].all())


def test_many_paths_that_all_fail_take_no_longer():
    """A search that forgets its dead ends would try 2^200 paths through this hierarchy."""
    hierarchy = sp.kron(sp.eye_array(200, k=1), sp.csr_array(np.ones((2, 2)))) + 0.5 * sp.eye_array(400)
    A = sp.block_diag([sp.vstack([hierarchy, sp.eye_array(1, 400)]), sp.csr_array(np.ones((1, 2)))], "csr")
    assert A.shape == (402, 402) and matched_rows(A) is None
