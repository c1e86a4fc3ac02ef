"""What a choice of terms needs of each kind of fit: a fit of some terms, and its linearisation in more."""

import contextlib
import functools
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from sklearn.base import clone

from pilr._types import Array
from pilr.bases import BSpline, Grid
from pilr.discrete.placement import ROW
from pilr.discrete.system import System
from pilr.equation import PerRun, Unknown
from pilr.forward.stepping import Singular
from pilr.inference.choice import Chooser, first_run, leaves_structure
from pilr.inference.data.measurements import Readings
from pilr.inference.data.units import units_of as natural_units
from pilr.inference.defects import is_suspect
from pilr.inference.fullspace import starter, unknowns
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.starts import continued, smooth_curve
from pilr.inference.objective import Objective
from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.problem.pooled import slots_of
from pilr.inference.problem.sampler import units_of
from pilr.inference.restating import restated
from pilr.linalg.decompositions import span
from pilr.linalg.matrices import norm
from pilr.regression.estimator import PILR
from pilr.regression.fitting import warm
from pilr.regression.fitting.prepared import Declined, Prepared
from pilr.regression.fitting.request import Request
from pilr.regression.fitting.runs import varieties_of
from pilr.regression.labels import shared_entries
from pilr.regression.results import Result, SeveralRuns, runs_of
from pilr.regression.selection.subsets import Quadratic
from pilr.variety import Variety

#: The fit of all the candidates takes up to so many iterations, to this tolerance, from each of up to that many starts.
ROUGH_LIMITS = (4, 1.0)
STARTS = 4
#: A fit of some of them takes up to so many.
ITERATIONS = 15
#: A smooth curve is drawn through up to this many runs.
CURVES = 3
#: A weak form has a B-spline of this degree for so many readings. That many along each axis count as one.
DEGREE = 5
READINGS_TO_A_TEST = 8
OVERLAP = 2
#: What a fit may meet when its terms are wrong.
FAILURES = (ValueError, Declined, Chaotic, Singular, np.linalg.LinAlgError)


def _quadratic(
    system: System, slots: Array, counts: list[int], theta: Array, precision: Array, slope: Array
) -> Quadratic:
    """From half the Hessian and half the gradient at theta, for runs with these slots and so many readings."""
    names = np.empty(len(theta), object)
    names[slots] = list(system.unknowns.numbers.specs)
    readings = np.bincount(slots.ravel(), np.repeat(counts, slots.shape[1]), len(theta))
    return Quadratic(names, precision, precision @ theta - slope, np.log1p(readings))


def _under_norm(posterior: FullPosterior) -> tuple[Array, Array]:
    """Its theta; and R, such that a move by delta leaves the deviance |R @ (delta, 1)|^2."""
    (w, theta, _), problem, hyper = posterior.estimate, posterior.problem, posterior.hyper
    v, factor, _ = problem.solve(hyper)
    R = unknowns.reduce(problem, factor, hyper, w, v).R
    P = unknowns.field_prior(problem.system.unknowns, R, theta, problem.objective.n)
    return theta, np.vstack([R, np.column_stack([P, P @ theta])]) / math.sqrt(posterior.variance)


def _weak_form(objective: Objective) -> Array:
    """That R at the starts, for the residuals of a smooth curve against B-splines that vanish at the edges."""
    system, grid, blocks = objective.system, cast(Grid, objective.system.basis), []
    w, share = objective.units.to_w(smooth_curve(objective)[0]), objective.n / READINGS_TO_A_TEST / grid.size
    sizes = np.ceil(np.array(grid.shape) * min(share ** (1 / len(grid.axes)), 1 / 2)).astype(int) + 2 * DEGREE
    splines = [BSpline(axis, grid.domain[axis], size, DEGREE) for axis, size in zip(grid.axes, sizes.tolist())]
    inner = np.arange(sizes.prod()).reshape(sizes)[(slice(DEGREE, -DEGREE),) * len(sizes)].ravel()
    for term in system.terms[: system.equations]:
        places = np.broadcast_arrays(*term.placement.points(ROW).values())
        tests = functools.reduce(operator.mul, splines)(np.column_stack([x.ravel() for x in places]))[:, inner]
        R = tests.T @ np.column_stack([term.sensitivity(system.unknowns, w), term.value(w)])
        left = R[:, -1] - R[:, :-1] @ unknowns.solution(R[:, :-1], R[:, -1])
        blocks.append(R / (norm(left) or 1.0) * math.sqrt(len(left) / OVERLAP ** len(sizes)))
    return np.vstack(blocks)


def _of_runs(variety: Variety, objectives: Sequence[Objective], reduced: Sequence[tuple[Array, Array]]) -> Quadratic:
    """From such a pair for each. Unknown functions follow the numbers."""
    specs, slots = variety.system.unknowns, slots_of(shared_entries(variety), len(reduced))
    theta, is_number, roots = np.zeros(slots.max() + 1), np.zeros(slots.max() + 1, bool), []
    theta[slots], is_number[slots] = [own for own, _ in reduced], specs.is_number
    for (own, R), places in zip(reduced, slots):
        roots.append(np.zeros((len(R), len(theta) + 1)))
        roots[-1][:, places], roots[-1][:, -1] = R[:, :-1], R @ np.append(theta[places] - own, 1)
    R = np.vstack(roots)
    functions = span(R[:, :-1][:, ~is_number])
    R = (R - functions @ (functions.T @ R))[:, np.append(is_number, True)]
    gram, places = R.T @ R, (is_number.cumsum() - 1)[slots[:, specs.is_number]]
    counts = [one.n for one in objectives]
    return _quadratic(variety.system, places, counts, theta[is_number], gram[:-1, :-1], gram[:-1, -1])


class Beginning(NamedTuple):
    """A rough fit of all the candidates. Its `noise` is a share of the readings' size."""

    quadratic: Quadratic
    result: Result | None = None
    is_suspect: bool = False
    noise: float = 0.0


class Route(ABC):
    """For the readings of one model. The varieties that it is given differ in their unknowns."""

    #: The sound beginnings that are tried even if one leaves mere noise. A fit of many terms has false optima, and one
    #: of too few may be too far from the truth for its linearisation.
    least_beginnings = 1

    @abstractmethod
    def beginnings(self, variety: Variety) -> Iterator[Beginning]:
        """From rough fits of all its unknowns, each made when it is needed."""

    @abstractmethod
    def fits(self, variety: Variety, near: Result | None) -> Iterator[Result]:
        """From each start that leads to one, the cheapest first. One may lie `near` a fit of other terms."""

    @abstractmethod
    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        """None if its further terms would leave other values free."""


class Forward(Route):
    def __init__(self, request: Request, variety: Variety, data: Readings, runs: Any) -> None:
        self.request = request._replace(settings=request.settings._replace(max_iter=ITERATIONS))
        self.readings = data, runs
        own = self._prepared(variety).starter
        own.first_prior(own.problem, own.hierarchy.stated, 0)  # a bad prior is an error, and no failed fit
        self.least_beginnings = 2 if len(variety.basis.axes) == 2 else 1

    def _prepared(self, variety: Variety) -> Prepared:
        return Prepared(self.request._replace(variety=variety), *self.readings, lambda: None)

    @staticmethod
    def _at(search: Search) -> Quadratic:
        problem, theta = search.problem, search.trial.theta
        plain, is_held, units = np.zeros(len(theta)), np.zeros(len(theta), bool), np.empty(len(theta))
        if isinstance(search, IterativeSearch):
            hessian = search.hessians(is_held)[0]
        else:
            hessian = (
                search.grams()
                .combined(problem.variances)
                .hessian(problem.slots, search.prior.precision, plain, is_held)
            )
        system, (by_theta, by_z) = problem.runs[0].system, search.gradients(search.prior.precision)
        units[problem.slots] = units_of(system.unknowns)
        precision = hessian.schur.toarray() / units / units[:, None]
        counts = [run.n for run in problem.runs]
        slope = hessian.reduced(by_theta - search.unknowns().gradient, by_z) / units
        return _quadratic(system, problem.slots, counts, units * theta, precision, slope)

    def _rough(self, variety: Variety) -> Iterator[Beginning]:
        """Wrong terms may be ill-posed on the stated grid, and then the start's own must do."""
        prepared = self._prepared(variety)
        for start in prepared.starter.starts()[:STARTS]:
            chooser, found = Chooser(prepared.starter, ROUGH_LIMITS), None
            with contextlib.suppress(*FAILURES):
                if begun := chooser.first_fit(ROUGH_LIMITS, [start]):
                    fit, search = begun[0], begun[0].search
                    is_off = is_suspect(*first_run(search, fit.exact)) or search.problem.runs[0].is_apart
                    found = Beginning(self._at(search), prepared.result(fit)[0], is_off, search.problem.noise)
            with contextlib.suppress(*FAILURES):
                if not found and chooser.begun:
                    found = Beginning(self._at(chooser.begun[-1]), None, True, chooser.begun[-1].problem.noise)
            if found:
                yield found

    def _from_curves(self, variety: Variety) -> Iterator[Beginning]:
        """From smooth curves through the readings. An ODE then draws them towards its solutions."""
        runs = self._prepared(variety).starter.problem.runs
        runs = sorted(runs, key=lambda run: -run.n)[:CURVES]
        with contextlib.suppress(*FAILURES):
            objectives = (Objective(*run[:2], natural_units(*run[:2], True)) for run in runs)
            coarse = [starter.coarsened(one) for one in objectives]
            if len(variety.basis.axes) > 1:
                yield Beginning(
                    _of_runs(variety, coarse, [(one.system.unknowns.start, _weak_form(one)) for one in coarse])
                )
                return
            ends = [continued(Runs.single(one), math.inf, lambda: None) for one in coarse]
            loose = [FullPosterior(one, stages[-1][0], at) for one, ((at,), stages) in zip(coarse, ends)]
            for one in loose:
                one.variance = one.misfit / one.objective.n
            yield Beginning(_of_runs(variety, coarse, list(map(_under_norm, loose))))

    def beginnings(self, variety: Variety) -> Iterator[Beginning]:
        """The readings of an ODE are dense enough to show its slopes. A weak form needs every field to be read."""
        rough, curves, axes = self._rough(variety), self._from_curves(variety), len(variety.basis.axes)
        if axes > 1 and (self._prepared(variety).starter.is_hidden.any() or variety.system.unknowns.functions):
            return rough
        return itertools.chain(itertools.islice(rough, axes > 1), curves, rough)

    def fits(self, variety: Variety, near: Result | None) -> Iterator[Result]:
        """Windows are costly to join afresh, and have no false optima."""
        prepared = self._prepared(variety)
        own, limits = prepared.starter, prepared.limits
        with contextlib.suppress(*FAILURES):
            last = warm.precedent(near, own, prepared.labels or [None])
            if fit := last and own.like(
                last._replace(theta=own.parameters.centre, parameters=own.parameters), None, limits
            ):
                yield prepared.result(fit)[0]
                if fit.search.problem.runs[0].windows and fit.outcome.converged:
                    return
        for start in own.starts()[:STARTS]:
            with contextlib.suppress(*FAILURES):
                if begun := Chooser(own, limits).first_fit(limits, [start]):
                    yield prepared.result(begun[0])[0]
                    if leaves_structure(begun[0]) and len(variety.basis.axes) > 1:
                        continue
            return

    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        prepared = self._prepared(variety)
        last = warm.precedent(at, prepared.starter, prepared.labels or [None])
        found = last and prepared.starter.continued(last._replace(coarse_nodes=variety.basis.size), 1)
        return found and self._at(found[0])


class Norm(Route):
    def __init__(self, model: PILR, readings: dict[str, Any]) -> None:
        self.model = clone(model).set_params(nu=math.inf if isinstance(model.nu, str) else model.nu, verbose=False)
        self.readings = readings

    def fits(self, variety: Variety, near: Result | None) -> Iterator[Result]:
        with contextlib.suppress(*FAILURES):
            yield self._fitted(variety)

    def _fitted(self, variety: Variety) -> Result:
        return clone(self.model).set_params(variety=variety).fit(**self.readings)._fitted

    def beginnings(self, variety: Variety) -> Iterator[Beginning]:
        yield Beginning(cast(Quadratic, self.linearised(variety, self._fitted(variety))))

    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        runs = runs_of(at)
        labels = list(at.runs) if isinstance(at, SeveralRuns) else []
        varieties = varieties_of(variety, labels, np.arange(len(runs))) or [variety]
        posteriors = []
        for run, own in zip(runs, varieties):
            posterior = cast(FullPosterior, run.posterior)
            objective, estimate = restated(posterior.objective, own.system), warm.estimate_for(own.system, run)
            posteriors.append(
                FullPosterior(objective, posterior.hyper._replace(is_centred=False, error_xi=0.0), estimate)
            )
            posteriors[-1].variance = posterior.variance
        return _of_runs(variety, [one.objective for one in posteriors], list(map(_under_norm, posteriors)))


def starting_at(variety: Variety, values: dict[str, float | None], keeps_priors: bool = True) -> Variety:
    """With those starts for some Unknowns, and 0 in place of each whose value is None. The start of one that has a std
    is the centre of its prior, and stays."""
    changes: dict[str, Any] = {}
    for name, value in values.items():
        spec = cast(Unknown, variety.system.unknowns.specs[name])
        if value is None:
            changes[name] = 0.0
        elif not (spec.std and keeps_priors):
            own = Unknown(float(np.clip(value, *spec.bounds)), spec.bounds)
            changes[name] = PerRun(own) if isinstance(variety.equation.params[name], PerRun) else own
    return variety.with_params(**changes)
