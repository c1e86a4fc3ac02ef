"""A finished fit, with its uncertainty. Whatever is costly is computed when it is first asked for."""

import functools
import math
from typing import Any

import numpy as np

from pilr._types import Array, Matrix
from pilr.equation import Unknown
from pilr.linalg.matrices import roughness, row_norms
from pilr.linalg.route import Factor
from pilr.regression import unknowns
from pilr.regression.linear import Choice, Linear
from pilr.regression.newton import Point
from pilr.regression.observations import Frame
from pilr.variety.known import Expansion
from pilr.variety.system import System


class Band(Expansion):
    """The standard deviation of a fitted UnknownField. `coefficients` is a square root of their covariance."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        design, shape = self.design(*args, **kwargs)
        if np.isinf(self.coefficients).any():
            return np.full(shape, np.inf)
        return row_norms(design @ self.coefficients).reshape(shape)


class Posterior:
    """The Gaussian approximation at the fit, which is exact for a linear equation without unknowns."""

    _CACHES = ("problem", "factor", "reduced")

    def __init__(self, system: System, frame: Frame, choice: Choice, point: Point, route: str) -> None:
        self.system, self.frame, self.choice, self.point, self.route = system, frame, choice, point, route
        self.anchor = point  # where the problem is linearised: at the fit, or a last short step before it

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._CACHES}

    @functools.cached_property
    def problem(self) -> Linear:
        return Linear(self.frame, self.system.at(self.anchor.theta), self.route, self.anchor.w, self.choice.weights)

    @functools.cached_property
    def factor(self) -> Factor:
        return self.problem.solver(self.choice.order).factor(self.choice.xi, self.choice.nu)

    @functools.cached_property
    def reduced(self) -> unknowns.Reduced:
        return unknowns.reduce(self.problem, self.factor, self.choice, self.anchor.w, self.frame.to_v(self.point.w))

    @functools.cached_property
    def _spread(self) -> tuple[Array, Array]:
        """A root of theta's covariance at unit variance, and which unknowns the data cannot determine."""
        point, choice, specs = self.anchor, self.choice, self.system.unknowns
        root, lost = unknowns.covariance_root(self.reduced.R, point.prior)
        if not choice.xi:
            return root, lost

        # The norm of the field says something about theta too. An unknown counts as undetermined if the data add
        # little to that, and if what they add vanishes with xi.
        def widths(choice: Choice, with_data: bool) -> Array:
            factor = self.problem.solver(choice.order).factor(choice.xi, choice.nu)
            R = unknowns.reduce(self.problem, factor, choice, point.w, self.frame.to_v(point.w), with_data).R
            other, free = unknowns.covariance_root(R, point.prior)
            return np.where(free, np.inf, row_norms(other))

        scalar = np.zeros(specs.size, bool)
        scalar[[specs.slices[name].start for name, spec in specs.specs.items() if isinstance(spec, Unknown)]] = True
        scale = (self.misfit + choice.xi * self.roughness) / self.frame.observations.n
        weak = scalar & (row_norms(root) * math.sqrt(scale) > 0.01 * np.abs(point.theta))
        if weak.any():
            weak &= 10 * row_norms(root) > widths(choice, False)
        if weak.any():
            lost = lost | (weak & (widths(choice._replace(xi=1e-8 * choice.xi), True) > 1e3 * row_norms(root)))
        return root, lost

    def _variances(self, rows: Matrix) -> Array:
        """Of rows @ v, in units of `variance`."""
        values = self.factor.variances(rows)
        if len(self.point.theta):
            values = values + row_norms((rows @ self.reduced.directions.T) @ self._spread[0]) ** 2
        return values

    @functools.cached_property
    def freedoms(self) -> Array:
        """Each field's part of the hat matrix's trace."""
        fields = self.frame.observations.fields
        if len(fields) == 1 and not len(self.point.theta):
            return np.array([self.factor.trace()])
        parts = np.split(self._variances(self.frame.design), np.cumsum([len(field.values) for field in fields])[:-1])
        return np.array([part.sum() for part in parts])

    @property
    def roughness(self) -> float:
        return roughness(self.system.smoothness_root(self.choice.order), self.frame.to_v(self.point.w))

    @property
    def misfit(self) -> float:
        return float(np.sum((self.frame.design @ self.frame.to_v(self.point.w) - self.frame.y) ** 2))

    @functools.cached_property
    def variance(self) -> float:
        """Of the noise in one row of the frame."""
        n = self.frame.observations.n
        if (left := n - self.freedoms.sum()) > 1e-3:
            return self.misfit / left
        # The fit passes through the data, so only its norm is left to tell the scale.
        return self.choice.xi * self.roughness / n if self.choice.xi else math.nan

    @property
    def noise(self) -> Array:
        """The standard deviation of an observation of average weight, for each field; NaN if it has none."""
        observations = self.frame.observations
        if len(observations.fields) == 1:
            return np.array([math.sqrt(self.variance * observations.n)])
        counts, shares = np.array([(field.n, field.share) for field in observations.fields]).T
        with np.errstate(all="ignore"):
            return np.sqrt(
                observations.misfits(self.point.w) / shares * counts / np.maximum(counts - self.freedoms, 1e-3)
            )

    def std(self, table: Matrix) -> Array:
        """The standard deviation of table @ (each field's coefficients), shape (rows, fields)."""
        fields = self.system.fields
        variances = self._variances(self.system.for_each_field(table))
        scale = self.variance if self.variance >= 0 else math.inf
        with np.errstate(invalid="ignore"):
            return (
                np.nan_to_num(np.sqrt(variances * scale), nan=np.inf, posinf=np.inf).reshape(fields, -1).T
                * self.frame.field_scales
            )

    @functools.cached_property
    def theta_root(self) -> Array:
        """C with C C' the covariance of theta. The row of an undetermined unknown is infinite."""
        if not len(self.point.theta):
            return np.empty((0, 0))
        root, lost = self._spread
        root = np.pad(root, ((0, 0), (0, 1))) * math.sqrt(self.variance)
        root[lost | np.isnan(root).any(axis=1)] = np.inf
        return root

    def theta_covariance(self) -> Array:
        lost = np.isinf(self.theta_root).any(axis=1)
        root = np.where(np.isinf(self.theta_root), 0, self.theta_root)
        return root @ root.T + np.diag(np.where(lost, np.inf, 0))

    def theta_std(self) -> dict[str, Any]:
        specs = self.system.unknowns
        return {
            name: float(row_norms(self.theta_root[part])[0])
            if isinstance(spec, Unknown)
            else Band(spec.basis, self.theta_root[part])
            for (name, spec), part in zip(specs.specs.items(), specs.slices.values())
        }
