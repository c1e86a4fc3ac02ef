"""Measurements: a term that predicts some readings, the readings, and their noise."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks
from pilr._types import TINY, Array
from pilr.bases import Basis
from pilr.bases.points import Local, Points, as_matrix, count_of
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm, Term
from pilr.discrete.terms.observed import Quantity, field_of, term_of
from pilr.discrete.terms.quantities import FieldRows, PointValues
from pilr.inference.data.cells import by_cells
from pilr.inference.data.noise import ADAPTIVE, Adaptive, Gaussian, Noise
from pilr.linalg.streaming import compress_rows

#: About this many readings of each measurement are enough to find structure in its residuals.
WITNESSES = 2000
#: On a global basis, readings are streamed into a triangle once there are twice the functions, and this many more.
STREAMED = 100
#: Streaming holds about this many arrays of the triangle's size.
STREAM_COPIES = 20
#: A measurement needs this many readings to show its own size.
LEAST_READINGS = 5
#: Readings whose spread is under this share of their mean are constant but for rounding.
CONSTANT = 1e-12


class Column(NamedTuple):
    """What one column of y measures, and the name of its noise."""

    name: str
    quantity: Quantity
    noise: str
    std: float = 0.0  # of a reading of weight 1, if it is known


class Readings(NamedTuple):
    """Checked input: a vector of `columns` for each quantity, with NaN where it was not read."""

    points: Points
    columns: list[Array]
    weights: Array | None

    def take(self, rows: Any) -> "Readings":
        weights = None if self.weights is None else self.weights[rows]
        return Readings({axis: x[rows] for axis, x in self.points.items()}, [y[rows] for y in self.columns], weights)

    def is_read(self, column: int) -> Array:
        return ~np.isnan(self.columns[column]) & (True if self.weights is None else self.weights > 0)

    def of_column(self, column: int) -> "Readings":
        """The rows at which one quantity was read."""
        seen = self.is_read(column)
        own = self._replace(columns=[self.columns[column]])
        return own if seen.all() else own.take(seen)

    @property
    def weight(self) -> float:
        return count_of(self.points) if self.weights is None else float(self.weights.sum())

    def factors(self, total: float) -> Array:
        """For each row, the root of its share of the `total` weight."""
        return np.full(count_of(self.points), total**-0.5) if self.weights is None else np.sqrt(self.weights / total)


def unevenness_of(weights: Array | None) -> float:
    """As in a Summary."""
    return 0.0 if weights is None or not len(weights) else -float(np.log(weights / weights.mean() + TINY).mean())


class Summary(NamedTuple):
    """Of the readings of one measurement. The mean and the spread are weighted."""

    n: int
    mean: float
    spread: float
    share: float  # of the weight of all measurements
    unevenness: float = 0.0  # the logarithm of the weights' mean, less the mean of their logarithms

    @classmethod
    def of(cls, readings: Readings, total: float) -> "Summary":
        (y,) = readings.columns
        if not len(y):
            return cls(0, 0.0, 0.0, 0.0)
        mean = y.mean() if readings.weights is None else np.average(y, weights=readings.weights)
        deviations = (y - mean) if readings.weights is None else (y - mean) * np.sqrt(readings.weights)
        spread = float(scipy.linalg.norm(deviations, check_finite=False)) / math.sqrt(readings.weight)
        return cls(len(y), float(mean), spread, readings.weight / total, unevenness_of(readings.weights))

    @property
    def size(self) -> float:
        """How much the quantity typically varies."""
        return self.spread if self.spread > CONSTANT * abs(self.mean) else abs(self.mean) or 1.0


class Measurement(NamedTuple):
    """The squares of its residuals add up to its part of the weighted mean squared error.

    Many readings may have been compressed into fewer rows. The `witness` then stands for them where residuals are
    examined one by one.
    """

    term: Term
    values: Array
    noise: Noise
    summary: Summary
    field: int | None = None  # whose values these are, if they are no other quantity
    witness: "tuple[Points, Measurement] | None" = None
    quantity: Quantity | None = None  # if it is no field
    known: float = 0.0  # the standard deviation of a residual, if the noise is known
    rest: float = 0.0  # the norm of the residuals within its rows, if those are bins

    @classmethod
    def of(cls, term: Term, readings: Readings, total: float, field: int | None = None) -> "Measurement":
        """One reading for each row of the term, with Gaussian noise. `total` is the weight of all measurements."""
        plain = cls(term, readings.columns[0], Gaussian(readings.factors(total)), Summary.of(readings, total), field)
        return plain._replace(witness=(readings.points, plain))

    def _whole(self, **changes: Any) -> "Measurement":
        """A changed copy of one that is its own witness."""
        assert self.witness is not None
        other = self._replace(witness=None, **changes)
        return other._replace(witness=(self.witness[0], other))

    def standing_for(self, count: int, rest: float, whole: Summary) -> "Measurement":
        """Its rows are the bins of so many of the `whole` readings."""
        summary = self.summary._replace(
            n=count, share=whole.share * count / (whole.n or 1), unevenness=whole.unevenness
        )
        return self._whole(summary=summary, rest=rest) if count else self

    def with_noise(self, noise: Noise) -> "Measurement":
        return self._whole(noise=noise)

    def on(self, system: System) -> "Measurement":
        """The same readings of a quantity that is no field, on another basis."""
        assert self.witness is not None and self.quantity is not None
        return self._whole(term=term_of(system, self.quantity, self.witness[0])) if self.summary.n else self

    @property
    def is_linear(self) -> bool:
        """Whether the residuals are a fixed matrix times w, less a fixed vector."""
        return self.term.is_linear and self.noise.is_linear and not self.term.has_unknowns

    def residuals(self, unknowns: Unknowns, w: Array, theta: Array) -> Array:
        return self.noise.residuals(self.term.at(unknowns, theta).value(w), self.values)

    def deviance(self, predicted: Array, std: float) -> float:
        """Minus twice the log-likelihood of its readings, where a residual has this standard deviation."""
        if isinstance(self.noise, Adaptive):
            return self.noise.deviance(predicted, self.values, std**2)
        n, _, _, share, unevenness = self.summary
        scores = np.append(self.noise.residuals(predicted, self.values), self.rest) / std
        return float(scores @ scores + n * (np.log(2 * math.pi * n / share) + 2 * np.log(std) + unevenness))


def _field_values(basis: Basis, readings: Readings, total: float, field: int, fields: int) -> Measurement:
    (y,) = readings.columns
    summary = Summary.of(readings, total)
    if not len(y):
        nothing = sp.csr_array((0, basis.size)) if basis.is_local else np.empty((0, basis.size))
        return Measurement(FieldRows(nothing, field, fields), y, Gaussian(None), summary, field)
    few = readings.take(np.arange(0, len(y), len(y) // WITNESSES + 1))  # a copy, which a slice would not be
    sample = PointValues(basis, few.points, field, fields)
    witness = (few.points, Measurement(sample, few.columns[0], Gaussian(few.factors(total)), summary, field))
    if basis.is_local or len(y) <= 2 * basis.size + STREAMED:
        needed = 0 if basis.is_local else 2 * 8.0 * len(y) * basis.size
        _checks.require_memory(needed, "The design matrix", "use a Grid or a BSpline")
        table, factors = basis.table(readings.points, {}), readings.factors(total)
        if not (isinstance(table, Local) and (merged := by_cells(table, y, factors))):
            return Measurement(
                FieldRows(as_matrix(table), field, fields), y.copy(), Gaussian(factors), summary, field, witness
            )
        points = {axis: x.copy() for axis, x in readings.points.items()}  # its rows no longer tell them
        whole = Measurement(PointValues(basis, points, field, fields), y.copy(), Gaussian(factors), summary, field)
        return Measurement(
            FieldRows(merged[0], field, fields), merged[1], Gaussian(None), summary, field, (points, whole)
        )

    def piece(a: int, b: int) -> Array:
        part = readings.take(slice(a, b))
        factors = part.factors(total)
        rows = np.empty((b - a, basis.size + 1))
        basis.combine(part.points, [({}, factors)], rows, 0)
        rows[:, -1] = factors * part.columns[0]
        return rows

    _checks.require_memory(STREAM_COPIES * 8.0 * basis.size**2, "The dense route", "use a Grid or a BSpline")
    R = compress_rows(piece, len(y), basis.size + 1)  # its last row keeps what no w can fit
    term = FieldRows(np.ascontiguousarray(R[:, :-1]), field, fields)
    return Measurement(term, R[:, -1].copy(), Gaussian(None), summary, field, witness)


def rows_by_run(run: Array) -> list[Array]:
    """The ascending rows of each run, from the number of each row's."""
    return np.split(run.argsort(kind="stable"), np.cumsum(np.bincount(run))[:-1])


def rows_by_column(readings: Readings, run: Array) -> list[list[Array]]:
    """For each run and column, where its readings stand among all those of the column."""
    is_read = list(map(readings.is_read, range(len(readings.columns))))
    places = [np.cumsum(seen) - 1 for seen in is_read]
    return [[place[own][seen[own]] for place, seen in zip(places, is_read)] for own in rows_by_run(run)]


def places_of(system: System, points: Points) -> Array:
    """As a noise model takes them."""
    basis = system.basis
    axes = sorted(basis.axes, key=lambda axis: axis != basis.axes[system.layout.time or 0])
    return np.column_stack([(points[axis] - basis.domain[axis][0]) / np.ptp(basis.domain[axis]) for axis in axes])


def _measured(
    system: System, column: Column, readings: Readings, total: float, run: Array | None, keeps: bool
) -> Measurement:
    field = field_of(system, column.quantity)
    if not len(y := readings.columns[0].copy()) or (field is not None and column.noise not in ADAPTIVE and not keeps):
        return _field_values(system.basis, readings, total, field or 0, system.fields)
    readings = readings._replace(points={axis: x.copy() for axis, x in readings.points.items()}, columns=[y])
    term = term_of(system, column.quantity, readings.points)
    plain = Measurement.of(term, readings, total, field)._whole(quantity=column.quantity if field is None else None)
    if column.noise not in ADAPTIVE:
        return plain
    places = places_of(system, readings.points)
    places = places if run is None else np.column_stack([places, 2 * run])  # no reading is near one of another run
    noise: Adaptive = ADAPTIVE[column.noise](readings.factors(total), y, places)
    return plain._whole(noise=noise, summary=Summary.of(readings._replace(weights=total * noise.factors**2), total))


def measurements_of(
    system: System,
    columns: Sequence[Column],
    readings: Readings,
    run: Array | None = None,
    keeps: Sequence[bool] = (),
    checks: bool = True,
) -> list[Measurement]:
    """One for each column. `run` numbers the run of each reading. A column that `keeps` its rows is not compressed.

    It `checks` that every unknown enters one of them, or the system.
    """
    parts = [readings.of_column(k) for k in range(len(readings.columns))]
    if not (total := sum(part.weight for part in parts)):
        raise ValueError("there are no observations: X is empty, or every y is NaN, or every sample_weight is zero")
    runs = [None if run is None else run[readings.is_read(k)] for k in range(len(parts))]
    found = [_measured(system, columns[k], part, total, runs[k], any(keeps[k : k + 1])) for k, part in enumerate(parts)]
    found = [one._replace(known=column.std / math.sqrt(total)) for one, column in zip(found, columns)]
    forms = [term.form for term in [*system.terms, *(one.term for one in found)] if isinstance(term, FormTerm)]
    used = {form.known[j].name for form in forms for j in form.unknown}
    if checks and (unused := [name for name in system.unknowns.specs if name not in used]):
        raise ValueError(
            f"the unknown {unused[0]!r} appears in no equation, condition or observed quantity; remove it from params"
        )
    return found
