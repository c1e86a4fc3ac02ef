"""Labelled arrays, in and out."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, PerRun, Unknown, UnknownField, Variety

pytestmark = pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")
RING = Axis(0, 1, 16, periodic=True)
GRID = Grid(t=Axis(0, 1, 10, scheme="midpoint"), x=RING)
HEAT = Variety(Equation("u_t = D*u_xx", {"D": Unknown(0.01)}), GRID)


def noisy(seed=0):
    u = HEAT.with_params(D=0.02).simulate(lambda x: np.sin(2 * np.pi * x)).reshape(GRID.shape)
    u = u + np.random.default_rng(seed).normal(0, 0.02, u.shape)
    u[2, 3] = np.nan
    return xr.DataArray(u, {name: axis.nodes for name, axis in GRID.axis.items()}, name="u")


@pytest.mark.parametrize("options", [{}, {"xi": 1e-6, "nu": np.inf}], ids=["free values", "the norm"])
def test_the_dataset_holds_what_predict_and_the_parameters_give(options):
    model = PILR(HEAT, **options).fit(noisy())
    data, (mean, std) = model.to_xarray(), model.predict(GRID.nodes, True)
    assert data.u.dims == data.u_std.dims == ("t", "x") and (data.x == RING.nodes).all()
    assert data.u.values.ravel() == pytest.approx(mean) and data.u_std.values.ravel() == pytest.approx(std, 1e-6)
    assert (data.D, data.D_std) == (model.params_["D"], model.params_std_["D"])


@pytest.mark.parametrize(
    "given",
    [
        lambda u: (u,),
        lambda u: (u.T.isel(x=slice(None, None, -1)),),
        lambda u: (u, u),
        lambda u: (None, u.rename("temperature")),
        lambda u: (u.drop_vars("x"),),
        lambda u: (xr.Dataset({"u": u, "depth": u.x, "other": 2 * u}),),
        lambda u: (u.rename(x="station").assign_coords(station=list("abcdefghijklmnop"), x=("station", RING.nodes)),),
        lambda u: (u.stack(row=["t", "x"]),),
        lambda u: (u.stack(row=["t", "x"]).reset_index("row").to_dataset().reset_coords(),),
    ],
)
def test_an_array_is_read_as_its_table_is(given):
    u = noisy()
    want, model = PILR(HEAT).fit(GRID.nodes, u.values.ravel()), PILR(HEAT).fit(*given(u))
    assert model.coef_ == pytest.approx(want.coef_, abs=1e-6) and model.score(*given(u)) > 0.99


def test_weights_broadcast_and_predictions_keep_the_labels():
    u = noisy().T
    model = PILR(HEAT).fit(u, sample_weight=1 + u.t)
    assert model.coef_ == pytest.approx(
        PILR(HEAT).fit(GRID.nodes, u.T.values.ravel(), 1 + GRID.nodes[:, 0]).coef_, abs=1e-6
    )
    mean, std = model.predict(u, return_std=True)
    xr.testing.assert_allclose(mean, model.to_xarray().u.T)
    assert std.dims == ("x", "t") and model.forecast(u.assign_coords(t=u.t + 1)).t[0] == 1
    assert model.predict(u.isel(t=0), return_cov=True)[1].shape == (16, 16)


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
def test_dates_runs_and_several_fields_make_the_round_trip(zone):
    times = pd.date_range("2024-03-01", periods=25, freq="h", tz=zone)
    params = {"k": Unknown(1e-5), "c": PerRun(Unknown(1e-5))}
    equation = Equation(["a_t = -k*a", "b_t = k*a - c*b"], params, ["a", "b"])
    variety, rng = Variety(equation, Grid(t=Axis(times[0], times[-1], 24, scheme="midpoint"))), np.random.default_rng(0)
    w = np.array([variety.with_params(k=3e-5, c=c).simulate({"a": 1, "b": 0}) for c in (1e-5, 4e-5)])
    w = (w + rng.normal(0, 0.002, w.shape)).reshape(2, 2, 25)
    data = xr.Dataset(
        {"b": (("site", "t"), w[:, 1]), "a": (("t", "site"), w[:, 0].T)}, {"site": ["p", "q"], "t": times}
    )
    with pytest.raises(ValueError, match="runs='site'"):
        PILR(variety).fit(data)
    model = PILR(variety).fit(data, runs="site")
    found = model.to_xarray()
    assert (found.indexes["t"] == times).all() and list(found.run) == ["p", "q"] and found.a.dims == ("run", "t")
    assert found.c.values == pytest.approx([1e-5, 4e-5], 0.03) and found.b.values == pytest.approx(w[:, 1], abs=0.01)
    xr.testing.assert_allclose(model.predict(found[["a"]]).transpose("run", "t"), found[["a", "b"]])
    assert PILR(variety).fit(found + 0.002 * xr.DataArray(rng.normal(size=25), dims="t")).runs_ == ["p", "q"]


def test_masked_nodes_are_nan_and_a_function_is_given_at_the_nodes():
    grid = Grid(x=Axis(0, 1, 12), y=Axis(0, 1, 12), mask=lambda x, y: x + y < 1.6)
    equation = Equation("u_xx + u_yy = f", {"f": UnknownField(BSpline("x", (0, 1), 5))})
    variety = Variety(equation, grid, conditions=Condition("u = 0", on="boundary"))
    y = variety.with_params(f=lambda x: 1 + x).solve() + np.random.default_rng(0).normal(0, 1e-4, grid.size)
    data = PILR(variety).fit(grid.nodes, y).to_xarray()
    assert (data.u.notnull() == grid.mask).all() and (np.abs(data.f - 1 - data.x) < 4 * data.f_std).all()


def test_a_parameter_is_matched_by_name_and_interpolated(tmp_path):
    def solved(q):
        return Variety(Equation("u_t = 0.01*u_xx + q", {"q": q}), GRID).simulate(0)

    u = noisy().fillna(0)
    assert solved(u.T.isel(t=slice(None, None, -1))) == pytest.approx(solved(u.values))
    assert solved(u[0].drop_vars("t")) == pytest.approx(solved(u.values[:1]))
    coarse = xr.DataArray([[0, 1, 2], [1, 3, 5]], {"x": [0, 1], "t": [0, 0.5, 1]}, ["x", "t"])
    assert solved(coarse) == pytest.approx(solved(lambda t, x: 2 * t + x * (1 + 2 * t)))
    ring = xr.DataArray([[0, 1]] * 2, {"t": [0, 1], "x": [0, 0.5]}, ["t", "x"])
    assert solved(ring) == pytest.approx(solved(lambda x: 1 - np.abs(2 * x - 1)))
    assert HEAT.simulate(u[0].isel(x=slice(None, None, -1))) == pytest.approx(HEAT.simulate(u.values[0]))
    for basis in (GRID, Chebyshev("t", (0, 1), 4) * Chebyshev("x", (0, 1), 4)):
        variety = Variety(Equation("u_t = c*u_xx + q", xr.Dataset({"q": coarse, "c": 0.01})), basis)
        pilr.save(model := PILR(variety, xi=1e-6, nu=1).fit(u), tmp_path / "model.npz")
        assert (pilr.load(tmp_path / "model.npz").variety.rhs() == model.variety.rhs()).all()


def test_bad_arrays_name_their_cause():
    u = noisy()
    for words, call in [
        ("the dimension 'time' is none of the axes", lambda: PILR(HEAT).fit(u.rename(t="time"))),
        ("no coordinates along x", lambda: PILR(HEAT).fit(u[:, :5].drop_vars("x"))),
        ("name its readings after u", lambda: PILR(HEAT).fit(xr.Dataset({"a": u, "b": u}))),
        ("other coordinates", lambda: PILR(HEAT).fit(u, sample_weight=(1 + u.t)[::-1])),
        ("a dimension of the DataArray 'D'", lambda: HEAT.with_params(D=u.rename(t="time"))),
        ("1 NaN", lambda: HEAT.with_params(D=u[::2])),
        ("is a Dataset", lambda: HEAT.with_params(D=u.to_dataset())),
        (
            "needs a Grid",
            lambda: PILR(Variety(Equation("u_t = -u"), Chebyshev("t", (0, 1), 5))).fit(u.t, u[:, 4].values).to_xarray(),
        ),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
