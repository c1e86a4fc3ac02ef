"""`warm_start`: what a fit takes over from the last one. Unknowns are matched by name, and runs by label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.system import System
from pilr.inference.objective import Estimate
from pilr.inference.problem.sampler import model_of, units_of
from pilr.inference.starts.starter import Precedent, Starter
from pilr.inference.uncertainty.free import FreePosterior
from pilr.regression.results import OneRun, Result, SeveralRuns


def _by_label(last: Result) -> dict[Any, OneRun]:
    return last.runs if isinstance(last, SeveralRuns) else {None: last}


def _is_like(system: System, other: System) -> bool:
    """Whether they have the same fields and unknown functions, on one domain."""
    mine, theirs = (
        (one.names, one.basis.domain, {name: spec.basis.size for name, spec in one.unknowns.functions.items()})
        for one in (system, other)
    )
    return mine == theirs


def _declined(reason: str) -> None:
    report.note(f"the last fit was no start, since {reason}")


def _carried(system: System, run: OneRun, values: Array, others: Array) -> Array:
    """Values for the run's theta as those for the system's, with the `others` for the unknowns that are new."""
    found = others.copy()
    for name in system.unknowns.slices.keys() & run.specs.slices:
        found[system.unknowns.slices[name]] = values[run.specs.slices[name]]
    return found


def estimate_for(system: System, run: OneRun) -> Estimate:
    theta = _carried(system, run, run.theta, system.unknowns.start).clip(*system.unknowns.bounds)
    return Estimate.of(run.coefficients, system)._replace(theta=theta)


def estimates(last: Result | None, system: System, labels: Sequence[Any]) -> list[Estimate] | None:
    """For each run of a fit under the norm. A plain fit has the label None. A new run begins as the first old one."""
    if last is None:
        return None
    if not (_is_like(system, last.variety.system) and system.width == last.variety.n_coefficients):
        _declined("it had other fields or another basis")
        return None
    runs = _by_label(last)
    return [estimate_for(system, runs.get(label, last.first)) for label in labels]


def precedent(last: Result | None, starter: Starter, labels: Sequence[Any]) -> Precedent | None:
    """For a fit in the free values, whose grid may be another. A new run begins as the first old one did."""
    if last is None:
        return None
    posterior, system, slots = last.first.posterior, starter.problem.runs[0].system, starter.problem.slots
    if not isinstance(posterior, FreePosterior) or not _is_like(system, last.variety.system):
        _declined("it had other fields, or was under the norm")
        return None
    joint, problem, before = posterior.joint, posterior.joint.problem, _by_label(last)
    fresh = starter.first_prior(starter.problem, starter.hierarchy.stated, 0)
    has_same_runs = (
        list(labels) == list(before) and model_of(system).grid.shape == model_of(last.variety.system).grid.shape
    )
    if (
        not fresh.may_continue(joint.prior, model_of(system).grid)
        or len(starter.problem.counts) != len(problem.counts)
        or (problem.runs[0].windows and (problem.runs[0].is_apart or not has_same_runs))
    ):
        _declined("it had other free values or another prior, or did not solve its equation")
        return None
    numbers = [list(before).index(label) if label in before else 0 for label in labels]
    units, is_number = units_of(system.unknowns), system.unknowns.is_number
    theta, scale = np.empty((2, starter.problem.unknowns))
    for own, k in zip(slots, numbers):
        run = list(before.values())[k]
        scales = np.zeros(len(run.theta))
        scales[run.specs.is_number] = posterior.units * joint.parameters.scale[problem.slots[k]]
        theta[own] = estimate_for(system, run).theta[is_number] / units
        scale[own] = _carried(system, run, scales, np.abs(system.unknowns.start))[is_number] / units
    return Precedent(
        theta.clip(*starter.parameters.bounds),
        joint.gaussian.z[numbers],
        starter.parameters._replace(scale=np.maximum(scale, starter.parameters.scale * starter.is_linear)),
        fresh.continuing(joint.prior),
        problem.means,
        problem.sizes,
        problem.reading_noise,
        starter.hierarchy.at_position(joint.gaussian.position).grid.size,
        [problem.runs[k].windows for k in numbers],
        False,
        joint.kind,
    )
