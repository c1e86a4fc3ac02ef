"""The estimator's options for tuning and solving, checked."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pilr import _checks
from pilr.inference.fullspace.fitting import Settings
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import SPARE_DIGITS, highest_order
from pilr.linalg.solver import FAMILIES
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


def candidates_of(model: "PILR") -> Candidates:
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


def settings_of(model: "PILR", request: Candidates) -> Settings:
    if not isinstance(model.warm_start, bool | np.bool_):
        raise ValueError(f"warm_start must be True or False, got {model.warm_start!r}")
    solver = _checks.choice(model.solver, "solver", (*FAMILIES, "adam"))
    if solver == "adam":
        if (
            request.xi is None
            or request.nu is None
            or math.inf in request.nu
            or not (request.is_fixed or model.cv is not None)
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
        not request.is_exact,
    )
