"""One run of several, fitted with the unknowns that the runs share held where they are."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from pilr._types import Array
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.fitting import STEPS, TOLERANCE, Fit, Fitter, Settings
from pilr.inference.fullspace.search import PLAUSIBLE, Search
from pilr.inference.fullspace.shooting import Optimum
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.linalg.decompositions import DEPENDENT, span, triangle
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Outcome, Status
from pilr.variety.trajectories import trajectories_of


def _quiet() -> None:
    """Runs are too many to count their factorisations."""


class Member(ABC):
    """Its methods give new members, so that they may run in any process.

    After `at`, moving theta by delta would leave the objective |R @ (delta, 1)|^2 + tilt @ delta, and the fit has
    `freedom` beside its unknowns.
    """

    R: Array
    tilt: Any = 0.0
    freedom: float
    estimate: Estimate
    outcome: Outcome
    hyper: Hyperparameters

    def __init__(
        self, objective: Objective, is_shared: Array, settings: Settings, given: Estimate | None = None
    ) -> None:
        self.given = given
        self.objective = objective
        self.is_shared = is_shared
        self.settings = settings

    def changed(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other.__dict__.update(changes)
        return other

    @property
    def bounds(self) -> Array:
        return self.objective.system.unknowns.bounds

    @property
    def energy(self) -> float:
        return float(self.R[:, -1] @ self.R[:, -1])

    @abstractmethod
    def at(self, theta: Array) -> "Self | None":
        """The fit with the shared entries of theta, from the others and its own last fit; None if it blows up."""

    def weighted(self, objective: Objective) -> Self:
        """Under other weights, before it is fitted to them."""
        return self.changed(objective=objective)


class Shot(Member):
    """A run that is least squares over stepped trajectories."""

    _search: Search | None = None
    best: Optimum | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_search": None}

    def changed(self, **changes: Any) -> Self:
        return super().changed(**{"_search": self._search} | changes)

    def weighted(self, objective: Objective) -> Self:
        return self.changed(objective=objective, _search=None)

    def _new_search(self) -> Search:
        trajectories = trajectories_of(self.objective.system)
        assert trajectories is not None
        limits = (self.settings.max_iter or STEPS, self.settings.tol or TOLERANCE)
        return Search(trajectories, self.objective, self.objective, lambda: None, limits, _quiet)

    def _found(self, search: Search, best: Optimum | None) -> Self | None:
        if best is None:
            return None
        shooting = search.shooting
        count = len(self.is_shared)
        slopes = best.jacobian[:, :count] / (shooting.scales * np.cosh(best.x))[:count]
        columns = shooting.objective.size * np.column_stack([slopes, best.residuals])
        free = span(best.jacobian[:, count:])
        trajectories = search.trajectories
        estimate = Estimate(trajectories.on_stated_basis(best.w), best.parameters[:count], np.empty((0, count)))
        rest = columns - free @ (free.T @ columns)
        rest[:, :-1] *= row_norms(rest.T)[:-1] > DEPENDENT * row_norms(columns.T)[:-1]  # or the free values absorb it
        R = triangle(rest)
        found = {"R": R, "freedom": free.shape[1], "estimate": estimate, "outcome": best.outcome}
        return self.changed(_search=search, best=best, **found)

    def searched(self, theta: Array | None) -> Self | None:
        """The best of several starts, with the shared unknowns held, or with none if theta is None."""
        search = self._new_search()
        if theta is not None:
            search.hold(self.is_shared, theta)
        return self._found(search, search.best() if search.run(reweights=False) else None)

    @property
    def is_implausible(self) -> bool:
        return self.best is None or self.best.misfit > PLAUSIBLE or not self.outcome.converged

    def at(self, theta: Array) -> Self | None:
        search = self._search or self._new_search()
        search.hold(self.is_shared, theta)
        parameters = np.append(theta, (search.start if self.best is None else self.best.parameters)[len(theta) :])
        return self._found(
            search, search.shooting.descend(search.shooting.coordinates(parameters), search.steps, search.tol)
        )


class Stepped(Member):
    """Any run, by Gauss-Newton at its own `hyper`."""

    @classmethod
    def of(cls, member: Member, hyper: Hyperparameters, estimate: Estimate, modes: int | None = None) -> "Stepped":
        made = cls(member.objective.changed(modes=modes), member.is_shared, member.settings)
        return made.changed(hyper=hyper, estimate=estimate)

    @classmethod
    def alone(cls, member: Member, fit: Callable[[Fitter], Fit]) -> "Stepped":
        """From a fit that knows no other run."""
        (fitter := Fitter(member.objective, member.settings, True, _quiet)).starter.given = member.given
        posterior = fit(fitter).posterior
        return cls.of(member, posterior.hyper, posterior.estimate, posterior.objective.modes)

    def weighted(self, objective: Objective) -> Self:
        return self.changed(objective=objective.changed(modes=self.objective.modes))

    def under(self, hyper: Hyperparameters) -> Self:
        """With the R of other hyperparameters, which are not marginal, before it is fitted to them."""
        problem = self.objective.linearize(self.estimate, hyper.term_weights)
        v, factor, _ = problem.solve(hyper)
        return self.changed(hyper=hyper, R=unknowns.reduce(problem, factor, hyper, self.estimate.w, v).R, tilt=0.0)

    def at(self, theta: Array) -> Self | None:
        objective = self.objective.changed(system=self.objective.system.holding(self.is_shared, theta))
        try:
            fit = Fitter(objective, self.settings, True, _quiet).given(
                self.hyper, None, self.estimate._replace(theta=theta)
            )
        except ValueError:
            return None
        posterior = fit.posterior
        estimate = posterior.estimate
        if len(theta):
            R = posterior.reduced.R.copy()
            R[:, -1] += R[:, :-1] @ (estimate.theta - posterior.anchor.theta)
        else:
            R = np.array([[math.sqrt(posterior.misfit + self.hyper.xi * posterior.roughness)]])
        tilt = 0.0 if fit.tilt is None else fit.tilt.slope
        return self.changed(
            R=R,
            tilt=tilt,
            freedom=posterior.factor.trace(),
            estimate=estimate,
            outcome=fit.outcome or Outcome(Status.CONVERGED, 1),
        )
