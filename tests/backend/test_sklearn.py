import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import error, heat_matrix
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import pilr
from pilr import PILR, Collocation, Equation, Functions, Variety, gallery, linalg
from pilr.discrete.rows import DenseRows, SparseRows


class AnyColumns(PILR):
    """scikit-learn's checks make X of many widths, and a variety has one. This picks a variety, and does no more."""

    def fit(self, X, y, sample_weight=None):
        shape = np.asarray(X).shape
        axes = [f"x{k}" for k in range(max(shape[1], 1) if len(shape) == 2 else 2)]
        basis = Functions(dict.fromkeys(axes, (-1e4, 1e4)), ["1", "x0^2", *axes])
        fields = "uvwpq"[: np.shape(np.asarray(y))[1] if np.ndim(np.asarray(y)) == 2 else 1]
        equation = Equation([f"diff({field}, x0, 2)" for field in fields], fields=list(fields))
        given, self.variety = self.variety, Variety(equation, basis, Collocation([[0] * len(axes)]))
        try:
            return super().fit(X, y, sample_weight)
        finally:
            self.variety = given


EXEMPT = {
    "check_n_features_in_after_fitting": "a wrong width is refused, in words that name the axes",
    "check_fit2d_predict1d": "a 1-D X is refused, in words that name the axes",
    "check_estimators_empty_data_messages": "empty data are refused, in words of our own",
    "check_dtype_object": "an X that holds no numbers gives a ValueError, like all bad input, not a TypeError",
    "check_sample_weight_equivalence_on_sparse_data": "a sparse X is refused; scikit-learn 1.6 tries one regardless",
}


@parametrize_with_checks([AnyColumns(None, xi=1e-6, nu=1.0)], expected_failed_checks=lambda _: EXEMPT)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("problem", [gallery.oscillator, lambda: gallery.heat(30, 6, c=lambda x: 1 + x / 9)])
def test_model_selection_does_not_assemble_again(problem, monkeypatch):
    X, y, _ = (problem := problem()).draw(60, random_state=0)
    model = PILR(problem.variety, xi=1e-6, nu=1.0)
    expected = model.fit(X, y).predict(X)
    assert clone(model).variety is problem.variety
    for rows in (DenseRows, SparseRows):
        monkeypatch.delattr(rows, "assemble")
    assert GridSearchCV(model, {"nu": [0, 1.0]}, error_score="raise").fit(X, y).best_params_ == {"nu": 1.0}
    assert cross_val_score(model, X, y, cv=3, error_score="raise").min() > 0.5
    assert error(make_pipeline(FunctionTransformer(np.negative), clone(model)).fit(-X, y).predict(-X), expected) < 1e-12


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "list": np.ndarray.tolist,
    "integer": lambda a: a.astype(np.int16),
    "float32": lambda a: a.astype(np.float32),
    "read-only": read_only,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "Fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f8"),
    "object": lambda a: a.astype(object),
    "frame": pd.DataFrame,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    "problem", [lambda: gallery.diffusion(2, trials=(5, 9)), lambda: gallery.heat(99, 5, duration=6)]
)
def test_any_array_gives_the_clean_answer_and_is_left_alone(form, problem):
    rng, variety = np.random.default_rng(0), problem().variety
    X, y = rng.integers((0, -1), (6, 2), (30, 2)).astype(float), rng.integers(0, 9, 30).astype(float)
    expected, given = PILR(variety).fit(X, y).predict(X), (form(X.copy()), form(y.copy()))
    assert error(PILR(variety).fit(*given).predict(given[0]), expected) < 1e-12
    assert np.array_equal(given[0], X) and np.array_equal(np.ravel(given[1]), y)
    A = rng.integers(-3, 4, (40, 12)) @ rng.integers(-3, 4, (12, 30))
    assert linalg.rank(form(A)).value == 12
    assert (
        error(
            linalg.solve(form(A.T), given[1], form(A.T[:5]), 1, np.inf).ravel(),
            linalg.solve(A.T, y, A.T[:5], 1, np.inf),
        )
        < 1e-10
    )


@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_every_sparse_format(name, kind, index):
    D, Phi, y = heat_matrix(8, 4), np.eye(36)[::3], np.arange(12)
    given = getattr(sp, f"{name}_{kind}")(
        sp.csr_array((D.data, D.indices.astype(index), D.indptr.astype(index)), shape=D.shape)
    )
    assert linalg.rank(given).value == 32
    assert (
        error(linalg.solve(type(given)(Phi), y, given, 0.1, np.inf), linalg.solve(Phi, y, D.toarray(), 0.1, np.inf))
        < 1e-12
    )


def test_unsorted_and_repeated_entries_are_left_as_they_are():
    A = sp.csr_array(([1.0, 2, -1, 3], [2, 0, 2, 0], [0, 3, 4]), shape=(2, 3))
    assert linalg.rank(A).value == 1 and A.indices.tolist() == [2, 0, 2, 0]


def test_frames_are_matched_by_name():
    X, y, _ = (problem := gallery.heat(30, 6)).draw(30, random_state=0)
    frame = pd.DataFrame({"note": "a", " x": X[:, 1], "u": y, "\ufefft": X[:, 0]})
    assert (
        error(PILR(problem.variety).fit(frame, frame).predict(frame), PILR(problem.variety).fit(X, y).predict(X)) == 0
    )


def test_feature_names_are_those_that_were_read(tmp_path):
    X, y, _ = (problem := gallery.heat(30, 6)).draw(30, random_state=0)
    frame = pd.DataFrame({"x": X[:, 1], "note": "a", "t": X[:, 0]})
    pilr.save(model := PILR(problem.variety).fit(frame, y), tmp_path / "model")
    for one in (model, pilr.load(tmp_path / "model")):
        assert one.feature_names_in_.tolist() == ["x", "t"] and one.feature_names_in_.dtype == object
        with pytest.warns(UserWarning, match=r"read in the order \(t, x\)"):
            assert error(one.predict(X), one.predict(frame[["t", "x"]])) == 0
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@pytest.mark.parametrize("backend", ["sequential", "threading", "loky", "multiprocessing"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_grouped_folds_and_runs_on_every_backend(backend):
    X, y, _ = (problem := gallery.heat(30, 6)).draw(60, random_state=0)
    groups = np.arange(60) % 6
    model = PILR(problem.variety, xi=[1e-6, 1e-4], nu=np.inf, cv=GroupKFold(3))
    listed = clone(model).set_params(cv=list(GroupKFold(3).split(X, y, groups))).fit(X, y)
    serial = PILR(problem.variety).fit(X, y, runs=groups % 2)
    with joblib.parallel_config(backend):
        model.set_params(n_jobs=2).fit(X, y, groups=groups)
        assert error(PILR(problem.variety, n_jobs=2).fit(X, y, runs=groups % 2).coef_, serial.coef_) < 1e-10
    assert error(model.cv_results_["error"], listed.cv_results_["error"]) < 1e-10


def test_runs_are_routed_through_model_selection():
    t, runs = np.tile(np.linspace(0, 1, 12), 2)[:, None], np.repeat(["a", "b"], 12)
    variety = Variety(Equation("u_t = -u"), pilr.Chebyshev("t", (0, 1), 12))
    with config_context(enable_metadata_routing=True):
        model = PILR(variety).set_fit_request(runs=True).set_score_request(runs=True)
        y = np.exp(-t[:, 0]) * np.repeat([1, 3], 12) + np.random.default_rng(0).normal(0, 0.01, 24)
        scores = cross_val_score(model, t, y, cv=KFold(3, shuffle=True, random_state=0), params={"runs": runs})
    assert scores.min() > 0.99


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, {"X": [[0.5, np.nan]] * 3}, "NaN"),
        ({}, {"X": np.ones((3, 2)) * 1j}, r"X\.real"),
        ({}, {"X": np.zeros((3, 2), "M8[s]")}, "timedelta64"),
        ({}, {"X": pd.DataFrame({"t": pd.date_range("2020", periods=3, tz="UTC"), "x": 0})}, "dates"),
        ({}, {"X": pd.DataFrame({"time": [0] * 3, "x": 0})}, "no column 't'"),
        ({}, {"y": [1, 2]}, "X has 3 rows"),
        ({}, {"y": [np.nan] * 3}, "no observations"),
        ({}, {"y": np.ones((3, 2))}, "one column for each"),
        ({}, {"sample_weight": [1, -1, 1]}, "negative"),
        ({"xi": -1}, {}, "xi"),
        ({"nu": "inf"}, {}, "nu"),
        ({"xi": []}, {}, "empty"),
        ({"solver": "Adam"}, {}, "did you mean 'adam'"),
        ({"solver": "adam"}, {}, "needs a number"),
        ({"smoothness": 40}, {}, "limit"),
    ],
)
def test_bad_input_names_its_cause(options, change, message):
    model = PILR(gallery.heat(30, 6).variety, **options)
    with pytest.raises(ValueError, match=message):
        model.fit(**({"X": np.zeros((3, 2)), "y": [1, 2, 3]} | change))
    with pytest.raises(NotFittedError):
        model.predict([[0, 0]])
