"""Parameters that are functions of the state, against the same equations written out in text."""

import pickle

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.interpolate import interp1d

import pilr
from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Indicator, Unknown, UnknownField, Variety
from pilr.discrete.inputs import slopes
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.terms.observed import term_of
from pilr.linalg.matrices import dense

BASES = {
    "periodic": lambda: Grid(t=Axis(0, 1, 5, scheme="midpoint"), x=Axis(0, 1, 9, periodic=True)),
    "fourth order": lambda: Grid(t=Axis(0, 1, 4, scheme="backward"), x=Axis(0, 1, 12, accuracy=4)),
    "upwind": lambda: Grid(t=Axis(0, 1, 4, scheme="backward"), x=Axis(0, 1, 9, scheme="backward")),
    "chebyshev": lambda: Chebyshev("t", (0, 1), 3) * Chebyshev("x", (0, 1), 5),
    "spline": lambda: BSpline("t", (0, 1), 4) * BSpline("x", (0, 1), 6),
}
TEXTS = ["u_t = diff(D*u_x, x) + D*u", "u_t + diff(D, x) = D_xx"]
WRITTEN = "((1 + u^2)*(2 + x))"


def expansion(basis, function):
    """The function, which must lie in the basis."""
    X = np.random.default_rng(0).uniform(*np.transpose(list(basis.domain.values())), (200, len(basis.axes)))
    return Expansion(basis, np.linalg.lstsq(dense(basis(X)), function(*X.T), rcond=None)[0])


def law(u, x):
    return (1 + u**2) * (2 + x)


def assert_close(found, wanted, tolerance):
    np.testing.assert_allclose(dense(found), dense(wanted), rtol=0, atol=tolerance * np.abs(dense(wanted)).max())


def differenced(function, at, step=1e-6):
    return np.column_stack([(function(at + step * e) - function(at - step * e)) / (2 * step) for e in np.eye(len(at))])


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("text", TEXTS)
def test_rows_are_those_of_the_text(basis, text):
    def system(text, condition, params):
        return Variety(Equation(text, params), BASES[basis](), conditions=[Condition(condition, t=0)]).system

    written = text.replace("D_xx", "@").replace("D", WRITTEN)
    written = written.replace("@", "(2*(u_x^2 + u*u_xx)*(2 + x) + 4*u*u_x)")
    wanted = system(written, f"u_x = {WRITTEN}", {})
    w = np.random.default_rng(0).uniform(-0.3, 0.3, wanted.width)
    for D in (law, expansion(BSpline("u", (-5, 5), 6) * Chebyshev("x", (0, 1), 2), law)):
        found = system(text, "u_x = D", {"D": D})
        assert_close(found.residual(w), wanted.residual(w), 1e-8)
        assert_close(found.jacobian(w), wanted.jacobian(w), 1e-6)


@pytest.mark.parametrize("basis", ["periodic", "chebyshev"])
@pytest.mark.parametrize(
    "over", [BSpline("u", (-0.2, 0.3), 5), Chebyshev("v", (0, 0.2), 3) * Chebyshev("u", (-1, 0), 4)]
)
def test_slopes_within_and_beyond_the_domain(basis, over):
    params = {"k": Unknown(0.5), "D": UnknownField(over, start=1)}
    equation = Equation(["u_t = diff(D*u_x, x)", "v_t = k*D^2*v_x"], params, fields=["u", "v"])
    system = Variety(equation, BASES[basis]()).system
    rng = np.random.default_rng(1)
    w = rng.uniform(-0.4, 0.4, system.width)
    theta = rng.uniform(0.5, 1.5, system.unknowns.size)
    observed = term_of(system, pilr.Integral("D*v_x", over="x"), {"t": rng.random(4), "x": rng.random(4)})
    for term in [*system.terms, observed]:
        moved = term.at(system.unknowns, theta)
        assert_close(moved.jacobian(w), differenced(moved.value, w), 1e-6)
        in_theta = differenced(lambda theta, term=term: term.at(system.unknowns, theta).value(w), theta)
        assert_close(moved.sensitivity(system.unknowns, w), in_theta, 1e-6)


@pytest.mark.parametrize(
    ("function", "slope", "at"),
    [
        (lambda u: 1 + u, np.ones_like, [0, 1e-20, -1e-9, 1e9]),
        (np.log, np.reciprocal, [1e-12, 1, 1e12]),
        (lambda u: u / (1e-7 + u), lambda u: 1e-7 / (1e-7 + u) ** 2, [1e-9, 1e-7, 1e-3]),
        (lambda u: np.tanh(u - 273), lambda u: np.cosh(u - 273) ** -2, [272, 273.1]),
        (lambda u: u + np.sqrt(u) ** 5, lambda u: 1 + 2.5 * u**1.5, [0, 1e-3]),
        (interp1d([1, 2, 3], [5, 5, 6]), lambda u: 1.0 * (u > 2), [1.5, 2.001]),
    ],
)
def test_differences_find_their_own_step(function, slope, at):
    at = np.array(at, float)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(slopes.derivative(lambda x: function(x[0]), [at], [1]), slope(at), rtol=1e-7)


def test_simulate_solve_and_dimension():
    def answers(factor, params):
        grid = Grid(t=Axis(0, 1, 8, scheme="midpoint"), x=Axis(0, 1, 12, periodic=True))
        stepped = Variety(Equation(f"u_t = diff(0.02*{factor}*u_x, x)", params), grid)
        ends = [Condition("u = 0", x=0), Condition(f"{factor}*u_x = 1", x=1)]
        steady = Equation(f"diff({factor}*u_x, x) = 0", params)
        solved = [
            Variety(steady, b, conditions=ends).solve() for b in (Grid(x=Axis(0, 1, 20)), Chebyshev("x", (0, 1), 16))
        ]
        return stepped.simulate(lambda x: np.sin(2 * np.pi * x)), *solved, stepped.dimension().value

    wanted = answers("(1 + u^2)", {})
    for D in (lambda u: 1 + u**2, expansion(BSpline("u", (-9, 9), 5), lambda u: 1 + u**2)):
        for found, right in zip(answers("D", {"D": D}), wanted):
            np.testing.assert_allclose(found, right, atol=1e-8)


def test_a_law_levels_off_beyond_its_basis():
    rate = expansion(BSpline("u", (0, 1), 4), lambda u: 1 + u)
    variety = Variety(Equation("u_t = r", {"r": rate}), Grid(t=Axis(0, 2, 40, scheme="midpoint")))
    with pytest.warns(pilr.AccuracyWarning, match="outside the interval .0, 1. of the basis of 'r'"):
        u = variety.simulate(0.0)
    np.testing.assert_allclose(np.diff(u)[-1] / 0.05, 2.05)


def test_a_fitted_growth_law_simulates_and_loads(tmp_path):
    t = np.linspace(0, 8, 60)
    truth = solve_ivp(lambda t, u: u * (1 - u), (0, 8), [0.05], t_eval=t, rtol=1e-10).y[0]
    y = truth + np.random.default_rng(0).normal(0, 0.002, len(t))
    equation = Equation("u_t = f", {"f": UnknownField(BSpline("u", (0, 1), 5), start=0.1)})
    model = PILR(Variety(equation, Grid(t=Axis(0, 8, 120, scheme="midpoint")))).fit(t[:, None], y)
    u = np.array([0.2, 0.5, 0.8])
    np.testing.assert_allclose(model.params_["f"](u), u * (1 - u), atol=0.005)
    pilr.save(model, tmp_path / "model.npz")
    for copy in (model, pilr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.params_std_["f"](u), model.params_std_["f"](u), rtol=1e-3)
        w = copy.variety_.simulate(0.05)
        np.testing.assert_allclose(copy.variety_.design(t[:, None]) @ w, truth, atol=0.02)


def test_a_known_law_gives_the_fit_of_its_text():
    t = np.linspace(0, 3, 30)
    y = 2 / (1 + t) + np.random.default_rng(0).normal(0, 0.01, len(t))
    found = [
        PILR(Variety(Equation(text, {"k": Unknown(1.0)} | params), Grid(t=Axis(0, 3, 60, scheme="midpoint"))))
        .fit(t[:, None], y)
        .params_["k"]
        for text, params in [("u_t = -k*u^2", {}), ("u_t = -k*f", {"f": lambda u: u**2})]
    ]
    np.testing.assert_allclose(found[1], found[0], rtol=1e-4)


def test_the_response_of_a_sensor():
    t = np.linspace(0, 2, 80)
    y = np.tanh(2 * np.exp(-t)) + np.random.default_rng(0).normal(0, 0.002, len(t))
    equation = Equation("u_t = -k*u", {"k": Unknown(0.5), "g": lambda u: np.tanh(2 * u)})
    variety = Variety(equation, Chebyshev("t", (0, 2), 12), conditions=[Condition("u = 1", t=0)])
    model = PILR(variety, observe={"signal": "g"}).fit(t[:, None], y)
    np.testing.assert_allclose(model.params_["k"], 1, atol=0.005)


def test_a_default_argument_is_no_field():
    assert Variety(Equation("u_x = k*u", {"k": lambda x, u=2: u * x}), Chebyshev("x", (0, 1), 5)).system.is_linear


@pytest.mark.parametrize(
    ("D", "message"),
    [
        (lambda u, q: u * q, "function of 'q', which is neither a field nor an axis"),
        (lambda u, x: np.where(x < 0.4, 1, 2) * (1 + u**2), "differentiates a jump at x = 0.4"),
        (UnknownField(Indicator("u", (0, 1), 4)), "no derivative of order 1 in u"),
        (UnknownField(BSpline("u", (0, 1), 4) * BSpline("x", (0, 0.5), 4)), "where D is needed lie outside x"),
    ],
)
def test_bad_laws(D, message):
    with pytest.raises(ValueError, match=message):
        Variety(Equation("diff(D*u_x, x) = 1", {"D": D}), Chebyshev("x", (0, 1), 6))
