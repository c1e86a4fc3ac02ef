"""The rows of a forward problem: a variety's own, and those at the ends where the equation needs no condition.

A fit has none of these, and learns such ends from its data.
"""

import math
from collections import Counter

import numpy as np

from pilr._cached import cached_property
from pilr._types import TINY, Array
from pilr.bases import Grid
from pilr.discrete import probes
from pilr.discrete.boundaries import corners
from pilr.discrete.boundaries.balances import WallRows
from pilr.discrete.boundaries.outflow import Opening
from pilr.discrete.equations import Discretiser
from pilr.discrete.grid.rows import GridRows, edge_of, highest_orders
from pilr.discrete.structure import multipliers, paired_fields, time_orders
from pilr.discrete.system import System
from pilr.discrete.terms import FormTerm
from pilr.equation import Condition
from pilr.equation.form import Form

#: A multiplier that only balances a force still leaves rounding in the velocities, as if this share of it drove them.
BALANCED = 1e-3


def _nodes_of(rows: GridRows, time: int | None) -> list[Array]:
    """The indices of the nodes at which rows sit, at the first level if there is a time axis."""
    return [
        np.zeros((), int) if k == time else np.floor(x + 0.5).astype(int) % size
        for k, (x, size) in enumerate(zip(rows.positions, rows.grid.shape))
    ]


class Forward:
    """`system` is the stated one without its spare rows at corners, and closed unless its ends are left open. `time` is
    the axis that is stepped along, if there is one.

    Arrays of nodes here have the grid's shape, but for a length of 1 along that axis.
    """

    def __init__(self, stated: System, time: int | None, leaves_open: bool = False) -> None:
        self.stated = stated
        self.time = time
        self.basis = stated.basis
        self.discretiser = Discretiser(stated.statement, stated.layout.rules)
        self.discretiser.layout = stated.layout._replace(time=time)
        self.fields = self.discretiser.scope.fields
        self.equations = stated.terms[: stated.equations]
        self.forms = [term.form for term in self.equations]
        #: The highest time derivative of each field.
        self.orders = dict(zip(self.fields, time_orders(self.forms, self.fields, time).max(axis=0).clip(0).tolist()))
        self.multipliers = [] if time is None else multipliers(self.forms, self.fields, time)
        self.conditions = list(stated.conditions)
        self.terms = stated.terms[stated.equations :]  # those of the conditions
        self.openings: list[Opening] = []
        self.outflows: list[str] = []  # the field of each term at an outflow
        self.system = stated
        if leaves_open:
            self._trim(stated.has_trimmed_corners)
            self.system = stated.with_terms(self.equations + self.terms)
        elif stated.kept is None:
            self._close()

    @cached_property
    def given(self) -> set[tuple[str, int]]:
        """The fields and the orders in time that conditions at some level hold."""
        assert self.time is not None
        conditions = (one for one in self.stated.statement.conditions if self.basis.axes[self.time] in one.where)
        return {
            (jet.name, jet.orders[self.time]) for c in conditions for jet in self.stated.form_at_points(c.text).jets
        }

    def _trim(self, is_trimmed: bool) -> None:
        self.held = corners.held_fields(list(map(corners.candidates, self.terms)), self.conditions)
        spare = {} if is_trimmed else corners.overlaps(self.terms, self.conditions, self.discretiser.layout)
        self.terms = corners.trimmed(self.terms, spare, self.discretiser.params)

    def _close(self) -> None:
        discretiser = self.discretiser
        poles = self._open_poles() if self.stated.statement.trials is None else []
        poles = self._balance_poles(poles)
        for text, pole in poles:
            axis = self.basis.axes[pole.axis]
            steady = self.time if pole.is_steady else None
            self.terms.append(
                discretiser.condition_term(Condition(text, **{axis: pole.inside}), self.equations, steady)
            )
            self.conditions.append(Condition(text, **{axis: self.basis.domain[axis][pole.end]}))
        self._trim(False)
        terms = self.equations + self.terms
        if self.stated.is_on_nodes:
            terms += self._outflow_terms() + self._odd_order_terms() + self._multiplier_terms()
        if terms != self.stated.terms:
            self.system = System(self.stated.statement, self.stated.layout, len(self.fields), terms, True)

    def _open_poles(self) -> list[tuple[str, probes.Pole]]:
        """At the centre of a disc or a ball only bounded solutions exist, so it needs no condition. These have none,
        and the equation itself, just inside, picks those solutions."""
        discretiser = self.discretiser
        poles = [
            (form.text, pole)
            for form in self.forms
            if form.varies
            for pole in probes.poles(discretiser.form_at_points(form.text), self.basis, discretiser.params, self.time)
        ]
        conditions = self.stated.statement.conditions if poles else ()
        held = corners.held_fields([corners.set_by(discretiser.form_at_points(c.text)) for c in conditions], conditions)
        taken = {(corners.face_of(self.basis, condition), field) for condition, field in zip(conditions, held)}
        return [(text, pole) for text, pole in poles if ((pole.axis, pole.end), pole.field) not in taken]

    def _balance_poles(self, poles: list[tuple[str, probes.Pole]]) -> list[tuple[str, probes.Pole]]:
        """Takes the terms with all their rows at corners. A pole opposite a wall becomes a wall that
        nothing passes, where that closes its cell. Returns the other poles."""
        walled = {k for term in self.terms if isinstance(term.placement, WallRows) for k in term.placement.faces}
        implied = {}
        for _, pole in poles if self.stated.is_on_nodes else ():
            if pole.axis in walled:
                axis = self.basis.axes[pole.axis]
                implied[pole] = Condition(
                    f"diff({pole.field}, {axis}) = 0", **{axis: self.basis.domain[axis][pole.end]}
                )
        while implied or self.stated.has_trimmed_corners:
            equations, terms, conditions = self.discretiser.terms(list(implied.values()))
            if not (unclosed := [pole for pole, condition in implied.items() if condition in conditions]):
                self.equations = equations if implied else self.equations
                self.terms, self.conditions = terms, conditions
                break
            implied = {pole: condition for pole, condition in implied.items() if pole not in unclosed}
        return [(text, pole) for text, pole in poles if pole not in implied]

    @property
    def grid(self) -> Grid:
        assert isinstance(self.basis, Grid)
        return self.basis

    def where(self, level: int) -> str:
        assert self.time is not None
        name = self.grid.axes[self.time]
        return f"{name} = {self.grid.axis[name].ends[level]:g}"

    def levels(self) -> Array:
        """The level at which each value of w is found. An explicit step finds a multiplier only with the next one."""
        assert self.time is not None
        grid = self.grid
        clock = grid.axis[grid.axes[self.time]]
        level = grid.index_along(self.time)
        late = np.minimum(level + 1, clock.size - 1) if clock.scheme == "forward" and self.multipliers else level
        return np.concatenate([late if field in self.multipliers else level for field in self.fields])

    def inertial_jets(self, form: Form) -> list[bool]:
        """Which are left as a step shrinks to nothing: in a row with time derivatives, only the highest."""
        assert self.time is not None
        is_highest = [jet.order(self.time) == self.orders[jet.name] > 0 for jet in form.jets]
        saddle = self.stated.layout.saddle
        is_kept = [own or bool(saddle and jet.name == saddle.multiplier) for own, jet in zip(is_highest, form.jets)]
        return is_kept if any(is_highest) else [True] * len(is_highest)

    @property
    def extrapolation(self) -> int | None:
        """The number of the term that extrapolates a constraint's multiplier to the first level, if one does."""
        stated = self.stated.statement.conditions
        implied = (k for k, one in enumerate(self.conditions) if one.where and one not in stated)
        return next((len(self.equations) + k for k in implied if self.stated.layout.saddle), None)

    @cached_property
    def mobility(self) -> float:
        """Beside a multiplier: minus the velocity that a gradient of 1 in it drives within one row, at rest."""
        saddle, system = self.stated.layout.saddle, self.stated
        assert saddle is not None
        k, velocity, text, *_ = saddle.momenta[0]
        term = next(term for term in self.equations if term.form.text == text)
        for level in (np.zeros, np.ones):
            with np.errstate(all="ignore"):
                row = term.take(np.array([term.size // 2])).jacobian(level(system.width))
            field, node = np.divmod(row.indices, self.grid.size)
            own, gradient = (row.data[field == self.fields.index(name)] for name in (velocity, saddle.multiplier))
            index = self.grid.index_along(k)[node[field == self.fields.index(saddle.multiplier)]]
            turns = (index - index[0] + self.grid.shape[k] // 2) % self.grid.shape[k]
            with np.errstate(all="ignore"):
                mobility = float(gradient @ turns * self.cell / own[np.abs(own).argmax()])
            if mobility and math.isfinite(mobility):
                return mobility
        return 1.0

    @property
    def cell(self) -> float:
        """The mean step along the first axis of a multiplier's gradient."""
        assert self.stated.layout.saddle is not None
        axis = self.grid.axis[self.grid.axes[self.stated.layout.saddle.axes[0]]]
        return (axis.stop - axis.start) / axis.steps

    @property
    def units(self) -> Array:
        """For each field: 1, or for a multiplier the size that drives a velocity of 1 across a cell."""
        saddle = self.stated.layout.saddle
        is_multiplier = [bool(saddle and field == saddle.multiplier) for field in self.fields]
        return np.array([self.cell / abs(self.mobility) if is_own else 1.0 for is_own in is_multiplier])

    def sizes(self, values: Array) -> Array:
        """Those of the fields, from some values of each. Velocities and their multiplier share one, in their `units`,
        since any of them may be mere rounding."""
        sizes = np.abs(values).reshape(len(self.fields), -1).max(axis=1)
        if saddle := self.stated.layout.saddle:
            is_joined, is_own = (np.isin(self.fields, names) for names in (saddle.velocities, saddle.multiplier))
            speed = max(sizes[is_joined].max(), BALANCED * (sizes / self.units)[is_own].max())
            sizes = np.maximum(sizes, speed * self.units * (is_joined | is_own))
        return np.where(sizes > TINY, sizes, 1)

    def _no_nodes(self) -> Array:
        return np.zeros([1 if k == self.time else size for k, size in enumerate(self.grid.shape)], bool)

    def kept_nodes(self) -> Array:
        """Those of the mask, at the first level."""
        if self.grid.mask is None:
            return ~self._no_nodes()
        return self.grid.mask if self.time is None else self.grid.mask.take([0], self.time)

    def held_nodes(self, field: str, order: float = math.inf) -> Array:
        """Where conditions on the boundary set the field, with time derivatives of up to this order."""
        nodes = self._no_nodes()
        depth: Counter[tuple[int, int]] = Counter()
        for term, condition, held in zip(self.terms, self.conditions, self.held):
            in_time = 0 if self.time is None else highest_orders(term.form)[self.time]
            is_instant = self.time is not None and self.basis.axes[self.time] in condition.where
            if held != field or is_instant or in_time > order:
                continue
            assert isinstance(term.placement, GridRows)
            index = _nodes_of(term.placement, self.time)
            if face := corners.face_of(self.basis, condition):  # a second condition on a face sets the next nodes
                k, end = face
                index[k] = np.abs(end * (self.grid.shape[k] - 1) - depth[face])
                depth[face] += condition.on is None
            nodes[tuple(index)] = True
        return nodes

    def open_nodes(self, field: str) -> Array:
        """Where neither the field's equation nor a condition sets it."""
        (index,) = (k for k, own in paired_fields(self.forms, self.fields, self.time).items() if own == field)
        rows = self.equations[index].placement
        assert isinstance(rows, GridRows)
        has_row = self._no_nodes()
        has_row[tuple(_nodes_of(rows, self.time))] = True
        free = self.kept_nodes() & ~self.held_nodes(field)
        levels = 1 if self.time is None else rows.shape[self.time] if rows.is_box else 0
        is_square = rows.is_box and free.sum() * levels == math.prod(rows.shape)
        return free & ~has_row & (not is_square)  # a row between two nodes may set either

    def closed_nodes(self, field: str) -> Array:
        """Where the field's equation holds at an outflow."""
        nodes = self._no_nodes()
        for term, own in zip(self.system.terms[len(self.equations) + len(self.terms) :], self.outflows):
            assert isinstance(term.placement, GridRows)
            nodes[tuple(_nodes_of(term.placement, self.time))] |= own == field
        return nodes

    def stepped_nodes(self) -> Array:
        """Where some equation or condition has rows that involve an earlier level."""
        nodes = self._no_nodes()
        for term in self.system.terms:
            rows = term.placement
            assert isinstance(rows, GridRows) and self.time is not None
            if rows.highest[self.time] and not rows.pinned[self.time]:
                if any(axis.scheme == "midpoint" for k, axis in enumerate(rows.axes) if k != self.time):
                    return self.kept_nodes()  # each row sits between nodes, and steps them all
                nodes[tuple(_nodes_of(rows, self.time))] = True
        return nodes & self.kept_nodes()

    def edge(self, k: int, end: int) -> Array:
        """The nodes that lack their neighbour towards this end of axis k."""
        return edge_of(self.grid, self.kept_nodes(), k, end)

    def _outflow_terms(self) -> list[FormTerm]:
        """A first-order equation holds, with one-sided stencils, at the boundary nodes that no condition sets."""
        terms = []
        axes = {k: axis for k, axis in enumerate(self.grid.axis.values()) if k != self.time}
        orders = np.array([highest_orders(form) for form in self.forms])
        first_order = [k for k in axes if (orders[:, k] == 1).any()]
        if not first_order or any(axis.scheme == "midpoint" for axis in axes.values()):
            return []
        edges = {(k, end): self.edge(k, end) for k in axes for end in (0, 1)}
        paired = paired_fields(self.forms, self.fields, first_order[0] if self.time is None else self.time)
        closed = {}
        for index, field in paired.items():
            rows = self.equations[index].placement
            assert isinstance(rows, GridRows)
            nodes = self.kept_nodes() & ~self.held_nodes(field)
            nodes[tuple(_nodes_of(rows, self.time))] = False
            for (k, end), edge in edges.items():
                is_upstream = axes[k].scheme == ("forward" if end else "backward")
                if orders[index, k] > 1 or (orders[index, k] and is_upstream):
                    nodes &= ~edge
            closed[index] = nodes
            if nodes.any():
                condition = Condition(self.forms[index].text, on=np.broadcast_to(nodes, self.grid.shape))
                terms.append(self.discretiser.condition_term(condition, self.equations))
                self.outflows.append(field)
        for k in first_order if terms else ():
            block = {index: field for index, field in paired.items() if orders[index, k] < 2}
            across = {index: closed[index] for index in block if orders[index, k]}
            self.openings.append(Opening(self.stated, self.time, k, block, across, (edges[k, 0], edges[k, 1])))
        return terms

    def _odd_order_terms(self) -> list[FormTerm]:
        """Central differences of an odd order lose a row at each end, and the conditions make up all but one of those.
        In a steady problem the equation holds one node further towards the end that has fewer of them."""
        terms = []
        faces = Counter(zip((corners.face_of(self.basis, condition) for condition in self.conditions), self.held))
        for k, (name, axis) in enumerate(self.grid.axis.items()):
            if self.time is not None or axis.is_stepped:
                continue
            for index, field in paired_fields(self.forms, self.fields, k).items():
                order = highest_orders(self.forms[index])[k]
                low, high = (faces[(k, end), field] for end in (0, 1))
                if order > 1 and order % 2 and low + high == order:
                    at = axis.ends[order // 2 if low < high else -1 - order // 2]
                    terms.append(self.discretiser.condition_term(Condition(self.forms[index].text, **{name: at}), []))
        return terms

    def _multiplier_terms(self) -> list[FormTerm]:
        """No step sets a multiplier at the first level, or in an explicit scheme the last. It is extrapolated there."""
        if not self.multipliers or self.time is None:
            return []
        name = self.basis.axes[self.time]
        axis = self.grid.axis[name]
        at = {name: axis.stop if axis.scheme == "forward" else axis.start}
        terms = []
        for field in self.multipliers:
            nodes = np.broadcast_to(~self.held_nodes(field), self.grid.shape)
            condition = Condition(f"diff({field}, {name}, 2) = 0", on=nodes, **at)
            terms.append(self.discretiser.condition_term(condition, self.equations))
        return terms

    def inflow(self, w: Array) -> str | None:
        """Where the solution w enters the domain with no condition to set it, if it does anywhere."""
        return next(filter(None, (opening.inflow(w) for opening in self.openings)), None)
