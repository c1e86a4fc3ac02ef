"""Points of a stepped variety, from the values that it leaves free: the initial ones, and those at open ends."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.discrete.forward import Forward
from pilr.discrete.initial import initial_rows
from pilr.discrete.pitfalls import high_index
from pilr.discrete.system import System
from pilr.variety.projection import ON_VARIETY
from pilr.variety.stepper import Stepper

#: A solution that outgrows its start by this factor is blowing up, or its scheme is unstable, so it is no fair sample.
MOST_GROWTH = 1e3


def _free_rows(forward: Forward) -> Iterator[Matrix]:
    assert forward.time is not None
    grid = forward.grid
    unstepped = ~forward.stepped_nodes()
    for index, field in enumerate(forward.fields):
        yield from (
            initial_rows(forward, field, k)[0] for k in range(forward.orders[field]) if (field, k) not in forward.given
        )
        ends = index * grid.size + np.flatnonzero(grid.flatten(unstepped & ~forward.held_nodes(field)))
        yield sp.csr_array((np.ones(len(ends)), ends, np.arange(len(ends) + 1)), (len(ends), forward.system.width))


class FreeValues:
    """Linear `rows` that read the free values of w. With them the rows of the system are as many as its columns."""

    def __init__(self, forward: Forward, rows: Matrix) -> None:
        self.forward = forward
        self.rows = rows

    def point(self, shapes: Array, mixtures: Array) -> Array | None:
        """The point with the free values of mixture @ shapes, for the first mixture that steps to the end, if any."""
        system = self.forward.stated
        stepper = Stepper(self.forward, self.rows, self.rows @ shapes.T)
        for mixture in mixtures if stepper.serves else ():
            start = mixture @ shapes
            swept = stepper.run(np.append(system.theta, mixture), start, 0)
            is_tame = swept.levels == stepper.levels and np.abs(swept.w).max() <= MOST_GROWTH * np.abs(start).max()
            # The stepper leaves out the spare rows at corners, which may disagree with the rest.
            if is_tame and system.violation(swept.w) <= ON_VARIETY:
                return swept.w
        return None


def free_values(system: System) -> FreeValues | None:
    """None unless they close the system, so that stepping from them can reach all of the variety."""
    time = system.axis_of_levels
    if (
        time is None
        or system.equations != system.fields
        or not system.unknowns.is_number.all()
        or high_index(system, time)
    ):
        return None
    try:
        forward = Forward(system, time)
        rows = sp.vstack(list(_free_rows(forward)), format="csr")
    except ValueError:  # the rows that would close it do not fit on these nodes
        return None
    is_own = len(forward.system.terms) == len(system.terms)  # an outflow or a regularity would narrow the variety
    return FreeValues(forward, rows) if is_own and forward.system.size + rows.shape[0] == system.width else None
