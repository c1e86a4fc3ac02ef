"""Manufactured solutions. SymPy finds the source and the boundary values, and each error must fall at its order."""

import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import sympy

from pilr import PILR, Axis, BSpline, Chebyshev, Condition, Equation, Fourier, Grid, Variety

SYMBOLS = {name: sympy.Symbol(name, real=True) for name in ("t", "x", "y", "r")}


def exactly(text, solution):
    """The text with each field replaced by its solution. Steps are constant on either side."""
    text = re.sub(
        r"\b([a-z])_([txyr]+)\b", lambda found: f"diff({found[1]}, {', '.join(found[2])})", text.replace("^", "**")
    )
    names = SYMBOLS | {"heaviside": lambda g: sympy.Piecewise((0, g < 0), (1, True))}
    return sympy.sympify(text, names | {name: exactly(value, {}) for name, value in solution.items()})


def function_of(expression):
    symbols = sorted(expression.free_symbols, key=str)
    return sympy.lambdify(symbols, expression, "numpy") if symbols else float(expression)


@dataclass
class Case:
    """Each operator and each condition equals what the solution makes of it. `typed` stands in for the operators in
    pilr, with `params`, which may depend on the basis."""

    operators: str
    solution: str | dict
    basis: object
    conditions: list
    order: float
    way: str = "solve"
    sizes: tuple = (16, 32, 64)
    typed: str | None = None
    params: object = field(default=lambda basis: {})

    @property
    def fields(self):
        return self.solution if isinstance(self.solution, dict) else {"u": self.solution}

    def variety(self, n):
        basis = self.basis(n)
        params = dict(self.params(basis))

        def equal(typed, text, **where):
            value = exactly(text, self.fields).subs({SYMBOLS[axis]: x for axis, x in where.items()})
            params[name := f"g{len(params)}"] = function_of(value)
            return f"{typed} = {name}"

        texts = list(map(equal, (self.typed or self.operators).split(";"), self.operators.split(";")))
        conditions = [
            Condition(equal(text, text, **{k: v for k, v in where.items() if k != "on"}), **where)
            for text, where in self.conditions
        ]
        return Variety(Equation(texts, params, list(self.fields)), basis, conditions=conditions)

    def error(self, n):
        variety = self.variety(n)
        basis = variety.basis
        low, high = np.array(list(basis.domain.values()), float).T
        points = np.random.default_rng(0).uniform(low, high, (200, len(low)))
        X = basis.nodes if isinstance(basis, Grid) else points

        def truth(X):
            values = [exactly(name, self.fields) for name in self.fields]
            return np.concatenate([sympy.lambdify([SYMBOLS[a] for a in basis.axes], v)(*X.T) for v in values])

        if self.way == "solve":
            w = variety.solve()
        elif self.way == "fit":
            w = PILR(variety, xi=0, nu=np.inf).fit(points, truth(points).reshape(len(self.fields), -1).T).coef_
        else:
            w = variety.simulate({key: function_of(exactly(key, self.fields)) for key in self.way.split()})
        return np.abs(variety.design(X) @ w - truth(X)).max()


def grid(**axes):
    """Unit axes of n steps, each with its scheme and perhaps its accuracy or its kind, as in "backward 2 ring"."""

    def axis(words, n):
        words = words.split()
        steps = n * (1 + ("double" in words))
        nodes = np.linspace(0, 1, steps + 1)
        nodes += 0.05 * np.sin(2 * np.pi * nodes) * ("uneven" in words)
        accuracy = next((int(word) for word in words if word.isdigit()), None)
        return Axis.from_nodes(nodes, "ring" in words, words[0], accuracy)

    return lambda n: Grid(**{name: axis(words, n) for name, words in axes.items()})


def ends(left="u", right="u", axis="x"):
    return [(text, {axis: x}) for text, x in ((left, 0), (right, 1)) if text]


def start(*texts):
    return [(text, {"t": 0}) for text in texts]


def disc(n):
    axis = Axis(-1, 1, n)
    return Grid(x=axis, y=axis, mask=lambda x, y: x**2 + y**2 < 0.9)


def spline(axis="x", degree=3):
    return lambda n: BSpline(axis, (0, 1), n + degree, degree)


LINE = grid(x="central")
PLANE = grid(x="central", y="central")
ROD = grid(t="midpoint", x="central")
BALL = grid(t="midpoint", r="central")
WALL = [("u", {"on": "boundary"})]
INFLOW = ends(right=None)
RIM = ends(None, "u", "r")
SMALL = (8, 16, 32)
SMOOTH = "exp(x)*cos(2*x)"
WAVE = "sin(2*x - 3*t) + 2"
RIPPLE = "sin(2*pi*x - t) + 2"
#: Conductivities of 1 and 10 that meet at 1/3, and a solution whose flux is smooth: that of sin(x) + x.
LAYERS = "(1 + 9*heaviside(x - 1/3))"
KINKED = f"(sin(x) + x - sin(1/3) - 1/3)/{LAYERS}"


def layered(x):
    return np.where(x < 1 / 3, 1.0, 10.0)


CASES = {
    # Transport
    "upwind": Case("u_t + u_x", WAVE, grid(t="backward", x="backward"), INFLOW, 1, "u"),
    "upwind, explicit, leftwards": Case("u_t - u_x", WAVE, grid(t="forward double", x="forward"), ends(None), 1, "u"),
    "upwind, space first": Case("u_t + u_x", WAVE, grid(x="backward", t="backward"), INFLOW, 1, "u"),
    "upwind, second order, ring": Case("u_t + u_x", RIPPLE, grid(t="midpoint", x="backward 2 ring"), [], 2, "u"),
    "upwind with diffusion": Case("u_t + u_x - u_xx/10", WAVE, grid(t="midpoint", x="backward"), ends(), 1, "u"),
    "upwind with diffusion, second order": Case(
        "u_t + u_x - u_xx/10", WAVE, grid(t="midpoint", x="backward 2 uneven"), ends() + start("u"), 2
    ),
    "upwind flux": Case("u_t + diff(u^2/2, x)", WAVE, grid(t="backward", x="backward"), INFLOW, 1, "u"),
    "upwind, steady": Case("u_x - u_xx/3", SMOOTH, grid(x="backward"), ends(), 1),
    "upwind, fitted": Case("u_t + u_x", WAVE, grid(t="backward", x="backward"), start("u") + INFLOW, 1, "fit"),
    "box scheme": Case("u_t + u_x", WAVE, grid(t="midpoint", x="midpoint"), INFLOW, 2, "u"),
    "outflow": Case("u_t + (1 + x)*u_x", WAVE, ROD, INFLOW, 2, "u"),
    "outflow, solved, uneven": Case(
        "u_t - u_x", WAVE, grid(t="midpoint", x="central uneven"), ends(None) + start("u"), 2
    ),
    "outflow at both ends": Case("u_t + (x - 0.5)*u_x", WAVE, ROD, [], 2, "u"),
    "outflow, nonlinear": Case("u_t + diff(u^2/2, x)", WAVE, ROD, INFLOW, 2, "u"),
    "outflow in the plane": Case(
        "u_t + u_x + u_y/2",
        "sin(2*x + y - 3*t)",
        grid(t="midpoint", x="central", y="central"),
        INFLOW + ends(right=None, axis="y"),
        2,
        "u",
        SMALL,
    ),
    "outflow between walls": Case(
        "u_t + u_x - u_yy",
        "sin(2*x + y - 3*t)",
        grid(t="midpoint", x="central", y="central"),
        INFLOW + ends(axis="y"),
        2,
        "u",
        SMALL,
    ),
    "acoustics": Case("u_t + v_x; v_t + u_x", {"u": WAVE, "v": "cos(x + t)"}, ROD, ends(), 2, "u v"),
    "steady transport": Case("u_x + u_y/2 + u", "sin(2*x + y)", PLANE, INFLOW + ends(right=None, axis="y"), 2),
    "first order, central": Case("u_x + u^2", SMOOTH, LINE, INFLOW, 2),
    # Jumps
    "layers by a step": Case(f"diff({LAYERS}*u_x, x)", KINKED, LINE, ends(), 2),
    "layers by a callable": Case(
        f"diff({LAYERS}*u_x, x)", KINKED, LINE, ends(), 2, typed="d/dx(k*du/dx)", params=lambda _: {"k": layered}
    ),
    "layers by an array": Case(
        "diff((1 + 9*heaviside(x - 0.5))*u_x, x)",
        "(sin(x) + x - sin(0.5) - 0.5)/(1 + 9*heaviside(x - 0.5))",
        LINE,
        ends(),
        2,
        sizes=(15, 31, 63),
        typed="(k*u')'",
        params=lambda basis: {"k": np.where(basis.nodes[:, 0] < 0.5, 1.0, 10.0)},
    ),
    "layers, uneven, with a flux": Case(f"diff({LAYERS}*u_x, x)", KINKED, grid(x="central uneven"), ends("u_x"), 2),
    "layers at a high accuracy": Case(f"diff({LAYERS}*u_x, x)", KINKED, grid(x="central 4"), ends(), 2),
    "layers in time": Case(f"u_t - diff({LAYERS}*u_x, x)", f"exp(-t)*{KINKED}", ROD, ends(), 2, "u"),
    "layers in the plane": Case(f"diff({LAYERS}*u_x, x) + diff({LAYERS}*u_y, y)", f"cos(y)*{KINKED}", PLANE, WALL, 2),
    "layers, nonlinear": Case(f"diff({LAYERS}*(1 + u^2)*u_x, x)", KINKED, LINE, ends(), 2),
    "a smooth array": Case(
        "diff(exp(x)*u_x, x)",
        SMOOTH,
        grid(x="central 4"),
        ends(),
        4,
        typed="diff(k*u_x, x)",
        params=lambda basis: {"k": np.exp(basis.nodes[:, 0])},
    ),
    "a source that switches on": Case("u_t + u", "t + heaviside(t - 1/3)*sin(t - 1/3)", grid(t="midpoint"), [], 2, "u"),
    "a rate that switches on": Case(
        "u_t + 3*heaviside(t - 1/3)*u", "exp(-3*heaviside(t - 1/3)*(t - 1/3)) + t", grid(t="midpoint"), [], 2, "u"
    ),
    "a source in a part": Case("u_xx", "sin(x) + heaviside(x - 1/3)*(x - 1/3)^2", LINE, ends(), 2),
    # Conditions
    "stirred bath": Case("u_t - u_xx", WAVE, ROD, ends("u", "u_t + u_x"), 2, "u"),
    "stirred bath, implicit": Case(
        "u_t - u_xx", WAVE, grid(t="backward", x="central"), ends("u_t - u_x") + start("u"), 1
    ),
    "a rate on the boundary": Case("u_t - u_xx", WAVE, ROD, [("u_t + u", {"on": "boundary"})], 2, "u"),
    "absorbing end": Case(
        "u_tt - u_xx", WAVE, grid(t="forward double", x="central"), ends("u", "u_t + u_x"), 2, "u u_t"
    ),
    "absorbing end, solved": Case("u_tt - u_xx", WAVE, ROD, ends("u", "u_t + u_x") + start("u", "u_t"), 2),
    "radiation": Case("u_t - u_xx", WAVE, ROD, ends("u_x", "u_x + u^4/20"), 2, "u"),
    "fluxes in the plane": Case(
        "u_xx + u_yy - u", "exp(x)*sin(2*y)", PLANE, ends("u_x", "u_x") + ends("u_y", "u_y", "y"), 2
    ),
    "pure Neumann": Case("u_xx", SMOOTH, LINE, ends("u_x", "u_x"), 2, "fit"),
    "pure Neumann in the plane": Case(
        "u_xx + u_yy", "exp(x)*sin(2*y)", PLANE, ends("u_x", "u_x") + ends("u_y", "u_y", "y"), 2, "fit"
    ),
    "pure Neumann, fourth order": Case("u_xx", SMOOTH, grid(x="central 4"), ends("u_x", "u_x"), 4, "fit"),
    "pure Neumann on splines": Case("u_xx", SMOOTH, spline(), ends("u_x", "u_x"), 2, "fit"),
    "third order": Case("u_xxx + u*u_x", SMOOTH, LINE, ends() + ends(None, "u_x"), 2),
    "clamped beam": Case("u_xxxx", SMOOTH, LINE, ends() + ends("u_x", "u_x"), 2),
    "clamped beam in time": Case("u_t + u_xxxx", WAVE, ROD, ends() + ends("u_x", "u_x"), 2, "u"),
    "ball": Case("u_t - u_rr - 2/r*u_r", "exp(-t)*cos(2*r)", BALL, ends("u_r", "u", "r"), 2, "u"),
    "ball with a free centre": Case("u_t - u_rr - 2/r*u_r", "exp(-t)*cos(2*r)", BALL, RIM, 2, "u"),
    "cylinder, as a flux": Case("diff(r*u_r, r)/r - u^3", "cos(2*r)", grid(r="central"), RIM, 2),
    "cylinder, multiplied through": Case("r*u_t - diff(r*u_r, r)", "exp(-t)*cos(2*r)", BALL, RIM + start("u"), 2),
    "cylinder with lids": Case(
        "u_rr + u_r/r + u_yy", "cos(2*r)*exp(y)", grid(r="central", y="central"), RIM + ends(axis="y"), 2
    ),
    "polar": Case("u_rr + u_r/r + u_yy/(2*pi*r)^2", "exp(r*cos(2*pi*y))", grid(r="central", y="central ring"), RIM, 2),
    "Legendre": Case("u_t - diff(x*(1 - x)*u_x, x)", WAVE, ROD, [], 2, "u"),
    "Lane-Emden on splines": Case(
        "u_rr + 2/r*u_r + u^5", "(1 + r^2/3)^-0.5", spline("r"), [("u", {"r": 0}), ("u_r", {"r": 0})], 2
    ),
    "free centre on splines": Case("u_rr + u_r/r - u", "cos(2*r)", spline("r", 5), RIM, 4, sizes=SMALL),
    # Stiff and algebraic systems
    "stiff": Case("u_t + 1e6*u^3", "2 + sin(3*t)", grid(t="backward"), [], 1, "u"),
    "algebraic": Case("u_t + z; z - log(u)", {"u": "2 + sin(3*t)", "z": "t^2"}, grid(t="midpoint"), [], 2, "u"),
    "algebraic, explicit": Case(
        "u_t + z; z^3 + z - u", {"u": "sin(3*t)", "z": "t^2"}, grid(t="forward"), start("u"), 1
    ),
    **{
        f"index 2, {scheme}": Case(
            "u_t - v + z; v_t + u + z; u + v",
            {"u": "sin(t)", "v": "exp(t)", "z": "cos(2*t)"},
            grid(t=scheme),
            [],
            order,
            "u v",
        )
        for scheme, order in (("backward", 1), ("forward", 1), ("midpoint", 2))
    },
    "a potential": Case(
        "u_t - u_xx - p; p_xx + u", {"u": WAVE, "p": "exp(x - t)"}, ROD, ends() + ends("p", "p_x"), 2, "u"
    ),
    "a gradient that is only reported": Case("u_t + u_x; z - u_x", {"u": WAVE, "z": "x*t"}, ROD, INFLOW, 1, "u"),
    # Forward problems on any basis
    "Poisson": Case("u_xx + u_yy", "exp(x)*sin(2*y)", PLANE, WALL, 2),
    "Poisson, sixth order": Case("u_xx + u_yy", "exp(x)*sin(5*y)", grid(x="central 6", y="central 6"), WALL, 6),
    "mixed derivative on a disc": Case("u_xx + u_xy + u_yy", "exp(x)*sin(2*y)", disc, WALL, 2),
    "Poisson in a box": Case(
        "u_xx + u_yy + u_rr",
        "exp(x + r)*sin(2*y)",
        grid(x="central", y="central", r="central"),
        WALL,
        2,
        sizes=(5, 10, 20),
    ),
    "Bratu in the plane": Case("u_xx + u_yy + exp(u)", "sin(x + 2*y)", PLANE, WALL, 2, sizes=SMALL),
    "a system": Case("u_xx - u*v; v_xx + u_x", {"u": SMOOTH, "v": "1 + x^3"}, LINE, ends() + ends("v", "v_x"), 2),
    "a clamped beam in two fields": Case(
        "u_xx + v; v_xx", {"u": SMOOTH, "v": "sin(x)"}, LINE, ends() + ends("u_x", "u_x"), 2
    ),
    "a first-order system": Case("u_x - v; v_x + u", {"u": SMOOTH, "v": "x^3"}, grid(x="midpoint"), ends(), 2),
    "a cycle": Case("u_t + u + u^3", "sin(2*pi*t)", grid(t="midpoint ring"), [], 2),
    "both ends of time": Case("u_tt + u", "exp(t)*cos(2*t)", grid(t="forward"), ends(axis="t"), 2),
    "splines": Case("u_xx - u^3", SMOOTH, spline(), ends("u", "u_x"), 2),
    "splines in time and space": Case(
        "u_t - u_xx", WAVE, lambda n: spline("t")(n) * spline()(n), ends() + start("u"), 2, sizes=SMALL
    ),
}


def sides(*texts):
    """Those at the two ends of x, and then of y, with semicolons between them."""
    faces = ({axis: end} for axis in "xy" for end in (0, 1))
    return [(one, face) for text, face in zip(texts, faces) for one in text.split(";") if one]


STOKES = "p_x - u_xx - u_yy; p_y - v_xx - v_yy; u_x + v_y"
MOVING = "u_t + u*u_x + v*u_y + p_x - u_xx - u_yy; v_t + u*v_x + v*v_y + p_y - v_xx - v_yy; u_x + v_y"
STRESS = "diff(2*(1 + x)*u_x, x) + diff((1 + x)*(u_y + v_x), y) - p_x"
STRESS += "; diff(2*(1 + x)*v_y, y) + diff((1 + x)*(u_y + v_x), x) - p_y; u_x + v_y"
EDDY = {"u": "3*sin(2*x + 1)*cos(3*y)", "v": "-2*cos(2*x + 1)*sin(3*y)", "p": "exp(x)*cos(2*y + 1)"}
PULSING = {name: f"({value})*cos(2*t + 1)" for name, value in EDDY.items()}
WHIRLS = {"u": "sin(2*pi*x - t)*cos(2*pi*y)", "v": "-cos(2*pi*x - t)*sin(2*pi*y)", "p": "cos(2*pi*x + t) + sin(2*pi*y)"}
STICKS = [(name, {"on": "boundary"}) for name in "uv"]
OUTFLOW = sides("u;v", "u_x;v_x;p", "u;v", "u;v")
#: The order of each is that of the velocities. The pressure has the second number.
FLOWS = {
    "Stokes": (Case(STOKES, EDDY, PLANE, STICKS, 2), 2),
    "at the fourth order": (Case(STOKES, EDDY, grid(x="central 4", y="central 4"), STICKS, 3.8), 3),
    "uneven": (Case(STOKES, EDDY, grid(x="central uneven", y="central uneven"), STICKS, 2), 2),
    "an outflow": (Case(STOKES, EDDY, PLANE, OUTFLOW, 2), 2),
    "driven by pressures": (Case(STOKES, EDDY, PLANE, sides("p;v", "p;v", "u;v", "u;v"), 2), 2),
    "on a disc": (Case(STOKES, EDDY, disc, STICKS, 2, sizes=(32, 64, 128)), 1.5),
    "Navier-Stokes": (Case(MOVING.replace("u_t + ", "").replace("v_t + ", ""), EDDY, PLANE, STICKS, 2), 2),
    "in a box": (
        Case(
            "p_x - u_xx - u_yy - u_rr; p_y - v_xx - v_yy - v_rr; p_r - w_xx - w_yy - w_rr; u_x + v_y + w_r",
            {"u": "sin(x + y)*r", "v": "cos(y + r)", "w": "exp(x*r)", "p": "x*y*exp(r)"},
            grid(x="central", y="central", r="central"),
            [(name, {"on": "boundary"}) for name in "uvw"],
            2,
            sizes=(6, 12),
        ),
        2,
    ),
    "Darcy": (Case("u + (1 + x*y)*p_x; v + (1 + x*y)*p_y; u_x + v_y", EDDY, PLANE, sides("p", "u", "v", "v"), 2), 2),
    "Darcy between walls": (Case("u + p_x; v + p_y; u_x + v_y", EDDY, PLANE, sides("u", "u", "v", "v"), 2), 2),
    "rubber": (Case(STRESS, EDDY, PLANE, sides("u;v", "u_y + v_x;2*(1 + x)*u_x - p", "u;v", "u;v"), 2), 2),
    "nearly incompressible": (Case(f"{STRESS} + p/1000", EDDY, PLANE, STICKS, 2), 2),
    **{
        f"{scheme} steps": (Case(MOVING, PULSING, grid(t=scheme, x="central", y="central"), ends, 2, "u v", SMALL), 2)
        for scheme, ends in (("midpoint", STICKS), ("backward 2", OUTFLOW))
    },
    "on a torus": (Case(MOVING, WHIRLS, grid(t="midpoint", x="central ring", y="central ring"), [], 2, "u v"), 2),
}


@pytest.mark.parametrize("name", FLOWS)
def test_velocity_and_pressure_fall_at_their_orders(name):
    """In the root mean square. A stepped pressure is judged at the last level, without its mean."""
    case, order = FLOWS[name]
    errors = []
    for n in case.sizes:
        variety = case.variety(n)
        initial = {key: function_of(exactly(key, case.fields).subs(SYMBOLS["t"], 0)) for key in "uv"}
        nodes = variety.basis.nodes
        found = (variety.solve() if case.way == "solve" else variety.simulate(initial)).reshape(len(case.fields), -1)
        arguments = [SYMBOLS[axis] for axis in variety.basis.axes]
        misses = found - [sympy.lambdify(arguments, exactly(key, case.fields))(*nodes.T) for key in case.fields]
        errors.append(
            [np.sqrt(np.mean(misses[:-1] ** 2)), misses[-1, (nodes[:, 0] == 1) | (case.way == "solve")].std()]
        )
    slopes = -np.polyfit(np.log(case.sizes), np.log(errors), 1)[0]
    assert (slopes > np.array([case.order, order]) - 0.3).all() and max(errors[-1]) < 0.2, (slopes, errors)


@pytest.mark.parametrize("name", CASES)
def test_the_error_falls_at_its_order(name):
    """The error's constant depends on where a jump sits in its cell. One at 1/3 keeps its place if steps quadruple."""
    case = CASES[name]
    sizes = (16, 64) if "1/3" in f"{case.operators}{case.solution}" else case.sizes
    errors = [case.error(n) for n in sizes]
    slope = -np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    assert case.order - 0.3 < slope < case.order + 1.3 and errors[-1] < 0.1**case.order, (slope, errors)


SPECTRAL = {
    "nonlinear": Case("u_xx - u^3", SMOOTH, lambda n: Chebyshev("x", (0, 1), n), ends("u", "u_x"), 0),
    "free centre": Case("u_rr + 2/r*u_r - u", "cos(2*r)", lambda n: Chebyshev("r", (0, 1), n), RIM, 0),
    "pure Neumann": Case("u_xx", SMOOTH, lambda n: Chebyshev("x", (0, 1), n), ends("u_x", "u_x"), 0, "fit"),
    "heat": Case(
        "u_t - u_xx", WAVE, lambda n: Chebyshev("t", (0, 1), n) * Chebyshev("x", (0, 1), n), ends() + start("u"), 0
    ),
    "Poisson": Case(
        "u_xx + u_yy",
        "exp(x)*sin(2*y)",
        lambda n: Chebyshev("x", (0, 1), n) * Chebyshev("y", (0, 1), n),
        ends() + ends(axis="y"),
        0,
    ),
    "ring": Case("u_xx - u - u^3", "exp(sin(2*pi*x))", lambda n: Fourier("x", (0, 1), n), [], 0),
    "linear ring": Case("u_xx - u", "exp(sin(2*pi*x))", lambda n: Fourier("x", (0, 1), n), [], 0),
}


@pytest.mark.parametrize("name", SPECTRAL)
def test_global_bases_converge_faster_than_any_order(name):
    coarse, fine = map(SPECTRAL[name].error, (7, 14))
    assert fine < 1e-8 and fine < 1e-4 * coarse, (coarse, fine)
