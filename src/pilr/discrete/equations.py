"""From a statement to its terms: where the rows of each equation and condition sit, and against which trials."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pilr._kernels.tape import Tape
from pilr._types import Array
from pilr.bases import Axis, Basis, Grid
from pilr.bases.points import Points, tensor
from pilr.discrete import probes
from pilr.discrete.boundaries import corners
from pilr.discrete.boundaries.closing import Closing, Terms
from pilr.discrete.grid.layout import AT_END, layout_of
from pilr.discrete.grid.rows import GridRows, highest_orders, spanned_axes
from pilr.discrete.grid.saddle import Constraining, saddle_of
from pilr.discrete.inputs import jumps
from pilr.discrete.inputs.coordinates import in_coordinates
from pilr.discrete.inputs.expansion import Expansion
from pilr.discrete.placement import ROW, Scattered, array_on_grid
from pilr.discrete.rules import Rules
from pilr.discrete.system import Statement, System
from pilr.discrete.terms.term import FormTerm, form_of
from pilr.discrete.terms.weak import weak_term
from pilr.equation import Condition, UnknownField, dates, syntax
from pilr.equation.differencing import Differencing
from pilr.equation.form import Form, compile_form
from pilr.equation.scope import Atom, scope_of
from pilr.trials import Weak

#: A default point that leaves an end moves this share of the way to the next one.
INWARD = 0.25
#: The differences of a callable reach about this share of the domain beyond their point.
DIFFERENCED = 0.005


class Discretiser:
    """Makes the terms of one statement, under these rules.

    For an estimate of the error on another basis, `like` is that one. The rows are then laid out as they are there, and
    no axis is lowered for the sake of a balance.
    """

    def __init__(self, statement: Statement, rules: Rules, like: Basis | None = None) -> None:
        statement = in_coordinates(statement, rules)
        self.rules = rules
        self.like = like
        self.basis = statement.basis
        self.params = statement.equation.params
        self.scope = scope_of(statement.equation, self.basis.axes)
        apart = tuple(filter(self._is_on_function, statement.conditions))
        rest = tuple(condition for condition in statement.conditions if condition not in apart)
        self.statement = statement._replace(conditions=rest, on_functions=statement.on_functions + apart)
        self.layout = layout_of(self.basis, rest, rules, self.order_along)
        is_system = len(statement.equation.texts) > 2 and statement.trials is None
        if is_system and rules.multipliers_are_stabilised and isinstance(self.basis, Grid):
            forms = list(map(self.form_at_points, statement.equation.texts))
            self.layout = self.layout._replace(saddle=saddle_of(forms, self.scope.fields, self.basis, self.layout.time))

    def _is_on_function(self, condition: Condition) -> bool:
        if not (functions := {name for name, value in self.params.items() if isinstance(value, UnknownField)}):
            return False
        form = compile_form(condition.text, self.scope, self.params)
        is_pinned = all(jet.name in condition.where for jet in form.jets)  # a law is read at a value of its field
        return is_pinned and any(atom.name in functions for atom in form.known)

    def form_at_points(self, text: str) -> Form:
        """With every derivative taken by the chain rule."""
        return form_of(text, self.scope, self.params)

    def order_along(self, k: int) -> int:
        """The equations' highest derivative along axis k."""
        return max(highest_orders(self.form_at_points(text))[k] for text in self.statement.equation.texts)

    def terms(self, implied: Sequence[Condition] = ()) -> Terms:
        """With all their rows at corners. The `implied` conditions follow those that are stated."""
        equations = [self.equation_term(text) for text in self.statement.equation.texts]
        conditions = [*self.statement.conditions, *implied]
        terms = Terms(equations, [self._condition_term(condition, equations) for condition in conditions], conditions)
        if self.rules.fluxes_balance and isinstance(self.basis, Grid) and self.statement.trials is None:
            terms = Closing(self, self.basis, terms).terms()
        if self.layout.saddle:
            terms = Constraining(self).terms(terms)
        for term in terms.of_conditions:  # only now, since a wall takes a dose that a plain row could not
            self._checked(term)
        return terms

    def system(self, trims_corners: bool | None = None) -> System:
        """Conditions give way at corners if `trims_corners`, and by default only if they clash there."""
        equations, terms, conditions = self.terms()
        overlaps = corners.overlaps(terms, conditions, self.layout)
        clash = 0.0
        if trims_corners is None and self.rules.corners_give_way:
            clash = corners.clash(terms, overlaps, self.params, len(self.scope.fields) * self.basis.size)
        trims_corners = bool(trims_corners or not clash <= corners.AGREE)
        if trims_corners:
            terms = corners.trimmed(terms, overlaps, self.params)
        system = System(self.statement, self.layout, len(self.scope.fields), equations + terms, trims_corners)
        system.clash = clash
        system.names = self.scope.fields
        system.conditions = conditions
        return system

    def _refuse_early_impulses(self, term: FormTerm) -> None:
        """An equation of the second order has no row for its first half step, where an initial rate is taken."""
        for k, atoms, tape in term.form.stored:
            rows = term.placement
            assert isinstance(rows, GridRows)
            name, axis = self.basis.axes[k], rows.axes[k]
            if rows.highest[k] < 2 or axis.periodic:
                continue
            end = float(axis.coordinate(np.array(axis.row_rule(1, rows.highest[k]).width - 0.5)))
            ranges = self.basis.domain | {name: (2 * axis.start - axis.ends[1], end)}
            at = probes.jump_along(name, ranges, tape, atoms, self.params)
            if at is not None and at > axis.start - AT_END * (axis.stop - axis.start):
                raise ValueError(
                    f"{syntax.quoted(term.form.text)} has an impulse before {name} = {end:.6g}, within the steps that "
                    "hold the initial values. Give it as an initial rate, start the axis earlier, or take more steps"
                )

    def _checked(self, term: FormTerm) -> FormTerm:
        """Refuses a jump that the chain rule would turn into zero."""
        self._refuse_early_impulses(term)
        if not (self.rules.jumps_are_averaged and term.form.differentiated):
            return term
        ranges = {}
        for axis, x in term.placement.points(ROW).items():
            low, high = self.basis.domain[axis]
            reach = DIFFERENCED * (high - low)
            ranges[axis] = (max(x.min() - reach, low), min(x.max() + reach, high))
        for k, atoms, tape in term.form.differentiated:
            axis = self.basis.axes[k]
            at = probes.jump_along(axis, ranges, tape, atoms, self.params)
            if at is not None or probes.jumps_with_fields(ranges, tape, atoms, self.params):
                form = f"diff(k*u_{axis}, {axis}) on a Grid whose {axis} is central"
                if k == self.layout.time:
                    form = f"diff(heaviside({axis} - 1), {axis}) beside a field's own rate, on a Grid"
                raise ValueError(
                    f"{syntax.quoted(term.form.text)} differentiates a jump "
                    f"{'in a step of the fields' if at is None else f'at {axis} = {at:.6g}'}, which the chain rule "
                    f"cannot. Write it as {form}, or smooth the jump, as with tanh"
                )
        return term

    def _default_points(self, form: Form, fixed: Mapping[str, float]) -> dict[str, Array]:
        basis = self.basis
        free = basis.default_points(basis.orders(dict(zip(basis.axes, highest_orders(form)))), fixed, form.varies)
        return tensor([free, {axis: np.array([x]) for axis, x in fixed.items()}])

    def _moved_inward(self, form: Form, points: dict[str, Array]) -> Points:
        """Points leave a singular end; and a corner of two faces with conditions, where those imply the equation."""
        basis = self.basis
        singular = {(basis.axes.index(axis), end) for axis, end in probes.singular_ends(form, basis, self.params)}
        faces = {corners.face_of(basis, condition) for condition in self.statement.conditions}
        held = {face for face in faces if face and self.rules.corners_give_way}
        if not singular and len(held) < 2:
            return points
        distances = {}
        for k, end in singular | held:
            bounds = basis.domain[basis.axes[k]]
            distances[k, end] = np.abs(points[basis.axes[k]] - bounds[end]) / (bounds[1] - bounds[0])
        is_corner = sum(distances[face] <= AT_END for face in held) >= 2
        for (k, end), distance in distances.items():
            axis = basis.axes[k]
            inward = INWARD * distance[distance > AT_END].min(initial=1) * np.ptp(basis.domain[axis])
            moves = (distance <= AT_END) & (is_corner | ((k, end) in singular))
            points[axis] = points[axis] + moves * (-inward if end else inward)
        return points

    def _levels(self, text: str, axes: Sequence[Axis]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Along each stepped axis, the levels in a difference and the text's order; and 0 along the others."""
        is_stepped = [a.is_stepped and k not in self.layout.upwind for k, a in enumerate(axes)]
        orders = [0] * len(axes)
        if self.rules.storage_is_differenced and any(is_stepped):
            orders = [order * is_own for order, is_own in zip(highest_orders(self.form_at_points(text)), is_stepped)]
        return tuple(order and axis.row_rule(1, order).width for order, axis in zip(orders, axes)), tuple(orders)

    def differencing(self, text: str, axes: Sequence[Axis]) -> Differencing:
        """That of an equation on a grid whose axes take these schemes."""
        assert isinstance(self.basis, Grid)
        upwind, saddle = self.layout.upwind, self.layout.saddle
        levels, orders = self._levels(text, axes)
        return Differencing(
            tuple(
                n if a.is_stepped and k not in upwind else a.accuracy + a.accuracy % 2
                for k, (a, n) in enumerate(zip(axes, levels))
            ),
            tuple((1 + axis.accuracy) * (k in upwind) for k, axis in enumerate(self.basis.axis.values())),
            self.rules.jumps_are_averaged,
            stepped=orders,
            saddle=saddle
            if saddle and any(one.text == text and not one.is_viscous for one in saddle.momenta)
            else None,
        )

    def is_layered(self, k: int, atoms: Sequence[Atom], tape: Tape) -> bool:
        basis = self.basis
        arrays = {
            atom.name: self.params[atom.name] for atom in atoms if isinstance(self.params.get(atom.name), np.ndarray)
        }
        if any(jumps.is_layered(array_on_grid(name, values, basis, {}), k) for name, values in arrays.items()):
            return True
        given = (self.params.get(atom.name) for atom in atoms if self.rules.steps_are_averaged)
        own = (one.basis for one in given if isinstance(one, UnknownField | Expansion))
        if any(basis.axes[k] in one.domain and not one.highest_order(basis.axes[k]) for one in own):
            return True
        return probes.jump_along(basis.axes[k], basis.domain, tape, atoms, self.params) is not None

    def grid_term(self, text: str, grid: Grid, lowered: Collection[int] = ()) -> FormTerm:
        """The axes `lowered` are differenced at the second order at most. So is one along which a conductivity jumps,
        since the solution has a kink there."""
        axes = list(grid.axis.values())
        form = form_of(text, self.scope, self.params, self.differencing(text, axes))
        layered = [part.axis for part in form.conductivities if axes[part.axis].accuracy > 2 and self.is_layered(*part)]
        schemes = {k: axes[k].with_scheme(axes[k].scheme, 2) for k in [*layered, *lowered] if axes[k].accuracy > 2}
        if schemes:
            axes = [schemes.get(k, axis) for k, axis in enumerate(axes)]
            form = form_of(text, self.scope, self.params, self.differencing(text, axes))
        singular = probes.singular_ends(form, grid, self.params)
        rows = GridRows(
            grid, form, self.scope.fields, self.layout, {}, None, schemes, singular, self.rules.jumps_are_averaged
        )
        return FormTerm(form, rows, self.params)

    def equation_term(self, text: str) -> FormTerm:
        basis = self.basis
        trials = self.statement.trials
        if self.layout.saddle and text == self.layout.saddle.constraint:
            return self._checked(Constraining(self).constraint())
        if trials is None and isinstance(basis, Grid):
            return self._checked(self.grid_term(text, basis))
        form = self.form_at_points(text)
        if isinstance(trials, Weak):
            return self._checked(weak_term(form, basis, trials, self.scope, self.params))
        if trials is None:
            points = self._moved_inward(form, self._default_points(form, {}))
        else:
            points = basis.read(trials.points, "points")
        return self._checked(FormTerm(form, Scattered(basis, points, form.jets, self.scope.fields), self.params))

    def _fixed(self, condition: Condition) -> dict[str, float]:
        basis = self.basis
        fixed = {}
        for axis, x in condition.where.items():
            if axis not in basis.domain:
                raise ValueError(
                    f"{condition!r} names the axis {axis!r}, which the basis lacks; "
                    f"its axes are {', '.join(basis.axes)}"
                )
            low, high = basis.domain[axis]
            if not (basis.wraps(axis) or low - AT_END * (high - low) <= x <= high + AT_END * (high - low)):
                origin = basis.origin_of(axis)
                start, stop, at = (dates.shown(value, origin) if origin else f"{value:g}" for value in (low, high, x))
                raise ValueError(
                    f"{condition!r}{f', at {at},' if origin else ''} lies outside {axis} in [{start}, {stop}]; "
                    "move it or widen the domain"
                )
            fixed[axis] = x if basis.wraps(axis) else min(max(x, low), high)
        return fixed

    def nodes_on(self, grid: Grid, on: object, equations: Sequence[FormTerm]) -> Array | None:
        """The boundary is where the stencils of the equations lack a neighbour."""
        if not isinstance(on, str):
            return None if on is None else grid.selection(on, "on")
        spanned = [axes for term in equations for axes in spanned_axes(term.form)]
        spanned += [tuple(self.layout.saddle.axes)] if self.layout.saddle else []
        two_sided = [k for k in self.layout.upwind if any(highest_orders(term.form)[k] > 1 for term in equations)]
        return grid.boundary(spanned if self.rules.boundary_follows_equation else [range(len(grid.axes))], two_sided)

    def _time_scheme(self, grid: Grid, form: Form, equations: Sequence[FormTerm]) -> dict[int, Axis]:
        """Beside a second-order equation, an explicit first-order condition would be inaccurate or unstable."""
        k = self.layout.time
        if k is None or not self.rules.conditions_are_stepped or highest_orders(form)[k] != 1:
            return {}
        axis = grid.axis[grid.axes[k]]
        is_wave = max(highest_orders(term.form)[k] for term in equations) == 2
        return {k: axis.with_scheme("midpoint", axis.accuracy)} if is_wave and axis.scheme != "backward" else {}

    def condition_term(
        self, condition: Condition, equations: Sequence[FormTerm], steady: int | None = None
    ) -> FormTerm:
        """The rows of one condition beside the `equations`. Derivatives along the axis `steady` are left out."""
        return self._checked(self._condition_term(condition, equations, steady))

    def _condition_term(
        self, condition: Condition, equations: Sequence[FormTerm], steady: int | None = None
    ) -> FormTerm:
        basis = self.basis
        fixed = self._fixed(condition)
        form = form_of(condition.text, self.scope, self.params, Differencing(steady=steady))
        placement: GridRows | Scattered
        if isinstance(basis, Grid):
            on = self.nodes_on(basis, condition.on, equations)
            time = self.layout.time
            is_initial = time is not None and basis.axes[time] in fixed
            schemes = {} if is_initial else self._time_scheme(basis, form, equations)
            is_dynamic = not (time is None or is_initial) and highest_orders(form)[time or 0] > 0
            if has_steps := is_dynamic and self.rules.storage_is_differenced:
                axes = [schemes.get(k, axis) for k, axis in enumerate(basis.axis.values())]
                levels, orders = (
                    tuple(n * (k == time) for k, n in enumerate(part)) for part in self._levels(condition.text, axes)
                )
                differencing = Differencing(levels, (0,) * len(axes), True, stepped=orders)
                form = form_of(condition.text, self.scope, self.params, differencing)
            placement = GridRows(basis, form, self.scope.fields, self.layout, fixed, on, schemes, has_cells=has_steps)
        elif condition.on is None:
            placement = Scattered(basis, self._default_points(form, fixed), form.jets, self.scope.fields)
        else:
            raise ValueError(f"{condition!r} uses `on`, which needs a Grid; give a coordinate, as in x=0")
        return FormTerm(form, placement, self.params)
