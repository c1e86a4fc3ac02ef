"""What the columns of y are, and their noise: the estimator's `observe` and `noise`, checked."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from pilr import _checks
from pilr.discrete.system import System
from pilr.discrete.terms.observed import quantities_of
from pilr.inference.data.measurements import Column
from pilr.inference.data.noise import ADAPTIVE


def _noise_of(value: Any) -> tuple[str, float]:
    """Its name, and its standard deviation if that is known."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return _checks.choice(value, "noise that is no standard deviation", ["gaussian", *ADAPTIVE]), 0.0
    if (std := _checks.number(value, "noise")) <= 0:
        raise ValueError(f"a known noise is a standard deviation above 0, got {value!r}; 'gaussian' has it estimated")
    return "gaussian", std


def columns_of(system: System, observe: Any, noise: Any) -> list[Column]:
    observe = quantities_of(system, observe)
    noises = noise if isinstance(noise, Mapping) else dict.fromkeys(observe, noise)
    for name in noises:
        _checks.choice(name, "a column of noise", observe)
    return [Column(name, quantity, *_noise_of(noises.get(name, "gaussian"))) for name, quantity in observe.items()]
