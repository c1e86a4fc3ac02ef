"""The operators B_a that take coefficients to derivatives at the rows, sparse or dense."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from pilr import _checks, _native
from pilr._kernels.stencil import Packed, Stencil
from pilr._kernels.tape import Tape, broadcast
from pilr._threads import get_threads, in_chunks
from pilr._types import Array, Matrix
from pilr.bases.base import Basis
from pilr.bases.points import Orders, Points, as_dense, count_of
from pilr.linalg.matrices import assembled

#: A thread pays from this many dense entries on, in at least so many rows.
THREAD_ENTRIES = 2**17
THREAD_DENSE_ROWS = 16
#: On this many rows, in fewer segments than this, finding equal neighbouring segments takes less than it saves.
MANY_ROWS = 10**5
FEW_SEGMENTS = 100
#: A dense matrix is built in pieces of this many entries (4 MB), but of enough rows to spread Python's overhead.
PIECE_ENTRIES = 2**19
PIECE_ROWS = 64
#: Dense tables are kept between calls up to this many entries (128 MB).
KEPT_ENTRIES = 2**24
#: A nudge is this share of the way to the golden section of the domain, which no basis is symmetric about.
NUDGE = 0.1
GOLDEN = 0.382


class Deferred(ABC):
    """Known inputs of which some depend on the state. `evaluate` takes these too, and leaves the work to them."""

    @abstractmethod
    def outputs(self, tape: Tape, w: Array, span: range | None) -> Array:
        """As `Rows.evaluate`."""


class Rows(Protocol):
    """Rows laid out in `shape`. Quantities that vary over them are arrays that broadcast to it."""

    shape: tuple[int, ...]

    def bind(self, known: Sequence[Any]) -> Any:
        """The known inputs of a tape, in the form that `evaluate` takes."""

    def evaluate(self, tape: Tape, known: Any, w: Array, span: range | None = None) -> Array:
        """The tape's outputs at w, shape (outputs, rows), for all rows or a span of them."""

    def assemble(self, factors: Sequence[Any]) -> Matrix:
        """sum_a diag(factors[a]) B_a."""


class SparseRows:
    """Rows of a local basis, held as patterns (see `_kernels.stencil`)."""

    def __init__(
        self,
        shape: tuple[int, ...],
        width: int,
        tables: Sequence[tuple[Array, Array]],
        compression: tuple[Array, Array, Array, Array] | None = None,
    ) -> None:
        """`tables` has the columns and weights of each jet, at every row or at one row of each pattern.

        In the second case `compression` is (the anchors of those rows, line anchors, line classes, segments).
        """
        self.shape = shape
        self.width = width
        self.jets = len(tables)
        self.size = math.prod(shape)
        if compression is None:
            self.length = self.size
            zero = np.zeros(1, np.int64)
            compression = (np.arange(self.size), zero, zero, np.arange(self.size + 1))
        else:
            self.length = shape[-1]
        anchors, line_anchor, line_class, segments = compression
        jets = np.repeat(np.arange(len(tables)), [columns.shape[1] for columns, _ in tables])
        offsets = np.concatenate([columns for columns, _ in tables], axis=1) - anchors[:, None]
        weights = np.concatenate([values for _, values in tables], axis=1)
        if (
            self.size > MANY_ROWS and len(segments) < FEW_SEGMENTS
        ):  # short segments are slow, so equal neighbours are joined
            patterns = np.stack([offsets * (weights != 0), weights], axis=1).reshape(
                -1, len(segments) - 1, 2 * len(jets)
            )
            starts = np.append(True, (patterns[:, 1:] != patterns[:, :-1]).any(axis=(0, 2)))
            kept = np.tile(starts, len(patterns))
            segments = segments[np.append(starts, True)]
            offsets = offsets[kept]
            weights = weights[kept]
        self.stencil = Stencil(line_anchor, line_class, segments, *_native.merge(offsets, weights, jets))

    def take(self, chosen: Array) -> "SparseRows":
        """Some of the rows, in the given order, each as a line of its own."""
        stencil = self.stencil
        taken = copy.copy(self)
        line, place = np.divmod(chosen, self.length)
        segment = np.searchsorted(stencil.segment_start, place, side="right") - 1
        taken.stencil = stencil._replace(
            line_anchor=stencil.line_anchor[line] + place,
            line_class=stencil.line_class[line] * (len(stencil.segment_start) - 1) + segment,
            segment_start=np.arange(2),
        )
        taken.shape = (len(chosen),)
        taken.size = len(chosen)
        taken.length = 1
        return taken

    def bind(self, known: Sequence[Any]) -> Packed:
        pieces = []
        layout = []
        at = 0
        for value in map(np.asarray, known):
            if value.size == 1:
                strides = (0, 0)
            elif value.size == self.size:
                strides = (self.length * (self.size > self.length), 1)
            elif self.length == self.size:
                value = np.broadcast_to(value, self.shape)
                strides = (0, 1)
            elif value.size == value.shape[-1]:
                strides = (0, 1)
            else:
                last = value.shape[-1]
                value = np.broadcast_to(value, (*self.shape[:-1], last))
                strides = (last, int(last > 1))
            pieces.append(value.ravel())
            layout.append((at, *strides))
            at += value.size
        return Packed(np.concatenate([*pieces, [0.0]]), np.array(layout, np.int64).reshape(-1, 3))

    def evaluate(self, tape: Tape, known: Packed | Deferred, w: Array, span: range | None = None) -> Array:
        if isinstance(known, Deferred):
            return known.outputs(tape, w, span)
        first, size = (0, self.size) if span is None else (span.start, len(span))
        return _native.evaluate(self.stencil, tape, known, self.jets, w, first, size, get_threads())

    def entries(self, factors: Sequence[Any]) -> tuple[Array, Array, Array]:
        """The CSR arrays of `assemble`: the start of each row, the columns and the values."""
        admit = functools.partial(_checks.require_memory, what="The constraint matrix", remedy="use a coarser grid")
        return _native.assemble(self.stencil, self.bind(factors), self.size, self.width, admit, get_threads())

    def assemble(self, factors: Sequence[Any]) -> Matrix:
        return assembled(*self.entries(factors), self.width)


class DenseRows:
    """Rows of a global basis at points. A matrix is built in pieces that stay in cache, from its factors' tables."""

    def __init__(self, basis: Basis, points: Points, jets: Sequence[tuple[int, Orders]], fields: int) -> None:
        self.basis = basis
        self.points = points
        self.jets = jets
        self.fields = fields
        self.shape: tuple[int, ...] = (count_of(points),)
        self._tables: list[Array] | None = None

    def nudged(self) -> "DenseRows":
        """The same rows at points moved a little into the domain."""
        inside = {axis: low + GOLDEN * (high - low) for axis, (low, high) in self.basis.domain.items()}
        points = {axis: x + NUDGE * (inside[axis] - x) for axis, x in self.points.items()}
        return DenseRows(self.basis, points, self.jets, self.fields)

    def _piece(self, a: int, b: int) -> Points:
        return {axis: x[a:b] for axis, x in self.points.items()}

    def _pieces(self, a: int, b: int) -> list[tuple[int, int]]:
        step = max(PIECE_ENTRIES // self.basis.size, PIECE_ROWS)
        return [(k, min(k + step, b)) for k in range(a, b, step)]

    def bind(self, known: Sequence[Any]) -> Sequence[Any]:
        return known

    def evaluate(self, tape: Tape, known: Sequence[Any] | Deferred, w: Array, span: range | None = None) -> Array:
        if isinstance(known, Deferred):
            return known.outputs(tape, w, span)
        blocks = w.reshape(self.fields, -1)
        size = self.shape[0]
        if self._tables is None and size * self.basis.size * len(self.jets) <= KEPT_ENTRIES:
            self._tables = [as_dense(self.basis.table(self.points, orders)) for _, orders in self.jets]
        values = np.empty((len(self.jets), size))
        for k, (field, orders) in enumerate(self.jets):
            for a, b in [(0, size)] if self._tables else self._pieces(0, size):
                table = self._tables[k] if self._tables else as_dense(self.basis.table(self._piece(a, b), orders))
                values[k, a:b] = table @ blocks[field]
        out = np.empty((len(tape.outputs), size))
        for k, result in enumerate(broadcast(tape, [*values, *known])):
            out[k] = result
        return out

    def assemble(self, factors: Sequence[Any]) -> Array:
        size = self.shape[0]
        width = self.basis.size
        _checks.require_memory(
            8.0 * size * width * self.fields, "The dense constraint matrix", "use fewer trials, a Grid or a BSpline"
        )
        out = np.empty((size, width * self.fields))
        factors = [np.broadcast_to(factor, size) for factor in factors]

        def work(start: int, stop: int) -> None:
            for a, b in self._pieces(start, stop):
                for field in range(self.fields):
                    terms = [(orders, f[a:b]) for (own, orders), f in zip(self.jets, factors) if own == field]
                    if terms:
                        self.basis.combine(self._piece(a, b), terms, out[a:b], field * width)
                    else:
                        out[a:b, field * width : (field + 1) * width] = 0

        in_chunks(work, size, max(THREAD_ENTRIES // width, THREAD_DENSE_ROWS))
        return out
