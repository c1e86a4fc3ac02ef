"""Unknown functions. The figure of quality is the root mean square error of the worse map, as a share of the
function's own spread."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import cos, exp, pi, sin
from scipy.ndimage import gaussian_filter

from pilr import PILR, Axis, BSpline, Condition, Equation, Grid, Indicator, Matern, PerRun, UnknownField, Variety

from . import adjoint_peer as peer
from .registry import Work, add

PUMPS = np.array([(500, 500), (250, 250), (750, 250), (250, 750), (750, 750)], float)
SHOTS = np.array([(150, 300), (150, 700), (850, 300), (850, 700)], float)


class Map(NamedTuple):
    """`fit` gives a model, and `scipy` the function itself. Both are judged at the `points`."""

    fit: Callable[[], PILR]
    name: str
    points: np.ndarray
    truth: np.ndarray
    scipy: Callable[[], Any] | None = None


def mesh(*lines):
    return np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(lines))


def square(length, steps, **options):
    return {axis: Axis(0, length, steps, **options) for axis in "xy"}


def splines(length, size):
    return BSpline("x", (0, length), size) * BSpline("y", (0, length), size)


def by_run(names, places):
    return {name: PerRun(dict(enumerate(values))) for name, values in zip(names, places.T)}


def noisy(values, std):
    return values + np.random.default_rng(0).normal(0, std, len(values))


def aquifer(tests, steps, basis=None, is_stated=False):
    """Heads in 100 wells to 1 cm. The logarithm of the transmissivity is random, with the deviation 1."""
    rng, pumps = np.random.default_rng(0), PUMPS[:tests]
    m = gaussian_filter(rng.normal(size=(512, 512)), 20.48, mode="wrap")[:256, :256]
    m, wells = np.log(1e-3) + (m - m.mean()) / m.std(), rng.uniform(30, 970, (100, 2))

    def cells(count):
        def recharge(x, y):
            return [1e-8 - 5e-3 * exp(-((x - a) ** 2 + (y - b) ** 2) / 1800) / (1800 * pi) for a, b in pumps]

        return peer.Diffusion(1000, count, recharge, wells, [110, 100])

    heads, fine = noisy(cells(256).readings(m), 0.01), (np.arange(2, 256, 4) + 0.5) * 1000 / 256
    text = "diff(exp(m)*h_x, x) + diff(exp(m)*h_y, y) + 1e-8 = 5e-3*exp(-((x - a)^2 + (y - b)^2)/1800)/(1800*pi)"
    edges = [Condition("h = 110", x=0), Condition("h = 100", x=1000), *(Condition("h_y = 0", y=y) for y in (0, 1000))]

    def fit():
        grid = Grid(**square(1000, steps))
        unknown = UnknownField(basis or grid, np.log(3e-4), prior=Matern(1, 120, 4) if is_stated else None)
        variety = Variety(Equation(text, {"m": unknown} | by_run("ab", pumps)), grid, conditions=edges)
        model = PILR(variety, noise=0.01 if is_stated else "gaussian")
        return model.fit(np.tile(wells, (tests, 1)), heads, runs=np.arange(tests).repeat(100))

    prior = peer.Prior(1000, np.log(3e-4), 1, 120, 8, 500)
    return Map(
        fit, "m", mesh(fine, fine), m[2::4, 2::4].ravel(), lambda: peer.gauss_newton(cells(steps), prior, heads, 0.01)
    )


def conductivity(edge):
    """A smooth one, from 2500 readings at 40% noise. With a condition on it, the values of u on the edge are free."""

    def known(x, y):
        return 1 / (2 + (x - 0.3) ** 2 + 2 * (y - 0.6) ** 2)

    def f(x, y):
        slopes = 2 * (x - 0.3) * cos(pi * x) * sin(pi * y) + 4 * (y - 0.6) * sin(pi * x) * cos(pi * y)
        return known(x, y) * pi * (2 * pi * sin(pi * x) * sin(pi * y) + known(x, y) * slopes)

    X = mesh(*[np.linspace(0, 1, 50)] * 2)
    y = noisy(sin(pi * X).prod(axis=1), 0.1)

    def fit():
        params = {"a": UnknownField(splines(1, 6), 1.0), "f": f, "known": known}
        equation = Equation("diff(a*u_x, x) + diff(a*u_y, y) + f = 0", params)
        return PILR(Variety(equation, Grid(**square(1, 49)), conditions=Condition(edge, on="boundary"))).fit(X, y)

    def scipy():
        cells = peer.Diffusion(1, 49, lambda x, y: [f(x, y)], X, [0, 0, 0, 0])
        logarithm = peer.gauss_newton(cells, peer.Prior(1, 0, 0.2, 0.6, 4, 30), y, 0.1)
        return lambda x, y: exp(logarithm(x, y))

    return Map(fit, "a", X, known(*X.T), scipy if edge == "u = 0" else None)


def inclusions():
    """Two, in a conductivity that is constant on each of 8 x 8 cells."""
    m, X = np.zeros((8, 8)), mesh(*[np.arange(1, 14) / 14] * 2)
    m[2:4, 1:3], m[4:6, 5:7] = -2, 2
    cells = peer.Diffusion(1, 256, lambda x, y: [10 + 0 * (x + y)], X, [0, 0, 0, 0])
    y = noisy(cells.readings(np.kron(m, np.ones((32, 32)))), 0.002)

    def fit():
        steps = UnknownField(Indicator("x", (0, 1), 8) * Indicator("y", (0, 1), 8))
        equation = Equation("diff(exp(m)*u_x, x) + diff(exp(m)*u_y, y) + 10 = 0", {"m": steps})
        return PILR(Variety(equation, Grid(**square(1, 64)), conditions=Condition("u = 0", on="boundary"))).fit(X, y)

    return Map(fit, "m", mesh(*[(np.arange(8) + 0.5) / 8] * 2), m.ravel())


def waveforms():
    """A speed of sound with a 10% anomaly, from four shots at 28 receivers with 5% noise."""

    def speed(x, y):
        return 2000 + 200 * exp(-((x - 550) ** 2 + (y - 450) ** 2) / 33800)

    ring = mesh(*[np.linspace(100, 900, 8)] * 2)
    receivers = ring[np.isin(ring, (100, 900)).any(axis=1)]
    fine = peer.Waves(240, SHOTS, receivers)
    traces = fine.readings(speed(fine.nodes[:, None], fine.nodes))
    traces, noise = noisy(traces, 0.05 * traces.std()), 0.05 * traces.std()
    X = np.tile([(t / 50, *place) for t in range(1, 41) for place in receivers], (len(SHOTS), 1))
    pulse = "1e3*exp(-((x - a)^2 + (y - b)^2)/3200)*(1 - 2*(5*pi*(t - 0.2))^2)*exp(-(5*pi*(t - 0.2))^2)"
    rest = [Condition("u = 0", t=0), Condition("u_t = 0", t=0)]
    rest += [Condition("u = 0", **{axis: end}) for axis in "xy" for end in (0, 1000)]

    def fit():
        params = {"c": UnknownField(splines(1000, 20), 2000)} | by_run("ab", SHOTS)
        grid = Grid(t=Axis(0, 0.8, 400, scheme="forward"), **square(1000, 80, accuracy=4))
        variety = Variety(Equation(f"u_tt = c^2*(u_xx + u_yy) + {pulse}", params), grid, conditions=rest)
        return PILR(variety).fit(X, traces, runs=np.arange(len(SHOTS)).repeat(len(X) // len(SHOTS)))

    def scipy():
        return peer.quasi_newton(
            peer.Waves(80, SHOTS, receivers), peer.Prior(1000, 2000, 40, 130, 8, 300), traces, noise
        )

    points = mesh(*[np.linspace(100, 900, 21)] * 2)
    return Map(fit, "c", points, speed(*points.T), scipy)


def surface_flux():
    """A laser's footprint on a steel block, from 20 thermal images of 32 x 32 pixels."""

    def spot(x, y):
        return 1e5 * exp(-((x - 0.018) ** 2 + (y - 0.023) ** 2) / 7.2e-5)

    pixels, depths = np.linspace(0.001, 0.039, 32), 0.01 * np.linspace(0, 1, 18) ** 2
    fine = peer.Block(40, 0.01 * np.linspace(0, 1, 25) ** 2, 200, pixels)
    y = noisy(fine.readings(spot(fine.nodes[:, None], fine.nodes)), 0.2)
    walls = [Condition(f"T_{axis} = 0", **{axis: end}) for axis in "xy" for end in (0, 0.04)]
    walls += [Condition("T = 293", t=0), Condition("T_z = 0", z=0.01), Condition("-15*T_z = q", z=0)]

    def fit():
        clock = Axis(0, 4, 38, scheme="backward", accuracy=2)
        grid = Grid(t=clock, **square(0.04, 20, accuracy=4), z=Axis.from_nodes(depths))
        equation = Equation("3.9e6*T_t = 15*(T_xx + T_yy + T_zz)", {"q": UnknownField(splines(0.04, 14))})
        return PILR(Variety(equation, grid, conditions=walls)).fit(mesh(np.arange(1, 21) / 5, pixels, pixels, [0]), y)

    def scipy():
        return peer.quasi_newton(peer.Block(20, depths, 40, pixels), peer.Prior(0.04, 0, 2e4, 0.008, 8, 200), y, 0.2)

    return Map(fit, "q", mesh(pixels, pixels), spot(*mesh(pixels, pixels).T), scipy)


def transport():
    """A speed and a dispersion along a line, with open ends and no initial values."""
    X = np.random.default_rng(1).uniform((0.3, 1), (1.5, 4), (1500, 2))
    t, x = X.T
    y = noisy(exp(-((np.log(x) - 1.05 * t) ** 2) / (0.2 * t)) / (x * np.sqrt(0.2 * pi * t)), 0.01)

    def fit():
        params = {name: UnknownField(BSpline("x", (1, 4), 6), start) for name, start in (("U", 1.0), ("D", 0.1))}
        grid = Grid(t=Axis(0.3, 1.5, 80, scheme="midpoint"), x=Axis(1, 4, 80))
        return PILR(Variety(Equation("c_t + diff(U*c, x) = diff(D*c_x, x)", params, ["c"]), grid)).fit(X, y)

    points = np.linspace(1.3, 3.7, 50)
    return Map(fit, "D", points[:, None], 0.05 * points**2)


def mapped(make, *arguments):
    one = make(*arguments)

    def check(found):
        functions = (result.params_[one.name] if who == "pilr" else result for who, result in found.items())
        return float(
            np.max([np.sqrt(np.mean((f(*one.points.T) - one.truth) ** 2)) for f in functions]) / one.truth.std()
        )

    return Work({"pilr": one.fit, "SciPy adjoint": one.scipy}, check)


against = functools.partial(add, peers=["SciPy adjoint"])
against("maps", "one pumping test, 256 splines", 4225, mapped, aquifer, 1, 64, splines(1000, 16), bound=0.65)
against("maps", "one pumping test, a stated prior", 4225, mapped, aquifer, 1, 64, None, True, bound=0.75)
against("maps", "five pumping tests", 4225, mapped, aquifer, 5, 64, bound=0.2)
against("large", "five pumping tests", 66049, mapped, aquifer, 5, 256, bound=0.2)
against("large", "waveforms", 2630961, mapped, waveforms, bound=0.2)
against("large", "surface flux", 309582, mapped, surface_flux, bound=0.05)
against("maps", "positive conductivity", 2500, mapped, conductivity, "u = 0", bound=0.5)
add("maps", "conductivity known on the edge", 2500, mapped, conductivity, "a = known", bound=0.2)
add("maps", "conductivity on cells", 4225, mapped, inclusions, bound=0.35)
add("maps", "speed and dispersion", 6561, mapped, transport, bound=0.25)
