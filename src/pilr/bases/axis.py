"""One axis of a grid, and the stencil rules that its scheme implies."""

import copy
import math
from datetime import datetime
from typing import Any

import numpy as np

from pilr import _checks
from pilr._cached import cached_property
from pilr._kernels.windows import Rule
from pilr._types import EPS, Array
from pilr.equation import dates

SCHEMES = {"central": 2, "forward": 1, "backward": 1, "midpoint": 2}  # with their lowest accuracies
MAX_ACCURACY = 32


def _span(start: Any, stop: Any) -> tuple[datetime, float]:
    """The first of two dates, and the seconds to the second."""
    origin = dates.date(start, "the start of an axis with dates")
    end = dates.date(stop, "the end of an axis with dates")
    seconds = float(dates.coordinates(end, f"the end, {end},", "the axis", origin))
    if seconds <= 0:
        raise ValueError(f"an axis must have its start before its end, got ({origin}, {end})")
    return origin, seconds


class Axis:
    """`steps` equal steps from `start` to `stop`: steps + 1 nodes, or `steps` if periodic.

    Parameters
    ----------
    start, stop : numbers, or dates
        With dates (of pandas, NumPy or `datetime`, or ISO text) the coordinate is seconds from the start, which is kept
        as `origin`. X, conditions and Series then take dates or seconds.
    scheme : str
        "central", or for an axis that is stepped along "forward" (explicit Euler), "backward" (implicit
        Euler) or "midpoint" (Crank-Nicolson). On a space axis, "backward" takes first derivatives upwind of a flow
        towards `stop`, and "forward" upwind of one towards `start`.
    accuracy : int, optional
        The order of the stencils: by default 1 for forward and backward, else 2. Central and midpoint
        stencils have even orders, so an odd one is rounded up.

    Examples
    --------
    >>> day = Axis("2024-03-01", "2024-03-02", steps=24)
    >>> day.origin, day.spacing
    (datetime.datetime(2024, 3, 1, 0, 0), 3600.0)
    """

    #: The date at the coordinate 0, with its offset from UTC if it had a time zone; None on an axis without dates.
    origin: datetime | None = None

    def __init__(
        self,
        start: Any,
        stop: Any,
        steps: int,
        periodic: bool = False,
        scheme: str = "central",
        accuracy: int | None = None,
    ) -> None:
        if dates.is_date(start) or dates.is_date(stop):
            self.origin, stop = _span(start, stop)
            start = 0.0
        self.start, self.stop = _checks.interval((start, stop), "an axis")
        self.steps = _checks.count(steps, "steps")
        if not isinstance(periodic, bool | np.bool_):
            raise ValueError(f"periodic must be True or False, got {periodic!r}")
        self.periodic = bool(periodic)
        self.scheme = _checks.choice(scheme, "scheme", SCHEMES)
        lowest = SCHEMES[scheme]
        self.accuracy = lowest if accuracy is None else -(-_checks.count(accuracy, "accuracy") // lowest) * lowest
        if self.accuracy > MAX_ACCURACY:
            raise ValueError(f"accuracy = {accuracy} is over the limit of {MAX_ACCURACY}; use a Chebyshev basis")
        self.size = self.steps + (not self.periodic)
        #: The step, or 0 if the nodes are not equally spaced.
        self.spacing = (self.stop - self.start) / self.steps

    @classmethod
    def from_nodes(
        cls, nodes: Any, periodic: bool = False, scheme: str = "central", accuracy: int | None = None
    ) -> "Axis":
        """An axis with the given increasing numbers or dates. If it is periodic, the last is the image of the first."""
        origin = None
        if (found := dates.dates_of(nodes, "nodes")) is not None:
            is_list = found.microseconds.ndim == 1 and found.microseconds.size > 0
            origin = dates.date(next(iter(nodes)), "nodes[0]") if is_list else None
            nodes = found.seconds(origin, "nodes", "the axis") if is_list else found.microseconds
        nodes = _checks.real_array(nodes, "nodes").copy()
        if nodes.ndim != 1 or len(nodes) < 2:
            raise ValueError(f"nodes must be a list of two or more numbers or dates, got shape {nodes.shape}")
        if (wrong := np.flatnonzero(np.diff(nodes) <= 0)).size:
            k = wrong[0]
            raise ValueError(
                f"nodes must increase, but nodes[{k}] = {dates.shown(nodes[k], origin)} and "
                f"nodes[{k + 1}] = {dates.shown(nodes[k + 1], origin)}; pass np.unique(nodes)"
            )
        axis = cls(nodes[0], nodes[-1], len(nodes) - 1, periodic, scheme, accuracy)
        axis.origin = origin
        if np.abs(axis.ends - nodes).max() > 8 * EPS * np.abs(nodes).max():
            axis.ends = nodes
            axis.spacing = 0.0
        return axis

    @cached_property
    def ends(self) -> Array:
        """The ends of the steps: the nodes, and `stop` even if the axis is periodic."""
        return np.linspace(self.start, self.stop, self.steps + 1)

    @property
    def nodes(self) -> Array:
        return self.ends[: self.size].copy()

    @property
    def is_stepped(self) -> bool:
        return self.scheme != "central"

    def with_scheme(self, scheme: str, accuracy: int | None = None) -> "Axis":
        """The same nodes under another scheme."""
        other = Axis(self.start, self.stop, self.steps, self.periodic, scheme, accuracy)
        other.origin = self.origin
        other.spacing = self.spacing
        if not self.spacing:
            other.ends = self.ends
        return other

    def normalized(self) -> "Axis":
        """The same axis, in the power of two that makes its length about 1."""
        unit = math.ldexp(1, math.frexp(self.stop - self.start)[1])
        other = copy.copy(self)
        other.start, other.stop, other.spacing = self.start / unit, self.stop / unit, self.spacing / unit
        other.ends = self.ends / unit
        return other

    def position(self, x: Array) -> Array:
        """Coordinates as fractional indices. A coordinate that is a node but for rounding becomes that node."""
        if self.periodic:
            x = np.where(
                (x < self.start) | (x > self.stop), self.start + (x - self.start) % (self.stop - self.start), x
            )
        if self.spacing:
            index = (x - self.start) / self.spacing
        else:
            cell = np.clip(np.searchsorted(self.ends, x, side="right") - 1, 0, self.steps - 1)
            index = cell + (x - self.ends[cell]) / (self.ends[cell + 1] - self.ends[cell])
        nearest = np.rint(index)
        rounding = 4 * EPS * max(abs(self.start), abs(self.stop)) * self.steps / (self.stop - self.start)
        return np.where(np.abs(index - nearest) <= max(1e-9, rounding), nearest, index)

    def coordinate(self, position: Array) -> Array:
        """Fractional indices as coordinates."""
        position = position % self.size if self.periodic else position
        return np.interp(position, np.arange(self.steps + 1), self.ends)

    def rows(self, order: int, reach: int) -> tuple[float, int]:
        """The first position and the number of rows, for an equation of this order and central half-width."""
        if not self.is_stepped:
            return (0.0, self.size) if self.periodic else (float(reach), self.size - 2 * reach)
        first = {"forward": order // 2, "backward": order, "midpoint": order / 2}[self.scheme]
        return float(first), self.size - (0 if self.periodic else order)

    def lean(self, highest: int) -> float:
        """The centre of the lowest-accuracy stencil, less its row's position, in an equation of this order."""
        return highest / 2 - self.rows(highest, 0)[0] if self.is_stepped else 0.0

    def row_rule(self, order: int, highest: int, halfway: bool = False, extra: int = 0) -> Rule:
        """The rule for one derivative in the rows of an equation whose highest derivative is `highest`."""
        if not self.is_stepped:
            least = 2 * (order // 2) + 2 if halfway else 2 * math.ceil(order / 2) + 1
            return Rule(order, least, order + self.accuracy + extra, symmetric=True)
        if highest == 0:
            return Rule(0, 1, 1)
        spare = self.accuracy - SCHEMES[self.scheme]
        lean = self.lean(highest) + {"forward": 1, "backward": -1}.get(self.scheme, 0) * spare / 2
        average = self.scheme == "midpoint" and order == 0 and highest > 1 and not spare
        return Rule(order, highest + 1, highest + 1 + spare, lean, average=average)

    def point_rule(self, order: int, accuracy: int | None = None) -> Rule:
        """The rule for a derivative at any position."""
        width = order + (accuracy or (self.accuracy if order else max(self.accuracy, 2)))
        lean = {"forward": 1e-3, "backward": -1e-3}.get(self.scheme, 0.0) if order else 0.0  # breaks ties
        return Rule(order, order + 1, width, lean, symmetric=order > 0)

    def __repr__(self) -> str:
        options = ", periodic=True" * self.periodic + f", scheme={self.scheme!r}" * self.is_stepped
        options += f", accuracy={self.accuracy}" * (self.accuracy != SCHEMES[self.scheme])
        start, stop = (repr(dates.shown(x, self.origin)) if self.origin else f"{x:g}" for x in (self.start, self.stop))
        return f"Axis({start}, {stop}, steps={self.steps}{options}{'' if self.spacing else ', uneven'})"
