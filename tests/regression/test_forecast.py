"""Forecasts, against closed forms and against a fit whose grid reaches that far."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Integral, Unknown, UnknownField, Variety

T = np.linspace(0, 5, 40)
NOISE = np.random.default_rng(0).normal(0, 0.03, 40)
LATER = np.array([7.3, 2.0, 5.2, 9.0])
BASES = {
    "midpoint": Grid(t=Axis(0, 5, 1000, scheme="midpoint")),
    "central": Grid(t=Axis(0, 5, 1000)),
    "fourth": Grid(t=Axis(0, 5, 100, scheme="midpoint", accuracy=4)),
    "uneven": Grid(t=Axis.from_nodes(5 * np.linspace(0, 1, 1000) ** 1.2, scheme="midpoint")),
    "chebyshev": Chebyshev("t", (0, 5), 24),
    "spline": BSpline("t", (0, 5), 60, degree=5),
}


def delta_method(curve, y, start, t, asked=None):
    p, cov = optimize.curve_fit(curve, T, y, start)
    asked = asked or curve
    slopes = optimize.approx_fprime(p, lambda p: asked(t, *p))
    return asked(t, *p), np.sqrt(np.diag(slopes @ cov @ slopes.T))


def logistic(t, r, u):
    return 1 / (1 + (1 / u - 1) * np.exp(-r * t))


@pytest.mark.parametrize("basis", ["midpoint", "fourth", "chebyshev"])
def test_a_nonlinear_ode_goes_on(basis, tmp_path):
    y = logistic(T, 0.6, 0.1) + NOISE
    model = PILR(Variety(Equation("u_t = r*u*(1 - u)", {"r": Unknown(1)}), BASES[basis])).fit(T, y)
    pilr.save(model, tmp_path / "model.npz")
    for one in (model, pilr.load(tmp_path / "model.npz")):
        np.testing.assert_allclose(one.forecast(LATER, True), delta_method(logistic, y, [1, 0.1], LATER), rtol=5e-3)


@pytest.mark.parametrize("basis", BASES)
def test_an_oscillator_goes_on(basis):
    def curve(t, w, a, b):
        return a * np.cos(w * t) + b * np.sin(w * t)

    y = curve(T, 1.5, 1, 0.3) + NOISE
    model = PILR(Variety(Equation("u_tt = -w**2*u", {"w": Unknown(1.4, (0, 9))}), BASES[basis])).fit(T, y)
    mean, std = model.forecast(LATER, return_std=True)
    expected = delta_method(curve, y, [1.5, 1, 0], LATER)
    np.testing.assert_allclose(mean, expected[0], atol=5e-4)
    np.testing.assert_allclose(std, expected[1], rtol=1e-2)


@pytest.mark.parametrize("basis", ["midpoint", "chebyshev"])
def test_a_window_may_straddle_the_end(basis):
    def curve(t, k, u):
        return u * np.exp(-k * t)

    y = curve(T, 0.3, 2) + NOISE
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), BASES[basis])).fit(T, y)
    expected = delta_method(curve, y, [1, 1], LATER, lambda t, *p: curve(t - 1, *p) - curve(t, *p))
    np.testing.assert_allclose(model.forecast(LATER, True, Integral("k*u", "t", window=1)), expected, rtol=2e-3)


def test_the_columns_are_those_observed():
    variety = Variety(
        Equation("u_t = -k*u", {"k": Unknown(1, std=0.5), "gain": Unknown(1, std=0.5)}), BASES["midpoint"]
    )
    y = np.exp(-0.3 * T[:, None] + np.c_[NOISE, 0.5 + NOISE[::-1]])
    model = PILR(variety, observe={"a": "u", "b": "gain*u"}, noise="lognormal").fit(T, y)
    mean, std = model.forecast([5, 5.0001, 8], return_std=True)
    np.testing.assert_allclose(mean[2], mean[0] * np.exp(-3 * model.params_["k"]), rtol=1e-5)
    np.testing.assert_allclose(std[1], std[0], rtol=1e-3)
    assert model.forecast([8], quantity="b") == pytest.approx(mean[2, 1])
    assert model.forecast(np.empty(0)).shape == (0, 2)


def rod(text, stop, params, conditions, scheme="midpoint", time_first=True):
    axes = {"t": Axis(0, stop, round(40 * stop), scheme=scheme), "x": Axis(0, 1, 12)}
    grid = Grid(**(axes if time_first else dict(reversed(axes.items()))))
    return Variety(Equation(text, params), grid, conditions=conditions)


@pytest.mark.filterwarnings("ignore:the grid is too coarse")
@pytest.mark.parametrize(
    ("text", "scheme", "time_first"),
    [
        ("u_t = k*u_xx - u**2", "midpoint", True),
        ("u_t = k*u_xx", "backward", False),
        ("u_tt = k*u_xx", "central", True),
    ],
)
def test_a_pde_goes_on_as_on_a_longer_grid(text, scheme, time_first):
    params = {"k": Unknown(0.25), "a": Unknown(0.8), "drive": lambda t: 0.2 * t**2}
    conditions = [Condition("u = drive", x=0), Condition("u = 0", x=1), Condition("u = a*sin(pi*x)", t=0)]
    conditions += [Condition("u_t = 0", t=0)] * ("u_tt" in text)
    short, long = (rod(text, stop, params, conditions, scheme, time_first) for stop in (1, 2))
    rng = np.random.default_rng(0)
    X = dict(zip("tx", rng.random((2, 60))))
    truth = short.with_params(k=0.2, a=1.0)
    y = truth.design(X) @ truth.solve() + rng.normal(0, 0.02, 60)
    asked = {"t": [1.3, 2.0, 1.71], "x": [0.4, 0.6, 0.15]}
    model, longer = PILR(short).fit(X, y), PILR(long).fit(X, y)
    for quantity in (None, "-k*u_x", Integral("u", "x")):
        expected = longer.predict(asked, True, quantity=quantity)
        np.testing.assert_allclose(model.forecast(asked, True, quantity), expected, rtol=2e-3)


def test_a_free_initial_field_is_uncertain_later_too():
    def ring(stop):
        grid = Grid(t=Axis(0, stop, 20 * stop, scheme="midpoint"), x=Axis(0, 1, 8, periodic=True))
        return Variety(Equation("u_t = 0.01*u_xx - 0.1*u_x"), grid)

    rng = np.random.default_rng(0)
    X, y = rng.random((80, 2)), rng.normal(size=80)
    asked = np.c_[1 + rng.random(20), 3 * rng.random(20)]
    model, longer = (PILR(ring(stop), xi=1e-12, nu=np.inf).fit(X, y) for stop in (1, 2))
    asked[0, 0] = 2
    for some in (asked, asked[:2]):
        np.testing.assert_allclose(model.forecast(some, True), longer.predict(some, True), rtol=1e-5)


ENDS = [Condition("u = 0", x=0), Condition("u = g", x=1)]


@pytest.mark.parametrize(
    ("params", "conditions", "X", "message"),
    [
        ({}, ENDS[:1], [[2, 0.5]], "no forecast from t = 1 to 2.*Condition on each boundary"),
        ({"g": np.linspace(0, 1, 41)}, ENDS, [[2, 0.5]], "'g' changes along t"),
        ({"g": 0.0}, ENDS, [[2, 0.5], [-1, 0.5]], "row 1, t = -1"),
        ({"g": 0.0}, ENDS, [[2, 1.5]], "outside x"),
    ],
)
def test_what_is_not_known_there_is_an_error(params, conditions, X, message):
    points = np.random.default_rng(0).random((30, 2))
    model = PILR(rod("u_t = u_xx", 1, params, conditions), xi=1e-6, nu=np.inf).fit(points, points[:, 1])
    with pytest.raises(ValueError, match=message):
        model.forecast(X)


def test_a_solution_that_blows_up_is_an_error():
    model = PILR(Variety(Equation("u_t = k*u**2", {"k": Unknown(1)}), BASES["midpoint"])).fit(T, 1 / (7 - T))
    assert model.forecast([6.0]) == pytest.approx(1, 1e-3)
    with pytest.raises(ValueError, match="blows up"):
        model.forecast([8.0])


def test_dates_and_a_logged_input():
    hours = pd.date_range("2024-03-01", periods=10, freq="h", name="t")
    params = {"k": Unknown(1e-4), "room": pd.Series(np.arange(10.0), hours)}
    grid = Grid(t=Axis(hours[0], hours[5], 500, scheme="midpoint"))
    y = T - 2 + 5 * np.exp(-T / 2)
    model = PILR(Variety(Equation("u_t = k*(room - u)", params), grid)).fit(3600 * T, y + NOISE / 10)
    assert model.forecast(hours[7:]) == pytest.approx(np.arange(5, 8) + 5 * np.exp(-np.arange(7, 10) / 2), abs=0.01)
    assert abs(model.check_grid()["k"]) < 0.05
    assert model.interval("k", 0.999)[0] < 1 / 7200 < model.interval("k", 0.999)[1]
    with pytest.raises(ValueError, match="to 2024-03-02 00:00:00: the Series 'room' ends"):
        model.forecast(["2024-03-02"])


def test_a_fitted_law_of_the_state_goes_on():
    params = {"f": UnknownField(Chebyshev("u", (0, 1.2), 3))}
    variety = Variety(Equation("u_t = f", params), Grid(t=Axis(0, 5, 50, scheme="midpoint")))
    model = PILR(variety).fit(T, logistic(T, 1, 0.1) + NOISE / 10)
    mean, std = model.forecast([8.0], return_std=True)
    assert abs(mean - logistic(8, 1, 0.1)) < 3 * std < 0.03
    assert abs(model.check_grid()["f"]) < 0.5 and "f: 3 coefficients" in str(model.summary())
