"""Each picture draws the numbers that the model gives."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from pilr import PILR, Axis, BSpline, Condition, Equation, Grid, Integral, PerRun, Unknown, UnknownField, Variety, plot

DECAY = Equation("u_t = -k*u", {"k": Unknown(0.5)})
GRID = Grid(t=Axis(0, 3, 100, scheme="midpoint"))


def axes(count=1):
    return Figure(figsize=(3.5 * count, 3), layout="constrained").subplots(1, count)


def decay(n=60):
    rng = np.random.default_rng(0)
    t = rng.uniform(0.5, 3, n)
    return t, np.exp(-0.7 * t) + rng.normal(0, 0.02, n)


def test_each_run_and_quantity_has_its_panel():
    t, y = decay()
    runs = np.where(np.arange(60) % 2, "b", "a")
    y = {"u": y, "lost": y * np.expm1(0.35)}
    variety = Variety(Equation("u_t = -k*u", {"k": PerRun(Unknown(0.5))}), GRID)
    model = PILR(variety, observe={"u": "u", "lost": Integral("k*u", "t", 0.5)}).fit(t, y, runs=runs)
    found = plot.fits(model, t, y, runs, axes=axes(4))
    assert [(ax.get_title(), ax.get_ylabel()) for ax in found[1:3]] == [("run a", "lost"), ("run b", "u")]
    x, curve = found[3].lines[0].get_data()
    assert x.min() >= 0.5 and curve == pytest.approx(model.predict(x, quantity="lost", runs="b"))
    assert found[3].lines[1].get_ydata() == pytest.approx(y["lost"][runs == "b"])
    left = plot.residuals(model, t, y, "lost", runs, axes(3))
    assert left[0].lines[0].get_ydata() == pytest.approx(y["lost"] - model.predict(t, runs=runs)[:, 1])


def test_a_geometric_axis_is_logarithmic_and_many_readings_lie_beneath():
    rng = np.random.default_rng(0)
    t = np.exp(rng.uniform(np.log(1e-3), np.log(5), 5000))
    grid = Grid(t=Axis.from_nodes(np.geomspace(1e-3, 5, 300), scheme="midpoint"))
    y = np.exp(-0.7 * t) + rng.normal(0, 0.05, 5000)
    ax = plot.fit(PILR(Variety(DECAY, grid)).fit(t, y), t, y, axes())
    curve, data = ax.lines
    assert ax.get_xscale() == "log" and np.median(curve.get_xdata()) == pytest.approx(0.005**0.5, rel=0.01)
    assert data.get_zorder() < curve.get_zorder() and data.get_alpha() < 0.3


def test_dates_are_drawn_as_dates():
    days = pd.date_range("2024-03-01", periods=30, freq="D")
    variety = Variety(
        Equation("u_t = -k*u", {"k": Unknown(1e-6)}), Grid(t=Axis(days[0], days[-1], 90, scheme="midpoint"))
    )
    y = np.exp(-np.arange(30) / 10) + np.random.default_rng(0).normal(0, 0.02, 30)
    ax = plot.fit(PILR(variety).fit(days, y), days, y, axes())
    assert (ax.lines[1].get_xdata() == days.to_numpy()).all()


def test_the_autocorrelation_is_in_the_order_of_time():
    t, y = decay()
    model = PILR(Variety(DECAY, GRID)).fit(t, y)
    errors = (y - model.predict(t))[t.argsort()]
    heights = [bar.get_height() for bar in plot.residuals(model, t, y, axes=axes(3))[2].containers[0]]
    assert heights == pytest.approx(np.correlate(errors, errors, "full")[60:80] / (errors @ errors))


def test_a_profile_meets_its_line_at_the_ends_of_the_interval():
    model = PILR(Variety(DECAY, GRID)).fit(*decay(12))
    curve, _, line = plot.profile(model, "k", ax=axes()).lines
    assert np.interp(model.interval("k"), *curve.get_data()) == pytest.approx([line.get_ydata()[0]] * 2, rel=0.02)


def test_an_unknown_function_has_its_band():
    equation = Equation("u_t = -k*u", {"k": UnknownField(BSpline("t", (0, 3), 6), 0.5)})
    model = PILR(Variety(equation, GRID)).fit(*decay())
    ax = plot.unknown(model, "k", axes())
    x, curve = ax.lines[0].get_data()
    assert curve == pytest.approx(model.params_["k"](x))
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        max(curve + 1.96 * model.params_std_["k"](x))
    )


def test_slices_share_their_colours():
    side = Axis(0, 1, 12, periodic=True, accuracy=4)
    variety = Variety(Equation("u_t = 0.01*(u_xx + u_yy)"), Grid(t=Axis(0, 1, 8, scheme="midpoint"), x=side, y=side))
    X = np.random.default_rng(0).random((400, 3))
    y = np.sin(2 * np.pi * X[:, 1]) * np.exp(-0.4 * X[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 400)
    model = PILR(variety).fit(X, y)
    first, last = plot.slices(model, X, y, [0, 1], axes=axes(2))
    assert last.get_title() == "t = 1" and first.collections[0].get_clim() == last.collections[0].get_clim()
    assert last.collections[0].get_array()[0, 0] == pytest.approx(model.predict([[1, 0, 0]])[0])
    assert len(last.collections[1].get_offsets()) == np.count_nonzero(X[:, 0] >= 0.98)


def test_a_map_has_its_errors_and_its_sensors_beside_it():
    grid = Grid(x=Axis(0, 2, 24), y=Axis(0, 1, 12))
    equation = Equation("u_xx + u_yy + f = 0", {"f": UnknownField(grid)})
    X = np.random.default_rng(0).uniform(0, (2, 1), (80, 2))
    y = np.sin(np.pi * X / (2, 1)).prod(axis=1) + np.random.default_rng(1).normal(0, 0.02, 80)
    model = PILR(Variety(equation, grid, conditions=Condition("u = 0", on="boundary"))).fit(X, y)
    left, right = axes(2)
    assert plot.unknown(model, "f", [left, right]) is left and left.get_aspect() == right.get_aspect() == 1
    assert left.collections[0].get_array()[0, 0] == pytest.approx(model.params_["f"](0, 0))
    assert right.collections[0].get_array()[-1, -1] == pytest.approx(model.params_std_["f"](2, 1))
    assert np.sort(right.collections[-1].get_offsets().data, axis=0) == pytest.approx(np.sort(X, axis=0))
