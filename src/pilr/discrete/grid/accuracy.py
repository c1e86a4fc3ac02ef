"""The same problem under another scheme, by which the error of its own is judged."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection

import numpy as np

from pilr._types import TINY, Array
from pilr.bases import Basis, BSpline, Chebyshev, Fourier, Grid
from pilr.bases.axis import MAX_ACCURACY
from pilr.bases.points import as_matrix
from pilr.discrete.equations import Discretiser
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.placement import Scattered
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.linalg.matrices import norm, row_norms

#: The guess at a scheme's error reads this many nodes, which the golden ratio spreads evenly.
SAMPLED = 512
GOLDEN = (math.sqrt(5) - 1) / 2
#: The leading error factors of one-sided stencils; and of centred ones, with an even or an odd derivative at nodes.
ONE_SIDED = 1 / 2
CENTRED = (1 / 12, 1 / 6)


def on_basis(system: System, basis: Basis) -> System:
    """The statement on another basis, with the same corners and the same values of its unknowns."""
    discretiser = Discretiser(system.statement._replace(basis=basis), system.layout.rules, like=system.basis)
    return discretiser.system(system.has_trimmed_corners).at(system.theta)


def finer(basis: Basis, growth: float) -> Basis:
    """With this many times the functions or the cells; itself, if it is of a kind that cannot grow."""
    if isinstance(basis, Chebyshev):
        return Chebyshev(basis.axis, basis.bounds, math.ceil(growth * basis.size))
    if isinstance(basis, BSpline):
        cells = math.ceil(growth * (basis.size - basis.degree))
        return BSpline(basis.axis, basis.bounds, cells + basis.degree, basis.degree)
    if isinstance(basis, Fourier):
        return Fourier(basis.axis, basis.bounds, math.ceil(growth * basis.modes), basis.period, bool(basis.size % 2))
    return basis


def at_accuracy(system: System, accuracy: Callable[[int], int], along: Collection[str] | None = None) -> System:
    """The same rows of a grid, with the accuracy of these axes, or of all, changed so. A grid that is too small raises
    ValueError."""
    grid = system.basis
    assert isinstance(grid, Grid)
    axes = dict(grid.axis)
    for name in along or grid.axes:
        axes[name] = axes[name].with_scheme(axes[name].scheme, accuracy(axes[name].accuracy))
    return on_basis(system, Grid(interpolation=grid.interpolation, mask=grid.mask, **axes))


def more_accurate(system: System, axes: Collection[str]) -> System | None:
    """The same rows of a grid at the next accuracy along these axes; None if it has too few nodes for that."""
    if (key := ("more accurate", *axes)) not in system.shared:
        try:
            other = at_accuracy(system, lambda accuracy: min(accuracy + 1, MAX_ACCURACY), axes)
            system.shared[key] = other if other.size == system.size else None
        except ValueError:
            system.shared[key] = None
    return system.shared[key]


def rough_error(system: System, w: Array) -> Array:
    """For each field on a whole grid, a generous guess at the scheme's RMS error, from differences of w alone.

    A stencil of accuracy q errs by a share of the q-th difference. That changes the equation's rates, and so moves w by
    the same share of t w_t, which is its change since the start.
    """
    grid = system.basis
    assert isinstance(grid, Grid) and grid.mask is None
    fields = w.reshape(system.fields, -1)
    sample = (np.arange(min(SAMPLED, grid.size)) * GOLDEN % 1 * grid.size).astype(int)
    axes = list(grid.axis.values())
    strides = [math.prod(grid.shape[k + 1 :]) for k in range(len(axes))]
    room = np.array([axis.size - axis.accuracy - 2 for axis in axes])
    if room.min() < 0:
        return np.full(len(fields), np.inf)
    index = np.minimum(np.unravel_index(sample, grid.shape), room[:, None])
    first = strides @ index
    orders = np.max([highest_orders(term.form) for term in system.terms[: system.equations]], axis=0)
    total = np.zeros(len(fields))
    for k, axis in enumerate(axes):
        time = k if system.layout.time is None else system.layout.time
        nodes = first + strides[k] * np.arange(axis.accuracy + 1)[:, None]
        weights = np.array([(-1) ** j * math.comb(axis.accuracy, j) for j in range(axis.accuracy + 1)])
        now, later = weights @ fields[:, nodes], weights @ fields[:, nodes + strides[time]]
        ends = axes[time].ends
        elapsed = (ends[index[time]] - ends[0]) / (ends[index[time] + 1] - ends[index[time]])
        is_one_sided = axis.scheme in ("forward", "backward")
        factor = ONE_SIDED if is_one_sided else CENTRED[int(orders[k] % 2 and axis.scheme == "central")]
        total += factor * (row_norms(now) + row_norms((later - now) * elapsed)) / math.sqrt(len(sample))
    return total


def rough_smooth_error(system: System, w: Array) -> Array:
    """The same for a smooth basis, from the share of their terms by which the equations fail between their rows."""
    basis = system.basis
    shares = np.random.default_rng(0).random((len(basis.axes), SAMPLED))
    points = {axis: low + (high - low) * x for (axis, (low, high)), x in zip(basis.domain.items(), shares)}
    failure = 0.0
    for term in system.terms[: system.equations]:
        placement = Scattered(basis, points, term.form.jets, system.names)
        between = FormTerm(term.form, placement, system.statement.equation.params)
        slopes = list(between.factors(w))
        parts = (between.rows.assemble([f * (j == k) for j, f in enumerate(slopes)]) @ w for k in range(len(slopes)))
        failure = max(failure, norm(between.value(w)) / max(*map(norm, parts), TINY))
    fields = w.reshape(system.fields, -1).T
    sloped = [axis for axis in basis.axes if basis.highest_order(axis)]
    changes = (np.ptp(basis.domain[axis]) * as_matrix(basis.table(points, {axis: 1})) @ fields for axis in sloped)
    values = as_matrix(basis.table(points, {})) @ fields
    return failure * np.sum([row_norms(x.T) for x in [values - values.mean(axis=0), *changes]], 0) / math.sqrt(SAMPLED)


def term_changes(term: FormTerm, w: Array) -> Array:
    """Rows: how an equation's residual changes with a constant source, and with a factor on each derivative."""
    factors = list(term.factors(w))
    groups = defaultdict(list)
    for j, jet in enumerate(term.form.jets):
        groups[jet.name, jet.total_orders].append(j)
    parts = [term.rows.assemble([f * (j in kept) for j, f in enumerate(factors)]) @ w for kept in groups.values()]
    return np.array([term.weigh(part) for part in [np.ones(len(parts[0])), *parts]])
