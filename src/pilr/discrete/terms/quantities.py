"""The terms of measured quantities: the values of a field, and any expression or integral of the fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr._types import Array, Matrix
from pilr.bases import Basis
from pilr.bases.points import Points, as_matrix, count_of
from pilr.discrete.placement import Scattered
from pilr.discrete.terms.term import FormTerm, Term, form_of
from pilr.equation.scope import Scope
from pilr.linalg.matrices import csr


class FieldRows(Term):
    """A fixed `matrix` times the coefficients of one of the fields."""

    def __init__(self, matrix: Matrix, field: int, fields: int) -> None:
        self.matrix = matrix
        self.field = field
        self.fields = fields
        self.size = matrix.shape[0]

    def value(self, w: Array) -> Array:
        return self.matrix @ w.reshape(self.fields, -1)[self.field]

    def jacobian(self, w: Array | None) -> Matrix:
        matrix = self.matrix
        width = matrix.shape[1]
        if self.fields == 1:
            return matrix
        if not sp.issparse(matrix):
            return np.pad(matrix, ((0, 0), (self.field * width, (self.fields - self.field - 1) * width)))
        columns = matrix.indices.astype(np.int64) + self.field * width
        return sp.csr_array((matrix.data, columns, matrix.indptr), shape=(self.size, self.fields * width))


class PointValues(FieldRows):
    """One field at some points. The table is made anew at each use, so the term takes no room until it is needed."""

    def __init__(self, basis: Basis, points: Points, field: int, fields: int) -> None:
        self.basis = basis
        self.points = points
        self.field = field
        self.fields = fields
        self.size = count_of(points)

    @property
    def matrix(self) -> Matrix:
        return as_matrix(self.basis.table(self.points, {}))


class Sums:
    """A W whose rows are any weighted sums of the values at points, such as quadrature rules."""

    def __init__(self, weights: Matrix) -> None:
        self.weights = csr(weights)
        self.size: int = weights.shape[0]

    def integrate(self, values: Matrix, absolute: bool = False) -> Matrix:
        total = (abs(self.weights) if absolute else self.weights) @ values
        return csr(total) if sp.issparse(total) else total


def expression_term(
    text: str, scope: Scope, params: Mapping[str, Any], basis: Basis, points: Points, weights: Matrix | None = None
) -> FormTerm:
    """An expression at the points; or with `weights`, shape (rows, points), those sums of its values there."""
    form = form_of(text, scope, params)
    sums = None if weights is None else Sums(weights)
    return FormTerm(form, Scattered(basis, points, form.jets, scope.fields), params, sums)
