"""An equation as the balance of a finite volume: each derivative is a difference of the fluxes through its faces.

On the boundary one face is a wall. The conditions there give the gradients in its flux, which are eliminated. So what
leaves a cell enters its neighbour or passes the wall as stated, and the total balances to rounding.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import sympy

from pilr.equation.differencing import WALL, Pivot, Wall, face_points, flux_points
from pilr.equation.functions import Expr
from pilr.equation.scope import Atom

if TYPE_CHECKING:
    from pilr.equation.lowering import Lowering

#: The name of the weight that turns a cell's balance into a flux.
DEPTH = "depth"


class NotClosed(ValueError):
    """The conditions do not give the flux through a wall."""


def _wall_axes(lowering: "Lowering") -> set[int]:
    return {axis for wall in lowering.differencing.walls or () for axis in wall.normal}


def _at_wall(lowering: "Lowering", expr: Expr, axis: int) -> Expr:
    return lowering.moved(expr, (axis, 1, WALL))


def _wall_weight(lowering: "Lowering", axis: int) -> Expr:
    return lowering.weight((axis, 1, WALL))


def divergence(lowering: "Lowering", inner: Expr, axis: int, order: int) -> Expr:
    """A derivative of `inner`. A face takes an upwind flux, or a lower derivative of `inner`, from the nodes."""
    differencing = lowering.differencing
    accuracy = differencing.flux[axis]
    at_nodes, at_faces, nodes = inner, sympy.S.Zero, face_points(order - 1, accuracy)
    if order == 1:
        at_nodes, at_faces = lowering.carried(inner, axis)
        at_faces = lowering.conducted(at_faces, axis)
        nodes = differencing.upwind[axis] - 1
    terms = []
    for face in ((axis, 1, point) for point in range(flux_points(1, accuracy))):
        flux = lowering.moved(at_faces, face)
        for node in ((axis, order - 1, point) for point in range(nodes)):
            flux += lowering.weight(node, face) * lowering.moved(at_nodes, node, face)
        terms.append(lowering.weight(face) * flux)
    if axis in _wall_axes(lowering):
        flux = lowering.differentiate(inner, lowering.along(axis, order - 1))
        terms.append(_wall_weight(lowering, axis) * _at_wall(lowering, flux, axis))
    return sympy.Add(*terms)


def in_flux_form(lowering: "Lowering", expr: Expr) -> Expr:
    """With each bare derivative as a divergence. A gradient that multiplies a gradient is no flux, and stays."""
    volumes = lowering.differencing.volumes
    jets = {s: lowering.atoms[s] for s in lowering.symbols_in(expr, "field")}
    gradients = [s for s, jet in jets.items() if any(jet.order(k) for k in volumes)]
    replaced = {}
    for s in (s for s in gradients if not jets[s].site):
        orders = {k: jets[s].orders[k] for k in volumes}
        if sum(orders.values()) == 1 and lowering.slope(expr, s).has(*gradients):
            continue
        axes = [k for k in volumes if orders[k] == max(orders.values())]
        parts = []
        for k in axes:
            lower = tuple(q - (j == k) for j, q in enumerate(jets[s].orders))
            parts.append(divergence(lowering, lowering.symbol(jets[s]._replace(orders=lower)), k, 1))
        replaced[s] = sympy.Add(*parts) / len(axes)
    return expr.xreplace(replaced)


def _in_lowest_terms(above: Expr, below: Expr) -> tuple[Expr, Expr]:
    """The same quotient without the factors that they share, such as a diffusivity that may vanish."""
    above, below = sympy.factor_terms(above), sympy.factor_terms(below)
    bases = {factor.as_base_exp()[0] for factor in sympy.Mul.make_args(below)}
    powers = (factor.as_base_exp() for factor in sympy.Mul.make_args(above / below))
    left = sympy.Mul(*(base**-power for base, power in powers if base in bases and power.is_negative))
    return above / below * left, left


def _eliminated(lowering: "Lowering", expr: Expr, condition: Expr, gradient: Expr) -> Expr:
    """An expression that vanishes where both do. It is free of the gradient if that enters the condition linearly, or
    both in the same way. Nothing is divided by a slope, which may be zero."""
    slope, pivot = lowering.slope(expr, gradient), lowering.slope(condition, gradient)
    if slope == 0 or pivot == 0:
        return expr
    zero = {gradient: sympy.S.Zero}
    if not pivot.has(gradient):
        if slope.has(gradient):
            return expr.xreplace({gradient: -condition.xreplace(zero) / pivot})
        expr, condition = expr.xreplace(zero), condition.xreplace(zero)
    above, below = _in_lowest_terms(slope, pivot)
    return below * expr - above * condition


def _gradient(lowering: "Lowering", pivot: Pivot, axis: int, wall: int) -> Expr:
    return _at_wall(lowering, lowering.symbol(Atom("field", pivot.field, lowering.along(axis, pivot.order))), wall)


def _flat(lowering: "Lowering", expr: Expr, wall: Wall) -> Expr:
    (axis,) = wall.normal
    conditions = [_at_wall(lowering, lowering.condition(pivot.text), axis) for pivot in wall.pivots]
    for pivot in wall.pivots:
        gradient = _gradient(lowering, pivot, axis, axis)
        first, *conditions = conditions
        expr, *conditions = (_eliminated(lowering, one, first, gradient) for one in [expr, *conditions])
    return expr


def _affine(lowering: "Lowering", expr: Expr, symbols: Sequence[Expr]) -> tuple[Expr, sympy.Matrix]:
    """The expression where the symbols vanish, and its slopes."""
    slopes = sympy.Matrix([lowering.slope(expr, s) for s in symbols])
    if slopes.has(*symbols):
        raise NotClosed("the flux through a slanted wall is not linear in the gradient")
    return expr.xreplace(dict.fromkeys(symbols, sympy.S.Zero)), slopes


def _direction(vector: sympy.Matrix) -> tuple[Expr, sympy.Matrix]:
    """The factor that its entries share, and the rest."""
    marks = sympy.symbols(f"mark:{len(vector)}", cls=sympy.Dummy)
    common = sympy.factor_terms(vector.dot(marks)).as_independent(*marks, as_Add=False)[0]
    return common, vector.applyfunc(lambda entry: sympy.factor_terms(entry) / common)


def _slanted(lowering: "Lowering", expr: Expr, wall: Wall) -> Expr:
    """The condition is a sum of the flux's components, less a rest. Those factors are the normal. The steps of the
    staircase pass the flux along that normal, and none of the flux along the wall."""
    site = wall.normal[0]  # the walls along all axes are read at the node
    weights = [_wall_weight(lowering, axis) for axis in wall.normal]
    inside, fluxes = _affine(lowering, expr, weights)
    jets = lowering.symbols_in(fluxes, "field", "axis", "varying")
    bare = {s: lowering.atoms[s].without_site(WALL) for s in jets}
    here = fluxes.xreplace(
        {s: _at_wall(lowering, lowering.symbol(atom), site) for s, atom in bare.items() if atom != lowering.atoms[s]}
    )
    gradients = [[_gradient(lowering, pivot, axis, site) for axis in wall.normal] for pivot in wall.pivots]
    conditions = [
        _affine(lowering, _at_wall(lowering, lowering.condition(pivot.text), site), own)
        for pivot, own in zip(wall.pivots, gradients)
    ]
    rests, columns = zip(*(_affine(lowering, flux, gradients[0]) for flux in here))
    conductivity, tensor = _direction(sympy.Matrix.vstack(*columns))
    tensor = tensor.reshape(len(weights), len(weights)).T
    size, normal = _direction(conditions[0][1])
    normal = tensor.adjugate() * normal
    passed = normal.dot(rests) - tensor.det() * conductivity / size * conditions[0][0]
    for own, (rest, slopes) in zip(gradients[1:], conditions[1:]):
        size, direction = _direction(slopes)
        passed = passed.xreplace(dict(zip(own, -direction * rest / size / direction.dot(direction))))
    through = normal * passed / normal.dot(normal)
    chosen = (new if axis in wall.closed else old for axis, new, old in zip(wall.normal, through, fluxes))
    return inside + sympy.Add(*(weight * flux for weight, flux in zip(weights, chosen)))


def closed(lowering: "Lowering", expr: Expr, walls: Sequence[Wall]) -> Expr:
    """The balance of a cell with these walls, in the units of a flux."""
    for wall in sorted(walls, key=lambda wall: -len(wall.normal)):
        expr = (_flat if len(wall.normal) == 1 else _slanted)(lowering, expr, wall)
    return expr * lowering.symbol(Atom("weight", DEPTH, lowering.along(0, 0)))
