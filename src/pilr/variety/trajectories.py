"""A variety's solutions as a function of its unknowns and of the initial values that it leaves free."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from pilr._types import Array
from pilr.bases import Axis, Grid
from pilr.bases.points import as_dense, as_matrix
from pilr.discrete.equations import Discretiser
from pilr.discrete.forward import Forward
from pilr.discrete.gridrows import highest_orders
from pilr.discrete.layout import end_of
from pilr.discrete.pitfalls import high_index
from pilr.discrete.structure import time_orders
from pilr.discrete.system import Statement, System
from pilr.equation import Condition, Equation, Unknown, UnknownField
from pilr.variety.stepper import Stepper

#: An ODE on a smooth basis is stepped this many times, or this many for each function if that is more.
STEPS = 1000
STEPS_PER_FUNCTION = 4
#: Solutions are carried back to that basis by a dense least-squares fit, so it may have no more functions than this.
MOST_FUNCTIONS = 1000

Key = tuple[str, int]  # a field, and an order of its derivative in time


def _stable_axis(system: System, time: int, axis: Axis) -> Axis:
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
    if (axis := _stable_axis(system, time, basis.axis[name])) is basis.axis[name]:
        return basis
    return Grid(interpolation=basis.interpolation, mask=basis.mask, **basis.axis | {name: axis})


def initial_keys(system: System) -> list[Key]:
    """The initial values that the equations of an ODE need."""
    orders = time_orders([term.form for term in system.terms[: system.equations]], system.names, 0).max(axis=0)
    return [(field, k) for field, order in zip(system.names, orders) for k in range(order)]


def _split(system: System) -> tuple[list[Condition], list[Key]]:
    """The conditions of an ODE that set initial values, and the values that are left."""
    (axis,) = system.basis.axes
    free = initial_keys(system)
    kept = []
    for condition, term in zip(system.statement.conditions, system.terms[system.equations :]):
        keys = [key for jet in term.form.jets if (key := (jet.name, jet.orders[0])) in free]
        if keys and condition.on is None and end_of(system.basis, axis, condition.where[axis]) == 0:
            free.remove(max(keys, key=lambda key: key[1]))
            kept.append(condition)
    return kept, free


class Trajectories:
    """A twin of the `stated` system that can be stepped. Its unknowns are the stated ones, and then the `free` values.

    It `is_exact` if it has just the stated solutions. Otherwise it has nearby ones, from which a fit can start.
    """

    def __init__(self, stated: System, time: int) -> None:
        self.stated = stated
        self.time = time
        self.grid = _grid(stated, time)
        is_ode = len(stated.basis.axes) == 1
        conditions, self.free = _split(stated) if is_ode else (list(stated.statement.conditions), [])
        keeps_rows = self.grid is stated.basis and stated.is_on_nodes
        keeps_rows &= len(conditions) == len(stated.statement.conditions)
        twin = stated if keeps_rows and not self.free else self._twin(conditions)
        forward = Forward(twin, time)
        self.system = forward.system
        #: Whether the stated conditions were enough, with no outflow or regularity added.
        self.is_closed = len(self.system.terms) == len(twin.terms)
        self.is_exact = keeps_rows and self.is_closed
        self.stepper = Stepper(forward)

    def _twin(self, conditions: Sequence[Condition]) -> System:
        stated = self.stated
        equation = stated.statement.equation
        axis = self.grid.axes[self.time]
        taken = {*equation.params, *stated.names, axis}
        names = (name for k in itertools.count() if (name := f"initial{k}") not in taken)
        free = dict(zip(names, self.free))
        at_start = {axis: self.grid.domain[axis][0]}
        added = [
            Condition(f"diff({field}, {axis}, {order}) = {name}" if order else f"{field} = {name}", **at_start)
            for name, (field, order) in free.items()
        ]
        equation = Equation(equation.texts, equation.params | {name: Unknown(1) for name in free}, stated.names)
        statement = Statement(equation, self.grid, None, (*conditions, *added))
        return Discretiser(statement, stated.layout.rules).system()

    @functools.cached_property
    def _projection(self) -> Array:
        return np.linalg.pinv(as_dense(self.stated.basis.table(self.grid.mesh(), {})))

    def on_stated_basis(self, w: Array) -> Array:
        """A solution of the twin, as coefficients of the stated system."""
        if isinstance(self.stated.basis, Grid):
            return w
        return (w.reshape(self.stated.fields, -1) @ self._projection.T).ravel()

    def free_values(self, w: Array) -> Array:
        """Those of a w of the stated system."""
        basis = self.stated.basis
        axis = basis.axes[self.time]
        start = {axis: np.array([basis.domain[axis][0]])}
        fields = dict(zip(self.stated.names, w.reshape(self.stated.fields, -1)))
        rows = (as_matrix(basis.table(start, basis.orders({axis: order}))) for _, order in self.free)
        return np.array([(row @ fields[field])[0] for row, (field, _) in zip(rows, self.free)])


def _made(system: System) -> Trajectories | None:
    basis = system.basis
    is_ode = len(basis.axes) == 1
    time = 0 if is_ode else system.layout.time
    if (
        time is None
        or basis.wraps(basis.axes[time])
        or system.equations != system.fields
        or system.kept is not None
        or any(isinstance(spec, UnknownField) for spec in system.unknowns.specs.values())
        or not (system.is_on_nodes or (is_ode and basis.size <= MOST_FUNCTIONS))
        or not (is_ode or any(basis.axes[time] in condition.where for condition in system.statement.conditions))
        or high_index(system, time)
    ):
        return None
    try:
        made = Trajectories(system, time)
    except ValueError:  # the twin's scheme does not fit on these nodes, or meets a singular coefficient
        return None
    return made if made.stepper.serves else None


def trajectories_of(system: System) -> Trajectories | None:
    """None unless the system is an ODE, or a PDE on a grid with its initial and boundary values."""
    if "trajectories" not in system.shared:
        system.shared["trajectories"] = _made(system)
    return system.shared["trajectories"]
