"""Small fits with one or two things changed, to find the changes that cost much: `make variations`.

Each is timed against its base, which is the same problem and seed with nothing changed.
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np

from pilr import PILR, Axis, Condition, Equation, Grid, Integral, Unknown, Variety

#: No fit may take more than this many times its base.
SLOWEST = 20
LENGTH = 2 * np.pi


class Family(NamedTuple):
    text: str
    wrong: str
    truth: dict
    axes: str
    end: float


FAMILIES = {
    "heat in the plane": Family("u_t = D*(u_xx + u_yy)", "u_t = D*(u_xx + u_yy) + 0.2*u^2", {"D": 0.2}, "xy", 2),
    "fronts in the plane": Family(
        "u_t = D*(u_xx + u_yy) + r*u*(2 - u)", "u_t = D*(u_xx + u_yy) + r*u*(2 - u)^2", {"D": 0.1, "r": 0.5}, "xy", 2
    ),
    "drift in the plane": Family(
        "u_t + a*u_x + 0.3*u_y = D*(u_xx + u_yy)", "u_t + a*u_x = D*(u_xx + u_yy)", {"a": 0.5, "D": 0.15}, "xy", 2
    ),
    "Burgers": Family("u_t + a*u*u_x = D*u_xx", "u_t + a*u_x = D*u_xx", {"a": 1.0, "D": 0.15}, "x", 2),
    "bistable": Family("u_t = D*u_xx + r*u*(u - 1)*(2 - u)", "u_t = D*u_xx + r*u*(2 - u)", {"D": 0.1, "r": 2}, "x", 2),
    "damped waves": Family("u_tt + g*u_t = c*u_xx", "u_tt + g*u_t = c*u_xx - u", {"g": 0.3, "c": 1.0}, "x", 4),
}
CHANGES = {
    "boundary": ("open", "given"),
    "scheme": ("central", "backward"),
    "mask": ("disc",),
    "noise": ("faint", "strong", "known", "robust", "lognormal", "poisson"),
    "observed": ("square", "slope", "window"),
    "readings": ("few", "many", "sensors", "frames"),
    "equation": ("wrong",),
    "start": ("high", "low", "zero"),
}


def drawn_changes(seed):
    rng = np.random.default_rng([seed, 1])
    family = list(FAMILIES.values())[seed % len(FAMILIES)]
    kinds = [kind for kind in CHANGES if kind != "mask" or len(family.axes) > 1]
    changes = {str(kind): str(rng.choice(CHANGES[kind])) for kind in rng.choice(kinds, 1 + rng.integers(2), False)}
    if changes.get("observed") == "slope" and changes.get("noise") in ("lognormal", "poisson"):
        del changes["noise"]  # those need readings above zero
    return changes


class Problem:
    """Its truth is solved on a finer torus, from a few random waves."""

    def __init__(self, seed):
        self.seed, self.name = seed, list(FAMILIES)[seed % len(FAMILIES)]
        family = self.family = FAMILIES[self.name]
        self.steps, self.nodes = (24, 24) if len(family.axes) > 1 else (100, 64)
        rng = np.random.default_rng(seed)
        waves = [(rng.integers(-2, 3, len(family.axes)), rng.uniform(0, LENGTH)) for _ in range(4)]
        self.fine = Variety(Equation(family.text, family.truth), self.grid("midpoint", True, 2))
        x = np.meshgrid(*(self.fine.basis.axis[name].nodes for name in family.axes), indexing="ij")
        first = 1.1 + 0.3 * np.sin(x[0]) + sum(0.15 * np.cos(np.tensordot(k, x, 1) + phase) for k, phase in waves)
        self.w = self.fine.simulate({"u": first, "u_t": 0} if "u_tt" in family.text else first)

    def grid(self, scheme, periodic, factor=1, mask=None):
        space = {name: Axis(0, LENGTH, factor * self.nodes, periodic, accuracy=4) for name in self.family.axes}
        return Grid(t=Axis(0, self.family.end, factor * self.steps, scheme=scheme, accuracy=2), **space, mask=mask)

    def truth(self, X, derivative=None):
        return self.fine.design(X, derivative=derivative) @ self.w

    def places(self, kind, is_masked, rng):
        axes, usual = len(self.family.axes), 1000 if len(self.family.axes) > 1 else 300
        X = rng.random(({"few": usual // 8, "many": 50 * usual}.get(kind, usual), 1 + axes))
        if kind == "sensors":
            X[:, 1:] = X[np.arange(len(X)) % (6 if axes == 1 else 40), 1:]
        if kind == "frames":
            X = np.indices((5, *[self.nodes] * axes)).reshape(1 + axes, -1).T / [4, *[self.nodes] * axes]
        X[:, 1:] = 0.5 + (X[:, 1:] - 0.5) * (0.55 if is_masked else 1)
        return X * [self.family.end, *[LENGTH] * axes]

    def readings(self, changes, rng):
        """X, y and the options that state them."""
        X, kind = self.places(changes.get("readings"), "mask" in changes, rng), changes.get("observed")
        clean, options = self.truth(X), {}
        if kind == "square":
            clean, options = clean**2, {"observe": {"y": "u^2"}}
        elif kind == "slope":
            clean, options = self.truth(X, "x"), {"observe": {"y": "u_x"}}
        elif kind == "window":
            span = self.family.end / 10
            X[:, 0] = span + 0.9 * X[:, 0]
            lags, weights = np.polynomial.legendre.leggauss(4)
            back = np.eye(1, X.shape[1]) * span / 2
            clean = sum(weight * self.truth(X - (1 + lag) * back) for lag, weight in zip(lags, weights)) * span / 2
            options = {"observe": {"y": Integral("u", "t", window=span)}}
        kind = changes.get("noise")
        std = {"faint": 0.005, "strong": 0.5}.get(kind, 0.05) * clean.std()
        y = clean + std * (rng.standard_t(3, len(X)) if kind == "robust" else rng.standard_normal(len(X)))
        if kind == "lognormal":
            y = clean * np.exp(std / clean.mean() * rng.standard_normal(len(X)))
        elif kind == "poisson":
            y = rng.poisson(clean * clean.mean() / std**2).astype(float)
            quantity, gain = options.get("observe", {"y": "u"})["y"], float(clean.mean() / std**2)
            scaled = f"{gain}*{getattr(quantity, 'text', quantity)}"
            options["observe"] = {"y": scaled if isinstance(quantity, str) else Integral(scaled, "t", window=span)}
        return X, y, options | ({"noise": std if kind == "known" else kind} if kind in CHANGES["noise"][2:] else {})

    def estimator(self, changes):
        """With its readings."""
        family, rng = self.family, np.random.default_rng([self.seed, 2])
        factor = {"high": 10, "low": 0.1, "zero": 0}.get(changes.get("start"), 1.5)
        params = {name: Unknown(factor * value) for name, value in family.truth.items()}
        disc = (lambda x, y: np.hypot(x - np.pi, y - np.pi) < 3) if "mask" in changes else None
        grid = self.grid(changes.get("scheme", "midpoint"), not (disc or "boundary" in changes), mask=disc)
        conditions = []
        if changes.get("boundary") == "given":
            nodes = self.grid("midpoint", False).nodes
            params["edge"], conditions = self.truth(nodes).reshape(grid.shape), [Condition("u = edge", on="boundary")]
        equation = Equation(family.wrong if "equation" in changes else family.text, params)
        X, y, options = self.readings(changes, rng)
        return PILR(Variety(equation, grid, conditions=conditions), **options), X, y

    def timed(self, changes):
        """The model or the error, and the seconds."""
        model, X, y = self.estimator(changes)
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            try:
                model.fit(X, y)
            except ValueError as error:
                model = error
        return model, time.perf_counter() - start


class Verdict(NamedTuple):
    seed: int
    changes: dict
    ratio: float
    seconds: float
    fault: str


def fault_of(model, changes, truth):
    """A true equation must be fitted, and no unknown may be far off in silence."""
    if isinstance(model, ValueError):
        return str(model)
    if "equation" in changes:
        return ""
    is_off = any(abs(model.params_[name] - value) > 5 * model.params_std_[name] for name, value in truth.items())
    return "it did not converge" if not model.converged_ else "off in silence" * (is_off and not model.report_.warnings)


def judged(seed):
    problem, changes = Problem(seed), drawn_changes(seed)
    base = min(problem.timed({})[1] for _ in range(2))
    model, seconds = problem.timed(changes)
    return Verdict(seed, changes, seconds / base, seconds, fault_of(model, changes, problem.family.truth))


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), 200)[:2] if len(sys.argv) > 1 else (0, 200)
    verdicts = []
    for v in map(judged, range(first, first + count)):
        verdicts.append(v)
        if v.fault or v.ratio > SLOWEST / 2:
            name = list(FAMILIES)[v.seed % len(FAMILIES)]
            print(v.seed, name, v.changes, f"{v.seconds:.2f} s, {v.ratio:.0f} times", v.fault[:100], flush=True)
    ratios, faults = np.array([v.ratio for v in verdicts]), sum(bool(v.fault) for v in verdicts)
    print(
        f"times their bases: median {np.median(ratios):.1f}, nine in ten under {np.quantile(ratios, 0.9):.1f}, ", end=""
    )
    print(f"most {ratios.max():.1f}; {np.sum(ratios > SLOWEST)} over {SLOWEST}, and {faults} faults")
    sys.exit(bool(faults or ratios.max() > SLOWEST))
