"""A penalised least-squares problem, and the facts of its structure by which routes judge it."""

import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._threads import blas_work
from pilr._types import Matrix
from pilr.linalg.matrices import csr
from pilr.linalg.penalty import Penalty

#: An array with no more than this share of non-zeros is taken for a sparse matrix.
SPARSE_SHARE = 0.05
#: BLAS gets threads from these numbers of coefficients on. Below them, waking the threads costs more than they gain.
THREADED_DENSE = 400
THREADED_SPARSE = 2_000_000
#: Two ratios nu / xi this close differ only by the rounding of a division, and share a prior.
SAME_RATIO = 1e-14


def _is_mostly_zero(design: Matrix) -> bool:
    """Up to sqrt(d) / 2 full rows do not count, since cutting them into pieces costs less than a dense factor."""
    if sp.issparse(design):
        return True
    rows, columns = design.shape
    return np.count_nonzero(design) <= columns * max(SPARSE_SHARE * rows, min(math.sqrt(columns), rows) / 2)


class LeastSquares:
    """A design A and a penalty, with the work on them that candidates (xi, nu) share.

    `family` is the user's `solver`. `uses` is how many candidates will be asked for, over which a route may spread
    the cost of a decomposition.
    """

    def __init__(self, design: Matrix | None, penalty: Penalty, family: str = "auto", uses: float = 1) -> None:
        self.design = sp.csr_array((0, penalty.size)) if design is None else design
        self.penalty = penalty
        self.family = family
        self.uses = uses
        self.rows: int = self.design.shape[0]
        self.size = penalty.size
        is_sparse = penalty.is_sparse and _is_mostly_zero(self.design)
        self.is_dense = family == "dense" or (family != "frontal" and not is_sparse)
        #: Work that routes keep here because it serves every (xi, nu).
        self.shared: dict[Any, Any] = {}
        self._priors: tuple[float, dict[str, Any]] = (math.nan, {})

    def priors(self, ratio: float) -> dict[str, Any]:
        """Where routes keep their priors. They are large, so only those of the latest ratio stay."""
        latest = self._priors
        if not math.isclose(latest[0], ratio, rel_tol=SAME_RATIO):
            latest = self._priors = (ratio, {})
        return latest[1]

    def threads(self) -> AbstractContextManager[None]:
        """A seat in BLAS, and the share of the threads that it gets."""
        return blas_work(self.size > (THREADED_DENSE if self.is_dense else THREADED_SPARSE))

    @cached_property
    def span(self) -> int:
        """The most levels of the penalty's recurrence that one row of the design reaches across."""
        design = csr(self.design)
        recurrence = self.penalty.recurrence
        if recurrence is None or not design.nnz:
            return 1
        level = design.indices // math.prod(recurrence.shape[recurrence.axis + 1 :]) % recurrence.levels
        starts = design.indptr[:-1][design.indptr[:-1] < design.indptr[1:]]
        return int((np.maximum.reduceat(level, starts) - np.minimum.reduceat(level, starts)).max()) + 1
