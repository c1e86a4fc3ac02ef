"""PILR: the scikit-learn face of the library."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from pilr import _checks
from pilr._threads import blas_threads
from pilr._types import Array, Seed
from pilr.bases.points import as_matrix, count_of
from pilr.errors import AccuracyWarning
from pilr.linalg.matrices import row_norms
from pilr.linalg.solver import ROUTES
from pilr.regression.fitting import Fit, Fitter, Settings
from pilr.regression.observations import Data, Observations, read_targets, read_weights
from pilr.regression.posterior import Posterior
from pilr.regression.tuning import Request, highest_order
from pilr.regression.validation import splits_of, validation_errors
from pilr.variety import Variety


def _candidates(value: Any, name: str, read: Callable[[Any, str], Any]) -> list[Any] | None:
    if isinstance(value, str):
        _checks.choice(value, f"{name}, if it is not a number or a list of numbers,", ["auto"])
        return None
    values = [read(one, name) for one in (value if np.ndim(value) else [value])]
    if not values:
        raise ValueError(f"{name} is an empty list; give at least one candidate, or 'auto'")
    return values


@contextmanager
def _progress(verbose: bool) -> Iterator[Callable[[], object]]:
    if not verbose:
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(desc="fitting", unit=" factorisations") as bar:
        yield bar.update


class PILR(RegressorMixin, BaseEstimator):
    """Physics-informed linear regression. Minimises (1/n) |y - Phi w|^2 + xi w'Sw + nu p(w)' T p(w).

    Parameters
    ----------
    variety : Variety
    xi, nu : "auto", number or list
        Numbers rescale nothing; `nu=np.inf` holds the equation exactly. Lists are candidates, and form a product.
        "auto" does not depend on units. It takes xi by marginal likelihood, and nu infinite unless the data clearly
        contradict the equation.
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
        joblib workers for the folds and candidates of `cv`.
    random_state : optional
        Shuffles the folds when `cv` is a number. Fits themselves are deterministic.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    coef_ : array (d,)
    xi_, nu_, smoothness_, solver_, converged_, n_iter_
    cv_results_ : dict of arrays "xi", "nu", "smoothness" and "error", with `cv`
    """

    def __init__(
        self,
        variety: Variety,
        *,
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
        verbose: bool = False,
    ) -> None:
        self.variety = variety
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

    def _request(self) -> Request:
        if not isinstance(self.variety, Variety):
            raise ValueError(
                f"PILR takes a Variety, as in PILR(Variety(equation, basis)), got a {type(self.variety).__name__}"
            )
        xi = _candidates(self.xi, "xi", functools.partial(_checks.number, least=0))
        nu = _candidates(self.nu, "nu", functools.partial(_checks.number, least=0, allow_inf=True))
        orders = _candidates(self.smoothness, "smoothness", functools.partial(_checks.count, least=0))
        if xi is None or (orders and max(orders) > 2):
            highest = min(highest_order(self.variety.basis), 8)
            if orders and max(orders) > highest:
                raise ValueError(
                    f"smoothness={max(orders)} would be lost in rounding on this basis; the limit here is {highest}"
                )
            orders = orders or list(range(2, min(highest, 4) + 1))
        return Request(xi, nu, orders or [0])

    def _settings(self, request: Request) -> Settings:
        solver = _checks.choice(self.solver, "solver", (*ROUTES, "adam"))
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
        elif self.solver_options:
            raise ValueError(f"solver_options {list(self.solver_options)} are for solver='adam'; this solver has none")
        return Settings(
            solver,
            None if self.max_iter is None else _checks.count(self.max_iter, "max_iter"),
            None if self.tol is None else _checks.number(self.tol, "tol", least=1e-16),
            self.solver_options,
            None if self.radius is None else _checks.number(self.radius, "radius", least=1e-150, allow_inf=True),
        )

    def _read(self, variety: Variety, X: Any, y: Any, sample_weight: Any) -> Data:
        points = variety.basis.read(X)
        return Data(
            points, read_targets(y, variety.fields, count_of(points)), read_weights(sample_weight, count_of(points))
        )

    def _validated(self, fitter: Fitter, data: Data, request: Request) -> tuple[Fit, dict[str, Array]]:
        splits, choices = splits_of(self.cv, data, self.random_state), request.product()
        if request.xi is None or request.nu is None:
            likeliest = fitter.tuned(request).posterior.choice
            xi = request.xi or [likeliest.xi * 10 ** (k / 2) for k in range(-4, 5)]
            around = Request(xi, request.nu or [likeliest.nu], request.orders if request.xi else [likeliest.order])
            choices = [choice._replace(weights=likeliest.weights) for choice in around.product()]
        errors = validation_errors(
            fitter.system, data, splits, request, choices, fitter.settings, self.n_jobs, fitter.tick
        )
        held = None
        if not self.refit:
            train, held = (Observations.of(self.variety.basis, data.take(rows)) for rows in splits[0])
            fitter = Fitter(fitter.system, train, fitter.settings, fitter.tick)
        results = {
            name: np.array([choice[k] for choice in choices]) for k, name in enumerate(("xi", "nu", "smoothness"))
        }
        fit = fitter.given(fitter.frame(request), choices[int(errors.argmin())], validation=held)
        return fit, results | {"error": errors}

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "PILR":
        """Fit y, shape (n,) or (n, fields), at the points X, shape (n, axes). NaN in y means not observed.

        A DataFrame is matched by the names of its columns. Weights are inverse variances, up to a factor.
        """
        request = self._request()
        settings, data = self._settings(request), self._read(self.variety, X, y, sample_weight)
        # Idle BLAS threads spin against ours, so only the steps that gain by them ask for them.
        with blas_threads(False), _progress(self.verbose) as tick:
            fitter = Fitter(self.variety.system, Observations.of(self.variety.basis, data), settings, tick)
            fit, results = (fitter.tuned(request), None) if self.cv is None else self._validated(fitter, data, request)
            choice, fit = fit.posterior.choice, fitter.within_radius(fit)
        fitter.check(fit, request)
        self._adopt(self.variety, fit, choice.xi)
        if results is not None:
            self.cv_results_ = results
        if not fit.converged:
            message = (
                f"the fit did not converge in {fit.iterations} steps; "
                "raise max_iter, start the unknowns nearer, or check the equation"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        widths = row_norms(fit.posterior.theta_root)
        if lost := [name for name, part in self.variety.system.unknowns.slices.items() if np.isinf(widths[part]).any()]:
            message = (
                f"the data do not determine {', '.join(map(repr, lost))}; fix a value, or observe where it matters"
            )
            warnings.warn(message, AccuracyWarning, stacklevel=2)
        return self

    def _adopt(self, variety: Variety, fit: Fit, xi: float) -> None:
        self.__dict__.pop("cv_results_", None)
        self._variety, self._posterior = variety, fit.posterior
        self.coef_ = fit.posterior.point.w
        self.xi_, self.nu_, self.smoothness_ = xi, fit.posterior.choice.nu, fit.posterior.choice.order
        self.solver_, self.converged_, self.n_iter_ = fit.solver, bool(fit.converged), fit.iterations
        self.n_features_in_ = len(variety.basis.axes)

    @property
    def _fitted(self) -> Posterior:
        if "_posterior" not in self.__dict__:
            raise NotFittedError("this PILR is not fitted yet; call fit(X, y) first")
        return self._posterior

    def predict(self, X: Any, return_std: bool = False, derivative: Any = None) -> Any:
        """The fitted function at X, shape (n,) or (n, fields), or a derivative such as "xx" or {"x": 2}.

        With `return_std`, also its standard deviation, which leaves out the noise of a new observation.
        """
        posterior, basis, fields = self._fitted, self._variety.basis, len(self._variety.fields)
        points, orders = basis.read(X), basis.orders(derivative)
        out = np.empty((1 + return_std, count_of(points), fields))
        step = 2**18 if basis.is_local else 2**22 // basis.size + 1
        for a in range(0, count_of(points), step):
            table = as_matrix(basis.table({axis: x[a : a + step] for axis, x in points.items()}, orders))
            out[0, a : a + step] = table @ self.coef_.reshape(fields, -1).T
            if return_std:
                out[1, a : a + step] = posterior.std(table)
        out = out[:, :, 0] if fields == 1 else out
        return (out[0], out[1]) if return_std else out[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 on the observed values, averaged over the fields that have any."""
        from sklearn.metrics import r2_score  # slow to import

        fields = self._fitted.system.fields
        data = self._read(self._variety, X, y, sample_weight)
        parts = {k: part for k in range(fields) if len((part := data.of_field(k)).targets[0])}
        predicted = {k: self.predict(part.points).reshape(-1, fields)[:, k] for k, part in parts.items()}
        return float(
            np.mean([r2_score(part.targets[0], predicted[k], sample_weight=part.weights) for k, part in parts.items()])
        )

    @property
    def noise_(self) -> Any:
        """The standard deviation of the noise; in a system, an array with one for each field."""
        noise = self._fitted.noise
        return float(noise[0]) if len(noise) == 1 else noise

    @property
    def residual_norm_(self) -> float:
        """sqrt(p' T p) at the fit."""
        system = self._fitted.system.at(self._fitted.point.theta)
        residual = system.residual(self.coef_)
        return float(np.linalg.norm(residual if system.weight_root is None else system.weight_root @ residual))

    @property
    def effective_dimension_(self) -> float:
        """The trace of the hat matrix."""
        return float(self._fitted.freedoms.sum())

    @property
    def params_(self) -> dict[str, Any]:
        """The value of each Unknown, and a function of the coordinates for each UnknownField."""
        return self._fitted.system.unknowns.values(self._fitted.point.theta)

    @property
    def params_std_(self) -> dict[str, Any]:
        """Their standard deviations; infinite for one that the data do not determine."""
        return self._fitted.theta_std()

    @property
    def params_cov_(self) -> Array:
        """Their covariance, in the order of `params_`. An UnknownField has a row for each of its coefficients."""
        return self._fitted.theta_covariance()

    @property
    def variety_(self) -> Variety:
        """The variety with the fitted values in place of the unknowns."""
        values = self.params_
        return self._variety.with_params(**values) if values else self._variety
