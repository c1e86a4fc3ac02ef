"""The paper's theory as functions (Koshizuka and Sato 2025).

The theorems have unknown constants, which are arguments here and default to 1. What comes back is a rate, good for
comparing problems, and not a guarantee. beta overflows, so it is always passed as its logarithm.
"""

import itertools
import math
from typing import Any

import numpy as np
import scipy.linalg

from pilr import _checks
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.matrices import dense, identity, row_norms
from pilr.linalg.solver import Solver
from pilr.variety import Variety


def _positive(**values: float) -> None:
    for name, value in values.items():
        if not _checks.number(value, name) > 0:
            raise ValueError(f"{name} must be positive, got {value!r}")


def _check(d_V: int, d: int, log_beta: float, delta: float = 0.5) -> None:
    if _checks.count(int(d_V), "d_V", least=0) > _checks.count(d, "d"):
        raise ValueError(f"d_V = {int(d_V)} cannot exceed d = {d}; are they in that order?")
    _checks.number(log_beta, "log_beta", least=0)
    if not 0 < _checks.number(delta, "delta") < 1:
        raise ValueError(f"delta is the chance of failure, between 0 and 1, got {delta!r}")


def _entropy(d_V: int, argument: float) -> float:
    """d_V log(argument), which is no less than 0."""
    return int(d_V) * math.log(max(argument, 1))


def log_beta(degree: float, d: int) -> float:
    """log of rho (2 rho - 1)^(d + 1), the Petrovskii-Oleinik-Milnor bound. `Variety.degree` gives rho."""
    if degree == math.inf:
        raise ValueError(
            "the equation is not polynomial, even with its denominators cleared, so beta has no such bound"
        )
    rho = _checks.count(degree, "degree")
    return math.log(rho) + (_checks.count(d, "d") + 1) * math.log(2 * rho - 1)


def log_covering_number(epsilon: float, d_V: int, d: int, radius: float, log_beta: float = 0.0) -> float:
    """Lemma B.2: d_V log(2 R d_V d / epsilon) + log(2 beta), for epsilon up to the diameter 2R."""
    _check(d_V, d, log_beta)
    _positive(epsilon=epsilon, radius=radius)
    return _entropy(d_V, 2 * radius * int(d_V) * d / min(epsilon, 2 * radius)) + math.log(2) + log_beta


def minimax_risk(
    n: float,
    d_V: int,
    d: int,
    *,
    sigma: float = 1.0,
    M: float = 1.0,
    eta: float = 1.0,
    radius: float = 1.0,
    Gamma: float = 1.0,
    log_beta: float = 0.0,
    delta: float = 0.05,
    C: float = 1.0,
) -> float:
    """Theorem 3.5, a bound on |w_hat - w|^2 that holds with probability 1 - delta:

    C sigma M Gamma R / eta * (sqrt(d_V log(d_V d)) + sqrt(log(2 beta)) + 2 sqrt(log(2 / delta))) / sqrt(n).
    """
    _check(d_V, d, log_beta, delta)
    _positive(n=n, sigma=sigma, M=M, radius=radius, Gamma=Gamma, C=C)
    if _checks.number(eta, "eta", least=0) == 0:
        return math.inf
    terms = (
        math.sqrt(_entropy(d_V, int(d_V) * d)) + math.sqrt(math.log(2) + log_beta) + 2 * math.sqrt(math.log(2 / delta))
    )
    return C * sigma * M * Gamma * radius / eta * terms / math.sqrt(n)


def samples_needed(risk: float, d_V: int, d: int, **constants: float) -> int:
    """The least n at which `minimax_risk`, with these constants, is at most `risk`."""
    _positive(risk=risk, eta=constants.get("eta", 1.0))
    return math.ceil((minimax_risk(1, d_V, d, **constants) / risk) ** 2)


def generalization_gap(
    n: float,
    d_V: int,
    d: int,
    *,
    sigma: float = 1.0,
    M: float = 1.0,
    F_max: float = 1.0,
    radius: float = 1.0,
    log_beta: float = 0.0,
    delta: float = 0.05,
    C: tuple[float, float, float] = (1.0, 1.0, 1.0),
) -> float:
    """Theorem F.9, a bound on sup |L_n(w) - L(w)|. F_max bounds the functions, and C is (C_0, C_1, C_2)."""
    _check(d_V, d, log_beta, delta)
    _positive(n=n, M=M, F_max=F_max, radius=radius, C=min(C))
    spread = 4 * F_max + _checks.number(sigma, "sigma", least=0)
    complexity = math.sqrt(_entropy(d_V, 2 * radius * int(d_V) * d / (M * F_max))) + math.sqrt(math.log(2) + log_beta)
    mean = C[0] * (4 * F_max + sigma * math.sqrt(2 / math.pi)) * F_max * M * complexity / math.sqrt(n)
    return mean + spread**2 * max(
        math.sqrt(C[1] * math.log(4 / delta) / n), C[2] * math.log(n) * math.log(12 / delta) / n
    )


def network_generalization_gap(n: float, d_V: int, d: int, *, lipschitz: float, **constants: Any) -> float:
    """Theorem G.8, for a polynomial network: Theorem F.9 with the network's Lipschitz constant in w in place of M."""
    return generalization_gap(n, d_V, d, M=lipschitz, **constants)


def effective_dimension_bound(variety: Variety, xi: float, nu: float) -> float:
    """Proposition 3.7: the sum of 1 / (1 + xi + nu alpha) over the d eigenvalues alpha of D'TD, d_V of them zero.

    It bounds `PIKernel.effective_dimension` only if the basis's Gram matrix B is at most the identity.
    """
    variety._require_linear("Proposition 3.7")
    xi = _checks.number(xi, "xi", least=0)
    nu = _checks.number(nu, "nu", least=0, allow_inf=True)
    # The sum is the trace of (I + M)^-1, which needs no eigenvalues.
    every = identity(variety.n_coefficients)
    return float(Solver(None, SystemPenalty(variety.system)).factor(1 + xi, nu).variances(every).sum())


def dimension_lower_bound(variety: Variety) -> int:
    """Proposition 4.4: the dimension that the linear part alone leaves, which is at most d_V.

    The proposition fails where w = 0 is singular, so this requires p(0) = 0 and a Jacobian of full row rank there.
    """
    zero = np.zeros(variety.n_coefficients)
    with np.errstate(all="ignore"):
        if np.any(variety.residual(zero) != 0):
            raise ValueError("Proposition 4.4 needs w = 0 on the variety, and p(0) is not 0; use variety.dimension()")
        nullity = variety.tangent_space(zero).shape[1]
    if not variety.is_linear and nullity != variety.n_coefficients - variety.n_constraints:
        raise ValueError(
            f"Proposition 4.4 needs a linear part of full row rank, and its rank is {variety.n_coefficients - nullity} "
            f"of {variety.n_constraints}; use variety.dimension()"
        )
    return nullity


def feature_bound(variety: Variety, X: Any = None) -> float:
    """M of Assumption 3.2: the largest |phi(x)| over the points X, or over 4096 spread through the domain."""
    basis = variety.basis
    if X is None and isinstance(basis, Grid) and basis.mask is not None:
        X = basis.nodes
    elif X is None:
        low, high = np.array(list(basis.domain.values())).T
        X = np.vstack(
            [
                np.random.default_rng(0).uniform(low, high, (4096, len(low))),
                list(itertools.product(*basis.domain.values())),
            ]
        )
    return float(row_norms(basis(X)).max())


def restricted_eigenvalue(variety: Variety, X: Any, at: Any = None) -> float:
    """eta of Assumption 3.3: the least |Phi w|^2 / (n |w|^2) over the kernel of D, or the tangent space at `at`.

    Over all w, as the paper states it, eta is 0 whenever n < d.
    """
    if at is None:
        variety._require_linear("restricted_eigenvalue without `at`")
    basis: Array = variety.null_space() if at is None else variety.tangent_space(at)
    seen = dense(variety.design(X) @ basis)
    if not 0 < seen.shape[1] <= len(seen):
        return 0.0 if seen.shape[1] else math.inf
    return float(scipy.linalg.svdvals(seen)[-1] ** 2 * len(variety.fields) / len(seen))
