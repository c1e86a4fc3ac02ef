"""Every route against normal equations in 150 digits."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from reference import dense, error, heat_matrix, precise_fit

from pilr import (
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Fourier,
    Grid,
    InconsistentError,
    Variety,
)
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg import factor, solve
from pilr.linalg.route import Need, Stranded, Task, plan
from pilr.linalg.routes import ROUTES
from pilr.linalg.solver import Solver

RING = Axis(-1, 1, 6, periodic=True)
WALLS = [Condition("u = t", x=0), Condition("u_x = 1", x=1)]
VARIETIES = {
    "explicit": lambda: Variety(
        Equation("u_t = u_xx + sin(3*t + x)"), Grid(t=Axis(0, 1, 20, scheme="forward"), x=RING)
    ),
    "advection, time last": lambda: Variety(
        Equation("u_t + u_x = 0"), Grid(x=RING, t=Axis(0, 1, 16, scheme="midpoint"))
    ),
    "wave": lambda: Variety(
        Equation("u_tt = u_xx + t"),
        Grid(t=Axis(0, 1, 15, scheme="forward"), x=RING),
        conditions=Condition("u_t = 1", t=0),
    ),
    "walls": lambda: Variety(
        Equation("u_t = (1 + x)*u_xx"), Grid(t=Axis(0, 1, 15, scheme="backward"), x=Axis(0, 1, 6)), conditions=WALLS
    ),
    "varying": lambda: Variety(
        Equation("u_t = (1 + t)*u_xx + sin(t + x)*u_x + 1"),
        Grid(t=Axis.from_nodes(np.linspace(0, 1, 12) ** 2, scheme="backward", accuracy=2), x=RING),
    ),
    "open": lambda: Variety(Equation("u_t = u_xx"), Grid(t=Axis(0, 1, 15, scheme="backward"), x=Axis(0, 1, 6))),
    "torus": lambda: Variety(
        Equation("u_t = 0.1*(u_xx + u_yy) + u_y"),
        Grid(t=Axis(0, 1, 5, scheme="backward"), x=Axis(0, 1, 4, True), y=Axis(0, 1, 5, True)),
    ),
    "system": lambda: Variety(
        Equation(["u_t = v", "v_t = 1 - 9*u"], fields=["u", "v"]), Grid(t=Axis(0, 2, 50, scheme="midpoint"))
    ),
    "acoustics": lambda: Variety(
        Equation(["u_t + v_x = t", "v_t + 4*u_x = 0"], fields=["u", "v"]),
        Grid(t=Axis(0, 1, 9, scheme="midpoint"), x=Axis(0, 1, 5, True)),
    ),
    "wide": lambda: Variety(
        Equation("u_tt = u_xx + x"),
        Grid(t=Axis(0, 1, 4, scheme="midpoint"), x=Axis(0, 1, 9, True), interpolation="cubic"),
    ),
    "box": lambda: Variety(
        Equation("u_t = u_xx + u_yy"),
        Grid(x=Axis(0, 1, 3), t=Axis(0, 1, 5, scheme="backward"), y=Axis(0, 1, 4)),
        conditions=Condition("u = t + x", on="boundary"),
    ),
    "plate": lambda: Variety(
        Equation("u_xx + u_yy + 9*u_y = x"),
        Grid(x=Axis(0, 1, 7), y=Axis(0, 1, 9, True)),
        conditions=[Condition("u = sin(y)", x=0), Condition("u_x + u = 1", x=1)],
    ),
    "beam": lambda: Variety(
        Equation("u_xx = exp(x)"), BSpline("x", (0, 1), 60), conditions=[Condition("u", x=0), Condition("u_x", x=1)]
    ),
    "growing": lambda: Variety(Equation("u_tt = 900*u"), Grid(t=Axis(0, 1, 90, scheme="forward"))),
    "spline": lambda: Variety(Equation("u_tt + 9*u = 1"), BSpline("t", (0, 2), 60)),
    # The last function and all its terms vanish at the default points, but for rounding.
    "chebyshev product": lambda: Variety(
        Equation("u_t + u_x = t"), Chebyshev("t", (0, 1), 5) * Chebyshev("x", (0, 1), 6)
    ),
    "chebyshev": lambda: Variety(Equation("u_tt + 9*u = t"), Chebyshev("t", (0, 2), 20)),
}


def spread_error(found, expected):
    """Where the constraints leave no freedom, the reference has variances of about 1e-70."""
    return error(found + 1e-40, expected + 1e-40)


@pytest.mark.parametrize("name", VARIETIES)
@pytest.mark.parametrize("order", [0, 3])
def test_routes_agree_with_high_precision(name, order):
    variety, rng = VARIETIES[name](), np.random.default_rng(0)
    low, high = np.array(list(variety.basis.domain.values())).T
    A, probes = (variety.design(rng.uniform(low, high, (n, len(low)))) for n in (15, 4))
    y, b, xi = rng.standard_normal(A.shape[0]), variety.rhs(), 1e-4 if order == 0 else 1e-7
    L = variety.system.smoothness_root(order)
    for nu in (0, 1e-3, 1e8, np.inf):
        w, logdet, variances = precise_fit(A, y, variety.matrix(), xi, nu, b, L, probes)
        mean, prior_logdet, _ = precise_fit(A[:0], y, variety.matrix(), xi, nu, b, L)
        misfit = y - A @ mean
        for route in ("auto", "dense", "frontal"):
            solver = Solver(A, SystemPenalty(variety.system, order), route)
            fit = solver.factor(xi, nu)
            assert error(fit.solve(y[None], b[None])[0], w) < 1e-8, (route, nu)
            assert spread_error(fit.variances(probes), variances) < 1e-6, (route, nu)
            score = solver.curve(nu / xi, y, b).score(xi)
            assert score.log_ratio == pytest.approx(logdet - prior_logdet, abs=1e-5), (route, nu)
            assert score.energy == pytest.approx(misfit @ (y - A @ w), rel=1e-6), (route, nu)


#: For each route, some problems that it must take on its own: (variety, nu, and xi if it is not the usual one).
ALONE = {
    "stepping": [(name, np.inf) for name in ("explicit", "wave", "walls", "system", "box")] + [("explicit", np.inf, 0)],
    "modal-basis": [(name, np.inf) for name in ("explicit", "advection, time last", "torus", "wide")],
    "modal-kernel": [("explicit", np.inf), ("torus", 1e-3), ("wave", 1e8), ("acoustics", 1e-3), ("wide", 0)],
    "sweep": [
        (name, np.inf) for name in ("explicit", "wave", "walls", "system", "box", "torus", "acoustics", "varying")
    ]
    + [("explicit", np.inf, 0), ("advection, time last", np.inf)],
    "cyclic": [("explicit", 1e8), ("walls", 1e-3), ("system", 1e-3), ("open", 0)],
    "dense-cholesky": [("spline", 1e-3), ("open", 0)],
    "dense-svd": [("chebyshev", 1e8), ("chebyshev product", np.inf), ("walls", 1e-3), ("chebyshev", np.inf, 0)],
    "dense-qr": [("chebyshev", 1e8), ("chebyshev product", np.inf), ("chebyshev", 1e-3, 0)],
    "frontal-lu": [("plate", np.inf), ("beam", np.inf), ("plate", np.inf, 0)],
    "frontal-kernel": [("open", np.inf), ("spline", 1e-3)],
    "frontal-cholesky": [("box", 1e-6), ("open", 0)],
    "frontal-qr": [("open", np.inf), ("growing", np.inf), ("box", 1e8), ("spline", 0)],
    "frontal-least-norm": [("open", np.inf, 0), ("walls", 1e-3, 0), ("explicit", np.inf, 0)],
}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
@pytest.mark.parametrize("order", [0, 2])
def test_each_route_alone_agrees_with_high_precision(route, order):
    for name, nu, xi in ((*case, 1e-4)[:3] for case in ALONE[route.name]):
        variety, rng = VARIETIES[name](), np.random.default_rng(1)
        low, high = np.array(list(variety.basis.domain.values())).T
        A = variety.design(rng.uniform(low, high, (12, len(low))))
        y, D, b, L = (
            rng.standard_normal(A.shape[0]),
            variety.matrix(),
            variety.rhs(),
            variety.system.smoothness_root(order),
        )
        w, logdet, variances = precise_fit(A, y, D, xi, nu, b, L, A)
        solver = Solver(A, SystemPenalty(variety.system, order), route.family, routes=[route])
        fit = solver.factor(xi, nu)
        if Task.FIT in route.tasks:
            assert error(fit.solve(y[None], b[None])[0], w) < 1e-8, name
            assert fit.trace() == pytest.approx(variances.sum(), rel=1e-6), name
        if Task.SPREAD in route.tasks:
            assert spread_error(fit.variances(A), variances) < (1e-6 if xi else 1e-5), (
                name
            )  # 1e-24 stands in for xi = 0
            assert order or not xi or nu == np.inf or fit.logdet() == pytest.approx(logdet, abs=1e-6), name
        if not xi:
            continue
        mean, prior_logdet, prior_variances = precise_fit(A[:0], y, D, xi, nu, b, L, A)
        if Task.PRIOR in route.tasks:
            prior = solver.prior(nu / xi)
            assert np.abs(prior.mean(b[None])[0] - mean).max() < 1e-8 * np.abs(w).max(), name
            assert spread_error(np.diag(A @ prior.inverse(dense(A)).T) / xi, prior_variances) < 1e-7, name
        if Task.SCORES in route.tasks:
            score = solver.curve(nu / xi, y - A @ mean, None).score(xi)
            assert score == pytest.approx(((y - A @ mean) @ (y - A @ w), logdet - prior_logdet), rel=1e-6), name


def test_routes_have_their_own_names_and_give_a_cost_or_a_reason(monkeypatch):
    assert len({route.name for route in ROUTES}) == len(ROUTES) == len(ALONE)
    monkeypatch.delattr("pilr._native.Tree")  # a plan orders and factors nothing
    for make, task, xi, nu in itertools.product(VARIETIES.values(), Task, (0, 1e-3), (0, 1, np.inf)):
        variety = make()
        problem = Solver(
            variety.design(np.full((1, len(variety.basis.axes)), 0.4)), SystemPenalty(variety.system)
        ).problem
        suited, reasons = plan(ROUTES, problem, Need(task, xi if task in (Task.FIT, Task.SPREAD) else 1, nu))
        assert suited and all(reasons.values()) and not problem.shared and not problem.priors(nu)
        assert {route.name for route in suited} | set(reasons) == {r.name for r in ROUTES if task in r.tasks}


@pytest.mark.parametrize("name", ["explicit", "walls", "open", "growing", "spline", "large chebyshev"])
def test_the_route_does_not_depend_on_earlier_calls(name):
    def solver():
        large = Variety(Equation("u_t = u_x"), Chebyshev("t", (0, 1), 8) * Chebyshev("x", (0, 1), 8))
        variety = VARIETIES.get(name, lambda: large)()
        A = variety.design(np.random.default_rng(0).random((12, len(variety.basis.axes))))
        return Solver(A, SystemPenalty(variety.system))

    y, used = np.cos(np.arange(12.0))[None], solver()
    weights = list(itertools.product((1e-3, 1e-18, 0), (0, 1e-3, 1e12, np.inf)))
    for xi, nu in weights + weights[::-1]:
        kept = used.factor(xi, nu)
        if xi:
            used.curve(nu / xi, y[0], None).score(xi)
        with warnings.catch_warnings(action="ignore"):
            kept.variances(used.problem.design)
            (w, itinerary), (fresh_w, fresh) = (f.traced_solve(y, None) for f in (kept, solver().factor(xi, nu)))
        assert itinerary == fresh and np.array_equal(w, fresh_w), (xi, nu)


def test_a_route_that_fails_hands_over_with_its_reason():
    variety = VARIETIES["growing"]()
    solver = Solver(variety.design([0.4]), SystemPenalty(variety.system))
    _, itinerary = solver.factor(1e-3, np.inf).traced_solve(np.ones((1, 1)), None)
    assert itinerary.route.name == "frontal-qr" and "grow" in itinerary.passed_over["stepping"]
    solver.routes = ROUTES[:1]
    with pytest.raises(Stranded, match="stepping: solutions grow"):
        solver.factor(1e-3, np.inf).solve(np.ones((1, 1)), None)


@pytest.mark.parametrize(
    ("name", "order", "xi", "nu"),
    [
        ("chebyshev", 0, 1e-30, 1e-3),
        ("chebyshev", 0, 0, 1e30),
        ("chebyshev", 6, 0, 0),
        ("chebyshev", 8, 0, 1e12),
        ("chebyshev product", 4, 1e-26, 1e-3),
        ("chebyshev product", 4, 0, np.inf),
        ("explicit", 8, 1e-30, np.inf),
        ("explicit", 4, 0, np.inf),
        ("open", 4, 0, np.inf),
    ],
)
@pytest.mark.parametrize("n", [5, 22])
def test_a_vanishing_xi_hides_nothing_that_the_data_see(name, order, xi, nu, n):
    variety, rng = VARIETIES[name](), np.random.default_rng(0)
    low, high = np.array(list(variety.basis.domain.values())).T
    X = rng.uniform(low, high, (n, len(low)))
    A, y, b = variety.design(X if xi else X[np.r_[1, 1:n]]), rng.standard_normal(n), variety.rhs()
    L = variety.system.smoothness_root(order)
    w, _, variances = precise_fit(A, y, variety.matrix(), xi or 1e-65, nu, b, L, A)
    for route in ("auto", "dense", "frontal"):
        fit = Solver(A, SystemPenalty(variety.system, order), route).factor(xi, nu)
        assert error(fit.solve(y[None], b[None])[0], w) < 1e-6, route
        assert fit.trace() == pytest.approx(variances.sum(), abs=1e-3), route


@pytest.mark.parametrize("name", ["open", "explicit", "chebyshev product"])
def test_an_xi_that_is_lost_beside_contradicting_duplicates_is_reported(name):
    variety, rng = VARIETIES[name](), np.random.default_rng(0)
    A, y = variety.design(rng.random((4, 2))[[0, 1, 2, 3, 0]]), rng.standard_normal((1, 5))
    fit = Solver(A, SystemPenalty(variety.system, 2)).factor(1e-40, np.inf)
    with pytest.warns(AccuracyWarning, match="xi is lost in rounding"):
        (w,) = fit.solve(y, None)
    with pytest.warns(AccuracyWarning, match="xi is lost in rounding"):
        trace = fit.trace()
    if name != "open":  # the SVD's answer stands
        expected = precise_fit(A, y[0], variety.matrix(), 1e-40, np.inf, None, variety.system.smoothness_root(2))[0]
        assert error(w, expected) < 1e-8 and trace == pytest.approx(4)


def test_the_last_resort_does_not_take_rounding_for_constraints():
    basis = Fourier("t", (0, 1), 12) * Fourier("x", (0, 1), 12)
    variety, rng = Variety(Equation("u_t + u_x = 0"), basis), np.random.default_rng(0)
    X, y = rng.random((90, 2)), rng.standard_normal(90)
    A, waves = variety.design(X), np.exp(2j * np.pi * np.outer(X[:, 1] - X[:, 0], np.arange(-12, 13)))
    (w,) = Solver(A, SystemPenalty(variety.system, 8)).factor(0, np.inf).solve(y[None], None)
    assert error(A @ w, (waves @ np.linalg.lstsq(waves, y)[0]).real) < 1e-9


@pytest.mark.parametrize(
    ("name", "nu", "route"),
    [
        ("explicit", np.inf, "reduced"),
        ("explicit", 1.0, "reduced"),
        ("torus", 1.0, "reduced"),
        ("advection, time last", 1.0, "reduced"),
        ("wave", np.inf, "reduced"),
        ("wave", 1.0, "reduced"),
        ("walls", np.inf, "reduced"),
        ("system", np.inf, "reduced"),
        ("acoustics", 1.0, "reduced"),
        ("wide", np.inf, "reduced"),
        ("box", np.inf, "reduced"),
        ("walls", 1.0, "reduced"),
        ("box", 1.0, "frontal"),
        ("open", np.inf, "reduced"),
        ("growing", np.inf, "frontal"),
        ("chebyshev", 1.0, "dense"),
    ],
)
def test_structure_decides_the_route(name, nu, route):
    variety = VARIETIES[name]()
    A = variety.design(np.full((1, len(variety.basis.axes)), 0.4))
    fit = Solver(A, SystemPenalty(variety.system)).factor(1e-3, nu)
    assert fit.traced_solve(np.ones((1, A.shape[0])), None)[1].route.family == route


def test_scores_by_factorisation_match_the_dual_form(monkeypatch):
    variety, rng = VARIETIES["open"](), np.random.default_rng(0)
    A, y = variety.design(rng.random((30, 2))), rng.standard_normal(30)
    for ratio in (1.0, np.inf):
        dual = Solver(A, SystemPenalty(variety.system, 2)).curve(ratio, y, None).score(1e-3)
        with monkeypatch.context() as patch:
            patch.setattr("pilr.linalg.routes.frontal.KERNEL_ROWS", 0)
            assert Solver(A, SystemPenalty(variety.system, 2)).curve(ratio, y, None).score(1e-3) == pytest.approx(
                dual, rel=1e-8
            )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_plain_matrices_with_dependent_rows_and_duplicate_points(seed, form):
    rng = np.random.default_rng(seed)
    size, n, count = rng.integers(30, 90), rng.integers(3, 60), rng.integers(1, 28)
    banded = sum(np.eye(size, k=k) * rng.integers(-3, 4, size) for k in range(3))
    D = banded[rng.integers(0, size, count * 3)]
    Phi, y, rhs = (np.eye(size)[rng.integers(0, size, n)], rng.standard_normal(n), D @ rng.integers(-4, 5, size))
    T = np.eye(len(D)) * 2 + 0.5 * (np.eye(len(D), k=1) + np.eye(len(D), k=-1))
    for xi, nu in [(1e-3, 0), (1e-3, 1), (1e-6, 1e12), (1e-3, np.inf), (0, 0), (0, 1), (0, np.inf)]:
        w, logdet, _ = precise_fit(Phi, y, D, xi * n, nu * n, rhs)
        fit = factor(form(Phi), form(D), xi, nu)
        assert error(fit.solve(y, rhs), w) < 1e-8, (xi, nu)
        if xi and nu < np.inf:
            assert fit.logdet == pytest.approx(logdet - size * np.log(n), abs=1e-6)
    expected = np.linalg.solve(Phi.T @ Phi / n + 0.1 * np.eye(size) + D.T @ T @ D, Phi.T @ y / n + D.T @ T @ rhs)
    assert error(solve(form(Phi), y, form(D), 0.1, 1, form(T), rhs), expected) < 1e-10


def test_large_nu_tends_to_the_exact_fit(threads):
    D, rng = heat_matrix(400, 20), np.random.default_rng(0)
    step = -D[:20, :20].toarray() / 400
    N = np.linalg.qr(np.vstack([np.linalg.matrix_power(step, k) for k in range(401)]))[0]
    Phi, y = sp.eye_array(8020, format="csr")[rng.integers(0, 8020, 200)], 0.1 * rng.standard_normal(200)
    y += Phi @ N @ N[:20].T @ (400 + 100 * np.cos(np.arange(20) * np.pi / 10))
    reduced = (Phi @ N).T @ (Phi @ N) / 200 + 1e-6 * np.eye(20)
    exact, first = N @ np.linalg.solve(reduced, (Phi @ N).T @ y / 200), factor(Phi, D, 1, 1)
    for nu in (1e6, 1e12, np.inf):
        assert error(first.with_weights(1e-6, nu).solve(y), exact) < 1e-8
    assert first.with_weights(1e-6, np.inf).logdet == pytest.approx(np.linalg.slogdet(reduced)[1], abs=1e-7)


@pytest.mark.parametrize(
    ("text", "steps", "nodes"), [("u_t = u_xx", 20, 120), ("u_tt = u_xx", 200, 21), ("u_t = 0.01*u_xx", 300, 30)]
)
def test_delayed_pivots_keep_the_accuracy_of_stepping(text, steps, nodes, threads):
    grid = Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=Axis(-1, 1, nodes, periodic=True))
    variety, rng = Variety(Equation(text), grid), np.random.default_rng(0)
    A, y = variety.design(rng.random((60, 2))), rng.standard_normal((1, 60))
    found = [Solver(A, SystemPenalty(variety.system), route).factor(1e-5, np.inf) for route in ("frontal", "reduced")]
    assert error(*(fit.solve(y, None) for fit in found)) < 1e-9
    assert [fit.traced_solve(y, None)[1].route.family for fit in found] == ["frontal", "reduced"]


@pytest.mark.parametrize("nu", [1e6, np.inf])
def test_free_boundaries_whose_columns_are_merged(nu):
    variety = Variety(Equation("u_t = u_xx + x"), Grid(t=Axis(0, 1, 120, scheme="backward"), x=Axis(0, 1, 6)))
    rng, b = np.random.default_rng(0), variety.rhs()
    A, probes, y = variety.design(rng.random((40, 2))), variety.design(rng.random((9, 2))), rng.standard_normal(40)
    solvers = [Solver(A, SystemPenalty(variety.system, 1), route) for route in ("frontal", "dense")]
    fits = [solver.factor(1e-4, nu) for solver in solvers]
    assert error(*(fit.solve(y[None], b[None]) for fit in fits)) < 1e-8
    assert error(*(fit.variances(probes) for fit in fits)) < 1e-7
    assert error(*(solver.prior(nu / 1e-4).inverse(probes.toarray()) for solver in solvers)) < 1e-7
    assert error(*(np.array(solver.curve(nu / 1e-4, y, b).score(1e-4)) for solver in solvers)) < 1e-7


@pytest.mark.parametrize("order", [0, 2])
def test_dense_columns_of_very_different_sizes(order):
    variety = Variety(Equation("u_tt + u_xxxx + u"), Chebyshev("t", (0, 1e4), 5) * Chebyshev("x", (0, 1e-3), 7))
    rng = np.random.default_rng(0)
    A, y = variety.design(rng.random((20, 2)) * (1e4, 1e-3)), rng.standard_normal(20)
    expected = precise_fit(A, y, variety.matrix(), 1e-4, 1.0, None, variety.system.smoothness_root(order))[0]
    assert (
        error(Solver(A, SystemPenalty(variety.system, order)).factor(1e-4, 1.0).solve(y[None], None)[0], expected)
        < 1e-6
    )


def test_dense_cholesky_is_verified():
    rng = np.random.default_rng(0)
    Phi, D, y = rng.standard_normal((80, 260)), rng.standard_normal((200, 260)), rng.standard_normal((80, 3))
    for nu in (1.0, 1e8, 1e14):
        stacked = np.vstack([np.sqrt(nu) * D, Phi / np.sqrt(80), 0.01 * np.eye(260)])
        Q, R = np.linalg.qr(stacked)
        assert error(solve(Phi, y, D, 1e-4, nu), np.linalg.solve(R, Q[200:280].T @ y / np.sqrt(80))) < 1e-9


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_many_sides_and_inconsistency(form):
    rng, D = np.random.default_rng(0), heat_matrix(10, 5).toarray()
    fit = factor(form(np.eye(55)[::3]), form(np.vstack([D, D[:1]])), 1e-3, np.inf)
    y, rhs = rng.standard_normal((19, 3)), np.vstack([D, D[:1]]) @ rng.standard_normal((55, 3))
    assert error(fit.solve(y, rhs), np.column_stack([fit.solve(y[:, k], rhs[:, k]) for k in range(3)])) < 1e-12
    rhs[-1, 1] += 1
    with pytest.raises(InconsistentError, match="finite nu"):
        fit.solve(y, rhs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": np.ones(4)}, "one row for each"),
        ({"xi": -1}, "xi"),
        ({"nu": np.nan}, "nu"),
        ({"D": np.ones((1, 2))}, "same columns"),
        ({"T": -np.eye(1)}, "semidefinite"),
        ({"T": np.eye(2)}, "square"),
        ({"rhs": [1, 2]}, "rhs has shape"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        solve(**({"Phi": np.eye(3), "y": np.ones(3), "D": np.ones((1, 3)), "xi": 1, "nu": 1} | change))
