"""Headers of formats 1 and 2, rewritten in today's. They list the arguments of constructors by position."""

from typing import Any

from pilr.bases import Basis, Grid
from pilr.report import UNRECORDED
from pilr.storage.codec import TYPE

#: The rules of discretisation that each format was written under.
RULES = {1: [], 2: ["boundary_follows_equation"]}
#: Those versions got the rows of a stepped axis wrong if it was periodic, or had at least this accuracy.
FAULTY_ACCURACY = 4

_ARGUMENTS = {
    "Axis": "start stop steps nodes periodic scheme accuracy",
    "Grid": "axes interpolation mask",
    "Fourier": "axis bounds modes period constant",
    "Exponential": "axis bounds rates",
    "Chebyshev": "axis bounds size",
    "BSpline": "axis bounds size degree",
    "Indicator": "axis bounds size",
    "RandomFeatures": "domain slopes centres",
    "Functions": "domain functions",
    "Product": "left right",
    "Sum": "left right",
    "Collocation": "points",
    "Weak": "basis",
    "Equation": "text params fields",
    "Condition": "text on where",
    "Unknown": "start bounds",
    "UnknownField": "basis start bounds",
    "Expansion": "basis coefficients",
    "csr_array": "data indices indptr shape",
}


def _named(names: str, values: Any) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def _value(old: Any) -> Any:
    if isinstance(old, list):
        return [_value(item) for item in old]
    if not isinstance(old, dict):
        return old
    ((kind, content),) = old.items()
    if kind in ("array", "callable"):
        return {TYPE: kind, "name": content}
    if kind == "dict":
        return {key: _value(item) for key, item in content.items()}
    return {TYPE: kind} | _named(_ARGUMENTS[kind], _value(content))


def migrated(model: Any, version: int) -> dict[str, Any]:
    """The header's "model" in the present format."""
    old = _value(model)
    offset, scales, trust = old["frame"]
    solver, converged, steps = old["report"]
    estimate = "coefficients unknowns unknowns_penalty"
    return {
        "problem": _named("equation basis trials conditions", old["variety"])
        | {"rows": old["rows"], "rules": RULES[version], "fingerprint": old["fingerprint"]},
        "options": old["options"],
        "measurements": [
            _named("matrix values count mean spread share", observed) | {"field": field, "weights": None}
            for field, observed in enumerate(old["observations"])
        ],
        "units": {"offset": offset, "field_scales": scales, "reading_scales": scales, "trust": trust},
        "fit": _named("xi_with_radius nu smoothness term_weights", old["choice"])
        | {
            "xi": old["xi"],
            "marginal": False,
            "modes": None,
            "estimate": _named(estimate, old["point"]),
            "linearised_at": old["anchor"] and _named(estimate, old["anchor"]),
            "solver_asked": old["route"],
            "solver": solver,
            "converged": converged,
        },
        "cv_results": old["cv_results"],
        "report": {"route": solver, "outcome": UNRECORDED, "steps": steps}
        | {name: [] for name in ("passed_over", "starts", "stages", "notes", "warnings")},
    }


def may_have_faulty_stencils(basis: Basis) -> bool:
    """Whether formats 1 and 2 could have been fitted, on this basis, under rows that reached past the end of a line."""
    axes = basis.axis.values() if isinstance(basis, Grid) and basis.mask is None else ()
    return any(a.is_stepped and a.spacing and (a.periodic or a.accuracy >= FAULTY_ACCURACY) for a in axes)
