"""A variety's solutions as a function of its unknowns and of the initial values that it leaves free."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array
from pilr.bases import Axis, Grid
from pilr.bases.points import as_dense, as_matrix
from pilr.discrete.equations import Discretiser
from pilr.discrete.forward import Forward
from pilr.discrete.gridrows import highest_orders
from pilr.discrete.initial import initial_rows
from pilr.discrete.layout import end_of
from pilr.discrete.pitfalls import high_index
from pilr.discrete.structure import time_orders
from pilr.discrete.system import System
from pilr.equation import Condition
from pilr.variety.stepper import Stepper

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


def _split(system: System, time: int) -> tuple[list[Condition], list[Key]]:
    """The conditions that stepping can meet, and the initial values that those leave free."""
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
    return kept, free


def steppable(stated: System) -> System:
    """The system itself, or a twin with nearby solutions that can be stepped. Raises ValueError if it has none."""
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
    grid, conditions = _grid(stated, time), tuple(_split(stated, time)[0])
    if grid is basis and stated.is_on_nodes and len(conditions) == len(stated.statement.conditions):
        return stated
    if "steppable" not in stated.shared:
        statement = stated.statement._replace(basis=grid, trials=None, conditions=conditions)
        stated.shared["steppable"] = Discretiser(statement, stated.layout.rules).system()
    return stated.shared["steppable"]


class Trajectories:
    """The steppable twin of a `stated` ODE. Its parameters are the unknowns, and then the `free` initial values.

    It `is_exact` if it has just the stated solutions. Otherwise it has nearby ones, from which a fit can start.
    """

    def __init__(self, stated: System) -> None:
        self.stated = stated
        forward = Forward(twin := steppable(stated), 0)
        self.grid = forward.grid
        self.free = _split(stated, 0)[1]
        self.system = forward.system
        self.is_exact = twin is stated and len(self.system.terms) == len(twin.terms)
        given = [initial_rows(forward, *key)[0] for key in self.free]
        rows = sp.vstack([sp.csr_array((0, twin.width)), *given], format="csr")
        blocks = [np.ones((one.shape[0], 1)) for one in given]
        self.stepper = Stepper(forward, rows, scipy.linalg.block_diag(np.empty((0, 0)), *blocks))

    @cached_property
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
        axis = basis.axes[0]
        start = {axis: np.array([basis.domain[axis][0]])}
        fields = dict(zip(self.stated.names, w.reshape(self.stated.fields, -1)))
        rows = (as_matrix(basis.table(start, basis.orders({axis: order}))) for _, order in self.free)
        return np.array([(row @ fields[field])[0] for row, (field, _) in zip(rows, self.free)])


def _made(system: System) -> Trajectories | None:
    try:
        made = Trajectories(system)
    except ValueError:  # also if the twin's scheme does not fit on these nodes, or meets a singular coefficient
        return None
    return made if made.stepper.serves else None


def trajectories_of(system: System) -> Trajectories | None:
    """None unless the system is an ODE that can be stepped."""
    if "trajectories" not in system.shared:
        system.shared["trajectories"] = _made(system) if len(system.basis.axes) == 1 else None
    return system.shared["trajectories"]
