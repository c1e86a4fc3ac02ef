import numpy as np
import pytest
from reference import error
from scipy.integrate import solve_ivp

from pilr import PILR, AccuracyWarning, Axis, Condition, Equation, Grid, Variety

ROBERTSON = ["a_t = -0.04*a + 1e4*b*c", "b_t = 0.04*a - 3e7*b^2 - 1e4*b*c"]
PENDULUM = ["x_t = p", "y_t = q", "p_t = -f*x", "q_t = -f*y - 1"]


@pytest.mark.parametrize("last", ["c_t = 3e7*b^2", "a + b + c = 1"])
@pytest.mark.parametrize("steps", [1, 7, 100])
def test_concentrations_stay_positive(last, steps):
    variety = Variety(Equation([*ROBERTSON, last], fields=list("abc")), Grid(t=Axis(0, 40, steps, scheme="backward")))
    fields = variety.unpack(variety.simulate({"a": 1, "b": 0, "c": 0}))
    assert fields["b"][1:].min() > 0 and fields["a"][-1] == pytest.approx(0.7158, abs=0.15 / steps)


@pytest.mark.parametrize("seed", range(12))
def test_a_long_logistic_step_takes_the_positive_root(seed):
    rng = np.random.default_rng(seed)
    rate, size, first = 10 ** rng.uniform([-0.5, -9, -6], [3, 9, 1])
    equation = Equation("u_t = r*u*(1 - u/K)", {"r": rate, "K": size})
    expected = [first]
    for _ in range(5):
        root = np.sqrt((rate - 1) ** 2 + 4 * rate * expected[-1])
        expected.append((rate - 1 + root) / (2 * rate) if rate > 1 else 2 * expected[-1] / (1 - rate + root))
    w = Variety(equation, Grid(t=Axis(0, 5, 5, scheme="backward"))).simulate(first * size)
    assert w / size == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_bistable_field_stays_on_its_side(side):
    grid = Grid(t=Axis(0, 1, 4, scheme="backward"), x=Axis(0, 1, 12, periodic=True))
    variety = Variety(Equation("u_t = 0.01*u_xx + 50*(u - u^3)"), grid)
    u = variety.unpack(variety.simulate(lambda x: side * (0.02 + 0.01 * np.sin(2 * np.pi * x))))["u"]
    assert (side * u > 0).all() and error(u[-1], np.full(12, side)) < 1e-4


def test_a_saturating_uptake_never_takes_more_than_there_is():
    variety = Variety(Equation("u_t = -u/(0.01 + u)"), Grid(t=Axis(0, 3, 4, scheme="backward")))
    w = variety.simulate(1)
    assert (w > 0).all() and np.abs(variety.residual(w)).max() < 1e-12


def test_a_step_past_the_end_of_its_branch_says_so():
    variety = Variety(Equation("u_t = 1000*(u - u^3) + 1000*t"), Grid(t=Axis(0, 1, 10, scheme="backward")))
    with pytest.warns(AccuracyWarning, match="step to t = 0.4 has no root that continues"):
        assert variety.simulate(-1)[-1] == pytest.approx(1.3247, abs=1e-3)


def test_a_guess_picks_the_root_of_an_algebraic_field():
    variety = Variety(Equation(["u_t = z", "z^2 = u"], fields=["u", "z"]), Grid(t=Axis(0, 1, 50, scheme="midpoint")))
    for sign, initial in [(1, 4), (1, {"u": 4}), (-1, {"u": 4, "z": -1})]:
        assert error(variety.unpack(variety.simulate(initial))["z"], 2 * sign + np.linspace(0, 0.5, 51)) < 1e-10


@pytest.mark.parametrize("sign", [1, -1])
def test_a_hidden_field_starts_where_its_logarithm_is_finite(sign):
    equation = Equation(["u_t = -u", f"z = log({sign}*u)"], fields=["u", "z"])
    t = np.linspace(0, 3, 20)
    y = np.c_[np.full(20, np.nan), 1 - t + np.random.default_rng(0).normal(0, 0.01, 20)]
    model = PILR(Variety(equation, Grid(t=Axis(0, 3, 100, scheme="midpoint")))).fit(t[:, None], y)
    assert model.predict([[1.0]])[0, 0] == pytest.approx(sign, abs=0.02)
    assert sign > 0 or "off zero" in " ".join(model.report_.starts)


def test_a_pendulum_at_index_two_is_right_and_at_three_is_refused():
    def pendulum(constraint, conditions=()):
        equation = Equation([*PENDULUM, constraint], fields=list("xypqf"))
        return Variety(equation, Grid(t=Axis(0, 2, 100, scheme="midpoint")), conditions=conditions)

    initial = {"x": 0.6, "y": -0.8, "p": 0, "q": 0}
    swing = solve_ivp(lambda t, s: [s[1], -np.sin(s[0])], (0, 2), [np.arcsin(0.6), 0], rtol=1e-10, atol=1e-12)
    angle, speed = swing.y[:, -1]
    variety = pendulum("x*p + y*q = 0")
    fields = variety.unpack(variety.simulate(initial))
    assert (fields["x"][-1], fields["f"][-1]) == pytest.approx((np.sin(angle), speed**2 + np.cos(angle)), abs=1e-3)
    with pytest.raises(ValueError, match="differential index 3.*Differentiate"):
        pendulum("x^2 + y^2 = 1").simulate(initial)
    with pytest.raises(ValueError, match="differential index 3"):
        pendulum("x^2 + y^2 = 1", [Condition(f"{name} = {x}", t=0) for name, x in initial.items()]).solve()


def test_a_fit_warns_of_a_high_index():
    equation = Equation(["u_t = v", "v_t = f", "u = sin(t)"], fields=["u", "v", "f"])
    variety = Variety(equation, Grid(t=Axis(0, 1, 20, scheme="backward")))
    with pytest.warns(AccuracyWarning, match="differential index 3"):
        PILR(variety, xi=1e-6, nu=np.inf).fit([[0.5]], [[0.48, 0.88, -0.48]])


def test_a_relaxation_oscillator_is_stepped_through_its_jump():
    equation = Equation(["u_t = v", "v_t = 100*(1 - u^2)*v - u"], fields=["u", "v"])
    variety = Variety(equation, Grid(t=Axis(0, 84, 420, scheme="backward")))
    with pytest.warns(AccuracyWarning, match="step to t = 8[01]"):
        u = variety.unpack(variety.simulate({"u": 2, "v": 0}))["u"]
    assert u[390] > 1 and -2.1 < u[-1] < -1


def test_a_multiplier_that_nothing_fixes_is_refused_without_a_bad_call(capfd):
    equation = Equation(["u_t + p_x = u_xx", "u_x = 0"], fields=["u", "p"])
    with pytest.warns(AccuracyWarning, match="nested central"):
        variety = Variety(equation, Grid(t=Axis(0, 1, 12, scheme="midpoint"), x=Axis(0, 1, 16, periodic=True)))
    with pytest.raises(ValueError, match="do not determine.*level of 'p'"):
        variety.simulate({"u": 1})
    assert not "".join(capfd.readouterr())


def test_an_equation_that_the_others_imply_changes_no_solution():
    texts, grid = ["s_t = -3*s*i", "i_t = 3*s*i - i", "r_t = i"], Grid(t=Axis(0, 8, 40, scheme="midpoint"))
    plain, spare = (Variety(Equation(one, fields=list("sir")), grid) for one in (texts, [*texts, "s + i + r = 1"]))
    initial = {"s": 0.99, "i": 0.01, "r": 0}
    assert spare.simulate(initial) == pytest.approx(plain.simulate(initial), abs=1e-12)
    with pytest.raises(ValueError, match="contradict"):
        spare.simulate(initial | {"r": 0.1})
