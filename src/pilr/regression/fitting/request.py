"""What a fit is asked for, which is the estimator's options once they are checked; and what it gives back."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pilr import _checks
from pilr._types import Array
from pilr.equation import Matern
from pilr.inference.data.measurements import Column
from pilr.inference.fullspace.fitting import Settings
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import SPARE_DIGITS, highest_order
from pilr.linalg.newton import Outcome
from pilr.linalg.route import Itinerary
from pilr.linalg.solver import FAMILIES
from pilr.regression.observing import columns_of
from pilr.regression.results import Result
from pilr.variety import Variety

if TYPE_CHECKING:
    from pilr.regression.estimator import PILR

#: "auto" takes an order of smoothness from this range. Order 0 lets fast-decaying modes swing wildly, and one above 4
#: seldom gains. The user may ask for up to the limit, past which even a global basis has no digits left.
AUTO_ORDERS = range(2, 5)
HIGHEST_ORDER = 8
#: A tolerance below this is lost in rounding, and the square of a radius below that would underflow.
LEAST_TOLERANCE = 1e-16
LEAST_RADIUS = 1e-150


def _listed(value: Any, name: str, read: Callable[[Any, str], Any]) -> list[Any] | None:
    if isinstance(value, str):
        _checks.choice(value, f"{name}, if it is not a number or a list of numbers,", ["auto"])
        return None
    values = [read(one, name) for one in (value if np.ndim(value) else [value])]
    if not values:
        raise ValueError(f"{name} is an empty list; give at least one candidate, or 'auto'")
    return values


def _candidates(model: "PILR") -> Candidates:
    if not isinstance(model.variety, Variety):
        raise ValueError(
            f"PILR takes a Variety, as in PILR(Variety(equation, basis)), got a {type(model.variety).__name__}"
        )
    xi = _listed(model.xi, "xi", functools.partial(_checks.number, least=0))
    nu = _listed(model.nu, "nu", functools.partial(_checks.number, least=0, allow_inf=True))
    orders = _listed(model.smoothness, "smoothness", functools.partial(_checks.count, least=0))
    if xi is None or (orders and max(orders) > AUTO_ORDERS[0]):
        highest = min(highest_order(model.variety.basis), HIGHEST_ORDER)
        if orders and max(orders) > highest:
            raise ValueError(
                f"smoothness={max(orders)} would be lost in rounding on this basis; the limit here is {highest}"
            )
        sound = highest_order(model.variety.basis, SPARE_DIGITS)
        orders = orders or [order for order in AUTO_ORDERS if order <= sound]
    return Candidates(xi, nu, orders or [0])


def _settings(model: "PILR", candidates: Candidates) -> Settings:
    if not isinstance(model.warm_start, bool | np.bool_):
        raise ValueError(f"warm_start must be True or False, got {model.warm_start!r}")
    solver = _checks.choice(model.solver, "solver", (*FAMILIES, "adam"))
    if solver == "adam":
        if (
            candidates.xi is None
            or candidates.nu is None
            or math.inf in candidates.nu
            or not (candidates.is_fixed or model.cv is not None)
        ):
            raise ValueError("solver='adam' needs a number for xi and a finite one for nu, or lists of them with cv")
        if model.variety.system.unknowns.size or model.radius is not None:
            raise ValueError("solver='adam' takes neither unknowns nor a radius; use solver='auto'")
        if model.observe is not None or model.noise != "gaussian":
            raise ValueError("solver='adam' fits fields with Gaussian noise; use solver='auto'")
    elif model.solver_options:
        raise ValueError(f"solver_options {list(model.solver_options)} are for solver='adam'; this solver has none")
    return Settings(
        solver,
        None if model.max_iter is None else _checks.count(model.max_iter, "max_iter"),
        None if model.tol is None else _checks.number(model.tol, "tol", least=LEAST_TOLERANCE),
        model.solver_options,
        None if model.radius is None else _checks.number(model.radius, "radius", least=LEAST_RADIUS, allow_inf=True),
    )


class Request(NamedTuple):
    variety: Variety
    columns: Sequence[Column]
    candidates: Candidates
    settings: Settings
    prior: Matern | Mapping[str, Matern] | None = None
    norm_option: str | None = None  # one that was given, and asks for the smoothness norm
    refit: bool = True
    n_jobs: int | None = None
    last: Result | None = None  # from which the fit is to start
    may_step: bool = True  # False once stepping has lost the readings

    @classmethod
    def of(cls, model: "PILR", last: Result | None = None) -> "Request":
        settings = _settings(model, candidates := _candidates(model))
        prior = model.prior
        priors = prior.values() if isinstance(prior, Mapping) else [] if prior is None else [prior]
        if not all(isinstance(one, Matern) for one in priors):
            raise ValueError(f"prior must be a Matern, or a dict of them by field, got {prior!r}")
        options = {
            "xi": candidates.xi is not None,
            "smoothness": not isinstance(model.smoothness, str),
            "a finite nu": not candidates.is_exact,
            "a radius": model.radius is not None,
            "a solver": model.solver not in ("auto", "reduced"),
        }
        option = next((name for name, is_given in options.items() if is_given), None)
        columns = columns_of(model.variety.system, model.observe, model.noise)
        return cls(model.variety, columns, candidates, settings, prior, option, model.refit, model.n_jobs, last)


class Fitted(NamedTuple):
    """A result, and how it was reached. `check` gives its warnings."""

    result: Result
    family: str
    way: Itinerary | str
    outcome: Outcome | None
    scores: dict[str, Array] | None
    check: Callable[[], None]
