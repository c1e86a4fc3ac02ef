"""Where a search begins: a few modes are fitted to the earliest readings, and the horizon then grows."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from pilr._types import Array
from pilr.inference.hessian.schur import Hessian
from pilr.inference.objective import FIRST_NOISE
from pilr.inference.optimise.parameters import Parameters
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.prior import LINEAR, Prior
from pilr.inference.problem.runs import Discretisation, Problem
from pilr.inference.problem.sampler import model_of

#: The shares of the readings that are fitted in turn.
HORIZONS = (1 / 8, 1 / 4, 1 / 2, 1)
#: Each takes up to so many steps, until one would gain under this share of the merit. One under that share is not
#: taken.
STEPS = 8
GAIN = 0.1
NEEDLESS = 1e-4
#: After the first, the noise is taken as their residual, but as no less than this share of their size.
LEAST_NOISE = 0.02
#: Where the solution blows up, the horizon grows by half as much, up to so many times in all.
SETBACKS = 8
#: A search has lost the readings if it leaves over this share of their size. Chaos is the cause if small changes have
#: grown by that factor.
UNEXPLAINED = 0.5
SENSITIVE = 100.0


def with_scales(search: Search, stated: Parameters) -> Parameters:
    """Each unknown that starts at 0 takes the scale that its effect shows."""
    if stated.centre.all():
        return stated
    problem = search.problem
    effects = problem.gathered(search.grams().diagonal().sum(axis=0)[:, : problem.slots.shape[1]])
    is_shown = (stated.centre == 0) & (effects > 0) & search.trial.z.any()  # constant fields show only rounding
    shown = np.sqrt(problem.n / np.where(is_shown, effects, 1)) / LINEAR
    return stated._replace(scale=np.where(is_shown, shown, stated.scale))


def fit_horizon(search: Search, stated: Parameters) -> Parameters:
    """The unknowns are held loosely, since the early readings may not show them. Returns the parameters, with the
    scales that their effects have shown."""
    problem, origin = search.problem, search.trial.theta
    search.is_rough = True
    for _ in range(STEPS):
        grams = search.grams().combined(problem.variances)
        stated = with_scales(search, stated)
        search.parameters = stated.held_near(origin)
        unknowns = search.unknowns(stated.scale == 0)
        precision = search.prior.precision + search.prior.is_flat / search.reach**2
        hessian = Hessian(grams, problem.slots, precision, unknowns.precision, unknowns.is_held)
        before = search.merit(search.trial)
        descent = search.descend(grams, hessian, 1, NEEDLESS * before)
        if descent.has_stalled or descent.first < GAIN * before:
            break
    trial, search.is_rough = search.trial, False
    counts = problem.squares(np.ones(len(trial.own)) * trial.seen)
    variances = problem.squares(problem.residuals(trial)) / np.maximum(counts, 1)
    problem.variances = np.maximum(variances, LEAST_NOISE**2)
    return stated


def horizon_of(grid: Discretisation, share: float) -> int:
    """The levels that this share of the readings needs; 0 for all the levels."""
    levels = grid.last_levels
    rank = math.ceil(share * len(levels)) - 1
    return (int(np.partition(levels, rank)[rank]) + 1) % grid.model.levels * (share < 1)


def grown(
    problem: Problem,
    parameters: Parameters,
    prior: Prior,
    grids: Callable[[Discretisation | None], Iterable[Discretisation]],
    theta: Array,
    z: Array,
    shares: tuple[float, ...],
    tick: Callable[[], object],
) -> Search | None:
    """From theta and z, over these horizons; a linear problem needs none. None if it cannot reach the
    last level. `grids` gives those to try in turn, from the one that it is on."""
    ahead = list(shares or [1.0])
    search = None
    reached, setbacks = 0.0, 0
    while ahead:
        own = search.problem if search else problem
        trials = (
            own.solved(grid, prior.modes, theta, z, horizon_of(grid, ahead[0]))
            for grid in grids(search.coarse if search else None)
        )
        if (trial := next(filter(None, trials), None)) is None:
            if (setbacks := setbacks + 1) > SETBACKS or model_of(problem.runs[0].system).levels == 1:
                return None
            ahead.insert(0, (reached + ahead[0]) / 2)
            continue
        reached = ahead.pop(0)
        if search is None:
            search = Search(problem, parameters, prior, trial, tick)
            search.problem.variances = np.full(len(problem.counts), FIRST_NOISE**2)
        elif (trial.grid, trial.horizon) == (search.trial.grid, search.trial.horizon):
            continue
        search.trial, search.coarse = trial, trial.grid
        parameters = search.parameters = fit_horizon(search, parameters) if shares else parameters
        if shares and search.problem.noise > UNEXPLAINED and search.growth > SENSITIVE:
            raise Chaotic
        theta, z = search.trial.theta, search.trial.z
    return search
