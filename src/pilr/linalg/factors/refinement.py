"""Iterative refinement, which lets a Cholesky factor of the normal equations give the digits of a QR."""

from collections.abc import Callable

import numpy as np

from pilr._types import TINY, Array, Matrix
from pilr.linalg.contract import Unsuitable
from pilr.linalg.matrices import apply, row_norms, smoothed, times
from pilr.linalg.penalty import Penalty

#: Refinement ends when the next correction would be this share of w, or when corrections stop shrinking below the
#: second share, which is then the rounding of the residuals.
SETTLED = 1e-12
STAGNANT = 1e-10
#: At three digits each, four would do.
CORRECTIONS = 8


def refine(
    inverse: Callable[[Array], Array], design: Matrix, penalty: Penalty, xi: float, nu: float, y: Array, b: Array | None
) -> Array:
    """The minimiser, from an approximate H^-1, corrected by the residuals of the rows until they stop mattering."""
    D = penalty.constraints if nu else None
    w = inverse(times(y, design) if b is None or D is None else times(y, design) + nu * times(b, D))
    previous = 1.0
    for _ in range(CORRECTIONS):
        gradient = times(y - apply(design, w), design) - xi * smoothed(penalty.root, w)
        if D is not None:
            gradient -= nu * times(apply(D, w) if b is None else apply(D, w) - b, D)
        step = inverse(gradient)
        w += step
        change = float(np.max(row_norms(step) / np.maximum(row_norms(w), TINY), initial=0))
        if change * min(change / previous, 1) <= SETTLED or previous / 2 < change < STAGNANT:
            return w
        previous = change
    raise Unsuitable("refinement of the normal equations does not settle")
