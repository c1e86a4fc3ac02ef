"""Gauss-Newton on the linear routes, for nonlinear equations and unknown parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.equation import UnknownField
from pilr.linalg.matrices import roughness
from pilr.regression import unknowns
from pilr.regression.linear import Choice, Linear
from pilr.regression.observations import Frame
from pilr.variety.system import System


class Point(NamedTuple):
    w: Array
    theta: Array
    prior: Array  # rows that penalise theta


class GaussNewton:
    """Each step solves the linearised problem; corrections with the same factor then follow the variety's curve."""

    def __init__(self, system: System, route: str, tick: Callable[[], object]) -> None:
        self.system, self.route, self.tick = system, route, tick
        self.iterations = 0
        self.latest: Step | None = None

    def linearized(self, frame: Frame, point: Point, weights: Array | None) -> Linear:
        return Linear(frame, self.system.at(point.theta), self.route, point.w, weights)

    def minimize(self, frame: Frame, choice: Choice, point: Point, steps: int, tol: float) -> tuple[Point, bool]:
        """The point reached, and whether another step would gain less than `tol` of the objective."""
        pressure, previous = 0.0, 0.0
        has_fields = any(isinstance(spec, UnknownField) for spec in self.system.unknowns.specs.values())
        for k in range(steps):
            self.latest = None  # its factor is large
            step = self.latest = Step(self, frame, choice, point, retune=has_fields and k < 2)
            self.iterations += 1
            self.tick()
            if choice.nu == math.inf and not step.is_feasible:  # the weight of the violation in an exact penalty
                pressure = max(pressure, 3 * (step.aim - step.fit) / step.norm, 1e-3 * step.fit / step.norm)
            moved, gain = step.take(pressure)
            point = moved or step.point
            # Gains fall geometrically near the end, which foretells the next one.
            foretold = gain * gain / previous if gain < min(previous, 100 * tol) and step.length == 1 else gain
            is_small = step.is_tiny or (foretold <= tol if moved else gain <= max(tol, 1e-6))
            if (
                is_small
                and (choice.nu < math.inf or step.is_feasible or step.arrived)
                and (k or not has_fields or not moved)
            ):
                return point, True
            if moved is None:
                break
            previous = gain
        return point, False


class Step:
    """The linearised problem at a point, its solution, and the search along the way there."""

    def __init__(self, method: GaussNewton, frame: Frame, choice: Choice, point: Point, retune: bool) -> None:
        self.system, self.frame, self.choice = method.system, frame, choice
        self.problem = method.linearized(frame, point, choice.weights)
        target, self.factor = self.problem.solve(choice)
        self.penalty, self.v, self.move = self.problem.penalty, frame.to_v(point.w), np.zeros(len(point.theta))
        self.residual = self.penalty.side(self.problem.system.residual(point.w))
        self.reduced, pushed = None, np.zeros(1)
        if len(point.theta):
            specs = self.system.unknowns
            reduced = self.reduced = unknowns.reduce(self.problem, self.factor, choice, point.w, target)
            if retune:
                point = point._replace(prior=unknowns.field_prior(specs, reduced.R, point.theta, frame.observations.n))
            self.move = unknowns.best_move(reduced.R, point.prior, point.theta, specs.bounds)
            target, pushed = target + self.move @ reduced.directions, self.move @ reduced.G
        self.point, self.direction = point, target - self.v
        self.change = self.penalty.constraints @ self.direction + pushed  # of the residual, to first order
        self.fit, self.aim = self.objective(self.v, point.theta), self.objective(target, point.theta + self.move)
        self.norm, self.rounding = float(np.linalg.norm(self.residual)), 1e-15 * self.problem.size_of_terms(point.w)
        self.reach = self.problem.size_of_terms(frame.stretch(self.direction))
        # What no step can remove is the inconsistency of the rows, which is reported after the fit.
        self.is_feasible = self.norm - np.linalg.norm(self.residual + self.change) <= 1e4 * self.rounding
        self.is_tiny = np.abs(self.direction).max() <= 1e-10 * np.abs(self.v).max()
        self.length, self.arrived = 0.0, False

    def objective(self, v: Array, theta: Array) -> float:
        """All but the constraints' term."""
        smoothness = self.choice.xi * roughness(self.penalty.root, v) if self.choice.xi else 0.0
        misfit = np.sum((self.frame.design @ v - self.frame.y) ** 2)
        return float(misfit + smoothness + np.sum((self.point.prior @ theta) ** 2))

    def _merit(self, fit: float, residual: Array, pressure: float) -> float:
        norm = float(np.linalg.norm(residual))
        if self.choice.nu < math.inf:
            return fit + self.choice.nu * norm * norm
        return fit + pressure * max(norm - 100 * self.rounding, 0)

    def _corrected(self, length: float, theta: Array, pressure: float, enough: float) -> tuple[float, Array, float]:
        """The merit and v after going this far and correcting for curvature, and what is left to correct."""
        system, v = self.system.at(theta), self.v + length * self.direction
        wanted, best = self.residual + length * self.change, (math.inf, v, math.inf)
        previous, is_exact = math.inf, self.choice.nu == math.inf
        for _ in range(8):
            residual = self.penalty.side(system.residual(self.frame.to_w(v)))
            size = float(np.linalg.norm(excess := residual - wanted))
            if not size < previous:
                break
            merit = self._merit(self.objective(v, theta), residual, pressure)
            best = (merit, v, size) if is_exact or merit < best[0] else best
            if size <= 10 * self.rounding or size > 0.7 * previous or (merit < enough and not is_exact):
                break
            (correction,) = self.factor.shift(-excess[None])
            v, wanted, previous = v + correction, residual + self.penalty.constraints @ correction, size
        return best

    def take(self, pressure: float) -> tuple[Point | None, float]:
        """The new point, if any lowers the merit, and the gain that the linear model promised, as a share."""
        start = self._merit(self.fit, self.residual, pressure)
        promise = start - self._merit(self.aim, self.residual + self.change, pressure)
        gain = abs(promise) / (start or 1)
        for length in 0.4 ** np.arange(10 if gain > 1e-12 else 1):
            theta = np.clip(self.point.theta + length * self.move, *self.system.unknowns.bounds)
            with np.errstate(all="ignore"):
                merit, v, left = self._corrected(length, theta, pressure, start - 0.8 * length * promise)
            # Off the variety the objective can fall by cheating, so a step from on it must come back near.
            is_near = self.choice.nu < math.inf or left <= max(
                self.norm, 1e-6 * length * self.reach, 1e4 * self.rounding
            )
            if is_near and merit <= start - 1e-3 * length * promise:
                self.length, self.arrived = length, length == 1 and left <= 1e4 * self.rounding
                return self.point._replace(w=self.frame.to_w(v), theta=theta), gain
        return None, gain
