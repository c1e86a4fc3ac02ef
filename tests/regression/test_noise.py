"""Noise that is not Gaussian, against likelihoods maximised by SciPy, and by how often its intervals cover."""

import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.stats

import pilr
from pilr import PILR, Axis, Chebyshev, Equation, Grid, Integral, Unknown, Variety

GRID = Grid(t=Axis(0, 5, 200, scheme="midpoint"))
DECAY = Variety(Equation("u_t = -k*u", {"k": Unknown(0.3)}), GRID)
TIMES = np.sort(np.random.default_rng(0).uniform(0, 5, 80))
TRUTH = 50 * np.exp(-0.7 * TIMES)


def drifting(rng, t, time=0.3):
    return np.linalg.cholesky(np.exp(-np.abs(t - t[:, None]) / time)) @ rng.standard_normal(len(t))


DRAWS = {
    "lognormal": lambda rng: TRUTH * rng.lognormal(0, 0.2, 80),
    "poisson": lambda rng: rng.poisson(TRUTH),
    "robust": lambda rng: np.where(rng.random(80) < 0.05, 999, TRUTH + 0.5 * rng.standard_t(4, 80)),
    "ar1": lambda rng: TRUTH + 0.5 * drifting(rng, TIMES),
}


@pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")  # each check has its false alarms
@pytest.mark.parametrize("noise", DRAWS)
def test_intervals_cover_on_their_own_kind_of_data(noise):
    fits = [PILR(DECAY, noise=noise).fit(TIMES, DRAWS[noise](np.random.default_rng(seed))) for seed in range(100)]
    assert 90 <= sum(abs(fit.params_["k"] - 0.7) < 1.96 * fit.params_std_["k"] for fit in fits) <= 98
    assert sum(bool(fit.report_.warnings) for fit in fits) <= 3


@pytest.mark.parametrize("basis", [GRID, Chebyshev("t", (0, 5), 20)], ids=repr)
@pytest.mark.parametrize("noise", ["lognormal", "poisson", "robust"])
def test_the_fit_maximises_the_likelihood(noise, basis):
    y = DRAWS[noise](np.random.default_rng(1))
    model = PILR(Variety(DECAY.equation, basis), noise=noise).fit(TIMES, y)

    def cost(p):
        mean = p[1] * np.exp(-p[0] * TIMES)
        if noise == "robust":
            return -scipy.stats.t.logpdf(y, 4, mean, abs(p[2])).sum()
        return np.sum(np.log(y / mean) ** 2 if noise == "lognormal" else mean - y * np.log(mean)) + (p[2] - 1) ** 2

    found = scipy.optimize.minimize(cost, [0.7, 50, 1], method="Nelder-Mead", tol=1e-9)
    assert abs(model.params_["k"] - found.x[0]) < 0.05 * model.params_std_["k"]
    assert noise == "robust" or model.noise_ == pytest.approx({"lognormal": 0.2, "poisson": 1}[noise], rel=0.2)


@pytest.mark.parametrize("noise", DRAWS)
def test_it_is_saved_and_free_of_units(noise, tmp_path):
    y = DRAWS[noise](np.random.default_rng(2))
    model = PILR(DECAY, noise=noise).fit(TIMES, y)
    pilr.save(model, tmp_path / "model")
    for other in (pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert other.noise == noise and other.noise_ == pytest.approx(model.noise_)
        assert np.array(other.predict(TIMES, True)) == pytest.approx(np.array(model.predict(TIMES, True)), rel=1e-6)
    scaled = PILR(DECAY, noise=noise).fit(TIMES[::-1], y[::-1] * 1e6)
    assert abs(scaled.params_["k"] - model.params_["k"]) < 0.05 * model.params_std_["k"]
    assert scaled.params_std_ == pytest.approx(model.params_std_, rel=0.02)


def test_counts_of_an_integral_beside_a_lognormal_level():
    rng = np.random.default_rng(0)
    t = np.linspace(0.25, 5, 40)
    level = 500 * np.exp(-0.7 * t)
    y = {"decays": rng.poisson(level * np.expm1(0.7 / 4)), "u": level * rng.lognormal(0, 0.1, 40)}
    observe = {"decays": Integral("k*u", over="t", window=0.25), "u": "u"}
    model = PILR(DECAY, observe=observe, noise={"decays": "poisson", "u": "lognormal"}).fit(t, y)
    assert abs(model.params_["k"] - 0.7) < 2.5 * model.params_std_["k"] < 0.04
    assert model.noise_ == pytest.approx([1, 0.1], rel=0.25)


@pytest.mark.parametrize("noise", ["robust", "ar1", "lognormal"])
def test_a_tuned_fit_is_made_in_the_free_values(noise):
    grid = Grid(t=Axis(0, 1, 40, scheme="midpoint"), x=Axis(0, 1, 48, periodic=True, accuracy=4))
    variety = Variety(Equation("u_t = c*(1 + t)*u_xx", {"c": Unknown(0.05)}), grid)
    rng = np.random.default_rng(0)
    t, x = np.tile(np.linspace(0, 1, 40), 12), np.repeat(np.arange(12) / 12, 40)
    clean = 2 + np.sin(2 * np.pi * x) * np.exp(-0.02 * 4 * np.pi**2 * (t + t**2 / 2))
    errors = {
        "robust": 0.03 * rng.standard_normal(480) + 50 * (rng.random(480) < 0.03),
        "ar1": 0.03 * np.concatenate([drifting(rng, t[:40], 0.1) for _ in range(12)]),
        "lognormal": clean * (rng.lognormal(0, 0.02, 480) - 1),
    }
    model = PILR(variety, noise=noise).fit(np.c_[t, x], clean + errors[noise])
    mean, std = model.predict(np.c_[t, x], return_std=True)
    assert model.report_.route == "forward" and abs(model.params_["c"] - 0.02) < 3 * model.params_std_["c"] < 0.004
    assert np.mean(np.abs(mean - clean) < 2 * std) > 0.85


def test_folds_take_their_turns_too():
    y = DRAWS["robust"](np.random.default_rng(0))
    known = Variety(Equation("u_t = -0.7*u"), GRID)
    model = PILR(known, noise="robust", xi=[1e-9, 1e2], nu=np.inf, cv=4, random_state=0).fit(TIMES, y)
    assert model.xi_ == 1e-9 and model.predict(TIMES) == pytest.approx(TRUTH, rel=0.01)


@pytest.mark.parametrize(
    ("noise", "words"), [("lognormal", "noise='lognormal'"), ("robust", "noise='robust'"), ("ar1", "noise='ar1'")]
)
def test_the_warning_names_the_option_that_would_help(noise, words):
    with pytest.warns(pilr.AccuracyWarning, match=words):
        PILR(DECAY).fit(TIMES, DRAWS[noise](np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("noise", "value", "message"),
    [
        ("poisson", -1, "'u' is -1 in row 7 of y .* a count cannot be negative"),
        ("lognormal", 0, "'u' is 0 in row 7 of y .* needs readings above 0"),
        ("student", 1, "noise .*'robust'"),
        ({"v": "ar1"}, 1, "a column of noise"),
    ],
)
def test_bad_noise_is_named(noise, value, message):
    y = np.where(np.arange(80) == 7, value, TRUTH)
    y[2] = np.nan
    with pytest.raises(ValueError, match=message):
        PILR(DECAY, noise=noise).fit(TIMES, y)


def test_scattered_readings_have_no_sensors():
    variety = Variety(Equation("u_t = u_x"), Grid(t=Axis(0, 1, 5, scheme="midpoint"), x=Axis(0, 1, 5, periodic=True)))
    with pytest.raises(ValueError, match="no two readings share their place"):
        PILR(variety, noise="ar1").fit(np.random.default_rng(0).random((9, 2)), np.ones(9))
