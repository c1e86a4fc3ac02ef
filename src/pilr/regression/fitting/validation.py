"""Choosing among candidates by their error on held-out data."""

import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, cast

import joblib
import numpy as np

from pilr import _checks, report
from pilr._types import Array, Seed
from pilr.inference.data.measurements import Readings, measurements_of
from pilr.inference.data.units import Units
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import Objective
from pilr.regression.fitting.request import Fitted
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


def _with_warnings(
    errors: Callable[[Split, slice], list[float]], split: Split, part: slice
) -> tuple[list[float], list[str]]:
    """Another process would otherwise keep them."""
    with report.recording() as account:
        return errors(split, part), account.warnings


def fold_errors(
    errors: Callable[[Split, slice], list[float]],
    count: int,
    splits: Sequence[Split],
    n_jobs: int | None,
    tick: Callable[[], object],
) -> Array:
    """The mean squared error of each of so many candidates, averaged over the splits. `errors` gives those of some
    candidates on one split."""
    parts = min(-(-joblib.effective_n_jobs(n_jobs) // len(splits)), count)
    cuts = itertools.pairwise(count * k // parts for k in range(parts + 1))
    tasks = [
        joblib.delayed(_with_warnings)(errors, split, slice(*cut)) for split, cut in itertools.product(splits, cuts)
    ]
    is_lazy = joblib.parallel.get_active_backend()[0].supports_return_generator
    found, given = [], report.current().warnings
    for some, warned in joblib.Parallel(n_jobs, return_as="generator" if is_lazy else "list")(tasks):
        found += some
        given += [line for line in warned if line not in given]
        tick()
    return np.nan_to_num(np.reshape(found, (len(splits), -1)), nan=np.inf).mean(axis=0)


def results_of(listed: Sequence[Sequence[float]], errors: Array) -> dict[str, Array]:
    names = ("xi", "nu", "smoothness")
    return {name: np.array([one[k] for one in listed]) for k, name in enumerate(names)} | {"error": errors}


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
    fit: Callable[[Readings, Any, Candidates], Fitted],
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
        errors[j, k] = _held_out_error(
            cast(SeveralRuns, fit(data.take(train), runs[train], one).result), data.take(test), runs[test]
        )
    errors = np.nan_to_num(errors, nan=np.inf).mean(axis=1)
    shown = [[part[0] if part and len(part) == 1 else math.nan for part in one] for one in listed]
    return listed[int(errors.argmin())], results_of(shown, errors)
