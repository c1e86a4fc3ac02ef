"""Nonlinear fits. The data sets are read from PILR_DATA."""

import math
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from pilr import PILR, Axis, Equation, Grid, Variety, gallery

from .registry import Work, add, data_file, equal_to

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))


def against_adam():
    """The figure of quality is our objective over Adam's."""
    problem, xi, nu = gallery.nonlinear_diffusion(), 1e-6, 1e-4
    X, y, _ = problem.draw(50, random_state=0)
    Phi = problem.variety.design(X)

    def objective(w):
        return np.mean((Phi @ w - y) ** 2) + xi * w @ w + nu * np.sum(problem.variety.residual(w) ** 2)

    def pytorch():
        import torch

        u = torch.zeros(201, 20, dtype=torch.float64, requires_grad=True)
        seen, target = torch.tensor(Phi.indices), torch.tensor(y)
        optimizer = torch.optim.Adam([u], lr=1e-2)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        for _ in range(2000):
            now = u[:-1]
            residual = (u[1:] - now) * 200 - 10 / (1 + now**2) * (now.roll(1, 1) - 2 * now + now.roll(-1, 1))
            loss = (u.ravel()[seen] - target).square().mean() + xi * u.square().sum() + nu * residual.square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        return u.detach().numpy().ravel()

    runs = {
        "pilr": lambda: PILR(gallery.nonlinear_diffusion().variety, xi=xi, nu=nu).fit(X, y).coef_,
        "PyTorch": pytorch,
    }
    return Work(
        runs, lambda found: float(objective(found["pilr"]) / objective(found.get("PyTorch", 0 * found["pilr"])))
    )


def one_step(n_t):
    """One Gauss-Newton step with an exact constraint, from the solution of the linear problem."""
    try:
        from pilr.inference.data.measurements import Column, Readings, measurements_of
        from pilr.inference.data.units import Units
        from pilr.inference.fullspace.gauss_newton import GaussNewton
        from pilr.inference.fullspace.runs import Runs
        from pilr.inference.objective import Estimate, Hyperparameters, Objective
    except ImportError:
        raise NotImplementedError("this commit has other internals") from None

    variety, rng = gallery.nonlinear_diffusion(n_t).variety, np.random.default_rng(0)
    X, (t, x) = rng.uniform((0, -1), 1, (50, 2)), variety.basis.nodes.T
    readings = Readings(variety.basis.read(X), [np.cos(math.pi * X[:, 1])], None)
    measurements = measurements_of(variety.system, [Column("u", "u", "gaussian")], readings)
    objective = Objective(variety.system, measurements, Units())
    start = Estimate.of(np.exp(-t) * np.cos(math.pi * x), variety.system)

    def run():
        return (
            GaussNewton(Runs.single(objective), [Hyperparameters(1e-2 / len(t), math.inf, 0)], 0)
            .minimize([start], 1)[0][0]
            .w
        )

    return Work(
        {"pilr": run},
        lambda found: float(
            np.linalg.norm(variety.residual(found["pilr"])) / np.linalg.norm(variety.residual(start.w))
        ),
    )


def inverse_problem(name, options):
    """The figure is the largest relative error of a coefficient."""
    import waves

    variety, X, y, truth = waves.problem(name, data_file(waves.FILES[name]), seed=0)

    def run():
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            return PILR(variety, **options).fit(X, y).params_

    return Work({"pilr": run}, lambda found: max(abs(found["pilr"][key] / truth[key] - 1) for key in truth))


def many_levels():
    """A pendulum over 100,000 implicit steps. The figure is the drift of its energy."""
    grid = Grid(t=Axis(0, 100, 100_000, scheme="midpoint"))
    variety = Variety(Equation(["u_t = v", "v_t = -sin(u)"], fields=["u", "v"]), grid)
    runs = {"pilr": lambda: variety.simulate({"u": 1, "v": 0}).reshape(2, -1)}
    return Work(runs, lambda found: float(np.ptp(found["pilr"][1] ** 2 / 2 - np.cos(found["pilr"][0]))))


def start_up(number, cold):
    """One of the README's examples, counted from 1, as a process of its own."""
    code = (ROOT / "README.md").read_text().split("```python\n")[number].split("```")[0]

    def run():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | ({"NUMBA_CACHE_DIR": cache} if cold else {})
            environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
            return subprocess.run(
                [sys.executable, "-c", code], env=environment, stdout=subprocess.DEVNULL, check=True
            ).returncode

    return Work({"pilr": run}, equal_to(0))


add("nonlinear", "nonlinear diffusion fit", 4020, against_adam, peers=["PyTorch"], target=30, bound=1)
for n_t in (500, 5000, 50000):
    add("nonlinear", "one Gauss-Newton step", 20 * n_t, one_step, n_t, bound=0.1)
add("nonlinear", "simulate a pendulum", 200002, many_levels, bound=1e-6)
add(
    "inverse",
    "Burgers, given xi and nu",
    102100,
    inverse_problem,
    "burgers",
    {"xi": 2e-13, "nu": math.inf, "smoothness": 2},
    bound=0.02,
)
add("inverse", "Burgers with open ends, self-tuned", 102100, inverse_problem, "burgers", {}, bound=0.02)
add("start", "README example of heat, warm cache", 8020, start_up, 2, False)
add("start", "README example of heat, first run", 8020, start_up, 2, True)
