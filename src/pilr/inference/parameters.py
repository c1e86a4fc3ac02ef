"""The unknowns of all the runs, as a search moves them: by factors, within their bounds, and only where they matter."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from pilr._types import TINY, Array
from pilr.discrete.probes import well_posed_signs
from pilr.discrete.structure import paired_fields
from pilr.discrete.system import System
from pilr.discrete.unknowns import Unknowns
from pilr.inference.problem import units_of
from pilr.linalg.matrices import reciprocal

#: An unknown moves by factors down to this share of its start, and by sums below that, so it can change sign.
LINEAR = 0.1
#: It has no effect if doubling it moves the readings by under this share of their size, in squares.
NO_EFFECT = 1e-22
#: A combination of unknowns is undetermined if it has under this share of their effects, in squares. An unknown belongs
#: to it from that share on.
DEPENDENT = 1e-11
INVOLVED = 1e-3


class Parameters(NamedTuple):
    """Each has a normal prior around its `centre`, whose `precision` may be 0. One that starts at 0 has no `scale`
    until its effect shows one."""

    centre: Array
    precision: Array
    bounds: Array
    scale: Array

    @classmethod
    def of(cls, unknowns: Unknowns, slots: Array) -> "Parameters":
        """Each run has these unknowns, in its slots."""
        which = np.zeros(slots.max(initial=-1) + 1, int)
        which[slots] = np.arange(unknowns.size)
        units = units_of(unknowns)[which]
        start = unknowns.start[which] / units
        return cls(start, (units * unknowns.precisions[which]) ** 2, unknowns.bounds[:, which] / units, np.abs(start))

    def well_posed(self, system: System, slots: Array) -> "Parameters":
        """With a bound at zero for each unknown that makes the equation ill-posed past it, unless it starts so."""
        forms, time = [term.form for term in system.terms[: system.equations]], system.axis_of_levels
        assert time is not None
        bounds, params = self.bounds.copy(), system.statement.equation.params
        for k, field in paired_fields(forms, system.names, time).items():
            for name, sign in well_posed_signs(
                system.form_at_points(forms[k].text), field, system.basis, params, time
            ).items():
                own = slots[:, system.unknowns.slices[name].start]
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
        room = self.bounds - theta
        return np.select(
            [step == 0, step <= room[0], step >= room[1]], [theta, *self.bounds], curved.clip(*self.bounds)
        )

    def holding(self, index: int, value: float) -> "Parameters":
        return self._replace(bounds=np.where(np.arange(len(self.centre)) == index, value, self.bounds))

    @property
    def is_fixed(self) -> Array:
        return self.bounds[0] == self.bounds[1]


class Degeneracy(NamedTuple):
    """Columns that span the moves of theta which change no reading, and how each run's z follows them; an unknown to
    hold for each; and the share of their effects that the weakest other move has."""

    null: Array
    null_z: list[Array]
    is_held: Array
    weakest: float


def degeneracy(grams: Array, slots: Array, absorbed: list[Array], precision: Array, least: Array) -> Degeneracy:
    """Each run's z may follow along its columns that are `absorbed`. An effect under the `least` is rounding."""
    p, size = slots.shape[1], len(precision)
    reduced, effects = np.diag(precision), precision.copy()
    couplings = []
    for gram, own, columns in zip(grams, slots, absorbed):
        columns = columns * reciprocal(np.sqrt(np.sum(columns * (gram[p:, p:] @ columns), axis=0).clip(0)))
        cross = gram[:p, p:] @ columns
        inverse = np.linalg.pinv(columns.T @ gram[p:, p:] @ columns, DEPENDENT, hermitian=True)
        reduced[np.ix_(own, own)] += gram[:p, :p] - cross @ inverse @ cross.T
        couplings.append(-columns @ inverse @ cross.T)
        effects[own] += gram.diagonal()[:p]
    units = np.maximum(effects, TINY) ** -0.5 * (effects > least)
    values, vectors = np.linalg.eigh(reduced * units * units[:, None])
    null = vectors[:, values <= DEPENDENT]
    is_held = np.zeros(size, bool)
    if null.size:
        is_held[scipy.linalg.qr(null.T, mode="r", pivoting=True)[1][: null.shape[1]]] = True
    null = null * (np.linalg.norm(null, axis=1) > INVOLVED)[:, None] * np.where(units, units, 1)[:, None]
    null_z = [coupling @ null[own] for coupling, own in zip(couplings, slots)]
    return Degeneracy(null, null_z, is_held, float(values[values > DEPENDENT].min(initial=1)))
