import json
import os
import pickle
import random
import time
from pathlib import Path

import numpy as np
import pytest
from reference import error

import pilr
from pilr import (
    PILR,
    Axis,
    BSpline,
    Chebyshev,
    Collocation,
    Condition,
    Equation,
    Functions,
    Grid,
    RandomFeatures,
    Unknown,
    UnknownField,
    Variety,
    gallery,
)

STORED = Path(__file__).with_name("format1.npz")
PROBES = np.array([[0.1, 0.2], [0.5, 0.9], [0.8, 0.4]])


def source(x):
    return np.sin(x)


def rich_variety():
    grid = Grid(
        t=Axis(0, 1, 8, scheme="midpoint"),
        x=Axis.from_nodes(np.linspace(0, 1, 8) ** 1.2),
        mask=lambda t, x: t + x < 1.95,
    )
    params = {
        "c": Unknown(0.2, (0, None)),
        "f": UnknownField(BSpline("x", (0, 1), 4)),
        "s": source,
        "a": np.ones((1, 8)),
    }
    return Variety(
        Equation("u_t = c*a*u_xx + f + s - u^2", params), grid, conditions=[Condition("u_x = 0", on=lambda x: x == 0)]
    )


VARIETIES = {
    "rich": rich_variety,
    "heat": lambda: gallery.heat(30, 6).variety.select(slice(3, None)),
    "weak": lambda: gallery.diffusion(2, weak=True, trials=(4, 4)).variety,
    "features": lambda: Variety(
        Equation("u_t = u_x"),
        RandomFeatures({"t": (0, 1), "x": (0, 1)}, 9) + Functions({"t": (0, 1)}, ["t"]),
        Collocation({"x": [0, 1], "t": [0.5, 1]}),
    ),
    "system": lambda: Variety(
        Equation(["u_t = v_x", "v_t = u_x"], fields=["u", "v"]), Chebyshev("t", (0, 1), 5) * Chebyshev("x", (0, 1), 5)
    ),
}


def fitted(name):
    variety, rng = VARIETIES[name](), np.random.default_rng(0)
    X = 0.85 * rng.random((90, 2))
    y = np.exp(-X[:, :1]) * np.cos(3 * X[:, 1:]) + 0.01 * rng.standard_normal((90, len(variety.fields)))
    return PILR(variety, **({"xi": np.array([1e-6, 1e-4]), "nu": [1, np.inf], "cv": 3} if name == "heat" else {})).fit(
        X, y
    )


def summary(model):
    numbers = [
        model.xi_,
        min(model.nu_, 1e9),
        model.smoothness_,
        model.noise_,
        model.effective_dimension_,
        model.n_iter_,
        model.params_cov_,
    ]
    return np.concatenate([np.ravel(part) for part in (*model.predict(PROBES, return_std=True), *numbers)])


@pytest.mark.parametrize("name", VARIETIES)
def test_round_trips(name, tmp_path):
    model, path = fitted(name), tmp_path / "my modèl"
    pilr.save(model, path)
    assert os.listdir(tmp_path) == [path.name]
    for copy in (pilr.load(path, {"s": source}), pickle.loads(pickle.dumps(model)) if name != "rich" else model):
        assert summary(copy) == pytest.approx(summary(model), rel=1e-7, abs=1e-12)
        assert np.array_equal(copy.coef_, model.coef_) and copy.solver_ == model.solver_
        assert hasattr(copy, "cv_results_") == (name == "heat")


def test_format_1_still_opens():
    model = pilr.load(STORED, {"s": source})
    expected = json.loads(STORED.with_suffix(".json").read_text())
    assert error(np.array(model.predict(PROBES, return_std=True)), expected["prediction"]) < 1e-6
    assert model.params_["c"] == expected["c"]


def test_format_1_keeps_its_boundary_of_a_mask(tmp_path):
    model = pilr.load(STORED.with_name("format1_disc.npz"))
    pilr.save(model, tmp_path / "again")
    for copy in (model, pilr.load(tmp_path / "again")):
        assert copy.variety.n_constraints == 77
        assert np.ravel(copy.predict([[0.1, 0.2]], True)) == pytest.approx([0.08552956197, 0.03735116505], rel=1e-8)


def test_callables_must_be_passed_again():
    with pytest.raises(ValueError, match="'s' was a callable"):
        pilr.load(STORED)
    with pytest.raises(ValueError, match="same callables"):
        pilr.load(STORED, {"s": lambda x: 9 * x})


def rewritten(path, change):
    arrays = dict(np.load(STORED))
    header = json.loads(arrays["header"].tobytes())
    change(header, arrays)
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return path


def test_truncated_foreign_and_newer_files(tmp_path):
    path = tmp_path / "model.npz"
    for write in (
        lambda: path.write_bytes(STORED.read_bytes()[:-50]),
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(pickle.dumps({})),
        lambda: np.savez(path, a=[1]),
    ):
        write()
        with pytest.raises(ValueError, match="not a file written by pilr.save"):
            pilr.load(path)
    with pytest.raises(ValueError, match="version 3.*upgrade"):
        pilr.load(rewritten(path, lambda header, _: header.update(version=3)))


@pytest.mark.parametrize(("slot", "value"), [(2, 0), (2, -1), (2, 2.5), (4, -1), (5, 0), (5, -1)])
def test_impossible_summaries_of_the_observations_are_refused(tmp_path, slot, value):
    def damage(header, _):
        header["model"]["dict"]["observations"][0][slot] = value

    with pytest.raises(ValueError, match="damaged.*observations"):
        pilr.load(rewritten(tmp_path / "model.npz", damage), {"s": source})


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space left")

    (tmp_path / "model.npz").write_text("old")
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="no space"):
        pilr.save(fitted("weak"), tmp_path / "model.npz")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_open_or_raise_value_error(tmp_path):
    """PILR_FUZZ_SECONDS prolongs the run."""

    def slots(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key]) if isinstance(node[key], dict | list) else ()

    def damage(header, arrays):
        if seed % 2:
            node, key = rng.choice(list(slots(header)))
            node[key] = rng.choice([None, -1, 0, 3, 1e300, "x", [], {}, {"array": "array1"}, True])
        else:
            array = arrays[key := rng.choice(sorted(arrays))]
            arrays[key] = rng.choice(
                [array[:1], array[::-1], array * 99, array[None], array * np.nan, array.astype(int) - 5]
            )

    seed, refused, end = 0, 0, time.monotonic() + float(os.environ.get("PILR_FUZZ_SECONDS", 0))
    while seed < 300 or time.monotonic() < end:
        rng = random.Random(seed := seed + 1)
        try:
            pilr.load(rewritten(tmp_path / "model.npz", damage), {"s": source}).predict(PROBES, return_std=True)
        except (ValueError, MemoryError):
            refused += 1
        except Exception as failure:
            pytest.fail(f"seed {seed}: {failure!r}")
    assert refused > 150
