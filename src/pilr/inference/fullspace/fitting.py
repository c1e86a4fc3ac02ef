"""A fit at given hyperparameters, by one linear solve, Gauss-Newton or Adam. `selection` chooses among such fits."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr import report
from pilr.inference.data.measurements import Measurement
from pilr.inference.diagnostics.checks import Doubts
from pilr.inference.fullspace.gauss_newton import Estimates, GaussNewton
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.starter import Starter
from pilr.inference.fullspace.truncation import Truncation
from pilr.inference.objective import Estimate, Hyperparameters, Linearizer, Objective
from pilr.linalg.newton import Outcome, Status
from pilr.linalg.route import Itinerary

#: The defaults of `max_iter` and `tol`. Gains fall fast at the end, so the tolerance costs about one step.
STEPS = 100
TOLERANCE = 1e-7
#: The unknowns are read under this share of the mode's xi. A norm in space and time drags them more than a prior on the
#: free values does, so it is weakened more than that (see `inference.fit`).
WEAKER = 1e-3
#: Reweighting ends once it moves the fit by under this share of a standard error. There are at most that many.
STILL = 0.03
REWEIGHTINGS = 60


class Settings(NamedTuple):
    """The estimator's arguments of these names, checked."""

    solver: str = "auto"
    max_iter: int | None = None
    tol: float | None = None
    options: dict[str, Any] | None = None
    radius: float | None = None


class Fit(NamedTuple):
    """A posterior for each of the runs, and how they were reached. Adam has no itinerary, and a linear solve no
    outcome."""

    runs: Runs
    posteriors: Sequence[FullPosterior]
    itinerary: Itinerary | None
    outcome: Outcome | None = None
    is_classical: bool = False  # least squares over exact solutions
    doubts: Doubts = Doubts()
    is_relaxed: bool = False
    truncation: Truncation | None = None  # if it keeps only some modes
    tuned: Sequence[Hyperparameters] = ()  # if it is a mode that is still to be debiased

    @property
    def posterior(self) -> FullPosterior:
        return self.posteriors[0]

    @property
    def estimates(self) -> Estimates:
        return [one.estimate for one in self.posteriors]

    @property
    def hypers(self) -> list[Hyperparameters]:
        return [one.hyper for one in self.posteriors]

    @property
    def family(self) -> str:
        return "adam" if self.itinerary is None else self.itinerary.route.family

    @property
    def is_truncated(self) -> bool:
        return self.itinerary is not None and self.itinerary.route.may_cut

    @property
    def has_enough_modes(self) -> bool:
        if self.truncation is None or not self.is_truncated:
            return True
        resolutions = map(FullPosterior.resolution, self.posteriors, self.tuned or self.hypers)
        return self.converged and all(map(self.truncation.suffices, resolutions))

    @property
    def converged(self) -> bool:
        return self.outcome is None or self.outcome.converged


def lowered(hyper: Hyperparameters, objective: Objective, at: Estimate) -> Hyperparameters:
    """With an xi at which the norm is no larger than the misfit."""
    v = objective.units.to_v(at.w)
    largest = objective.misfit(v, at.theta) / (objective.roughness(v, hyper.order) or math.inf)
    return hyper._replace(xi=min(hyper.xi, largest or hyper.xi))


def weakened(hyper: Hyperparameters) -> Hyperparameters:
    return hyper._replace(xi=WEAKER * hyper.xi, is_centred=False)


class Fitter:
    """Fits of one set of runs. Candidates that follow each other share what they can."""

    def __init__(self, starter: Starter, settings: Settings) -> None:
        self.starter, self.settings = starter, settings
        self.runs, self.tick = starter.runs, starter.tick
        self.linearizers = [Linearizer() for _ in self.runs.objectives]

    @report.stage("solving")
    def given(
        self,
        hypers: Sequence[Hyperparameters],
        runs: Runs | None = None,
        start: Estimates | None = None,
        held_out: Sequence[Measurement] | None = None,
        tol: float | None = None,
    ) -> Fit:
        """The fit at each run's hyperparameters. Adam stops early on the error of what is `held_out`."""
        settings, runs = self.settings, runs or self.runs
        if settings.solver == "adam":
            from pilr.inference.fullspace import adam  # Numba is slow to import

            first = self.starter.given[0] if self.starter.given else None
            w, ending = adam.fit(
                runs.first, hypers[0], settings.max_iter, settings.tol, settings.options, held_out, first
            )
            return Fit(runs, [FullPosterior(runs.first, hypers[0], Estimate.of(w, runs.first.system))], None, ending)
        posteriors = []
        if all(one.is_linear for one in runs.objectives):
            for objective, hyper, linearize in zip(runs.objectives, hypers, self.linearizers):
                problem = linearize(objective, None).weighted(hyper.term_weights)
                v, factor, itinerary = problem.solve(hyper)
                posteriors.append(
                    FullPosterior(objective, hyper, Estimate.of(objective.units.to_w(v), objective.system))
                )
                posteriors[-1].reuse(problem, factor)
            return Fit(runs, posteriors, itinerary)
        tol = tol or settings.tol or TOLERANCE
        search = GaussNewton(runs, hypers, tol, self.tick, self.linearizers)
        estimates, outcome = search.minimize(start or self.starter.start(hypers[0].nu), settings.max_iter or STEPS)
        assert search.latest is not None
        for step, estimate in zip(search.latest.parts, estimates):
            # The last step of a converged search is too short to change the linearisation.
            posteriors.append(
                FullPosterior(step.objective, step.hyper, estimate, step.start if outcome.converged else None)
            )
            if outcome.converged:
                posteriors[-1].reuse(step.problem, step.factor, step.reduced)
        return Fit(runs, posteriors, search.latest.parts[0].itinerary, outcome)

    def mode(self, tuned: Sequence[Hyperparameters], runs: Runs, start: Estimates, tol: float | None = None) -> Fit:
        """The same for a tuned xi. It is lowered while there are unknowns to find, or the norm would drag them."""
        if not (self.starter.is_natural and len(start[0].theta)):
            return self.given(tuned, runs, start, tol=tol)
        return self.given(list(map(lowered, tuned, runs.objectives, start)), runs, start, tol=tol)._replace(tuned=tuned)

    def again(self, runs: Runs, last: Fit, _: int = 0) -> Fit:
        """That fit, under other weights."""
        return self.given(last.hypers, runs, last.estimates)._replace(tuned=last.tuned)

    def reweighted(self, fit: Fit, refit: Callable[[Runs, Fit, int], Fit] | None = None) -> Fit:
        """The fit once its weights have settled (iteratively reweighted least squares): those of noise that is not
        Gaussian, of columns, and of priors. refit(runs, the last fit, the rounds so far) may tune it again."""
        fit.runs.pool(fit.posteriors)
        for done in range(REWEIGHTINGS):
            if not fit.converged or (runs := fit.runs.reweighted(fit.posteriors, self.starter.is_natural)) is None:
                break
            before = runs.residuals(fit.estimates)
            found = (refit or self.again)(runs, fit, done)
            fit = fit._replace(
                runs=runs,
                posteriors=found.posteriors,
                itinerary=found.itinerary,
                outcome=found.outcome,
                tuned=found.tuned,
            )
            runs.pool(fit.posteriors)
            moved = np.linalg.norm(runs.residuals(fit.estimates) - before) / math.sqrt(len(runs.objectives))
            if done and runs.is_weighed(fit.posteriors) and moved <= STILL * runs.row_noise(fit.posteriors):
                break
        else:
            return fit._replace(outcome=Outcome(Status.UNSTEADY, REWEIGHTINGS))
        return fit

    def debiased(self, fit: Fit) -> Fit:
        """Step 4 of `inference.fit`: the unknowns of a mode take one Newton step under a weaker prior, which gives
        their errors. The fields then follow them under the tuned one."""
        if not (fit.converged and fit.tuned):
            return fit
        runs, anchors, weak = fit.runs, [one.anchor for one in fit.posteriors], list(map(weakened, fit.hypers))
        triangles = [one.triangle_under(hyper) for one, hyper in zip(fit.posteriors, weak)]
        moves = runs.reduced(triangles, anchors).best_moves(runs.n)
        starts = [
            at._replace(w=at.w + one.objective.units.stretch(move @ one.reduced.directions), theta=at.theta + move)
            for one, at, move in zip(fit.posteriors, anchors, moves)
        ]
        hypers = [one._replace(error_xi=other.xi) for one, other in zip(fit.tuned, weak)]
        held = self.given(hypers, runs.holding(np.array(True), np.array([one.theta for one in starts])), starts)
        if not held.converged:
            report.note(
                "the unknowns are those of the mode, since the fit did not follow their step under a weaker prior"
            )
            return fit
        for one, objective in zip(held.posteriors, runs.objectives):
            one.objective = objective
        runs.pool(held.posteriors)
        return fit._replace(posteriors=held.posteriors, tuned=())
