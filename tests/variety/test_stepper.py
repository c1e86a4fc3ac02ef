"""The compiled stepper of ODEs, against the rows themselves and against differences."""

import numpy as np
import pytest

from pilr import Axis, BSpline, Chebyshev, Condition, Equation, Grid, Unknown, UnknownField, Variety, _native
from pilr.variety import stepper
from pilr.variety.trajectories import trajectories_of

UNKNOWNS = {"a": Unknown(0.3), "b": Unknown(1.2)}


def line(scheme, **options):
    return Axis(0, 1, 60, scheme=scheme, **options)


def stated(text, fields=None, conditions=(), **axes):
    return Variety(Equation(text, UNKNOWNS, fields), Grid(**axes), conditions=conditions)


CASES = {
    **{
        f"logistic, {scheme}": stated("u_t = b*u*(1 - u^a)", t=line(scheme))
        for scheme in ("forward", "backward", "midpoint")
    },
    "second order": stated("u_tt = -b*sin(u) - a*u_t + cos(t)", t=line("central")),
    "bdf2, uneven": stated(
        "u_t = heaviside(t - a) - b*u^2", t=Axis.from_nodes(np.linspace(0, 1, 50) ** 2, scheme="backward", accuracy=2)
    ),
    "algebraic": stated(["u_t = -a*v", "v^3 + v = b*u"], ["u", "v"], t=line("midpoint")),
    "linear system": stated(["u_t = a*v", "v_t = -b*u"], ["u", "v"], [Condition("u = b", t=0)], t=line("midpoint")),
}


@pytest.mark.parametrize("name", CASES)
def test_runs_solve_the_rows_and_tangents_match_differences(name):
    variety = CASES[name]
    twin = trajectories_of(variety.system)
    theta = np.append([0.305, 1.1], [0.4, -0.2][: len(twin.free)])
    guess = np.full(variety.n_coefficients, 0.5)
    w, tangents, levels, _ = twin.stepper.run(theta, guess, len(theta))
    assert twin.is_exact and levels == twin.stepper.levels
    assert twin.system.at(theta[:2]).violation(w) < 1e-13
    assert variety.system.at(theta[:2]).violation(w) < 1e-13
    assert twin.free_values(w) == pytest.approx(theta[2:], abs=0.01)
    for column, step in zip(tangents.T, 1e-6 * np.eye(len(theta))):
        ahead, behind = (twin.stepper.run(theta + sign * step, guess, 0).w for sign in (1, -1))
        assert column == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)
    assert twin.stepper.run(theta, guess, 1).tangents[:, 0] == pytest.approx(tangents[:, -1], rel=1e-10)


def test_a_blow_up_ends_the_run_there():
    twin = trajectories_of(stated("u_t = a*b*u^2", t=Axis(0, 2, 200, scheme="midpoint")).system)
    w, _, levels, _ = twin.stepper.run(np.ones(3), np.ones(201), 3)
    assert 95 < levels <= 100 and w[50] == pytest.approx(2, rel=1e-3)


def test_a_stiff_step_keeps_its_branch():
    twin = trajectories_of(stated("u_t = -a*u/(b + u)", t=Axis(0, 3, 6, scheme="backward")).system)
    w, _, levels, _ = twin.stepper.run(np.array([1, 1e-3, 1]), np.ones(7), 0)
    assert levels == 7 and (w > 0).all() and (np.diff(w) < 0).all()


def test_a_smooth_basis_has_a_nearby_twin():
    twin = trajectories_of(Variety(Equation("u_t = -a*b*u", UNKNOWNS), basis := Chebyshev("t", (0, 1), 12)).system)
    w = twin.on_stated_basis(twin.stepper.run(np.array([1.0, 2, 3]), np.ones(twin.grid.size), 0).w)
    assert not twin.is_exact and basis([0.5]) @ w == pytest.approx(3 / np.e, rel=1e-6)


def test_what_cannot_be_stepped_has_no_twin():
    field = Equation("u_t = f", {"f": UnknownField(BSpline("t", (0, 1), 5))})
    for variety in (
        Variety(field, Grid(t=line("midpoint"))),
        stated("u_t = b - a*u", t=Axis(0, 1, 20, periodic=True)),
        stated("u_t = a*b*u_xx", t=line("backward"), x=Axis(0, 1, 9)),
    ):
        assert trajectories_of(variety.system) is None


def test_a_malformed_plan_is_refused():
    forward = stepper.Forward(CASES["algebraic"].system, 0)
    terms, columns = [stepper._stepped(forward, term) for term in forward.system.terms], stepper._columns(forward)
    far = terms[0]._replace(stencil=terms[0].stencil._replace(term_offset=terms[0].stencil.term_offset + 10**6))
    for arguments in (
        ([far], columns, 2),
        (terms, columns, 1),
        (terms, columns[:, :3].copy(), 2),
        (terms, -columns, 2),
    ):
        with pytest.raises(ValueError):
            _native.Stepper(*arguments, False)
