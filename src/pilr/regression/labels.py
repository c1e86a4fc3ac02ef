"""The labels of runs, and the parameters that differ by label."""

from collections.abc import Collection
from typing import Any

import numpy as np

from pilr import _tables
from pilr._types import Array
from pilr.equation import PerRun
from pilr.equation.perrun import label_of
from pilr.inference.data.measurements import Readings
from pilr.regression.reading import stand_ins
from pilr.variety import Variety


def per_run(variety: Variety) -> dict[str, PerRun]:
    return {name: value for name, value in variety.equation.params.items() if isinstance(value, PerRun)}


def labels_by_row(runs: Any, n: int, known: Collection[Any] = ()) -> Array:
    """One label serves all rows. A tuple is one label if it is `known`, or does not have an entry for each row."""
    if (table := _tables.table_of(runs)) is not None and len(table.columns) == 1:
        runs = table.columns[0]
    if isinstance(runs, tuple) and (len(runs) != n or label_of(runs) in list(known)):
        runs = [runs] * n
    elif isinstance(runs, str | bytes | frozenset) or not hasattr(runs, "__len__") or getattr(runs, "ndim", 1) == 0:
        runs = [runs[()] if isinstance(runs, np.ndarray) else runs] * n
    elif getattr(runs, "shape", None) == (n, 1):
        runs = np.asarray(runs)[:, 0]
    shape = getattr(runs, "shape", (len(runs),))
    if shape != (n,):
        raise ValueError(f"X has {n} rows and runs has the shape {shape}; give one label for each row")
    is_plain = isinstance(runs, np.ndarray) and runs.dtype.kind in "biufU"
    return runs.astype(object) if is_plain else np.fromiter(map(_unwrapped, runs), object, n)


def _unwrapped(label: Any) -> Any:
    """A column of labels may come as lists of one."""
    return label_of(label[0] if isinstance(label, list) and len(label) == 1 else label)


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    return label is None or not (isinstance(is_itself := label == label, bool | np.bool_) and is_itself)


def labels_of_readings(runs: Any, data: Readings) -> Array:
    """By row. One that has no reading needs no label."""
    labels = labels_by_row(runs, len(data.columns[0]))
    is_read = np.any([data.is_read(k) for k in range(len(data.columns))], axis=0)
    blank = [row for row in np.flatnonzero(~is_read) if _is_missing(labels[row])]
    labels[blank] = labels[stand_ins(is_read)[blank]] if blank else []
    return labels


def read_labels(runs: Any, n: int, known: Collection[Any] = ()) -> tuple[list[Any], Array]:
    """The distinct labels in the order of their first rows, and the number of each row's."""
    given = labels_by_row(runs, n, known)
    numbers: dict[Any, int] = {}
    try:
        run = np.array([numbers.setdefault(label, len(numbers)) for label in given], int)
    except TypeError as error:
        raise ValueError(f"the label of a run must be like a number, a name, a date or a tuple: {error}") from None
    for label, number in numbers.items():
        if _is_missing(label):
            raise ValueError(f"row {(run == number).argmax()} of runs is {label}; give every row the label of its run")
    return list(numbers), run


def shared_entries(variety: Variety) -> Array:
    """For each entry of theta, whether all the runs have the same one."""
    specs = variety.system.unknowns
    is_shared = np.ones(specs.size, bool)
    for name in per_run(variety).keys() & specs.slices:
        is_shared[specs.slices[name]] = False
    return is_shared
