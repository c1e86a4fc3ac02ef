"""Finding the terms of an equation.

The solutions come from methods that share nothing with pilr. Each seed has its own initial values, places and noise.
"""

import itertools
import re
import warnings
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, rfft
from scipy.integrate import solve_ivp

import pilr
from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

from . import spectral
from .registry import Work, add, is_installed

NOISE = 0.1
TERMS = ["1", "u", "u^2", "u^3", "u_x", "u*u_x", "u^2*u_x", "u_xx", "u*u_xx", "u_xxx", "u*u_xxx"]
MONOMIALS = ["1", "x", "y", "z", "x^2", "x*y", "x*z", "y^2", "y*z", "z^2"]
#: The times and the places of a reference solution, from which readings are drawn.
SHAPE = (400, 256)
#: PySINDy's subdomains, their half-widths, and its thresholds on terms of unit norm.
DOMAINS = 200
WIDTHS = (0.1, 0.05, 0.2, 0.01)
THRESHOLDS = np.geomspace(0.005, 1, 25)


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


def by_pilr(problem, rng):
    """A function that gives the terms which it finds."""
    model, X, y, names = scattered(problem, rng)

    def run():
        return {names[name] for name in pilr.select_terms(model, X, y).params_}

    return run


def _lattice(problem, readings):
    """Evenly spaced nodes of the solution, about so many or all, as their axes and values."""
    shape = problem.values.shape[:-1]
    stride = max(round((np.prod(shape) / (readings or np.prod(shape))) ** (1 / len(shape))), 1)
    return [x[::stride] for x in problem.axes], problem.values[(slice(None, None, stride),) * len(shape)]


def by_pysindy(problem, rng, readings, width):
    """The same for PySINDy's weak form, with test functions of this half-width as a share of the domain. It is told
    the truth: it finds that if any of the THRESHOLDS does."""
    import pysindy

    axes, values = _lattice(problem, readings)
    values, places = _noisy(problem, values, rng), np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    is_ode, order = len(axes) == 1, max(term.count("x", term.find("_")) for term in problem.terms)
    if not is_ode:  # it takes time last
        values, places = values.swapaxes(0, 1), places.swapaxes(0, 1)[..., ::-1]

    def run():
        np.random.seed(0)  # noqa: NPY002, since it draws its subdomains so
        library = pysindy.WeakPDELibrary(
            pysindy.PolynomialLibrary(2 if is_ode else 3, include_bias=False),
            0 if is_ode else order,
            axes[0] if is_ode else places,
            include_bias=True,
            K=DOMAINS,
            H_xt=np.maximum(width, 2 / np.array(values.shape[:-1])) * np.ptp(places.reshape(-1, len(axes)), axis=0),
            p=max(4, order + 2),
        )
        columns, rates = np.asarray(library.fit_transform([values])[0]), library.convert_u_dot_integral(values)
        names = [name.replace(" ", "*") for name in library.get_feature_names(problem.fields)]
        names = [re.sub(r"_(1+)", lambda m: "_" + "x" * len(m[1]), re.sub(r"(?<=.)u_", "*u_", name)) for name in names]
        columns = columns[:, [names.index(term) for term in problem.terms]]
        found = set()
        for field, rate in zip(problem.fields, rates.T):
            wanted, sets = {term for own, term in problem.truth if own == field}, []
            for share in THRESHOLDS:
                optimiser = pysindy.STLSQ(share, alpha=0.0).fit(
                    columns / np.linalg.norm(columns, axis=0), rate / np.linalg.norm(rate)
                )
                sets.append(set(itertools.compress(problem.terms, optimiser.coef_[0])))
            found |= {(field, term) for term in (wanted if wanted in sets else sets[len(sets) // 2])}
        return found

    def quietly():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return run()

    return quietly


def discovery(name):
    problem = PROBLEMS[name](rng := np.random.default_rng(0))
    runs = {"pilr": by_pilr(problem, rng)}
    if is_installed("PySINDy"):
        runs["PySINDy"] = by_pysindy(problem, rng, None, WIDTHS[1])
    return Work(runs, lambda results: len(results["pilr"] ^ problem.truth.keys()))


for _name in PROBLEMS:
    _size = 10_000 if _name == "kuramoto_sivashinsky" else 1000
    add("selection", f"terms of {_name.replace('_', ' ')}", _size, discovery, _name, peers=["PySINDy"], bound=0)
