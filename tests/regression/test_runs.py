"""Several runs, against closed forms fitted together by SciPy."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, PerRun, Unknown, UnknownField, Variety

GRID = Grid(t=Axis(0, 3, 300, scheme="midpoint"))
LABELS = np.array(list("dacb"))
DOSES = dict(zip(LABELS, [1.0, 2.0, 4.0, 3.0]))


def design(runs=4, each=12, seed=0):
    rng = np.random.default_rng(seed)
    return rng, rng.permutation(np.arange(runs * each) % runs), rng.uniform(0.1, 3, runs * each)


def least_squares(residuals, start):
    found = scipy.optimize.least_squares(residuals, start, jac="3-point", xtol=1e-14, ftol=1e-14)
    variance = 2 * found.cost / (len(found.fun) - len(start))
    return found.x, variance * np.linalg.inv(found.jac.T @ found.jac), variance**0.5


def dosed(basis=GRID, **options):
    rng, run, t = design()

    def curve(p, t=t, run=run):
        return np.array([*DOSES.values()])[run] / p[0] * np.exp(-p[1:][run] * t)

    y = curve(np.array([2, 0.5, 0.8, 1.1, 0.3])) + rng.normal(0, 0.02, len(t))
    params = {"V": Unknown(1), "k": PerRun(Unknown(1)), "dose": PerRun(pd.Series(DOSES))}
    variety = Variety(Equation("u_t = -k*u", params), basis, conditions=Condition("u = dose", t=0))
    return PILR(variety, observe={"c": "u/V"}, **options).fit(t, y, runs=LABELS[run]), curve, t, y, run


@pytest.mark.parametrize("basis", [GRID, Chebyshev("t", (0, 3), 16)], ids=repr)
def test_shared_and_own_unknowns_match_the_joint_fit(basis, tmp_path):
    model, curve, t, y, run = dosed(basis)
    values, covariance, noise = least_squares(lambda p: curve(p) - y, np.ones(5))
    order = [0, *(1 + LABELS.tolist().index(label) for label in model.params_["k"])]
    std = np.sqrt(covariance.diagonal())
    slopes = np.array([(curve(values + step) - curve(values - step)) / 2e-6 for step in 1e-6 * np.eye(5)])
    pilr.save(model, tmp_path / "model")
    again = clone(model).fit(t, y, runs=LABELS[run])
    for one in (model, pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), again):
        assert (np.abs([one.params_["V"], *one.params_["k"].values()] - values[order]) < 0.03 * std[order]).all()
        assert [one.params_std_["V"], *one.params_std_["k"].values()] == pytest.approx(std[order], rel=0.01)
        assert one.params_cov_ == pytest.approx(covariance[np.ix_(order, order)], rel=0.02)
        assert one.params_names_ == ["V", *(f"k[{label}]" for label in one.params_["k"])]
        mean, width = one.predict(t, return_std=True, runs=LABELS[run])
        assert width == pytest.approx(np.sqrt(np.sum(slopes * (covariance @ slopes), axis=0)), rel=0.01)
        assert (np.abs(mean - curve(values)) < 0.05 * width).all() and one.score(t, y, runs=LABELS[run]) > 0.99
        assert one.noise_ == pytest.approx(noise, rel=0.002) and one.effective_dimension_ == pytest.approx(5)


def test_the_questions_take_runs():
    model, curve, _, y, _ = dosed()
    values, covariance, _ = least_squares(lambda p: curve(p) - y, np.ones(5))
    assert all(name in str(model.summary()) for name in model.params_names_)
    slope = np.array([values[2], 0, values[0], 0, 0])
    assert model.derive("k*V")["a"] == pytest.approx((values[0] * values[2], np.sqrt(slope @ covariance @ slope)), 0.01)
    assert model.derive("2*V") == pytest.approx((2 * values[0], 2 * covariance[0, 0] ** 0.5), rel=0.01)
    later = model.forecast([4.0, 5.0], runs=["a", "b"])
    assert later == pytest.approx(curve(values, np.array([4.0, 5.0]), np.array([1, 3])), rel=1e-3)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_workers_change_nothing(backend):
    with joblib.parallel_config(backend=backend):
        model = dosed(n_jobs=2)[0]
    assert model.params_cov_ == pytest.approx(dosed()[0].params_cov_, rel=1e-6)


@pytest.mark.parametrize("accuracy", [2, 4])
def test_each_run_has_its_own_phase(accuracy):
    rng, run, t = design(8, 25)

    def curve(p):
        return p[1:9][run] * np.cos(p[0] ** 0.5 * t) + p[9:][run] * np.sin(p[0] ** 0.5 * t)

    truth = np.append(30, rng.standard_normal(16))
    y = curve(truth) + rng.normal(0, 0.05, len(t))
    variety = Variety(Equation("u_tt = -a*u", {"a": Unknown(20)}), Grid(t=Axis(0, 3, 1500, accuracy=accuracy)))
    model = PILR(variety).fit(t, y, runs=run)
    values, covariance, _ = least_squares(lambda p: curve(p) - y, truth)
    assert abs(model.params_["a"] - values[0]) < 0.1 * covariance[0, 0] ** 0.5
    assert model.params_std_["a"] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.02)


def test_runs_that_are_too_short_to_stand_alone():
    rng, run, t = design(60, 2)
    levels = rng.uniform(1, 3, 60)
    y = levels[run] * np.exp(-0.7 * t) + rng.normal(0, 0.01, 120)
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(0.2)}), GRID)).fit(t, y, runs=run)
    values, covariance, _ = least_squares(lambda p: p[1:][run] * np.exp(-p[0] * t) - y, np.append(0.7, levels))
    assert abs(model.params_["k"] - values[0]) < 0.05 * covariance[0, 0] ** 0.5
    assert model.params_std_["k"] == pytest.approx(covariance[0, 0] ** 0.5, rel=0.01)


@pytest.mark.parametrize("noise", ["poisson", "lognormal", "robust", "ar1"])
def test_runs_share_their_noise(noise, tmp_path):
    rng, run, t = design(5, 40)
    levels = np.array([20, 50, 100, 200, 400])
    mean = levels[run] * np.exp(-0.7 * t)
    links = np.exp(-np.abs(t - t[:, None]) / 0.2) * (run == run[:, None])
    y = {
        "poisson": rng.poisson(mean),
        "lognormal": mean * rng.lognormal(0, 0.1, 200),
        "robust": np.where(rng.random(200) < 0.04, 5000, mean + rng.standard_normal(200)),
        "ar1": mean + np.linalg.cholesky(links) @ rng.standard_normal(200),
    }[noise]
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(0.2)}), GRID), noise=noise).fit(t, y, runs=run)

    def residuals(p):
        m = p[1:][run] * np.exp(-p[0] * t)
        if noise == "poisson":
            return np.sign(m - y) * np.sqrt(2 * np.abs(scipy.special.kl_div(y, m)))
        if noise == "ar1":
            return np.linalg.solve(np.linalg.cholesky(links), m - y)
        return np.log(m / y) if noise == "lognormal" else (m - y)[y < 5000]

    values, covariance, level = least_squares(residuals, np.append(0.7, levels))
    std, is_same = covariance[0, 0] ** 0.5, noise in ("poisson", "lognormal")
    assert abs(model.params_["k"] - values[0]) < (0.05 if is_same else 0.8) * std
    assert (model.params_std_["k"], model.noise_) == pytest.approx((std, level), rel=0.05 if is_same else 0.3)
    pilr.save(model, tmp_path / "model")
    loaded = pilr.load(tmp_path / "model")
    assert loaded.predict(t, True, runs=run)[1] == pytest.approx(model.predict(t, True, runs=run)[1], rel=1e-6)


def test_a_shared_prior_counts_once():
    rng, run, t = design()
    y = (1 + run) * np.exp(-0.7 * t) + rng.normal(0, 0.2, len(t))
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(0.6, std=0.03)}), GRID)).fit(t, y, runs=run)

    def residuals(p):
        return np.append((p[1:][run] * np.exp(-p[0] * t) - y) / model.noise_, (p[0] - 0.6) / 0.03)

    values, covariance, level = least_squares(residuals, np.ones(5))
    assert model.params_["k"] == pytest.approx(values[0], abs=0.002)
    assert model.params_std_["k"] == pytest.approx(covariance[0, 0] ** 0.5 / level, rel=0.02)


@pytest.mark.parametrize("spec", [Unknown(0.05), UnknownField(BSpline("t", (0, 1), 4), 0.05), 0.02], ids=repr)
def test_runs_of_a_pde_have_their_own_initial_fields(spec):
    rng = np.random.default_rng(0)
    grid = Grid(t=Axis(0, 1, 30, scheme="midpoint"), x=Axis(0, 1, 32, periodic=True, accuracy=4))
    X, run = rng.random((300, 2)), np.arange(300) % 3
    clean = np.sin(2 * np.pi * X[:, 1] + 2 * run) * np.exp(-0.02 * 4 * np.pi**2 * X[:, 0])
    y = clean + rng.normal(0, 0.02, 300)
    variety = Variety(Equation("u_t = c*u_xx", {"c": spec}), grid)
    model = PILR(variety).fit(X, y, runs=run)
    assert np.std(model.predict(X, runs=run) - clean) < 0.008 and model.noise_ == pytest.approx(0.02, rel=0.15)
    if isinstance(spec, UnknownField):
        assert abs(model.params_["c"](0.5) - 0.02) < 3 * model.params_std_["c"](0.5) < 0.003
    elif isinstance(spec, Unknown):
        alone = [PILR(variety).fit(X[run == k], y[run == k]) for k in range(3)]
        weights = np.array([one.params_std_["c"] ** -2 for one in alone])
        pooled = np.average([one.params_["c"] for one in alone], weights=weights)
        assert abs(model.params_["c"] - pooled) < 0.3 * model.params_std_["c"]
        assert model.params_std_["c"] == pytest.approx(weights.sum() ** -0.5, rel=0.1)


def test_bad_runs_are_named():
    model, _, t, y, run = dosed()
    labels = LABELS[run].astype(object)
    for work, message in (
        (lambda: clone(model).fit(t, y), "'k' is a PerRun, so fit needs runs="),
        (lambda: clone(model).fit(t, y, runs=labels[1:]), "48 rows and runs has the shape"),
        (
            lambda: clone(model).fit(t, y, runs=np.where(np.arange(48) == 5, "e", labels)),
            r"'e' \(row 5\) has no value of 'dose'",
        ),
        (lambda: clone(model).fit(t, y, runs=np.where(np.arange(48) == 5, np.nan, run)), "row 5 of runs is nan"),
        (lambda: clone(model).fit(t, np.where(labels == "a", np.nan, y), runs=labels), "'a' .* has no readings"),
        (lambda: clone(model).set_params(radius=3).fit(t, y, runs=labels), "runs take no radius"),
        (lambda: clone(model).set_params(cv=GroupKFold(4)).fit(t, y, None, run, labels), "cv holds out all of the run"),
        (lambda: model.interval("k"), r"label, as in 'k\[.\]'"),
        (lambda: model.interval("k[e]"), "no unknown of one run"),
        (lambda: model.predict(t), "say which each row is of"),
        (lambda: model.predict(t, runs="e"), "row 0 is of the run 'e', which was not fitted"),
        (lambda: PerRun(3.0), "PerRun takes a dict"),
    ):
        with pytest.raises(ValueError, match=message):
            work()


@pytest.mark.parametrize("name", ["V", "k[d]", "k[c]"])
def test_profiles_match_those_of_the_joint_fit(name, tmp_path):
    model, curve, _, y, _ = dosed()
    pilr.save(model, tmp_path / "model")
    held = 0 if name == "V" else 1 + LABELS.tolist().index(name[2])
    values, _, noise = least_squares(lambda p: curve(p) - y, np.ones(5))
    least = np.sum((curve(values) - y) ** 2)
    for end in pilr.load(tmp_path / "model").interval(name):
        best = scipy.optimize.least_squares(lambda p, end=end: curve(np.insert(p, held, end)) - y, np.ones(4))
        assert (2 * best.cost - least) ** 0.5 / noise == pytest.approx(scipy.special.stdtrit(43, 0.975), abs=0.03)


def test_the_profile_of_a_shared_rate_of_counts_is_that_of_their_deviance():
    rng, run, t = design()
    y = rng.poisson(8 * (1 + run) * np.exp(-0.7 * t))
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(0.2)}), GRID), noise="poisson").fit(t, y, runs=run)

    def deviance(k):
        shape = np.exp(-k * t)
        return 2 * scipy.special.kl_div(y, shape * (np.bincount(run, y) / np.bincount(run, shape))[run]).sum()

    for end in model.interval("k"):
        rise = (deviance(end) - deviance(model.params_["k"])) ** 0.5 / model.noise_
        assert rise == pytest.approx(scipy.special.stdtrit(43, 0.975), abs=0.03)


def test_check_grid_gives_the_shifts_of_a_finer_fit():
    coarse, fine = (dosed(Grid(t=Axis(0, 3, steps, scheme="backward")), xi=0, nu=np.inf)[0] for steps in (30, 60))
    shifts = coarse.check_grid()
    assert shifts["V"] == pytest.approx((fine.params_["V"] - coarse.params_["V"]) / coarse.params_std_["V"], abs=0.02)
    for label, shift in shifts["k"].items():
        moved = fine.params_["k"][label] - coarse.params_["k"][label]
        assert shift == pytest.approx(moved / coarse.params_std_["k"][label], abs=0.02) and shift < -0.1


def test_cv_scores_each_candidate_on_held_out_rows():
    rng, run, t = design()
    y = (1 + run) * np.exp(-0.7 * t) + rng.normal(0, 0.02, len(t))
    variety = Variety(Equation("u_t = -0.7*u"), Grid(t=Axis(0, 3, 60, scheme="midpoint")))
    folds = list(KFold(3, shuffle=True, random_state=0).split(t))
    model = PILR(variety, xi=[1e-1, 1e-8], nu=np.inf, cv=folds).fit(t, y, runs=run)
    for xi, error in zip(model.cv_results_["xi"], model.cv_results_["error"]):
        fits = (PILR(variety, xi=xi, nu=np.inf).fit(t[a], y[a], runs=run[a]) for a, _ in folds)
        squares = [np.mean((one.predict(t[b], runs=run[b]) - y[b]) ** 2) for one, (_, b) in zip(fits, folds)]
        assert error == pytest.approx(np.mean(squares))
    assert model.xi_ == 1e-8


@pytest.mark.filterwarnings("ignore:.*the data contradict the equation")  # the bounds exclude the truth
@pytest.mark.parametrize("bounds", [(0, 0.7), (0.6, 0.9), (0.41, None), (0.37, 1.03)])
def test_own_unknowns_at_their_bounds_leave_the_shared_one_at_its_optimum(bounds):
    rng, run, t = design()

    def curve(p):
        return p[0] * (1 - np.exp(-p[1:][run] * t))

    y = curve(np.array([2, 0.5, 0.8, 1.1, 0.3])) + rng.normal(0, 0.02, len(t))
    low, high = [-np.inf, *[bounds[0]] * 4], [np.inf, *[bounds[1] or np.inf] * 4]
    best = scipy.optimize.least_squares(lambda p: curve(p) - y, [1, *[0.65] * 4], bounds=(low, high), ftol=1e-14)
    error = np.sqrt(2 * best.cost / (len(y) - 5) * np.linalg.inv(best.jac.T @ best.jac)[0, 0])  # it ignores bounds
    params = {"top": Unknown(1), "k": PerRun(Unknown(0.65, bounds=bounds))}
    variety = Variety(Equation("u_t = k*(top - u)", params), GRID, conditions=Condition("u = 0", t=0))
    model = PILR(variety).fit(t, y, runs=run)
    assert model.params_["top"] == pytest.approx(best.x[0], abs=0.05 * error)
    assert model.params_std_["top"] == pytest.approx(error, rel=0.01)


def test_a_shared_unknown_that_the_own_ones_absorb_is_undetermined():
    rng, run, t = design()
    y = 0.5 + np.exp(-np.array([0.5, 0.8, 1.1, 0.3])[run] * t) + rng.normal(0, 0.01, len(t))

    def fitted(rate, **more):
        params = {"k": PerRun(Unknown(1)), "floor": Unknown(0.3)} | more
        return PILR(Variety(Equation(f"u_t = {rate}*(floor - u)", params), GRID)).fit(t, y, runs=run)

    with pytest.warns(pilr.AccuracyWarning, match="do not determine"):
        model = fitted("a*k", a=Unknown(1))
    plain = fitted("k")
    assert np.isinf([model.params_std_["a"], *model.params_std_["k"].values()]).all()
    assert model.params_std_["floor"] == pytest.approx(plain.params_std_["floor"], rel=1e-3)
    assert model.effective_dimension_ == pytest.approx(plain.effective_dimension_)
