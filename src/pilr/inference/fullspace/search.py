"""The best trajectory of an ODE from several starts. It takes as many as are needed to trust that one."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.inference.data.units import field_sizes
from pilr.inference.diagnostics.checks import Doubts
from pilr.inference.fullspace.shooting import Optimum, Shooting
from pilr.inference.fullspace.starts import initial_guess
from pilr.inference.objective import Estimate, Objective
from pilr.inference.residuals import WHITE, highest_score
from pilr.linalg.decompositions import span
from pilr.linalg.matrices import row_norms
from pilr.linalg.newton import Outcome
from pilr.variety.trajectories import Trajectories

#: A fit is plausible if it leaves under this share of the data's variance, and close under that one.
PLAUSIBLE = 0.25
CLOSE = 1e-4
#: Residuals can show whether they are white if there are at least this many.
ENOUGH = 20
#: With that many readings, one start is enough if the fit is plausible, and close or white. Two must agree if it is
#: only plausible, and three if only white. With fewer readings two must agree, among at least this many.
FEW_READINGS_STARTS = 10
#: The effect of an unknown is probed with the free values moved by this share of their sizes.
STIR = 0.05
#: Random starts differ from the user's by up to these many decades, in turn. Every other one is the best of a few.
DECADES = (1.0, 1.0, 0.3, 1.0, 2.0)
SCREENED = 8
#: At most this many are tried, the smooth curve after the first few, while under this many values were stepped.
RANDOM_STARTS = 24
BEFORE_CURVE = 6
WORK = 2e7
#: Optima tie if twice their log-likelihoods differ by under this.
TIE = 0.01
#: Under this difference the data cannot choose, as between the aliases of a frequency, so the starts do.
INDISTINCT = 1.0
#: Under this they are equally good. They are the same one if they are also within that many variances of each other, or
#: no ridge of that height lies between.
EQUALLY_GOOD = 4.0
#: Measurements are reweighted up to this many times, until the weights change by under this share.
REWEIGHTINGS = 20
SAME_WEIGHT = 0.02


class Shot(NamedTuple):
    """The best trajectory, on the stated basis."""

    estimate: Estimate
    outcome: Outcome
    is_trusted: bool
    is_exact: bool  # whether it solves the stated rows, and no nearby ones
    trust: Array | None
    doubts: Doubts


class Search:
    """`natural` has the sizes of the fields, and `curve` gives an estimate from a smooth curve, or None."""

    def __init__(
        self,
        trajectories: Trajectories,
        objective: Objective,
        natural: Objective,
        curve: Callable[[], Estimate | None],
        limits: tuple[int, float],
        tick: Callable[[], object],
    ) -> None:
        self.trajectories = trajectories
        self.curve = curve
        self.steps, self.tol = limits
        self.tick = tick
        self.theta = objective.system.unknowns.start
        sizes = field_sizes(natural.units, natural.size, objective.system.fields)
        level, free, self.is_hidden = initial_guess(objective, trajectories.free, sizes)
        self.start = np.append(self.theta, free[0])
        self.sizes = np.append(np.where(self.theta, np.abs(self.theta), 1), free[1])
        guess = np.repeat(level, trajectories.grid.size)
        self.shooting = Shooting(trajectories, objective, guess, self.sizes)
        # A start of zero tells no size, so that is taken from its effect. The fields must not be level for that.
        stir = STIR * self.sizes * (np.arange(len(self.start)) >= len(self.theta))
        if not self.theta.all() and (first := self.shooting.at(self.shooting.coordinates(self.start + stir))):
            effects = row_norms(first.jacobian.T)[: len(self.theta)] / self.shooting.scales[: len(self.theta)]
            sized = np.flatnonzero((self.theta == 0) & (effects > 0))
            self.sizes[sized] = 1 / effects[sized]
            self.shooting = Shooting(trajectories, objective, guess, self.sizes)
        self.origin = self.shooting.coordinates(self.start)
        self.is_ample = objective.n - self.shooting.count >= ENOUGH
        self.tried = 0
        self.found: list[Optimum] = []

    def hold(self, is_held: Array, theta: Array) -> None:
        """Keeps some unknowns at these values from now on, and starts the others there."""
        shooting = self.shooting
        self.start[: len(theta)] = theta
        self.origin = np.arcsinh(self.start[: shooting.moving] / shooting.scales)
        held = np.flatnonzero(is_held)
        shooting.bounds[:, held] = self.origin[held]

    def _random(self, rng: np.random.Generator, decades: float) -> Array:
        count = len(self.theta)
        factors = 10 ** rng.uniform(-decades, decades, len(self.start))
        signs = rng.choice([-1, 1], len(self.start))
        values = np.where(self.start, self.start, signs * self.sizes) * factors
        observed = count + np.flatnonzero(~self.is_hidden)
        values[observed] = self.start[observed] * np.sqrt(factors[observed])
        x = np.arcsinh(values[: self.shooting.moving] / self.shooting.scales)
        inside = np.clip(x, *self.shooting.bounds)
        return np.where(x == inside, x, self.origin + rng.random(len(x)) * (inside - self.origin))

    def _screened(self, rng: np.random.Generator, decades: float) -> Array:
        tried = [one for _ in range(SCREENED) if (one := self.shooting.at(self._random(rng, decades)))]
        return min(tried, key=lambda one: one.misfit).x if tried else self._random(rng, decades)

    def _starts(self) -> Iterator[tuple[str, Array]]:
        shooting = self.shooting
        x = shooting.grown(self.origin, self.steps)
        if shooting.is_chaotic and self.is_ample:
            report.current().starts.append(
                "the trajectory of the given starts: too sensitive to reach the last readings"
            )
            return
        yield "the given starts, over a growing horizon", x
        yield "the given starts", self.origin
        rng = np.random.default_rng(0)
        for k, decades in zip(range(RANDOM_STARTS), itertools.cycle(DECADES)):
            if shooting.work > WORK:
                return
            if k == BEFORE_CURVE and self.is_ample and (estimate := self.curve()) is not None:
                parameters = np.append(estimate.theta, self.trajectories.free_values(estimate.w))
                yield "the unknowns of that curve", shooting.coordinates(parameters)
            if k % 2:
                yield "random starts, over a growing horizon", shooting.grown(self._random(rng, decades), self.steps)
            else:
                yield "random starts", self._screened(rng, decades)

    def _deviance(self, one: Optimum, best: Optimum) -> float:
        """How much less likely one is, as twice the logarithm."""
        return max(self.shooting.objective.n - self.shooting.count, 1) * math.log(one.misfit / best.misfit)

    def best(self) -> Optimum:
        """Among those that tie, the one that converged nearest the starts, and then the larger."""
        least = min(self.found, key=lambda one: one.misfit)
        tied = [
            one for one in self.found if self._deviance(one, least) <= (INDISTINCT if one.outcome.converged else TIE)
        ]
        count = len(self.theta)

        def rank(one: Optimum) -> tuple[bool, float, float]:
            return not one.outcome.converged, round(np.linalg.norm((one.x - self.origin)[:count]) / TIE), -one.x.sum()

        return min(tied, key=rank)

    def _is_trusted(self) -> bool:
        if not self.found or not (best := self.best()).outcome.converged:
            return False
        if not self.shooting.moving:
            return True
        hits = sum(self._deviance(one, best) <= TIE for one in self.found)
        is_plausible = best.misfit <= PLAUSIBLE
        if not self.is_ample:
            return is_plausible and hits >= 2 and self.tried >= FEW_READINGS_STARTS
        if best.misfit < CLOSE or (is_plausible and hits >= 2):
            return True
        is_white = highest_score(self.shooting.objective, self.shooting.estimate(best.w, best.parameters)) < WHITE
        return is_white and (is_plausible or hits >= 3)

    def _add(self, name: str, x: Array) -> None:
        known = [one for one in self.found if one.outcome.converged]
        found = self.shooting.descend(x, self.steps, self.tol, known=known)
        self.tick()
        self.tried += 1
        self.found += [] if found is None else [found]
        ending = "blew up" if found is None else f"{found.outcome.sentence}, leaving {found.misfit:.3g} of the variance"
        report.current().starts.append(f"the trajectory of {name}: {ending}")

    def _add_images(self, best: Optimum) -> None:
        """An exchange of two unknowns, or of a sign, may leave the equation as it is."""
        count = len(self.theta)
        levels = int(np.sort(self.shooting.needs)[: self.shooting.first_horizon][-1])
        for i, j in itertools.combinations_with_replacement(range(count), 2):
            image = best.parameters.copy()
            image[[i, j]] = -image[i] if i == j else image[[j, i]]
            x = self.shooting.coordinates(image)
            if (early := self.shooting.at(x, levels)) is None or np.sum(early.residuals**2) > best.misfit:
                continue
            if (whole := self.shooting.at(x)) is not None and abs(self._deviance(whole, best)) <= TIE:
                self.found.append(whole._replace(outcome=best.outcome))

    def _rivals(self, best: Optimum) -> list[Array]:
        count = len(self.theta)
        variance = best.misfit / max(len(best.residuals) - self.shooting.count, 1)
        slopes = self.shooting.slopes(best)
        distinct = [best]

        def is_apart(one: Optimum, other: Optimum) -> bool:
            if np.allclose(one.x[:count], other.x[:count], atol=TIE):
                return False
            if np.sum((slopes @ (one.x - other.x)) ** 2) <= EQUALLY_GOOD * variance:
                return False
            between = self.shooting.at((one.x + other.x) / 2)
            return between is None or self._deviance(between, one) > EQUALLY_GOOD

        for one in sorted(self.found, key=lambda one: one.misfit):
            is_good = one.outcome.converged and self._deviance(one, best) <= EQUALLY_GOOD
            if is_good and all(is_apart(one, other) for other in distinct):
                distinct.append(one)
        return [one.parameters[:count] for one in distinct[1:]]

    def _reweighted(self, best: Optimum) -> Optimum:
        """Each measurement counts by its own noise, which is estimated again after each step."""
        shooting = self.shooting
        first = best
        for _ in range(REWEIGHTINGS):
            objective = shooting.objective
            freedoms = objective.by_measurement(row_norms(span(best.jacobian)) ** 2)
            noise = objective.noise(shooting.estimate(best.w, best.parameters), freedoms)
            if (units := objective.trusting(noise, SAME_WEIGHT)) is None:
                break
            shooting.objective = Objective(objective.system, objective.measurements, units)
            if (found := shooting.descend(best.x, 1, self.tol)) is None:
                shooting.objective = objective
                break
            best = found
        return best if best is first else shooting.descend(best.x, self.steps, self.tol) or best

    def run(self, reweights: bool) -> Shot | None:
        """None if every trajectory blew up."""
        is_trusted = False
        for name, x in self._starts():
            self._add(name, x)
            if is_trusted := self._is_trusted():
                break
        if not self.found:
            return None
        self._add_images(self.best())
        best = self.best()
        rivals = self._rivals(best)
        is_rugged = best.misfit > PLAUSIBLE and any(self._deviance(one, best) > EQUALLY_GOOD for one in self.found)
        doubts = Doubts(rivals, best.misfit if is_rugged and not is_trusted else 0.0)
        is_trusted |= best.outcome.converged and not self.is_ample  # a smooth curve is no guide through so few readings
        best = self._reweighted(best) if reweights else best
        trajectories = self.trajectories
        estimate = Estimate.of(trajectories.on_stated_basis(best.w), trajectories.stated)
        estimate = estimate._replace(theta=best.parameters[: len(self.theta)])
        return Shot(
            estimate, best.outcome, is_trusted, trajectories.is_exact, self.shooting.objective.units.trust, doubts
        )
