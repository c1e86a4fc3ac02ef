"""One run's part of a Laplace posterior: the errors and draws of what it predicts, by tangents and adjoints."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pilr import _checks
from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.discrete.terms import Term
from pilr.forward.functions import spaces_of
from pilr.forward.stepping import Solution
from pilr.inference.data.units import Units
from pilr.inference.objective import SPARE_DIGITS, Estimate, Objective, highest_order
from pilr.inference.optimise.parameters import INVOLVED
from pilr.inference.prior import Prior
from pilr.inference.problem.sampler import Sampler, Slopes, model_of, units_of
from pilr.inference.uncertainty import response
from pilr.inference.uncertainty.laplace import Laplace
from pilr.inference.uncertainty.posterior import FINEST, Errors, Posterior, Seeds, normals
from pilr.linalg.matrices import (
    csr,
    is_extreme,
    norm,
    power_of_two,
    reciprocal,
    roughness,
    row_norms,
    scaled,
)

#: The tolerance of a level in a sweep for error bars; and in one whose squares are summed, where nothing cancels.
TOLERANCE = 1e-4
SUMMED = 1e-3
#: That of a level in a solution that is drawn.
ROUNDED = 1e-14
#: As many modes again join the bands with their prior's variance, if that is over this share of the posterior's.
OMITTED = 0.02
#: Those of the free values take up to this many columns of a sweep.
SKETCHED = 64
#: A variance under this share of its terms is rounding.
ROUNDING = 1e-13
#: The orders of the smoothness norm that can stand for a prior.
ORDERS = (2, 4)


def _root_of(covariance: Array, sizes: Array) -> Array:
    """Of a matrix that may be singular, whose entries are differences of products of these sizes."""
    values, vectors = np.linalg.eigh(covariance * reciprocal(sizes) * reciprocal(sizes)[:, None])
    return sizes[:, None] * vectors * np.sqrt(np.where(values > ROUNDING, values, 0))


def _sketched(root: Array) -> Array:
    """With many columns dealt out to fewer, under random signs. The covariance is the same on average."""
    if root.shape[1] <= SKETCHED:
        return root
    signed = root * np.random.default_rng(0).choice([-1.0, 1.0], root.shape[1])
    return np.column_stack([signed[:, k::SKETCHED].sum(axis=1) for k in range(SKETCHED)])


class FreePosterior(Posterior):
    """That of one `run`, whose solution is w. Its rows are weighted to the variance 1."""

    variance = 1.0

    def __init__(self, joint: Laplace, run: int, w: Array) -> None:
        self.joint = joint
        self.run = run
        system, measurements, self.slots = joint.problem.runs[run][:3]
        self.objective = Objective(system, measurements, joint.problem.units)
        self.units = units_of(system.unknowns)
        self._sampler = Sampler(joint.problem.runs[run], model_of(system), spaces_of(joint.problem.runs[0].system))
        self._values = self._sampler.values(joint.prior.modes, joint.gaussian.z[run])
        theta = self._sampler.whole_theta(joint.gaussian.theta[self.slots], self._values)
        self.estimate = Estimate(w, theta, np.empty((0, len(theta))))

    @cached_property
    def nu(self) -> float:
        """The weight at which the rows' squares are as strong as the prior of their defects."""
        prior, problem, system = self.joint.prior, self.joint.problem, self.objective.system
        pairs = zip(self._sampler.model.free.functions, prior.modes)
        if not (entries := [modes.entries for one, modes in pairs if one.equation is not None]):
            return math.inf
        strength = (prior.precision * self.joint.gaussian.z[self.run] ** 2)[np.concatenate(entries)].sum()
        noise = norm(np.nan_to_num(self.noise) * np.sqrt(problem.counts)) / problem.n
        return float(strength * (noise / norm(system.at(self.estimate.theta).residual(self.estimate.w))) ** 2)

    @property
    def spanned(self) -> Array:
        return np.flatnonzero(self.objective.system.unknowns.is_number)

    @property
    def undetermined(self) -> list[Array]:
        """A function stands in each group by its first coefficient."""
        slices, functions = self.objective.system.unknowns.slices, self.joint.functions
        lost = [slices[name].start for name, one in functions.items() if one.is_undetermined]
        return [np.array([*group, *lost]) for group in super().undetermined]

    def theta_std(self) -> dict[str, Any]:
        return super().theta_std() | {name: one.band for name, one in self.joint.functions.items()}

    @property
    def order(self) -> int:
        orders = [round(math.exp(one.hyper[1])) for one in self.joint.prior.spectra if len(one.modes.entries) > 1]
        highest = min(ORDERS[1], highest_order(self.objective.system.basis, SPARE_DIGITS))
        return int(np.clip(orders[0], ORDERS[0], highest)) if orders else 0

    @property
    def freedoms(self) -> Array:
        counts = np.array([one.summary.n for one in self.objective.measurements])
        return self.joint.gaussian.freedoms * counts / np.maximum(self.joint.problem.counts, 1)

    @property
    def null(self) -> Array:
        null = self.units[:, None] * self.joint.gaussian.null[self.slots]
        return null[:, null.any(axis=0)]

    @cached_property
    def misfit(self) -> float:
        return float(self.objective.errors(self.estimate).sum())

    @property
    def noise(self) -> Array:
        return self.joint.noise

    @property
    def error_units(self) -> Units:
        """Those of the column with most readings, or its size if their squares would overflow."""
        problem = self.joint.problem
        scales = np.sqrt(problem.variances) / problem.scales
        first = problem.counts.argmax()
        size = problem.runs[0].measurements[first].summary.size
        return Units(reading_scales=scales / scales[first] * (size if is_extreme(size) else 1))

    def equivalent_xi(self) -> float:
        """The weight at which the smoothness norm of this `order` is as strong as the prior; 0 if there is none."""
        problem, system = self.joint.problem, self.objective.system
        if not self.order:
            return 0.0
        unit = problem.sizes.max()
        squares = np.nansum((self.noise / unit) ** 2 * problem.counts) / problem.n
        norm = roughness(system.smoothness_root(self.order), self.estimate.w / unit)
        return float(squares * self.freedoms.sum() / self.objective.n / (norm or math.inf))

    @cached_property
    def _spread(self) -> tuple[Array, Array]:
        """The first columns of the root are those that all the runs share, and the others are this run's own."""
        slots, root = self.joint.problem.slots, self.joint.gaussian.theta_root
        unit = self.null * reciprocal(row_norms(self.null))[:, None] if self.null.size else self.null
        lost = np.abs(unit @ unit.T) > INVOLVED
        own = root[self.slots].toarray()
        if len(slots) == 1:
            return self.units[:, None] * np.pad(own, ((0, 0), (0, len(own) - own.shape[1]))), lost
        shared = own[slots[0] == slots[1]]
        shared = shared[shared.any(axis=1)]
        common = own @ np.linalg.qr(shared.T)[0]
        rest = _root_of(own @ own.T - common @ common.T, row_norms(own)) if len(own) else own
        return self.units[:, None] * np.hstack([np.pad(common, ((0, 0), (0, len(own) - common.shape[1]))), rest]), lost

    @cached_property
    def _common(self) -> tuple[Array, Array]:
        """How the z that the runs share moves with this run's unknowns, and the root of its covariance given those."""
        gaussian, is_other = self.joint.gaussian, ~np.isin(np.arange(self.joint.problem.unknowns), self.slots)
        drift, root = gaussian.drift[:, self.slots], gaussian.common_root
        if not (is_other.any() and len(drift)):
            return drift, root
        own, others = (
            gaussian.theta_root[self.slots].toarray(),
            gaussian.drift[:, is_other] @ gaussian.theta_root[is_other],
        )
        regression = others @ np.linalg.pinv(own)
        return drift + regression, np.hstack([root, others - regression @ own])

    @cached_property
    def _columns(self) -> tuple[Prior, Array]:
        """Moves of x: one for each unknown, with z following it, and then those of a root of z's covariance. The
        prior has the further modes that they take."""
        prior, gaussian, p = self.joint.prior, self.joint.gaussian, len(self.slots)
        (drift, common), own, coupling = self._common, self.joint.roots[self.run], gaussian.couplings[self.run]
        moves = np.zeros((prior.size, p + common.shape[1] + own.shape[1]))
        shared = moves[prior.sharers > 0, : p + common.shape[1]] = np.hstack([drift, common])
        moves[prior.sharers == 0] = np.hstack([coupling @ np.vstack([np.eye(p, shared.shape[1]), shared]), own])
        grids = [self._sampler.model.grid]
        further = {k: one.next_modes(len(one.modes.entries), grids) for k, one in enumerate(prior.spectra)}
        kept = row_norms(moves[:, p:]) ** 2
        kept[prior.sharers > 0] = row_norms(gaussian.common_root) ** 2  # so that all the runs take the same
        matters = {
            k: further[k]
            for k, one in enumerate(prior.spectra)
            if one.variances(further[k], one.hyper).sum() > OMITTED * kept[one.modes.entries].sum()
        }
        wide = prior.with_modes(matters)
        stds, is_shared = wide.precision[prior.size :] ** -0.5, wide.sharers[prior.size :] > 0
        added = np.hstack([_sketched(np.diag(stds)[:, ~is_shared]), np.diag(stds)[:, is_shared]])
        return wide, scipy.linalg.block_diag(np.vstack([np.eye(p, moves.shape[1]), moves]), added)

    @cached_property
    def _root(self) -> tuple[Array, Array]:
        """Of the covariance of x: the columns that all the runs share, and its own."""
        gaussian, (wide, columns), p = self.joint.gaussian, self._columns, len(self.slots)
        ends = p + np.array([0, gaussian.common_root.shape[1], self._common[1].shape[1]])
        by_theta, common, by_others, own = np.hsplit(columns, ends)
        by_theta = by_theta @ gaussian.theta_root[self.slots].toarray() + (by_others if by_others.size else 0)
        own, further = np.hsplit(own, [own.shape[1] - np.count_nonzero(wide.sharers[self.joint.prior.size :])])
        return np.hstack([by_theta, common, further]), own

    def _slopes_of(self, term: Term) -> Matrix:
        return term.sparse_sensitivity(self.objective.system.unknowns, self.estimate.w)

    @property
    def _solution(self) -> Solution:
        return Solution(self.estimate.w, self.estimate.theta, self.joint.problem.sizes, self._sampler.model.levels)

    def _slopes(self, rows: Matrix, direct: Matrix) -> Slopes:
        """Those of rows @ w + direct @ theta."""
        reader = self._sampler.model.reader(csr(rows))
        return Slopes(self._sampler, self._solution, self._values, reader, direct if direct.count_nonzero() else None)

    def _product(self, slopes: Slopes, count: int, columns: Array) -> Array:
        """The changes of so many values, for columns of moves of x."""
        _checks.require_memory(8.0 * count * columns.shape[1], f"The errors of {count} values", "ask for fewer")
        found = np.empty((count, columns.shape[1]))
        for place, block in slopes.blocks(self._columns[0].modes, count, columns, TOLERANCE):
            found[place] = block
        return found

    def _changes(self, rows: Matrix, slopes: Matrix, columns: Array) -> Array:
        return self._product(self._slopes(rows, csr(slopes)), rows.shape[0], columns)

    def errors(self, rows: Matrix, slopes: Matrix, is_vague: bool) -> Errors:
        vague = self._columns[1][:, : len(self.slots)] @ (self._vague / self.units[:, None])
        changes = self._changes(rows, slopes, np.hstack([*self._root, *[vague] * is_vague]))
        return Errors(*np.hsplit(changes, [self._root[0].shape[1]]))  # type: ignore[arg-type]

    def _normals(self, seeds: Seeds, count: int) -> Array:
        return normals(seeds, self._root[0].shape[1], self._root[1].shape[1], count)

    def deviations(self, rows: Matrix, slopes: Matrix, count: int, seeds: Seeds) -> Array:
        root, draws = np.hstack(self._root), self._normals(seeds, count)
        return (
            self._changes(rows, slopes, root @ draws)
            if count < len(draws)
            else self._changes(rows, slopes, root) @ draws
        )

    def drawn(self, seeds: Seeds) -> Estimate | None:
        sampler, gaussian, modes = self._sampler, self.joint.gaussian, self._columns[0].modes
        move = (np.hstack(self._root) @ self._normals(seeds, 1))[:, 0]
        numbers, z = np.split(move, [len(self.slots)])
        numbers += gaussian.theta[self.slots]
        z[: gaussian.z.shape[1]] += gaussian.z[self.run]
        theta, model = sampler.whole_theta(numbers, sampler.values(modes, z)), sampler.model
        if (numbers != numbers.clip(*self.joint.parameters.bounds[:, self.slots])).any() or not np.isfinite(
            theta
        ).all():
            return None
        near, guess = self._solved_again, model.guess(self.joint.problem.means)
        found = model.solve(theta, sampler.synthesis(modes).sides(z), guess, near.sizes, ROUNDED, 0, near)
        return self.estimate._replace(w=found.w, theta=theta) if found.levels == model.levels else None

    @cached_property
    def _solved_again(self) -> Solution:
        """With what windows need in order to follow it."""
        sampler, at = self._sampler, self._solution
        if not self.joint.problem.runs[self.run].windows:
            return at
        sides = sampler.synthesis(self.joint.prior.modes).sides(self.joint.gaussian.z[self.run])
        return sampler.model.solve(at.theta, sides, sampler.model.guess(self.joint.problem.means), at.sizes, ROUNDED)

    def spread(self, rows: Matrix, slopes: Matrix) -> Array:
        (wide, columns), rows, slopes, p = self._columns, csr(rows), csr(slopes), len(self.slots)
        sizes = abs(rows) @ np.repeat(self.joint.problem.sizes, self.objective.system.basis.size)
        if is_extreme(sizes).any():  # their squares would leave the range
            sizes = power_of_two(sizes)
            return sizes * self.spread(scaled(rows, 1 / sizes), scaled(slopes, 1 / sizes))
        responses = self._slopes(rows, scaled(slopes, None, 1.0 * ~self.objective.system.unknowns.is_number))
        through = self._product(responses, rows.shape[0], columns[:, :p]) / self.units
        given = responses.norms(wide.modes, rows.shape[0], columns[:, p:], SUMMED)
        direct = slopes[:, self.spanned].toarray() if slopes.nnz else 0 * through
        std = np.hypot(given, row_norms((through + direct) @ self.unit_root))
        if self.null.size:
            floor = FINEST * np.abs(self.estimate.w).max() * row_norms(rows)
            std[self._is_undetermined(through + direct, np.abs(through) + np.abs(direct), given**2 + floor**2)] = np.inf
        return std

    def std(self, table: Matrix) -> Array:
        system = self.objective.system
        rows = system.for_each_field(table)
        return self.spread(rows, sp.csr_array((rows.shape[0], system.unknowns.size))).reshape(system.fields, -1).T

    @cached_property
    def _hat_root(self) -> Array:
        assert self.joint.fit is not None
        return response.hat_root(self.joint.fit, self.run)

    @property
    def leverages(self) -> Array:
        return row_norms(self._hat_root) ** 2

    def hat_rows(self, rows: Array) -> Array:
        return self._hat_root[rows] @ self._hat_root.T

    def chance_of_terms(self) -> float:
        assert self.joint.fit is not None
        return 1.0 if self.joint.is_iterative else response.chance_of_terms(self.joint.fit, self.run)

    def _named(self, shifts: tuple[Array, float] | None) -> dict[str, float]:
        if shifts is None:
            return {}
        names: Sequence[str] = list(self.objective.system.unknowns.numbers.specs)
        return {"the fit": shifts[1]} | {
            repr(name): abs(shift) for name, shift in zip(names, shifts[0][self.slots].tolist())
        }

    def is_clearly_fine(self) -> bool:
        return self.joint.is_clearly_fine

    def scheme_shifts(self, axes: Collection[str]) -> dict[str, float]:
        joint = self.joint
        if (key := tuple(axes)) not in joint.shifts:
            joint.shifts[key] = response.halving(joint.fit or response.resumed(joint.search()), axes)
        return self._named(joint.shifts[key])
