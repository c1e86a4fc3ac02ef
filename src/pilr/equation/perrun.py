"""A parameter that differs from run to run."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np

from pilr.equation.dates import date_of


def label_of(value: Any) -> Any:
    """A run's label as the plain Python value that equals it, if there is one."""
    if type(value) in (int, str, float):
        return value
    if isinstance(value, tuple):
        return tuple(map(label_of, value))
    if hasattr(value, "as_py"):  # a scalar of Arrow
        return label_of(value.as_py())
    if isinstance(value, np.datetime64 | np.timedelta64):
        coarse = value.astype(f"{value.dtype.kind}8[us]")  # Python has no finer unit
        return (coarse.item() if coarse == value else value) if isinstance(value.item(), int) else value.item()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, datetime) and not getattr(value, "nanosecond", 0):
        return date_of(value)
    return value.to_pytimedelta() if hasattr(value, "to_pytimedelta") and not value.nanoseconds else value


class PerRun:
    """A parameter with a known value for each run, given as a dict or a Series by label; or an Unknown, of which each
    run has its own. Outside a fit with runs, it stands for its first value, or for that Unknown.

    >>> PerRun({"a": 4.0, "b": 5.5})
    PerRun(2 values)
    """

    def __init__(self, values: Any) -> None:
        if hasattr(values, "items"):
            pairs = [(label_of(label), value) for label, value in values.items()]
            values = dict(pairs)
            if not pairs or len(values) < len(pairs):
                raise ValueError("PerRun needs one value for each run, and got none, or several for one label")
        elif not hasattr(values, "std") or not hasattr(values, "start"):
            raise ValueError(f"PerRun takes a dict of values by the label of each run, or an Unknown, got {values!r}")
        self.values = values

    @property
    def is_known(self) -> bool:
        return isinstance(self.values, Mapping)

    @property
    def first(self) -> Any:
        return next(iter(self.values.values())) if self.is_known else self.values

    def __repr__(self) -> str:
        return f"PerRun({len(self.values)} values)" if self.is_known else f"PerRun({self.values!r})"
