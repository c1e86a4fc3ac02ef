"""Choosing xi, nu and the order of smoothness by marginal likelihood."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pilr.inference.fullspace.scalar_search import descend, minimize
from pilr.inference.objective import Hyperparameters, Linearization
from pilr.linalg.problem import SAME_RATIO

#: Noise under this share of the data's size is rounding. It is a floor, which keeps the deviance finite on clean data.
LEAST_NOISE = 1e-14
#: The scan for xi goes on until it is this much worse than its best, plus half the number of observations.
PATIENCE = 50
#: Once an order is this much worse than the best, a higher one would only be worse still, and slower.
HOPELESS = 30


class Candidates(NamedTuple):
    """The values that the user gave. None is "auto"."""

    xi: Sequence[float] | None
    nu: Sequence[float] | None
    orders: Sequence[int]

    @property
    def is_fixed(self) -> bool:
        return all(values is not None and len(values) == 1 for values in self)

    @property
    def allows_modes(self) -> bool:
        """A tuned norm hides the rough part of the free values from the data, so a few modes of those may do."""
        is_alike = self.is_exact or all(0 < nu < math.inf for nu in self.nu or ())
        return self.xi is None and min(self.orders) >= 2 and is_alike

    @property
    def is_exact(self) -> bool:
        """Whether nu is infinite, at least at first."""
        return self.nu in (None, [math.inf])

    def product(self) -> list[Hyperparameters]:
        """Sorted so that neighbours share work. An "auto" nu is infinite."""
        nus = self.nu or (math.inf,)
        every = [Hyperparameters(xi, nu, order) for order in self.orders for xi in self.xi or () for nu in nus]
        return sorted(every, key=lambda hyper: (hyper.order, hyper.ratio))


class Scored(NamedTuple):
    deviance: float  # -2 log likelihood, up to a constant
    noise: float
    hyper: Hyperparameters


class Likelihood(NamedTuple):
    """At one order and one ratio nu / xi."""

    at: Callable[[float], Scored]  # of xi
    top: Callable[[], float]  # the xi above which the data are ignored


def best_of(scored: Sequence[Scored]) -> Scored:
    return min(scored, key=lambda one: one.deviance)


class Tuner:
    """Scores one linearisation."""

    def __init__(self, problem: Linearization, tick: Callable[[], object]) -> None:
        self.problem = problem
        self.tick = tick
        # The cap keeps the prior's variance at least the noise's, so that the bands never collapse.
        self.cap = 1 / problem.objective.n
        self.floor = (LEAST_NOISE * problem.objective.size) ** 2

    def _misfit(self, energy: float) -> float:
        """Its part of the deviance, under the likeliest noise or the known one."""
        objective = self.problem.objective
        if objective.is_known:
            return energy / objective.known.max() ** 2
        return objective.n * math.log((energy + self.floor) / self.floor)

    def likelihood(self, order: int, ratio: float) -> Likelihood:
        problem = self.problem
        curve = problem.solver(order).curve(ratio, problem.data.y, problem.b)
        self.tick()

        def at(xi: float) -> Scored:
            energy, log_ratio = curve.score(xi)
            hyper = Hyperparameters(xi, ratio * xi, order, problem.term_weights)
            return Scored(self._misfit(energy) + log_ratio, math.sqrt(energy), hyper)

        return Likelihood(at, curve.top)

    def _search(self, likelihood: Likelihood, start: float | None = None) -> Scored:
        seen: dict[float, Scored] = {}

        def deviance(xi: float) -> float:
            return seen.setdefault(xi, likelihood.at(xi)).deviance

        if start is None:
            return seen[minimize(deviance, likelihood.top() or 1.0, self.cap, PATIENCE + self.problem.objective.n / 2)]
        return seen[descend(deviance, min(start, self.cap), self.cap)]

    def best_at_ratio(self, order: int, ratio: float) -> Scored:
        return self._search(self.likelihood(order, ratio))

    def _best_xi(self, order: int, nu: float, near: Hyperparameters | None) -> Scored:
        if nu in (0, math.inf):
            return self.best_at_ratio(order, nu)
        at_this_nu = Likelihood(
            lambda xi: self.likelihood(order, nu / xi).at(xi), lambda: self.likelihood(order, 0).top()
        )
        best = self._search(at_this_nu, near.xi if near and (near.order, near.nu) == (order, nu) else None)
        return best._replace(hyper=best.hyper._replace(nu=nu))

    def _each(self, listed: Sequence[Hyperparameters]) -> list[Scored]:
        """xi = 0 is an improper prior, under which no data are likely."""
        scored = []
        last = None
        for hyper in listed:
            if hyper.xi == 0:
                scored.append(Scored(math.inf, 0.0, hyper))
                continue
            if not last or hyper.order != last.order or not math.isclose(hyper.ratio, last.ratio, rel_tol=SAME_RATIO):
                last = hyper
                likelihood = self.likelihood(hyper.order, hyper.ratio)
            scored.append(likelihood.at(hyper.xi)._replace(hyper=hyper))
        return scored

    def tune(self, candidates: Candidates, near: Hyperparameters | None = None) -> Scored:
        """The best candidate, with an "auto" nu taken as infinite. At a finite nu each xi takes a new prior, so the
        search starts `near` an earlier choice."""
        if candidates.xi is not None:
            return best_of(self._each(candidates.product()))
        found: list[Scored] = []
        for order in sorted(candidates.orders):
            found.append(best_of([self._best_xi(order, nu, near) for nu in candidates.nu or (math.inf,)]))
            if found[-1] is best_of(found) and self.problem.solver(order).has_cheap_scores(found[-1].hyper.ratio):
                self.problem.favourite = order
            if found[-1].deviance > best_of(found).deviance + HOPELESS:
                break
        return best_of(found)
