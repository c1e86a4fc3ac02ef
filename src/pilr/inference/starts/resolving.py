"""The start for readings that a few modes or a long horizon lose: fine patterns, fast waves and chaos.

It fits the earliest readings in full, with the prior tuned and as many modes as they resolve, and then twice as many
readings in turn. Where small changes begin to grow, it goes on in windows.
"""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np

from pilr._types import Array
from pilr.forward.model import is_classical
from pilr.forward.windows import lead_of
from pilr.inference.chaos.joining import in_windows
from pilr.inference.hierarchy import GridHierarchy
from pilr.inference.objective import FIRST_NOISE
from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.optimise.mode import Mode, Rules, converge, is_saturated
from pilr.inference.optimise.parameters import Parameters
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.prior import Prior
from pilr.inference.problem.pooled import Pooled
from pilr.inference.problem.runs import Discretisation, Problem
from pilr.inference.residuals import correlation
from pilr.inference.starts.horizons import SENSITIVE, UNEXPLAINED, fit_horizon, with_scales

#: It works on the finest grid with up to this many values.
VALUES = 600_000
#: The first horizon has this share of each run's readings, but no fewer than so many, and that many for each mode.
#: That of an ODE has as many for each unknown and initial value. While it is lost it is doubled, in so many tries
#: and until it has that share.
FIRST_SHARE = 1 / 64
FIRST_READINGS = 128
READINGS_EACH = 3
TRIES = 3
LAST_FIRST = 1 / 4
#: It holds a fine pattern if it has from so many readings on, of which up to that many are examined, and a few modes
#: leave neighbouring residuals that correlate by this much.
DENSE = (1000, 4096)
PATTERNED = 0.5
#: A search with this share of the modes that it may have has no room for more.
FULL = 0.9
#: A horizon takes up to so many iterations, to this tolerance.
LIMITS = (10, 4.0)
#: Windows take over once a change of the free values moves the readings this many times as much, or would move those
#: of the next horizon that many times.
GROWING, GROWN = 5.0, 20.0
#: The equation is at fault if a horizon leaves this many times the noise of the first, and over that share of the
#: readings' size. The search then ends, unless the equation is chaotic or every start has failed.
SLIPPED = (2.0, 0.15)
#: Windows leave out the last modes of a function, as far as those have under this many degrees of freedom together.
UNRESOLVED = 0.05
#: They begin on a coarser grid if that changes the readings so far by under this share of their noise.
ALIKE = 0.1


def grid_for(hierarchy: GridHierarchy) -> Discretisation:
    found = hierarchy.stated if hierarchy.stated.model.system.width <= VALUES else None
    for grid in () if found else hierarchy:
        if found and grid.model.system.width > VALUES:
            break
        found = grid
    assert found is not None
    return found


def leaves_a_pattern(search: Search) -> bool:
    """Whether it does so among the earliest readings of its first run."""
    run, model = search.problem.runs[0], search.trial.grid.model
    for one, first in zip(run.measurements, search.problem.cuts[0]):
        if one.witness and len(one.values) > DENSE[0]:
            times = one.witness[0][model.grid.axes[model.time or 0]]
            if len(early := np.flatnonzero(times <= np.quantile(times, FIRST_SHARE))[: DENSE[1]]) > DENSE[0]:
                residuals = search.trial.predicted[first + early] - one.values[early]
                found = correlation(model.grid, {axis: x[early] for axis, x in one.witness[0].items()}, residuals)
                if found and found.size > PATTERNED:
                    return True
    return False


class Resolver:
    """For the `whole` problem of these `pooled` readings."""

    def __init__(
        self, pooled: Pooled, whole: Problem, hierarchy: GridHierarchy, rules: Rules, tick: Callable[[], object]
    ) -> None:
        self.pooled = pooled
        self.whole = whole
        self.hierarchy = hierarchy
        self.grid = grid_for(hierarchy)
        self.grid.offsets = 0.0
        self.rules = rules._replace(follow=None)
        self.tick = tick

    def _earliest(self, share: float) -> tuple[Problem, Discretisation, int]:
        """The problem of this share of each run's readings, on the grid, and its horizon."""
        whole, grid = self.whole, self.grid
        if share >= 1:
            return whole, grid, 0
        levels = [grid.last_levels[rows] for rows in grid.rows]
        lasts = [np.quantile(own, share, method="higher") for own in levels]
        runs = self.pooled.within(np.concatenate([own <= last for own, last in zip(levels, lasts)]))
        problem = Problem(runs, whole.means, whole.sizes, whole.scales, whole.variances)
        return problem, grid.for_runs(runs), (max(int(max(lasts)) + 1, lead_of(grid.model))) % grid.model.levels

    def _search(
        self,
        share: float,
        parameters: Parameters,
        prior: Prior,
        point: tuple[Array, Array],
        kind: type[Search] = Search,
    ) -> Search | None:
        problem, grid, horizon = self._earliest(share)
        trial = problem.solved(grid, prior.modes, *point, horizon)
        return trial and kind(problem, parameters, prior, trial, self.tick)

    def _converged(self, search: Search, parameters: Parameters) -> Mode:
        """Under these parameters for a while."""
        own, search.parameters = search.parameters, parameters
        mode = converge(search, self.rules, *LIMITS)
        search.parameters = own
        return mode

    def _pruned(self, search: Search, mode: Mode) -> Array:
        """Drops the modes that the readings leave as they were. Returns the resolution of the rest."""
        resolution = mode.evidence.resolution
        is_kept = search.prior.leading(resolution, UNRESOLVED * len(search.trial.z))
        point = search.trial.theta, search.trial.z[:, is_kept]
        if not is_kept.all() and (
            trial := search.problem.solved(
                search.trial.grid, (prior := search.prior.keeping(is_kept)).modes, *point, search.trial.horizon
            )
        ):
            search.prior, search.trial = prior, trial
            return resolution[is_kept]
        return resolution

    def _is_cut(self, search: Search, mode: Mode) -> bool:
        """Whether it should go on with all the modes."""
        is_full = mode.is_cut and search.prior.size >= FULL * self.rules.most_modes and not search.is_iterative
        return is_full and is_saturated(search, mode) and IterativeSearch.serves(search, self.whole.n)

    def _iterative(self, search: Search, share: float) -> Search:
        """On the stated grid, if it can be solved there."""
        before, self.grid = self.grid, self.hierarchy.stated
        if other := self._search(share, search.parameters, search.prior, search.trial[:2]):
            other.problem.variances = search.problem.variances
        self.grid = self.grid if other else before
        return IterativeSearch.after(other or search)

    def _rich(self, prior: Prior, readings: int) -> Prior:
        """With as many modes as so many readings of a run may resolve, all about as likely."""
        grids = [self.rules.stated, self.grid.grid]
        spectra = {k: one for k, one in enumerate(prior.spectra) if len(one.modes.entries) > 1 and not one.sharers}
        added = {k: one.next_modes(int(readings / READINGS_EACH / len(spectra)), grids) for k, one in spectra.items()}
        added = {k: one for k, one in added.items() if len(one)}
        return prior.reaching(added, self.rules.most_modes) if added else prior

    def first(self, parameters: Parameters, prior: Prior, point: tuple[Array, Array]) -> tuple[Search, Mode] | None:
        """The fit of the first horizon. The unknowns wait until the free values have been fitted, since they would
        sooner damp what the modes still miss."""
        whole, (theta, z), found = self.whole, point, None
        self.origin = theta
        each, is_ode = whole.n / len(whole.runs), is_classical(self.grid.model)
        least = READINGS_EACH * (whole.slots.shape[1] + prior.size) if is_ode else FIRST_READINGS
        for share in max(least / each, 0 if is_ode else FIRST_SHARE) * 2.0 ** np.arange(TRIES):
            self.share, rich = share, self._rich(prior, self._earliest(share)[0].n // len(z))
            if search := self._search(
                share, parameters, rich, (theta, np.pad(z, ((0, 0), (0, rich.size - prior.size))))
            ):
                search.problem.variances = np.full(len(whole.counts), FIRST_NOISE**2)
                fixed = parameters._replace(bounds=np.array([theta, theta]))
                if not is_ode and self._is_cut(search, self._converged(search, fixed)):
                    search = self._iterative(search, share)
                    search.parameters = with_scales(search, parameters)
                else:
                    search.parameters = fit_horizon(search, parameters)
                found = search, self._converged(search, search.parameters.held_near(self.origin))
            if not search or search.problem.noise < UNEXPLAINED or share >= LAST_FIRST:
                break
        return found

    def _next(self, share: float, last: Search, mode: Mode) -> tuple[Search, Mode] | None:
        if (search := self._search(share, last.parameters, last.prior, last.trial[:2], type(last))) is None:
            return None
        search.problem.variances = last.problem.variances
        if search.is_iterative and share >= 1:  # the fit itself takes the last steps
            return search, mode
        try:
            if search.grams() and search.growth > GROWN:
                return None
            return search, self._converged(search, search.parameters.held_near(self.origin))
        except Chaotic:
            return None

    def _is_chaotic(self, early: Search) -> bool:
        """Whether small changes of its solution grow much on the way to the last reading."""
        if (search := self._search(1, early.parameters, early.prior, early.trial[:2], type(early))) is None:
            return False
        with contextlib.suppress(Chaotic):
            search.grams()
        return search.growth > SENSITIVE

    def rest(self, search: Search, mode: Mode, is_last_hope: bool) -> Search | None:
        """From there to all the readings. Raises Chaotic if windows are called for, and cannot serve."""
        model, share, first = self.grid.model, self.share, search.problem.noise
        while share < 1 and search.growth < GROWING:
            share *= 2
            found = self._next(share, search, mode)
            if found is None:
                break
            if found[0].problem.noise > max(SLIPPED[0] * first, SLIPPED[1]):
                if is_last_hope or self._is_chaotic(search):
                    break
                return None
            search, mode = found
            if self._is_cut(search, mode):
                search = self._iterative(search, share)
                mode = self._converged(search, search.parameters.held_near(self.origin))
        if search.trial.grid is self.grid:
            return search
        is_initial = all(model.time not in one.axes or one.is_gauge or one.is_number for one in model.free.functions)
        if not (is_initial and search.prior.size) or search.is_iterative or model.system.unknowns.functions:
            raise Chaotic
        resolution = self._pruned(search, mode)
        search = self._coarsest(search)
        grids = list(dict.fromkeys([self.grid, self.hierarchy.stated]))
        return in_windows(search, resolution, self.whole, grids, self.rules)

    def _coarsest(self, search: Search) -> Search:
        """Moves to the coarsest grid that predicts the search's readings alike."""
        problem, trial = search.problem, search.trial
        for grid in itertools.takewhile(lambda one: one is not self.grid, self.hierarchy):
            if not search.prior.is_carried_by(grid.grid):
                continue
            own = grid.for_runs(problem.runs)
            horizon = max(lead_of(own.model), int(own.last_levels.max()) + 1)
            if other := problem.solved(own, search.prior.modes, *trial[:2], horizon):
                changes = problem.residuals(other) - problem.residuals(trial)
                if problem.squares(changes) @ (1 / problem.variances) < ALIKE**2 * problem.n:
                    self.grid = grid
                    return Search(problem, search.parameters, search.prior, other, self.tick)
        return search
