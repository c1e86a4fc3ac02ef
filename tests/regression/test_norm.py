"""Rarer fits under the smoothness norm, against closed forms."""

import numpy as np
import pytest

from pilr import PILR, AccuracyWarning, Axis, Chebyshev, Condition, Equation, Grid, Unknown, Variety


def heat(c):
    grid = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(0, 1, 16, periodic=True, accuracy=4))
    return Variety(Equation("u_t = c*u_xx", {"c": c}), grid)


def readings(truth, count, axes=1, noise=0.01):
    rng = np.random.default_rng(0)
    X = rng.random((count, axes))
    return X, truth(*X.T) + rng.normal(0, noise, count)


def is_covered(model, **truth):
    return all(abs(model.params_[name] - x) < 3 * model.params_std_[name] < 0.2 * x for name, x in truth.items())


HEAT = readings(lambda t, x: np.exp(-0.4 * np.pi**2 * t) * np.sin(2 * np.pi * x), 120, 2, 0.02)
DECAY = readings(lambda t: np.exp(-2 * t), 40)


def test_a_spare_condition_fixes_an_unknown_whatever_the_noise():
    conditions = [Condition("u = 0", x=0), Condition("u = 0", x=1), Condition("u = -1", x=0.5)]
    variety = Variety(Equation("u'' = c", {"c": Unknown(1)}), Grid(x=Axis(0, 1, 20)), conditions=conditions)
    model = PILR(variety).fit(*readings(lambda x: 4 * x * (x - 1), 20, noise=0.05))
    assert model.params_["c"] == pytest.approx(8, rel=1e-8) and model.params_std_["c"] < 1e-3


@pytest.mark.parametrize("start", [0.01, 100])
@pytest.mark.parametrize("basis", [Grid(x=Axis(0, 1, 100)), Chebyshev("x", (0, 1), 16)])
def test_the_factor_of_a_boundary_value_problem_is_found_from_far_off(basis, start):
    ends = [Condition("u = 6", x=0), Condition("u = 1.5", x=1)]
    variety = Variety(Equation("k*u'' = u^2", {"k": Unknown(start)}), basis, conditions=ends)
    assert is_covered(PILR(variety).fit(*readings(lambda x: 6 / (1 + x) ** 2, 30)), k=1)


def test_folds_choose_among_multiples_of_a_tuned_xi_beside_an_unknown():
    model = PILR(heat(Unknown(0.2)), smoothness=2, cv=2).fit(*HEAT)
    xi, errors = model.cv_results_["xi"], model.cv_results_["error"]
    assert is_covered(model, c=0.1) and xi[-1] / xi[0] == pytest.approx(1e4)
    assert model.xi_ == xi[errors.argmin()] and errors.min() == pytest.approx(0.02**2, rel=0.5)


def test_folds_only_score_a_least_squares_fit():
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Chebyshev("t", (0, 1), 12))
    model = PILR(variety, cv=3).fit(*DECAY)
    assert model.params_ == PILR(variety).fit(*DECAY).params_ and is_covered(model, k=2)
    assert model.cv_results_["error"] == pytest.approx([0.01**2], rel=0.5)


def test_the_modes_of_a_central_scheme_stay_out_of_least_squares():
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Grid(t=Axis(0, 1, 40, accuracy=4)))).fit(*DECAY)
    assert is_covered(model, k=2) and np.abs(model.coef_ - np.exp(-np.linspace(0, 2, 41))).max() < 0.01


def test_a_steady_equation_that_the_data_contradict_is_relaxed():
    variety = Variety(Equation("u_xx + u_yy = 0"), Grid(x=Axis(0, 1, 15), y=Axis(0, 1, 15)))
    with pytest.warns(AccuracyWarning, match="nu was relaxed"):
        model = PILR(variety).fit(*readings(lambda x, y: np.sin(3 * x) * np.sin(3 * y), 200, 2))
    assert model.predict([[0.5, 0.5]]) == pytest.approx(np.sin(1.5) ** 2, abs=0.02)


def test_the_curve_that_starts_a_long_fit_is_drawn_on_a_coarser_grid():
    variety = Variety(Equation("u_t = -u^2"), Grid(t=Axis(0, 1, 9000, scheme="midpoint")))
    model = PILR(variety, nu=1e-2).fit(*readings(lambda t: 1 / (1 + t), 40))
    assert "on a grid of 4001 nodes" in model.report_.starts[0]
    assert model.predict([[0.5]]) == pytest.approx(1 / 1.5, abs=0.01)


def test_a_column_of_two_readings_borrows_its_noise_in_proportion_to_its_size():
    variety = Variety(Equation(["u_t = v", "v_t = -25*u"], fields=["u", "v"]), Chebyshev("t", (0, 1), 20))
    X, u = readings(lambda t: np.sin(5 * t), 40)
    v = np.where(np.arange(40) < 2, 5 * np.cos(5 * X[:, 0]) + 0.05, np.nan)
    assert PILR(variety).fit(X, np.column_stack([u, v])).noise_ == pytest.approx([0.01, 0.05], rel=0.4)


def test_a_forecast_beside_a_multiplier_has_the_error_of_its_closed_form():
    equation = Equation(["u_t = z - k*u", "v_t = -z", "u = v"], {"k": Unknown(1)}, fields=list("uvz"))
    multiplied = PILR(Variety(equation, clock := Grid(t=Axis(0, 1, 40, scheme="midpoint"))), observe="u").fit(*DECAY)
    plain = PILR(Variety(Equation("2*u_t = -k*u", {"k": Unknown(1)}), clock)).fit(*DECAY)
    found, expected = (np.ravel(one.forecast([[2]], return_std=True)) for one in (multiplied, plain))
    assert is_covered(multiplied, k=4) and found == pytest.approx(expected, rel=0.05)
