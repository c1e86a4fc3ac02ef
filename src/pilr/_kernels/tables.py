"""Tables of smooth bases, and their row-wise tensor products."""

import math

import numpy as np

from pilr._kernels.jit import kernel
from pilr._types import Array


@kernel
def fourier(angles: Array, on_cos: Array, on_sin: Array, out: Array) -> None:
    """Columns 2j and 2j + 1 of out[k], from the end of the constant: a derivative of cos and sin of (j + 1) * angle.

    It takes cos to on_cos[k, j] * cos - on_sin[k, j] * sin, and sin to on_sin[k, j] * cos + on_cos[k, j] * sin.
    """
    modes = on_cos.shape[1]
    skip = out.shape[2] - 2 * modes
    # Rotation is a chain of dependent products, so a few points advance side by side.
    state = np.empty((4, 16))
    for first in range(0, len(angles), 16):
        n = min(16, len(angles) - first)
        for i in range(n):
            state[0, i] = state[2, i] = math.cos(angles[first + i])
            state[1, i] = state[3, i] = math.sin(angles[first + i])
        for j in range(modes):
            column = np.uint64(skip + 2 * j)
            for k in range(np.uint64(len(out))):
                a, b = on_cos[k, j], on_sin[k, j]
                for i in range(n):
                    c, s, row = state[2, i], state[3, i], np.uint64(first + i)
                    out[k, row, column], out[k, row, column + np.uint64(1)] = a * c - b * s, b * c + a * s
            for i in range(n):
                c, s = state[2, i], state[3, i]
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
def outer_rows(left: Array, right: Array, factors: Array, out: Array, column: int) -> None:
    """out[i, column + p * n + q] is the sum over k of factors[k, i] * left[k, i, p] * right[k, i, q], for q < n."""
    terms, rows, n = right.shape
    # Flat arrays with unsigned indices are what Numba vectorises without checks at each short row.
    source, target = right.reshape(-1), out.reshape(-1)
    for i in range(rows):
        for p in range(left.shape[2]):
            at = np.uint64(i * out.shape[1] + column + p * n)
            last = terms - 1
            a, first = factors[0, i] * left[0, i, p], np.uint64(i * n)
            b, second = factors[last, i] * left[last, i, p], np.uint64((last * rows + i) * n)
            if last:
                for q in range(np.uint64(n)):
                    target[at + q] = a * source[first + q] + b * source[second + q]
            else:
                for q in range(np.uint64(n)):
                    target[at + q] = a * source[first + q]
            for k in range(1, last):
                a, first = factors[k, i] * left[k, i, p], np.uint64((k * rows + i) * n)
                for q in range(np.uint64(n)):
                    target[at + q] += a * source[first + q]
