"""Ordinary changes that must not cost much: images, many readings, central time and wrong equations."""

import pickle

import numpy as np
import pytest
import variation_problems
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import pilr
from pilr import PILR, AccuracyWarning, Axis, Condition, Equation, Grid, Unknown, Variety
from pilr.inference.data import bins, cells
from pilr.inference.optimise import iterative
from pilr.inference.optimise import search as optimise
from pilr.inference.starts import starter as starts

pytestmark = pytest.mark.filterwarnings("ignore:the grid is too coarse")


def copies(model, tmp_path):
    pilr.save(model, tmp_path / "model")
    return pilr.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))


def line(text="u_t = D*u_xx + r*u*(1 - u)", scheme="midpoint", periodic=True, **params):
    grid = Grid(t=Axis(0, 2, 60, scheme=scheme), x=Axis(0, 1, 48, periodic, accuracy=4))
    return Variety(Equation(text, {"D": Unknown(0.01), "r": Unknown(1)} | params), grid)


def front(n, noise=0.01, seed=0, variety=None):
    variety, rng = variety or line(D=0.004, r=2), np.random.default_rng(seed)
    w = variety.simulate(lambda x: 0.05 + 0.4 * np.exp(2 * np.cos(2 * np.pi * x) - 2))
    X = rng.random((n, 2)) * [2, 1]
    return X, variety.design(X) @ w + rng.normal(0, noise, n), variety.design(X) @ w


def assert_alike(model, other, shift=0.1, width=0.03):
    for name, std in other.params_std_.items():
        assert model.params_[name] == pytest.approx(other.params_[name], abs=shift * std)
        assert model.params_std_[name] == pytest.approx(std, rel=width)


def test_central_time_is_stepped_by_the_midpoint_rule(tmp_path):
    X, y, _ = front(300)
    model, stated = PILR(line(scheme="central")).fit(X, y), PILR(line()).fit(X, y)
    assert model.report_.route == "forward" and "scheme='midpoint'" in model.report_.notes[0]
    assert model.variety.basis.axis["t"].scheme == clone(model).variety.basis.axis["t"].scheme == "central"
    for one in (model, *copies(model, tmp_path)):
        assert np.array(one.predict(X, return_std=True)) == pytest.approx(np.array(stated.predict(X, return_std=True)))
        assert np.abs(one.variety_.residual(one.coef_)).max() < 1e-10


def test_an_ode_on_the_default_axis_is_least_squares():
    t = np.linspace(0, 3, 30)
    y = 2 * np.exp(-1.3 * t) + np.random.default_rng(0).normal(0, 0.02, 30)
    model = PILR(Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Grid(t=Axis(0, 3, 600)))).fit(t, y)
    k, first = model.params_["k"], model.coef_[0]
    J = np.exp(-k * t)[:, None] * np.c_[-first * t, t**0]
    assert model.report_.route == "forward" and model.xi_ == 0
    assert np.abs(np.linalg.lstsq(J, first * np.exp(-k * t) - y)[0]).max() < 1e-4


@pytest.mark.parametrize("kind", ["plain", "weights", "square", "runs", "known"])
def test_bins_give_the_fit_of_all_the_readings(kind, monkeypatch, tmp_path):
    X, y, clean = front(40_000, 0.05)
    options, given = {}, {}
    if kind == "weights":
        given["sample_weight"] = weights = 1 + 8 * (X[:, 1] > 0.5)
        y = clean + (y - clean) / np.sqrt(weights)
    elif kind == "square":
        options, y = {"observe": {"y": "(u + 1)^2"}}, (clean + 1) ** 2 + y - clean
    elif kind == "runs":
        given["runs"] = np.arange(len(y)) % 2
    elif kind == "known":
        options["noise"] = 0.05
    monkeypatch.setattr(bins, "LEAST_BINS", 2000)
    model = PILR(line(), **options).fit(X, y, **given)
    monkeypatch.setattr(bins, "LEAST_READINGS", np.inf)
    plain = PILR(line(), **options).fit(X, y, **given)
    assert "40000 readings were averaged in" in str(model.report_.notes) and "averaged" not in str(plain.report_.notes)
    for one in (model, *copies(model, tmp_path)):
        assert_alike(one, plain, 0.25)
        assert one.noise_ == pytest.approx(plain.noise_, rel=1e-3)


@pytest.mark.parametrize("interpolation", ["constant", "linear"])
@pytest.mark.parametrize("nu", [1e-3, np.inf])
def test_merged_cells_keep_the_fit_under_given_weights(interpolation, nu, monkeypatch, tmp_path):
    grid = Grid(t=Axis(0, 1, 20, scheme="backward"), x=Axis(0, 1, 12, periodic=True), interpolation=interpolation)
    variety, rng = Variety(Equation("u_t = 0.02*u_xx"), grid), np.random.default_rng(0)
    X = rng.random((12_000, 2))
    X[:2000, 0] = 0.5  # cells whose readings do not tell all their nodes apart
    y, weights = np.sin(2 * np.pi * X[:, 1]) + rng.normal(0, 0.1, len(X)), rng.uniform(0.1, 3, len(X))
    model = PILR(variety, xi=1e-6, nu=nu).fit(X, y, weights)
    assert len(model._fitted.posterior.objective.measurements[0].values) < 1100
    monkeypatch.setattr(cells, "LEAST_READINGS", np.inf)
    plain = PILR(variety, xi=1e-6, nu=nu).fit(X, y, weights)
    for one in (model, *copies(model, tmp_path)):
        assert one.coef_ == pytest.approx(plain.coef_, abs=1e-10) and one.noise_ == pytest.approx(plain.noise_)
        assert one.predict(X[-9:], return_std=True)[1] == pytest.approx(plain.predict(X[-9:], return_std=True)[1])


def test_merged_cells_check_their_grid(monkeypatch):
    variety = Variety(Equation("u_t = -k*u", {"k": Unknown(1)}), Grid(t=Axis(0, 3, 30, scheme="midpoint")))
    t = np.random.default_rng(0).uniform(0, 3, 12_000)
    y = np.exp(-1.3 * t) + np.random.default_rng(1).normal(0, 0.02, len(t))
    merged = PILR(variety, xi=0, nu=np.inf).fit(t, y).check_grid()
    monkeypatch.setattr(cells, "LEAST_READINGS", np.inf)
    assert merged == pytest.approx(PILR(variety, xi=0, nu=np.inf).fit(t, y).check_grid(), rel=1e-3)


@pytest.mark.parametrize("periodic", [True, False])
def test_a_wrong_equation_is_relaxed_by_its_defect(periodic, tmp_path):
    X, y, clean = front(600)
    with pytest.warns(AccuracyWarning, match="contradict the equation, so nu was relaxed"):
        model = PILR(line("u_t = D*u_xx + r*u*(1 - u)^2", periodic=periodic, D=0.004)).fit(X, y)
    assert model.report_.route == "forward" and "the defect of u" in model.prior_ and 0 < model.nu_ < np.inf
    assert model.noise_ == pytest.approx(0.01, rel=0.1) and model.residual_norm_ > 0.1
    for one in (model, *copies(model, tmp_path)):
        mean, std = one.predict(X, return_std=True)
        assert np.std(mean - clean) < 0.005 and np.mean(np.abs(mean - clean) < 1.96 * std) > 0.85
        assert one.nu_ == pytest.approx(model.nu_)


def test_the_defect_is_the_source_that_was_left_out():
    grid = line().basis
    source = lambda t, x: 0.3 * np.sin(2 * np.pi * x) * np.cos(2 * t)  # noqa: E731
    X, y, _ = front(1000, 0.002, variety=Variety(Equation("u_t = 0.01*u_xx + f", {"f": source}), grid))
    with pytest.warns(AccuracyWarning, match="relaxed"):
        model = PILR(variety := Variety(Equation("u_t = 0.01*u_xx"), grid)).fit(X, y)
    wanted = source((np.arange(60)[:, None] + 0.5) / 30, grid.axis["x"].nodes)
    assert np.std(variety.residual(model.coef_).reshape(60, 48) - wanted) < 0.1 * wanted.std()


def test_a_given_infinite_nu_is_never_relaxed():
    with pytest.warns(AccuracyWarning, match="contradict the equation, or their noise"):
        model = PILR(line("u_t = D*u_xx + r*u*(1 - u)^2", D=0.004), nu=np.inf).fit(*front(600)[:2])
    assert model.nu_ == np.inf and model.residual_norm_ < 1e-9


def frames(nodes, periodic=True, seed=0):
    """Six images of a rough pattern that sharpens."""
    rng, k = np.random.default_rng(seed), np.fft.fftfreq(nodes)
    first = np.fft.ifft2(np.fft.fft2(rng.normal(size=(nodes, nodes))) * np.exp(-30 * (k[:, None] ** 2 + k**2))).real

    def stated(D, r, periodic):
        side = Axis(0, nodes - (not periodic), nodes - (not periodic), periodic)
        grid = Grid(t=Axis(0, 2, 10, scheme="midpoint"), x=side, y=side)
        return Variety(Equation("u_t = D*(u_xx + u_yy) + r*u*(1 - u^2)", {"D": D, "r": r}), grid)

    clean = stated(0.3, 1, True).simulate(0.5 * first / first.std()).reshape(11, -1)[::2].ravel()
    X = stated(0.3, 1, True).basis.nodes.reshape(11, -1, 3)[::2].reshape(-1, 3)
    return stated(Unknown(0.6), Unknown(0.5), periodic), X, clean + rng.normal(0, 0.03, len(X)), clean


def test_an_iterative_search_gives_the_fit_of_a_dense_one(monkeypatch, tmp_path):
    variety, X, y, _ = frames(24)
    dense = PILR(variety).fit(X, y)
    monkeypatch.setattr(iterative, "MANY_READINGS", 1000)
    monkeypatch.setattr(starts, "COMPARED_MODES", 200)
    model = PILR(variety).fit(X, y)
    assert model._fitted.posterior.joint.is_iterative and not dense._fitted.posterior.joint.is_iterative
    assert_alike(model, dense, 0.4, 0.1)
    assert model.noise_ == pytest.approx(dense.noise_, rel=0.02)
    wanted, widths = dense.predict(X[::7], return_std=True)
    for one in (model, copies(model, tmp_path)[0]):
        mean, std = one.predict(X[::7], return_std=True)
        assert np.std((mean - wanted) / widths) < 0.25 and np.mean(std / widths) == pytest.approx(1, abs=0.1)
    low, high = model.interval("r")
    assert (high - low) / 2 == pytest.approx(1.96 * dense.params_std_["r"], rel=0.25)


@pytest.mark.parametrize("periodic", [True, False])
def test_images_of_a_fine_pattern(periodic):
    variety, X, y, clean = frames(48, periodic)
    model = PILR(variety).fit(X, y)
    assert model.converged_ and model._fitted.posterior.joint.is_iterative and np.std(model.predict(X) - clean) < 0.012
    assert all(abs(model.params_[name] - value) < 4 * model.params_std_[name] for name, value in [("D", 0.3), ("r", 1)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(6))
def test_a_fit_that_is_cut_short_is_no_worse_than_its_start(seed):
    """With the initial field given, the start is one solution, which `solve` finds."""
    starts = dict(zip("Dr", np.array([0.004, 2]) * 10 ** np.random.default_rng(seed).uniform(-1, 1, 2)))
    first = [Condition("u = 0.05 + 0.4*exp(2*cos(2*pi*x) - 2)", t=0)]
    X, y, _ = front(200, seed=seed)
    stated = line(**{name: Unknown(start) for name, start in starts.items()})
    variety = Variety(stated.equation, stated.basis, conditions=first)
    before = variety.design(X) @ variety.with_params(**starts).solve()
    after = PILR(variety, nu=np.inf, max_iter=1).fit(X, y).predict(X)
    assert np.linalg.norm(after - y) <= np.linalg.norm(before - y)


@pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")
def test_a_search_that_makes_no_progress_stops_and_says_so(monkeypatch):
    descend = optimise.Search.descend

    def in_vain(self, *args):
        """It never moves, and always has far to go."""
        return descend(self.copy(), *args)._replace(first=1e6, left=1e6, has_stalled=False)

    monkeypatch.setattr(optimise.Search, "descend", in_vain)
    X, y, _ = front(200)
    with pytest.warns(ConvergenceWarning, match="made the fit no likelier"):
        model = PILR(line(), nu=np.inf, max_iter=1000).fit(X, y)
    assert not model.converged_ and "no likelier" in model.report_.outcome and model.report_.steps < 500


@pytest.mark.parametrize("seed", range(200, 212))
def test_a_sample_of_variations_is_fitted(seed):
    problem, changes = variation_problems.Problem(seed), variation_problems.drawn_changes(seed)
    assert not variation_problems.fault_of(problem.timed(changes)[0], changes, problem.family.truth)
