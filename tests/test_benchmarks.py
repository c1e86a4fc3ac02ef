"""The benchmark run's verdict, and the answers of the peers that are written here. No time is measured here."""

import importlib
import math
import pkgutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import reference
import scipy.linalg

from pilr import Axis, Condition, Equation, Grid, Variety, gallery


@pytest.fixture
def table(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.table")


def stored(time, error):
    """As asv writes them."""
    names = ["copy, 6.71089e+07", "fresh copy, 6.71089e+07", "dgemm, 3000", "dense fit, 100", "dense fit, 1000"]
    return {
        "suite.Time.track_seconds": [
            [1.0, 1.0, 1.0, time, math.nan],
            [[repr(f"{name}: pilr") for name in names]],
            "hash",
        ],
        "suite.Quality.track_error": [error, [["'dense fit, 100'"]], "hash"],
    }


@pytest.mark.parametrize(
    ("time", "error", "said"),
    [
        (1.0, [0.0], None),
        (None, [0.0], "CRASHED: track_seconds('dense fit, 100: pilr')"),
        (1.0, None, "CRASHED: track_error('dense fit, 100')"),
        (1.0, [1.0], "WRONG"),
    ],
)
def test_a_crash_or_a_wrong_answer_fails_the_run_and_a_skip_does_not(table, monkeypatch, capsys, time, error, said):
    monkeypatch.setattr(table, "measure", lambda pattern: table.read(stored(time, error)))
    monkeypatch.setattr("sys.argv", ["table", "dense"])
    with pytest.raises(SystemExit) as ending:
        table.main()
    assert ending.value.code == bool(said) and (said or "dense fit") in "".join(capsys.readouterr())


def test_the_named_cases_exist(table, tmp_path):
    threads, scaling = (importlib.import_module(f"benchmarks.{name}") for name in ("threads", "scaling"))
    assert set(threads.KERNELS.values()) <= set(table.CASES)
    assert {work for _, works in scaling.PANELS.values() for work in works} <= {c.work for c in table.CASES.values()}
    scaling.draw({f"{name}: pilr": case.size for name, case in table.CASES.items()}, tmp_path / "scaling.png")
    assert (tmp_path / "scaling.png").stat().st_size > 10_000


@pytest.fixture
def solves(table):
    return importlib.import_module("benchmarks.cases.solves")


def _plane(is_periodic):
    x, y = (Axis(-1, 1, steps, periodic=is_periodic) for steps in (4, 5))
    walls = [] if is_periodic else Condition("u = 0", on="boundary")
    return Variety(Equation("u_t = 0.1*(u_xx + u_yy)"), Grid(t=Axis(0, 1, 8, scheme="backward"), x=x, y=y), None, walls)


def _ring(text, fields=None):
    grid = Grid(t=Axis(0, 1, 7, scheme="midpoint"), x=Axis(-1, 1, 9, periodic=True))
    return Variety(Equation(text, fields=fields), grid)


STEPPED = {
    "explicit": (lambda: gallery.heat(21, 6).variety, "periodic heat"),
    "time-varying": (lambda: gallery.heat(21, 6, c=lambda t, x: 0.5 + 0.2 * t * x).variety, "varying"),
    "midpoint": (lambda: _ring("u_t = u_xx"), "periodic heat"),
    "torus": (lambda: _plane(True), "periodic heat"),
    "box": (lambda: _plane(False), "steady"),
    "system": (lambda: _ring(["u_t + v_x = 0", "v_t + u_x = 0"], ["u", "v"]), "steady"),
}


def closed_form(variety, Phi, y, xi, nu):
    D, Phi = variety.matrix().toarray(), Phi.toarray()
    normal, gradient = Phi.T @ Phi / len(y) + xi * np.eye(D.shape[1]), Phi.T @ y / len(y)
    if nu < math.inf:
        return np.linalg.solve(normal + nu * D.T @ D, gradient)
    kernel = scipy.linalg.null_space(D)
    return kernel @ np.linalg.solve(kernel.T @ normal @ kernel, gradient @ kernel)


@pytest.mark.parametrize("name", STEPPED)
@pytest.mark.parametrize("n", [3, 40, 1200])
@pytest.mark.parametrize("nu", [3e-4, math.inf])
@pytest.mark.parametrize("is_wide", [False, True])
def test_the_peers_that_know_of_levels_give_the_closed_form(solves, monkeypatch, name, n, nu, is_wide):
    if is_wide:
        monkeypatch.setattr(solves.fourier_peer, "BY_MATRIX", 0)
        monkeypatch.setattr(solves.stepping_peers, "DENSE", 0)
        monkeypatch.setattr(solves.stepping_peers, "BLOCK", 150)
    make, kind = STEPPED[name]
    X, y = solves.observe(variety := make(), n)
    problem = variety.design(X), y.T.ravel(), 1e-3, nu
    peers = solves.by_levels(variety, variety.matrix(), *problem, is_steady=kind != "varying")
    for peer in ["Kalman" if nu < math.inf else "initial values"] + ["FFT"] * (kind == "periodic heat"):
        assert reference.error(peers[peer](), closed_form(variety, *problem)) < 1e-6, peer


@pytest.mark.parametrize("peer", ["FFT", "PyAMG"])
def test_the_elliptic_peers_give_the_closed_form(solves, peer):
    if peer == "PyAMG":
        pytest.importorskip("pyamg")
    variety = Variety(Equation("u_xx + u_yy = 0"), Grid(x=Axis(0, 1, 27), y=Axis(0, 1, 27)))
    X, y = solves.observe(variety, 50)
    problem = variety.design(X), y[:, 0], 1e-5, 1e-5
    assert (
        reference.error(solves.by_boundary(variety, variety.matrix(), *problem)[peer](), closed_form(variety, *problem))
        < 1e-4
    )
    for drift in (0, 30):
        work = solves.poisson(28, drift)
        assert work.check({who: work.runs[who]() for who in ("pilr", peer)}) < 1e-8


def test_a_nan_from_any_peer_shows_in_the_check(solves):
    assert math.isnan(solves.disagreement({"pilr": np.ones(1), "right": np.ones(1), "lost": np.full(1, np.nan)}))


def test_the_adjoint_peer_maps_the_aquifer(table):
    one = importlib.import_module("benchmarks.cases.maps").aquifer(5, 32)
    assert np.std(one.scipy()(*one.points.T) - one.truth) < 0.4


def test_asv_can_import_every_module_without_the_optional_peers(table):
    found = pkgutil.walk_packages(importlib.import_module("benchmarks").__path__, "benchmarks.")
    assert len([importlib.import_module(one.name) for one in found]) > 10


def test_every_check_has_a_finite_bound(table):
    assert all(0 <= case.bound < math.inf for case in table.CASES.values())


def test_a_case_keeps_its_warnings(table, monkeypatch):
    suite, registry = (importlib.import_module(f"benchmarks.{name}") for name in ("suite", "cases.registry"))
    monkeypatch.setattr(suite, "ROUNDS", 1)
    monkeypatch.setattr(suite, "TURN", 1e-9)
    work = registry.Work({"pilr": lambda: warnings.warn("too coarse", stacklevel=1)}, lambda found: 0)
    with pytest.warns(UserWarning, match="too coarse"):
        found = suite.measure(registry.Case("solves", "work", 1, (), None, 0, 0, 0, lambda: work))
    assert found["warnings"] == ["too coarse"]
