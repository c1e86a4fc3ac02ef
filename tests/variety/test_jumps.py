import numpy as np
import pytest
from reference import error

from pilr import PILR, AccuracyWarning, Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, Variety

ENDS = [Condition("u = 0", x=0), Condition("u = 1", x=1)]


def in_series(x, edges, conductivities):
    """The temperature in layers: resistances add."""
    resistance = np.r_[0, np.cumsum(np.diff(edges) / conductivities)]
    return np.interp(x, edges, resistance / resistance[-1])


@pytest.mark.parametrize("seed", range(6))
def test_resistances_add_wherever_the_layers_meet(seed):
    rng = np.random.default_rng(seed)
    edges = np.r_[0, np.array([0.2, 0.5, 0.8]) + rng.uniform(-0.08, 0.08, 3), 1]
    k = 10 ** rng.uniform(-2, 2, 4)
    axis = Axis.from_nodes(np.linspace(0, 1, 24) ** (1 + seed % 2 / 4), accuracy=2 + 2 * (seed % 3 == 0))
    steps = " + ".join(f"{b - a:.17g}*heaviside(x - {at:.17g})" for a, b, at in zip(k, k[1:], edges[1:]))

    def layers(x):
        return k[np.searchsorted(edges[1:-1], x)]

    for text, params in [
        (f"diff(({k[0]:.17g} + {steps})*u_x, x)", {}),
        ("diff(k*u_x, x)", {"k": layers}),
        ("diff(-3*u_x/rho, x)", {"rho": lambda x: 1 / layers(x)}),
    ]:
        w = Variety(Equation(text, params), Grid(x=axis), conditions=ENDS).solve()
        assert error(w, in_series(axis.nodes, edges, k)) < 1e-7, text


def test_an_array_has_its_layers_meet_between_nodes():
    grid = Grid(x=Axis(0, 1, 10), y=Axis(0, 1, 4, periodic=True))
    k = np.repeat([1.0, 100.0, 3.0], [3, 4, 4])[:, None]
    variety = Variety(Equation("diff(k*u_x, x) + diff(k*u_y, y) = 0", {"k": k}), grid, conditions=ENDS)
    assert error(variety.solve(), in_series(grid.nodes[:, 0], [0, 0.25, 0.65, 1], [1, 100, 3])) < 1e-12


@pytest.mark.parametrize("scheme", ["forward", "backward", "midpoint"])
@pytest.mark.parametrize("width", [0.013, 0.31])
def test_a_pulse_delivers_its_whole_dose(scheme, width):
    grid = Grid(t=Axis(0, 1, 10, scheme=scheme))
    for text, params in [
        (f"u_t = heaviside(t - 0.234) - heaviside(t - 0.234 - {width})", {}),
        ("u_t = f", {"f": lambda t: (t > 0.234) & (t < 0.234 + width)}),
    ]:
        w = Variety(Equation(text, params), grid).simulate(0)
        assert error(w, np.clip(grid.nodes[:, 0] - 0.234, 0, width)) < 1e-6


def test_the_time_of_a_step_can_be_unknown():
    equation = Equation("u_t = heaviside(t - on) - u", {"on": Unknown(0.9)})
    variety = Variety(equation, Grid(t=Axis(0, 4, 200, scheme="midpoint")), conditions=Condition("u = 0", t=0))
    t = np.linspace(0, 4, 60)
    y = 1 - np.exp(-np.maximum(t - 1.337, 0)) + 1e-3 * np.random.default_rng(0).standard_normal(60)
    assert PILR(variety, xi=0, nu=np.inf).fit(t[:, None], y).params_["on"] == pytest.approx(1.337, abs=2e-3)


def test_a_step_in_a_flux_is_a_point_source():
    grid = Grid(x=Axis(0, 1, 20))
    variety = Variety(
        Equation("diff(u_x + heaviside(x - 0.33), x) = 0"), grid, conditions=[ENDS[0], Condition("u", x=1)]
    )
    x = grid.nodes[:, 0]
    assert error(variety.solve(), np.minimum(0.67 * x, 0.33 * (1 - x))) < 1e-12


@pytest.mark.parametrize("basis", [Chebyshev("x", (0, 1), 20), BSpline("x", (0, 1), 20)], ids=["Chebyshev", "BSpline"])
def test_a_smooth_basis_names_the_jump(basis):
    for text, params in [
        ("diff((1 + 9*heaviside(x - 0.4))*u_x, x)", {}),
        ("diff(k*u_x, x)", {"k": lambda x: np.where(x < 0.4, 1, 10)}),
        ("k*u_xx + k_x*u_x", {"k": lambda x: np.where(x < 0.4, 1, 10)}),
    ]:
        with pytest.raises(ValueError, match=r"differentiates a jump at x = 0\.4,"):
            Variety(Equation(text, params), basis)
    with pytest.raises(ValueError, match="differentiates a jump in a step of the fields"):
        Variety(Equation("diff((1 + heaviside(u - 3))*u_x, x)"), basis)
    with pytest.warns(AccuracyWarning, match=r"jumps at x = 0\.4,"):
        Variety(Equation("u_xx = sign(x - 0.4)"), basis)
    for steep in ("(2 + tanh(50*(x - 0.4)))", "(1 + heaviside(x + 1))"):
        assert Variety(Equation(f"diff({steep}*u_x, x)"), basis, conditions=ENDS).dimension().value == 0


def test_a_grid_never_differentiates_a_step_to_zero():
    with pytest.raises(ValueError, match=r"differentiates a jump at t = 0\.5"):
        Variety(Equation("diff((1 + heaviside(t - 0.5))*u_t, t) = 0"), Grid(t=Axis(0, 1, 9, scheme="backward")))
