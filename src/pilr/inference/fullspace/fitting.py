"""A fit at given hyperparameters, by one linear solve, Gauss-Newton or Adam. `selection` chooses among such fits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pilr import report
from pilr.discrete.system import System
from pilr.inference.data.measurements import Measurement
from pilr.inference.data.units import units_of
from pilr.inference.diagnostics.checks import Doubts
from pilr.inference.fullspace.gauss_newton import GaussNewton
from pilr.inference.fullspace.marginal import Tilt
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.search import Shot
from pilr.inference.fullspace.starter import Starter
from pilr.inference.fullspace.truncation import Rung
from pilr.inference.fullspace.turns import TURNS, Turn, stands_still, takes_turns
from pilr.inference.objective import Estimate, Hyperparameters, Linearizer, Objective
from pilr.linalg.newton import Outcome, Status
from pilr.linalg.route import Itinerary

#: The defaults of `max_iter` and `tol`. Gains fall fast at the end, so the tolerance costs about one step.
STEPS = 100
TOLERANCE = 1e-7
#: A marginal likelihood is maximised to this share of one reading's variance, about a thirtieth of a standard error.
MARGINAL_GAIN = 1e-3


class Settings(NamedTuple):
    """The estimator's arguments of these names, checked; and whether the user gave a finite nu."""

    solver: str = "auto"
    max_iter: int | None = None
    tol: float | None = None
    options: dict[str, Any] | None = None
    radius: float | None = None
    keeps_nu: bool = False


class Fit(NamedTuple):
    """A posterior, and how it was reached. Adam has no itinerary, and a linear solve no outcome."""

    posterior: FullPosterior
    itinerary: Itinerary | None
    outcome: Outcome | None = None
    is_classical: bool = False  # least squares over exact solutions
    doubts: Doubts = Doubts()
    is_relaxed: bool = False
    tilt: Tilt | None = None
    rung: Rung | None = None  # if it keeps only some modes

    @property
    def family(self) -> str:
        return "adam" if self.itinerary is None else self.itinerary.route.family

    @property
    def is_swept(self) -> bool:
        return self.itinerary is not None and self.itinerary.route.may_cut

    @property
    def stands(self) -> bool:
        """Whether it needs no more modes."""
        if self.rung is None or not self.is_swept:
            return True
        return self.converged and self.rung.stands(self.posterior.resolution)

    @property
    def converged(self) -> bool:
        return self.outcome is None or self.outcome.converged


class Fitter:
    """Fits of one system to one set of measurements. Candidates that follow each other share what they can.

    `natural` tells whether the objective is in units of its own.
    """

    def __init__(self, objective: Objective, settings: Settings, natural: bool, tick: Callable[[], object]) -> None:
        self.objective = objective
        self.settings = settings
        self.natural = natural
        self.tick = tick
        self.linearize = Linearizer()
        limits = (settings.max_iter or STEPS, settings.tol or TOLERANCE)
        self.starter = Starter(self.objective, natural, limits, tick)

    @classmethod
    def of(
        cls,
        system: System,
        measurements: Sequence[Measurement],
        settings: Settings,
        natural: bool,
        uses: float = 1,
        tick: Callable[[], object] = lambda: None,
    ) -> "Fitter":
        """`uses` is how many candidates there will be."""
        units = units_of(system, measurements, natural, settings.keeps_nu)
        family = "auto" if settings.solver == "adam" else settings.solver
        return cls(Objective(system, measurements, units, family, uses), settings, natural, tick)

    @report.stage("solving")
    def given(
        self,
        hyper: Hyperparameters,
        objective: Objective | None = None,
        start: Estimate | None = None,
        held_out: Sequence[Measurement] | None = None,
        tol: float | None = None,
    ) -> Fit:
        """The fit at these hyperparameters. Adam stops early on the error of what is `held_out`."""
        settings = self.settings
        objective = objective or self.objective
        if settings.solver == "adam":
            from pilr.inference.fullspace import adam  # Numba is slow to import

            w, outcome = adam.fit(
                objective, hyper, settings.max_iter, settings.tol, settings.options, held_out, self.starter.given
            )
            return Fit(FullPosterior(objective, hyper, Estimate.of(w, objective.system)), None, outcome)
        if objective.is_linear:
            problem = self.linearize(objective, None).weighted(hyper.term_weights)
            v, factor, itinerary = problem.solve(hyper)
            posterior = FullPosterior(objective, hyper, Estimate.of(objective.units.to_w(v), objective.system))
            posterior.reuse(problem, factor)
            return Fit(posterior, itinerary)
        tol = tol or settings.tol or max(TOLERANCE, hyper.is_marginal * MARGINAL_GAIN / objective.n)
        search = GaussNewton(objective, hyper, tol, self.tick, self.linearize)
        estimate, outcome = search.minimize(start or self.starter.start(hyper.nu), settings.max_iter or STEPS)
        step = search.latest
        assert step is not None
        # The last step of a converged search is too short to change the linearisation.
        posterior = FullPosterior(objective, search.hyper, estimate, step.start if outcome.converged else estimate)
        if outcome.converged:
            posterior.reuse(step.problem, step.factor, step.reduced)
        return Fit(posterior, step.itinerary, outcome, tilt=search.tilt)

    @report.stage("solving")
    def at_optimum(self, hyper: Hyperparameters, objective: Objective, shot: Shot) -> Fit:
        """An exact trajectory needs no more steps, but only its factor."""
        posterior = FullPosterior(objective, hyper, shot.estimate)
        _, posterior.factor, itinerary = posterior.problem.solve(hyper)
        return Fit(posterior, itinerary, shot.outcome)

    def followed(self, fit: Fit, retuned: Callable[[Turn, FullPosterior], Hyperparameters] | None = None) -> Fit:
        """The fit once the weights have followed it, for noise that is not Gaussian and for priors. A turn keeps the
        hyperparameters of the last posterior, unless they are `retuned`."""
        if not (takes_turns(fit.posterior.objective) and fit.converged):
            return fit

        def refit(turn: Turn) -> FullPosterior | None:
            nonlocal fit
            hyper = retuned(turn, fit.posterior) if retuned else fit.posterior.hyper
            found = self.given(hyper, turn.objective, fit.posterior.estimate)
            fit = fit._replace(posterior=found.posterior, itinerary=found.itinerary, outcome=found.outcome)
            return fit.posterior if fit.converged else None

        if not stands_still(fit.posterior, refit) and fit.converged:
            fit = fit._replace(outcome=Outcome(Status.UNSTEADY, TURNS))
        self.objective = fit.posterior.objective.changed(modes=None)
        return fit
