"""The forward model: the solution w of an equation on a grid, from its unknowns theta and from its free values."""

from typing import Any, TypeAlias

import numpy as np

from pilr._cached import cached_property
from pilr._types import Array
from pilr.discrete.forward import Forward
from pilr.discrete.grid.layout import end_of
from pilr.discrete.system import System
from pilr.forward.free_values import FreeValues
from pilr.forward.steady import SteadyModel
from pilr.forward.stepping import Solution, Stepping, require_stepped


class SteppedModel(Stepping):
    """For a system that can be stepped, or else it raises ValueError. `free` tells what its sides are."""

    is_relaxed = False
    #: Entries of z that stand for further sides, with their offsets and scales.
    pinned: tuple[Array, Array, Array] | None = None

    def __init__(self, system: System, by_increments: bool = True) -> None:
        forward = Forward(system, require_stepped(system, system.axis_of_levels), leaves_open=True)
        self.free = FreeValues(forward, by_increments)
        super().__init__(forward, self.free.tables, self.free.gauges, self.free.projects)
        #: Whether its levels are solved by a factor, so that a linear sweep ends at rounding whatever the tolerance.
        self.is_direct = len(self.grid.axes) <= 2

    def __reduce__(self) -> tuple[Any, ...]:
        return _stepped_model, (self.system, self.is_relaxed)

    @cached_property
    def relaxed(self) -> "SteppedModel":
        """With the defects of its equations among the free functions."""
        other = SteppedModel.__new__(SteppedModel)
        rows = self._plan.sides + self.levelling.sides - self.sides
        other.__dict__.update(
            self.__dict__, free=self.free.with_defects(self._orders, rows), sides=self.sides + rows, is_relaxed=True
        )
        return other

    def guess(self, means: Array, other: "ForwardModel | None" = None, like: Solution | None = None) -> Array:
        """For the first level. Its own rows set that, so a solution on another grid is of no use."""
        return np.repeat(means, self.numbering.first_node[1])


def _stepped_model(system: System, is_relaxed: bool) -> SteppedModel:
    return SteppedModel(system).relaxed if is_relaxed else SteppedModel(system)


ForwardModel: TypeAlias = SteppedModel | SteadyModel


def is_classical(model: ForwardModel) -> bool:
    """Whether it is that of an ODE whose unknowns are numbers. Its fit is least squares."""
    return len(model.grid.axes) == 1 and not model.system.unknowns.functions


def is_steady(system: System) -> bool:
    """Whether it is solved all at once. Along a single axis that is so unless it is stepped from its start."""
    basis, time = system.basis, system.layout.time
    if time is None or len(basis.axes) > 1:
        return time is None
    places = [condition.where.get(basis.axes[0]) for condition in system.statement.conditions]
    return any(x is None or end_of(basis, basis.axes[0], x) != 0 for x in places)


def forward_model(system: System, like: ForwardModel | None = None, by_increments: bool = True) -> ForwardModel:
    """Raises ValueError, with the reason, if the system has none. It may share work with that of another run."""
    if is_steady(system):
        return SteadyModel(system, like if isinstance(like, SteadyModel) else None)
    return SteppedModel(system, by_increments)
