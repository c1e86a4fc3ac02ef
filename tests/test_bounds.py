import itertools
import math

import numpy as np
import pytest
import sympy
from reference import dense

from pilr import (
    PILR,
    Axis,
    Chebyshev,
    Condition,
    Equation,
    Fourier,
    Grid,
    Indicator,
    PIKernel,
    Variety,
    Weak,
    bounds,
    gallery,
)


def test_formulas_by_hand():
    assert bounds.log_beta(1, 10**7) == 0 and bounds.log_beta(2, 3) == pytest.approx(math.log(162))
    assert bounds.log_covering_number(0.5, 2, 10, 3, math.log(4)) == pytest.approx(math.log(240**2 * 8))
    constants = {
        "sigma": 0.1,
        "M": 2,
        "eta": 0.5,
        "radius": 3,
        "Gamma": 2,
        "log_beta": 4 - math.log(2),
        "delta": 2 / math.e**9,
        "C": 5,
    }
    assert bounds.minimax_risk(100, 1, 55, **constants) == pytest.approx(1.2 * (math.sqrt(math.log(55)) + 2 + 6))
    n = bounds.samples_needed(0.01, 20, 8020, **constants)
    assert bounds.minimax_risk(n, 20, 8020, **constants) <= 0.01 < bounds.minimax_risk(n - 1, 20, 8020, **constants)
    first = 3 * 8 * 2 * 5 * (math.sqrt(4 / 100 * math.log(2 * 4 * 50 / 10)) + math.sqrt(math.log(2) / 100))
    second = max(math.sqrt(8**4 / 100 * math.log(40)), 64 * math.log(100) / 100 * math.log(120))
    constants = {"sigma": 0, "F_max": 2, "delta": 0.1, "C": (3, 1, 1)}
    assert bounds.generalization_gap(100, 4, 50, M=5, **constants) == pytest.approx(first + second)
    assert bounds.network_generalization_gap(100, 4, 50, lipschitz=5, **constants) == pytest.approx(first + second)
    with pytest.raises(ValueError, match="in that order"):
        bounds.minimax_risk(10, 50, 4)


def test_degrees():
    varieties = [gallery.heat().variety, gallery.bernoulli(linear=False).variety, gallery.nonlinear_diffusion().variety]
    assert [variety.degree for variety in varieties] == [1, 2, 3]
    with pytest.raises(ValueError, match="not polynomial"):
        bounds.log_beta(Variety(Equation("u_t = sin(u)"), varieties[1].basis).degree, 100)


@pytest.mark.parametrize("problem", [lambda: gallery.oscillator(4, weak=True), lambda: gallery.heat(20, 5)])
def test_proposition_3_7(problem):
    variety = problem().variety
    D = dense(variety.matrix())
    bound = bounds.effective_dimension_bound(variety, 0.1, 0.01)
    assert bound == pytest.approx(np.sum(1 / (1.1 + 0.01 * np.linalg.eigvalsh(D.T @ dense(variety.gram()) @ D))))
    assert PIKernel(variety, 0.1, 0.01).effective_dimension() <= bound
    assert bounds.effective_dimension_bound(variety, 0.1, np.inf) == pytest.approx(variety.dimension().value / 1.1)


def test_proposition_4_4_checks_its_premises():
    assert bounds.dimension_lower_bound(gallery.nonlinear_diffusion(20, 10).variety) == 10
    grid = Grid(t=Axis(0, 1, 2))
    with pytest.raises(ValueError, match="full row rank"):
        bounds.dimension_lower_bound(Variety(Equation(["u", "u + v^2"], fields=["u", "v"]), grid))
    with pytest.raises(ValueError, match=r"p\(0\)"):
        bounds.dimension_lower_bound(Variety(Equation("u_t = exp(u)"), grid))


def test_constants_from_a_variety():
    variety, t = gallery.oscillator(8).variety, np.arange(8) * np.pi / 4
    assert bounds.feature_bound(variety) == pytest.approx(3)
    assert (bounds.restricted_eigenvalue(variety, t), bounds.restricted_eigenvalue(variety, t[:1])) == (
        pytest.approx(0.5),
        0,
    )
    variety = gallery.bernoulli(20, linear=False).variety
    assert bounds.restricted_eigenvalue(variety, variety.basis.nodes, at=variety.simulate(1)) == pytest.approx(1 / 20)


def _sampled(variety, points):
    Phi = dense(variety.design(points))
    return Phi.T @ Phi


def _trial_grams():
    """Varieties, each with its B under the trials' measure, found without the kernel's code."""
    yield gallery.oscillator(4, weak=True).variety, np.pi * np.diag([2.0] + [1] * 8)
    strong = gallery.oscillator(4).variety
    yield strong, _sampled(strong, strong.trials.points)
    yield strong.select(slice(5)), _sampled(strong, strong.trials.points[:5])
    yield strong.select([]), np.zeros((9, 9))
    yield gallery.heat(30, 6).variety, np.diag(np.arange(186) < 180).astype(float)  # the last level has no row
    part = Variety(Equation("u_t = 1"), Chebyshev("t", (-1, 1), 2), Weak(Indicator("t", (0, 1), 3)))
    yield part, np.array([[1, 1 / 2], [1 / 2, 1 / 3]])
    plane = Chebyshev("t", (-1, 1), 2) * Fourier("x", (0, 4), 1)
    yield (
        Variety(Equation("u_t = u_x"), plane, Weak(Indicator("t", (-1, 1), 2))),
        np.kron([2, 2 / 3], [4, 2, 2]) * np.eye(6),
    )
    grid = Grid(t=Axis(0, 1, 4, scheme="midpoint"))
    pair = Variety(Equation(["u_t = v", "v_t = -u"], fields=["u", "v"]), grid, conditions=Condition("u = 0", t=0))
    yield pair, _sampled(pair, (np.arange(4) + 0.5) / 4)


@pytest.mark.parametrize(("xi", "nu"), [(0.3, 0), (1, 1e-3), (1e-2, 10)])
def test_equation_7_has_the_measure_of_the_trials(xi, nu):
    for variety, B in _trial_grams():
        D, kernel = dense(variety.matrix()), PIKernel(variety, xi, nu)
        inverse = np.linalg.inv(xi * np.eye(len(B)) + nu * D.T @ dense(variety.gram()) @ D)
        for options, C in (({"printed": True}, B @ inverse @ B), ({"measure": "trials"}, inverse @ B)):
            alpha = np.linalg.eigvals(C).real
            assert kernel.effective_dimension(**options) == pytest.approx(np.sum(alpha / (1 + alpha)), abs=1e-9)


def test_the_effective_dimension_over_the_domain_is_that_of_a_fit_to_many_readings():
    variety, t = gallery.oscillator(4, weak=True).variety, np.arange(64)[:, None] * np.pi / 32
    kernel = PIKernel(variety, 0.2, 1e-3)
    fit = PILR(variety, xi=0.2, nu=1e-3).fit(t, np.cos(t[:, 0]))
    assert kernel.effective_dimension() == pytest.approx(fit.effective_dimension_)
    assert kernel.effective_dimension(printed=True, measure="domain") == pytest.approx(
        kernel.effective_dimension(t, True)
    )
    with pytest.raises(ValueError, match="only one"):
        kernel.effective_dimension(t, measure="trials")
    with pytest.raises(ValueError, match="did you mean 'trials'"):
        kernel.effective_dimension(measure="trial")


def test_the_measures_on_the_weak_oscillator():
    kernel = PIKernel(gallery.oscillator(4, weak=True).variety, 0.3, 0.02)
    found = [kernel.effective_dimension(printed=True, measure=measure) for measure in (None, "domain")]
    assert found == pytest.approx([3.48, 1.02], abs=0.005)


def test_proposition_3_7_needs_a_small_gram_matrix():
    for problem, holds in ((gallery.heat(20, 5), True), (gallery.oscillator(4, weak=True), False)):
        printed = PIKernel(problem.variety, 0.5, 1).effective_dimension(printed=True)
        assert (printed <= bounds.effective_dimension_bound(problem.variety, 0.5, 1)) == holds


def test_lemmas_by_hand():
    constants = {"F_max": 2, "radius": 3, "log_beta": 9 - math.log(2), "C": 7}
    expected = 7 * 2 * 5 * (math.sqrt(4 / 100 * math.log(120)) + 0.3)
    assert bounds.rademacher_complexity(100, 4, 50, M=5, **constants) == pytest.approx(expected)
    assert bounds.network_rademacher_complexity(100, 4, 50, lipschitz=5, **constants) == pytest.approx(expected)
    assert bounds.rademacher_complexity(1, 1, 1, M=10) == pytest.approx(10 * math.sqrt(math.log(2)))
    assert bounds.expected_supremum(1, 1, A=2, radius=3, log_beta=4 - math.log(2), C=5) == pytest.approx(60)
    assert bounds.loss_deviation(sigma=1, F_max=0.5, C=2) == (18, 162)
    assert bounds.subexponential_maximum(math.e**3, 2, C=5) == pytest.approx(30)
    assert bounds.loss_complexity(3, sigma=math.sqrt(math.pi / 2), F_max=2) == pytest.approx(30)
    assert bounds.network_log_covering_number(1, 2, 10, 3, lipschitz=2) == pytest.approx(math.log(240**2 * 2))
    with pytest.raises(ValueError, match="lipschitz must be positive"):
        bounds.network_rademacher_complexity(100, 4, 50, lipschitz=0)


@pytest.mark.parametrize("slope", [0.1, 0.5, 0.5 + 1e-13, 3])
def test_lemma_g_6_solves_its_recurrence(slope):
    expected = 2.0
    for depth in range(1, 30):
        assert bounds.network_lipschitz(depth, radius=2, M=5, L_phi=slope) == pytest.approx(expected, rel=1e-12)
        expected = 2 * slope * expected + 5
    assert bounds.network_lipschitz(10**4, radius=2) == math.inf


def test_lemma_g_6_bounds_sampled_networks_once_it_knows_the_inputs():
    """The activation is z^2. With layers of norm 0.9 and |x| = 1, no z has a norm over 0.9."""
    rng = np.random.default_rng(0)

    def on_sphere(radius, *shape):
        W = rng.normal(size=(2000, *shape))
        return radius * W / np.linalg.norm(W, axis=(1, 2), keepdims=True)

    def network(layers, x):
        for W in layers[:-1]:
            x = (W @ x) ** 2
        return (layers[-1] @ x).ravel()

    for depth in (1, 2, 4):
        shapes, x = [(2, 2)] * (depth - 1) + [(1, 2)], on_sphere(1, 2, 1)
        layers = [on_sphere(0.89, *shape) for shape in shapes]
        moved = [W + on_sphere(0.01, *W.shape[1:]) for W in layers]
        slope = np.abs(network(moved, x) - network(layers, x)).max() / 0.01
        constants = {"radius": 0.9, "M": 0.81, "L_phi": 1.8}
        assert slope <= bounds.network_lipschitz(depth, input_norm=1, **constants)
        assert (slope > bounds.network_lipschitz(depth, **constants)) == (depth == 1)


def test_definition_f_2_is_the_mean_over_all_signs(monkeypatch):
    variety, t = gallery.oscillator(8).variety, np.random.default_rng(0).uniform(0, 6, 10)
    signs = np.array(list(itertools.product((-1, 1), repeat=10)))
    exact = 3 * np.abs(signs @ np.exp(1j * t)).mean() / 10
    monkeypatch.setattr(bounds, "SIGNS", 999)
    assert bounds.empirical_rademacher_complexity(variety, t, 3, draws=40_001) == pytest.approx(exact, rel=0.01)
    with pytest.raises(ValueError, match="w = 0"):
        bounds.empirical_rademacher_complexity(Variety(Equation("u_t = 1"), variety.basis), t)


@pytest.mark.parametrize("problem", [lambda: gallery.oscillator(8), lambda: gallery.heat(30, 6)])
def test_lemma_f_8_bounds_the_sampled_complexity_and_has_its_rate(problem):
    variety, shares = problem().variety, []
    M, sizes = bounds.feature_bound(variety), (variety.dimension().value, variety.n_coefficients)
    for n in (100, 1600):
        X = gallery.uniform(variety.basis, n, np.random.default_rng(0))
        bound = bounds.rademacher_complexity(n, *sizes, M=M, F_max=2 * M, radius=2)
        shares.append(bounds.empirical_rademacher_complexity(variety, X, 2) / bound)
    assert max(shares) < 1 and shares[0] == pytest.approx(shares[1], rel=0.2)


def test_lemmas_on_a_disc_of_waves():
    """D.2, F.5, F.6 and F.7 with unit constants, for f = w . (cos t, sin t) with |w| <= 1, so that F_max = 1."""
    rng, n = np.random.default_rng(0), 50
    assert np.linalg.norm(rng.normal(size=(1000, 2)), axis=1).mean() <= bounds.expected_supremum(2, 17)
    t, noise, signs = rng.uniform(0, 2 * np.pi, (300, n)), rng.normal(0, 0.5, (300, n)), rng.choice([-1, 1], (300, n))
    f = np.concatenate([r * np.cos(t - np.arange(24)[:, None, None] * np.pi / 12) for r in (0.5, 1)])
    loss = (f - np.cos(t) - noise) ** 2
    of_functions, of_loss = (np.abs(np.mean(signs * g, axis=-1)).max(axis=0).mean() for g in (f, loss))
    assert of_loss <= bounds.loss_complexity(of_functions, sigma=0.5)
    centred, (norm, variance) = np.abs(loss - loss.mean(axis=(1, 2), keepdims=True)), bounds.loss_deviation(sigma=0.5)
    assert np.exp(centred / norm).mean(axis=(1, 2)).max() <= 2 and np.mean(centred**2, axis=(1, 2)).max() <= variance
    largest = rng.exponential(size=(2000, n)).max(axis=1)  # each has the psi_1 norm 2
    assert np.exp(largest / bounds.subexponential_maximum(n, 2)).mean() <= 2


def test_lemma_d_1_assumption_3_4_and_theorem_3_5_hold_for_the_fit_in_a_ball():
    variety, rng = gallery.oscillator(4).variety, np.random.default_rng(0)
    t = rng.uniform(0, 2, (30, 1))
    Phi, Gamma = variety.design(t), bounds.stability_constant(variety, t)
    assert Gamma == pytest.approx(1 + np.linalg.cond(np.c_[np.cos(t), np.sin(t)]))
    constants = {"M": bounds.feature_bound(variety), "eta": bounds.restricted_eigenvalue(variety, t), "Gamma": Gamma}
    for _ in range(10):
        angles, noise = rng.uniform(0, 7, 2), rng.normal(0, 0.5, 30)
        truths = np.c_[np.cos(angles), np.sin(angles)] @ variety.null_space().T
        fits = np.array([PILR(variety, xi=0, nu=np.inf, radius=1).fit(t, Phi @ w + noise).coef_ for w in truths])
        miss = fits[0] - truths[0]
        assert np.sum((Phi @ miss) ** 2) <= 2 * noise @ Phi @ miss
        assert np.linalg.norm(fits[0] - fits[1]) <= (Gamma - 1) * np.linalg.norm(truths[0] - truths[1])
        assert miss @ miss <= bounds.minimax_risk(30, 2, 9, sigma=0.5, **constants)
    assert bounds.stability_constant(variety, t[:1]) == math.inf


def test_definitions_4_2_and_4_3_agree():
    """The order of the Hilbert series' pole is the most variables that together hold no leading monomial."""
    w = sympy.symbols("w:5")
    rows = [4 * (b - a) + a - a**2 / 2 for a, b in itertools.pairwise(w)]
    for kept in ([0, 1, 2, 3], [0, 2, 3], [1]):
        basis = sympy.groebner([rows[k] for k in kept], *w, order="grevlex")
        leading = [set(np.flatnonzero(p.monoms(order="grevlex")[0])) for p in basis.polys]
        subsets = (set(chosen) for size in range(6) for chosen in itertools.combinations(range(5), size))
        pole = max(len(free) for free in subsets if not any(monomial <= free for monomial in leading))
        assert gallery.bernoulli(5, linear=False).variety.select(kept).dimension().value == pole
