"""Several runs that share some unknowns. Each is fitted with those held, which leaves a small problem in them alone
(variable projection), so the cost is linear in the number of runs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.unknowns import Unknowns
from pilr.inference import classical, unknowns
from pilr.inference.fitting import STEPS, Fitter, Settings
from pilr.inference.members import Member, Shot, Stepped
from pilr.inference.objective import Estimate
from pilr.inference.pooling import Pool
from pilr.inference.tuning import Candidates
from pilr.inference.turns import STILL, TURNS
from pilr.linalg.matrices import span, triangle
from pilr.linalg.newton import Outcome, Status, Step, damped_newton
from pilr.variety.trajectories import initial_keys, trajectories_of

#: The shared unknowns start from the fits of up to this many runs alone, those with the most readings.
PILOTS = 5
#: A run is searched from several starts if it leaves this many times the typical squares for each reading.
UNUSUAL = 5
#: The search ends with a step of under this share of a standard error. One of under that many is taken on trust, since
#: the runs' own tolerances may hide its gain.
SHORT = 0.01
TRUSTED = 1.0


def _each(work: Callable[..., Any], members: Sequence[Member], arguments: Sequence[Any]) -> list[Any]:
    with report.recording():  # what a run has tried is not worth a line
        return [work(member, argument) for member, argument in zip(members, arguments)]


def _at(member: Member, theta: Array) -> Member | None:
    return member.at(theta)


def _alone(member: Member, candidates: Candidates) -> Stepped:
    return Stepped.alone(member, functools.partial(Fitter.tuned, candidates=candidates))


class Place(NamedTuple):
    """All the runs, fitted at the shared entries of theta. `penalty` is that of the UnknownFields."""

    members: list[Any]
    theta: Array
    penalty: Array


class _JointStep(Step[Place]):
    demand = 1e-3

    def __init__(self, runs: "Runs", place: Place, is_first: bool) -> None:
        self.runs = runs
        R = runs.reduced(place)
        n = runs.pool.whole.n
        if is_first and not runs.specs.is_number.all():
            place = place._replace(penalty=unknowns.field_prior(runs.specs, R, place.theta, n))
        self.start = place
        tilt = sum(one.tilt / gain**2 for one, gain in zip(place.members, runs.pool.gains)) * runs.is_shared
        at = Estimate(np.empty(0), place.theta, place.penalty)
        self.move, self.tilt = unknowns.best_move(R, at, runs.specs, n, tilt)
        self.promise = float(np.sum((np.vstack([R[:, :-1], place.penalty]) @ self.move) ** 2))
        self.merit = self._merit(place)
        self.size = math.sqrt(self.promise * n / max(R[-1, -1] ** 2, runs.least**2))  # in standard errors
        self.tries *= self.size > SHORT

    def _merit(self, place: Place) -> float:
        energy = sum(one.energy / gain**2 for one, gain in zip(place.members, self.runs.pool.gains))
        priors = np.sum((place.penalty @ place.theta) ** 2) + np.sum(self.runs.priors(place.theta)[:, -1] ** 2)
        return float(energy + priors + self.tilt @ (place.theta - self.start.theta))

    def trial(self, length: float) -> tuple[Place, float]:
        theta = np.clip(self.start.theta + length * self.move, *self.runs.specs.bounds)
        if (place := self.runs.at(self.start, theta)) is None:
            return self.start, math.inf
        return place, -math.inf if length * self.size < TRUSTED else self._merit(place)

    def is_last(self, length: float) -> bool:
        return self.size <= SHORT


class Runs:
    """`specs` are all the unknowns, of which each run has its own copy unless it `is_shared`."""

    def __init__(
        self,
        pool: Pool,
        specs: Unknowns,
        is_shared: Array,
        settings: Settings,
        n_jobs: int | None,
        tick: Callable[[], object],
    ) -> None:
        self.pool = pool
        self.specs = specs
        self.is_shared = is_shared
        self.settings = settings
        self.n_jobs = n_jobs
        self.tick = tick
        self.least = math.sqrt(pool.whole.n) * pool.row_noise

    def map(self, work: Callable[..., Any], members: Sequence[Member], arguments: Sequence[Any]) -> list[Any]:
        """work(member, argument) for each, in a few batches for each worker."""
        workers = joblib.effective_n_jobs(self.n_jobs)
        batches = np.array_split(np.arange(len(members)), min(len(members), 2 * workers - 1) or 1)
        tasks = [
            joblib.delayed(_each)(work, [members[k] for k in batch], [arguments[k] for k in batch]) for batch in batches
        ]
        found = [one for batch in joblib.Parallel(self.n_jobs, prefer="threads")(tasks) for one in batch]
        self.tick()
        return found

    def priors(self, theta: Array) -> Array:
        """Rows for those of the shared unknowns, as in a Member's R."""
        noise = self.pool.whole.changed(units=self.pool.units).prior_noise
        rows = noise * np.diag(self.specs.precisions * self.is_shared)
        return np.column_stack([rows, rows @ (theta - self.specs.start)])

    def _own(self, member: Member) -> Array:
        """Which unknowns the run moves by itself."""
        return ~self.is_shared & (self.specs.bounds != member.estimate.theta).all(axis=0)

    def reduced(self, place: Place) -> Array:
        """The R of all the runs together, whose own unknowns follow the shared ones."""
        blocks = [np.zeros((self.specs.size + 1,) * 2), self.priors(place.theta)]
        for member, gain in zip(place.members, self.pool.gains):
            own = span(member.R[:, :-1][:, self._own(member)])
            blocks.append((member.R - own @ (own.T @ member.R)) * np.append(self.is_shared, 1) / gain)
        return triangle(np.vstack(blocks))

    def _followed(self, member: Member, theta: Array) -> Array:
        """The run's theta, to first order, once the shared unknowns have these values."""
        move = (theta - member.estimate.theta) * self.is_shared
        if hasattr(member, "R") and move.any() and (own := self._own(member)).any():
            move[own] = unknowns.solution(member.R[:, :-1][:, own], -member.R[:, :-1] @ move)
        return np.where(self.is_shared, theta, np.clip(member.estimate.theta + move, *self.specs.bounds))

    def at(self, place: Place, theta: Array) -> Place | None:
        members = self.map(_at, place.members, [self._followed(member, theta) for member in place.members])
        return None if None in members else place._replace(members=members, theta=theta)

    def freedom(self, place: Place) -> float:
        """The degrees of freedom that the fit spends."""
        R = self.reduced(place)[:, :-1]
        priors = np.vstack([self.priors(place.theta)[:, :-1], place.penalty])
        root = unknowns.covariance_root(np.pad(R, ((0, 0), (0, 1))), place.penalty)[0]
        shared = root.shape[1] - np.sum((priors @ root) ** 2)
        own = sum(one.freedom + span(one.R[:, :-1][:, ~self.is_shared]).shape[1] for one in place.members)
        return float(shared + own)

    def _solved(self, place: Place) -> tuple[Place, Outcome]:
        steps = iter(range(limit := self.settings.max_iter or STEPS))
        place, outcome = damped_newton(lambda at: _JointStep(self, at, next(steps) < 2), place, limit)
        report.current().steps += outcome.steps
        return place, outcome

    def solve(self, place: Place) -> tuple[Place, Outcome]:
        """From runs that are fitted at its theta, by turns if the weights follow the fit."""
        pool = self.pool
        place, outcome = self._solved(place)
        for turn in range(TURNS * (pool.follows or bool(self.specs.precisions.any()))):
            estimates = [one.estimate for one in place.members]
            pool.follow([one.objective for one in place.members], estimates, self.freedom(place))
            objectives = [pool.objective(k) for k in range(len(estimates))]
            members = [one.weighted(objective) for one, objective in zip(place.members, objectives)]
            if not outcome.converged or (moved := self.at(place._replace(members=members), place.theta)) is None:
                return place, outcome._replace(status=Status.STALLED) if outcome.converged else outcome
            place, outcome = self._solved(moved)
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
        if not (fits := [one for one in self.map(Shot.searched, pilots, [None] * len(pilots)) if one]):
            return None
        place = self._pooled(fits)
        found = self.map(_at, members, [place.theta] * len(members))
        squares = np.array(
            [one.energy / one.objective.n / gain**2 if one else math.inf for one, gain in zip(found, self.pool.gains)]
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

    def fit(self, candidates: Candidates) -> tuple[Place, Outcome, bool]:
        """The fit, how its search ended, and whether it is classical."""
        members = [Shot(self.pool.objective(k), self.is_shared, self.settings) for k in range(len(self.pool.gains))]
        system = members[0].objective.system
        twin = trajectories_of(system)
        with report.stage("start"):
            is_few = twin and not twin.has_free_fields and len(twin.free) <= len(initial_keys(system))
            place = self._shots(members) if is_few and self.specs.size else None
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
        return *self._polished((place or self._pooled(stepped))._replace(members=stepped)), False

    def _polished(self, place: Place) -> tuple[Place, Outcome]:
        if (found := self.at(place, place.theta)) is None:
            raise ValueError("some run blows up at the unknowns that the others suggest; check its readings and starts")
        return self.solve(found)

    def roots(self, place: Place) -> tuple[list[Array], Array]:
        """For each run, C with C C' the covariance of its theta at unit variance. Its first columns, as many as there
        are unknowns, are the same random numbers in every run. And which unknowns each run leaves undetermined."""
        size = self.specs.size
        shared, lost = unknowns.covariance_root(self.reduced(place), place.penalty)
        shared = np.pad(shared, ((0, 0), (0, size - shared.shape[1])))
        roots, is_lost = [], []
        for member, gain in zip(place.members, self.pool.gains):
            R = member.R / gain
            own, missing = unknowns.covariance_root(R * np.append(~self.is_shared, 1), np.empty((0, size)))
            common = shared - own @ (R[:, :-1] @ own).T @ R[:, :-1] @ shared
            roots.append(np.hstack([common, own]))
            is_lost.append(np.where(self.is_shared, lost.diagonal(), missing.diagonal()))
        return roots, np.array(is_lost, bool).reshape(len(roots), size)
