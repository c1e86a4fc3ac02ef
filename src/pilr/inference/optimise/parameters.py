"""The unknowns of all the runs, as a search moves them: by factors, within their bounds, and only where they matter."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from pilr._types import TINY, Array
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.system import System
from pilr.inference.functions import signs_of
from pilr.inference.hessian.cholesky import Arrow, diagonals, transposed
from pilr.inference.hessian.schur import Gram
from pilr.inference.prior import LINEAR
from pilr.inference.problem.sampler import units_of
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
        step_bounds = self.bounds - theta
        curved = np.where(step <= step_bounds[0], -np.inf, np.where(step >= step_bounds[1], np.inf, curved))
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
    """The least-squares moves along some columns, from their Gram matrices and their products with others."""
    if not cross.size:
        return cross
    units = reciprocal(np.sqrt(diagonals(gram).clip(0)))[..., None]
    return -units * np.linalg.pinv(gram * units * transposed(units), DEPENDENT, hermitian=True) @ (units * cross)


def _null_space(arrow: Arrow) -> tuple[Array, float]:
    """Unit columns that span its directions under DEPENDENT, and the least eigenvalue of the rest."""
    shared, own, inner, cross = arrow.parts()
    diagonals(inner)[:] += arrow.diagonal[own]
    own_values, own_vectors = np.linalg.eigh(inner)
    inverse = own_vectors / np.where(own_values > DEPENDENT, own_values, np.inf)[:, None] @ transposed(own_vectors)
    follows = -inverse @ cross
    values, vectors = np.linalg.eigh(
        arrow.eliminated(shared, transposed(cross) @ follows) + np.diag(arrow.diagonal[shared])
    )
    whole = np.zeros((len(arrow.diagonal), len(shared)))
    whole[shared] = vectors
    whole[own] = follows @ whole[arrow.slots[:, ~arrow.is_own]]
    lengths = np.linalg.norm(whole, axis=0)
    runs, which = np.nonzero(own_values <= DEPENDENT)
    alone = np.zeros((len(whole), len(runs)))
    alone[own[runs], np.arange(len(runs))[:, None]] = own_vectors[runs, :, which]
    values = np.append(values / lengths**2, own_values)
    null = np.hstack([(whole / lengths)[:, values[: len(shared)] <= DEPENDENT], alone])
    return null, float(values[values > DEPENDENT].min(initial=1))


def degeneracy(grams: Gram, slots: Array, absorbed: Array, precision: Array, least: Array) -> Degeneracy:
    """Each run's z may follow along its columns that are `absorbed`. An effect under the `least` is rounding."""
    p, size, local = slots.shape[1], len(precision), grams.local
    if not size:
        return Degeneracy(np.empty((0, 0)), np.empty(0), np.empty(0, bool), 1.0)
    common, columns = absorbed[0, grams.common], absorbed[:, grams.own]
    common, columns = common[:, common.any(axis=0)], columns[..., columns.any(axis=(0, 1))]
    cross = grams.cross @ common
    products = transposed(columns) @ np.concatenate([local[:, p:, :p], cross[:, p:]], axis=2)
    follows = _follows(transposed(columns) @ local[:, p:, p:] @ columns, products)
    blocks = transposed(products) @ follows
    mixed = np.zeros((size, common.shape[1]))
    np.add.at(mixed, slots, blocks[:, :p, p:] + cross[:, :p])
    drift = _follows(common.T @ grams.shared @ common + blocks[:, p:, p:].sum(axis=0), mixed.T)
    effects = precision + np.bincount(slots.ravel(), diagonals(local)[:, :p].ravel(), size)
    units = np.maximum(effects, TINY) ** -0.5 * (effects > least)
    reduced = Arrow(blocks[:, :p, :p] + local[:, :p, :p], slots, precision, mixed @ drift if mixed.size else None)
    null, weakest = _null_space(reduced.scaled(units))
    is_held = np.zeros(size, bool)
    if null.size:
        is_held[scipy.linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]] = True
    is_involved = np.abs(null) > INVOLVED * np.abs(null).max(axis=0, initial=0)
    null = null * is_involved.any(axis=1, keepdims=True) * np.where(units, units, 1)[:, None]
    null_z = np.empty((*absorbed.shape[:2], null.shape[1]))
    null_z[:, grams.common] = common @ (moved := drift @ null)
    null_z[:, grams.own] = columns @ (follows[..., :p] @ null[slots] + follows[..., p:] @ moved)
    return Degeneracy(null, null_z, is_held, weakest)
