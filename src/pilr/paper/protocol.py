"""Running a setting three ways: ridge, the paper's protocol, and pilr's default."""

import functools
from collections.abc import Sequence
from typing import Any

import joblib
import numpy as np
from tqdm import tqdm

from pilr import gallery, report
from pilr._types import Array
from pilr.equation import Equation
from pilr.paper.experiments import Cell
from pilr.regression import PILR
from pilr.variety import Variety

METHODS = ("ridge", "paper", "default")
NOISE = 0.1
TEST_POINTS = 1000


@functools.lru_cache(maxsize=8)
def problem_of(name: str, arguments: tuple[tuple[str, Any], ...]) -> gallery.Problem:
    return getattr(gallery, name)(**dict(arguments))


def variety_of(cell: Cell, seed: int) -> Variety:
    variety = problem_of(cell.problem, cell.arguments).variety
    if not cell.dropped:
        return variety
    # With one order of dropping for each seed, a setting with fewer rows keeps a subset of them.
    return variety.select(np.sort(np.random.default_rng([seed, 1]).permutation(variety.n_constraints)[cell.dropped :]))


def fits(cell: Cell, seed: int) -> tuple[dict[str, PILR], Array, Array, gallery.Solution]:
    """The three models, the data that they share, and the truth. The last third of the data validates."""
    X, y, truth = problem_of(cell.problem, cell.arguments).draw(cell.n * 3 // 2, NOISE, seed)
    variety = variety_of(cell, seed)
    grid = np.logspace(-9, -2, 10)
    split: dict[str, Any] = {"cv": [(np.arange(cell.n), np.arange(cell.n, len(y)))], "refit": False}
    unconstrained = variety if variety.is_linear else Variety(Equation("u = 0"), variety.basis)
    models = {
        "ridge": PILR(unconstrained.select([]), xi=np.logspace(-9, -2, 100), nu=0, **split),
        "paper": PILR(variety, xi=grid, nu=grid, solver="auto" if variety.is_linear else "adam", **split),
        "default": PILR(variety),
    }
    return {name: model.fit(X, y) for name, model in models.items()}, X, y, truth


def _trial(cell: Cell, seed: int) -> dict[str, Any]:
    with report.collecting() as caught:
        models, _, _, truth = fits(cell, seed)
    variety = models["default"].variety
    rng = np.random.default_rng([seed, 2])
    X = gallery.uniform(variety.basis, TEST_POINTS, rng)
    clean = truth(X)
    targets = {"clean": clean, "noisy": clean + NOISE * rng.standard_normal(TEST_POINTS)}
    found: dict[str, Any] = {
        f"{name}_{kind}": float(np.mean((model.predict(X) - target) ** 2))
        for name, model in models.items()
        for kind, target in targets.items()
    }
    if dict(cell.arguments).get("holds_solution") is False:
        found["approximation"] = float(np.mean((PILR(variety, xi=0, nu=0).fit(X, clean).predict(X) - clean) ** 2))
        found["default_square"] = float(np.mean(models["default"].predict(X) ** 2))  # its size, beside clean_square
        found["clean_square"] = float(np.mean(clean**2))
    sizes = {"d": variety.n_coefficients, "d_V": variety.dimension().value} if seed == 0 else {}
    return {"errors": found, "sizes": sizes, "warnings": {category.__name__ for _, category in caught}}


def run(
    cells: Sequence[Cell], seeds: int = 10, jobs: int | None = None, label: str | None = None
) -> list[dict[str, Any]]:
    """For each cell: its setting, d, d_V, and lists of mean squared errors by seed, named like "paper_noisy".

    `jobs` are joblib's workers. With a `label`, a progress bar is shown.
    """
    tasks = [joblib.delayed(_trial)(cell, seed) for cell in cells for seed in range(seeds)]
    trials = list(
        tqdm(joblib.Parallel(jobs, return_as="generator")(tasks), label, len(tasks), disable=label is None, leave=False)
    )
    rows = []
    for k, cell in enumerate(cells):
        own = trials[k * seeds : (k + 1) * seeds]
        errors = {key: [trial["errors"][key] for trial in own] for key in own[0]["errors"]}
        warned = sorted(set().union(*(trial["warnings"] for trial in own)))
        rows.append(cell._asdict() | {"arguments": dict(cell.arguments), "warnings": warned} | own[0]["sizes"] | errors)
    return rows
