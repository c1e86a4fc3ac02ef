"""Unknowns of a bistable equation, whose fronts the smoothness prior suits badly."""

import warnings

import numpy as np
import pytest

import pilr
from pilr import PILR, Axis, Equation, Grid, PerRun, Unknown, Variety
from pilr.inference.fullspace import fitting


def under_the_norm(variety):
    return PILR(variety, smoothness=[2, 3, 4])


def bistable(nodes, steps, readings, seed, truth):
    side = Axis(0, 2 * np.pi, nodes, periodic=True, accuracy=4)
    equation = Equation("u_t = a*(u_xx + u_yy) + b*(u - u^3)", {name: Unknown(0.7 * x) for name, x in truth.items()})
    variety = Variety(equation, Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=side, y=side))
    w = variety.with_params(**truth).simulate(lambda x, y: np.tanh(2 * np.sin(x) * np.cos(y + 1) + np.cos(2 * x)))
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, (1, 2 * np.pi, 2 * np.pi), (readings, 3))
    return variety, X, variety.design(X) @ w + rng.normal(0, 0.05, readings)


def misses(model, truth):
    return max(abs(model.params_[name] - x) / model.params_std_[name] for name, x in truth.items())


TRUTH = {"a": 0.12, "b": 2}


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_step_under_a_weaker_prior_takes_out_the_bias_of_the_mode(monkeypatch, tmp_path, seed):
    variety, X, y = bistable(14, 12, 180, seed, TRUTH)
    model = under_the_norm(variety).fit(X, y)
    assert misses(model, TRUTH) < 2 and np.abs(model.variety_.residual(model.coef_)).max() < 1e-8
    pilr.save(model, tmp_path / "model.pilr")
    assert pilr.load(tmp_path / "model.pilr").params_std_ == pytest.approx(model.params_std_, rel=1e-3)
    monkeypatch.setattr(fitting.Fitter, "debiased", lambda _, fit: fit)
    with warnings.catch_warnings(action="ignore"):
        mode = under_the_norm(variety).fit(X, y)
    assert misses(mode, TRUTH) > 2.5


def test_a_smooth_prior_does_not_pass_off_a_front_as_a_faster_reaction():
    found = []
    for seed in range(12):
        variety, X, y = bistable(14, 12, 180, seed, TRUTH)
        with warnings.catch_warnings(action="ignore"):
            model = PILR(variety).fit(X, y)
        found += [misses(model, TRUTH)] * (not model.report_.warnings)
    assert len(found) > 9 and max(found) < 3


@pytest.mark.parametrize(("stated", "order"), [(None, 2), (7, 7)])
def test_the_weaker_prior_has_twenty_times_the_variance_and_a_lower_order_unless_that_was_stated(stated, order):
    variety, X, y = bistable(14, 12, 180, 9, TRUTH)
    with warnings.catch_warnings(action="ignore"):
        model = PILR(variety, prior=pilr.Matern(order=stated)).fit(X, y)
    tuned, (weak,) = model.prior_["u"], model._fitted.posterior.joint.prior.weakened.by_name(None).values()
    assert 5 < tuned.order < 8 and weak.order == pytest.approx(order)
    assert weak.std == pytest.approx(20**0.5 * tuned.std) and weak.length == pytest.approx(tuned.length)


def in_runs(readings, count, first=0):
    parts = [bistable(14, 12, readings, seed, TRUTH) for seed in range(first, first + count)]
    X, y = (np.concatenate([part[k] for part in parts]) for k in (1, 2))
    return parts[0][0], X, y, np.repeat(range(count), readings)


@pytest.mark.parametrize("is_own", [False, True])
def test_one_run_is_the_plain_fit(is_own):
    variety, X, y, runs = in_runs(180, 1, 4)
    expected = under_the_norm(variety).fit(X, y)
    variety = variety.with_params(b=PerRun(Unknown(1.4))) if is_own else variety
    model = under_the_norm(variety).fit(X, y, runs=runs)
    assert model.params_["a"] == pytest.approx(expected.params_["a"], abs=0.05 * expected.params_std_["a"])
    assert model.params_cov_ == pytest.approx(expected.params_cov_, rel=0.03)


@pytest.mark.parametrize(("readings", "count"), [(1800, 2), pytest.param(180, 3, marks=pytest.mark.slow)])
def test_runs_are_debiased_together(readings, count):
    variety, X, y, runs = in_runs(readings, count)
    assert misses(under_the_norm(variety).fit(X, y, runs=runs), TRUTH) < 2


@pytest.mark.slow
@pytest.mark.parametrize("has_runs", [False, True])
def test_the_grid_is_checked_by_a_debiased_fit_on_a_finer_one(tmp_path, has_runs):
    variety, X, y = bistable(10, 6, 900, 0, TRUTH)
    runs = np.zeros(len(y)) if has_runs else None
    with pytest.warns(pilr.AccuracyWarning, match="the grid is too coarse"):
        pilr.save(model := under_the_norm(variety).fit(X, y, runs=runs), tmp_path / "model.pilr")
    with warnings.catch_warnings(action="ignore"):
        finer = under_the_norm(bistable(20, 12, 1, 0, TRUTH)[0]).fit(X, y)
    for name, shift in pilr.load(tmp_path / "model.pilr").check_grid().items():
        assert shift == pytest.approx((finer.params_[name] - model.params_[name]) / model.params_std_[name], rel=0.15)
