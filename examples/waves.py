"""The coefficients of the KdV or the Burgers equation, from 2000 noisy points of a simulation.

    python examples/waves.py kdv kdv.mat --seeds 5
    python examples/waves.py burgers burgers_shock.mat

The files are from maziarraissi/PINNs. A fit takes under a second.
"""

import argparse
import time

import numpy as np
import scipy.io

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

FILES = {"kdv": "kdv.mat", "burgers": "burgers_shock.mat"}


def problem(name, path, seed):
    """The variety, the observations with noise of 1% of the field's standard deviation, and the true values."""
    stored = scipy.io.loadmat(path)
    if name == "kdv":
        t, u, truth = stored["tt"].ravel(), stored["uu"], {"a": 1.0, "b": 0.0025}
        equation = Equation("u_t + a*u*u_x + b*u_xxx = 0", {"a": Unknown(0), "b": Unknown(0.001)})
        grid = Grid(t=Axis(0, 1, 200, scheme="midpoint"), x=Axis(-1, 1, 128, periodic=True, accuracy=4))
    else:
        t, u, truth = stored["t"].ravel(), stored["usol"], {"a": 1.0, "b": 0.01 / np.pi}
        equation = Equation("u_t + a*u*u_x = b*u_xx", {"a": Unknown(0), "b": Unknown(0.0025)})
        grid = Grid(t=Axis(0, 0.99, 99, scheme="midpoint"), x=Axis(-1, 1, 1020, accuracy=4))
    rng = np.random.default_rng(seed)
    place, level = np.unravel_index(rng.choice(u.size, 2000, replace=False), u.shape)
    X = np.column_stack([t[level], stored["x"].ravel()[place]])
    return Variety(equation, grid), X, u[place, level] + 0.01 * u.std() * rng.standard_normal(2000), truth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=FILES)
    parser.add_argument("path")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for seed in range(arguments.seeds):
        variety, X, y, truth = problem(arguments.name, arguments.path, seed)
        start = time.perf_counter()
        model = PILR(variety).fit(X, y)
        found = [
            f"{key} = {value:.5g} ± {model.params_std_[key]:.2g} ({value / truth[key] - 1:+.2%})"
            for key, value in model.params_.items()
        ]
        print(
            f"seed {seed}: {', '.join(found)}; {time.perf_counter() - start:.1f} s",
            flush=True,
        )
