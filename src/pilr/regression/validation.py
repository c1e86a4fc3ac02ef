"""Choosing among candidates by their error on held-out data."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import joblib
import numpy as np

from pilr import _checks, report
from pilr._types import Array, Seed
from pilr.discrete.system import System
from pilr.inference.fitting import Fitter, Settings
from pilr.inference.measurements import Column, Measurement, Readings, measurements_of
from pilr.inference.objective import Hyperparameters, Objective
from pilr.inference.radius import within_radius

#: scikit-learn takes seeds below this.
SEEDS = 2**31

Split = tuple[Array, Array]


def splits_of(cv: Any, data: Readings, random_state: Seed, groups: Any = None) -> list[Split]:
    from sklearn.model_selection import KFold, check_cv  # slow to import

    if isinstance(cv, Integral) and random_state is not None:
        cv = KFold(cv, shuffle=True, random_state=int(_checks.generator(random_state).integers(SEEDS)))
    splits = list(check_cv(cv).split(np.column_stack(list(data.points.values())), data.columns[0], groups))
    if not splits:
        raise ValueError(
            f"cv={cv!r} gives no splits; pass a number of folds, a splitter, or a list of (train, test) indices"
        )
    return splits


class Contest(NamedTuple):
    """What every fold shares. `natural` is as in Fitter."""

    system: System
    columns: Sequence[Column]
    data: Readings
    listed: Sequence[Hyperparameters]
    settings: Settings
    natural: bool

    def measurements(self, rows: Any) -> list[Measurement]:
        return measurements_of(self.system, self.columns, self.data.take(rows))

    def fitter(self, rows: Any) -> Fitter:
        """For some rows of the data."""
        return Fitter.of(self.system, self.measurements(rows), self.settings, self.natural, len(self.listed))

    def errors(self, split: Split, part: slice) -> tuple[list[float], list[str]]:
        """The validation errors of some candidates, and the warnings, which another process would otherwise keep."""
        fitter = self.fitter(split[0])
        units = fitter.objective.units._replace(offset=None)
        test = Objective(self.system, self.measurements(split[1]), units)
        with report.recording() as account:
            fits = (
                within_radius(fitter, fitter.followed(fitter.given(hyper, held_out=test.measurements)))
                for hyper in self.listed[part]
            )
            estimates = (fit.posterior.estimate for fit in fits)
            return [
                test.misfit(units.to_v(w), theta) - test.prior_misfit(theta) for w, theta, _ in estimates
            ], account.warnings


def validation_errors(
    contest: Contest, splits: Sequence[Split], n_jobs: int | None, tick: Callable[[], object]
) -> Array:
    """The mean squared error of each candidate, averaged over the splits."""
    count = len(contest.listed)
    parts = min(-(-joblib.effective_n_jobs(n_jobs) // len(splits)), count)
    cuts = [count * k // parts for k in range(parts + 1)]
    tasks = [joblib.delayed(contest.errors)(split, slice(*cut)) for split in splits for cut in itertools.pairwise(cuts)]
    errors = []
    given = report.current().warnings
    for found, warned in joblib.Parallel(n_jobs, return_as="generator")(tasks):
        errors += found
        given += [line for line in warned if line not in given]
        tick()
    return np.nan_to_num(np.reshape(errors, (len(splits), -1)), nan=np.inf).mean(axis=0)
