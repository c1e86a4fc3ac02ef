"""Ranks and penalised least squares for plain arrays and sparse matrices."""

from pilr.linalg.fitting import Factorization, factor, solve
from pilr.linalg.ranks import Rank, null_space, rank

__all__ = ["Factorization", "Rank", "factor", "null_space", "rank", "solve"]
