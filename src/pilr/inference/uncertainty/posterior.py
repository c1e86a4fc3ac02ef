"""A finished fit, with its uncertainty. Whatever is costly is computed when it is first asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.special
from scipy.sparse.csgraph import connected_components

from pilr import report
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.terms import Term
from pilr.equation import Unknown
from pilr.errors import AccuracyWarning
from pilr.inference.data.units import Units
from pilr.inference.objective import Estimate, Objective
from pilr.inference.residuals import Correlation, correlations
from pilr.linalg.contract import Factor
from pilr.linalg.matrices import identity, norm, reciprocal, row_norms
from pilr.linalg.newton import Outcome

#: Two undetermined unknowns act together if they correlate by this much.
TOGETHER = 0.5
#: A quantity is undetermined if they move it by this many times the rest of its standard deviation.
NARROWED = 10
#: A direction that nothing determines is followed for this many times the size of the unknowns. A quantity depends on
#: it unless the effects of those cancel to that share, or are rounding beside the third share of the quantity's size.
EXCURSION = 1e4
CANCELLED = 1e-3
FINEST = 1e-6
#: A fit that is right to this share of the data's size, or of an unknown's value, needs no error bars.
PRECISE = 1e-5
#: The grid is too coarse if its error moves an unknown by this many standard errors, or the fitted values by that many.
UNKNOWN_SHIFT = 1.0
VALUE_SHIFT = 2.0
#: An F test needs this many degrees of freedom.
LEAST_FREEDOM = 4

#: A seed that all the runs share, and the number of one run.
Seeds: TypeAlias = tuple[int, int]


def chance_of_gain(before: float, after: float, added: int, left: float) -> float:
    """The p-value of an F test, for squares that so many more parameters lower. Those leave so much freedom."""
    if added < 1 or left < LEAST_FREEDOM or not before > after > 0:
        return 1.0
    return float(scipy.special.fdtrc(added, left, (before - after) / added / (after / left)))


def has_converged(outcome: Outcome | None) -> bool:
    """Whether a fit for `check_grid` has, with a warning if not."""
    if outcome is None or outcome.converged:
        return True
    message = f"a fit of check_grid {outcome.sentence}, so the shifts are NaN; fit on the finer grid yourself"
    report.warn(message, AccuracyWarning)
    return False


class Band(Expansion):
    """The standard deviation of a fitted UnknownField. `coefficients` is a square root of their covariance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        design, shape = self.design(*args, **kwargs)
        if np.isinf(self.coefficients).any():
            return np.full(shape, np.inf)
        return row_norms(design @ self.coefficients).reshape(shape)


class Errors(NamedTuple):
    """Those of some quantities of one run, to first order. The columns of two roots stand for the random numbers that
    all the runs share, and for its own. Sparse `rows` add their covariance under a `factor`."""

    shared: Array
    own: Array
    rows: Matrix | None = None
    factor: Factor | None = None

    def take(self, index: Array) -> "Errors":
        return Errors(self.shared[index], self.own[index], self.factor and self.rows[index], self.factor)  # type: ignore[index]

    def plus(self, other: "Errors") -> "Errors":
        rows = self.factor and self.rows + other.rows  # type: ignore[operator]
        return Errors(self.shared + other.shared, self.own + other.own, rows, self.factor)

    def variances(self) -> Array:
        rest = self.factor.variances(self.rows) if self.factor else 0
        return row_norms(self.shared) ** 2 + row_norms(self.own) ** 2 + rest

    def covariance(self, other: "Errors", is_same_run: bool) -> Array:
        if not is_same_run:
            return self.shared @ other.shared.T
        found = np.hstack(self[:2]) @ np.hstack(other[:2]).T
        if self.factor:
            found += self.factor.covariance(self.rows, other.rows)
        return found


def normals(seeds: Seeds, shared: int, own: int, count: int) -> Array:
    """Columns of so many random numbers that are the same in every run, and then of this run's own."""
    parts = zip((seeds[:1], (seeds[0], seeds[1] + 1)), (shared, own))
    return np.vstack([np.random.default_rng(seed).standard_normal((count, size)).T for seed, size in parts])


class Posterior(ABC):
    """The Gaussian approximation around one run's estimate, as the checks and the answers see either kind of fit."""

    objective: Objective
    estimate: Estimate

    @property
    @abstractmethod
    def nu(self) -> float:
        """The weight of the equation."""

    @property
    @abstractmethod
    def order(self) -> int:
        """That of the smoothness norm, or the one nearest to the prior's."""

    @property
    @abstractmethod
    def misfit(self) -> float:
        """The sum of the weighted squared residuals."""

    @property
    @abstractmethod
    def variance(self) -> float:
        """That of one of those."""

    @property
    @abstractmethod
    def leverages(self) -> Array:
        """The diagonal of the hat matrix."""

    @property
    @abstractmethod
    def freedoms(self) -> Array:
        """Each measurement's part of its trace."""

    @property
    @abstractmethod
    def _spread(self) -> tuple[Array, Array]:
        """A root of theta's covariance at unit variance, and which pairs of unknowns are undetermined together."""

    @property
    @abstractmethod
    def null(self) -> Array:
        """Columns that span the directions of theta which nothing determines."""

    @property
    @abstractmethod
    def noise(self) -> Array:
        """The standard deviation of a reading of average weight, for each measurement; NaN if it has none."""

    @abstractmethod
    def std(self, table: Matrix) -> Array:
        """The standard deviation of table @ (each field's coefficients), shape (rows, fields)."""

    @abstractmethod
    def spread(self, rows: Matrix, slopes: Array) -> Array:
        """The standard deviation of rows @ w + slopes @ theta."""

    @abstractmethod
    def errors(self, rows: Matrix, slopes: Matrix, is_vague: bool) -> Errors:
        """Those of the same. They leave out the directions that nothing determines, unless those are to be `vague`."""

    @abstractmethod
    def deviations(self, rows: Matrix, slopes: Matrix, count: int, seeds: Seeds) -> Array:
        """Columns: so many draws of those errors. The same seeds draw the same w and theta."""

    @abstractmethod
    def drawn(self, seeds: Seeds) -> Estimate | None:
        """A draw that solves its equation as well as the estimate does; None if it leaves the bounds or blows up."""

    @abstractmethod
    def hat_rows(self, rows: Array) -> Array:
        """Those of the hat matrix."""

    @abstractmethod
    def scheme_shifts(self, axes: Collection[str]) -> dict[str, float]:
        """How far the scheme's error along these axes moves "the fit" and each quoted unknown, in standard errors."""

    @abstractmethod
    def is_clearly_fine(self) -> bool:
        """Whether the grid is, by a test that costs less than those shifts."""

    @abstractmethod
    def chance_of_terms(self) -> float:
        """The p-value of an F test: would other factors on the equation's terms fit much better?"""

    @property
    def spanned(self) -> Array:
        """The entries of theta that `_spread` and `null` have rows for."""
        return np.arange(len(self.estimate.theta))

    @property
    def error_units(self) -> Units:
        """Those in which the errors of held-out readings are reported."""
        return self.objective.units

    @property
    def unit_root(self) -> Array:
        """A root of theta's covariance at unit variance, within the directions that anything determines."""
        return self._spread[0]

    @property
    def is_determined(self) -> bool:
        """Whether every direction has a finite variance."""
        return not self.undetermined

    @property
    def _vague(self) -> Array:
        """Columns that move theta by its own size, along the directions that nothing determines."""
        theta, start = self.estimate.theta[self.spanned], self.objective.system.unknowns.start[self.spanned]
        reach = np.maximum(np.abs(theta), np.abs(start))
        return self.null * reciprocal(np.abs(self.null / (reach + (reach == 0))[:, None]).max(axis=0, initial=0))

    @cached_property
    def _loose(self) -> tuple[Array, Array]:
        """Columns that move theta, at unit variance, along the directions that the data do not determine; and the root
        of the rest. Where a norm holds such a direction the move is one standard deviation, and otherwise far more."""
        root, is_lost = self.unit_root, self._spread[1].diagonal()
        theta, start = self.estimate.theta[self.spanned], self.objective.system.unknowns.start[self.spanned]
        null = self.null * is_lost[:, None]
        null = null[:, null.any(axis=0)]
        reach = np.maximum(np.abs(theta), np.abs(start)) / math.sqrt(self.variance or 1)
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

    def std_in_theta(self, slopes: Array) -> float:
        """The standard deviation of slopes @ theta."""
        slopes = slopes[self.spanned]
        if not self.variance >= 0:
            return math.inf if slopes.any() else 0.0
        if self._spread[1].any() and self._is_undetermined(slopes[None], np.abs(slopes[None]), np.zeros(1))[0]:
            return math.inf
        return norm(slopes @ self.unit_root) * math.sqrt(self.variance)

    @cached_property
    def correlations(self) -> list[Correlation]:
        return correlations(self.objective, self.estimate)

    def deviance_of_readings(self) -> float:
        """Minus twice their log-likelihood at the estimate."""
        objective, (w, theta, _) = self.objective, self.estimate
        return sum(
            one.deviance(one.term.at(objective.system.unknowns, theta).value(w), math.sqrt(self.variance) / weight)
            for one, weight in zip(objective.measurements, objective.weights)
            if one.summary.n
        )

    def linearised(self, term: Term) -> tuple[Array, Matrix, Matrix]:
        """The value of a term at the fit, and its slopes in w and in theta."""
        w, theta, _ = self.estimate
        term = term.at(self.objective.system.unknowns, theta)
        return term.value(w), term.jacobian(w), self._slopes_of(term)

    def predicted(self, term: Term, with_std: bool) -> Array:
        """The value of a term at the fit, and below it, if it is wanted, its standard deviation."""
        if not with_std:
            return term.at(self.objective.system.unknowns, self.estimate.theta).value(self.estimate.w)[None]
        values, rows, slopes = self.linearised(term)
        return np.array([values, self.spread(rows, slopes)])

    def _slopes_of(self, term: Term) -> Matrix:
        return term.sensitivity(self.objective.system.unknowns, self.estimate.w)

    @cached_property
    def theta_root(self) -> Array:
        """C with C C' the covariance of theta. The row of an undetermined unknown is infinite, and that of
        one that is not `spanned` is zero."""
        if not len(self.spanned):
            return np.empty((len(self.estimate.theta), 0))
        root, lost = self._spread
        root = np.pad(root, ((0, 0), (0, 1))) * math.sqrt(self.variance)
        root[lost.diagonal() | np.isnan(root).any(axis=1)] = np.inf
        whole = np.zeros((len(self.estimate.theta), root.shape[1]))
        whole[self.spanned] = root
        return whole

    @property
    def undetermined(self) -> list[Array]:
        """The entries of theta that the data do not determine, in groups of those that only act together."""
        is_lost = np.isinf(self.theta_root[self.spanned]).any(axis=1)
        if not is_lost.any():
            return []
        labels = connected_components(self._spread[1], directed=False)[1]
        return [self.spanned[labels == label] for label in dict.fromkeys(labels[is_lost])]

    def coefficients_std(self) -> Array:
        """That of each, shape (fields, the basis's size)."""
        return self.std(identity(self.objective.system.basis.size)).T

    def theta_std(self) -> dict[str, Any]:
        specs = self.objective.system.unknowns
        return {
            name: float(row_norms(self.theta_root[part])[0])
            if isinstance(spec, Unknown)
            else Band(spec.basis, self.theta_root[part])
            for (name, spec), part in zip(specs.specs.items(), specs.slices.values())
        }
