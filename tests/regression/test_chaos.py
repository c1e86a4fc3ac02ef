"""Chaotic fits, in windows that are joined or that stay apart."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import splu

import pilr
from pilr import PILR, AccuracyWarning, Axis, Equation, Grid, Unknown, Variety

LORENZ = ["x_t = a*(y - x)", "y_t = x*(b - z) - y", "z_t = x*y - c*z"]
TRUTH = {"a": 10, "b": 28, "c": 8 / 3}


def lorenz(end=20, steps=4000, text=LORENZ):
    params = {"a": Unknown(5), "b": Unknown(20), "c": Unknown(1)}
    return Variety(Equation(text, params, list("xyz")), Grid(t=Axis(0, end, steps, scheme="midpoint")))


def readings(end=20, noise=0.05, seed=0, each=25):
    def rate(_, s):
        return [10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]]

    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(0, end, each * end))
    clean = solve_ivp(rate, (0, end), rng.normal([-8, -7, 27]), "DOP853", t, rtol=1e-9, atol=1e-9).y.T
    return t, clean + noise * 8 * rng.standard_normal(clean.shape), clean


def scores(model):
    return np.array([(model.params_[name] - value) / model.params_std_[name] for name, value in TRUTH.items()])


@pytest.fixture(scope="module")
def joined():
    t, y, clean = readings()
    return PILR(lorenz()).fit(t, y), t, y, clean


@pytest.fixture(scope="module")
def apart():
    t, y, clean = readings(noise=0.01, each=50)
    with pytest.warns(AccuracyWarning, match="grid is too coarse.*windows, and jumps between them"):
        return PILR(lorenz(steps=300)).fit(t, y), t, y, clean


def test_joined_windows_are_one_solution_with_the_errors_of_a_dense_fit(joined):
    """The tangent space of all the rows, by a sparse solve that knows nothing of windows."""
    model, t, y, _ = joined
    assert model.report_.route == "forward" and np.abs(model.variety_.residual(model.coef_)).max() < 1e-9
    theta, w = np.array(list(model.params_.values())), model.coef_
    rows = [lorenz().with_params(**dict(zip("abc", theta + step))).residual(w) for step in np.eye(3)]
    constraints = sp.hstack([model.variety_.jacobian(w), sp.csr_array(np.transpose(rows))])
    reading = sp.kron(sp.diags_array(1 / model.noise_), lorenz().basis(t))
    reading = sp.hstack([reading, sp.csr_array((reading.shape[0], 3))])
    lu = splu(sp.block_array([[reading.T @ reading, constraints.T], [constraints, None]], format="csc"))
    columns = lu.solve(np.eye(lu.shape[0], 3, -len(w)))[: len(w) + 3]
    assert model.params_cov_ == pytest.approx(columns[len(w) :], rel=0.03)
    step = columns.T @ reading.T @ ((y - model.predict(t)) / model.noise_).T.ravel()
    assert np.abs(step / np.sqrt(model.params_cov_.diagonal())).max() < 0.05
    late = np.pad((lorenz().basis([17.3])).toarray()[0], (0, lu.shape[0] - lorenz().basis.size))
    assert model.predict([17.3], return_std=True)[1][0, 0] == pytest.approx((late @ lu.solve(late)) ** 0.5, rel=0.03)


@pytest.mark.parametrize("kind", ["joined", "apart"])
def test_the_adjoint_of_windows_is_the_transpose_of_their_tangent(kind, request):
    search = request.getfixturevalue(kind)[0]._fitted.posterior.joint.search()
    slopes, modes, rng = search.trial.states[0].slopes, search.prior.modes, np.random.default_rng(0)
    x, r = rng.normal(size=(6, 2)), rng.normal(size=(search.problem.n, 2))
    assert r.T @ slopes.tangent(modes, x, 1e-12) == pytest.approx(slopes.adjoint(modes, r, 1e-12).T @ x, rel=1e-7)


@pytest.mark.parametrize("kind", ["joined", "apart"])
def test_windows_are_saved(kind, request, tmp_path):
    model, t, _, _ = request.getfixturevalue(kind)
    pilr.save(model, tmp_path / "model")
    for again in (pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert np.array(again.predict(t, return_std=True)) == pytest.approx(np.array(model.predict(t, return_std=True)))


def test_joined_windows_answer_questions(joined):
    model, t, y, _ = joined
    value, std = model.params_["b"], model.params_std_["b"]
    assert (np.array(model.interval("b")) - value) / std == pytest.approx([-1.96, 1.96], abs=0.15)
    assert max(map(abs, model.check_grid().values())) < 1
    ahead, spread = model.forecast([20.2, 23.0], return_std=True)
    assert np.isfinite(ahead).all() and np.linalg.norm(spread[1]) > 2 * np.linalg.norm(spread[0])
    assert PILR(lorenz(), cv=2, random_state=0).fit(t, y).params_["b"] == pytest.approx(value, abs=0.3 * std)


def test_windows_that_stay_apart_follow_the_readings(apart):
    model, t, _, clean = apart
    mean, std = model.predict(t, return_std=True)
    assert np.std(mean - clean) < 0.1 * clean.std(axis=0).min() and 0.1 < np.median(np.abs(mean - clean) / std) < 10
    assert list(model.params_.values()) == pytest.approx(list(TRUTH.values()), rel=0.2)


def test_a_wrong_chaotic_equation_is_told_from_a_coarse_grid():
    with pytest.warns(AccuracyWarning, match="data contradict the equation.*windows"):
        PILR(lorenz(text=[LORENZ[0], "y_t = x*(b - z) - 4*y", LORENZ[2]])).fit(*readings(noise=0.02)[:2])


def test_the_errors_of_chaotic_fits_are_about_standard():
    found = [scores(PILR(lorenz(15, 3000)).fit(*readings(15, 0.1, seed)[:2])) for seed in range(8)]
    assert 0.5 < np.sqrt(np.mean(np.square(found))) < 1.6


def test_hidden_fields_are_carried_from_window_to_window():
    t, y, clean = readings(each=50)
    model = PILR(lorenz()).fit(t, y * [1, np.nan, np.nan])
    assert np.abs(scores(model)).max() < 3.5 and np.std(model.predict(t) - clean) < 0.1


def test_chaotic_runs_share_their_unknowns():
    t, y, _ = map(np.concatenate, zip(*(readings(15, seed=seed) for seed in (1, 2))))
    model = PILR(lorenz(15, 4000)).fit(t, y, runs=np.repeat(["a", "b"], len(t) // 2))
    assert np.abs(scores(model)).max() < 3.5 and model.residual_norm_ < 1e-7


def test_another_attractor_in_other_units():
    """Roessler's, in seconds and pascals."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(0, 200, 1200))
    clean = solve_ivp(
        lambda _, s: [-s[1] - s[2], s[0] + 0.2 * s[1], 0.2 + s[2] * (s[0] - 5.7)],
        (0, 200),
        [1, -6, 0],
        "DOP853",
        t,
        rtol=1e-9,
    ).y.T
    text = ["T*x_t = -y - z", "T*y_t = x + a*y", "T*z_t = b + z*(x - c)/P"]
    params = {"a": Unknown(0.1), "b": Unknown(4e4), "c": Unknown(4e5), "T": 1e-3, "P": 1e5}
    variety = Variety(Equation(text, params, list("xyz")), Grid(t=Axis(0, 0.2, 20_000, scheme="midpoint")))
    model = PILR(variety).fit(1e-3 * t, 1e5 * (clean + rng.normal(0, 0.3, clean.shape)))
    assert model.converged_ and "joined" in str(model.report_.notes)
    assert all(
        abs(model.params_[name] - value) < 4 * model.params_std_[name] for name, value in zip("abc", (0.2, 2e4, 5.7e5))
    )
