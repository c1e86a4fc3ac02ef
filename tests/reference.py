"""Slow, plain twins of the kernels, and answers in exact or high-precision arithmetic."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np
import scipy.sparse as sp


def dense(A):
    return A.toarray() if sp.issparse(A) else np.asarray(A)


def error(found, expected):
    """The largest difference, relative to the largest expected value."""
    found, expected = dense(found), dense(expected)
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / np.abs(expected).max()


def _eliminate(rows):
    """Gaussian elimination in place, on an array of Python numbers. Returns the pivots' columns."""
    pivots = []
    for column in range(rows.shape[1]):
        top = len(pivots)
        if top == len(rows):
            break
        best = top + np.argmax(np.abs(rows[top:, column]))
        if rows[best, column] == 0:
            continue
        rows[[top, best]] = rows[[best, top]]
        below = top + 1 + np.flatnonzero(rows[top + 1 :, column] != 0)
        used = column + np.flatnonzero(rows[top, column:] != 0)
        rows[np.ix_(below, used)] -= np.outer(rows[below, column] / rows[top, column], rows[top, used])
        rows[below, column] = 0
        pivots.append(column)
    return pivots


def exact_rank(A):
    """The rank of a matrix whose entries are fractions with small denominators, but for rounding."""
    return len(_eliminate(np.vectorize(lambda x: Fraction(x).limit_denominator(10**4), otypes=[object])(dense(A))))


def precise_fit(A, y, D, xi, nu, b=None, L=None, probes=None):
    """Minimises |Aw - y|^2 + xi |Lw|^2 + nu |Dw - b|^2 by normal equations in 150 digits.

    Returns w, log det of the Hessian H, and the diagonal of probes H^-1 probes'. Infinity is 1e70, and zero 1e-40.
    """
    size = A.shape[1]
    probes = np.zeros((0, size)) if probes is None else dense(probes)
    exact = np.vectorize(Decimal, otypes=[object])
    with localcontext(prec=150):
        system = exact(np.hstack([np.zeros((size, size + 1)), probes.T]))
        parts = [(A, y, 1.0), (np.eye(size) if L is None else L, None, xi or 1e-40), (D, b, min(nu, 1e70))]
        for matrix, side, weight in parts:
            for k, row in enumerate(dense(matrix)):
                row = np.append(row, 0.0 if side is None else side[k]).astype(float)
                used = np.flatnonzero(row)
                if used.size:
                    system[np.ix_(used[used < size], used)] += Decimal(float(weight)) * np.outer(
                        exact(row[used[used < size]]), exact(row[used])
                    )
        _eliminate(system)
        x = system[:, size:].copy()
        for k in reversed(range(size)):
            x[k] = (x[k] - system[k, k + 1 : size] @ x[k + 1 :]) / system[k, k]
        logdet = sum(math.log(abs(system[k, k])) for k in range(size))
        return (
            x[:, 0].astype(float),
            logdet,
            (exact(probes.T) * x[:, 1:]).sum(axis=0).astype(float) if len(probes) else None,
        )


def heat_matrix(n_t, n_x, c=1.0, implicit=0.0):
    """The theta-scheme for u_t = c u_xx on [0, 1] x [-1, 1), periodic."""
    ring = sp.diags_array([1.0, 1.0, -2.0, 1.0, 1.0], offsets=[1 - n_x, -1, 0, 1, n_x - 1], shape=(n_x, n_x))
    now, later = sp.eye_array(n_t, n_t + 1), sp.eye_array(n_t, n_t + 1, k=1)
    space = sp.kron((1 - implicit) * now + implicit * later, c * ring * (n_x / 2) ** 2)
    return sp.csr_array(sp.kron((later - now) * n_t, sp.eye_array(n_x)) - space)


def nonlinear_diffusion_residual(u, n_t, n_x):
    u = u.reshape(n_t + 1, n_x)
    second = (np.roll(u, 1, 1) - 2 * u + np.roll(u, -1, 1)) * (n_x / 2) ** 2
    return ((u[1:] - u[:-1]) * n_t - 0.1 / (1 + u[:-1] ** 2) * second[:-1]).ravel()


def complex_step(function, w):
    return np.column_stack([function(w + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(w))])


def difference_weights(offsets, order):
    """By solving the Vandermonde system."""
    powers = np.vander(np.asarray(offsets, float), increasing=True).T
    return np.linalg.solve(powers, math.factorial(order) * np.eye(len(offsets))[order])


def kahan(n, angle):
    return np.sin(angle) ** np.arange(n)[:, None] * (np.eye(n) - np.cos(angle) * np.triu(np.ones((n, n)), 1))


def with_spectrum(rng, m, n, values):
    left, right = (np.linalg.qr(rng.standard_normal((size, len(values))))[0] for size in (m, n))
    return left * values @ right.T


def hard_matrix(seed):
    """One of the kinds of matrix on which rank-revealing methods go wrong."""
    rng = np.random.default_rng(seed)
    m, n = (
        rng.choice([1, 2, 9, 21, 40, 101, 257, 450]),
        rng.choice([1, 3, 9, 33, 64, 120, 420], p=[0.05, 0.05, 0.2, 0.2, 0.2, 0.2, 0.1]),
    )
    least = min(m, n)
    rank = int(rng.integers(0, least + 1))
    kind = seed % 10
    if kind == 0:  # graded
        A = with_spectrum(rng, m, n, np.logspace(0, -rng.uniform(1, 20), least))
    elif kind == 1:  # stepped
        A = with_spectrum(rng, m, n, np.where(np.arange(least) < rank, 1, 10 ** -rng.uniform(8, 17)))
    elif kind == 2:
        A = kahan(int(rng.integers(20, 140)), rng.uniform(1.0, 1.4))
    elif kind == 3:  # duplicated rows
        A = rng.standard_normal((rank + 1, n))[rng.integers(0, rank + 1, 4 * m)]
    elif kind == 4:  # the rank is held in a few rows of a tall matrix
        A = np.outer(rng.standard_normal(3000), rng.standard_normal(min(n, 64))) * rng.integers(2)
        rows = rng.choice(3000, min(rank, 70), replace=False)
        A[rows] = rng.standard_normal((len(rows), A.shape[1]))
    elif kind == 5:  # sparse, with empty and repeated rows
        A = sp.random_array((m, n), density=min(1, 2.5 / max(m, n)), rng=rng).toarray()[rng.integers(0, m, m)]
    else:
        A = rng.standard_normal((m, rank)) @ rng.standard_normal((rank, n))
        A = [A * 1e200, A * 1e-200, A.astype(np.float32), A * np.logspace(0, -8, n)][kind - 6]
    return A.T if rng.integers(2) else A
