"""Whether a scheme amplifies errors, from the eigenvalues of one linearised step."""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse.linalg

from pilr._types import Array
from pilr.discrete.forward import Forward

Step = Callable[[Array], Array]

#: A scheme is unstable if it amplifies an oscillating error this much over the run.
UNSTABLE = 10
#: Growth factors are found densely up to this state. Past it ARPACK finds them to this tolerance, which hides any
#: under VISIBLE. The more steps there are, the smaller a factor matters: it gets one restart for so many, within those.
DENSE_STATE = 150
ARPACK_TOLERANCE = 1e-3
STEPS_PER_RESTART = 10
RESTARTS = (6, 20)
VISIBLE = 1.01
#: A growth factor with a real part above this is the equation's own. It is 1 but for rounding.
OWN_GROWTH = 1 + 1e-12


def _oscillating_growth(step: Step, size: int, steps: int) -> float:
    """The largest factor of such a growth, which is the scheme's own: an equation's takes many steps."""
    operator = scipy.sparse.linalg.LinearOperator((size, size), lambda x: step(x.ravel()), dtype=float)
    try:
        if size <= DENSE_STATE:
            growth = np.linalg.eigvals(operator @ np.eye(size))
        else:
            start, restarts = np.cos(np.arange(size) ** 2.0), np.clip(steps // STEPS_PER_RESTART, *RESTARTS)
            growth = scipy.sparse.linalg.eigs(
                operator, 2, v0=start, tol=ARPACK_TOLERANCE, maxiter=restarts, return_eigenvectors=False
            )
            growth = np.where(np.abs(growth) > VISIBLE, growth, 0)
    except (scipy.sparse.linalg.ArpackError, np.linalg.LinAlgError):
        return 0.0
    return float(np.abs(growth[growth.real <= OWN_GROWTH]).max(initial=0))


def _zigzag_growth(forward: Forward, step: Step, columns: Array) -> float:
    """How much faster than a constant a zigzag grows along a one-sided axis, as it does against the flow."""
    grid = forward.grid
    field, node = np.divmod(columns, grid.size)
    index = np.unravel_index(node if grid.mask is None else np.flatnonzero(grid.mask)[node], grid.shape)

    def growth(signs: Array) -> float:
        return float(signs @ step(signs)) / len(signs)

    return max(
        (
            growth(signs * (-1.0) ** index[k]) / max(growth(signs), 1)
            for k in forward.system.layout.upwind
            for signs in (np.ones(len(columns)), (-1.0) ** field)
        ),
        default=0.0,
    )


def instability(forward: Forward, step: Step, columns: Array, steps: int) -> str | None:
    """The warning, if so many steps like this one call for it. It moves on the state in these columns of w."""
    assert forward.time is not None
    worst = max(_oscillating_growth(step, len(columns), steps), _zigzag_growth(forward, step, columns))
    if not (worst > 1 and math.log(worst) * (steps + 1) > math.log(UNSTABLE)):
        return None
    return (
        f"the scheme is unstable: it multiplies some errors by {worst:.4g} at each of {steps} steps; take more steps "
        f"along {forward.grid.axes[forward.time]}, or use scheme='backward' or 'midpoint'"
        + "; and check that each one-sided space axis leans against the flow, at accuracy 1 or 2"
        * bool(forward.system.layout.upwind)
    )
