"""An expression in the parameters, with its standard error to first order."""

import math

import numpy as np

from pilr._kernels.tape import broadcast
from pilr.equation import syntax
from pilr.inference.uncertainty.posterior import Posterior


def derived(posterior: Posterior, text: str) -> tuple[float, float]:
    """The error is infinite if the expression changes along a direction that the data do not determine."""
    if not isinstance(text, str) or "=" in text:
        raise ValueError(f"derive takes an expression in the parameters, such as 'beta/gamma', got {text!r}")
    system = posterior.objective.system
    form = system.form_at_points(text)
    if varying := [atom.name for atom in form.known + form.jets if atom.kind != "constant"]:
        raise ValueError(
            f"{syntax.quoted(text)} holds {varying[0]!r}, which is not one number; derive takes only constant "
            "parameters. Use predict(X, quantity=...) for what varies"
        )
    values = {**system.statement.equation.params, **system.unknowns.values(posterior.estimate.theta)}
    inputs = [np.float64(values[atom.name]) for atom in form.known]
    with np.errstate(all="ignore"):
        value = float(broadcast(form.value, inputs)[0])
        slopes = np.array(broadcast(form.sensitivities, inputs) if form.unknown else [], float)
    if not math.isfinite(value):
        at = ", ".join(f"{atom.name} = {x:g}" for atom, x in zip(form.known, inputs))
        raise ValueError(
            f"{syntax.quoted(text)} is {value} at the fit ({at}); check its roots, logarithms and quotients"
        )
    gradient = np.zeros(system.unknowns.size)
    gradient[[system.unknowns.slices[form.known[j].name].start for j in form.unknown]] = slopes
    if not gradient.any() or not np.isfinite(gradient).all():
        return value, math.inf if gradient.any() else 0.0
    return value, posterior.std_in_theta(gradient)
