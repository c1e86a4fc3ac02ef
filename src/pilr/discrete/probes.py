"""A text's coefficients, probed along lines through the domain for jumps, singular ends and signs."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr._kernels.tape import CODES, Tape, broadcast
from pilr._types import Array
from pilr.bases import Basis
from pilr.bases.points import Points
from pilr.bases.sampling import axes_taken, call
from pilr.discrete.inputs import jumps
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.inputs.laws import Called, with_laws
from pilr.equation import Unknown
from pilr.equation.form import Form
from pilr.equation.scope import Atom

#: Lines cross the other axes at these shares of their range, which no symmetry singles out. Each has this many parts.
CROSSINGS = np.array([0.07, 0.29, 0.47, 0.66, 0.91])
PARTS = 509
#: The fields stand at values from this one on, in these steps, where roots and logarithms are finite and none cancel.
GENERIC = 0.6
GENERIC_STEP = 0.013
#: To meet a step in a field, its values run from -sinh to sinh of this, which is about a million.
REACH = 14.3
#: An end is singular if a coefficient there is this many times what it is at that share of the axis inside.
SINGULAR = 1e6
INSIDE = 1e-6
#: The m of a pole is 1 or more, but for the terms that are regular. A term fades towards it if it is this many times
#: larger at twice the distance.
LEAST_POLE = 0.99
FADING = 1.5

Ranges = Mapping[str, tuple[float, float]]


def _evaluate(
    tape: Tape, atoms: Sequence[Atom], params: Mapping[str, Any], points: Points, fields: Any = GENERIC
) -> Array:
    """The tape's outputs at the points, shape (outputs, points), with NaN where a callable fails."""

    def value(k: int, atom: Atom) -> Any:
        given = params.get(atom.name)
        if atom.kind in ("field", "weight"):
            return fields + GENERIC_STEP * k
        if atom.kind == "axis":
            return points[atom.name]
        if atom.kind == "constant" or isinstance(given, float):
            return given.start if isinstance(given, Unknown) else given
        if atom.kind == "law":  # one in a basis is finite, and a callable takes this place below
            return GENERIC ** sum(atom.orders)
        try:
            return call(given, points, atom.name, finite=False) if callable(given) else 1.0
        except ValueError:  # it is called again where it is needed, and a failure there is reported
            return np.nan

    shape = next(iter(points.values())).shape
    inputs = [np.asarray(value(k, atom), float) for k, atom in enumerate(atoms)]
    laws = {atom.name: params[atom.name] for atom in atoms if atom.kind == "law"}
    if called := {name: Called(law) for name, law in laws.items() if callable(law) and not isinstance(law, Expansion)}:
        with contextlib.suppress(ValueError):  # it need not serve states that the problem never meets
            inputs = with_laws(tape, atoms, inputs, called)
    outputs = broadcast(tape, inputs)
    return np.array([np.broadcast_to(output, shape) for output in outputs])


def _varying_axes(atoms: Sequence[Atom], params: Mapping[str, Any], axes: tuple[str, ...]) -> list[str]:
    """Those on which a coordinate or a callable depends."""
    found = {atom.name for atom in atoms if atom.kind == "axis"}
    for name in {atom.name for atom in atoms if atom.kind == "varying" and callable(params[atom.name])}:
        found.update(*axes_taken(params[name], axes, f"the parameter {name!r}"))
    return [axis for axis in axes if axis in found]


def _crossing(ranges: Ranges, line: Array) -> dict[str, Array]:
    return {
        name: low + (high - low) * CROSSINGS[(line * (k + 1)) % len(CROSSINGS)]
        for k, (name, (low, high)) in enumerate(ranges.items())
    }


def _has_step(tape: Tape) -> bool:
    return CODES["sign"] in tape.operations[:, 0]


def jump_along(axis: str, ranges: Ranges, tape: Tape, atoms: Sequence[Atom], params: Mapping[str, Any]) -> float | None:
    """A coordinate within its range at which the tape's first output jumps along the axis."""
    low, high = ranges[axis]
    may_jump = _has_step(tape) or any(callable(params.get(atom.name)) for atom in atoms)
    if not may_jump or low == high or axis not in _varying_axes(atoms, params, tuple(ranges)):
        return None

    def sample(line: Array, share: Array) -> Array:
        return _evaluate(tape, atoms, params, _crossing(ranges, line) | {axis: low + (high - low) * share})[0]

    found = jumps.find(sample, len(CROSSINGS), PARTS)
    return low + (high - low) * float(found.part[0] + found.share[0]) / PARTS if len(found.cell) else None


def jumps_with_fields(ranges: Ranges, tape: Tape, atoms: Sequence[Atom], params: Mapping[str, Any]) -> bool:
    """Whether the tape's first output jumps as the fields pass through some value."""

    def sample(line: Array, share: Array) -> Array:
        return _evaluate(tape, atoms, params, _crossing(ranges, line), np.sinh(REACH * (2 * share - 1)))[0]

    return _has_step(tape) and len(jumps.find(sample, 1, PARTS).cell) > 0


def singular_ends(form: Form, basis: Basis, params: Mapping[str, Any]) -> list[tuple[str, int]]:
    """The axes, each with 0 for its start or 1 for its stop, at whose end a coefficient or a source is infinite."""
    atoms = form.jets + form.known
    found = []
    for axis in _varying_axes(atoms, params, basis.axes):
        if basis.wraps(axis):
            continue
        low, high = basis.domain[axis]
        line = np.tile(np.arange(len(CROSSINGS)), 4)
        inside = INSIDE * (high - low)
        x = np.repeat([low, low + inside, high, high - inside], len(CROSSINGS))
        sizes = np.abs(_evaluate(form.gradient, atoms, params, _crossing(basis.domain, line) | {axis: x}))
        for end, (at, near) in enumerate(np.moveaxis(sizes.reshape(len(sizes), 2, 2, -1), 0, 2)):
            if (np.isfinite(near) & (near > 0) & ~(at / SINGULAR <= near)).any():
                found.append((axis, end))
    return found


class Pole(NamedTuple):
    """An end at which a second-order equation has only one bounded solution, and a coordinate just inside."""

    field: str
    axis: int
    end: int
    inside: float
    #: Whether time derivatives are negligible there, as at the centre of a disc.
    is_steady: bool
    power: float  # the m of u_rr + m u_r / r


def poles(form: Form, basis: Basis, params: Mapping[str, Any], time: int | None) -> Iterator[Pole]:
    """The ends near which the equation is like u_rr + m u_r / r with m of 1 or more (Feller's entrance boundaries)."""
    atoms = form.jets + form.known
    line = np.tile(np.arange(len(CROSSINGS)), 2)
    varying = _varying_axes(atoms, params, basis.axes)
    index = {(jet.name, jet.orders): j for j, jet in enumerate(form.jets)}
    rates = [j for j, jet in enumerate(form.jets) if time is not None and jet.orders[time]]
    for k, axis in enumerate(basis.axes):
        if k == time or axis not in varying or basis.wraps(axis) or max(jet.orders[k] for jet in form.jets) != 2:
            continue
        low, high = basis.domain[axis]
        for field, end in itertools.product(dict.fromkeys(jet.name for jet in form.jets), (0, 1)):
            first, second = (index.get((field, tuple(q * (j == k) for j in range(len(basis.axes))))) for q in (1, 2))
            if first is None or second is None:
                continue
            inward = INSIDE * (high - low) * (-1 if end else 1)
            x = (low, high)[end] + inward * np.repeat([1, 2], len(CROSSINGS))
            slopes = _evaluate(form.partials, atoms, params, _crossing(basis.domain, line) | {axis: x})
            with np.errstate(all="ignore"):
                powers = (inward * slopes[first] / slopes[second])[: len(CROSSINGS)]
                near, far = np.split(np.abs(slopes[rates]).sum(axis=0) / np.abs(slopes[first]), 2)
            if (powers > LEAST_POLE).all():
                is_steady = not rates or bool((far > FADING * near).all())
                yield Pole(field, k, end, float(x[0]), is_steady, float(powers.mean()))


def _smoothing(form: Form, field: str, time: int | None) -> tuple[int | None, list[int]] | None:
    """The jets that decide whether the field's rough modes decay: its highest derivative in time, if there is time, and
    those of the highest even order in space. None if others, as of another field, may matter as much."""
    in_time = [0 if time is None else jet.orders[time] for jet in form.jets]
    space = [sum(jet.orders) - n for jet, n in zip(form.jets, in_time)]
    if not (own := [j for j, jet in enumerate(form.jets) if jet.name == field]):
        return None
    rate = max(own, key=in_time.__getitem__)
    order = max(space[j] * (space[j] % 2 == 0) for j in own)
    highest = [j for j in own if space[j] == order == max(form.jets[j].orders)]
    is_coupled = any(n >= order for j, n in enumerate(space) if j not in own)
    if not (order and highest) or is_coupled or any(np.multiply(space, in_time)):
        return None
    return rate if in_time[rate] else None, highest


def well_posed_signs(
    form: Form, field: str, basis: Basis, params: Mapping[str, Any], time: int | None
) -> dict[str, float]:
    """Of the unknowns in the equation that sets this field, those whose sign decides whether it is well-posed, as a
    diffusivity's does; each with the sign under which it is.

    Without a rate, the highest derivatives need only agree in sign. So a factor of them all keeps that of its start.
    """
    if (jets := _smoothing(form, field, time)) is None:
        return {}
    rate, highest = jets
    points = _crossing(basis.domain, np.arange(len(CROSSINGS)))
    starts = {form.known[j].name: params[form.known[j].name].start for j in form.unknown}
    others = {**params, **{name: start or 1.0 for name, start in starts.items()}}

    def damping(name: str, sign: float) -> Array:
        with np.errstate(all="ignore"):
            slopes = _evaluate(form.partials, form.jets + form.known, others | {name: sign * abs(others[name])}, points)
            order = sum(form.jets[highest[0]].orders)
            return slopes[highest] / (1 if rate is None else slopes[rate] * (-1) ** (order // 2))

    found = {}
    for name in starts:
        up, down = damping(name, 1), damping(name, -1)
        is_factor = np.isclose(up, -down, atol=0).all(axis=1) & (up != 0).all(axis=1)
        signs = np.unique(np.sign(up[is_factor]))
        if rate is None and len(signs) == 1:
            rest = np.unique(np.sign(up[~is_factor & up.any(axis=1)]))
            signs = signs * rest if len(rest) else np.sign([others[name]])
        if len(signs) == 1:
            found[name] = float(signs[0])
    return found
