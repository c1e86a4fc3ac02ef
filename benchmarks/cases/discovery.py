"""Finding the terms of an equation. `python -m benchmarks.cases.discovery [seeds] [name ...]` counts the exact finds.

The solutions come from methods that share nothing with pilr. Each seed has its own initial values, places and noise.
"""

from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, rfft
from scipy.integrate import solve_ivp

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

from . import spectral

NOISE = 0.1
TERMS = ["1", "u", "u^2", "u^3", "u_x", "u*u_x", "u^2*u_x", "u_xx", "u*u_xx", "u_xxx", "u*u_xxx"]
MONOMIALS = ["1", "x", "y", "z", "x^2", "x*y", "x*z", "y^2", "y*z", "z^2"]
#: The times and the places of a reference solution, from which readings are drawn.
SHAPE = (400, 256)


class Problem(NamedTuple):
    """`values` has the shape (times, [places,] fields). `truth` has the factor of each (field, term) that it holds."""

    axes: list
    values: np.ndarray
    grid: Grid
    fields: list
    terms: list
    truth: dict
    readings: int = 1000


def _smooth(rng, waves):
    """A random function on a ring, of unit variance."""
    modes = np.zeros(SHAPE[1] // 2 + 1, complex)
    modes[1 : waves + 1] = np.exp(2j * np.pi * rng.random(waves)) * rng.uniform(0.5, 1, waves) / np.arange(1, waves + 1)
    return (values := irfft(modes)) / values.std()


def _on_ring(t, length, u, steps, truth, terms=TERMS, accuracy=4, **options):
    space = Axis(0, length, steps[1], periodic=True, accuracy=accuracy)
    grid = Grid(t=Axis(0, t[-1], steps[0], scheme="midpoint"), x=space)
    axes = [t, np.arange(SHAPE[1]) * length / SHAPE[1]]
    return Problem(axes, u[..., None], grid, ["u"], terms, {("u", k): c for k, c in truth.items()}, **options)


def burgers(rng):
    t = np.linspace(0, 2, SHAPE[0])
    u = spectral.advected(lambda k: -0.1 * k**2, _smooth(rng, 3), 2 * np.pi, t, 2)
    return _on_ring(t, 2 * np.pi, u, (100, 128), {"u*u_x": -1, "u_xx": 0.1})


def kdv(rng):
    t = np.linspace(0, 2, SHAPE[0])
    u = spectral.advected(lambda k: 0.05j * k**3, _smooth(rng, 2), 2 * np.pi, t, 5)
    return _on_ring(t, 2 * np.pi, u, (200, 128), {"u*u_x": -1, "u_xxx": -0.05})


def fisher(rng):
    t, k = np.linspace(0, 8, SHAPE[0]), 2 * np.pi * np.fft.rfftfreq(SHAPE[1], 20 / SHAPE[1])
    initial = 0.5 * np.exp(3 * ((bumps := _smooth(rng, 3)) - bumps.max()))
    modes = spectral.etdrk4(1 - 0.1 * k**2, lambda modes: -rfft(irfft(modes) ** 2), rfft(initial), t, 1)
    return _on_ring(t, 20, irfft(modes), (100, 128), {"u_xx": 0.1, "u": 1, "u^2": -1})


def kuramoto_sivashinsky(rng):
    def solved(initial, t):
        return spectral.advected(lambda k: k**2 - k**4, initial, 50, t, 4)

    t = np.linspace(0, 50, SHAPE[0])
    u = solved(solved(_smooth(rng, 6), t)[-1], t)
    truth = {"u*u_x": -1, "u_xx": -1, "u_xxxx": -1}
    return _on_ring(t, 50, u, (250, 128), truth, [*TERMS, "u_xxxx"], 6, readings=10_000)


def lorenz(rng):
    def rate(_, v):
        return 10 * (v[1] - v[0]), v[0] * (28 - v[2]) - v[1], v[0] * v[1] - 8 / 3 * v[2]

    t = np.linspace(0, 10, 10_001)
    values = solve_ivp(rate, (-5, 10), rng.normal((0, 0, 25), 5), "DOP853", t, rtol=1e-10, atol=1e-10).y.T
    truth = {("x", "x"): -10, ("x", "y"): 10, ("y", "x"): 28, ("y", "y"): -1, ("y", "x*z"): -1}
    truth |= {("z", "z"): -8 / 3, ("z", "x*y"): 1}
    return Problem([t], values, Grid(t=Axis(0, 10, 4000, scheme="midpoint")), list("xyz"), MONOMIALS, truth)


PROBLEMS = {one.__name__: one for one in (burgers, kdv, fisher, kuramoto_sivashinsky, lorenz)}


def _noisy(problem, values, rng):
    return values + NOISE * problem.values.reshape(-1, len(problem.fields)).std(axis=0) * rng.normal(size=values.shape)


def scattered(problem, rng):
    """The model with every candidate at zero, its readings, and the (field, term) of each unknown."""
    points = np.stack(np.meshgrid(*problem.axes, indexing="ij"), -1).reshape(-1, len(problem.axes))
    seen = rng.choice(len(points), problem.readings, replace=False)
    y = _noisy(problem, problem.values.reshape(len(points), -1)[seen], rng)
    names = {f"c{field}{k}": (field, term) for field in problem.fields for k, term in enumerate(problem.terms)}
    sums = {f: " + ".join(f"{name}*{term}" for name, (own, term) in names.items() if own == f) for f in problem.fields}
    equation = Equation([f"{f}_t = {sums[f]}" for f in sums], dict.fromkeys(names, Unknown(0)), problem.fields)
    return PILR(Variety(equation, problem.grid)), points[seen], y, names
