"""The part that each axis of a grid plays in a problem: time, or space that is differenced upwind."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pilr.bases import Basis, Grid
from pilr.discrete.rules import Rules
from pilr.equation import Condition
from pilr.equation.differencing import Saddle

#: Axes of these names are time wherever they stand among the axes; and those are space if on="boundary" may mean them.
TIME_NAMES = ("t", "time")
SPACE_NAMES = ("x", "y", "z")
#: A coordinate within this share of the domain's length is at its end, as a typed or a computed end is.
AT_END = 1e-9


class Layout(NamedTuple):
    rules: Rules
    time: int | None = None
    upwind: tuple[int, ...] = ()
    saddle: Saddle | None = None


def end_of(basis: Basis, axis: str, x: float) -> int | None:
    """0 if x is the start of the axis, 1 if it is its stop, and otherwise None."""
    low, high = basis.domain[axis]
    ends = () if basis.wraps(axis) else (low, high)
    return next((end for end, at in enumerate(ends) if abs(x - at) <= AT_END * (high - low)), None)


def layout_of(basis: Basis, conditions: Sequence[Condition], rules: Rules, order: Callable[[int], int]) -> Layout:
    """`order` gives the equations' highest derivative along an axis."""
    named = [k for k, name in enumerate(basis.axes) if name.lower() in TIME_NAMES]
    if not isinstance(basis, Grid):
        return Layout(rules, next(iter(named), None))
    axes = list(basis.axis.values())
    is_named = [k for k in named if not axes[k].periodic]
    if not rules.upwind_space_axes:
        return Layout(rules, next(iter(is_named), None) if basis.stepped is None else basis.stepped)

    def is_bounded(k: int) -> bool:
        name = basis.axes[k]
        if {0, 1} <= {end_of(basis, name, c.where[name]) for c in conditions if name in c.where}:
            return True
        return name in SPACE_NAMES and any(isinstance(c.on, str) for c in conditions) and order(k) > 1

    stepped = [k for k, axis in enumerate(axes) if axis.is_stepped and not axis.periodic]
    candidates = [k for k in stepped if k in named] or [k for k in stepped if not is_bounded(k)] or is_named
    time = next(iter(candidates), None)
    one_sided = [k for k, axis in enumerate(axes) if axis.scheme in ("forward", "backward")]
    is_cycle = len(axes) == 1 and axes[0].periodic  # a periodic problem in time, whatever its name
    return Layout(rules, time, tuple(k for k in one_sided if k != time and k not in named and not is_cycle))
