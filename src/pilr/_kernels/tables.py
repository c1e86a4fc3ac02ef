"""Tables of smooth bases, and their row-wise tensor products."""

import math

import numpy as np

from pilr._kernels.jit import kernel
from pilr._types import Array


@kernel
def fourier(angles: Array, on_cos: Array, on_sin: Array, out: Array) -> None:
    """Columns 2j and 2j + 1 from the end of the constant: a derivative of cos and sin of (j + 1) * angle.

    The derivative takes cos to on_cos[j] * cos - on_sin[j] * sin, and sin to on_sin[j] * cos + on_cos[j] * sin.
    """
    modes = len(on_cos)
    skip = out.shape[1] - 2 * modes
    # Rotation is a chain of dependent products, so a few points advance side by side.
    state = np.empty((4, 16))
    for first in range(0, len(angles), 16):
        n = min(16, len(angles) - first)
        for i in range(n):
            state[0, i] = state[2, i] = math.cos(angles[first + i])
            state[1, i] = state[3, i] = math.sin(angles[first + i])
        for j in range(modes):
            a, b, column = on_cos[j], on_sin[j], np.uint64(skip + 2 * j)
            for i in range(n):
                c, s, row = state[2, i], state[3, i], np.uint64(first + i)
                out[row, column], out[row, column + np.uint64(1)] = a * c - b * s, b * c + a * s
                state[2, i], state[3, i] = c * state[0, i] - s * state[1, i], s * state[0, i] + c * state[1, i]


@kernel
def chebyshev(x: Array, order: int, scale: float, out: Array) -> None:
    """out[i, k] = scale * (d/dx)^order T_k(x[i]), by differentiating the three-term recurrence."""
    size = out.shape[1]
    work = np.empty((order + 2, size + 1))  # row q + 1 holds the q-th derivatives; row 0 is zero
    for k in range(size + 1):
        work[0, k] = 0.0
    for i in range(len(x)):
        for q in range(order + 1):
            work[q + 1, 0] = 1.0 if q == 0 else 0.0
            work[q + 1, 1] = x[i] if q == 0 else 1.0 if q == 1 else 0.0
            for k in range(2, size):
                work[q + 1, k] = 2 * (x[i] * work[q + 1, k - 1] + q * work[q, k - 1]) - work[q + 1, k - 2]
        for k in range(size):
            out[i, k] = scale * work[order + 1, k]


@kernel
def outer_rows(left: Array, right: Array, out: Array, column: int, add: bool) -> None:
    """out[i, column + p * n + q] gets (or gains) left[i, p] * right[i, q], where right has n columns."""
    n, width = np.uint64(right.shape[1]), np.uint64(out.shape[1])
    # Flat arrays with unsigned indices are what Numba vectorises without checks at each short row.
    source, target = right.reshape(-1), out.reshape(-1)
    for i in range(np.uint64(len(left))):
        for p in range(np.uint64(left.shape[1])):
            factor, at, start = left[i, p], i * width + np.uint64(column) + p * n, i * n
            if add:
                for q in range(n):
                    target[at + q] += factor * source[start + q]
            else:
                for q in range(n):
                    target[at + q] = factor * source[start + q]
