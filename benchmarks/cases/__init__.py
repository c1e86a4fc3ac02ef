"""The work that is timed. Each case sets up its input, and returns what pilr and each peer then do with it."""

from . import assembly, backend, calibration, discovery, flows, limits, maps, nonlinear, rank, solves, stepped
from .registry import CASES

__all__ = [
    "CASES",
    "assembly",
    "backend",
    "calibration",
    "discovery",
    "flows",
    "limits",
    "maps",
    "nonlinear",
    "rank",
    "solves",
    "stepped",
]
