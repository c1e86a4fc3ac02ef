"""Which start a nonlinear fit takes. Each is made once, and shared by the candidates of a fit."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from pilr import report
from pilr._cached import cached_property
from pilr.inference.data.units import units_of
from pilr.inference.diagnostics.checks import Doubts
from pilr.inference.fullspace.coarse import coarse_problem
from pilr.inference.fullspace.gauss_newton import Estimates
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.starts import continued
from pilr.inference.objective import Objective

#: The smooth curve is tightened on a grid of at most this many nodes, by the number of its axes; or on one with that
#: many for each place that was read, if that is more. It takes some thirty sparse factors.
CURVE_NODES = (4000, 20_000, 2500)
NODES_PER_READING = 4


def _coarsening(objective: Objective) -> float:
    """The factor on the steps of the grid on which a curve is drawn."""
    axes = len(objective.system.basis.axes)
    read = max(measurement.summary.n for measurement in objective.measurements) * (axes < len(CURVE_NODES))
    nodes = max(CURVE_NODES[min(axes, len(CURVE_NODES)) - 1], NODES_PER_READING * read)
    return (objective.system.basis.size / nodes) ** (1 / axes)


def coarsened(objective: Objective) -> Objective:
    """On that grid."""
    return coarse.objective if (coarse := coarse_problem(objective, _coarsening(objective))) else objective


class Trajectory(NamedTuple):
    """A fit in the free values of a problem nearby, on the stated basis."""

    estimates: Estimates
    is_trusted: bool
    doubts: Doubts


class Starter:
    """`is_natural` tells whether the runs are in their natural units. `search` finds their trajectory, if they have
    one. Estimates that another fit has found may be `given`, and then nothing is sought."""

    def __init__(
        self,
        runs: Runs,
        is_natural: bool,
        search: Callable[[], Trajectory | None] = lambda: None,
        tick: Callable[[], object] = lambda: None,
        given: Estimates | None = None,
    ) -> None:
        self.runs, self.is_natural, self.search, self.tick, self.given = runs, is_natural, search, tick, given
        self._curves: dict[float, Estimates] = {}

    @cached_property
    def _natural(self) -> Runs:
        whole = self.runs.whole or self.runs.first
        return (
            self.runs if self.is_natural else self.runs.changed(units=units_of(whole.system, whole.measurements, True))
        )

    @report.stage("start")
    def curve(self, nu: float) -> Estimates:
        """The start from a smooth curve. Values of nu in one decade share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._curves:
            runs, factor = self._natural, _coarsening(self.runs.objectives[self.runs.largest])
            coarse = [found for one in runs.objectives if (found := coarse_problem(one, factor))]
            is_coarse = len(coarse) == len(runs.objectives)
            runs = runs._replace(objectives=[one.objective for one in coarse]) if is_coarse else runs
            estimates, _ = continued(runs, key, self.tick)
            if is_coarse:
                report.current().starts[-1] += f", {coarse[0].words}"
            self._curves[key] = [one.lifted(at) for one, at in zip(coarse, estimates)] if is_coarse else estimates
        return self._curves[key]

    @cached_property
    @report.stage("start")
    def trajectory(self) -> Trajectory | None:
        return None if self.given else self.search()

    def start(self, nu: float = math.inf) -> Estimates:
        """Where Gauss-Newton begins: at the trajectory if that is trusted, and else at a smooth curve."""
        if self.given:
            return self.given
        if nu < math.inf or (found := self.trajectory) is None:
            return self.curve(nu)
        with contextlib.suppress(ValueError):  # the equation is not finite at the curve
            return found.estimates if found.is_trusted else self.curve(nu)
        return found.estimates

    @property
    def doubts(self) -> Doubts:
        """Those of the trajectory, if one was sought and is trusted."""
        found = self.__dict__.get("trajectory")
        return found.doubts if found and found.is_trusted else Doubts()
