"""Trials: the pairs (psi_k, mu_k) against which the residual is measured."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks, _tables
from pilr._types import Array, Matrix
from pilr.bases.base import Basis, factors_of, kron
from pilr.bases.points import Points, as_matrix, gauss, tensor
from pilr.equation import dates


class Collocation:
    """Dirac measures: the equation holds at each row of `points`, shape (K, axes)."""

    def __init__(self, points: Any) -> None:
        if (table := _tables.table_of(points)) is not None:
            self.points: Any = {name: copy.deepcopy(table.column(name, "points")) for name in table.names}
        elif dates.has_dates(points):  # they become numbers once the axes are known
            self.points = copy.deepcopy(points)
        else:
            self.points = np.array(_checks.real_array(points, "points"), order="F")
        if not self._count:
            raise ValueError("Collocation got no points; pass an array of shape (K, axes)")

    @property
    def _count(self) -> int:
        return max(map(np.size, self.points.values())) if isinstance(self.points, dict) else len(self.points)

    def __repr__(self) -> str:
        return f"Collocation({self._count} points)"


class Quadrature:
    """A tensor Gauss rule, with the map W from values at its points to integrals against the trial functions."""

    def __init__(self, trial: Basis, rules: Mapping[str, tuple[Array, Array]]) -> None:
        groups = [(factor, factor.axes) for factor in factors_of(trial)]
        self.points: Points = {}
        self.factors: list[Matrix] = []  # W is their Kronecker product
        self.grams: list[Matrix] = []
        for factor, axes in groups:
            points = tensor({axis: rules[axis][0]} for axis in axes)
            weights = np.prod(list(tensor({axis: rules[axis][1]} for axis in axes).values()), axis=0)
            table = as_matrix(factor.table(points, {}))
            self.factors.append((sp.diags_array(weights) @ table).T)
            self.grams.append(self.factors[-1] @ table)
            self.points = tensor([self.points, points])
        for axis in rules:  # the trial functions are constant along an axis that they lack
            if axis not in trial.domain:
                self.factors.append(sp.csr_array(rules[axis][1][None, :]))
                self.grams.append(sp.csr_array([[rules[axis][1].sum()]]))
                self.points = tensor([self.points, {axis: rules[axis][0]}])

    @property
    def size(self) -> int:
        """The number of trial functions."""
        return math.prod(factor.shape[0] for factor in self.factors)

    def integrate(self, values: Matrix, absolute: bool = False) -> Matrix:
        """W @ values, for a vector or a matrix; |W| @ values if `absolute`."""
        factors = [abs(factor) if absolute else factor for factor in self.factors]
        if sp.issparse(values):
            return sp.csr_array(functools.reduce(kron, map(sp.csr_array, factors)) @ values)
        result = values
        for factor in factors:  # contract the leading index, and move the new one to the back
            result = (factor @ result.reshape(factor.shape[1], -1)).T
        return np.ascontiguousarray(result.reshape(*values.shape[1:], -1).T)

    def gram(self) -> Matrix:
        """T, the Gram matrix of the trial functions."""
        return functools.reduce(kron, self.grams)


class Weak:
    """The residual integrates to zero against each function of `basis`, over that basis's domain."""

    def __init__(self, basis: Basis) -> None:
        if not isinstance(basis, Basis):
            raise ValueError(f"Weak takes a basis, such as Fourier('x', (0, 1), 8), got {basis!r}")
        self.basis = basis

    def check(self, solution: Basis) -> None:
        """Raise unless the trial functions live within the domain of `solution`."""
        for axis, (low, high) in self.basis.domain.items():
            _checks.choice(axis, "an axis of the trial functions", solution.axes)
            a, b = solution.domain[axis]
            if low < a - 1e-9 * (b - a) or high > b + 1e-9 * (b - a):
                raise ValueError(
                    f"the trial functions span {axis} in [{low:g}, {high:g}], beyond the basis's [{a:g}, {b:g}]; "
                    "give them the same interval"
                )

    def quadrature(self, solution: Basis, refinements: Mapping[str, int]) -> Quadrature:
        """A rule that respects the breaks of both bases, with the points along each axis doubled as asked."""
        rules = {}
        for axis in solution.axes:
            parts = [basis for basis in (solution, self.basis) if axis in basis.domain]
            low, high = parts[-1].domain[axis]
            breaks = np.unique(np.clip(np.concatenate([part.breaks(axis) for part in parts]), low, high))
            breaks = breaks[np.diff(breaks, prepend=-np.inf) > 1e-12 * (high - low)]
            # Each basis needs its resolution between its own breaks, which the other may subdivide.
            size = sum(p.resolution(axis) * (len(p.breaks(axis)) - 1) / (len(breaks) - 1) for p in parts) / 2
            rules[axis] = gauss(breaks, max(int(size) + 1, 3) << refinements.get(axis, 0))
        return Quadrature(self.basis, rules)

    def __repr__(self) -> str:
        return f"Weak({self.basis!r})"
