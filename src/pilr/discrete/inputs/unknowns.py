"""The unknown parameters of a problem, as one vector."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from pilr._cached import cached_property
from pilr._types import Array
from pilr.discrete.inputs.expansion import Expansion
from pilr.equation import Unknown, UnknownField

#: An unknown is at a bound within this share of its value; or, since that may be zero, within that share of its start.
AT_BOUND = 1e-5
ROUNDING = 1e-14


class Unknowns:
    """The Unknowns and the coefficients of the UnknownFields, as one vector theta."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.specs = {name: value for name, value in params.items() if isinstance(value, Unknown | UnknownField)}
        self.slices: dict[str, slice] = {}
        starts = [np.empty(0)]
        for name, spec in self.specs.items():
            first = sum(map(len, starts))
            starts.append(np.array([spec.start]) if isinstance(spec, Unknown) else self._coefficients(name, spec))
            self.slices[name] = slice(first, first + len(starts[-1]))
        self.start = np.concatenate(starts)
        self.size = len(self.start)
        self.bounds = np.repeat(
            np.reshape([s.bounds for s in self.specs.values()], (-1, 2)), [len(s) for s in starts[1:]], 0
        ).T

    @cached_property
    def is_number(self) -> Array:
        """For each entry of theta, whether it is an Unknown, and no coefficient of a field."""
        sizes = [part.stop - part.start for part in self.slices.values()]
        return np.repeat(np.array([isinstance(spec, Unknown) for spec in self.specs.values()], bool), sizes)

    @cached_property
    def numbers(self) -> "Unknowns":
        """The Unknowns alone."""
        return Unknowns({n: s for n, s in self.specs.items() if n not in self.functions}) if self.functions else self

    @cached_property
    def functions(self) -> dict[str, UnknownField]:
        return {name: spec for name, spec in self.specs.items() if isinstance(spec, UnknownField)}

    @cached_property
    def precisions(self) -> Array:
        """For each entry of theta, the reciprocal of its prior's standard deviation, or 0."""
        sizes = [part.stop - part.start for part in self.slices.values()]
        return np.repeat([1 / (getattr(spec, "std", None) or np.inf) for spec in self.specs.values()], sizes)

    @staticmethod
    def _coefficients(name: str, spec: UnknownField) -> Array:
        if np.isfinite(spec.bounds).any() and not spec.basis.is_local:
            raise ValueError(
                f"the bounds of {name!r} apply to its coefficients, so it needs a BSpline, an Indicator or a Grid"
            )
        constant = spec.basis.constant() if spec.start else np.zeros(spec.basis.size)
        if constant is None:
            raise ValueError(
                f"the basis of {name!r} cannot hold its start, the constant {spec.start:g}; add a constant function"
            )
        return spec.start * constant

    def is_at_bound(self, theta: Array) -> Array:
        """For each entry. A search that ends on a bound may miss it by rounding."""
        return np.abs(self.bounds - theta).min(axis=0) <= AT_BOUND * np.abs(theta) + ROUNDING * np.abs(self.start)

    def holding(self, is_held: Array, theta: Array | float) -> "Unknowns":
        """With the bounds of some closed on these values."""
        other = copy.copy(self)
        other.bounds = np.where(is_held, theta, self.bounds)
        return other

    def values(self, theta: Array) -> dict[str, Any]:
        """theta as parameters of an equation."""
        return {
            name: float(theta[part][0]) if isinstance(spec, Unknown) else Expansion(spec.basis, theta[part].copy())
            for (name, spec), part in zip(self.specs.items(), self.slices.values())
        }
