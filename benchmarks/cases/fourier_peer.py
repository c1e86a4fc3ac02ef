"""Fits of periodic heat with a constant coefficient, by a peer that steps each Fourier mode on its own.

The modes are Hartley's, cos + sin: they are real and orthonormal, and diagonalise every symmetric circulant.
"""

import math

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.linalg import lapack

from .stepping_peers import level_slices, threads_for

#: Up to this many nodes in a level, a product with the transform's matrix is quicker than an FFT.
BY_MATRIX = 128
#: Powers stop at this logarithm, so that a product of three is not subnormal.
LEAST_LOG = -200
#: Up to this many readings, their kernel matrix is quicker than conjugate gradients.
FEW = 1000
#: Readings in a diagonal block of the kernel matrix, whose entries are found one by one.
PANEL = 16
#: The relative residual at which conjugate gradients stop. It leaves an error of under 1e-6.
TOLERANCE = 1e-10


def transform_of(shape):
    """The transform of rows of nodes, which is its own inverse."""

    def by_fft(rows):
        axes = range(1, len(shape) + 1)
        modes = scipy.fft.fftn(rows.reshape(-1, *shape), axes=axes, norm="ortho", workers=-1 if rows.size > 1e5 else 1)
        return (modes.real - modes.imag).reshape(rows.shape)

    if (width := math.prod(shape)) > BY_MATRIX:
        return by_fft
    matrix = by_fft(np.eye(width))
    return lambda rows: rows @ matrix


def _powers(ratios, count):
    """ratios^k for k below count, shape (count, modes)."""
    logs = np.outer(np.arange(count), np.log(np.maximum(np.abs(ratios), math.exp(LEAST_LOG))))
    powers = np.exp(np.maximum(logs, LEAST_LOG, out=logs), out=logs)
    powers[1::2, ratios < 0] *= -1
    return powers


def _taps(Phi, transform, width):
    """For each level that a reading touches, the reading, the level and the weights of the modes; by level."""
    first, slices = level_slices(Phi, width)
    depth, reading = np.nonzero(slices.any(axis=2))
    order = np.argsort(first[reading] + depth, kind="stable")
    depth, reading = depth[order], reading[order]
    return reading, first[reading] + depth, transform(slices[depth, reading])


def _exact(a, b, levels, transform, Phi, y, xi):
    """A ridge fit of the modes' amplitudes, or of the readings' weights where those are fewer."""
    n, width = len(y), len(a)
    powers = _powers(-b / a, levels)
    norms = n * xi * np.einsum("km,km->m", powers, powers)
    if Phi.nnz == n:  # each reading is of one node, so those of the same node merge
        counts = np.bincount(Phi.indices, minlength=Phi.shape[1]) if n > FEW else None
        nodes = Phi.indices if counts is None else np.flatnonzero(counts)
        rows = powers[nodes // width] * transform(np.eye(width))[nodes % width]
        if counts is not None:
            roots = np.sqrt(counts[nodes])
            rows *= roots[:, None]
            y = (Phi.T @ y)[nodes] / roots
    else:
        first, slices = level_slices(Phi, width)
        rows = sum(transform(part) * powers[np.minimum(first + k, levels - 1)] for k, part in enumerate(slices))
    if len(y) < width:
        amplitudes = np.linalg.solve(rows / norms @ rows.T + np.eye(len(y)), y) @ rows / norms
    else:
        amplitudes = np.linalg.solve(rows.T @ rows + np.diag(norms), y @ rows)
    powers *= amplitudes
    return transform(powers)


class Prior:
    """xi I + nu D'D, for modes whose rows are a w[k + 1] + b w[k]. It is tridiagonal in time, and its inverse and its
    factors have closed forms. Stored as a matrix, it would lose xi beside nu a^2."""

    def __init__(self, a, b, levels, xi, nu):
        self.root = np.sqrt((xi + nu * (a - b) ** 2) * (xi + nu * (a + b) ** 2))
        self.pivot = (xi + nu * (a * a + b * b) + self.root) / 2  # of the factor, far from the ends
        self.beside, self.leaving = nu * a * b, nu * b * b
        self.powers = _powers(-self.beside / self.pivot, levels + 1)
        # The reflections at the first and at the last level, in forms that do not cancel for a stable scheme.
        middle = self.root + nu * (a - b) * (a + b)
        self.start, self.end = (middle - xi) ** 2 / (4 * xi * nu * a * a), 4 * xi * nu * b * b / (middle + xi) ** 2

    def solver(self):
        """Applies the inverse to modes, shape (levels, modes)."""
        growth = np.square(self.powers.T, order="C")
        growth *= self.start[:, None]
        growth += 1
        pivots = growth[:, 1:] / growth[:, :-1]
        pivots *= self.pivot[:, None]
        pivots[:, -1] -= self.leaving
        below = self.beside[:, None] / pivots
        below[:, -1] = 0
        factors = pivots.ravel(), below.ravel()[:-1]
        return lambda modes: lapack.dpttrs(*factors, modes.T.ravel(), overwrite_b=1)[0].reshape(len(pivots), -1).T


def _kernel(prior, level, modes):
    """The prior's covariance between taps. For levels i <= j, that of one mode is early(i) r^(j - i) late(j)."""
    powers, start, end = prior.powers[:-1], prior.start, prior.end
    early = modes * (1 + start * powers[level] ** 2) / (prior.root * (1 - start * end * powers[-1] ** 2))
    late = modes * (1 + end * powers[-1 - level] ** 2)
    K = np.zeros((len(level), len(level)))

    def fill(low, high):
        if high - low <= PANEL:
            own = slice(low, high)
            apart = powers[np.abs(level[own] - level[own, None])]
            K[own, own] = np.einsum("im,ijm,jm->ij", early[own], apart, late[own])
            return
        cut = (low + high) // 2
        left, right = slice(low, cut), slice(cut, high)
        before, after = powers[level[cut] - level[left]], powers[level[right] - level[cut]]
        K[left, right] = (early[left] * before) @ (late[right] * after).T
        fill(low, cut)
        fill(cut, high)

    fill(0, len(level))
    return np.triu(K) + np.triu(K, 1).T


def _by_kernel(a, b, levels, transform, Phi, y, xi, nu):
    reading, level, modes = _taps(Phi, transform, len(a))
    prior = Prior(a, b, levels, xi, nu)
    K = _kernel(prior, level, modes)
    taps = np.arange(len(level))
    sums = sp.csr_array((np.ones(len(level)), (reading, taps)))
    weights = np.linalg.solve(sums @ (sums @ K).T + len(y) * np.eye(len(y)), y)
    cotangents = sp.csr_array((weights[reading], (level, taps)), shape=(levels, len(level))) @ modes
    return transform(prior.solver()(cotangents))


def _by_iteration(a, b, levels, transform, Phi, y, xi, nu):
    """Conjugate gradients, preconditioned by the fit to readings that are spread evenly. That matrix P and the true
    one differ only by the data, so the product with P is carried along and D is never applied."""
    d = Phi.shape[1]
    is_snapped = Phi.nnz == len(y)
    data = sp.diags_array(np.bincount(Phi.indices, minlength=d) / len(y)) if is_snapped else Phi.T @ Phi / len(y)
    excess, solve = data - sp.eye_array(d) / d, Prior(a, b, levels, xi + 1 / d, nu).solver()
    residual = Phi.T @ y / len(y)
    w, direction, image, previous, first = np.zeros(d), np.zeros(d), np.zeros(d), math.inf, None
    for _ in range(d):
        step = transform(solve(transform(residual.reshape(levels, -1)))).ravel()
        size = residual @ step
        first = first or size
        if not size > TOLERANCE**2 * first:
            break
        direction, image = step + size / previous * direction, residual + size / previous * image
        product = image + excess @ direction
        length, previous = size / (direction @ product), size
        w += length * direction
        residual = residual - length * product
    return w


def fit(scheme, shape, Phi, y, xi, nu):
    """w, for a stable scheme without walls on levels of this shape."""
    with threads_for(math.prod(shape)):
        transform = transform_of(shape)
        a, b = (scipy.fft.fftn(M[0].reshape(shape)).real.ravel() for M in (scheme.ahead, scheme.behind))
        if nu == math.inf:
            return _exact(a, b, scheme.levels, transform, Phi, y, xi).ravel()
        method = _by_kernel if len(y) <= FEW else _by_iteration
        return method(a, b, scheme.levels, transform, Phi, y, xi, nu).ravel()
