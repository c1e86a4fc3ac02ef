"""The modules of released versions that have moved, kept importable because pickles name their classes."""

import importlib
import sys
from types import ModuleType
from typing import Any

#: For each former module, where each of its stored classes is now.
MOVED = {
    **{
        f"discrete.{old}": {name: f"discrete.{new}.{name}" for name in names}
        for old, new, names in (
            ("gridrows", "grid.rows", ["GridRows"]),
            ("jumps", "inputs.jumps", ["Jumps"]),
            ("known", "inputs.expansion", ["Expansion"]),
            ("laws", "inputs.laws", ["Called", "Spanned", "LawInputs"]),
            ("layout", "grid.layout", ["Layout"]),
            ("logged", "inputs.logged", ["Logged"]),
            ("quantities", "terms.quantities", ["FieldRows", "PointValues", "Sums"]),
            ("unknowns", "inputs.unknowns", ["Unknowns"]),
        )
    },
    "inference.measurements": {
        name: f"inference.data.measurements.{name}" for name in ("Column", "Measurement", "Summary")
    },
    "inference.noise": {
        name: f"inference.data.noise.{name}" for name in ("Gaussian", "Lognormal", "Poisson", "Robust", "Correlated")
    },
    "inference.posterior": {
        "Band": "inference.uncertainty.posterior.Band",
        "Posterior": "inference.fullspace.posterior.FullPosterior",
    },
    "inference.units": {"Units": "inference.data.units.Units"},
    "linalg.decision": {"Rank": "linalg.ranks.Rank"},
    "regression.linear": {"Choice": "inference.objective.Hyperparameters"},
    "regression.newton": {"Point": "inference.objective.Estimate"},
    "regression.observations": {
        "Data": "inference.data.measurements.Readings",
        "Frame": "storage.stand_ins.Attributes",
        "Observations": "storage.stand_ins.Attributes",
        "Observed": "storage.stand_ins.Observed",
    },
    "regression.posterior": {
        "Band": "inference.uncertainty.posterior.Band",
        "Posterior": "storage.stand_ins.Posterior",
    },
    "variety.block": {"Block": "storage.stand_ins.Block"},
    "variety.gridrows": {"GridRows": "storage.stand_ins.GridRows"},
    "variety.known": {"Expansion": "discrete.inputs.expansion.Expansion"},
    "variety.placement": {"Scattered": "discrete.placement.Scattered"},
    "variety.rows": {"DenseRows": "discrete.rows.DenseRows", "SparseRows": "discrete.rows.SparseRows"},
    "variety.system": {"System": "storage.stand_ins.System", "Unknowns": "discrete.inputs.unknowns.Unknowns"},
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
