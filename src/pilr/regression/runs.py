"""A fit of several runs as the estimator holds it: a fitted model for each run, and their unknowns together."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import _checks, report
from pilr._types import Array
from pilr.bases.points import Points, count_of
from pilr.equation import PerRun, Unknown
from pilr.equation.perrun import label_of
from pilr.inference import checks, diagnosis
from pilr.inference.fitting import Settings
from pilr.inference.measurements import Column, Readings
from pilr.inference.pooling import Pool, rows_by_run
from pilr.inference.posterior import Posterior
from pilr.inference.runs import Runs
from pilr.inference.tuning import Candidates
from pilr.linalg.newton import Outcome
from pilr.variety import Variety

#: So many runs are checked. A check costs about as much as the fit of a run.
CHECKED = 2


def per_run(variety: Variety) -> dict[str, PerRun]:
    return {name: value for name, value in variety.equation.params.items() if isinstance(value, PerRun)}


def labels_by_row(runs: Any, n: int) -> Array:
    """One label serves all rows."""
    given = np.asarray(runs, dtype=object)
    given = np.full(n, runs, object) if given.ndim == 0 else given[:, 0] if given.shape == (n, 1) else given
    if given.shape != (n,):
        raise ValueError(f"X has {n} rows and runs has the shape {given.shape}; give one label for each row")
    return given


def read_labels(runs: Any, n: int) -> tuple[list[Any], Array]:
    """The distinct labels in the order of their first rows, and the number of each row's."""
    given = labels_by_row(runs, n)
    numbers: dict[Any, int] = {}
    run = np.array([numbers.setdefault(label_of(label), len(numbers)) for label in given], int)
    for label, number in numbers.items():
        if label is None or (label == label) is not True:
            raise ValueError(f"row {(run == number).argmax()} of runs is {label}; give every row the label of its run")
    return list(numbers), run


def _varieties(variety: Variety, labels: Sequence[Any], run: Array) -> list[Variety]:
    """Those of the runs. Runs with the same numbers share one. The priors of shared unknowns count only once, so none
    of these has them."""
    own = per_run(variety)
    plain = {
        name: Unknown(spec.start, spec.bounds if np.isfinite(spec.bounds).any() else None)
        for name, spec in variety.equation.params.items()
        if isinstance(spec, Unknown) and spec.std
    }
    made: dict[Any, Variety] = {}
    found = []
    for number, label in enumerate(labels):
        if lacking := [name for name, spec in own.items() if spec.is_known and label not in spec.values]:
            raise ValueError(
                f"the run {label!r} (row {(run == number).argmax()}) has no value of {lacking[0]!r}, whose PerRun has "
                f"labels such as {next(iter(own[lacking[0]].values))!r}; add one, or drop the run"
            )
        values = {name: spec.values[label] if spec.is_known else spec.values for name, spec in own.items()}
        key = tuple(value if isinstance(value, float) else id(value) for value in values.values())
        if key not in made:
            made[key] = variety.with_params(**plain, **values) if plain or values else variety
        found.append(made[key])
    return found


class Joint(NamedTuple):
    """What `fit_runs` gives, with a variety and a posterior for each label."""

    labels: list[Any]
    varieties: list[Variety]
    posteriors: list[Posterior]
    noise: Array
    freedom: float
    outcome: Outcome
    is_classical: bool


def fit_runs(
    variety: Variety,
    columns: Sequence[Column],
    data: Readings,
    runs: Any,
    request: tuple[Candidates, Settings],
    n_jobs: int | None,
    tick: Callable[[], object],
) -> Joint:
    candidates, settings = request
    labels, run = read_labels(runs, len(data.columns[0]))
    is_read = np.any([data.is_read(k) for k in range(len(columns))], axis=0)
    if (empty := np.flatnonzero(np.bincount(run, is_read) == 0)).size:
        raise ValueError(f"the run {labels[empty[0]]!r} (row {(run == empty[0]).argmax()}) has no readings; drop it")
    varieties = _varieties(variety, labels, run)
    specs = variety.system.unknowns
    is_shared = np.ones(specs.size, bool)
    for name in per_run(variety).keys() & specs.slices:
        is_shared[specs.slices[name]] = False
    pool = Pool([one.system for one in varieties], columns, data, run, candidates.xi is None)
    joint = Runs(pool, specs, is_shared, settings, n_jobs, tick)
    place, outcome, is_classical = joint.fit(candidates)
    members = place.members
    freedom = joint.freedom(place)
    pool.measure([one.objective for one in members], [one.estimate for one in members], freedom)
    posteriors = [Posterior(one.objective, one.hyper, one.estimate) for one in members]
    for posterior, gain, root, is_lost in zip(posteriors, pool.gains, *joint.roots(place)):
        posterior.pool(pool.variance * gain**2, root / gain, is_lost)
    if outcome.converged and (stuck := [one.outcome for one in members if not one.outcome.converged]):
        outcome = stuck[0]
    noise = pool.noise * [one.unit for one in pool.noises]
    return Joint(labels, varieties, posteriors, noise, freedom, outcome, is_classical)


def check_runs(joint: Joint, is_tuned: bool) -> None:
    """The checks of one fit, on the runs with the most readings and on one whose unknowns are undetermined. Each
    warning is given once."""
    posteriors = sorted(joint.posteriors, key=lambda posterior: -posterior.objective.n)[:CHECKED]
    posteriors += [one for one in joint.posteriors if np.isinf(one.theta_root).any()][:1]
    warned: dict[str, warnings.WarningMessage] = {}
    for posterior in posteriors:
        with report.recording(), warnings.catch_warnings(record=True, action="always") as caught:
            checks.check_scheme(posterior)
            checks.check_unknowns(posterior, checks.Doubts())
            if is_tuned and joint.outcome.converged:
                diagnosis.check_error_bars(posterior)
        label = joint.labels[joint.posteriors.index(posterior)]
        for one in caught or ():
            if warned.setdefault(re.split("[:;]", str(one.message))[0], one) is one:
                report.warn(f"in the run {label!r}, {one.message}", one.category, stacklevel=4)


class RunModels:
    """The fitted `models` by label. Their unknowns are shared, but for those of the `stated` variety's PerRuns."""

    def __init__(self, stated: Variety, models: dict[Any, Any], noise: Array, freedom: float) -> None:
        self.own = [name for name, spec in per_run(stated).items() if not spec.is_known]
        self.specs = stated.system.unknowns
        self.models = models
        self.noise = noise
        self.freedom = freedom
        self.first = next(iter(models.values()))

    def gathered(self, read: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """From a dict by parameter for each model, one with a dict by label for each parameter that is a run's own."""
        each = {label: read(model) for label, model in self.models.items()} if self.own else {}
        shared = read(self.first)
        return shared | {name: {label: found[name] for label, found in each.items()} for name in self.own}

    def entries(self) -> Iterator[tuple[str, Any, int]]:
        """For each unknown number in turn: its name, the label of a run that has it, and its place in that run."""
        for name, part in self.specs.slices.items():
            for label in self.models if name in self.own else [next(iter(self.models))]:
                for k in range(part.start, part.stop):
                    index = label if name in self.own else None if self.specs.is_number[k] else k - part.start
                    yield (name if index is None else f"{name}[{index}]"), label, k

    @functools.cached_property
    def covariance(self) -> Array:
        """In the order of `entries`. Runs are independent but for the first columns of their roots."""
        size = self.specs.size
        entries = list(self.entries())
        _checks.require_memory(8.0 * len(entries) ** 2, "The covariance of all the unknowns", "read params_std_")
        rows = [self.models[label]._fitted.theta_root[k] for _, label, k in entries]
        is_lost = np.array([np.isinf(row).any() for row in rows], bool)
        rows = [np.where(lost, 0, row) for row, lost in zip(rows, is_lost)]
        common = np.array([row[:size] for row in rows]).reshape(len(rows), size)
        covariance = common @ common.T
        by_run: dict[Any, list[int]] = {}
        for place, (_, label, _) in enumerate(entries):
            by_run.setdefault(label, []).append(place)
        for places in by_run.values():
            own = np.array([rows[place][size:] for place in places])
            covariance[np.ix_(places, places)] += own @ own.T
        return covariance + np.diag(np.where(is_lost, math.inf, 0))

    def each(self, runs: Any, points: Points, ask: Callable[[Any, Points], Any]) -> Any:
        """What ask(model, points) gives for the rows of each run, in their order. It may be a pair of arrays."""
        first = next(iter(self.models))
        if runs is None and len(self.models) > 1:
            raise ValueError(f"this model was fitted to runs; say which each row is of, as in runs={first!r}")
        if not count_of(points):
            return ask(self.first, points)
        labels, run = read_labels(first if runs is None else runs, count_of(points))
        by_run = rows_by_run(run)
        order = np.concatenate(by_run)
        parts = []
        for label, rows in zip(labels, by_run):
            if label not in self.models:
                raise ValueError(
                    f"row {rows[0]} is of the run {label!r}, which was not fitted; the labels are like {first!r}"
                )
            parts.append(ask(self.models[label], {axis: x[rows] for axis, x in points.items()}))
        if isinstance(parts[0], tuple):
            return tuple(np.concatenate(half)[order.argsort()] for half in zip(*parts))
        return np.concatenate(parts)[order.argsort()]
