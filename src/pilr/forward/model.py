"""The forward model: the solution w of a stepped PDE from its unknowns theta and the sides that hold its free values."""

from pilr.discrete.forward import Forward
from pilr.discrete.system import System
from pilr.forward.free_values import FreeValues
from pilr.forward.stepping import Stepping, require_stepped


class ForwardModel(Stepping):
    """For a system that can be stepped, or else it raises ValueError. `free` tells what its sides are."""

    def __init__(self, system: System) -> None:
        forward = Forward(system, require_stepped(system, system.axis_of_levels), leaves_open=True)
        self.free = FreeValues(forward)
        super().__init__(forward, self.free.tables, self.free.gauges)
