"""Input as people hold it: tables of any library, blank rows, and rows that are given twice."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from pilr import PILR, AccuracyWarning, Axis, Collocation, Condition, Equation, Grid, Integral, Unknown, Variety
from pilr.inference.data.measurements import Column, Readings
from pilr.regression.copies import without_copies
from pilr.report import collecting

RNG = np.random.default_rng(0)
X = RNG.random((60, 2))
Y = np.exp(-0.8 * X[:, 0]) * np.sin(2 * np.pi * X[:, 1]) + RNG.normal(0, 0.02, 60)
T = np.linspace(0, 4, 24)
PAIR = np.column_stack([np.exp(-0.5 * T), 1 - np.exp(-0.5 * T)]) + RNG.normal(0, 0.02, (24, 2))
TABLES = {
    "pandas": pd.DataFrame,
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "Arrow": pa.table,
    "a batch of Arrow": pa.record_batch,
    "a dict of Arrow's arrays": lambda columns: {name: pa.array(values) for name, values in columns.items()},
}
NAMED = TABLES | {
    "records": lambda columns: pd.DataFrame(columns).to_records(index=False),
    "names over units": lambda columns: pd.DataFrame({(name, "unit"): values for name, values in columns.items()}),
}


def heat():
    return Variety(Equation("u_t = 0.02*u_xx"), Grid(t=Axis(0, 1, 30, scheme="midpoint"), x=Axis(0, 1, 24, True)))


def chain():
    equation = Equation(["a_t = -k*a", "b_t = k*a"], {"k": Unknown(1)}, ["a", "b"])
    return Variety(equation, Grid(t=Axis(0, 4, 100, scheme="midpoint")))


@pytest.fixture(scope="module")
def clean():
    return PILR(heat()).fit(X, Y)


@pytest.mark.parametrize("kind", NAMED)
def test_a_table_is_read_by_name(kind, clean):
    others = dict.fromkeys(["name", "shape", "columns", "index", "items", "toarray"], ["text"] * 60)
    table = NAMED[kind]({"u": Y, "x": X[:, 1], **others, "t": X[:, 0]})
    model = PILR(heat()).fit(table, table)
    assert np.array_equal(model.coef_, clean.coef_) and list(model.feature_names_in_) == ["x", "t"]
    assert np.array_equal(model.predict(table), clean.predict(X)) and model.score(table, table) == clean.score(X, Y)
    rows = Variety(Equation("u_t = u_x"), heat().basis, Collocation(table)).matrix()
    assert (rows != Variety(Equation("u_t = u_x"), heat().basis, Collocation(X)).matrix()).nnz == 0


@pytest.mark.parametrize("kind", TABLES)
def test_a_time_zone_is_kept(kind):
    start = pd.Timestamp("2024-03-31", tz="Europe/Berlin")  # the clocks change that night
    times = [(start + pd.Timedelta(hours=k)).tz_convert("Asia/Tokyo").to_pydatetime() for k in (0, 1, 12)]
    grid = Grid(t=Axis(start, start + pd.Timedelta("1D"), 24, scheme="midpoint"))
    clock = Variety(Equation("u_t = 1/3600"), grid, conditions=Condition("u = 0", t=0))
    table = TABLES[kind]({"t": times})
    for given in (table, *([] if "lazy" in kind else [table["t"]])):
        assert np.allclose(clock.design(given) @ clock.solve(), [0, 1, 12])
    assert "lazy" in kind or Axis.from_nodes(table["t"]).origin == start
    gaps = TABLES[kind]({"t": [None, *times], "u": [None, 0.0, 1.0, 12.0]})
    assert np.allclose(PILR(clock.select(slice(24)), xi=0, nu=np.inf).fit(gaps, gaps).predict(table), [0, 1, 12])
    with pytest.raises(ValueError, match="no time zone"):
        clock.design(TABLES[kind]({"t": [time.replace(tzinfo=None) for time in times]}))


def test_repeated_names_matter_only_if_they_are_needed(clean):
    frame = pd.DataFrame(np.column_stack([X, Y, Y]), columns=["t", "x", "other", "other"])
    assert np.array_equal(clean.predict(frame), clean.predict(X))
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        clean.predict(frame.set_axis(["t", "x", "x", "u"], axis=1))


def test_one_table_serves_a_system():
    frame = pd.DataFrame({"note": "fine", "b": PAIR[:, 1], "t": T})
    wanted = PILR(chain()).fit(T, PAIR * [np.nan, 1]).params_
    model = PILR(chain()).fit(frame, frame)
    assert model.params_ == wanted and "no column 'a'" in model.report_.notes[0]
    assert PILR(chain()).fit(T, pl.Series("b", PAIR[:, 1])).params_ == wanted
    for table in (frame.assign(A=PAIR[:, 0]), frame.drop(columns="t"), frame.drop(columns="b")):
        with pytest.raises(ValueError, match="no field"):
            PILR(chain()).fit(T, table)


@pytest.mark.parametrize("junk", [np.nan, None, -999, np.inf, "n/a"])
def test_a_row_with_no_reading_is_skipped(junk, clean):
    blank = [0, 7, 60]
    points, y = np.insert(X.astype(object), blank, junk, axis=0), np.insert(Y, blank, np.nan)
    weights = np.insert(np.ones(60), blank, np.nan)
    for given in (points, points.tolist(), pd.DataFrame(points, columns=["t", "x"])):
        assert np.allclose(PILR(heat()).fit(given, y, weights).coef_, clean.coef_, atol=1e-9)
        assert clean.score(given, y) == clean.score(X, Y)
    assert np.allclose(PILR(heat()).fit(points, np.nan_to_num(y), np.nan_to_num(weights)).coef_, clean.coef_, atol=1e-9)
    with pytest.raises(ValueError, match="X"):
        PILR(heat()).fit(points, np.nan_to_num(y))


def test_such_a_row_needs_no_label_and_no_place_in_a_total():
    frame = pd.DataFrame({"t": np.tile(T, 2), "a": PAIR.ravel("F") * np.repeat([1, -1], 24) + np.repeat([0, 1], 24)})
    frame["run"] = np.repeat(["p", "q"], 24)
    gaps = frame.reindex(range(-1, 50))
    fits = [PILR(chain(), observe="a").fit(one, one, runs=one["run"]) for one in (frame, gaps)]
    assert fits[0].params_ == fits[1].params_ and fits[1].runs_ == ["p", "q"]
    totals = pd.DataFrame({"t": [0.2, None, 0.5, 0.7], "total": [1, None, 1, 1]})
    model = PILR(heat(), observe={"total": Integral("u", over="x")}, xi=1e-12, nu=np.inf).fit(totals, totals)
    assert np.allclose(model.predict({"t": [0.9]}), 1)


def test_an_index_in_another_order_is_noticed():
    y = pd.Series(PAIR[:, 0], pd.Index(T, name="t"), name="a")
    assert PILR(chain(), observe="a").fit(y.index, y).params_ == PILR(chain(), observe="a").fit(T, PAIR[:, 0]).params_
    with pytest.raises(ValueError, match="in another order"):
        PILR(chain(), observe="a").fit(T, y[::-1])
    x = np.linspace(0, 1, 97)
    initial = pd.Series(np.sin(2 * np.pi * x), pd.Index(x, name="x"))
    assert np.allclose(heat().simulate(initial), heat().simulate(lambda x: np.sin(2 * np.pi * x)))
    with pytest.raises(ValueError, match="not sorted"):
        heat().simulate(initial[:96:4][::-1])


@pytest.mark.parametrize("options", [{}, {"noise": "robust"}, {"observe": {"y": "2*a"}}])
@pytest.mark.parametrize("runs", [None, np.arange(24) % 2])
def test_a_fit_copies_what_it_keeps(options, runs):
    t, y, weights = T.copy(), PAIR[:, 0].copy(), 1 + np.arange(24.0) / 24
    model = PILR(chain(), **{"observe": "a"} | options).fit(t, y, weights, runs=runs)
    before = (model.check_grid(), str(model.summary()))
    for array in (t, y, weights):
        array *= 0.5
    assert (model.check_grid(), str(model.summary())) == before


def test_a_statement_copies_its_arrays():
    grid = Grid(x=Axis(0, 1, 5))
    on, points = np.arange(6) % 5 == 0, {"x": np.array([0.2, 0.4, 0.6, 0.8])}
    variety = Variety(Equation("u_xx = c", {"c": 1}), grid, Collocation(points), Condition("u = 0", on=on))
    on[:], points["x"][:] = True, 0.2
    assert np.allclose(variety.with_params(c=1).solve(), variety.solve())


@pytest.mark.parametrize("rows", [np.arange(60).repeat(2), np.r_[:60, 3, 3, 17], np.r_[:60, :60, :60]])
def test_copies_are_merged_and_named(rows, clean):
    with pytest.warns(AccuracyWarning, match=rf"{len(rows) - 60} of {len(rows)} readings of 'u' are exact copies"):
        model = PILR(heat()).fit(X[rows], Y[rows])
    assert np.allclose(model.predict(X, True), clean.predict(X, True)) and model.noise_ == pytest.approx(clean.noise_)


def merged(t, y, run=None, noise="gaussian"):
    with collecting():
        data = without_copies(Readings({"t": t}, [y], None), [Column("u", "u", noise)], run)
    return np.isnan(data.columns[0]).sum()


def significant(values, digits):
    return np.array([float(f"{value:.{digits}g}") for value in values])


#: Each takes the truth and standard normal noise.
INSTRUMENTS = {
    "exact": lambda u, e: u + 0.05 * e,
    "tenths": lambda u, e: np.round(u + 0.05 * e, 1),
    "hundredths, steady": lambda u, e: np.round(u + 0.002 * e, 2),
    "thousandths": lambda u, e: np.round(u + 0.002 * e, 3),
    "three digits": lambda u, e: significant(u**6 * np.exp(0.01 * e), 3),
    "four places of a wide range": lambda u, e: np.round(u**10 * np.exp(0.05 * e), 4),
    "a converter": lambda u, e: np.round((u + 0.003 * e) * 1024 / 5) * 5 / 1024,
    "Fahrenheit": lambda u, e: (np.round(60 + 20 * u + 0.1 * e, 1) - 32) / 1.8,
    "single precision": lambda u, e: np.round(u + 0.01 * e, 2).astype(np.float32).astype(float),
    "a limit of detection": lambda u, e: np.maximum(u + 0.05 * e, np.pi / 10),
    "a known start": lambda u, e: (1 - u) * (1 + 0.05 * e),
    "counts": lambda u, e: np.round(1e6 * u + e),
    "logarithms of counts": lambda u, e: np.log1p(np.round(30 * u + np.sqrt(u) * e)),
}


@pytest.mark.parametrize("name", INSTRUMENTS)
def test_replicates_are_not_taken_for_copies(name):
    mistaken = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        t = np.repeat(np.linspace(0, 2, rng.integers(5, 80)), rng.integers(2, 5))
        mistaken += merged(t, INSTRUMENTS[name](np.exp(-t), rng.normal(size=len(t)))) > 0
    assert mistaken <= 1


@pytest.mark.parametrize("digits", [4, 6, 17])
@pytest.mark.parametrize("replicates", [1, 2])
def test_copies_are_found_in_a_file_of_few_digits(digits, replicates):
    missed = 0
    for seed in range(50):
        rng = np.random.default_rng(seed)
        t = np.repeat(rng.uniform(0, 2, rng.integers(20, 200)), replicates)
        y = np.round(np.exp(-t) + rng.normal(0, 0.05, len(t)), digits)
        missed += merged(np.tile(t, 2), np.tile(y, 2)) < 0.7 * len(t)
    assert missed <= 1


def test_runs_and_counts_have_no_copies():
    t, y = np.tile(T, 2), np.tile(np.abs(PAIR[:, 0]), 2)
    assert (merged(t, y), merged(t, y, run=np.arange(48) // 24), merged(t, y, noise="poisson")) == (24, 0, 0)
