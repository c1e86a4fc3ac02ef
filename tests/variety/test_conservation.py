"""Totals that an equation in flux form conserves. Random problems must keep them to rounding."""

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from scipy.special import erf

from pilr import PILR, Axis, Condition, Equation, Grid, Unknown, Variety

#: Each is a flux along the axis `x`, and ways to say that none passes.
FLUXES = {
    "0.3*u_x + 2*u": ["0.3*u_x + 2*u = 0", "u_x = -2*u/0.3", "-3*du/dx = 20*u"],
    "(1 + x)*u_x - cos(3*x)*u": ["(1 + x)*u_x = cos(3*x)*u", "u*cos(3*x)/(1 + x) - u_x"],
    "u^2*u_x": ["u_x = 0", "u^2*u_x = 0", "diff(u^3, x)"],
    "(0.2 + u)*u_x + u*(1 - u/3)": ["(0.2 + u)*u_x + u*(1 - u/3) = 0", "u_x = u*(u - 3)/(0.6 + 3*u)"],
    "u_x/sqrt(1 + u_x^2)": ["u_x = 0", "u_x/sqrt(1 + u_x^2) = 0"],
    "(1 + 9*heaviside(x - 0.37))*u_x + u": ["(1 + 9*heaviside(x - 0.37))*u_x + u = 0"],
}
STORAGES = {"u": lambda u: u, "u + u^3": lambda u: u + u**3, "log(1 + u)": np.log1p}


def line(rng, steps, scheme="central", accuracy=None, periodic=False):
    nodes = np.append(0, np.cumsum(1 + rng.integers(2) * rng.random(steps)))
    return Axis.from_nodes(nodes / nodes[-1], periodic, scheme, accuracy)


def clock(rng):
    scheme, accuracy = [("backward", 1), ("backward", 2), ("midpoint", 2)][rng.integers(3)]
    return Axis.from_nodes(np.linspace(0, 1, 21) ** rng.choice([1, 1.3]) / 50, False, scheme, accuracy)


def hump(**at):
    return 1 + 0.5 * np.cos(sum((2 + (name == "x")) * x for name, x in at.items() if name != "t"))


def total(grid, values):
    """By the trapezoidal rule, at each level."""
    for axis in list(grid.axis.values())[:0:-1]:
        values = np.trapezoid(values.take(range(axis.steps + 1), -1, mode="wrap"), axis.ends)
    return values


def simulated(text, grid, conditions, params=None, initial=hump):
    variety = Variety(Equation(text, params, "u"), grid, conditions=conditions)
    return variety.unpack(variety.simulate(initial))["u"]


def assert_constant(totals, tolerance=1e-11):
    assert np.ptp(totals) < tolerance * abs(totals[0]), totals


pytestmark = pytest.mark.filterwarnings("ignore:.*zigzags")


@pytest.mark.parametrize("seed", range(24))
def test_on_a_line(seed):
    rng = np.random.default_rng(seed)
    flux, ways = list(FLUXES.items())[seed % len(FLUXES)]
    storage = rng.choice(list(STORAGES))
    scheme, accuracy = [("central", 2), ("central", 2), ("forward", 1), ("backward", 2)][rng.integers(4)]
    grid = Grid(t=clock(rng), x=line(rng, 17, scheme, accuracy))
    walls = [Condition(str(rng.choice(ways)), x=x) for x in (0, 1)]
    u = simulated(f"diff({storage}, t) = diff({flux}, x)", grid, walls)
    assert np.allclose(u[0], hump(x=grid.axis["x"].nodes)) and np.abs(u[-1] - u[0]).max() > 1e-3
    assert_constant(total(grid, STORAGES[storage](u)))


@pytest.mark.parametrize(
    ("text", "wall"),
    [
        ("u_t = u_xx", "u_x = 0"),
        ("u_t + 4*u_x = 0.5*u_xx", "u_x = 8*u"),
        ("u_t + diff(u^2/2, x) = 0.5*u_xx", "u_x = u^2"),
        ("u_t = diff(u^3, x, 2)", "u_x = 0"),
        ("u_t = diff(max(u - 1, 0) + u/9, x, 2)", "u_x = 0"),
        ("u_t = diff((1 + x)*u, x, 2) - diff(x*u, x)", "diff((1 + x)*u, x) = x*u"),
        ("u_t = -0.01*diff(u^3*u_xxx, x)", "u_xxx = 0; u_x = 0"),
        ("u_t = diff(u^3 - u - 0.01*u_xx, x, 2)", "u_x = 0; u_xxx = 0"),
    ],
)
@pytest.mark.parametrize("power", [1, 1.3])
def test_however_the_equation_is_written(text, wall, power):
    grid = Grid(t=Axis(0, 0.05, 20, scheme="backward"), x=Axis.from_nodes(np.linspace(0, 1, 20) ** power))
    walls = [Condition(one, x=x) for x in (0, 1) for one in wall.split(";")]
    assert_constant(total(grid, simulated(text, grid, walls)))


@pytest.mark.parametrize("scheme", ["central", "backward"])
@pytest.mark.parametrize("text", ["u_t = u_xx - 3*u_x", "u_t = u_xx - diff((2 + sin(2*pi*x))*u, x)"])
def test_around_an_uneven_ring(text, scheme):
    ring = Axis.from_nodes(np.linspace(0, 1, 20) ** 1.4, True, scheme)
    grid = Grid(t=Axis(0, 0.1, 10, scheme="backward"), x=ring)
    assert_constant(total(grid, simulated(text, grid, [])))


@pytest.mark.parametrize("accuracy", [4, 6])
@pytest.mark.parametrize("power", [1, 1.2])
def test_higher_accuracies_conserve_a_quadrature_of_their_order(accuracy, power):
    x = np.linspace(0, 1, 31) ** power
    walls = [Condition("(1 + x)*u_x + 5*u = 0", x=end) for end in (0, 1)]
    grid = Grid(x=Axis.from_nodes(x, accuracy=accuracy))
    D = Variety(Equation("diff((1 + x)*u_x + 5*u, x)"), grid, conditions=walls).matrix().toarray()
    assert scipy.linalg.null_space(D, 1e-12).shape[1] == 1
    grid = Grid(t=Axis(0, 20, 40, scheme="backward"), x=grid.axis["x"])
    u = simulated("u_t = diff((1 + x)*u_x + 5*u, x)", grid, walls, initial=1)
    assert np.allclose(u[-1], 64 / 15 / (1 + x) ** 5, rtol=20 * 0.1**accuracy, atol=0)


@pytest.mark.parametrize("seed", range(8))
def test_in_the_plane_and_in_a_box(seed):
    rng = np.random.default_rng(seed)
    names = "xyz" if seed == 0 else "xy"
    axes = {name: line(rng, 5 if seed == 0 else 9, periodic=seed % 4 == 3 and name == "y") for name in names}
    grid = Grid(t=clock(rng), **axes)
    fluxes = {name: list(FLUXES)[rng.integers(4)].replace("x", name) for name in names}
    if seed % 2:
        fluxes = {"x": f"{fluxes['x']} + 0.1*u_y", "y": f"{fluxes['y']} + 0.1*u_x"}
    walls = [Condition(flux, **{name: x}) for name, flux in fluxes.items() if not axes[name].periodic for x in (0, 1)]
    text = "u_t = " + " + ".join(f"diff({flux}, {name})" for name, flux in fluxes.items())
    assert_constant(total(grid, simulated(text, grid, list(rng.permutation(walls)))))


def test_with_the_fourth_order_in_the_plane():
    grid = Grid(t=Axis(0, 0.01, 5, scheme="backward"), x=Axis(0, 1, 10), y=Axis(0, 1, 9))
    walls = [Condition(f"u_{name * k} = 0", **{name: x}) for name in "xy" for x in (0, 1) for k in (1, 3)]
    assert_constant(total(grid, simulated("u_t = -u_xxxx - 2*u_xxyy - u_yyyy", grid, walls)))


def radial_total(grid, u, m):
    """The cell next to the centre reaches to it."""
    r = grid.axis["r"].nodes
    volumes = r**m * np.convolve(np.diff(r), [0.5, 0.5])
    volumes[1] /= 1 - (r[1] / (r[1] + r[2])) ** (m + 1) * (r[0] == 0)
    return total(Grid(**{name: axis for name, axis in grid.axis.items() if name != "r"}), u @ volumes)


@pytest.mark.parametrize("text", ["u_t = diff(r^{m}*(u_r + 2*u), r)/r^{m}", "r^{m}*u_t = diff(r^{m}*(u_r + 2*u), r)"])
@pytest.mark.parametrize(("m", "scheme", "first"), [(1, "forward", 0), (2, "midpoint", 0), (1, "backward", 0.4)])
@pytest.mark.parametrize("is_centre_stated", [False, True])
def test_in_a_cylinder_and_a_ball(text, m, scheme, first, is_centre_stated):
    r = first + np.linspace(0, 1, 13) ** (1 if scheme == "forward" else 1.2)
    grid = Grid(t=Axis(0, 0.03, 30, scheme=scheme), r=Axis.from_nodes(r))
    ends = r[[0, -1]] if first or is_centre_stated else r[-1:]
    walls = [Condition("u_r + 2*u = 0" if x else "u_r = 0", r=x) for x in ends]
    assert_constant(radial_total(grid, simulated(text.format(m=m), grid, walls), m), 1e-8)


@pytest.mark.parametrize("m", [1, 2])
def test_with_the_radial_derivatives_written_out(m):
    grid = Grid(t=Axis(0, 0.03, 30, scheme="backward"), r=Axis(0, 1, 12))
    u = simulated(f"u_t = u_rr + {m}/r*u_r", grid, [Condition("u_r = 0", r=r) for r in (0, 1)])
    r = grid.axis["r"].nodes
    assert_constant(radial_total(grid, u, 1) if m == 1 else total(grid, r**2 * u))


def test_in_a_closed_can_and_on_a_disc():
    t, r = Axis(0, 0.05, 10, scheme="backward"), Axis(0, 1, 8)
    rim, lids = Condition("u_r = 0", r=1), [Condition("u_z + 3*u = 0", z=z) for z in (0, 1)]
    can = Grid(t=t, z=Axis(0, 1, 7), r=r)
    u = simulated("u_t = diff(r*u_r, r)/r + diff(u_z + 3*u, z)", can, [rim, *lids])
    assert_constant(radial_total(can, u, 1))
    disc = Grid(t=t, a=Axis(0, 2 * np.pi, 8, periodic=True), r=r)
    u = simulated("u_t = diff(r*u_r, r)/r + u_aa/r^2", disc, rim, initial=lambda r, a: 1 + r * np.cos(a) + r**2)
    assert_constant(radial_total(disc, u, 1), 1e-8)


@pytest.mark.parametrize("accuracy", [2, 4])
@pytest.mark.parametrize("power", [1, 1.3])
def test_waves_between_walls_do_not_grow(accuracy, power):
    x = Axis.from_nodes(np.linspace(0, 1, 21) ** power, accuracy=accuracy)
    walls = [Condition("u_x = 0", x=end) for end in (0, 1)]
    grid = Grid(t=Axis(0, 60, 6000, scheme="midpoint"), x=x)
    assert np.abs(simulated("u_tt = u_xx", grid, walls, initial={"u": hump, "u_t": 0})).max() < 1.6


SYSTEMS = {
    "ions": (
        ["u_t = diff(u_x + u*f_x, x)", "v_t = diff(v_x - v*f_x, x)", "f_xx = v - u"],
        ["f_x*u + u_x = 0", "f = 3*x", "v_x = v*f_x"],
    ),
    "chemotaxis": (["u_t = diff(u_x - 2*u*v_x, x)", "v_t = v_xx + u - v"], ["v_x = 0", "u_x = 0"]),
    "a leaking signal": (["u_t = diff(u_x - u*v_x, x)", "v_t = v_xx"], ["v_x = (1 - 2*x)*v", "u_x = (1 - 2*x)*u*v"]),
    "cross-diffusion": (["u_t = u_xx + 0.4*v_xx", "v_t = diff(v_x + u*u_x/3, x)"], ["u_x + v_x = 0", "u_x = 0"]),
    "Cahn-Hilliard": (["u_t = f_xx", "f = u^3 - u - 0.01*u_xx"], ["u_x = 0", "f_x = 0"]),
}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("seed", range(2))
def test_in_systems(name, seed):
    rng = np.random.default_rng(seed)
    texts, walls = SYSTEMS[name]
    fields = [field for field in "uvf" if any(f"{field}_" in text for text in texts)]
    grid = Grid(t=clock(rng), x=line(rng, 15))
    conditions = [Condition(str(text), x=x) for x in (0, 1) for text in rng.permutation(walls)]
    variety = Variety(Equation(texts, fields=fields), grid, conditions=conditions)
    found = variety.unpack(variety.simulate({"u": hump} | ({"v": lambda x: 1 + x**2} if "v" in fields else {})))
    assert_constant(total(grid, found["u"]))


def test_what_passes_a_wall_is_what_its_condition_says():
    """A logged flux enters on the left. On the right a bath of capacity 2 takes up what leaves."""
    times = np.linspace(0, 1, 101)
    q = pd.Series(1.0 * (np.arange(101) % 10 < 3), pd.Index(times, name="t"))
    grid = Grid(t=Axis(0, 1, 10, scheme="backward"), x=Axis.from_nodes(np.linspace(0, 1, 12) ** 1.5))
    walls = [Condition("-(1 + u^2)*u_x = q", x=0), Condition("2*u_t = -(1 + u^2)*u_x", x=1)]
    u = simulated("u_t = diff((1 + u^2)*u_x, x)", grid, walls, {"q": q})
    assert_constant(total(grid, u) + 2 * u[:, -1] - 0.3 * grid.axis["t"].nodes)


def test_a_condition_that_turns_into_a_value_stays_finite():
    grid = Grid(t=Axis(0, 1, 10, scheme="backward"), x=Axis(0, 1, 10))
    walls = [Condition("a*u_x + (1 - a)*u = 0", x=1), Condition("u_x = 0", x=0)]
    u = simulated("u_t = u_xx", grid, walls, {"a": lambda t: 1.0 * (t < 0.5)})
    assert_constant(total(grid, u)[:5])
    assert np.abs(u[6:, -1]).max() < 1e-12


def masked(mask, steps, end=0.1, accuracy=2):
    side = Axis(-1, 1, steps, accuracy=accuracy)
    return Grid(t=Axis(0, end, 10, scheme="backward"), x=side, y=side, mask=mask)


def lacks_a_neighbour(grid, k):
    kept = np.pad(grid.mask, 1)
    return (kept & ~(np.roll(kept, 1, k) & np.roll(kept, -1, k)))[1:-1, 1:-1, 1:-1]


def masked_total(grid, u):
    """A node counts half for each axis along which it lacks a neighbour."""
    return np.nansum(u * 0.5 ** sum(lacks_a_neighbour(grid, k) * 1 for k in (1, 2)), axis=(1, 2))


SHAPES = {
    "disc": lambda x, y: x**2 + y**2 <= 1,
    "ring": lambda x, y: np.abs(np.hypot(x, y) - 0.65) < 0.3,
    "ell": lambda x, y: (x < 0.01) | (y < 0.01),
    "diamond": lambda x, y: np.abs(x) + np.abs(y) < 0.95,
}
SETTLING = "u_t = diff((1 + u)*u_x, x) + diff((1 + u)*u_y + 2*u, y)"


@pytest.mark.parametrize("shape", SHAPES)
def test_on_a_mask_with_a_condition_for_each_side(shape):
    grid = masked(SHAPES[shape], 20)
    walls = [
        Condition("u_x = 0", on=lacks_a_neighbour(grid, 1)),
        Condition("(1 + u)*u_y + 2*u = 0", on=lacks_a_neighbour(grid, 2)),
    ]
    assert_constant(masked_total(grid, simulated(SETTLING, grid, walls)))


def test_a_corner_needs_only_one_condition_and_walls_keep_their_length():
    grid = masked(SHAPES["ell"], 12)
    upright = lacks_a_neighbour(grid, 1)
    walls = [
        Condition("u_x = sign(x + 0.5)", on=upright),
        Condition("u_y = 3*sign(y + 0.5)", on=lacks_a_neighbour(grid, 2) & ~upright),
    ]
    u = simulated("u_t = u_xx + u_yy", grid, walls)
    assert_constant(masked_total(grid, u) / 36 - (4 + 3 * 4) * grid.axis["t"].nodes)


@pytest.mark.parametrize(("shape", "accuracy"), [("disc", 2), ("ring", 2), ("disc", 4)])
@pytest.mark.parametrize("wall", ["x*(1 + u)*u_x + y*((1 + u)*u_y + 2*u) = 0", "x*u_x + y*u_y = -2*y*u/(1 + u)"])
def test_on_a_mask_with_a_normal(shape, accuracy, wall):
    grid = masked(SHAPES[shape], 20, accuracy=accuracy)
    assert_constant(masked_total(grid, simulated(SETTLING, grid, Condition(wall, on="boundary"))))


def test_a_system_on_a_mask():
    grid = masked(SHAPES["disc"], 14)
    texts = ["u_t = diff(u_x - u*v_x, x) + diff(u_y - u*v_y, y)", "v_t = v_xx + v_yy + u - v"]
    walls = [Condition(f"x*{field}_x + y*{field}_y = 0", on="boundary") for field in "uv"]
    variety = Variety(Equation(texts, fields=["u", "v"]), grid, conditions=walls)
    assert_constant(masked_total(grid, variety.unpack(variety.simulate({"u": hump, "v": lambda x: x}))["u"]))


@pytest.mark.parametrize(("k", "flux"), [(1, "x*u_x + y*u_y"), (3, "x*u_x + 3*y*u_y")])
def test_a_staircase_passes_the_flux_of_the_wall_that_it_stands_for(k, flux):
    """u = x^2 + y^2/k + 4t, to the first order in the step."""
    errors = []
    for steps in (16, 64):
        grid = masked(lambda x, y: x**2 + y**2 < 0.9, steps)
        wall = Condition(f"{flux} = 2*(x^2 + y^2)", on="boundary")
        u = simulated(f"u_t = u_xx + {k}*u_yy", grid, wall, initial=lambda x, y: x**2 + y**2 / k)
        t, x, y = grid.mesh().values()
        errors.append(np.nanmax(np.abs(u - x**2 - y**2 / k - 4 * t)))
    assert errors[1] < min(0.02, errors[0] / 2.5), errors


@pytest.mark.parametrize("accuracy", [2, 4])
def test_laplaces_equation_keeps_its_order_on_a_mask(accuracy):
    walls = {
        2: [Condition("x*u_x + y*u_y + u = exp(x)*(cos(y)*(1 + x) - y*sin(y))", on="boundary")],
        4: [
            Condition("u_x = u", x=1),
            *(Condition("u = exp(x)*cos(y)", **at) for at in ({"x": -1}, {"y": -1}, {"y": 1})),
        ],
    }
    masks = {2: lambda x, y: x**2 + y**2 < 0.9, 4: lambda x, y: x + y > -1.99}
    errors = []
    for steps in (20, 80):
        side = Axis(-1, 1, steps, accuracy=accuracy)
        grid = Grid(x=side, y=side, mask=masks[accuracy])
        variety, (x, y) = Variety(Equation("u_xx + u_yy = 0"), grid, conditions=walls[accuracy]), grid.mesh().values()
        errors.append(np.nanmax(np.abs(variety.unpack(variety.solve())["u"] - np.exp(x) * np.cos(y))))
    assert errors[1] < errors[0] / 4 ** (accuracy - 0.3)


def test_a_settled_tracer_on_a_disc_has_a_free_total():
    grid = Grid(x=Axis(-1, 1, 20), y=Axis(-1, 1, 20), mask=SHAPES["disc"])
    wall = Condition("x*(u_x + 5*u) + y*u_y = 0", on="boundary")
    assert Variety(Equation("diff(u_x + 5*u, x) + u_yy = 0"), grid, conditions=wall).dimension().value == 1


def test_an_oblique_condition_is_not_taken_for_a_wall():
    grid = masked(lambda x, y: x**2 + y**2 < 0.9, 40)
    wall = Condition("(x - y/2)*u_x + (y + x/2)*u_y = x - y/2", on="boundary")
    u = simulated("u_t = u_xx + u_yy", grid, wall, initial=lambda x: x)
    assert np.nanmax(np.abs(u - grid.mesh()["x"])) < 1e-9


@pytest.mark.parametrize("scheme", ["forward", "backward", "midpoint"])
@pytest.mark.parametrize("time", [0, 0.01, 0.1, 0.47, 0.5, 0.99])
def test_a_dose_is_delivered_whole(scheme, time):
    grid = Grid(t=Axis.from_nodes(np.linspace(0, 1, 11) ** (1 + (time > 0.4) / 5), scheme=scheme))
    for text in ("u_t = 3*diff(heaviside(t - a), t)", "diff(u - 3*heaviside(t - a), t) = 0"):
        u = simulated(text, grid, [], {"a": float(time)}, 0)
        assert u[-1] == pytest.approx(3, 1e-12) and np.diff(u).min() > -1e-12
    u = simulated("u_t = f_t", grid, [], {"f": lambda t: 3.0 * (t > time)}, 0)
    assert u[-1] == pytest.approx(3, 1e-8)


def test_a_dose_converges_at_the_second_order_and_its_time_is_found():
    def model(steps, time):
        equation = Equation("u_t = -u + diff(heaviside(t - a), t)", {"a": time})
        return Variety(equation, Grid(t=Axis(0, 3, steps, scheme="midpoint")), conditions=Condition("u = 0", t=0))

    errors = [abs(model(steps, 1 / 3 * 3.1).solve()[-1] - np.exp(3.1 / 3 - 3)) for steps in (30, 120)]
    assert errors[1] < errors[0] / 12
    t = np.linspace(1.5, 3, 20)
    for start in (0, 0.4):
        found = PILR(model(300, Unknown(start, bounds=(0, 1.4)))).fit(t, np.exp(1.03 - t) + 1e-3 * np.cos(40 * t))
        assert found.params_["a"] == pytest.approx(1.03, abs=2e-3)


def test_a_dose_in_a_rod_and_an_impulse():
    grid = Grid(t=Axis(0, 1, 20, scheme="backward"), x=Axis(0, 1, 40))
    walls = [Condition("u_x = 0", x=0), Condition("u_x = 2*diff(heaviside(t - 0.6), t)", x=1)]
    u = simulated("u_t = u_xx + exp(-x^2)*diff(heaviside(t - 0.3), t)", grid, walls, initial=0)
    assert total(grid, u)[[4, 9, -1]] == pytest.approx(
        np.sqrt(np.pi) / 2 * erf(1) * np.array([0, 1, 1]) + [0, 0, 2], abs=1e-4
    )
    grid = Grid(t=Axis(0, 2, 200, scheme="midpoint"))
    u = simulated("u_tt + u = diff(heaviside(t - 0.503), t)", grid, [], initial={"u": 0, "u_t": 0})
    assert u[-1] == pytest.approx(np.sin(2 - 0.503), abs=1e-4)
    with pytest.raises(ValueError, match="impulse before t = 0.025.*initial rate"):
        Variety(Equation("u_tt + u = diff(heaviside(t), t)"), grid)


@pytest.mark.parametrize("scheme", ["forward", "backward", "midpoint"])
@pytest.mark.parametrize("seed", range(3))
def test_a_log_delivers_its_integral(scheme, seed):
    rng = np.random.default_rng(seed)
    times = np.sort(np.append([0, 1], rng.random(10 ** (seed + 1))))
    q = pd.Series(rng.random(len(times)) ** 4, pd.Index(times, name="t"))
    u = simulated("u_t = q", Grid(t=line(rng, 13, scheme)), [], {"q": q}, 0)
    assert u[-1] == pytest.approx(np.trapezoid(q, times), 1e-12)


def test_a_stored_amount_follows_a_logged_volume_and_a_law():
    grid = Grid(t=Axis(0, 1, 7, scheme="midpoint"))
    volume = pd.Series([1, 3, 0.5, 2], pd.Index([0, 0.3, 0.35, 1], name="t"))
    u = simulated("diff(V*u, t) = 1", grid, [], {"V": volume}, 1)
    assert np.allclose(u * np.interp(grid.axis["t"].nodes, volume.index, volume), 1 + grid.axis["t"].nodes)
    u = simulated("H_t = 3", grid, [], {"H": lambda u: u + np.tanh(5 * u)}, -1)
    assert_constant(u + np.tanh(5 * u) - 3 * grid.axis["t"].nodes)


def test_a_fine_profile_of_layers_keeps_its_resistance():
    x = np.linspace(0, 1, 2001)
    k = pd.Series(np.where(np.arange(2001) % 50 < 10, 0.1, 1), pd.Index(x, name="x"))
    ends = [Condition("u = 0", x=0), Condition("k*u_x = 1", x=1)]
    u = Variety(Equation("diff(k*u_x, x) = 0", {"k": k}), Grid(x=Axis(0, 1, 8)), conditions=ends).solve()
    assert u[-1] == pytest.approx(np.trapezoid(1 / k, x))


def test_initial_values_may_be_given_twice_if_they_agree():
    known = [Condition("u = 0", x=0), Condition("u_x = 0", x=1), Condition("u_t = x", t=0)]
    variety = Variety(
        Equation("u_tt = u_xx + 1"), Grid(t=Axis(0, 1, 40, scheme="forward"), x=Axis(0, 1, 9)), conditions=known
    )
    assert np.allclose(variety.simulate({"u": 0, "u_t": lambda x: x}), variety.simulate({"u": 0}))
    with pytest.raises(ValueError, match="contradict"):
        variety.simulate({"u": 0, "u_t": 0})
