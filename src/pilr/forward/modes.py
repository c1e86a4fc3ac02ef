"""Free functions as sums of smooth modes: products of one wave along each of their axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.bases import Axis
from pilr.forward.free_values import FreeFunction
from pilr.forward.model import ForwardModel, SteppedModel

#: An uneven axis carries the waves of its shortest step, but of no more than this many times its steps.
MOST_REFINED = 4
#: A synthesis with up to this many entries is held as a matrix.
SMALL = 5000


class Waves(NamedTuple):
    """Cosines and sines on a ring. Between ends they are the cosines of an interval that is longer by a `margin` on
    either side, as a share of the length, so that slopes at the ends are free. Each has the mean square 1."""

    start: float
    length: float
    margin: float | None

    @property
    def period(self) -> float:
        """As a share of the length. A wave stands for a band of wavenumbers that is 2 pi / period wide."""
        return 1 + 2 * (self.margin or 0)

    def numbers(self, index: Array) -> Array:
        """The wavenumbers, times the length."""
        return 2 * np.pi * ((index + 1) // 2) if self.margin is None else np.pi * index / self.period

    def count_on(self, axis: Axis) -> int:
        """How many of them these nodes can carry."""
        span = axis.stop - axis.start
        steps = axis.steps if axis.spacing else min(span / np.diff(axis.ends).min(), MOST_REFINED * axis.steps)
        return axis.size if self.margin is None else int(steps * (self.length / span) * self.period) + 1

    def table(self, x: Array, count: int) -> Array:
        index = np.arange(count)
        angles = np.outer((x - self.start) / self.length + (self.margin or 0), self.numbers(index))
        is_sine = (self.margin is None) & (index % 2 == 0) & (index > 0)
        return np.where(index, math.sqrt(2), 1) * np.cos(angles - np.pi / 2 * is_sine)


class Link(NamedTuple):
    """From a sum of modes, which is to stay between `low` and `high`, to a function. With a `sign` that sum is the
    logarithm of the function's size."""

    low: float = -math.inf
    high: float = math.inf
    sign: float = 0.0

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def __call__(self, latent: Array) -> tuple[Array, Array]:
        """With its slopes."""
        return (self.sign * np.exp(latent),) * 2 if self.sign else (latent, np.ones(len(latent)))


class Modes(NamedTuple):
    """A function is its `mean`, plus its `size` times the modes with the amplitudes z[entries].

    An unknown function is projected on its basis, and goes through its `link`. If conditions fix some of its values, it
    is first kriged to those, with these `reference` variances of all its modes.
    """

    waves: tuple[Waves, ...]
    mean: float
    size: float
    indices: Array  # of each mode's wave along each axis, shape (modes, axes)
    entries: Array
    link: Link = Link()
    reference: Array | None = None


def along_each(tables: Sequence[Array], values: Array) -> Array:
    """Applies a table along each of the first axes."""
    shape = values.shape
    for k, table in enumerate(tables):
        values = table @ values.reshape(-1, shape[k], math.prod(shape[k + 1 :]))
    return values.reshape(*(len(table) for table in tables), -1)


class _Part:
    """From the amplitudes of one function to its samples, times their weights. The `tables` are those of its axes."""

    def __init__(self, function: FreeFunction, modes: Modes, tables: Sequence[Array]) -> None:
        self.function, self.modes, self.tables = function, modes, tables
        self.weights = np.reshape(modes.size * function.weights, (-1, 1))
        self.box = tuple(map(len, tables))

    def _at_samples(self, chosen: Array | slice) -> Array:
        """These modes."""
        factors = zip(self.tables, self.function.indices, self.modes.indices[chosen].T)
        return math.prod((table[:, waves][index] for table, index, waves in factors), start=self.weights)

    def samples(self, z: Array) -> Array:
        if z.shape[1] > 1 and np.count_nonzero(z) == z.shape[1] and (z.max(axis=0) == 1).all():  # as in a Jacobian
            return self._at_samples(z.argmax(axis=0))
        amplitudes = np.zeros((*(table.shape[1] for table in self.tables), z.shape[1]))
        amplitudes[tuple(self.modes.indices.T)] = z
        return self.weights * along_each(self.tables, amplitudes)[self.function.indices]

    @cached_property
    def _scattering(self) -> Matrix:
        places = np.ravel_multi_index(self.function.indices, self.box)
        weights = np.broadcast_to(self.weights[:, 0], len(places))
        return sp.csr_array((weights, (places, np.arange(len(places)))), (math.prod(self.box), len(places)))

    def transposed(self, samples: Array) -> Array:
        values = (self._scattering @ samples).reshape(*self.box, -1)
        return along_each([table.T for table in self.tables], values)[tuple(self.modes.indices.T)]


class Synthesis:
    """From the amplitudes z of the modes of each free function, to the sides of a model. Any further modes are those
    of unknown functions."""

    def __init__(self, model: ForwardModel, modes: Sequence[Modes]) -> None:
        self.free = model.free
        self.size = sum(len(one.entries) for one in modes)
        self.mean = np.zeros(self.free.count)
        self._parts = []
        for function, one in zip(self.free.functions, modes):
            self.mean[function.sides] += one.mean * function.weights
            if not len(one.entries):
                continue
            tables = []
            for k, waves, count in zip(function.axes, one.waves, one.indices.max(axis=0) + 1):
                places = function.coordinates[k] if function.coordinates else model.grid.axis[model.grid.axes[k]].nodes
                table = waves.table(places, count)
                is_differenced = function.is_increment and k == model.time
                tables.append(np.diff(table, axis=0, prepend=table[:1]) if is_differenced else table)
            self._parts.append(_Part(function, one, tables))
        self._pinned = model.pinned if isinstance(model, SteppedModel) else None
        self._matrix: Array | None = None
        if max(self.free.count, self.size) * self.size <= SMALL:
            self._matrix = self.changes(np.eye(self.size))

    def sides(self, z: Array) -> Array:
        sides, values = np.split(self.changes(z[:, None])[:, 0], [self.free.count])
        sides += self.mean
        for weights, constant, shifted in self.free.balances:
            sides[shifted] -= weights @ sides + constant
        return np.append(sides, self._pinned[1] + values) if self._pinned else sides

    def changes(self, z: Array) -> Array:
        """Those of the sides, for columns of changes to z."""
        if self._matrix is not None:
            return self._matrix @ z
        sides = np.zeros((self.free.count, z.shape[1]))
        for part in self._parts:
            if len(used := np.flatnonzero((own := z[part.modes.entries]).any(axis=0))):
                is_run = used[-1] - used[0] < len(used)
                place = (
                    (part.function.sides, slice(used[0], used[-1] + 1)) if is_run else np.ix_(part.function.sides, used)
                )
                sides[place] += part.samples(own[:, used])
        for weights, _, shifted in self.free.balances:
            sides[shifted] -= weights @ sides
        return np.vstack([sides, self._pinned[2][:, None] * z[self._pinned[0]]]) if self._pinned else sides

    def transposed(self, sides: Array) -> Array:
        """Of `changes`."""
        if self._matrix is not None:
            return self._matrix.T @ sides
        sides, pins = np.split(sides, [self.free.count])
        for weights, _, shifted in self.free.balances[::-1]:
            sides = sides - np.outer(weights, sides[shifted].sum(axis=0))
        z = np.zeros((self.size, sides.shape[1]))
        for part in self._parts:
            z[part.modes.entries] = part.transposed(sides[part.function.sides])
        if self._pinned:
            z[self._pinned[0]] += self._pinned[2][:, None] * pins
        return z
