"""Matrices and residuals. A matrix is timed from a new Variety."""

import math

import numpy as np
import scipy.sparse as sp

from pilr import Axis, Collocation, Equation, Grid, Variety, gallery

from .registry import HEAT_SIZES, Work, add, disagreement


def heat_matrix(n_t, n_x):
    def ours():
        grid = Grid(t=Axis(0, 1, n_t, scheme="forward"), x=Axis(-1, 1, n_x, periodic=True))
        return Variety(Equation("u_t = c*u_xx", {"c": 1.0}), grid).matrix()

    def kron():
        ring = sp.diags_array([1.0, 1, -2, 1, 1], offsets=[1 - n_x, -1, 0, 1, n_x - 1], shape=(n_x, n_x))
        step = n_t * sp.eye_array(n_x)
        now, later = sp.eye_array(n_t, n_t + 1), sp.eye_array(n_t, n_t + 1, k=1)
        return sp.kron(later, step, format="csr") - sp.kron(now, step + ring * (n_x / 2) ** 2, format="csr")

    return Work({"pilr": ours, "scipy.sparse.kron": kron}, disagreement)


def laplace_matrix(n):
    def ours():
        axis = Axis(0, 1, n, periodic=True, accuracy=4)
        return Variety(Equation("u_xx + u_yy = 0"), Grid(x=axis, y=axis)).matrix()

    def theirs():
        from findiff import Diff

        along = [Diff(k, 1 / n, periodic=True, acc=4) ** 2 for k in range(2)]
        return (along[0] + along[1]).matrix((n, n))

    return Work({"pilr": ours, "findiff": theirs}, disagreement)


def collocation_matrix(K, d_x):
    model = gallery.diffusion(d_x, trials=(1, K)).variety
    X, rates, waves = model.trials.points, np.array([1.0, 4.0]), np.arange(1, d_x + 1)

    def numpy():
        angles, out = X[:, 1:] * waves, np.zeros((K, 4 * d_x + 1))
        circle = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(K, 1, -1)
        out[:, 1:] = (
            np.exp(-X[:, :1] * rates)[:, :, None] * circle * (np.repeat(waves**2, 2) - rates[:, None])
        ).reshape(K, -1)
        return out

    return Work(
        {"pilr": lambda: Variety(model.equation, model.basis, Collocation(X)).matrix(), "NumPy": numpy}, disagreement
    )


def residual(n_t, n_x):
    variety = gallery.nonlinear_diffusion(n_t, n_x).variety
    u = np.random.default_rng(0).random((n_t + 1, n_x))

    def numpy():
        now = u[:-1]
        second = -2 * now
        second[:, 1:] += now[:, :-1]
        second[:, :-1] += now[:, 1:]
        second[:, 0] += now[:, -1]
        second[:, -1] += now[:, 0]
        return ((u[1:] - now) * n_t - 0.1 * (n_x / 2) ** 2 / (1 + now * now) * second).ravel()

    def findiff():
        from findiff import Diff

        second = (Diff(1, 2 / n_x, periodic=True) ** 2)(u[:-1])
        return ((u[1:] - u[:-1]) * n_t - 0.1 / (1 + u[:-1] ** 2) * second).ravel()

    return Work({"pilr": lambda: variety.residual(u.ravel()), "NumPy": numpy, "findiff": findiff}, disagreement)


for size in (100, 8020, 1e6, 1e7):
    shape, K = HEAT_SIZES[size], math.prod(HEAT_SIZES[size])
    add(
        "assembly",
        "heat matrix",
        size,
        heat_matrix,
        *shape,
        peers=["scipy.sparse.kron"],
        target=4 if size == 1e6 else None,
        traffic=52 * K,
    )
    add(
        "assembly",
        "nonlinear diffusion residual",
        size,
        residual,
        *shape,
        peers=["NumPy", "findiff"],
        target=10 if size == 1e7 else None,
        traffic=16 * K,
    )
add("assembly", "fourth-order Laplace matrix", 250000, laplace_matrix, 500, peers=["findiff"], traffic=112 * 250000)
add(
    "assembly",
    "collocation matrix, 25000 rows",
    101,
    collocation_matrix,
    25000,
    25,
    peers=["NumPy"],
    target=8,
    traffic=8 * 25000 * 101,
)
