"""The steps of a nonlinear fit. Each solves the linearised problem of every run, with the unknowns eliminated.
Second-order corrections with the same factors then follow the variety's curve."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from pilr import report
from pilr._types import Array
from pilr.inference.fullspace import unknowns
from pilr.inference.fullspace.runs import Runs
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Linearizer
from pilr.linalg.newton import Outcome, Status, Step, damped_newton

#: The smoothness of an UnknownField is tuned at the first few steps. After that the objective must stand still.
RETUNED_STEPS = 2
#: Under an exact constraint the merit is the objective plus a penalty times the violation. The penalty is this many
#: times what the step pays for meeting the constraints, and the violation counts as at least that share of the rest.
PENALTY = 3
LEAST_PENALTY = 1e-3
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
#: once the step keeps that share of its predicted reduction.
CORRECTIONS = 8
CONTRACTION = 0.7
ENOUGH = 0.8
#: A correction may give up this share of that reduction, if that makes it cheaper.
SLACK = 0.01
#: After a whole step, the unknowns may move this many times as far.
LESS_DAMPED = 2.0
#: A step of this share of v is too short to matter, and a gain of this share of the merit is too small to measure.
TINY_STEP = 1e-10
TINY_GAIN = 1e-12
#: If no length helps, a predicted gain of this share still counts as convergence: rounding hides a smaller one.
HIDDEN_GAIN = 1e-6
#: Gains fall geometrically within this factor of the tolerance, which foretells the next one.
GEOMETRIC = 100

Estimates: TypeAlias = Sequence[Estimate]


class RunStep:
    """One run's linearised problem at an estimate, its solution, and the way there.

    A `cost` is its objective, with the term of a finite nu, and the violation of an exact constraint.
    """

    def __init__(self, problem: Linearization, hyper: Hyperparameters, start: Estimate, last_violation: float) -> None:
        self.objective, self.problem, self.hyper, self.start = problem.objective, problem, hyper, start
        self.target, self.factor, self.itinerary = problem.solve(hyper)
        self.is_exact = hyper.nu == math.inf
        #: Whether the defects that the route leaves out must vanish. Under an exact constraint that is all of them.
        self.is_held = self.is_exact or self.itinerary.route.may_cut
        self.v = self.objective.units.to_v(start.w)
        self.residual = problem.penalty.side(problem.system.residual(start.w))
        self.reduced = unknowns.reduce(problem, self.factor, hyper, start.w, self.target) if len(start.theta) else None
        self.last_violation = last_violation

    def aim(self, move: Array) -> None:
        """Beside this move of its unknowns. Sets its costs `now` and, by the linear model, `then`."""
        problem, reduced, theta = self.problem, self.reduced, self.start.theta
        target = self.target + move @ reduced.directions if reduced else self.target
        self.direction = target - self.v
        self.change = problem.penalty.constraints @ self.direction + (move @ reduced.G if reduced else 0)
        # What no step can remove is the inconsistency of exact rows. It is judged after the fit, and ignored here.
        self.removable = -self.change if self.is_exact else self.residual
        self.violation = float(np.linalg.norm(self.removable))
        self.rounding = ROUNDING * problem.size_of_terms(self.start.w)
        if max(self.last_violation / 2, FEASIBLE * self.rounding) < self.violation <= STAGNANT * self.rounding:
            self.rounding = self.violation
        self.is_feasible = not self.is_exact or self.violation <= FEASIBLE * self.rounding
        self.reach = problem.size_of_terms(self.objective.units.stretch(self.direction))
        design, y, sensitivity = problem.data
        modelled = design @ target - y + (0 if sensitivity is None else move @ sensitivity)
        self.now = self._cost(self.objective.misfit(self.v, theta), self.v, self.removable)
        self.then = self._cost(float(np.sum(modelled**2)), target, self.removable + self.change)
        self.left = math.inf  # of the residual's error, after the latest trial

    def _cost(self, misfit: float, v: Array, residual: Array) -> Array:
        value = misfit + (self.hyper.xi and self.hyper.xi * self.objective.roughness(v, self.hyper.order))
        norm = float(np.linalg.norm(residual))
        if self.is_exact:
            return np.array([value, max(norm - IGNORED * self.rounding, 0)])
        return np.array([value + self.hyper.nu * norm * norm, 0])

    def trial(self, length: float, theta: Array) -> tuple[Estimate, Array]:
        """The estimate after going this far and correcting for curvature, and its cost."""
        system, penalty = self.objective.system.at(theta), self.problem.penalty
        reduction = length * (self.now[0] - self.then[0])
        enough = self.now[0] - reduction + (1 - ENOUGH) * abs(reduction)
        v, wanted = self.v + length * self.direction, self.residual + length * self.change
        best, self.left, previous = (np.full(2, math.inf), v), math.inf, math.inf
        for _ in range(CORRECTIONS):
            residual = penalty.side(system.residual(self.objective.units.to_w(v)))
            size = float(np.linalg.norm(excess := residual - wanted))
            if not size < previous:
                break
            unmet = excess + (1 - length) * self.removable if self.is_exact else residual
            cost = self._cost(self.objective.misfit(v, theta), v, unmet)
            if self.is_held or cost[0] < best[0][0]:
                best, self.left = (cost, v), size
            if (
                size <= CORRECTED * self.rounding
                or size > CONTRACTION * previous
                or (cost[0] < enough and not self.is_held)
            ):
                break
            (correction,) = self.factor.shift(-excess[None], SLACK * abs(reduction))
            v, wanted, previous = v + correction, residual + penalty.constraints @ correction, size
        is_near = not self.is_exact or self.left <= max(
            self.violation, NEAR * length * self.reach, FEASIBLE * self.rounding
        )
        return self.start._replace(w=self.objective.units.to_w(best[1]), theta=theta), best[0] + (
            0 if is_near else math.inf
        )


class Progress(NamedTuple):
    """What one step hands to the next."""

    violations: Sequence[float]
    steps: int = 0
    penalty: float = 0.0
    gain: float = 0.0
    reach: float = unknowns.REACH


class FitStep(Step[Estimates]):
    """That of all the runs. It may choose how smooth the UnknownFields are."""

    demand = 1e-3  # a lenient rule, since every trial costs solves

    def __init__(self, runs: Runs, parts: Sequence[RunStep], before: Progress, tol: float, tunes_fields: bool) -> None:
        self.runs, self.parts, self.before, self.tol = runs, parts, before, tol
        self.may_be_last = before.steps > 0 or not tunes_fields
        self.moves = np.empty((len(parts), 0))
        if triangles := [one.reduced.R for one in parts if one.reduced]:
            if tunes_fields and before.steps < RETUNED_STEPS:
                rows = runs.reduced(
                    triangles, [one.start._replace(theta_penalty=one.start.theta_penalty[:0]) for one in parts]
                )
                penalty = unknowns.field_prior(runs.first.system.unknowns, rows.shared(), parts[0].start.theta, runs.n)
                for one in parts:
                    one.start = one.start._replace(theta_penalty=penalty)
            self.moves = runs.reduced(triangles, [one.start for one in parts]).best_moves(runs.n, before.reach)
        self.start = [one.start for one in parts]
        for one, move in zip(parts, self.moves):
            one.aim(move)
        self.common = runs.common_rows(self.start[0])
        now, then = self._cost([one.now for one in parts], 0), self._cost([one.then for one in parts], 1)
        self.penalty = before.penalty
        if any(one.is_exact and one.violation > PENALTY * IGNORED * one.rounding for one in parts):
            least = LEAST_PENALTY * now[0] * (not all(one.is_feasible for one in parts))
            violation = runs.gains**-2 @ [one.violation * one.is_exact for one in parts]
            self.penalty = max(self.penalty, max(PENALTY * (then[0] - now[0]), least) / violation)
        self.merit = self._merit(now)
        self.predicted_reduction = self.merit - self._merit(then)
        if self.predicted_reduction < 0 and not before.steps and any(one.is_held and not one.is_exact for one in parts):
            self.merit -= 2 * self.predicted_reduction  # the start had such defects
            self.predicted_reduction = -self.predicted_reduction
        self.gain = abs(self.predicted_reduction) / (self.merit or 1)
        self.tries = self.tries if self.gain > TINY_GAIN else 1
        self.length = 0.0  # that of the latest trial

    @property
    def progress(self) -> Progress:
        """The damping of the unknowns falls while whole steps succeed."""
        reach = self.before.reach * LESS_DAMPED if self.length == 1 else unknowns.REACH
        return Progress([one.violation for one in self.parts], self.before.steps + 1, self.penalty, self.gain, reach)

    def _cost(self, by_run: Sequence[Array], length: float) -> Array:
        priors = np.sum((self.common @ np.append(length * self.moves[0], 1)) ** 2)
        return self.runs.gains**-2 @ by_run + [priors, 0]

    def _merit(self, cost: Array) -> float:
        return float(cost[0] + (self.penalty and self.penalty * cost[1]))

    def trial(self, length: float) -> tuple[Estimates, float]:
        self.length = length
        found = [
            one.trial(length, np.clip(one.start.theta + length * move, *one.objective.system.unknowns.bounds))
            for one, move in zip(self.parts, self.moves)
        ]
        return [estimate for estimate, _ in found], self._merit(self._cost([cost for _, cost in found], length))

    def is_last(self, length: float) -> bool:
        gain = self.gain
        if length == 1 and gain < min(self.before.gain, GEOMETRIC * self.tol):
            gain = gain * gain / self.before.gain
        is_tiny = all(np.abs(one.direction).max() <= TINY_STEP * np.abs(one.v).max() for one in self.parts)
        is_small = is_tiny or gain <= (self.tol if length else max(self.tol, HIDDEN_GAIN))
        has_arrived = all(
            one.is_feasible or (length == 1 and one.left <= FEASIBLE * one.rounding) for one in self.parts
        )
        return bool(is_small and has_arrived and (self.may_be_last or not length))


class GaussNewton:
    """Minimises the objectives of some runs, each at its own hyperparameters. `latest` is the last step."""

    def __init__(
        self,
        runs: Runs,
        hypers: Sequence[Hyperparameters],
        tol: float,
        tick: Callable[[], object] = lambda: None,
        linearizers: Sequence[Linearizer] = (),
    ) -> None:
        self.runs, self.hypers, self.tol, self.tick = runs, hypers, tol, tick
        self.linearizers = linearizers or [Linearizer() for _ in hypers]
        specs = runs.first.system.unknowns
        self.tunes_fields = bool((~specs.is_number & (specs.bounds[0] < specs.bounds[1])).any())
        self.latest: FitStep | None = None

    def _propose(self, estimates: Estimates) -> FitStep | None:
        before = self.latest.progress if self.latest else Progress([math.inf] * len(estimates))
        self.latest, parts = None, []  # its factors are large
        for k, (objective, hyper) in enumerate(zip(self.runs.objectives, self.hypers)):
            problem = self.linearizers[k](objective, estimates[k]).weighted(hyper.term_weights)
            matrices = (problem.data.design, problem.penalty.constraints)
            if not all(np.isfinite(A.data if sp.issparse(A) else A).all() for A in matrices):
                return None
            parts.append(RunStep(problem, hyper, estimates[k], before.violations[k]))
        self.latest = FitStep(self.runs, parts, before, self.tol, self.tunes_fields)
        report.current().steps += 1
        self.tick()
        return self.latest

    def minimize(self, start: Estimates, steps: int) -> tuple[Estimates, Outcome]:
        """The estimates reached. They have converged if another step would gain less than `tol` of the objective."""
        estimates, outcome = damped_newton(self._propose, start, steps)
        if outcome.status is Status.NOT_FINITE:
            raise ValueError(
                f"the fit {outcome.sentence}; check the domain of its roots, logarithms and quotients, and the starts "
                "and bounds of its unknowns"
            )
        return estimates, outcome
