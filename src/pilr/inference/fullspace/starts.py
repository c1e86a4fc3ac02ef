"""Finding the basin of a nonlinear fit without an initial field: start from the data, and tighten the equation."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.penalty import SystemPenalty
from pilr.inference.data.units import term_weights
from pilr.inference.fullspace.gauss_newton import GaussNewton
from pilr.inference.initial_values import value_and_slope
from pilr.inference.objective import Estimate, Hyperparameters, Objective
from pilr.inference.residuals import WHITE, highest_score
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
#: Unknowns that were held until the last stage may be decades off, which takes more.
RELEASED_STEPS = 20
#: That path is taken if it leaves under this share of what the other does. Less may be the loose tolerance.
BETTER = 0.8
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


def _rate(t: Array, y: Array) -> float:
    """The typical rate of change of a field with these readings."""
    crossings = np.count_nonzero(np.diff(y[np.argsort(t, kind="stable")] > y.mean()))
    return max(int(crossings), 1) / (float(np.ptp(t)) or 1.0)


def initial_guess(objective: Objective, free: Sequence[tuple[str, int]], sizes: Array) -> tuple[Array, Array, Array]:
    """A level for each field of these sizes; rows of guesses and of sizes for the `free` initial values of an ODE,
    each a field and an order; and which of those belong to a field that is not observed."""
    system = objective.system
    axis = system.basis.axes[0]
    early = np.column_stack([sizes, 0 * sizes, np.full(len(sizes), 1 / np.ptp(system.basis.domain[axis]))])
    is_hidden = np.ones(len(sizes), bool)
    for measurement in objective.measurements:
        if measurement.field is not None and measurement.witness is not None:
            points, witness = measurement.witness
            t, y = points[axis], witness.values
            early[measurement.field] = *value_and_slope(t, y, sizes[measurement.field]), _rate(t, y)
            is_hidden[measurement.field] = False
    keys = [(system.names.index(field), order) for field, order in free]
    guesses = [early[k, order] if order < 2 else 0.0 for k, order in keys]
    scales = [sizes[k] * early[k, 2] ** order for k, order in keys]
    return early[:, 0], np.array([guesses, scales]), is_hidden[[k for k, _ in keys]]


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


def _tightened(
    objective: Objective,
    estimate: Estimate,
    stages: Sequence[Hyperparameters],
    tick: Callable[[], object],
    steps: int = STAGE_STEPS,
) -> tuple[Estimate, int]:
    """The estimate after the stages, and the steps that they took."""
    taken = 0
    for hyper in stages:
        estimate, outcome = GaussNewton(objective, hyper, STAGE_TOLERANCE, tick).minimize(estimate, steps)
        taken += outcome.steps
    return estimate, taken


def _from_held(
    objective: Objective,
    first: Estimate,
    rival: Estimate,
    stages: Sequence[Hyperparameters],
    tick: Callable[[], object],
) -> Estimate | None:
    """A loose equation shrinks the factor of a derivative that the readings barely show, and may lose it for good. So
    here the unknowns keep their starts until the equation is exact. None if the `rival` then does as well."""
    exact = stages[-1]._replace(nu=math.inf)
    system = objective.system
    try:
        rival = _tightened(objective, rival, [exact], tick, 2)[0]
        if highest_score(objective, rival) < WHITE:
            return None
        held = objective.changed(system=system.holding(np.ones(len(first.theta), bool), first.theta))
        found = _tightened(held, first, [*([] if system.is_linear else stages), exact], tick)[0]
        found = _tightened(objective, found, [exact], tick, RELEASED_STEPS)[0]
    except ValueError:  # it is not finite there
        return None
    return found if objective.value(exact, found) < BETTER * objective.value(exact, rival) else None


def approach(
    objective: Objective, nu: float, tick: Callable[[], object], tries_held: bool = False
) -> tuple[Estimate, list[Hyperparameters]]:
    """An estimate near the fit at this nu, and the stages that led there. The objective is in its natural units.

    If it `tries_held`, the unknowns are also held at their starts for a while, as a stepped trajectory would hold them.
    """
    system = objective.system
    v, xi = smooth_curve(objective)
    with np.errstate(all="ignore"):
        found = next((start for start in _candidates(objective, v) if system.is_finite(start[0])), None)
    if found is None:
        raise ValueError(
            "the equation is not finite at a smooth fit of the data; check the domain of its roots, logarithms "
            "and quotients, and the starts of its unknowns"
        )
    w, changes = found
    first = Estimate.of(w, system)
    weights, unit = term_weights(system, objective.units, w)
    stages = [
        Hyperparameters(xi * RELEASE**k, stage * unit, ORDER, weights)
        for k, stage in enumerate(STAGES)
        if stage * unit < nu / DECADE
    ]
    estimate, steps = _tightened(objective, first, stages, tick)
    words = (
        "a smooth curve through the data"
        + f", {' and '.join(changes)} so that the equation is finite" * bool(changes)
        + f"; the equation was then tightened in {len(stages)} stages ({steps} steps)" * bool(stages)
    )
    if tries_held and nu == math.inf and (other := _from_held(objective, first, estimate, stages, tick)):
        estimate = other
        words += ", and with more success at the starts of the unknowns"
    report.current().starts.append(words)
    return estimate, stages
