"""The starts that a fit may try, and the search that each of them begins."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.discrete.structure import is_level
from pilr.equation import Matern
from pilr.forward.model import is_classical
from pilr.forward.stepping import Singular
from pilr.forward.windows import Windows
from pilr.inference.fit import Fit, finished
from pilr.inference.functions import Balance, signs_of, unknown_spectra
from pilr.inference.hierarchy import GridHierarchy
from pilr.inference.optimise.iterative import MANY_READINGS
from pilr.inference.optimise.mode import Rules
from pilr.inference.optimise.parameters import Parameters
from pilr.inference.optimise.search import Chaotic, Search
from pilr.inference.prior import Prior
from pilr.inference.problem.pooled import Pooled
from pilr.inference.problem.runs import Discretisation, Problem, Trial
from pilr.inference.problem.sampler import State, units_of
from pilr.inference.starts.horizons import HORIZONS, UNEXPLAINED, grown, with_scales
from pilr.inference.starts.initial_values import early_values
from pilr.inference.starts.resolving import Resolver, leaves_a_pattern

#: A search begins with this many modes of a function of one, two or more axes.
FIRST_MODES = (9, 29, 57)
#: It fits this many readings of each column.
SAMPLE = 1000
#: Where a start blows up, grids with up to this many times the nodes are tried.
FINER = 10
#: Starts are compared with up to this many modes, and beyond the first few with one for that many readings.
COMPARED_MODES = 500
READINGS_TO_A_MODE = 2
#: A search that loses the readings is replaced if a full fit of the earliest leaves under this share as much. So is one
#: in which small changes grow by that factor, since its Hessian would lose its digits.
IMPROVED = 0.8
ILL_CONDITIONED = 1e3
#: The earliest readings hold a fine pattern if they have over this many degrees of freedom.
FINE = 100
#: The Jacobians of a start have no more entries than this (160 MB), where an iterative search can take over.
ENTRIES = 2e7
#: The first horizon of an ODE has this share of the readings, and so many for each unknown and initial value.
FIRST_HORIZON = 1 / 16
READINGS_EACH = 2
#: It gets this many random starts, which differ from the user's by up to those decades in turn. One that takes all the
#: readings at once is the best of so many draws.
RANDOM_STARTS = 24
DECADES = (1.0, 1.0, 0.3, 1.0, 2.0)
SCREENED = 8
#: Its coarse grid has misled a search if the stated one leaves this many times the residuals, and that share of the
#: readings' size.
MISLED = (2.0, 0.2)
#: In a linear problem, the scale of an unknown is this many times the size at which it balances its rows.
STRAIGHT = 1e4


class Start(NamedTuple):
    """The unknowns begin at their starts times a `factor`, or by turns at its reciprocal. With a `level`, a field that
    was not read is centred that many times its size above zero. With a `seed`, they and the initial values of an ODE
    begin at random."""

    words: str
    horizons: tuple[float, ...] = HORIZONS
    modes: float = 1.0
    factor: float = 1.0
    is_alternating: bool = False
    level: float = 0.0
    seed: int = 0


STARTS = (
    Start("the given starts"),
    Start("the given starts and fewer modes", modes=0.5),
    Start("half the starts", factor=0.5),
    Start("twice the starts", factor=2.0),
    Start("the given starts and more modes", modes=2.0),
    Start("some starts halved and some doubled", factor=0.5, is_alternating=True),
    Start("the others halved and doubled", factor=2.0, is_alternating=True),
    Start("the given starts, on all the readings at once", horizons=(1,)),
)
CLASSICAL_STARTS = (
    STARTS[0],
    STARTS[-1],
    *(
        Start("random starts, on all the readings at once", (1,), seed=seed)
        if seed % 2
        else Start("random starts", seed=seed)
        for seed in range(1, RANDOM_STARTS + 1)
    ),
)
RAISED = Start("the given starts, with the hidden fields above zero", level=1.0)


class Precedent(NamedTuple):
    """What a fit of other readings takes over. Its `noise` is a problem's `reading_noise`."""

    theta: Array
    z: Array
    parameters: Parameters
    prior: Prior
    means: Array
    sizes: Array
    noise: Array
    coarse_nodes: int
    windows: list[Windows | None]
    is_relaxed: bool
    kind: type[Search]

    @classmethod
    def of(cls, search: Search) -> "Precedent":
        problem = search.problem
        return cls(
            *search.trial[:2],
            search.parameters,
            search.prior,
            problem.means,
            problem.sizes,
            problem.reading_noise,
            search.coarse.grid.size,
            [run.windows for run in problem.runs],
            problem.runs[0].is_relaxed,
            type(search),
        )


class Starter:
    """For the readings of some runs, which have these unknowns each."""

    def __init__(
        self,
        pooled: Pooled,
        unknowns: Unknowns,
        stated: Matern | Mapping[str, Matern] | None,
        tick: Callable[[], object],
        n_jobs: int | None = 1,
    ) -> None:
        self.hierarchy = GridHierarchy(pooled.runs, Discretisation(pooled.runs))
        self.problem = pooled.problem(self.hierarchy.above(None).model.system)
        self.problem.n_jobs = n_jobs
        self.parameters = Parameters.of(unknowns, self.problem.slots).well_posed(
            pooled.runs[0].system, self.problem.slots
        )
        balance = Balance(self.problem, self.hierarchy.above(None))
        self._unknown = unknown_spectra(self.problem, balance, stated)
        self.pooled = pooled
        self.stated = stated
        self.tick = tick
        is_known = np.array([one.known > 0 for one in pooled.whole])
        follow = pooled.follow if pooled.is_adaptive else None
        n = self.problem.n
        self.rules = Rules(
            True,
            is_known,
            is_known * self.problem.variances,
            self.hierarchy.stated.grid,
            follow,
            COMPARED_MODES
            if unknowns.functions or self.hierarchy.stated.grid.mask is not None
            else int(
                np.clip(
                    min(ENTRIES / n, n / READINGS_TO_A_MODE), 2 * FINE if n < MANY_READINGS else FINE, COMPARED_MODES
                )
            ),
        )
        system = pooled.runs[0].system
        read = [one for one in pooled.whole if one.summary.n]
        self.is_hidden = ~np.isin(np.arange(system.fields), [one.field for one in read if one.field is not None])
        #: The fields whose level some reading feels.
        self.felt = {system.names[one.field] for one in read if one.field is not None} | {
            jet.name
            for one in read
            if one.field is None
            for jet in one.term.form.jets  # type: ignore[attr-defined]
            if is_level(jet, self.hierarchy.stated.model.time)
        }
        is_afloat = np.isin(
            system.names, [g.field for g in self.hierarchy.stated.model.free.gauges if g.field not in self.felt]
        )
        self.is_hidden &= ~is_afloat
        self.problem.means[is_afloat] = 0
        self.is_linear = (
            all(term.is_affine for term in [*system.terms, *(one.term for one in read)])
            and all(one.noise.is_linear for one in read)
            and not any(one.modes.link.sign for one in self._unknown)
        )
        self.is_classical = is_classical(self.hierarchy.stated.model)
        self._theta = self.parameters.centre
        if self.is_linear or self.hierarchy.stated.model.time is None:
            self._size_unknowns(balance, unknowns.numbers)
        self._scales = np.ones(len(self._theta))  # of the unknowns that start at 0, as their effects have shown
        self._sample = pooled.runs if self.is_linear else pooled.thinned(SAMPLE)
        self._sampled: dict[Discretisation, Discretisation] = {}

    def _size_unknowns(self, balance: Balance, numbers: Unknowns) -> None:
        """In a linear problem they need no start, but only a scale. A steady one has no solution where a factor of
        its highest derivatives is 0, so that begins at the size which balances its rows."""
        parameters, signs = self.parameters, signs_of(self.problem.runs[0].system)
        sizes, moves = np.zeros((2, len(parameters.centre)))
        for slots, (name, spec), unit in zip(self.problem.slots.T, numbers.specs.items(), units_of(numbers)):
            if self.is_linear or (name in signs and not spec.start):
                sizes[slots] = balance.size(name) / unit
                moves[slots] = signs.get(name, 0) * sizes[slots]
        scale = np.maximum(parameters.scale, sizes * (STRAIGHT if self.is_linear else 1))
        self.parameters = parameters._replace(scale=scale, is_straight=self.is_linear)
        self._theta = parameters.centre + moves

    def first_prior(self, problem: Problem, grid: Discretisation, share: float) -> Prior:
        model = self.hierarchy.stated.model
        prior = Prior.of(model, self.stated, problem.means, problem.sizes, self._unknown)
        is_felt = [not one.is_gauge or model.system.names[one.field] in self.felt for one in model.free.functions]
        counts = (
            round(share * FIRST_MODES[min(len(one.axes), len(FIRST_MODES)) - 1]) * is_own
            for one, is_own in zip(prior.spectra, is_felt + [True] * len(self._unknown))
        )
        return prior.with_modes(
            {
                k: one.next_modes(count, [model.grid, grid.grid])
                for k, (one, count) in enumerate(zip(prior.spectra, counts))
            }
        )

    def _near(self, grid: Discretisation, least: Discretisation) -> Iterator[Discretisation]:
        """The grids from the `least` up that cost little more than this one."""
        for one in self.hierarchy:
            if one.grid.size > FINER * grid.grid.size:
                return
            if one.grid.size >= least.grid.size:
                yield one

    def point(self, start: Start, prior: Prior) -> tuple[Array, Array]:
        """Its theta and z."""
        signs = (-1.0 if start.is_alternating else 1.0) ** np.arange(len(self._theta))
        z = np.zeros((len(self.problem.runs), prior.size))
        if self.is_classical and not self.is_linear:
            z[:] = [
                early_values(run, self.hierarchy.stated.model, prior, self.problem.sizes) for run in self.problem.runs
            ]
        for modes in (one.modes for one in prior.spectra if one.sharers):
            change = math.log(start.factor) if modes.link.sign else (start.factor - 1) * modes.mean
            z[:, modes.entries[0]] = (np.clip(modes.mean + change, *modes.link[:2]) - modes.mean) / modes.size
        return (self._theta * start.factor**signs).clip(*self.parameters.bounds), z

    def _drawn(self, start: Start, theta: Array, z: Array) -> Iterator[tuple[Array, Array]]:
        """Random points around that one. The readings tell roughly where their own fields begin."""
        rng, decades = np.random.default_rng(start.seed), DECADES[(start.seed - 1) % len(DECADES)]
        is_hidden = self.is_hidden[[one.field for one in self.hierarchy.stated.model.free.functions]]
        for _ in range(SCREENED if start.horizons == (1,) else 1):
            factors, z_factors = (10 ** rng.uniform(-decades, decades, x.shape[-1]) for x in (theta, z))
            drawn = factors * np.where(theta, theta, rng.choice([-1, 1], len(theta)) * self._scales)
            inside = drawn.clip(*self.parameters.bounds)
            drawn = np.where(drawn == inside, drawn, theta + rng.random(len(theta)) * (inside - theta))
            yield (
                drawn,
                np.where(is_hidden, z_factors * np.where(z, z, rng.choice([-1, 1], z.shape[1])), z_factors**0.5 * z),
            )

    def _horizons(self, start: Start, problem: Problem, prior: Prior) -> tuple[float, ...]:
        """A linear problem needs none."""
        if self.is_linear or not self.is_classical or start.horizons == (1,):
            return () if self.is_linear else start.horizons
        least = READINGS_EACH * (problem.slots.shape[1] + prior.size) * len(problem.runs) / problem.n
        first = max(least, FIRST_HORIZON)
        return (*(first * 2.0 ** np.arange(math.ceil(-math.log2(first)))), 1.0)

    def begun(self, start: Start, grid: Discretisation) -> Search | None:
        """It is sought among a sample of the readings. That of an ODE ends on the stated grid."""
        whole = copy.copy(self.problem)
        whole.means = whole.means + start.level * whole.sizes * self.is_hidden
        problem = Problem(self._sample, whole.means, whole.sizes, whole.scales, whole.variances)
        problem.n_jobs = whole.n_jobs

        def sampled(one: Discretisation) -> Discretisation:
            one.offsets = 0.0
            if problem.n < whole.n and one not in self._sampled:
                self._sampled[one] = one.for_runs(self._sample)
            return self._sampled.get(one, one)

        def noise(trial: Trial | None) -> float:
            return math.sqrt(problem.squares(problem.residuals(trial)).sum() / problem.n) if trial else math.inf

        def from_point(point: tuple[Array, Array], grid: Discretisation) -> Search | None:
            def grids(latest: Discretisation | None) -> Iterator[Discretisation]:
                """What blows up on a coarse grid may only need a finer one."""
                return map(sampled, self._near(grid, latest or grid))

            return grown(
                problem, self.parameters, prior, grids, *point, self._horizons(start, problem, prior), self.tick
            )

        prior = self.first_prior(problem, grid, start.modes * (1 + self.is_linear))
        point = self.point(start, prior)
        if start.seed:
            point, *others = self._drawn(start, *point)
            if others:
                point = min([point, *others], key=lambda one: noise(problem.solved(sampled(grid), prior.modes, *one)))
        if (found := from_point(point, grid)) is None:
            return None
        self._scales = np.where(found.parameters.scale, found.parameters.scale, self._scales)
        if self.is_classical and found.coarse.model is not self.hierarchy.stated.model:
            exact = found.solved(sampled(self.hierarchy.stated), *found.trial[:2])
            if exact and (self.is_linear or noise(exact) < max(MISLED[0] * noise(found.trial), MISLED[1])):
                found.trial, found.coarse = exact, exact.grid
            elif (found := from_point(found.trial[:2], self.hierarchy.stated)) is None:
                return None
        whole.variances = np.where(self.rules.is_known, whole.variances, found.problem.variances)
        own = next(one for one in self.hierarchy if one.model is found.coarse.model)
        states = [State(sampler, one.solution, one.values) for sampler, one in zip(own.samplers, found.trial.states)]
        search = Search(whole, found.parameters, prior, Trial.of(*found.trial[:2], own, states), self.tick)
        search.growth = found.growth
        return search

    def starts(self) -> Sequence[Start]:
        if self.is_classical:
            return CLASSICAL_STARTS
        count = np.count_nonzero(self._theta) or any(one.modes.mean or one.modes.link.sign for one in self._unknown)
        others = [one for one in STARTS[1:] if one.factor == 1 or count > one.is_alternating]
        return [STARTS[0], *[RAISED] * bool(self.is_hidden.any()), *others]

    def tell(self, start: Start, search: Search | None) -> None:
        if self.is_linear and search:
            return
        ending = "blew up" if search is None else f"left noise of {search.problem.noise:.3g} of the readings' size"
        report.current().starts.append(f"{start.words}: {ending}")

    def following(self, start: Start, grid: Discretisation) -> Search | None:
        """That search, unless it is chaotic, or the earliest readings can be fitted far better. That is tried if it
        loses the readings, or leaves a fine pattern among many."""
        try:
            search = self.begun(start, grid)
            if search is None or self.is_linear or self.hierarchy.stated.model.time is None:
                return search
        except Chaotic:
            search = None
        is_chaotic = search is None or search.growth > ILL_CONDITIONED
        bar = search.problem.noise if search else math.inf
        is_lost = is_chaotic or bar > UNEXPLAINED
        if (
            search
            and not is_lost
            and (self.is_classical or self.problem.n < MANY_READINGS or not leaves_a_pattern(search))
        ):
            return search
        with contextlib.suppress(Chaotic, Singular):
            if found := self.resolved(start, bar, is_lost, is_chaotic):
                return found
        if search is None:
            raise Chaotic
        return search

    def resolved(
        self, start: Start, bar: float, is_lost: bool, is_chaotic: bool, is_last_hope: bool = False
    ) -> Search | None:
        """If it does better than a search that left the `bar` as its noise; or as well, where that one is chaotic."""
        resolver = Resolver(self.pooled, self.problem, self.hierarchy, self.rules, self.tick)
        point = self.point(start, prior := self.first_prior(self.problem, resolver.grid, 1))
        first = resolver.first(self.parameters, prior, point)
        if first is None or first[0].problem.noise > IMPROVED * (1 if is_chaotic else min(bar, 1)):
            return None
        if not (is_lost or first[1].evidence.freedoms.sum() > FINE * len(self.problem.runs)):
            return None
        if (found := resolver.rest(*first, is_last_hope)) is None:
            return None
        is_equal = is_chaotic and not found.problem.runs[0].is_apart
        return found if found.problem.noise < min(bar, 1) * (1 / IMPROVED if is_equal else IMPROVED) else None

    def continued(self, other: Precedent, factor: float) -> tuple[Search, GridHierarchy] | None:
        """At another fit of the same unknowns, under its noise and its prior with the variance times a factor."""
        problem = copy.copy(self.problem)
        problem.means, problem.sizes = other.means, other.sizes
        problem.variances = (other.noise * problem.scales) ** 2 / problem.n
        problem.variances = np.where(self.rules.is_known, self.rules.least, problem.variances)
        prior = other.prior.scaled(factor)
        problem.runs = [
            run._replace(windows=own, is_relaxed=other.is_relaxed) for run, own in zip(problem.runs, other.windows)
        ]
        hierarchy = (
            GridHierarchy(problem.runs, self.hierarchy.stated.for_runs(problem.runs))
            if other.windows[0]
            else self.hierarchy
        )
        hierarchy = hierarchy.for_runs(problem.runs) if other.is_relaxed else hierarchy
        grid = next(one for one in hierarchy if one.grid.size >= other.coarse_nodes)
        grid.offsets = 0.0
        trial = problem.solved(grid, prior.modes, other.theta, other.z)
        return trial and (other.kind(problem, other.parameters, prior, trial, self.tick), hierarchy)

    def like(self, other: Precedent, factor: float | None, limits: tuple[int, float]) -> Fit | None:
        """The fit from there. Without a factor, the prior and the noise are tuned again."""
        if (found := self.continued(other, factor or 1)) is None:
            return None
        search, hierarchy = found
        if not search.parameters.scale.all():
            search.parameters = with_scales(search, search.parameters)
        rules = self.rules._replace(is_tuned=factor is None, most_modes=max(COMPARED_MODES, 2 * search.prior.size))
        return finished(search, rules, hierarchy, limits)
