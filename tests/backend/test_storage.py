import io
import json
import os
import pickle
import random
import stat
import time
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import error
from stored_models import MODELS, PROBES, answers, fitted, source

import pilr

STORED = Path(__file__).with_name("stored") / "format1.npz"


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
    return np.concatenate([np.ravel(part) for part in (answers(model)["prediction"], *numbers)])


@pytest.mark.parametrize(
    "name",
    [name for name in MODELS if name not in ("own basis", "layered callable", "spline corner", "runs", "robust runs")],
)
def test_round_trips(name, tmp_path):
    model, path = fitted(name), tmp_path / "my modèl"
    pilr.save(model, path)
    assert os.listdir(tmp_path) == [path.name]
    for copy in (pilr.load(path, {"s": source}), pickle.loads(pickle.dumps(model))):
        assert summary(copy) == pytest.approx(summary(model), rel=1e-7, abs=1e-12)
        assert np.array_equal(copy.coef_, model.coef_) and copy.solver_ == model.solver_
        assert hasattr(copy, "cv_results_") == (name == "folds") and copy.report_ == model.report_


def test_format_1_still_opens():
    model = pilr.load(STORED, {"s": source})
    probes = [[0.1, 0.2], [0.5, 0.9], [0.8, 0.4]]
    expected = json.loads(STORED.with_suffix(".json").read_text())
    assert error(np.array(model.predict(probes, return_std=True)), expected["prediction"]) < 1e-6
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


@pytest.fixture(scope="module")
def present(tmp_path_factory):
    path = tmp_path_factory.mktemp("present") / "model.npz"
    pilr.save(fitted("rich"), path)
    return path


def test_the_header_is_standard_json_with_named_fields(present):
    model = json.loads(np.load(present)["header"].tobytes(), parse_constant=pytest.fail)["model"]
    assert " ".join(model) == "problem options measurements units fit cv_results feature_names report selection"
    infinity = {"$type": "float", "text": "inf"}
    assert model["problem"]["equation"]["params"]["c"] == {
        "$type": "Unknown",
        "start": 0.2,
        "bounds": [0, infinity],
        "std": None,
    }
    assert model["measurements"][0]["count"] == 60 and "boundary_follows_equation" in model["problem"]["rules"]


def test_a_rule_from_a_later_version_is_named(present, tmp_path):
    path = rewritten(
        tmp_path / "model.npz", lambda header, _: header["model"]["problem"]["rules"].append("new"), present
    )
    with pytest.raises(ValueError, match="rule 'new'.*upgrade"):
        pilr.load(path, {"s": source})


def rewritten(path, change, original=STORED):
    arrays = dict(np.load(original))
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
    with pytest.raises(ValueError, match="version 5.*upgrade"):
        pilr.load(rewritten(path, lambda header, _: header.update(version=5)))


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


@pytest.fixture(scope="module")
def small():
    return fitted("weak")


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


@pytest.mark.parametrize("mode", [None, 0o600, 0o664, 0o444])
def test_saving_keeps_the_mode_even_while_it_writes(small, tmp_path, monkeypatch, umask, mode):
    def spy(file, **arrays):
        seen.append(stat.S_IMODE(os.fstat(file.fileno()).st_mode))
        savez(file, **arrays)

    path, link, seen, savez = tmp_path / "model.npz", tmp_path / "latest", [], np.savez
    link.symlink_to(path)
    if mode:
        path.touch()
        path.chmod(mode)
        os.utime(path, (0, 0))
    monkeypatch.setattr(np, "savez", spy)
    pilr.save(small, link)
    assert [stat.S_IMODE(path.stat().st_mode)] == seen == [mode or 0o640]
    assert link.is_symlink() and path.stat().st_mtime > 0 and pilr.load(path).xi_ == small.xi_


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_saving_keeps_the_owners_or_gives_the_new_group_nothing(small, tmp_path, monkeypatch, may_chown):
    def refuse(*arguments):
        raise PermissionError

    (path := tmp_path / "model.npz").touch()
    path.chmod(0o664)
    os.chown(path, 1234, 5678)
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    pilr.save(small, path)
    found = path.stat()
    expected = (1234, 5678, 0o664) if may_chown else (0, os.getegid(), 0o644)
    assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == expected


def test_saving_replaces_only_files(small, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="a pipe"):
        pilr.save(small, pipe)
    with pytest.raises(IsADirectoryError, match="add a file name"):
        pilr.save(small, tmp_path)
    assert pipe.is_fifo() and list(tmp_path.iterdir()) == [pipe]


def zeros(claimed, held, descr="<f8"):
    """A .npy whose header claims one number of values, followed by another number of bytes."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": (claimed,)})
    return file.getvalue() + bytes(held)


def repacked(path, original, members, method=zipfile.ZIP_DEFLATED, declared=None):
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w", method) as new:
        for name, content in ({name: old.read(name) for name in old.namelist()} | members).items():
            new.writestr(name, content)
            if declared and name in members:
                new.getinfo(name).file_size = declared
    return path


@pytest.fixture
def little_memory(present):
    """Fails a test in which `load` takes over 30 MB, which is less than half of each bomb."""

    def load(path):
        tracemalloc.start()
        try:
            return pilr.load(path, {"s": source})
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 30e6

    pilr.load(present, {"s": source})
    return load


def test_members_that_the_header_does_not_name_are_not_read(present, tmp_path, little_memory):
    extra = {"extra.npy": zeros(2**23, 2**26), "broken.npy": zeros(10**15, 0), "notes.txt": b"run 7"}
    model = little_memory(repacked(tmp_path / "model.npz", present, extra))
    assert np.array_equal(model.coef_, pilr.load(present, {"s": source}).coef_)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("header", (2**26, 2**26, "|u1"), {}, "'header.npy' would inflate to 67108992 bytes"),
        ("array0", (2**23, 2**26), {}, "'array0.npy' would inflate to 67108992 bytes"),
        ("array0", (2**23, 2**26), {"declared": 256}, "damaged"),
        ("array0", (16, 2**26), {"declared": 256}, "damaged.*CRC"),
        ("array0", (2**23, 16), {}, r"claims float64 of shape \(8388608,\), and holds 16 bytes"),
        ("array0", (10**15, 0, "|V0"), {}, "not real numbers"),
        ("array0", (1, 8), {"method": zipfile.ZIP_BZIP2}, "another method than deflate"),
    ],
)
def test_sizes_are_checked_before_inflating(present, tmp_path, little_memory, name, content, options, message):
    path = repacked(tmp_path / "model.npz", present, {f"{name}.npy": zeros(*content)}, **options)
    with pytest.raises(ValueError, match=message):
        little_memory(path)


def test_many_members_share_one_allowance(present, tmp_path, little_memory):
    def name_them(header, _):
        header["model"]["cv_results"] = [{"$type": "array", "name": f"more{k}"} for k in range(16)]

    more = {f"more{k}.npy": zeros(2**19, 2**22) for k in range(16)}
    path = repacked(tmp_path / "model.npz", rewritten(tmp_path / "named.npz", name_them, present), more)
    with pytest.raises(ValueError, match="would inflate"):
        little_memory(path)


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_open_or_raise_value_error(tmp_path, present):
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
    while seed < 500 or time.monotonic() < end:
        rng = random.Random(seed := seed + 1)
        try:
            model = pilr.load(rewritten(tmp_path / "model.npz", damage, rng.choice([STORED, present])), {"s": source})
            model.predict(PROBES, return_std=True), str(model.report_)
        except (ValueError, MemoryError):
            refused += 1
        except Exception as failure:
            pytest.fail(f"seed {seed}: {failure!r}")
    assert refused > 250
