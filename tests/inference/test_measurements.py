"""Any term can be a measurement. The references are closed forms fitted by SciPy."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from reference import error
from scipy.linalg import block_diag

from pilr import Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, Variety
from pilr.discrete.terms.quantities import expression_term
from pilr.equation.scope import scope_of
from pilr.inference.data.measurements import Column, Measurement, Readings, measurements_of
from pilr.inference.data.noise import Noise
from pilr.inference.data.units import units_of
from pilr.inference.fullspace.fitting import Fitter, Settings
from pilr.inference.fullspace.runs import Runs
from pilr.inference.fullspace.selection import tuned_fit
from pilr.inference.fullspace.starter import Starter
from pilr.inference.fullspace.tuning import Candidates
from pilr.inference.objective import Hyperparameters, Objective
from pilr.linalg.matrices import scaled

BASES = [
    Grid(t=Axis(0, 2, 300, scheme="midpoint", accuracy=4)),
    Chebyshev("t", (0, 2), 22),
    BSpline("t", (0, 2), 80, 5),
]
TIMES = np.linspace(0.1, 2, 20)
EXACT = Hyperparameters(0, np.inf, 0)


def fitter_of(variety, measurements, settings, is_natural):
    objective = Objective(variety.system, measurements, units_of(variety.system, measurements, is_natural))
    return Fitter(Starter(Runs.single(objective), is_natural), settings)


def measured(variety, text, places, y, total, points=None, weights=None):
    scope = scope_of(variety.equation, variety.basis.axes)
    term = expression_term(text, scope, variety.equation.params, variety.basis, points or places, weights)
    return Measurement.of(term, Readings(places, [y], None), total)


def integrals(lows, highs, size):
    """Gauss points in each interval, and the rows that sum over them."""
    x, weights = np.polynomial.legendre.leggauss(size)
    half = (highs - lows)[:, None] / 2
    return (lows[:, None] + half * (x + 1)).ravel(), sp.csr_array(block_diag(*(half[:, None] * weights)))


def compare(posterior, residuals, start):
    found = scipy.optimize.least_squares(residuals, start, jac="3-point", xtol=1e-14, ftol=1e-14)
    variance = 2 * found.cost / (len(found.fun) - len(start))
    count = len(posterior.estimate.theta)
    assert posterior.estimate.theta == pytest.approx(found.x[:count], rel=1e-6)
    root = posterior.theta_root
    assert error(root @ root.T, variance * np.linalg.inv(found.jac.T @ found.jac)[:count, :count]) < 1e-4
    assert posterior.freedoms.sum() == pytest.approx(len(start), abs=1e-6)


@pytest.mark.parametrize("basis", BASES, ids=repr)
def test_a_nonlinear_quantity_with_an_unknown_beside_an_integral(basis):
    def curves(k, level):
        u = level * np.exp(-k * TIMES)
        return np.array([k * u + u**2, (level - u) / k])

    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(0.5)}), basis)
    y = curves(1.3, 2) + np.random.default_rng(0).normal(0, 0.02, (2, 20))
    points, weights = integrals(0 * TIMES, TIMES, 90)
    measurements = [
        measured(variety, "k*u + u^2", {"t": TIMES}, y[0], 40),
        measured(variety, "u", {"t": TIMES}, y[1], 40, {"t": points}, weights),
    ]
    fit = fitter_of(variety, measurements, Settings(tol=1e-13), False).given([EXACT])
    assert fit.converged
    compare(fit.posterior, lambda p: (curves(*p) - y).ravel(), [1.3, 2])


class Logarithmic(Noise):
    is_linear = False

    def residuals(self, predicted, values):
        return np.log(predicted / values) / np.sqrt(len(values))

    def rows(self, slopes, predicted):
        return scaled(slopes, 1 / predicted / np.sqrt(len(predicted)))


@pytest.mark.parametrize("basis", BASES[:2], ids=repr)
def test_a_noise_model_is_one_class(basis):
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(0.5)}), basis)
    y = 2 * np.exp(-0.6 * TIMES + np.random.default_rng(0).normal(0, 0.05, 20))
    (plain,) = measurements_of(variety.system, [Column("u", "u", "gaussian")], Readings({"t": TIMES}, [y], None))
    fitter = fitter_of(variety, [plain._replace(noise=Logarithmic())], Settings(tol=1e-13), False)
    compare(fitter.given([EXACT]).posterior, lambda p: p[1] - p[0] * TIMES - np.log(y), [1, 1])


@pytest.mark.parametrize("unit", [1, 1e6])
def test_a_slab_seen_through_its_flux_and_its_heat_tunes_itself(unit):
    grid = Grid(t=Axis(0, 1, 40, scheme="midpoint"), x=Axis(0, 1, 50))
    conditions = [Condition("u = 0", x=0), Condition("u = 0", x=1)]
    variety = Variety(Equation("u_t = k*u_xx", {"k": 0.2}), grid, conditions=conditions)
    t, rng = np.linspace(0.02, 1, 40), np.random.default_rng(0)
    level = 2 * np.exp(-0.2 * np.pi**2 * t)
    x, weights = integrals(0 * t, 1 + 0 * t, 60)
    places = {"t": t, "x": 0 * t}
    measurements = [
        measured(
            variety, "u", places, 2 / np.pi * level + rng.normal(0, 0.002, 40), 80, {"t": t.repeat(60), "x": x}, weights
        ),
        measured(variety, f"-{unit}*k*u_x", places, unit * (-0.2 * np.pi * level + rng.normal(0, 0.02, 40)), 80),
    ]
    posterior = tuned_fit(
        fitter_of(variety, measurements, Settings(), True), Candidates(None, [np.inf], [2, 3])
    ).posterior
    middle = variety.design(np.c_[t, 0.5 + 0 * t])[10:]
    assert error(middle @ posterior.estimate.w, level[10:]) < 0.01
    assert posterior.noise == pytest.approx([0.002, 0.02 * unit], rel=0.25)
