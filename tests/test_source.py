"""The source's own rules."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

import pilr

ROOT = Path(pilr.__file__).parent
CORE = ("linalg", "discrete", "forward", "variety", "inference", "regression", "storage")
#: Numbers that are arithmetic and no threshold: small counts, halves, the bytes of a double, the base of decades.
PLAIN = {0, 1, 2, 3, 4, 5, 6, 8, 10, 0.5, 63}


@pytest.mark.parametrize("layer", CORE)
def test_thresholds_have_names(layer):
    bare = [
        f"{path.relative_to(ROOT)}:{node.lineno}: {node.value}"
        for path in (ROOT / layer).rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value not in PLAIN
    ]
    assert not bare


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(ROOT.rglob("*.py")) if ">>>" in path.read_text("utf-8")],
    ids=lambda path: path.stem,
)
def test_the_examples_in_docstrings_run(path):
    module = importlib.import_module(".".join(["pilr", *path.relative_to(ROOT).with_suffix("").parts]))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
