"""When a fit with unknowns is plain least squares over exact solutions, with no prior."""

import math
from collections.abc import Callable
from typing import NamedTuple

from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.variety.trajectories import initial_keys

#: The norm that holds a scheme's own modes costs the solution itself this share of one reading's variance. At a high
#: order it costs a mode that alternates from node to node far more than the data could gain by it.
FAINT = 0.01


class Freedom(NamedTuple):
    """The values that the equation leaves free, and the further modes that only its scheme has."""

    values: int
    spurious: int


def few_free_values(objective: Objective, start: Callable[[], Estimate]) -> Freedom | None:
    """None if the freedom grows with the basis, if an unknown is a field, or if the readings are too few."""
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
    if found > values + needed or objective.n <= values + unknowns.size:
        return None
    return Freedom(values, max(found - values, 0))


def faint_norm(objective: Objective, start: Estimate, order: int) -> Hyperparameters:
    """The weights that keep spurious modes out of a fit near `start`, and change nothing else."""
    v = objective.units.to_v(start.w)
    variance = objective.misfit(v, start.theta) / objective.n
    return Hyperparameters(FAINT * variance / (objective.roughness(v, order) or math.inf), math.inf, order)
