"""The reduced routes at sizes past the reach of exact arithmetic, against closed forms and the frontal route."""

import numpy as np
import pytest
from reference import error

from pilr import PILR, Axis, Condition, Equation, Grid, Variety, report
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.decompositions import triangle
from pilr.linalg.solver import Solver
from pilr.linalg.streaming import compress_rows


def ring(nodes):
    return Axis(-1, 1, nodes, periodic=True)


def problem(variety, n=70):
    rng = np.random.default_rng(0)
    low, high = np.array(list(variety.basis.domain.values())).T
    A, probes = (variety.design(rng.uniform(low, high, (count, len(low)))) for count in (n, 5))
    return A, probes, rng.standard_normal(A.shape[0]), variety.rhs()


def solved(factor, y, b):
    """The fit, and the name of its route."""
    w, itinerary = factor.traced_solve(y[None], None if b is None else b[None])
    return w[0], itinerary.route.name


PERIODIC = {
    "stiff": ("u_t = u_xx + t", {"t": Axis(0, 1, 12, scheme="midpoint"), "x": ring(151)}),
    "growing": ("u_t = -0.01*u_xx", {"t": Axis(0, 1, 40, scheme="forward"), "x": ring(150)}),
    "wave": ("u_tt = u_xx + u_x", {"x": ring(70), "t": Axis(0, 1, 30, scheme="midpoint")}),
    "torus": ("u_t = u_xx + u_yy + u_x", {"t": Axis(0, 1, 8, scheme="backward"), "x": ring(13), "y": ring(12)}),
}


@pytest.mark.parametrize("name", PERIODIC)
@pytest.mark.parametrize(("order", "xi"), [(0, 1e-3), (2, 1e-4), (4, 1e-8)])
@pytest.mark.parametrize("ratio", [1.0, np.inf])
def test_modes_at_any_smoothness(name, order, xi, ratio):
    variety = Variety(Equation(PERIODIC[name][0]), Grid(**PERIODIC[name][1]))
    A, probes, y, b = problem(variety)
    ours, frontal = (Solver(A, SystemPenalty(variety.system, order), route) for route in ("auto", "frontal"))
    fit, expected = (solver.factor(xi, xi * ratio) for solver in (ours, frontal))
    assert error(fit.solve(y[None], b[None]), expected.solve(y[None], b[None])) < 1e-7
    assert solved(fit, y, b)[1] == ("modal-basis" if ratio == np.inf else "modal-kernel")
    assert error(fit.variances(probes), expected.variances(probes)) < 1e-6
    assert fit.trace() == pytest.approx(expected.trace(), rel=1e-5)
    assert ours.curve(ratio, y, b).score(xi) == pytest.approx(frontal.curve(ratio, y, b).score(xi), rel=1e-5)


@pytest.mark.parametrize("ratio", [1e-2, 1e8, 1e16, 1e24, np.inf])
def test_modes_that_both_grow_and_decay_are_right_at_any_weight(ratio):
    variety = Variety(Equation("u_xx + u_yy = 0"), Grid(x=Axis(-1, 1, 60), y=ring(40)))
    A, _, y, _ = problem(variety)
    fits = (Solver(A, SystemPenalty(variety.system), route).factor(1e-3, 1e-3 * ratio) for route in ("auto", "frontal"))
    assert error(*(fit.solve(y[None], None) for fit in fits)) < 1e-8


WALLS = [Condition("u_x = t", x=-1), Condition("u = 0", x=1)]
LONG = {
    "varying": ("u_t = diff((2 + sin(pi*x))*u_x, x) + t", [], {"t": Axis(0, 1, 101, scheme="backward"), "x": ring(9)}),
    "walls": ("u_t = u_xx + x", WALLS, {"x": Axis(-1, 1, 8), "t": Axis(0, 1, 128, scheme="midpoint")}),
    "open": ("u_t = u_xx + 1", [], {"t": Axis(0, 1, 94, scheme="backward"), "x": Axis(-1, 1, 7)}),
    "dependent corners": (
        "u_tt = u_xx",
        [Condition("u_x = 0", x=-1), Condition("u = 0", x=1), Condition("u_t = 0", t=0)],
        {"t": Axis(0, 1, 150, scheme="midpoint"), "x": Axis(-1, 1, 7)},
    ),
    "strip": ("u_tt + u_xx = 1", [], {"t": Axis(0, 1, 120, accuracy=4), "x": Axis(-1, 1, 6)}),
}


@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize(("order", "xi"), [(0, 1e-3), (2, 1e-4), (3, 1e-6)])
def test_cyclic_reduction_is_right_or_hands_over(name, order, xi):
    text, conditions, axes = LONG[name]
    variety = Variety(Equation(text), Grid(**axes), conditions=conditions)
    A, _, y, b = problem(variety)
    ours, frontal = (Solver(A, SystemPenalty(variety.system, order), route) for route in ("auto", "frontal"))
    for ratio in (1e-3, 1e3, 1e9, 1e15, 1e21, 1e27):
        with report.recording() as account, report.stage("prior"):
            ours.prior(ratio).freedom()
        assert account.stages["prior"].routes == ["cyclic"] or (ratio > 1 and name not in ("varying", "walls"))
        fits = (solver.factor(xi, xi * ratio).solve(y[None], b[None]) for solver in (ours, frontal))
        assert error(*fits) < 1e-7
        assert ours.curve(ratio, y, b).score(xi) == pytest.approx(frontal.curve(ratio, y, b).score(xi), rel=1e-6)


def test_stepping_keeps_its_digits_over_many_levels():
    steps = 2**16  # a power of two makes the stencil exact
    variety = Variety(Equation("u_tt + 4*u = 0"), Grid(t=Axis(0, 1, steps)))
    A, _, y, _ = problem(variety)
    angles = 2 * np.arcsin(1 / steps) * np.arange(steps + 1)
    N = np.column_stack([np.cos(angles), np.sin(angles)])
    fit = Solver(A, SystemPenalty(variety.system)).factor(1e-6, np.inf)
    expected = N @ np.linalg.solve((A @ N).T @ (A @ N) + 1e-6 * N.T @ N, y @ (A @ N))
    w, route = solved(fit, y, None)
    assert error(w, expected) < 1e-10 and route == "stepping"


@pytest.mark.parametrize(
    ("text", "time", "space", "order"),
    [
        ("u_tt = u_xx + t", Axis(0, 1, 4000), ring(5), 2),
        ("u_ttt = u_xx", Axis(0, 1, 510), ring(5), 0),
        ("u_ttt = u_xx", Axis(0, 1, 4000), ring(5), 0),
        ("u_tt = u_xx + 200*u", Axis(0, 1, 5000), ring(10), 0),  # grows a millionfold
        ("u_tt = u_xx", Axis(0, 500, 1000), ring(4), 4),  # at the limit of stability, the finest mode grows linearly
        ("u_tt = u_xx", Axis(0, 30000, 1000, scheme="midpoint"), ring(4), 4),
    ],
)
def test_long_recurrences_are_right_or_hand_over(text, time, space, order):
    variety = Variety(Equation(text), Grid(t=time, x=space))
    A, _, y, b = problem(variety)
    fits = (
        Solver(A, SystemPenalty(variety.system, order), route).factor(1e-5, np.inf) for route in ("auto", "frontal")
    )
    assert error(*(fit.solve(y[None], b[None]) for fit in fits)) < (1e-7 if order < 4 else 1e-4)


def test_conditions_far_lighter_than_the_equation():
    variety = Variety(Equation("u_tt = u_xx"), Grid(t=Axis(0, 1, 4000), x=Axis(-1, 1, 5)), conditions=WALLS)
    A, _, y, b = problem(variety)
    heavy, exact = (Solver(A, SystemPenalty(variety.system)).factor(1e-5, nu) for nu in (1e9, np.inf))
    assert error(heavy.solve(y[None], b[None]), exact.solve(y[None], b[None])) < 1e-7
    assert (solved(heavy, y, b)[1], solved(exact, y, b)[1]) == ("frontal-qr", "stepping")


@pytest.mark.parametrize(("shrinks", "route"), [(0.0, "stepping"), (0.3, "sweep")])
def test_a_mask_is_swept_if_it_moves(shrinks, route):
    line = Axis(-1, 1, 12)
    grid = Grid(
        t=Axis(0, 1, 9, scheme="backward"), x=line, y=line, mask=lambda t, x, y: x**2 + y**2 < 0.9 + shrinks * t
    )
    variety = Variety(Equation("u_t = (2 + x)*u_xx + u_yy"), grid, conditions=Condition("u = t", on="boundary"))
    X = grid.nodes[::7]
    y = np.cos(X).sum(axis=1)
    ours, frontal = (PILR(variety, xi=1e-5, nu=np.inf, smoothness=2, solver=s).fit(X, y) for s in ("auto", "frontal"))
    assert ours.report_.route == route and error(ours.coef_, frontal.coef_) < 1e-8


@pytest.mark.parametrize("shape", [(1, 1), (3, 9), (9, 3), (64, 64), (2001, 57), (700, 450)])
@pytest.mark.parametrize("layout", "CF")
def test_triangle_keeps_the_gram_matrix_at_any_scale(shape, layout, threads):
    rng = np.random.default_rng(0)
    A, scales = rng.standard_normal(shape), 10.0 ** rng.integers(-250, 250, shape[1])
    R = triangle(np.array(A * scales, order=layout)) / scales
    assert R.shape == (min(shape), shape[1]) and not np.tril(R, -1).any()
    assert error(R.T @ R, A.T @ A) < 1e-13


def test_streamed_rows_keep_the_gram_matrix(threads):
    A = np.random.default_rng(0).standard_normal((150_001, 31))
    R = compress_rows(lambda a, b: A[a:b], *A.shape)
    assert error(R.T @ R, A.T @ A) < 1e-13


@pytest.mark.parametrize("text", ["u_t = 0.1*u_xx", "u_tt = 0.3*u_xx - u_t"])
@pytest.mark.parametrize("n", [700, 9000])
def test_many_readings_are_stepped_back_as_the_frontal_route_fits_them(text, n):
    variety = Variety(Equation(text), Grid(t=Axis(0, 1, 300, scheme="midpoint"), x=Axis(0, 1, 7, periodic=True)))
    X = np.random.default_rng(n).random((n, 2))
    y = np.cos(5 * X[:, 0] + 7 * X[:, 1])
    ours, other = (PILR(variety, xi=1e-6, nu=np.inf, solver=solver).fit(X, y) for solver in ("auto", "frontal"))
    assert ours.report_.route == "stepping" and error(ours.coef_, other.coef_) < 1e-9
