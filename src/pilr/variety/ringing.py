"""Solutions that zigzag from node to node because of their scheme."""

import math
from collections.abc import Iterator

import numpy as np

from pilr._kernels.tape import broadcast
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete.forward import Forward
from pilr.discrete.frozen import Frozen
from pilr.discrete.grid.rows import GridRows
from pilr.discrete.probes import GENERIC, GENERIC_STEP
from pilr.discrete.structure import paired_fields
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.equation.form import Form

#: A zigzag matters if its second differences alternate in sign so many times, at this share of the field's range or
#: more. In space it dies within a few nodes; in time it lasts.
IN_SPACE = (3, 4e-3)
IN_TIME = (6, 4e-2)
#: Central differences are monotone up to this cell Péclet number, with room for the rounding of one that is exactly 2.
MONOTONE = 2 + 1e-9
#: About this many values are searched, and the coefficients are read at this many of the worst places.
SEARCHED = 200_000
EXAMINED = 64
#: A velocity is mere rounding under this share of the size that the others give it.
ROUNDING = 1e-8


def _zigzags(values: Array, k: int, run: int, visible: float) -> list[Array]:
    """The indices of the nodes in the middle of the largest zigzags along axis k."""
    if values.shape[k] < run + 2:
        return [np.arange(0)] * values.ndim
    stride = math.ceil((values.size / SEARCHED) ** (1 / max(values.ndim - 1, 1)))
    lines = [np.arange(size) if j == k else np.arange(size)[::-stride] for j, size in enumerate(values.shape)]
    values = values[np.ix_(*lines)]
    bends = np.diff(np.moveaxis(values, k, 0), 2, axis=0)
    bends[1::2] *= -1
    windows = [bends[j : len(bends) - run + 1 + j] for j in range(run)]
    sizes = np.moveaxis(np.maximum(np.minimum.reduce(windows), -np.maximum.reduce(windows)), 0, k)
    found = np.flatnonzero(sizes > visible * (np.nanmax(values) - np.nanmin(values)))
    worst = np.unravel_index(found[np.argsort(-sizes.flat[found])[:EXAMINED]], sizes.shape)
    return [line[index + (j == k) * (run + 1) // 2] for j, (line, index) in enumerate(zip(lines, worst))]


def _carries(form: Form, field: str, k: int) -> bool:
    """Whether the field moves along axis k even where it has no gradient. A diffusivity that varies is no transport."""
    is_own = [jet.name == field for jet in form.jets]
    values = GENERIC + GENERIC_STEP * np.arange(len(form.jets) + len(form.known))
    values[[j for j, jet in enumerate(form.jets) if is_own[j] and jet.order(k) > 1]] = 0
    with np.errstate(all="ignore"):
        slopes = broadcast(form.partials, list(values))
    return any(own and jet.order(k) == 1 and np.nan_to_num(x) for own, jet, x in zip(is_own, form.jets, slopes))


def _changes_sign(term: FormTerm, field: str, k: int, w: Array) -> bool:
    """Whether the factor of the field's gradient at a face has both signs."""
    slopes = (
        x
        for jet, x in zip(term.form.jets, term.factors(w))
        if jet.name == field and jet.order(k) == 2 and jet.orders[k]
    )
    return any(np.min(x) < 0 < np.max(x) for x in slopes)


def _in_space(system: System, index: int, field: str, w: Array, values: Array, needs_diffusion: bool) -> Iterator[str]:
    rows = system.terms[index].placement
    assert isinstance(rows, GridRows)
    grid = rows.grid
    jets = [jet for jet in rows.form.jets if jet.name == field]
    for k, (name, axis) in enumerate(grid.axis.items()):
        may_carry = any(jet.orders[k] == 1 or jet.outer(k) for jet in jets)
        if k == system.layout.time or axis.is_stepped or rows.highest[k] > 2 or not may_carry:
            continue
        at = _zigzags(values, k, *IN_SPACE)
        if not at[k].size:
            continue
        if not _carries(rows.form, field, k):
            if axis.accuracy == 2 and _changes_sign(system.terms[index], field, k, w):
                yield (
                    f"{field!r} zigzags along {name}, and its diffusivity changes sign, which makes the problem "
                    "ill-posed. Keep that coefficient on one side of zero, as with bounds"
                )
            continue
        frozen = Frozen(system, index, {other: grid.axis[other].ends[x] for other, x in zip(grid.axes, at)}, w)
        speed, diffusion = (np.abs(frozen.slope(field, {k: order})) for order in (1, 2))
        with np.errstate(all="ignore"):
            peclet = speed * np.gradient(axis.ends)[at[k]] / diffusion
        if (largest := peclet.max(where=(diffusion > 0) if needs_diffusion else speed > 0, initial=0)) > MONOTONE:
            finer = (
                f"take {math.ceil(axis.steps * largest / MONOTONE)} steps or more"
                if largest < math.inf
                else "add diffusion"
            )
            yield (
                f"{field!r} zigzags along {name}, where the cell Péclet number is {largest:.3g}; central differences "
                f"ring above 2. Either {finer}, or difference upwind: give {name} the scheme 'backward' for a flow "
                "towards its stop, and 'forward' for one towards its start"
            )


def _in_time(system: System, field: str, values: Array) -> Iterator[str]:
    grid = system.basis
    assert isinstance(grid, Grid)
    if (k := system.layout.time) is None or grid.axis[name := grid.axes[k]].scheme != "midpoint":
        return
    if _zigzags(values, k, *IN_TIME)[k].size:
        yield (
            f"{field!r} zigzags from step to step along {name}: the midpoint rule does not damp a jump or a fast "
            "transient. Take more steps, or use scheme='backward'"
        )


def ringing(system: System, w: Array, is_forward: bool) -> list[str]:
    """A warning for the first zigzag that the scheme explains.

    Noise makes a fit zigzag too. So unless w is a forward solution, only transport beside diffusion is examined.
    """
    grid = system.basis
    terms = system.terms[: system.equations]
    if not isinstance(grid, Grid) or not all(isinstance(term.placement, GridRows) for term in terms):
        return []
    fields = system.names
    paired = paired_fields([term.form for term in terms], fields, system.layout.time)
    least = ROUNDING * Forward(system, system.layout.time, True).sizes(w) if system.layout.saddle else [0] * len(fields)
    for index, field in paired.items():
        if np.ptp(own := w.reshape(len(fields), -1)[fields.index(field)]) <= least[fields.index(field)]:
            continue
        values = grid.unflatten(own)
        for message in _in_space(system, index, field, w, values, not is_forward):
            return [message]
        for message in _in_time(system, field, values) if is_forward else ():
            return [message]
    return []
