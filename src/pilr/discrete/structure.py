"""What the pattern of a system's derivatives says: which field each equation sets, and the index in time."""

from collections.abc import Sequence

import numpy as np
import scipy.optimize

from pilr._types import Array
from pilr.equation.form import Form
from pilr.equation.scope import Atom

#: Scores of an equation for a field. Each outweighs any sum of those after it in a system of moderate size.
BY_SADDLE = 1e9
BY_TIME_ORDER = 1e6
BY_DEFINITION = 1e3
ABSENT = -1e9


def time_orders(forms: Sequence[Form], fields: Sequence[str], time: int | None) -> Array:
    """The highest time derivative of each field in each equation, shape (equations, fields); -1 where it is absent."""
    orders = np.full((len(forms), len(fields)), -1)
    for row, form in zip(orders, forms):
        for jet in form.jets:
            row[fields.index(jet.name)] = max(row[fields.index(jet.name)], 0 if time is None else jet.order(time))
    return orders


def paired_fields(forms: Sequence[Form], fields: Sequence[str], time: int | None) -> dict[int, str]:
    """The field of each equation: that which it advances in time, or else defines, or else any that is left."""
    if len(forms) == len(fields) == 1:
        return {0: fields[0]}
    orders = time_orders(forms, fields, time)
    defines = [
        [any(jet.name == field and not any(jet.total_orders) for jet in form.jets) for field in fields]
        for form in forms
    ]
    scores = BY_TIME_ORDER * orders.clip(0) + BY_DEFINITION * (defines & (orders.max(axis=1) < 1)[:, None])
    for saddle in filter(None, (form.saddle for form in forms)):
        sets = {one.text: one.velocity for one in saddle.momenta} | {saddle.constraint: saddle.multiplier}
        scores += BY_SADDLE * np.array([[sets.get(form.text) == field for field in fields] for form in forms])
    equations, chosen = scipy.optimize.linear_sum_assignment(scores + (orders >= 0), maximize=True)
    return {int(k): fields[j] for k, j in zip(equations, chosen)}


def leading_fields(forms: Sequence[Form], fields: Sequence[str]) -> dict[int, str]:
    """In a steady problem, the field of each equation's highest derivative, whose diagonal is strong."""
    paired = paired_fields(forms, fields, None)
    if any(form.saddle for form in forms):
        return paired
    orders = [
        [max((sum(j.total_orders) for j in form.jets if j.name == f), default=-1) for f in fields] for form in forms
    ]
    scores = BY_DEFINITION * np.array(orders) + [[paired.get(k) == f for f in fields] for k in range(len(forms))]
    return {int(k): fields[j] for k, j in zip(*scipy.optimize.linear_sum_assignment(scores, maximize=True))}


def multipliers(forms: Sequence[Form], fields: Sequence[str], time: int) -> list[str]:
    """The fields that have no time derivative, and that no algebraic equation sets, as a pressure."""
    orders = time_orders(forms, fields, time)
    return [
        field
        for index, field in paired_fields(forms, fields, time).items()
        if orders[:, fields.index(field)].max() == 0
        and (orders[index].max() > 0 or orders[index, fields.index(field)] < 0)
    ]


def is_level(jet: Atom, time: int | None) -> bool:
    """Whether it has no derivative in space."""
    return sum(jet.orders) == (0 if time is None else jet.orders[time])


def gauge_fields(forms: Sequence[Form], fields: Sequence[str], time: int | None) -> list[str]:
    """Those that only enter by derivatives in space, as a stream function, so that each level has a free constant."""
    felt = {jet.name for form in forms for jet in form.jets if is_level(jet, time)}
    return [field for field in fields if field not in felt]


def differential_index(forms: Sequence[Form], fields: Sequence[str], time: int) -> int:
    """The structural index of Pryce (2001): 0 for differential equations, 1 with algebraic ones that can be solved for
    their fields, and one more for each time that those must first be differentiated. It is 0 unless they are square."""
    orders = time_orders(forms, fields, time).astype(float)
    orders[orders < 0] = ABSENT
    if len(forms) != len(fields):
        return 0
    chosen = scipy.optimize.linear_sum_assignment(orders, maximize=True)[1]
    if (matched := orders[np.arange(len(forms)), chosen]).min() < 0:
        return 0
    differentiations = np.zeros(len(forms))
    while True:
        highest = (orders + differentiations[:, None]).max(axis=0)
        if np.array_equal(needed := highest[chosen] - matched, differentiations):
            return int(differentiations.max()) + bool(highest.min() == 0)
        differentiations = needed
