"""What a fitted model says at the user's points: `predict` and `forecast`."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pilr._types import Array
from pilr.bases.points import Points, as_matrix, count_of
from pilr.discrete.terms import Term
from pilr.discrete.terms.observed import Quantity, field_of, points_for, quantity_of, read_points, term_of
from pilr.discrete.terms.quantities import FieldRows
from pilr.equation import Integral, dates
from pilr.inference.data.measurements import Column
from pilr.inference.uncertainty.forecast import Forecast
from pilr.inference.uncertainty.posterior import Posterior
from pilr.variety import Variety
from pilr.variety.continuation import stepped_axis

#: `predict` tabulates this many points at a time on a local basis, and this many entries on a global one (32 MB).
LOCAL_POINTS = 2**18
GLOBAL_ENTRIES = 2**22
#: For errors it takes up to so many points, with that many entries (200 MB).
SWEPT_POINTS = 5 * LOCAL_POINTS
SWEPT_ENTRIES = 2**24
#: An integral has many points of its own, so no more than this many are taken at a time.
INTEGRALS = 2**10


def _returned(out: Array) -> Any:
    out = out[:, :, 0] if out.shape[2] == 1 else out
    return (out[0], out[1]) if len(out) == 2 else out[0]


class Predictor(NamedTuple):
    variety: Variety
    columns: Sequence[Column]
    posterior: Posterior

    def quantities(self, quantity: Any) -> list[Quantity]:
        named = {column.name: column.quantity for column in self.columns}
        if quantity is None:
            return list(named.values())
        return [
            named[quantity] if isinstance(quantity, str) and quantity in named else quantity_of(quantity, "quantity")
        ]

    def _fields_at(self, points: Points, orders: dict[str, int], with_std: bool) -> Array:
        basis = self.variety.basis
        table = as_matrix(basis.table(points, orders))
        mean = table @ self.posterior.estimate.w.reshape(-1, basis.size).T
        return np.array([mean, self.posterior.std(table)]) if with_std else mean[None]

    def term(self, quantity: Quantity, points: Points, orders: dict[str, int]) -> Term:
        """That of a derivative of the quantity."""
        system = self.variety.system
        if (field := field_of(system, quantity)) is not None:
            table = system.basis.table(points_for(self.variety.basis, points, quantity), orders)
            return FieldRows(as_matrix(table), field, system.fields)
        for axis, order in orders.items():
            if isinstance(quantity, Integral):
                raise ValueError("an Integral takes no derivative; write that inside it, as in Integral('u_t', 'x')")
            quantity = f"diff({quantity}, {axis}, {order})"
        return term_of(system, quantity, points_for(self.variety.basis, points, quantity))

    def batch(self, quantities: list[Quantity], swept: Points | None = None) -> int:
        """The points that are taken at a time. Errors may take a sweep of the whole grid for each batch, so points that
        are to be `swept` take as many as their tables allow."""
        basis = self.variety.basis
        step = LOCAL_POINTS if basis.is_local else GLOBAL_ENTRIES // basis.size + 1
        if basis.is_local and swept and count_of(swept) > step:
            some = np.random.default_rng(0).integers(count_of(swept), size=INTEGRALS)
            table = as_matrix(basis.table({axis: np.nan_to_num(x[some]) for axis, x in swept.items()}, {}))
            step = max(step, min(SWEPT_ENTRIES * len(some) // table.nnz, SWEPT_POINTS))
        return min(step, INTEGRALS) if any(isinstance(quantity, Integral) for quantity in quantities) else step

    def at(self, quantities: list[Quantity], points: Points, orders: dict[str, int], with_std: bool) -> Array:
        """The mean and perhaps the standard deviation, shape (1 or 2, points, quantities)."""
        fields = [field_of(self.variety.system, quantity) for quantity in quantities]
        out = np.empty((1 + with_std, count_of(points), len(quantities)))
        for a in range(0, count_of(points), step := self.batch(quantities, points if with_std else None)):
            some = {axis: x[a : a + step] for axis, x in points.items()}
            if None not in fields:
                out[:, a : a + step] = self._fields_at(some, orders, with_std)[:, :, np.array(fields)]
                continue
            for k, quantity in enumerate(quantities):
                out[:, a : a + step, k] = self.posterior.predicted(self.term(quantity, some, orders), with_std)
        return out

    def predict(self, X: Any, with_std: bool, derivative: Any, quantity: Any) -> Any:
        quantities = self.quantities(quantity)
        points = read_points(self.variety.basis, X, quantities)
        return _returned(self.at(quantities, points, self.variety.basis.orders(derivative), with_std))

    def _read_until(self, X: Any, quantities: list[Quantity], axis: str, horizon: float) -> Points:
        """As the basis reads X, if its domain ended there."""
        basis = copy.copy(self.variety.basis)
        basis.domain = basis.domain | {axis: (basis.domain[axis][0], horizon)}
        return read_points(basis, X, quantities)

    def read(self, X: Any, quantity: Any, is_endless: bool = False) -> Points:
        """The points of a prediction, or of a forecast, as numbers."""
        quantities = self.quantities(quantity)
        if not is_endless:
            return read_points(self.variety.basis, X, quantities)
        return self._read_until(X, quantities, self.variety.basis.axes[stepped_axis(self.variety.system)], math.inf)

    def forecast(self, X: Any, with_std: bool, quantity: Any) -> Any:
        """Points within the domain are predicted."""
        basis = self.variety.basis
        axis = basis.axes[stepped_axis(self.variety.system)]
        end = basis.domain[axis][1]
        quantities = self.quantities(quantity)
        if whole := [one for one in quantities if axis in getattr(one, "spanned", ())]:
            raise ValueError(f"{whole[0]!r} spans all of {axis}, so it has no forecast; give a window, or a quantity")
        horizon = float(self._read_until(X, quantities, axis, math.inf)[axis].max(initial=end))
        points = self._read_until(X, quantities, axis, horizon)  # an endless domain would not notice an early point
        filled = [points_for(self.variety.basis, points, one) for one in quantities]
        is_ahead = points[axis] > end
        out = np.empty((1 + with_std, len(is_ahead), len(quantities)))
        out[:, ~is_ahead] = self.at(quantities, {name: x[~is_ahead] for name, x in points.items()}, {}, with_std)
        if is_ahead.any():
            try:
                forecast = Forecast(self.posterior, quantities, horizon)
                ahead: list[Points] = [{name: x[is_ahead] for name, x in at.items()} for at in filled]
                for k, (one, at) in enumerate(zip(quantities, ahead)):
                    out[:, is_ahead, k] = forecast.predicted(one, at, with_std)
                forecast.check(quantities, ahead)
            except ValueError as error:
                first, last = (dates.shown(x, basis.origin_of(axis)) for x in (end, horizon))
                raise ValueError(f"there is no forecast from {axis} = {first} to {last}: {error}") from error
        return _returned(out)
