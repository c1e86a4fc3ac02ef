"""`simulate`: the solution that follows from initial values."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from pilr import _checks, report
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Local
from pilr.bases.sampling import call
from pilr.discrete.boundaries.initial import columns_of, initial_nodes, initial_table
from pilr.discrete.forward import Forward
from pilr.discrete.inputs.logged import as_values
from pilr.discrete.pitfalls import high_index, strays
from pilr.discrete.system import System
from pilr.errors import AccuracyWarning, InconsistentError, StabilityWarning
from pilr.forward.gauges import Levelling, floating, with_spare_pins
from pilr.forward.stability import DENSE_STATE, instability
from pilr.forward.stepping import ROUNDING, Stepping
from pilr.linalg.matrices import row_norms
from pilr.variety.marching import CONSISTENT, REGULAR_STAGE, SINGULAR, BlownUp, Contradicted, March
from pilr.variety.ringing import ringing

#: A field that has no initial value is first sought from this one, where roots, logarithms and quotients are finite.
GUESS = 1.0
#: The tolerance of a level in the tests for a singular one and for growth. Dense eigenvalues can use all the digits.
TESTED = 1e-5

#: The key and the value for each field and order in time.
Initial: TypeAlias = Mapping[tuple[str, int], tuple[str, Any]]


def face_values(value: Any, grid: Grid, axis: int, what: str, has_gaps: bool = False) -> Array:
    shape = tuple(1 if k == axis else size for k, size in enumerate(grid.shape))
    face = grid.shape[:axis] + grid.shape[axis + 1 :]
    if callable(value := as_values(value, what, grid)):
        mesh = grid.mesh()
        mesh[grid.axes[axis]] = mesh[grid.axes[axis]].take([0], axis)
        return np.broadcast_to(call(value, mesh, what, finite=False), shape)
    values = _checks.real_array(value, what, allow_nan=has_gaps or grid.mask is not None)
    if values.size != 1 and values.shape not in (face, shape):
        raise ValueError(f"{what} has shape {values.shape}; give a number, a callable, or one level, shape {face}")
    return np.broadcast_to(values.reshape(shape if values.size > 1 else ()), shape)


def _by_derivative(forward: Forward, initial: Any) -> Initial:
    """The field of an algebraic equation needs none."""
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


class _Start(NamedTuple):
    """Tables that hold the initial values where no condition does, those values, and a guess of each field's first
    level, in the shape of the grid."""

    tables: list[tuple[Local, Array]]
    values: Array
    guess: list[Array]
    repeated: list[tuple[Local, Array]]  # tables and values that conditions hold too


def _start(forward: Forward, initial: Initial) -> _Start:
    assert forward.time is not None
    given = []
    guess = [np.full(forward.kept_nodes().shape, GUESS)] * len(forward.fields)
    for (field, order), (key, value) in initial.items():
        what = f"initial[{key!r}]"
        level = face_values(value, forward.grid, forward.time, what)
        if not order:
            guess[forward.fields.index(field)] = np.nan_to_num(level, nan=GUESS)
        if forward.orders[field]:
            nodes = initial_nodes(forward, field, order)
            table, home = initial_table(forward, field, order, nodes), columns_of(forward, field, nodes.nonzero())
            given.append((table, home, _checks.real_array(level[nodes], what), (field, order) in forward.given))
    is_closed = (
        forward.system.size + sum(len(home) for _, home, _, is_held in given if not is_held) >= forward.system.width
    )
    kept = [one for one in given if not (is_closed and one[3])]
    repeated = [(table, values) for table, _, values, is_held in given if is_closed and is_held]
    return _Start([one[:2] for one in kept], np.concatenate([[], *(one[2] for one in kept)]), guess, repeated)


def require_low_index(forward: Forward) -> None:
    if message := high_index(forward.stated, forward.time):
        raise ValueError(message)


def require_outflow(forward: Forward, w: Array) -> None:
    if where := forward.inflow(w):
        raise ValueError(f"nothing sets the inflow at {where}; add a Condition there, or make the axis periodic")


def check_gauges(levelling: Levelling, w: Array) -> None:
    """An imbalance under two steps' share of the domain may be the scheme's own, as where conditions jump."""
    grid, time = levelling.forward.grid, levelling.forward.time
    steps = min((axis.steps for k, axis in enumerate(grid.axis.values()) if k != time), default=1)
    for share, message in levelling.imbalances(levelling.forward.system.theta, w):
        if share > 2 / steps:
            raise InconsistentError(message)
        report.warn(f"{message}. A uniform source makes up the difference", AccuracyWarning)


class _Run(NamedTuple):
    w: Array
    jump: str | None  # the first place at which a step left its branch
    is_stable: bool


def _stepping(forward: Forward, start: _Start, levels_all: bool) -> Stepping | None:
    """None if the rows do not fix one level at a time."""
    gauges = [one for one in floating(forward) if one.is_auxiliary or levels_all]
    try:
        return Stepping(forward, start.tables, with_spare_pins(forward.system, gauges, len(start.values)))
    except ValueError:
        return None


def stepping_from(forward: Forward, initial: Initial) -> Stepping | None:
    """That which `march` takes when it levels all gauges."""
    return _stepping(forward, _start(forward, initial), True)


def _stepped(forward: Forward, start: _Start, is_strict: bool, levels_all: bool) -> _Run | None:
    """By the forward model's kernels, if they serve."""
    if (stepping := _stepping(forward, start, levels_all)) is None:
        return None
    system, last = forward.system, stepping.levels - 1
    guess = np.concatenate([level[forward.kept_nodes()] for level in start.guess])
    sides = np.append(start.values, np.zeros(stepping.levelling.sides))
    at = stepping.solve(system.theta, sides, guess, np.zeros(system.fields), may_jump=True)
    regular = min(REGULAR_STAGE + forward.grid.axis[forward.grid.axes[stepping.time]].accuracy, last)
    at = at._replace(sizes=forward.sizes(at.w[stepping.history(max(min(regular, at.levels), 1))]))
    examined = [*range(min(regular, at.levels) + 1)] * is_strict + [at.levels] * (at.levels <= last)
    if any(not stepping.step(at, level, TESTED).sensitivity() < SINGULAR for level in examined):
        return None
    message = None
    level, nodes = min(regular, at.levels - 1), np.diff(stepping.numbering.first_node)
    if level >= min(REGULAR_STAGE, last) and nodes[level] == nodes[level - 1]:
        columns = stepping.history(level)
        step = stepping.step(at, level, TESTED if len(columns) > DENSE_STATE else ROUNDING)
        sizes = at.sizes[columns // forward.grid.size]

        def advanced(state: Array) -> Array:
            state = sizes * state
            return step.advance(state) * state / sizes

        if message := instability(forward, advanced, columns, last):
            report.warn(message, StabilityWarning)
    if at.levels <= last:
        raise BlownUp(forward.where(at.levels))
    check_gauges(stepping.levelling, at.w)
    return _Run(at.w, None if at.jump < 0 else forward.where(at.jump), not message)


def _marched(forward: Forward, start: _Start, is_strict: bool) -> _Run:
    system = forward.system
    rows = sp.vstack([sp.csr_array((0, system.width)), *(table.csr() for table, _ in start.tables)], format="csr")
    guess = np.concatenate([forward.grid.flatten(level) for level in start.guess])
    steps = March(forward, rows, start.values, guess)

    try:
        return _Run(steps.run(is_strict), None, not steps.instability)
    finally:  # an unstable scheme may be why it failed
        if steps.instability:
            report.warn(steps.instability, StabilityWarning)


def march(forward: Forward, initial: Initial, is_strict: bool, levels_all: bool = False) -> Array:
    """w, with a warning if it is in doubt. If `is_strict`, a level that is nearly singular is undetermined. If it
    `levels_all`, any field whose level is free has the mean zero, and else only a multiplier or a stream function."""
    start = _start(forward, initial)
    w, jump, is_stable = _stepped(forward, start, is_strict, levels_all) or _marched(forward, start, is_strict)
    for rows, values in ((table.csr(), values) for table, values in start.repeated):
        if (np.abs(rows @ w - values) > CONSISTENT * row_norms(rows) * np.abs(w[rows.indices]).max(initial=0)).any():
            raise Contradicted(forward.where(0))
    if not forward.system.is_linear:
        require_outflow(forward, w)
    if jump:
        report.warn(
            f"the step to {jump} has no root that continues the previous level, so the solution jumped to "
            "another; take more steps",
            AccuracyWarning,
        )
    for message in [*ringing(forward.stated, w, is_forward=True), *strays(forward.stated, w)] if is_stable else []:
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
