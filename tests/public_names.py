"""The public interface as data. Run under a released pilr, this prints tests/backend/stored/interface.json."""

import importlib
import inspect
import json

import pilr

PACKAGES = ("", ".linalg", ".bases", ".equation", ".variety", ".regression", ".storage", ".paper")
MODULES = (".gallery", ".bounds", ".plot", ".trials", ".kernel", ".errors", ".cli", ".bases.base")


def arguments(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def interface():
    """The arguments of each public function, class and method, by dotted path. Other attributes have None."""
    found = {}
    for path in (*PACKAGES, *MODULES):
        module = importlib.import_module(f"pilr{path}")
        own = (name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        for name in getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = arguments(value) if callable(value) else None
            if inspect.isclass(value) and (not path or name not in pilr.__all__):
                ours = (base for base in value.__mro__ if base.__module__.startswith("pilr"))
                for member in {member for base in ours for member in vars(base)}:
                    if member == "__call__" or not member.startswith(("_", "set_")):
                        method = getattr(value, member)
                        found[f"{module.__name__}:{name}.{member}"] = arguments(method) if callable(method) else None
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items()) + "\n}")
