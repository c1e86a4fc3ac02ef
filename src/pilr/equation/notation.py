"""Other ways to write derivatives, rewritten as calls of `diff`: Leibniz's, primes, and subscripts in braces."""

import ast
import re
from collections.abc import Collection

#: A letter that Python allows in names and nobody types. It marks the names that the rewriting makes.
GUARD = "ǃ"
#: What a prime differentiates along: the basis's one axis, whatever its name.
SOLE_AXIS = GUARD

_NAME = r"[^\W\d]\w*"
#: An order as in d2u, d^2u and d²u, which by now are d2u, d**2u and d**(2)u.
_ORDER = r"\d+|\*\* ?\d+|\*\*\(\d+\)"
_TOP = re.compile(rf"(?<![\w.])(?P<sign>[d∂])(?P<order>{_ORDER})?(?:(?<!d) )?(?P<name>{_NAME})? ?")
_FIRST = re.compile(rf" ?[d∂](?:(?<!d) )?(?P<axis>{_NAME})")
_HIGHER = re.compile(rf" ?[d∂](?:(?<!d) )?(?P<axis>[^\W\d]+)(?P<order>{_ORDER})(?!\w)")
#: One of several axes, which ends where the next d begins.
_BOTTOM = re.compile(rf" ?[d∂](?:(?<!d) )?(?P<axis>[^\W\d][^\W\d]*?(?=[d∂][^\W\d]|\d*\b|\d+[d∂]))(?P<order>{_ORDER})?")


def _number(order: str | None) -> int:
    return int(order.strip("*() ")) if order else 1


def _group_end(text: str, start: int) -> int | None:
    """Just past the parentheses that open at `start`, if some do."""
    depth = 0
    for k in range(start, len(text)):
        depth += (text[k] == "(") - (text[k] == ")")
        if depth <= 0:
            return k + 1 if text[start] == "(" else None
    return None


def _denominator(text: str, start: int, order: int) -> tuple[list[tuple[str, int]], int] | None:
    """The axes and their orders in a denominator such as dx2 or ∂x∂y, if they add up to `order`, and its end."""
    whole = (_FIRST if order == 1 else _HIGHER).match(text, start)
    if whole and (order == 1 or _number(whole["order"]) == order):
        return [(whole["axis"], order)], whole.end()
    axes: list[tuple[str, int]] = []
    while (left := order - sum(count for _, count in axes)) > 0 and (part := _BOTTOM.match(text, start)):
        axes.append((part["axis"], _number(part["order"])))
        start = part.end()
    return (axes, start) if left == 0 else None


def _quotient(text: str, top: re.Match[str], names: Collection[str]) -> tuple[str, int] | None:
    """The call for the quotient whose numerator starts at `top`, and its end; None if it is no derivative."""
    operand = top["name"]
    at = top.end()
    if not operand and (end := _group_end(text, at)):  # d(k*u)/dx
        operand = text[at:end]
        at = end + text.startswith(" ", end)
    if not text.startswith("/", at):
        return None
    first = at + 1
    parenthesised = text.startswith(("(", " ("), first) and (end := _group_end(text, text.index("(", first)))
    if not (
        bottom := _denominator(text, text.index("(", first) + 1 if parenthesised else first, _number(top["order"]))
    ):
        return None
    axes, at = bottom
    words = re.findall(_NAME, f"{top[0]} {text[first:at]}")
    if top["sign"] == "d" and any(word in names for word in words if word.startswith("d") and word != "d"):
        return None
    if parenthesised:
        if text[at:end].strip() != ")":
            return None
        at = end or at
    if not operand:  # d/dx(k*u), or d/dx u
        at += text.startswith(" ", at)
        bare = re.compile(rf"{_NAME}(?![\w(])").match(text, at)
        if not (end := bare.end() if bare else _group_end(text, at)):
            return None
        operand = text[at:end]
        at = end
    call = _leibniz(operand, names)
    for axis, order in axes:
        call = f"diff({call}, {axis}, {order})"
    return call, at


def _leibniz(text: str, names: Collection[str]) -> str:
    done = ""
    at = 0
    while top := _TOP.search(text, at):
        call, end = _quotient(text, top, names) or (text[top.start()], top.start() + 1)
        done += text[at : top.start()] + call
        at = end
    return done + text[at:]


def rewritten(text: str, names: Collection[str]) -> str:
    """The text in Python's syntax, where `x .ǃ2` stands for two primes. A quotient that holds one of `names`, such as a
    parameter dt, stays a quotient."""
    text = re.sub(r"_\{ ?(\w+) ?\}", r"_\1", text)
    text = re.sub(r"\*\* ?\{([^{}]*)\}", r"**(\1)", text)
    return re.sub(r"(?<=[\w)])['′’]+", lambda primes: f" .{GUARD}{len(primes[0])}", _leibniz(text, names))


class Primes(ast.NodeTransformer):
    """Turns the attributes that stand for primes into calls."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if not re.fullmatch(rf"{GUARD}\d+", node.attr):
            return node
        return ast.Call(ast.Name("diff"), [node.value, ast.Name(SOLE_AXIS), ast.Constant(int(node.attr[1:]))], [])
