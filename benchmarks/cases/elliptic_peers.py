"""Poisson solves and Laplace fits on the unit square, by multigrid and by sine transforms."""

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import blas, lapack

#: The relative residual at which a Poisson solve stops. It leaves an error of under 1e-9.
SOLVED = 1e-9
#: The same for a fit. It leaves an error near that of CHOLMOD on the normal equations.
FITTED = 1e-6
#: The same for a Poisson solve that preconditions a fit. A fixed few V-cycles take ten times the steps, or stall.
INNER = 1e-8


def multigrid(A):
    """Classical AMG, which on five-point stencils is much quicker than smoothed aggregation."""
    import pyamg

    return pyamg.ruge_stuben_solver(A, max_coarse=500, coarse_solver="splu")


def by_multigrid(A, b, is_symmetric):
    return multigrid(A).solve(b, tol=SOLVED, accel="cg" if is_symmetric else "bicgstab")


def _angles(side):
    return np.pi * np.arange(1, side + 1) / (side + 1)


def sine_solver(side, drift=0.0):
    """Solves -u_xx - u_yy + drift u_x = b on side x side inner nodes, with u = 0 round them."""
    rate = (side + 1) ** 2
    symbol = 4 * rate * np.sin(_angles(side) / 2) ** 2
    # The transform is along y alone. One tridiagonal solve along x is quicker than a second one and its inverse.
    diagonal = np.repeat(2 * rate + symbol, side)
    below, above = (
        np.tile(np.r_[[-rate + sign * drift * (side + 1) / 2] * (side - 1), 0], side)[:-1] for sign in (-1, 1)
    )
    factors = lapack.dgttrf(below, diagonal, above)[:5] if drift else lapack.dpttrf(diagonal, below)[:2]

    def transform(rows):
        return scipy.fft.dst(rows, 1, norm="ortho", workers=-1 if rows.size > 1e5 else 1)

    def solve(b):
        modes = (lapack.dgttrs if drift else lapack.dpttrs)(*factors, transform(b.reshape(side, side)).T.ravel())[0]
        return transform(modes.reshape(side, side).T).ravel()

    return solve


def _boundary_solver(size, Phi, xi):
    """The boundary's nodes, and a solver for the fit in their values. Its data term is exact; its norm takes the
    harmonic functions of different sides as orthogonal."""
    side, index = size - 2, np.arange(size * size).reshape(size, size)
    nodes = np.r_[
        index[0, 1:-1], index[-1, 1:-1], index[1:-1, 0], index[1:-1, -1], index[:: size - 1, :: size - 1].ravel()
    ]
    at, rates = np.arange(size)[:, None], np.arccosh(2 - np.cos(_angles(side)))
    sines = np.sqrt(2 / (side + 1)) * np.sin(at * _angles(side))
    decay = np.exp(np.maximum(-rates * at, -100)) * np.expm1(-2 * rates * at[::-1]) / np.expm1(-2 * rates * (size - 1))
    # A reading's weights are a product of weights along x and along y, which sum to 1.
    x, y = (
        sp.csr_array((Phi.data, along, Phi.indptr), shape=(Phi.shape[0], size))
        for along in np.divmod(Phi.indices, size)
    )
    sides = [
        (across @ fading) * (along @ sines) for across, along in ((x, y), (y, x)) for fading in (decay, decay[::-1])
    ]
    rows = np.hstack([*sides, Phi[:, nodes[-4:]].toarray()])
    normal = blas.dsyrk(1 / len(rows), rows.T, lower=1)
    normal[np.diag_indices(len(nodes))] += xi * np.r_[np.tile(np.sum(decay**2, axis=0), 4), np.ones(4)]
    root = scipy.linalg.cho_factor(normal, lower=True, overwrite_a=True, check_finite=False)[0]

    def transform(values):
        return np.r_[scipy.fft.dst(values[:-4].reshape(4, side), 1, norm="ortho").ravel(), values[-4:]]

    return nodes, lambda cotangents: transform(
        blas.dtrsv(root, blas.dtrsv(root, transform(cotangents), lower=1), lower=1, trans=1)
    )


def laplace_fit(size, D, Phi, y, xi, nu, has_multigrid):
    """Conjugate gradients on the normal equations, preconditioned in the boundary's values and the residuals.

    Every harmonic function is nearly in the normal matrix's kernel, so multigrid serves only for the Poisson solves.
    """
    inside = np.arange(size * size).reshape(size, size)[1:-1, 1:-1].ravel()
    boundary, solve_boundary = _boundary_solver(size, Phi, xi)
    edge = D[:, boundary]
    if has_multigrid:
        cycles = multigrid(sp.csr_matrix(-D[:, inside]))

        def poisson(b):
            return cycles.solve(b, tol=INNER, accel="cg")
    else:
        poisson = sine_solver(size - 2)

    def precondition(residual):
        inner, w = poisson(residual[inside]), np.empty(len(residual))
        w[boundary] = values = solve_boundary(residual[boundary] + inner @ edge)
        w[inside] = poisson(edge @ values + inner / nu)
        return w

    def product(w):
        return Phi.T @ (Phi @ w) / len(y) + xi * w + nu * (D.T @ (D @ w))

    residual, w = Phi.T @ y / len(y), np.zeros(D.shape[1])
    direction = precondition(residual)
    first = size_now = blas.ddot(residual, direction)
    for _ in range(len(w)):
        image = product(direction)
        length = size_now / blas.ddot(direction, image)
        w += length * direction
        residual -= length * image
        step = precondition(residual)
        previous, size_now = size_now, blas.ddot(residual, step)
        if not size_now > FITTED**2 * first:
            break
        direction = step + size_now / previous * direction
    return w
