"""The checks that a self-tuned fit makes of its residuals and its grid."""

import re
import warnings

import numpy as np
import pytest

from pilr import PILR, AccuracyWarning, Axis, Equation, Grid, Unknown, Variety

T = np.linspace(0, 10, 100)


def noise(size, seed=0):
    return size * np.random.default_rng(seed).standard_normal(100)


def spring(k, steps=1000, **options):
    return Variety(Equation("u_tt = -k*u", {"k": k}), Grid(t=Axis(0, 10, steps, **options)))


def said(variety, X, y, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        PILR(variety, **options).fit(X, y)
    assert all(item.filename == __file__ for item in caught)
    return " ".join(str(item.message) for item in caught)


@pytest.mark.parametrize("k", [1.0, Unknown(2)], ids=["known", "unknown"])
def test_a_true_equation_seldom_warns(k):
    variety = spring(k, 400)
    assert sum(bool(said(variety, T, np.cos(T) + noise(0.1, seed))) for seed in range(150)) <= 2


def test_a_slightly_wrong_equation_is_found_more_often_than_correlation_shows():
    found = [said(spring(1.0), T, np.cos(1.05**0.5 * T) + noise(0.09, seed), nu=np.inf) for seed in range(20)]
    assert sum("contradict" in text for text in found) >= 12 and any("other factors" in text for text in found)


@pytest.mark.parametrize("scheme", ["central", "midpoint"])
def test_the_grid_s_error_is_told_in_standard_errors(scheme):
    with pytest.warns(AccuracyWarning, match="too coarse.*moves 'k'.*Refine it along t") as caught:
        model = PILR(spring(Unknown(3), 70, scheme=scheme)).fit(T, np.cos(2 * T) + noise(0.03))
    fine = PILR(spring(Unknown(3), 4000)).fit(T, np.cos(2 * T) + noise(0.03))
    told = float(re.search(r"about ([\d.]+)", str(caught[0].message))[1])
    assert told == pytest.approx(abs(model.params_["k"] - fine.params_["k"]) / model.params_std_["k"], rel=0.15)


@pytest.mark.parametrize(("steps", "nodes", "axis"), [(400, 12, "x"), (12, 400, "t")])
def test_the_coarse_axis_is_named(steps, nodes, axis):
    grid = Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=Axis(0, 1, nodes, periodic=True))
    X = np.random.default_rng(0).random((100, 2))
    y = np.sin(2 * np.pi * (X[:, 1] - X[:, 0])) + noise(0.01)
    assert f"Refine it along {axis}" in said(Variety(Equation("u_t + u_x"), grid), X, y, nu=np.inf)


def test_given_weights_skip_the_checks():
    assert said(spring(Unknown(3), 40), T, np.cos(2 * T) + T / 10 + noise(0.03), xi=0, nu=np.inf) == ""
