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

    @classmethod
    def only(cls, *names: str) -> "Rules":
        """With these rules and no others."""
        return cls(**dict.fromkeys(cls._fields, False) | dict.fromkeys(names, True))

    @property
    def names(self) -> list[str]:
        """Those that hold."""
        return [name for name, holds in zip(self._fields, self) if holds]


TODAY = Rules()
