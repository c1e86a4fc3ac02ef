"""The deviances of sets of terms, where that of the readings is a quadratic in their factors."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.special

from pilr._types import Array
from pilr.linalg.matrices import reciprocal

Terms: TypeAlias = frozenset[str]

#: Dependent terms are solved for with a ridge of this share of their effects.
RIDGE = 1e-11
#: The neighbours of a set are scored if it is within this deviance of the best (Madigan and Raftery, 1994), for up to
#: so many sets.
WINDOW = 12.0
EXPANDED = 30


class Quadratic(NamedTuple):
    """theta' precision theta - 2 side' theta. Each entry of theta is of the unknown with one of the `names`, and adds
    one of the `costs` if it is not held at 0."""

    names: Array
    precision: Array
    side: Array
    costs: Array

    def solved(self, sets: Collection[Terms]) -> tuple[Array, Array]:
        """For each set of unknowns, the least deviance with their costs, and the theta that gives it."""
        is_in = np.array([[name in terms for name in self.names] for terms in sets], bool).reshape(len(sets), -1)
        chosen = np.argsort(~is_in, axis=1, kind="stable")[:, : is_in.sum(axis=1).max()]
        units = reciprocal(np.sqrt(self.precision.diagonal().clip(0)))[chosen] * np.take_along_axis(is_in, chosen, 1)
        matrices = self.precision[chosen[:, :, None], chosen[:, None]] * units[:, :, None] * units[:, None]
        matrices[:, range(chosen.shape[1]), range(chosen.shape[1])] = 1 + RIDGE
        theta = np.zeros(is_in.shape)
        found = units * np.linalg.solve(matrices, (units * self.side[chosen])[..., None])[..., 0]
        np.put_along_axis(theta, chosen, found, 1)
        return is_in @ self.costs - theta @ self.side, theta


def multiplicity(terms: Terms, candidates: Collection[str]) -> float:
    """Minus twice the log prior of a set. The share of the K candidates that belong is drawn from Beta(1, K), which
    makes up for their number (Scott and Berger, 2010)."""
    count = len(terms.intersection(candidates))
    return -2 * float(scipy.special.betaln(1 + count, 2 * len(candidates) - count))


def explored(quadratic: Quadratic, candidates: Collection[str], excluded: Collection[Terms]) -> dict[Terms, float]:
    """The likelier sets and their neighbours, each with its deviance and multiplicity. The search begins with backward
    elimination, and then adds, drops or swaps one term at a time."""
    scores: dict[Terms, float] = {}
    every = frozenset(quadratic.names.tolist())
    optional = sorted(every.intersection(candidates))

    def score(sets: Collection[Terms]) -> None:
        if new := [terms for terms in sets if terms not in scores]:
            scores.update(
                zip(new, (quadratic.solved(new)[0] + [multiplicity(one, candidates) for one in new]).tolist())
            )

    score([terms := every])
    while smaller := [terms - {name} for name in optional if name in terms]:
        score(smaller)
        terms = min(smaller, key=scores.__getitem__)
    expanded: set[Terms] = set()
    while len(expanded) < EXPANDED and (waiting := [one for one in scores if one not in expanded]):
        least = min((value for one, value in scores.items() if one not in excluded), default=math.inf)
        if scores[terms := min(waiting, key=scores.__getitem__)] > least + WINDOW:
            break
        expanded.add(terms)
        swaps = itertools.product(*([name for name in optional if (name in terms) == is_in] for is_in in (True, False)))
        score([terms ^ set(change) for change in [*zip(optional), *swaps]])
    return {terms: value for terms, value in scores.items() if terms not in excluded}


def odds(scores: Mapping[Terms, float], names: Collection[str]) -> dict[str, float]:
    """The posterior odds that each is among the terms."""
    found = {}
    for name in names:
        sides = ([-value / 2 for terms, value in scores.items() if (name in terms) == is_in] for is_in in (True, False))
        with np.errstate(over="ignore"):
            found[name] = float(np.exp(np.subtract(*(scipy.special.logsumexp([*one, -math.inf]) for one in sides))))
    return found
