"""Fields that the rows find only up to a constant at each level, as a pressure or a stream function.

The solvers leave that constant open. It is then set by the field's mean, or by a condition that pins it at one place.
Unless an open boundary takes up the difference, the field's equation has a row to spare, and its rows are met up to a
uniform source.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.discrete.forward import Forward
from pilr.discrete.grid.saddle import is_pin
from pilr.discrete.structure import is_level, paired_fields
from pilr.discrete.system import System
from pilr.equation.syntax import quoted
from pilr.linalg.matrices import csr, reciprocal, scaled

#: A row does not feel a level if its weights cancel to this share.
CANCELLED = 1e-9
#: Sources and fluxes may fail to add up by this share of their sizes, as a quadrature does.
BALANCED = 1e-2
#: A field is mere rounding under this share of the size that the others give it.
ROUNDING = 1e-8


class Gauge(NamedTuple):
    """The `equation` and the `pin` are numbers of terms. It `is_auxiliary` if it serves another field's equation, or is
    stepped by its derivatives alone."""

    field: str
    equation: int
    pin: int | None
    is_auxiliary: bool
    is_singular: bool = True


def floating(forward: Forward) -> list[Gauge]:
    """The fields whose level no row feels, but for a pin."""
    system, time, saddle, found = forward.system, forward.time, forward.stated.layout.saddle, []
    for k, field in paired_fields(forward.forms, forward.fields, time).items() if system.is_on_nodes else ():
        is_multiplier = saddle is not None and field == saddle.multiplier
        feeling = [
            j
            for j, term in enumerate(system.terms)
            if any(jet.name == field and is_level(jet, time) for jet in term.form.jets)
            and not (is_multiplier and time is not None and forward.grid.axes[time] in term.placement.fixed)  # type: ignore[attr-defined]
        ]
        if not feeling or (len(feeling) == 1 and is_pin(system.terms[feeling[0]], field, time)):
            is_used = sum(any(jet.name == field for jet in form.jets) for form in forward.forms) > 1
            found.append(Gauge(field, k, next(iter(feeling), None), is_used or forward.orders[field] > 0))
    return found


def with_spare_pins(system: System, gauges: Sequence[Gauge], given: int) -> list[Gauge]:
    """Beside so many `given` rows. A pin that the system needs to be square is a condition like any other."""
    pins = sum(system.terms[one.pin].size for one in gauges if one.pin is not None)
    return [one for one in gauges if one.pin is None or system.size + given - pins == system.width]


class Reader(NamedTuple):
    """Rows as a solver reads them, and their slopes in the level of each gauge; None if they feel none."""

    rows: Any
    feels: Matrix | None


class Levelling:
    """It has a side for each level of each gauge without a pin, which is the mean there."""

    def __init__(self, forward: Forward, gauges: Sequence[Gauge]) -> None:
        self.forward = forward
        self.gauges = gauges
        self.levels = 1 if forward.time is None else forward.grid.shape[forward.time]
        self._is_free = np.repeat(np.array([one.pin is None for one in gauges], bool), self.levels)
        self.sides = int(self._is_free.sum())

    @cached_property
    def _shifts(self) -> Matrix:
        """Rows: the change of w by which each level of each gauge rises by 1."""
        forward, nodes = self.forward, np.arange(self.forward.grid.size)
        level = 0 * nodes if forward.time is None else forward.grid.index_along(forward.time)
        columns = (forward.fields.index(one.field) * len(nodes) + nodes for one in self.gauges)
        shape = self.levels, forward.system.width
        return stack([sp.csr_array((np.ones(len(nodes)), (level, own)), shape) for own in columns])

    @cached_property
    def _measures(self) -> tuple[Matrix, Array]:
        """Rows that read those levels, and what they must give."""
        rows, values = [], []
        for k, one in enumerate(self.gauges):
            shifts = self._shifts[k * self.levels : (k + 1) * self.levels]
            pin = None if one.pin is None else self.forward.system.terms[one.pin]
            own = shifts if pin is None else csr(pin.jacobian(None))
            units = reciprocal(own.sum(axis=1))
            rows.append(scaled(own, units))
            values.append(units * (0 if pin is None else pin.rhs()))
        return stack(rows), np.concatenate(values)

    def _spread(self, sides: Array) -> Array:
        levels = np.zeros((len(self._is_free), *sides.shape[1:]))
        levels[self._is_free] = sides
        return levels

    def split(self, sides: Array) -> list[Array]:
        """Those of a model into the solver's and its own, which come last."""
        return np.split(sides, [len(sides) - self.sides])

    def levelled(self, w: Array, sides: Array, is_centred: bool = False) -> Array:
        """If it `is_centred`, each singular gauge has the mean zero already."""
        if not sides.any() and all(is_centred and one.is_singular and one.pin is None for one in self.gauges):
            return w
        rows, values = self._measures
        return w + (self._spread(sides) + values - rows @ w) @ self._shifts

    def reading(self, rows: Matrix) -> Reader:
        """Rows that feel a level are followed by those that measure it."""
        if not self.gauges:
            return Reader(rows, None)
        feels = csr(rows @ self._shifts.T)
        feels = csr(feels * (abs(feels) > CANCELLED * (abs(rows) @ self._shifts.T)))
        return Reader(stack([rows, self._measures[0]]), feels) if feels.data.any() else Reader(rows, None)

    def tangent(self, reader: Reader, changes: Array, by_side: Array) -> Array:
        """From the solver's changes to the reader's rows."""
        if reader.feels is None:
            return changes
        own, levels = np.split(changes, [reader.feels.shape[0]])
        return own + reader.feels @ (self._spread(by_side) - levels)

    def adjoint(self, reader: Reader, cotangents: Array) -> tuple[Array, Array]:
        """The transpose of `tangent`."""
        if reader.feels is None:
            return cotangents, np.zeros((self.sides, cotangents.shape[1]))
        by_level = reader.feels.T @ cotangents
        return np.vstack([cotangents, -by_level]), by_level[self._is_free]

    def imbalances(self, theta: Array, w: Array) -> list[tuple[float, str]]:
        """For each gauge whose uniform source matters: that as a share of its equation's terms, and a sentence."""
        system, found = self.forward.system, []
        lengths = np.array([high - low for low, high in system.basis.domain.values()])
        fields = dict(zip(system.names, w.reshape(system.fields, -1)))
        for one in (one for one in self.gauges if one.is_singular):
            term = system.terms[one.equation].at(system.unknowns, theta)
            sizes = {
                name: max(np.abs(x - x.mean() * (name == one.field)).mean(), ROUNDING * least)
                for (name, x), least in zip(fields.items(), self.forward.sizes(w))
            }
            whole = np.abs(term.value(0 * w)).mean() + sum(
                np.abs(factor).mean() * sizes[jet.name] / np.prod(lengths ** np.array(jet.orders))
                for jet, factor in zip(term.form.jets, term.factors(w))
                if not jet.site
            )
            if (source := np.abs(term.value(w)).mean()) > BALANCED * whole:
                found.append((
                    source / whole,
                    f"{quoted(term.form.text)} has no solution here, since its sources and the fluxes through the "
                    f"boundary miss their balance by {source / whole:.0%}. Balance them, or give {one.field!r} on a "
                    "part of the boundary",
                ))  # fmt: skip
        return found
