"""The three sweeps, over every kind of row: against the stated rows, against differences, and against each other."""

import functools

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.linalg import norm
from stepped_problems import EVERY, FLOWS, Case, clock, ring

import pilr
from pilr import Axis, Condition, Equation, Grid, Variety
from pilr.forward.model import forward_model


@pytest.mark.parametrize("name", EVERY)
def test_the_solution_meets_the_stated_rows_and_its_sides(name):
    case = Case(name)
    w = case.solved().w
    assert case.variety.system.at(case.theta).violation(w) < 1e-12
    read = np.concatenate([[], *(table.csr() @ w for table, _ in case.model.free.tables)])
    assert name in FLOWS or read == pytest.approx(case.sides[: len(read)], abs=1e-11)  # those are then projected


@pytest.mark.parametrize("count", [2, 19], ids=["single columns", "panels"])
@pytest.mark.parametrize("name", EVERY)
def test_the_tangent_matches_differences_and_the_adjoint_is_its_transpose(name, count):
    case = Case(name)
    at, reader = case.solved(), case.model.reader(case.rows)
    by_theta, by_side = (case.rng.normal(size=(len(x), count)) / 10 for x in (case.theta, case.sides))
    tangents = case.model.tangent(at, reader, by_theta, by_side, 1e-12)
    ahead, behind = (case.rows @ case.solved(h * by_theta[:, -1], h * by_side[:, -1]).w for h in (1e-5, -1e-5))
    assert tangents[:, -1] == pytest.approx((ahead - behind) / 2e-5, abs=1e-6 * np.abs(tangents).max())
    cotangents = case.rng.normal(size=(7, count))
    in_theta, in_sides = case.model.adjoint(at, reader, cotangents, 1e-10 if "window" in name else 1e-12)
    products = cotangents.T @ tangents
    assert in_theta.T @ by_theta + in_sides.T @ by_side == pytest.approx(products, abs=1e-8 * np.abs(products).max())
    share = 1e-3 * case.model.levels
    assert norm(case.model.tangent(at, reader, by_theta, by_side, 1e-3) - tangents) < share * norm(tangents)
    assert norm(case.model.adjoint(at, reader, cotangents, 1e-3)[1] - in_sides) <= share * norm(in_sides)


@pytest.mark.parametrize("name", ["a wide torus", "an open box", "a ring"])
def test_the_threads_change_no_digit(name):
    found = []
    for threads in (1, 2):
        case = Case(name)
        pilr.set_threads(threads)
        try:
            at = case.solved()
            columns = case.rng.normal(size=(2, 40)), case.rng.normal(size=(len(case.sides), 40))
            found.append((at.w, case.model.tangent(at, case.model.reader(case.rows), *columns, 1e-3)))
        finally:
            pilr.set_threads(None)
    assert all(map(np.array_equal, *found))


def test_a_solution_that_blows_up_tells_how_far_it_got():
    model = forward_model(Variety(Equation("u_t = u_xx + u^2"), Grid(t=clock(200, stop=2), x=ring(8))).system)
    at = model.solve(np.empty(0), np.ones(8), np.zeros(8), np.ones(1))
    assert 90 < at.levels <= 100 and at.w[8 * 50] == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize(
    ("axes", "conditions"),
    [
        ({"t": clock(8, "central"), "x": ring(12)}, []),
        ({"t": clock(16), "x": ring(12)}, [Condition("u = 1", t=0.2)]),  # longer than a first stage
        ({"t": clock(), "x": ring(12)}, [Condition("u = 1", x=0.5)]),
    ],
)
def test_rows_that_do_not_step_are_refused(axes, conditions):
    with pytest.raises(ValueError, match="do not fix each level"):
        forward_model(Variety(Equation("u_t = u_xx"), Grid(**axes), conditions=conditions).system)


JUMPS = {
    "steps that double": ("1", np.r_[0, 2.0 ** np.arange(-12, -4), np.linspace(1 / 16, 1, 16)]),
    "steps that jump": ("1", np.r_[np.linspace(0, 1e-3, 8), np.linspace(0.1, 1, 10)]),
    "steps that shrink": ("1", np.r_[np.linspace(0, 0.9, 8), np.linspace(0.901, 0.91, 10)]),
    "a capacity that falls": ("(1 + 50*exp(-(8*t)^8))", np.linspace(0, 1, 60)),
}


@pytest.mark.parametrize("count", [1, 16], ids=["a column", "a panel"])
@pytest.mark.parametrize("name", JUMPS)
def test_a_rough_tolerance_holds_where_the_rows_change_abruptly(name, count):
    capacity, times = JUMPS[name]
    grid = Grid(t=Axis.from_nodes(times, scheme="midpoint"), x=ring(16), y=ring(16))
    equation = Equation(f"{capacity}*u_t = 0.002*(u_xx + u_yy) + 2*u*(1 - u)")
    model = forward_model(Variety(equation, grid).system)
    rng = np.random.default_rng(0)
    first = (np.empty(0), 0.1 + 0.05 * rng.random(256), np.zeros(256), np.ones(1))
    at = model.solve(*first)
    assert model.solve(*first, 1e-6).w == pytest.approx(at.w, abs=1e-6 * len(times))
    reader = model.reader(sp.eye_array(grid.size, format="csr")[-256:])
    for sweep in (
        functools.partial(model.tangent, at, reader, np.empty((0, count)), rng.random((256, count))),
        lambda tolerance: model.adjoint(at, reader, np.ones((256, count)), tolerance)[1],
    ):
        exact = sweep(1e-10)
        assert norm(sweep(2e-3) - exact) < 2e-3 * len(times) * norm(exact)


def test_a_stiff_step_keeps_its_branch():
    variety = Variety(Equation("u_t = -u/(0.001 + u)"), Grid(t=Axis(0, 3, 6, scheme="backward")))
    for w in (
        variety.simulate(1),
        Variety(variety.equation, variety.basis, conditions=Condition("u = 1", t=0)).simulate(1),
    ):
        assert (w > 0).all() and (np.diff(w) < 0).all()
