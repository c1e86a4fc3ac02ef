"""Small problems that have a forward model, with every kind of row."""

import numpy as np
import scipy.sparse as sp

from pilr import Axis, BSpline, Chebyshev, Condition, Equation, Grid, Indicator, Unknown, UnknownField, Variety
from pilr.forward.model import forward_model


def clock(steps=8, scheme="midpoint", stop=0.2, **options):
    return Axis(0, stop, steps, scheme=scheme, **options)


def ring(nodes, **options):
    return Axis(0, 1, nodes, periodic=True, **options)


def line(steps, **options):
    return Axis(0, 1, steps, **options)


def both_ends(text, axes="x"):
    return [Condition(text, **{axis: end}) for axis in axes for end in (0, 1)]


def navier_stokes(axes, is_stepped=True):
    """The texts and the fields, with the factor a on transport and the viscosity b."""
    pairs = list(zip("uvw", axes))
    texts = [
        f"{f'{f}_t + ' * is_stepped}a*({' + '.join(f'{g}*{f}_{k}' for g, k in pairs)}) + p_{axis} = "
        f"b*({' + '.join(f'{f}_{k}{k}' for k in axes)})"
        for f, axis in pairs
    ]
    return [*texts, " + ".join(f"{f}_{k}" for f, k in pairs) + " = 0"], [*"uvw"[: len(axes)], "p"]


def walls(axes):
    return [one for field in "uvw"[: max(len(axes), 2)] for one in both_ends(f"{field} = 0", axes)]


def conductivity(u):
    return 1 + np.tanh(2 * u) / 2


UNEVEN = np.linspace(0, 1, 15) ** 1.4
BURGERS = "u_t + a*u*u_x = b*u_xx"
FRONTS = "u_t = b*(u_xx + u_yy) + a*u*(1 - u)"
WAVE = "u_tt = b*u_xx - a*sin(u)"
FLOW = ["w_t + a*(psi_y*w_x - psi_x*w_y) = b*(w_xx + w_yy)", "psi_xx + psi_yy + 40*w = 0"]
DISC = {"mask": lambda x, y: (x - 0.5) ** 2 + (y - 0.5) ** 2 < 0.22}

#: The equation, the grid's arguments and the conditions.
CASES = {
    "an ODE": ("u_t = b*u*(1 - u) + a*cos(t)", {"t": clock(30)}, []),
    "an ODE of the second order": ("u_tt = -b*sin(u) - a*u_t + cos(t)", {"t": clock(30, "central")}, []),
    "an algebraic equation": (["u_t = -a*v", "v^3 + v = b*u"], {"t": clock(30)}, []),
    "a stored quantity": ("diff(u - a*t^2, t) = b*u", {"t": Axis.from_nodes(UNEVEN, scheme="backward")}, []),
    "a ring": (BURGERS, {"t": clock(), "x": ring(21, accuracy=4)}, []),
    "explicit": (BURGERS, {"t": clock(20, "forward"), "x": ring(12)}, []),
    "backward": (BURGERS, {"t": clock(8, "backward"), "x": line(12)}, both_ends("u = a*t")),
    "backward at two": (BURGERS, {"t": clock(8, "backward", accuracy=2), "x": ring(12)}, []),
    "linear": ("u_t = b*u_xx + a*sin(x + t)", {"t": clock(), "x": ring(12)}, []),
    "linear and varying": ("u_t = b*(1 + x*t)*u_xx + a*x*u", {"t": clock(), "x": ring(12)}, []),
    "open ends": (BURGERS, {"t": clock(), "x": line(14, accuracy=4)}, []),
    "a given start": (BURGERS, {"t": clock(), "x": line(14)}, [Condition("u = a*x", t=0)]),
    "upwind": ("u_t + a*u_x = -b*u^2", {"t": clock(), "x": line(14, scheme="backward")}, []),
    "a box scheme": ("u_t + a*u_x = -b*u^2", {"t": clock(), "x": line(14, scheme="midpoint")}, []),
    "walls": ("u_t = diff(b*(1 + u^2)*u_x, x) + a*u", {"t": clock(), "x": line(14, accuracy=4)}, both_ends("u_x = 0")),
    "a nonlinear wall": (BURGERS, {"t": clock(), "x": line(14)}, [Condition("b*u_x = a*u^2/20", x=0)]),
    "a law": ("u_t = diff(b*k*u_x, x) + a*u", {"t": clock(), "x": ring(14)}, []),
    "a law on a mask": (
        "u_t = b*k*(u_xx + u_yy) + a*x*u",
        {"x": line(12), "y": line(12), "t": clock(), **DISC},
        [Condition("u = 0", on="boundary")],
    ),
    "a pole": ("u_t = b*u_xx - a*u/(2 + u)", {"t": clock(), "x": ring(14)}, []),
    "storage": ("diff(u + a*u^3, t) = b*u_xx", {"t": clock(), "x": ring(12)}, []),
    "uneven": (BURGERS, {"t": Axis.from_nodes(UNEVEN / 5, scheme="midpoint"), "x": Axis.from_nodes(UNEVEN)}, []),
    "third order": ("u_t + a*u*u_x + b*u_xxx/50 = b*u_xx", {"t": clock(), "x": line(16)}, []),
    "fourth order": ("u_t = -b*u_xxxx/100 - a*u^3", {"t": clock(), "x": line(16)}, both_ends("u = 0")),
    "a wave": (WAVE, {"t": clock(), "x": line(14)}, both_ends("u = 0")),
    "leapfrog": (WAVE, {"t": clock(12, "central"), "x": line(14)}, []),
    "a wave from rest": (WAVE, {"t": clock(), "x": line(14)}, [Condition("u_t = 0", t=0)]),
    "time last": (BURGERS + " + x*t", {"x": line(14, accuracy=4), "t": clock()}, [Condition("u = a*t", x=0)]),
    "a system": (["u_t = b*u_xx - u*v", "v_t = a*(u - v)"], {"t": clock(), "x": line(12)}, []),
    "an algebraic field": (["u_t = b*v_xx", "v = u + a*u^3"], {"t": clock(), "x": ring(12)}, []),
    "an elliptic field": (["u_t = b*u_xx + v", "v_xx = a*u"], {"t": clock(), "x": line(12)}, []),
    "a torus": (FRONTS, {"t": clock(), "x": ring(24, accuracy=4), "y": ring(21, accuracy=4)}, []),
    "a wide torus": (FRONTS, {"t": clock(5), "x": ring(64), "y": ring(80)}, []),
    "a drift across it": ("u_t + 30*a*u_x = b*u_yy/9", {"t": clock(), "x": ring(20), "y": ring(20)}, []),
    "a stiff box": (FRONTS, {"t": clock(4, "backward", 9), "x": line(40), "y": line(36)}, both_ends("u = 0", "xy")),
    "an open box": (FRONTS, {"t": clock(), "x": line(18), "y": line(17)}, []),
    "time between": (FRONTS + " + x*y*t", {"x": line(15), "t": clock(), "y": ring(16)}, both_ends("u_x = 0")),
    "a mask": (FRONTS, {"t": clock(), "x": line(20), "y": line(20), **DISC}, [Condition("u = 0", on="boundary")]),
    "an open mask": (FRONTS, {"x": line(20), "y": line(20), "t": clock(), **DISC}, []),
    "a wave in the plane": ("u_tt = b*(u_xx + u_yy) - a*u^3", {"t": clock(), "x": ring(16), "y": ring(16)}, []),
    "a flow": (FLOW, {"t": clock(), "x": ring(16, accuracy=4), "y": ring(16, accuracy=4)}, []),
    "a small flow": (FLOW, {"t": clock(), "x": ring(4), "y": ring(5)}, []),
    "three axes": ("u_t = b*(u_xx + u_yy + u_zz) - a*u^3", {"t": clock(5), **dict.fromkeys("xyz", ring(9))}, []),
}

EDGE = [Condition("u = 0", on="boundary")]
PLANE = {"x": line(12), "y": line(11)}
DARCY = "diff(b*exp(m)*u_x, x) + diff(b*exp(m)*u_y, y) + a = 0"
STEADY = {
    "a plate": ("b*(u_xx + u_yy) + a*x = 0", PLANE, EDGE),
    "a reaction": ("b*(u_xx + u_yy) = a*u^3 - 1", PLANE, EDGE),
    "an open plate": ("b*(u_xx + u_yy) = a*u^3", PLANE, []),
    "a steady law": ("diff(b*k*u_x, x) + b*u_yy + a = 0", {"x": line(16), "y": line(16), **DISC}, EDGE),
    "insulated": ("b*(u_xx + u_yy) + a*cos(pi*x) = 0", PLANE, both_ends("u_x = 0") + both_ends("u_y = 0", "y")),
    "a steady system": (
        ["b*u_xx + u_yy = v", "v_xx + v_yy = a*u^2 - 1"],
        PLANE,
        [*EDGE, Condition("v = x", on="boundary")],
    ),
}
SPLINES = BSpline("x", (0, 1), 5) * BSpline("y", (0, 1), 4)
#: With the basis of an unknown function m.
WITH_FUNCTIONS = {
    "m in a flux": (DARCY, PLANE, EDGE, SPLINES),
    "m at the nodes": (DARCY, PLANE, EDGE, Grid(**PLANE)),
    "m on cells": (DARCY, PLANE, EDGE, Indicator("x", (0, 1), 3) * Indicator("y", (0, 1), 5)),
    "m of one axis": (FRONTS + " + m*u", {"t": clock(), **PLANE}, EDGE, Chebyshev("x", (0, 1), 4)),
    "m of time": (BURGERS + " + m_t", {"x": ring(12), "t": clock()}, [], BSpline("t", (0, 0.2), 5)),
    "m on a wall": (BURGERS, {"t": clock(), "x": line(12)}, [Condition("u_x = m", x=0)], BSpline("t", (0, 0.2), 5)),
    "m on a mask": (FRONTS + " + m^2", {"t": clock(), "x": line(16), "y": line(16), **DISC}, EDGE, SPLINES),
    "m of the state": (
        "u_t = diff(b*(1 + m)*u_x, x) + a*u",
        {"t": clock(), "x": ring(14)},
        [],
        BSpline("u", (-1, 1), 5),
    ),
    "m in a stiff start": (
        "u_t = 90*b*(u_xx + u_yy + u_zz) + a",
        {
            "t": clock(5, "backward", accuracy=2),
            **dict.fromkeys("xy", line(8, accuracy=4)),
            "z": Axis.from_nodes(UNEVEN**2),
        },
        [*both_ends("u_x = 0"), *both_ends("u_y = 0", "y"), Condition("u_z = m", z=0), Condition("u_z = 0", z=1)],
        SPLINES,
    ),
}
MOVING, STILL = (navier_stokes("xy", is_stepped)[0] for is_stepped in (True, False))
DRIVEN = [Condition("u = a*x*(1 - x)*y", on="boundary"), Condition("v = 0", on="boundary")]
FLOWS = {
    "vortices": (MOVING, {"t": clock(), "x": ring(16), "y": ring(12, accuracy=4)}, []),
    "a cavity": (MOVING, {"t": clock(), **PLANE}, DRIVEN),
    "a wide cavity": (MOVING, {"t": clock(4, "backward", accuracy=2), "x": line(36), "y": line(30)}, DRIVEN),
    "a pinned cavity": (MOVING, {**PLANE, "t": clock()}, [*DRIVEN, Condition("p = 3", x=0, y=0)]),
    "a window": (MOVING, {"t": clock(), **PLANE}, []),
    "a wide window": (MOVING, {"t": clock(4), "x": line(36), "y": line(30)}, []),
    "a steady cavity": (STILL, PLANE, DRIVEN),
    "a steady window": (STILL, PLANE, walls("y")),
}
EVERY = CASES | STEADY | WITH_FUNCTIONS | FLOWS


class Case:
    def __init__(self, name):
        text, axes, conditions, *basis = EVERY[name]
        functions = {"m": UnknownField(*basis)} if basis else {}
        fields = None if isinstance(text, str) else ["w", "psi"] if text is FLOW else [*"uvp"[: len(text)]]
        equation = Equation(text, {"a": Unknown(1.0), "b": Unknown(0.1), "k": conductivity, **functions}, fields)
        self.variety = Variety(equation, Grid(**axes), conditions=conditions)
        self.model = forward_model(self.variety.system)
        self.rng = np.random.default_rng(0)
        self.theta = np.append([0.8, 0.07], np.sin(np.arange(self.variety.system.unknowns.size - 2)) / 5)
        self.sides = np.zeros(self.model.free.count)
        for one in self.model.free.functions:
            axes = [self.model.grid.axis[self.model.grid.axes[k]] for k in one.axes]
            waves = sum(
                np.sin(2 * np.pi * k * axis.nodes[index] + 1) / k
                for k, axis, index in zip((1, 2, 1), axes, one.indices)
            )
            waves = one.indices[0] + 1.0 if one.is_gauge else waves  # a first level is in line with the next two
            self.sides[one.sides] += one.weights * waves * (0.02 if one.is_increment else 0.2)
        self.rows = sp.random_array((7, self.variety.n_coefficients), density=0.05, rng=self.rng, format="csr")

    def solved(self, by_theta=0, by_side=0):
        ones = np.ones(len(self.variety.fields))
        at = self.model.solve(self.theta + by_theta, self.sides + by_side, self.model.guess(0 * ones), ones)
        assert at.levels == self.model.levels
        return at
