"""Pointwise functions as tapes: lists of array operations that one fixed kernel interprets.

Each operation runs over a block of rows that stays in cache, so the cost of interpreting is spread
over the block, and a new equation needs no compiler.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pilr._kernels.jit import kernel
from pilr._types import Array

#: Operations in the order of their codes in `run`. The first five are binary.
OPERATIONS: dict[str, Any] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": np.power,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sign": np.sign,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": scipy.special.erf,
}
CODES = {name: code for code, name in enumerate(OPERATIONS)}
_FUNCTIONS = list(OPERATIONS.values())


class Tape(NamedTuple):
    """Registers hold the inputs, then the constants, then one result for each operation."""

    operations: Array  # (n, 3): code and two source registers
    constants: Array
    outputs: Array  # registers


def broadcast(tape: Tape, inputs: Sequence[Any]) -> list[Any]:
    """The outputs for inputs of any shapes; each is only as large as the inputs it depends on."""
    registers = [*inputs, *tape.constants]
    with np.errstate(all="ignore"):
        for code, a, b in tape.operations.tolist():
            operands = (registers[a], registers[b]) if code < 5 else (registers[a],)
            registers.append(_FUNCTIONS[code](*operands))
    return [registers[k] for k in tape.outputs]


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
