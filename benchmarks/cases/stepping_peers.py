"""Fits of stepped linear equations by peers that know of the levels, in NumPy and SciPy.

Each minimises |y - Phi w|^2 / n + xi |w|^2 + nu |Dw|^2, where w holds one level after another.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas, lapack
from threadpoolctl import ThreadpoolController

#: Below this many nodes in a level, a second BLAS thread costs more than it gains.
THREADED = 200
#: Up to this many, a dense product is quicker than a sparse one.
DENSE = 50
#: Entries of the stepped basis that are held at once, so that they stay in the cache.
BLOCK = 2**17
#: Entries of a power of the step below this are dropped, since products of them would be subnormal and slow.
NEGLIGIBLE = 1e-100

_controller = functools.cache(ThreadpoolController)


def threads_for(width):
    return _controller().limit(limits=1, user_api="blas") if width < THREADED else contextlib.nullcontext()


class Scheme(NamedTuple):
    """The rows ahead @ w[k + 1] + behind @ w[k] of each step, and walls @ w[k] of each level."""

    ahead: np.ndarray
    behind: np.ndarray
    walls: np.ndarray
    levels: int


def scheme_of(D, width, levels):
    """That of a D whose steps are all alike."""
    first, last = (reduce.reduceat(D.indices, D.indptr[:-1]) // width for reduce in (np.minimum, np.maximum))
    step, walls = D[(first == 0) & (last == 1)], D[last == 0]
    parts = step[:, width : 2 * width], step[:, :width], walls[:, :width]
    return Scheme(*(part.toarray() for part in parts), levels)


class Explicit(NamedTuple):
    """The rows rate * (w[k + 1] - steps[k] @ w[k])."""

    steps: list[Any]
    rate: float


def explicit_of(D, width, levels, is_steady):
    rate, count = D[0, width], levels - 1

    def step(k):
        block = D[k * width : (k + 1) * width, k * width : (k + 1) * width] / -rate
        return block.toarray() if width <= DENSE else block

    return Explicit([step(0)] * count if is_steady else [step(k) for k in range(count)], rate)


def _squares(step, levels):
    """The step to the powers 1, 2, 4, ..., up to `levels`."""
    squares = [step]
    while 2 ** len(squares) <= levels:
        square = squares[-1] @ squares[-1]
        squares.append(np.where(np.abs(square) < NEGLIGIBLE, 0, square))
    return squares


def _trajectories(squares, starts, levels):
    """Shape (levels, starts, width), for rows of starts. Each product doubles the levels that are known."""
    out = np.empty((levels * len(starts), starts.shape[1]))
    out[: len(starts)] = starts
    for bit, square in enumerate(squares):
        later = out[len(starts) << bit : len(starts) << bit + 1]
        np.matmul(out[: len(later)], square.T, out=later)
    return out.reshape(levels, *starts.shape)


def _gram(squares, levels):
    """The sum of S^k' S^k over the levels, by doubling."""
    run, total = np.eye(len(squares[0])), None
    for bit, square in enumerate(squares):
        if levels >> bit & 1:
            total = run if total is None else run + square.T @ total @ square
        if levels >> bit + 1:
            run = run + square.T @ run @ square
    return total


def level_slices(Phi, width):
    """The first level that each reading touches, and its weights there and on the next ones: (depth, n, width)."""
    level, node = np.divmod(Phi.indices, width)
    reading = np.repeat(np.arange(Phi.shape[0]), np.diff(Phi.indptr))
    first = np.minimum.reduceat(level, Phi.indptr[:-1])
    slices = np.zeros((np.max(level - first[reading]) + 1, Phi.shape[0], width))
    slices[level - first[reading], reading, node] = Phi.data
    return first, slices


def _design(squares, free, Phi, width):
    """Each reading as a row in the initial values: it is carried back by the binary digits of its level."""
    first, slices = level_slices(Phi, width)
    slices = slices if free is None else slices @ free
    rows = slices[-1]
    for earlier in slices[-2::-1]:
        rows = earlier + rows @ squares[0]
    for bit, square in enumerate(squares):
        chosen = np.flatnonzero(first >> bit & 1)
        rows[chosen] = rows[chosen] @ square
    return rows


def in_initial_values(scheme, Phi, y, xi):
    """nu = inf, with steps that are all alike: a dense ridge fit of the first level. It steps by repeated squaring."""
    ahead, behind, walls, levels = scheme
    width = ahead.shape[1]
    with threads_for(width):
        free = np.linalg.qr(walls.T, mode="complete")[0][:, len(walls) :] if len(walls) else None
        squares = _squares(-np.linalg.solve(*(M if free is None else M @ free for M in (ahead, behind))), levels)
        if free is None and len(y) * len(squares) > 2 * Phi.shape[1]:  # the whole basis is then the smaller
            basis = _trajectories(squares, np.eye(width), levels).transpose(0, 2, 1).reshape(-1, width)
            is_snapped = Phi.nnz == len(y)
            data = sp.diags_array(_counts(Phi)) if is_snapped else Phi.T @ Phi
            normal, gradient = basis.T @ (data @ basis), (Phi.T @ y) @ basis
        else:
            rows = _design(squares, free, Phi, width)
            normal, gradient = rows.T @ rows, y @ rows
        start = np.linalg.solve(normal + len(y) * xi * _gram(squares, levels), gradient)
        w = _trajectories(squares, start[None], levels)[:, 0]
        return (w if free is None else w @ free.T).ravel()


def _counts(Phi):
    return np.bincount(Phi.indices, minlength=Phi.shape[1]).astype(float)


def _node_terms(Phi, y, xi, width):
    """Where each reading is of one node, the objective's weight and gradient at each node: (levels, width)."""
    assert Phi.nnz == len(y)
    return (_counts(Phi) / len(y) + xi).reshape(-1, width), (Phi.T @ y / len(y)).reshape(-1, width)


def in_stepped_basis(explicit, Phi, y, xi):
    """nu = inf, with steps that differ and readings of single nodes: step the identity, and solve a dense ridge fit."""
    steps, width = explicit.steps, explicit.steps[0].shape[0]
    weights, cotangents = _node_terms(Phi, y, xi, width)
    held = np.empty((min(BLOCK // width**2 + 1, len(weights)), width, width))
    normal, gradient, basis = np.zeros((width, width)), np.zeros(width), np.eye(width)
    with threads_for(width):
        for a in range(0, len(weights), len(held)):
            block = held[: len(weights) - a]
            for k in range(a, a + len(block)):
                block[k - a] = basis = steps[k - 1] @ basis if k else basis
            rows = block.reshape(-1, width)
            gradient += cotangents[a : a + len(block)].ravel() @ rows
            rows *= np.sqrt(weights[a : a + len(block)]).reshape(-1, 1)
            normal += rows.T @ rows
        w = np.empty_like(weights)
        w[0] = np.linalg.solve(normal, gradient)
        for k, step in enumerate(steps):
            w[k + 1] = step @ w[k]
    return w.ravel()


def kalman(explicit, Phi, y, xi, nu):
    """A covariance filter and a disturbance smoother, for explicit steps and readings of single nodes, at any nu > 0.

    The term in xi reads every node as 0, so each level is read in full, with a diagonal noise.
    """
    steps, width = explicit.steps, explicit.steps[0].shape[0]
    weights, cotangents = _node_terms(Phi, y, xi, width)
    noise, readings, disturbance = 1 / weights, cotangents / weights, 1 / (nu * explicit.rate**2)
    inverses, innovations = np.empty((len(steps), width, width)), np.empty((len(steps), width))
    mean, covariance = readings[0], np.diag(noise[0])  # the first level has no prior
    with threads_for(width):
        for k, step in enumerate(steps):
            own = noise[k + 1]
            total = step @ (step @ covariance).T
            total.reshape(-1)[:: width + 1] += own + disturbance
            root = lapack.dtrtri(lapack.dpotrf(total.T, lower=1, overwrite_a=1)[0], lower=1, overwrite_c=1)[0]
            inverse = inverses[k] = blas.dtrmm(1.0, root, root, lower=1, trans_a=1).T
            innovations[k] = inverse @ (readings[k + 1] - step @ mean)
            mean = readings[k + 1] - own * innovations[k]
            covariance = inverse * own
            covariance *= -own[:, None]
            covariance.reshape(-1)[:: width + 1] += own
        # Backward, the costates replace the innovations.
        later = np.zeros(width)
        for k in reversed(range(len(steps))):
            innovations[k] += inverses[k] @ (noise[k + 1] * later)
            later = innovations[k] @ steps[k] if width <= DENSE else steps[k].T @ innovations[k]
        w = np.empty_like(weights)
        w[0], w[1:] = readings[0] + noise[0] * later, disturbance * innovations
        for k, step in enumerate(steps):
            w[k + 1] += step @ w[k]
    return w.ravel()


def information_smoother(scheme, Phi, y, xi, nu):
    """An information filter and an RTS pass, for implicit steps, walls, and readings between two levels.

    It squares the rows, so nu must be moderate.
    """
    ahead, behind, walls, levels = scheme
    width = ahead.shape[1]
    data = sp.coo_array(Phi.T @ Phi / len(y))
    (level, node), (other_level, other) = np.divmod(data.row, width), np.divmod(data.col, width)
    assert np.abs(level - other_level).max() <= 1
    with threads_for(width):
        arriving, leaving, pinned, link = (
            blas.dgemm(nu, A, B, trans_a=1) if len(A) else 0.0
            for A, B in ((ahead, ahead), (behind, behind), (walls, walls), (behind, ahead))
        )
        pinned += xi * np.eye(width)
        # Block k of each, transposed, is in Fortran's order, so LAPACK works in place.
        roots, gains = np.empty((levels, width, width)), np.empty((levels - 1, width, width))
        roots[0], roots[1:-1], roots[-1] = pinned + leaving, pinned + leaving + arriving, pinned + arriving
        gains[:] = link
        for blocks, chosen in ((roots, level == other_level), (gains, level + 1 == other_level)):
            blocks[level[chosen], node[chosen], other[chosen]] += data.data[chosen]
        w = (Phi.T @ y / len(y)).reshape(levels, width)
        for k in range(levels):
            root = lapack.dpotrf(roots[k].T, lower=1, overwrite_a=1, clean=0)[0]
            w[k] = blas.dtrsv(root, w[k], lower=1)
            if k + 1 < levels:
                gain = blas.dtrsm(1.0, root, gains[k].T, side=1, lower=1, trans_a=1, overwrite_b=1)
                blas.dsyrk(-1.0, gain, 1.0, roots[k + 1].T, lower=1, overwrite_c=1)
                w[k + 1] -= blas.dgemv(1.0, gain, w[k])
        for k in reversed(range(levels)):
            if k + 1 < levels:
                w[k] -= blas.dgemv(1.0, gains[k].T, w[k + 1], trans=1)
            w[k] = blas.dtrsv(roots[k].T, w[k], lower=1, trans=1)
    return w.ravel()
