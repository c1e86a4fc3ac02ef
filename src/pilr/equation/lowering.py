"""From a syntax tree to a SymPy expression in atoms, with every `diff` carried out."""

import ast
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import sympy

from pilr._checks import closest
from pilr.equation import balance, stabilisation, steps, syntax
from pilr.equation.differencing import Differencing, flux_points
from pilr.equation.functions import FUNCTIONS, Expr, Group, Law, Positive, Sign
from pilr.equation.notation import SOLE_AXIS
from pilr.equation.scope import Atom, Point, Scope, split_derivative

#: `Differencing.flux` for a part of a text. Within a difference along an axis, that axis takes the chain rule.
FluxAccuracy: TypeAlias = tuple[int, ...]
#: A power above this keeps its base whole. A square of each factor overflows no sooner than the fit's own squares.
OPENED_POWER = 2
#: A power with an unknown exponent is zero where its base is not positive, as rounding may leave a field that starts at
#: zero. This is added to the base in its slopes, so that they are zero there too.
ZERO_BASE = sympy.Float(1e-300)
KNOWN = ("constant", "varying")


def _size(expr: Expr, seen: dict[Expr, int]) -> int:
    if expr not in seen:
        seen[expr] = 1 + sum(_size(argument, seen) for argument in expr.args)
    return seen[expr]


class Lowering:
    """Translates one text. `atoms` gives the meaning of each symbol in the result."""

    def __init__(self, text: str, scope: Scope, differencing: Differencing) -> None:
        self.text = text
        self.differencing = differencing
        #: By axis, expressions that may jump: those that the chain rule was applied to, and the factors of gradients.
        self.differentiated: dict[tuple[int, Expr], None] = {}
        self.conductivities: dict[tuple[int, Expr], None] = {}
        #: Likewise those that are differenced between levels, whose jumps are instant doses.
        self.stored: dict[tuple[int, Expr], None] = {}
        self.scope = scope
        self.atoms: dict[Expr, Atom] = {}
        self._symbols: dict[Atom, Expr] = {}
        self._laws: list[tuple[str, tuple[int, ...]]] = []  # by number: the name, and the order in each argument
        self._values = {"pi": math.pi, "π": math.pi}
        self._values = {k: v for k, v in self._values.items() if not scope.kind(k)} | dict(scope.values)
        self._plain = (0,) * len(scope.axes)

    def expression(self) -> Expr:
        """The whole text."""
        differencing = self.differencing
        expr = self.lower(syntax.parse(self.text, self.scope.names), differencing.flux or self._plain)
        if differencing.volumes:
            expr = balance.in_flux_form(self, expr)
        if differencing.walls is not None:
            expr = balance.closed(self, expr, differencing.walls)
        if differencing.saddle is not None:
            expr = stabilisation.stabilised(self, expr, differencing.saddle)
        if differencing.steady is not None:
            expr = expr.xreplace(
                {s: 0 for s in self.symbols_in(expr, "field") if self.atoms[s].orders[differencing.steady]}
            )
        return steps.averaged(self, expr) if differencing.has_cells else expr

    def condition(self, text: str) -> Expr:
        """Another text, read at the same levels, with the chain rule along the other axes."""
        flux = tuple(p * bool(self.differencing.levels_along(k)) for k, p in enumerate(self.differencing.flux))
        return self.lower(syntax.parse(text, self.scope.names), flux)

    def along(self, axis: int, order: int) -> tuple[int, ...]:
        """The orders of a derivative along one axis."""
        return tuple(order * (k == axis) for k in range(len(self._plain)))

    def error(self, problem: str, remedy: str) -> ValueError:
        return ValueError(f"{problem} in {syntax.quoted(self.text)}; {remedy}")

    def symbol(self, atom: Atom) -> Expr:
        if max(atom.orders, default=0) > syntax.MAX_ORDER:
            raise self.error(f"a derivative has order {max(atom.orders)}", f"the limit is {syntax.MAX_ORDER}")
        if atom not in self._symbols:
            self._symbols[atom] = sympy.Symbol(f"a{len(self._symbols):05}")
            self.atoms[self._symbols[atom]] = atom
        return self._symbols[atom]

    def symbols_in(self, expr: Expr, *kinds: str) -> list[Expr]:
        return sorted((s for s in expr.free_symbols if self.atoms[s].kind in kinds), key=lambda s: s.name)

    def laws_in(self, *exprs: Expr) -> list[Expr]:
        """The laws, in a fixed order. They then have atoms, as symbols do."""
        if not self._laws:
            return []
        found = sorted(set().union(*(expr.atoms(Law) for expr in exprs)), key=sympy.default_sort_key)
        for law in found:
            arguments = tuple(self.atoms[s] for s in law.args[1:])
            self.atoms[law] = Atom("law", *self._laws[int(law.args[0])], arguments=arguments)
        return found

    def _law(self, name: str, orders: tuple[int, ...], arguments: Sequence[Expr]) -> Expr:
        if (name, orders) not in self._laws:
            self._laws.append((name, orders))
        return Law(self._laws.index((name, orders)), *arguments)

    def _stated_law(self, name: str, arguments: tuple[str, ...]) -> Expr:
        names = self.scope.fields + self.scope.axes
        if others := [argument for argument in arguments if argument not in names]:
            raise self.error(
                f"the parameter {name!r} is a function of {others[0]!r}, which is neither a field nor an axis",
                f"name its arguments after {', '.join(names)}",
            )
        return self._law(name, (0,) * len(arguments), [self._name(argument, self._plain) for argument in arguments])

    def degree(self, expr: Expr) -> float:
        """The degree of `expr` as a polynomial in the fields; infinite if it is none."""
        if expr.is_Symbol:
            return float(self.atoms[expr].kind == "field")
        degrees = [self.degree(argument) for argument in expr.args]
        if not any(degrees):
            return 0.0
        if isinstance(expr, Group):
            return degrees[0]
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return degrees[0] * int(expr.exp)
        return max(degrees) if expr.is_Add else sum(degrees) if expr.is_Mul else math.inf

    def lower(self, node: ast.expr, flux: FluxAccuracy) -> Expr:
        if isinstance(node, ast.Constant):
            result = sympy.Float(float(str(node.value)))  # through text, a huge integer becomes inf
        elif isinstance(node, ast.Name):
            result = self._name(node.id, flux)
        elif isinstance(node, ast.UnaryOp):
            result = self.lower(node.operand, flux) * (-1 if isinstance(node.op, ast.USub) else 1)
        elif isinstance(node, ast.BinOp):
            result = self._binary(node.op, self.lower(node.left, flux), self.lower(node.right, flux))
        else:
            assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
            result = self._call(node.func.id, node.args, flux)
        factor = result.as_coeff_Mul()[0]
        if result.has(sympy.zoo, sympy.nan, sympy.I) or not math.isfinite(float(factor)):
            raise self.error(f"{syntax.quoted(ast.unparse(node))} is not finite and real", "check its numbers")
        return result

    def _name(self, name: str, flux: FluxAccuracy) -> Expr:
        if name in self._values:
            return sympy.Float(self._values[name])
        if arguments := dict(self.scope.laws).get(name):
            return self._stated_law(name, arguments)
        if kind := self.scope.kind(name):
            return self.symbol(Atom(kind, name, self._plain))
        split = split_derivative(name, self.scope.axes)
        if split is None or self.scope.kind(split[0]) not in ("field", "varying", "constant"):
            raise self.scope.unknown_name(name, self.text)
        expr = self._name(split[0], flux)
        orders = list(split[1])
        for axis, order in enumerate(orders):
            if self._is_stored(expr, axis, order, flux):
                expr, orders[axis] = self._between_levels(expr, axis, order, flux), 0
        return self.differentiate(expr, tuple(orders))

    def _binary(self, operator: ast.operator, a: Expr, b: Expr) -> Expr:
        if isinstance(operator, ast.Add | ast.Sub):
            return a + b if isinstance(operator, ast.Add) else a - b
        if isinstance(operator, ast.Mult):
            return a * b
        if isinstance(operator, ast.Div):
            return sympy.nan if b.is_zero else a / b
        if not b.is_number:
            unknowns = [s for s in self.symbols_in(b, *KNOWN) if self.atoms[s].name in self.scope.unknown]
            return (Positive(a) if unknowns and not a.is_number else a) ** b
        if a.is_number:
            with np.errstate(all="ignore"):
                return sympy.Float(float(np.power(float(a), float(b))))
        if abs(b) > syntax.MAX_EXPONENT:
            raise self.error(f"an exponent is {float(b):g}", f"the limit is {syntax.MAX_EXPONENT}")
        a = Group(a) if a.is_Mul and abs(b) > OPENED_POWER else a
        twice = 2 * float(b)
        return a ** (sympy.Rational(int(twice), 2) if twice.is_integer() else b)

    def _call(self, name: str, arguments: list[ast.expr], flux: FluxAccuracy) -> Expr:
        if name == "diff":
            return self._diff(arguments, flux)
        if self.scope.kind(name) or name in self._values:
            raise self.error(
                f"{name!r} is called like a function", f"write it bare, and write a product as {name}*(...)"
            )
        if name not in FUNCTIONS:
            guess = closest(name, [*FUNCTIONS, "diff"])
            remedy = f"did you mean {guess!r}?" if guess else f"the functions are {', '.join(FUNCTIONS)}"
            raise self.error(f"unknown function {name!r}", remedy)
        wanted = 2 if name in ("min", "max") else 1
        if len(arguments) != wanted:
            raise self.error(f"{name} has {len(arguments)} arguments", f"it takes {wanted}")
        return FUNCTIONS[name](*(self.lower(argument, flux) for argument in arguments))

    def _diff_arguments(self, arguments: list[ast.expr]) -> tuple[ast.expr, int, int]:
        order = arguments[2] if len(arguments) == 3 else ast.Constant(1)
        if not (
            len(arguments) in (2, 3)
            and isinstance(arguments[1], ast.Name)
            and isinstance(order, ast.Constant)
            and isinstance(order.value, int)
        ):
            raise self.error("diff has the wrong arguments", "write diff(expr, x) or diff(expr, x, 2)")
        if arguments[1].id == SOLE_AXIS:
            if len(self.scope.axes) > 1:
                raise self.error(
                    f"a prime does not say which of the axes {', '.join(self.scope.axes)} it is along",
                    f"write derivatives as u_{self.scope.axes[0]} or du/d{self.scope.axes[0]}",
                )
            return arguments[0], 0, order.value
        if arguments[1].id not in self.scope.axes:
            raise self.error(
                f"the basis has no axis {arguments[1].id!r}, which is used",
                f"its axes are {', '.join(self.scope.axes)}",
            )
        return arguments[0], self.scope.axes.index(arguments[1].id), order.value

    def _diff(self, arguments: list[ast.expr], flux: FluxAccuracy) -> Expr:
        node, axis, order = self._diff_arguments(arguments)
        while isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "diff":
            inner_node, inner_axis, inner_order = self._diff_arguments(node.args)
            if inner_axis != axis:
                break
            node = inner_node
            order = order + inner_order
        if order > syntax.MAX_ORDER:
            raise self.error(f"a derivative has order {order}", f"the limit is {syntax.MAX_ORDER}")
        differencing = self.differencing
        if order and axis == differencing.steady:
            return sympy.S.Zero
        within = differencing.volumes if axis in differencing.volumes else (axis,)
        inner = self.lower(node, tuple(0 if k in within else p for k, p in enumerate(flux)))
        if self._is_stored(inner, axis, order, flux):
            return self._between_levels(inner, axis, order, flux)
        degree = self.degree(inner)
        is_linear = degree == 1 and not self.symbols_in(inner, "axis", "varying")
        is_plain = degree == 0 or (inner.is_Symbol if axis in differencing.volumes else is_linear)
        is_differenced = flux[axis] and order and not differencing.levels_along(axis)
        if not is_differenced or (is_plain and not (differencing.has_cells and inner.has(Sign))):
            return self.differentiate(inner, self.along(axis, order))
        if axis in differencing.volumes:
            if is_linear and order > 1:
                inner, order = self.differentiate(inner, self.along(axis, order - 1)), 1
            return self._bounded(balance.divergence(self, inner, axis, order))
        carried = sympy.S.Zero
        if order == 1:
            carried, inner = self.carried(inner, axis)
            carried = self._difference(carried, [(axis, 1, -1 - point) for point in range(differencing.upwind[axis])])
            inner = self.conducted(inner, axis)
        sites = [(axis, order, point) for point in range(flux_points(order, flux[axis]))]
        return self._bounded(carried + self._difference(inner, sites))

    def _is_stored(self, expr: Expr, axis: int, order: int, flux: FluxAccuracy) -> bool:
        """Whether its derivative is a difference between levels, which the chain rule would not add up to."""
        is_stepped = flux[axis] and 0 < order <= self.differencing.levels_along(axis)
        if not is_stepped or axis == self.differencing.steady or self._gradients(expr, axis):
            return False
        degree = self.degree(expr)
        varies = self.symbols_in(expr, "varying", *["axis"] * bool(degree))
        return degree > 1 or bool(varies) or expr.has(Sign)

    def _between_levels(self, expr: Expr, axis: int, order: int, flux: FluxAccuracy) -> Expr:
        self.stored[axis, expr] = None
        return self._bounded(self._difference(expr, [(axis, order, point) for point in range(flux[axis])]))

    def carried(self, flux: Expr, axis: int) -> tuple[Expr, Expr]:
        """The part of a flux that is read upwind, and the rest."""
        if not self.differencing.upwind[axis]:
            return sympy.S.Zero, flux
        return flux.as_independent(*self._gradients(flux, axis), as_Add=True)

    def _gradients(self, expr: Expr, axis: int) -> list[Expr]:
        return [s for s in self.symbols_in(expr, "field") if self.atoms[s].orders[axis]]

    def conducted(self, flux: Expr, axis: int) -> Expr:
        """The flux, with the factor of each gradient as its harmonic mean over the cell."""
        if not self.differencing.has_cells:
            return flux
        total = sympy.S.Zero
        gradients = self._gradients(flux, axis)
        for gradient in gradients:
            factor = self.slope(flux, gradient)
            if factor.has(*gradients):
                return flux
            self.conductivities[axis, factor] = None
            powers = {}
            for s in self.symbols_in(factor, "varying"):
                if self.atoms[s].name not in self.scope.unknown and not any(self.atoms[s].orders):
                    power = s * self.slope(factor, s) / factor
                    powers[s] = self.symbol(self.atoms[s]._replace(power=float(power) if power.is_Number else 1.0))
            total += steps.in_series(self, factor.xreplace(powers), self.scope.axes[axis]) * gradient
        return total + flux.xreplace(dict.fromkeys(gradients, sympy.S.Zero))

    def moved(self, expr: Expr, *points: Point) -> Expr:
        """The expression, read at these points of differences."""

        def there(atom: Atom) -> Expr:
            return self.symbol(atom._replace(site=tuple(sorted((*atom.site, *points), key=lambda point: point[0]))))

        return expr.xreplace({s: there(self.atoms[s]) for s in self.symbols_in(expr, "field", "axis", "varying")})

    def weight(self, *points: Point) -> Expr:
        """That of the first point in its difference, which is taken at the others."""
        return self.symbol(Atom("weight", "", self._plain, points))

    def _difference(self, flux: Expr, sites: list[Point]) -> Expr:
        terms = []
        for here in sites:
            moved = self.moved(flux, here)
            terms.append(self.weight(here) * moved)
        return sympy.Add(*terms)

    def _bounded(self, expr: Expr) -> Expr:
        if _size(expr, {}) > syntax.MAX_TERMS:
            raise self.error(
                f"the derivatives expand to more than {syntax.MAX_TERMS} terms",
                "name an inner expression as a second field",
            )
        return expr

    def slope(self, expr: Expr, symbol: Expr) -> Expr:
        """The derivative in one symbol."""
        return self.partial(expr, {symbol: sympy.S.One})

    def partial(self, expr: Expr, rates: dict[Expr, Expr]) -> Expr:
        """The derivative of `expr` when each symbol in `rates` changes at that rate."""
        seen = dict(rates)

        # SymPy's diff revisits shared subexpressions, which takes exponential time on nested ones.
        def rate(e: Expr) -> Expr:
            if e not in seen:
                changing = [(k, r) for k, r in enumerate(map(rate, e.args)) if r != 0]
                seen[e] = sympy.Add(*(r * slope(e, k) for k, r in changing))
            return seen[e]

        def slope(e: Expr, k: int) -> Expr:
            if e.is_Add:
                return sympy.S.One
            if e.is_Mul:
                return sympy.Mul(*e.args[:k], *e.args[k + 1 :])
            if e.is_Pow and isinstance(e.base, Positive):
                base = e.base + ZERO_BASE
                return e * sympy.log(base) if k else e.exp * e / base
            if e.is_Pow:
                return e * sympy.log(e.base) if k else e.exp * e.base ** (e.exp - 1)
            if isinstance(e, Law):
                name, orders = self._laws[int(e.args[0])]
                return self._law(name, tuple(q + (j == k) for j, q in enumerate(orders, 1)), e.args[1:])
            return e.fdiff(1)

        return rate(expr)

    def differentiate(self, expr: Expr, orders: tuple[int, ...]) -> Expr:
        """The total derivative, by the chain rule."""
        for axis in (k for k, order in enumerate(orders) for _ in range(order)):
            if expr.has(Sign, Law) or self.symbols_in(expr, "varying"):
                self.differentiated[axis, expr] = None
            rates = {
                s: sympy.S.One for s in self.symbols_in(expr, "axis") if self.atoms[s].name == self.scope.axes[axis]
            }
            for s in self.symbols_in(expr, "field", "varying"):
                raised = tuple(q + (k == axis) for k, q in enumerate(self.atoms[s].orders))
                rates[s] = self.symbol(self.atoms[s]._replace(orders=raised))
            expr = self._bounded(self.partial(expr, rates))
        return expr
