"""Soil temperature at three depths, from 200 readings above and below them.

    python examples/soil.py soil_temperature.csv

The file has the columns t (s), z (m) and T (°C): noon readings at Fargo, 2014 to 2018, from the North Dakota
Agricultural Weather Network. No boundary condition and no hyperparameter is given.
"""

import argparse

import numpy as np

from pilr import PILR, Axis, Equation, Grid, Variety


def errors(path, draws=10):
    """The RMS error at the inner depths for each draw, and that of interpolating between the same readings."""
    table = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
    X, T = np.column_stack([table["t"], table["z"]]), table["T"]
    top, bottom = X[:, 1].min(), X[:, 1].max()
    grid = Grid(t=Axis(X[:, 0].min(), X[:, 0].max(), steps=1475, scheme="backward"), z=Axis(top, bottom, steps=20))
    variety = Variety(Equation("T_t = kappa*T_zz", params={"kappa": 4.1e-7}), grid)
    outer = np.isin(X[:, 1], (top, bottom))
    inner, found = X[~outer], []
    for seed in range(draws):
        rows = np.sort(np.random.default_rng(seed).choice(np.flatnonzero(outer), 200, replace=False))
        fitted = PILR(variety).fit(X[rows], T[rows]).predict(inner)
        above, below = (
            np.interp(inner[:, 0], X[at, 0], T[at]) for at in (rows[X[rows, 1] == z] for z in (top, bottom))
        )
        line = above + (below - above) * (inner[:, 1] - top) / (bottom - top)
        found.append(np.sqrt(np.mean((np.array([fitted, line]) - T[~outer]) ** 2, axis=1)))
    return np.transpose(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    ours, interpolated = errors(parser.parse_args().path)
    print(f"RMS error over {len(ours)} draws: {np.mean(ours):.3f} °C (from {min(ours):.3f} to {max(ours):.3f})")
    print(f"linear interpolation:     {interpolated.mean():.3f} °C")
