"""The posterior of a fit in the full space. Whatever is costly is computed when it is first asked for."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.inference.fullspace import response, unknowns
from pilr.inference.objective import NONE_LEFT, Estimate, Hyperparameters, Linearization, Objective
from pilr.inference.uncertainty.posterior import FINEST, NARROWED, TOGETHER, Errors, Posterior, Seeds, normals
from pilr.linalg.contract import Factor, Resolution
from pilr.linalg.matrices import apply, csr, dense, identity, is_extreme, reciprocal, row_norms, scaled
from pilr.variety.projection import restore

#: An unknown is examined for being undetermined if its standard deviation is over this share of its value, and the
#: data narrow it by less than NARROWED.
VAGUE = 0.01
#: It is undetermined if lowering xi by this factor widens it by that one, which is nearly the full square root.
LOWERED = 1e-8
WIDENED = 1e3
#: Draws are made in batches of this many coefficients (128 MB).
ENTRIES = 2**24
#: At xi = 0, this many coefficients show whether the data determine them all.
EXAMINED = 64


class FullPosterior(Posterior):
    """It is exact for a linear objective.

    The objective is linearised at the `anchor`, which is the estimate or a last short step before it.
    """

    _CACHES = ("problem", "factor", "reduced", "error_triangle", "correlations", "leverages")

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

    def triangle_under(self, hyper: Hyperparameters) -> Array:
        """That of the small problem in theta, under other weights."""
        v, factor = self.solution_under(hyper)
        return unknowns.reduce(self.problem, factor, hyper, self.anchor.w, v).R

    @cached_property
    def error_triangle(self) -> Array:
        """That which gives theta's errors."""
        if not len(self.estimate.theta):
            return np.zeros((1, 1))
        return self.triangle_under(self.hyper.for_errors) if self.hyper.error_xi else self.reduced.R

    @cached_property
    def _spread(self) -> tuple[Array, Array]:
        w, theta, _ = self.anchor
        hyper = self.hyper.for_errors
        specs = self.objective.system.unknowns
        root, lost = unknowns.covariance_root(unknowns.with_penalty(self.error_triangle, self.anchor))
        if not hyper.xi:
            return root, lost

        # The norm of the field says something about theta too. An unknown counts as undetermined if the data add
        # little to that, and if what they add vanishes with xi.
        def widths(hyper: Hyperparameters, with_data: bool) -> tuple[Array, Array]:
            v = self.objective.units.to_v(w)
            R = unknowns.reduce(self.problem, self.problem.factor(hyper), hyper, w, v, with_data).R
            other, free = unknowns.covariance_root(unknowns.with_penalty(R, self.anchor))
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

    @cached_property
    def null(self) -> Array:
        return unknowns.null_directions(unknowns.with_penalty(self.error_triangle, self.anchor))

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

    @cached_property
    def leverages(self) -> Array:
        design, _, sensitivity = self.problem.data
        return self._variances(design, sensitivity)

    @cached_property
    def freedoms(self) -> Array:
        if len(self.objective.measurements) == 1 and not len(self.estimate.theta):
            return np.array([self.factor.trace()])
        return self.objective.by_measurement(self.leverages)

    def solution_under(self, hyper: Hyperparameters) -> tuple[Array, Factor]:
        """v and its factor, for the linearised problem at another xi."""
        return (self.v, self.factor) if hyper.xi == self.hyper.xi else self.problem.solve(hyper)[:2]

    def resolution(self, hyper: Hyperparameters) -> Resolution:
        (design, y, _), (v, factor) = self.objective.data_rows(self.estimate), self.solution_under(hyper)
        return factor.resolution(v, y - design @ v)

    @property
    def roughness(self) -> float:
        return self.objective.roughness(self.v, self.hyper.order)

    @cached_property
    def misfit(self) -> float:
        return self.objective.misfit(self.v, self.estimate.theta)

    @cached_property
    def variance(self) -> float:
        """Of the noise in one row of the data, as the objective weighs it."""
        objective = self.objective
        if objective.known.any() or objective.n - self.freedoms.sum() > NONE_LEFT:
            return objective.variance(objective.errors(self.estimate), self.freedoms)
        # Only the fit's norm is left to tell the scale.
        return self.hyper.xi * self.roughness / objective.n if self.hyper.xi else math.nan

    @property
    def noise(self) -> Array:
        objective = self.objective
        if len(objective.measurements) == 1 and not objective.is_known:
            return np.array([math.sqrt(self.variance * objective.n) / objective.units.weight(0)])
        return objective.noise(objective.errors(self.estimate), self.freedoms, self.estimate.w)

    def std(self, table: Matrix) -> Array:
        system = self.objective.system
        scales = self.objective.units.field_scales
        variances = self._variances(system.for_each_field(table), may_be_infinite=True)
        scale = self.variance if self.variance >= 0 else math.inf
        with np.errstate(invalid="ignore"):
            std = np.nan_to_num(np.sqrt(variances * scale), nan=np.inf, posinf=np.inf)
        return std.reshape(system.fields, -1).T * (1 if scales is None else scales)

    def spread(self, rows: Matrix, slopes: Array) -> Array:
        scales = self.objective.units.per_coefficient(rows.shape[1])
        rows = scaled(csr(rows) if sp.issparse(rows) else rows, None, scales)
        sizes = row_norms(rows)
        sizes = np.where(is_extreme(sizes), sizes, 1)
        variances = self._variances(scaled(rows, 1 / sizes), slopes.T / sizes, may_be_infinite=True)
        with np.errstate(invalid="ignore"):
            std = sizes * np.sqrt(variances * (self.variance if self.variance >= 0 else math.inf))
        return np.nan_to_num(std, nan=np.inf, posinf=np.inf)

    @property
    def is_determined(self) -> bool:
        if not (super().is_determined and self.variance >= 0):
            return False
        width = len(self.estimate.w)
        some = np.random.default_rng(0).permutation(width)[:EXAMINED]
        return bool(self.hyper.xi > 0 or np.isfinite(self.factor.variances(identity(width)[some])).all())

    def _in_v(self, rows: Matrix) -> Matrix:
        """Rows on w, as rows on v that has the variance 1."""
        rows = scaled(
            csr(rows) if sp.issparse(rows) else rows, None, self.objective.units.per_coefficient(rows.shape[1])
        )
        return rows * math.sqrt(self.variance)

    def _in_theta(self, rows: Matrix, slopes: Matrix) -> Array:
        """The slopes in theta, as w follows it."""
        directions = self.reduced.directions if slopes.shape[1] else np.empty((0, rows.shape[1]))
        return rows @ scaled(directions, None, self.objective.units.per_coefficient(rows.shape[1])).T + dense(slopes)

    @property
    def _theta_root(self) -> Array:
        """The runs share as many of its first columns as there are unknowns."""
        size = len(self.estimate.theta)
        root = self.unit_root * math.sqrt(self.variance) if size else np.empty((0, 0))
        return np.pad(root, ((0, 0), (0, max(size - root.shape[1], 0))))

    def errors(self, rows: Matrix, slopes: Matrix, is_vague: bool) -> Errors:
        size = len(self.estimate.theta)
        roots = self._in_theta(rows, slopes) @ np.hstack(
            [self._theta_root, *([self._vague] if is_vague and size else [])]
        )
        return Errors(roots[:, :size], roots[:, size:], self._in_v(rows), self.factor)

    def _moves(self, count: int, seeds: Seeds) -> Array:
        size, width = self._theta_root.shape
        return self._theta_root @ normals(seeds, size, width - size, count)

    def deviations(self, rows: Matrix, slopes: Matrix, count: int, seeds: Seeds) -> Array:
        found, in_v = self._in_theta(rows, slopes) @ self._moves(count, seeds), self._in_v(rows)
        for first in range(0, count, step := ENTRIES // rows.shape[1] + 1):
            draws = self.factor.draws(min(step, count - first), (*seeds, first + 1))
            found[:, first : first + step] += apply(in_v, draws).T
        return found

    def drawn(self, seeds: Seeds) -> Estimate | None:
        system, units, move = self.objective.system, self.objective.units, self._moves(1, seeds)[:, 0]
        v = math.sqrt(self.variance) * self.factor.draws(1, (*seeds, 1))[0]
        w = self.estimate.w + units.stretch(v + move @ self.reduced.directions if len(move) else v)
        theta = self.estimate.theta + move
        theta = np.where(system.unknowns.is_number, theta, theta.clip(*system.unknowns.bounds))
        if (theta != theta.clip(*system.unknowns.bounds)).any():
            return None
        is_curved = self.hyper.nu == math.inf and (len(theta) or not system.is_linear)
        found = restore(system.at(theta), w) if is_curved else w
        return None if found is None else self.estimate._replace(w=found, theta=theta)

    def deviance(self, has_prior: bool) -> float:
        """Minus twice the log evidence, with theta at its estimate. Without a prior, each degree of freedom counts as a
        value whose prior is worth one reading."""
        objective, theta, hyper = self.objective, self.estimate.theta, self.hyper
        found = self.deviance_of_readings()
        if not has_prior:
            return found + self.factor.trace() * math.log1p(objective.n)
        problem = objective.linearize(self.estimate, hyper.term_weights) if len(theta) else self.problem
        energy, log_ratio = problem.solver(hyper.order).curve(hyper.ratio, problem.data.y, problem.b).score(hyper.xi)
        penalties = energy - objective.errors(self.estimate).sum() - objective.prior_misfit(theta)
        return float(found + penalties / self.variance + log_ratio)

    @property
    def nu(self) -> float:
        return self.hyper.nu

    @property
    def order(self) -> int:
        return self.hyper.order

    def hat_rows(self, rows: Array) -> Array:
        return response.hat_rows(self, rows)

    def scheme_shifts(self, axes: Collection[str]) -> dict[str, float]:
        return response.scheme_shifts(self, axes)

    def is_clearly_fine(self) -> bool:
        return response.is_clearly_fine(self)

    def chance_of_terms(self) -> float:
        return response.chance_of_terms(self)
