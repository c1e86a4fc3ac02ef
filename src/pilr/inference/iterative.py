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
from pilr.inference.diagonal import DiagonalGram, DiagonalHessian
from pilr.inference.evidence import Linearisation
from pilr.inference.hessian import Gram, Hessian
from pilr.inference.optimise import Jacobians, Search
from pilr.inference.parameters import NO_EFFECT, Degeneracy
from pilr.inference.prior import Prior, Spectrum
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
        trial, p = self.trial, self.problem.slots.shape[1]
        self.tick()
        columns = np.eye(p + self.prior.size, p)
        return Jacobians(trial, [state.slopes.tangent(self.prior.modes, columns, PRODUCT) for state in trial.states])

    def pulled_back(self, k: int, cotangents: Array, tolerance: float = PRODUCT) -> Array:
        cotangents = self.problem.unweighted(self.trial, k, cotangents)
        return self.trial.states[k].slopes.adjoint(self.prior.modes, cotangents, tolerance)

    def _diagonal(self, k: int) -> Array:
        """For each column of y."""
        problem, p = self.problem, self.problem.slots.shape[1]
        column = problem.by_row(k, np.arange(len(problem.counts)))
        draws = np.random.default_rng(0).choice([-1.0, 1.0], (len(column), PROBES))
        found = np.zeros((len(problem.counts), self.prior.size))
        for c in np.unique(column):
            found[c] = np.mean(self.pulled_back(k, draws * (column == c)[:, None])[p:] ** 2, axis=1)
        for one in self.prior.spectra:
            found[:, one.modes.entries] = _smoothed(one, found[:, one.modes.entries])
        return found

    def _grams_of(self, jacobians: Jacobians) -> Gram:
        if not (self._grams and self._grams[0] is jacobians.matrices):
            runs, p = self.problem.slots.shape
            local = [[J.T @ J for J in self._weighted_rows(k, J)] for k, J in enumerate(jacobians.matrices)]
            entries = np.swapaxes([self._diagonal(k) for k in range(runs)], 0, 1)
            grams = DiagonalGram(np.swapaxes(local, 0, 1), entries, np.zeros((runs, self.prior.size, p)))
            self._grams = (jacobians.matrices, None, grams)  # type: ignore[assignment]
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

    def _product(self, k: int, columns: Array, variances: Array) -> Array:
        """J'J times columns of run k's x."""
        changes = self.trial.states[k].slopes.tangent(self.prior.modes, columns, PRODUCT)
        self.tick()
        return self.pulled_back(
            k, self.problem.weighted(self.trial, k, changes) / self.problem.by_row(k, variances)[:, None]
        )

    def newton_step(
        self, hessian: DiagonalHessian, by_theta: Array, by_z: Array, room: Array | None = None
    ) -> tuple[Array, Array]:
        """The exact one under that Hessian's priors. An unknown that presses on a bound stays there."""
        problem, p = self.problem, self.problem.slots.shape[1]
        if room is not None and (is_pressed := np.where(by_theta > 0, room[0], room[1]) == 0).any():
            hessian = hessian.grams.hessian(
                hessian.slots, hessian.precision, hessian.theta_precision, hessian.is_held | is_pressed
            )  # type: ignore[assignment]

        def product(x: Array) -> Array:
            theta, z = self._split(x[:, 0])
            runs = enumerate(np.hstack([theta[problem.slots], z])[..., None])
            found = np.array([self._product(k, own, problem.variances)[:, 0] for k, own in runs])
            by_theta = problem.gathered(found[:, :p]) + hessian.theta_precision * theta
            return np.append(by_theta, found[:, p:] + hessian.precision * z)[:, None]

        def solve(r: Array) -> Array:
            return -np.append(*hessian.step(*self._split(r[:, 0])))[:, None]

        side = -np.append(by_theta, by_z)[:, None]
        return self._split(
            conjugate_gradients(product, solve, side, lambda last, whole: last <= STEP_GAIN * whole)[:, 0]
        )

    def _step(self, hessian: Hessian, gradient: Array, secants: list[tuple[Array, Array]]) -> Array:
        assert isinstance(hessian, DiagonalHessian)
        return np.append(*self.newton_step(hessian, *self._split(gradient), self.parameters.bounds - self.trial.theta))

    def _solved_in_z(
        self, k: int, hessian: Hessian, precision: Array, sides: Array, is_done: Callable[[Array, Array], Array]
    ) -> Array:
        p = self.problem.slots.shape[1]

        def product(z: Array) -> Array:
            return self._product(k, np.pad(z, ((p, 0), (0, 0))), self.problem.variances)[p:] + precision[:, None] * z

        return conjugate_gradients(product, hessian.factors[k].solve, sides, is_done)

    def hessians(self, is_held: Array) -> tuple[Hessian, Hessian]:
        """Under the tuned prior and the weak one, which tells how z follows the unknowns in both."""
        problem, weak, p = self.problem, self.prior.weakened.precision, self.problem.slots.shape[1]
        grams = self.grams().combined(problem.variances)
        rough = grams.hessian(problem.slots, weak, self.parameters.precision, is_held)
        local, follows = np.zeros((len(problem.slots), p, p)), np.zeros((*self.trial.z.shape, p))
        for k in range(len(local) if p else 0):
            own, cross = np.split(self._product(k, np.eye(p + self.prior.size, p), problem.variances), [p])

            follows[k] = self._solved_in_z(k, rough, weak, -cross, functools.partial(_leaves, own.diagonal()))
            changes = self.trial.states[k].slopes.tangent(self.prior.modes, np.vstack([np.eye(p), follows[k]]), PRODUCT)
            local[k] = (changes := problem.whitened(self.trial, k, changes)).T @ changes
        exact = DiagonalGram(local, grams.diagonal()[:, p:], follows)
        precisions = self.prior.precision, weak
        return tuple(exact.hessian(problem.slots, one, self.parameters.precision, is_held) for one in precisions)  # type: ignore[return-value]

    def draws(self, k: int) -> Array:
        """A root of the covariance of run k's z given theta, from fits of random readings under random priors."""
        problem, precision, rng = self.problem, self.prior.precision, np.random.default_rng(0)
        noise = rng.standard_normal((len(self.trial.states[k].predicted), DRAWS))
        sides = self.pulled_back(k, noise / np.sqrt(problem.by_row(k, problem.variances))[:, None])[
            problem.slots.shape[1] :
        ]
        sides += np.sqrt(precision)[:, None] * rng.standard_normal(sides.shape)
        found = self._solved_in_z(k, self.hessian(), precision, sides, lambda last, whole: last <= ERROR_GAIN * whole)
        return found / math.sqrt(DRAWS)

    def logdet_beyond(self, hessian: Hessian, k: int) -> float:
        """What the exact Hessian in run k's z adds to the log-determinant of this diagonal one, by stochastic Lanczos
        quadrature (Ubaru, Chen and Saad, 2017)."""
        p, precision = self.problem.slots.shape[1], self.prior.precision[:, None]
        units = np.sqrt(hessian.factors[k].solve(np.ones((len(precision), 1))))
        vectors = np.random.default_rng(0).choice([-1.0, 1.0], (len(units), PROBES)) / math.sqrt(len(units))
        before, tridiagonals, found = 0 * vectors, np.zeros((PROBES, ITERATIONS + 1, ITERATIONS + 1)), math.inf
        for done in range(ITERATIONS):
            z = units * vectors
            image = units * (self._product(k, np.pad(z, ((p, 0), (0, 0))), self.problem.variances)[p:] + precision * z)
            tridiagonals[:, done, done] = along = np.sum(vectors * image, axis=0)
            image -= along * vectors + tridiagonals[:, done, done - 1] * before
            tridiagonals[:, done + 1, done] = sizes = np.linalg.norm(image, axis=0)
            before, vectors = vectors, image * reciprocal(sizes)
            values, bases = np.linalg.eigh(tridiagonals[:, : done + 1, : done + 1])
            last, found = found, len(units) * float(np.sum(bases[:, 0] ** 2 * np.log(values.clip(TINY)))) / PROBES
            if abs(found - last) < SAME_LOGDET:
                break
        return found
