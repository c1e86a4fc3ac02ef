import numpy as np
import pytest
from reference import complex_step, dense, error

from pilr import (
    AccuracyWarning,
    Axis,
    BSpline,
    Chebyshev,
    Collocation,
    Condition,
    Equation,
    Fourier,
    Grid,
    Indicator,
    RandomFeatures,
    Variety,
    Weak,
)

TERMS = {
    "u_t": lambda d, t, x: d("t"),
    "x*u_xx": lambda d, t, x: x * d("xx"),
    "u*u_x": lambda d, t, x: d("") * d("x"),
    "sin(u)*exp(-t)": lambda d, t, x: np.sin(d("")) * np.exp(-t),
    "u_xt/(2 + u^2)": lambda d, t, x: d("xt") / (2 + d("") ** 2),
    "diff(u^2*u_x, x)": lambda d, t, x: 2 * d("") * d("x") ** 2 + d("") ** 2 * d("xx"),
    "f*u": lambda d, t, x: np.cos(x * t) * d(""),
    "diff(f*u, x)": lambda d, t, x: np.cos(x * t) * d("x") - t * np.sin(x * t) * d(""),
}
F = {"f": lambda t, x: np.cos(x * t)}


def random_basis(rng):
    def factor(axis):
        return [
            Chebyshev(axis, (0, 1), rng.integers(3, 7)),
            Fourier(axis, (0, 1), rng.integers(1, 3)),
            BSpline(axis, (0, 1), rng.integers(4, 8)),
        ][rng.integers(3)]

    return [
        factor("t") * factor("x"),
        factor("t") * factor("x") + factor("x"),
        RandomFeatures({"t": (0, 1), "x": (0, 1)}, 9, rng),
        random_grid(rng),
    ][rng.integers(4)]


def random_grid(rng):
    def axis(**options):
        steps = rng.integers(7, 10)
        nodes = np.linspace(0, 1, steps + 1) ** rng.choice([1, 1.3])
        return Axis.from_nodes(nodes, **options)

    mask = (lambda t, x: t + x < 1.8) if rng.integers(3) == 0 else None
    along = axis(scheme=rng.choice(["central", "forward", "backward", "midpoint"]))
    return Grid(
        t=along, x=axis(periodic=bool(rng.integers(2)) and mask is None, accuracy=rng.choice([2, 4])), mask=mask
    )


@pytest.mark.parametrize("seed", range(30))
def test_collocation_matches_the_tables_and_the_complex_step(seed):
    rng = np.random.default_rng(seed)
    basis, names, X = (random_basis(rng), rng.choice(list(TERMS), 3, replace=False), rng.uniform(0, 0.7, (21, 2)))
    variety, w = (
        Variety(Equation(" + ".join(names) + " = t", F), basis, Collocation(X)),
        rng.standard_normal(basis.size),
    )

    def twin(w):
        return sum(TERMS[name](lambda order: dense(basis(X, order)) @ w, *X.T) for name in names) - X[:, 0]

    assert error(variety.residual(w), twin(w)) < 1e-10
    assert error(variety.jacobian(w), complex_step(twin, w)) < 1e-10


@pytest.mark.parametrize("seed", range(30))
def test_jacobians_on_random_grids_match_differences(seed):
    rng = np.random.default_rng(seed)
    grid, names = random_grid(rng), rng.choice(list(TERMS), 4, replace=False)
    equation = Equation([" + ".join(names[:2]) + " = v^2", "v_t = " + " + ".join(names[2:])], F, ["u", "v"])
    variety = Variety(equation, grid, conditions=[Condition("u_x*v = t", x=0.33)])
    w, direction = rng.standard_normal((2, 2 * grid.size))
    assert (
        error(
            variety.jacobian(w) @ direction,
            (variety.residual(w + 1e-6 * direction) - variety.residual(w - 1e-6 * direction)) / 2e-6,
        )
        < 1e-7
    )
    rows = rng.integers(0, variety.n_constraints, 9)
    assert error(variety.select(rows).select(slice(2, None)).jacobian(w), variety.jacobian(w)[rows[2:]]) == 0


def test_weak_forms_match_exact_integrals():
    P = np.polynomial.Chebyshev
    w, basis = np.random.default_rng(0).standard_normal(9), Chebyshev("x", (0, 2), 9)
    u, x = P(w, (0, 2)), P.identity((0, 2))
    residual = u.deriv(2) + x * u**3 - 1
    equation = Equation("u_xx + x*u^3 = 1")
    smooth = Variety(equation, basis, Weak(Chebyshev("x", (0, 2), 5)))
    assert error(smooth.residual(w), [(residual * P.basis(k, (0, 2))).integ(lbnd=0)(2) for k in range(5)]) < 1e-13
    cells = Variety(equation, basis, Weak(Indicator("x", (0, 2), 7)))
    assert error(cells.residual(w), np.diff(residual.integ()(np.linspace(0, 2, 8)))) < 1e-13
    assert error(cells.gram(), np.eye(7) * 2 / 7) < 1e-14
    ring = Fourier("x", (0, 2 * np.pi), 3)
    assert (
        error(Variety(Equation("u_xx + u"), ring, Weak(ring)).matrix(), np.pi * np.diag([2, 0, 0, -3, -3, -8, -8]))
        < 1e-13
    )


def test_a_rough_integrand_is_reported():
    with pytest.warns(AccuracyWarning, match="integrated along x only"):
        Variety(Equation("u_x = sign(x - 0.3)"), Chebyshev("x", (0, 1), 4), Weak(Chebyshev("x", (0, 1), 3)))


def test_sources_arrays_and_callables_agree():
    grid = Grid(t=Axis(0, 1, 5, scheme="backward"), x=Axis(0, 1, 4))
    t, x = grid.nodes.T.reshape(2, 6, 5)
    given = [
        {"a": lambda x: 1 + x, "s": lambda t, x: t * x, "g": lambda t: t},
        {"a": 1 + x[:1], "s": t * x, "g": t[:, 0]},
    ]
    expected = Variety(Equation("u_t = (1 + x)*u_xx + t*x"), grid, conditions=[Condition("u = t", x=1)])
    w = np.random.default_rng(0).standard_normal(30)
    for params in given:
        variety = Variety(Equation("u_t = a*u_xx + s", params), grid, conditions=[Condition("u = g", x=1)])
        assert error(variety.matrix(), expected.matrix()) < 1e-15 and error(variety.rhs(), expected.rhs()) < 1e-15
        assert error(variety.matrix() @ w - variety.rhs(), variety.residual(w)) < 1e-14


def test_members():
    grid = Grid(x=Axis(0, 1, 4), y=Axis(0, 1, 3), mask=lambda x, y: x + y < 1.9)
    variety = Variety(Equation(["u_x = v", "v_y = u*v"], fields=["v", "u"]), grid)
    parts = variety.unpack(np.arange(38))
    assert (parts["v"][0, 0], parts["u"][0, 0], np.isnan(parts["u"][-1, -1]), variety.design([[0, 0]]).shape) == (
        0,
        19,
        True,
        (2, 38),
    )
    for action, message in [
        (variety.matrix, "needs a linear"),
        (lambda: variety.residual([1, 2]), r"\(38,\)"),
        (lambda: variety.select([99]), "must index"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(AttributeError, match="never changes"):
        variety.basis = None
