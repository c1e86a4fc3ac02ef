"""PILR: the scikit-learn face of the library."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from pilr import _checks, report
from pilr._threads import blas_threads
from pilr._types import Array, Seed
from pilr.equation import PerRun, syntax
from pilr.inference import checks, diagnosis
from pilr.inference.derived import derived
from pilr.inference.fitting import Fit, Fitter, Settings
from pilr.inference.measurements import Column, Readings, measurements_of
from pilr.inference.posterior import Posterior
from pilr.inference.profile import Profile
from pilr.inference.radius import within_radius
from pilr.inference.refinement import grid_shifts
from pilr.inference.room import require_room
from pilr.inference.tuning import Candidates, highest_order
from pilr.linalg.newton import Outcome, Status
from pilr.linalg.solver import FAMILIES
from pilr.regression.observing import columns_of
from pilr.regression.prediction import Predictor
from pilr.regression.progress import progress
from pilr.regression.reading import read
from pilr.regression.runs import RunModels, check_runs, fit_runs, labels_by_row, per_run
from pilr.regression.summary import Summary, names_of, summary_of, summary_of_runs
from pilr.regression.validation import Contest, splits_of, validation_errors
from pilr.variety import Variety

#: "auto" takes an order of smoothness from this range. Order 0 lets fast-decaying modes swing wildly, and one above 4
#: seldom gains. The user may ask for up to the limit, past which even a global basis has no digits left.
AUTO_ORDERS = range(2, 5)
HIGHEST_ORDER = 8
#: With `cv`, an "auto" xi is tried at these multiples of the likeliest.
AROUND = [10 ** (k / 2) for k in range(-4, 5)]
#: A tolerance below this is lost in rounding, and the square of a radius below that would underflow.
LEAST_TOLERANCE = 1e-16
LEAST_RADIUS = 1e-150
#: The customary level of an interval.
LEVEL = 0.95


def _listed(value: Any, name: str, read: Callable[[Any, str], Any]) -> list[Any] | None:
    if isinstance(value, str):
        _checks.choice(value, f"{name}, if it is not a number or a list of numbers,", ["auto"])
        return None
    values = [read(one, name) for one in (value if np.ndim(value) else [value])]
    if not values:
        raise ValueError(f"{name} is an empty list; give at least one candidate, or 'auto'")
    return values


@contextmanager
def _explained() -> Iterator[None]:
    """A factorisation fails only on numbers that have overflowed."""
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise ValueError(
            "the fit reached numbers that overflow; start the unknowns nearer or give them bounds, and check the "
            "equation's signs and units"
        ) from error


def _check_converged(outcome: Outcome | None, stacklevel: int) -> None:
    if outcome is not None and not outcome.converged:
        remedy = "raise max_iter, " * (outcome.status is Status.OUT_OF_STEPS)
        message = f"the fit {outcome.sentence}; {remedy}start the unknowns nearer, or check the equation"
        report.warn(message, ConvergenceWarning, stacklevel=stacklevel)


def _completed(account: report.Report, fit: Fit) -> report.Report:
    account.route = "adam" if fit.itinerary is None else fit.itinerary.route.name
    account.passed_over = {} if fit.itinerary is None else fit.itinerary.passed_over
    account.outcome = "solved directly" if fit.outcome is None else f"the last search {fit.outcome.sentence}"
    return account


class PILR(RegressorMixin, BaseEstimator):
    """Physics-informed linear regression. Minimises (1/n) |y - Phi w|^2 + xi w'Sw + nu p(w)' T p(w).

    Parameters
    ----------
    variety : Variety
    observe : dict, optional
        What the columns of y are, by name: expressions such as "-k*u_x", or Integrals. By default they are the fields.
    noise : str or dict
        "gaussian", "lognormal", "poisson", "robust" (Student's t) or "ar1"; or a dict of those by column.
    xi, nu : "auto", number or list
        Numbers rescale nothing; `nu=np.inf` holds the equation exactly. Lists are candidates, and form a product.
        "auto" does not depend on units. It takes xi by marginal likelihood, and nu infinite unless the data clearly
        contradict the equation. With unknowns and few free values, as in an ODE, it is plain least squares: xi is 0.
    smoothness : "auto", int or list
        The order of S, which is the identity at 0. "auto" is 0 if xi is given, else the likeliest of 2, 3 and 4.
    radius : float, optional
        A bound on |w|.
    cv : int, splitter or list of splits, optional
        Choose by validation error. An "auto" xi is tried at nine values around the likeliest.
    refit : bool
        With `cv`, whether to fit all the data in the end, or the first split's training rows.
    solver : "auto", "dense", "frontal", "reduced" or "adam"
        A route that does not suit the problem hands over to another; `solver_` tells which one ran.
    max_iter, tol : optional
        The most Gauss-Newton steps of the final fit (100) and the least relative gain of one (1e-7); or Adam's
        epochs (2000) and what counts as progress (1e-4).
    solver_options : dict, optional
        For Adam: "learning_rate" (0.01), "decay" for each epoch (0.999) and "patience" in epochs (100).
    n_jobs : int, optional
        joblib workers for runs, and for the folds and candidates of `cv`.
    random_state : optional
        Shuffles the folds when `cv` is a number. Fits themselves are deterministic.
    verbose : "auto" or bool
        Whether to show the stage, the time and the factorisations so far, on stderr. "auto" does so in a terminal or a
        notebook, once the fit has taken three seconds.

    Attributes
    ----------
    coef_ : array (d,), or with runs (runs, d) in the order of their labels `runs_`
    xi_, nu_, smoothness_, solver_, converged_, n_iter_
    cv_results_ : dict of arrays "xi", "nu", "smoothness" and "error", with `cv`
    report_ : Report
        What the fit did: its route, starts, steps, seconds and warnings. Print it.

    Examples
    --------
    >>> import numpy as np
    >>> from pilr import PILR, Axis, Equation, Grid, Unknown, Variety
    >>> decay = Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Grid(t=Axis(0, 5, steps=100, scheme="midpoint")))
    >>> t = np.linspace(0, 5, 40)
    >>> model = PILR(decay).fit(t, 3 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.01, 40))
    >>> print(f"k = {model.params_['k']:.2f}, u(1) = {model.predict([1.0])[0]:.2f}")
    k = 0.70, u(1) = 1.49
    """

    observe: Any = None  # a pickle of pilr 0.1.0 has none of these
    noise: Any = "gaussian"
    _runs: RunModels | None = None

    def __init__(
        self,
        variety: Variety,
        *,
        observe: Any = None,
        noise: Any = "gaussian",
        xi: Any = "auto",
        nu: Any = "auto",
        smoothness: Any = "auto",
        radius: float | None = None,
        cv: Any = None,
        refit: bool = True,
        solver: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        solver_options: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.variety = variety
        self.observe = observe
        self.noise = noise
        self.xi = xi
        self.nu = nu
        self.smoothness = smoothness
        self.radius = radius
        self.cv = cv
        self.refit = refit
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.solver_options = solver_options
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _candidates(self) -> Candidates:
        if not isinstance(self.variety, Variety):
            raise ValueError(
                f"PILR takes a Variety, as in PILR(Variety(equation, basis)), got a {type(self.variety).__name__}"
            )
        xi = _listed(self.xi, "xi", functools.partial(_checks.number, least=0))
        nu = _listed(self.nu, "nu", functools.partial(_checks.number, least=0, allow_inf=True))
        orders = _listed(self.smoothness, "smoothness", functools.partial(_checks.count, least=0))
        if xi is None or (orders and max(orders) > AUTO_ORDERS[0]):
            highest = min(highest_order(self.variety.basis), HIGHEST_ORDER)
            if orders and max(orders) > highest:
                raise ValueError(
                    f"smoothness={max(orders)} would be lost in rounding on this basis; the limit here is {highest}"
                )
            orders = orders or [order for order in AUTO_ORDERS if order <= highest]
        return Candidates(xi, nu, orders or [0])

    def _settings(self, request: Candidates) -> Settings:
        solver = _checks.choice(self.solver, "solver", (*FAMILIES, "adam"))
        if solver == "adam":
            if (
                request.xi is None
                or request.nu is None
                or math.inf in request.nu
                or not (request.is_fixed or self.cv is not None)
            ):
                raise ValueError(
                    "solver='adam' needs a number for xi and a finite one for nu, or lists of them with cv"
                )
            if self.variety.system.unknowns.size or self.radius is not None:
                raise ValueError("solver='adam' takes neither unknowns nor a radius; use solver='auto'")
            if self.observe is not None or self.noise != "gaussian":
                raise ValueError("solver='adam' fits fields with Gaussian noise; use solver='auto'")
        elif self.solver_options:
            raise ValueError(f"solver_options {list(self.solver_options)} are for solver='adam'; this solver has none")
        return Settings(
            solver,
            None if self.max_iter is None else _checks.count(self.max_iter, "max_iter"),
            None if self.tol is None else _checks.number(self.tol, "tol", least=LEAST_TOLERANCE),
            self.solver_options,
            None if self.radius is None else _checks.number(self.radius, "radius", least=LEAST_RADIUS, allow_inf=True),
        )

    def _stated_columns(self) -> list[Column]:
        return columns_of(self.variety.system, self.observe, self.noise)

    def _fitter(self, data: Readings, request: Candidates, settings: Settings, tick: Callable[[], object]) -> Fitter:
        if settings.solver != "adam":
            require_room(self.variety.system, request)
        measurements = measurements_of(self.variety.system, self._stated_columns(), data)
        uses = 1 if request.is_fixed else math.inf  # likelihoods need every decomposition, so the fit gets them free
        return Fitter.of(self.variety.system, measurements, settings, request.xi is None, uses, tick)

    @report.stage("validation")
    def _validated(
        self, fitter: Fitter, data: Readings, request: Candidates, groups: Any
    ) -> tuple[Fit, dict[str, Array]]:
        splits = splits_of(self.cv, data, self.random_state, groups)
        listed = request.product()
        tuned = None
        if request.xi is None or request.nu is None:
            tuned = fitter.tuned(request)
            likeliest = tuned.posterior.hyper
            xi = request.xi or [likeliest.xi * factor for factor in ([1] if tuned.is_classical else AROUND)]
            around = Candidates(xi, request.nu or [likeliest.nu], request.orders if request.xi else [likeliest.order])
            listed = [likeliest._replace(xi=one.xi, nu=one.nu, order=one.order) for one in around.product()]
        contest = Contest(self.variety.system, self._stated_columns(), data, listed, fitter.settings, fitter.natural)
        errors = validation_errors(contest, splits, self.n_jobs, fitter.tick)
        held_out = None
        if not self.refit:
            held_out = contest.measurements(splits[0][1])
            fitter = contest.fitter(splits[0][0])
        names = ("xi", "nu", "smoothness")
        results = {name: np.array([hyper[k] for hyper in listed]) for k, name in enumerate(names)}
        if tuned and tuned.is_classical and self.refit:
            return tuned, results | {"error": errors}
        fit = fitter.followed(fitter.given(listed[int(errors.argmin())], held_out=held_out))
        fit = fit._replace(is_classical=tuned.is_classical, is_relaxed=tuned.is_relaxed) if tuned else fit
        return fit, results | {"error": errors}

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, runs: Any = None) -> "PILR":
        """Fit y, shape (n,) or (n, columns), at the points X, shape (n, axes). NaN in y means not observed.

        A DataFrame is matched by the names of its columns. Weights are inverse variances, up to a factor. `groups` go
        to `cv`. `runs` labels each row with its experiment; each has its own w, and they share the unknowns.

        Returns the estimator itself.
        """
        # Idle BLAS threads spin against ours, so only the steps that gain by them ask for them.
        with report.recording() as account, blas_threads(False), _explained():
            with report.stage("reading"):
                request = self._candidates()
                settings = self._settings(request)
                data = read(self.variety, X, y, sample_weight, self._stated_columns())
            if runs is not None:
                return self._fit_runs(data, runs, (request, settings), account)
            if own := per_run(self.variety):
                raise ValueError(f"{next(iter(own))!r} is a PerRun, so fit needs runs=, with a label for each row")
            with progress(self.verbose) as tick:
                with report.stage("reading"):
                    fitter = self._fitter(data, request, settings, tick)
                fit, results = (
                    (fitter.tuned(request), None) if self.cv is None else self._validated(fitter, data, request, groups)
                )
                xi = 0.0 if fit.is_classical else fit.posterior.hyper.xi  # a radius may add to it
                free = fit
                fit = within_radius(fitter, fit)
            with report.stage("checks"):
                if fit.posterior.hyper.nu == math.inf and fit.converged:
                    route = fit.itinerary and fit.itinerary.route
                    checks.check_constraints(fit.posterior, route, is_demanded=request.nu is not None)
                self._adopt(
                    self.variety, fit.posterior, xi, fit.family, fit.converged, _completed(account, fit), results
                )
                _check_converged(fit.outcome, 3)
                checks.check_scheme(fit.posterior)
                checks.check_unknowns(fit.posterior, fit.doubts)
                if free.is_relaxed:
                    diagnosis.report_relaxation(fit.posterior)
                elif fit is free and fit.converged and (request.xi is None or request.nu is None):
                    diagnosis.check_error_bars(fit.posterior)
        return self

    def _fit_runs(
        self, data: Readings, runs: Any, request: tuple[Candidates, Settings], account: report.Report
    ) -> "PILR":
        if self.cv is not None or self.radius is not None or self.solver == "adam":
            raise ValueError("runs take no cv, radius or solver='adam'; leave those at their defaults")
        require_room(self.variety.system, request[0])
        with progress(self.verbose) as tick, report.stage("solving"):
            joint = fit_runs(self.variety, self._stated_columns(), data, runs, request, self.n_jobs, tick)
        with report.stage("checks"):
            first = joint.posteriors[0]
            itinerary = first.problem.solve(first.hyper)[2]
            _completed(account, Fit(first, itinerary, joint.outcome))
            models = {label: copy.copy(self) for label in joint.labels}
            for model, variety, posterior in zip(models.values(), joint.varieties, joint.posteriors):
                model.variety = variety
                xi = 0.0 if joint.is_classical else posterior.hyper.xi
                model._adopt(variety, posterior, xi, itinerary.route.family, joint.outcome.converged, account, None)
            self._adopt_runs(RunModels(self.variety, models, joint.noise, joint.freedom))
            _check_converged(joint.outcome, 4)
            check_runs(joint, request[0].xi is None or request[0].nu is None)
        return self

    def _adopt_runs(self, runs: RunModels) -> None:
        first = runs.first
        self._adopt(self.variety, first._fitted, first.xi_, first.solver_, first.converged_, first.report_, None)
        self._runs = runs
        self.coef_ = np.array([model.coef_ for model in runs.models.values()])
        self.runs_ = list(runs.models)

    def _adopt(
        self,
        variety: Variety,
        posterior: Posterior,
        xi: float,
        family: str,
        converged: bool,
        account: report.Report,
        cv_results: dict[str, Array] | None,
    ) -> None:
        self._variety = variety
        self._columns = self._stated_columns()
        self._posterior = posterior
        self.coef_ = posterior.estimate.w
        self.xi_ = xi
        self.nu_ = posterior.hyper.nu
        self.smoothness_ = posterior.hyper.order
        self.solver_ = family
        self.converged_ = converged
        self.n_iter_ = max(account.steps, 1)
        self.n_features_in_ = len(variety.basis.axes)
        self.report_ = account
        for stale in ("cv_results_", "_runs", "runs_"):
            self.__dict__.pop(stale, None)
        if cv_results is not None:
            self.cv_results_ = cv_results

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "coef_" in state and "_columns" not in state:
            self._columns = columns_of(self._variety.system, None, "gaussian")
        if "coef_" in state and "report_" not in state:
            self.report_ = report.Report.unrecorded(self.solver_, self.n_iter_)

    def _require_fitted(self) -> None:
        if "_posterior" not in self.__dict__:
            raise NotFittedError("this PILR is not fitted yet; call fit(X, y) first")

    @property
    def _fitted(self) -> Posterior:
        self._require_fitted()
        return self._posterior

    @property
    def _predictor(self) -> Predictor:
        posterior = self._fitted
        return Predictor(self._variety, self._columns, posterior)

    def _of_runs(self, runs: Any) -> RunModels | None:
        self._require_fitted()
        if runs is not None and self._runs is None:
            raise ValueError("this model was fitted without runs, so it takes none")
        return self._runs

    def _require_one_run(self, method: str, remedy: str) -> None:
        if self._runs:
            raise ValueError(f"{method} does not take a fit of several runs; {remedy}")

    def predict(
        self, X: Any, return_std: bool = False, derivative: Any = None, quantity: Any = None, runs: Any = None
    ) -> Any:
        """The fitted columns of y at X, shape (n,) or (n, columns), or a derivative such as "xx" or {"x": 2}.

        `quantity` asks for one thing instead: a name in `observe`, a field, an expression or an Integral. With
        `return_std` it returns a pair: that, and its standard deviation, which leaves out the noise of a new
        observation. After a fit with `runs`, give one label, or one for each row.
        """
        if models := self._of_runs(runs):
            points = self._predictor.read(X, quantity)
            return models.each(runs, points, lambda model, own: model.predict(own, return_std, derivative, quantity))
        return self._predictor.predict(X, return_std, derivative, quantity)

    def forecast(self, X: Any, return_std: bool = False, quantity: Any = None, runs: Any = None) -> Any:
        """As `predict`, but X may lie beyond the end of the stepped axis. The equation is stepped on from the fit.

        The standard deviation holds that of the state at the end and of the unknowns, to first order. A boundary value
        or an input that is not known up to the last point is an error.
        """
        if models := self._of_runs(runs):
            points = self._predictor.read(X, quantity, is_endless=True)
            return models.each(runs, points, lambda model, own: model.forecast(own, return_std, quantity))
        with blas_threads(False):
            return self._predictor.forecast(X, return_std, quantity)

    def score(self, X: Any, y: Any, sample_weight: Any = None, runs: Any = None) -> float:
        """R^2 on the observed values, averaged over the columns that have any."""
        from sklearn.metrics import r2_score  # slow to import

        self._require_fitted()
        data = read(self._variety, X, y, sample_weight, [column._replace(noise="gaussian") for column in self._columns])
        labels = None if runs is None else labels_by_row(runs, len(data.columns[0]))
        scores = []
        for k, column in enumerate(self._columns):
            if len((part := data.of_column(k)).columns[0]):
                own = None if labels is None else labels[data.is_read(k)]
                predicted = self.predict(part.points, quantity=column.name, runs=own)
                scores.append(r2_score(part.columns[0], predicted, sample_weight=part.weights))
        return float(np.mean(scores))

    def summary(self, level: float = LEVEL) -> Summary:
        """Estimates, errors, intervals, correlations, noise and checks, to print or display; and `.to_frame()`."""
        posterior = self._fitted
        if self._runs:
            return summary_of_runs(self._runs, self._columns, self.report_, level)
        return summary_of(posterior, self._columns, self.report_, self.converged_, not self.xi_, level)

    def derive(self, text: str) -> Any:
        """The value of an expression in the parameters, such as "beta/gamma", and its standard error. If it holds a
        PerRun, that pair for each label."""
        if self._runs and {name for name, _ in syntax.names(text, frozenset())} & per_run(self._variety).keys():
            return {label: model.derive(text) for label, model in self._runs.models.items()}
        return derived(self._fitted, text)

    def interval(self, name: str, level: float = LEVEL) -> tuple[float, float]:
        """(low, high) for an Unknown, by profile likelihood. An end that the data do not set is its bound, or infinite.

        It takes some ten fits. An end at which they do not converge is NaN, with a warning.
        """
        self._require_one_run("interval", "summary() has intervals from the standard errors")
        with blas_threads(False):
            return Profile(self._fitted, name).interval(level)

    def check_grid(self) -> dict[str, float]:
        """For each unknown, how far a fit with steps half as long moves it, in standard errors and with its sign."""
        self._require_one_run("check_grid", "fit again on a finer grid, and compare params_")
        with blas_threads(False), _explained():
            return grid_shifts(self._fitted)

    @property
    def noise_(self) -> Any:
        """The standard deviation of the noise, or an array with one for each column of y.

        Under lognormal noise it is that of the logarithm, and under Poisson noise a multiple of the mean's root.
        """
        units = [one.noise.unit for one in self._fitted.objective.measurements]
        noise = self._runs.noise if self._runs else self._fitted.noise * units
        return float(noise[0]) if len(noise) == 1 else noise

    @property
    def residual_norm_(self) -> float:
        """sqrt(p' T p) at the fit."""
        if self._runs:
            return math.hypot(*(model.residual_norm_ for model in self._runs.models.values()))
        system = self._fitted.objective.system.at(self._fitted.estimate.theta)
        residual = system.residual(self.coef_)
        return float(np.linalg.norm(residual if system.weight_root is None else system.weight_root @ residual))

    @property
    def effective_dimension_(self) -> float:
        """The trace of the hat matrix."""
        return self._runs.freedom if self._runs else float(self._fitted.freedoms.sum())

    @property
    def params_(self) -> dict[str, Any]:
        """The value of each Unknown, a function for each UnknownField, and a dict by label for each PerRun."""
        if self._runs:
            return self._runs.gathered(lambda model: model.params_)
        return self._fitted.objective.system.unknowns.values(self._fitted.estimate.theta)

    @property
    def params_std_(self) -> dict[str, Any]:
        """Their standard deviations; infinite for one that the data do not determine."""
        return self._runs.gathered(lambda model: model.params_std_) if self._runs else self._fitted.theta_std()

    @property
    def params_cov_(self) -> Array:
        """Their covariance, in the order of `params_`. An UnknownField has a row for each of its coefficients."""
        return self._runs.covariance.copy() if self._runs else self._fitted.theta_covariance()

    @property
    def params_names_(self) -> list[str]:
        """The name of each row of `params_cov_`. The coefficients of an UnknownField k are "k[0]", "k[1]", ..."""
        return [name for name, _, _ in self._runs.entries()] if self._runs else names_of(self._fitted)

    @property
    def variety_(self) -> Variety:
        """The variety with the fitted values in place of the unknowns."""
        values = {name: PerRun(value) if isinstance(value, dict) else value for name, value in self.params_.items()}
        return self._variety.with_params(**values) if values else self._variety
