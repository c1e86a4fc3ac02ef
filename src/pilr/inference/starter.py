"""Which start a nonlinear fit takes. Each is made once, and shared by the candidates of a fit."""

import math
from collections.abc import Callable

from pilr import report
from pilr.bases import Grid
from pilr.inference.objective import Estimate, Objective
from pilr.inference.search import Search, Shot
from pilr.inference.starts import approach
from pilr.inference.units import natural_units
from pilr.variety.trajectories import trajectories_of


class Starter:
    """`is_natural` tells whether the objective is in its natural units. `limits` are a search's steps and tolerance."""

    def __init__(
        self, objective: Objective, is_natural: bool, limits: tuple[int, float], tick: Callable[[], object]
    ) -> None:
        self.objective = objective
        self.is_natural = is_natural
        self.limits = limits
        self.tick = tick
        self._natural = objective if is_natural else None
        self._curves: dict[float, Estimate] = {}
        self._shots: list[Shot | None] = []

    def _in_natural_units(self) -> Objective:
        objective = self.objective
        if self._natural is None:
            self._natural = objective.changed(units=natural_units(objective.system, objective.measurements))
        return self._natural

    @report.stage("start")
    def curve(self, nu: float) -> Estimate:
        """The start from a smooth curve. Values of nu in one decade share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._curves:
            self._curves[key] = approach(self._in_natural_units(), key, self.tick)
        return self._curves[key]

    def curve_if_finite(self) -> Estimate | None:
        try:
            return self.curve(math.inf)
        except ValueError:
            return None

    @report.stage("start")
    def _searched(self) -> Shot | None:
        objective = self.objective
        trajectories = trajectories_of(objective.system)
        is_read = isinstance(objective.system.basis, Grid) or all(m.field is not None for m in objective.measurements)
        if trajectories is None or not is_read:
            return None
        search = Search(trajectories, objective, self._in_natural_units(), self.curve_if_finite, self.limits, self.tick)
        return search.rough() if trajectories.has_free_fields else search.run(reweights=self.is_natural)

    def shot(self) -> Shot | None:
        """The best stepped trajectory, if the problem has any."""
        if not self._shots:
            self._shots.append(self._searched())
        return self._shots[0]

    def start(self, nu: float = math.inf) -> Estimate:
        """Where Gauss-Newton begins: at the best trajectory if that is trusted, and else at a smooth curve."""
        if nu < math.inf or (shot := self.shot()) is None:
            return self.curve(nu)
        return shot.estimate if shot.is_trusted else self.curve_if_finite() or shot.estimate

    @property
    def trusted(self) -> Shot | None:
        """The best trajectory, if one was sought and is trusted."""
        return next((shot for shot in self._shots if shot and shot.is_trusted), None)
