"""Dates on an axis. The independent answers are seconds counted by hand, and closed forms."""

import datetime as dt
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pilr
from pilr import PILR, Axis, Chebyshev, Collocation, Condition, Equation, Fourier, Grid, Integral, Unknown, Variety

DAY = 86400.0
HOURS = pd.date_range("2024-03-01", periods=25, freq="h")
SECONDS = 3600.0 * np.arange(25)
UTC = HOURS.tz_localize("UTC")
EAST = dt.timezone(dt.timedelta(hours=2))


def day(dates=HOURS, steps=24, **others):
    return Grid(t=Axis(dates[0], dates[-1], steps, scheme="midpoint"), **others)


@pytest.mark.parametrize("kind", [pd.Timestamp, dt.datetime.fromisoformat, dt.date.fromisoformat, np.datetime64, str])
def test_an_axis_counts_seconds_from_any_kind_of_date(kind):
    axis = Axis(kind("2024-02-28"), kind("2024-03-01"), 4)
    assert axis.origin == dt.datetime(2024, 2, 28) and type(axis.origin) is dt.datetime
    assert np.array_equal(axis.nodes, DAY / 2 * np.arange(5))
    assert repr(axis) == "Axis('2024-02-28 00:00:00', '2024-03-01 00:00:00', steps=4)"
    uneven = Axis.from_nodes([kind("2024-02-28"), kind("2024-02-29"), kind("2024-03-03")])
    assert uneven.origin == axis.origin and np.array_equal(uneven.nodes, [0, DAY, 4 * DAY])
    for other in (axis.with_scheme("forward"), uneven.with_scheme("backward"), pickle.loads(pickle.dumps(axis))):
        assert other.origin == axis.origin


def test_an_axis_of_numbers_has_no_origin():
    assert Axis(0, 1, 2).origin is None and Axis.from_nodes([0, 1, 3]).origin is None


def test_a_change_of_the_clocks_is_counted():
    noons = pd.DatetimeIndex(["2024-03-30 12:00", "2024-03-31 12:00", "2024-04-01 12:00"], tz="Europe/Berlin")
    elapsed = 3600.0 * np.array([0, 23, 47])
    for given in (noons, pd.Series(noons, [5, 6, 7]), noons.to_pydatetime(), [str(x) for x in noons]):
        axis = Axis.from_nodes(given)
        assert np.array_equal(axis.nodes, elapsed)
        assert axis.origin + dt.timedelta(seconds=axis.stop) == noons[-1]
        assert np.array_equal(Grid(t=Axis(noons[0], noons[-1], 4)).read(given)["t"], elapsed)


@pytest.mark.parametrize(
    "form",
    [
        lambda d: d,
        pd.Series,
        list,
        np.asarray,
        lambda d: np.asarray(d)[:, None],
        lambda d: d.as_unit("s"),
        lambda d: d.as_unit("ns"),
        lambda d: pd.DataFrame({"other": "text", "t": d}),
        lambda d: pd.DataFrame({0: d}),
        lambda d: pd.DataFrame({"t": d.astype(str)}),
        lambda d: {"t": d.to_pydatetime()},
        lambda d: {"t": [x.isoformat().replace("+00:00", "Z") for x in d]},
        lambda d: pd.Series(d).astype("category"),
        lambda d: d.tz_convert(EAST) if d.tz else d,
        lambda d: SECONDS,
    ],
)
@pytest.mark.parametrize("dates", [HOURS, UTC], ids=["naive", "zoned"])
def test_X_takes_dates_in_any_form(form, dates):
    assert np.array_equal(day(dates).read(form(dates))["t"], SECONDS)


def test_dates_beside_numbers():
    grid = day(x=Axis(0, 1, 4))
    frame = pd.DataFrame({"t": HOURS[:2], "x": [0.25, 0.5]})
    for X in (frame, frame[["x", "t"]], frame.to_numpy(), [(HOURS[0], 0.25), (np.datetime64(HOURS[1]), 0.5)]):
        assert np.array_equal(list(grid.read(X).values()), [[0, 3600], [0.25, 0.5]])
    assert np.array_equal(grid.read({"t": HOURS[2], "x": [0, 1]})["t"], [7200, 7200])
    assert not len(day(UTC).read(HOURS[:0])["t"])


def test_products_and_sums_keep_the_dates():
    grid = Grid(t=Axis(HOURS[0], HOURS[-1], 4))
    for basis in (Chebyshev("x", (0, 1), 3) * grid, Fourier("t", (0, DAY), 2) + grid):
        assert np.array_equal(basis.read({"t": HOURS, "x": 0})["t"], SECONDS)
    with pytest.raises(ValueError, match="same dates"):
        grid + Grid(t=Axis("2025-01-01", "2025-01-02", 4))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Axis(HOURS[0], UTC[-1], 4),
            "has a time zone, but the axis starts at 2024-03-01 00:00:00, which has n",
        ),
        (lambda: Axis(HOURS[0], 100, 4), "the end of an axis with dates must be a date.*100"),
        (lambda: Axis(0, HOURS[1], 4), "the start of an axis with dates must be a date"),
        (lambda: Axis(pd.NaT, HOURS[1], 4), "NaT"),
        (lambda: Axis(HOURS[0], np.datetime64("NaT", "s"), 4), "NaT"),
        (lambda: Axis("2024-02-30", HOURS[1], 4), "2024-02-30"),
        (lambda: Axis(HOURS[1], HOURS[0], 4), "start before its end, got .2024-03-01 01:00"),
        (lambda: Axis(0, np.timedelta64(1, "D"), 4), "divide it by"),
        (lambda: Axis.from_nodes(HOURS[[0, 2, 1]]), r"nodes\[1\] = 2024-03-01 02:00"),
        (lambda: Axis.from_nodes(HOURS[:0]), "two or more"),
        (lambda: Axis.from_nodes(HOURS[0]), "two or more"),
        (lambda: Axis.from_nodes([HOURS[0], HOURS[1], UTC[2]]), "mixes.*row 2"),
        (lambda: Chebyshev("t", (HOURS[0], HOURS[1]), 4), "only a Grid's Axis takes dates"),
        (lambda: day().read(UTC), "X has a time zone"),
        (lambda: day(UTC).read({"t": HOURS}), r"X\['t'\] has no time zone"),
        (lambda: day(UTC).read(UTC.insert(3, pd.NaT)), "row 3 is NaT"),
        (lambda: day().read([HOURS[0], pd.NaT]), "row 1, NaT"),
        (lambda: day().read([HOURS[0], 5.0]), "row 1, 5.0"),
        (lambda: day().read(pd.Series(["2024-03-01", None], dtype="string")), "row 1, <NA>"),
        (lambda: day().read({"t": ["01/03/2024"]}), "row 0, '01/03/2024'.*to_datetime"),
        (lambda: day().read(HOURS + pd.Timedelta("1h")), "row 24, t = 2024-03-02 01:00:00"),
        (lambda: day().read([1.7e18]), r"row 0, t = 1.7e\+18 s"),
        (lambda: day(x=Axis(0, 1, 4)).read(HOURS), r"shape \(25,\)"),
        (lambda: day(x=Axis(0, 1, 4)).read([(0.5, HOURS[0])]), "the axis x has none"),
        (lambda: Grid(t=Axis(0, DAY, 4)).read({"t": HOURS.astype(str)}), "holds dates, but the axis t has none"),
        (lambda: Condition("u = 1", t=pd.NaT), "NaT"),
    ],
)
def test_bad_dates_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("grid", "where", "message"),
    [
        (day(), {"t": UTC[0]}, "has a time zone"),
        (day(), {"t": "2024-03-05"}, "at 2024-03-05 00:00:00, lies outside t in .2024-03-01"),
        (day(), {"s": HOURS[0]}, "which the basis lacks"),
        (Grid(t=Axis(0, 1, 4, scheme="forward")), {"t": HOURS[0]}, "the axis t has none"),
    ],
)
def test_bad_dates_in_conditions_are_named(grid, where, message):
    with pytest.raises(ValueError, match=message):
        Variety(Equation("u_t = 0"), grid, conditions=Condition("u = 1", **where))


def test_a_condition_holds_at_its_date_on_any_axis_that_has_it():
    noon = Condition("u = 5", t=UTC[12].tz_convert(EAST))
    line = Variety(Equation("u_t = c", {"c": 1 / 3600}), day(UTC), conditions=noon)
    assert np.allclose(line.solve(), np.arange(25) - 7)
    steeper = line.with_params(c=2 / 3600)
    later = Variety(steeper.equation, day(UTC[12:], 12), conditions=steeper.conditions)
    assert np.allclose(later.solve(), 5 + 2 * np.arange(13))


def test_collocation_takes_dates():
    grid = Grid(t=Axis(UTC[0], UTC[-1], 12))
    expected = Variety(Equation("u_t = u"), grid, Collocation(SECONDS)).matrix().toarray()
    for points in (pd.DataFrame({"t": UTC}), {"t": UTC}, UTC, list(UTC)):
        assert np.array_equal(Variety(Equation("u_t = u"), grid, Collocation(points)).matrix().toarray(), expected)


@pytest.mark.parametrize("dates", [HOURS, HOURS.tz_localize("Asia/Kolkata")], ids=["naive", "zoned"])
def test_hourly_totals_are_fitted_saved_and_loaded(dates, tmp_path):
    tau = 3e4
    totals = -8 * tau * np.diff(np.exp(-SECONDS / tau))
    decay = Variety(
        Equation("tau*u_t = -u", {"tau": Unknown(1e4)}), day(dates, 240), conditions=Condition("u = 8", t=dates[0])
    )
    model = PILR(decay, observe={"total": Integral("u", over="t", window=dt.timedelta(hours=1))})
    model.fit(pd.DataFrame({"t": dates[1:]}), totals + np.random.default_rng(0).normal(0, 30, 24))
    assert model.params_["tau"] == pytest.approx(tau, rel=3e-3)
    pilr.save(model, tmp_path / "model.npz")
    for other in (model, pilr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert other.variety.basis.axis["t"].origin == dates[0]
        assert np.allclose(other.predict(dates[1:]), totals, rtol=1e-2)
        assert np.allclose(other.predict(dates, quantity="u"), 8 * np.exp(-SECONDS / tau), rtol=1e-2)


def test_a_window_is_any_duration():
    for hour in (dt.timedelta(hours=1), pd.Timedelta("1h"), np.timedelta64(1, "h")):
        assert Integral("u", over="t", window=hour).window == 3600


def test_dates_need_no_pandas():
    code = (
        "import sys; sys.modules['pandas'] = None; from pilr import Axis, Grid; "
        "assert Grid(t=Axis('2024-03-01', '2024-03-02', 2)).read(['2024-03-01T00:01'])['t'][0] == 60"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
