"""All the rows of a variety together, and their dependence on the unknown parameters."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array, Matrix
from pilr.bases import Basis, Grid
from pilr.bases.base import stack
from pilr.equation import Unknown, UnknownField
from pilr.linalg.matrices import block_diagonal, csr, dense, root_of, row_norms
from pilr.variety.block import Block
from pilr.variety.known import Expansion, table_at


class Unknowns:
    """The Unknowns and the coefficients of the UnknownFields, as one vector theta."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self.specs = {name: value for name, value in params.items() if isinstance(value, Unknown | UnknownField)}
        self.slices: dict[str, slice] = {}
        starts = [np.empty(0)]
        for name, spec in self.specs.items():
            first = sum(map(len, starts))
            starts.append(np.array([spec.start]) if isinstance(spec, Unknown) else self._coefficients(name, spec))
            self.slices[name] = slice(first, first + len(starts[-1]))
        self.start = np.concatenate(starts)
        self.size = len(self.start)
        self.bounds = np.repeat(
            np.reshape([s.bounds for s in self.specs.values()], (-1, 2)), [len(s) for s in starts[1:]], 0
        ).T

    @staticmethod
    def _coefficients(name: str, spec: UnknownField) -> Array:
        if np.isfinite(spec.bounds).any() and not spec.basis.is_local:
            raise ValueError(
                f"the bounds of {name!r} apply to its coefficients, so it needs a BSpline, an Indicator or a Grid"
            )
        constant = spec.basis.constant() if spec.start else np.zeros(spec.basis.size)
        if constant is None:
            raise ValueError(
                f"the basis of {name!r} cannot hold its start, the constant {spec.start:g}; add a constant function"
            )
        return spec.start * constant

    def values(self, theta: Array) -> dict[str, Any]:
        """theta as parameters of an equation."""
        return {
            name: float(theta[part][0]) if isinstance(spec, Unknown) else Expansion(spec.basis, theta[part].copy())
            for (name, spec), part in zip(self.specs.items(), self.slices.values())
        }


class System:
    """The blocks' rows one after another, or those of them that are `kept`."""

    def __init__(self, blocks: Sequence[Block], equations: int, basis: Basis, fields: int, unknowns: Unknowns) -> None:
        self.blocks, self.equations = list(blocks), equations
        self.basis, self.fields, self.unknowns = basis, fields, unknowns
        self.kept: Array | None = None
        self.width = fields * basis.size
        self.is_linear = all(block.form.is_linear for block in blocks)
        self._cache: dict[Any, Any] = {}  # of what depends neither on theta nor on the rows kept
        #: Work on this very system, which fits share. A copy starts without it.
        self.shared: dict[Any, Any] = {}

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks) if self.kept is None else len(self.kept)

    @property
    def ordering(self) -> dict[str, Any]:
        return self._cache.setdefault("ordering", {})

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": {}, "shared": {}}

    def _changed(self, **changes: Any) -> "System":
        other = copy.copy(self)
        other.__dict__.update(changes, _cache=self._cache)
        return other

    def without_unknowns(self) -> "System":
        """The unknowns held at their present values."""
        return self._changed(unknowns=Unknowns({})) if self.unknowns.size else self

    def select(self, rows: Array) -> "System":
        other = self._changed(kept=rows if self.kept is None else self.kept[rows])
        other.__dict__.pop("weight_root", None)
        return other

    def joined(self, parts: Sequence[Matrix]) -> Matrix:
        """Vectors or matrices, one for each block, as one over the kept rows."""
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts) if parts[0].ndim == 1 else stack(parts)
        return whole if self.kept is None else whole[self.kept]

    def per_row(self, values: Sequence[float] | Array) -> Array:
        """One value for each block, repeated over its rows."""
        return self.joined([np.repeat(values, [block.size for block in self.blocks])])

    def residual(self, w: Array) -> Array:
        return self.joined([block.residual(w) for block in self.blocks])

    def jacobian(self, w: Array | None) -> Matrix:
        if not self.size:
            return sp.csr_array((0, self.width)) if self.basis.is_local else np.empty((0, self.width))
        return self.joined([block.jacobian(w) for block in self.blocks])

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
        return self.joined([block.magnitude(w) for block in self.blocks])

    def rhs(self) -> Array | None:
        """b of a linear system; None if it is zero."""
        if not any(np.any(block.at_zero(block.form.value)[0]) for block in self.blocks):
            return None
        return self.joined([block.rhs() for block in self.blocks])

    def violation(self, w: Array, jacobian: Matrix | None = None) -> float:
        """The largest residual, beside what a change of w by its own size could do to that row."""
        residual = np.abs(self.residual(w))
        if not np.isfinite(residual).all():
            return math.inf
        if not residual.any():
            return 0.0
        terms = self.magnitude(w) if jacobian is None or not sp.issparse(jacobian) else abs(jacobian)
        sizes = terms @ np.repeat(np.abs(w).reshape(self.fields, -1).max(axis=1), self.basis.size)
        return float(np.max(residual / np.maximum(sizes, 1e-300)))

    @functools.cached_property
    def weight_root(self) -> Matrix | None:
        """R with R'R = T; None for the identity."""
        if all(block.quadrature is None for block in self.blocks) or not self.size:
            return None
        grams = [
            sp.eye_array(b.size) if b.quadrature is None else sp.csr_array(b.quadrature.gram()) for b in self.blocks
        ]
        T = sp.block_diag(grams, format="csr")
        T.data[np.abs(T.data) < 1e-14 * np.repeat(T.diagonal(), np.diff(T.indptr))] = 0  # orthogonal but for rounding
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

    def _table(self, k: int, j: int) -> tuple[Matrix, tuple[int, ...]]:
        """The map from an unknown's part of theta to the known atom j of block k, and that atom's shape."""
        if (k, j) not in self._cache:
            atom = self.blocks[k].form.known[j]
            spec = self.unknowns.specs[atom.name]
            self._cache[k, j] = (
                table_at(spec.basis, self.blocks[k].placement, atom)
                if isinstance(spec, UnknownField)
                else (np.ones((1, 1)), ())
            )
        return self._cache[k, j]

    def at(self, theta: Array) -> "System":
        """The system with these values of the unknowns."""
        if not len(theta):
            return self
        blocks = []
        for k, block in enumerate(self.blocks):
            known = list(block.known)
            for j in block.form.unknown:
                table, shape = self._table(k, j)
                known[j] = (table @ theta[self.unknowns.slices[block.form.known[j].name]]).reshape(shape)
            blocks.append(block.with_known(known) if block.form.unknown else block)
        return self._changed(blocks=blocks)

    def sensitivity(self, w: Array) -> Array:
        """dp/d(theta), shape (K, unknowns)."""
        _checks.require_memory(24.0 * self.size * self.unknowns.size, "The unknown fields", "give them smaller bases")
        parts = []
        for k, block in enumerate(self.blocks):
            part = np.zeros((math.prod(block.rows.shape), self.unknowns.size))
            slopes: Any = block.rows.evaluate(block.form.sensitivities, block.bound, w) if block.form.unknown else []
            for j, slope in zip(block.form.unknown, slopes):
                table, shape = self._table(k, j)
                rows = np.broadcast_to(np.arange(table.shape[0]).reshape(shape), block.rows.shape).ravel()
                part[:, self.unknowns.slices[block.form.known[j].name]] += slope[:, None] * dense(table)[rows]
            parts.append(block.weigh(part))
        return self.joined(parts)

    def root_floor(self, order: int) -> float:
        """A lower bound on the smallest eigenvalue of S: exact on a grid, cautious elsewhere."""
        if not order or isinstance(self.basis, Grid):
            return 1 / self.basis.size if order else 1.0
        if "floor" not in self._cache:
            shortest = row_norms(csr(self.basis.mean_square_root(None, 0).T)).min()
            self._cache["floor"] = shortest**2 * (0.01 ** len(self.basis.axes) if self.basis.is_local else 1e-18)
        return self._cache["floor"]


def smoothness_root(basis: Basis, order: int) -> Matrix:
    """L with |Lw|^2 the mean of u^2 + sum over the axes of (length^order d^order u)^2."""
    return stack([basis.mean_square_root(axis, order) for axis in (None, *basis.axes)])
