"""Which conditions give the flux through the boundary, and which cells they close."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from pilr._kernels.tape import broadcast
from pilr._types import Array
from pilr.bases import Grid
from pilr.discrete import probes
from pilr.discrete.boundaries import corners
from pilr.discrete.boundaries.cells import Cells, shifted
from pilr.discrete.grid.rows import highest_orders
from pilr.discrete.inputs.known import known_value
from pilr.discrete.placement import Scattered
from pilr.equation import Condition
from pilr.equation.differencing import Pivot, Wall
from pilr.equation.form import Form

#: Over R cells each way, the steps of a staircase tell its normal to within an angle of about this over R.
STAIRCASE = 1.0


class Stated(NamedTuple):
    """A condition that holds at the same `nodes` at every level, with its `form` by the chain rule."""

    number: int
    condition: Condition
    form: Form
    nodes: Array

    def orders(self, k: int) -> dict[str, int]:
        """For each field, the highest derivative that is along axis k alone."""
        jets = [jet for jet in self.form.jets if 0 < jet.orders[k] == sum(jet.orders)]
        return {jet.name: jet.orders[k] for jet in sorted(jets, key=lambda jet: jet.orders[k])}


class Flux(NamedTuple):
    """An equation's `form` by the chain rule, the field whose `gradient` its flux follows, and that which it `sets`.

    It `has_total` if the problem stores or carries anything. If not, no order of accuracy is given up for a balance.
    It `defines` a field that it holds bare, as a vorticity, and sets that on a wall which gives its own field too.
    """

    form: Form
    gradient: str
    sets: str
    is_wave: bool
    has_total: bool
    defines: str | None = None


def leading(form: Form, k: int) -> set[str]:
    """The fields of the highest derivative along axis k, if that is of the second order or more."""
    order = max(jet.orders[k] for jet in form.jets)
    return {jet.name for jet in form.jets if jet.orders[k] == order > 1}


class Closure(NamedTuple):
    """The `number` of the condition that gives the flux through one side, and the wall that it makes."""

    number: int
    normal: tuple[int, ...]
    pivots: tuple[Pivot, ...]
    sets: str


class Group(NamedTuple):
    """Cells that are closed in the same way. `given` has the number of the condition on the walls along each axis. The
    balances take the place of the rows that the conditions `replaced` have at these nodes."""

    nodes: Array
    walls: tuple[Wall, ...]
    given: dict[int, int]
    replaced: list[int]
    sets: str


def _slopes(
    form: Form, grid: Grid, nodes: Array, params: Mapping[str, Any]
) -> dict[tuple[str, tuple[int, ...]], Array]:
    """Those of a form in its jets, at a state with no special values."""
    at = {name: axis.ends[index] for (name, axis), index in zip(grid.axis.items(), np.nonzero(nodes))}
    placement = Scattered(grid, at, (), ())
    known = [probes.GENERIC if atom.kind == "law" else known_value(atom, placement, params) for atom in form.known]
    state = probes.GENERIC + probes.GENERIC_STEP * np.arange(len(form.jets))
    with np.errstate(all="ignore"):
        slopes = broadcast(form.partials, [*state, *map(np.asarray, known)])
    return {(jet.name, jet.orders): np.broadcast_to(x, placement.shape) for jet, x in zip(form.jets, slopes)}


def _is_conormal(one: Stated, flux: Flux, cells: Cells, axes: Sequence[int], params: Mapping[str, Any]) -> bool:
    """Whether the gradient in the condition is that of the flux along the boundary's normal, as far as the grid can
    tell the normal. Otherwise the condition is oblique, and leaves the flux open."""
    from scipy.ndimage import uniform_filter  # slow to import

    def slope(slopes: Mapping[Any, Array], *along: int) -> Array:
        return slopes.get((flux.gradient, tuple(map(along.count, range(len(cells.shape))))), np.zeros(len(areas)))

    nodes = one.nodes & np.any([cells.side(k) for k in axes], axis=0)
    areas = np.column_stack([(cells.weights[k][2] * cells.volume)[nodes] for k in axes])
    try:
        equation, condition = (_slopes(form, cells.grid, nodes, params) for form in (flux.form, one.form))
    except ValueError:  # a coefficient has no derivative where the mask is thin
        return False
    tensor = np.transpose([[slope(equation, j, k) / (1 + (j != k)) for j in axes] for k in axes])
    tensor[~tensor.any(axis=(1, 2))] = np.eye(len(axes))  # where nothing diffuses, no direction is favoured
    with np.errstate(all="ignore"):
        normal = np.einsum("nij,jn->ni", np.linalg.pinv(np.nan_to_num(tensor)), [slope(condition, k) for k in axes])
        normal /= np.linalg.norm(normal, axis=1, keepdims=True)
    sums = np.zeros((len(axes) + 1, *cells.shape))
    sums[:, nodes] = [*(areas - normal * (areas * normal).sum(axis=1, keepdims=True)).T, np.abs(areas).sum(axis=1)]
    for radius in 2 ** np.arange(1, max(cells.shape).bit_length() - 1):
        window = [1, *(2 * radius + 1 if k in axes else 1 for k in range(len(cells.shape)))]
        *along, whole = uniform_filter(sums, window, mode="constant")[:, nodes]
        if not (np.linalg.norm(along, axis=0) <= STAIRCASE / radius * whole).all():
            return False
    return bool(nodes.any())


class Walls:
    """The walls of one equation among the `fluxes`, whose conditions are those `stated`."""

    def __init__(
        self, flux: Flux, fluxes: Sequence[Flux], stated: Sequence[Stated], cells: Cells, params: Mapping[str, Any]
    ) -> None:
        self.flux = flux
        self.fluxes = fluxes
        self.cells = cells
        self.stated = stated
        self.params = params
        self._normals: dict[int, tuple[int, ...]] = {}
        self.closures: list[Closure | None] = [None]
        #: By axis, the number of the closure that the conditions at each node make.
        self.own = {k: np.zeros(cells.shape, int) for k in cells.reach}
        nodes = np.any([one.nodes for one in stated], axis=0) & cells.is_cell
        patterns, kind = np.unique([one.nodes[nodes] for one in stated], axis=1, return_inverse=True)
        for k, numbers in self.own.items():
            found = [self._closure(list(itertools.compress(stated, pattern)), k) for pattern in patterns.T]
            self.closures += [closure for closure in dict.fromkeys(found) if closure not in self.closures]
            numbers[nodes] = np.array([self.closures.index(closure) for closure in found], int)[kind.ravel()]

    def _normal(self, one: Stated) -> tuple[int, ...]:
        """The axes across which the condition holds a gradient. It has none if it is oblique."""
        if one.number not in self._normals:
            axes = tuple(k for k in self.cells.reach if one.orders(k))
            if (face := corners.face_of(self.cells.grid, one.condition)) is not None:
                axes = tuple(k for k in axes if k == face[0])
            elif len(axes) > 1:  # the balances along a staircase are of the first order
                is_simple = not one.condition.where and all(self.cells.reach[k] == 1 for k in axes)
                owners = [flux for flux in self.fluxes if flux.has_total and flux.gradient in one.orders(axes[0])]
                if not (is_simple and any(_is_conormal(one, f, self.cells, axes, self.params) for f in owners)):
                    axes = ()
            self._normals[one.number] = axes
        return self._normals[one.number]

    def _closure(self, here: Sequence[Stated], k: int) -> Closure | None:
        """Each condition across axis k gives one derivative of one field, and goes with the flux most like it."""
        held = {corners.set_by(one.form)[0] for one in here if not any(map(one.orders, self.cells.reach))}
        orders = np.array(highest_orders(self.flux.form))  # a condition of a higher order needs other stencils
        across = [one for one in here if k in self._normal(one) and (highest_orders(one.form) <= orders).all()]
        spread = {flux.gradient: leading(flux.form, k) for flux in self.fluxes}
        wanted = (self.flux.gradient, 2 * self.cells.reach[k] - 1)
        sets, defined = self.flux.sets, self.flux.defines
        if defined and sets in held and all(defined not in corners.set_by(one.form) for one in here):
            held, sets = held - {sets}, defined
        given = list(dict.fromkeys(pair for one in across for pair in one.orders(k).items() if pair[0] not in held))
        if wanted not in given or sets in held:
            return None

        def likeness(one: Stated, field: str, order: int) -> float:
            own, others = set(one.orders(k)), spread.get(field, set())
            return (one.orders(k).get(field) == order) * (1 + len(own & others) / len(own | others))

        scores = np.array([[likeness(one, *pair) for pair in given] for one in across])
        pairs = zip(*scipy.optimize.linear_sum_assignment(scores, maximize=True))
        matched = {given[j]: across[i] for i, j in pairs if scores[i, j]}
        if wanted not in matched or max(matched[wanted].orders(k).values()) > wanted[1]:
            return None
        normal = self._normal(matched[wanted])
        used = [pair for pair in dict.fromkeys([wanted, *matched]) if self._normal(matched[pair]) == normal]
        pivots = tuple(Pivot(matched[pair].condition.text, *pair) for pair in used)
        return Closure(matched[wanted].number, normal, pivots, sets)

    def _with_borrowed(self, k: int) -> Array:
        """A corner that has a condition for only one of its sides takes the other's from a node beside it."""
        cells = self.cells
        side = cells.side(k)
        numbers = self.own[k] * (side != 0)
        for sign in (-1, 1):
            offered = self.own[k] * ((side == sign) | ~shifted(cells.kept, cells.grid, k, sign))
            for steps in sorted(itertools.product((0, -1, 1), repeat=len(cells.reach)), key=np.count_nonzero):
                beside = offered
                for j, by in zip(cells.reach, steps):
                    beside = shifted(beside, cells.grid, j, by)
                numbers = np.where((numbers == 0) & (side == sign), beside, numbers)
        return numbers

    def groups(self, is_free: Array) -> Iterator[Group]:
        """Of the cells that lack a row, those with a condition of their own, and with every side closed."""
        cells = self.cells
        has_side = np.array([cells.side(k) != 0 for k in cells.reach])
        own = np.array(list(self.own.values()))
        # A node that lacks only a diagonal neighbour has no wall, and its condition gives way to the plain balance.
        own = own * (has_side | ~has_side.any(axis=0))
        numbers = np.array([self._with_borrowed(k) for k in cells.reach])
        nodes = is_free & own.any(axis=0) & ((numbers > 0) == has_side).all(axis=0)
        patterns, kind = np.unique(np.vstack([numbers[:, nodes], own[:, nodes]]), axis=1, return_inverse=True)
        for index, pattern in enumerate(patterns.T):
            chosen = np.zeros(cells.shape, bool)
            chosen[nodes] = kind.ravel() == index
            sides, owned = ([self.closures[number] for number in half] for half in np.split(pattern, 2))
            walls = tuple(
                Wall(tuple(k for k, other in zip(cells.reach, sides) if other == one), one.normal, one.pivots)
                for one in dict.fromkeys(sides)
                if one is not None
            )
            given = {k: one.number for k, one in zip(cells.reach, sides) if one is not None}
            own_ones = [one for one in owned if one is not None]
            yield Group(chosen, walls, given, sorted({one.number for one in own_ones}), own_ones[0].sets)
