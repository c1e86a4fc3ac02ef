"""What a fit checks about itself: its scheme, and whether the data determine its unknowns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.discrete.boundaries.corners import AGREE
from pilr.discrete.pitfalls import high_index, strays
from pilr.errors import AccuracyWarning
from pilr.inference.uncertainty.posterior import Posterior
from pilr.linalg.matrices import row_norms
from pilr.variety.ringing import ringing

#: An unknown has run off if it is this many times its start, and its standard error is that many times its value.
RUN_OFF = 30
UNBOUNDED = 3


class Doubts(NamedTuple):
    """What the search for an optimum has left open."""

    rivals: Sequence[Array] = ()  # other values of the unknowns that fit as well
    unexplained: float = 0.0  # the share of the data's variance, if it is large and the starts ended far apart


def check_scheme(posterior: Posterior) -> None:
    """Reports what the discretisation decided, and where it misleads."""
    w, theta, _ = posterior.estimate
    system = posterior.objective.system.at(theta)
    for message in strays(system, w):
        report.warn(message, AccuracyWarning)
    if system.clash > AGREE:
        report.note("conditions clash where they meet; a boundary holds the corner, or else the first one listed")
    if posterior.nu == math.inf:
        for message in filter(None, [high_index(system, system.layout.time), *ringing(system, w, is_forward=False)]):
            report.warn(message, AccuracyWarning)


def _undetermined(names: Sequence[str]) -> str:
    listed = ", ".join(map(repr, names[:-1])) + " and " * (len(names) > 1) + repr(names[-1])
    if len(names) == 1:
        return f"the data do not determine {listed}; fix its value, or observe where it matters"
    return (
        f"the data do not determine {listed}, but only a combination of them; fix one, or write that combination as "
        "one unknown"
    )


def check_unknowns(posterior: Posterior, doubts: Doubts) -> None:
    """Reports the unknowns that the data do not determine or bound, and other values that fit as well."""
    specs = posterior.objective.system.unknowns
    if not specs.size:
        return
    theta = posterior.estimate.theta
    widths = row_norms(posterior.theta_root)
    names = np.repeat(list(specs.slices), [part.stop - part.start for part in specs.slices.values()])
    groups = dict.fromkeys(tuple(dict.fromkeys(names[group].tolist())) for group in posterior.undetermined)
    messages = [_undetermined(group) for group in groups]
    is_far = (np.abs(theta) > RUN_OFF * np.abs(specs.start)) & (specs.start != 0) & specs.is_number
    for j in np.flatnonzero(is_far & np.isfinite(widths) & (widths > UNBOUNDED * np.abs(theta))):
        messages.append(
            f"the data set no limit on {str(names[j])!r}, which ran from {specs.start[j]:.3g} to {theta[j]:.3g}; "
            "give it bounds, or drop its term"
        )
    for rival in [] if groups else doubts.rivals[:1]:
        values = ", ".join(f"{name} = {value:.4g}" for name, value in zip(names[posterior.spanned], rival))
        messages.append(
            f"a second optimum fits the data equally well: {values}. The error bars hold for the first alone; choose "
            "between them with bounds"
        )
    if doubts.unexplained:
        messages.append(
            f"the starts led to different optima, and the best leaves {doubts.unexplained:.0%} of the data's variance, "
            "so a better one may exist. Start the unknowns nearer, or check the equation"
        )
    for message in messages:
        report.warn(message, AccuracyWarning)
    for name in dict.fromkeys(names[specs.is_at_bound(theta) & specs.is_number].tolist()):
        report.note(f"{name!r} is at its bound, which its standard error ignores")
