"""Several runs that share some unknowns. Each is fitted with those held, which leaves a small problem in them alone
(variable projection), so the cost is linear in the number of runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import joblib
import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.unknowns import Unknowns
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.fitting import STEPS, Settings
from pilr.inference.fullspace.members import Member, Stepped
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Estimate, Objective
from pilr.linalg.decompositions import DEPENDENT, span, triangle
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Outcome, Step, damped_newton

#: The search ends with a step of under this share of a standard error. One of under that many is taken on trust, since
#: the runs' own tolerances may hide its gain.
SHORT = 0.01
TRUSTED = 1.0


def _each(work: Callable[..., Any], members: Sequence[Member], arguments: Sequence[Any]) -> list[Any]:
    with report.recording():  # what a run has tried is not worth a line
        return [work(member, argument) for member, argument in zip(members, arguments)]


def fitted_at(member: Member, theta: Array) -> Member | None:
    return member.at(theta)


def _root_within(R: Array, is_free: Array) -> tuple[Array, Array]:
    """`covariance_root` for some of a run's unknowns, with the others held."""
    return unknowns.covariance_root(R * np.append(is_free, 1), np.empty((0, len(is_free))))


class Place(NamedTuple):
    """All the runs, fitted at the shared entries of theta. `penalty` is that of the UnknownFields."""

    members: list[Any]
    theta: Array
    penalty: Array


class _JointStep(Step[Place]):
    demand = 1e-3

    def __init__(self, runs: "Joint", place: Place, is_first: bool) -> None:
        self.runs = runs
        R = runs.reduced(place)
        n = runs.n
        if is_first and not runs.specs.is_number.all():
            place = place._replace(penalty=unknowns.field_prior(runs.specs, R, place.theta, n))
        self.start = place
        tilt = sum(runs.tilt(one) / gain**2 for one, gain in zip(place.members, runs.gains)) * runs.is_shared
        at = Estimate(np.empty(0), place.theta, place.penalty)
        self.move, self.tilt = unknowns.best_move(R, at, runs.specs, n, tilt, len(place.members))
        self.promise = float(np.sum((np.vstack([R[:, :-1], place.penalty]) @ self.move) ** 2))
        self.merit = self._merit(place)
        self.size = math.sqrt(self.promise * n / max(R[-1, -1] ** 2, n * runs.row_noise**2))  # in standard errors
        self.tries *= self.size > SHORT

    def _merit(self, place: Place) -> float:
        energy = sum(one.energy / gain**2 for one, gain in zip(place.members, self.runs.gains))
        priors = np.sum((place.penalty @ place.theta) ** 2) + np.sum(self.runs.priors(place.theta)[:, -1] ** 2)
        return float(energy + priors + self.tilt @ (place.theta - self.start.theta))

    def trial(self, length: float) -> tuple[Place, float]:
        theta = np.clip(self.start.theta + length * self.move, *self.runs.specs.bounds)
        if (place := self.runs.at(self.start, theta)) is None:
            return self.start, math.inf
        return place, -math.inf if length * self.size < TRUSTED else self._merit(place)

    def is_last(self, length: float) -> bool:
        return self.size <= SHORT


class Joint:
    """The search at fixed weights. `specs` are all the unknowns, of which each run has its own copy unless it
    `is_shared`. A run's objective is its gain squared times its part of the whole, which has `n` readings."""

    #: That of a row of the whole, and the same as the priors take it.
    row_noise: float
    prior_noise: float

    def __init__(
        self,
        specs: Unknowns,
        is_shared: Array,
        gains: Array,
        n: int,
        n_jobs: int | None = None,
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        self.specs = specs
        self.is_shared = is_shared
        self.gains = gains
        self.n = n
        self.n_jobs = n_jobs
        self.tick = tick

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
        rows = self.prior_noise * np.diag(self.specs.precisions * self.is_shared)
        return np.column_stack([rows, rows @ (theta - self.specs.start)])

    def _own(self, member: Member) -> Array:
        """Which unknowns the run moves by itself."""
        return ~(self.is_shared | member.objective.system.unknowns.is_at_bound(member.estimate.theta))

    def reduced(self, place: Place, heeds_bounds: bool = True) -> Array:
        """The R of all the runs together, whose own unknowns follow the shared ones."""
        blocks = [np.zeros((self.specs.size + 1,) * 2), self.priors(place.theta)]
        for member, gain in zip(place.members, self.gains):
            own = span(member.R[:, :-1][:, self._own(member) if heeds_bounds else ~self.is_shared])
            rest = member.R - own @ (own.T @ member.R)
            is_left = np.abs(rest).sum(axis=0) > DEPENDENT * np.abs(member.R).sum(axis=0)  # or its own absorb it
            blocks.append(rest * np.append(self.is_shared & is_left[:-1], 1) / gain)
        return triangle(np.vstack(blocks))

    def tilt(self, member: Member) -> Any:
        """The run's tilt in the shared unknowns, which its own follow."""
        if not (np.any(member.tilt) and (own := self._own(member)).any()):
            return member.tilt
        root = _root_within(member.R, own)[0]
        slopes = member.R[:, :-1]
        return member.tilt - slopes @ root @ (member.tilt * own @ root) @ slopes

    def _followed(self, member: Member, theta: Array) -> Array:
        """The run's theta, to first order, once the shared unknowns have these values."""
        move = (theta - member.estimate.theta) * self.is_shared
        if hasattr(member, "R") and move.any() and (own := self._own(member)).any():
            move[own] = unknowns.solution(member.R[:, :-1][:, own], -member.R[:, :-1] @ move)
        return np.where(self.is_shared, theta, np.clip(member.estimate.theta + move, *member.bounds))

    def at(self, place: Place, theta: Array) -> Place | None:
        members = self.map(fitted_at, place.members, [self._followed(member, theta) for member in place.members])
        return None if None in members else place._replace(members=members, theta=theta)

    def prospect(self, place: Place, run: int) -> unknowns.Prospect:
        """Of one run's theta, from members that need not be at their optima."""
        member = place.members[run]
        move = _JointStep(self, place, False).move * self.is_shared
        own = self._own(member)
        move[own] = unknowns.solution(member.R[:, :-1][:, own], -member.R @ np.append(move, 1))
        return unknowns.Prospect(np.clip(member.estimate.theta + move, *member.bounds), self.widths(place, run))

    def widths(self, place: Place, run: int) -> Array:
        """Of one run's theta at unit variance. Only those of numbers that the data determine are finite."""
        roots, is_lost, _ = self.roots(place)
        return np.where(self.specs.is_number & ~is_lost[run], row_norms(roots[run]), np.inf)

    def freedom(self, place: Place) -> float:
        """The degrees of freedom that the fit spends."""
        R = self.reduced(place)[:, :-1]
        priors = np.vstack([self.priors(place.theta)[:, :-1], place.penalty])
        root = unknowns.covariance_root(np.pad(R, ((0, 0), (0, 1))), place.penalty)[0]
        shared = root.shape[1] - np.sum((priors @ root) ** 2)
        own = sum(one.freedom + span(one.R[:, :-1][:, ~self.is_shared]).shape[1] for one in place.members)
        return float(shared + own)

    def solved(self, place: Place, limit: int = STEPS, retunes: bool = True) -> tuple[Place, Outcome]:
        """From runs that are fitted at its theta. The first steps may choose how smooth the UnknownFields are."""
        steps = iter(range(limit))
        place, outcome = damped_newton(lambda at: _JointStep(self, at, retunes and next(steps) < 2), place, limit)
        report.current().steps += outcome.steps
        return place, outcome

    def roots(self, place: Place) -> tuple[list[Array], Array, list[Array]]:
        """For each run, C with C C' the covariance of its theta at unit variance. Its first columns, as many as there
        are unknowns, are the same random numbers in every run. And which unknowns each run leaves undetermined, and
        along which directions."""
        size = self.specs.size
        whole = self.reduced(place, heeds_bounds=False)
        shared, lost = unknowns.covariance_root(whole, place.penalty)
        shared = np.pad(shared, ((0, 0), (0, size - shared.shape[1])))
        roots, is_lost, nulls = [], [], []
        for member, gain in zip(place.members, self.gains):
            R = member.R / gain
            own, missing = _root_within(R, ~self.is_shared)
            common = shared - own @ (R[:, :-1] @ own).T @ R[:, :-1] @ shared
            roots.append(np.hstack([common, own]))
            if lost.diagonal()[self.is_shared].any():  # its own may follow those
                missing = unknowns.covariance_root(np.vstack([whole, R]), place.penalty)[1]
            is_lost.append(np.where(self.is_shared, lost.diagonal(), missing.diagonal()))
            nulls.append(
                unknowns.null_directions(np.vstack([whole, R]), place.penalty) if is_lost[-1].any() else shared[:, :0]
            )
        return roots, np.array(is_lost, bool).reshape(len(roots), size), nulls


class Pooled(NamedTuple):
    """The finished fits of all the runs, from which they can be fitted again."""

    posteriors: Sequence[FullPosterior]
    specs: Unknowns
    is_shared: Array

    def joint(self) -> Joint:
        variances = np.array([one.variance for one in self.posteriors])
        variance = 1 / np.sum(1 / variances)
        n = sum(one.objective.n for one in self.posteriors)
        joint = Joint(self.specs, self.is_shared, np.sqrt(variances / variance), n)
        joint.row_noise = joint.prior_noise = math.sqrt(variance)
        return joint

    def place(self, starts: Sequence[tuple[Objective, Estimate]]) -> Place:
        """With these objectives, to which the runs are not yet fitted."""
        members = [
            Stepped(objective, self.is_shared, Settings()).changed(hyper=one.hyper, estimate=estimate)
            for one, (objective, estimate) in zip(self.posteriors, starts)
        ]
        return Place(members, self.posteriors[0].estimate.theta, np.empty((0, self.specs.size)))
