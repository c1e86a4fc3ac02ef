"""Which starts a fit tries, and which of their fits it keeps."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.structure import is_level
from pilr.discrete.unknowns import Unknowns
from pilr.equation import Matern
from pilr.forward.stepping import Singular, Solution
from pilr.inference.fit import Fit, finished
from pilr.inference.functions import Balance, signs_of, unknown_spectra
from pilr.inference.horizons import HORIZONS, grown
from pilr.inference.ladder import Ladder
from pilr.inference.mode import Rules, converge
from pilr.inference.objective import Estimate, Objective
from pilr.inference.optimise import Chaotic, Search
from pilr.inference.parameters import Parameters
from pilr.inference.pooled import Pooled
from pilr.inference.prior import Prior
from pilr.inference.problem import Discretisation, Problem, State, units_of
from pilr.inference.residuals import highest_score
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Status

#: A search begins with this many modes of a function of one, two or more axes.
FIRST_MODES = (9, 29, 57)
#: It fits this many readings of each column.
SAMPLE = 1000
#: A search that goes no further takes this many times as many.
ROUGH_MODES = 2.0
#: One that loses them is made again, and fits these shares first.
SHORTER = (1 / 32, 1 / 16)
#: Where a start blows up or loses them, grids with up to this many times the nodes are tried.
FINER = 10
#: A fit is in doubt if neighbouring residuals correlate by this many standard errors, if it leaves over that share of
#: the readings' size, or if it has under so many readings for each degree of freedom.
CORRELATED = 2.5
ROUGH = 0.3
AMPLE = 12
#: Starts are compared after up to so many turns, to this tolerance, and with up to that many modes.
COMPARED = (12, 0.5)
COMPARED_MODES = 500
#: With an unknown function, whose turns are cautious, the first start gets this many times as many.
PATIENCE = 3
#: A run has at most this many. Past it, tuning takes minutes.
MOST_MODES = 2500
#: Two optima are as good as each other if twice their log evidences differ by under this.
SAME = 2.0
#: So many starts must reach the best; or that many if it leaves much, and may have slipped a period in time.
AGREEING = (2, 4)
#: Optima are apart from this many standard errors on. Then a fit that leaves that share of the readings' size may have
#: missed a better one.
APART = 4.0
UNEXPLAINED = 0.5
#: In a linear problem, the scale of an unknown is this many times the size at which it balances its rows.
STRAIGHT = 1e4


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


class Precedent(NamedTuple):
    """What a fit of other readings takes over. The `noise` of a column is that of a residual, times the root of their
    number, since the factors of the rows are those of a weighted mean."""

    theta: Array
    z: Array
    parameters: Parameters
    prior: Prior
    means: Array
    sizes: Array
    noise: Array
    coarse_nodes: int

    @classmethod
    def of(cls, search: Search) -> "Precedent":
        problem = search.problem
        noise = np.sqrt(problem.variances * problem.n) / problem.scales
        return cls(
            *search.trial[:2],
            search.parameters,
            search.prior,
            problem.means,
            problem.sizes,
            noise,
            search.coarse.grid.size,
        )


def _are_apart(one: Search, other: Search, errors: Array) -> bool:
    return bool((np.abs(one.trial.theta - other.trial.theta) > APART * np.where(errors > 0, errors, np.inf)).any())


def _doubts(best: Fit, found: list[tuple[float, Search]]) -> tuple[list[Array], float]:
    """Other unknowns that fit as well, and the share of the variance that is left if that is large and the starts
    disagree."""
    problem, errors = best.search.problem, row_norms(best.weak.theta_root)
    units, slots = units_of(problem.runs[0].system.unknowns), problem.slots[0]
    apart = [(deviance, one) for deviance, one in found if _are_apart(one, best.search, errors)]
    rivals = [units * one.trial.theta[slots] for deviance, one in apart if deviance < found[0][0] + SAME]
    return rivals, problem.noise**2 * (bool(apart) and problem.noise > UNEXPLAINED)


def _leaves_structure(fit: Fit) -> bool:
    run, state = fit.search.problem.runs[0], fit.exact.states[0]
    objective = Objective(run.system, run.measurements, fit.search.problem.units)
    return highest_score(objective, Estimate(state.solution.w, state.solution.theta, np.empty(0))) > CORRELATED


def _is_in_doubt(fit: Fit) -> bool:
    problem = fit.search.problem
    evidence = fit.mode.evidence
    is_sparse = problem.n < AMPLE * (evidence.freedoms.sum() - evidence.resolution[evidence.grams.common].sum())
    return not fit.outcome.converged or problem.noise > ROUGH or is_sparse or _leaves_structure(fit)


def _is_lost(fit: Fit) -> bool:
    """Whether it follows the readings no further than a trajectory follows chaos."""
    return fit.search.problem.noise > UNEXPLAINED and _leaves_structure(fit)


class Starter:
    """For the readings of some runs, which have these unknowns each."""

    def __init__(
        self,
        pooled: Pooled,
        unknowns: Unknowns,
        stated: Matern | Mapping[str, Matern] | None,
        tick: Callable[[], object],
        n_jobs: int | None = 1,
    ) -> None:
        self.ladder = Ladder(pooled.runs, Discretisation(pooled.runs))
        self.problem = pooled.problem(self.ladder.above(None).model.system)
        self.problem.n_jobs = n_jobs
        self.parameters = Parameters.of(unknowns, self.problem.slots).well_posed(
            pooled.runs[0].system, self.problem.slots
        )
        balance = Balance(self.problem, self.ladder.above(None))
        self._unknown = unknown_spectra(self.problem, balance, stated)
        self.stated = stated
        self.tick = tick
        is_known = np.array([one.known > 0 for one in pooled.whole])
        follow = pooled.follow if pooled.is_adaptive else None
        self.rules = Rules(
            True,
            is_known,
            is_known * self.problem.variances,
            self.ladder.stated.grid,
            follow,
            min(COMPARED_MODES, MOST_MODES),
        )
        system = pooled.runs[0].system
        read = [one for one in pooled.whole if one.summary.n]
        self.is_hidden = ~np.isin(np.arange(system.fields), [one.field for one in read if one.field is not None])
        #: The fields whose level some reading feels.
        self.felt = {system.names[one.field] for one in read if one.field is not None} | {
            jet.name
            for one in read
            if one.field is None
            for jet in one.term.form.jets  # type: ignore[attr-defined]
            if is_level(jet, self.ladder.stated.model.time)
        }
        is_afloat = np.isin(
            system.names, [g.field for g in self.ladder.stated.model.free.gauges if g.field not in self.felt]
        )
        self.is_hidden &= ~is_afloat
        self.problem.means[is_afloat] = 0
        self.is_linear = (
            all(term.is_affine for term in [*system.terms, *(one.term for one in read)])
            and all(one.noise.is_linear for one in read)
            and not any(one.modes.link.sign for one in self._unknown)
        )
        self._theta = self.parameters.centre
        if self.is_linear or self.ladder.stated.model.time is None:
            self._size_unknowns(balance, unknowns.numbers)
        self._sample = pooled.runs if self.is_linear else pooled.thinned(SAMPLE)
        self._sampled: dict[Discretisation, Discretisation] = {}

    def _size_unknowns(self, balance: Balance, numbers: Unknowns) -> None:
        """In a linear problem they need no start, but only a scale. A steady one has no solution where a factor of
        its highest derivatives is 0, so that begins at the size which balances its rows."""
        parameters, signs = self.parameters, signs_of(self.problem.runs[0].system)
        sizes, moves = np.zeros((2, len(parameters.centre)))
        for slots, (name, spec), unit in zip(self.problem.slots.T, numbers.specs.items(), units_of(numbers)):
            if self.is_linear or (name in signs and not spec.start):
                sizes[slots] = balance.size(name) / unit
                moves[slots] = signs.get(name, 0) * sizes[slots]
        scale = np.maximum(parameters.scale, sizes * (STRAIGHT if self.is_linear else 1))
        self.parameters = parameters._replace(scale=scale, is_straight=self.is_linear)
        self._theta = parameters.centre + moves

    def _first_prior(self, problem: Problem, grid: Discretisation, share: float) -> Prior:
        model = self.ladder.stated.model
        prior = Prior.of(model, self.stated, problem.means, problem.sizes, self._unknown)
        is_felt = [not one.is_gauge or model.system.names[one.field] in self.felt for one in model.free.functions]
        counts = (
            round(share * FIRST_MODES[min(len(one.axes), len(FIRST_MODES)) - 1]) * is_own
            for one, is_own in zip(prior.spectra, is_felt + [True] * len(self._unknown))
        )
        return prior.with_modes(
            {
                k: one.next_modes(count, [model.grid, grid.grid])
                for k, (one, count) in enumerate(zip(prior.spectra, counts))
            }
        )

    def _near(self, grid: Discretisation, least: Discretisation) -> Iterator[Discretisation]:
        """The grids from the `least` up that cost little more than this one."""
        for one in self.ladder:
            if one.grid.size > FINER * grid.grid.size:
                return
            if one.grid.size >= least.grid.size:
                yield one

    def begun(self, start: Start, grid: Discretisation) -> Search | None:
        """It is sought among a sample of the readings."""
        whole, parameters = copy.copy(self.problem), self.parameters
        whole.means = whole.means + start.level * whole.sizes * self.is_hidden
        problem = Problem(self._sample, whole.means, whole.sizes, whole.scales, whole.variances)
        signs = (-1.0 if start.is_alternating else 1.0) ** np.arange(len(parameters.centre))
        theta = (self._theta * start.factor**signs).clip(*parameters.bounds)

        def grids(latest: Discretisation | None) -> Iterator[Discretisation]:
            """What blows up on a coarse grid may only need a finer one."""
            for one in self._near(grid, latest or grid):
                one.offsets = [0.0] * len(problem.runs)
                if problem.n < whole.n and one not in self._sampled:
                    self._sampled[one] = one.for_runs(self._sample)
                yield self._sampled.get(one, one)

        prior = self._first_prior(problem, grid, start.modes * (1 + self.is_linear))
        z = np.zeros((len(problem.runs), prior.size))
        for modes in (one.modes for one in prior.spectra if one.sharers):
            change = math.log(start.factor) if modes.link.sign else (start.factor - 1) * modes.mean
            z[:, modes.entries[0]] = (np.clip(modes.mean + change, *modes.link[:2]) - modes.mean) / modes.size
        problem.n_jobs = whole.n_jobs
        found = grown(problem, parameters, prior, grids, theta, z, () if self.is_linear else start.horizons, self.tick)
        if found is None:
            return None
        whole.variances = np.where(self.rules.is_known, whole.variances, found.problem.variances)
        own = next(one for one in self.ladder if one.model is found.coarse.model)
        states = [
            State(sampler, state.solution, state.values, None)
            for sampler, state in zip(own.samplers, found.trial.states)
        ]
        return Search(whole, found.parameters, prior, found.trial._replace(grid=own, states=states), self.tick)

    def _starts(self) -> Iterator[Start]:
        count = np.count_nonzero(self._theta) or any(one.modes.mean or one.modes.link.sign for one in self._unknown)
        yield STARTS[0]
        yield from [RAISED] * bool(self.is_hidden.any())
        yield from (one for one in STARTS[1:] if one.factor == 1 or count > one.is_alternating)

    def _told(self, start: Start, search: Search | None) -> None:
        if self.is_linear and search:
            return
        ending = "blew up" if search is None else f"left noise of {search.problem.noise:.3g} of the readings' size"
        report.current().starts.append(f"{start.words}: {ending}")

    def _following(self, start: Start, grid: Discretisation) -> Search | None:
        """The grid may be too coarse to follow the readings at all, or the first horizon too long. So a search that
        loses them is made again with shorter ones, on finer grids in turn. If all do, chaos in any is the cause."""
        shorter = start._replace(horizons=SHORTER + HORIZONS)
        lost, chaos = [], None
        for attempt in itertools.chain([(start, grid)], ((shorter, finer) for finer in self._near(grid, grid))):
            try:
                search = self.begun(*attempt)
            except Chaotic as error:
                chaos = error
                continue
            if search is None:
                break
            if self.is_linear or search.problem.noise <= UNEXPLAINED:
                return search
            lost.append(search)
        if chaos:
            raise chaos
        return lost[0] if lost else None

    def _first_fit(self, limits: tuple[int, float]) -> tuple[Fit, Start] | None:
        """From the first start that can be solved, on the coarsest grid that leads to the stated one."""
        for grid in self.ladder:
            for start in self._starts():
                with report.stage("start"):
                    search = self._following(start, grid)
                fit = search and finished(search, self.rules, self.ladder, limits)
                self._told(start, fit.search if fit else None)
                if fit:
                    return fit, start
                if search:
                    break
        return None

    def _compared(self, own: Search, first: Start, is_lost: bool) -> list[tuple[float, Search]]:
        """The deviances of a search and of those from the other starts, with the best first. While they are lost,
        one that meets chaos shows why: the others have only damped it."""
        found = [(converge(own, self.rules, *COMPARED).deviance, own)]
        for start in (one for one in self._starts() if one is not first):
            try:
                if search := self.begun(start, own.coarse):
                    deviance = converge(search, self.rules, *COMPARED).deviance
                    is_better = deviance < found[0][0] - SAME
                    found.insert(0 if is_better else len(found), (deviance, search))
            except (Chaotic, Singular) as error:
                if isinstance(error, Chaotic) and is_lost and found[0][1].problem.noise > UNEXPLAINED:
                    raise
                search = None
            self._told(start, search)
            may_slip = self.ladder.stated.model.time is not None and found[0][1].problem.noise > ROUGH
            if sum(deviance < found[0][0] + SAME for deviance, _ in found) >= AGREEING[may_slip]:
                break
        return found

    def rough(self) -> tuple[Solution, float] | None:
        """The first run's solution from the given starts alone, and its residuals as a share of the readings' size. It
        only has to find the basin."""
        for grid in self.ladder:
            search = self._following(STARTS[0]._replace(modes=ROUGH_MODES), grid)
            trial = search and search.solved(self.ladder.stated, *search.trial[:2], 0)
            if search and trial:
                self._told(Start("the given starts and a few smooth modes"), search)
                return trial.states[0].solution, math.sqrt(search.problem.variances.max())
        return None

    def _likeliest(self, fit: Fit, first: Start, limits: tuple[int, float]) -> Fit:
        """Of this fit and those from the other starts, which are compared by evidence until enough agree."""
        grid = fit.search.coarse
        offsets = [(one, one.offsets) for one in (grid, fit.search.trial.grid)]
        with report.stage("start"):
            own = fit.search.copy()
            own.trial = own.solved(grid, *own.trial[:2]) or own.trial
            grid.offsets = [0.0] * len(self.problem.runs)
            found = self._compared(own, first, _is_lost(fit))
        is_new = found[0][1] is not own or not fit.outcome.converged
        other = finished(found[0][1], self.rules, self.ladder, limits) if is_new else None
        if other and (other.outcome.converged or not fit.outcome.converged):
            return other._replace(doubts=_doubts(other, found))
        for one, before in offsets:
            one.offsets = before
        return fit._replace(doubts=_doubts(fit, found))

    def best(self, limits: tuple[int, float]) -> Fit | None:
        """A fit gets many turns and modes only once it is known to be the likeliest."""
        brief = (min(limits[0], COMPARED[0] * (PATIENCE if self._unknown else 1)), limits[1])
        if (begun := self._first_fit(brief)) is None:
            return None
        fit, first = begun
        if not self.is_linear and _is_in_doubt(fit):
            fit = self._likeliest(fit, first, brief)
            if not fit.outcome.converged and _is_lost(fit):
                raise Chaotic
        is_cut = fit.mode.is_cut or fit.search.prior.size >= COMPARED_MODES
        if is_cut or (fit.outcome.status is Status.OUT_OF_STEPS and brief != limits):
            whole = finished(fit.search, self.rules._replace(most_modes=MOST_MODES), self.ladder, limits)
            return whole and whole._replace(doubts=fit.doubts)
        return fit

    def like(self, other: Precedent, factor: float, limits: tuple[int, float]) -> Fit | None:
        """From another fit of the same unknowns, under its noise and its prior with the variance times a factor."""
        problem = copy.copy(self.problem)
        problem.means, problem.sizes = other.means, other.sizes
        problem.variances = (other.noise * problem.scales) ** 2 / problem.n
        prior = other.prior.scaled(factor)
        grid = next(one for one in self.ladder if one.grid.size >= other.coarse_nodes)
        grid.offsets = [0.0] * len(problem.runs)
        trial = problem.solved(grid, prior.modes, other.theta, other.z)
        if trial is None:
            return None
        search = Search(problem, other.parameters, prior, trial, self.tick)
        return finished(search, self.rules._replace(is_tuned=False), self.ladder, limits)
