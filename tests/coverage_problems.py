"""Seeded PDEs with free initial fields, to see whether error bars cover. `make coverage` runs 100 of each design.

On a line the truth comes from Fourier modes and Runge-Kutta steps, and open ends are a window on a longer ring. In the
plane it comes from the fit's own scheme.
"""

import sys
import time
import warnings
from typing import NamedTuple

import joblib
import numpy as np
from scipy.integrate import solve_ivp

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

#: The text; typical values of a and b; the level and the swing of the initial field; and, in Fourier modes, the linear
#: rate and the power of u with its factor.
LINES = {
    "burgers": ("u_t + a*u*u_x = b*u_xx", (0.6, 0.02), (0, 1), lambda a, b, k: (-b * k**2, 2, -0.5j * a * k)),
    "fisher": ("u_t = b*u_xx + a*u*(1 - u)", (3, 0.008), (0.25, 0.2), lambda a, b, k: (a - b * k**2, 2, -a)),
    "bistable": ("u_t = b*u_xx + a*(u - u^3)", (2.5, 0.005), (0, 0.6), lambda a, b, k: (a - b * k**2, 3, -a)),
    "kdv": ("u_t + a*u*u_x + b*u_xxx = 0", (0.45, 0.002), (0, 0.6), lambda a, b, k: (1j * b * k**3, 2, -0.5j * a * k)),
}
PLANES = {"u - u^3": (2, 0.12), "u": (0.7, 0.2), "u*(1 - u)": (2, 0.15)}
DESIGNS = ("scattered", "sensors", "sparse waves", "plane")


def between(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def random_field(rng, shape, longest):
    """Of swing 1 on a ring or a torus: a few waves, which in one of three are squeezed into bumps or fronts."""
    k = np.sqrt(sum(np.meshgrid(*(np.fft.fftfreq(n, 1 / n) ** 2 for n in shape), indexing="ij"))) / longest
    u = np.fft.ifftn(np.fft.fftn(rng.normal(size=shape)) * (k > 0) * (k <= 3) / np.maximum(k, 1)).real
    u = np.tanh(u / u.std() / 2 + 1) if rng.random() < 1 / 3 else u
    return (2 * u - u.max() - u.min()) / np.ptp(u)


def on_a_line(rng, kind, is_open):
    text, typical, (level, swing), modal = LINES[kind]
    truth, length = typical * between(rng, 0.7, 1.4, 2), 1 + is_open
    k = 2 * np.pi * np.fft.rfftfreq(96 * length, 1 / 96)
    is_kept = k < k[-1] * 2 / 3
    rates, power, factor = modal(*truth, k)

    def change(_, modes):
        return is_kept * (rates * modes + factor * np.fft.rfft(np.fft.irfft(modes) ** power))

    first = is_kept * np.fft.rfft(level + swing * random_field(rng, (96 * length,), length))
    modes = solve_ivp(change, (0, 1), first, "DOP853", dense_output=True, rtol=1e-7, atol=1e-6).sol

    def field(X):
        return np.sum(modes(X[:, 0]).T * np.exp(1j * k * X[:, 1:]) * (1 + (k > 0)), axis=1).real / (96 * length)

    steps, cells = (400, 96) if kind == "kdv" else (100, 64)
    return (
        text,
        truth,
        Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=Axis(0, 1, cells, not is_open, accuracy=4)),
        field,
    )


def in_the_plane(rng, reaction):
    text, side = f"u_t = b*(u_xx + u_yy)/40 + a*({reaction})", Axis(0, 1, 20, periodic=True, accuracy=4)
    truth, grid = (
        PLANES[reaction] * between(rng, 0.7, 1.4, 2),
        Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=side, y=side),
    )
    known = Variety(Equation(text, dict(zip("ab", truth))), grid)
    u = random_field(rng, (20, 20), 1)
    w = known.simulate(0.3 + u / 4 if "1 - u" in reaction else u)
    return text, truth, grid, lambda X: known.design(X) @ w


class Verdict(NamedTuple):
    misses: np.ndarray  # of the unknowns, in standard errors
    band: float  # the share of the field that the bands cover
    said: list
    seconds: float


def judged(design, seed, off=2):
    """Noise is 1 to 10% of the field's spread, and the starts are up to so many times `off`."""
    rng = np.random.default_rng([DESIGNS.index(design), seed])
    kind = "kdv" if design == "sparse waves" else list(LINES)[seed % len(LINES)]
    if design == "plane":
        text, truth, grid, field = in_the_plane(rng, list(PLANES)[seed % len(PLANES)])
    else:
        text, truth, grid, field = on_a_line(rng, kind, kind != "kdv" and seed // len(LINES) % 2)
    n = round(between(rng, *{"sparse waves": (40, 400), "plane": (200, 2000)}.get(design, (60, 2000))))
    X, probes = (rng.random((count, len(grid.axes))) for count in (n, 300))
    if design == "sensors":
        count = rng.integers(4, 11)
        X[:, 1] = ((np.arange(count) + rng.uniform(0.25, 0.75, count)) / count)[np.arange(n) % count]
    y = field(X) + between(rng, 0.01, 0.1) * field(probes).std() * rng.standard_normal(n)
    variety = Variety(Equation(text, dict(zip("ab", map(Unknown, truth * between(rng, 1 / off, off, 2))))), grid)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        model = PILR(variety).fit(X, y)
    seconds, (mean, std) = time.perf_counter() - start, model.predict(probes, return_std=True)
    misses = np.array([(model.params_[name] - x) / model.params_std_[name] for name, x in zip("ab", truth)])
    return Verdict(misses, np.mean(np.abs(mean - field(probes)) < 1.96 * std), model.report_.warnings, seconds)


def shares(verdicts):
    """What 95% intervals and bands cover, but in fits that warn of the grid, whose error is no part of them; the share
    of the fits that are 3.5 standard errors off in silence; and that of those that warn."""
    fine = [one for one in verdicts if not any("the grid is too coarse" in line for line in one.said)]
    silent = [np.abs(one.misses).max() > 3.5 and not one.said for one in verdicts]
    covered = np.mean([np.abs(one.misses) < 1.96 for one in fine]), np.mean([one.band for one in fine])
    return *covered, np.mean(silent), np.mean([bool(one.said) for one in verdicts])


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), 100)[:2] if len(sys.argv) > 1 else (0, 100)
    every = []
    for design in DESIGNS:
        every += (verdicts := joblib.Parallel(-1)(joblib.delayed(judged)(design, first + k) for k in range(count)))
        figures = "unknowns {:.1%}, bands {:.1%}, missed in silence {:.1%}, warned {:.1%}".format(*shares(verdicts))
        print(
            f"{design}: {figures}; the median fit takes {np.median([one.seconds for one in verdicts]):.2f} s",
            flush=True,
        )
    unknowns, bands, silent, warned = shares(every)
    print(f"in all: unknowns {unknowns:.1%}, bands {bands:.1%}")
    sys.exit(not (0.93 <= unknowns <= 0.97 and 0.92 <= bands <= 0.98 and silent <= 0.01 and warned <= 0.1))
