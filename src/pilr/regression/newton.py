"""Gauss-Newton on the linear routes, for nonlinear equations and unknown parameters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr._types import Array
from pilr.linalg.route import Factor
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
        self.iterations, self.solver_name = 0, ""

    def linearized(self, frame: Frame, point: Point, weights: Array | None) -> Linear:
        return Linear(frame, self.system.at(point.theta), self.route, point.w, weights)

    def minimize(
        self, frame: Frame, choice: Choice, point: Point, steps: int, tol: float, retune: bool
    ) -> tuple[Point, bool]:
        """The point reached, and whether the next step would have gained less than `tol` of the objective.

        `retune` chooses the smoothness of unknown fields again, at the first two steps.
        """
        pressure = 0.0
        for step in range(steps):
            search = _Step(self, frame, choice, point, retune and step < 2)
            self.iterations, self.solver_name = self.iterations + 1, search.factor.name
            self.tick()
            if (
                choice.nu == math.inf and not search.is_feasible
            ):  # the weight of the violation in an exact penalty
                pressure = max(
                    pressure, 3 * (search.aim - search.fit) / search.norm, 1e-3 * search.fit / search.norm
                )
            moved, gain = search.take(pressure)
            point = moved or search.point
            settled = search.is_feasible or choice.nu < math.inf
            if (
                settled
                and (gain <= (tol if moved else max(tol, 1e-6)) or search.is_tiny)
                and not (retune and step == 0 and len(point.prior))
            ):
                return point, True
            if moved is None:
                break
        return point, False


class _Step:
    def __init__(self, method: GaussNewton, frame: Frame, choice: Choice, point: Point, retune: bool) -> None:
        self.system, self.frame, self.choice = method.system, frame, choice
        problem = method.linearized(frame, point, choice.weights)
        self.factor: Factor
        target, self.factor = problem.solve(choice)
        self.penalty, self.v, self.move = problem.penalty, frame.to_v(point.w), np.zeros(len(point.theta))
        self.residual = self.penalty.side(problem.system.residual(point.w))
        pushed = 0.0
        if len(point.theta):
            reduced = unknowns.reduce(problem, self.factor, choice, point.w, target)
            if retune:
                point = point._replace(
                    prior=unknowns.field_prior(
                        self.system.unknowns, reduced.R, point.theta, frame.observations.n
                    )
                )
            self.move = unknowns.best_move(reduced.R, point.prior, point.theta, self.system.unknowns.bounds)
            target, pushed = target + self.move @ reduced.directions, self.move @ reduced.G
        self.point, self.direction = point, target - self.v
        self.change = self.penalty.constraints @ self.direction + pushed  # of the residual, to first order
        self.fit, self.aim = (
            self.objective(self.v, point.theta),
            self.objective(target, point.theta + self.move),
        )
        self.norm = float(np.linalg.norm(self.residual))
        self.rounding = 1e-15 * float(
            np.linalg.norm(
                abs(self.penalty.constraints) @ (np.abs(point.w) / frame.stretch(np.ones(len(self.v))))
            )
        )
        # What the step cannot remove is the inconsistency of the rows, which `fit` reports.
        self.is_feasible = self.norm - np.linalg.norm(self.residual + self.change) <= 1e4 * self.rounding
        self.is_tiny = np.abs(self.direction).max() <= 1e-10 * np.abs(self.v).max()

    def objective(self, v: Array, theta: Array) -> float:
        """All but the constraints' term."""
        L = self.penalty.root
        smoothness = np.sum((v if L is None else L @ v) ** 2) if self.choice.xi else 0.0
        return float(
            np.sum((self.frame.design @ v - self.frame.y) ** 2)
            + self.choice.xi * smoothness
            + np.sum((self.point.prior @ theta) ** 2)
        )

    def take(self, pressure: float) -> tuple[Point | None, float]:
        """The new point, if any lowers the merit, and the gain that the linear model promised, as a share."""
        nu = self.choice.nu

        def merit(fit: float, residual: Array) -> float:
            norm = float(np.linalg.norm(residual))
            if nu < math.inf:
                return fit + nu * norm**2
            return fit + pressure * max(norm - 1e2 * self.rounding, 0)

        start = merit(self.fit, self.residual)
        promise = start - merit(self.aim, self.residual + self.change)
        no_data = np.zeros((1, len(self.frame.y)))
        for length in 0.4 ** np.arange(10):
            theta, v = (
                np.clip(self.point.theta + length * self.move, *self.system.unknowns.bounds),
                self.v + length * self.direction,
            )
            system, wanted = self.system.at(theta), self.residual + length * self.change
            best, pushed, previous = (math.inf, v), 0.0 * wanted, math.inf
            with np.errstate(all="ignore"):
                for _ in range(8):
                    residual = self.penalty.side(system.residual(self.frame.to_w(v)))
                    excess = residual - wanted - pushed
                    size = float(np.linalg.norm(excess))
                    if not size < previous:
                        break
                    value = merit(self.objective(v, theta), residual)
                    best = (value, v) if value < best[0] or nu == math.inf else best
                    if (
                        size <= 10 * self.rounding
                        or size > 0.7 * previous
                        or (nu < math.inf and value < start - 0.8 * length * promise)
                    ):
                        break
                    (correction,) = self.factor.solve(no_data, -excess[None])
                    v, pushed, previous = (
                        v + correction,
                        pushed + excess + self.penalty.constraints @ correction,
                        size,
                    )
                # Off the variety the objective can fall by cheating, so a step from on it must come back near.
                strays = nu == math.inf and not min(size, previous) <= max(
                    self.norm, 1e-3 * np.linalg.norm(length * self.scale_of_move()), 1e4 * self.rounding
                )
            if best[0] <= start - 1e-3 * length * promise and not strays:
                return self.point._replace(w=self.frame.to_w(best[1]), theta=theta), abs(promise) / (
                    start or 1
                )
            if abs(promise) <= 1e-12 * start:
                break
        return None, abs(promise) / (start or 1)

    def scale_of_move(self) -> Array:
        return abs(self.penalty.constraints) @ np.abs(self.direction) * 1e-3
