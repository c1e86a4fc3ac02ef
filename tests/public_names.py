"""The interface that the manual shows, as data. Run under a released pilr, with the folder of its source, this prints
tests/backend/stored/interface.json."""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import pilr

MODULES = ("pilr", "pilr.linalg", "pilr.bounds", "pilr.plot", "pilr.gallery")
#: What the manual shows for a basis of one's own, and of the problems of the gallery.
OTHERS = ("pilr.bases.base:OneAxis", "pilr.bases.base:OneAxis.along", "pilr.gallery:Problem.draw")
#: The manual uses these words for something else.
HOMONYMS = {"pilr:Axis.rows", "pilr:Equation.with_params", "pilr:Grid.is_local", "pilr.gallery:uniform"}


def arguments(path):
    """Those of the function, class or method at a path such as "pilr:Axis.from_nodes". Other attributes have None."""
    module, names = path.split(":")
    value = importlib.import_module(module)
    for name in names.split("."):
        value = getattr(value, name)
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def paths(manual):
    """Of the public names, and their own members, that the manual has in its code."""
    code = " ".join(re.findall(r"```python.*?```|`[^`\n]+`", manual, re.DOTALL))
    shown = set(re.findall(r"(?:^|[ .`(])([a-zA-Z]\w*)(?=[`(., ])", code))
    yield from OTHERS
    for module in map(importlib.import_module, MODULES):
        own = (name for name, value in vars(module).items() if inspect.getmodule(value) is module)
        for name in shown.intersection(getattr(module, "__all__", own)):
            yield f"{module.__name__}:{name}"
            if inspect.isclass(value := getattr(module, name)) and (
                not issubclass(value, pilr.Basis) or name == "Grid"
            ):
                members = (member for member in vars(value) if re.search(rf"[.`]{member}[`( ]", code))
                yield from (f"{module.__name__}:{name}.{member}" for member in members)


if __name__ == "__main__":
    manual = " ".join(page.read_text("utf-8") for page in Path(sys.argv[1]).glob("**/*.md"))
    lines = (f"{json.dumps(path)}: {json.dumps(arguments(path))}" for path in sorted(set(paths(manual)) - HOMONYMS))
    print("{\n" + ",\n".join(lines) + "\n}")
