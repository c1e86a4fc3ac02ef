"""An equation as a pointwise function F of atoms, with its partial derivatives, on tapes."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy

from pilr._kernels.tape import CODES, Tape
from pilr.equation.differencing import Differencing, Saddle
from pilr.equation.functions import PRIMITIVES, Abs, Expr, Group, Positive
from pilr.equation.lowering import Lowering
from pilr.equation.scope import Atom, Scope

_NAMES = {function: name for name, function in PRIMITIVES.items()} | {sympy.exp: "exp"}  # as in the slope of erf
AT_POINTS = Differencing()


class Part(NamedTuple):
    """A part of a text whose jumps along an axis matter."""

    axis: int
    atoms: tuple[Atom, ...]
    tape: Tape


class Form(NamedTuple):
    """Every tape takes the jets, then the known atoms. Laws are among those, and wait for the state."""

    text: str
    jets: tuple[Atom, ...]
    known: tuple[Atom, ...]
    value: Tape  # F
    partials: Tape  # dF/d(jet), for each jet
    gradient: Tape  # both of those
    unknown: tuple[int, ...]  # the known atoms that belong to an Unknown or an UnknownField
    sensitivities: Tape  # dF/d(atom), for each of those
    degree: float  # of F as a polynomial in the jets; infinite if it is none
    cleared_degree: float  # the same once denominators are cleared
    varies: bool  # whether a partial derivative depends on position or on the fields
    differentiated: tuple[Part, ...] = ()  # by the chain rule
    conductivities: tuple[Part, ...] = ()  # the factors of gradients in differenced fluxes
    denominators: Tape | None = None  # those that depend on the fields, if any do
    stored: tuple[Part, ...] = ()  # those that are differenced between levels
    saddle: Saddle | None = None  # whose stabilised constraint it is

    @property
    def is_linear(self) -> bool:
        return self.degree <= 1


def _repeated(factor: Expr) -> list[Expr]:
    return [factor.base] * 2 if factor.is_Pow and factor.exp == 2 else [factor]


class _Recorder:
    """Writes expressions to a tape, computing each distinct subexpression once."""

    def __init__(self, inputs: Sequence[Expr]) -> None:
        # A register is (0, input), (1, constant) or (2, operation) until the counts are known.
        self.seen: dict[Any, tuple[int, int]] = {s: (0, k) for k, s in enumerate(inputs)}
        self.inputs = len(inputs)
        self.constants: list[float] = []
        self.operations: list[tuple[int, tuple[int, int], tuple[int, int]]] = []

    def emit(self, name: str, a: tuple[int, int], b: tuple[int, int] | None = None) -> tuple[int, int]:
        operation = (CODES[name], a, b or a)
        if operation not in self.seen:
            self.seen[operation] = (2, len(self.operations))
            self.operations.append(operation)
        return self.seen[operation]

    def fold(self, name: str, items: Sequence[Expr], empty: int) -> tuple[int, int]:
        registers = [self.record(item) for item in items or [sympy.Integer(empty)]]
        return functools.reduce(lambda a, b: self.emit(name, a, b), registers)

    def quotient(self, above: Sequence[Expr], below: Sequence[Expr]) -> tuple[int, int]:
        """It multiplies and divides by turns, so that u^2/K^2 is finite wherever u/K is."""
        tops, bottoms = (
            [base for f in sorted(side, key=lambda f: -len(_repeated(f))) for base in _repeated(f)]
            for side in (above, below)
        )
        result = self.fold("multiply", tops[:1], 1)
        for bottom, top in itertools.zip_longest(bottoms, tops[1:]):
            result = result if bottom is None else self.emit("divide", result, self.record(bottom))
            result = result if top is None else self.emit("multiply", result, self.record(top))
        return result

    def record(self, e: Expr) -> tuple[int, int]:
        if e not in self.seen:
            self.seen[e] = self._translate(e)
        return self.seen[e]

    def _translate(self, e: Expr) -> tuple[int, int]:
        if e.is_number:
            self.constants.append(float(e) if e.is_real else math.nan)
            return 1, len(self.constants) - 1
        if isinstance(e, Group):
            return self.record(e.args[0])
        if isinstance(e, Positive):
            return self.record(Group(e.args[0] + Abs(e.args[0])) / 2)
        if e.is_Add:
            minus = [term for term in e.args if term.is_Mul and term.args[0] == -1]
            total = self.fold("add", [term for term in e.args if term not in minus], 0)
            for term in minus:
                total = self.emit("subtract", total, self.record(-term))
            return total
        if e.is_Mul or (e.is_Pow and e.exp.is_Number and e.exp < 0):
            factors = sympy.Mul.make_args(e)
            below = [f for f in factors if f.is_Pow and f.exp.is_Number and f.exp < 0]
            above = [f for f in factors if f not in below]
            return self.quotient(above, [f.base**-f.exp for f in below]) if below else self.fold("multiply", above, 1)
        if not e.is_Pow:
            if type(e) not in _NAMES:
                raise ValueError(f"an expression simplifies to {type(e).__name__}, which is not supported")
            return self.emit(_NAMES[type(e)], self.record(e.args[0]))
        if e.exp == sympy.S.Half:
            return self.emit("sqrt", self.record(e.base))
        if e.exp.is_Integer and e.exp <= 16:
            return self.fold("multiply", [e.base] * int(e.exp), 1)
        return self.emit("power", self.record(e.base), self.record(e.exp))


def _tape(outputs: Sequence[Expr], inputs: Sequence[Expr]) -> Tape:
    recorder = _Recorder(inputs)
    results = [recorder.record(e) for e in outputs]
    first = (0, recorder.inputs, recorder.inputs + len(recorder.constants))
    operations = [(code, first[a[0]] + a[1], first[b[0]] + b[1]) for code, a, b in recorder.operations]
    return Tape(
        np.array(operations, np.int64).reshape(-1, 3),
        np.array(recorder.constants, np.float64),
        np.array([first[kind] + k for kind, k in results], np.int64),
    )


def _fraction_degrees(lowering: Lowering, e: Expr) -> tuple[float, float]:
    """Bounds on the degrees of the numerator and the denominator, in the fields."""
    if math.isfinite(degree := lowering.degree(e)):
        return degree, 0.0
    if isinstance(e, Group):
        return _fraction_degrees(lowering, e.args[0])
    if e.is_Pow and e.exp.is_Integer:
        top, bottom = (abs(int(e.exp)) * part for part in _fraction_degrees(lowering, e.base))
        return (top, bottom) if e.exp > 0 else (bottom, top)
    if not (e.is_Add or e.is_Mul):
        return math.inf, 0.0
    parts = [_fraction_degrees(lowering, argument) for argument in e.args]
    bottom = sum(b for _, b in parts)
    return (sum(t for t, _ in parts) if e.is_Mul else max(t + bottom - b for t, b in parts)), bottom


def _part(lowering: Lowering, axis: int, expr: Expr) -> Part:
    inputs = lowering.symbols_in(expr, "field", "axis", "constant", "varying", "weight") + lowering.laws_in(expr)
    return Part(axis, tuple(lowering.atoms[s] for s in inputs), _tape([expr], inputs))


@functools.lru_cache(maxsize=512)
def _compile(text: str, scope: Scope, differencing: Differencing) -> Form:
    lowering = Lowering(text, scope, differencing)
    try:
        expr = lowering.expression()
        jets = lowering.symbols_in(expr, "field")
        known = lowering.symbols_in(expr, "axis", "constant", "varying", "weight")
        named = [s for s in known + lowering.laws_in(expr) if lowering.atoms[s].kind != "axis"]
        unknown = [s for s in named if lowering.atoms[s].name in scope.unknown]
        slopes = [lowering.slope(expr, s) for s in jets + unknown]
        partials = slopes[: len(jets)]
        known += lowering.laws_in(expr, *partials)
        inputs = jets + known
        below = {power.base for power in expr.atoms(sympy.Pow) if power.exp.is_negative and lowering.degree(power.base)}
        return Form(
            text,
            jets=tuple(lowering.atoms[s] for s in jets),
            known=tuple(lowering.atoms[s] for s in known),
            value=_tape([expr], inputs),
            partials=_tape(partials, inputs),
            gradient=_tape([expr, *partials], inputs),
            unknown=tuple(known.index(s) for s in unknown),
            sensitivities=_tape(slopes[len(jets) :], inputs),
            degree=lowering.degree(expr),
            cleared_degree=_fraction_degrees(lowering, expr)[0],
            varies=any(lowering.symbols_in(p, "field", "axis", "varying") for p in partials),
            differentiated=tuple(_part(lowering, *found) for found in lowering.differentiated),
            conductivities=tuple(_part(lowering, *found) for found in lowering.conductivities),
            denominators=_tape(sorted(below, key=sympy.default_sort_key), inputs) if below else None,
            stored=tuple(_part(lowering, *found) for found in lowering.stored),
            saddle=differencing.saddle if differencing.saddle and differencing.saddle.constraint == text else None,
        )
    except RecursionError:
        raise lowering.error("the nesting is too deep", "simplify or split it") from None


def compile_form(text: str, scope: Scope, params: Mapping[str, Any], differencing: Differencing = AT_POINTS) -> Form:
    """The form of one equation or condition. Parameters stay symbols unless their values make it linear."""
    form = _compile(text, scope, differencing)
    numbers = tuple((name, value) for name, value in params.items() if isinstance(value, float))
    if not form.is_linear and numbers:
        substituted = _compile(text, scope._replace(values=numbers), differencing)
        form = (
            substituted
            if substituted.is_linear
            else form._replace(degree=substituted.degree, cleared_degree=substituted.cleared_degree)
        )
    return form


@functools.lru_cache(maxsize=512)
def compile_functions(texts: tuple[str, ...], axes: tuple[str, ...], orders: tuple[int, ...]) -> Tape:
    """A tape from the coordinates to a derivative of each text."""
    plain = (0,) * len(axes)
    outputs = []
    for text in texts:
        lowering = Lowering(text, Scope(axes), AT_POINTS)
        inputs = [lowering.symbol(Atom("axis", axis, plain)) for axis in axes]
        outputs.append(lowering.differentiate(lowering.expression(), orders))
    return _tape(outputs, inputs)
