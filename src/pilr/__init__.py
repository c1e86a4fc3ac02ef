"""Fit noisy data under a differential equation, and count the freedom that the equation leaves."""

import importlib
from typing import TYPE_CHECKING, Any

from pilr import _moved

if TYPE_CHECKING:
    from pilr._threads import get_threads, set_threads
    from pilr.bases import (
        Axis,
        Basis,
        BSpline,
        Chebyshev,
        Exponential,
        Fourier,
        Functions,
        Grid,
        Indicator,
        RandomFeatures,
    )
    from pilr.equation import Condition, Equation, Integral, Matern, PerRun, Unknown, UnknownField
    from pilr.errors import AccuracyWarning, AmbiguousRankWarning, InconsistentError, StabilityWarning
    from pilr.kernel import PIKernel
    from pilr.regression import PILR, Summary, select_terms
    from pilr.storage import load, save
    from pilr.trials import Collocation, Weak
    from pilr.variety import Dimension, Variety

__version__ = "0.2.0"
__all__ = [
    "PILR",
    "AccuracyWarning",
    "AmbiguousRankWarning",
    "Axis",
    "BSpline",
    "Basis",
    "Chebyshev",
    "Collocation",
    "Condition",
    "Dimension",
    "Equation",
    "Exponential",
    "Fourier",
    "Functions",
    "Grid",
    "InconsistentError",
    "Indicator",
    "Integral",
    "Matern",
    "PIKernel",
    "PerRun",
    "RandomFeatures",
    "StabilityWarning",
    "Summary",
    "Unknown",
    "UnknownField",
    "Variety",
    "Weak",
    "get_threads",
    "load",
    "save",
    "select_terms",
    "set_threads",
]
# Names load on first use, from the lowest layer that has them, so `pilr.linalg` pays for none of the others.
_LAYERS = ("errors", "_threads", "equation", "bases", "trials", "variety", "kernel", "regression", "storage")
_MODULES = ("bounds", "gallery", "linalg", "plot")
_moved.install()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"pilr.{name}")
    if name in __all__:
        modules = (importlib.import_module(f"pilr.{layer}") for layer in _LAYERS)
        globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
        return globals()[name]
    raise AttributeError(f"module 'pilr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
