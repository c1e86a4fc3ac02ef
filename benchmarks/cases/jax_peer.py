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
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

with contextlib.suppress(ModuleNotFoundError):  # asv imports every module, also those of peers that it then skips
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

#: An iterate follows the readings if its RMS misfit is under this many times the noise. Otherwise its coefficients
#: may be right only in passing.
FOLLOWS = 2
#: The limits of the optimisers, past which the check fails, and the corrections that L-BFGS keeps.
ITERATIONS = 500
MEMORY = 30
#: The loss of a trial that blows up. It is far over that of any start, which is about 1.
BLOWN_UP = 1e3
#: Solitons give the misfit local minima, so KdV is fitted over these shares of the time in turn. A share before the
#: last is left when a step gains less than ROUGH of the loss.
WINDOWS = (0.35, 1)
ROUGH = 0.1
#: Untold, Gauss-Newton has converged once a step lowers chi-square by under this: a third of a standard error.
SETTLED = 0.1
#: In the plane it then fits the initial field up to this wavenumber.
WAVES = 5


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
        return loss <= FOLLOWS**2 * self.noise and self.problem.miss(self.params(z)) <= self.problem.bound

    def result(self, z, jacobian=None):
        """The Jacobian is that of residuals whose squares add up to the loss."""
        if jacobian is None:
            return self.params(z), np.zeros(len(self.starts))
        variances = np.linalg.inv(jacobian.T @ jacobian).diagonal() * self.noise / len(self.y)
        return self.params(z), np.abs(self.theta(np.sqrt(variances)) - self.starts)

    def levels(self, forcing, rates, initial, steps):
        """The states of u' = rates * u + forcing(u), from the initial one on."""
        half = jnp.exp(self.h / 2 * rates)

        def step(u, _):
            for _ in range(self.settings.substeps):
                u = self.settings.scheme(forcing, half, self.h, u)
            return u, u

        return jnp.concatenate([initial[None], jax.lax.scan(step, initial, None, steps)[1]])

    def modes_in_the_plane(self, z):
        """Those of the initial field, by `rfft2`."""
        damping = 1 + (self.k[:, None] ** 2 + self.k[: self.nodes // 2 + 1] ** 2) / self.settings.smooth**2
        changes = z[len(self.starts) :].reshape(self.nodes, self.nodes)
        return jnp.fft.rfft2(self.y.mean() + self.y.std() * self.nodes * changes) / damping

    def in_the_plane(self, predict):
        """L-BFGS on every value of the initial field. Untold, that ends once it follows the readings. Gauss-Newton on
        the first waves then converges, several times sooner than L-BFGS would under a prior, and gives the errors."""
        count, x = len(self.starts), np.arange(self.nodes) * 2 * np.pi / self.nodes
        pairs = itertools.product(np.fft.fftfreq(self.nodes, 1 / self.nodes), repeat=2)
        phases = np.array([np.add.outer(a * x, b * x).ravel() for a, b in pairs if np.hypot(a, b) <= WAVES])
        basis = scipy.linalg.block_diag(np.eye(count), (np.cos(phases) + np.sin(phases)) / self.nodes)

        def residuals(z):
            return (predict(z) - self.y) / (self.y.std() * len(self.y) ** 0.5)

        def in_waves(amplitudes):
            return residuals(amplitudes @ basis)

        compiled = jax.jit(jax.value_and_grad(lambda z: jnp.sum(residuals(z) ** 2)))
        residual, jacobian = jax.jit(in_waves), jax.jit(jax.jacfwd(in_waves))

        def loss(z):
            value, slope = compiled(z)
            return (float(value), np.asarray(slope)) if value < BLOWN_UP else (BLOWN_UP, 0 * z)

        def stop(intermediate_result):
            z, value = intermediate_result.x, intermediate_result.fun
            if self.is_done(z, value) if self.is_told else value <= FOLLOWS**2 * self.noise:
                raise StopIteration

        def fit():
            z = np.zeros(count + self.nodes**2)
            options = {"maxcor": MEMORY, "maxiter": ITERATIONS, "ftol": 0, "gtol": 0}
            z = scipy.optimize.minimize(loss, z, method="L-BFGS-B", jac=True, callback=stop, options=options).x
            if self.is_told:
                return self.result(z)
            amplitudes = basis @ z
            for _ in range(ITERATIONS):
                J, r = np.asarray(jacobian(amplitudes)), np.asarray(residual(amplitudes))
                amplitudes -= (step := np.linalg.solve(J.T @ J, J.T @ r))
                if not step @ (J.T @ r) > SETTLED * self.noise / len(self.y):
                    break
            return self.result(amplitudes, J)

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

    return shooting.in_the_plane(predict)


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

    return shooting.in_the_plane(predict)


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
        if is_told and shooting.is_done(intermediate_result.x, 2 * intermediate_result.cost):
            raise StopIteration

    def fit():
        z = np.zeros(3 + 2 * waves)
        for residual, jacobian in compiled:
            gain = ROUGH if residual is not whole else None if is_told else SETTLED / len(shooting.y)
            found = scipy.optimize.least_squares(residual, z, jacobian, ftol=gain, max_nfev=ITERATIONS, callback=stop)
            z = found.x
            if is_told and shooting.is_done(z, np.sum(np.square(whole(z)))):
                break
        return shooting.result(z, None if is_told else found.jac)

    return fit
