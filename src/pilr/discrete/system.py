"""All the rows of a variety together."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import TINY, Array, Matrix
from pilr.bases import Basis, Grid
from pilr.bases.base import stack
from pilr.discrete.grid.layout import Layout
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.terms import FormTerm
from pilr.equation import Condition, Equation
from pilr.equation.form import Form, compile_form
from pilr.equation.scope import scope_of
from pilr.linalg.decompositions import root_of
from pilr.linalg.matrices import block_diagonal, csr, row_norms
from pilr.trials import Collocation, Quadrature, Weak

#: Trial functions whose product is below this share of their squares are orthogonal but for rounding.
ORTHOGONAL = 1e-14
#: The least eigenvalue of a basis's Gram matrix, as a share of its least diagonal entry: for each axis of a spline,
#: and for a global basis, whose `mean_square_root` has a floor of this size.
SPLINE_FLOOR = 0.01
GLOBAL_FLOOR = 1e-18


class Statement(NamedTuple):
    """A problem as the user states it. In a System, the conditions `on_functions` are apart, since they are no rows."""

    equation: Equation
    basis: Basis
    trials: Collocation | Weak | None
    conditions: tuple[Condition, ...]
    on_functions: tuple[Condition, ...] = ()


class System:
    """The terms' rows one after another, or those of them that are `kept`. The first few are the `equations`."""

    #: The share of their values by which conditions contradict each other at a corner, where that was measured.
    clash = 0.0

    def __init__(
        self, statement: Statement, layout: Layout, fields: int, terms: Sequence[FormTerm], has_trimmed_corners: bool
    ) -> None:
        self.statement = statement
        self.layout = layout
        self.terms = list(terms)
        self.has_trimmed_corners = has_trimmed_corners
        self.equations = len(statement.equation.texts)
        basis = self.basis = statement.basis
        self.fields = fields
        self.unknowns = Unknowns(statement.equation.params)
        self.kept: Array | None = None
        self.width = fields * basis.size
        self.is_linear = all(term.form.is_linear for term in terms)
        self._cache: dict[Any, Any] = {}  # of what depends neither on theta nor on the rows kept
        #: Work on this very system, which fits share. A copy starts without it.
        self.shared: dict[Any, Any] = {}

    @property
    def size(self) -> int:
        return sum(term.size for term in self.terms) if self.kept is None else len(self.kept)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the fields."""
        return scope_of(self.statement.equation, self.basis.axes).fields

    @cached_property
    def conditions(self) -> Sequence[Condition]:
        """That of each term after the equations. One that closes walls may have several, each `on` its own nodes."""
        return self.statement.conditions

    def form_at_points(self, text: str) -> Form:
        """A text in this problem's names, with every derivative taken by the chain rule."""
        equation = self.statement.equation
        return compile_form(text, scope_of(equation, self.basis.axes), equation.params)

    @cached_property
    def theta(self) -> Array:
        """The values that the unknowns have in the terms."""
        return self.unknowns.start

    @property
    def is_on_nodes(self) -> bool:
        """Whether the rows are a grid's own, and all of them."""
        return self.kept is None and self.statement.trials is None and isinstance(self.basis, Grid)

    @property
    def axis_of_levels(self) -> int | None:
        """The stepped axis of a grid with its own rows, or its only axis if that has ends."""
        grid = self.basis
        if not (isinstance(grid, Grid) and self.is_on_nodes):
            return None
        time = 0 if len(grid.axes) == 1 else self.layout.time
        return None if time is None or grid.wraps(grid.axes[time]) else time

    @property
    def ordering(self) -> dict[str, Any]:
        return self._cache.setdefault("ordering", {})

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": {}, "shared": {}}

    def _changed(self, **changes: Any) -> "System":
        other = copy.copy(self)
        other.__dict__.update(changes, _cache=self._cache)
        return other

    def with_terms(self, terms: Sequence[FormTerm]) -> "System":
        """The same statement, with terms that stand for the same conditions."""
        other = System(self.statement, self.layout, self.fields, terms, self.has_trimmed_corners)
        other.conditions = self.conditions
        return other

    def without_unknowns(self) -> "System":
        """The unknowns held at their present values."""
        return self._changed(unknowns=Unknowns({})) if self.unknowns.size else self

    def holding(self, is_held: Array, theta: Array | float) -> "System":
        """With the bounds of some unknowns closed on these values."""
        return self._changed(unknowns=self.unknowns.holding(is_held, theta))

    def select(self, rows: Array) -> "System":
        other = self._changed(kept=rows if self.kept is None else self.kept[rows])
        other.__dict__.pop("weight_root", None)
        return other

    def joined(self, parts: Sequence[Matrix]) -> Matrix:
        """Vectors or matrices, one for each term, as one over the kept rows."""
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts) if parts[0].ndim == 1 else stack(parts)
        return whole if self.kept is None else whole[self.kept]

    def per_row(self, values: Sequence[float] | Array) -> Array:
        """One value for each term, repeated over its rows."""
        return self.joined([np.repeat(values, [term.size for term in self.terms])])

    def residual(self, w: Array) -> Array:
        return self.joined([term.value(w) for term in self.terms])

    def jacobian(self, w: Array | None) -> Matrix:
        if not self.size:
            return sp.csr_array((0, self.width)) if self.basis.is_local else np.empty((0, self.width))
        return self.joined([term.jacobian(w) for term in self.terms])

    def matrix(self, w: Array | None) -> Matrix:
        """The Jacobian, not to be modified: that of a linear system is assembled once."""
        if not self.is_linear:
            return self.jacobian(w)
        if "matrix" not in self.shared:
            self.shared["matrix"] = self.jacobian(None)
        return self.shared["matrix"]

    def magnitude(self, w: Array | None) -> Matrix:
        if not self.size:
            return self.jacobian(w)
        return self.joined([term.magnitude(w) for term in self.terms])

    def rhs(self) -> Array | None:
        """b of a linear system; None if it is zero."""
        if not any(np.any(term.at_zero(term.form.value)[0]) for term in self.terms):
            return None
        return self.joined([term.rhs() for term in self.terms])

    def field_sizes(self, w: Array) -> Array:
        """For each coefficient, the largest magnitude in its field."""
        return np.repeat(np.abs(w).reshape(self.fields, -1).max(axis=1), self.basis.size)

    def violation(self, w: Array, jacobian: Matrix | None = None) -> float:
        """The largest residual, beside what a change of w by its own size could do to that row."""
        residual = np.abs(self.residual(w))
        if not np.isfinite(residual).all():
            return math.inf
        if not residual.any():
            return 0.0
        terms = self.magnitude(w) if jacobian is None or not sp.issparse(jacobian) else abs(jacobian)
        return float(np.max(residual / np.maximum(terms @ self.field_sizes(w), TINY)))

    @cached_property
    def weight_root(self) -> Matrix | None:
        """R with R'R = T; None for the identity."""
        if all(term.quadrature is None for term in self.terms) or not self.size:
            return None
        grams = [
            sp.csr_array(t.quadrature.gram()) if isinstance(t.quadrature, Quadrature) else sp.eye_array(t.size)
            for t in self.terms
        ]
        T = sp.block_diag(grams, format="csr")
        T.data[np.abs(T.data) < ORTHOGONAL * np.repeat(T.diagonal(), np.diff(T.indptr))] = 0
        T.eliminate_zeros()
        root = root_of(T if self.kept is None else T[self.kept][:, self.kept])
        return csr(root) if self.basis.is_local else root

    def smoothness_root(self, order: int) -> Matrix | None:
        """L with |Lw|^2 = w'Sw; None at order 0."""
        if order and order not in self._cache:
            self._cache[order] = self.for_each_field(smoothness_root(self.basis, order))
        return self._cache.get(order)

    def mean_square_root(self) -> Matrix:
        """R with |Rw|^2 the mean of the squares of the fields over the domain."""
        return self.for_each_field(self.basis.mean_square_root(None, 0))

    def for_each_field(self, matrix: Matrix) -> Matrix:
        """A matrix that acts on one field's coefficients, repeated down the diagonal."""
        return block_diagonal([matrix] * self.fields)

    def places(self) -> Array | None:
        if not isinstance(grid := self.basis, Grid):
            return None
        indices = np.ix_(*(np.arange(size, dtype=np.int32) for size in grid.shape))
        return np.tile(np.column_stack([grid.flatten(index) for index in indices]), (self.fields, 1))

    def at(self, theta: Array) -> "System":
        """The system with these values of the unknowns."""
        if not len(theta):
            return self
        return self._changed(terms=[term.at(self.unknowns, theta) for term in self.terms], theta=theta)

    def sensitivity(self, w: Array) -> Array:
        """dp/d(theta), shape (K, unknowns)."""
        return self.joined([term.sensitivity(self.unknowns, w) for term in self.terms])

    def is_finite(self, w: Array) -> bool:
        """Whether the residual and its slopes are finite at w."""
        slopes = (slope for term in self.terms for slope in term.factors(w))
        return bool(np.isfinite(self.residual(w)).all()) and all(np.isfinite(slope).all() for slope in slopes)

    def denominators(self, w: Array) -> Array:
        """At w, all that the rows divide by and that depends on the fields."""
        tapes = [(term, term.form.denominators) for term in self.terms]
        return np.concatenate([[], *(term.rows.evaluate(tape, term.bound, w).ravel() for term, tape in tapes if tape)])

    def root_floor(self, order: int) -> float:
        """A lower bound on the smallest eigenvalue of S: exact on a grid, cautious elsewhere."""
        if not order or isinstance(self.basis, Grid):
            return 1 / self.basis.size if order else 1.0
        if "floor" not in self._cache:
            shortest = row_norms(csr(self.basis.mean_square_root(None, 0).T)).min()
            self._cache["floor"] = shortest**2 * (
                SPLINE_FLOOR ** len(self.basis.axes) if self.basis.is_local else GLOBAL_FLOOR
            )
        return self._cache["floor"]


def smoothness_root(basis: Basis, order: int) -> Matrix:
    """L with |Lw|^2 the mean of u^2 + sum over the axes of (length^order d^order u)^2."""
    return stack([basis.mean_square_root(axis, order) for axis in (None, *basis.axes)])
