"""The profile likelihood of a fit in the full space. It is the marginal one if the fit's was."""

import math
from typing import Any

import numpy as np

from pilr._types import TINY
from pilr.discrete.equations import Discretiser
from pilr.inference.deviances import with_deviance
from pilr.inference.fullspace.fitting import MARGINAL_GAIN, STEPS
from pilr.inference.fullspace.gauss_newton import GaussNewton
from pilr.inference.fullspace.joint import Place, Pooled
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.restating import restated
from pilr.inference.uncertainty.profile import Held, Profile

#: Each fit on a profile ends at a gain of this share of one reading's variance.
GAIN = 1e-4


def _cost(objective: Objective, hyper: Hyperparameters, estimate: Estimate, variance: float) -> float:
    """Twice the negative log-likelihood, up to a constant."""
    if not hyper.is_marginal:
        return objective.value(hyper, estimate) / variance
    problem = objective.linearize(estimate, hyper.term_weights)
    score = problem.solver(hyper.order).curve(hyper.ratio, problem.data.y, problem.b).score(hyper.xi)
    return float(score.energy / variance + score.log_ratio)


class FullProfile(Profile):
    posterior: FullPosterior

    def __init__(self, posterior: FullPosterior, name: str) -> None:
        super().__init__(posterior, name)
        self.measurements = [with_deviance(one) for one in posterior.objective.measurements]
        w, theta, penalty = posterior.estimate
        others = Estimate(w, np.delete(theta, self.index), np.delete(penalty, self.index, axis=1))
        self.centre = Held(float(theta[self.index]), 0.0, others)

    def _objective(self, value: float) -> Objective:
        system = self.posterior.objective.system
        # A term whose factor is exactly zero would be dropped, and the rows with it.
        equation = system.statement.equation.with_params(**{self.name: value or math.sqrt(TINY)})
        held = Discretiser(system.statement._replace(equation=equation), system.layout.rules)
        other = held.system(system.has_trimmed_corners)
        other = other if system.kept is None else other.select(system.kept)
        return restated(self.posterior.objective, other, self.measurements)

    def _best(self, value: float, start: Any) -> tuple[float, Any] | None:
        hyper = self.posterior.hyper
        objective = self._objective(value)
        if objective.is_linear:
            v = objective.linearize(None, hyper.term_weights).solve(hyper)[0]
            estimate = start._replace(w=objective.units.to_w(v))
        else:
            gain = MARGINAL_GAIN if hyper.is_marginal else GAIN
            search = GaussNewton(objective, hyper, gain / objective.n, lambda: None)
            search.has_fields = False  # their smoothness stays as it was tuned
            estimate, outcome = search.minimize(start, STEPS)
            if not outcome.converged:
                return None
        variance = self.posterior.variance
        offset = (value - self.unknowns.start[self.index]) * self.unknowns.precisions[self.index]
        priors = (objective.units.row_noise * offset) ** 2 + np.sum((estimate.theta_penalty @ estimate.theta) ** 2)
        return _cost(objective, hyper, estimate, variance) + float(priors) / variance, estimate


def _with_deviances(objective: Objective) -> Objective:
    return restated(objective, objective.system, [*map(with_deviance, objective.measurements)])


class JointProfile(FullProfile):
    """Of an unknown that all the runs share, or that is the `owner`'s own. Its state is a Place."""

    def __init__(self, pooled: Pooled, name: str, owner: int) -> None:
        super().__init__(pooled.posteriors[owner], name)
        self.pooled = pooled
        self.owner = owner
        starts = [(_with_deviances(one.objective), one.estimate) for one in pooled.posteriors]
        self.centre = self.centre._replace(state=pooled.place(starts))

    def _best(self, value: float, start: Place) -> tuple[float, Place] | None:
        joint = self.pooled.joint()
        is_held = np.arange(joint.specs.size) == self.index
        theta = np.where(is_held, value, start.theta)
        members = list(start.members)
        if joint.is_shared[self.index]:
            joint.specs = joint.specs.holding(is_held, value)
        else:
            objective = members[self.owner].objective
            held = objective.changed(system=objective.system.holding(is_held, value))
            members[self.owner] = members[self.owner].changed(objective=held)
        if (place := joint.at(start._replace(members=members), theta)) is None:
            return None
        place, outcome = joint.solved(place, retunes=self._least is None)
        if not all(one.converged for one in [outcome, *(member.outcome for member in place.members)]):
            return None
        priors = np.sum(joint.priors(place.theta)[:, -1] ** 2) + np.sum((place.penalty @ place.theta) ** 2)
        runs = zip(place.members, self.pooled.posteriors)
        cost = sum(_cost(one.objective, one.hyper, one.estimate, fitted.variance) for one, fitted in runs)
        return cost + float(priors) / joint.row_noise**2, place
