"""How a grid's own rows read the derivatives in a text."""

from typing import NamedTuple

#: The number of the point that is on the wall of a cell. No one-sided difference reaches it.
WALL = -100
#: The points of a stabilised constraint along one axis: the four nearest faces, and their weighted sum. Its other
#: weights are the reciprocal of a step, and 1 where a node has a cell of its own.
FACES = 100, 101, 102, 103
WHOLE, STEP, OWN = 104, 105, 106


class Momentum(NamedTuple):
    """The equation that holds a multiplier's derivative along an axis, and the field that it sets."""

    axis: int
    velocity: str
    text: str
    is_viscous: bool  # whether it has second derivatives
    is_uneven: bool


class Saddle(NamedTuple):
    """The text of a constraint on a divergence, and the field that is its multiplier."""

    constraint: str
    multiplier: str
    momenta: tuple[Momentum, ...]
    is_masked: bool

    @property
    def axes(self) -> list[int]:
        return [one.axis for one in self.momenta]

    @property
    def velocities(self) -> list[str]:
        return [one.velocity for one in self.momenta]


class Pivot(NamedTuple):
    """A condition, and the derivative of a field across the wall that it gives."""

    text: str
    field: str
    order: int


class Wall(NamedTuple):
    """The sides of a cell along the `closed` axes, whose flux the first of the `pivots` gives. The others give the
    gradients of other fields in that flux.

    The wall's normal has components along the axes `normal`. With several, it is a staircase that stands for a slope.
    """

    closed: tuple[int, ...]
    normal: tuple[int, ...]
    pivots: tuple[Pivot, ...]


class Differencing(NamedTuple):
    """The default is the chain rule at points."""

    #: For each axis, the accuracy at which fluxes are differenced, or along a `stepped` one the number of levels in a
    #: difference; 0 takes the chain rule.
    flux: tuple[int, ...] = ()
    upwind: tuple[int, ...] = ()  # for each axis, the points in the one-sided difference of a flux; or 0
    has_cells: bool = False  # whether jumps are averaged over cells
    steady: int | None = None  # an axis along which derivatives are left out
    stepped: tuple[int, ...] = ()  # for each axis, the highest order of a difference between levels; or 0
    volumes: tuple[int, ...] = ()  # the axes along which every derivative is a difference of fluxes through faces
    walls: tuple[Wall, ...] | None = None  # of a cell on the boundary
    saddle: Saddle | None = None  # that the text belongs to

    def levels_along(self, axis: int) -> int:
        return self.stepped[axis] if self.stepped else 0


def flux_points(order: int, accuracy: int) -> int:
    """Points in the difference of a flux. Above accuracy 2 one is spare, for rows near an edge."""
    return order + 1 if accuracy == 2 else order + accuracy


def face_points(order: int, accuracy: int) -> int:
    """The nodes from which a face takes a derivative, with as many on each side."""
    return flux_points(order, accuracy) + flux_points(order, accuracy) % 2
