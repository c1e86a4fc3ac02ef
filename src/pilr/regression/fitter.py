"""One fit in the free values, from checked readings to a result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import report
from pilr._threads import blas_work
from pilr._types import Array
from pilr.bases.points import Points
from pilr.discrete.observed import term_of
from pilr.equation import Matern
from pilr.forward.stepping import Singular
from pilr.inference.choice import Chooser, Lost, relaxed
from pilr.inference.data.bins import Binned, Bins
from pilr.inference.data.measurements import Column, Readings, rows_by_run
from pilr.inference.data.units import Units
from pilr.inference.fit import CLASSICAL_LIMITS, LIMITS, Fit
from pilr.inference.fullspace.fitting import Settings
from pilr.inference.optimise import Chaotic
from pilr.inference.pooled import Pooled
from pilr.inference.prior import is_classical
from pilr.inference.problem import model_of
from pilr.inference.starts import Precedent, Starter
from pilr.inference.uncertainty.laplace import FreePosterior, Laplace, gaussian_of
from pilr.regression import warm
from pilr.regression.labels import shared_entries
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.regression.runs import labelled, varieties_of
from pilr.regression.validation import Split, held_out_error
from pilr.variety import Variety

#: The covariance of all the unknowns is dense. Past so many of the runs' own, the full space is quicker for an ODE.
MOST_OWN = 1000
#: A pilot predicts this many readings at a time.
BATCH = 2**15


class Declined(Exception):
    """The fit is left to the full space, for this reason."""


def result_of(
    stated: Variety,
    columns: Sequence[Column],
    joint: Laplace,
    labels: Sequence[Any] | None,
    varieties: Sequence[Variety],
    solutions: Sequence[Array],
) -> Result:
    """Each run has a variety and a solution. A plain fit has no labels."""
    fits = [OneRun(own, columns, FreePosterior(joint, k, w)) for k, (own, w) in enumerate(zip(varieties, solutions))]
    if labels is None:
        return fits[0]
    noise = np.nanmax([np.where(one.counts, one.noise, 0) for one in fits], axis=0) + 0 * joint.noise
    return SeveralRuns(stated, dict(zip(labels, fits)), noise, float(joint.gaussian.freedoms.sum()))


class Fitter(NamedTuple):
    """Fits of one estimator's problem to some of its readings."""

    variety: Variety
    columns: Sequence[Column]
    prior: Matern | Mapping[str, Matern] | None
    settings: Settings
    n_jobs: int | None
    last: Result | None = None  # from which a fit is to start

    def fold_errors(
        self, data: Readings, split: Split, like: Precedent, factors: Sequence[float], units: Units
    ) -> list[float]:
        with report.recording():
            fitted, test = Prepared(self, data.take(split[0]), None, lambda: None), data.take(split[1])
            return [held_out_error(fitted(like, 1 / factor)[0].first, test, units) for factor in factors]


class Prepared:
    """Fits of these readings. Where they are binned, the first is that of a pilot."""

    def __init__(self, fitter: Fitter, data: Readings, runs: Any, tick: Callable[[], object]) -> None:
        self.fitter, self.tick = fitter, tick
        variety = fitter.variety
        self.labels: list[Any] | None
        self.labels, run = (None, np.zeros(len(data.columns[0]), int)) if runs is None else labelled(data, runs)
        self.varieties = [variety] if self.labels is None else varieties_of(variety, self.labels, run)
        self.is_shared = shared_entries(variety)[variety.system.unknowns.is_number]
        model = model_of(variety.system)
        if np.count_nonzero(~self.is_shared) * len(self.varieties) > MOST_OWN and is_classical(model):
            raise Declined(f"its runs have over {MOST_OWN} unknowns of their own")
        with report.stage("reading"):
            self.bins = Bins.of(model.grid, fitter.columns, data, run)
            self.starter = self._starter(self.bins.means() if self.bins else Binned(data, run))
        tol, usual = fitter.settings.tol, CLASSICAL_LIMITS if self.starter.is_classical else LIMITS
        self.limits = (fitter.settings.max_iter or usual[0], usual[1] if tol is None else tol * self.starter.problem.n)

    def _starter(self, binned: Binned) -> Starter:
        variety, columns, prior, _, n_jobs, _ = self.fitter
        pooled = Pooled.of([one.system for one in self.varieties], columns, binned.readings, binned.run, self.is_shared)
        if binned.counts is not None and binned.rests is not None:
            pooled = pooled.standing_for(binned.counts, binned.rests, binned.summaries)
        with blas_work(False):
            return Starter(pooled, variety.system.unknowns, prior, self.tick, n_jobs)

    def _predicted(self, pilot: Fit, column: int, points: Points, run: Array) -> Array:
        found = np.empty(len(run))
        for state, own in zip(pilot.exact.states, rows_by_run(run) if len(run) else ()):
            system, (w, theta) = state.sampler.model.system, state.solution[:2]
            for rows in np.split(own, range(BATCH, len(own), BATCH)) if len(own) else ():
                term = term_of(
                    system, self.fitter.columns[column].quantity, {name: x[rows] for name, x in points.items()}
                )
                found[rows] = term.at(system.unknowns, theta).value(w)
        return found

    def _refitted(self, like: Precedent, factor: float | None, may_relax: bool) -> Fit | None:
        fit = self.starter.like(like, factor, self.limits)
        return (fit and may_relax and relaxed(fit, self.starter)) or fit

    def _fit(self, like: Precedent | None, factor: float, may_relax: bool) -> Fit | None:
        if like:
            fit = self._refitted(like, factor, may_relax and self.bins is None)
        else:
            chooser, fit = Chooser(self.starter, self.limits), None
            if last := warm.precedent(self.fitter.last, self.starter, self.labels or [None]):
                fit = chooser.resumed(last)
                report.current().starts.append(f"the last fit: {'kept' if fit else 'did not explain the readings'}")
            fit = fit or chooser.best(may_relax)
        if fit is None or self.bins is None:
            return fit
        with report.stage("reading"):
            count = sum(len(one.rows) for one in self.bins.columns)
            binned = self.bins.corrected(lambda *where: self._predicted(fit, *where))
            report.note(f"its {count} readings were averaged in {len(binned.run)} bins")
            before, self.starter, self.bins = self.starter, self._starter(binned), None
        pilot = Precedent.of(fit.search)
        pilot = pilot._replace(noise=pilot.noise * (self.starter.problem.n / before.problem.n) ** 0.5)
        other = self._refitted(like, factor, may_relax) if like else self._refitted(pilot, None, False)
        return other and other._replace(doubts=fit.doubts)

    def result(self, fit: Fit) -> tuple[Result, Fit]:
        search, unknowns = fit.search, self.fitter.variety.system.unknowns
        with blas_work(False), np.errstate(all="ignore"):
            gaussian = gaussian_of(fit, self.starter.ladder)
        joint = Laplace(search.problem, unknowns, search.parameters, search.prior, gaussian, fit)
        solutions = [state.solution.w for state in fit.exact.states]
        return result_of(self.fitter.variety, self.fitter.columns, joint, self.labels, self.varieties, solutions), fit

    def __call__(
        self, like: Precedent | None = None, factor: float = 1.0, may_relax: bool = False
    ) -> tuple[Result, Fit]:
        """It may be given a precedent, and a factor on that prior's variance."""
        try:
            with report.stage("solving"), blas_work(False), np.errstate(all="ignore"):
                fit = self._fit(like, factor, may_relax)
        except Chaotic:
            raise Declined("small changes of its initial values grow too much") from None
        except Lost:
            raise Declined("no start follows the readings") from None
        except Singular as error:
            raise Declined(str(error)) from None
        if fit is None:
            raise Declined("it blows up from every start")
        is_flat = fit.search.prior.is_flat
        if is_flat.sum() * len(self.varieties) > fit.mode.evidence.resolution[is_flat].sum() + 0.5:
            report.note("the data do not determine every initial value, so the norm serves as their prior")
            raise Declined("the data do not determine every initial value")
        report.current().steps += fit.search.parameters.is_straight
        return self.result(fit)
