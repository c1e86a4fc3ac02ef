"""The modules of pilr 0.1.0 that have moved, kept importable because pickles name their classes."""

import importlib
import sys
from types import ModuleType
from typing import Any

#: For each former module, where each of its stored classes is now.
MOVED = {
    "linalg.decision": {"Rank": "linalg.ranks.Rank"},
    "regression.linear": {"Choice": "inference.objective.Hyperparameters"},
    "regression.newton": {"Point": "inference.objective.Estimate"},
    "regression.observations": {
        "Data": "inference.measurements.Readings",
        "Frame": "storage.pickles.Attributes",
        "Observations": "storage.pickles.Attributes",
        "Observed": "storage.pickles.Observed",
    },
    "regression.posterior": {"Band": "inference.posterior.Band", "Posterior": "storage.pickles.Posterior"},
    "variety.block": {"Block": "storage.pickles.Block"},
    "variety.gridrows": {"GridRows": "storage.pickles.GridRows"},
    "variety.known": {"Expansion": "discrete.known.Expansion"},
    "variety.placement": {"Scattered": "discrete.placement.Scattered"},
    "variety.rows": {"DenseRows": "discrete.rows.DenseRows", "SparseRows": "discrete.rows.SparseRows"},
    "variety.system": {"System": "storage.pickles.System", "Unknowns": "discrete.unknowns.Unknowns"},
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (path := MOVED[self.__name__.removeprefix("pilr.")].get(name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = path.rpartition(".")
        return getattr(importlib.import_module(f"pilr.{module}"), attribute)


def install() -> None:
    """Nothing is imported until a class is asked for."""
    sys.modules.update({f"pilr.{name}": _Moved(f"pilr.{name}") for name in MOVED})
