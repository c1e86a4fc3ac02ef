"""The two constants of a real pendulum, from 150 readings of one swing.

    python examples/pendulum.py pendulum.csv

The file has the columns run, t (s) and theta (rad; hanging is pi), from dynamicslab/MultiArm-Pendulum.
"""

import argparse

import numpy as np

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety


def fit(path, seed=0):
    table = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
    swing = table[table["run"] == 0]
    seen = np.random.default_rng(seed).choice(swing, 150, replace=False)
    equation = Equation("theta_tt = a*sin(theta) - b*theta_t", params={"a": Unknown(50), "b": Unknown(0.1)})
    grid = Grid(t=Axis(0, swing["t"].max(), steps=917, accuracy=4))
    return PILR(Variety(equation, grid)).fit(seen["t"][:, None], seen["theta"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path")
    model = fit(parser.parse_args().path)
    for name, value in model.params_.items():
        print(f"{name} = {value:.5g} ± {model.params_std_[name]:.2g}")
