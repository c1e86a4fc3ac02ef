"""The compiled stepper: the rows of a forward problem, solved level by level with their derivatives in the unknowns."""

from typing import NamedTuple

import numpy as np

from pilr import _checks, _native
from pilr._kernels.stencil import Packed, Stencil
from pilr._kernels.tape import CODES, Tape
from pilr._types import Array, Matrix
from pilr.discrete.forward import Forward
from pilr.discrete.levels import ranks
from pilr.discrete.rows import SparseRows
from pilr.discrete.terms import FormTerm

#: A level is narrow if its banded factor has no more entries than this (80 MB). Past it, a sparse factor is cheaper.
NARROW = 1e7
#: Bytes that the plan takes for each value of the solution.
PLAN_BYTES = 150


class SteppedTerm(NamedTuple):
    """What cpp/module.cpp reads of a term."""

    stencil: Stencil
    known: Packed
    gradient: Tape
    sensitivities: Tape
    unknown: Array  # pairs: a known value, and the unknown that it is
    is_inertial: list[bool]  # for each jet, whether it is left as a step shrinks to nothing


class Swept(NamedTuple):
    """The values past the first `levels` are not set."""

    w: Array
    tangents: Array  # shape (values, unknowns)
    levels: int
    jump: int  # the first level that left its branch, or -1


def _stepped(forward: Forward, term: FormTerm) -> SteppedTerm:
    assert isinstance(term.rows, SparseRows)
    form = term.form
    slices = forward.system.unknowns.slices
    unknown = np.array([(j, slices[form.known[j].name].start) for j in form.unknown], np.int64).reshape(-1, 2)
    is_inertial = forward.inertial_jets(form)
    return SteppedTerm(term.rows.stencil, term.bound, form.gradient, form.sensitivities, unknown, is_inertial)


def _given(rows: Matrix, shapes: Array, first: int) -> SteppedTerm:
    """rows @ w - shapes @ z, where z are the parameters from the `first` on."""
    size, count = shapes.shape
    zero = np.zeros(1, np.int64)
    offsets = rows.indices - np.repeat(np.arange(size), np.diff(rows.indptr))
    entries = (np.arange(rows.nnz) - np.repeat(rows.indptr[:-1], np.diff(rows.indptr)), rows.indptr, offsets)
    stencil = Stencil(zero, zero, np.arange(size + 1), rows.indptr, 0 * offsets, offsets, rows.data, *entries)
    # The registers are the row, -shapes, z, the constant 1, and then each product and each partial sum.
    layout = np.array([(k * size, 0, 1) for k in range(count)] + [(0, 0, 0)] * count)
    known = Packed(-shapes.T.ravel(), layout)
    one = 1 + 2 * count
    products = [(CODES["multiply"], 1 + k, 1 + count + k) for k in range(count)]
    sums = [(CODES["add"], k and one + count + k, one + 1 + k) for k in range(count)]
    gradient = Tape(np.array(products + sums), np.ones(1), np.array([one + 2 * count, one]))
    slopes = Tape(np.empty((0, 3), np.int64), np.empty(0), 1 + np.arange(count))
    return SteppedTerm(stencil, known, gradient, slopes, np.arange(count)[:, None] + [count, first], [True])


def _columns(forward: Forward) -> Array:
    """For each value: its level, its field, its rank, and the same node's column at the level before, or -1."""
    assert forward.time is not None
    grid = forward.grid
    numbering = np.full(grid.shape, -1)
    numbering[np.ones(grid.shape, bool) if grid.mask is None else grid.mask] = np.arange(grid.size)
    before = np.roll(numbering, 1, forward.time)
    np.moveaxis(before, forward.time, 0)[0] = -1
    earlier = grid.flatten(before)
    field = np.arange(len(forward.fields))[:, None]
    parts = (
        forward.levels().reshape(len(field), -1),
        field,
        ranks(grid, forward.time, len(field)).reshape(len(field), -1),
        np.where(earlier < 0, -1, earlier + field * grid.size),
    )
    return np.stack(np.broadcast_arrays(*parts), axis=-1).reshape(-1, len(parts)).astype(np.int64, copy=False)


class Stepper:
    """Its parameters are the unknowns, which must be numbers, and then z in the initial values rows @ w = shapes @ z.

    It `serves` if all the rows determine narrow levels one after another, and no parameter is a function of the
    state, which a tape cannot hold.
    """

    def __init__(self, forward: Forward, rows: Matrix, shapes: Array) -> None:
        assert forward.time is not None
        system = forward.system
        self.width = system.width
        self.count = system.unknowns.size + shapes.shape[1]
        self.serves = not any(term.laws for term in system.terms)
        if not self.serves:
            return
        needed = (PLAN_BYTES + 2 * 8.0 * self.count) * system.width
        _checks.require_memory(needed, "Stepping with derivatives", "use a coarser grid")
        columns = _columns(forward)
        #: The level of each value, and their number.
        self.level = columns[:, 0].copy()
        self.levels = forward.grid.shape[forward.time]
        terms = [_stepped(forward, term) for term in system.terms]
        terms += [_given(rows, shapes, system.unknowns.size)] if shapes.size else []
        self._plan = _native.Stepper(terms, columns, self.count, system.is_linear)
        self.serves = self._plan.is_square and self._plan.band_entries <= NARROW

    def run(
        self, theta: Array, guess: Array, tangents: int, levels: int | None = None, may_jump: bool = False
    ) -> Swept:
        """Steps from a `guess` of the first level, with the derivatives in the last few unknowns. It stops early where
        the solution blows up or its branch ends and it may not jump."""
        w = guess.copy()
        slopes = np.zeros((self.width, tangents))
        return Swept(w, slopes, *self._plan.run(theta, levels or self.levels, may_jump, w, slopes))
