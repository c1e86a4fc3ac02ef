"""The one way in which kernels are compiled."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

#: Hexadecimal digits of the digest: two versions share them with a chance of 4e-15, and file names stay short.
DIGITS = 12


@functools.cache
def _digest() -> str:
    """Of every file in this package, which holds all that a kernel may call or read."""
    files = sorted(resources.files("pilr._kernels").iterdir(), key=lambda file: file.name)
    sources = (file.read_bytes() for file in files if file.name.endswith(".py") and file.is_file())
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:DIGITS]


@functools.cache
def _prune(folder: str) -> None:
    """Remove what other versions compiled. Numba gives each folder of sources a cache folder of its own."""
    for path in Path(folder).glob("*.nb[ic]"):
        if (found := re.search(rf"_([0-9a-f]{{{DIGITS}}})-\d+\.py", path.name)) and found[1] != _digest():
            with contextlib.suppress(OSError):  # another process was first, or it is another user's
                path.unlink()


def kernel(function: Function) -> Function:
    """Compile on first use, without the GIL, and cache on disk where a cache can be written.

    Numba watches only the file that defines a kernel, though it compiles in the kernels, constants and tuples of other
    files. It names its cache files after the function, so the digest in that name keeps each version to its own.
    """
    function.__qualname__ += f"_{_digest()}"
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        compiled = numba.njit(function, cache=True, **options)
    except RuntimeError:  # Numba found no writable directory
        return cast(Function, numba.njit(function, **options))
    if compiled is not function:  # as it is under NUMBA_DISABLE_JIT
        _prune(compiled.stats.cache_path)
    return cast(Function, compiled)
