"""Quantities beyond the end of the stepped axis, with the uncertainty of the state and of the unknowns."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pilr import report
from pilr._types import Array
from pilr.bases import Grid
from pilr.bases.points import Points, count_of
from pilr.discrete.grid.regridding import axis_like
from pilr.discrete.system import System
from pilr.discrete.terms.observed import Quantity, term_of
from pilr.equation import Integral, dates
from pilr.errors import AccuracyWarning
from pilr.forward.stepping import Singular
from pilr.inference.uncertainty.posterior import PRECISE, VALUE_SHIFT, Posterior
from pilr.linalg.contract import Unsuitable
from pilr.linalg.matrices import csr, dense
from pilr.variety.continuation import Continuation

#: Errors are found for as many points at a time as give about this many slopes in the state at the end (32 MB).
SLOPES = 2**22
#: The scheme's error is compared with the standard deviation at this many points, from where it is largest on.
EXAMINED = 16


def _parameters(system: System, quantities: Sequence[Quantity]) -> set[str]:
    texts = (one.text if isinstance(one, Integral) else one for one in quantities)
    return {atom.name for text in texts for atom in system.form_at_points(text).known}


class Forecast:
    """A fit continued to the horizon. It is read on a grid that also holds as much of the past as a window needs."""

    def __init__(self, posterior: Posterior, quantities: Sequence[Quantity], horizon: float) -> None:
        self.posterior = posterior
        stated = posterior.objective.system
        w, theta, _ = posterior.estimate
        ahead = self.ahead = Continuation(stated, w, theta, horizon, _parameters(stated, quantities))
        windows = [one.window or 0 for one in quantities if isinstance(one, Integral) and one.over[0] == ahead.name]
        grid = self._joined(max(windows, default=0))
        self.system = System(ahead.statement._replace(basis=grid), stated.layout, stated.fields, [], False)
        level = grid.index_along(ahead.time)
        is_past = level < grid.shape[ahead.time] - ahead.grid.shape[ahead.time]
        #: The values on the grid are from_past @ (the fit's w) + from_ahead @ (its continuation).
        self.from_past = ahead.past(grid, is_past) if is_past.any() else sp.csr_array((self.system.width, len(w)))
        self.from_ahead = sp.eye_array(self.system.width, format="csr")[:, np.tile(~is_past, stated.fields)]
        self.w = self.from_past @ w + self.from_ahead @ ahead.w

    def _joined(self, window: float) -> Grid:
        ahead = self.ahead
        clock = ahead.grid.axis[ahead.name]
        first = max(ahead.end - window, ahead.stated.basis.domain[ahead.name][0])
        if not window or first >= clock.start:
            return ahead.grid
        earlier = np.linspace(first, clock.start, math.ceil((clock.start - first) / clock.spacing) + 1)
        return ahead.grid_along(axis_like(clock, np.append(earlier[:-1], clock.ends)))

    def predicted(self, quantity: Quantity, points: Points, with_std: bool) -> Array:
        """The values, and below them, if it is wanted, their standard deviation."""
        specs = self.system.unknowns
        term = term_of(self.system, quantity, points).at(specs, self.ahead.theta)
        if not with_std:
            return term.value(self.w)[None]
        rows, slopes = csr(term.jacobian(self.w)), term.sensitivity(specs, self.w)
        basis = self.ahead.stated.basis
        batch = SLOPES * self.ahead.grid.shape[self.ahead.time] // len(self.ahead.w) + 1
        parts = []
        for a in range(0, count_of(points), batch):
            some = rows[a : a + batch]
            try:
                by_state, by_unknowns = self.ahead.adjoint(csr(some @ self.from_ahead))
            except Unsuitable as error:
                raise ValueError(f"its uncertainty cannot be carried along, since {error.reason}") from error
            by_state = by_state + some @ self.from_past
            by_state = by_state if basis.is_local else dense(by_state)
            parts.append(self.posterior.spread(by_state, slopes[a : a + batch] + by_unknowns))
        return np.array([term.value(self.w), np.concatenate(parts)])

    def check(self, quantities: Sequence[Quantity], points: Sequence[Points]) -> None:
        """Warns if the scheme's own error, which grows with the horizon, is not small beside the standard deviation.
        Readings that show no noise have no error bars to mislead."""
        posterior = self.posterior
        if math.sqrt(posterior.misfit) <= PRECISE * posterior.objective.size:
            return
        try:
            error = self.ahead.scheme_error()
        except (Unsuitable, Singular, MemoryError):
            return
        if error is None:
            return
        error = self.from_ahead @ error
        sizes = self.system.field_sizes(self.w)
        worst = (0.0, 0.0)
        for quantity, at in zip(quantities, points):
            term = term_of(self.system, quantity, at).at(self.system.unknowns, self.ahead.theta)
            rows = csr(term.jacobian(self.w))
            shifts = np.abs(rows @ error)
            order = np.argsort(-shifts)[: np.count_nonzero(shifts > PRECISE * (abs(rows) @ sizes).max())]
            if len(chosen := order[:: len(order) // EXAMINED + 1]):
                with np.errstate(all="ignore"):
                    ratios = shifts[chosen] / self.predicted(quantity, {a: x[chosen] for a, x in at.items()}, True)[1]
                worst = max(worst, *zip(np.nan_to_num(ratios), at[self.ahead.name][chosen]))
        if worst[0] > VALUE_SHIFT:
            name = self.ahead.name
            where = dates.shown(worst[1], posterior.objective.system.basis.origin_of(name))
            report.warn(
                f"the grid is too coarse for this forecast: the scheme's own error moves it by about {worst[0]:.1f} "
                f"standard errors at {name} = {where}, which the error bars leave out. Fit with shorter steps, or at "
                "a higher accuracy",
                AccuracyWarning,
            )
