"""Bases: the functions phi_j in f = sum_j w_j phi_j."""

from pilr.bases.axis import Axis
from pilr.bases.base import Basis
from pilr.bases.features import Functions, RandomFeatures
from pilr.bases.grid import Grid
from pilr.bases.local import BSpline, Indicator
from pilr.bases.spectral import Chebyshev, Exponential, Fourier

__all__ = [
    "Axis",
    "BSpline",
    "Basis",
    "Chebyshev",
    "Exponential",
    "Fourier",
    "Functions",
    "Grid",
    "Indicator",
    "RandomFeatures",
]
