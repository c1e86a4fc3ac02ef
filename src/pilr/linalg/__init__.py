"""Ranks and penalised least squares for plain arrays and sparse matrices.

`solver.Solver` answers questions about a `problem.LeastSquares` by walking the table in `routes`. The routes share the
forms of factor in `factors`.
"""

from pilr.linalg.plain import Factorization, factor, solve
from pilr.linalg.ranks import Rank, null_space, rank

__all__ = ["Factorization", "Rank", "factor", "null_space", "rank", "solve"]
