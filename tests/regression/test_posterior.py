"""Covariances, samples, the evidence and the design of readings, against dense calculations, for every kind of fit."""

import functools
import itertools
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import pilr
from pilr import (
    PILR,
    Axis,
    BSpline,
    Chebyshev,
    Condition,
    Equation,
    Grid,
    Matern,
    PerRun,
    Unknown,
    UnknownField,
    Variety,
)
from pilr.inference.spectrum import CONSTANT

RING = Grid(t=Axis(0, 1, 24, scheme="midpoint"), x=Axis(0, 1, 24, periodic=True, accuracy=4))
LINE = Grid(t=Axis(0, 1, 20, scheme="midpoint"), x=Axis(0, 1, 16))
CLOCK = Grid(t=Axis(0, 1, 100, scheme="midpoint"))
HEAT = Variety(Equation("u_t = 0.02*u_xx"), RING)
pytestmark = pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")


def wave(x):
    return 1 + 0.5 * np.sin(2 * np.pi * x) + 0.2 * np.cos(4 * np.pi * x)


def read(variety, w, n, noise=0.02, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(*np.transpose(list(variety.basis.domain.values())), (n, len(variety.basis.axes)))
    y = (variety.design(X) @ w).reshape(-1, n).T.squeeze()
    return X, y + rng.normal(0, noise, y.shape)


def burgers(grid=RING, **options):
    variety = Variety(Equation("u_t + a*u*u_x = b*u_xx", {"a": Unknown(0.2), "b": Unknown(0.03)}), grid)
    truth = Variety(Equation("u_t + 0.3*u*u_x = 0.02*u_xx"), RING)
    return PILR(variety, **options).fit(*read(truth, truth.simulate(wave), 200))


def heat(variety=HEAT, n=60, **options):
    return PILR(variety, **options).fit(*read(HEAT, HEAT.simulate(wave), n))


def decay(basis=CLOCK, **options):
    t = np.linspace(0, 1, 30)
    y = 5 * np.exp(-2 * t) + np.random.default_rng(0).normal(0, 0.05, 30)
    return PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), basis), **options).fit(t, y)


def exchange(**options):
    equation = Equation(
        ["u_t = k*(v - u)", "v_t = k*(u - v) - c*v"], {"k": Unknown(1), "c": PerRun(Unknown(1))}, ["u", "v"]
    )
    variety = Variety(equation, CLOCK)
    parts = [read(variety, variety.with_params(k=2, c=c).simulate({"u": c, "v": 0}), 25, seed=c) for c in (1, 2)]
    return PILR(variety, **options).fit(*map(np.concatenate, zip(*parts)), runs=np.repeat(["a", "b"], 25))


def conductivity(**options):
    params = {"k": UnknownField(BSpline("x", (0, 1), 7), 1), "q": PerRun({"a": 1.0, "b": -2.0})}
    ends = [Condition("u = 0", x=0), Condition("u = 0", x=1)]
    variety = Variety(Equation("diff(k*u_x, x) = -q*(1 + x)", params), Grid(x=Axis(0, 1, 40)), conditions=ends)
    parts = [
        read(variety, variety.with_params(k=lambda x: 1 + x**2, q=q).solve(), 30, 2e-4, int(q + 2)) for q in (1, -2)
    ]
    return PILR(variety, **options).fit(*map(np.concatenate, zip(*parts)), runs=np.repeat(["a", "b"], 30))


def lorenz():
    texts = ["x_t = a*(y - x)", "y_t = x*(28 - z) - y", "z_t = x*y - 8/3*z"]
    variety = Variety(Equation(texts, {"a": Unknown(8)}, list("xyz")), Grid(t=Axis(0, 15, 3000, scheme="midpoint")))
    w = variety.with_params(a=10).simulate({"x": -8, "y": 7, "z": 27})
    return PILR(variety).fit(*read(variety, w, 700, 0.2))


KINDS = {
    "free values": burgers,
    "open ends": lambda: burgers(LINE, nu=np.inf),
    "an ODE": decay,
    "runs": exchange,
    "a function in runs": conductivity,
    "chaos": lorenz,
    "robust": lambda: burgers(noise="robust"),
    "stepping": lambda: heat(xi=1e-5, nu=np.inf),
    "a soft equation": lambda: heat(xi=1e-4, nu=1e-2),
    "a sparse QR": lambda: heat(xi=1e-6, nu=np.inf, smoothness=2, solver="frontal"),
    "dense": lambda: heat(xi=1e-4, nu=1e-2, solver="dense"),
    "adam": lambda: heat(xi=1e-3, nu=1e-3, solver="adam"),
    "the norm": lambda: burgers(smoothness=3, nu=np.inf),
    "a global basis": lambda: decay(Chebyshev("t", (0, 1), 12)),
    "runs under the norm": lambda: exchange(solver="frontal"),
    "a function under the norm": lambda: conductivity(solver="frontal", nu=np.inf),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@functools.cache
def fitted(kind):
    """The model, some points, and their runs."""
    model = KINDS[kind]()
    X = read(model.variety, np.zeros(model.variety.n_coefficients), 6, seed=9)[0]
    return model, X, {"runs": list("abbaab")} if hasattr(model, "runs_") else {}


def first_column(values):
    return values if values.ndim == 2 else values[..., 0]


@each_kind
def test_the_covariance_agrees_with_the_bands_and_with_the_samples(kind):
    model, X, runs = fitted(kind)
    (mean, std), (same, covariance) = (
        model.predict(X, **{name: True}, **runs) for name in ("return_std", "return_cov")
    )
    assert (mean == same).all() and covariance.shape == (6, 6, *mean.shape[1:])
    assert np.sqrt(covariance.diagonal().T) == pytest.approx(std, 2e-3)
    draws = model.sample_y(X, 3000, **runs)
    assert draws.shape == (*mean.shape, 3000) and np.abs((draws.mean(axis=-1) - mean) / std).max() < 0.1
    draws, std = (one if mean.ndim == 1 else one[:, 0] for one in (draws, std))
    assert np.abs((np.cov(draws) - first_column(covariance)) / np.outer(std, std)).max() < 0.1
    assert (model.sample_y(X, 2, **runs) == model.sample_y(X, 2, **runs)).all()
    assert (model.sample_y(X, 2, 1, **runs) != model.sample_y(X, 2, **runs)).all()


@each_kind
def test_a_sample_solves_its_own_equation_and_has_the_spread_of_the_fit(kind):
    model, X, runs = fitted(kind)
    count = 25 if kind in ("chaos", "the norm") else 120
    pairs = model.sample(count, 0)
    assert all(params.keys() == model.params_.keys() and w.shape == model.coef_.shape for params, w in pairs)
    for params, w in pairs[:3] if model.nu_ == np.inf else ():
        stated = {
            name: one.values["b"] for name, one in model.variety.equation.params.items() if getattr(one, "is_known", 0)
        }
        variety = model.variety.with_params(
            **stated, **{k: v["b"] if isinstance(v, dict) else v for k, v in params.items()}
        )
        w = w[1] if runs else w
        assert np.abs(variety.residual(w)).max() < 1e-7 * (abs(variety.jacobian(w)) @ np.abs(w)).max()
    design = model.variety.basis(X)
    values = np.array([design @ (w[1] if runs else w)[: design.shape[1]] for _, w in pairs])
    std = model.predict(X, True, **{"runs": "b"} if runs else {})[1].reshape(6, -1)[:, 0]
    assert values.std(axis=0) == pytest.approx(std, 4 / np.sqrt(2 * count))
    for name, error in model.params_std_.items():
        if isinstance(error, float):
            assert np.std([params[name] for params, _ in pairs]) == pytest.approx(error, 4 / np.sqrt(2 * count))


@each_kind
def test_a_saved_model_gives_the_same_answers(kind, tmp_path):
    model, X, runs = fitted(kind)
    pilr.save(model, tmp_path / "model.npz")
    for other in (pilr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert np.isfinite(other.log_evidence_) and other.log_evidence_ == pytest.approx(model.log_evidence_, abs=0.05)
        assert other.sample_y(X, 2, **runs) == pytest.approx(model.sample_y(X, 2, **runs), 1e-4)
        assert (other.next_readings(X, 3, **runs) == model.next_readings(X, 3, **runs)).all()


@each_kind
def test_the_next_readings_are_the_greedy_choice_on_the_dense_covariance(kind):
    model, X, runs = fitted(kind)
    if len(model.variety.fields) > 1:
        assert len({*model.next_readings(X, 4, **runs)}) == 4
        return
    target, runs = 0.9 * X[:3], {"runs": "a"} if runs else {}
    covariance, chosen = model.predict(np.vstack([X, target]), return_cov=True, **runs)[1], []
    for _ in range(4):
        gains = np.sum(covariance[6:, :6] ** 2, axis=0) / (covariance.diagonal()[:6] + model.noise_**2)
        gains[chosen] = -1
        chosen.append(k := gains.argmax())
        covariance = covariance - np.outer(covariance[k], covariance[k]) / (covariance[k, k] + model.noise_**2)
    assert model.next_readings(X, 4, target, **runs).tolist() == chosen


def test_a_rate_is_best_read_where_the_closed_form_says_and_a_row_reads_every_column():
    model, t = decay(), np.linspace(0, 1, 41)
    k, first = model.params_["k"], model.predict([0])[0]

    def slopes(t):
        return np.column_stack([-t * first * np.exp(-k * t), np.exp(-k * t)])

    J = slopes(np.linspace(0, 1, 30))
    left = [np.linalg.inv(J.T @ J + np.outer(row, row))[0, 0] for row in slopes(t)]
    assert model.next_readings(t, 1)[0] == model.next_readings(t, 1, "k")[0] == np.argmin(left)
    model, t = fitted("runs")[0], np.tile(np.linspace(0, 1, 6), 2)
    runs = np.repeat(["a", "b"], 6)
    draws, gains = model.sample_y(t, 40_000, runs=runs), np.zeros(12)
    for run in "ab":
        c = model.sample_y([0.5], 40_000, quantity="c + 1e-9*u", runs=run)[0]
        for k, joint in enumerate(np.cov(one, c) for one in draws):
            gains[k] += joint[2, :2] @ np.linalg.solve(joint[:2, :2] + np.diag(model.noise_**2), joint[2, :2]) / c.var()
    assert gains[model.next_readings(t, 1, ["c"], runs)[0]] > 0.95 * gains.max()


def test_the_next_readings_of_a_function_lie_where_none_were_taken():
    grid = Grid(x=Axis(0, 1, 60))
    variety = Variety(
        Equation("u - 1e-3*u_xx = f", {"f": UnknownField(grid)}),
        grid,
        conditions=[Condition("u_x = 0", x=x) for x in (0, 1)],
    )
    x = np.linspace(0, 0.5, 40)
    model = PILR(variety).fit(x, np.cos(9 * x) + np.random.default_rng(0).normal(0, 0.02, 40))
    assert (model.next_readings(np.linspace(0, 1, 21), 2) > 12).all()


@pytest.mark.parametrize(
    "options",
    [{"nu": 1e-2}, {"nu": np.inf}, {"nu": 0}, {"nu": 1e-2, "solver": "dense"}, {"nu": np.inf, "solver": "frontal"}],
    ids=str,
)
@pytest.mark.parametrize("noise", ["gaussian", 0.03])
def test_the_papers_estimator_has_the_evidence_and_the_covariance_of_its_gaussian_process(options, noise):
    variety = Variety(Equation("u_t = 0.02*u_xx + sin(6*x)"), LINE)
    (X, y), weights, xi = read(HEAT, HEAT.simulate(wave), 40), np.random.default_rng(1).uniform(0.3, 3, 40), 1e-4
    model = PILR(variety, xi=xi, noise=noise, **options).fit(X, y, weights)
    D, b, Phi, nu = variety.matrix().toarray(), variety.rhs(), variety.design(X).toarray(), options["nu"]
    if nu < np.inf:
        prior = np.linalg.inv(xi * np.eye(D.shape[1]) + nu * D.T @ D)
        mean = prior @ (nu * D.T @ b)
    else:
        prior, mean = (N := scipy.linalg.null_space(D)) @ N.T / xi, np.linalg.lstsq(D, b)[0]
    unit = model.noise_**2 * weights.mean() if noise == "gaussian" else noise**2
    K = unit * (Phi @ prior @ Phi.T / weights.sum() + np.diag(1 / weights))
    assert model.log_evidence_ == pytest.approx(scipy.stats.multivariate_normal(Phi @ mean, K).logpdf(y), abs=1e-4)
    at = Phi[:5] @ prior * unit / weights.sum()
    want = at @ Phi[:5].T - at @ Phi.T @ np.linalg.solve(K, Phi @ at.T)
    assert model.predict(X[:5], return_cov=True)[1] == pytest.approx(want, abs=1e-5 * want.max())


def dense_evidence(variety, X, y, noise, prior, weights=1.0, source=0.0):
    """Of a linear equation on a ring, whose initial values have every wave."""
    x, k = (axis := variety.basis.axis["x"]).nodes, 2 * np.pi * np.fft.fftfreq(axis.size, 1 / axis.size)
    spectrum = lambda k: (1 + (prior.length * k) ** 2 / (2 * prior.order)) ** -(prior.order + 0.5)  # noqa: E731
    variances = prior.std**2 * spectrum(k) / (scipy.integrate.quad(spectrum, -np.inf, np.inf)[0] / (2 * np.pi))
    mean = np.average(y, weights=weights * np.ones(len(y)))
    variances[0] = CONSTANT * np.average((y - mean) ** 2, weights=weights * np.ones(len(y)))
    responses = variety.design(X) @ np.transpose([variety.simulate(row) for row in np.eye(len(x))])
    root = responses @ np.hstack([np.cos(np.outer(x, k)), np.sin(np.outer(x, k))]) * np.tile(variances, 2) ** 0.5
    stds = noise / np.sqrt(weights * np.ones(len(y)))
    root, scores = np.column_stack([root, source * np.ones(len(y))]) / stds[:, None], (y - mean) / stds
    hessian = root.T @ root + np.eye(root.shape[1])
    squares = scores @ scores - scores @ root @ np.linalg.solve(hessian, scores @ root)
    return -(squares + np.linalg.slogdet(hessian)[1] + np.log(2 * np.pi * stds**2).sum()) / 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unit", [1, 1e6])
def test_the_evidence_in_the_free_values_is_that_of_a_dense_gaussian_process(seed, unit):
    (X, y), weights = read(HEAT, HEAT.simulate(wave), 80, seed=seed), np.random.default_rng(seed).uniform(0.5, 2, 80)
    prior, y = Matern(0.4 * unit, 0.3, 3), unit * y
    model = PILR(HEAT, noise=0.02 * unit, prior=prior, nu=np.inf).fit(X, y, weights)
    assert model.log_evidence_ == pytest.approx(dense_evidence(HEAT, X, y, 0.02 * unit, prior, weights), abs=0.15)


def test_an_unknown_costs_its_prior_or_else_one_reading():
    (X, y), prior = read(HEAT, HEAT.simulate(wave), 80), Matern(0.4, 0.3, 3)

    def fit(unknown, **options):
        variety = Variety(Equation("u_t = 0.02*u_xx + q", {"q": unknown}), RING)
        return PILR(variety, noise=0.02, nu=np.inf, **options).fit(X, y)

    want = dense_evidence(HEAT, X, y, 0.02, prior, source=0.5 * X[:, 0])
    assert fit(Unknown(0, std=0.5), prior=prior).log_evidence_ == pytest.approx(want, abs=0.15)
    for options in ({"prior": prior}, {"xi": 1e-6}):
        flat = fit(Unknown(0), **options)
        value, std = flat.params_["q"], flat.params_std_["q"] * np.sqrt(80)
        assert flat.log_evidence_ == pytest.approx(fit(Unknown(value, std=std), **options).log_evidence_, abs=0.05)
        assert flat.log_evidence_ == pytest.approx(fit(value, **options).log_evidence_ - np.log(81) / 2, abs=0.05)


def test_the_evidence_of_binned_and_of_compressed_readings_is_that_of_the_readings():
    (X, y), weights = read(HEAT, HEAT.simulate(wave), 60_000), np.random.default_rng(0).uniform(0.2, 5, 60_000)
    y = HEAT.design(X) @ HEAT.simulate(wave) + np.random.default_rng(1).normal(0, 0.02 / np.sqrt(weights))
    for options in ({}, {"xi": 1e-11}):
        model = PILR(HEAT, noise=0.02, nu=np.inf, **options).fit(X, y, weights)
        likelihood = scipy.stats.norm(model.predict(X), 0.02 / np.sqrt(weights)).logpdf(y).sum()
        assert 10 < likelihood - model.log_evidence_ < 24 * np.log(60_000)


def test_the_evidence_of_an_image_is_that_with_a_jacobian():
    grid = Grid(t=Axis(0, 1, 12, scheme="midpoint"), x=Axis(0, 1, 700, periodic=True))
    variety, prior, X = Variety(Equation("u_t = 1e-6*u_xx"), grid), Matern(1, 0.002, 1), grid.nodes
    rng = np.random.default_rng(1)
    y = variety.simulate(rng.normal(size=700)) + rng.normal(0, 0.2, len(X))
    model = PILR(variety, noise=0.2, prior=prior, nu=np.inf).fit(X, y)
    assert model._fitted.posterior.joint.is_iterative
    assert model.log_evidence_ == pytest.approx(dense_evidence(variety, X, y, 0.2, prior), abs=4)


@pytest.mark.parametrize("basis", [CLOCK, Chebyshev("t", (0, 1), 12)], ids=["free values", "the norm"])
@pytest.mark.parametrize("noise", ["gaussian", "lognormal", "poisson", "robust", "ar1"])
def test_the_evidence_of_least_squares_is_its_likelihood_less_one_reading_for_each_value(basis, noise):
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 300)
    y = rng.poisson(400 * np.exp(-2 * t)).astype(float)
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), basis), noise=noise).fit(t, y)
    mean, stats = model.predict(t), scipy.stats

    def correlated(logs):
        return -stats.multivariate_normal(mean, np.exp(2 * logs[0] - np.abs(t - t[:, None]) / np.exp(logs[1]))).logpdf(
            y
        )

    likelihood = {
        "gaussian": lambda: stats.norm(mean, model.noise_).logpdf(y).sum(),
        "lognormal": lambda: stats.lognorm(model.noise_, scale=mean).logpdf(y).sum(),
        "poisson": lambda: stats.poisson(mean).logpmf(y).sum(),
        "robust": lambda: stats.t.logpdf(y - mean, *stats.t.fit(y - mean, f0=4, floc=0)).sum(),
        "ar1": lambda: -scipy.optimize.minimize(correlated, [2.5, -7], method="Nelder-Mead", tol=0.02).fun,
    }[noise]()
    assert model.log_evidence_ == pytest.approx(likelihood - np.log(301), abs=1 if noise == "poisson" else 0.3)


@pytest.mark.parametrize("options", [{}, {"solver": "frontal"}], ids=["free values", "the norm"])
def test_the_evidence_tells_whether_runs_share_a_rate(options):
    for rates, seed in itertools.product([(2, 2), (2, 2.5)], range(3)):
        t, rng = np.tile(np.linspace(0, 1, 40), 2), np.random.default_rng(seed)
        y, runs = np.exp(-np.repeat(rates, 40) * t) + rng.normal(0, 0.02, 80), np.repeat([0, 1], 40)
        shared, own = (
            PILR(Variety(Equation("u_t = -k*u", {"k": k}), CLOCK), **options).fit(t, y, runs=runs).log_evidence_
            for k in (Unknown(1), PerRun(Unknown(1)))
        )
        assert (shared > own) == (rates[0] == rates[1])


@pytest.mark.parametrize("options", [{}, {"solver": "frontal"}], ids=["free values", "the norm"])
def test_what_is_undetermined_has_an_infinite_variance_and_no_samples(options):
    t = np.linspace(0, 1, 30)
    variety = Variety(Equation("u_t = -a*b*u", {"a": Unknown(1), "b": Unknown(1)}), CLOCK)
    model = PILR(variety, **options).fit(t, np.exp(-2 * t) + np.random.default_rng(0).normal(0, 0.01, 30))
    assert np.isfinite(model.predict(t, return_cov=True)[1]).all() and np.isfinite(model.sample_y(t)).all()
    assert (model.predict(t[:2], quantity="a*u", return_cov=True)[1] == np.diag([np.inf] * 2)).all()
    assert len(model.next_readings(t, 2)) == 2 and np.isfinite(model.log_evidence_)
    with pytest.raises(ValueError, match="do not determine 'a\\*u' at row 0"):
        model.sample_y(t, quantity="a*u")
    with pytest.raises(ValueError, match="do not determine 'a'"):
        model.sample()


def test_least_squares_that_leave_the_solution_open_have_no_sample():
    with pytest.raises(ValueError, match="do not determine the solution"):
        heat(n=10, xi=0, nu=np.inf, noise=0.02).sample()


def test_a_sample_keeps_within_bounds():
    t = np.linspace(0, 1, 30)
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(0.01, (0, 0.03))}), CLOCK)
    model = PILR(variety).fit(t, np.exp(-0.015 * t) + np.random.default_rng(0).normal(0, 0.03, 30))
    assert all(0 <= params["k"] <= 0.03 for params, _ in model.sample(50, 0))


@pytest.mark.parametrize("options", [{}, {"xi": 1e-5, "nu": np.inf}], ids=["free values", "the norm"])
def test_bands_at_many_points_are_those_at_a_few(options):
    grid = Grid(t=Axis(0, 1, 30, scheme="midpoint"), x=Axis(0, 1, 20, periodic=True), y=Axis(0, 1, 20, periodic=True))
    variety = Variety(Equation("u_t = 0.01*(u_xx + u_yy)"), grid)
    model = PILR(variety, **options).fit(*read(variety, variety.simulate(lambda x, y: wave(x) * wave(y)), 300))
    X = np.vstack([read(variety, model.coef_, 3000)[0], grid.nodes])
    assert model.predict(X, True)[1][::1000] == pytest.approx(model.predict(X[::1000], True)[1], 1e-3)


def test_bad_requests_are_refused_at_once():
    model, X, _ = fitted("free values")
    many = np.broadcast_to(X[0], (10**6, 2))
    for error, words, call in [
        (MemoryError, "covariance of 1000000 points", lambda: model.predict(many, return_cov=True)),
        (MemoryError, "sample of shape", lambda: model.sample_y(many, 10**6)),
        (MemoryError, "sample of 10000000000 solutions", lambda: model.sample(10**10)),
        (MemoryError, "choice among 1000000", lambda: model.next_readings(many, 10**6)),
        (ValueError, "not both", lambda: model.predict(X, return_std=True, return_cov=True)),
        (ValueError, "n_samples must be", lambda: model.sample_y(X, 0)),
        (ValueError, "6 candidates, so 7 cannot", lambda: model.next_readings(X, 7)),
        (ValueError, "the target must be one of 'a', 'b'", lambda: model.next_readings(X, 1, "c")),
        (ValueError, "target is empty", lambda: model.next_readings(X, 1, X[:0])),
        (NotFittedError, "not fitted", lambda: clone(model).log_evidence_),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert model.predict(X[:0], return_cov=True)[1].shape == (0, 0) and model.sample_y(X[:0], 3).shape == (0, 3)


@each_kind
def test_a_warm_start_reaches_the_same_fit_in_no_more_steps(kind, monkeypatch):
    calls, fit = [], PILR.fit
    monkeypatch.setattr(PILR, "fit", lambda model, *a, **k: calls.append((a, k)) or fit(model, *a, **k))
    cold = KINDS[kind]()
    ((X, y), runs), warm = calls[0], clone(cold).set_params(warm_start=True)
    is_kept = np.arange(len(X)) % 10 > 0
    warm = pickle.loads(pickle.dumps(warm.fit(X[is_kept], y[is_kept], **{k: v[is_kept] for k, v in runs.items()})))
    warm.fit(X, y, **runs)
    mean, std = cold.predict(X, True, **runs)
    assert np.abs((warm.predict(X, **runs) - mean) / std).max() < 0.5
    assert warm.report_.steps <= cold.report_.steps


def test_a_warm_start_does_not_keep_a_fit_that_the_new_readings_deny():
    t, rng = np.linspace(0, 1, 200), np.random.default_rng(0)
    variety = Variety(Equation("u_tt = -w^2*u", {"w": Unknown(10)}), Grid(t=Axis(0, 1, 2000, scheme="midpoint")))
    model = PILR(variety, warm_start=True)
    for rate in (60, 12):
        model.set_params(variety=variety.with_params(w=Unknown(0.9 * rate))).fit(
            t, np.cos(rate * t) + rng.normal(0, 0.05, 200)
        )
        assert model.params_["w"] == pytest.approx(rate, 0.01)
    assert model.report_.starts[0] == "the last fit: did not explain the readings"


def test_a_warm_start_carries_over_to_a_finer_grid_another_term_and_a_new_run():
    truth = Variety(Equation("u_t + 0.3*u*u_x = 0.02*u_xx"), RING)
    X, y = read(truth, truth.simulate(wave), 200)
    finer = Grid(t=Axis(0, 1, 48, scheme="midpoint"), x=Axis(0, 1, 48, periodic=True, accuracy=4))
    more = Equation("u_t + a*u*u_x = b*u_xx + c*u", {"c": Unknown(0), "b": Unknown(1), "a": Unknown(50)})
    model = burgers(warm_start=True).set_params(variety=Variety(more, finer))
    for runs in (None, np.arange(200) % 2):
        assert model.fit(X, y, runs=runs).report_.starts == ["the last fit: kept"]
        assert model.params_ == pytest.approx({"a": 0.3, "b": 0.02, "c": 0}, abs=0.02)
    model.set_params(prior=Matern(length=0.2)).fit(X, y)
    assert model.prior_["u"].length == {"x": pytest.approx(0.2)} and "no start" in model.report_.notes[0]


@pytest.mark.parametrize("at_nodes", [True, False])
def test_the_bands_of_many_points_under_the_norm_are_those_of_a_few(at_nodes):
    grid = Grid(t=Axis(0, 1, 400, scheme="midpoint"), x=Axis(0, 1, 32, periodic=True))
    X = (rng := np.random.default_rng(0)).random((20, 2))
    model = PILR(Variety(Equation("u_t = 0.01*u_xx"), grid), xi=1e-4, nu=np.inf, noise=0.1).fit(X, rng.normal(size=20))
    points = grid.nodes if at_nodes else rng.random((12_000, 2))
    assert model.predict(points, True)[1][::97] == pytest.approx(model.predict(points[::97], True)[1], rel=1e-8)
