"""The forward model: the solution w of a stepped PDE, from its unknowns theta and from its free values."""

import numpy as np

from pilr.discrete.forward import Forward
from pilr.discrete.structure import paired_fields
from pilr.discrete.system import System
from pilr.equation.syntax import quoted
from pilr.forward.free_values import FreeValues
from pilr.forward.stepping import Solution, Stepping, require_stepped

#: Sources may have a mean of this share of their size.
BALANCED = 1e-8


class ForwardModel(Stepping):
    """For a system that can be stepped, or else it raises ValueError. `free` tells what its sides are."""

    def __init__(self, system: System) -> None:
        forward = Forward(system, require_stepped(system, system.axis_of_levels), leaves_open=True)
        self.free = FreeValues(forward)
        super().__init__(forward, self.free.tables, self.free.gauges)

    def imbalance(self, at: Solution) -> str | None:
        """A gauge's mean takes the place of one of its rows, which holds only while the sources have the mean zero."""
        system = self.system.at(at.theta)
        for k, field in paired_fields(self.free.forward.forms, system.names, self.time).items():
            if field in self.free.gauges:
                term = system.terms[k]
                others = np.repeat([name != field for name in system.names], self.grid.size)
                means = np.abs(term.value(at.w)).max() * self.levels / self.grid.size
                if means > BALANCED * np.abs(term.value(at.w * others)).max():
                    return (
                        f"{quoted(term.form.text)} has no solution on a ring once its sources have a mean, as they "
                        "do here, so the fit does not meet it. Subtract that mean in the equation"
                    )
        return None
