"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL, and cache on disk where a cache can be written."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # Numba found no writable directory
        return cast(Function, numba.njit(function, **options))
