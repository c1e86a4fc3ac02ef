"""The Gaussian prior on the amplitudes z. It is diagonal, with a spectrum for each free or unknown function."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import scipy.linalg

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array
from pilr.bases import Grid
from pilr.equation import Matern
from pilr.forward.free_values import FreeFunction
from pilr.forward.model import ForwardModel, is_classical
from pilr.inference.spectrum import Spectrum, stated_modes

#: The defect of an equation starts from this variance.
DEFECT = 0.01
#: The initial values of an ODE move by factors down to this share of their size, and by sums below that.
LINEAR = 0.1
#: A derivative has this many times the size of its field over the length of its axis.
STEEPNESS = 4.0
#: The unknowns are read under a prior with this many times the tuned variance (see `fit`). Its order is divided by the
#: first of those, down to the second.
UNDERSMOOTHING = 20.0
ROUGHER = (4.0, 2.0)
#: The data say much of a function if they would resolve one with these.
ORDINARY = (0.25, 4.0, 0.25)


def _stated(prior: Matern | Mapping[str, Matern] | None, function: FreeFunction, field: str) -> Matern:
    """The std of a field says nothing of its derivatives, which have other units."""
    if isinstance(prior, Mapping) and function.name in prior:
        return prior[function.name]
    own = (prior.get(field) if isinstance(prior, Mapping) else prior) or Matern()
    return Matern(None, own.length, own.order) if any(function.orders) else own  # type: ignore[arg-type]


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
