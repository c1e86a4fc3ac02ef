"""The route for a finite nu and rows that do not change from level to level: cyclic reduction by QR.

A node is a few consecutive levels, enough for every row to lie on a link between two neighbouring nodes. Eliminating
the node between two links leaves one link. Equal links give equal results, so about log2(levels) factorisations serve
the whole grid.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pilr import _native
from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Prior, Unsuitable
from pilr.linalg.decompositions import triangle
from pilr.linalg.factors.kernel import KernelPrior, KernelRoute, kernel_obstacle
from pilr.linalg.limits import KERNEL_PAYS
from pilr.linalg.matrices import csr
from pilr.linalg.problem import LeastSquares
from pilr.linalg.recurrence import NOT_A_RECURRENCE, Recurrence, first_levels
from pilr.linalg.route import Need

#: Columns are not pivoted, so a pivot this much smaller than its row, which costs as many digits, is refused.
GROWTH = 1e5
#: The kernel matrix takes an n x n product at each halving, which is slow past this n.
MOST_ROWS = 2000
#: A few dense factorisations beat the frontal route's many small ones only on this many nodes, and with this many
#: levels for each value in a node and each halving.
LEAST_NODES = 4
LEVELS_PER_VALUE = 0.15
#: Seconds for the set-up, for each value of w, and for each halving, by the sizes of a node and of the kernel matrix.
SETUP_SECONDS = 1e-3
NODE_SECONDS = 1e-7
CUBE_SECONDS = 4e-10
KERNEL_SECONDS = 1e-11
#: Constraints can swamp L once they are this much heavier than its diagonal, and than its largest entry.
OVER_DIAGONAL = 1e7
OVER_LARGEST = 1e4
#: A pivot is then a constraint's if it is above this share of their weight, and this many times L's largest entry.
PIVOT_SHARE = 1e-9
PIVOT_MARGIN = 1e2


def _too_short(recurrence: Recurrence, depth: int) -> str | None:
    """Why the grid is too short for nodes of this many levels, if it is."""
    count = -(-recurrence.levels // depth)
    size = depth * math.prod(recurrence.level_shape)
    if count < LEAST_NODES or LEVELS_PER_VALUE * size * math.log2(count) > recurrence.levels:
        return f"{recurrence.levels} levels are too few for rows and measurements that span {depth + 1}"
    return None


class _Links(NamedTuple):
    """Equal links, each from a node of `starts` to the node `starts.step` further on."""

    starts: range
    rows: Array  # on the later node and then the earlier: a scheme that steps has good pivots in that order
    sides: Array  # (rows, links), or no columns

    def take(self, part: slice) -> "_Links":
        return self._replace(starts=self.starts[part], sides=self.sides[:, part])


class _Step(NamedTuple):
    """Given their neighbours x, the nodes have the mean (least - gain x) and the covariance root root'."""

    nodes: range
    offsets: tuple[int, int]  # of the later and the earlier neighbour
    root: Array
    gain: Array
    least: Array

    def at(self, offset: int = 0) -> slice:
        return slice(self.nodes.start + offset, self.nodes[-1] + offset + 1, self.nodes.step)


class CyclicPrior(KernelPrior):
    def __init__(self, design: Matrix, recurrence: Recurrence, ratio: float) -> None:
        self.design = csr(design)
        self.recurrence = recurrence
        self.weight = math.sqrt(ratio)
        self.observed = first_levels(self.design, recurrence)
        self.root = recurrence.root()
        self.depth = max(recurrence.depth, *(t.shape[1] - 1 for t in (*self.root, self.observed[1])))
        self.width = math.prod(recurrence.level_shape)
        self.size = self.depth * self.width
        self.count = -(-recurrence.levels // self.depth)
        if reason := _too_short(recurrence, self.depth):
            raise Unsuitable(reason)
        if self.count ** (max(t.shape[1] for t in self.root) - 2) > GROWTH:
            raise Unsuitable("the differences of the smoothness norm grow too much along the levels")
        self.steps = list(self._reduce(None))
        self._check_rank()

    def freedom(self) -> int:
        return self.design.shape[1]

    def _check_rank(self) -> None:
        """A dependent constraint leaves rounding of its own weight, which would swamp L. So each must be a pivot."""
        constraints = self.recurrence.constraints
        diagonal, *_ = self.root
        heavy, light = (max(np.abs(t.value).max(initial=0) for t in rows) for rows in (constraints, self.root))
        heavy *= self.weight
        if heavy > max(OVER_DIAGONAL * diagonal.value[0], OVER_LARGEST * light):
            least = max(PIVOT_SHARE * heavy, PIVOT_MARGIN * light)
            pivots = sum(len(s.nodes) * np.count_nonzero(np.abs(s.root.diagonal()) * least < 1) for s in self.steps)
            if pivots != sum(t.shape[0] * t.repeats for t in constraints):
                raise Unsuitable("some constraints are dependent, or far lighter than others")

    def _links(self, b: Array | None) -> Iterator[_Links]:
        """The runs of equal links, in order. A row belongs to the link that ends at the node of its last level."""
        depth = self.depth
        recurrence = self.recurrence
        s = self.size
        sides = [None] * len(recurrence.constraints) if b is None else recurrence.split(self.weight * b)
        kinds = [(t, self.weight * t.dense(), side) for t, side in zip(recurrence.constraints, sides)]
        # The first of L's templates is diagonal. It also holds the levels that fill up the last node.
        kinds += [(t, t.dense(), None) for t in (self.root[0]._replace(repeats=self.count * depth), *self.root[1:])]
        ends = [t.start + t.shape[1] - 1 - depth + k for t, _, _ in kinds for k in (0, t.repeats)]
        cuts = {0, 1} | {max(cut, 0) for level in ends for cut in (level // depth, -(-level // depth))}
        for first, stop in itertools.pairwise(sorted(cuts)):
            parts = []
            for (t, block, side), last in itertools.product(kinds, range(depth if first else 0, 2 * depth)):
                level = last + 1 - t.shape[1]
                if 0 <= (repeat := first * depth + level - t.start) < t.repeats:
                    part = np.zeros((len(block), 2 * s + (stop - first) * (b is not None)))
                    part[:, (np.arange(block[0].size) + level * self.width + s) % (2 * s)] = block.reshape(
                        len(block), -1
                    )
                    if side is not None:
                        part[:, 2 * s :] = side[repeat::depth][: stop - first].T
                    parts.append(part)
            rows = np.vstack(parts)
            yield _Links(range(first, stop), rows[:, : 2 * s], rows[:, 2 * s :])

    def _step(self, nodes: range, offsets: tuple[int, int], rows: Array) -> _Step:
        """From the rows of R that belong to the nodes."""
        root = lapack.dtrtri(rows[:, : self.size])[0]
        solved = root @ rows[:, self.size :]
        return _Step(nodes, offsets, root, solved[:, : 2 * self.size], solved[:, 2 * self.size :])

    def _join(self, earlier: _Links, later: _Links, lengths: tuple[int, int]) -> tuple[_Step, Array, Array]:
        s = self.size
        cut = len(earlier.rows)
        matrix = np.zeros((cut + len(later.rows), 3 * s + later.sides.shape[1]))  # the middle, last and first nodes
        matrix[:cut, :s] = earlier.rows[:, :s]
        matrix[:cut, 2 * s : 3 * s] = earlier.rows[:, s:]
        matrix[cut:, :s] = later.rows[:, s:]
        matrix[cut:, s : 2 * s] = later.rows[:, :s]
        matrix[:cut, 3 * s :] = earlier.sides
        matrix[cut:, 3 * s :] = later.sides
        R = triangle(matrix)[: 3 * s]
        sizes = np.abs(R[: (2 if earlier.starts[0] or len(earlier.starts) > 1 else 3) * s, : 3 * s])  # the final pivots
        if not (sizes.max(axis=1) <= GROWTH * sizes.diagonal()).all():
            raise Unsuitable("a pivot is too small")
        return self._step(later.starts, (lengths[1], -lengths[0]), R[:s]), R[s:, s : 3 * s], R[s:, 3 * s :]

    def _reduce(self, b: Array | None) -> Iterator[_Step]:
        singles = []
        s = self.size
        for run in self._links(b):
            while len(run.starts) > 1:
                starts = run.starts
                pairs = len(run.starts) // 2 * 2
                singles += [run.take(slice(pairs, pairs + 1))] * (len(starts) - pairs)
                step, rows, sides = self._join(
                    run.take(slice(0, pairs, 2)), run.take(slice(1, pairs, 2)), (starts.step,) * 2
                )
                run = _Links(starts[:pairs:2], rows, sides)
                yield step
            singles.append(run)
        whole, *rest = sorted(singles, key=lambda link: link.starts[0])
        for link in rest:
            step, rows, sides = self._join(whole, link, (link.starts[0], link.starts.step))
            whole = _Links(whole.starts, rows, sides)
            yield step
        R = np.hstack([whole.rows, whole.sides])
        last = self.count - 1
        yield self._step(range(last, last + 1), (0, -last), np.hstack([R[:s, :s], np.zeros((s, s)), R[:s, s:]]))
        yield self._step(range(1), (0, 0), np.hstack([R[s:, s : 2 * s], np.zeros((s, 2 * s)), R[s:, 2 * s :]]))

    def _substitute(self, x: Array) -> Array:
        """w, from the least of each node, which is overwritten."""
        for step in reversed(self.steps):
            for offset, gain in zip(step.offsets, (step.gain[:, : self.size], step.gain[:, self.size :])):
                x[step.at()] -= x[step.at(offset)] @ gain.T
        return self.recurrence.flat(x.reshape(-1, self.width)[: self.recurrence.levels])

    def mean(self, b: Array) -> Array:
        found = []
        for side in b:
            x = np.empty((self.count, self.size))
            for step in self._reduce(side):
                x[step.at()] = step.least.T
            found.append(self._substitute(x))
        return np.array(found)

    def inverse(self, vectors: Array) -> Array:
        found = []
        for vector in vectors:
            x = np.zeros((self.count, self.size))
            x.reshape(-1, self.width)[: self.recurrence.levels] = self.recurrence.by_level(vector)
            for step in self.steps:
                own = x[step.at()]
                passed = own @ step.gain
                x[step.at(step.offsets[0])] -= passed[:, : self.size]
                x[step.at(step.offsets[1])] -= passed[:, self.size :]
                own[:] = own @ step.root @ step.root.T
            found.append(self._substitute(x))
        return np.array(found)

    def kernel_matrix(self) -> Array:
        first, template = self.observed
        n = len(first)
        earlier = np.minimum(first // self.depth, self.count - 2)
        rows = np.zeros((n, 2, self.size))
        later, level = np.divmod(template.level + (first - earlier * self.depth)[template.row], self.depth)
        rows[template.row, 1 - later, level * self.width + template.place] = template.value
        order = earlier.argsort(kind="stable")
        steps = [((s.nodes.start, s.nodes.step, len(s.nodes), *s.offsets), s.root, s.gain) for s in self.steps]
        K = _native.gram_of_links(steps, rows[order], earlier[order, None] + [1, 0], get_threads())
        rank = order.argsort()
        return K[rank].take(rank, axis=1)


class Cyclic(KernelRoute):
    name = "cyclic"
    family = "reduced"

    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        if problem.is_dense:
            return "the problem is dense"
        if reason := kernel_obstacle(problem, need, min(KERNEL_PAYS, MOST_ROWS**2 / problem.size)):
            return reason
        if need.ratio == math.inf:
            return "nu is infinite"
        if (recurrence := problem.penalty.recurrence) is None:
            return NOT_A_RECURRENCE
        depth = max(recurrence.depth, problem.span - 1)
        if reason := _too_short(recurrence, depth):
            return reason
        size = depth * math.prod(recurrence.level_shape)
        halving = CUBE_SECONDS * size**3 + KERNEL_SECONDS * problem.rows**2 * size
        return SETUP_SECONDS + NODE_SECONDS * problem.size + halving * math.log2(recurrence.levels / depth)

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        assert problem.penalty.recurrence is not None
        return CyclicPrior(problem.design, problem.penalty.recurrence, ratio)
