"""The factor of many runs' Hessian, against NumPy on the whole matrix."""

import numpy as np
import pytest

from pilr.inference.hessian.cholesky import Arrow, ArrowCholesky


@pytest.mark.parametrize(("runs", "shared", "own"), [(1, 2, 1), (7, 2, 3), (7, 0, 2), (7, 3, 0), (600, 1, 2)])
def test_an_arrow_factor_gives_the_dense_answers(runs, shared, own):
    rng, size = np.random.default_rng(runs), shared + runs * own
    slots = np.c_[np.tile(np.arange(shared), (runs, 1)), shared + np.arange(runs * own).reshape(runs, own)]
    rows, diagonal, b = rng.normal(size=(runs, 8, shared + own)), rng.random(size), rng.normal(size=size)
    blocks, dense = rows.swapaxes(1, 2) @ rows, np.diag(diagonal)
    for block, at in zip(blocks, slots):
        dense[np.ix_(at, at)] += block
    is_free = np.arange(size) % 5 != 1
    inverse, free = np.zeros_like(dense), np.ix_(is_free, is_free)
    inverse[free] = np.linalg.inv(dense[free])
    factor = ArrowCholesky(Arrow(blocks, slots, diagonal), ~is_free)
    assert np.allclose(factor.solve(b), inverse @ b)
    assert np.allclose((factor.root() @ factor.root().T).toarray(), inverse)
    assert factor.logdet == pytest.approx(np.linalg.slogdet(dense[free])[1])
