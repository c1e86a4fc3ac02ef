"""Unknown coefficients with nothing tuned, against SciPy's least squares on closed forms."""

import pickle

import calibration_problems
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from reference import dense

import pilr
from pilr import PILR, AccuracyWarning, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, Variety

T = np.linspace(0, 10, 50)


def noise(size=0.02, shape=50, seed=1):
    return size * np.random.default_rng(seed).standard_normal(shape)


def ode(text, starts, fields=None, conditions=(), basis=None):
    params = {name: start if isinstance(start, Unknown) else Unknown(start) for name, start in starts.items()}
    conditions = [Condition(c, t=0) if isinstance(c, str) else c for c in conditions]
    return Variety(
        Equation(text, params, fields), basis or Grid(t=Axis(0, 10, 1000, scheme="midpoint")), None, conditions
    )


def assert_classical(model, curve, y, truth):
    values, covariance = scipy.optimize.curve_fit(curve, T, y, truth)
    count = len(model.params_)
    errors = np.sqrt(covariance.diagonal()[:count])
    assert (np.abs(list(model.params_.values()) - values[:count]) < 0.05 * errors).all()
    assert list(model.params_std_.values()) == pytest.approx(errors, rel=0.02)
    assert (model.xi_, model.nu_, model.converged_) == (0, np.inf, True)


def logistic(t, r, K, start):
    return K / (1 + (K / start - 1) * np.exp(-r * t))


def test_a_sample_of_generated_problems():
    verdicts = [calibration_problems.judged(seed) for seed in range(2 * len(calibration_problems.FAMILIES))]
    reached, silent, warned, coverage = calibration_problems.shares(verdicts)
    assert reached >= 0.95 and silent == 0 and warned < 0.1 and coverage > 0.85


@pytest.mark.parametrize(
    "basis",
    [
        None,
        Grid(t=Axis(0, 10, 1000)),
        Grid(t=Axis(0, 10, 200, scheme="midpoint", accuracy=4)),
        Chebyshev("t", (0, 10), 40),
        BSpline("t", (0, 10), 60, 5),
    ],
    ids=repr,
)
@pytest.mark.parametrize("starts", [{"r": 0.1, "K": 10}, {"r": 9, "K": 0.1}, {"r": 0, "K": 3}], ids=str)
def test_growth_from_a_tiny_value(basis, starts):
    y = logistic(T, 1, 1, 0.01) + noise()
    assert_classical(PILR(ode("u_t = r*u*(1 - u/K)", starts, basis=basis)).fit(T, y), logistic, y, (1, 1, 0.01))


def test_a_known_nonlinear_equation_converges():
    y = logistic(T, 1, 1, 0.02) + noise()
    mean, std = PILR(ode("u_t = u*(1 - u)", {})).fit(T, y).predict(T, return_std=True)
    (start,), ((variance,),) = scipy.optimize.curve_fit(lambda t, start: logistic(t, 1, 1, start), T, y, 0.02)
    assert abs(mean[0] - start) < 0.2 * std[0] and std[0] == pytest.approx(variance**0.5, rel=0.05)


@pytest.mark.parametrize("start", [0.9, 90])
def test_an_oscillation_does_not_slip(start):
    def wave(t, k, a, b):
        return a * np.cos(k**0.5 * t) + b * np.sin(k**0.5 * t)

    t = T * (1 - 0.02 * np.random.default_rng(1).random(len(T)))  # even times would have aliases
    y = wave(t, 9, 1, 1) + noise(0.1)
    variety = ode("u_tt = -k*u", {"k": start}, basis=Grid(t=Axis(0, 10, 4000)))
    assert_classical(PILR(variety).fit(t, y), lambda _, *p: wave(t, *p), y, (9, 1, 1))


def test_a_boundary_value_problem():
    def profile(t, k):
        return np.sinh(k**0.5 * (10 - t)) / np.sinh(10 * k**0.5)

    y = profile(T, 0.25) + noise()
    variety = ode("u_tt = k*u", {"k": 2}, None, ["u = 1", Condition("u = 0", t=10)], Grid(t=Axis(0, 10, 500)))
    assert_classical(PILR(variety).fit(T, y), profile, y, (0.25,))


def test_an_eigenvalue():
    variety = ode("u_tt = -k*u", {"k": 0.2}, None, ["u = 0", Condition("u = 0", t=10)], Grid(t=Axis(0, 10, 1000)))
    model = PILR(variety).fit(T, np.sin(np.pi * T / 10) + noise())
    assert model.params_["k"] == pytest.approx(np.pi**2 / 100, rel=1e-5)
    assert model.predict([5.0], return_std=True)[1] == pytest.approx(model.noise_ / 5, rel=0.05)


@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
@pytest.mark.filterwarnings("ignore:the grid is too coarse")  # the data come from this very grid
def test_an_exponent_over_a_region_of_zeros():
    grid = Grid(t=Axis(0, 1, 50, scheme="midpoint"), x=Axis(0, 1, 30))
    conditions = [Condition("u = max(0, 1 - 40*(x - 0.5)^2)", t=0), Condition("u = 0", x=0), Condition("u = 0", x=1)]
    known = Variety(Equation("u_t = 0.1*diff(abs(u)^1.5*u_x, x)"), grid, conditions=conditions)
    X = np.random.default_rng(0).random((200, 2))
    variety = ode("u_t = k*diff(u^m*u_x, x)", {"k": 0.02, "m": 1}, None, conditions, grid)
    model = PILR(variety).fit(X, known.design(X) @ known.solve() + noise(0.01, 200))
    assert all(abs(model.params_[k] - value) < 3 * model.params_std_[k] < 0.2 for k, value in (("k", 0.1), ("m", 1.5)))


def test_bounds_hold_and_choose_among_optima():
    y = np.cos(2 * T) + noise()
    with pytest.warns(AccuracyWarning, match="second optimum fits the data equally well: w = [12]"):
        assert PILR(ode("u_tt = -w^2*u", {"w": -0.5})).fit(T, y).params_["w"] == pytest.approx(-2, rel=0.01)
    assert PILR(ode("u_tt = -w^2*u", {"w": Unknown(0, (0, 9))})).fit(T, y).params_["w"] == pytest.approx(2, rel=0.01)
    model = PILR(ode("u_t = s - k*u", {"k": 1, "s": Unknown(0.3, (0, None))})).fit(T, np.exp(-T) - 0.005 + noise())
    assert model.params_["s"] == 0 and model.report_.notes == ["'s' is at its bound, which its standard error ignores"]


@pytest.mark.parametrize("order", [1, -1])
def test_of_equal_optima_the_nearer_is_kept(order):
    variety = ode("u_tt + (a + b)*u_t + a*b*u", dict(zip("ab", [0.1, 5][::order])))
    with pytest.warns(AccuracyWarning, match="second optimum"):
        model = PILR(variety).fit(T, np.exp(-0.3 * T) + np.exp(-2 * T) + noise(0.005))
    assert list(model.params_.values()) == pytest.approx([0.3, 2][::order], rel=0.05)


@pytest.mark.parametrize("basis", [None, Grid(t=Axis(0, 10, 500)), Chebyshev("t", (0, 10), 30)], ids=repr)
def test_unknowns_that_act_together_are_named_together(basis):
    with pytest.warns(AccuracyWarning) as caught:
        model = PILR(ode("u_t = c + d - a*b*u", {"a": 1, "b": 2, "c": 1, "d": 0.1}, basis=basis)).fit(
            T, 1 + np.exp(-T) + noise()
        )
    assert [str(item.message).split(",")[0][-11:] for item in caught] == ["'a' and 'b'", "'c' and 'd'"]
    assert model.converged_ and model.params_["a"] * model.params_["b"] == pytest.approx(1, rel=0.1)


def test_an_initial_value_that_nothing_shows_takes_the_prior():
    variety = ode(["u_tt = -w^2*u", "v_t = u"], {"w": 1}, ["u", "v"])
    with pytest.warns(AccuracyWarning, match="second optimum"):
        model = PILR(variety).fit(T, {"u": np.cos(2 * T) + noise()})
    assert model.xi_ > 0 and abs(model.params_["w"] - 2) < 3 * model.params_std_["w"] < 0.01


def test_an_unknown_that_a_hidden_value_absorbs():
    def curve(t, k, b, size):
        return size * (np.exp(-b * t) - np.exp(-k * t))

    y = curve(T, 2, 0.3, 1) + noise()
    variety = ode(["u_t = -k*u", "v_t = a*u - b*v"], {"k": 3, "b": 0.1, "a": 1}, ["u", "v"], ["v = 0"])
    with pytest.warns(AccuracyWarning, match="do not determine 'a'; fix"):
        errors = list(PILR(variety).fit(T, {"v": y}).params_std_.values())
    expected = np.sqrt(scipy.optimize.curve_fit(curve, T, y, (2, 0.3, 1))[1].diagonal())
    assert errors == pytest.approx([*expected[:2], np.inf], rel=0.02)


@pytest.mark.parametrize(
    ("variety", "t", "y", "words"),
    [
        (
            ode("u_t = r*u*(1 - u/K)", {"r": 0.1, "K": Unknown(9, (0, None))}),
            T,
            np.exp(0.2 * T + 0.002 * T**2) + noise(0.1),
            "no limit on 'K'",
        ),
        (ode("u_t = -k*u", {"k": 1}), [1.0, 3.0], [0.6, 0.2], "passes through all 2 readings"),
        (ode("u_t = -k*u", {"k": 1}), T, 1 / (1 + T) + noise(0.01), "contradict the equation.*finite nu"),
    ],
)
def test_doubts_are_named(variety, t, y, words):
    with pytest.warns(AccuracyWarning, match=words):
        assert PILR(variety).fit(t, y).nu_ == np.inf


def test_a_start_that_overflows_is_named():
    with pytest.raises(ValueError, match="not finite.*starts of its unknowns"):
        PILR(ode("u_t = exp(k*u) - u", {"k": 1e6})).fit(T, 2 - np.exp(-T))


@pytest.mark.parametrize("kept", [[7], [8, 32], [8, 32, 20]])
def test_a_field_with_few_readings_borrows_its_noise(kept):
    variety = ode(["u_t = v/1000", "v_t = -1690*u"], {}, ["u", "v"])
    truth = np.c_[np.cos(1.3 * T), -1300 * np.sin(1.3 * T)]
    for seed in range(5):
        y = truth + noise(0.1, (50, 2), seed) * [1, 1300]
        y[np.setdiff1d(range(50), kept), 1] = np.nan
        model = PILR(variety).fit(T, y)
        mean, std = model.predict(T, return_std=True)
        assert (np.abs(mean - truth) < 4 * std).all() and 50 < model.noise_[1] < 300


def test_a_fit_under_the_norm_is_near_the_marginal_likelihood_of_a_dense_twin():
    grid = Grid(t=Axis(0, 1, 12, scheme="midpoint"), x=Axis(0, 1, 12, periodic=True))
    variety = Variety(Equation("u_t = c*u_xx", {"c": Unknown(0.1)}), grid)
    X = np.random.default_rng(0).random((40, 2))
    w = variety.with_params(c=0.02).simulate(lambda x: np.sin(2 * np.pi * x) + np.cos(4 * np.pi * x) / 2)
    y = variety.design(X) @ w + noise(0.1, 40)
    model = PILR(variety, nu=np.inf, smoothness=2).fit(X, y)
    L = dense(variety.system.smoothness_root(2))

    def deviance(c):
        N = scipy.linalg.null_space(dense(variety.with_params(c=c).jacobian(w)))
        B = variety.design(X) @ N @ np.linalg.inv(np.linalg.qr(L @ N, mode="r"))
        covariance = np.eye(40) + B @ B.T / (40 * model.xi_)
        return (
            40 * np.log((y - y.mean()) @ np.linalg.solve(covariance, y - y.mean())) + np.linalg.slogdet(covariance)[1]
        )

    best = scipy.optimize.minimize_scalar(deviance, (0.01, 0.03)).x
    step = model.params_std_["c"]
    assert abs(model.params_["c"] - best) < 0.5 * step  # it is one step towards a weaker prior, and no maximum of this
    assert (deviance(best + step) + deviance(best - step)) / 2 - deviance(best) == pytest.approx(1, rel=0.35)


@pytest.mark.parametrize("options", [{}, {"cv": 3, "random_state": 0}])
def test_a_classical_fit_is_stored_whole(options, tmp_path):
    model = PILR(ode("u_t = -k*u", {"k": 3}, basis=Grid(t=Axis(0, 10, 300))), **options).fit(T, np.exp(-T) + noise())
    pilr.save(model, tmp_path / "model")
    for copy in (pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.xi_ == 0 and copy.params_std_ == pytest.approx(model.params_std_)


@pytest.mark.parametrize("start", [1e-7, 1e-5])
def test_a_diffusivity_between_few_sensors_and_open_ends_does_not_collapse(start):
    k, year = 4e-7, 3.15e7
    t, z = (x.ravel() for x in np.meshgrid(np.linspace(0, 3 * year, 150), np.linspace(1.25, 2.25, 5)))
    depth = np.sqrt(k * year / np.pi)
    y = 8 + 12 * np.exp(-z / depth) * np.sin(2 * np.pi * t / year - z / depth)
    y += np.random.default_rng(0).normal(0, 0.1, len(y))
    grid = Grid(t=Axis(0, 3 * year, 120, scheme="midpoint"), z=Axis(1.25, 2.25, 16))
    model = PILR(Variety(Equation("T_t = k*T_zz", {"k": Unknown(start)}), grid)).fit(np.column_stack([t, z]), y)
    assert abs(model.params_["k"] - k) < 3 * model.params_std_["k"] < 0.2 * k


@pytest.mark.parametrize("axes", [{}, {"x": Axis(0, 1, 6, periodic=True)}], ids=["ode", "pde"])
def test_a_stored_quantity_is_stepped_rightly_on_an_uneven_axis(axes):
    grid = Grid(t=Axis.from_nodes(np.linspace(0, 1, 41) ** 1.5, scheme="midpoint"), **axes)
    variety = Variety(Equation("diff(u - a*t^2, t) = 0", {"a": Unknown(1)}), grid)
    X = np.random.default_rng(0).random((60, len(grid.axes)))
    model = PILR(variety).fit(X, 1 + 3 * X[:, 0] ** 2 + noise(0.01, 60))
    assert model.params_["a"] == pytest.approx(3, abs=0.02) and model.residual_norm_ < 1e-10
