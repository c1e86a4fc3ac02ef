"""Whether a smooth basis has enough functions.

The fit's own predictions are fitted again, on its basis and on a larger one. They have no noise, so the two differ only
by what the smaller basis gets wrong in the equation.
"""

import copy
import functools
import math
import operator

import numpy as np

from pilr import report
from pilr._types import Array
from pilr.bases import Basis, BSpline
from pilr.bases.base import factors_of
from pilr.bases.points import as_matrix
from pilr.discrete.grid.accuracy import finer, on_basis, rough_smooth_error
from pilr.discrete.system import System
from pilr.discrete.terms.observed import term_of
from pilr.inference.data.measurements import Measurement
from pilr.inference.data.noise import Adaptive, Gaussian
from pilr.inference.diagnostics.diagnosis import largest_shift
from pilr.inference.fullspace.fitting import Fitter, Settings
from pilr.inference.fullspace.posterior import FullPosterior
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.starter import Starter
from pilr.inference.objective import Estimate, Objective
from pilr.inference.uncertainty.posterior import PRECISE, VALUE_SHIFT
from pilr.linalg.matrices import row_norms
from pilr.linalg.plain import solve

#: A global basis grows by this factor, since its error falls faster than any power. A spline's cells are halved.
GROWTH = 1.5
#: Each fit starts at its answer but for the basis's error, so it takes no more steps than this.
STEPS = 4


def _carried(w: Array, factors: list[Basis], k: int, larger: Basis) -> Array:
    """The same fields, with factor k replaced."""
    points, _ = larger.quadrature()
    lines = np.moveaxis(w.reshape(-1, *(factor.size for factor in factors)), k + 1, 0)
    table = as_matrix(larger.table(points, {}))
    values = as_matrix(factors[k].table(points, {})) @ lines.reshape(len(lines), -1)
    return np.moveaxis(solve(table, values, table[:0], 0, 0).reshape(-1, *lines.shape[1:]), 0, k + 1).ravel()


def _noiseless(posterior: FullPosterior, one: Measurement, system: System) -> Measurement:
    """What the fit predicts at the places of some of the readings, which weigh as much as all, read in this system."""
    stated = posterior.objective.system
    w, theta, _ = posterior.estimate
    if one.witness is None:
        return one._replace(term=term_of(system, system.names[0], dict.fromkeys(system.basis.axes, np.empty(0))))
    points, sample = one.witness
    values = sample.term.at(stated.unknowns, theta).value(w)
    noise = copy.copy(sample.noise)
    if isinstance(noise, Adaptive):
        noise.working = values
    elif isinstance(noise, Gaussian) and noise.factors is not None:
        noise.factors = noise.factors * math.sqrt(one.summary.n / len(values))
    term = term_of(system, one.quantity or system.names[one.field or 0], points)
    return one._replace(term=term, values=values, noise=noise, witness=None)


def _refitted(posterior: FullPosterior, system: System, start: Estimate, offset: Array | None) -> tuple[Array, Array]:
    """The unknowns, and the weighted residuals."""
    stated = posterior.objective
    measurements = [_noiseless(posterior, one, system) for one in stated.measurements]
    objective = Objective(system, measurements, stated.units._replace(offset=offset))
    hyper = posterior.hyper.for_errors._replace(
        nu=posterior.hyper.nu * stated.system.size / system.size, is_centred=False
    )
    fitter = Fitter(Starter(Runs.single(objective), True), Settings(max_iter=STEPS))
    (found,) = fitter.given([hyper], start=[start]).estimates
    return found.theta, objective.residuals(found)


def _standard_error(posterior: FullPosterior) -> float:
    """That of all the weighted fitted values together."""
    return math.sqrt(posterior.misfit / posterior.objective.n * max(posterior.freedoms.sum(), 1))


def _is_clearly_fine(posterior: FullPosterior) -> bool:
    objective = posterior.objective
    w, theta, _ = posterior.estimate
    if len(theta) or any(one.field is None or one.noise.name != "gaussian" for one in objective.measurements):
        return False
    errors = rough_smooth_error(objective.system, w)
    read = [errors[one.field] * objective.units.weight(k) for k, one in enumerate(objective.measurements)]
    return bool(max(read) < VALUE_SHIFT * _standard_error(posterior))


def basis_shifts(posterior: FullPosterior) -> dict[str, dict[str, float]]:
    """For each axis that can have more functions, how far those move the unknowns and the fit, in standard errors."""
    objective = posterior.objective
    system, offset = objective.system, objective.units.offset
    w, theta, _ = posterior.estimate
    factors = factors_of(system.basis)
    larger = [finer(factor, 2 if isinstance(factor, BSpline) else GROWTH) for factor in factors]
    if larger == factors:
        return {}
    error = _standard_error(posterior)
    widths = row_norms(posterior.theta_root)
    numbers = {
        name: part.start for name, part in system.unknowns.slices.items() if system.unknowns.is_number[part.start]
    }
    shifts = {}
    with report.recording(), report.collecting():  # what these fits try and find is not the user's fit's
        before, residuals = _refitted(posterior, system, posterior.estimate, offset)
        for k in (k for k, factor in enumerate(factors) if larger[k] is not factor):
            basis = functools.reduce(operator.mul, [*factors[:k], larger[k], *factors[k + 1 :]])
            start = posterior.estimate._replace(w=_carried(w, factors, k, larger[k]))
            moved = None if offset is None else _carried(offset, factors, k, larger[k])
            after, changed = _refitted(posterior, on_basis(system, basis), start, moved)
            moves = np.abs(after - before)
            shifts[factors[k].axes[0]] = {"the fit": float(np.linalg.norm(changed - residuals)) / error} | {
                repr(name): moves[j] / widths[j] for name, j in numbers.items() if moves[j] > PRECISE * abs(theta[j])
            }
    return shifts


def too_few_functions(posterior: FullPosterior) -> str | None:
    """The warning, if it is due. Trials of the user's own choosing state another problem than the equation's."""
    system = posterior.objective.system
    if system.is_on_nodes or system.statement.trials is not None or system.kept is not None or not posterior.hyper.nu:
        return None
    try:
        shifts = {} if _is_clearly_fine(posterior) else basis_shifts(posterior)
    except (MemoryError, ValueError, np.linalg.LinAlgError) as error:
        report.note(f"the basis was not checked against a larger one, since {error}")
        return None
    found = [(own[name], name, axis) for axis, own in shifts.items() if (name := largest_shift(own))]
    if not found:
        return None
    shift, name, axis = max(found)
    return (
        f"the basis has too few functions for these data: more of them move {name} by about {shift:.1f} standard "
        f"errors, which the error bars leave out. Enlarge it along {axis}"
    )
