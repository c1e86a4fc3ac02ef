import numpy as np
import pytest
from reference import error

from pilr import PILR, AccuracyWarning, Axis, Condition, Equation, Grid, StabilityWarning, Unknown, Variety

ENDS = [Condition("u = 0", x=0), Condition("u = 1", x=1)]
TIME = Axis(0, 1, 20, scheme="midpoint")


@pytest.mark.parametrize(("scheme", "speed"), [("backward", 1), ("forward", -1)])
@pytest.mark.parametrize("names", ["tx", "xt", "sx"])
def test_upwind_shifts_exactly_at_courant_number_one(scheme, speed, names):
    time = names.replace("x", "")
    axes = {time: Axis(0, 1, 16, scheme="forward"), "x": Axis(0, 1, 16, True, scheme)}
    variety = Variety(Equation(f"u_{time} + c*u_x = 0", {"c": speed}), Grid(**{name: axes[name] for name in names}))
    first = np.random.default_rng(0).random(16)
    u = np.moveaxis(variety.unpack(variety.simulate(first))["u"], names.index(time), 0)
    assert error(u, [np.roll(first, speed * k) for k in range(17)]) < 1e-14


def test_an_upwind_flux_moves_a_shock_at_its_speed():
    grid = Grid(t=Axis(0, 1, 400, scheme="forward"), x=Axis(0, 1, 200, scheme="backward"))
    variety = Variety(Equation("u_t + diff(u^2/2, x) = 0"), grid, conditions=Condition("u = 1", x=0))
    last = variety.unpack(variety.simulate(lambda x: 1.0 * (x < 0.2)))["u"][-1]
    assert last.sum() / 200 == pytest.approx(0.7, abs=1e-3) and (np.diff(last) <= 1e-12).all()


@pytest.mark.filterwarnings("ignore:the grid is too coarse")
def test_a_fit_recovers_a_speed_upwind_and_learns_an_outflow():
    rng = np.random.default_rng(0)
    X = rng.random((300, 2))
    y = np.sin(3 * X[:, 1] - 2.1 * X[:, 0]) + 0.002 * rng.standard_normal(300)
    for x in (Axis(0, 1, 30, scheme="backward", accuracy=2), Axis(0, 1, 30)):
        model = PILR(Variety(Equation("u_t + c*u_x = 0", {"c": Unknown(0.4)}), Grid(t=TIME, x=x))).fit(X, y)
        assert model.params_["c"] == pytest.approx(0.7, abs=0.01)
    inflow = Variety(Equation("u_t + u_x = 0"), Grid(t=TIME, x=Axis(0, 1, 30)), conditions=Condition("u = 0", x=0))
    assert inflow.dimension().value == 30 + 20


@pytest.mark.parametrize(
    ("text", "conditions", "where"),
    [
        ("u_t + u_x = 0", [], "x = 0"),
        ("u_t - u_x = 0", [Condition("u = 1", x=0)], "x = 1"),
        ("u_t + cos(3*t)*u_x = 0", [Condition("u = 1", x=0)], r"t = 0\.[56].*, x = 1"),
        ("u_t + u*u_x = 0", [Condition("u = 1", x=1)], "x = 0"),
        (["u_t + v_x = 0", "v_t + u_x = 0"], [Condition("u = 1", x=0)], "x = 1"),
    ],
)
def test_an_inflow_needs_a_condition(text, conditions, where):
    fields = ["u"] if isinstance(text, str) else ["u", "v"]
    variety = Variety(Equation(text, fields=fields), Grid(t=TIME, x=Axis(0, 1, 10)), conditions=conditions)
    with pytest.raises(ValueError, match=f"inflow at .*{where}; add a Condition"):
        variety.simulate(dict.fromkeys(fields, 1))


def test_diffusion_needs_a_condition_at_an_outflow_too():
    variety = Variety(Equation("u_t + u_x = 0.1*u_xx"), Grid(t=TIME, x=Axis(0, 1, 10)), conditions=ENDS[0])
    with pytest.raises(ValueError, match="add a Condition"):
        variety.simulate(0)


def test_a_pulse_leaves_without_an_echo():
    grid = Grid(t=Axis(0, 1.5, 300, scheme="midpoint"), x=Axis(0, 1, 200))
    variety = Variety(Equation("u_t + u_x = 0"), grid, conditions=ENDS[0])
    u = variety.unpack(variety.simulate(lambda x: np.exp(-100 * (x - 0.5) ** 2)))["u"]
    assert u[100].max() > 0.99 and np.abs(u[-1]).max() < 1e-3


def test_a_downwind_scheme_is_reported():
    grid = Grid(t=TIME, x=Axis(0, 1, 9, True, "forward"))
    for texts in (["u_t + u_x = 0", "v_t = u"], ["u_t + v_x = 0", "v_t + u_x = 0"], ["u_t = v_x", "v_t = u_x"]):
        with pytest.warns(StabilityWarning, match="against the flow"):
            Variety(Equation(texts, fields=["u", "v"]), grid).simulate({"u": lambda x: np.sin(2 * np.pi * x), "v": 0})
    assert Variety(Equation("u_t - u_x = 25*u"), grid).simulate(1).max() > 1e9


@pytest.mark.parametrize("text", ["u_x = k*u_xx", "diff(u - k*u_x, x) = 0", "1e9*u_x = 1e9*k*u_xx"])
def test_the_cell_peclet_number_is_named_when_it_rings(text):
    def variety(k, scheme="central"):
        return Variety(Equation(text, {"k": k}), Grid(x=Axis(0, 1, 40, scheme=scheme)), conditions=ENDS)

    for work in (
        Variety.solve,
        lambda v: v.project(np.zeros(41)),
        lambda v: PILR(v, xi=0, nu=np.inf).fit([[0.5]], [0]),
    ):
        with pytest.warns(AccuracyWarning, match="Péclet number is 12.5.*take 250 steps.*upwind") as caught:
            work(variety(0.002))
        assert caught[0].filename == __file__
    assert (np.diff(variety(0.0125).solve()) > -1e-12).all()
    upwind = variety(0.002, "backward").solve()
    assert error(upwind, (13.5 ** np.arange(41) - 1) / (13.5**40 - 1)) < 1e-12


def test_a_steep_front_that_rings_is_reported_and_a_smooth_wave_is_not():
    grid = Grid(t=Axis(0, 0.4, 80, scheme="midpoint"), x=Axis(0, 1, 50, periodic=True))
    Variety(Equation("u_t + u_x = 1e-4*u_xx"), grid).simulate(lambda x: np.sin(2 * np.pi * x))
    with pytest.warns(AccuracyWarning, match="Péclet"):
        Variety(Equation("u_t + u*u_x = 1e-3*u_xx"), grid).simulate(lambda x: np.sin(2 * np.pi * x))


def test_a_checkerboard_is_reported_where_it_is_free():
    def variety(texts, scheme="central"):
        return Variety(Equation(texts, fields=["u", "q"]), Grid(x=Axis(0, 1, 8, True, scheme)))

    with pytest.warns(AccuracyWarning, match="checkerboard mode of 'u'") as caught:
        nested = variety(["q = u_x", "q_x = 0"])
    assert caught[0].filename == __file__
    assert not nested.residual(np.r_[(-1.0) ** np.arange(8), np.zeros(8)]).any()
    assert variety(["q = u_x", "q_x = 0"], "midpoint").dimension().value == 1
    assert variety(["q = u_x", "u_xx = 0"]).dimension().value == 1
    assert Variety(Equation("diff(u_x, x) = 0"), Grid(x=Axis(0, 1, 8, True))).dimension().value == 1
