"""`warm_start`: what a fit takes over from the last one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pilr import report
from pilr.discrete.system import System
from pilr.inference.objective import Estimate
from pilr.inference.problem import model_of, units_of
from pilr.inference.starts import Precedent, Starter
from pilr.inference.uncertainty.laplace import FreePosterior
from pilr.regression.results import OneRun, Result, SeveralRuns


def _by_label(last: Result) -> dict[Any, OneRun]:
    return last.runs if isinstance(last, SeveralRuns) else {None: last}


def _has_same_unknowns(system: System, other: System) -> bool:
    layouts = [(one.names, one.basis.domain, one.unknowns.slices) for one in (system, other)]
    return layouts[0] == layouts[1]


def _declined(reason: str) -> None:
    report.note(f"the last fit was no start, since {reason}")


def estimates(last: Result | None, system: System, labels: Sequence[Any]) -> list[Estimate | None]:
    """For each run of a fit under the norm. A plain fit has the label None."""
    if last is None:
        return [None] * len(labels)
    if not _has_same_unknowns(system, last.variety.system) or system.width != last.variety.n_coefficients:
        _declined("it had other unknowns or another basis")
        return [None] * len(labels)
    runs = [_by_label(last).get(label) for label in labels]
    return [
        one and Estimate.of(one.coefficients, system)._replace(theta=one.theta.clip(*system.unknowns.bounds))
        for one in runs
    ]


def precedent(last: Result | None, starter: Starter, labels: Sequence[Any]) -> Precedent | None:
    """For a fit in the free values, whose grid may be another. A new run begins as the first old one did."""
    if last is None:
        return None
    posterior, system = last.first.posterior, starter.problem.runs[0].system
    if not isinstance(posterior, FreePosterior) or not _has_same_unknowns(system, last.variety.system):
        return _declined("it had other unknowns, or was under the norm")
    joint, before = posterior.joint, _by_label(last)
    fresh = starter.first_prior(starter.problem, starter.ladder.stated, 0)
    is_in_windows = joint.problem.runs[0].windows is not None
    if (
        joint.problem.runs[0].is_apart
        or not fresh.may_continue(joint.prior, model_of(system).grid)
        or len(starter.problem.counts) != len(joint.problem.counts)
        or (is_in_windows and (list(labels) != list(before) or system.basis is not last.variety.basis))
    ):
        return _declined("it had other free values or another prior, or did not solve its equation")
    numbers = [list(before).index(label) if label in before else 0 for label in labels]
    runs = [list(before.values())[k] for k in numbers]
    theta = np.empty(starter.problem.unknowns)
    theta[starter.problem.slots] = [one.theta[system.unknowns.is_number] / units_of(system.unknowns) for one in runs]
    scale = np.empty(len(theta))
    scale[starter.problem.slots] = (
        joint.parameters.scale[joint.problem.slots[numbers]] * posterior.units / units_of(system.unknowns)
    )
    problem = joint.problem
    return Precedent(
        theta.clip(*starter.parameters.bounds),
        joint.gaussian.z[numbers],
        starter.parameters._replace(scale=scale),
        fresh.continuing(joint.prior),
        problem.means,
        problem.sizes,
        np.sqrt(problem.variances * problem.n) / problem.scales,
        starter.ladder.at_rung(joint.gaussian.rung).grid.size,
        [problem.runs[k].windows for k in numbers],
        False,
        joint.kind,
    )
