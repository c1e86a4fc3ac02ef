"""The unknowns of all the runs, as a search moves them: by factors, within their bounds, and only where they matter."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from pilr._types import TINY, Array
from pilr.discrete.system import System
from pilr.discrete.unknowns import Unknowns
from pilr.inference.functions import signs_of
from pilr.inference.hessian import Gram
from pilr.inference.prior import LINEAR
from pilr.inference.problem import units_of
from pilr.linalg.matrices import reciprocal

#: An unknown has no effect if doubling it moves the readings by under this share of their size, in squares.
NO_EFFECT = 1e-22
#: A combination of unknowns is undetermined if it has under this share of their effects, in squares. An unknown belongs
#: to it from that share on.
DEPENDENT = 1e-11
INVOLVED = 1e-3


class Parameters(NamedTuple):
    """Each has a normal prior around its `centre`, whose `precision` may be 0. One that starts at 0 has no `scale`
    until its effect shows one. It moves by factors down to a LINEAR share of that, so it can change sign."""

    centre: Array
    precision: Array
    bounds: Array
    scale: Array
    is_straight: bool = False  # whether it moves by sums alone, as in a linear problem

    @classmethod
    def of(cls, unknowns: Unknowns, slots: Array) -> "Parameters":
        """Each run has these unknowns, in its slots."""
        unknowns = unknowns.numbers
        which = np.zeros(slots.max(initial=-1) + 1, int)
        which[slots] = np.arange(unknowns.size)
        units = units_of(unknowns)[which]
        start = unknowns.start[which] / units
        return cls(start, (units * unknowns.precisions[which]) ** 2, unknowns.bounds[:, which] / units, np.abs(start))

    def well_posed(self, system: System, slots: Array) -> "Parameters":
        """With a bound at zero for each unknown that makes the equation ill-posed past it, unless it starts so."""
        bounds, names = self.bounds.copy(), list(system.unknowns.numbers.specs)
        for name, sign in signs_of(system).items():
            if name in names:
                own = slots[:, names.index(name)]
                own = own[sign * self.centre[own] >= 0]
                bounds[int(sign < 0), own] = sign * np.maximum(sign * bounds[int(sign < 0), own], 0)
        return self._replace(bounds=bounds)

    def reach(self, theta: Array) -> Array:
        """The move that counts as one factor of e."""
        return np.hypot(theta, LINEAR * self.scale + (self.scale == 0))

    def moved(self, theta: Array, step: Array) -> Array:
        """Along a curve that begins as the step does. A step to a bound ends on it."""
        unit = self.reach(0 * theta)
        curved = theta + unit * (np.sinh(np.arcsinh(theta / unit) + step / self.reach(theta)) - theta / unit)
        curved = theta + step if self.is_straight else curved
        room = self.bounds - theta
        curved = np.where(step <= room[0], -np.inf, np.where(step >= room[1], np.inf, curved))
        return np.where(step == 0, theta, curved.clip(*self.bounds))

    def of_run(self, slots: Array) -> "Parameters":
        return Parameters(self.centre[slots], self.precision[slots], self.bounds[:, slots], self.scale[slots])

    def held_near(self, origin: Array) -> "Parameters":
        """With a further prior, under which a move by a factor of e from there costs as much as one reading."""
        precision = self.precision + self.reach(origin) ** -2
        return self._replace(centre=origin + self.precision / precision * (self.centre - origin), precision=precision)

    def holding(self, index: int, value: float) -> "Parameters":
        return self._replace(bounds=np.where(np.arange(len(self.centre)) == index, value, self.bounds))

    @property
    def is_fixed(self) -> Array:
        return self.bounds[0] == self.bounds[1]


class Degeneracy(NamedTuple):
    """Columns that span the moves of theta which change no reading, and how each run's z follows them; an unknown to
    hold for each; and the share of their effects that the weakest other move has."""

    null: Array
    null_z: Array
    is_held: Array
    weakest: float


def _follows(gram: Array, cross: Array) -> Array:
    """The least-squares moves along some columns, from their Gram matrix and their products with others."""
    units = reciprocal(np.sqrt(gram.diagonal().clip(0)))[:, None]
    return -units * np.linalg.pinv(gram * units * units.T, DEPENDENT, hermitian=True) @ (units * cross)


def degeneracy(grams: Gram, slots: Array, absorbed: list[Array], precision: Array, least: Array) -> Degeneracy:
    """Each run's z may follow along its columns that are `absorbed`. An effect under the `least` is rounding."""
    p, size = slots.shape[1], len(precision)
    if not size:
        return Degeneracy(np.empty((0, 0)), np.empty(0), np.empty(0, bool), 1.0)
    common = absorbed[0][grams.common]
    common = common[:, common.any(axis=0)]
    reduced = scipy.linalg.block_diag(np.diag(precision), np.zeros((common.shape[1],) * 2))
    reduced[size:, size:] = common.T @ grams.shared @ common
    effects, couplings, places = precision.copy(), [], []
    for local, cross, own, columns in zip(grams.local, grams.cross, slots, absorbed):
        columns, cross = columns[grams.own][:, columns[grams.own].any(axis=0)], cross @ common
        products = columns.T @ np.hstack([local[p:, :p], cross[p:]])
        follows = _follows(columns.T @ local[p:, p:] @ columns, products)
        block = products.T @ follows
        block[:p] += np.hstack([local[:p, :p], cross[:p]])
        block[p:, :p] += cross[:p].T
        places.append(np.append(own, np.arange(size, len(reduced))))
        reduced[np.ix_(places[-1], places[-1])] += block
        couplings.append(columns @ follows)
        effects[own] += local.diagonal()[:p]
    drift = _follows(reduced[size:, size:], reduced[size:, :size])
    reduced = reduced[:size, :size] + reduced[:size, size:] @ drift
    units = np.maximum(effects, TINY) ** -0.5 * (effects > least)
    values, vectors = np.linalg.eigh(reduced * units * units[:, None])
    null = vectors[:, values <= DEPENDENT]
    is_held = np.zeros(size, bool)
    if null.size:
        is_held[scipy.linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]] = True
    null = null * (np.linalg.norm(null, axis=1) > INVOLVED)[:, None] * np.where(units, units, 1)[:, None]
    moves, null_z = np.vstack([null, drift @ null]), np.empty((len(slots), len(absorbed[0]), null.shape[1]))
    null_z[:, grams.common] = common @ moves[size:]
    null_z[:, grams.own] = [coupling @ moves[own] for coupling, own in zip(couplings, places)]
    return Degeneracy(null, null_z, is_held, float(values[values > DEPENDENT].min(initial=1)))
