"""The Gaussian prior on the amplitudes z. It is diagonal, with a Matérn spectrum for each free or unknown function.

A spectrum's hyperparameters are the logarithms of its variance, its order and its length along each axis, in units of
the function's size and of the axis's length.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.equation import Matern
from pilr.forward.free_values import FreeFunction
from pilr.forward.functions import FunctionSpace
from pilr.forward.model import ForwardModel
from pilr.forward.modes import Modes, Waves

#: Tuning starts from the variance 1, this order and this length, which is rough enough to show what the readings hold.
ORDER = 3.0
LENGTH = 0.15
#: The defect of an equation starts from this variance.
DEFECT = 0.01
#: A normal hyperprior keeps it in range. It is centred on this variance, order and length, with these standard
#: deviations for their logarithms.
CENTRES = (1.0, 4.0, 0.4)
WIDTHS = (4.0, 1.0, 1.5)
#: An unknown function has not been smoothed by an equation, and is taken to be rougher.
UNKNOWN_CENTRES = (1.0, 1.5, 0.3)
#: The lengths along the space axes correlate by this much.
ISOTROPY = 0.9
#: The constant of a function is not tuned, and has this variance.
CONSTANT = 100.0
#: The initial values of an ODE have that one, which is as good as flat. They move by factors down to this share of
#: their size, and by sums below that.
FLAT = 1e10
LINEAR = 0.1
#: A derivative has this many times the size of its field over the length of its axis.
STEEPNESS = 4.0
#: The interval of the cosines is longer by this share on each side, or by that many stated lengths, up to twice itself.
MARGIN = 0.25
MARGIN_LENGTHS = 2.0
#: No mode's variance is under e to this power, which is far below rounding.
LEAST_LOG_VARIANCE = -80.0
#: The unknowns are read under a prior with this many times the tuned variance (see `fit`). Its order is divided by the
#: first of those, down to the second.
UNDERSMOOTHING = 20.0
ROUGHER = (4.0, 2.0)
#: Fixed values of a function are blended into the rest with this variance, order and length, unless those are stated.
BLEND = (1.0, 2.0, 0.4)
#: The data say much of a function if they would resolve one with these.
ORDINARY = (0.25, 4.0, 0.25)
#: A coarse grid stands for the stated one in this share of the waves of an unknown function that it can carry.
FAITHFUL = 0.6
#: The points of an average over the hyperparameters lie the root of this many standard deviations out.
SIGMA_POINTS = 3.0
#: A sum over all the modes takes up to so many, and that many along one axis.
BOX = (300_000, 2000)


def is_classical(model: ForwardModel) -> bool:
    """Whether it is that of an ODE whose unknowns are numbers. Its fit is least squares."""
    return len(model.grid.axes) == 1 and not model.system.unknowns.functions


class Spectrum(NamedTuple):
    """That of a function with these `axes`. Hyperparameters that are not tuned were stated."""

    name: str
    axes: tuple[str, ...]
    modes: Modes
    hyper: Array
    is_tuned: Array
    is_in_space: Array  # for each axis
    has_constant: bool
    limits: tuple[float, ...]  # of the number of waves along each axis, whatever the grid
    sharers: int = 0  # the runs that share it, if it is an unknown function
    stated: Grid | None = None  # and then the problem's grid
    is_flat: bool = False
    is_defect: bool = False  # whose constant is a mode like the others

    @classmethod
    def of(cls, function: FreeFunction, model: ForwardModel, modes: Modes, hyper: Array, is_tuned: Array) -> "Spectrum":
        axes = tuple(model.grid.axes[k] for k in function.axes)
        limits = (1 if function.is_number else math.inf,) * len(axes)
        is_tuned, is_in_space = is_tuned & (not function.is_number), np.array(function.axes) != model.time
        own = cls(function.name, axes, modes, hyper, is_tuned, is_in_space, not function.is_increment, limits)
        return own._replace(is_flat=function.is_number and is_classical(model), is_defect=function.equation is not None)

    @classmethod
    def of_unknown(
        cls,
        name: str,
        space: FunctionSpace,
        model: ForwardModel,
        runs: int,
        modes: Modes,
        hyper: Array,
        is_tuned: Array,
    ) -> "Spectrum":
        axes, others = space.basis.axes, [axis for k, axis in enumerate(model.grid.axes) if k != model.time]
        own = cls(
            name,
            axes,
            modes,
            hyper,
            is_tuned,
            np.isin(axes, others),
            True,
            space.carried(modes.waves),
            runs,
            model.grid,
        )
        if space.fixed is None:
            return own
        box = own.box(model.grid)
        reference = own.variances(box.reshape(-1, len(axes)), own.untuned(BLEND)).reshape(box.shape[:-1])
        return own._replace(modes=modes._replace(reference=reference))

    def variances(self, indices: Array, hyper: Array) -> Array:
        """Those of any modes."""
        return np.exp(self._replace(modes=self.modes._replace(indices=indices)).log_variances(hyper)[0])

    def mean_variances(self, indices: Array, root: Array) -> Array:
        """Those, averaged over hyperparameters with this root of a covariance, by the unscented transform."""
        values, vectors = np.linalg.eigh(root @ root.T * np.outer(self.is_tuned, self.is_tuned))
        offsets = (vectors * np.sqrt(SIGMA_POINTS * values.clip(0))).T
        return np.mean([self.variances(indices, self.hyper + offset) for offset in [*offsets, *-offsets]], axis=0)

    def box(self, grid: Grid) -> Array:
        """The indices of the modes that it carries, as far as they can matter; shape (waves..., axes)."""
        shape = np.minimum(self.counts_on(grid), min(int(BOX[0] ** (1 / len(self.axes))), BOX[1])).tolist()
        return np.moveaxis(np.indices(shape), 0, -1)

    def squares(self, indices: Array, hyper: Array) -> Array:
        """(length k)^2 / (2 order), for each mode and axis."""
        numbers = np.column_stack([waves.numbers(index) for waves, index in zip(self.modes.waves, indices.T)])
        return numbers**2 * np.exp(2 * hyper[2:] - hyper[1]) / 2

    def log_variances(self, hyper: Array) -> tuple[Array, Array]:
        """Those of the modes, and their slopes in the hyperparameters."""
        if self.is_flat:
            return np.full(len(self.modes.indices), math.log(FLAT)), np.zeros((len(self.modes.indices), len(hyper)))
        order, half = math.exp(hyper[1]), len(self.axes) / 2
        squares = self.squares(self.modes.indices, hyper)
        total = squares.sum(axis=1)
        band = sum(math.log(2 * math.pi / waves.period) for waves in self.modes.waves)
        scale = math.lgamma(order + half) - math.lgamma(order) - half * math.log(2 * math.pi * order) + band
        logs = hyper[0] + hyper[2:].sum() + scale - (order + half) * np.log1p(total)
        by_scale = order * (scipy.special.digamma(order + half) - scipy.special.digamma(order)) - half
        by_order = by_scale - order * np.log1p(total) + (order + half) * total / (1 + total)
        slopes = np.column_stack(
            [np.ones(len(total)), by_order, 1 - 2 * (order + half) * squares / (1 + total[:, None])]
        )
        is_constant = (total == 0) & (not self.is_defect)
        is_fixed = is_constant | (logs < LEAST_LOG_VARIANCE)
        logs = np.where(is_constant, math.log(CONSTANT), logs.clip(LEAST_LOG_VARIANCE))
        return logs, slopes * ~is_fixed[:, None] * self.is_tuned

    def untuned(self, values: tuple[float, float, float]) -> Array:
        """The hyperparameters with this variance, order and length, where none was stated."""
        return np.where(self.is_tuned, np.log([*values[:2], *values[2:] * len(self.axes)]), self.hyper)

    @property
    def centre(self) -> Array:
        return self.untuned(UNKNOWN_CENTRES if self.sharers else CENTRES)

    @property
    def hyper_precision(self) -> Array:
        is_tied = self.is_in_space & self.is_tuned[2:]
        lengths = np.maximum(ISOTROPY * np.outer(is_tied, is_tied), np.eye(len(self.axes))) * WIDTHS[2] ** 2
        return np.linalg.inv(scipy.linalg.block_diag(WIDTHS[0] ** 2, WIDTHS[1] ** 2, lengths))

    def counts_on(self, grid: Grid) -> list[int]:
        """How many waves it carries along each axis."""
        counts = []
        for waves, name, most in zip(self.modes.waves, self.axes, self.limits):
            if name in grid.axis:
                is_coarse = self.stated is not None and grid.axis[name].steps < self.stated.axis[name].steps
                most = min(most, waves.count_on(grid.axis[name]) * (FAITHFUL if is_coarse else 1))
            counts.append(int(most))
        return counts

    def next_modes(self, count: int, grids: Sequence[Grid]) -> Array:
        """Up to so many of those that all the grids carry, from the likeliest on. The waves of a ring come in pairs."""
        if not count:
            return self.modes.indices[:0]
        kept = self.modes.indices
        shape = np.min([self.counts_on(grid) for grid in grids], axis=0).clip(max=len(kept) + count + 2)
        is_new = np.ones(shape, bool)
        is_new[tuple(kept[(kept < shape).all(axis=1)].T)] = False
        is_new.flat[0] &= self.has_constant
        indices = np.argwhere(is_new)
        if len(indices) <= count:
            return indices[self.squares(indices, self.hyper).sum(axis=1).argsort(kind="stable")]
        squares = self.squares(indices, self.hyper).sum(axis=1)
        chosen = np.flatnonzero(squares <= np.partition(squares, count - 1)[count - 1])
        return indices[chosen[squares[chosen].argsort(kind="stable")]]

    def roughest(self, parts: int = 1) -> Array:
        """The entries of z for the last quarter of the modes, or of the first of so many parts of them."""
        order = self.squares(self.modes.indices, self.hyper).sum(axis=1).argsort(kind="stable")
        return self.modes.entries[order[len(order) * 3 // 4 // parts : len(order) // parts]]

    def as_matern(self, z: Array) -> Matern:
        """That of a logarithm is given for the function itself, at the constant level that it has at z."""
        modes, (variance, order, *lengths) = self.modes, np.exp(self.hyper).tolist()
        by_axis = {axis: length * waves.length for axis, length, waves in zip(self.axes, lengths, modes.waves)}
        unit = math.exp(modes.mean + modes.size * z[modes.entries[0]]) if modes.link.sign else 1
        return Matern(unit * modes.size * math.sqrt(variance), by_axis, order)


def _stated(prior: Matern | Mapping[str, Matern] | None, function: FreeFunction, field: str) -> Matern:
    """The std of a field says nothing of its derivatives, which have other units."""
    if isinstance(prior, Mapping) and function.name in prior:
        return prior[function.name]
    own = (prior.get(field) if isinstance(prior, Mapping) else prior) or Matern()
    return Matern(None, own.length, own.order) if any(function.orders) else own  # type: ignore[arg-type]


def stated_modes(
    stated: Matern, lengths: Mapping[str, float | None], basis: Basis, mean: float, size: float
) -> tuple[Modes, Array, Array]:
    """No modes yet of a function along the axes of these `lengths`; its hyperparameters; and which are tuned."""
    waves, shares = [], []
    for name, length in lengths.items():
        low, high = basis.domain[name]
        shares.append(length and length / (high - low))
        margin = min(max(MARGIN, MARGIN_LENGTHS * (shares[-1] or 0)), 2)
        waves.append(Waves(low, high - low, None if basis.wraps(name) else margin))
    given = [stated.std and (stated.std / size) ** 2, stated.order, *shares]
    hyper = np.log([value or start for value, start in zip(given, [1, ORDER, *[LENGTH] * len(shares)])])
    modes = Modes(tuple(waves), mean, size, np.empty((0, len(waves)), int), np.empty(0, int))
    return modes, hyper, np.array([value is None for value in given])


def _spectrum(function: FreeFunction, model: ForwardModel, stated: Matern, mean: float, size: float) -> Spectrum:
    grid, length = model.grid, stated.length
    spans = [axis.stop - axis.start for axis in grid.axis.values()]
    size *= math.prod((STEEPNESS / span) ** order for span, order in zip(spans, function.orders))
    for name in length if isinstance(length, dict) else ():
        _checks.choice(name, "an axis of the prior's length", grid.axes)
    lengths = {
        grid.axes[k]: length.get(grid.axes[k]) if isinstance(length, dict) else None if k == model.time else length
        for k in function.axes
    }
    is_level = not (any(function.orders) or function.is_increment or is_classical(model))
    return Spectrum.of(function, model, *stated_modes(stated, lengths, grid, mean * is_level, size))


class Prior:
    """It never changes. Modes are added at the end of z."""

    def __init__(self, spectra: Sequence[Spectrum]) -> None:
        self.spectra = list(spectra)
        self.modes = [one.modes for one in spectra]
        self.size = sum(len(one.entries) for one in self.modes)
        self.hyper = np.concatenate([np.empty(0), *(one.hyper for one in spectra)])

    @classmethod
    def of(
        cls,
        model: ForwardModel,
        stated: Matern | Mapping[str, Matern] | None,
        means: Array,
        sizes: Array,
        unknown: Sequence[Spectrum],
    ) -> "Prior":
        """With no modes yet, for fields of these means and sizes. The `unknown` functions come last."""
        names, functions = model.system.names, model.free.functions
        for name in stated if isinstance(stated, Mapping) else ():
            _checks.choice(
                name,
                "a key of prior",
                dict.fromkeys([*names, *(one.name for one in functions), *(one.name for one in unknown)]),
            )
        return cls(
            [
                _spectrum(one, model, _stated(stated, one, names[one.field]), means[one.field], sizes[one.field])
                for one in functions
            ]
            + list(unknown)
        )

    def with_defects(self, model: ForwardModel, sizes: Sequence[float]) -> "Prior":
        """With no modes yet for those of a relaxed model, whose equations have terms of these sizes."""
        added = []
        for one in model.free.functions[len(self.spectra) :]:
            modes, hyper, is_tuned = stated_modes(
                Matern(), dict.fromkeys(model.grid.axes), model.grid, 0, sizes[one.equation or 0]
            )
            added.append(
                Spectrum.of(one, model, modes, hyper + math.log(DEFECT) * (np.arange(len(hyper)) == 0), is_tuned)
            )
        return Prior(self.spectra + added)

    def may_continue(self, other: "Prior", grid: Grid) -> bool:
        """Whether that one is of the same functions, under the same statement, with modes that the grid carries."""

        def agree(one: Spectrum, old: Spectrum) -> bool:
            stated = [
                (own.hyper + 2 * math.log(own.modes.size) * (np.arange(len(own.hyper)) == 0))[~own.is_tuned]
                for own in (one, old)
            ]
            is_alike = (one.name, one.axes, one.modes.link) == (old.name, old.axes, old.modes.link)
            is_alike = (
                is_alike
                and np.array_equal(one.is_tuned, old.is_tuned)
                and (max(one.limits) == 1 or np.allclose(*stated))
            )
            return is_alike and bool((old.modes.indices < one.counts_on(grid)).all())

        return len(self.spectra) == len(other.spectra) and all(map(agree, self.spectra, other.spectra))

    def continuing(self, other: "Prior") -> "Prior":
        """With the modes and the hyperparameters of that one."""
        pairs = zip(self.spectra, other.spectra)
        return Prior(
            [
                one._replace(modes=old.modes._replace(reference=one.modes.reference), hyper=old.hyper)
                for one, old in pairs
            ]
        )

    def with_hyper(self, hyper: Array) -> "Prior":
        if np.array_equal(hyper, self.hyper):
            return self
        return Prior([one._replace(hyper=own) for one, own in zip(self.spectra, self.parts(hyper))])

    def with_modes(self, added: Mapping[int, Array]) -> "Prior":
        """With these indices for some of the spectra."""
        spectra, size = list(self.spectra), self.size
        for k, indices in added.items():
            modes = self.modes[k]
            entries = np.append(modes.entries, size + np.arange(len(indices)))
            spectra[k] = spectra[k]._replace(
                modes=modes._replace(indices=np.vstack([modes.indices, indices]), entries=entries)
            )
            size += len(indices)
        return Prior(spectra)

    def leading(self, resolution: Array, spare: float) -> Array:
        """Which modes are left, if each function drops its last ones while those have under the `spare` resolution."""
        is_kept = np.ones(self.size, bool)
        for entries in (one.entries[:0:-1] for one in self.modes):
            is_kept[entries] = resolution[entries].cumsum() > spare
        return is_kept

    def keeping(self, is_kept: Array) -> "Prior":
        """With those entries of z."""
        places, spectra = is_kept.cumsum() - 1, []
        for one in self.spectra:
            own = is_kept[one.modes.entries]
            modes = one.modes._replace(indices=one.modes.indices[own], entries=places[one.modes.entries[own]])
            spectra.append(one._replace(modes=modes))
        return Prior(spectra)

    def reaching(self, added: Mapping[int, Array], most: int) -> "Prior":
        """With those modes, up to the most in all, and with spectra that are still flat at the last of them."""
        room = max((most - self.size) // len(added), 1)
        spectra = self.with_modes({k: indices[:room] for k, indices in added.items()}).spectra
        for k, indices in added.items():
            one = spectra[k]
            shorter = np.append(
                [0, 0], [math.log(one.squares(indices[:room], one.centre).sum(axis=1).max()) / 2] * len(one.axes)
            )
            spectra[k] = one._replace(hyper=one.centre - shorter * one.is_tuned)
        return Prior(spectra)

    @cached_property
    def _log_variances(self) -> tuple[Array, Array]:
        logs, slopes = np.empty(self.size), np.zeros((self.size, len(self.hyper)))
        first = 0
        for one in self.spectra:
            logs[one.modes.entries], slopes[one.modes.entries, first : first + len(one.hyper)] = one.log_variances(
                one.hyper
            )
            first += len(one.hyper)
        return logs, slopes

    @cached_property
    def precision(self) -> Array:
        return np.exp(-self._log_variances[0])

    def _by_entry(self, values: Sequence[int], dtype: type) -> Array:
        """Each entry of z takes the value of its spectrum."""
        found: Array = np.zeros(self.size, dtype)
        for one, value in zip(self.spectra, values):
            found[one.modes.entries] = value
        return found

    @cached_property
    def sharers(self) -> Array:
        """For each entry of z, the runs that share it; 0 if each has its own."""
        return self._by_entry([one.sharers for one in self.spectra], int)

    @cached_property
    def is_flat(self) -> Array:
        """For each entry of z."""
        return self._by_entry([one.is_flat for one in self.spectra], bool)

    @property
    def spread(self) -> Array:
        """The standard deviation of each entry, or the function's size if that is less."""
        return (self.precision**-0.5).clip(max=1)

    def reach(self, z: Array) -> Array:
        """The move of each entry that counts as its function's size, or for a flat one as a factor of e."""
        return np.where(self.is_flat, np.hypot(z, LINEAR), 1)

    def moved(self, z: Array, step: Array) -> Array:
        """Along a curve that begins as the step does."""
        return np.where(self.is_flat, LINEAR * np.sinh(np.arcsinh(z / LINEAR) + step / self.reach(z)), z + step)

    @cached_property
    def shares(self) -> Array:
        """The part of each entry's prior that one run bears."""
        return 1 / np.maximum(self.sharers, 1)

    @property
    def slopes(self) -> Array:
        """Those of the modes' log variances in the hyperparameters."""
        return self._log_variances[1]

    def scaled(self, factor: float) -> "Prior":
        """With this many times the variance, but in a spectrum that was stated in full."""
        shifts = [math.log(factor) * one.is_tuned.any() * (np.arange(len(one.hyper)) == 0) for one in self.spectra]
        return self.with_hyper(self.hyper + np.concatenate([np.empty(0), *shifts]))

    @cached_property
    def weakened(self) -> "Prior":
        """A larger variance alone would free few more modes of a spectrum that falls steeply."""
        excess = [
            np.clip(one.hyper - math.log(ROUGHER[1]), 0, math.log(ROUGHER[0]))
            * (one.is_tuned & (np.arange(len(one.hyper)) == 1))
            for one in self.spectra
        ]
        return self.with_hyper(self.hyper - np.concatenate([np.empty(0), *excess])).scaled(UNDERSMOOTHING)

    @property
    def ordinary(self) -> "Prior":
        """With the ORDINARY spectrum for what was tuned of each unknown function."""
        return Prior([one._replace(hyper=one.untuned(ORDINARY)) if one.sharers else one for one in self.spectra])

    def parts(self, by_hyper: Array) -> list[Array]:
        """Rows for the hyperparameters, split by spectrum."""
        return np.split(by_hyper, np.cumsum([len(one.hyper) for one in self.spectra]))[:-1]

    def by_name(self, z: Array) -> dict[str, Matern]:
        return {one.name: one.as_matern(z) for one in self.spectra if len(one.modes.entries) and max(one.limits) > 1}

    @cached_property
    def hyperprior(self) -> tuple[Array, Array]:
        """Its mean and its precision."""
        precision = scipy.linalg.block_diag(np.empty((0, 0)), *(one.hyper_precision for one in self.spectra))
        return np.concatenate([np.empty(0), *(one.centre for one in self.spectra)]), precision

    def is_carried_by(self, grid: Grid) -> bool:
        return all((one.modes.indices < one.counts_on(grid)).all() for one in self.spectra)

    def absorbed(self, z: Array) -> Array:
        """For each run, columns: the changes to z that tuning makes free, which are the constant and the scale of each
        function."""
        columns = np.zeros((*z.shape, 2 * len(self.spectra)))
        for k, one in enumerate(self.spectra):
            is_constant = ~one.modes.indices.any(axis=1)
            columns[:, one.modes.entries, 2 * k] = is_constant
            columns[:, one.modes.entries, 2 * k + 1] = z[:, one.modes.entries] * ~is_constant * one.is_tuned[0]
        return columns
