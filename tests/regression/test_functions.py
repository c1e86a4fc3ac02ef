"""Unknown functions in a self-tuned fit, against Gaussian processes, closed forms and independent solvers."""

import pickle

import map_problems
import numpy as np
import pytest
from numpy import cos, exp, pi, sin
from sklearn.gaussian_process import kernels
from stepped_problems import both_ends, clock, line, ring

import pilr
from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    BSpline,
    Condition,
    Equation,
    Grid,
    Indicator,
    Matern,
    PerRun,
    Unknown,
    UnknownField,
    Variety,
)
from pilr.forward import steady
from pilr.inference.problem import sampler

pytestmark = pytest.mark.filterwarnings("ignore:.*the grid is too coarse", "ignore:.*barely determine")

SQUARE = Grid(x=line(20), y=line(20))
SPLINES = BSpline("x", (0, 1), 7) * BSpline("y", (0, 1), 7)
EDGE = Condition("u = 0", on="boundary")
CONDUCTION = "diff(a*u_x, x) + diff(a*u_y, y) + exp(-20*((x - p)^2 + (y - 1 + p)^2)) = 0"
INNER = np.random.default_rng(5).uniform(0.15, 0.85, (60, 2))


def hump(x, y):
    return 1 + 2 * exp(-((x - 0.4) ** 2 + (y - 0.6) ** 2) / 0.1)


def read(variety, n, noise, seed=0, **truth):
    """At random places in the unit box. The noise is a share of the spread."""
    rng, lows, highs = np.random.default_rng(seed), *np.transpose(list(variety.basis.domain.values()))
    X = rng.uniform(lows, highs, (n, len(lows)))
    clean = variety.design(X) @ variety.with_params(**truth).solve()
    return X, clean + noise * clean.std() * rng.standard_normal(n)


def pumped(spec, conditions=(), **params):
    """Three runs that differ in their sources."""
    places = {"low": 0.25, "middle": 0.5, "high": 0.75}
    equation = Equation(CONDUCTION, {"a": spec, "p": PerRun(places)} | params)
    plain = Variety(equation, SQUARE, conditions=EDGE)
    X, y = zip(*(read(plain, 50, 0.01, a=hump, p=p) for p in places.values()))
    variety = Variety(equation, SQUARE, conditions=[EDGE, *conditions])
    return variety, np.vstack(X), np.concatenate(y), None, None, np.repeat(list(places), 50)


def fitted(variety, *data, **options):
    return PILR(variety, **options).fit(*data)


def assert_recovers(model, name, truth, points, share):
    error = model.params_[name](*points.T) - truth(*points.T)
    assert model.report_.route == "forward" and model.converged_
    assert np.sqrt(np.mean(error**2)) < share * truth(*points.T).std()
    assert np.mean(np.abs(error) < 1.96 * model.params_std_[name](*points.T)) > 0.75


@pytest.fixture(scope="module")
def mapped():
    return fitted(*pumped(UnknownField(SPLINES, 5.0)))


@pytest.mark.parametrize("n", [15, 400], ids=["by rows", "by columns"])
def test_a_stated_prior_gives_the_gaussian_process_in_one_step(n):
    prior = Matern(std=3, length=0.3, order=2.5)
    variety = Variety(
        Equation("u_xx + u_yy + f = 0", {"f": UnknownField(SQUARE, prior=prior)}), SQUARE, conditions=EDGE
    )
    X, y = read(variety, n, 0.05, f=hump)
    model = PILR(variety, noise=0.002).fit(X, y)
    assert model.n_iter_ == 1 and not model.report_.starts and model.prior_["f"].std == pytest.approx(3)

    second = 400 * (np.eye(19, k=1) - 2 * np.eye(19) + np.eye(19, k=-1))
    is_inner = (np.abs(SQUARE.nodes - 0.5) < 0.49).all(axis=1)
    G = -variety.design(X).toarray()[:, is_inner] @ np.linalg.inv(
        np.kron(second, np.eye(19)) + np.kron(np.eye(19), second)
    )
    nodes = SQUARE.nodes[is_inner]
    K = 9 * kernels.Matern(0.3, nu=2.5)(nodes) + 1e3
    gain = np.linalg.solve(G @ K @ G.T + 0.002**2 * np.eye(n), G @ K).T
    std = np.sqrt(np.diag(K - gain @ G @ K))
    assert model.params_std_["f"](*nodes.T) == pytest.approx(std, rel=0.1)
    assert np.abs((model.params_["f"](*nodes.T) - gain @ y) / std).max() < 0.15


def test_a_conductivity_is_mapped_from_several_runs(mapped):
    assert_recovers(mapped, "a", hump, INNER, 0.1)
    for k, p in enumerate((0.25, 0.5, 0.75)):
        assert mapped.variety.with_params(a=mapped.params_["a"], p=p).solve() == pytest.approx(
            mapped.coef_[k], abs=1e-10
        )


def test_rows_and_columns_give_one_jacobian(monkeypatch):
    found = []
    for cost in (0, 1e9):
        monkeypatch.setattr(sampler, "ADJOINT_COST", cost)
        found.append(fitted(*pumped(UnknownField(SPLINES, 5.0))).params_["a"].coefficients)
    assert found[0] == pytest.approx(found[1], rel=1e-6)


def test_runs_that_differ_in_their_sources_share_a_factor(monkeypatch):
    factors = []
    solve = steady.SteadyModel.solve
    monkeypatch.setattr(steady.SteadyModel, "solve", lambda *a: factors.append((at := solve(*a)).linearised) or at)
    fitted(*pumped(UnknownField(SPLINES, 5.0)))
    assert len(set(map(id, factors))) <= len(factors) / 3


@pytest.mark.parametrize("unit", [1e-9, 1e7])
def test_the_units_of_the_function_do_not_matter(mapped, unit):
    variety, X, y, *rest = pumped(UnknownField(SPLINES, 5 * unit))
    other = fitted(variety, X, y / unit, *rest)
    assert other.params_["a"](*INNER.T) / unit == pytest.approx(mapped.params_["a"](*INNER.T), rel=0.005)


@pytest.mark.parametrize("start", [0.0, 0.01, 300.0])
def test_a_conductivity_stays_positive_from_any_start(start):
    model = fitted(*pumped(UnknownField(SPLINES, start)))
    assert model.params_["a"].coefficients.min() > 0
    assert_recovers(model, "a", hump, INNER, 0.1)


def test_bounds_hold_and_cost_nothing_where_they_are_slack(mapped):
    with pytest.warns(AccuracyWarning, match="contradict"):
        tight = fitted(*pumped(UnknownField(SPLINES, 2.0, bounds=(1.2, 2.5))))
    assert tight.converged_ and np.sort(tight.params_["a"].coefficients)[[0, -1]] == pytest.approx([1.2, 2.5])
    slack = fitted(*pumped(UnknownField(SPLINES, 5.0, bounds=(0.01, 100))))
    assert (
        np.abs((slack.params_["a"](*INNER.T) - mapped.params_["a"](*INNER.T)) / mapped.params_std_["a"](*INNER.T)).max()
        < 1
    )


def test_a_condition_fixes_values_and_narrows_the_band(mapped):
    variety, *data = pumped(UnknownField(SQUARE, 5.0), [Condition("a = known", on="boundary")], known=hump)
    model, edge = fitted(variety, *data), SQUARE.nodes[:21]
    assert model.params_["a"](*edge.T) == pytest.approx(hump(*edge.T), rel=1e-9)
    assert model.params_std_["a"](*edge.T).max() < 1e-6 < mapped.params_std_["a"](*edge.T).min()
    assert_recovers(model, "a", hump, INNER, 0.1)


def test_fixed_values_leave_the_dimension():
    equation, grid = Equation("u_xx = f", {"f": UnknownField(BSpline("x", (0, 1), 6))}), Grid(x=line(20))
    free, held = (Variety(equation, grid, conditions=own).dimension().value for own in ([], both_ends("f = 1")))
    assert (free, held) == (8, 6)


def test_a_piecewise_constant_conductivity_stands_in_a_flux():
    """A link across a jump takes the arithmetic mean, which the check of the grid sees."""
    layers, x = np.array([1.0, 4.0, 0.5]), np.linspace(0, 1, 101)
    y = np.interp(x, np.arange(4) / 3, np.append(0, np.cumsum(1 / layers / 3)))
    y += np.random.default_rng(0).normal(0, 1e-3, 101)
    equation = Equation("diff(a*u_x, x) = 0", {"a": UnknownField(Indicator("x", (0, 1), 3), 2.0)})
    ends = [Condition("u = 0", x=0), Condition("a*u_x = 1", x=1)]
    model = PILR(Variety(equation, Grid(x=line(99)), conditions=ends)).fit(x, y)
    assert model.params_["a"]([0.1, 0.5, 0.9]) == pytest.approx(layers, rel=0.01) and not model.report_.warnings
    with pytest.warns(AccuracyWarning, match="too coarse"):
        PILR(Variety(equation, Grid(x=line(100)), conditions=ends)).fit(x, y)


def test_a_nonlinear_steady_problem_gives_a_number_beside_a_function():
    params = {"k": Unknown(3.0), "f": UnknownField(BSpline("x", (0, 1), 8))}
    variety = Variety(Equation("u_xx + u_yy = k*u^3 - 10*f", params), SQUARE, conditions=EDGE)

    def source(x):
        return 2 + sin(4 * x)

    model = PILR(variety).fit(*read(variety, 300, 0.01, k=10, f=source))
    assert abs(model.params_["k"] - 10) < 3 * model.params_std_["k"] < 3
    assert_recovers(model, "f", source, INNER[:, :1], 0.1)
    names, covariance = model.params_names_, model.params_cov_
    row = BSpline("x", (0, 1), 8)([[0.4]]).toarray()[0]
    assert names[:2] == ["k", "f[0]"] and covariance[0, 0] == pytest.approx(model.params_std_["k"] ** 2)
    assert np.sqrt(row @ covariance[1:, 1:] @ row) == pytest.approx(model.params_std_["f"](0.4), rel=0.02)


def test_runs_share_a_function_and_keep_their_own_numbers_and_free_values():
    grid = Grid(t=clock(30, stop=1), x=ring(32, accuracy=4))
    params = {"r": UnknownField(BSpline("x", (0, 1), 10), 0.5), "D": PerRun(Unknown(0.03))}
    variety = Variety(Equation("u_t = D*u_xx + r*u*(1 - u)", params), grid)

    def rate(x):
        return 2 + cos(2 * pi * x)

    rng, spreads = np.random.default_rng(0), (0.005, 0.02)
    X = rng.random((400, 2))
    truths = (
        variety.with_params(r=rate, D=D).simulate(lambda x, D=D: 0.3 + 0.2 * sin(4 * pi * x + 90 * D)) for D in spreads
    )
    y = np.concatenate([variety.design(X) @ w for w in truths]) + rng.normal(0, 0.003, 800)
    model = PILR(variety).fit(np.vstack([X, X]), y, runs=np.repeat([0, 1], 400))
    assert all(abs(model.params_["D"][k] - D) < 3.5 * model.params_std_["D"][k] < D / 2 for k, D in enumerate(spreads))
    assert_recovers(model, "r", rate, INNER[:, :1], 0.05)


def test_a_flux_through_a_wall_is_found_in_one_step():
    """u = sin(3t - x sqrt(1.5)) exp(-x sqrt(1.5)) solves the heat equation."""
    k = np.sqrt(1.5)
    equation = Equation("u_t = u_xx", {"q": UnknownField(BSpline("t", (0, 2), 14))})
    variety = Variety(equation, Grid(t=clock(80, stop=2), x=line(40)), conditions=Condition("-u_x = q", x=0))
    t, x = (X := np.random.default_rng(0).uniform(0, (2, 1), (600, 2))).T
    model = PILR(variety).fit(X, sin(3 * t - k * x) * exp(-k * x) + np.random.default_rng(1).normal(0, 0.01, 600))
    assert model.n_iter_ == 1 and not model.report_.starts
    assert_recovers(model, "q", lambda t: k * (sin(3 * t) + cos(3 * t)), 2 * INNER[:, :1], 0.03)


def test_a_map_that_the_data_barely_determine_says_so(mapped):
    variety, X, y, *_, runs = pumped(UnknownField(SPLINES, 5.0))
    with pytest.warns(AccuracyWarning, match="barely determine 'a'"):
        PILR(variety).fit(X[:6], y[:6], runs=runs[:6])
    assert not any("barely" in line for line in mapped.report_.warnings)


@pytest.mark.parametrize("conditions", [[], [Condition("a = 1", x=1)]], ids=["free", "with a condition"])
def test_a_map_is_stored_whole(conditions, tmp_path):
    variety, X, y, *_, runs = pumped(UnknownField(SPLINES, 5.0, prior=Matern(order=2)), conditions)
    model = PILR(variety).fit(X, y, runs=runs)
    pilr.save(model, tmp_path / "map.npz")
    for other in (pilr.load(tmp_path / "map.npz"), pickle.loads(pickle.dumps(model))):
        assert other.prior_ == model.prior_ and other.prior_["a"].order == pytest.approx(2)
        assert other.params_std_["a"](*INNER.T) == pytest.approx(model.params_std_["a"](*INNER.T), rel=1e-9)
        for found, wanted in zip(*(one.predict(X, True, runs=runs) for one in (other, model))):
            assert found == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(
    ("spec", "conditions", "options", "words"),
    [
        (UnknownField(SPLINES, 1.0, prior=Matern(std=1)), [], {"xi": 1e-6}, "'a' has a prior.*xi was given"),
        (UnknownField(SPLINES, 1.0), [Condition("a = 1", x=0)], {"nu": 1.0}, "'a' has a condition"),
        (UnknownField(SPLINES, 1.0, (0.5, 2)), [Condition("a = 3", x=0)], {}, "outside its bounds"),
        (UnknownField(Grid(x=Axis(0, 1, 99), y=Axis(0, 1, 99)), 1.0), [], {"xi": 1e-6}, "10000 coefficients"),
    ],
)
def test_what_cannot_be_done_is_named(spec, conditions, options, words):
    with pytest.raises(ValueError, match=words):
        fitted(*pumped(spec, conditions), **options)


def test_a_sample_of_generated_maps_is_covered():
    cases = zip(["source", "aquifer", "source", "source"], map_problems.SHAPES)
    assert np.mean([map_problems.judged(kind, shape, 100).cover for kind, shape in cases]) > 0.8
