"""From text to a checked syntax tree. The text is parsed, never evaluated."""

import ast
import functools
import keyword
import re
import unicodedata

from pilr.equation.notation import GUARD, SOLE_AXIS, Primes, rewritten

MAX_LENGTH = 10_000
MAX_DEPTH = 200
MAX_EXPONENT = 1000
MAX_ORDER = 12
MAX_TERMS = 20_000

_SIGNS = str.maketrans({"−": "-", "–": "-", "—": "-", "·": "*", "⋅": "*", "×": "*", "∗": "*", "÷": "/"})
_RAISED = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_LOWERED = re.compile("(?<!_)[ₐ-ₜᵢ-ᵥ]+")
# Python's keywords, `lambda` above all, are ordinary names here. They are hidden behind the guard.
_KEYWORD = re.compile(rf"\b({'|'.join(keyword.kwlist)})\b")
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UAdd, ast.USub)


def canonical(name: str) -> str:
    """The spelling under which a name is looked up, so that look-alike Greek letters agree."""
    return unicodedata.normalize("NFKC", name)


def quoted(text: str) -> str:
    """The text for a message, on one line and cut short."""
    text = " ".join(text.split())
    return f'"{text if len(text) <= 120 else text[:117] + "..."}"'


def _tidy(text: str) -> str:
    text = _RAISED.sub(lambda match: f"**({match[0]})", text)
    text = _LOWERED.sub(lambda match: f"_{match[0]}", text)
    text = "".join(c for c in canonical(text).translate(_SIGNS) if unicodedata.category(c) != "Cf")
    return " ".join(text.replace("^", "**").replace("==", "=").split())


def _hint(side: str) -> str:
    if side.count("(") != side.count(")"):
        return "its parentheses do not match"
    if re.search(r"['′∂∇{}\\]", side):
        return "write derivatives as u_xx, d2u/dx2, u'' or diff(u, x, 2), and use no other braces or backslashes"
    if product := re.search(r"(?<![\w.])[\d.]+(?![eE][-+]?\d|ǃ)[^\W\d]\w*|[\w.)]+ [\w(]+|\)\w+", side):
        return f"an operator is missing in {product[0]!r}; write products with *"
    if stray := re.search(r"[^\w\s+\-*/().,]", side):
        return f"{stray[0]!r} is not allowed; use + - * / ^ and parentheses"
    return "it is not a complete arithmetic expression"


def _parse_side(side: str, text: str) -> ast.expr:
    if not side:
        raise ValueError(f"{quoted(text)} has an empty side; write it as in 'u_t = u_xx'")
    too_deep = ValueError(f"{quoted(text)} nests more than {MAX_DEPTH} operations; simplify or split it")
    # Python would warn of a number run into a name, and drop a comment, so those never reach it.
    if re.search(r"[^\w\s+\-*/().,]|(?<![\w.])[\d.]+(?![eE][-+]?\d)(?!_\d|ǃ)[^\W\d]", side):
        raise ValueError(f"cannot read {quoted(text)}: {_hint(side)}")
    try:
        tree = ast.parse(_KEYWORD.sub(rf"\1{GUARD}", side), mode="eval").body
        tree = Primes().visit(tree) if GUARD in side else tree
    except (RecursionError, MemoryError):
        raise too_deep from None
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise too_deep from None
        raise ValueError(f"cannot read {quoted(text)}: {_hint(side)}") from None
    pending: list[tuple[ast.expr, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise too_deep
        children: list[ast.expr] = []
        if isinstance(node, ast.Name):
            node.id = node.id.removesuffix(GUARD) or SOLE_AXIS
        elif isinstance(node, ast.BinOp) and isinstance(node.op, _OPERATORS):
            children = [node.left, node.right]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, _OPERATORS):
            children = [node.operand]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            children = node.args
        elif not (isinstance(node, ast.Constant) and type(node.value) in (int, float)):
            hint = "use real numbers, names, + - * / ^ and functions such as sin(x)"
            if isinstance(node, ast.Tuple):
                hint = "write decimals with a point, and pass a system as a list of strings"
            elif isinstance(node, ast.Call):
                hint = "write products with *, and functions by their bare names, as in sin(x)"
            raise ValueError(f"cannot read {quoted(ast.unparse(node))} in {quoted(text)}; {hint}")
        pending += [(child, depth + 1) for child in children]
    return tree


@functools.lru_cache(maxsize=1024)
def parse(text: str, taken: frozenset[str] = frozenset()) -> ast.expr:
    """The tree of left side minus right side. It holds only numbers, names, arithmetic and calls.

    `taken` are the names that mean something already, and so are no part of a derivative such as du/dt.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"{quoted(text)} has {len(text)} characters, over the limit of {MAX_LENGTH}")
    try:
        sides = [side.strip() for side in rewritten(_tidy(text), taken).split("=")]
    except RecursionError:
        raise ValueError(f"{quoted(text)} nests more than {MAX_DEPTH} operations; simplify or split it") from None
    if len(sides) > 2:
        raise ValueError(f"{quoted(text)} has more than one '='; pass a system as a list of strings")
    trees = [_parse_side(side, text) for side in sides]
    return trees[0] if len(trees) == 1 else ast.BinOp(trees[0], ast.Sub(), trees[1])


@functools.lru_cache(maxsize=1024)
def names(text: str, taken: frozenset[str]) -> tuple[tuple[str, bool], ...]:
    """Each name used as a value, in reading order, and whether it stands inside `diff`."""
    found: list[tuple[str, bool]] = []

    def visit(node: ast.AST, inside: bool) -> None:
        if isinstance(node, ast.Name):
            found.append((node.id, inside))
        elif isinstance(node, ast.Call):
            is_diff = isinstance(node.func, ast.Name) and node.func.id == "diff"
            for argument in node.args[:1] if is_diff else node.args:
                visit(argument, inside or is_diff)
        else:
            for child in ast.iter_child_nodes(node):
                visit(child, inside)

    visit(parse(text, taken), False)
    return tuple(found)
