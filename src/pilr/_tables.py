"""Tables with named columns: dicts, structured arrays, and those of pandas, Polars and Arrow, which narwhals reads."""

import sys
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pilr._types import Array


def name_of(label: Any) -> str | None:
    """A column's name, without stray blanks, and spelt as equations are. Under a header of several rows, as of names
    and units, it is the first."""
    label = label[0] if isinstance(label, tuple) and label else label
    return unicodedata.normalize("NFKC", label).strip("\ufeff \t") if isinstance(label, str) else None


def is_labelled(value: Any) -> bool:
    """Whether it is a DataArray or a Dataset of xarray."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(value, xarray.DataArray | xarray.Dataset)


def _wrapped(value: Any) -> Any:
    """As a DataFrame or a Series of narwhals, if it is one of any library's."""
    if isinstance(value, np.ndarray | Mapping | list | tuple | float | int | str):
        return value
    import narwhals  # not for plain arrays, since it takes longer to import than a small fit does

    if (arrow := sys.modules.get("pyarrow")) is not None and isinstance(value, arrow.Array | arrow.RecordBatch):
        value = arrow.chunked_array([value]) if isinstance(value, arrow.Array) else arrow.table(value)
    if narwhals.dependencies.is_pandas_dataframe(value):  # narwhals refuses repeated names, even of unused columns
        return value
    value = narwhals.from_native(value, allow_series=True, pass_through=True)
    return value.collect() if isinstance(value, narwhals.LazyFrame) else value


def _is_narwhals(value: Any, kind: str) -> bool:
    return "narwhals" in sys.modules and isinstance(value, getattr(sys.modules["narwhals"], kind))


class Table(NamedTuple):
    """The `labels` and the `columns`, in their order. Each column is an array, or a Series of any library."""

    labels: list[Any]
    columns: list[Any]

    @property
    def names(self) -> list[str]:
        return [name for name in map(name_of, self.labels) if name is not None]

    def column(self, name: str, what: str) -> Any:
        found = [column for label, column in zip(self.labels, self.columns) if name_of(label) == name]
        if len(found) > 1:
            raise ValueError(f"{what} has {len(found)} columns named {name!r}; drop or rename all but one")
        return found[0]


def table_of(value: Any) -> Table | None:
    """None unless some column has a name."""
    if isinstance(value, Table):
        return value
    value = _wrapped(value)
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, np.ndarray):
        pairs = ((name, value[name]) for name in value.dtype.names or ())
    elif _is_narwhals(value, "DataFrame"):
        pairs = ((column.name, column.to_native()) for column in value.iter_columns())
    elif isinstance(value, Mapping) or hasattr(type(value), "columns"):
        pairs = () if hasattr(type(value), "toarray") else value.items()  # a sparse DOK array is a dict too
    listed = list(pairs)
    table = Table([label for label, _ in listed], [column for _, column in listed])
    return table if table.names else None


def series_name(value: Any) -> str | None:
    """That of a Series."""
    return name_of(series.name) if _is_narwhals(series := _wrapped(value), "Series") else None


def in_utc(value: Any) -> Array | None:
    """A Series or an index of dates with a time zone, as datetime64 in UTC; None for anything else."""
    series = _wrapped(value)
    if _is_narwhals(series, "Series"):
        is_zoned = getattr(series.dtype, "time_zone", None) is not None
        return series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy() if is_zoned else None
    dtype: Any = getattr(value, "dtype", None)
    return None if getattr(dtype, "tz", None) is None else np.asarray(value, dtype.base)


def taken(value: Any, rows: Array) -> Any:
    """These rows of a table, a Series or an array that has as many. Anything else is left to its reader."""
    if (table := table_of(value)) is not None:
        return table._replace(columns=[taken(column, rows) for column in table.columns])
    value = _wrapped(value)
    try:
        value = value if _is_narwhals(value, "Series") or in_utc(value) is not None else np.asanyarray(value)
    except ValueError:  # it is ragged
        return value
    return value[rows] if value.shape[:1] == rows.shape else value
