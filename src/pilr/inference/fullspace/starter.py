"""Which start a nonlinear fit takes. Each is made once, and shared by the candidates of a fit."""

import math
from collections.abc import Callable

import numpy as np

from pilr import report
from pilr.bases import Grid
from pilr.inference import starts
from pilr.inference.data.units import units_of
from pilr.inference.diagnostics.checks import Doubts
from pilr.inference.fullspace.search import Search, Shot
from pilr.inference.fullspace.starts import approach
from pilr.inference.fullspace.twins import twin_of
from pilr.inference.objective import Estimate, Objective
from pilr.inference.optimise import Chaotic
from pilr.inference.pooled import Pooled
from pilr.inference.residuals import WHITE, highest_score
from pilr.linalg.newton import Outcome, Status
from pilr.variety.trajectories import steppable, trajectories_of

#: A rough solution has found the basin if its residuals are white, or leave under this share of the readings' size.
CLOSE = 0.22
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
        self._is_chaotic = False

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

    @report.stage("start")
    def curve(self, nu: float) -> Estimate:
        """The start from a smooth curve. Values of nu in one decade share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._curves:
            natural = self._in_natural_units()
            twin = twin_of(natural, self._curve_factor())
            tries_held = bool(natural.system.unknowns.size) and self._shots == [None] and not self._is_chaotic
            estimate, _ = approach(twin.objective if twin else natural, key, self.tick, tries_held)
            if twin:
                report.current().starts[-1] += f", {twin.words}"
            self._curves[key] = twin.lifted(estimate) if twin else estimate
        return self._curves[key]

    def coarse(self) -> Objective:
        """That on which a curve is drawn."""
        twin = twin_of(objective := self._in_natural_units(), self._curve_factor())
        return twin.objective if twin else objective

    def curve_if_finite(self) -> Estimate | None:
        try:
            return self.curve(math.inf)
        except ValueError:
            return None

    def _rough(self) -> Shot | None:
        """Of a PDE: a few smooth modes of its free values, fitted by the forward model."""
        objective = self._in_natural_units()
        if objective.system.axis_of_levels is None or objective.system.unknowns.functions:
            return None
        if any(one.summary.n and not one.witness for one in objective.measurements):
            return None
        try:
            pooled = Pooled.of_witnesses(steppable(objective.system), objective.measurements)
            with np.errstate(all="ignore"):
                found = starts.Starter(pooled, objective.system.unknowns, None, self.tick).rough()
        except (ValueError, Chaotic) as error:
            self._is_chaotic = isinstance(error, Chaotic)
            return None
        if found is None:
            return None
        estimate = Estimate.of(found[0].w, objective.system)._replace(theta=found[0].theta)
        is_trusted = found[1] < CLOSE or highest_score(objective, estimate) < WHITE
        return Shot(estimate, Outcome(Status.CONVERGED, 0), is_trusted, False, None, Doubts())

    @report.stage("start")
    def _searched(self) -> Shot | None:
        objective = self.objective
        if len(objective.system.basis.axes) > 1:
            return self._rough()
        trajectories = trajectories_of(objective.system)
        is_read = all(m.field is not None or m.quantity for m in objective.measurements)
        if trajectories is None or not (is_read or isinstance(objective.system.basis, Grid)):
            return None
        search = Search(trajectories, objective, self._in_natural_units(), self.curve_if_finite, self.limits, self.tick)
        return search.run(reweights=self.is_natural)

    def shot(self) -> Shot | None:
        """The best stepped trajectory, if the problem has any."""
        if not self._shots:
            self._shots.append(None if self.given else self._searched())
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
