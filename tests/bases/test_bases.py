import numpy as np
import pytest
import scipy.interpolate
from reference import dense, error

from pilr import Axis, BSpline, Chebyshev, Exponential, Fourier, Functions, Grid, Indicator, RandomFeatures

x = np.linspace(1, 3, 21)
BOX = {"t": (0, 1), "x": (1, 3)}
POINTS = np.random.default_rng(0).uniform((0.1, 1.1), (0.9, 2.9), (257, 2))


def test_values():
    angles = np.outer(x, [1, 1, 2, 2]) * 2 * np.pi / 5
    assert error(Fourier("x", (1, 3), 2, period=5)(x), np.c_[x**0, np.cos(angles - [0, np.pi / 2] * 2)]) < 1e-14
    assert error(Exponential("x", (1, 3), [0, 2])(x), np.c_[x**0, np.exp(-2 * x)]) < 1e-15
    assert error(Chebyshev("x", (1, 3), 9)(x), np.polynomial.chebyshev.chebvander(x - 2, 8)) < 1e-14
    assert error(Indicator("x", (1, 3), 4)(x), np.eye(4)[np.minimum(np.arange(21) // 5, 3)]) == 0
    assert (
        error(Functions(BOX, ["1", "cos(x)*exp(-t)"])(POINTS)[:, 1], np.cos(POINTS[:, 1]) * np.exp(-POINTS[:, 0]))
        < 1e-15
    )
    for degree in (1, 3, 5):
        spline = BSpline("x", (1, 3), 11, degree)
        assert error(spline(x), scipy.interpolate.BSpline.design_matrix(x, spline.knots, degree)) < 1e-14


def test_products_and_sums():
    a, b = Chebyshev("t", (0, 1), 3), BSpline("x", (1, 3), 5)
    left, right = a(POINTS[:, 0]), dense(b(POINTS[:, 1]))
    assert error((a * b + a)(POINTS), np.c_[(left[:, :, None] * right[:, None]).reshape(-1, 15), left]) < 1e-15


@pytest.mark.parametrize(
    "basis",
    [
        Fourier("t", (0, 1), 3) * Chebyshev("x", (1, 3), 7),
        Exponential("t", (0, 1), [1, 2]) * BSpline("x", (1, 3), 9, 5) + Fourier("x", (1, 3), 1),
        RandomFeatures(BOX, 9, random_state=0),
        Functions(BOX, ["t*x^3", "sin(x*t)", "2"]),
        BSpline("t", (0, 1), 6, 4) * BSpline("x", (1, 3), 7, 4),
    ],
    ids=lambda basis: repr(basis)[:12],
)
def test_derivatives_match_differences(basis):
    for lower, axis, step in [("", "t", (1e-6, 0)), ("t", "x", (0, 1e-6)), ("xx", "x", (0, 1e-6))]:
        assert (
            error(basis(POINTS, lower + axis), (basis(POINTS + step, lower) - basis(POINTS - step, lower)) / 2e-6)
            < 1e-5
        )


@pytest.mark.parametrize(("interpolation", "degree"), [("constant", 0), ("linear", 1), ("cubic", 3), ("auto", 3)])
def test_interpolation_is_exact_at_nodes_and_for_polynomials(interpolation, degree):
    grid = Grid(
        t=Axis(0, 1, 7, accuracy=4),
        x=Axis.from_nodes(1 + 2 * np.linspace(0, 1, 9) ** 2, accuracy=4),
        interpolation=interpolation,
    )
    assert error(grid(grid.nodes), np.eye(72)) == 0
    assert error(grid(POINTS) @ grid.nodes.prod(axis=1) ** degree, POINTS.prod(axis=1) ** degree) < 1e-13


def test_periodic_axes_wrap_and_the_last_cell_extends():
    ring = Grid(x=Axis(0, 1, 8, periodic=True))
    assert error(ring([-0.3, 0.95, 7.0]), ring([0.7, 2.95, 0.0])) < 1e-13
    assert dense(Grid(t=Axis(0, 1, 4), interpolation="constant")([0.24, 1.2])).argmax(axis=1).tolist() == [0, 4]


def test_smoothness_norm_is_the_stated_mean():
    from pilr.discrete.system import smoothness_root

    expected = np.mean((fine := np.linspace(1, 3, 100001)) ** 6 + (4 * 6 * fine) ** 2)
    for basis in (Chebyshev("x", (1, 3), 6), BSpline("x", (1, 3), 9), Grid(x=Axis(1, 3, 2000, accuracy=4))):
        points = basis.nodes[:, 0] if isinstance(basis, Grid) else x
        w = points**3 if isinstance(basis, Grid) else np.linalg.lstsq(dense(basis(x)), x**3)[0]
        assert np.sum((smoothness_root(basis, 2) @ w) ** 2) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Axis(1, 0, 5), "start below"),
        (lambda: Axis(0, 1, 2.5), "whole number"),
        (lambda: Axis(0, 1, 5, scheme="foward"), "did you mean 'forward'"),
        (lambda: Axis.from_nodes([0, 2, 1]), "must increase"),
        (lambda: Grid(x=(0, 1, 5)), "give Axis"),
        (lambda: Grid(x=Axis(0, 1, 4), mask=[True]), "shape"),
        (lambda: Chebyshev("x", (0, 1), 3) * Fourier("x", (0, 1), 1), "both factors"),
        (lambda: Indicator("x", (1, 3), 3)(x, "x"), "no derivative"),
        (lambda: Functions(BOX, ["x"])(POINTS[:, ::-1]), r"257 of 257 rows of X lie outside t .* order \(t, x\)"),
        (lambda: Functions(BOX, ["x"])(x), "one column for each"),
        (lambda: Grid(x=Axis(0, 1, 4))([0, np.nan]), r"X\[1\] = nan"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()
