"""Self-tuned fits of stepped equations, with their data. They use only the public API of pilr 0.1.0.

problem = kdv()
assert problem.error(problem.fit()) <= problem.bound
"""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.ndimage import gaussian_filter
from sklearn.exceptions import ConvergenceWarning

from pilr import PILR, Axis, Equation, Grid, Unknown, Variety

from . import spectral

#: Fields in the plane are made on a square of this many nodes a side, and read at so many times.
SIDE = 64
TIMES = 33


class Problem(NamedTuple):
    equation: Equation
    grid: Grid
    X: np.ndarray
    y: np.ndarray
    clean: np.ndarray  # y without its noise
    starts: dict[str, float]
    truth: dict[str, float]  # empty where the field is judged, and not the coefficients
    bound: float  # on `error`

    def fit(self):
        """The model, from the statement on. A fit that does not converge raises."""
        with warnings.catch_warnings(action="error", category=ConvergenceWarning):
            return PILR(Variety(self.equation, self.grid)).fit(self.X, self.y)

    def miss(self, params):
        """The largest relative error of a coefficient."""
        return float(np.max([abs(params[name] / value - 1) for name, value in self.truth.items()]))

    def error(self, model):
        """The `miss`, or with no true coefficients the RMS error of the field at the readings."""
        return self.miss(model.params_) if self.truth else float(np.std(model.predict(self.X) - self.clean))


def _mesh(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def _identify(text, starts, truth, grid, X, field, *, readings, bound, noise=0.01, fields=None):
    """Readings at random rows of X. The noise is a share of each field's standard deviation."""
    rng = np.random.default_rng(0)
    seen = rng.choice(len(X), readings, replace=False)
    y = field[seen] + noise * field.std(0) * rng.normal(size=field[seen].shape)
    equation = Equation(text, {name: Unknown(start) for name, start in starts.items()}, fields)
    return Problem(equation, grid, X[seen], y, field[seen], starts, truth, bound)


def _ring(duration, steps, nodes, low=-1, high=1):
    return Grid(t=Axis(0, duration, steps, scheme="midpoint"), x=Axis(low, high, nodes, periodic=True, accuracy=4))


def _square(duration, steps, nodes):
    side = Axis(0, 2 * np.pi, nodes, periodic=True, accuracy=4)
    return Grid(t=Axis(0, duration, steps, scheme="midpoint"), x=side, y=side)


def kdv():
    """A cosine that breaks into solitons; d = 25,728."""
    t, x = np.linspace(0, 1, 201), np.linspace(-1, 1, 512, endpoint=False)
    u = spectral.advected(lambda k: 0.0025j * k**3, np.cos(np.pi * x), 2, t, 25)
    text, starts, truth = "u_t + a*u*u_x + b*u_xxx = 0", {"a": 0, "b": 0.001}, {"a": 1, "b": 0.0025}
    return _identify(text, starts, truth, _ring(1, 200, 128), _mesh(t, x), u.ravel(), readings=2000, bound=0.003)


def burgers():
    """A sine that steepens into a shock, read at 256 places with both ends; d = 102,000."""
    t, x, viscosity = np.linspace(0, 0.99, 100), np.linspace(-1, 1, 8 * 255, endpoint=False), 0.01 / np.pi
    u = spectral.advected(lambda k: -viscosity * k**2, -np.sin(np.pi * x), 2, t, 40)
    X, u = _mesh(t, np.linspace(-1, 1, 256)), np.c_[u[:, ::8], u[:, 0]]
    text, starts, truth = "u_t + a*u*u_x = b*u_xx", {"a": 0, "b": 0.0025}, {"a": 1, "b": viscosity}
    return _identify(text, starts, truth, _ring(0.99, 99, 1020), X, u.ravel(), readings=2000, bound=0.015)


def kuramoto_sivashinsky():
    """100 time units on the chaotic attractor, which 200 earlier ones have reached; d = 64,256."""
    length = 32 * np.pi
    t, x = np.linspace(0, 300, 751), np.linspace(0, length, 256, endpoint=False)
    # The phases break the symmetry of the start, which would otherwise leave it to rounding when chaos sets in.
    initial = np.cos(x / 16) * (1 + np.sin(x / 16 + 1)) + 0.3 * np.cos(5 * x / 16 + 2)
    u = spectral.advected(lambda k: k**2 - k**4, initial, length, t, 8)[-251:]
    text, starts, truth = "u_t + a*u*u_x + b*u_xx + c*u_xxxx = 0", dict.fromkeys("abc", 0.5), dict.fromkeys("abc", 1)
    grid = _ring(100, 250, 256, 0, length)
    return _identify(text, starts, truth, grid, _mesh(t[:251], x), u.ravel(), readings=20_000, bound=0.03)


def viscous_wave(steps=100, readings=1000, text="u_t + a*u*u_x = b*u_xx"):
    """Burgers with no shock, on 128 nodes. The same field at any number of steps and of readings."""
    t, x = np.linspace(0, 1, 101), np.linspace(-1, 1, 256, endpoint=False)
    u = spectral.advected(lambda k: -0.05 * k**2, 0.3 - np.sin(np.pi * x), 2, t, 5)
    starts, truth = {"a": 0.5, "b": 0.025}, {"a": 1, "b": 0.05}
    return _identify(text, starts, truth, _ring(1, steps, 128), _mesh(t, x), u.ravel(), readings=readings, bound=0.01)


def contradicted():
    """The data of `viscous_wave`, under a wrong flux. The fit must still follow the field, of deviation 0.5."""
    return viscous_wave(text="u_t + a*u^2*u_x = b*u_xx")._replace(truth={}, bound=0.02)


#: The arguments of `heat`. Each after the first changes one thing.
HEAT_CHANGES = {
    "as it is": {},
    "c(t)": {"c": lambda t: 0.02 * (1 + t)},
    "uneven steps": {"is_uneven": True},
    "a cubic term": {"text": "u_t = c*u_xx - u^3"},
    "unknown c": {"c": Unknown(0.05)},
    "open ends": {"is_open": True},
}


def heat(text="u_t = c*u_xx", c=0.02, is_uneven=False, is_open=False):
    """300 readings at noise 0.05; d = 128,200."""
    t = Axis(0, 1, 640, scheme="midpoint")
    if is_uneven:
        t = Axis.from_nodes(np.linspace(0, 1, 641) ** 1.5, scheme="midpoint")
    ring = Grid(t=t, x=Axis(0, 1, 200, periodic=True))
    known = Variety(Equation(text, {"c": 0.02 if isinstance(c, Unknown) else c}), ring)
    rng = np.random.default_rng(0)
    X = rng.random((300, 2))
    clean = known.design(X) @ known.simulate(lambda x: np.sin(2 * np.pi * x) + 0.5 * np.cos(4 * np.pi * x))
    grid = Grid(t=t, x=Axis(0, 1, 200)) if is_open else ring
    return Problem(Equation(text, {"c": c}), grid, X, clean + rng.normal(0, 0.05, 300), clean, {}, {}, 0.02)


def chaos():
    """Lorenz over 27 Lyapunov times, at 5% noise; d = 90,003."""

    def rate(_, state):
        x, y, z = state
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    t = np.linspace(0, 30, 6001)
    states = solve_ivp(rate, (0, 30), [-8, 7, 27], "LSODA", t, rtol=1e-10, atol=1e-13).y.T
    text = ["x_t = a*(y - x)", "y_t = x*(b - z) - y", "z_t = x*y - c*z"]
    starts, truth = {"a": 5, "b": 20, "c": 1}, {"a": 10, "b": 28, "c": 8 / 3}
    grid = Grid(t=Axis(0, 30, 30_000, scheme="midpoint"))
    return _identify(
        text, starts, truth, grid, t[:, None], states, readings=1500, bound=0.01, noise=0.05, fields=[*"xyz"]
    )


def fronts(nodes=32, steps=32, readings=5000):
    """Fisher-KPP in the plane; d = 33,792."""
    t, x = np.linspace(0, 3, TIMES), np.linspace(0, 2 * np.pi, SIDE, endpoint=False)
    u = spectral.fisher_kpp(0.05, 0.02 + 0.5 * np.exp(2 * (np.cos(x[:, None] - 2) + np.cos(x - 3) - 2)), t, 4)
    text, starts, truth = "u_t = D*(u_xx + u_yy) + r*u*(1 - u)", {"D": 0.02, "r": 0.5}, {"D": 0.05, "r": 1}
    grid = _square(3, steps, nodes)
    return _identify(text, starts, truth, grid, _mesh(t, x, x), u.ravel(), readings=readings, bound=0.02)


def fronts_at_a_million():
    """d = 1,064,960."""
    return fronts(128, 64)


def fronts_at_a_hundred_million():
    """d = 100,925,440."""
    return fronts(512, 384)


def open_fronts():
    """The fit is not told that the square wraps, and learns all four edges; d = 15,625."""
    side = Axis(0, 2 * np.pi, 24, accuracy=4)
    return fronts()._replace(grid=Grid(t=Axis(0, 3, 24, scheme="midpoint"), x=side, y=side), bound=0.05)


def fronts_on_central_time():
    """The scheme that an `Axis` has by default; d = 33,792."""
    problem = fronts()
    return problem._replace(grid=problem.grid.with_axis("t", Axis(0, 3, 32)))


def contradicted_fronts():
    """Under a wrong reaction. The fit must still follow the field, of deviation 0.25."""
    problem = fronts()
    params = {name: Unknown(start) for name, start in problem.starts.items()}
    return problem._replace(equation=Equation("u_t = D*(u_xx + u_yy) + r*u*(1 - u)^2", params), truth={}, bound=0.01)


def fronts_read_a_million_times():
    """Each of the 135,168 places is read about seven times."""
    problem = fronts(readings=TIMES * SIDE**2)
    rng = np.random.default_rng(1)
    seen = rng.integers(len(problem.X), size=10**6)
    clean = problem.clean[seen]
    return problem._replace(X=problem.X[seen], y=clean + 0.1 * clean.std() * rng.normal(size=len(seen)), clean=clean)


def frames():
    """Both species of a Gray-Scott pattern in 21 frames, at 5% noise: 172,032 readings; d = 335,872."""
    truth, starts = {"Du": 2e-3, "Dv": 1e-3, "F": 0.03, "k": 0.06}, {"Du": 1e-3, "Dv": 2e-3, "F": 0.05, "k": 0.04}
    rough = gaussian_filter(np.random.default_rng(0).normal(size=(128, 128)), 5, mode="wrap")
    seeds = gaussian_filter(1.0 * (rough > 0.8 * rough.std()), 2, mode="wrap")
    t, x = np.linspace(0, 400, 81), np.linspace(0, 2 * np.pi, SIDE, endpoint=False)
    both = spectral.gray_scott(*truth.values(), np.array([1 - seeds / 2, seeds / 4]), t, 5)[-21:, :, ::2, ::2]
    text = ["u_t = Du*(u_xx + u_yy) - u*v^2 + F*(1 - u)", "v_t = Dv*(v_xx + v_yy) + u*v^2 - (F + k)*v"]
    X, both, grid = _mesh(t[:21], x, x), np.moveaxis(both, 1, -1).reshape(-1, 2), _square(100, 40, SIDE)
    return _identify(text, starts, truth, grid, X, both, readings=len(X), bound=0.03, noise=0.05, fields=["u", "v"])


def two_species():
    """A + 2B -> C from a sharp start, between ends that the fit must learn; d = 20,402."""
    t, x = np.linspace(0, 8, 81), np.linspace(0, 1, 401)

    def rate(_, state):
        both = state.reshape(-1, 2)
        change = 3e-3 * np.diff(both, 2, axis=0) / x[1] ** 2 - 0.15 * both[1:-1, :1] * both[1:-1, 1:] ** 2 * [1, 2]
        return np.pad(change, ((1, 1), (0, 0))).ravel()

    first = np.exp(-np.outer(x, [15, 22])).ravel()
    states = solve_ivp(rate, (0, 8), first, "LSODA", t, lband=2, uband=2, rtol=1e-8, atol=1e-10).y.T.reshape(-1, 2)
    text, starts, truth = (
        ["a_t = D*a_xx - k*a*b^2", "b_t = D*b_xx - 2*k*a*b^2"],
        {"D": 1e-3, "k": 0.05},
        {"D": 3e-3, "k": 0.15},
    )
    grid = Grid(t=Axis(0, 8, 100, scheme="midpoint"), x=Axis(0, 1, 100, accuracy=4))
    return _identify(text, starts, truth, grid, _mesh(t, x), states, readings=2000, bound=0.1, fields=["a", "b"])


def navier_stokes(nodes=64, steps=64):
    """Only the vorticity is read, and the level of the stream function is free; d = 532,480."""
    t, x = np.linspace(0, 4, TIMES), np.linspace(0, 2 * np.pi, SIDE, endpoint=False)
    initial = 2 * np.sin(x[:, None]) * np.sin(x) + np.cos(2 * x[:, None] + 1) + 0.7 * np.sin(x[:, None] + 2 * x)
    w = spectral.vorticity(0.05, initial, t, 8).ravel()
    text = ["w_t + psi_y*w_x - psi_x*w_y = nu*(w_xx + w_yy)", "psi_xx + psi_yy + w = 0"]
    grid, X, both = _square(4, steps, nodes), _mesh(t, x, x), np.c_[w, np.nan * w]
    return _identify(text, {"nu": 0.02}, {"nu": 0.05}, grid, X, both, readings=5000, bound=0.02, fields=["w", "psi"])
