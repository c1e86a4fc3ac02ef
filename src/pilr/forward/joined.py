"""Windows that are joined into one solution, by multiple shooting.

As many values as there are released modes, spread over all the levels, are pinned in their place. The solution depends
on those mildly, however long the record is. Continuity and the pins make a block bidiagonal system for how much of its
basis each window holds.
"""

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases.points import as_matrix
from pilr.forward.gauges import Reader
from pilr.forward.model import ForwardModel, SteppedModel
from pilr.forward.stepping import Singular, Solution
from pilr.forward.windows import CLOSING, March, Pins, Windowed, Windows
from pilr.linalg.matrices import csr, identity

#: A tolerance under the first asks for rounding. Newton's method then takes up to so many steps, while they are under
#: the second share of the fields, and until one is under the third.
FINE, STEPS, SAFE, CLOSED = 1e-13, 6, 0.02, 1e-6
#: Pins are chosen among about this many values for each of them and each window.
CANDIDATES = 4


def _continuity(triangles: Array) -> Matrix:
    count, size, steps = triangles.shape[1], triangles.shape[0] * triangles.shape[1], np.arange(len(triangles) + 1)
    blocks = sp.bsr_array((triangles, steps[:-1], steps), (size, size + count))
    return csr(sp.eye_array(size, size + count, k=count) - blocks)


def chosen_pins(model: Windowed, at: Solution) -> tuple[Pins, Array]:
    """Those that tell the continuous tangents apart best, by a pivoted QR; and their present values."""
    grid, count, rng = model.grid, model.count, np.random.default_rng(0)
    fields = np.unique([one.field for one in model.free.functions if not one.is_gauge])
    levels = np.rint(np.linspace(0, model.levels - 1, CANDIDATES * len(model.spans) + count))
    nodes = np.flatnonzero(np.isin(grid.index_along(model.time), levels))
    nodes = nodes[rng.random(len(nodes)) < CANDIDATES * count * len(levels) / len(nodes)]
    columns = (nodes + grid.size * fields[:, None]).ravel()
    reader = model.reader(identity(model.system.width)[columns])
    triangles, read = model.orthogonalised(March(at, np.empty(0)), reader)
    rows = _continuity(triangles)
    # Continuous tangents are those nearest to some random ones.
    draws = rng.standard_normal((rows.shape[1], 2 * count))
    nearest = draws - rows.T @ splu(sp.csc_array(rows @ rows.T), "NATURAL").solve(rows @ draws)
    held = np.linalg.svd(nearest, full_matrices=False)[0][:, :count].reshape(-1, count, count)
    windows = model.joints.searchsorted(grid.index_along(model.time)[columns % grid.size], "right")
    changes = np.empty(read.shape)
    for k, own in enumerate(held):
        changes[windows == k] = read[windows == k] @ own
    changes = np.linalg.qr(changes / at.sizes[columns // grid.size, None])[0]
    chosen = columns[scipy.linalg.qr(changes.T, mode="r", pivoting=True)[1][:count]]
    return Pins(grid.nodes[chosen % grid.size], chosen // grid.size), at.w[chosen]


def closure(at: Solution) -> float:
    """How far closing the gaps has moved it, in the root mean square and as a share of the fields' sizes."""
    moves = (at.w - at.linearised.at.w).reshape(len(at.sizes), -1) / at.sizes[:, None]
    return float(np.sqrt(np.mean(moves**2)))


class Joined(Windowed):
    """A solution takes one step of Newton's method, so its error is of the second order in its distance from the one
    near it, unless its tolerance asks for rounding."""

    @cached_property
    def _pins(self) -> tuple[Matrix, Reader, Matrix, Array]:
        """Rows on w; a reader of their parts in each window; what sums those parts; and the window of each part."""
        pins = self.windows.pins
        assert pins is not None
        grid, count = self.grid, self.count
        table = sp.coo_array(as_matrix(grid.table(dict(zip(grid.axes, pins.places.T)), {})))
        windows = self.joints.searchsorted(grid.index_along(self.time)[table.col], "right")
        keys, part = np.unique(windows * count + table.row, return_inverse=True)
        columns = table.col + grid.size * pins.fields[table.row]
        parts = sp.csr_array((table.data, (part, columns)), (len(keys), self.system.width))
        sums = sp.csr_array((np.ones(len(keys)), (keys % count, np.arange(len(keys)))), (count, len(keys)))
        return csr(sums @ parts), self.reader(parts), sums, keys // count

    def march_of(self, at: Solution) -> March:
        if (march := at.linearised or March(at, np.empty(0))).lu is None:
            _, reader, sums, windows = self._pins
            triangles, read = self.orthogonalised(march, reader)
            starts, columns = np.arange(len(read) + 1), windows[:, None] * self.count + np.arange(self.count)
            parts = sp.csr_array(
                (read.ravel(), columns.ravel(), starts * self.count), (len(read), len(self.spans) * self.count)
            )
            try:
                march.lu = splu(sp.vstack([_continuity(triangles), sums @ parts], "csc"), "NATURAL")
            except RuntimeError:
                raise Singular("the values that are pinned do not fix the solution") from None
        return march

    def tangent(  # type: ignore[override]
        self, at: Solution, reader: Reader, by_theta: Array, by_side: Array, tolerance: float, gaps: Array | None = None
    ) -> Array:
        march, (_, pins, sums, _) = self.march_of(at), self._pins
        by_side, wanted = np.split(by_side, [-self.count])
        held = np.zeros((len(self.spans), *wanted.shape))
        if by_theta.any() or by_side.any() or gaps is not None:
            read, arrived, _ = self.held_tangent(march, pins, (by_theta, by_side), held, tolerance, gaps)
            held[:-1], wanted = arrived, wanted - sums @ read
        held[-1] = wanted
        held = march.lu.solve(held.reshape(-1, held.shape[2])).reshape(held.shape)
        return self.held_tangent(march, reader, (by_theta, by_side), held, tolerance, gaps)[0]

    def adjoint(  # type: ignore[override]
        self, at: Solution, reader: Reader, cotangents: Array, tolerance: float
    ) -> list[Array]:
        march, (_, pins, sums, _) = self.march_of(at), self._pins
        by_theta, by_side, held = self.held_adjoint(march, reader, cotangents, tolerance)
        slopes = march.lu.solve(held.reshape(-1, held.shape[2]), "T").reshape(held.shape)
        more = self.held_adjoint(march, pins, -(sums.T @ slopes[-1]), tolerance, slopes[:-1])
        return [by_theta + more[0], np.vstack([by_side + more[1], slopes[-1]])]

    def origin(self, at: Solution) -> Array:
        return at.w

    def predicted(self, near: Solution, by_theta: Array, by_side: Array) -> Array:
        is_moved = by_theta.any() or by_side.any()
        return near.w + self.tangent(near, self.whole, by_theta, by_side, CLOSING)[:, 0] if is_moved else near.w

    def _from(self, near: Solution, sides: Array, tolerance: float) -> Solution:
        for _ in range(STEPS if tolerance < FINE else 1):
            near, gaps = self.shot(near, sides, tolerance)
            if not near.levels:
                break
            w = near.w
            wanted = np.append(np.zeros(len(sides) - self.count), sides[-self.count :] - self._pins[0] @ w)[:, None]
            w += self.tangent(near, self.whole, np.zeros((len(near.theta), 1)), wanted, CLOSING, gaps)[:, 0]
            if not CLOSED < closure(near := near._replace(w=w)) < SAFE:
                break
        return near


def in_windows(model: ForwardModel, windows: Windows | None) -> ForwardModel:
    """Its plain model, in these if there are any."""
    model = model.plain if isinstance(model, Windowed) else model
    if windows is None or not isinstance(model, SteppedModel):
        return model
    return (Joined if windows.pins else Windowed)(model, windows)
