"""BLAS among many threads: how many enter it at once, and under which limit."""

import contextlib
import ctypes
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from threadpoolctl import threadpool_info, threadpool_limits

import pilr
from pilr import _threads, gallery, linalg
from pilr._threads import blas_threads, blas_work, in_chunks
from pilr.linalg import route

#: Seconds after which a thread that still waits has failed.
STUCK = 60


def limits():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def printed(code):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout.split()


@pytest.fixture
def eight():
    pilr.set_threads(8)
    yield
    pilr.set_threads(None)


@pytest.fixture
def two_in_blas():
    """A limit that pilr must restore, set without claiming OpenBLAS for this thread."""

    def elsewhere(*call):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(*call).result()

    limiter = elsewhere(threadpool_limits, 2, "blas")
    try:
        if limits() != {2}:
            pytest.skip("this BLAS cannot have two threads for the whole process")
        yield
    finally:
        elsewhere(limiter.restore_original_limits)


class Actor(contextlib.AbstractContextManager):
    """A thread that does what it is told, one step at a time."""

    def __init__(self):
        self.pool = ThreadPoolExecutor(1)
        self.open = contextlib.ExitStack()

    def do(self, work):
        return self.pool.submit(work).result(STUCK)

    def enter(self, parallel):
        self.do(lambda: self.open.enter_context(blas_threads(parallel)))

    def leave(self):
        self.do(self.open.close)

    def __exit__(self, *error):
        self.leave()
        self.pool.shutdown()


def test_the_last_of_overlapping_threads_restores_the_limit(eight, two_in_blas):
    with Actor() as first, Actor() as second:
        first.enter(False)
        second.enter(True)
        assert second.do(limits) == {1}
        first.leave()
        assert second.do(limits) == {2}
        first.enter(False)
        second.leave()
        assert first.do(limits) == {1}
        second.enter(False)
        first.leave()
        second.leave()
        assert limits() == {2}


def test_fits_in_a_pool_leave_blas_as_it_was_and_free_for_others_to_limit(two_in_blas):
    def fit(seed):
        pilr.PILR(problem.variety).fit(*problem.draw(30, random_state=seed)[:2])

    def limited():
        with threadpool_limits(1, "blas"):
            return limits()

    problem = gallery.heat(40, 8)
    fit(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit, range(12)))
        assert limits() == {2}
        assert pool.submit(limited).result() == {1}


class Local(threading.local):
    """The functions of a library whose limit, 6 by default, holds for the calling thread alone."""

    own = 0

    def get(self):
        return self.own or 6

    def set(self, n):
        before, self.own = self.own, n
        return before


@pytest.fixture(params=["mkl", "openblas"])
def local(request, monkeypatch):
    library = Local()
    symbols = SimpleNamespace(
        MKL_Get_Max_Threads=library.get,
        MKL_Set_Num_Threads_Local=library.set,
        omp_get_max_threads=library.get,
        omp_set_num_threads=lambda n: library.set(n) and None,
    )
    blas = _threads._controls(SimpleNamespace(internal_api=request.param, threading_layer="openmp", dynlib=symbols))
    monkeypatch.setattr(_threads, "_blas_libraries", lambda: ([], [blas, blas]))  # NumPy's and SciPy's share a runtime
    yield library
    assert library.own == 0 if request.param == "mkl" else library.get() == 6


def test_each_thread_sets_and_restores_a_local_limit(eight, local):
    with blas_threads(False):
        with blas_threads(True):
            assert local.get() == 6
        assert local.get() == 1
    with Actor() as first, Actor() as second:
        second.do(lambda: local.set(3))
        first.enter(False)
        second.enter(False)
        assert [first.do(local.get), second.do(local.get), local.get()] == [1, 1, 6]
        first.leave()
        assert [first.do(local.get), second.do(local.get)] == [6, 1]
        second.leave()
        assert second.do(local.get) == 3


def test_chunks_limit_blas_and_share_the_threads(eight, local):
    def work(start, stop):
        together.wait()
        seen.append((local.get(), pilr.get_threads()))
        together.wait()

    seen, together = [], threading.Barrier(4, timeout=STUCK)
    in_chunks(work, 4, 1)
    assert seen == [(1, 2)] * 4 and pilr.get_threads() == 8


def test_the_addresses_for_cpp_are_those_of_the_local_setters(monkeypatch):
    setter = ctypes.CFUNCTYPE(None, ctypes.c_int)((seen := []).append)
    monkeypatch.setattr(_threads, "_blas_libraries", lambda: ([], [_threads._Blas(int, setter, True)]))
    (address,) = _threads.blas_limiters()
    type(setter)(address)(5)
    assert seen == [5]


#: Puts a slow spy in front of the dtrsv that the extension takes from SciPy.
SPY = """
    import ctypes, threading, time, numpy as np
    from scipy.linalg.cython_blas import __pyx_capi__ as capsules

    api, pointer = ctypes.pythonapi, ctypes.c_void_p
    name = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", api))(capsules["dtrsv"])
    get = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, pointer)(("PyCapsule_GetPointer", api))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, pointer)(("PyCapsule_New", api))
    Routine = ctypes.PYFUNCTYPE(None, *[pointer] * 8)
    dtrsv = Routine(get(capsules["dtrsv"], name))
    inside, crowds, callers, limited = set(), [], set(), {}

    @Routine
    def spy(*arguments):
        inside.add(me := threading.get_native_id())
        callers.add(me), crowds.append(len(inside)), time.sleep(0.02), dtrsv(*arguments)
        inside.remove(me)

    capsules["dtrsv"] = new(ctypes.cast(spy, pointer), name, None)
    limit = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda n: limited.update({threading.get_native_id(): n}))

    import pilr, pilr.linalg, pilr._threads
    pilr._threads.blas_limiters = lambda: [ctypes.cast(limit, pointer).value]
    batch = [np.random.default_rng(0).normal(size=(30, 20))] * 200
"""


def test_cpp_workers_limit_blas_and_enter_it_a_few_at_a_time():
    code = """
    pilr.set_threads(100)
    ranks = []
    teams = [threading.Thread(target=lambda: ranks.extend(pilr.linalg.rank(batch).value)) for _ in range(2)]
    [team.start() for team in teams], [team.join() for team in teams]
    workers = callers - {team.native_id for team in teams}
    print(ranks.count(20), len(workers), max(crowds), sum(limited.get(worker) != 1 for worker in workers))
    """
    right, workers, crowd, unlimited = map(int, printed(SPY + code))
    assert right == 400 and workers > 64 and 1 < crowd <= 64 - _threads.SEATS and unlimited == 0


def test_a_child_forked_while_blas_is_full_can_enter_it():
    code = """
    import os, signal, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    pilr.set_threads(100)
    (team := threading.Thread(target=pilr.linalg.rank, args=(batch,))).start()
    while len(inside) < 48 and team.is_alive():
        time.sleep(0.001)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(pilr.linalg.rank(batch[0]).value)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    team.join()
    """
    assert printed(SPY + code) == ["20"]


def test_a_server_s_worth_of_threads_ranks_a_batch():
    code = """
        import numpy as np, pilr.linalg
        pilr.set_threads(256)
        rng = np.random.default_rng(0)
        print(*set(pilr.linalg.rank([rng.normal(size=(500, 450)) @ rng.normal(size=(450, 500))] * 256).value))
    """
    assert printed(code) == ["450"]


def test_sparse_ranks_do_not_depend_on_the_threads(eight):
    rng = np.random.default_rng(0)
    batch = [sp.csr_array(rng.normal(size=(40, k)) @ (rng.random((k, 30)) < 0.3)) for k in rng.integers(3, 25, size=20)]
    assert list(linalg.rank(batch).value) == [np.linalg.matrix_rank(A.toarray()) for A in batch]


def test_python_threads_solve_a_few_at_a_time(monkeypatch):
    def spy(name):
        inside.add(me := threading.get_ident())
        crowds.append(len(inside))
        time.sleep(0.05)
        inside.remove(me)

    def solve(k):
        return linalg.factor(np.eye(2), np.array([[1.0, -1.0]]), 0, np.inf).solve(np.array([k, k + 2.0]))

    inside, crowds = set(), []
    solve(0)
    monkeypatch.setattr(route.report, "used", spy)
    with ThreadPoolExecutor(64) as pool:
        assert np.allclose(list(pool.map(solve, range(64))), np.arange(1, 65)[:, None])
    assert 1 < max(crowds) <= _threads.SEATS


def test_a_thread_whose_lock_the_seated_need_is_let_in(monkeypatch):
    def needs_the_lock():
        with blas_work(False), blas_work(False):
            seated.wait()
            with lock:
                pass

    monkeypatch.setattr(_threads, "PATIENCE", 0.01)
    monkeypatch.setattr(_threads, "_seats", seats := threading.BoundedSemaphore(1))
    lock, seated = threading.Lock(), threading.Barrier(2, timeout=STUCK)
    with ThreadPoolExecutor(1) as pool, lock:
        other = pool.submit(needs_the_lock)
        seated.wait()
        with blas_work(False):
            pass
    other.result()
    assert seats.acquire(blocking=False)
