"""The joint mode of theta and z under a given prior and noise, by Levenberg-Marquardt.

The gradient is exact on the grid of the trials, and the Hessian may come from a coarser one. While steps succeed
undamped, their secants correct it (L-BFGS).
"""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr import _native, report
from pilr._types import Array
from pilr.inference.evidence import Linearisation, Unknowns, combined
from pilr.inference.hessian.inequalities import Bounded, within_bounds
from pilr.inference.hessian.schur import Gram, Hessian
from pilr.inference.optimise.parameters import NO_EFFECT, Degeneracy, Parameters, degeneracy
from pilr.inference.prior import Prior
from pilr.inference.problem.runs import SOLVED, Discretisation, Problem, Trial

#: The tolerance of a level in a sweep for a gradient. For a Jacobian it is the noise, as a share of the readings' size,
#: but no more than that, and all the levels share it.
GRADIENT = 1e-4
ROUGHEST = 0.01
#: A Jacobian serves until the free values or an unknown have moved by this share of their size.
STALE = 0.02
#: No step moves an unknown by over this many factors of e, or the free values by that many times their size.
#: The second grows while such steps gain what they should.
LONGEST = (1.5, 3.0)
#: After a step that fails, the damping grows by this factor, up to so many times. After one that gains that share of
#: its prediction, it falls by the same, and it ends once it is that small a part of the curvature.
DAMPING = 5.0
TRIES = 12
GOOD_GAIN = 0.4
NEGLIGIBLE = 0.03
#: A step costs as much as this many columns of a Jacobian.
STEP_COLUMNS = 64
#: A step of an unknown function that gains less is corrected for its curvature up to so many times, at each of those
#: lengths.
BENDS = 3
LENGTHS = (1.0, 0.4, 0.15)
#: The Jacobian's errors must be this many times smaller, in squares, than the weakest effect of the unknowns.
DISTINCT = 100.0
#: A problem is chaotic if a change of the free values grows by this factor.
CHAOTIC = 1e5


class Chaotic(Exception):
    """Small changes grow so much that no initial values can carry a fit to the last readings."""


class Jacobians(NamedTuple):
    """That of the readings, at a trial."""

    trial: Trial
    matrix: Array


class Descent(NamedTuple):
    """The squares of the first step and of the one that is left, in standard errors."""

    first: float
    left: float
    has_stalled: bool = False


class Search:
    """It moves a `trial`, with Jacobians from the `coarse` grid. A copy goes its own way."""

    is_iterative = False

    def __init__(
        self, problem: Problem, parameters: Parameters, prior: Prior, trial: Trial, tick: Callable[[], object]
    ) -> None:
        self.problem = copy.copy(problem)
        self.parameters = parameters
        self.prior = prior
        self.trial = trial
        self.coarse = trial.grid
        self.tick = tick
        self.damping = 0.0
        self.radius = LONGEST[1]
        self.roughest = ROUGHEST
        #: Whether the gradient may come from the Jacobian.
        self.is_rough = False
        self.jacobians: Jacobians | None = None
        #: By those, the most that a free value moves a run's readings if it changes by its size, as a share of theirs.
        self.growth = 0.0
        #: The degrees of freedom of each column that windows have spent beside x.
        self.spent: Array | float = 0.0
        self._grams: tuple[object, object, Gram] | None = None
        self._slopes: tuple[tuple[object, ...], Array] | None = None

    def copy(self) -> "Search":
        other = copy.copy(self)
        other.problem = copy.copy(self.problem)
        return other

    def solved(
        self, grid: Discretisation, theta: Array, z: Array, error: float = SOLVED, near: Trial | None = None
    ) -> Trial | None:
        return self.problem.solved(grid, self.prior.modes, theta, z, self.trial.horizon, error, near or self.trial)

    @property
    def tolerance(self) -> float:
        """That of the Jacobian."""
        return min(self.problem.noise, self.roughest) / math.sqrt(self.coarse.model.levels)

    @property
    def reach(self) -> Array:
        """That of z."""
        return np.ones(self.trial.z.shape) if self.parameters.is_straight else self.prior.reach(self.trial.z)

    @property
    def is_cheap(self) -> bool:
        """Whether a Jacobian costs no more than an adjoint, so that each step takes a new one."""
        columns = self.problem.slots.shape[1] + self.prior.size
        return self.coarse is self.trial.grid and self.coarse.is_direct and columns <= _native.PANEL

    def _is_stale(self) -> bool:
        if self.jacobians is None:
            return True
        now, then = self.trial, self.jacobians.trial
        if (then.grid, then.z.shape, then.horizon) != (self.coarse, now.z.shape, now.horizon):
            return True
        if self.parameters.is_straight:
            return False
        if self.is_cheap:
            return then.states is not now.states
        moves = np.abs(now.theta - then.theta) / self.parameters.reach(now.theta)
        return max(moves.max(initial=0), np.linalg.norm((now.z - then.z) / self.reach, axis=1).max()) > STALE

    def _differentiate(self) -> Jacobians:
        """Where the coarse grid cannot follow, the trial's own takes its place."""
        trial = self.trial
        if self.coarse is not trial.grid:
            trial = self.solved(self.coarse, trial.theta, trial.z) or trial
        self.coarse = trial.grid
        self.jacobians = None  # they are large
        self.tick()
        return Jacobians(
            trial, trial.grid.jacobian(trial.states, self.prior.modes, self.tolerance, self.problem.n_jobs)
        )

    def differentiated(self) -> Jacobians:
        """The last ones, if they still serve."""
        if self.jacobians is None or self._is_stale():
            self.jacobians = self._differentiate()
        return self.jacobians

    def _growth(self, grams: Gram) -> float:
        problem, z = self.problem, self.trial.z
        effects = grams.diagonal().sum(axis=0)[:, problem.slots.shape[1] :]
        return math.sqrt(
            np.max(effects * np.where(self.prior.is_flat & (not self.parameters.is_straight), z**2, 1), initial=0)
            * len(z)
            / problem.n
        )

    def _grams_of(self, jacobians: Jacobians) -> Gram:
        problem = self.problem
        is_fixed = all(one.noise.is_linear for one in problem.runs[0].measurements)
        if not (is_fixed and self._grams and self._grams[0] is jacobians.matrix and self._grams[1] is problem.runs):
            grams = Gram.of(problem.weighted(self.trial, jacobians.matrix), problem.cuts, self.prior.sharers > 0)
            self.growth = self._growth(grams)
            if not self.growth < CHAOTIC:
                raise Chaotic
            self._grams = (jacobians.matrix, problem.runs, grams)
        return self._grams[2]

    def grams(self) -> Gram:
        """For each column of y."""
        return self._grams_of(self.differentiated())

    def adjoint(self, cotangents: Array, tolerance: float = GRADIENT) -> Array:
        """J' times columns like the readings, on the trial's grid."""
        if self.jacobians and self.is_at_jacobians and (self.is_rough or self.coarse.is_direct):
            return self.trial.grid.transposed(self.jacobians.matrix, cotangents)
        return self.trial.adjoint(self.prior.modes, cotangents, tolerance)

    @property
    def is_at_jacobians(self) -> bool:
        then = self.jacobians and self.jacobians.trial
        return bool(then and then.states is self.trial.states and then.z.shape == self.trial.z.shape)

    def _data_gradients(self) -> Array:
        """Half that of the misfit, in each run's x. The last are kept."""
        problem, trial = self.problem, self.trial
        key = (trial.states, trial.z, trial.grid.offsets, problem.runs, self.is_rough)
        if self._slopes is None or any(a is not b for a, b in zip(key, self._slopes[0])):
            cotangents = problem.unweighted(trial, problem.by_column(problem.residuals(trial)))
            self._slopes = (key, self.adjoint(cotangents).swapaxes(1, 2))
        return combined(self._slopes[1], problem.variances[problem.counts > 0])

    def linearised(self) -> Linearisation:
        """It is that of the Jacobian alone. Beside another gradient, its least squares could fall below zero."""
        jacobians = self.differentiated()
        problem, trial = copy.copy(self.problem), self.trial
        grams, residuals = self._grams_of(jacobians), problem.residuals(self.trial)
        J, grid = jacobians.matrix, trial.grid
        gradients = np.zeros((len(trial.z), len(problem.counts), J.shape[1]))
        gradients[:, problem.counts > 0] = grid.transposed(
            J, problem.unweighted(trial, problem.by_column(residuals))
        ).swapaxes(1, 2)

        def product(columns: Array, variances: Array) -> Array:
            return grid.transposed(J, problem.cotangents(trial, grid.times(J, columns), variances))

        return Linearisation(trial.z, grams, gradients, problem.misfits(residuals), problem.counts, product)

    def degeneracy(self, grams: Gram) -> Degeneracy:
        """If the Jacobian is too rough to tell, the next one is less so."""
        problem, parameters, trial = self.problem, self.parameters, self.trial
        least = NO_EFFECT * (problem.counts @ (1 / problem.variances)) / parameters.reach(trial.theta) ** 2
        precision = parameters.precision + parameters.is_fixed * least / NO_EFFECT
        found = degeneracy(grams, problem.slots, self.prior.absorbed(trial.z), precision, least)
        if not (self.coarse.is_direct or trial.horizon) and found.weakest < DISTINCT * self.tolerance**2:
            self.roughest = min(problem.noise, self.roughest) / DISTINCT
            self.jacobians = None
        return found

    def unknowns(self, is_held: Array | bool = False) -> Unknowns:
        """A move by a factor of e costs as much as one reading, where the readings say nothing."""
        parameters, theta = self.parameters, self.trial.theta
        precision = parameters.precision + NEGLIGIBLE * parameters.reach(theta) ** -2
        gradient = parameters.precision * (theta - parameters.centre)
        return Unknowns(
            self.problem.slots, precision, gradient, is_held | parameters.is_fixed, parameters.bounds - theta
        )

    def hessian(self, is_held: Array | bool = False) -> Hessian:
        """Under its present prior and noise."""
        grams, unknowns = self.grams().combined(self.problem.variances), self.unknowns(is_held)
        return grams.hessian(unknowns.slots, self.prior.precision, unknowns.precision, unknowns.is_held)

    def merit(self, trial: Trial | None) -> float:
        """Minus twice the log posterior, up to a constant."""
        if trial is None:
            return math.inf
        problem, parameters = self.problem, self.parameters
        misfit = problem.squares(problem.residuals(trial)) @ (1 / problem.variances)
        priors = (
            np.sum(self.prior.shares * self.prior.precision * trial.z**2)
            + parameters.precision @ (trial.theta - parameters.centre) ** 2
        )
        return float(misfit + priors)

    def gradients(self, precision: Array) -> tuple[Array, Array]:
        """Half those of the merit in theta and in z, under a prior of this precision."""
        by_theta, by_z = self.problem.gradients(self._data_gradients())
        by_theta += self.parameters.precision * (self.trial.theta - self.parameters.centre)
        return by_theta, by_z + self.prior.shares * precision * self.trial.z

    def _split(self, x: Array) -> tuple[Array, Array]:
        return x[: len(self.trial.theta)], x[len(self.trial.theta) :].reshape(self.trial.z.shape)

    @property
    def bounded(self) -> list[Bounded]:
        """The unknown functions that have bounds."""
        state = self.trial.states[0]
        functions = zip(state.sampler.functions(self.prior.modes), state.values)
        return [Bounded(modes, value) for (modes, _), value in functions if modes.link.is_bounded]

    def _step(self, hessian: Hessian, gradient: Array, secants: list[tuple[Array, Array]]) -> Array:
        step_bounds = self.parameters.bounds - self.trial.theta
        if bounded := self.bounded:
            return np.append(*within_bounds(hessian, bounded, *hessian.step(*self._split(gradient)), step_bounds))
        plain = np.append(*hessian.step(*self._split(gradient), step_bounds))
        if not secants or (self._split(plain)[0] == step_bounds).any():
            return plain
        shares = []
        for move, change in secants[::-1]:
            shares.append(move @ gradient / (move @ change))
            gradient = gradient - shares[-1] * change
        step = np.append(*hessian.step(*self._split(gradient)))
        for (move, change), share in zip(secants, shares[::-1]):
            step -= move * (share + change @ step / (move @ change))
        return step

    def _second_order(self, step: Array, found: Trial) -> Array:
        """What the residuals at the end of a step add to the gradient, beyond their linear part."""
        problem, trial = self.problem, self.trial
        assert self.jacobians is not None
        J = self.jacobians.matrix
        linear = problem.weighted(trial, trial.grid.times(J, problem.x_of(*self._split(step))[..., None]))[:, 0]
        bent = (problem.residuals(found) - problem.residuals(trial) - linear) / problem.variances[problem.column]
        return np.append(*problem.gradients(trial.grid.transposed(J, problem.unweighted(trial, bent[:, None])[:, 0])))

    def _tried(self, step: Array) -> tuple[Trial | None, float]:
        """With its gain."""
        (theta, z), (by_theta, by_z) = self.trial[:2], self._split(step)
        z = z + by_z if self.parameters.is_straight else self.prior.moved(z, by_z)
        found = self.solved(self.trial.grid, self.parameters.moved(theta, by_theta), z)
        return found, self.merit(self.trial) - self.merit(found)

    def _along(self, hessian: Hessian, gradient: Array, step: Array) -> tuple[Trial | None, float]:
        """The end of a step, and the share of its predicted gain that it keeps.

        An unknown function or a defect lies in a narrow, curved valley. So its step is corrected to the second order
        (Transtrum and Sethna, 2012), and shortened, before it is damped.
        """
        (found, gain), predicted = self._tried(step), -(gradient @ step)
        if self.jacobians is None or not (self.prior.sharers.any() or self.problem.runs[0].is_relaxed):
            return found, gain / predicted
        for length in LENGTHS:
            found, gain = (found, gain) if length == 1 else self._tried(length * step)
            taken = length * step
            for _ in range(0 if self.bounded else BENDS):
                if found is None or gain > GOOD_GAIN * length * predicted:
                    break
                bend = self._step(hessian, self._second_order(taken, found), [])
                if (
                    np.linalg.norm(bend) > length * np.linalg.norm(step)
                    or not (other := self._tried(length * step + bend))[1] > gain
                ):
                    break
                (found, gain), taken = other, length * step + bend
            if gain > 0:
                break
        return found, gain / predicted

    def _advance(self, grams: Gram, hessian: Hessian, gradient: Array, step: Array) -> Array | None:
        """Takes the step, or a damped one, and returns the move; None if none gains."""
        trial, unknowns = self.trial, self.unknowns()
        reach, z_reach = self.parameters.reach(trial.theta), self.reach
        for _ in range(TRIES):
            if self.damping:
                precisions = (
                    self.prior.precision + self.damping / z_reach**2,
                    unknowns.precision + self.damping / reach**2,
                )
                hessian = grams.hessian(unknowns.slots, *precisions, hessian.is_held)
                step = self._step(hessian, gradient, [])
            by_theta, by_z = self._split(step)
            by_z = by_z / z_reach
            factors, size = np.abs(by_theta / reach), np.linalg.norm(by_z, axis=1)
            curvature = -(gradient @ step) / (factors @ factors + np.sum(self.prior.shares * by_z**2))
            longest = max(factors.max(initial=0), np.abs(by_z[:, self.prior.is_flat]).max(initial=0))
            excess = max(longest / LONGEST[0], size.max() / self.radius, 1)
            excess = 1.0 if self.parameters.is_straight else excess
            found, kept = self._along(hessian, gradient, step / excess)
            if found is not None and kept > 0:
                if kept > GOOD_GAIN:
                    self.damping /= DAMPING
                    self.radius *= DAMPING if size.max() / self.radius == excess else 1
                self.damping *= self.damping > NEGLIGIBLE * curvature
                self.trial = found
                report.current().steps += not self.parameters.is_straight
                return np.append(found.theta - trial.theta, found.z - trial.z)
            self.damping, self.radius = max(DAMPING * self.damping, curvature * excess), LONGEST[1]
        self.damping = 0.0
        return None

    @property
    def _needs_jacobian(self) -> bool:
        """Whether a new one would be better than secants."""
        return self.coarse is self.trial.grid and self._is_stale()

    @property
    def _worth(self) -> int:
        """How many steps cost as much as a Jacobian. That of a steady problem costs little beside its factor."""
        sweeps = min(self.prior.size, self.problem.n // len(self.trial.z))
        return 0 if self.coarse.model.time is None else sweeps // STEP_COLUMNS

    def descend(self, grams: Gram, hessian: Hessian, steps: int, tolerance: float) -> Descent:
        """Up to so many steps with this Hessian, while the square of the next one is over the tolerance."""
        gradient = np.append(*self.gradients(self.prior.precision))
        secants: list[tuple[Array, Array]] = []
        gains = []
        for done in range(1, steps + 1):
            step = self._step(hessian, gradient, secants)
            gains.append(float(-gradient @ step))
            is_small = gains[-1] < (min(tolerance, 1) if self.is_iterative else tolerance)  # that step has cost much
            if is_small or (done > 1 and gains[-1] > gains[-2] and self._needs_jacobian):
                break
            if (move := self._advance(grams, hessian, gradient, step)) is None:
                return Descent(gains[0], gains[-1], has_stalled=True)
            if done == steps or (done >= self._worth and self._needs_jacobian and not self.is_cheap):
                break
            if self.is_cheap and not self.parameters.is_straight:
                hessian = self.hessian(hessian.is_held)
                grams = hessian.grams
            before, gradient = gradient, np.append(*self.gradients(self.prior.precision))
            secants += [(move, gradient - before)] * bool(move @ (gradient - before) > 0 and not self.is_cheap)
        return Descent(gains[0], gains[-1])
