"""A search that holds no Jacobian, for readings that resolve thousands of modes, as images do.

It takes every mode that the grid carries, since a sweep costs the same for all. Each Gauss-Newton step is found by
conjugate gradients on exact products. The diagonal of the Hessian, which a few adjoints of random readings show,
preconditions them and serves for tuning.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from pilr._types import TINY, Array
from pilr.forward.modes import Modes, Synthesis
from pilr.forward.stepping import Singular
from pilr.inference.evidence import Linearisation
from pilr.inference.hessian.diagonal import DiagonalGram, DiagonalHessian
from pilr.inference.hessian.schur import Gram, Hessian
from pilr.inference.optimise.parameters import NO_EFFECT, Degeneracy
from pilr.inference.optimise.search import Jacobians, Search
from pilr.inference.prior import Prior
from pilr.inference.spectrum import Spectrum
from pilr.linalg.matrices import reciprocal

#: A fit that needs more modes than its starts had goes on so, if it has this many readings.
MANY_READINGS = 8000
#: The diagonal is the mean over this many random readings, and over modes whose ranks are within that factor.
PROBES = 16
SHELL = 1.1
#: The tolerance of a level in a product.
PRODUCT = 1e-3
#: Conjugate gradients take up to so many iterations. They end once the last few have gained that share of the whole: in
#: a step, and for errors.
ITERATIONS = 150
LAST = 4
STEP_GAIN, ERROR_GAIN = 0.05, 0.02
#: Bands come from this many draws.
DRAWS = 32
#: Lanczos's iteration for a log-determinant ends once that changes by under this much.
SAME_LOGDET = 0.1


def conjugate_gradients(
    product: Callable[[Array], Array],
    solve: Callable[[Array], Array],
    b: Array,
    is_done: Callable[[Array, Array], Array],
) -> Array:
    """For each column of b, from zero. is_done(the last gains, all of them) tells which columns may end."""
    x, r, gains = np.zeros(b.shape), b.copy(), []
    direction = solve(r)
    size = np.sum(r * direction, axis=0)
    for done in range(1, ITERATIONS + 1):
        image = product(direction)
        length = size / np.maximum(np.sum(direction * image, axis=0), TINY)
        x += length * direction
        r -= length * image
        gains.append(length * size)
        if done > LAST and is_done(np.sum(gains[-LAST:], axis=0), np.sum(gains, axis=0)).all():
            break
        before, size = size, np.sum(r * (step := solve(r)), axis=0)
        direction = step + size * reciprocal(before) * direction
    return x


def _amplitudes(sides: Array, synthesis: Synthesis) -> Array:
    """Those that give these sides."""

    def product(z: Array) -> Array:
        return synthesis.transposed(synthesis.changes(z))

    probes = np.random.default_rng(0).choice([-1.0, 1.0], (len(sides), PROBES))
    units = reciprocal(np.mean(synthesis.transposed(probes) ** 2, axis=1))[:, None]
    b = synthesis.transposed((sides - synthesis.sides(np.zeros(synthesis.size)))[:, None])
    return conjugate_gradients(product, lambda r: units * r, b, lambda last, whole: last <= ERROR_GAIN**4 * whole)[:, 0]


def _leaves(first: Array, last: Array, whole: Array) -> Array:
    """Whether the last gains are small beside what all of them leave of the `first` squares."""
    return last <= ERROR_GAIN * np.abs(first - whole)


def _smoothed(spectrum: Spectrum, values: Array) -> Array:
    """The means over shells of its modes, for the last axis of the values."""
    ranks = spectrum.squares(spectrum.modes.indices, spectrum.hyper).sum(axis=1).argsort(kind="stable").argsort()
    shells = np.unique((np.log1p(ranks) / math.log(SHELL)).astype(int), return_inverse=True)[1]
    return np.array([(np.bincount(shells, row) / np.bincount(shells))[shells] for row in values])


class IterativeSearch(Search):
    """Its `jacobians` have the columns of the unknowns alone."""

    is_iterative = True
    is_cheap = False
    _needs_jacobian = False

    @staticmethod
    def serves(search: Search, readings: int) -> bool:
        """For a problem with so many, if this search needs more modes. Under a mask no diagonal would do."""
        model = search.trial.grid.model
        is_plain = not (model.system.unknowns.functions or search.problem.runs[0].windows) and model.grid.mask is None
        return readings > MANY_READINGS and is_plain

    @classmethod
    def after(cls, search: Search) -> "IterativeSearch":
        """On the grid of its trial. Between ends its cosines have no margins, so that they are orthogonal."""
        trial, spectra = search.trial, []
        for one in search.prior.spectra:
            waves = tuple(own._replace(margin=own.margin and 0.0) for own in one.modes.waves)
            spectra.append(
                one._replace(modes=Modes(waves, *one.modes[1:3], one.modes.indices[:0], one.modes.entries[:0]))
            )
        grids, is_used = [trial.grid.grid], [len(one.entries) > 0 for one in search.prior.modes]
        prior = Prior(spectra).with_modes(
            {k: one.next_modes(grids[0].size * is_used[k], grids) for k, one in enumerate(spectra)}
        )
        z = [
            _amplitudes(one.synthesis(search.prior.modes).sides(own), one.synthesis(prior.modes))
            for one, own in zip(trial.grid.samplers, trial.z)
        ]
        if (other := search.problem.solved(trial.grid, prior.modes, trial.theta, np.array(z), trial.horizon)) is None:
            raise Singular("it blows up with all its modes")
        return cls(search.problem, search.parameters, prior, other, search.tick)

    def _differentiate(self) -> Jacobians:
        self.tick()
        return Jacobians(self.trial, self.trial.tangent(self.prior.modes, self._unknowns(), PRODUCT))

    def _unknowns(self) -> Array:
        """Columns that move each run's unknowns alone."""
        runs, p = self.problem.slots.shape
        return np.tile(np.eye(p + self.prior.size, p), (runs, 1, 1))

    def adjoint(self, cotangents: Array, tolerance: float = PRODUCT) -> Array:
        return self.trial.adjoint(self.prior.modes, cotangents, tolerance)

    def _in_z(self, residuals: Array) -> Array:
        """J' times columns like the residuals."""
        return self.adjoint(self.problem.unweighted(self.trial, residuals))[:, self.problem.slots.shape[1] :]

    def _diagonal(self) -> Array:
        """For each column of y, and each run."""
        problem = self.problem
        draws = np.random.default_rng(0).choice([-1.0, 1.0], (len(problem.column), PROBES))
        found = np.zeros((len(problem.counts), *self.trial.z.shape))
        for c in np.flatnonzero(problem.counts):
            found[c] = np.mean(self._in_z(draws * (problem.column == c)[:, None]) ** 2, axis=2)
        rows = found.reshape(-1, self.prior.size)
        for one in self.prior.spectra:
            rows[:, one.modes.entries] = _smoothed(one, rows[:, one.modes.entries])
        return found

    def _grams_of(self, jacobians: Jacobians) -> Gram:
        if not (self._grams and self._grams[0] is jacobians.matrix):
            problem = self.problem
            local = Gram.of(problem.weighted(self.trial, jacobians.matrix), problem.cuts, np.empty(0, bool)).local
            grams = DiagonalGram(local, self._diagonal(), np.zeros((*self.trial.z.shape, problem.slots.shape[1])))
            self._grams = (jacobians.matrix, None, grams)  # type: ignore[assignment]
        return self._grams[2]  # type: ignore[index]

    def linearised(self) -> Linearisation:
        """As if its trial were the mode, since the diagonal cannot tell where else that is."""
        problem, grams, z = self.problem, self.grams(), self.trial.z
        p = problem.slots.shape[1]
        effects = grams.diagonal()[..., p:].swapaxes(0, 1)
        shares = effects * reciprocal(1 / problem.variances @ effects)[:, None]
        gradients = np.pad(-shares * (self.prior.precision * z)[:, None], ((0, 0), (0, 0), (p, 0)))
        return Linearisation(
            z, grams, gradients, problem.misfits(problem.residuals(self.trial)), problem.counts, self._product
        )

    def degeneracy(self, grams: Gram) -> Degeneracy:
        """Only an unknown with no effect at all shows here."""
        problem, parameters = self.problem, self.parameters
        least = NO_EFFECT * (problem.counts @ (1 / problem.variances)) / parameters.reach(self.trial.theta) ** 2
        effects = problem.gathered(grams.diagonal()[:, : problem.slots.shape[1]]) + parameters.precision
        is_held = (effects <= least) & ~parameters.is_fixed
        null = np.eye(len(is_held))[:, is_held]
        return Degeneracy(null, np.zeros((*self.trial.z.shape, null.shape[1])), is_held, 1.0)

    def _product(self, columns: Array, variances: Array) -> Array:
        """J'J times columns of each run's x."""
        changes = self.trial.tangent(self.prior.modes, columns, PRODUCT)
        self.tick()
        return self.adjoint(self.problem.cotangents(self.trial, changes, variances))

    def newton_step(
        self, hessian: DiagonalHessian, by_theta: Array, by_z: Array, step_bounds: Array | None = None
    ) -> tuple[Array, Array]:
        """The exact one under that Hessian's priors. An unknown that presses on a bound stays there."""
        problem = self.problem
        if (
            step_bounds is not None
            and (is_pressed := np.where(by_theta > 0, step_bounds[0], step_bounds[1]) == 0).any()
        ):
            hessian = hessian.grams.hessian(
                hessian.slots, hessian.precision, hessian.theta_precision, hessian.is_held | is_pressed
            )  # type: ignore[assignment]

        def product(x: Array) -> Array:
            theta, z = self._split(x[:, 0])
            by_theta, by_z = problem.gradients(
                self._product(problem.x_of(theta, z)[..., None], problem.variances)[..., 0]
            )
            return np.append(by_theta + hessian.theta_precision * theta, by_z + hessian.precision * z)[:, None]

        def solve(r: Array) -> Array:
            return -np.append(*hessian.step(*self._split(r[:, 0])))[:, None]

        side = -np.append(by_theta, by_z)[:, None]
        return self._split(
            conjugate_gradients(product, solve, side, lambda last, whole: last <= STEP_GAIN * whole)[:, 0]
        )

    def _step(self, hessian: Hessian, gradient: Array, secants: list[tuple[Array, Array]]) -> Array:
        assert isinstance(hessian, DiagonalHessian)
        return np.append(*self.newton_step(hessian, *self._split(gradient), self.parameters.bounds - self.trial.theta))

    def _z_product(self, precision: Array, z: Array) -> Array:
        """The Hessian in z times columns that hold the z of each run in turn."""
        p, z = self.problem.slots.shape[1], z.reshape(*self.trial.z.shape, -1)
        found = (
            self._product(np.pad(z, ((0, 0), (p, 0), (0, 0))), self.problem.variances)[:, p:] + precision[:, None] * z
        )
        return found.reshape(-1, z.shape[2])

    def _solved_in_z(
        self, hessian: Hessian, precision: Array, sides: Array, is_done: Callable[[Array, Array], Array]
    ) -> Array:
        def solve(r: Array) -> Array:
            return hessian.factors.solve(r.reshape(sides.shape)).reshape(r.shape)

        product = functools.partial(self._z_product, precision)
        return conjugate_gradients(product, solve, sides.reshape(-1, sides.shape[2]), is_done).reshape(sides.shape)

    def hessians(self, is_held: Array) -> tuple[Hessian, Hessian]:
        """Under the tuned prior and the weak one, which tells how z follows the unknowns in both."""
        problem, weak, p = self.problem, self.prior.weakened.precision, self.problem.slots.shape[1]
        grams, moves = self.grams().combined(problem.variances), self._unknowns()
        rough = grams.hessian(problem.slots, weak, self.parameters.precision, is_held)
        local, follows = np.zeros((len(problem.slots), p, p)), moves[:, p:]
        if p:
            products = self._product(moves, problem.variances)
            is_done = functools.partial(_leaves, products[:, :p].sum(axis=0).diagonal())
            follows[:] = self._solved_in_z(rough, weak, -products[:, p:], is_done)
            changes = problem.whitened(self.trial, self.trial.tangent(self.prior.modes, moves, PRODUCT))
            local = self.trial.grid.transposed(changes, changes)
        exact = DiagonalGram(local, grams.diagonal()[:, p:], follows)
        precisions = self.prior.precision, weak
        return tuple(exact.hessian(problem.slots, one, self.parameters.precision, is_held) for one in precisions)  # type: ignore[return-value]

    def draws(self) -> Array:
        """A root of the covariance of each run's z given theta, from fits of random readings under random priors."""
        problem, precision, rng = self.problem, self.prior.precision, np.random.default_rng(0)
        sides = self._in_z(
            rng.standard_normal((len(problem.column), DRAWS)) / np.sqrt(problem.variances)[problem.column, None]
        )
        sides += np.sqrt(precision)[:, None] * rng.standard_normal(sides.shape)
        found = self._solved_in_z(self.hessian(), precision, sides, lambda last, whole: last <= ERROR_GAIN * whole)
        return found / math.sqrt(DRAWS)

    def logdet_beyond(self, hessian: Hessian) -> float:
        """What the exact Hessian in z adds to the log-determinant of this diagonal one, by stochastic Lanczos
        quadrature (Ubaru, Chen and Saad, 2017)."""
        units = np.sqrt(hessian.factors.solve(np.ones(self.trial.z.shape))).reshape(-1, 1)
        vectors = np.random.default_rng(0).choice([-1.0, 1.0], (len(units), PROBES)) / math.sqrt(len(units))
        before, tridiagonals, found = 0 * vectors, np.zeros((PROBES, ITERATIONS + 1, ITERATIONS + 1)), math.inf
        for done in range(ITERATIONS):
            image = units * self._z_product(self.prior.precision, units * vectors)
            tridiagonals[:, done, done] = along = np.sum(vectors * image, axis=0)
            image -= along * vectors + tridiagonals[:, done, done - 1] * before
            tridiagonals[:, done + 1, done] = sizes = np.linalg.norm(image, axis=0)
            before, vectors = vectors, image * reciprocal(sizes)
            values, bases = np.linalg.eigh(tridiagonals[:, : done + 1, : done + 1])
            last, found = found, len(units) * float(np.sum(bases[:, 0] ** 2 * np.log(values.clip(TINY)))) / PROBES
            if abs(found - last) < SAME_LOGDET:
                break
        return found
