"""PILR: the scikit-learn face of the library."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from pilr import _checks, _tables, report
from pilr._pickling import pickles
from pilr._threads import blas_threads
from pilr._types import Array, Seed
from pilr.equation import Matern
from pilr.inference.data.measurements import Readings
from pilr.inference.uncertainty.free import FreePosterior
from pilr.inference.uncertainty.profile import quantile
from pilr.linalg.newton import Outcome, Status
from pilr.regression import covariance, design, labelled, results
from pilr.regression.copies import without_copies
from pilr.regression.fitting import ways
from pilr.regression.fitting.progress import progress
from pilr.regression.fitting.request import Request
from pilr.regression.fitting.validation import splits_of
from pilr.regression.labels import labels_by_row, labels_of_readings, per_run, read_labels
from pilr.regression.observing import columns_of
from pilr.regression.prediction import Predictor
from pilr.regression.reading import read
from pilr.regression.results import OneRun, Result, SeveralRuns
from pilr.regression.summary import Summary, summary_of
from pilr.variety import Variety

#: The customary level of an interval.
LEVEL = 0.95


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


def _check_converged(outcome: Outcome | None) -> None:
    if outcome is not None and not outcome.converged:
        remedy = "raise max_iter, " * (outcome.status is Status.OUT_OF_STEPS)
        message = f"the fit {outcome.sentence}; {remedy}start the unknowns nearer, or check the equation"
        report.warn(message, ConvergenceWarning)


class PILR(RegressorMixin, BaseEstimator):
    """Physics-informed linear regression. Minimises (1/n) |y - Phi w|^2 + xi w'Sw + nu p(w)' T p(w).

    Parameters
    ----------
    variety : Variety
    observe : dict, optional
        What the columns of y are, by name: expressions such as "-k*u_x", or Integrals. By default they are the fields.
    noise : str, number or dict
        "gaussian", "lognormal", "poisson", "robust" (Student's t) or "ar1"; or the known standard deviation of Gaussian
        noise at a sample_weight of 1; or a dict of those by column.
    prior : Matern or dict, optional
        That of a PDE's free values, or one for each field. What it leaves open is tuned.
    xi, nu : "auto", number or list
        Numbers rescale nothing; `nu=np.inf` holds the equation exactly. Lists are candidates, and form a product.
        "auto" does not depend on units. It takes xi by marginal likelihood, and nu infinite unless the data clearly
        contradict the equation. With unknowns and few free values, as in an ODE, it is plain least squares: xi is 0.
        A PDE on a grid with xi and smoothness at "auto" is fitted in its free values, under the `prior`.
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
        epochs (2000) and what counts as progress (1e-4). A fit in the free values counts its linearisations, and by
        default ends at a step of 0.2 standard errors.
    solver_options : dict, optional
        For Adam: "learning_rate" (0.01), "decay" for each epoch (0.999) and "patience" in epochs (100).
    n_jobs : int, optional
        joblib workers for runs, and for the folds and candidates of `cv`.
    random_state : optional
        Shuffles the folds when `cv` is a number. Fits themselves are deterministic.
    verbose : "auto" or bool
        Whether to show the stage, the time and the factorisations so far, on stderr. "auto" does so in a terminal or a
        notebook, once the fit has taken three seconds.
    warm_start : bool
        Whether a fit starts from the last one. It still fits only the readings that it is given.

    Attributes
    ----------
    coef_ : array (d,), or with runs (runs, d) in the order of their labels `runs_`
    xi_, nu_, smoothness_, solver_, converged_, n_iter_
    feature_names_in_ : array of str
        The columns of X that were read, if they had names.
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

    observe: Any = None  # a pickle of an earlier pilr may lack these
    noise: Any = "gaussian"
    prior: Any = None
    warm_start: bool = False
    terms_: dict[str, float]
    rivals_: list[tuple[list[str], float]]

    def __init__(
        self,
        variety: Variety,
        *,
        observe: Any = None,
        noise: Any = "gaussian",
        prior: Any = None,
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
        warm_start: bool = False,
    ) -> None:
        self.variety = variety
        self.observe = observe
        self.noise = noise
        self.prior = prior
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
        self.warm_start = warm_start

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, runs: Any = None) -> "PILR":
        """Fit y, shape (n,) or (n, columns), at the points X, shape (n, axes). NaN in y means not observed.

        A table is matched by the names of its columns. Weights are inverse variances, up to a factor. `groups` go
        to `cv`. `runs` labels each row with its experiment; each has its own w, and they share the unknowns.

        A DataArray or a Dataset whose dimensions name the axes is both X and y. Then `runs` may name a dimension.

        Returns the estimator itself.
        """
        self._fit(self.__dict__.get("_result") if self.warm_start else None, X, y, sample_weight, groups, runs)
        return self

    @report.stage("reading")
    def _read(self, request: Request, X: Any, y: Any, sample_weight: Any, runs: Any) -> tuple[Readings, Any, list[str]]:
        """The readings, the label of each row's run, and the names of the columns of X."""
        columns, basis = request.columns, self.variety.basis
        X, y, sample_weight, runs = labelled.readings(basis, [one.name for one in columns], X, y, sample_weight, runs)
        data = read(self.variety, X, y, sample_weight, columns)
        runs = None if runs is None else labels_of_readings(runs, data)
        if request.candidates.xi is None or request.candidates.nu is None:
            data = without_copies(data, columns, None if runs is None else read_labels(runs, len(runs))[1])
        if runs is None and (own := per_run(self.variety)):
            raise ValueError(f"{next(iter(own))!r} is a PerRun, so fit needs runs=, with a label for each row")
        labels = () if (table := _tables.table_of(X)) is None else table.labels
        return (
            data,
            runs,
            [one if isinstance(one, str) else one[0] for one in labels if _tables.name_of(one) in basis.axes],
        )

    def _fit(self, last: Result | None, X: Any, y: Any, sample_weight: Any, groups: Any, runs: Any) -> None:
        """From the `last` fit, if there is one."""
        # Idle BLAS threads spin against ours, so only the steps that gain by them ask for them.
        with report.recording() as account, blas_threads(False), _explained():
            data, runs, names = self._read(request := Request.of(self, last), X, y, sample_weight, runs)
            splits = () if self.cv is None else splits_of(self.cv, data, self.random_state, groups)
            with progress(self.verbose) as tick:
                result, family, way, outcome, scores, check = ways.fitted(request, data, runs, splits, tick)
            with report.stage("checks"):
                account.route = way if isinstance(way, str) else way.route.name
                account.passed_over |= {} if isinstance(way, str) else way.passed_over
                account.outcome = "solved directly" if outcome is None else f"the last search {outcome.sentence}"
                self._adopt(result, family, outcome is None or outcome.converged, account, scores, names)
                _check_converged(outcome)
                check()

    def _adopt(
        self,
        result: Result,
        family: str,
        converged: bool,
        account: report.Report,
        cv_results: dict[str, Array] | None,
        names: Sequence[str],
    ) -> None:
        self._result = result
        self.coef_ = result.coefficients
        self.nu_ = result.first.posterior.nu
        self.smoothness_ = result.first.posterior.order
        self.solver_ = family
        self.converged_ = converged
        self.n_iter_ = max(account.steps, 1)
        self.n_features_in_ = len(result.variety.basis.axes)
        self.report_ = account
        for stale in ("cv_results_", "runs_", "feature_names_in_", "terms_", "rivals_"):
            self.__dict__.pop(stale, None)
        if cv_results is not None:
            self.cv_results_ = cv_results
        if isinstance(result, SeveralRuns):
            self.runs_ = list(result.runs)
        if len(names):
            self.feature_names_in_ = np.array(names, object)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_result" not in state:
            return state
        kept = {name: value for name, value in state.items() if name not in ("_result", "report_", "coef_")}
        return kept | {"_packed": pickles().packed_fit(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "xi_"})
        if "_packed" in state:
            fitted = pickles().fitted(self.__dict__.pop("_packed"))
            self._result, self.report_, self.coef_ = fitted._result, fitted.report_, fitted.coef_
        if "_posterior" in state:  # a pickle of pilr 0.1.0
            variety, posterior = self.__dict__.pop("_variety"), self.__dict__.pop("_posterior")
            self._result = OneRun(variety, columns_of(variety.system, None, "gaussian"), posterior, state["xi_"])
            self.report_ = report.Report.unrecorded(self.solver_, self.n_iter_)

    @property
    def _fitted(self) -> Result:
        if "_result" not in self.__dict__:
            raise NotFittedError("this PILR is not fitted yet; call fit(X, y) first")
        return self._result

    def _each(self, X: Any, quantity: Any, runs: Any, ask: Callable[[Predictor, Any], Any], is_endless: bool) -> Any:
        """At an array of xarray, the answer is one too."""
        self._check_order(X)
        if (flat := labelled.points(self._fitted.variety.basis, X, runs)) is None:
            return self._fitted.each(runs, X, quantity, ask, is_endless)
        names = [column.name for column in self._fitted.columns] if quantity is None else [str(quantity)]
        return flat.shaped(self._fitted.each(flat.runs, flat.X, quantity, ask, is_endless), names)

    def _flat(self, X: Any, runs: Any) -> tuple[Any, Any]:
        """An array of xarray has a row for each of its entries."""
        self._check_order(X)
        flat = labelled.points(self._fitted.variety.basis, X, runs)
        return (X, runs) if flat is None else (flat.X, flat.runs)

    def _check_order(self, X: Any) -> None:
        axes = self._fitted.variety.basis.axes
        fitted = [_tables.name_of(label) or "" for label in getattr(self, "feature_names_in_", axes)]
        if (
            fitted != [axis for axis in axes if axis in fitted]
            and not _tables.is_labelled(X)
            and _tables.table_of(X) is None
        ):
            report.warn(
                f"X has no column names, so it is read in the order ({', '.join(axes)}), though the fit's columns were "
                f"({', '.join(fitted)}); pass a DataFrame",
                UserWarning,
            )

    def predict(
        self,
        X: Any,
        return_std: bool = False,
        derivative: Any = None,
        quantity: Any = None,
        runs: Any = None,
        return_cov: bool = False,
    ) -> Any:
        """The fitted columns of y at X, shape (n,) or (n, columns), or a derivative such as "xx" or {"x": 2}.

        `quantity` asks for one thing instead: a name in `observe`, a field, an expression or an Integral. With
        `return_std` it returns a pair: that, and its standard deviation, which leaves out the noise of a new
        observation. After a fit with `runs`, give one label, or one for each row.

        With `return_cov` the second of the pair is the covariance, shape (n, n) or (n, n, columns).
        """
        if return_std and return_cov:
            raise ValueError(
                "ask for return_std or return_cov, not both; the covariance has the variances as its diagonal"
            )
        if return_cov:
            X, runs = self._flat(X, runs)
            return covariance.covariance(self._fitted, X, derivative, quantity, runs)
        return self._each(X, quantity, runs, lambda own, at: own.predict(at, return_std, derivative, quantity), False)

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Seed = 0,
        derivative: Any = None,
        quantity: Any = None,
        runs: Any = None,
    ) -> Array:
        """Draws of what `predict` gives, from its Gaussian posterior; shape (n, n_samples) or (n, columns, n_samples).

        They are joint over the points, the columns and the runs, and hold no noise.
        """
        X, runs = self._flat(X, runs)
        count = _checks.count(n_samples, "n_samples")
        return covariance.sample_y(self._fitted, X, count, random_state, derivative, quantity, runs)

    def sample(self, n: int = 1, random_state: Seed = None) -> list[tuple[dict[str, Any], Array]]:
        """n pairs (params, w) from the posterior, laid out like `params_` and `coef_`. Each w solves the equation at
        its own params, as closely as the fit does at `params_`."""
        with blas_threads(False), np.errstate(all="ignore"):
            return covariance.sample(self._fitted, _checks.count(n, "n"), random_state)

    def next_readings(self, candidates: Any, n: int = 1, target: Any = None, runs: Any = None) -> Array:
        """The indices of the n rows of `candidates` whose readings would most reduce the variance of the `target`, in
        the order in which they were chosen.

        The target is the name of an unknown, a list of names, or points of the field like X. By default it is all the
        unknowns, or without any, the field at the candidates. A row reads every column of y, with the fitted noise.
        """
        candidates, runs = self._flat(candidates, runs)
        return design.next_readings(self._fitted, candidates, _checks.count(n, "n"), target, runs)

    def forecast(self, X: Any, return_std: bool = False, quantity: Any = None, runs: Any = None) -> Any:
        """As `predict`, but X may lie beyond the end of the stepped axis. The equation is stepped on from the fit.

        The standard deviation holds that of the state at the end and of the unknowns, to first order. A boundary value
        or an input that is not known up to the last point is an error.
        """
        with blas_threads(False):
            return self._each(X, quantity, runs, lambda own, at: own.forecast(at, return_std, quantity), True)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, runs: Any = None) -> float:
        """R^2 on the observed values, averaged over the columns that have any."""
        from sklearn.metrics import r2_score  # slow to import

        self._check_order(X)
        variety, columns = self._fitted.variety, self._fitted.columns
        X, y, sample_weight, runs = labelled.readings(
            variety.basis, [one.name for one in columns], X, y, sample_weight, runs
        )
        data = read(variety, X, y, sample_weight, [column._replace(noise="gaussian") for column in columns])
        labels = None if runs is None else labels_by_row(runs, len(data.columns[0]), getattr(self, "runs_", ()))
        scores = []
        for k, column in enumerate(columns):
            if len((part := data.of_column(k)).columns[0]):
                own = None if labels is None else labels[data.is_read(k)]
                predicted = self.predict(part.points, quantity=column.name, runs=own)
                size = np.abs(part.columns[0]).max() or 1.0  # squares may overflow
                scores.append(r2_score(part.columns[0] / size, predicted / size, sample_weight=part.weights))
        return float(np.mean(scores))

    def to_xarray(self) -> Any:
        """A Dataset on the grid, with each field and unknown as NAME and NAME_std. Runs are the dimension "run"."""
        with blas_threads(False):
            return labelled.dataset(self._fitted)

    def summary(self, level: float = LEVEL) -> Summary:
        """Estimates, errors, intervals, correlations, noise and checks, to print or display; and `.to_frame()`."""
        return summary_of(self._fitted, self.report_, self.converged_, level)

    def derive(self, text: str) -> Any:
        """The value of an expression in the parameters, such as "beta/gamma", and its standard error. If it holds a
        PerRun, that pair for each label."""
        return self._fitted.derive(text)

    def interval(self, name: str, level: float = LEVEL) -> tuple[float, float]:
        """(low, high) for an Unknown, by profile likelihood. An end that the data do not set is its bound, or infinite.

        It takes some ten fits. An end at which they do not converge is NaN, with a warning. A run's own unknown is
        named as in `params_names_`.
        """
        with blas_threads(False):
            return self._fitted.profile(name).interval(quantile(results.freedom_of_noise(self._fitted), level))

    def check_grid(self) -> dict[str, Any]:
        """For each unknown, how far a fit with steps half as long moves it, in standard errors and with its sign. It
        is laid out like `params_`."""
        with blas_threads(False), _explained():
            return self._fitted.grid_shifts()

    @property
    def xi_(self) -> float:
        """The weight of the norm. After a fit in the free values, it is the one that is as strong as the prior."""
        return self._fitted.first.xi

    @property
    def prior_(self) -> dict[str, Matern]:
        """The prior of each free function, by name, with its tuned values. A fit under the norm has none."""
        posterior = self._fitted.first.posterior
        return posterior.joint.priors if isinstance(posterior, FreePosterior) else {}

    @property
    def noise_(self) -> Any:
        """The standard deviation of the noise, or an array with one for each column of y.

        Under lognormal noise it is that of the logarithm, and under Poisson noise a multiple of the mean's root.
        """
        noise = self._fitted.noise
        return float(noise[0]) if len(noise) == 1 else noise

    @property
    def log_evidence_(self) -> float:
        """The log marginal likelihood of y, in its own units, at the fitted noise and prior. It compares equations that
        were fitted to the same readings. Here a value without a `std` has a normal prior worth one reading."""
        if self._fitted.log_evidence is None:
            with blas_threads(False), np.errstate(all="ignore"):
                self._fitted.log_evidence = results.log_evidence(self._fitted)
        return self._fitted.log_evidence

    @property
    def residual_norm_(self) -> float:
        """sqrt(p' T p) at the fit."""
        return self._fitted.residual_norm

    @property
    def effective_dimension_(self) -> float:
        """The trace of the hat matrix."""
        return self._fitted.freedom

    @property
    def params_(self) -> dict[str, Any]:
        """The value of each Unknown, a function for each UnknownField, and a dict by label for each PerRun."""
        return results.params_of(self._fitted)

    @property
    def params_std_(self) -> dict[str, Any]:
        """Their standard deviations; infinite for one that the data do not determine."""
        return self._fitted.gathered(lambda one: one.posterior.theta_std())

    @property
    def params_cov_(self) -> Array:
        """Their covariance, in the order of `params_`. An UnknownField has a row for each of its coefficients."""
        return results.covariance_of(self._fitted)

    @property
    def params_names_(self) -> list[str]:
        """The name of each row of `params_cov_`. The coefficients of an UnknownField k are "k[0]", "k[1]", ..."""
        return [name for name, _, _ in self._fitted.entries(self._fitted.specs.specs)]

    @property
    def variety_(self) -> Variety:
        """The variety with the fitted values in place of the unknowns."""
        return results.fitted_variety(self._fitted)
