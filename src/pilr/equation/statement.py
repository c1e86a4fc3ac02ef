"""Equations, conditions and their parameters, as the user states them."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pilr import _checks, _tables
from pilr.equation import dates, syntax
from pilr.equation.matern import Matern
from pilr.equation.perrun import PerRun
from pilr.equation.series import Series, series_of

RESERVED_AXES = ("on", "weight", "params", "mask", "interpolation")


def identifier(name: Any, what: str) -> str:
    """`name` in the spelling that equations use."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"{what} must be a name such as 'x' or 'kappa', got {name!r}")
    return syntax.canonical(name)


def _bounds(bounds: Any, start: float) -> tuple[float, float]:
    if bounds is None:
        return -math.inf, math.inf
    if np.shape(bounds) != (2,):
        raise ValueError(f"bounds must be a pair (low, high), with None for no bound, got {bounds!r}")
    low, high = (
        missing if bound is None else _checks.number(bound, "a bound", allow_inf=True)
        for bound, missing in zip(bounds, (-math.inf, math.inf))
    )
    if not (low <= start <= high and low < high):
        raise ValueError(f"start = {start:g} must lie within bounds = ({low:g}, {high:g}), low end first")
    return low, high


class Unknown:
    """A number to be estimated, within `bounds`. The search begins at `start`.

    Its prior is flat, or with `std` it is normal and centred on the start.
    """

    std: float | None = None

    def __init__(
        self, start: float, bounds: tuple[float | None, float | None] | None = None, std: float | None = None
    ) -> None:
        self.start = _checks.number(start, "start")
        self.bounds = _bounds(bounds, self.start)
        self.std = None if std is None else _checks.number(std, "std")
        if self.std is not None and self.std <= 0:
            raise ValueError(f"std must be positive, got {std!r}; for a value that is known, give the number itself")

    def __repr__(self) -> str:
        return f"Unknown({self.start:g}{'' if self.std is None else f', std={self.std:g}'})"


class UnknownField:
    """A function to be estimated in `basis`, which may span only some of the axes, or be over a field.

    Parameters
    ----------
    basis : Basis
        Any, such as the problem's own Grid.
    start : float
        The mean of the prior, up to a constant that is fitted.
    bounds : pair, optional
        Those of its coefficients, so they need a BSpline, an Indicator or a Grid.
    prior : Matern, optional
        In the units of the function and of its axes. What it leaves open is tuned.
    """

    prior = Matern()

    def __init__(
        self,
        basis: Any,
        start: float = 0.0,
        bounds: tuple[float | None, float | None] | None = None,
        prior: Matern | None = None,
    ) -> None:
        if not hasattr(basis, "domain"):
            raise ValueError(f"UnknownField takes a basis, such as BSpline('x', (0, 1), 12), got {basis!r}")
        self.basis = basis
        self.start = _checks.number(start, "start")
        self.bounds = _bounds(bounds, self.start)
        if not isinstance(prior, Matern | None):
            raise ValueError(f"the prior of an UnknownField must be like Matern(std=1, length=0.2), got {prior!r}")
        self.prior = prior or Matern()
        for axis in self.prior.length if isinstance(self.prior.length, dict) else ():
            _checks.choice(axis, "an axis of the prior's length", basis.domain)

    def __repr__(self) -> str:
        prior = "" if self.prior == Matern() else f", prior={self.prior!r}"
        return f"UnknownField({self.basis!r}, start={self.start:g}{prior})"


def _parameter(name: str, value: Any) -> Any:
    if isinstance(value, PerRun) and value.is_known:
        if any(isinstance(one, Unknown | UnknownField | PerRun) for one in value.values.values()):
            raise ValueError(f"the PerRun of {name!r} lists an unknown; write PerRun(Unknown(...)) to fit every run's")
        return PerRun({label: _parameter(f"{name}[{label!r}]", one) for label, one in value.values.items()})
    if isinstance(value, Unknown | UnknownField | Series | PerRun) or callable(value):
        return value
    if isinstance(value, str) or value is None:
        raise ValueError(
            f"the parameter {name!r} is {value!r}; give a number, an array, a callable or an Unknown, "
            "or write the expression in the equation itself"
        )
    if hasattr(value, "data_vars"):
        raise ValueError(f"the parameter {name!r} is a Dataset; give one of its variables, or pass it as params itself")
    if np.ndim(value) == 0:
        return _checks.number(value.item() if _tables.is_labelled(value) else value, f"the parameter {name!r}")
    if _tables.is_labelled(value):
        return value.copy()
    # NaN may stand where a mask hides it; the values in use are checked when they are read.
    values = _checks.real_array(value, name, allow_nan=True).copy()
    return values if (series := series_of(value, values, name)) is None else series


def _texts(text: Any) -> tuple[str, ...]:
    texts = (text,) if isinstance(text, str) else tuple(text) if isinstance(text, Sequence) else ()
    if not texts or not all(isinstance(item, str) for item in texts):
        raise ValueError(f"an equation is a string such as 'u_t = u_xx', or a list of them, got {text!r}")
    for item in texts:
        syntax.parse(item)
    return texts


class Equation:
    """A differential equation or a system. The residual is the left side minus the right side.

    Parameters
    ----------
    text : str or list of str
        Arithmetic on numbers, axes, parameters and fields; `u_xxt` and `diff(expr, x, 2)` are derivatives.
    params : dict, optional
        Numbers, callables of the coordinates (taken by axis name) or of the fields, arrays of the grid's shape,
        `Unknown` or `UnknownField`. A pandas Series whose index is named after an axis is interpolated linearly,
        and so is a DataArray whose dimensions are.
    fields : list of str, optional
        The unknown functions, in order. A system must list them.
    """

    def __init__(
        self,
        text: str | Sequence[str],
        params: Mapping[str, Any] | None = None,
        fields: str | Sequence[str] | None = None,
    ) -> None:
        self.texts = _texts(text)
        if params is not None and not isinstance(params, Mapping):
            raise ValueError(f"params must be a dict such as {{'c': 1.0}}, got {params!r}")
        self.params = {
            identifier(name, "a parameter's name"): _parameter(name, value) for name, value in (params or {}).items()
        }
        self.fields: tuple[str, ...] | None = None
        if fields is not None:
            listed = [fields] if isinstance(fields, str) else fields
            self.fields = tuple(identifier(name, "a field") for name in listed)
            if not self.fields or len({*self.fields} - {*self.params}) < len(self.fields):
                raise ValueError(f"fields must be distinct names that are not parameters, got {fields!r}")

    def with_params(self, **params: Any) -> "Equation":
        """The same equation with some parameters replaced."""
        for name in params:
            _checks.choice(name, "the parameter", self.params)
        return Equation(self.texts, {**self.params, **params}, self.fields)

    def of_one_run(self) -> "Equation":
        """With each PerRun as its first value, or as its Unknown."""
        firsts = {name: value.first for name, value in self.params.items() if isinstance(value, PerRun)}
        return self.with_params(**firsts) if firsts else self

    def __repr__(self) -> str:
        text = self.texts[0] if len(self.texts) == 1 else list(self.texts)
        return f"Equation({text!r}{f', params={self.params!r}' if self.params else ''})"


def _place(value: Any, name: str) -> Any:
    """A number, or a date, which becomes a number once the axis is known."""
    return dates.date(value, name) if dates.is_date(value) else _checks.number(value, name)


class Condition:
    """Rows that hold on a face or at a point, as in `Condition("u_x = 0", x=1)`. An axis with dates takes a date.

    On a grid, `on` picks nodes instead, or as well: "boundary" (the edge of the region, mask included,
    along the axes that are not stepped), a boolean array of the grid's shape, or a callable of the coordinates.

    One that holds an UnknownField and no field, as `Condition("k = 2", x=0)`, fixes that function's values there.
    """

    def __init__(self, text: str, /, on: Any = None, **where: Any) -> None:
        if not isinstance(text, str):
            raise ValueError(f"a condition is one string such as 'u = 0', got {text!r}")
        (self.text,) = _texts(text)
        if not where and on is None:
            raise ValueError(f"say where {syntax.quoted(text)} holds, as in Condition({text!r}, x=0)")
        self.on = _checks.choice(on, "on", ["boundary"]) if isinstance(on, str) else on
        if isinstance(on, list) or (isinstance(on, np.ndarray) and on.flags.writeable):
            self.on = copy.deepcopy(on)
        self.where = {
            syntax.canonical(axis): _place(value, f"{axis} in Condition({text!r})") for axis, value in where.items()
        }

    def __repr__(self) -> str:
        where = {axis: str(x) if dates.is_date(x) else x for axis, x in self.where.items()}
        places = {**({} if self.on is None else {"on": self.on}), **where}
        return f"Condition({self.text!r}, {', '.join(f'{k}={v!r}' for k, v in places.items())})"
