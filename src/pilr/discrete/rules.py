"""The rules by which a stated problem becomes rows.

A saved model names the rules that it was fitted under, and opens with that operator. So a change to the rows that a
statement gives must add a rule here, and keep the earlier way for when it is False.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    """Today's are all True. A stored model lacks those that came after it."""

    #: The boundary of a mask is the nodes that lack a neighbour which the equation uses. Otherwise diagonal neighbours
    #: always count.
    boundary_follows_equation: bool = False
    #: On a mask, rows sit where the lowest-accuracy stencil fits. Otherwise a high accuracy moves those of a forward
    #: scheme.
    rows_ignore_accuracy: bool = False
    #: A one-sided space axis is upwind in first derivatives and in fluxes, and central in the rest. Otherwise it is
    #: treated like time.
    upwind_space_axes: bool = False
    #: Jumps are averaged over a grid's cells, and never differentiated. Otherwise they are read at points.
    jumps_are_averaged: bool = False
    #: A condition with a time derivative is stepped. Otherwise one that uses `on` sits at the levels.
    conditions_are_stepped: bool = False
    #: Where conditions clash at a corner, one gives way, and no default point sits in such a corner. Otherwise all
    #: keep their rows.
    corners_give_way: bool = False
    #: A condition that gives the flux through the boundary closes the balance of the cell there, and an uneven ring is
    #: balanced too. Otherwise the condition is a row of one-sided differences.
    fluxes_balance: bool = False
    #: Along a stepped axis, the derivative of an expression is its difference between levels. Otherwise the chain rule.
    storage_is_differenced: bool = False
    #: A logged input is averaged over a grid's cells. Otherwise it is read at points.
    logs_are_averaged: bool = False
    #: A Series whose index holds dates or durations, or names an axis, is never an array. Otherwise it is one if it
    #: has a value for each node and does not cover the axis.
    series_keep_their_index: bool = False
    #: A function in a piecewise-constant basis is averaged over a grid's cells, and makes a conductivity layered.
    #: Otherwise it is read at points.
    steps_are_averaged: bool = False
    #: The constraint of a multiplier holds at every node, and is stabilised. Otherwise it is an equation like another.
    multipliers_are_stabilised: bool = False
    #: A wall that gives both a field and its gradient closes the cell of the equation that defines another field from
    #: those. Otherwise the gradient's condition keeps its row.
    clamped_walls_balance: bool = False

    @classmethod
    def only(cls, *names: str) -> "Rules":
        """With these rules and no others."""
        return cls(**dict.fromkeys(names, True))

    @property
    def names(self) -> list[str]:
        """Those that hold."""
        return [name for name, holds in zip(self._fields, self) if holds]


TODAY = Rules.only(*Rules._fields)
