import numpy as np
import pytest
import sympy
from reference import error

from pilr import Axis, Chebyshev, Equation, Grid, Variety

PLANE = Grid(t=Axis(0, 1, 4, scheme="forward"), x=Axis(0, 1, 5))
LINE = Grid(x=Axis(0, 1, 7))


def residual(text, basis, **params):
    return Variety(Equation(text, params), basis).residual(np.random.default_rng(0).uniform(0.2, 0.9, basis.size))


@pytest.mark.parametrize(
    ("text", "plain", "basis"),
    [
        *(
            (text, "u_t = 2*u_xx", PLANE)
            for text in (
                "du/dt = 2*d2u/dx2",
                "∂u/∂t = 2*∂²u/∂x²",
                "∂ u / ∂ t = 2 * ∂^2u/∂x^2",
                "du / dt = 2*d^2u/dx^2",
                "(du/dt) = (d**2u/dx**2)*2",
                "u_{t} = 2*u_{xx}",
                "u_{ t } = 2*d^{2}u/dx^{2}",
                "d/dt(u) = 2*d/dx(du/dx)",
            )
        ),
        ("d2u/dxdt = du/dx^1*u", "u_xt = u_x*u", PLANE),
        ("∂³u/∂x²∂t = (du/dx)^2", "u_xxt = u_x^2", PLANE),
        ("du/dt + d(u^2/2)/dx = 0", "u_t + diff(u^2/2, x) = 0", PLANE),
        ("du/dt = ∂/∂x((1 + u)*∂u/∂x)", "u_t = diff((1 + u)*u_x, x)", PLANE),
        ("u'' + u'^2 = u'*u", "u_xx + u_x^2 = u_x*u", LINE),
        ("u″ + u′ = u’’’", "u_xx + u_x = u_xxx", LINE),
        ("((1 + x)*u')' = 1", "diff((1 + x)*u_x, x) = 1", LINE),
        (
            "d2theta/dradius2 = -dtheta/dradius",
            "diff(theta, radius, 2) = -theta_radius",
            Chebyshev("radius", (0, 1), 6),
        ),
        ("dd/dx = d", "d_x = d", LINE),
    ],
)
def test_other_notations_give_the_same_rows(text, plain, basis):
    assert error(residual(text, basis), residual(plain, basis)) < 1e-14


def test_a_parameter_named_like_a_differential_stays_one():
    for text, params, plain in [
        ("u_t = du/dt*u_xx", {"du": 3, "dt": 2}, "u_t = 1.5*u_xx"),
        ("du/dt = dx*u_xx", {"dx": 3}, "u_t = 3*u_xx"),
        ("∂u/∂t = du*u_xx + u/dt", {"du": 3, "dt": 2}, "u_t = 3*u_xx + u/2"),
        ("u_t = d/dx*u", {"d": 3, "dx": 2}, "u_t = 1.5*u"),
    ]:
        assert error(residual(text, PLANE, **params), residual(plain, PLANE)) < 1e-14
    with pytest.raises(ValueError, match="no derivative if du or dt is a parameter"):
        residual("du/dt = u_xx", PLANE, dt=0.1)


def test_a_derivative_along_nothing_is_named():
    for text, message in [("u' = u", "a prime does not say"), ("du/dy = u", "no axis 'y'")]:
        with pytest.raises(ValueError, match=message):
            residual(text, PLANE)


@pytest.mark.parametrize(
    "source",
    [
        "exp(t - 2000)",
        "exp(-(t - 2000))",
        "exp(0.5*(2003 - t))",
        "1/(1 + exp(3*(t - 2002)))",
        "2^(t - 2000)",
        "10^(2000 - t)",
        "(t/2000)^300",
        "exp(-(t - 2002)^2)",
        "exp(t - t0)*exp(t0 - t - 1)",
        "cosh(t - 2000)",
        "(t - 2000)^9",
    ],
)
def test_expressions_are_evaluated_as_typed(source):
    grid = Grid(t=Axis(2000, 2005, 9))
    formula = sympy.sympify(source.replace("t0", "2001"), rational=True)
    expected = [float(formula.subs("t", sympy.Rational(t)).evalf(30)) for t in grid.nodes[:, 0]]
    variety = Variety(Equation(f"u = {source}", {"t0": 2001} if "t0" in source else {}), grid)
    assert variety.rhs() == pytest.approx(expected, rel=1e-11)
