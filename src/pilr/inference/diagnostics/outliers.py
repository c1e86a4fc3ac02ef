"""Wild readings in a small sample. They drag the fit, which hides them among the residuals that they cause.

So readings are deleted one after another in the linearisation, and each is compared with the scatter of those that are
left: the externally studentised residual, in the order of Rosner's (1983) test for several outliers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from pilr._types import Array
from pilr.equation import dates
from pilr.inference.uncertainty.posterior import Posterior

#: A residual is wild from this many standard deviations on, which are that multiple of the median deviation.
WILD = 10
PER_MEDIAN = 1 / scipy.special.ndtri(3 / 4)
#: With few degrees of freedom it must also be this unlikely that any is as large.
CHANCE = 1e-3
#: A sample is small up to this many readings. Up to that many of them, and that share, may be wild.
SMALL = 200
MOST = 4
SHARE = 0.2
#: The test costs a solve, so it waits for a residual of this many robust standard deviations. Dragged ones grow with
#: the share of the readings that is fitted, so it is always made from that share on.
SUSPECT = 3
DRAGGED = 0.1
#: A reading that the fit passes through to this share has no residual to judge.
INTERPOLATED = 1e-8
#: Wild readings are gross if the others leave under this share of the squares.
GROSS = 0.01
#: A fit says little of some readings if it leaves this share of their squares about their mean.
UNEXPLAINED = 0.1


class Outliers(NamedTuple):
    """The warning, if one is due; and the remark for another warning that a wild reading could explain."""

    message: str | None = None
    is_gross: bool = False
    remark: str = ""


def _reading(posterior: Posterior, column: int, row: int) -> str:
    """One of a measurement's witness, in words."""
    witness = posterior.objective.measurements[column].witness
    assert witness is not None
    points, one = witness
    basis = posterior.objective.system.basis
    axes = [axis for axis in points if axis not in getattr(one.quantity, "spanned", ())]
    return f"{one.values[row]:.6g}" + "".join(
        f", at {axis} = {dates.shown(points[axis][row], basis.origin_of(axis))}" for axis in axes
    )


def advice(posterior: Posterior, column: int, rows: Sequence[int], count: int) -> str:
    """For some of `count` rows of a measurement's witness, the first being the wildest."""
    return (
        f"{len(rows)} of {count} residuals are over {WILD} times the typical one, and may drag the fit: the wildest "
        f"reading is {_reading(posterior, column, rows[0])}. Check those readings, write NaN for a missing one, or "
        "give noise='robust'"
    )


def _deleted(residuals: Array, left: Array, rows: Array, columns: Array, freedom: float) -> tuple[list[int], float]:
    """The wild ones among these rows, and the squares that they leave. `left` is the diagonal of I - H, which has these
    `columns`."""
    order: list[int] = []
    found: tuple[list[int], float] = ([], 0.0)
    is_kept = np.ones(len(residuals), bool)
    while len(order) < len(rows) and freedom - len(order) > 2 and (is_open := left[rows] > INTERPOLATED).any():
        j = int(np.argmax(np.where(is_open, residuals[rows] ** 2 / np.maximum(left[rows], INTERPOLATED), -1)))
        row, column = rows[j], columns[j] / left[rows[j]]
        own = residuals[row] ** 2 / left[row]
        residuals = residuals - residuals[row] * column
        left = left - left[row] * column**2
        columns = columns - np.outer(columns[:, row], column)
        order.append(row)
        is_kept[row] = False
        rest = float(np.sum(residuals[is_kept] ** 2))
        degrees = freedom - len(order)
        bar = max(WILD, -scipy.special.stdtrit(degrees, CHANCE / 2 / len(residuals) ** len(order)))
        if own > bar**2 * rest / degrees:
            found = (list(order), rest)
    return found


def _beside_the_fit(posterior: Posterior, own: slice, residuals: Array) -> tuple[list[int], float]:
    n = len(residuals)
    is_suspect = SUSPECT * PER_MEDIAN * np.median(np.abs(residuals)) < np.abs(residuals).max()
    if not (is_suspect or len(posterior.estimate.theta) + 1 > DRAGGED * n):
        return [], 0.0
    left = 1 - posterior.leverages[own]
    rows = np.argsort(-(residuals**2) / np.maximum(left, INTERPOLATED))[: min(MOST, int(SHARE * n))]
    columns = np.eye(n)[rows] - posterior.hat_rows(own.start + rows)[:, own]
    return _deleted(residuals, left, rows, columns, float(left.sum()))


def _beside_a_constant(values: Array) -> tuple[list[int], float]:
    n = len(values)
    rows = np.argsort(-np.abs(values - np.median(values)))[: min(MOST // 2, int(SHARE * n))]
    return _deleted(values - values.mean(), np.full(n, 1 - 1 / n), rows, np.eye(n)[rows] - 1 / n, n - 1)


def _in_measurement(posterior: Posterior, k: int, own: slice) -> Outliers | None:
    """A nonlinear fit may be dragged so far that its linearisation says nothing of the other readings. So they are also
    compared with their mean. A real peak stands out there too, but then the fit does far better than that mean."""
    one = posterior.objective.measurements[k]
    w, theta, _ = posterior.estimate
    n = len(one.values)
    predicted = one.term.at(posterior.objective.system.unknowns, theta).value(w)
    residuals = one.noise.residuals(predicted, one.values)
    residuals = residuals / (np.abs(residuals).max() or 1)
    wild, rest = _beside_the_fit(posterior, own, residuals)
    message = None
    is_gross = rest < GROSS * float(residuals @ residuals)
    if wild:
        message = advice(posterior, k, wild, n)
    elif one.noise.name == "gaussian" and not posterior.objective.is_linear:
        size = np.abs(one.values).max() or 1
        wild, rest = _beside_a_constant(one.values / size)
        squares = float(np.sum(((predicted - one.values) / size) ** 2))
        is_gross = squares > rest * (1 + WILD / (n - len(wild)))
        if wild and is_gross:
            message = advice(posterior, k, wild, n)
        elif len(wild) == 1 and squares > UNEXPLAINED * rest:
            message = (
                f"the fit rests on one reading, {_reading(posterior, k, wild[0])}, and says little of the others. If "
                "that one is wild, write NaN for it, or give noise='robust'"
            )
    if not wild:
        return None
    return Outliers(message, is_gross, f". Or a reading is wild: {_reading(posterior, k, wild[0])}, stands far out")


def outliers(posterior: Posterior) -> Outliers:
    """For the first small measurement that has any."""
    first = 0
    for k, one in enumerate(posterior.objective.measurements):
        n = len(one.values)
        is_small = one.witness and 1 / SHARE <= n == one.summary.n <= SMALL and one.noise.name != "robust"
        if is_small and (found := _in_measurement(posterior, k, slice(first, first + n))):
            return found
        first += n
    return Outliers()
