"""Problems as JSON with arrays beside it. Objects are rebuilt by their constructors, which check what they get."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.bases import Axis, BSpline, Chebyshev, Exponential, Fourier, Functions, Grid, Indicator, RandomFeatures
from pilr.bases.base import Product, Sum
from pilr.equation import Condition, Equation, Unknown, UnknownField
from pilr.linalg.matrices import checked
from pilr.trials import Collocation, Weak
from pilr.variety.known import Expansion


def _features(domain: Any, slopes: Array, centres: Array) -> RandomFeatures:
    basis = RandomFeatures(domain, slopes.shape[1])
    basis.slopes[:], basis.centres[:] = _checks.real_array(slopes, "slopes"), _checks.real_array(centres, "centres")
    return basis


def _axis(start: float, stop: float, steps: int, nodes: Array | None, *options: Any) -> Axis:
    return Axis(start, stop, steps, *options) if nodes is None else Axis.from_nodes(nodes, *options)


def _csr(data: Array, indices: Array, indptr: Array, shape: list[int]) -> Any:
    return checked(sp.csr_array((data, indices, indptr), shape=tuple(shape)), "a stored matrix")


#: For each class, the arguments that describe an object, and what makes one of them. The order is the file format.
_CLASSES: dict[type, tuple[Callable[[Any], list[Any]], Callable[..., Any]]] = {
    Axis: (
        lambda a: [a.start, a.stop, a.steps, None if a.spacing else a.ends, a.periodic, a.scheme, a.accuracy],
        _axis,
    ),
    Grid: (
        lambda g: [g.axis, g.interpolation, g.mask],
        lambda axes, how, mask: Grid(**axes, interpolation=how, mask=mask),
    ),
    Fourier: (lambda b: [b.axis, b.bounds, b.modes, b.period, b.size > 2 * b.modes], Fourier),
    Exponential: (lambda b: [b.axis, b.bounds, b.rates], Exponential),
    Chebyshev: (lambda b: [b.axis, b.bounds, b.size], Chebyshev),
    BSpline: (lambda b: [b.axis, b.bounds, b.size, b.degree], BSpline),
    Indicator: (lambda b: [b.axis, b.bounds, b.size], Indicator),
    RandomFeatures: (lambda b: [b.domain, b.slopes, b.centres], _features),
    Functions: (lambda b: [b.domain, b.functions], Functions),
    Product: (lambda b: [b.left, b.right], Product),
    Sum: (lambda b: [b.left, b.right], Sum),
    Collocation: (lambda c: [c.points], Collocation),
    Weak: (lambda w: [w.basis], Weak),
    Equation: (lambda e: [e.texts, e.params, e.fields], Equation),
    Condition: (lambda c: [c.text, c.on, c.where], lambda text, on, where: Condition(text, on, **where)),
    Unknown: (lambda u: [u.start, u.bounds], Unknown),
    UnknownField: (lambda u: [u.basis, u.start, u.bounds], UnknownField),
    Expansion: (lambda e: [e.basis, e.coefficients], Expansion),
    sp.csr_array: (lambda m: [m.data, m.indices, m.indptr, m.shape], _csr),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _CLASSES.items()}


def encode(value: Any, arrays: dict[str, Array], name: str = "") -> Any:
    """`value` for JSON. Its arrays are added to `arrays`, and a callable is replaced by its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        arrays[key := f"array{len(arrays)}"] = value
        return {"array": key}
    if isinstance(value, list | tuple | range):
        return [encode(item, arrays) for item in value]
    if isinstance(value, Mapping):
        return {"dict": {key: encode(item, arrays, key) for key, item in value.items()}}
    if type(value) in _CLASSES:
        return {type(value).__name__: encode(_CLASSES[type(value)][0](value), arrays)}
    if callable(value) and name and not hasattr(value, "domain"):
        return {"callable": name}
    raise ValueError(f"cannot save a {type(value).__name__}, which is none of pilr's own classes; use pickle")


class MissingCallable(ValueError):
    pass


def decode(value: Any, arrays: Mapping[str, Array], callables: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays, callables) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {key: decode(item, arrays, callables) for key, item in content.items()}
    if kind != "callable":
        return _MAKERS[kind](*decode(content, arrays, callables))
    if content not in callables:
        raise MissingCallable(
            f"the parameter {content!r} was a callable; pass it again, as in load(path, params={{{content!r}: f}})"
        )
    return callables[content]
