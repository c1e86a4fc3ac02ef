"""The posterior of a fit in the free values. It is one Gaussian: theta with its errors under the weak prior, and z
given theta under the tuned one."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.forward.grids import halved
from pilr.forward.modes import Synthesis
from pilr.forward.stepping import Solution
from pilr.inference.data.units import Units
from pilr.inference.evidence import combined
from pilr.inference.fit import Fit
from pilr.inference.hessian import Cholesky
from pilr.inference.ladder import Ladder
from pilr.inference.objective import SPARE_DIGITS, Estimate, Objective, highest_order
from pilr.inference.optimise import Search
from pilr.inference.parameters import INVOLVED, Degeneracy, Parameters
from pilr.inference.prior import Prior
from pilr.inference.problem import Discretisation, Problem, model_of, units_of
from pilr.inference.uncertainty import response
from pilr.inference.uncertainty.posterior import FINEST, Posterior, has_converged
from pilr.linalg.matrices import csr, is_extreme, reciprocal, roughness, row_norms

#: The tolerance of a level in a sweep for error bars.
TOLERANCE = 1e-4
#: Such a sweep has no more than this many entries in its columns (128 MB), or else that many columns.
ENTRIES = 2**24
LEAST_COLUMNS = 16
#: As many modes again join the bands with their prior's variance, if that is over this share of the posterior's.
OMITTED = 0.02
#: A variance under this share of its terms is rounding.
ROUNDING = 1e-13
#: The orders of the smoothness norm that can stand for a prior.
ORDERS = (2, 4)


class Gaussian(NamedTuple):
    """For all the runs. Given theta, a run's z moves by its `coupling`, and has its `root` of a covariance. The
    Jacobians came from the grid on that `rung` of the ladder."""

    theta: Array
    z: Array
    theta_root: Array
    null: Array
    couplings: Array
    roots: Array
    freedoms: Array
    rung: int


def _degeneracy(fit: Fit) -> Degeneracy:
    """The directions that nothing determines turn with theta, so they are found again at the answer itself."""
    search, before = fit.search.copy(), fit.mode.degeneracy
    if not (before.null.size or (row_norms(fit.weak.theta_root) > search.parameters.reach(fit.exact.theta)).any()):
        return before
    search.trial, search.jacobians = fit.exact, None
    found = search.degeneracy(combined(search.linearised().grams, search.problem.variances))
    return found if found.null.size >= before.null.size else before


def gaussian_of(fit: Fit, ladder: Ladder) -> Gaussian:
    """The uncertainty of the hyperparameters adds to that of z, to first order."""
    prior, evidence = fit.search.prior, fit.mode.evidence
    by_hyper = Cholesky(evidence.information / 2).root()
    roots = [
        np.hstack([factor.root(), factor.solve(prior.slopes * (prior.precision * z)[:, None]) @ by_hyper])
        for factor, z in zip(fit.tuned.factors, fit.exact.z)
    ]
    couplings, (null, null_z, *_) = np.array(fit.tuned.couplings), _degeneracy(fit)
    for coupling, z, slots in zip(couplings, null_z, fit.search.problem.slots) if null.size else ():
        held = null[slots] * fit.weak.is_held[slots, None]  # along those directions the prior holds nothing back
        coupling += (z - coupling @ null[slots]) @ np.linalg.pinv(held)
    return Gaussian(
        *fit.exact[:2],
        fit.weak.theta_root,
        null,
        couplings,
        np.array(roots),
        evidence.freedoms,
        ladder.rung(fit.search.coarse),
    )


class Laplace:
    """What all the runs share. A search at the mode is kept only while the fit checks itself."""

    def __init__(
        self, problem: Problem, parameters: Parameters, prior: Prior, gaussian: Gaussian, fit: Fit | None = None
    ) -> None:
        self.problem = problem
        self.parameters = parameters
        self.prior = prior
        self.gaussian = gaussian
        self.fit = fit
        self.shifts: dict[tuple[str, ...], tuple[Array, float] | None] = {}

    def search(self, grid: Discretisation | None = None, prior: Prior | None = None) -> Search:
        """From the estimate, on the stated grid or on this one. Raises ValueError if that blows up."""
        problem, gaussian = self.problem, self.gaussian
        ladder = Ladder(problem.runs, Discretisation(problem.runs))
        trial = problem.solved(grid or ladder.stated, self.prior.modes, gaussian.theta, gaussian.z)
        if trial is None:
            raise ValueError("the fit blows up when it is solved again")
        search = Search(problem, self.parameters, prior or self.prior, trial, lambda: None)
        search.coarse = ladder.at_rung(gaussian.rung)
        return search

    def grid_shifts(self) -> list[dict[str, float]]:
        """For each run and unknown, how far steps half as long move it, in standard errors."""
        names = list(self.problem.runs[0].system.unknowns.specs)
        shifts = np.zeros(len(self.gaussian.theta))
        if names:
            finer = Discretisation(self.problem.runs, lambda system: halved(system, system.basis.axes))
            before, after = (response.resumed(self.search(grid)) for grid in (None, finer))
            errors = row_norms(self.gaussian.theta_root) * ~self.gaussian.null.any(axis=1)
            shifts = np.divide(after.exact.theta - before.exact.theta, errors, out=shifts, where=errors > 0)
            shifts *= 1 if has_converged(before.outcome) and has_converged(after.outcome) else math.nan
        return [dict(zip(names, shifts[slots].tolist())) for slots in self.problem.slots]

    @property
    def noise(self) -> Array:
        """For each column, that of a reading of average weight, or the one that was stated."""
        problem = self.problem
        known = np.array([one.known for one in problem.runs[0].measurements])
        shares = np.sum([[one.summary.share for one in run.measurements] for run in problem.runs], axis=0)
        with np.errstate(all="ignore"):
            return np.where(known, known, np.sqrt(problem.variances) / problem.scales) * np.sqrt(
                problem.counts / shares
            )


def _root(covariance: Array, sizes: Array) -> Array:
    """Of a matrix that may be singular, whose entries are differences of products of these sizes."""
    values, vectors = np.linalg.eigh(covariance * reciprocal(sizes) * reciprocal(sizes)[:, None])
    return sizes[:, None] * vectors * np.sqrt(np.where(values > ROUNDING, values, 0))


class FreePosterior(Posterior):
    """That of one `run`, whose solution is w. Its rows are weighted to the variance 1."""

    nu = math.inf
    variance = 1.0

    def __init__(self, joint: Laplace, run: int, w: Array) -> None:
        self.joint = joint
        self.run = run
        system, measurements, self.slots = joint.problem.runs[run]
        self.objective = Objective(system, measurements, joint.problem.units)
        self.units = units_of(system.unknowns)
        self.estimate = Estimate(w, self.units * joint.gaussian.theta[self.slots], np.empty((0, len(self.slots))))

    @property
    def order(self) -> int:
        orders = [round(math.exp(one.hyper[1])) for one in self.joint.prior.spectra if len(one.modes.entries)]
        highest = min(ORDERS[1], highest_order(self.objective.system.basis, SPARE_DIGITS))
        return int(np.clip(orders[0], ORDERS[0], highest)) if orders else 0

    @property
    def freedoms(self) -> Array:
        counts = np.array([len(one.values) for one in self.objective.measurements])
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
        if len(slots) == 1:
            return self.units[:, None] * np.pad(root, ((0, 0), (0, len(root) - root.shape[1]))), lost
        own = root[self.slots]
        shared = root[slots[0][slots[0] == slots[1]]]
        shared = shared[shared.any(axis=1)]
        common = own @ np.linalg.qr(shared.T)[0]
        rest = _root(own @ own.T - common @ common.T, row_norms(own)) if len(own) else own
        return self.units[:, None] * np.hstack([np.pad(common, ((0, 0), (0, len(own) - common.shape[1]))), rest]), lost

    @cached_property
    def _columns(self) -> tuple[Synthesis, Array]:
        """Moves of x: one for each unknown, with z following it, and then those of a root of z's covariance."""
        joint, gaussian = self.joint, self.joint.gaussian
        model = model_of(self.objective.system)
        prior, root = joint.prior, gaussian.roots[self.run]
        further = {k: one.next_modes(len(one.modes.entries), [model.grid]) for k, one in enumerate(prior.spectra)}
        wide = prior.with_modes(further)
        matters = {
            k: further[k]
            for k, (one, other) in enumerate(zip(prior.modes, wide.modes))
            if np.sum(1 / wide.precision[other.entries[len(one.entries) :]]) > OMITTED * np.sum(root[one.entries] ** 2)
        }
        wide = prior.with_modes(matters)
        p, added = len(self.slots), wide.size - prior.size
        columns = np.zeros((p + wide.size, p + root.shape[1] + added))
        columns[:p, :p] = np.diag(self.units)
        columns[p : p + prior.size, : p + root.shape[1]] = np.hstack([gaussian.couplings[self.run], root])
        columns[p + prior.size :, p + root.shape[1] :] = np.diag(wide.precision[prior.size :] ** -0.5)
        return Synthesis(model, wide.modes), columns

    def _responses(self, rows: Matrix) -> tuple[Array, Array]:
        """The slopes of rows @ w in theta, and its variance given theta. The sweeps go by rows or by columns, whichever
        are fewer."""
        model, (synthesis, columns) = model_of(self.objective.system), self._columns
        at = Solution(self.estimate.w, self.estimate.theta, self.joint.problem.sizes, model.levels)
        count, p = rows.shape[0], len(self.slots)
        reader = model.reader(rows)
        batch = max(ENTRIES // (count + model.free.count), LEAST_COLUMNS, p)
        if count < min(columns.shape[1], batch):
            by_theta, sides = model.adjoint(at, reader, np.eye(count), TOLERANCE)
            found = np.vstack([by_theta, synthesis.transposed(sides)]).T @ columns
            return found[:, :p] / self.units, row_norms(found[:, p:])
        slopes, std = np.empty((count, 0)), np.zeros(count)
        for first in range(0, columns.shape[1], batch):
            some = columns[:, first : first + batch]
            found = model.tangent(at, reader, some[:p], synthesis.changes(some[p:]), TOLERANCE)
            slopes, found = (slopes, found) if first else (found[:, :p].copy(), found[:, p:])
            std = np.hypot(std, row_norms(found))
        return slopes / self.units, std

    def spread(self, rows: Matrix, slopes: Array) -> Array:
        through, given = self._responses(rows := csr(rows))
        std = np.hypot(given, row_norms((through + slopes) @ self.unit_root))
        if self.null.size:
            floor = FINEST * np.abs(self.estimate.w).max() * row_norms(rows)
            std[self._is_undetermined(through + slopes, np.abs(through) + np.abs(slopes), given**2 + floor**2)] = np.inf
        return std

    def std(self, table: Matrix) -> Array:
        system = self.objective.system
        rows = system.for_each_field(table)
        return self.spread(rows, np.zeros((rows.shape[0], len(self.slots)))).reshape(system.fields, -1).T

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
        return response.chance_of_terms(self.joint.fit, self.run)

    def _named(self, shifts: tuple[Array, float] | None) -> dict[str, float]:
        if shifts is None:
            return {}
        names: Sequence[str] = list(self.objective.system.unknowns.specs)
        return {"the fit": shifts[1]} | {
            repr(name): abs(shift) for name, shift in zip(names, shifts[0][self.slots].tolist())
        }

    def is_clearly_fine(self) -> bool:
        assert self.joint.fit is not None
        return response.is_clearly_fine(self.joint.fit)

    def scheme_shifts(self, axes: Collection[str]) -> dict[str, float]:
        joint = self.joint
        if (key := tuple(axes)) not in joint.shifts:
            joint.shifts[key] = response.halving(joint.fit or response.resumed(joint.search()), axes)
        return self._named(joint.shifts[key])
