"""Self-tuned fits of stepped equations. The figure of quality is each problem's `error`."""

import functools

import numpy as np

from . import problems
from .registry import Work, add


def fitted(make):
    problem = make()
    return Work({"pilr": problem.fit}, lambda found: problem.error(found["pilr"]))


def against_jax(name, is_told):
    """The figure is the worse of the two."""
    problem = getattr(problems, name)()

    @functools.cache
    def peer():
        from . import jax_peer

        return getattr(jax_peer, name)(problem, is_told)

    def check(found):
        params, errors = found.get("JAX", (problem.truth, 0))
        return np.max([problem.error(found["pilr"]), problem.miss(params)]) if np.isfinite(errors).all() else np.inf

    return Work({"pilr": problem.fit, "JAX": lambda: peer()()}, check)


def add_with_jax(area, work, size, name, bound, target=None):
    add(area, work, size, against_jax, name, False, peers=["JAX"], bound=bound)
    add(
        area,
        f"{work}, peer told when to stop",
        size,
        against_jax,
        name,
        True,
        peers=["JAX"],
        target=target,
        bound=bound,
    )


add_with_jax("stepped", "KdV from a cosine", 25728, "kdv", 0.003)
add("stepped", "Burgers with a shock", 102000, fitted, problems.burgers, bound=0.015)
for change, options in problems.HEAT_CHANGES.items():
    heat = functools.partial(problems.heat, **options)
    add("stepped", f"self-tuned midpoint heat, {change}", 128200, fitted, heat, bound=0.02)
add("stepped", "Lorenz over 27 Lyapunov times", 90003, fitted, problems.chaos, bound=0.01)
add_with_jax("stepped", "fronts in the plane", 33792, "fronts", 0.02, target=1)
add("stepped", "fronts in the plane", 135168, fitted, functools.partial(problems.fronts, 64), bound=0.02)
add("stepped", "fronts with open edges", 15625, fitted, problems.open_fronts, bound=0.05)
add("stepped", "fronts on central time", 33792, fitted, problems.fronts_on_central_time, bound=0.02)
add("stepped", "fronts, wrong equation", 33792, fitted, problems.contradicted_fronts, bound=0.01)
add("stepped", "fronts, a million readings", 33792, fitted, problems.fronts_read_a_million_times, bound=0.02)
add("stepped", "two species with open ends", 20402, fitted, problems.two_species, bound=0.1)
for steps in (100, 300, 1000):
    wave = functools.partial(problems.viscous_wave, steps=steps)
    add("stepped", "viscous wave, 1000 readings", 128 * (steps + 1), fitted, wave, bound=0.01)
wave = functools.partial(problems.viscous_wave, readings=10_000)
add("stepped", "viscous wave, 10000 readings", 12928, fitted, wave, bound=0.01)
add("stepped", "viscous wave, 1000 readings, wrong equation", 12928, fitted, problems.contradicted, bound=0.02)
add("large", "Kuramoto-Sivashinsky", 64256, fitted, problems.kuramoto_sivashinsky, bound=0.03)
add("large", "Gray-Scott from 21 frames", 335872, fitted, problems.frames, bound=0.03)
add("large", "fronts in the plane", 1064960, fitted, problems.fronts_at_a_million, bound=0.02)
add("large", "fronts in the plane", 100925440, fitted, problems.fronts_at_a_hundred_million, bound=0.02)
add_with_jax("large", "Navier-Stokes", 532480, "navier_stokes", 0.02, target=1)
