"""Stand-ins for the classes that pickles of pilr 0.1.0 name. Each turns into today's object as it is read.

`pilr._moved` puts them at their former paths. They keep the stored rows, so the operator stays what it was.
"""

from typing import Any, NamedTuple

from pilr.discrete import system
from pilr.discrete.grid import rows as gridrows
from pilr.discrete.grid.layout import layout_of
from pilr.discrete.rules import Rules
from pilr.discrete.terms import term as terms
from pilr.discrete.terms.quantities import FieldRows
from pilr.inference.data.measurements import Measurement, Summary
from pilr.inference.data.noise import Gaussian
from pilr.inference.data.units import Units
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.objective import Objective
from pilr.storage.migrations import RULES

State = dict[str, Any]
_RULES = Rules.only(*RULES[2])


def _become(stand_in: Any, kind: type, state: State) -> None:
    stand_in.__class__ = kind
    stand_in.__dict__.update(state)


class Attributes:
    """An object whose attributes are only read by another stand-in."""


class Observed(NamedTuple):
    design: Any
    values: Any
    n: int
    mean: float
    spread: float
    share: float


class GridRows:
    def __setstate__(self, state: State) -> None:
        added = {"rules": _RULES, "singular": (), "has_cells": False, "upwind": {}, "_fluxes": {}}
        _become(self, gridrows.GridRows, state | added)


class Block(terms.FormTerm):
    def __setstate__(self, state: State) -> None:
        form = state["form"]
        added = {"is_linear": form.is_linear, "has_unknowns": bool(form.unknown), "_tables": {}}
        # The stencils are made again, since stored ones may reach outside the grid.
        kept = {name: value for name, value in state.items() if name not in ("rows", "bound")}
        _become(self, terms.FormTerm, kept | added)


class System:
    def __setstate__(self, state: State) -> None:
        kept = {name: value for name, value in state.items() if name != "blocks"}
        layout = layout_of(state["basis"], (), _RULES, lambda axis: 0)
        _become(self, system.System, kept | {"terms": state["blocks"], "layout": layout, "has_trimmed_corners": False})


class Posterior(FullPosterior):
    def __setstate__(self, state: State) -> None:
        frame = state["frame"]
        fields = frame.observations.fields
        measurements = [
            Measurement(FieldRows(design, k, len(fields)), values, Gaussian(None), Summary(*summary), k)
            for k, (design, values, *summary) in enumerate(fields)
        ]
        units = Units(frame.offset, frame.scales, frame.scales, frame.trust)
        objective = Objective(state["system"], measurements, units, state["route"])
        rebuilt = FullPosterior(objective, state["choice"], state["point"], state["anchor"])
        _become(self, FullPosterior, vars(rebuilt))
