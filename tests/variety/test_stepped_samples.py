"""`sample` and `dimension` of nonlinear stepped varieties, against the residual and the dense SVD."""

import numpy as np
import pytest
from reference import dense

from pilr import AmbiguousRankWarning, Axis, Condition, Equation, Grid, Unknown, Variety
from pilr.variety import dimension, sampling

TIME = Axis(0, 0.5, 9, scheme="midpoint")
RING, LINE = Axis(-1, 1, 7, periodic=True), Axis(-1, 1, 5)
BURGERS = Equation("u_t + u*u_x = 0.1*u_xx")
FRONTS = Equation("u_t = 0.05*(u_xx + u_yy) + u*(1 - u)")
PENDULUM = Equation(["u_t = v", "v_t = -sin(u)"], fields=["u", "v"])


def walls(*axes):
    return [Condition("u = 0", **{axis: end}) for axis in axes for end in (-1, 1)]


STEPPED = {
    "ring": (BURGERS, Grid(t=TIME, x=RING), []),
    "time last": (BURGERS, Grid(x=RING, t=TIME), []),
    "walls": (BURGERS, Grid(t=TIME, x=LINE), walls("x")),
    "one wall": (BURGERS, Grid(t=TIME, x=LINE), walls("x")[:1]),
    "open ends": (BURGERS, Grid(t=TIME, x=LINE), []),
    "uneven steps": (BURGERS, Grid(t=Axis.from_nodes(np.linspace(0, 1, 9) ** 2, scheme="backward"), x=RING), []),
    "corners": (FRONTS, Grid(t=TIME, x=LINE, y=LINE), walls("x", "y")),
    "mask": (
        FRONTS,
        Grid(t=TIME, x=LINE, y=LINE, mask=lambda x, y: x**2 + y**2 < 1.5),
        [Condition("u = 0", on="boundary")],
    ),
    "system": (PENDULUM, Grid(t=TIME), []),
    "one initial value": (PENDULUM, Grid(t=TIME), [Condition("v = 1", t=0)]),
    "second order": (Equation("u_tt = u_xx - sin(u)"), Grid(t=TIME, x=RING), []),
    "from rest": (Equation("u_tt = u_xx - sin(u)"), Grid(t=TIME, x=RING), [Condition("u_t = 0", t=0)]),
    "algebraic field": (Equation(["u_t = -v", "v + v^3 = u"], fields=["u", "v"]), Grid(t=TIME), []),
    "positive": (Equation("u_t = -log(u)"), Grid(t=TIME), []),
}
HANDED_OVER = {
    "outflow": (Equation("u_t + u*u_x = 0"), Grid(t=TIME, x=LINE), []),
    "unstable": (Equation("u_t = 100*u_xx - u^3"), Grid(t=Axis(0, 1, 9, scheme="forward"), x=RING), []),
    "singular levels": (Equation("u_xt = diff(u^2, x)"), Grid(t=TIME, x=RING), []),
}


def check(variety):
    points = variety.sample(3, random_state=0)
    assert np.abs(variety.residual(points)).max() < 1e-9 and np.ptp(points, axis=0).max() > 1e-3
    found = variety.dimension()
    assert found.value == variety.n_coefficients - np.linalg.matrix_rank(dense(variety.jacobian(points[0])))
    assert not found.ambiguous and found.per_sample == (found.value,) * 5


@pytest.mark.parametrize("name", STEPPED)
def test_nothing_is_factored_across_levels(name, monkeypatch):
    def nothing_left(items, *_):
        assert not list(items)
        return []

    monkeypatch.setattr(sampling, "restore", None)
    monkeypatch.setattr(dimension, "ranks_of", nothing_left)
    equation, grid, conditions = STEPPED[name]
    check(Variety(equation, grid, conditions=conditions))


@pytest.mark.parametrize("name", HANDED_OVER)
def test_what_cannot_be_stepped_is_handed_over(name):
    equation, grid, conditions = HANDED_OVER[name]
    check(Variety(equation, grid, conditions=conditions))


def test_samples_reach_every_free_value():
    points = Variety(BURGERS, Grid(t=TIME, x=LINE)).sample(4, random_state=0)
    assert np.ptp(points, axis=0).min() > 1e-3


def test_a_singular_level_does_not_lower_the_rank():
    """At u = 1 each row is the earlier value alone, so every block vanishes and the rows are still independent."""
    variety = Variety(Equation("u_t = u^2/2 - 1/2"), Grid(t=Axis(0, 6, 6, scheme="backward")))
    J = dimension.balanced(variety.system, variety.jacobian(np.ones(7)), np.ones(7), None)[0]
    assert dimension.rank_by_levels(variety.system, 0, J, np.random.default_rng(0)) is None
    assert variety.dimension(at=np.ones(7)).value == 1


def test_a_singular_point_is_still_reported():
    variety = Variety(Equation("u*u_t = u^2*u_xx"), Grid(t=TIME, x=RING))
    with pytest.warns(AmbiguousRankWarning, match="singular"):
        assert variety.dimension(at=[np.zeros(70), np.ones(70)]).per_sample == (70, 7)


@pytest.mark.parametrize(("side", "expected"), [("0", 4 + 1), ("a", 4)])
def test_an_unknown_is_free_unless_a_repeated_wall_binds_it(side, expected):
    equation = Equation("u_t + u*u_x = (0.1 + a)*u_xx", {"a": Unknown(0)})
    conditions = [*walls("x"), Condition(f"u = {side}", x=1)]
    assert Variety(equation, Grid(t=TIME, x=LINE), conditions=conditions).dimension().value == expected
