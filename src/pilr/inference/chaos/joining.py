"""From windows that follow the readings to one solution that does, by Gauss-Newton steps of multiple shooting.

Under a coarse grid or a wrong equation no solution may follow them. The windows then stay apart, and are fitted as runs
that share the unknowns.
"""

import contextlib
import copy
import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.forward.joined import chosen_pins, closure
from pilr.forward.model import SteppedModel
from pilr.forward.stepping import Singular, Solution
from pilr.forward.windows import CLOSING, Windowed, Windows, lead_of
from pilr.inference.chaos.tracking import Track, tracked
from pilr.inference.evidence import Evidence, noise_variances, tuned
from pilr.inference.hessian.cholesky import diagonals
from pilr.inference.hessian.schur import Gram, Hessian
from pilr.inference.optimise.mode import SCORING_STEPS, Rules
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.problem.runs import Discretisation, Problem, Trial
from pilr.inference.problem.sampler import Run

#: A mode is released if the earliest readings resolve this share of it.
RESOLVED = 0.5
#: For joining, a typical window is cut into this many.
PIECES = 2
#: Joining takes up to so many steps, each at the first of those lengths that narrows the gaps. It gives up after this
#: many of the shortest where steps cost little, and otherwise after one, or none if it looks no good.
SHORTEST = 3
STEPS = 16
LENGTHS = (1.0, 0.5, 0.2)
#: It has succeeded once closing the gaps, and the next step, move the solution by under this share of the fields'
#: sizes. The fit then takes that step, whose error is of the second order.
JOINED = 0.005
#: Gaps under this share of those sizes need not narrow.
NARROW = 1e-3
#: It is not worth it if it would leave this many times the residuals of the windows, and over that share of the
#: readings' size.
WORSE = (1.5, 0.05)
#: Windows that stay apart take up to so many steps. A side then moves each by this many of its standard errors, for one
#: standard deviation of its prior, so that the prior is as good as flat.
APART_STEPS = 3
LEVERAGE = 100.0


def last_step(problem: Problem) -> float:
    """The square, in standard errors, of a step that is small enough to end with."""
    return max(problem.n * (JOINED / max(problem.noise, math.sqrt(JOINED) / 2)) ** 2, 1)


def _damped(trial: Trial, length: float) -> Trial:
    """With that share of the closing of its gaps."""
    states = list(map(copy.copy, trial.states))
    for state in states:
        apart = state.solution.linearised.at.w
        state.solution = state.solution._replace(w=apart + length * (state.solution.w - apart))
    return trial._replace(states=states)


def _gap(trial: Trial) -> float:
    return max(state.solution.linearised.gap for state in trial.states)


def _join(search: Search, rules: Rules) -> bool:
    """The readings of its trial have their gaps closed to first order, so one step moves x and closes them."""
    shortest, first = 0, search.problem.variances
    for _ in range(STEPS):
        trial, search.jacobians = search.trial, None
        evidence = Evidence(search.linearised(), search.unknowns(), search.prior, search.problem.variances)
        is_worse = (evidence.squares > search.problem.counts * np.maximum(WORSE[0] ** 2 * first, WORSE[1] ** 2)).any()
        if is_closed := max(closure(state.solution) for state in trial.states) < JOINED:
            evidence = tuned(evidence, rules.is_known, rules.least, SCORING_STEPS, False, math.inf)[0]
            search.prior, search.problem.variances = evidence.prior, evidence.variances
        by_theta, by_z = evidence.theta_step, evidence.z - trial.z
        if is_closed and evidence.gain < last_step(search.problem):
            return not is_worse
        for length in LENGTHS:
            point = trial.theta + length * by_theta, trial.z + length * by_z
            other = search.solved(trial.grid, *point, near=_damped(trial, length))
            if other and _gap(other) < max((1 - length / 4) * _gap(trial), NARROW):
                search.trial = other
                report.current().steps += 1
                break
        shortest += length == LENGTHS[-1]
        if search.trial is trial or shortest > (SHORTEST if search.is_cheap else not is_worse):
            return False
    return is_closed and not is_worse


def _ridge(trial: Trial) -> float:
    """A window's state may move as far as the widest gap, in all."""
    return len(trial.states[0].sampler.model.windows.entries) / max(_gap(trial), NARROW) ** 2  # type: ignore[union-attr]


def _as_runs(search: Search) -> tuple[Hessian, tuple[Array, Array]]:
    """The Hessian and the gradients of all the windows, in theta and in how much of its basis each holds."""
    problem, trial, p = search.problem, search.trial, search.problem.slots.shape[1]
    blocks, windows, slots = [], [], list[Array]()
    for state, own in zip(trial.states, problem.slots):
        model = state.sampler.model
        assert isinstance(model, Windowed)
        by_theta, held = np.split(np.eye(p + model.count), [p])
        moves = state.sampler.units[:, None] * by_theta, np.zeros((len(model.released), p + model.count))
        J = model.held_tangent(
            model.march_of(state.solution), state.slopes.reader, moves, np.tile(held, (len(model.spans), 1, 1)), CLOSING
        )[0]
        blocks.append(J if state.slopes.direct is None else J + state.slopes.direct @ moves[0])
        windows.append(len(slots) + model.joints.searchsorted(state.sampler.middle_levels, "right"))
        slots += [own] * len(model.spans)
    order, places = (window := np.concatenate(windows)).argsort(kind="stable"), np.array(slots)
    J = problem.whitened(trial, np.vstack(blocks))[order]
    residuals = (problem.residuals(trial) / np.sqrt(problem.variances)[problem.column])[order]
    cuts = window[order].searchsorted(np.arange(len(slots))[:, None] + [0, 1])
    by_theta, by_held = np.hsplit(np.array([residuals[a:b] @ J[a:b] for a, b in cuts]), [p])
    unknowns, grams = search.unknowns(), Gram.of(J, cuts, np.zeros(by_held.shape[1], bool)).combined(np.ones(1))
    precision = np.full(by_held.shape[1], _ridge(trial))
    hessian = Hessian(grams, places, precision, unknowns.precision, unknowns.is_held)
    return hessian, (unknowns.gradient + np.bincount(places.ravel(), by_theta.ravel(), problem.unknowns), by_held)


def _following(search: Search, hessian: Hessian, steps: Array) -> list[Run]:
    """Its runs, with windows that follow the unknowns as this Hessian says, and that have taken these steps."""
    runs, first = [], 0
    for run, state, z in zip(search.problem.runs, search.trial.states, search.trial.z):
        model, units = state.sampler.model, state.sampler.units
        assert isinstance(model, Windowed)
        own = range(first, first := first + len(model.spans))
        follows = np.array([np.hstack([hessian.couplings[k] / units, hessian.factors[k].root()]) for k in own])
        moves = np.zeros((len(units), 1)), np.zeros((len(model.released), 1))
        w = model.moved(state.solution, moves, steps[own, :, None])
        scales = LEVERAGE / search.prior.spread[entries := model.windows.entries]
        windows = model.windows._replace(grid=model.grid, w=w, follows=follows)
        runs.append(run._replace(windows=windows._replace(offsets=-scales * z[entries], scales=scales)))
    return runs


def _restarted(last: Search, runs: Sequence[Run], grid: Discretisation, near: Trial | None = None) -> Search | None:
    """The same point, in the windows of these runs."""
    (problem := copy.copy(last.problem)).runs = list(runs)
    trial = problem.solved(grid.for_runs(runs), last.prior.modes, *last.trial[:2], near=near)
    return trial and Search(problem, last.parameters, last.prior, trial, last.tick)


def _apart(search: Search, is_known: Array) -> Search:
    """The windows as runs: each step moves their own states, and then the unknowns with the states following."""
    for _ in range(APART_STEPS):
        hessian, gradients = _as_runs(search)
        by_theta = hessian.theta_step(*gradients, search.parameters.bounds - search.trial.theta)
        by_held, before = hessian.z_step(gradients[1], 0 * by_theta), search.merit(search.trial)
        for length in (*LENGTHS, 0):
            other = _restarted(search, _following(search, hessian, length * by_held), search.trial.grid)
            trial = other and other.solved(other.trial.grid, other.trial.theta + length * by_theta, other.trial.z)
            if other and trial and (not length or other.merit(trial) < before):
                (search := other).trial = trial
                break
        if before - search.merit(search.trial) < len(gradients[1]):
            break
    problem = search.problem
    spent = np.sum(1 - diagonals(hessian.factors.inverse()[len(problem.runs) :]) * _ridge(search.trial))
    search.spent = spent * problem.counts / problem.n
    squares = problem.misfits(problem.residuals(search.trial))
    problem.variances = np.where(
        is_known, problem.variances, noise_variances(squares, problem.counts, search.spent, problem.variances)
    )
    return search


def _tracks(early: Search, problem: Problem, grid: Discretisation) -> tuple[list[Track], Array] | None:
    """Of each run in turn, with the last unknowns."""
    theta, root, tracks = early.trial.theta.copy(), early.hessian().theta_root, []
    for k, (sampler, slots) in enumerate(zip(grid.samplers, problem.slots)):
        if (track := tracked(early, problem, sampler, k, theta, root)) is None:
            return None
        tracks.append(track)
        theta[slots], root[slots] = track.theta, 0
        root = np.pad(root, ((0, 0), (0, track.theta_root.shape[1])))
        root[slots, -track.theta_root.shape[1] :] = track.theta_root
    return tracks, theta


def _shortened(joints: list[int], model: SteppedModel) -> Array:
    """With more between them, so that a window keeps near its track when the unknowns change."""
    ends = [0, *joints, model.levels]
    longest = max(np.median(np.diff(ends)) / PIECES, lead_of(model))
    pieces = (np.linspace(a, b, max(round((b - a) / longest), 1), endpoint=False) for a, b in pairwise(ends))
    return np.concatenate(list(pieces))[1:].astype(int)


def _pinned(run: Run, model: SteppedModel, at: Solution, scales: Array, z: Array) -> Run:
    assert run.windows is not None
    pins, values = chosen_pins(Windowed(model, run.windows), at)
    scales = at.sizes[pins.fields] * scales
    return run._replace(windows=run.windows._replace(pins=pins, offsets=values - scales * z, scales=scales))


def in_windows(
    early: Search, resolution: Array, problem: Problem, grids: Sequence[Discretisation], rules: Rules
) -> Search | None:
    """A search of the whole problem, from one of its `early` readings, whose modes have this `resolution`. It is joined
    on each of the grids in turn, unless that fails. None if the filter blows up."""
    if (found := _tracks(early, problem, grids[0])) is None:
        return None
    (tracks, theta), prior, z = found, early.prior, early.trial.z
    entries = np.flatnonzero((resolution > RESOLVED * len(tracks)) | prior.is_flat)
    apart, pinned, none = [], [], np.zeros(len(entries))
    for k, (run, sampler, track) in enumerate(zip(problem.runs, grids[0].samplers, tracks)):
        model = sampler.model
        assert isinstance(model, SteppedModel)
        times = model.grid.axis[model.grid.axes[model.time]].nodes
        windows = Windows(times[np.array(track.joints) - 1], model.grid, track.w, prior.modes, entries, none, none)
        apart.append(run._replace(windows=windows))
        short = run._replace(windows=windows._replace(joints=times[_shortened(track.joints, model) - 1]))
        at = Solution(track.w, sampler.units * theta[run.slots], problem.sizes, model.levels)
        pinned.append(_pinned(short, model, at, 1 / prior.spread[entries], z[k, entries]))
    first = Search(problem, early.parameters, prior, early.trial._replace(theta=theta), early.tick)
    squares = np.sum([track.squares for track in tracks], axis=0)
    first.problem.variances = np.where(
        rules.is_known | (squares == 0), early.problem.variances, squares / problem.counts.clip(1)
    )
    search: Search | None = first
    with contextlib.suppress(Chaotic, Singular):
        for grid in grids:
            search = search and _restarted(search, pinned, grid, search.trial)
            search = search if search and _join(search, rules) else None
        if search:
            return search
    search = _restarted(first, apart, grids[-1])
    return search and _apart(search, rules.is_known)
