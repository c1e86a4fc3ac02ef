"""Derivatives of a callable of the state, by differences. A state has no domain to give them a step, so each point
tries a few, and keeps the one whose estimated error is least."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pilr._native import difference_weights
from pilr._types import Array

#: Each try is a step, as a share of the value plus a number, and the side to which its points lie. Shares come first,
#: since they have no unit and never cross zero. Numbers serve near zero, and one side serves at the end of a root.
TRIES = (
    (3e-3, 0.0, 0),
    (0.0, 3e-3, 0),
    (3e-5, 0.0, 0),
    (0.0, 1e-5, 0),
    (0.0, 1e-8, 0),
    (0.0, 1.0, 0),
    (1e-6, 1e-8, 1),
    (1e-6, 1e-8, -1),
)
#: A first derivative whose error is under this share needs no further try. Each further order loses that factor.
ACCURATE = 1e-10
LOSS = 300
#: The points of a difference, beyond its order. Two fewer give the estimate of its error.
SPARE_POINTS = 6
#: The rounding of a callable's value, as a share of it.
ROUNDING = 2e-16

Function = Callable[[Sequence[Array]], Array]


@functools.cache
def _stencil(order: int, side: int) -> tuple[Array, Array, Array]:
    """Offsets, of which the first is 0; their weights; and the weights of the error."""
    size = SPARE_POINTS + order + (order + 1) % 2
    count = np.arange(size, dtype=float)
    offsets = side * count if side else np.ceil(count / 2) * (-1) ** count
    weights = np.zeros((2, size))
    for row, used in zip(weights, (size, size - 2)):
        row[:used] = difference_weights(offsets[:used], order)[:, order]
    return offsets, weights[0], weights[0] - weights[1]


def _estimated(function: Function, columns: Sequence[Array], orders: Sequence[int]) -> tuple[Array, Array]:
    """The derivative and its error. A mixed one is taken one argument at a time."""
    if not any(orders):
        values = function(columns)
        return values, ROUNDING * np.abs(values)
    k = next(k for k, order in enumerate(orders) if order)
    rest = [order * (j != k) for j, order in enumerate(orders)]
    best = np.full(len(columns[k]), np.nan)
    least = np.full(len(best), math.inf)
    pending = np.flatnonzero(np.isfinite(columns[k]))
    for share, number, side in TRIES:
        if not len(pending):
            break
        offsets, weights, miss = _stencil(orders[k], side)
        step = share * np.abs(columns[k][pending]) + number
        moved = [np.tile(x[pending], len(offsets)) for x in columns]
        moved[k] = moved[k] + np.outer(offsets, step).ravel()
        try:
            values, noise = (x.reshape(len(offsets), -1) for x in _estimated(function, moved, rest))
        except ValueError:  # a table refuses a step beyond its end, which matters only if no earlier try served
            if np.isnan(best[pending]).any():
                raise
            continue
        with np.errstate(all="ignore"):
            changes = values - values[0]
            slopes = weights @ changes / step ** orders[k]
            errors = (np.abs(miss @ changes) + np.abs(weights) @ noise) / step ** orders[k]
        is_better = errors < least[pending]
        best[pending[is_better]] = slopes[is_better]
        least[pending[is_better]] = errors[is_better]
        pending = pending[~(least[pending] <= ACCURATE * LOSS ** (sum(orders) - 1) * np.abs(best[pending]))]
    return best, least


def derivative(function: Function, columns: Sequence[Array], orders: Sequence[int]) -> Array:
    """The derivative of these orders in the function's arguments, which are vectors; NaN where no try is finite."""
    return _estimated(function, columns, orders)[0] if any(orders) else function(columns)
