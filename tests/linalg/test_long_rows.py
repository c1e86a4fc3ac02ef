"""Rows of the design that are integrals, or like them."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import error, heat_matrix, precise_fit

from pilr import Axis, BSpline, Equation, Grid, Variety, linalg
from pilr.discrete.penalty import SystemPenalty
from pilr.linalg.factors.triangle import Fronts
from pilr.linalg.solver import Solver

VARIETIES = {
    "line": lambda: Variety(Equation("u_tt + 9*u = t"), Grid(t=Axis(0, 1, 115))),
    "spline": lambda: Variety(Equation("u_tt + 9*u = 1"), BSpline("t", (0, 1), 110)),
    "plane": lambda: Variety(
        Equation("u_t = 0.1*u_xx + x"), Grid(t=Axis(0, 1, 13, scheme="backward"), x=Axis(0, 1, 7))
    ),
    "system": lambda: Variety(
        Equation(["u_t = v", "v_t = 1 - 9*u"], fields=["u", "v"]), Grid(t=Axis(0, 1, 55, scheme="midpoint"))
    ),
}


def with_long_rows(variety, rng, points):
    """Values at points, and among them three rows on all, most, and a random half of the coefficients."""
    d = variety.n_coefficients
    long = rng.uniform(0.5, 1.5, (3, d)) / d * [np.ones(d), np.arange(d) > d // 4, rng.permutation(d) % 5 < 3]
    A = sp.vstack([variety.design(rng.random((points, len(variety.basis.axes)))), sp.csr_array(long)], format="csr")
    return A[rng.permutation(A.shape[0])]


@pytest.mark.parametrize("name", VARIETIES)
@pytest.mark.parametrize(("points", "order"), [(0, 0), (6, 2)])
def test_stretched_rows_give_the_same_fit(name, points, order):
    variety, rng = VARIETIES[name](), np.random.default_rng(0)
    A, probes = with_long_rows(variety, rng, points), with_long_rows(variety, rng, 2)
    y, D, b, L = rng.standard_normal(A.shape[0]), variety.matrix(), variety.rhs(), variety.system.smoothness_root(order)
    assert Fronts(A, SystemPenalty(variety.system, order)).stretched
    solver = Solver(A, SystemPenalty(variety.system, order), "frontal")
    for xi, nu in [(1e-4, 1e-6), (1e-9, 1e6), (1e-4, np.inf), (0, 1e-3), (0, np.inf)]:
        w, logdet, variances = precise_fit(A, y, D, xi, nu, b, L, probes)
        fit = solver.factor(xi, nu)
        assert error(fit.solve(y[None], b[None])[0], w) < 1e-7, (xi, nu)
        if xi:
            assert error(fit.variances(probes), variances) < 1e-6, (xi, nu)
            assert order or nu == np.inf or fit.logdet() == pytest.approx(logdet, abs=1e-6)
            expected = logdet - precise_fit(A[:0], y, D, xi, nu, b, L)[1]
            for routes in (solver.routes, [route for route in solver.routes if route.form != "kernel"]):
                curve = Solver(A, solver.problem.penalty, "frontal", routes=routes).curve(nu / xi, y, b)
                assert curve.score(xi).log_ratio == pytest.approx(expected, abs=1e-5), (xi, nu)


@pytest.mark.parametrize("kind", ["whole domain", "along x", "along t"])
def test_integrals_do_not_fill_the_factor(kind):
    variety = Variety(Equation("u_tt + u_xx"), Grid(t=Axis(0, 1, 149), x=Axis(0, 1, 149)))
    ones, some = np.ones((1, 150)), sp.eye_array(150, format="csr")[::5]
    long = {
        "whole domain": sp.csr_array(np.ones((1, 150**2))),
        "along x": sp.kron(some, ones),
        "along t": sp.kron(ones, some),
    }
    points = variety.design(np.random.default_rng(0).random((50, 2)))
    plain, added = (Fronts(A, SystemPenalty(variety.system)) for A in (points, sp.vstack([points, long[kind]])))
    assert added.tree.entries < 2 * plain.tree.entries


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_a_full_row_among_plain_matrices(form):
    D, rng = heat_matrix(3000, 20), np.random.default_rng(0)  # a dense factor would take 29 GB
    Phi = np.vstack([sp.eye_array(60020, format="csr")[rng.integers(0, 60020, 3)].toarray(), np.full(60020, 1 / 60020)])
    y = rng.standard_normal(4)
    w = linalg.solve(form(Phi), y, D, 1e-7, 1e-9)
    assert np.abs(Phi.T @ (Phi @ w - y) / 4 + 1e-7 * w + 1e-9 * D.T @ (D @ w)).max() < 1e-12


@pytest.mark.parametrize(("nu", "reduced"), [(np.inf, "stepping"), (1.0, "modal-kernel")])
def test_reduced_routes_take_integrals_across_a_level_and_refuse_those_along_the_levels(nu, reduced):
    variety = Variety(Equation("u_t = 0.1*u_xx"), Grid(t=Axis(0, 1, 99, scheme="midpoint"), x=Axis(0, 1, 70, True)))
    weights, y = np.cos(np.arange(100) / 9)[None], np.array([[1.0, -2.0]])
    across = sp.csr_array(np.kron(np.eye(100)[[3, 50]], weights[:, :70]))
    along = sp.csr_array(np.kron(weights, np.eye(70)[[3, 50]]))
    for A in (across, along):
        fits = (Solver(A, SystemPenalty(variety.system), family).factor(1e-3, nu) for family in ("auto", "frontal"))
        (w, itinerary), (expected, _) = (fit.traced_solve(y, None) for fit in fits)
        assert error(w, expected) < 1e-8
        if A is across:
            assert itinerary.route.name == reduced
        else:
            assert (
                itinerary.route.name == ("sweep" if nu == np.inf else "frontal-cholesky")
                and itinerary.passed_over[reduced] == "a measurement spans 100 levels"
            )
