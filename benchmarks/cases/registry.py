import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

#: The module that each optional peer needs.
NEEDS = {
    "CasADi": "casadi",
    "CHOLMOD": "sksparse",
    "SuiteSparseQR": "sparseqr",
    "findiff": "findiff",
    "JAX": "jax",
    "PyAMG": "pyamg",
    "PySINDy": "pysindy",
    "PyTorch": "torch",
    "pikernel": "pikernel",
}


#: The peers that are written for one kind of problem, and use its structure.
SPECIALISTS = ("initial values", "Kalman", "FFT", "PyAMG")


class Work(NamedTuple):
    """`runs` are the contenders by name. `check` takes their results by name, and returns a figure of quality."""

    runs: dict[str, Callable[[], Any]]
    check: Callable[[dict[str, Any]], float]


class Case(NamedTuple):
    area: str
    work: str
    size: float
    peers: tuple[str, ...]
    target: float | None  # the least ratio to the fastest peer that is no specialist
    bound: float  # on the figure of quality
    flops: float  # that the work needs, where it is bound by arithmetic
    traffic: float  # bytes that it must read and write, where it is bound by memory
    prepare: Callable[[], Work]


CASES: dict[str, Case] = {}


def add(area, work, size, prepare, *arguments, peers=(), target=None, bound=1e-9, flops=0.0, traffic=0.0):
    made = functools.cache(functools.partial(prepare, *arguments))
    CASES[f"{work}, {size:g}"] = Case(area, work, size, tuple(peers), target, bound, flops, traffic, made)


def is_installed(peer):
    return peer not in NEEDS or importlib.util.find_spec(NEEDS[peer]) is not None


def data_file(name):
    """A case whose data are missing is skipped."""
    path = Path(os.environ.get("PILR_DATA", Path(__file__).parents[3] / "shared" / "data")) / name
    if not path.exists():
        raise NotImplementedError(f"{path} is missing")
    return path


def disagreement(results):
    """The largest relative difference between pilr's answer and a peer's."""
    ours = results["pilr"] if sp.issparse(results["pilr"]) else np.asarray(results["pilr"], float)
    gaps = [abs(theirs - ours).max() / abs(ours).max() for name, theirs in results.items() if name != "pilr"]
    return float(np.max(gaps, initial=0))  # unlike Python's max, it keeps a NaN


def equal_to(expected):
    """A check that pilr's answer, and each peer's, is this number."""
    return lambda results: float(max(np.abs(np.asarray(found) - expected).max() for found in results.values()))


def heat(n_t, n_x, **options):
    """The paper's heat variety, over a time short enough for the explicit scheme to be stable."""
    from pilr import gallery

    return gallery.heat(n_t, n_x, duration=min(1, 2 * n_t / n_x**2), **options)


HEAT_SIZES = {100: (9, 10), 8020: (400, 20), 1e5: (2000, 50), 1e6: (10000, 100), 1e7: (100000, 100)}
