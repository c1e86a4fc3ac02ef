"""A statement on another grid, with the arrays that it holds at the nodes."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pilr._types import Array
from pilr.bases import Axis, Grid
from pilr.discrete.equations import Discretiser
from pilr.discrete.inputs.logged import Logged
from pilr.discrete.placement import array_on_grid
from pilr.discrete.system import Statement, System


def axis_like(axis: Axis, ends: Array) -> Axis:
    """The same axis with other nodes."""
    other = Axis.from_nodes(ends, axis.periodic, axis.scheme, axis.accuracy)
    other.origin = axis.origin
    return other


def statement_on(
    system: System,
    grid: Grid,
    carried: Callable[[str, Array], Array],
    conditions: Sequence[int],
    also: Collection[str] | None = None,
) -> Statement:
    """With these of the conditions. `carried` takes the name of an array and its values, which broadcast to the old
    grid, to the new. It gets the arrays that the rows use, and those named in `also`: by default, all that fit."""
    statement = system.statement
    params = statement.equation.params
    kept = [statement.conditions[k] for k in conditions]
    forms = [term.form for term in system.terms[: system.equations]] + [system.form_at_points(c.text) for c in kept]
    places: list[dict[str, float]] = [{}] * system.equations + [condition.where for condition in kept]
    used = {atom.name: where for form, where in zip(forms, places) for atom in form.known}
    if also is None and isinstance(old := system.basis, Grid):
        also = [
            name
            for name, value in params.items()
            if np.ndim(value) == len(old.axes) and all(n in (1, size) for n, size in zip(np.shape(value), old.shape))
        ]
    used = {name: used.get(name, {}) for name in [*(also or ()), *used]}
    arrays: dict[str, Any] = {
        name: carried(name, array_on_grid(name, params[name], system.basis, where))
        for name, where in used.items()
        if isinstance(params.get(name), np.ndarray)
    }
    if len(kept) < len(statement.conditions):  # a log that only a dropped condition reads need not cover the grid
        arrays |= {name: 0.0 for name, value in params.items() if isinstance(value, Logged) and name not in used}
    for k, condition in enumerate(kept):
        if not (condition.on is None or isinstance(condition.on, str) or callable(condition.on)):
            nodes = carried(f"on of Condition({condition.text!r})", np.asarray(condition.on, bool))
            kept[k] = copy.copy(condition)
            kept[k].on = np.broadcast_to(nodes, grid.shape)
    return Statement(statement.equation.with_params(**arrays), grid, None, tuple(kept))


def on_grid(
    system: System, grid: Grid, carried: Callable[[str, Array], Array], params: Mapping[str, Any] | None = None
) -> System:
    """The whole problem, with these parameters replaced."""
    statement = statement_on(system, grid, carried, range(len(system.statement.conditions)))
    if params:
        statement = statement._replace(equation=statement.equation.with_params(**params))
    return Discretiser(statement, system.layout.rules).system(system.has_trimmed_corners)
