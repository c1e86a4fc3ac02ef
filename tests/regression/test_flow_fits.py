"""Fits of flows in velocity and pressure, against Taylor and Green's vortices and Kovasznay's wake."""

import pickle

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from stepped_problems import clock, line, navier_stokes, walls

import pilr
from pilr import PILR, Axis, BSpline, Condition, Equation, Grid, Unknown, UnknownField, Variety

pytestmark = pytest.mark.filterwarnings("ignore:the grid is too coarse")
VELOCITIES = {"u": "u", "v": "v"}


def vortices(t, x, y):
    """They drift along x, at the viscosity 0.1."""
    decay, x = exp(-0.2 * t), x - 0.5 * t
    return np.column_stack(
        [0.5 + decay * sin(x) * cos(y), -decay * cos(x) * sin(y), decay**2 * (cos(2 * x) + cos(2 * y)) / 4]
    )


def flow(axes, conditions=(), start=0.03):
    texts, fields = navier_stokes("xy", "t" in axes)
    return Variety(Equation(texts, {"a": 1.0, "b": Unknown(start)}, fields), Grid(**axes), conditions=conditions)


def readings(variety, truth, n, noise=0.01):
    rng, lows, highs = np.random.default_rng(0), *np.transpose(list(variety.basis.domain.values()))
    X = rng.uniform(lows, highs, (n, len(lows)))
    return X, truth(*X.T) + rng.normal(0, noise, (n, 3))


def assert_recovers(model, truth, viscosity, share):
    """The pressure is compared with its mean taken out, at each level."""
    grid = model.variety.basis
    p, wanted = model.variety.unpack(model.coef_)["p"], truth(*grid.nodes.T)[:, 2].reshape(grid.shape)
    wanted = wanted - wanted.mean(axis=(-2, -1), keepdims=True)
    assert model.report_.route == "forward" and model.converged_
    assert abs(model.params_["b"] - viscosity) < 3 * model.params_std_["b"] + 0.02 * viscosity < viscosity / 2
    assert np.sqrt(np.mean((p - wanted) ** 2, axis=(-2, -1))).max() < share * wanted.std()
    assert any("the mean of p" in note for note in model.report_.notes)
    assert np.median(model.predict(grid.nodes[::7], True, quantity="p")[1]) < share * wanted.std()


@pytest.fixture(scope="module")
def torus():
    variety = flow({"t": clock(10, stop=1)} | dict.fromkeys("xy", Axis(0, 2 * pi, 16, periodic=True, accuracy=4)))
    X, y = readings(variety, vortices, 400)
    return PILR(variety, observe=VELOCITIES).fit(X, y[:, :2]), X, y


def test_on_a_torus(torus):
    assert_recovers(torus[0], vortices, 0.1, 0.05)
    assert torus[0].variety_.system.violation(torus[0].coef_) < 1e-11


def test_a_forecast_has_the_pressure_and_its_errors(torus):
    X = np.random.default_rng(1).uniform((1, 0, 0), (1.5, 6, 6), (30, 3))
    for k, field in enumerate("uvp"):
        mean, std = torus[0].forecast(X, True, quantity=field)
        assert np.abs(mean - vortices(*X.T)[:, k]).max() < 0.03 and 1e-4 < std.min() < std.max() < 0.02


def test_a_flow_is_stored_whole(torus, tmp_path):
    model, X, _ = torus
    pilr.save(model, tmp_path / "flow.npz")
    for other in (pilr.load(tmp_path / "flow.npz"), pickle.loads(pickle.dumps(model))):
        assert np.array(other.predict(X[:9], True, quantity="p")) == pytest.approx(
            np.array(model.predict(X[:9], True, quantity="p"))
        )


def test_readings_of_the_pressure_set_its_level(torus):
    model, X, y = torus
    y = y + np.outer(5 + X[:, 0], [0, 0, 1])
    other = PILR(model.variety).fit(X, y)
    assert other.predict(X)[:, 2] == pytest.approx(vortices(*X.T)[:, 2] + 5 + X[:, 0], abs=0.03)
    assert not any("the mean of p" in note for note in other.report_.notes)


def test_in_an_open_window():
    variety = flow({"t": clock(8, stop=1)} | dict.fromkeys("xy", Axis(0.3, 2.8, 12, accuracy=4)))
    X, y = readings(variety, vortices, 1500, 0.005)
    model = PILR(variety, observe=VELOCITIES).fit(X, y[:, :2])
    assert_recovers(model, vortices, 0.1, 0.15)
    assert model.variety_.system.violation(model.coef_) < 1e-9


def test_in_a_steady_window():
    rate = 10 - np.sqrt(100 + 4 * pi**2)

    def wake(x, y):
        decay = exp(rate * x)
        return np.column_stack([1 - decay * cos(2 * pi * y), rate / 2 / pi * decay * sin(2 * pi * y), -(decay**2) / 2])

    variety = flow({"x": Axis(-0.3, 0.7, 24, accuracy=4), "y": line(24, accuracy=4)}, start=0.2)
    X, y = readings(variety, wake, 400)
    assert_recovers(PILR(variety, observe=VELOCITIES).fit(X, y[:, :2]), wake, 0.05, 0.1)


def test_a_cavity_gives_its_viscosity_and_the_speed_of_its_lid():
    texts, fields = navier_stokes("xy", False)
    conditions = [
        Condition("u = c", y=1),
        *(one for one in walls("xy") if (one.text, one.where) != ("u = 0", {"y": 1})),
    ]
    equation = Equation(texts, {"a": 1.0, "b": Unknown(0.05), "c": Unknown(0.3)}, fields)
    variety = Variety(equation, Grid(x=line(32), y=line(32)), conditions=conditions)
    w = variety.with_params(b=0.004, c=1).solve()
    X, y = readings(variety, lambda *x: (variety.design(np.transpose(x)) @ w).reshape(3, -1).T, 100)
    model = PILR(variety, observe=VELOCITIES).fit(X, y[:, :2])
    assert all(abs(model.params_[k] - x) < 3 * model.params_std_[k] < x / 4 for k, x in (("b", 0.004), ("c", 1)))


def test_a_permeability_is_mapped_in_mixed_form():
    def hump(x, y):
        return 1 + exp(-10 * (x - 0.4) ** 2 - 10 * (y - 0.6) ** 2)

    spec = UnknownField(BSpline("x", (0, 1), 7) * BSpline("y", (0, 1), 7), 3.0)
    equation = Equation(["u + k*p_x = 0", "v + k*p_y = 0", "u_x + v_y = 0"], {"k": spec}, ["u", "v", "p"])
    ends = [Condition("p = 1", x=0), Condition("p = 0", x=1), *(Condition("v = 0", y=y) for y in (0, 1))]
    variety = Variety(equation, Grid(x=line(24), y=line(24)), conditions=ends)
    w = variety.with_params(k=hump).solve()
    X, y = readings(variety, lambda *x: (variety.design(np.transpose(x)) @ w).reshape(3, -1).T, 150)
    assert PILR(variety).fit(X, y).params_["k"](*X.T) == pytest.approx(hump(*X.T), abs=0.1)


def test_a_stream_function_in_a_window_has_the_mean_zero():
    texts = ["w_t + s_y*w_x - s_x*w_y = b*(w_xx + w_yy)", "s_xx + s_yy + w = 0"]
    grid = Grid(t=clock(8, stop=1), **dict.fromkeys("xy", Axis(0.3, 2.8, 12, accuracy=4)))
    variety = Variety(Equation(texts, {"b": Unknown(0.03)}, ["w", "s"]), grid)
    X, y = readings(variety, vortices, 1000)
    model = PILR(variety, observe={"u": "s_y", "v": "-s_x"}).fit(X, y[:, :2])
    assert model.report_.route == "forward" and np.abs(variety.unpack(model.coef_)["s"].mean(axis=(1, 2))).max() < 1e-12
    assert model.predict(X[:20], True, quantity="s")[1].max() < 0.02 and any(
        "mean of s" in x for x in model.report_.notes
    )


def test_a_known_inflow_leaves_through_an_open_end():
    axes = {"t": clock(8, stop=0.5), "x": Axis(0, 2, 16), "y": line(10)}
    known = [*walls("y"), Condition("u = 4*y*(1 - y)*(1 + t)", x=0), Condition("v = 0", x=0)]
    whole = flow(axes, [*known, Condition("b*u_x = p", x=2), Condition("v_x = 0", x=2)])
    w = whole.with_params(b=0.1).simulate({"u": lambda y: 4 * y * (1 - y), "v": 0})

    def truth(*x):
        return (whole.design(np.transpose(x)) @ w).reshape(3, -1).T

    X, y = readings(whole, truth, 1000, 0.002)
    assert_recovers(PILR(flow(axes, known), observe=VELOCITIES).fit(X, y[:, :2]), truth, 0.1, 0.1)
