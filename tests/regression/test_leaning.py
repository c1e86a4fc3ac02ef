"""Unknowns of a bistable equation, whose fronts the smoothness prior suits badly."""

import numpy as np
import pytest

import pilr
from pilr import PILR, Axis, Equation, Grid, PerRun, Unknown, Variety
from pilr.inference.fullspace import leaning, truncation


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


def trusted(warning):
    """The name, value and error that it gives."""
    words = str(warning.message).split()
    return words[0].strip("',"), float(words[words.index("+-") - 1]), float(words[words.index("+-") + 1].rstrip("."))


TRUTH = {"a": 0.12, "b": 2}


def test_many_readings_get_a_weaker_prior(monkeypatch, tmp_path):
    variety, X, y = bistable(14, 12, 1800, 0, TRUTH)
    model = under_the_norm(variety).fit(X, y)
    assert misses(model, TRUTH) < 2 and "so it was weakened" in model.report_.notes[-1]
    pilr.save(model, tmp_path / "model.pilr")
    assert pilr.load(tmp_path / "model.pilr").params_std_ == pytest.approx(model.params_std_, rel=1e-3)
    monkeypatch.setattr(leaning, "SHIFTS", (np.inf, np.inf))
    tuned = under_the_norm(variety).fit(X, y)
    assert misses(tuned, TRUTH) > 2.5 and model.xi_ == pytest.approx(tuned.xi_ / 100)


def test_few_readings_get_a_warning_with_the_value_to_trust():
    variety, X, y = bistable(14, 12, 180, 3, TRUTH)
    with pytest.warns(pilr.AccuracyWarning, match="leans on the smoothness prior") as caught:
        model = under_the_norm(variety).fit(X, y)
    name, value, error = trusted(caught[0])
    assert misses(model, TRUTH) > 2.5 and abs(value - TRUTH[name]) < 2 * error


def test_likelier_modes_are_not_kept_if_more_would_move_an_unknown(monkeypatch):
    monkeypatch.setattr(truncation, "LARGE_BASIS", 0)
    truth = {"a": 0.05, "b": 2}
    variety, X, y = bistable(24, 8, 1000, 1, truth)
    model = under_the_norm(variety).fit(X, y)
    assert misses(model, truth) < 2 and "smoothest 81 modes" not in str(model.report_)


def in_runs(readings, count, first=0):
    parts = [bistable(14, 12, readings, seed, TRUTH) for seed in range(first, first + count)]
    X, y = (np.concatenate([part[k] for part in parts]) for k in (1, 2))
    return parts[0][0], X, y, np.repeat(range(count), readings)


@pytest.mark.parametrize("is_own", [False, True])
def test_one_run_leans_as_the_plain_fit_does(is_own):
    variety, X, y, runs = in_runs(180, 1, 4)
    with pytest.warns(pilr.AccuracyWarning, match="'b' leans") as plain:
        expected = under_the_norm(variety).fit(X, y)
    variety = variety.with_params(b=PerRun(Unknown(1.4))) if is_own else variety
    with pytest.warns(pilr.AccuracyWarning, match="'b', in the run with" if is_own else "'b' leans") as joint:
        model = under_the_norm(variety).fit(X, y, runs=runs)
    assert model.params_["a"] == pytest.approx(expected.params_["a"], abs=0.15 * expected.params_std_["a"])
    assert trusted(joint[0])[1:] == pytest.approx(trusted(plain[0])[1:], rel=0.03)


@pytest.mark.slow
def test_runs_get_one_warning_with_the_value_from_them_all():
    variety, X, y, runs = in_runs(180, 3)
    with pytest.warns(pilr.AccuracyWarning, match="leans on the smoothness prior") as caught:
        under_the_norm(variety).fit(X, y, runs=runs)
    name, value, error = trusted(caught[0])
    assert len(caught) == 1 and abs(value - TRUTH[name]) < 2 * error < 0.45 * TRUTH[name]  # one run leaves 0.64


def test_runs_are_weakened_together():
    variety, X, y, runs = in_runs(1800, 2)
    model = under_the_norm(variety).fit(X, y, runs=runs)
    assert misses(model, TRUTH) < 2 and "so it was weakened" in model.report_.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize("has_runs", [False, True])
def test_a_weakened_fit_checks_its_grid_under_the_likeliest_prior(monkeypatch, tmp_path, has_runs):
    variety, X, y = bistable(10, 6, 900, 0, TRUTH)
    runs = np.zeros(len(y)) if has_runs else None
    with pytest.warns(pilr.AccuracyWarning, match="the grid is too coarse"):
        pilr.save(model := under_the_norm(variety).fit(X, y, runs=runs), tmp_path / "model.pilr")
    assert "so it was weakened" in model.report_.notes[-1]
    shifts = pilr.load(tmp_path / "model.pilr").check_grid()
    monkeypatch.setattr(leaning, "SHIFTS", (np.inf, np.inf))
    with pytest.warns(pilr.AccuracyWarning, match="the grid is too coarse"):
        tuned = under_the_norm(variety).fit(X, y, runs=runs)
    for name, shift in tuned.check_grid().items():
        error = model.params_std_[name]
        assert shifts[name] * error == pytest.approx(shift * tuned.params_std_[name], abs=0.3 * error)
