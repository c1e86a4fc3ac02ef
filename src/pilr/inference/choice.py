"""Which starts a fit needs, and which of their fits it keeps."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.forward.stepping import Singular
from pilr.inference import defects
from pilr.inference.evidence import LEAST_NOISE
from pilr.inference.fit import Fit, finished
from pilr.inference.hierarchy import GridHierarchy
from pilr.inference.objective import OWN_FREEDOM, Estimate, Objective
from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.optimise.mode import converge, is_saturated
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.problem.runs import Trial
from pilr.inference.problem.sampler import units_of
from pilr.inference.residuals import highest_score
from pilr.inference.starts.horizons import UNEXPLAINED, horizon_of
from pilr.inference.starts.starter import FIRST_HORIZON, Precedent, Start, Starter
from pilr.linalg.newton import Status

#: A fit is in doubt if neighbouring residuals correlate by this many standard errors, if it leaves over that share of
#: the readings' size, or if it has under so many readings for each degree of freedom, and leaves under that many.
CORRELATED = 2.5
ROUGH = 0.3
AMPLE = 12
TELLING = 400
#: That of an ODE is in doubt if it leaves under so many degrees of freedom, and then tries at least that many starts.
#: Otherwise it is in none if it leaves under this share.
FEW_READINGS = (20, 10)
CLOSE = 0.01
#: Starts are compared after up to so many iterations, to this tolerance; those of an ODE to the second.
COMPARED = (12, 0.5)
COMPARED_IF_CLASSICAL = (8, 0.01)
#: A fit that may be relaxed is examined after this many iterations. If it can be, it is compared with up to that many
#: other starts, after as many iterations each.
EXAMINED = 5
RIVALS = 3
#: With an unknown function, whose iterations are cautious, the first start gets this many times as many.
PATIENCE = 3
#: A run has at most this many modes. Past it, tuning takes minutes.
MOST_MODES = 2500
#: Where an iterative search can take over, the Jacobians have at most this many entries (480 MB).
MOST_ENTRIES = 6e7
#: Two optima are as good as each other if twice their log evidences differ by under this. Two of an ODE are the same if
#: twice their log likelihoods differ by under the second; and under the third the data cannot choose, as between the
#: aliases of a frequency, so the starts do.
SAME = 2.0
TIE = 0.05
INDISTINCT = 1.0
#: So many starts must reach the best; or that many if it leaves much, and may have slipped a period in time.
AGREEING = (2, 4)
#: Two starts, or two optima, are alike if their noises agree to this share, and for the former their unknowns.
ALIKE = 0.03
#: A start of an ODE is taken no further if it leaves structure and this share of the size of over so many readings.
HOPELESS = (0.8, 200)
#: An ODE is lost after so many starts.
LOST_STARTS = 8
#: Optima are apart from this many standard errors on.
APART = 4.0
#: A fit from an earlier one is kept if it leaves no more than this many times the noise.
NOISIER = 1.5


class Lost(Exception):
    """No start follows the readings, though they are enough for a smooth curve to show the way."""


class Optimum(NamedTuple):
    deviance: float
    search: Search
    has_converged: bool = True


def first_run(search: Search, exact: Trial) -> tuple[Objective, Estimate]:
    run, state = search.problem.runs[0], exact.states[0]
    objective = Objective(run.system, run.measurements, search.problem.units)
    return objective, Estimate(state.solution.w, state.solution.theta, np.empty(0))


def leaves_structure(fit: Fit) -> bool:
    return highest_score(*first_run(fit.search, fit.exact)) > CORRELATED


def relaxed(fit: Fit, starter: Starter) -> Fit | None:
    """The fit with defects in the equation, if this one calls for them and they help."""
    is_plain = not (fit.search.is_iterative or fit.search.problem.runs[0].windows)
    is_due = (
        is_plain and defects.may_serve(fit.exact.grid.model) and defects.is_suspect(*first_run(fit.search, fit.exact))
    )
    return defects.relaxed(fit, starter) if is_due else None


def _is_lost(fit: Fit) -> bool:
    """Whether it follows the readings no further than a trajectory follows chaos."""
    return fit.search.problem.noise > UNEXPLAINED and leaves_structure(fit)


def _residual(search: Search) -> float:
    """Its root mean square, as a share of the readings' size."""
    problem = search.problem
    return math.sqrt(problem.misfits(problem.residuals(search.trial)).sum() / problem.n)


def _is_like(search: Search, other: Search) -> bool:
    """Whether two starts have ended at the same place, and so lead to the same optimum."""
    moves = np.abs(search.trial.theta - other.trial.theta) / search.parameters.reach(other.trial.theta)
    is_near = search.prior.size == other.prior.size and len(moves) > 0 and moves.max() < ALIKE
    return is_near and math.isclose(search.problem.noise, other.problem.noise, rel_tol=ALIKE)


def _refitted_z(search: Search, theta: Array) -> Array:
    """The best of one run beside these unknowns, if it enters linearly."""
    problem, z = search.problem, search.trial.z
    if (trial := search.solved(search.trial.grid, theta, z)) is None:
        return z
    J = problem.whitened(
        trial, trial.grid.jacobian(trial.states, search.prior.modes, search.tolerance)[:, len(theta) :]
    )
    r = problem.residuals(trial) / np.sqrt(problem.variances)[problem.column]
    return z - np.linalg.lstsq(J, r)[0] if np.isfinite(J).all() else z


class Chooser:
    """A fit gets many iterations and modes only once it is known to be the likeliest."""

    def __init__(self, starter: Starter, limits: tuple[int, float]) -> None:
        self.starter = starter
        self.hierarchy = starter.hierarchy
        self.is_classical = starter.is_classical
        self.limits = limits
        #: Where each start has led, before its fit.
        self.begun: list[Search] = []
        has_functions = bool(starter.problem.runs[0].system.unknowns.functions)
        self.brief = (min(limits[0], COMPARED[0] * (PATIENCE if has_functions else 1)), limits[1])

    def _in_windows(self, search: Search, start: Start) -> Fit | None:
        assert search.problem.runs[0].windows is not None
        count = len(search.problem.runs[0].windows.joints) + 1
        self.starter.tell(start._replace(words=f"{start.words}, in {count} windows"), search)
        self.hierarchy = GridHierarchy(search.problem.runs, search.trial.grid)
        return finished(search, self.starter.rules, self.hierarchy, self.limits)

    def _last_hope(self, first: Start) -> Fit:
        """Chaotic readings may be followed in windows under an equation that is not. Hidden fields could mislead those
        that stay apart. Raises Lost if that fails too."""
        with contextlib.suppress(Chaotic, Singular):
            search = self.starter.resolved(first, UNEXPLAINED, True, False, True)
            run = search and search.problem.runs[0]
            is_sound = run and run.windows and not (run.is_apart and self.starter.is_hidden.any())
            if search and is_sound and (fit := self._in_windows(search, first)):
                return fit
        raise Lost

    def first_fit(self, limits: tuple[int, float], starts: Sequence[Start] = ()) -> tuple[Fit, Start] | None:
        """From the first start that can be solved, on the coarsest grid that leads to the stated one."""
        starter = self.starter
        for grid in self.hierarchy:
            for start in starts or starter.starts():
                with report.stage("start"):
                    search = starter.following(start, grid)
                if search and search.problem.runs[0].windows:
                    return (fit := self._in_windows(search, start)) and (fit, start)
                if search:
                    self.begun.append(search.copy())
                    limits = (1, limits[1]) if self._is_hopeless(search) else limits
                fit = None if search is None else finished(search, starter.rules, self.hierarchy, limits)
                starter.tell(start, fit.search if fit else None)
                if fit:
                    return fit, start
                if search:
                    break
        return None

    def _has_few_readings(self, fit: Fit) -> bool:
        return self.is_classical and fit.search.problem.n - fit.mode.evidence.freedoms.sum() < FEW_READINGS[0] - 0.5

    def _is_in_doubt(self, fit: Fit) -> bool:
        problem, evidence = fit.search.problem, fit.mode.evidence
        if not fit.outcome.converged or problem.noise > ROUGH or self._has_few_readings(fit):
            return True
        if self.is_classical:
            return problem.variances[problem.counts > 0].max() > CLOSE**2 and leaves_structure(fit)
        freedom = evidence.freedoms.sum() - evidence.resolution[evidence.grams.common].sum()
        return problem.n < min(AMPLE * freedom, freedom + TELLING) or leaves_structure(fit)

    def _likelihood(self, search: Search) -> float:
        """Minus twice its logarithm, with the priors of the unknowns, at the likeliest noise."""
        problem, rules = search.problem, self.starter.rules
        squares, counts = problem.squares(problem.residuals(search.trial)), problem.counts
        variances = np.where(rules.is_known, rules.least, np.maximum(squares / np.maximum(counts, 1), LEAST_NOISE**2))
        variances = np.where(counts < OWN_FREEDOM, problem.variances, variances)
        left = max(1 - (len(search.trial.theta) + search.trial.z.size) / problem.n, 1 / problem.n)
        own = (left if not rules.is_known.any() else 1) * (counts @ np.log(variances) + squares @ (1 / variances))
        return float(own + search.merit(search.trial) - squares @ (1 / problem.variances))

    def _is_hopeless(self, search: Search) -> bool:
        """Whether a start of an ODE has found next to nothing in ample readings. It would take many steps in vain."""
        problem = search.problem
        return (
            self.is_classical
            and problem.n > HOPELESS[1]
            and problem.noise > HOPELESS[0]
            and highest_score(*first_run(search, search.trial)) > CORRELATED
        )

    def _optimum(self, search: Search) -> Optimum:
        if self._is_hopeless(search):
            return Optimum(self._likelihood(search), search, False)
        mode = converge(search, self.starter.rules, *(COMPARED_IF_CLASSICAL if self.is_classical else COMPARED))
        if self.is_classical:
            return Optimum(self._likelihood(search), search, mode.outcome.converged)
        return Optimum(mode.deviance, search)

    def _best_first(self, found: list[Optimum]) -> list[Optimum]:
        """Among equals, that of the earliest start; or for an ODE that which converged nearest to the user's."""
        least, parameters = min(one.deviance for one in found), self.starter.parameters

        def rank(one: Optimum) -> tuple[float, ...]:
            if not self.is_classical:
                return (one.deviance >= least + SAME,)
            unit = one.search.parameters.reach(0 * parameters.centre)
            distance = np.linalg.norm(np.arcsinh(one.search.trial.theta / unit) - np.arcsinh(parameters.centre / unit))
            is_worse = one.deviance > least + (INDISTINCT if one.has_converged else TIE)
            return is_worse, not one.has_converged, round(distance / TIE), -(one.search.trial.theta > 0).sum()

        return sorted(found, key=rank)

    def _agree(self, one: Optimum, other: Optimum, errors: Array) -> bool:
        """With other modes, the same optimum may have quite another evidence."""
        if abs(one.deviance - other.deviance) < (TIE if self.is_classical else SAME):
            return True
        a, b = one.search, other.search
        is_near = (np.abs(a.trial.theta - b.trial.theta) <= errors).all() and errors.any()
        return not self.is_classical and bool(is_near) and math.isclose(a.problem.noise, b.problem.noise, rel_tol=ALIKE)

    def _compared(self, own: Search, fit: Fit, first: Start) -> list[Optimum]:
        """The optima of a search and of the other starts, with the best first. While they are lost, one that meets
        chaos shows why: the others have only damped it."""
        starter, is_lost, errors = self.starter, _is_lost(fit), fit.weak.theta_errors
        is_scored = own.trial.grid is fit.search.trial.grid and not self.is_classical
        found = [Optimum(fit.mode.deviance, own) if is_scored else self._optimum(own)]
        grid = self.hierarchy.above(None) if self.is_classical else own.coarse
        known = [(self.begun[-1], found[0])]
        for tried, start in enumerate((one for one in starter.starts() if one is not first), 2):
            try:
                if search := starter.begun(start, grid):
                    if (optimum := next((one for before, one in known if _is_like(search, before)), None)) is None:
                        known.append((search.copy(), optimum := self._optimum(search)))
                    found, search = self._best_first([*found, optimum]), optimum.search
            except (Chaotic, Singular, np.linalg.LinAlgError) as error:
                if isinstance(error, Chaotic) and is_lost and found[0].search.problem.noise > UNEXPLAINED:
                    raise Lost from None
                search = None
            starter.tell(start, search)
            best, noise = found[0], found[0].search.problem.noise
            may_slip = self.hierarchy.stated.model.time is not None and noise > (
                UNEXPLAINED if self.is_classical else ROUGH
            )
            is_early = self._has_few_readings(fit) and tried < FEW_READINGS[1]
            is_ample = self.is_classical and not self._has_few_readings(fit)
            if is_ample and is_lost and noise > UNEXPLAINED and tried == LOST_STARTS:
                raise Lost
            is_agreed = sum(self._agree(one, best, errors) for one in found) >= AGREEING[may_slip]
            if is_agreed and best.has_converged and not is_early:
                break
        return found

    def _images(self, best: Optimum) -> Iterator[Optimum]:
        """An exchange of two unknowns, or of a sign, may leave an ODE's readings as they are."""
        search, problem = best.search, best.search.problem
        units, slots, trial = units_of(problem.runs[0].system.unknowns), problem.slots, search.trial
        is_linear = problem.runs[0].system.is_linear and bool(trial.z.size)
        (early := search.copy()).trial = trial._replace(horizon=horizon_of(trial.grid, FIRST_HORIZON))
        least = search.merit(trial)
        for i, j in itertools.combinations_with_replacement(range(len(units)), 2):
            theta, z = trial.theta.copy(), trial.z
            theta[slots[:, [i, j]]] = (units * trial.theta[slots])[:, [j, i]] / units[[i, j]] * (-1 if i == j else 1)
            if (theta != theta.clip(*search.parameters.bounds)).any():
                continue
            if is_linear and i != j:
                z = _refitted_z(search, theta)
            if early.merit(early.solved(trial.grid, theta, z)) <= least + TIE:
                (other := search.copy()).trial = search.solved(trial.grid, theta, z) or trial
                if other.trial is not trial and abs(search.merit(other.trial) - least) < TIE:
                    yield best._replace(search=other)

    def _doubts(self, best: Fit, found: list[Optimum]) -> tuple[list[Array], float]:
        """Other unknowns that fit as well, and the share of the variance that is left if that is large and the starts
        disagree."""
        problem, errors = best.search.problem, best.weak.theta_errors
        units, slots = units_of(problem.runs[0].system.unknowns), problem.slots[0]

        def is_apart(one: Search) -> bool:
            theta, z = best.search.trial[:2]
            if not (
                np.abs(one.trial.theta - theta) > APART / (1 + self.is_classical) * np.where(errors > 0, errors, np.inf)
            ).any():
                return False
            if not self.is_classical:
                return True
            between = one.solved(one.trial.grid, (one.trial.theta + theta) / 2, (one.trial.z + z) / 2)
            return one.merit(between) > one.merit(one.trial) + APART

        bar = found[0].deviance + (APART if self.is_classical else SAME)
        rivals = [one.search for one in found if one.has_converged and one.deviance < bar and is_apart(one.search)]
        is_rugged = problem.noise > UNEXPLAINED and any(is_apart(one.search) for one in found)
        return [units * one.trial.theta[slots] for one in rivals], problem.noise**2 * is_rugged

    def _likeliest(self, fit: Fit, first: Start) -> Fit:
        """Of this fit and, if it is in doubt, those from the other starts, which are compared until enough agree."""
        grid, own = fit.search.coarse, fit.search.copy()
        offsets = [(one, one.offsets) for one in (grid, fit.search.trial.grid)]
        with report.stage("start"):
            if self._is_in_doubt(fit):
                own.trial = own.trial if own.trial.grid is grid else own.solved(grid, *own.trial[:2]) or own.trial
                grid.offsets = 0.0
                found = self._compared(own, fit, first)
            else:
                found = [Optimum(0.0, own)]
            if self.is_classical and len(own.problem.runs) == 1:
                found = self._best_first([*found, *self._images(found[0])])
        is_new = found[0].search is not own or (self.is_classical and not fit.outcome.converged)
        other = finished(found[0].search, self.starter.rules, self.hierarchy, self.brief) if is_new else None
        if other and (other.outcome.converged or not fit.outcome.converged or self.is_classical):
            return other._replace(doubts=self._doubts(other, found))
        for one, before in offsets:
            one.offsets = before
        return fit._replace(doubts=self._doubts(fit, found))

    def _rival(self, fit: Fit, first: Start, loose: Fit) -> Search | None:
        """An exact search that comes near the `loose` fit, from that one's unknowns or from a few other starts."""
        starter, known, bar = self.starter, [self.begun[-1]], _residual(loose.search) / defects.NOISE_DROP
        others = (starter.begun(start, fit.search.coarse) for start in starter.starts() if start is not first)
        with report.stage("start"), contextlib.suppress(Chaotic, Singular, np.linalg.LinAlgError):
            for search in itertools.chain([defects.tightened(loose, starter)], itertools.islice(others, RIVALS)):
                if search and not any(_is_like(search, one) for one in known):
                    known.append(search.copy())
                    if len(known) == 2 or search.problem.noise < defects.NOISE_DROP * known[0].problem.noise:
                        converge(search, starter.rules, EXAMINED, COMPARED[1])
                    if _residual(search) < bar:
                        return search
        return None

    def resumed(self, last: Precedent) -> Fit | None:
        """From an earlier fit. None unless it then converges, and explains the readings as well as that one did."""
        with contextlib.suppress(Chaotic, Singular):
            fit = self.starter.like(last, None, self.limits)
            if fit is None or not fit.outcome.converged or leaves_structure(fit):
                return None
            problem = fit.search.problem
            if (problem.reading_noise <= NOISIER * last.noise)[problem.counts > 0].all():
                return self._completed(fit)
        return None

    def best(self, may_relax: bool) -> Fit | None:
        """Under a wrong equation an exact fit is slow and of no use, so that is found out first."""
        starter = self.starter
        may_relax = may_relax and defects.may_serve(self.hierarchy.stated.model)
        limits = (min(self.brief[0], EXAMINED), self.brief[1]) if may_relax else self.brief
        if (begun := self.first_fit(limits)) is None:
            return None
        fit, first = begun
        if may_relax and (loose := relaxed(fit, starter)):
            if starter.is_linear or (rival := self._rival(fit, first, loose)) is None:
                return loose
            fit = finished(rival, starter.rules, self.hierarchy, self.brief) or fit
        elif limits != self.brief and not self.is_classical and fit.outcome.status is Status.OUT_OF_STEPS:
            fit = finished(fit.search, starter.rules, self.hierarchy, self.brief) or fit
        if not (starter.is_linear or fit.search.is_iterative or fit.search.problem.runs[0].windows):
            try:
                fit = self._likeliest(fit, first)
            except Lost:
                return self._last_hope(first)
        return self._completed(fit)

    def _completed(self, fit: Fit) -> Fit | None:
        """With all the iterations and the modes that it needs."""
        search, rules = fit.search, self.starter.rules
        is_cut = (fit.mode.is_cut or search.prior.size >= rules.most_modes) and not search.is_iterative
        if not (is_cut or (fit.outcome.status is Status.OUT_OF_STEPS and self.brief != self.limits)):
            return fit
        may_iterate = is_cut and IterativeSearch.serves(search, search.problem.n)
        most = min(MOST_MODES, int(MOST_ENTRIES / search.problem.n)) if may_iterate else MOST_MODES
        whole: Fit | None = fit
        if not (may_iterate and is_saturated(search, fit.mode)):
            whole = finished(search, rules._replace(most_modes=most), self.hierarchy, self.limits)
            may_iterate &= bool(whole and whole.mode.is_cut and (most < MOST_MODES or is_saturated(search, whole.mode)))
        if whole and may_iterate:
            search.trial = whole.exact
            whole = finished(IterativeSearch.after(search), rules, self.hierarchy, self.limits)
        return whole and whole._replace(doubts=fit.doubts)
