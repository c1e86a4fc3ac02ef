"""The priors of unknown functions: their sizes in the user's units, and the links that keep them within bounds."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pilr._types import Array
from pilr.discrete.probes import well_posed_signs
from pilr.discrete.structure import paired_fields
from pilr.discrete.system import System
from pilr.discrete.terms import Term
from pilr.equation import Matern, UnknownField
from pilr.forward.functions import FunctionSpace, spaces_of
from pilr.forward.modes import Link
from pilr.inference.problem.runs import Discretisation, Problem
from pilr.inference.problem.sampler import model_of
from pilr.inference.spectrum import Spectrum, stated_modes
from pilr.linalg.matrices import norm
from pilr.variety.sampling import smooth_fields

#: The curvature of the rows in an unknown is found over this share of its size.
NUDGE = 1e-3
#: A function that must keep its sign, and is not modelled by its logarithm, stays over this share of its start.
LEAST = 1e-4
#: A fixed value may pass a bound by this share of the largest.
ROUNDING = 1e-9


def signs_of(system: System) -> dict[str, float]:
    """The unknowns that must keep a sign for the problem to be well-posed, each with that sign."""
    if "well-posed signs" not in system.shared:
        forms, time = [term.form for term in system.terms[: system.equations]], model_of(system).time
        params, signs = system.statement.equation.params, dict[str, float]()
        for k, field in paired_fields(forms, system.names, time).items():
            signs |= well_posed_signs(system.form_at_points(forms[k].text), field, system.basis, params, time)
        system.shared["well-posed signs"] = signs
    return system.shared["well-posed signs"]


class Balance:
    """The sizes at which unknowns balance the other terms of their rows, at smooth fields of the problem's sizes."""

    def __init__(self, problem: Problem, grid: Discretisation) -> None:
        self.system = system = grid.model.system
        self.sampler = grid.samplers[0]
        probe = smooth_fields(system, 1, np.random.default_rng(0))[0]
        self.change = probe * np.repeat(problem.sizes, system.basis.size)
        self.w = np.repeat(problem.means, system.basis.size) + self.change

    def _direction(self, name: str) -> Array:
        """A change of theta by which the unknown moves by about 1, and has a slope along each of its axes."""
        unknowns = self.system.unknowns
        direction = np.zeros(unknowns.size)
        direction[unknowns.slices[name]] = 1
        if space := dict(zip(unknowns.functions, self.sampler.spaces)).get(name):
            modes = stated_modes(Matern(), dict.fromkeys(space.basis.axes), space.basis, 0, 1)[0]
            indices = np.eye(len(modes.waves) + 1, len(modes.waves), -1, int)
            amplitudes = np.where(indices.any(axis=1), 1 / 2, 1)[:, None]
            direction[unknowns.slices[name]] = space.expanded(modes._replace(indices=indices), amplitudes)[:, 0]
        return direction

    def _size_in(self, term: Term, direction: Array) -> float:
        unknowns = self.system.unknowns

        def effect(move: float) -> Array:
            moved = term.at(unknowns, unknowns.start + move * direction)
            return np.nan_to_num(moved.sparse_sensitivity(unknowns, self.w) @ direction, posinf=0, neginf=0)

        if not (first := effect(0)).any():
            return math.inf
        rows = np.nan_to_num([term.value(self.w), term.value(self.w + NUDGE * self.change)], posinf=0, neginf=0)
        size = max(norm(rows[0]), norm(rows[1] - rows[0]) / NUDGE) / norm(first)
        return size / max(norm(effect(NUDGE * size) - first) / norm(first) / NUDGE, 1) or math.inf

    @np.errstate(all="ignore")
    def size(self, name: str) -> float:
        """It is no more than the change that would double the unknown's effect."""
        direction = self._direction(name)
        for terms in (self.system.terms, self.sampler.terms):
            if math.isfinite(size := min(self._size_in(term, direction) for term in terms)):
                return size
        return abs(self.system.unknowns.specs[name].start) or 1.0


def _link(spec: UnknownField, sign: float, start: float, is_logarithm: bool) -> Link:
    low, high = spec.bounds
    if sign:
        least = 0 if is_logarithm else LEAST * start
        low, high = (max(low, least), high) if sign > 0 else (low, min(high, least))
    if is_logarithm:
        low, high = sorted(math.log(abs(bound)) if bound else -math.inf for bound in (low, high))
    return Link(low, high, sign * is_logarithm)


def _require_within(name: str, space: FunctionSpace, bounds: tuple[float, float]) -> None:
    assert space.fixed is not None
    values = space.fixed.values[space.fixed.left == 0]
    slack = ROUNDING * np.abs(values).max(initial=0)
    if (values < bounds[0] - slack).any() or (values > bounds[1] + slack).any():
        raise ValueError(f"{space.fixed.conditions[0]!r} gives {name!r} values outside its bounds {bounds}")


def unknown_spectra(
    problem: Problem, balance: Balance, stated: Matern | Mapping[str, Matern] | None
) -> Sequence[Spectrum]:
    """A function that must keep its sign is modelled by its logarithm, unless its std was stated or its basis is
    global. If it starts at 0, it starts instead at the size that balances its rows."""
    system, found = problem.runs[0].system, []
    for (name, spec), space in zip(system.unknowns.functions.items(), spaces_of(system)):
        prior = stated.get(name, spec.prior) if isinstance(stated, Mapping) else spec.prior
        sign, size = signs_of(system).get(name, 0.0), balance.size(name)
        sign *= sign * spec.start >= 0 and sign * spec.bounds[sign > 0] > 0
        mean = spec.start or sign * min(size, abs(spec.bounds[sign > 0]) / 2)
        is_logarithm = bool(sign) and spec.basis.is_local and prior.std is None
        if space.fixed:
            _require_within(name, space, spec.bounds)
            is_logarithm &= bool((sign * space.fixed.values[space.fixed.left == 0] > 0).all())
        link = _link(spec, sign, mean, is_logarithm)
        mean, size = (math.log(abs(mean)), 1.0) if is_logarithm else (mean, min(size, abs(mean)) if sign else size)
        lengths = {a: prior.length.get(a) if isinstance(prior.length, dict) else prior.length for a in spec.basis.axes}
        modes, hyper, is_tuned = stated_modes(prior, lengths, spec.basis, mean, size)
        modes = modes._replace(link=link)
        found.append(Spectrum.of_unknown(name, space, model_of(system), len(problem.runs), modes, hyper, is_tuned))
    return found
