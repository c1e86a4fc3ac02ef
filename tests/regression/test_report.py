import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from pilr import PILR, AccuracyWarning, Axis, Equation, Grid, Unknown, Variety, gallery


def test_a_linear_fit_names_its_route_and_stages():
    X, y, _ = (problem := gallery.heat(30, 6)).draw(30, random_state=0)
    start = time.perf_counter()
    report = PILR(problem.variety, smoothness=3).fit(X, y).report_
    assert 0 < report.seconds <= time.perf_counter() - start and all(s.seconds > 0 for s in report.stages.values())
    assert (report.route, report.passed_over, report.steps, report.starts, report.warnings) == (
        "stepping",
        {},
        0,
        [],
        [],
    )
    assert report.stages["tuning"].routes == ["stepping"] and {"reading", "solving", "checks"} < set(report.stages)
    assert re.match(r"Route +stepping\n", str(report)) and repr(report) == str(report)
    forced = PILR(problem.variety, xi=1e-6, nu=np.inf, solver="frontal").fit(X, y)
    assert (forced.solver_, forced.report_.route) == ("frontal", "frontal-qr")
    assert "cyclic, dense-cholesky, dense-svd, dense-qr: solver='frontal' was asked for" in str(forced.report_)


def test_a_route_that_was_tried_gives_its_reason():
    t = np.linspace(0, 1, 20)
    variety = Variety(Equation("u_tt = 900*u"), Grid(t=Axis(0, 1, 90)))
    with pytest.warns(AccuracyWarning, match="too coarse"):
        report = PILR(variety, nu=np.inf).fit(t, np.exp(-30 * t)).report_
    assert report.route == "frontal-qr" and report.passed_over["stepping"] == "solutions grow too much along the levels"


def test_a_nonlinear_fit_tells_of_its_start_and_steps():
    X, y, _ = (problem := gallery.nonlinear_diffusion(20, 6)).draw(30, random_state=1)
    model = PILR(problem.variety).fit(X, y)
    assert model.report_.steps == model.n_iter_ > 1 and "converged in" in model.report_.outcome
    assert model.report_.route == "forward" and "start" in model.report_.stages
    assert model.report_.starts[0].startswith("the given starts: left noise of")
    assert "a stepped solution from the given starts" in PILR(problem.variety, smoothness=2).fit(X, y).report_.starts[0]
    with pytest.warns(ConvergenceWarning, match="did not converge in 5 steps"):
        report = PILR(problem.variety, xi=1e-4, nu=1e-2, solver="adam", max_iter=5).fit(X, y).report_
    assert (report.route, report.steps, report.starts) == ("adam", 5, ["w = 0"])


def test_every_warning_is_kept_even_if_it_is_filtered():
    variety = Variety(
        Equation("u_t = -a*b*u", {"a": Unknown(3), "b": Unknown(1)}), Grid(t=Axis(0, 1, 20, scheme="midpoint"))
    )
    t = np.linspace(0, 1, 20)
    model = PILR(variety, xi=0, nu=1e3, max_iter=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(t, np.exp(-t) + 0.01 * np.cos(99 * t))
    said = [f"{item.category.__name__}: {item.message}" for item in caught]
    assert len(said) == 2 and all(item.filename == __file__ for item in caught)
    with warnings.catch_warnings(action="ignore"):
        assert model.fit(t, np.exp(-t) + 0.01 * np.cos(99 * t)).report_.warnings == said
    assert all(line in str(model.report_) for line in said)


def test_the_warnings_of_folds_are_kept():
    variety = Variety(Equation("u_t = u_xx"), Grid(t=Axis(0, 1, 15, scheme="backward"), x=Axis(0, 1, 6)))
    rng = np.random.default_rng(0)
    X, y = rng.random((5, 2))[[0, 1, 2, 3, 0, 4]], rng.standard_normal(6)
    with warnings.catch_warnings(action="ignore"):
        model = PILR(variety, xi=[1e-40, 1e-2], nu=np.inf, smoothness=2, cv=[(np.arange(5), [5])]).fit(X, y)
    assert model.xi_ == 1e-2 and "xi is lost in rounding" in model.report_.warnings[0]


def test_fits_in_threads_keep_their_own_reports():
    problems = [gallery.heat(30, 6), gallery.nonlinear_diffusion(20, 6), gallery.oscillator(4)] * 2

    def account(problem):
        report = PILR(problem.variety).fit(*problem.draw(30, random_state=0)[:2]).report_
        return report.route, report.steps, {name: stage.routes for name, stage in report.stages.items()}

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(account, problems)) == list(map(account, problems))
