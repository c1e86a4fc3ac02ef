"""The steps of a nonlinear fit. Each solves the linearised problem, and corrections with the same factor then follow
the variety's curve."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr import report
from pilr._types import Array
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.marginal import Tilt
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Linearizer, Objective
from pilr.linalg.newton import Outcome, Status, Step, damped_newton

#: The smoothness of an UnknownField is tuned at the first few steps. After that the objective must stand still.
RETUNED_STEPS = 2
#: Under an exact constraint the merit is the objective plus a pressure times the violation. The pressure is this many
#: times what the step pays for meeting the constraints, and the violation counts as at least that share of the rest.
PRESSURE = 3
LEAST_PRESSURE = 1e-3
#: The rounding of the residual, as a share of its terms; and in units of that, the residual at which corrections stop,
#: which the merit ignores, and which counts as on the variety.
ROUNDING = 1e-15
CORRECTED = 10
IGNORED = 100
FEASIBLE = 1e4
#: So does one under this if it has stopped halving, since it is then the error of the solves.
STAGNANT = 1e7
#: A step from on the variety must come back to within this share of its own terms, or the objective falls by cheating.
NEAR = 1e-6
#: Up to this many corrections, while each leaves under this share of the last one's error. With a finite nu they stop
#: once the step keeps that share of its promise.
CORRECTIONS = 8
CONTRACTION = 0.7
ENOUGH = 0.8
#: A correction may give up this share of the promise, if that makes it cheaper.
SLACK = 0.01
#: A step of this share of v is too short to matter, and a gain of this share of the merit is too small to measure.
TINY_STEP = 1e-10
TINY_GAIN = 1e-12
#: If no length helps, a promise of this share still counts as convergence: rounding hides a smaller one.
HIDDEN_GAIN = 1e-6
#: Gains fall geometrically within this factor of the tolerance, which foretells the next one.
GEOMETRIC = 100


class FitStep(Step[Estimate]):
    """The linearised problem at an estimate, its solution, and the way there."""

    demand = 1e-3  # a lenient rule, since every trial costs solves

    def __init__(
        self, problem: Linearization, hyper: Hyperparameters, start: Estimate, retune: bool, tilt: Tilt
    ) -> None:
        objective = self.objective = problem.objective
        self.problem = problem
        self.hyper = hyper
        target, self.factor, self.itinerary = problem.solve(hyper)
        #: Whether the defects that the route leaves out must vanish. Under an exact constraint that is all of them.
        self.is_held = hyper.nu == math.inf or self.itinerary.route.may_cut
        self.v = objective.units.to_v(start.w)
        self.residual = problem.penalty.side(problem.system.residual(start.w))
        self.move = np.zeros(len(start.theta))
        self.reduced = None
        self.centre = None
        self.tilt = tilt.slope
        pushed = np.zeros(1)
        if len(start.theta):
            specs = objective.system.unknowns
            reduced = self.reduced = unknowns.reduce(problem, self.factor, hyper, start.w, target)
            if retune:
                start = start._replace(theta_penalty=unknowns.field_prior(specs, reduced.R, start.theta, objective.n))
            if hyper.is_marginal:
                self.centre = reduced.centre
                tilt.update(problem, hyper, start, reduced)
            self.move, self.tilt = unknowns.best_move(reduced.R, start, specs, objective.n, tilt.slope)
            if hyper.is_marginal:
                self.move = tilt.tempered(start.theta, self.move, reduced.R)
            target = target + self.move @ reduced.directions
            pushed = self.move @ reduced.G
        self.start = start
        self.direction = target - self.v
        self.change = problem.penalty.constraints @ self.direction + pushed  # of the residual, to first order
        design, y, sensitivity = problem.data
        modelled = design @ target - y + (0 if sensitivity is None else self.move @ sensitivity)
        self.now = self._value(self.v, start.theta)
        self.aim = float(np.sum(modelled**2)) + self._norms(target, start.theta + self.move)
        # What no step can remove is the inconsistency of exact rows. It is judged after the fit, and ignored here.
        self.removable = -self.change if hyper.nu == math.inf else self.residual
        self.violation = float(np.linalg.norm(self.removable))
        self.rounding = ROUNDING * problem.size_of_terms(start.w)
        self.reach = problem.size_of_terms(objective.units.stretch(self.direction))
        self.is_feasible = self.violation <= FEASIBLE * self.rounding
        self.left = math.inf  # of the residual's error, after the latest trial

    def judge(self, before: "Progress", tol: float, may_be_last: bool) -> "Progress":
        """Sets the merit and the test of convergence, which depend on the steps before."""
        self.pressure = before.pressure
        if not self.is_feasible and before.violation / 2 < self.violation <= STAGNANT * self.rounding:
            self.rounding = self.violation
            self.is_feasible = True
        if self.hyper.nu == math.inf and self.violation > PRESSURE * IGNORED * self.rounding:
            price = max(PRESSURE * (self.aim - self.now), LEAST_PRESSURE * self.now * (not self.is_feasible))
            self.pressure = max(self.pressure, price / self.violation)
        self.merit = self._merit(self.now, self.removable, self.start.theta)
        self.promise = self.merit - self._merit(self.aim, self.removable + self.change, self.start.theta + self.move)
        if self.is_held and self.hyper.nu < math.inf and not before.steps and self.promise < 0:
            self.merit, self.promise = self.merit - 2 * self.promise, -self.promise  # the start had such defects
        self.gain = abs(self.promise) / (self.merit or 1)
        self.tries = self.tries if self.gain > TINY_GAIN else 1
        self.previous_gain = before.gain
        self.tol = tol
        self.may_be_last = may_be_last
        return Progress(before.steps + 1, self.pressure, self.gain, self.violation)

    def _norms(self, v: Array, theta: Array) -> float:
        move = theta - self.start.theta
        v = v if self.centre is None else v - np.append(move, 1) @ self.centre.v
        smoothness = self.hyper.xi * self.objective.roughness(v, self.hyper.order) if self.hyper.xi else 0.0
        return float(smoothness + np.sum((self.start.theta_penalty @ theta) ** 2) + self.tilt @ move)

    def _value(self, v: Array, theta: Array) -> float:
        """All of the objective but the constraints' term."""
        return self.objective.misfit(v, theta) + self._norms(v, theta)

    def _merit(self, value: float, residual: Array, theta: Array) -> float:
        if self.centre is not None and self.hyper.nu < math.inf:
            residual = residual - np.append(theta - self.start.theta, 1) @ self.centre.residual
        norm = float(np.linalg.norm(residual))
        if self.hyper.nu < math.inf:
            return value + self.hyper.nu * norm * norm
        return value + self.pressure * max(norm - IGNORED * self.rounding, 0)

    def _corrected(self, length: float, theta: Array) -> tuple[float, Array, float]:
        """The merit and v after going this far and correcting for curvature, and what is left to correct."""
        system = self.objective.system.at(theta)
        penalty = self.problem.penalty
        is_exact = self.hyper.nu == math.inf
        enough = self.merit - ENOUGH * length * self.promise
        v = self.v + length * self.direction
        wanted = self.residual + length * self.change
        best = (math.inf, v, math.inf)
        previous = math.inf
        for _ in range(CORRECTIONS):
            residual = penalty.side(system.residual(self.objective.units.to_w(v)))
            size = float(np.linalg.norm(excess := residual - wanted))
            if not size < previous:
                break
            unmet = excess + (1 - length) * self.removable if is_exact else residual
            merit = self._merit(self._value(v, theta), unmet, theta)
            best = (merit, v, size) if self.is_held or merit < best[0] else best
            if (
                size <= CORRECTED * self.rounding
                or size > CONTRACTION * previous
                or (merit < enough and not self.is_held)
            ):
                break
            (correction,) = self.factor.shift(-excess[None], SLACK * length * abs(self.promise))
            v = v + correction
            wanted = residual + penalty.constraints @ correction
            previous = size
        return best

    def trial(self, length: float) -> tuple[Estimate, float]:
        theta = np.clip(self.start.theta + length * self.move, *self.objective.system.unknowns.bounds)
        merit, v, self.left = self._corrected(length, theta)
        allowed = max(self.violation, NEAR * length * self.reach, FEASIBLE * self.rounding)
        is_near = self.hyper.nu < math.inf or self.left <= allowed
        return self.start._replace(w=self.objective.units.to_w(v), theta=theta), merit if is_near else math.inf

    def is_last(self, length: float) -> bool:
        gain = self.gain
        if length == 1 and gain < min(self.previous_gain, GEOMETRIC * self.tol):
            gain = gain * gain / self.previous_gain
        is_tiny = np.abs(self.direction).max() <= TINY_STEP * np.abs(self.v).max()
        is_small = is_tiny or gain <= (self.tol if length else max(self.tol, HIDDEN_GAIN))
        has_arrived = self.is_feasible or (length == 1 and self.left <= FEASIBLE * self.rounding)
        return bool(is_small and (self.hyper.nu < math.inf or has_arrived) and (self.may_be_last or not length))


class Progress(NamedTuple):
    """What one step hands to the next."""

    steps: int = 0
    pressure: float = 0.0
    gain: float = 0.0
    violation: float = math.inf


class GaussNewton:
    """Minimises one objective at given hyperparameters. `latest` is the last step, with its factor."""

    def __init__(
        self,
        objective: Objective,
        hyper: Hyperparameters,
        tol: float,
        tick: Callable[[], object],
        linearize: Linearizer | None = None,
    ) -> None:
        self.linearize = linearize or Linearizer()
        self.objective = objective
        self.hyper = hyper
        self.tol = tol
        self.tick = tick
        self.has_fields = not objective.system.unknowns.is_number.all()
        self.progress = Progress()
        self.tilt = Tilt(objective.system.unknowns.size)
        self.latest: FitStep | None = None

    def _propose(self, estimate: Estimate) -> FitStep | None:
        self.latest = None  # its factor is large
        problem = self.linearize(self.objective, estimate).weighted(self.hyper.term_weights)
        matrices = (problem.data.design, problem.penalty.constraints)
        if not all(np.isfinite(A.data if sp.issparse(A) else A).all() for A in matrices):
            return None
        done = self.progress.steps
        step = self.latest = FitStep(problem, self.hyper, estimate, self.has_fields and done < RETUNED_STEPS, self.tilt)
        self.progress = step.judge(self.progress, self.tol, may_be_last=done > 0 or not self.has_fields)
        report.current().steps += 1
        self.tick()
        return step

    def minimize(self, start: Estimate, steps: int) -> tuple[Estimate, Outcome]:
        """The estimate reached. It has converged if another step would gain less than `tol` of the objective."""
        estimate, outcome = damped_newton(self._propose, start, steps)
        if outcome.status is Status.NOT_FINITE:
            raise ValueError(
                f"the fit {outcome.sentence}; check the domain of its roots, logarithms and quotients, and the starts "
                "and bounds of its unknowns"
            )
        return estimate, outcome
