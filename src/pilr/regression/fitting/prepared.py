"""One fit in the free values, from checked readings to a result."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr._threads import blas_work
from pilr._types import Array
from pilr.bases.points import Points
from pilr.discrete.terms.observed import term_of
from pilr.forward.stepping import Singular
from pilr.inference.choice import Chooser, Lost, relaxed
from pilr.inference.data.bins import Binned, Bins
from pilr.inference.data.measurements import Column, Readings, rows_by_run
from pilr.inference.fit import CLASSICAL_LIMITS, LIMITS, Fit
from pilr.inference.optimise.search import Chaotic
from pilr.inference.problem.pooled import Pooled
from pilr.inference.problem.sampler import model_of
from pilr.inference.starts.starter import Precedent, Starter
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.laplace import Laplace, gaussian_of
from pilr.regression.fitting import warm
from pilr.regression.fitting.request import Request
from pilr.regression.fitting.runs import Labelled
from pilr.regression.labels import shared_entries
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.variety import Variety

#: A pilot predicts this many readings at a time.
BATCH = 2**15


class Declined(Exception):
    """The fit is left to the full space, for this reason."""


class Unfollowed(Declined):
    """No stepped solution follows the readings."""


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


class Prepared:
    """Fits of these readings. Where they are binned, the first is that of a pilot."""

    def __init__(self, request: Request, data: Readings, runs: Any, tick: Callable[[], object]) -> None:
        self.request, self.tick = request, tick
        variety = request.variety
        _, run, self.labels, self.varieties = Labelled.of(variety, data, runs)
        self.is_shared = shared_entries(variety)[variety.system.unknowns.is_number]
        with report.stage("reading"):
            self.bins = Bins.of(model_of(variety.system).grid, request.columns, data, run)
            self.starter = self._starter(self.bins.means() if self.bins else Binned(data, run))
        tol, usual = request.settings.tol, CLASSICAL_LIMITS if self.starter.is_classical else LIMITS
        self.limits = (request.settings.max_iter or usual[0], usual[1] if tol is None else tol * self.starter.problem.n)

    def _starter(self, binned: Binned) -> Starter:
        variety, columns, prior, n_jobs = (
            self.request.variety,
            self.request.columns,
            self.request.prior,
            self.request.n_jobs,
        )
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
                    system, self.request.columns[column].quantity, {name: x[rows] for name, x in points.items()}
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
            if last := warm.precedent(self.request.last, self.starter, self.labels or [None]):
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
        search, unknowns = fit.search, self.request.variety.system.unknowns
        with blas_work(False), np.errstate(all="ignore"):
            gaussian = gaussian_of(fit, self.starter.hierarchy)
        joint = Laplace(search.problem, unknowns, search.parameters, search.prior, gaussian, fit)
        solutions = [state.solution.w for state in fit.exact.states]
        return result_of(self.request.variety, self.request.columns, joint, self.labels, self.varieties, solutions), fit

    def fit(self, like: Precedent | None = None, factor: float = 1.0, may_relax: bool = False) -> Fit:
        """It may be given a precedent, and a factor on that prior's variance."""
        try:
            with report.stage("solving"), blas_work(False), np.errstate(all="ignore"):
                fit = self._fit(like, factor, may_relax)
        except Chaotic:
            raise Unfollowed("small changes of its initial values grow too much") from None
        except Lost:
            raise Unfollowed("no start follows the readings") from None
        except Singular as error:
            raise Unfollowed(str(error)) from None
        if fit is None:
            raise Unfollowed("it blows up from every start")
        return fit

    def __call__(
        self, like: Precedent | None = None, factor: float = 1.0, may_relax: bool = False
    ) -> tuple[Result, Fit]:
        fit = self.fit(like, factor, may_relax)
        is_flat = fit.search.prior.is_flat
        if is_flat.sum() * len(self.varieties) > fit.mode.evidence.resolution[is_flat].sum() + 0.5:
            report.note("the data do not determine every initial value, so the norm serves as their prior")
            raise Declined("the data do not determine every initial value")
        report.current().steps += fit.search.parameters.is_straight
        return self.result(fit)
