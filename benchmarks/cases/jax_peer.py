"""The stepped fits as one would write them in JAX: a jitted pseudo-spectral stepper in float64, and an optimiser over
the unknowns and the initial field. It needs JAX, and SciPy 1.16.
Each of `fronts`, `navier_stokes` and `kdv` returns a fit, which compiles at its first call and gives the coefficients
and their standard errors.

Each choice favours the peer. It has pilr's nodes in space, but its own explicit scheme. Its settings are the fastest
that were found for each problem, where pilr tunes itself. If it `is_told` the answer, it stops at the first iterate
that has the coefficients within the problem's bound and follows the readings, and it gives no errors. Otherwise it
runs to convergence, and is given only the noise.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.optimize
from scipy.sparse.linalg import LinearOperator, cg

with contextlib.suppress(ModuleNotFoundError):  # asv imports every module, also those of peers that it then skips
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

#: An iterate follows the readings if its RMS misfit is under this many times the noise. Otherwise its coefficients
#: may be right only in passing.
FOLLOWS = 2
#: The limits of the optimisers, past which the check fails, and the corrections that L-BFGS keeps.
ITERATIONS = 5000
MEMORY = 30
#: The loss of a trial that blows up. It is far over that of any start, which is about 1.
BLOWN_UP = 1e3
#: Solitons give the misfit local minima, so KdV is fitted over these shares of the time in turn. A share before the
#: last is left when a step gains less than ROUGH of the loss.
WINDOWS = (0.35, 1)
ROUGH = 0.1
#: Untold, L-BFGS has converged once so many iterations lower chi-square by under this, which is a move of a third of a
#: standard error. Conjugate gradients for a variance stop once as many add under that share to it.
PATIENCE = 10
SETTLED = 0.1
VARIANCE_SHARE = 0.02


class Settings(NamedTuple):
    lattice: int  # the readings lie on a lattice of this many points a side
    steps: int  # and on the ends of this many steps
    substeps: int
    scheme: Callable
    smooth: float  # the wavenumber past which changes of the initial field are damped, or on a line left out
    reach: float  # a unit of the search changes an unknown by this many times its start, or by this much from 0


def midpoint(forcing, half, h, u):
    """A step of length h with an integrating factor, which is `half` over half of it."""
    return half * (half * u + h * forcing(half * (u + h / 2 * forcing(u))))


def runge_kutta(forcing, half, h, u):
    a = forcing(u)
    b = forcing(half * (u + h / 2 * a))
    c = forcing(half * u + h / 2 * b)
    d = forcing(half * (half * u + h * c))
    return half * (half * (u + h / 6 * a) + h / 3 * (b + c)) + h / 6 * d


class Shooting:
    """The misfit as a function of z: the scaled changes of the unknowns, and then the initial field."""

    def __init__(self, problem, settings, is_told):
        self.problem, self.settings, self.is_told = problem, settings, is_told
        self.y = problem.y if problem.y.ndim == 1 else problem.y[:, 0]
        #: The share of the readings' variance that is noise. A unit of chi-square is this over their number.
        self.noise = np.nanvar(problem.y - problem.clean) / self.y.var()
        self.nodes = problem.grid.shape[1]
        low, high = np.array(list(problem.grid.domain.values())).T
        self.k = 2 * np.pi * np.fft.fftfreq(self.nodes, (high - low)[1] / self.nodes)
        self.h = (high - low)[0] / settings.steps / settings.substeps
        cells = [settings.steps] + [settings.lattice] * (len(low) - 1)
        self.seen = tuple(np.rint((problem.X - low) / (high - low) * cells).astype(int).T)
        self.starts = np.array(list(problem.starts.values()), float)

    def theta(self, z):
        return self.starts + self.settings.reach * np.where(self.starts, self.starts, 1) * z[: len(self.starts)]

    def params(self, z):
        return dict(zip(self.problem.starts, self.theta(z)))

    def is_done(self, z, loss):
        follows = loss <= FOLLOWS**2 * self.noise
        return self.is_told and follows and self.problem.miss(self.params(z)) <= self.problem.bound

    def result(self, z, variances):
        """`variances` gives the first of the diagonal of the inverse of half the loss's Hessian."""
        if self.is_told:
            return self.params(z), np.zeros(len(self.starts))
        steps = np.sqrt(variances() * self.noise / len(self.y))
        return self.params(z), np.abs(self.theta(steps) - self.starts)

    def levels(self, forcing, rates, initial, steps):
        """The states of u' = rates * u + forcing(u), from the initial one on."""
        half = jnp.exp(self.h / 2 * rates)

        def step(u, _):
            for _ in range(self.settings.substeps):
                u = self.settings.scheme(forcing, half, self.h, u)
            return u, u

        return jnp.concatenate([initial[None], jax.lax.scan(step, initial, None, steps)[1]])

    @property
    def damping(self):
        return 1 + (self.k[:, None] ** 2 + self.k**2) / self.settings.smooth**2

    def modes_in_the_plane(self, z):
        """Those of the initial field, by `rfft2`."""
        changes = z[len(self.starts) :].reshape(self.nodes, self.nodes)
        modes = jnp.fft.rfft2(self.y.mean() + self.y.std() * self.nodes * changes)
        return modes / self.damping[:, : self.nodes // 2 + 1]

    def by_lbfgs(self, predict):
        """A fit in the plane, of every value of the initial field. Those are too many to converge without a prior, so
        untold it has one, under which the field has the readings' spread."""
        count, unit = len(self.starts), self.noise / len(self.y)
        ridge = np.repeat([0, 0 if self.is_told else unit * np.sum(self.damping**-2.0)], [count, self.nodes**2])

        def residuals(z):
            return (predict(z) - self.y) / (self.y.std() * len(self.y) ** 0.5)

        compiled = jax.jit(jax.value_and_grad(lambda z: jnp.sum(residuals(z) ** 2) + ridge @ z**2))

        @jax.jit
        def product(z, direction):
            tangent = jax.linearize(residuals, z)[1]
            return jax.linear_transpose(tangent, z)(tangent(direction))[0] + ridge * direction

        def loss(z):
            value, slope = compiled(z)
            return (float(value), np.asarray(slope)) if value < BLOWN_UP else (BLOWN_UP, 0 * z)

        def variance(z, k):
            found = []

            def stop(x):
                found.append(x[k])
                if len(found) > PATIENCE and x[k] - found[-1 - PATIENCE] < VARIANCE_SHARE * x[k]:
                    raise StopIteration

            hessian = LinearOperator((len(z), len(z)), lambda v: np.array(product(z, v)), dtype=float)
            with contextlib.suppress(StopIteration):
                cg(hessian, np.eye(1, len(z), k)[0], maxiter=ITERATIONS, callback=stop)
            return found[-1]

        def fit():
            losses = []

            def stop(intermediate_result):
                losses.append(value := intermediate_result.fun)
                is_settled = len(losses) > PATIENCE and losses[-1 - PATIENCE] - value < SETTLED * unit
                if is_settled or self.is_done(intermediate_result.x, value):
                    raise StopIteration

            options = {"maxcor": MEMORY, "maxiter": ITERATIONS, "ftol": 0, "gtol": 0}
            z = scipy.optimize.minimize(loss, 0 * ridge, method="L-BFGS-B", jac=True, callback=stop, options=options).x
            return self.result(z, lambda: np.array([variance(z, k) for k in range(count)]))

        return fit


FRONTS = Settings(lattice=64, steps=32, substeps=1, scheme=midpoint, smooth=1.75, reach=8)
NAVIER_STOKES = Settings(lattice=64, steps=32, substeps=2, scheme=midpoint, smooth=4, reach=2)
KDV = Settings(lattice=512, steps=200, substeps=1, scheme=runge_kutta, smooth=12.6, reach=1)


def fronts(problem, is_told, settings=FRONTS):
    """On so few nodes, products with dense matrices are faster than transforms."""
    shooting = Shooting(problem, settings, is_told)
    transform = np.fft.rfft(np.eye(shooting.nodes), axis=0)
    second = np.fft.irfft(-(shooting.k[: len(transform), None] ** 2) * transform, axis=0)
    refine = np.fft.irfft(transform, settings.lattice, axis=0) * settings.lattice / shooting.nodes

    def predict(z):
        D, r = shooting.theta(z)
        initial = jnp.fft.irfft2(shooting.modes_in_the_plane(z))
        u = shooting.levels(lambda u: D * (second @ u + u @ second) + r * u * (1 - u), 0, initial, settings.steps)
        level, i, j = shooting.seen
        return jnp.sum((u @ refine.T)[level, :, j] * refine[i], axis=1)

    return shooting.by_lbfgs(predict)


def navier_stokes(problem, is_told, settings=NAVIER_STOKES):
    shooting = Shooting(problem, settings, is_told)
    kx, ky = shooting.k[:, None], np.abs(shooting.k[: shooting.nodes // 2 + 1])
    squares = kx**2 + ky**2
    inverse = (squares > 0) / np.where(squares, squares, 1)

    def carried(w):
        """Basdevant's form, which takes four transforms and not five."""
        u, v = jnp.fft.irfft2(1j * ky * inverse * w), jnp.fft.irfft2(-1j * kx * inverse * w)
        return kx * ky * jnp.fft.rfft2(v**2 - u**2) + (kx**2 - ky**2) * jnp.fft.rfft2(u * v)

    def predict(z):
        w = shooting.levels(carried, -shooting.theta(z)[0] * squares, shooting.modes_in_the_plane(z), settings.steps)
        return jnp.fft.irfft2(w)[shooting.seen]

    return shooting.by_lbfgs(predict)


def kdv(problem, is_told, settings=KDV):
    """Gauss-Newton in a trust region, on the first few modes of the initial field."""
    shooting = Shooting(problem, settings, is_told)
    k = np.abs(shooting.k[: shooting.nodes // 2 + 1])
    waves = np.count_nonzero(k[1:] <= settings.smooth)

    def misfit(steps, z):
        a, b = shooting.theta(z)
        low = jnp.append(z[2], z[3 : 3 + waves] + 1j * z[3 + waves :])
        initial = jnp.pad(low, (0, len(k) - len(low))) * shooting.nodes
        modes = shooting.levels(
            lambda u: -0.5j * a * k * jnp.fft.rfft(jnp.fft.irfft(u) ** 2), 1j * b * k**3, initial, steps
        )
        level, place = shooting.seen
        within = level <= steps
        u = jnp.fft.irfft(modes, settings.lattice) * settings.lattice / shooting.nodes
        return (u[level[within], place[within]] - shooting.y[within]) / (shooting.y.std() * within.sum() ** 0.5)

    stages = [functools.partial(misfit, round(share * settings.steps)) for share in WINDOWS]
    compiled = [(jax.jit(stage), jax.jit(jax.jacfwd(stage))) for stage in stages]
    whole = compiled[-1][0]

    def stop(intermediate_result):
        if shooting.is_done(intermediate_result.x, 2 * intermediate_result.cost):
            raise StopIteration

    def fit():
        z = np.zeros(3 + 2 * waves)
        for residual, jacobian in compiled:
            gain = ROUGH if residual is not whole else None if is_told else SETTLED / len(shooting.y)
            found = scipy.optimize.least_squares(residual, z, jacobian, ftol=gain, max_nfev=ITERATIONS, callback=stop)
            if shooting.is_done(z := found.x, np.sum(np.square(whole(z)))):
                break
        return shooting.result(z, lambda: np.linalg.inv(found.jac.T @ found.jac).diagonal()[:2])

    return fit
