import io
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

import pilr
from pilr import PILR, gallery, report
from pilr.inference.optimise.search import Search
from pilr.regression.fitting import progress

PROBLEM = gallery.nonlinear_diffusion(20, 6)
DATA = PROBLEM.draw(30, random_state=1)[:2]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown(monkeypatch):
    def written(stream, delay, **options):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            patch.setattr(progress, "DELAY", delay)
            PILR(PROBLEM.variety, **options).fit(*DATA)
        return stream and stream.getvalue()

    return written


def test_a_long_fit_in_a_terminal_names_its_stages_and_is_erased(shown):
    text = shown(Terminal(), 0)
    assert all(f", {stage}]" in text for stage in ("start", "tuning", "solving")) and "\n" not in text
    assert not text.split("\r")[-2].strip()


def test_a_notebook_is_shown_a_long_fit_and_a_piped_shell_is_not(shown, monkeypatch):
    for shell, is_shown in ((SimpleNamespace(kernel=None), True), (SimpleNamespace(), False), (None, False)):
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda shell=shell: shell))
        assert ("fitting" in shown(io.StringIO(), 0)) == is_shown


@pytest.mark.parametrize(
    ("stream", "delay", "verbose"),
    [
        (Terminal, np.inf, "auto"),
        (io.StringIO, 0, "auto"),
        (lambda: None, 0, "auto"),
        *((Terminal, 0, verbose) for verbose in (False, 0, None, np.False_)),
    ],
)
def test_a_quick_piped_or_silenced_fit_does_not_even_import_tqdm(shown, monkeypatch, stream, delay, verbose):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    assert not shown(stream(), delay, verbose=verbose)


@pytest.mark.parametrize("verbose", [True, 1, 2, np.True_])
def test_true_is_shown_anywhere_and_stays(shown, verbose):
    text = shown(io.StringIO(), np.inf, verbose=verbose)
    assert text.startswith("\rfitting: 0 factorisations") and text.endswith("]\n")


def test_another_string_is_refused():
    with pytest.raises(ValueError, match="verbose must be True, False or 'auto', got 'yes'"):
        PILR(PROBLEM.variety, verbose="yes").fit(*DATA)


def test_auto_is_copied_and_saved(tmp_path):
    pilr.save(model := PILR(PROBLEM.variety).fit(*DATA), tmp_path / "model")
    copies = (clone(model), pickle.loads(pickle.dumps(model)), pilr.load(tmp_path / "model"))
    assert [copy.verbose for copy in copies] == ["auto"] * 3


def test_an_interrupted_fit_leaves_the_estimator_and_blas_as_they_were(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = PILR(PROBLEM.variety).fit(*DATA)
    before = model.predict(DATA[0])
    with threadpool_limits(2, "blas"), monkeypatch.context() as patch:
        threads = threadpool_info()
        patch.setattr(sys, "stderr", terminal := Terminal())
        patch.setattr(progress, "DELAY", 0)
        patch.setattr(Search, "descend", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(DATA[0], -DATA[1])
        assert threadpool_info() == threads and not report.stage_name()
    assert "fitting" in terminal.getvalue() and terminal.getvalue().endswith("\r")
    assert np.array_equal(model.predict(DATA[0]), before)
    assert model.fit(*DATA).predict(DATA[0]) == pytest.approx(before)
