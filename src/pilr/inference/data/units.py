"""The sizes of fields, readings and equations, by which "auto" frees itself from the user's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.discrete.system import System
from pilr.inference.data.measurements import LEAST_READINGS, Measurement
from pilr.linalg.matrices import ORDINARY_LENGTH, is_extreme, norm, power_of_two, row_norms
from pilr.variety.sampling import smooth_fields

#: Random fields whose responses are averaged, since a single one may nearly solve the equation.
PROBES = 3
#: A nonlinear equation is linearised this share of the fields' sizes from their means, where products do not vanish.
DISPLACEMENT = 0.1
#: A size is fitted to a quantity in this many half steps, which converge for powers under four.
SIZINGS = 10
#: Rows within this factor of size 1 can be squared, with room to spare.
ORDINARY_ROWS = 1e80


class Units(NamedTuple):
    """The fit works on v, with w = offset + field_scale * v in each field. None leaves things as they are.

    The residuals of each measurement are divided by its reading scale, and count `trust` times over. The priors of
    the unknowns are weighed by the `row_noise`, which is the standard deviation of such a residual. Where squares
    could overflow, the rows of each equation and condition are multiplied by its term scale.
    """

    offset: Array | None = None
    field_scales: Array | None = None
    reading_scales: Array | None = None
    trust: Array | None = None
    row_noise: float = 0.0
    term_scales: Array | None = None

    def per_coefficient(self, size: int) -> Array | None:
        """The field scales, repeated over a w of this size."""
        return None if self.field_scales is None else np.repeat(self.field_scales, size // len(self.field_scales))

    def stretch(self, v: Array) -> Array:
        """A change of v as one of w."""
        return v if self.field_scales is None else v * self.per_coefficient(len(v))

    def shrink(self, w: Array) -> Array:
        """A change of w as one of v."""
        return w if self.field_scales is None else w / self.per_coefficient(len(w))

    def to_w(self, v: Array) -> Array:
        return self.stretch(v) if self.offset is None else self.stretch(v) + self.offset

    def to_v(self, w: Array) -> Array:
        return self.shrink(w if self.offset is None else w - self.offset)

    def regridded(self, before: int, after: int) -> "Units":
        """For a grid with another number of nodes. On a grid each field's offset is one constant."""
        return self if self.offset is None else self._replace(offset=np.repeat(self.offset[::before], after))

    def on_terms(self, weights: Array | None) -> Array | None:
        """The factors on the terms that have these weights."""
        if self.term_scales is None:
            return weights
        return self.term_scales if weights is None else self.term_scales * weights

    def reading_scale(self, measurement: int) -> float:
        return 1.0 if self.reading_scales is None else float(self.reading_scales[measurement])

    def weight(self, measurement: int) -> float:
        """The factor on that measurement's residuals."""
        return (1.0 if self.trust is None else float(self.trust[measurement])) / self.reading_scale(measurement)


def responses(system: System, w: Array | None) -> Array:
    """The norm of each term's response to smooth changes of size 1 in each field, shape (terms, fields)."""
    probes = smooth_fields(system, PROBES, np.random.default_rng(0)).reshape(PROBES, system.fields, -1)
    J = system.matrix(w)
    root = system.weight_root
    owner = system.per_row(np.arange(len(system.terms)))
    found = np.zeros((len(system.terms), system.fields))
    for field in range(system.fields):
        change = J @ (probes * (np.arange(system.fields) == field)[:, None]).reshape(PROBES, -1).T
        change = change if root is None else root @ change
        found[:, field] = [norm(change[owner == k]) for k in range(len(found))]
    return found / math.sqrt(PROBES)


def term_weights(system: System, units: Units, w: Array | None) -> tuple[Array, float]:
    """Weights that make the terms alike, the first being 1; and the nu at which their misfit counts like the data's."""
    sizes = row_norms(responses(system, w) * (1 if units.field_scales is None else units.field_scales))
    sizes *= 1 if units.term_scales is None else units.term_scales
    sizes[sizes == 0] = sizes.max() or 1.0
    return sizes[0] / sizes, float(sizes[0] ** -2)


def _balance(system: System, offset: Array | None, sizes: Array, known: Array) -> None:
    """Gives each field that is not `known` the size that balances an equation it shares with those that are."""
    sizes[~known] = np.exp(np.log(sizes[known]).mean())
    for _ in range(np.count_nonzero(~known)):
        probe = smooth_fields(system, 1, np.random.default_rng(1))[0] * np.repeat(sizes, system.basis.size)
        with np.errstate(all="ignore"):
            found = responses(system, DISPLACEMENT * probe + (0 if offset is None else offset))
        terms = np.nan_to_num(found[: system.equations])
        others = (terms * sizes)[:, known].max(axis=1)
        for field in np.flatnonzero(~known):
            if (linked := (terms[:, field] > 0) & (others > 0)).any():
                sizes[field] = np.exp(np.log(others[linked] / terms[linked, field]).mean())
                known[field] = True


def _felt(system: System, measurement: Measurement, sizes: Array, known: Array) -> None:
    """Gives the fields that are not `known` the sizes at which they make a quantity as large as it was read."""
    probe = 1 + DISPLACEMENT * smooth_fields(system, 1, np.random.default_rng(1))[0].reshape(system.fields, -1)
    wanted = math.hypot(measurement.summary.mean, measurement.summary.spread) * math.sqrt(measurement.term.size)
    trial = sizes.copy()
    for _ in range(SIZINGS):
        w = probe * trial[:, None]
        with np.errstate(all="ignore"):
            J = measurement.term.jacobian(w.ravel())
            effects = np.array([norm(J @ (w * is_own[:, None]).ravel()) for is_own in np.eye(len(w))])
        is_felt = ~known & (effects > 0) & np.isfinite(effects) & (wanted > 0)
        trial[is_felt] *= np.sqrt(wanted / effects[is_felt])
    # A quantity that saturates, or does not depend on the scale, tells no size.
    is_felt &= (effects > wanted / 2) & (effects < 2 * wanted)
    sizes[is_felt] = trial[is_felt]
    known |= is_felt


def field_sizes(units: Units, size: float, fields: int) -> Array:
    """The typical variation of each field, from its natural units and the `size` of a reading in those."""
    return size * (np.ones(fields) if units.field_scales is None else units.field_scales)


def relative_units(system: System, measurements: Sequence[Measurement]) -> Units:
    """Each field is measured from the mean of its readings, in units of their spread, and each other quantity in units
    of its own. A field with very few readings takes its size from the others. Scales are relative to the first
    field's."""
    means = np.zeros(system.fields)
    sizes = np.ones(system.fields)
    known = np.zeros(system.fields, bool)
    least = min(LEAST_READINGS, max(measurement.summary.n for measurement in measurements))
    for measurement in measurements:
        if measurement.field is not None and measurement.summary.n:
            means[measurement.field] = measurement.summary.mean
            sizes[measurement.field] = measurement.summary.size
            known[measurement.field] = measurement.summary.n >= least
    constant = system.basis.constant()
    offset = None if constant is None else np.outer(means, constant).ravel()
    if system.fields == len(measurements) == 1 and measurements[0].field is not None:
        return Units(offset)
    for measurement in measurements:
        if measurement.field is None and measurement.summary.n and not known.all():
            _felt(system, measurement, sizes, known)
    known[0] |= not known.any()
    _balance(system, offset, sizes, known)
    readings = np.array([m.summary.size if m.field is None else sizes[m.field] for m in measurements])
    return Units(offset, sizes / sizes[0] if system.fields > 1 else None, readings / sizes[0])


def _within_range(system: System, measurements: Sequence[Measurement], units: Units, keeps_nu: bool) -> Units:
    """The same objective, divided by the square of the readings' size if that is extreme. Unless it `keeps_nu`, terms
    that are still extreme are brought near 1."""
    leading = max(range(len(measurements)), key=lambda k: measurements[k].summary.n)
    size = measurements[leading].summary.size / units.reading_scale(leading)
    scales = [size, *([] if units.field_scales is None else units.field_scales)]
    lengths = (high - low for low, high in system.basis.domain.values())
    if not (any(map(is_extreme, scales)) or any(is_extreme(length, ORDINARY_LENGTH) for length in lengths)):
        return units
    unit = power_of_two(size)
    fields = unit * (np.ones(system.fields) if units.field_scales is None else units.field_scales)
    readings = unit * np.array([units.reading_scale(k) for k in range(len(measurements))])
    units = units._replace(
        field_scales=fields, reading_scales=readings, term_scales=np.full(len(system.terms), 1 / unit)
    )
    if keeps_nu:
        return units
    probe = DISPLACEMENT * smooth_fields(system, 1, np.random.default_rng(1))[0]
    with np.errstate(all="ignore"):
        sizes = row_norms(np.nan_to_num(responses(system, units.to_w(probe))) * (fields / unit))
    return units._replace(term_scales=1 / unit / np.where(is_extreme(sizes, ORDINARY_ROWS), power_of_two(sizes), 1))


def units_of(system: System, measurements: Sequence[Measurement], is_natural: bool, keeps_nu: bool = False) -> Units:
    """Natural ones, or else as good as the user's. A finite nu that the user gave must keep its meaning. Measurements
    whose noise is known are trusted by that."""
    units = relative_units(system, measurements) if is_natural else Units()
    units = _within_range(system, measurements, units, keeps_nu)
    known = np.array([one.known * (one.summary.n > 0) * units.weight(k) for k, one in enumerate(measurements)])
    if np.count_nonzero(known) < 2:
        return units
    first = known[known > 0][0]
    return units._replace(trust=first / np.where(known, known, first))
