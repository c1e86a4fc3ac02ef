"""When "auto" gives up an exact equation for a finite nu."""

from collections.abc import Callable

from pilr import report
from pilr.inference.data.units import term_weights
from pilr.inference.defects import GAIN, NOISE_DROP, PROMISING_DROP
from pilr.inference.fullspace.tuning import Candidates, Scored, Tuner, best_of
from pilr.inference.objective import Linearization

#: The powers of ten that are tried for nu / xi, beyond twice the order: from an equation that the norm outweighs to one
#: that is nearly exact. The best is then tried this far to each side.
POWERS = range(-3, 8, 2)
REFINEMENT = 0.7
#: Beside a given xi, those powers stand for nu itself, lowered by this many.
GIVEN_XI = 4
#: Where it cannot be swept, the search takes some thirty sparse factors. After an exact fit that could, it is then made
#: only up to these numbers of values, with one space axis or more. Over so many readings take that many times the
#: factors.
MOST_VALUES = (200_000, 6000)
MANY, MORE_FACTORS = 2500, 6


def _is_affordable(problem: Linearization) -> bool:
    axes = len(problem.system.basis.axes)
    most = MOST_VALUES[axes > 2] / (MORE_FACTORS if len(problem.data.y) > MANY else 1)
    return axes == 1 or problem.system.width <= most


def _scanned(
    problem: Linearization, candidates: Candidates, before: Scored, tick: Callable[[], object]
) -> Scored | None:
    """A finite nu, if it does clearly better than the exact fit did `before`.

    Likelihood alone would drop a true equation that the data do not test, so the noise must fall too.
    """
    exact = before.hyper
    weights, unit = term_weights(problem.system, problem.objective.units, problem.w)
    tuner = Tuner(problem.weighted(weights), tick)

    def at(order: int, power: float) -> Scored:
        if candidates.xi is None:
            return tuner.best_at_ratio(order, unit * 10**power)
        return tuner.likelihood(order, unit * 10 ** (power - GIVEN_XI) / exact.xi).at(exact.xi)

    def wins(one: Scored) -> bool:
        return one.noise <= NOISE_DROP * before.noise and one.deviance <= before.deviance - GAIN

    coarse: dict[tuple[int, int], Scored] = {}
    for order in sorted(candidates.orders):
        scan: list[Scored] = []
        for power in (2 * order + power for power in POWERS):
            scan.append(coarse.setdefault((order, power), at(order, power)))
            if wins(best_of(scan)) and scan[-1].deviance > best_of(scan).deviance + GAIN:  # past the peak
                break
        # The other orders are tried only if this one shows promise, beside the exact fit or its own stiffest.
        bar = max(before.deviance, scan[-1].deviance - GAIN / 2)
        if not any(one.noise <= PROMISING_DROP * before.noise and one.deviance <= bar for one in coarse.values()):
            return None
    (order, power), best = min(coarse.items(), key=lambda item: item[1].deviance)
    best = best_of([best, at(order, power - REFINEMENT), at(order, power + REFINEMENT)])
    return best if wins(best) else None


class Relaxation:
    """The search for nu, with ever more modes. `before` is the exact fit's score, and `is_truncated` its route."""

    def __init__(self, candidates: Candidates, before: Scored, is_truncated: bool, tick: Callable[[], object]) -> None:
        self.scanned = lambda problem: _scanned(problem, candidates, before, tick)
        self.is_truncated = is_truncated
        self.tick = tick
        self.best: Scored | None = None
        #: Whether the first modes were searched in vain, and whether more have left the choice as it was.
        self.is_vain = self.is_steady = False

    def with_modes(self, problem: Linearization, _: object) -> Scored | None:
        """None gives up, which it also does if the modes are far too few and a sparse factor can take over."""
        if (last := self.best) is None:
            self.best = self.scanned(problem)
            self.is_vain = self.best is None
            return self.best
        tuner = Tuner(problem.weighted(last.hyper.term_weights), self.tick)
        self.best = tuner.best_at_ratio(last.hyper.order, last.hyper.ratio)
        self.is_steady = self.best.deviance > last.deviance - GAIN
        if not self.is_steady:
            self.best = None if _is_affordable(problem) else self.scanned(problem) or self.best
        return self.best

    def with_all(self, problem: Linearization) -> Scored | None:
        if self.is_steady or (self.best and not _is_affordable(problem)):
            return self.best
        if self.is_truncated and not _is_affordable(problem):
            report.note("a finite nu was not tried with all the modes, since that is slow on so large a grid")
            return None
        return self.scanned(problem)
