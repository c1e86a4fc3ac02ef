"""Error bars where the likelihood has many narrow peaks."""

import numpy as np
import pytest

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety


def two_solitons(t, x):
    """Hirota's solution of u_t = -6*u*u_x - u_xxx."""
    k = np.array([0, 1.0, 1.6, 2.6])
    short, tall = k[1] * (x - k[1] ** 2 * t + 1), k[2] * (x - k[2] ** 2 * t + 7)
    parts = np.exp([0 * x, short, tall, short + tall + 2 * np.log((k[2] - k[1]) / k[3])])
    shares = parts / parts.sum(axis=0)
    return 2 * (k**2 @ shares - (k @ shares) ** 2)


@pytest.mark.filterwarnings("ignore:a second optimum")
@pytest.mark.parametrize("seed", [3, 18])
def test_the_dispersion_of_solitons_has_the_error_of_all_its_peaks(seed):
    """One peak is 0.005 wide, and these seeds end on one that is 0.03 off."""
    rng = np.random.default_rng(seed)
    X = rng.uniform((0, -16), (5, 16), (1000, 2))
    u = two_solitons(*X.T)
    grid = Grid(t=Axis(0, 5, 200, scheme="midpoint"), x=Axis(-16, 16, 160, periodic=True, accuracy=6))
    variety = Variety(Equation("u_t = a*u*u_x + b*u_xxx", {"a": Unknown(-4), "b": Unknown(-0.7)}), grid)
    model = PILR(variety).fit(X, u + 0.1 * u.std() * rng.normal(size=len(u)))
    assert abs(model.params_["b"] + 1) < 3 * model.params_std_["b"] < 0.1
    assert any("'b' is far from quadratic" in note for note in model.report_.notes)
