"""The estimator, its tuning, and its nonlinear solvers."""

from pilr.regression.estimator import PILR

__all__ = ["PILR"]
