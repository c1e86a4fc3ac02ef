"""Which coarse grids can stand in for the stated one. They are judged by their tangents along a few directions."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from pilr._types import Array
from pilr.forward.grids import coarse_axes, coarsened
from pilr.inference.hessian.schur import Hessian
from pilr.inference.optimise.search import Search
from pilr.inference.problem.runs import Discretisation, Trial
from pilr.inference.problem.sampler import Run

#: A grid serves for the Hessian if its tangents are right to these shares, along theta and along z; and for the
#: gradient if to those. The gradient's error moves each by about so many standard errors.
HESSIAN = (0.12, 0.15)
GRADIENT = (0.035, 0.1)
#: The tolerance of a level in such a tangent.
PROBED = 1e-4
#: The position of the stated grid.
TOP = 99


class GridHierarchy:
    """From the coarsest grid up to the `stated` one. Each is made when it is first needed. Joined runs have no
    coarse ones, since the same pins would shift their phase there."""

    def __init__(self, runs: Sequence[Run], stated: Discretisation) -> None:
        self.stated = stated
        self._grids: list[Discretisation] = []
        self._coming = self._made(runs)

    def _made(self, runs: Sequence[Run]) -> Iterator[Discretisation]:
        for axes in () if runs[0].windows else coarse_axes(runs[0].system):
            with contextlib.suppress(ValueError):  # the problem does not fit on these nodes
                yield Discretisation(runs, functools.partial(coarsened, axes=axes))
        yield self.stated

    def for_runs(self, runs: Sequence[Run]) -> "GridHierarchy":
        """The same grids, for runs with other readings or with defects."""
        other = GridHierarchy(runs, self.stated.for_runs(runs))
        other._coming = (other.stated if grid is self.stated else grid.for_runs(runs) for grid in self)
        return other

    def above(self, grid: Discretisation | None) -> Discretisation:
        """The next after one that is not the stated grid, or the first."""
        index = 0 if grid is None else self._grids.index(grid) + 1
        if index == len(self._grids):
            self._grids.append(next(self._coming))
        return self._grids[index]

    def __iter__(self) -> Iterator[Discretisation]:
        grid = None
        while grid is not self.stated:
            yield (grid := self.above(grid))

    def position(self, grid: Discretisation) -> int:
        """How many grids are below it; or for the stated one, more than any hierarchy has."""
        return TOP if grid.model is self.stated.model else [one.model for one in self._grids].index(grid.model)

    def at_position(self, position: int) -> Discretisation:
        return self.stated if position == TOP else next(grid for grid in self if self.position(grid) >= position)

    def is_below(self, grid: Discretisation, other: Discretisation) -> bool:
        return self.position(grid) < self.position(other)


def _probes(tuned: Hessian, weak: Hessian) -> Array:
    """For each run, two draws from the posterior: one of the unknowns with z following them, and one of z alone."""
    rng = np.random.default_rng(0)
    by_theta = weak.theta_factor.root() @ rng.choice([-1, 1], (len(weak.is_held), 1))
    common = tuned.common_factor.spread(rng.choice([-1.0, 1], len(tuned.common)))
    own = tuned.factors.spread(rng.choice([-1.0, 1], (len(tuned.slots), len(tuned.own))))
    return np.concatenate([weak.moves(by_theta), tuned.moves(0 * by_theta, common[:, None], own[..., None])], axis=2)


def serving(
    search: Search, tuned: Hessian, weak: Hessian, exact: Trial, hierarchy: GridHierarchy
) -> tuple[Discretisation, Trial]:
    """The coarsest grid that serves for the Hessians, and the `exact` trial's point on that which serves for the
    gradient. Neither is coarser than the search's own."""
    problem = search.problem
    probes = _probes(tuned, weak)

    def tangents(trial: Trial) -> Array:
        return problem.whitened(trial, trial.tangent(search.prior.modes, probes, PROBED))

    wanted = tangents(exact)
    sizes = np.maximum(np.linalg.norm(wanted, axis=0), 1)
    coarse, grid = None, search.coarse
    while grid is not hierarchy.stated:
        if search.prior.is_carried_by(grid.grid) and (trial := search.solved(grid, exact.theta, exact.z)):
            errors = np.linalg.norm(tangents(trial) - wanted, axis=0) / sizes
            coarse = coarse or (grid if (errors <= HESSIAN).all() else None)
            if coarse and (errors <= GRADIENT).all() and not hierarchy.is_below(grid, search.trial.grid):
                return coarse, trial
        grid = hierarchy.above(grid)
    return coarse or grid, exact
