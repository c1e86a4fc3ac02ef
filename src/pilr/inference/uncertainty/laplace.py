"""The posterior of a fit in the free values. It is one Gaussian: theta with its errors under the weak prior, and z
given theta under the tuned one."""

import math
from typing import NamedTuple, cast

import numpy as np

from pilr._cached import cached_property
from pilr._types import Array, Matrix
from pilr.discrete.inputs.unknowns import Unknowns
from pilr.equation import Matern
from pilr.forward.functions import spaces_of
from pilr.forward.grids import halved
from pilr.inference.fit import Fit
from pilr.inference.hessian.cholesky import Cholesky
from pilr.inference.hessian.schur import Hessian
from pilr.inference.hierarchy import GridHierarchy
from pilr.inference.optimise.iterative import IterativeSearch
from pilr.inference.optimise.parameters import Degeneracy, Parameters
from pilr.inference.optimise.search import Search
from pilr.inference.prior import Prior
from pilr.inference.problem.runs import Discretisation, Problem
from pilr.inference.problem.sampler import model_of
from pilr.inference.uncertainty import curvature, response
from pilr.inference.uncertainty.functions import FunctionPosterior
from pilr.inference.uncertainty.posterior import has_converged
from pilr.linalg.matrices import (
    reciprocal,
    row_norms,
)


class Gaussian(NamedTuple):
    """For all the runs. Given theta, the z that they share moves by the `drift`, and has the `common_root` of a
    covariance. Given both, a run's own z moves by its `coupling`, and has its `root`. The Jacobians came from the grid
    on that `position` of the hierarchy. An iterative search leaves the roots without columns, to be drawn when
    needed."""

    theta: Array
    z: Array
    theta_root: Matrix  # sparse
    null: Array
    drift: Array
    common_root: Array
    couplings: Array
    roots: Array
    hyper_root: Array
    freedoms: Array
    position: int


def _degeneracy(fit: Fit) -> Degeneracy:
    """The directions that nothing determines turn with theta, so they are found again at the answer itself."""
    search, before = fit.search.copy(), fit.mode.degeneracy
    if not (before.null.size or (fit.weak.theta_errors > search.parameters.reach(fit.exact.theta)).any()):
        return before
    search.trial, search.jacobians = fit.exact, None
    found = search.degeneracy(search.linearised().grams.combined(search.problem.variances))
    return found if found.null.size >= before.null.size else before


def _common_root(fit: Fit, by_hyper: Array, cotangents: Array) -> Array:
    """That of the unknown functions. Their readings often say little of the fine scales, so the prior's variances are
    averaged over the hyperparameters. The mode's distance from that under those variances counts too."""
    prior, evidence = fit.search.prior, fit.mode.evidence
    precision, unknowns, still = prior.precision.copy(), evidence.unknowns, np.zeros((len(fit.exact.theta), 1))
    for one, root in zip(prior.spectra, prior.parts(by_hyper)):
        if one.sharers:
            precision[one.modes.entries] = 1 / one.mean_variances(one.modes.indices, root)
    wide = Hessian(evidence.grams, unknowns.slots, precision, unknowns.precision, unknowns.is_held)
    moves = (
        wide.z_step((prior.shares * (precision - prior.precision) * fit.exact.z)[..., None], still),
        fit.tuned.z_step(cotangents, still.repeat(len(by_hyper), axis=1)),
    )
    return np.hstack([wide.common_factor.root(), *(one[0, wide.common] for one in moves)])


def gaussian_of(fit: Fit, hierarchy: GridHierarchy) -> Gaussian:
    """The uncertainty of the hyperparameters adds to that of z, to first order."""
    prior, evidence = fit.search.prior, fit.mode.evidence
    tuned, by_hyper, p = fit.tuned, Cholesky(evidence.information / 2).root(), fit.tuned.slots.shape[1]
    cotangents = (prior.shares * prior.precision * fit.exact.z)[..., None] * (prior.slopes @ by_hyper)
    common_root = _common_root(fit, by_hyper, cotangents) if len(tuned.common) else np.empty((0, 0))
    own = cotangents[:, tuned.own]
    roots = (
        own[..., :0]
        if fit.search.is_iterative
        else np.concatenate([tuned.factors.root(), tuned.factors.solve(own)], axis=2)
    )
    drift, couplings, (null, null_z, *_) = tuned.drift, tuned.couplings.copy(), _degeneracy(fit)
    if null.size:  # along those directions the prior holds nothing back
        held, common = null * fit.weak.is_held[:, None], null_z[0, tuned.common]
        drift = drift + (common - drift @ null) @ np.linalg.pinv(held)
        for coupling, z, slots in zip(couplings, null_z[:, tuned.own], tuned.slots):
            coupling[:, :p] += (z - coupling @ np.vstack([null[slots], common])) @ np.linalg.pinv(held[slots])
    freedoms = evidence.freedoms + fit.search.spent
    for run, root in zip(fit.search.problem.runs, roots):
        if run.windows and run.is_apart:  # the same sides move all its windows, whose errors are their own
            root[run.windows.entries] *= math.sqrt(len(run.windows.joints) + 1)
    parts = curvature.theta_root(fit), null, drift, common_root, couplings, roots, by_hyper
    return Gaussian(*fit.exact[:2], *parts, freedoms, hierarchy.position(fit.search.coarse))


class Laplace:
    """What all the runs share. A search at the mode is kept only while the fit checks itself."""

    def __init__(
        self,
        problem: Problem,
        unknowns: Unknowns,
        parameters: Parameters,
        prior: Prior,
        gaussian: Gaussian,
        fit: Fit | None = None,
    ) -> None:
        self.problem = problem
        #: The unknowns with the priors that the user gave them.
        self.stated = Parameters.of(unknowns, problem.slots)
        self.parameters = parameters
        self.prior = prior
        self.gaussian = gaussian
        self.fit = fit
        self.shifts: dict[tuple[str, ...], tuple[Array, float] | None] = {}

    @property
    def is_iterative(self) -> bool:
        return self.gaussian.roots.shape[1] > 0 and not self.gaussian.roots.size

    @property
    def kind(self) -> type[Search]:
        return IterativeSearch if self.is_iterative else Search

    @cached_property
    def roots(self) -> Array:
        """That of each run's own z."""
        return cast(IterativeSearch, self.search()).draws() if self.is_iterative else self.gaussian.roots

    @property
    def priors(self) -> dict[str, Matern]:
        return self.prior.by_name(self.gaussian.z[0])

    def _functions(self, prior: Prior, root: Array, by_hyper: Array) -> dict[str, FunctionPosterior]:
        """For these roots of the covariances of the z that the runs share, and of the hyperparameters."""
        system, gaussian, found = self.problem.runs[0].system, self.gaussian, {}
        lengths = np.abs(gaussian.null.T / self.parameters.reach(gaussian.theta)).max(axis=1, initial=0)
        null = gaussian.drift @ gaussian.null * reciprocal(lengths)
        spectra = (pair for pair in zip(prior.spectra, prior.parts(by_hyper)) if pair[0].sharers)
        for (one, hyper_root), space in zip(spectra, spaces_of(system)):
            value = space.at(one.modes, gaussian.z[0, one.modes.entries])
            own = np.flatnonzero(prior.sharers).searchsorted(one.modes.entries)
            found[one.name] = FunctionPosterior(one, value, root[own], hyper_root, null[own], model_of(system).grid)
        return found

    @cached_property
    def functions(self) -> dict[str, FunctionPosterior]:
        """Those of the unknown functions."""
        gaussian = self.gaussian
        root = np.hstack([gaussian.drift @ gaussian.theta_root, gaussian.common_root])
        return self._functions(self.prior, root, gaussian.hyper_root)

    @cached_property
    def is_clearly_fine(self) -> bool:
        assert self.fit is not None
        return response.is_clearly_fine(self.fit)

    def unresolved(self) -> dict[str, float]:
        """For each unknown function, the share of its domain on which the data barely determine it. Readings that say
        little also tune a prior that expects little, so they must resolve an ordinary one as well."""
        if not self.functions:
            return {}
        assert self.fit is not None
        evidence, prior = self.fit.mode.evidence, self.prior.ordinary
        unknowns = evidence.unknowns
        hessian = Hessian(evidence.grams, unknowns.slots, prior.precision, unknowns.precision, unknowns.is_held)
        root = np.hstack([hessian.drift @ hessian.theta_root, hessian.common_factor.root()])
        others = self._functions(prior, root, 0 * self.gaussian.hyper_root)
        return {
            name: float(np.mean(one.is_unresolved() | others[name].is_unresolved()))
            for name, one in self.functions.items()
            if not one.is_undetermined
        }

    def search(self, grid: Discretisation | None = None, prior: Prior | None = None) -> Search:
        """From the estimate, on the stated grid or on this one. Raises ValueError if that blows up."""
        problem, gaussian = self.problem, self.gaussian
        hierarchy = GridHierarchy(problem.runs, Discretisation(problem.runs))
        trial = problem.solved(grid or hierarchy.stated, self.prior.modes, gaussian.theta, gaussian.z)
        if trial is None:
            raise ValueError("the fit blows up when it is solved again")
        search = self.kind(problem, self.parameters, prior or self.prior, trial, lambda: None)
        search.coarse = hierarchy.at_position(gaussian.position)
        return search

    def grid_shifts(self) -> list[dict[str, float]]:
        """For each run and unknown, how far steps half as long move it, in standard errors."""
        unknowns, shifts, of_functions = self.problem.runs[0].system.unknowns, np.zeros(len(self.gaussian.theta)), {}
        if unknowns.size:
            finer = Discretisation(self.problem.runs, lambda system: halved(system, system.basis.axes))
            before, after = (response.resumed(self.search(grid)) for grid in (None, finer))
            errors = row_norms(self.gaussian.theta_root) * ~self.gaussian.null.any(axis=1)
            factor = 1 if has_converged(before.outcome) and has_converged(after.outcome) else math.nan
            shifts = factor * np.divide(after.exact.theta - before.exact.theta, errors, out=shifts, where=errors > 0)
            values = zip(self.functions.items(), before.exact.states[0].values, after.exact.states[0].values)
            of_functions = {name: factor * one.shift(b.coefficients - a.coefficients) for (name, one), a, b in values}
        by_run = (
            dict(zip(unknowns.numbers.specs, shifts[slots].tolist())) | of_functions for slots in self.problem.slots
        )
        return [{name: found[name] for name in unknowns.specs} for found in by_run]

    @cached_property
    def noise(self) -> Array:
        """For each column, that of a reading of average weight, or the one that was stated."""
        problem = self.problem
        known = np.array([one.known for one in problem.runs[0].measurements])
        shares = np.sum([[one.summary.share for one in run.measurements] for run in problem.runs], axis=0)
        with np.errstate(all="ignore"):
            return np.where(known, known, np.sqrt(problem.variances) / problem.scales) * np.sqrt(
                problem.counts / shares
            )
