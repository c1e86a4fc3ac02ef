"""One fit from start to finish: units, tuning, the linear solve or Gauss-Newton, and the checks at the end."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from pilr.errors import AccuracyWarning, InconsistentError
from pilr.linalg.matrices import dense, row_norms
from pilr.linalg.solver import require_consistent
from pilr.regression import adam
from pilr.regression.continuation import approach
from pilr.regression.linear import Choice, Linear
from pilr.regression.newton import GaussNewton, Point
from pilr.regression.observations import Frame, Observations
from pilr.regression.posterior import Posterior
from pilr.regression.scaling import natural_frame
from pilr.regression.tuning import Request, Tuner, relax
from pilr.variety.system import System

#: Past this ratio between the columns of L, an exact fit in a global basis may have under three digits left.
STEEPEST = 1e21


class Settings(NamedTuple):
    solver: str = "auto"
    max_iter: int | None = None
    tol: float | None = None
    options: dict[str, Any] | None = None
    radius: float | None = None


class Fit(NamedTuple):
    posterior: Posterior
    solver: str
    converged: bool = True
    iterations: int = 1


class Fitter:
    """Fits of one system to one set of observations. Candidates that follow each other share what they can."""

    def __init__(
        self, system: System, observations: Observations, settings: Settings, tick: Callable[[], object] = lambda: None
    ) -> None:
        self.system, self.observations, self.settings, self.tick = system, observations, settings, tick
        self.route = "auto" if settings.solver == "adam" else settings.solver
        self.is_linear = system.is_linear and not system.unknowns.size
        self.method = GaussNewton(system, self.route, tick)
        self._problem: Linear | None = None
        self._starts: dict[float, Point] = {}

    def frame(self, request: Request) -> Frame:
        return natural_frame(self.system, self.observations) if request.xi is None else Frame(self.observations)

    def problem(self, frame: Frame) -> Linear:
        if self._problem is None or self._problem.frame is not frame:
            self._problem = Linear(frame, self.system, self.route)
        return self._problem

    def start(self, nu: float) -> Point:
        """Where Gauss-Newton begins. Values of nu within a factor of ten or so share it."""
        key = 10.0 ** math.floor(math.log10(nu)) if 0 < nu < math.inf else nu
        if key not in self._starts:
            self._starts[key] = approach(self.method, natural_frame(self.system, self.observations), key)
        return self._starts[key]

    def given(
        self,
        frame: Frame,
        choice: Choice,
        point: Point | None = None,
        validation: Observations | None = None,
        tol: float | None = None,
    ) -> Fit:
        """The fit at these hyperparameters."""
        settings, none = self.settings, np.empty((0, 0))
        if settings.solver == "adam":
            w, converged, epochs = adam.fit(
                self.system, frame, choice, settings.max_iter, settings.tol, settings.options, validation
            )
            return Fit(
                Posterior(self.system, frame, choice, Point(w, np.empty(0), none), self.route),
                "adam",
                converged,
                epochs,
            )
        if self.is_linear:
            problem = self.problem(frame).weighted(choice.weights)
            v, factor = problem.solve(choice)
            posterior = Posterior(self.system, frame, choice, Point(frame.to_w(v), np.empty(0), none), self.route)
            posterior.problem, posterior.factor = problem, factor
            return Fit(posterior, factor.name)
        steps, tol = settings.max_iter or 100, tol or settings.tol or 1e-7
        point, converged = self.method.minimize(frame, choice, point or self.start(choice.nu), steps, tol)
        posterior, step = Posterior(self.system, frame, choice, point, self.route), self.method.latest
        assert step is not None
        if converged:  # the last step was too short to change the linearisation
            posterior.anchor, posterior.problem, posterior.factor = step.point, step.problem, step.factor
            if step.reduced is not None:
                posterior.reduced = step.reduced
        return Fit(posterior, step.factor.name, converged, self.method.iterations)

    def _local(self, frame: Frame, point: Point | None) -> Linear:
        return self.problem(frame) if point is None else self.method.linearized(frame, point, None)

    def _tuned(self, frame: Frame, request: Request, point: Point | None) -> Fit:
        """A nonlinear problem is tuned on its linearisation, again and again until the choice stands."""
        if request._replace(nu=request.nu or [math.inf]).is_fixed:
            return self.given(frame, request.product()[0], point)
        if self.is_linear:
            return self.given(frame, Tuner(self.problem(frame), self.tick).tune(request).choice)
        point = point or self.start(max(request.nu or [math.inf]))
        choice = Tuner(self._local(frame, point), self.tick).tune(request).choice
        for _ in range(4):
            before, point = point, self.given(frame, choice, point, tol=1e-2).posterior.point
            if np.linalg.norm(point.w - before.w) < 0.05 * np.linalg.norm(frame.stretch(frame.to_v(point.w))):
                request = request._replace(orders=[choice.order])  # so small a move will not change the order
            previous, choice = choice, Tuner(self._local(frame, point), self.tick).tune(request).choice
            if choice[1:3] == previous[1:3] and previous.xi / 1.7 <= choice.xi <= 1.7 * previous.xi:
                break
        return self.given(frame, choice, point)

    def tuned(self, request: Request) -> Fit:
        frame = self.frame(request)
        fit = self._tuned(frame, request, None)

        def point() -> Point | None:
            return None if self.is_linear else fit.posterior.point

        if request.nu is None:
            problem = self._local(frame, point())
            if choice := relax(problem, request, fit.posterior.choice, fit.posterior.point.w, self.tick):
                fit = self.given(frame, choice, point())
        # Fields are first trusted alike, and then each according to its own noise.
        for _ in range(3 if frame.scales is not None and fit.posterior.choice.nu == math.inf else 0):
            noise = np.maximum(fit.posterior.noise / frame.scales, 1e-6 * frame.size)
            seen = np.isfinite(noise) & np.array([field.n >= 5 for field in self.observations.fields])
            if seen.sum() < 2 or np.ptp(np.log((noise * frame.trust)[seen])) < 0.1:
                break
            frame = Frame(self.observations, frame.offset, frame.scales, np.where(seen, noise[seen][0] / noise, 1.0))
            fit = self._tuned(frame, request, point())
        return fit

    def within_radius(self, fit: Fit) -> Fit:
        """The fit with |w| <= radius, which is that of an added ridge term whose weight is found by bisection."""
        radius, posterior = self.settings.radius, fit.posterior
        frame, choice, point = posterior.frame, posterior.choice, posterior.point
        if radius is None or np.linalg.norm(point.w) <= radius:
            return fit
        unit = float(np.sum(frame.y**2)) / radius**2 + choice.xi or 1.0

        def shrunk(log: float) -> Fit:
            if choice.order == 0 and frame.offset is None and frame.scales is None:
                return self.given(frame, choice._replace(xi=choice.xi + unit * math.exp(log)), point)
            found = self.given(frame.with_ridge(unit * math.exp(log)), choice, point)
            return found._replace(posterior=Posterior(self.system, frame, choice, found.posterior.point, self.route))

        def excess(log: float) -> float:
            return float(np.linalg.norm(shrunk(log).posterior.point.w)) / radius - 1

        high = next((log for log in range(0, 61, 10) if excess(log) <= 0), None)
        if high is None:
            raise InconsistentError(
                f"no solution of the equation has |w| <= radius = {radius:g}; raise the radius, or give a finite nu"
            )
        low = next((log for log in range(high - 8, -81, -8) if excess(log) > 0), None)
        return shrunk(-80 if low is None else scipy.optimize.brentq(excess, low, high, xtol=1e-11))

    def check(self, fit: Fit, request: Request) -> None:
        """Report an exact constraint that nothing meets, that leaves nothing to fit, or that the norm cannot bear."""
        posterior, system = fit.posterior, self.system
        if posterior.choice.nu < math.inf or not fit.converged:
            return
        if (order := posterior.choice.order) and not system.basis.is_local:
            sizes = row_norms(dense(system.smoothness_root(order)).T)
            if sizes.max() > STEEPEST * sizes.min():
                warnings.warn(
                    f"smoothness={order} weighs the functions of this basis {sizes.max() / sizes.min():.0e} apart, so "
                    "rounding in the equation may spoil the fit. Lower the smoothness, or give a finite nu",
                    AccuracyWarning,
                    stacklevel=3,
                )
        try:
            if not self.is_linear:
                if (violation := system.at(posterior.point.theta).violation(posterior.point.w)) > 1e-7:
                    raise InconsistentError(
                        f"the fit misses the constraints by {violation:.1e} of their size, and no step helps. "
                        "Use fewer trials or conditions, a larger basis, or a finite nu"
                    )
            elif posterior.problem.b is not None and fit.solver != "reduced" and (b := system.rhs()) is not None:
                require_consistent(
                    system.matrix(None),
                    posterior.point.w[None],
                    b[None],
                    None if system.basis.is_local else system.magnitude(None),
                )
        except InconsistentError as error:
            if request.nu is not None:
                raise
            warnings.warn(f"{error}. They are met in the least-squares sense", AccuracyWarning, stacklevel=3)
        w = posterior.point.w
        if (
            self.is_linear
            and np.abs(w).max() <= 1e-9 * posterior.frame.size
            and posterior.frame.y.any()
            and posterior.problem.solver(posterior.choice.order).prior(math.inf).freedom == 0
        ):
            warnings.warn(
                "the variety has dimension 0, so the exact fit is zero whatever the data. Enlarge the basis, "
                "use fewer trials, or give a finite nu",
                AccuracyWarning,
                stacklevel=3,
            )
