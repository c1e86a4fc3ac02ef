"""The physics-informed kernel of the paper's Eq. 6."""

import math
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import TINY, Array, Seed
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.matrices import apply, dense
from pilr.linalg.solver import Solver
from pilr.variety import Variety

#: Up to this many coefficients the effective dimension is computed exactly.
EXACT_LIMIT = 20_000
#: Entries of the dense vectors that are solved for at once (32 MB).
PIECE = 2**22


class Estimate(float):
    """A number with a standard error, which is 0 if the number is exact."""

    error: float = 0.0


class PIKernel:
    """k(x, y) = phi(x)' M^-1 phi(y), with M = xi I + nu D'TD. The equation must be linear; nu may be infinite."""

    def __init__(self, variety: Variety, xi: float, nu: float) -> None:
        if not isinstance(variety, Variety) or not variety.is_linear:
            raise ValueError(f"PIKernel needs the Variety of a linear equation, got {variety!r}")
        self.variety = variety
        self.xi = _checks.number(xi, "xi", least=TINY)
        self.nu = _checks.number(nu, "nu", least=0, allow_inf=True)
        self._solver = Solver(None, SystemPenalty(variety.system))

    def __reduce__(self) -> tuple[Any, ...]:
        return PIKernel, (self.variety, self.xi, self.nu)

    def __call__(self, X: Any, Y: Any = None) -> Array:
        """The kernel matrix, shape (len(X), len(Y)); with several fields, one block of that shape for each pair."""
        left = self.variety.design(X)
        right = left if Y is None else self.variety.design(Y)
        if right.shape[0] > left.shape[0]:
            return self(Y, X).T
        _checks.require_memory(2 * 8.0 * left.shape[0] * right.shape[0], "The kernel matrix", "pass fewer points")
        prior = self._solver.prior(self.nu / self.xi)
        out = np.empty((right.shape[0], left.shape[0]))
        step = PIECE // left.shape[1] + 1
        for a in range(0, len(out), step):
            out[a : a + step] = apply(left, prior.inverse(dense(right[a : a + step]))) / self.xi
        return (out + out.T) / 2 if Y is None else out.T

    def effective_dimension(
        self, X: Any = None, printed: bool = False, probes: int = 64, random_state: Seed = 0
    ) -> Estimate:
        """tr(C (C + I)^-1), where C = M^-1 B is the kernel's integral operator and B = E[phi phi'].

        The mean is over the domain, or over the points X. `printed` takes C = B M^-1 B, as the paper's Eq. 7 prints
        it. Past 20,000 coefficients the trace is estimated from random probes, and `.error` is its standard error.
        """
        system = self.variety.system
        rows = system.mean_square_root() if X is None else self.variety.design(X)
        rows = rows if X is None else rows / math.sqrt(rows.shape[0] / system.fields)
        rows = rows.T @ rows if printed else rows
        factor = Solver(rows, self._solver.problem.penalty).factor(self.xi, self.nu)
        if min(rows.shape) <= EXACT_LIMIT:
            return Estimate(factor.trace())
        rng = _checks.generator(random_state)
        probes = _checks.count(probes, "probes", least=2)
        signs = (rng.choice([-1.0, 1.0], (1, rows.shape[0])) for _ in range(probes))
        traces = [float(np.sum(z * apply(rows, factor.solve(z, None)))) for z in signs]
        result = Estimate(np.mean(traces))
        result.error = float(np.std(traces, ddof=1)) / math.sqrt(probes)
        return result
