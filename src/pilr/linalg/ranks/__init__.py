"""Numerical ranks, each with a check: the verdict, the dense and sparse engines, and batches."""

from pilr.linalg.ranks.batches import null_space, rank
from pilr.linalg.ranks.decision import Rank

__all__ = ["Rank", "null_space", "rank"]
