"""Labels survive a file or are refused, and a pickle names only what will stay."""

import copy
import datetime as dt
import decimal
import enum
import fractions
import io
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import KFold
from stored_models import answers, fitted

import pilr
from pilr import PILR, Axis, Equation, Grid, PerRun, Unknown, Variety

T = np.tile(np.linspace(0, 2, 8), 3)
GROUP = np.repeat([0, 1, 2], 8)
Y = (1 + GROUP) * np.exp(-T) + np.random.default_rng(0).normal(0, 0.01, 24)
Site = enum.Enum("Site", "a b c")


def decay(**params):
    return Variety(
        Equation("u_t = -k*u + q", {"k": PerRun(Unknown(2)), "q": 0.0} | params),
        Grid(t=Axis(0, 2, 40, scheme="midpoint")),
    )


#: Each makes the label of a run from its number.
SAVED = [
    int,
    np.int8,
    lambda k: 2**70 + k,
    lambda k: k / 3 if k else np.inf,
    lambda k: ["$type", "ü\ud800", ""][k],
    lambda k: bytes([k, 255]),
    lambda k: dt.date(2024, 3, 1 + k),
    lambda k: dt.time(9, k),
    lambda k: dt.timedelta(days=-k, microseconds=1),
    lambda k: pd.Timestamp("2024-03-30", tz="Europe/Berlin") + pd.Timedelta(days=k),
    lambda k: pd.Timedelta(hours=k),
    lambda k: np.datetime64("2024-03") + np.timedelta64(k, "M"),
    lambda k: np.datetime64("2024-03-01", "ns") + np.timedelta64(k, "h"),
    lambda k: np.timedelta64(k, "D"),
    lambda k: decimal.Decimal(k) / 10,
    lambda k: uuid.UUID(int=k),
]
REFUSED = [
    lambda k: list(Site)[k],
    lambda k: fractions.Fraction(k, 7),
    lambda k: frozenset([k]),
    lambda k: pd.Period("2024-03", "M") + k,
    lambda k: pd.Interval(k, k + 1),
    lambda k: pd.Timestamp("2024-03-01") + pd.Timedelta(k + 1, "ns"),
    lambda k: np.datetime64(k + 1, "ns"),
]


@pytest.mark.parametrize("seed", range(2 * len(SAVED + REFUSED)))
def test_a_label_survives_a_file_or_is_refused(seed, tmp_path):
    rng, kinds = np.random.default_rng(seed), SAVED + REFUSED
    kind, other = kinds[seed % len(kinds)], SAVED[rng.integers(len(SAVED))]
    labels = [kind(k) if seed < len(kinds) else (other(k), ("site", kind(k))) for k in range(3)]
    model = PILR(decay(q=PerRun(dict(zip(labels, [0.0, 1e-3, 2e-3]))))).fit(T, Y, runs=[labels[k] for k in GROUP])
    (path := tmp_path / "model").write_bytes(b"earlier")
    copies = [pickle.loads(pickle.dumps(model))] if kind is not REFUSED[0] else []
    if kind in SAVED:
        pilr.save(model, path)
        copies.append(pilr.load(path))
    else:
        with pytest.raises(ValueError, match="pickle"):
            pilr.save(model, path)
        assert path.read_bytes() == b"earlier" and len(list(tmp_path.iterdir())) == 1
    for one in copies:
        assert (one.runs_, one.params_, one.params_names_) == (model.runs_, model.params_, model.params_names_)
        for k, label in enumerate(labels):
            assert one.predict([0, 0], runs=label) == pytest.approx(1 + k, abs=0.05)


@pytest.mark.parametrize(
    "runs",
    [
        pd.MultiIndex.from_arrays([["site"] * 24, GROUP]),
        pd.Series(pd.to_datetime(GROUP, unit="D")),
        GROUP.astype("M8[D]").astype("M8[ns]"),
        pd.Categorical(GROUP),
        pd.DataFrame({"run": GROUP}),
        pl.Series(GROUP.astype("M8[D]")),
        pa.array(GROUP.astype(str)),
        GROUP[:, None],
        tuple(GROUP),
    ],
    ids=lambda runs: type(runs).__name__,
)
def test_labels_come_in_any_container(runs, tmp_path):
    pilr.save(PILR(decay()).fit(T, Y, runs=runs), tmp_path / "model")
    model = pilr.load(tmp_path / "model")
    assert len(model.runs_) == 3 and np.allclose(model.predict(T, runs=runs), Y, atol=0.05)


def test_a_file_that_would_not_open_replaces_nothing(tmp_path):
    rng = np.random.default_rng(0)
    model = PILR(decay(k=1.0, q=lambda t: 1e-3 * rng.random() + 0 * t)).fit(T[:8], Y[:8])
    (path := tmp_path / "model").write_bytes(b"earlier")
    with pytest.raises(ValueError, match="nothing was saved"):
        pilr.save(model, path)
    assert path.read_bytes() == b"earlier"


def test_a_column_may_be_named_like_a_key_of_the_format(tmp_path):
    pilr.save(PILR(decay(k=1.0), observe={"$type": "2*u"}).fit(T[:8], Y[:8]), tmp_path / "model")
    assert pilr.load(tmp_path / "model").observe == {"$type": "2*u"}


def named(one):
    """What the pickle names of pilr."""
    found = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(one))).load()
    return {(module, name) for module, name in found if module.startswith("pilr")}


@pytest.mark.parametrize("name", ["rich", "folds", "weak", "logged", "runs", "ar1", "observed"])
def test_a_pickle_names_no_inner_class(name):
    model = PILR(decay()).fit(T, Y, runs=GROUP) if name == "runs" else fitted(name)
    for one in (model, model.variety_, model.params_, model.params_std_):
        assert all(module == "pilr.storage.pickles" or name in pilr.__all__ for module, name in named(one)), named(one)
    again = pickle.loads(pickle.dumps(model))
    assert str(again.summary()) == str(model.summary()) and again.variety is again._fitted.variety


class Tagged(PILR):
    pass


def test_a_pickle_keeps_what_a_file_cannot():
    model = Tagged(decay(k=1.0), xi=[1e-6, 1e-4], nu=np.inf, cv=KFold(2), random_state=np.random.RandomState(0))
    model.fit(T[:8], Y[:8]).set_params(variety=decay(k=5.0), noise="robust").tag = "mine"
    for one in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
        assert (type(one), one.tag, one.cv.n_splits, one.noise) == (Tagged, "mine", 2, "robust")
        assert one.variety.equation.params["k"] == 5 and np.allclose(one.predict(T, True), model.predict(T, True))
    own = fitted("own basis")
    assert answers(pickle.loads(pickle.dumps(own)))["prediction"] == pytest.approx(answers(own)["prediction"])
