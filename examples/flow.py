"""A flow in the plane and its viscosity, from scattered noisy readings of the vorticity alone.

python examples/flow.py flow.png
"""

import sys

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import RegularGridInterpolator

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

VISCOSITY = 0.05
TIMES = np.linspace(0, 4, 81)
SIDE = np.linspace(0, 2 * np.pi, 97)


def true_vorticity():
    """As a function of (t, x, y), by a spectral method that shares nothing with the fit."""
    x, y = np.meshgrid(SIDE[:-1], SIDE[:-1], indexing="ij")
    kx, ky = np.meshgrid(*[np.fft.fftfreq(len(x), 1 / len(x))] * 2, indexing="ij")

    def rate(_, values):
        w = np.fft.fft2(values.reshape(x.shape))
        psi = w / np.maximum(kx**2 + ky**2, 1)
        psi_x, psi_y, w_x, w_y, bend = np.fft.ifft2(
            [1j * kx * psi, 1j * ky * psi, 1j * kx * w, 1j * ky * w, -(kx**2 + ky**2) * w]
        ).real
        return (psi_x * w_y - psi_y * w_x + VISCOSITY * bend).ravel()

    first = 2 * np.sin(x) * np.sin(y) + np.cos(2 * x + 1) + 0.7 * np.sin(x + 2 * y)
    w = solve_ivp(rate, TIMES[[0, -1]], first.ravel(), t_eval=TIMES, rtol=1e-6).y.T.reshape(-1, *x.shape)
    return RegularGridInterpolator((TIMES, SIDE, SIDE), np.pad(w, ((0, 0), (0, 1), (0, 1)), "wrap"))


def fit(truth, nodes=32, readings=1000):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, (TIMES[-1], SIDE[-1], SIDE[-1]), (readings, 3))
    vorticity = truth(X) + rng.normal(0, 0.1, readings)

    navier_stokes = Equation(
        ["w_t + psi_y*w_x - psi_x*w_y = nu*(w_xx + w_yy)", "psi_xx + psi_yy + w = 0"],
        params={"nu": Unknown(0.02)},
        fields=["w", "psi"],
    )
    ring = Axis(0, 2 * np.pi, nodes, periodic=True, accuracy=4)
    grid = Grid(t=Axis(0, 4, nodes, scheme="midpoint"), x=ring, y=ring)
    model = PILR(Variety(navier_stokes, grid)).fit(X, np.column_stack([vorticity, np.full(readings, np.nan)]))
    return model, X, vorticity


def draw(path, truth, model, X, vorticity, t=3.0):
    from matplotlib import pyplot

    x, y = np.meshgrid(SIDE, SIDE)
    points = np.column_stack([np.full(x.size, t), x.ravel(), y.ravel()])
    w, psi = model.predict(points).T.reshape(2, *x.shape)
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.5), sharex=True, sharey=True, layout="constrained")
    colours = {"cmap": "RdBu_r", "vmin": -2, "vmax": 2}
    near = np.abs(X[:, 0] - t) < 0.25
    panels[0].scatter(*X[near, 1:].T, c=vorticity[near], edgecolors="0.5", linewidths=0.4, **colours)
    panels[1].pcolormesh(x, y, w, **colours)
    panels[1].contour(x, y, psi, 10, colors="0.2", linewidths=0.5, linestyles="solid")
    figure.colorbar(panels[2].pcolormesh(x, y, truth(points).reshape(x.shape), **colours), label="vorticity")
    titles = (
        f"the {near.sum()} readings near t = {t:g}",
        f"fit, viscosity {model.params_['nu']:.4f} ± {model.params_std_['nu']:.4f}",
        f"truth, viscosity {VISCOSITY}",
    )
    for panel, title in zip(panels, titles):
        panel.set(title=title, xlabel="x", aspect="equal")
    panels[0].set_ylabel("y")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    truth = true_vorticity()
    model, *readings = fit(truth)
    print(model.report_, f"\nviscosity    {model.params_['nu']:.4f} ± {model.params_std_['nu']:.4f}")
    if len(sys.argv) > 1:
        draw(sys.argv[1], truth, model, *readings)
