import numpy as np
import pytest

from pilr.linalg.decompositions import Spectrum
from pilr.linalg.matrices import times_triangle


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(5, 40, 5), (40, 40, 30), (200, 10, 7), (200, 40, 40), (200, 40, 3), (200, 40, 0)])
def test_a_spectrum_splits_vectors_as_least_squares_does(shape, order):
    (m, n, rank), rng = shape, np.random.default_rng(0)
    A = np.asarray(rng.normal(size=(m, rank)) @ rng.normal(size=(rank, n)), order=order)
    vectors, before = rng.normal(size=(3, m)), A.copy()
    best = np.linalg.lstsq(A, vectors.T, rcond=1e-10)[0].T
    spectrum = Spectrum(A)
    along, beside = spectrum.split(vectors)
    assert len(spectrum.values) == rank and (before == A).all()
    assert np.allclose(along / spectrum.values @ spectrum.right, best, atol=1e-12)
    assert np.allclose(beside, np.sum((vectors - best @ A.T) ** 2, axis=1), atol=1e-12)
    assert np.allclose(spectrum.along(vectors[0]), along[0], atol=1e-12)
    assert spectrum.along(vectors[:0]).shape == (0, rank)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(7, 4), (1, 4), (7, 1), (0, 4), (7, 0)])
def test_a_product_with_a_triangle_keeps_the_layout(shape, order):
    rng = np.random.default_rng(0)
    A, R = rng.normal(size=shape).copy(order), np.triu(rng.normal(size=(shape[1], shape[1])))
    product = times_triangle(A, R)
    assert np.allclose(product, A @ R) and product.flags[order]
