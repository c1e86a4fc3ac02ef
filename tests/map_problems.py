"""Seeded maps of an unknown function in the unit square, and how much of each the 95% band covers: `make maps`.

The readings come from finite volumes on 128 x 128 cells, which share nothing with pilr.
"""

import sys
import time
import warnings
from typing import NamedTuple

import joblib
import numpy as np
import scipy.sparse as sp
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import splu

from pilr import PILR, Axis, BSpline, Condition, Equation, Grid, PerRun, UnknownField, Variety

CELLS = 128
CENTRES = (np.arange(CELLS) + 0.5) / CELLS
X, Y = np.meshgrid(CENTRES, CENTRES, indexing="ij")
SHAPES = ("smooth", "rough", "inclusions", "layers")
SPOT = "exp(-((x - a)^2 + (y - b)^2)/0.01)"
EQUATIONS = {
    "aquifer": f"diff(exp(m)*u_x, x) + diff(exp(m)*u_y, y) + {SPOT} = 0",
    "conductivity": f"diff(m*u_x, x) + diff(m*u_y, y) + {SPOT} = 0",
    "source": "u_xx + u_yy + m = 0",
    "diffusion": f"u_t = diff(m*u_x, x) + diff(m*u_y, y) + {SPOT}",
}


def between(rng, low, high):
    return low * (high / low) ** rng.random()


def pattern(rng, shape):
    """With the mean 0 and the standard deviation 1."""
    if shape == "inclusions":
        discs = zip(*rng.uniform(0.2, 0.8, (2, 3)), rng.uniform(0.08, 0.2, 3), rng.choice([-1, 1], 3))
        values = sum(sign * (np.hypot(X - a, Y - b) < radius) for a, b, radius, sign in discs)
    elif shape == "layers":
        depth = Y + rng.normal(0, 0.3) * (X - 0.5)
        values = rng.normal(size=5)[np.sort(rng.uniform(0.1, 0.9, 4)).searchsorted(depth)]
    else:
        k = 2 * np.pi * np.fft.fftfreq(4 * CELLS, 1 / CELLS) * between(rng, 0.1, 0.4)
        squares = k[:, None] ** 2 + k**2
        spectrum = np.exp(-squares / 4) if shape == "smooth" else (1 + squares / 2) ** -1
        values = np.fft.ifft2(spectrum * np.fft.fft2(rng.normal(size=squares.shape))).real[:CELLS, :CELLS]
    return (values - values.mean()) / values.std()


def stiffness(k):
    """-div(k grad u), with u = 0 on the edge."""
    index, k = np.arange(CELLS**2).reshape(CELLS, CELLS), k.ravel()
    i, j = np.r_[index[:-1].ravel(), index[:, :-1].ravel()], np.r_[index[1:].ravel(), index[:, 1:].ravel()]
    links, edge = 2 / (1 / k[i] + 1 / k[j]), np.r_[index[0], index[-1], index[:, 0], index[:, -1]]
    entries = np.r_[links, links, -links, -links, 2 * k[edge]], (np.r_[i, j, i, j, edge], np.r_[i, j, j, i, edge])
    return CELLS**2 * sp.csc_array(entries)


def histories(k, sources, steps=40):
    """At t = 0.01, 0.02, ... 0.1, by second-order backward differences."""
    factor = splu(sp.csc_array(stiffness(k) + 15 * steps * sp.eye_array(CELLS**2)))
    levels = [splu(sp.csc_array(stiffness(k) + 10 * steps * sp.eye_array(CELLS**2))).solve(sources)]
    for before in [0 * sources, *[None] * (steps - 2)]:
        levels.append(
            factor.solve(sources + steps * (20 * levels[-1] - 5 * (levels[-2] if before is None else before)))
        )
    return levels[steps // 10 - 1 :: steps // 10]


class Verdict(NamedTuple):
    cover: float
    error: float  # as a share of the function's spread
    said: list
    seconds: float


def problem(kind, shape, seed, steps=None):
    """A contrast of 2 to 100, and 30 to 300 sensors at 0.3 to 5% noise in up to four runs. The start
    is up to five times off."""
    rng = np.random.default_rng([list(EQUATIONS).index(kind), SHAPES.index(shape), seed])
    m = pattern(rng, shape)
    m *= np.log(between(rng, 2, 100)) / np.ptp(m)
    spots = rng.uniform(0.15, 0.85, (1 if kind == "source" else rng.integers(1, 5), 2))
    sources = np.column_stack([np.exp(-((X - a) ** 2 + (Y - b) ** 2) / 0.01).ravel() for a, b in spots])
    places = rng.uniform(0.02, 0.98, (round(between(rng, 30, 300)), 2))
    axes = dict.fromkeys("xy", Axis(0, 1, steps or (32 if kind == "diffusion" else 48)))
    conditions, start = [Condition("u = 0", on="boundary")], between(rng, 0.2, 5)
    if kind == "diffusion":
        levels = histories(np.exp(m), sources)
        axes, places = {"t": Axis(0, 0.1, 20, scheme="backward", accuracy=2)} | axes, places[: len(places) // 3]
        conditions.append(Condition("u = 0", t=0))
    else:
        levels = [
            splu(stiffness(1 + 0 * m if kind == "source" else np.exp(m))).solve(
                m.reshape(-1, 1) if kind == "source" else sources
            )
        ]
    y = np.array(
        [RegularGridInterpolator((CENTRES, CENTRES), u.reshape(CELLS, CELLS, -1), "cubic")(places) for u in levels]
    )
    y = y.transpose(2, 0, 1).ravel()
    points = np.vstack([np.insert(places, 0, (k + 1) / 100, axis=1) for k in range(10)]) if len(levels) > 1 else places
    splines = BSpline("x", (0, 1), 20) * BSpline("y", (0, 1), 20)
    start = {"aquifer": np.log(start), "source": 0}.get(kind, start)
    params = {"m": UnknownField(splines if seed % 2 else Grid(x=axes["x"], y=axes["y"]), start)}
    params |= {name: PerRun(dict(enumerate(values))) for name, values in zip("ab", spots.T)}
    variety = Variety(Equation(EQUATIONS[kind], params), Grid(**axes), conditions=conditions)
    y += between(rng, 0.003, 0.05) * y.std() * rng.standard_normal(len(y))
    runs = np.repeat(range(len(spots)), len(points))
    return variety, np.tile(points, (len(spots), 1)), y, runs, m if kind in ("aquifer", "source") else np.exp(m)


def judged(kind, shape, seed):
    variety, points, y, runs, truth = problem(kind, shape, seed)
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        model = PILR(variety).fit(points, y, runs=runs)
    seconds, at = time.perf_counter() - start, (X[1::4, 1::4], Y[1::4, 1::4])
    error = model.params_["m"](*at) - truth[1::4, 1::4]
    cover = np.mean(np.abs(error) < 1.96 * model.params_std_["m"](*at))
    return Verdict(cover, np.sqrt(np.mean(error**2)) / truth.std(), model.report_.warnings, seconds)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:] or (0, 6))
    cases = [(kind, shape, first + k) for kind in EQUATIONS for shape in SHAPES for k in range(count)]
    verdicts = joblib.Parallel(-1)(joblib.delayed(judged)(*case) for case in cases)
    for word in (*EQUATIONS, *SHAPES, None):
        own = [one for one, case in zip(verdicts, cases) if word in (*case, None)]
        cover, error, seconds = (
            np.array([getattr(one, name) for one in own]) for name in ("cover", "error", "seconds")
        )
        print(
            f"{word or 'all'}: {len(own)} maps, cover {cover.mean():.1%} and least {cover.min():.0%}, median error "
            f"{np.median(error):.2f}, median time {np.median(seconds):.2f} s and longest {seconds.max():.1f}"
        )
    unconverged = [case for one, case in zip(verdicts, cases) if any("Convergence" in line for line in one.said)]
    print("did not converge:", *unconverged or ["none"])
    sys.exit(cover.mean() < 0.85 or bool(unconverged))
