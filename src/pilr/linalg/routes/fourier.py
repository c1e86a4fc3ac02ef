"""A recurrence with constant coefficients on periodic axes, in the Fourier modes of those axes.

Arrays of modes have the shape (positions, modes). Positions run over the fields, and then over the levels.
"""

import math

import numpy as np
import scipy.fft

from pilr._threads import get_threads
from pilr._types import Array, Matrix
from pilr.linalg.contract import Unsuitable
from pilr.linalg.limits import WORTH_A_THREAD
from pilr.linalg.recurrence import Recurrence, Template, first_levels

#: The most positions that a row may span, which is the widest band that the kernels take.
WIDEST = 16

NOT_CIRCULANT = "the coefficients are not constant on periodic axes"


class Transform:
    """The unitary real FFT across each level."""

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence
        self.fields = recurrence.shape[0]
        self.shape = recurrence.level_shape[1:]
        self.nodes = math.prod(self.shape)
        self.positions = recurrence.levels * self.fields
        kept = np.arange(self.shape[-1] // 2 + 1)
        twice = (kept > 0) & (2 * kept < self.shape[-1])
        #: Of each conjugate pair one is kept, so sums of squares take it with this weight.
        self.weights = np.tile(np.sqrt(1.0 + twice), self.nodes // self.shape[-1])

    def __call__(self, values: Array) -> Array:
        """The modes of an array whose last dimension is the nodes of a level."""
        cube = values.reshape(*values.shape[:-1], *self.shape)
        modes = scipy.fft.rfftn(cube, None, range(-len(self.shape), 0), "ortho", workers=_workers(values))
        return np.ascontiguousarray(modes).reshape(*values.shape[:-1], -1)

    def modes_of(self, w: Array) -> Array:
        return self(self.recurrence.by_level(w).reshape(self.positions, self.nodes))

    def restore(self, modes: Array) -> Array:
        """w from its modes, which are overwritten."""
        cube = modes.reshape(self.positions, *self.shape[:-1], -1)
        axes = range(-len(self.shape), 0)
        return self.recurrence.flat(scipy.fft.irfftn(cube, self.shape, axes, "ortho", True, _workers(modes)))

    def _require_narrow(self, levels: int) -> None:
        if levels * self.fields > WIDEST:
            raise Unsuitable(f"a row spans {levels} levels")

    def symbols(self, template: Template) -> Array:
        """The template's rows in each mode, shape (rows for each node, positions spanned, modes).

        Each row must be the first of its kind, moved round the periodic axes by its own index.
        """
        rows, span, _ = template.shape
        kinds = rows // self.nodes
        entries = len(template.row)
        if rows % self.nodes or not entries:
            raise Unsuitable(NOT_CIRCULANT)
        self._require_narrow(span)
        kind, node = np.divmod(template.row, self.nodes)
        field, place = np.divmod(template.place, self.nodes)
        moved = np.subtract(np.unravel_index(place, self.shape), np.unravel_index(node, self.shape))
        at = kind, template.level * self.fields + field, np.ravel_multi_index(tuple(moved), self.shape, mode="wrap")
        first = np.zeros((kinds, span * self.fields, self.nodes))
        first[at] = template.value
        is_complete = np.count_nonzero(first) * self.nodes == np.count_nonzero(template.value)
        if (first[at] != template.value).any() or not is_complete:
            raise Unsuitable(NOT_CIRCULANT)
        return self(first).conj() * math.sqrt(self.nodes)

    def rows(self, matrix: Matrix) -> tuple[Array, Array]:
        """The first position of each row, and h (rows, span, modes) such that row @ w is the sum of
        Re(h * weights * modes of w) over the positions from there on."""
        first, rows = first_levels(matrix, self.recurrence)
        span = rows.shape[1] * self.fields
        self._require_narrow(rows.shape[1])
        return first * self.fields, self(rows.dense().reshape(-1, span, self.nodes)).conj() * self.weights


def _workers(array: Array) -> int:
    return get_threads() if array.size > WORTH_A_THREAD else 1
