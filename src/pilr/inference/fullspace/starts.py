"""Finding the basin of a nonlinear fit without an initial field: start from the data, and tighten the equation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.penalty import SystemPenalty
from pilr.inference.data.units import term_weights
from pilr.inference.fullspace.gauss_newton import Estimates, GaussNewton
from pilr.inference.fullspace.runs import Runs
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.linalg.solver import Solver

#: The order of smoothness of every start. It is the lowest that leaves no kinks.
ORDER = 2
#: The weight of the equation's relative misfit beside the data's, at each stage. Stages end a decade short of nu.
STAGES = (1e-2, 1.0, 1e2, 1e4)
DECADE = 10
#: What xi is multiplied by from stage to stage. The equation takes over the smoothing, and sharp features can form.
RELEASE = 0.1
#: A stage only has to keep the basin, so it takes a few steps, to a loose tolerance.
STAGE_STEPS = 8
STAGE_TOLERANCE = 2e-2
#: The scan for the smooth curve's xi lowers its logarithm by this much, up to so many times.
STRIDE = 4
STRIDES = 8
#: It ends early if, with more than the first share of the wanted freedom, a stride adds less than the second. Repeated
#: points cannot give so many.
UNDER_WAY = 0.12
SATURATED = 0.02
#: The least freedom that is interpolated from, which keeps its logarithm finite.
LEAST_FREEDOM = 1e-9
#: A smooth curve may stray where a root or a logarithm is undefined. These shares of its swing are tried in turn.
SWINGS = (1, 0.7, 0.4, 0.1, 0)
#: An unobserved field starts at zero, or else at these multiples of its size.
LIFTS = (0, 1, -1, 0.1)

#: The weights of each run at each stage.
Stages: TypeAlias = Sequence[Sequence[Hyperparameters]]


def smooth_curve(objective: Objective) -> tuple[Array, float]:
    """The v of a smooth fit with about half as many degrees of freedom as observations, and its xi.

    Marginal likelihood is no guide here: it would take a sparsely sampled oscillation for noise.
    """
    system = objective.system
    design, y, _ = objective.data_rows(Estimate.of(objective.units.to_w(np.zeros(system.width)), system))
    solver = Solver(design, SystemPenalty(system.select(np.arange(0)), ORDER), objective.family, math.inf)
    curve = solver.curve(0.0, y, None)
    wanted = min(objective.n, len(y), system.width) / 2

    def freedom(log: float) -> float:  # the slope of the log-determinant in log xi is the hat matrix's trace
        return curve.score(math.exp(log - 0.5)).log_ratio - curve.score(math.exp(log + 0.5)).log_ratio

    log = math.log(curve.top() or 1.0)
    fewer = freedom(log)
    for _ in range(STRIDES):
        if (more := freedom(log - STRIDE)) > wanted:
            fewer = max(fewer, LEAST_FREEDOM)
            log -= STRIDE * float(np.clip(math.log(fewer / wanted) / math.log(fewer / more), 0, 1))
            break
        if more - fewer < SATURATED * wanted and fewer > UNDER_WAY * wanted:
            break
        log -= STRIDE
        fewer = more
    xi = math.exp(log)
    return solver.factor(xi, 0.0).solve(y[None], None)[0], xi


def _candidates(objective: Objective, v: Array) -> Iterator[tuple[Array, list[str]]]:
    """Values of w at and near the smooth curve v, each with the words for how it differs."""
    system = objective.system
    is_hidden = np.ones(system.fields)
    is_hidden[[m.field for m in objective.measurements if m.field is not None and m.summary.n]] = 0
    constant = system.basis.constant() if is_hidden.any() else None
    for swing, lift in itertools.product(SWINGS, LIFTS[: 1 if constant is None else None]):
        changes = [f"at {swing:.0%} of its swing"] * (swing < 1) + ["with the unobserved fields off zero"] * bool(lift)
        level = 0 if constant is None else lift * objective.size * np.kron(is_hidden, constant)
        yield objective.units.to_w(swing * v + level), changes


def _curve(objective: Objective) -> tuple[Estimate, list[Hyperparameters], list[str]]:
    """A smooth fit at which the equation is finite, the weights of each stage, and the words for how it was changed."""
    system = objective.system
    v, xi = smooth_curve(objective)
    with np.errstate(all="ignore"):
        found = next((start for start in _candidates(objective, v) if system.is_finite(start[0])), None)
    if found is None:
        raise ValueError(
            "the equation is not finite at a smooth fit of the data; check the domain of its roots, logarithms "
            "and quotients, and the starts of its unknowns"
        )
    weights, unit = term_weights(system, objective.units, found[0])
    stages = [Hyperparameters(xi * RELEASE**k, stage * unit, ORDER, weights) for k, stage in enumerate(STAGES)]
    return Estimate.of(found[0], system), stages, found[1]


def continued(runs: Runs, nu: float, tick: Callable[[], object]) -> tuple[Estimates, Stages]:
    """Estimates near the fit at this nu, and the stages that led there. The runs are in their natural units."""
    estimates: Estimates
    estimates, by_run, (changes, *_) = zip(*map(_curve, runs.objectives))
    stages, steps = [hypers for hypers in zip(*by_run) if hypers[0].nu < nu / DECADE], 0
    for hypers in stages:
        estimates, outcome = GaussNewton(runs, hypers, STAGE_TOLERANCE, tick).minimize(estimates, STAGE_STEPS)
        steps += outcome.steps
    report.current().starts.append(
        "a smooth curve through the data"
        + f", {' and '.join(changes)} so that the equation is finite" * bool(changes)
        + f"; the equation was then tightened in {len(stages)} stages ({steps} steps)" * bool(stages)
    )
    return estimates, stages
