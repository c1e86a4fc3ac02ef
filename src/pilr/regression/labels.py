"""The labels of runs, and the parameters that differ by label."""

from typing import Any

import numpy as np

from pilr._types import Array
from pilr.equation import PerRun
from pilr.equation.perrun import label_of
from pilr.variety import Variety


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


def shared_entries(variety: Variety) -> Array:
    """For each entry of theta, whether all the runs have the same one."""
    specs = variety.system.unknowns
    is_shared = np.ones(specs.size, bool)
    for name in per_run(variety).keys() & specs.slices:
        is_shared[specs.slices[name]] = False
    return is_shared
