import numpy as np
import pytest
from reference import dense, error, exact_rank

from pilr import (
    AccuracyWarning,
    AmbiguousRankWarning,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Fourier,
    Functions,
    Grid,
    InconsistentError,
    Unknown,
    UnknownField,
    Variety,
    gallery,
)


@pytest.mark.parametrize("weak", [False, True])
def test_the_papers_smooth_problems(weak):
    assert [int(gallery.oscillator(modes, weak).variety.dimension()) for modes in (2, 4, 8, 16)] == [2] * 4
    for d_x, d_t, c in [(10, 2, 1), (25, 2, 1), (10, 2, 0.7), (2, 3, 1), (4, 4, 1)]:
        assert gallery.diffusion(d_x, d_t, weak, (50, 60), c).variety.dimension().value == 2 * min(d_x, d_t) + 1


def test_the_papers_grids():
    problems = [
        gallery.bernoulli(100),
        gallery.bernoulli(200, False),
        gallery.heat(400, 10),
        gallery.heat(),
        gallery.nonlinear_diffusion(200, 10),
        gallery.nonlinear_diffusion(),
    ]
    assert [(p.variety.n_coefficients, p.variety.dimension().value) for p in problems] == [
        (100, 1),
        (200, 1),
        (4010, 10),
        (8020, 20),
        (2010, 10),
        (4020, 20),
    ]
    assert problems[2].variety.select(np.random.default_rng(0).permutation(4000)[100:]).dimension().value == 110


def test_unknowns_add_coordinates():
    assert gallery.heat(400, 10, c=Unknown(1)).variety.dimension().value == 11
    assert gallery.heat(400, 10, c=UnknownField(BSpline("x", (-1, 1), 5), 1)).variety.dimension().value == 15
    assert (
        Variety(Equation("u_tt + k*u", {"k": Unknown(1)}), Fourier("t", (0, 2 * np.pi), 4)).dimension().value == 2
    )  # k is bound


def test_a_basis_without_a_gap_is_ambiguous():
    for variety in (
        gallery.diffusion(20, 20, trials=(50, 40)).variety,
        Variety(Equation("u_tt + u"), Fourier("t", (0, 2 * np.pi), 32, 4 * np.pi)),
    ):
        with pytest.warns(AmbiguousRankWarning, match="fewer or more functions"):
            assert variety.dimension().ambiguous


@pytest.mark.parametrize("accuracy", [2, 4, 6])
def test_accuracy_adds_no_freedom(accuracy):
    axis, time = Axis(0, 1, 30, accuracy=accuracy), Axis(0, 0.1, 6, scheme="midpoint")
    assert Variety(Equation("u_xx + u"), Grid(x=axis)).dimension().value == 2
    assert Variety(Equation("u_t = u_xx"), Grid(t=time, x=axis)).dimension().value == 31 + 12
    assert Variety(Equation("u_xx + u_yy"), Grid(x=axis, y=axis)).dimension().value == 120


@pytest.mark.parametrize(
    "basis", [Chebyshev("t", (0, 3), 30), BSpline("t", (0, 3), 40), BSpline("t", (0, 3), 40, 5)], ids=repr
)
def test_default_trials_leave_the_true_freedom(basis):
    assert Variety(Equation("u_tt + t*u"), basis).dimension().value == 2
    assert Variety(Equation("u_tt + sin(u)"), basis, conditions=Condition("u_t = 0", t=0)).dimension().value == 1


@pytest.mark.parametrize("seed", range(24))
def test_small_grids_agree_with_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    text = ["u_t = u_xx", "u_tt + u_xx = 0", "u_tt = u_xx", "u_t + u_x", "u_xt = 0", ["u_t = v_x", "v_t = u_x"]][
        seed % 6
    ]
    scheme, (n_t, n_x) = rng.choice(["central", "forward", "midpoint"]), rng.integers(4, 9, 2)
    grid = Grid(
        t=Axis(0, n_t, n_t, scheme == "central" and seed % 4 == 1, scheme), x=Axis(0, n_x, n_x, bool(rng.integers(2)))
    )
    variety = Variety(
        Equation(text, fields=None if isinstance(text, str) else ["u", "v"]),
        grid,
        conditions=[Condition("u", x=0), Condition("u_x", t=0)][: rng.integers(3)],
    )
    D, N = variety.matrix(), variety.null_space()
    assert variety.dimension().value == D.shape[1] - exact_rank(D) == N.shape[1]
    assert np.allclose(N.T @ N, np.eye(N.shape[1]), atol=1e-12) and np.allclose(D @ N, 0, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "conditions", "expected"),
    [
        ("u_t = u_xx", [], 500),
        ("u_tt = u_xx", [], 1000),
        ("u_tt = u_xx", [Condition("u_t = 0", t=0)], 500),
        ("u_t = u_xx", [Condition("u = 0", t=0)], 0),
    ],
)
@pytest.mark.parametrize("steps", [9, 2001])
def test_implicit_schemes_are_proved_from_a_few_levels(text, conditions, expected, steps):
    grid = Grid(t=Axis(0, 1, steps, scheme="midpoint"), x=Axis(0, 1, 500, periodic=True))
    found = Variety(Equation(text), grid, conditions=conditions).dimension()
    assert (found.value, found.method) == (expected, "echelon")


def test_a_singular_step_proves_nothing():
    variety = Variety(Equation("u_xt = 0"), Grid(t=Axis(0, 1, 2500, scheme="backward"), x=Axis(0, 1, 9, periodic=True)))
    assert variety.dimension().value == 2501 + 8  # f(t) + g(x)


@pytest.mark.parametrize("mixed", [0, 0.5])
def test_a_dirichlet_problem_on_a_mask_has_one_row_for_each_node(mixed):
    line = Axis(-1, 1, 30)
    grid = Grid(x=line, y=line, mask=lambda x, y: x**2 + y**2 < 0.9)
    equation = Equation("u_xx + u_yy + m*u_xy = -m*exp(x)*sin(y)", {"m": mixed})
    variety = Variety(equation, grid, conditions=Condition("u = exp(x)*cos(y)", on="boundary"))
    assert variety.n_constraints == variety.n_coefficients and variety.dimension().value == 0
    x, y = grid.nodes.T
    assert error(variety.project(0 * x), np.exp(x) * np.cos(y)) < 1e-4


def test_a_condition_that_every_function_meets_removes_no_freedom():
    basis = Functions({"t": (0, 1), "x": (0, np.pi)}, ["exp(-t)*sin(x)", "exp(-4*t)*sin(2*x)", "t*sin(3*x)"])
    found = Variety(Equation("u_t = u_xx"), basis, conditions=Condition("u = 0", x=np.pi)).dimension()
    assert (found.value, found.ambiguous) == (2, False)


def test_the_torus_needs_the_sparse_qr():
    ring = Axis(0, 1e-6, 80, periodic=True)
    found = Variety(Equation("u_xx + u_yy"), Grid(x=ring, y=ring)).dimension()
    assert (found.value, found.method, found.ambiguous) == (1, "sparse-qr", False)


def test_dense_null_space():
    variety = gallery.diffusion(6, c=0.7, trials=(10, 30)).variety
    assert error(np.sum(variety.null_space() ** 2, axis=1), np.isin(np.arange(25), [0, 1, 2, 15, 16]) * 1.0) < 1e-12


def test_singular_points_and_points_off_the_variety_do_not_decide():
    variety = Variety(Equation("u*u_x = 0"), Grid(x=Axis(0, 1, 8, scheme="forward")))
    with pytest.warns(AmbiguousRankWarning, match="singular"):
        found = variety.dimension(at=[np.zeros(9), np.ones(9)])
    assert (found.value, found.per_sample) == (1, (9, 1))
    with pytest.warns(AmbiguousRankWarning, match="singular"):
        assert variety.dimension(at=np.zeros(9)).value < 9
    with pytest.warns(AccuracyWarning, match="1 of 2 points .* off the variety"):
        assert variety.dimension(at=[np.arange(9) % 2, np.ones(9)]).value == 1
    with pytest.raises(ValueError, match="project"):
        variety.dimension(at=np.arange(9))


def test_an_empty_variety_has_no_dimension():
    variety = Variety(Equation("u_xx = 1"), Grid(x=Axis(0, 1, 9, periodic=True)))
    with pytest.raises(InconsistentError):
        variety.dimension()


@pytest.mark.parametrize(
    "basis", [Grid(t=Axis(0, 2, 40, accuracy=4)), Chebyshev("t", (0, 2), 14), BSpline("t", (0, 2), 15)], ids=repr
)
@pytest.mark.parametrize("text", ["u_tt + u = t", "u_tt + sin(u)", "u_t = sqrt(u)"])
def test_samples_and_projections(basis, text):
    variety = Variety(Equation(text), basis)
    points = variety.sample(3, random_state=0)
    assert np.abs(variety.residual(points)).max() < 1e-9 and np.ptp(points, axis=0).max() > 1e-3
    target = points[0] + 0.003 * np.random.default_rng(0).standard_normal(basis.size)
    nearest = variety.project(target)
    assert np.abs(variety.residual(nearest)).max() < 1e-9
    assert np.abs(variety.tangent_space(nearest).T @ (target - nearest)).max() < 1e-7
    assert np.abs(dense(variety.jacobian(nearest)) @ variety.tangent_space(nearest)).max() < 1e-8
