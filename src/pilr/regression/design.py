"""Where to read next: greedy A-optimal design on the Gaussian posterior."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._types import Array
from pilr.bases.points import Points, count_of
from pilr.forward.functions import SAMPLE, FunctionSpace
from pilr.inference.data.noise import ADAPTIVE
from pilr.linalg.matrices import csr, identity, reciprocal
from pilr.regression.covariance import JointErrors
from pilr.regression.labels import labels_by_row
from pilr.regression.results import Result, SeveralRuns

#: A reading's noise counts as at least this share of its prediction's variance, which keeps the updates stable.
LEAST_NOISE = 1e-10


def _unknowns(result: Result, names: list[str]) -> Iterator[JointErrors]:
    """One for each number, and for each function its values all over its domain."""
    specs = result.specs
    for name in names:
        part, spec = specs.slices[_checks.choice(name, "the target", specs.specs)], specs.functions.get(name)
        table = csr(FunctionSpace(spec.basis, None).sample) if spec else identity(1)
        slopes = csr(table @ identity(specs.size)[part])
        for run in dict.fromkeys(run for _, run, _ in result.entries([name])):
            rows = sp.csr_array((slopes.shape[0], result.variety.n_coefficients))
            yield JointErrors([(np.arange(slopes.shape[0]), run, run.posterior.errors(rows, slopes, True))])


def _targets(result: Result, target: Any, candidates: Points, runs: Any) -> Iterator[JointErrors]:
    """Without unknowns, the default is the columns of y at some of the candidates."""
    names = list(result.specs.specs) if target is None else [target] if isinstance(target, str) else target
    if isinstance(names, list | tuple | set) and names and all(isinstance(name, str) for name in names):
        yield from _unknowns(result, list(dict.fromkeys(names)))
        return
    predictor, count = result.first.predictor, count_of(candidates)
    some = np.random.default_rng(0).permutation(count)[:SAMPLE]
    points = {axis: x[some] for axis, x in candidates.items()} if target is None else predictor.read(target, None)
    if not count_of(points):
        raise ValueError("target is empty; give names of unknowns or points of the field, or leave it out")
    labels = (
        dict.fromkeys(labels_by_row(runs, count, result.runs))
        if isinstance(result, SeveralRuns) and runs is not None
        else [None]
    )
    for label, quantity in itertools.product(labels, predictor.quantities(None)):
        yield JointErrors.of(result, None if label is None else [label] * count_of(points), points, quantity, {}, True)


def _noise_variances(result: Result, points: Points, runs: Any) -> Array:
    """Those of a new reading of average weight, shape (points, columns). NaN for a column that was never read."""
    means = result.each(runs, points, None, lambda own, at: own.predict(at, False, None, None))
    powers = [ADAPTIVE[column.noise].power if column.noise in ADAPTIVE else 0 for column in result.columns]
    noise = np.where(result.counts, result.noise, [column.std or np.nan for column in result.columns])
    return (noise * np.abs(means.reshape(count_of(points), -1)) ** powers) ** 2


def next_readings(result: Result, candidates: Any, count: int, target: Any, runs: Any) -> Array:
    """Each row in turn is that which lowers most the sum, over the targets, of the share of the variance left."""
    points = result.first.predictor.read(candidates, None)
    if count > (size := count_of(points)):
        raise ValueError(f"there are {size} candidates, so {count} cannot be chosen; list a row twice to allow repeats")
    noise = _noise_variances(result, points, runs)
    if not (is_read := np.isfinite(noise).all(axis=0)).any():
        raise ValueError("the fit leaves no freedom to tell the noise; state it, as in PILR(..., noise=0.1)")
    quantities = itertools.compress(result.first.predictor.quantities(None), np.ravel(is_read))
    targets = list(_targets(result, target, points, runs))
    columns, wanted = np.count_nonzero(is_read), sum(one.size for one in targets)
    needed = 3 * 8.0 * size * columns * (wanted + count * columns)
    _checks.require_memory(needed, f"A choice among {size} candidates", "give fewer candidates or targets")
    errors = [JointErrors.of(result, runs, points, quantity, {}, True) for quantity in quantities]
    units = [reciprocal(np.sqrt(one.variances().sum(keepdims=True))) for one in targets]
    # For each candidate: the covariance of its columns with the targets, with each other, and with the chosen readings.
    cross = np.stack(
        [np.hstack([own.covariance(one) * unit for one, unit in zip(targets, units)]) for own in errors], 1
    )
    blocks = np.zeros((size, columns, columns))
    variances = np.transpose([one.variances() for one in errors])
    for a, b in itertools.combinations(range(columns), 2):
        blocks[:, a, b] = blocks[:, b, a] = (
            (errors[a] + errors[b]).variances() - variances[:, a] - variances[:, b]
        ) / 2
    totals = variances + np.maximum(noise[:, is_read], LEAST_NOISE * variances)
    blocks[:, range(columns), range(columns)] = totals + (totals == 0)
    explained, chosen = np.empty((size, columns, 0)), list[int]()
    for _ in range(count):
        gains = np.sum(cross * np.linalg.solve(blocks, cross), axis=(1, 2))
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        with_best = np.stack([np.hstack([own.covariance(one[best]) for one in errors]) for own in errors], 1)
        root = np.linalg.inv(np.linalg.cholesky(blocks[best]))
        update = (with_best - explained @ explained[best].T) @ root.T
        cross -= update @ (root @ cross[best])
        blocks -= update @ update.swapaxes(1, 2)
        explained = np.concatenate([explained, update], axis=2)
    return np.array(chosen, int)
