import numpy as np
import pytest
import scipy.optimize
from reference import dense, error
from sklearn.exceptions import ConvergenceWarning

from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Fourier,
    Grid,
    Unknown,
    UnknownField,
    Variety,
    Weak,
    gallery,
)


def noisy(variety, w, n, noise, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(*np.array(list(variety.basis.domain.values())).T, (n, len(variety.basis.axes)))
    return X, variety.design(X) @ w + noise * rng.standard_normal(n)


def test_penalised_fit_matches_a_general_minimiser():
    X, y, _ = (problem := gallery.nonlinear_diffusion(10, 6)).draw(30, random_state=1)
    variety, Phi = problem.variety, dense(problem.variety.design(X))

    def residuals(w):
        return np.concatenate([(Phi @ w - y) / np.sqrt(30), 1e-2 * w, 0.1 * variety.residual(w)])

    expected = scipy.optimize.least_squares(residuals, np.ones(66), jac="3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15).x
    assert error(PILR(variety, xi=1e-4, nu=1e-2, tol=1e-14).fit(X, y).coef_, expected) < 1e-6
    adam = PILR(
        variety, xi=1e-4, nu=1e-2, solver="adam", max_iter=20000, tol=1e-9, solver_options={"decay": 0.9998}
    ).fit(X, y)
    assert adam.solver_ == "adam" and error(adam.coef_, expected) < 1e-3


@pytest.mark.parametrize("kind", ["grid", "weak"])
def test_adam_matches_a_numpy_twin(kind):
    ring = Fourier("t", (0, 1), 3)
    variety = Variety(
        Equation("u_t = t*u^2"),
        *((ring, Weak(BSpline("t", (0, 1), 5))) if kind == "weak" else (Grid(t=Axis(0, 1, 300)),)),
        conditions=Condition("u^3 = 1", t=0),
    )
    X, y = noisy(variety, np.ones(variety.n_coefficients), 20, 0.1)
    Phi, (w, mean, square) = variety.design(X), np.zeros((3, variety.n_coefficients))
    for epoch in range(1, 20):
        g = 2 * (
            Phi.T @ (Phi @ w - y) / 20
            + 1e-3 * w
            + 1e-8 * variety.jacobian(w).T @ (variety.gram() @ variety.residual(w))
        )
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
        w = w - 0.01 * 0.999 ** (epoch - 1) * mean / (1 - 0.9**epoch) / (np.sqrt(square / (1 - 0.999**epoch)) + 1e-8)
    with pytest.warns(ConvergenceWarning):
        assert error(PILR(variety, xi=1e-3, nu=1e-8, solver="adam", max_iter=20).fit(X, y).coef_, w) < 1e-9


def test_exact_fit_matches_shooting():
    X, y, _ = (problem := gallery.bernoulli(50, linear=False)).draw(30, random_state=0)
    variety = problem.variety
    best = scipy.optimize.minimize_scalar(
        lambda y0: np.sum((variety.design(X) @ variety.simulate(y0) - y) ** 2), (0, 1), tol=1e-12
    ).x
    assert error(PILR(variety, xi=0, nu=np.inf, tol=1e-14).fit(X, y).coef_, variety.simulate(best)) < 1e-6


def test_self_tuned_nonlinear_diffusion():
    problem, errors, covered = gallery.nonlinear_diffusion(), [], []
    nodes = problem.variety.basis.nodes
    for seed in range(10):
        X, y, truth = problem.draw(50, random_state=seed)
        mean, std = PILR(problem.variety).fit(X, y).predict(nodes, return_std=True)
        errors.append(np.mean((mean - truth(nodes)) ** 2))
        covered.append(np.mean(np.abs(mean - truth(nodes)) < 1.96 * std))
    assert np.mean(errors) <= 0.003 and np.mean(covered) > 0.85


def test_a_fit_that_stops_short_says_so(capsys):
    X, y, _ = (problem := gallery.nonlinear_diffusion(20, 6)).draw(30, random_state=1)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not PILR(problem.variety, xi=1e-4, nu=1e-2, max_iter=1, verbose=True).fit(X, y).converged_
    assert "fitting" in capsys.readouterr().err


@pytest.mark.parametrize(
    "basis",
    [Grid(t=Axis(0, 2, 200, scheme="midpoint", accuracy=4)), Chebyshev("t", (0, 2), 24), BSpline("t", (0, 2), 60, 5)],
    ids=repr,
)
def test_parameters_and_their_covariance_match_curve_fit(basis):
    def logistic(t, rate, power, start):
        return (1 + (start**-power - 1) * np.exp(-rate * power * t)) ** (-1 / power)

    rng = np.random.default_rng(0)
    t = rng.uniform(0, 2, 80)
    y = logistic(t, 3, 1.5, 0.1) + 0.005 * rng.standard_normal(80)
    expected, covariance = scipy.optimize.curve_fit(logistic, t, y, (3, 1.5, 0.1))
    equation = Equation("u_t = r*u*(1 - u^m)", {"r": Unknown(1), "m": Unknown(1, (0.1, None)), "u0": Unknown(0.5)})
    model = PILR(Variety(equation, basis, conditions=Condition("u = u0", t=0)), xi=0, nu=np.inf).fit(t, y)
    assert list(model.params_.values()) == pytest.approx(list(expected), rel=1e-4)
    assert error(model.params_cov_, covariance) < 1e-3
    assert np.abs(model.variety_.residual(model.coef_)).max() < 1e-9


def test_bounds_hold():
    X, y, _ = gallery.heat(100, 10).draw(100, 0.01, 0)
    with pytest.warns(AccuracyWarning, match="contradict"):
        model = PILR(gallery.heat(100, 10, c=Unknown(0.2, (0, 0.9))).variety, nu=np.inf).fit(X, y)
    assert model.params_ == {"c": pytest.approx(0.9)} and "'c' is at its bound" in model.report_.notes[-1]


def test_an_eigenvalue_is_bound_by_the_constraints():
    walls = [Condition("u = 0", x=0), Condition("u = 0", x=1)]
    variety, x = (
        Variety(Equation("u_xx + k*u", {"k": Unknown(5)}), Chebyshev("x", (0, 1), 20), conditions=walls),
        np.linspace(0, 1, 40),
    )
    model = PILR(variety, xi=1e-12, nu=1e6).fit(x, np.sin(np.pi * x) + 0.01 * np.cos(97 * x))
    assert model.params_["k"] == pytest.approx(np.pi**2, rel=1e-6)


@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
@pytest.mark.slow
def test_intervals_hold_the_truth():
    grid, hits = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(-1, 1, 8, periodic=True)), 0
    variety = Variety(Equation("u_t = c*u_xx", {"c": Unknown(0.05)}), grid)
    w = variety.with_params(c=0.1).simulate(lambda x: np.cos(np.pi * x) + 0.3 * np.sin(2 * np.pi * x))
    for seed in range(200):
        model = PILR(variety).fit(*noisy(variety, w, 100, 0.05, seed))
        hits += abs(model.params_["c"] - 0.1) < 1.96 * model.params_std_["c"]
    assert 180 <= hits <= 198


@pytest.mark.parametrize(
    ("text", "start", "truth"),
    [
        ("u_t = 0.1*u_xx + f", 0, lambda x: np.exp(-20 * (x - 0.4) ** 2)),
        ("u_t = diff(f*u_x, x)", 0.1, lambda x: 0.05 + 0.1 * x**2),
    ],
    ids=["source", "diffusivity"],
)
@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
def test_unknown_fields_lie_inside_their_bands(text, start, truth):
    grid = Grid(t=Axis(0, 2, 60, scheme="midpoint"), x=Axis(0, 1, 24))
    walls = [Condition("u = sin(6*t)", x=0), Condition("u = -t", x=1)]
    variety = Variety(
        Equation(text, {"f": UnknownField(BSpline("x", (0, 1), 12), start, (0.01, None) if start else None)}),
        grid,
        conditions=walls,
    )
    model = PILR(variety).fit(
        *noisy(variety, variety.with_params(f=truth).simulate(lambda x: np.sin(np.pi * x)), 600, 0.01)
    )
    x = np.linspace(0.05, 0.95, 50)
    misses, std = np.abs(model.params_["f"](x) - truth(x)), model.params_std_["f"](x=x)
    assert np.mean(misses < 1.96 * std) >= 0.8 and (misses < 3.5 * std).all() and std.mean() < 0.05 * truth(x).max()
    assert np.abs(model.variety_.residual(model.coef_)).max() < 1e-8


@pytest.mark.parametrize("case", ["product", "no effect", "first level only"])
@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
def test_undetermined_parameters_are_reported(case):
    grid = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(-1, 1, 10, periodic=True))
    w = Variety(Equation("u_t = 0.1*u_xx - u"), grid).simulate(
        1.0 if case == "no effect" else lambda x: 1 + np.cos(np.pi * x)
    )
    params = {
        "a": Unknown(0.3),
        "b": Unknown(0.5) if case == "product" else 1,
        "k": 1 if case == "first level only" else Unknown(2),
    }
    variety = Variety(Equation("u_t = a*b*u_xx - k*u", params), grid)
    X, y = noisy(variety, w, 80, 0 if case == "no effect" else 0.01)
    if case == "first level only":
        y, X = y - variety.design(X) @ w + variety.design(X * [0, 1]) @ w, X * [0, 1]
    with pytest.warns(AccuracyWarning, match="do not determine 'a'"):
        model = PILR(variety, nu=np.inf).fit(X, y)
    assert model.params_std_["a"] == model.params_cov_[0, 0] == np.inf and model.params_std_.get("k", 0) < 0.05


def test_a_field_that_is_never_observed():
    equation = Equation(["u_t = (a - v)*u", "v_t = (u - c)*v"], {"a": Unknown(0.7), "c": Unknown(1)}, ["u", "v"])
    variety = Variety(equation, Grid(t=Axis(0, 12, 240, scheme="midpoint")))
    w, t = variety.with_params(a=1, c=1.5).simulate({"u": 3, "v": 0.5}), np.linspace(0, 12, 80)
    u, v = (variety.design(t) @ w).reshape(2, -1)
    model = PILR(variety).fit(t, np.c_[u + 0.02 * np.random.default_rng(0).standard_normal(80), np.nan * v])
    assert model.params_ == pytest.approx({"a": 1, "c": 1.5}, rel=0.05) and error(model.predict(t)[:, 1], v) < 0.05


@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
def test_units_do_not_matter():
    X, y, _ = gallery.nonlinear_diffusion(30, 8).draw(80, 0.02, 0)

    def fit(seconds, scale):
        grid = Grid(t=Axis(0, seconds, 30, scheme="forward"), x=Axis(-1, 1, 8, periodic=True), interpolation="constant")
        equation = Equation("u_t = c/(1 + (u/s)^2)*u_xx", {"c": Unknown(0.05 / seconds), "s": scale})
        model = PILR(Variety(equation, grid)).fit(X * [seconds, 1], y * scale)
        return np.append(model.coef_ / scale, [model.params_["c"] * seconds, model.params_std_["c"] * seconds])

    assert error(fit(1e9, 1e-9), fit(1, 1)) < 1e-5 and error(fit(1e-9, 1e9), fit(1, 1)) < 1e-5
