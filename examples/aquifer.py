"""A map of an aquifer's transmissivity, from the heads in 60 wells during four pumping tests.

python examples/aquifer.py aquifer.png
"""

import sys

import numpy as np

from pilr import PILR, Axis, Condition, Equation, Grid, PerRun, UnknownField, Variety, plot

PUMPS = {"A": (300, 250), "B": (600, 550), "C": (900, 250), "D": (1150, 550)}


def true_map(x, y):
    """The logarithm of the transmissivity in m²/s: a winding channel of gravel, and a lens of clay."""
    channel = np.exp(-(((y - 400 - 180 * np.sin(x / 220)) / 90) ** 2))
    lens = np.exp(-((x - 1050) ** 2 + (y - 600) ** 2) / 130**2)
    return np.log(1e-3) + 2 * channel - 2 * lens


def aquifer(step, m):
    """Between two rivers, with no flow through the other edges. Each pump draws 5 litres a second."""
    flow = Equation(
        "diff(exp(m)*h_x, x) + diff(exp(m)*h_y, y) = 5e-3*exp(-((x - xp)^2 + (y - yp)^2)/3200)/(3200*pi)",
        {"m": m, **{name: PerRun({pump: at[k] for pump, at in PUMPS.items()}) for k, name in enumerate(("xp", "yp"))}},
    )
    edges = [Condition("h = 110", x=0), Condition("h = 104", x=1400), *(Condition("h_y = 0", y=y) for y in (0, 800))]
    return Variety(flow, Grid(x=Axis(0, 1400, 1400 // step), y=Axis(0, 800, 800 // step)), conditions=edges)


def readings(wells=60):
    """To 1 cm, from a grid that is finer than the fit's."""
    rng, truth = np.random.default_rng(0), aquifer(5, true_map)
    places = rng.uniform((30, 30), (1370, 770), (wells, 2))
    heads = np.ravel([truth.design(places) @ truth.with_params(xp=x, yp=y).solve() for x, y in PUMPS.values()])
    return np.tile(places, (len(PUMPS), 1)), heads + rng.normal(0, 0.01, len(heads)), np.repeat(list(PUMPS), wells)


def fit(X, heads, pumps):
    nodes = Grid(x=Axis(0, 1400, 70), y=Axis(0, 800, 40))
    return PILR(aquifer(20, UnknownField(nodes, start=np.log(3e-4)))).fit(X, heads, runs=pumps)


def draw(path, model):
    from matplotlib import pyplot

    figure, (left, *others) = pyplot.subplots(1, 3, figsize=(12, 2.7), sharey=True, layout="constrained")
    fitted = plot.unknown(model, "m", others).collections[0]
    x, y = np.meshgrid(np.linspace(0, 1400, 141), np.linspace(0, 800, 81))
    left.pcolormesh(x, y, true_map(x, y), norm=fitted.norm)
    left.plot(*np.transpose(list(PUMPS.values())), "r^")
    left.set(title="the true m, and the pumps", xlabel="x", ylabel="y", aspect="equal")
    figure.savefig(path, dpi=80)


if __name__ == "__main__":
    model = fit(*readings())
    print(model.summary())
    if len(sys.argv) > 1:
        draw(sys.argv[1], model)
