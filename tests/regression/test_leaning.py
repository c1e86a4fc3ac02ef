"""Unknowns of a bistable equation, whose fronts the smoothness prior suits badly."""

import numpy as np
import pytest

import pilr
from pilr import PILR, Axis, Equation, Grid, Unknown, Variety
from pilr.inference import leaning, truncation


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


def test_many_readings_get_a_weaker_prior(monkeypatch, tmp_path):
    variety, X, y = bistable(14, 12, 1800, 0, TRUTH)
    model = PILR(variety).fit(X, y)
    assert misses(model, TRUTH) < 2 and "so it was weakened" in model.report_.notes[-1]
    pilr.save(model, tmp_path / "model.pilr")
    assert pilr.load(tmp_path / "model.pilr").params_std_ == pytest.approx(model.params_std_, rel=1e-3)
    monkeypatch.setattr(leaning, "SHIFTS", (np.inf, np.inf))
    tuned = PILR(variety).fit(X, y)
    assert misses(tuned, TRUTH) > 2.5 and model.xi_ == pytest.approx(tuned.xi_ / 100)


def test_few_readings_get_a_warning_with_the_value_to_trust():
    variety, X, y = bistable(14, 12, 180, 0, TRUTH)
    with pytest.warns(pilr.AccuracyWarning, match="leans on the smoothness prior") as caught:
        model = PILR(variety).fit(X, y)
    words = str(caught[0].message).split()
    value, error = float(words[words.index("+-") - 1]), float(words[words.index("+-") + 1].rstrip("."))
    assert misses(model, TRUTH) > 2.5 and abs(value - TRUTH[words[0].strip("'")]) < 2 * error


def test_likelier_modes_are_not_kept_if_more_would_move_an_unknown(monkeypatch):
    monkeypatch.setattr(truncation, "LARGE_BASIS", 0)
    truth = {"a": 0.05, "b": 2}
    variety, X, y = bistable(24, 8, 1000, 1, truth)
    model = PILR(variety).fit(X, y)
    assert misses(model, truth) < 2 and "smoothest 81 modes" not in str(model.report_)
