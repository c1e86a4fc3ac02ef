"""The user's X, y and sample_weight, checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.bases.points import count_of
from pilr.inference.measurements import Readings
from pilr.variety import Variety


def read_targets(y: Any, fields: tuple[str, ...], n: int) -> list[Array]:
    """One vector for each field, with NaN where it was not observed."""
    if y is None:
        raise ValueError("PILR requires y to be passed, but the target y is None")
    labels = list(y) if isinstance(y, Mapping) else list(getattr(y, "columns", ()))
    found = {label.strip("\ufeff \t"): label for label in labels if isinstance(label, str)}
    if getattr(y, "name", None) in fields and not labels:
        found = {y.name: y.name}
        y = {y.name: y}
    if found and (isinstance(y, Mapping) or len(fields) > 1 or len(labels) > 1):
        if (stray := [name for name in found if name not in fields]) and not set(fields) <= set(found):
            raise ValueError(
                f"y has the column {stray[0]!r}, which is no field; name its columns after {', '.join(fields)}"
            )
        columns = [
            _checks.real_array(y[found[f]], f"y[{f!r}]", allow_nan=True) if f in found else np.full(n, np.nan)
            for f in fields
        ]
    else:
        array = _checks.real_array(y, "y", allow_nan=True)
        if array.shape[1:] != (len(fields),) and not (array.ndim == len(fields) == 1):
            raise ValueError(
                f"y has shape {array.shape}; give it one column for each of the fields ({', '.join(fields)}), "
                "with NaN where a field was not observed"
            )
        columns = [array] if array.ndim == 1 else list(array.T)
    if wrong := [column.shape for column in columns if column.shape != (n,)]:
        raise ValueError(f"X has {n} rows and y has the shape {wrong[0]}; give one value for each row")
    return columns


def read_weights(sample_weight: Any, n: int) -> Array | None:
    if sample_weight is None:
        return None
    weights = _checks.real_array(sample_weight, "sample_weight")
    if weights.shape not in ((), (n,)) or weights.min(initial=0) < 0:
        raise ValueError(
            f"sample_weight must be {n} numbers, none negative, got shape {weights.shape}, least "
            f"{weights.min(initial=0):g}"
        )
    return np.broadcast_to(weights, n)


def read(variety: Variety, X: Any, y: Any, sample_weight: Any) -> Readings:
    points = variety.basis.read(X)
    n = count_of(points)
    return Readings(points, read_targets(y, variety.fields, n), read_weights(sample_weight, n))
