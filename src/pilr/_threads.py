"""The thread setting, the pool for work that Python splits into chunks, and the share that BLAS gets.

C++ kernels are given the thread count and start their own workers. Numba's kernels are serial and release the GIL: of
its threading layers, one kills forked children and the other aborts on concurrent calls.
"""

import ctypes
import functools
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from pilr import _cgroups

#: OpenBLAS has 128 buffers and corrupts the heap when they run out. Its own pool may hold 64, and `cpp/common/blas.hpp`
#: seats 48 callers from C++, which leaves this many for Python's threads.
SEATS = 16
#: After this many seconds without a vacancy, one more thread is let in: those seated may need a lock that it holds.
PATIENCE = 5.0
#: How wheels and builds with 64-bit integers rename OpenBLAS's functions.
_AFFIXES = [(prefix, suffix) for prefix in ("", "scipy_") for suffix in ("", "64_", "_64")]


class _Blas(NamedTuple):
    """A loaded library. Its limit holds for the whole process or, if it `is_local`, for the thread that sets it."""

    get: Callable[[], int]
    set: Any
    is_local: bool
    #: Whether `set` returns the setting that it replaces, which for MKL may be 0, "follow the process".
    swaps: bool = False


class _Mine(threading.local):
    """What each thread keeps for itself."""

    #: The unfinished chunks of the `in_chunks` call that it works for.
    crowd: Sized = ()
    is_seated = False
    #: Each local library's limit before the thread's outermost request.
    original: tuple[int, ...] = ()


_chosen: int | None = None
_pool: ThreadPoolExecutor | None = None
_lock = threading.Lock()
_mine = _Mine()
_seats = threading.Semaphore(SEATS)
_queue = threading.Lock()
_blas_requests: dict[int, int] = {}  # by thread
_blas_original: list[int] = []
_blas_limit: int | None = None
_UNCHANGED = nullcontext()


def set_threads(n: int | None) -> None:
    """Use at most `n` threads in every kernel. None restores the default."""
    global _chosen, _pool
    if n is not None and (not isinstance(n, numbers.Integral) or n < 1):
        raise ValueError(f"set_threads takes a positive integer or None, got {n!r}")
    with _lock:
        _chosen = None if n is None else int(n)
        _pool = None
    _cgroups.cpu_quota.cache_clear()


def _default_threads() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = int(min(cpus, _cgroups.cpu_quota()))
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cpus, int(limit)) if limit.isdigit() and int(limit) > 0 else cpus


def get_threads() -> int:
    """The thread count: by default the CPUs this process may use, capped by its CPU quota and OMP_NUM_THREADS."""
    return (_chosen or _default_threads()) // (len(_mine.crowd) or 1) or 1


def in_chunks(work: Callable[[int, int], Any], total: int, grain: int) -> None:
    """Call `work(start, stop)` over `range(total)`, on threads if each gets `grain` items or more.

    Chunks that run side by side have BLAS on one thread, and `get_threads` gives each its share of ours.
    """
    global _pool
    parts = min(get_threads() if total >= 2 * grain else 1, total // max(grain, 1))
    if parts <= 1:
        work(0, total)
        return
    with _lock:
        pool = _pool = _pool or ThreadPoolExecutor(max((_chosen or _default_threads()) - 1, 1), "pilr")
    unfinished = set(range(parts))

    def chunk(k: int) -> None:
        outer = _mine.crowd
        try:
            _mine.crowd = unfinished
            with blas_threads(False):
                work(total * k // parts, total * (k + 1) // parts)
        finally:
            _mine.crowd = outer
            unfinished.discard(k)

    futures = [pool.submit(chunk, k) for k in range(1, parts)]
    chunk(0)
    for k, future in enumerate(futures, 1):
        # Taking back what no worker has started keeps nested and concurrent calls from waiting on each other.
        if future.cancel():
            chunk(k)
        else:
            future.result()


def _controls(library: Any) -> _Blas:
    """The library's own functions, where threadpoolctl's methods do not serve.

    What those set, and for which threads, depends on its version. From 3.8 they also ignore every thread but the first
    to limit OpenBLAS, so that the last of several to finish could not restore it.
    """
    symbols = library.dynlib
    if library.internal_api == "mkl":
        return _Blas(symbols.MKL_Get_Max_Threads, symbols.MKL_Set_Num_Threads_Local, is_local=True, swaps=True)
    if library.internal_api == "openblas":
        if library.threading_layer == "openmp" and hasattr(symbols, "omp_set_num_threads"):
            return _Blas(symbols.omp_get_max_threads, symbols.omp_set_num_threads, is_local=True)
        for name in (f"{prefix}openblas_{{}}_num_threads{suffix}" for prefix, suffix in _AFFIXES):
            if hasattr(symbols, name.format("set")):
                return _Blas(symbols[name.format("get")], symbols[name.format("set")], is_local=False)
    return _Blas(lambda: library.get_num_threads() or 1, library.set_num_threads, is_local=False)


@functools.cache
def _blas_libraries() -> tuple[list[_Blas], list[_Blas]]:
    """Those with one limit for the process, and those with one for each thread."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the search)
    from threadpoolctl import ThreadpoolController

    found = [_controls(library) for library in ThreadpoolController().select(user_api="blas").lib_controllers]
    return [blas for blas in found if not blas.is_local], [blas for blas in found if blas.is_local]


def blas_limiters() -> list[int | None]:
    """The addresses of the functions by which a new C++ worker limits BLAS for itself."""
    return [ctypes.cast(blas.set, ctypes.c_void_p).value for blas in _blas_libraries()[1]]


def _apply_blas_limit(shared: list[_Blas]) -> None:
    global _blas_limit
    limit = min(_blas_requests.values(), default=None)
    if limit != _blas_limit:
        for blas, original in zip(shared, _blas_original):
            blas.set(min(original, limit or original))
    _blas_limit = limit


def blas_threads(parallel: bool) -> AbstractContextManager[None]:
    """Give BLAS our thread count, or one thread where the work is small or the threads are ours.

    A thread's innermost request counts, and overlapping threads get the smallest of theirs. A request never raises the
    limit above the one that it found.
    """
    request = get_threads() if parallel else 1
    return _UNCHANGED if request == _blas_requests.get(threading.get_ident()) else _requesting(request)


@contextmanager
def _requesting(request: int) -> Iterator[None]:
    shared, local = _blas_libraries()
    thread = threading.get_ident()
    outer = _blas_requests.get(thread)
    replaced = []
    try:
        with _lock:
            if not _blas_requests:
                _blas_original[:] = [blas.get() for blas in shared]
            _blas_requests[thread] = request
            _apply_blas_limit(shared)
            least = _blas_limit or request
        found = tuple(blas.get() for blas in local)
        if outer is None:
            _mine.original = found
        for blas, original, before in zip(local, _mine.original, found):
            returned = blas.set(min(original, least))
            replaced.append(returned if blas.swaps else before)
        yield
    finally:
        # Two libraries may share one OpenMP runtime, so the changes are undone from the last to the first.
        for blas, setting in reversed(list(zip(local, replaced))):
            blas.set(setting)
        with _lock:
            _blas_requests.pop(thread, None)
            _blas_requests.update({thread: outer} if outer else {})
            _apply_blas_limit(shared)


@contextmanager
def blas_work(parallel: bool) -> Iterator[None]:
    """`blas_threads` for linear algebra itself, which only so many threads may do at once. The others wait here.

    The work must not wait for other threads that ask for a seat, as a fit does for those of `n_jobs`.
    """
    seats = _seats
    was_seated = _mine.is_seated
    has_seat = False
    try:
        if not was_seated:
            with _queue:
                has_seat = seats.acquire(timeout=PATIENCE)
            _mine.is_seated = True
        with blas_threads(parallel):
            yield
    finally:
        _mine.is_seated = was_seated
        if has_seat:
            seats.release()


def _after_fork() -> None:
    global _pool, _lock, _seats, _queue
    _pool = None
    _lock = threading.Lock()
    _seats = threading.Semaphore(SEATS)
    _queue = threading.Lock()
    if _blas_requests:
        _blas_requests.clear()
        _apply_blas_limit(_blas_libraries()[0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
