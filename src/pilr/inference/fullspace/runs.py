"""A fit of several runs from start to finish: their starts, and the turns in which the weights follow the fit."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.unknowns import Unknowns
from pilr.inference.fullspace import classical, leaning
from pilr.inference.fullspace.fitting import STEPS, Settings
from pilr.inference.fullspace.joint import Joint, Place, fitted_at
from pilr.inference.fullspace.members import Member, Shot, Stepped
from pilr.inference.fullspace.pooling import Pool
from pilr.inference.fullspace.selection import likeliest_fit
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.fullspace.turns import STILL, TURNS
from pilr.inference.objective import Estimate
from pilr.linalg.newton import Outcome, Status
from pilr.variety.trajectories import trajectories_of

#: The shared unknowns start from the fits of up to this many runs alone, those with the most readings.
PILOTS = 5
#: A run is searched from several starts if it leaves this many times the typical squares for each reading.
UNUSUAL = 5


def _alone(member: Member, candidates: Candidates) -> Stepped:
    return Stepped.alone(member, functools.partial(likeliest_fit, candidates=candidates))


class Runs(Joint):
    def __init__(
        self,
        pool: Pool,
        specs: Unknowns,
        is_shared: Array,
        settings: Settings,
        n_jobs: int | None,
        tick: Callable[[], object],
    ) -> None:
        super().__init__(specs, is_shared, pool.gains, pool.whole.n, n_jobs, tick)
        self.pool = pool
        self.settings = settings
        self.row_noise = pool.row_noise
        self.prior_noise = pool.prior_noise

    def solve(self, place: Place) -> tuple[Place, Outcome]:
        """From runs that are fitted at its theta, by turns if the weights follow the fit."""
        pool = self.pool
        limit = self.settings.max_iter or STEPS
        place, outcome = self.solved(place, limit)
        for turn in range(TURNS * (pool.follows or bool(self.specs.precisions.any()))):
            estimates = [one.estimate for one in place.members]
            pool.follow([one.objective for one in place.members], estimates, self.freedom(place))
            self.prior_noise = pool.prior_noise
            objectives = [pool.objective(k) for k in range(len(estimates))]
            members = [one.weighted(objective) for one, objective in zip(place.members, objectives)]
            if not outcome.converged or (moved := self.at(place._replace(members=members), place.theta)) is None:
                return place, outcome._replace(status=Status.STALLED) if outcome.converged else outcome
            place, outcome = self.solved(moved, limit)
            change = pool.residuals(objectives, [one.estimate for one in place.members])
            change -= pool.residuals(objectives, estimates)
            if turn and np.linalg.norm(change) <= STILL * pool.row_noise * math.sqrt(len(estimates)):
                break
            outcome = Outcome(Status.UNSTEADY, TURNS) if turn == TURNS - 1 else outcome
        return place, outcome

    def _pooled(self, fits: Sequence[Member]) -> Place:
        theta = np.median([one.estimate.theta for one in fits], axis=0)
        return Place([], theta, np.empty((0, len(theta))))

    def _shots(self, members: list[Shot]) -> Place | None:
        """Every run's best trajectory, at the median of what some give alone."""
        pilots = sorted(members, key=lambda one: -one.objective.n)[:PILOTS]
        fits = [one.changed(estimate=one.given) for one in members if one.given]
        if not (fits := fits or [one for one in self.map(Shot.searched, pilots, [None] * len(pilots)) if one]):
            return None
        place = self._pooled(fits)
        found = self.map(fitted_at, members, [place.theta] * len(members))
        squares = np.array(
            [one.energy / one.objective.n / gain**2 if one else math.inf for one, gain in zip(found, self.gains)]
        )
        is_few = len(members) <= PILOTS
        odd = [
            k
            for k, one in enumerate(found)
            if is_few or not one or one.is_implausible or squares[k] > UNUSUAL * np.median(squares)
        ]
        for k, one in zip(odd, self.map(Shot.searched, [members[k] for k in odd], [place.theta] * len(odd))):
            found[k] = min(filter(None, (found[k], one)), key=lambda one: one.energy, default=None)
        report.current().starts.append(
            f"the trajectories of {len(pilots)} runs alone; {len(odd)} runs were then searched anew"
        )
        return None if None in found else place._replace(members=found)

    def _freedom_of(self, member: Shot, candidates: Candidates) -> classical.Freedom | None:
        """If the fit is classical: the run's free values are few, and its readings determine them."""
        objective = member.objective
        if candidates.xi is not None or not candidates.is_exact:
            return None
        found = classical.few_free_values(objective, lambda: member.estimate, self.pool.whole.n)
        return found if found and member.freedom >= found.values else None

    def fit(self, candidates: Candidates, starts: Sequence[Estimate | None]) -> tuple[Place, Outcome, bool]:
        """The fit, how its search ended, and whether it is classical. Each run may be given a start."""
        members = [Shot(self.pool.objective(k), self.is_shared, self.settings, one) for k, one in enumerate(starts)]
        system = members[0].objective.system
        twin = trajectories_of(system)
        with report.stage("start"):
            place = self._shots(members) if twin and self.specs.size else None
        if place and twin:
            place, outcome = self.solve(place)
            freedoms = [self._freedom_of(one, candidates) for one in place.members]
            if all(freedoms):
                pairs = zip(place.members, filter(None, freedoms))
                hypers = [classical.weights(one.objective, own, one.estimate, candidates.orders) for one, own in pairs]
                stepped = [Stepped.of(one, hyper, one.estimate) for one, hyper in zip(place.members, hypers)]
                if twin.is_exact and all(hyper[:2] == (0, math.inf) for hyper in hypers):
                    return (
                        place._replace(members=[one.changed(hyper=hyper) for one, hyper in zip(place.members, hypers)]),
                        outcome,
                        True,
                    )
                return *self._polished(place._replace(members=stepped)), True
        exact = candidates._replace(nu=candidates.nu or [math.inf])
        with report.stage("start"):
            members = [one.weighted(self.pool.objective(k)) for k, one in enumerate(members)]
            stepped = self.map(_alone, members, [exact] * len(members))
        report.current().starts.append("the fit of each run alone")
        place, outcome = self._polished((place or self._pooled(stepped))._replace(members=stepped))
        return *((outcome.converged and self._weakened(place)) or (place, outcome)), False

    def _weakened(self, place: Place) -> tuple[Place, Outcome] | None:
        """The fit under weaker priors, if the unknowns of the run with the most readings lean on the likeliest."""
        pool, members = self.pool, place.members
        run = int(np.argmax([one.objective.n for one in members]))
        pool.measure([one.objective for one in members], [one.estimate for one in members], self.freedom(place))
        if not leaning.may_lean(pool.whole, members[run].hyper, pool.variance * self.n):
            return None
        weak = place._replace(members=self.map(Stepped.under, members, [leaning.weakened(m.hyper) for m in members]))
        theta, widths = self.prospect(weak, run)
        noise = math.sqrt(pool.variance)
        errors = noise * self.widths(place, run)
        if (found := leaning.compared(members[run].estimate.theta, errors, theta, noise * widths)) is None:
            return None
        if found.is_worth_a_fit and (start := self.at(weak, place.theta)):
            weaker, outcome = self.solved(start, self.settings.max_iter or STEPS)
            is_sound = outcome.converged and all(one.outcome.converged for one in weaker.members)
            if is_sound and found.is_confirmed_by(weaker.members[run].estimate.theta):
                leaning.note_weakened(members[0].hyper)
                return self.solve(weaker)
        found.warn(self.specs, "" if self.is_shared[found.worst] else ", in the run with the most readings,")
        return None

    def _polished(self, place: Place) -> tuple[Place, Outcome]:
        if (found := self.at(place, place.theta)) is None:
            raise ValueError("some run blows up at the unknowns that the others suggest; check its readings and starts")
        return self.solve(found)
