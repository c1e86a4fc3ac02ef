"""A start for a chaotic fit: an iterated extended Kalman filter follows the readings from window to window.

Each window ends where the forecast has become uncertain. Its first state is then fitted to its readings, and so jumps
from the last state of the window before. Fresh noise at each joint lets the filter bear a grid or an equation that is
somewhat wrong.
"""

import math
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.forward.model import SteppedModel
from pilr.forward.stepping import Singular, Solution, Spans
from pilr.forward.windows import lead_of, state_units
from pilr.inference.hessian.cholesky import Cholesky
from pilr.inference.optimise.search import GRADIENT, Search
from pilr.inference.problem.runs import Problem
from pilr.inference.problem.sampler import Sampler

#: A window ends where the forecasts of its readings have or show this error on average, as a share of their size; or
#: that many times the error of its first state, up to their noise. The next has up to so many times its levels.
SPREAD = 0.1
WIDER = 2.0
LONGER = 2
#: What they show must pass their noise by this many standard errors.
CHANCE = 4.0
#: The noise at a joint is this share of that of the readings, which counts as at least that share of their size.
FRESH = 0.3
LEAST_NOISE = 0.02
#: It is that many times more in turn, while the window's merit is over this many times its readings, and so many more.
INFLATIONS = (1.0, 5.0, 25.0)
SURPRISE, LENIENCY = 2.0, 6
#: A window takes up to so many steps, each at those lengths, until one would gain under this much in each direction.
STEPS = 5
LENGTHS = (1.0, 0.3)
GAIN = 0.2
#: The tolerance of a level.
SOLVED = 1e-8


class Track(NamedTuple):
    """A solution that jumps at its `joints`, which are levels; the last unknowns, and a root of their covariance; and
    the squares of the residuals, beside their columns' sizes."""

    w: Array
    joints: list[int]
    theta: Array
    theta_root: Array
    squares: Array


class _Window(NamedTuple):
    theta: Array
    at: Solution
    root: Array
    surprise: float


class _Filter:
    """For run k of a problem, which has this sampler. It goes on from a `search` of the earliest readings. Its `root`
    of a covariance has a row for each unknown, and then for each value of the history at the `level`."""

    def __init__(
        self, search: Search, problem: Problem, sampler: Sampler, k: int, theta: Array, theta_root: Array
    ) -> None:
        assert isinstance(sampler.model, SteppedModel)
        self.sampler, self.model, self.sizes = sampler, sampler.model, problem.sizes
        slots, modes, trial = problem.slots[k], search.prior.modes, search.trial
        self.parameters = search.parameters.of_run(slots)
        self.theta, self.at = theta[slots], trial.states[k].solution
        self.level = max(self.at.levels, lead_of(self.model))
        self.sides, self.units = sampler.synthesis(modes).sides(trial.z[k]), state_units(self.model, self.sizes)
        measurements = [one for one in problem.runs[k].measurements if len(one.values)]
        self.order = sampler.last_levels.argsort(kind="stable")
        self.levels = sampler.last_levels[self.order]
        self.values = np.concatenate([one.values for one in measurements])
        self.column = problem.column[problem.cuts[k, 0] : problem.cuts[k, -1]]
        self.weights = problem.scales[self.column] * np.concatenate([one.noise.factors for one in measurements])  # type: ignore[attr-defined]
        self.noise = np.sqrt(search.problem.variances).clip(LEAST_NOISE)[self.column]

        first = self._history_of(sampler.synthesis(modes).changes(np.diag(search.prior.spread)), lead_of(self.model))
        self.fresh = first * (FRESH * self.noise.min() / np.linalg.norm(self.units * first))
        hessian = search.hessian()
        moves = (
            hessian.directions()[k] @ theta_root[slots],
            hessian.moves(np.zeros((len(theta), len(hessian.own))), 0.0, hessian.factors[k].root())[k],
        )
        by_theta, by_z = np.split(np.hstack(moves), [len(slots)])
        self.root = np.vstack(
            [by_theta, self._history_of(sampler.synthesis(modes).changes(by_z), self.level, by_theta)]
        )
        self.rank = len(slots) + search.prior.size

    def _tangents(
        self, at: Solution, span: tuple[int, int], by_theta: Array, by_side: Array, history: Array | float
    ) -> tuple[Array, Array]:
        """Those of all the readings over a span, and of the history after it."""
        ends = []

        def restart(done: int, own: Array) -> None:
            own += 0 if done else history
            ends.append(own)

        reader, direct = self.sampler.slopes(at)
        by_theta = self.sampler.units[:, None] * by_theta
        changes = self.model.tangent(at, reader, by_theta, by_side, GRADIENT, Spans([span], restart))
        return changes if direct is None else changes + direct @ by_theta, ends[-1]

    def _history_of(self, by_side: Array, level: int, by_theta: Array | None = None) -> Array:
        by_theta = np.zeros((len(self.theta), by_side.shape[1])) if by_theta is None else by_theta
        return self._tangents(self.at, (0, level), by_theta, by_side, 0.0)[1]

    def _refreshed(self, root: Array, factor: float) -> Array:
        """With this many times the noise of a joint, in the leading directions."""
        root = np.hstack([root, np.pad(factor * self.fresh, ((len(self.theta), 0), (0, 0)))])
        scaled = root * np.vstack([1 / self.parameters.reach(self.theta)[:, None], self.units])
        return root @ np.linalg.eigh(scaled.T @ scaled)[1][:, -self.rank :]

    def _solved(self, draw: Array, last: int) -> tuple[Array, Solution]:
        """The unknowns and the window, this many standard deviations along the root."""
        by_theta, by_state = np.split(self.root @ draw, [len(self.theta)])
        theta, w = self.parameters.moved(self.theta, by_theta), self.at.w
        before = w[history := self.model.history(self.level)]
        w[history] += by_state
        near = Solution(w, self.sampler.units * theta, self.sizes, self.level)
        found = self.model.resolved(near, self.sides, [(self.level, last)], SOLVED)
        w[history] = before
        return theta, found

    def _linearised(self, at: Solution) -> tuple[Array, Array]:
        by_theta, by_state = np.split(self.root, [len(self.theta)])
        return self._tangents(
            at, (self.level, at.levels), by_theta, np.zeros((len(self.sides), by_theta.shape[1])), by_state
        )

    def _rows(self, last: int) -> Array:
        return self.order[slice(*self.levels.searchsorted([self.level, last]))]

    def _residuals(self, at: Solution, rows: Array) -> Array:
        return (self.sampler.predicted_at(at, rows) - self.values[rows]) * self.weights[rows] / self.noise[rows]

    def _forecast(self, most: int) -> tuple[Solution, Array, Array | None] | None:
        """Over the next window, with the tangents of the readings; and those of its last history, if they are known."""
        last, none = min(self.level + most, self.model.levels), np.zeros(self.root.shape[1])
        while not (at := self._solved(none, last)[1]).levels:
            if (last := (self.level + last) // 2) == self.level:
                return None
        rows, (changes, end) = self._rows(last), self._linearised(at)
        expected = np.sum((changes[rows] * self.weights[rows, None]) ** 2, axis=1)
        shown = (self._residuals(at, rows) ** 2 - 1) * self.noise[rows] ** 2
        first = np.linalg.norm(self.units * self.root[len(self.theta) :])
        bar = max(SPREAD, min(WIDER * first, self.noise.min())) ** 2 * np.arange(1, len(rows) + 1).clip(self.rank)
        chance = CHANCE * np.sqrt(2 * np.cumsum(self.noise[rows] ** 4))
        is_wide = np.maximum(expected.cumsum(), shown.cumsum() - chance) > bar
        if is_wide.any():
            wide = max(int(self.sampler.last_levels[rows[is_wide.argmax()]]) + 1, self.level + lead_of(self.model))
            if wide < last:
                return at._replace(levels=wide), changes, None
        return at, changes, end

    def _fitted(self, at: Solution, changes: Array, end: Array | None) -> _Window:
        """By Gauss-Newton steps from that forecast."""
        draw, theta, rows = np.zeros(self.root.shape[1]), self.theta, self._rows(at.levels)
        residuals = self._residuals(at, rows)
        for done in range(STEPS + 1):
            J = changes[rows] * (self.weights[rows] / self.noise[rows])[:, None]
            factor, gradient = Cholesky(J.T @ J, 1.0), residuals @ J + draw
            merit, step = residuals @ residuals + draw @ draw, -factor.solve(gradient)
            if done == STEPS or -gradient @ step < GAIN * len(draw):
                break
            for length in LENGTHS:
                moved, other = self._solved(tried := draw + length * step, at.levels)
                if other.levels and (after := self._residuals(other, rows)) @ after + tried @ tried < merit:
                    draw, theta, at, residuals = tried, moved, other, after
                    changes, end = self._linearised(at)
                    break
            else:
                break
        end = self._linearised(at)[1] if end is None else end
        root = np.vstack([self.root[: len(theta)], end]) @ factor.root()
        return _Window(theta, at, root, merit / (len(rows) + LENIENCY))

    def advance(self, most: int) -> bool:
        """By a window of up to so many levels. False if it blows up."""
        root, window = self.root, None
        for factor in INFLATIONS:
            self.root = self._refreshed(root, factor)
            if forecast := self._forecast(most):
                window = self._fitted(*forecast)
                if window.surprise < SURPRISE:
                    break
        if window:
            self.theta, self.at, self.root, self.level = *window[:3], window.at.levels
        return window is not None


def tracked(
    search: Search, problem: Problem, sampler: Sampler, k: int, theta: Array, theta_root: Array
) -> Track | None:
    """Of run k, beside all the unknowns and a root of their covariance so far. None if it blows up."""
    own = _Filter(search, problem, sampler, k, theta, theta_root)
    joints, most = [], own.level
    try:
        while own.level < own.model.levels:
            joints.append(own.level)
            if not own.advance(most):
                return None
            most = math.ceil(LONGER * (own.level - joints[-1]))
            search.tick()
    except (Singular, np.linalg.LinAlgError):
        return None
    residuals = (sampler.predicted(own.at) - own.values) * own.weights
    squares = np.bincount(own.column, residuals**2, len(problem.counts))
    return Track(own.at.w, joints, own.theta, own.root[: len(own.theta)], squares)
