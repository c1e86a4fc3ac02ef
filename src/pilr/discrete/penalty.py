"""A system, linearised and weighted, as the plain description that `linalg` solves with."""

import functools
import math
from typing import Any

import numpy as np

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.discrete.grid.levels import recurrence_of
from pilr.discrete.grid.model_error import model_error, model_error_count
from pilr.discrete.grid.modes import free_levels, free_modes
from pilr.discrete.grid.slots import coarsenings, labels
from pilr.discrete.system import System
from pilr.linalg.contract import remembered
from pilr.linalg.matrices import csr, scaled
from pilr.linalg.penalty import Labels, ModelError, Penalty
from pilr.linalg.recurrence import Recurrence


class SystemPenalty(Penalty):
    """D = sqrt(T) diag(weights) J(w) diag(scales), with one weight for each term and one scale for each field."""

    def __init__(
        self,
        system: System,
        order: int = 0,
        w: Array | None = None,
        weights: Array | None = None,
        scales: Array | None = None,
        modes: int | None = None,
    ) -> None:
        self.system = system
        self.order = order
        self.w = w
        self.weights = weights
        self.scales = scales
        self.modes = modes
        self.size = system.width
        self.axes = len(system.basis.axes)
        self.is_sparse = system.basis.is_local
        if system.is_linear and weights is None and scales is None:
            self.shared = system.shared
        self.is_reused = not system.is_linear or system.unknowns.size > 0
        self.may_be_circulant = not any(term.form.varies for term in system.terms) and (
            sum(not system.basis.wraps(axis) for axis in system.basis.axes) == 1 < len(system.basis.axes)
        )

    def _weighted(self, matrix: Matrix, absolute: bool = False) -> Matrix:
        system = self.system
        if self.weights is not None or self.scales is not None:
            rows = None if self.weights is None else system.per_row(self.weights)
            matrix = scaled(matrix, rows, None if self.scales is None else np.repeat(self.scales, system.basis.size))
        root = system.weight_root
        return matrix if root is None else (abs(root) if absolute else root) @ matrix

    def side(self, values: Array) -> Array:
        """Residuals, or columns of them, weighted like the rows of D."""
        if self.weights is not None:
            values = (values.T * self.system.per_row(self.weights)).T
        return values if self.system.weight_root is None else self.system.weight_root @ values

    def with_order(self, order: int) -> "SystemPenalty":
        """The same constraints, and the work done on them, under another norm."""
        if order == self.order:
            return self
        other = SystemPenalty(self.system, order, self.w, self.weights, self.scales, self.modes)
        other.shared = self.shared
        return other

    def without_norm(self) -> "SystemPenalty":
        return self.with_order(0)

    @cached_property
    def constraints(self) -> Matrix:
        if "constraints" not in self.shared:
            matrix = self._weighted(self.system.matrix(self.w))
            self.shared["constraints"] = csr(matrix) if self.is_sparse else matrix
        return self.shared["constraints"]

    @cached_property
    def root(self) -> Matrix | None:
        return self.system.smoothness_root(self.order)

    @property
    def count(self) -> int:
        return self.system.size

    @property
    def is_smoothed(self) -> bool:
        return self.order > 0

    @property
    def point_size(self) -> int:  # type: ignore[override]
        basis = self.system.basis  # a second derivative takes two nodes more than a value
        stencil = math.prod(basis.resolution(axis) + 2 for axis in basis.axes)
        return max(Penalty.point_size, self.system.fields * stencil)

    @property
    def floor(self) -> float:  # type: ignore[override]
        return self.system.root_floor(self.order)

    @property
    def ordering(self) -> dict[str, Any]:
        return self.system.ordering if self.is_reused else {}

    @property
    def _time(self) -> int:
        return self.system.layout.time or 0

    @property
    def level_count(self) -> int:  # type: ignore[override]
        grid = self.system.basis
        time = self.system.axis_of_levels
        return grid.shape[time] if isinstance(grid, Grid) and time is not None else 0

    @property
    def kept_freedom(self) -> int:
        free = super().kept_freedom
        return free if self.modes is None else min(free, round(self.modes * free_levels(self.system)))

    @property
    def model_error_size(self) -> int:
        assert self.modes is not None
        return model_error_count(self.system, self.modes)

    def model_error(self, without: Array) -> ModelError | None:
        count = self.modes
        assert count is not None
        return remembered(
            self.ordering, ("model error", self.count, count), lambda: model_error(self.system, without, count)
        )

    def levels(self) -> Labels:
        return labels(self.system, self._time)

    def coarsenings(self) -> list[Matrix]:
        grid = self.system.basis
        assert isinstance(grid, Grid)
        return coarsenings(grid, self._time, self.system.fields)

    def free_modes(self, columns: Array, count: int, is_basis: bool = True) -> Array:
        grid = self.system.basis
        assert isinstance(grid, Grid)
        return free_modes(grid, self._time, columns, count, is_basis)

    def places(self) -> Array | None:
        return self.system.places()

    def magnitude(self) -> Array | None:
        return None if self.is_sparse else self._weighted(self.system.magnitude(self.w), absolute=True)

    @cached_property
    def recurrence(self) -> Recurrence | None:
        found = functools.partial(recurrence_of, self.system, self.order, self.weights, self.scales)
        return remembered(self.shared, ("recurrence", self.order), found)
