"""The Matérn spectrum of one function.

Its hyperparameters are the logarithms of its variance, its order and its length along each axis, in units of the
function's size and of the axis's length.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from pilr._types import Array
from pilr.bases import Basis, Grid
from pilr.equation import Matern
from pilr.forward.free_values import FreeFunction
from pilr.forward.functions import FunctionSpace
from pilr.forward.model import ForwardModel, is_classical
from pilr.forward.modes import Modes, Waves

#: Tuning starts from the variance 1, this order and this length, which is rough enough to show what the readings hold.
ORDER = 3.0
LENGTH = 0.15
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
#: The initial values of an ODE have this one, which is as good as flat.
FLAT = 1e10
#: The interval of the cosines is longer by this share on each side, or by that many stated lengths, up to twice itself.
MARGIN = 0.25
MARGIN_LENGTHS = 2.0
#: No mode's variance is under e to this power, which is far below rounding.
LEAST_LOG_VARIANCE = -80.0
#: Fixed values of a function are blended into the rest with this variance, order and length, unless those are stated.
BLEND = (1.0, 2.0, 0.4)
#: A coarse grid stands for the stated one in this share of the waves of an unknown function that it can carry.
FAITHFUL = 0.6
#: The points of an average over the hyperparameters lie the root of this many standard deviations out.
SIGMA_POINTS = 3.0
#: A sum over all the modes takes up to so many, and that many along one axis.
BOX = (300_000, 2000)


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
