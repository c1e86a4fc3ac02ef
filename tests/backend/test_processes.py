"""Inside other people's threads, processes and clusters."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import map_problems
import numpy as np
import pytest
from reference import error, heat_matrix

from pilr import PILR, AccuracyWarning, gallery, linalg
from pilr.paper import EXPERIMENTS, run

JOB = """
import numpy as np
from pilr import PILR, gallery, linalg

def job(seed):
    problem = gallery.heat(3000, 24) if seed % 2 else gallery.nonlinear_diffusion(40, 8)
    X, y, _ = problem.draw(40, random_state=seed)
    return PILR(problem.variety, xi=1e-6, nu=1e-3, solver="frontal").fit(X, y).coef_
"""


def python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def output(process):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return text.strip()


def test_eight_threads():
    problems = [
        gallery.heat(),
        gallery.nonlinear_diffusion(40, 8),
        gallery.oscillator(),
        gallery.heat(c=lambda x: 0.5 + x / 9),
    ]
    shared = linalg.factor(np.eye(1010)[::9], heat_matrix(100, 10), 1e-6, np.inf)

    def job(seed):
        X, y, _ = problems[seed % 4].draw(113, random_state=seed)
        return np.concatenate(
            [*PILR(problems[seed % 4].variety).fit(X, y).predict(X, return_std=True), shared.solve(y)]
        )

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(job, range(16)))
    assert all(error(found, job(seed)) < 1e-9 for seed, found in enumerate(together))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_children_after_a_fit(method, tmp_path):
    (tmp_path / "work.py").write_text(JOB)
    code = f"""
        import multiprocessing, numpy, work
        serial = [work.job(seed) for seed in range(2)]
        with multiprocessing.get_context({method!r}).Pool(2) as pool:
            print(all(map(numpy.array_equal, pool.map(work.job, range(2)), serial)))
    """
    assert output(python(code, PYTHONPATH=str(tmp_path))) == "True"


def test_a_fit_on_a_grid_needs_no_compiler():
    code = JOB + "job(0); job(1); import sys; print('numba' in sys.modules)"
    assert output(python(code)) == "False"


def test_two_processes_fill_an_empty_cache(tmp_path):
    code = (
        "from pilr import gallery; "
        "print(gallery.oscillator(3).variety.dimension().value, "
        "gallery.diffusion(2, trials=(5, 9)).variety.dimension().value)"
    )
    pair = [python(code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert [output(process) for process in pair] == ["2 5"] * 2
    written = sorted(tmp_path.rglob("*.nbc"))
    assert output(python(code.replace("(3)", "(7)"), NUMBA_CACHE_DIR=str(tmp_path))) == "2 5"
    assert written and written == sorted(tmp_path.rglob("*.nbc"))  # other sizes and numbers compile nothing


def test_no_writable_cache():
    code = """
        import numba.core.caching as caching
        def refuse(self): raise PermissionError
        caching._CacheLocator.ensure_cache_path = refuse
        from pilr import Chebyshev
        print(Chebyshev("x", (0, 1), 3)([1.0]).sum())
    """
    assert output(python(code)) == "3.0"


def test_the_back_end_imports_little():
    assert output(python("import sys, pilr.linalg; print({'sympy', 'sklearn', 'numba'} & set(sys.modules))")) == "set()"


@pytest.mark.parametrize("work", ["linalg.rank(A)", "PILR(variety, xi=1e-9, nu=np.inf).fit([[0.5, 0.5]], [1.0])"])
def test_ctrl_c_stops_a_call_inside_the_kernels(work):
    code = f"""
        import numpy as np, signal, traceback
        from pilr import *
        from pilr import linalg
        signal.signal(signal.SIGINT, signal.default_int_handler)
        A = np.random.default_rng(0).random((8000, 8000) if "rank" in {work!r} else 1)
        variety = Variety(Equation("u_xx + u_yy"), Grid(x=Axis(0, 1, 600), y=Axis(0, 1, 600)))
        variety.matrix(), variety.design([[0, 0]]), print("ready", flush=True)
        try:
            {work}
        except KeyboardInterrupt:
            print(linalg.rank(np.eye(50)).value)
    """
    with python(code) as process:
        assert process.stdout.readline() == "ready\n"
        threading.Timer(1.5, process.send_signal, [signal.SIGINT]).start()
        assert output(process) == "50"


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on address space is Linux's")
def test_work_beyond_a_memory_cap_is_refused():
    code = """
        import resource, numpy as np, psutil
        from pilr import *
        cube = Variety(Equation("u_xx + u_yy + u_zz"), Grid(**dict.fromkeys("xyz", Axis(0, 1, 70))))
        cube.matrix(), cube.design([[0, 0, 0]])
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
        for work in (
            lambda: Grid(x=Axis(0, 1, 10**5), y=Axis(0, 1, 10**5)),
            lambda: Variety(Equation("u_xx"), Chebyshev("x", (0, 1), 30000)).matrix(),
            lambda: PILR(cube, xi=1, nu=1).fit([[0, 0, 0]], [1]),
        ):
            try:
                work()
            except MemoryError as error:
                print("needs about" in str(error) and "; use" in str(error))
    """
    assert output(python(code)).split() == ["True"] * 3


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::DeprecationWarning"
)
@pytest.mark.slow
def test_dask_even_when_a_worker_is_killed():
    from distributed import Client, LocalCluster

    X, y, _ = (problem := gallery.heat(100, 10)).draw(60, random_state=0)
    variety = gallery.nonlinear_diffusion(20, 6).variety

    maps = [map_problems.problem(kind, "smooth", 1, steps=8) for kind in ("aquifer", "diffusion")]

    def mapped(n_jobs, variety, X, y, runs, _):
        assert len(set(runs)) > 1
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            return PILR(variety, n_jobs=n_jobs).fit(X, y, runs=runs).params_["m"].coefficients

    def work(n_jobs):
        model = PILR(problem.variety, xi=[1e-7, 1e-5], nu=[0, 1e-3, np.inf], cv=6, n_jobs=n_jobs).fit(X, y)
        seeds = run(EXPERIMENTS["table1"][:1], 6, n_jobs)[0]["default_clean"]
        return np.concatenate(
            [
                model.cv_results_["error"],
                seeds,
                PILR(problem.variety, n_jobs=n_jobs).fit(X, y, runs=np.arange(60) % 3).coef_.ravel(),
                variety.sample(4, 0, n_jobs=n_jobs).ravel(),
                variety.dimension(n_jobs=n_jobs).per_sample,
            ]
        )

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "silence_logs": 60,
    }
    serial = work(None)
    with LocalCluster(**options) as cluster, Client(cluster) as client, joblib.parallel_config(backend="dask"):
        assert error(work(2), serial) < 1e-9
        assert min(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
        for one in maps:
            before = sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
            assert error(mapped(2, *one), mapped(None, *one)) < 1e-3
            assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > before
        victim = next(iter(client.run(os.getpid).values()))
        killer = threading.Timer(0.1, os.kill, [victim, signal.SIGKILL])
        killer.start()
        assert error(work(2), serial) < 1e-9
        killer.join()


def test_a_process_may_exit_while_a_daemon_thread_is_in_a_kernel():
    code = """
    import threading, time
    import numpy as np
    from pilr import linalg

    A = np.random.default_rng(0).normal(size=(200, 200))
    linalg.rank(A)
    for _ in range(3):
        threading.Thread(target=lambda: [linalg.rank(A) for _ in range(10**5)], daemon=True).start()
    time.sleep(0.1)
    print("done")
    """
    assert [output(python(code)) for _ in range(3)] == ["done"] * 3


def test_a_child_does_not_wait_for_what_another_thread_was_computing():
    """That thread is held inside a lazy property, and inside the making of a factor, while the process forks."""
    code = """
    import os, signal, threading
    from pilr import PILR, gallery
    from pilr.linalg import route

    problem = gallery.heat(30, 6)
    X, y, _ = problem.draw(20, random_state=0)
    model = PILR(problem.variety, xi=1e-6, nu=1.0, solver="frontal").fit(X, y)
    del model._fitted.posterior.factor
    is_inside, parent, remembered = threading.Event(), os.getpid(), route.remembered

    def held(*arguments):
        if os.getpid() == parent:
            is_inside.set(), threading.Event().wait()
        return remembered(*arguments)

    route.remembered = held
    threading.Thread(target=lambda: model.noise_, daemon=True).start()
    assert is_inside.wait(60)
    if not (child := os.fork()):
        signal.alarm(60), model.noise_, os._exit(0)
    print(os.waitpid(child, 0)[1])
    """
    assert output(python(code, PYTHONWARNINGS="ignore")) == "0"


def test_a_fit_leaves_the_filters_of_warnings_alone(monkeypatch):
    """They are shared by all threads, so two fits that changed and restored them could leave them changed."""
    problem = gallery.oscillator()
    X, y, _ = problem.draw(40, random_state=0)
    PILR(problem.variety).fit(X, y, runs=np.arange(40) % 2)  # imports may use them
    entered = []
    enter = warnings.catch_warnings.__enter__
    monkeypatch.setattr(warnings.catch_warnings, "__enter__", lambda self: (entered.append(self), enter(self))[1])
    PILR(problem.variety, verbose=True).fit(X, y, runs=np.arange(40) % 2)
    assert not entered


def test_progress_may_be_switched_off_by_tqdms_variable():
    code = JOB + "\nproblem = gallery.nonlinear_diffusion(20, 6)\n"
    code += "print(PILR(problem.variety, verbose=True).fit(*problem.draw(20, random_state=0)[:2]).converged_)"
    assert output(python(code, TQDM_DISABLE="1")) == "True"
