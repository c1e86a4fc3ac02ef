"""A fit says when its error bars are not to be trusted, and is silent otherwise."""

import pickle

import numpy as np
import pytest

import pilr
from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Grid,
    PerRun,
    Unknown,
    Variety,
)
from pilr.report import collecting


def said(work):
    with collecting() as caught:
        result = work()
    return result, " ".join(message for message, _ in caught)


@pytest.mark.parametrize(
    ("basis", "is_enough"),
    [
        (BSpline("t", (0, 6), 25), False),
        (BSpline("t", (0, 6), 400), True),
        (BSpline("t", (0, 6), 40, degree=5), True),
        (Chebyshev("t", (0, 6), 12), False),
        (Chebyshev("t", (0, 6), 30), True),
    ],
    ids=repr,
)
def test_a_smooth_basis_is_tested_for_its_resolution(basis, is_enough):
    variety = Variety(Equation("u_tt + a*u = sin(t)", {"a": Unknown(7)}), basis)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        t = rng.uniform(0, 6, 150)
        model, words = said(lambda: PILR(variety).fit(t, np.cos(3 * t) + np.sin(t) / 8 + rng.normal(0, 0.05, 150)))  # noqa: B023
        assert ("too few functions" in words) != is_enough, words
        assert not is_enough or abs(model.params_["a"] - 9) < 3.5 * model.params_std_["a"]


@pytest.mark.parametrize("n", [200, 5000])
@pytest.mark.parametrize("size", [6, 14])
def test_the_axis_that_lacks_functions_is_named(n, size):
    rng = np.random.default_rng(0)
    X = rng.random((n, 2))
    walls = [Condition("u = 0", x=x) for x in (0, 1)]
    variety = Variety(
        Equation("u_t = 0.01*u_xx"), Chebyshev("t", (0, 1), 8) * Chebyshev("x", (0, 1), size), None, walls
    )
    y = np.exp(-0.04 * np.pi**2 * X[:, 0]) * np.sin(2 * np.pi * X[:, 1]) + rng.normal(0, 0.01, n)
    _, words = said(lambda: PILR(variety, nu=np.inf).fit(X, y))
    assert words.endswith("Enlarge it along x") if size == 6 else not words


@pytest.mark.parametrize(("options", "runs"), [({"noise": "lognormal"}, None), ({}, np.arange(80) % 2)])
def test_with_another_noise_and_with_runs(options, runs):
    t = np.linspace(0, 5, 80)
    y = (2 + np.cos(2 * t)) * np.exp(np.random.default_rng(0).normal(0, 0.01, 80))
    equation = Equation("u_tt + a*(u - 2) = 0", {"a": Unknown(3)})
    for size in (14, 300):
        _, words = said(lambda: PILR(Variety(equation, BSpline("t", (0, 5), size)), **options).fit(t, y, runs=runs))  # noqa: B023
        assert ("too few functions" in words) == (size == 14), words


@pytest.mark.parametrize("with_std", [False, True])
def test_a_forecast_checks_its_scheme(with_std):
    rng = np.random.default_rng(0)
    X = rng.random((300, 2))
    y = np.sin(2 * np.pi * (X[:, 1] - X[:, 0])) + rng.normal(0, 0.3, 300)

    def fitted(steps):
        grid = Grid(t=Axis(0, 1, 4 * steps, scheme="midpoint"), x=Axis(0, 1, steps, periodic=True, accuracy=4))
        return PILR(Variety(Equation("u_t + u_x = 0"), grid)).fit(X, y)

    coarse, fine = fitted(12), fitted(64)
    coarse.forecast([[1.2, 0.2]], with_std)
    mean, std = fine.forecast([[20, 0]], True)
    assert abs(mean) < 3 * std
    with pytest.warns(AccuracyWarning, match=r"too coarse for this forecast.* at t = 20"):
        coarse.forecast([[1.2, 0.2], [20, 0]], with_std)


T = np.linspace(0, 3, 30)
DECAY = 2 * np.exp(-T) + np.random.default_rng(1).normal(0, 0.02, 30)


def ode(text, **params):
    return Variety(Equation(text, params), Grid(t=Axis(0, 3, 150, scheme="midpoint")))


@pytest.mark.parametrize("runs", [None, np.arange(30) % 2])
def test_what_depends_on_an_undetermined_unknown_is_undetermined(runs, tmp_path):
    plain = PILR(ode("u_t = -k*u", k=Unknown(2))).fit(T, DECAY, runs=runs)
    variety = ode("u_t = -a*u/b", a=Unknown(3), b=Unknown(1), V=Unknown(5))
    model, words = said(lambda: PILR(variety, observe={"c": "u/V"}).fit(T, DECAY, runs=runs))
    assert "do not determine" in words
    pilr.save(model, tmp_path / "model")
    run = None if runs is None else 0
    for one in (model, pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert np.allclose(one.derive("a/b"), plain.derive("k"), rtol=0.01)
        assert np.allclose(one.derive("log(2*b) - log(a)"), plain.derive("log(2/k)"), rtol=0.01)
        assert [one.derive(text)[1] for text in ("a", "a*b", "a/b + 0.1*a", "V", "V*a/b")] == [np.inf] * 5
        for ask, at in (("predict", [0.5, 2]), ("forecast", [4])):
            wanted = getattr(plain, ask)(at, True, runs=run)
            for quantity in (None, "u/V", "-u_t*b/(a*V)"):
                assert np.allclose(getattr(one, ask)(at, True, quantity=quantity, runs=run), wanted, rtol=0.03)
            for quantity in ("u", "u^2", "a*u/V"):
                assert np.isinf(getattr(one, ask)(at, True, quantity=quantity, runs=run)[1]).all(), quantity


def test_so_is_it_in_runs_that_have_their_own():
    variety = ode("u_t = -a*b*u", a=PerRun(Unknown(2)), b=Unknown(1))
    model, _ = said(lambda: PILR(variety).fit(T, DECAY, runs=np.arange(30) % 2))
    plain = PILR(ode("u_t = -k*u", k=PerRun(Unknown(2)))).fit(T, DECAY, runs=np.arange(30) % 2)
    assert np.allclose(model.derive("a*b")[1], plain.derive("k")[1], rtol=0.02) and model.derive("a")[1][1] == np.inf


def test_a_prior_on_the_field_does_not_determine_its_scale():
    rng = np.random.default_rng(0)
    X = rng.random((150, 2))
    y = np.exp(-0.8 * X[:, 0]) * np.sin(2 * np.pi * X[:, 1]) + rng.normal(0, 0.02, 150)
    grid = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(0, 1, 16, periodic=True, accuracy=4))
    params = {"a": Unknown(0.1), "b": Unknown(0.1), "V": Unknown(2)}
    model, _ = said(lambda: PILR(Variety(Equation("u_t = a*b*u_xx", params), grid), observe={"c": "u/V"}).fit(X, y))
    value, std = model.derive("a*b")
    assert abs(value - 0.8 / 4 / np.pi**2) < 3 * std < 0.003
    assert (model.predict(X, True)[1] < 0.02).all() and np.isinf(model.predict([[0.3, 0.25]], True, quantity="u")[1])


@pytest.mark.parametrize("n", [*(pytest.param(n, marks=pytest.mark.slow) for n in (8, 14)), 30])
def test_a_wild_reading_is_named_in_a_small_sample(n):
    variety, t = ode("u_t = q - k*u", q=Unknown(1), k=Unknown(2)), np.linspace(0, 3, n)
    named = alarms = 0
    for seed in range(16):
        rng = np.random.default_rng(seed)
        y = 3 - 2 * np.exp(-t) + rng.normal(0, 0.03, n)
        alarms += "wild" in said(lambda: PILR(variety).fit(t, y))[1]  # noqa: B023
        y[rng.integers(n)] = code = rng.choice([-999, 99])
        words = said(lambda: PILR(variety).fit(t, y))[1]  # noqa: B023
        named += "wild" in words and f" {code}, at t" in words
        assert words
    assert named >= 14 and not alarms


def test_a_glitch_within_the_range_is_named_and_a_real_peak_is_not():
    with pytest.warns(AccuracyWarning, match="1 of 15 residuals.*at t = 1.03"):
        PILR(ode("u_t = -k*u", k=Unknown(2))).fit(T[::2], DECAY[::2] + 0.6 * (np.arange(15) == 5))
    t = np.array([0, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.5, 2, 3])
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(5)}), Grid(t=Axis(0, 3, 3000, scheme="midpoint")))
    PILR(variety).fit(t, 100 * np.exp(-12 * t) + np.random.default_rng(0).normal(0, 0.05, 10))


def test_two_wild_readings_do_not_hide_each_other():
    with pytest.warns(AccuracyWarning, match=r"2 of 30 residuals.*wildest reading is -999, at t = "):
        PILR(ode("u_t = -k*u", k=Unknown(2))).fit(T, np.where(np.isin(np.arange(30), [9, 20]), -999, DECAY))


def test_the_summary_marks_an_unknown_at_its_bound():
    variety = ode("u_t = -k*u + q", k=Unknown(0.5, bounds=(0, 0.99)), q=Unknown(0.1))
    summary = said(lambda: PILR(variety).fit(T, DECAY))[0].summary()
    lines = str(summary).splitlines()
    assert summary.at_bound == ["k"] and lines[1].endswith("at its bound") and "bound" not in lines[2]
    assert "<td>at its bound</td>" in summary._repr_html_()


def test_there_is_no_peclet_number_without_transport():
    grid = Grid(x=Axis(0, 1, 40))
    ends = [Condition("u = 0", x=0), Condition("u = 0", x=1)]

    def words(text):
        params = {"f": 1e3 * (-1.0) ** np.arange(41)}
        return said(Variety(Equation(text, params), grid, conditions=ends).solve)[1]

    assert "Péclet" not in words("diff(exp(150*x^2)*u_x, x) = exp(150*x^2)*f")
    assert "Péclet" in words("diff(u_x - 200*(1 + x)*u, x) = 100")
    assert "changes sign" in words("diff((x - 0.51)*u_x, x) = f")
