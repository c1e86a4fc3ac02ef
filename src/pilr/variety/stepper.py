"""The compiled stepper: the rows of a forward problem, solved level by level with their derivatives in the unknowns."""

from typing import NamedTuple

import numpy as np

from pilr import _checks, _native
from pilr._kernels.stencil import Packed, Stencil
from pilr._kernels.tape import Tape
from pilr._types import Array
from pilr.discrete.forward import Forward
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


def _stepped(forward: Forward, term: FormTerm) -> SteppedTerm:
    assert isinstance(term.rows, SparseRows) and forward.time is not None
    form = term.form
    slices = forward.system.unknowns.slices
    unknown = np.array([(j, slices[form.known[j].name].start) for j in form.unknown], np.int64).reshape(-1, 2)
    is_highest = [jet.orders[forward.time] == forward.orders[jet.name] > 0 for jet in form.jets]
    is_inertial = [kept or not any(is_highest) for kept in is_highest]
    return SteppedTerm(term.rows.stencil, term.bound, form.gradient, form.sensitivities, unknown, is_inertial)


def _ranks(forward: Forward) -> Array:
    """An order of the nodes of a level in which neighbours are near: long axes outermost, and rings folded in two."""
    grid = forward.grid
    indices = np.ix_(*map(np.arange, grid.shape))
    axes = list(grid.axis.values())
    rank = np.zeros((), np.int64)
    for k in sorted(set(range(len(axes))) - {forward.time}, key=lambda k: -axes[k].size):
        index = indices[k]
        size = axes[k].size
        rank = rank * size + (np.minimum(2 * index, 2 * (size - index) - 1) if axes[k].periodic else index)
    return grid.flatten(rank)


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
        _ranks(forward) * len(field) + field,
        np.where(earlier < 0, -1, earlier + field * grid.size),
    )
    return np.stack(np.broadcast_arrays(*parts), axis=-1).reshape(-1, len(parts)).astype(np.int64, copy=False)


class Stepper:
    """Every unknown must be a number. It `serves` if the rows determine narrow levels one after another."""

    def __init__(self, forward: Forward) -> None:
        assert forward.time is not None
        system = forward.system
        self.width = system.width
        needed = (PLAN_BYTES + 2 * 8.0 * system.unknowns.size) * system.width
        _checks.require_memory(needed, "Stepping with derivatives", "use a coarser grid")
        columns = _columns(forward)
        #: The level of each value, and their number.
        self.level = columns[:, 0].copy()
        self.levels = forward.grid.shape[forward.time]
        terms = [_stepped(forward, term) for term in system.terms]
        self._plan = _native.Stepper(terms, columns, system.unknowns.size, system.is_linear)
        self.serves = self._plan.is_square and self._plan.band_entries <= NARROW

    def run(self, theta: Array, guess: Array, tangents: int, levels: int | None = None) -> Swept:
        """Steps from a `guess` of the first level, with the derivatives in the last few unknowns. It stops early where
        the solution blows up or its branch ends."""
        w = guess.copy()
        slopes = np.zeros((self.width, tangents))
        reached, _ = self._plan.run(theta, self.levels if levels is None else levels, False, w, slopes)
        return Swept(w, slopes, reached)
