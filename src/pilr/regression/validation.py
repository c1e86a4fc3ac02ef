"""Choosing among candidates by their error on held-out data."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import joblib
import numpy as np

from pilr import _checks, report
from pilr._types import Array, Seed
from pilr.discrete.system import System
from pilr.inference.data.measurements import Column, Measurement, Readings, measurements_of
from pilr.inference.data.units import Units
from pilr.inference.fullspace.fitting import Fit, Fitter, Settings
from pilr.inference.fullspace.radius import within_radius
from pilr.inference.fullspace.selection import tuned_fit
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import Hyperparameters, Objective
from pilr.regression.labels import read_labels
from pilr.regression.results import OneRun, SeveralRuns

#: scikit-learn takes seeds below this.
SEEDS = 2**31
#: With `cv`, an "auto" xi is tried at these multiples of the likeliest.
AROUND = [10 ** (k / 2) for k in range(-4, 5)]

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


def as_completed(tasks: Sequence[Any], n_jobs: int | None) -> Iterable[Any]:
    """Their results in order, each as soon as it is there if joblib's backend can give them so."""
    is_lazy = joblib.parallel.get_active_backend()[0].supports_return_generator
    return joblib.Parallel(n_jobs, return_as="generator" if is_lazy else "list")(tasks)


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
    for found, warned in as_completed(tasks, n_jobs):
        errors += found
        given += [line for line in warned if line not in given]
        tick()
    return np.nan_to_num(np.reshape(errors, (len(splits), -1)), nan=np.inf).mean(axis=0)


def results_of(listed: Sequence[Sequence[float]], errors: Array) -> dict[str, Array]:
    names = ("xi", "nu", "smoothness")
    return {name: np.array([one[k] for one in listed]) for k, name in enumerate(names)} | {"error": errors}


@report.stage("validation")
def validated(
    fitter: Fitter,
    columns: Sequence[Column],
    data: Readings,
    request: Candidates,
    splits: Sequence[Split],
    refit: bool,
    n_jobs: int | None,
) -> tuple[Fit, dict[str, Array]]:
    """The fit at the best candidate, and the `cv_results_`."""
    listed = request.product()
    tuned = None
    if request.xi is None or request.nu is None:
        tuned = tuned_fit(fitter, request)
        likeliest = tuned.posterior.hyper
        xi = request.xi or [likeliest.xi * factor for factor in ([1] if tuned.is_classical else AROUND)]
        around = Candidates(xi, request.nu or [likeliest.nu], request.orders if request.xi else [likeliest.order])
        listed = [likeliest._replace(xi=one.xi, nu=one.nu, order=one.order) for one in around.product()]
    contest = Contest(fitter.objective.system, columns, data, listed, fitter.settings, fitter.natural)
    errors = validation_errors(contest, splits, n_jobs, fitter.tick)
    held_out = None
    if not refit:
        held_out = contest.measurements(splits[0][1])
        fitter = contest.fitter(splits[0][0])
    results = results_of([hyper[:3] for hyper in listed], errors)
    if tuned and tuned.is_classical and refit:
        return tuned, results
    fit = fitter.followed(fitter.given(listed[int(errors.argmin())], held_out=held_out))
    fit = fit._replace(is_classical=tuned.is_classical, is_relaxed=tuned.is_relaxed) if tuned else fit
    return fit, results


def held_out_error(fitted: OneRun, data: Readings, units: Units) -> float:
    """The mean squared error of other readings, in these units."""
    system = fitted.posterior.objective.system
    test = Objective(system, measurements_of(system, fitted.columns, data, checks=False), units)
    return float(test.errors(fitted.posterior.estimate).sum())


def _held_out_error(fitted: SeveralRuns, data: Readings, runs: Array) -> float:
    labels, run = read_labels(runs, len(runs))
    errors, weights = [], []
    for number, label in enumerate(labels):
        if label not in fitted.runs:
            raise ValueError(
                f"cv holds out all of the run {label!r}, whose own values then cannot be known; let the folds split "
                "each run, as KFold(shuffle=True) does"
            )
        own = data.take(run == number)
        if weight := sum(own.of_column(k).weight for k in range(len(own.columns))):
            errors.append(held_out_error(fitted.runs[label], own, fitted.runs[label].posterior.error_units))
            weights.append(weight)
    return float(np.average(errors, weights=weights)) if weights else math.nan


@report.stage("validation")
def validated_runs(
    fit: Callable[[Readings, Any, Candidates], SeveralRuns],
    data: Readings,
    runs: Array,
    request: Candidates,
    splits: Sequence[Split],
) -> tuple[Candidates, dict[str, Array]]:
    """The best of the listed values, and the `cv_results_`. What is "auto" is tuned in each fold, and shown as NaN."""
    orders = [request.orders] if request.xi is None else [[order] for order in request.orders]
    xis, nus = ([None] if values is None else [[one] for one in values] for values in request[:2])
    listed = [Candidates(*one) for one in itertools.product(xis, nus, orders)]
    errors = np.empty((len(listed), len(splits)))
    for (j, one), (k, (train, test)) in itertools.product(enumerate(listed), enumerate(splits)):
        errors[j, k] = _held_out_error(fit(data.take(train), runs[train], one), data.take(test), runs[test])
    errors = np.nan_to_num(errors, nan=np.inf).mean(axis=1)
    shown = [[part[0] if part and len(part) == 1 else math.nan for part in one] for one in listed]
    return listed[int(errors.argmin())], results_of(shown, errors)
