import math

import numpy as np
import pytest
from reference import dense

from pilr import Axis, Equation, Grid, PIKernel, Variety, bounds, gallery


def test_formulas_by_hand():
    assert bounds.log_beta(1, 10**7) == 0 and bounds.log_beta(2, 3) == pytest.approx(math.log(162))
    assert bounds.log_covering_number(0.5, 2, 10, 3, math.log(4)) == pytest.approx(math.log(240**2 * 8))
    constants = {
        "sigma": 0.1,
        "M": 2,
        "eta": 0.5,
        "radius": 3,
        "Gamma": 2,
        "log_beta": 4 - math.log(2),
        "delta": 2 / math.e**9,
        "C": 5,
    }
    assert bounds.minimax_risk(100, 1, 55, **constants) == pytest.approx(1.2 * (math.sqrt(math.log(55)) + 2 + 6))
    n = bounds.samples_needed(0.01, 20, 8020, **constants)
    assert bounds.minimax_risk(n, 20, 8020, **constants) <= 0.01 < bounds.minimax_risk(n - 1, 20, 8020, **constants)
    first = 3 * 8 * 2 * 5 * (math.sqrt(4 / 100 * math.log(2 * 4 * 50 / 10)) + math.sqrt(math.log(2) / 100))
    second = max(math.sqrt(8**4 / 100 * math.log(40)), 64 * math.log(100) / 100 * math.log(120))
    constants = {"sigma": 0, "F_max": 2, "delta": 0.1, "C": (3, 1, 1)}
    assert bounds.generalization_gap(100, 4, 50, M=5, **constants) == pytest.approx(first + second)
    assert bounds.network_generalization_gap(100, 4, 50, lipschitz=5, **constants) == pytest.approx(first + second)
    with pytest.raises(ValueError, match="in that order"):
        bounds.minimax_risk(10, 50, 4)


def test_degrees():
    varieties = [gallery.heat().variety, gallery.bernoulli(linear=False).variety, gallery.nonlinear_diffusion().variety]
    assert [variety.degree for variety in varieties] == [1, 2, 3]
    with pytest.raises(ValueError, match="not polynomial"):
        bounds.log_beta(Variety(Equation("u_t = sin(u)"), varieties[1].basis).degree, 100)


@pytest.mark.parametrize("problem", [lambda: gallery.oscillator(4, weak=True), lambda: gallery.heat(20, 5)])
def test_proposition_3_7(problem):
    variety = problem().variety
    D = dense(variety.matrix())
    bound = bounds.effective_dimension_bound(variety, 0.1, 0.01)
    assert bound == pytest.approx(np.sum(1 / (1.1 + 0.01 * np.linalg.eigvalsh(D.T @ dense(variety.gram()) @ D))))
    assert PIKernel(variety, 0.1, 0.01).effective_dimension() <= bound
    assert bounds.effective_dimension_bound(variety, 0.1, np.inf) == pytest.approx(variety.dimension().value / 1.1)


def test_proposition_4_4_checks_its_premises():
    assert bounds.dimension_lower_bound(gallery.nonlinear_diffusion(20, 10).variety) == 10
    grid = Grid(t=Axis(0, 1, 2))
    with pytest.raises(ValueError, match="full row rank"):
        bounds.dimension_lower_bound(Variety(Equation(["u", "u + v^2"], fields=["u", "v"]), grid))
    with pytest.raises(ValueError, match=r"p\(0\)"):
        bounds.dimension_lower_bound(Variety(Equation("u_t = exp(u)"), grid))


def test_constants_from_a_variety():
    variety, t = gallery.oscillator(8).variety, np.arange(8) * np.pi / 4
    assert bounds.feature_bound(variety) == pytest.approx(3)
    assert (bounds.restricted_eigenvalue(variety, t), bounds.restricted_eigenvalue(variety, t[:1])) == (
        pytest.approx(0.5),
        0,
    )
    variety = gallery.bernoulli(20, linear=False).variety
    assert bounds.restricted_eigenvalue(variety, variety.basis.nodes, at=variety.simulate(1)) == pytest.approx(1 / 20)
