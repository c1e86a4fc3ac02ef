"""The joint uncertainty of predictions: their covariance, and draws from it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pilr import _checks
from pilr._types import Array, Seed
from pilr.bases.points import Points, count_of
from pilr.discrete.terms.observed import Quantity
from pilr.equation import Unknown
from pilr.inference.uncertainty.posterior import Errors
from pilr.regression.results import OneRun, Result, SeveralRuns, runs_of

#: A draw is made again, up to so many times, while it leaves the bounds or blows up.
TRIES = 100


class JointErrors:
    """Those of some quantities in several runs. Each part has its positions among them all, and its run."""

    def __init__(self, parts: Sequence[tuple[Array, OneRun, Errors]]) -> None:
        self.parts = parts
        self.size = sum(len(positions) for positions, _, _ in parts)

    @classmethod
    def of(
        cls, result: Result, runs: Any, points: Points, quantity: Quantity, orders: dict[str, int], is_vague: bool
    ) -> "JointErrors":
        """If it `is_vague`, what nothing determines is as uncertain as it is large."""
        parts = []
        for run, rows in result.split(runs, count_of(points)):
            term = run.predictor.term(quantity, {axis: x[rows] for axis, x in points.items()}, orders)
            parts.append((rows, run, run.posterior.errors(*run.posterior.linearised(term)[1:], is_vague)))
        return cls(parts)

    def __add__(self, other: "JointErrors") -> "JointErrors":
        """Those of the sums, at the same points."""
        return JointErrors([(rows, run, a.plus(b)) for (rows, run, a), (_, _, b) in zip(self.parts, other.parts)])

    def __getitem__(self, position: int) -> "JointErrors":
        rows, run, errors = next(part for part in self.parts if position in part[0])
        return JointErrors([(np.arange(1), run, errors.take(np.flatnonzero(rows == position)))])

    def variances(self) -> Array:
        found = np.empty(self.size)
        for rows, _, errors in self.parts:
            found[rows] = errors.variances()
        return found

    def covariance(self, other: "JointErrors") -> Array:
        if len(self.parts) == len(other.parts) == 1:
            return self.parts[0][2].covariance(other.parts[0][2], self.parts[0][1] is other.parts[0][1])
        found = np.empty((self.size, other.size))
        for (rows, run, a), (columns, own, b) in itertools.product(self.parts, other.parts):
            found[np.ix_(rows, columns)] = a.covariance(b, run is own)
        return found


def _stds(result: Result, runs: Any, points: Points, quantities: list[Quantity], orders: dict[str, int]) -> Array:
    """Their means and standard deviations, shape (2, points, quantities)."""
    found = np.empty((2, count_of(points), len(quantities)))
    for run, rows in result.split(runs, count_of(points)):
        found[:, rows] = run.predictor.at(quantities, {axis: x[rows] for axis, x in points.items()}, orders, True)
    return found


def covariance(result: Result, X: Any, derivative: Any, quantity: Any, runs: Any) -> tuple[Array, Array]:
    """The means, shape (n, [columns]), and the covariance within each column, shape (n, n, [columns]). A value that the
    data do not determine has an infinite variance, and no covariance."""
    predictor = result.first.predictor
    points, quantities = predictor.read(X, quantity), predictor.quantities(quantity)
    count, orders = count_of(points), result.variety.basis.orders(derivative)
    needed = 8.0 * count**2 * (len(quantities) + 2)
    _checks.require_memory(needed, f"The covariance of {count} points", "use return_std or sample_y")
    mean, std = _stds(result, runs, points, quantities, orders)
    found = np.empty((len(quantities), count, count))
    for own, one, is_lost in zip(found, quantities, np.isinf(std).T) if count else ():
        errors = JointErrors.of(result, runs, points, one, orders, False)
        own[:] = errors.covariance(errors)
        own[is_lost], own[:, is_lost] = 0, 0
        own[is_lost, is_lost] = np.inf
    return (mean[:, 0], found[0]) if len(quantities) == 1 else (mean, np.moveaxis(found, 0, -1))


def _seeds(random_state: Seed) -> Iterator[int]:
    rng = _checks.generator(random_state)
    while True:
        yield int(rng.integers(2**63))


def sample_y(
    result: Result, X: Any, count: int, random_state: Seed, derivative: Any, quantity: Any, runs: Any
) -> Array:
    """Shape (n, [columns,] count)."""
    predictor, numbers = result.first.predictor, {run: k for k, run in enumerate(runs_of(result))}
    points, quantities = predictor.read(X, quantity), predictor.quantities(quantity)
    shape, orders = (count_of(points), len(quantities), count), result.variety.basis.orders(derivative)
    _checks.require_memory(8.0 * np.prod(shape, dtype=float), f"A sample of shape {shape}", "draw fewer at a time")
    found, seed = np.empty(shape), next(_seeds(random_state))
    for run, own in result.split(runs, shape[0]) if shape[0] else ():
        step = run.predictor.batch(quantities, points)
        for rows, (k, one) in itertools.product(np.split(own, range(step, len(own), step)), enumerate(quantities)):
            term = run.predictor.term(one, {axis: x[rows] for axis, x in points.items()}, orders)
            values, in_w, in_theta = run.posterior.linearised(term)
            if not run.posterior.is_determined and (is_lost := np.isinf(run.posterior.spread(in_w, in_theta))).any():
                raise ValueError(
                    f"the data do not determine {one!r} at row {rows[is_lost.argmax()]} of X, so it has no samples; "
                    "add readings, or a prior"
                )
            found[rows, k] = values[:, None] + run.posterior.deviations(in_w, in_theta, count, (seed, numbers[run]))
    return found[:, 0] if len(quantities) == 1 else found


def sample(result: Result, count: int, random_state: Seed) -> list[tuple[dict[str, Any], Array]]:
    """Each pair is laid out like the fit's parameters and coefficients."""
    runs, specs = runs_of(result), result.specs
    needed = 8.0 * count * len(runs) * (result.variety.n_coefficients + specs.size)
    _checks.require_memory(needed, f"A sample of {count} solutions", "draw fewer at a time, or use sample_y")
    if not all(run.posterior.is_determined for run in runs):
        lost = [
            name
            for name, one in specs.specs.items()
            if isinstance(one, Unknown)
            and any(np.isinf(run.posterior.theta_root[specs.slices[name]]).any() for run in runs)
        ]
        what, remedy = (
            (repr(lost[0]), "give it a std, or a value") if lost else ("the solution", "add readings, or raise xi")
        )
        raise ValueError(f"the data do not determine {what}, so the posterior has no samples; {remedy}")
    seeds, found = _seeds(random_state), []
    for _ in range(count):
        for seed in itertools.islice(seeds, TRIES):
            draws = list(itertools.takewhile(bool, (run.posterior.drawn((seed, k)) for k, run in enumerate(runs))))
            if len(draws) == len(runs):
                break
        else:
            raise ValueError(
                f"{TRIES} draws in a row left the bounds of the unknowns or had no solution, so the posterior is far "
                "from Gaussian; use sample_y, which is of first order, or add readings"
            )
        by_run = {run: draw for run, draw in zip(runs, draws) if draw}
        params = result.gathered(lambda run, by_run=by_run: run.specs.values(by_run[run].theta))  # type: ignore[misc]
        solutions = [draw.w for draw in by_run.values()]
        found.append((params, np.array(solutions) if isinstance(result, SeveralRuns) else solutions[0]))
    return found
