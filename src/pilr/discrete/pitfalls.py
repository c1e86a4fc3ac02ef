"""Statements whose discretisation is consistent, and yet will mislead."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete import probes
from pilr.discrete.grid.rows import GridRows, highest_orders
from pilr.discrete.inputs.laws import Spanned
from pilr.discrete.structure import differential_index
from pilr.discrete.system import System
from pilr.equation import syntax
from pilr.equation.form import Form

#: Past this index, a step of length h turns an error of h^2 in a field into one of size 1 in a multiplier.
HIGHEST_INDEX = 2
#: Conditions that differ by this share at a corner jump there. Less may be the error of interpolating them.
CORNER_JUMP = 0.02
#: A state may leave the domain of a law's basis by this share of it, over which the law still follows its tangent.
STRAY = 0.02


def _smooth_jumps(system: System) -> Iterator[str]:
    """Weak forms measure their own accuracy, and a grid's own rows average a jump."""
    basis = system.basis
    params = system.statement.equation.params
    if system.clash > CORNER_JUMP and not isinstance(basis, Grid):
        yield (
            "the conditions clash at a corner, and a smooth basis follows such a jump poorly, even far from it. "
            "Use a Grid, or make the conditions agree there"
        )
    for term, condition in zip(system.terms, [None] * system.equations + list(system.conditions)):
        if isinstance(term.placement, GridRows) or term.quadrature is not None:
            continue
        form = term.form
        ranges = basis.domain | {axis: (x, x) for axis, x in (condition.where if condition else {}).items()}
        for axis in basis.axes:
            if (at := probes.jump_along(axis, ranges, form.value, form.jets + form.known, params)) is not None:
                yield (
                    f"{syntax.quoted(form.text)} jumps at {axis} = {at:.6g}, which rows at points of a smooth basis "
                    "follow only to the first order. Use a Grid, which averages a jump over its cell"
                )
                break


def _loose_field(forms: Sequence[Form], fields: Sequence[str], k: int, time: int | None) -> str | None:
    """A field whose checkerboard along axis k no term sees, because its second derivative is two first ones."""
    is_steady = [time is None or not highest_orders(form)[time] for form in forms]
    differenced = [{jet.name for jet in form.jets if jet.orders[k] == 1} for form in forms]

    def is_loose(field: str) -> bool:
        jets = [(jet, steady) for form, steady in zip(forms, is_steady) for jet in form.jets if jet.name == field]
        return not any(jet.orders[k] > 1 or jet.outer(k) or (steady and not any(jet.orders)) for jet, steady in jets)

    for inner, outer in itertools.permutations(range(len(forms)), 2):
        for f, g in itertools.product(differenced[inner] if is_steady[inner] else (), differenced[outer]):
            is_nested = f != g and (
                any(jet.name == g for jet in forms[inner].jets) or any(jet.name == f for jet in forms[outer].jets)
            )
            if is_nested and (loose := [field for field in fields if field in (f, g) and is_loose(field)]):
                return loose[0]
    return None


def _checkerboards(system: System) -> Iterator[str]:
    terms = system.terms[: system.equations]
    rows = terms[0].placement
    if len(terms) < 2 or not isinstance(rows, GridRows) or system.layout.saddle:
        return
    for k, (name, axis) in enumerate(rows.grid.axis.items()):
        if k == system.layout.time or axis.is_stepped:
            continue
        if field := _loose_field([term.form for term in terms], system.names, k, system.layout.time):
            yield (
                f"nested central first differences along {name} skip every other node, which leaves a checkerboard "
                f"mode of {field!r} free. Eliminate the inner field and write {field}_{name}{name} or "
                f"diff(k*{field}_{name}, {name}), or give {name} the scheme 'midpoint'"
            )
            return


def high_index(system: System, time: int | None) -> str | None:
    """The warning that a stepped system's algebraic equations are hidden too deep for its scheme, if they are."""
    terms = system.terms[: system.equations]
    if time is None or len(terms) < 2 or not isinstance(terms[0].placement, GridRows):
        return None
    if (index := differential_index([term.form for term in terms], system.names, time)) <= HIGHEST_INDEX:
        return None
    return (
        f"the system has the differential index {index}, and these schemes converge only up to index {HIGHEST_INDEX}. "
        f"Differentiate its algebraic equations in time, {index - HIGHEST_INDEX} or more times, and substitute"
    )


def strays(system: System, w: Array) -> list[str]:
    """A warning for each law in a basis whose domain the state w leaves."""
    found = {}
    for term in system.terms:
        spanned = {name: law.basis for name, law in term.laws.items() if isinstance(law, Spanned)}
        state = term.bound.state(w) if spanned else {}
        for atom in term.form.known:
            for argument in atom.arguments if atom.name in spanned else ():
                low, high = spanned[atom.name].domain[argument.name]
                values = np.ravel(state[argument])
                beyond = np.maximum(low - values, values - high)
                if not spanned[atom.name].wraps(argument.name) and beyond.max() > STRAY * (high - low):
                    found[atom.name, argument.name] = (
                        f"{argument.name} reaches {values[beyond.argmax()]:.4g}, outside the interval [{low:g}, "
                        f"{high:g}] of the basis of {atom.name!r}, which levels off there; widen that interval"
                    )
    return list(found.values())


def pitfalls(system: System) -> list[str]:
    """A warning for each."""
    return [*_smooth_jumps(system), *_checkerboards(system)]
