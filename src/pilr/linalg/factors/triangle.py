"""Sparse triangles R with R'R = A'A + xi L'L + nu D'D, by Cholesky or by a two-stage QR on one tree of fronts."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from pilr import _checks, _native
from pilr._cached import cached_property
from pilr._threads import blas_threads, get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Unsuitable
from pilr.linalg.decompositions import smallest_singular_value
from pilr.linalg.factors.refinement import refine
from pilr.linalg.factors.stretching import Stretched, long_rows
from pilr.linalg.limits import BENIGN, LEAST_PIVOT
from pilr.linalg.matrices import csr, dense, identity, native, reciprocal, row_norms, scaled, times
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares

#: What is left of a unit constraint counts as nothing below FLUSH, which is ten roundings. Unless the rows are proved
#: independent, it counts as dependent below DEPENDENT, which allows for the growth of that rounding.
FLUSH = 2e-15
DEPENDENT = 1e-12
#: An exact constraint weighs this many times the other rows. Its square is past two sets of digits, so none feel it.
HEAVY = 1e35
#: Up to this many entries in R, keeping Q for later solves takes little memory.
SMALL_FACTOR = 2e6
#: Bytes for each entry of R: a Cholesky factor, a QR that drops its Q, and one that keeps it.
CHOLESKY_BYTES = 10
QR_BYTES = 15
QR_AND_Q_BYTES = 60
#: The vectors that are solved for together have this many entries (128 MB).
SOLVED_ENTRIES = 2**24
#: Two steps of inverse iteration overstate the least eigenvalue by up to about this factor.
ESTIMATE_SLACK = 3
#: Seconds for the ordering and for each coefficient, and for each coefficient and each value in a separator.
SETUP_SECONDS = 4e-3
NODE_SECONDS = 1e-6
SEPARATOR_SECONDS = 6e-9

_SMALLER = "use a coarser grid or a lower smoothness"
Sides = tuple[list[Array | None], Array]


def tree_seconds(problem: LeastSquares, arithmetic: float) -> float:
    """The cost of a factor with this many times the arithmetic of Cholesky.

    A separator is taken to be that of a square grid, or a level if the problem is known to have those. In a cube the
    work for each node grows like their number.
    """
    recurrence = None if problem.family == "frontal" else problem.penalty.recurrence
    separator = math.sqrt(problem.size) if problem.penalty.axes < 3 else problem.size / 4
    separator = separator if recurrence is None else recurrence.state
    return SETUP_SECONDS + problem.size * (NODE_SECONDS + SEPARATOR_SECONDS * separator) * arithmetic


def solve_normal(factor: _native.Frontal, x: Array) -> None:
    """x <- (R'R)^-1 x."""
    factor.forward(x, get_threads())
    factor.backward(x, get_threads())


class Fronts:
    """The tree of the rows A, L and D, which serves every (xi, nu).

    The tree holds `data_rows`, which is A with its long rows stretched. So it has `width` columns, of which the first
    `size` are w.
    """

    def __init__(self, design: Matrix, penalty: Penalty, stretch: bool = True) -> None:
        self.penalty = penalty
        self.size = penalty.size
        self.design = csr(design)
        self.constraints = csr(penalty.constraints)
        self.root = identity(self.size) if penalty.root is None else csr(penalty.root)
        chosen = long_rows(self.design, penalty) if stretch else np.arange(0)
        self.stretched = Stretched(self.design, chosen, penalty.places()) if chosen.size else None
        self.data_rows = self.stretched.rows if self.stretched else self.design
        self.width: int = self.data_rows.shape[1]
        #: Upper bounds on the largest eigenvalues of A'A, L'L and D'D.
        self.data_bound, self.root_bound, self.constraint_bound = (
            _native.norm_bound(native(rows)) for rows in (self.design, self.root, self.constraints)
        )
        self.data_rows_bound = _native.norm_bound(native(self.data_rows)) if self.stretched else self.data_bound

    @cached_property
    def tree(self) -> _native.Tree:
        blocks = [self.native(rows) for rows in (self.data_rows, self.root, self.constraints)]
        pattern = [array for block in blocks for array in block[:2]]
        key = "tree" if self.design.shape[0] else "tree without data"
        kept = self.penalty.ordering.get(key)
        if kept is None or not all(map(np.array_equal, kept[0], pattern)):
            places = self.stretched.places if self.stretched else self.penalty.places()
            kept = self.penalty.ordering[key] = (pattern, _native.Tree(blocks, places, get_threads()))
        return kept[1]

    @cached_property
    def _without_data(self) -> "Fronts":
        return Fronts(self.design[:0], self.penalty)

    @property
    def for_prior(self) -> "Fronts":
        """The same tree, unless it has links, on which a prior would be singular."""
        return self._without_data if self.stretched else self

    @cached_property
    def unit_rows(self) -> tuple[Array, Array, float]:
        """Factors that normalise the rows of D, its values after that, and the size at which a row is dependent."""
        factors = reciprocal(row_norms(self.constraints))
        independent = _native.peel(native(self.constraints), LEAST_PIVOT).shape[1] == len(factors)
        return factors, scaled(self.constraints, factors).data, FLUSH if independent else DEPENDENT

    def native(self, rows: Matrix) -> tuple[Array, Array, Array, int]:
        """Rows on w as the kernels take them on this tree."""
        return (*native(csr(rows))[:3], self.width)

    def sides(self, y: Array, b: Array | None) -> Sides:
        """The right-hand sides of the tree's three blocks, and room for the solutions."""
        y = self.stretched.sides(y) if self.stretched else y
        blocks = [np.ascontiguousarray(y), None, None if b is None else np.ascontiguousarray(b)]
        return blocks, np.zeros((len(y), self.width))

    def without_links(self, x: Array) -> Array:
        return np.ascontiguousarray(x[:, : self.size])


class Triangle(ABC):
    """R for these weights. Without data, A is left out."""

    def __init__(self, fronts: Fronts, xi: float, nu: float, with_data: bool) -> None:
        self.fronts = fronts if with_data else fronts.for_prior
        self.xi = xi
        self.nu = nu
        self.data_weight = float(with_data)

    @property
    @abstractmethod
    def factor(self) -> _native.Frontal:
        """The kernel's own object."""

    @abstractmethod
    def solve(self, y: Array, b: Array | None) -> Array:
        """The minimiser for each row of y and b."""

    @property
    def freedom(self) -> int:
        return self.fronts.size

    @property
    def logdet(self) -> float:
        return self.factor.logdet - (self.fronts.stretched.logdet if self.fronts.stretched else 0.0)

    def inverse(self, vectors: Array) -> Array:
        x = np.zeros((len(vectors), self.fronts.width))
        x[:, : self.fronts.size] = vectors
        solve_normal(self.factor, x)
        return self.fronts.without_links(x)

    def variances(self, rows: Matrix) -> Array:
        with blas_threads(False):
            return self.factor.variances(self.fronts.native(rows), get_threads())

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        with blas_threads(False):
            if rows is others:
                return self.factor.gram(self.fronts.native(rows), get_threads())
            step = SOLVED_ENTRIES // self.fronts.width + 1
            return np.hstack(
                [rows @ self.inverse(dense(others[a : a + step])).T for a in range(0, others.shape[0], step)]
            )

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        x = np.random.default_rng(seed).standard_normal((count, self.fronts.width))
        self.factor.backward(x, get_threads())
        return self.fronts.without_links(x)


class Cholesky(Triangle):
    """Refuses unless a bound or an estimate puts the condition number within the limit."""

    def __init__(self, fronts: Fronts, xi: float, nu: float, limit: float, with_data: bool = True) -> None:
        super().__init__(fronts, xi, nu, with_data)
        fronts = self.fronts
        refusal = f"the condition number of the normal equations is over {limit:.0e}"
        largest = with_data * fronts.data_rows_bound + xi * fronts.root_bound + nu * fronts.constraint_bound
        floor = xi * fronts.penalty.floor
        # Under a smoothness norm the weakest directions are smooth, so scattered data may well hold them.
        held = float(np.sum(fronts.design.data**2)) / fronts.size * (with_data and fronts.penalty.root is not None)
        if not largest <= limit * (floor + held):
            raise Unsuitable(refusal)
        _checks.require_memory(CHOLESKY_BYTES * fronts.tree.entries, "The sparse factor", _SMALLER)
        blocks = zip((fronts.data_rows, fronts.root, fronts.constraints), (self.data_weight, xi, nu))
        floor *= not fronts.stretched  # nothing bounds the links from below
        with blas_threads(False):
            self._factor = fronts.tree.cholesky([(A.data, math.sqrt(x), False) for A, x in blocks], get_threads())
            if not self._factor.singular and largest > limit * floor:
                solve = functools.partial(solve_normal, self._factor)
                least = smallest_singular_value(solve, fronts.width, np.random.default_rng(0), 2)
                floor = max(floor, least**2 / ESTIMATE_SLACK)
        if self._factor.singular or largest > limit * floor:
            raise Unsuitable(refusal)
        self.condition = largest / floor

    @property
    def factor(self) -> _native.Frontal:
        return self._factor

    def rough_solve(self, y: Array, b: Array | None) -> Array:
        """One solve of the normal equations, which errs by eps times their condition number."""
        gradient = self.data_weight * times(y, self.fronts.design)
        return self.inverse(gradient if b is None else gradient + self.nu * times(b, self.fronts.constraints))

    def solve(self, y: Array, b: Array | None) -> Array:
        if self.condition <= BENIGN:
            return self.rough_solve(y, b)
        design = self.fronts.design if self.data_weight else self.fronts.design[:0]
        return refine(self.inverse, design, self.fronts.penalty, self.xi, self.nu, y[:, : design.shape[0]], b)


class QR(Triangle):
    """Infinite nu is a weight that no other row can feel. The work is done at the first use.

    A large QR drops its Q after the first solve, unless more solves are expected; a second one factors again.
    """

    def __init__(self, fronts: Fronts, xi: float, nu: float, with_data: bool = True) -> None:
        super().__init__(fronts, xi, nu, with_data)
        self._factor: _native.Frontal | None = None
        light = with_data * fronts.data_rows_bound + xi * fronts.root_bound
        self.heavy = HEAVY * math.sqrt(light) if nu == math.inf else 0.0

    def _factorize(self, sides: Sides) -> _native.Frontal:
        fronts = self.fronts
        is_reused = self._factor is not None or (self.data_weight > 0 and fronts.penalty.is_reused)
        keep = is_reused or fronts.tree.entries < SMALL_FACTOR
        _checks.require_memory(
            fronts.tree.entries * (QR_AND_Q_BYTES if keep else QR_BYTES), "The sparse factor", _SMALLER
        )
        numbers = [(fronts.data_rows.data, self.data_weight, False), (fronts.root.data, math.sqrt(self.xi), False)]
        if self.heavy:
            numbers.append((fronts.unit_rows[1], 1.0, True))
            pivoting = (self.heavy, fronts.unit_rows[2], FLUSH)
        else:
            size = math.sqrt(fronts.constraint_bound) or 1.0
            numbers.append((fronts.constraints.data, float(self.nu > 0) / size, True))
            pivoting = (math.sqrt(self.nu) * size or 1.0, FLUSH, FLUSH)
        with blas_threads(False):
            factor = fronts.tree.qr(numbers, pivoting, None if keep else sides, get_threads())
        if factor.singular:
            raise Unsuitable("the system is singular to working precision")
        self._factor = factor
        return factor

    @property
    def factor(self) -> _native.Frontal:
        return self._factor or self._factorize(([None] * 3, np.empty((0, self.fronts.width))))

    @property
    def freedom(self) -> int:
        return self.fronts.size - (self.factor.rank if self.heavy else 0)

    @property
    def logdet(self) -> float:
        """Without the weight that stands for infinity."""
        return super().logdet - (2 * self.factor.rank * math.log(self.heavy) if self.heavy else 0)

    def solve(self, y: Array, b: Array | None) -> Array:
        sides = self.fronts.sides(y, b * self.fronts.unit_rows[0] if self.heavy and b is not None else b)
        factor = self._factor if self._factor and self._factor.has_q else self._factorize(sides)
        if factor.has_q:
            factor.project(sides, get_threads())
        factor.backward(sides[1], get_threads())
        return self.fronts.without_links(sides[1])
