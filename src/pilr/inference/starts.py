"""Which starts a fit tries, and which of their fits it keeps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr.discrete.unknowns import Unknowns
from pilr.equation import Matern
from pilr.inference.fit import Fit, finished
from pilr.inference.horizons import HORIZONS, grown
from pilr.inference.ladder import Ladder
from pilr.inference.mode import Rules, converge
from pilr.inference.objective import Estimate, Objective
from pilr.inference.optimise import Search
from pilr.inference.parameters import Parameters
from pilr.inference.pooled import Pooled
from pilr.inference.prior import Prior
from pilr.inference.problem import Discretisation, Problem
from pilr.inference.residuals import highest_score

#: A search begins with this many modes of a function of one, two or more axes.
FIRST_MODES = (9, 29, 57)
#: A fit is in doubt if neighbouring residuals correlate by this many standard errors, if it leaves over that share of
#: the readings' size, or if it has under so many readings for each degree of freedom.
CORRELATED = 2.5
ROUGH = 0.3
AMPLE = 12
#: The other starts are compared after up to so many turns, to this tolerance.
COMPARED = (12, 0.5)
#: Two optima are the same if twice their log evidences differ by under this.
SAME = 2.0


class Start(NamedTuple):
    """The unknowns begin at their starts times a `factor`, or by turns at its reciprocal. With a `level`, a field that
    was not read is centred that many times its size above zero."""

    words: str
    horizons: tuple[float, ...] = HORIZONS
    modes: float = 1.0
    factor: float = 1.0
    is_alternating: bool = False
    level: float = 0.0


STARTS = (
    Start("the given starts"),
    Start("the given starts and fewer modes", modes=0.5),
    Start("half the starts", factor=0.5),
    Start("twice the starts", factor=2.0),
    Start("the given starts and more modes", modes=2.0),
    Start("some starts halved and some doubled", factor=0.5, is_alternating=True),
    Start("the others halved and doubled", factor=2.0, is_alternating=True),
    Start("the given starts, on all the readings at once", horizons=(1,)),
)
RAISED = Start("the given starts, with the hidden fields above zero", level=1.0)


class Starter:
    """For the readings of some runs, which have these unknowns each."""

    def __init__(
        self,
        pooled: Pooled,
        unknowns: Unknowns,
        stated: Matern | Mapping[str, Matern] | None,
        tick: Callable[[], object],
    ) -> None:
        self.ladder = Ladder(pooled.runs, Discretisation(pooled.runs))
        self.problem = pooled.problem(self.ladder.above(None).model.system)
        self.parameters = Parameters.of(unknowns, self.problem.slots)
        self.stated = stated
        self.tick = tick
        is_known = np.array([one.known > 0 for one in pooled.whole])
        self.rules = Rules(True, is_known, self.ladder.stated.grid, pooled.follow if pooled.is_adaptive else None)
        system = pooled.runs[0].system
        read = [one for one in pooled.whole if one.summary.n]
        self.is_hidden = ~np.isin(np.arange(system.fields), [one.field for one in read if one.field is not None])
        #: The fields whose level some reading feels.
        self.felt = {system.names[one.field] for one in read if one.field is not None} | {
            jet.name
            for one in read
            if one.field is None
            for jet in one.term.form.jets  # type: ignore[attr-defined]
            if sum(jet.orders) == jet.orders[self.ladder.stated.model.time]
        }
        self.is_linear = system.is_linear and not unknowns.size and all(one.is_linear for one in read)

    def _first_prior(self, problem: Problem, grid: Discretisation, share: float) -> Prior:
        model = self.ladder.stated.model
        prior = Prior.of(model, self.stated, problem.means, problem.sizes)
        counts = (
            round(share * FIRST_MODES[min(len(one.axes), len(FIRST_MODES)) - 1])
            * (not one.is_gauge or model.system.names[one.field] in self.felt)
            for one in model.free.functions
        )
        return prior.with_modes(
            {
                k: one.next_modes(count, [model.grid, grid.grid])
                for k, (one, count) in enumerate(zip(prior.spectra, counts))
            }
        )

    def begun(self, start: Start, grid: Discretisation) -> Search | None:
        problem, parameters = copy.copy(self.problem), self.parameters
        problem.means = problem.means + start.level * problem.sizes * self.is_hidden
        signs = (-1.0 if start.is_alternating else 1.0) ** np.arange(len(parameters.centre))
        theta = (parameters.centre * start.factor**signs).clip(*parameters.bounds)
        grid.offsets = [0.0] * len(problem.runs)
        prior = self._first_prior(problem, grid, start.modes * (1 + self.is_linear))
        search = grown(problem, parameters, prior, grid, theta, () if self.is_linear else start.horizons, self.tick)
        if search is not None:
            search.problem.variances = np.where(self.rules.is_known, problem.variances, search.problem.variances)
        return search

    def _starts(self) -> Iterator[Start]:
        count = np.count_nonzero(self.parameters.centre)
        yield STARTS[0]
        yield from [RAISED] * bool(self.is_hidden.any())
        yield from (one for one in STARTS[1:] if one.factor == 1 or count > one.is_alternating)

    def _is_in_doubt(self, fit: Fit) -> bool:
        problem = fit.search.problem
        if not fit.outcome.converged or problem.noise > ROUGH or problem.n < AMPLE * fit.mode.evidence.freedoms.sum():
            return True
        run, state = problem.runs[0], fit.exact.states[0]
        objective = Objective(run.system, run.measurements, problem.units)
        return highest_score(objective, Estimate(state.solution.w, state.solution.theta, np.empty(0))) > CORRELATED

    def _told(self, start: Start, search: Search | None) -> None:
        ending = "blew up" if search is None else f"left noise of {search.problem.noise:.3g} of the readings' size"
        report.current().starts.append(f"{start.words}: {ending}")

    def _first_fit(self, limits: tuple[int, float]) -> tuple[Fit, Start] | None:
        """From the first start that can be solved, on the coarsest grid that leads to the stated one."""
        grid = None
        while grid is not self.ladder.stated:
            grid = self.ladder.above(grid)
            for start in self._starts():
                with report.stage("start"):
                    search = self.begun(start, grid)
                fit = search and finished(search, self.rules, self.ladder, limits)
                self._told(start, fit.search if fit else None)
                if fit:
                    return fit, start
                if search:
                    break
        return None

    def best(self, limits: tuple[int, float]) -> Fit | None:
        """A fit that is in doubt is compared with those from the other starts by evidence, until two agree."""
        if (found := self._first_fit(limits)) is None:
            return None
        best, first = found
        if self.is_linear or not self._is_in_doubt(best):
            return best
        grid, offsets = best.search.coarse, best.search.coarse.offsets
        with report.stage("start"):
            own = best.search.copy()
            own.trial = own.solved(grid, *own.trial[:2]) or own.trial
            grid.offsets = [0.0] * len(offsets)
            least, rival = converge(own, self.rules, *COMPARED).deviance, None
            for start in self._starts():
                if start is first:
                    continue
                search = self.begun(start, grid)
                deviance = converge(search, self.rules, *COMPARED).deviance if search else np.inf
                self._told(start, search)
                if abs(deviance - least) < SAME:
                    break
                if deviance < least:
                    least, rival = deviance, search
        grid.offsets = offsets
        other = rival and finished(rival, self.rules, self.ladder, limits)
        return other if other and (other.outcome.converged or not best.outcome.converged) else best

    def like(self, other: Fit, factor: float, limits: tuple[int, float]) -> Fit | None:
        """From another fit of the same unknowns, under its noise and its prior with the variance times a factor."""
        before = other.search
        problem = copy.copy(self.problem)
        problem.means, problem.sizes = before.problem.means, before.problem.sizes
        shares = problem.n / before.problem.n  # the factors of the rows are those of a weighted mean
        problem.variances = before.problem.variances * (problem.scales / before.problem.scales) ** 2 / shares
        prior, grid = before.prior.scaled(factor), self.ladder.above(None)
        while grid.grid.size < before.coarse.grid.size:
            grid = self.ladder.above(grid)
        trial = problem.solved(grid, prior.modes, *before.trial[:2])
        search = trial and Search(problem, before.parameters, prior, trial, self.tick)
        return search and finished(search, self.rules._replace(is_tuned=False), self.ladder, limits)
