"""What each name in an equation means, once the axes are known."""

import inspect
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from pilr._checks import closest
from pilr.equation import syntax
from pilr.equation.statement import Equation, Unknown, UnknownField

Kind: TypeAlias = Literal["field", "axis", "constant", "varying", "weight", "law"]
#: A point of a difference: the axis, the order of the difference, and which of its points. Those of a one-sided
#: difference are numbered -1, -2, ...
Point: TypeAlias = tuple[int, int, int]
#: Where a flux is read, in the order of the axes. A node from which a face takes its flux comes before that face.
Site: TypeAlias = tuple[Point, ...]


class Atom(NamedTuple):
    """One input of a pointwise function. An atom of kind "field" is called a jet. A law is a parameter that is a
    function of the state."""

    kind: Kind
    name: str
    orders: tuple[int, ...]  # derivatives along each axis, or in each argument of a law
    site: Site = ()
    side: int = 0  # of a coordinate: -1 and 1 are the edges of the cell
    power: float = 0.0  # with which a parameter enters the factor of a gradient in a flux
    arguments: tuple[Any, ...] = ()  # of a law: the atoms of its fields and coordinates

    def outer(self, axis: int) -> int:
        """The order of the difference that it stands in, along an axis."""
        return sum(order for k, order, _ in self.site if k == axis)

    def order(self, axis: int) -> int:
        """That of its derivative, with the difference that it stands in."""
        return self.orders[axis] + self.outer(axis)

    @property
    def total_orders(self) -> tuple[int, ...]:
        return tuple(map(self.order, range(len(self.orders))))

    def without_site(self, point: int) -> "Atom":
        """No longer read at the points of this number."""
        return self._replace(site=tuple(one for one in self.site if one[2] != point))


class Scope(NamedTuple):
    """The names an equation may use. It is hashable, so that translations can be cached."""

    axes: tuple[str, ...]
    fields: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    varying: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()  # among the constants and the varying
    values: tuple[tuple[str, float], ...] = ()  # parameters that are replaced by their numbers
    laws: tuple[tuple[str, tuple[str, ...]], ...] = ()  # among the varying, each with the names of its arguments

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self.axes + self.fields + self.constants + self.varying)

    def kind(self, name: str) -> Kind | None:
        if name in self.constants:
            return "constant"
        if name in self.varying:
            return "varying"
        return "field" if name in self.fields else "axis" if name in self.axes else None

    def unknown_name(self, name: str, text: str) -> ValueError:
        """The error for a name that means nothing here."""
        start = f"unknown name {name!r} in {syntax.quoted(text)}; "
        stem, _, suffix = name.rpartition("_")
        if name.startswith("d") and name[1:] in self.axes + self.fields and any(n[0] == "d" for n in self.names):
            return ValueError(
                f"{start}a quotient such as du/dt is no derivative if du or dt is a parameter. Write u_t or ∂u/∂t"
            )
        if stem in self.fields:
            lacking = [letter for letter in suffix if letter not in self.axes]
            return ValueError(
                f"{start}the basis has no axis {(lacking or [suffix])[0]!r}, only {', '.join(self.axes)}. "
                f"Add the axis, or write diff({stem}, axis) for an axis with a longer name"
            )
        known = {"pi": "constant"} | dict.fromkeys(self.axes, "axis") | dict.fromkeys(self.fields, "field")
        known |= dict.fromkeys(self.constants + self.varying, "parameter")
        if guess := closest(name, known):
            return ValueError(f"{start}did you mean the {known[guess]} {guess!r}?")
        return ValueError(
            f"{start}give it a value in params, or list it in fields (the axes are {', '.join(self.axes)})"
        )


def split_derivative(name: str, axes: Sequence[str]) -> tuple[str, tuple[int, ...]] | None:
    """`u_xxt` as ("u", its order along each axis), if the suffix is made of axes."""
    stem, _, suffix = name.rpartition("_")
    letters = [suffix] if suffix in axes else list(suffix)
    if stem and letters and all(letter in axes for letter in letters):
        return stem, tuple(letters.count(axis) for axis in axes)
    return None


def _infer_field(equation: Equation, axes: tuple[str, ...]) -> str:
    taken = frozenset({*equation.params, *axes, "pi", "π"})
    free = [
        (name, inside) for text in equation.texts for name, inside in syntax.names(text, taken) if name not in taken
    ]
    splits = {name: split_derivative(name, axes) for name, _ in free}
    guesses = (
        [split[0] for split in splits.values() if split],
        [name for name, inside in free if inside and not splits[name]],
        [name.rpartition("_")[0] for name in splits if "_" in name.strip("_")],  # along an axis that is lacking
        [name for name in splits if not splits[name]],
    )
    shown = syntax.quoted("; ".join(equation.texts))
    for guess in guesses:
        found = [name for name in dict.fromkeys(guess) if name not in taken]
        if len(found) > 1:  # a misspelt parameter is better reported as such, later
            found = [name for name in found if not closest(name, equation.params)] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{shown} has several unknown names, {', '.join(map(repr, found))}; give values in params, "
                f"or for a system fix their order with fields={found}"
            )
    raise ValueError(f"{shown} has no unknown function: every name in it is an axis or a parameter")


def _arguments(value: Any, axes: tuple[str, ...]) -> tuple[str, ...]:
    """The names that a parameter is a function of, as far as it tells. A default keeps a name from meaning a field."""
    if hasattr(getattr(value, "basis", None), "domain"):
        return tuple(value.basis.domain)
    try:
        taken = inspect.signature(value).parameters.values() if callable(value) else ()
    except (TypeError, ValueError):
        return ()
    named = [p for p in taken if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    rest = axes if any(p.kind is p.VAR_KEYWORD for p in taken) else ()
    return tuple(dict.fromkeys([*(p.name for p in named if p.default is p.empty or p.name in axes), *rest]))


def scope_of(equation: Equation, axes: tuple[str, ...]) -> Scope:
    """The equation's names on a basis with these axes."""
    fields = equation.fields or (_infer_field(equation, axes),)
    if clash := [name for name in fields if name in axes]:
        raise ValueError(f"{clash[0]!r} is both a field and an axis; rename one of them")
    params = equation.params
    constants = tuple(name for name, value in params.items() if isinstance(value, float | Unknown))
    arguments = {name: _arguments(value, axes) for name, value in params.items() if name not in constants}
    return Scope(
        axes,
        fields,
        constants,
        varying=tuple(name for name in params if name not in constants),
        unknown=tuple(name for name, value in params.items() if isinstance(value, Unknown | UnknownField)),
        # A term that vanishes must not widen the stencil.
        values=tuple((name, 0.0) for name, value in params.items() if isinstance(value, float) and value == 0),
        laws=tuple((name, taken) for name, taken in arguments.items() if set(taken) & set(fields)),
    )
