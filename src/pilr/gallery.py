"""The paper's problems, with their sizes as arguments (Koshizuka and Sato 2025, section 5 and appendix H)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pilr import _checks
from pilr._types import Array, Seed
from pilr.bases import Axis, Basis, Exponential, Fourier, Grid, Indicator
from pilr.equation import Equation
from pilr.trials import Collocation, Weak
from pilr.variety import Variety

Solution = Callable[[Array], Array]


def uniform(basis: Basis, n: int, rng: np.random.Generator) -> Array:
    """n points drawn uniformly from the domain, shape (n, axes)."""
    low, high = np.array(list(basis.domain.values())).T
    return rng.uniform(low, high, (n, len(low)))


class Problem(NamedTuple):
    """A variety, and a way to draw a true solution: a function of X."""

    variety: Variety
    solution: Callable[[np.random.Generator], Solution]

    def draw(self, n: int, noise: float = 0.1, random_state: Seed = None) -> tuple[Array, Array, Solution]:
        """n uniform points X, observations y with this standard deviation, and the solution that they come from."""
        rng = _checks.generator(random_state)
        truth = self.solution(rng)
        X = uniform(self.variety.basis, n, rng)
        return X, truth(X) + noise * rng.standard_normal(n), truth


def _stepped(variety: Variety, initial: Callable[[np.random.Generator], Any]) -> Problem:
    def solution(rng: np.random.Generator) -> Solution:
        w = variety.simulate(initial(rng))
        return lambda X: variety.design(X) @ w

    return Problem(variety, solution)


def oscillator(modes: int = 16, weak: bool = False, trials: int = 100, holds_solution: bool = True) -> Problem:
    """u_tt + u = 0 over one period, on d = 2 modes + 1 Fourier functions. d_V = 2.

    Without `holds_solution` the basis has the frequencies 2, 4, 6, ..., which miss the solution (section 5.4).
    """
    span = (0, 2 * math.pi)
    basis = Fourier("t", span, modes, period=None if holds_solution else math.pi)
    points = uniform(basis, trials, np.random.default_rng(0))
    tests = Weak(Fourier("t", span, trials // 2, period=4 * math.pi)) if weak else Collocation(points)

    def solution(rng: np.random.Generator) -> Solution:
        position, velocity = rng.normal(1, 1, 2)
        return lambda X: position * np.cos(X[:, 0]) + velocity * np.sin(X[:, 0])

    return Problem(Variety(Equation("u_tt + u = 0"), basis, tests), solution)


def diffusion(
    d_x: int = 10, d_t: int = 2, weak: bool = False, trials: tuple[int, int] = (50, 500), c: float = 1.0
) -> Problem:
    """u_t = c u_xx on 1 and the products of exp(-c k^2 t) with cos(jx) and sin(jx). d_V = 2 min(d_x, d_t) + 1.

    `trials` counts along t and x: collocation points, or cells and Fourier functions.
    """
    t = (0, 2 * math.pi)
    x = (-math.pi, math.pi)
    decay = Exponential("t", t, c * np.arange(1, d_t + 1) ** 2)
    basis = Exponential("t", t, [0.0]) + decay * Fourier("x", x, d_x, constant=False)
    if weak:
        tests: Weak | Collocation = Weak(
            Indicator("t", t, trials[0]) * Fourier("x", x, max(d_x, min(trials[1] // 2, 25)))
        )
    else:
        tests = Collocation(uniform(basis, math.prod(trials), np.random.default_rng(0)))

    def solution(rng: np.random.Generator) -> Solution:
        level, a, b = rng.normal(1, 1, 3)
        return lambda X: level + (a * np.cos(X[:, 1]) + b * np.sin(X[:, 1])) * np.exp(-c * X[:, 0])

    return Problem(Variety(Equation("u_t = c*u_xx", {"c": c}), basis, tests), solution)


def bernoulli(nodes: int = 100, linear: bool = True) -> Problem:
    """y_t + P y = Q y^rho by explicit Euler, with (P, Q, rho) = (1, 0, 0) or (1, 0.5, 2). d = nodes, d_V = 1."""
    params = dict(zip(("P", "Q", "rho"), (1, 0, 0) if linear else (1, 0.5, 2)))
    grid = Grid(t=Axis(0, 1, nodes - 1, scheme="forward"), interpolation="constant")
    # From y above 3.16 the nonlinear solution blows up before t = 1.
    return _stepped(Variety(Equation("y_t + P*y = Q*y^rho", params), grid), lambda rng: min(rng.normal(), 2.5))


def _periodic(equation: Equation, n_t: int, n_x: int, duration: float) -> Problem:
    grid = Grid(t=Axis(0, duration, n_t, scheme="forward"), x=Axis(-1, 1, n_x, periodic=True), interpolation="constant")

    def initial(rng: np.random.Generator) -> Array:
        level, a, b = rng.normal(1, 1, 3)
        angle = math.pi * grid.axis["x"].nodes
        return level + a * np.cos(angle) + b * np.sin(angle)

    return _stepped(Variety(equation, grid), initial)


def heat(n_t: int = 400, n_x: int = 20, c: Any = 1.0, duration: float = 1.0) -> Problem:
    """u_t = c u_xx, explicit and periodic on [-1, 1]. d = (n_t + 1) n_x, d_V = n_x.

    It is stable while n_t >= duration * c * n_x^2 / 2.
    """
    return _periodic(Equation("u_t = c*u_xx", {"c": c}), n_t, n_x, duration)


def nonlinear_diffusion(n_t: int = 200, n_x: int = 20, duration: float = 1.0) -> Problem:
    """The heat problem with c(u) = 0.1 / (1 + u^2). d = (n_t + 1) n_x, d_V = n_x."""
    return _periodic(Equation("u_t = 0.1/(1 + u^2)*u_xx"), n_t, n_x, duration)
