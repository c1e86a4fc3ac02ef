"""From the user's readings to a Problem. The runs share each column's noise."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._types import Array
from pilr.discrete.system import System
from pilr.discrete.terms.observed import term_of
from pilr.discrete.terms.quantities import FieldRows
from pilr.inference.data.measurements import (
    LEAST_READINGS,
    Column,
    Measurement,
    Readings,
    Summary,
    measurements_of,
    rows_by_column,
)
from pilr.inference.data.noise import Adaptive, Gaussian
from pilr.inference.data.units import field_sizes, relative_units
from pilr.inference.objective import Objective
from pilr.inference.problem.runs import Problem, Trial, cuts_of
from pilr.inference.problem.sampler import Run
from pilr.linalg.matrices import row_norms


def slots_of(is_shared: Array, runs: int) -> Array:
    """Where each run's unknowns are in theta: the shared ones first, and then each run's own."""
    shared, own = np.count_nonzero(is_shared), np.count_nonzero(~is_shared)
    return np.where(
        is_shared, is_shared.cumsum() - 1, shared + (~is_shared).cumsum() - 1 + own * np.arange(runs)[:, None]
    )


def _part(system: System, whole: Measurement, rows: Array) -> Measurement:
    """These of its readings, predicted by this system."""
    if whole.witness is None or not len(rows):
        nothing = FieldRows(sp.csr_array((0, system.basis.size)), whole.field or 0, system.fields)
        return Measurement(
            nothing, np.empty(0), Gaussian(None), Summary(0, 0.0, 0.0, 0.0), nothing.field, known=whole.known
        )
    points, readings = whole.witness
    points = {axis: x[rows] for axis, x in points.items()}
    summary = whole.summary._replace(n=len(rows), share=whole.summary.share * len(rows) / len(readings.values))
    term = term_of(system, whole.quantity or system.names[whole.field or 0], points)
    part = whole._replace(
        term=term,
        values=readings.values[rows],
        noise=readings.noise.part(rows, 1.0),
        summary=summary,
        witness=None,
        rest=0.0,
    )
    return part._replace(witness=(points, part))


class Pooled(NamedTuple):
    """The measurements of all the `runs` together are the `whole`. For each run and column, the `rows` tell where its
    readings stand among those."""

    whole: list[Measurement]
    runs: list[Run]
    rows: list[list[Array]]

    @classmethod
    def of(
        cls, systems: Sequence[System], columns: Sequence[Column], readings: Readings, run: Array, is_shared: Array
    ) -> "Pooled":
        """`run` numbers the run of each reading, and each run has one of the `systems`."""
        is_plain = len(systems) == 1
        whole = measurements_of(systems[0], columns, readings, None if is_plain else run, [True] * len(columns))
        rows = rows_by_column(readings, run)
        runs = [
            Run(system, whole if is_plain else [_part(system, *pair) for pair in zip(whole, own)], slots)
            for system, own, slots in zip(systems, rows, slots_of(is_shared, len(systems)))
        ]
        return cls(whole, runs, rows)

    def standing_for(self, counts: Array, rests: Array, summaries: Sequence[Summary]) -> "Pooled":
        """Its readings are bins of so many, for each run and column, and leave out residuals of those norms."""

        def marked(measurements: Sequence[Measurement], counts: Array, rests: Array) -> list[Measurement]:
            return list(map(Measurement.standing_for, measurements, counts.tolist(), rests.tolist(), summaries))

        runs = [
            run._replace(measurements=marked(run.measurements, *own)) for run, *own in zip(self.runs, counts, rests)
        ]
        return self._replace(whole=marked(self.whole, counts.sum(axis=0), row_norms(rests.T)), runs=runs)

    @property
    def is_adaptive(self) -> bool:
        return any(isinstance(one.noise, Adaptive) for one in self.whole)

    def thinned(self, most: int) -> list[Run]:
        """With about that many of each run's readings in a column, if it has twice as many or more."""

        def some(system: System, one: Measurement) -> Measurement:
            if len(one.values) < 2 * most or not isinstance(one.noise, Gaussian):
                return one
            return _part(system, one, np.sort(np.random.default_rng(0).choice(len(one.values), most, replace=False)))

        return [run._replace(measurements=[some(run.system, one) for one in run.measurements]) for run in self.runs]

    def within(self, is_kept: Array) -> list[Run]:
        """With those of the readings."""
        return [
            run._replace(
                measurements=[
                    _part(run.system, one, np.flatnonzero(is_kept[a:b]))
                    for one, (a, b) in zip(run.measurements, pairwise(cuts))
                ]
            )
            for run, cuts in zip(self.runs, cuts_of(self.runs))
        ]

    def problem(self, coarse: System) -> Problem:
        """The sizes of the fields are found on a `coarse` grid."""
        whole = self.whole
        there = [one.on(coarse) if one.quantity else one for one in whole]
        units = relative_units(coarse, there)
        sizes = field_sizes(units, Objective(coarse, there, units).size, coarse.fields)
        assert units.offset is not None
        spreads = [
            sizes[one.field] if one.field is not None and one.summary.n < LEAST_READINGS else one.summary.size
            for one in whole
        ]
        scales = np.sqrt([one.summary.n / one.summary.share if one.summary.n else 1 for one in whole]) / spreads
        variances = np.array([(one.known * scale) ** 2 or 1.0 for one, scale in zip(whole, scales)])
        return Problem(self.runs, units.offset[:: coarse.basis.size].copy(), sizes, scales, variances)

    def follow(self, problem: Problem, trial: Trial, freedoms: Array) -> None:
        """Gives the problem's readings the working weights of this trial."""
        runs = [list(run.measurements) for run in problem.runs]
        for c, whole in enumerate(self.whole):
            if isinstance(whole.noise, Adaptive):
                predicted = np.empty(len(whole.values))
                predicted[np.concatenate([rows[c] for rows in self.rows])] = trial.predicted[problem.column == c]
                noise = whole.noise.following(predicted, whole.values, freedoms[c])
                for measurements, rows in zip(runs, self.rows):
                    if len(rows[c]):
                        measurements[c] = measurements[c].with_noise(noise.part(rows[c], 1.0))
        problem.runs = [run._replace(measurements=own) for run, own in zip(problem.runs, runs)]
