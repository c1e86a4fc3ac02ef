"""What was written against, or stored by, earlier versions. The files in `stored` were written by the commits in their
names, through tests/stored_models.py and tests/public_names.py. The answers beside format 1's `system` are those that
d8b00b2 gives for that file, since its own commit had the error bars on a Chebyshev product wrong."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from public_names import arguments
from stored_models import answers, layers, other_objects, source

import pilr

STORED = Path(__file__).with_name("stored")
FILES = sorted([*STORED.glob("format*/*.npz"), *STORED.glob("pickle*/*.pickle")])
OBJECTS = sorted(STORED.glob("objects*/*.pickle"))


def callables(path):
    return {"k": layers} if "callable" in path.stem else {"s": source}


def test_the_names_and_arguments_that_the_released_manual_shows_remain():
    for path, released in json.loads((STORED / "interface.json").read_text()).items():
        today = arguments(path)
        if released is None:
            continue
        today = [[*a[:2], None] if [*a[:2], None] in released else a for a in today]  # one may have become optional
        positional, now = ([a for a in listed if "POSITIONAL" in a[1]] for listed in (released, today))
        assert now[: len(positional)] == positional and all(argument in today for argument in released), path
        assert all(a[2] is not None or "VAR" in a[1] for a in today if a not in released), path


def test_released_attributes_and_values_remain():
    X, y, _ = (problem := pilr.gallery.heat(30, 6)).draw(30, random_state=0)
    for asked, taken in {"auto": "reduced", "reduced": "reduced", "dense": "dense", "frontal": "frontal"}.items():
        model = pilr.PILR(problem.variety, xi=[1e-6, 1e-4], nu=np.inf, cv=2, solver=asked).fit(X, y)
        assert (model.solver_, model.converged_, model.n_iter_, model.n_features_in_) == (taken, True, 1, 2)
        assert list(model.cv_results_) == ["xi", "nu", "smoothness", "error"] and model.coef_.shape == (186,)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_models_give_the_answers_that_they_gave(path, tmp_path):
    expected = json.loads(path.with_suffix(".json").read_text())
    model = pilr.load(path, callables(path)) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    copies = [model, pickle.loads(pickle.dumps(model))]
    if path.stem != "own_basis":
        pilr.save(model, tmp_path / "again")
        copies.append(pilr.load(tmp_path / "again", callables(path)))
    for copy in copies:
        assert copy.solver_ == expected["solver"] and copy.report_.route == expected.get("route", copy.solver_)
        for key, found in answers(copy).items():
            assert found == pytest.approx(expected[key], rel=1e-6, abs=1e-9, nan_ok=True), key


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", OBJECTS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_other_pickled_objects_give_the_answers_that_they_gave(path):
    ask = other_objects()[path.stem.replace("_", " ")][1]
    stored = pickle.loads(path.read_bytes())
    for copy in stored, pickle.loads(pickle.dumps(stored)):
        assert np.ravel(ask(copy)) == pytest.approx(json.loads(path.with_suffix(".json").read_text()), 1e-6, 1e-9)


def test_a_fit_under_faulty_stencils_opens_with_a_warning():
    with pytest.warns(pilr.AccuracyWarning, match="one-sided stencils.*fit it again"):
        model = pilr.load(STORED / "format2_faulty_stencils.npz")
    assert np.array_equal(model.coef_, np.load(STORED / "format2_faulty_stencils.npz")["array5"])
