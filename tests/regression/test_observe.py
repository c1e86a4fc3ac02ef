"""Observed quantities, against closed forms fitted by SciPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Integral, Unknown, Variety

TIMES = np.linspace(0.5, 2, 30)
BASES = [Grid(t=Axis(0, 2, 400, scheme="midpoint")), Chebyshev("t", (0, 2), 20), BSpline("t", (0, 2), 60, 5)]


def least_squares(residuals, start):
    found = scipy.optimize.least_squares(residuals, start, jac="3-point", xtol=1e-14, ftol=1e-14, x_scale=start)
    return found.x, 2 * found.cost / (len(found.fun) - len(start)) * np.linalg.inv(found.jac.T @ found.jac)


def copies(model, folder):
    pilr.save(model, folder / "model")
    return pilr.load(folder / "model"), pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("basis", BASES, ids=repr)
@pytest.mark.parametrize(
    ("quantity", "curve"),
    [
        ("u^2", lambda k, a: (a * np.exp(-k * TIMES)) ** 2),
        ("-u_t/k", lambda k, a: a * np.exp(-k * TIMES)),
        (Integral("k*u", over="t", window=0.5), lambda k, a: a * np.exp(-k * TIMES) * np.expm1(k / 2)),
    ],
    ids=["square", "slope", "window"],
)
def test_a_quantity_gives_the_classical_fit(basis, quantity, curve, tmp_path):
    y = curve(1.3, 2) + np.random.default_rng(0).normal(0, 0.01, 30)
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(0.4)}), basis), observe={"q": quantity}).fit(TIMES, y)
    values, covariance = least_squares(lambda p: curve(*p) - y, [1.3, 2])
    std = np.sqrt(covariance.diagonal())
    slopes = np.array([(curve(*(values + step)) - curve(*(values - step))) / 2e-6 for step in 1e-6 * np.eye(2)])
    for one in (model, *copies(model, tmp_path), clone(model).fit(TIMES, y)):
        assert abs(one.params_["k"] - values[0]) < 0.02 * std[0] and one.params_std_["k"] == pytest.approx(std[0], 0.01)
        mean, width = one.predict(TIMES, return_std=True)
        assert width == pytest.approx(np.sqrt(np.sum(slopes * (covariance @ slopes), axis=0)), rel=0.01)
        assert (np.abs(mean - curve(*values)) < 0.05 * width).all() and one.score(TIMES, y) > 0.99
        assert np.abs(one.predict([0.0], quantity="u", return_std=True)).ravel() == pytest.approx(
            [values[1], std[1]], 0.01
        )


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_an_unknown_may_enter_only_the_quantity(unit):
    equation = Equation("u_t = -k*u", {"k": Unknown(0.4), "V": Unknown(unit)})
    variety = Variety(equation, BASES[0], conditions=Condition("u = 2", t=0))
    y = (np.exp(-1.3 * TIMES) * 2 / 3 + np.random.default_rng(0).normal(0, 0.002, 30)) / unit
    model = PILR(variety, observe={"level": "u/V"}).fit(pd.DataFrame({"t": TIMES}), pd.DataFrame({"level": y}))
    values, _ = least_squares(lambda p: 2 * np.exp(-p[0] * TIMES) / p[1] - y * unit, [1.3, 3])
    assert [model.params_["k"], model.params_["V"] / unit] == pytest.approx(values, rel=1e-4)
    with pytest.raises(ValueError, match="'V' appears in no equation, condition or observed quantity"):
        PILR(variety).fit(TIMES, y)


def slab(text="u_t = 0.2*(1 + t)*u_xx", size=1.0):
    grid = Grid(t=Axis(0, 0.5, 60, scheme="midpoint"), x=Axis(0, 1, 60, accuracy=4))
    variety = Variety(Equation(text), grid, conditions=[Condition("u = 0", x=0), Condition("u = 0", x=1)])
    t = np.linspace(0.02, 0.5, 40)
    level = 2 * size * np.exp(-0.2 * np.pi**2 * (t + t**2 / 2))
    noise = 0.005 * size * np.random.default_rng(0).standard_normal((2, 40))
    return variety, t, level, {"flux": -np.pi * level + noise[0], "heat": 2 / np.pi * level + noise[1]}


@pytest.mark.parametrize("size", [1e-8, 1, 1e8])
def test_a_flux_and_a_total_are_fitted_in_the_free_values(size):
    variety, t, level, y = slab(size=size)
    model = PILR(variety, observe={"flux": "-u_x", "heat": Integral("u", over="x")}).fit({"t": t, "x": 0}, y)
    assert model.report_.route == "forward" and model.noise_ == pytest.approx([0.005 * size] * 2, rel=0.3)
    assert model.predict({"t": t[5:], "x": 0.5}, quantity="u") == pytest.approx(level[5:], rel=0.01)
    assert model.predict({"t": t, "x": 0}).shape == (40, 2)
    assert model.predict(t[5:], quantity="heat") == pytest.approx(2 / np.pi * level[5:], rel=0.01)
    assert model.predict({"t": t[5:], "x": 0}, quantity="flux", derivative="t") == pytest.approx(
        0.2 * np.pi**3 * ((1 + t) * level)[5:], rel=0.05
    )


def test_a_spanned_coordinate_is_ignored_and_a_needed_one_is_asked_for():
    variety, t, _, y = slab()
    model = PILR(variety, observe={"heat": Integral("u", over="x")})
    fits = [model.fit(X, y["heat"]).coef_ for X in (t, {"t": t}, np.c_[t, np.nan * t], np.c_[t, 7 + t])]
    assert all(np.array_equal(fit, fits[0]) for fit in fits)
    both = PILR(variety, observe={"flux": "-u_x", "heat": Integral("u", over="x")})
    x = np.where(np.arange(40) % 2, np.nan, 0)
    both.fit(np.c_[t, x], {"flux": y["flux"] + x, "heat": y["heat"]})
    with pytest.raises(ValueError, match="row 1 of X has no x, which '-u_x' needs"):
        both.fit(np.c_[t, x], y)


@pytest.mark.parametrize(
    "basis",
    [
        Grid(t=Axis(0, 1, 40, scheme="midpoint"), x=Axis(0, 1, 40, periodic=True, accuracy=4)),
        Chebyshev("t", (0, 1), 4) * Chebyshev("x", (0, 1), 18),
    ],
    ids=["grid", "chebyshev"],
)
def test_integrals_over_several_axes_and_across_a_seam(basis):
    X = np.random.default_rng(0).random((3000, 2))
    model = PILR(Variety(Equation("u_tt = 0"), basis), xi=0, nu=np.inf).fit(
        X, (1 + X[:, 0]) * np.sin(np.pi * X[:, 1]) ** 2
    )
    place = [[0.8, 0.1 if basis.wraps("x") else 0.6]]
    x = place[0][1]
    for integral, expected in (
        (Integral("u", over=["t", "x"]), 0.75),
        (Integral("u^2", over=["t", "x"], window=0.5), 3 / 8 * (1.8**3 - 1.3**3) / 3),
        (
            Integral("u", over="x", window=0.3),
            1.8 * (0.15 - (np.sin(2 * np.pi * x) - np.sin(2 * np.pi * (x - 0.3))) / 4 / np.pi),
        ),
    ):
        assert model.predict(place, quantity=integral) == pytest.approx([expected], rel=1e-3)


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        ({"q": 3}, r"observe\['q'\] must be an expression"),
        ({}, "observe must be a dict of named quantities"),
        ({"q": "v"}, "unknown name 'v'"),
        ({"q": "t^2"}, "does not depend on u"),
        ({"q": Integral("u", over="x")}, "the axis of Integral"),
        ({"q": Integral("u", over="t", window=1)}, "ends at t = 0.5 begins before the domain does"),
        ({"q": "u", "r": "u_t"}, "one column for each observed quantity"),
    ],
)
def test_bad_quantities_are_named(observe, message):
    with pytest.raises(ValueError, match=message):
        PILR(Variety(Equation("u_t = -u"), BASES[0]), observe=observe).fit(TIMES, TIMES)


@pytest.mark.parametrize("basis", BASES[:2], ids=repr)
def test_a_normal_prior_joins_the_data_at_their_own_noise(basis, tmp_path):
    y = 2 * np.exp(-1.3 * TIMES) + np.random.default_rng(0).normal(0, 0.05, 30)
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1.1, std=0.05)}), basis)).fit(TIMES, y)

    def residuals(p):
        return np.append((p[1] * np.exp(-p[0] * TIMES) - y) / model.noise_, (p[0] - 1.1) / 0.05)

    found = scipy.optimize.least_squares(residuals, [1, 2], jac="3-point")
    std = np.linalg.inv(found.jac.T @ found.jac)[0, 0] ** 0.5
    assert model.noise_**2 * (30 - model.effective_dimension_) == pytest.approx(np.sum((model.predict(TIMES) - y) ** 2))
    for one in (model, *copies(model, tmp_path)):
        assert abs(one.params_["k"] - found.x[0]) < 0.03 * std and one.params_std_["k"] == pytest.approx(std, rel=0.01)


def test_a_prior_settles_what_the_data_leave_open():
    equation = Equation("u_t = -a*b*u", {"a": Unknown(2, std=0.1), "b": Unknown(1)})
    y = 2 * np.exp(-1.3 * TIMES) + np.random.default_rng(0).normal(0, 0.001, 30)
    model = PILR(Variety(equation, BASES[0])).fit(TIMES, y)
    assert model.params_ == pytest.approx({"a": 2, "b": 0.65}, rel=0.005)
    assert model.params_std_ == pytest.approx({"a": 0.1, "b": 0.0325}, rel=0.02)


def test_groups_go_to_the_splitter():
    y = np.exp(-TIMES) + np.random.default_rng(0).normal(0, 0.01, 30)
    groups = np.arange(30) % 3
    options = {"variety": Variety(Equation("u_t = -u"), BASES[1]), "xi": [1e-6, 1e-2], "nu": np.inf}
    grouped = PILR(cv=GroupKFold(3), **options).fit(TIMES, y, groups=groups)
    listed = PILR(cv=list(GroupKFold(3).split(y, groups=groups)), **options).fit(TIMES, y)
    assert grouped.cv_results_["error"] == pytest.approx(listed.cv_results_["error"])


def test_a_sensor_with_an_unknown_response():
    law = pilr.UnknownField(BSpline("u", (0, 2), 6), start=1)
    variety = Variety(Equation("u_t = -u", {"g": law}), BASES[0], conditions=Condition("u = 2", t=0))
    t = np.linspace(0, 2, 60)
    y = np.tanh(2 * np.exp(-t)) + np.random.default_rng(0).normal(0, 0.002, 60)
    found = PILR(variety, observe={"signal": "g"}).fit(t, y).params_["g"]
    assert found(np.array([0.5, 1, 1.5])) == pytest.approx(np.tanh([0.5, 1, 1.5]), abs=0.004)


def test_a_nonlinear_quantity_under_a_tuned_norm():
    y = np.exp(2 * np.exp(-TIMES)) + np.random.default_rng(0).normal(0, 0.01, 30)
    model = PILR(Variety(Equation("u_t = -u"), BASES[1]), observe={"s": "exp(u)"}).fit(TIMES, y)
    assert model.predict([0], quantity="u") == pytest.approx([2], abs=0.01)


def test_an_unknown_gain_beside_free_initial_values():
    rng = np.random.default_rng(0)
    y = np.outer(2 * np.exp(-TIMES), [1, 1.5]) + rng.normal(0, 0.02, (30, 2))
    variety = Variety(Equation("u_t = -u", {"gain": Unknown(1)}), BASES[0])
    model = PILR(variety, observe={"a": "u", "b": "gain*u"}).fit(TIMES, y)
    values, covariance = least_squares(
        lambda p: ((np.outer(p[1] * np.exp(-TIMES), [1, p[0]]) - y) / model.noise_).ravel(), [1.5, 2]
    )
    assert model.params_["gain"] == pytest.approx(values[0], rel=1e-3)
    assert model.params_std_["gain"] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.02)
