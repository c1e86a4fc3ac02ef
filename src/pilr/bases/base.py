"""What every basis provides, and the two ways of combining bases."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array, Matrix
from pilr.bases.points import (
    Local,
    Orders,
    Points,
    as_dense,
    as_matrix,
    chebyshev_points,
    count_of,
    gauss,
    read_points,
    tensor,
)
from pilr.equation import dates
from pilr.equation.statement import RESERVED_AXES, identifier
from pilr.linalg.matrices import ORDINARY_LENGTH, is_extreme

#: Derivatives, each with a factor that is a number or has one value for each point.
Terms: TypeAlias = Sequence[tuple[Orders, Any]]


def axis_name(name: Any) -> str:
    name = identifier(name, "an axis")
    if name in RESERVED_AXES:
        raise ValueError(f"{name!r} is reserved and cannot name an axis; choose another name")
    return name


def stack(blocks: Sequence[Matrix]) -> Matrix:
    """The rows of the blocks, one after another; sparse if all of them are."""
    if len(blocks) == 1:
        return blocks[0]
    if all(map(sp.issparse, blocks)):
        return sp.vstack(blocks, format="csr")
    return np.vstack([block.toarray() if sp.issparse(block) else block for block in blocks])


def kron(a: Matrix, b: Matrix) -> Matrix:
    if sp.issparse(a) and sp.issparse(b):
        return sp.kron(a, b, format="coo").tocsr()
    return np.kron(*(m.toarray() if sp.issparse(m) else m for m in (a, b)))


def _compress(root: Matrix) -> Matrix:
    """A triangular matrix with the same Gram matrix, where that is cheap to find."""
    size = root.shape[1]
    if not sp.issparse(root):
        return scipy.linalg.qr(root, mode="r")[0][:size]
    if size > 500:
        return root
    root = root.sorted_indices()
    last = root.indices[root.indptr[1:] - 1]
    band = int(np.max(last - root.indices[np.minimum(root.indptr[:-1], root.nnz - 1)]))
    # Rows of derivatives are dependent, so R is banded only if rounding cannot choose the pivots.
    floor = 1e-13 * abs(root).max() * np.eye(size)
    return sp.csr_array(np.tril(scipy.linalg.qr(np.vstack([floor, root.toarray()]), mode="r")[0][:size], band))


def _combine(left: Array, right: Array, terms: Terms, out: Array, column: int) -> None:
    from pilr._kernels.tables import outer_rows  # Numba is slow to import

    factors = np.empty(right.shape[:2])
    for row, (_, factor) in zip(factors, terms):
        row[:] = factor
    outer_rows(left, right, factors, out, column)


class Basis(ABC):
    """A finite set of functions of named axes. `a * b` is the tensor product and `a + b` the concatenation.

    A new basis sets `domain` and `size` and implements `table`; the other methods have general defaults.
    """

    domain: dict[str, tuple[float, float]]
    size: int
    #: Whether each function vanishes on most of the domain, so that `table` returns a `Local`.
    is_local = False

    @abstractmethod
    def table(self, points: Points, orders: Orders) -> Array | Local:
        """A derivative of every function at every point, shape (points, size)."""

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes, in the order of the columns of X."""
        return tuple(self.domain)

    def breaks(self, axis: str) -> Array:
        """The points along `axis` between which the functions are smooth, ends included."""
        return np.array(self.domain[axis])

    def resolution(self, axis: str) -> int:
        """Gauss points between breaks that roughly integrate a product of two functions."""
        return 2 * math.ceil(self.size ** (1 / len(self.domain))) + 12

    def highest_order(self, axis: str) -> float:
        """The highest derivative along `axis` that the functions have."""
        return math.inf

    def wraps(self, axis: str) -> bool:
        """Whether any coordinate along `axis` is taken modulo the domain."""
        return False

    def origin_of(self, axis: str) -> datetime | None:
        """The date from which the coordinate along `axis` counts seconds, if it has dates."""
        return None

    def overhang(self, axis: str) -> float:
        """How far the last function reaches beyond the domain."""
        return 0.0

    def default_points(self, orders: Orders, fixed: Collection[str], tight: bool) -> Points:
        """Where to collocate an equation of these orders, along the axes that are not fixed.

        `tight` says that the residual leaves the span of the basis, so that extra points would lock it.
        """
        free = [axis for axis in self.axes if axis not in fixed]
        return tensor({axis: chebyshev_points(self.domain[axis], self.resolution(axis) + 4)} for axis in free)

    def tables(self, points: Points, orders: Sequence[Orders]) -> Array:
        """Several derivatives, which may share work, as one dense array of shape (derivatives, points, size)."""
        found = [as_dense(self.table(points, one)) for one in orders]
        return _checks.kernel_array(found[0][None] if len(found) == 1 else found)

    def combine(self, points: Points, terms: Terms, out: Array, column: int) -> None:
        """Write sum_a factor_a * table(orders_a) to out[:, column : column + size]."""
        right = self.tables(points, [orders for orders, _ in terms])
        _combine(np.ones((*right.shape[:2], 1)), right, terms, out, column)

    def quadrature(self) -> tuple[Points, Array]:
        """Points, and weights that sum to 1, for the mean over the domain."""
        rules = {axis: gauss(self.breaks(axis), self.resolution(axis)) for axis in self.axes}
        weights = np.prod(list(tensor({axis: w / w.sum()} for axis, (_, w) in rules.items()).values()), axis=0)
        return tensor({axis: x} for axis, (x, _) in rules.items()), weights

    def mean_square_root(self, axis: str | None, order: int) -> Matrix:
        """R with |Rw|^2 the mean of (L^order d^order u)^2 along `axis`, or of u^2 if `axis` is None."""
        points, weights = self.quadrature()
        _checks.require_memory(
            0 if self.is_local else 24.0 * len(weights) * self.size,
            "The smoothness norm of this basis",
            "use smoothness=0, or a product of one-axis bases",
        )
        if axis is None:
            root = as_matrix(self.table(points, {}), np.sqrt(weights))
            if self.is_local:
                return _compress(root)
            # Redundant functions would make the norm singular.
            sizes = np.linalg.norm(root, axis=0)
            return _compress(np.vstack([root, 1e-9 * np.diag(np.where(sizes > 0, sizes, 1.0))]))
        order = int(min(order, self.highest_order(axis)))
        scale = (self.domain[axis][1] - self.domain[axis][0]) ** order
        return _compress(as_matrix(self.table(points, {axis: order}), scale * np.sqrt(weights)))

    def constant(self) -> Array | None:
        """The coefficients of the function 1, if the basis holds it."""
        if self.is_local:
            return np.ones(self.size)
        table = as_dense(self.table(self.quadrature()[0], {}))
        w = scipy.linalg.lstsq(table, np.ones(len(table)), cond=1e-10, lapack_driver="gelsy")[0]
        return w if np.abs(table @ w - 1).max() < 1e-6 else None

    def read(self, X: Any, name: str = "X") -> dict[str, Array]:
        """The columns of X by axis, checked to lie in the domain. Dates become seconds."""
        points = read_points(X, self.axes, name, {axis: self.origin_of(axis) for axis in self.axes})
        for axis, x in points.items():
            low, high = self.domain[axis]
            high += self.overhang(axis)
            if self.wraps(axis) or not len(x) or (low <= x.min() and x.max() <= high):
                continue
            slack = min(2e-7 * max(abs(low), abs(high)), 1e-4 * (high - low))  # single-precision rounding
            outside = np.flatnonzero((x < low - slack) | (x > high + slack))
            if outside.size:
                ask = f"are the columns in the order ({', '.join(self.axes)})?" if len(points) > 1 else "widen it"
                start, stop, first = (dates.shown(at, self.origin_of(axis)) for at in (low, high, x[outside[0]]))
                raise ValueError(
                    f"{outside.size} of {len(x)} rows of {name} lie outside {axis} in [{start}, {stop}] "
                    f"(first: row {outside[0]}, {axis} = {first}); {ask}"
                )
            points[axis] = np.clip(x, low, high)
        return points

    def orders(self, derivative: str | Mapping[str, int] | None) -> dict[str, int]:
        """`"xx"` or `{"x": 2}` as an order for each axis."""
        if isinstance(derivative, str):
            letters = [derivative] if derivative in self.domain else list(derivative)
            derivative = {letter: letters.count(letter) for letter in letters}
        if derivative is not None and not isinstance(derivative, Mapping):
            raise ValueError(f"derivative must be like 'xx' or {{'x': 2}}, got {derivative!r}")
        orders = {
            _checks.choice(axis, "the axis of a derivative", self.axes): _checks.count(q, "an order", least=0)
            for axis, q in (derivative or {}).items()
        }
        for axis, order in orders.items():
            if order > self.highest_order(axis):
                raise ValueError(
                    f"{self!r} has no derivative of order {order} in {axis}; use a smoother basis, "
                    f"such as a BSpline of degree {order + 1}, or a finer grid"
                )
        return orders

    def __call__(self, X: Any, derivative: str | Mapping[str, int] | None = None) -> Matrix:
        """The functions at the rows of X, shape (n, size); CSR if the basis is local."""
        return as_matrix(self.table(self.read(X), self.orders(derivative)))

    def __mul__(self, other: "Basis") -> "Basis":
        return Product(self, other) if isinstance(other, Basis) else NotImplemented

    def __add__(self, other: "Basis") -> "Basis":
        return Sum(self, other) if isinstance(other, Basis) else NotImplemented

    def check_combinable(self) -> None:
        """Raise if the basis cannot be part of a product or a sum."""
        return


class _Pair(Basis):
    def __init__(self, left: Basis, right: Basis) -> None:
        left.check_combinable()
        right.check_combinable()
        self.left = left
        self.right = right
        self.domain = left.domain | right.domain
        self.is_local = left.is_local and right.is_local

    def _along(self, axis: str) -> list[Basis]:
        return [part for part in (self.left, self.right) if axis in part.domain]

    def breaks(self, axis: str) -> Array:
        return np.unique(np.concatenate([part.breaks(axis) for part in self._along(axis)]))

    def resolution(self, axis: str) -> int:
        return sum(part.resolution(axis) for part in self._along(axis))

    def highest_order(self, axis: str) -> float:
        return min(part.highest_order(axis) for part in self._along(axis))

    def wraps(self, axis: str) -> bool:
        return all(part.wraps(axis) for part in self._along(axis))

    def origin_of(self, axis: str) -> datetime | None:
        return next(filter(None, (part.origin_of(axis) for part in self._along(axis))), None)


def _own(basis: Basis, orders: Orders) -> dict[str, int]:
    return {axis: order for axis, order in orders.items() if order and axis in basis.domain}


class Product(_Pair):
    """All products of a function of each factor; the right factor varies fastest."""

    def __init__(self, left: Basis, right: Basis) -> None:
        if shared := [axis for axis in left.axes if axis in right.domain]:
            raise ValueError(f"both factors of {left!r} * {right!r} have the axis {shared[0]!r}; use + or rename it")
        super().__init__(left, right)
        self.size = left.size * right.size

    def table(self, points: Points, orders: Orders) -> Array | Local:
        if not self.is_local:
            out = np.empty((count_of(points), self.size))
            self.combine(points, [(orders, 1.0)], out, 0)
            return out
        a, b = (part.table(points, _own(part, orders)) for part in (self.left, self.right))
        assert isinstance(a, Local) and isinstance(b, Local)
        shape = (len(a.values), a.values.shape[1] * b.values.shape[1])
        columns = a.columns[:, :, None] * b.size + b.columns[:, None, :]
        return Local(columns.reshape(shape), (a.values[:, :, None] * b.values[:, None, :]).reshape(shape), self.size)

    def combine(self, points: Points, terms: Terms, out: Array, column: int) -> None:
        left, right = (part.tables(points, [_own(part, one) for one, _ in terms]) for part in (self.left, self.right))
        _combine(left, right, terms, out, column)

    def default_points(self, orders: Orders, fixed: Collection[str], tight: bool) -> Points:
        return tensor(part.default_points(orders, fixed, tight) for part in (self.left, self.right))

    def mean_square_root(self, axis: str | None, order: int) -> Matrix:
        roots = (p.mean_square_root(axis if axis in p.domain else None, order) for p in (self.left, self.right))
        return kron(*roots)

    def constant(self) -> Array | None:
        a = self.left.constant()
        b = self.right.constant()
        return None if a is None or b is None else np.kron(a, b)

    def __repr__(self) -> str:
        return " * ".join(f"({p!r})" if isinstance(p, Sum) else repr(p) for p in (self.left, self.right))


def factors_of(basis: Basis) -> list[Basis]:
    """The bases of which this one is the tensor product, in order."""
    return factors_of(basis.left) + factors_of(basis.right) if isinstance(basis, Product) else [basis]


class Sum(_Pair):
    """The functions of one basis, then those of another. A part is constant along an axis that it lacks."""

    def __init__(self, left: Basis, right: Basis) -> None:
        for axis in left.axes:
            if not np.allclose(left.domain[axis], right.domain.get(axis, left.domain[axis]), rtol=1e-12, atol=0):
                raise ValueError(
                    f"the parts of a sum span {axis} in {left.domain[axis]} and in {right.domain[axis]}; "
                    "give them the same interval"
                )
            origins = [part.origin_of(axis) for part in (left, right) if axis in part.domain]
            if all(origins) and origins[0] != origins[-1]:
                raise ValueError(
                    f"the parts of a sum start {axis} at {origins[0]} and at {origins[-1]}; give them the same dates"
                )
        super().__init__(left, right)
        self.size = left.size + right.size
        self.is_local = False  # the parts may share functions, which only the dense route can resolve

    def table(self, points: Points, orders: Orders) -> Array:
        out = np.empty((count_of(points), self.size))
        self.combine(points, [(orders, 1.0)], out, 0)
        return out

    def combine(self, points: Points, terms: Terms, out: Array, column: int) -> None:
        for part in (self.left, self.right):
            alive = [(o, f) for o, f in terms if all(axis in part.domain for axis, q in o.items() if q)]
            if alive:
                part.combine(points, alive, out, column)
            else:
                out[:, column : column + part.size] = 0
            column += part.size

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


class OneAxis(Basis):
    """A basis of functions of one variable."""

    def __init__(self, axis: str, bounds: tuple[float, float], size: int) -> None:
        self.axis = axis_name(axis)
        self.size = size
        if isinstance(bounds, list | tuple) and any(map(dates.is_date, bounds)):
            raise ValueError(
                f"the interval of {axis} is {bounds!r}, but only a Grid's Axis takes dates; give seconds from the "
                "start, as in (0, axis.stop)"
            )
        self.bounds = _checks.interval(bounds, f"the interval of {axis}")
        self.length = self.bounds[1] - self.bounds[0]
        self.domain = {self.axis: self.bounds}

    @abstractmethod
    def along(self, x: Array, order: int) -> Array | Local:
        """The table of one derivative at the coordinates x."""

    def on_unit_interval(self) -> "OneAxis | None":
        """The same functions, of a coordinate in which the interval has the length 1; None if that is not known."""
        return None

    def mean_square_root(self, axis: str | None, order: int) -> Matrix:
        unit = self.on_unit_interval() if is_extreme(self.length, ORDINARY_LENGTH) else None
        return unit.mean_square_root(axis, order) if unit else super().mean_square_root(axis, order)

    def collocation(self, order: int, tight: bool) -> Array:
        """The default points for an equation of this order."""
        return chebyshev_points(self.bounds, self.resolution(self.axis) + 4)

    def table(self, points: Points, orders: Orders) -> Array | Local:
        return self.along(points[self.axis], orders.get(self.axis, 0))

    def default_points(self, orders: Orders, fixed: Collection[str], tight: bool) -> Points:
        return {} if self.axis in fixed else {self.axis: self.collocation(orders.get(self.axis, 0), tight)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.axis!r}, ({self.bounds[0]:g}, {self.bounds[1]:g}), {self.size} functions)"
