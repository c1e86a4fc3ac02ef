"""A pandas Series as a parameter."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import cumulative_trapezoid, solve_ivp
from sklearn.base import clone

import pilr
from pilr import PILR, Axis, Chebyshev, Condition, Equation, Grid, Unknown, Variety
from pilr.discrete.grid.accuracy import on_basis

KNOTS = np.array([-1.0, 0.5, 1.0, 2.5, 4.0, 6.0])
VALUES = np.array([2.0, -1.0, 3.0, 0.0, 1.0, 7.0])
NODES = np.linspace(0, 4, 9)
DATES = pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(KNOTS, "s")


def series(values=VALUES, index=KNOTS, name="t"):
    return pd.Series(values, pd.Index(index, name=name))


def grid(start=0, stop=4):
    return Grid(t=Axis(start, stop, 8, scheme="midpoint"))


def dated():
    return grid("2024-03-01 00:00Z", "2024-03-01 00:00:04Z")


def total(f, basis):
    return Variety(Equation("u_t = f", {"f": f}), basis)


@pytest.mark.parametrize(
    ("f", "basis"),
    [
        (series(), grid()),
        (series(), dated()),
        (series(index=DATES), dated()),
        (series(index=DATES.tz_convert("Asia/Tokyo")), dated()),
        (series(index=DATES.astype(str)), dated()),
        (series(index=pd.to_timedelta(KNOTS, "s")), dated()),
        (series().astype("Int64"), grid()),
        (series([*VALUES[:-1], np.nan]), grid()),
        (series(np.interp(NODES, KNOTS, VALUES), NODES * (1 - 1e-15)), grid()),
    ],
)
def test_it_is_interpolated_linearly(f, basis):
    # Every knot is a node, so the midpoint rule is exact.
    exact = cumulative_trapezoid(np.interp(NODES, KNOTS, VALUES), NODES, initial=0)
    assert np.allclose(total(f, basis).simulate(0), exact)
    assert np.allclose(total(1.0, basis).with_params(f=f).simulate(0), exact)


def test_its_slope_is_exact():
    logged = total(series(), grid()).system.statement.equation.params["f"]
    assert np.allclose(logged.slope(np.array([-1, 0, 0.5 + 1e-15, 0.75, 6])), [-2, -2, 3, 8, 3])


def test_an_equation_may_differentiate_a_fine_log():
    basis = Grid(t=Axis(0, 1, 1000, scheme="backward"))
    f = series(np.random.default_rng(0).normal(size=2001).cumsum(), np.linspace(0, 1, 2001))
    w = Variety(Equation("u = f_t", {"f": f}), basis).solve()
    assert np.allclose(w, np.gradient(f, 1 / 2000)[::2])


def test_a_profile_at_the_nodes_of_a_ring_goes_round_it():
    ring = Axis(0, 1, 8, periodic=True)
    basis, values = Grid(t=Axis(0, 1, 4, scheme="backward"), x=ring), np.cos(7 * ring.nodes)
    logged, given = (
        Variety(Equation("u_t = diff(k*u, x)", {"k": k}), basis).matrix()
        for k in (series(values, ring.nodes, "x"), values[None])
    )
    assert np.allclose(logged.toarray(), given.toarray())


def test_it_is_copied():
    f = series()
    equation = Equation("u_t = f", {"f": f})
    f.iloc[:] = 0
    assert np.array_equal(equation.params["f"], VALUES)


def test_on_a_smooth_basis():
    ramp = series([0, 8], [0, 4])
    variety = Variety(Equation("u_t = f", {"f": ramp}), Chebyshev("t", (0, 4), 5), conditions=Condition("u = 0", t=0))
    assert np.allclose(variety.design(NODES) @ variety.solve(), NODES**2)


def test_along_each_axis_and_in_conditions():
    # u = t + x^2 under the conductivity 1 + x.
    params = {"k": series([1, 2], [0, 1], "x"), "q": series([-1, -5], [0, 1], "x"), "wall": series([0, 4], [0, 4])}
    basis = Grid(t=Axis(0, 4, 8, scheme="midpoint"), x=Axis(0, 1, 5))
    walls = [Condition("u = wall", x=0), Condition("u = wall + 1", x=1)]
    w = Variety(Equation("u_t = diff(k*u_x, x) + q", params), basis, conditions=walls).simulate(lambda x: x**2)
    assert np.allclose(w, basis.nodes[:, 0] + basis.nodes[:, 1] ** 2)


@pytest.mark.parametrize("name", [None, "row"])
def test_any_other_is_an_array(name):
    index = np.arange(9)
    assert np.array_equal(total(series(NODES**2, index, name), grid()).rhs(), total(NODES**2, grid()).rhs())


@pytest.mark.parametrize(
    ("f", "basis", "message"),
    [
        (series().iloc[[0, 2, 1, 3, 4]], grid(), "'f' is not sorted: row 2 has t = 0.5, after 1"),
        (series().iloc[[0, 1, 1, 4]], grid(), "duplicates.*row 2 repeats t = 0.5"),
        (series().where(KNOTS != 2.5), grid(), "gaps of NaN in 1 rows .first: row 3, t = 2.5"),
        (series().astype("Float64").where(KNOTS != -1), grid(), "gaps of NaN.*row 0"),
        (series().iloc[:4], grid(), r"ends at t = 2.5, so it does not cover t in \[0, 4\]"),
        (series().iloc[1:], grid(), "starts at t = 0.5"),
        (series().iloc[:0], grid(), "is empty"),
        (series().iloc[:4], Chebyshev("t", (0, 4), 4), "ends at t = 2.5"),
        (series(index=DATES).iloc[:3], dated(), "ends at t = 2024-03-01 00:00:01"),
        (series(index=DATES), grid(), "the index of 'f' holds dates, but the axis t has none"),
        (series(index=DATES.tz_localize(None)), dated(), "the index of 'f' has no time zone"),
        (series(index=DATES.where(KNOTS != 1)), dated(), "row 2 is NaT"),
        (series(index=list("abcdef")), grid(), "row 0, 'a'"),
        (series(name="time"), grid(), r"named 'time'.*f.rename_axis\('t'\)"),
        (series(index=DATES, name=None), dated(), "rename_axis"),
        # Each of these has a value for each node, which does not make it an array.
        (series(NODES, NODES / 2), grid(), r"ends at t = 2, so it does not cover.*f.to_numpy\(\)"),
        (series(NODES, NODES[::-1] + 1), grid(), "not sorted"),
        (series(NODES, list("abcdefghi")), grid(), "row 0, 'a'"),
        (series(NODES, pd.date_range("2024", periods=9)), grid(), "holds dates, but the axis t has none"),
        (series(NODES, pd.date_range("2024", periods=9), None), grid(), "holds dates or durations.*rename_axis"),
        (series(NODES, pd.date_range("2024", periods=9).date, "day"), dated(), "named 'day'"),
        (series(NODES, pd.date_range("2024", periods=9).astype(str), None), dated(), "rename_axis"),
        (series(NODES, pd.period_range("2024", periods=9, freq="D"), None), dated(), "rename_axis"),
        (series(NODES, pd.to_timedelta(NODES, "s"), None), dated(), "rename_axis"),
        (series(NODES, pd.to_timedelta(NODES, "s")), grid(), "holds durations, but the axis t has no dates"),
    ],
)
def test_a_bad_one_is_named(f, basis, message):
    with pytest.raises(ValueError, match=message):
        total(f, basis)


def test_a_mask_may_hide_nan_at_nodes():
    basis = Grid(t=Axis(0, 4, 8), mask=NODES < 3)
    values = np.where(NODES < 3, NODES, np.nan)
    assert np.array_equal(total(series(values, NODES), basis).rhs(), total(values, basis).rhs())


def test_it_serves_a_longer_axis_as_far_as_it_was_logged():
    assert on_basis(total(series(index=DATES), dated()).system, grid(0, 6)).size == 8
    with pytest.raises(ValueError, match="ends at t = 4"):
        on_basis(total(series([*VALUES[:-1], np.nan]), grid()).system, grid(0, 6))


def test_a_room_follows_a_logged_temperature(tmp_path):
    dates = pd.date_range("2024-03-01", periods=49, freq="h", tz="Europe/Paris", name="t")
    seconds = 3600.0 * np.arange(49)
    rng = np.random.default_rng(0)
    outside = 10 + 5 * np.sin(2 * np.pi * seconds / 86400) + rng.normal(0, 1, 49)
    (room,) = solve_ivp(
        lambda t, T: (np.interp(t, seconds, outside) - T) / 2e4, (0, seconds[-1]), [20], t_eval=seconds, max_step=600
    ).y
    params = {"tau": Unknown(1e4), "outside": pd.Series(outside, dates), "unused": series([1, 2], ["a", "b"], "site")}
    basis = Grid(t=Axis(dates[0], dates[-1], 480, scheme="midpoint"))
    y = room + rng.normal(0, 0.03, 49)
    model = clone(PILR(Variety(Equation("tau*T_t = outside - T", params), basis), observe={"gap": "T - outside"}))
    model.fit(dates, y - outside)
    assert model.params_["tau"] == pytest.approx(2e4, rel=0.01)
    pilr.save(model, tmp_path / "room.npz")
    pickled = pickle.dumps(model)
    assert b"pandas" not in pickled
    for other in (pilr.load(tmp_path / "room.npz"), pickle.loads(pickled)):
        assert np.allclose(other.predict(dates, return_std=True), model.predict(dates, return_std=True))
        assert np.allclose(other.predict(dates, quantity="T"), room, atol=0.05)
