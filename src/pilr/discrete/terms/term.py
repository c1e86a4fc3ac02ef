"""Terms: W F(B_0 w, B_1 w, ...; theta) and its Jacobians. Equations, conditions and measurements are all terms."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._cached import cached_property
from pilr._kernels.tape import broadcast
from pilr._types import Array, Matrix
from pilr.bases.base import stack
from pilr.discrete.inputs.known import known_value, table_at
from pilr.discrete.inputs.laws import Law, LawInputs, Spanned, laws_of, read_by, with_laws
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.placement import Placement
from pilr.discrete.rows import DenseRows, Rows, SparseRows
from pilr.equation import UnknownField, syntax
from pilr.equation.differencing import Differencing
from pilr.equation.form import AT_POINTS, Form, compile_form
from pilr.equation.scope import Scope
from pilr.linalg.matrices import widened


class Term(ABC):
    """`size` rows that depend on the coefficients w, and perhaps on the unknowns theta."""

    size: int
    #: Whether the rows are affine in w, and whether theta enters them.
    is_linear = True
    has_unknowns = False
    #: Whether they are affine in both together.
    is_affine = True

    @abstractmethod
    def value(self, w: Array) -> Array:
        """The rows at w, shape (size,)."""

    @abstractmethod
    def jacobian(self, w: Array | None) -> Matrix:
        """Their derivative in w, shape (size, d); CSR on a local basis. A linear term needs no w."""

    def at(self, unknowns: Unknowns, theta: Array) -> "Term":
        """The term with these values of the unknowns."""
        return self

    def sensitivity(self, unknowns: Unknowns, w: Array) -> Array:
        """The derivative of the rows in theta, shape (size, unknowns)."""
        return np.zeros((self.size, unknowns.size))

    def sparse_sensitivity(self, unknowns: Unknowns, w: Array) -> Matrix:
        """The same as a CSR matrix, since an unknown function may have very many coefficients."""
        return sp.csr_array((self.size, unknowns.size))


class Integration(Protocol):
    """W, which takes values at points to rows."""

    @property
    def size(self) -> int:
        """The number of rows."""

    def integrate(self, values: Matrix, absolute: bool = False) -> Matrix:
        """W @ values, for a vector or a matrix; |W| @ values if `absolute`."""


class FormTerm(Term):
    """A form at its places. Without a `quadrature`, W is the identity."""

    #: The parameters that are functions of the state, by name.
    laws: Mapping[str, Law] = MappingProxyType({})

    def __init__(
        self, form: Form, placement: Placement, params: Mapping[str, Any], quadrature: Integration | None = None
    ) -> None:
        self.form = form
        self.placement = placement
        self.quadrature = quadrature
        self.known = [known_value(atom, placement, params) for atom in form.known]
        self.laws = laws_of(form, self.known, params)
        self.size = math.prod(placement.shape) if quadrature is None else quadrature.size
        self.is_linear = form.is_linear
        self.has_unknowns = bool(form.unknown)

    @cached_property
    def _of_unknowns(self) -> dict[int, tuple[Matrix, Array]]:
        """The tables so far. Copies share it."""
        return {}

    @property
    def is_affine(self) -> bool:  # type: ignore[override]
        form = self.form
        varied = {*range(len(form.jets)), *(len(form.jets) + j for j in form.unknown)}
        return form.is_linear and not (self.laws or varied & (read_by(form.partials) | read_by(form.sensitivities)))

    @cached_property
    def rows(self) -> Rows:
        return self.placement.rows()

    @cached_property
    def bound(self) -> Any:
        return LawInputs(self.form, self.rows, self.known, self.laws) if self.laws else self.rows.bind(self.known)

    def with_known(self, known: list[Any]) -> "FormTerm":
        """The same rows with other values of the known atoms."""
        term = copy.copy(self)
        term.rows, term._of_unknowns = self.rows, self._of_unknowns
        term.known = known
        term.__dict__.pop("bound", None)
        return term

    def take(self, chosen: Array) -> "FormTerm":
        """Some of a grid's own rows, in the given order."""
        assert isinstance(self.rows, SparseRows)
        shape = self.rows.shape
        at = np.unravel_index(chosen, self.rows.shape)
        term = self.with_known([x if np.ndim(x) == 0 else np.broadcast_to(x, shape)[at] for x in self.known])
        term.rows = self.rows.take(chosen)
        term.size = len(chosen)
        return term

    def weigh(self, values: Matrix) -> Matrix:
        """W @ values."""
        return values if self.quadrature is None else self.quadrature.integrate(values)

    def at_zero(self, tape: Any) -> list[Any]:
        """A tape's outputs where the fields vanish, each only as large as what it varies with."""
        inputs = [np.float64(0)] * len(self.form.jets) + self.known
        if self.laws:
            inputs = with_laws(tape, self.form.jets + self.form.known, inputs, self.laws)
        values = broadcast(tape, inputs)
        if not all(np.isfinite(value).all() for value in values):
            raise ValueError(
                f"a coefficient of {syntax.quoted(self.form.text)} is not finite at some row; keep its singular "
                "points out of the domain, or multiply the equation through"
            )
        return values

    def factors(self, w: Array | None) -> Any:
        """dF/d(jet) at the rows. A linear form needs no w."""
        if self.form.is_linear or w is None:
            return self.at_zero(self.form.partials)
        return self.rows.evaluate(self.form.partials, self.bound, w).reshape(-1, *self.rows.shape)

    def value(self, w: Array) -> Array:
        return self.weigh(self.rows.evaluate(self.form.value, self.bound, w)[0])

    def jacobian(self, w: Array | None) -> Matrix:
        return self.weigh(self.rows.assemble(self.factors(w)))

    def table(self, unknowns: Unknowns, j: int) -> tuple[Matrix, Array]:
        """The map from an unknown's part of theta to the values of the known atom j, and the value at each row."""
        if j not in self._of_unknowns:
            atom = self.form.known[j]
            spec = unknowns.specs[atom.name]
            if isinstance(spec, UnknownField):
                self._of_unknowns[j] = table_at(spec.basis, self.placement, atom)
            else:
                self._of_unknowns[j] = (np.ones((1, 1)), np.zeros((), int))
        return self._of_unknowns[j]

    def at(self, unknowns: Unknowns, theta: Array) -> "FormTerm":
        if not self.has_unknowns:
            return self
        known = list(self.known)
        laws = dict(self.laws)
        for j in self.form.unknown:
            name = self.form.known[j].name
            if isinstance(law := laws.get(name), Spanned):
                laws[name] = law.with_coefficients(theta[unknowns.slices[name]].copy())
            else:
                table, index = self.table(unknowns, j)
                known[j] = np.asarray((table @ theta[unknowns.slices[name]])[index])
        term = self.with_known(known)
        term.laws = laws
        return term

    def sensitivity(self, unknowns: Unknowns, w: Array) -> Array:
        if not self.has_unknowns:
            return super().sensitivity(unknowns, w)
        shape = (math.prod(self.rows.shape), unknowns.size)
        _checks.require_memory(3 * 8.0 * math.prod(shape), "The unknown fields", "give them smaller bases")
        if unknowns.functions:
            return self.sparse_sensitivity(unknowns, w).toarray()
        total = np.zeros(shape)
        for j, slope in zip(self.form.unknown, self.rows.evaluate(self.form.sensitivities, self.bound, w)):
            total[:, unknowns.slices[self.form.known[j].name].start] += slope
        return self.weigh(total)

    def sparse_sensitivity(self, unknowns: Unknowns, w: Array) -> Matrix:
        if not self.has_unknowns:
            return super().sparse_sensitivity(unknowns, w)
        slopes = self.rows.evaluate(self.form.sensitivities, self.bound, w)
        state = self.bound.state(w) if self.laws else {}
        count, tables, rows = slopes.shape[1], list[Matrix](), []
        for j in self.form.unknown:
            atom = self.form.known[j]
            if isinstance(law := self.laws.get(atom.name), Spanned):
                table = law.design(atom, [np.broadcast_to(state[argument], count) for argument in atom.arguments])
                index = np.arange(count).reshape(self.rows.shape)
            else:
                table, index = self.table(unknowns, j)
            rows.append(np.broadcast_to(index, self.rows.shape).ravel() + sum(one.shape[0] for one in tables))
            tables.append(widened(table, unknowns.slices[atom.name].start, unknowns.size))
        stacked = stack(tables)
        starts = np.arange(count + 1) * len(rows)
        picking = sp.csr_array((slopes.T.ravel(), np.transpose(rows).ravel(), starts), (count, stacked.shape[0]))
        return self.weigh(picking @ stacked)

    def rhs(self) -> Array:
        (constant,) = self.at_zero(self.form.value)
        if not np.any(constant):
            return np.zeros(self.size)
        return self.weigh(np.broadcast_to(-constant, self.rows.shape).flatten())

    def magnitude(self, w: Array | None) -> Matrix:
        """The size of each entry of the Jacobian before its terms cancel."""
        factors = list(self.factors(w))
        alone = ([factor * (j == k) for j, factor in enumerate(factors)] for k in range(len(factors)))
        total = functools.reduce(lambda a, b: a + b, (abs(self.rows.assemble(f)) for f in alone))
        if isinstance(self.rows, DenseRows):  # at its own zeros a function is rounding, of the size that it has nearby
            unbalanced = [factor * math.cos(k) for k, factor in enumerate(factors)]
            np.maximum(total, np.abs(self.rows.nudged().assemble(unbalanced)), out=total)
        return total if self.quadrature is None else self.quadrature.integrate(total, absolute=True)


def form_of(text: str, scope: Scope, params: Mapping[str, Any], differencing: Differencing = AT_POINTS) -> Form:
    """The compiled text, which must depend on a field."""
    form = compile_form(text, scope, params, differencing)
    if not form.jets:
        raise ValueError(
            f"{syntax.quoted(text)} does not depend on {' or '.join(scope.fields)}; check its terms and parameters"
        )
    return form
