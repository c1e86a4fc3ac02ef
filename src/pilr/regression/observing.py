"""What the columns of y are, and their noise: the estimator's `observe` and `noise`, checked."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from pilr import _checks
from pilr.discrete.observed import Quantity
from pilr.discrete.system import System
from pilr.equation import Integral, syntax
from pilr.inference.data.measurements import Column
from pilr.inference.data.noise import ADAPTIVE


def quantity_of(value: Any, what: str) -> Quantity:
    if isinstance(value, str):
        syntax.parse(value)
    elif not isinstance(value, Integral):
        raise ValueError(f"{what} must be an expression such as '-k*u_x', or an Integral, got {value!r}")
    return value


def _noise_of(value: Any) -> tuple[str, float]:
    """Its name, and its standard deviation if that is known."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return _checks.choice(value, "noise that is no standard deviation", ["gaussian", *ADAPTIVE]), 0.0
    if (std := _checks.number(value, "noise")) <= 0:
        raise ValueError(f"a known noise is a standard deviation above 0, got {value!r}; 'gaussian' has it estimated")
    return "gaussian", std


def columns_of(system: System, observe: Any, noise: Any) -> list[Column]:
    """Without `observe` they are the fields. A lone quantity, or a list of them, is named by its text."""
    observe = system.names if observe is None else [observe] if isinstance(observe, str | Integral) else observe
    if isinstance(observe, list | tuple):
        observe = {str(getattr(one, "text", one)): one for one in observe}
    if not isinstance(observe, Mapping) or not observe or not all(isinstance(name, str) for name in observe):
        raise ValueError(f"observe must be a dict of named quantities, such as {{'flux': '-k*u_x'}}, got {observe!r}")
    noises = noise if isinstance(noise, Mapping) else dict.fromkeys(observe, noise)
    for name in noises:
        _checks.choice(name, "a column of noise", observe)
    return [
        Column(name, quantity_of(quantity, f"observe[{name!r}]"), *_noise_of(noises.get(name, "gaussian")))
        for name, quantity in observe.items()
    ]
