"""A pandas Series as a parameter, held without pandas until the axes are known."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.equation import syntax
from pilr.equation.dates import Dates, dates_of, has_dates


@dataclass(frozen=True, eq=False)
class Series:
    """`values` over an `index` of numbers or dates, whose name is `along`. Durations are seconds, and `is_elapsed`.

    An index that is none of those is None, and the `flaw` says why. That is an error only if it is to be interpolated.
    """

    along: str | None
    index: Array | Dates | None
    values: Array
    flaw: str | None = None
    is_elapsed: bool = False
    #: Whether the index is meant as dates or durations, though it may be flawed.
    is_timed: bool = False

    def coordinates(self, name: str, axis: str, origin: datetime | None) -> Array:
        """The index, on an axis with this origin."""
        what = f"the index of {name!r}"
        if self.index is None:
            raise ValueError(self.flaw)
        if self.is_elapsed and origin is None:
            raise ValueError(
                f"{what} holds durations, but the axis {axis} has no dates, and so no unit of time; convert them to "
                f"its numbers, as in {name}.set_axis({name}.index / np.timedelta64(1, 'h'))"
            )
        return self.index.seconds(origin, what, axis) if isinstance(self.index, Dates) else self.index

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Series({len(self)} values{'' if self.along is None else f' along {self.along}'})"


def series_of(given: Any, values: Array, name: str) -> Series | None:
    """A copy of the parameter `given`, if it is a pandas Series whose index has a name, or holds dates or durations."""
    index = getattr(given, "index", None)
    if values.ndim != 1 or index is None or not hasattr(index, "name"):
        return None
    along = syntax.canonical(index.name.strip("\ufeff \t")) if isinstance(index.name, str) else None
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index  # a period stands for its start
    is_elapsed = index.dtype.kind == "m"
    is_timed = is_elapsed or index.dtype.kind == "M" or (index.dtype.kind == "O" and has_dates(index))
    if along is None and not is_timed:
        return None
    what = f"the index of {name!r}"
    try:
        index = np.asarray(index) / np.timedelta64(1, "s") if is_elapsed else index
        dates = dates_of(index, what, are_expected=True)
        knots = _checks.real_array(index, what).copy() if dates is None else dates
        return Series(along, knots, values, None, is_elapsed, is_timed)
    except ValueError as error:
        return Series(along, None, values, str(error), is_elapsed, is_timed)
