"""The data as rows of a least-squares problem, and the units in which it is solved."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array, Matrix
from pilr.bases import Basis
from pilr.bases.base import stack
from pilr.bases.points import Points, as_matrix, count_of
from pilr.linalg.dense import compress_rows
from pilr.linalg.matrices import block_diagonal

#: How many observations of each field are kept to look for structure in the residuals.
_WITNESSES = 2000


def read_targets(y: Any, fields: tuple[str, ...], n: int) -> list[Array]:
    """One vector for each field, with NaN where it was not observed."""
    if y is None:
        raise ValueError("PILR requires y to be passed, but the target y is None")
    labels = list(y) if isinstance(y, Mapping) else list(getattr(y, "columns", ()))
    found = {label.strip("\ufeff \t"): label for label in labels if isinstance(label, str)}
    if getattr(y, "name", None) in fields and not labels:
        y, found = {y.name: y}, {y.name: y.name}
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


class Data(NamedTuple):
    """Checked input."""

    points: Points
    targets: list[Array]
    weights: Array | None

    def take(self, rows: Any) -> "Data":
        weights = None if self.weights is None else self.weights[rows]
        return Data({axis: x[rows] for axis, x in self.points.items()}, [y[rows] for y in self.targets], weights)

    def of_field(self, field: int) -> "Data":
        """The rows at which one field was observed."""
        seen = ~np.isnan(self.targets[field])
        seen &= True if self.weights is None else self.weights > 0
        own = self._replace(targets=[self.targets[field]])
        return own if seen.all() else own.take(seen)


class Observed(NamedTuple):
    """|design @ w - values|^2 is one field's part of the weighted mean squared error."""

    design: Matrix
    values: Array
    n: int
    mean: float
    spread: float
    share: float  # of the total weight


def _observe(basis: Basis, data: Data, total: float) -> Observed:
    (y,), n = data.targets, len(data.targets[0])
    if not n:
        return Observed(
            sp.csr_array((0, basis.size)) if basis.is_local else np.empty((0, basis.size)), y, 0, 0.0, 0.0, 0.0
        )

    def factors(part: Data) -> Array:
        return np.full(len(part.targets[0]), total**-0.5) if part.weights is None else np.sqrt(part.weights / total)

    def piece(a: int, b: int) -> Array:
        part, rows = data.take(slice(a, b)), np.empty((b - a, basis.size + 1))
        basis.combine(part.points, [({}, weights := factors(part))], rows, 0)
        rows[:, -1] = weights * part.targets[0]
        return rows

    share, mean = (n, y.mean()) if data.weights is None else (data.weights.sum(), np.average(y, weights=data.weights))
    if not basis.is_local and n > 2 * basis.size + 100:  # the last row of R keeps what no w can fit
        _checks.require_memory(160.0 * basis.size**2, "The dense route", "use a Grid or a BSpline")
        R = compress_rows(piece, n, basis.size + 1)
        design, values = np.ascontiguousarray(R[:, :-1]), R[:, -1].copy()
    else:
        _checks.require_memory(
            0 if basis.is_local else 16.0 * n * basis.size, "The design matrix", "use a Grid or a BSpline"
        )
        design, values = as_matrix(basis.table(data.points, {}), factors(data)), y * factors(data)
    deviations = (y - mean) if data.weights is None else (y - mean) * np.sqrt(data.weights)
    return Observed(
        design,
        values,
        n,
        float(mean),
        float(scipy.linalg.norm(deviations, check_finite=False)) / math.sqrt(share),
        share / total,
    )


class Observations:
    def __init__(self, basis: Basis, fields: list[Observed], witnesses: list[Data]) -> None:
        self.basis, self.fields, self.witnesses = basis, fields, witnesses
        self.n = sum(field.n for field in fields)

    @classmethod
    def of(cls, basis: Basis, data: Data) -> "Observations":
        parts = [data.of_field(k) for k in range(len(data.targets))]
        total = sum(count_of(part.points) if part.weights is None else part.weights.sum() for part in parts)
        if not total:
            raise ValueError("there are no observations: X is empty, or every y is NaN, or every sample_weight is zero")
        witnesses = [part.take(slice(None, None, len(part.targets[0]) // _WITNESSES + 1)) for part in parts]
        return cls(basis, [_observe(basis, part, total) for part in parts], witnesses)

    def misfits(self, w: Array) -> Array:
        """Each field's part of the mean squared error."""
        return np.array(
            [np.sum((f.design @ x - f.values) ** 2) for f, x in zip(self.fields, w.reshape(len(self.fields), -1))]
        )

    def has_structure(self, w: Array) -> bool:
        """Whether the residuals of near neighbours correlate by 0.2, and by 1.5 standard errors, in some field."""
        from scipy.spatial import KDTree  # slow to import

        for part, own in zip(self.witnesses, w.reshape(len(self.fields), -1)):
            if len(part.targets[0]) < 8:
                continue
            residuals = part.targets[0] - as_matrix(self.basis.table(part.points, {})) @ own
            residuals *= (1 if part.weights is None else np.sqrt(part.weights)) / (np.abs(residuals).max() or 1)
            places = np.column_stack(
                [(part.points[axis] - low) / (high - low) for axis, (low, high) in self.basis.domain.items()]
            )
            near = KDTree(places).query(places.round(12), 3)[1]
            pairs = np.unique(np.sort(np.column_stack([np.repeat(np.arange(len(near)), 3), near.ravel()])), axis=0)
            products = residuals[pairs[pairs[:, 0] != pairs[:, 1]]].prod(axis=1)
            if products.mean() > 0.2 * np.mean(residuals**2) and products.sum() > 1.5 * np.linalg.norm(products):
                return True
        return False


class Frame:
    """The unknown is v, with w = offset + scale * v in each field. Each field's misfit counts `trust` times over."""

    def __init__(
        self,
        observations: Observations,
        offset: Array | None = None,
        scales: Array | None = None,
        trust: Array | None = None,
    ) -> None:
        self.observations, self.offset, self.scales = observations, offset, scales
        fields, size = observations.fields, observations.basis.size
        self.trust = np.ones(len(fields)) if trust is None else trust
        offsets = np.zeros((len(fields), 0)) if offset is None else offset.reshape(len(fields), size)
        sides = [f.values if offset is None else f.values - f.design @ own for f, own in zip(fields, offsets)]
        self.y = np.concatenate([side * factor for side, factor in zip(sides, self.trust / self.field_scales)])
        designs = [f.design if trust is None else f.design * factor for f, factor in zip(fields, self.trust)]
        self.design = block_diagonal(designs)

    @property
    def field_scales(self) -> Array:
        return np.ones(len(self.observations.fields)) if self.scales is None else self.scales

    @functools.cached_property
    def size(self) -> float:
        """The typical variation of v."""
        first = next(k for k, field in enumerate(self.observations.fields) if field.n)
        return typical_size(self.observations.fields[first]) / self.field_scales[first]

    def with_ridge(self, weight: float) -> "Frame":
        """The same, with rows that add weight * |w|^2 to the objective."""
        other, scales = copy.copy(self), self.stretch(np.full(self.design.shape[1], math.sqrt(weight)))
        other.design = stack([self.design, sp.diags_array(scales, format="csr")])
        other.y = np.concatenate([self.y, -math.sqrt(weight) * self.to_w(0 * scales)])
        return other

    def thinned(self, rows: int) -> "Frame":
        """The same, with a random sample of the rows. They keep their weights, so xi keeps its meaning."""
        other, kept = copy.copy(self), np.sort(np.random.default_rng(0).choice(len(self.y), rows, replace=False))
        other.design, other.y = self.design[kept], self.y[kept]
        return other

    def stretch(self, v: Array) -> Array:
        return v if self.scales is None else v * np.repeat(self.scales, self.observations.basis.size)

    def shrink(self, w: Array) -> Array:
        return w if self.scales is None else w / np.repeat(self.scales, self.observations.basis.size)

    def to_w(self, v: Array) -> Array:
        return self.stretch(v) if self.offset is None else self.stretch(v) + self.offset

    def to_v(self, w: Array) -> Array:
        return self.shrink(w if self.offset is None else w - self.offset)


def typical_size(field: Observed) -> float:
    return field.spread if field.spread > 1e-12 * abs(field.mean) else abs(field.mean) or 1.0
