"""Calling the user's functions of the coordinates."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.bases.points import Points


def axes_taken(function: Callable[..., Any], axes: tuple[str, ...], what: str) -> tuple[list[str], list[str]]:
    """The axes that `function` takes by position, and those it takes by name."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = None
    if parameters is None or isinstance(function, np.ufunc | np.vectorize):
        if len(axes) == 1:
            return list(axes), []
        raise ValueError(f"cannot tell which axes {what} takes; wrap it, as in lambda {axes[-1]}: f({axes[-1]})")
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for p in named:
        if p.name not in axes and p.default is p.empty:
            raise ValueError(
                f"{what} takes {p.name!r}, which is not an axis; name its arguments after {', '.join(axes)}"
            )
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return [], list(axes)
    used = [p for p in named if p.name in axes]
    positional = [p.name for p in used if p.kind is p.POSITIONAL_ONLY]
    return positional, [p.name for p in used if p.name not in positional]


def call(
    function: Callable[..., Any],
    points: Points,
    what: str,
    finite: bool = True,
    takes: tuple[list[str], list[str]] | None = None,
) -> Array:
    """`function` at points whose coordinates broadcast; the result spans only the axes that it `takes`.

    Unless it must be `finite`, it is NaN where it is not.
    """
    positional, named = takes or axes_taken(function, tuple(points), what)
    taken = positional + named
    arguments = dict(zip(taken, (x.copy() for x in np.broadcast_arrays(*(points[axis] for axis in taken)))))
    shape = np.broadcast_shapes(*(x.shape for x in arguments.values()))
    try:
        with np.errstate(all=None if finite else "ignore"):
            result = function(*(arguments[axis] for axis in positional), **{axis: arguments[axis] for axis in named})
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} failed on arrays of coordinates ({error}); use NumPy's functions, and np.where for `if`"
        ) from error
    if not finite and np.asarray(result).dtype.kind == "f":
        result = np.where(np.isfinite(result), result, np.nan)
    values = _checks.real_array(result, what, allow_nan=not finite)
    if values.shape not in (shape, ()):
        raise ValueError(f"{what} returned shape {values.shape} for coordinates of shape {shape}; make them equal")
    return values
