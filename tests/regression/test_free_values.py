"""Self-tuned fits of stepped PDEs, against dense algebra with exact Jacobians and against scikit-learn's process."""

import pickle
import re

import coverage_problems
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from stepped_problems import CASES, Case, clock, line, ring

import pilr
from pilr import PILR, AccuracyWarning, Axis, Condition, Equation, Grid, Matern, PerRun, Unknown, Variety
from pilr.forward.modes import Synthesis
from pilr.inference import choice
from pilr.inference.optimise import mode
from pilr.inference.problem.sampler import model_of
from pilr.inference.spectrum import CONSTANT
from pilr.inference.starts import starter as starts

ON_THEIR_GRID = pytest.mark.filterwarnings("ignore:the grid is too coarse", "ignore:.*zigzags")


def dense_answer(model, X, y, probes):
    """The unknowns, and the first field at the probes, each with its errors, under the model's prior and noise."""
    joint, variety = model._fitted.posterior.joint, model.variety
    forward, fields = model_of(variety.system), len(variety.fields)
    synthesis, p = Synthesis(forward, joint.prior.modes), len(model.params_)
    y = np.reshape(y, (len(X), -1)).T.ravel()
    is_read = ~np.isnan(y)
    weights = np.repeat(1 / np.atleast_1d(model.noise_), len(X))[is_read]
    rows = sp.kron(sp.eye_array(fields), variety.basis(X), format="csr")[is_read]
    rows = sp.vstack([rows, sp.kron(sp.eye_array(1, fields), variety.basis(probes))], format="csr")
    reader, unit = forward.reader(rows), np.eye(p + joint.prior.size)
    guess = np.repeat(joint.problem.means, forward.numbering.first_node[1])

    def linearised(x):
        at = forward.solve(x[:p], synthesis.sides(x[p:]), guess, joint.problem.sizes)
        J = forward.tangent(at, reader, unit[:p], synthesis.changes(unit[p:]), 1e-8)
        values, n = rows @ at.w, len(weights)
        return weights * (values[:n] - y[is_read]), weights[:, None] * J[:n], values[n:], J[n:]

    def newton(r, J, x, precision):
        H = J.T @ J + np.diag(precision)
        return -np.linalg.solve(H, J.T @ r + precision * x), H

    tuned = np.append(np.zeros(p), joint.prior.precision)
    x = np.append(list(model.params_.values()), joint.gaussian.z[0])
    for _ in range(30):
        r, J, values, slopes = linearised(x)
        step, H = newton(r, J, x, tuned)
        if step @ H @ step < 1e-4:
            break
        x += step * (1 if step @ H @ step > 1 else 0.7)
    step, weak = newton(r, J, x, np.append(np.zeros(p), joint.prior.weakened.precision))
    covariance = np.linalg.inv(weak)[:p, :p]
    following = slopes @ np.vstack([np.eye(p), -np.linalg.solve(H[p:, p:], H[p:, :p])])
    variance = np.sum(slopes[:, p:] * np.linalg.solve(H[p:, p:], slopes[:, p:].T).T, axis=1)
    variance += np.sum(following @ covariance * following, axis=1)
    return x[:p] + step[:p], np.sqrt(covariance.diagonal()), values + following @ step[:p], np.sqrt(variance)


def assert_exact(model, X, y):
    theta, errors, values, widths = dense_answer(model, X, y, X[:200])
    mean, std = (np.reshape(one, (len(widths), -1))[:, 0] for one in model.predict(X[:200], return_std=True))
    assert model.report_.route == "forward" and model.converged_
    assert np.abs((list(model.params_.values()) - theta) / errors).max(initial=0) < 0.1
    assert list(model.params_std_.values()) == pytest.approx(errors, rel=0.1)
    is_free = widths > 1e-6 * widths.max()
    assert np.sqrt(np.mean(((mean - values)[is_free] / widths[is_free]) ** 2)) < 0.2
    assert 0.9 < np.median(std[is_free] / widths[is_free]) < 1.15  # the fit's own also hold the prior's uncertainty


def read(variety, w, n, noise, seed=0):
    """At nodes, so that no interpolation errs; the noise is a share of each field's spread."""
    rng, grid = np.random.default_rng(seed), variety.basis
    nodes = rng.integers(grid.size, size=n)
    clean = w.reshape(len(variety.fields), -1)[:, nodes].T
    return grid.nodes[nodes], clean + noise * clean.std(axis=0) * rng.standard_normal(clean.shape)


@ON_THEIR_GRID
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_problem_gets_the_answer_of_exact_jacobians(name):
    case = Case(name)
    X, y = read(case.variety, case.solved().w, 400, 0.003)
    model = PILR(case.variety, nu=np.inf).fit(X, y)
    assert_exact(model, X, y)
    assert (np.abs(list(model.params_.values()) - case.theta) < 4 * np.array(list(model.params_std_.values()))).all()
    assert model.variety_.system.violation(model.coef_) < 1e-11


def fronts(nodes, steps, **options):
    side = Axis(0, 2 * np.pi, nodes, accuracy=4, **options)
    equation = Equation("u_t = D*(u_xx + u_yy) + r*u*(1 - u)", {"D": Unknown(0.03), "r": Unknown(0.6)})
    return Variety(equation, Grid(t=Axis(0, 2, steps, scheme="midpoint"), x=side, y=side))


def burgers(nodes, steps, accuracy=4):
    equation = Equation("u_t + a*u*u_x = D*u_xx", {"a": Unknown(0.3), "D": Unknown(0.04)})
    return Variety(equation, Grid(t=clock(steps, stop=1), x=ring(nodes, accuracy=accuracy)))


def hill(x, y):
    return 0.05 + 0.5 * np.exp(1.5 * (np.cos(x - 2) + np.cos(y - 3) - 2))


def swell(x):
    return np.sin(2 * np.pi * x) + 0.4 * np.cos(4 * np.pi * x)


@pytest.mark.parametrize(
    ("variety", "truth", "initial"),
    [
        (lambda: fronts(64, 40, periodic=True), {"D": 0.08, "r": 1}, hill),
        (lambda: burgers(600, 500), {"a": 0.6, "D": 0.02}, swell),
    ],
    ids=["a plane", "a line"],
)
def test_a_large_fit_on_coarse_grids_gets_that_answer_too(variety, truth, initial):
    variety = variety()
    X, y = read(variety, variety.with_params(**truth).simulate(initial), 2000, 0.02)
    model = PILR(variety).fit(X, y)
    coarse = np.prod(list(map(int, re.findall(r"\d+", model.report_.notes[0].partition("Jacobian")[2]))))
    assert coarse < variety.n_coefficients / 8
    assert_exact(model, X, y)


@pytest.mark.slow
def test_a_sample_of_generated_problems_is_covered():
    counts = dict(zip(coverage_problems.DESIGNS, (24, 24, 8, 12)))
    verdicts = [coverage_problems.judged(design, seed) for design, count in counts.items() for seed in range(count)]
    unknowns, bands, silent, warned = coverage_problems.shares(verdicts)
    assert 0.89 <= unknowns <= 0.995 and 0.9 <= bands <= 0.99 and silent < 0.02 and warned < 0.15


def at_rest(*axes):
    """Its solutions are the functions of space."""
    return Variety(Equation("u_t = 0"), Grid(t=clock(1), **dict.fromkeys(axes, line(200 if len(axes) == 1 else 40))))


@pytest.mark.parametrize(
    ("length", "order"), [({"x": 0.1}, 1.5), ({"x": 0.3}, 2.5), ({"x": 0.15}, 6.0), ({"x": 0.2, "y": 0.45}, 3.5)]
)
def test_a_stated_prior_and_noise_give_scikit_learns_process(length, order):
    variety, rng = at_rest(*length), np.random.default_rng(0)
    X, probes = (variety.basis.nodes[rng.integers(variety.n_coefficients, size=n)] for n in (25, 60))
    y = 7 + np.sin(5 * X[:, 1:]).sum(axis=1) + 0.1 * rng.standard_normal(25)
    model = PILR(variety, prior=Matern(0.8, length, order), noise=0.1, nu=np.inf).fit(X, y)
    kernel = 0.8**2 * kernels.Matern(list(length.values()), nu=order) + kernels.ConstantKernel(CONSTANT * y.var())
    process = GaussianProcessRegressor(kernel, alpha=0.1**2, optimizer=None).fit(X[:, 1:], y - y.mean())
    (mean, std), (expected, width) = model.predict(probes, True), process.predict(probes[:, 1:], True)
    assert np.abs((mean - y.mean() - expected) / width).max() < 0.1 and std == pytest.approx(width, rel=0.1)
    found = model.prior_["u"]
    assert [found.std, found.order, model.noise_] == pytest.approx([0.8, order, 0.1]) and found.length == pytest.approx(
        length
    )


def test_the_tuned_prior_finds_that_of_the_draws():
    variety, x = at_rest("x"), np.linspace(0, 1, 201)
    root = np.linalg.cholesky(3**2 * kernels.Matern(0.05, nu=2.5)(x[:, None]) + 1e-9 * np.eye(201))
    found = []
    for rng in map(np.random.default_rng, range(8)):
        y = root @ rng.standard_normal(201) + 0.1 * rng.standard_normal(201)
        prior = PILR(variety, prior=Matern(order=2.5), nu=np.inf).fit(np.c_[0 * x, x], y).prior_["u"]
        found.append([prior.std, prior.length["x"], prior.order])
    assert np.median(found, axis=0) == pytest.approx([3, 0.05, 2.5], rel=0.2)


@pytest.fixture(scope="module")
def waves():
    variety = burgers(48, 50)
    return variety, *read(variety, variety.with_params(a=0.6, D=0.02).simulate(swell), 300, 0.05)


def test_the_prior_the_noise_and_the_weights_that_it_reports_give_the_same_fit(waves):
    variety, X, y = waves
    model = PILR(variety).fit(X, y)
    mean, std = model.predict(X, return_std=True)
    for options in ({"prior": model.prior_, "noise": model.noise_}, {"xi": model.xi_, "smoothness": model.smoothness_}):
        again = clone(model).set_params(**options).fit(X, y)
        assert np.sqrt(np.mean(((again.predict(X) - mean) / std) ** 2)) < 0.6
        assert all(abs(again.params_[k] - model.params_[k]) < model.params_std_[k] for k in model.params_)
    assert f"u: {model.prior_['u']!r}" in str(model.summary()) and again.prior_ == {}


def test_loading_fits_nothing(waves, tmp_path, monkeypatch):
    variety, X, y = waves
    model = PILR(variety, prior={"u": Matern(order=4)}, noise=0.03).fit(X, y)
    pilr.save(model, tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(mode, "tuned", None)
        patch.setattr(pilr.forward.stepping.Stepping, "solve", None)
        copies = [pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))]
        for other in copies:
            assert np.array_equal(other.params_cov_, model.params_cov_) and other.prior_ == model.prior_
            assert (other.prior, other.noise) == (model.prior, 0.03)
            assert np.array(other.predict(X, True)) == pytest.approx(np.array(model.predict(X, True)), rel=1e-9)
    assert copies[0].interval("D") == pytest.approx(model.interval("D"), rel=1e-4)
    assert copies[0].check_grid() == pytest.approx(model.check_grid(), abs=1e-3)


def test_a_prior_on_an_unknown_combines_with_the_data_and_a_bound_holds(waves):
    variety, X, y = waves
    plain = PILR(variety).fit(X, y)
    value, error = plain.params_["a"], plain.params_std_["a"]
    both = PILR(variety.with_params(a=Unknown(value + 2 * error, std=error))).fit(X, y)
    assert both.params_["a"] == pytest.approx(value + error, abs=0.15 * error)
    assert both.params_std_["a"] == pytest.approx(error / np.sqrt(2), rel=0.05)
    held = PILR(variety.with_params(a=Unknown(0.3, (0, value - error)))).fit(X, y)
    assert held.params_["a"] == value - error and "'a' is at its bound" in held.report_.notes[-1]
    assert plain.interval("a") == pytest.approx(value + np.array([-1.97, 1.97]) * error, abs=0.3 * error)


def test_runs_pool_their_unknowns_and_keep_their_own(waves):
    variety = waves[0]
    parts = [
        read(variety, variety.with_params(a=a, D=0.02).simulate(lambda x, k=k: swell(x + k / 3)), 300, 0.05, k)
        for k, a in enumerate((0.6, 0.4, -0.5))
    ]
    alone = [PILR(variety.with_params(a=Unknown(a))).fit(*part) for part, a in zip(parts, (0.3, 0.3, -0.3))]
    X, y = map(np.concatenate, zip(*parts))
    model = PILR(variety.with_params(a=PerRun(Unknown(0)))).fit(X, y, runs=np.repeat(list("abc"), 300))
    weights = np.array([one.params_std_["D"] for one in alone]) ** -2
    error = weights.sum() ** -0.5
    assert model.report_.route == "forward" and model.params_std_["D"] == pytest.approx(error, rel=0.1)
    assert model.params_["D"] == pytest.approx(
        np.average([one.params_["D"] for one in alone], weights=weights), abs=0.5 * error
    )
    assert all(abs(model.params_["a"][k] - a) < 3 * model.params_std_["a"][k] for k, a in zip("abc", (0.6, 0.4, -0.5)))


@pytest.mark.parametrize(
    ("nodes", "steps", "accuracy", "axis"), [(32, 200, 2, "x"), (128, 10, 4, "t"), (20, 100, 4, "x")]
)
@pytest.mark.parametrize("seed", range(3))
def test_the_check_of_the_grid_names_what_check_grid_finds(nodes, steps, accuracy, axis, seed):
    fine = burgers(256, 400).with_params(a=0.6, D=0.02)
    X, y = read(fine, fine.simulate(swell), 1500, 0.01, seed)
    with pytest.warns(AccuracyWarning, match="the grid is too coarse") as caught:
        model = PILR(burgers(nodes, steps, accuracy), nu=np.inf).fit(X, y)
    name, shift, along = re.search(r"moves (.*) by about (\S+) .* along (\w)", str(caught[0].message)).groups()
    found = {repr(key): abs(value) for key, value in model.check_grid().items()}
    assert along == axis and (name == "the fit" or 0.5 < float(shift) / found[name] < 2)
    assert max(found.values()) < 2 * float(shift)


def test_a_diffusivity_stays_where_the_problem_is_well_posed():
    rng = np.random.default_rng(0)
    t, x = (X := rng.random((200, 2))).T
    y = np.exp(0.1 * t) * np.sin(2 * np.pi * x) + 0.02 * rng.standard_normal(200)
    for text in ("u_t = D*u_xx", "u_t + D*u_xxxx/40 = 0", "u_t = diff(D*(1 + u^2)*u_x, x)"):
        variety = Variety(Equation(text, {"D": Unknown(0.01)}), Grid(t=clock(40, stop=1), x=ring(40, accuracy=4)))
        with pytest.warns(AccuracyWarning) as caught:
            assert PILR(variety, nu=np.inf).fit(X, y).params_["D"] == 0
        assert "'D' ran to 0, past which the equation is ill-posed" in str(caught[0].message)
    free = variety.equation.with_params(D=Unknown(0.01))
    stabilised = Variety(Equation("u_t = D*u_xx - u_xxxx/1e5", free.params), variety.basis)
    assert PILR(stabilised).fit(X, y).params_["D"] == pytest.approx(-0.1 / 4 / np.pi**2 - 4e-5 * np.pi**2, rel=0.2)


def test_sources_that_a_ring_cannot_balance_are_named():
    equation = Equation(["w_t = 0.02*w_xx + 1", "psi_xx + w = 0"], fields=["w", "psi"])
    t, x = (X := np.random.default_rng(0).random((50, 2))).T
    y = np.column_stack([t + np.exp(-0.8 * t) * np.sin(2 * np.pi * x) + 0.05 * np.cos(999 * t), np.nan * t])
    with pytest.warns(AccuracyWarning, match="psi_xx . w = 0. has no solution here"):
        PILR(Variety(equation, Grid(t=clock(20, stop=1), x=ring(32)))).fit(X, y)


def test_a_fit_that_may_not_keep_enough_modes_says_so(monkeypatch):
    monkeypatch.setattr(choice, "MOST_MODES", 30)
    monkeypatch.setattr(starts, "COMPARED_MODES", 30)
    x = np.linspace(0, 1, 201)
    y = np.random.default_rng(0).standard_normal(201).cumsum()
    with pytest.warns(AccuracyWarning) as caught:
        PILR(at_rest("x"), noise=0.1, nu=np.inf).fit(np.c_[0 * x, x], y)
    assert "resolve more than the 30 modes" in str(caught[0].message)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prior": 0.1}, "prior must be a Matern"),
        ({"prior": {"v": Matern()}}, "a key of prior"),
        ({"prior": Matern(length={"y": 1})}, "an axis of the prior's length"),
        ({"prior": Matern(), "xi": 1e-6}, "here xi was given"),
        ({"noise": 0.0}, "a standard deviation above 0"),
    ],
)
def test_bad_priors_and_noises_are_named(waves, options, words):
    with pytest.raises(ValueError, match=words):
        PILR(waves[0], **options).fit(*waves[1:])


def test_a_closed_problem_is_plain_least_squares():
    conditions = [Condition("u = b*sin(pi*x)", t=0), Condition("u = 0", x=0), Condition("u = 0", x=1)]
    equation = Equation("u_t = D*u_xx", {"D": Unknown(1.0), "b": Unknown(1.0)})
    rng = np.random.default_rng(0)
    t, x = (X := rng.random((50, 2))).T
    y = 3 * np.exp(-0.1 * np.pi**2 * t) * np.sin(np.pi * x) + 0.05 * rng.standard_normal(50)
    model = PILR(Variety(equation, Grid(t=clock(200, stop=1), x=line(100, accuracy=4)), conditions=conditions)).fit(
        X, y
    )
    D, b = model.params_.values()
    shape = np.exp(-D * np.pi**2 * t) * np.sin(np.pi * x)
    J, r = np.column_stack([-b * np.pi**2 * t * shape, shape]), b * shape - y
    covariance = np.linalg.inv(J.T @ J) * (r @ r) / 48
    assert model.params_cov_ == pytest.approx(covariance, rel=0.02) and (model.xi_, model.prior_) == (0, {})
    assert np.abs(np.linalg.lstsq(J, r)[0] / np.sqrt(covariance.diagonal())).max() < 0.05


def flame_front(length, span, start):
    """Kuramoto-Sivashinsky, with its readings. It settles on a ring of length 32, and is chaotic on one of 50."""
    text = "u_t + a*u*u_x + b*u_xx + c*u_xxxx = 0"
    grid = Grid(t=Axis(0, span, 3 * span, scheme="midpoint"), x=Axis(0, length, 64, periodic=True, accuracy=4))
    variety = Variety(Equation(text, {name: Unknown(start) for name in "abc"}), grid)
    phases = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    first = np.cos(phases) * (1 + np.sin(phases + 1)) + np.cos(3 * phases + 2) + np.sin(4 * phases)
    w = variety.with_params(a=1, b=1, c=1).simulate(first)
    rng = np.random.default_rng(0)
    X = rng.uniform(0, (span, length), (40 * span, 2))
    return variety, X, variety.design(X) @ w + rng.normal(0, 0.05, len(X))


@ON_THEIR_GRID
@pytest.mark.parametrize("start", [0.7, 1.5])
def test_a_long_record_is_followed_where_the_coarsest_grid_loses_it(start):
    variety, X, y = flame_front(32, 200, start)
    model = PILR(variety).fit(X, y)
    assert model.report_.route == "forward" and model.converged_
    assert all(abs(model.params_[name] - 1) < 4 * model.params_std_[name] < 0.01 for name in "abc")


@ON_THEIR_GRID
@pytest.mark.filterwarnings("ignore:the scheme is unstable")
@pytest.mark.parametrize("start", [0.5, 2.0])
def test_chaos_is_not_taken_for_noise_around_a_damped_solution(start):
    variety, X, y = flame_front(50, 200, start)
    model = PILR(variety).fit(X, y)
    assert model.converged_ and "which were then joined" in str(model.report_.notes)
    assert all(abs(model.params_[name] - 1) < 4 * model.params_std_[name] < 0.01 for name in "abc")
    assert np.abs(model.variety_.residual(model.coef_)).max() < 1e-8 and model.noise_ == pytest.approx(0.05, rel=0.03)


def test_a_poor_optimum_is_not_taken_for_a_wrong_equation():
    verdict = coverage_problems.judged("sparse waves", 1064, 6)
    assert not verdict.said and np.abs(verdict.misses).max() < 2
