"""A finished fit, with its uncertainty. Whatever is costly is computed when it is first asked for."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.discrete.known import Expansion
from pilr.discrete.terms import Term
from pilr.equation import Unknown
from pilr.inference.fullspace import unknowns
from pilr.inference.objective import NONE_LEFT, Estimate, Hyperparameters, Linearization, Objective
from pilr.inference.residuals import Correlation, correlations
from pilr.linalg.contract import Factor, Resolution
from pilr.linalg.matrices import csr, is_extreme, norm, reciprocal, row_norms, scaled

#: An unknown is examined for being undetermined if its standard deviation is over this share of its value, and the
#: data narrow it by less than this factor.
VAGUE = 0.01
NARROWED = 10
#: It is undetermined if lowering xi by this factor widens it by that one, which is nearly the full square root.
LOWERED = 1e-8
WIDENED = 1e3
#: Two of those act together if they correlate by this much.
TOGETHER = 0.5
#: A direction that nothing determines is followed for this many times the size of the unknowns. A quantity depends on
#: it unless the effects of those cancel to that share, or are rounding beside the third share of the quantity's size.
EXCURSION = 1e4
CANCELLED = 1e-3
FINEST = 1e-6


class Band(Expansion):
    """The standard deviation of a fitted UnknownField. `coefficients` is a square root of their covariance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        design, shape = self.design(*args, **kwargs)
        if np.isinf(self.coefficients).any():
            return np.full(shape, np.inf)
        return row_norms(design @ self.coefficients).reshape(shape)


class Posterior:
    """The Gaussian approximation at an estimate, which is exact for a linear objective.

    The objective is linearised at the `anchor`, which is the estimate or a last short step before it.
    """

    _CACHES = ("problem", "factor", "reduced", "correlations", "leverages")

    def __init__(
        self, objective: Objective, hyper: Hyperparameters, estimate: Estimate, anchor: Estimate | None = None
    ) -> None:
        self.objective = objective
        self.hyper = hyper
        self.estimate = estimate
        self.anchor = anchor or estimate

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._CACHES}

    def reuse(self, problem: Linearization, factor: Factor, reduced: unknowns.Reduced | None = None) -> None:
        """Take over what the fit has made at the anchor."""
        self.problem = problem
        self.factor = factor
        if reduced is not None:
            self.reduced = reduced

    def pool(self, variance: float, root: Array, is_lost: Array, null: Array | None) -> None:
        """Takes the variance and the spread of the unknowns from a fit of several runs, of which this is one. Without
        the `null` directions, each unknown that is lost counts as one."""
        self.variance = variance
        self._spread = (root, np.diag(is_lost))
        self.null = np.eye(len(is_lost))[:, is_lost] if null is None else null

    @property
    def v(self) -> Array:
        return self.objective.units.to_v(self.estimate.w)

    @cached_property
    def problem(self) -> Linearization:
        return self.objective.linearize(self.anchor, self.hyper.term_weights)

    @cached_property
    def factor(self) -> Factor:
        return self.problem.factor(self.hyper)

    @cached_property
    def reduced(self) -> unknowns.Reduced:
        return unknowns.reduce(self.problem, self.factor, self.hyper, self.anchor.w, self.v)

    @cached_property
    def _spread(self) -> tuple[Array, Array]:
        """A root of theta's covariance at unit variance, and which pairs of unknowns are undetermined together."""
        w, theta, penalty = self.anchor
        hyper = self.hyper
        specs = self.objective.system.unknowns
        root, lost = unknowns.covariance_root(self.reduced.R, penalty)
        if not hyper.xi:
            return root, lost

        # The norm of the field says something about theta too. An unknown counts as undetermined if the data add
        # little to that, and if what they add vanishes with xi.
        def widths(hyper: Hyperparameters, with_data: bool) -> tuple[Array, Array]:
            v = self.objective.units.to_v(w)
            R = unknowns.reduce(self.problem, self.problem.factor(hyper), hyper, w, v, with_data).R
            other, free = unknowns.covariance_root(R, penalty)
            return np.where(free.diagonal(), np.inf, row_norms(other)), free

        scale = (self.misfit + hyper.xi * self.roughness) / self.objective.n
        weak = specs.is_number & (row_norms(root) * math.sqrt(scale) > VAGUE * np.abs(theta))
        if weak.any():
            # One that only enters the readings, as a gain does, is held by the norm through them.
            weak &= (NARROWED * row_norms(root) > widths(hyper, False)[0]) | ~self.reduced.G.any(axis=1)
        if weak.any():
            lowered, free = widths(hyper._replace(xi=LOWERED * hyper.xi), True)
            weak &= lowered > WIDENED * row_norms(root)
            unit = root * reciprocal(row_norms(root))[:, None]
            lost = lost | (np.outer(weak, weak) & (free | (np.abs(unit @ unit.T) > TOGETHER)))
        return root, lost

    @property
    def unit_root(self) -> Array:
        """A root of theta's covariance at unit variance, within the directions that anything determines."""
        return self._spread[0]

    @cached_property
    def null(self) -> Array:
        """Columns that span the other directions."""
        return unknowns.null_directions(self.reduced.R, self.anchor.theta_penalty)

    @cached_property
    def _loose(self) -> tuple[Array, Array]:
        """Columns that move theta, at unit variance, along the directions that the data do not determine; and the root
        of the rest. Where a norm holds such a direction the move is one standard deviation, and otherwise far more."""
        root, is_lost = self.unit_root, self._spread[1].diagonal()
        theta = self.estimate.theta
        null = self.null * is_lost[:, None]
        null = null[:, null.any(axis=0)]
        reach = np.maximum(np.abs(theta), np.abs(self.objective.system.unknowns.start)) / math.sqrt(self.variance or 1)
        reach = np.maximum(reach, row_norms(root))
        null = null * EXCURSION / np.abs(null / np.where(reach > 0, reach, 1)[:, None]).max(axis=0)
        weak = root[is_lost & ~null.any(axis=1)]
        _, values, right = np.linalg.svd(weak * reciprocal(row_norms(weak))[:, None], full_matrices=False)
        held = right[values**2 > TOGETHER]
        return np.hstack([null, root @ held.T]), root - root @ held.T @ held

    def _is_undetermined(self, slopes: Array, terms: Array, variances: Array) -> Array:
        """For quantities with these slopes in theta, which are sums of `terms` of these sizes. They have these
        variances without theta's part."""
        loose, root = self._loose
        rest = np.sqrt(variances + row_norms(slopes @ root) ** 2)
        moves = np.abs(slopes @ loose)
        return ((moves > NARROWED * rest[:, None]) & (moves > CANCELLED * terms @ np.abs(loose))).any(axis=1)

    def _variances(self, rows: Matrix, sensitivity: Array | None = None, may_be_infinite: bool = False) -> Array:
        """Of rows @ v + theta @ sensitivity, in units of `variance`."""
        given = self.factor.variances(rows)
        if not len(self.estimate.theta):
            return given
        through, direct = rows @ self.reduced.directions.T, 0 if sensitivity is None else sensitivity.T
        values = given + row_norms((through + direct) @ self.unit_root) ** 2
        if may_be_infinite and self._spread[1].any() and self.variance >= 0:
            size = np.abs(self.objective.units.shrink(self.estimate.w)).max() * row_norms(rows)
            floor = (FINEST * size) ** 2 / (self.variance or 1)
            values[self._is_undetermined(through + direct, np.abs(through) + np.abs(direct), given + floor)] = np.inf
        return values

    def std_in_theta(self, slopes: Array) -> float:
        """The standard deviation of slopes @ theta."""
        if not self.variance >= 0:
            return math.inf if slopes.any() else 0.0
        if self._spread[1].any() and self._is_undetermined(slopes[None], np.abs(slopes[None]), np.zeros(1))[0]:
            return math.inf
        return norm(slopes @ self.unit_root) * math.sqrt(self.variance)

    @cached_property
    def leverages(self) -> Array:
        """The diagonal of the hat matrix."""
        design, _, sensitivity = self.problem.data
        return self._variances(design, sensitivity)

    @cached_property
    def freedoms(self) -> Array:
        """Each measurement's part of the hat matrix's trace."""
        if len(self.objective.measurements) == 1 and not len(self.estimate.theta):
            return np.array([self.factor.trace()])
        return self.objective.by_measurement(self.leverages)

    @cached_property
    def correlations(self) -> list[Correlation]:
        return correlations(self.objective, self.estimate)

    @property
    def resolution(self) -> Resolution:
        design, y, _ = self.objective.data_rows(self.estimate)
        return self.factor.resolution(self.v, y - design @ self.v)

    @property
    def roughness(self) -> float:
        return self.objective.roughness(self.v, self.hyper.order)

    @cached_property
    def misfit(self) -> float:
        return self.objective.misfit(self.v, self.estimate.theta)

    @cached_property
    def variance(self) -> float:
        """Of the noise in one row of the data, as the objective weighs it."""
        n = self.objective.n
        if (left := n - self.freedoms.sum()) > NONE_LEFT:
            return max(self.misfit - self.objective.prior_misfit(self.estimate.theta), 0.0) / left
        # Only the fit's norm is left to tell the scale.
        return self.hyper.xi * self.roughness / n if self.hyper.xi else math.nan

    @property
    def noise(self) -> Array:
        """The standard deviation of a reading of average weight, for each measurement; NaN if it has none."""
        objective = self.objective
        if len(objective.measurements) == 1:
            return np.array([math.sqrt(self.variance * objective.n) / objective.units.weight(0)])
        return objective.noise(self.estimate, self.freedoms)

    def std(self, table: Matrix) -> Array:
        """The standard deviation of table @ (each field's coefficients), shape (rows, fields)."""
        system = self.objective.system
        scales = self.objective.units.field_scales
        variances = self._variances(system.for_each_field(table), may_be_infinite=True)
        scale = self.variance if self.variance >= 0 else math.inf
        with np.errstate(invalid="ignore"):
            std = np.nan_to_num(np.sqrt(variances * scale), nan=np.inf, posinf=np.inf)
        return std.reshape(system.fields, -1).T * (1 if scales is None else scales)

    def predicted(self, term: Term, with_std: bool) -> Array:
        """The value of a term at the fit, and below it, if it is wanted, its standard deviation."""
        specs = self.objective.system.unknowns
        w, theta, _ = self.estimate
        term = term.at(specs, theta)
        if not with_std:
            return term.value(w)[None]
        return np.array([term.value(w), self.spread(term.jacobian(w), term.sensitivity(specs, w))])

    def spread(self, rows: Matrix, slopes: Array) -> Array:
        """The standard deviation of rows @ w + slopes @ theta."""
        scales = self.objective.units.per_coefficient(rows.shape[1])
        rows = scaled(csr(rows) if sp.issparse(rows) else rows, None, scales)
        sizes = row_norms(rows)
        sizes = np.where(is_extreme(sizes), sizes, 1)
        variances = self._variances(scaled(rows, 1 / sizes), slopes.T / sizes, may_be_infinite=True)
        with np.errstate(invalid="ignore"):
            std = sizes * np.sqrt(variances * (self.variance if self.variance >= 0 else math.inf))
        return np.nan_to_num(std, nan=np.inf, posinf=np.inf)

    @cached_property
    def theta_root(self) -> Array:
        """C with C C' the covariance of theta. The row of an undetermined unknown is infinite."""
        if not len(self.estimate.theta):
            return np.empty((0, 0))
        root, lost = self._spread
        root = np.pad(root, ((0, 0), (0, 1))) * math.sqrt(self.variance)
        root[lost.diagonal() | np.isnan(root).any(axis=1)] = np.inf
        return root

    @property
    def undetermined(self) -> list[Array]:
        """The entries of theta that the data do not determine, in groups of those that only act together."""
        is_lost = np.isinf(self.theta_root).any(axis=1)
        if not is_lost.any():
            return []
        labels = connected_components(self._spread[1], directed=False)[1]
        return [np.flatnonzero(labels == label) for label in dict.fromkeys(labels[is_lost])]

    def theta_std(self) -> dict[str, Any]:
        specs = self.objective.system.unknowns
        return {
            name: float(row_norms(self.theta_root[part])[0])
            if isinstance(spec, Unknown)
            else Band(spec.basis, self.theta_root[part])
            for (name, spec), part in zip(specs.specs.items(), specs.slices.values())
        }
