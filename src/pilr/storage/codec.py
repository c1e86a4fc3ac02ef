"""Values as standard JSON, with their arrays beside it.

What JSON lacks is an object with a "$type". Its other keys are named fields, which for pilr's public classes are the
arguments of their constructors. Those check what they get.
"""

import math
from collections.abc import Callable, Mapping
from datetime import date as Day
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.bases import Axis, BSpline, Chebyshev, Exponential, Fourier, Functions, Grid, Indicator, RandomFeatures
from pilr.bases.base import Product, Sum
from pilr.discrete.inputs.expansion import Expansion
from pilr.equation import Condition, Equation, Integral, Matern, PerRun, Unknown, UnknownField
from pilr.equation.dates import Dates, date
from pilr.equation.series import Series
from pilr.inference.uncertainty.posterior import Band
from pilr.linalg.matrices import checked
from pilr.trials import Collocation, Weak

TYPE = "$type"


class MissingCallable(ValueError):
    pass


class _Type(NamedTuple):
    """`make` takes the fields by name. Each is read from the attribute of its name, or by a function in `readers`."""

    kind: type
    make: Callable[..., Any]
    fields: str
    readers: Mapping[str, Callable[[Any], Any]] = {}


def _axis(start: float, stop: float, steps: int, nodes: Array | None, origin: Any = None, **options: Any) -> Axis:
    axis = Axis(start, stop, steps, **options) if nodes is None else Axis.from_nodes(nodes, **options)
    axis.origin = None if origin is None else date(origin, "the origin of an axis")
    return axis


def _series(along: str | None, index: Any, values: Array, flaw: str | None, **kind: bool) -> Series:
    values = _checks.real_array(values, "a Series", allow_nan=True)
    if index is not None:
        knots = _checks.real_array(index.microseconds if isinstance(index, Dates) else index, "the index of a Series")
        if knots.shape != (len(values),):
            raise ValueError(f"a Series of shape {values.shape} has an index of shape {knots.shape}")
    return Series(along, index, values, flaw, **kind)


def shaped(value: Any, what: str, *shape: int | None) -> Array:
    """A finite array of this shape, where None is any length."""
    array = _checks.real_array(value, what)
    if array.ndim != len(shape) or any(size not in (None, found) for size, found in zip(shape, array.shape)):
        raise ValueError(f"{what} do not match its variety")
    return array


def label(stored: Any) -> Any:
    """That of a run. JSON has no tuples, and no label is a list."""
    return tuple(map(label, stored)) if isinstance(stored, list) else stored


def _per_run(labels: list[Any] | None, values: Any) -> PerRun:
    return PerRun(values if labels is None else dict(zip(map(label, labels), values, strict=True)))


def _grid(axes: Mapping[str, Axis], interpolation: str, mask: Array | None) -> Grid:
    return Grid(**axes, interpolation=interpolation, mask=mask)


def _features(domain: Any, slopes: Array, centres: Array) -> RandomFeatures:
    basis = RandomFeatures(domain, slopes.shape[1])
    basis.slopes[:] = _checks.real_array(slopes, "slopes")
    basis.centres[:] = _checks.real_array(centres, "centres")
    return basis


def _condition(text: str, on: Any, where: Mapping[str, Any]) -> Condition:
    return Condition(text, on, **where)


def _csr(data: Array, indices: Array, indptr: Array, shape: list[int]) -> Any:
    return checked(sp.csr_array((data, indices, indptr), shape=tuple(shape)), "a stored matrix")


#: The names of types and fields are the file format.
_TYPES = {
    "Axis": _Type(
        Axis,
        _axis,
        "start stop steps nodes periodic scheme accuracy origin",
        {"nodes": lambda a: None if a.spacing else a.ends},
    ),
    "Grid": _Type(Grid, _grid, "axes interpolation mask", {"axes": lambda grid: grid.axis}),
    "Fourier": _Type(
        Fourier, Fourier, "axis bounds modes period constant", {"constant": lambda b: b.size > 2 * b.modes}
    ),
    "Exponential": _Type(Exponential, Exponential, "axis bounds rates"),
    "Chebyshev": _Type(Chebyshev, Chebyshev, "axis bounds size"),
    "BSpline": _Type(BSpline, BSpline, "axis bounds size degree"),
    "Indicator": _Type(Indicator, Indicator, "axis bounds size"),
    "RandomFeatures": _Type(RandomFeatures, _features, "domain slopes centres"),
    "Functions": _Type(Functions, Functions, "domain functions"),
    "Product": _Type(Product, Product, "left right"),
    "Sum": _Type(Sum, Sum, "left right"),
    "Collocation": _Type(Collocation, Collocation, "points"),
    "Weak": _Type(Weak, Weak, "basis"),
    "Equation": _Type(Equation, Equation, "text params fields", {"text": lambda equation: equation.texts}),
    "Condition": _Type(Condition, _condition, "text on where"),
    "Unknown": _Type(Unknown, Unknown, "start bounds std"),
    "Matern": _Type(Matern, Matern, "std length order"),
    "Integral": _Type(Integral, Integral, "text over window"),
    "PerRun": _Type(
        PerRun,
        _per_run,
        "labels values",
        {
            "labels": lambda p: list(p.values) if p.is_known else None,
            "values": lambda p: list(p.values.values()) if p.is_known else p.values,
        },
    ),
    "UnknownField": _Type(UnknownField, UnknownField, "basis start bounds prior"),
    "Expansion": _Type(Expansion, Expansion, "basis coefficients"),
    "Series": _Type(Series, _series, "along index values flaw is_elapsed is_timed"),
    "Dates": _Type(Dates, Dates, "microseconds is_zoned"),
    "date": _Type(datetime, lambda text: date(text, "a stored date"), "text", {"text": datetime.isoformat}),
    "day": _Type(Day, lambda text: Day.fromisoformat(text), "text", {"text": Day.isoformat}),
    "time": _Type(time, lambda text: time.fromisoformat(text), "text", {"text": time.isoformat}),
    "duration": _Type(timedelta, timedelta, "days seconds microseconds"),
    "decimal": _Type(Decimal, lambda text: Decimal(text), "text", {"text": str}),
    "uuid": _Type(UUID, UUID, "hex"),
    "bytes": _Type(bytes, lambda hex: bytes.fromhex(hex), "hex", {"hex": bytes.hex}),
    "Band": _Type(Band, Band, "basis coefficients"),
    "csr_array": _Type(sp.csr_array, _csr, "data indices indptr shape"),
}
_NAMES = {described.kind: name for name, described in _TYPES.items()}


class Encoder:
    """Gives values for JSON. Their arrays go to `arrays`, and a callable parameter is replaced by its name and goes to
    `callables`. For a pickle, all that is none of the format's types goes to `arrays` as it is."""

    def __init__(self, is_for_pickle: bool = False) -> None:
        self.is_for_pickle = is_for_pickle
        self.arrays: dict[str, Any] = {}
        self.callables: dict[str, Any] = {}

    def _aside(self, value: Any) -> dict[str, str]:
        self.arrays[key := f"array{len(self.arrays)}"] = value
        return {TYPE: "array", "name": key}

    def __call__(self, value: Any, name: str = "") -> Any:
        if isinstance(value, np.generic) and value.dtype.kind not in "mM":
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {TYPE: "float", "text": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return self._aside(value)
        if isinstance(value, list | tuple | range):
            return [self(item) for item in value]
        if isinstance(value, Mapping) and TYPE in value:  # a column may have any name
            return {TYPE: "dict", "items": self(list(value.items()))}
        if isinstance(value, Mapping):
            return {key: self(item, key) for key, item in value.items()}
        if type(value) in _NAMES:
            _, _, fields, readers = _TYPES[_NAMES[type(value)]]
            read = {
                field: readers[field](value) if field in readers else getattr(value, field) for field in fields.split()
            }
            return {TYPE: _NAMES[type(value)]} | {field: self(item) for field, item in read.items()}
        if self.is_for_pickle:
            return self._aside(value)
        if callable(value) and name and not hasattr(value, "domain"):
            self.callables[name] = value
            return {TYPE: "callable", "name": name}
        raise ValueError(f"cannot save a {type(value).__name__}, which is none of pilr's own classes; use pickle")


def decode(value: Any, arrays: Mapping[str, Array], callables: Mapping[str, Any]) -> Any:
    """The value that an `Encoder` was given, with tuples as lists."""
    if isinstance(value, list):
        return [decode(item, arrays, callables) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: decode(item, arrays, callables) for key, item in value.items()}
    kind = fields.pop(TYPE, None)
    if kind is None:
        return fields
    if kind == "float":
        return float(fields["text"])
    if kind == "dict":
        return dict(fields["items"])
    if kind == "array":
        return arrays[fields["name"]]
    if kind != "callable":
        return _TYPES[kind].make(**fields)
    if (name := fields["name"]) not in callables:
        raise MissingCallable(
            f"the parameter {name!r} was a callable; pass it again, as in load(path, params={{{name!r}: f}})"
        )
    return callables[name]
