"""The damped Newton loop. A problem supplies its steps; this decides how far to go, and says how the search ended."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Place = TypeVar("Place")

#: Each refused length is cut to this share, so that TRIES of them reach a four-thousandth of the step.
SHRINK = 0.4
TRIES = 10


class Status(enum.Enum):
    """How a search ended, each with its sentence."""

    CONVERGED = "converged in {steps}"
    STALLED = "did not converge: it stalled after {steps}, where no part of the next step helps"
    IDLE = "did not converge: it stopped after {steps}, since the last of them made the fit no likelier"
    OUT_OF_STEPS = "did not converge in {steps}"
    UNSTEADY = "did not converge: the weights of its readings still changed after {steps}"
    NOT_FINITE = "reached a point where the equation or its slope is not finite, after {steps}"


class Outcome(NamedTuple):
    status: Status
    steps: int

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def sentence(self) -> str:
        """What happened, to follow a subject such as "the fit"."""
        return self.status.value.format(steps=f"{self.steps} step{'s' * (self.steps != 1)}")


class Step(ABC, Generic[Place]):
    """The linear model at one place, and the full step that it proposes."""

    start: Place
    #: What the search lowers, at `start`; and by how much the full step would lower it if the model were exact.
    merit: float
    predicted_reduction: float
    #: The share of that reduction that a step must keep (Armijo's rule).
    demand: float
    #: How many lengths are worth a try. It is fewer than TRIES where that reduction is lost in rounding.
    tries = TRIES

    @abstractmethod
    def trial(self, length: float) -> tuple[Place, float]:
        """The place that this share of the step leads to, and its merit, which is infinite if it is not allowed."""

    @abstractmethod
    def is_last(self, length: float) -> bool:
        """Whether the search has converged, now that this share of the step was taken. It is 0 if none would do."""


def damped_newton(propose: Callable[[Place], Step[Place] | None], place: Place, limit: int) -> tuple[Place, Outcome]:
    """Takes up to `limit` steps from `place`, each shortened until it lowers the merit enough.

    `propose` gives the step from a place, or None if the model is not finite there. Returns the last place, and the
    outcome.
    """
    for done in range(limit):
        step = None  # the last one may hold a large factor, which must go before the next is made
        if (step := propose(place)) is None:
            return place, Outcome(Status.NOT_FINITE, done)
        place = step.start
        taken = 0.0
        for length in SHRINK ** np.arange(step.tries):
            with np.errstate(all="ignore"):
                trial, merit = step.trial(length)
            if merit <= step.merit - step.demand * length * step.predicted_reduction:
                place = trial
                taken = length
                break
        if step.is_last(taken):
            return place, Outcome(Status.CONVERGED, done + 1)
        if not taken:
            return place, Outcome(Status.STALLED, done + 1)
    return place, Outcome(Status.OUT_OF_STEPS, limit)
