import numpy as np
import pytest
from reference import dense, error
from sklearn.linear_model import Ridge

from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Collocation,
    Condition,
    Equation,
    Fourier,
    Grid,
    InconsistentError,
    PIKernel,
    Variety,
    Weak,
    gallery,
)

PROBLEMS = {
    "oscillator": lambda: gallery.oscillator(8),
    "weak": lambda: gallery.oscillator(4, True),
    "diffusion": lambda: gallery.diffusion(4, weak=True, trials=(9, 9)),
    "heat": lambda: gallery.heat(30, 6),
    "bernoulli": gallery.bernoulli,
    "spline": lambda: gallery.oscillator()._replace(
        variety=Variety(Equation("u_tt + u = t"), BSpline("t", (0, 7), 30), Weak(BSpline("t", (0, 7), 20, 1)))
    ),
}


def precision(variety, xi, nu):
    D = dense(variety.matrix())
    return xi * np.eye(variety.n_coefficients) + nu * D.T @ dense(variety.gram()) @ D


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("n", [20, 300])
def test_numbers_give_the_papers_closed_form(name, n):
    problem = PROBLEMS[name]()
    (X, y, _), variety = problem.draw(n, random_state=0), problem.variety
    Phi, M = dense(variety.design(X)), precision(variety, 1e-3, 1e-2)
    inverse = np.linalg.inv(Phi.T @ Phi + n * M)
    model = PILR(variety, xi=1e-3, nu=1e-2).fit(X, y)
    assert (
        error(model.coef_, inverse @ (Phi.T @ y + n * 1e-2 * variety.matrix().T @ (variety.gram() @ variety.rhs())))
        < 1e-8
    )
    trace = np.trace(Phi @ inverse @ Phi.T)
    assert model.effective_dimension_ == pytest.approx(trace)
    assert model.noise_ == pytest.approx(np.linalg.norm(y - Phi @ model.coef_) / np.sqrt(n - trace))
    assert error(model.predict(X, return_std=True)[1], model.noise_ * np.sqrt(np.diag(Phi @ inverse @ Phi.T))) < 1e-7
    p = variety.residual(model.coef_)
    assert model.residual_norm_ == pytest.approx(np.sqrt(p @ variety.gram() @ p))
    weights = np.arange(n) % 3
    ridge = Ridge(alpha=weights.sum() * 1e-3, fit_intercept=False).fit(Phi, y, weights)
    assert error(PILR(variety, xi=1e-3, nu=0).fit(X, y, weights).coef_, ridge.coef_) < 1e-8


@pytest.mark.parametrize("name", PROBLEMS)
def test_kernel(name, monkeypatch):
    problem = PROBLEMS[name]()
    X, variety = problem.draw(40, random_state=0)[0], problem.variety
    kernel, Phi, inverse = (
        PIKernel(variety, 0.01, 0.1),
        dense(variety.design(X)),
        np.linalg.inv(precision(variety, 0.01, 0.1)),
    )
    assert error(kernel(X), Phi @ inverse @ Phi.T) < 1e-8 and error(kernel(X[:3], X), Phi[:3] @ inverse @ Phi.T) < 1e-8
    B = Phi.T @ Phi / 40
    for printed, C in ((False, inverse @ B), (True, B @ inverse @ B)):
        assert kernel.effective_dimension(X, printed) == pytest.approx(np.trace(np.linalg.solve(C + np.eye(len(C)), C)))
    exact = kernel.effective_dimension()
    monkeypatch.setattr("pilr.kernel.EXACT_LIMIT", 0)
    estimate = kernel.effective_dimension()
    assert exact.error == 0 and abs(estimate - exact) < 4 * estimate.error + 1e-9 and estimate.error < 0.2 * exact


@pytest.mark.parametrize("solver", ["auto", "frontal"])
def test_solutions_come_back_as_xi_vanishes(solver):
    problem = gallery.heat(100, 10)
    X, y, truth = problem.draw(400, noise=0, random_state=0)
    nodes = problem.variety.basis.nodes
    for xi, nu in [(1e-22, np.inf), (0, np.inf), (1e-22, 1), (0, 1)]:
        assert error(PILR(problem.variety, xi=xi, nu=nu, solver=solver).fit(X, y).predict(nodes), truth(nodes)) < 1e-8


def test_self_tuned_heat_is_accurate_and_its_bands_cover():
    problem, errors, covered = gallery.heat(), [], []
    nodes = problem.variety.basis.nodes[::7]
    for seed in range(100):
        X, y, truth = problem.draw(50, random_state=seed)
        mean, std = PILR(problem.variety).fit(X, y).predict(nodes, return_std=True)
        errors.append(np.mean((mean - truth(nodes)) ** 2))
        covered.append(np.mean(np.abs(mean - truth(nodes)) < 1.96 * std))
    assert np.mean(errors) <= 0.003 and 0.89 <= np.mean(covered) <= 0.97


def rod(source, seconds=1.0, metres=1.0):
    grid = Grid(t=Axis(0, seconds, 60, scheme="backward"), x=Axis(-metres, metres, 16, periodic=True))
    return Variety(Equation("u_t = c*u_xx + s", {"c": 0.1 * metres**2 / seconds, "s": source}), grid)


def observed_rod(source, seed=0, n=150):
    variety, rng = rod(source), np.random.default_rng(seed)
    w, X = variety.simulate(lambda x: np.cos(np.pi * x)), rng.uniform((0, -1), 1, (n, 2))
    return X, variety.design(X) @ w + 0.05 * rng.standard_normal(n), w


def left_out(t, x):
    return 2 * np.exp(-8 * x**2) * np.sin(4 * t)


def test_a_missing_source_relaxes_nu():
    totals = np.zeros(3)
    for seed in range(3):
        X, y, w = observed_rod(left_out, seed)
        with pytest.warns(AccuracyWarning, match="nu was relaxed"):
            models = [PILR(rod(0)).fit(X, y)]
        with pytest.warns(AccuracyWarning, match="contradict the equation.*finite nu"):
            models.append(PILR(rod(0), nu=np.inf).fit(X, y))
        models.append(PILR(rod(0), nu=0).fit(X, y))
        assert 0 < models[0].nu_ < np.inf
        totals += [np.mean((model.coef_ - w) ** 2) for model in models]
    assert totals[0] < min(totals[1:])


@pytest.mark.filterwarnings("ignore:.*nu was relaxed")
@pytest.mark.parametrize("source", [0, left_out], ids=["true", "relaxed"])
@pytest.mark.parametrize(
    ("seconds", "metres", "scale", "shift"),
    [(1e-9, 1, 1, 0), (1, 1e9, 1, 0), (1e9, 1e-9, 1e9, 0), (1, 1, 1e-9, 0), (1, 1, 1, 273.15)],
)
def test_units_do_not_matter(source, seconds, metres, scale, shift):
    X, y, _ = observed_rod(source)
    mean, std = PILR(rod(0)).fit(X, y).predict(X, return_std=True)
    found = (
        PILR(rod(0, seconds, metres))
        .fit(X * [seconds, metres], y * scale + shift)
        .predict(X * [seconds, metres], return_std=True)
    )
    assert error((found[0] - shift) / scale, mean) < 1e-6 and error(found[1] / scale, std) < 1e-5


@pytest.mark.slow
def test_the_wave_problem_of_doumeche_et_al():
    def truth(X):
        t, x = np.pi * X.T
        return np.sin(x) * np.cos(2 * t) + 0.5 * np.sin(4 * x) * np.cos(8 * t)

    rng = np.random.default_rng(0)
    X = rng.random((3, 10**4, 2))
    X[0, :, 0], X[1, :, 1], X[2, :, 1] = 0, 0, 1
    X, probes = X.reshape(-1, 2), rng.random((5000, 2))
    variety = Variety(
        Equation("u_tt = 4*u_xx"),
        Chebyshev("t", (0, 1), 48) * Chebyshev("x", (0, 1), 32),
        conditions=[Condition("u_t = 0", t=0)],
    )
    for noise, bound in [(0, 1e-7), (0.1, 1.5e-2)]:
        model = PILR(variety).fit(X, truth(X) + noise * rng.standard_normal(len(X)))
        assert np.linalg.norm(model.predict(probes) - truth(probes)) <= bound * np.linalg.norm(truth(probes))


def test_derivatives():
    X, y, truth = (problem := gallery.oscillator()).draw(200, noise=1e-4, random_state=0)
    model = PILR(problem.variety).fit(X, y)
    assert error(model.predict(X, derivative="tt"), -truth(X)) < 1e-4
    assert error(model.predict(X, True, {"t": 2})[1], model.predict(X, True)[1]) < 1e-8


def test_lists_take_the_likeliest_and_cv_the_least_error():
    X, y, _ = (problem := gallery.heat(30, 6)).draw(40, random_state=0)
    variety, xi, nu = problem.variety, [1e-7, 1e-5, 1e-3], [0, 1e-6, 1e-2]
    Phi, splits = dense(variety.design(X)), [(np.arange(25), np.arange(25, 40))]

    def deviance(pair):
        covariance = np.eye(40) + Phi @ np.linalg.solve(precision(variety, *pair), Phi.T) / 40
        return 40 * np.log(y @ np.linalg.solve(covariance, y)) + np.linalg.slogdet(covariance)[1]

    def held_out(pair):
        return np.mean((PILR(variety, xi=pair[0], nu=pair[1]).fit(X[:25], y[:25]).predict(X[25:]) - y[25:]) ** 2)

    pairs = [(a, b) for a in xi for b in nu]
    model = PILR(variety, xi=xi, nu=nu).fit(X, y)
    assert (model.xi_, model.nu_) == min(pairs, key=deviance)
    model = PILR(variety, xi=xi, nu=nu, cv=splits, refit=False).fit(X, y)
    assert (model.xi_, model.nu_) == min(pairs, key=held_out)
    assert np.mean((model.predict(X[25:]) - y[25:]) ** 2) == pytest.approx(model.cv_results_["error"].min())
    assert PILR(variety, cv=4, random_state=0).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("options", [{"xi": 0, "nu": np.inf}, {"xi": 1e-5, "nu": 1e-3, "smoothness": 1}])
def test_radius(options):
    X, y, _ = (problem := gallery.heat(30, 6)).draw(40, random_state=0)
    variety, free = problem.variety, PILR(problem.variety, **options).fit(X, y).coef_
    radius = np.linalg.norm(free) / 2
    assert error(PILR(variety, radius=9 * radius, **options).fit(X, y).coef_, free) < 1e-12
    w, Phi = PILR(variety, radius=radius, **options).fit(X, y).coef_, variety.design(X)
    gradient = Phi.T @ (Phi @ w - y) / 40
    if options["xi"]:
        L, D = variety.system.smoothness_root(1), variety.matrix()
        gradient += 1e-5 * L.T @ (L @ w) + 1e-3 * D.T @ (D @ w)
    else:
        gradient = variety.project(gradient)
    assert error(-gradient / np.linalg.norm(gradient), w / radius) < 1e-7


def test_fields_partly_or_never_observed():
    equation = Equation(["x_t = 1e-6*v", "v_t = -4e6*x"], fields=["x", "v"])
    variety, rng = Variety(equation, Grid(t=Axis(0, 6, 600, scheme="midpoint"))), np.random.default_rng(0)
    t = rng.uniform(0, 6, 200)
    clean = np.c_[np.sin(2 * t), 2e6 * np.cos(2 * t)]
    y = clean + [0.01, 4e5] * rng.standard_normal((200, 2))
    y[::2, 0] = np.nan
    model = PILR(variety).fit(t, y)
    assert model.noise_ == pytest.approx([0.01, 4e5], rel=0.2)
    for fitted in (model, PILR(variety).fit(t, {"x": y[:, 0]})):
        mean, std = fitted.predict(t, return_std=True)
        assert (np.abs(mean - clean) < 4 * std).all() and (std.max(axis=0) < [0.003, 6e3]).all()


def test_constraints_that_leave_nothing_or_cannot_hold():
    t = np.linspace(0, 6, 30)
    locked = Variety(Equation("u_tt + u"), Chebyshev("t", (0, 6), 10), Collocation(t))
    with pytest.warns(AccuracyWarning, match="dimension 0"):
        PILR(locked, xi=1e-6, nu=np.inf).fit(t, np.cos(t))
    with pytest.warns(AccuracyWarning, match="nu was relaxed"):
        assert error(PILR(locked).fit(t, np.cos(t)).predict(t), np.cos(t)) < 1e-3
    for basis in (Grid(t=Axis(0, 6, 12, periodic=True)), Fourier("t", (0, 6), 3)):
        with pytest.raises(InconsistentError):
            PILR(Variety(Equation("u_tt = 1"), basis), xi=1e-6, nu=np.inf).fit(t, t)


@pytest.mark.parametrize("y", [[2.0], [0.0, 0.0, 0.0], [5.0] * 20])
def test_one_point_or_constant_data(y):
    X = np.random.default_rng(0).random((len(y), 2))
    for variety in (gallery.heat(30, 6).variety, gallery.nonlinear_diffusion(30, 6).variety):
        assert PILR(variety).fit(X, y).predict([[0.5, 0.5]]) == pytest.approx(y[0])


def test_a_norm_too_steep_for_an_exact_constraint_is_reported():
    variety, X = Variety(Equation("u_tt + 9*u = 1"), Chebyshev("t", (0, 2), 120)), np.linspace(0, 2, 20)[:, None]
    y = 1 / 9 + np.cos(3 * X[:, 0])
    with pytest.warns(AccuracyWarning, match="smoothness=8 weighs"):
        PILR(variety, xi=1e-12, nu=np.inf, smoothness=8).fit(X, y)
    assert error(PILR(variety, xi=1e-20, nu=np.inf, smoothness=4).fit(X, y).predict(X), y) < 1e-8


def test_single_precision_data_stay_on_the_reduced_route():
    variety, X = gallery.heat().variety, np.random.default_rng(0).uniform((0, -1), 1, (200, 2))
    y = variety.design(X) @ variety.simulate(lambda x: np.exp(np.sin(np.pi * x)))
    model = PILR(variety).fit(X, y.astype(np.float32))
    assert model.solver_ == "reduced" and error(model.predict(X), y) < 1e-7
