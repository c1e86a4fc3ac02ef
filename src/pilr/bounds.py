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
from pilr._types import Array, Seed
from pilr.bases import Grid
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.matrices import dense, identity, row_norms
from pilr.linalg.solver import Solver
from pilr.variety import Variety

#: Entries of the random signs that are drawn at once (32 MB).
SIGNS = 2**22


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


def _dudley(d_V: int, argument: float, log_beta: float) -> float:
    """sqrt(d_V log(argument)) + sqrt(log(2 beta)), the form of every entropy integral here."""
    return math.sqrt(_entropy(d_V, argument)) + math.sqrt(math.log(2) + log_beta)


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


def expected_supremum(
    d_V: int, d: int, *, A: float = 1.0, radius: float = 1.0, log_beta: float = 0.0, C: float = 1.0
) -> float:
    """Lemma D.2, a bound on E sup z_w for a centred process whose increments have a psi_2 norm of up to A |w - w'|:

    C A R (sqrt(d_V log(d_V d)) + sqrt(log(2 beta))).
    """
    _check(d_V, d, log_beta)
    _positive(A=A, radius=radius, C=C)
    return C * A * radius * _dudley(d_V, int(d_V) * d, log_beta)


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
    terms = expected_supremum(d_V, d, log_beta=log_beta) + 2 * math.sqrt(math.log(2 / delta))
    return C * sigma * M * Gamma * radius / eta * terms / math.sqrt(n)


def samples_needed(risk: float, d_V: int, d: int, **constants: float) -> int:
    """The least n at which `minimax_risk`, with these constants, is at most `risk`."""
    _positive(risk=risk, eta=constants.get("eta", 1.0))
    return math.ceil((minimax_risk(1, d_V, d, **constants) / risk) ** 2)


def loss_deviation(*, sigma: float = 1.0, F_max: float = 1.0, C: float = 1.0) -> tuple[float, float]:
    """Lemma F.5, on the centred squared loss: its psi_1 norm is at most 2 s^2, and its variance at most C s^4.

    It returns those two, with s = 4 F_max + sigma.
    """
    _positive(F_max=F_max, C=C)
    spread = 4 * F_max + _checks.number(sigma, "sigma", least=0)
    return 2 * spread**2, C * spread**4


def subexponential_maximum(n: float, nu: float, *, C: float = 1.0) -> float:
    """Lemma F.6: C nu log n bounds the psi_1 norm of the largest of n >= 2 variables whose norm is at most nu."""
    _positive(nu=nu, C=C)
    return C * nu * math.log(_checks.number(n, "n", least=2))


def loss_complexity(complexity: float, *, sigma: float = 1.0, F_max: float = 1.0) -> float:
    """Lemma F.7, a bound on the Rademacher complexity of the squared loss, given that of the functions:

    (4 F_max + 2 sigma sqrt(2 / pi)) complexity.
    """
    _positive(F_max=F_max)
    slope = 4 * F_max + 2 * _checks.number(sigma, "sigma", least=0) * math.sqrt(2 / math.pi)
    return slope * _checks.number(complexity, "complexity", least=0)


def rademacher_complexity(
    n: float,
    d_V: int,
    d: int,
    *,
    M: float = 1.0,
    F_max: float = 1.0,
    radius: float = 1.0,
    log_beta: float = 0.0,
    C: float = 1.0,
) -> float:
    """Lemma F.8, a bound on the Rademacher complexity of the functions on the variety with |w| <= R:

    C F_max M (sqrt(d_V log(2 R d_V d / (M F_max))) + sqrt(log(2 beta))) / sqrt(n).

    A negative logarithm counts as 0. The formula depends on the scale of the basis, which the complexity does not: it
    tends to 0 with M while M R stays fixed. So scale the basis to M >= 1.

    >>> round(rademacher_complexity(100, 2, 33), 3), round(rademacher_complexity(100, 33, 33), 3)
    (0.396, 1.676)
    """
    _check(d_V, d, log_beta)
    _positive(n=n, M=M, F_max=F_max, radius=radius, C=C)
    return C * F_max * M * _dudley(d_V, 2 * radius * int(d_V) * d / (M * F_max), log_beta) / math.sqrt(n)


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
    _positive(C=min(C))
    complexity = rademacher_complexity(n, d_V, d, M=M, F_max=F_max, radius=radius, log_beta=log_beta, C=C[0])
    spread = 4 * F_max + _checks.number(sigma, "sigma", least=0)
    mean = (4 * F_max + sigma * math.sqrt(2 / math.pi)) * complexity  # as printed; Lemma F.7 has 2 sigma
    return mean + spread**2 * max(
        math.sqrt(C[1] * math.log(4 / delta) / n), C[2] * math.log(n) * math.log(12 / delta) / n
    )


def network_lipschitz(
    depth: int, *, radius: float = 1.0, M: float = 1.0, L_phi: float = 1.0, input_norm: float | None = None
) -> float:
    """Lemma G.6: l_L, such that a change of up to epsilon in each layer moves the network by at most l_L epsilon.

    l_L = M (q^(L-1) - 1) / (q - 1) + input_norm q^(L-1), with q = R L_phi; it is infinite where that overflows.

    The network has `depth` layers whose norms are at most R = `radius`. M bounds the norm of a layer's activations, and
    L_phi is their Lipschitz constant. `input_norm` bounds |x|. The paper prints R for it, which is the default, and
    which holds only if |x| <= R.

    >>> round(network_lipschitz(3, radius=2, M=5), 9)  # 5 (1 + 2) + 2 * 4
    23.0
    """
    hidden = _checks.count(depth, "depth") - 1
    input_norm = radius if input_norm is None else input_norm
    _positive(radius=radius, M=M, L_phi=L_phi, input_norm=input_norm)
    growth = math.log(radius) + math.log(L_phi)
    try:
        series = math.expm1(hidden * growth) / math.expm1(growth) if growth and hidden else hidden
        return M * series + input_norm * math.exp(hidden * growth)
    except OverflowError:
        return math.inf


def network_log_covering_number(
    epsilon: float, d_V: int, d: int, radius: float, log_beta: float = 0.0, *, lipschitz: float
) -> float:
    """Lemma G.6: the networks' cover at epsilon in the sup norm is the weights' cover at epsilon / `lipschitz`."""
    _positive(epsilon=epsilon, lipschitz=lipschitz)
    return log_covering_number(epsilon / lipschitz, d_V, d, radius, log_beta)


def network_rademacher_complexity(n: float, d_V: int, d: int, *, lipschitz: float, **constants: float) -> float:
    """Lemma G.7, for a polynomial network: Lemma F.8 with `network_lipschitz` in place of M."""
    _positive(lipschitz=lipschitz)
    return rademacher_complexity(n, d_V, d, M=lipschitz, **constants)


def network_generalization_gap(n: float, d_V: int, d: int, *, lipschitz: float, **constants: Any) -> float:
    """Theorem G.8, for a polynomial network: Theorem F.9 with `network_lipschitz` in place of M."""
    _positive(lipschitz=lipschitz)
    return generalization_gap(n, d_V, d, M=lipschitz, **constants)


def effective_dimension_bound(variety: Variety, xi: float, nu: float) -> float:
    """Proposition 3.7: the sum of 1 / (1 + xi + nu alpha) over the d eigenvalues alpha of D'TD, d_V of them zero.

    It bounds `PIKernel.effective_dimension` only if the basis's Gram matrix B is at most the identity. Under the
    trials' measure that holds for the paper's grids, and not for its Fourier bases.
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


def stability_constant(variety: Variety, X: Any) -> float:
    """A Gamma for Assumption 3.4: 1 + the condition number of Phi on the kernel of D, and infinite if eta is 0.

    Under the same noise, the fit of Eq. 3 is a projection onto a convex set in the norm |Phi w|, so it moves no further
    than the true weights do in that norm.
    """
    variety._require_linear("stability_constant")
    seen = dense(variety.design(X) @ variety.null_space())
    if not 0 < seen.shape[1] <= len(seen):
        return math.inf if seen.shape[1] else 1.0
    return 1 + float(np.linalg.cond(seen))


def empirical_rademacher_complexity(
    variety: Variety, X: Any, radius: float = 1.0, draws: int = 1000, random_state: Seed = 0
) -> float:
    """Definition F.2 at the points X, for the solutions of Dw = 0 with |w| <= R, as a mean over `draws` sets of signs.

    For signs tau the supremum is R |N' Phi' tau| / n, with N an orthonormal basis of the kernel of D. The relative
    standard error is under 1 / sqrt(draws).
    """
    variety._require_linear("empirical_rademacher_complexity")
    if np.any(variety.rhs()):
        raise ValueError("empirical_rademacher_complexity needs w = 0 on the variety; drop the sources and values")
    _positive(radius=radius)
    draws, rng = _checks.count(draws, "draws"), _checks.generator(random_state)
    seen = dense(variety.design(X) @ variety.null_space())
    step = SIGNS // len(seen) + 1
    signs = (rng.choice([-1.0, 1.0], (min(step, draws - a), len(seen))) for a in range(0, draws, step))
    return radius * sum(float(np.linalg.norm(tau @ seen, axis=1).sum()) for tau in signs) / (draws * len(seen))
