"""Finds the Korteweg-de Vries equation among eleven terms, from 1000 scattered readings of two solitons at 10% noise.

python examples/discover.py
"""

import numpy as np

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety, select_terms

TERMS = ["1", "u", "u^2", "u^3", "u_x", "u*u_x", "u^2*u_x", "u_xx", "u*u_xx", "u_xxx", "u*u_xxx"]


def solitons(t, x):
    """A tall one overtakes a short one, under u_t = -6*u*u_x - u_xxx. It is 2 (log F)_xx, by Hirota's formula."""
    k = np.array([0, 1.0, 1.6, 2.6])
    short, tall = (k[j] * (x - k[j] ** 2 * t - start) for j, start in ((1, -1), (2, -7)))
    parts = np.exp([0 * x, short, tall, short + tall + 2 * np.log((k[2] - k[1]) / k[3])])
    shares = parts / parts.sum(axis=0)
    return 2 * (k**2 @ shares - (k @ shares) ** 2)


def discover(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform((0, -16), (5, 16), (1000, 2))
    u = solitons(*X.T)
    names = [f"c{k}" for k in range(len(TERMS))]
    text = "u_t = " + " + ".join(f"{name}*{term}" for name, term in zip(names, TERMS))
    grid = Grid(t=Axis(0, 5, 200, scheme="midpoint"), x=Axis(-16, 16, 160, periodic=True, accuracy=6))
    model = PILR(Variety(Equation(text, dict.fromkeys(names, Unknown(0))), grid))
    return select_terms(model, X, u + 0.1 * u.std() * rng.normal(size=len(u)))


if __name__ == "__main__":
    model = discover()
    for term, (name, odds) in zip(TERMS, model.terms_.items()):
        found = f"{model.params_[name]:.3f} ± {model.params_std_[name]:.3f}" if name in model.params_ else ""
        print(f"{term:>8}  odds {odds:<9.2g} {found}")
