"""Choosing xi, nu and the order of smoothness by marginal likelihood."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize

from pilr.bases import Basis, Grid
from pilr.regression.linear import Choice, Linear
from pilr.regression.scaling import block_weights

#: nu is relaxed only if the estimated noise falls to this share, and twice the log-likelihood gains this much.
NOISE_DROP, GAIN = 0.8, 6.0
#: The search for it goes on to the higher orders if the noise falls to this share at the lowest.
PROMISING_DROP = 0.9
#: Past this many observations, a sample of that many may guide the search for xi.
MANY, SAMPLE = 2500, 1000


class Request(NamedTuple):
    """The candidates that the user gave. None is "auto"."""

    xi: Sequence[float] | None
    nu: Sequence[float] | None
    orders: Sequence[int]

    @property
    def is_fixed(self) -> bool:
        return all(values is not None and len(values) == 1 for values in self)

    def product(self) -> list[Choice]:
        """Sorted so that neighbours share work."""
        choices = [
            Choice(xi, nu, order) for order in self.orders for xi in self.xi or () for nu in self.nu or (math.inf,)
        ]
        return sorted(choices, key=lambda choice: (choice.order, choice.ratio))


class Scored(NamedTuple):
    deviance: float  # -2 log likelihood, up to a constant
    noise: float
    choice: Choice


def highest_order(basis: Basis) -> int:
    """A difference of order s over N steps carries N^s rounding errors, which must stay below the function itself."""
    axes = basis.axis.values() if isinstance(basis, Grid) else ()
    finest = max(((a.stop - a.start) / (a.spacing or np.diff(a.ends).min()) for a in axes), default=2)
    return max(int(16.2 / math.log10(max(finest, 2))), 2)


def minimize(objective: Callable[[float], float], top: float, cap: float, patience: float) -> float:
    """The best x up to `cap`: a scan downwards on a logarithmic scale, then Brent's method.

    The likelihood may have several peaks, so the scan goes on until it is `patience` worse than its best.
    """
    step, logs, values = math.log(30), [math.log(min(cap, 100 * top))], []
    while True:
        values.append(objective(math.exp(logs[-1])))
        depth = (math.log(top) - logs[-1]) / math.log(10)
        stalled = len(values) > 1 and values[-1] > values[-2] - 0.01
        if depth > 31 or values[-1] > min(values) + patience or (stalled and depth > 11):
            break
        logs.append(logs[-1] - step)
    best = int(np.argmin(values))
    bounds = (logs[min(best + 1, len(logs) - 1)], logs[max(best - 1, 0)])
    found = scipy.optimize.minimize_scalar(
        lambda x: objective(math.exp(x)), bounds=bounds, method="bounded", options={"xatol": 0.1}
    )
    return math.exp(found.x if found.fun < values[best] else logs[best])


def descend(objective: Callable[[float], float], start: float, cap: float) -> float:
    """The best x up to `cap` that is downhill from `start`, from as few values as will bracket it."""
    values: dict[float, float] = {}

    def at(k: float) -> float:
        if k not in values:
            values[k] = objective(start * 4**k) if start * 4**k <= cap else math.inf
        return values[k]

    k, direction = 0, -1 if at(-1) < at(0) else 1
    while abs(k) < 40 and at(k + direction) < at(k) - 0.01:
        k += direction
    # Near its least the deviance is a x - p log x + c, which three values fix.
    if 0 < (a := (at(k - 1) - 2 * at(k) + at(k + 1)) / 2.25) < math.inf:
        p = (at(k - 1) - at(k) + 0.75 * a) / math.log(4)
        at(k + math.log(min(max(p / a, 0.25), 4), 4))
    return start * 4 ** min(values, key=at)


class Tuner:
    def __init__(self, problem: Linear, tick: Callable[[], object] = lambda: None, n: int | None = None) -> None:
        self.problem, self.n, self.tick = problem, n or problem.frame.observations.n, tick
        # The cap keeps the prior's variance at least the noise's, so that the bands never collapse.
        self.cap = 1 / problem.frame.observations.n
        self.floor = (1e-14 * problem.frame.size) ** 2

    def scorer(self, order: int, ratio: float) -> tuple[Callable[[float], Scored], float]:
        """The score as a function of xi at this ratio, and the xi above which the data are ignored."""
        problem = self.problem
        curve = problem.solver(order).curve(ratio, problem.frame.y, problem.b)
        self.tick()

        def score(xi: float) -> Scored:
            energy, log_ratio = curve.score(xi)
            choice = Choice(xi, ratio * xi, order, problem.penalty.weights)
            return Scored(self.n * math.log((energy + self.floor) / self.floor) + log_ratio, math.sqrt(energy), choice)

        return score, curve.top

    def search(self, score: Callable[[float], Scored], top: float, start: float | None = None) -> Scored:
        seen: dict[float, Scored] = {}

        def deviance(xi: float) -> float:
            return seen.setdefault(xi, score(xi)).deviance

        if start is None:
            return seen[minimize(deviance, top or 1.0, self.cap, 50 + self.n / 2)]
        return seen[descend(deviance, min(start, self.cap), self.cap)]

    def best_at_ratio(self, order: int, ratio: float) -> Scored:
        """Where each score takes a large factorisation, the scan over xi is made on a sample of the data."""
        problem, start = self.problem, None
        if len(problem.frame.y) > MANY and not problem.solver(order).has_cheap_scores(ratio):
            sample = Linear(
                problem.frame.thinned(SAMPLE), problem.system, problem.route, problem.w, problem.penalty.weights
            )
            start = Tuner(sample, self.tick, SAMPLE).best_at_ratio(order, ratio).choice.xi
        return self.search(*self.scorer(order, ratio), start)

    def best_xi(self, order: int, nu: float) -> Scored:
        if nu in (0, math.inf):
            return self.best_at_ratio(order, nu)
        best = self.search(lambda xi: self.scorer(order, nu / xi)[0](xi), self.scorer(order, 0.0)[1])
        return best._replace(choice=best.choice._replace(nu=nu))

    def candidates(self, choices: Sequence[Choice]) -> list[Scored]:
        """xi = 0 is an improper prior, under which no data are likely."""
        scored, current = [], (-1, math.nan)
        for choice in choices:
            if choice.xi == 0:
                scored.append(Scored(math.inf, 0.0, choice))
                continue
            if choice.order != current[0] or not math.isclose(choice.ratio, current[1], rel_tol=1e-14):
                current, (score, _) = (choice.order, choice.ratio), self.scorer(choice.order, choice.ratio)
            scored.append(score(choice.xi)._replace(choice=choice))
        return scored

    def tune(self, request: Request) -> Scored:
        """The best candidate, with an "auto" nu taken as infinite."""
        if request.xi is not None:
            return _best(self.candidates(request.product()))
        found: list[Scored] = []
        for order in sorted(request.orders):
            found.append(_best([self.best_xi(order, nu) for nu in request.nu or (math.inf,)]))
            if found[-1].deviance > _best(found).deviance + 30:  # a higher order would only be worse, and slower
                break
        return _best(found)


def _best(scored: Sequence[Scored]) -> Scored:
    return min(scored, key=lambda one: one.deviance)


def relax(problem: Linear, request: Request, exact: Choice, w: np.ndarray, tick: Callable[[], object]) -> Choice | None:
    """A finite nu, if the residuals of the exact fit w clearly contradict the equation.

    Likelihood alone would drop a true equation that the data do not test, so the noise must fall too.
    """
    frame = problem.frame
    if (
        exact.xi == 0
        or not problem.system.size
        or np.linalg.norm(frame.design @ frame.to_v(w) - frame.y) < 1e-8 * frame.size
    ):
        return None
    if not frame.observations.has_structure(w):
        return None
    before = Tuner(problem, tick).scorer(exact.order, math.inf)[0](exact.xi)
    weights, unit = block_weights(problem.system, frame, problem.w)
    tuner = Tuner(problem.weighted(weights), tick)

    def at(order: int, power: float) -> Scored:
        if request.xi is None:
            return tuner.best_at_ratio(order, unit * 10**power)
        return tuner.scorer(order, unit * 10 ** (power - 4) / exact.xi)[0](exact.xi)

    def wins(one: Scored) -> bool:
        return one.noise <= NOISE_DROP * before.noise and one.deviance <= before.deviance - GAIN

    coarse: dict[tuple[int, int], Scored] = {}
    for order in sorted(request.orders):
        scan: list[Scored] = []
        for power in range(2 * order - 3, 2 * order + 8, 2):
            scan.append(coarse.setdefault((order, power), at(order, power)))
            if wins(_best(scan)) and scan[-1].deviance > _best(scan).deviance + GAIN:  # past the peak
                break
        # The other orders are tried only if this one shows promise, beside the exact fit or its own stiffest.
        bar = max(before.deviance, scan[-1].deviance - GAIN / 2)
        if not any(one.noise <= PROMISING_DROP * before.noise and one.deviance <= bar for one in coarse.values()):
            return None
    (order, power), best = min(coarse.items(), key=lambda item: item[1].deviance)
    best = _best([best, at(order, power - 0.7), at(order, power + 0.7)])
    return best.choice if wins(best) else None
