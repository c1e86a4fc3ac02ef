"""Points of a stepped variety, from the values that it leaves free: the initial ones, and those at open ends."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from pilr._types import Array
from pilr.bases.points import Local
from pilr.discrete.boundaries.initial import columns_of, initial_nodes, initial_table
from pilr.discrete.forward import Forward
from pilr.discrete.pitfalls import high_index
from pilr.discrete.system import System
from pilr.forward.stepping import Stepping
from pilr.variety.projection import ON_VARIETY

#: A solution that outgrows its start by this factor is blowing up, or its scheme is unstable, so it is no fair sample.
MOST_GROWTH = 1e3


def _free_tables(forward: Forward) -> Iterator[tuple[Local, Array]]:
    """Each with the value of w that each of its rows sets."""
    assert forward.time is not None
    unstepped = ~forward.stepped_nodes()
    for index, field in enumerate(forward.fields):
        for order in range(forward.orders[field]):
            if (field, order) not in forward.given:
                nodes = initial_nodes(forward, field, order)
                yield initial_table(forward, field, order, nodes), columns_of(forward, field, nodes.nonzero())
        nodes = np.flatnonzero(forward.grid.flatten(unstepped & ~forward.held_nodes(field)))
        ends = index * forward.grid.size + nodes[forward.grid.index_along(forward.time)[nodes].argsort(kind="stable")]
        yield Local(ends[:, None], np.ones((len(ends), 1)), forward.system.width), ends


class FreeValues:
    """Linear `rows` that read the free values of w. With them the rows of the system are as many as its columns."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.tables = list(_free_tables(forward))
        self.rows = sp.vstack([table.csr() for table, _ in self.tables], format="csr")

    def _stepped(self, starts: Array) -> Iterator[Array | None]:
        """The solution with the free values of each start; None where that blows up."""
        forward, system = self.forward, self.forward.stated
        try:
            stepping = Stepping(forward, self.tables)
        except ValueError:
            return
        first = np.tile(forward.grid.index_along(stepping.time) == 0, system.fields)
        for start in starts:
            found = stepping.solve(system.theta, self.rows @ start, start[first], np.zeros(system.fields))
            yield found.w if found.levels == stepping.levels else None

    def point(self, starts: Array) -> Array | None:
        """The point with the free values of the first of these vectors that steps to the end, if any does."""
        for start, w in zip(starts, self._stepped(starts)):
            # The steps leave out the spare rows at corners, which may disagree with the rest.
            if (
                w is not None
                and np.abs(w).max() <= MOST_GROWTH * np.abs(start).max()
                and self.forward.stated.violation(w) <= ON_VARIETY
            ):
                return w
        return None


def free_values(system: System) -> FreeValues | None:
    """None unless they close the system, so that stepping from them can reach all of the variety."""
    time = system.axis_of_levels
    if time is None or system.equations != system.fields or system.unknowns.functions or high_index(system, time):
        return None
    try:
        free = FreeValues(forward := Forward(system, time))
    except ValueError:  # the rows that would close it do not fit on these nodes
        return None
    is_own = len(forward.system.terms) == len(system.terms)  # an outflow or a regularity would narrow the variety
    return free if is_own and forward.system.size + free.rows.shape[0] == system.width else None
