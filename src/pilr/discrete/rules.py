"""The rules by which a stated problem becomes rows.

A saved model names the rules that it was fitted under, and opens with that operator. So a change to the rows that a
statement gives must add a rule here, and keep the earlier way for when it is False.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    """Today's are all True."""

    #: The boundary of a mask is the nodes that lack a neighbour which the equation uses. Otherwise diagonal neighbours
    #: always count.
    boundary_follows_equation: bool = True
    #: On a mask, rows sit where the lowest-accuracy stencil fits. Otherwise a high accuracy moves those of a forward
    #: scheme.
    rows_ignore_accuracy: bool = True
    #: A one-sided space axis is upwind in first derivatives and in fluxes, and central in the rest. Otherwise it is
    #: treated like time.
    upwind_space_axes: bool = True
    #: Jumps are averaged over a grid's cells, and never differentiated. Otherwise they are read at points.
    jumps_are_averaged: bool = True
    #: A condition with a time derivative is stepped. Otherwise one that uses `on` sits at the levels.
    conditions_are_stepped: bool = True
    #: Where conditions clash at a corner, one gives way, and no default point sits in such a corner. Otherwise all
    #: keep their rows.
    corners_give_way: bool = True

    @classmethod
    def only(cls, *names: str) -> "Rules":
        """With these rules and no others."""
        return cls(**dict.fromkeys(cls._fields, False) | dict.fromkeys(names, True))

    @property
    def names(self) -> list[str]:
        """Those that hold."""
        return [name for name, holds in zip(self._fields, self) if holds]


TODAY = Rules()
