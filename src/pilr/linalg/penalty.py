"""The plain description of a penalty xi |Lw|^2 + nu |Dw - b|^2, from which a route is chosen."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.linalg.matrices import reciprocal, row_norms, scaled
from pilr.linalg.recurrence import Recurrence


def equilibration(magnitude: Array, rows: bool = True) -> tuple[Array, Array]:
    """Factors for the rows and the columns that bring the sizes of a matrix's terms near 1."""
    on_rows = reciprocal(row_norms(magnitude)) if rows else np.ones(len(magnitude))
    on_columns = reciprocal(row_norms(scaled(magnitude, on_rows).T))
    return (reciprocal(row_norms(scaled(magnitude, None, on_columns))) if rows else on_rows), on_columns


class Labels(NamedTuple):
    """How rows step. The first three have a value for each column, and the last one for each row."""

    level: Array
    rank: Array  # the same at each level, and near its neighbours'
    gauge: Array  # the columns of a level that share a value other than 0 can shift together unnoticed
    home: Array  # the rank of the column that the row should set, or -1 if other rows probably imply it


class ModelError(NamedTuple):
    """Orthonormal smooth sides. Each group of rows has a table of functions of time and one of shapes, as columns.
    Their products are numbered by group, then by function and then by shape."""

    tables: list[tuple[Array, Array]]
    of_row: Array  # its group, or -1; and its rows in that group's tables
    kept: Array  # the products that are to be used, the smoothest first


class Penalty:
    """D, with L = I. A subclass may build its parts when they are first needed, and say more about them."""

    #: A lower bound on the smallest eigenvalue of L'L.
    floor = 1.0
    #: Whether D may have constant coefficients on periodic axes; False saves looking.
    may_be_circulant = False
    #: Whether a factor is likely to solve more than once.
    is_reused = True
    #: The most entries that the value at one point can have. A longer row of the design is an integral, or like one.
    point_size = 64
    #: The number of axes along which the coefficients lie, as far as it is known.
    axes = 2
    #: The number of levels, if the rows may step along them.
    level_count = 0
    #: A route may then keep each free level to this many of its smoothest functions. None asks for all.
    modes: int | None = None

    def __init__(self, constraints: Matrix) -> None:
        self.constraints = constraints
        self.size: int = constraints.shape[1]
        self.is_sparse: bool = sp.issparse(constraints)

    @property
    def count(self) -> int:
        """The number of rows of D. A subclass may tell without building it."""
        return self.constraints.shape[0]

    @cached_property
    def shared(self) -> dict[Any, Any]:
        """Work that routes keep here because it depends on D alone."""
        return {}

    @property
    def ordering(self) -> dict[str, Any]:
        """Where a front tree or a plan may be left for the next problem with the same pattern."""
        return {}

    @cached_property
    def root(self) -> Matrix | None:
        """L; None for the identity."""
        return None

    @property
    def is_smoothed(self) -> bool:
        """Whether L is other than the identity. A subclass may tell without building it."""
        return self.root is not None

    @cached_property
    def recurrence(self) -> Recurrence | None:
        return None

    @property
    def kept_freedom(self) -> int:
        """About how many free values there are, or with `modes`, how many functions on them."""
        return max(self.size - self.count, 0)

    @property
    def model_error_size(self) -> int:
        """About how many sides `model_error` keeps."""
        raise NotImplementedError

    def model_error(self, without: Array) -> ModelError | None:
        """Those that go with its `modes`, in all rows but these; None unless each level has the same rows."""
        raise NotImplementedError

    def levels(self) -> Labels:
        """It needs a `level_count`."""
        raise NotImplementedError

    def coarsenings(self) -> list[Matrix]:
        """Interpolations to a level from ever coarser ones, with rows and columns in the order of their ranks."""
        return []

    def free_modes(self, columns: Array, count: int, is_basis: bool = True) -> Array:
        """The smoothest functions on these columns, as rows, which are orthonormal if they are to be a basis."""
        raise NotImplementedError

    def without_norm(self) -> "Penalty":
        """The same constraints, with L = I."""
        return Penalty(self.constraints)

    def places(self) -> Array | None:
        """Integer coordinates of each coefficient, shape (d, at most 4)."""
        return None

    def magnitude(self) -> Array | None:
        """The sizes of the entries of a dense D before their terms cancel."""
        return None
