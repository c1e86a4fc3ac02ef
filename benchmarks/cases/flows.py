"""Incompressible flow. The figure of quality is the largest error of a velocity, or in a fit that of the pressure as a
share of its spread."""

import runpy
from pathlib import Path

import numpy as np
from numpy import cos, exp, pi, sin

from pilr import Axis, Condition, Equation, Grid, Variety

from .registry import Work, add

#: The speed along x on the vertical centre line of a cavity at a Reynolds number of 1000 (Ghia, Ghia and Shin, 1982).
HEIGHTS = [0.9531, 0.8516, 0.7344, 0.6172, 0.5, 0.4531, 0.2813, 0.1719, 0.1016, 0.0547]
SPEEDS = [0.46604, 0.33304, 0.18719, 0.05702, -0.0608, -0.10648, -0.27805, -0.38289, -0.2973, -0.18109]
STEADY = ["u*u_x + v*u_y + p_x = nu*(u_xx + u_yy)", "u*v_x + v*v_y + p_y = nu*(v_xx + v_yy)", "u_x + v_y = 0"]
STILL = [{"x": 0}, {"x": 1}, {"y": 0}]


def cavity(texts, fields, conditions, derivative):
    grid = Grid(x=Axis(0, 1, 128), y=Axis(0, 1, 128))

    def centre():
        variety = Variety(Equation(texts, {"nu": 1e-3}, fields), grid, conditions=conditions)
        return (variety.design([(0.5, y) for y in HEIGHTS], derivative=derivative) @ variety.solve())[:10]

    return Work({"pilr": centre}, lambda found: np.abs(found["pilr"] - SPEEDS).max())


def in_velocities():
    walls = [Condition("v = 0", on="boundary"), Condition("u = 1", y=1), *(Condition("u = 0", **at) for at in STILL)]
    return cavity(STEADY, ["u", "v", "p"], walls, None)


def in_vorticity():
    walls = [Condition("s = 0", on="boundary"), Condition("s_y = 1", y=1)]
    walls += [Condition(f"s_{next(iter(at))} = 0", **at) for at in STILL]
    return cavity(["s_y*w_x - s_x*w_y = nu*(w_xx + w_yy)", "s_xx + s_yy + w = 0"], ["s", "w"], walls, "y")


def vortices():
    """Taylor and Green's."""
    side = Axis(0, 2 * pi, 64, periodic=True)
    texts = [f"u_t + {STEADY[0]}", f"v_t + {STEADY[1]}", STEADY[2]]

    def last():
        grid = Grid(t=Axis(0, 1, 40, scheme="midpoint"), x=side, y=side)
        variety = Variety(Equation(texts, {"nu": 0.1}, ["u", "v", "p"]), grid)
        w = variety.simulate({"u": lambda x, y: sin(x) * cos(y), "v": lambda x, y: -cos(x) * sin(y)})
        return variety.unpack(w)["u"][-1]

    truth = exp(-0.2) * np.outer(sin(side.nodes), cos(side.nodes))
    return Work({"pilr": last}, lambda found: np.abs(found["pilr"] - truth).max())


def window():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "flow.py"))
    truth = example["true_flow"]()

    def check(found):
        grid = (model := found["pilr"]).variety.basis
        p = truth(grid.nodes)[:, 2].reshape(grid.shape)
        return (model.variety.unpack(model.coef_)["p"] - p).std(axis=(1, 2)).mean() / p.std(axis=(1, 2)).mean()

    return Work({"pilr": lambda: example["fit"](truth)[0]}, check)


add("flows", "cavity in velocity and pressure", 49923, in_velocities, bound=0.025)
add("flows", "cavity in stream function and vorticity", 33282, in_vorticity, bound=0.025)
add("flows", "decaying vortices", 503808, vortices, bound=0.005)
add("flows", "flow in a window", 27783, window, bound=0.1)
