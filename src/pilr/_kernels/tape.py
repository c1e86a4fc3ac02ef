"""Pointwise functions as tapes: lists of array operations, so that a new equation needs no compiler.

`broadcast` interprets one with NumPy. The C++ stencils read it through cpp/stencil/tape.hpp, and Numba's
kernels through `interpreter`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from pilr._types import Array

#: Operations in the order of their codes. The first five are binary.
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
