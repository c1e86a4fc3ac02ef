"""Self-tuned fits of small ODEs with unknowns, against CasADi with IPOPT. The data sets are read from PILR_DATA."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

from pilr import PILR, Axis, Condition, Equation, Grid, Unknown, Variety

from .registry import Work, add, data_file

QUIET = {"print_time": False, "ipopt": {"print_level": 0, "sb": "yes", "tol": 1e-6}}


class Problem(NamedTuple):
    """`rate` is the equation as a first-order system, whose first few states are the fields. It takes CasADi too."""

    equation: Equation
    axis: Axis
    t: Any
    y: Any
    rate: Callable[..., list[Any]]
    substeps: int  # the peer's Runge-Kutta steps between readings


def unknowns(**starts):
    return {name: Unknown(start) for name, start in starts.items()}


def pendulum():
    table = np.genfromtxt(data_file("pendulum.csv"), delimiter=",", names=True)
    seen = np.sort(np.random.default_rng(0).choice(table[table["run"] == 0], 150, replace=False), order="t")
    equation = Equation("theta_tt = a*sin(theta) - b*theta_t", unknowns(a=50, b=0.1))
    axis = Axis(0, seen["t"].max(), 917, accuracy=4)
    return Problem(
        equation, axis, seen["t"], seen["theta"][:, None], lambda ca, u, v, a, b: [v, a * ca.sin(u) - b * v], 12
    )


def lynx_and_hare():
    lines = [line for line in data_file("lynx_hare.csv").read_text().splitlines() if not line.startswith("#")]
    t, lynx, hare = np.loadtxt(lines[1:], delimiter=",", unpack=True)
    equation = Equation(["u_t = (a - b*v)*u", "v_t = (d*u - c)*v"], unknowns(a=1, b=0.05, c=1, d=0.05), ["u", "v"])

    def rate(ca, u, v, a, b, c, d):
        return [(a - b * v) * u, (d * u - c) * v]

    return Problem(equation, Axis(t[0], t[-1], 400, scheme="midpoint"), t, np.c_[hare, lynx], rate, 2)


def lorenz():
    def rate(ca, x, y, z, a, b, c):
        return [a * (y - x), x * (b - z) - y, x * y - c * z]

    t = np.linspace(0, 3, 151)
    clean = solve_ivp(lambda t, s: rate(None, *s, 10, 28, 8 / 3), (0, 3), [-8, 7, 27], t_eval=t, rtol=1e-10).y.T
    y = clean + 0.05 * clean.std(axis=0) * np.random.default_rng(0).standard_normal(clean.shape)
    texts = ["x_t = a*(y - x)", "y_t = x*(b - z) - y", "z_t = x*y - c*z"]
    equation = Equation(texts, unknowns(a=5, b=20, c=1), ["x", "y", "z"])
    return Problem(equation, Axis(0, 3, 1500, scheme="midpoint"), t, y, rate, 1)


def multiple_shooting(problem, weights):
    """A state at each reading, started from the data. Returns the function that solves it."""
    import casadi as ca

    t, y = problem.t, problem.y
    starts = [spec.start for spec in problem.equation.params.values()]
    size = problem.rate.__code__.co_argcount - 1 - len(starts)
    state, theta, span = ca.SX.sym("state", size), ca.SX.sym("theta", len(starts)), ca.SX.sym("span")

    def rate(s):
        return ca.vertcat(*problem.rate(ca, *ca.vertsplit(s), *ca.vertsplit(theta)))

    end, h = state, span / problem.substeps
    for _ in range(problem.substeps):
        a = rate(end)
        b = rate(end + h / 2 * a)
        c = rate(end + h / 2 * b)
        end = end + h / 6 * (a + 2 * b + 2 * c + rate(end + h * c))
    step = ca.Function("step", [state, theta, span], [end]).map(len(t) - 1)
    states, values = ca.MX.sym("states", size, len(t)), ca.MX.sym("values", len(starts))
    program = {
        "x": ca.veccat(values, states),
        "f": ca.sumsqr(ca.diag(weights) @ (states[: y.shape[1], :] - y.T)),
        "g": ca.vec(step(states[:, :-1], values, np.diff(t)[None]) - states[:, 1:]),
    }
    solver = ca.nlpsol("fit", "ipopt", program, QUIET)
    guess = np.append(starts, np.c_[y, np.gradient(y, t, axis=0)][:, :size])
    return lambda: solver(x0=guess, lbg=0, ubg=0)["x"].full()[: len(starts), 0]


def on_the_grid(problem, weights):
    """The implicit midpoint rule on our own nodes, with every state an unknown, started from the data."""
    import casadi as ca

    t, y, nodes = problem.t, problem.y, problem.axis.nodes
    starts = [spec.start for spec in problem.equation.params.values()]
    size = problem.rate.__code__.co_argcount - 1 - len(starts)
    states, values = ca.MX.sym("states", size, len(nodes)), ca.MX.sym("values", len(starts))
    middles = (states[:, 1:] + states[:, :-1]) / 2
    rates = ca.vertcat(*problem.rate(ca, *ca.vertsplit(middles), *ca.vertsplit(values)))
    reading = ca.sparsify(ca.DM(Grid(t=problem.axis, interpolation="linear")(t).T.toarray()))
    program = {
        "x": ca.veccat(values, states),
        "f": ca.sumsqr(ca.diag(weights) @ (states[: y.shape[1], :] @ reading - y.T)),
        "g": ca.vec(states[:, 1:] - states[:, :-1] - problem.axis.spacing * rates),
    }
    solver = ca.nlpsol("fit", "ipopt", program, QUIET)
    curves = np.c_[y, np.gradient(y, t, axis=0)][:, :size]
    guess = np.append(starts, np.transpose([np.interp(nodes, t, curve) for curve in curves.T]))
    return lambda: solver(x0=guess, lbg=0, ubg=0)["x"].full()[: len(starts), 0]


def calibration(make, peer):
    """Each contender states its problem and solves it. The figure is their distance, in standard errors."""
    problem = make()

    def fit():
        model = PILR(Variety(problem.equation, Grid(t=problem.axis))).fit(problem.t[:, None], problem.y)
        return model, np.array(list(model.params_.values())), np.array(list(model.params_std_.values()))

    model, _, errors = fit()
    noise = np.atleast_1d(model.noise_)
    weights = noise[0] / noise / problem.y[:, 0].std()  # the peer is given the weights that we have to find
    runs = {"pilr": lambda: fit()[1], "CasADi": lambda: peer(problem, weights)()}
    return Work(runs, lambda found: float(np.max(np.abs(found["pilr"] - found.get("CasADi", found["pilr"])) / errors)))


for name, size, make in (("pendulum", 918, pendulum), ("lynx and hare", 802, lynx_and_hare), ("Lorenz", 4503, lorenz)):
    # The midpoint rule is eight errors off on the pendulum's nodes, where our scheme is of the fourth order.
    same = 10 if make is pendulum else 0.2
    options = {"peers": ["CasADi"], "target": 2}
    add("calibration", f"{name}, peer on our grid", size, calibration, make, on_the_grid, bound=same, **options)
    add("calibration", f"{name}, peer shooting", size, calibration, make, multiple_shooting, bound=0.2, **options)


def many_runs(count):
    """Oral doses with a rate of absorption for each run. The figure is the error of the shared unknowns."""
    from pilr import PerRun

    rng = np.random.default_rng(0)
    run, t = np.repeat(np.arange(count), 10), np.tile(np.geomspace(0.25, 24, 10), count)
    ka = rng.lognormal(0.4, 0.3, count)[run]
    y = 4 * ka / 0.5 / (ka - 0.1) * (np.exp(-0.1 * t) - np.exp(-ka * t)) + rng.normal(0, 0.2, len(t))
    params = {"ka": PerRun(Unknown(1)), "ke": Unknown(0.2), "V": Unknown(1)}
    equation = Equation(["G_t = -ka*G", "A_t = ka*G - ke*A"], params, ["G", "A"])
    first = [Condition("G = 4", t=0), Condition("A = 0", t=0)]

    def fit():
        variety = Variety(equation, Grid(t=Axis(0, 24, 240, scheme="midpoint")), conditions=first)
        return PILR(variety, observe={"conc": "A/V"}).fit(t, y, runs=run).params_

    return Work({"pilr": fit}, lambda found: max(abs(found["pilr"][k] / x - 1) for k, x in (("ke", 0.1), ("V", 0.5))))


for runs in (100, 1000):
    add("calibration", "runs of a small ODE", runs, many_runs, runs, bound=0.02)
