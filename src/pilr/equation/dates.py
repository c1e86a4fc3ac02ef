"""Dates, from a table, NumPy, the standard library or ISO text, as seconds from an origin.

They are read to the microsecond. pandas is known only by the attributes of its objects, so it stays optional.
"""

import datetime as dt
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pilr import _checks, _tables
from pilr._types import Array

#: Text is a date only with its hyphens, since "20240301" is also a number.
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH = dt.datetime(1970, 1, 1)
_TICK = dt.timedelta(microseconds=1)
_TICKS_PER_SECOND = 10**6
_ZONE_REMEDY = "give all of them a time zone, as with tz_localize('UTC'), or none"


def date_of(value: Any) -> dt.datetime | None:
    """One date as a plain datetime; None for anything else, NaT included.

    A time zone becomes its fixed offset from UTC, so that adding seconds is right across a change of the clocks.
    """
    if hasattr(value, "as_py"):  # a scalar of Arrow
        value = value.as_py()
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]").item()
    elif isinstance(value, str) and _ISO.match(text := value.strip()):
        try:
            value = dt.datetime.fromisoformat(text)
        except ValueError:
            return None
    if not isinstance(value, dt.date) or value != value:
        return None
    if not isinstance(value, dt.datetime):
        return dt.datetime(value.year, value.month, value.day)
    zone = None if (offset := value.utcoffset()) is None else dt.timezone(offset)
    return dt.datetime(
        value.year, value.month, value.day, value.hour, value.minute, value.second, value.microsecond, zone
    )


def is_date(value: Any) -> bool:
    """Whether `value` is meant as a date, though it may be NaT or a day that does not exist."""
    value = value.as_py() if hasattr(value, "as_py") else value
    return isinstance(value, dt.date | np.datetime64) or (isinstance(value, str) and bool(_ISO.match(value.strip())))


def has_dates(values: Any) -> bool:
    """Whether any of the values is meant as a date."""
    try:
        array = np.asarray(values)
    except ValueError:  # it is ragged, which the reader of numbers reports
        return False
    return array.dtype.kind in "MOUT" and any(map(is_date, array.flat))


def date(value: Any, name: str) -> dt.datetime:
    """`value`, which must be a date, as `date_of` gives it."""
    if (found := date_of(value)) is None:
        raise ValueError(f"{name} must be a date such as '2024-03-01 12:00', got {value!r}")
    return found


def _ticks(moment: dt.datetime) -> int:
    return (moment - (_EPOCH if moment.tzinfo is None else _EPOCH.replace(tzinfo=dt.UTC))) // _TICK


@dataclass(frozen=True, eq=False)
class Dates:
    """An array of dates, as `microseconds` from the start of 1970: in UTC if it `is_zoned`, else by the clock."""

    microseconds: Array
    is_zoned: bool

    def seconds(self, origin: dt.datetime | None, name: str, axis: str) -> Array:
        """The coordinates on an axis with this origin."""
        if origin is None:
            raise ValueError(
                f"{name} holds dates, but the axis {axis} has none; give it some, as in Axis(first_date, last_date, "
                "steps), or convert them to numbers, as in (t - t.min()) / np.timedelta64(1, 's')"
            )
        if self.is_zoned != (origin.tzinfo is not None) and self.microseconds.size:
            raise ValueError(
                f"{name} has {'a' if self.is_zoned else 'no'} time zone, but {axis} starts at {origin}, which has "
                f"{'none' if self.is_zoned else 'one'}; {_ZONE_REMEDY}"
            )
        return (self.microseconds - _ticks(origin)) / _TICKS_PER_SECOND


def _from_items(items: Array, name: str) -> Dates:
    flat = items.ravel().tolist()
    moments = [moment for item in flat if (moment := date_of(item)) is not None]
    if len(moments) < len(flat):
        row = next(k for k, item in enumerate(flat) if date_of(item) is None)
        raise ValueError(
            f"{len(flat) - len(moments)} of {len(flat)} rows of {name} are missing or are not dates (first: row {row}, "
            f"{flat[row]!r}); drop them, write them like '2024-03-01 12:00', or parse them with pd.to_datetime"
        )
    zoned = [moment.tzinfo is not None for moment in moments]
    if (not zoned[0]) in zoned:
        row = zoned.index(not zoned[0])
        raise ValueError(
            f"{name} mixes dates that have a time zone with dates that have none (row 0 is {moments[0]}, and row {row} "
            f"is {moments[row]}); {_ZONE_REMEDY}"
        )
    return Dates(np.array([_ticks(moment) for moment in moments], np.int64).reshape(items.shape), zoned[0])


def _is_other_text(item: Any) -> bool:
    """Whether it is text that is no number."""
    if isinstance(item, str):
        try:
            float(item)
        except ValueError:
            return True
    return False


def dates_of(values: Any, name: str, are_expected: bool = False) -> Dates | None:
    """The values, if any is a date; then all must be. Where dates `are_expected`, text must be dates or numbers."""
    is_zoned = (zoned := _tables.in_utc(values)) is not None
    try:
        array = np.asarray(values) if zoned is None else zoned
    except ValueError:  # it is ragged, which the reader of numbers reports
        return None
    if array.dtype.kind == "M":
        if (rows := np.flatnonzero(np.isnat(array) | np.ma.getmask(values))).size:
            raise ValueError(
                f"{rows.size} of {array.size} dates in {name} are missing (first: row {rows[0]} is NaT); drop them"
            )
        return Dates(array.astype("M8[us]").astype(np.int64), is_zoned)
    if array.dtype.kind in "OUT" and any(is_date(x) or (are_expected and _is_other_text(x)) for x in array.flat):
        return _from_items(array, name)
    return None


def coordinates(values: Any, name: str, axis: str, origin: dt.datetime | None) -> Array:
    """Numbers as they are, and dates as seconds from the axis's origin."""
    found = dates_of(values, name, are_expected=origin is not None)
    return _checks.real_array(values, name) if found is None else found.seconds(origin, name, axis)


def shown(x: float, origin: dt.datetime | None) -> str:
    """A coordinate for a message: its date, if the axis has dates and the calendar reaches it."""
    try:
        return f"{x:.10g}" if origin is None else str(origin + dt.timedelta(seconds=float(x)))
    except OverflowError:
        return f"{x:.10g} s"
