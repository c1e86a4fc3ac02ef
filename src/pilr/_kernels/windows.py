"""What cpp/stencil/windows.cpp takes to find finite-difference and interpolation weights at any position on a grid."""

from typing import NamedTuple

from pilr._types import Array

#: What the kernel reports for a row: the lowest-accuracy stencil fits centred, fits shifted, or cannot fit.
CENTRED, SHIFTED, IMPOSSIBLE = 0, 1, 2


class Rule(NamedTuple):
    """How to choose the nodes along one axis."""

    order: int  # of the derivative
    least: int  # nodes in the lowest-accuracy stencil
    width: int  # nodes wanted
    lean: float = 0.0  # the stencil's centre, less the position
    symmetric: bool = False  # one node fewer will do if they lie symmetrically
    average: bool = False  # take binomial weights rather than interpolate


class Lattice(NamedTuple):
    """The nodes of a grid."""

    shape: Array
    periodic: Array
    spacing: Array  # 0 on a non-uniform axis
    nodes: Array  # (axes, most): coordinates on non-uniform axes; a periodic one repeats its first node
    numbering: Array  # each node's coefficient, or -1 where masked; empty without a mask
