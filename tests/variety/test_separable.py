"""`solve` by transforms, against SuperLU on the same rows."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg

from pilr import Axis, Condition, Equation, Grid, Variety
from pilr.discrete.forward import Forward
from pilr.forward.steady import Steady
from pilr.linalg.contract import Unsuitable

EDGE = [Condition("u = x*y", on="boundary")]
ENDS = [Condition("u = sin(y)", x=0), Condition("u = 1", x=1)]
WALLS = [Condition("u_y = x", y=0), Condition("u_y + 3*u = 1", y=2)]
X, Y = Axis(0, 1, 14), Axis(0, 2, 17)
RING = Axis(0, 2 * np.pi, 16, periodic=True)
POISSON = "u_xx + u_yy = exp(x)*sin(y)"

SEPARABLE = {
    "Poisson": (POISSON, {"x": X, "y": Y}, EDGE),
    "Helmholtz": ("u_xx + u_yy + 18*u = 1", {"x": X, "y": Y}, EDGE),
    "drift on both axes": ("u_xx + 2*u_yy - 9*u_x + 5*u_y = 1", {"x": X, "y": Y}, EDGE),
    "varying factors": ("(1 + x)*u_xx + exp(y)*u_yy - (x + y**2)*u = 1", {"x": X, "y": Y}, EDGE),
    "walls": (POISSON, {"x": X, "y": Y}, ENDS + WALLS),
    "only walls": (POISSON, {"x": X, "y": Y}, [Condition("u_x = u", x=0), Condition("u_x = 1", x=1), *WALLS]),
    "polar": ("u_xx + u_x/(1 + x) + u_yy/(1 + x)**2 = 0", {"x": X, "y": RING}, ENDS),
    "drift round a ring": ("u_xx + u_yy - 2*u_y = 0", {"x": X, "y": RING}, ENDS),
    "torus": ("u - u_xx - u_yy = sin(x + y)", {"x": RING, "y": RING}, []),
    "fourth order": (POISSON, {"x": Axis(0, 1, 14, accuracy=4), "y": Axis(0, 2, 17, accuracy=4)}, EDGE),
    "three axes": ("u_xx + u_yy + u_zz = z", {"x": X, "y": Y, "z": Axis(0, 1, 6)}, EDGE),
    "tiny units": ("1e-30*(u_xx + u_yy) = 1e-30", {"x": X, "y": Y}, EDGE),
}
OTHERS = {
    "a product": ("u_xx + u_yy - x*y*u = 1", {"x": X, "y": Y}, EDGE),
    "a mixed derivative": ("u_xx + u_xy + u_yy = 1", {"x": X, "y": Y}, EDGE),
    "a small patch": ("u_xx + u_yy - exp(-900*((x - 0.2)**2 + (y - 0.23)**2))*u = 1", {"x": X, "y": Y}, EDGE),
}


def stated(text, axes, conditions):
    variety = Variety(Equation(text), Grid(**axes), conditions=conditions)
    return variety, Steady(Forward(variety.system, None), [], [])


def by_superlu(square):
    return scipy.sparse.linalg.spsolve(sp.csc_matrix(square.rows.jacobian(None)), square.rows.rhs())


@pytest.mark.parametrize("name", SEPARABLE)
def test_transforms_solve_a_separable_problem(name):
    variety, square = stated(*SEPARABLE[name])
    expected = by_superlu(square)
    for w in (square.separable().refined(square.rows.rhs()), variety.solve()):
        assert np.abs(w - expected).max() < 1e-11 * np.abs(expected).max()


@pytest.mark.parametrize("name", OTHERS)
def test_other_problems_are_left_to_the_sparse_factor(name):
    variety, square = stated(*OTHERS[name])
    with pytest.raises(Unsuitable, match="not a sum"):
        square.separable()
    assert np.allclose(variety.solve(), by_superlu(square), rtol=0, atol=1e-11)


def test_transforms_solve_short_waves_without_pivoting():
    _, square = stated("u_xx + u_yy + 333*u = 1", {"x": X, "y": Y}, EDGE)
    expected = by_superlu(square)
    assert np.abs(square.separable().refined(square.rows.rhs()) - expected).max() < 1e-11 * np.abs(expected).max()


def test_a_pivot_of_zero_in_one_mode_spoils_nothing():
    k = float(4 / X.spacing**2 * np.sin(np.pi / X.steps / 2) ** 2 + 2 / Y.spacing**2)
    variety, square = stated(f"u_xx + u_yy + {k!r}*u = 1", {"x": X, "y": Y}, EDGE)
    with warnings.catch_warnings(action="ignore"):
        assert variety.solve() == pytest.approx(by_superlu(square), rel=1e-9, abs=1e-11)


def test_an_eigenvalue_is_not_solved_for():
    k = float(sum(4 / axis.spacing**2 * np.sin(np.pi / axis.steps / 2) ** 2 for axis in (X, Y)))
    variety, square = stated(f"u_xx + u_yy + {k!r}*u = 0", {"x": X, "y": Y}, [Condition("u = 0", on="boundary")])
    with pytest.raises(Unsuitable, match="dependent"):
        square.separable()
    with pytest.raises(ValueError, match="free"):
        variety.solve()
