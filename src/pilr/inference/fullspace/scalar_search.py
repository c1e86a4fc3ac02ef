"""Searches for the least deviance over one positive weight."""

import math
from collections.abc import Callable

import numpy as np
import scipy.optimize

#: A deviance that falls by less than this has not changed.
FLAT = 0.01
#: The scan starts this far above the weight at which the data are ignored, and falls by this factor, which is narrower
#: than any peak of the likelihood.
HEADROOM = 100
SCAN_STEP = 30
#: In decades below that weight: where a flat deviance ends the scan, and where even a QR has no digits left.
FLAT_DEPTH = 11
DEEPEST = 31
#: The best weight is found to this share, which changes the deviance by about FLAT.
PRECISION = 0.1
#: From a good start, the weight moves by this factor, up to so many times.
STRIDE = 4
STRIDES = 40


def minimize(deviance: Callable[[float], float], top: float, cap: float, patience: float) -> float:
    """The best x up to `cap`: a scan downwards from `top` on a logarithmic scale, then Brent's method.

    The likelihood may have several peaks, so the scan goes on until it is `patience` worse than its best.
    """
    logs = [math.log(min(cap, HEADROOM * top))]
    values = []
    while True:
        values.append(deviance(math.exp(logs[-1])))
        depth = (math.log(top) - logs[-1]) / math.log(10)
        stalled = len(values) > 1 and values[-1] > values[-2] - FLAT
        if depth > DEEPEST or values[-1] > min(values) + patience or (stalled and depth > FLAT_DEPTH):
            break
        logs.append(logs[-1] - math.log(SCAN_STEP))
    best = int(np.argmin(values))
    bounds = (logs[min(best + 1, len(logs) - 1)], logs[max(best - 1, 0)])
    found = scipy.optimize.minimize_scalar(
        lambda x: deviance(math.exp(x)), bounds=bounds, method="bounded", options={"xatol": PRECISION}
    )
    return math.exp(found.x if found.fun < values[best] else logs[best])


def descend(deviance: Callable[[float], float], start: float, cap: float) -> float:
    """The best x up to `cap` that is downhill from `start`, from as few values as will bracket it."""
    values: dict[float, float] = {}

    def at(k: float) -> float:
        if k not in values:
            values[k] = deviance(start * STRIDE**k) if start * STRIDE**k <= cap else math.inf
        return values[k]

    k = 0
    direction = -1 if at(-1) < at(0) else 1
    while abs(k) < STRIDES and at(k + direction) < at(k) - FLAT:
        k += direction
    # Near its least the deviance is a x - p log x + c, which three values fix.
    if 0 < (a := (at(k - 1) - 2 * at(k) + at(k + 1)) / (STRIDE - 2 + 1 / STRIDE)) < math.inf:
        p = (at(k - 1) - at(k) + (1 - 1 / STRIDE) * a) / math.log(STRIDE)
        at(k + math.log(min(max(p / a, 1 / STRIDE), STRIDE), STRIDE))
    return start * STRIDE ** min(values, key=at)
