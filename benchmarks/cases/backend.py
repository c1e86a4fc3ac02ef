"""What other programs ask of a fit or of a variety, on a million nodes."""

import numpy as np

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

from .registry import Work, add

TRUTH = {"D": 0.01, "r": 3}
RING = Axis(0, 1, 128, periodic=True)
PROBLEMS = {
    "on a line": (
        "u_t = D*u_xx + r*u*(1 - u)",
        {"t": Axis(0, 1, 999, scheme="midpoint"), "x": Axis(0, 1, 1000, periodic=True)},
        lambda x: 0.1 * np.exp(1.5 * np.sin(2 * np.pi * x)),
    ),
    "in the plane": (
        "u_t = D*(u_xx + u_yy) + r*u*(1 - u)",
        {"t": Axis(0, 1, 63, scheme="midpoint"), "x": RING, "y": RING},
        lambda x, y: 0.1 * np.exp(np.sin(2 * np.pi * x) + np.cos(4 * np.pi * y + np.sin(2 * np.pi * x))),
    ),
}


def _problem(name):
    text, axes, initial = PROBLEMS[name]
    variety, rng = (
        Variety(Equation(text, {"D": Unknown(0.02), "r": Unknown(1)}), Grid(**axes)),
        np.random.default_rng(0),
    )
    X, w = rng.random((3000, len(axes))), variety.with_params(**TRUTH).simulate(initial)
    return variety, initial, w, X, variety.design(X) @ w + rng.normal(0, 0.01, len(X))


def bands(name):
    """At every node. The figure is the share of them that the 95% band misses."""
    variety, _, w, X, y = _problem(name)
    model, nodes = PILR(variety).fit(X, y), variety.basis.nodes
    return Work(
        {"pilr": lambda: model.predict(nodes, True)},
        lambda found: np.mean(np.abs(found["pilr"][0] - w) > 1.96 * found["pilr"][1]),
    )


def gradient(name):
    """That of the misfit, with its value, beside the value alone. The figure is its error against a difference."""
    variety, initial, _, X, y = _problem(name)
    f = variety.forward_model(X)
    x = f.pack(TRUTH, initial)

    def misfit(x):
        return np.sum((f(x) - y) ** 2) / 2

    slope = (misfit(x * (1 + 1e-6)) - misfit(x * (1 - 1e-6))) / 2e-6
    first, second = (variety.forward_model(X) for _ in range(2))
    moves = iter(1 + 1e-14 * np.arange(10**6))  # so that each call solves

    def with_gradient():
        return first.jacobian(at := x * next(moves)).T @ (first(at) - y)

    runs = {"pilr": with_gradient, "one solution": lambda: second(x * next(moves))}
    return Work(runs, lambda found: abs(found["pilr"] @ x / slope - 1))


for _name, _size in zip(PROBLEMS, (10**6, 2**20)):
    add("back end", f"bands {_name}", _size, bands, _name, bound=0.2)
    add("back end", f"a gradient {_name}", _size, gradient, _name, peers=["one solution"], target=1 / 3, bound=1e-4)
