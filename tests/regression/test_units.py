"""A fit in absurd units is the fit in ordinary ones."""

import functools
import tempfile

import numpy as np
import pytest

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, Variety

T = np.linspace(0.05, 3, 40)
NOISE = np.random.default_rng(0).standard_normal(60)
X = np.random.default_rng(1).random((60, 2))
WAVE = np.sin(2 * np.pi * X[:, 1]) * np.exp(-0.2 * np.pi**2 * X[:, 0]) + 0.05 * NOISE


def line(t):
    return Grid(t=Axis(0, 3 * t, 120, scheme="midpoint"))


def heat(u, t, c=None, periodic=True, **options):
    grid = Grid(t=Axis(0, t, 40, scheme="midpoint"), x=Axis(0, 1, 20, periodic=periodic))
    variety = Variety(Equation("u_t = c*u_xx", {"c": c(0.1 / t) if c else 0.05 / t}), grid)
    return PILR(variety, **options), X * [t, 1], u * WAVE, {"c": 1 / t}


def decay(u, t, basis=line, k=Unknown, **options):
    variety = Variety(Equation("u_t = -k*u", {"k": k(0.2 / t)}), basis(t))
    return PILR(variety, **options), T * t, u * np.exp(-0.7 * T + 0.02 * NOISE[:40]), {"k": 1 / t}


def logistic(u, t):
    equation = Equation("u_t = r*u*(1 - u/K)", {"r": Unknown(1 / t), "K": Unknown(2 * u)})
    y = 3 / (1 + 20 * np.exp(-2.5 * T)) + 0.05 * NOISE[:40]
    return PILR(Variety(equation, line(t))), T * t, u * y, {"r": 1 / t, "K": u}


def chain(u, t):
    equation = Equation(["a_t = -k*a", "b_t = k*a*s"], {"k": Unknown(1 / t), "s": 1 / u}, fields=["a", "b"])
    y = np.column_stack([u * (np.exp(-T / 2) + 0.01 * NOISE[:40]), 1 - np.exp(-T / 2) + 0.03 * NOISE[20:]])
    return PILR(Variety(equation, line(t), conditions=Condition("b = 0", t=0))), T * t, y, {"k": 1 / t}


PROBLEMS = {
    "heat": heat,
    "open heat": functools.partial(heat, periodic=False),
    "unknown heat": functools.partial(heat, c=Unknown),
    "frontal": functools.partial(heat, solver="frontal"),
    "validated": functools.partial(heat, cv=3),
    "decay": decay,
    "polynomial": functools.partial(decay, basis=lambda t: Chebyshev("t", (0, 3 * t), 16)),
    "spline": functools.partial(decay, basis=lambda t: BSpline("t", (0, 3 * t), 20)),
    "prior": functools.partial(decay, k=lambda k: Unknown(k, std=k)),
    "lognormal": functools.partial(decay, noise="lognormal"),
    "robust": functools.partial(decay, noise="robust"),
    "ar1": functools.partial(decay, noise="ar1"),
    "runs": decay,
    "logistic": logistic,
    "chain": chain,
}


@functools.cache
def answers(name, u, t):
    """In ordinary units, and for the first column."""
    model, X, y, units = PROBLEMS[name](u, t)
    runs = np.arange(len(X)) % 2 if name == "runs" else None
    model.fit(X, y, runs=runs)
    with tempfile.TemporaryDirectory() as folder:
        pilr.save(model, f"{folder}/model")
        model = pilr.load(f"{folder}/model")
    mean, std = (np.reshape(part, (len(X), -1))[:, 0] / u for part in model.predict(X, True, runs=runs))
    values, errors = ([found[k] / units[k] for k in model.params_] for found in (model.params_, model.params_std_))
    noise = np.ravel(model.noise_)[0] / (1 if name == "lognormal" else u)
    assert "nan" not in str(model.summary())
    return np.append(mean, values), np.append(std, errors), noise, model.score(X, y, runs=runs)


@pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")
@pytest.mark.parametrize(("u", "t"), [(1e-200, 1), (1e200, 1), (1, 1e-200), (1, 1e200)])
@pytest.mark.parametrize("name", PROBLEMS)
def test_units_do_not_matter(name, u, t):
    (values, errors, *rest), (found, spread, *others) = answers(name, 1, 1), answers(name, u, t)
    assert (np.abs(found - values) <= 0.02 * errors).all()
    assert spread == pytest.approx(errors, rel=0.01) and others == pytest.approx(rest, rel=0.01)


@pytest.mark.parametrize(("u", "t"), [(1e-200, 1), (1e200, 1), (1, 1e-200), (1, 1e200)])
def test_nor_do_they_to_the_questions_after_a_fit(u, t):
    def asked(u, t):
        model, X, y, _ = logistic(u, t)
        model.fit(X, y)
        sizes = [*np.divide(model.interval("K"), u), *np.multiply(model.derive("2*r"), t), model.check_grid()["r"] + 1]
        return np.append(sizes, np.divide(model.forecast([4 * t], True), u))

    assert asked(u, t) == pytest.approx(asked(1, 1), rel=0.003)


@pytest.mark.parametrize("u", [1e-200, 1e200])
@pytest.mark.parametrize("nu", [0.01, np.inf])
def test_given_weights_keep_their_meaning(u, nu):
    def fitted(u):
        variety = Variety(Equation("u_t = 2*u*(1 - u/K)", {"K": 3 * u}), line(1))
        return PILR(variety, xi=1e-4, nu=nu).fit(T, logistic(u, 1)[2]).predict(T) / u

    assert fitted(u) == pytest.approx(fitted(1), rel=1e-4)


@pytest.mark.parametrize(("u", "t"), [(1e-200, 1), (1e200, 1), (1, 1e-200), (1, 1e200)])
def test_nor_do_they_to_a_variety(u, t):
    equation = Equation("u_t = r*u*(1 - u/K)", {"r": 2 / t, "K": u})
    variety = Variety(equation, line(t), conditions=Condition("u = K/10", t=0))
    exact = 1 / (1 + 9 * np.exp(-2 * np.linspace(0, 3, 121)))
    assert np.ravel(variety.solve()) / u == pytest.approx(exact, abs=2e-4)
    assert np.ravel(Variety(equation, line(t)).simulate(u / 10)) / u == pytest.approx(exact, abs=2e-4)
    assert heat(u, t)[0].variety.dimension().value == 20


def test_an_order_that_a_fine_grid_cannot_keep_is_not_chosen_and_warns_if_it_is_given():
    grid = Grid(t=Axis(0, 1, 4000, scheme="midpoint"), x=Axis(0, 1, 8, periodic=True, accuracy=6))
    variety = Variety(Equation("u_t = 0.05*u_xx"), grid)
    X = np.random.default_rng(1).random((60, 2)) * [1, 8] // [1e-3, 1] / [1e3, 8]
    y = np.sin(2 * np.pi * X[:, 1]) * np.exp(-0.2 * np.pi**2 * X[:, 0]) + 0.05 * NOISE
    assert PILR(variety).fit(X, y).smoothness_ <= 3
    options = {"xi": 1e-10, "nu": np.inf, "smoothness": 4}
    assert PILR(variety, **options).fit(X, y).report_.route == "stepping"
    with pytest.warns(pilr.AccuracyWarning, match="under six digits. Give smoothness=3"):
        PILR(variety, solver="frontal", **options).fit(X, y)
