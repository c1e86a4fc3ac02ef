"""summary, derive, interval and check_grid, against closed forms and SciPy."""

import functools
import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.exceptions import NotFittedError

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, UnknownField, Variety
from pilr.errors import AccuracyWarning
from pilr.inference.uncertainty import profile, response

T = np.linspace(0.2, 5, 15)
Y = 3 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.15, len(T))


def decay(k=None, steps=500, scheme="midpoint"):
    return Variety(Equation("u_t = -k*u", {"k": k or Unknown(1), "c": 2.0}), Grid(t=Axis(0, 5, steps, scheme=scheme)))


@functools.cache
def approach():
    equation = Equation("u_t = a - k*u", {"a": Unknown(1), "k": Unknown(1), "c": 2.0})
    variety = Variety(equation, Grid(t=Axis(0, 5, 500, scheme="midpoint")))
    found = optimize.curve_fit(lambda t, a, k, u: a / k + (u - a / k) * np.exp(-k * t), T, Y + 1, [1, 1, 1])
    return PILR(variety).fit(T, Y + 1), found[0][:2], found[1][:2, :2]


def reloaded(model, path):
    pilr.save(model, path / "model.npz")
    return pilr.load(path / "model.npz")


def ends(cost, best, rise):
    return [optimize.brentq(lambda k: cost(k) - cost(best) - rise, best, far) for far in (best / 5, 5 * best)]


def squares(k):
    shape = np.exp(-k * T)
    return Y @ Y - (Y @ shape) ** 2 / (shape @ shape)


def least(cost):
    return optimize.minimize_scalar(cost, bounds=(0.1, 3), method="bounded", options={"xatol": 1e-9}).x


def test_the_summary_is_that_of_least_squares(tmp_path):
    model, values, cov = approach()
    summary = model.summary(level=0.9)
    frame = summary.to_frame()
    std = np.sqrt(cov.diagonal())
    half = stats.t.ppf(0.95, len(T) - 3) * std
    assert list(frame.index) == model.params_names_ == ["a", "k"]
    np.testing.assert_allclose(frame, np.c_[values, std, values - half, values + half], rtol=2e-3)
    assert summary.correlation[0, 1] == pytest.approx(cov[0, 1] / std.prod(), abs=1e-3)
    assert all(word in str(summary) for word in ("90%", "a, k: +0.9", "12.0 left", "neighbours", "scheme's own"))
    assert "<td>k</td>" in summary._repr_html_()
    assert str(reloaded(model, tmp_path).summary(0.9)) == str(pickle.loads(pickle.dumps(summary))) == str(summary)


def test_a_summary_needs_no_unknowns_and_no_grid():
    model = PILR(Variety(Equation("u_t = -0.7*u"), Chebyshev("t", (0, 5), 16))).fit(T, Y)
    assert str(model.summary()).startswith("Noise") and model.summary().to_frame().empty
    assert model.params_names_ == []
    with pytest.raises(ValueError, match="needs a Grid"):
        model.check_grid()
    with pytest.raises(ValueError, match="name of an Unknown"):
        model.interval("k")


def test_a_derived_quantity_has_the_delta_methods_error():
    model, (a, k), cov = approach()
    slope = np.array([2 / k, -2 * a / k**2])
    np.testing.assert_allclose(model.derive("c*a/k"), [2 * a / k, np.sqrt(slope @ cov @ slope)], rtol=2e-3)
    assert model.derive("log(c)") == (pytest.approx(np.log(2)), 0)


@pytest.mark.parametrize(
    ("question", "argument", "message"),
    [
        ("derive", "k*u", "'u', which is not one number"),
        ("derive", "k*t", "'t', which is not one number"),
        ("derive", "kk", "unknown name 'kk'"),
        ("derive", "log(-k)", "nan at the fit"),
        ("derive", "k = 1", "takes an expression"),
        ("derive", "__import__('os')", "__import__"),
        ("interval", "c", "the unknown"),
        ("summary", 95, "between 0 and 1"),
    ],
)
def test_a_bad_question_is_named(question, argument, message):
    with pytest.raises(ValueError, match=message):
        getattr(approach()[0], question)(argument)
    with pytest.raises(NotFittedError):
        getattr(PILR(decay()), question)(argument)


@pytest.mark.parametrize("basis", [Grid(t=Axis(0, 5, 500, scheme="midpoint")), Chebyshev("t", (0, 5), 20)])
def test_the_interval_is_the_profile_of_the_sum_of_squares(basis, tmp_path):
    model = PILR(Variety(decay().equation, basis)).fit(T, Y)
    best = least(squares)
    expected = ends(squares, best, squares(best) / 13 * stats.t.ppf(0.995, 13) ** 2)
    np.testing.assert_allclose(model.interval("k", 0.99), expected, rtol=5e-4)
    np.testing.assert_allclose(reloaded(model, tmp_path).interval("k", 0.99), expected, rtol=5e-4)


def test_the_interval_refits_the_other_unknowns():
    def cost(k):
        return np.linalg.lstsq(np.c_[np.ones(len(T)), np.exp(-k * T)], Y)[1][0]

    best = least(cost)
    expected = ends(cost, best, cost(best) / 12 * stats.t.ppf(0.975, 12) ** 2)
    np.testing.assert_allclose(approach()[0].interval("k"), expected, rtol=1e-3)


def test_the_interval_stops_at_a_bound():
    free = PILR(decay()).fit(T, Y).interval("k")
    bound = free[1] - 0.02
    assert PILR(decay(Unknown(0.5, (0, bound)))).fit(T, Y).interval("k") == (pytest.approx(free[0], 1e-3), bound)


def test_the_interval_is_open_where_the_data_set_no_limit():
    t = np.linspace(1, 5, 9)
    y = np.array([0.12, -0.05, 0.08, -0.1, -0.02, 0.09, 0.03, -0.11, 0.04])
    grid = Grid(t=Axis(0, 5, 500, scheme="backward"))
    low, high = PILR(Variety(decay().equation, grid, conditions=Condition("u = 1", t=0))).fit(t, y).interval("k")
    assert 1 < low < 2 and high == np.inf


def test_the_interval_of_counts_follows_their_deviance(tmp_path):
    counts = np.random.default_rng(1).poisson(12 * np.exp(-0.7 * T))
    model = PILR(decay(), noise="poisson").fit(T, counts)

    def cost(k):
        return 2 * special.kl_div(counts, np.exp(-k * T) * counts.sum() / np.exp(-k * T).sum()).sum()

    expected = ends(cost, least(cost), (model.noise_ * stats.t.ppf(0.975, 13)) ** 2)
    np.testing.assert_allclose(reloaded(model, tmp_path).interval("k"), expected, rtol=3e-3)


def test_the_interval_under_lognormal_noise_is_that_of_a_line():
    y = 3 * np.exp(-0.7 * T + np.random.default_rng(0).normal(0, 0.4, len(T)))
    line = stats.linregress(T, np.log(y))
    model = PILR(decay(), observe={"double": "c*u"}, noise="lognormal").fit(T, y)
    half = stats.t.ppf(0.975, 13) * line.stderr
    np.testing.assert_allclose(model.interval("k"), [-line.slope - half, -line.slope + half], rtol=3e-3)


def test_the_interval_counts_the_prior():
    model = PILR(decay(Unknown(0.6, std=0.03))).fit(T, Y)

    def cost(k):
        return squares(k) / model.noise_**2 + ((k - 0.6) / 0.03) ** 2

    rise = stats.t.ppf(0.975, len(T) - model.effective_dimension_) ** 2
    np.testing.assert_allclose(model.interval("k"), ends(cost, least(cost), rise), rtol=2e-3)


def test_an_end_that_does_not_converge_is_nan(monkeypatch):
    model = approach()[0]
    monkeypatch.setattr(profile, "refitted", lambda search: response.refitted(search, (1, 0)))
    with pytest.warns(AccuracyWarning, match="did not converge"):
        assert np.isnan(model.interval("k")).all()


def test_a_finer_grid_moves_a_rate_as_the_scheme_says(tmp_path):
    t = np.linspace(0, 5, 11)
    y = 3 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.02, 11)
    with pytest.warns(AccuracyWarning, match="too coarse"):
        model = PILR(decay(steps=10, scheme="backward")).fit(t, y)
    k = model.params_["k"]
    expected = ((np.sqrt(1 + k / 2) - 1) * 4 - k) / model.params_std_["k"]
    assert model.check_grid() == reloaded(model, tmp_path).check_grid() == {"k": pytest.approx(expected, 1e-3)}
    assert "too coarse" in str(model.summary())


def test_the_questions_of_a_pde_with_a_free_initial_field(tmp_path):
    def ring(steps):
        grid = Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=Axis(0, 2 * np.pi, steps, periodic=True))
        return Variety(Equation("u_t = k*m*u_xx", {"k": Unknown(1), "m": np.ones(grid.shape)}), grid)

    rng = np.random.default_rng(0)
    X = rng.random((150, 2)) * [1, 2 * np.pi]
    y = np.exp(-0.5 * X[:, 0]) * np.sin(X[:, 1]) + rng.normal(0, 0.05, 150)
    model = reloaded(PILR(ring(20)).fit(X, y), tmp_path)
    k, std = model.params_["k"], model.params_std_["k"]
    assert model.check_grid()["k"] == pytest.approx((PILR(ring(40)).fit(X, y).params_["k"] - k) / std, abs=0.06)
    np.testing.assert_allclose((np.array(model.interval("k")) - k) / std, [-1.98, 1.98], atol=0.2)


def test_the_questions_beside_an_unknown_function():
    params = {"k": Unknown(1), "f": UnknownField(BSpline("t", (0, 5), 6))}
    variety = Variety(Equation("u_t = f - k*u", params), Grid(t=Axis(0, 5, 200, scheme="midpoint")))
    t = np.linspace(0, 5, 80)
    y = 3 * np.exp(-3 * t) + 1 + 0.2 * t + np.random.default_rng(0).normal(0, 0.02, 80)
    model = PILR(variety).fit(t, y)
    assert model.params_names_ == ["k", *(f"f[{j}]" for j in range(6))]
    assert "f: 6 coefficients" in str(model.summary())
    scores = (np.array(model.interval("k")) - model.params_["k"]) / model.params_std_["k"]
    np.testing.assert_allclose(scores, [-2, 2], atol=0.3)
    assert max(map(abs, model.check_grid().values())) < 0.2
    with pytest.raises(ValueError, match="no forecast.*where f is needed"):
        model.forecast([6.0])
