"""The Lotka-Volterra rates of the Hudson's Bay pelt counts, by least squares over exact trajectories.

    python examples/lynx_hare.py lynx_hare.csv

The file has the columns Year, Lynx and Hare, from stan-dev/example-models.
"""

import argparse
from pathlib import Path

import numpy as np

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety


def fit(path):
    lines = [line for line in Path(path).read_text("utf-8-sig").splitlines() if not line.startswith("#")]
    table = np.genfromtxt(lines, delimiter=",", names=True)
    rates = {"a": Unknown(1), "b": Unknown(0.05), "c": Unknown(1), "d": Unknown(0.05)}
    equation = Equation(["u_t = (a - b*v)*u", "v_t = (d*u - c)*v"], params=rates, fields=["u", "v"])
    grid = Grid(t=Axis(table["Year"].min(), table["Year"].max(), steps=400, scheme="midpoint"))
    return PILR(Variety(equation, grid), xi=0, nu=np.inf).fit(
        table["Year"][:, None], {"u": table["Hare"], "v": table["Lynx"]}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    model = fit(parser.parse_args().path)
    for name, value in model.params_.items():
        print(f"{name} = {value:.4g} ± {model.params_std_[name]:.2g}")
