"""Checks of user input. Each message gives the value received and the remedy."""

import difflib
import math
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from pilr import _cgroups
from pilr._types import Array, Seed


def real_array(value: Any, name: str, allow_nan: bool = False) -> Array:
    """`value` as a finite float64 array; not a copy if it is one already."""
    if hasattr(type(value), "toarray"):
        raise ValueError(f"{name} is a sparse matrix; convert it with {name}.toarray()")
    if type(value) is not np.ndarray and np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} is {array.dtype}; pass {name}.real")
    dated = array.dtype.kind == "O" and any(hasattr(item, "isoformat") for item in array.flat[:16])
    if array.dtype.kind in "mM" or dated:
        raise ValueError(
            f"{name} holds dates or durations; convert them to numbers, as in (t - t.min()) / np.timedelta64(1, 's')"
        )
    try:
        array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers ({error}); convert it with astype(float)") from None
    # Two reductions find any NaN or infinity without a temporary as large as the input.
    if array.size and not (math.isfinite(array.min()) and math.isfinite(array.max())):
        bad = np.atleast_1d(np.isinf(array) if allow_nan else ~np.isfinite(array))
        if bad.any():
            first = np.argwhere(bad)[0]
            raise ValueError(
                f"{name} holds {bad.sum()} {'infinite' if allow_nan else 'NaN or infinite'} values (first: "
                f"{name}{first.tolist()} = {np.atleast_1d(array)[tuple(first)]}); drop or replace them"
            )
    return array


def kernel_array(array: Any) -> Array:
    """A contiguous, writable array: any other layout would make Numba compile a kernel again."""
    array = np.ascontiguousarray(array, dtype=np.float64)
    return array if array.flags.writeable else array.copy()


def count(value: Any, name: str, least: int = 1) -> int:
    """`value` as an integer of at least `least`. A whole float, such as 1e4, is accepted."""
    if type(value) is int and value >= least:  # the abstract classes are slow to ask
        return value
    whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def number(value: Any, name: str, least: float = -math.inf, allow_inf: bool = False) -> float:
    """`value` as a float of at least `least`."""
    if type(value) in (int, float) and least <= value < sys.float_info.max and value > -sys.float_info.max:
        return float(value)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, np.timedelta64):  # NumPy counts it as an integer, whatever its unit
        raise ValueError(f"{name} must be a number, got {value!r}; divide it by np.timedelta64(1, 's')")
    if not isinstance(value, Real) or not float(value) >= least or (math.isinf(value) and not allow_inf):
        bound = "" if least == -math.inf else f" of at least {least:g}"
        raise ValueError(f"{name} must be a {'' if allow_inf else 'finite '}number{bound}, got {value!r}")
    return float(value)


def interval(bounds: Any, name: str) -> tuple[float, float]:
    """`bounds` as (a, b) with a < b."""
    try:
        low, high = bounds
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a pair (a, b), got {bounds!r}") from None
    low = number(low, f"the start of {name}")
    high = number(high, f"the end of {name}")
    if not low < high:
        raise ValueError(f"{name} must have its start below its end, got ({low:g}, {high:g})")
    return low, high


def closest(word: str, known: Iterable[str]) -> str | None:
    """The known name that `word` most likely misspells."""
    names = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), names, n=1)
    return names[matches[0]] if matches else None


def choice(value: Any, name: str, options: Iterable[str]) -> str:
    """`value`, if it is one of `options`."""
    options = list(options)
    if not isinstance(value, str) or value not in options:
        guess = closest(str(value), options)
        hint = f"; did you mean {guess!r}?" if guess else ""
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}{hint}")
    return value


def generator(seed: Seed) -> np.random.Generator:
    """A NumPy generator from any of scikit-learn's kinds of `random_state`."""
    if isinstance(seed, np.random.RandomState):
        seed = int(seed.randint(2**31))
    if seed is not None and not isinstance(seed, np.random.Generator):
        seed = count(seed, "random_state", least=0)
    return np.random.default_rng(seed)


def free_memory() -> float:
    """Bytes that this process can still take, under the machine's, its own and its container's limits."""
    import psutil

    free = float(psutil.virtual_memory().available)
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        free = min(free, cap - process.memory_info().vms)
    free = min(free, _cgroups.memory_left(process.memory_info().rss))
    return max(free, 0.0)


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse, before allocating, work that needs `size` bytes when fewer are free."""
    if size > 1e8 and size > (free := free_memory()):
        raise MemoryError(f"{what} needs about {size / 1e9:.3g} GB, and {free / 1e9:.3g} GB is free; {remedy}")
