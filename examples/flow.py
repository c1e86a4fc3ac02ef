"""The hidden pressure and the viscosity of a flow, from noisy velocities in a window of it.

python examples/flow.py flow.png
"""

import sys

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import RegularGridInterpolator

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

VISCOSITY = 0.03
TIMES = np.linspace(0, 1.5, 61)
SIDE = np.arange(96) * 2 * np.pi / 96
WINDOW = (1.0, 4.0)


def true_flow():
    """The velocities and the pressure as a function of (t, x, y), by a spectral method on a torus."""
    x, y = np.meshgrid(SIDE, SIDE, indexing="ij")
    kx, ky = 1j * np.array(np.meshgrid(*[np.fft.fftfreq(len(x), 1 / len(x))] * 2, indexing="ij"))
    squares = np.maximum(-(kx**2 + ky**2).real, 1)

    def rate(_, values):
        w = np.fft.fft2(values.reshape(x.shape))
        u, v, w_x, w_y, bend = np.fft.ifft2(
            [ky * w / squares, -kx * w / squares, kx * w, ky * w, (kx**2 + ky**2) * w]
        ).real
        return (VISCOSITY * bend - u * w_x - v * w_y).ravel()

    first = 2 * np.sin(x) * np.sin(y) + np.cos(2 * x + 1) + 1.2 * np.sin(x + 2 * y)
    w = solve_ivp(rate, TIMES[[0, -1]], first.ravel(), t_eval=TIMES, rtol=1e-7).y.T.reshape(-1, *x.shape)
    psi = np.fft.fft2(w) / squares
    u, v, psi_xx, psi_yy, psi_xy = np.fft.ifft2([k * psi for k in (ky, -kx, kx**2, ky**2, kx * ky)]).real
    p = np.fft.ifft2(np.fft.fft2(2 * (psi_xy**2 - psi_xx * psi_yy)) / squares).real
    return RegularGridInterpolator((TIMES, SIDE, SIDE), np.stack([u, v, p], axis=-1))


def fit(truth, steps=20, readings=3000):
    """There are no conditions: the flow enters and leaves the window as it will."""
    rng = np.random.default_rng(0)
    X = rng.uniform((0, WINDOW[0], WINDOW[0]), (TIMES[-1], WINDOW[1], WINDOW[1]), (readings, 3))
    velocities = truth(X)[:, :2] + rng.normal(0, 0.02, (readings, 2))

    navier_stokes = Equation(
        [
            "u_t + u*u_x + v*u_y + p_x = nu*(u_xx + u_yy)",
            "v_t + u*v_x + v*v_y + p_y = nu*(v_xx + v_yy)",
            "u_x + v_y = 0",
        ],
        params={"nu": Unknown(0.1)},
        fields=["u", "v", "p"],
    )
    side = Axis(*WINDOW, steps, accuracy=4)
    grid = Grid(t=Axis(0, TIMES[-1], steps, scheme="midpoint"), x=side, y=side)
    return PILR(Variety(navier_stokes, grid), observe={"u": "u", "v": "v"}).fit(X, velocities), X, velocities


def draw(path, truth, model, X, velocities, t=0.75):
    from matplotlib import pyplot

    x, y = np.meshgrid(*[np.linspace(*WINDOW, 61)] * 2)
    points = np.column_stack([np.full(x.size, t), x.ravel(), y.ravel()])
    fitted, true = (p.reshape(x.shape) - p.mean() for p in (model.predict(points, quantity="p"), truth(points)[:, 2]))
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.5), sharex=True, sharey=True, layout="constrained")
    colours = {"cmap": "RdBu_r", "vmin": -np.abs(true).max(), "vmax": np.abs(true).max()}
    near = np.abs(X[:, 0] - t) < 0.06
    panels[0].quiver(*X[near, 1:].T, *velocities[near].T)
    panels[1].pcolormesh(x, y, fitted, **colours)
    panels[1].streamplot(x, y, *model.predict(points).T.reshape(2, *x.shape), 0.6, 0.5, "0.2", arrowsize=0.6)
    figure.colorbar(panels[2].pcolormesh(x, y, true, **colours), label="pressure")
    titles = (
        f"the {near.sum()} readings near t = {t:g}",
        f"fit, viscosity {model.params_['nu']:.4f} ± {model.params_std_['nu']:.4f}",
        f"truth, viscosity {VISCOSITY}",
    )
    for panel, title in zip(panels, titles):
        panel.set(title=title, xlabel="x", aspect="equal", xlim=WINDOW, ylim=WINDOW)
    panels[0].set_ylabel("y")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    truth = true_flow()
    model, *readings = fit(truth)
    print(model.report_, f"\nviscosity    {model.params_['nu']:.4f} ± {model.params_std_['nu']:.4f}")
    if len(sys.argv) > 1:
        draw(sys.argv[1], truth, model, *readings)
