import numpy as np
import pytest
from reference import error
from scipy.special import erfc, j0

from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Grid,
    InconsistentError,
    Unknown,
    Variety,
)

COLD_ROD = [Condition("u = 0", t=0), Condition("u = 1", x=0), Condition("u = 0", x=1)]


def test_a_stirred_bath_keeps_the_heat():
    grid = Grid(t=Axis(0, 6, 300, scheme="backward"), x=Axis(0, 1, 40))
    bath = [Condition("u_x = 0", x=0), Condition("2*u_t = -u_x", x=1)]
    variety = Variety(Equation("u_t = u_xx"), grid, conditions=bath)
    assert error(variety.unpack(variety.simulate(lambda x: x**2))["u"][-1], np.full(41, (1 / 3 + 2) / 3)) < 1e-3


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
@pytest.mark.parametrize("scheme", ["forward", "backward"])
def test_the_boundary_holds_the_corner(order, scheme):
    grid = Grid(t=Axis(0, 0.01, 300, scheme=scheme), x=Axis(0, 1, 100))
    variety = Variety(Equation("u_t = u_xx"), grid, conditions=COLD_ROD[order])
    w = variety.solve()
    assert w[0] == 1 and np.abs(w[-101:] - erfc(np.linspace(0, 5, 101))).max() < 1e-3
    assert error(Variety(variety.equation, grid, conditions=COLD_ROD[1:]).simulate(0), w) < 1e-12
    assert error(variety.project(0 * w), w) < 1e-9 and variety.dimension().value == 0
    model = PILR(variety, xi=0, nu=np.inf).fit([[0.01, 0.1]], [0.5])
    assert error(model.coef_, w) < 1e-9 and "corner" in model.report_.notes[0]


def test_conditions_that_agree_keep_their_rows():
    grid = Grid(t=Axis(0, 1, 4, scheme="backward"), x=Axis(0, 1, 5))
    agreed, clashing = (
        Variety(Equation("u_t = u_xx"), grid, conditions=[Condition(first, t=0), *COLD_ROD[1:]])
        for first in ("u = 1 - x", "u = 0")
    )
    assert (agreed.n_constraints, clashing.n_constraints) == (32, 30)


def test_a_lid_that_clashes_with_the_walls():
    walls = [Condition("u = 1", y=1), Condition("u = 0", y=0), Condition("u = 0", x=0), Condition("u = 0", x=1)]
    variety = Variety(Equation("u_xx + u_yy = 0"), Grid(x=Axis(0, 1, 20), y=Axis(0, 1, 20)), conditions=walls)
    u = variety.unpack(variety.solve())["u"]
    assert (u[10, 10], u[0, -1]) == pytest.approx((0.25, 1), abs=1e-12)
    for kind in (BSpline, Chebyshev):
        with pytest.warns(AccuracyWarning, match="clash at a corner.*jump"):
            Variety(variety.equation, kind("x", (0, 1), 20) * kind("y", (0, 1), 20), conditions=walls)


def test_the_midpoint_rule_says_that_it_rings_after_a_jump():
    grid = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(0, 1, 100))
    with pytest.warns(AccuracyWarning, match="midpoint rule.*backward") as caught:
        Variety(Equation("u_t = u_xx"), grid, conditions=COLD_ROD).solve()
    assert caught[0].filename == __file__


BASES = {
    "grid": Grid(x=Axis(0, 1, 30)),
    "uneven": Grid(x=Axis.from_nodes(np.linspace(0, 1, 30) ** 1.3)),
    "fourth order": Grid(x=Axis(0, 1, 6, accuracy=4)),
    "splines": BSpline("x", (0, 1), 20),
    "Chebyshev": Chebyshev("x", (0, 1), 6),
}


@pytest.mark.parametrize("name", BASES)
@pytest.mark.parametrize("unit", [1, 1e-7])
def test_fluxes_must_balance_the_source_up_to_the_schemes_error(name, unit):
    def variety(mismatch):
        ends = [Condition(f"u_x = {unit}", x=0), Condition(f"u_x = {unit * (np.e + mismatch)}", x=1)]
        return Variety(Equation(f"u_xx = {unit}*exp(x)"), BASES[name], conditions=ends)

    X = np.linspace(0, 1, 9)[:, None]
    y = unit * (np.exp(X[:, 0]) + 2)
    for options in ({}, {"xi": 0, "nu": np.inf}):
        model = PILR(variety(0), **options).fit(X, y + unit * 0.01 * np.cos(40 * X[:, 0]) * (not options))
        assert error(model.predict(X), y) < 1e-3 and "compatible" in " ".join(model.report_.notes)
    assert variety(0).dimension().value == 1
    with pytest.raises(ValueError, match="leaves 1 degree of freedom"):
        variety(0).solve()
    for mismatch in (0.03, -0.1, 3):
        with pytest.raises(InconsistentError):
            PILR(variety(mismatch), xi=0, nu=np.inf).fit(X, y)


@pytest.mark.parametrize("accuracy", [2, 4, 6, 8])
def test_a_mismatch_is_refused_at_every_accuracy(accuracy):
    axis = Axis(0, 1, 14, accuracy=accuracy)

    def project(flux):
        sides = [
            Condition("u_x = 5", x=0),
            Condition(f"u_x = {flux}", x=1),
            Condition("u_y", y=0),
            Condition("u_y", y=1),
        ]
        return Variety(Equation("u_xx + u_yy = -25*sin(5*x)"), Grid(x=axis, y=axis), conditions=sides).project(
            np.zeros(225)
        )

    assert np.ptp(project("5*cos(5)")[::15] - np.sin(5 * axis.nodes)) < 0.4**accuracy
    for flux in (2.5, 100):
        with pytest.raises(InconsistentError):
            project(flux)


@pytest.mark.parametrize(
    ("text", "params", "flux"),
    [("k*u_xx = 2*exp(x)", {"k": Unknown(1)}, "k*u_x/2"), ("diff(u_x^3, x) = 3*exp(3*x)", {}, "u_x")],
)
@pytest.mark.filterwarnings("ignore:the grid is too coarse")
def test_a_neumann_problem_that_takes_newton_steps(text, params, flux):
    def fit(last):
        ends = [Condition(f"{flux} = 1", x=0), Condition(f"{flux} = {last}", x=1)]
        grid = Grid(x=Axis.from_nodes(np.linspace(0, 1, 16) ** 1.1))  # coarse enough for the mismatch to show
        return PILR(Variety(Equation(text, params), grid, conditions=ends), nu=np.inf).fit(X, y)

    X = np.linspace(0, 1, 9)[:, None]
    y = np.exp(X[:, 0]) + 1e-3 * np.cos(40 * X[:, 0])
    model = fit(np.e)
    assert error(model.predict(X), y) < 3e-3 and "compatible" in model.report_.notes[0]
    if not params:
        with pytest.raises(InconsistentError):
            fit(2.9)


def test_a_neumann_problem_that_is_pinned_has_a_solution():
    ends = [Condition("u_x = 1", x=0), Condition("u_x = exp(1)", x=1), Condition("u = 1", x=0)]
    variety = Variety(Equation("u_xx = exp(x)"), BASES["grid"], conditions=ends)
    assert error(variety.solve(), np.exp(variety.basis.nodes[:, 0])) < 1e-3


def test_conditions_that_contradict_each_other_are_refused():
    for last in (Condition("u = 1.001", x=0), Condition("u = 1.6", x=0.5)):
        ends = [Condition("u = 1", x=0), Condition("u = exp(1)", x=1), last]
        for basis in BASES.values():
            with pytest.raises(InconsistentError):
                Variety(Equation("u_xx = exp(x)"), basis, conditions=ends).solve()


@pytest.mark.parametrize("scheme", ["forward", "backward", "midpoint"])
@pytest.mark.parametrize("radius", [1, 2e-5])
def test_a_cylinder_cools_in_its_bessel_mode(scheme, radius):
    grid = Grid(t=Axis(0, 0.1 * radius**2, 300, scheme=scheme), r=Axis(0, radius, 20))
    variety = Variety(Equation("u_t = u_rr + u_r/r"), grid, conditions=Condition("u = 0", r=radius))
    t, r = grid.nodes.T
    root = 2.404825557695773 / radius
    assert error(variety.simulate(lambda r: j0(root * r)), j0(root * r) * np.exp(-(root**2) * t)) < 2e-3


def test_an_end_that_is_only_mildly_singular_needs_its_condition():
    variety = Variety(Equation("u_rr + 0.5/r*u_r = 0"), Grid(r=Axis(0, 1, 20)), conditions=Condition("u = 1", r=1))
    with pytest.raises(ValueError, match="leaves 1 degree"):
        variety.solve()


def test_initial_values_may_be_singular_where_a_condition_holds():
    grid = Grid(t=Axis(0, 0.1, 100, scheme="backward"), r=Axis(0, 1, 30))
    variety = Variety(Equation("u_t = u_rr + 2*u_r/r"), grid, conditions=Condition("u = 0", r=1))
    t, r = grid.nodes.T
    w = variety.simulate(lambda r: np.sin(np.pi * r) / (np.pi * r))
    assert error(w, np.sinc(r) * np.exp(-(np.pi**2) * t)) < 3e-3


@pytest.mark.parametrize("shape", ["disc", "ell"])
def test_fluxes_around_a_mask_must_balance_the_source_up_to_the_schemes_error(shape):
    masks = {"disc": lambda x, y: x**2 + y**2 < 0.95, "ell": lambda x, y: np.minimum(x, y) < 0.01}
    grid = Grid(x=Axis(-1, 1, 20), y=Axis(-1, 1, 20), mask=masks[shape])
    kept = np.pad(grid.mask, 1)
    lacks = grid.mask & ~(kept[2:, 1:-1] & kept[:-2, 1:-1]), grid.mask & ~(kept[1:-1, 2:] & kept[1:-1, :-2])
    walls = {
        "disc": Condition("x*u_x + y*u_y = 2*(x^2 + y^2)", on="boundary"),
        "ell": [Condition("u_x = 2*x", on=lacks[0]), Condition("u_y = 2*y", on=lacks[1])],
    }
    X = np.random.default_rng(0).uniform(-0.6, 0, (20, 2))
    y = (X**2).sum(axis=1)

    def fit(source):
        variety = Variety(Equation(f"u_xx + u_yy = {source}"), grid, conditions=walls[shape])
        return PILR(variety, xi=0, nu=np.inf).fit(X, y)

    assert np.abs(fit(4).predict(X) - y).max() < 0.01
    with pytest.raises(InconsistentError):
        fit(4.1)
