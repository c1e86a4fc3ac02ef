"""A statement in its basis's coordinates, so that nothing that reads a System meets a date or a Series."""

import re
from datetime import datetime

from pilr.bases import Basis
from pilr.discrete.inputs.logged import Logged, on_axes, require_cover
from pilr.discrete.rules import Rules
from pilr.discrete.system import Statement
from pilr.equation import Condition, dates
from pilr.equation.series import Series


def _placed(condition: Condition, basis: Basis) -> Condition:
    if not any(isinstance(x, datetime) for x in condition.where.values()):
        return condition
    where = {
        # An axis that the basis lacks is reported with the condition's other faults.
        axis: float(dates.coordinates(x, repr(condition), axis, basis.origin_of(axis))) if axis in basis.domain else x
        for axis, x in condition.where.items()
    }
    return Condition(condition.text, condition.on, **where)


def in_coordinates(statement: Statement, rules: Rules) -> Statement:
    """Dates become seconds, and each Series a callable or an array.

    The result may be restated on other nodes, with dates or without. Its logged inputs must cover those too.
    """
    equation, basis = statement.equation, statement.basis
    texts = " ".join([*equation.texts, *(condition.text for condition in statement.conditions)])
    series = {}
    for name, value in equation.params.items():
        if isinstance(value, Series):
            series[name] = on_axes(name, value, basis, bool(re.search(rf"\b{name}(_\w+)?\b", texts)), rules)
        elif isinstance(value, Logged) and value.axis in basis.domain:
            require_cover(name, value.knots, basis, value.axis)
    return statement._replace(
        equation=equation.with_params(**series) if series else equation,
        conditions=tuple(_placed(condition, basis) for condition in statement.conditions),
    )
