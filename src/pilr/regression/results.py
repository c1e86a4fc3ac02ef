"""What a fit leaves behind, of one run or of several. Both kinds answer the same questions."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import scipy.linalg

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array
from pilr.bases.points import count_of
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.equation import PerRun, syntax
from pilr.equation.perrun import label_of
from pilr.inference.data.measurements import Column, rows_by_run
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.profile import FullProfile
from pilr.inference.fullspace.refinement import grid_shifts
from pilr.inference.fullspace.runs import Runs
from pilr.inference.uncertainty.derived import derived
from pilr.inference.uncertainty.evidence import deviance_of
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.laplace import Laplace
from pilr.inference.uncertainty.posterior import Posterior
from pilr.inference.uncertainty.profile import FreeProfile, Profile
from pilr.linalg.matrices import reciprocal, row_norms
from pilr.regression.labels import per_run, read_labels, shared_entries
from pilr.regression.prediction import Predictor
from pilr.variety import Variety


def _unit_rows(root: Array) -> Array:
    return np.where(np.isinf(root), np.nan, root) * reciprocal(row_norms(root))[:, None]


class OneRun:
    """`xi` is that of the user's objective: 0 for plain least squares, and without what a radius adds. A fit in
    the free values has none."""

    log_evidence: float | None = None  # until it is asked for

    def __init__(
        self, variety: Variety, columns: Sequence[Column], posterior: Posterior, xi: float | None = None
    ) -> None:
        self.variety = variety
        self.columns = columns
        self.posterior = posterior
        if xi is not None:
            self.xi = xi

    @cached_property
    def xi(self) -> float:
        assert isinstance(self.posterior, FreePosterior)
        return self.posterior.equivalent_xi()

    @property
    def first(self) -> "OneRun":
        return self

    @property
    def specs(self) -> Unknowns:
        return self.posterior.objective.system.unknowns

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.variety, self.columns, self.posterior)

    def each(
        self, runs: Any, X: Any, quantity: Any, ask: Callable[[Predictor, Any], Any], is_endless: bool = False
    ) -> Any:
        """What ask(predictor, X) gives."""
        return ask(self.split(runs, 0)[0][0].predictor, X)

    def split(self, runs: Any, count: int) -> list[tuple["OneRun", Array]]:
        """The runs that so many rows are of, each with its own rows."""
        if runs is not None:
            raise ValueError("this model was fitted without runs, so it takes none")
        return [(self, np.arange(count))]

    @property
    def coefficients(self) -> Array:
        return self.posterior.estimate.w

    @property
    def counts(self) -> list[int]:
        """The readings of each column."""
        return [one.summary.n for one in self.posterior.objective.measurements]

    @property
    def noise(self) -> Array:
        return self.posterior.noise * [one.noise.unit for one in self.posterior.objective.measurements]

    @property
    def freedom(self) -> float:
        return float(self.posterior.freedoms.sum())

    @property
    def residual_norm(self) -> float:
        system = self.posterior.objective.system.at(self.theta)
        residual = system.residual(self.coefficients)
        return float(scipy.linalg.norm(residual if system.weight_root is None else system.weight_root @ residual))

    def gathered(self, read: Callable[["OneRun"], dict[str, Any]]) -> dict[str, Any]:
        return read(self)

    @property
    def theta(self) -> Array:
        return self.posterior.estimate.theta

    def entries(self, names: Iterable[str]) -> Iterator["Entry"]:
        """Those of these unknowns."""
        for name in names:
            for k in range((part := self.specs.slices[name]).start, part.stop):
                yield name if self.specs.is_number[k] else f"{name}[{k - part.start}]", self, k

    def correlation(self, entries: Sequence["Entry"]) -> Array:
        """NaN for an unknown that is undetermined."""
        unit = _unit_rows(self.posterior.theta_root[[k for _, _, k in entries]])
        return unit @ unit.T

    def derive(self, text: str) -> Any:
        return derived(self.posterior, text)

    def profile(self, name: str) -> Profile:
        return _profile(self, name, 0)

    def grid_shifts(self) -> dict[str, Any]:
        return _grid_shifts(self)[0]


#: An unknown number or coefficient: its name, a run that has it, and its place in that run's theta.
Entry: TypeAlias = tuple[str, OneRun, int]


class SeveralRuns:
    """The `runs` by label. Their unknowns are shared, but for those of the stated `variety`'s PerRuns."""

    log_evidence: float | None = None

    def __init__(self, variety: Variety, runs: dict[Any, OneRun], noise: Array, freedom: float) -> None:
        self.variety = variety
        self.runs = runs
        self.noise = noise
        self.freedom = freedom
        self.first = next(iter(runs.values()))
        self.columns = self.first.columns
        self.specs = variety.system.unknowns
        self.own = [name for name, spec in per_run(variety).items() if not spec.is_known]

    def split(self, runs: Any, count: int) -> list[tuple[OneRun, Array]]:
        first = next(iter(self.runs))
        if runs is None and len(self.runs) > 1:
            raise ValueError(f"this model was fitted to runs; say which each row is of, as in runs={first!r}")
        fitted = {label_of(label): one for label, one in self.runs.items()}
        labels, run = read_labels(first if runs is None else runs, count, fitted)
        for number, label in enumerate(labels):
            if label not in fitted:
                raise ValueError(
                    f"row {(run == number).argmax()} is of the run {label!r}, which was not fitted; the labels are "
                    f"like {first!r}"
                )
        return [(fitted[label], rows) for label, rows in zip(labels, rows_by_run(run))] or [(self.first, run)]

    def each(
        self, runs: Any, X: Any, quantity: Any, ask: Callable[[Predictor, Any], Any], is_endless: bool = False
    ) -> Any:
        """What ask(predictor, points) gives for the rows of each run, in their order. It may be a pair of arrays."""
        points = self.first.predictor.read(X, quantity, is_endless)
        by_run = self.split(runs, count_of(points))
        parts = [ask(one.predictor, {axis: x[rows] for axis, x in points.items()}) for one, rows in by_run]
        order = np.concatenate([rows for _, rows in by_run]).argsort()
        if isinstance(parts[0], tuple):
            return tuple(np.concatenate(half)[order] for half in zip(*parts))
        return np.concatenate(parts)[order]

    @property
    def coefficients(self) -> Array:
        return np.array([one.coefficients for one in self.runs.values()])

    @property
    def counts(self) -> list[int]:
        return np.sum([one.counts for one in self.runs.values()], axis=0).tolist()

    @property
    def residual_norm(self) -> float:
        return math.hypot(*(one.residual_norm for one in self.runs.values()))

    def _merged(self, each: dict[Any, dict[str, Any]]) -> dict[str, Any]:
        shared = next(iter(each.values()))
        return shared | {name: {label: found[name] for label, found in each.items()} for name in self.own}

    def gathered(self, read: Callable[[OneRun], dict[str, Any]]) -> dict[str, Any]:
        """From a dict by parameter for each run, one with a dict by label for each parameter that is a run's own."""
        return self._merged({label: read(one) for label, one in self.runs.items()}) if self.own else read(self.first)

    def entries(self, names: Iterable[str]) -> Iterator[Entry]:
        for name, _, k in self.first.entries(names):
            if name in self.own:
                yield from ((f"{name}[{label}]", one, k) for label, one in self.runs.items())
            else:
                yield name, self.first, k

    def correlation(self, entries: Sequence[Entry]) -> Array:
        """Runs are independent but for the first columns of their roots."""
        size = len(self.first.posterior.spanned)
        _checks.require_memory(8.0 * len(entries) ** 2, "The covariance of all the unknowns", "read params_std_")
        rows = [_unit_rows(one.posterior.theta_root[k : k + 1])[0] for _, one, k in entries]
        common = np.array([row[:size] for row in rows]).reshape(len(rows), size)
        correlation = common @ common.T
        by_run: dict[OneRun, list[int]] = {}
        for place, (_, one, _) in enumerate(entries):
            by_run.setdefault(one, []).append(place)
        for places in by_run.values():
            own = np.array([rows[place][size:] for place in places])
            correlation[np.ix_(places, places)] += own @ own.T
        return correlation

    def derive(self, text: str) -> Any:
        if (
            isinstance(text, str)
            and {name for name, _ in syntax.names(text, frozenset())} & per_run(self.variety).keys()
        ):
            return {label: one.derive(text) for label, one in self.runs.items()}
        return self.first.derive(text)

    def profile(self, name: str) -> Profile:
        """A run's own unknown is named as in `entries`."""
        owners = {f"{own}[{label}]": (own, number) for own in self.own for number, label in enumerate(self.runs)}
        if name in self.own or (isinstance(name, str) and name.partition("[")[0] in self.own and name not in owners):
            example = f"{name.partition('[')[0]}[{next(iter(self.runs))}]"
            raise ValueError(f"{name!r} is no unknown of one run; give the run's label, as in {example!r}")
        return _profile(self, *owners.get(name, (name, 0)))

    def grid_shifts(self) -> dict[str, Any]:
        return self._merged(dict(zip(self.runs, _grid_shifts(self))))


Result = OneRun | SeveralRuns


def _under_norm(result: Result) -> tuple[Runs, list[FullPosterior]]:
    posteriors = [cast(FullPosterior, one.posterior) for one in runs_of(result)]
    return Runs.fitted(posteriors, result.variety.system, shared_entries(result.variety)), posteriors


def _profile(result: Result, name: str, run: int) -> Profile:
    posterior = runs_of(result)[run].posterior
    if isinstance(posterior, FreePosterior):
        return FreeProfile(posterior, name)
    return FullProfile(*_under_norm(result), name, run)


def _grid_shifts(result: Result) -> list[dict[str, float]]:
    posterior = result.first.posterior
    return posterior.joint.grid_shifts() if isinstance(posterior, FreePosterior) else grid_shifts(*_under_norm(result))


def freedom_left(result: Result) -> float:
    return max(sum(result.counts) - result.freedom, 0.0)


def freedom_of_noise(result: Result) -> float:
    """That of Student's t. A noise that is known has no error."""
    is_known = all(column.std for column, count in zip(result.columns, result.counts) if count)
    return math.inf if is_known else freedom_left(result)


def errors_of(entries: Sequence[Entry]) -> Array:
    return np.array([row_norms(one.posterior.theta_root[k : k + 1])[0] for _, one, k in entries])


def _with_functions(entries: Sequence[Entry], of_numbers: Array, joint: Laplace) -> Array:
    """The covariance of all the entries. The first columns of each function's root are those of theta's."""
    is_number = np.array([one.specs.is_number[k] for _, one, k in entries])
    shared, own, rest = zip(*(one.roots() for one in joint.functions.values()))
    is_lost = np.repeat([one.is_undetermined for one in joint.functions.values()], list(map(len, rest)))
    root = np.vstack(shared) * ~is_lost[:, None]
    block = root @ root.T + scipy.linalg.block_diag(*(one @ one.T for one in own)) * ~is_lost
    block.flat[:: len(block) + 1] += np.where(is_lost, np.inf, np.concatenate(rest) ** 2)
    numbers = np.zeros((is_number.sum(), joint.gaussian.theta_root.shape[1]))
    for row, (_, one, k) in zip(numbers, itertools.compress(entries, is_number)):
        posterior = cast(FreePosterior, one.posterior)
        j = posterior.spanned.searchsorted(k)
        row[:] = posterior.units[j] * joint.gaussian.theta_root[posterior.slots[j : j + 1]].toarray()[0]
    cross = numbers @ root[:, : numbers.shape[1]].T * np.isfinite(of_numbers.diagonal())[:, None]
    order = np.argsort(~is_number, kind="stable").argsort()
    return np.block([[of_numbers, cross], [cross.T, block]])[np.ix_(order, order)]


def covariance_of(result: Result) -> Array:
    """An unknown that is undetermined has an infinite variance, and no covariance."""
    specs, posterior = result.specs, result.first.posterior
    _checks.require_memory(4 * 8.0 * specs.size**2, "The covariance of all the unknowns", "read params_std_")
    joint = posterior.joint if isinstance(posterior, FreePosterior) and specs.functions else None
    entries = list(result.entries(specs.numbers.specs if joint else specs.specs))
    std = errors_of(entries)
    finite = np.where(np.isinf(std), 0, std)
    with np.errstate(over="ignore"):
        found = np.nan_to_num(result.correlation(entries)) * finite * finite[:, None]
    found += np.diag(np.where(np.isinf(std), std, 0))
    return _with_functions(list(result.entries(specs.specs)), found, joint) if joint else found


def runs_of(result: Result) -> list[OneRun]:
    return list(result.runs.values()) if isinstance(result, SeveralRuns) else [result]


def _deviance_of_unknowns(result: Result, freedom: float) -> float:
    """What integrating over them adds to that of a fit under the norm, on which they spend this much freedom."""
    specs, first = result.specs, result.first
    entries = list(result.entries(specs.specs))
    places = np.array([k for _, _, k in entries], int)
    theta, precisions = np.array([one.theta[k] for _, one, k in entries]), specs.precisions[places]
    rough = first.posterior.estimate.theta_penalty[:, places] / math.sqrt(first.posterior.variance)
    rows = np.vstack([np.diag(precisions)[precisions > 0], rough])
    left = rows @ np.nan_to_num(covariance_of(result), posinf=0) @ rows.T if len(rows) else rows[:, :0]
    misfit = np.sum((precisions * (theta - specs.start[places])) ** 2) + np.sum((rough @ theta) ** 2)
    flat = float(np.sum(np.isfinite(errors_of(entries)) & (precisions == 0)))
    flat = max(freedom - len(left) + np.trace(left), 0) if specs.functions else flat
    return float(misfit - np.linalg.slogdet(left)[1] + flat * math.log1p(sum(result.counts)))


def log_evidence(result: Result) -> float:
    """NaN if the fit leaves no freedom to tell the noise."""
    if isinstance(posterior := result.first.posterior, FreePosterior):
        return -deviance_of(posterior.joint) / 2
    posteriors = [cast(FullPosterior, one.posterior) for one in runs_of(result)]
    if not posterior.variance > 0:
        return math.inf if posterior.variance == 0 else math.nan
    deviance = sum(one.deviance(result.first.xi > 0) for one in posteriors)
    if result.specs.size:
        deviance += _deviance_of_unknowns(result, result.freedom - sum(one.factor.trace() for one in posteriors))
    return -deviance / 2


def params_of(result: Result) -> dict[str, Any]:
    return result.gathered(lambda one: one.specs.values(one.theta))


def fitted_variety(result: Result) -> Variety:
    values = {name: PerRun(value) if isinstance(value, dict) else value for name, value in params_of(result).items()}
    return result.variety.with_params(**values) if values else result.variety
