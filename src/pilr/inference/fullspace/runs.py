"""What a fit in the full space is about: runs that share some unknowns and their noise. A plain fit is one run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.discrete.system import System
from pilr.inference.data.measurements import Column, Readings, measurements_of, rows_by_column, rows_by_run
from pilr.inference.data.noise import Adaptive
from pilr.inference.data.units import units_of
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Estimate, Objective

#: The weights stand once the noises of the columns agree to this share, and that of the priors to the second.
SAME_NOISE = 0.02
SAME_WEIGHT = 0.01
#: Noise under this share of the data's size is rounding.
LEAST_NOISE = 1e-9


class Runs(NamedTuple):
    """Each objective is that of one run's readings alone, and so is its gain squared times its part of the `whole`.
    For each run and column, the `rows` tell where its readings stand among all. Without a whole, the weights stand.

    Each run has its own copy of an unknown unless that `is_shared`. The `priors` of those count once, so several runs
    leave them out of their objectives.
    """

    objectives: Sequence[Objective]
    is_shared: Array
    gains: Array
    priors: Array  # their precisions
    prior_noise: float = 0.0  # that of a row of the whole
    whole: Objective | None = None
    rows: Sequence[Sequence[Array]] = ()

    @classmethod
    def single(cls, objective: Objective) -> "Runs":
        size = objective.system.unknowns.size
        rows = [np.arange(len(one.values)) for one in objective.measurements]
        return cls([objective], np.ones(size, bool), np.ones(1), np.zeros(size), 0.0, objective, [rows])

    @classmethod
    def of(
        cls,
        stated: System,
        systems: Sequence[System],
        is_shared: Array,
        columns: Sequence[Column],
        readings: Readings,
        run: Array,
        is_natural: bool,
        keeps_nu: bool,
    ) -> "Runs":
        """`run` numbers the run of each reading, and each run has one of the `systems`."""
        pooled = measurements_of(stated, columns, readings, run)
        whole = Objective(stated, pooled, units_of(stated, pooled, is_natural, keeps_nu))
        weights = sum(map(readings.is_read, range(len(columns)))) * (
            1.0 if readings.weights is None else readings.weights
        )
        plain = [column._replace(noise="gaussian") for column in columns]
        keeps = [isinstance(one.noise, Adaptive) for one in pooled]
        objectives = [
            Objective(
                system, measurements_of(system, plain, readings.take(own), keeps=keeps, checks=False), whole.units
            )
            for system, own in zip(systems, rows_by_run(run))
        ]
        gains, priors = np.sqrt(np.sum(weights) / np.bincount(run, weights)), stated.unknowns.precisions * is_shared
        return cls(objectives, is_shared, gains, priors, 0.0, whole, rows_by_column(readings, run))._under(whole)

    @classmethod
    def fitted(cls, posteriors: Sequence[FullPosterior], stated: System, is_shared: Array) -> "Runs":
        """Those of a finished fit."""
        variances = np.array([one.variance if one.variance > 0 else 1.0 for one in posteriors])
        variance = 1 / np.sum(1 / variances)
        priors = stated.unknowns.precisions * is_shared * (posteriors[0].objective.system.unknowns.precisions == 0)
        return cls(
            [one.objective for one in posteriors], is_shared, np.sqrt(variances / variance), priors, variance**0.5
        )

    @property
    def first(self) -> Objective:
        return self.objectives[0]

    @property
    def largest(self) -> int:
        """The run with the most readings."""
        return int(np.argmax([one.n for one in self.objectives]))

    @property
    def n(self) -> int:
        return sum(one.n for one in self.objectives)

    def changed(self, **changes: object) -> "Runs":
        return self._replace(objectives=[one.changed(**changes) for one in self.objectives])

    def holding(self, is_held: Array, thetas: Array) -> "Runs":
        """Both have a row for each run, or one for all."""
        each = zip(self.objectives, *np.broadcast_arrays(is_held, thetas, self.gains[:, None])[:2])
        return self._replace(objectives=[one.changed(system=one.system.holding(*held)) for one, *held in each])

    def common_rows(self, estimate: Estimate) -> Array:
        """The priors that count once, as rows P that add |P @ (delta, 1)|^2 if theta moves by delta."""
        rows = self.prior_noise * np.diag(self.priors)[self.priors > 0]
        sides = np.append(
            estimate.theta_penalty @ estimate.theta, rows @ (estimate.theta - self.first.system.unknowns.start)
        )
        return np.column_stack([np.vstack([estimate.theta_penalty, rows]), sides])

    def reduced(self, triangles: Sequence[Array], estimates: Sequence[Estimate]) -> unknowns.Joint:
        """The small problem of all the runs, from that of each."""
        return unknowns.Joint(
            [R / gain for R, gain in zip(triangles, self.gains)],
            self.common_rows(estimates[0]),
            [one.system.unknowns for one in self.objectives],
            np.array([one.theta for one in estimates]),
            self.is_shared,
        )

    def pool(self, posteriors: Sequence[FullPosterior]) -> None:
        """Gives the posteriors of several runs the errors and the noise of them all."""
        if (whole := self.whole) is None or whole.measurements is self.first.measurements:
            return
        triangles = [one.error_triangle for one in posteriors]
        for one, gain, (root, is_lost, null) in zip(
            posteriors, self.gains, self.reduced(triangles, [one.anchor for one in posteriors]).roots()
        ):
            one.pool(math.nan, root / gain, is_lost, null)
        variance = whole.variance(*self._errors(posteriors))
        for one, gain in zip(posteriors, self.gains):
            one.variance = variance * gain**2

    def _errors(self, posteriors: Sequence[FullPosterior]) -> tuple[Array, Array]:
        """Each column's part of the mean squared error, and of the degrees of freedom."""
        errors = self.gains**-2 @ [one.objective.errors(one.estimate) for one in posteriors]
        return errors, np.sum([one.freedoms for one in posteriors], axis=0)

    def noise(self, posteriors: Sequence[FullPosterior]) -> Array:
        """For each column, from pooled posteriors."""
        assert self.whole is not None
        return self.whole.noise(*self._errors(posteriors), posteriors[0].estimate.w)

    def row_noise(self, posteriors: Sequence[FullPosterior]) -> float:
        """That of a row of the whole, but no less than rounding."""
        least = LEAST_NOISE * (self.whole or self.first).size / math.sqrt(self.n)
        return float(np.fmax(math.sqrt(posteriors[0].variance) / self.gains[0], least))

    def residuals(self, estimates: Sequence[Estimate]) -> Array:
        return np.concatenate(
            [one.residuals(at) / gain for one, at, gain in zip(self.objectives, estimates, self.gains)]
        )

    def _under(self, whole: Objective) -> "Runs":
        """With the noises and the units of this one."""
        objectives = []
        for objective, gain, rows in zip(self.objectives, self.gains.tolist(), self.rows):
            measurements = [
                one.with_noise(every.noise.part(own, gain)) if isinstance(every.noise, Adaptive) and len(own) else one
                for one, every, own in zip(objective.measurements, whole.measurements, rows)
            ]
            is_whole = self.whole is not None and objective.measurements is self.whole.measurements
            units = whole.units._replace(row_noise=gain * whole.units.row_noise)
            objectives.append(
                objective.changed(measurements=whole.measurements if is_whole else measurements, units=units)
            )
        return self._replace(objectives=objectives, whole=whole, prior_noise=whole.prior_noise)

    def is_weighed(self, posteriors: Sequence[FullPosterior]) -> bool:
        """Whether the priors of the unknowns have the weight that this fit's noise gives them."""
        whole = self.whole
        if whole is None or not whole.has_priors:
            return True
        return math.isclose(whole.units.row_noise, self.row_noise(posteriors), rel_tol=SAME_WEIGHT)

    def reweighted(self, posteriors: Sequence[FullPosterior], is_natural: bool) -> "Runs | None":
        """With the weights that follow this fit; None if they stand. In natural units each column counts by its own
        noise."""
        if (whole := self.whole) is None:
            return None
        is_adaptive = [isinstance(one.noise, Adaptive) for one in whole.measurements]
        has_columns = is_natural and sum(one.summary.n > 0 for one in whole.measurements) > 1
        if not (any(is_adaptive) or has_columns or whole.has_priors):
            return None
        measurements, freedoms = list(whole.measurements), self._errors(posteriors)[1]
        for c, one in enumerate(whole.measurements):
            if not isinstance(one.noise, Adaptive):
                continue
            predicted = np.empty(len(one.values))
            for objective, (w, theta, _), rows in zip(self.objectives, (p.estimate for p in posteriors), self.rows):
                predicted[rows[c]] = objective.measurements[c].term.at(objective.system.unknowns, theta).value(w)
            measurements[c] = one.with_noise(one.noise.following(predicted, one.values, freedoms[c]))
        units = whole.trusting(self.noise(posteriors), SAME_NOISE) if has_columns else None
        if units is None and not any(is_adaptive) and self.is_weighed(posteriors):
            return None
        units = (units or whole.units)._replace(row_noise=self.row_noise(posteriors) * whole.has_priors)
        return self._under(whole.changed(measurements=measurements, units=units))
