"""The interpreter of tapes that Numba's kernels call."""

import math

import numpy as np

from pilr._kernels.jit import kernel
from pilr._types import Array


@kernel
def _elementary(code: int, x: float) -> float:
    if code == 7:
        return np.sign(x)
    if code == 8:
        return math.exp(x)
    if code == 9:
        return math.log(x)
    if code == 10:
        return math.sin(x)
    if code == 11:
        return math.cos(x)
    if code == 12:
        return math.tan(x)
    if code == 13:
        return math.asin(x)
    if code == 14:
        return math.acos(x)
    if code == 15:
        return math.atan(x)
    if code == 16:
        return math.sinh(x)
    if code == 17:
        return math.cosh(x)
    if code == 18:
        return math.tanh(x)
    if code == 19:
        return math.asinh(x)
    if code == 20:
        return math.acosh(x)
    if code == 21:
        return math.atanh(x)
    return math.erf(x)


@kernel
def run(operations: Array, registers: Array, size: int) -> None:
    """Apply the operations to the first `size` entries of each row of `registers`."""
    first = registers.shape[0] - operations.shape[0]
    for k in range(operations.shape[0]):
        code, out = operations[k, 0], np.uint64(first + k)
        a, b = np.uint64(operations[k, 1]), np.uint64(operations[k, 2])
        if code == 0:
            for i in range(size):
                registers[out, i] = registers[a, i] + registers[b, i]
        elif code == 1:
            for i in range(size):
                registers[out, i] = registers[a, i] - registers[b, i]
        elif code == 2:
            for i in range(size):
                registers[out, i] = registers[a, i] * registers[b, i]
        elif code == 3:
            for i in range(size):
                registers[out, i] = registers[a, i] / registers[b, i]
        elif code == 4:
            for i in range(size):
                registers[out, i] = registers[a, i] ** registers[b, i]
        elif code == 5:
            for i in range(size):
                registers[out, i] = math.sqrt(registers[a, i])
        elif code == 6:
            for i in range(size):
                registers[out, i] = abs(registers[a, i])
        else:
            for i in range(size):
                registers[out, i] = _elementary(code, registers[a, i])
