import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from reference import error

from pilr import (
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Fourier,
    Functions,
    Grid,
    Unknown,
    Variety,
    Weak,
)
from pilr.linalg.penalty import Penalty
from pilr.linalg.route import Stranded
from pilr.linalg.routes.square import FrontalLU
from pilr.linalg.solver import Solver

WALLS = [Condition("u = 0", x=0), Condition("u = 0", x=1)]
BASES = {
    "grid": Grid(x=Axis(0, 1, 400)),
    "splines": BSpline("x", (0, 1), 40, 5),
    "Chebyshev": Chebyshev("x", (0, 1), 30),
}


def middle(variety, start=None):
    return (variety.design([[0.5]]) @ variety.solve(start))[0]


@pytest.mark.parametrize("name", BASES)
def test_a_start_picks_the_branch(name):
    """Bratu's two solutions are 2 log cosh(a / 4), at the two roots of a = sqrt(2) cosh(a / 4)."""
    variety = Variety(Equation("u'' + exp(u) = 0"), BASES[name], conditions=WALLS)
    lower, upper = 2 * np.log(np.cosh(np.array([1.5171645990508027, 10.938702772122106]) / 4))
    for start in (None, 0, 0.3, {"u": 0}, np.zeros(variety.n_coefficients)):
        assert middle(variety, start) == pytest.approx(lower, rel=1e-5)
    assert middle(variety, lambda x: 4 * np.sin(np.pi * x)) == pytest.approx(upper, rel=1e-4)


@pytest.mark.parametrize("basis", [*BASES.values(), Grid(x=Axis(0, 1, 20_000))], ids=[*BASES, "fine"])
def test_a_problem_without_a_solution_is_an_error(basis):
    with pytest.raises(ValueError, match="may have no solution.*`start`"):
        Variety(Equation("u'' + 3.6*exp(u) = 0"), basis, conditions=WALLS).solve()


def test_physical_units_need_no_start():
    """With a conductivity proportional to T^2, T^3 is linear."""
    grid = Grid(x=Axis(0, 0.002, 200))
    ends = [Condition("T = 300", x=0), Condition("T = 1500", x=0.002)]
    w = Variety(Equation("diff(4e-7*T^2*T_x, x) = 0"), grid, conditions=ends).solve()
    assert w[100] == pytest.approx(((300**3 + 1500**3) / 2) ** (1 / 3), rel=1e-3)


def test_a_start_is_found_where_zero_is_singular():
    ends = [Condition("u_x = 0", x=0), Condition("u_x = 0", x=1)]
    for text, level in [("u_xx = log(u/3)", 3), ("u_xx = u^3 - 8", 2)]:
        assert error(Variety(Equation(text), BASES["grid"], conditions=ends).solve(), np.full(401, level)) < 1e-9


TIME = Axis(0, 1, 6, scheme="backward")


@pytest.mark.parametrize(
    ("text", "basis", "conditions", "count"),
    [
        *(("u_xx = 1", basis, [], 2) for basis in BASES.values()),
        *(("u_xx = u^2 + 1", basis, WALLS[:1], 1) for basis in BASES.values()),
        ("u_xx = 0", Fourier("x", (0, 1), 5), [], 1),
        ("u_xx + u_yy = 0", Grid(x=Axis(0, 1, 7, True), y=Axis(0, 1, 8, True)), [], 1),
        ("u_t = -u", Grid(t=TIME), [], 1),
        ("u_tt = -sin(u)", Grid(t=TIME), [Condition("u = 1", t=0)], 1),
        ("u_t = u_xx", Grid(t=TIME, x=Axis(0, 1, 9)), WALLS, 8),
        ("u_t = u_xx", Grid(t=TIME, x=Axis(0, 1, 9)), [Condition("u = 0", t=0), WALLS[0]], 6),
        ("u_t + u_x = 0", Grid(t=TIME, x=Axis(0, 1, 9)), [Condition("u = 0", t=0)], 12),
        ("u_x = u", Grid(x=Axis(0, 1, 9)), [], 2),
    ],
)
def test_freedom_is_counted(text, basis, conditions, count):
    with pytest.raises(ValueError, match=f"leaves {count} degrees? of freedom"):
        Variety(Equation(text), basis, conditions=conditions).solve()


def test_a_constant_that_each_level_leaves_free_is_counted():
    equation = Equation(["u_t = u_xx", "p_xx = u"], fields=["u", "p"])
    grid = Grid(t=TIME, x=Axis(0, 1, 7, periodic=True))
    with pytest.raises(ValueError, match="leaves 7 degrees"):
        Variety(equation, grid, conditions=Condition("u = sin(2*pi*x)", t=0)).solve()


def test_other_bases_and_trials():
    def exact(x):
        return np.sinh(x) / np.sinh(1) - x

    for basis, trials in [
        (Functions({"x": (0, 1)}, ["x", "exp(x)", "exp(-x)", "sinh(x)"]), None),
        (Chebyshev("x", (0, 1), 14) + Chebyshev("x", (0, 1), 3), None),
        (Chebyshev("x", (0, 1), 14), Weak(Chebyshev("x", (0, 1), 12))),
    ]:
        variety = Variety(Equation("u_xx = u + x"), basis, trials, WALLS)
        assert middle(variety) == pytest.approx(exact(0.5), abs=1e-9)


def test_a_final_value_unknowns_and_selected_rows():
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(0.6)}), Grid(t=TIME), conditions=Condition("u = 1", t=1))
    assert error(variety.solve(), 1.1 ** np.arange(6, -1, -1)) < 1e-13
    twice = Variety(variety.equation, variety.basis, conditions=[Condition("u = 5", t=0), *variety.conditions])
    assert error(twice.select([0, 1, 2, 3, 4, 5, 7]).solve(), variety.solve()) < 1e-13


def test_a_bad_start_is_named():
    variety = Variety(Equation("u'' + exp(u) = 0"), BASES["grid"], conditions=WALLS)
    for start, message in [(np.ones(5), r"start has shape \(5,\)"), ({"v": 1}, "key of `start`"), (np.nan, "start")]:
        with pytest.raises(ValueError, match=message):
            variety.solve(start)


@pytest.mark.parametrize("seed", range(8))
def test_the_lu_route_is_right_or_refuses(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 21, 257, 900]))
    A = sp.random_array((size, size), density=min(3 / size, 1), rng=rng, data_sampler=rng.standard_normal)
    A = sp.csr_array(A + sp.eye_array(size) * (0.3 if seed % 2 else 4))
    A = sp.csr_array(sp.diags_array(10 ** rng.uniform(-9, 9, size)) @ A[rng.permutation(size)])
    x = rng.standard_normal((2, size))

    def mean(A):
        return Solver(None, Penalty(A), "frontal", routes=[FrontalLU()]).prior(np.inf).mean((A @ x.T).T)

    assert error(mean(A), x) < 1e-8
    if size > 1:
        with pytest.raises(Stranded, match="dependent|unstable"):
            mean(sp.vstack([A[1:], A[[1]] / 3 + A[[2]]], format="csr"))


@pytest.mark.parametrize("text", ["u_xx + u_yy = 1", "u_xx + u_yy + 700*u = x", "u_xx + u_yy + 50*u_x - 9*u_y = 1"])
def test_a_plate_agrees_with_superlu(text):
    grid = Grid(x=Axis(0, 1, 130), y=Axis(0, 1, 111))
    variety = Variety(Equation(text), grid, conditions=Condition("u = x*y", on="boundary"))
    assert error(variety.solve(), scipy.sparse.linalg.spsolve(variety.matrix().tocsc(), variety.rhs())) < 1e-10


def test_a_flat_start_is_left_where_the_equation_is_singular_there():
    variety = Variety(Equation("(u'^3)' = -1"), Grid(x=Axis(0, 1, 200)), conditions=WALLS)
    assert middle(variety) == pytest.approx(0.75 * 0.5 ** (4 / 3), rel=1e-3)


def test_an_uptake_leaves_a_starved_core_and_no_negative_values():
    """Without saturation the core's radius c has 1 - 3 c^2 + 2 c^3 = 0.06, and is 0.85."""
    grid = Grid(r=Axis(0, 1, 200))
    w = Variety(Equation("u'' + 2/r*u' = 100*u/(0.01 + u)"), grid, conditions=Condition("u = 1", r=1)).solve()
    assert w.min() > -1e-12 and w[:150].max() < 1e-5 < 0.1 < w[181]


def test_blasius_boundary_layer():
    ends = [Condition("u = 0", x=0), Condition("u' = 0", x=0), Condition("u' = 1", x=10)]
    for basis in (Grid(x=Axis(0, 10, 400)), Chebyshev("x", (0, 10), 40)):
        variety = Variety(Equation("2*u''' + u*u'' = 0"), basis, conditions=ends)
        assert variety.design([[0]], "xx") @ variety.solve() == pytest.approx(0.332057, abs=2e-4)


def test_a_problem_that_only_its_grid_makes_regular_is_reported():
    variety = Variety(Equation("u'' + pi^2*u = 1"), Grid(x=Axis(0, 1, 100)), conditions=WALLS)
    with pytest.warns(AccuracyWarning, match="higher order would change the solution") as caught:
        variety.solve()
    assert caught[0].filename == __file__


def test_a_quotient_with_no_pole_may_pass_zero():
    ends = [Condition("u = -1", x=0), Condition("u = 3", x=1)]
    variety = Variety(Equation("u'' = u/(1 - exp(-u))"), Grid(x=Axis(0, 1, 50)), conditions=ends)
    assert np.abs(variety.residual(variety.solve())).max() < 1e-10


@pytest.mark.parametrize("height", [0.6, 0.7, 0.8])
def test_a_pattern_that_can_almost_slide_round_a_torus_is_found(height):
    """Only a faint force holds it in place, so its Jacobian is regular at the start and nearly singular at the end."""
    grid = Grid(x=Axis(0, 1, 48, periodic=True), y=Axis(0, 1, 6, periodic=True))
    variety = Variety(Equation("u_xx + 9*u_yy + 60*(u - u^3) + 1e-4*sin(2*pi*x) = 0"), grid)
    w = variety.solve(start=lambda x: height * np.sin(2 * np.pi * x))
    assert w.max() > 0.6 and variety.system.violation(w) < 1e-11
    assert np.allclose(w.reshape(48, 6)[[0, 24]], 0, atol=1e-7)
