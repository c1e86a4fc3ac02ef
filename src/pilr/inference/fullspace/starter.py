"""Which start a nonlinear fit takes. Each is made once, and shared by the candidates of a fit."""

import math
from collections.abc import Callable, Iterator

from pilr import report
from pilr.bases import Grid
from pilr.inference.data.units import units_of
from pilr.inference.fullspace.search import Search, Shot
from pilr.inference.fullspace.starts import approach
from pilr.inference.fullspace.twins import Twin, twin_of
from pilr.inference.objective import Estimate, Objective
from pilr.variety.trajectories import trajectories_of

#: Trajectories in the plane are sought on levels of these many nodes in turn, until one is trusted.
SHOT_NODES = (256, 1100)
#: The smooth curve is tightened on a grid of at most this many nodes, by the number of its axes; or on one with that
#: many for each place that was read, if that is more. It takes some thirty sparse factors.
CURVE_NODES = (4000, 20_000, 2500)
NODES_PER_READING = 4


class Starter:
    """`is_natural` tells whether the objective is in its natural units. `limits` are a search's steps and tolerance."""

    def __init__(
        self, objective: Objective, is_natural: bool, limits: tuple[int, float], tick: Callable[[], object]
    ) -> None:
        self.objective = objective
        self.is_natural = is_natural
        self.limits = limits
        self.tick = tick
        #: An estimate that another fit has found, which no search then needs to.
        self.given: Estimate | None = None
        self._natural = objective if is_natural else None
        self._curves: dict[float, Estimate] = {}
        self._shots: list[Shot | None] = []

    def _in_natural_units(self) -> Objective:
        objective = self.objective
        if self._natural is None:
            self._natural = objective.changed(units=units_of(objective.system, objective.measurements, True))
        return self._natural

    def _curve_factor(self) -> float:
        basis = self.objective.system.basis
        axes = len(basis.axes)
        read = max(measurement.summary.n for measurement in self.objective.measurements) * (axes < len(CURVE_NODES))
        return (basis.size / max(CURVE_NODES[min(axes, len(CURVE_NODES)) - 1], NODES_PER_READING * read)) ** (1 / axes)

    def _lifted(self, twin: Twin | None, estimate: Estimate) -> Estimate:
        if twin is None:
            return estimate
        report.current().starts[-1] += f", {twin.words}"
        return twin.lifted(estimate)

    @report.stage("start")
    def curve(self, nu: float) -> Estimate:
        """The start from a smooth curve. Values of nu in one decade share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._curves:
            natural = self._in_natural_units()
            twin = twin_of(natural, self._curve_factor())
            tries_held = bool(natural.system.unknowns.size) and self._shots == [None]
            estimate = approach(twin.objective if twin else natural, key, self.tick, tries_held)
            self._curves[key] = self._lifted(twin, estimate)
        return self._curves[key]

    def curve_if_finite(self) -> Estimate | None:
        try:
            return self.curve(math.inf)
        except ValueError:
            return None

    def _twins(self) -> Iterator[Twin | None]:
        """The grids on which to seek a trajectory with free fields, in turn. None is the stated one."""
        system = self.objective.system
        grid = system.basis
        if isinstance(grid, Grid) and len(grid.axes) > 2 and system.layout.time is not None:
            nodes = grid.size / grid.shape[system.layout.time]
            for most in SHOT_NODES:
                if (twin := twin_of(self._in_natural_units(), (nodes / most) ** (1 / (len(grid.axes) - 1)))) is None:
                    break
                yield twin
            else:
                return
        yield None

    def _shot_on(self, twin: Twin | None) -> Shot | None:
        objective = twin.objective if twin else self.objective
        trajectories = trajectories_of(objective.system)
        is_read = all(m.field is not None or m.quantity for m in objective.measurements)
        if trajectories is None or not (is_read or isinstance(objective.system.basis, Grid)):
            return None
        natural = twin.objective if twin else self._in_natural_units()
        search = Search(trajectories, objective, natural, self.curve_if_finite, self.limits, self.tick)
        shot = search.rough() if trajectories.has_free_fields or twin else search.run(reweights=self.is_natural)
        return shot and shot._replace(estimate=self._lifted(twin, shot.estimate))

    @report.stage("start")
    def _searched(self) -> Shot | None:
        best = None
        for twin in self._twins():
            if (best := self._shot_on(twin) or best) and best.is_trusted:
                break
        return best

    def shot(self) -> Shot | None:
        """The best stepped trajectory, if the problem has any."""
        if not self._shots:
            self._shots.append(self._searched())
        return self._shots[0]

    def start(self, nu: float = math.inf) -> Estimate:
        """Where Gauss-Newton begins: at the best trajectory if that is trusted, and else at a smooth curve."""
        if self.given:
            return self.given
        if nu < math.inf or (shot := self.shot()) is None:
            return self.curve(nu)
        return shot.estimate if shot.is_trusted else self.curve_if_finite() or shot.estimate

    @property
    def trusted(self) -> Shot | None:
        """The best trajectory, if one was sought and is trusted."""
        return next((shot for shot in self._shots if shot and shot.is_trusted), None)
