"""A first guess of an ODE's initial values, from its earliest readings."""

import math

import numpy as np

from pilr._types import Array
from pilr.forward.model import ForwardModel
from pilr.inference.prior import Prior
from pilr.inference.problem.sampler import Run
from pilr.linalg.matrices import norm

#: Initial values are guessed from this many of the earliest readings, or this share of them if that is more.
EARLIEST = 3
EARLY_SHARE = 0.02
#: A field keeps its sign if its readings stray to the other by under this share. It starts at least that share of its
#: size from zero, since growth from zero or from the wrong side never reaches the data.
STRAY = 0.3
LEAST_START = 0.01


def _value_and_slope(t: Array, y: Array, size: float) -> tuple[float, float]:
    """The first value and the first slope of a field with these readings."""
    order = np.argsort(t, kind="stable")
    t, y = t[order], y[order]
    count = max(EARLIEST, int(EARLY_SHARE * len(t)))
    value = float(y[: max(count // EARLIEST, 1)].mean())
    sign = math.copysign(1, y.mean())
    if (sign * y).min() > -STRAY * (sign * y).max():
        value = sign * max(sign * value, LEAST_START * size)
    lags = t[:count] - t[:count].mean()
    return value, float(lags / norm(lags) @ y[:count]) / norm(lags) if lags.any() else 0.0


def early_values(run: Run, model: ForwardModel, prior: Prior, sizes: Array) -> Array:
    """The run's z. A field that it has not read begins at its size, and at rest."""
    guesses = {(field, 0): size for field, size in enumerate(sizes)}
    for one in run.measurements:
        if one.field is not None and one.witness and len(one.values):
            (t,) = one.witness[0].values()
            guesses[one.field, 0], guesses[one.field, 1] = _value_and_slope(t, one.values, sizes[one.field])
    z = np.zeros(prior.size)
    for function, modes in zip(model.free.functions, prior.modes):
        z[modes.entries] = guesses.get((function.field, function.orders[0]), 0.0) / modes.size
    return z
