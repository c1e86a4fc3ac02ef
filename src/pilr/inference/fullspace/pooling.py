"""The readings of all the runs together: their units, their noise and their weights."""

import math
from collections.abc import Sequence

import numpy as np

from pilr._types import Array
from pilr.discrete.system import System
from pilr.inference.data.measurements import Column, Readings, measurements_of, rows_by_run
from pilr.inference.data.noise import Adaptive
from pilr.inference.data.units import units_of
from pilr.inference.fullspace.turns import row_noise
from pilr.inference.objective import NONE_LEFT, Estimate, Objective


class Pool:
    """`run` numbers the run of each reading, and each run has one of the `systems`. A run's objective is that of its
    readings alone, so it is `gains` squared times its part of the whole."""

    def __init__(
        self,
        systems: Sequence[System],
        columns: Sequence[Column],
        readings: Readings,
        run: Array,
        is_natural: bool,
        keeps_nu: bool,
    ) -> None:
        pooled = measurements_of(systems[0], columns, readings, run)
        units = units_of(systems[0], pooled, is_natural, keeps_nu)
        self.whole = Objective(systems[0], pooled, units)
        self.is_natural = is_natural
        self.noises = [one.noise for one in pooled]
        self.units = units
        rows = rows_by_run(run)
        is_read = [readings.is_read(k) for k in range(len(columns))]
        places = [np.cumsum(seen) - 1 for seen in is_read]
        #: For each run and column, where its readings stand among all those of the column.
        self.rows = [[place[own][seen[own]] for place, seen in zip(places, is_read)] for own in rows]
        weights = sum(is_read) * (1.0 if readings.weights is None else readings.weights)
        self.gains = np.sqrt(np.sum(weights) / np.bincount(run, weights))
        plain = [column._replace(noise="gaussian") for column in columns]
        keeps = [isinstance(noise, Adaptive) for noise in self.noises]
        self._plain = [
            Objective(system, measurements_of(system, plain, readings.take(own), keeps=keeps, checks=False), units)
            for system, own in zip(systems, rows)
        ]
        self.noise = np.full(len(columns), np.nan)
        self.variance = math.nan

    @property
    def follows(self) -> bool:
        """Whether the weights depend on the fit."""
        has_trust = self.is_natural and sum(one.summary.n > 0 for one in self.whole.measurements) > 1
        return has_trust or any(isinstance(noise, Adaptive) for noise in self.noises)

    def objective(self, run: int) -> Objective:
        """Under the present weights."""
        plain, gain = self._plain[run], float(self.gains[run])
        measurements = [
            one.with_noise(noise.part(rows, gain)) if isinstance(noise, Adaptive) and len(rows) else one
            for one, noise, rows in zip(plain.measurements, self.noises, self.rows[run])
        ]
        return plain.changed(
            measurements=measurements, units=self.units._replace(row_noise=gain * self.units.row_noise)
        )

    def residuals(self, objectives: Sequence[Objective], estimates: Sequence[Estimate]) -> Array:
        return np.concatenate([one.residuals(at) / gain for one, at, gain in zip(objectives, estimates, self.gains)])

    def measure(self, objectives: Sequence[Objective], estimates: Sequence[Estimate], freedom: float) -> Array:
        """Sets the `noise` of each column and the `variance` of a row. The columns share the degrees of freedom by
        their numbers of readings; those are returned."""
        counts, shares = np.array([(one.summary.n, one.summary.share) for one in self.whole.measurements]).T
        errors = self.gains**-2 @ [one.errors(at) for one, at in zip(objectives, estimates)]
        left, whole = counts.sum() - freedom, self.whole.changed(units=objectives[0].units)
        with np.errstate(all="ignore"):
            self.variance = float(errors.sum() / left) if left > NONE_LEFT else math.nan
            self.noise = whole.with_known(np.sqrt(errors / shares * counts.sum() / left) / whole.weights)
        freedoms = freedom * counts / counts.sum()
        self.variance = whole.pooled_variance(errors, freedoms) if whole.known.any() else self.variance
        return freedoms

    @property
    def row_noise(self) -> float:
        return row_noise(self.whole, self.variance)

    @property
    def prior_noise(self) -> float:
        return self.whole.changed(units=self.units).prior_noise

    def follow(self, objectives: Sequence[Objective], estimates: Sequence[Estimate], freedom: float) -> None:
        """Weights for the next turn."""
        freedoms = self.measure(objectives, estimates, freedom)
        for k, (noise, whole) in enumerate(zip(self.noises, self.whole.measurements)):
            if isinstance(noise, Adaptive):
                predicted = np.empty(len(whole.values))
                for one, (w, theta, _), rows in zip(objectives, estimates, self.rows):
                    predicted[rows[k]] = one.measurements[k].term.at(one.system.unknowns, theta).value(w)
                self.noises[k] = noise.following(predicted, whole.values, freedoms[k])
        units = self.whole.changed(units=self.units).trusting(self.noise, 0.0) or self.units
        self.units = units._replace(row_noise=self.row_noise)
