"""`simulate`: the solution that follows from initial values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks, report
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.sampling import call
from pilr.discrete.forward import Forward
from pilr.discrete.initial import initial_rows
from pilr.discrete.logged import as_values
from pilr.discrete.pitfalls import high_index, strays
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning, StabilityWarning
from pilr.variety.marching import March
from pilr.variety.ringing import ringing
from pilr.variety.stepper import Stepper, Swept

#: A field that has no initial value is first sought from this one, where roots, logarithms and quotients are finite.
GUESS = 1.0
#: Levels of up to this many values, with one space axis or more, are stepped in compiled code. On wider ones the
#: vectorised kernels and a reused sparse factor are faster. Its plan takes some twenty times the memory of w, which
#: limits the values in all.
WIDEST = (400, 100)
MOST_VALUES = 5e6


def _face_values(value: Any, grid: Grid, axis: int, what: str) -> Array:
    shape = tuple(1 if k == axis else size for k, size in enumerate(grid.shape))
    face = grid.shape[:axis] + grid.shape[axis + 1 :]
    if callable(value := as_values(value, what, grid)):
        mesh = grid.mesh()
        mesh[grid.axes[axis]] = mesh[grid.axes[axis]].take([0], axis)
        return np.broadcast_to(call(value, mesh, what, finite=False), shape)
    values = _checks.real_array(value, what, allow_nan=grid.mask is not None)
    if values.size != 1 and values.shape not in (face, shape):
        raise ValueError(f"{what} has shape {values.shape}; give a number, a callable, or one level, shape {face}")
    return np.broadcast_to(values.reshape(shape if values.size > 1 else ()), shape)


def _by_derivative(forward: Forward, initial: Any) -> dict[tuple[str, int], tuple[str, Any]]:
    """The key and the value for each field and order in time. The field of an algebraic equation needs none."""
    assert forward.time is not None
    fields = forward.fields
    name = forward.grid.axes[forward.time]
    if not isinstance(initial, Mapping):
        stepped = [field for field in fields if forward.orders[field]] or fields
        if len(stepped) > 1:
            raise ValueError(f"a system needs a dict of initial values, with the keys {', '.join(stepped)}")
        initial = {stepped[0]: initial}
    keys = {
        field + ("_" + name * order) * bool(order): (field, order)
        for field in fields
        for order in range(max(forward.orders[field], 1))
    }
    for key in initial:
        _checks.choice(key, "a key of `initial`", keys)
    needed = [key for key, (field, _) in keys.items() if forward.orders[field]]
    if missing := [key for key in needed if key not in initial and keys[key] not in forward.given]:
        raise ValueError(
            f"the initial value of {missing[0]!r} is missing; pass a dict with the keys {', '.join(needed)}"
        )
    return {keys[key]: (key, value) for key, value in initial.items()}


def _start(forward: Forward, initial: Mapping[tuple[str, int], tuple[str, Any]]) -> tuple[Matrix, Array, Array]:
    """Linear rows that hold the initial values where no condition does, those values, and a guess of w."""
    assert forward.time is not None
    grid = forward.grid
    width = forward.system.width
    rows = [sp.csr_array((0, width))]
    values = [np.empty(0)]
    guess = np.full((len(forward.fields), grid.size), GUESS)
    for (field, order), (key, value) in initial.items():
        what = f"initial[{key!r}]"
        level = _face_values(value, grid, forward.time, what)
        if not order:
            guess[forward.fields.index(field)] = grid.flatten(np.nan_to_num(level, nan=GUESS))
        if forward.orders[field]:
            held, nodes = initial_rows(forward, field, order)
            rows.append(held)
            values.append(_checks.real_array(level[nodes], what))
    return sp.vstack(rows, format="csr"), np.concatenate(values), guess.ravel()


def require_low_index(forward: Forward) -> None:
    if message := high_index(forward.stated, forward.time):
        raise ValueError(message)


def require_outflow(forward: Forward, w: Array) -> None:
    if where := forward.inflow(w):
        raise ValueError(f"nothing sets the inflow at {where}; add a Condition there, or make the axis periodic")


def march(forward: Forward, initial: Mapping[tuple[str, int], tuple[str, Any]], is_strict: bool) -> Array:
    """w, with a warning if it is in doubt."""
    rows, values, guess = _start(forward, initial)
    steps = March(forward, rows, values, guess)

    def compiled() -> Swept | None:
        system = forward.system
        shape = forward.grid.shape
        if system.width > min(MOST_VALUES, WIDEST[len(shape) > 2] * shape[steps.axis]):
            return None
        stepper = Stepper(forward, rows, values[:, None]) if system.unknowns.is_number.all() else None
        return stepper.run(np.append(system.theta, 1), guess, 0, may_jump=True) if stepper and stepper.serves else None

    try:
        w = steps.run(is_strict, compiled)
    finally:  # an unstable scheme may be why it failed
        if steps.instability:
            report.warn(steps.instability, StabilityWarning)
    if not forward.system.is_linear:
        require_outflow(forward, w)
    if steps.jump:
        report.warn(
            f"the step to {steps.jump} has no root that continues the previous level, so the solution jumped to "
            "another; take more steps",
            AccuracyWarning,
        )
    for message in (
        [] if steps.instability else [*ringing(forward.stated, w, is_forward=True), *strays(forward.stated, w)]
    ):
        report.warn(message, AccuracyWarning)
    return w


def simulate(system: System, initial: Any) -> Array:
    grid = system.basis
    if not (isinstance(grid, Grid) and system.is_on_nodes):
        raise ValueError("simulate needs a Grid with all its default rows; for other varieties use solve or project")
    if (time := system.layout.time) is None:
        open_axes = [k for k, axis in enumerate(grid.axis.values()) if not axis.periodic]
        if len(open_axes) != 1:
            raise ValueError(f"no axis of {grid!r} is stepped; give one the scheme 'forward', 'backward' or 'midpoint'")
        time = open_axes[0]
    forward = Forward(system, time)
    require_low_index(forward)
    if system.is_linear:
        require_outflow(forward, np.zeros(system.width))
    with np.errstate(all="ignore"):
        return march(forward, _by_derivative(forward, initial), is_strict=False)
