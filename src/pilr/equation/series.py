"""A pandas Series as a parameter, held without pandas until the axes are known."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.equation import syntax
from pilr.equation.dates import Dates, dates_of


@dataclass(frozen=True, eq=False)
class Series:
    """`values` over an `index` of numbers or dates, whose name is `along`.

    An index that is neither is None, and the `flaw` says why. That is an error only if it is to be interpolated.
    """

    along: str | None
    index: Array | Dates | None
    values: Array
    flaw: str | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Series({len(self)} values{'' if self.along is None else f' along {self.along}'})"


def series_of(given: Any, values: Array, name: str) -> Series | None:
    """A copy of the parameter `given`, if it is a pandas Series whose index has a name or holds dates."""
    index = getattr(given, "index", None)
    if values.ndim != 1 or index is None or not hasattr(index, "name"):
        return None
    along = syntax.canonical(index.name.strip("\ufeff \t")) if isinstance(index.name, str) else None
    if along is None and index.dtype.kind != "M":
        return None
    what = f"the index of {name!r}"
    try:
        dates = dates_of(index, what, are_expected=True)
        return Series(along, _checks.real_array(index, what).copy() if dates is None else dates, values)
    except ValueError as error:
        return Series(along, None, values, str(error))
