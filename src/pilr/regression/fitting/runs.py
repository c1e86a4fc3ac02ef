"""Several runs: from the user's labels to their varieties, and their checks."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.equation import Unknown
from pilr.inference.data.measurements import Readings
from pilr.inference.diagnostics import checks, diagnosis
from pilr.regression.labels import per_run, read_labels
from pilr.regression.results import SeveralRuns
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


class Labelled(NamedTuple):
    """The runs of some readings: the label that was `given` for each row, the number of each row's `run`, and each
    run's label and variety. A plain fit is one run without labels."""

    given: Any
    run: Array
    labels: list[Any] | None
    varieties: list[Variety]

    @classmethod
    def of(cls, variety: Variety, data: Readings, runs: Any) -> "Labelled":
        if runs is None:
            return cls(None, np.zeros(len(data.columns[0]), int), None, [variety])
        labels, run = read_labels(runs, len(data.columns[0]))
        is_read = np.any([data.is_read(k) for k in range(len(data.columns))], axis=0)
        if (empty := np.flatnonzero(np.bincount(run, is_read) == 0)).size:
            raise ValueError(
                f"the run {labels[empty[0]]!r} (row {(run == empty[0]).argmax()}) has no readings; drop it"
            )
        return cls(runs, run, labels, varieties_of(variety, labels, run))


def check_runs(fitted: SeveralRuns, is_tuned: bool, of_basis: Callable[[Any], str | None] = lambda _: None) -> None:
    """The checks of one fit. Each costs about as much as the fit of a run, so they examine the run with the most
    readings, the one that fits worst, and one whose unknowns are undetermined. Each warning is given once."""
    posteriors = {label: one.posterior for label, one in fitted.runs.items()}
    chosen = [
        max(posteriors, key=lambda label: posteriors[label].objective.n),
        max(posteriors, key=lambda label: posteriors[label].misfit),
        *[label for label, one in posteriors.items() if one.null.size][:1],
    ]
    warned = set()
    for label in dict.fromkeys(chosen):
        with report.recording(), report.collecting() as caught:
            checks.check_scheme(posteriors[label])
            checks.check_unknowns(posteriors[label], checks.Doubts())
            if is_tuned:
                diagnosis.check_error_bars(posteriors[label], of_basis)
        for message, category in caught:
            if (subject := re.split("[:;]", message)[0]) not in warned:
                warned.add(subject)
                report.warn(f"in the run {label!r}, {message}", category)
