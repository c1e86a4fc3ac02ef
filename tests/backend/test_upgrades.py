"""A new version of the kernels, installed over the compiled cache of an old one."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pilr

KERNELS = Path(pilr.__file__).with_name("_kernels")
CALLEE = """
from pilr._kernels.jit import kernel

@kernel
def inner(x):
    return {} * x
"""
CALLER = """
from pilr._kernels.callee import inner
from pilr._kernels.jit import kernel

@kernel
def outer(x):
    return inner(x) + 1
"""


@pytest.mark.parametrize("in_tree", [True, False], ids=["beside the sources", "NUMBA_CACHE_DIR"])
def test_a_kernel_is_compiled_again_when_one_that_it_calls_has_changed(tmp_path, in_tree):
    def run():
        code = "from pilr._kernels.caller import outer; print(outer(10), len(outer.stats.cache_hits))"
        done = subprocess.run([sys.executable, "-B", "-c", code], env=environment, capture_output=True, timeout=200)
        assert not done.stderr
        return [int(word) for word in done.stdout.split()]

    shutil.copytree(KERNELS.parent, tmp_path / "pilr", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    cache = "" if in_tree else str(tmp_path / "cache")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": cache}
    callee = tmp_path / "pilr" / "_kernels" / "callee.py"
    callee.with_name("caller.py").write_text(CALLER)
    callee.write_text(CALLEE.format(2))
    assert run() == [21, 0]
    old = set(tmp_path.rglob("*.nb[ic]"))

    stamp = callee.stat()
    callee.write_text(CALLEE.format(3))
    os.utime(callee, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # as in images that give all files one date
    assert [run(), run()] == [[31, 0], [31, 1]]
    new = set(tmp_path.rglob("*.nb[ic]"))
    assert len(new) == len(old) == 4 and not new & old


def test_kernels_take_nothing_from_files_outside_the_digest():
    taken = {
        f"{getattr(node, 'module', '')}.{name.name}".lstrip(".")
        for path in KERNELS.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in node.names
    }
    assert {name for name in taken if name.startswith("pilr") and "._kernels." not in name} <= {"pilr._types.Array"}
    outside = [path for path in KERNELS.parent.rglob("*.py") if path.parent != KERNELS]
    assert not [path for path in outside if "_kernels.jit" in path.read_text("utf-8")]
