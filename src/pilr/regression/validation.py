"""Choosing among candidates by their error on held-out data."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import joblib
import numpy as np

from pilr import _checks
from pilr._types import Array, Seed
from pilr.regression.fitting import Fitter, Settings
from pilr.regression.linear import Choice
from pilr.regression.observations import Data, Observations
from pilr.regression.tuning import Request
from pilr.variety.system import System

Split = tuple[Array, Array]


def splits_of(cv: Any, data: Data, random_state: Seed) -> list[Split]:
    from sklearn.model_selection import KFold, check_cv  # slow to import

    if isinstance(cv, Integral) and random_state is not None:
        cv = KFold(cv, shuffle=True, random_state=int(_checks.generator(random_state).integers(2**31)))
    splits = list(check_cv(cv).split(np.column_stack(list(data.points.values())), data.targets[0]))
    if not splits:
        raise ValueError(
            f"cv={cv!r} gives no splits; pass a number of folds, a splitter, or a list of (train, test) indices"
        )
    return splits


def _errors(
    system: System, data: Data, split: Split, request: Request, choices: Sequence[Choice], settings: Settings
) -> list[float]:
    train, test = (Observations.of(system.basis, data.take(rows)) for rows in split)
    fitter = Fitter(system, train, settings)
    frame = fitter.frame(request)
    fits = (fitter.within_radius(fitter.given(frame, choice, validation=test)) for choice in choices)
    return [float(test.misfits(fit.posterior.point.w) @ frame.field_scales**-2) for fit in fits]


def validation_errors(
    system: System,
    data: Data,
    splits: Sequence[Split],
    request: Request,
    choices: Sequence[Choice],
    settings: Settings,
    n_jobs: int | None,
    tick: Callable[[], object],
) -> Array:
    """The mean squared error of each choice, averaged over the splits."""
    parts = min(-(-joblib.effective_n_jobs(n_jobs) // len(splits)), len(choices))
    cuts = [len(choices) * k // parts for k in range(parts + 1)]
    tasks = [
        joblib.delayed(_errors)(system, data, split, request, choices[a:b], settings)
        for split in splits
        for a, b in itertools.pairwise(cuts)
    ]
    errors = []
    for found in joblib.Parallel(n_jobs, return_as="generator")(tasks):
        errors += found
        tick()
    return np.nan_to_num(np.reshape(errors, (len(splits), -1)), nan=np.inf).mean(axis=0)
