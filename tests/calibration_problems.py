"""Seeded calibration problems, each judged by SciPy's least squares from the truth. `make calibration` runs 300."""

import sys
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import joblib
import numpy as np
import scipy.stats
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

from pilr import PILR, Axis, Condition, Equation, Grid, Unknown, Variety

PLAIN, RATE, AMOUNT, FLOW, CONTACT, STIFFNESS, TIME = (0, 0), (-1, 0), (0, 1), (-1, 1), (-1, -1), (-2, 0), (1, 0)


class Family(NamedTuple):
    """`unknowns` gives each a typical value, and its powers of time and of amount. `initial` maps a field, or its rate,
    to a typical value. `rate` takes t, the state and the unknowns. Each entry of `seen` lists observed fields."""

    text: str
    unknowns: dict
    initial: dict
    end: float
    rate: Callable
    seen: tuple = ("u",)
    given: tuple = ()  # initial values that are always known
    breaks: tuple = ()


def pulse(t, start, stop):
    return float(start <= t < stop)


# In the texts, T and U are the units of time and of amount.
ODES = {
    "decay": Family(
        "u_t = -k*(u - c)", {"k": (1, RATE), "c": (0.2, AMOUNT)}, {"u": 1}, 4, lambda t, u, k, c: -k * (u - c)
    ),
    "logistic": Family(
        "u_t = r*u*(1 - u/K)",
        {"r": (1, RATE), "K": (1, AMOUNT)},
        {"u": 0.03},
        9,
        lambda t, u, r, K: r * u * (1 - u / K),
    ),
    "gompertz": Family(
        "u_t = r*u*log(K/u)",
        {"r": (1, RATE), "K": (1, AMOUNT)},
        {"u": 0.05},
        5,
        lambda t, u, r, K: r * u * np.log(K / u),
    ),
    "michaelis": Family(
        "u_t = -V*u/(K + u)", {"V": (1, FLOW), "K": (0.5, AMOUNT)}, {"u": 1}, 3, lambda t, u, V, K: -V * u / (K + u)
    ),
    "chain": Family(
        "u_t = -a*u; v_t = a*u - b*v",
        {"a": (2, RATE), "b": (0.4, RATE)},
        {"u": 1, "v": 0},
        6,
        lambda t, u, v, a, b: (-a * u, a * u - b * v),
        ("uv", "v"),
        ("v",),
    ),
    "dimer": Family(
        "u_t = -2*a*u^2 + 2*b*v; v_t = a*u^2 - b*v",
        {"a": (1, CONTACT), "b": (0.3, RATE)},
        {"u": 1, "v": 0},
        3,
        lambda t, u, v, a, b: (2 * b * v - 2 * a * u**2, a * u**2 - b * v),
        ("uv", "u"),
        ("v",),
    ),
    "sir": Family(
        "S_t = -b*S*I; I_t = b*S*I - g*I",
        {"b": (2, CONTACT), "g": (0.5, RATE)},
        {"S": 1, "I": 0.01},
        12,
        lambda t, S, I, b, g: (-b * S * I, (b * S - g) * I),
        ("SI", "I"),
        ("S",),
    ),
    "seir": Family(
        "S_t = -b*S*I; E_t = b*S*I - E/T; I_t = E/T - g*I",
        {"b": (2.5, CONTACT), "g": (0.5, RATE)},
        {"S": 1, "E": 0, "I": 0.01},
        18,
        lambda t, S, E, I, b, g: (-b * S * I, b * S * I - E, E - g * I),
        ("I", "SI"),
        ("S", "E"),
    ),
    "spring": Family(
        "u_tt = -k*u - c*u_t",
        {"k": (1, STIFFNESS), "c": (0.1, RATE)},
        {"u": 1, "u_t": 0.3},
        20,
        lambda t, u, v, k, c: (v, -k * u - c * v),
    ),
    "pendulum": Family(
        "u_tt = -k*U*sin(u/U) - c*u_t",
        {"k": (1, STIFFNESS), "c": (0.1, RATE)},
        {"u": 1.5, "u_t": 0.2},
        20,
        lambda t, u, v, k, c: (v, -k * np.sin(u) - c * v),
    ),
    "van der pol": Family(
        "u_tt = m*(1 - (u/U)^2)*u_t - k*u",
        {"m": (1, RATE), "k": (1, STIFFNESS)},
        {"u": 1.5, "u_t": 0.5},
        15,
        lambda t, u, v, m, k: (v, m * (1 - u**2) * v - k * u),
    ),
    "predators": Family(
        "u_t = (a - b*v)*u; v_t = (d*u - c)*v",
        {"a": (1, RATE), "b": (1, CONTACT), "c": (1, RATE), "d": (1, CONTACT)},
        {"u": 2, "v": 0.5},
        12,
        lambda t, u, v, a, b, c, d: ((a - b * v) * u, (d * u - c) * v),
        ("uv", "uv", "u"),
        ("v",),
    ),
    "pulses": Family(
        "u_t = a*(heaviside(t - T) - heaviside(t - 2*T) + heaviside(t - 5*T) - heaviside(t - 5.5*T)) - k*u",
        {"a": (1, FLOW), "k": (0.7, RATE)},
        {"u": 0.1},
        9,
        lambda t, u, a, k: a * (pulse(t, 1, 2) + pulse(t, 5, 5.5)) - k * u,
        breaks=(1, 2, 5, 5.5),
    ),
    "bump": Family(
        "u_t = a*exp(-(t/T - 3)^2) - k*u^2",
        {"a": (1, FLOW), "k": (0.5, CONTACT)},
        {"u": 0.3},
        10,
        lambda t, u, a, k: a * np.exp(-((t - 3) ** 2)) - k * u**2,
    ),
    "power at zero": Family(
        "u_t = a - k*(u/U)^m",
        {"a": (1, FLOW), "k": (1, FLOW), "m": (1.7, PLAIN)},
        {"u": 0},
        3,
        lambda t, u, a, k, m: a - k * abs(u) ** m,
        given=("u",),
    ),
    "weibull": Family(
        "u_t = k*(t/T)^m*(c - u)",
        {"k": (1, RATE), "m": (1.3, PLAIN), "c": (1, AMOUNT)},
        {"u": 0},
        3,
        lambda t, u, k, m, c: k * t**m * (c - u),
        given=("u",),
    ),
}
#: On 0 <= x <= 1, with u = 0 on both sides. The initial value is a factor on sin(pi x) + sin(3 pi x) / 2.
PDES = {
    "cooling": Family(
        "u_t = D*u_xx - k*u", {"D": (0.02, RATE), "k": (0.5, RATE)}, {"u": 1}, 2, lambda u, uxx, D, k: D * uxx - k * u
    ),
    "fisher": Family(
        "u_t = D*u_xx + r*u*(1 - u/U)",
        {"D": (0.02, RATE), "r": (2, RATE)},
        {"u": 0.1},
        3,
        lambda u, uxx, D, r: D * uxx + r * u * (1 - u),
    ),
}
FAMILIES = ODES | PDES
CELLS = 100


def integrated(family, rate, state, t, **options):
    """The state at the sorted times t, restarted at each jump of the forcing."""
    found = np.empty((len(t), len(state)))
    cuts = [0, *family.breaks, family.end]
    for a, b in zip(cuts, cuts[1:]):  # noqa: RUF007
        inside = lambda t, s, a=a, b=b: np.ravel(rate(np.clip(t, a, b - 1e-12), s))  # noqa: E731
        run = solve_ivp(inside, (a, b), state, "LSODA", dense_output=True, rtol=1e-9, atol=1e-11, **options)
        if not run.success:
            return found * np.nan
        if (within := (a <= t) & (t <= b)).any():
            found[within] = run.sol(t[within]).T
        state = run.y[:, -1]
    return found


class Problem:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.name = list(FAMILIES)[seed % len(FAMILIES)]
        family = self.family = FAMILIES[self.name]
        self.is_pde = self.name in PDES
        self.T, self.U = 10 ** rng.uniform(-6, 6, 2) if rng.random() < 0.5 else (1.0, 1.0)
        self.names = list(family.unknowns)
        self.units = np.array([self.T**a * self.U**b for _, (a, b) in family.unknowns.values()])
        self.truth = np.array([value for value, _ in family.unknowns.values()]) * rng.uniform(
            0.75, 1.3, len(self.names)
        )
        self.initial = {key: value * rng.uniform(0.8, 1.2) for key, value in family.initial.items()}
        self.free = (
            [] if self.is_pde or rng.random() < 0.4 else [key for key in self.initial if key not in family.given]
        )
        self.fields = [key for key in self.initial if "_" not in key]
        self.seen = [self.fields.index(field) for field in rng.choice(family.seen)]
        self.starts = self.truth * 10 ** rng.uniform(-1, 1, len(self.names))
        self.bounds = (0, None) if rng.random() < 0.3 else None
        n = round(8 * (500 / 8) ** rng.random())
        self.t = np.sort(rng.uniform(0, family.end, n)) if rng.random() < 0.3 else np.linspace(0, family.end, n + 1)[1:]
        self.node = rng.integers(5, CELLS - 5, n)
        self.exact = np.append(self.truth, [self.initial[key] for key in self.free])
        clean = self.curve(self.exact)
        self.level = 0.001 * 200 ** rng.random()
        self.y = clean + self.level * clean.std(axis=0) * rng.standard_normal(clean.shape)

    def curve(self, values):
        """What is observed, for the unknowns and then the free initial values."""
        family, theta = self.family, values[: len(self.names)]
        state = list((self.initial | dict(zip(self.free, values[len(theta) :]))).values())
        if not self.is_pde:
            return integrated(family, lambda t, s: family.rate(t, *s, *theta), state, self.t)[:, self.seen]
        x = np.arange(1, CELLS) / CELLS

        def rate(t, u):
            near = np.concatenate([[-u[0], 0], u, [0, -u[-1]]])  # odd about both ends
            return family.rate(u, np.convolve(near, [-1, 16, -30, 16, -1], "valid") * CELLS**2 / 12, *theta)

        first = state[0] * (np.sin(np.pi * x) + np.sin(3 * np.pi * x) / 2)
        return integrated(family, rate, first, self.t, lband=2, uband=2)[np.arange(len(self.t)), self.node - 1, None]

    def fit(self):
        """As a user would state it, in the problem's units."""
        T, U, family = self.T, self.U, self.family
        params = {name: Unknown(start, self.bounds) for name, start in zip(self.names, self.starts * self.units)}
        params |= {"T": T, "U": U} | {f"z{k}": value * U for k, value in enumerate(self.initial.values())}
        axes = {"t": Axis(0, family.end * T, 400 if self.is_pde else 4000, scheme="midpoint")}
        X = self.t[:, None] * T
        if self.is_pde:
            axes["x"] = Axis(0, 1, CELLS, accuracy=4)
            X = np.c_[X, self.node / CELLS]
            first = Condition("u = z0*(sin(pi*x) + sin(3*pi*x)/2)", t=0)
            conditions = [first, Condition("u = 0", x=0), Condition("u = 0", x=1)]
        else:
            keys = [(k, key) for k, key in enumerate(self.initial) if key not in self.free]
            conditions = [Condition(f"{key} = z{k}" + "/T" * ("_" in key), t=0) for k, key in keys]
        y = np.full((len(X), len(self.fields)), np.nan)
        y[:, self.seen] = self.y * U
        equation = Equation(family.text.split("; "), params, self.fields)
        return PILR(Variety(equation, Grid(**axes), conditions=conditions)).fit(X, y)

    def reference(self, noise):
        """SciPy's values from the truth, their standard errors, and its sum of squares, with columns weighted so."""

        def residuals(values):
            return ((self.curve(values) - self.y) / noise).ravel()

        low = np.where(np.arange(len(self.exact)) < len(self.names) * bool(self.bounds), 0, -np.inf)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            found = least_squares(residuals, self.exact, bounds=(low, np.inf), x_scale=self.exact, diff_step=1e-5)
        variance = 2 * found.cost / (len(found.fun) - len(found.x))
        errors = np.sqrt(variance * np.abs(np.diag(np.linalg.pinv(found.jac.T @ found.jac))))
        return found.x[: len(self.names)], errors[: len(self.names)], 2 * found.cost


class Verdict(NamedTuple):
    seed: int
    reached: bool
    said: list
    covered: list
    seconds: float


def judged(seed):
    """The optimum is reached if each unknown is within a quarter of a standard error, or the fit is better still."""
    problem = Problem(seed)
    start = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            model = problem.fit()
        except ValueError as error:
            return Verdict(seed, False, [str(error)], [], time.perf_counter() - start)
    seconds = time.perf_counter() - start
    values, errors = (np.array(list(d.values())) / problem.units for d in (model.params_, model.params_std_))
    noise = np.atleast_1d(model.noise_)[problem.seen] / problem.U
    expected, widths, least = problem.reference(noise)
    X = np.c_[problem.t * problem.T, problem.node / CELLS][:, : 1 + problem.is_pde]
    fitted = model.predict(X).reshape(len(X), -1)[:, problem.seen] / problem.U
    is_better = np.sum(((fitted - problem.y) / noise) ** 2) <= least * (1 + 1e-3 / len(X))
    reached = (np.abs(values - expected) <= widths / 4).all() or (is_better and model.converged_)
    quantile = scipy.stats.t.ppf(0.975, problem.y.size - len(problem.exact))
    covered = (np.abs(values - problem.truth) <= quantile * errors).tolist()
    return Verdict(seed, bool(reached), [str(item.message) for item in caught], covered, seconds)


def shares(verdicts):
    """Of the problems: those reached, those missed in silence, and those reached with a warning; and the coverage."""
    kinds = [(v.reached, not (v.reached or v.said), v.reached and bool(v.said)) for v in verdicts]
    return *np.mean(kinds, axis=0), np.mean([hit for v in verdicts for hit in v.covered])


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), 0, 300)[:2] if len(sys.argv) > 1 else (0, 300)
    verdicts = joblib.Parallel(-1)(joblib.delayed(judged)(seed) for seed in range(first, first + count))
    for v in verdicts:
        if v.said or not v.reached:
            name = list(FAMILIES)[v.seed % len(FAMILIES)]
            print(v.seed, name, "reached" if v.reached else "MISSED", f"{v.seconds:.1f} s", *(s[:110] for s in v.said))
    reached, silent, warned, coverage = shares(verdicts)
    print(f"reached {reached:.1%}, missed in silence {silent:.1%}, reached with a warning {warned:.1%}")
    print(f"95% intervals cover {coverage:.1%}; the median fit takes {np.median([v.seconds for v in verdicts]):.2f} s")
    sys.exit(not (reached >= 0.95 and silent <= 0.01 and 0.9 <= coverage <= 0.98))
