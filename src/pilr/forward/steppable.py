"""The nearest problem that can be stepped from its initial values. Its fit is a start for the stated one."""

from pilr.bases import Axis, Grid
from pilr.discrete.equations import Discretiser
from pilr.discrete.grid.layout import end_of
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.pitfalls import high_index
from pilr.discrete.structure import time_orders
from pilr.discrete.system import System
from pilr.equation import Condition

#: An ODE on a smooth basis is stepped this many times, or this many for each function if that is more.
STEPS = 1000
STEPS_PER_FUNCTION = 4
#: Solutions are carried back to that basis by a dense least-squares fit, so it may have no more functions than this.
MOST_FUNCTIONS = 1000

Key = tuple[str, int]  # a field, and an order of its derivative in time


def stable_axis(system: System, time: int, axis: Axis) -> Axis:
    """The same nodes, under the nearest scheme that can be stepped from the initial values alone."""
    orders = {highest_orders(term.form)[time] for term in system.terms[: system.equations]}
    scheme = "midpoint" if axis.scheme == "central" and not orders <= {0, 2} else axis.scheme
    accuracy = min(axis.accuracy, 1 if scheme == "forward" else 2)
    return axis if (scheme, accuracy) == (axis.scheme, axis.accuracy) else axis.with_scheme(scheme, accuracy)


def _grid(system: System, time: int) -> Grid:
    basis = system.basis
    name = basis.axes[time]
    if not isinstance(basis, Grid):
        steps = max(STEPS, STEPS_PER_FUNCTION * basis.size)
        return Grid(**{name: Axis(*basis.domain[name], steps, scheme="midpoint")})  # type: ignore[arg-type]
    if (axis := stable_axis(system, time, basis.axis[name])) is basis.axis[name]:
        return basis
    return basis.with_axis(name, axis)


def initial_keys(system: System) -> list[Key]:
    """The initial values that the equations need."""
    orders = time_orders(
        [term.form for term in system.terms[: system.equations]], system.names, system.layout.time or 0
    ).max(axis=0)
    return [(field, k) for field, order in zip(system.names, orders) for k in range(order)]


def _conditions(system: System, time: int) -> tuple[Condition, ...]:
    """Those that stepping can meet."""
    axis = system.basis.axes[time]
    free = initial_keys(system)
    kept = []
    for condition in system.statement.conditions:
        keys = [
            key for jet in system.form_at_points(condition.text).jets if (key := (jet.name, jet.orders[time])) in free
        ]
        is_initial = axis in condition.where and end_of(system.basis, axis, condition.where[axis]) == 0
        if is_initial and keys:
            free.remove(max(keys, key=lambda key: key[1]))
        if (is_initial and keys) or (len(system.basis.axes) > 1 and (is_initial or axis not in condition.where)):
            kept.append(condition)
    return tuple(kept)


def steppable(stated: System) -> System:
    """The system itself, or one with nearby solutions that can be stepped. Raises ValueError if it has none."""
    basis = stated.basis
    is_ode = len(basis.axes) == 1
    time = 0 if is_ode else stated.layout.time
    if (
        time is None
        or basis.wraps(basis.axes[time])
        or stated.equations != stated.fields
        or stated.kept is not None
        or not stated.unknowns.is_number.all()
        or not (stated.is_on_nodes or (is_ode and basis.size <= MOST_FUNCTIONS))
        or high_index(stated, time)
    ):
        raise ValueError("it cannot be stepped")
    grid, conditions = _grid(stated, time), _conditions(stated, time)
    if grid is basis and stated.is_on_nodes and len(conditions) == len(stated.statement.conditions):
        return stated
    if "steppable" not in stated.shared:
        statement = stated.statement._replace(basis=grid, trials=None, conditions=conditions)
        stated.shared["steppable"] = Discretiser(statement, stated.layout.rules).system()
    return stated.shared["steppable"]
