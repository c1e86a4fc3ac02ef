"""Fitting and checking several runs, from the user's labels."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.equation import Unknown
from pilr.inference.data.measurements import Column, Readings
from pilr.inference.diagnostics import checks, diagnosis
from pilr.inference.fullspace.fitting import Settings
from pilr.inference.fullspace.pooling import Pool
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.resolution import too_few_functions
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.tuning import Candidates
from pilr.linalg.newton import Outcome
from pilr.regression import warm
from pilr.regression.labels import per_run, read_labels, shared_entries
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.variety import Variety


def varieties_of(variety: Variety, labels: Sequence[Any], run: Array) -> list[Variety]:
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


def labelled(data: Readings, runs: Any) -> tuple[list[Any], Array]:
    """The labels, and the number of each row's run."""
    labels, run = read_labels(runs, len(data.columns[0]))
    is_read = np.any([data.is_read(k) for k in range(len(data.columns))], axis=0)
    if (empty := np.flatnonzero(np.bincount(run, is_read) == 0)).size:
        raise ValueError(f"the run {labels[empty[0]]!r} (row {(run == empty[0]).argmax()}) has no readings; drop it")
    return labels, run


def fit_runs(
    variety: Variety,
    columns: Sequence[Column],
    data: Readings,
    runs: Any,
    request: tuple[Candidates, Settings],
    n_jobs: int | None,
    tick: Callable[[], object],
    last: Result | None = None,
) -> tuple[SeveralRuns, Outcome]:
    candidates, settings = request
    labels, run = labelled(data, runs)
    varieties = varieties_of(variety, labels, run)
    pool = Pool([one.system for one in varieties], columns, data, run, candidates.xi is None, not candidates.is_exact)
    joint = Runs(pool, variety.system.unknowns, shared_entries(variety), settings, n_jobs, tick)
    place, outcome, is_classical = joint.fit(candidates, warm.estimates(last, variety.system, labels))
    members = place.members
    freedom = joint.freedom(place)
    pool.measure([one.objective for one in members], [one.estimate for one in members], freedom)
    posteriors = [FullPosterior(one.objective, one.hyper, one.estimate) for one in members]
    for posterior, gain, root, is_lost, null in zip(posteriors, pool.gains, *joint.roots(place)):
        posterior.pool(pool.variance * gain**2, root / gain, is_lost, null)
    if outcome.converged and (stuck := [one.outcome for one in members if not one.outcome.converged]):
        outcome = stuck[0]
    noise = pool.noise * [one.unit for one in pool.noises]
    fits = {
        label: OneRun(own, columns, posterior, 0.0 if is_classical else posterior.hyper.xi)
        for label, own, posterior in zip(labels, varieties, posteriors)
    }
    return SeveralRuns(variety, fits, noise, freedom), outcome


def check_runs(fitted: SeveralRuns, is_tuned: bool) -> None:
    """The checks of one fit. Each costs about as much as the fit of a run, so they examine the run with the most
    readings, the one that fits worst, and one whose unknowns are undetermined. Each warning is given once."""
    posteriors = {label: one.posterior for label, one in fitted.runs.items()}
    chosen = [
        max(posteriors, key=lambda label: posteriors[label].objective.n),
        max(posteriors, key=lambda label: posteriors[label].misfit),
        *[label for label, one in posteriors.items() if np.isinf(one.theta_root).any()][:1],
    ]
    warned = set()
    for label in dict.fromkeys(chosen):
        with report.recording(), report.collecting() as caught:
            checks.check_scheme(posteriors[label])
            checks.check_unknowns(posteriors[label], checks.Doubts())
            if is_tuned:
                diagnosis.check_error_bars(
                    posteriors[label], lambda one: too_few_functions(one) if isinstance(one, FullPosterior) else None
                )
        for message, category in caught:
            if (subject := re.split("[:;]", message)[0]) not in warned:
                warned.add(subject)
                report.warn(f"in the run {label!r}, {message}", category)
