"""The mode under the likeliest prior. Tuning, more modes, reweighting and steps alternate until it stands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Grid
from pilr.inference.evidence import Evidence, tuned
from pilr.inference.optimise.parameters import Degeneracy
from pilr.inference.optimise.search import GRADIENT, Search
from pilr.inference.problem.runs import Problem, Trial
from pilr.linalg.newton import Outcome, Status

#: With one Hessian, a search takes up to this many steps.
STEPS = 12
#: One tuning takes up to this many. That of an iterative search takes that many, and only near a mode.
SCORING_STEPS = 12
ITERATIVE_STEPS = 3
#: The prior is tuned again after a step whose square is over this many standard errors'. A search that stalls under it
#: has reached the accuracy of its gradients.
SETTLED = 1.0
#: A search stops once this many iterations have not lowered its deviance by that much.
IDLE_ITERATIONS = 15
PROGRESS = 0.01
#: Those limits are for this many degrees of freedom of unknown functions or of an iterative search, and grow with more.
SLACK_FREEDOM = 10
#: Weights that follow the fit converge slowly, so the tolerance is then this share of itself.
REWEIGHTED = 0.1
#: A function needs more modes while those left out would add over this many degrees of freedom to a run, and over that
#: share of all its own. It then takes those that leave out a third of that, but grows within these factors.
LEAST_FREEDOM = 0.1
FREEDOM_SHARE = 0.005
GROWTH = (1.25, 3)
#: Past this many modes, free values may leave out more, by the square of their number.
COSTLY = 200
#: An unknown function that enters nonlinearly, or a relaxed fit, may leave out this many times as much. Their errors
#: are rougher.
LENIENT = 10.0
#: It has enough with so many modes, and that many for each reading. The rest act on the readings as noise does.
AMPLE = (800, 4)
#: The decay of the effects is measured among more modes than this.
DECAY_MODES = 50
#: Modes are saturated if the readings resolve this share of them.
SATURATED = 0.85
#: No mode keeps less than this share of its prior variance, for that count.
UNRESOLVED = 1e-12
#: The prior stands after this many tunings with the same modes, since it may creep along a ridge of the evidence.
TUNINGS = 10
#: With an unknown function or a defect that enters nonlinearly, the noise's variance is taken as at least this share of
#: that of the present residuals (Hanke, 1997). The former also takes no step while it lacks modes, since its last ones
#: would go wild.
TRUSTED = 0.04
#: Its linearisation is trusted for this share of its size, or of half its distance from its start.
RADIUS = 0.5
#: This many times the kept modes are examined for one that the residuals show. Its score must pass the largest that
#: chance gives by this much, in squares.
EXAMINED = 16
SURPRISE = 12.0


class Rules(NamedTuple):
    """What a search may change beside x. `follow` gives the readings the weights of a trial, from their freedoms."""

    is_tuned: bool
    is_known: Array  # for each column, whether its noise is
    least: Array  # for each column, the variance of that noise; or if it is not known, a lower bound
    stated: Grid
    follow: Callable[[Problem, Trial, Array], None] | None = None
    most_modes: int = 0  # of a run


class Mode(NamedTuple):
    """Where a search ended. It `is_cut` if it has fewer modes than it needs."""

    outcome: Outcome
    evidence: Evidence
    deviance: float
    degeneracy: Degeneracy
    is_cut: bool


def _wanted(search: Search, evidence: Evidence, stated: Grid) -> dict[int, int]:
    """How many more modes, for each function that needs some. The readings are taken to feel those that were left out
    as they do the last ones, which is cautious where rough modes decay. For an unknown function, or where
    modes are many, that decay is extrapolated."""
    wanted, prior, runs = {}, search.prior, len(search.trial.z)
    resolution = (evidence.resolution / runs / prior.shares).clip(0, 1 - UNRESOLVED)
    for k, one in enumerate(prior.spectra):
        if not (count := len(one.modes.entries)):
            continue
        effects = prior.precision * resolution / (1 - resolution)
        further = one.next_modes(int(GROWTH[1] * count), [stated])
        ratios = (effect := np.median(effects[one.roughest()])) * one.variances(further, one.hyper)
        if (
            (one.sharers or prior.size > COSTLY)
            and count > DECAY_MODES
            and 0 < effect < (before := np.median(effects[one.roughest(2)]))
        ):
            ratios *= (effect / before) ** np.log2(1 + np.arange(len(further)) / count)
        omitted = np.cumsum((ratios / (1 + ratios))[::-1])[::-1]
        allowed = max(LEAST_FREEDOM, FREEDOM_SHARE * resolution[one.modes.entries].sum())
        allowed *= 1 if one.sharers else max(prior.size / COSTLY, 1) ** 2
        is_lenient = one.sharers and not search.parameters.is_straight
        allowed *= LENIENT if is_lenient or search.problem.runs[0].is_relaxed else 1
        spare = max(AMPLE[0], AMPLE[1] * search.problem.n) - count if is_lenient else len(further)
        if len(omitted) and omitted[0] > allowed and (not is_lenient or spare > count / AMPLE[1]):
            least, most = (math.ceil((factor - 1) * count) for factor in GROWTH)
            most = min(most, spare) if is_lenient else most
            wanted[k] = min(max(int(np.sum(omitted > allowed / 3)), least), most)
    return wanted


def is_saturated(search: Search, mode: Mode) -> bool:
    """Whether the readings resolve nearly all the modes of some function that has many, and so need far more."""
    resolution = mode.evidence.resolution / len(search.trial.z)
    kept = (resolution[one.entries] for one in search.prior.modes if len(one.entries) > DECAY_MODES)
    return any(one.mean() > SATURATED for one in kept)


def widen(search: Search, wanted: dict[int, int], rules: Rules) -> bool:
    """Adds those that the coarse grid carries. False if that is under a fifth of what one wants and could have."""
    share = min((rules.most_modes - search.prior.size) / sum(wanted.values()), 1)
    spectra, stated = search.prior.spectra, rules.stated
    added = {
        k: spectra[k].next_modes(max(math.ceil(share * count), 0), [stated, search.coarse.grid])
        for k, count in wanted.items()
    }
    if any(5 * len(added[k]) < len(spectra[k].next_modes(count, [stated])) for k, count in wanted.items()):
        return False
    search.prior = search.prior.with_modes(added)
    search.trial = search.trial.widened(search.prior.size)
    return True


def converge(search: Search, rules: Rules, limit: int, tolerance: float) -> Mode:
    """In up to so many iterations, until the square of the next step is under the tolerance, in standard errors."""
    problem, widened, gain = search.problem, 0, math.inf
    least_deviance, improved = math.inf, 0
    tolerance *= REWEIGHTED if rules.follow else 1
    is_cautious = rules.is_tuned and search.prior.sharers.any() and not search.parameters.is_straight
    for iteration in range(1, limit + 1):
        at = search.linearised()
        grams = at.grams.combined(problem.variances)
        degeneracy = search.degeneracy(grams)
        evidence = Evidence(at, search.unknowns(degeneracy.is_held), search.prior, problem.variances, grams)
        is_floored = is_cautious or (problem.runs[0].is_relaxed and not search.parameters.is_straight)
        least = np.maximum(rules.least, is_floored * TRUSTED * at.squares / np.maximum(at.counts, 1))
        radius = RADIUS * max(np.linalg.norm(at.z[0, at.grams.common]) / 2, 1) if is_cautious else math.inf
        scorings = (ITERATIVE_STEPS * (gain < problem.n) if search.is_iterative else SCORING_STEPS) * rules.is_tuned
        with report.stage("tuning"):
            evidence, deviance = tuned(evidence, rules.is_known, least, scorings, iteration > widened + TUNINGS, radius)
            search.tick()
        search.prior, problem.variances = evidence.prior, evidence.variances
        wanted = _wanted(search, evidence, rules.stated) if rules.is_tuned else {}
        if is_cautious and wanted and iteration < limit and widen(search, wanted, rules):
            widened = iteration
            continue
        slack = max(evidence.resolution[evidence.grams.common].sum() / SLACK_FREEDOM, 1) if is_cautious else 1
        slack = max(evidence.freedoms.sum() / SLACK_FREEDOM, 1) if search.is_iterative else slack
        steps = 1 if search.is_iterative or (wanted and search.prior.size < rules.most_modes) else STEPS
        descent = search.descend(evidence.grams, evidence.hessian, steps, slack * tolerance)
        gain = descent.first
        is_met = descent.left < slack * (
            max(SETTLED, tolerance) if descent.has_stalled or search.is_iterative else tolerance
        )
        is_strict = (rules.follow or search.is_cheap) and not descent.has_stalled
        is_settled = descent.first < slack * (tolerance if is_strict else max(SETTLED, tolerance))
        if wanted and iteration < limit and widen(search, wanted, rules):
            widened = iteration
            continue
        is_done = (
            is_met
            and is_settled
            and search.jacobians is not None
            and (iteration > 1 or not (rules.follow or search.is_iterative))
        )
        if is_done or (descent.has_stalled and not is_met):
            return Mode(
                Outcome(Status.CONVERGED if is_done else Status.STALLED, iteration),
                evidence,
                deviance,
                degeneracy,
                bool(wanted),
            )
        if deviance < least_deviance - PROGRESS:
            least_deviance, improved = deviance, iteration
        elif iteration > max(improved, widened) + IDLE_ITERATIONS and not rules.follow:
            return Mode(Outcome(Status.IDLE, iteration), evidence, deviance, degeneracy, bool(wanted))
        if wanted and search.coarse.grid is not rules.stated and search.prior.size < rules.most_modes:
            break
        if rules.follow:
            rules.follow(problem, search.trial, evidence.freedoms)
    return Mode(Outcome(Status.OUT_OF_STEPS, iteration), evidence, deviance, degeneracy, bool(wanted))


def missed_modes(search: Search, mode: Mode, trial: Trial) -> dict[int, Array]:
    """For each function whose residuals show a mode that was left out, the modes up to that one. A smooth spectrum
    would never ask for it. Its effect is taken as that of the last modes, which is cautious where rough ones decay."""
    problem, prior = search.problem, search.prior
    further = {
        k: one.next_modes(EXAMINED * len(one.modes.entries), [trial.grid.grid])
        for k, one in enumerate(prior.spectra)
        if len(one.modes.entries)
    }
    if (wide := prior.with_modes(further)).size == prior.size:
        return {}
    p = problem.slots.shape[1]
    cotangents = problem.unweighted(trial, problem.by_column(problem.residuals(trial)))
    gradients = trial.adjoint(wide.modes, cotangents, GRADIENT)[:, p:] @ (1 / problem.variances[problem.counts > 0])
    effects, scores = mode.evidence.grams.diagonal(), np.zeros(wide.size)
    for one, widened in zip(prior.spectra, wide.spectra):
        if len(new := widened.modes.entries[len(one.modes.entries) :]):
            own, effect = gradients[:, new], effects[:, p + one.roughest()].mean(axis=1, keepdims=True)
            own, effect = (own.sum(axis=0, keepdims=True), effect.sum()) if one.sharers else (own, effect)
            scores[new] = np.max(own**2 / np.where(effect, effect, np.inf), axis=0)
    bar = 2 * math.log(wide.size * len(trial.z)) + SURPRISE
    found = {k: scores[wide.modes[k].entries[len(prior.modes[k].entries) :]] for k in further}
    return {k: further[k][: one.argmax() + 2] for k, one in found.items() if one.max(initial=0) > bar}
