import numpy as np
import pytest
from reference import error

from pilr import Axis, Condition, Equation, Grid, StabilityWarning, Variety, gallery


@pytest.mark.parametrize(("scheme", "implicit"), [("forward", 0), ("backward", 1), ("midpoint", 0.5)])
@pytest.mark.parametrize("boundary", ["periodic", "walls"])
@pytest.mark.parametrize("time_first", [True, False])
def test_a_mode_decays_by_its_exact_factor(scheme, implicit, boundary, time_first):
    axes = {"t": Axis(0, 0.1, 50, scheme=scheme), "x": Axis(0, 2, 16, periodic=boundary == "periodic")}
    walls = [Condition("u = 0", x=0), Condition("u = 0", x=2)] if boundary == "walls" else []
    grid = Grid(**dict(axes.items() if time_first else reversed(axes.items())))
    w = Variety(Equation("u_t = u_xx"), grid, conditions=walls).simulate(lambda x: np.sin(np.pi * x))
    rate = 0.002 * 64 * 4 * np.sin(np.pi / 16) ** 2
    t, x = grid.nodes.T if time_first else grid.nodes.T[::-1]
    assert error(w, np.sin(np.pi * x) * ((1 - (1 - implicit) * rate) / (1 + implicit * rate)) ** (t / 0.002)) < 1e-13


@pytest.mark.parametrize("scheme", ["forward", "midpoint", "central"])
def test_second_order_in_time(scheme):
    variety = Variety(Equation("u_tt + u = 0"), Grid(t=Axis(0, 3, 600, scheme=scheme)))
    t = variety.basis.nodes[:, 0]
    assert error(variety.simulate({"u": 1, "u_t": 2}), np.cos(t) + 2 * np.sin(t)) < 3e-5
    with pytest.raises(ValueError, match="'u_t' is missing"):
        variety.simulate(1)


def test_a_nonlinear_system_keeps_its_invariant():
    variety = Variety(
        Equation(["u_t = v*(1 + u^2)", "v_t = -u*(1 + u^2)"], fields=["u", "v"]),
        Grid(t=Axis(0, 9, 90, scheme="midpoint")),
    )
    fields = variety.unpack(variety.simulate({"u": 0.6, "v": 0.8}))
    assert error(fields["u"] ** 2 + fields["v"] ** 2, np.ones(91)) < 1e-12 and fields["u"].min() < -0.9


@pytest.mark.parametrize("region", ["disc", "square"])
def test_two_space_axes(region):
    axis = Axis(-1, 1, 10)
    grid = Grid(
        t=Axis(0, 1, 6, scheme="backward"),
        x=axis,
        y=axis,
        mask=(lambda x, y: x**2 + y**2 < 0.9) if region == "disc" else None,
    )
    places = [{"on": "boundary"}] if region == "disc" else [{name: side} for name in "xy" for side in (-1, 1)]
    variety = Variety(
        Equation("u_t = u_xx + u_yy"), grid, conditions=[Condition("u = 4*t + x^2 + y^2", **place) for place in places]
    )
    t, x, y = grid.nodes.T
    assert error(variety.simulate(lambda x, y: x**2 + y**2), 4 * t + x**2 + y**2) < 1e-12


def test_instability_is_reported_and_true_growth_is_not():
    with pytest.warns(StabilityWarning, match="1.25"):
        gallery.heat(400, 30).variety.simulate(1.0)
    with pytest.warns(StabilityWarning):
        gallery.heat(20, 200, duration=0.002).variety.simulate(1.0)
    assert Variety(Equation("u_t = 9*u"), Grid(t=Axis(0, 1, 100, scheme="forward"))).simulate(1)[-1] == pytest.approx(
        1.09**100
    )


def test_errors_name_the_cause():
    time, heat = Axis(0, 1, 9, scheme="backward"), Equation("u_t = u_xx")
    for variety, initial, message in [
        (Variety(heat, Grid(t=time, x=Axis(0, 1, 5))), 1, "add a Condition"),
        (Variety(heat, Grid(t=time, x=Axis(0, 1, 5)), conditions=Condition("u", x=0)), 1, "add a Condition"),
        (Variety(heat, Grid(t=time, x=Axis(0, 1, 5, True))), np.ones(6), r"shape \(5,\)"),
        (Variety(heat, Grid(t=time, x=Axis(0, 1, 5, True))), {"v": 1}, "key of `initial`"),
        (Variety(Equation("u_t = u^2"), Grid(t=time)), 50, "blows up"),
        (Variety(Equation("u_t = u"), Grid(t=time), conditions=Condition("u = 2", t=0)), 1, "contradict"),
    ]:
        with pytest.raises(ValueError, match=message):
            variety.simulate(initial)
