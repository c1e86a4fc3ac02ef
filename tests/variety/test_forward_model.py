"""`Variety.forward_model`, against `simulate`, `solve` and differences."""

import pickle

import numpy as np
import pytest
import scipy.optimize

from pilr import Axis, BSpline, Chebyshev, Condition, Equation, Grid, Integral, Unknown, UnknownField, Variety

CLOCK, RING, LINE = Axis(0, 0.3, 12, scheme="midpoint"), Axis(0, 1, 12, periodic=True), Axis(0, 1, 10)
A, ENDS = {"a": Unknown(0.1)}, [Condition("u = 0", x=0), Condition("u = a", x=1)]


def bump(x):
    return 0.5 + np.sin(2 * np.pi * x) / 3


def swirl(x, y):
    return np.sin(2 * np.pi * x) * np.cos(2 * np.pi * y)


#: The variety, what it observes, and its free values.
CASES = {
    "an ODE": (Variety(Equation("u_tt = -a*sin(u)", A), Grid(t=CLOCK)), None, {"u": 1, "u_t": 2}),
    "a ring": (Variety(Equation("u_t + u*u_x = a*u_xx", A), Grid(t=CLOCK, x=RING)), None, bump),
    "time last": (Variety(Equation("u_t = a*u_xx - u^2", A), Grid(x=LINE, t=CLOCK), conditions=ENDS), None, bump),
    "quantities": (
        Variety(Equation("u_t = a*u_xx - u^3", A), Grid(t=CLOCK, x=RING)),
        {"flux": "-a*u*u_x", "mass": Integral("u", "x"), "u": "u"},
        bump,
    ),
    "open ends": (
        Variety(Equation("u_t + u*u_x = a*u_xx", A), Grid(t=CLOCK, x=LINE)),
        None,
        {"u": bump, "u on the boundary": lambda t, x: 0.5 + t * x},
    ),
    "a function": (
        Variety(
            Equation("u_t = diff(k*u_x, x)", {"k": UnknownField(BSpline("x", (0, 1), 5), 0.1)} | A),
            Grid(t=CLOCK, x=LINE),
            conditions=ENDS,
        ),
        "k*u_x",
        bump,
    ),
    "steady": (Variety(Equation("u_xx = exp(u)", A), Grid(x=LINE), conditions=ENDS), None, None),
    "steady and open": (Variety(Equation("u_xx + u_yy = a*u^2", A), Grid(x=LINE, y=LINE)), None, lambda x, y: x * y),
    "a stream function": (
        Variety(
            Equation(["w_t + p_y*w_x - p_x*w_y = a*(w_xx + w_yy)", "p_xx + p_yy + w = 0"], A, ["w", "p"]),
            Grid(t=CLOCK, x=RING, y=RING),
        ),
        None,
        swirl,
    ),
}
each_case = pytest.mark.parametrize("name", CASES)


def made(name):
    variety, observe, initial = CASES[name]
    X = np.random.default_rng(0).uniform(
        *np.transpose(list(variety.basis.domain.values())), (7, len(variety.basis.axes))
    )
    f = variety.forward_model(X, observe)
    return variety, X, f, f.pack({"a": 0.2}, initial)


@each_case
def test_the_tangent_is_the_derivative_and_the_adjoint_is_its_transpose(name):
    _, _, f, x = made(name)
    rng, J = np.random.default_rng(1), f.jacobian(x)
    moves, cotangents = rng.normal(size=(len(x), 6)), rng.normal(size=(f.shape[0], 6))
    differences = (f(x + 1e-5 * moves[:, 0]) - f(x - 1e-5 * moves[:, 0])) / 2e-5
    assert J @ moves[:, 0] == pytest.approx(differences, abs=1e-5 * np.abs(differences).max())
    assert cotangents.T @ (J @ moves) == pytest.approx((J.T @ cotangents).T @ moves, abs=1e-8 * np.abs(J @ moves).max())
    assert J.T @ cotangents[:, 0] == pytest.approx((J.T @ cotangents)[:, 0], abs=1e-8 * np.abs(J.T @ cotangents).max())


@each_case
def test_the_solution_solves_the_equation_and_unpack_undoes_pack(name):
    variety, X, f, x = made(name)
    params, initial = f.unpack(x)
    assert (f.pack(params, initial) == x).all() and params["a"] == 0.2
    w, known = f.solution(x), variety.with_params(**params)
    assert np.abs(known.residual(w)).max() < 1e-8
    if "open" not in name:
        assert w == pytest.approx(known.solve() if name == "steady" else known.simulate(CASES[name][2]), abs=1e-9)
    if CASES[name][1] is None:
        assert f(x) == pytest.approx((variety.design(X) @ w).reshape(-1, 7).T.ravel(), abs=1e-12)
    assert (pickle.loads(pickle.dumps(f))(x) == f(x)).all()


def test_an_open_boundary_takes_the_values_that_it_is_given():
    variety, _, f, x = made("open ends")
    u = variety.unpack(f.solution(x))["u"]
    assert u[:, -1] == pytest.approx(0.5 + CLOCK.nodes) and u[0] == pytest.approx(bump(LINE.nodes))


def test_a_function_is_packed_from_a_callable_a_number_or_its_coefficients():
    _, _, f, _ = made("a function")
    k = f.unpack(f.pack({"k": lambda x: 1 + x**2}, bump))[0]["k"]
    assert k(LINE.nodes) == pytest.approx(1 + LINE.nodes**2)
    assert f.pack({"k": 2}, bump) == pytest.approx(f.pack({"k": [2] * 5}, bump))


def test_scipy_recovers_the_unknown_and_the_initial_values():
    variety = CASES["a ring"][0]
    f = variety.forward_model(variety.basis.nodes)
    y = variety.with_params(a=0.05).simulate(bump)
    found = scipy.optimize.least_squares(lambda x: f(x) - y, f.pack({}, 0.5 + y[:12] / 2), f.jacobian, gtol=1e-12)
    params, initial = f.unpack(found.x)
    assert params["a"] == pytest.approx(0.05, 1e-5) and initial["u"] == pytest.approx(y[:12], abs=1e-6)


def test_bad_input_names_its_cause():
    _, _, f, x = made("open ends")
    growth = Variety(Equation("u_t = u^2"), Grid(t=CLOCK)).forward_model([0.3])
    for words, call in [
        ("'u on the boundary' is free, and missing", lambda: f.pack({}, bump)),
        ("a key of params must be one of 'a'", lambda: f.pack({"b": 1})),
        ("has shape \\(3,\\)", lambda: f.pack({}, {"u": 0, "u on the boundary": np.ones(3)})),
        ("as pack gives it", lambda: f(x[1:])),
        ("no values free", lambda: made("steady")[2].pack({}, 1)),
        ("blows up at t = ", lambda: growth([100])),
        ("no forward model", lambda: Variety(Equation("u_t = u"), Chebyshev("t", (0, 1), 5)).forward_model([0])),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
