"""Laws: parameters that are functions of the state. They are evaluated between a form's jets and its tapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.polynomial import Polynomial

from pilr._cached import cached_property
from pilr._kernels.tape import Tape, broadcast
from pilr._types import Array
from pilr.bases.points import Local, as_dense
from pilr.bases.sampling import axes_taken, call
from pilr.discrete.inputs import slopes
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.rows import Deferred, Rows
from pilr.equation import UnknownField
from pilr.equation.form import Form
from pilr.equation.scope import Atom

#: Beyond its domain, a law in a basis leaves along its tangent and levels off over this share of the domain. A kink
#: would stall Newton's method, and a tangent that went on would turn a diffusivity negative.
LEVELLING = 0.05


class Called:
    """A law that is the user's callable. It is NaN where that is not finite, as an expression would be."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def _takes(self) -> dict[tuple[str, ...], tuple[list[str], list[str]]]:
        """Its arguments among these names. Reading a signature takes longer than many a call."""
        return {}

    def __call__(self, atom: Atom, columns: Sequence[Array]) -> Array:
        """The atom's derivative of the law, with a vector for each of its arguments."""
        names, what = tuple(argument.name for argument in atom.arguments), f"the parameter {atom.name!r}"
        takes = self._takes.get(names) or self._takes.setdefault(names, axes_taken(self.function, names, what))

        def values(at: Sequence[Array]) -> Array:
            found = call(self.function, dict(zip(names, at)), what, False, takes)
            return np.broadcast_to(found, at[0].shape)

        return slopes.derivative(values, columns, atom.orders)


def _levelled(beyond: Array, width: float, order: int) -> Array:
    """A derivative of width * tanh(beyond / width)."""
    in_tanh = Polynomial([0, 1])
    for _ in range(order):
        in_tanh = in_tanh.deriv() * Polynomial([1, 0, -1])
    return width ** (1 - order) * in_tanh(np.tanh(beyond / width))


class Spanned:
    """A law in a basis, which is continued beyond the basis's domain."""

    def __init__(self, expansion: Expansion) -> None:
        self.basis = expansion.basis
        self.coefficients = expansion.coefficients

    def with_coefficients(self, coefficients: Array) -> "Spanned":
        return Spanned(Expansion(self.basis, coefficients))

    def _tables(self, atom: Atom, columns: Sequence[Array]) -> Iterator[tuple[Any, Array | Local]]:
        """Tables at the nearest points of the domain, each with a factor for its rows. Their sum is the design."""
        basis = self.basis
        points = {}
        choices = []
        for axis, x, order in zip(basis.axes, columns, atom.orders):
            low, high = basis.domain[axis]
            points[axis] = np.nan_to_num(x, nan=low, posinf=high, neginf=low)
            if not basis.wraps(axis):
                points[axis] = np.clip(points[axis], low, high)
            choice: list[tuple[int, Any]] = [(order, 1.0)]
            if (beyond := x - points[axis]).any():
                inside = np.where(np.isfinite(x), (beyond == 0) | (order == 0), np.nan)
                choice = [(order, inside), (1, (beyond != 0) * _levelled(beyond, LEVELLING * (high - low), order))]
            choices.append([(q, factor) for q, factor in choice if q <= basis.highest_order(axis)])
        for picked in itertools.product(*choices):
            orders = {axis: q for axis, (q, _) in zip(basis.axes, picked) if q}
            yield math.prod(factor for _, factor in picked), basis.table(points, orders)

    def design(self, atom: Atom, columns: Sequence[Array]) -> Array:
        """The derivative of the atom in the coefficients, shape (points, coefficients)."""
        total = np.zeros((len(columns[0]), self.basis.size))
        for factor, table in self._tables(atom, columns):
            total += np.reshape(factor, (-1, 1)) * as_dense(table)
        return total

    def __call__(self, atom: Atom, columns: Sequence[Array]) -> Array:
        """The atom's derivative of the law, with a vector for each of its arguments."""
        total = np.zeros(len(columns[0]))
        for factor, table in self._tables(atom, columns):
            if isinstance(table, Local):
                total += factor * np.einsum("ij,ij->i", table.values, self.coefficients[table.columns])
            else:
                total += factor * (table @ self.coefficients)
        return total


Law: TypeAlias = Called | Spanned


def read_by(tape: Tape) -> set[int]:
    """Its registers that matter, of which the first are its inputs."""
    return {*tape.operations[:, 1:].ravel().tolist(), *tape.outputs.tolist()}


def _law(name: str, value: Any) -> Law:
    if isinstance(value, UnknownField):
        unknowns = Unknowns({name: value})
        value = unknowns.values(unknowns.start)[name]
    return Spanned(value) if isinstance(value, Expansion) else Called(value)


def _check(law: Spanned, atom: Atom, known: Mapping[Atom, Any]) -> None:
    """The basis must have the derivative that the rows hold, and cover their coordinates."""
    basis = law.basis
    basis.orders(dict(zip(basis.axes, atom.orders)))
    columns = np.broadcast_arrays(*(known.get(a, basis.domain[a.name][0]) for a in atom.arguments))
    basis.read(np.column_stack([x.ravel() for x in columns]), f"the places where {atom.name} is needed")


def laws_of(form: Form, known: Sequence[Any], params: Mapping[str, Any]) -> dict[str, Law]:
    """The form's laws by name, for rows with these values of its known atoms. An unknown one takes its start."""
    laws = {name: _law(name, params[name]) for name in {atom.name for atom in form.known if atom.kind == "law"}}
    for j, atom in enumerate(form.known, len(form.jets)):
        if isinstance(law := laws.get(atom.name), Spanned) and j in read_by(form.value):
            _check(law, atom, dict(zip(form.known, known)))
    return laws


def with_laws(tape: Tape, atoms: Sequence[Atom], inputs: Sequence[Any], laws: Mapping[str, Law]) -> list[Any]:
    """A tape's inputs, one for each atom, with the values of those of these laws that it reads."""
    values = dict(zip(atoms, inputs))
    filled = list(inputs)
    read = read_by(tape)
    for j, atom in enumerate(atoms):
        if atom.name in laws and j in read:
            columns = np.broadcast_arrays(*(values[argument] for argument in atom.arguments))
            with np.errstate(all="ignore"):
                filled[j] = laws[atom.name](atom, [x.ravel() for x in columns]).reshape(columns[0].shape)
    return filled


class LawInputs(Deferred):
    """The known inputs of a form that has laws."""

    def __init__(self, form: Form, rows: Rows, known: Sequence[Any], laws: Mapping[str, Law]) -> None:
        self.atoms = form.jets + form.known
        self.rows = rows
        self.known = known
        self.laws = laws
        self._jets = Tape(np.empty((0, 3), np.int64), np.empty(0), np.arange(len(form.jets), dtype=np.int64))
        self._nothing = rows.bind([])

    def state(self, w: Array, span: range | None = None) -> dict[Atom, Any]:
        """Each atom but the laws at w, as a number or as a vector over the rows or a span of them."""
        part = slice(None) if span is None else slice(span.start, span.stop)
        known = (x if np.ndim(x) == 0 else np.broadcast_to(x, self.rows.shape).flat[part] for x in self.known)
        return dict(zip(self.atoms, [*self.rows.evaluate(self._jets, self._nothing, w, span), *known]))

    def outputs(self, tape: Tape, w: Array, span: range | None) -> Array:
        inputs = list(self.state(w, span).values())
        out = np.empty((len(tape.outputs), len(inputs[0])))
        for k, result in enumerate(broadcast(tape, with_laws(tape, self.atoms, inputs, self.laws))):
            out[k] = result
        return out
