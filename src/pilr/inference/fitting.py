"""One fit from start to finish: units, tuning, and the linear solve or Gauss-Newton."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from pilr import report
from pilr.discrete.system import System
from pilr.errors import InconsistentError
from pilr.inference import adam
from pilr.inference.gauss_newton import GaussNewton
from pilr.inference.measurements import Measurement
from pilr.inference.objective import Estimate, Hyperparameters, Linearization, Objective
from pilr.inference.posterior import Posterior
from pilr.inference.relaxation import relax
from pilr.inference.starts import approach
from pilr.inference.tuning import Candidates, Tuner
from pilr.inference.units import Units, natural_units
from pilr.linalg.newton import Outcome
from pilr.linalg.route import Itinerary

#: The defaults of `max_iter` and `tol`. Gains fall fast at the end, so the tolerance costs about one step.
STEPS = 100
TOLERANCE = 1e-7
#: A nonlinear fit is tuned up to this many times more, after searches to this loose tolerance, until xi moves by less
#: than this factor, which barely changes a fit.
RETUNINGS = 4
ROUGH_TOLERANCE = 1e-2
SAME_XI = 1.7
#: A move of this share of the fit will not change the best order of smoothness.
SMALL_MOVE = 0.05
#: Measurements are reweighted up to this many times, until their noises agree to this share. One needs this many
#: readings to show its noise, which is taken as no less than that share of its size.
REWEIGHTINGS = 3
SAME_NOISE = 0.1
LEAST_READINGS = 5
LEAST_NOISE = 1e-6
#: The logarithm of a radius's ridge is bracketed by these scans upwards and downwards, which span all that rounding
#: can tell apart, and is then found to this tolerance.
RIDGES_UP = range(0, 61, 10)
RIDGE_STRIDE = 8
LEAST_RIDGE = -80
RIDGE_TOLERANCE = 1e-11


class Settings(NamedTuple):
    """The estimator's arguments of these names, checked."""

    solver: str = "auto"
    max_iter: int | None = None
    tol: float | None = None
    options: dict[str, Any] | None = None
    radius: float | None = None


class Fit(NamedTuple):
    """A posterior, and how it was reached. Adam has no itinerary, and a linear solve no outcome."""

    posterior: Posterior
    itinerary: Itinerary | None
    outcome: Outcome | None = None

    @property
    def family(self) -> str:
        return "adam" if self.itinerary is None else self.itinerary.route.family

    @property
    def converged(self) -> bool:
        return self.outcome is None or self.outcome.converged


class Fitter:
    """Fits of one system to one set of measurements. Candidates that follow each other share what they can.

    With `natural` the fit is made in units of its own. `uses` is how many candidates there will be.
    """

    def __init__(
        self,
        system: System,
        measurements: Sequence[Measurement],
        settings: Settings,
        natural: bool,
        uses: float = 1,
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        self.settings = settings
        self.natural = natural
        self.tick = tick
        units = natural_units(system, measurements) if natural else Units()
        family = "auto" if settings.solver == "adam" else settings.solver
        self.objective = Objective(system, measurements, units, family, uses)
        self._linear: Linearization | None = None
        self._starts: dict[float, Estimate] = {}

    def _linearize(self, objective: Objective, estimate: Estimate | None) -> Linearization:
        if not objective.is_linear:
            return objective.linearize(estimate)
        if self._linear is None or self._linear.objective is not objective:
            self._linear = objective.linearize()
        return self._linear

    def _start(self, nu: float) -> Estimate:
        """Where Gauss-Newton begins. Values of nu in one decade share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._starts:
            objective = self.objective
            with report.stage("start"):
                if not self.natural:
                    objective = objective.changed(units=natural_units(objective.system, objective.measurements))
                self._starts[key] = approach(objective, key, self.tick)
        return self._starts[key]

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
            w, outcome = adam.fit(objective, hyper, settings.max_iter, settings.tol, settings.options, held_out)
            return Fit(Posterior(objective, hyper, Estimate.of(w, objective.system)), None, outcome)
        if objective.is_linear:
            problem = self._linearize(objective, None).weighted(hyper.term_weights)
            v, factor, itinerary = problem.solve(hyper)
            posterior = Posterior(objective, hyper, Estimate.of(objective.units.to_w(v), objective.system))
            posterior.reuse(problem, factor)
            return Fit(posterior, itinerary)
        search = GaussNewton(objective, hyper, tol or settings.tol or TOLERANCE, self.tick)
        estimate, outcome = search.minimize(start or self._start(hyper.nu), settings.max_iter or STEPS)
        step = search.latest
        assert step is not None
        # The last step of a converged search is too short to change the linearisation.
        posterior = Posterior(objective, hyper, estimate, step.start if outcome.converged else estimate)
        if outcome.converged:
            posterior.reuse(step.problem, step.factor, step.reduced)
        return Fit(posterior, step.itinerary, outcome)

    @report.stage("tuning")
    def _likeliest(self, objective: Objective, candidates: Candidates, estimate: Estimate | None) -> Hyperparameters:
        return Tuner(self._linearize(objective, estimate), self.tick).tune(candidates).hyper

    def _tuned(self, objective: Objective, candidates: Candidates, start: Estimate | None) -> Fit:
        """An "auto" nu is infinite here. A nonlinear fit is tuned on its linearisation until the choice stands."""
        if candidates._replace(nu=candidates.nu or [math.inf]).is_fixed:
            return self.given(candidates.product()[0], objective, start)
        if objective.is_linear:
            return self.given(self._likeliest(objective, candidates, None), objective)
        units = objective.units
        estimate = start or self._start(max(candidates.nu or [math.inf]))
        hyper = self._likeliest(objective, candidates, estimate)
        for _ in range(RETUNINGS):
            before = estimate
            estimate = self.given(hyper, objective, before, tol=ROUGH_TOLERANCE).posterior.estimate
            if np.linalg.norm(estimate.w - before.w) < SMALL_MOVE * np.linalg.norm(
                units.stretch(units.to_v(estimate.w))
            ):
                candidates = candidates._replace(orders=[hyper.order])
            previous = hyper
            hyper = self._likeliest(objective, candidates, estimate)
            is_same = (hyper.nu, hyper.order) == (previous.nu, previous.order)
            if is_same and previous.xi / SAME_XI <= hyper.xi <= SAME_XI * previous.xi:
                break
        return self.given(hyper, objective, estimate)

    def _reweighted(self, fit: Fit, candidates: Candidates) -> Fit:
        """Measurements are first trusted alike, and then each according to its own noise."""
        for _ in range(REWEIGHTINGS):
            objective = fit.posterior.objective
            units = objective.units
            noise = np.maximum(fit.posterior.noise / units.reading_scales, LEAST_NOISE * objective.size)
            seen = np.isfinite(noise) & np.array([m.summary.n >= LEAST_READINGS for m in objective.measurements])
            weighted = noise if units.trust is None else noise * units.trust
            if seen.sum() < 2 or np.ptp(np.log(weighted[seen])) < SAME_NOISE:
                break
            report.note("each measurement was weighted by its own noise")
            objective = objective.changed(units=units._replace(trust=np.where(seen, noise[seen][0] / noise, 1.0)))
            fit = self._tuned(objective, candidates, fit.posterior.estimate)
        return fit

    @report.stage("tuning")
    def tuned(self, candidates: Candidates) -> Fit:
        """The fit at the likeliest of the candidates."""
        fit = self._tuned(self.objective, candidates, None)
        estimate = fit.posterior.estimate
        if candidates.nu is None:
            problem = self._linearize(self.objective, estimate)
            if hyper := relax(problem, candidates, fit.posterior.hyper, estimate, self.tick):
                report.note(f"the data contradict the equation, so nu was relaxed to {hyper.nu:.3g}")
                fit = self.given(hyper, self.objective, estimate)
        if self.objective.units.reading_scales is not None and fit.posterior.hyper.nu == math.inf:
            fit = self._reweighted(fit, candidates)
        return fit

    def within_radius(self, fit: Fit) -> Fit:
        """The fit with |w| <= radius, which is that of an added ridge term whose weight is found by bisection."""
        radius = self.settings.radius
        objective = fit.posterior.objective
        hyper = fit.posterior.hyper
        estimate = fit.posterior.estimate
        if radius is None or np.linalg.norm(estimate.w) <= radius:
            return fit
        report.note(f"the fit was shrunk from the norm {np.linalg.norm(estimate.w):.3g} to the radius")
        unit = float(np.sum(objective.data_rows(estimate).y ** 2)) / radius**2 + hyper.xi or 1.0

        def shrunk(log: float) -> Fit:
            ridge = unit * math.exp(log)
            if hyper.order == 0 and objective.units.offset is None and objective.units.field_scales is None:
                return self.given(hyper._replace(xi=hyper.xi + ridge), objective, estimate)
            found = self.given(hyper, objective.changed(ridge=ridge), estimate)
            return found._replace(posterior=Posterior(objective, hyper, found.posterior.estimate))

        def excess(log: float) -> float:
            return float(np.linalg.norm(shrunk(log).posterior.estimate.w)) / radius - 1

        high = next((log for log in RIDGES_UP if excess(log) <= 0), None)
        if high is None:
            raise InconsistentError(
                f"no solution of the equation has |w| <= radius = {radius:g}; raise the radius, or give a finite nu"
            )
        low = next((log for log in range(high - RIDGE_STRIDE, LEAST_RIDGE - 1, -RIDGE_STRIDE) if excess(log) > 0), None)
        return shrunk(LEAST_RIDGE if low is None else scipy.optimize.brentq(excess, low, high, xtol=RIDGE_TOLERANCE))
