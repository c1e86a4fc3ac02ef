"""A noise of a stated standard deviation, against weighted least squares in closed form."""

import numpy as np
import pytest

from pilr import PILR, AccuracyWarning, Axis, Condition, Equation, Grid, PerRun, Unknown, Variety

T = np.linspace(0, 1, 12)
NOISE = np.random.default_rng(0).standard_normal((2, 12))


def ramps(is_pde, **params):
    """u = v = a t, whatever the place."""
    axes = {"t": Axis(0, 1, 20, scheme="midpoint")} | ({"x": Axis(0, 1, 5, periodic=True)} if is_pde else {})
    text = [f"{u}_t = a" + f" + {u}_xx" * is_pde for u in "uv"]
    equation = Equation(text, {"a": Unknown(1.0)} | params, ["u", "v"])
    variety = Variety(equation, Grid(**axes), conditions=[Condition("u = 0", t=0), Condition("v = 0", t=0)])
    return variety, np.column_stack([T, 0 * T])[:, : 1 + is_pde]


@pytest.mark.parametrize("runs", [None, np.arange(12) % 2], ids=["plain", "runs"])
@pytest.mark.parametrize("options", [{}, {"xi": 0, "nu": np.inf}], ids=["auto", "given"])
@pytest.mark.parametrize("is_pde", [False, True], ids=["ODE", "PDE"])
def test_errors_follow_from_the_noise_and_the_weights(is_pde, options, runs):
    variety, X = ramps(is_pde)
    stds, weights = np.array([0.1, 0.4]), np.linspace(1, 4, 12)
    y = 2 * T[:, None] + 0.5 * stds * NOISE.T / np.sqrt(weights)[:, None]  # less than stated, which must not count
    model = PILR(variety, noise=dict(zip("uv", stds)), **options).fit(X, y, sample_weight=weights, runs=runs)
    precisions = weights[:, None] / stds**2
    information = np.sum(precisions * T[:, None] ** 2)
    error = information**-0.5
    assert model.params_["a"] == pytest.approx(np.sum(precisions * T[:, None] * y) / information, abs=0.05 * error)
    assert model.params_std_["a"] == pytest.approx(error, rel=0.01)
    assert model.noise_ == pytest.approx(stds / np.sqrt(weights.mean()))
    summary = model.summary()
    assert summary.high - summary.estimate == pytest.approx(1.96 * error, rel=0.01) and "as stated" in str(summary)
    assert np.ptp(model.interval("a")) == pytest.approx(2 * 1.96 * error, rel=0.02)


@pytest.mark.parametrize("is_pde", [False, True], ids=["ODE", "PDE"])
def test_numbers_and_names_mix(is_pde):
    variety, _ = ramps(is_pde)
    rng = np.random.default_rng(0)
    X = rng.random((400, 1 + is_pde))
    y = 2 * X[:, :1] + [0.1, 0.2] * rng.standard_normal((400, 2))
    model = PILR(variety, noise={"u": 0.1, "v": "gaussian"}).fit(X, y)
    assert model.noise_[0] == pytest.approx(0.1) and model.noise_[1] == pytest.approx(0.2, rel=0.1)
    assert model.params_std_["a"] == pytest.approx((X[:, 0] @ X[:, 0] * np.sum(model.noise_**-2)) ** -0.5, rel=0.05)


@pytest.mark.parametrize("is_pde", [False, True], ids=["ODE", "PDE"])
def test_a_noise_that_is_stated_too_small_is_named(is_pde):
    variety, X = ramps(is_pde)
    with pytest.warns(AccuracyWarning, match="of column 1 of y are 2.* times as large as the noise that was stated"):
        PILR(variety, noise={"u": 0.1, "v": 0.04}).fit(X, 2 * T[:, None] + 0.1 * NOISE.T)


@pytest.mark.parametrize("is_pde", [False, True], ids=["ODE", "PDE"])
def test_one_reading_is_enough(is_pde):
    variety, X = ramps(is_pde, a=PerRun(Unknown(1.0)))
    model = PILR(variety, noise=0.1).fit(X[[-1, -1]], [[2, np.nan], [3, np.nan]], runs=[0, 1])
    assert model.params_["a"] == pytest.approx({0: 2, 1: 3}, abs=0.01)
    assert model.params_std_["a"] == pytest.approx({0: 0.1, 1: 0.1}, rel=0.01)


def test_the_norm_is_tuned_under_it():
    """xi is the variance of the noise over that of the prior, which the data set."""
    variety = Variety(
        Equation("u_t = 0.1*u_xx"),
        Grid(t=Axis(0, 1, 10, scheme="midpoint"), x=Axis(0, 1, 16, periodic=True, accuracy=6)),
    )
    rng = np.random.default_rng(0)
    X = variety.basis.nodes[rng.integers(variety.n_coefficients, size=60)]
    y = np.exp(-0.4 * np.pi**2 * X[:, 0]) * np.sin(2 * np.pi * X[:, 1]) + 0.05 * rng.standard_normal(60)
    xi = [PILR(variety, smoothness=2, nu=np.inf, noise=std).fit(X, y).xi_ for std in (0.05, 0.1)]
    assert xi[1] / xi[0] == pytest.approx(4, rel=0.3)
