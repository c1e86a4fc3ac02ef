"""Priors, likelihoods and fits, each from the cheapest route that can vouch for it."""

from collections.abc import Sequence

import numpy as np

from pilr._types import TINY, Array, Matrix
from pilr.errors import InconsistentError
from pilr.linalg.contract import Curve, Factor, Prior, Resolution, Score
from pilr.linalg.matrices import apply, row_norms
from pilr.linalg.penalty import Penalty
from pilr.linalg.problem import LeastSquares
from pilr.linalg.route import Itinerary, Need, Route, Stranded, Task, Walk, plan, priors
from pilr.linalg.routes import ROUTES

#: The values of `solver`. "reduced" routes come first wherever they suit, so that value is the same as "auto".
FAMILIES = ("auto", "dense", "frontal", "reduced")
#: A row counts as met when it misses by no more than this share of its terms, which is half the digits.
CONSISTENT = 1e-8


class RoutedPrior(Prior):
    def __init__(self, walk: Walk[Prior]) -> None:
        self._walk = walk

    def freedom(self) -> int:
        return self._walk.ask(Task.PRIOR, lambda prior: prior.freedom())[0]

    def mean(self, b: Array) -> Array:
        return self._walk.ask(Task.PRIOR, lambda prior: prior.mean(b))[0]

    def inverse(self, vectors: Array) -> Array:
        return self._walk.ask(Task.PRIOR, lambda prior: prior.inverse(vectors))[0]


class RoutedCurve(Curve):
    def __init__(self, walk: Walk[Curve]) -> None:
        self._walk = walk

    def score(self, xi: float) -> Score:
        return self._walk.ask(Task.SCORES, lambda curve: curve.score(xi))[0]

    def top(self) -> float:
        return self._walk.ask(Task.SCORES, lambda curve: curve.top())[0]


class RoutedFactor(Factor):
    def __init__(self, walk: Walk[Factor]) -> None:
        self._walk = walk
        self.design = walk.problem.design

    def traced_solve(self, y: Array, b: Array | None) -> tuple[Array, Itinerary]:
        """What `solve` gives, and the route that gave it."""
        return self._walk.ask(Task.FIT, lambda factor: factor.solve(y, b))

    def solve(self, y: Array, b: Array | None) -> Array:
        return self.traced_solve(y, b)[0]

    def shift(self, b: Array, slack: float = 0.0) -> Array:
        return self._walk.ask(Task.FIT, lambda factor: factor.shift(b, slack))[0]

    def resolution(self, w: Array, residuals: Array) -> Resolution:
        return self._walk.ask(Task.FIT, lambda factor: factor.resolution(w, residuals))[0]

    def trace(self) -> float:
        return self._walk.ask(Task.FIT, lambda factor: factor.trace())[0]

    def variances(self, rows: Matrix) -> Array:
        return self._walk.ask(Task.SPREAD, lambda factor: factor.variances(rows))[0]

    def covariance(self, rows: Matrix, others: Matrix) -> Array:
        return self._walk.ask(Task.SPREAD, lambda factor: factor.covariance(rows, others))[0]

    def draws(self, count: int, seed: Sequence[int]) -> Array:
        return self._walk.ask(Task.SPREAD, lambda factor: factor.draws(count, seed))[0]

    def logdet(self) -> float:
        return self._walk.ask(Task.SPREAD, lambda factor: factor.logdet())[0]


class Solver:
    """The questions that the layers above put to a `LeastSquares`, whose arguments it takes. Nothing is factored
    until it is asked for. Candidates should come sorted by nu / xi, since only the latest prior is kept."""

    def __init__(
        self,
        design: Matrix | None,
        penalty: Penalty,
        family: str = "auto",
        uses: float = 1,
        routes: Sequence[Route] = ROUTES,
    ) -> None:
        self.problem = LeastSquares(design, penalty, family, uses)
        self.routes = routes

    def prior(self, ratio: float) -> Prior:
        """M at this ratio nu / xi."""
        return RoutedPrior(priors(self.routes, self.problem, ratio))

    def curve(self, ratio: float, y: Array, b: Array | None) -> Curve:
        """The scores of one vector y as a function of xi."""
        problem = self.problem
        misfit = y if b is None else y - problem.design @ self.prior(ratio).mean(b[None])[0]
        return RoutedCurve(Walk(self.routes, problem, 1.0, ratio, lambda route: route.curve(problem, ratio, misfit)))

    def factor(self, xi: float, nu: float) -> RoutedFactor:
        """H at these weights."""
        problem = self.problem
        need = Need(Task.FIT, xi, nu)
        return RoutedFactor(Walk(self.routes, problem, xi, nu, lambda route: route.factor(problem, need)))

    def may_cut(self, ratio: float) -> bool:
        """Whether the cheapest route at this ratio heeds the penalty's `modes`."""
        routes, _ = plan(self.routes, self.problem, Need(Task.SCORES, 1.0, ratio))
        return bool(routes) and routes[0].may_cut

    def has_cheap_scores(self, ratio: float) -> bool:
        """Whether one SVD serves every xi, so that a score takes no factorisation."""
        walk = priors([route for route in self.routes if route.form == "basis"], self.problem, ratio)
        try:
            return walk.ask(Task.SCORES, lambda _: True)[0]
        except Stranded:
            return False


def require_consistent(D: Matrix, w: Array, b: Array, magnitude: Matrix | None = None) -> None:
    """Raise unless Dw = b, beside the size of each row's terms."""
    sizes = np.outer(np.abs(w).max(axis=1), row_norms(D if magnitude is None else magnitude)) + np.abs(b)
    errors = np.abs(apply(D, w) - b) / np.maximum(sizes, TINY)
    if errors.max(initial=0) > CONSISTENT:
        row = int(errors.max(axis=0).argmax())
        raise InconsistentError(
            f"no coefficients satisfy all the constraints: at best row {row} misses by {errors.max():.1e} of its size. "
            "Check that the conditions agree with each other and with the source, enlarge the basis, or give "
            "a finite nu"
        )
