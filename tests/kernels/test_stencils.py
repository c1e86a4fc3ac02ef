import numpy as np
import pytest
from reference import complex_step, difference_weights, error, heat_matrix, nonlinear_diffusion_residual

from pilr import Axis, Condition, Equation, Grid, Variety, _native, gallery


def test_weights_match_the_vandermonde_solve():
    rng = np.random.default_rng(0)
    for size in range(2, 8):
        offsets = np.arange(size) - rng.uniform(0, 3) + 0.3 * rng.random(size)
        weights = _native.difference_weights(offsets, size - 1)
        assert all(error(weights[:, q], difference_weights(offsets, q)) < 1e-9 for q in range(size))


@pytest.mark.parametrize(("n_t", "n_x"), [(1, 3), (21, 5), (300, 257)])
def test_matrices_and_residuals_match_numpy(n_t, n_x, threads):
    for scheme, implicit in [("forward", 0), ("backward", 1), ("midpoint", 0.5)]:
        grid = Grid(t=Axis(0, 1, n_t, scheme=scheme), x=Axis(-1, 1, n_x, periodic=True))
        D, expected = Variety(Equation("u_t = 0.7*u_xx"), grid).matrix(), heat_matrix(n_t, n_x, 0.7, implicit)
        assert abs(D - expected).max() < 1e-14 * abs(expected).max()
        D.check_format(full_check=True)
    w = np.random.default_rng(0).standard_normal((2, grid.size))
    found = gallery.nonlinear_diffusion(n_t, n_x).variety.residual(w)
    assert error(found, [nonlinear_diffusion_residual(one, n_t, n_x) for one in w]) < 1e-13


def test_jacobian_matches_the_complex_step():
    w = np.random.default_rng(0).standard_normal(42)
    expected = complex_step(lambda u: nonlinear_diffusion_residual(u, 5, 7), w)
    assert error(gallery.nonlinear_diffusion(5, 7).variety.jacobian(w), expected) < 1e-14


def slope(errors):
    return np.log2(errors[0] / errors[1])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("accuracy", [2, 4])
@pytest.mark.parametrize("kind", ["uniform", "uneven", "periodic"])
def test_central_stencils_converge_at_their_order(order, accuracy, kind):
    errors = []
    for steps in (40, 80):
        z = np.linspace(0, 1, steps + 1)
        axis = Axis.from_nodes(z + (kind == "uneven") * 0.3 * z * (1 - z), kind == "periodic", accuracy=accuracy)
        variety = Variety(Equation(f"diff(u, x, {order}) = diff(sin(2*pi*x + 1), x, {order})"), Grid(x=axis))
        errors.append(np.abs(variety.residual(np.sin(2 * np.pi * axis.nodes + 1))).max())
    assert slope(errors) > accuracy - 0.4


@pytest.mark.parametrize(
    ("scheme", "accuracy"), [("forward", 1), ("backward", 1), ("midpoint", 2), ("backward", 3), ("midpoint", 4)]
)
def test_stepped_schemes_converge_at_their_order(scheme, accuracy):
    variety = (
        Variety(Equation("u_t = -2*t*u^2"), Grid(t=Axis(0, 1, n, scheme=scheme, accuracy=accuracy))) for n in (40, 80)
    )
    errors = [np.abs(v.simulate(1.0) - 1 / (1 + v.basis.nodes[:, 0] ** 2)).max() for v in variety]
    assert slope(errors) == pytest.approx(accuracy, abs=0.4)


@pytest.mark.parametrize("accuracy", [2, 4])
@pytest.mark.parametrize("kind", ["box", "uneven", "masked"])
def test_fluxes_mixed_derivatives_and_conditions_converge(accuracy, kind):
    errors, u = [], "sin(2*x + y)"
    for steps in (24, 48):
        z = np.linspace(0, 1, steps + 1)
        axis = Axis.from_nodes(z + (kind == "uneven") * 0.3 * z * (1 - z), accuracy=accuracy)
        grid = Grid(x=axis, y=axis, mask=(lambda x, y: (x < 0.51) | (y < 0.51)) if kind == "masked" else None)
        text = "diff((1 + x*{0}^2)*diff({0}, x), x) + diff(diff({0}, x), y)"
        equation = Equation(f"{text.format('u')} = f", {"f": exact_source})
        variety = Variety(equation, grid, conditions=[Condition(f"u_x = diff({u}, x)", x=0)])
        errors.append(np.abs(variety.residual(np.sin(grid.nodes @ [2, 1]))).max())
    assert slope(errors) > accuracy - 0.5


def exact_source(x, y):
    s, c = np.sin(2 * x + y), np.cos(2 * x + y)
    return 2 * c * (s**2 + 4 * x * s * c) - 4 * s * (1 + x * s**2) - 2 * s


def test_two_layers_are_exact_in_flux_form():
    grid = Grid(x=Axis.from_nodes([0, 0.1, 0.25, 0.4, 0.5, 0.8, 1]))
    equation = Equation("diff(k*u_x, x) = 0", {"k": lambda x: np.where(x < 0.4, 1.0, 5.0)})
    variety = Variety(equation, grid, conditions=[Condition("u = 0", x=0), Condition("u = 1", x=1)])
    exact = np.interp(grid.nodes[:, 0], [0, 0.4, 1], [0, 0.4 / 0.52, 1])
    assert error(variety.project(np.zeros(7)), exact) < 1e-14


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_quadratics_are_exact_on_any_number_of_axes(axes):
    names = "xyzs"[:axes]
    grid = Grid(**{name: Axis(0, 1 + k, 3 + k) for k, name in enumerate(names)})
    found = Variety(Equation(" + ".join(f"u_{name}{name}" for name in names)), grid).residual(
        (grid.nodes**2).sum(axis=1)
    )
    assert error(found, np.full(np.prod(np.subtract(grid.shape, 2)), 2.0 * axes)) < 1e-13
