"""The scikit-learn face of the library: the estimator, its input, and cross-validation."""

from pilr.regression.estimator import PILR
from pilr.regression.selection import select_terms
from pilr.regression.summary import Summary

__all__ = ["PILR", "Summary", "select_terms"]
