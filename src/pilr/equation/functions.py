"""The functions that an equation may use, as SymPy expressions."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import sympy

from pilr._kernels.tape import OPERATIONS

Expr: TypeAlias = Any


class Sign(sympy.Function):
    """SymPy's own sign and abs are functions of a complex variable, with derivatives to match."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return sympy.S.Zero


class Abs(sympy.Function):
    def fdiff(self, argindex: int = 1) -> Expr:
        return Sign(self.args[0])


class Exp(sympy.Function):
    """SymPy's own turns exp(t - 2000) into two factors, which overflow."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return self


class Group(sympy.Function):
    """Parentheses that SymPy may not open, as it would those of (t/2000)^100."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return sympy.S.One


class Positive(sympy.Function):
    """max(x, 0), as the base of a power. Where it is zero so is that power's slope, so its own needs no step."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return sympy.S.One


class Law(sympy.Function):
    """A parameter that is a function of the state, or a derivative of one. Its first argument is a number that says
    which, and the others are its fields and coordinates. A tape takes its value as an input."""


_OWN = {"abs": Abs, "sign": Sign, "exp": Exp}
#: The SymPy function behind each one-argument operation of a tape.
PRIMITIVES: dict[str, Any] = {name: _OWN.get(name) or getattr(sympy, name) for name in list(OPERATIONS)[5:]}


def _apply(name: str, x: Expr) -> Expr:
    if not x.is_number:
        return PRIMITIVES[name](x)
    with np.errstate(all="ignore"):  # in floating point: SymPy would try exp(exp(100)) in full
        return sympy.Float(float(OPERATIONS[name](float(x))))


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: lambda x, name=name: _apply(name, x) for name in PRIMITIVES},
    **{
        f"arc{name[1:]}": lambda x, name=name: _apply(name, x)
        for name in PRIMITIVES
        if name.startswith("a") and name != "abs"
    },
    "ln": lambda x: _apply("log", x),
    "log10": lambda x: _apply("log", x) / math.log(10),
    "log2": lambda x: _apply("log", x) / math.log(2),
    "sec": lambda x: 1 / _apply("cos", x),
    "csc": lambda x: 1 / _apply("sin", x),
    "cot": lambda x: 1 / _apply("tan", x),
    "sech": lambda x: 1 / _apply("cosh", x),
    "erfc": lambda x: 1 - _apply("erf", x),
    "heaviside": lambda x: (1 + _apply("sign", x)) / 2,
    "min": lambda a, b: (a + b - _apply("abs", a - b)) / 2,
    "max": lambda a, b: (a + b + _apply("abs", a - b)) / 2,
}
