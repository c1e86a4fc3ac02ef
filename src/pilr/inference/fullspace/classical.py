"""When a fit with unknowns is plain least squares over exact solutions, with no prior."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pilr import report
from pilr.discrete.system import System
from pilr.forward.steppable import initial_keys, steppable
from pilr.inference.data.units import term_weights
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.problem.sampler import model_of

#: The norm that holds a scheme's own modes costs the solution itself this share of one reading's variance. At a high
#: order it costs a mode that alternates from node to node far more than the data could gain by it.
FAINT = 0.01
#: Whether rows are singular cannot be decided within rounding of an eigenvalue. So their relative misfit weighs this
#: many times the data's, which meets them to about eight digits.
STIFF = 1e10


class Freedom(NamedTuple):
    """The values that the equation leaves free, and the further modes that only its scheme has."""

    values: int
    spurious: int


def _is_closed(system: System) -> bool:
    """Whether a PDE's conditions leave free only the modes of its scheme."""
    try:
        return system.axis_of_levels is not None and not model_of(steppable(system)).free.functions
    except ValueError:
        return False


def few_free_values(objective: Objective, start: Callable[[], Estimate], n: int) -> Freedom | None:
    """None if the freedom grows with the basis, if an unknown is a field, or if the readings are too few.
    Those of other runs may count, and make `n` in all."""
    system = objective.system
    unknowns = system.unknowns
    if not unknowns.size or not unknowns.is_number.all():
        return None
    axes = system.basis.axes
    needed = len(initial_keys(system)) if len(axes) == 1 else 0
    given = needed if system.basis.wraps(axes[0]) else sum(term.size for term in system.terms[system.equations :])
    values = max(needed - given, 0)
    found = system.width - system.size
    if found <= values + needed and not system.is_on_nodes:
        found = objective.linearize(start()).solver(0).prior(math.inf).freedom()
    values = min(values, max(found, 0))
    is_few = found <= values + needed or (len(axes) > 1 and _is_closed(system))
    if not is_few or n <= values + unknowns.size:
        return None
    return Freedom(values, max(found - values, 0))


def is_eigenproblem(system: System) -> bool:
    """Whether only special values of the unknowns allow a solution other than zero."""
    return system.is_linear and system.size >= system.width and system.rhs() is None


def weights(objective: Objective, freedom: Freedom, start: Estimate, orders: Sequence[int]) -> Hyperparameters:
    """Those that give least squares over exact solutions near `start`."""
    system = objective.system
    if not freedom.spurious and not is_eigenproblem(system):
        return Hyperparameters(0.0, math.inf, orders[0] if len(orders) == 1 else 0)
    order = max(orders) if freedom.spurious else min(orders)
    v = objective.units.to_v(start.w)
    xi = FAINT * objective.misfit(v, start.theta) / objective.n / (objective.roughness(v, order) or math.inf)
    if freedom.spurious:
        report.note("a faint norm keeps out the modes that only the scheme has")
        return Hyperparameters(xi, math.inf, order)
    report.note("an unknown is an eigenvalue, so the equation is held by a stiff nu")
    terms, unit = term_weights(system.at(start.theta), objective.units, None)
    return Hyperparameters(xi, STIFF * unit, order, terms)
