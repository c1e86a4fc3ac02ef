"""The physics-informed kernel of the paper's Eq. 6."""

import math
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import TINY, Array, Matrix, Seed
from pilr.bases import Basis
from pilr.bases.base import stack
from pilr.bases.points import as_matrix, gauss, tensor
from pilr.discrete.penalty import SystemPenalty
from pilr.discrete.placement import ROW
from pilr.discrete.system import System
from pilr.linalg.matrices import apply, dense
from pilr.linalg.solver import Solver
from pilr.trials import Weak
from pilr.variety import Variety

#: Up to this many coefficients the effective dimension is computed exactly.
EXACT_LIMIT = 20_000
#: Entries of the dense vectors that are solved for at once (32 MB).
PIECE = 2**22


class Estimate(float):
    """A number with a standard error, which is 0 if the number is exact."""

    error: float = 0.0


def _lebesgue_root(basis: Basis, trials: Basis) -> Matrix:
    """R with R'R the integral of phi phi' over the domain of the trials, and over all of any axis that they lack."""
    rules = {}
    for axis in basis.axes:
        breaks = np.unique(np.clip(basis.breaks(axis), *trials.domain.get(axis, basis.domain[axis])))
        # The resolution is exact for piecewise polynomials, and only rough for other functions.
        rules[axis] = gauss(breaks, basis.resolution(axis) * (1 if basis.is_local else 2))
    weights = np.prod(list(tensor({axis: rule[1]} for axis, rule in rules.items()).values()), axis=0)
    size = 0 if basis.is_local else 2 * 8.0 * len(weights) * basis.size
    _checks.require_memory(size, "The Gram matrix under the trials' measure", "pass points X")
    points = tensor({axis: rule[0]} for axis, rule in rules.items())
    return as_matrix(basis.table(points, {}), np.sqrt(weights))


def _dirac_root(system: System) -> Matrix:
    """R with R'R the sum of phi phi' over the places of an equation's rows; of several equations, the mean of those."""
    terms = system.terms[: system.equations]
    places = [(term.placement.points(ROW), term.placement.shape) for term in terms]
    tables = [
        as_matrix(system.basis.table({axis: np.broadcast_to(x, shape).ravel() for axis, x in points.items()}, {}))
        for points, shape in places
    ]
    root = stack(tables) / math.sqrt(len(terms))
    return root if system.kept is None else root[system.kept[system.kept < root.shape[0]]]


class PIKernel:
    """k(x, y) = phi(x)' M^-1 phi(y), with M = xi I + nu D'TD. The equation must be linear; nu may be infinite.

    Examples
    --------
    The oscillator leaves a cosine and a sine. Each has the mean square 1/2, and its square has the integral pi.

    >>> from pilr import PIKernel, gallery
    >>> kernel = PIKernel(gallery.oscillator(4, weak=True).variety, xi=0.5, nu=float("inf"))
    >>> round(kernel.effective_dimension(), 3)  # 2 (1/2) / (1/2 + xi)
    1.0
    >>> round(kernel.effective_dimension(printed=True), 3)  # 2 pi^2 / (pi^2 + xi)
    1.904
    """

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

    def _gram_root(self, X: Any, measure: str) -> Matrix:
        """R with R'R = B."""
        system, trials = self.variety.system, self.variety.trials
        if X is not None:
            rows = self.variety.design(X)
            return rows / math.sqrt(rows.shape[0] / system.fields)
        if measure == "domain":
            return system.mean_square_root()
        root = _lebesgue_root(system.basis, trials.basis) if isinstance(trials, Weak) else _dirac_root(system)
        return system.for_each_field(root)

    def effective_dimension(
        self,
        X: Any = None,
        printed: bool = False,
        probes: int = 64,
        random_state: Seed = 0,
        *,
        measure: str | None = None,
    ) -> Estimate:
        """The sum of alpha / (1 + alpha) over the eigenvalues alpha of M^-1 B, where B is the Gram matrix of the basis.

        By default B is the mean of phi phi' over the domain. The result is then what `PILR.effective_dimension_` tends
        to, at these xi and nu, as uniform readings grow in number. On a grid that mean is over the nodes.

        Parameters
        ----------
        X : array of shape (n, axes), optional
            B is the mean over these points.
        printed : bool
            Take the paper's Eq. 7 as it is printed: the eigenvalues of B M^-1 B, with B under the trials' measure.
        probes, random_state
            Past 20,000 coefficients the sum is estimated from random probes, and `.error` is its standard error.
        measure : "domain" or "trials", optional
            That of B, whatever `printed` is. The trials' measure is not normalised: B is the integral over the domain
            of weak trials, and otherwise the sum over the points at which the equation has a row.
        """
        if X is not None and measure is not None:
            raise ValueError(f"X and measure={measure!r} each give the measure of B; pass only one of them")
        measure = ("trials" if printed else "domain") if measure is None else measure
        rows = self._gram_root(X, _checks.choice(measure, "measure", ("domain", "trials")))
        if not rows.shape[0]:
            return Estimate(0)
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
