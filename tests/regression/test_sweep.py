"""Tuned fits under the norm on the sweep, which keeps a few modes, against the frontal route, which keeps all."""

import pickle

import numpy as np
import pytest

import pilr
from pilr import PILR, Axis, BSpline, Condition, Equation, Grid, Unknown, UnknownField, Variety, _checks
from pilr.discrete.grid.modes import level_modes
from pilr.inference.data.measurements import Column, measurements_of
from pilr.inference.data.units import units_of
from pilr.inference.fullspace import fitting, relaxation, truncation
from pilr.inference.fullspace.coarse import coarse_problem
from pilr.inference.objective import Estimate, Objective
from pilr.linalg.routes import sweep
from pilr.regression.reading import read

pytestmark = pytest.mark.filterwarnings(
    "ignore:the grid is too coarse", "ignore:.*zigzags"
)  # the data are the grids' own

ORDERS = [2, 3, 4]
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
    ours, frontal = (
        PILR(variety, nu=np.inf, smoothness=ORDERS, solver=solver).fit(X, y) for solver in ("auto", "frontal")
    )
    assert (ours.report_.route, ours.solver_) == ("sweep", "reduced")
    assert any("modes" in note for note in ours.report_.notes) == CASES[name][-1]
    P = np.vstack([X[:50], X[50:80] * (np.arange(X.shape[1]) > 0)])
    (mean, std), (expected, width) = (model.predict(P, return_std=True) for model in (ours, frontal))
    assert (np.abs(mean - expected) < 0.1 * width).all() and std == pytest.approx(width, rel=0.1)
    assert all(abs(ours.params_[k] - frontal.params_[k]) < 0.1 * frontal.params_std_[k] for k in ours.params_)


def test_the_modes_are_saved(tmp_path):
    variety, X, y = observed("burgers")
    pilr.save(model := PILR(variety, smoothness=ORDERS).fit(X, y), tmp_path / "model")
    loaded = pilr.load(tmp_path / "model")
    assert loaded.predict(X, return_std=True)[1] == pytest.approx(model.predict(X, return_std=True)[1], rel=1e-9)
    assert loaded.params_std_ == pytest.approx(model.params_std_, rel=1e-9)


def test_modes_are_orthonormal_and_complete():
    modes, waves = level_modes(Grid(x=Axis(0, 1, 6, periodic=True), t=TIME, y=Axis(0, 1, 40)), 1)
    assert np.abs(modes.T @ modes - np.eye(6 * 41)).max() < 1e-12 and (np.diff(waves) >= 0).all()


def agree(ours, frontal, X):
    (mean, std), (expected, width) = (model.predict(X, return_std=True) for model in (ours, frontal))
    numbers = [name for name, value in ours.params_.items() if not callable(value)]
    assert ours.report_.route == "sweep"
    assert (np.abs(mean - expected) <= 0.1 * width + 1e-9).all() and std == pytest.approx(width, rel=0.1, abs=1e-9)
    assert all(abs(ours.params_[k] - frontal.params_[k]) < 0.1 * frontal.params_std_[k] for k in numbers)


def square(nodes, steps=6, **options):
    side = Axis(0, 1, nodes, **options)
    return {"t": Axis(0, 1, steps, scheme="midpoint"), "x": side, "y": side}


def decaying(t, x, y=0):
    """It solves u_t = 0.02 (1 + t) (u_xx + u_yy), and has no flux through the sides of the unit square."""
    return np.cos(np.pi * x) * np.exp(-0.02 * np.pi**2 * (t + t**2 / 2))


NO_FLUX = [Condition(f"u_{axis} = 0", **{axis: end}) for axis in "xy" for end in (0, 1)]
UNEVEN = Axis.from_nodes(np.cumsum(np.append(0, np.random.default_rng(0).uniform(0.7, 1.3, 72))) / 70)
SHAPES = {
    "open ends": (Grid(t=TIME, x=LINE), []),
    "a given start and open ends": (Grid(t=Axis(0, 1, 80, scheme="backward"), x=LINE), [Condition("u = 1", t=0)]),
    "uneven nodes": (Grid(t=TIME, x=UNEVEN), [Condition("u_x = 0", x=0)]),
    "no flux": (Grid(**square(13)), NO_FLUX),
    "a mask": (
        Grid(**square(15), mask=lambda x, y: (x < 0.7) | (y < 0.7)),
        [Condition("u = cos(pi*x)*exp(-0.02*pi^2*(t + t^2/2))", on="boundary")],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_boundaries_of_every_kind_are_swept_in_a_few_modes(name):
    grid, conditions = SHAPES[name]
    text = "u_t = 0.02*(1 + t)*" + ("u_xx" if len(grid.axes) == 2 else "(u_xx + u_yy)")
    variety = Variety(Equation(text), grid, conditions=conditions)
    rng = np.random.default_rng(0)
    X = rng.random((150, len(grid.axes))) * [1, 1, 0.6][: len(grid.axes)]
    clean = 1 + X[:, 0] * X[:, 1] ** 8 if "start" in name else decaying(*X.T)
    y = clean + 0.05 * rng.standard_normal(len(X))
    ours, frontal = (
        PILR(variety, nu=np.inf, smoothness=ORDERS, solver=solver).fit(X, y) for solver in ("auto", "frontal")
    )
    assert any("modes" in note for note in ours.report_.notes)
    agree(ours, frontal, X)


@pytest.mark.parametrize("observed_field", [0, 1])
def test_a_stream_function_keeps_its_free_level(observed_field):
    text = ["w_t + 0.02*(psi_y*w_x - psi_x*w_y) = nu*(w_xx + w_yy)", "psi_xx + psi_yy + 40*w = 0"]
    variety = Variety(Equation(text, {"nu": Unknown(0.02)}, ["w", "psi"]), Grid(**square(7, 5, periodic=True)))
    rng = np.random.default_rng(0)
    X = rng.random((200, 3))
    y = np.full((200, 2), np.nan)
    y[:, observed_field] = wave(X[:, 1]) * np.exp(-0.4 * X[:, 0]) + 0.1 * rng.standard_normal(200)
    ours, frontal = (PILR(variety, nu=np.inf, smoothness=2, solver=name).fit(X, y) for name in ("auto", "frontal"))
    agree(ours, frontal, X)


def test_an_unknown_field_is_swept():
    variety, X, y = observed("heat")
    equation = Equation("u_t = c*u_xx", {"c": UnknownField(BSpline("t", (0, 1), 4), 0.03)})
    unknown = Variety(equation, variety.basis)
    fits = [PILR(unknown, nu=np.inf, smoothness=2, solver=name).fit(X, y) for name in ("auto", "frontal")]
    agree(*fits, X)
    t = np.linspace(0, 1, 5)
    assert (np.abs(fits[0].params_["c"](t) - fits[1].params_["c"](t)) < 0.1 * fits[1].params_std_["c"](t)).all()


def reacting(nodes, steps, text="u_t = c*(u_xx + u_yy) + u*(1 - u)"):
    grid = Grid(**square(nodes, steps, periodic=True, accuracy=4))
    known = Variety(Equation("u_t = 0.01*(u_xx + u_yy) + u*(1 - u)"), grid)
    rng = np.random.default_rng(0)
    X = rng.random((300, 3))
    y = known.design(X) @ known.simulate(lambda x, y: 0.4 + 0.3 * wave(x) * wave(y)) + 0.02 * rng.standard_normal(300)
    return Variety(Equation(text, {"c": Unknown(0.02)}), grid), X, y


@pytest.mark.filterwarnings("ignore:'c' ran to 0")
def test_a_contradicted_equation_that_is_too_large_to_relax_says_so(monkeypatch):
    variety, X, y = reacting(12, 6, "u_t = c*(u_xx + u_yy) - u^2")
    monkeypatch.setattr(relaxation, "MOST_VALUES", (100, 100))
    with pytest.warns(pilr.AccuracyWarning, match="contradict the equation.*finite nu"):
        model = PILR(variety.with_params(c=0.01), smoothness=[2, 3, 4]).fit(X, y)
    assert model.nu_ == np.inf and any("finite nu was not tried" in note for note in model.report_.notes)


@pytest.mark.parametrize(
    ("nodes", "options", "what"),
    [(400, {"smoothness": 2}, "The fit"), (100, {"xi": 1.0, "nu": 1.0, "smoothness": 2}, "The sparse factor")],
)
def test_a_fit_that_has_no_room_is_refused_before_its_start(monkeypatch, nodes, options, what):
    variety = Variety(Equation("u_t = u_xx + u_yy - u^3"), Grid(**square(nodes, 50, periodic=True)))
    monkeypatch.setattr(_checks, "free_memory", lambda: 2e9)
    monkeypatch.setattr(fitting, "Starter", None)
    with pytest.raises(MemoryError, match=f"{what} needs about .* GB, and 2 GB is free; use a coarser grid"):
        PILR(variety, **options).fit(np.eye(3), np.ones(3))


def test_a_masked_grid_with_an_array_has_a_coarse_twin_that_reads_the_same_data():
    grid = Grid(**square(40, 20), mask=lambda x, y: (x - 0.5) ** 2 + (y - 0.5) ** 2 < 0.2)
    equation = Equation("u_t = r*u*(1 - u)", {"r": np.linspace(1, 2, 41)[None, :, None]})
    variety = Variety(equation, grid)
    X = np.random.default_rng(0).uniform(0.35, 0.65, (30, 3))
    measurements = measurements_of(variety.system, [Column("u", "u", "gaussian")], read(variety, X, X[:, 1], None))
    stated = Objective(variety.system, measurements, units_of(variety.system, measurements, True))
    twin = coarse_problem(stated, 2)
    coarse = twin.objective.system
    t, x, y = coarse.basis.nodes.T
    estimate = Estimate.of(t + x**3 - y**2, coarse)
    lifted = twin.lifted(estimate)
    t, x, y = grid.nodes.T
    inner = np.hypot(x - 0.5, y - 0.5) < 0.3
    assert coarse.basis.shape == (11, 21, 21) and lifted.w[inner] == pytest.approx((t + x**3 - y**2)[inner])
    assert twin.objective.errors(estimate) == pytest.approx(stated.errors(lifted))
    assert coarse.statement.equation.params["r"].ravel() == pytest.approx(np.linspace(1, 2, 21))


def drifting(text, conditions=(), **options):
    grid = Grid(t=Axis(0, 1, 64, scheme="midpoint"), x=Axis(0, 1, 64, **options))
    rng = np.random.default_rng(0)
    t, x = (X := rng.random((150, 2))).T
    y = np.exp(-t) * wave(x) + 0.5 * t * np.cos(2 * np.pi * x) + 0.05 * rng.standard_normal(150)
    params = {"c": Unknown(0.05)} if "c*" in text else {}
    return Variety(Equation(text, params), grid, conditions=list(conditions)), X, y


@pytest.mark.filterwarnings("ignore:the data contradict")
@pytest.mark.parametrize(
    ("problem", "nu"),
    [
        (lambda: drifting("u_t = 0.02*(1 + t)*u_xx", periodic=True), "auto"),
        (lambda: drifting("u_t = 0.02*(1 + t)*u_xx", [Condition("u = t/2", x=0)]), 1e-4),
        (lambda: drifting("u_t = c*u_xx - 0.2*u^3", periodic=True), 1e-5),
    ],
)
def test_a_relaxed_equation_is_swept_with_smooth_defects(problem, nu):
    variety, X, y = problem()
    ours, frontal = (PILR(variety, nu=nu, smoothness=3, solver=name).fit(X, y) for name in ("auto", "frontal"))
    assert ours.nu_ == pytest.approx(frontal.nu_, rel=0.1) and ours.nu_ < np.inf
    agree(ours, frontal, X)
    assert pickle.loads(pickle.dumps(ours)).predict(X, True)[1] == pytest.approx(ours.predict(X, True)[1], rel=1e-6)


def test_the_last_modes_that_can_be_swept_stand_with_a_warning(monkeypatch):
    variety, X, y = observed("one high mode")
    monkeypatch.setattr(sweep, "MOST_COLUMNS", 30)
    monkeypatch.setattr(truncation, "LARGE_BASIS", 0)
    monkeypatch.setattr(truncation, "MOST_FACTORED", (0, 0))
    with pytest.warns(pilr.AccuracyWarning) as caught:
        PILR(variety, nu=np.inf, smoothness=ORDERS).fit(X, y)
    assert "25 modes of each free level are the most that can be swept" in str(caught[0].message)


@pytest.mark.parametrize("limit", ["SLOW_BASIS", "LARGE_BASIS"])
def test_a_large_fit_keeps_the_modes_that_twice_as_many_do_not_move(monkeypatch, limit):
    variety, X, y = reacting(20, 8)
    settled = PILR(variety, smoothness=ORDERS).fit(X, y)
    monkeypatch.setattr(truncation, limit, 0)
    model = PILR(variety, smoothness=ORDERS).fit(X, y)
    assert model.report_.notes == ["the smoothest 81 modes of each free level give the same fit as twice as many"]
    agree(model, settled, X)
