"""The benchmark run's verdict. No time is measured here."""

import importlib
import math
from pathlib import Path

import pytest


@pytest.fixture
def table(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.table")


def stored(time, error):
    """As asv writes them."""
    names = ["copy, 6.71089e+07", "fresh copy, 6.71089e+07", "dgemm, 3000", "dense fit, 100", "dense fit, 1000"]
    return {
        "suite.Time.time_work": [[1.0, 1.0, 1.0, time, math.nan], [[repr(f"{name}: pilr") for name in names]], "hash"],
        "suite.Quality.track_error": [error, [["'dense fit, 100'"]], "hash"],
    }


@pytest.mark.parametrize(
    ("time", "error", "said"),
    [
        (1.0, [0.0], None),
        (None, [0.0], "CRASHED: time_work('dense fit, 100: pilr')"),
        (1.0, None, "CRASHED: track_error('dense fit, 100')"),
        (1.0, [1.0], "WRONG"),
    ],
)
def test_a_crash_or_a_wrong_answer_fails_the_run_and_a_skip_does_not(table, monkeypatch, capsys, time, error, said):
    monkeypatch.setattr(table, "measure", lambda pattern: table.read(stored(time, error)))
    with pytest.raises(SystemExit) as ending:
        table.main()
    assert ending.value.code == bool(said) and (said or "dense fit") in "".join(capsys.readouterr())
