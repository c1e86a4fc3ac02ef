"""`select_terms`, on equations that no benchmark uses."""

import itertools
import pickle

import numpy as np
import pytest
from sklearn.base import clone

import pilr
from pilr import (
    PILR,
    AccuracyWarning,
    Axis,
    Chebyshev,
    Condition,
    Equation,
    Grid,
    PerRun,
    Unknown,
    Variety,
    select_terms,
)
from pilr.regression.selection import subsets

CLOCK = Grid(t=Axis(0, 6, 300, scheme="midpoint"))
TERMS = ["1", "u", "u^2", "u^3", "u_x", "u*u_x", "u_xx", "u*u_xx"]


def library(terms, basis, left="u_t", conditions=(), **others):
    params = {f"c{k}": Unknown(0) for k in range(len(terms))} | others
    text = f"{left} = " + " + ".join(f"c{k}*{term}" for k, term in enumerate(terms))
    return Variety(Equation(text, params), basis, conditions=conditions)


def readings(variety, truth, initial, n, noise, seed):
    known, rng = (
        variety.with_params(**dict.fromkeys(variety.system.unknowns.specs, 0) | truth),
        np.random.default_rng(seed),
    )
    X = rng.uniform(*np.transpose(list(variety.basis.domain.values())), (n, len(variety.basis.axes)))
    return X, variety.design(X) @ known.simulate(initial) + rng.normal(0, noise, n)


def cooling(seed=1, basis=CLOCK, **others):
    terms = ["1", "u", "u^2", "t", "sin(t)"]
    return library(terms, basis, **others), *readings(library(terms, CLOCK), {"c1": -1, "c4": 2}, 5, 200, 0.05, seed)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_set_and_the_odds_that_enumeration_does(seed):
    rng, names = np.random.default_rng(seed), list("abcdefgh")
    J = rng.normal(size=(40, 8)) + rng.normal(size=(40, 1))
    y, costs = J[:, :3] @ [1, -0.6, 0.4] + rng.normal(size=40), rng.uniform(3, 5, 8)
    every = {}
    for is_in in map(np.array, itertools.product([False, True], repeat=8)):
        terms, left = frozenset(itertools.compress(names, is_in)), y - J[:, is_in] @ np.linalg.lstsq(J[:, is_in], y)[0]
        every[terms] = left @ left - y @ y + costs[is_in].sum() + subsets.multiplicity(terms, names)
    scores = subsets.explored(subsets.Quadratic(np.array(names), J.T @ J, J.T @ y, costs), names, [])
    assert min(scores, key=scores.get) == min(every, key=every.get) and scores == pytest.approx(
        {k: every[k] for k in scores}
    )
    assert np.log([*subsets.odds(scores, names).values()]) == pytest.approx(
        np.log([*subsets.odds(every, names).values()]), abs=0.7
    )


@pytest.mark.filterwarnings("ignore::pilr.AccuracyWarning")
@pytest.mark.parametrize("is_open", [False, True], ids=["a ring", "open ends"])
def test_the_terms_of_a_drifting_bistable_front_are_found_over_seeds(is_open):
    clock, truth, exact = Axis(0, 1, 40, scheme="midpoint"), {"c1": 3, "c3": -3, "c4": -0.3, "c6": 0.01}, 0
    ring = library(TERMS, Grid(t=clock, x=Axis(0, 1, 48, periodic=True, accuracy=4)))
    variety = library(TERMS, Grid(t=clock, x=Axis(0, 1, 48, accuracy=4))) if is_open else ring
    for seed in range(count := 2 if is_open else 5):
        X, y = readings(ring, truth, lambda x: 0.1 + 0.4 * np.sin(2 * np.pi * x), 800, 0.02, seed)
        found = select_terms(PILR(variety), X, y).params_
        exact += found.keys() == truth.keys() and found == pytest.approx(truth, 0.15)
    assert exact >= count - (not is_open)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e5])
def test_the_choice_does_not_depend_on_units(unit):
    variety, X, y = cooling()
    model = select_terms(PILR(variety), X, unit * y)
    assert model.params_ == pytest.approx({"c1": -1, "c4": 2 * unit}, 0.03)
    assert [odds > 1 for odds in model.terms_.values()] == [False, True, False, False, True] and model.rivals_ == []


@pytest.mark.parametrize(
    ("basis", "options"),
    [
        (Chebyshev("t", (0, 6), 25), {}),
        (CLOCK, {"solver": "frontal"}),
        (CLOCK, {"noise": "robust"}),
        (CLOCK, {"cv": 3}),
        (Grid(t=Axis(0, 6, 300)), {}),
    ],
    ids=["a global basis", "the norm", "robust", "cv", "central time"],
)
def test_every_kind_of_fit_chooses(basis, options):
    variety, X, y = cooling(basis=basis)
    model = select_terms(PILR(variety, **options), X, y)
    assert model.params_ == pytest.approx({"c1": -1, "c4": 2}, 0.03) and model.get_params().items() >= options.items()


def test_the_result_is_a_model_like_another(tmp_path):
    variety, X, y = cooling()
    model = select_terms(given := PILR(variety), X, y)
    assert not hasattr(given, "coef_") and model.variety.equation.params["c0"] == 0
    pilr.save(model, tmp_path / "model.npz")
    for other in (pilr.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert (other.terms_, other.rivals_, other.params_) == (model.terms_, [], model.params_)
    assert clone(model).fit(X, y).params_ == pytest.approx(model.params_, 1e-3) and not hasattr(
        model.fit(X, y), "terms_"
    )


def test_the_odds_are_those_of_the_evidence_and_the_multiplicity():
    variety, X, y = cooling()
    model = select_terms(PILR(variety), X, y)
    other = PILR(model.variety.with_params(c3=Unknown(0))).fit(X, y)
    assert np.log(model.terms_["c3"]) == pytest.approx(
        other.log_evidence_ - model.log_evidence_ + np.log(3 / 7), abs=0.3
    )


def test_terms_that_the_data_cannot_tell_apart_are_named():
    terms = ["u", "sin(t)", "2*sin(t/2)*cos(t/2)"]
    with pytest.warns(AccuracyWarning, match="cannot tell the terms {c0, c[12]} from {c0, c[12]}"):
        model = select_terms(PILR(library(terms, CLOCK)), *cooling()[1:])
    assert len(model.params_) == 2 and model.rivals_[0][1] == pytest.approx(1, 0.1) and 0.5 < model.terms_["c1"] < 2


def test_bounds_that_exclude_zero_keep_a_term_and_a_prior_is_heeded():
    variety, X, y = cooling(c0=Unknown(0.1, (1e-3, 1)), c4=Unknown(1.9, std=0.5), c2=Unknown(0, std=1))
    model = select_terms(PILR(variety), X, y)
    assert list(model.params_) == ["c0", "c1", "c4"] and "c0" not in model.terms_
    assert model.variety.equation.params["c4"].start == 1.9


def test_runs_share_their_terms_and_noise_alone_keeps_none():
    variety = cooling()[0]
    parts = [readings(variety, {"c1": -1, "c4": c}, c, 80, 0.05, c) for c in range(1, 6)]
    X, y = map(np.concatenate, zip(*parts))
    model = select_terms(
        PILR(variety.with_params(c4=PerRun(Unknown(0)), c0=PerRun(Unknown(0)))), X, y, runs=np.repeat(range(1, 6), 80)
    )
    assert list(model.params_) == ["c1", "c4"] and model.params_["c4"] == pytest.approx(
        {c: c for c in range(1, 6)}, 0.05
    )
    assert select_terms(PILR(variety), X, 3 + np.random.default_rng(0).normal(0, 0.05, 400)).params_ == {}


def test_a_steady_problem_that_is_read_by_its_flux():
    ends = [Condition("u = 1", x=0), Condition("u = 0", x=1)]
    variety = library(["u", "x^4", "u_x", "sin(9*x)"], Grid(x=Axis(0, 1, 200)), "u_xx", ends)
    x, w = np.linspace(0, 1, 200), variety.with_params(c0=9, c1=0, c2=0, c3=4).solve()
    y = variety.design(x, "x") @ w + np.random.default_rng(0).normal(0, 0.01, 200)
    assert select_terms(PILR(variety, observe="u_x"), x, y).params_ == pytest.approx({"c0": 9, "c3": 4}, 0.02)


def test_a_term_that_only_makes_up_for_the_grid_is_dropped():
    grid = Grid(t=Axis(0, 1, 200, scheme="midpoint"), x=Axis(0, 1, 40, periodic=True))
    rng = np.random.default_rng(0)
    X = rng.random((2000, 2))
    y = sum(np.sin(2 * np.pi * k * (X[:, 1] - X[:, 0] / 2)) for k in (1, 2)) + rng.normal(0, 0.05, 2000)
    with pytest.warns(AccuracyWarning, match="too coarse"):
        model = select_terms(PILR(library(["u", "u_x", "u_xxx"], grid), nu=np.inf), X, y)
    assert list(model.params_) == ["c1"] and model.terms_["c2"] < 1 and "grid's error" in model.report_.notes[-1]


def test_bad_input_names_its_cause():
    variety, X, y = cooling()
    for words, call in [
        ("takes a model", lambda: select_terms(variety, X, y)),
        ("needs candidates", lambda: select_terms(PILR(Variety(Equation("u_t = -u"), CLOCK)), X, y)),
        ("X has 200 rows", lambda: select_terms(PILR(variety), X, y[1:])),
        ("prior must be a Matern", lambda: select_terms(PILR(variety, prior=3), X, y)),
        ("appears in no equation", lambda: select_terms(PILR(library(["u"], CLOCK, idle=Unknown(0))), X, y)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
