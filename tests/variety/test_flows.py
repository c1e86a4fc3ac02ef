"""Fields that are the multipliers of constraints, against closed forms and the table of Ghia, Ghia and Shin (1982)."""

import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from stepped_problems import clock, line, navier_stokes, ring, walls

from pilr import AccuracyWarning, Axis, Condition, Equation, Grid, InconsistentError, Variety

HEIGHTS = [0.9531, 0.8516, 0.7344, 0.6172, 0.5, 0.4531, 0.2813, 0.1719, 0.1016, 0.0547]
GHIA = {
    100: [0.68717, 0.23151, 0.00332, -0.13641, -0.20581, -0.2109, -0.15662, -0.1015, -0.06434, -0.03717],
    1000: [0.46604, 0.33304, 0.18719, 0.05702, -0.0608, -0.10648, -0.27805, -0.38289, -0.2973, -0.18109],
}
CENTRE = np.column_stack([np.full(10, 0.5), HEIGHTS])
SQUARE = {"x": line(24), "y": line(24)}
CHANNEL = {"x": Axis(0, 3, 36), "y": line(16)}
INFLOW = [Condition("u = 4*y*(1 - y)", x=0), Condition("v = 0", x=0)]


def flow(axes, conditions, nu=0.1, **params):
    space = "".join(axis for axis in axes if axis in "xyz")
    texts, fields = navier_stokes(space, "t" in axes)
    return Variety(Equation(texts, {"b": nu, "a": 1.0} | params, fields), Grid(**axes), conditions=conditions)


def lid(axes="xy"):
    return [Condition("u = 1", y=1), *(one for one in walls(axes) if (one.text, one.where) != ("u = 0", {"y": 1}))]


def solved(variety):
    return variety.unpack(variety.solve())


@pytest.mark.filterwarnings("ignore:.*cell Péclet number is 6")
@pytest.mark.parametrize(("reynolds", "steps", "tolerance"), [(100, 48, 0.01), (1000, 96, 0.03)])
def test_the_cavity_from_rest_has_no_checkerboard(reynolds, steps, tolerance):
    variety = flow({"x": line(steps), "y": line(steps)}, lid(), 1 / reynolds)
    w = variety.solve()
    p = variety.unpack(w)["p"]
    assert (variety.design(CENTRE) @ w)[:10] == pytest.approx(GHIA[reynolds], abs=tolerance)
    assert np.abs(np.diff(p[8:-8, 8:-8], 4, axis=0)).max() < 0.005 * np.ptp(p[8:-8, 8:-8]) and abs(p.mean()) < 1e-12


def test_a_lid_does_not_leak_however_the_walls_are_listed():
    wanted = flow(SQUARE, lid()).solve()
    for conditions in (lid()[::-1], [lid()[0], *(Condition(f"{field} = 0", on="boundary") for field in "uv")]):
        assert flow(SQUARE, conditions).solve() == pytest.approx(wanted, abs=1e-10)


def test_the_cavity_in_stream_function_and_vorticity():
    sides = [{"x": 0}, {"x": 1}, {"y": 0}]
    conditions = [Condition("s = 0", on="boundary"), Condition("s_y = 1", y=1)]
    conditions += [Condition(f"s_{next(iter(side))} = 0", **side) for side in sides]
    texts = ["s_y*w_x - s_x*w_y = 0.01*(w_xx + w_yy)", "s_xx + s_yy + w = 0"]
    steady = Variety(Equation(texts, fields=["s", "w"]), Grid(x=line(48), y=line(48)), conditions=conditions)
    w = steady.solve()
    assert (steady.design(CENTRE, derivative="y") @ w)[:10] == pytest.approx(GHIA[100], abs=0.01)
    grid = Grid(t=clock(30, "backward", 60), x=line(48), y=line(48))
    stepped = Variety(Equation([f"w_t + {texts[0]}", texts[1]], fields=["s", "w"]), grid, conditions=conditions)
    assert stepped.unpack(stepped.simulate({"w": 0}))["s"][-1] == pytest.approx(steady.unpack(w)["s"], abs=1e-6)


@pytest.mark.parametrize("place", [{"x": 0.5, "y": 0.5}, {"x": 0, "y": 0}, {"x": 0.31, "y": 1}])
def test_a_pin_only_shifts_the_pressure(place):
    free, variety = solved(flow(SQUARE, lid())), flow(SQUARE, [*lid(), Condition("p = 101325", **place)])
    pinned = solved(variety)
    assert pinned["u"] == pytest.approx(free["u"], abs=1e-10) and np.ptp(pinned["p"] - free["p"]) < 1e-8
    assert (variety.design([list(place.values())]) @ variety.solve())[2] == pytest.approx(101325, rel=1e-12)


@pytest.mark.parametrize(("length", "speed", "density"), [(1e-4, 1e-3, 1e3), (1e6, 1e-9, 3e22)])
@pytest.mark.parametrize("is_stepped", [False, True])
def test_names_order_and_units_do_not_matter(length, speed, density, is_stepped):
    times = [{"t": clock(6, "backward", stop)} if is_stepped else {} for stop in (1, length / speed)]
    plain = flow(times[0] | SQUARE, lid())
    texts = ["0 = B_n + A_e"] + [
        f"mu*({f}_ee + {f}_nn) - q_{axis} = rho*({f'{f}_t + ' * is_stepped}A*{f}_e + B*{f}_n)"
        for f, axis in ("Bn", "Ae")
    ]
    equation = Equation(texts, {"rho": density, "mu": 0.1 * density * speed * length}, ["q", "B", "A"])
    ends = [{axis: end} for axis in "en" for end in (0, length)]
    conditions = [Condition(f"{f} = {speed * (f == 'A' and end == ends[3])}", **end) for f in "AB" for end in ends]
    other = Variety(equation, Grid(**times[1], **dict.fromkeys("en", Axis(0, length, 24))), conditions=conditions)
    wanted, found = (
        one.unpack(one.simulate(dict.fromkeys(names, 0)) if is_stepped else one.solve())
        for one, names in ((plain, "uv"), (other, "AB"))
    )
    assert found["A"] / speed == pytest.approx(wanted["u"], abs=1e-8)
    assert found["q"] / density / speed**2 == pytest.approx(wanted["p"], abs=1e-7)


@pytest.mark.parametrize(
    "ends",
    [
        [*INFLOW, *(Condition(text, x=3) for text in ("u_x = 0", "v_x = 0", "p = 0"))],
        [*INFLOW, *(Condition(text, x=3) for text in ("b*u_x = p", "v_x = 0"))],
        [*INFLOW, *(Condition(text, x=3) for text in ("u_x = 0", "v_x = 0"))],
        [*INFLOW, *(Condition(text, x=3) for text in ("u = 4*y*(1 - y)", "v = 0"))],
        [Condition("p = 2.4", x=0), Condition("p = 0", x=3), Condition("v = 0", x=0), Condition("v = 0", x=3)],
    ],
    ids=["outflow", "traction", "no pressure", "both given", "pressures"],
)
@pytest.mark.parametrize("is_stepped", [False, True])
def test_poiseuille_flow_is_exact_under_each_textbook_end(ends, is_stepped):
    variety = flow(({"t": clock(5)} if is_stepped else {}) | CHANNEL, walls("y") + ends)
    found = variety.unpack(
        variety.simulate({"u": lambda y: 4 * y * (1 - y), "v": 0}) if is_stepped else variety.solve()
    )
    y = np.linspace(0, 1, 17)
    assert np.abs(found["u"] - 4 * y * (1 - y)).max() < 1e-9 and np.abs(found["v"]).max() < 1e-9
    assert np.diff(found["p"], axis=-2) == pytest.approx(-0.8 / 12, abs=1e-8)


@pytest.mark.parametrize(
    "mask", [lambda x, y: (x >= 1) | (y >= 0.5), lambda x, y: np.hypot(x - 1, y - 0.45) > 0.2], ids=["step", "cylinder"]
)
def test_what_enters_a_masked_channel_leaves_it(mask):
    axes = {"x": Axis(0, 3, 72), "y": line(24), "mask": mask}
    conditions = [
        Condition("u = max(0, 8*(y - 0.5)*(1 - y))", x=0),
        *(Condition(x, x=3) for x in ("b*u_x = p", "v_x = 0")),
    ]
    u = solved(flow(axes, [*conditions, *(Condition(f"{f} = 0", on="boundary") for f in "uv")], 0.02))["u"]
    fluxes = np.nansum(u[:-1] + u[1:], axis=1) / 2
    assert fluxes[[40, 60, -1]] == pytest.approx(np.nansum(u[0]), rel=0.002)


@pytest.mark.parametrize("scheme", ["midpoint", "backward", "forward"])
def test_vortices_decay_and_an_impulse_leaves_no_zigzag(scheme):
    variety = flow({"t": clock(60, scheme, 0.3), "x": ring(24), "y": ring(24)}, [], 0.01)
    first = {
        "u": lambda x, y: sin(2 * pi * x) * (cos(2 * pi * y) + 0.1),
        "v": lambda x, y: -cos(2 * pi * x) * sin(2 * pi * y),
    }
    found, x = variety.unpack(variety.simulate(first)), 2 * pi * np.arange(24) / 24
    decay = exp(-0.08 * pi**2 * 0.3)
    assert found["u"][-1] == pytest.approx(decay * np.outer(sin(x), cos(x)), abs=0.005)
    assert found["p"][-1] == pytest.approx(decay**2 * (cos(2 * x)[:, None] + cos(2 * x)) / 4, abs=0.03)
    assert np.abs(found["p"].mean(axis=(1, 2))).max() < 1e-12


@pytest.mark.parametrize(("axes", "steps", "nu"), [("xy", 36, 0.02), ("xy", 36, 3), ("xyz", 10, 0.1)])
def test_a_stepped_cavity_meets_its_rows_and_settles_near_the_steady_one(axes, steps, nu):
    space = dict.fromkeys(axes, line(steps))
    variety = flow({"t": clock(12, "backward", 1 / nu)} | space, lid(axes), nu)
    w = variety.simulate(dict.fromkeys("uvw"[: len(axes)], 0))
    assert np.abs(variety.residual(w)[: sum(term.size for term in variety.system.terms[: len(axes) + 1])]).max() < 1e-8
    assert variety.unpack(w)["u"][-1] == pytest.approx(solved(flow(space, lid(axes), nu))["u"], abs=0.002)


@pytest.mark.parametrize("k", ["(1 + 99*heaviside(y - 0.53))", "k"])
@pytest.mark.parametrize("accuracy", [2, 4])
def test_layers_in_series_pass_one_flux_in_mixed_form(k, accuracy):
    texts = [f"u + {k}*p_x = 0", f"v = -{k}*(p_y + 9)", "u_x + v_y = 0"]
    ends = [Condition("p = 10", y=0), Condition("p = 0", y=1), Condition("u = 0", x=0), Condition("u = 0", x=1)]
    equation = Equation(texts, {"k": lambda y: 1 + 99 * (y > 0.53)}, ["u", "v", "p"])
    found = solved(Variety(equation, Grid(**dict.fromkeys("xy", line(12, accuracy=accuracy))), conditions=ends))
    assert found["v"] == pytest.approx(1 / (0.53 + 0.0047), rel=1e-6)


def test_convection_in_a_mantle_carries_the_heat_of_blankenbach():
    """At a Rayleigh number of 10^4 the Nusselt number is 4.884 (Blankenbach and others, 1989)."""
    texts = ["p_x = u_xx + u_yy", "p_y = v_xx + v_yy + 1e4*T", "u_x + v_y = 0", "T_t + u*T_x + v*T_y = T_xx + T_yy"]
    sides = [Condition(text, x=x) for x in (0, 1) for text in ("u = 0", "v_x = 0", "T_x = 0")]
    sides += [Condition(text, y=y) for y in (0, 1) for text in ("v = 0", "u_y = 0", f"T = {1 - y}")]
    grid = Grid(t=clock(60, "backward", 0.3), x=line(36), y=line(36))
    variety = Variety(Equation(texts, fields=["u", "v", "p", "T"]), grid, conditions=sides)
    T = variety.unpack(variety.simulate({"T": lambda x, y: 1 - y + cos(pi * x) * sin(pi * y) / 10}))["T"][-1]
    assert np.trapezoid(T[:, -2] - T[:, -1]) == pytest.approx(4.884, rel=0.01)


def test_initial_conditions_in_solve_give_what_simulate_does():
    axes = {"t": clock()} | SQUARE
    stated = flow(axes, [*lid(), Condition("u = 0", t=0), Condition("v = 0", t=0)])
    assert stated.solve() == pytest.approx(flow(axes, lid()).simulate({"u": 0, "v": 0}), abs=1e-9)


def test_a_fluid_at_rest_bears_its_weight():
    texts = ["u_t + p_x = u_xx + u_yy", "v_t + p_y = v_xx + v_yy - 9.81", "u_x + v_y = 0"]
    variety = Variety(Equation(texts, fields=["u", "v", "p"]), Grid(t=clock(), **SQUARE), conditions=walls("xy"))
    found = variety.unpack(variety.simulate({"u": 0, "v": 0}))
    assert np.abs(found["v"]).max() < 1e-12 and np.diff(found["p"]) == pytest.approx(-9.81 / 24)


def test_a_heated_cavity_carries_the_heat_of_de_vahl_davis():
    """At a Rayleigh number of 10^4 the mean Nusselt number is 2.243 (de Vahl Davis, 1983)."""
    texts, fields = navier_stokes("xy", False)
    texts = [texts[0], texts[1] + " + 7100*T", texts[2], "u*T_x + v*T_y = T_xx + T_yy"]
    heated = [Condition("T = 1", x=0), Condition("T = 0", x=1), *(Condition("T_y = 0", y=y) for y in (0, 1))]
    equation = Equation(texts, {"a": 1.0, "b": 0.71}, [*fields, "T"])
    T = solved(Variety(equation, Grid(x=line(40), y=line(40)), conditions=walls("xy") + heated))["T"]
    assert np.trapezoid(T[0] - T[1]) == pytest.approx(2.243, rel=0.01)


def test_a_pipe_has_the_drop_of_hagen_and_poiseuille():
    texts = ["p_r = u_rr + u_r/r - u/r^2 + u_zz", "p_z = w_rr + w_r/r + w_zz", "diff(r*u, r)/r + w_z = 0"]
    conditions = [Condition("u = 0", on="boundary"), Condition("w = 0", r=1), Condition("w_r = 0", r=0)]
    conditions += [Condition("w = 1 - r^2", z=0), Condition("w_z = p", z=2)]
    variety = Variety(
        Equation(texts, fields=["u", "w", "p"]), Grid(r=line(16), z=Axis(0, 2, 20)), conditions=conditions
    )
    assert solved(variety)["p"][:, 0] == pytest.approx(8, rel=1e-6)


def test_an_inflow_that_cannot_leave_is_refused_and_a_small_excess_is_told():
    def outflow(share):
        return flow(
            CHANNEL, [*walls("y"), *INFLOW, Condition(f"u = {4 * share}*y*(1 - y)", x=3), Condition("v = 0", x=3)]
        )

    with pytest.raises(InconsistentError, match="miss their balance"):
        outflow(0).solve()
    with pytest.warns(AccuracyWarning, match="by 4%.*uniform source"):
        outflow(0.96).solve()


@pytest.mark.parametrize(
    ("variety", "words"),
    [
        (flow(CHANNEL, [*walls("y"), *INFLOW, Condition("p = 0", x=3)]), "'u' at x = 3; 'v' at x = 3"),
        (flow({"t": clock()} | SQUARE, [*lid(), Condition("u = 0", t=0)]), "'v' at t = 0"),
        (Variety(Equation("u_xx + u_yy = 0"), Grid(x=ring(8), y=ring(8))), "1 degree of freedom.*the level of 'u'"),
        (
            Variety(Equation("u_xx + u_yy = 1"), Grid(**SQUARE), conditions=[Condition("u = 0", x=x) for x in (0, 1)]),
            "'u' at y = 0, y = 1",
        ),
    ],
)
def test_freedom_that_is_left_is_named_with_its_place(variety, words):
    with pytest.raises(ValueError, match=words):
        variety.solve()
