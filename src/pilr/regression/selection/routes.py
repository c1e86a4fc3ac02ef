"""What a choice of terms needs of each kind of fit: a fit of some terms, and its linearisation in more."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from sklearn.base import clone

from pilr._types import Array
from pilr.discrete.system import System
from pilr.equation import PerRun, Unknown
from pilr.forward.stepping import Singular
from pilr.inference.data.measurements import Column, Readings
from pilr.inference.data.units import units_of as natural_units
from pilr.inference.evidence import Evidence
from pilr.inference.fit import finished
from pilr.inference.fullspace import starter, unknowns
from pilr.inference.fullspace.fitting import STEPS, TOLERANCE
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Objective
from pilr.inference.optimise import Chaotic, Search
from pilr.inference.pooled import slots_of
from pilr.inference.problem import units_of
from pilr.inference.restating import restated
from pilr.linalg.decompositions import span
from pilr.regression import warm
from pilr.regression.estimator import PILR
from pilr.regression.fitter import Declined, Fitter, Prepared
from pilr.regression.labels import shared_entries
from pilr.regression.options import candidates_of, settings_of
from pilr.regression.results import Result, SeveralRuns, runs_of
from pilr.regression.runs import varieties_of
from pilr.regression.selection.subsets import Quadratic
from pilr.variety import Variety

#: The fit of all the candidates takes up to so many turns, to this tolerance, from each of up to that many starts.
ROUGH_LIMITS = (4, 1.0)
STARTS = 4
#: A fit of some of them takes up to so many.
TURNS = 15
#: A smooth curve is drawn through up to this many runs.
CURVES = 3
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


class Route(ABC):
    """For the readings of one model. The varieties that it is given differ in their unknowns."""

    @abstractmethod
    def beginnings(self, variety: Variety) -> Iterator[Quadratic]:
        """From rough fits of all its unknowns, each made when it is needed."""

    @abstractmethod
    def fitted(self, variety: Variety) -> Result:
        """Raises one of the FAILURES if there is no fit."""

    @abstractmethod
    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        """None if its further terms would leave other values free."""


class Forward(Route):
    def __init__(self, model: PILR, columns: list[Column], data: Readings, runs: Any) -> None:
        settings = settings_of(model, candidates_of(model))
        self.fitter = Fitter(model.variety, columns, model.prior, settings._replace(max_iter=TURNS), model.n_jobs)
        self.readings = data, runs

    def _prepared(self, variety: Variety) -> Prepared:
        return Prepared(self.fitter._replace(variety=variety), *self.readings, lambda: None)

    @staticmethod
    def _at(search: Search) -> Quadratic:
        problem, theta = search.problem, search.trial.theta
        plain = search.unknowns()._replace(gradient=0 * theta, is_held=np.zeros(len(theta), bool), room=None)
        evidence = Evidence(search.linearised(), plain, search.prior, problem.variances)
        hessian, system, units = evidence.hessian, problem.runs[0].system, np.empty(len(theta))
        units[problem.slots] = units_of(system.unknowns)
        precision = (hessian.schur - np.diag(plain.precision)) / units / units[:, None]
        counts = [sum(one.summary.n for one in run.measurements) for run in problem.runs]
        slope = -(hessian.schur @ evidence.theta_step) / units
        return _quadratic(system, problem.slots, counts, units * theta, precision, slope)

    def _rough(self, variety: Variety, count: int) -> Iterator[Quadratic]:
        """Wrong terms may be ill-posed on the stated grid, and then the start's own must do."""
        own = self._prepared(variety).starter
        for start in own.starts()[:count]:
            found = None
            with contextlib.suppress(*FAILURES):
                search = next(filter(None, (own.following(start, grid) for grid in own.ladder)), None)
                if search and not (search.is_iterative or search.problem.runs[0].windows):
                    found = self._at(search)
                    finished(search, own.rules, own.ladder, ROUGH_LIMITS)
                found = search and self._at(search)
            if found:
                yield found

    def _from_curves(self, variety: Variety) -> Iterator[Quadratic]:
        """From the factors that fit the slopes of smooth curves through the readings."""
        runs = sorted(
            self._prepared(variety).starter.problem.runs,
            key=lambda run: -sum(one.summary.n for one in run.measurements),
        )
        thetas = []
        for system, measurements, *_ in runs[:CURVES]:
            with contextlib.suppress(*FAILURES):
                objective = Objective(system, measurements, natural_units(system, measurements, True))
                thetas.append(starter.Starter(objective, True, (STEPS, TOLERANCE), lambda: None).curve(math.inf).theta)
        if thetas:
            values = variety.system.unknowns.values(np.median(thetas, axis=0))
            yield from self._rough(
                starting_at(variety, {name: values[name] for name in variety.system.unknowns.numbers.specs}), 1
            )

    def beginnings(self, variety: Variety) -> Iterator[Quadratic]:
        """Readings along one axis are dense enough to show their slopes."""
        ways = [self._rough(variety, STARTS), self._from_curves(variety)]
        for way in ways[::-1] if len(variety.basis.axes) == 1 else ways:
            yield from way

    def fitted(self, variety: Variety) -> Result:
        return self._prepared(variety)()[0]

    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        prepared = self._prepared(variety)
        last = warm.precedent(at, prepared.starter, prepared.labels or [None])
        found = last and prepared.starter.continued(last._replace(coarse_nodes=variety.basis.size), 1)
        return found and self._at(found[0])


class Norm(Route):
    def __init__(self, model: PILR, readings: dict[str, Any]) -> None:
        self.model = clone(model).set_params(nu=math.inf if isinstance(model.nu, str) else model.nu, verbose=False)
        self.readings = readings

    def fitted(self, variety: Variety) -> Result:
        return clone(self.model).set_params(variety=variety).fit(**self.readings)._fitted

    def beginnings(self, variety: Variety) -> Iterator[Quadratic]:
        yield cast(Quadratic, self.linearised(variety, self.fitted(variety)))

    def linearised(self, variety: Variety, at: Result) -> Quadratic | None:
        runs, specs = runs_of(at), variety.system.unknowns
        labels = list(at.runs) if isinstance(at, SeveralRuns) else []
        varieties = varieties_of(variety, labels, np.arange(len(runs))) or [variety]
        slots = slots_of(shared_entries(variety), len(runs))
        theta, roots = np.zeros(slots.max() + 1), []
        for run, own, places in zip(runs, varieties, slots):
            posterior = cast(FullPosterior, run.posterior)
            estimate = warm.estimate_for(own.system, run)
            theta[places], hyper = estimate.theta, posterior.hyper._replace(is_marginal=False)
            problem = restated(posterior.objective, own.system).linearize(estimate, hyper.term_weights)
            v, factor, _ = problem.solve(hyper)
            R = unknowns.reduce(problem, factor, hyper, estimate.w, v).R
            R = np.vstack(
                [
                    R,
                    np.column_stack(
                        [P := unknowns.field_prior(specs, R, estimate.theta, problem.objective.n), P @ estimate.theta]
                    ),
                ]
            )
            roots.append(np.zeros((len(R), len(theta) + 1)))
            roots[-1][:, [*places, -1]] = R / math.sqrt(posterior.variance)
        R, is_number = np.vstack(roots), np.zeros(len(theta), bool)
        is_number[slots] = specs.is_number
        functions = span(R[:, :-1][:, ~is_number])
        R = (R - functions @ (functions.T @ R))[:, np.append(is_number, True)]
        gram, places = R.T @ R, (is_number.cumsum() - 1)[slots[:, specs.is_number]]
        counts = [sum(run.counts) for run in runs]
        return _quadratic(variety.system, places, counts, theta[is_number], gram[:-1, :-1], gram[:-1, -1])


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
