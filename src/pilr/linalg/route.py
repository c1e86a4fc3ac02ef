"""What a route is, and the one function that walks a table of them."""

import enum
import itertools
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from pilr import report
from pilr._types import Array
from pilr.errors import AccuracyWarning
from pilr.linalg.contract import Answer, Curve, Doubtful, Factor, Prior, Unsuitable, remembered
from pilr.linalg.problem import LeastSquares

Built = TypeVar("Built")


class Task(enum.StrEnum):
    """The kinds of question, each with the words for it."""

    PRIOR = "prior"
    SCORES = "likelihoods"
    FIT = "fit"
    SPREAD = "variances"


class Need(NamedTuple):
    """A kind of question, at these weights. Priors and scores depend on the ratio alone, and have xi = 1."""

    task: Task
    xi: float
    nu: float

    @property
    def ratio(self) -> float:
        return self.nu / self.xi if self.xi else math.inf if self.nu else 0.0

    @property
    def has_prior(self) -> bool:
        """Whether the ratio describes the penalty. It does not at xi = 0, unless nu is 0 or infinite too."""
        return self.xi > 0 or self.nu in (0, math.inf)


class Route(ABC):
    """One way to solve. It holds no state, and knows no other route. Whatever it builds may raise Unsuitable."""

    #: Its own name, as the report shows it.
    name: str
    #: What `solver_` says of it: "dense", "frontal" or "reduced".
    family: str
    #: Routes of one form lose accuracy in the same way, so some refusals hold for them all.
    form: str
    tasks = frozenset(Task)
    #: Whether it heeds the penalty's `modes`.
    may_cut = False

    #: Whether high differences over many steps keep their digits.
    keeps_differences = False

    @property
    def meets_rows(self) -> bool:
        """Whether it takes only constraints that can be met, so that nobody need assemble them to check."""
        return self.family == "reduced"

    @abstractmethod
    def suits(self, problem: LeastSquares, need: Need) -> float | str:
        """The rough cost in seconds, or the reason why not. It reads the structure, and factors nothing."""

    def prior(self, problem: LeastSquares, ratio: float) -> Prior:
        """For Task.PRIOR."""
        raise NotImplementedError

    def curve(self, problem: LeastSquares, ratio: float, misfit: Array) -> Curve:
        """For Task.SCORES. `misfit` is the data, less the design times the prior's mean."""
        raise NotImplementedError

    def factor(self, problem: LeastSquares, need: Need) -> Factor:
        """For Task.FIT and Task.SPREAD."""
        raise NotImplementedError

    def kept_prior(self, problem: LeastSquares, ratio: float) -> Any:
        """`prior`, made once for as long as the ratio stays."""
        return remembered(problem.priors(ratio), self.name, lambda: self.prior(problem, ratio))


class Itinerary(NamedTuple):
    """The route that answered, in a `table` of which some were `unsuited`, and after others that were `tried`."""

    route: Route
    table: Sequence[Route]
    unsuited: dict[str, str]
    tried: dict[str, str]

    @property
    def passed_over(self) -> dict[str, str]:
        """The reasons of the routes that stand before it in the table, or were tried first."""
        ahead = itertools.takewhile(lambda route: route is not self.route, self.table)
        return {route.name: self.unsuited[route.name] for route in ahead if route.name in self.unsuited} | self.tried


class Stranded(ValueError):
    """No route could answer."""


def plan(routes: Sequence[Route], problem: LeastSquares, need: Need) -> tuple[list[Route], dict[str, str]]:
    """The routes that suit, cheapest first, and the reasons of the others. Ties keep the order of the table."""
    costs: dict[Route, float] = {}
    reasons: dict[str, str] = {}
    for route in routes:
        if need.task not in route.tasks:
            continue
        if problem.family in ("dense", "frontal") and route.family != problem.family:
            reasons[route.name] = f"solver={problem.family!r} was asked for"
        elif isinstance(verdict := route.suits(problem, need), str):
            reasons[route.name] = verdict
        else:
            costs[route] = verdict
    return sorted(costs, key=costs.__getitem__), reasons


class Walk(Generic[Built]):
    """Questions to what the routes `build` at one (xi, nu). Threads may share one.

    What is built is kept, but each question starts again from the cheapest route. So who answers it depends on the
    problem and the question, and never on what was asked before.
    """

    def __init__(
        self, routes: Sequence[Route], problem: LeastSquares, xi: float, nu: float, build: Callable[[Route], Built]
    ) -> None:
        self.routes = routes
        self.problem = problem
        self.weights = (xi, nu)
        self._plans: dict[Task, tuple[list[Route], dict[str, str]]] = {}
        self._build = build
        self._built: dict[str, Built] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a forked child must not wait for its parent's threads

    def _made_by(self, route: Route) -> Built:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            return remembered(self._built, route.name, lambda: self._build(route))

    def ask(self, task: Task, question: Callable[[Built], Answer]) -> tuple[Answer, Itinerary]:
        """The first answer that a route vouches for; or else the first doubtful one, with a warning."""
        if task not in self._plans:
            self._plans[task] = plan(self.routes, self.problem, Need(task, *self.weights))
        routes, unsuited = self._plans[task]
        reasons: dict[str, str] = {}
        barred: dict[str | None, str] = {}  # by form
        doubtful = None
        with self.problem.threads():
            for route in routes:
                if route.form in barred:
                    reasons[route.name] = barred[route.form]
                    continue
                try:
                    answer = question(self._made_by(route))
                except Unsuitable as refusal:
                    if doubtful is None and isinstance(refusal, Doubtful):
                        doubtful = (refusal.answer, Itinerary(route, self.routes, unsuited, dict(reasons)))
                    reasons[route.name] = barred[refusal.form] = refusal.reason
                    continue
                report.used(route.name)
                return answer, Itinerary(route, self.routes, unsuited, reasons)
        if doubtful is None:
            tried = "; ".join(f"{name}: {reason}" for name, reason in (reasons or unsuited).items())
            raise Stranded(f"no route gives the {task.value} ({tried}). Check the problem's scaling, or raise xi")
        report.used(doubtful[1].route.name)
        report.warn(
            "xi is lost in rounding where the data leave the fit undetermined, so the result may be inaccurate. "
            "Raise xi, or give xi=0 for the fit of least norm",
            AccuracyWarning,
        )
        return doubtful


def priors(routes: Sequence[Route], problem: LeastSquares, ratio: float) -> Walk[Any]:
    """A walk over the routes' priors at this ratio."""
    return Walk(routes, problem, 1.0, ratio, lambda route: route.kept_prior(problem, ratio))
