"""The models in tests/backend/stored. Run under an earlier pilr, this writes what that version saves and answers:

PYTHONPATH=path/to/that/pilr python tests/stored_models.py FOLDER [NAME ...]
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pilr
from pilr import (
    PILR,
    Axis,
    BSpline,
    Chebyshev,
    Collocation,
    Condition,
    Equation,
    Functions,
    Grid,
    Integral,
    PerRun,
    RandomFeatures,
    Unknown,
    UnknownField,
    Variety,
    gallery,
)
from pilr.bases.base import OneAxis

PROBES = np.array([[0.1, 0.2], [0.5, 0.8], [0.8, 0.4]])


def source(x):
    return np.sin(x)


def layers(x):
    return np.where(x < 0.4, 0.1, 0.5)


def left_wall(x):
    return x == 0


class Cosines(OneAxis):
    """A basis of a user's own, which only pickle can store."""

    def along(self, x, order):
        k = np.arange(self.size) * np.pi / self.length
        return k**order * np.cos(np.outer(x - self.bounds[0], k) + order * np.pi / 2)


def rich():
    grid = Grid(
        t=Axis(0, 1, 8, scheme="midpoint"),
        x=Axis.from_nodes(np.linspace(0, 1, 8) ** 1.2),
        mask=lambda t, x: t + x < 1.95,
    )
    params = {
        "c": Unknown(0.2, (0, None)),
        "f": UnknownField(BSpline("x", (0, 1), 4)),
        "s": source,
        "a": np.ones((1, 8)),
    }
    return Variety(Equation("u_t = c*a*u_xx + f + s - u^2", params), grid, conditions=Condition("u_x", on=left_wall))


def features():
    basis = RandomFeatures({"t": (0, 1), "x": (0, 1)}, 9, random_state=0) + Functions({"t": (0, 1)}, ["t"])
    return Variety(Equation("u_t = u_x"), basis, Collocation({"x": [0, 1], "t": [0.5, 1]}))


def system(basis):
    return Variety(Equation(["u_t = v_x", "v_t = u_x"], fields=["u", "v"]), basis)


def disc():
    grid = Grid(t=Axis(-1, 1.3, 10), x=Axis(-1, 1.3, 10), mask=lambda t, x: (t - 0.15) ** 2 + (x - 0.15) ** 2 < 1.25)
    return Variety(Equation("u_tt + u_xx = 1"), grid, conditions=Condition("u = t", on="boundary"))


def leaning_on_a_mask():
    grid = Grid(t=Axis(0, 1, 9, scheme="forward", accuracy=2), x=Axis(0, 1, 4), mask=lambda t, x: t + x < 1.95)
    return Variety(Equation("u_tt = 0.1*u_xx"), grid)


def one_sided():
    return Grid(t=Axis(0, 1, 8, scheme="backward"), x=Axis(0, 1, 7, scheme="backward"))


def splines():
    return BSpline("t", (0, 1), 5) * BSpline("x", (0, 1), 6)


def stepped(text, params=None, conditions=(), scheme="backward", **x):
    grid = Grid(t=Axis(0, 1, 8, scheme=scheme), x=Axis(0, 1, 7, **x))
    return Variety(Equation(text, params), grid, conditions=conditions)


def in_runs():
    params = {"c": Unknown(0.2, std=0.5), "k": PerRun(Unknown(0.5)), "q": PerRun({"a": 0.1, 2: 0.2})}
    return stepped("u_t = c*u_xx - k*u + q", params, WALLS)


def logged():
    """The log is finer than the grid. For pilr 0.1.0 the profile is an array, since it does not cover its axis."""
    times = pd.Index(np.linspace(0, 1, 41), name="t")
    profile = pd.Series(
        np.linspace(1, 2, 8), pd.Index(np.arange(8) / (10 if pilr.__version__ == "0.1.0" else 7), name="x")
    )
    log = pd.Series(1.0 * (np.arange(41) % 5 < 2), times)
    return stepped("u_t = 0.1*u_xx + q", {"q": log, "p": profile}, Condition("u = p", t=0))


def dated():
    grid = Grid(t=Axis("2024-03-01 00:00:00+01:00", "2024-03-01 00:00:01+01:00", 8, scheme="midpoint"), x=Axis(0, 1, 7))
    return Variety(Equation("u_t = c*u_xx", {"c": Unknown(0.2)}), grid, conditions=WALLS)


def uneven_ring():
    ring = Axis.from_nodes(np.linspace(0, 1, 9) ** 1.3, periodic=True)
    return Variety(Equation("u_t = diff(0.1*u_x + u, x)"), Grid(t=Axis(0, 1, 8, scheme="backward"), x=ring))


def unknown_fields():
    params = {"k": UnknownField(BSpline("x", (0, 1), 4), 0.1), "f": UnknownField(BSpline("u", (-1, 1), 4))}
    return stepped("u_t = diff(k*u_x, x) + f", params, WALLS)


WALLS = [Condition("u_x = 0", x=0), Condition("u_x + 0.4*u = 0", x=1)]
RUNS = np.array(["a", 2] * 30, object)
FIXED = {"xi": 1e-4, "nu": 1e-2}
CLASHING = [Condition("u = 0", t=0), Condition("u = 1", x=0), Condition("u = 0", x=1)]
#: Each is a variety and the estimator's arguments.
MODELS = {
    "rich": (rich, {}),
    "folds": (
        lambda: gallery.heat(30, 6).variety.select(slice(3, None)),
        {"xi": np.array([1e-6, 1e-4]), "nu": [1, np.inf], "cv": 3},
    ),
    "weak": (lambda: gallery.diffusion(2, weak=True, trials=(4, 4)).variety, {}),
    "features": (features, {}),
    "system": (lambda: system(Chebyshev("t", (0, 1), 4) * Chebyshev("x", (0, 1), 4)), {}),
    "grid system": (lambda: system(Grid(t=Axis(0, 1, 6, scheme="midpoint"), x=Axis(0, 1, 6))), {"nu": np.inf}),
    "disc": (disc, {"xi": 1e-4, "nu": 1e-2}),
    "leaning": (leaning_on_a_mask, {"xi": 1e-4, "nu": 1e-2}),
    "radius": (lambda: stepped("u_t = 0.1*u_xx"), {"xi": 1e-6, "nu": np.inf, "radius": 2.0}),
    "adam": (lambda: stepped("u_t = 0.1*u_xx - u^2"), {"xi": 1e-4, "nu": 1e-4, "solver": "adam"}),
    "layered array": (lambda: stepped("u_t = diff(k*u_x, x)", {"k": layers(np.linspace(0, 1, 8))[None]}), FIXED),
    "layered callable": (lambda: stepped("u_t = diff(k*u_x, x) + k_x*u", {"k": layers}), FIXED),
    "steps": (lambda: stepped("u_t = diff((1 + heaviside(x - 0.4))*u_x, x) + heaviside(t - 0.3)"), FIXED),
    "corner": (lambda: stepped("u_t = 0.1*u_xx", conditions=CLASHING), FIXED),
    "one-sided": (lambda: Variety(Equation("u_t + diff(u^2, x) = 0.1*u_xx"), one_sided()), FIXED),
    "bath": (lambda: stepped("u_t = u_xx", conditions=Condition("u_t = -u", on="boundary"), scheme="midpoint"), FIXED),
    "spline corner": (lambda: Variety(Equation("u_t = 0.1*u_xx"), splines(), conditions=CLASHING), FIXED),
    "own basis": (lambda: Variety(Equation("u_t = 0.1*u_xx"), Chebyshev("t", (0, 1), 5) * Cosines("x", (0, 1), 4)), {}),
    "walls": (lambda: stepped("u_t = c*u_xx", {"c": Unknown(0.2)}, WALLS), {}),
    "storage": (lambda: stepped("diff(u + u^3, t) = 0.1*u_xx"), FIXED),
    "logged": (logged, FIXED),
    "dated": (dated, {}),
    "uneven ring": (uneven_ring, FIXED),
    "from rest": (lambda: stepped("u_tt = 0.1*u_xx", None, Condition("u_t = 0", t=0), "forward"), FIXED),
    "unknown fields": (unknown_fields, {}),
    "undetermined": (lambda: stepped("u_t = a*b*u_xx", {"a": Unknown(0.2), "b": Unknown(1)}, WALLS), {}),
    "runs": (in_runs, {}),
    "robust runs": (in_runs, {"noise": "robust"}),
    "observed": (lambda: stepped("u_t = 0.1*u_xx"), {"observe": {"total": Integral("u", over="x")}}),
    **{
        noise: (lambda: stepped("u_t = c*u_xx", {"c": Unknown(0.2)}), {"noise": noise, "observe": {"y": "exp(u)"}})
        for noise in ("lognormal", "poisson", "robust", "ar1")
    },
}


def fitted(name):
    make, options = MODELS[name]
    variety, rng = make(), np.random.default_rng(0)
    X = 0.85 * rng.random((60, 2))
    X[:, 1] = X[:, 1].round(1) if name == "ar1" else X[:, 1]
    noise = 0.01 * rng.standard_normal((60, len(variety.fields))) * [1, 5][: len(variety.fields)]
    y = np.exp(-X[:, :1]) * np.cos(3 * X[:, 1:]) + noise
    y = np.exp(y) if "y" in options.get("observe", ()) else y
    with warnings.catch_warnings(action="ignore"):
        return PILR(variety, **options).fit(X, y, **({"runs": RUNS} if "runs" in name else {}))


def other_objects():
    """What else a user may have pickled, each with a question whose answer is a list of numbers."""
    x = np.linspace(0, 1, 3)
    w = np.cos(np.arange(72) ** 2.0)
    return {
        "variety": (lambda: MODELS["walls"][0](), lambda one: one.with_params(c=0.3).simulate(lambda x: x)),
        "selected variety": (lambda: MODELS["storage"][0]().select(slice(5)), lambda one: one.residual(w)),
        "unfitted": (lambda: PILR(dated(), xi=1e-4), lambda one: one.variety.residual(w)),
        "equation": (lambda: logged().equation, lambda one: np.asarray(one.params["q"])),
        "function": (lambda: fitted("unknown fields").params_["k"], lambda one: one(x)),
        "band": (lambda: fitted("unknown fields").params_std_["k"], lambda one: one(x)),
        "summary": (lambda: fitted("walls").summary(), lambda one: [*one.std, len(str(one)) > 0]),
        "report": (lambda: fitted("walls").report_, lambda one: [one.steps, len(str(one)) > 0]),
        "kernel": (lambda: pilr.PIKernel(stepped("u_t = u_xx", None, WALLS), 1e-3, 1.0), lambda one: one(PROBES)),
        "dimension": (lambda: stepped("u_t = u_xx").dimension(), lambda one: [one.value, one.ambiguous]),
    }


def answers(model):
    """All that a user can ask of a model, as lists of numbers."""
    w = np.cos(np.arange(model.variety.n_coefficients) ** 2.0)
    found = {
        "prediction": model.predict(PROBES, return_std=True, **({"runs": RUNS[:3]} if hasattr(model, "runs_") else {})),
        "hyperparameters": [model.xi_, min(model.nu_, 1e300), model.smoothness_],
        "fit": [model.effective_dimension_, model.n_iter_, model.converged_],
        "noise": model.noise_,
        "covariance": np.diag(model.params_cov_),
        "operator": [model.variety.n_constraints, *model.variety.residual(w)[::7], *model.variety_.residual(w)[-3:]],
    }
    return {key: np.ravel(value).astype(float).tolist() for key, value in found.items()}


def write(folder, names):
    folder.mkdir(exist_ok=True)
    if "objects" in folder.name:
        for name, (make, ask) in other_objects().items():
            stem, one = name.replace(" ", "_"), make()
            (folder / f"{stem}.json").write_text(json.dumps(np.ravel(ask(one)).astype(float).tolist()) + "\n")
            (folder / f"{stem}.pickle").write_bytes(pickle.dumps(one))
        return
    for name in names or MODELS:
        model, stem = fitted(name), name.replace(" ", "_")
        route = {"route": model.report_.route} if hasattr(model, "report_") else {}
        (folder / f"{stem}.json").write_text(json.dumps({"solver": model.solver_, **route, **answers(model)}) + "\n")
        if "pickle" in folder.name:
            (folder / f"{stem}.pickle").write_bytes(pickle.dumps(model))
        elif name != "own basis":
            pilr.save(model, folder / f"{stem}.npz")


if __name__ == "__main__":
    import stored_models  # so that pickles name this module

    stored_models.write(Path(sys.argv[1]), sys.argv[2:])
