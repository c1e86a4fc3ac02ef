"""Conditions on unknown functions. They are no rows of the system, but linear constraints on the coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pilr import _checks
from pilr._kernels.tape import broadcast
from pilr._types import Array, Matrix
from pilr.bases import Grid
from pilr.bases.points import Points, as_matrix, count_of
from pilr.discrete.inputs.known import known_value, table_at
from pilr.discrete.placement import Scattered
from pilr.discrete.system import System
from pilr.equation import Condition
from pilr.linalg.matrices import reciprocal, row_norms, scaled

#: A combination of coefficients is fixed if it moves the rows by this share of the most that any does, in squares.
#: A coefficient is fixed if no more than that share of it is left.
DEPENDENT = 1e-10
#: A condition is solved in up to so many Newton steps, until one is under this share of the values.
STEPS = 100
SOLVED = 1e-12


class FixedValues(NamedTuple):
    """The `rows` are orthonormal. They act on the `touched` coefficients, and must give what they do for the `values`,
    which meet the conditions as well as the basis can."""

    conditions: Sequence[Condition]
    touched: Array
    rows: Array
    values: Array

    @property
    def left(self) -> Array:
        """The share of each touched coefficient that is still free, in squares."""
        left = 1 - np.sum(self.rows**2, axis=0)
        return np.where(left > DEPENDENT, left, 0)


def _name(system: System, condition: Condition) -> str:
    form = system.form_at_points(condition.text)
    if len(names := sorted({form.known[j].name for j in form.unknown})) > 1:
        raise ValueError(
            f"{condition!r} holds no field and the unknowns {' and '.join(map(repr, names))}; to fix the values of a "
            "function it must hold that unknown alone"
        )
    return names[0]


def _points(system: System, condition: Condition, name: str) -> Points:
    basis, own = system.basis, system.unknowns.functions[name].basis
    for axis in condition.where:
        _checks.choice(axis, f"an axis of {condition!r}", {**basis.domain, **own.domain})
    if missing := [axis for axis in own.axes if axis not in basis.domain and axis not in condition.where]:
        raise ValueError(f"{condition!r} must say at which {missing[0]} it holds, as in {missing[0]}=0")
    if not isinstance(basis, Grid):
        raise ValueError(f"{condition!r} fixes an unknown function, which needs a problem on a Grid")
    kept = np.ones(basis.shape, bool) if basis.mask is None else basis.mask
    if condition.on is not None:
        kept = kept & (_edge(system, basis) if isinstance(condition.on, str) else basis.selection(condition.on, "on"))
    for k, (axis, along) in enumerate(basis.axis.items()):
        if axis in condition.where:
            nearest = np.rint(along.position(np.array([condition.where[axis]]))).astype(int)
            kept = kept.take(nearest, k, mode="clip")
        elif axis not in own.domain:
            kept = kept & (kept.cumsum(axis=k) == 1)
    if not kept.any():
        raise ValueError(f"{condition!r} holds at no node")
    nodes = {axis: along.nodes[index] for (axis, along), index in zip(basis.axis.items(), kept.nonzero())}
    return nodes | {axis: np.full(kept.sum(), x) for axis, x in condition.where.items()}


def _edge(system: System, grid: Grid) -> Array:
    """Time has none."""
    if (time := system.layout.time) is None or len(grid.axes) == 1:
        return grid.boundary(also=range(len(grid.axes)))
    inner = grid.boundary(also=system.layout.upwind).take([grid.shape[time] // 2], time)
    return np.broadcast_to(inner, grid.shape)


def _linearised(system: System, condition: Condition, name: str, coefficients: Array) -> tuple[Array, Matrix]:
    form, params = system.form_at_points(condition.text), system.statement.equation.params
    points, basis = _points(system, condition, name), system.unknowns.functions[name].basis
    placement, count = Scattered(system.basis, points, (), system.names), count_of(points)
    inputs, tables = [known_value(atom, placement, params) for atom in form.known], []
    for j in form.unknown:
        if (atom := form.known[j]).kind == "law":
            table = as_matrix(basis.table(points, basis.orders(dict(zip(basis.axes, atom.orders)))))
        else:
            table, index = table_at(basis, placement, atom)
            table = table[index]
        tables.append(sp.csr_array(table))
        inputs[j] = table @ coefficients
    inputs = [points[jet.name] for jet in form.jets] + inputs
    value, *slopes = (
        np.broadcast_to(x, count) for tape in (form.value, form.sensitivities) for x in broadcast(tape, inputs)
    )
    return value, sum(scaled(table, slope) for table, slope in zip(tables, slopes))


@np.errstate(all="ignore")
def _solved(system: System, name: str, conditions: Sequence[Condition]) -> FixedValues:
    """By Gauss-Newton steps of least norm. Each row counts alike."""
    coefficients = system.unknowns.start[system.unknowns.slices[name]].copy()
    for _ in range(STEPS):
        values, blocks = zip(*(_linearised(system, condition, name, coefficients) for condition in conditions))
        matrix, residual = sp.vstack(blocks, format="csr"), np.concatenate(values)
        if not (np.isfinite(residual).all() and np.isfinite(matrix.data).all() and matrix.data.any()):
            break
        units, touched = reciprocal(row_norms(matrix)), np.unique(matrix.indices[matrix.data != 0])
        matrix = scaled(matrix, units)[:, touched]
        _checks.require_memory(4 * 8.0 * len(touched) ** 2, f"The conditions on {name!r}", "fix fewer of its values")
        squares, vectors = np.linalg.eigh((matrix.T @ matrix).toarray())
        is_kept = squares > DEPENDENT * squares[-1]
        rows = vectors[:, is_kept].T
        step = rows @ (matrix.T @ (units * residual)) / squares[is_kept] @ rows
        coefficients[touched] -= step
        if np.abs(step).max() <= SOLVED * np.abs(coefficients).max():
            return FixedValues(conditions, touched, rows, coefficients[touched])
    raise ValueError(f"{conditions[0]!r} could not be solved for {name!r} from its start; write it as '{name} = ...'")


def fixed_values(system: System) -> dict[str, FixedValues]:
    """For each unknown function that has conditions."""
    if not system.statement.on_functions:
        return {}
    if "fixed values" not in system.shared:
        by_name: dict[str, list[Condition]] = {}
        for condition in system.statement.on_functions:
            by_name.setdefault(_name(system, condition), []).append(condition)
        system.shared["fixed values"] = {name: _solved(system, name, own) for name, own in by_name.items()}
    return system.shared["fixed values"]
