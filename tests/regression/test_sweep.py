"""Self-tuned fits on the sweep, which keeps a few modes, against the frontal route, which keeps all."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import dense

import pilr
from pilr import PILR, Axis, Condition, Equation, Grid, Unknown, Variety, _native
from pilr.discrete.modes import level_modes
from pilr.linalg.matrices import native

pytestmark = pytest.mark.filterwarnings(
    "ignore:the grid is too coarse", "ignore:.*zigzags"
)  # the data are the grids' own

TIME = Axis(0, 1, 30, scheme="midpoint")
RING = Axis(0, 1, 72, periodic=True, accuracy=4)
LINE = Axis(0, 1, 72)
WALLS = [Condition("u = 0", x=0), Condition("u_x = 1", x=1)]


def wave(x, waves=1):
    return np.sin(2 * np.pi * waves * x)


#: The text, the space axes, the conditions, the initial values, and whether a few modes are enough.
CASES = {
    "heat": ("u_t = 0.02*(1 + t)*u_xx", {"x": RING}, [], wave, True),
    "walls": ("u_t = 0.02*(1 + t)*u_xx", {"x": LINE}, WALLS, lambda x: wave(x, 0.75) + x, True),
    "wave": ("u_tt = 0.1*(1 + t)*u_xx", {"x": RING}, [], {"u": wave, "u_t": 0}, True),
    "one high mode": ("u_t = 0.05*(1 + t)*u_x", {"x": RING}, [], lambda x: wave(x, 30), False),
    "a faint high mode": ("u_t = 0.05*(1 + t)*u_x", {"x": RING}, [], lambda x: wave(x) + 0.2 * wave(x, 30), False),
    "burgers": ("u_t + 0.1*c*u*u_x = 0.02*u_xx", {"x": RING}, [], wave, True),
    "plane": (
        "u_t = 0.02*(1 + t)*(u_xx + u_yy)",
        {"x": Axis(0, 1, 12, periodic=True), "y": Axis(0, 1, 11, periodic=True)},
        [],
        lambda x, y: wave(x) * wave(y),
        True,
    ),
}


def observed(name):
    text, axes, conditions, initial, _ = CASES[name]
    params = {"c": Unknown(0)} if "c*" in text else {}
    time = TIME if len(axes) == 1 else Axis(0, 1, 8, scheme="midpoint")
    variety = Variety(Equation(text, params), Grid(t=time, **axes), conditions=conditions)
    rng = np.random.default_rng(0)
    X = rng.random((200, 1 + len(axes)))
    w = variety.with_params(**dict.fromkeys(params, 1)).simulate(initial)
    return variety, X, variety.design(X) @ w + 0.05 * rng.standard_normal(200)


@pytest.mark.parametrize("name", CASES)
def test_the_sweep_agrees_with_the_frontal_route(name):
    variety, X, y = observed(name)
    ours, frontal = (PILR(variety, nu=np.inf, solver=solver).fit(X, y) for solver in ("auto", "frontal"))
    assert (ours.report_.route, ours.solver_) == ("sweep", "reduced")
    assert any("modes" in note for note in ours.report_.notes) == CASES[name][-1]
    P = np.vstack([X[:50], X[50:80] * (np.arange(X.shape[1]) > 0)])
    (mean, std), (expected, width) = (model.predict(P, return_std=True) for model in (ours, frontal))
    assert (np.abs(mean - expected) < 0.1 * width).all() and std == pytest.approx(width, rel=0.1)
    assert all(abs(ours.params_[k] - frontal.params_[k]) < 0.1 * frontal.params_std_[k] for k in ours.params_)


def test_the_modes_are_saved(tmp_path):
    variety, X, y = observed("burgers")
    pilr.save(model := PILR(variety).fit(X, y), tmp_path / "model")
    loaded = pilr.load(tmp_path / "model")
    assert loaded.predict(X, return_std=True)[1] == pytest.approx(model.predict(X, return_std=True)[1], rel=1e-9)
    assert loaded.params_std_ == pytest.approx(model.params_std_, rel=1e-9)


def test_modes_are_orthonormal_and_complete():
    modes, waves = level_modes(Grid(x=Axis(0, 1, 6, periodic=True), t=TIME, y=Axis(0, 1, 40)), 1)
    assert np.abs(modes.T @ modes - np.eye(6 * 41)).max() < 1e-12 and (np.diff(waves) >= 0).all()


@pytest.mark.parametrize("seed", range(20))
def test_sweeps_match_dense_solves(seed):
    rng = np.random.default_rng(seed)
    level = rng.permutation(np.repeat(np.arange(6), rng.integers(1, 9, 6)))
    later = np.flatnonzero(level > 0)
    D = rng.standard_normal((len(later), len(level))) * (rng.random((len(later), len(level))) < 0.4)
    D[np.arange(len(later)), later] = rng.uniform(0.2, 1, len(later))
    D = sp.csr_array(rng.permutation(D * (level <= level[later, None])))
    levels = _native.Levels(native(D), level, rng.permutation(len(level)))
    assert levels.head == 1 and levels.factor(native(D), 1e6)
    w, sides, pulls = (rng.standard_normal((size, 70)) for size in (len(level), len(later), len(level)))
    levels.sweep(w, sides, 2)
    assert np.abs(D @ w - sides).max() < 1e-12 * np.abs(w).max()
    expected = pulls[level == 0] - dense(D)[:, level == 0].T @ np.linalg.solve(dense(D)[:, later].T, pulls[later])
    levels.sweep_back(pulls)
    assert np.abs(pulls[level == 0] - expected).max() < 1e-10 * np.abs(expected).max()
